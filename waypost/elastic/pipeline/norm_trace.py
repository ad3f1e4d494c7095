"""The norms of what a worker sends in a step, which show the controller where a bad value began."""

from collections.abc import Iterable, Sequence
from math import hypot

import torch
from torch import Tensor

from waypost.elastic.protocol.plans import Pass
from waypost.elastic.worker.norms import norm_of


class NormTrace:
    """Takes each norm at once, so that no activation is kept for it. Only `passes` waits for the device."""

    def __init__(self, is_on: bool) -> None:
        self._is_on = is_on
        self._noted: list[tuple[int, int, int, list[Tensor]]] = []

    def of_activations(self, tensors: Sequence[Tensor], needs_grad: Sequence[bool]) -> list[Tensor]:
        if any(needs_grad) or not self._is_on:
            return self.of(tensor for tensor, needed in zip(tensors, needs_grad, strict=True) if needed)
        # After frozen layers nothing tells activations from masks, which hold minus infinity on purpose.
        return self.of(t.amax().clamp(min=0) for t in tensors if t.is_floating_point() and t.itemsize > 1 and t.numel())

    def of(self, tensors: Iterable[Tensor | None]) -> list[Tensor]:
        return [norm_of(t) for t in tensors if t is not None and t.itemsize > 1] if self._is_on else []

    def note(self, microbatch: int, position: int, layer: int, sent: list[Tensor]) -> None:
        if self._is_on:
            self._noted.append((microbatch, position, layer, sent))

    def passes(self) -> list[Pass]:
        by_device: dict[torch.device, list[Tensor]] = {}
        for norm in (norm for *_, sent in self._noted for norm in sent):
            by_device.setdefault(norm.device, []).append(norm)
        values = {device: iter(torch.stack(norms).tolist()) for device, norms in by_device.items()}

        def total(norms: list[Tensor]) -> float:
            return hypot(*[next(values[norm.device]) for norm in norms])

        return [Pass(at, position, layer, total(sent)) for at, position, layer, sent in self._noted]
