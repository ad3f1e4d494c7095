"""A worker's side of a loop of sharded replicas: joining, saving and failing together with the rest of its replica."""

import sys
from collections.abc import Generator
from types import FrameType
from typing import Any, NamedTuple, NoReturn

import torch.distributed as dist

from waypost.checkpoint.device import streams
from waypost.checkpoint.state.placement import Placer
from waypost.checkpoint.state.walk import StateWalk, WalkedState
from waypost.elastic.data_parallel.copies import HostCopies
from waypost.elastic.data_parallel.healing import KeptState, keep, refill
from waypost.elastic.data_parallel.loop import DataParallelLoop
from waypost.elastic.protocol import messages
from waypost.elastic.replicas.call import ReplicaCall
from waypost.elastic.replicas.sharding import Sharding, check_shards_differ
from waypost.elastic.replicas.step import ShardedStep, ShardState
from waypost.elastic.worker.base_loop import RankZeroObjects, Standing, consumer_of
from waypost.elastic.worker.batches import BatchSchedule
from waypost.elastic.worker.checkpoint_client import CheckpointClient
from waypost.elastic.worker.controller_client import Abort, ControllerClient
from waypost.elastic.worker.default_group import refuse_replica_collectives
from waypost.elastic.worker.orphan_board import Version
from waypost.elastic.worker.step import Step
from waypost.elastic.worker.tracked import StepUndoLog, TrackedState
from waypost.errors import StateError, UsageError, WaypostError
from waypost.universal_format.manifest import name_of


class KeptShard(NamedTuple):
    """What a worker still has of the state after its replica has broken."""

    step: int
    rank: int
    state: KeptState
    # What it takes to save the shard if the driver dies. `walked` has the same tensors as `state`.
    walked: WalkedState
    metrics: dict[str, float]
    writer: CheckpointClient


