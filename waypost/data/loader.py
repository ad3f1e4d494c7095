"""Data loading whose position is saved and whose global order does not depend on the world size."""

import copy
import dataclasses
import hashlib
import random
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.utils.data

from waypost.checkpoint.state.generators import generators_kept
from waypost.errors import MismatchError, UsageError


class DataLoader:
    """Yields this rank's share of each global batch of a map-style dataset, and can be saved as part of the state.

    The order depends only on the dataset's length, the seed and the epoch, so a run resumes at the next unread sample
    at any world size. All iterators share one position, and the epoch advances when an iterator ends.

    Args:
        dataset: Anything with `__len__` and `__getitem__`.
        global_batch: Samples per step, over all ranks. Shares may be uneven or empty; nothing is padded.
        shuffle: Whether each epoch has a new permutation.
        seed: Seeds the order, and the global generators before each `dataset[index]`. Use the same on all ranks.
        drop_last: Whether to leave out an epoch's last global batch if it is short.
        collate_fn: Turns this rank's list of samples into a batch. By default, torch's.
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
        UsageError: The dataset is empty or not map-style, or an argument is invalid.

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
        self._order = _SampleOrder(
            samples=_length(dataset),
            global_batch=_checked_int("global_batch", global_batch, 1),
            shuffle=bool(shuffle),
            seed=_checked_int("seed", seed, 0),
            drop_last=bool(drop_last),
        )
        if not self._order.size_at(0):
            raise UsageError(
                f"DataLoader: drop_last leaves no batch of {global_batch} in {self._order.samples} samples; "
                "lower global_batch or keep the last batch"
            )
        if collate_fn is not None and not callable(collate_fn):
            raise UsageError(f"DataLoader: collate_fn must be callable, not {collate_fn!r}")
        self._given_rank_and_size = _given_rank_and_size(rank, world_size, group)
        self._group = group
        self._sampler = _Sampler(self._order)
        workers = _checked_int("num_workers", num_workers, 0)
        try:
            self._loader = torch.utils.data.DataLoader(
                _Batches(dataset, collate_fn or torch.utils.data.default_collate, self._order.seed),
                batch_size=None,
                sampler=self._sampler,
                collate_fn=_unchanged,
                generator=torch.Generator(),  # otherwise each new iterator would draw from the global generator
                num_workers=workers,
                pin_memory=pin_memory,
                prefetch_factor=prefetch_factor,
                persistent_workers=persistent_workers,
                timeout=timeout,
                worker_init_fn=worker_init_fn,
                multiprocessing_context=multiprocessing_context,
            )
        except (TypeError, ValueError) as error:
            raise UsageError(f"DataLoader: {error}") from error
        if timeout and not workers:
            raise UsageError("DataLoader: timeout applies to loader workers; set num_workers too")
        self._epoch = 0
        self._position = 0
        self._current_global_batch = 0
        self._iterator: Iterator[Any] | None = None  # if set, its next batch starts at `position`

    @property
    def epoch(self) -> int:
        """The epoch being read, from 0."""
        return self._epoch

    @property
    def position(self) -> int:
        """Samples of this epoch handed to the loop, over all ranks. Prefetched ones do not count."""
        return self._position

    @property
    def current_global_batch(self) -> int:
        """Samples, over all ranks, in the batch last handed out: what to divide a summed loss by."""
        return self._current_global_batch

    @property
    def sampler(self) -> "_EpochSetter":
        """For a loop that stops after `len` batches, as Lightning's does, and so never lets an iterator end.

        Its `set_epoch(epoch)` ends the present epoch, if that is an earlier one and has no batch left.
        """
        return _EpochSetter(self)

    def __len__(self) -> int:
        """Batches in a whole epoch; the same on every rank."""
        full, rest = divmod(self._order.samples, self._order.global_batch)
        return full + (rest > 0 and not self._order.drop_last)

    def __iter__(self) -> Iterator[Any]:
        """The rest of the current epoch."""
        while size := self._order.size_at(self._position):
            batch = self._fetch()
            self._position += size
            self._current_global_batch = size
            yield batch
        self._move_to(self._epoch + 1, 0)

    def endless(self) -> Iterator[Any]:
        """Iterate without end.

        Returns:
            An iterator of batches from the current position on, epoch after epoch.
        """
        while True:
            yield from self

    def state_dict(self) -> dict[str, int | bool]:
        """Describe the position, and what the order depends on.

        Returns:
            `epoch`, `position`, `samples`, `seed` and `shuffle`. They are equal on all ranks.
        """
        return {"epoch": self._epoch, "position": self._position, **self._order.identity()}

    def check_state_dict(self, state: Mapping[str, Any]) -> None:
        """Check that a saved position can be loaded, and change nothing.

        Args:
            state: What `state_dict` returned.

        Raises:
            MismatchError: The dataset's length, `seed` or `shuffle` differs, or `state` is not a valid position.
        """
        ours = self.state_dict()
        if not isinstance(state, Mapping) or any(type(state.get(key)) is not type(ours[key]) for key in ours):
            raise MismatchError(
                f"the saved data position is not a waypost.DataLoader's, which holds {', '.join(ours)}; "
                "leave the loader out of the restore to start the data afresh"
            )
        changed = [
            f"{key} was {state[key]} and is now {value}"
            for key, value in self._order.identity().items()
            if state[key] != value
        ]
        if changed:
            raise MismatchError(
                f"the saved data position belongs to another order ({'; '.join(changed)}); build the loader as it "
                "was, or leave it out of the restore to start the data afresh"
            )
        if not (0 <= state["epoch"] < 2**32 and 0 <= state["position"] <= self._order.samples):
            raise MismatchError(
                f"the saved data position (epoch {state['epoch']}, sample {state['position']}) lies outside "
                f"a dataset of {self._order.samples} samples; restore another checkpoint"
            )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Move to a saved position. An iterator that is already running continues from there.

        Args:
            state: What `state_dict` returned, at any world size and `global_batch`.

        Raises:
            MismatchError: As for `check_state_dict`.
        """
        self.check_state_dict(state)
        self._move_to(state["epoch"], state["position"])
        self._current_global_batch = 0

    def _move_to(self, epoch: int, position: int) -> None:
        self._epoch, self._position, self._iterator = epoch, position, None

    def _fetch(self) -> Any:
        # Detach the iterator during the fetch, so that after an error the next one starts at the same position.
        iterator, self._iterator = self._iterator, None
        if iterator is None:
            self._sampler.start = (self._epoch, self._position, *self._rank_and_size())
            iterator = iter(self._loader)
        batch = next(iterator)
        self._iterator = iterator
        return batch

    def _rank_and_size(self) -> tuple[int, int]:
        # Looked up late, so that a loader built before the default group still gets only its share.
        if self._given_rank_and_size is not None:
            return self._given_rank_and_size
        if not dist.is_initialized():
            return 0, 1
        return dist.get_rank(self._group), dist.get_world_size(self._group)


