"""Refusing a stream whose saved position would be wrong because loader workers read copies of it.

Each worker advances its own copy, so the object in the state never moves, and a resume would repeat the data.
"""

import gc
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import islice
from types import ModuleType
from typing import Any
from weakref import WeakSet

from torch.utils.data import IterableDataset, Sampler

from waypost.checkpoint.state.containers import SCALARS, members_of
from waypost.checkpoint.state.statefuls import as_stateful, is_stateful_loader
from waypost.checkpoint.torch_compat.loaders import check_before_iteration, datasets_with_workers
from waypost.errors import StateError
from waypost.universal_format.manifest import name_of

# How far a dataset is searched for the streams that it wraps. Long lists hold samples, not streams.
_MAX_DEPTH = 8
_MAX_ITEMS = 256
_MAX_OBJECTS = 20_000
_guards: WeakSet["StreamGuard"] = WeakSet()


class StreamGuard:
    """Checks the loaders that exist when it is made, and every loader that starts workers until it is closed."""

    def __init__(self, state: Mapping[Any, Any]) -> None:
        self._state = state
        if self._streams() and self._first_fault():
            # The loader may be one that the program has dropped.
            gc.collect()
            if fault := self._first_fault():
                raise StateError(fault)
        _patch_loaders()
        _guards.add(self)

    def close(self) -> None:
        _guards.discard(self)

    def fault_of(self, dataset: Any) -> str | None:
        """Why loader workers must not read this dataset, if they must not."""
        if not isinstance(dataset, IterableDataset) or not (streams := self._streams()):
            return None
        # A StatefulDataLoader collects its workers' positions itself, and gives them back on a resume.
        if any(is_stateful_loader(member) and member.dataset is dataset for _, member in members_of(self._state)):
            return None
        for found in _wrapped_by(dataset):
            if id(found) in streams:
                return (
                    f"{streams[id(found)]} is read by the workers of a DataLoader, each of which advances its own "
                    "copy, so its saved position would be wrong and a resume would repeat the data; put torchdata's "
                    "StatefulDataLoader in the state instead of it, or use num_workers=0"
                )
        return None

    def _streams(self) -> dict[int, str]:
        return {id(member): name_of(path) for path, member in members_of(self._state) if _is_stream(member)}

    def _first_fault(self) -> str | None:
        return next(filter(None, map(self.fault_of, datasets_with_workers(gc.get_objects()))), None)


def _is_stream(value: Any) -> bool:
    """Whether this is a stateful iterable dataset. Loaders and samplers are not: the main process iterates them."""
    unsized = hasattr(type(value), "__iter__") and not hasattr(type(value), "__len__")
    iterable = isinstance(value, IterableDataset) or (unsized and not isinstance(value, Sampler))
    return iterable and as_stateful(value) is not None


def _wrapped_by(dataset: Any) -> Iterator[Any]:
    """The dataset and what it refers to, nearest first."""
    level, seen = [dataset], {id(dataset)}
    for _ in range(_MAX_DEPTH):
        yield from level
        parts = (part for value in level for part in _parts_of(value))
        fresh = (part for part in parts if type(part) not in SCALARS and id(part) not in seen)
        level = list({id(part): part for part in islice(fresh, _MAX_OBJECTS)}.values())
        seen.update(map(id, level))


def _parts_of(value: Any) -> list[Any]:
    if type(value) not in (list, tuple, dict):
        value = {} if isinstance(value, type | ModuleType) else getattr(value, "__dict__", {})
    return list(islice(value.values() if isinstance(value, dict) else value, _MAX_ITEMS))


@cache
def _patch_loaders() -> None:
    """Patch DataLoader, once, to run the guards. torch has no hook for the start of an iteration."""

    def check(loader: Any) -> None:
        for guard in list(_guards) if loader.num_workers else ():
            if fault := guard.fault_of(loader.dataset):
                raise StateError(fault)

    check_before_iteration(check)
