"""Finding NaN and infinity in tensors. `save.tensors.health` decides whether that means that training has diverged."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import IntFlag
from typing import Any

import numpy as np
import torch
from torch import nn

from waypost.checkpoint.state.containers import members_of
from waypost.checkpoint.state.inventory import TensorInventory
from waypost.checkpoint.state.placement import is_ordinary
from waypost.checkpoint.state.statefuls import plain_names
from waypost.checkpoint.torch_compat.quantised import quant_states, unwrapped
from waypost.checkpoint.torch_compat.tensors import local_of
from waypost.universal_format.boxes import Shape
from waypost.universal_format.manifest import name_of

SCAN_BYTES = 16 << 20
# A sum is the fastest test, and in these types it overflows only if the values are as good as infinite.
_WIDE = (torch.float32, torch.float64, torch.bfloat16)
# torch's names for tensors that it multiplies by or accumulates into, where no NaN or infinity can be intended.
_ALWAYS_FINITE = frozenset(
    {"weight", "running_mean", "running_var", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer"}
    | {"square_avg", "grad_avg", "acc_delta", "exp_inf", "row_var", "col_var"}
)


class ValueKinds(IntFlag):
    """Which kinds of value a tensor holds."""

    NAN = 1
    INF = 2
    NEGATIVE_INF = 4
    # These two tell an additive mask from other tensors, and are set only along with NEGATIVE_INF.
    ZERO = 8
    OTHER = 16


NOTHING = ValueKinds(0)
INFINITE = ValueKinds.INF | ValueKinds.NEGATIVE_INF
NON_FINITE = ValueKinds.NAN | INFINITE


def can_be_non_finite(tensor: torch.Tensor) -> bool:
    return (tensor.is_floating_point() or tensor.is_complex()) and tensor.dtype is not torch.float4_e2m1fn_x2


def diverged_weights(state: Mapping[Any, Any]) -> list[str]:
    """This rank's live weights and running statistics that hold NaN or infinity. It calls no collective."""
    with torch.no_grad():
        return [name for name, _, local in _readable(state) if is_always_finite(name) and scan(local) & NON_FINITE]


def survey(state: Mapping[Any, Any]) -> dict[str, tuple[Shape, ValueKinds]]:
    """The shape of each live tensor and what it holds. The weights, and so most of the bytes, are skipped."""
    with torch.no_grad():
        return {name: (shape, scan(local)) for name, shape, local in _readable(state) if not is_always_finite(name)}


class Fingerprint:
    """Tells later whether a state's tensors are still as they were. Taking one does not wait for the device."""

    def __init__(self, state: Mapping[Any, Any]) -> None:
        self._state, self._tensors = state, TensorInventory(state).tensors
        self._sums = self._sum_each()

    def still_holds(self) -> bool:
        # By their values, since a write through `.data`, as of an EMA or a merged adapter, leaves no other trace.
        is_same = [*map(float, self._sum_each())] == [*map(float, self._sums)]
        return is_same and len(TensorInventory(self._state).tensors) == len(self._tensors)

    @torch.no_grad()
    def _sum_each(self) -> list[torch.Tensor]:
        parts = (unwrapped(local_of(tensor)) for tensor in self._tensors)
        return [_real(part).sum().nan_to_num() for part in parts if _can_read(part)]


def scan(tensor: torch.Tensor) -> ValueKinds:
    """NOTHING if all of a floating-point or complex tensor is finite."""
    holds = NOTHING
    # In parts, so that the temporary tensors stay small.
    for part in tensor.reshape(-1).split(SCAN_BYTES // tensor.itemsize) if tensor.numel() else ():
        if not is_finite(part):
            holds |= _classify(_real(part))
    return holds


def _classify(elements: torch.Tensor) -> ValueKinds:
    low, high = map(float, torch.aminmax(elements))
    if math.isnan(low):
        return ValueKinds.NAN | _classify(elements.nan_to_num(0.0, math.inf, -math.inf))
    holds = ValueKinds.INF if high == math.inf else NOTHING
    if low == -math.inf:
        holds |= ValueKinds.NEGATIVE_INF | (ValueKinds.ZERO if high == 0 else NOTHING)
        if high > 0 or (high > low and elements.nan_to_num(neginf=0.0).amin() < 0):
            holds |= ValueKinds.OTHER
    return holds


def is_finite(elements: torch.Tensor) -> bool:
    """A quick test, which may also say no for values that are finite but huge."""
    elements = _real(elements)
    if elements.dtype in _WIDE:
        return bool(elements.sum().isfinite())
    low, high = torch.aminmax(elements)
    return bool(low.isfinite() and high.isfinite())


def is_always_finite(name: str) -> bool:
    return name.rpartition("/")[2].rpartition(".")[2] in _ALWAYS_FINITE


def _tensors_of(state: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    """The live tensors, under the names that a checkpoint gives them, unless a module's `state_dict` renames them."""
    for path, member in members_of(state):
        if isinstance(member, torch.Tensor):
            yield name_of(path), member
        elif type(member) is np.ndarray:
            # torch cannot view every array. The first checkpoint then shows what it holds.
            with suppress(TypeError, ValueError):
                if member.flags.writeable and member.flags.c_contiguous:
                    yield name_of(path), torch.from_numpy(member)
        elif isinstance(member, nn.Module):
            packed = quant_states(member)
            for key, tensor in (*member.named_parameters(), *member.named_buffers()):
                if id(tensor) not in packed:
                    yield name_of((*path, *plain_names(member, [key]))), tensor


def _readable(state: Mapping[Any, Any]) -> Iterator[tuple[str, Shape, torch.Tensor]]:
    """The name and whole shape of each live tensor that can be scanned, and this rank's part of it."""
    for name, tensor in _tensors_of(state):
        local = unwrapped(local_of(tensor))
        if _can_read(local):
            yield name, tuple(tensor.shape), local


def _can_read(local: torch.Tensor) -> bool:
    # FSDP and offloading free a tensor's memory, and an expanded tensor may be far larger than its memory.
    return is_ordinary(local) and can_be_non_finite(local) and 0 < local.nbytes <= local.untyped_storage().size()


def _real(elements: torch.Tensor) -> torch.Tensor:
    """The same numbers in a type that torch can reduce."""
    if elements.is_complex():
        return torch.view_as_real(elements.resolve_conj())
    return elements if elements.itemsize > 1 else elements.float()
