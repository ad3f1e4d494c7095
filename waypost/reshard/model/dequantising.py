"""bitsandbytes' 4-bit and 8-bit weights as floats, from the entries that its layers put in a `state_dict()`."""

from math import prod
from typing import Any

import msgspec
import numpy as np

from waypost.errors import CorruptError, MismatchError
from waypost.reshard.model.arithmetic import FLOATS, Slabwise, floats_of, numbers_of
from waypost.reshard.model.tensors import Array, Tensor
from waypost.universal_format.boxes import Box

_SETTINGS = ".quant_state.bitsandbytes__"
_MAX_SETTINGS_BYTES = 1 << 16
_BYTES_PER_ELEMENT = 32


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
