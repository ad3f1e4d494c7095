"""Rebuilds tensors and plain values from the calls in torch's pickles. Any other call gives an `OpaqueObject`."""

from argparse import Namespace
from collections import Counter, OrderedDict
from collections.abc import Callable
from pathlib import PosixPath
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from waypost.errors import CorruptError, UnsupportedError
from waypost.reshard.files.file_tensors import FileRange, StridedTensor
from waypost.reshard.files.rank_shards import UnknownPlacementError, of_dtensor, of_sharded_tensor
from waypost.reshard.files.unpickling import Global, OpaqueObject, PickleHooks, WorkBudget, unpickle
from waypost.reshard.model.containers import StateLevel
from waypost.reshard.model.tensors import Constant, Tensor
from waypost.universal_format.manifest import DTYPES, MAX_AXES, name_of
from waypost.universal_format.values import DeviceName, DTypeName, Size, SparseShell

STORAGE_CLASSES = {
    "float32": "FloatStorage",
    "float64": "DoubleStorage",
    "float16": "HalfStorage",
    "bfloat16": "BFloat16Storage",
    "int64": "LongStorage",
    "int32": "IntStorage",
    "int16": "ShortStorage",
    "int8": "CharStorage",
    "uint8": "ByteStorage",
    "bool": "BoolStorage",
    "complex64": "ComplexFloatStorage",
    "complex128": "ComplexDoubleStorage",
}
_STORAGE_DTYPES = {name: dtype for dtype, name in STORAGE_CLASSES.items()} | {"UntypedStorage": "uint8"}

# Expanded and overlapping views are larger than their storage. These limit by how much.
_MAX_EXPANSION, _FREE_EXPANSION_BYTES = 16, 256 << 20
_MAX_PATH_CHARS = 4096
_NUMPY_CODES = {"b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"}
_FROM_TYPE = ("torch._tensor._rebuild_from_type_v2", "torch._tensor._rebuild_from_type")
_DISTRIBUTED = ("DTensor", "ShardedTensor")
_PER_RANK = "which is one rank's part of a tensor; give the folder that has every rank's file, named as in rank0.pt"
# Kinds of tensor that are refused, by the last part of their name. Their inner tensors are not their values.
_REFUSED = {
    "_rebuild_sparse_tensor": "a sparse tensor; save it with to_dense() or to_sparse_coo()",
    "_rebuild_sparse_csr_tensor": "a sparse tensor; save it with to_dense() or to_sparse_coo()",
    "_rebuild_qtensor": "a quantised tensor; save it with dequantize()",
    "_rebuild_nested_tensor": "a nested tensor; save it with unbind()",
    "DTensor": f"a DTensor, {_PER_RANK}",
    "ShardedTensor": f"a ShardedTensor, {_PER_RANK}",
}

# Takes a storage's key, element count and item size, and returns where its bytes lie.
FindStorage = Callable[[str, int, int], FileRange]


class RankShardError(UnsupportedError):
    """The file holds a DTensor or a ShardedTensor, which this reader cannot join."""


class _Storage(NamedTuple):
    extent: FileRange
    dtype: str


def unpickle_torch(
    data: bytes,
    where: str,
    find_storage: FindStorage | None = None,
    file_bytes: int = 0,
    start: int = 0,
    *,
    shards: bool = False,
) -> tuple[Any, int]:
    """Unpickle the object at `start`. Returns it, and the offset at which its pickle ends."""
    hooks = _TorchHooks(find_storage, where, file_bytes, shards)
    finish = {"numpy.core.multiarray._reconstruct": hooks.old_array}
    table = PickleHooks(_find, hooks.call, hooks.build, hooks.persistent, finish, hooks.budget)
    found, end = unpickle(data, table, where, start)
    if hooks.refused:
        record, what = hooks.refused
        kind = RankShardError if record.kind.rpartition(".")[2] in _DISTRIBUTED else UnsupportedError
        raise kind(f"{_name_in(record, found)} in {where} is {what}")
    return found, end


