"""Holding tensors at their present values until they have been staged.

Parameters and optimizer state, which are most of the bytes, are not copied at the call. On the CPU they get a
copy-on-write clone: if the program writes first, torch copies. On CUDA, where that could double device memory, only
what an optimizer owns is deferred, and its step waits. The rest is copied now, because a program may write to a buffer
or a loose tensor in ways that no guard sees.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, wraps
from typing import Any

import torch

from waypost.checkpoint.state.modules import is_parameter
from waypost.checkpoint.state.walk import Leaf
from waypost.checkpoint.torch_compat.tensors import foreach_clone
from waypost.errors import StateError
from waypost.universal_format.manifest import Path, name_of

# Up to this size a copy costs no more than a guard.
_SMALL_BYTES = 4096
# Beyond this much that cannot be deferred, the call waits for staging instead of making a second copy.
_MAX_CLONED_BYTES = 64 << 20
_PLAIN = (torch.Tensor, torch.nn.Parameter)


class Frozen:
    """Swaps each leaf's tensor for one that keeps its value. If `blocks`, the caller must wait until it is staged."""

    def __init__(self, leaves: Sequence[Leaf], *, eager: bool) -> None:
        self.leaves = leaves
        self.blocks = eager
        # The leaves whose tensor is a clone, which keeps its value even after the program has gone on.
        self._cloned: set[int] = set()
        self._guarded: list[torch.Tensor] = []
        self._unguarded: list[tuple[Path, torch.Tensor, int]] = []
        devices: set[torch.device] = set()
        with torch.no_grad():
            if eager:
                devices.update(leaf.tensor.device for leaf in leaves if leaf.tensor is not None)
            else:
                self._hold(devices)
        # Marks the point in each device's work at which the values are those of the call.
        self.events = {
            device: torch.cuda.current_stream(device).record_event() for device in devices if device.type == "cuda"
        }

    def _hold(self, devices: set[torch.device]) -> None:
        _make_resizing_safe()
        small: list[Leaf] = []
        large: list[Leaf] = []
        aliases: list[Leaf] = []
        for leaf in self.leaves:
            tensor = leaf.tensor
            if tensor is None:
                continue
            if leaf.alias_of is not None:
                aliases.append(leaf)
            elif not tensor.is_cpu:
                devices.add(tensor.device)
                if leaf.stepped and not leaf.capturable and tensor.is_cuda and tensor.nbytes > _SMALL_BYTES:
                    self._unguarded.append((leaf.path, tensor, tensor._version))
                    if leaf.live is not None and leaf.live is not tensor:
                        self._unguarded.append((leaf.path, leaf.live, leaf.live._version))
                    leaf.tensor = tensor.detach()
                else:
                    large.append(leaf)
            elif tensor.nbytes <= _SMALL_BYTES:
                small.append(leaf)
            # A storage stops being resizable once NumPy has an alias of it, whose writes no guard would see.
            elif not _is_weight_or_slot(leaf) or not tensor.untyped_storage().resizable():
                large.append(leaf)
            else:
                try:
                    leaf.tensor = tensor._lazy_clone()
                    self._guarded.append(tensor)
                    self._cloned.add(id(leaf))
                except RuntimeError:  # shared memory, or another allocator's
                    large.append(leaf)
        self.blocks = sum(_tensor_of(leaf).nbytes for leaf in large) > _MAX_CLONED_BYTES
        if copied := small if self.blocks else small + large:
            for leaf, copy in zip(copied, foreach_clone([_tensor_of(leaf) for leaf in copied]), strict=True):
                leaf.tensor = copy
            self._cloned.update(map(id, copied))
        if aliases:
            owners = {leaf.path: leaf.tensor for leaf in self.leaves}
            for leaf in aliases:
                leaf.tensor = owners[leaf.alias_of or ()]

    def is_cloned(self, leaf: int) -> bool:
        """Whether its tensor can still be read, on the CPU, once the program is free to write."""
        return id(self.leaves[leaf]) in self._cloned and _tensor_of(self.leaves[leaf]).is_cpu

    def check_unchanged(self) -> None:
        for path, tensor, version in self._unguarded:
            # Offloading frees a storage by resizing it, which changes no version.
            if tensor._version != version or (type(tensor) in _PLAIN and not tensor.untyped_storage().nbytes()):
                raise StateError(
                    f"{name_of(path)} was written outside optimizer.step() while it was being saved; "
                    "call fence() before such a write, or pass eager=True"
                )

    def drop(self) -> None:
        """Let go of the clones, from any thread."""
        for leaf in self.leaves:
            leaf.tensor = leaf.live = None
        self._unguarded = []

    def thaw(self) -> None:
        """After `drop`, on the training thread: give the live tensors their memory back as plain storage."""
        guarded, self._guarded = self._guarded, []
        for tensor in guarded:
            try:
                tensor.data_ptr()
            except RuntimeError:
                # Grown from within torch, as by out=, which breaks the storage until it is shared and unshared again.
                with suppress(RuntimeError):
                    torch._lazy_clone(tensor.detach())
                    tensor.data_ptr()


def _is_weight_or_slot(leaf: Leaf) -> bool:
    return leaf.stepped or leaf.scope.parameter is not None or (leaf.in_module and is_parameter(leaf.live))


def _tensor_of(leaf: Leaf) -> torch.Tensor:
    assert leaf.tensor is not None
    return leaf.tensor


@cache
def _make_resizing_safe() -> None:
    """Resizing a copy-on-write storage, as FSDP and offloading do, breaks it for good in some releases of torch."""
    probe = torch.zeros(1, device="cpu")
    torch._lazy_clone(probe)
    try:
        probe.untyped_storage().resize_(0)
        probe.untyped_storage().resize_(4)
        probe.data_ptr()
    except RuntimeError:
        resize = torch.UntypedStorage.resize_

        @wraps(resize)
        def resize_(storage: Any, size: int) -> Any:
            if storage.device.type == "cpu" and storage.nbytes():
                storage.data_ptr()  # ends the sharing
            return resize(storage, size)

        torch.UntypedStorage.resize_ = resize_  # type: ignore[method-assign,assignment]
        for name in ("resize_", "resize_as_"):
            setattr(torch.Tensor, name, _unsharing(getattr(torch.Tensor, name)))


def _unsharing(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def call(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if type(tensor) in _PLAIN and not torch.compiler.is_compiling():
            with suppress(RuntimeError):  # sparse and wrapped tensors have no storage to ask about
                if torch._C._is_cow_tensor(tensor):  # type: ignore[attr-defined]
                    tensor.data_ptr()
        return method(tensor, *args, **kwargs)

    return call
