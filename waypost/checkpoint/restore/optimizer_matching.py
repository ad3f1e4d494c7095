"""Matching a live optimizer with a checkpoint, by the names of its parameters and never by their positions.

A "slot" is one item of a parameter's optimizer state, such as Adam's `exp_avg`.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from msgspec import Struct
from msgspec.structs import replace

from waypost.checkpoint.restore.classes import IfUnknown
from waypost.checkpoint.restore.flat_matching import FlatMatch, SavedSlots, follow_weights, match_engine
from waypost.checkpoint.restore.matching import ON_CPU, Build, MatchContext, Matcher, PendingOptimizer
from waypost.checkpoint.restore.precision import is_of_engine
from waypost.checkpoint.state.containers import ABSENT, Refiller, items_of
from waypost.checkpoint.state.flat import ENGINE, PARTITIONS, holds_nothing
from waypost.checkpoint.state.placement import DTYPE_NAMES, TORCH_DTYPES, Placement
from waypost.checkpoint.state.start import KERNEL_OPTIONS
from waypost.checkpoint.state.statefuls import LOCAL_ORIGIN, LiveGroup, is_customised, write_optimizer
from waypost.checkpoint.state.tree import EntryNode
from waypost.checkpoint.torch_compat import quantised
from waypost.checkpoint.torch_compat.tensors import PLAIN_TYPES, is_dtensor, local_of
from waypost.errors import some_of
from waypost.reshard.files.inputs import BY_POSITION
from waypost.universal_format.manifest import (
    DESCRIPTION_KEY,
    EXTRA_KEY,
    GROUPS_KEY,
    MASTER_ORIGIN,
    Entry,
    Path,
    TensorEntry,
    name_of,
)
from waypost.universal_format.objects import fields_of, has_fields, instance_of
from waypost.universal_format.optimizer_groups import GroupRecord


class _Parameter(Struct):
    """A live parameter whose slots are being matched."""

    tensor: torch.Tensor
    local: torch.Tensor
    placement: Placement | None
    global_shape: tuple[int, ...]
    # The parameter's own entry in the checkpoint.
    saved: Entry | None
    context: MatchContext
    options: dict[str, Any]
    # The slots were saved in the dtype of a master copy of the parameter, which this optimizer does not keep.
    had_master: bool = False


def match_optimizers(matcher: Matcher, watch: Callable[[Build], Any]) -> None:
    """Match the optimizers that `matcher` has put off. `watch` runs reads under the deadline."""
    while matcher.optimizers:
        pending = matcher.optimizers.pop(0)
        pending.build.append(_OptimizerMatch(matcher, pending, watch).plan())
    follow_weights(matcher)


class _OptimizerMatch:
    def __init__(self, matcher: Matcher, pending: PendingOptimizer, watch: Callable[[Build], Any]) -> None:
        self._matcher, self._result, self._pending, self._watch = matcher, matcher.result, pending, watch
        self._node, self._name = pending.node or EntryNode(pending.path), name_of(pending.path)
        self._slots: dict[int, dict[Any, Build]] = {}
        # For an optimizer of flat buffers, whose slots are matched once all their parameters are known.
        self._flat_slots: dict[int, SavedSlots] = {}
        self._position = 0
        # By the id of each saved group: the node that stores it.
        self._group_nodes: dict[int, EntryNode] = {}
        # The contexts of slots, by whether their parameter is marked as PerRank.
        context = pending.context._replace(template=True)
        self._contexts = {False: context, True: context._replace(scope=replace(context.scope, own=True))}

    def plan(self) -> Build:
        optimizer, live, _, path, context, _ = self._pending
        if GROUPS_KEY not in self._node.children:
            self._result.missing.append(self._name)
            return lambda: optimizer
        saved = self._saved_groups(self._node.children[GROUPS_KEY])
        kind = next((group.kind for group in saved if group.kind not in (None, live.kind)), None)
        if kind and live.kind:
            self._result.faults.append(f"{self._name} is {kind} in the checkpoint and {live.kind} here")
        if any(group.is_ambiguous for group in saved):
            self._result.faults.append(
                f"{self._name} was saved with its parameters numbered, and their shapes do not tell them apart; give "
                f"load or convert their names in the saved order as parameter_names=, or "
                f'parameter_names="{BY_POSITION}" if this optimizer lists them as the saved one did'
            )
        if self._node.entry is not None:
            self._result.take(self._node.entry, context.scope)
        self._group_of = {name: group for group in saved for name in group.parameters}
        options = [self._group(index, group, saved) for index, group in enumerate(live.groups)]
        extra: Build = dict
        if (node := self._node.children.get(EXTRA_KEY)) is not None:
            extra = self._matcher.match(node, live.extra, node.path, context._replace(template=True))
            if node.entry is not None and not isinstance(node.entry, TensorEntry):
                keys = {*node.children, *items_of(self._result.value_of(node.entry))} - {"state", ENGINE}
                if live.flat:
                    keys -= {PARTITIONS}
                elif is_customised(optimizer):
                    keys &= {PARTITIONS}
                if keys and not self._result.is_skipped(node.path):
                    self._result.faults.append(
                        f"{name_of(node.path)} holds {some_of(sorted(keys, key=str))}, for which this optimizer has "
                        "no place; name it in skip= to go on without"
                    )

        # `build` must not refer to `self`: that cycle would keep the whole restore alive until the next collection.
        makers, load_engine = self._slots, match_engine(self._matcher, optimizer, self._node)
        load_flat = live.flat and FlatMatch(self._matcher, live.flat, self._flat_slots, self._contexts[False]).plan(
            self._node, self._watch
        )

        def build() -> Any:
            slots = {
                key: {name: slot for name, make in found.items() if (slot := make()) is not ABSENT}
                for key, found in makers.items()
            }
            groups = [LiveGroup(group.parameters, make()) for group, make in zip(live.groups, options, strict=True)]
            rest = dict(extra())
            counters = rest.pop(ENGINE, None)
            if load_flat:
                load_flat([group.options for group in groups], rest)
            else:
                write_optimizer(optimizer, path, live._replace(groups=groups, slots=slots, extra=rest))
            load_engine(counters)
            return optimizer

        return build

    def _saved_groups(self, node: EntryNode) -> list[GroupRecord]:
        # Read with a scratch result, since only the groups that match a live group count as used.
        records = self._watch(partial(_read_value, Matcher(self._result.scratch(), if_unknown=IfUnknown.KEEP), node))
        try:
            nodes = [node] * len(records) if node.entry else list(node.children.values())
            groups = [GroupRecord.decode(record) for record in records]
            self._group_nodes = dict(zip(map(id, groups), nodes, strict=True))
            return groups
        except (TypeError, KeyError, ValueError):
            self._result.faults.append(f"{self._name} was saved as its state_dict(); load that into a plain value")
            return []

    def _group(self, index: int, live: LiveGroup, saved: list[GroupRecord]) -> Build:
        found = [self._parameter(parameter, live) for parameter in live.parameters]
        sources = list({id(group): group for group in found if group is not None}.values())
        if not live.parameters:
            sources = [group for group in saved if group.index == index][:1]
        name, path = f"{self._name}/{GROUPS_KEY}[{index}]", (*self._node.path, GROUPS_KEY)
        if self._result.is_skipped(path):
            if index == 0:
                self._result.skip(path, self._node.children[GROUPS_KEY])
            sources = []
        else:
            for group in sources + [group for group in saved if not group.parameters]:
                for entry in self._group_nodes[id(group)].entries():
                    self._result.take(entry, self._pending.context.scope)
        for option in _tensors_in(live.options.values()):
            # Restoring one group must not change another that shares the tensor, nor a value of the state.
            if not sources or self._matcher.reads.is_taken(option):
                self._matcher.refill.claim(option)
        if not sources:
            return lambda: live.options
        options = sources[0].options
        for other in sources[1:]:
            if differing := [key for key in options | other.options if not _same(options, other.options, key)]:
                self._result.faults.append(
                    f"{name} joins {sources[0].parameters[0]} and {other.parameters[0]}, which were saved with "
                    f"different {some_of(differing)}"
                )
        at_same_index = [group.options for group in saved if group.index == index != sources[0].index]
        if any(not _same(options, other, "initial_lr") for other in at_same_index) and self._restores_a_scheduler():
            self._result.faults.append(
                f"{name} was saved as group {sources[0].index}, and a scheduler keeps its rates by position; "
                "put the groups in their earlier order, or name the scheduler in skip="
            )
        for key in live.options.keys() - options.keys():
            self._result.note("not in the checkpoint, so it keeps its present value", f"{name}/{key}")
        classes, refill = self._matcher.classes, self._matcher.refill
        classes.see(live.options)
        classes.expect(options, live.options, (name,))
        return lambda: _merged_options(refill, live.options, classes.revive(options, live.options, (name,)))

    def _restores_a_scheduler(self) -> bool:
        result = self._result
        values = (entry for entry in result.view.entries.values() if not isinstance(entry, TensorEntry))
        return any(entry.origin and entry.name in result.used and not result.is_skipped(entry.path) for entry in values)

    def _parameter(self, tensor: torch.Tensor, group: LiveGroup) -> GroupRecord | None:
        """Match the slots of one parameter, and return the group that it was saved in."""
        result, live, context = self._result, self._pending.state, self._pending.context
        numbered: Path = (f"#{self._position}",)
        self._position += 1
        _, scope, paths = self._matcher.tensors.get(id(tensor), (tensor, context.scope, []))
        context = self._contexts[scope.own]
        aliases = dict.fromkeys([*paths, *self._owners(paths), numbered])
        saved_as = [path for path in aliases if name_of(path) in self._group_of]
        saved_group = self._group_of[name_of(saved_as[0])] if saved_as else None
        nodes = [node for node in map(self._slots_of, saved_as) if node]
        where = nodes[0].path if nodes else (*self._node.path, (paths or [numbered])[0][-1])
        present = live.slots.get(id(tensor), {})
        skipped = result.is_skipped(where) or any(result.is_skipped(path) for path in paths)
        # DeepSpeed takes the frozen parameters out of its optimizer's groups.
        if saved_group is None and not skipped and (tensor.requires_grad or not is_of_engine(result, self._node.path)):
            result.missing.append(name_of(where))
        if live.local is not None and id(tensor) not in live.local:
            return saved_group
        node, *tied = nodes or [EntryNode(where)]
        for other in tied:
            result.skip(other.path, other, f"its parameter is now tied to that of {name_of(node.path)}")
        if skipped:
            result.skip(where, node, "skip= names it or its parameter")
        if skipped or saved_group is None:
            self._slots[id(tensor)] = {key: partial(present.get, key) for key in present}
            return saved_group
        local, placement = self._matcher.placer.locate(tensor, where, context.scope.own)
        saved_name, shape = name_of(saved_as[0]), placement.shape if placement else tuple(local.shape)
        weight = result.view.entries.get(saved_name)
        parameter = _Parameter(tensor, local, placement, shape, weight, context, group.options)
        if (saved_shape := saved_group.shapes.get(saved_name)) not in (None, list(shape)):
            result.faults.append(f"{name_of(where)} was a parameter of shape {saved_shape} and is {list(shape)}")
        if live.flat:
            self._flat_slots[id(tensor)] = SavedSlots(node, weight)
            return saved_group
        if holds_nothing(placement):
            return saved_group
        if node.entry is not None:
            result.take(node.entry, context.scope)
            if not isinstance(node.entry, TensorEntry) and isinstance(inline := result.value_of(node.entry), dict):
                self._slots[id(tensor)] = {key: partial(inline.get, key) for key in inline}
        slots = self._slots.setdefault(id(tensor), {})
        # An optimizer that keeps no master weights would carry the saved ones along without updating them.
        tensors = {key: child.entry for key, child in node.children.items() if isinstance(child.entry, TensorEntry)}
        masters = [key for key, entry in tensors.items() if entry.origin == MASTER_ORIGIN and key not in present]
        for key in masters:
            result.used.add(name := name_of(node.children[key].path))
            parameter.had_master = True
            if getattr(weight, "dtype", None) != tensors[key].dtype and name not in self._matcher.precision.taken:
                result.note("this optimizer keeps no master weights; master=True loads them into the model", name)
        for key, child in node.children.items():
            if key not in masters:
                slots[key] = self._slot(child, present.get(key, ABSENT), parameter)
        return saved_group

    def _owners(self, paths: list[Path]) -> list[Path]:
        """For the `paths` that were tied to another name when saved: the paths at which their tensors are stored."""
        entries = self._result.view.entries
        aliases = (entries.get(name_of(path)) for path in paths)
        return [entries[entry.alias_of].path for entry in aliases if isinstance(entry, TensorEntry) and entry.alias_of]

    def _slots_of(self, parameter: Path) -> EntryNode | None:
        owners = (None, name_of(parameter))
        for node in (self._node.find(parameter), self._node.find(parameter[-1:])):
            if node is not None and all(entry.parameter in owners for entry in node.entries()):
                return node
        return None

    def _slot(self, node: EntryNode, live: Any, parameter: _Parameter) -> Build:
        matcher, entry, context = self._matcher, node.entry, parameter.context
        if DESCRIPTION_KEY in node.children and not self._result.is_skipped(node.path):
            return self._composite_slot(node, parameter)
        if not isinstance(entry, TensorEntry) or entry.origin == "numpy" or self._result.is_skipped(node.path):
            return matcher.match(node, live, node.path, context._replace(device=parameter.local.device))
        self._result.take(entry, context.scope)
        dtype, device = self._dtype_and_device(entry, parameter)
        is_like_parameter = entry.shape == parameter.global_shape and node.path[-1] != "step"
        placement = parameter.placement if is_like_parameter else None
        if isinstance(live, torch.Tensor) and live.layout is torch.strided and entry.name not in self._result.tied:
            local, held = matcher.placer.locate(live, node.path, context.scope.own)
            if not is_dtensor(live) and is_like_parameter and local.shape == parameter.local.shape:
                held = held or placement
            alike = (held.shape if held else local.shape, local.dtype) == (entry.shape, dtype)
            if alike and not quantised.is_composite(local) and matcher.reads.into_unless_taken(entry, local, held):
                return lambda: live
        distributed = is_dtensor(parameter.tensor) and entry.origin != LOCAL_ORIGIN
        # Slots that were one tensor, such as a step count shared by all parameters, are one again.
        kind = None if distributed else (dtype, device)
        if is_like_parameter:
            model = parameter.tensor if distributed else parameter.local
            # For a subclass, only the function that optimizers use gives the class that they would get.
            like = torch.empty_like if type(local_of(model)) in PLAIN_TYPES else torch.zeros_like
            make = partial(like, model, dtype=dtype, device=None if distributed else device)
            return matcher.reads.fresh(entry, placement, make, kind)
        whole = matcher.reads.fresh(entry, None, partial(torch.empty, entry.shape, dtype=dtype, device=device), kind)
        return partial(_replicated, whole, parameter.tensor) if distributed and entry.shape else whole

    def _composite_slot(self, node: EntryNode, parameter: _Parameter) -> Build:
        """A quantised slot is read into one that the optimizer's own code makes, whether or not it has stepped."""
        match, scope = self._matcher.quantised, parameter.context.scope
        is_plain = match.description(node)["kind"] == torch.Tensor.__name__
        with torch.inference_mode(False), torch.no_grad():
            if (optimizer := quantised.low_bit_optimizer(self._pending.optimizer)) is not None:
                slot = quantised.new_slot(optimizer, parameter.tensor, node.path[-1], quantised=not is_plain)
            else:
                slot = torch.zeros_like(parameter.tensor)
        if slot is None:
            match.refuse_layout(node, scope)
        elif not (is_plain or quantised.is_composite(local_of(slot))):
            match.refuse(node, scope, "which this optimizer does not keep; use the optimizer of the saved run")
        else:
            match.composite(node, slot, scope, self._matcher.fits, parameter.placement)
        return lambda: slot

    def _dtype_and_device(self, entry: TensorEntry, parameter: _Parameter) -> tuple[torch.dtype, torch.device]:
        dtype, device = TORCH_DTYPES[entry.dtype], parameter.local.device
        saved = parameter.saved
        if entry.path[-1] == "step":
            on_device = parameter.options.get("fused") or parameter.options.get("capturable")
            return dtype, device if on_device else torch.device("cpu")
        if not isinstance(saved, TensorEntry):
            return dtype, device
        had_its_dtype = entry.dtype == saved.dtype or (parameter.had_master and dtype.is_floating_point)
        if had_its_dtype and entry.dtype != DTYPE_NAMES[parameter.local.dtype] and (entry.shape or not saved.shape):
            dtype = parameter.local.dtype
            self._result.note("cast along with their parameters", entry.name)
        # State that the optimizer had moved off the device stays off it.
        return dtype, torch.device("cpu") if entry.origin == "cpu" != saved.origin else device