class _TorchHooks:
    """The `PickleHooks` for one of torch's pickles."""

    def __init__(self, find_storage: FindStorage | None, where: str, file_bytes: int, shards: bool) -> None:
        self._reads_shards = shards
        self._find_storage, self._where, self.budget = find_storage, where, WorkBudget()
        self._bytes_left = _MAX_EXPANSION * file_bytes + _FREE_EXPANSION_BYTES
        # Equal views of one storage become one tensor object, which is how tied weights are recognised.
        self._views: dict[str, Tensor] = {}
        # The first refused tensor and its description. Its name is known only once the whole pickle is read.
        self.refused: tuple[OpaqueObject, str] | None = None

    def persistent(self, saved: Any) -> Any:
        if saved[0] == "module":  # the legacy format has each module's class with its source
            return saved[1]
        _, kind, key, _device, count = saved[:5]
        if self._find_storage is None or type(key) is not str or len(key) > 64 or not (_is_int64(count) and count >= 0):
            raise ValueError("it refers to a storage that the file cannot hold")
        if len(saved) > 5 and saved[5] is not None:
            raise UnsupportedError(f"{self._where} has views of storages, from before torch 0.4; save it again")
        if (dtype := _STORAGE_DTYPES.get(kind.name.rpartition(".")[2])) is None:
            return OpaqueObject(kind.name, ())
        return _Storage(self._find_storage(key, count, DTYPES[dtype].itemsize), dtype)

    def call(self, name: str, args: tuple[Any, ...]) -> Any:
        if name == "torch.Size":
            if len(sizes := args[0] if args else ()) > MAX_AXES or not all(map(_is_int64, sizes)):
                raise ValueError("it has a size that no tensor can have")
            return Size(sizes)
        if name in _CALLS or name in _METHODS:
            self.budget.charge(args, *args)
            return _CALLS[name](*args) if name in _CALLS else _METHODS[name](self, *args)
        if name == "torch._utils._rebuild_sparse_tensor" and getattr(args[0], "args", None) == ("torch.sparse_coo",):
            return _sparse(args[1])
        if name in _FROM_TYPE and type(args[0]) is Global and args[0].name not in _FROM_TYPE and type(args[2]) is tuple:
            if self._reads_shards and _last(args[1]) in _DISTRIBUTED:
                return self._shard(*args[1:])
            inner = self._unknown(args[1].name, ()) if _last(args[1]) in _REFUSED else self.call(args[0].name, args[2])
            return inner if isinstance(inner, Tensor | OpaqueObject | StateLevel) else OpaqueObject(name, args)
        return self._unknown(name, args)

    def build(self, target: Any, state: Any) -> None:
        """Set a namespace's attributes. Those of a dict (a state dict's `_metadata`) or of a tensor are dropped."""
        if type(target) in (Namespace, SimpleNamespace):
            self.budget.charge(state)
            vars(target).update(self.pairs(state))

    def pairs(self, items: Any = ()) -> dict[Any, Any]:
        return {self.budget.key(key): value for key, value in (items.items() if isinstance(items, dict) else items)}

    def _shard(self, kind: Global, outer: tuple[Any, ...], state: Any) -> Any:
        try:
            found = (
                of_dtensor(outer[1], outer[2], state)
                if _last(kind) == "DTensor"
                else of_sharded_tensor(state, self.budget)
            )
        except UnknownPlacementError as error:
            record = OpaqueObject(kind.name, ())
            self.refused = self.refused or (record, str(error))
            return record
        if found.dtype not in DTYPES:
            raise ValueError("a distributed tensor has no dtype")
        return found

    def _unknown(self, name: str, args: tuple[Any, ...]) -> OpaqueObject:
        record, what = OpaqueObject(name, args), _REFUSED.get(name.rpartition(".")[2])
        if name == "torch._utils._rebuild_wrapper_subclass":
            last = _last(args[0])
            what = _REFUSED.get(last, f"a {last[:80]}, whose values only its class knows; save a plain tensor")
        if what and self._find_storage and not self.refused:
            self.refused = record, what
        return record

    def typed_tensor(self, storage: Any, *args: Any) -> Tensor:
        return self._tensor(storage, None, *args[:3], *args[5:6])

    def untyped_tensor(self, storage: Any, *args: Any) -> Tensor:
        if type(dtype := args[5]) is not DTypeName:
            raise UnsupportedError(f"{self._where} holds a tensor of the unknown dtype {_last(dtype)[:80]}")
        return self._tensor(storage, str(dtype), *args[:3], *args[6:7])

    def _tensor(self, storage: Any, dtype: str | None, offset: Any, shape: Any, steps: Any, bits: Any = None) -> Tensor:
        if type(storage) is OpaqueObject:
            raise UnsupportedError(f"{self._where} holds a tensor in a {storage.kind[:80]}, which cannot be read")
        if type(storage) is not _Storage or steps is None:
            raise TypeError("a tensor has no storage or no strides")
        if isinstance(bits, dict) and any(bits.values()):
            raise UnsupportedError(f"{self._where} holds a conjugated or negated view; resolve it and save again")
        made = StridedTensor(storage.extent, dtype or storage.dtype, shape, offset, steps)
        # The key is text, whose hashes cannot be made to collide.
        key = f"{id(storage.extent)} {made.dtype} {made.shape} {offset} {tuple(steps)}"
        if (found := self._views.setdefault(key, made)) is made:
            self._bytes_left -= made.nbytes
        if self._bytes_left < 0:
            raise CorruptError(
                f"{self._where} has expanded or overlapping views that claim over {_MAX_EXPANSION} times its size; "
                "save them with clone()"
            )
        return found

    def old_array(self, record: OpaqueObject) -> Any:
        _version, shape, dtype, is_fortran, data = record.state
        self.budget.charge(shape, data)
        return _array(data, dtype, shape, "F" if is_fortran else "C") or record


