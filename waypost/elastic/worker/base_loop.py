"""The base of a data-parallel loop and a pipeline: following the controller's orders, and handing out steps."""

import dis
import gc
import inspect
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from functools import partial
from types import FrameType
from typing import Any, NamedTuple, NoReturn

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from waypost.checkpoint.device import streams
from waypost.checkpoint.torch_compat.optimizers import has_scheduler
from waypost.elastic.protocol import gathers, messages
from waypost.elastic.protocol.rollbacks import ListRoot, NotFinite, RootListing, next_step
from waypost.elastic.worker.audits import Auditor
from waypost.elastic.worker.batches import BatchSchedule, LoadedBatches
from waypost.elastic.worker.checkpoint_client import CheckpointClient
from waypost.elastic.worker.controller_client import Abort, ControllerClient, failure_of
from waypost.elastic.worker.device_watch import DeviceWatch
from waypost.elastic.worker.orphan_board import Version
from waypost.elastic.worker.step import BEFORE, Step, StepAttempt, seed_generators
from waypost.elastic.worker.tracked import StepUndoLog, TrackedState
from waypost.errors import StateError, UsageError, WaypostError, some_of

# While one of a step's numbers stays NaN or infinite, the weights are checked once in this many steps.
DIVERGENCE_EVERY = 100
_NAMES_SENT = 8
# The instruction by which `break` and `return` drop a loop's iterator. It cannot raise, so no error is unwinding
# there. A loop that runs out uses other instructions. This holds on Python 3.11 to 3.14.
_DROPS_ITERATOR = dis.opmap["POP_TOP"]


class RankZeroObjects(dict[object, Any]):
    """The objects of `job.on_rank_zero` that this worker has made since it became rank 0."""

    def flush(self) -> None:
        for made in self.values():
            if callable(flush := getattr(made, "flush", None)) and not getattr(made, "closed", False):
                flush()

    def close(self) -> None:
        with ExitStack() as stack:
            for made in self.values():
                if callable(close := getattr(made, "close", None)):
                    stack.callback(close)
            self.clear()


class Standing(NamedTuple):
    """Where a loop stands, for the thread that saves its state if the driver dies."""

    has_state: bool  # the job's state, or a part of it, that the root may lack
    attempt: StepAttempt | None
    was_left: bool
    saving: int | None  # the step of a save that is under way


