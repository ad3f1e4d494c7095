"""Joins and names the ranks' raw `optimizer.state_dict()`s.

verl gives the optimizer `model.parameters()`, frozen ones too, so its entries follow the order of the model's file.
An entry is a parameter, or under FSDP1 without `use_orig_params` a flat unit. Names are given only if the number of
entries and the size of each agree with the model.
"""

from collections.abc import Mapping, Sequence
from copy import copy
from math import prod
from typing import Any

from waypost.errors import MismatchError, UnsupportedError
from waypost.reshard.files.rank_shards import RankShard
from waypost.reshard.formats.joined_ranks import ByRank, RankJoiner, agreed
from waypost.reshard.formats.verl import units
from waypost.reshard.formats.verl.layout import RoleLayout, is_adapter
from waypost.reshard.model.arithmetic import refuse_duplicates, replicated
from waypost.reshard.model.containers import tensors_in
from waypost.reshard.model.contents import Contents, SavedOptimizer
from waypost.reshard.model.optimizer_states import is_optimizer, optimizer_of, saved_names
from waypost.reshard.model.options import ReadOptions
from waypost.reshard.model.tensors import Tensor, concat
from waypost.reshard.spec.param_state import equal_values
from waypost.universal_format.manifest import GROUPS_KEY

_Slots = dict[Any, Any]


def read_optimizer(ranks: ByRank, key: str, role: Contents, layout: RoleLayout, options: ReadOptions) -> SavedOptimizer:
    """The optimizer of `role.model`. What its sizes show of the run's settings is recorded in `layout`."""
    if strays := [where for where, saved in ranks if not is_optimizer(saved)]:
        raise UnsupportedError(f"{strays[0]} is no state_dict() of one of torch's optimizers")
    groups = agreed([(where, saved[GROUPS_KEY]) for where, saved in ranks], f"{key}/{GROUPS_KEY}")
    ids = [one for group in groups for one in group["params"]]
    entries = {one: [(where, saved.get("state", {}).get(one, {})) for where, saved in ranks] for one in ids}
    parameters = units.distinct(layout.parameters or [], role.weights)
    given = options.names_for(key) or saved_names(ranks[0][1])
    if len(ids) > len(given or parameters) and len(groups) == 1 and all(map(is_adapter, role.model)):
        layout.absent = [at for at, one in enumerate(ids) if not any(slots for _, slots in entries[one])]
        entries = {one: held for one, held in entries.items() if any(slots for _, slots in held)}
        groups = [groups[0] | {"params": list(entries)}]
    saved = {**ranks[0][1], GROUPS_KEY: groups}
    slots = [slot for held in entries.values() for _, own in held for slot in own.values()]
    if any(not isinstance(slot, Tensor) and any(tensors_in(slot)) for slot in slots):
        raise UnsupportedError(f"{key} has slots with tensors inside them, as when quantised, so they cannot be joined")
    if any(isinstance(slot, RankShard) for slot in slots) or layout.strategy == "fsdp2":
        if ranks[1:] and any(_is_elementwise(slot) and not isinstance(slot, RankShard) for slot in slots):
            raise UnsupportedError(f"{key} has slots that are no DTensors, as when quantised, so they cannot be joined")
        layout.strategy, joiner = "fsdp2", RankJoiner(role)
        state = {one: joiner.join(held, (key, one)) for one, held in entries.items()}
        sizes = [_size_of(own) for own in state.values()]
    else:
        layout.strategy = "fsdp" if slots else layout.strategy
        shards = _shard_count(layout)
        refuse_duplicates({where: [slot for _, slot in tensors_in(own.get("state"))] for where, own in ranks[:shards]})
        state = {one: _joined_pieces(held, shards, f"{key}/{one}") for one, held in entries.items()}
        pieces = [[_size_of(own) or 0 for _, own in held[:shards]] for held in entries.values()]
        sizes = [_size_of(own) for own in state.values()]
        if len(groups) == 1 and (found := _find_units(parameters, role, pieces, layout, options.settings.get("wrap"))):
            return _from_units(found, saved, list(state.values()), key, role)
    # With several groups, the order is not the model's.
    names = list(given) or (parameters if len(groups) == 1 and _fits(parameters, sizes, role.weights) else [])
    if layout.strategy != "fsdp2" and len(names) == len(state):
        shapes = {one: getattr(role.model.get(name), "shape", None) for one, name in zip(state, names, strict=True)}
        state = {one: _reshaped(own, shapes[one]) for one, own in state.items()}
        if layout.strategy == "fsdp":
            layout.use_orig_params = True
            _find_alignment(
                parameters, role, dict(zip(names, pieces, strict=True)), layout, options.settings.get("wrap")
            )
    saved["state"] = {one: own for one, own in state.items() if own}
    if names or layout.strategy == "fsdp2" or len(state) >= len(parameters):
        return optimizer_of(saved, key, role, names)
    if options.settings.get("wrap") is not None:
        raise MismatchError(f"the {len(state)} flat parameters of {key} in {role.url} do not have the sizes of wrap's")
    # The usual note would ask for a name for each entry, which a flat parameter does not have.
    optimizer = optimizer_of(saved, key, Contents("", role.url), None)
    optimizer.is_ambiguous = True
    buffers = "; unsharded files do not mark buffers either, so give --set parameters=FILE if the model has any"
    role.note(
        f"{key} has {len(state)} of FSDP1's flat parameters, and their sizes do not show which modules were wrapped, "
        f"so they are #0 to #{len(state) - 1}; name those modules, as in --set 'wrap=model.layers.*.mlp,lm_head'"
        + (buffers if _shard_count(layout) == 1 else "")
    )
    return optimizer


