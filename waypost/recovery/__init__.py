"""Pure decisions about recovering a run. Nothing here imports torch, so the controller can use all of it.

For the layers that a pipeline has lost (docs/recovery.md), `policy` chooses a source and `rebuilding` works on the
tensors. For bad steps (docs/bad-steps.md), `guard` judges one step and `divergence` decides on rollbacks.
`audits` judges the workers by results that several have computed.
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
