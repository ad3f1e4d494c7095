"""Converts between a torch optimizer's `state_dict()` and `SavedOptimizer`, and finds the names of its parameters."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from waypost.errors import MismatchError, UsageError, did_you_mean, some_of
from waypost.reshard.model.arithmetic import scalar_of, step_tensor
from waypost.reshard.model.containers import StateLevel, tensors_in
from waypost.reshard.model.contents import MASTER, MODEL, OPTIMIZER, STEP, Contents, ParamGroup, SavedOptimizer
from waypost.reshard.model.manifest_entries import shape_of_slots, to_manifest_form, with_parameter_names
from waypost.reshard.model.options import ReadOptions
from waypost.reshard.model.tensors import Tensor
from waypost.universal_format.manifest import GROUPS_KEY, Entry, Key, Path, TensorEntry, name_of
from waypost.universal_format.optimizer_groups import options_of

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def bare_names(names: Sequence[str]) -> dict[str, str]:
    """Map each saved name to the name without what DDP, FSDP, compile and activation checkpointing add to it."""
    found = list(names)
    if any(wrapper in name for wrapper in _WRAPPERS for name in names):
        found = [".".join(part for part in name.split(".") if part not in _WRAPPERS) for name in names]
    while found and all(name.startswith("module.") for name in found):  # DDP
        found = [name.removeprefix("module.") for name in found]
    return dict(zip(names, found if len(set(found)) == len(found) else names, strict=True))


def is_optimizer(value: Any) -> bool:
    """Whether `value` has the structure of an optimizer's `state_dict()`."""
    if not isinstance(value, dict) or not isinstance(state := value.get("state", {}), dict):
        return False
    groups = value.get(GROUPS_KEY)
    if not isinstance(groups, list) or not all(isinstance(group, dict) for group in groups):
        return False
    if not groups and not (state and all(type(name) is str for name in state)):
        return False
    members = [group.get("params") for group in groups]
    listed = all(isinstance(ids, list) and all(type(one) in (int, str) for one in ids) for ids in members)
    return listed and all(isinstance(state.get(one, {}), dict) for one in _ids_of(value))


def saved_names(saved: Mapping[Any, Any]) -> list[str]:
    """The parameters' names in order, if the `state_dict()` records them all; else []."""
    ids = _ids_of(saved)
    lists = [group.get("param_names") for group in saved[GROUPS_KEY]]
    for names in (ids, [name for listed in lists if isinstance(listed, list) for name in listed]):
        if all(type(name) is str for name in names) and len(set(names)) == len(ids):
            return names
    return []


def optimizer_of(saved: Mapping[Any, Any], key: str, contents: Contents, given: Sequence[str] | None) -> SavedOptimizer:
    """Parse an optimizer's `state_dict()`. `given` lists the user's names for numbered parameters, in order."""
    own, count = saved_names(saved), len(_ids_of(saved))
    if own:
        names = _names_in_model(own, contents)
        if names is not None and not _shape_mismatch(optimizer := _with_names(saved, names), contents.weights):
            return optimizer
        if not given:
            contents.note(f"{key} calls its parameters {some_of(own)}, which do not all fit the model")
            if names is None and own == _ids_of(saved):  # the state is keyed by name, so there are no positions
                return _with_names(saved, own)
    optimizer = _with_names(saved, [f"#{position}" for position in range(count)])
    if given:
        return _apply_user_names(optimizer, key, contents, given)
    optimizer.is_ambiguous = _is_ambiguous(optimizer, contents.weights)
    if count:
        contents.note(
            f"{key} numbers its parameters and the files do not say which is which, so they are #0 to "
            f"#{count - 1}; to name them, give --parameter-names a JSON list of the names, group after group"
        )
    return optimizer


def _is_ambiguous(optimizer: SavedOptimizer, weights: Mapping[str, Tensor]) -> bool:
    """Whether state that is loaded by position could go to the wrong parameter with no shape mismatch to show it."""
    in_model = Counter(tensor.shape for tensor in {id(tensor): tensor for tensor in weights.values()}.values())
    by_shape: dict[tuple[int, ...], list[tuple[int, bool]]] = {}
    for group in optimizer.groups:
        for name in group.parameters:
            slots = optimizer.slots.get(name, {})
            by_shape.setdefault(tuple(shape_of_slots(slots)), []).append((group.index, bool(slots)))
    # Parameters of one group that have no state can change places without harm.
    return any(
        (shape and in_model[shape] > 1) or (len(alike) > 1 and {*alike} != {(alike[0][0], False)})
        for shape, alike in by_shape.items()
    )


