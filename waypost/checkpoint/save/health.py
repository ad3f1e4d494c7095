"""Deciding whether the NaN or infinity in a checkpoint means that training has diverged.

A value that was never finite, such as a mask or an observer's initial minimum, is intended. Three things show what was
finite before: the state when the Checkpointer was made, the last healthy checkpoint, and what a tensor is for.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from msgspec import Struct
from torch import nn

from waypost.checkpoint.save.write_plan import Checked, can_be_non_finite
from waypost.checkpoint.state.members import members_of
from waypost.checkpoint.state.modules import plain_names
from waypost.checkpoint.state.placement import is_ordinary
from waypost.checkpoint.state.scanning import INFINITE, NON_FINITE, NOTHING, Holds, scan
from waypost.checkpoint.torch_compat.tensors import local_of
from waypost.errors import WaypostError
from waypost.universal_format.boxes import Shape
from waypost.universal_format.manifest import Entry, Manifest, TensorEntry, name_of
from waypost.universal_format.reader import read_manifest
from waypost.universal_format.run_log import read_run
from waypost.universal_format.storage import Storage

# torch's names for tensors that it multiplies by or accumulates into, where no NaN or infinity can be intended.
_ALWAYS_FINITE = frozenset(
    {"weight", "running_mean", "running_var", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer"}
    | {"square_avg", "grad_avg", "acc_delta", "exp_inf", "row_var", "col_var"}
)
_WORDS = {Holds.NAN: "nan", Holds.INF: "inf", Holds.NEGATIVE_INF: "-inf"}
_ADDITIVE_MASK = Holds.NEGATIVE_INF | Holds.ZERO
_NAMES_SENT = 64


class Finding(Struct, frozen=True, array_like=True):
    """A tensor that is not finite on some rank. The numbers are `Holds`."""

    name: str
    holds: int
    # What a tensor with its purpose may hold on purpose.
    possible: int
    # When the Checkpointer was made: what it held, None if it did not exist; and whether it had its present shape.
    initial: int | None = None
    same_shape: bool = False


class Health:
    """Every rank turns what it found into findings. Rank 0 judges them, and remembers the last healthy checkpoint."""

    def __init__(self) -> None:
        self._initial: dict[str, tuple[Shape, Holds]] = {}
        self._read_root: Callable[[int | None], Manifest | None] | None = None
        # Of the last healthy checkpoint: its tensors' shapes, and what they are known to hold on purpose.
        self._shapes: Mapping[str, Shape] = {}
        self._intended: dict[str, Holds] = {}
        # False if the Checkpointer was made in the middle of a run, when the state may have diverged already.
        self._trusts_initial = True

    @property
    def never_finite(self) -> dict[str, list[str]]:
        """For the manifest, from which a later process learns what is intended."""
        return {
            name: [word for kind, word in _WORDS.items() if kind & holds]
            for name, holds in sorted(self._intended.items())
        }

    def begin(self, state: Mapping[Any, Any], root: Storage) -> None:
        """Note what is not finite before training."""
        self._read_root = lambda step: _newest_healthy(root, step)
        self._initial = _survey(state)

    def resume(self, manifest: Manifest, state: Mapping[Any, Any] | None = None) -> None:
        """Go on from a checkpoint. `state` is what it has been restored into."""
        self._read_root = None
        if manifest.never_finite is None:
            # Whatever wrote it did not say what is intended, and the restore has overwritten what `begin` saw.
            self._initial, self._shapes, self._intended = _survey(state or {}), {}, {}
            return
        self._shapes = shapes_of(manifest.entries)
        self._intended = {
            name: Holds(sum(kind for kind, word in _WORDS.items() if word in words))
            for name, words in manifest.never_finite.items()
        }

    def findings(self, found: Mapping[int, Holds], checked: Mapping[int, Checked]) -> list[Finding]:
        """`found` and `checked` go by leaf. A few of those that cannot be intended stand for all of them."""
        certain: list[Finding] = []
        doubtful: list[Finding] = []
        for leaf, holds in sorted(found.items()):
            entry = checked[leaf].entry
            shape, initial = self._initial.get(entry.name, (None, None))
            finding = Finding(entry.name, holds, _possible(checked[leaf]), initial, shape == entry.shape)
            (certain if holds & NON_FINITE & ~finding.possible else doubtful).append(finding)
        return certain[:_NAMES_SENT] + doubtful

    def judge(
        self, findings: Iterable[Finding], shapes: Mapping[str, Shape], step: int | None, saved: bool
    ) -> set[str]:
        """The names of the tensors that have diverged. If there are none, this is now the last healthy checkpoint."""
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

    def _allowed(self, finding: Finding, shape: Shape) -> Holds:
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
            # It has grown, and its new elements were never finite.
            return allowed | INFINITE
        return allowed | Holds.NEGATIVE_INF if finding.holds == _ADDITIVE_MASK else allowed


def shapes_of(entries: Iterable[Entry]) -> dict[str, Shape]:
    return {entry.name: entry.shape for entry in entries if isinstance(entry, TensorEntry)}


def diverged_weights(state: Mapping[Any, Any]) -> list[str]:
    """This rank's live weights and running statistics that hold NaN or infinity. It calls no collective."""
    with torch.no_grad():
        return [name for name, _, local in _readable(state) if _is_always_finite(name) and scan(local) & NON_FINITE]


