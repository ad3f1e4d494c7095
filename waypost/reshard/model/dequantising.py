"""Quantised weights as floats.

bitsandbytes' are the entries that its layers put in a `state_dict()`. A tensor subclass, such as torchao's, is saved as
a dict of the tensors inside it and a description. Block-scaled FP8 has a `weight_scale_inv` beside each weight.
"""

from collections.abc import Iterable
from functools import cache
from math import prod
from typing import Any

import msgspec
import numpy as np

from waypost.errors import CorruptError, MismatchError, UnsupportedError, some_of
from waypost.reshard.model.arithmetic import FLOATS, Slabwise, floats_of, numbers_of
from waypost.reshard.model.containers import items_in
from waypost.reshard.model.tensors import Array, Tensor
from waypost.universal_format.boxes import Box
from waypost.universal_format.manifest import DESCRIPTION_KEY

_SETTINGS = ".quant_state.bitsandbytes__"
_MAX_SETTINGS_BYTES = 1 << 16
_BYTES_PER_ELEMENT = 32
# torchao's classes whose values are `(qdata - zero_point) * scale`, with one scale for each block.
_AFFINE = ("Int8Tensor", "Float8Tensor", "IntxUnpackedToInt8Tensor")
_FP8_SCALES = ("weight_scale_inv", "_proj_scale_inv")
_FP8_CODES = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")


class _Settings(msgspec.Struct):
    blocksize: int
    dtype: str
    shape: list[int]
    # With double quantisation, the blocks' scales are themselves 8-bit codes in blocks.
    nested_blocksize: int | None = None
    nested_offset: float = 0


def dequantise(model: dict[str, Any], dtype: str) -> list[str]:
    """Replace each quantised weight and its scales by floats, and return the names. 8-bit ones become `dtype`."""
    done = []
    for name in [name for name in model if _SETTINGS in name or name.endswith(".SCB")]:
        try:
            if _SETTINGS in name:
                weight = name.partition(_SETTINGS)[0]
                model[weight] = _from_4_bits(model, weight, model.pop(name))
            else:
                weight = f"{name.removesuffix('SCB')}weight"
                model.pop(f"{weight}_format", None)
                model[weight] = _Int8(model[weight], model.pop(name), dtype)
        except (KeyError, AttributeError, MismatchError, msgspec.DecodeError) as error:
            raise CorruptError(f"the checkpoint is malformed: {name} does not fit its weight: {error}") from None
        done.append(weight)
    return done


def dequantise_subclasses(model: dict[str, Any]) -> list[str]:
    """Replace each tensor subclass by its floats, and return the names. Raises for one whose values are not known."""
    names = [name for name, value in model.items() if _kind_of(value)]
    for name in names:
        parts, kind = {key: part for key, part in model[name].items() if part is not None}, _kind_of(model[name])
        about = parts.pop(DESCRIPTION_KEY)
        if kind not in _AFFINE or about.get("per_rank") or parts.keys() - {"zero_point"} != {"qdata", "scale"}:
            raise UnsupportedError(
                f"{name} is a {kind}, which cannot be dequantised without its library; fill the model with "
                "waypost.load(into=), and call its save_pretrained"
            )
        if not all(isinstance(part, Tensor) for part in parts.values()) or about.get("dtype") not in FLOATS:
            raise CorruptError(f"the checkpoint is malformed: {name} is no {kind}")
        model[name] = _Affine(name, about["dtype"], parts["qdata"], parts["scale"], parts.get("zero_point"))
    return names


def fp8_scales_in(names: Iterable[str]) -> list[str]:
    return [name for name in names if isinstance(name, str) and name.endswith(_FP8_SCALES)]


def fp8_codes_in(model: dict[str, Any]) -> list[str]:
    return [name for name, value in model.items() if isinstance(value, Tensor) and value.dtype in _FP8_CODES]


