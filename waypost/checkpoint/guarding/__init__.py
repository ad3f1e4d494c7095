"""The guard against bad steps in a loop that the program or a trainer runs itself (docs/steps.md).

`recovery` makes the decisions. `verdict` measures a step for them and undoes a vetoed one, `step_guard` carries
rollbacks out, `positions` moves the data along, and `loop` is `Checkpointer.steps`.
"""

from waypost.checkpoint.guarding.step_guard import StepGuard

__all__ = ["StepGuard"]
