"""The norms of gradients for the guard: one pass over each tensor, and one wait for the device."""

from collections.abc import Iterable
from math import hypot

import torch


def norm_of(tensor: torch.Tensor) -> torch.Tensor:
    """Its norm as a tensor on the same device, added up in at least fp32."""
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    norm: torch.Tensor = torch.linalg.vector_norm(tensor.detach(), dtype=dtype)
    return norm


def total_norm(norms: Iterable[torch.Tensor]) -> float:
    by_kind: dict[object, list[torch.Tensor]] = {}
    for norm in norms:
        by_kind.setdefault((norm.device, norm.dtype), []).append(norm)
    return hypot(*(norm for alike in by_kind.values() for norm in torch.stack(alike).tolist()))