def dequantise_fp8(model: dict[str, Any], block: Any, dtype: str, url: str) -> list[str]:
    """Replace each FP8 weight and its scales by `dtype`, and return the names.

    `block` is the config's `weight_block_size`: the rows and columns that share a scale, or None if all do.
    """
    is_pair = isinstance(block, list) and len(block) == 2 and all(type(size) is int and size > 0 for size in block)
    if block is not None and not is_pair:
        raise CorruptError(f"the config of {url} has the weight_block_size {str(block)[:40]}, which is no two sizes")
    names = [scales.removesuffix("_scale_inv") for scales in fp8_scales_in(model)]
    for name in names:
        codes, scales = model.get(name), model.pop(f"{name}_scale_inv")
        if not isinstance(codes, Tensor) or not isinstance(scales, Tensor):
            raise CorruptError(f"{url} has {name}_scale_inv, and lacks the weight that it scales")
        if codes.dtype not in _FP8_CODES or len(codes.shape) < 2 or scales.dtype not in (*FLOATS, "float8_e8m0fnu"):
            raise UnsupportedError(
                f"{name} of {url} is {codes} with scales of {scales.dtype}, and only FP8 matrices with scales of "
                "floats are widened"
            )
        sizes = block or [max(size, 1) for size in codes.shape[-2:]]
        grid = (*codes.shape[:-2], *(-(-length // size) for length, size in zip(codes.shape[-2:], sizes, strict=True)))
        if scales.shape != grid and not (block is None and scales.numel == prod(grid)):
            raise MismatchError(
                f"{name} of {url} is {codes}, so with the weight_block_size {block} its scales should have the shape "
                f"{list(grid)}, and they have {list(scales.shape)}"
            )
        model[name] = _BlockScaled(name, dtype, codes, scales.reshape(grid), sizes)
        # It is the scale of the layer's FP8 inputs, which floats have no use for.
        stem = name.removesuffix("weight") if name.endswith("weight") else f"{name}_"
        model.pop(f"{stem}activation_scale", None)
    if unscaled := fp8_codes_in(model):
        raise CorruptError(f"{url} has {some_of(unscaled, 3)} in FP8 with no weight_scale_inv; is a file missing?")
    return names


def refuse_subclasses(value: Any, name: str) -> None:
    """Raise if `value` holds a tensor subclass, which only its library can put into a file of torch's."""
    if kind := _kind_of(value):
        raise UnsupportedError(
            f"{name} is a {kind}, which cannot be written without its library; restore the run in its program, and "
            "save it there with the framework's own call"
        )
    for key, item in items_in(value):
        refuse_subclasses(item, f"{name}/{key}")


def _kind_of(value: Any) -> str | None:
    about = value.get(DESCRIPTION_KEY) if isinstance(value, dict) else None
    return str(about.get("kind"))[:80] if isinstance(about, dict) else None


def _from_4_bits(model: dict[str, Any], name: str, packed: Tensor) -> Tensor:
    if packed.nbytes > _MAX_SETTINGS_BYTES:
        raise MismatchError("it is too large")
    settings = msgspec.json.decode(packed.read().tobytes(), type=_Settings)
    count = prod(settings.shape)
    if settings.dtype not in FLOATS or min(settings.blocksize, settings.nested_blocksize or 1, count) < 1:
        raise MismatchError("its settings are not valid")
    scales = model.pop(f"{name}.absmax").flatten()
    if settings.nested_blocksize:
        table, outer = (model.pop(f"{name}.nested_{part}") for part in ("quant_map", "absmax"))
        scales = _Blocks(scales, 8, table, outer, settings.nested_blocksize, "float32", scales.numel)
        scales.offset = settings.nested_offset
    table = model.pop(f"{name}.quant_map")
    return _Blocks(model[name], 4, table, scales, settings.blocksize, settings.dtype, count).reshape(settings.shape)


class _Blocks(Slabwise):
    """`count` codes of `bits` each. An element is the value of its code in `table`, times the scale of its block."""

    offset = 0.0

    def __init__(
        self, codes: Tensor, bits: int, table: Tensor, scales: Tensor, block: int, dtype: str, count: int
    ) -> None:
        if codes.nbytes * 8 < count * bits or table.numel < 1 << bits or scales.numel != -(-count // block):
            raise MismatchError("the codes, their table and their scales have other sizes")
        super().__init__(dtype, [codes.flatten(), table.flatten(), scales.flatten()], _BYTES_PER_ELEMENT, (count,))
        self._bits, self._block = bits, block

    def _fill_slab(self, slab: Box, out: Array) -> None:
        (first,), (stop,), (packed, table, scales) = slab.offset, slab.end, self.inputs
        # For FSDP, the codes may be stored as if they were floats.
        per_item = packed.itemsize * 8 // self._bits
        codes = packed.read(_covering(packed, first, stop, per_item)).view(np.uint8)
        if self._bits == 4:
            codes = np.stack([codes >> 4, codes & 15], 1).reshape(-1)
        values = floats_of(table)[codes[first % per_item :][: stop - first]]
        blocks = np.arange(first, stop) // self._block - first // self._block
        values *= floats_of(scales, _covering(scales, first, stop, self._block))[blocks]
        np.copyto(numbers_of(out, self.dtype), values + self.offset if self.offset else values, casting="unsafe")


def _covering(tensor: Tensor, first: int, stop: int, per_item: int) -> Box:
    return tensor.whole.cut(0, first // per_item, -(-stop // per_item))


class _Int8(Slabwise):
    def __init__(self, codes: Tensor, scales: Tensor, dtype: str) -> None:
        if codes.dtype != "int8" or len(codes.shape) != 2 or scales.shape != codes.shape[:1]:
            raise MismatchError("it should have one scale for each row of int8")
        super().__init__(dtype, [codes, scales], _BYTES_PER_ELEMENT)

    def _fill_slab(self, slab: Box, out: Array) -> None:
        codes, scales = self.inputs
        rows = floats_of(scales, scales.whole.cut(0, slab.offset[0], slab.end[0]))
        np.copyto(numbers_of(out, self.dtype), floats_of(codes, slab) * rows[:, None] / 127, casting="unsafe")


class _BlockScaled(Slabwise):
    """FP8 codes times the scale of their block, computed in float32. The last block of each axis may be cut short."""

    def __init__(self, name: str, dtype: str, codes: Tensor, scales: Tensor, block: list[int]) -> None:
        super().__init__(dtype, [codes, scales], 8)  # NumPy looks codes up as 64-bit indexes
        self._name, self._block = name, block

    def _fill_slab(self, slab: Box, out: Array) -> None:
        (codes, scales), box, counts = self.inputs, slab, {}
        for axis, size in enumerate(self._block, len(self.shape) - 2):
            blocks = np.arange(slab.offset[axis], slab.end[axis]) // size
            box, counts[axis] = box.cut(axis, int(blocks[0]), int(blocks[-1]) + 1), np.bincount(blocks - blocks[0])
        spread = floats_of(scales, box)
        for axis in reversed(counts):
            spread = spread.repeat(counts[axis], axis)
        values, rounded = _values_of_codes(codes.dtype).take(codes.read(slab)), numbers_of(out, self.dtype)
        values *= spread
        np.copyto(rounded, values, casting="unsafe")
        if self.dtype == "float16" and (np.isinf(rounded) & np.isfinite(values)).any():
            raise MismatchError(f"{self._name} has values too large for float16; choose bfloat16 or a wider dtype")


@cache
def _values_of_codes(dtype: str) -> Array:
    """A table of all 256 values, in which a look-up is several times faster than a cast."""
    return numbers_of(np.arange(256, dtype=np.uint8), dtype).astype(np.float32)


class _Affine(Slabwise):
    def __init__(self, name: str, dtype: str, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> None:
        blocks = (*scales.shape, *[1] * (len(codes.shape) - len(scales.shape)))
        fits = len(blocks) == len(codes.shape) and all(
            b and not n % b for n, b in zip(codes.shape, blocks, strict=True)
        )
        if not fits or (zeros is not None and zeros.numel != scales.numel):
            raise CorruptError(f"the checkpoint is malformed: the scales of {name}, {scales}, do not fit its {codes}")
        by_block = [part.reshape(blocks) for part in (scales, zeros) if part is not None]
        super().__init__(dtype, [codes, *by_block], _BYTES_PER_ELEMENT)

    def _fill_slab(self, slab: Box, out: Array) -> None:
        codes, scales, *zeros = self.inputs
        sizes = [whole // blocks for whole, blocks in zip(codes.shape, scales.shape, strict=True)]
        blocks = [np.arange(start, end) // size for start, end, size in zip(slab.offset, slab.end, sizes, strict=True)]
        box = Box(tuple(int(one[0]) for one in blocks), tuple(int(one[-1] - one[0]) + 1 for one in blocks))
        spread = np.ix_(*(one - one[0] for one in blocks))
        values = floats_of(codes, slab) - (floats_of(zeros[0], box)[spread] if zeros else 0)
        np.copyto(numbers_of(out, self.dtype), values * floats_of(scales, box)[spread], casting="unsafe")
