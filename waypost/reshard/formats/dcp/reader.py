"""Reads a torch.distributed.checkpoint folder: the flat items that `.metadata` lists, and then their nesting."""

import re
from collections import Counter
from collections.abc import Mapping
from functools import partial
from math import prod
from typing import Any, NamedTuple

from waypost.errors import CorruptError, MismatchError, NotFoundError, UnsupportedError, some_of
from waypost.reshard.files.file_tensors import DeferredTensor, FileTensor, checked_shape, file_leaves
from waypost.reshard.files.folder import Folder, SourceLocation
from waypost.reshard.files.state_dict_reader import fill_from_state_dict, sanitize
from waypost.reshard.files.torch_reader import read_pickle, read_torch
from waypost.reshard.files.unpickling import OpaqueObject
from waypost.reshard.model.arithmetic import scalar_of
from waypost.reshard.model.containers import tensors_in
from waypost.reshard.model.contents import STEP, Contents, SavedOptimizer
from waypost.reshard.model.optimizer_states import same_options
from waypost.reshard.model.options import ReadOptions
from waypost.reshard.model.tensors import Tensor, join
from waypost.runtime.deadlines import in_parallel
from waypost.universal_format.boxes import Shape
from waypost.universal_format.manifest import DTYPES, GROUPS_KEY, MAX_DEPTH, Key, Path
from waypost.universal_format.values import DTypeName

METADATA = ".metadata"
SUFFIX = ".distcp"
_WINDOW_BYTES = 256 << 10
# A list has gaps where it held empty dicts, which are not saved.
_MAX_GAPS = 64
_THREADS = 8
_MEGATRON_OBJECT = r"_extra_state/shard_\d"


class _ByteRange(NamedTuple):
    """Where one `torch.save` archive lies in a `.distcp` file."""

    file: str
    start: int
    nbytes: int


class _SavedItem(NamedTuple):
    # None for a plain value.
    dtype: str | None
    shape: Shape
    # The offset, shape and archive of each chunk that is not empty.
    chunks: list[tuple[Shape, Shape, _ByteRange]]


def read_items(folder: Folder) -> tuple[dict[str, Any], dict[str, Path] | None]:
    """Each flat key's lazy tensor, or its value as unpickled; and each key's nested path, if those were recorded."""
    where = folder.describe(METADATA)
    if METADATA not in folder.names():
        if own := [name for name in folder.names() if re.fullmatch(r"__\d+\.metadata", name)]:
            raise UnsupportedError(
                f"{folder.describe(own[0])} is from a save with use_collectives=False, which records no whole; "
                "load it with the ranks that saved it, and save it with collectives"
            )
        raise NotFoundError(f"{where} is missing: the save never finished, or a copy left out this hidden file")
    metadata = read_pickle(folder, METADATA)
    try:
        fields = _fields(metadata)
        spans = _spans(fields["storage_data"], where)
        items = {key: _item(key, saved, spans, where) for key, saved in fields["state_dict_metadata"].items()}
        paths = _paths(fields.get("planner_data"), items)
    except (KeyError, TypeError, AttributeError, IndexError) as error:
        cause = str(error)[:200]
        raise CorruptError(f"{where} is not what torch.distributed.checkpoint's file writer makes ({cause})") from None
    del metadata, fields  # which are several times as large as the tensors that are made from them
    _check_files(folder, list(spans.values()))
    values = _values(folder, {key: item.chunks[0][2] for key, item in items.items() if item.dtype is None})
    # Keys that share their chunks are tied, which only waypost's own writer shows.
    tensors: dict[object, Tensor] = {}
    for key, item in items.items():
        if item.dtype is not None:
            if (stored := (item.dtype, item.shape, tuple(item.chunks) or key)) not in tensors:
                tensors[stored] = _tensor(folder, key, item)
            values[key] = tensors[stored]
    # The paths are in the order of the saved state, and the items in that of the ranks' plans.
    return {key: values[key] for key in paths or items}, paths


def _fields(record: Any) -> dict[Any, Any]:
    if type(record) is not OpaqueObject:
        raise TypeError(f"it has a {type(record).__name__} in place of an object")
    return record.state if type(record.state) is dict else record.fields


