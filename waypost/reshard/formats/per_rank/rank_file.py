"""Reading and writing one per-rank file, whose tensors lie where a spec's `weights:` and `slots:` say."""

import json
from collections.abc import Callable, Iterator, Mapping
from copy import copy
from dataclasses import replace
from typing import Any

from waypost.errors import CorruptError, NotFoundError, UsageError
from waypost.reshard.files.folder import Folder, decode_json
from waypost.reshard.files.safetensors import read_safetensors, safetensors_segments
from waypost.reshard.files.sanitize import sanitize
from waypost.reshard.files.segments import Segment
from waypost.reshard.files.state_dict_reader import step_in
from waypost.reshard.files.state_dict_writer import to_state_dict
from waypost.reshard.files.torch_reader import read_torch
from waypost.reshard.files.torch_writer import torch_segments
from waypost.reshard.model.contents import OPTIMIZER, Contents, ParamGroup, SavedOptimizer, items_in
from waypost.reshard.model.optimizer_states import is_optimizer, merged_groups, optimizer_of, slots_of
from waypost.reshard.model.options import ReadOptions
from waypost.reshard.model.tensors import Tensor
from waypost.reshard.spec import Spec
from waypost.reshard.spec.patterns import Captures, Pattern
from waypost.universal_format.manifest import GROUPS_KEY

SAFETENSORS = ".safetensors"
# The key in a safetensors file's metadata that holds, as JSON, all of the state that is not a tensor.
_VALUES_KEY = "waypost_values"

# The ranks in one file, each with its coordinates from `weights:`. An interleaved pipeline has several.
Ranks = list[tuple[Captures, Contents]]
_Placed = dict[tuple[Any, ...], Any]


def read_ranks(folder: Folder, path: str, spec: Spec, options: ReadOptions) -> Ranks:
    """The ranks in one file. A file with no weights gives one empty rank with no coordinates."""
    file = Contents("", folder.describe(path))
    if not isinstance(tree := sanitize(_saved(folder, path), (), file), dict):
        raise CorruptError(f"{file.url} holds no dict")
    by_position = {key: tree.pop(key) for key in list(tree) if _is_state_dict(tree[key], spec)}
    ranks: dict[object, tuple[Captures, Contents]] = {}

    def take(place: str, value: Any) -> bool:
        if (found := _match(spec, place, value)) is None:
            return isinstance(value, dict) and _is_level(spec, place)
        parameter, slot = str(found.pop("name")), found.pop("slot", None)
        if (coords := frozenset(found.items())) not in ranks:
            ranks[coords] = found, replace(file, model={}, optimizers={})
        rank = ranks[coords][1]
        if slot is None:
            rank.model[parameter] = value
        else:
            slots = rank.optimizers.setdefault(OPTIMIZER, SavedOptimizer()).slots
            slots.setdefault(parameter, {}).update(slots_of({slot: value}))
        return True

    rest = _without(tree, take, "")
    groups = _take_groups(rest, spec.slots)
    found = list(ranks.values()) or [({}, file)]
    known = {name for _, rank in found for name in rank.model}
    if stray := next((name for group in groups for name in group.parameters if name not in known), None):
        raise CorruptError(f"the {GROUPS_KEY} of {file.url} list {stray[:200]}, which is none of its weights")
    for _, rank in found:
        rank.rest, rank.step = rest, step_in(rest)
        if groups:
            own = [replace(g, parameters=[n for n in g.parameters if n in rank.model]) for g in groups]
            rank.optimizers.setdefault(OPTIMIZER, SavedOptimizer()).groups = own
    for key, saved in by_position.items():
        if found[1:]:  # the chunks' names repeat, so they do not tell the parameters apart
            raise UsageError(f"{key} in {file.url} is for several ranks at once; `slots:` must say where each has its")
        name = OPTIMIZER if len(by_position) == 1 and OPTIMIZER not in {*rest, *found[0][1].optimizers} else str(key)
        found[0][1].optimizers[name] = optimizer_of(saved, name, found[0][1], options.names_for(name))
    return found


def no_weights(spec: Spec, rank: Contents) -> NotFoundError:
    assert spec.weights
    example = next(_places_of_tensors(rank.rest, ""), "no tensor")
    return NotFoundError(f"{rank.url} has no tensor at {spec.weights.text}; it has {example[:200]}")


def segments_of(spec: Spec, path: str, ranks: Ranks, whole: Contents) -> list[Segment]:
    """Lay out one file. What it cannot hold is recorded in `whole.left_behind`."""
    placed = _placed(spec, ranks, whole)
    if not path.endswith(SAFETENSORS):
        return torch_segments(_nested(placed))
    tensors, values = {}, {}
    for key, value in placed.items():
        place = "/".join(map(str, key))
        if isinstance(value, Tensor):
            tensors[place] = value
        elif _is_json(value):
            values[key] = value
        else:
            whole.leave_behind(place, "it is neither a tensor nor JSON, which is all that safetensors files hold")
    return safetensors_segments(tensors, {_VALUES_KEY: json.dumps(_nested(values))})


