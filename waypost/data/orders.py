"""Saves the order of lists that a sampler or dataset shuffles in index, where each epoch depends on the last."""

import operator
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch

# A longer array is assumed to be data, such as a corpus's tokens, and is not copied.
_MAX_ARRAY_LENGTH = 1 << 24
# The original lists of each live owner, by its id. A second run in this process would find them already shuffled.
_first_seen: dict[int, dict[str, Any]] = {}


class ShuffledLists:
    """Saves and restores the order of the lists and integer arrays among `owner`'s attributes.

    A list may hold anything, so what is saved is the index that each item had when the list was first seen.
    """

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
                items[:] = (
                    [original[index] for index in order.tolist()] if isinstance(original, list) else order.numpy()
                )

    def _reordered(self) -> Iterator[tuple[str, Any, Any, bool]]:
        """Yield (name, original, current, has_moved) for each attribute that still holds its original items.

        An attribute whose items have changed, such as a cache, is not an order, and is no longer tracked.
        """
        for name, original in list(self._original.items()):
            items = self._items(name)
            is_alike = type(items) is type(original) and len(items) == len(original)
            if is_alike and _same_order(original, items):
                yield name, original, items, False
            elif is_alike and _same_items(original, items):
                yield name, original, items, True
            else:
                del self._original[name]

    def _items(self, name: str) -> Any:
        """The attribute as a list or array through which it can be changed, or None if it is of another kind."""
        value = self._attributes.get(name)
        if type(value) is torch.Tensor and value.dtype is torch.int64 and value.is_cpu and not value.is_sparse:
            value = value.numpy()
        if type(value) is np.ndarray and value.dtype.kind in "iu" and value.ndim == 1 and value.flags.writeable:
            return value if 1 < len(value) <= _MAX_ARRAY_LENGTH else None
        return value if type(value) is list and len(value) > 1 else None


def _same_order(original: Any, items: Any) -> bool:
    return all(map(operator.is_, original, items)) if isinstance(original, list) else np.array_equal(original, items)


def _same_items(original: Any, items: Any) -> bool:
    if isinstance(original, list):
        return Counter(map(id, original)) == Counter(map(id, items))
    return np.array_equal(np.sort(original), np.sort(items))
