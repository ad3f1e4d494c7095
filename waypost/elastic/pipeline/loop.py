"""A pipeline worker's way from one generation to the next."""

from collections.abc import Callable
from functools import partial
from math import isfinite, nan
from typing import Any, NoReturn, TypeVar

import torch
from msgspec.structs import replace

from waypost.checkpoint.device import streams
from waypost.checkpoint.state.start import start_of
from waypost.elastic.pipeline.buffers import Buffers
from waypost.elastic.pipeline.collectives import Groups
from waypost.elastic.pipeline.copying import Copiers
from waypost.elastic.pipeline.guard import StageGuard
from waypost.elastic.pipeline.layers import MODEL, OPTIMIZER, Layers
from waypost.elastic.pipeline.moving import Mover
from waypost.elastic.pipeline.passes import Passes
from waypost.elastic.pipeline.root import Root
from waypost.elastic.pipeline.step import StageStep
from waypost.elastic.pipeline.summing import Sums
from waypost.elastic.pipeline.transport import P2PTransport
from waypost.elastic.pipeline.wiring import Inbox
from waypost.elastic.protocol import messages as said
from waypost.elastic.protocol.assignment import Assignment
from waypost.elastic.protocol.plans import LayerInventory, Plan, Stored
from waypost.elastic.worker.base_loop import DIVERGENCE_EVERY, BaseLoop
from waypost.elastic.worker.batches import Batches
from waypost.elastic.worker.controller_client import Abort, ControllerClient
from waypost.elastic.worker.tracked import Tracked
from waypost.elastic.worker_main import fail, failure_of, report
from waypost.errors import MismatchError, PeerError, UsageError, WaypostError
from waypost.runtime.memory import headroom

T = TypeVar("T")


