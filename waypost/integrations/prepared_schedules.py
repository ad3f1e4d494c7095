"""The schedules of an `Accelerator`, which steps a prepared scheduler once for each process."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from accelerate.utils.deepspeed import DeepSpeedSchedulerWrapper
from torch.optim.lr_scheduler import LRScheduler

from waypost.data.remainder import Resize
from waypost.integrations.schedules import Schedule, SizedBy
from waypost.runtime.patching import replaced


class PreparedSchedules:
    """Keeps the rates of `accelerator`'s schedulers, and of those among `others`, through a change of size."""

    def __init__(self, accelerator: Any, others: Iterable[Any]) -> None:
        self._prepared = list(accelerator._schedulers)
        inner = [prepared.scheduler for prepared in self._prepared]
        self._ranks = accelerator.num_processes
        self._schedules = [Schedule(it.scheduler, _stride_of(it, self._ranks)) for it in self._prepared]
        self._schedules += [Schedule(it) for it in others if isinstance(it, LRScheduler) and it not in inner]

    def state(self) -> list[dict[str, Any]]:
        return [schedule.state() for schedule in self._schedules]

    def adapt(
        self, saved: list[dict[str, Any]] | None, resize: Resize | None, saved_ranks: int, sized_by: SizedBy | None
    ) -> None:
        """Call this after the schedulers' restore, with what `state` gave if the checkpoint has that."""
        for number, schedule in enumerate(self._schedules):
            prepared = self._prepared[number] if number < len(self._prepared) else None
            state = saved[number] if saved and number < len(saved) else None
            schedule.adapt(state, resize, _stride_of(prepared, saved_ranks) if prepared else 1, sized_by=sized_by)
            if prepared is not None:
                vars(prepared).pop("step", None)
                if schedule.stride != _stride_of(prepared, self._ranks):
                    prepared.step = partial(_step, prepared, schedule.stride)


def _stride_of(prepared: Any, ranks: int) -> int:
    # A DeepSpeed engine steps its own scheduler, once.
    if isinstance(prepared, DeepSpeedSchedulerWrapper):
        return 1
    return ranks if prepared.step_with_optimizer and not prepared.split_batches else 1


def _step(prepared: Any, stride: int, *args: Any, **kwargs: Any) -> None:
    """Step as Accelerate does on `stride` processes."""
    scheduler = prepared.scheduler
    # Under `split_batches`, Accelerate steps once.
    with replaced(prepared, "split_batches", True):
        for _ in range(stride if prepared.gradient_state.sync_gradients else 1):
            if getattr(scheduler, "last_epoch", 0) < getattr(scheduler, "total_steps", float("inf")):
                type(prepared).step(prepared, *args, **kwargs)
