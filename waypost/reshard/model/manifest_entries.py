"""Converts between `Contents` and the flat, named entries of a manifest."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from waypost.errors import CorruptError, NotFoundError, UnsupportedError, did_you_mean
from waypost.reshard.model.containers import StateLevel, items_in, tensors_in, with_items
from waypost.reshard.model.contents import MASTER, MODEL, Contents, ParamGroup, SavedOptimizer, is_numbered
from waypost.reshard.model.tensors import Tensor
from waypost.universal_format import manifest
from waypost.universal_format.manifest import EXTRA_KEY, GROUPS_KEY, Entry, Key, Path, TensorEntry, ValueEntry, name_of
from waypost.universal_format.optimizer_groups import GroupRecord
from waypost.universal_format.values import Child, NotPlain, SparseShell, decode_value, encode_value

TensorByName = Callable[[str], Tensor]
_DISPLACED = "saved_model"


@dataclass
class FlatState:
    """A checkpoint's entries with their encoded values and tensors, by name. Each name of a tied tensor is listed."""

    entries: dict[str, Entry] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)

    @property
    def tensor_entries(self) -> list[TensorEntry]:
        return [entry for entry in self.entries.values() if isinstance(entry, TensorEntry)]

    @property
    def held(self) -> list[str]:
        """The names that not every rank has in full, which the index of a single rank must list as `held`."""
        return [name for name, entry in self.entries.items() if entry.partial or not entry.everywhere]


def flatten(contents: Contents) -> FlatState:
    """Give every tensor and plain value of `contents` a manifest entry."""
    flattener = _Flattener(contents)
    visit = flattener.visit
    visit(StateLevel(contents.model.items()), (MODEL,))
    for key, optimizer in contents.optimizers.items():
        for name, slots in optimizer.slots.items():
            for slot, value in slots.items():
                visit(value, (key, name, slot), _parameter(name))
        for group in optimizer.groups:
            names = [_parameter(name) for name in group.parameters]
            shapes = _shapes(group.parameters, optimizer.slots)
            record = GroupRecord(group.index, group.kind, names, group.options, shapes, optimizer.is_ambiguous)
            visit(record.encode(), (key, GROUPS_KEY, record.key))
        if optimizer.extra:
            visit(optimizer.extra, (key, EXTRA_KEY))
    for rest_key, value in contents.rest.items():
        visit(value, (rest_key,))
    return flattener.flat


class _Flattener:
    def __init__(self, contents: Contents) -> None:
        self._contents, self.flat = contents, FlatState()
        self._owners: dict[int, str] = {}

    def visit(self, value: Any, path: Path, parameter: str | None = None) -> None:
        if len(path) > manifest.MAX_DEPTH or type(path[-1]) not in (str, int):
            raise UnsupportedError(f"{name_of(path)[:200]} is nested too deeply, or has a key that is no str or int")
        if isinstance(value, Tensor):
            return self._tensor(value, path, parameter)
        if isinstance(value, StateLevel):
            shell, children = value.shell, dict(value)
        elif not _has_entries(value):
            return self._value(value, path, parameter)
        else:
            is_dict = isinstance(value, dict)
            children = {key: item for key, item in items_in(value) if is_dict or _has_entries(item)}
            inline = {key: Child if key in children else item for key, item in items_in(value) if not is_dict}
            shell = with_items(value, inline)
        if shell is not None:
            self._value(shell, path, parameter)
        for key, item in children.items():
            self.visit(item, (*path, key), parameter)

    def _value(self, value: Any, path: Path, parameter: str | None) -> None:
        try:
            self.flat.values[name_of(path)] = encode_value(value)
        except NotPlain as error:
            raise UnsupportedError(f"{name_of(path)[:200]} cannot be stored: {error}") from None
        original = self._contents.originals.get(path)
        self._add(
            name_of(path), original if isinstance(original, ValueEntry) else ValueEntry(path=path, parameter=parameter)
        )

    def _tensor(self, tensor: Tensor, path: Path, parameter: str | None) -> None:
        name, original = name_of(path), self._contents.originals.get(path)
        owner = self._owners.setdefault(id(tensor), name)
        # Equal views of a storage are read as one tensor, but a live optimizer's slots must not become aliases.
        was_alias = isinstance(original, TensorEntry) and original.alias_of is not None
        alias_of = owner if owner != name and (parameter is None or was_alias) else None
        if not isinstance(original, TensorEntry):
            origin = manifest.MASTER_ORIGIN if parameter and path[-1] == MASTER else "cpu"
            original = TensorEntry(path=path, parameter=parameter, dtype="", shape=(), origin=origin)
        self.flat.tensors[name] = tensor
        self._add(name, replace(original, dtype=tensor.dtype, shape=tensor.shape, tiling=None, alias_of=alias_of))

    def _add(self, name: str, entry: Entry) -> None:
        if self.flat.entries.setdefault(name, entry) is not entry:
            raise UnsupportedError(f"two things in {self._contents.url} would both be named {name[:200]}")


