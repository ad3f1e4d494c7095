"""Cuts one role's model and optimizer into what each rank of a verl job loads."""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import lru_cache, partial
from typing import Any

from waypost.errors import UnsupportedError, some_of
from waypost.reshard.files.shard_pickles import DTensors, ShardedTensors
from waypost.reshard.formats.verl import units
from waypost.reshard.formats.verl.layout import RoleLayout
from waypost.reshard.model.containers import tensors_in
from waypost.reshard.model.tensors import Tensor, concat
from waypost.reshard.spec.param_state import equal_values
from waypost.universal_format.manifest import GROUPS_KEY

WEIGHTS_ALONE = "to convert the weights alone, add --only model"
_Slots = dict[Any, Any]
# One of the optimizer's entries. It takes a rank, and returns the slots that this rank has of it.
_Entry = Callable[[int], _Slots]


class ShardedRole:
    """A model, and its optimizer's `state_dict()` keyed by name, under a complete `layout`."""

    def __init__(self, model: Mapping[str, Any], optimizer: Mapping[Any, Any] | None, layout: RoleLayout) -> None:
        assert layout.world_size
        self._model, self._optimizer, self._layout = model, optimizer, layout
        self._shards = layout.world_size if layout.fsdp_size < 0 else layout.fsdp_size
        self._cutter_of = lru_cache(1)(partial(self._cutter, world_size=layout.world_size))
        self._parameters = {id(model[name]) for name in layout.parameters or ()}
        if scalars := [name for name in layout.parameters or () if not model[name].shape]:
            raise UnsupportedError(f"FSDP cannot shard {some_of(scalars)}, a parameter with no axis")
        self._groups = self._entries_by_group(optimizer) if optimizer else []

    def model_of(self, rank: int) -> dict[str, Any]:
        cut = {id(value): value for value in self._model.values()}
        cut |= {key: self._cutter_of(rank)(cut[key]) for key in self._parameters}
        return OrderedDict((name, cut[id(value)]) for name, value in self._model.items())

    def optimizer_of(self, rank: int) -> dict[Any, Any]:
        assert self._optimizer
        state: dict[int, _Slots] = {}
        groups, count = [], 0
        for group, entries in zip(self._optimizer[GROUPS_KEY], self._groups, strict=True):
            ids = list(range(count, count := count + len(entries)))
            state |= {one: slots for one, entry in zip(ids, entries, strict=True) if (slots := entry(rank))}
            groups.append({key: value for key, value in group.items() if key != "param_names"} | {"params": ids})
        return {**self._optimizer, "state": state, GROUPS_KEY: groups}

    def _cutter(self, rank: int, world_size: int) -> Callable[[Tensor], Any]:
        if self._layout.strategy == "fsdp" and self._shards == 1:
            return lambda whole: whole  # FSDP1 turns sharding off, and loads whole tensors
        if not self._layout.device_mesh:
            return ShardedTensors(rank, world_size)
        device = self._layout.device or "cuda"
        if self._shards == world_size:
            return DTensors(rank, (world_size,), ("fsdp",), device)
        return DTensors(rank, (world_size // self._shards, self._shards), ("ddp", "fsdp"), device)

    def _entries_by_group(self, optimizer: Mapping[Any, Any]) -> list[list[_Entry]]:
        state, layout, listed = optimizer["state"], self._layout, [group["params"] for group in optimizer[GROUPS_KEY]]
        for name, slots in state.items():
            for path, slot in tensors_in(slots):
                if path[1:] or slot.shape not in ((), self._model[name].shape):
                    raise UnsupportedError(
                        f"{path[0]} of {name} lacks the parameter's shape, so FSDP cannot cut it; {WEIGHTS_ALONE}"
                    )
        if layout.strategy == "fsdp2":
            groups = [[self._by_rows(state.get(name, {})) for name in names] for names in listed]
        else:
            found = units.units_of(units.distinct(layout.parameters or [], self._model), layout.wrapped or frozenset())
            if layout.use_orig_params:
                pieces = {name: entry for unit in found for name, entry in self._pieces(unit, state).items()}
                groups = [[pieces[name] for name in names] for names in listed]
            elif listed[1:]:
                raise UnsupportedError("FSDP1's flat parameters are in one group; add --to-set use_orig_params=true")
            else:
                groups = [[self._flat(unit, state) for unit in found]]
        for position in layout.absent:
            groups[0].insert(position, lambda _: {})
        return groups

    def _by_rows(self, slots: _Slots) -> _Entry:
        return lambda rank: _mapped(slots, self._cutter_of(rank))

    def _pieces(self, unit: Sequence[str], state: Mapping[str, _Slots]) -> dict[str, _Entry]:
        """With `use_orig_params`, a rank has state for the part of each parameter that is in its share."""
        spans, size = units.spans_of(unit, self._model, self._shards, self._layout.param_dtype)

        def entry(name: str) -> _Entry:
            def slots_of(rank: int) -> _Slots:
                start, stop = units.share_of(spans[name], size, rank % self._shards)
                slots = state.get(name, {}) if stop > start else {}
                # Unsharded parameters keep their shapes.
                return _mapped(slots, lambda slot: slot.flatten().narrow(0, start, stop) if self._shards > 1 else slot)

            return slots_of

        return {name: entry(name) for name in unit}

    def _flat(self, unit: Sequence[str], state: Mapping[str, _Slots]) -> _Entry:
        held = [state.get(name, {}) for name in unit]
        outlines = [_mapped(slots, lambda slot: slot.dtype) for slots in held]
        if odd := [
            name for name, outline in zip(unit, outlines, strict=True) if not equal_values(outline, outlines[0])
        ]:
            raise UnsupportedError(
                f"FSDP1 steps {unit[0]} and {odd[0]} as one flat parameter, but they have had different steps, as when "
                "one is frozen; add --to-set use_orig_params=true, or name the wrapped modules with --to-set wrap="
            )
        size, flat = units.spans_of(unit, self._model, self._shards)[1], dict(held[0])
        for kind in (kind for kind, slot in held[0].items() if isinstance(slot, Tensor) and slot.shape):
            flat[kind] = concat([slots[kind].flatten() for slots in held]).pad(0, size * self._shards)

        def slots_of(rank: int) -> _Slots:
            start = rank % self._shards * size
            return _mapped(flat, lambda slot: slot.narrow(0, start, start + size))

        return slots_of


def _mapped(slots: _Slots, cut: Callable[[Tensor], Any]) -> _Slots:
    """The slots with each elementwise one cut. A scalar is copied, since two entries must not share a step counter."""
    return {
        kind: slot if not isinstance(slot, Tensor) else cut(slot) if slot.shape else copy(slot)
        for kind, slot in slots.items()
    }