def torch_loader_of(loader: DataLoader) -> torch.utils.data.DataLoader[Any]:
    """The torch DataLoader that builds this loader's batches."""
    return loader._loader


def global_batch_of(loader: DataLoader) -> int:
    return loader._order.global_batch


def batches_left(loader: DataLoader) -> int:
    """How many batches of the epoch are still to be handed out."""
    full, rest = divmod(loader._order.samples - loader.position, loader._order.global_batch)
    return full + (rest > 0 and not loader._order.drop_last)


def end_epoch_if_read(loader: DataLoader) -> None:
    if not batches_left(loader):
        loader._move_to(loader.epoch + 1, 0)


@dataclasses.dataclass(frozen=True)
class _EpochSetter:
    loader: DataLoader

    def set_epoch(self, epoch: int) -> None:
        if epoch > self.loader.epoch:
            end_epoch_if_read(self.loader)


@dataclasses.dataclass(frozen=True)
class _Share:
    """One rank's part of one global batch."""

    epoch: int
    indices: list[int]
    first: int  # the global batch's first sample, which gives an empty share its shapes


@dataclasses.dataclass(frozen=True)
class _SampleOrder:
    """Which samples make up each global batch."""

    samples: int
    global_batch: int
    shuffle: bool
    seed: int
    drop_last: bool

    def identity(self) -> dict[str, int | bool]:
        return {"samples": self.samples, "seed": self.seed, "shuffle": self.shuffle}

    def size_at(self, position: int) -> int:
        """Size of the global batch that starts at `position`; 0 at the end of the epoch."""
        size = min(self.global_batch, self.samples - position)
        return 0 if self.drop_last and size < self.global_batch else size

    def shares(self, epoch: int, position: int, rank: int, world_size: int) -> Iterator[_Share]:
        order = permutation(self.samples, self.seed, epoch) if self.shuffle else range(self.samples)
        while size := self.size_at(position):
            each, extra = divmod(size, world_size)
            start = position + rank * each + min(rank, extra)
            indices = order[start : start + each + (rank < extra)]
            yield _Share(epoch, [int(index) for index in indices], int(order[position]))
            position += size


