"""Brings torch's `DataLoader`, which keeps no position, back to a saved batch.

The random generators' states at the start of a pass decide its order. So a resume restores those states, skips to the
saved batch, and then restores the states that the generators had at the save.
"""

import logging
import operator
import random
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import msgspec
import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from waypost.checkpoint.state.generators import (
    GENERATOR_TYPES,
    GeneratorState,
    capture_generators,
    decode_generators,
    encode_generators,
    restore_generators,
)
from waypost.checkpoint.torch_compat.loaders import (
    drop_iterator,
    has_persistent_iterator,
    has_unused_iterator,
    start_persistent_iterator,
)
from waypost.errors import MismatchError, UsageError

_log = logging.getLogger("waypost")
# The samplers of these libraries depend only on the epoch and on generators that are saved.
_LIBRARY_MODULES = (
    "torch.",
    "accelerate.",
    "lightning.",
    "pytorch_lightning.",
    "lightning_fabric.",
    "transformers.",
    __name__,
)
# A longer array is assumed to be data, such as a corpus's tokens, and is not copied.
_MAX_ARRAY_LENGTH = 1 << 24
# The original lists of each live owner, by its id. A second run in this process would find them already shuffled.
_first_seen: dict[int, dict[str, Any]] = {}


class LoaderState:
    """Saves and restores what a loader's order and random draws depend on, other than the global generators.

    That is `generators`, by default those of the loader's parts, and any generator, epoch, seed or shuffled list that
    the user's sampler, dataset or collate function keeps as an attribute.
    """

    def __init__(
        self, loader: Any, generators: list[torch.Generator] | None = None, *, only_samplers: bool = False
    ) -> None:
        self.generators = generators_of(loader_parts_of(loader)) if generators is None else generators
        owners = [*samplers_of(loader), *([] if only_samplers else [loader.collate_fn, _dataset_of(loader)])]
        owners = [owner for owner in owners if not _is_from_library(owner)]
        self._orders = [_ShuffledLists(owner) for owner in owners]
        self._attributes = {
            f"{number}.{name}": (owner, name)
            for number, owner in enumerate(owners)
            for name, value in getattr(owner, "__dict__", {}).items()
            if _is_generator(value) or (_is_integer(value) and name.lstrip("_") in ("epoch", "seed"))
        }

    def state(self, *, orders: bool = False) -> list[Any]:
        """The state of each of `generators` as bytes, followed by a dict of the attributes if there are any.

        `orders` adds the order of shuffled lists. That reads every list, so ask for it only at the start of an epoch.
        """
        values = {key: getattr(*where) for key, where in self._attributes.items()}
        saved = {key: GeneratorState(it).state_dict() if _is_generator(it) else int(it) for key, it in values.items()}
        if orders and any(found := [each.state() for each in self._orders]):
            saved["orders"] = found
        states = [GeneratorState(generator).state_dict() for generator in self.generators]
        return [*states, saved] if saved else states

    def load(self, saved: list[Any], *, only_generators: bool = False) -> None:
        states = [state for state in saved if isinstance(state, bytes)]
        if len(self.generators) != len(states):
            raise MismatchError(f"the train loader had {len(states)} generator(s), and now has {len(self.generators)}")
        for generator, state in zip(self.generators, states, strict=True):
            GeneratorState(generator).load_state_dict(state)
        attributes = saved[-1] if len(saved) > len(states) and not only_generators else {}
        for each, orders in zip(self._orders, attributes.get("orders", ()), strict=False):
            each.load(orders)
        for key in attributes.keys() & self._attributes.keys():
            owner, name = self._attributes[key]
            if _is_generator(value := getattr(owner, name)):
                GeneratorState(value).load_state_dict(attributes[key])
            elif isinstance(value, torch.Tensor):
                value.fill_(attributes[key])
            elif value != attributes[key]:
                setattr(owner, name, attributes[key])


@dataclass(frozen=True)
class RngSnapshot:
    """The states of the global random generators (`process`) and of a loader (`own`) at one point in time."""

    process: dict[str, Any]
    own: list[Any]

    @classmethod
    def now(cls, own: LoaderState | None = None, *, orders: bool = False) -> "RngSnapshot":
        return cls(capture_generators(), own.state(orders=orders) if own else [])

    @classmethod
    def decoded(cls, saved: tuple[bytes, list[Any]]) -> "RngSnapshot":
        return cls(decode_generators(msgspec.json.decode(saved[0])), saved[1])

    @cached_property
    def encoded(self) -> tuple[bytes, list[Any]]:
        return msgspec.json.encode(encode_generators(self.process)), self.own

    def restore(self, own: LoaderState | None = None) -> None:
        restore_generators(RngSnapshot.decoded(self.encoded).process)
        if own is not None:
            own.load(self.own)


