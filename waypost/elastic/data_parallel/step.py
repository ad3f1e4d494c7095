"""A step of a data-parallel loop."""

from collections.abc import Iterator
from math import isfinite
from time import perf_counter
from typing import TYPE_CHECKING, Any, Self

import torch

from waypost.checkpoint.device import streams
from waypost.elastic.protocol.messages import COMMIT, REDUCE, Commit, ReduceAgain, Vote
from waypost.elastic.worker.batches import AFTER
from waypost.elastic.worker.gradient_guard import Mark, has_changed, mark_of
from waypost.elastic.worker.gradients import Reducer
from waypost.elastic.worker.step import Step
from waypost.errors import UsageError

if TYPE_CHECKING:
    from waypost.elastic.data_parallel.loop import Loop


class ReplicaStep(Step):
    _loop: "Loop"

    def __init__(self, loop: "Loop", shares: list[range], digest: str) -> None:
        super().__init__(loop)
        self._group, self._shares, self._digest = loop.group, shares, digest
        self._buffers = loop.buffers("before")
        self._buffers.take()
        self._reducer: Reducer | None = None
        # The gradients that the parameters had when the block was entered.
        self._left_over: list[tuple[torch.Tensor, Mark]] = []
        self._handed_out = False

    def __enter__(self) -> Self:
        super().__enter__()
        self._left_over = [(parameter, mark_of(parameter)) for parameter in self._loop.tracked.trainable]
        return self

    def microbatches(self) -> Iterator[list[int]]:
        self._check_open("microbatches()")
        if self._reducer is not None:
            raise UsageError("step.microbatches() is gone through once in a step")
        self._check_no_gradient_is_dropped()
        with self._noting_abort():
            self._reducer = self._loop.reducer()
        self._client.enter(self._phase)
        self._reducer.begin(self._shares)
        return self._hand_out(self._reducer)

    def commit(self, count: Any = None) -> None:
        self._check_open("commit()")
        count, batches = _checked_count(count), self._loop.batches
        if self._reducer is None and not self._shares[self._group.rank]:
            list(self.microbatches())
        if self._reducer is None or not self._handed_out:
            raise UsageError("commit() comes after the loop over step.microbatches(), which must run to its end")
        self._loop.check_before_commit()
        self._check_gradients(self._reducer)
        if self._reducer.guard.saw_backward:
            raise UsageError(
                "a backward pass ran after the loop over step.microbatches(), so the gradients would depend on the "
                "number of workers; run each backward inside that loop, and add a penalty to each microbatch's loss"
            )
        self._reducer.guard.release()
        self._check_nothing_written()
        with self._noting_abort():
            decision = self._gather_decide(self._reducer, count)
        self._take(decision)
        divisor = batches.global_batch / batches.microbatch if decision.count is None else decision.count or 1
        self._reducer.install(divisor, decision.used)
        self._loop.buffers("shared").put_back()
        self._seed(AFTER)
        self._loop.ready_scalers()

    def _hand_out(self, reducer: Reducer) -> Iterator[list[int]]:
        loop, batches, mine = self._loop, self._loop.batches, self._shares[self._group.rank]
        has_short = bool(mine) and batches.size_of(mine[-1]) < batches.microbatch
        # The short one goes first, since its gradients are kept apart.
        order = [mine[-1], *mine[:-1]] if has_short else list(mine)
        if loop.deterministic and len(order) > 1:
            # Not the copy for a rollback, since the step may have set a buffer since then.
            loop.buffers("begun").take()
        for position, microbatch in enumerate(order):
            self._client.enter(self._phase)
            self._client.check(self._group.generation)
            if loop.deterministic and position:
                loop.buffers("begun").put_back()
            self._seed(microbatch)
            reducer.before(microbatch, last=position == len(order) - 1 and not has_short)
            self._current = microbatch
            yield batches.indices(self.number, microbatch)
            self._current = None
            self._check_gradients(reducer)
            reducer.after(microbatch, short=has_short and not position)
            reducer.guard.accept()
            if loop.deterministic and microbatch == 0:
                loop.buffers("shared").take()
        self._handed_out = True

    def _check_no_gradient_is_dropped(self) -> None:
        """The microbatches begin with no gradients, so refuse a program that counts on those that are there."""
        left_over, self._left_over = self._left_over, []
        present = [(p.grad, has_changed(p, mark)) for p, mark in left_over if p.grad is not None]
        if any(grad.any() for grad, is_new in present if is_new):
            raise UsageError(
                "gradients were made or changed before step.microbatches(), which clears them; run each backward "
                "inside the loop over it"
            )
        if self._loop.has_skipped_update():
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

    def _gather_decide(self, reducer: Reducer, count: int | float | None) -> Commit:
        client, group, batches = self._client, self._group, self._loop.batches
        metrics = self._recorded_metrics()
        # A kernel of this worker's that hangs then shows as its step, and not as a wait for the others.
        streams.wait(streams.mark([self._loop.device]))
        computed, shared = perf_counter(), self._loop.buffers("shared")
        # All take the buffers of the rank that had the first microbatch.
        root = next(rank for rank, run in enumerate(self._shares) if run)
        if group.rank == root and not self._loop.deterministic:
            shared.take()
        short_weight = 1 if count is not None else batches.size_of(batches.count - 1) / batches.microbatch
        client.enter(REDUCE)
        sound = reducer.reduce(short_weight)
        if len(shared.flat) and group.size > 1:
            group.finish([group.broadcast(shared.flat, root)])
        while True:
            client.enter(COMMIT)
            times = computed - self._began, perf_counter() - computed
            mine = len(self._shares[group.rank])
            client.send(
                Vote(group.generation, self.number, mine, *times, count, reducer.used, metrics, self._digest, not sound)
            )
            decision = client.receive(group.generation)
            if not isinstance(decision, ReduceAgain):
                assert isinstance(decision, Commit) and decision.step == self.number
                return decision
            client.enter(REDUCE)
            sound = reducer.reduce(short_weight)

    def _roll_back(self) -> int:
        self._buffers.put_back()
        if self._reducer is not None:
            self._reducer.clear()
        return super()._roll_back()


def _checked_count(count: Any) -> int | float | None:
    number = count.item() if hasattr(count, "item") and getattr(count, "ndim", 0) == 0 else count
    if number is not None and not (type(number) in (int, float) and isfinite(number) and 0 <= number < 1 << 62):
        raise UsageError(f"count must be a number of at least 0, not {count!r}")
    found: int | float | None = number
    return found
