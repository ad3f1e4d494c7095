"""Writes what `torch.save` would, without torch: the nested state dict, its pickle, and the zip archive around it.

The pickle names classes that need not be installed here, and uses only opcodes that `weights_only` accepts. An
`OpaqueObject` that was read from a file is never written: its call would run in whoever loads the output.
"""

import re
import struct
from argparse import Namespace
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import replace
from itertools import chain
from math import prod
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from waypost.errors import UnsupportedError, some_of
from waypost.reshard.files.output import Segment, TensorSegment
from waypost.reshard.files.state_dict_reader import step_in
from waypost.reshard.files.torch_pickle import STORAGE_CLASSES
from waypost.reshard.files.zip_layout import ZipLayout
from waypost.reshard.model.containers import StateLevel
from waypost.reshard.model.contents import MASTER, MODEL, STEP, Contents, SavedOptimizer
from waypost.reshard.model.manifest_entries import from_manifest_form
from waypost.reshard.model.optimizer_states import masters_key, slots_of, state_dict_of
from waypost.reshard.model.tensors import Tensor
from waypost.universal_format.boxes import Shape, strides_of
from waypost.universal_format.manifest import DTYPES, MASTER_ORIGIN, Key, Path, name_of
from waypost.universal_format.objects import SavedObject
from waypost.universal_format.values import DeviceName, DTypeName, Size, SparseShell

# `torch.load(weights_only=True)` has no opcode for a longer integer.
_MAX_INTEGER_BITS = 2030
_MAX_RANGE = 1 << 20


def to_state_dict(contents: Contents, *, by_name: bool, weights_only: bool) -> dict[Key, Any]:
    """The state as a training script would save it.

    With `by_name`, optimizer state is keyed by name. With `weights_only`, it holds nothing that such a load refuses.
    """
    optimizers, rest = dict(contents.optimizers), {}
    for key, value in contents.rest.items():
        if isinstance(key, str) and (stored := from_manifest_form(value)) is not None:
            optimizers[key] = stored
        else:
            rest[key] = value
    for key, optimizer in optimizers.items():
        optimizers[key], masters = _loadable(optimizer, key, contents)
        if masters:
            rest[masters_key(key)] = masters
    if contents.step is not None and step_in(rest) != contents.step:
        rest.setdefault(STEP, contents.step)
    tree: dict[Key, Any] = {MODEL: OrderedDict(contents.model)} if contents.model else {}
    tree |= {key: state_dict_of(optimizer, by_name=by_name) for key, optimizer in optimizers.items()}
    if clash := tree.keys() & rest.keys():
        raise UnsupportedError(f"two things in {contents.url} would both be named {some_of(clash)}")
    simplifier = _Simplifier(contents, weights_only)
    simple: dict[Key, Any] = simplifier.simplified(tree | rest, ())
    for kind, (where, now) in simplifier.changed.items():
        contents.note(f"each {kind}, such as {where[:100]}, is written as a {now}")
    return simple


def _loadable(optimizer: SavedOptimizer, key: str, contents: Contents) -> tuple[SavedOptimizer, dict[str, Tensor]]:
    """Split off another framework's master weights, which a torch optimizer would carry and never update."""
    slots, masters, weights = {}, {}, contents.weights
    seen = set(map(id, weights.values()))
    for name, saved in optimizer.slots.items():
        found = slots_of(saved)
        for slot, value in found.items():
            # Slots that were read as one tensor would share memory, and be updated once for each of them.
            was_alias = getattr(contents.originals.get((key, name, slot)), "alias_of", None)
            if isinstance(value, Tensor) and id(value) in seen and not was_alias:
                found[slot] = copy(value)
            seen.add(id(value))
        origin = getattr(contents.originals.get((key, name, MASTER)), "origin", MASTER_ORIGIN)
        if isinstance(found.get(MASTER), Tensor) and origin == MASTER_ORIGIN and masters_key(key) not in contents.rest:
            masters[name] = saved[MASTER]
            del found[MASTER]
        if found:
            slots[name] = found
        moment = found.get("exp_avg")
        if isinstance(moment, Tensor) and name in weights and moment.itemsize > weights[name].itemsize:
            contents.note(
                f"{key} has {moment.dtype} moments, which torch rounds to the dtype of the parameters as it loads "
                "them; to keep their precision, train in that dtype"
            )
    if masters:
        contents.note(
            f"torch's optimizers keep no master weights, so those of {key} are under {masters_key(key)}; "
            "--master makes them the model's weights"
        )
    if slots and not optimizer.groups:
        contents.note(f"the source records no param_groups for {key}; add your optimizer's own before loading it")
    return replace(optimizer, slots=slots), masters


