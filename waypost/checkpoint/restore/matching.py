"""Matching a live state with a checkpoint, before anything is changed.

Matching a value records the reads that it needs and returns a `Build`: a function that is called after the reads, and
returns what the state should hold in that place. Modules and tensors are filled in place. For everything else the
checkpoint decides what exists. A "shell" is a stored container without its tensors and objects (see `state.walk`).
"""

from argparse import Namespace
from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from torch import nn
from torch.optim import Optimizer

from waypost.checkpoint.markers import PerRank, RankIndependent, SavedOnly
from waypost.checkpoint.restore.classes import Classes, IfUnknown, as_saved_object, is_of_class
from waypost.checkpoint.restore.match_result import MatchResult
from waypost.checkpoint.restore.precision import MixedPrecision
from waypost.checkpoint.restore.quantised_matching import QuantisedMatch
from waypost.checkpoint.restore.reads import Reads
from waypost.checkpoint.state import flat, statefuls
from waypost.checkpoint.state.containers import ABSENT, Refiller, holds, is_object, items_of
from waypost.checkpoint.state.placement import DTYPE_NAMES, TORCH_DTYPES, Placement, Placer, ShardedOriginals, is_shard
from waypost.checkpoint.state.tree import EntryNode
from waypost.checkpoint.state.values import Child, SparseShell
from waypost.checkpoint.state.walk import MAPPINGS, NUMPY_ORIGIN, SEQUENCES, Scope
from waypost.checkpoint.torch_compat import fsdp1, quantised
from waypost.checkpoint.torch_compat.modules import fast_state_dict, has_custom_loading, set_versions, versions_of
from waypost.checkpoint.torch_compat.tensors import PLAIN_TYPES, is_dtensor, local_of
from waypost.errors import CorruptError, MismatchError
from waypost.universal_format.manifest import DESCRIPTION_KEY, GROUPS_KEY, Key, Path, TensorEntry, name_of
from waypost.universal_format.objects import ENUM, SavedObject, has_fields, kind_of

Build = Callable[[], Any]

_NUMPY_DTYPES = frozenset(np.dtype(code).name for code in np.typecodes["All"])


class MatchContext(NamedTuple):
    """What the match of a value inherits from the containers and objects around it."""

    scope: Scope = Scope()
    # The live value is only part of an object's `state_dict()`, and so is replaced instead of filled.
    template: bool = False
    # Where tensors go that were on an accelerator and have no live counterpart.
    device: torch.device | None = None


# For building values that have no live counterpart.
ON_CPU = MatchContext(device=torch.device("cpu"))


class PendingOptimizer(NamedTuple):
    """An optimizer that waits to be matched until the names of all parameters are known."""

    optimizer: Optimizer
    state: statefuls.OptimizerState
    node: EntryNode | None
    path: Path
    context: MatchContext
    # Empty until `match_optimizers` appends the optimizer's `Build`.
    build: list[Build]


