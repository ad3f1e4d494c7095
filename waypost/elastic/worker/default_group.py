"""Refuses torch.distributed's default group in a loop, where it either does not exist or spans only one replica."""

from collections.abc import Callable
from typing import Any, NoReturn

from waypost.checkpoint.torch_compat import default_group, process_groups
from waypost.errors import UsageError

# These talk to the ranks that share the model, as transformers does to end `generate` on all of them together.
_MEAN_THE_REPLICA = "torch", "transformers", "waypost"
_ADVICE = (
    "use job.sum() or job.gather() between steps, step.record() for a step's means, and job.rank and job.world_size; "
    "step.commit() reduces the gradients. A program that needs its own groups runs with mode='restart'"
)


def refuse_default_group() -> None:
    """For a loop with whole replicas, or a pipeline. `dist.is_initialized()` stays False."""

    def refuse(call: str) -> NoReturn:
        raise UsageError(f"dist.{call}() cannot work in a loop, whose workers come and go; {_ADVICE}")

    def on_init(*_: Any) -> NoReturn:
        refuse(process_groups.INIT)

    process_groups.intercept(process_groups.INIT, on_init)
    default_group.on_use(lambda use: refuse(use.function))


def refuse_replica_collectives(is_training: Callable[[], bool]) -> None:
    """For sharded replicas, while `is_training()`. A call that names its group is left alone."""

    def check(use: default_group.Use) -> None:
        if use.is_collective and use.caller.partition(".")[0] not in _MEAN_THE_REPLICA and is_training():
            raise UsageError(
                f"dist.{use.function}() with no group would reach only this worker's replica; pass "
                f"group=job.mesh.get_group() if that is meant, or else {_ADVICE}"
            )

    default_group.on_use(check)
