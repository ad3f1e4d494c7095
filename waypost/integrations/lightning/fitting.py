"""One `fit`: where it saves, and how it carries on from there.

No callback hook runs where a batch or an epoch is wholly done: validation, plateau schedulers and the module's own
hooks come after the last. Lightning's restart flags guess at those, and skip some. So this wraps the loops' methods,
saves between two of them, and resumes at that very place with the flags off.
"""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint

from waypost.checkpoint.checkpointer import Checkpointer, engine_of
from waypost.checkpoint.reports import RestoreReport
from waypost.data.replay import Moment
from waypost.errors import UsageError
from waypost.integrations.arguments import Arguments
from waypost.integrations.lightning.arguments import loader_arguments
from waypost.integrations.lightning.state import RunState, has_stopped_early

_log = logging.getLogger("waypost")


class Cadence(NamedTuple):
    # None saves after each epoch.
    save_steps: int | None
    snapshot_steps: int | None
    metric: str | None


class _Preempted(BaseException):
    """Leaves Lightning's loops without the hooks of an epoch's end, which the next run will call."""


def wrapped(owner: Any, name: str, around: Callable[..., None]) -> AbstractContextManager[Any]:
    """In the block, `around` is called in place of the method, with that as its first argument."""
    if not hasattr(owner, name):
        raise UsageError(
            f"this release of Lightning is not supported: its {type(owner).__name__} has no {name}; "
            "install one that docs/versions.md lists"
        )
    return patch.object(owner, name, partial(around, getattr(owner, name)))


class Fit:
    def __init__(
        self,
        trainer: Any,
        checkpointer: Checkpointer,
        state: RunState,
        arguments: Arguments,
        cadence: Cadence,
        restored: RestoreReport,
    ) -> None:
        self._trainer, self._checkpointer, self._state, self._cadence = trainer, checkpointer, state, cadence
        self._loop, self._position = trainer.fit_loop, state.position
        # Until the loops are back at the saved place. On their way there they draw from the generators.
        self._generators = Moment.now() if restored.found else None
        if restored.found:
            state.apply(restored)
        # The steps of the last boundary, and of the start of the last batch.
        self._boundary_step = self._batch_step = trainer.global_step
        self._saved, self._has_checkpoint = True, restored.found
        self._cut_short = self._stop_is_held = self._knows_loader = False
        self._arguments, self._must_claim = arguments, arguments.starts_afresh

    def run(self, run: Callable[[], None]) -> bool:
        """False if it was preempted."""
        loop, epoch_loop = self._loop, self._loop.epoch_loop
        with ExitStack() as patches:
            for owner, name, around in (
                (epoch_loop._results, "update_metrics", self._state.sums.update),
                (loop, "setup_data", self._make_loader),
                (loop, "on_advance_start", self._start_epoch),
                (epoch_loop, "reset", self._reset_counts),
                (epoch_loop, "on_run_start", self._start_reading),
                (epoch_loop, "advance", self._run_batch),
                (epoch_loop.batch_progress, "increment_processed", self._end_optimizing),
                (epoch_loop, "on_advance_end", self._end_batch),
                (epoch_loop.val_loop, "run", self._validate),
                (loop, "on_advance_end", self._end_epoch),
                (loop, "on_run_end", self._end_run),
            ):
                patches.enter_context(wrapped(owner, name, around))
            try:
                run()
            except _Preempted:
                return False
        if self._generators is not None:
            if self._trainer.is_global_zero:
                _log.warning("the run in %s has finished; resume=False begins another", self._checkpointer.url)
            # Nothing was left to train, but what follows the last save is still to do, such as taking an EMA's weights.
            loop.on_run_start()
            self._generators.return_to()
            if self._position.mid_epoch:
                loop.on_advance_end()
            loop.on_run_end()
        return True

    @property
    def _resumes_mid_epoch(self) -> bool:
        return self._generators is not None and self._position.mid_epoch

    def _make_loader(self, make: Callable[[], None]) -> None:
        make()
        if not self._knows_loader:
            self._knows_loader = True
            self._arguments.add(self._checkpointer, loader_arguments(self._trainer))

    def _start_epoch(self, start: Callable[[], None]) -> None:
        self._position.check()
        if self._resumes_mid_epoch:
            for callback in self._trainer.callbacks:
                if isinstance(callback, GradientAccumulationScheduler):
                    callback.on_train_epoch_start(self._trainer, self._trainer.lightning_module)
            return
        if self._generators is not None:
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
        assert self._generators is not None
        self._position.resume()
        self._generators.return_to()
        self._generators = None

    def _run_batch(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        # Gradients are not saved, so only a batch that has stepped is followed by a boundary.
        if self._has_stepped and self._loop.epoch_loop.batch_progress.current.ready:
            self._pass_boundary(ends_epoch=False)
        self._batch_step, self._saved = self._trainer.global_step, False
        advance(fetcher)
        if self._must_claim and self._has_stepped:
            # From its first step a fresh start is the root's run, even if it dies before it saves.
            self._must_claim = False
            self._checkpointer.claim(fresh=True)

    def _end_optimizing(self, count: Callable[[], None]) -> None:
        """Under fp16 a batch that returns no loss counts as a step, so an EMA is updated though no optimizer ran."""
        if self._has_stepped:
            self._wait_as_a_step_does()
        count()

    def _validate(self, validate: Callable[[], Any]) -> Any:
        """Amid accumulation this comes between a save and the next step, and an EMA swaps its weights in for it."""
        self._wait_as_a_step_does()
        return validate()

    def _wait_as_a_step_does(self) -> None:
        # Not `Checkpointer.fence`, which would also wait until the ranks' replicas have been hashed.
        engine_of(self._checkpointer).fence(for_step=True)

    def _end_batch(self, end: Callable[[Any], None], fetcher: Any) -> None:
        self._hold_stop()
        # It may validate, and a callback may ask to stop then too.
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
        # By max_steps or should_stop. Lightning counts such an epoch as done, but a later run must read the rest.
        self._cut_short = epoch_loop.done and not epoch_loop._num_ready_batches_reached()
        if self._cut_short:
            self._save()
            self._checkpointer.fence()
        end()
        if not self._cut_short:
            self._position.end_epoch()
            self._state.sums.forget()
            self._pass_boundary(ends_epoch=True)

    def _end_run(self, end: Callable[[], None]) -> None:
        if not (self._saved or self._cut_short):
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

        # A restart is refused beside a .ckpt file if the root is empty, so the run's own first one brings a save.
        is_first = not self._has_checkpoint and any(
            isinstance(callback, ModelCheckpoint) and callback._last_checkpoint_saved
            for callback in self._trainer.callbacks
        )
        if is_first or is_due(self._cadence.save_steps) or (ends_epoch and self._cadence.save_steps is None):
            self._save()
        elif is_due(self._cadence.snapshot_steps):
            self._checkpointer.snapshot(step, metrics=self._state.metrics(self._cadence.metric))
        if self._checkpointer.should_stop(step):
            raise _Preempted

    def _save(self) -> None:
        self._checkpointer.save(self._trainer.global_step, metrics=self._state.metrics(self._cadence.metric))
        self._saved = self._has_checkpoint = True
