"""Data loading whose position is saved and whose global order does not depend on the world size."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.utils.data

from waypost.data.feed import MAX_EPOCHS, Feed, Mark, WorkerOptions, share_of
from waypost.data.indexed import IndexedFeed, SampleOrder
from waypost.data.streams.exchange import Exchange
from waypost.data.streams.feed import Ranks, StreamFeed, StreamOptions
from waypost.data.streams.shards import is_indexable
from waypost.errors import UsageError


class DataLoader:
    """Yields this rank's share of each global batch of a dataset or a stream, and can be saved as part of the state.

    The order depends on neither the world size nor the number of workers, so a run resumes at the next unread sample
    with any of them. All iterators share one position, and the epoch advances when an iterator ends.

    Args:
        dataset: Anything with `__len__` and `__getitem__`, or a stream: an `IterableDataset` of the `datasets` package,
            `waypost.Shards`, or an iterable with `state_dict` and `load_state_dict`.
        global_batch: Samples per step, over all ranks. Shares may be uneven or empty; nothing is padded.
        shuffle: Whether each epoch has a new order. Without it, a stream is read in its own order.
        seed: Seeds the order, and the global generators before samples are made. Use the same on all ranks.
        drop_last: Whether to leave out an epoch's last global batch if it is short.
        collate_fn: Turns this rank's list of samples into a batch. By default, torch's.
        shuffle_buffer: How many samples of a stream are shuffled at a time, over all lanes. By default 1000, or none if
            the stream has a `.shuffle()` of its own.
        pack: Joins a stream's sequences of tokens and cuts them into rows of this length, which are then the samples.
        lanes: Into how many parts a stream is split. A rank reads only the lanes in its share, and a worker reads whole
            lanes. By default one for every 8 shards, as a power of two up to 64, or 1 if nothing is shuffled.
        rank: With `world_size`, sets the split by hand. By default, this process's rank in `group`.
        world_size: The number of shares. By default, the size of `group`.
        group: The data-parallel group. By default, the default group, if there is one.
        num_workers: The number of worker processes. With 0, batches are built in this process.
        pin_memory: As in `torch.utils.data.DataLoader`.
        prefetch_factor: As in `torch.utils.data.DataLoader`.
        persistent_workers: As in `torch.utils.data.DataLoader`.
        timeout: As in `torch.utils.data.DataLoader`. It needs `num_workers`.
        worker_init_fn: As in `torch.utils.data.DataLoader`.
        multiprocessing_context: As in `torch.utils.data.DataLoader`.

    Raises:
        UsageError: The dataset is empty, the stream could not be resumed, or an argument is invalid.

    Example:
        loader = waypost.DataLoader(dataset, global_batch=64)
        with waypost.Checkpointer("runs/first", {"model": model, "data": loader}) as ckpt:
            for step, batch in zip(range(ckpt.restore().step, 1000), loader.endless()):
                train_step(batch)
                ckpt.snapshot(step + 1)
    """

    def __init__(
        self,
        dataset: Any,
        *,
        global_batch: int,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        shuffle_buffer: int | None = None,
        pack: int | None = None,
        lanes: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        group: dist.ProcessGroup | None = None,
        num_workers: int = 0,
        pin_memory: bool = False,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
    ) -> None:
        self.dataset = dataset
        options = StreamOptions(
            global_batch=_checked_int("global_batch", global_batch, 1),
            shuffle=bool(shuffle),
            seed=_checked_int("seed", seed, 0),
            drop_last=bool(drop_last),
            shuffle_buffer=None if shuffle_buffer is None else _checked_int("shuffle_buffer", shuffle_buffer, 1),
            pack=None if pack is None else _checked_int("pack", pack, 1),
            lanes=None if lanes is None else _checked_int("lanes", lanes, 1),
        )
        if shuffle_buffer and not shuffle:
            raise UsageError("DataLoader: shuffle_buffer needs shuffle=True")
        if collate_fn is not None and not callable(collate_fn):
            raise UsageError(f"DataLoader: collate_fn must be callable, not {collate_fn!r}")
        self._given_rank_and_size = _given_rank_and_size(rank, world_size, group)
        self._group, self._exchange = group, Exchange()
        self._workers = WorkerOptions(
            num_workers=_checked_int("num_workers", num_workers, 0),
            pin_memory=pin_memory,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context,
        )
        try:
            self._workers.loader((), ())
        except (TypeError, ValueError) as error:
            raise UsageError(f"DataLoader: {error}") from error
        if timeout and not num_workers:
            raise UsageError("DataLoader: timeout applies to loader workers; set num_workers too")
        collate = collate_fn or torch.utils.data.default_collate
        self._feed: IndexedFeed | StreamFeed
        if is_indexable(dataset):
            self._feed = IndexedFeed(dataset, _order_of(dataset, options), collate, self._workers)
        else:
            self._feed = StreamFeed(dataset, options, collate, self._workers)

    @property
    def epoch(self) -> int:
        """The epoch being read, from 0."""
        return self._feed.epoch

    @property
    def position(self) -> int:
        """Samples of this epoch handed to the loop, over all ranks. Prefetched ones do not count."""
        return self._feed.position

    @property
    def current_global_batch(self) -> int:
        """Samples, over all ranks, in the batch last handed out: what to divide a summed loss by."""
        return self._feed.current_global_batch

    @property
    def sampler(self) -> "_EpochSetter":
        """For a loop that stops after `len` batches, as Lightning's does, and so never lets an iterator end.

        Its `set_epoch(epoch)` ends the present epoch, if that is an earlier one and has no batch left.
        """
        return _EpochSetter(self)

    def __len__(self) -> int:
        """Batches in a whole epoch; the same on every rank. For a stream it raises `TypeError`."""
        if isinstance(self._feed, StreamFeed):
            raise TypeError("a waypost.DataLoader of a stream has no len(); count steps, or iterate until it ends")
        return self._feed.order.batches_from(0)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        """The rest of the current epoch."""
        feed = self._feed
        while has_batch_left(self):
            ranks = self._ranks()
            yield feed.take(ranks) if isinstance(feed, StreamFeed) else feed.take(ranks.rank, ranks.world_size)
        self._end_epoch()

    def endless(self) -> Iterator[Any]:
        """Iterate without end.

        Returns:
            An iterator of batches from the current position on, epoch after epoch.
        """
        while True:
            yield from self

    def state_dict(self) -> dict[str, Any]:
        """Describe the position, and what the order depends on.

        Returns:
            `epoch`, `position`, what must not change at a resume, and a stream's cursors. They are plain values, and
            equal on all ranks.
        """
        return self._feed.state_dict()

    def check_state_dict(self, state: Mapping[str, Any]) -> None:
        """Check that a saved position can be loaded, and change nothing.

        Args:
            state: What `state_dict` returned.

        Raises:
            MismatchError: The dataset's length, the stream's shards or an argument that decides the order differs, or
                `state` is not a valid position.
        """
        self._feed.check_state_dict(state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Move to a saved position. An iterator that is already running continues from there.

        Args:
            state: What `state_dict` returned, at any world size and `global_batch`.

        Raises:
            MismatchError: As for `check_state_dict`.
        """
        self._feed.load_state_dict(state)

    def mark(self) -> tuple[int, int]:
        """Note the position, at no cost and without communication.

        Returns:
            `(epoch, position)`. It is equal on all ranks, and holds after a restart at any world size.
        """
        return self._feed.mark()

    def skip_to(self, mark: Sequence[int]) -> None:
        """Move forward, across epochs, without building batches. An iterator that is running continues from there.

        A stream is read up to the mark, from the position or the start of the mark's epoch. All ranks must call it.

        Args:
            mark: What `mark` returned. If it is not ahead of the position, nothing changes.

        Raises:
            UsageError: `mark` is not an epoch and a position.
            MismatchError: It lies outside an indexed dataset.
        """
        if isinstance(self._feed, StreamFeed):
            self._feed.skip_to(_checked_mark(mark), self._ranks())
        else:
            self._feed.skip_to(_checked_mark(mark))

    def describe_since(self, mark: Sequence[int]) -> str:
        """Say which samples all ranks together have been handed since a mark.

        Args:
            mark: What `mark` returned.

        Returns:
            A line such as `epoch 0 positions 8:12 (indices 5, 70, 2, 31)`, with the arguments for `samples`. It is
            empty if the loader has not moved on.

        Raises:
            UsageError: `mark` is not an epoch and a position.
        """
        return self._feed.describe(_checked_mark(mark), self.mark())

    def samples(self, epoch: int, start: int, stop: int | None = None) -> list[Any]:
        """Make some samples again as training had them, noise included, in this process. The position does not move.

        A stream is read from the position if that is before `start`, and otherwise from the start of the epoch.

        Args:
            epoch: The epoch, from 0.
            start: The position of the first sample in that epoch.
            stop: The position after the last. By default, the end of the epoch.

        Returns:
            The samples of all ranks, not collated.

        Raises:
            UsageError: An argument is not an integer, or is negative.
        """
        epoch, start = _checked_mark((epoch, start))
        return self._feed.samples(epoch, start, None if stop is None else _checked_int("stop", stop, start))

    def _end_epoch(self) -> None:
        self._feed.begin_epoch(self.epoch + 1)
        if not self._workers.persistent_workers:
            self._feed.close()

    def _ranks(self) -> Ranks:
        # Looked up late, so that a loader built before the default group still gets only its share.
        if self._given_rank_and_size is not None:
            return Ranks(*self._given_rank_and_size, None)
        if not dist.is_initialized():
            return Ranks(0, 1, None)
        size = dist.get_world_size(self._group)
        must_talk = size > 1 and isinstance(self._feed, StreamFeed)
        gather = functools.partial(self._exchange.gather, self._group) if must_talk else None
        return Ranks(dist.get_rank(self._group), size, gather)


