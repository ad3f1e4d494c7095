"""Reading and writing a folder with a file for each rank, as a spec's `files:`, `weights:` and `slots:` describe it."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import product
from math import prod
from typing import Any

from waypost.errors import CorruptError, MismatchError, NotFoundError, SpecError, StorageError, UsageError, some_of
from waypost.reshard.files.folder import Folder, SourceLocation, decode_json
from waypost.reshard.files.output import Output, OutputFile, Segment
from waypost.reshard.files.safetensors import read_safetensors, safetensors_segments
from waypost.reshard.files.side_files import find_config, own_config, with_config
from waypost.reshard.files.state_dict_reader import sanitize, step_in
from waypost.reshard.files.torch_reader import read_torch
from waypost.reshard.files.torch_writer import to_state_dict, torch_segments
from waypost.reshard.formats import joined_ranks, single_file
from waypost.reshard.model.containers import tensors_in, with_items
from waypost.reshard.model.contents import OPTIMIZER, UNMAPPED, Contents, ParamGroup, SavedOptimizer
from waypost.reshard.model.optimizer_states import is_optimizer, merged_groups, optimizer_of, slots_of
from waypost.reshard.model.options import ReadOptions, WriteOptions
from waypost.reshard.model.tensors import Tensor
from waypost.reshard.spec import ParameterValues, Spec, gather, scatter
from waypost.reshard.spec.param_state import equal_values
from waypost.reshard.spec.schema import LAST, Coords
from waypost.reshard.spec.syntax import Captures, Pattern
from waypost.runtime.deadlines import in_parallel
from waypost.universal_format.manifest import GROUPS_KEY, Key

_MAX_CHUNKS = 256
_MAX_SCANNED = 256
_SAFETENSORS = ".safetensors"
# The key in a safetensors file's metadata that holds, as JSON, all of the state that is not a tensor.
_VALUES_KEY = "waypost_values"

# The ranks in one file, each with its coordinates from `weights:`. An interleaved pipeline has several.
_Ranks = list[tuple[Captures, Contents]]
_Placed = dict[tuple[Any, ...], Any]


def rank_files(folder: Folder, files: Pattern) -> dict[str, Captures]:
    """The paths in the folder that match a spec's `files:`, each with the rank coordinates in its name."""
    paths = [""]
    for shape in _file_regex(files).split("/"):
        listed = ((path, folder.sub(path).names() if path else folder.names()) for path in paths)
        paths = [f"{path}/{name}".lstrip("/") for path, names in listed for name in names if re.fullmatch(shape, name)]
    found = {path: captures for path in paths if (captures := files.match(path)) is not None}
    if misnumbered := [folder.describe(path) for path in paths if path not in found]:
        advice = "two digits are written as {tp:02}"
        raise NotFoundError(f"{misnumbered[0]} is not numbered as {files.text} says; {advice}")
    return found


def _file_regex(files: Pattern) -> str:
    return re.sub(r"\\\{.*?\\\}", r"[0-9]{1,9}", re.escape(files.text))


def refuse_wrong_level(folder: Folder, files: Pattern) -> None:
    """For a folder with none of a spec's `files:`, raise if they are one level inside it, or begin above it."""
    inner = []
    for name in folder.names()[:_MAX_SCANNED]:
        with suppress(StorageError):  # the user need not have access to every folder
            inner += [name] if rank_files(folder.sub(name), files) else []
    if inner:
        raise NotFoundError(f"{folder.url} has no file named like {files.text}; give the folder {some_of(inner)} in it")
    parts = folder.url.rstrip("/").split("/")
    for depth, name in product(range(1, files.text.count("/") + 1), folder.names()[:_MAX_SCANNED]):
        if files.match("/".join([*parts[-depth:], name])) is not None:
            raise NotFoundError(f"{folder.url} is one part of the files {files.text}; give {'/'.join(parts[:-depth])}")