def _is_int64(number: Any) -> bool:
    return type(number) is int and abs(number) <= 1 << 63


def _last(named: Any) -> str:
    return named.name.rpartition(".")[2] if type(named) is Global else type(named).__name__


def _find(name: str) -> Any:
    module, _, last = name.rpartition(".")
    if module == "torch" and last in DTYPES:
        return DTypeName(last)
    return Global(name.replace("__builtin__.", "builtins.").replace("numpy._core.", "numpy.core."))


def _name_in(wanted: OpaqueObject, root: Any) -> str:
    """The name under which `wanted` lies in `root`, for an error message."""
    left: list[tuple[tuple[str, ...], Any]] = [((), root)]
    seen: dict[int, Any] = {}
    while left:
        path, value = left.pop()
        if value is wanted:
            return name_of(path)[:200] or "the object"
        if id(value) in seen or len(path) > 16:
            continue
        seen[id(value)] = value
        if type(value) is OpaqueObject:
            left += [(path, part) for part in (value.args, value.state, value.items, value.pairs)]
        elif isinstance(value, dict | Namespace | SimpleNamespace | list | tuple):
            held = vars(value) if isinstance(value, Namespace | SimpleNamespace) else value
            items = held.items() if isinstance(held, dict) else enumerate(held)
            left += [((*path, str(key)[:200] if type(key) in (str, int) else "?"), item) for key, item in items]
    return "an entry"


def _numpy_elements(data: Any, dtype: Any) -> Any:
    """The elements of a pickled NumPy array, or None unless they are plain numbers."""
    code = dtype.args[0] if type(dtype) is OpaqueObject and dtype.kind == "numpy.dtype" else None
    if type(code) is not str or code not in _NUMPY_CODES or type(data) not in (bytes, bytearray):
        return None
    return np.frombuffer(bytes(data), (">" if dtype.state[1] == ">" else "<") + code).astype(code, copy=False)


