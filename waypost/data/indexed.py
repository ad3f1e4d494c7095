"""The order and the batches of a map-style dataset."""

import dataclasses
import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch.utils.data

from waypost.checkpoint.state.generators import generators_kept
from waypost.checkpoint.torch_compat.loaders import quick_to_end
from waypost.data.collation import emptied, seed_generators
from waypost.data.feed import MAX_EPOCHS, Feed, Mark, WorkerOptions, cut_to, share_of
from waypost.errors import MismatchError


@dataclasses.dataclass(frozen=True)
class _Share:
    """A part of one global batch."""

    epoch: int
    indices: list[int]
    first: int  # the global batch's first sample, which gives an empty share its shapes


class SampleOrder:
    """Which samples make up each global batch."""

    def __init__(self, samples: int, global_batch: int, shuffle: bool, seed: int, drop_last: bool) -> None:
        self.samples, self.global_batch, self.drop_last = samples, global_batch, drop_last
        self.shuffle, self.seed = shuffle, seed
        self._orders: dict[int, Any] = {}

    def size_at(self, position: int) -> int:
        """Size of the global batch that starts at `position`; 0 at the end of the epoch."""
        size = min(self.global_batch, self.samples - position)
        return 0 if self.drop_last and size < self.global_batch else size

    def batches_from(self, position: int) -> int:
        full, rest = divmod(self.samples - position, self.global_batch)
        return full + (rest > 0 and not self.drop_last)

    def of_epoch(self, epoch: int) -> Any:
        """The dataset's indices, in this epoch's order."""
        if epoch not in self._orders:
            order = permutation(self.samples, self.seed, epoch) if self.shuffle else range(self.samples)
            # Loading ahead may be in the next epoch while the loop is still in this one.
            self._orders = {at: kept for at, kept in self._orders.items() if abs(at - epoch) == 1} | {epoch: order}
        return self._orders[epoch]

    def share(self, epoch: int, position: int, span: range) -> _Share:
        order, span = self.of_epoch(epoch), cut_to(span, self.size_at(position))
        indices = order[position + span.start : position + span.stop]
        return _Share(epoch, [int(index) for index in indices], int(order[position]))

    def shares_of_rank(self, epoch: int, position: int, rank: int, world_size: int) -> Iterator[_Share]:
        """One rank's shares of the rest of an epoch."""
        while size := self.size_at(position):
            yield self.share(epoch, position, share_of(size, rank, world_size))
            position += size
        self._orders.clear()

    def shares_after(self, epoch: int, position: int, spans: Sequence[range]) -> Iterator[_Share]:
        """The same spans of every batch after the one at `position`, without end."""
        while True:
            position += self.size_at(position)
            if not self.size_at(position):
                epoch, position = epoch + 1, 0
            yield from (self.share(epoch, position, span) for span in spans)


def permutation(samples: int, seed: int, epoch: int) -> Any:
    """The order of the samples in one epoch."""
    # RandomState's stream is frozen across NumPy releases; Generator's and torch's are not.
    return np.random.RandomState([seed % 2**32, seed >> 32, epoch]).permutation(samples)


