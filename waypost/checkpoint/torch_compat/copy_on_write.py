"""Copy-on-write clones of CPU tensors: torch copies the memory only if the program writes while the clone lives."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from typing import Any

import torch

from waypost.checkpoint.torch_compat.tensors import PLAIN_TYPES


def lazy_clone(tensor: torch.Tensor) -> torch.Tensor | None:
    """Clone copy-on-write. None if torch could miss a write or has no such clones; the caller must then copy."""
    # A storage stops being resizable once NumPy has an alias of it, whose writes torch would not see.
    if not (_set_up() and tensor.untyped_storage().resizable()):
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
def _set_up() -> bool:
    """Return whether torch has copy-on-write clones, and patch resizing if this release needs it.

    In some releases, resizing a copy-on-write storage, as FSDP and offloading do, breaks it for good.
    """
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
