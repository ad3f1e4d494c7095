"""All that looks at a tensor's values: lazy casts, averages and replicas, and cheap checks on a few elements."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from copy import copy
from functools import cache
from typing import Any

import numpy as np

from waypost.errors import MismatchError, UnsupportedError, UsageError, did_you_mean
from waypost.reshard.model.tensors import Array, Constant, Tensor, view_of
from waypost.universal_format.boxes import Box
from waypost.universal_format.manifest import DTYPES

FLOATS = ("float64", "float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2")
_SHORT_NAMES = {"fp64": "float64", "fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "half": "float16"}
_UNCOMPARABLE = ("float4_e2m1fn_x2", "complex32")
_SAMPLE_ITEMS = 256
_SAMPLED_TENSORS = 4
# A sample with fewer distinct values proves nothing: ones and zeros are equal on all ranks when training starts.
_LEAST_DISTINCT_VALUES = 8


def float_named(name: str) -> str:
    """The full name of a floating-point dtype that a user wrote as, say, `bf16` or `torch.bfloat16`."""
    dtype = name.lower().removeprefix("torch.")
    if (dtype := _SHORT_NAMES.get(dtype, dtype)) not in FLOATS:
        raise UsageError(f"{name!r} is none of {', '.join(FLOATS)}{did_you_mean(name, FLOATS)}")
    return dtype


def numbers_of(elements: Array, dtype: str) -> Array:
    """View the raw integers that `Tensor.read` returns as numbers of `dtype`, with no copy."""
    if dtype in _UNCOMPARABLE:
        raise UnsupportedError(f"{dtype} can be copied, but not computed with")
    if dtype.startswith(("bfloat", "float8")):
        import ml_dtypes

        numbers: Array = elements.view(np.dtype(getattr(ml_dtypes, dtype)))
        return numbers
    return elements.view(dtype)


def floats_of(tensor: Tensor, box: Box | None = None) -> Array:
    """Read a box as numbers that NumPy computes with at full speed: float32, or float64 if the tensor is that."""
    return numbers_of(tensor.read(box), tensor.dtype).astype(np.float64 if tensor.itemsize == 8 else np.float32)


def scalar_of(tensor: Tensor) -> Any:
    """Read a tensor of one element, and return its Python value."""
    return numbers_of(tensor.read(), tensor.dtype).item()


def step_tensor(count: int | float) -> Tensor:
    """A step count as torch's optimizers keep it: in float32, or in float64 if float32 would round it."""
    return Constant(np.array(count, np.float32 if abs(count) <= 1 << 24 else np.float64))


def cast(tensor: Tensor, dtype: str, what: str) -> Tensor:
    """A lazy cast that rounds to nearest, as torch does. Reading a value that overflows `dtype` raises an error."""
    if tensor.dtype == dtype:
        return tensor
    if tensor.dtype not in FLOATS or dtype not in FLOATS:
        raise UnsupportedError(f"{what} is {tensor.dtype}, which cannot be cast to {dtype}")
    return _Cast(tensor, dtype, what)


def replicated(copies: Sequence[tuple[str, Tensor]], what: str) -> Tensor:
    """One tensor from (location, replica) pairs. Each read compares the replicas bit for bit; `what` is for errors."""
    distinct = list({id(tensor): (where, tensor) for where, tensor in copies}.values())
    _check_alike(distinct, what)
    return distinct[0][1] if len(distinct) == 1 else _Replicas(distinct, what)


def copies_of(tensor: Tensor, count: int) -> list[Tensor]:
    """Equal tensors that are not tied to each other. A scalar that many replicas must agree on is read just once."""
    if count > 1 and tensor.inputs and tensor.numel == 1:
        tensor = _ReadOnce(tensor)
    return [copy(tensor) for _ in range(count)]


def average(copies: Sequence[tuple[str, Tensor]], what: str) -> Tensor:
    """The lazy elementwise mean of (location, replica) pairs."""
    _check_alike(copies, what)
    if copies[0][1].dtype not in FLOATS:
        raise UnsupportedError(f"{what} is {copies[0][1].dtype}, and only floats can be averaged")
    return copies[0][1] if len(copies) == 1 else _Average([tensor for _, tensor in copies])


