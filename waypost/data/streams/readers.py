"""Reading lanes ahead of the loop, in loader workers or in this process."""

import atexit
import dataclasses
import functools
import io
import pickle
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count, islice
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
import torch.utils.data

from waypost.checkpoint.state.generators import generators_kept
from waypost.checkpoint.torch_compat.loaders import quick_to_end
from waypost.data.feed import WorkerOptions
from waypost.data.streams.lanes import Lane
from waypost.data.streams.stages import Cursor, Pass, Samples, Stage

# A lane that this rank has not used for so many steps is closed. Until then, reading on is cheaper than reopening.
_IDLE_STEPS = 8
_in_this_process: WeakSet["Readers"] = WeakSet()


class _Read(NamedTuple):
    """Asks for the next `size` samples of a window, which begins at `cursor` if it is new."""

    window: int
    run: Pass
    cursor: Cursor
    size: int


class _Request(NamedTuple):
    reads: list[_Read]
    windows: list[int]  # those that stay open


@dataclasses.dataclass
class Window:
    """The samples of a lane that have been read and not yet moved past. Indices count from the start of the lane."""

    serial: int
    run: Pass
    cursor: Cursor
    first: int  # the index of `samples[0]`
    asked: int  # where the reads that were asked for end
    needed: int = 0
    stride: int = 0  # how many samples to ask for at once, when reading ahead
    ends: bool = False
    idle: int = 0
    # Pickled, so that a step that is done again gets samples that no collate function has changed.
    samples: list[tuple[bytes, Cursor]] = dataclasses.field(default_factory=list)

    @property
    def stop(self) -> int:
        return self.first + len(self.samples)


class Readers:
    """Keeps a window on each lane that this rank uses. A lane is read by one worker, and gives the same in any."""

    def __init__(self, stage: Stage, run: Pass, options: WorkerOptions) -> None:
        self._stage, self._run, self._options = stage, run, options
        self._depth = (options.prefetch_factor or 2) if options.num_workers else 0
        self._windows: dict[int, Window] = {}
        self._workers: dict[int, tuple[_Requests, Iterator[Any]]] = {}
        self._serials = count()

    def read(self, epoch: int, lanes: Sequence[Lane], counts: Mapping[int, int], stride: int) -> dict[int, Window]:
        """Windows that have the next `counts` samples of these lanes, or all that are left.

        Workers then read `stride` samples of each lane at a time, to stay ahead.
        """
        windows = {number: self._window(epoch, number, lanes[number]) for number in counts}
        for number, window in windows.items():
            window.needed = max(window.needed, lanes[number].taken + counts[number])
            window.stride, window.idle = max(window.stride, stride), 0
        try:
            # Each worker in turn, so that they all read at once.
            while waiting := {
                number % max(1, self._options.num_workers)
                for number, window in windows.items()
                if not window.ends and window.stop < lanes[number].taken + counts[number]
            }:
                for worker in waiting - self._workers.keys():
                    self._start(worker)
                for worker in waiting:
                    self._receive(worker)
        except BaseException:
            self.close()
            raise
        return windows

    def move(self, epoch: int, lanes: Sequence[Lane]) -> None:
        """Forget what lies before a new position, and the windows that are of no use there."""
        for number, window in list(self._windows.items()):
            window.idle += 1
            taken = lanes[number].taken
            if window.run.epoch != epoch or window.first > taken or window.idle > _IDLE_STEPS:
                del self._windows[number]
            else:
                passed = min(taken - window.first, len(window.samples))
                del window.samples[:passed]
                window.first += passed

    def jump(self, epoch: int, lanes: Sequence[Lane]) -> None:
        """As `move`, for a position that may be far away."""
        for number in [number for number, window in self._windows.items() if window.asked < lanes[number].taken]:
            del self._windows[number]
        self.move(epoch, lanes)

    def close(self) -> None:
        self._windows.clear()
        self._workers.clear()

    def _window(self, epoch: int, number: int, lane: Lane) -> Window:
        if number not in self._windows:
            run = dataclasses.replace(self._run, epoch=epoch, part=number)
            self._windows[number] = Window(next(self._serials), run, lane.cursor, lane.taken, lane.taken)
        return self._windows[number]

    def _start(self, worker: int) -> None:
        options = self._options
        requests = _Requests(self._windows, worker, max(1, options.num_workers), self._depth)
        reader = _Reader(self._stage)
        if not options.num_workers:
            _in_this_process.add(self)
            self._workers[worker] = requests, map(reader.__getitem__, requests)
            return
        # A torch loader for each worker: a lane must stay with the process that has it open. Each such worker is also
        # number 0 of 1 to code that splits its shards by `get_worker_info`.
        start = options.worker_init_fn and functools.partial(_start_as, options.worker_init_fn, worker)
        alone = dataclasses.replace(
            options, num_workers=1, pin_memory=False, persistent_workers=False, worker_init_fn=start
        )
        self._workers[worker] = requests, quick_to_end(iter(alone.loader(reader, requests)))

    def _receive(self, worker: int) -> None:
        requests, answers = self._workers[worker]
        answer = next(answers)
        for read, samples in zip(requests.pending.popleft().reads, answer, strict=True):
            window = self._windows.get(read.run.part)
            if window is not None and window.serial == read.window:
                window.samples += samples
                window.ends = len(samples) < read.size


