"""Plain Python values as JSON and back, type for type. Decoding can only build the types that are listed here."""

from argparse import Namespace
from base64 import b64decode, b64encode
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from math import isfinite
from pathlib import PosixPath
from types import SimpleNamespace
from typing import Any, NamedTuple

import msgspec
import numpy as np

from waypost.errors import CorruptError
from waypost.universal_format import objects
from waypost.universal_format.manifest import MAX_DEPTH
from waypost.universal_format.objects import SavedObject

TAG = "$"
# How a dataclass, named tuple or enum begins in JSON. In a string the quotes would be escaped.
OBJECT_MARK = b'{"$":"object"'


class Child:
    """This class object is the placeholder, in a stored sequence, for an item that has its own manifest entry."""


class SparseShell(NamedTuple):
    """A sparse COO tensor without its `indices` and `values`, which are entries of their own."""

    shape: tuple[int, ...]
    coalesced: bool


class Size(tuple[int, ...]):
    """A `torch.Size` where there is no torch."""


class DTypeName(str):
    """A `torch.dtype` where there is no torch."""


class DeviceName(str):
    """A `torch.device` where there is no torch."""


# By tag: the type of its payload, and what makes the value from that.
Decoders = Mapping[str, tuple[type, Callable[[Any], Any]]]


class NotPlain(Exception):
    """The value is, or holds, something that has no encoding here."""


_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, str, list, dict, set)}


def encode_value(value: Any, depth: int = 0) -> Any:
    """A copy of `value` made of JSON's types alone. Subclasses are not plain: they would come back as their base."""
    kind = type(value)
    if value is None or kind is bool:
        return value
    if kind is float:
        return value if isfinite(value) else {TAG: "float", "v": str(value)}
    if kind is str:
        return value if value.isascii() else _encode_text(value)
    if kind is int:
        return value if -(1 << 63) <= value < 1 << 63 else {TAG: "int", "v": hex(value)}
    if depth >= MAX_DEPTH:
        raise NotPlain(f"it is nested more than {MAX_DEPTH} deep, or holds itself")
    if kind is list:
        return _encode_items(value, depth)
    if kind is dict and TAG not in value and all(type(key) is str and key.isascii() for key in value):
        return {key: encode_value(item, depth + 1) for key, item in value.items()}
    if kind in ENCODERS:
        tag, encode = ENCODERS[kind]
        return {TAG: tag, "v": encode(value, depth)}
    if value is Child:
        return {TAG: "child", "v": None}
    if isinstance(value, np.generic) and value.dtype.kind in "biufc" and value.dtype.char not in "gG":
        return {TAG: "numpy", "v": [value.dtype.name, encode_value(value.item())]}
    if (found := objects.kind_of(value)) is not None:
        fields = _fields_of_member(value, depth) if found == objects.ENUM else objects.fields_of(value)
        return encode_value(SavedObject(found, kind.__name__, fields), depth)
    raise NotPlain(f"it is a {kind.__module__}.{kind.__qualname__}".replace("builtins.", ""))


def encode_without_objects(value: Any) -> Any:
    """For a reader that has no live value to take a dataclass's, named tuple's or enum's class from."""
    encoded = encode_value(value)
    if type(encoded) in (list, dict) and has_objects(encoded):
        raise NotPlain("it is or holds a dataclass, a named tuple or an enum")
    return encoded


def has_objects(encoded: Any) -> bool:
    """Whether an encoded value is or holds a `SavedObject`."""
    return OBJECT_MARK in msgspec.json.encode(encoded)


def decode_value(encoded: Any, name: str, decoders: Decoders | None = None) -> Any:
    try:
        return _decode(encoded, decoders or DECODERS, 0)
    except (ValueError, TypeError, KeyError, OverflowError, RuntimeError) as error:
        raise CorruptError(f"the checkpoint is malformed: cannot decode {name[:200]}: {str(error)[:200]}") from None


def _fields_of_member(member: Any, depth: int) -> dict[str, Any]:
    with suppress(NotPlain):
        if not has_objects(encode_value(member.value, depth + 1)):
            return {"name": member.name, "value": member.value}
    return {"name": member.name}


def _encode_text(text: str) -> Any:
    try:
        text.encode()
    except UnicodeEncodeError:
        return {TAG: "str", "v": _base64(text.encode(errors="surrogatepass"))}
    return text


def _encode_items(items: Iterable[Any], depth: int) -> list[Any]:
    # Long lists of numbers or names are common, and this runs on the training thread.
    copy = list(items)
    if len(copy) > 16 and len(kinds := set(map(type, copy))) == 1:
        kind = kinds.pop()
        if (
            (kind is float and all(map(isfinite, copy)))
            or (kind is str and all(map(str.isascii, copy)))
            or (kind is int and min(copy) >= -(1 << 63) and max(copy) < 1 << 63)
        ):
            return copy
    return [encode_value(item, depth + 1) for item in copy]


def _encode_pairs(mapping: Any, depth: int) -> list[Any]:
    return [[encode_value(key, depth + 1), encode_value(item, depth + 1)] for key, item in mapping.items()]


def _encode_set(items: Any, depth: int) -> list[Any]:
    # Sorted, because equal sets must encode alike on ranks whose string hashes differ.
    return sorted(_encode_items(items, depth), key=repr)


