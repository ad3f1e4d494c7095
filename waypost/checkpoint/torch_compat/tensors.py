"""Private tensor operations: addresses, versions, `foreach` kernels, DTensor's sharding and copy-on-write clones."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache, wraps
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from waypost.checkpoint.torch_compat import require

__all__ = ["tree_leaves", "tree_map_only"]

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
# As a subclass's `__torch_function__`, it makes operations return plain tensors, at a plain tensor's speed.
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
# The dtypes that the CUDA kernel of `_foreach_copy_` handles in every release.
_COMMON_DTYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.uint8, torch.int32, torch.int64}

# A tensor's count of in-place writes. It misses those of fused optimizers and those through `.data`.
version_of: Callable[[Tensor], int] = attrgetter("_version")
# A DTensor's own shard. Unlike `to_local()` it is the same object each time, and autograd does not see the call.
local_tensor: Callable[[Any], Tensor] = attrgetter("_local_tensor")
# A DTensor's mesh, placements and global shape, as one object that is the same for as long as they are.
spec_of: Callable[[Any], object] = attrgetter("_spec")


def is_dtensor(tensor: Any) -> bool:
    # By attribute, because importing DTensor would cost every program that has none half a second.
    return type(tensor) not in PLAIN_TYPES and hasattr(tensor, "_local_tensor") and hasattr(tensor, "_spec")


def has_own_operators(tensor: Tensor) -> bool:
    """Whether the tensor is of a subclass, such as a quantised one, whose storage need not hold its values."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def local_of(tensor: Any) -> Tensor:
    """A DTensor's own shard, or any other tensor itself."""
    local: Tensor = tensor._local_tensor if is_dtensor(tensor) else tensor
    return local


def sharded_like(like: Any, local: Tensor) -> Any:
    """`local` as a shard of a tensor like `like`. `from_local` would move an offloaded one to the mesh's device."""
    if not is_dtensor(like):
        return local
    from torch.distributed.tensor import DTensor

    dtensor: Any = DTensor
    return dtensor(local, like._spec, requires_grad=False)


def count_all_writes(dtensor: Any) -> None:
    """Make writes by `_foreach_` functions and through `.data` change a DTensor's version, as other writes do."""
    dtensor.__class__ = _counting_dtensor()


@cache
def _counting_dtensor() -> type:
    from torch.distributed.tensor import DTensor

    class CountingDTensor(DTensor):
        __slots__ = ()
        data: Any = property(lambda self: self.detach(), lambda self, value: self.detach().copy_(value))

        @classmethod
        def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            with torch._C.DisableTorchFunctionSubclass():
                if (name := getattr(function, "__name__", "")).startswith("_foreach_") and name.endswith("_"):
                    torch.autograd.graph.increment_version(args[0])
                return function(*args, **kwargs or {})

    return CountingDTensor


def _address_by_storage(tensor: Tensor) -> int:
    if not tensor.numel():
        return 0
    start: int = require(torch._C, "_data_address", "to read a tensor without copying it")(tensor)
    return start + int(tensor.storage_offset()) * tensor.element_size()


# A tensor's address, for reading. `data_ptr()` counts as a write, and would copy a copy-on-write tensor.
address_of: Callable[[Tensor], int] = getattr(Tensor, "const_data_ptr", _address_by_storage)


def storage_id(tensor: Tensor) -> int:
    """An id that is the same for all views of a storage, even while it is resized to nothing."""
    identity: int = tensor.untyped_storage()._cdata
    return identity


def negated_view(tensor: Tensor) -> Tensor:
    """A view of the same memory with the other value of `is_neg()`."""
    return tensor._neg_view()


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and values of a COO tensor. The public methods refuse one that is not coalesced."""
    return tensor._indices(), tensor._values()


def copyable(tensor: Tensor) -> Tensor:
    """View packed fp4 as bytes, since torch has no transposing copy for it, and 2.9 has no copy at all."""
    return tensor.view(torch.uint8) if tensor.dtype is torch.float4_e2m1fn_x2 else tensor


def foreach_copy_(targets: Sequence[Tensor], sources: Sequence[Tensor], non_blocking: bool = False) -> None:
    """`copy_` for each pair, with few returns to Python. The lists may be empty, and may mix dtypes and devices."""
    targets, sources = [*map(copyable, targets)], [*map(copyable, sources)]
    if all(target.is_cpu for target in targets):
        if targets:
            torch._foreach_copy_(targets, sources, non_blocking=non_blocking)
        return
    # The CUDA kernel of some releases takes every target to have the first one's dtype, and writes garbage.
    groups: dict[tuple[torch.dtype, torch.dtype], tuple[list[Tensor], list[Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        if target.dtype in _COMMON_DTYPES and source.dtype in _COMMON_DTYPES:
            group = groups.setdefault((target.dtype, source.dtype), ([], []))
            group[0].append(target)
            group[1].append(source)
        else:
            target.copy_(source, non_blocking=non_blocking)
    for group in groups.values():
        torch._foreach_copy_(*group, non_blocking=non_blocking)


def foreach_clone(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Clone each tensor, with few returns to Python. Call this under `no_grad`."""
    clone = getattr(torch, "_foreach_clone", None)
    if clone is not None and tensors and all(tensor.is_cpu for tensor in tensors):
        clones: Sequence[Tensor] = clone(list(tensors))
    else:
        clones = [torch.empty_like(tensor) for tensor in tensors]
        foreach_copy_(clones, tensors)
    return clones


