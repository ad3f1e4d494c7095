"""Putting back the buffers that a vetoed step's forward pass has written to, such as BatchNorm's statistics."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from waypost.checkpoint.state.placement import is_ordinary
from waypost.checkpoint.torch_compat.modules import buffers_of
from waypost.checkpoint.torch_compat.tensors import foreach_clone, local_of, version_of

# A larger buffer, such as a mask or a table of positions, is copied at every step only if steps change it.
_SMALL_BYTES = 32 << 10
# Beyond this, large buffers are quantised weights, and are not copied even once to see whether they change.
_TRIAL_BYTES = 256 << 20


class _Buffer(NamedTuple):
    module: nn.Module
    name: str
    tensor: Tensor


class BufferUndo:
    """`keep` copies the buffers before a step, and `put_back` undoes what has been done to them since."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        parts = {id(part): part for module in modules for part in module.modules()}
        self._tables = [(part, buffers) for part in parts.values() if (buffers := buffers_of(part))]
        self._buffers: list[_Buffer] = []
        self._copied: list[Tensor] = []
        self._copies: Sequence[Tensor] = ()
        # By id, the large buffers that the first good step has left alone, with their versions; None before that.
        self._constant: dict[int, tuple[Tensor, int]] | None = None
        self._was_applied = False

    @torch.no_grad()
    def keep(self) -> None:
        if self._constant is None and self._was_applied:
            self._constant = self._unchanged()
        self._was_applied = True
        self._buffers = [
            _Buffer(part, name, tensor)
            for part, table in self._tables
            for name, tensor in table.items()
            if tensor is not None and not nn.parameter.is_lazy(tensor)
        ]
        self._copied, room = [], _TRIAL_BYTES
        for tensor in _dense(self._buffers):
            if tensor.nbytes > _SMALL_BYTES:
                if self._constant is None:
                    if (room := room - tensor.nbytes) < 0:
                        continue
                elif self._constant.get(id(tensor), (None, None))[1] == version_of(tensor):
                    continue
            self._copied.append(tensor)
        self._copies = foreach_clone(self._copied) if self._copied else ()

    @torch.no_grad()
    def put_back(self) -> None:
        self._was_applied = False
        for module, name, tensor in self._buffers:
            if getattr(module, name, None) is not tensor:
                setattr(module, name, tensor)
        for tensor, copy in zip(self._copied, self._copies, strict=True):
            if tensor.shape != copy.shape:
                tensor.resize_(copy.shape)
            # Through `.data`, which a backward pass that is still to come does not take for a change.
            tensor.data.copy_(copy)

    def _unchanged(self) -> dict[int, tuple[Tensor, int]]:
        # By their values, since a write through `.data` leaves the version as it is.
        pairs = zip(self._copied, self._copies, strict=True)
        changed = {id(one) for one, copy in pairs if one.nbytes > _SMALL_BYTES and not torch.equal(one, copy)}
        return {id(one): (one, version_of(one)) for one in _dense(self._buffers) if id(one) not in changed}


def _dense(buffers: Iterable[_Buffer]) -> list[Tensor]:
    """This rank's parts of the buffers that can be written to in place. An expanded one cannot."""
    parts = (local_of(buffer.tensor) for buffer in buffers)
    return [one for one in parts if is_ordinary(one) and not one.is_inference() and 0 not in one.stride()]
