"""A pipeline worker's loop: joining generations, taking its layers, and saving together with the other stages."""

from collections.abc import Callable
from functools import partial
from math import isfinite, nan
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from msgspec.structs import replace

from waypost.checkpoint.device import streams
from waypost.elastic.pipeline.connections import CopierPool, Inbox
from waypost.elastic.pipeline.layer_runner import LayerRunner
from waypost.elastic.pipeline.layers import MODEL, OPTIMIZER, LocalLayers
from waypost.elastic.pipeline.reducer import NcclGroups, StageReducer
from waypost.elastic.pipeline.step import PipelineStep, Stage, StageBuffers
from waypost.elastic.pipeline.transport import P2PTransport
from waypost.elastic.protocol import messages
from waypost.elastic.protocol.config import WorkerConfig
from waypost.elastic.protocol.plans import LayerInventory, StoredCheckpoint
from waypost.elastic.protocol.rollbacks import ListRoot, first_term_of, next_step
from waypost.elastic.worker.base_loop import DIVERGENCE_EVERY, BaseLoop
from waypost.elastic.worker.batches import BatchSchedule
from waypost.elastic.worker.checkpoint_client import CheckpointClient
from waypost.elastic.worker.controller_client import Abort, ControllerClient
from waypost.elastic.worker.group import connect_store
from waypost.elastic.worker.orphan_board import Version
from waypost.elastic.worker.step import StepAttempt
from waypost.elastic.worker.tracked import TrackedState
from waypost.errors import CorruptError, MismatchError, NotFoundError, PeerError, StateError, UsageError, WaypostError
from waypost.recovery.guard import from_lineage
from waypost.runtime.memory import headroom

T = TypeVar("T")
_CUT_SHORT = "it was cut short, since the workers had to regroup"