def refuse_one_rank(url: str, spec: Spec) -> None:
    """Refuse a source that is named like one rank's file, since its shards would be taken for whole tensors."""
    assert spec.files
    parts, depth = url.split("/"), spec.files.text.count("/") + 1
    if spec.files.names and spec.files.match("/".join(parts[-depth:])) is not None:
        advice = f"give the folder {'/'.join(parts[:-depth])}, or --to-spec if the file is whole"
        raise UsageError(f"{url} is named like one rank's file of {spec.where}; {advice}")


def read(folder: Folder, spec: Spec, options: ReadOptions) -> Contents:
    assert spec.files
    if not (files := rank_files(folder, spec.files)):
        refuse_wrong_level(folder, spec.files)
        held_names = some_of(folder.names()) or "nothing"
        raise NotFoundError(f"{folder.url} has no file named like {spec.files.text}; it holds {held_names}")
    if not spec.files.text.endswith(_SAFETENSORS) and joined_ranks.holds_shards(folder, next(iter(files))):
        return _by_own_placements(folder, files, spec, options)
    reads = (partial(_read_ranks, folder, path, spec, _options_for_file(path, files, options)) for path in files)
    held = dict(zip(files, in_parallel(reads, folder.storage.read_threads), strict=True))
    firsts = [ranks[0][1] for ranks in held.values()]
    if spec.weights and not any(rank.model for ranks in held.values() for _, rank in ranks):
        places = ("/".join(map(str, path)) for path, _ in tensors_in(firsts[0].rest))
        example = next(places, "no tensor")[:200]
        raise NotFoundError(f"{firsts[0].url} has no tensor at {spec.weights.text}; it has {example}")
    whole = Contents(f"per-rank files of {spec.where}", folder.url, config=_agreed_config(spec, firsts, options))
    find_config(whole, folder, options)
    values = ParameterValues(spec, whole.config, options.settings, writing=False)
    rank_coords, degrees = [files[path] | inner for path in files for inner, _ in held[path]], {}
    for axis in spec.ranks:
        seen, given = max(int(coords.get(axis, 0)) + 1 for coords in rank_coords), values.given(axis)
        degrees[axis] = max(seen, given) if type(given) is int else seen
    for positions in product(*(range(min(degrees[axis], len(files) + 1)) for axis in spec.files.names)):
        if (path := spec.files.fill(dict(zip(spec.files.names, positions, strict=True)))) not in files:
            raise CorruptError(f"{folder.describe(path)} is missing")
    ranks = {at: rank for path in files for at, rank in _by_coords(spec, files[path], held[path], degrees).items()}
    contents = gather(spec, ranks, options.settings, whole)
    _check_none_lost(spec, degrees, values, folder.url)
    layout = {name: 1 if name in spec.ranks else None for name, found in spec.parameters.items() if found.layout}
    contents.rest = _with_parameters(contents, spec, {**options.settings, **layout})
    return contents


def _by_own_placements(folder: Folder, files: Mapping[str, Captures], spec: Spec, options: ReadOptions) -> Contents:
    """Read files of DTensors or ShardedTensors, which join themselves. The rules see one rank that has it all."""
    if spec.weights:
        raise SpecError(
            f"{folder.url} holds distributed tensors; leave `weights:` out of {spec.where}, and use --model"
        )
    contents = joined_ranks.read_files(folder, {"": sorted(files, key=lambda path: [*files[path].values()])}, options)
    find_config(contents, folder, options)
    return gather(spec, {(0,) * len(spec.ranks): contents}, options.settings, contents)


