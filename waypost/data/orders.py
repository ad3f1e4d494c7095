"""The order of the lists that a sampler or dataset shuffles in place, so that each epoch's depends on the last's."""

import operator
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch

# A longer array is taken for data, such as a corpus's tokens, and is not copied.
_MAX_ARRAY_LENGTH = 1 << 24
# By the owner's id, for as long as it lives, since a second run in this process finds its lists already shuffled.
_first_seen: dict[int, dict[str, Any]] = {}


class Orders:
    """Of the lists and integer arrays among `owner`'s attributes.

    A list may hold anything, so what is saved is where each item stood when the list was first seen.
    """

    def __init__(self, owner: Any) -> None:
        self._attributes = getattr(owner, "__dict__", {})
        if id(owner) in _first_seen:
            self._first = _first_seen[id(owner)]
            return
        self._first = {name: items.copy() for name in self._attributes if (items := self._items(name)) is not None}
        # Not every object takes a weak reference.
        with suppress(TypeError):
            weakref.finalize(owner, _first_seen.pop, id(owner))
            _first_seen[id(owner)] = self._first

    def state(self) -> dict[str, torch.Tensor | None]:
        """None for one that is in its first order."""
        found: dict[str, torch.Tensor | None] = {}
        for name, first, items, has_moved in self._reordered():
            if not has_moved:
                found[name] = None
            elif isinstance(first, list):
                places = {id(item): place for place, item in enumerate(first)}
                found[name] = torch.tensor([places[id(item)] for item in items], dtype=torch.int32)
            else:
                found[name] = torch.from_numpy(items.astype(np.int64))
        return found

    def load(self, saved: dict[str, torch.Tensor | None]) -> None:
        for name, first, items, _ in self._reordered():
            if name not in saved:
                continue
            if (order := saved[name]) is None:
                items[:] = first
            elif len(order) == len(first):
                items[:] = [first[place] for place in order.tolist()] if isinstance(first, list) else order.numpy()

    def _reordered(self) -> Iterator[tuple[str, Any, Any, bool]]:
        """Those that still hold their first items. Any other, such as a cache or a count, is left to the program."""
        for name, first in list(self._first.items()):
            items = self._items(name)
            is_alike = type(items) is type(first) and len(items) == len(first)
            if is_alike and _same_order(first, items):
                yield name, first, items, False
            elif is_alike and _same_items(first, items):
                yield name, first, items, True
            else:
                del self._first[name]

    def _items(self, name: str) -> Any:
        """The attribute as a list or array through which it can be changed, or None if it is of another kind."""
        value = self._attributes.get(name)
        if type(value) is torch.Tensor and value.dtype is torch.int64 and value.is_cpu and not value.is_sparse:
            value = value.numpy()
        if type(value) is np.ndarray and value.dtype.kind in "iu" and value.ndim == 1 and value.flags.writeable:
            return value if 1 < len(value) <= _MAX_ARRAY_LENGTH else None
        return value if type(value) is list and len(value) > 1 else None


def _same_order(first: Any, items: Any) -> bool:
    return all(map(operator.is_, first, items)) if isinstance(first, list) else np.array_equal(first, items)


def _same_items(first: Any, items: Any) -> bool:
    if isinstance(first, list):
        return Counter(map(id, first)) == Counter(map(id, items))
    return np.array_equal(np.sort(first), np.sort(items))
