"""The values of `job.sum` and `job.gather`: how they are added up, and how they travel without being pickled."""

import os
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from typing import Any

import msgspec
import numpy as np
import torch
from xxhash import xxh3_64_hexdigest

from waypost.checkpoint.state.placement import DTYPE_NAMES, TORCH_DTYPES
from waypost.checkpoint.torch_compat.tensors import is_dtensor
from waypost.elastic.worker.serialized_state import bytes_of
from waypost.errors import UsageError

_SCALARS = type(None), bool, int, float, str, bytes
_SEQUENCES = {"list": list, "tuple": tuple}
_MAPPINGS = {"dict": dict, "counter": Counter}


def copy_of(value: Any, *, adds: bool) -> Any:
    """A copy on the CPU, made of the types that can travel. If it is to be added up, narrow dtypes are widened."""
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) in ((bool, int, float) if adds else _SCALARS):
        return int(value) if adds and type(value) is bool else value
    if isinstance(value, torch.Tensor) and value.dtype in DTYPE_NAMES:
        whole = (value.full_tensor() if is_dtensor(value) else value).detach().to_dense()  # type: ignore[attr-defined]
        is_float = whole.is_floating_point() or whole.is_complex()
        wide = torch.int64 if not is_float else whole.dtype if whole.dtype.itemsize >= 4 else torch.float32
        return whole.to("cpu", wide if adds else whole.dtype, copy=True)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        wider = np.promote_types(value.dtype, np.float32) if value.dtype.kind in "fc" else np.dtype(np.int64)
        return np.array(value, wider if adds else value.dtype)
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(copy_of(item, adds=adds) for item in value)
    if isinstance(value, Mapping):
        copied = {copy_of(key, adds=False): copy_of(item, adds=adds) for key, item in value.items()}
        return Counter(copied) if isinstance(value, Counter) else copied
    kinds = "numbers" if adds else "numbers, text"
    raise UsageError(
        f"the function of job.{'sum' if adds else 'gather'}() returned a {type(value).__name__}; it must return "
        f"{kinds}, tensors or arrays, or lists, tuples and dicts of them"
    )


def fingerprint(item: Any) -> str:
    """A hash that any worker gets for an equal item. Objects that cannot be compared are left out."""
    if is_dataclass(item) and not isinstance(item, type):
        item = [getattr(item, field.name) for field in fields(item)]
    elif isinstance(item, os.PathLike):
        item = os.fspath(item)
    elif hasattr(item, "__array_interface__"):  # such as an image
        item = array.tolist() if (array := np.asarray(item)).dtype.kind in "OSU" else array
    data: Any = None
    if isinstance(item, Mapping):
        data = sorted(map(fingerprint, item.items()))
    elif isinstance(item, list | tuple):
        data = [*map(fingerprint, item)]
    else:
        with suppress(UsageError):
            data = encoded(copy_of(item, adds=False))
    return xxh3_64_hexdigest(msgspec.msgpack.encode(data))[:8]


def pairwise_sum(value_of: Callable[[int], Any], start: int, stop: int) -> Any:
    """Add up in a tree whose left branches are powers of two, so that sums of aligned ranges give the same bits."""
    if stop - start == 1:
        return value_of(start)
    middle = start + (1 << (stop - start - 1).bit_length() - 1)
    return _added(pairwise_sum(value_of, start, middle), pairwise_sum(value_of, middle, stop))


def _added(left: Any, right: Any) -> Any:
    if isinstance(left, dict) and isinstance(right, dict):
        return type(left)({**left, **{key: _added(left[key], v) if key in left else v for key, v in right.items()}})
    shapes = _shape_of(left), _shape_of(right)
    if shapes[0] != shapes[1]:
        raise UsageError(f"job.sum() cannot add {shapes[0]} and {shapes[1]}; job.gather() takes values that differ")
    if isinstance(left, list | tuple):
        return type(left)(map(_added, left, right))
    # NumPy adds arrays with no dimensions to a scalar.
    return total.item() if isinstance(total := left + right, np.generic) else total


def _shape_of(value: Any) -> str:
    if isinstance(value, list | tuple | dict):
        return f"a {type(value).__name__} of {len(value)}"
    return f"a {type(value).__name__} of shape {[*value.shape]}" if getattr(value, "ndim", 0) else "a number"


def encoded(value: Any) -> Any:
    """What `copy_of` gave, in MessagePack's types. All but a scalar becomes a list that begins with its kind."""
    if isinstance(value, torch.Tensor):
        return ["tensor", DTYPE_NAMES[value.dtype], [*value.shape], bytes(bytes_of(value))]
    if isinstance(value, np.ndarray):
        return ["array", value.dtype.str, value.shape, value.tobytes()]
    if isinstance(value, list | tuple):
        return [type(value).__name__, *map(encoded, value)]
    if isinstance(value, dict):
        return [type(value).__name__.lower(), *([encoded(key), encoded(item)] for key, item in value.items())]
    return ["int", hex(value)] if type(value) is int and value.bit_length() > 63 else value


def decoded(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    kind, *parts = value
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](map(decoded, parts))
    if kind in _MAPPINGS:
        return _MAPPINGS[kind]({decoded(key): decoded(item) for key, item in parts})
    if kind == "int":
        return int(parts[0], 16)
    dtype, shape, data = parts
    if kind == "array":
        return np.frombuffer(data, dtype).reshape(shape).copy()
    if not data:
        return torch.empty(shape, dtype=TORCH_DTYPES[dtype], device="cpu")
    return torch.frombuffer(bytearray(data), dtype=TORCH_DTYPES[dtype]).reshape(shape)