def feed_of(loader: DataLoader) -> Feed:
    """The loader's position and data, for a loop that deals out each batch by itself."""
    return loader._feed


def is_stream(loader: Any) -> bool:
    """Whether this is a `waypost.DataLoader` of a stream."""
    return isinstance(loader, DataLoader) and isinstance(loader._feed, StreamFeed)


def stream_digest(loader: DataLoader) -> str:
    """A short text that tells a loader's stream from others."""
    return f"a stream with digest {loader._feed.identity()['stream']}"


def world_of(loader: DataLoader) -> int:
    return loader._ranks().world_size


def stand_in(loader: DataLoader) -> Any:
    """If this rank's share of the next batch is empty, a batch of that batch's first sample. Otherwise None."""
    ranks = loader._ranks()
    is_empty = not share_of(loader._feed.size(), ranks.rank, ranks.world_size)
    return next(loader._feed.load([range(1)], ahead=False)) if is_empty else None


def torch_loader_of(loader: DataLoader) -> torch.utils.data.DataLoader[Any]:
    """The torch DataLoader that builds the batches of a loader that is not a stream's."""
    assert isinstance(loader._feed, IndexedFeed)
    return loader._feed.loader


def global_batch_of(loader: DataLoader) -> int:
    return loader._feed.global_batch


