"""Restoring an earlier state in a process that has trained beyond it. A restore alone expects a fit that is new."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from waypost.checkpoint.checkpointer import Checkpointer, engine_of
from waypost.checkpoint.guarding import StepGuard
from waypost.data.replay import RngSnapshot
from waypost.integrations.arguments import RunArguments
from waypost.integrations.lightning.packages import callbacks_of, wrap
from waypost.integrations.lightning.state import FitState


class Rewinding:
    def __init__(self, trainer: Any, checkpointer: Checkpointer, state: FitState, arguments: RunArguments) -> None:
        self._trainer, self._checkpointer, self._state, self._arguments = trainer, checkpointer, state, arguments
        self._schedulers = list(trainer.lr_scheduler_configs)
        # The steps up to this one are being done again, and a `ModelCheckpoint` has their files already.
        self._written_until = -1

    def install(self, patches: ExitStack) -> None:
        for writer in callbacks_of(self._trainer, "ModelCheckpoint"):
            wrap(patches, writer, "_should_skip_saving_checkpoint", self._has_written)

    def roll_back(self, guard: StepGuard) -> RngSnapshot:
        """Collective. Returns the restored generators, for the loops to go on from.

        Raises:
            DivergenceError: Rolling back has not helped. The last good state is restored and saved.
        """
        reached, left_out = self._trainer.global_step, {range(it.start, it.stop) for it in guard.state.left_out}
        guard.roll_back(restore=self._restore)
        changed = left_out ^ {range(it.start, it.stop) for it in guard.state.left_out}
        self._written_until = min((steps.start for steps in changed), default=reached - 1)
        return RngSnapshot.now()

    def _has_written(self, skips: Callable[[Any], bool], trainer: Any) -> bool:
        return trainer.global_step <= self._written_until or skips(trainer)

    def _restore(self, step: int) -> None:
        checkpointer = self._checkpointer
        # The files on the disk and the time that has passed do not go back.
        kept = [(it, dict(vars(it))) for it in callbacks_of(self._trainer, "ModelCheckpoint", "Timer")]
        self._forget()
        report = self._arguments.restore_earlier(checkpointer, partial(checkpointer.restore, step=step))
        rng = RngSnapshot.now()
        self._state.apply(report, engine_of(checkpointer))
        rng.restore()
        for callback, attributes in kept:
            vars(callback).update(attributes)
        for writer in callbacks_of(self._trainer, "ModelCheckpoint"):
            writer._last_global_step_saved = step

    def _forget(self) -> None:
        trainer, loop, logged = self._trainer, self._trainer.fit_loop.epoch_loop, self._trainer._logger_connector
        self._state.forget()
        loop._results.clear()
        logged.reset_metrics()
        logged.reset_results()
        if loop.val_loop._data_fetcher is not None:
            loop.val_loop._data_fetcher.teardown()
        loop.val_loop._combined_loader = loop.val_loop._data_fetcher = None
        # A gradient that is there, though zero, makes an optimizer move a parameter that is frozen again.
        trainer.lightning_module.zero_grad()
        # StochasticWeightAveraging puts its scheduler in at the start of an epoch, if it has not done so yet.
        trainer.lr_scheduler_configs[:] = self._schedulers
        for averaging in callbacks_of(trainer, "StochasticWeightAveraging"):
            averaging._initialized, averaging._swa_scheduler, averaging.n_averaged = False, None, None