def _spans(saved: Any, where: str) -> dict[tuple[str, Shape | None], _ByteRange]:
    spans = {}
    for index, info in saved.items():
        key, found = _fields(index), _fields(info)
        if transforms := found.get("transform_descriptors"):
            advice = "load it with torch.distributed.checkpoint and save it with no extension"
            raise UnsupportedError(f"{where} says that its items went through {str(transforms[0])[:80]}; {advice}")
        span = _ByteRange(found["relative_path"], found["offset"], found["length"])
        if tuple(map(type, span)) != (str, int, int) or span.start < 0 or span.nbytes < 0:
            raise TypeError("an item has no file, offset or length")
        spans[key["fqn"], None if key.get("offset") is None else checked_shape(key["offset"], where)] = span
    return spans


def _item(key: str, saved: Any, spans: dict[tuple[str, Shape | None], _ByteRange], where: str) -> _SavedItem:
    if type(key) is not str:
        raise TypeError("a key is no string")
    if saved.kind.endswith(".BytesStorageMetadata"):
        return _SavedItem(None, (), [((), (), spans[key, None])])
    fields = _fields(saved)
    properties = fields["properties"].state
    dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
    if type(dtype) is not DTypeName:
        raise UnsupportedError(f"{key[:200]} in {where} has the dtype {str(dtype)[:80]}, which cannot be converted")
    shape, chunks = checked_shape(fields["size"], where), []
    for chunk in map(_fields, fields["chunks"]):
        offset, sizes = checked_shape(chunk["offsets"], where), checked_shape(chunk["sizes"], where)
        if not len(offset) == len(sizes) == len(shape):
            raise TypeError(f"a chunk of {key} has other axes than the whole")
        if count := prod(sizes):
            chunks.append((offset, sizes, span := spans[key, offset]))
            if span.nbytes == count * DTYPES[dtype].itemsize:  # an archive is larger than its elements
                raise UnsupportedError(
                    f"{where} is from a save with SerializationFormat.SAFETENSORS, which torch's FileSystemReader "
                    "cannot read either; save it with the default format"
                )
    return _SavedItem(str(dtype), shape, chunks)


def _paths(saved: Any, items: dict[str, _SavedItem]) -> dict[str, Path] | None:
    """Each key's nested path, if `planner_data` has them. Planners other than the default keep other things there."""
    if not isinstance(saved, dict):
        return None
    paths = {key: path for key, path in saved.items() if key in items and type(path) is tuple}
    paths = {k: p for k, p in paths.items() if 0 < len(p) <= MAX_DEPTH and all(type(part) in (str, int) for part in p)}
    return paths | {key: (key,) for key in items if key not in paths} if paths else None


def _check_files(folder: Folder, spans: list[_ByteRange]) -> None:
    ends: dict[str, int] = {}
    for file, start, nbytes in spans:
        ends[file] = max(ends.get(file, 0), start + nbytes)
    present = set(folder.names())
    if missing := sorted(file for file in ends if "/" not in file and file not in present):
        others = f", as are {some_of(missing[1:])}" if missing[1:] else ""
        raise NotFoundError(f"{folder.describe(missing[0])} is missing{others}; gather the files of every rank")
    for file, end in ends.items():
        folder.check_holds(file, 0, end)
        if folder.size(file) != end:
            raise CorruptError(
                f"{folder.describe(file)} has {folder.size(file)} bytes and {METADATA} expects {end}, "
                "so it is from another save; gather the files of one"
            )


def _values(folder: Folder, spans: dict[str, _ByteRange]) -> dict[str, Any]:
    """Load the plain values, in windows as they lie together, and cached as a flattened optimizer repeats them."""
    values: dict[str, Any] = {}
    known: dict[bytes, Any] = {}
    window, data = _ByteRange("", 0, 0), b""
    for key, span in sorted(spans.items(), key=lambda item: item[1]):
        if span.nbytes > _WINDOW_BYTES:
            values[key] = _archive(folder, span)
            continue
        if span.file != window.file or span.start + span.nbytes > window.start + window.nbytes:
            window = span._replace(nbytes=min(_WINDOW_BYTES, folder.size(span.file) - span.start))
            data = folder.read(*window)
        archive = data[span.start - window.start : span.start - window.start + span.nbytes]
        values[key] = known[archive] if archive in known else _archive(folder, span)
        parts = values[key] if type(values[key]) is tuple else (values[key],)
        if all(type(part) in (int, float, str, bool, type(None)) for part in parts):  # immutable, so safe to share
            known[archive] = values[key]
    return values


