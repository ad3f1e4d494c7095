"""Turns unpickled objects into plain containers and values of bounded size, with no `OpaqueObject` left in them."""

from argparse import Namespace
from pathlib import PosixPath
from types import SimpleNamespace
from typing import Any

from waypost.errors import CorruptError, UnsupportedError
from waypost.reshard.files.unpickling import Global, OpaqueObject
from waypost.reshard.model.contents import Contents, items_in, with_items
from waypost.reshard.model.tensors import Tensor
from waypost.universal_format.manifest import MAX_DEPTH, Path, name_of
from waypost.universal_format.values import Size

MAX_ITEMS = 5_000_000
_MAX_NESTING = MAX_DEPTH - 8
_SCALARS = frozenset({int, float, str, bool, type(None)})


def sanitize(value: Any, path: Path, contents: Contents) -> Any:
    """Return a plain copy. An object of an unknown class becomes a dict of its class name and data, with a note."""
    sanitizer = _Sanitizer(contents.url)
    cleaned = sanitizer.clean(value, path, 0)
    for kind, where in sanitizer.unknown.items():
        contents.note(f"{where} holds a {kind[:100]}, which is kept as plain data; its class was not run")
    if sanitizer.has_stream:
        contents.note("what was saved as an io.BytesIO, as some extra state is, is kept as its bytes")
    return cleaned


def _size_of(value: Any) -> int:
    if isinstance(value, str | bytes | bytearray):
        return len(value)
    if type(value) is int:
        return value.bit_length() // 4
    return len(str(value)) if type(value) in (Global, PosixPath, Size) else 0


def _is_key(cleaned: Any) -> bool:
    parts = cleaned if type(cleaned) is tuple else (cleaned,)
    return all(type(part) in _SCALARS or type(part) is bytes for part in parts)


class _Sanitizer:
    def __init__(self, url: str) -> None:
        self._url, self._left = url, MAX_ITEMS
        self._open: set[int] = set()
        # Each unknown class, and where it was first seen.
        self.unknown: dict[str, str] = {}
        self.has_stream = False
        # The number of tensors seen so far, and the total length of the keys above the current item.
        self._tensors = self._name_chars = 0

    def clean(self, value: Any, path: Path, depth: int) -> Any:
        # A pickle can refer to one object many times, so a small file can describe a huge tree.
        self._left -= 1 + _size_of(value) // 64 + self._name_chars // 256
        if self._left < 0 or depth > _MAX_NESTING:
            raise CorruptError(
                f"{name_of(path)[:100]} in {self._url} has more than {MAX_ITEMS} items or {_MAX_NESTING} levels"
            )
        if type(value) in _SCALARS:
            return value
        if isinstance(value, Tensor):
            self._tensors += 1
            return value
        if id(value) in self._open:
            return {"class": "cycle"}
        self._open.add(id(value))
        try:
            return self._composite(value, path, depth + 1)
        finally:
            self._open.remove(id(value))

    def _composite(self, value: Any, path: Path, depth: int) -> Any:
        kind = type(value)
        if kind is Global:
            return value.name
        if kind is OpaqueObject:
            return self._record(value, path, depth)
        tensors = self._tensors
        if kind in (Namespace, SimpleNamespace):
            fields = self._dict(vars(value), path, depth)
            if self._tensors > tensors or type(fields) is not dict or any(type(key) is not str for key in fields):
                return fields
            vars(space := kind()).update(fields)
            return space
        if kind in (set, frozenset):
            items = [self.clean(item, path, depth) for item in value]
            return kind(items) if all(map(_is_key, items)) else items
        if isinstance(value, dict):
            return self._dict(value, path, depth)
        if kind in (list, tuple):
            return kind(self.clean(item, (*path, at), depth) for at, item in items_in(value))
        if isinstance(value, tuple) and kind is not Size:
            raise UnsupportedError(f"{name_of(path)[:100]} in {self._url} is a bare storage; save it as a tensor")
        return value

    def _record(self, record: OpaqueObject, path: Path, depth: int) -> Any:
        state = record.state
        if record.kind == "_io.BytesIO" and type(state) is tuple and state and type(state[0]) is bytes:
            self.has_stream = True
            return self.clean(state[0], path, depth)
        if record.kind not in self.unknown:
            self.unknown[record.kind] = name_of(path)[:100]
        parts = {"args": record.args, "state": state, "items": record.items, "pairs": record.pairs}
        return self._dict({"class": record.kind} | {name: part for name, part in parts.items() if part}, path, depth)

    def _dict(self, value: dict[Any, Any], path: Path, depth: int) -> Any:
        keys = [self.clean(key, path, depth) for key in value]
        keys, tensors, items = [key if _is_key(key) else repr(key) for key in keys], self._tensors, []
        for key, item in zip(keys, value.values(), strict=True):
            if type(key) is str and key.encode(errors="ignore").decode() != key:
                raise UnsupportedError(f"{self._url} has the key {key[:100]!r}, which is no valid text")
            self._name_chars += (chars := len(str(key)))
            items.append(self.clean(item, (*path, key), depth))
            self._name_chars -= chars
        if self._tensors > tensors:
            keys = [key if type(key) in (str, int) else str(key) for key in keys]
        if len(set(keys)) < len(keys):  # keys that were objects can become equal
            return list(zip(keys, items, strict=True))
        return with_items(value, dict(zip(keys, items, strict=True)))
