"""The element types that can be stored, under torch's names for them."""

from typing import NamedTuple


class DType(NamedTuple):
    itemsize: int
    # What a safetensors header calls it. Types that safetensors lacks go as integers of the same bytes.
    label: str
    labels_per_item: int = 1


DTYPES: dict[str, DType] = {
    "bool": DType(1, "BOOL"),
    "uint8": DType(1, "U8"),
    "uint16": DType(2, "U16"),
    "uint32": DType(4, "U32"),
    "uint64": DType(8, "U64"),
    "int8": DType(1, "I8"),
    "int16": DType(2, "I16"),
    "int32": DType(4, "I32"),
    "int64": DType(8, "I64"),
    "float16": DType(2, "F16"),
    "bfloat16": DType(2, "BF16"),
    "float32": DType(4, "F32"),
    "float64": DType(8, "F64"),
    "float8_e4m3fn": DType(1, "F8_E4M3"),
    "float8_e5m2": DType(1, "F8_E5M2"),
    "float8_e4m3fnuz": DType(1, "U8"),
    "float8_e5m2fnuz": DType(1, "U8"),
    "float8_e8m0fnu": DType(1, "U8"),
    "float4_e2m1fn_x2": DType(1, "U8"),
    "complex32": DType(4, "F16", 2),
    "complex64": DType(8, "C64"),
    "complex128": DType(16, "F64", 2),
}