class Matcher:
    """Walks a live state and a checkpoint's tree together. Findings go to `result`, and tensor reads to `reads`."""

    def __init__(self, result: MatchResult, *, cast: bool = False, if_unknown: IfUnknown = IfUnknown.REFUSE) -> None:
        self.result, self.cast = result, cast
        self.reads, self.placer = Reads(result.reader, result.view), Placer()
        self.precision = MixedPrecision(result)
        self.classes, self.quantised = Classes(result, if_unknown), QuantisedMatch(result, self.reads, self.placer)
        self.optimizers: list[PendingOptimizer] = []
        self.modules: list[tuple[Path, nn.Module]] = []
        # By id: each live tensor (held, so that its id is not reused), its scope and all its paths.
        self.tensors: dict[int, tuple[torch.Tensor, Scope, list[Path]]] = {}
        self.refill, self._originals = Refiller(), ShardedOriginals()
        # DTensors with no live counterpart, each with the list to which `place_new_dtensors` appends its `Build`.
        self._new_dtensors: list[tuple[TensorEntry, MatchContext, list[Build]]] = []

    def match(self, node: EntryNode | None, live: Any, path: Path, context: MatchContext) -> Build:
        if self.result.is_skipped(path):
            self.result.skip(path, node)
            return self._keep_live(live, path, context)
        if node is not None and isinstance(node.entry, TensorEntry) and type(live) in PLAIN_TYPES:
            self.result.take(node.entry, context.scope)
            return self._tensor(node.entry, live, context)
        if isinstance(live, SavedOnly):
            self.result.used.update(entry.name for entry in (node.entries() if node else ()))
            return lambda: live
        if isinstance(live, PerRank | RankIndependent):
            scope = replace(context.scope, own=isinstance(live, PerRank), portable=isinstance(live, RankIndependent))
            return partial(_refill_marker, live, self.match(node, live.value, path, context._replace(scope=scope)))
        if isinstance(live, nn.Module):
            return self._module(node or EntryNode(path), live, context)
        if flat.is_optimizer(live) and (state := flat.read_optimizer(live, path)):
            pending = PendingOptimizer(live, state, node, path, context, [])
            self.optimizers.append(pending)
            return lambda: pending.build[0]()
        if node is None:
            self.result.missing.append(name_of(path))
            return self._keep_live(live, path, context)
        if not isinstance(live, torch.Tensor) and (stateful := statefuls.as_stateful(live)) is not None:
            return self._stateful(node, live, stateful, context)
        if DESCRIPTION_KEY in node.children and self._wants_tensor(live):
            return self._composite(node, live, context)
        if node.entry is not None:
            self.result.take(node.entry, context.scope)
        if isinstance(node.entry, TensorEntry):
            return self._tensor(node.entry, live, context)
        return self._container(node, live, context)

    def was_deleted(self, path: Path, live: Any) -> bool:
        """Whether the checkpoint lacks `path` because training deleted it. Never so for a module or a parameter."""
        return name_of(path) in self.result.initial and not holds(live, is_object) and not self.result.is_skipped(path)

    def place_new_dtensors(self) -> None:
        """Shard each DTensor that the state lacks like the parameter that it was sharded like. Call this last."""
        if not self._new_dtensors:
            return
        live = {name_of(path): tensor for tensor, _, paths in self.tensors.values() for path in paths}
        distributed = any(map(is_dtensor, live.values()))
        for entry, context, cell in self._new_dtensors:
            model = live.get(entry.like or "")
            if model is not None and is_dtensor(model):
                local, placement = self.placer.locate(model, entry.path, context.scope.own)
                if entry.shape == (placement.shape if placement else local.shape):
                    make = partial(torch.empty_like, model, dtype=TORCH_DTYPES[entry.dtype])
                    cell.append(self.reads.fresh(entry, placement, make, entry.like))
                    continue
            if distributed and model is None:
                self.result.note("was a DTensor, and came back whole; build it before the restore", entry.name)
            cell.append(self.reads.whole(entry, self._device_for(entry, context)))

    def fits(self, entry: TensorEntry, local: torch.Tensor, placement: Placement | None) -> bool:
        """Whether the entry can be read into this tensor. If not, that is recorded as a fault."""
        shape, dtype = placement.shape if placement else tuple(local.shape), DTYPE_NAMES[local.dtype]
        if quantised.is_composite(local):
            fault = f"{entry.name} is a plain tensor in the checkpoint and of class {type(local).__name__} here"
        elif entry.shape != shape:
            fault = f"{entry.name} has shape {list(entry.shape)} in the checkpoint and {list(shape)} here"
        elif entry.dtype == dtype:
            return True
        elif self.precision.converts(entry, local) or (
            self.cast and local.is_floating_point() and TORCH_DTYPES[entry.dtype].is_floating_point
        ):
            self.result.note(f"cast from {entry.dtype} to {dtype}", entry.name)
            return True
        else:
            fault = f"{entry.name} is {entry.dtype} in the checkpoint and {dtype} here (cast=True converts floats)"
        self.result.faults.append(fault)
        return False

    def _keep_live(self, live: Any, path: Path, context: MatchContext) -> Build:
        """Leave the live value as it is, but record its tensors' names, by which optimizers are matched."""
        if isinstance(live, torch.Tensor):
            self.tensors.setdefault(id(live), (live, context.scope, []))[2].append(path)
        elif isinstance(live, PerRank | RankIndependent):
            self._keep_live(live.value, path, context)
        elif isinstance(live, nn.Module):
            state = statefuls.live_state(live)
            self._keep_live(dict(zip(statefuls.plain_names(live, state), state.values(), strict=True)), path, context)
        elif holds(live, is_object):
            for key, item in items_of(live).items():
                self._keep_live(item, (*path, key), context)
        return lambda: live

    def _module(self, node: EntryNode, module: nn.Module, context: MatchContext) -> Build:
        if node.entry is not None:  # The module was saved as a plain state_dict().
            self.result.take(node.entry, context.scope)
        fast_state = fast_state_dict(module)
        state = fast_state or statefuls.live_state(module)
        tensors = fast_state.values() if fast_state else (*module.parameters(), *module.buffers())
        own = {id(tensor) for tensor in tensors if tensor.layout is torch.strided}
        own.update(id(value) for value in state.values() if statefuls.is_parameter(value) and is_shard(value))
        fsdp1.drop_gathered(module)
        self.precision.add_module(module, node.path)
        self.modules.append((node.path, module))
        for weight in quantised.take_quantised(module, state, bool(fast_state)):
            keys = [weight.key, *weight.parts, *(weight.header or ())[:1]]
            names = dict(zip(keys, statefuls.plain_names(module, keys), strict=True))
            self.quantised.weight(node, names, weight, context.scope, self.fits)
        builds: dict[str, Build] = {}
        in_place = context._replace(template=False)
        named = list(zip(statefuls.plain_names(module, state), state.items(), strict=True))
        # safetensors keeps only one name of a tie, and so does any format that such a file is converted to.
        filled = own & {id(value) for name, (_, value) in named if name in node.children} if self.result.origin else ()
        for name, (key, value) in named:
            child, path = node.children.get(name), (*node.path, name)
            if child is None and id(value) in filled:
                continue
            if id(value) in own and not _is_resized(module, key, value, child):
                if child is not None and not (
                    isinstance(child.entry, TensorEntry) or DESCRIPTION_KEY in child.children
                ):
                    self.result.faults.append(f"{name_of(path)} is a tensor here but not in the checkpoint")
                self.match(child, value, path, in_place)
                continue
            builds[key] = self.match(child, value, path, context._replace(template=True))
            dense = isinstance(value, torch.Tensor) and value.layout is torch.strided
            made_by_hook = dense and not (id(value) in own or name.endswith("_extra_state") or is_object(value))
            if made_by_hook and not self.result.is_skipped(path) and child and isinstance(child.entry, TensorEntry):
                self.fits(child.entry, *self.placer.locate(value, path, context.scope.own))

        def build() -> nn.Module:
            # The module's own tensors are filled already. Loading them again is free, and runs hooks and overrides.
            if builds or has_custom_loading(module):
                versioned = statefuls.live_state(module) if fast_state else state
                versioned.update(state | {key: make() for key, make in builds.items()})
                statefuls.load_module(module, versioned, builds.keys(), name_of(node.path))
            return module

        return build

    def _stateful(self, node: EntryNode, live: Any, stateful: Any, context: MatchContext) -> Build:
        # The current state shows where tensors belong. Asking a StatefulDataLoader for it would start its workers.
        template = ABSENT if statefuls.is_stateful_loader(stateful) else statefuls.state_of(stateful, node.path)
        self.classes.see(live)
        self.classes.see(template)
        if node.entry is not None and not isinstance(node.entry, TensorEntry):
            try:
                kind, saved_kind = statefuls.scheduler_kind(live), node.entry.origin
                if kind and saved_kind and kind != saved_kind:
                    raise MismatchError(f"it is another kind of scheduler: {saved_kind[:80]}, and {kind} here")
                plain_state = self._without_tensors(node)
                self._keep_skipped(plain_state, template, node.path, record=False)
                if any(self.result.has_objects(entry) for entry in node.entries()):
                    plain_state = self.classes.preview(plain_state, template, node.path)
                for unknown in statefuls.check_stateful(stateful, template, plain_state, complete=not node.children):
                    name = f"{node.entry.name}/{unknown}"
                    self.result.note("in the checkpoint, but not a setting of this scheduler", name)
            except MismatchError as error:
                self.result.faults.append(f"{name_of(node.path)} does not fit: {error}")
                self.result.has_per_rank_fault |= context.scope.own
        saved = self.match(node, template, node.path, context._replace(template=True))

        def build() -> Any:
            statefuls.load_stateful(stateful, saved(), name_of(node.path))
            return live

        return build

    def _without_tensors(self, node: EntryNode) -> Any:
        """The saved value of `node` with None for every tensor, so that nothing has to be read."""
        if node.entry is None or isinstance(node.entry, TensorEntry) or DESCRIPTION_KEY in node.children:
            return None
        shell, children = self.result.value_of(node.entry), node.children
        if type(shell) in (*MAPPINGS, SavedObject):
            shell.update({key: self._without_tensors(child) for key, child in children.items()})
        elif type(shell) is list:
            return [self._without_tensors(children[at]) if at in children else item for at, item in enumerate(shell)]
        return shell

    def _keep_skipped(self, saved: Any, live: Any, path: Path, record: bool = True) -> None:
        """Give the keys of `saved` that `skip=` names their live values. A dict of plain values is only one entry."""
        saved, live = (vars(it) if type(it) in (Namespace, SimpleNamespace) else it for it in (saved, live))
        if not (self.result.skip_patterns and isinstance(saved, dict)):
            return
        present = items_of(live) if isinstance(live, Mapping) or has_fields(live) else {}
        for key in [*saved, *(key for key in present if key not in saved and not holds(present[key], is_entry))]:
            if not self.result.is_skipped((*path, key)):
                self._keep_skipped(saved.get(key), present.get(key), (*path, key), record)
                continue
            if record:
                self.result.skip((*path, key), None)
            if key in present:
                saved[key] = present[key]
            else:
                del saved[key]

    def _wants_tensor(self, live: Any) -> bool:
        """Whether a saved composite must come back as one, and not as the dict of its parts."""
        if isinstance(live, Mapping) and DESCRIPTION_KEY in live:
            return False
        return isinstance(live, torch.Tensor) or self.classes.if_unknown is IfUnknown.REFUSE

    def _composite(self, node: EntryNode, live: Any, context: MatchContext) -> Build:
        if isinstance(live, torch.Tensor) and quantised.is_composite(quantised.unwrapped(local_of(live))):
            self.quantised.composite(node, live, context.scope, self.fits)
        else:
            self.quantised.refuse(node, context.scope, "and is not quantised here; do that before the restore")
        return self._keep_live(live, node.path, context)

    def _tensor(self, entry: TensorEntry, live: Any, context: MatchContext) -> Build:
        dense = isinstance(live, torch.Tensor) and live.layout is torch.strided
        if dense:
            live = self._originals.of(live, reshard=True)
        elif entry.like is not None and context.device is None and not holds(live, is_object):
            cell: list[Build] = []
            self._new_dtensors.append((entry, context, cell))
            return lambda: cell[0]()
        if dense and (not context.template or is_object(live)):
            local, placement = self.placer.locate(live, entry.path, context.scope.own)
            if self.fits(source := self.precision.source_of(entry, local), local, placement):
                self.reads.into(source, local, placement)
                if local is not live:
                    quantised.drop_caches(live)
            return self._keep_live(live, entry.path, context)
        if not dense and holds(live, is_object):
            self.result.faults.append(f"{entry.name} is a tensor in the checkpoint but a {type(live).__name__} here")
        if dense:
            self._keep_live(live, entry.path, context)
        if entry.origin != NUMPY_ORIGIN and (context.template or type(live) is not np.ndarray):
            return self.reads.whole(entry, live.device if dense else self._device_for(entry, context))
        if entry.dtype not in _NUMPY_DTYPES:
            if entry.origin == NUMPY_ORIGIN:
                raise CorruptError(f"the checkpoint is malformed: {entry.name} is a NumPy array of {entry.dtype}")
            self.result.faults.append(f"{entry.name} is {entry.dtype} in the checkpoint and a NumPy array here")
        tensor = self.reads.whole(entry)
        return lambda: self._assign(live, tensor().numpy(), context)

    def _device_for(self, entry: TensorEntry, context: MatchContext) -> torch.device:
        if entry.origin == "cpu" or context.device is not None:
            return context.device if entry.origin != "cpu" and context.device else torch.device("cpu")
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        if accelerator is not None and accelerator.type == entry.origin:
            return torch.device(entry.origin, torch.accelerator.current_device_index())
        self.result.note(f"saved from {entry.origin[:20]} and restored to the CPU", entry.name)
        return torch.device("cpu")

    def _container(self, node: EntryNode, live: Any, context: MatchContext) -> Build:
        shell = {} if node.entry is None else self.result.value_of(node.entry)
        self.classes.see(live)
        shell = as_saved_object(shell, live, node.children)
        if type(shell) is SparseShell:
            if holds(live, is_object):
                self.result.faults.append(f"{name_of(node.path)} is a sparse tensor in the checkpoint but not here")
            return self._sparse(node, shell, context)
        if self.result.skip_patterns:
            inline = {key: item for key, item in items_of(live).items() if key not in node.children}
            self._keep_skipped(shell, inline if node.children else live, node.path)
        if type(shell) is SavedObject and shell.kind != ENUM:
            return self._object(node, shell, live, context)
        revived: Build = lambda: shell  # noqa: E731
        if self.result.has_objects(node.entry) or (not node.children and holds(live, kind_of)):
            self.classes.expect(shell, live, node.path)
            revived = partial(self.classes.revive, shell, live, node.path)
        mapping, sequence = type(shell) in MAPPINGS, type(shell) in SEQUENCES
        alike = (mapping and isinstance(live, Mapping)) or (sequence and isinstance(live, SEQUENCES))
        if not alike and holds(live, is_object):
            saved_kind, kind = type(shell).__name__, type(live).__name__
            self.result.faults.append(f"{name_of(node.path)} is a {saved_kind} in the checkpoint but a {kind} here")
        if not (mapping or sequence):
            return lambda: self._assign(live, revived(), context)
        present = items_of(live) if alike else {}
        builds = self._children(node, shell, present if alike else None, context)
        as_list = node.entry is None and node.path[1:][-1:] == (GROUPS_KEY,)

        def build() -> Any:
            merged = dict(items_of(saved := revived()))
            if not context.template:
                merged = {key: self.refill(present.get(key, ABSENT), item) for key, item in merged.items()}
            merged.update({key: make() for key, make in builds.items()})
            merged = {key: item for key, item in merged.items() if item is not ABSENT}
            if as_list:
                return list(merged.values())
            if type(shell) is tuple:
                return tuple(merged.values())
            container = self.refill.replace(ABSENT if context.template else live, saved, merged)
            # Without its modules' version numbers, torch would convert a state_dict() as if it were an old one.
            if type(container) is OrderedDict:
                set_versions(container, versions_of(live))
            return container

        return build

    def _object(self, node: EntryNode, shell: SavedObject, live: Any, context: MatchContext) -> Build:
        """A dataclass or a named tuple."""
        alike = is_of_class(shell, live)
        if not alike and holds(live, is_object):
            what = f"a {shell.name[:80]} in the checkpoint but a {type(live).__name__} here"
            self.result.faults.append(f"{name_of(node.path)} is {what}")
        present = items_of(live) if alike else {}
        builds = self._children(node, shell, present if alike else None, context)
        classes, path = self.classes, node.path
        classes.expect(SavedObject(shell.kind, shell.name, shell | dict.fromkeys(builds)), live, path)

        def build() -> Any:
            fields = {key: classes.revive(item, present.get(key, ABSENT), (*path, key)) for key, item in shell.items()}
            fields |= {str(key): item for key, make in builds.items() if (item := make()) is not ABSENT}
            return self._assign(live, classes.make(SavedObject(shell.kind, shell.name, fields), live, path), context)

        return build

    def _children(
        self, node: EntryNode, shell: Any, live: Mapping[Any, Any] | None, context: MatchContext
    ) -> dict[Key, Build]:
        result, inline, present = self.result, items_of(shell), live or {}
        if type(shell) in SEQUENCES:
            keys = (key for key in inline if inline[key] is Child)
            wanted = {key: node.children.get(key, EntryNode((*node.path, key))) for key in keys}
        elif context.scope.own or context.scope.portable or result.is_per_rank(node):
            # The tree has every rank's keys, and this is one rank's dict.
            wanted = {key: child for key, child in node.children.items() if result.was_held(child)}
            for key in node.children.keys() - wanted.keys():
                result.leave_to_owner(node.children[key])
        else:
            # A state with keys that another rank saved has a new layout, and gets only the keys that it has.
            mine = {key for key, child in node.children.items() if result.is_mine(child)}
            if any(key in present for key in node.children.keys() - mine):
                mine = {key for key, child in node.children.items() if not (child.entry and child.entry.partial)}
            wanted = {key: child for key, child in node.children.items() if key in mine or key in present}
        builds: dict[Key, Build] = {}
        for key, child in wanted.items():
            if live is not None and node.entry is not None and child.entry is None and key not in present:
                # A module or an optimizer cannot be made from its state. Left untaken, it counts as unexpected.
                builds[key] = lambda: ABSENT
            else:
                builds[key] = self.match(child, present.get(key, ABSENT), child.path, context)
        for key, item in present.items():
            path = (*node.path, key)
            if key in wanted or (key in inline and (inline[key] is item or not holds(item, is_object))):
                continue
            if key not in node.children and not context.template and self.was_deleted(path, item):
                continue
            if holds(item, is_object if context.template else is_entry) or result.is_skipped(path):
                builds[key] = self.match(None, item, path, context)
            elif key not in inline and type(shell) in MAPPINGS and name_of(path) not in result.gained:
                how = "left to load_state_dict" if context.template else "removed"
                result.note(f"not in the checkpoint, and {how}", name_of(path))
        return builds

    def _sparse(self, node: EntryNode, shell: SparseShell, context: MatchContext) -> Build:
        parts = [node.children.get(key) for key in ("indices", "values")]
        if not all(part and isinstance(part.entry, TensorEntry) for part in parts):
            raise CorruptError(f"the checkpoint is malformed: the sparse tensor {name_of(node.path)} lacks a part")
        indices, values = (self.match(part, ABSENT, part.path, context) for part in parts if part)
        make = partial(torch.sparse_coo_tensor, is_coalesced=shell.coalesced, check_invariants=True)

        def build() -> torch.Tensor:
            try:
                return make(indices(), values(), shell.shape)
            except (RuntimeError, TypeError, ValueError) as error:
                raise CorruptError(f"the checkpoint is malformed: {name_of(node.path)}: {error}") from None

        return build

    def _assign(self, live: Any, saved: Any, context: MatchContext) -> Any:
        return saved if context.template else self.refill(live, saved)


def _refill_marker(marker: PerRank[Any] | RankIndependent[Any], build: Build) -> Any:
    marker.value = build()
    return marker


def _is_resized(module: nn.Module, key: str, live: torch.Tensor, node: EntryNode | None) -> bool:
    if node is None or not isinstance(node.entry, TensorEntry) or is_object(live) or nn.parameter.is_lazy(live):
        return False
    return node.entry.shape != live.shape and statefuls.resizes_on_load(module, key)


def is_entry(value: Any) -> bool:
    """Whether `value` is stored as an entry of its own, and not inside its container's plain value."""
    return isinstance(value, torch.Tensor | np.ndarray) or is_object(value)
