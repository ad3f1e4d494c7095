"""Reading and writing a folder of per-rank files, named as a spec's `files:` says."""

import re
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import product
from math import prod
from typing import Any

from waypost.errors import CorruptError, MismatchError, NotFoundError, SpecError, StorageError, UsageError, some_of
from waypost.reshard.files.folder import Folder
from waypost.reshard.files.locations import SourceLocation
from waypost.reshard.files.output import Output
from waypost.reshard.files.segments import OutputFile
from waypost.reshard.files.side_files import find_config, own_config, with_config
from waypost.reshard.files.state_dict_reader import step_in
from waypost.reshard.formats import single_file
from waypost.reshard.formats.per_rank import rank_file
from waypost.reshard.formats.per_rank.rank_file import SAFETENSORS, Ranks
from waypost.reshard.model.contents import UNMAPPED, Contents, with_items
from waypost.reshard.model.options import ReadOptions, WriteOptions
from waypost.reshard.spec import ParameterValues, Spec, gather, scatter
from waypost.reshard.spec.param_state import equal_values
from waypost.reshard.spec.patterns import Captures
from waypost.reshard.spec.schema import LAST, Coords
from waypost.runtime.deadlines import in_parallel
from waypost.universal_format.manifest import Key

_MAX_CHUNKS = 256
_MAX_SCANNED = 256


def rank_files(folder: Folder, spec: Spec) -> dict[str, Captures]:
    """The paths in the folder that match the spec's `files:`, each with the rank coordinates in its name."""
    assert spec.files
    paths = [""]
    for shape in _file_pattern(spec).split("/"):
        listed = ((path, folder.sub(path).names() if path else folder.names()) for path in paths)
        paths = [f"{path}/{name}".lstrip("/") for path, names in listed for name in names if re.fullmatch(shape, name)]
    found = {path: captures for path in paths if (captures := spec.files.match(path)) is not None}
    if misnumbered := [path for path in paths if path not in found]:
        raise NotFoundError(
            f"{folder.describe(misnumbered[0])} is not numbered as {spec.files.text} says; two digits are "
            "written as {tp:02}"
        )
    return found


def _file_pattern(spec: Spec) -> str:
    assert spec.files
    return re.sub(r"\\\{.*?\\\}", r"[0-9]{1,9}", re.escape(spec.files.text))


def refuse_wrong_level(folder: Folder, spec: Spec) -> None:
    """For a folder with none of the spec's files: raise if they are one level inside it, or begin above it."""
    assert spec.files
    if inner := [name for name in folder.names()[:_MAX_SCANNED] if _has_rank_files(folder.sub(name), spec)]:
        raise NotFoundError(
            f"{folder.url} has no file named like {spec.files.text}; give the folder {some_of(inner)} in it"
        )
    parts = folder.url.rstrip("/").split("/")
    for depth, name in product(range(1, spec.files.text.count("/") + 1), folder.names()[:_MAX_SCANNED]):
        if spec.files.match("/".join([*parts[-depth:], name])) is not None:
            raise NotFoundError(
                f"{folder.url} is one part of the files {spec.files.text}; give {'/'.join(parts[:-depth])}"
            )


def _has_rank_files(folder: Folder, spec: Spec) -> bool:
    try:
        return bool(rank_files(folder, spec))
    except StorageError:  # the user need not have access to every folder
        return False


def refuse_one_rank(url: str, spec: Spec) -> None:
    """Refuse a source that is named like one rank's file, since its shards would be taken for whole tensors."""
    assert spec.files
    parts, depth = url.split("/"), spec.files.text.count("/") + 1
    if spec.files.names and spec.files.match("/".join(parts[-depth:])) is not None:
        raise UsageError(
            f"{url} is named like one rank's file of {spec.where}; give the folder {'/'.join(parts[:-depth])}, or "
            "--to-spec if the file is whole"
        )


