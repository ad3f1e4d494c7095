"""A step of a data-parallel loop: handing out microbatches, reducing the gradients, and voting to commit."""

from collections.abc import Iterator
from math import isfinite
from time import perf_counter
from typing import Any, Self, cast

import torch

from waypost.checkpoint.device import streams
from waypost.elastic.data_parallel.reducers import GradVersion, Reducer, grad_version, has_changed
from waypost.elastic.data_parallel.replica import ReplicaState
from waypost.elastic.protocol.messages import COMMIT, REDUCE, Commit, ReduceAgain, Vote
from waypost.elastic.worker.base_loop import BaseLoop
from waypost.elastic.worker.batches import AFTER
from waypost.elastic.worker.step import Step, StepAttempt
from waypost.errors import UsageError


class DataParallelStep(Step):
    def __init__(
        self, attempt: StepAttempt, loop: BaseLoop, replica: ReplicaState, shares: list[range], digest: str
    ) -> None:
        super().__init__(attempt)
        self._loop, self._replica = loop, replica
        self._group, self._shares, self._digest = replica.group, shares, digest
        buffers = replica.buffers("before")
        buffers.take()
        attempt.on_abort.append(buffers.put_back)
        self._reducer: Reducer | None = None
        # The gradients that the parameters had when the block was entered.
        self._left_over: list[tuple[torch.Tensor, GradVersion]] = []
        self._handed_out = False

    def __enter__(self) -> Self:
        super().__enter__()
        self._left_over = [(parameter, grad_version(parameter)) for parameter in self._loop.tracked.trainable]
        return self

    def microbatches(self) -> Iterator[list[int]]:
        self._check_open("microbatches()")
        if self._reducer is not None:
            raise UsageError("step.microbatches() is gone through once in a step")
        self._check_no_gradient_is_dropped()
        with self._noting_abort():
            self._reducer = self._replica.reducer()
        self._attempt.on_abort.append(self._reducer.clear)
        self._client.enter(self._attempt.phase)
        self._reducer.begin(self._shares)
        return self._hand_out(self._reducer)

    def commit(self, count: Any = None) -> None:
        self._check_open("commit()")
        count, batches = _checked_count(count), self._batches
        if self._reducer is None and not self._shares[self._group.rank]:
            list(self.microbatches())
        if self._reducer is None or not self._handed_out:
            raise UsageError("commit() comes after the loop over step.microbatches(), which must run to its end")
        self._replica.check_before_commit()
        self._check_gradients(self._reducer)
        if self._reducer.guard.saw_backward:
            raise UsageError(
                "a backward pass ran after the loop over step.microbatches(), so the gradients would depend on the "
                "number of workers; run each backward inside that loop, and add a penalty to each microbatch's loss"
            )
        self._reducer.guard.release()
        self._check_nothing_written()
        with self._noting_abort():
            decision = self._vote_to_commit(self._reducer, count)
        self._mark_committed(decision)
        divisor = batches.global_batch / batches.microbatch if decision.count is None else decision.count or 1
        self._reducer.install(divisor, decision.used)
        self._replica.buffers("shared").put_back()
        self._seed(AFTER)
        self._replica.init_scalers()

    def _hand_out(self, reducer: Reducer) -> Iterator[list[int]]:
        loop, batches, mine = self._loop, self._batches, self._shares[self._group.rank]
        has_short = bool(mine) and batches.size_of(mine[-1]) < batches.microbatch
        # A short microbatch goes first, since its gradients are kept separately.
        order = [mine[-1], *mine[:-1]] if has_short else list(mine)
        if loop.deterministic and len(order) > 1:
            # A second copy beside the one for a rollback, since the step may have set a buffer since that was taken.
            self._replica.buffers("begun").take()
        for position, microbatch in enumerate(order):
            self._client.enter(self._attempt.phase)
            self._client.check(self._group.generation)
            if loop.deterministic and position:
                self._replica.buffers("begun").put_back()
            self._seed(microbatch)
            reducer.before(microbatch, last=position == len(order) - 1 and not has_short)
            self._microbatch = microbatch
            yield batches.indices(self.number, microbatch)
            self._microbatch = None
            self._check_gradients(reducer)
            reducer.after(microbatch, short=has_short and not position)
            reducer.guard.accept()
            if loop.deterministic and microbatch == 0:
                self._replica.buffers("shared").take()
        self._handed_out = True

    def _check_no_gradient_is_dropped(self) -> None:
        """The microbatches begin with no gradients, so refuse a program that counts on those that are there."""
        left_over, self._left_over = self._left_over, []
        present = [(p.grad, has_changed(p, seen)) for p, seen in left_over if p.grad is not None]
        if any(grad.any() for grad, is_new in present if is_new):
            raise UsageError(
                "gradients were made or changed before step.microbatches(), which clears them; run each backward "
                "inside the loop over it"
            )
        if self._replica.has_skipped_update():
            # Gradients that are not finite are passed over on purpose.
            kept = [grad for grad, _ in present]
            if all(grad.isfinite().all() for grad in kept) and any(grad.any() for grad in kept):
                raise UsageError(
                    f"the gradients of step {self.number - 1} were neither applied nor cleared, and they cannot add up "
                    "over steps; raise global_batch to accumulate, or call optimizer.zero_grad() to drop them"
                )

    def _check_gradients(self, reducer: Reducer) -> None:
        if reducer.guard.saw_other_change():
            raise UsageError(
                "gradients were changed before step.commit(), when each worker has only its share of them; clip, scale "
                "and unscale_() after step.commit(), and call zero_grad() before step.microbatches()"
            )

    def _vote_to_commit(self, reducer: Reducer, count: int | float | None) -> Commit:
        """Reduce, vote, and wait for the controller's `Commit`, which comes once every worker has voted."""
        client, group, batches = self._client, self._group, self._batches
        metrics = self._recorded_metrics()
        # Wait for the device, so that a kernel that hangs is blamed on this worker's step and not on its peers.
        streams.wait(streams.mark([self._loop.device]))
        computed, shared = perf_counter(), self._replica.buffers("shared")
        # All ranks take the buffers of the rank that had the first microbatch.
        root = next(rank for rank, run in enumerate(self._shares) if run)
        if group.rank == root and not self._loop.deterministic:
            shared.take()
        short_weight = 1 if count is not None else batches.size_of(batches.count - 1) / batches.microbatch
        client.enter(REDUCE)
        is_valid = reducer.reduce(short_weight)
        if len(shared.flat) and group.size > 1:
            group.finish([group.broadcast(shared.flat, root)])
        while True:
            client.enter(COMMIT)
            times = computed - self._began, perf_counter() - computed
            work = len(self._shares[group.rank]), *times, count, reducer.used
            client.send(Vote(group.generation, self.number, *work, metrics, self._digest, not is_valid))
            decision = client.receive(group.generation)
            if not isinstance(decision, ReduceAgain):
                assert isinstance(decision, Commit) and decision.step == self.number
                return decision
            client.enter(REDUCE)
            is_valid = reducer.reduce(short_weight)


def _checked_count(count: Any) -> int | float | None:
    number = count.item() if hasattr(count, "item") and getattr(count, "ndim", 0) == 0 else count
    if number is not None and not (type(number) in (int, float) and isfinite(number) and 0 <= number < 1 << 62):
        raise UsageError(f"count must be a number of at least 0, not {count!r}")
    return cast("int | float | None", number)
