"""`Checkpointer.steps`: the loop that saves, takes snapshots, ends for a preemption and rolls back."""

import operator
from collections.abc import Generator, Iterator, Mapping
from typing import Any, Protocol, Self

from torch.optim import Optimizer

from waypost.checkpoint.engine import Engine
from waypost.checkpoint.guarding.positions import DataPositions
from waypost.checkpoint.guarding.step_guard import StepGuard
from waypost.checkpoint.guarding.verdict import Gradients
from waypost.checkpoint.reports import RestoreReport, SaveHandle
from waypost.checkpoint.torch_compat.optimizers import around_steps
from waypost.errors import UsageError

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

    def __init__(self, numbers: Generator[int, None, None], count: int) -> None:
        self._numbers, self._count = numbers, count

    def __iter__(self) -> Self:
        return self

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
        # Within the step: whether an optimizer has stepped, and whether the program has saved its result or restored.
        self._has_stepped = self._is_saved = self._is_restored = False
        # For how many steps gradients have been waiting for the optimizer.
        self._accumulated = 0

    @property
    def left_at(self) -> int | None:
        """The live state's step, if the program has left the loop in the middle and has restored nothing since."""
        if self.step is None or self._is_restored:
            return None
        return max(self.step + self._has_stepped, self._engine.step or 0)

    @property
    def has_unsaved_update(self) -> bool:
        return self._has_stepped and self.left_at not in (None, self._engine.step)

    def steps(self, ckpt: Saving, start: int, guard: StepGuard | None) -> Steps:
        numbers = self._run(ckpt, start, guard, DataPositions(self._engine, None).marks())
        return Steps(numbers, max(self._total - start, 0))

    def check(self, loss: Any, grad_norm: Any) -> bool:
        return self._guard is None or self._guard.check(loss=loss, grad_norm=grad_norm)

    def before_save(self, step: int | None, *, is_save: bool) -> None:
        """The program itself is about to checkpoint `step`. If that ends the running step, the guard records it."""
        if self.is_running and self.step is not None and step == self.step + 1:
            self._is_saved |= is_save
            if self._guard is not None:
                self._guard.record_step()

    def note_restore(self) -> None:
        self._is_restored = True

    def close(self) -> None:
        self.is_running, self._is_closed = False, True

    def _run(
        self, ckpt: Saving, step: int, guard: StepGuard | None, marks: dict[str, Any]
    ) -> Generator[int, None, None]:
        engine = self._engine
        if DataPositions(engine, None).marks() != marks:
            raise UsageError(
                "a batch was fetched before its step began, so a resume would pass over one; "
                "put the steps first, as in zip(ckpt.steps(total), loader.endless())"
            )
        if step >= self._total or ckpt.should_stop():
            return
        self._guard, hooks = guard, around_steps(self._note_optimizer_step, lambda _: None)
        try:
            self._begin(step)
            while not self._is_closed:
                step = step if guard is None else guard.start_step(step)
                self._has_stepped = self._is_saved = self._is_restored = False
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
                    step = self._last_kept = guard.roll_back(through=ckpt.restore)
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
        self._gradients, self._last_kept = Gradients(self._engine), step
        if self._guard is not None:
            self._guard.begin(step)

    def _note_optimizer_step(self, optimizer: Optimizer) -> None:
        self._has_stepped = True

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
        verdict = None if self._guard is None else self._guard.verdict
        loss = None if verdict is None or verdict.is_vetoed else verdict.reading.loss
        metrics = None if loss is None else {"loss": loss}
        if self._is_saved or ckpt.should_stop():
            return
        # A multiple of `every` may have been left out, or have been in the middle of an accumulation.
        if step == self._total or (every is not None and step // every > last // every):
            ckpt.save(step, metrics=metrics)
        elif self._engine.options.memory:
            ckpt.snapshot(step, metrics=metrics)
