"""`Checkpointer.steps`: the loop that saves, takes snapshots, ends for a preemption and rolls back."""

import logging
import operator
from collections.abc import Generator, Iterator, Mapping
from contextlib import suppress
from typing import Any, Protocol

from torch.optim import Optimizer

from waypost.checkpoint.engine import Engine
from waypost.checkpoint.guarding.positions import DataPositions
from waypost.checkpoint.guarding.step_guard import StepGuard
from waypost.checkpoint.guarding.verdict import Gradients
from waypost.checkpoint.reports import RestoreReport, SaveHandle
from waypost.checkpoint.state.scanning import Fingerprint
from waypost.checkpoint.torch_compat.optimizers import around_steps
from waypost.errors import UsageError

_log = logging.getLogger("waypost")
# A program whose optimizer has not stepped for so long updates its weights by other means.
_MAX_ACCUMULATED = 256


class Saving(Protocol):
    """The calls of a `Checkpointer`, which an adapter's subclass may extend."""

    def restore(self, *, step: int | None = None, skip: Any = ()) -> RestoreReport: ...

    def save(self, step: int, *, metrics: Mapping[str, Any] | None = None) -> SaveHandle: ...

    def snapshot(self, step: int, *, metrics: Mapping[str, Any] | None = None) -> SaveHandle: ...

    def should_stop(self, step: int | None = None) -> bool: ...


