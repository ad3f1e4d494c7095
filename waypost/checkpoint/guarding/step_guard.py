"""The guard of one engine's loop: one verdict on each step for all ranks, and rollbacks."""

import logging
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NoReturn

import msgspec
import torch
from msgspec.structs import replace

from waypost.checkpoint.engine import Engine
from waypost.checkpoint.guarding.positions import DataPositions
from waypost.checkpoint.guarding.verdict import StepVerdict, describe
from waypost.checkpoint.state.containers import members_of
from waypost.checkpoint.state.sources import DataSource
from waypost.checkpoint.torch_compat.optimizers import forget_step
from waypost.errors import CorruptError, DivergenceError, MismatchError, NotFoundError, some_of
from waypost.recovery import divergence, guard
from waypost.recovery.divergence import GuardRollback, Trouble
from waypost.recovery.guard import Guard, GuardState, Reading
from waypost.universal_format.manifest import Lineage

_log = logging.getLogger("waypost")
Restore = Callable[[int], object]


class _LoopNotes(msgspec.Struct, omit_defaults=True):
    """What a loop stores in the lineage beside the `GuardState`."""

    # No rollback goes before this step, at which the program changed the state: it would undo that change.
    oldest: int = 0
    # How often the last step called `check`. Only from that call on is the reading the whole batch's.
    checks: int = 1