class ShardedLoop(DataParallelLoop):
    _replica: ShardState
    _step_class = ShardedStep

    def __init__(
        self,
        client: ControllerClient,
        state: dict[str, Any],
        batches: BatchSchedule,
        total: int,
        call: ReplicaCall,
        kept: KeptShard | None,
        copies: HostCopies,
    ) -> None:
        self._call, self._sharding, call.state = call, Sharding(TrackedState(state)), state
        self._sharding.reshard()
        self._sharding.check(TrackedState(state))
        super().__init__(client, state, self._sharding.split(batches), total)
        # It is copied into the state only once it is known to be needed, since the job has usually gone on.
        self.kept, self.copies = kept, copies
        copies.become(call.groups.rank, call.local_size)
        if kept is not None:
            self.number, self._has_state, self._checkpoints.history = kept.step, True, kept.writer.history
        refuse_replica_collectives(lambda: self.rank_and_size is not None and not call.over.is_set())
        self._undo_log: StepUndoLog | None = None
        self._term = 0  # under which this replica has written to the root

    def steps(self, rank_zero: RankZeroObjects) -> Generator[Step, None, None]:
        try:
            yield from super().steps(rank_zero)
        except (Abort, Exception):
            # The program's `finally` blocks run before the shard is kept, and may change the state.
            self._undo_log = StepUndoLog(self.state, self.tracked)
            raise

    def finish(self, has_returned: bool = False) -> None:
        self._sharding.reshard()
        super().finish(has_returned)

    def fail(self, error: BaseException) -> NoReturn:
        """The runner reports the error, once the function has ended."""
        raise error

    def reshard(self) -> None:
        self._sharding.reshard()

    def any_rank(self, flag: bool) -> bool:
        return self._call.any_rank(flag)

    def standing(self) -> Standing:
        # A broken replica's function is ending, perhaps with half an update. A kept shard is not in the state yet.
        found = super().standing()
        return found._replace(has_state=found.has_state and self.kept is None and not self._call.over.is_set())

    def parts(self) -> tuple[dict[int, Version], int]:
        return {self._call.groups.rank: (self.number, 0)}, self._call.groups.size

    def save_parts(self, step: int, parts: list[int], group: Any, term: int) -> None:
        # The GPU may be waiting for a partner that is held. FSDP's collectives never write to the shards themselves.
        self._call.groups.abort_nccl()
        super().save_parts(step, parts, group, term)

    def keep_shard(self) -> KeptShard | None:
        """Once the function has ended early: this worker's shard, if that is exactly the one of a step boundary."""
        if self.kept is not None:
            return self.kept
        self._sharding.reshard()
        attempt, self._attempt = self._attempt, None
        # Between a commit and the end of the loop's body, nothing tells how much of the update is done.
        is_torn = attempt is not None and (attempt.committed or attempt.roll_back())
        if attempt is None and self._undo_log is not None:
            is_torn = self._undo_log.restore()
        if is_torn or not self._has_state or self.is_released:
            return None
        kept, leaves = keep(self.state, self._checkpoints), StateWalk(self.state, Placer()).leaves
        for leaf in leaves:
            if leaf.tensor is not None:
                shard = kept.shards.get(name_of(leaf.path)) or kept.shards[name_of(leaf.alias_of or ())]
                leaf.origin = leaf.origin or leaf.tensor.device.type
                leaf.tensor = leaf.live = shard.local
        for_saving = WalkedState(leaves), self._saved_metrics(), self._checkpoints.detached()
        return KeptShard(self.number, self._call.groups.rank, kept, *for_saving)

    def close(self) -> None:
        """Let go of all that would outlive the function's call."""
        self._leave_group(Abort())
        if self._lingering is not None:
            self._lingering.close(broken=True)
        self._stop_watching()
        refuse_replica_collectives(lambda: False)

    def _new_parts(self) -> tuple[ShardState, CheckpointClient]:
        return ShardState(self, self._call, self._sharding), CheckpointClient(self.client, self.state, dist.group.WORLD)

    def _on_left(self, on_purpose: bool) -> None:
        if self._call.over.is_set() and not on_purpose:
            return
        try:
            self._sharding.reshard()
            super()._on_left(on_purpose)
        except BaseException as error:
            _raise_in(consumer_of(sys._getframe(1)), error)

    def _is_at_end(self) -> bool:
        # A kept shard of the last step must first be joined by the other shards.
        return self.kept is None and super()._is_at_end()

    def _end_step(self) -> None:
        self._sharding.reshard()
        if self._call.aborts_with_garbage and self._attempt is not None and self._attempt.committed:
            # If NCCL was aborted before the update had run, clipping has put garbage into it.
            streams.synchronize(self.device)
            self._call.check()
        super()._end_step()

    def _after_commit(self, decision: messages.Commit) -> None:
        is_first = self._replica.group.rank == 0
        is_alone = self._replica.group.size == 1
        super()._after_commit(decision)
        if is_first and decision.snapshot and not decision.save:
            self._snapshot(decision.term, waits=is_alone)

    def _next_order(self, done: bool) -> messages.ToWorker:
        self._call.check()
        return super()._next_order(done)

    def _restore(self, order: messages.RestoreState) -> None:
        self.kept, self._has_state = None, False
        self._sharding.reshard()
        super()._restore(order)
        if self.number == 0 and order.copy is None:
            self._has_state = False  # so that a refused state is not saved
            check_shards_differ(self.tracked, self._call)
            self._has_state = True

    def _survey(self) -> None:
        self._use_kept()
        super()._survey()

    def _enter_line(self, line: int) -> None:
        is_new = line != self.client.line
        super()._enter_line(line)
        if is_new:  # the rollback has abandoned the snapshots
            self._call.unsaved = self._call.pending_snapshot = None

    def _join(self, form: messages.Form) -> None:
        super()._join(form)
        if self._in_group and form.snapshot_term:
            self._snapshot(form.snapshot_term, waits=False)

    def _connect(self, form: messages.Form) -> None:
        if form.position.rank // form.replica_size not in form.sources:
            self.kept = None
        self._use_kept()
        abort = None
        try:
            super()._connect(form)
        except Abort as raised:
            abort = raised
            if abort.fault:  # so that the generation is revoked, and the partners come out of theirs
                self.client.send(messages.Broken(form.generation, abort.fault))
        if self._call.any_rank(abort is not None):
            raise Abort

    def _release(self, order: messages.Release) -> None:
        self._use_kept()
        super()._release(order)

    def _save(self, order: messages.Save) -> None:
        self._use_kept()
        is_new, self._term = order.term != self._term, order.term
        super()._save(messages.Save(order.step, is_new, order.term))

    def _snapshot(self, term: int, *, waits: bool) -> None:
        """With `waits` it is never skipped, and the next vote waits for it."""
        checkpoints = self._checkpoints
        if term != self._term and checkpoints.is_writing:
            checkpoints.close()
        self._term = term
        self._call.snapshot_steps.add(self.number)
        try:
            checkpoints.open(self.state)
            checkpoints.begin_writing(term)
            handle = checkpoints.snapshot(self.number, self._saved_metrics(), block=waits)
        except (StateError, UsageError):
            raise
        except WaypostError as error:
            self._call.check()
            self.warn("snapshot failed", f"the snapshot of step {self.number} failed: {error}")
        else:
            self._call.pending_snapshot = handle if waits else None

    def _use_kept(self) -> None:
        if self.kept is not None:
            refill(self.state, self.kept.state, self._checkpoints, self._reserve)
            self.kept, self._is_as_set_up = None, False


def _raise_in(frame: FrameType | None, error: BaseException) -> None:
    """Raise `error` at the frame's next instruction. Python only prints what a generator raises as it is closed."""

    def trace(*_: object) -> NoReturn:
        raise error  # this also turns tracing off again

    if frame is not None:
        frame.f_trace, frame.f_trace_opcodes = trace, True
        sys.settrace(lambda *_: None)