def checked_count(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not hasattr(type(value), "__index__") or operator.index(value) < least:
        raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return operator.index(value)


class Steps(Iterator[int]):
    """The step numbers. Its length is for progress bars: how many there were to go at the start."""

    def __init__(self, loop: "StepLoop", numbers: Generator[int, None, None], count: int) -> None:
        self._loop, self._numbers, self._count = loop, numbers, count

    def __iter__(self) -> Iterator[int]:
        """An object for each `for`, whose end tells of a `break` even if the program keeps this one."""
        step = self._loop.unused_step
        try:
            if step is not None:
                yield step
            for step in self._numbers:
                yield step
        finally:
            self._loop.note_left(step)

    def __next__(self) -> int:
        return next(self._numbers)

    def __len__(self) -> int:
        return self._count


class StepLoop:
    """One call of `steps`. The Checkpointer refers to this but not to the iterator, so that `break` ends the loop."""

    def __init__(self, engine: Engine, total: int, save_every: int | None) -> None:
        self._engine, self._total, self._save_every = engine, total, save_every
        # Only while the loop runs, since it refers to the Checkpointer, which the program may drop.
        self._guard: StepGuard | None = None
        # The step that the program is in, or was in when it left the loop.
        self.step: int | None = None
        self.is_running = self._is_closed = False
        # What the program has done within the step, and whether an optimizer is in the middle of its update.
        self._has_checked = self._has_stepped = self._is_saved = self._is_restored = self._is_stepping = False
        # For how many steps gradients have been waiting for the optimizer.
        self._accumulated = 0
        # The step that the last update has led to, and the state as the program left the loop with it unsaved.
        self._updated = 0
        self._left_with: Fingerprint | None = None
        self._metrics: dict[str, float] = {}
        self._positions = DataPositions(engine, None)
        self._has_fetched = self._positions.watch()

    @property
    def left_at(self) -> int | None:
        """The live state's step, if the program has left the loop in the middle and has restored nothing since."""
        if self.step is None or self._is_restored:
            return None
        return max(self.step + self._has_stepped, self._engine.step or 0)

    @property
    def unused_step(self) -> int | None:
        """The running step if nothing was trained in it, as when `zip` has taken it and then found an epoch over."""
        if not self.is_running or self._has_checked or self._has_stepped or self._is_saved or self._is_restored:
            return None
        return self.step if self._gradients.optimizers and not self._gradients.are_new() else None

    def steps(self, ckpt: Saving, start: int, guard: StepGuard | None) -> Steps:
        return Steps(self, self._run(ckpt, start, guard), max(self._total - start, 0))

    def check(self, loss: Any, grad_norm: Any) -> bool:
        self._has_checked = True
        if self._guard is None:
            return True
        is_good = self._guard.check(loss=loss, grad_norm=grad_norm)
        mean = self._guard.verdict.reading.loss
        self._metrics = {"loss": mean} if is_good and mean is not None else {}
        return is_good

    def is_past(self, step: int | None) -> bool:
        """Whether `step` would name the start of the program's step, although the state has moved on from there."""
        is_named = self.step is not None and step in (self.step, None) and not self._is_restored
        return is_named and (self._has_stepped or (self.is_running and self._has_fetched()))

    def before_save(self, step: int | None, *, is_save: bool) -> None:
        """The program itself is about to checkpoint `step`. If that ends the running step, the guard records it."""
        if self.is_past(step):
            raise UsageError(
                f"step {self.step} has begun, so a checkpoint of step {step} would resume wrongly; steps count from 0, "
                "so call save(step + 1) at the end of the loop's body"
            )
        if self.is_running and self.step is not None and step == self.step + 1:
            self._is_saved |= is_save
            if self._guard is not None:
                self._guard.record_step()

    def note_left(self, step: int | None) -> None:
        """A `for` has ended in `step`. An error on one rank may be the cause, so nothing here is collective."""
        if step == self.step and self._is_unsaved and not self._is_stepping and not self._is_closed:
            if self._has_stepped and self._guard is not None:
                self._guard.record_step()
            with suppress(RuntimeError):  # the device has failed
                self._left_with = Fingerprint(self._engine.state)

    def save_what_is_left(self, ckpt: Saving) -> None:
        """Collective. After a `break`, save the updates that no checkpoint has, if the state is still as it was."""
        if self.left_at is None or self._engine.is_closed or self._engine.preemption is not None:
            return
        is_unsaved, found = self._is_unsaved, self._left_with
        own = [self.left_at, is_unsaved, not is_unsaved or (found is not None and found.still_holds())]
        steps, are_unsaved, are_as_left = zip(*self._engine.gather("ending the loop", own), strict=True)
        if not any(are_unsaved):
            return
        self.step, why = None, "the state may have changed since"
        try:
            if all(are_as_left):
                ckpt.save(max(steps), metrics=self._metrics)
                return
        except UsageError as error:
            why = str(error)
        if self._engine.rank == 0:
            _log.warning("step %d, at which the loop was left, is not saved: %s. Save before break", max(steps), why)

    def note_restore(self) -> None:
        self._is_restored = True

    def close(self) -> None:
        self.is_running, self._is_closed = False, True

    @property
    def _is_unsaved(self) -> bool:
        return self.left_at is not None and self._updated > (self._engine.step or 0)

    def _run(self, ckpt: Saving, step: int, guard: StepGuard | None) -> Generator[int, None, None]:
        engine = self._engine
        if self._has_fetched():
            raise UsageError(
                "a batch was fetched before its step began, so a resume would pass over one; "
                "put the steps first, as in zip(ckpt.steps(total), loader.endless())"
            )
        if step >= self._total or ckpt.should_stop():
            return
        self._guard, hooks = guard, around_steps(self._before_update, self._after_update)
        try:
            self._begin(step)
            while not self._is_closed:
                step = step if guard is None else guard.start_step(step)
                self._has_checked = self._has_stepped = self._is_saved = self._is_restored = self._is_stepping = False
                self._has_fetched, self._left_with, self._metrics = self._positions.watch(), None, {}
                if step < self._total:
                    self._gradients.mark()
                    self.step, self.is_running = step, True
                    yield step
                    if self._is_closed:
                        break
                    self.step, self.is_running = None, False
                if self._is_restored:
                    self._begin(step := engine.step or 0)
                    continue
                step = min(step + 1, self._total)
                is_whole = step == self._total or not self._is_accumulating()
                if guard is not None and guard.end_step(step, is_last=step == self._total, is_whole=is_whole):
                    step = self._last_kept = self._updated = guard.roll_back(through=ckpt.restore)
                elif is_whole:
                    self._keep(ckpt, step)
                if ckpt.should_stop(step if is_whole else None) or step == self._total:
                    return
            raise UsageError("this loop has ended, since its Checkpointer was closed or steps was called again")
        finally:
            self._guard, self.is_running = None, False
            for hook in hooks:
                hook.remove()

    def _begin(self, step: int) -> None:
        self._gradients, self._last_kept, self._updated = Gradients(self._engine), step, 0
        if self._guard is not None:
            self._guard.begin(step)

    def _before_update(self, optimizer: Optimizer) -> None:
        self._has_stepped = self._is_stepping = True
        self._updated = self._updated if self.step is None else self.step + 1

    def _after_update(self, optimizer: Optimizer) -> None:
        self._is_stepping = False

    def _is_accumulating(self) -> bool:
        """Whether gradients are waiting for a later step's update. No checkpoint holds gradients, so none is taken."""
        is_vetoed = self._guard is not None and self._guard.verdict.is_vetoed
        if self._has_stepped or is_vetoed or not self._gradients.optimizers or not self._gradients.are_new():
            self._accumulated = 0
        else:
            self._accumulated += 1
        return 0 < self._accumulated < _MAX_ACCUMULATED

    def _keep(self, ckpt: Saving, step: int) -> None:
        every, last, self._last_kept = self._save_every, self._last_kept, step
        if self._is_saved or ckpt.should_stop():
            return
        # A multiple of `every` may have been left out, or have been in the middle of an accumulation.
        if step == self._total or (every is not None and step // every > last // every):
            ckpt.save(step, metrics=self._metrics)
        elif self._engine.options.memory:
            ckpt.snapshot(step, metrics=self._metrics)