def _saved(folder: Folder, path: str) -> Any:
    if not path.endswith(SAFETENSORS):
        return read_torch(folder, path)
    tensors, metadata = read_safetensors(folder, path)
    values = decode_json(metadata.get(_VALUES_KEY, "{}").encode(), f"the metadata of {folder.describe(path)}")
    return values | tensors if isinstance(values, dict) else None


def _is_json(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else (("", item) for item in value)
        return all(type(key) is str and _is_json(item) for key, item in items)
    return type(value) in (str, float, bool, type(None)) or (type(value) is int and value.bit_length() <= 64)


def _is_state_dict(value: Any, spec: Spec) -> bool:
    """Whether `value` is an optimizer's own state dict, rather than slots that `slots:` finds by name."""
    return is_optimizer(value) and (spec.slots is None or any(type(key) is int for key in value.get("state", ())))


def _match(spec: Spec, place: str, value: Any) -> Captures | None:
    assert spec.weights
    is_weight = isinstance(value, Tensor) or not spec.weights.text.startswith("{name}")
    matches = [spec.weights.match(place) if is_weight else None, spec.slots.match(place) if spec.slots else None]
    # If both patterns match, the more specific one wins, which is the one that captures the shorter name.
    found = min(filter(None, matches), key=lambda captures: len(str(captures["name"])), default=None)
    return None if isinstance(value, dict) else found


def _is_level(spec: Spec, place: str) -> bool:
    """Whether an empty dict at `place` is a container for weights or slots, rather than a value to keep."""
    patterns = [pattern for pattern in (spec.weights, spec.slots) if pattern and not pattern.text.startswith("{name}")]
    return any(pattern.match(f"{place}/x{more}") for pattern in patterns for more in ("", "/x"))


def _without(tree: dict[Any, Any], take: Callable[[str, Any], bool], prefix: str) -> dict[Any, Any]:
    """A copy of the tree without the leaves for which `take(path, value)` returns True."""
    left = {}
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            if inner := _without(value, take, f"{prefix}{key}/"):
                left[key] = inner
        elif not take(f"{prefix}{key}", value):
            left[key] = value
    return left


def _places_of_tensors(tree: Any, prefix: str) -> Iterator[str]:
    for key, value in items_in(tree):
        yield from [f"{prefix}{key}"] if isinstance(value, Tensor) else _places_of_tensors(value, f"{prefix}{key}/")


def _take_groups(rest: dict[Any, Any], slots: Pattern | None) -> list[ParamGroup]:
    """Remove and return the `param_groups` beside the slots, if they list their parameters by name."""
    holder = rest.get(key := slots.text.partition("/")[0] if slots else None)
    saved = holder.get(GROUPS_KEY) if isinstance(holder, dict) else None
    if not isinstance(holder, dict) or not isinstance(saved, list):
        return []
    members = [group.get("params") if isinstance(group, dict) else None for group in saved]
    if not all(isinstance(names, list) and all(type(name) is str for name in names) for names in members):
        return []
    del holder[GROUPS_KEY]
    if not holder:
        del rest[key]
    return [ParamGroup(at, g["params"], {k: v for k, v in g.items() if k != "params"}) for at, g in enumerate(saved)]


def _placed(spec: Spec, ranks: Ranks, whole: Contents) -> _Placed:
    assert spec.weights
    rest = to_state_dict(replace(ranks[0][1], model={}, optimizers={}), by_name=False, weights_only=True)
    placed: _Placed = {(key,): value for key, value in rest.items()}

    def place(pattern: Pattern, captures: Captures, name: str, value: Any) -> None:
        path = tuple(part.replace("\0", name) for part in pattern.fill(captures | {"name": "\0"}).split("/"))
        if path in placed:
            raise UsageError(f"{spec.where} puts two things at {'/'.join(path)}; leave one out with --only")
        placed[path] = value

    groups = SavedOptimizer()
    for captures, rank in ranks:
        for name, tensor in rank.model.items():
            place(spec.weights, captures, name, tensor)
        for key, optimizer in rank.optimizers.items():
            assert spec.slots
            groups.groups += optimizer.groups
            if optimizer.extra:
                whole.leave_behind(f"{key}/{next(iter(optimizer.extra))}", "`slots:` places only slots and groups")
            for name, slots in optimizer.slots.items():
                for slot, value in slots.items():
                    # Slots that shared a storage would be updated once for each of them.
                    place(spec.slots, captures | {"slot": slot}, name, copy(value))
    if spec.slots and groups.groups:
        if "{" in (top := spec.slots.text.partition("/")[0]):
            whole.leave_behind(GROUPS_KEY, "they go under the first key of `slots:`, which is a capture")
        else:
            placed[top, GROUPS_KEY] = [g.options | {"params": g.parameters} for g in merged_groups(groups)]
    return placed


def _nested(placed: Mapping[tuple[Any, ...], Any]) -> dict[Any, Any]:
    tree: dict[Any, Any] = {}
    for path, value in placed.items():
        level = tree
        for key in path[:-1]:
            if not isinstance(level.setdefault(key, {}), dict):
                raise UsageError(
                    f"the spec puts tensors under {key}, which the state already uses; leave it out with --only"
                )
            level = level[key]
        level[path[-1]] = dict(value) if type(value) is dict else value
    return tree