class PipelineLoop(BaseLoop):
    _rolls_back = True
    # Of the current generation.
    _step: int  # that its layers are at. `number` differs in a worker that has left its loop
    _form: messages.Form
    _groups: NcclGroups

    def __init__(
        self, client: ControllerClient, state: dict[str, Any], batches: BatchSchedule, total: int, runner: LayerRunner
    ) -> None:
        self.layers = runner.layers
        _check_tracked(state, self.layers)
        super().__init__(client, state, batches, total)
        self._checkpoints = CheckpointClient(client, {**state, OPTIMIZER: self.layers.optimizer})
        self.stage = Stage(runner, client)
        self._inbox, self._downloads = Inbox(client, self._config.secret, self.device), CopierPool(self.device)
        if self.device.type == "cuda":
            # Workers that share a GPU each see all that is free on it.
            memory = int(streams.free_bytes(self.device) * min(self._config.gpus, 1))
        else:
            memory = (headroom() or (1 << 62, ""))[0]
        description, is_on_cpu = self.layers.spec.description, self.device.type == "cpu"
        description = replace(description, digest=repr((description.digest, batches, total, sorted(state))))
        # For the next `Ready`. It also notes what this worker has found at the root since the last one.
        self._inventory = LayerInventory(description, batches.count, self._inbox.port, memory, is_on_cpu)
        self._agreements, self._saved_step = 0, -1
        self._bad_steps = 0  # how many steps in a row have had a loss or gradients that were not finite
        self._has_returned = False
        self._is_checked = False  # whether the layers have been looked through since the worker was last in a group
        # Whether `Pipeline.state_dict` has sent this worker's layers to rank 0, whose value is then the job's.
        self.gave_model_away = False
        # An abort that came outside a step. The next step then starts out aborted.
        self._interruption: Abort | None = None

    @property
    def attempt(self) -> StepAttempt | None:
        """The step that the loop's body is running."""
        return None if self._was_left else self._attempt

    @property
    def has_ended(self) -> bool:
        return self.is_released or self._was_left

    def collectively(self, work: Callable[[], T]) -> T | None:
        """Run a collective call between steps or after the last one. Return None if the generation is over."""
        attempt = self._attempt
        is_aborted = attempt is not None and attempt.abort is not None and attempt.decision is None
        if not self._in_group or self._interruption or is_aborted:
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
        """As `collectively`, but an abort gives NaN on every rank or on none, as a `break` may depend on the value."""
        if not self._in_group:
            return nan
        client, transport, self._agreements = self.client, self.stage.transport, self._agreements + 1
        key = f"agreement {self._agreements}"

        def share() -> None:
            value = work()
            if transport.rank == 0:
                client.send(messages.Share(transport.generation, key, value.hex().encode()))
            client.wait_until(lambda: bool(client.shared(transport.generation, key)), transport.generation)

        self.collectively(share)
        found = client.shared(transport.generation, key)
        client.forget(key)
        return float.fromhex(found[0].decode()) if found else nan

    def finish(self, has_returned: bool = False) -> None:
        """Wait for the last save. Unless the loop was left by `break`, a rollback may leave it with steps to redo."""
        if self.is_released:
            if self._in_group:
                self.stage.transport.begin("returning from the function")
                self.stage.transport.announce_call()
            return
        # A step that is still open means that the loop was left, but something holds its iterator open.
        self._was_left |= self._attempt is not None
        self._has_returned = has_returned
        self._end_last_step()
        while not self.is_released and (self._was_left or self.number >= self._total):
            if self._in_group:
                self._leave_after_saves(waits_for_all=True)
            self._await_orders(done=True)

    def parts(self) -> tuple[dict[int, Version], int]:
        return dict(self.layers.versions), self.layers.shared + 1

    def save_parts(self, step: int, parts: list[int], group: Any, term: int) -> None:
        state, metrics = self.layers.named_state([*dict.fromkeys([*parts, self.layers.shared])]), self._metrics
        parent = self.stage.plan.parent if group is None or group.rank() == 0 else None
        self._checkpoints.save_now(state, group, term, step, metrics | self._sample_order, self.stage.lineage, parent)

    def _stays_after(self, error: BaseException) -> bool:
        """If the job has a root, stay even without layers: this worker may have the only snapshot of another stage."""
        if not (self.rank_and_size and self._config.checkpoint) or self.is_released or isinstance(error, PeerError):
            return False
        attempt, self._attempt, self._was_left = self._attempt, None, True
        if attempt is None:
            history = self._checkpoints.history
            is_intact = all(next_step(history, step) == self.number for step, _ in self.layers.versions.values())
        else:  # after a commit, the update may be half done
            is_intact = not attempt.committed and not attempt.roll_back()
        if not is_intact:
            self._discard_state()
        return True

    def _digest(self) -> str:
        return repr([self.layers.digest(layer) for layer in self.layers.held if layer in self.layers.modules])

    def _diverged(self) -> list[str]:
        return [name for layer in self.layers.held for name in self.layers.diverged(layer)]

    def _discard_state(self) -> None:
        for layer in [*self.layers.modules, self.layers.shared]:  # the snapshots stay
            self.layers.drop(layer)

    def _before_optimizer(self, optimizer: torch.optim.Optimizer, *arguments: Any) -> None:
        super()._before_optimizer(optimizer, *arguments)
        if optimizer is self.layers.optimizer:
            self.stage.guard.check_committed()

    def _new_step(self, attempt: StepAttempt) -> PipelineStep:
        step = PipelineStep(attempt, self, self.stage, self._speeds, self._compare)
        # The others may not have been interrupted, and a `break` at the top of the loop must be reached by all.
        attempt.abort = self._interruption or attempt.abort
        return step

    def _end_step(self) -> None:
        super()._end_step()
        if self._retry is not None and self._retry.regroup:
            self._leave_after_saves(waits_for_all=False)

    def _after_commit(self, decision: messages.Commit) -> None:
        stage = self.stage
        assert decision.outcome is not None
        self.layers.advance((self.number, stage.transport.generation))
        stage.mover.keep_only(decision.outcome.kept)
        stage.steps_taken, self._step = stage.steps_taken + 1, self.number
        self._order_snapshot(decision.outcome.snapshot)
        self._bad_steps = 0 if decision.skipped or isfinite(stage.loss + stage.gradient_norm) else self._bad_steps + 1
        if self._bad_steps % DIVERGENCE_EVERY == 1:
            self._check_finite()
        # A root whose only checkpoint is not finite could not be resumed. Later ones are checked in the background.
        is_first = self._config.policy.guard is not None and stage.plan.parent is None and self._saved_step < 0
        try:
            if decision.save and (not is_first or self._check_finite()):
                self._save()
        except Abort as abort:
            self._interruption = self._interruption or abort
        if decision.regroup:
            self._leave_after_saves(waits_for_all=False)
        elif stage.steps_taken == 1 and self._config.checkpoint and not decision.save:
            self.collectively(self._prepare_to_save)

    def _order_snapshot(self, is_due: bool) -> None:
        """Have the next step begin with a snapshot. If a layer is not finite, the controller aborts that step."""
        self.stage.mover.is_due = is_due and (self._config.policy.guard is None or self._check_finite())

    def _prepare_to_save(self) -> None:
        """Open the engine after a generation's first step, when no recovery waits and the optimizer has its state."""
        self.stage.transport.barrier("between steps")
        self._open_checkpoints()

    def _leave_after_saves(self, waits_for_all: bool) -> None:
        """Finish the saves and leave. `waits_for_all` keeps the revoke that follows from aborting a slower rank."""
        try:
            if self._interruption is not None:
                raise self._interruption
            self._finish_saves(is_last=waits_for_all and self._saved_step == self._step)
            if waits_for_all:
                self.stage.transport.barrier("leaving the loop")
        except Abort as abort:
            self._leave_group(abort)
        else:
            self._leave_group()

    def _next_order(self, done: bool) -> messages.ToWorker:
        if self._config.policy.guard is not None and not self._is_checked:
            spoilt = [*self._inventory.spoilt, *self.stage.mover.discard_spoilt()]
            self._inventory, self._is_checked = replace(self._inventory, spoilt=spoilt), True
        copies = self.stage.mover.copies()
        inventory = replace(self._inventory, copies=copies, has_left=self._was_left, has_returned=self._has_returned)
        self.client.send(messages.Ready(self.number, done, self._fault, inventory=inventory))
        self._fault, self._inventory = "", replace(self._inventory, stored=None, root_error="", damaged="")
        order = self.client.receive()
        self._checkpoints.abort(PeerError(_CUT_SHORT))
        if isinstance(order, ListRoot):
            self._list_root(order)
        return order

    def _restore(self, order: messages.RestoreState) -> None:
        """Only look at the root. The controller decides who loads which layers, and says so in the next plan."""
        try:
            if order.verify:
                self._checkpoints.verify(order.verify, *order.share)
            elif (found := self._checkpoints.newest(order.damaged)) is not None:
                url, manifest = found
                self.layers.check_fits(url, manifest)
                step, sample_order = manifest.step or 0, self._sample_order
                self._checkpoints.warn_if_order_changed(step, manifest.metrics, sample_order)
                metrics = {name: value for name, value in manifest.metrics.items() if name not in sample_order}
                recoveries = [event for event in manifest.lineage.events if "guard" not in event]
                stored = StoredCheckpoint(step, url, recoveries, metrics, from_lineage(manifest.lineage))
                self._inventory = replace(self._inventory, stored=stored)
        except (MismatchError, UsageError):
            raise
        except WaypostError as error:
            damaged = order.verify if isinstance(error, CorruptError | NotFoundError) else ""
            self._inventory = replace(self._inventory, root_error=str(error), damaged=damaged)

    def _load(self, url: str, state: dict[str, Any], *, has_shared: bool) -> None:
        try:
            self._checkpoints.load_part(url, state, has_shared=has_shared)
        except MismatchError as error:
            raise MismatchError(f"{url} does not fit this pipeline: {error}") from None
        except WaypostError as error:
            # This worker must not fail, since the layers that it has are still needed.
            damaged = url if isinstance(error, CorruptError | NotFoundError) else ""
            self._inventory = replace(self._inventory, damaged=damaged)
            raise Abort(str(error)) from None

    def _join(self, form: messages.Form) -> None:
        client, plan = self.client, form.plan
        assert plan is not None
        rank, layout, stage = form.position.rank, plan.layout, self.stage
        stage.transport = transport = P2PTransport(client, self._inbox, self._downloads, form)
        self._form, self._groups, self._in_group = form, NcclGroups(), True
        stage.plan, stage.lineage, stage.steps_taken, self._step = plan, plan.lineage, 0, form.step
        stage.mover.discard_abandoned(plan.rollbacks)
        client.line, self._is_checked = form.line, False
        stage.loss = nan if plan.loss is None else plan.loss
        # A worker that has left its loop stays at its step, by which the controller tells whether that step stands.
        self.number, self._has_state = self.number if self._was_left else form.step, True
        self._compare, self._speeds, self._metrics, self._agreements = form.compare, {}, plan.metrics, 0
        owes_save = form.save is not None
        try:
            transport.learn_addresses(plan.addresses, plan.passes_to)
            # Connect first, since moving layers keeps some workers busy for longer than their peers would wait.
            self._groups.connect(client, form, self.layers.spec)
            nbytes = stage.mover.execute(plan, transport, partial(self._load, plan.url))
            if rank < layout.size:
                self._set_up_stage()
                self._inventory = replace(self._inventory, spoilt=[])
                self._order_snapshot(plan.snapshot)
                if owes_save:
                    owes_save = False
                    self._save()
                    self._finish_saves(is_last=form.purpose == messages.FINISH or self._has_returned)
            client.send(messages.Joined(form.generation, nbytes))
            if form.purpose == messages.FINISH:
                client.enter(messages.MEETING)
                order = client.receive(form.generation)
                assert isinstance(order, messages.Release)
                self._release(order)
        except Abort as abort:
            if owes_save and rank == 0:
                client.send(messages.Saved(form.step, error=_CUT_SHORT))
            self._leave_group(abort)
            return
        if form.purpose == messages.TRAIN:
            self.rank_and_size = rank, layout.size
        elif form.purpose != messages.FINISH:
            self._leave_group()

    def _set_up_stage(self) -> None:
        layers, layout, transport = self.layers, self.stage.plan.layout, self.stage.transport
        self.client.enter(messages.SETUP)
        own = layout.stages[next(at for at, ranks in enumerate(layout.replicas) if transport.rank in ranks)]
        ends = (layer for layer in (0, layers.shared - 1) if transport.rank in layout.holders_of(layer))
        layers.arrange(own, sorted({*own, *ends}), self.stage.plan.lineage)
        modules = [layers.modules[layer] for layer in layers.held]
        self.tracked = TrackedState({**self.state, MODEL: modules, OPTIMIZER: layers.optimizer})
        self.stage.reducer = StageReducer(layers, layout, transport, self._groups, self.deterministic)
        self.stage.buffers = StageBuffers(layers, layout, transport, self.deterministic)
        self.client.enter(messages.BETWEEN_STEPS)

    def _leave_group(self, abort: Abort | None = None) -> None:
        self._fault, self._interruption = abort.fault if abort else self._fault, None
        if self._in_group:
            self._in_group = False
            self.stage.mover.abandon_snapshot()
            self._groups.close(broken=abort is not None)
            self.stage.transport.close(broken=abort is not None)

    def _open_checkpoints(self) -> None:
        """Collective. Open the engine, which reserves and pins its staging memory while the stages train."""
        connect = partial(_process_group, self._config, self._form, self.stage.plan.layout.size)
        state = self.layers.named_state([*self.layers.own, self.layers.shared])
        try:
            self._checkpoints.open(state, connect, self.stage.transport.run_abandonable)
        except (StateError, UsageError):
            raise
        except WaypostError as error:
            raise Abort(str(error)) from None

    def _save(self) -> None:
        """Collective. Save in the background. Rank 0 tells the controller how the save ends."""
        stage, transport, step = self.stage, self.stage.transport, self._step
        is_first, self._saved_step = transport.rank == 0, step
        try:
            transport.check()
            self._open_checkpoints()
            parent = stage.plan.parent if is_first else None
            term = first_term_of(self._form.line) + transport.generation
            self._checkpoints.begin_writing(term, parent, transport.run_abandonable)
            self._checkpoints.save(step, self._metrics | self._sample_order, stage.lineage, reports=is_first)
        except (StateError, UsageError):
            raise
        except (WaypostError, Abort) as error:
            fault = error.fault if isinstance(error, Abort) else str(error)
            if is_first:
                self.client.send(messages.Saved(step, error=fault or _CUT_SHORT))
            if not self._checkpoints.is_writing:
                raise Abort(fault) from None

    def _finish_saves(self, is_last: bool) -> None:
        """Wait for the pending saves, which need every member. After the last, what only the guard holds can go."""
        self._checkpoints.fence()
        self._checkpoints.close(self.stage.transport.run_abandonable, is_saved=is_last)


def _process_group(config: WorkerConfig, form: messages.Form, size: int) -> Any:
    """A group with a store and no backend, which is all that the stages need to save together."""
    try:
        return vars(dist)["ProcessGroup"](connect_store(config, form), form.position.rank, size) if size > 1 else None
    except RuntimeError as error:
        raise PeerError(f"cannot reach the driver's store: {str(error).partition(chr(10))[0]}") from None


def _check_tracked(state: dict[str, Any], layers: LocalLayers) -> None:
    # The pipeline's optimizer is tracked anyway.
    for key in [key for key, value in state.items() if value is layers.optimizer]:
        del state[key]
    if used := sorted(state.keys() & {MODEL, OPTIMIZER}):
        raise UsageError(f"a pipeline saves its layers as {MODEL!r} and {OPTIMIZER!r}; track {used[0]} by another name")
    tracked = TrackedState(state)
    tracked.check()
    if any(scaler.is_enabled() for scaler in tracked.scalers):
        raise UsageError("a pipeline takes no GradScaler, since its stages would skip different steps; use bfloat16")
    if any(optimizer is not layers.optimizer for optimizer in tracked.optimizers):
        raise UsageError("a pipeline sums only its layers' gradients, so it can have no other optimizer")