def foreach_zero_(tensors: Sequence[Tensor]) -> None:
    if tensors:
        torch._foreach_zero_(list(tensors))


def foreach_add_(tensors: Sequence[Tensor], others: Sequence[Tensor]) -> None:
    if tensors:
        torch._foreach_add_(list(tensors), list(others))


def foreach_mul_(tensors: Sequence[Tensor], factor: float | Tensor) -> None:
    if tensors:
        torch._foreach_mul_(list(tensors), factor)


def foreach_div_(tensors: Sequence[Tensor], divisor: float | Tensor) -> None:
    if tensors:
        torch._foreach_div_(list(tensors), divisor)


def use_deterministic_algorithms() -> None:
    """Turn on deterministic algorithms, with `warn_only` and without filling new tensors."""
    # torch's public function for this takes a second to import the compiler.
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    torch._C._set_deterministic_fill_uninitialized_memory(False)


def split_factor(placement: Any) -> int | None:
    """Into how many parts a strided shard first cuts its axis: 1 for a plain shard, None for other placements."""
    return getattr(placement, "split_factor", 1 if placement.is_shard() else None)


def shard_order(tensor: Any) -> Iterable[tuple[int, Sequence[int]]]:
    """Each tensor axis with the mesh axes that cut it, in order. Empty with strided shards, and in older releases."""
    return getattr(tensor._spec, "shard_order", None) or ()


def lazy_clone(tensor: torch.Tensor) -> torch.Tensor | None:
    """A copy-on-write clone of a CPU tensor. None if torch has none or could miss a write: the caller must copy."""
    # A storage stops being resizable once NumPy has an alias of it, whose writes torch would not see.
    if not (_set_up_copy_on_write() and tensor.untyped_storage().resizable()):
        return None
    try:
        return tensor._lazy_clone()
    except RuntimeError:  # the tensor is in shared memory, or in another allocator's
        return None


def end_sharing(tensor: torch.Tensor) -> None:
    """Make the tensor's memory plain storage again, once its clones are gone. Nothing is copied."""
    try:
        tensor.data_ptr()
    except RuntimeError:
        # torch has grown the storage itself, as for out=. That breaks it until it is shared and unshared again.
        with suppress(RuntimeError):
            torch._lazy_clone(tensor.detach())
            tensor.data_ptr()


@cache
def _set_up_copy_on_write() -> bool:
    """Return whether torch has copy-on-write clones, and patch resizing if this release needs it."""
    if not (hasattr(torch, "_lazy_clone") and hasattr(torch._C, "_is_cow_tensor")):
        return False
    probe = torch.zeros(1, device="cpu")
    torch._lazy_clone(probe)
    try:
        probe.untyped_storage().resize_(0)
        probe.untyped_storage().resize_(4)
        probe.data_ptr()
    except RuntimeError:
        # In this release, resizing a copy-on-write storage, as FSDP and offloading do, breaks it for good.
        resize = torch.UntypedStorage.resize_

        @wraps(resize)
        def resize_(storage: Any, size: int) -> Any:
            if storage.device.type == "cpu" and storage.nbytes():
                storage.data_ptr()  # ends the sharing
            return resize(storage, size)

        torch.UntypedStorage.resize_ = resize_  # type: ignore[method-assign,assignment]
        for name in ("resize_", "resize_as_"):
            setattr(torch.Tensor, name, _unsharing(getattr(torch.Tensor, name)))
    return True


def _unsharing(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def call(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if type(tensor) in PLAIN_TYPES and not torch.compiler.is_compiling():
            with suppress(RuntimeError):  # sparse and wrapped tensors have no storage to ask about
                if torch._C._is_cow_tensor(tensor):  # type: ignore[attr-defined]
                    tensor.data_ptr()
        return method(tensor, *args, **kwargs)

    return call