def _with_names(saved: Mapping[Any, Any], names: Sequence[str]) -> SavedOptimizer:
    """Parse a `state_dict()`, calling its parameters `names` in the order of its groups."""
    name_of_id = dict(zip(_ids_of(saved), names, strict=True))
    state = saved.get("state", {})
    optimizer = SavedOptimizer({name_of_id[one]: slots_of(slots) for one, slots in state.items() if one in name_of_id})
    for index, group in enumerate(saved[GROUPS_KEY]):
        members, options = [name_of_id[one] for one in group["params"]], options_of(group)
        optimizer.groups.append(ParamGroup(index, members, options))
        # FusedAdam keeps `step` in the group, and torch's optimizers look for it in each parameter's slots.
        lacking = [slots for name in members if (slots := optimizer.slots.get(name)) and STEP not in slots]
        if lacking and type(count := _comparable(options.get(STEP))) in (int, float):
            for slots in lacking:
                slots[STEP] = step_tensor(count)
    optimizer.extra = {name: value for name, value in saved.items() if name not in ("state", GROUPS_KEY)}
    if loose := {one: slots for one, slots in state.items() if one not in name_of_id}:
        optimizer.extra["state"] = loose
    return optimizer


def take_optimizers(contents: Contents, state: dict[Any, Any], options: ReadOptions) -> None:
    """Put each optimizer's `state_dict()` in `state` into `contents.optimizers`, and all else into `contents.rest`."""
    found = [key for key, value in state.items() if is_optimizer(value)]
    names = {key: OPTIMIZER if len(found) == 1 and OPTIMIZER not in state else str(key) for key in found}
    numbered = [names[key] for key in found if not saved_names(state[key])]
    check_user_names(options.parameter_names, list(names.values()), numbered, contents.url)
    contents.rest |= {key: value for key, value in state.items() if key not in names}
    for key, name in names.items():
        if (elsewhere := _of_other_modules(state[key], contents)) is not None:
            contents.rest[name] = elsewhere
            continue
        optimizer = contents.optimizers[name] = optimizer_of(state[key], name, contents, options.names_for(name))
        mark_own_masters(contents.originals, name, optimizer)
        # Master weights that were saved beside the optimizer go into its slots.
        masters = contents.rest.get(masters_key(name), {})
        if is_module_state(masters) and masters.keys() <= {*optimizer.slots, *contents.model} and optimizer.is_named:
            for parameter, master in contents.rest.pop(masters_key(name)).items():
                optimizer.slots.setdefault(parameter, {})[MASTER] = master


def _of_other_modules(saved: Mapping[Any, Any], contents: Contents) -> StateLevel | None:
    """If the optimizer's named parameters are not all the model's, return it in manifest form for `Contents.rest`."""
    if not (own := saved_names(saved)):
        return None
    names = _names_in_model(own, contents) if contents.model else None
    if names is not None and not _shape_mismatch(_with_names(saved, names), contents.weights):
        return None
    held = {name_of(path): (path, tensor) for path, tensor in tensors_in({**contents.rest, MODEL: contents.model})}
    weights = {name: tensor for name, (_, tensor) in held.items()}
    modules = [key for key, value in contents.rest.items() if is_module_state(value)]
    choices = [own, *([name_of((key, name)) for name in own] for key in modules)]
    present = (one for one in choices if weights.keys() >= {*one})
    fitting = [one for one in present if not _shape_mismatch(_with_names(saved, one), weights)]
    if len(fitting) != 1:
        return None
    paths: dict[str, Path] = {name: held[name][0] for name in fitting[0]}
    return to_manifest_form(_with_names(saved, fitting[0]), paths)


def is_module_state(value: Any) -> bool:
    return isinstance(value, dict) and any(isinstance(item, Tensor) for item in value.values())


def name_numbered(contents: Contents, options: ReadOptions) -> None:
    """Apply the user's `parameter_names` to the optimizers whose parameters are only numbered."""
    if (given := options.parameter_names) is None:
        return
    numbered = [key for key, optimizer in contents.optimizers.items() if not optimizer.is_named]
    check_user_names(given, list(contents.optimizers), numbered, contents.url)
    for key in numbered:
        if names := options.names_for(key):
            contents.optimizers[key] = _apply_user_names(contents.optimizers[key], key, contents, names)


def check_user_names(given: object, keys: Sequence[str], numbered: Sequence[str], url: str) -> None:
    """Raise if the user's `parameter_names` name an unknown optimizer, or are one list for several `numbered` ones."""
    if isinstance(given, Mapping):
        if keys and (unknown := [key for key in given if key not in keys]):
            raise UsageError(f"{url} has no optimizer {unknown[0]!r} to name the parameters of; it has {some_of(keys)}")
    elif given and numbered[1:]:
        raise UsageError(f"{url} has the optimizers {some_of(numbered)}; give a JSON object with a list for each")