def write(contents: Contents, spec: Spec, options: WriteOptions) -> Output:
    assert spec.files
    kind = "safetensors" if spec.files.text.endswith(_SAFETENSORS) else "torch"
    if options.format != kind:
        raise UsageError(f"{spec.where} describes files named {spec.files.text}, so convert with --to {kind}")
    if contents.rest.pop(UNMAPPED, None):
        contents.leave_behind(UNMAPPED, "it belongs to the ranks of another layout")
    for key in list(contents.optimizers)[1 if spec.slots else 0 :] if spec.weights else ():
        contents.leave_behind(key, f"{spec.where} has a place (`slots:`) for {'one' if spec.slots else 'no'} optimizer")
        del contents.optimizers[key]
    by_file: dict[str, _Ranks] = {}
    for coords, rank in scatter(spec, contents, options.settings).items():
        made = rank.generated_config
        now = {name: made.get(p.keys[0]) for name, p in spec.parameters.items() if p.layout or p.keys[0] in made}
        rank.rest = with_config(_with_parameters(rank, spec, now), made)
        if contents.step is not None and step_in(rank.rest) is None:
            rank.rest.setdefault("step", contents.step)
        rank.optimizers = {key: found for key, found in rank.optimizers.items() if found.slots or found.groups}
        captures: Captures = dict(zip(spec.ranks, coords, strict=True))
        by_file.setdefault(spec.files.fill(captures), []).append((captures, rank))
    files = []
    write_file = single_file.write_safetensors if kind == "safetensors" else single_file.write_torch
    for path, ranks in by_file.items():
        if spec.weights is None:
            files.append(OutputFile(path, write_file(ranks[0][1], replace(options, only=())).files[0].segments))
        else:
            files.append(OutputFile(path, _segments_of(spec, path, ranks, contents)))
    return Output(files, rank_files=_file_regex(spec.files))


def _options_for_file(path: str, files: Mapping[str, Captures], options: ReadOptions) -> ReadOptions:
    """The options for one rank's file, since the user may give parameter names file by file."""
    names = options.parameter_names
    if isinstance(names, Mapping) and names.keys() & files.keys():
        if strays := names.keys() - files.keys():
            raise UsageError(f"parameter names are given for {some_of(sorted(strays))}; the files are {some_of(files)}")
        names = names.get(path)
    return replace(options, parameter_names=names, step=None)


def _agreed_config(spec: Spec, files: Sequence[Contents], options: ReadOptions) -> dict[str, Any]:
    """Merge the configs that the ranks saved. Raises if they disagree on one of the spec's parameters."""
    config: dict[str, Any] = {}
    first: dict[str, tuple[str, Any]] = {}
    for file in files:
        config = (own := own_config(file)) | config
        values = ParameterValues(spec, own, options.settings, writing=False)
        for name in spec.parameters:
            value = values.given(name)
            if value is not None and not equal_values(first.setdefault(name, (file.url, value))[1], value):
                raise MismatchError(
                    f"{name} is {str(first[name][1])[:40]} in {first[name][0]} and {str(value)[:40]} in {file.url}; if "
                    f"they are of one run, say which holds with --set {name}=VALUE"
                )
    return config


def _check_none_lost(spec: Spec, degrees: Mapping[str, int], values: ParameterValues, url: str) -> None:
    """Raise unless the number of ranks is known. Without its last file, a checkpoint looks like a smaller model's."""
    assert spec.files
    unknown = [a for a in spec.files.names if values.given(a) is None and not _shows_last_rank(spec, a, values)]
    if unknown:
        counts = " and ".join(f"{degrees[axis]} {axis}" for axis in unknown)
        raise SpecError(
            f"{url} has files of {counts} rank(s), and nothing in them shows that no later rank is missing; say how "
            f"many saved it with {' '.join(f'--set {axis}=N' for axis in unknown)}"
        )


def _shows_last_rank(spec: Spec, axis: str, values: ParameterValues) -> bool:
    """Whether losing the last rank would show: it alone has some tensor, or it has a share of a known count."""
    if any(rule.placements.get(axis) == LAST and not (rule.optional or rule.when) for rule in spec.rules):
        return True
    counts = [number.count for number in spec.numbers.values() if axis in number.over]
    return any(count and count.is_known(values) for count in counts)


