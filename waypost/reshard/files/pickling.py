"""Writes pickles that name classes which are not installed here, using only opcodes that `weights_only` accepts.

An `OpaqueObject` that was read from a file is never written: its call would run in whoever loads the output.
"""

import re
import struct
from argparse import Namespace
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from waypost.errors import UnsupportedError
from waypost.reshard.model.tensors import Tensor
from waypost.universal_format.dtypes import DTYPES
from waypost.universal_format.values import DeviceName, DTypeName, Size

_MAX_RANGE = 1 << 20


class PickleGlobal(NamedTuple):
    """A class, function or constant, by its dotted name."""

    name: str


class PickleCall(NamedTuple):
    name: str
    args: tuple[Any, ...] = ()


class PickleInstance:
    """An object that is created without its constructor and then given `state`. It is hashable, so it can be a key."""

    def __init__(self, name: str, state: Any) -> None:
        self.name, self.state = name, state


class PersistentId(NamedTuple):
    key: Any


def pickled(value: Any, for_tensor: Callable[[Tensor], Any] | None = None) -> bytes:
    """Pickle `value` with protocol 2. `for_tensor` returns what to write in place of each tensor."""
    pickler = _Pickler(for_tensor)
    pickler.write(value)
    return b"".join([b"\x80\x02", *pickler.parts, b"."])


def _dtype(name: DTypeName) -> PickleGlobal:
    """Check the name first: it may come from an untrusted manifest, and must not refer to anything else in torch."""
    if name not in DTYPES and not re.fullmatch(r"(q?u?int|bits)[0-9x]{1,4}", name):
        raise UnsupportedError(f"{name[:80]!r} is no dtype of torch's")
    return PickleGlobal(f"torch.{name}")


def _listed(numbers: range) -> list[int]:
    if numbers[_MAX_RANGE:]:
        raise UnsupportedError(f"a range of more than {_MAX_RANGE} numbers cannot be written to one of torch's files")
    return list(numbers)


_AS_CALLS: dict[type, Callable[[Any], Any]] = {
    bytes: lambda data: PickleCall("_codecs.encode", (data.decode("latin1"), "latin1")),
    bytearray: lambda data: PickleCall("builtins.bytearray", (bytes(data),)),
    set: lambda items: PickleCall("builtins.set", (sorted(items, key=repr),)),
    frozenset: set,
    complex: lambda number: PickleCall("builtins.complex", (number.real, number.imag)),
    Counter: lambda counts: PickleCall("collections.Counter", (dict(counts),)),
    Size: lambda size: PickleCall("torch.Size", (tuple(size),)),
    DTypeName: _dtype,
    DeviceName: lambda device: PickleCall("torch.device", (str(device),)),
    Namespace: lambda space: PickleInstance("argparse.Namespace", vars(space)),
    SimpleNamespace: vars,
    deque: list,
    range: _listed,
}


class _Pickler:
    def __init__(self, for_tensor: Callable[[Tensor], Any] | None) -> None:
        self.parts: list[bytes] = []
        self._for_tensor = for_tensor
        self._names: dict[str, int] = {}

    def write(self, value: Any) -> None:
        kind, add = type(value), self.parts.append
        if kind is str:
            data = value.encode(errors="surrogatepass")
            add(b"X" + struct.pack("<I", len(data)) + data)
        elif kind is int:
            short = -(1 << 31) <= value < 1 << 31
            add(b"J" + struct.pack("<i", value) if short else _long(value))
        elif kind is float:
            add(b"G" + struct.pack(">d", value))
        elif value is None or kind is bool:
            add({None: b"N", True: b"\x88", False: b"\x89"}[value])
        elif kind is tuple:
            self._marked(b"", value, b"t")
        elif kind is list:
            self._marked(b"]", value, b"e")
        elif kind is PickleGlobal:
            self._name(value.name)
        elif kind is PickleCall:
            self._name(value.name)
            self._marked(b"", value.args, b"tR")
        elif kind is PickleInstance:
            self._name(value.name)
            add(b")\x81")
            self.write(value.state)
            add(b"b")
        elif kind is PersistentId:
            self.write(value.key)
            add(b"Q")
        elif kind in _AS_CALLS:
            self.write(_AS_CALLS[kind](value))
        elif isinstance(value, dict):
            if kind is OrderedDict:
                self.write(PickleCall("collections.OrderedDict"))
            self._marked(b"" if kind is OrderedDict else b"}", (part for pair in value.items() for part in pair), b"u")
        else:
            self.write(self._simplified(value))

    def _simplified(self, value: Any) -> Any:
        if isinstance(value, Tensor) and self._for_tensor:
            return self._for_tensor(value)
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, PurePath):
            return str(value)
        raise UnsupportedError(f"a {type(value).__name__} cannot be written to one of torch's files")

    def _marked(self, opening: bytes, items: Iterable[Any], closing: bytes) -> None:
        self.parts.append(opening + b"(")
        for item in items:
            self.write(item)
        self.parts.append(closing)

    def _name(self, name: str) -> None:
        if name in self._names:
            self.parts.append(b"j" + struct.pack("<I", self._names[name]))
            return
        module, _, last = name.rpartition(".")
        self._names[name] = len(self._names)
        self.parts.append(f"c{module}\n{last}\nr".encode() + struct.pack("<I", self._names[name]))


def _long(number: int) -> bytes:
    data = number.to_bytes(number.bit_length() // 8 + 1, "little", signed=True)
    return (b"\x8a" + bytes([len(data)]) if len(data) < 256 else b"\x8b" + struct.pack("<I", len(data))) + data
