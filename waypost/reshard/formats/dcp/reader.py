"""Reading a torch.distributed.checkpoint folder: rebuilding the nested state dict from its flat items."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from waypost.errors import CorruptError, some_of
from waypost.reshard.files.file_tensors import FileTensor
from waypost.reshard.files.locations import SourceLocation
from waypost.reshard.files.sanitize import sanitize
from waypost.reshard.files.state_dict_reader import fill_from_state_dict
from waypost.reshard.formats.dcp.metadata import METADATA, SUFFIX, read_items
from waypost.reshard.model.arithmetic import scalar_of
from waypost.reshard.model.contents import STEP, Contents, SavedOptimizer, tensors_in
from waypost.reshard.model.optimizer_states import same_options
from waypost.reshard.model.options import ReadOptions
from waypost.reshard.model.tensors import leaves
from waypost.runtime.deadlines import in_parallel
from waypost.universal_format.manifest import GROUPS_KEY, Key, Path

# A list has gaps where it held empty dicts, which are not saved.
_MAX_GAPS = 64
_THREADS = 8
_MEGATRON_OBJECT = r"_extra_state/shard_\d"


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
        numbers = {str(one): one for one in _members(groups) if type(one) is int}
        items["state"] = {numbers.get(key, key): slots for key, slots in state.items()}
    if (
        "last_epoch" in items
        and type(milestones) is dict
        and all(re.fullmatch(r"\d{1,18}", str(k)) for k in milestones)
    ):
        items["milestones"] = Counter({int(epoch): count for epoch, count in milestones.items()})  # MultiStepLR
    return items


def _members(groups: list[Any]) -> Iterator[Any]:
    for group in groups:
        if isinstance(group, dict) and type(group.get("params")) is list:
            yield from group["params"]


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
        for leaf in leaves(tensor for name in held for _, tensor in tensors_in(optimizer.slots[name])):
            if isinstance(leaf, FileTensor) and steps.get(leaf.where, steps[file]) != steps[file]:
                raise CorruptError(
                    f"{file} has {key} at step {steps[file]:.0f} and {leaf.where} at step {steps[leaf.where]:.0f}, "
                    "so they are from different saves; gather the files of one, or pass --no-crc if they are"
                )
