"""Guessing which boxes will not change, so that they go in shared files and not in each job's slot.

The guess begins with what the optimizers train, corrected by a sample of each tensor from before training. From then on
it follows what the jobs see: a box that was the same in two saves is stable, and one that keeps changing is not.
"""

import threading
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch

from waypost.checkpoint.save.tensors.write_plan import BoxId, StagedBox, WritePlan
from waypost.checkpoint.state.statefuls import is_parameter
from waypost.checkpoint.state.walk import Leaf
from waypost.checkpoint.torch_compat.deepspeed import PARTITION
from waypost.checkpoint.torch_compat.quantised import plain_tensors
from waypost.checkpoint.torch_compat.tensors import address_of, has_own_operators, local_of

# Less than this in the whole job, or than this share of what changes, is not worth a checkpoint's standing alone.
_LEAST_BYTES, _LEAST_SHARE = 256 << 10, 0.04
# An index spends about this much on naming a box.
_LEAST_BOX_BYTES = 256
_SAMPLED_BYTES = 512
# A sample that is taken during a save is kept to large tensors, since it adds to that save's time.
_LEAST_LATE_SAMPLE_BYTES = 64 << 10
# The first job may come before any training, when the sample can tell nothing.
_JOBS_WITH_SAMPLE = 2
# A tensor that is the same in two snapshots in a row may well be trained, as under gradient accumulation.
_SNAPSHOTS_APART = 32

_Memory = tuple[int, int]


class _Observation(NamedTuple):
    plan: WritePlan
    checksums: bytes
    step: int | None
    job: int


