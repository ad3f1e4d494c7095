"""Builds from `Contents` the nested state dict that torch's modules and optimizers load."""

from argparse import Namespace
from collections import Counter, OrderedDict, deque
from copy import copy
from dataclasses import replace
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np

from waypost.errors import UnsupportedError, some_of
from waypost.reshard.files.state_dict_reader import step_in
from waypost.reshard.files.torch_writer import PickleCall
from waypost.reshard.model.containers import StateLevel
from waypost.reshard.model.contents import MASTER, MODEL, STEP, Contents, SavedOptimizer
from waypost.reshard.model.manifest_entries import from_manifest_form
from waypost.reshard.model.optimizer_states import masters_key, slots_of, state_dict_of
from waypost.reshard.model.tensors import Tensor
from waypost.universal_format.manifest import MASTER_ORIGIN, Key, Path, name_of
from waypost.universal_format.values import Size, SparseShell

# `torch.load(weights_only=True)` has no opcode for a longer integer.
_MAX_INTEGER_BITS = 2030


def to_state_dict(contents: Contents, *, by_name: bool, weights_only: bool) -> dict[Key, Any]:
    """The state as a training script would save it.

    With `by_name`, optimizer state is keyed by name. With `weights_only`, it holds nothing that such a load refuses.
    """
    optimizers, rest = dict(contents.optimizers), {}
    for key, value in contents.rest.items():
        if isinstance(key, str) and (stored := from_manifest_form(value)) is not None:
            optimizers[key] = stored
        else:
            rest[key] = value
    for key, optimizer in optimizers.items():
        optimizers[key], masters = _loadable(optimizer, key, contents)
        if masters:
            rest[masters_key(key)] = masters
    if contents.step is not None and step_in(rest) != contents.step:
        rest.setdefault(STEP, contents.step)
    tree: dict[Key, Any] = {MODEL: OrderedDict(contents.model)} if contents.model else {}
    tree |= {key: state_dict_of(optimizer, by_name=by_name) for key, optimizer in optimizers.items()}
    if clash := tree.keys() & rest.keys():
        raise UnsupportedError(f"two things in {contents.url} would both be named {some_of(clash)}")
    simplifier = _Simplifier(contents, weights_only)
    simple: dict[Key, Any] = simplifier.simplified(tree | rest, ())
    for kind, (where, now) in simplifier.changed.items():
        contents.note(f"each {kind}, such as {where[:100]}, is written as a {now}")
    return simple


def _loadable(optimizer: SavedOptimizer, key: str, contents: Contents) -> tuple[SavedOptimizer, dict[str, Tensor]]:
    """Split off another framework's master weights, which a torch optimizer would carry and never update."""
    slots, masters, weights = {}, {}, contents.weights
    seen = set(map(id, weights.values()))
    for name, saved in optimizer.slots.items():
        found = slots_of(saved)
        for slot, value in found.items():
            # Slots that were read as one tensor would share memory, and be updated once for each of them.
            was_alias = getattr(contents.originals.get((key, name, slot)), "alias_of", None)
            if isinstance(value, Tensor) and id(value) in seen and not was_alias:
                found[slot] = copy(value)
            seen.add(id(value))
        origin = getattr(contents.originals.get((key, name, MASTER)), "origin", MASTER_ORIGIN)
        if isinstance(found.get(MASTER), Tensor) and origin == MASTER_ORIGIN and masters_key(key) not in contents.rest:
            masters[name] = saved[MASTER]
            del found[MASTER]
        if found:
            slots[name] = found
        moment = found.get("exp_avg")
        if isinstance(moment, Tensor) and name in weights and moment.itemsize > weights[name].itemsize:
            contents.note(
                f"{key} has {moment.dtype} moments, which torch rounds to the dtype of the parameters as it loads "
                "them; to keep their precision, train in that dtype"
            )
    if masters:
        contents.note(
            f"torch's optimizers keep no master weights, so those of {key} are under {masters_key(key)}; "
            "--master makes them the model's weights"
        )
    if slots and not optimizer.groups:
        contents.note(f"the source records no param_groups for {key}; add your optimizer's own before loading it")
    return replace(optimizer, slots=slots), masters


class _Simplifier:
    """Replaces values that torch could not load with the nearest type that it can."""

    def __init__(self, contents: Contents, weights_only: bool) -> None:
        self._originals, self._weights_only = contents.originals, weights_only
        # By the name of each replaced type: where it was first seen, and the type that replaces it.
        self.changed: dict[str, tuple[str, str]] = {}

    def simplified(self, value: Any, path: Path) -> Any:
        kind = type(value)
        if kind in (str, float) or (kind is int and value.bit_length() <= _MAX_INTEGER_BITS):
            return value
        if isinstance(value, Tensor):
            if getattr(self._originals.get(path), "origin", None) == "numpy":
                self.changed.setdefault("NumPy array", (name_of(path), "tensor"))
            return value
        if isinstance(value, StateLevel) and type(value.shell) is SparseShell:
            parts = (value.get("indices"), value.get("values"), Size(value.shell.shape), value.shell.coalesced)
            layout = PickleCall("torch.serialization._get_layout", ("torch.sparse_coo",))
            return PickleCall("torch._utils._rebuild_sparse_tensor", (layout, parts))
        if isinstance(value, dict):
            items = {self._key(key, path): self.simplified(item, (*path, key)) for key, item in value.items()}
            return kind(items) if kind in (OrderedDict, Counter) else items
        if kind in (list, tuple):
            return kind(self.simplified(item, (*path, at)) for at, item in enumerate(value))
        if kind is set:
            return {self._key(item, path) for item in value}
        if (other := self._stand_in(value)) is value:
            return value
        self.changed.setdefault(kind.__name__, (name_of(path), type(other).__name__))
        return self.simplified(other, path)

    def _stand_in(self, value: Any) -> Any:
        if isinstance(value, SimpleNamespace) or (isinstance(value, Namespace) and self._weights_only):
            return vars(value)
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, deque | range):
            return list(value)
        if type(value) is int and self._weights_only:
            return hex(value)
        return set(value) if type(value) is frozenset else str(value) if isinstance(value, PurePath) else value

    def _key(self, key: Any, path: Path) -> Any:
        if type(key) is frozenset:
            return tuple(sorted((self._key(part, path) for part in key), key=repr))
        if type(key) in (tuple, range):
            return tuple(self._key(part, path) for part in key)
        return self.simplified(key, path)
