"""The public `Step`, the state of one try at a step, and each worker's share of its microbatches and seeds."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from heapq import heapify, heapreplace
from itertools import accumulate, pairwise
from math import isfinite, isnan
from time import perf_counter
from typing import Any, Self

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from waypost.checkpoint.device import streams
from waypost.elastic.protocol.gathers import IN_STEP, STAGES_PER_TRY, Place
from waypost.elastic.protocol.messages import BETWEEN_STEPS, Commit, Retry, ToWorker
from waypost.elastic.worker.batches import BatchSchedule, LoadedBatches
from waypost.elastic.worker.controller_client import Abort, ControllerClient
from waypost.elastic.worker.tracked import StepUndoLog
from waypost.errors import UsageError

# For `seed_generators`, in place of a microbatch's number: the code before a step's microbatches, and after them.
BEFORE, AFTER = -1, -2
# In place of a step's number: a pipeline's layer factories, and evaluations.
BUILDING, EVALUATING = -1, -2
# The guard takes the first of these that a step has recorded as its loss.
LOSS_NAMES = "loss", "train_loss", "train/loss", "total_loss"


def shares(count: int, ranks: int, slow: Mapping[int, float] | None = None, first: int = 0) -> list[range]:
    """Each rank's range of microbatches. `slow` has the slow ranks' speeds, with ranks numbered from `first`."""
    sizes = [count // ranks + (rank < count % ranks) for rank in range(ranks)]
    if slow:
        speeds = [slow.get(first + rank, 1.0) for rank in range(ranks)]
        sizes = [int(count >= ranks)] * ranks  # one each if there are enough, so that every speed stays known
        ends = [((size + 1) / speed, rank) for rank, (size, speed) in enumerate(zip(sizes, speeds, strict=True))]
        heapify(ends)
        for _ in range(count - sum(sizes)):
            rank = ends[0][1]
            sizes[rank] += 1
            heapreplace(ends, ((sizes[rank] + 1) / speeds[rank], rank))
    return [range(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]


def seed_generators(*key: int) -> None:
    seed = xxh3_64_intdigest(repr(key).encode())
    random.seed(seed)
    # Not the same number: all three are Mersenne Twisters, and would give the same stream.
    np.random.seed(seed >> 32)
    torch.default_generator.manual_seed(seed)
    streams.seed(seed)


@dataclass(eq=False)
class StepAttempt:
    """One try at a step. Its `Step` records here how it goes, and the loop then counts it or rolls it back."""

    client: ControllerClient
    batches: BatchSchedule
    number: int
    phase: str  # what the heartbeat reports while the step computes
    undo_log: StepUndoLog
    loaded: LoadedBatches | None = None
    retry: Retry | None = None  # the order that it follows, if the guard has vetoed the attempt before
    new_undo_log: Callable[[], StepUndoLog] | None = None
    on_abort: list[Callable[[], None]] = field(default_factory=list)  # these undo what the log does not cover
    is_audit: bool = False  # it is a pass of an audit, and ends after one microbatch
    entered: bool = False
    inside: bool = False  # the program is in the `with step:` block
    failed: bool = False  # an error other than an abort has left that block
    committed: bool = False
    decision: Commit | None = None  # also of a step that is skipped, and so not `committed`
    veto: Retry | None = None
    abort: Abort | None = None

    @property
    def tries(self) -> int:
        return self.retry.tries if self.retry else 0

    def place(self, stage: int) -> Place:
        return self.client.generation, self.number, stage + STAGES_PER_TRY * self.tries

    def roll_back(self) -> int:
        """Undo the step, and return how many tensors it wrote to that cannot be put back."""
        for undo in self.on_abort:
            undo()
        return self.undo_log.restore()


class Step(ABC):
    """One try at one step, from `Job.steps`. Use it as `with step:`.

    If a worker is lost or the step is bad, the block ends early, the tracked state is rolled back, and a step of the
    same number comes again. After a bad batch the next number comes. So code after the block checks `committed`.

    Attributes:
        number: The step's number, from 0.
        epoch: The epoch of its first sample, from 0.
        committed: Whether all workers have agreed that the step counts.
        metrics: After the commit, the global batch's mean of each recorded number.
        count: After the commit, the total of the workers' counts, if they gave any.

    Example:
        with step:
            optimizer.zero_grad()
            for indices in step.microbatches():
                loss_of(model, data[indices]).backward()
            step.commit()
            optimizer.step()
    """

    def __init__(self, attempt: StepAttempt) -> None:
        self.number = attempt.number
        batches, loaded = attempt.batches, attempt.loaded
        self.epoch = loaded.epoch if loaded else attempt.number * batches.global_batch // batches.samples
        self.committed = False
        self.metrics: dict[str, float] = {}
        self.count: int | float | None = None
        self._attempt, self._client, self._batches = attempt, attempt.client, attempt.batches
        self._recorded: list[tuple[str, Any, int | None]] = []  # with the microbatch that it belongs to
        self._before_work: StepUndoLog | None = None
        self._microbatch: int | None = None
        self._began = 0.0
        self._versions: list[int] = []
        self._seed(BEFORE)

    def __enter__(self) -> Self:
        attempt = self._attempt
        if attempt.entered:
            raise UsageError("a step is entered once; job.steps() gives a new one for each try")
        attempt.entered = attempt.inside = True
        self._client.place = attempt.place(IN_STEP)
        self._began, self._versions = perf_counter(), attempt.undo_log.versions()
        self._client.enter(attempt.phase)
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, traceback: object) -> bool:
        attempt = self._attempt
        attempt.inside = False
        self._client.enter(BETWEEN_STEPS)
        if (abort := error if isinstance(error, Abort) else attempt.abort) is not None:
            # A copy, since the traceback would keep this step's graph, gradients and sockets until the next collection.
            attempt.abort = Abort(abort.fault)
        if isinstance(error, Abort):
            return True
        attempt.failed = error is not None and not (isinstance(error, SystemExit) and not error.code)
        if not attempt.failed and not self.committed and attempt.abort is None:
            raise UsageError(f"step {self.number} ended without step.commit(); every worker calls it at every step")
        return False

    @abstractmethod
    def microbatches(self) -> Iterator[Any]:
        """Clear the gradients, and go through this worker's share of the batch. Run every backward pass in this loop.

        Yields:
            Each microbatch: as the loader of `job.steps(data=)` collates it, or else a list of its samples' indices.
            A worker may have none.
        """

    @abstractmethod
    def commit(self, count: Any = None) -> None:
        """Reduce the gradients to the global batch's mean, and agree with all workers that the step counts.

        No abort comes once this has returned. Clip the gradients and step the optimizer after it.

        Args:
            count: If the losses are sums, this worker's count (of tokens, say). The total of all is the divisor.

        Raises:
            UsageError: A microbatch was left out, or gradients or weights were changed before the commit.
        """

    def record(self, **values: Any) -> None:
        """Note numbers before the commit, such as a loss. `metrics` then has their means, weighted by samples.

        Args:
            **values: Numbers, or tensors with no dimensions.

        Raises:
            UsageError: A value is not one number.
        """
        self._check_open("record()")
        for name, value in values.items():
            if not isinstance(value, int | float) and not (hasattr(value, "item") and getattr(value, "ndim", 0) == 0):
                raise UsageError(f"record({name}=) takes one number, not {value!r}")
            # The program may yet change a tensor in place, as in `loss /= 2`.
            kept = value.detach().clone() if isinstance(value, torch.Tensor) else value
            self._recorded.append((name, kept, self._microbatch))

    def _microbatches_of(self, mine: range) -> Callable[[int], Any]:
        """A function from the number of one of this worker's microbatches to what the program is given for it."""
        if self._attempt.retry is not None:  # only then can it be skipped
            self._note_work_begins()
        if (loaded := self._attempt.loaded) is not None:
            return loaded.load(self._batches, mine)
        return partial(self._batches.indices, self.number)

    def _load_ahead_until(self, is_over: Callable[[], bool]) -> None:
        """Use a wait to load the next step's microbatches, if the loader has no workers to do that."""
        if (loaded := self._attempt.loaded) is not None:
            # A loader that hangs must not pass for a wait for other workers.
            phase = self._client.phase
            self._client.enter(self._attempt.phase)
            loaded.load_ahead_until(is_over)
            self._client.enter(phase)

    def _recorded_metrics(self) -> dict[str, tuple[float, float]]:
        metrics: dict[str, tuple[float, float]] = {}
        # Each value is read from its device once, though the guard needs it too.
        self._recorded = [(name, float(value), microbatch) for name, value, microbatch in self._recorded]
        for name, value, microbatch in self._recorded:
            weight = 1 if microbatch is None else self._batches.size_of(microbatch)
            total, weights = metrics.get(name, (0.0, 0.0))
            metrics[name] = total + value * weight, weights + weight
        return metrics

    def _recorded_loss(self, is_masked: Callable[[int], bool] = lambda _: False) -> tuple[float, float]:
        """For the guard: the weighted sum of this worker's losses, and the sum of the weights."""
        names = {name for name, _, _ in self._recorded}
        chosen = next((name for name in LOSS_NAMES if name in names), None)
        losses = [(float(value), microbatch) for name, value, microbatch in self._recorded if name == chosen]
        if inside := [(loss, at) for loss, at in losses if at is not None]:
            pairs = [(loss, self._batches.size_of(at)) for loss, at in inside if not (isnan(loss) and is_masked(at))]
            return sum(loss * weight for loss, weight in pairs), sum(weight for _, weight in pairs)
        # One that is recorded after the microbatches may depend on their number, so it only counts if it is not finite.
        if any(isnan(loss) for loss, _ in losses) and any(map(is_masked, range(self._batches.count))):
            return 0, 0
        return sum(loss for loss, _ in losses if not isfinite(loss)), 0

    def _samples(self) -> str:
        loaded = self._attempt.loaded
        return self._batches.describe(self.number) if loaded is None else loaded.describe()

    def _follow(self, decision: ToWorker) -> Commit:
        """Take the answer to a vote. If the step is vetoed or skipped, leave the block by `Abort`."""
        attempt = self._attempt
        assert isinstance(decision, Commit | Retry) and decision.step == self.number
        if isinstance(decision, Retry):
            attempt.veto = decision
        elif decision.skipped:
            attempt.decision = decision
            self._client.enter(attempt.phase)
            self._undo_work()
            if attempt.loaded is not None:
                attempt.loaded.advance(decision.data_reports)
            self._seed(AFTER)
        else:
            return decision
        attempt.abort = Abort()
        raise attempt.abort

    def _note_work_begins(self) -> None:
        if self._attempt.new_undo_log is not None:
            self._before_work = self._attempt.new_undo_log()

    def _undo_work(self) -> None:
        """For a skip, undo what the microbatches have done. What came before stays: the step never comes again."""
        for undo in self._attempt.on_abort:
            undo()
        if self._before_work is not None:
            self._before_work.restore()

    @contextmanager
    def _noting_abort(self) -> Iterator[None]:
        """Record an abort that passes through, in case the program swallows it."""
        try:
            yield
        except Abort as abort:
            self._attempt.abort = abort
            raise

    def _mark_committed(self, decision: Commit) -> None:
        self.committed, self.metrics, self.count = True, decision.metrics, decision.count
        self._attempt.committed, self._attempt.decision = True, decision
        self._client.enter(self._attempt.phase)
        if (loaded := self._attempt.loaded) is not None:
            loaded.advance(decision.data_reports)
            if self.count is not None and loaded.copies > 1:  # each of the ranks has counted the same samples
                self.count = self.count // loaded.copies if type(self.count) is int else self.count / loaded.copies

    def _check_nothing_written(self) -> None:
        """Refuse a write that cannot be rolled back. Call it before voting, so that this shows without any abort."""
        if self._versions != self._attempt.undo_log.versions():
            raise UsageError(
                f"a parameter or a large tracked tensor was written to before the commit of step {self.number}, which "
                "an abort could not roll back; change it after step.commit()"
            )

    def _seed(self, microbatch: int) -> None:
        batches = self._batches
        # A part gets the seed that it has as a microbatch of its own in a loop that is not sharded.
        key = microbatch if microbatch < 0 else microbatch * batches.parts + batches.part
        seed_generators(batches.seed, self.number, key)

    def _check_open(self, call: str, owner: str = "step") -> None:
        if self._attempt.abort is not None and self._attempt.inside:
            raise self._attempt.abort
        if not self._attempt.inside or self.committed:
            raise UsageError(f"{owner}.{call} belongs inside `with step:`, and before the step is committed")
