"""Rebuilding the layers that a pipeline has lost (docs/recovery.md). It needs neither Ray nor a process group.

`stages` says which layers can stand in for which, `policy` chooses a source, `averaging` is the arithmetic, and `boost`
raises the learning rate afterwards. Nothing here imports torch, so that the elastic controller can use it.
"""

from waypost.recovery.averaging import average, gradient_norm, kind_of, repair
from waypost.recovery.boost import LR_BOOST, Boost
from waypost.recovery.policy import METHODS, Policy, Repair, Rollback, Situation, choose, unprotected
from waypost.recovery.stages import Donor, layer_order, split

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
