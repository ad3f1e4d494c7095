"""An optimizer's `state_dict()`, in and out."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from waypost.errors import MismatchError, UsageError, did_you_mean, some_of
from waypost.reshard.model.arithmetic import scalar_of, step_tensor
from waypost.reshard.model.contents import MASTER, MODEL, STEP, Contents, Group, Optimizer, tensors_in
from waypost.reshard.model.entries import shape_of_slots
from waypost.reshard.model.options import ReadOptions
from waypost.reshard.model.tensors import Tensor
from waypost.universal_format.manifest import GROUPS_KEY, Entry, Key, Path, TensorEntry, name_of

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def plain_names(names: Sequence[str]) -> dict[str, str]:
    """From each saved name to the one that the bare model has."""
    found = [".".join(part for part in name.split(".") if part not in _WRAPPERS) for name in names]
    while found and all(name.startswith("module.") for name in found):  # DDP
        found = [name.removeprefix("module.") for name in found]
    return dict(zip(names, found if len(set(found)) == len(found) else names, strict=True))


def is_optimizer(value: Any) -> bool:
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


def own_names(saved: Mapping[Any, Any]) -> list[str]:
    """The names of its parameters in order, if the `state_dict()` itself gives them all."""
    ids = _ids_of(saved)
    lists = [group.get("param_names") for group in saved[GROUPS_KEY]]
    for names in (ids, [name for listed in lists if isinstance(listed, list) for name in listed]):
        if all(type(name) is str for name in names) and len(set(names)) == len(ids):
            return names
    return []


def optimizer_of(saved: Mapping[Any, Any], key: str, contents: Contents, given: Sequence[str] | None) -> Optimizer:
    """From a plain `state_dict()` whose parameters are names or numbers. `given` names the numbers, in order."""
    own, count = own_names(saved), len(_ids_of(saved))
    if own:
        names = names_in_model(own, contents)
        if names is not None and not misfit(optimizer := with_names(saved, names), contents.weights):
            return optimizer
        if not given:
            contents.note(f"{key} calls its parameters {some_of(own)}, which do not all fit the model")
            if names is None and own == _ids_of(saved):  # it has no numbers to fall back on
                return with_names(saved, own)
    optimizer = with_names(saved, [f"#{position}" for position in range(count)])
    if given:
        return renamed(optimizer, key, contents, given)
    optimizer.is_ambiguous = _is_ambiguous(optimizer, contents.weights)
    if count:
        contents.note(
            f"{key} numbers its parameters and the files do not say which is which, so they are #0 to "
            f"#{count - 1}; to name them, give --parameter-names a JSON list of the names, group after group"
        )
    return optimizer


def _is_ambiguous(optimizer: Optimizer, weights: Mapping[str, Tensor]) -> bool:
    """Whether numbered state could go to another parameter than its own, with no difference in shape to show it."""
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


def with_names(saved: Mapping[Any, Any], names: Sequence[str]) -> Optimizer:
    name_of_id = dict(zip(_ids_of(saved), names, strict=True))
    state = saved.get("state", {})
    optimizer = Optimizer({name_of_id[one]: slots_of(slots) for one, slots in state.items() if one in name_of_id})
    for index, group in enumerate(saved[GROUPS_KEY]):
        options = {name: value for name, value in group.items() if name not in ("params", "param_names")}
        optimizer.groups.append(Group(index, [name_of_id[one] for one in group["params"]], options))
        _count_by_parameter(optimizer, optimizer.groups[-1])
    optimizer.extra = {name: value for name, value in saved.items() if name not in ("state", GROUPS_KEY)}
    if loose := {one: slots for one, slots in state.items() if one not in name_of_id}:
        optimizer.extra["state"] = loose
    return optimizer


def name_numbered(contents: Contents, reading: ReadOptions) -> None:
    """Give the user's names to the optimizers that have none."""
    if (given := reading.parameter_names) is None:
        return
    numbered = [key for key, optimizer in contents.optimizers.items() if not optimizer.is_named]
    check_given(given, list(contents.optimizers), numbered, contents.url)
    for key in numbered:
        if names := reading.names_for(key):
            contents.optimizers[key] = renamed(contents.optimizers[key], key, contents, names)


def check_given(given: object, keys: Sequence[str], numbered: Sequence[str], url: str) -> None:
    if isinstance(given, Mapping):
        if keys and (unknown := [key for key in given if key not in keys]):
            raise UsageError(f"{url} has no optimizer {unknown[0]!r} to name the parameters of; it has {some_of(keys)}")
    elif given and numbered[1:]:
        raise UsageError(f"{url} has the optimizers {some_of(numbered)}; give a JSON object with a list for each")


