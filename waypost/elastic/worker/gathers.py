"""A worker's side of `job.sum` and `job.gather`: running the tasks that it is given, and getting the result."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import msgspec
import torch

from waypost.checkpoint.device import streams
from waypost.checkpoint.state.generators import generators_kept
from waypost.elastic.protocol import gathers
from waypost.elastic.protocol.gathers import CHUNK_BYTES, Call, Place
from waypost.elastic.protocol.messages import BETWEEN_STEPS, MEETING
from waypost.elastic.worker.base_loop import BaseLoop
from waypost.elastic.worker.controller_client import ControllerClient
from waypost.elastic.worker.gathered_values import copy_of, decoded, encoded, fingerprint, pairwise_sum
from waypost.elastic.worker.step import EVALUATING, seed_generators
from waypost.elastic.worker.tracked import BufferCopy, StepUndoLog, TrackedState
from waypost.errors import UsageError

Function = Callable[[Any], Any]


class _NoControllerError(Exception):
    """The driver has died."""


class Gatherer:
    def __init__(self, client: ControllerClient) -> None:
        self._client = client
        self._call: Call = (0, 0, 0), 0  # the last one
        self._is_busy = False

    def run(self, loop: BaseLoop | None, function: Function, items: Any, *, adds: bool) -> Any:
        """The sum, or else the list, of `function(item)` over the `items`."""
        name = "job.sum()" if adds else "job.gather()"
        place = self._place_in(loop, name)
        assert loop is not None and loop.rank_and_size is not None
        _check_arguments(name, function, items)
        if not len(items):
            return 0 if adds else []
        self._call = place, self._call[1] + 1 if self._call[0] == place else 0
        replica, shard = divmod(loop.rank_and_size[0], self._client.config.policy.replica_size)
        phase, self._is_busy = self._client.phase, True
        self._client.gather_replies.clear()  # a call that was cut short may have left one
        try:
            with _leaving_no_trace(loop, name) as reset, torch.no_grad():

                def item_at(index: int) -> Any:
                    self._client.enter(BETWEEN_STEPS)
                    reset()
                    seed_generators(self._client.config.seed, EVALUATING, index)
                    return items[index]

                def value_of(index: int) -> Any:
                    return copy_of(function(item_at(index)), adds=adds)

                # The first and last items tell a worker that has passed only its own share of them.
                ends = fingerprint([item_at(0), item_at(len(items) - 1)])
                described = repr(items) if isinstance(items, range) else f"{len(items)} items with hash {ends}"
                signature = f"{name[:-1]}{getattr(function, '__qualname__', type(function).__name__)}, {described})"
                request = gathers.Gather(self._call, adds, len(items), signature, replica)
                try:
                    result = self._work(request, value_of, loop.any_rank, uploads=not shard)
                except _NoControllerError:
                    # The loop's body must end before its step can be saved, so each replica now takes all the items.
                    return pairwise_sum(value_of, 0, len(items)) if adds else [*map(value_of, range(len(items)))]
        finally:
            self._is_busy = False
            self._client.enter(phase)
        return decoded(result) if adds else [value for part in result for value in decoded(part)]

    def _place_in(self, loop: BaseLoop | None, name: str) -> Place:
        if self._is_busy:
            raise UsageError(f"{name} cannot be called by the function that job.sum() or job.gather() runs")
        if loop is not None and loop.is_released:
            return gathers.AFTER_LOOP
        if loop is None or (attempt := loop.attempt) is None:
            raise UsageError(
                f"{name} belongs in the loop or after it, since a worker has neither peers nor the job's state before; "
                "to evaluate before training, call it ahead of `with step:` if step.number == 0"
            )
        if attempt.committed:
            return self._client.generation, attempt.number + 1, gathers.AFTER_COMMIT
        if attempt.inside:
            raise UsageError(f"{name} belongs between steps; inside one, step.record() gives the mean over all workers")
        return attempt.place(gathers.IN_STEP if attempt.entered else gathers.BEFORE_STEP)

    def _work(
        self, first: gathers.Gather, value_of: Callable[[int], Any], any_rank: Callable[[bool], bool], uploads: bool
    ) -> Any:
        """Do tasks until the result comes, and return that. Of a sharded replica, one worker `uploads` the values."""
        request: gathers.Request = first
        while True:
            try:
                reply = self._ask(request)
                downloaded = () if isinstance(reply, gathers.GatherTask) else self._download(reply)
            except _NoControllerError:
                any_rank(True)
                raise
            # A dying driver may have answered only some of a replica's ranks, which must all run the same items.
            if (isinstance(reply, gathers.GatherTask) or reply.is_result) and any_rank(False):
                raise _NoControllerError
            if isinstance(reply, gathers.GatherTask):
                indices = range(reply.start, reply.stop)
                value = pairwise_sum(value_of, reply.start, reply.stop) if first.adds else [*map(value_of, indices)]
            elif reply.is_result:
                return downloaded
            else:
                sums = [*map(decoded, downloaded)]
                value = pairwise_sum(sums.__getitem__, 0, len(sums))
            data = msgspec.msgpack.encode(encoded(value)) if uploads else b""
            for start in range(0, len(data), CHUNK_BYTES):
                self._client.send(gathers.GatherUpload(self._call, data[start : start + CHUNK_BYTES], False))
            request = gathers.GatherUpload(self._call, b"", True)

    def _download(self, first: gathers.GatherData) -> Any:
        data = bytearray(first.data)
        while len(data) < first.size:
            chunk = self._ask(gathers.GatherFetch(self._call, first.is_result, len(data)))
            assert isinstance(chunk, gathers.GatherData)
            data += chunk.data
        return msgspec.msgpack.decode(data)

    def _ask(self, request: gathers.Request) -> gathers.GatherTask | gathers.GatherData:
        client = self._client
        client.enter(MEETING)
        client.send(request)
        # No revoke ends this wait, since the call outlasts its generation. The watchdog bounds the others' tasks.
        client.wait_until(lambda: bool(client.gather_replies) or client.is_orphaned)
        if not client.gather_replies:
            raise _NoControllerError
        if isinstance(reply := client.gather_replies.popleft(), gathers.GatherRefused):
            raise UsageError(reply.error)
        return reply


def _check_arguments(name: str, function: Any, items: Any) -> None:
    if not callable(function):
        raise UsageError(
            f"{name} takes a function of one item, and all the items, as in {name[:-1]}loss_of, batches); it cannot "
            f"take this worker's own {type(function).__name__}, since a lost worker's would be missing"
        )
    is_indexed = hasattr(items, "__len__") and hasattr(items, "__getitem__")
    if not is_indexed or isinstance(items, Mapping | torch.utils.data.IterableDataset):
        raise UsageError(
            f"{name} takes items with a length and indices, such as a list or a range, not a {type(items).__name__}; "
            "any worker must be able to take any of them"
        )


@contextmanager
def _leaving_no_trace(loop: BaseLoop, name: str) -> Iterator[Callable[[], None]]:
    """Undo what the block does to the state and the generators, since each worker runs other items, or none.

    Yields:
        A function that puts the buffers back, so that no item sees what another has done to them.
    """
    loop.reshard()
    tracked, on_devices = TrackedState(loop.state), streams.generator_states() if streams.is_in_use() else {}
    undo_log, buffers = StepUndoLog(loop.state, tracked), BufferCopy(tracked)
    buffers.take()
    with generators_kept():
        yield buffers.put_back
    loop.reshard()
    buffers.put_back()
    if on_devices:
        streams.set_generator_states(on_devices)
    if undo_log.restore():
        raise UsageError(
            f"the function of {name} wrote to a parameter or a large tracked tensor, so the workers would differ; "
            "do that before or after the call, on every worker"
        )
