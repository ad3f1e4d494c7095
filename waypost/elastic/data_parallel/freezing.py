"""Keeping, across a resume, which parameters the program has frozen or unfrozen since its set-up.

A checkpoint's tensors do not say that, so it goes into the checkpoint's metrics as bit masks. A program that changes
nothing adds no metric.
"""

from collections.abc import Mapping
from typing import Any

import torch

from waypost.elastic.worker.tracked import Tracked

# A float holds this many bits exactly.
_BITS = 48
_PREFIXES = {False: "frozen_mask", True: "unfrozen_mask"}


class Freezing:
    def __init__(self, state: Mapping[str, Any]) -> None:
        self._state = state
        self._at_set_up = [parameter.requires_grad for parameter in self._parameters()]

    def as_metrics(self) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for number, (parameter, was) in enumerate(zip(self._parameters(), self._at_set_up, strict=False)):
            if parameter.requires_grad != was:
                name = f"{_PREFIXES[parameter.requires_grad]}_{number // _BITS}"
                metrics[name] = metrics.get(name, 0) + (1 << number % _BITS)
        return metrics

    def restore(self, metrics: Mapping[str, float]) -> None:
        for number, parameter in enumerate(self._parameters()):
            for requires_grad, prefix in _PREFIXES.items():
                if int(metrics.get(f"{prefix}_{number // _BITS}", 0)) >> number % _BITS & 1:
                    parameter.requires_grad_(requires_grad)

    def _parameters(self) -> list[torch.Tensor]:
        """In an order that does not depend on the order of the arguments of `job.track`."""
        return Tracked({name: self._state[name] for name in sorted(self._state, key=str)}).parameters
