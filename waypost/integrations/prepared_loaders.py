"""The loaders that Accelerate has prepared: how they are shared between ranks, and feeding them other batches."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from accelerate.data_loader import (
    BatchSamplerShard,
    DataLoaderAdapter,
    DataLoaderDispatcher,
    IterableDatasetShard,
)
from accelerate.utils import broadcast_object_list, send_to_device
from torch.utils.data import IterableDataset

from waypost.data.layout import STREAM, Dealer, Split
from waypost.data.loader import DataLoader
from waypost.data.remainder import Remainder
from waypost.data.replay import samplers_of
from waypost.runtime.patching import replaced


def split_of(loader: Any) -> Split | None:
    """How Accelerate shares this loader between the ranks. None if each rank has data of its own."""
    if not isinstance(loader, DataLoaderAdapter):
        return None
    if isinstance(loader, DataLoaderDispatcher):
        ranks = 1 if loader.submesh_tp else loader.state.num_processes
        return Split(loader.state.process_index, ranks, cuts=loader.split_batches, dispatches=True)
    if isinstance(stream := loader.dataset, IterableDatasetShard):
        return Split(stream.process_index, stream.num_processes, pads=True, wrapper=stream)
    if isinstance(stream, IterableDataset):
        return None
    if isinstance(shard := samplers_of(loader.base_dataloader)[0], BatchSamplerShard):
        return Split(shard.process_index, shard.num_processes, shard.split_batches, shard.even_batches, wrapper=shard)
    return Split()


def rest_through(loader: Any, dealer: Dealer, rest: Remainder, done: int) -> Iterator[Any]:
    """The batches of `rest` after the first `done`, as `loader` would give them. Collective.

    They pass through a prepared loader, which moves them to the device and tells the Accelerator which is the last.
    """
    if not isinstance(loader, DataLoaderAdapter):
        return rest.load(dealer, done, 0, lambda: None)
    if dealer.layout.is_shared:
        # Accelerate gives all ranks the generators of rank 0 only after these were recorded.
        rest = replace(rest, made=broadcast_object_list([rest.made])[0])
    split, epoch = dealer.split, loader.iteration
    is_idle = split.dispatches and split.rank > 0 and dealer.layout.kind == STREAM
    batches = iter(()) if is_idle else rest.load(dealer, done, epoch, lambda: loader.set_epoch(epoch))
    # A dispatcher fails on a pass with no batch, and a shard does not count it as a pass.
    needed = split.ranks if split.dispatches and dealer.layout.drops and not split.cuts else 1
    ahead = list(islice(batches, needed))
    is_empty = len(ahead) < needed
    if broadcast_object_list([is_empty])[0] if split.dispatches else is_empty:
        loader.set_epoch(epoch + 1)
        return iter(())
    return _passed_through(loader, chain(ahead, batches))


def _passed_through(loader: Any, batches: Iterator[Any]) -> Iterator[Any]:
    prepared = iter(loader)
    with replaced(loader, "base_dataloader", _StandIn(loader.base_dataloader, batches)):
        first = next(prepared)
    yield first
    yield from prepared


class _StandIn:
    """Has the attributes of `loader`, and yields `batches`."""

    def __init__(self, loader: Any, batches: Iterator[Any]) -> None:
        self._loader, self._batches = loader, batches

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Any]:
        return self._batches


class DeviceLoader:
    """A `waypost.DataLoader` whose batches are moved to `device`, as those of a prepared loader are."""

    def __init__(self, loader: DataLoader, device: Any) -> None:
        self._loader, self._device = loader, device

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        return iter(self._loader) if self._device is None else (send_to_device(it, self._device) for it in self._loader)

    def endless(self) -> Iterator[Any]:
        while True:
            yield from self