class StepGuard:
    """Guards the loop that trains `engine.state`. All calls are collective, and made on the training thread.

    After `begin`, each step is `start_step`, any number of `check`, and `end_step`. Then the loop saves or takes a
    snapshot, unless `end_step` has told it to `roll_back`. The guard keeps the engine's `lineage` and `hold` current.
    `around_copy` is entered while the guard itself takes a checkpoint.
    """

    def __init__(
        self,
        engine: Engine,
        options: Guard,
        sources: Mapping[str, DataSource] | None = None,
        around_copy: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        self._engine, self._options, self._sources, self._around_copy = engine, options, sources, around_copy
        self.state, self._notes = GuardState(), _LoopNotes()
        # For a loop whose losses have no level to follow, as a GAN's: only NaN and infinity count.
        self.only_finite = False
        # For a trainer that keeps its gradient scalers outside the state.
        self.scalers: list[torch.amp.GradScaler] | None = None
        # The step that has started and has not been recorded, and the boundary that the loop has reached.
        self._running: int | None = None
        self._boundary = 0
        # Why `roll_back` is due. Or else the state holds NaN since some unknown step.
        self._trouble: Trouble | None = None
        # While the steps up to this one are done again to find where NaN came in, each is checked at once.
        self._searching_until: int | None = None
        self._searching_from = 0
        # Why the run must not count as finished, which `roll_back` raises.
        self._last_error: DivergenceError | None = None

    def begin(self, step: int, *, copies: bool = True) -> None:
        """Take up the run at `step`, once the state is restored or new. With `copies`, hold that state at once."""
        engine = self._engine
        self.verdict, self._positions = StepVerdict(engine), DataPositions(engine, self._sources)
        self._running, self._searching_until, self._boundary = None, None, step
        self._take_from(engine.lineage)
        is_lazy = any(map(_is_lazy, (member for _, member in members_of(engine.state))))
        ranks = engine.gather("starting the guard", [engine.is_as_restored, is_lazy])
        is_as_restored = all(rank[0] for rank in ranks)
        if not is_as_restored:
            # Until there is a copy, a checkpoint of this step is the one from before the change.
            self._notes.oldest = step if copies else step + 1
        if engine.is_partly_restored:
            # A new head or new data has a loss of its own.
            self.state = guard.restarted(self.state)
        self._holds_in_memory = engine.can_hold_in_memory()
        self._publish()
        # A lazy module cannot be saved until its first forward pass.
        must_wait = not copies or any(rank[1] for rank in ranks)
        # The root has later steps too if the program has restored an earlier one.
        is_in_root = is_as_restored and engine.root_step is not None and engine.root_step >= step
        self._needs_copy, self._first_step = must_wait and not is_in_root, step
        if not must_wait and (self._holds_in_memory or not is_in_root):
            self._copy()

    def is_left_out(self, step: int) -> bool:
        return divergence.left_out_at(self.state, step) is not None

    def start_step(self, step: int) -> int:
        """Call it before the batch is fetched. Returns the step to run, which is a later one if `step` is left out."""
        if (left_out := divergence.left_out_at(self.state, step)) is not None:
            self._positions.move_to(left_out.marks)
            step = left_out.stop
        self._running = step
        self._positions.note(step)
        self.verdict.start()
        return step

    def check(
        self, *, loss: Any = None, grad_norm: Any = None, parameters: Iterable[torch.Tensor] | None = None
    ) -> bool:
        """Whether the step may be applied. Once it has said no, it says so for the rest of the step.

        Without `grad_norm` it measures the gradients of `parameters`, by default those of the state's optimizers.
        """
        verdict = self.verdict
        verdict.scalers = verdict.scalers if self.scalers is None else self.scalers
        verdict.read(self._boundary if self._running is None else self._running, loss, grad_norm, parameters)
        finding = guard.judge(self._options, self.state, self._reading())
        is_whole = verdict.checks >= self._notes.checks
        if guard.is_skipped(self._options, finding) and (finding == guard.NON_FINITE or is_whole):
            verdict.veto()
        return not verdict.is_vetoed

    def cancel_step(self) -> None:
        """Leave no record of the running step, because it has not been taken or another step stands for it."""
        self._running = None

    def record_step(self) -> None:
        """Enter the running step in the lineage, ahead of `end_step`, for a save that is made before that."""
        step, self._running, verdict = self._running, None, self.verdict
        if step is None:
            return
        reading, options, facts = self._reading(), self._options, {}
        if verdict.is_vetoed:
            verdict.undo()
            facts = {"samples": samples} if (samples := self._positions.samples()) else {}
            numbers = describe(reading.as_fields() | facts)
            cause = guard.judge(options, self.state, reading)
            self._report("step skipped", f"step {step} is skipped, as {cause}: {numbers}", step, cause, **facts)
        elif guard.is_skipped(options, guard.judge(options, self.state, reading)):
            reading = Reading()  # a spike in a step with fewer calls of `check` than usual, which has been applied
        if verdict.checks and not verdict.is_vetoed:
            self._notes.checks = verdict.checks
        self.state, self._boundary = guard.record(options, self.state, step, reading, **facts), step + 1
        self._publish()

    def end_step(self, step: int, *, is_last: bool = False, checks_state: bool = False, is_whole: bool = True) -> bool:
        """The state is now that of `step`. True if the loop must call `roll_back`, and must not save.

        `checks_state` looks for NaN in the state at once. A state that lacks gradients which later steps will apply is
        not `is_whole`, and is not copied.
        """
        self.record_step()
        engine, self._boundary, until = self._engine, step, self._searching_until
        trouble = self._trouble = divergence.find_trouble(self.state, step)
        # The state is checked before every rollback, so that its cause does not depend on when a snapshot finds NaN.
        is_due = engine.has_found_non_finite() or checks_state or is_last or trouble is not None or until is not None
        if is_due and not engine.is_finite(step):
            self._trouble = None if until is None else divergence.find_trouble(self.state, step, step)
            return True
        if trouble is not None:
            return True
        if until is not None and step >= until:
            self._searching_until, cause = None, divergence.NON_FINITE_STATE
            self.state = guard.noted(self.state, guard.ROLLBACK, until, cause=cause, to=self._searching_from)
            self._warn(f"the NaN or infinity of step {until} has not come again, so no step is left out")
        self._publish()
        if is_last:
            return self._end_run()
        if self._needs_copy and is_whole:
            self._needs_copy = False
            self._copy()
        return False

    def copy_if_due(self, step: int) -> None:
        """After an `end_step` that the loop follows with neither a save nor a snapshot."""
        last = self._engine.step
        is_due = self._holds_in_memory and divergence.is_copy_due(self.state, step, [] if last is None else [last])
        # A save or snapshot since the start does as well as a first copy.
        if is_due or (self._needs_copy and (last or 0) <= self._first_step):
            self._needs_copy = False
            self._copy()

    def roll_back(self, restore: Restore | None = None, *, through: Callable[..., object] | None = None) -> int:
        """Restore a state from before the trouble, and return its step.

        `restore(step)` must call the engine's, and so must `through(step=, skip=)`, which is for a Checkpointer's.

        Raises:
            DivergenceError: Rolling back has not helped. The last good state is saved.
        """
        engine, trouble, step = self._engine, self._trouble, self._boundary
        self._positions.note(step)
        marks = self._positions.gather(step if trouble is None else trouble.stop)
        skip = self._positions.left_alone(marks)
        restore = restore or (lambda step: (through or engine.restore)(step=step, skip=skip))
        held = {one for one in engine.restorable_steps() if self._notes.oldest <= one < step}
        while True:
            plan = self._plan(trouble, held, marks, restore)
            try:
                self._go_back(plan.to, restore, None if trouble is None else plan)
            except (CorruptError, MismatchError, NotFoundError) as error:
                held.remove(plan.to)
                if not held:
                    raise
                self._warn(f"the run cannot roll back to step {plan.to}: {error}")
            else:
                break
        self._searching_from, self._searching_until = plan.to, step if trouble is None else None
        message = plan.message + f". {some_of(skip)} cannot be rewound, and goes on with new data" * bool(skip)
        left_out = {"left_out": [*plan.left_out]} if plan.left_out else {}
        self._report("rolled back", message, step, plan.cause, to=plan.to, **left_out)
        if engine.options.memory:
            # The run's newest checkpoint must be of this state, in case it ends here.
            with self._around_copy():
                engine.copy_to_memory(plan.to)
        return plan.to

    def release(self) -> None:
        """Hold no state any more, so that the next save drops those that only the guard wanted."""
        self._engine.hold = None

    def close(self) -> None:
        self._running = None

    def _reading(self) -> Reading:
        reading = self.verdict.reading
        return Reading() if self.only_finite and guard.judge(self._options, GuardState(), reading) == "" else reading

    def _take_from(self, lineage: Lineage) -> None:
        self.state, self._notes = (
            guard.from_lineage(lineage),
            msgspec.convert(lineage.guard.get("loop", {}), _LoopNotes),
        )

    def _into(self, lineage: Lineage, state: GuardState) -> Lineage:
        lineage = guard.into_lineage(lineage, state)
        return replace(lineage, guard=lineage.guard | {"loop": msgspec.to_builtins(self._notes)})

    def _publish(self) -> None:
        self._engine.lineage = self._into(self._engine.lineage, self.state)
        self._engine.hold = partial(_to_hold, self.state, self._boundary, self._notes.oldest)

    def _copy(self) -> None:
        self._notes.oldest = min(self._notes.oldest, self._boundary)
        self._publish()
        with self._around_copy():
            if self._holds_in_memory:
                self._engine.copy_to_memory(self._boundary)
            else:
                self._engine.save(self._boundary, temporary=True)

    def _end_run(self) -> bool:
        try:
            divergence.check_ending(self.state, self._boundary)
        except DivergenceError as error:
            self._trouble, self._last_error = divergence.uncured(self.state, self._boundary), error
            return True
        self.release()
        return False

    def _plan(self, trouble: Trouble | None, held: set[int], marks: dict[str, Any], restore: Restore) -> GuardRollback:
        if trouble is None and held:
            step, to = self._boundary, max(held)
            message = f"step {step} holds NaN or infinity; going back to step {to}, to see which step brings it in"
            return GuardRollback(to, divergence.NON_FINITE_STATE, None, message, self.state)
        trouble = trouble or divergence.find_trouble(self.state, self._boundary, self._boundary)
        assert trouble is not None
        error, self._last_error = self._last_error, None
        # If the trouble began before the oldest state that may be used, that one is still worth a try.
        reachable = trouble._replace(start=max(trouble.start, min(min(held, default=0), trouble.stop - 1)))
        try:
            if error is None:
                return divergence.plan_rollback(self._options, self.state, reachable, held, lambda _: marks)
        except DivergenceError as refusal:
            error = refusal
        self._give_up(error, divergence.last_untouched(self.state, trouble, held), restore)

    def _give_up(self, error: DivergenceError, last_good: int | None, restore: Restore) -> NoReturn:
        if last_good is None:
            raise error
        carried = divergence.given_up(self.state, last_good)
        self._go_back(last_good, restore, GuardRollback(last_good, "", None, "", carried))
        with self._around_copy():
            self._engine.save_other(self._engine.state, last_good, None, False).wait()
        saved = f"Step {last_good}, the last good state that was held, is saved at {self._engine.url}"
        raise DivergenceError(f"{error}. {saved}, and a restart resumes from it") from None

    def _go_back(self, step: int, restore: Restore, plan: GuardRollback | None) -> None:
        """Without a `plan` the guard too is as it was at that step."""
        oldest = self._notes.oldest

        def revise(lineage: Lineage) -> Lineage:
            self._take_from(lineage)
            self._notes.oldest = oldest
            self.state = self.state if plan is None else divergence.rolled_back(self.state, plan)
            return self._into(lineage, self.state)

        self._engine.roll_back(step, revise, restore)
        self._boundary = step
        self._publish()
        # The restore may have replaced objects of the state.
        self.verdict, self._positions = StepVerdict(self._engine), DataPositions(self._engine, self._sources)
        self.verdict.gradients.zero()
        for scaler in self.scalers or self.verdict.scalers:
            forget_step(scaler)

    def _report(self, event: str, message: str, step: int, cause: str, **facts: Any) -> None:
        """Warn, and in restart mode tell the job's event log too."""
        self._warn(message)
        self._engine.note_guarded(event, step=step, cause=cause, message=message, **facts)

    def _warn(self, message: str) -> None:
        if self._engine.rank == 0:
            _log.warning("%s", message)


def _to_hold(state: GuardState, step: int, oldest: int, held: Collection[int]) -> set[int]:
    return divergence.states_to_hold(state, step, [one for one in held if one >= oldest])


def _is_lazy(member: Any) -> bool:
    tensors = (*member.parameters(), *member.buffers()) if isinstance(member, torch.nn.Module) else (member,)
    return any(map(torch.nn.parameter.is_lazy, tensors))
