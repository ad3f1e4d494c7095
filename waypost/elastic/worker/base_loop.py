"""Going from one step to the next, which a data-parallel loop and a pipeline do alike."""

import gc
import inspect
from abc import ABC, abstractmethod
from collections.abc import Generator
from typing import Any, NoReturn

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from waypost.checkpoint.device import streams
from waypost.checkpoint.torch_compat.optimizers import has_scheduler
from waypost.elastic.protocol import messages as said
from waypost.elastic.protocol.assignment import Assignment
from waypost.elastic.worker.batches import BEFORE, Batches, seed_generators
from waypost.elastic.worker.controller_client import Abort, ControllerClient
from waypost.elastic.worker.device_watch import DeviceWatch
from waypost.elastic.worker.leaving import is_left_on_purpose
from waypost.elastic.worker.rank_zero import RankZeroObjects
from waypost.elastic.worker.step import Step
from waypost.elastic.worker.tracked import Tracked
from waypost.elastic.worker_main import fail
from waypost.errors import StateError, UsageError, some_of

# While one of a step's numbers stays NaN or infinite, the weights are looked at once in this many steps.
DIVERGENCE_EVERY = 100


class BaseLoop(ABC):
    def __init__(
        self, assignment: Assignment, client: ControllerClient, state: dict[str, Any], batches: Batches, total: int
    ) -> None:
        self.client, self.state, self.batches, self.deterministic = client, state, batches, assignment.deterministic
        self.tracked, self._names = Tracked(state), {*state}
        self.tracked.check()
        # ReduceLROnPlateau leaves no trace on its optimizer, so it is looked for among all objects.
        self._with_plateau = [value.optimizer for value in gc.get_objects() if type(value) is ReduceLROnPlateau]
        # The steps that its state has been through, if it holds the job's state at all.
        self.number, self._holds = 0, False
        self.has_stepped = self.is_released = self._was_left = False
        self.place: tuple[int, int] | None = None
        self._assignment, self._total = assignment, total
        self._in_group = self._compare = False
        self._fault = ""
        # The hash of the weights when the loop was left, if its last step is saved only once the function has ended.
        self._digest_when_left = ""
        self._speeds: dict[int, float] = {}
        self._metrics: dict[str, float] = {}
        # The tracked parameters whose gradients are not reduced.
        self._idle: list[torch.Tensor] = []
        self._warned: set[str] = set()
        self._step: Step | None = None
        # Whether an optimizer has stepped in this step. A step's number here would recompile a compiled optimizer.
        self._is_applied = False
        self._hooks = [
            register_optimizer_step_pre_hook(self._before_optimizer),
            register_optimizer_step_post_hook(self._after_optimizer),
        ]
        self.device, timeout = torch.device(assignment.device), assignment.policy.heartbeat_timeout
        self._watch = DeviceWatch(self.device, client, timeout) if self.device.type == "cuda" else None

    def steps(self, rank_zero: RankZeroObjects) -> Generator[Step, None, None]:
        while not self.is_released:
            if self._holds and self.number >= self._total:
                self.finish()
            elif not self._in_group:
                # The controller may end a worker that waits for orders at any time.
                rank_zero.flush()
                self._await_orders(done=False)
                if self.place and self.place[0] != 0:
                    rank_zero.close()
            else:
                self._step = step = self._new_step()
                self._is_applied = False
                self.client.enter(said.BETWEEN_STEPS)
                try:
                    yield step
                except GeneratorExit:
                    self._was_left = True
                    if not step._failed and not self.is_released:
                        self._on_leaving(is_left_on_purpose(inspect.currentframe()))
                    raise
                if step._failed:
                    raise _caught_outside(step)
                self._settle()

    @abstractmethod
    def finish(self, has_returned: bool = False) -> None:
        """Once the loop has ended: see the last step saved. `has_returned` if the function has ended too."""

    def fail(self, error: BaseException) -> NoReturn:
        """Once the function has raised."""
        fail(self.client, error, self.number if self.place else None)

    def check_scheduler(self) -> None:
        is_scheduled = any(
            has_scheduler(optimizer) or optimizer in self._with_plateau for optimizer in self.tracked.optimizers
        )
        if is_scheduled and not self.tracked.has_scheduler:
            raise UsageError(
                "an optimizer has a scheduler that is not tracked, which a newcomer or a resume would begin afresh; "
                "pass it to job.track()"
            )

    @abstractmethod
    def _await_orders(self, done: bool) -> None: ...

    @abstractmethod
    def _new_step(self) -> Step: ...

    @abstractmethod
    def _after_commit(self, decision: said.Commit) -> None:
        """The step has been applied."""

    @abstractmethod
    def _leave_group(self, abort: Abort | None = None) -> None: ...

    @abstractmethod
    def _digest(self) -> str:
        """A hash of the weights that this worker has."""

    @abstractmethod
    def _diverged(self) -> list[str]:
        """The names of the weights that have turned into NaN or infinity."""

    @abstractmethod
    def _disown(self) -> None:
        """Never offer this worker's state for a save or a hand-over."""

    def _on_leaving(self, on_purpose: bool) -> None:
        if on_purpose:
            # The code after the loop may change the weights, take long or fail, so the last step is saved first.
            try:
                self.finish()
            except Exception as error:  # Python would only print an error that is raised while a generator is closed.
                self.fail(error)
        elif self._assignment.checkpoint:
            self._digest_when_left = self._digest()

    def _drain_device(self) -> None:
        """Before saying `Ready`, which a worker with a dead GPU must not. Close the groups first."""
        if self._watch is not None:
            self.client.enter(said.STEP)
            streams.synchronize(self.device)

    def _check_finite(self) -> None:
        if names := self._diverged():
            self._disown()
            raise StateError(
                f"the training has diverged: after {self.number} step(s), {some_of(names)} hold NaN or infinity; mend "
                "the cause, and a job with checkpoint= resumes from its last finite checkpoint"
            )

    def _settle(self) -> None:
        step = self._step
        assert step is not None
        if not step._entered:
            raise UsageError(f"step {step.number} was passed over; every step needs `with step:` and step.commit()")
        if (decision := step._decision) is None:
            if step._abort is None:
                raise _caught_outside(step)
            if written := step._roll_back():
                self._warn(
                    "not rolled back",
                    f"{written} parameter(s) or large tensor(s) were written to in the aborted step {step.number}, "
                    "and are not rolled back; change them only once step.committed",
                )
            self._step = None
            self._leave_group(step._abort)
            return
        if step._failed and self.tracked.optimizers and not self._is_applied:
            raise _caught_outside(step)
        self._step, self.number, self.has_stepped = None, self.number + 1, True
        self._compare, self._speeds, self._metrics = decision.compare, decision.speeds, decision.metrics
        if self.state.keys() != self._names:
            changed = some_of(sorted(map(str, self.state.keys() ^ self._names)))
            raise UsageError(f"job.state has gained or lost {changed}; give job.track() every name, with a first value")
        self._after_commit(decision)

    def _settle_last(self) -> None:
        """Count the step in which the loop was left, and refuse a state that is not fit to be the job's last."""
        if self._digest_when_left and self._digest_when_left != self._digest():
            self._disown()
            raise UsageError(
                "the weights were changed after the loop was left, so its last step cannot be saved; leave the loop "
                "with `break` or `return`, which save it at once"
            )
        if self._step is not None and self._step._entered:
            if self._step._abort is not None:
                self._warn(
                    "left after an abort",
                    f"the loop was left after step {self.number} was aborted, so that step never counted; "
                    "break only if step.committed",
                )
            self._settle()
        if self._holds:
            self._check_finite()

    def _release(self, order: said.Release) -> None:
        self.is_released, self.place = True, (order.rank, order.world_size)
        for hook in self._hooks:
            hook.remove()
        if self._watch is not None:
            self._watch.close()
        self.client.enter(said.BETWEEN_STEPS)
        seed_generators(self.batches.seed, self.number, BEFORE)

    def _order(self) -> dict[str, float]:
        return {"samples": self.batches.samples, "global_batch": self.batches.global_batch, "seed": self.batches.seed}

    def _warn(self, kind: str, warning: str) -> None:
        """Once for each kind, and from one rank."""
        if kind not in self._warned and self.place and self.place[0] == 0:
            self._warned.add(kind)
            self.client.send(said.Note(kind, {}, warning))

    def _before_optimizer(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        step = self._step
        if step is None or self._was_left:
            return
        if not any(optimizer is known for known in self.tracked.optimizers):
            held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
            if held.isdisjoint(map(id, self.tracked.parameters)):
                return
            if any(optimizer.state.values()) or not held.isdisjoint(id(p) for p in self._idle if p.requires_grad):
                raise UsageError(
                    f"this {type(optimizer).__name__} steps tracked parameters but is not tracked itself, so a "
                    "newcomer would lack it; pass it to job.track()"
                )
        if not step.committed:
            raise UsageError("optimizer.step() comes after step.commit(), and outside the block only if step.committed")

    def _after_optimizer(self, *_: Any) -> None:
        self._is_applied |= self._step is not None and self._step.committed and not self._was_left


def _caught_outside(step: Step) -> UsageError:
    return UsageError(f"an error in step {step.number} was caught outside `with step:`; a step cannot be skipped")
