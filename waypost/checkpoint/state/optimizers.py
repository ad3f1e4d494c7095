"""An optimizer's state by parameter and by group, whatever kind of optimizer holds it.

A "slot" is one item of a parameter's optimizer state, such as Adam's `exp_avg`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from waypost.checkpoint.torch_compat.optimizers import has_state_hooks, overlaps_with_ddp
from waypost.errors import MismatchError, StateError
from waypost.redaction import safe_cause
from waypost.universal_format.manifest import GROUPS_KEY, Path, name_of
from waypost.universal_format.optimizer_groups import options_of

# The origin of a slot that is a plain tensor although its parameter is a DTensor.
LOCAL_ORIGIN = "local"


class LiveGroup(NamedTuple):
    parameters: list[torch.Tensor]
    options: dict[str, Any]


class OptimizerState(NamedTuple):
    """An optimizer's live objects, not copies. `slots` is keyed by the id of the parameter."""

    kind: str | None
    groups: list[LiveGroup]
    slots: dict[int, dict[Any, Any]]
    # What belongs to no parameter: other keys of `state_dict()`, and under "state" other keys of `state`.
    extra: dict[str, Any]
    # The parameters whose slots this rank keeps; None for all.
    local: frozenset[int] | None = None


def read_optimizer(optimizer: Optimizer, path: Path) -> OptimizerState | None:
    """The optimizer's state, or None if its `state_dict()` has another form and must be stored like any object's."""
    if inner := partition_of(optimizer, path):
        partition = read_optimizer(inner, path)
        if partition is None:
            raise StateError(f"{name_of(path)} partitions a {type(inner).__name__}, whose state is not by parameter")
        local = frozenset(id(parameter) for group in partition.groups for parameter in group.parameters)
        return partition._replace(groups=_groups(optimizer, optimizer.param_groups), local=local)
    if not is_customised(optimizer):
        live: dict[Any, Any] = optimizer.state
        slots = {id(key): found for key, found in live.items()}
        loose = {key: found for key, found in live.items() if not isinstance(key, torch.Tensor)}
        groups = _groups(optimizer, optimizer.param_groups)
        return OptimizerState(_kind_of(optimizer), groups, slots, {"state": loose} if loose else {})
    packed = dict(optimizer.state_dict())
    if not {"state", GROUPS_KEY} <= packed.keys():
        return None
    state, packed_groups = dict(packed.pop("state")), packed.pop(GROUPS_KEY)
    if [len(group["params"]) for group in packed_groups] != [len(group["params"]) for group in optimizer.param_groups]:
        return None
    groups = _groups(optimizer, packed_groups)
    slots = {
        id(parameter): state.pop(number)
        for group, packed_group in zip(groups, packed_groups, strict=True)
        for parameter, number in zip(group.parameters, packed_group["params"], strict=True)
        if number in state
    }
    return OptimizerState(_kind_of(optimizer), groups, slots, packed | ({"state": state} if state else {}))


def write_optimizer(optimizer: Optimizer, path: Path, state: OptimizerState) -> None:
    """Load `state` into the optimizer. Its groups must list the optimizer's own parameters, in the same order."""
    if inner := partition_of(optimizer, path):
        for live, group in zip(optimizer.param_groups, state.groups, strict=True):
            live.update(group.options)
        pairs = zip(inner.param_groups, state.groups, strict=True)
        optimizer, state = (
            inner,
            state._replace(groups=[LiveGroup(live["params"], new.options) for live, new in pairs]),
        )
    parameters = [parameter for group in state.groups for parameter in group.parameters]
    if is_customised(optimizer):
        numbers = {id(parameter): number for number, parameter in enumerate(parameters)}
        groups = [group.options | {"params": [numbers[id(p)] for p in group.parameters]} for group in state.groups]
        by_number = {numbers[key]: slots for key, slots in state.slots.items() if slots}
        packed = state.extra | {"state": by_number | state.extra.get("state", {}), GROUPS_KEY: groups}
        try:
            optimizer.load_state_dict(packed)
        except Exception as error:
            raise load_failure(name_of(path), error) from safe_cause(error)
        return
    # Not through load_state_dict, which copies every slot and casts it to its parameter's dtype.
    optimizer.state.clear()
    optimizer.state.update({p: state.slots[id(p)] for p in parameters if state.slots.get(id(p))})
    optimizer.state.update(state.extra.get("state", {}))
    for live, group in zip(optimizer.param_groups, state.groups, strict=True):
        live.update(group.options)


def load_failure(name: str, error: Exception) -> MismatchError:
    return MismatchError(f"{name}.load_state_dict failed: {type(error).__name__}: {error}")


def partition_of(optimizer: Any, path: Path) -> Optimizer | None:
    """The optimizer of this rank's parameters inside a ZeroRedundancyOptimizer."""
    if not any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in type(optimizer).__mro__):
        return None
    if overlaps_with_ddp(optimizer):
        raise StateError(f"{name_of(path)} has overlap_with_ddp=True, which keeps its state out of reach; turn it off")
    inner: Optimizer = optimizer.optim
    return inner


def is_customised(optimizer: Optimizer) -> bool:
    """Whether the optimizer overrides or hooks `state_dict` or `load_state_dict`, which must then be called."""
    kind = type(optimizer)
    return (
        kind.state_dict is not Optimizer.state_dict
        or kind.load_state_dict is not Optimizer.load_state_dict
        or has_state_hooks(optimizer)
    )


def _groups(optimizer: Optimizer, with_options: Sequence[dict[str, Any]]) -> list[LiveGroup]:
    pairs = zip(optimizer.param_groups, with_options, strict=True)
    return [LiveGroup(live["params"], options_of(group)) for live, group in pairs]


def _kind_of(optimizer: Optimizer) -> str | None:
    """The name of the torch.optim class that the optimizer is or derives from, if any."""
    kind = next(kind for kind in type(optimizer).__mro__ if kind.__module__.startswith("torch.optim"))
    return None if kind is Optimizer else kind.__name__
