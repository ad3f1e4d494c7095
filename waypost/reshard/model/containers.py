"""Walks and rebuilds the nested dicts and lists in which a state's tensors lie."""

from collections.abc import Iterator, Mapping
from typing import Any

from waypost.reshard.model.tensors import Tensor
from waypost.universal_format.manifest import Key, Path


class StateLevel(dict[Key, Any]):
    """A dict that is stored only through its items, as a module's state dict is."""

    # The value that represents the dict itself in a manifest, if any.
    shell: Any = None


def items_in(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        yield from value.items()
    elif type(value).__name__ in ("list", "tuple", "deque"):
        yield from enumerate(value)


def tensors_in(value: Any, path: Path = ()) -> Iterator[tuple[Path, Tensor]]:
    if isinstance(value, Tensor):
        yield path, value
    for key, item in items_in(value):
        if type(item) not in (int, float, str):
            yield from tensors_in(item, (*path, key))


def with_items(container: Any, items: dict[Any, Any]) -> Any:
    """A container of the same kind with other items."""
    if not isinstance(container, dict):
        return type(container)(items.values(), *([container.maxlen] if hasattr(container, "maxlen") else []))
    other = StateLevel() if isinstance(container, StateLevel) else container.copy()
    other.clear()
    for key, item in items.items():
        other[key] = item
    if isinstance(container, StateLevel) and isinstance(other, StateLevel):
        other.shell = container.shell
    return other
