"""Looking into dicts, lists and other plain containers, and putting restored contents back into the live ones."""

from argparse import Namespace
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from waypost.checkpoint.markers import SHARD_ATTRIBUTE, PerRank, RankIndependent
from waypost.checkpoint.state.statefuls import as_stateful, is_parameter
from waypost.checkpoint.state.values import NotPlain, encode_value
from waypost.checkpoint.state.walk import MAPPINGS, SEQUENCES
from waypost.checkpoint.torch_compat.tensors import is_dtensor
from waypost.universal_format import objects
from waypost.universal_format.manifest import MAX_DEPTH, Path

# Stands where the live state has nothing, since None is a value.
ABSENT: Any = object()

SCALARS = frozenset({int, float, str, bool, type(None)})


def items_of(container: Any) -> Mapping[Any, Any]:
    if isinstance(container, Mapping):
        return container
    if objects.has_fields(container):
        return objects.fields_of(container)
    return dict(enumerate(container)) if isinstance(container, SEQUENCES) else {}


def is_object(value: Any) -> bool:
    """Whether the program relies on this very object, so that a restore may fill it but never replace it."""
    if isinstance(value, torch.Tensor):
        trained = is_parameter(value) or (value.requires_grad and value.is_leaf)
        return trained or is_dtensor(value) or hasattr(value, SHARD_ATTRIBUTE)
    return isinstance(value, PerRank | RankIndependent) or as_stateful(value) is not None


def holds(value: Any, wanted: Callable[[Any], object], depth: int = 0) -> bool:
    """Whether `value`, or anything in its nested containers, is `wanted`."""
    if type(value) in SCALARS or depth > MAX_DEPTH:
        return False
    return bool(wanted(value)) or any(holds(item, wanted, depth + 1) for item in items_of(value).values())


class Refiller:
    """Puts saved contents into the live lists, dicts and arrays, to which the program may hold other references."""

    def __init__(self) -> None:
        # By id. A container that is in the state twice stays one object, unless it is given two different contents.
        self._filled: dict[int, Any] = {}

    def __call__(self, live: Any, saved: Any) -> Any:
        """`live` with the contents of `saved` if it can take them, and otherwise `saved`."""
        kind = type(saved)
        if type(live) is not kind or kind in SCALARS or live is saved:
            return saved
        if kind is tuple:
            return tuple(self(live[at] if at < len(live) else ABSENT, item) for at, item in enumerate(saved))
        if objects.has_fields(saved):
            return self._object(live, saved)
        if kind in (Namespace, SimpleNamespace):
            return live if self(vars(live), vars(saved)) is vars(live) else saved
        if kind in (*MAPPINGS, Counter, list, deque):
            present = items_of(live)
            items = {key: self(present.get(key, ABSENT), item) for key, item in items_of(saved).items()}
            return self.replace(live, saved, items)
        if kind in (set, bytearray) and self.claim(live):
            live.clear()
            (live.update if kind is set else live.extend)(saved)
            return live
        alike = kind is np.ndarray and (live.shape, live.dtype) == (saved.shape, saved.dtype)
        if alike and live.flags.writeable and self.claim(live):
            live[...] = saved
            return live
        if alike:
            return live if id(live) in self._filled and live.tobytes() == saved.tobytes() else saved
        return live if kind in (set, bytearray) and _same(live, saved) else saved

    def _object(self, live: Any, saved: Any) -> Any:
        """A frozen dataclass is replaced as a tuple is, since it may be a constant that the program uses elsewhere."""
        present = objects.fields_of(live)
        fields = {name: self(present.get(name, ABSENT), item) for name, item in objects.fields_of(saved).items()}
        if objects.is_mutable(live) and self.claim(live):
            objects.set_fields(live, fields)
            return live
        return live if _same([*present.items()], [*fields.items()]) else objects.instance_of(type(live), fields)

    def tensor(self, live: torch.Tensor, saved: torch.Tensor) -> torch.Tensor:
        """Copy `saved` into `live`, unless that has another shape or was already given other values."""
        if live.shape != saved.shape:
            return saved
        if not self.claim(live):
            return live if torch.equal(live, saved) else saved
        with torch.inference_mode(live.is_inference()), torch.no_grad():
            return live.copy_(saved)

    def replace(self, live: Any, shell: Any, items: Mapping[Any, Any]) -> Any:
        """Put `items` in the live container if it is of the same kind as the saved `shell`, and else in `shell`."""
        alike = type(live) is type(shell) or (type(live) in MAPPINGS and type(shell) in MAPPINGS)
        alike = alike and getattr(live, "maxlen", None) == getattr(shell, "maxlen", None)
        target = live if alike and self.claim(live) else shell
        if alike and target is shell and _same(list(items_of(live).items()), list(items.items())):
            return live
        target.clear()
        if isinstance(target, dict):
            for key, item in items.items():
                target[key] = item
        else:
            target.extend(items.values())
        return target

    def claim(self, live: Any) -> bool:
        """Mark `live` as filled, and return whether it was not yet."""
        first = id(live) not in self._filled
        self._filled[id(live)] = live
        return first


def _same(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if type(first) in (list, tuple) and type(first) is type(second):
        return len(first) == len(second) and all(map(_same, first, second))
    try:
        return repr(encode_value(first)) == repr(encode_value(second))
    except NotPlain:
        return False


def members_of(value: Any, path: Path = (), seen: set[int] | None = None) -> Iterator[tuple[Path, Any]]:
    """Each object in the containers and markers of `value`, once. It calls no `state_dict`, which may not work yet."""
    seen = set() if seen is None else seen
    if id(value) in seen or len(path) > MAX_DEPTH:
        return
    seen.add(id(value))
    if isinstance(value, PerRank | RankIndependent):
        yield from members_of(value.value, path, seen)
    elif items := items_of(value):
        for key, item in items.items():
            if type(item) not in SCALARS:
                yield from members_of(item, (*path, key), seen)
    else:
        yield path, value
