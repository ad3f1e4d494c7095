"""Turning samples into a batch, with seeded noise. A share without samples gives an empty batch."""

import copy
import dataclasses
import hashlib
import random
from collections.abc import MutableMapping
from typing import Any

import numpy as np
import torch

from waypost.errors import UsageError


def seed_generators(key: str) -> None:
    """Seed the global CPU generators of Python, NumPy and torch."""
    # All three generators are Mersenne Twisters, so one seed for all would correlate their noise.
    digest = hashlib.blake2b(key.encode(), digest_size=16).digest()
    random.seed(int.from_bytes(digest[:8], "little"))
    np.random.seed(int.from_bytes(digest[8:12], "little"))
    torch.default_generator.manual_seed(int.from_bytes(digest[12:], "little"))


def emptied(one: Any, two: Any) -> Any:
    """Extrapolate an empty batch from a batch of `one` sample and a batch of `two`."""
    if isinstance(one, torch.Tensor | np.ndarray) and one.ndim == two.ndim > 0:
        return one[tuple(slice(max(0, 2 * a - b)) for a, b in zip(one.shape, two.shape, strict=True))]
    if isinstance(one, torch.Tensor | np.ndarray | np.number | int | float) and not getattr(one, "ndim", 0):
        return one if one == two else one * 0
    if isinstance(one, MutableMapping):
        result = copy.copy(one)
        result.update({key: emptied(value, two[key]) for key, value in one.items()})
        return result
    if isinstance(one, list | tuple):
        items = [emptied(a, b) for a, b in zip(one, two, strict=True)] if len(one) == len(two) else []
        return type(one)(*items) if hasattr(one, "_fields") else type(one)(items)
    if dataclasses.is_dataclass(one) and not isinstance(one, type):
        names = [field.name for field in dataclasses.fields(one) if field.init]
        return dataclasses.replace(one, **{name: emptied(getattr(one, name), getattr(two, name)) for name in names})
    if one is two or isinstance(one, str | bytes):
        return one
    raise UsageError(
        f"DataLoader: this rank's share of a batch is empty, and an empty {type(one).__name__} cannot be made; "
        "collate into tensors, lists, dicts or dataclasses, or use drop_last with a global_batch of at least the "
        "world size"
    )
