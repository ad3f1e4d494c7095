"""What a loop that deals out each global batch by itself needs from a loader's data, indexed or streamed."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.utils.data

from waypost.errors import MismatchError

MAX_EPOCHS = 2**32
# How many indices, and how many epochs, a description of samples lists.
_LISTED_INDICES = 32
_LISTED_EPOCHS = 3

Mark = tuple[int, int]  # an epoch, and a position in it


class Feed(ABC):
    """A position in the data, and any part of the global batch that begins there.

    In each step a loop calls `size`, then `load` as often as it likes, then `report`. Once the step counts, every
    worker calls `advance` with the reports of all. Nothing else moves the position, so an abort needs no undoing.
    """

    def __init__(self, global_batch: int) -> None:
        self.global_batch = global_batch
        self.epoch = 0
        self.position = 0  # in samples of this epoch
        self.current_global_batch = 0
        self._last_end: Mark | None = None  # where the last epoch that was left had got to

    def size(self) -> int:
        """Samples in the next global batch. If this epoch has none left, the next one begins."""
        while not (size := self.size_in_epoch()):
            self.begin_epoch(self.epoch + 1)
        self.current_global_batch = size
        return size

    @abstractmethod
    def size_in_epoch(self) -> int:
        """Samples in the next global batch, or 0 at the end of the epoch."""

    def begin_epoch(self, epoch: int) -> None:
        self._last_end = self.mark()
        self.epoch, self.position = epoch, 0

    def mark(self) -> Mark:
        return self.epoch, self.position

    @abstractmethod
    def skip_to(self, mark: Mark) -> None:
        """Move forward to a mark, building no batch on the way. A mark that is not ahead changes nothing."""

    def skip(self, batches: int) -> None:
        """Move past so many global batches, across epochs, and build none of them."""
        for _ in range(batches):
            self.advance(())

    def indices(self, epoch: int, start: int, stop: int) -> Iterable[int]:
        """The dataset's indices at these positions. A stream has none."""
        return ()

    def describe(self, start: Mark, stop: Mark) -> str:
        """Which samples lie between two marks, for a log."""
        ends = dict([self._last_end, stop] if self._last_end else [stop])
        epochs = range(start[0], stop[0] + 1)[:_LISTED_EPOCHS]
        pieces = [(epoch, start[1] if epoch == start[0] else 0, ends.get(epoch)) for epoch in epochs]
        text = describe_samples(pieces, self.indices)
        return text if stop[0] < start[0] + _LISTED_EPOCHS else f"{text}; and on to epoch {stop[0]} position {stop[1]}"

    @abstractmethod
    def load(self, spans: Sequence[range], *, ahead: bool = True) -> Iterator[Any]:
        """Yield a batch for each range of the next global batch's samples. Ranges are cut to that batch's size.

        With `ahead`, loader workers go on to the same ranges of the batches that follow.
        """

    @abstractmethod
    def preload(self, spans: Sequence[range]) -> Iterator[None]:
        """After `load(spans)`, do what loader workers would if there were any: a small part for each `next`."""

    def report(self) -> bytes:
        """What the other workers need to know of this worker's loads in order to `advance` without reading."""
        return b""

    @abstractmethod
    def advance(self, reports: Iterable[bytes]) -> None:
        """Move past the next global batch. The new position does not depend on which reports have arrived."""

    @abstractmethod
    def close(self) -> None:
        """End the loader workers. A later `load` starts new ones."""

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """What the order depends on, and so must not change at a resume."""

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self.epoch, "position": self.position, **self.identity()}

    def check_state_dict(self, state: Mapping[str, Any]) -> None:
        ours = self.state_dict()
        if not isinstance(state, Mapping) or any(type(state.get(key)) is not type(ours[key]) for key in ours):
            raise MismatchError(
                f"the saved data position is not a waypost.DataLoader's, which holds {', '.join(ours)}; "
                "leave the loader out of the restore to start the data afresh"
            )
        changed = [
            f"{key} was {state[key]} and is now {value}"
            for key, value in self.identity().items()
            if state[key] != value
        ]
        if changed:
            raise MismatchError(
                f"the saved data position belongs to another order ({'; '.join(changed)}); build the loader as it "
                "was, or leave it out of the restore to start the data afresh"
            )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.check_state_dict(state)
        self.epoch, self.position, self.current_global_batch = state["epoch"], state["position"], 0
        self._last_end = None


def describe_samples(
    pieces: Iterable[tuple[int, int, int | None]], indices: Callable[[int, int, int], Iterable[int]]
) -> str:
    """A text for some runs of samples. Each is an epoch, a start and a stop, as `DataLoader.samples` takes them."""
    texts = []
    for epoch, start, stop in pieces:
        if stop is None or start < stop:
            limit = start + _LISTED_INDICES + 1
            listed = [str(index) for index in indices(epoch, start, limit if stop is None else min(stop, limit))]
            listed[_LISTED_INDICES:] = ["..."] * (len(listed) > _LISTED_INDICES)
            text = f"epoch {epoch} positions {start}:{'' if stop is None else stop}"
            texts.append(f"{text} (indices {', '.join(listed)})" if listed else text)
    return "; ".join(texts)


def share_of(size: int, rank: int, world_size: int) -> range:
    """A rank's samples in a global batch of `size`. The larger shares come first."""
    each, extra = divmod(size, world_size)
    start = rank * each + min(rank, extra)
    return range(start, start + each + (rank < extra))


def cut_to(span: range, size: int) -> range:
    return range(min(span.start, size), min(span.stop, size))


@dataclasses.dataclass(frozen=True)
class WorkerOptions:
    """The arguments that `waypost.DataLoader` shares with torch's."""

    num_workers: int
    pin_memory: bool
    prefetch_factor: int | None
    persistent_workers: bool
    timeout: float
    worker_init_fn: Callable[[int], None] | None
    multiprocessing_context: Any

    def loader(self, answers: Any, requests: Iterable[Any]) -> torch.utils.data.DataLoader[Any]:
        """A torch loader that yields `answers[request]` for each request, as it is."""
        return torch.utils.data.DataLoader(
            answers,
            batch_size=None,
            sampler=requests,
            collate_fn=_unchanged,
            generator=torch.Generator(),  # otherwise each new iterator would draw from the global generator
            **vars(self),
        )


def _unchanged(batch: Any) -> Any:
    return batch
