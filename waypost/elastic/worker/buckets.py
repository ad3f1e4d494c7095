"""Gradients laid side by side in flat tensors, last parameters first, as backward produces them."""

from collections.abc import Sequence

import torch

from waypost.checkpoint.torch_compat.tensors import foreach_copy_, foreach_zero_
from waypost.errors import StateError

BUCKET_BYTES = 25 << 20
# The first is small, so that reducing starts early.
_FIRST_BUCKET_BYTES = 1 << 20
# Kernels may round differently at another alignment.
_ALIGNMENT = 64


class Bucket:
    def __init__(self, numbers: list[int], parameters: Sequence[torch.Tensor]) -> None:
        self.numbers, self.parameters = numbers, [parameters[number] for number in numbers]
        self._starts, self.numel = [], 0
        for parameter in self.parameters:
            self._starts.append(self.numel)
            self.numel += parameter.numel() + -parameter.numel() % (_ALIGNMENT // parameter.itemsize)

    def zeros(self) -> torch.Tensor:
        return self.parameters[0].new_zeros(self.numel, requires_grad=False)

    def views(self, flat: torch.Tensor) -> list[torch.Tensor]:
        """Each has its parameter's strides, as fused optimizers need."""
        return [
            flat.as_strided(p.shape, torch.empty_like(p, device="meta").stride(), flat.storage_offset() + start)
            for p, start in zip(self.parameters, self._starts, strict=True)
        ]

    def pack(self, views: list[torch.Tensor]) -> None:
        """Copy the parameters' gradients into their views. One that has none counts as zero."""
        pairs = [(view, p.grad) for view, p in zip(views, self.parameters, strict=True) if p.grad is not None]
        if any(grad.layout is not torch.strided for _, grad in pairs):
            raise StateError("sparse gradients cannot be reduced; make the embedding with sparse=False")
        with torch.no_grad():
            foreach_copy_([view for view, _ in pairs], [grad for _, grad in pairs])
            foreach_zero_([view for view, p in zip(views, self.parameters, strict=True) if p.grad is None])


def buckets_of(parameters: Sequence[torch.Tensor]) -> list[Bucket]:
    filling: dict[object, tuple[list[int], int]] = {}
    groups: list[list[int]] = []
    for number in reversed(range(len(parameters))):
        kind = parameters[number].dtype, parameters[number].device
        numbers, nbytes = filling.pop(kind, ([], 0))
        numbers.append(number)
        if (nbytes := nbytes + parameters[number].nbytes) >= (BUCKET_BYTES if groups else _FIRST_BUCKET_BYTES):
            groups.append(numbers)
        else:
            filling[kind] = numbers, nbytes
    return [Bucket(numbers, parameters) for numbers in (*groups, *(numbers for numbers, _ in filling.values()))]


def signature_of(parameters: Sequence[torch.Tensor]) -> object:
    return [(id(p), p.dtype, p.shape, p.device) for p in parameters]


def as_real(flat: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(flat).flatten() if flat.is_complex() else flat