def batches_left(loader: DataLoader) -> int:
    """How many batches of the epoch are still to be handed out by a loader that is not a stream's."""
    assert isinstance(loader._feed, IndexedFeed)
    return loader._feed.order.batches_from(loader.position)


def has_batch_left(loader: DataLoader) -> bool:
    """Whether the epoch goes on. For a stream, all ranks must ask."""
    feed = loader._feed
    return bool(feed.size_in_epoch(loader._ranks()) if isinstance(feed, StreamFeed) else feed.size_in_epoch())


def end_epoch_if_read(loader: DataLoader) -> None:
    if loader.position and not has_batch_left(loader):
        loader._end_epoch()


@dataclasses.dataclass(frozen=True)
class _EpochSetter:
    loader: DataLoader

    def set_epoch(self, epoch: int) -> None:
        if epoch > self.loader.epoch:
            end_epoch_if_read(self.loader)


def _order_of(dataset: Any, options: StreamOptions) -> SampleOrder:
    if type(dataset).__name__ in ("DatasetDict", "IterableDatasetDict"):
        raise UsageError(f"DataLoader needs one split of this {type(dataset).__name__}: one of {list(dataset)}")
    if given := [name for name in ("shuffle_buffer", "pack", "lanes") if getattr(options, name)]:
        raise UsageError(
            f"DataLoader: {given[0]} is for streams, and a {type(dataset).__name__} is indexed; pass "
            "dataset.to_iterable_dataset() or waypost.Shards(files, read)"
        )
    if not len(dataset):
        raise UsageError("DataLoader: the dataset is empty")
    order = SampleOrder(len(dataset), options.global_batch, options.shuffle, options.seed, options.drop_last)
    if not order.size_at(0):
        raise UsageError(
            f"DataLoader: drop_last leaves no batch of {order.global_batch} in {order.samples} samples; "
            "lower global_batch or keep the last batch"
        )
    return order


def _checked_int(name: str, value: Any, lowest: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not lowest <= int(value) < 2**63:
        raise UsageError(f"DataLoader: {name} must be an integer from {lowest} to 2**63 - 1, not {value!r}")
    return int(value)


def _checked_mark(mark: Any) -> Mark:
    if not isinstance(mark, Sequence) or len(mark) != 2:
        raise UsageError(f"DataLoader: a mark is an epoch and a position, as mark() gives them, not {mark!r}")
    epoch, position = _checked_int("epoch", mark[0], 0), _checked_int("position", mark[1], 0)
    if epoch >= MAX_EPOCHS:
        raise UsageError(f"DataLoader: epoch must be below 2**32, not {epoch}")
    return epoch, position


def _given_rank_and_size(
    rank: int | None, world_size: int | None, group: dist.ProcessGroup | None
) -> tuple[int, int] | None:
    if rank is None and world_size is None:
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise UsageError(f"DataLoader: group must be a process group that this rank is in, not {group!r}")
        return None
    if rank is None or world_size is None or group is not None:
        raise UsageError("DataLoader: give rank and world_size together, or group, or none of them")
    given = _checked_int("rank", rank, 0), _checked_int("world_size", world_size, 1)
    if rank >= world_size:
        raise UsageError(f"DataLoader: rank {rank} is outside a world of {world_size}; ranks count from 0")
    return given
