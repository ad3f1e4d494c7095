"""A worker's side of a data-parallel loop: joining generations, and keeping its replica like the others."""

from collections.abc import Mapping
from contextlib import suppress
from math import isfinite
from typing import Any

import torch

from waypost.elastic.data_parallel.copies import HostCopies
from waypost.elastic.data_parallel.healing import heal, refill
from waypost.elastic.data_parallel.reserve import GradientPages, MemoryReserve, missing_slots
from waypost.elastic.data_parallel.step import DataParallelStep, ReplicaState
from waypost.elastic.protocol import messages
from waypost.elastic.protocol.plans import Version
from waypost.elastic.protocol.rollbacks import CopyOrder, ListRoot, Origin, Survey, after_restore
from waypost.elastic.worker.base_loop import DIVERGENCE_EVERY, BaseLoop
from waypost.elastic.worker.batches import BatchSchedule
from waypost.elastic.worker.checkpoint_client import CheckpointClient
from waypost.elastic.worker.controller_client import Abort, ControllerClient
from waypost.elastic.worker.group import AbortableGroup
from waypost.elastic.worker.step import LOSS_NAMES, StepAttempt, shares
from waypost.elastic.worker.tracked import DivergenceCheck, TrackedState, digest_of
from waypost.errors import StateError, UsageError, WaypostError
from waypost.recovery.guard import GuardState

# A float holds this many bits exactly.
_BITS = 48
_PREFIXES = {False: "frozen_mask", True: "unfrozen_mask"}


