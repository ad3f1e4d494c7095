"""Runs a fit with Lightning's loops wrapped, to save between two steps and to resume at exactly that point."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from torch.nn.parameter import is_lazy

from waypost.checkpoint.checkpointer import Checkpointer, engine_of
from waypost.checkpoint.torch_compat.deepspeed import gradients_left_out
from waypost.data.replay import RngSnapshot
from waypost.integrations.arguments import RunArguments
from waypost.integrations.common import MustRollBack, Preempted
from waypost.integrations.lightning.bad_steps import GuardedSteps
from waypost.integrations.lightning.packages import callbacks_of, wrap
from waypost.integrations.lightning.position import loader_arguments
from waypost.integrations.lightning.rewinding import Rewinding
from waypost.integrations.lightning.state import (
    FitState,
    UnfinishedBatch,
    has_reached_limit,
    has_stopped_early,
    is_finished,
)
from waypost.integrations.lightning.stock_fit import StockFit
from waypost.integrations.lightning.strategies import carries_gradients, is_accumulating, steps_taken
from waypost.integrations.lightning.validation import StoppableValidation
from waypost.recovery.guard import Guard
from waypost.runtime.patching import replaced

_log = logging.getLogger("waypost")
# These callbacks set something up at the start of each epoch, and doing so a second time changes nothing.
_SET_UP_EACH_EPOCH = ("GradientAccumulationScheduler", "StochasticWeightAveraging", "ProgressBar")


class SaveCadence(NamedTuple):
    save_steps: int | None  # None saves after each epoch
    snapshot_steps: int | None
    metric: str | None


class FitRunner:
    """One fit. It resumes from waypost's checkpoint if there is a `restored_rng`, or from the .ckpt of `stock`.

    A step boundary is the point before a batch, or after an epoch, at which no gradient is pending. No callback hook
    runs there: validation, plateau schedulers and the module's own hooks come after the last one. Lightning's restart
    flags guess which of those have run, and skip some, so they stay off.
    """

    def __init__(
        self,
        trainer: Any,
        checkpointer: Checkpointer,
        state: FitState,
        arguments: RunArguments,
        cadence: SaveCadence,
        restored_rng: RngSnapshot | None,
        stock: StockFit | None,
        guard: Guard | None,
    ) -> None:
        self._trainer, self._checkpointer, self._state, self._cadence = trainer, checkpointer, state, cadence
        self._loop, self._position, self._engine = trainer.fit_loop, state.position, engine_of(checkpointer)
        self._arguments, self._has_compared_loader = arguments, False
        self._has_checkpoint = restored_rng is not None
        self._guarded = None if guard is None else GuardedSteps(trainer, self._engine, guard, state)
        self._rewinding = Rewinding(trainer, checkpointer, state, arguments)
        self._go_on_from(restored_rng, stock)

    def _go_on_from(self, restored_rng: RngSnapshot | None, stock: StockFit | None) -> None:
        trainer, state = self._trainer, self._state
        # The restored generators, kept until the loops reach the saved point, because they draw numbers on the way.
        self._restored_rng, self._stock = restored_rng, stock
        self._is_resuming = restored_rng is not None or stock is not None
        # `global_step` at the last boundary, and the steps that had been taken at the start of the last batch.
        self._boundary_step, self._batch_step = trainer.global_step, steps_taken(trainer)
        self._is_saved = stock is None and state.unfinished is None
        self._owes_save, self._is_starting = stock is not None, True
        self._left_epoch_early = self._stop_is_held = self._is_ending_batch = False

    def run(self, run: Callable[[], None]) -> bool:
        """Call Lightning's `run` with the loops wrapped. Returns False if it was preempted."""
        loop, epoch_loop = self._loop, self._loop.epoch_loop
        with ExitStack() as patches:
            wrap(patches, epoch_loop._results, "update_metrics", self._state.running.update)
            wrap(patches, self._trainer.strategy, "backward", self._state.gradient_scale.backward)
            if self._guarded is not None:
                for part in (self._guarded, self._state.untrained, self._rewinding):
                    part.install(patches)
            wrap(patches, loop, "setup_data", self._make_loader)
            wrap(patches, loop, "on_advance_start", self._start_epoch)
            wrap(patches, epoch_loop, "reset", self._reset_counts)
            wrap(patches, epoch_loop, "on_run_start", self._start_reading)
            wrap(patches, epoch_loop, "advance", self._run_batch)
            wrap(patches, epoch_loop.batch_progress, "increment_processed", self._end_optimizing)
            wrap(patches, epoch_loop, "on_advance_end", self._end_batch)
            wrap(patches, epoch_loop.val_loop, "run", self._validate)
            wrap(patches, loop, "on_advance_end", self._end_epoch)
            wrap(patches, loop, "on_run_end", self._end_run)
            try:
                while not self._run_to_end(run):
                    # Training has started once, and its hooks may have opened what only `on_train_end` closes.
                    patches.enter_context(replaced(loop, "on_run_start", lambda: None))
            except Preempted:
                return False
            finally:
                self._stop_excusing()
        if self._is_resuming:
            self._end_finished_run()
        return True

    def _run_to_end(self, run: Callable[[], None]) -> bool:
        """Returns False after a rollback, from which the loops go on as they do after a resume."""
        try:
            run()
            if self._is_resuming and not self._is_saved and self._loop._data_fetcher is not None:
                self._finish_last_step()
        except MustRollBack:
            pass
        else:
            return True
        assert self._guarded is not None
        self._stop_excusing()
        self._arguments.claim_if_fresh(self._checkpointer)
        self._go_on_from(self._rewinding.roll_back(self._guarded.guard), None)
        self._guarded.reset()
        return False

    def _finish_last_step(self) -> None:
        """Lightning found no step left, but the last one is still to be validated, or to be saved in the root."""
        loop = self._loop
        loop.reset()
        loop.on_run_start()
        if self._position.mid_epoch:
            loop.on_advance_start()
            loop.advance()
            loop.on_advance_end()
        else:
            self._position.check()
            self._resume()
        loop.on_run_end()

    def _end_finished_run(self) -> None:
        """No step was left, but the hooks after the last save must still run, such as an EMA's swap of weights."""
        if self._trainer.is_global_zero:
            _log.warning("the run in %s has finished; resume=False begins another", self._checkpointer.url)
        self._loop.on_run_start()
        if self._restored_rng is not None:
            self._restored_rng.restore()
        if self._position.mid_epoch:
            with self._state.running.ending_epoch():
                self._loop.on_advance_end()
        self._loop.on_run_end()

    @property
    def _resumes_mid_epoch(self) -> bool:
        return self._is_resuming and self._position.mid_epoch

    def _make_loader(self, make: Callable[[], None]) -> None:
        make()
        if not self._has_compared_loader:
            self._has_compared_loader = True
            self._arguments.add(self._checkpointer, loader_arguments(self._trainer))

    def _start_epoch(self, start: Callable[[], None]) -> None:
        self._position.check()
        if self._resumes_mid_epoch:
            for callback in callbacks_of(self._trainer, *_SET_UP_EACH_EPOCH):
                callback.on_train_epoch_start(self._trainer, self._trainer.lightning_module)
            return
        if self._is_resuming:
            self._resume()
        self._state.begin()
        self._hold_first_state()
        start()

    def _hold_first_state(self) -> None:
        """Give the guard something to roll back to before the first step, or else it takes the next boundary."""
        is_starting, self._is_starting = self._is_starting, False
        if self._guarded is None or not is_starting or carries_gradients(self._trainer):
            return
        module = self._trainer.lightning_module
        # A run that is to replace another in the root does so only once it has taken a step.
        is_replacing = self._arguments.is_claim_due and self._engine.restorable_steps()
        if not (is_replacing or any(map(is_lazy, (*module.parameters(), *module.buffers())))):
            self._check_state(stops=False)

    def _reset_counts(self, reset: Callable[[], None]) -> None:
        if not self._resumes_mid_epoch:
            reset()

    def _start_reading(self, start: Callable[[Any], None], fetcher: Any) -> None:
        if not self._resumes_mid_epoch:
            self._position.start_epoch(partial(start, fetcher))
            return
        start(fetcher)
        self._resume()
        unfinished, self._state.unfinished = self._state.unfinished, None
        if unfinished is not None:
            self._boundary_step, self._batch_step = unfinished.boundary_step, -1
            epoch_loop = self._loop.epoch_loop
            validates = (
                epoch_loop._should_check_val_fx(fetcher) if unfinished.validates is None else unfinished.validates
            )
            with replaced(epoch_loop, "_should_check_val_fx", lambda _: validates):
                epoch_loop.on_advance_end(fetcher)

    def _resume(self) -> None:
        if self._stock is not None:
            self._stock.position_loader()
            self._stock.adapt_schedules()
        else:
            assert self._restored_rng is not None
            self._position.resume(self._restored_rng)
        self._is_resuming = False
        self._state.begin()

    def _run_batch(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        # Gradients are not saved, so only a batch that has stepped is followed by a boundary.
        if self._has_stepped and self._loop.epoch_loop.batch_progress.current.ready:
            self._pass_boundary(ends_epoch=False)
        self._hold_first_state()
        self._stop_excusing()
        self._batch_step, self._is_saved = steps_taken(self._trainer), False
        advance(fetcher)
        if self._has_stepped:
            self._arguments.claim_if_fresh(self._checkpointer)

    def _stop_excusing(self) -> None:
        if self._stock is not None:
            self._stock.excuses.close()

    def _end_optimizing(self, count: Callable[[], None]) -> None:
        """Wait for a save's copy: under fp16 a batch with no loss updates an EMA, though no optimizer has waited."""
        if self._has_stepped:
            self._wait_for_copy()
        count()

    def _validate(self, validate: Callable[[], Any]) -> Any:
        # An EMA swaps its weights in to validate, and no step may have waited for a save's copy yet.
        self._wait_for_copy()
        # In the epoch that StochasticWeightAveraging adds for batch norms, a resume would reset their statistics.
        if not (self._is_ending_batch and self._has_stepped) or self._loop._skip_backward:
            return validate()
        self._arguments.claim_if_fresh(self._checkpointer)
        with replaced(self._state, "unfinished", UnfinishedBatch(self._boundary_step, True)):
            return StoppableValidation(self._trainer, self._engine, self._state).run(validate)

    def _wait_for_copy(self) -> None:
        """Wait for a save's copy as an optimizer's step does. `Checkpointer.fence` would wait for the hashes too."""
        self._engine.fence(for_step=True)

    def _end_batch(self, end: Callable[[Any], None], fetcher: Any) -> None:
        self._hold_stop()
        # `end` may validate, and a callback may ask to stop then too.
        with replaced(self, "_is_ending_batch", True):
            end(fetcher)
        self._hold_stop()

    def _hold_stop(self) -> None:
        """Delay a stop, such as that of `max_time`, until the gradients are applied, since they are not saved."""
        trainer = self._trainer
        self._stop_is_held |= trainer.should_stop
        if not self._stop_is_held:
            return
        # A run that EarlyStopping ends is never continued, and keeps the weights that it judged.
        waits = is_accumulating(trainer) and not has_stopped_early(trainer)
        trainer.should_stop, self._stop_is_held = not waits, waits

    def _end_epoch(self, end: Callable[[], None]) -> None:
        epoch_loop = self._loop.epoch_loop
        self._trainer.should_stop |= self._stop_is_held
        # Lightning counts an epoch that max_steps or should_stop ends as done, but a later run must read the rest.
        self._left_epoch_early = epoch_loop.done and not epoch_loop._num_ready_batches_reached()
        if self._left_epoch_early:
            self._check_state(stops=True)
            self._save()
            self._checkpointer.fence()
        with self._state.running.ending_epoch():
            end()
        if not self._left_epoch_early:
            self._position.end_epoch()
            self._pass_boundary(ends_epoch=True)

    def _end_run(self, end: Callable[[], None]) -> None:
        if not (self._is_saved or self._left_epoch_early):
            self._check_state(stops=True)
            self._save()
        # No step follows that would wait for the copy, and a hook may now write to the weights, as an EMA's does.
        self._checkpointer.fence()
        end()

    @property
    def _has_stepped(self) -> bool:
        return steps_taken(self._trainer) != self._batch_step

    def _pass_boundary(self, *, ends_epoch: bool) -> None:
        self._owes_save |= ends_epoch and self._cadence.save_steps is None
        if carries_gradients(self._trainer):
            return
        before, step = self._boundary_step, self._trainer.global_step
        self._boundary_step = step
        self._arguments.claim_if_fresh(self._checkpointer)
        self._check_state(stops=ends_epoch and self._is_ending_run)

        def is_due(every: int | None) -> bool:
            # With several optimizers, the step can jump over a multiple.
            return every is not None and step // every > before // every

        # A restart on an empty root would go on from a .ckpt file, which has less, so save once there is one.
        is_first = not self._has_checkpoint and any(
            callback._last_checkpoint_saved for callback in callbacks_of(self._trainer, "ModelCheckpoint")
        )
        if is_first or self._owes_save or is_due(self._cadence.save_steps):
            self._save()
        elif is_due(self._cadence.snapshot_steps):
            self._checkpointer.snapshot(step, metrics=self._state.metrics(self._cadence.metric))
        elif self._engine.pass_boundary(step):
            self._engine.stop_now(step)
        elif self._guarded is not None:
            self._guarded.copy_if_due()
        if self._checkpointer.should_stop():
            raise Preempted

    @property
    def _is_ending_run(self) -> bool:
        trainer = self._trainer
        return bool(has_reached_limit(trainer) or (trainer.should_stop and self._loop._can_stop_early))

    def _check_state(self, *, stops: bool) -> None:
        """Raises `MustRollBack` in place of a save of what has diverged."""
        if self._guarded is not None:
            self._arguments.claim_if_fresh(self._checkpointer)
            with gradients_left_out():
                self._guarded.pass_boundary(is_last=stops and is_finished(self._trainer), stops=stops)

    def _save(self) -> None:
        self._arguments.claim_if_fresh(self._checkpointer)
        # A fit may end with batches that DeepSpeed has begun a step with, and never applies.
        with gradients_left_out():
            self._checkpointer.save(self._trainer.global_step, metrics=self._state.metrics(self._cadence.metric))
        self._is_saved = self._has_checkpoint = True
        self._owes_save = False
