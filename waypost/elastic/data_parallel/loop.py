"""A worker's side of a data-parallel loop: joining generations, and keeping its replica like the others."""

from math import isfinite
from typing import Any, NoReturn

import torch
from xxhash import xxh3_128_digest

from waypost.checkpoint.torch_compat.optimizers import device_type_of, is_mid_step
from waypost.elastic.data_parallel.freezing import Freezing
from waypost.elastic.data_parallel.step import ReplicaStep
from waypost.elastic.protocol import messages as said
from waypost.elastic.protocol.assignment import Assignment
from waypost.elastic.worker.base_loop import DIVERGENCE_EVERY, BaseLoop
from waypost.elastic.worker.batches import Batches, shares
from waypost.elastic.worker.buckets import signature_of
from waypost.elastic.worker.checkpoint_client import Writer
from waypost.elastic.worker.controller_client import Abort, ControllerClient
from waypost.elastic.worker.divergence import Divergence
from waypost.elastic.worker.gradients import Habits, Overlapped, Reducer
from waypost.elastic.worker.group import Group
from waypost.elastic.worker.healing import digest_of, heal
from waypost.elastic.worker.rollback import BufferCopy
from waypost.elastic.worker.tracked import Tracked
from waypost.elastic.worker.tree_sum import TreeSum
from waypost.elastic.worker_main import fail, failure_of, report
from waypost.errors import UsageError