def _is_from_library(part: Any) -> bool:
    return type(part).__module__.startswith(_LIBRARY_MODULES)


def _dataset_of(loader: Any) -> Any:
    """The user's dataset, inside library wrappers such as a Subset or Accelerate's shard of a stream."""
    dataset = loader.dataset
    while _is_from_library(dataset) and hasattr(dataset, "dataset"):
        dataset = dataset.dataset
    return dataset


def stream_stages_of(stream: Any) -> list[Any]:
    """The sources, shuffles, maps and so on of a Hugging Face `datasets` stream. Empty for any other dataset."""
    stages = [stream._ex_iterable] if hasattr(stream, "_ex_iterable") else []
    for stage in stages:
        stages += [stage.ex_iterable] if hasattr(stage, "ex_iterable") else getattr(stage, "ex_iterables", ())
    return stages


def _is_unseeded(generator: Any) -> bool:
    """Whether a NumPy generator was made with no seed, in which case NumPy takes 128 bits from the system."""
    bits: Any = getattr(generator, "bit_generator", None)
    entropy = getattr(getattr(bits, "seed_seq", None), "entropy", None)
    # A copy of a seeded generator may have such entropy too, but it has the original's state.
    return isinstance(entropy, int) and entropy > 1 << 96 and type(bits)(entropy).state == bits.state


def _is_integer(value: Any) -> bool:
    """Whether this is an integer. `datasets` keeps a stream's epoch in a tensor, shared with persistent workers."""
    return type(value) is int or (type(value) is torch.Tensor and value.ndim == 0 and value.dtype is torch.int64)


def _is_generator(value: Any) -> bool:
    return isinstance(value, GENERATOR_TYPES) and not isinstance(value, random.SystemRandom)


def samplers_of(loader: Any) -> list[Any]:
    """The loader's batch sampler and the samplers that it wraps, outermost first."""
    found: list[Any] = []
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    while sampler is not None and not any(sampler is other for other in found):
        found.append(sampler)
        inner = [getattr(sampler, name, None) for name in ("batch_sampler", "sampler")]
        # Under DDP, Lightning hides a sampler here.
        inner.append(getattr(getattr(sampler, "dataset", None), "_sampler", None))
        sampler = next((each for each in inner if each is not None), None)
    return found


def loader_parts_of(loader: Any) -> list[Any]:
    """The loader, its dataset and its samplers: the objects that may have a generator or a batch size."""
    return [loader, loader.dataset, *samplers_of(loader)]


def generators_of(owners: Iterable[Any]) -> list[torch.Generator]:
    found = (getattr(owner, "generator", None) for owner in owners)
    return [generator for generator in found if isinstance(generator, torch.Generator)]


def check_resumable(loader: Any) -> None:
    """Raise `UsageError` if the loader would have another order after a restart."""
    if loader.num_workers and not loader.in_order:
        raise UsageError("a loader with in_order=False has no position to resume from")
    if any(_is_unseeded(getattr(stage, "generator", None)) for stage in stream_stages_of(_dataset_of(loader))):
        raise UsageError(
            "the training stream is shuffled or interleaved with no seed, so after a restart it would have another "
            "order, and a resume would repeat some samples and skip others; give shuffle or interleave_datasets a seed"
        )


def warn_of_hidden_state(loader: Any, epoch: int) -> None:
    """On a resume, warn about the parts of the loader that may have state which could not be seen and saved."""
    parts = [sampler for sampler in samplers_of(loader) if not _is_from_library(sampler)]
    dataset = _dataset_of(loader)
    # The order of a stream of the `datasets` package depends only on its seeds and epoch, unless the program yields it.
    is_plain = stream_stages_of(dataset) and dataset.info.dataset_name != "generator"
    if isinstance(dataset, IterableDataset) and not is_plain:
        parts.append(dataset)
    hidden = "keeps more than a generator, epoch, seed or order between epochs, or shuffles from training's generator"
    risks = [f"{type(part).__name__} {hidden}" for part in parts]
    risks += ["persistent workers draw random numbers"] if loader.persistent_workers and epoch else []
    if risks:
        _log.warning("this run reads other data than one never stopped if %s", ", or if ".join(risks))


def has_live_workers(loader: Any) -> bool:
    """Whether the next pass has its iterator already, as with persistent workers. If so, it draws no seed for them."""
    if not isinstance(loader, DataLoader):
        return False
    return has_unused_iterator(loader) or (loader.persistent_workers and has_persistent_iterator(loader))


def set_live_workers(loader: Any, running: bool) -> None:
    """Start or drop a loader's persistent workers, and leave all random generators as they were."""
    if isinstance(loader, DataLoader) and not running:
        drop_iterator(loader)
    elif isinstance(loader, DataLoader) and loader.persistent_workers:
        own = LoaderState(loader)
        before = RngSnapshot.now(own)
        start_persistent_iterator(loader)
        before.restore(own)