def _has_entries(value: Any) -> bool:
    if type(value) in (int, float, str):
        return False
    return isinstance(value, Tensor | StateLevel) or any(_has_entries(item) for _, item in items_in(value))


def _parameter(name: str) -> str:
    return name if is_numbered(name) else f"{MODEL}/{name}"


def _shapes(parameters: list[str], slots: Mapping[str, Mapping[Key, Any]]) -> dict[str, list[int]]:
    """The shapes of the group's unnamed parameters. Positions alone would let another model's slots be loaded."""
    numbered = {name: slots.get(name, {}) for name in parameters if is_numbered(name)}
    return {name: shape for name, found in numbered.items() if (shape := shape_of_slots(found))}


def shape_of_slots(slots: Mapping[Key, Any]) -> list[int]:
    """The parameter's shape as its slots show it, or [] if they do not agree on one."""
    shapes = {tensor.shape for _, tensor in tensors_in(slots) if tensor.shape}
    return list(shapes.pop()) if len(shapes) == 1 else []


def fill_from_entries(
    contents: Contents, entries: Iterable[Entry], values: Mapping[str, Any], tensor_of: TensorByName, model_key: str
) -> None:
    """Rebuild the nested state from manifest entries. What lies under `model_key` becomes the model.

    `tensor_of` must return the same object each time for a name, since that is how ties show.
    """
    root = StateLevel()
    # By top-level key, the parameters that it has slots for.
    slotted: dict[Key, set[str]] = {}
    for entry in entries:
        if entry.parameter is not None:
            slotted.setdefault(entry.path[0], set()).add(entry.parameter)
        if model_key == MODEL or (entry.parameter is None and entry.path[0] not in (MODEL, model_key)):
            contents.originals[entry.path] = entry
        elif entry.path[0] == model_key:
            moved = replace(entry, path=(MODEL, *entry.path[1:]))
            contents.originals[moved.path] = moved
        level = root
        for key in entry.path[:-1]:
            level = _level_at(level, key, entry)
        if isinstance(entry, TensorEntry):
            found = tensor_of(entry.alias_of or entry.name)
        else:
            found = decode_value(values[entry.name], entry.name)
        if isinstance(present := level.get(entry.path[-1]), StateLevel):
            present.shell = found
        else:
            level[entry.path[-1]] = found
    state = {key: _restore_containers(value) for key, value in root.items()}
    if isinstance(model := state.get(model_key), dict) and all(type(name) is str for name in model):
        contents.model = dict(state.pop(model_key))
    elif model_key != MODEL:
        hint = did_you_mean(model_key, map(str, state))
        raise NotFoundError(f"{contents.url} has no module under the key {model_key!r}{hint}")
    for key, value in state.items():
        if isinstance(key, str) and (optimizer := _as_optimizer(value, model_key, slotted.get(key, ()))):
            contents.optimizers[key] = optimizer
        else:
            contents.rest[key] = value
    make_room_for_model(contents)


def _level_at(parent: StateLevel, key: Key, entry: Entry) -> StateLevel:
    """The `StateLevel` under `key`, created if need be. A container that was already there becomes its shell."""
    if not isinstance(level := parent.get(key), StateLevel):
        if isinstance(level, Tensor):
            raise CorruptError(f"the checkpoint is malformed: {entry.name[:200]!r} lies under a tensor")
        shell, level = level, StateLevel()
        level.shell, parent[key] = shell, level
    return level


def _restore_containers(value: Any) -> Any:
    """Turn each `StateLevel` that has a shell back into the container that was saved."""
    if not isinstance(value, StateLevel):
        return value
    children = {key: _restore_containers(item) for key, item in value.items()}
    if value.shell is None or type(value.shell) is SparseShell:
        return with_items(value, children)
    items = dict(items_in(value.shell)) | children
    if not isinstance(value.shell, dict | list | tuple) and type(value.shell).__name__ != "deque":
        raise CorruptError("the checkpoint is malformed: a plain value has entries under it")
    return with_items(value.shell, {key: StateLevel() if item is Child else item for key, item in items.items()})