def _survey(state: Mapping[Any, Any]) -> dict[str, tuple[Shape, Holds]]:
    """The shape of each live tensor and what it holds. It passes over the weights, and so over most of the bytes."""
    with torch.no_grad():
        return {name: (shape, scan(local)) for name, shape, local in _readable(state) if not _is_always_finite(name)}


def _readable(state: Mapping[Any, Any]) -> Iterator[tuple[str, Shape, torch.Tensor]]:
    """Each live tensor's name, its whole shape, and this rank's part of it."""
    for name, tensor in _tensors_of(state):
        local = local_of(tensor)
        if _is_readable(local):
            yield name, tuple(tensor.shape), local


def _possible(checked: Checked) -> Holds:
    if _is_always_finite(checked.entry.name):
        return NOTHING
    if checked.entry.parameter is not None:
        # An optimizer may start a running minimum or maximum at infinity.
        return INFINITE
    # A bias or a table of transitions rules a choice out with -inf.
    return Holds.NEGATIVE_INF if checked.trained else NON_FINITE


def _is_always_finite(name: str) -> bool:
    return name.rpartition("/")[2].rpartition(".")[2] in _ALWAYS_FINITE


def _tensors_of(state: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    """Under the names that a checkpoint gives them, unless a module's `state_dict` renames them."""
    for path, member in members_of(state):
        if isinstance(member, torch.Tensor):
            yield name_of(path), member
        elif type(member) is np.ndarray:
            # torch cannot view every array. The first checkpoint then shows what it holds.
            with suppress(TypeError, ValueError):
                if member.flags.writeable and member.flags.c_contiguous:
                    yield name_of(path), torch.from_numpy(member)
        elif isinstance(member, nn.Module):
            for key, tensor in (*member.named_parameters(), *member.named_buffers()):
                yield name_of((*path, *plain_names(member, [key]))), tensor


def _is_readable(tensor: torch.Tensor) -> bool:
    """FSDP and offloading free a tensor's memory, and an expanded tensor may be far larger than its memory."""
    return is_ordinary(tensor) and can_be_non_finite(tensor) and 0 < tensor.nbytes <= tensor.untyped_storage().size()


def _newest_healthy(root: Storage, before: int | None) -> Manifest | None:
    """None if the root has none that this step could follow. A root that cannot be read fails the save later."""
    with suppress(WaypostError):
        newest = read_run(root).choose()
        if before is None or newest.step is None or newest.step <= before:
            return read_manifest(root, newest.path, newest.manifest).manifest
    return None
