"""Comparing two checkpoints by name, whatever their formats and layouts, a slab at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from waypost.errors import NotFoundError
from waypost.reshard.files.file_tensors import file_leaves
from waypost.reshard.files.filling import batches, read_all
from waypost.reshard.model.arithmetic import numbers_of, same_bits
from waypost.reshard.model.contents import Contents
from waypost.reshard.model.manifest_entries import flatten
from waypost.reshard.model.optimizer_states import merged_groups
from waypost.reshard.model.tensors import Array, Constant, Tensor, slabs
from waypost.runtime.deadlines import in_parallel
from waypost.universal_format.manifest import GROUPS_KEY

_THREADS = 4
_SMALL_BYTES = 2 << 20


class Tolerance(NamedTuple):
    """Two numbers agree if they are at most `absolute + relative * |the second|` apart."""

    absolute: float
    relative: float


class Difference(NamedTuple):
    name: str
    what: str
    elements: int | None = None
    largest: float | None = None


@dataclass
class Comparison:
    identical: int = 0
    within_tolerance: int = 0
    differences: list[Difference] = field(default_factory=list)
    # The tensors that only one side has.
    only_first: list[str] = field(default_factory=list)
    only_second: list[str] = field(default_factory=list)
    # Formats keep different plain values, so one that a side lacks is no difference.
    unpaired_values: list[str] = field(default_factory=list)


def compare(first: Contents, second: Contents, patterns: Sequence[str], tolerance: Tolerance | None) -> Comparison:
    """Compare the names that match `patterns`. With no tolerance, tensors must agree in dtype and in every bit."""
    (ours, our_values), (theirs, their_values) = (_selected(side, patterns) for side in (first, second))
    if not (ours or theirs or our_values or their_values):
        raise NotFoundError(f"no name in either checkpoint matches {' or '.join(patterns) or 'anything'}")
    found = Comparison(
        only_first=[name for name in ours if name not in theirs],
        only_second=[name for name in theirs if name not in ours],
        unpaired_values=sorted(our_values.keys() ^ their_values.keys()),
    )
    names = [name for name in ours if name in theirs]
    cut = batches(((name, ours[name], theirs[name]) for name in names), lambda pair: pair[1].nbytes, _SMALL_BYTES)
    for outcome in chain(*in_parallel((partial(_compare_batch, batch, tolerance) for batch in cut), _THREADS)):
        if isinstance(outcome, Difference):
            found.differences.append(outcome)
        elif outcome:
            found.identical += 1
        else:
            found.within_tolerance += 1
    for leaf in file_leaves(side[name] for side in (ours, theirs) for name in names):
        leaf.verify(if_mostly_read=True)
    for name, value in our_values.items():
        if name in their_values and (other := their_values[name]) != value:
            found.differences.append(Difference(name, f"{str(value)[:100]} and {str(other)[:100]}"))
    return found


def _selected(contents: Contents, patterns: Sequence[str]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and plain values whose names match `patterns`, in a form that is the same for all formats."""
    # Formats differ in whether they record an optimizer's class, and in how they order and divide its groups.
    for optimizer in contents.optimizers.values():
        optimizer.groups = merged_groups(optimizer)
        for group in optimizer.groups:
            group.kind, group.parameters = None, sorted(group.parameters)
    flat = flatten(contents)
    containers = {entry.path[:-1] for entry in flat.entries.values()}
    values: dict[str, Any] = {}
    for name, value in flat.values.items():
        path = flat.entries[name].path
        if len(path) == 3 and path[0] in contents.optimizers and path[1] == GROUPS_KEY and "options" in value:
            prefix = f"{path[0]}/{GROUPS_KEY}/{value['index']}"
            values |= {f"{prefix}/{key}": item for key, item in {**value["options"], "params": value["params"]}.items()}
        elif path not in containers:
            values[name] = value

    def is_wanted(name: str) -> bool:
        return not patterns or any(fnmatchcase(name, one) or fnmatchcase(name, f"{one}/*") for one in patterns)

    tensors = {name: tensor for name, tensor in flat.tensors.items() if is_wanted(name)}
    return tensors, {name: _untagged(value) for name, value in values.items() if is_wanted(name)}


def _untagged(encoded: Any) -> Any:
    """An encoded value with its tuples turned into lists, since not every format keeps the difference."""
    if isinstance(encoded, dict):
        is_tuple = encoded.get("$") == "tuple"
        return _untagged(encoded["v"]) if is_tuple else {key: _untagged(item) for key, item in encoded.items()}
    return [_untagged(item) for item in encoded] if isinstance(encoded, list) else encoded


def _compare_batch(pairs: list[tuple[str, Tensor, Tensor]], tolerance: Tolerance | None) -> list[Difference | bool]:
    """`compare_tensors` for each pair, with the small tensors all read at once."""
    small = [one for _, a, b in pairs if a.shape == b.shape and a.nbytes < _SMALL_BYTES for one in (a, b)]
    held = dict(zip(small, read_all(small), strict=True))
    outcomes: list[Difference | bool] = []
    for name, first, second in pairs:
        if first in held and second in held:
            if (first.dtype, first.shape, held[first].tobytes()) == (
                second.dtype,
                second.shape,
                held[second].tobytes(),
            ):
                outcomes.append(True)
                continue
            first, second = Constant(held[first], first.dtype), Constant(held[second], second.dtype)
        outcomes.append(compare_tensors(name, first, second, tolerance))
    return outcomes


def compare_tensors(name: str, first: Tensor, second: Tensor, tolerance: Tolerance | None) -> Difference | bool:
    """The difference if there is one. Otherwise True if identical, and False if equal only within the tolerance."""
    if first.shape != second.shape or (first.dtype != second.dtype and tolerance is None):
        return Difference(name, f"{first} and {second}")
    identical, count, largest = first.dtype == second.dtype, 0, 0.0
    for slab in slabs(first.whole, 8):
        ours, theirs = (elements.reshape(-1) for elements in read_all([first.part(slab), second.part(slab)]))
        if first.dtype == second.dtype and same_bits(ours, theirs):
            continue
        identical = False
        gaps, limits = _gaps(numbers_of(ours, first.dtype), numbers_of(theirs, second.dtype), tolerance)
        differing = ours != theirs if tolerance is None else ~(gaps <= limits)
        count += int(differing.sum())
        largest = float(np.max(gaps, initial=largest))
    if not count and (identical or tolerance):
        return identical
    return Difference(name, f"{count} of {first.numel} elements differ, by up to {largest:.3g}", count, largest)


def _gaps(first: Array, second: Array, tolerance: Tolerance | None) -> tuple[Array, Array]:
    """The absolute difference of each pair of elements, and the largest that the tolerance allows."""
    absolute, relative = tolerance or (0, 0)
    with np.errstate(all="ignore"):
        # float64 cannot tell large integers apart.
        has_int64 = any(side.dtype.kind in "iu" and side.itemsize == 8 for side in (first, second))
        real: Any = np.longdouble if has_int64 else np.float64
        ours, theirs = (side.astype(np.complex128 if side.dtype.kind == "c" else real) for side in (first, second))
        if first.dtype == second.dtype and first.dtype.kind in "iu":
            gaps = (np.maximum(first, second).astype(np.uint64) - np.minimum(first, second).astype(np.uint64)) * 1.0
        else:
            alike = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
            gaps = np.where(alike, 0, np.nan_to_num(np.abs(ours - theirs), nan=np.inf, posinf=np.inf))
        return gaps, absolute + relative * np.nan_to_num(np.abs(theirs), nan=0, posinf=0)
