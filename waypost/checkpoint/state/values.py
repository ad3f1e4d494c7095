"""Plain values as the format encodes them. Importing this adds `torch.Size`, `torch.dtype` and `torch.device`."""

from typing import Any

import torch

from waypost.checkpoint.markers import PerRank, RankIndependent
from waypost.universal_format import objects, values
from waypost.universal_format.values import ENCODERS, Child, NotPlain, SparseShell, encode_value, encode_without_objects

__all__ = ["Child", "NotPlain", "SparseShell", "decode_value", "encode_value", "encode_without_objects"]


def decode_value(encoded: Any, name: str) -> Any:
    return values.decode_value(encoded, name, _DECODERS)


def _decode_dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"torch has no dtype {name!r}")
    return dtype


objects.MARKERS += [PerRank, RankIndependent]
ENCODERS[torch.Size] = ENCODERS[values.Size]
ENCODERS[torch.dtype] = ENCODERS[values.DTypeName]
ENCODERS[torch.device] = ENCODERS[values.DeviceName]
_DECODERS = dict(values.DECODERS)
_DECODERS.update(size=(list, torch.Size), dtype=(str, _decode_dtype), device=(str, torch.device))