def _read_value(matcher: Matcher, node: EntryNode) -> Any:
    build = matcher.match(node, ABSENT, node.path, ON_CPU)
    matcher.reads.plan()
    matcher.reads.run()
    return build()


def _replicated(whole: Build, parameter: Any) -> torch.Tensor:
    from torch.distributed.tensor import DTensor, Replicate

    mesh = parameter.device_mesh
    return DTensor.from_local(whole(), mesh, [Replicate()] * mesh.ndim, run_check=False)


def _same(first: dict[str, Any], second: dict[str, Any], key: str) -> bool:
    return key in KERNEL_OPTIONS or _comparable(first.get(key, ABSENT)) == _comparable(second.get(key, ABSENT))


def _comparable(option: Any) -> Any:
    if isinstance(option, dict):
        return {key: _comparable(item) for key, item in option.items()}
    if isinstance(option, list | tuple):
        return [_comparable(item) for item in option]
    return option.tolist() if hasattr(option, "tolist") else option


def _tensors_in(options: Iterable[Any]) -> Iterator[torch.Tensor]:
    for option in options:
        if isinstance(option, tuple):
            yield from _tensors_in(option)
        elif isinstance(option, torch.Tensor):
            yield option


def _merged_options(refill: Refiller, live: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    merged = live | {key: _option(refill, live.get(key), value) for key, value in saved.items()}
    return merged | {key: live[key] for key in KERNEL_OPTIONS if key in live}


def _option(refill: Refiller, live: Any, saved: Any) -> Any:
    if isinstance(live, tuple) and type(saved) is tuple and len(live) == len(saved):
        return tuple(map(partial(_option, refill), live, saved))
    if has_fields(saved) and type(live) is type(saved):
        fields = {key: _option(refill, getattr(live, key, None), item) for key, item in fields_of(saved).items()}
        return refill(live, instance_of(type(saved), fields))
    if isinstance(live, torch.Tensor) and isinstance(saved, torch.Tensor | int | float):
        # In place, because the program or a captured graph may set the learning rate through this very tensor.
        return refill.tensor(live, torch.as_tensor(saved, dtype=live.dtype).to(live.device, copy=True))
    return saved.clone() if isinstance(saved, torch.Tensor) else saved
