"""A step of a data-parallel loop: handing out microbatches, reducing the gradients, and voting to commit."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from math import isfinite
from time import perf_counter
from typing import Any, Self, cast

import torch
from xxhash import xxh3_128_digest

from waypost.checkpoint.device import streams
from waypost.checkpoint.torch_compat.optimizers import device_type_of, is_mid_step
from waypost.elastic.data_parallel import reducers
from waypost.elastic.data_parallel.masked import ZeroGradients
from waypost.elastic.data_parallel.reducers import GradVersion, Reducer, grad_version, has_changed
from waypost.elastic.data_parallel.reserve import MemoryReserve, bucket_sizes
from waypost.elastic.protocol.messages import COMMIT, REDUCE, Commit, Numbers, ReduceAgain, Vote
from waypost.elastic.worker.base_loop import BaseLoop
from waypost.elastic.worker.group import AbortableGroup
from waypost.elastic.worker.reduction import signature_of
from waypost.elastic.worker.step import AFTER, Step, StepAttempt
from waypost.elastic.worker.tracked import BufferCopy, TrackedState
from waypost.errors import UsageError
from waypost.recovery.audits import Result
from waypost.recovery.guard import LEAST_SCALE


class ReplicaState:
    """The reducer and the buffer copies that successive steps reuse, and the checks that keep replicas equal."""

    group: AbortableGroup  # of the current generation
    is_sharded = False

    def __init__(self, loop: BaseLoop) -> None:
        self._loop = loop
        self._reducer: Reducer | None = None
        # For the buckets of the next reducer. A deterministic one needs them twice, at the least.
        self.reserve = MemoryReserve()
        self.reserve.touch(bucket_sizes(loop.tracked.trainable) * (2 if loop.deterministic else 1))
        # Whether buckets may be sent during backward. It outlasts a reducer, since it depends on the program.
        self._overlaps = True
        self.is_guarded = loop.client.config.policy.guard is not None
        self.has_masked_losses = False  # a step with a NaN loss has been committed, so more are likely to come
        self._copies: dict[str, BufferCopy] = {}
        self._layout = b""  # a hash of the shapes that the reducer was made for
        self.skipped: int | None = None  # the last step that this worker committed and no optimizer applied
        # Each gradient scaler, and its scale at the last commit.
        self._scales: list[tuple[torch.amp.GradScaler, torch.Tensor]] = []

    def buffers(self, purpose: str) -> BufferCopy:
        """A copy of the buffers: "before" the step, as the microbatches were "begun", or "shared" at the commit."""
        if purpose not in self._copies:
            self._copies[purpose] = BufferCopy(self._loop.tracked)
        return self._copies[purpose]

    def reducer(self) -> Reducer:
        """The reducer for the parameters that are trained now. It sends nothing until all ranks are known to agree."""
        self.refresh()
        loop = self._loop
        parameters = [parameter for parameter in loop.tracked.trainable if parameter.requires_grad]
        if self._reducer is None or self._reducer.signature != signature_of(parameters):
            self._drop_reducer()
            kind = reducers.TreeReducer if loop.deterministic else reducers.OverlappedReducer
            self._reducer = kind(parameters, self.group, loop.client, self.reserve)
            self._reducer.overlaps, self._reducer.aborts_backward = self._overlaps, not self.is_sharded
            self._reducer.takes_norms = self.is_guarded
        if not self._layout:
            reduced = {*map(id, parameters)}
            loop.unreduced = [parameter for parameter in loop.tracked.parameters if id(parameter) not in reduced]
            for parameter in loop.unreduced:  # one that has just been frozen may still have its last gradient
                parameter.grad = None
            specs = [(p.shape, p.dtype, p.is_cpu) if id(p) in reduced else None for p in loop.tracked.parameters]
            self._layout = xxh3_128_digest(repr((loop.batches, specs, self.buffers("shared").specs)).encode())
        self.group.agree_on(self._layout, loop.number)
        return self._reducer

    def check_before_commit(self) -> None:
        """Refuse what would let the replicas drift apart."""
        loop = self._loop
        if any(scaler.is_enabled() and is_mid_step(scaler) for scaler in loop.tracked.scalers):
            raise UsageError("scaler.unscale_() comes after step.commit(), and scaler.update() ends every step")
        if unreduced := [parameter for parameter in loop.unreduced if parameter.grad is not None]:
            if not {*map(id, unreduced)}.isdisjoint(map(id, loop.tracked.trainable)):
                raise UsageError("a parameter was unfrozen inside the loop over step.microbatches(); do it before")
            for parameter in unreduced:
                parameter.grad = None
            loop.warn(
                "gradients dropped",
                "a tracked module has gradients but no tracked optimizer, so they are dropped; "
                "track its optimizer, or run it under torch.no_grad()",
            )
        if not loop.has_stepped:
            loop.check_scheduler()

    def has_skipped_update(self) -> bool:
        """Whether this worker committed the step before this one, and the program stepped no optimizer for it."""
        if not self._loop.tracked.optimizers or self.skipped != self._loop.number - 1:
            return False
        # A scaler that has lowered its scale has passed over the step on purpose.
        return not any(scaler.get_scale() < before for scaler, before in self._scales)

    def init_scalers(self) -> None:
        """Initialize the gradient scalers. Each does so at its first loss, and a worker may have had no microbatch."""
        enabled = (scaler for scaler in self._loop.tracked.scalers if scaler.is_enabled())
        self._scales = [(scaler, scaler.scale(torch.ones((), device=device_type_of(scaler)))) for scaler in enabled]

    def loss_scale(self) -> float | None:
        """By how much the gradients are scaled, if there is a gradient scaler."""
        return next((scaler.get_scale() for scaler in self._loop.tracked.scalers if scaler.is_enabled()), None)

    def refresh(self) -> None:
        """Walk the tracked state again if its modules or parameters have changed."""
        if not self._loop.tracked.is_current():
            self._loop.tracked, self._copies, self._layout = TrackedState(self._loop.state), {}, b""

    def leave_group(self) -> None:
        self._drop_reducer()
        # An abandoned broadcast may still write into this copy.
        self._copies.pop("shared", None)

    def _drop_reducer(self) -> None:
        if self._reducer is not None:
            self._reducer.close()
            self._overlaps = self._reducer.overlaps
            self._reducer, self._layout = None, b""


class DataParallelStep(Step):
    def __init__(
        self, attempt: StepAttempt, loop: BaseLoop, replica: ReplicaState, shares: list[range], digest: str
    ) -> None:
        super().__init__(attempt)
        self._loop, self._replica = loop, replica
        shift = attempt.retry.shift if attempt.retry else 0
        self._group, self._shares, self._digest = replica.group, shares[shift:] + shares[:shift], digest
        buffers = replica.buffers("before")
        buffers.take()
        attempt.on_abort.append(buffers.put_back)
        self._reducer: Reducer | None = None
        # The gradients that the parameters had when the block was entered.
        self._left_over: list[tuple[torch.Tensor, GradVersion]] = []
        self._handed_out = False
        self._zero_gradients = ZeroGradients()

    def __enter__(self) -> Self:
        super().__enter__()
        self._left_over = [(parameter, grad_version(parameter)) for parameter in self._loop.tracked.trainable]
        return self

    def microbatches(self) -> Iterator[Any]:
        self._check_open("microbatches()")
        if self._reducer is not None:
            raise UsageError("step.microbatches() is gone through once in a step")
        self._check_no_gradient_is_dropped()
        with self._noting_abort():
            self._reducer = self._replica.reducer()
        self._attempt.on_abort.append(self._reducer.clear)
        self._client.enter(self._attempt.phase)
        self._reducer.begin(self._shares)
        return self._hand_out_audit() if self._attempt.is_audit else self._hand_out(self._reducer)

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
        # FSDP has already divided by the number of parts, which is right for a mean and not for a sum.
        divisor = (
            batches.global_batch / batches.microbatch
            if decision.count is None
            else (decision.count or 1) / batches.parts
        )
        self._reducer.install(divisor, decision.used)
        self._replica.buffers("shared").put_back()
        self._seed(AFTER)
        self._replica.init_scalers()

    def _hand_out(self, reducer: Reducer) -> Iterator[Any]:
        loop, batches, mine = self._loop, self._batches, self._shares[self._group.rank]
        has_short = bool(mine) and batches.size_of(mine[-1]) < batches.microbatch
        # A short microbatch goes first, since its gradients are kept separately.
        order = [mine[-1], *mine[:-1]] if has_short else list(mine)
        take = self._microbatches_of(mine)
        self._check_generation(is_first=True)
        if (loop.deterministic and len(order) > 1) or self._attempt.retry:
            # A second copy beside the one for a rollback, since the step may have set a buffer since that was taken.
            self._replica.buffers("begun").take()
        may_be_masked = self._attempt.retry is not None or self._replica.has_masked_losses
        for position, microbatch in enumerate(order):
            if position:
                self._check_generation(is_first=False)
            self._client.enter(self._attempt.phase)
            if loop.deterministic and position:
                self._replica.buffers("begun").put_back()
            batch = take(microbatch)
            self._seed(microbatch)
            reducer.before(microbatch, last=position == len(order) - 1 and not has_short)
            self._microbatch = microbatch
            with self._zero_gradients.watching(microbatch, self._leaves()) if may_be_masked else nullcontext():
                yield batch
            self._microbatch = None
            self._check_gradients(reducer)
            reducer.after(microbatch, short=has_short and not position)
            reducer.guard.accept()
            if loop.deterministic and microbatch == 0:
                self._replica.buffers("shared").take()
        self._handed_out = True

    def _hand_out_audit(self) -> Iterator[Any]:
        """Every rank computes the same samples with the same seeds, and then leaves the block."""
        self._batches, client = replace(self._batches, part=0), self._client
        take = self._microbatches_of(range(1))
        self._check_generation(is_first=True)
        batch = take(0)
        with self._auditing() as results:
            self._seed(0)
            yield batch
        self._loop.auditor.report(self.number, self._attempt.tries, results)
        with self._noting_abort():
            self._follow(client.receive(self._group.generation))

    def _leaves(self) -> list[torch.Tensor]:
        """The tensors that a backward pass gives gradients to."""
        return self._loop.tracked.trainable

    def _auditing(self) -> AbstractContextManager[list[Result]]:
        return self._loop.auditor.watching(self._loop.tracked)

    def _check_generation(self, is_first: bool) -> None:
        """Before a microbatch: raise `Abort` if the generation is over."""
        self._client.check(self._group.generation)

    def _check_no_gradient_is_dropped(self) -> None:
        """Refuse a program that relies on existing gradients, since `microbatches` clears them."""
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
        metrics, report = self._recorded_metrics(), self._attempt.loaded.report() if self._attempt.loaded else b""
        # Wait for the device, so that a kernel that hangs is blamed on this worker's step and not on its peers.
        launched = streams.record_events([self._loop.device])
        self._load_ahead_until(lambda: streams.is_done(launched))
        streams.wait(launched)
        computed, shared = perf_counter(), self._replica.buffers("shared")
        # All ranks take the buffers of the rank that had the first microbatch.
        root = next(rank for rank, run in enumerate(self._shares) if 0 in run)
        if group.rank == root:
            self._offer_buffers(shared)
        short_weight = 1 if count is not None else batches.size_of(batches.count - 1) / batches.microbatch
        client.enter(REDUCE)
        is_valid = reducer.reduce(short_weight)
        if len(shared.flat) and group.size > 1:
            group.finish([group.broadcast(shared.flat, root)])
        while True:
            client.enter(COMMIT)
            times = computed - self._began, perf_counter() - computed
            work = len(self._shares[group.rank]), *times, count, reducer.used
            numbers = self._numbers(reducer, count) if self._replica.is_guarded else None
            more: dict[str, Any] = {"data_report": report, "tries": self._attempt.tries, "numbers": numbers}
            client.send(Vote(group.generation, self.number, *work, metrics, self._digest, not is_valid, **more))
            self._load_ahead_until(lambda: client.has_message() or client.revoked >= group.generation)
            decision = client.receive(group.generation)
            if not isinstance(decision, ReduceAgain):
                return self._follow(decision)
            client.enter(REDUCE)
            is_valid = reducer.reduce(short_weight)

    def _numbers(self, reducer: Reducer, count: int | float | None) -> Numbers:
        batches, mine, scale = self._batches, self._shares[self._group.rank], self._replica.loss_scale()
        divisor = batches.global_batch / batches.microbatch if count is None else 1 / batches.parts
        # A worker without a microbatch may well have recorded the mean of nothing.
        loss, weight = self._recorded_loss() if mine else (0, 0)
        own_norm, summed_norm = reducer.norms()
        return Numbers(
            (mine.start, mine.stop),
            loss,
            weight,
            own_norm,
            summed_norm,
            divisor=divisor * (scale or 1),
            may_overflow=scale is not None and scale > LEAST_SCALE,
            is_ordered=self._loop.deterministic,
            samples=self._samples() if self._attempt.retry and not self._group.rank else "",
            unmasked_loss=None if isfinite(loss) else self._recorded_loss(self._zero_gradients.is_zero),
        )

    def _undo_work(self) -> None:
        super()._undo_work()
        self._replica.buffers("begun").put_back()

    def _offer_buffers(self, shared: BufferCopy) -> None:
        """Put the buffers that all ranks are to take in `shared`. A deterministic step has done so already."""
        if not self._loop.deterministic:
            shared.take()


def _checked_count(count: Any) -> int | float | None:
    number = count.item() if hasattr(count, "item") and getattr(count, "ndim", 0) == 0 else count
    if number is not None and not (type(number) in (int, float) and isfinite(number) and 0 <= number < 1 << 62):
        raise UsageError(f"count must be a number of at least 0, not {count!r}")
    return cast("int | float | None", number)