class Stability:
    """The stage thread uses it, except that `observe` is the finalizer's and `sample` the training thread's."""

    def __init__(self, ranks: int) -> None:
        self._least_bytes = _LEAST_BYTES // ranks
        self._lock = threading.Lock()
        # What has been seen of each box, which overrules what its tensor's flags suggest.
        self._is_stable: dict[BoxId, bool] = {}
        self._has_news = False
        self._flags: list[bool] = []
        self._samples: dict[_Memory, torch.Tensor] | None = None
        self._jobs_with_sample = 0
        self._last: _Observation | None = None
        # By box: in how many observations in a row it was the same, and how often it was wrongly taken for stable.
        self._streaks: dict[BoxId, int] = {}
        self._mistakes: Counter[BoxId] = Counter()

    @property
    def has_sample(self) -> bool:
        return self._samples is not None

    def sample(self, tensors: Iterable[torch.Tensor]) -> None:
        """Note a few bytes of each live tensor, before it is trained."""
        self._samples = _samples_of(tensors)
        self._jobs_with_sample = _JOBS_WITH_SAMPLE

    def resample_frozen(self, tensors: Iterable[torch.Tensor]) -> None:
        """Call it after the first optimizer step. A program may load its base's weights at any time before that."""
        if self._samples is not None and self._jobs_with_sample:
            self._samples = self._samples | _samples_of(filter(_is_frozen_parameter, tensors))

    def has_changed(self, leaves: Sequence[Leaf]) -> bool:
        """Whether `choose` may pick other boxes than it did for the last job."""
        flags = [leaf.live.requires_grad for leaf in leaves if leaf.stepped and leaf.live is not None]
        return self._has_news or self._jobs_with_sample > 0 or flags != self._flags

    def choose(self, boxes: list[StagedBox], leaves: Sequence[Leaf]) -> list[StagedBox]:
        """Take in what this job's tensors show, and `pick`."""
        self._flags = [leaf.live.requires_grad for leaf in leaves if leaf.stepped and leaf.live is not None]
        if self._samples is None:
            # An engine that is handed its state at each save has had no chance to look at it earlier.
            large = (leaves[item.leaf] for item in boxes if item.nbytes >= _LEAST_LATE_SAMPLE_BYTES)
            self._samples, self._jobs_with_sample = dict(filter(None, map(_sample_of_leaf, large))), 1
        elif self._jobs_with_sample:
            self._compare_with_sample(boxes, leaves)
        return self.pick(boxes, leaves)

    def pick(self, boxes: list[StagedBox], leaves: Sequence[Leaf]) -> list[StagedBox]:
        """The boxes that go in shared files."""
        with self._lock:
            self._has_news, known = False, self._is_stable.copy()
        stable = []
        for item in boxes:
            leaf = leaves[item.leaf]
            is_frozen = (leaf.in_module or is_parameter(leaf.live)) and not self.is_trained(leaf)
            if item.nbytes >= _LEAST_BOX_BYTES and (known.get(item.id, is_frozen) if known else is_frozen):
                stable.append(item)
        nbytes, total = sum(item.nbytes for item in stable), sum(item.nbytes for item in boxes)
        return stable if nbytes > max(self._least_bytes, _LEAST_SHARE * (total - nbytes)) else []

    def is_trained(self, leaf: Leaf) -> bool:
        assert leaf.live is not None
        if _is_frozen_parameter(leaf.live):
            return False
        # With no optimizer in the state, there is no telling which parameters it has.
        return leaf.stepped or leaf.scope.parameter is not None or (leaf.live.requires_grad and not self._flags)

    def learn(self, is_stable: Mapping[BoxId, bool]) -> None:
        with self._lock:
            self._has_news |= not is_stable.items() <= self._is_stable.items()
            self._is_stable |= is_stable

    def note_mistakes(self, boxes: Sequence[BoxId]) -> None:
        """These boxes were taken for stable, and keep changing. It will take longer to believe that again."""
        self._mistakes.update(boxes)
        self.learn(dict.fromkeys(boxes, False))

    def observe(self, plan: WritePlan, checksums: bytes, step: int | None, job: int, *, is_save: bool) -> None:
        """Look for unchanged boxes in the block checksums of a job's data file, which are taken in any case."""
        last = self._last
        if last is not None and last.plan is plan:
            if (step is not None and step == last.step) or (not is_save and job < last.job + _SNAPSHOTS_APART):
                return
            is_same = np.frombuffer(checksums, np.uint64) == np.frombuffer(last.checksums, np.uint64)
            same: list[BoxId] = []
            if is_same.any():
                blocks = [-(-piece.nbytes // piece.block_bytes) for piece in plan.data_file.pieces]
                whole = np.logical_and.reduceat(is_same, np.cumsum([0, *blocks[:-1]]))
                same = [plan.in_data_file[number].id for number in np.flatnonzero(whole)]
            self._streaks = {box: self._streaks.get(box, 0) + 1 for box in same}
            self.learn({box: True for box, streak in self._streaks.items() if streak >= 4 ** self._mistakes[box]})
        self._last = _Observation(plan, checksums, step, job)

    def _compare_with_sample(self, boxes: list[StagedBox], leaves: Sequence[Leaf]) -> None:
        assert self._samples is not None
        tensors = {number: leaf for number, leaf in enumerate(leaves) if leaf.live is not None}
        trained = {number for number, leaf in tensors.items() if self.is_trained(leaf)}
        is_same: dict[int, bool] = {}
        for number, leaf in tensors.items():
            if (found := _sample_of_leaf(leaf, among=self._samples)) is not None:
                is_same[number] = torch.equal(found[1].cpu(), self._samples[found[0]].cpu())
        has_trained = any(not is_same.get(number, True) for number in trained)
        is_untouched = len(is_same) == len(tensors) and all(is_same.values())

        def is_telling(leaf: int, same: bool) -> bool:
            """A sample that contradicts a parameter's flags counts only once training has changed the weights."""
            if leaf in trained:
                return same and has_trained
            if same:
                return bool(trained) or not is_untouched
            return has_trained or not trained or not is_parameter(leaves[leaf].live)

        telling = {leaf: same for leaf, same in is_same.items() if is_telling(leaf, same)}
        self.learn({item.id: telling[item.leaf] for item in boxes if item.leaf in telling})
        self._jobs_with_sample = 0 if has_trained else self._jobs_with_sample - 1
        if not self._jobs_with_sample:
            self._samples = {}


def frozen_bytes(tensors: Iterable[torch.Tensor]) -> int:
    """About how much of these live tensors will be in shared files, and so needs no room in a slot."""
    sizes = Counter[bool]()
    for tensor in filter(is_parameter, tensors):
        parts = plain_tensors(getattr(tensor, PARTITION, tensor))
        sizes[tensor.requires_grad] += sum(part.numel() * part.itemsize for part in parts)
    # Frozen weights that are no more than the trained ones may well be their moving average.
    return sizes[False] if sizes[False] > 1.5 * sizes[True] else 0


def _is_frozen_parameter(tensor: torch.Tensor) -> bool:
    return is_parameter(tensor) and not tensor.requires_grad


def _sample_of_leaf(leaf: Leaf, among: Container[_Memory] | None = None) -> tuple[_Memory, torch.Tensor] | None:
    return None if leaf.live is None or leaf.tensor is None else _sample_of(leaf.live, leaf.tensor, among)


def _samples_of(tensors: Iterable[torch.Tensor]) -> dict[_Memory, torch.Tensor]:
    return dict(filter(None, (_sample_of(tensor, local_of(tensor)) for tensor in tensors)))


def _sample_of(
    live: torch.Tensor, values: torch.Tensor, among: Container[_Memory] | None = None
) -> tuple[_Memory, torch.Tensor] | None:
    """Where a live tensor lies, and evenly spaced elements of `values`, which is it or a clone of it."""
    local = local_of(live)
    if has_own_operators(local) or local.layout is not torch.strided or local.nbytes != values.nbytes:
        return None
    # FSDP and offloading free a tensor's memory.
    if not 0 < local.nbytes <= local.untyped_storage().nbytes() or values.is_conj() or values.is_neg():
        return None
    memory = address_of(local), local.nbytes
    if not values.is_contiguous() or (among is not None and memory not in among):
        return None
    elements = values.detach().as_strided((values.numel(),), (1,)).view(torch.uint8).view(-1, values.itemsize)
    with suppress(torch.OutOfMemoryError):
        return memory, elements[:: values.nbytes // _SAMPLED_BYTES | 1].clone()
    return None