class DataParallelLoop(BaseLoop):
    _step_class: type[DataParallelStep] = DataParallelStep
    _rolls_back = True

    def __init__(self, client: ControllerClient, state: dict[str, Any], batches: BatchSchedule, total: int) -> None:
        super().__init__(client, state, batches, total)
        self._replica, self._checkpoints = self._new_parts()
        self._checkpoints.note_masks(state)
        # For the optimizers' state that a heal brings. It is let go once this worker has a state, however it got it.
        self._reserve = MemoryReserve()
        self._reserve.touch(missing_slots(self.tracked.optimizers))
        self._gradient_pages = GradientPages(self.tracked.trainable)
        # The group of a hand-over, whose other members may still be reading what this worker has sent.
        self._lingering: AbortableGroup | None = None
        self._divergence, self._frozen_masks = DivergenceCheck(state), FrozenMasks(state)
        self._bad_metrics: set[str] = set()  # the names of the last step's metrics that were not finite
        self.copies = HostCopies(client)
        self._origin: Origin | None = None  # what has just been restored, for the next `Ready`
        self._is_as_set_up = True  # nothing has been restored or healed into the state
        self._has_left = False  # the program is out of its loop, and no rollback can take it back in

    def finish(self, has_returned: bool = False) -> None:
        if self.is_released:
            return
        self._end_last_step()
        self._leave_group()
        self._replica.reserve.clear()
        self._has_left, line = self._was_left or has_returned, self.client.line
        while not self.is_released:
            if not self._has_left and (self._in_group or not self._is_at_end()):
                return  # the job has rolled back, so `steps` goes on
            if not self._has_state and self.client.line == line:
                break
            # One that has left stays after a rollback only to hand the restored state over.
            self._await_orders(done=not self._has_left or self.client.line == line)
        self.copies.keep_only(())
        self._checkpoints.close(is_saved=self.is_released)

    def parts(self) -> tuple[dict[int, Version], int]:
        return {0: (self.number, 0)}, 1

    def save_parts(self, step: int, parts: list[int], group: Any, term: int) -> None:
        self._checkpoints.save_now(self.state, group, term, step, self._saved_metrics())

    def _new_parts(self) -> tuple[ReplicaState, CheckpointClient]:
        return ReplicaState(self), CheckpointClient(self.client, self.state)

    def _digest(self) -> str:
        return digest_of(TrackedState(self.state))

    def _diverged(self) -> list[str]:
        return self._divergence.diverged()

    def _discard_state(self) -> None:
        self._has_state = False

    def _stays_after(self, error: BaseException) -> bool:
        """Stay if the replica is exactly that of a step boundary, since no other worker may have one."""
        if self._has_state and not self.is_released:
            attempt, self._attempt = self._attempt, None
            # Between a commit and the end of the loop's body, nothing tells how much of the update is done.
            if attempt is None or (not attempt.committed and not attempt.roll_back()):
                return True
        self.client.enter(messages.PATIENT)
        self._checkpoints.close()
        return False

    def _new_attempt(self) -> StepAttempt:
        self._replica.refresh()
        return super()._new_attempt()

    def _new_step(self, attempt: StepAttempt) -> DataParallelStep:
        digest = digest_of(self.tracked) if self._compare else ""
        idle = attempt.retry.idle if attempt.retry else []
        split = shares(attempt.batches.count, self._replica.group.size - len(idle), {} if idle else self._speeds)
        for replica in idle:
            split.insert(replica, range(0))
        return self._step_class(attempt, self, self._replica, split, digest)

    def _after_commit(self, decision: messages.Commit) -> None:
        self._replica.skipped, before = None if self._is_applied else decision.step, self._bad_metrics
        self._replica.reserve.clear()
        self._bad_metrics = {name for name, value in decision.metrics.items() if not isfinite(value)}
        self._replica.has_masked_losses |= self._replica.is_guarded and not self._bad_metrics.isdisjoint(LOSS_NAMES)
        # The check costs a pass over the weights, so it runs only when a recorded number is not finite.
        if self._bad_metrics - before or (self._bad_metrics and self.number % DIVERGENCE_EVERY == 0):
            self._check_finite()
        self._keep_copies(decision.copies)
        if decision.save and self._replica.group.rank == 0:
            self._save(decision.save)
        if decision.regroup:
            self._leave_group()

    def _next_order(self, done: bool) -> messages.ToWorker:
        holds, replica = self.number if self._has_state else None, self.client.replica
        self.client.send(
            messages.Ready(holds, done, self._fault, replica=replica, restored=self._origin, has_left=self._has_left)
        )
        self._fault, self._origin = "", None
        while isinstance(order := self.client.receive(), messages.Save):
            self._save(order)
        if self._lingering is not None:
            self._lingering.close(broken=False)
            self._lingering = None
        if isinstance(order, Survey):
            self._survey()
        elif isinstance(order, ListRoot):
            self._list_root(order)
        return order

    def _survey(self) -> None:
        self.client.enter(messages.PATIENT)
        self._checkpoints.close()
        if self._has_state:
            self._check_finite()

    def _keep_copies(self, order: CopyOrder | None) -> None:
        if order is not None:
            self.copies.keep_only(order.keep)
            if order.new is not None and self._replica.group.rank in order.replicas and self._check_finite():
                self.client.enter(messages.BETWEEN_STEPS)
                self.copies.take(order.new, self.state, self._checkpoints)

    def _enter_line(self, line: int) -> None:
        """The state is about to be replaced. If the job has rolled back, the saves of the old one must end first."""
        if line != self.client.line:
            self._checkpoints.close()
            self.client.line = line
        self._is_as_set_up, self._replica.skipped, self._bad_metrics = False, None, set()

    def _restore(self, order: messages.RestoreState) -> None:
        """From the root or, in a rollback, perhaps from a copy. A worker that lacks the copy is left with no state."""
        checkpoints, is_as_set_up, self._has_state, self._metrics = self._checkpoints, self._is_as_set_up, False, {}
        self._enter_line(order.line)
        self.client.last_order = None  # or an orphan would take the abandoned step for the one that it is about to have
        self._reserve.clear()
        stored = []
        if order.copy is None:
            stored = self._prepare_restore(is_as_set_up)
            self.number, metrics = checkpoints.restore(self.state, self._sample_order, is_as_set_up)
            self._frozen_masks.restore(metrics)
        elif (copy := self.copies.get(order.copy)) is not None:
            refill(self.state, copy.state, checkpoints)
            self.number, checkpoints.history = order.copy[0], copy.history
        else:
            return
        self._origin = Origin(self.number, checkpoints.history or GuardState(), stored)
        checkpoints.history = checkpoints.history and after_restore(checkpoints.history, order.plan)
        self._pass_left_out()
        self._has_state = True

    def _prepare_restore(self, is_as_set_up: bool) -> list[int]:
        """Return the root's steps. If all are recent, the set-up is the only state from before a trouble in them."""
        if self._config.policy.guard is not None:
            with suppress(WaypostError):  # the restore will meet the error again
                stored = self._checkpoints.stored_steps()
                if is_as_set_up and self._checkpoints.may_need_step_zero(stored):
                    self.copies.take((0, 0), self.state, self._checkpoints)
                return stored
        return []

    def _join(self, form: messages.Form) -> None:
        try:
            self._connect(form)
        except Abort as abort:
            self._leave_group(abort)
            return
        group = self._replica.group
        if form.purpose == messages.TRAIN:
            self.rank_and_size = form.position.rank, form.position.size
            self._keep_copies(form.copies)
            if group.rank == 0 and self._config.checkpoint is not None:
                with suppress(WaypostError):  # the first save will meet the error again, and report it
                    self._checkpoints.open(self.state)
            elif not self._checkpoints.is_writing:
                self._checkpoints.close()
        else:
            self._lingering, self._in_group = group, False

    def _connect(self, form: messages.Form) -> None:
        """Join the group of those who hold the same shard, which is the whole state unless replicas are sharded."""
        client, size = self.client, form.replica_size or 1
        index, shard = divmod(form.position.rank, size)
        sources = form.sources if form.replica_size else range(form.position.sources)
        # A replica that differs or is out of date must not claim to have the state if this heal is cut short.
        self._has_state = index in sources
        if not self._has_state:
            self._enter_line(form.line)
        self._is_as_set_up = False
        client.enter(messages.RENDEZVOUS)
        ranks, name = range(shard, form.position.size, size), f"shard {shard}"
        self._replica.group = AbortableGroup(client, form, ranks=ranks, name=name, all_to_all=self.deterministic)
        self._in_group = True
        client.enter(messages.HEAL)
        nbytes = heal(self.state, self._replica.group, sources, self._checkpoints, self._reserve)
        self.number, self._has_state = form.step, True
        self._compare, self._speeds = form.compare, {}
        self._reserve.clear()
        self._gradient_pages.free()
        client.send(messages.Joined(form.generation, nbytes))

    def _leave_group(self, abort: Abort | None = None) -> None:
        self._fault = abort.fault if abort else self._fault
        self._replica.leave_group()
        if self._in_group:
            self._in_group = False
            self._replica.group.close(broken=abort is not None)

    def _save(self, order: messages.Save) -> None:
        assert self._has_state and order.step == self.number
        if order.new_writer and self._checkpoints.is_writing:
            self._checkpoints.close()
        try:
            self._checkpoints.open(self.state)
            self._checkpoints.begin_writing(order.term)
            self._checkpoints.save(order.step, self._saved_metrics())
        except (StateError, UsageError):
            raise
        except WaypostError as error:
            self._checkpoints.report_failure(order.step, error)

    def _saved_metrics(self) -> dict[str, float]:
        return self._metrics | self._sample_order | self._frozen_masks.as_metrics()