def renamed(optimizer: Optimizer, key: str, contents: Contents, given: Sequence[str]) -> Optimizer:
    before = [name for group in optimizer.groups for name in group.parameters]
    if len(given) != len(before) or len(set(given)) != len(before):
        raise UsageError(f"{key} in {contents.url} has {len(before)} parameters, and needs as many different names")
    if (names := names_in_model(given, contents)) is None:
        unknown = next(name for name in plain_names(given).values() if name not in contents.model)
        raise MismatchError(
            f"{key} in {contents.url} is given the parameter {unknown[:200]!r}, which the model lacks"
            f"{did_you_mean(unknown, contents.model)}"
        )
    after = dict(zip(before, names, strict=True))
    groups = [Group(g.index, [after[name] for name in g.parameters], g.options, g.kind) for g in optimizer.groups]
    named = Optimizer({after[name]: slots for name, slots in optimizer.slots.items()}, groups, optimizer.extra)
    if fault := misfit(named, contents.weights):
        raise MismatchError(f"{name_of((key, fault))}; list the names in the optimizer's order, group after group")
    return named


def names_in_model(names: Sequence[str], contents: Contents) -> list[str] | None:
    if all(name in contents.model for name in names):
        return list(names)
    bare = list(plain_names(names).values())
    return bare if not contents.model or all(name in contents.model for name in bare) else None


def misfit(optimizer: Optimizer, weights: Mapping[str, Tensor]) -> str | None:
    """A parameter whose moments have another shape. Other slots may be factored or quantised."""
    for name, slots in optimizer.slots.items():
        moments = [slots.get(slot) for slot in ("exp_avg", "momentum_buffer", "square_avg", "sum")]
        for _, moment in tensors_in(moments):
            if name in weights and moment.shape != weights[name].shape:
                return f"{name} has shape {list(moment.shape)}, and the parameter {list(weights[name].shape)}"
    return None


def slots_of(saved: Mapping[Key, Any]) -> dict[Key, Any]:
    """Older optimizers and fused ones count steps in an int, which torch's own no longer take."""
    return {name: step_tensor(v) if name == STEP and type(v) in (int, float) else v for name, v in saved.items()}


def masters_key(optimizer_key: Key) -> str:
    """The top-level key under which torch's formats keep an optimizer's master weights."""
    return f"{optimizer_key}_{MASTER}"


def mark_own_masters(originals: dict[Path, Entry], key: str, optimizer: Optimizer) -> None:
    """Record that the optimizer updates its `master` slots itself, so that writers keep them among its slots."""
    is_named = optimizer.is_named
    for name, slots in optimizer.slots.items():
        if isinstance(own := slots.get(MASTER), Tensor):
            path, parameter = (key, name, MASTER), name_of((MODEL, name)) if is_named else name
            originals[path] = TensorEntry(path=path, parameter=parameter, dtype=own.dtype, shape=own.shape)


def state_dict_of(optimizer: Optimizer, *, by_name: bool = False) -> dict[Any, Any]:
    """As `torch.optim` has it, with `param_names`; or `by_name`, as torch.distributed.checkpoint has it."""
    groups, is_named = merged_groups(optimizer), optimizer.is_named
    names = dict.fromkeys(name for group in groups for name in group.parameters)
    ids: dict[str, Any] = {name: name if by_name and is_named else number for number, name in enumerate(names)}
    packed = [group.options | {"params": [ids[name] for name in group.parameters]} for group in groups]
    if is_named:
        packed = [one | {"param_names": list(group.parameters)} for one, group in zip(packed, groups, strict=True)]
    order = [name for name in {**names, **optimizer.slots} if name in optimizer.slots]
    state = {ids.get(name, name): dict(optimizer.slots[name]) for name in order}
    return {**optimizer.extra, "state": state | optimizer.extra.get("state", {}), GROUPS_KEY: packed}


def merged_groups(optimizer: Optimizer) -> list[Group]:
    """In order, and with those of different pipeline stages as one where they agree."""
    merged: list[Group] = []
    for group in sorted(optimizer.groups, key=lambda group: group.index):
        twins = (other for other in merged if other.index == group.index and same_options(other.options, group.options))
        if (twin := next(twins, None)) is None:
            merged.append(twin := Group(group.index, [], group.options, group.kind))
        twin.parameters = list(dict.fromkeys([*twin.parameters, *group.parameters]))
    return merged


def same_options(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    return first.keys() == second.keys() and all(_comparable(first[key]) == _comparable(second[key]) for key in first)


def _comparable(option: Any) -> Any:
    if isinstance(option, list | tuple):
        return [_comparable(item) for item in option]
    return scalar_of(option) if isinstance(option, Tensor) and option.numel == 1 else option


def _ids_of(saved: Mapping[Any, Any]) -> list[Any]:
    """Where no groups were recorded, the state goes by name."""
    groups = saved[GROUPS_KEY]
    return [one for group in groups for one in group["params"]] if groups else list(saved["state"])


def _count_by_parameter(optimizer: Optimizer, group: Group) -> None:
    """FusedAdam counts steps in the group, and torch's optimizers look beside the moments."""
    lacking = [slots for name in group.parameters if (slots := optimizer.slots.get(name)) and STEP not in slots]
    if lacking and type(count := _comparable(group.options.get(STEP))) in (int, float):
        for slots in lacking:
            slots[STEP] = step_tensor(count)