def _apply_user_names(optimizer: SavedOptimizer, key: str, contents: Contents, given: Sequence[str]) -> SavedOptimizer:
    before = [name for group in optimizer.groups for name in group.parameters]
    if len(given) != len(before) or len(set(given)) != len(before):
        raise UsageError(f"{key} in {contents.url} has {len(before)} parameters, and needs as many different names")
    if (names := _names_in_model(given, contents)) is None:
        unknown = next(name for name in bare_names(given).values() if name not in contents.model)
        raise MismatchError(
            f"{key} in {contents.url} is given the parameter {unknown[:200]!r}, which the model lacks"
            f"{did_you_mean(unknown, contents.model)}"
        )
    after = dict(zip(before, names, strict=True))
    groups = with_parameter_names(optimizer.groups, after)
    named = SavedOptimizer({after[name]: slots for name, slots in optimizer.slots.items()}, groups, optimizer.extra)
    if fault := _shape_mismatch(named, contents.weights):
        raise MismatchError(f"{name_of((key, fault))}; list the names in the optimizer's order, group after group")
    return named


def _names_in_model(names: Sequence[str], contents: Contents) -> list[str] | None:
    """The model's names for these parameters, with or without wrapper prefixes; None if the model lacks one."""
    if all(name in contents.model for name in names):
        return list(names)
    bare = list(bare_names(names).values())
    return bare if not contents.model or all(name in contents.model for name in bare) else None


def _shape_mismatch(optimizer: SavedOptimizer, weights: Mapping[str, Tensor]) -> str | None:
    """Describe the first moment whose shape is not its parameter's. Other slots may be factored or quantised."""
    for name, slots in optimizer.slots.items():
        moments = [slots.get(slot) for slot in ("exp_avg", "momentum_buffer", "square_avg", "sum")]
        for _, moment in tensors_in(moments):
            if name in weights and moment.shape != weights[name].shape:
                return f"{name} has shape {list(moment.shape)}, and the parameter {list(weights[name].shape)}"
    return None


def slots_of(saved: Mapping[Key, Any]) -> dict[Key, Any]:
    """Copy a parameter's slots with `step` as a tensor. Older and fused optimizers save an int, which torch refuses."""
    return {name: step_tensor(v) if name == STEP and type(v) in (int, float) else v for name, v in saved.items()}


def masters_key(optimizer_key: Key) -> str:
    """The top-level key under which torch's formats keep an optimizer's master weights."""
    return f"{optimizer_key}_{MASTER}"


def mark_own_masters(originals: dict[Path, Entry], key: str, optimizer: SavedOptimizer) -> None:
    """Record that the optimizer updates its `master` slots itself, so that writers keep them among its slots."""
    is_named = optimizer.is_named
    for name, slots in optimizer.slots.items():
        if isinstance(own := slots.get(MASTER), Tensor):
            path, parameter = (key, name, MASTER), name_of((MODEL, name)) if is_named else name
            originals[path] = TensorEntry(path=path, parameter=parameter, dtype=own.dtype, shape=own.shape)


def state_dict_of(optimizer: SavedOptimizer, *, by_name: bool = False) -> dict[Any, Any]:
    """Build a `state_dict()` with `param_names`. With `by_name` it is keyed as in torch.distributed.checkpoint."""
    groups, is_named = merged_groups(optimizer), optimizer.is_named
    names = dict.fromkeys(name for group in groups for name in group.parameters)
    ids: dict[str, Any] = {name: name if by_name and is_named else number for number, name in enumerate(names)}
    packed = [group.options | {"params": [ids[name] for name in group.parameters]} for group in groups]
    if is_named:
        packed = [one | {"param_names": list(group.parameters)} for one, group in zip(packed, groups, strict=True)]
    order = [name for name in {**names, **optimizer.slots} if name in optimizer.slots]
    state = {ids.get(name, name): dict(optimizer.slots[name]) for name in order}
    return {**optimizer.extra, "state": state | optimizer.extra.get("state", {}), GROUPS_KEY: packed}


def merged_groups(optimizer: SavedOptimizer) -> list[ParamGroup]:
    """The parameter groups in order, with those of different pipeline stages merged where their options agree."""
    merged: list[ParamGroup] = []
    for group in sorted(optimizer.groups, key=lambda group: group.index):
        candidates = (one for one in merged if one.index == group.index and same_options(one.options, group.options))
        if (target := next(candidates, None)) is None:
            merged.append(target := ParamGroup(group.index, [], group.options, group.kind))
        target.parameters = list(dict.fromkeys([*target.parameters, *group.parameters]))
    return merged


def same_options(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    return first.keys() == second.keys() and all(_comparable(first[key]) == _comparable(second[key]) for key in first)


def _comparable(option: Any) -> Any:
    if isinstance(option, list | tuple):
        return [_comparable(item) for item in option]
    return scalar_of(option) if isinstance(option, Tensor) and option.numel == 1 else option


def _ids_of(saved: Mapping[Any, Any]) -> list[Any]:
    """The parameters' ids, group after group. If no groups were saved, the ids are the keys of the state."""
    groups = saved[GROUPS_KEY]
    return [one for group in groups for one in group["params"]] if groups else list(saved["state"])