class _Simplifier:
    """Replaces values that torch could not load with the nearest type that it can."""

    def __init__(self, contents: Contents, weights_only: bool) -> None:
        self._originals, self._weights_only = contents.originals, weights_only
        # By the name of each replaced type: where it was first seen, and the type that replaces it.
        self.changed: dict[str, tuple[str, str]] = {}

    def simplified(self, value: Any, path: Path) -> Any:
        kind = type(value)
        if kind in (str, float) or (kind is int and value.bit_length() <= _MAX_INTEGER_BITS):
            return value
        if isinstance(value, Tensor):
            if getattr(self._originals.get(path), "origin", None) == "numpy":
                self.changed.setdefault("NumPy array", (name_of(path), "tensor"))
            return value
        if isinstance(value, StateLevel) and type(value.shell) is SparseShell:
            parts = (value.get("indices"), value.get("values"), Size(value.shell.shape), value.shell.coalesced)
            layout = PickleCall("torch.serialization._get_layout", ("torch.sparse_coo",))
            return PickleCall("torch._utils._rebuild_sparse_tensor", (layout, parts))
        if type(value) is SavedObject:
            self.changed.setdefault(value.name, (name_of(path), type(other := value.plain()).__name__))
            return self.simplified(other, path)
        if isinstance(value, dict):
            items = {self._key(key, path): self.simplified(item, (*path, key)) for key, item in value.items()}
            return kind(items) if kind in (OrderedDict, Counter) else items
        if kind in (list, tuple):
            return kind(self.simplified(item, (*path, at)) for at, item in enumerate(value))
        if kind is set:
            return {self._key(item, path) for item in value}
        if (other := self._stand_in(value)) is value:
            return value
        self.changed.setdefault(kind.__name__, (name_of(path), type(other).__name__))
        return self.simplified(other, path)

    def _stand_in(self, value: Any) -> Any:
        if isinstance(value, SimpleNamespace) or (isinstance(value, Namespace) and self._weights_only):
            return vars(value)
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, deque | range):
            return list(value)
        if type(value) is int and self._weights_only:
            return hex(value)
        return set(value) if type(value) is frozenset else str(value) if isinstance(value, PurePath) else value

    def _key(self, key: Any, path: Path) -> Any:
        if type(key) is SavedObject:
            self.changed.setdefault(key.name, (name_of(path), type(other := key.plain(as_key=True)).__name__))
            return self._key(other, path)
        if type(key) is frozenset:
            return tuple(sorted((self._key(part, path) for part in key), key=repr))
        if type(key) in (tuple, range):
            return tuple(self._key(part, path) for part in key)
        return self.simplified(key, path)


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


class PickleShared:
    """The result of a call, then given `state` if there is any. It is made once, however often it appears."""

    def __init__(self, call: PickleCall, state: Any = None) -> None:
        self.call, self.state = call, state


class PickleRun(NamedTuple):
    """Values that follow each other in a tuple or call. `make(*args)` gives them, and their bytes are reused."""

    make: Callable[..., Iterable[Any]]
    args: tuple[Any, ...]


class PickleDict(NamedTuple):
    """A dict whose items are made only as they are written."""

    pairs: Iterable[tuple[Any, Any]]


class PersistentId(NamedTuple):
    key: Any