def _check_alike(copies: Sequence[tuple[str, Tensor]], what: str) -> None:
    where, first = copies[0]
    for other_place, other in copies[1:]:
        if (other.dtype, other.shape) != (first.dtype, first.shape):
            raise MismatchError(f"{what} is {first} in {where} but {other} in {other_place}")


class Slabwise(Tensor):
    """A tensor that is computed one slab at a time. `widest` is the largest item size of its temporaries.

    It has the shape of its first input, unless it is given one.
    """

    holds_slab = True

    def __init__(self, dtype: str, inputs: Sequence[Tensor], widest: int, shape: Sequence[int] | None = None) -> None:
        super().__init__(dtype, inputs[0].shape if shape is None else shape, inputs)
        self._widest = widest

    @abstractmethod
    def _fill_slab(self, slab: Box, out: Array) -> None: ...

    def fill(self, box: Box, out: Array) -> None:
        with np.errstate(all="ignore"):
            if out.size * self._widest <= self.slab_bytes:
                self._fill_slab(box, out)
                return
            for slab in self.slabs(box, self._widest):
                self._fill_slab(slab, view_of(out, slab, box.offset))


class _Elementwise(Slabwise):
    """Each element comes from the same element of each input, so a part is made from the inputs' parts."""

    def unstack(self, axis: int = 0) -> list[Tensor]:
        return list(map(self._made_from, zip(*(inner.unstack(axis) for inner in self.inputs), strict=True)))

    def _part(self, box: Box) -> Tensor:
        return self._made_from([inner.part(box) for inner in self.inputs])

    def _made_from(self, inputs: Sequence[Tensor]) -> Tensor:
        made = copy(self)
        made.shape, made.inputs = inputs[0].shape, tuple(inputs)
        return made


class _Cast(_Elementwise):
    def __init__(self, inner: Tensor, dtype: str, what: str) -> None:
        super().__init__(dtype, [inner], max(inner.itemsize, DTYPES[dtype].itemsize, 4))
        self._what = what

    def _fill_slab(self, slab: Box, out: Array) -> None:
        inner = self.inputs[0]
        before, after = numbers_of(inner.read(slab), inner.dtype), numbers_of(out, self.dtype)
        # By way of float32, as in torch; NumPy has no direct cast between some of the small types.
        direct = "float32" in (inner.dtype, self.dtype)
        np.copyto(after, before if direct else before.astype(np.float32), casting="unsafe")
        if self.itemsize > inner.itemsize or (finite := np.isfinite(after)).all():
            return
        # float8_e4m3fn has no infinity: depending on its version, torch gives the largest number or NaN instead.
        lost = before[~finite]
        if np.isfinite(lost).any() or (self.dtype == "float8_e4m3fn" and np.isinf(lost).any()):
            raise MismatchError(f"{self._what} has values too large for {self.dtype}; choose a wider dtype")


class _Replicas(_Elementwise):
    def __init__(self, copies: Sequence[tuple[str, Tensor]], what: str) -> None:
        super().__init__(copies[0][1].dtype, [tensor for _, tensor in copies], copies[0][1].itemsize)
        self._places, self._what = [where for where, _ in copies], what

    def _fill_slab(self, slab: Box, out: Array) -> None:
        first = self.inputs[0].read(slab)
        for where, other in zip(self._places[1:], self.inputs[1:], strict=True):
            if not same_bits(first, other.read(slab)):
                raise MismatchError(
                    f"{self._what} should be the same in {self._places[0]} and {where}, but differs; "
                    "they may be from different steps or runs, or it is not replicated"
                )
        out[...] = first


class _ReadOnce(Tensor):
    def __init__(self, inner: Tensor) -> None:
        super().__init__(inner.dtype, inner.shape, [inner])
        self._read = cache(inner.read)

    def fill(self, box: Box, out: Array) -> None:
        out[...] = self._read()[box.slices()]