class FrozenMasks:
    """Keeps, across a resume, which parameters the program has frozen or unfrozen since its set-up.

    A checkpoint's tensors do not say that, so it goes into the checkpoint's metrics as bit masks. A program that
    changes nothing adds no metric.
    """

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._state = state
        self._at_set_up = [parameter.requires_grad for parameter in self._parameters()]

    def as_metrics(self) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for number, (parameter, was) in enumerate(zip(self._parameters(), self._at_set_up, strict=False)):
            if parameter.requires_grad != was:
                name = f"{_PREFIXES[parameter.requires_grad]}_{number // _BITS}"
                metrics[name] = metrics.get(name, 0) + (1 << number % _BITS)
        return metrics

    def restore(self, metrics: Mapping[str, float]) -> None:
        for number, (parameter, was) in enumerate(zip(self._parameters(), self._at_set_up, strict=False)):
            parameter.requires_grad_(was)  # a rollback restores into a state that has been trained
            for requires_grad, prefix in _PREFIXES.items():
                if int(metrics.get(f"{prefix}_{number // _BITS}", 0)) >> number % _BITS & 1:
                    parameter.requires_grad_(requires_grad)

    def _parameters(self) -> list[torch.Tensor]:
        """The parameters, in an order that does not depend on the order of the arguments of `job.track`."""
        return TrackedState({name: self._state[name] for name in sorted(self._state, key=str)}).parameters
