"""Going on in transformers' loop over the epochs from a restored state, after a restart or a rollback."""

import logging
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from functools import partial
from typing import Any

import transformers

from waypost.checkpoint.checkpointer import Checkpointer, engine_of
from waypost.data.replay import RngSnapshot
from waypost.integrations.accelerate import ResumableLoader
from waypost.integrations.arguments import RunArguments
from waypost.integrations.common import MustRollBack
from waypost.integrations.prepared_position import batches_in_pass
from waypost.integrations.transformers.bad_steps import GuardedSteps
from waypost.integrations.transformers.resizing import RunLength
from waypost.integrations.transformers.state import CallbackStates, TrainerProgress
from waypost.integrations.transformers.streams import StreamBatches
from waypost.recovery.guard import Guard
from waypost.runtime.patching import replaced
from waypost.universal_format.storage import Url

_log = logging.getLogger("waypost")


class EpochLoop(transformers.Trainer):
    """The part of the `Trainer` that runs its epochs. The `Trainer` sets these attributes before the loop begins."""

    control: Any
    checkpointer: Checkpointer | None
    _root: Url
    _guard: Guard | None
    _restore_options: dict[str, Any]
    _exit_stack: ExitStack
    _resumable: ResumableLoader | StreamBatches
    _progress: TrainerProgress
    _callback_states: CallbackStates
    _run_arguments: RunArguments
    _length: RunLength
    _steps: GuardedSteps | None
    # The epochs and steps per epoch that transformers expects, the run's real epochs, and how many more that is.
    _planned: tuple[int, int]
    _epochs: int
    _epoch_shift: int
    # The generators as they were restored. Set only until the next epoch begins.
    _restored_rng: RngSnapshot | None
    _resumes_epoch: bool

    def _go_on(self) -> int:
        """Get ready to go on from a restored state, and return the epoch to do so in."""
        self._saved_step = self.state.global_step
        self._restored_rng, progress = RngSnapshot.now(), self._progress
        progress.set_eval_workers()
        if progress.evaluation_due is not None:
            self._saved_step = -1
        if progress.evaluation_due is not None and (self._is_finished() or progress.keeps_position):
            first, self._resumes_epoch = progress.epoch, True
        elif self._is_finished():
            if self.is_world_process_zero():
                _log.warning("the run in %s has finished; resume_from_checkpoint=False begins another", self._root)
            first, self._resumes_epoch = (self._epochs, False) if progress.epoch_has_ended else (progress.epoch, True)
        elif not progress.keeps_position:
            first = self.state.global_step // self._planned[1]
        else:
            self._resumes_epoch = progress.has_batches_left or not progress.epoch_has_ended
            first = progress.epoch if self._resumes_epoch else progress.epoch + 1
        return first

    def _is_finished(self) -> bool:
        """Whether the last step or early stopping ended the run. A restart continues after any other stop."""
        return self.state.global_step >= self.state.max_steps or any(
            isinstance(found, transformers.EarlyStoppingCallback)
            and found.early_stopping_patience_counter >= max(found.early_stopping_patience, 1)
            for found in self.callback_handler.callbacks
        )

    def _begin_training(self) -> None:
        self._reapply()
        if self._restored_rng is not None and not self._is_finished():
            self._begin_guard()

    def _reapply(self) -> None:
        """Undo the resets and random draws of starting to train, which the saved run did not repeat at this step."""
        if self._restored_rng is not None:
            self._progress.reapply()
            self._callback_states.reapply()
            self._restored_rng.restore()

    def _run_epoch(self, *, epoch: int, **loop: Any) -> None:
        """Train until this epoch has ended. After a rollback that takes in the earlier epochs that it goes back to."""
        is_final = epoch + 1 == self._planned[0]
        epoch = last = epoch + self._epoch_shift
        while True:
            with suppress(MustRollBack):
                must_roll_back = True
                self._train_epoch(epoch, **loop)
                must_roll_back = False
            epoch = self._roll_back() if must_roll_back else epoch + 1
            if self.control.should_training_stop or epoch > (self._epochs - 1 if is_final else last):
                return
            self.control = self.callback_handler.on_epoch_begin(self.args, self.state, self.control)

    def _roll_back(self) -> int:
        """Restore the state that the guard chooses, as a resume would, and return the epoch to go on in."""
        assert self._steps is not None and self.checkpointer is not None
        checkpointer, progress, epochs = self.checkpointer, self._progress, []

        def restore(step: int) -> None:
            options = {name: value for name, value in self._restore_options.items() if name != "skip"}
            self._run_arguments.restore_earlier(checkpointer, partial(checkpointer.restore, step=step, **options))
            self._epochs = self._length.fit(self._run_arguments, self._planned[0])
            progress.first_step = min(progress.first_step, step)
            epochs.append(self._go_on())
            self._reapply()

        # `ignore_data_skip` and `skip` were for the restore that this call began with.
        progress.keeps_position = True
        self._steps.guard.roll_back(restore)
        self.control = transformers.TrainerControl()
        return epochs[-1]

    def _begin_guard(self) -> None:
        if self._guard is not None and self._steps is None:
            assert self.checkpointer is not None
            parts = engine_of(self.checkpointer), self._guard, self._progress, self._resumable, self._exit_stack
            self._steps = GuardedSteps(self, *parts)
            # An attempt that fails in its first step must leave the root's run as it was, with its arguments.
            is_new = self._restored_rng is None and not self._run_arguments.is_claim_due
            self._steps.guard.begin(self.state.global_step, copies=is_new)

    def _train_epoch(self, epoch: int, *, steps_in_epoch: int, **loop: Any) -> None:
        progress, resumes = self._progress, self._resumes_epoch
        if resumes:
            if isinstance(self._resumable, ResumableLoader):
                steps_in_epoch = batches_in_pass(self._resumable) or steps_in_epoch
            self._reapply()
        self._restored_rng, self._resumes_epoch, self._steps_in_epoch = None, False, steps_in_epoch
        is_over = resumes and not progress.has_batches_left
        if progress.evaluation_due is not None:
            self._finish_step(epoch, loop)
            if resumes and progress.epoch_has_ended:
                return
            is_over |= self.control.should_training_stop or self.control.should_epoch_stop
        progress.epoch, progress.epoch_has_ended = epoch, False
        if is_over or (resumes and self._is_finished()):
            self._end_epoch(epoch, loop)
            return
        # A new run's first state is taken here, after `eval_on_start`, which a rollback does not repeat.
        self._begin_guard()
        loop["train_dataloader"] = self._resumable
        if isinstance(self._resumable, StreamBatches):
            steps_in_epoch = self._resumable.epoch_length(steps_in_epoch)
        if resumes:
            batches = self._resumable.batches
            loop |= {"resume_from_checkpoint": "", "epochs_trained": epoch, "steps_trained_in_current_epoch": batches}
        with self._without_builtin_skipping() if resumes else nullcontext():
            super()._run_epoch(epoch=epoch, steps_in_epoch=steps_in_epoch, **loop)

    def _without_builtin_skipping(self) -> AbstractContextManager[Any]:
        """Turn off the skipping of batches in older transformers, which has no `get_resumed_dataloader` to override."""
        if hasattr(transformers.Trainer, "get_resumed_dataloader"):
            return nullcontext()
        skip = transformers.trainer.skip_first_batches

        def skip_others(loader: Any, batches: int = 0) -> Any:
            return loader if loader is self._resumable else skip(loader, batches)

        return replaced(transformers.trainer, "skip_first_batches", skip_others)

    def _finish_step(self, epoch: int, loop: dict[str, Any]) -> None:
        """Do the evaluation that a preemption came before, and the save that was to follow it."""
        assert self._progress.evaluation_due is not None
        self.control.should_save, stops = self._progress.evaluation_due
        self.control.should_evaluate, self.control.should_training_stop = True, stops or self._is_finished()
        self._log_save_evaluate_in(epoch, loop)

    def _end_epoch(self, epoch: int, loop: dict[str, Any]) -> None:
        """Finish an epoch that was saved after its last step: only its hooks, evaluation and save are left."""
        self.control.should_training_stop |= self._is_finished()
        self.control.should_epoch_stop |= not self._progress.has_batches_left
        self.control = self.callback_handler.on_epoch_end(self.args, self.state, self.control)
        self._log_save_evaluate_in(epoch, loop)

    def _log_save_evaluate_in(self, epoch: int, loop: dict[str, Any]) -> None:
        grad_norm, learning_rate = self._progress.last_step
        others = loop["model"], None, epoch, loop["ignore_keys_for_eval"], loop["start_time"]
        self._maybe_log_save_evaluate(self._tr_loss, grad_norm, *others, learning_rate=learning_rate)