def _archive(folder: Folder, span: _ByteRange) -> Any:
    try:
        return read_torch(folder, *span)
    except CorruptError as error:
        hint = f"the item at byte {span.start}; the file may be from another save than {METADATA}"
        raise CorruptError(f"{error} ({hint})") from None


def _tensor(folder: Folder, key: str, item: _SavedItem) -> Tensor:
    assert item.dtype
    parts = [
        (offset, DeferredTensor(item.dtype, shape, (folder, *span), partial(_archive, folder, span)))
        for offset, shape, span in item.chunks
    ]
    if len(parts) == 1 and parts[0][1].shape == item.shape and not any(parts[0][0]):
        return parts[0][1]
    try:
        return join(item.dtype, item.shape, parts, key[:200])
    except MismatchError as error:
        raise CorruptError(f"{folder.describe(METADATA)} does not describe whole tensors: {error}") from None


class _Branch(dict[Key, Any]):
    """A container that was saved item by item."""


def read(source: SourceLocation, options: ReadOptions) -> Contents:
    items, paths = read_items(folder := source.folder)
    if not paths and ("common.pt" in folder.names() or any(re.search(_MEGATRON_OBJECT, key) for key in items)):
        # Read as plain DCP, a Megatron checkpoint's layers would stay stacked and its moments would pass for weights.
        raise CorruptError(
            f"{folder.describe('metadata.json')} is missing from this Megatron checkpoint: its save never finished, "
            "or a copy left the file out"
        )
    used = [name for name in folder.names() if folder.path_of(name) in folder.stamps and name.endswith(SUFFIX)]
    contents = Contents(f"torch.distributed.checkpoint, {len(used)} file(s)", folder.url)
    if unused := sorted({name for name in folder.names() if name.endswith(SUFFIX)} - {*used}):
        contents.note(f"{some_of(unused)}: not listed in {METADATA}, so from another save, and unused")
    root = _nested(items, paths or _paths_of(items), folder.describe(METADATA))
    fill_from_state_dict(contents, {key: _restored(value, contents) for key, value in root.items()}, options)
    if options.crc:
        for key, optimizer in contents.optimizers.items():
            _check_one_step(optimizer, key)
    return contents


def _nested(items: Mapping[str, Any], paths: Mapping[str, Path], where: str) -> _Branch:
    root = _Branch()
    for key, value in items.items():
        *parents, last = paths[key]
        branch: Any = root
        for parent in parents:
            branch = branch.setdefault(parent, _Branch()) if type(branch) is _Branch else None
        if type(branch) is not _Branch or last in branch:
            raise CorruptError(f"{where} is malformed: {key[:200]!r} has the place of another item")
        branch[last] = value
    return root


def _paths_of(items: Mapping[str, Any]) -> dict[str, Path]:
    """Infer paths for a checkpoint that recorded none. Only dots that an optimizer's parameter list explains split."""
    paths: dict[str, Path] = {key: (key,) for key in items}
    members: dict[str, list[Any]] = {}
    for key, value in items.items():
        if (found := re.fullmatch(rf"(.+)\.{GROUPS_KEY}\.(\d{{1,6}})\.(\w+)", key)) is not None:
            paths[key] = (*found[1].split(".", 4), GROUPS_KEY, int(found[2]), found[3])
            if found[3] == "params" and type(value) is list:
                members.setdefault(found[1], []).extend(one for one in value if type(one) in (int, str))
    for stem, ids in members.items():
        names, prefix = set(map(str, ids)), f"{stem}.state."
        for key in items:
            if key.startswith(prefix) and (slot_path := _split_slot_key(key.removeprefix(prefix), names)):
                paths[key] = (*stem.split(".", 4), "state", *slot_path)
    loose = [key for key, path in paths.items() if len(path) == 1]
    trained = [one for ids in members.values() for one in ids if type(one) is str]
    stems = [key.removesuffix(f".{trained[0]}") for key in loose if trained and key.endswith(f".{trained[0]}")]
    stems = [stem for stem in stems if all(f"{stem}.{name}" in items for name in trained)]
    if stems and trained[0] not in items:
        for key in loose:
            module = next((stem for stem in stems if key.startswith(f"{stem}.")), None)
            paths[key] = (*module.split(".", 4), key[len(module) + 1 :]) if module else tuple(key.split(".", 1))
    return paths