def _array(data: Any, dtype: Any, shape: Any, order: Any, axes: Any = None) -> Tensor | None:
    if (elements := _numpy_elements(data, dtype)) is None:
        return None
    if len(shape) > MAX_AXES or not all(map(_is_int64, (*shape, *(axes or ())))):
        raise ValueError("it has a shape that no array can have")
    array = elements.reshape(shape, order="F" if order == "F" else "C")
    return Constant(array if axes is None else array.transpose(axes))


def _numpy_scalar(dtype: Any, data: Any) -> Any:
    elements = _numpy_elements(data, dtype)
    return OpaqueObject("numpy.scalar", (dtype, data)) if elements is None else elements[0]


def _sparse(parts: Any) -> StateLevel:
    """A sparse COO tensor as waypost's own formats keep it: indices and values under a `SparseShell`."""
    if not all(isinstance(part, Tensor) for part in parts[:2]) or type(parts[2]) is not Size:
        raise TypeError("a sparse tensor has no indices, values or size")
    found = StateLevel({"indices": parts[0], "values": parts[1]})
    found.shell = SparseShell(tuple(parts[2]), parts[3:] == (True,))
    return found


def _sized(kind: type) -> Callable[..., Any]:
    """A safe constructor for bytes or bytearray, which would take an integer as a size to allocate."""
    return lambda data=b"", *rest: kind(data) if type(data) is bytes else OpaqueObject(kind.__name__, (data, *rest))


def _path(*parts: Any) -> PosixPath:
    if any(type(part) is not str for part in parts) or sum(map(len, parts)) > _MAX_PATH_CHARS:
        raise ValueError(f"a path is no text of at most {_MAX_PATH_CHARS} characters")
    return PosixPath(*parts)


def _device(kind: Any, index: Any = None) -> DeviceName:
    if type(kind) is not str or len(kind) > 64 or type(index) not in (int, type(None)):
        raise ValueError("it has a device that cannot be one")
    return DeviceName(kind if index is None else f"{kind}:{index}")


def _moved_tensor(tensor: Any, dtype: Any, *_: Any) -> Any:
    """A tensor that was saved through a CPU copy, from a device with no storage of its own such as XLA."""
    if not isinstance(tensor, Tensor) or tensor.dtype != dtype:
        raise ValueError("a tensor was saved in another dtype than its own")
    return tensor


_METHODS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": lambda hooks, *args: OrderedDict(hooks.pairs(*args)),
    "collections.Counter": lambda hooks, *args: Counter(hooks.pairs(*args)),
    "builtins.set": lambda hooks, items=(): set(map(hooks.budget.key, items)),
    "builtins.frozenset": lambda hooks, items=(): frozenset(map(hooks.budget.key, items)),
    "torch._utils._rebuild_tensor": _TorchHooks.typed_tensor,
    "torch._utils._rebuild_tensor_v2": _TorchHooks.typed_tensor,
    "torch._utils._rebuild_tensor_v3": _TorchHooks.untyped_tensor,
}
_CALLS: dict[str, Callable[..., Any]] = {
    "collections.defaultdict": lambda *_: {},
    "builtins.bytes": _sized(bytes),
    "builtins.bytearray": _sized(bytearray),
    "builtins.complex": lambda real, imaginary=0.0: complex(float(real), float(imaginary)),
    "_codecs.encode": lambda text, _: str.encode(text, "latin1"),
    "argparse.Namespace": Namespace,
    "types.SimpleNamespace": lambda: SimpleNamespace(),
    "pathlib.PosixPath": _path,
    "pathlib._local.PosixPath": _path,
    "numpy.core.multiarray.scalar": _numpy_scalar,
    "numpy.core.numeric._frombuffer": lambda *args: _array(*args) or OpaqueObject("numpy.ndarray", args),
    "torch.device": _device,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _moved_tensor,
    "torch._utils._rebuild_device_tensor_from_numpy": _moved_tensor,
}
