"""Learning which tensors on a device the program writes to between a save and the next optimizer step.

A `Guard` finds such a write only once it has spoilt a checkpoint. So the first steps are watched, by checksums, which
see every kind of write. A tensor that does not change between two steps, such as a LoRA base, can be copied in the
background. So can one that has already been updated when the save is called, such as an EMA.
"""

import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress

import torch

from waypost.checkpoint.device.checksums import BLOCK_BYTES, Checksums, has_plain_memory
from waypost.checkpoint.state.members import members_of
from waypost.checkpoint.state.modules import is_parameter
from waypost.checkpoint.state.walk import Leaf
from waypost.checkpoint.torch_compat.tensors import address_of, has_own_operators, local_of
from waypost.universal_format.manifest import Path

_WRITTEN = "the program writes to it between the save and the next optimizer step; save after that write"
_UNSEEN = "no optimizer step has shown yet when the program writes to it"


class _ChecksumSample:
    """The checksums of some tensors at one point of the loop. It keeps none of them alive."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        by_device: dict[torch.device, list[torch.Tensor]] = {}
        for tensor in tensors:
            if has_own_operators(local := local_of(tensor)):
                continue
            if local.nbytes > BLOCK_BYTES and local.untyped_storage().nbytes() and has_plain_memory(local):
                by_device.setdefault(local.device, []).append(tensor)
        self._groups = []
        for group in by_device.values():
            # This runs inside the program's step. A save's guard still finds a write that is missed here.
            with suppress(torch.OutOfMemoryError):
                checksums = Checksums([local_of(tensor) for tensor in group])
                checksums.bodies.clear()
                self._groups.append(([weakref.ref(tensor) for tensor in group], checksums))

    def tensors(self) -> list[torch.Tensor]:
        found = (reference() for references, _ in self._groups for reference in references)
        return [tensor for tensor in found if tensor is not None]

    def changed(self, among: set[int] | None = None) -> list[torch.Tensor]:
        """The tensors that have changed since, of all or of those at the addresses `among`. It waits for the device."""
        tensors = [tensor for tensor in self.tensors() if among is None or _address(tensor) in among]
        before, now = (self._digests(), _ChecksumSample(tensors)._digests()) if tensors else ({}, {})
        return [tensor for tensor in tensors if before[id(tensor)] != now.get(id(tensor))]

    def _digests(self) -> dict[int, int]:
        pairs = (zip(references, checksums.digests(), strict=True) for references, checksums in self._groups)
        return {id(reference()): digest for group in pairs for reference, digest in group}


class WriteWatch:
    """Runs on the training thread. Once a save has shown where in the loop saves happen, it costs nothing more."""

    def __init__(self) -> None:
        # Why a checkpoint was torn after all. Nothing is deferred from then on.
        self.torn: str | None = None
        # Checksums from after the last step: at first of all tensors, then of those that change between steps.
        self._sample: _ChecksumSample | None = None
        self._has_seen_interval = False
        self._watched: set[int] = set()
        self._reasons: dict[Path, str | None] = {}

    def begin(self, tensors: Iterable[torch.Tensor]) -> None:
        """Call it after the first optimizer step."""
        self._sample = _ChecksumSample(tensor for tensor in tensors if tensor.is_cuda)
        self._watched = set(map(_address, self._sample.tensors()))

    def before_step(self, optimizer: torch.optim.Optimizer, others: Iterable[torch.optim.Optimizer]) -> None:
        """`others` have stepped meanwhile. Their steps wait for a copy too, so their writes are no danger."""
        if self._sample is not None and not self._has_seen_interval:
            self._watched = set(map(_address, self._sample.tensors()))
            fenced = _stepped_by(others) - _stepped_by([optimizer])
            changing = [tensor for tensor in self._sample.changed() if id(tensor) not in fenced]
            self._has_seen_interval, self._sample = True, _ChecksumSample(changing)

    def after_step(self) -> None:
        if self._sample is not None:
            changing = self._sample.tensors()
            self._sample = _ChecksumSample(changing) if changing else None

    def reasons_to_copy_now(self, leaves: Sequence[Leaf]) -> list[str | None]:
        """At a save: for each of these leaves, why it must be copied now, or None."""
        if self.torn is not None:
            return [self.torn] * len(leaves)
        if unknown := [leaf for leaf in leaves if leaf.path not in self._reasons]:
            self._classify(unknown)
        return [self._reasons.get(leaf.path, None if _is_written_only_by_step(leaf) else _UNSEEN) for leaf in leaves]

    def _classify(self, leaves: Sequence[Leaf]) -> None:
        sample = self._sample
        if not self._has_seen_interval:
            # This is still the first interval, in which only a tensor that has already changed is known to be safe.
            doubtful = {_address(leaf.tensor): leaf for leaf in leaves if not _is_written_only_by_step(leaf)}
            for tensor in sample.changed(set(doubtful)) if sample is not None else ():
                self._reasons[doubtful[_address(tensor)].path] = None
            return
        changing = set(map(_address, sample.tensors() if sample is not None else ()))
        written_later = changing - set(map(_address, sample.changed() if sample is not None else ()))
        for leaf in leaves:
            if (address := _address(leaf.tensor)) in written_later:
                self._reasons[leaf.path] = _WRITTEN
            elif address in self._watched or address in changing or _is_written_only_by_step(leaf):
                self._reasons[leaf.path] = None
            else:
                self._reasons[leaf.path] = "it is made anew for each save, or was not in the state at the first step"
        self._sample = None


def _is_written_only_by_step(leaf: Leaf) -> bool:
    """Whether to take it on trust that only an optimizer's step writes to it."""
    return leaf.stepped or (is_parameter(leaf.live) and leaf.live is not None and not leaf.live.requires_grad)


def _stepped_by(optimizers: Iterable[torch.optim.Optimizer]) -> set[int]:
    """The ids of these optimizers' parameters and state tensors."""
    held = [[optimizer.param_groups, [*getattr(optimizer, "state", {}).values()]] for optimizer in optimizers]
    return {id(member) for _, member in members_of(held)}


def _address(tensor: torch.Tensor | None) -> int:
    return address_of(local_of(tensor))
