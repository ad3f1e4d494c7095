"""What a loop that deals out each global batch by itself needs from a loader's data, indexed or streamed."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.utils.data

from waypost.errors import MismatchError

MAX_EPOCHS = 2**32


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
        self.epoch, self.position = epoch, 0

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
