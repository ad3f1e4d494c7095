"""Looking into plain containers, and putting restored contents back into the live ones."""

from argparse import Namespace
from collections import Counter, deque
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from waypost.checkpoint.markers import SHARD_ATTRIBUTE, PerRank, RankIndependent
from waypost.checkpoint.modules import is_parameter
from waypost.checkpoint.placement import is_dtensor
from waypost.checkpoint.walk import MAPPINGS, SEQUENCES, as_stateful
from waypost.universal_format.manifest import MAX_DEPTH

# Stands where the live state has nothing, since None is a value.
ABSENT: Any = object()

_SCALARS = frozenset({int, float, str, bool, type(None)})


def items_of(container: Any) -> Mapping[Any, Any]:
    if isinstance(container, Mapping):
        return container
    return dict(enumerate(container)) if isinstance(container, SEQUENCES) else {}


def is_object(value: Any) -> bool:
    """Whether the program relies on this very object, so that a restore may fill it but never replace it."""
    if isinstance(value, torch.Tensor):
        return is_parameter(value) or is_dtensor(value) or hasattr(value, SHARD_ATTRIBUTE)
    return isinstance(value, PerRank | RankIndependent) or as_stateful(value) is not None


def holds(value: Any, wanted: Callable[[Any], bool], depth: int = 0) -> bool:
    if type(value) in _SCALARS or depth > MAX_DEPTH:
        return False
    return wanted(value) or any(holds(item, wanted, depth + 1) for item in items_of(value).values())


class Refiller:
    """The program may have other names for its lists, dicts and arrays, so they keep their identity."""

    def __init__(self) -> None:
        # One live container in two places can take only one of the two contents.
        self._filled: dict[int, Any] = {}

    def __call__(self, live: Any, saved: Any) -> Any:
        kind = type(saved)
        if type(live) is not kind or kind in _SCALARS:
            return saved
        if kind in (Namespace, SimpleNamespace):
            return live if self(vars(live), vars(saved)) is vars(live) else saved
        if kind in (*MAPPINGS, Counter, list, deque):
            present = items_of(live)
            items = {key: self(present.get(key, ABSENT), item) for key, item in items_of(saved).items()}
            return self.replace(live, saved, items)
        if kind is set and self._claim(live):
            live.clear()
            live.update(saved)
            return live
        alike = kind is np.ndarray and (live.shape, live.dtype) == (saved.shape, saved.dtype)
        if alike and live.flags.writeable and self._claim(live):
            live[...] = saved
            return live
        return saved

    def replace(self, live: Any, shell: Any, items: Mapping[Any, Any]) -> Any:
        """`items` in the live container if it is of the shell's kind, and otherwise in the shell."""
        alike = type(live) is type(shell) or (type(live) in MAPPINGS and type(shell) in MAPPINGS)
        alike = alike and getattr(live, "maxlen", None) == getattr(shell, "maxlen", None)
        target = live if alike and self._claim(live) else shell
        target.clear()
        if isinstance(target, dict):
            for key, item in items.items():
                target[key] = item
        else:
            target.extend(items.values())
        return target

    def _claim(self, live: Any) -> bool:
        first = id(live) not in self._filled
        self._filled[id(live)] = live
        return first
