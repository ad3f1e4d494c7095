"""Telling whether a replica's weights have turned into NaN or infinity."""

from collections.abc import Mapping
from typing import Any

import torch

from waypost.checkpoint.engine import can_be_non_finite
from waypost.checkpoint.state.placement import Placer
from waypost.checkpoint.state.scanning import INFINITE, NON_FINITE, NOTHING, Holds, scan
from waypost.checkpoint.state.walk import Walk
from waypost.universal_format.manifest import name_of


class Divergence:
    """Make it before training, so that what was never finite, such as a mask, does not count."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._state = state
        self._intended = self._non_finite()

    def diverged(self) -> list[str]:
        """The names of the parameters and buffers that hold a NaN or infinity which they did not hold at first."""
        # A tensor that has been added since may be a mask too, but NaN is never meant there.
        return [name for name, holds in self._non_finite().items() if holds & ~self._intended.get(name, INFINITE)]

    def _non_finite(self) -> dict[str, Holds]:
        found = {}
        for leaf in Walk(self._state, Placer()).leaves:
            is_trained = getattr(leaf.live, "requires_grad", False)
            if (tensor := leaf.tensor) is not None and (leaf.in_module or is_trained):
                with torch.no_grad():
                    holds = scan(tensor) if can_be_non_finite(tensor) else NOTHING
                # A buffer of zeros and -inf is a mask that the model has filled in, and no accident.
                is_mask = holds == Holds.NEGATIVE_INF | Holds.ZERO and not is_trained
                found[name_of(leaf.path)] = NOTHING if is_mask else holds & NON_FINITE
        return found