def _by_coords(spec: Spec, file: Captures, ranks: _Ranks, degrees: Mapping[str, int]) -> dict[Coords, Contents]:
    """One file's ranks by their coordinates. A rank that holds nothing leaves no trace, so it is filled in as empty."""
    first, found = ranks[0][1], {}
    positions = [[int(file[a])] if a in file else range(min(degrees[a], _MAX_CHUNKS + 1)) for a in spec.ranks]
    if prod(map(len, positions)) > _MAX_CHUNKS:
        raise CorruptError(f"{first.url} would hold more than {_MAX_CHUNKS} ranks")
    for inner, rank in ranks:
        if any(file.get(axis, position) != position for axis, position in inner.items()):
            raise CorruptError(f"{rank.url} holds the tensors of {some_of(f'{a} {at}' for a, at in inner.items())}")
        found[tuple(int((file | inner).get(axis, 0)) for axis in spec.ranks)] = rank
    return {coords: found.get(coords) or replace(first, model={}, optimizers={}) for coords in product(*positions)}


def _with_parameters(contents: Contents, spec: Spec, values: Mapping[str, Any]) -> dict[Key, Any]:
    """`contents.rest` with the saved values of the spec's parameters replaced by `values`. None removes one."""
    config, changed = own_config(contents), dict[str, Any]()
    for name in (name for name in spec.parameters if name in values):
        for key in spec.parameters[name].keys:
            top, *inner = key.split(".")
            if key in config:
                changed[key] = values[name]
            if inner and top in config:
                changed[top] = _with_value(changed.get(top, config[top]), inner, values[name])
    rest = with_config(contents.rest, changed)
    for key in (key for key, value in changed.items() if value is None):
        rest = {top: _without_none(held, key) for top, held in _without_none(rest, key).items()}
    return rest


def _without_none(holder: Any, key: str) -> Any:
    is_there = isinstance(holder, dict) and holder.get(key, ()) is None
    return with_items(holder, {other: item for other, item in holder.items() if other != key}) if is_there else holder


def _with_value(holder: Any, path: Sequence[str], value: Any) -> Any:
    if not path:
        return value
    if path[0] not in (holder if isinstance(holder, dict) else getattr(holder, "__dict__", ())):
        return holder
    fields = other if isinstance(other := copy(holder), dict) else vars(other)
    fields[path[0]] = _with_value(fields[path[0]], path[1:], value)
    return other


def _read_ranks(folder: Folder, path: str, spec: Spec, options: ReadOptions) -> _Ranks:
    """The ranks in one file. A file with no weights gives one empty rank with no coordinates."""
    if spec.weights is None:
        return [({}, single_file.read(SourceLocation(folder, path), options))]
    file = Contents("", folder.describe(path))
    if not isinstance(tree := sanitize(_saved(folder, path), (), file), dict):
        raise CorruptError(f"{file.url} holds no dict")
    # An optimizer's own state dict goes by position, unlike the slots that `slots:` finds by name.
    optimizers = {key: value.get("state", ()) for key, value in tree.items() if is_optimizer(value)}
    by_position = {key: tree.pop(key) for key, ids in optimizers.items() if not spec.slots or int in map(type, ids)}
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


def _segments_of(spec: Spec, path: str, ranks: _Ranks, whole: Contents) -> list[Segment]:
    """Lay out one file. What it cannot hold is recorded in `whole.left_behind`."""
    placed = _placed(spec, ranks, whole)
    if not path.endswith(_SAFETENSORS):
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
    if not path.endswith(_SAFETENSORS):
        return read_torch(folder, path)
    tensors, metadata = read_safetensors(folder, path)
    values = decode_json(metadata.get(_VALUES_KEY, "{}").encode(), f"the metadata of {folder.describe(path)}")
    return values | tensors if isinstance(values, dict) else None


def _is_json(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else (("", item) for item in value)
        return all(type(key) is str and _is_json(item) for key, item in items)
    return type(value) in (str, float, bool, type(None)) or (type(value) is int and value.bit_length() <= 64)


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


def _placed(spec: Spec, ranks: _Ranks, whole: Contents) -> _Placed:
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
                advice = "leave it out with --only"
                raise UsageError(f"the spec puts tensors under {key}, which the state already uses; {advice}")
            level = level[key]
        level[path[-1]] = dict(value) if type(value) is dict else value
    return tree
