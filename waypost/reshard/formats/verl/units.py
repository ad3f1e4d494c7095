"""FSDP1's units: each wrapped module has one flat parameter, made of the parameters that no module inside it took.

The files do not record which modules were wrapped. The candidates here are checked against the optimizer's sizes.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any

from waypost.errors import UsageError
from waypost.reshard.model.tensors import Tensor
from waypost.universal_format.manifest import DTYPES

Modules = frozenset[str]
_ALIGNMENT_BYTES = 16
_MAX_STACKS, _MAX_SINGLES = 4, 24


def distinct(names: Sequence[str], weights: Mapping[str, Tensor]) -> list[str]:
    """The names as `parameters()` would list them: of a tied weight only the first."""
    first: dict[int, str] = {}
    return [name for name in names if first.setdefault(id(weights[name]), name) == name]


def units_of(names: Sequence[str], wrapped: Modules) -> list[list[str]]:
    """The parameters of each flat parameter, in the optimizer's order: a module comes before those inside it."""
    units: dict[str, list[str]] = {"": []}
    for name in names:
        owner = ""
        for module in _modules_above(name):
            if module in wrapped:
                units.setdefault(owner := module, [])
        units[owner].append(name)
    return [members for members in units.values() if members]


def spans_of(
    unit: Sequence[str], weights: Mapping[str, Tensor], shards: int, aligned_for: str | None = None
) -> tuple[dict[str, range], int]:
    """Where each parameter lies in the flat one, and the size of a rank's share of that, with padding."""
    step = _ALIGNMENT_BYTES // DTYPES[aligned_for].itemsize if aligned_for else 1
    spans, end = {}, 0
    for name in unit:
        start = end + -end % step
        spans[name] = range(start, end := start + weights[name].numel)
    return spans, -(-end // shards)


def share_of(span: range, size: int, index: int) -> tuple[int, int]:
    """The start and end, within a parameter, of what the rank with the shard `index` holds of it."""
    start, stop = (min(max(at * size - span.start, 0), len(span)) for at in (index, index + 1))
    return start, stop


def by_default(names: Sequence[str]) -> Modules:
    """What verl wraps unless told otherwise: each transformer layer, and each of LoRA's trained modules."""
    return frozenset().union(*_stacks(names), lora_modules(names))


def by_patterns(names: Sequence[str], wrap: Any) -> Modules:
    """The modules that the setting `wrap` names. A `*` stands for one part of a name."""
    patterns = [wrap] if isinstance(wrap, str) else wrap
    if not isinstance(patterns, list | tuple) or not all(isinstance(pattern, str) for pattern in patterns):
        raise UsageError(f"wrap must be names of modules, such as model.layers.*, or none; not {str(wrap)[:80]}")
    modules, found = {module for name in names for module in _modules_above(name)}, set()
    for pattern in (pattern for pattern in patterns if pattern != "none"):
        expression = re.escape(pattern).replace(r"\*", "[^.]*")
        if not (matching := {module for module in modules if re.fullmatch(expression, module)}):
            raise UsageError(f"wrap has {pattern[:200]}, which is no module of a model with {names[-1]}")
        found |= matching
    return frozenset(found)


def candidates(names: Sequence[str], wrap: Any) -> Iterator[list[Modules]]:
    """Sets of modules that may have been wrapped, in rounds from the usual to the rare."""
    lora = lora_modules(names)
    if wrap is not None:
        yield [(given := by_patterns(names, wrap)) | lora, given]
        return
    yield [by_default(names)]
    # A class that transformers keeps whole is that of some stacks of layers, and at times of a single module too.
    stacks = _stacks(names)[:_MAX_STACKS]
    chosen = [lora.union(*some) for count in range(len(stacks) + 1) for some in combinations(stacks, count)]
    yield chosen
    modules = dict.fromkeys(module for name in names for module in _modules_above(name))
    singles = [module for module in modules if not re.search(r"(^|\.)\d+(\.|$)", module)][:_MAX_SINGLES]
    for count in (1, 2):
        yield [some.union(more) for some in chosen for more in combinations(singles, count)]


def lora_modules(names: Sequence[str]) -> Modules:
    trained = (name for name in names if re.search(r"\.(lora_\w+|modules_to_save)\.[^.]+\.weight$", name))
    return frozenset(name.removesuffix(".weight") for name in trained)


def _stacks(names: Sequence[str]) -> list[Modules]:
    """The layers of each outermost list of modules. Those of a Sequential, which have no modules in them, are none."""
    stacks: dict[str, set[str]] = {}
    for name in names:
        if found := re.match(r"((?:[^.]+\.)*?)\d+(?=\.[^.]+\.)", name):
            stacks.setdefault(found[1], set()).add(found[0])
    return [frozenset(layers) for layers in stacks.values()]


def _modules_above(name: str) -> list[str]:
    return [name[:at] for at, char in enumerate(name) if char == "."]
