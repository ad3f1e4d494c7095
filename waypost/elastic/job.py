"""The public `Job`, which the user's function is given, and calling that function in loop mode."""

import os
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch

from waypost.checkpoint.device import nccl, streams
from waypost.checkpoint.options import count
from waypost.checkpoint.torch_compat.tensors import use_deterministic_algorithms
from waypost.data.loader import DataLoader, global_batch_of
from waypost.elastic.data_parallel.loop import DataParallelLoop
from waypost.elastic.pipeline.layer_runner import LayerRunner
from waypost.elastic.pipeline.layers import LocalLayers, PipelineSpec
from waypost.elastic.pipeline.loop import PipelineLoop
from waypost.elastic.pipeline.pipeline import Pipeline
from waypost.elastic.protocol.config import RESTART, WorkerConfig
from waypost.elastic.protocol.messages import PATIENT, Leave, Note, Returned
from waypost.elastic.worker.base_loop import BaseLoop, RankZeroObjects, StepIterator
from waypost.elastic.worker.batches import BatchSchedule, LoadedBatches, track_loader
from waypost.elastic.worker.controller_client import ControllerClient, flush_output
from waypost.elastic.worker.default_group import refuse_default_group
from waypost.elastic.worker.gathers import Gatherer
from waypost.elastic.worker.step import Step, seed_generators
from waypost.errors import UsageError
from waypost.recovery import Policy as Recovery
from waypost.universal_format.values import NotPlain, encode_without_objects

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

T = TypeVar("T")


@dataclass
class JobContext:
    """What a `Job` shares with the code that runs the user's function."""

    loop: BaseLoop | None = None
    rank_and_size: tuple[int, int] | None = None  # in restart mode; a loop keeps its own
    rank_zero: RankZeroObjects = field(default_factory=RankZeroObjects)
    # A sharded replica has a mesh, and a loop of its own kind.
    mesh: "DeviceMesh | None" = None
    new_loop: Callable[[ControllerClient, dict[str, Any], BatchSchedule, int], BaseLoop] = DataParallelLoop


