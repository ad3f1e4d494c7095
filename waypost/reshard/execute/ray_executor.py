"""Running a conversion's tasks on Ray. Each worker rebuilds the plan, and checks that it matches the driver's."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache, partial
from importlib.util import find_spec
from typing import Any, NamedTuple

from waypost.errors import StorageError, UsageError, WaypostError
from waypost.reshard.execute.destination import destination_at
from waypost.reshard.execute.plan import ConversionRequest, make_plan
from waypost.reshard.execute.run import ConversionRun, Executor
from waypost.reshard.execute.tasks import BATCH_BYTES, Task, TaskContext, TaskResult, tasks_of
from waypost.reshard.files.filling import batches
from waypost.runtime.deadlines import blocking_call, in_parallel, raise_if_abandoned, supervise
from waypost.runtime.ray_connection import ADDRESS_HINT, RayConnectError, ray_connection
from waypost.universal_format.storage.base import PartStorage

_BATCH_TASKS = 64
_CONNECT_SECONDS = 60.0
_THREADS_PER_CPU = 2
_Results = list[TaskResult]


class _WorkerRequest(NamedTuple):
    """What a Ray worker needs to rebuild the plan and find the target."""

    request: ConversionRequest
    fingerprint: str
    nonce: str
    threads: int
    timeout: float

    def __hash__(self) -> int:
        return hash(self.nonce)


@contextmanager
def open_ray_executor(address: str, request: ConversionRequest, threads: int, timeout: float) -> Iterator[Executor]:
    """Yield an executor for the cluster at `address`, or for the one that the program is already connected to."""
    if find_spec("ray") is None:
        raise UsageError("--ray needs Ray; install waypost with its ray extra, waypost[ray]")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    with ExitStack() as stack:
        if not ray.is_initialized():
            seconds = min(timeout, _CONNECT_SECONDS)
            try:
                stack.enter_context(ray_connection(address, seconds, _CONNECT_SECONDS, {}, log_to_driver=False))
            except RayConnectError as error:
                reason = _first_line(error.__cause__) if error.__cause__ else f"{error}; {ADDRESS_HINT}"
                raise StorageError(f"cannot connect to Ray at {address}: {reason}") from error.__cause__
        yield partial(_run_on_ray, request, min(threads, _THREADS_PER_CPU), timeout)


def _run_on_ray(
    request: ConversionRequest, threads: int, timeout: float, run: ConversionRun, numbers: Sequence[int]
) -> None:
    import ray

    job = _WorkerRequest(request, run.fingerprint, run.journal.state.nonce, threads, timeout)
    shared = ray.put(job), ray.put(run.tokens)
    # Ray retries the batch of a worker or node that dies. That is safe: a task writes the same bytes each time.
    remote: Any = ray.remote(_run_batch).options(scheduling_strategy="SPREAD", max_retries=3)
    # A task that verifies checksums writes nothing, but may read much.
    cut = batches(numbers, lambda number: run.tasks[number].nbytes or BATCH_BYTES // 4, BATCH_BYTES, _BATCH_TASKS)
    waiting = list(cut)[::-1]
    running: dict[Any, list[int]] = {}
    try:
        while waiting or running:
            max_running = 2 * max(int(ray.cluster_resources().get("CPU", 0)), 1)
            while waiting and len(running) < max_running:
                batch = waiting.pop()
                running[remote.remote(*shared, {number: run.dependency_results(number) for number in batch})] = batch
            with blocking_call("waiting for a Ray worker with a free CPU to finish a part"):
                while not (ready := ray.wait(list(running), timeout=0.2)[0]):
                    raise_if_abandoned()
            for number, done in zip(running.pop(ready[0]), _result_of(ready[0]), strict=True):
                run.record_result(number, done)
    finally:
        for reference in running:
            with suppress(Exception):
                ray.cancel(reference, force=True)
        # Wait for the cancelled tasks, so that none writes after the caller has cleaned up.
        if running:
            with suppress(Exception):
                ray.wait(list(running), num_returns=len(running), timeout=10)


def _result_of(reference: Any) -> _Results:
    import ray

    try:
        result: _Results | WaypostError = ray.get(reference)
    except ray.exceptions.RayError as error:
        cause = _first_line(getattr(error, "cause", None) or error)
        raise StorageError(f"a Ray worker failed: {cause}; every node needs this release of waypost") from error
    if isinstance(result, WaypostError):
        raise result
    return result


def _first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"[:300]


def _run_batch(job: _WorkerRequest, tokens: dict[str, str], batch: dict[int, _Results]) -> _Results | WaypostError:
    def work() -> _Results:
        tasks, staging = _rebuild_tasks(job)
        context = TaskContext(staging, tokens)
        return in_parallel((partial(tasks[at].run, context, earlier) for at, earlier in batch.items()), job.threads)

    try:
        return supervise(work, job.timeout)
    except WaypostError as error:
        return error


@lru_cache(maxsize=1)
def _rebuild_tasks(job: _WorkerRequest) -> tuple[list[Task], PartStorage]:
    request, worker = job.request, f"the Ray worker on {os.uname().nodename}"
    advice = "with --ray, both must be on S3 or on a file system that all nodes share"
    try:
        plan = make_plan(request)
    except WaypostError as error:
        raise StorageError(f"{worker} cannot read the source ({error}); {advice}") from None
    if plan.fingerprint != job.fingerprint:
        raise StorageError(f"{worker} has other files at {request.source}, or another waypost; {advice}")
    destination = destination_at(request.target, request.target_options.storage_options, plan.output.single_file)
    if (state := destination.journal().state).nonce != job.nonce:
        raise StorageError(f"{worker} does not see the target {request.target}; {advice}")
    return tasks_of(plan.output), destination.staging(state)