def _shard_count(layout: RoleLayout) -> int:
    assert layout.world_size
    return layout.world_size if layout.fsdp_size < 0 else layout.fsdp_size


def _is_elementwise(slot: Any) -> bool:
    return isinstance(slot, Tensor) and bool(slot.shape)


def _size_of(slots: _Slots) -> int | None:
    """The number of elements in a parameter's largest slot. None if it has no such slot, as when it is frozen."""
    return max((slot.numel for slot in slots.values() if _is_elementwise(slot)), default=None)


def _fits(names: Sequence[str], sizes: Sequence[int | None], weights: Mapping[str, Tensor]) -> bool:
    pairs = zip(names, sizes, strict=False)
    return len(names) == len(sizes) and all(size in (None, weights[name].numel) for name, size in pairs)


def _joined_pieces(ranks: ByRank, shards: int, what: str) -> _Slots:
    """One entry's slots under FSDP1: the ranks' flat pieces end to end. A rank with no piece may have no slots."""
    joined = {}
    for kind in dict.fromkeys(kind for _, slots in ranks for kind in slots):
        held = [(where, slots[kind]) for where, slots in ranks if kind in slots]
        if not all(_is_elementwise(slot) for _, slot in held):
            if kind != "step" and not all(equal_values(held[0][1], slot) for _, slot in held):
                raise UnsupportedError(f"{what}/{kind} is computed from each rank's piece, so it cannot be joined")
            joined[kind] = agreed(held, f"{what}/{kind}")
            continue
        copies = ([(where, slots[kind]) for where, slots in ranks[at::shards] if kind in slots] for at in range(shards))
        joined[kind] = concat([replicated(some, f"{what}/{kind}").flatten() for some in copies if some])
    if len({slot.numel for slot in joined.values() if _is_elementwise(slot)}) > 1:
        raise UnsupportedError(
            f"the slots of {what} differ in size, as those of a quantised or factored optimizer do, so they belong to "
            "each rank's piece and cannot be joined"
        )
    return joined


def _reshaped(slots: _Slots, shape: Any) -> _Slots:
    def fits(slot: Any) -> bool:
        return _is_elementwise(slot) and shape is not None and slot.numel == prod(shape)

    return {kind: slot.reshape(shape) if fits(slot) else slot for kind, slot in slots.items()}


def _find_units(
    parameters: list[str], role: Contents, pieces: list[list[int]], layout: RoleLayout, wrap: Any
) -> list[list[str]] | None:
    """The flat parameters that have exactly these pieces, unless there are none or several ways to get them."""
    weights, shards = role.weights, _shard_count(layout)

    def fits(unit: list[str], sizes: list[int]) -> bool:
        return not any(sizes) or {*sizes} == {units.spans_of(unit, weights, shards)[1]}

    for some in units.candidates(parameters, wrap) if len(pieces) <= len(parameters) else ():
        fitting: dict[object, tuple[units.Modules, list[list[str]]]] = {}
        for wrapped in some:
            found = units.units_of(parameters, wrapped)
            if len(found) == len(pieces) and all(map(fits, found, pieces)):
                trained = tuple(tuple(unit) for unit, sizes in zip(found, pieces, strict=True) if any(sizes))
                fitting.setdefault(trained, (wrapped, found))
        if len(fitting) > 1:
            return None
        for wrapped, found in fitting.values():
            layout.strategy, layout.wrapped, layout.wrap = "fsdp", wrapped, wrap
            return found
    return None


def _from_units(
    found: list[list[str]], saved: dict[Any, Any], flat: list[_Slots], key: str, role: Contents
) -> SavedOptimizer:
    """The optimizer that the model would have without FSDP: one entry for each parameter, in the model's order."""
    weights, state = role.weights, {}
    for unit, slots in zip(found, flat, strict=True):
        for name, span in units.spans_of(unit, weights, 1)[0].items():
            # Each parameter gets a step counter of its own, or an optimizer would advance it once for each of them.
            state[name] = {
                kind: slot.narrow(0, span.start, span.stop).reshape(weights[name].shape)
                if _is_elementwise(slot)
                else copy(slot)
                for kind, slot in slots.items()
            }
    names = [name for name in weights if name in state]
    group = {option: value for option, value in saved[GROUPS_KEY][0].items() if option != "param_names"}
    named = {"state": {name: state[name] for name in names if state[name]}, GROUPS_KEY: [group | {"params": names}]}
    return optimizer_of(saved | named, key, role, None)


def _find_alignment(
    parameters: list[str], role: Contents, pieces: dict[str, list[int]], layout: RoleLayout, wrap: Any
) -> None:
    """With `use_orig_params`, find the units and the padding that cut each parameter into these pieces."""
    weights, shards = role.weights, _shard_count(layout)

    def fits(unit: list[str], dtype: str) -> bool:
        spans, size = units.spans_of(unit, weights, shards, dtype)
        return all(
            pieces[name] == [stop - start for start, stop in (units.share_of(span, size, at) for at in range(shards))]
            for name, span in spans.items()
            if any(pieces.get(name, ()))
        )

    for wrapped in (wrapped for some in units.candidates(parameters, wrap) for wrapped in some):
        for dtype in ("bfloat16", "float32"):
            if all(fits(unit, dtype) for unit in units.units_of(parameters, wrapped)):
                layout.wrapped, layout.wrap, layout.param_dtype = wrapped, wrap, dtype
                return
