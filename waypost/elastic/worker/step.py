"""One try at one step of a loop."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

import torch

from waypost.elastic.protocol.messages import BETWEEN_STEPS, FIRST_STEP, STEP, Commit
from waypost.elastic.worker.batches import BEFORE, seed_generators
from waypost.elastic.worker.controller_client import Abort
from waypost.elastic.worker.rollback import StepUndoLog
from waypost.errors import UsageError

if TYPE_CHECKING:
    from waypost.elastic.worker.base_loop import BaseLoop


class Step(ABC):
    """Use it as `with step:`. If it is aborted, the block ends early and a step of the same number comes again."""

    def __init__(self, loop: "BaseLoop") -> None:
        self.number, self.epoch = loop.number, loop.batches.epoch_of(loop.number)
        self.committed = False
        # After the commit: the global batch's means of what was recorded, and the total of the counts.
        self.metrics: dict[str, float] = {}
        self.count: int | float | None = None
        self._loop, self._client, self._keepsake = loop, loop.client, StepUndoLog(loop.state, loop.tracked)
        self._recorded: list[tuple[str, Any, int]] = []
        self._current: int | None = None
        self._entered = self._inside = self._failed = False
        self._began = 0.0
        self._versions: list[int] = []
        self._abort: Abort | None = None
        self._decision: Commit | None = None
        self._phase = STEP if loop.has_stepped else FIRST_STEP
        self._seed(BEFORE)

    def __enter__(self) -> Self:
        if self._entered:
            raise UsageError("a step is entered once; job.steps() gives a new one for each try")
        self._entered = self._inside = True
        self._began, self._versions = perf_counter(), self._keepsake.versions()
        self._client.enter(self._phase)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        self._inside = False
        self._client.enter(BETWEEN_STEPS)
        if (abort := error if isinstance(error, Abort) else self._abort) is not None:
            # Its traceback holds this step, and with it a graph, gradients and sockets, until the collector next runs.
            self._abort = Abort(abort.fault)
        if isinstance(error, Abort):
            return True
        self._failed = error is not None and not (isinstance(error, SystemExit) and not error.code)
        if not self._failed and not self.committed and self._abort is None:
            raise UsageError(f"step {self.number} ended without step.commit(); every worker calls it at every step")
        return False

    @abstractmethod
    def microbatches(self) -> Iterator[list[int]]:
        """The samples of each of this worker's microbatches, of which it may have none."""

    @abstractmethod
    def commit(self, count: Any = None) -> None:
        """Reduce the gradients, and agree with all workers that the step counts. Once it returns, the step stands.

        The gradients are then the mean over the global batch; or with `count`, the sum divided by all the counts.
        """

    def record(self, **values: Any) -> None:
        """Note numbers, such as a microbatch's loss. `metrics` has their means, weighted by samples."""
        self._check_open("record()")
        weight = 1 if self._current is None else self._loop.batches.size_of(self._current)
        for name, value in values.items():
            if not isinstance(value, int | float) and not (hasattr(value, "item") and getattr(value, "ndim", 0) == 0):
                raise UsageError(f"record({name}=) takes one number, not {value!r}")
            # The program may yet change a tensor in place, as in `loss /= 2`.
            kept = value.detach().clone() if isinstance(value, torch.Tensor) else value
            self._recorded.append((name, kept, weight))

    def _recorded_metrics(self) -> dict[str, tuple[float, float]]:
        metrics: dict[str, tuple[float, float]] = {}
        for name, value, weight in self._recorded:
            total, weights = metrics.get(name, (0.0, 0.0))
            metrics[name] = total + float(value) * weight, weights + weight
        return metrics

    @contextmanager
    def _noting_abort(self) -> Iterator[None]:
        """In case the program swallows it."""
        try:
            yield
        except Abort as abort:
            self._abort = abort
            raise

    def _take(self, decision: Commit) -> None:
        self._decision, self.committed, self.metrics, self.count = decision, True, decision.metrics, decision.count
        self._client.enter(self._phase)

    def _roll_back(self) -> int:
        """Returns how many tensors have been written to that cannot be put back."""
        return self._keepsake.restore()

    def _check_nothing_written(self) -> None:
        """Call it before voting, so that the mistake shows at once and not at the first abort."""
        if self._versions != self._keepsake.versions():
            raise UsageError(
                f"a parameter or a large tracked tensor was written to before the commit of step {self.number}, which "
                "an abort could not roll back; change it after step.commit()"
            )

    def _seed(self, microbatch: int) -> None:
        seed_generators(self._loop.batches.seed, self.number, microbatch)

    def _check_open(self, call: str, owner: str = "step") -> None:
        if self._abort is not None and self._inside:
            raise self._abort
        if not self._inside or self.committed:
            raise UsageError(f"{owner}.{call} belongs inside `with step:`, and before the step is committed")