def _split_slot_key(key: str, names: set[str]) -> tuple[str, ...] | None:
    """Split `key` into one of the parameter `names` and the path of a slot under it."""
    name = key
    while name := name.rpartition(".")[0]:
        if name in names:
            return (name, *key[len(name) + 1 :].split(".", 8))
    return None


def _restored(value: Any, contents: Contents) -> Any:
    """Rebuild what flattening loses: lists, and the integer keys of torch's optimizers and schedulers."""
    if type(value) is not _Branch:
        return value
    items: dict[Any, Any] = {key: _restored(item, contents) for key, item in value.items()}
    if all(type(key) is int and 0 <= key < len(items) + _MAX_GAPS for key in items):
        return [items.get(at, {}) for at in range(max(items) + 1)]
    if all(type(key) is str and key.startswith(("state.", f"{GROUPS_KEY}.")) for key in items):
        return _unflattened(sanitize(items, (), contents), contents) or items
    groups, state, milestones = items.get(GROUPS_KEY), items.get("state"), items.get("milestones")
    if type(groups) is list and type(state) is dict:
        members = [group.get("params") for group in groups if isinstance(group, dict)]
        numbers = {str(one): one for ids in members if type(ids) is list for one in ids if type(one) is int}
        items["state"] = {numbers.get(key, key): slots for key, slots in state.items()}
    is_scheduler = "last_epoch" in items
    if is_scheduler and type(milestones) is dict and all(re.fullmatch(r"\d{1,18}", str(k)) for k in milestones):
        items["milestones"] = Counter({int(epoch): count for epoch, count in milestones.items()})  # MultiStepLR
    return items


def _unflattened(items: dict[str, Any], contents: Contents) -> dict[str, Any] | None:
    """Undo `flatten_optimizer_state_dict`, which repeats a group's options for each of its parameters."""
    options: dict[str, dict[str, Any]] = {}
    for key, value in items.items():
        if key.startswith(f"{GROUPS_KEY}."):
            name, _, option = key.removeprefix(f"{GROUPS_KEY}.").rpartition(".")
            options.setdefault(name, {})[option] = value
    names = set(options)
    paths = {key: _split_slot_key(key.removeprefix("state."), names) for key in items if key.startswith("state.")}
    if not options or not all(paths.values()):
        return None
    state = _nested({key: items[key] for key in paths}, {key: path or () for key, path in paths.items()}, contents.url)
    groups: list[tuple[dict[str, Any], list[str]]] = []
    for name, own in options.items():
        if (group := next((group for group in reversed(groups) if same_options(group[0], own)), None)) is None:
            groups.append((own, [name]))
        else:
            group[1].append(name)
    contents.note("the optimizer was saved flattened, without its groups; parameters with equal options form one")
    slots = {name: _restored(found, contents) for name, found in state.items()}
    return {"state": slots, GROUPS_KEY: [own | {"params": members} for own, members in groups]}


def _check_one_step(optimizer: SavedOptimizer, key: str) -> None:
    """Detect files of different saves. Their sizes are equal, but the step counters spread over them differ."""
    counters: dict[str, dict[str, FileTensor]] = {}
    for name, slots in optimizer.slots.items():
        if isinstance(counter := slots.get(STEP), FileTensor) and counter.numel == 1:
            counters.setdefault(counter.where, {})[name] = counter
    # Ignore a file with only one counter, which may belong to a parameter that is seldom used.
    counters = {file: held for file, held in counters.items() if len(held) > 1}
    if len({file.rpartition("_")[0] for file in counters}) < 2:
        return
    firsts = in_parallel((partial(scalar_of, next(iter(held.values()))) for held in counters.values()), _THREADS)
    steps = dict(zip(counters, firsts, strict=True))
    if len(set(firsts)) == 1 or any(scalar_of(c) != steps[f] for f, held in counters.items() for c in held.values()):
        return
    for file, held in counters.items():
        for leaf in file_leaves(tensor for name in held for _, tensor in tensors_in(optimizer.slots[name])):
            if steps.get(leaf.where, steps[file]) != steps[file]:
                raise CorruptError(
                    f"{file} has {key} at step {steps[file]:.0f} and {leaf.where} at step {steps[leaf.where]:.0f}, "
                    "so they are from different saves; gather the files of one, or pass --no-crc if they are"
                )
