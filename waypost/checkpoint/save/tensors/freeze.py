"""Holding tensors at their present values until they have been staged.

Most bytes are not copied at the call. On the CPU, parameters and optimizer state get a copy-on-write clone. On CUDA,
where that could double device memory, a `ChecksumGuard` takes checksums and the optimizer's step waits for the copy.
What is left is cloned if it is little, and otherwise staged first, while the call waits.
"""

from collections import defaultdict
from collections.abc import Container, Sequence
from threading import Event

import torch

from waypost.checkpoint.device import streams
from waypost.checkpoint.device.checksums import BLOCK_BYTES
from waypost.checkpoint.save.tensors.guard import ChecksumGuard, WriteWatch, why_unguardable
from waypost.checkpoint.state.statefuls import is_parameter
from waypost.checkpoint.state.walk import Leaf
from waypost.checkpoint.torch_compat.tensors import end_sharing, foreach_clone, lazy_clone
from waypost.universal_format.manifest import name_of

# Up to this size a copy costs no more than a copy-on-write clone.
_SMALL_BYTES = 4096
# If more than this cannot be copied in the background, the call waits for it to be staged instead of cloning it.
_MAX_CLONED_BYTES = 64 << 20


class FrozenTensors:
    """Swaps each leaf's tensor for one that keeps its value. With `blocked_by`, the caller waits for `unblocked`."""

    def __init__(self, leaves: Sequence[Leaf]) -> None:
        self.leaves = leaves
        self.blocked_by: str | None = None
        # Set once the tensors that the caller waits for have been staged.
        self.unblocked = Event()
        self.guards: dict[torch.device, ChecksumGuard] = {}
        # The point in each device's work at which the values are those of the call.
        self.events = streams.StreamEvents({})
        # Both sets hold the ids of tensors, which a tied weight shares with its other names.
        self._awaited: set[int] = set()
        self._cloned: set[int] = set()
        self._shared: list[torch.Tensor] = []

    def await_all(self, reason: str) -> None:
        tensors = [leaf.tensor for leaf in self.leaves if leaf.tensor is not None]
        self.blocked_by, self._awaited = reason, set(map(id, tensors))
        self.events = streams.record_events(tensor.device for tensor in tensors)

    @torch.no_grad()
    def hold(self, watch: WriteWatch, buffers: dict[torch.device, torch.Tensor]) -> None:
        """Choose for each tensor how to keep its value. The guards reuse `buffers` from one save to the next."""
        small: list[Leaf] = []
        # The leaves that cannot be copied in the background, each with the reason.
        rest: list[tuple[Leaf, str]] = []
        on_device: list[Leaf] = []
        aliases: list[Leaf] = []
        for leaf in self.leaves:
            if (tensor := leaf.tensor) is None:
                continue
            if leaf.alias_of is not None:
                aliases.append(leaf)
            elif not tensor.is_cpu:
                on_device.append(leaf)
            elif tensor.nbytes <= _SMALL_BYTES:
                small.append(leaf)
            elif not _is_weight_or_optimizer_state(leaf):
                rest.append((leaf, "on the CPU only parameters and optimizer state are copied in the background"))
            elif (clone := lazy_clone(tensor)) is None:
                rest.append((leaf, "torch cannot copy it on write, as happens once NumPy or another process shares it"))
            else:
                leaf.tensor = clone
                self._shared.append(tensor)
                self._cloned.add(id(clone))
        devices = {_tensor_of(leaf).device for leaf in on_device}
        if on_device:
            small += [leaf for leaf in on_device if _tensor_of(leaf).nbytes <= BLOCK_BYTES]
            rest += self._guard([leaf for leaf in on_device if _tensor_of(leaf).nbytes > BLOCK_BYTES], watch, buffers)
        self._clone_or_await(small, rest)
        if aliases:
            owners = {leaf.path: leaf.tensor for leaf in self.leaves}
            for leaf in aliases:
                leaf.tensor = owners[leaf.alias_of or ()]
        self.events = streams.record_events(devices)

    def _guard(
        self, leaves: list[Leaf], watch: WriteWatch, buffers: dict[torch.device, torch.Tensor]
    ) -> list[tuple[Leaf, str]]:
        """Put device tensors under guards. Returns the leaves that cannot be copied in the background, and why."""
        rest, deferred = [], defaultdict(list)
        for leaf, write_risk in zip(leaves, watch.reasons_to_copy_now(leaves), strict=True):
            if reason := why_unguardable(leaf) or write_risk:
                rest.append((leaf, reason))
            else:
                # The program may give the parameter other memory, by assigning to `.data`.
                leaf.tensor = _tensor_of(leaf).detach()
                deferred[leaf.tensor.device].append(leaf)
        for device, group in deferred.items():
            try:
                self.guards[device] = ChecksumGuard([_tensor_of(leaf) for leaf in group], buffers.get(device))
                buffers[device] = self.guards[device].buffer
            except torch.OutOfMemoryError:
                rest += [(leaf, f"{device} has no memory to spare for a copy in the background") for leaf in group]
        return rest

    def _clone_or_await(self, small: list[Leaf], rest: list[tuple[Leaf, str]]) -> None:
        if sum(_tensor_of(leaf).nbytes for leaf, _ in rest) <= _MAX_CLONED_BYTES:
            small, rest = small + [leaf for leaf, _ in rest], []
        try:
            for leaf, clone in zip(small, foreach_clone([_tensor_of(leaf) for leaf in small]), strict=True):
                leaf.tensor = clone
                self._cloned.add(id(clone))
        except torch.OutOfMemoryError:
            rest += [(leaf, "the device has no memory to spare for a clone") for leaf in small]
        if rest:
            self._awaited = {id(leaf.tensor) for leaf, _ in rest}
            largest, reason = max(rest, key=lambda item: _tensor_of(item[0]).nbytes)
            size = f"{sum(_tensor_of(leaf).nbytes for leaf, _ in rest) / 1e6:.0f} MB"
            self.blocked_by = f"{size} must be copied at the call, such as {name_of(largest.path)}: {reason}"

    def tensor(self, leaf: int) -> torch.Tensor:
        return _tensor_of(self.leaves[leaf])

    def is_awaited(self, leaf: int) -> bool:
        """Whether the leaf's tensor keeps its value only because the training thread waits for the copy."""
        return id(self.leaves[leaf].tensor) in self._awaited

    def is_cloned(self, leaf: int) -> bool:
        """Whether the leaf's tensor can still be read, on the CPU, once the program is free to write."""
        return id(self.leaves[leaf].tensor) in self._cloned and self.tensor(leaf).is_cpu

    def guard_of(self, leaf: int) -> ChecksumGuard | None:
        tensor = self.tensor(leaf)
        guard = self.guards.get(tensor.device) if self.guards else None
        return guard if guard is not None and guard.has(tensor) else None

    def drop(self, but: Container[int] = ()) -> None:
        """Let go of the clones, from any thread. The leaves numbered in `but` must be cloned, and stay."""
        for number, leaf in enumerate(self.leaves):
            if number not in but:
                leaf.tensor = leaf.live = None
        self.guards = {}
        self.unblocked.set()

    def thaw(self) -> None:
        """After `drop`, on the training thread: give the live tensors their memory back as plain storage."""
        shared, self._shared = self._shared, []
        for tensor in shared:
            end_sharing(tensor)


def _is_weight_or_optimizer_state(leaf: Leaf) -> bool:
    return leaf.stepped or leaf.scope.parameter is not None or (leaf.in_module and is_parameter(leaf.live))


def _tensor_of(leaf: Leaf) -> torch.Tensor:
    assert leaf.tensor is not None
    return leaf.tensor