def same_bits(first: Array, second: Array) -> bool:
    return bool(np.array_equal(first.reshape(-1).view(np.uint8), second.reshape(-1).view(np.uint8)))


class _Average(_Elementwise):
    def __init__(self, copies: Sequence[Tensor]) -> None:
        super().__init__(copies[0].dtype, copies, 16)

    def _fill_slab(self, slab: Box, out: Array) -> None:
        # Scaling by a power of two is exact, and keeps a sum of large numbers finite.
        scale = 0.5 ** len(self.inputs).bit_length()
        first, total = self.inputs[0].read(slab), np.zeros(slab.shape)
        all_equal = np.ones(slab.shape, bool)
        for at, replica in enumerate(self.inputs):
            elements = replica.read(slab) if at else first
            all_equal &= elements == first
            total += numbers_of(elements, self.dtype).astype(np.float64) * scale
        total /= len(self.inputs) * scale
        np.copyto(numbers_of(out, self.dtype), total, casting="unsafe")
        np.copyto(out, first, where=all_equal)  # equal copies keep their own bits


def sample(tensor: Tensor) -> Array:
    """Read a few elements from the middle. bfloat16 is widened by hand, as importing ml_dtypes would slow `inspect`."""
    start = max(tensor.numel - _SAMPLE_ITEMS, 0) // 2
    elements = tensor.flatten().narrow(0, start, min(start + _SAMPLE_ITEMS, tensor.numel)).read()
    if tensor.dtype == "bfloat16":
        return (elements.astype(np.uint32) << 16).view(np.float32)
    return numbers_of(elements, tensor.dtype)


def is_rounded(weight: Tensor, master: Tensor) -> bool:
    """Whether a sample of the weight is exactly its master's, rounded, as DeepSpeed leaves it after a step."""
    if weight.shape != master.shape or not {weight.dtype, master.dtype} <= {*FLOATS}:
        return False
    found, exact = sample(weight), sample(master)
    with np.errstate(all="ignore"):
        rounded = exact.astype(found.dtype)
    if weight.dtype == "bfloat16":  # to nearest, and a tie to even
        bits = rounded.view(np.uint32)
        rounded = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).view(np.float32)
    return bool(((found == rounded) | (np.isnan(found) & np.isnan(exact))).all())


def is_near(weight: Tensor, master: Tensor) -> bool:
    """Whether samples of a weight and its master differ by no more than rounding to 16 bits can explain."""
    found, exact = (sample(tensor).astype(np.float64) for tensor in (weight, master))
    return bool(np.allclose(found, exact, rtol=2**-7, atol=2**-24, equal_nan=True))


def find_duplicate_files(files: Mapping[str, Sequence[Tensor]]) -> tuple[str, str] | None:
    """Find two files whose floating-point tensors all look equal, although each should hold a different shard."""
    seen: dict[bytes, dict[str, list[Tensor]]] = {}
    for where, tensors in files.items() if len(files) > 1 else ():
        floats = [tensor for tensor in tensors if tensor.dtype in FLOATS and tensor.numel]
        # Usually the first of these samples is the only read from this file.
        samples = map(sample, sorted(floats, key=lambda tensor: -tensor.numel)[:_SAMPLED_TENSORS])
        distinctive = next((one for one in samples if len({*one.tolist()}) >= _LEAST_DISTINCT_VALUES), None)
        if distinctive is None:
            continue
        earlier = seen.setdefault(distinctive.tobytes(), {})
        for other, theirs in earlier.items():
            if len(theirs) == len(floats) and all(map(look_same, theirs, floats)):
                return other, where
        earlier[where] = floats
    return None


def look_same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and sample(first).tobytes() == sample(second).tobytes()


def refuse_duplicates(files: Mapping[str, Sequence[Tensor]]) -> None:
    if found := find_duplicate_files(files):
        advice = "copy all files of one checkpoint again"
        raise MismatchError(f"{found[1]} holds the same values as {found[0]}, so one is a copy of the other; {advice}")
