"""From a state to its leaves: the tensors and plain values that a checkpoint names.

A container that holds only plain values is one leaf. Any other becomes a "shell", which records its type,
and a leaf for each item. This runs on the training thread at every save, so it does no more than it must.
"""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from msgspec import Struct
from msgspec.structs import replace
from torch import nn
from torch.utils.data import DataLoader

from waypost.checkpoint.markers import PerRank, RankIndependent
from waypost.checkpoint.state import composites, flat, statefuls
from waypost.checkpoint.state.placement import Placement, Placer, ShardedOriginals, is_ordinary, is_shard
from waypost.checkpoint.state.statefuls import OptimizerState, is_parameter
from waypost.checkpoint.state.values import Child, NotPlain, SparseShell, encode_value
from waypost.checkpoint.torch_compat import quantised
from waypost.checkpoint.torch_compat.modules import fast_state_dict
from waypost.checkpoint.torch_compat.optimizers import is_capturable_by_compile
from waypost.checkpoint.torch_compat.tensors import address_of, is_dtensor, sparse_parts
from waypost.errors import StateError, UsageError
from waypost.reshard.model.contents import MASTER
from waypost.universal_format import objects
from waypost.universal_format.layout import Sharing
from waypost.universal_format.manifest import (
    DESCRIPTION_KEY,
    DTYPES,
    EXTRA_KEY,
    GROUPS_KEY,
    MASTER_ORIGIN,
    MAX_DEPTH,
    Path,
    name_of,
)
from waypost.universal_format.optimizer_groups import GroupRecord

NUMPY_ORIGIN = "numpy"
MAPPINGS = (dict, OrderedDict, defaultdict)
SEQUENCES = (list, tuple, deque)
# Looking a member up in its enum takes as long as making a leaf.
_OWN, _EQUAL, _COMPARED = Sharing.OWN, Sharing.EQUAL, Sharing.COMPARED


class Scope(Struct, frozen=True, gc=False):
    """What the markers and optimizers around a value say about it."""

    # Under `PerRank`: each rank saves and restores its own.
    own: bool = False
    # Under `RankIndependent`, or a buffer: ranks may differ, and any rank's value can be restored.
    portable: bool = False
    # For optimizer state: the name of its parameter.
    parameter: str | None = None


class Leaf(Struct, gc=False):
    """One tensor or plain value of a state, which becomes one entry of the checkpoint."""

    path: Path
    sharing: Sharing
    scope: Scope
    # The local tensor, or None for a value.
    tensor: torch.Tensor | None = None
    placement: Placement | None = None
    # Whether only an optimizer's step writes to it.
    stepped: bool = False
    origin: str | None = None
    alias_of: Path | None = None
    value: Any = None
    # The tensor as the program holds it, which for an inner tensor is the quantised one. A write to a DTensor
    # changes its version, and not its local tensor's.
    live: torch.Tensor | None = None
    # For a DTensor outside modules and optimizers: a parameter that is laid out as it is, or "".
    like: str | None = None
    # Whether it is a module's parameter or buffer.
    in_module: bool = False
    # Why its optimizer can write to it without running the step hooks that wait for the copy; None if it cannot.
    unfenced: str | None = None
    # Its bytes are 4-bit codes, whatever its dtype says, and so may look like NaN.
    packed: bool = False


class WalkedState:
    """The leaves of an earlier walk. In a state it stands for the objects that were walked, which may be gone."""

    def __init__(self, leaves: list[Leaf]) -> None:
        self.leaves = leaves


def checked_state(state: Any) -> Any:
    if not isinstance(state, Mapping):
        raise UsageError(f'state must be a dict such as {{"model": model}}, not a {type(state).__name__}')
    return state


