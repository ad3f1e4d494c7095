"""Going through Lightning's loops with steps that are skipped or left out, so that nothing takes them for training."""

import logging
import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from waypost.integrations.lightning.packages import callbacks_of, has_strategy, wrap

_log = logging.getLogger("waypost")


def pass_over_batch(trainer: Any, fetcher: Any) -> None:
    """Read a batch and count it, as Lightning's `advance` does, but call none of its hooks."""
    loop = trainer.fit_loop.epoch_loop
    batch, progress = next(fetcher)[0], loop.batch_progress
    progress.is_last_batch = fetcher.done
    progress.increment_ready()
    progress.increment_started()
    if batch is not None and not loop._should_accumulate():
        steps = loop.automatic_optimization.optim_progress.optimizer.step
        steps.increment_ready()
        steps.increment_completed()
        if has_strategy(trainer, "DeepSpeedStrategy"):
            trainer.strategy.model.global_steps += 1
    progress.increment_processed()
    if loop._num_ready_batches_reached():
        loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
    progress.increment_completed()


class Untrained:
    """What the latest batches have not trained. It is saved, since a run may be resumed in the middle of them."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.load({})

    def state(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def load(self, saved: dict[str, Any]) -> None:
        # How many batches in a row were left out, and whether the last step was skipped or left out.
        self.batches: int = saved.get("batches", 0)
        self.is_last_step: bool = saved.get("is_last_step", False)
        self.has_several_losses: bool = saved.get("has_several_losses", False)

    def install(self, patches: ExitStack) -> None:
        trainer = self._trainer
        wrap(patches, trainer.fit_loop.epoch_loop, "update_lr_schedulers", self._step_schedulers)
        wrap(patches, trainer.fit_loop, "on_advance_end", self._end_epoch)
        for stopper in callbacks_of(trainer, "EarlyStopping"):
            wrap(patches, stopper, "_run_early_stopping_check", partial(self._check_progress, stopper))
        for writer in callbacks_of(trainer, "ModelCheckpoint"):
            wrap(patches, writer, "_should_skip_saving_checkpoint", partial(self._lacks_metric, writer))
        for averaging in callbacks_of(trainer, "WeightAveraging"):
            wrap(patches, averaging, "on_train_batch_end", partial(self._average, averaging))

    @property
    def _is_epoch_left_out(self) -> bool:
        return bool(self.batches >= max(self._trainer.fit_loop.epoch_loop.batch_progress.current.ready, 1))

    def _step_schedulers(self, step: Callable[..., None], interval: str, update_plateau_schedulers: bool) -> None:
        if not (self.is_last_step if interval == "step" else update_plateau_schedulers and self._is_epoch_left_out):
            step(interval, update_plateau_schedulers)

    def _check_progress(self, stopper: Any, check: Callable[[Any], None], trainer: Any) -> None:
        """Measuring the same weights again must not use up the stopper's patience."""
        interval = None if stopper._check_on_train_epoch_end else trainer.val_check_batch
        if not (self._is_epoch_left_out or self.batches >= (interval or math.inf)):
            check(trainer)

    def _lacks_metric(self, writer: Any, skips: Callable[[Any], bool], trainer: Any) -> bool:
        is_missing = self.batches and writer.monitor is not None and writer.monitor not in trainer.callback_metrics
        return bool(is_missing or skips(trainer))

    def _average(self, averaging: Any, update: Callable[..., None], *arguments: Any) -> None:
        # A batch that only accumulates would take the left-out steps before it for an update.
        if self.is_last_step or (self.batches and self._trainer.fit_loop.epoch_loop._should_accumulate()):
            averaging._latest_update_step = self._trainer.global_step
        update(*arguments)

    def _end_epoch(self, end: Callable[[], None]) -> None:
        with ExitStack() as patches:
            if self._is_epoch_left_out:
                wrap(patches, self._trainer.lightning_module, "on_train_epoch_end", self._sum_up_nothing)
            end()

    def _sum_up_nothing(self, hook: Callable[[], None]) -> None:
        """This hook often stacks the epoch's outputs. That there are none is the guard's doing, and no error."""
        try:
            hook()
        except (RuntimeError, ValueError, LookupError, ArithmeticError) as error:
            epoch = self._trainer.current_epoch
            _log.warning("all of epoch %d is left out, and on_train_epoch_end has failed: %r; going on", epoch, error)