@contextmanager
def skipping_batches(loader: Any, batches: int, *, had_workers: bool, replay: bool) -> Iterator[int]:
    """Make the pass that begins in this block skip its first `batches`, without loading them.

    Yields the number skipped. That is 0 if the batches must be loaded, and the caller then reads and discards them.
    """
    sampler, indexed = loader.batch_sampler, not isinstance(loader.dataset, IterableDataset)
    # Workers have random streams of their own, which only loading moves forward.
    if batches <= 0 or sampler is None or not indexed or (loader.num_workers and replay):
        if batches > 0:
            _log.warning("loading the epoch's earlier batches again to reach the saved position")
        set_live_workers(loader, had_workers)
        yield 0
        return
    # Set through `vars`, because DataLoader refuses to have this attribute assigned.
    wrapper = vars(loader)["batch_sampler"] = _SkippingBatchSampler(sampler)
    try:
        set_live_workers(loader, had_workers)
        wrapper.skip = batches
        yield batches
    finally:
        vars(loader)["batch_sampler"] = sampler


class _SkippingBatchSampler:
    """A batch sampler whose next pass leaves out its first `skip` batches."""

    def __init__(self, sampler: Any) -> None:
        self.inner, self.skip = sampler, 0

    def __getattr__(self, name: str) -> Any:
        if name == "inner":
            raise AttributeError(name)
        return getattr(self.inner, name)

    def __len__(self) -> int:
        return len(self.inner)

    def __iter__(self) -> Iterator[Any]:
        return self._rest(iter(self.inner))

    def _rest(self, batches: Iterator[Any]) -> Iterator[Any]:
        # Not in `__iter__`: a loader with workers makes one iterator that it never uses.
        skip, self.skip = self.skip, 0
        yield from islice(batches, skip, None)


class _ShuffledLists:
    """Saves and restores the order of `owner`'s lists and integer arrays, which each epoch may shuffle in place."""

    def __init__(self, owner: Any) -> None:
        self._attributes = getattr(owner, "__dict__", {})
        if id(owner) in _first_seen:
            self._original = _first_seen[id(owner)]
            return
        self._original = {name: items.copy() for name in self._attributes if (items := self._items(name)) is not None}
        # Not every object takes a weak reference.
        with suppress(TypeError):
            weakref.finalize(owner, _first_seen.pop, id(owner))
            _first_seen[id(owner)] = self._original

    def state(self) -> dict[str, torch.Tensor | None]:
        """Each attribute's order, or None if it is still in the order in which it was first seen."""
        found: dict[str, torch.Tensor | None] = {}
        for name, original, items, has_moved in self._reordered():
            if not has_moved:
                found[name] = None
            elif isinstance(original, list):
                # A list may hold anything, so save the index that each item had when the list was first seen.
                indices = {id(item): index for index, item in enumerate(original)}
                found[name] = torch.tensor([indices[id(item)] for item in items], dtype=torch.int32)
            else:
                found[name] = torch.from_numpy(items.astype(np.int64))
        return found

    def load(self, saved: dict[str, torch.Tensor | None]) -> None:
        for name, original, items, _ in self._reordered():
            if name not in saved:
                continue
            if (order := saved[name]) is None:
                items[:] = original
            elif len(order) == len(original):
                items[:] = [original[at] for at in order.tolist()] if isinstance(original, list) else order.numpy()

    def _reordered(self) -> Iterator[tuple[str, Any, Any, bool]]:
        """Yield (name, original, current, has_moved) for each attribute that still holds its original items."""
        for name, original in list(self._original.items()):
            items = self._items(name)
            is_alike = type(items) is type(original) and len(items) == len(original)
            is_list = isinstance(original, list)
            if is_alike and (all(map(operator.is_, original, items)) if is_list else np.array_equal(original, items)):
                yield name, original, items, False
            elif is_alike and _same_items(original, items):
                yield name, original, items, True
            else:  # its items have changed, as a cache's do, so it is no order
                del self._original[name]

    def _items(self, name: str) -> Any:
        """The attribute as a list or array through which it can be changed, or None if it is of another kind."""
        value = self._attributes.get(name)
        if type(value) is torch.Tensor and value.dtype is torch.int64 and value.is_cpu and not value.is_sparse:
            value = value.numpy()
        if type(value) is np.ndarray and value.dtype.kind in "iu" and value.ndim == 1 and value.flags.writeable:
            return value if 1 < len(value) <= _MAX_ARRAY_LENGTH else None
        return value if type(value) is list and len(value) > 1 else None


def _same_items(original: Any, items: Any) -> bool:
    if isinstance(original, list):
        return Counter(map(id, original)) == Counter(map(id, items))
    return np.array_equal(np.sort(original), np.sort(items))