class BaseLoop(ABC):
    """A worker's state machine. In a generation it runs steps; otherwise it sends `Ready` and awaits an order."""

    _checkpoints: CheckpointClient
    _rolls_back = False  # whether the controller's guard deals with a state that is not finite

    def __init__(self, client: ControllerClient, state: dict[str, Any], batches: BatchSchedule, total: int) -> None:
        config = client.config
        self.client, self.state, self.batches, self.deterministic = client, state, batches, config.deterministic
        self.tracked, self._names = TrackedState(state), {*state}
        self.tracked.check(is_sharded=bool(client.replica))
        # ReduceLROnPlateau leaves no trace on its optimizer, so it is looked for among all objects.
        self._with_plateau = [value.optimizer for value in gc.get_objects() if type(value) is ReduceLROnPlateau]
        # How many steps the worker's state has been through, and whether it has the job's state at all.
        self.number, self._has_state = 0, False
        # `is_released`: the controller has let it run the code after the loop. `_was_left`: by `break` or an error.
        self.has_stepped = self.is_released = self._was_left = False
        self.rank_and_size: tuple[int, int] | None = None
        self._config, self._total = config, total
        # What the order of the samples depends on. Every checkpoint records it.
        self._sample_order = {"samples": batches.samples, "global_batch": batches.global_batch, "seed": batches.seed}
        self._loaded: LoadedBatches | None = None
        self._in_group = self._compare = False
        self._fault = ""  # what broke the last group, for the next `Ready`
        # The hash of the weights when the loop was left, if its last step is saved only once the function has ended.
        self._digest_when_left = ""
        self._speeds: dict[int, float] = {}
        self._metrics: dict[str, float] = {}
        self.unreduced: list[torch.Tensor] = []  # the tracked parameters whose gradients are not reduced
        self._warned: set[str] = set()
        self._attempt: StepAttempt | None = None
        self._retry: messages.Retry | None = None  # the guard's order for the next attempt
        self._was_vetoed = False  # the present step has been
        # Whether an optimizer has stepped in this step. A step's number here would recompile a compiled optimizer.
        self._is_applied = False
        self._hooks = [
            register_optimizer_step_pre_hook(self._before_optimizer),
            register_optimizer_step_post_hook(self._after_optimizer),
        ]
        self.device, timeout = torch.device(config.device), config.policy.heartbeat_timeout
        self.auditor = Auditor(client, self.device)
        # A sharded replica's GPUs wait for each other anywhere in a step, and are watched as in restart mode.
        is_watched = self.device.type == "cuda" and not client.replica
        self._watch = DeviceWatch(self.device, client, timeout) if is_watched else None

    @property
    def attempt(self) -> StepAttempt | None:
        """The step that the loop's body is running."""
        return self._attempt

    def load_from(self, loaded: LoadedBatches) -> None:
        """Hand out a loader's batches in place of indices. The loader checks by itself that its order is unchanged."""
        self._loaded, self._sample_order = loaded, {}

    def steps(self, rank_zero: RankZeroObjects) -> Generator[Step, None, None]:
        while not self.is_released:
            if self._is_at_end():
                self.finish()
            elif not self._in_group:
                # The controller may end a worker that waits for orders at any time.
                rank_zero.flush()
                self._await_orders(done=False)
                if self.rank_and_size and self.rank_and_size[0] != 0:
                    rank_zero.close()
            else:
                step = self._new_step(attempt := self._new_attempt())
                self._attempt, self._is_applied = attempt, False
                self.client.enter(messages.BETWEEN_STEPS)
                try:
                    yield step
                except GeneratorExit:
                    self._was_left = True
                    if not attempt.failed and not self.is_released:
                        self._on_left(is_left_on_purpose(inspect.currentframe()))
                    raise
                if attempt.failed:
                    raise _caught_outside(attempt)
                self._end_step()

    @abstractmethod
    def finish(self, has_returned: bool = False) -> None:
        """After the loop, wait until the last step is saved. `has_returned` if the function has ended too."""

    def fail(self, error: BaseException) -> NoReturn:
        """Report the function's error. If this worker has state that others may lack, it stays to pass that on."""
        step = self.number if self.rank_and_size else None
        try:
            if self._stays_after(error):
                self.client.report(failure_of(error, step, keeps_state=True))
                self._leave_group(Abort())
                while True:
                    self._await_orders(done=False)
        finally:
            # Whatever else has gone wrong meanwhile, it is the first error that the user needs.
            self.client.fail(error, step)

    def reshard(self) -> None:  # noqa: B027
        """Put a sharded model's own parameters back in place of the copies that a forward pass has gathered."""

    def any_rank(self, flag: bool) -> bool:
        """Collective in a sharded replica. Whether `flag` is true on any of its ranks."""
        return flag

    def standing(self) -> Standing:
        has_state = self._has_state and not self.is_released
        return Standing(has_state, self._attempt, self._was_left, self._checkpoints.pending_step)

    @abstractmethod
    def parts(self) -> tuple[dict[int, Version], int]:
        """The parts of the job's state that this worker has, by their numbers, and how many there are in all."""

    @abstractmethod
    def save_parts(self, step: int, parts: list[int], group: Any, term: int) -> None:
        """With no driver: save these parts together with the other ranks of `group`, and wait for the commit."""

    def check_scheduler(self) -> None:
        optimizers = self.tracked.optimizers
        is_scheduled = any(has_scheduler(optimizer) or optimizer in self._with_plateau for optimizer in optimizers)
        if is_scheduled and not self.tracked.has_scheduler:
            raise UsageError(
                "an optimizer has a scheduler that is not tracked, which a newcomer or a resume would begin afresh; "
                "pass it to job.track()"
            )

    @abstractmethod
    def _next_order(self, done: bool) -> messages.ToWorker:
        """Send `Ready`, and wait for the controller's answer."""

    @abstractmethod
    def _restore(self, order: messages.RestoreState) -> None: ...

    @abstractmethod
    def _join(self, form: messages.Form) -> None: ...

    @abstractmethod
    def _new_step(self, attempt: StepAttempt) -> Step: ...

    @abstractmethod
    def _stays_after(self, error: BaseException) -> bool:
        """Roll back as far as possible, and return whether this worker has state to save or hand over."""

    @abstractmethod
    def _after_commit(self, decision: messages.Commit) -> None:
        """Do what the commit ordered, such as a save, now that the program has applied the step."""

    @abstractmethod
    def _leave_group(self, abort: Abort | None = None) -> None: ...

    @abstractmethod
    def _digest(self) -> str:
        """A hash of the weights that this worker has."""

    @abstractmethod
    def _diverged(self) -> list[str]:
        """The names of the weights that have turned into NaN or infinity."""

    @abstractmethod
    def _discard_state(self) -> None:
        """Never offer this worker's state for a save or a hand-over."""

    def _is_at_end(self) -> bool:
        return self._has_state and self.number >= self._total

    def _new_attempt(self) -> StepAttempt:
        phase = messages.STEP if self.has_stepped else messages.FIRST_STEP
        # First, so that a rollback also takes back the loader's turn to the next epoch.
        undo_log, loaded = StepUndoLog(self.state, self.tracked), self._loaded
        batches = self.batches if loaded is None else loaded.next_schedule(self.batches)
        retry, self._retry = self._retry, None
        new_undo_log = partial(StepUndoLog, self.state, self.tracked)
        attempt = StepAttempt(self.client, batches, self.number, phase, undo_log, loaded, retry, new_undo_log)
        attempt.is_audit = self.auditor.begins_pass(self.number, retry)
        return attempt

    def _on_left(self, on_purpose: bool) -> None:
        if on_purpose:
            # The code after the loop may change the weights, take long or fail, so the last step is saved first.
            try:
                self.finish()
            except Exception as error:  # Python would only print an error that is raised while a generator is closed.
                self.fail(error)
        elif self._config.checkpoint:
            self._digest_when_left = self._digest()

    def _await_orders(self, done: bool) -> None:
        """Carry out the controller's next order. The worker's groups must be closed."""
        if self._watch is not None:
            # A worker with a dead GPU must not say that it is ready.
            self.client.enter(messages.STEP)
            streams.synchronize(self.device)
        self.client.enter(messages.BETWEEN_STEPS)
        self.client.tell_place()
        order = self._next_order(done)
        if isinstance(order, messages.RestoreState):
            self.client.enter(messages.SETUP)
            self._restore(order)
        elif isinstance(order, messages.Release):
            self._release(order)
        elif isinstance(order, messages.Form):
            self.client.generation, self._retry = order.generation, None
            self._checkpoints.history, self._was_vetoed = order.history, False
            self._join(order)
            self.client.line = order.line

    def _check_finite(self, is_sudden: bool = False) -> bool:
        """Whether the state is finite. If not, tell the controller before the next vote, or without a guard fail."""
        if (names := self._diverged()) and self._rolls_back and self._config.policy.guard is not None:
            self.client.send(NotFinite(self.number, names[:_NAMES_SENT], is_sudden))
        elif names:
            self._discard_state()
            raise StateError(
                f"the training has diverged: after {self.number} step(s), {some_of(names)} hold NaN or infinity; mend "
                "the cause, and a job with checkpoint= resumes from its last finite checkpoint"
            )
        return not names

    def _list_root(self, order: ListRoot) -> None:
        self.client.enter(messages.PATIENT)
        try:
            if order.plan is not None:
                self._checkpoints.abandon_after(order.plan.to, order.term, order.plan)
            self.client.send(RootListing(self._checkpoints.stored_steps()))
        except WaypostError as error:
            self.client.send(RootListing(error=str(error)))

    def _pass_left_out(self) -> None:
        """Go past the steps that a rollback has left out, and past their data."""
        before, self.number = self.number, next_step(self._checkpoints.history, self.number)
        if self.number > before and self._loaded is not None:
            self.client.enter(messages.PATIENT)  # a stream is read for it
            self._loaded.skip(self.number - before)
            self.client.enter(messages.BETWEEN_STEPS)

    def _end_step(self) -> None:
        """After the loop's body: count a step that was committed or skipped, and roll back any other."""
        attempt = self._attempt
        assert attempt is not None
        if not attempt.entered:
            raise UsageError(f"step {attempt.number} was passed over; every step needs `with step:` and step.commit()")
        if (decision := attempt.decision) is None:
            if attempt.abort is None:
                raise _caught_outside(attempt)
            if written := attempt.roll_back():
                self.warn(
                    "not rolled back",
                    f"{written} parameter(s) or large tensor(s) were written to in the aborted step {attempt.number}, "
                    "and are not rolled back; change them only once step.committed",
                )
            self._attempt = None
            if (veto := attempt.veto) is None:
                self._leave_group(attempt.abort)
            else:
                self._retry, self._compare = veto, veto.compare or (attempt.is_audit and self._compare)
                if self._rolls_back and not attempt.is_audit and not self._was_vetoed:
                    self._was_vetoed = True
                    self._check_finite(is_sudden=True)
            return
        if attempt.failed and self.tracked.optimizers and not self._is_applied:
            raise _caught_outside(attempt)
        self._attempt, self.number, self.has_stepped = None, self.number + 1, self.has_stepped or attempt.committed
        self._checkpoints.follow(decision.history)
        self._pass_left_out()
        self.client.place = self.client.generation, self.number, gathers.BEFORE_STEP
        self._compare, self._speeds, self._metrics = decision.compare, decision.speeds, decision.metrics
        if self.state.keys() != self._names:
            changed = some_of(sorted(map(str, self.state.keys() ^ self._names)))
            raise UsageError(f"job.state has gained or lost {changed}; give job.track() every name, with a first value")
        # A spike that is committed may overflow the optimizer's state, and yet leave the weights finite.
        was_vetoed, self._was_vetoed = self._was_vetoed, False
        if self._rolls_back and (decision.check or decision.skipped or was_vetoed):
            self._check_finite(is_sudden=True)
        self._after_commit(decision)

    def _end_last_step(self) -> None:
        """Count the step in which the loop was left, and refuse a state that is not fit to be the job's last."""
        if self._digest_when_left and self._digest_when_left != self._digest():
            self._discard_state()
            raise UsageError(
                "the weights were changed after the loop was left, so its last step cannot be saved; leave the loop "
                "with `break` or `return`, which save it at once"
            )
        if self._attempt is not None and self._attempt.entered:
            if self._attempt.abort is not None and self._attempt.decision is None:
                self.warn(
                    "left after an abort",
                    f"the loop was left after step {self.number} was aborted, so that step never counted; "
                    "break only if step.committed",
                )
            self._end_step()
        if self._has_state:
            self._check_finite()

    def _release(self, order: messages.Release) -> None:
        self.is_released, self.rank_and_size = True, (order.rank, order.world_size)
        self._stop_watching()
        self.client.enter(messages.BETWEEN_STEPS)
        seed_generators(self.batches.seed, self.number, BEFORE)

    def _stop_watching(self) -> None:
        for hook in self._hooks:
            hook.remove()
        if self._watch is not None:
            self._watch.close()
        if self._loaded is not None:
            self._loaded.close()

    def warn(self, kind: str, warning: str) -> None:
        """Log a warning, once for each kind and only from rank 0."""
        if kind not in self._warned and self.rank_and_size and self.rank_and_size[0] == 0:
            self._warned.add(kind)
            self.client.send(messages.Note(kind, {}, warning))

    def _before_optimizer(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        attempt = self._attempt
        if attempt is None or self._was_left:
            return
        if not any(optimizer is known for known in self.tracked.optimizers):
            held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
            if held.isdisjoint(map(id, self.tracked.parameters)):
                return
            if any(optimizer.state.values()) or not held.isdisjoint(id(p) for p in self.unreduced if p.requires_grad):
                raise UsageError(
                    f"this {type(optimizer).__name__} steps tracked parameters but is not tracked itself, so a "
                    "newcomer would lack it; pass it to job.track()"
                )
        if not attempt.committed:
            raise UsageError("optimizer.step() comes after step.commit(), and outside the block only if step.committed")

    def _after_optimizer(self, *_: Any) -> None:
        self._is_applied |= self._attempt is not None and self._attempt.committed and not self._was_left


def _caught_outside(attempt: StepAttempt) -> UsageError:
    return UsageError(f"an error in step {attempt.number} was caught outside `with step:`; a step cannot be skipped")


class StepIterator(Iterator[Step]):
    """What `job.steps` returns. It tells a `break` from an error, though both reach a generator as GeneratorExit."""

    def __init__(self, steps: Generator[Step, None, None]) -> None:
        self._steps, self._was_left = steps, False

    def __next__(self) -> Step:
        if self._was_left:
            raise UsageError("`break` has ended the job's steps; use one loop for all epochs, and see step.epoch")
        return next(self._steps)

    def __iter__(self) -> Iterator[Step]:
        # Each `for` gets a generator of its own, which a `break` closes even if a progress bar still holds this object.
        try:
            while (step := next(self, None)) is not None:
                yield step
        except GeneratorExit:
            if is_left_on_purpose(inspect.currentframe()):
                self._was_left = True
                self._steps.close()
            raise


def is_left_on_purpose(frame: FrameType | None) -> bool:
    """Whether the loop over the generator that runs in `frame` is certain to have ended by `break` or `return`."""
    frame = consumer_of(frame)
    return frame is not None and frame.f_code.co_code[frame.f_lasti] == _DROPS_ITERATOR


def consumer_of(frame: FrameType | None) -> FrameType | None:
    """The frame that loops over the generator which runs in `frame`."""
    # A wrapper such as tqdm is a generator too, and is closed along with it.
    while frame is not None and frame.f_code.co_flags & inspect.CO_GENERATOR:
        frame = frame.f_back
    return frame
