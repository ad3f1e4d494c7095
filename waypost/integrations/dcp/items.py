"""Converts between DCP's flat items and a checkpoint's entries, and refuses DCP's options that cannot apply."""

import io
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from waypost.checkpoint.markers import RankIndependent
from waypost.checkpoint.state.containers import holds, is_object
from waypost.checkpoint.state.tree import EntryNode, tree_of
from waypost.checkpoint.state.values import decode_value
from waypost.errors import StateError, UnsupportedError, UsageError
from waypost.universal_format.manifest import Path, ValueEntry
from waypost.universal_format.reader import StoredReader


class _PlainItem:
    """Wraps a value that is no tensor, so that it is stored as an entry of its own and not inside its dict's."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def state_dict(self) -> Any:
        if holds(self.value, is_object):
            raise StateError(
                f"DCP would pickle this {type(self.value).__name__}; it calls state_dict() only at the top of the "
                "state, and finds tensors only in dicts and lists"
            )
        return self.value.getvalue() if isinstance(self.value, io.BytesIO) else self.value

    def load_state_dict(self, value: Any) -> None:
        self.value = value


def state_of_items(items: Mapping[str, Any], paths: Mapping[str, Path]) -> dict[Any, Any]:
    """Nest DCP's items by path. Lists become dicts too, so that anything that is no dict is one item."""
    state: dict[Any, Any] = {}
    for key, item in items.items():
        parent = state
        for part in paths[key][:-1]:
            parent = parent.setdefault(part, {})
        # A state dict does not say which tensors are buffers, and to DCP any rank's copy is as good as another's.
        parent[paths[key][-1]] = RankIndependent(item) if isinstance(item, torch.Tensor) else _PlainItem(item)
    return state


def stored_items(reader: StoredReader) -> dict[str, Path]:
    """The path of each item in a checkpoint, by the key that DCP would give it."""

    def items_under(parent: EntryNode) -> Iterator[Path]:
        for node in parent.children.values():
            entry = node.entry
            if entry is None or (
                isinstance(entry, ValueEntry)
                and isinstance(decode_value(reader.manifest.values[entry.name], entry.name), dict)
            ):
                yield from items_under(node)
            else:
                yield node.path

    paths: dict[str, Path] = {}
    for path in items_under(tree_of(reader.entries.values())):
        if paths.setdefault(key := ".".join(map(str, path)), path) != path:
            raise UnsupportedError(f"{reader.url} has two values that DCP would both call {key}; use waypost.load")
    return paths


def put_item(state: Any, path: Path, value: Any) -> None:
    """Set the item at `path`. DCP's paths have every key as text, so its own setter would put "0" beside 0."""

    def key_in(container: Any, part: Any) -> Any:
        if not isinstance(container, Mapping) or part in container:
            return part
        return next(key for key in container if str(key) == part)

    for part in path[:-1]:
        state = state[key_in(state, part)]
    key = key_in(state, path[-1])
    state[key] = io.BytesIO(value) if isinstance(state[key], io.BytesIO) and isinstance(value, bytes) else value


def check_planner(planner: Any, default: type) -> None:
    if type(planner) is not default or not planner.flatten_state_dict:  # type: ignore[attr-defined]
        raise UsageError(
            f"waypost moves the data itself, and would bypass this {type(planner).__name__}; pass no planner, or a "
            f"{default.__name__} that flattens the state dict"
        )


class WithoutCheckpointId:
    """Refuses `checkpoint_id=` for the reader and the writer, which already know their checkpoint."""

    def reset(self, checkpoint_id: object = None) -> None:
        if checkpoint_id is not None:
            raise UsageError(
                f"checkpoint_id={checkpoint_id!r} means nothing to waypost; give the root to Store, and the step to "
                "its writer() or reader()"
            )

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: object) -> bool:
        return False