def permutation(samples: int, seed: int, epoch: int) -> Any:
    """The order of the samples in one epoch."""
    # RandomState's stream is frozen across NumPy releases; Generator's and torch's are not.
    return np.random.RandomState([seed % 2**32, seed >> 32, epoch]).permutation(samples)


class _Sampler:
    """Tells torch's loader what to fetch. Shares carry their epoch, so persistent workers hold no state."""

    def __init__(self, order: _SampleOrder) -> None:
        self._order = order
        self.start = (0, 0, 0, 1)  # epoch, position, rank, world size

    def __iter__(self) -> Iterator[_Share]:
        return self._order.shares(*self.start)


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
            return _emptied(self._build(share.epoch, [share.first]), self._build(share.epoch, [share.first] * 2))

    def _build(self, epoch: int, indices: list[int]) -> Any:
        samples = []
        for index in indices:
            _seed_generators(f"sample {self._seed} {epoch} {index}")
            samples.append(self.dataset[index])
        _seed_generators(f"collate {self._seed} {epoch} {indices[0]}")
        return self._collate(samples)


def _seed_generators(key: str) -> None:
    # All three generators are Mersenne Twisters, so one seed for all would correlate their noise.
    digest = hashlib.blake2b(key.encode(), digest_size=16).digest()
    random.seed(int.from_bytes(digest[:8], "little"))
    np.random.seed(int.from_bytes(digest[8:12], "little"))
    torch.default_generator.manual_seed(int.from_bytes(digest[12:], "little"))


def _emptied(one: Any, two: Any) -> Any:
    """Extrapolate an empty batch from a batch of `one` sample and a batch of `two`."""
    if isinstance(one, torch.Tensor | np.ndarray) and one.ndim == two.ndim > 0:
        return one[tuple(slice(max(0, 2 * a - b)) for a, b in zip(one.shape, two.shape, strict=True))]
    if isinstance(one, torch.Tensor | np.ndarray | np.number | int | float) and not getattr(one, "ndim", 0):
        return one if one == two else one * 0
    if isinstance(one, MutableMapping):
        emptied = copy.copy(one)
        emptied.update({key: _emptied(value, two[key]) for key, value in one.items()})
        return emptied
    if isinstance(one, list | tuple):
        items = [_emptied(a, b) for a, b in zip(one, two, strict=True)] if len(one) == len(two) else []
        return type(one)(*items) if hasattr(one, "_fields") else type(one)(items)
    if dataclasses.is_dataclass(one) and not isinstance(one, type):
        names = [field.name for field in dataclasses.fields(one) if field.init]
        return dataclasses.replace(one, **{name: _emptied(getattr(one, name), getattr(two, name)) for name in names})
    if one is two or isinstance(one, str | bytes):
        return one
    raise UsageError(
        f"DataLoader: this rank's share of a batch is empty, and an empty {type(one).__name__} cannot be made; "
        "collate into tensors, lists, dicts or dataclasses, or use drop_last with a global_batch of at least the "
        "world size"
    )


def _unchanged(batch: Any) -> Any:
    return batch


def _length(dataset: Any) -> int:
    indexable = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if not indexable or isinstance(dataset, torch.utils.data.IterableDataset):
        raise UsageError(f"DataLoader needs a dataset with __len__ and __getitem__, not a {type(dataset).__name__}")
    if not len(dataset):
        raise UsageError("DataLoader: the dataset is empty")
    return len(dataset)


def _checked_int(name: str, value: Any, lowest: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not lowest <= int(value) < 2**63:
        raise UsageError(f"DataLoader: {name} must be an integer from {lowest} to 2**63 - 1, not {value!r}")
    return int(value)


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
