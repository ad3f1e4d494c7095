"""Wraps Lightning's loops for one `fit`, to save between two steps and to resume at exactly that point.

No callback hook runs when a batch or an epoch is wholly done: validation, plateau schedulers and the module's own
hooks come after the last one. Lightning's restart flags guess which of those have run, and skip some, so they stay off.
"""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint

from waypost.checkpoint.checkpointer import Checkpointer, engine_of
from waypost.checkpoint.reports import RestoreReport
from waypost.data.replay import RngSnapshot
from waypost.errors import UsageError
from waypost.integrations.arguments import RunArguments
from waypost.integrations.common import Preempted
from waypost.integrations.lightning.state import FitState, has_stopped_early, loader_arguments
from waypost.runtime.patching import replaced

_log = logging.getLogger("waypost")


class SaveCadence(NamedTuple):
    # None saves after each epoch.
    save_steps: int | None
    snapshot_steps: int | None
    metric: str | None


def wrap(patches: ExitStack, owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Until `patches` closes, call `around` in place of a method, with the original as its first argument."""
    if not hasattr(owner, name):
        raise UsageError(
            f"this release of Lightning is not supported: its {type(owner).__name__} has no {name}; "
            "install one that docs/versions.md lists"
        )
    patches.enter_context(replaced(owner, name, partial(around, getattr(owner, name))))


class FitRunner:
    """Runs one fit. A step boundary is the point before a batch, or after an epoch, at which no gradient is pending."""

    def __init__(
        self,
        trainer: Any,
        checkpointer: Checkpointer,
        state: FitState,
        arguments: RunArguments,
        cadence: SaveCadence,
        restored: RestoreReport,
    ) -> None:
        self._trainer, self._checkpointer, self._state, self._cadence = trainer, checkpointer, state, cadence
        self._loop, self._position = trainer.fit_loop, state.position
        # The restored generators, kept until the loops reach the saved point, because they draw numbers on the way.
        self._restored_rng = RngSnapshot.now() if restored.found else None
        if restored.found:
            state.apply(restored)
        # `global_step` at the last boundary, and at the start of the last batch.
        self._boundary_step = self._batch_step = trainer.global_step
        self._is_saved, self._has_checkpoint = True, restored.found
        self._left_epoch_early = self._stop_is_held = self._has_compared_loader = False
        self._arguments = arguments

    def run(self, run: Callable[[], None]) -> bool:
        """Call Lightning's `run` with the loops wrapped. Returns False if it was preempted."""
        loop, epoch_loop = self._loop, self._loop.epoch_loop
        with ExitStack() as patches:
            wrap(patches, epoch_loop._results, "update_metrics", self._state.sums.update)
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
                run()
            except Preempted:
                return False
        if self._restored_rng is not None:
            if self._trainer.is_global_zero:
                _log.warning("the run in %s has finished; resume=False begins another", self._checkpointer.url)
            # No step was left, but the hooks after the last save must still run, such as an EMA's swap of weights.
            loop.on_run_start()
            self._restored_rng.restore()
            if self._position.mid_epoch:
                loop.on_advance_end()
            loop.on_run_end()
        return True

    @property
    def _resumes_mid_epoch(self) -> bool:
        return self._restored_rng is not None and self._position.mid_epoch

    def _make_loader(self, make: Callable[[], None]) -> None:
        make()
        if not self._has_compared_loader:
            self._has_compared_loader = True
            self._arguments.add(self._checkpointer, loader_arguments(self._trainer))

    def _start_epoch(self, start: Callable[[], None]) -> None:
        self._position.check()
        if self._resumes_mid_epoch:
            for callback in self._trainer.callbacks:
                if isinstance(callback, GradientAccumulationScheduler):
                    callback.on_train_epoch_start(self._trainer, self._trainer.lightning_module)
            return
        if self._restored_rng is not None:
            self._resume()
        start()

    def _reset_counts(self, reset: Callable[[], None]) -> None:
        if not self._resumes_mid_epoch:
            reset()

    def _start_reading(self, start: Callable[[Any], None], fetcher: Any) -> None:
        if self._resumes_mid_epoch:
            start(fetcher)
            self._resume()
        else:
            self._position.start_epoch(partial(start, fetcher))

    def _resume(self) -> None:
        assert self._restored_rng is not None
        self._position.resume()
        self._restored_rng.restore()
        self._restored_rng = None

    def _run_batch(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        # Gradients are not saved, so only a batch that has stepped is followed by a boundary.
        if self._has_stepped and self._loop.epoch_loop.batch_progress.current.ready:
            self._pass_boundary(ends_epoch=False)
        self._batch_step, self._is_saved = self._trainer.global_step, False
        advance(fetcher)
        if self._has_stepped:
            self._arguments.claim_if_fresh(self._checkpointer)

    def _end_optimizing(self, count: Callable[[], None]) -> None:
        """Under fp16 a batch that returns no loss counts as a step, so an EMA is updated though no optimizer ran."""
        if self._has_stepped:
            self._wait_for_copy()
        count()

    def _validate(self, validate: Callable[[], Any]) -> Any:
        """Wait for a save's copy first: an EMA swaps its weights in to validate, and no step may have waited yet."""
        self._wait_for_copy()
        return validate()

    def _wait_for_copy(self) -> None:
        """Wait for a save's copy as an optimizer's step does. `Checkpointer.fence` would wait for the hashes too."""
        engine_of(self._checkpointer).fence(for_step=True)

    def _end_batch(self, end: Callable[[Any], None], fetcher: Any) -> None:
        self._hold_stop()
        # `end` may validate, and a callback may ask to stop then too.
        end(fetcher)
        self._hold_stop()

    def _hold_stop(self) -> None:
        """Gradients are not saved, so a stop, such as that of `max_time`, waits until they have been applied."""
        trainer = self._trainer
        self._stop_is_held |= trainer.should_stop
        # A run that EarlyStopping ends is never continued, and keeps the weights that it judged.
        waits = self._loop.epoch_loop._should_accumulate() and not has_stopped_early(trainer)
        trainer.should_stop, self._stop_is_held = self._stop_is_held and not waits, self._stop_is_held and waits

    def _end_epoch(self, end: Callable[[], None]) -> None:
        epoch_loop = self._loop.epoch_loop
        self._trainer.should_stop |= self._stop_is_held
        # Lightning counts an epoch that max_steps or should_stop ends as done, but a later run must read the rest.
        self._left_epoch_early = epoch_loop.done and not epoch_loop._num_ready_batches_reached()
        if self._left_epoch_early:
            self._save()
            self._checkpointer.fence()
        end()
        if not self._left_epoch_early:
            self._position.end_epoch()
            self._state.sums.pending = {}
            self._pass_boundary(ends_epoch=True)

    def _end_run(self, end: Callable[[], None]) -> None:
        if not (self._is_saved or self._left_epoch_early):
            self._save()
        # No step follows that would wait for the copy, and a hook may now write to the weights, as an EMA's does.
        self._checkpointer.fence()
        end()

    @property
    def _has_stepped(self) -> bool:
        return bool(self._trainer.global_step != self._batch_step)

    def _pass_boundary(self, *, ends_epoch: bool) -> None:
        before, step = self._boundary_step, self._trainer.global_step
        self._boundary_step = step

        def is_due(every: int | None) -> bool:
            # With several optimizers, the step can jump over a multiple.
            return every is not None and step // every > before // every

        # A restart is refused if there is a .ckpt file and the root is empty, so save once this run has written one.
        is_first = not self._has_checkpoint and any(
            isinstance(callback, ModelCheckpoint) and callback._last_checkpoint_saved
            for callback in self._trainer.callbacks
        )
        if is_first or is_due(self._cadence.save_steps) or (ends_epoch and self._cadence.save_steps is None):
            self._save()
        elif is_due(self._cadence.snapshot_steps):
            self._checkpointer.snapshot(step, metrics=self._state.metrics(self._cadence.metric))
        if self._checkpointer.should_stop(step):
            raise Preempted

    def _save(self) -> None:
        self._checkpointer.save(self._trainer.global_step, metrics=self._state.metrics(self._cadence.metric))
        self._is_saved = self._has_checkpoint = True