class _Requests:
    """The sampler of one worker. torch takes a request from it for each answer, so those pending are few."""

    def __init__(self, windows: dict[int, Window], worker: int, workers: int, depth: int) -> None:
        self._windows, self._worker, self._workers, self._depth = windows, worker, workers, depth
        self.pending: deque[_Request] = deque()

    def __iter__(self) -> Iterator[_Request]:
        while True:
            ours = [it for lane, it in self._windows.items() if lane % self._workers == self._worker and not it.ends]
            reads = []
            for window in ours:
                if window.asked < window.needed + self._depth * window.stride:
                    size = max(window.needed - window.asked, window.stride if self._depth else 0)
                    reads.append(_Read(window.serial, window.run, window.cursor, size))
                    window.asked += size
            self.pending.append(_Request(reads, [window.serial for window in ours]))
            yield self.pending[-1]


class _Reader(torch.utils.data.Dataset[Any]):
    """Answers requests, in whichever process it is in."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._open: dict[int, Samples] = {}

    def __getitem__(self, request: _Request) -> list[list[tuple[bytes, Cursor]]]:
        self._open = {window: self._open[window] for window in request.windows if window in self._open}
        answer = []
        with generators_kept():
            for read in request.reads:
                if read.window not in self._open:
                    self._open[read.window] = self._stage.read(read.run, read.cursor)
                answer.append([(_pickled(sample), at) for sample, at in islice(self._open[read.window], read.size)])
        return answer


@atexit.register
def _close_open_shards() -> None:
    """End the readers' generators while the modules that their clean-up needs still exist."""
    for readers in list(_in_this_process):
        readers.close()


def _start_as(start: Callable[[int], None], worker: int, _: int) -> None:
    start(worker)


def _pickled(sample: Any) -> bytes:
    """A sample's bytes, which only ever go from a loader worker to its own parent."""
    buffer = io.BytesIO()
    _SamplePickler(buffer, pickle.HIGHEST_PROTOCOL).dump(sample)
    return buffer.getvalue()


class _SamplePickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # torch would write the whole storage of a view, which may be the whole shard.
        if type(value) is not torch.Tensor or value.layout != torch.strided or not value.is_cpu or not value.numel():
            return NotImplemented
        flat = value.detach().clone(memory_format=torch.contiguous_format).reshape(-1)
        return _tensor_from, (bytearray(flat.view(torch.uint8).numpy().data), value.dtype, tuple(value.shape))


def _tensor_from(data: bytearray, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.frombuffer(data, dtype=dtype).reshape(shape).clone()
