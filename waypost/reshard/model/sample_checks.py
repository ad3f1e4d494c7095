"""Cheap checks on a few elements before a conversion starts: weights against masters, and duplicated rank files."""

from collections.abc import Mapping, Sequence

import numpy as np

from waypost.errors import MismatchError
from waypost.reshard.model.arithmetic import FLOATS, numbers_of
from waypost.reshard.model.tensors import Array, Tensor

_SAMPLE_ITEMS = 256
_SAMPLED_TENSORS = 4
# A sample with fewer distinct values proves nothing: ones and zeros are equal on all ranks when training starts.
_LEAST_DISTINCT_VALUES = 8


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
        if (
            distinctive := next((one for one in samples if len({*one.tolist()}) >= _LEAST_DISTINCT_VALUES), None)
        ) is None:
            continue
        earlier = seen.setdefault(distinctive.tobytes(), {})
        for other, theirs in earlier.items():
            if len(theirs) == len(floats) and all(map(_look_same, theirs, floats)):
                return other, where
        earlier[where] = floats
    return None


def _look_same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and sample(first).tobytes() == sample(second).tobytes()


def refuse_duplicates(files: Mapping[str, Sequence[Tensor]]) -> None:
    if found := find_duplicate_files(files):
        raise MismatchError(
            f"{found[1]} holds the same values as {found[0]}, so one is a copy of the other; copy all files of one "
            "checkpoint again"
        )