class StateWalk:
    """Flattens `state` into `leaves`. No tensor is copied."""

    def __init__(self, state: Mapping[Any, Any], placer: Placer) -> None:
        self.leaves: list[Leaf] = []
        # The parameters that the optimizers train and the state lacks, each with its optimizer's path.
        self._unlisted_parameters: list[tuple[Path, torch.Tensor]] = []
        self._placer, self._originals = placer, ShardedOriginals()
        self._loose_dtensors: list[Leaf] = []
        # By the tensor's id, which is not used again while the leaf holds the tensor.
        self._seen: dict[int, Leaf] = {}
        self._views: dict[object, Leaf] = {}
        self._modules: dict[Path, nn.Module] = {}
        self._statefuls: set[int] = set()
        self._optimizers: list[tuple[Any, OptimizerState, Path, Scope]] = []
        # For each composite, a leaf that stands for it and is not stored, and the leaves of its inner tensors.
        self._composites: list[tuple[Leaf, list[Leaf]]] = []
        # The 4-bit weights whose scales are stored, by id; and the paths of those that were met outside a module.
        self._with_scales: set[int] = set()
        self._loose_4bit: dict[int, Path] = {}
        placer.forget_unused()
        self._children(state, (), Scope())
        # Optimizers come last, because their state is named after the parameters.
        for live, optimizer, path, scope in self._optimizers:
            self._optimizer(live, optimizer, path, scope)
        if self._loose_dtensors:
            self._find_like_parameters()
        for outer, inner in self._composites:
            for leaf in inner:
                leaf.stepped, leaf.in_module, leaf.unfenced = outer.stepped, outer.in_module, outer.unfenced
        for key in self._loose_4bit.keys() - self._with_scales:
            name = name_of(self._loose_4bit[key])
            raise StateError(f"{name} is a 4-bit weight without its scales; put its module in the state")

    def check_complete(self) -> None:
        """Refuse a state that has some of the weights that are trained and lacks others, which a resume would reset.

        A module may store its parameters in a form of its own, and any other tensor of the same shape may be a copy,
        as in a `state_dict()`. A state with no weights at all is an optimizer that is saved apart from its model.
        """
        if not self._unlisted_parameters or not (self._modules or any(is_parameter(leaf.live) for leaf in self.leaves)):
            return
        in_modules = {id(parameter) for module in self._modules.values() for parameter in module.parameters()}
        loose = (leaf.live for leaf in self.leaves if not (leaf.in_module or leaf.stepped or is_parameter(leaf.live)))
        copies = {tensor.shape for tensor in loose if tensor is not None}
        for path, parameter in self._unlisted_parameters:
            if id(parameter) not in in_modules and parameter.shape not in copies:
                raise StateError(
                    f"{name_of(path)} trains a parameter of shape {list(parameter.shape)} that is nowhere in the "
                    "state, so a resume would lose what it has learned; add the parameter or its module to the state"
                )

    def _find_like_parameters(self) -> None:
        parameters = [leaf for leaf in reversed(self.leaves) if is_dtensor(leaf.live) and is_parameter(leaf.live)]
        by_layout = {_layout_of(leaf.live): name_of(leaf.path) for leaf in parameters}
        for leaf in self._loose_dtensors:
            leaf.like = by_layout.get(_layout_of(leaf.live), "")

    def _visit(self, value: Any, path: Path, scope: Scope) -> None:
        if len(path) > MAX_DEPTH:
            raise StateError(f"{name_of(path[:8])}/... is nested more than {MAX_DEPTH} deep, or holds itself")
        if isinstance(value, torch.Tensor):
            self._loose_tensor(self._originals.of(value), path, scope)
        elif isinstance(value, nn.Module):
            self._module(value, path, scope)
        elif flat.is_optimizer(value) and (optimizer := flat.read_optimizer(value, path)):
            self._optimizers.append((value, optimizer, path, scope))
        elif isinstance(value, PerRank):
            self._visit(value.value, path, replace(scope, own=True, portable=False))
        elif isinstance(value, RankIndependent):
            self._visit(value.value, path, replace(scope, own=False, portable=True))
        elif type(value) is np.ndarray:
            self._array(value, path, scope)
        elif (stateful := statefuls.as_stateful(value)) is not None:
            # Ranks' loader positions can look equal and still mean different samples.
            own = scope.own or (not scope.portable and statefuls.is_stateful_loader(value))
            first = len(self.leaves)
            self._statefuls.add(id(value))
            self._visit(self._state_of(stateful, path), path, replace(scope, own=own))
            if (
                (kind := statefuls.scheduler_kind(value))
                and first < len(self.leaves)
                and self.leaves[first].tensor is None
            ):
                self.leaves[first].origin = kind
        elif isinstance(value, WalkedState):
            self.leaves += map(replace, value.leaves)  # copies, since a save swaps their tensors
        elif isinstance(value, DataLoader):
            raise _unstorable(path, "torch's DataLoader keeps no position; waypost.DataLoader does")
        else:
            try:
                self._value(encode_value(value), path, scope)
            except NotPlain as reason:
                self._container(value, path, scope, str(reason))

    def _state_of(self, stateful: Any, path: Path) -> Any:
        return statefuls.state_of(stateful, path)

    def _value(self, encoded: Any, path: Path, scope: Scope) -> None:
        self.leaves.append(Leaf(path, _OWN if scope.own else _COMPARED, scope, value=encoded))

    def _container(self, value: Any, path: Path, scope: Scope, reason: str) -> None:
        kind = type(value)
        shell: Any
        if kind in MAPPINGS:
            shell = defaultdict(value.default_factory) if kind is defaultdict else kind()
            children = value
        elif kind in SEQUENCES:
            children = {index: item for index, item in enumerate(value) if not _is_plain(item)}
            items = [Child if index in children else item for index, item in enumerate(value)]
            shell = deque(items, value.maxlen) if kind is deque else kind(items)
        elif objects.has_fields(value):
            shell, children = objects.SavedObject(str(objects.kind_of(value)), kind.__name__), objects.fields_of(value)
        else:
            raise _unstorable(path, reason)
        try:
            self._value(encode_value(shell), path, scope)
        except NotPlain as shell_reason:
            raise _unstorable(path, str(shell_reason)) from None
        self._children(children, path, scope)

    def _children(self, children: Mapping[Any, Any], path: Path, scope: Scope) -> None:
        for key, child in children.items():
            self._visit(child, _child_path(path, key), scope)

    def _array(self, array: Any, path: Path, scope: Scope) -> None:
        if array.dtype.name not in DTYPES or array.dtype.kind not in "biufc":
            raise _unstorable(path, f"it is a NumPy array of {array.dtype}")
        dtype = np.dtype(array.dtype.name)
        if not (array.flags.c_contiguous and array.flags.writeable and array.dtype.isnative):
            array = np.array(array, dtype=dtype, order="C")
        self._tensor(torch.from_numpy(array.view(dtype)), path, scope).origin = NUMPY_ORIGIN

    def _loose_tensor(self, tensor: torch.Tensor, path: Path, scope: Scope, in_module: bool = False) -> None:
        if tensor.layout is torch.sparse_coo:
            self._value(encode_value(SparseShell(tuple(tensor.shape), tensor.is_coalesced())), path, scope)
            indices, values = sparse_parts(tensor)
            self._children({"indices": indices, "values": values}, path, scope)
            self.leaves[-1].in_module = in_module
            return
        leaf = self._tensor(tensor, path, scope)
        leaf.in_module, local = in_module, leaf.tensor
        if self._composites and self._composites[-1][0] is leaf:
            return
        if local is not tensor and getattr(tensor, "quant_state", None) is not None:
            self._loose_4bit[id(tensor)] = path
        if is_dtensor(tensor):
            self._loose_dtensors.append(leaf)
        if local is not None and leaf.alias_of is None and local.numel():
            # In a detached state_dict, tied weights are different objects over the same memory.
            where = (local.device, address_of(local), local.shape, local.stride(), leaf.placement)
            first = self._views.setdefault((*where, local.dtype, local.is_conj(), local.is_neg(), scope), leaf)
            leaf.alias_of = None if first is leaf else first.path

    def _tensor(self, tensor: torch.Tensor, path: Path, scope: Scope, replica: bool = False) -> Leaf:
        local, placement = tensor, None
        if not is_ordinary(tensor):
            local, placement = self._placer.locate(tensor, path, scope.own)
            replica = replica or placement is not None or _is_split(tensor)
            if quantised.is_composite(local):
                sharing = _OWN if scope.own else _EQUAL if replica else _COMPARED
                return self._composite(Leaf(path, sharing, scope, local, placement, live=tensor))
        sharing = _OWN if scope.own else _EQUAL if replica else _COMPARED
        return self._add(Leaf(path, sharing, scope, local, placement), tensor)

    def _composite(self, outer: Leaf, per_rank: bool = False) -> Leaf:
        """Add the inner tensors of `outer`, which is returned to take their flags and to give slots their shape."""
        assert outer.live is not None and outer.tensor is not None
        path, scope, sharing = outer.path, outer.scope, outer.sharing
        found = composites.take_apart(self._placer, outer.live, outer.tensor, outer.placement, path, per_rank)
        if found.is_per_rank:
            scope, sharing = replace(scope, own=True, portable=False), _OWN
        self._value({}, path, scope)
        self._value(encode_value(found.description), (*path, DESCRIPTION_KEY), scope)
        # What is no box of a sharded tensor is the same on all ranks as a rule, but need not be.
        unplaced = _COMPARED if outer.placement is not None and sharing is _EQUAL else sharing
        inner = []
        for name, (part, placement) in found.parts.items():
            placement = None if scope.own else placement
            inner.append(
                self._add(Leaf((*path, name), _EQUAL if placement else unplaced, scope, part, placement), part)
            )
            inner[-1].live = outer.live
        self._seen.setdefault(id(outer.live), outer)
        self._composites.append((outer, inner))
        return outer

    def _add(self, leaf: Leaf, live: torch.Tensor) -> Leaf:
        leaf.live = live
        first = self._seen.setdefault(id(live), leaf)
        if first is not leaf and first.scope.own == leaf.scope.own:
            leaf.alias_of = first.alias_of or first.path
        self.leaves.append(leaf)
        return leaf

    def _module(self, module: nn.Module, path: Path, scope: Scope) -> None:
        self._modules[path] = module
        if not (fast_state := fast_state_dict(module)):
            quantised.stop_repacking(module)
        state = fast_state or statefuls.live_state(module)
        weights = quantised.take_quantised(module, state, bool(fast_state))
        for_buffers = replace(scope, portable=not scope.own)
        for name, value in zip(statefuls.plain_names(module, state), state.values(), strict=True):
            if is_parameter(value):
                self._tensor(value, (*path, name), scope, not scope.portable).in_module = True
            elif isinstance(value, torch.Tensor) and not name.endswith("_extra_state"):
                self._loose_tensor(value, (*path, name), for_buffers, in_module=True)
            else:
                self._visit(value, (*path, name), scope)
        for weight in weights:
            self._scales(module, weight, path, scope)

    def _scales(self, module: nn.Module, weight: quantised.QuantisedWeight, path: Path, scope: Scope) -> None:
        """Add what a weight of bitsandbytes is decoded with, to be copied and shared as the weight itself is."""
        self._with_scales.add(id(weight.weight))
        if weight.header is not None and (owner := self._seen.get(id(weight.weight))) is not None:
            owner.packed = True
        parts = weight.parts | dict([weight.header] if weight.header else [])
        for name, part in zip(statefuls.plain_names(module, parts), parts.values(), strict=True):
            # A rank that holds only a shard of the weight may have quantised just that.
            leaf = self._tensor(part, (*path, name), scope, not (scope.portable or _is_split(weight.weight)))
            leaf.live, leaf.in_module = weight.weight, True

    def _optimizer(self, live: Any, optimizer: OptimizerState, path: Path, scope: Scope) -> None:
        parameters = [parameter for group in optimizer.groups for parameter in group.parameters]
        owners = [self._seen.get(id(parameter)) for parameter in parameters]
        holders = {owner.path[:-1] for owner in owners if owner}
        needs_full_paths = len(holders) > 1 or not holders <= self._modules.keys()
        names, shapes, first = [], {}, len(self.leaves)
        low_bit = None if optimizer.flat else quantised.low_bit_optimizer(live)
        for position, (parameter, owner) in enumerate(zip(parameters, owners, strict=True)):
            if owner is None:
                name, where = f"#{position}", (*path, f"#{position}")
                local, placement = self._placer.locate(parameter, where, scope.own)
                owner = Leaf(where, _COMPARED, scope, local, placement)
                if parameter.requires_grad:
                    self._unlisted_parameters.append((path, parameter))
                shapes[name] = list(placement.shape if placement else local.shape)
            else:
                name, where = name_of(owner.path), (*path, *(owner.path if needs_full_paths else owner.path[-1:]))
            owner.stepped = True
            names.append(name)
            if slots := optimizer.slots.get(id(parameter)):
                of_slots = Scope(scope.own or owner.scope.own, scope.portable, name)
                if low_bit is not None and not of_slots.own:
                    slots = self._mixed_slots(low_bit, slots, where, of_slots, parameter, owner)
                self._slots(slots, where, of_slots, parameter, owner, low_bit is not None)
        for leaf in self.leaves[first:] if optimizer.flat else ():
            if leaf.path[-1] == MASTER:
                leaf.origin = MASTER_ORIGIN
        if any(group.options.get("capturable") for group in optimizer.groups) and not is_capturable_by_compile(live):
            for leaf in (*filter(None, owners), *self.leaves[first:]):
                leaf.unfenced = "its optimizer is capturable, and a step in a CUDA graph would not wait for the copy"
        elif any("train_mode" in group.options for group in optimizer.groups):
            for leaf in filter(None, owners):
                leaf.unfenced = "a schedule-free optimizer's train() and eval() would not wait for the copy"
        for index, group in enumerate(optimizer.groups):
            members, names = names[: len(group.parameters)], names[len(group.parameters) :]
            unnamed = {name: shapes[name] for name in members if name in shapes}
            record = GroupRecord(index, optimizer.kind, members, group.options, unnamed)
            self._visit(record.encode(keep_empty_shapes=bool(shapes)), (*path, GROUPS_KEY, record.key), scope)
        if extra := optimizer.extra | flat.engine_state(live, path, self._statefuls):
            self._visit(extra, (*path, EXTRA_KEY), scope)

    def _mixed_slots(
        self, optimizer: Any, slots: dict[Any, Any], path: Path, scope: Scope, parameter: torch.Tensor, owner: Leaf
    ) -> dict[Any, Any]:
        """If only some ranks may have quantised these slots, add them per rank in one form. Returns the others."""
        if not composites.needs_own_slots(optimizer, parameter, owner.placement):
            return slots
        sharded = {key: slot for key, slot in slots.items() if isinstance(slot, torch.Tensor) and slot.ndim}
        for key, slot in sharded.items():
            local = self._placer.locate(slot, where := _child_path(path, key))[0]
            self._composite(Leaf(where, _OWN, scope, local, owner.placement, stepped=True, live=slot), per_rank=True)
        return {key: slot for key, slot in slots.items() if key not in sharded}

    def _slots(
        self, slots: Mapping[Any, Any], path: Path, scope: Scope, parameter: torch.Tensor, owner: Leaf, low_bit: bool
    ) -> None:
        assert owner.tensor is not None
        shape, distributed = owner.tensor.shape, is_dtensor(parameter)
        for key, slot in slots.items():
            where = (*path, key) if type(key) is str and key.isascii() else _child_path(path, key)
            if is_ordinary(slot):
                leaf = self._add(Leaf(where, _OWN if scope.own else _COMPARED, scope, slot), slot)
            elif isinstance(slot, torch.Tensor) and slot.layout is torch.strided:
                is_replica = owner.sharing is _EQUAL and slot.shape == parameter.shape and quantised.is_composite(slot)
                leaf = self._tensor(slot, where, scope, is_replica)
                if not low_bit and type(leaf.tensor) is not type(owner.tensor) and quantised.is_composite(leaf.tensor):
                    raise _unmakeable(where, leaf.tensor)
            else:
                if (found := _object_in(slot)) is not None:
                    raise _unmakeable(where, found)
                self._visit(slot, where, scope)
                continue
            leaf.stepped, is_local = True, leaf.tensor is slot
            if not is_local:
                if owner.sharing is _EQUAL and not scope.own and slot.shape == parameter.shape:
                    leaf.sharing = _EQUAL
                continue
            if distributed and slot.ndim:
                leaf.origin = statefuls.LOCAL_ORIGIN
            if leaf.sharing is _COMPARED and slot.shape == shape:
                leaf.placement = owner.placement
                leaf.sharing = _EQUAL if owner.placement else owner.sharing