def read(folder: Folder, spec: Spec, options: ReadOptions) -> Contents:
    assert spec.files
    if not (files := rank_files(folder, spec)):
        refuse_wrong_level(folder, spec)
        held_names = some_of(folder.names()) or "nothing"
        raise NotFoundError(f"{folder.url} has no file named like {spec.files.text}; it holds {held_names}")
    reads = (partial(_read_file, folder, path, spec, _options_for_file(path, files, options)) for path in files)
    held = dict(zip(files, in_parallel(reads, folder.storage.read_threads), strict=True))
    firsts = [ranks[0][1] for ranks in held.values()]
    if spec.weights and not any(rank.model for ranks in held.values() for _, rank in ranks):
        raise rank_file.no_weights(spec, firsts[0])
    whole = Contents(f"per-rank files of {spec.where}", folder.url, config=_agreed_config(spec, firsts, options))
    find_config(whole, folder, options)
    values = ParameterValues(spec, whole.config, options.settings, writing=False)
    degrees = _degrees(spec, [files[path] | inner for path in files for inner, _ in held[path]], values)
    for positions in product(*(range(min(degrees[axis], len(files) + 1)) for axis in spec.files.names)):
        if (path := spec.files.fill(dict(zip(spec.files.names, positions, strict=True)))) not in files:
            raise CorruptError(f"{folder.describe(path)} is missing")
    ranks = {
        coords: rank for path in files for coords, rank in _by_coords(spec, files[path], held[path], degrees).items()
    }
    contents = gather(spec, ranks, options.settings, whole)
    _check_none_lost(spec, degrees, values, folder.url)
    layout = {name: 1 if name in spec.ranks else None for name, found in spec.parameters.items() if found.layout}
    contents.rest = _with_parameters(contents, spec, {**options.settings, **layout})
    return contents


def write(contents: Contents, spec: Spec, options: WriteOptions) -> Output:
    assert spec.files
    kind = "safetensors" if spec.files.text.endswith(SAFETENSORS) else "torch"
    if options.format != kind:
        raise UsageError(f"{spec.where} describes files named {spec.files.text}, so convert with --to {kind}")
    if contents.rest.pop(UNMAPPED, None):
        contents.leave_behind(UNMAPPED, "it belongs to the ranks of another layout")
    for key in list(contents.optimizers)[1 if spec.slots else 0 :] if spec.weights else ():
        contents.leave_behind(key, f"{spec.where} has a place (`slots:`) for {'one' if spec.slots else 'no'} optimizer")
        del contents.optimizers[key]
    by_file: dict[str, Ranks] = {}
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
            files.append(OutputFile(path, rank_file.segments_of(spec, path, ranks, contents)))
    return Output(files, rank_files=_file_pattern(spec))


def _options_for_file(path: str, files: Mapping[str, Captures], options: ReadOptions) -> ReadOptions:
    """The options for one rank's file, since the user may give parameter names file by file."""
    names = options.parameter_names
    if isinstance(names, Mapping) and names.keys() & files.keys():
        if strays := names.keys() - files.keys():
            raise UsageError(f"parameter names are given for {some_of(sorted(strays))}; the files are {some_of(files)}")
        names = names.get(path)
    return replace(options, parameter_names=names, step=None)


def _read_file(folder: Folder, path: str, spec: Spec, options: ReadOptions) -> Ranks:
    if spec.weights is None:
        return [({}, single_file.read(SourceLocation(folder, path), options))]
    return rank_file.read_ranks(folder, path, spec, options)


def _agreed_config(spec: Spec, files: Sequence[Contents], options: ReadOptions) -> dict[str, Any]:
    """Merge the configs that the ranks saved. Raises if they disagree on one of the spec's parameters."""
    config: dict[str, Any] = {}
    first: dict[str, tuple[str, Any]] = {}
    for file in files:
        config = (own := own_config(file)) | config
        values = ParameterValues(spec, own, options.settings, writing=False)
        for name in spec.parameters:
            if (value := values.given(name)) is not None and not equal_values(
                first.setdefault(name, (file.url, value))[1], value
            ):
                raise MismatchError(
                    f"{name} is {str(first[name][1])[:40]} in {first[name][0]} and {str(value)[:40]} in {file.url}; if "
                    f"they are of one run, say which holds with --set {name}=VALUE"
                )
    return config


def _degrees(spec: Spec, rank_coords: Sequence[Captures], values: ParameterValues) -> dict[str, int]:
    degrees = {}
    for axis in spec.ranks:
        found, given = max(int(coords.get(axis, 0)) + 1 for coords in rank_coords), values.given(axis)
        degrees[axis] = max(found, given) if type(given) is int else found
    return degrees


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
    return any(
        axis in number.over and number.count and number.count.is_known(values) for number in spec.numbers.values()
    )


def _by_coords(spec: Spec, file: Captures, ranks: Ranks, degrees: Mapping[str, int]) -> dict[Coords, Contents]:
    """One file's ranks by their coordinates. A rank that holds nothing leaves no trace, so it is filled in as empty."""
    first, found = ranks[0][1], {}
    positions = [
        [int(file[axis])] if axis in file else range(min(degrees[axis], _MAX_CHUNKS + 1)) for axis in spec.ranks
    ]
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
