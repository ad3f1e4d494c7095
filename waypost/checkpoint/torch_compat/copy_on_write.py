"""Copy-on-write clones of CPU tensors: torch copies the memory only if the program writes while the clone lives."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from typing import Any

import torch

from waypost.checkpoint.torch_compat.tensors import PLAIN_TYPES


def lazy_clone(tensor: torch.Tensor) -> torch.Tensor | None:
    """None if writes could not be noticed, or if this release has no such clones. The caller then copies it."""
    # A storage stops being resizable once NumPy has an alias of it, whose writes torch would not see.
    if not (_set_up() and tensor.untyped_storage().resizable()):
        return None
    try:
        return tensor._lazy_clone()
    except RuntimeError:  # shared memory, or another allocator's
        return None


def end_sharing(tensor: torch.Tensor) -> None:
    """Once its clones are gone, make its memory plain storage again. Nothing is copied."""
    try:
        tensor.data_ptr()
    except RuntimeError:
        # Grown from within torch, as by out=, which breaks the storage until it is shared and unshared again.
        with suppress(RuntimeError):
            torch._lazy_clone(tensor.detach())
            tensor.data_ptr()


@cache
def _set_up() -> bool:
    """Resizing a copy-on-write storage, as FSDP and offloading do, breaks it for good in some releases of torch."""
    if not (hasattr(torch, "_lazy_clone") and hasattr(torch._C, "_is_cow_tensor")):
        return False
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
