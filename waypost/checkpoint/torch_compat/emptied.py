"""Which non-persistent buffers `to_empty()` has left without values."""

import weakref
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from waypost.checkpoint.torch_compat.modules import buffers_of
from waypost.checkpoint.torch_compat.tensors import version_of

_SAMPLE_ELEMENTS = 256


class _Emptied(NamedTuple):
    buffer: "weakref.ref[Tensor]"
    # What its first elements happened to hold. A write through `.data` shows only there.
    sample: Tensor


# By module, and then by the buffer's name.
_emptied = WeakIdKeyDictionary()


def non_persistent_buffers(module: nn.Module, *, recurse: bool = True) -> list[tuple[str, nn.Module, str, Tensor]]:
    """Each one that has values: its key in `module`, the module that owns it, its name there, and itself."""
    return [
        (f"{prefix}.{name}" if prefix else name, owner, name, buffer)
        for prefix, owner in (module.named_modules() if recurse else [("", module)])
        for name in sorted(getattr(owner, "_non_persistent_buffers_set", ()))
        if type(buffer := dict(buffers_of(owner).items()).get(name)) is Tensor
        and buffer.layout is torch.strided
        and not (buffer.is_meta or buffer.is_nested or buffer.is_quantized)
        and buffer.numel()
    ]


def writes_to(tensor: Tensor) -> int:
    """How often the tensor has been written in place, as far as torch counts."""
    return 0 if tensor.is_inference() else version_of(tensor)


def was_emptied(owner: nn.Module, name: str) -> bool:
    return name in _emptied.get(owner, ())


def is_still_empty(owner: nn.Module, name: str, buffer: Tensor, broadcasts: int, despite_writes: bool) -> bool:
    """Whether nothing has filled the buffer since `to_empty()`, although it may have been moved or cast.

    A broadcast writes rank 0's own bytes back, and `broadcasts` of them are certain. `despite_writes` allows for more,
    except over zeros, which may have been meant.
    """
    if not was_emptied(owner, name):
        return False
    reference, sample = _emptied[owner][name]
    if writes_to(buffer) > broadcasts and not (despite_writes and sample.view(torch.uint8).any()):
        return False
    if reference() is not buffer and (buffer.dtype, buffer.device) == (sample.dtype, sample.device):
        return False
    return torch.equal(*(part.cpu().view(torch.uint8) for part in (sample.to(buffer.dtype), _sample_of(buffer))))


def _sample_of(buffer: Tensor) -> Tensor:
    return buffer.detach().reshape(-1)[:_SAMPLE_ELEMENTS].clone()


def note(module: nn.Module, *, recurse: bool) -> None:
    """`to_empty()` has just been called on the module."""
    for _, owner, name, buffer in non_persistent_buffers(module, recurse=recurse):
        _emptied.setdefault(owner, {})[name] = _Emptied(weakref.ref(buffer), _sample_of(buffer))