class Job:
    """What `elastic.run` passes to the training function on each worker.

    Attributes:
        state: What `track` was given. Change plain values here, such as a best loss, to have them healed and saved.
        worker: This worker's number, which never changes and is never used again.
        device: The CPU, or this worker's GPU.
        checkpoint: The URL of the job's root, or None.

    Example:
        def train(job):
            model, optimizer = build()
            job.track(model=model, optimizer=optimizer)
            for step in job.steps(1000, samples=len(data), global_batch=64, microbatch=8):
                with step:
                    train_step(step, model, optimizer)  # see Step
    """

    def __init__(self, client: ControllerClient, context: JobContext) -> None:
        config = client.config
        self.state: dict[str, Any] = {}
        self.worker, self.device, self.checkpoint = client.number, torch.device(config.device), config.checkpoint
        self._config, self._client, self._context = config, client, context
        self._runner: LayerRunner | None = None  # only for a pipeline
        self._gatherer = Gatherer(client)

    @property
    def rank(self) -> int:
        """This worker's rank, which changes as workers come and go. Reading it before the loop is a `UsageError`."""
        return self._rank_and_size()[0]

    @property
    def world_size(self) -> int:
        """How many workers train at the moment. Reading it before the loop is a `UsageError`."""
        return self._rank_and_size()[1]

    @property
    def mesh(self) -> "DeviceMesh":
        """The workers of this worker's replica, to shard the model over. Only a job with `replica_size=` has one."""
        if self._context.mesh is None:
            raise UsageError("job.mesh is a sharded replica's; give elastic.run() a replica_size=, which may be 1")
        return self._context.mesh

    @property
    def replica(self) -> int:
        """The index of this worker's replica, which changes as `rank` does. Without `replica_size=` it is `rank`."""
        return self.rank // self._config.policy.replica_size

    def on_rank_zero(self, factory: Callable[[], T]) -> Callable[[], T]:
        """Declare something that only rank 0 has, such as a TensorBoard writer.

        If the object has `flush()`, that is called at each change of workers. If it has `close()`, that is called
        when the worker takes another rank or its function ends.

        Args:
            factory: Makes the object. Each new rank 0 calls it, at the first use.

        Returns:
            A function that returns the object on rank 0, and raises `UsageError` on any other.

        Raises:
            UsageError: This worker is not rank 0.
        """
        self._check_loop_mode("on_rank_zero()", "each call of the function has its own job.rank")
        if not callable(factory):
            raise UsageError(f"job.on_rank_zero() takes a function that makes the object, not {factory!r}")

        def get() -> T:
            if self.rank != 0:
                raise UsageError(f"rank {self.rank} asked for an object of job.on_rank_zero(); check job.rank == 0")
            if get not in (made := self._context.rank_zero):
                made[get] = factory()
            return cast(T, made[get])

        return get

    def track(self, **state: Any) -> None:
        """Name all that changes in training, before `steps`. It is rolled back, given to new workers, and saved.

        Args:
            **state: Whatever a `Checkpointer` can save: modules, optimizers, schedulers, tensors and plain values.

        Raises:
            UsageError: It is called after `steps`.
        """
        self._check_loop_mode("track()")
        if self._context.loop is not None:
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
        """Train a model that is cut into stages. Call it once, before `steps`.

        Args:
            layers: Functions that each make a module. The first and the last count as the embedding and the head.
            loss: Takes the last layer's output and the target, and returns a mean, or a sum and a count.
            optimizer: Takes a list of parameters, and returns one torch optimizer.
            stages: How many. With fewer workers than that, or by default, the controller chooses.
            tied: Groups of names of parameters that are one. Those that the factories share are found anyway.
            names: From a layer's number and a name in it to the name in checkpoints. By default as in `nn.Sequential`.
            memory: The bytes that a worker's layers may take. By default its share of what is free.

        Returns:
            This worker's stage.

        Raises:
            UsageError: It is called twice or after `steps`, or an argument cannot be right.
        """
        self._check_loop_mode("pipeline()")
        if self._context.mesh is not None:
            raise UsageError("job.pipeline() cuts the model into stages itself, and cannot be used with replica_size=")
        if self._context.loop is not None or self._runner is not None:
            raise UsageError("job.pipeline() is called once, and before job.steps()")
        seed = self._config.seed
        spec = PipelineSpec(layers, optimizer, stages=stages, memory=memory, tied=tied, names=names, seed=seed)
        local = LocalLayers(spec, self.state, self.device)
        self._runner = LayerRunner(local, loss, self._config.deterministic)
        return Pipeline(local, lambda: cast("PipelineLoop | None", self._context.loop))

    def steps(
        self,
        total: int,
        *,
        microbatch: int,
        data: DataLoader | None = None,
        samples: int | None = None,
        global_batch: int | None = None,
        shuffle: bool | None = None,
    ) -> Iterator[Step]:
        """Go through the job's steps, from wherever it stands. Call it once, for all epochs. A spare waits in here.

        Args:
            total: The number of steps after which the job ends.
            microbatch: The most samples in one forward pass.
            data: A `waypost.DataLoader`, whose batches `step.microbatches()` then yields. It is tracked as "data",
                unless it has been tracked already.
            samples: Without `data`, the size of the data set. `step.microbatches()` then yields indices.
            global_batch: With `samples`, the samples in each step, over all workers.
            shuffle: With `samples`, whether each epoch has a random order, as by default. It depends on the job's seed.

        Yields:
            Each try at a step. After an abort the same number comes again.

        Raises:
            UsageError: Nothing is tracked, or the loop's body breaks a rule; the message says what to change.
            StateError: The tracked state cannot be copied to another worker, or the training has diverged.
        """
        self._check_loop_mode("steps()")
        if self._context.loop is not None:
            raise UsageError("job.steps() is called once, for all epochs; step.epoch tells which one it is")
        if self._runner is None and self._config.policy.recovery != Recovery():
            raise UsageError("recovery= and max_rollback= are for job.pipeline(); a plain loop has only exact replicas")
        if not self.state and self._runner is None:
            raise UsageError("nothing is tracked; call job.track(model=model, optimizer=optimizer) first")
        if type(total) is not int or total < 0:
            raise UsageError(f"the number of steps must be a whole number of at least 0, not {total!r}")
        micro, seed = count("microbatch", microbatch), self._config.seed
        if data is None:
            if samples is None and global_batch is None:
                raise UsageError("job.steps() needs data=, a waypost.DataLoader, or else samples= and global_batch=")
            size, shuffles = count("global_batch", global_batch), shuffle is None or bool(shuffle)
            batches = BatchSchedule(count("samples", samples), size, min(micro, size), shuffles, seed)
        else:
            if (samples, global_batch, shuffle) != (None, None, None):
                raise UsageError("job.steps(data=) takes no samples=, global_batch= or shuffle=; the loader has those")
            if self._runner is not None:
                raise UsageError(
                    "a pipeline takes no data=, since both of its ends load each microbatch; give job.steps() samples= "
                    "and global_batch=, and pipe.forward_backward() a function of the indices"
                )
            track_loader(self.state, data)
            batches = BatchSchedule(0, size := global_batch_of(data), min(micro, size), False, seed)
        parts = self._client, self.state, batches, total
        loop = self._context.new_loop(*parts) if self._runner is None else PipelineLoop(*parts, self._runner)
        if data is not None:
            loop.load_from(LoadedBatches(data))
        self._context.loop = loop
        return StepIterator(loop.steps(self._context.rank_zero))

    def sum(self, function: Callable[[Any], Any], items: Any) -> Any:
        """Add up `function(item)` over the items, which the workers share out. Every worker makes the same call.

        Call it between steps or after the loop. The items of a worker that is lost meanwhile are done again by the
        others, so the sum is always whole, and has the same bits on every worker and at any world size.

        Args:
            function: Returns a number, tensor or array, or lists, tuples and dicts of them. It runs under
                `torch.no_grad()`, on all ranks of a sharded replica together. Changes to tracked state are undone.
            items: All of them, such as a list of batches or a range.

        Returns:
            The sum, in the form of one value and with tensors on the CPU; or 0 if there are no items.

        Raises:
            UsageError: It is called before the loop or inside a step, or the workers' arguments differ.

        Example:
            loss = job.sum(lambda batch: model(**batch).loss.item(), batches) / len(batches)
        """
        return self._gathered("sum()", function, items)

    def gather(self, function: Callable[[Any], Any], items: Any) -> list[Any]:
        """As `sum`, but keep each item's value.

        Args:
            function: As for `sum`. Its values may also hold text, bytes and None, and may differ in shape.
            items: All of them, such as a list of batches or a range.

        Returns:
            The values, in the order of the items.

        Raises:
            UsageError: As for `sum`.
        """
        return list(self._gathered("gather()", function, items))

    def log(self, event: str, **fields: Any) -> None:
        """Add a `user` event to the job's event log.

        Args:
            event: Its name.
            **fields: Numbers, text and containers of them.

        Raises:
            UsageError: A field cannot be written as JSON, or the caller is a loader's worker.
        """
        if os.getpid() != self._client.pid:
            raise UsageError("job.log() works only in the worker's own process, and not in a loader's")
        try:
            plain = {name: encode_without_objects(v.item() if hasattr(v, "item") else v) for name, v in fields.items()}
        except (NotPlain, RuntimeError, ValueError) as error:
            raise UsageError(f"job.log() takes numbers, text and containers of them: {error}") from None
        self._client.send(Note("user", {"name": str(event), "fields": plain}))

    def alive(self) -> None:
        """Tell the watchdog that a long task is still making progress."""
        self._client.progress += 1

    @contextmanager
    def patient(self) -> Iterator[None]:
        """Have the watchdog wait for `idle_timeout` before it takes this worker for hung, as it does between steps.

        Returns:
            A context manager, inside which that holds.
        """
        before, was_patient, self._client.is_patient = self._client.phase, self._client.is_patient, True
        self._client.enter(PATIENT)
        try:
            yield
        finally:
            self._client.is_patient = was_patient
            self._client.enter(before)

    def _gathered(self, call: str, function: Callable[[Any], Any], items: Any) -> Any:
        self._check_loop_mode(call, "torch.distributed's collectives do that")
        if self._runner is not None:
            raise UsageError(
                f"job.{call} needs the whole model, and a pipeline's worker has a stage; use pipe.evaluate()"
            )
        return self._gatherer.run(self._context.loop, function, items, adds=call == "sum()")

    def _rank_and_size(self) -> tuple[int, int]:
        if (found := (self._context.loop or self._context).rank_and_size) is None:
            raise UsageError(
                "job.rank and job.world_size are not known before the loop over job.steps(), and they change as "
                "workers come and go; take samples from step.microbatches(), and make what only rank 0 needs with "
                "job.on_rank_zero()"
            )
        return found

    def _check_loop_mode(self, call: str, instead: str = "the program uses a Checkpointer") -> None:
        if self._config.policy.mode == RESTART:
            raise UsageError(f"job.{call} is for mode='loop'; in restart mode {instead}")