class IndexedFeed(Feed):
    """Loads shares of a map-style dataset through one torch loader."""

    def __init__(
        self, dataset: Any, order: SampleOrder, collate: Callable[[list[Any]], Any], options: WorkerOptions
    ) -> None:
        super().__init__(order.global_batch)
        self.order = order
        self._sampler, self._batches = _Sampler(), _Batches(dataset, collate, order.seed)
        self.loader = options.loader(self._batches, self._sampler)
        self._iterator: Iterator[Any] | None = None
        self._preloaded: deque[Any] = deque()  # the batches of the first pending shares
        # For `take`: the position, rank and world size of the share that the iterator gives next.
        self._expected: tuple[int, ...] | None = None

    def size_in_epoch(self) -> int:
        return self.order.size_at(self.position)

    def take(self, rank: int, world_size: int) -> Any:
        """A rank's share of the next global batch, which is then moved past. Workers stop at the end of the epoch."""
        if self._expected != (self.epoch, self.position, rank, world_size):
            self.close()
            self._sampler.shares = self.order.shares_of_rank(self.epoch, self.position, rank, world_size)
        self._expected = None
        _, batch = self._receive()
        self.advance(())
        self._expected = (self.epoch, self.position, rank, world_size)
        return batch

    def begin_epoch(self, epoch: int) -> None:
        super().begin_epoch(epoch)
        if self._expected is not None:
            self.close()

    def load(self, spans: Sequence[range], *, ahead: bool = True) -> Iterator[Any]:
        self.size()
        if self._expected is not None:
            self.close()
        share_at = functools.partial(self.order.share, self.epoch, self.position)
        later = self.order.shares_after(self.epoch, self.position, spans)
        for number, span in enumerate(spans):
            wanted = share_at(span)
            if wanted not in self._sampler.pending:
                self._sampler.shares = chain(map(share_at, spans[number:]), later)
            # What was loaded ahead for other spans comes first, and is dropped.
            share, batch = self._receive()
            while share != wanted:
                share, batch = self._receive()
            yield batch

    def preload(self, spans: Sequence[range]) -> Iterator[None]:
        while not self.loader.num_workers and len(self._preloaded) < len(spans):
            self._preloaded.append(self._fetch())
            yield

    def advance(self, reports: Iterable[bytes]) -> None:
        size = self.size()
        self.position += size

    def skip_to(self, mark: Mark) -> None:
        epoch, position = mark
        if position > self.order.samples:
            raise MismatchError(f"position {position} lies outside a dataset of {self.order.samples} samples")
        if mark > self.mark():
            self.epoch, self.position, self._last_end = epoch, position, None

    def indices(self, epoch: int, start: int, stop: int | None) -> list[int]:
        return [int(index) for index in self.order.of_epoch(epoch)[start:stop]]

    def samples(self, epoch: int, start: int, stop: int | None) -> list[Any]:
        with generators_kept():
            return self._batches.samples(epoch, self.indices(epoch, start, stop))

    def close(self) -> None:
        self._iterator = self._expected = None
        self._sampler.pending.clear()
        self._preloaded.clear()

    def identity(self) -> dict[str, Any]:
        return {"samples": self.order.samples, "seed": self.order.seed, "shuffle": self.order.shuffle}

    def check_state_dict(self, state: Mapping[str, Any]) -> None:
        super().check_state_dict(state)
        if not (0 <= state["epoch"] < MAX_EPOCHS and 0 <= state["position"] <= self.order.samples):
            raise MismatchError(
                f"the saved data position (epoch {state['epoch']}, sample {state['position']}) lies outside "
                f"a dataset of {self.order.samples} samples; restore another checkpoint"
            )

    def _receive(self) -> tuple[_Share, Any]:
        batch = self._preloaded.popleft() if self._preloaded else self._fetch()
        return self._sampler.pending.popleft(), batch

    def _fetch(self) -> Any:
        try:
            if self._iterator is None:
                self._iterator = quick_to_end(iter(self.loader))
            return next(self._iterator)
        except BaseException:
            self.close()
            raise


class _Sampler:
    """Tells torch's loader what to fetch. Shares carry their epoch, so persistent workers hold no state."""

    def __init__(self) -> None:
        self.shares: Iterator[_Share] = iter(())  # may be replaced while the loader runs
        self.pending: deque[_Share] = deque()

    def __iter__(self) -> Iterator[_Share]:
        while share := next(self.shares, None):
            self.pending.append(share)
            yield share


class _Batches(torch.utils.data.Dataset[Any]):
    """Builds the batch for a share, in whichever process is asked."""

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any], seed: int) -> None:
        self.dataset = dataset
        self._collate = collate
        self._seed = seed

    def __getitem__(self, share: _Share) -> Any:
        with generators_kept():
            if share.indices:
                return self._build(share.epoch, share.indices)
            # Collate functions cannot take an empty list.
            return emptied(self._build(share.epoch, [share.first]), self._build(share.epoch, [share.first] * 2))

    def samples(self, epoch: int, indices: list[int]) -> list[Any]:
        samples = []
        for index in indices:
            seed_generators(f"sample {self._seed} {epoch} {index}")
            samples.append(self.dataset[index])
        return samples

    def _build(self, epoch: int, indices: list[int]) -> Any:
        samples = self.samples(epoch, indices)
        seed_generators(f"collate {self._seed} {epoch} {indices[0]}")
        return self._collate(samples)
