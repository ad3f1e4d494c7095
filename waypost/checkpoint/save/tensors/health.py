"""Deciding whether the NaN or infinity in a checkpoint means that training has diverged.

A value that was never finite, such as a mask or an observer's initial minimum, is intended. Three things show what was
finite before: the state when the Checkpointer was made, the last healthy checkpoint, and what a tensor is for.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from msgspec import Struct

from waypost.checkpoint.save.tensors.write_plan import CheckedTensor, SlotPiece
from waypost.checkpoint.state import scanning
from waypost.checkpoint.state.scanning import INFINITE, NON_FINITE, NOTHING, SCAN_BYTES, ValueKinds
from waypost.errors import WaypostError
from waypost.runtime.deadlines import blocking_call
from waypost.universal_format.boxes import Shape
from waypost.universal_format.manifest import Entry, Manifest, TensorEntry
from waypost.universal_format.reader import read_manifest
from waypost.universal_format.run_listing import read_run
from waypost.universal_format.storage import Storage

_WORDS = {ValueKinds.NAN: "nan", ValueKinds.INF: "inf", ValueKinds.NEGATIVE_INF: "-inf"}
_ADDITIVE_MASK = ValueKinds.NEGATIVE_INF | ValueKinds.ZERO
_NAMES_SENT = 64


class NonFiniteTensor(Struct, frozen=True, array_like=True):
    """A tensor that is not finite on some rank. The numbers are `ValueKinds` flags."""

    name: str
    holds: int
    # What a tensor with its purpose may hold on purpose.
    possible: int
    # When the Checkpointer was made: what it held, None if it did not exist; and whether it had its present shape.
    initial: int | None = None
    same_shape: bool = False


class DivergenceJudge:
    """Every rank lists its non-finite tensors. Rank 0 judges them against the last healthy checkpoint."""

    def __init__(self) -> None:
        self._initial: dict[str, tuple[Shape, ValueKinds]] = {}
        self._read_root: Callable[[int | None], Manifest | None] | None = None
        # Of the last healthy checkpoint: its tensors' shapes, and what they are known to hold on purpose.
        self._shapes: Mapping[str, Shape] = {}
        self._intended: dict[str, ValueKinds] = {}
        # False if the Checkpointer was made in the middle of a run, when the state may have diverged already.
        self._trusts_initial = True

    @property
    def never_finite(self) -> dict[str, list[str]]:
        """For the manifest, from which a later process learns what is intended."""
        intended = sorted(self._intended.items())
        return {name: [word for kind, word in _WORDS.items() if kind & holds] for name, holds in intended}

    def begin(self, state: Mapping[Any, Any], root: Storage) -> None:
        """Note what is not finite before training."""
        self._read_root = lambda step: _newest_healthy(root, step)
        self._initial = scanning.survey(state)

    def resume(self, manifest: Manifest, state: Mapping[Any, Any] | None = None) -> None:
        """Go on from a checkpoint. `state` is what it has been restored into."""
        self._read_root = None
        if manifest.never_finite is None:
            # The checkpoint's writer did not say what is intended, and the restore has overwritten what `begin` saw.
            self._initial, self._shapes, self._intended = scanning.survey(state or {}), {}, {}
            return
        self._shapes = shapes_of(manifest.entries)
        self._intended = {
            name: ValueKinds(sum(kind for kind, word in _WORDS.items() if word in words))
            for name, words in manifest.never_finite.items()
        }

    def findings(self, found: Mapping[int, ValueKinds], checked: Mapping[int, CheckedTensor]) -> list[NonFiniteTensor]:
        """For rank 0. Both arguments go by leaf. Only a few surely diverged tensors are named."""
        certain: list[NonFiniteTensor] = []
        doubtful: list[NonFiniteTensor] = []
        for leaf, holds in sorted(found.items()):
            entry = checked[leaf].entry
            shape, initial = self._initial.get(entry.name, (None, None))
            finding = NonFiniteTensor(entry.name, holds, _possible(checked[leaf]), initial, shape == entry.shape)
            (certain if holds & NON_FINITE & ~finding.possible else doubtful).append(finding)
        return certain[:_NAMES_SENT] + doubtful

    def judge(
        self, findings: Iterable[NonFiniteTensor], shapes: Mapping[str, Shape], step: int | None, saved: bool
    ) -> set[str]:
        """The names of the tensors that have diverged. If none has, this becomes the last healthy checkpoint."""
        findings = list(findings)
        read_root, self._read_root = self._read_root, None
        # A program that restored nothing may still continue the root's run, as repeated calls of waypost.save do.
        # Snapshots do not ask, since they must work while the root is down.
        if findings and saved and read_root is not None and (earlier := read_root(step)) is not None:
            self.resume(earlier)
            self._trusts_initial = False
        diverged = {f.name for f in findings if f.holds & NON_FINITE & ~(f.possible & self._allowed(f, shapes[f.name]))}
        if not diverged:
            # An infinity may come back, as when an observer is reset. A NaN that was filled in may not.
            intended = {name: holds & INFINITE for name, holds in self._intended.items() if name in shapes}
            for finding in findings:
                intended[finding.name] = intended.get(finding.name, NOTHING) | NON_FINITE & finding.holds
            self._shapes, self._intended = shapes, {name: holds for name, holds in intended.items() if holds}
        return diverged

    def _allowed(self, finding: NonFiniteTensor, shape: Shape) -> ValueKinds:
        allowed = self._intended.get(finding.name, NOTHING)
        if (earlier := self._shapes.get(finding.name)) is not None and 0 not in earlier:
            same_shape = earlier == shape
            if self._trusts_initial:
                allowed |= INFINITE & (finding.initial or 0)
        elif finding.initial is None:
            return NON_FINITE
        else:
            same_shape = finding.same_shape
            allowed |= finding.initial
        if not same_shape:
            # The tensor has grown, and its new elements were never finite.
            return allowed | INFINITE
        return allowed | ValueKinds.NEGATIVE_INF if finding.holds == _ADDITIVE_MASK else allowed


def shapes_of(entries: Iterable[Entry]) -> dict[str, Shape]:
    return {entry.name: entry.shape for entry in entries if isinstance(entry, TensorEntry)}


def non_finite(
    slot: torch.Tensor, pieces: Sequence[SlotPiece], elsewhere: Iterable[tuple[int, ValueKinds]]
) -> dict[int, ValueKinds]:
    """By leaf, the kinds of value in each staged tensor that has NaN or infinity, in the slot or `elsewhere`."""
    found: dict[int, ValueKinds] = {}
    for leaf, holds in elsewhere:
        found[leaf] = found.get(leaf, NOTHING) | holds
    for run in _runs(pieces):
        with blocking_call("checking for NaN and Inf"):
            if not scanning.is_finite(slot[run[0].start : run[-1].stop].view(run[0].dtype)):
                for piece in run:
                    if holds := scanning.scan(slot[piece.start : piece.stop].view(piece.dtype)):
                        found[piece.leaf] = found.get(piece.leaf, NOTHING) | holds
    return found


def _runs(pieces: Sequence[SlotPiece]) -> Iterator[list[SlotPiece]]:
    """Group adjacent pieces, since one pass over all of them costs less than a call for each."""
    run: list[SlotPiece] = []
    for piece in pieces:
        follows = bool(run) and piece.start == run[-1].stop and piece.dtype == run[0].dtype
        if run and (not follows or piece.start - run[0].start > SCAN_BYTES):
            yield run
            run = []
        run.append(piece)
    if run:
        yield run


def _possible(checked: CheckedTensor) -> ValueKinds:
    if scanning.is_always_finite(checked.entry.name):
        return NOTHING
    if checked.entry.parameter is not None:
        # An optimizer may start a running minimum or maximum at infinity.
        return INFINITE
    # A bias or a table of transitions rules a choice out with -inf.
    return ValueKinds.NEGATIVE_INF if checked.trained else NON_FINITE


def _newest_healthy(root: Storage, before: int | None) -> Manifest | None:
    """None if step `before` could not follow the root's newest checkpoint. An unreadable root fails the save later."""
    with suppress(WaypostError):
        newest = read_run(root).choose()
        if before is None or newest.step is None or newest.step <= before:
            return read_manifest(root, newest.path, newest.manifest).manifest
    return None