def configure_torch(config: WorkerConfig) -> None:
    """Set the process up for the job, before the function's module is imported."""
    # A kernel's rounding may depend on the number of threads, so that is never left to the machine.
    torch.set_num_threads(max(int(config.cpus), 1))
    if config.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        use_deterministic_algorithms()
    if config.gpus:
        nccl.set_environment()
        # From here on "cuda" means the worker's own GPU, whichever others it can see.
        streams.select(torch.device(config.device))


def call_function(train: Callable[[Job], Any], job: Job) -> Any:
    """Call the user's function. `sys.exit(0)` counts as returning None."""
    try:
        return train(job)
    except SystemExit as stop:
        if stop.code:
            raise
        return None


def run_loop_mode(client: ControllerClient, context: JobContext) -> Any:
    """Run the user's function once, and return its value when the controller says that the job is over."""
    configure_torch(client.config)
    refuse_default_group()
    job, train = Job(client, context), pickle.loads(client.config.function)
    seed_generators(client.config.seed)
    with closing(context.rank_zero):
        value = call_function(train, job)
    if context.loop is not None:
        context.loop.finish(has_returned=True)
    flush_output()
    client.send(Returned(0, isinstance(context.loop, PipelineLoop) and context.loop.gave_model_away))
    while not isinstance(client.receive(), Leave):
        pass
    return value