def pickled(value: Any, for_tensor: Callable[[Tensor], Any] | None = None) -> bytes:
    """Pickle `value` with protocol 2. `for_tensor` returns what to write in place of each tensor."""
    pickler = _Pickler(for_tensor)
    pickler.write(value)
    pickler.data += b"."
    return bytes(pickler.data)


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
        self.data = bytearray(b"\x80\x02")
        self._runs: dict[PickleRun, bytes] = {}
        self._for_tensor = for_tensor
        self._memo: dict[str | PickleShared, int] = {}

    def write(self, value: Any) -> None:
        kind, add = type(value), self.data.extend
        if kind is str:
            data = value.encode(errors="surrogatepass")
            add(b"X" + struct.pack("<I", len(data)) + data)
        elif kind is PickleRun:
            self._run(value)
        elif kind is int and -(1 << 31) <= value < 1 << 31:
            add(b"J" + struct.pack("<i", value))
        elif kind is int:
            data = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
            add((b"\x8a" + bytes([len(data)]) if len(data) < 256 else b"\x8b" + struct.pack("<I", len(data))) + data)
        elif kind is float:
            add(b"G" + struct.pack(">d", value))
        elif value is None or kind is bool:
            add(b"N" if value is None else b"\x88" if value else b"\x89")
        elif kind is tuple:
            self._marked(b"", value, b"t")
        elif kind is list:
            self._marked(b"]", value, b"e")
        elif kind is PickleGlobal:
            self._once(value.name)
        elif kind is PickleShared:
            self._once(value)
        elif kind is PickleCall:
            self._once(value.name)
            self._marked(b"", value.args, b"tR")
        elif kind is PickleInstance:
            self._once(value.name)
            add(b")\x81")
            self.write(value.state)
            add(b"b")
        elif kind is PersistentId:
            self.write(value.key)
            add(b"Q")
        elif kind is PickleDict:
            self._marked(b"}", chain.from_iterable(value.pairs), b"u")
        elif kind in _AS_CALLS:
            self.write(_AS_CALLS[kind](value))
        elif isinstance(value, dict):
            if kind is OrderedDict:
                self.write(PickleCall("collections.OrderedDict"))
            self._marked(b"" if kind is OrderedDict else b"}", chain.from_iterable(value.items()), b"u")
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
        self.data.extend(opening + b"(")
        for item in items:
            self.write(item)
        self.data.extend(closing)

    def _run(self, run: PickleRun) -> None:
        if (known := self._runs.get(run)) is not None:
            self.data += known
            return
        start, defined = len(self.data), len(self._memo)
        for item in run.make(*run.args):
            self.write(item)
        if len(self._memo) == defined:  # a name's first use, which defines it, differs from the later ones
            self._runs[run] = bytes(self.data[start:])

    def _once(self, value: str | PickleShared) -> None:
        """Write a dotted name or a shared object the first time, and a reference to it later."""
        if value in self._memo:
            self.data.extend(b"j" + struct.pack("<I", self._memo[value]))
            return
        if isinstance(value, str):
            module, _, last = value.rpartition(".")
            self.data.extend(f"c{module}\n{last}\n".encode())
        else:
            self.write(value.call)
            if value.state is not None:
                self.write(value.state)
                self.data.extend(b"b")
        self._memo[value] = len(self._memo)
        self.data.extend(b"r" + struct.pack("<I", self._memo[value]))


def torch_segments(value: Any) -> list[Segment]:
    """The segments of one archive, whose size is a multiple of 64. A tensor that appears twice is stored once."""
    keys: dict[Tensor, int] = {}

    def for_tensor(tensor: Tensor) -> PickleCall:
        key, kind = str(keys.setdefault(tensor, len(keys))), (tensor.dtype, tensor.shape)
        storage = PersistentId((PickleRun(_before_key, kind), key, PickleRun(_after_key, kind)))
        version = "v2" if tensor.dtype in STORAGE_CLASSES else "v3"
        return PickleCall(f"torch._utils._rebuild_tensor_{version}", (storage, PickleRun(_after_storage, kind)))

    archive = ZipLayout()
    archive.add("data.pkl", pickled(value, for_tensor))
    archive.add("byteorder", b"little")
    for tensor, key in keys.items():
        archive.add(f"data/{key}", TensorSegment(tensor, crc=True))
    archive.add("version", b"3\n")
    return archive.finish()


def _before_key(dtype: str, _: Shape) -> tuple[Any, ...]:
    return "storage", PickleGlobal(f"torch.{STORAGE_CLASSES.get(dtype, 'storage.UntypedStorage')}")


def _after_key(dtype: str, shape: Shape) -> tuple[Any, ...]:
    return "cpu", prod(shape) * (1 if dtype in STORAGE_CLASSES else DTYPES[dtype].itemsize)


def _after_storage(dtype: str, shape: Shape) -> tuple[Any, ...]:
    args = (0, shape, strides_of(tuple(size or 1 for size in shape)), False, OrderedDict[str, Any]())
    return args if dtype in STORAGE_CLASSES else (*args, DTypeName(dtype))