def _layout_of(tensor: Any) -> object:
    return tensor.shape, tensor.placements, tensor.device_mesh


def _is_split(tensor: Any) -> bool:
    """Whether the tensor is sharded, even if this rank happens to hold all of it."""
    if is_dtensor(tensor):
        return not all(placement.is_replicate() for placement in tensor.placements)
    return is_shard(tensor)


def _child_path(path: Path, key: Any) -> Path:
    if not ((type(key) is str and key.isascii()) or (type(key) in (str, int) and encode_value(key) == key)):
        raise StateError(
            f"{name_of(path) or 'the state'} has the key {key!r}; where a dict holds tensors or objects, its keys "
            "must be strings or integers"
        )
    return (*path, key)


def _object_in(slot: Any, depth: int = 0) -> Any:
    """A dataclass, named tuple, enum or composite in a slot that is no tensor, or None."""
    if type(slot) in (int, float):
        return None
    if objects.kind_of(slot) or (isinstance(slot, torch.Tensor) and quantised.is_composite(slot)):
        return slot
    items = slot.values() if type(slot) in MAPPINGS else slot if type(slot) in SEQUENCES else ()
    found = (_object_in(item, depth + 1) for item in (items if depth < MAX_DEPTH else ()))
    return next((item for item in found if item is not None), None)


def _unmakeable(path: Path, value: Any) -> StateError:
    return StateError(
        f"{name_of(path)} holds a {type(value).__name__}, which a restore could not make for an optimizer that has "
        "yet to step; use an optimizer whose state is tensors and plain values"
    )


def _is_plain(value: Any) -> bool:
    try:
        encode_value(value)
    except NotPlain:
        return False
    return True


def _unstorable(path: Path, reason: str) -> StateError:
    return StateError(
        f"{name_of(path)} cannot be stored: {reason}. Convert it to tensors and plain values, give it state_dict "
        "and load_state_dict, or leave it out of the state"
    )