def _encode_defaultdict(mapping: Any, depth: int) -> list[Any]:
    factory = mapping.default_factory
    if factory is not None and factory not in _FACTORIES.values():
        raise NotPlain(f"it is a defaultdict whose factory is none of {', '.join(_FACTORIES)}")
    return [factory and factory.__name__, _encode_pairs(mapping, depth)]


def _base64(data: bytes) -> str:
    return b64encode(data).decode()


ENCODERS: dict[type, tuple[str, Callable[[Any, int], Any]]] = {
    tuple: ("tuple", _encode_items),
    dict: ("dict", _encode_pairs),
    OrderedDict: ("ordered_dict", _encode_pairs),
    Counter: ("counter", _encode_pairs),
    defaultdict: ("defaultdict", _encode_defaultdict),
    set: ("set", _encode_set),
    frozenset: ("frozenset", _encode_set),
    deque: ("deque", lambda items, depth: [items.maxlen, _encode_items(items, depth)]),
    bytes: ("bytes", lambda data, _: _base64(data)),
    bytearray: ("bytearray", lambda data, _: _base64(data)),
    range: ("range", lambda steps, depth: _encode_items((steps.start, steps.stop, steps.step), depth)),
    complex: ("complex", lambda number, depth: _encode_items((number.real, number.imag), depth)),
    PosixPath: ("path", lambda path, _: encode_value(str(path))),
    Namespace: ("namespace", lambda space, depth: _encode_pairs(vars(space), depth)),
    SimpleNamespace: ("simple_namespace", lambda space, depth: _encode_pairs(vars(space), depth)),
    Size: ("size", _encode_items),
    DTypeName: ("dtype", lambda dtype, _: str(dtype).removeprefix("torch.")),
    DeviceName: ("device", lambda device, _: str(device)),
    SavedObject: ("object", lambda saved, depth: [saved.kind, saved.name, _encode_pairs(saved, depth)]),
    SparseShell: ("sparse_coo", lambda shell, _: [list(shell.shape), shell.coalesced]),
}


def _decode(encoded: Any, decoders: Decoders, depth: int) -> Any:
    # A tag and its pairs take up to four levels of JSON for one level of the value.
    if depth > 4 * (MAX_DEPTH + 1):
        raise ValueError("it is nested too deeply")
    if type(encoded) is list:
        return [_decode(item, decoders, depth + 1) for item in encoded]
    if type(encoded) is not dict:
        return encoded
    if TAG not in encoded:
        return {key: _decode(item, decoders, depth + 1) for key, item in encoded.items()}
    if encoded[TAG] not in decoders:
        raise ValueError(f"its tag {encoded[TAG]!r} is unknown")
    shape, decode = decoders[encoded[TAG]]
    payload = _decode(encoded["v"], decoders, depth + 1)
    if type(payload) is not shape:
        raise ValueError(f"its {encoded[TAG]} has the wrong form")
    return decode(payload)


def _decode_numpy(name: str, number: Any) -> Any:
    dtype = np.dtype(np.sctypeDict[name])
    if dtype.kind not in "biufc" or not isinstance(number, int | float | complex):
        raise ValueError(f"it is no NumPy {name}")
    return dtype.type(number)


def _decode_sparse(shape: list[int], coalesced: bool) -> SparseShell:
    if type(coalesced) is not bool or not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError("it is no sparse tensor")
    return SparseShell(tuple(shape), coalesced)


def _decode_object(kind: str, name: str, pairs: list[Any]) -> SavedObject:
    saved = SavedObject(kind, name, pairs)
    if kind not in objects.KINDS or not all(type(text) is str for text in (name, *saved)):
        raise ValueError("it is no dataclass, named tuple or enum")
    return saved


def _decode_namespace(space: Any, pairs: list[Any]) -> Any:
    vars(space).update(pairs)
    return space


def _decode_defaultdict(factory: str | None, pairs: list[Any]) -> Any:
    return defaultdict(None if factory is None else _FACTORIES[factory], pairs)


DECODERS: dict[str, tuple[type, Callable[[Any], Any]]] = {
    "float": (str, float),
    "int": (str, lambda digits: int(digits, 16)),
    "str": (str, lambda text: b64decode(text).decode(errors="surrogatepass")),
    "tuple": (list, tuple),
    "dict": (list, dict),
    "ordered_dict": (list, OrderedDict),
    "counter": (list, lambda pairs: Counter(dict(pairs))),
    "defaultdict": (list, lambda parts: _decode_defaultdict(*parts)),
    "set": (list, set),
    "frozenset": (list, frozenset),
    "deque": (list, lambda parts: deque(*reversed(parts))),
    "bytes": (str, b64decode),
    "bytearray": (str, lambda text: bytearray(b64decode(text))),
    "range": (list, lambda parts: range(*parts)),
    "complex": (list, lambda parts: complex(*parts)),
    "path": (str, PosixPath),
    "namespace": (list, lambda pairs: _decode_namespace(Namespace(), pairs)),
    "simple_namespace": (list, lambda pairs: _decode_namespace(SimpleNamespace(), pairs)),
    "size": (list, Size),
    "dtype": (str, DTypeName),
    "device": (str, DeviceName),
    "numpy": (list, lambda parts: _decode_numpy(*parts)),
    "sparse_coo": (list, lambda parts: _decode_sparse(*parts)),
    "object": (list, lambda parts: _decode_object(*parts)),
    "child": (type(None), lambda _: Child),
}
