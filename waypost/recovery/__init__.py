"""Rebuilding the layers that a pipeline has lost (docs/recovery.md). It needs neither Ray nor a process group.

`policy` chooses a source, and `rebuilding` works on the tensors. Neither imports torch, so the controller can use them.
"""

from waypost.recovery.policy import (
    LR_BOOST,
    METHODS,
    Donor,
    Policy,
    Repair,
    Rollback,
    Situation,
    choose,
    layer_order,
    split,
    unprotected,
)
from waypost.recovery.rebuilding import Boost, average, gradient_norm, kind_of, repair

__all__ = [
    "LR_BOOST",
    "METHODS",
    "Boost",
    "Donor",
    "Policy",
    "Repair",
    "Rollback",
    "Situation",
    "average",
    "choose",
    "gradient_norm",
    "kind_of",
    "layer_order",
    "repair",
    "split",
    "unprotected",
]
