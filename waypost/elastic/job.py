"""What the user's function is given."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, TypeVar

import torch

from waypost.checkpoint.device import nccl, streams
from waypost.checkpoint.options import count
from waypost.checkpoint.torch_compat.tensors import use_deterministic_algorithms
from waypost.elastic.data_parallel.loop import Loop
from waypost.elastic.pipeline.layers import Layers
from waypost.elastic.pipeline.loop import StageLoop
from waypost.elastic.pipeline.pipeline import Pipeline
from waypost.elastic.pipeline.spec import PipelineSpec
from waypost.elastic.protocol.assignment import Assignment
from waypost.elastic.protocol.messages import PATIENT, Note
from waypost.elastic.protocol.policy import RESTART
from waypost.elastic.worker.base_loop import BaseLoop
from waypost.elastic.worker.batches import Batches, seed_generators
from waypost.elastic.worker.controller_client import ControllerClient
from waypost.elastic.worker.leaving import Steps
from waypost.elastic.worker.rank_zero import RankZeroObjects
from waypost.elastic.worker.step import Step
from waypost.errors import UsageError
from waypost.recovery import Policy as Recovery
from waypost.universal_format.values import NotPlain, encode_value

T = TypeVar("T")


class Job:
    def __init__(self, assignment: Assignment, client: ControllerClient) -> None:
        # What `track` was given. Plain values in it, such as a best loss, are healed and saved with the rest.
        self.state: dict[str, Any] = {}
        # This worker's number, which never changes and is never used again.
        self.worker = client.number
        self.checkpoint = assignment.checkpoint
        self.device = torch.device(assignment.device)
        self._assignment, self._client = assignment, client
        self._loop: BaseLoop | None = None
        self._pipeline: Pipeline | None = None
        # The rank and world size in restart mode. A loop keeps its own.
        self._place: tuple[int, int] | None = None
        self._rank_zero = RankZeroObjects()
        _set_up_torch(assignment)

    @property
    def rank(self) -> int:
        return self._present_place[0]

    @property
    def world_size(self) -> int:
        return self._present_place[1]

    def on_rank_zero(self, factory: Callable[[], T]) -> Callable[[], T]:
        """Declare something that only rank 0 has, such as a TensorBoard writer, and return a function that gives it.

        Whichever worker is rank 0 calls `factory` at the first use. The object's `close()` is called, if it has one,
        when the worker takes another rank or its function ends.
        """
        self._check_loop_mode("on_rank_zero()", "each call of the function has its own job.rank")
        if not callable(factory):
            raise UsageError(f"job.on_rank_zero() takes a function that makes the object, not {factory!r}")

        def get() -> T:
            if self.rank != 0:
                raise UsageError(f"rank {self.rank} asked for an object of job.on_rank_zero(); check job.rank == 0")
            made: T = self._rank_zero.get(get, factory)
            return made

        return get

    def track(self, **state: Any) -> None:
        """Name what a newcomer must be given and a checkpoint must hold: whatever a `Checkpointer` can save."""
        self._check_loop_mode("track()")
        if self._loop is not None:
            raise UsageError("job.track() comes before job.steps(), so that every worker tracks the same")
        self.state.update(state)

    def pipeline(
        self,
        layers: Iterable[Callable[[], torch.nn.Module]],
        *,
        loss: Callable[[Any, Any], Any],
        optimizer: Callable[[list[torch.nn.Parameter]], torch.optim.Optimizer],
        stages: int | None = None,
        tied: Sequence[Sequence[str]] = (),
        names: Callable[[int, str], str] | None = None,
        memory: int | None = None,
    ) -> Pipeline:
        """Train the layers that these factories make, in stages. docs/pipelines.md has the options."""
        self._check_loop_mode("pipeline()")
        if self._loop is not None or self._pipeline is not None:
            raise UsageError("job.pipeline() is called once, and before job.steps()")
        seed = self._assignment.seed
        recipe = PipelineSpec(layers, optimizer, stages=stages, memory=memory, tied=tied, names=names, seed=seed)
        self._pipeline = Pipeline(Layers(recipe, self.state, self.device), loss, self._assignment.deterministic)
        return self._pipeline

    def steps(
        self, total: int, *, samples: int, global_batch: int, microbatch: int, shuffle: bool = True
    ) -> Iterator[Step]:
        """The steps up to `total`, from wherever the job stands. A spare waits in here until it is needed."""
        self._check_loop_mode("steps()")
        if self._loop is not None:
            raise UsageError("job.steps() is called once, for all epochs; step.epoch tells which one it is")
        if self._pipeline is None and self._assignment.policy.recovery != Recovery():
            raise UsageError("recovery= and max_rollback= are for job.pipeline(); a plain loop has only exact replicas")
        if not self.state and self._pipeline is None:
            raise UsageError("nothing is tracked; call job.track(model=model, optimizer=optimizer) first")
        if type(total) is not int or total < 0:
            raise UsageError(f"the number of steps must be a whole number of at least 0, not {total!r}")
        size = count("global_batch", global_batch)
        micro = count("microbatch", microbatch)
        batches = Batches(count("samples", samples), size, min(micro, size), bool(shuffle), self._assignment.seed)
        parts = self._assignment, self._client, self.state, batches, total
        if self._pipeline is None:
            self._loop = Loop(*parts)
        else:
            self._loop = self._pipeline._loop = StageLoop(*parts, self._pipeline._passes)
        return Steps(self._loop.steps(self._rank_zero))

    def log(self, event: str, **fields: Any) -> None:
        """Add an event of your own to the job's log."""
        if os.getpid() != self._client.pid:
            raise UsageError("job.log() works only in the worker's own process, and not in a loader's")
        try:
            plain = {
                name: encode_value(value.item() if hasattr(value, "item") else value) for name, value in fields.items()
            }
        except (NotPlain, RuntimeError, ValueError) as error:
            raise UsageError(f"job.log() takes numbers, text and containers of them: {error}") from None
        self._client.send(Note("user", {"name": str(event), "fields": plain}))

    def alive(self) -> None:
        """Tell the watchdog that something long is still getting somewhere."""
        self._client.progress += 1

    @contextmanager
    def patient(self) -> Iterator[None]:
        """In this block the watchdog waits for `idle_timeout`, as it does between the steps of a loop."""
        before, was_patient, self._client.is_patient = self._client.phase, self._client.is_patient, True
        self._client.enter(PATIENT)
        try:
            yield
        finally:
            self._client.is_patient = was_patient
            self._client.enter(before)

    @property
    def _present_place(self) -> tuple[int, int]:
        if (place := self._loop.place if self._loop else self._place) is None:
            raise UsageError(
                "job.rank and job.world_size are not known before the loop over job.steps(), and they change as "
                "workers come and go; take samples from step.microbatches(), and make what only rank 0 needs with "
                "job.on_rank_zero()"
            )
        return place

    def _run(self, train: Callable[["Job"], Any]) -> Any:
        seed_generators(self._assignment.seed)
        with closing(self._rank_zero):
            try:
                value = train(self)
            except SystemExit as leaving:
                if leaving.code:
                    raise
                value = None
        if self._loop is not None:
            self._loop.finish(has_returned=True)
        return value

    def _check_loop_mode(self, call: str, instead: str = "the program uses a Checkpointer") -> None:
        if self._assignment.policy.mode == RESTART:
            raise UsageError(f"job.{call} is for mode='loop'; in restart mode {instead}")


def _set_up_torch(assignment: Assignment) -> None:
    # A kernel's rounding may depend on the number of threads, so that is never left to the machine.
    torch.set_num_threads(max(int(assignment.cpus), 1))
    if assignment.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        use_deterministic_algorithms()
    if assignment.gpus:
        nccl.set_environment()
        # From here on "cuda" means the worker's own GPU, whichever others it can see.
        streams.select(torch.device(assignment.device))