def make_room_for_model(contents: Contents) -> None:
    """If another key was chosen as the model, rename what was saved under `model`, so that the two do not clash."""
    if contents.model and MODEL in contents.rest and _DISPLACED not in contents.rest:
        contents.rest[_DISPLACED] = contents.rest.pop(MODEL)
        contents.note(f"what was saved as {MODEL} is now {_DISPLACED}")


def to_manifest_form(optimizer: SavedOptimizer, paths: Mapping[str, Path]) -> StateLevel:
    """Nest an optimizer of several modules as a manifest does. `paths` has each parameter's place, by full name."""
    stored, is_one_module = StateLevel(), len({path[:-1] for path in paths.values()}) == 1
    for name, slots in optimizer.slots.items():
        level = stored
        for key in paths[name][-1:] if is_one_module else paths[name]:
            level = level.setdefault(key, StateLevel())
        level.update(slots)
    records = [GroupRecord(group.index, group.kind, group.parameters, group.options) for group in optimizer.groups]
    stored[GROUPS_KEY] = StateLevel({record.key: record.encode() for record in records})
    return StateLevel(stored | {EXTRA_KEY: optimizer.extra}) if optimizer.extra else stored


def from_manifest_form(value: Any) -> SavedOptimizer | None:
    """The inverse of `to_manifest_form`; None for no optimizer. Names are shortened only if all are of one module."""
    if (groups := _groups_in(value)) is None:
        return None
    full = [name for group in groups for name in group.parameters]
    is_one_module = len({name.rpartition("/")[0] for name in full if not is_numbered(name)}) <= 1
    short = {name: name.rpartition("/")[2] if is_one_module else name for name in full}
    known = short | {name: name for name in short.values()}
    optimizer = SavedOptimizer(extra=value.get(EXTRA_KEY, {}))
    left: list[tuple[Path, Any]] = [((key,), item) for key, item in value.items() if key not in (GROUPS_KEY, EXTRA_KEY)]
    for path, item in left:
        if not isinstance(item, dict):
            return None
        if name_of(path) in known:
            optimizer.slots[known[name_of(path)]] = dict(item)
        else:
            left += [((*path, key), inner) for key, inner in item.items()]
    optimizer.groups = with_parameter_names(groups, short)
    return optimizer


def _groups_in(value: Any) -> list[GroupRecord] | None:
    if not isinstance(value, StateLevel) or not isinstance(records := value.get(GROUPS_KEY), StateLevel):
        return None
    try:
        groups = [GroupRecord.decode(record) for record in records.values()]
    except (TypeError, KeyError, ValueError):
        return None
    is_sound = all(type(g.index) is int and all(type(name) is str for name in g.parameters) for g in groups)
    return groups if is_sound and isinstance(value.get(EXTRA_KEY, {}), dict) else None


def _as_optimizer(value: Any, model_key: str, slotted: Collection[str]) -> SavedOptimizer | None:
    """`value` as an optimizer, if `flatten` would restore it exactly: its parameters are the model's, or unnamed.

    One that has no groups, as from Megatron's torch_dist, is known by `slotted`, the parameters of its entries.
    """
    has_no_groups = bool(slotted) and isinstance(value, StateLevel) and GROUPS_KEY not in value
    if (groups := [] if has_no_groups else _groups_in(value)) is None:
        return None
    full = slotted if has_no_groups else (name for group in groups for name in group.parameters)
    names = {name: name.removeprefix(f"{model_key}/") for name in full}
    slots = {key: found for key, found in value.items() if key not in (GROUPS_KEY, EXTRA_KEY)}
    in_model = all(name != short or is_numbered(name) for name, short in names.items())
    if not in_model or not slots.keys() <= {*names.values()} or not all(isinstance(s, dict) for s in slots.values()):
        return None
    if any(group.shapes != _shapes(group.parameters, slots) for group in groups):
        return None
    named = {str(name): dict(found) for name, found in slots.items()}
    is_ambiguous = any(group.is_ambiguous for group in groups)
    return SavedOptimizer(named, with_parameter_names(groups, names), value.get(EXTRA_KEY, {}), is_ambiguous)


def with_parameter_names(groups: Iterable[ParamGroup | GroupRecord], names: Mapping[str, str]) -> list[ParamGroup]:
    return [ParamGroup(g.index, [names[name] for name in g.parameters], g.options, g.kind) for g in groups]
