"""A step in a sharded replica, whose ranks run collectives together and so may only leave it together."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from msgspec.structs import replace

from waypost.elastic.data_parallel.reducers import Reducer
from waypost.elastic.data_parallel.step import DataParallelStep, ReplicaState
from waypost.elastic.protocol.messages import Commit, Numbers
from waypost.elastic.replicas.audit import watching_replica
from waypost.elastic.replicas.call import ReplicaCall
from waypost.elastic.replicas.sharding import Sharding
from waypost.elastic.replicas.unmixed import UnmixedNorm
from waypost.elastic.worker.base_loop import BaseLoop
from waypost.elastic.worker.controller_client import Abort
from waypost.elastic.worker.step import StepAttempt
from waypost.elastic.worker.tracked import BufferCopy
from waypost.recovery.audits import Result


class ShardState(ReplicaState):
    is_sharded = True

    def __init__(self, loop: BaseLoop, call: ReplicaCall, sharding: Sharding) -> None:
        super().__init__(loop)
        self.call, self.sharding, self.unmixed = call, sharding, UnmixedNorm(sharding)
        self._checked: Reducer | None = None

    def reducer(self) -> Reducer:
        # A new reducer means that other parameters may be trained.
        if (reducer := super().reducer()) is not self._checked:
            self.sharding.check(self._loop.tracked)
            self._checked = reducer
        return reducer

    def refresh(self) -> None:
        self.sharding.reshard()
        super().refresh()

    def leave_group(self) -> None:
        super().leave_group()
        self._checked = None


class ShardedStep(DataParallelStep):
    def __init__(self, attempt: StepAttempt, loop: BaseLoop, shard: ShardState, *rest: Any) -> None:
        super().__init__(attempt, loop, shard, *rest)
        self._call, self._sharding, self._unmixed = shard.call, shard.sharding, shard.unmixed

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, traceback: object) -> bool:
        if self._call.over.is_set() and error is not None:
            # FSDP cannot go on after a broken collective, so the error must end the function.
            self._attempt.inside, self._attempt.failed = False, True
            return False
        return super().__exit__(kind, error, traceback)

    def _hand_out(self, reducer: Reducer) -> Iterator[Any]:
        if self._replica.is_guarded:
            self._unmixed.begin()
        return super()._hand_out(reducer)

    def _numbers(self, reducer: Reducer, count: int | float | None) -> Numbers:
        return replace(super()._numbers(reducer, count), unmixed_norm=self._unmixed.end())

    def _leaves(self) -> list[torch.Tensor]:
        return [*super()._leaves(), *self._sharding.gathered_copies()]

    def _auditing(self) -> AbstractContextManager[list[Result]]:
        return watching_replica(self._loop.auditor, self._loop.tracked, self._sharding)

    def _check_generation(self, is_first: bool) -> None:
        # A rank that left by itself would leave its partners waiting in the next forward pass.
        is_over = self._client.revoked >= self._group.generation
        if self._call.any_rank(is_over, waits_in="step" * is_first):
            self._attempt.abort = Abort()
            raise self._attempt.abort

    def _check_gradients(self, reducer: Reducer) -> None:
        self._sharding.check_reduced()
        super()._check_gradients(reducer)

    def _vote_to_commit(self, reducer: Reducer, count: int | float | None) -> Commit:
        self._sharding.reshard()
        if self._sharding.repeats_others:
            self._recorded, count = [], None if count is None else 0
        self._call.await_snapshot()
        return super()._vote_to_commit(reducer, count)

    def _offer_buffers(self, shared: BufferCopy) -> None:
        super()._offer_buffers(shared)
        if len(shared.flat) and self._batches.parts > 1:
            self._call.broadcast(shared.flat)