class Loop(BaseLoop):
    group: Group

    def __init__(
        self, assignment: Assignment, client: ControllerClient, state: dict[str, Any], batches: Batches, total: int
    ) -> None:
        super().__init__(assignment, client, state, batches, total)
        self.habits, self._writer = Habits(), Writer(assignment, client, state)
        # A group whose other members may still be reading what this one has sent.
        self._lingering: Group | None = None
        self._divergence, self._freezing = Divergence(state), Freezing(state)
        # The names of the last step's metrics that were not finite.
        self._bad_metrics: set[str] = set()
        self._reducer: Reducer | None = None
        self._copies: dict[str, BufferCopy] = {}
        # What the reducer was made for.
        self._layout = b""
        # The last step that this worker committed and no optimizer applied.
        self._skipped: int | None = None
        # Each gradient scaler, and its scale at the last commit.
        self._scales: list[tuple[torch.amp.GradScaler, torch.Tensor]] = []

    def finish(self, has_returned: bool = False) -> None:
        if self.is_released:
            return
        self._settle_last()
        self._leave_group()
        while self._holds and not self.is_released:
            self._await_orders(done=True)
        self._writer.close()

    def fail(self, error: BaseException) -> NoReturn:
        """If the replica is whole, this worker stays to save it or hand it over, since it may be the last that can."""
        number = self.number if self.place else None
        try:
            if self._roll_back_to_boundary():
                report(self.client, failure_of(error, number, keeps_state=True))
                self._leave_group(Abort())
                while True:
                    self._await_orders(done=False)
            self.client.enter(said.PATIENT)
            self._writer.close()
        finally:
            # Whatever else has gone wrong meanwhile, it is the first error that the user needs.
            fail(self.client, error, number)

    def buffers(self, purpose: str) -> BufferCopy:
        if purpose not in self._copies:
            self._copies[purpose] = BufferCopy(self.tracked)
        return self._copies[purpose]

    def reducer(self) -> Reducer:
        """For the parameters that are trained now. Nothing is sent until it is known that all ranks train the same."""
        self._refresh()
        parameters = self.tracked.trained()
        if self._reducer is None or self._reducer.signature != signature_of(parameters):
            self._drop_reducer()
            if self.deterministic:
                self._reducer = TreeSum(parameters, self.group, self.client)
            else:
                self._reducer = Overlapped(parameters, self.group, self.client, self.habits)
        if not self._layout:
            reduced = {*map(id, parameters)}
            self._idle = [parameter for parameter in self.tracked.parameters if id(parameter) not in reduced]
            for parameter in self._idle:  # one that has just been frozen may still have its last gradient
                parameter.grad = None
            forms = [(p.shape, p.dtype, p.is_cpu) if id(p) in reduced else None for p in self.tracked.parameters]
            self._layout = xxh3_128_digest(repr((self.batches, forms, self.buffers("shared").forms)).encode())
        self.group.agree_on(self._layout, self.number)
        return self._reducer

    def check_before_commit(self) -> None:
        """Refuse what would let the replicas drift apart."""
        if any(scaler.is_enabled() and is_mid_step(scaler) for scaler in self.tracked.scalers):
            raise UsageError("scaler.unscale_() comes after step.commit(), and scaler.update() ends every step")
        if unreduced := [parameter for parameter in self._idle if parameter.grad is not None]:
            if not {*map(id, unreduced)}.isdisjoint(map(id, self.tracked.trainable)):
                raise UsageError("a parameter was unfrozen inside the loop over step.microbatches(); do it before")
            for parameter in unreduced:
                parameter.grad = None
            self._warn(
                "gradients dropped",
                "a tracked module has gradients but no tracked optimizer, so they are dropped; "
                "track its optimizer, or run it under torch.no_grad()",
            )
        if not self.has_stepped:
            self.check_scheduler()

    def has_skipped_update(self) -> bool:
        """Whether this worker committed the step before this one, and the program stepped no optimizer for it."""
        if not self.tracked.optimizers or self._skipped != self.number - 1:
            return False
        # A scaler that has lowered its scale has passed over the step on purpose.
        return not any(scaler.get_scale() < before for scaler, before in self._scales)

    def ready_scalers(self) -> None:
        """A gradient scaler sets itself up at its first loss, and a worker with no microbatch has seen none."""
        enabled = (scaler for scaler in self.tracked.scalers if scaler.is_enabled())
        self._scales = [(scaler, scaler.scale(torch.ones((), device=device_type_of(scaler)))) for scaler in enabled]

    def _digest(self) -> str:
        return digest_of(Tracked(self.state))

    def _diverged(self) -> list[str]:
        return self._divergence.diverged()

    def _disown(self) -> None:
        self._holds = False

    def _roll_back_to_boundary(self) -> bool:
        """Whether the state is now exactly that of a step boundary.

        Between a commit and the end of the loop's body it is not, since nothing tells how much of the update is done.
        """
        if not self._holds or self.is_released:
            return False
        step, self._step = self._step, None
        return step is None or (not step.committed and not step._roll_back())

    def _refresh(self) -> None:
        if not self.tracked.is_current():
            self.tracked, self._copies, self._layout = Tracked(self.state), {}, b""

    def _new_step(self) -> ReplicaStep:
        self._refresh()
        digest = digest_of(self.tracked) if self._compare else ""
        return ReplicaStep(self, shares(self.batches.count, self.group.size, self._speeds), digest)

    def _after_commit(self, decision: said.Commit) -> None:
        self._skipped, before = None if self._is_applied else decision.step, self._bad_metrics
        self._bad_metrics = {name for name, value in decision.metrics.items() if not isfinite(value)}
        # Looking costs a pass over the weights. A loss that is not finite is the sign that it is worth it.
        if self._bad_metrics - before or (self._bad_metrics and self.number % DIVERGENCE_EVERY == 0):
            self._check_finite()
        if decision.save and self.group.rank == 0:
            self._save(decision.save)
        if decision.regroup:
            self._leave_group()

    def _await_orders(self, done: bool) -> None:
        client = self.client
        self._drain_device()
        client.enter(said.BETWEEN_STEPS)
        client.send(said.Ready(self.number if self._holds else None, done, self._fault))
        self._fault = ""
        while isinstance(order := client.receive(), said.Save):
            self._save(order)
        if self._lingering is not None:
            self._lingering.close(broken=False)
            self._lingering = None
        if isinstance(order, said.Restore):
            client.enter(said.SETUP)
            (self.number, metrics), self._holds = self._writer.restore(self._order()), True
            self._freezing.restore(metrics)
        elif isinstance(order, said.Release):
            self._release(order)
        elif isinstance(order, said.Form):
            self._join(order)

    def _join(self, form: said.Form) -> None:
        client = self.client
        # A replica that is odd or out of date must not claim the state again if this heal is cut short.
        self._holds = form.seat.rank < form.seat.sources
        try:
            client.enter(said.RENDEZVOUS)
            self.group = Group(self._assignment, client, form, all_to_all=self.deterministic)
            self._in_group = True
            client.enter(said.HEAL)
            nbytes = heal(self.state, self.group, range(form.seat.sources), self._writer)
        except Abort as abort:
            self._leave_group(abort)
            return
        self.number, self._holds = form.step, True
        self._compare, self._speeds = form.compare, {}
        client.send(said.Joined(form.generation, nbytes))
        if form.purpose == said.TRAIN:
            self.place = self.group.rank, self.group.size
            self._writer.prepare(will_save=self.group.rank == 0)
        else:
            self._lingering, self._in_group = self.group, False

    def _leave_group(self, abort: Abort | None = None) -> None:
        self._fault = abort.fault if abort else self._fault
        self._drop_reducer()
        # An abandoned call may still write into it.
        self._copies.pop("shared", None)
        if self._in_group:
            self._in_group = False
            self.group.close(broken=abort is not None)

    def _drop_reducer(self) -> None:
        if self._reducer is not None:
            self._reducer.close()
            self._reducer, self._layout = None, b""

    def _save(self, order: said.Save) -> None:
        assert self._holds and order.step == self.number
        self._writer.save(order, self._metrics | self._order() | self._freezing.as_metrics())