class StageLoop(BaseLoop):
    # Of the present generation.
    group: P2PTransport
    _groups: Groups
    plan: Plan
    sums: Sums
    buffers: Buffers

    def __init__(
        self,
        assignment: Assignment,
        client: ControllerClient,
        state: dict[str, Any],
        batches: Batches,
        total: int,
        passes: Passes,
    ) -> None:
        self.layers, self.passes = passes.layers, passes
        _check_tracked(state, self.layers)
        super().__init__(assignment, client, state, batches, total)
        start = start_of({**state, OPTIMIZER: self.layers.optimizer})
        self.mover, self._root = Mover(self.layers, client), Root(assignment, client, start)
        self.guard = StageGuard(self.layers)
        self._inbox, self._downloads = Inbox(client, assignment.secret, self.device), Copiers(self.device)
        self._memory = _memory_of(self.device, assignment.gpus)
        blueprint = self.layers.recipe.blueprint
        self._blueprint = replace(blueprint, digest=repr((blueprint.digest, batches, total, sorted(state))))
        # Of the last committed step.
        self.loss = self.gradient_norm = nan
        self.steps_taken = self._agreements = 0
        self._form: said.Form
        self._lineage: list[dict[str, Any]] = []
        self._stored: Stored | None = None
        self._root_error = ""
        # How many steps in a row have had a loss or gradients that were not finite.
        self._bad_steps = 0
        self._has_returned = False
        # What ended the generation outside a step, until the loop comes round.
        self._interruption: Abort | None = None

    @property
    def step(self) -> StageStep | None:
        return self._step if isinstance(self._step, StageStep) and not self._was_left else None

    @property
    def has_ended(self) -> bool:
        return self.is_released or self._was_left

    def collectively(self, work: Callable[[], T]) -> T | None:
        """Between steps or after the last. None if the generation is over."""
        step = self._step
        if not self._in_group or self._interruption or (step is not None and step._abort is not None):
            return None
        phase = self.client.phase
        try:
            return work()
        except Abort as abort:
            self._interruption = abort
            return None
        finally:
            self.client.enter(phase)

    def unanimously(self, work: Callable[[], float]) -> float:
        """NaN on every rank or on none, since a scheduler or a `break` may go by it."""
        if not self._in_group:
            return nan
        client, mesh, self._agreements = self.client, self.group, self._agreements + 1
        key = f"agreement {self._agreements}"

        def share() -> None:
            value = work()
            if mesh.rank == 0:
                client.send(said.Share(mesh.generation, key, value.hex().encode()))
            client.wait_until(lambda: bool(client.shared(mesh.generation, key)), mesh.generation)

        self.collectively(share)
        found = client.shared(mesh.generation, key)
        client.forget(key)
        return float.fromhex(found[0].decode()) if found else nan

    def take_outcome(self, decision: said.Commit) -> None:
        assert decision.outcome is not None
        self.loss, self.gradient_norm = decision.outcome.loss, decision.outcome.gradient_norm
        self._lineage = self._lineage if decision.outcome.lineage is None else decision.outcome.lineage

    def finish(self, has_returned: bool = False) -> None:
        """Unless it has left by `break`, it may come back with steps to redo."""
        if self.is_released:
            if self._in_group:
                self.group.begin("returning from the function")
                self.group.tell()
            return
        # Whatever still holds the loop's iterator has kept it from being closed.
        self._was_left |= self._step is not None
        self._has_returned = has_returned
        self._settle_last()
        while not self.is_released and (self._was_left or self.number >= self._total):
            if self._in_group:
                self._part(meets=True)
            self._await_orders(done=True)

    def fail(self, error: BaseException) -> NoReturn:
        """With a root, this worker stays until what it has is saved or handed over, since no other may have it."""
        number = self.number if self.place else None
        try:
            if self.place and self._assignment.checkpoint and not self.is_released and not isinstance(error, PeerError):
                if not self._return_to_boundary():
                    self._disown()
                report(self.client, failure_of(error, number, keeps_state=True))
                self._was_left = True
                self._leave_group(Abort())
                while True:
                    self._await_orders(done=False)
        finally:
            # Whatever else has gone wrong meanwhile, it is the first error that the user needs.
            fail(self.client, error, number)

    def _return_to_boundary(self) -> bool:
        """Whether the layers are now exactly what their versions say.

        Between a commit and the end of the loop's body they are not, since the update may be half done.
        """
        step, self._step = self._step, None
        if step is None:
            return all(version[0] == self.number for version in self.layers.versions.values())
        return not step.committed and not step._roll_back()

    def _digest(self) -> str:
        return repr([self.layers.digest(layer) for layer in self.layers.held if layer in self.layers.modules])

    def _diverged(self) -> list[str]:
        return self.layers.diverged()

    def _disown(self) -> None:
        self.layers.drop_all()

    def _before_optimizer(self, optimizer: torch.optim.Optimizer, *arguments: Any) -> None:
        super()._before_optimizer(optimizer, *arguments)
        if optimizer is self.layers.optimizer:
            self.guard.check_committed()

    def _new_step(self) -> StageStep:
        step = StageStep(self, self._speeds, self._compare)
        # The others may not have been interrupted, and a `break` at the top of the loop must be reached by all.
        step._abort = self._interruption or step._abort
        return step

    def _after_commit(self, decision: said.Commit) -> None:
        assert decision.outcome is not None
        self.layers.advance((self.number, self.group.generation))
        self.mover.drop_older_snapshots()
        self.mover.is_due, self.steps_taken = decision.outcome.snapshot, self.steps_taken + 1
        self._bad_steps = 0 if isfinite(self.loss + self.gradient_norm) else self._bad_steps + 1
        if self._bad_steps % DIVERGENCE_EVERY == 1:
            self._check_finite()
        try:
            if decision.save:
                self._save()
        except Abort as abort:
            self._interruption = self._interruption or abort
        if decision.regroup:
            self._part(meets=False)
        elif self.steps_taken == 1 and self._assignment.checkpoint and not decision.save:
            self.collectively(self._prepare_to_save)

    def _prepare_to_save(self) -> None:
        """After a generation's first step, so that no recovery waits for it and the optimizer has all its state."""
        self.group.begin("between steps")
        self.group.gather(None)
        self._root.open(self._form, self.group, self._saved_state())

    def _part(self, meets: bool) -> None:
        """If it `meets` the others first, none is cut short by the controller's word that the loop has been left."""
        try:
            if self._interruption is not None:
                raise self._interruption
            self._root.finish(self.group)
            if meets:
                self.group.begin("leaving the loop")
                self.group.gather(None)
        except Abort as abort:
            self._leave_group(abort)
        else:
            self._leave_group()

    def _await_orders(self, done: bool) -> None:
        client, layers = self.client, self.layers
        self._drain_device()
        client.enter(said.BETWEEN_STEPS)
        stock = LayerInventory(
            self._blueprint,
            self.batches.count,
            self._inbox.port,
            self._memory,
            layers.device.type == "cpu",
            self.mover.copies(),
            self._stored,
            self._root_error,
            self._root.damaged,
            self._was_left,
            self._has_returned,
        )
        client.send(said.Ready(self.number, done, self._fault, stock=stock))
        self._fault, self._stored, self._root_error, self._root.damaged = "", None, "", ""
        order = client.receive()
        self._root.abandon()
        if isinstance(order, said.Restore):
            self._survey(order)
        elif isinstance(order, said.Release):
            self._release(order)
        elif isinstance(order, said.Form):
            self._join(order)

    def _survey(self, order: said.Restore) -> None:
        self.client.enter(said.SETUP)
        try:
            if order.verify:
                self._root.verify(order.verify, *order.share)
            else:
                self._stored = self._root.survey(order.damaged, self.layers.recipe.names, [*self.state], self._order())
        except (MismatchError, UsageError):
            raise
        except WaypostError as error:
            self._root_error = str(error)

    def _join(self, form: said.Form) -> None:
        client, assignment, plan = self.client, self._assignment, form.plan
        assert plan is not None
        rank, layout = form.seat.rank, plan.layout
        mesh = P2PTransport(
            client, self._inbox, self._downloads, assignment.secret, form.generation, rank, form.seat.size
        )
        self.group, self._groups = mesh, Groups()
        self._form, self.plan, self._in_group, self._lineage = form, plan, True, plan.lineage
        # One that has broken out stays at its step, by which the controller tells whether that still stands.
        self.number, self._holds = self.number if self._was_left else form.step, True
        self._compare, self._speeds, self.steps_taken, self.mover.is_due = form.compare, {}, 0, plan.snapshot
        self._metrics, self.loss, self._agreements = plan.metrics, nan if plan.loss is None else plan.loss, 0
        owes_save = form.save is not None
        try:
            mesh.learn_addresses(plan.addresses, plan.passes_to)
            # Before the layers move, which keeps some workers far longer than their peers would wait to connect.
            self._groups.connect(assignment, client, form, self.layers.recipe)
            nbytes = self.mover.carry_out(plan, mesh, partial(self._root.fill, plan.url))
            if rank < layout.size:
                self._take_place()
            if owes_save and rank < layout.size:
                owes_save = False
                self._save()
                self._root.finish(mesh)
            client.send(said.Joined(form.generation, nbytes))
            if form.purpose == said.FINISH:
                client.enter(said.MEETING)
                order = client.receive(form.generation)
                assert isinstance(order, said.Release)
                self._release(order)
        except Abort as abort:
            if owes_save:
                self._root.excuse(mesh, form.step)
            self._leave_group(abort)
            return
        if form.purpose == said.TRAIN:
            self.place = rank, layout.size
        elif form.purpose != said.FINISH:
            self._leave_group()

    def _take_place(self) -> None:
        layers, layout, mesh = self.layers, self.plan.layout, self.group
        self.client.enter(said.SETUP)
        own = next(stage for stage, ranks in zip(layout.stages, layout.replicas, strict=True) if mesh.rank in ranks)
        ends = (layer for layer in (0, layers.shared - 1) if mesh.rank in layout.holders_of(layer))
        layers.arrange(own, sorted({*own, *ends}), self.plan.lineage)
        self.tracked = Tracked(
            {**self.state, MODEL: [layers.modules[at] for at in layers.held], OPTIMIZER: layers.optimizer}
        )
        self.sums = Sums(layers, layout, mesh, self._groups, self.deterministic)
        self.buffers = Buffers(layers, layout, mesh, self.deterministic)
        self.client.enter(said.BETWEEN_STEPS)

    def _leave_group(self, abort: Abort | None = None) -> None:
        self._fault, self._interruption = abort.fault if abort else self._fault, None
        if self._in_group:
            self._in_group = False
            self.mover.abandon_snapshot()
            self._groups.close(broken=abort is not None)
            self.group.close(broken=abort is not None)

    def _saved_state(self) -> dict[str, Any]:
        return self.layers.named_state([*self.layers.own, self.layers.shared])

    def _save(self) -> None:
        state, step = self._saved_state(), self._form.step + self.steps_taken
        self._root.save(self._form, self.group, step, state, self._metrics | self._order(), self._lineage)


def _check_tracked(state: dict[str, Any], layers: Layers) -> None:
    # The pipeline's optimizer is tracked anyway.
    for key in [key for key, value in state.items() if value is layers.optimizer]:
        del state[key]
    if taken := sorted(state.keys() & {MODEL, OPTIMIZER}):
        raise UsageError(
            f"a pipeline saves its layers as {MODEL!r} and {OPTIMIZER!r}; track {taken[0]} by another name"
        )
    tracked = Tracked(state)
    tracked.check()
    if any(scaler.is_enabled() for scaler in tracked.scalers):
        raise UsageError("a pipeline takes no GradScaler, since its stages would skip different steps; use bfloat16")
    if any(optimizer is not layers.optimizer for optimizer in tracked.optimizers):
        raise UsageError("a pipeline sums only its layers' gradients, so it can have no other optimizer")


def _memory_of(device: torch.device, gpus: float) -> int:
    if device.type == "cuda":
        # Workers that share a GPU each see all that is free on it.
        return int(streams.free_bytes(device) * min(gpus, 1))
    return (headroom() or (1 << 62, ""))[0]
