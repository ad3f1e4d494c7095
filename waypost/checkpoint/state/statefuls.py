"""Reading, checking and loading objects that have a `state_dict`: modules, optimizers, and then all others.

A module's names lack the prefixes that DDP, torch.compile and other wrappers add. An optimizer's state is held by
parameter and by group, and a "slot" is one item of a parameter's state, such as Adam's `exp_avg`.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from inspect import signature
from itertools import chain
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from waypost.checkpoint.state.generators import GENERATOR_TYPES, GeneratorState, generators_kept
from waypost.checkpoint.torch_compat import deepspeed, fsdp1, optimizers
from waypost.checkpoint.torch_compat.flat_buffers import FlatOptimizer
from waypost.checkpoint.torch_compat.loaders import around_next_iterator
from waypost.checkpoint.torch_compat.modules import WRAPPED_NAMES, children_of, has_foreign_loading
from waypost.checkpoint.torch_compat.tensors import PLAIN_TYPES, is_dtensor, local_tensor
from waypost.errors import MismatchError, StateError, some_of
from waypost.redaction import safe_cause
from waypost.universal_format.manifest import GROUPS_KEY, Path, name_of
from waypost.universal_format.optimizer_groups import options_of

_names: WeakKeyDictionary[nn.Module, dict[str, str]] = WeakKeyDictionary()
# The origin of a slot that is a plain tensor although its parameter is a DTensor.
LOCAL_ORIGIN = "local"


def live_state(module: nn.Module) -> dict[str, Any]:
    """`state_dict()` with the module's own tensors. Its hooks put FSDP2's sharded parameters back in place."""
    with fsdp1.unflattened(module):
        return deepspeed.with_partitioned(module, _undetached_state(module))


def _undetached_state(module: nn.Module) -> dict[str, Any]:
    if type(module).state_dict is nn.Module.state_dict:
        return module.state_dict(keep_vars=True)
    # An override may lack the argument or drop it. Detached tensors lose `waypost.sharded`, and their optimizer.
    try:
        state = module.state_dict(keep_vars=True)
    except TypeError:
        state = module.state_dict()
    named = dict([*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)])
    live = dict(zip(plain_names(module, named), named.values(), strict=True))
    for key, name in zip(list(state), plain_names(module, state), strict=True):
        if name in live and _is_detached_from(state[key], live[name]):
            state[key] = live[name]
    return state


def plain_names(module: nn.Module, keys: Collection[str]) -> list[str]:
    """The keys of the module's `state_dict()` without the wrappers' names."""
    known = _names.setdefault(module, {})
    names = [known.get(key) or known.setdefault(key, _plain_name(module, key)) for key in keys]
    if len(set(names)) < len(names):
        first: dict[str, str] = {}
        key = next(key for key in keys if first.setdefault(known[key], key) != key)
        raise StateError(
            f"{first[known[key]]} and {key} of a {type(module).__name__} would both be named {known[key]}, since "
            "the names of torch's wrappers are left out; rename the submodule"
        )
    return names


def is_parameter(tensor: Any) -> bool:
    return type(tensor) is nn.Parameter or (type(tensor) is not torch.Tensor and isinstance(tensor, nn.Parameter))


def _is_detached_from(value: Any, live: Any) -> bool:
    if value is live or not isinstance(value, torch.Tensor):
        return False
    copy: Any = value
    if is_dtensor(copy) and is_dtensor(live):
        copy, live = local_tensor(copy), local_tensor(live)
    return (
        type(copy) in PLAIN_TYPES
        and (type(live) in PLAIN_TYPES or (isinstance(live, nn.Parameter) and not is_dtensor(live)))
        and (copy.dtype, copy.device, copy.layout) == (live.dtype, live.device, live.layout)
        and copy.layout is torch.strided
        and not copy.is_meta
        and copy.is_set_to(live)
    )


def _plain_name(module: nn.Module, key: str) -> str:
    kept = []
    current: nn.Module | None = module
    for part in key.split("."):
        # Some wrappers take their own name out of the keys.
        while current is not None and part not in children_of(current) and (inner := _wrapped_by(current)) is not None:
            current = inner
        replicates = isinstance(current, nn.parallel.DistributedDataParallel | nn.DataParallel)
        replicates = replicates or deepspeed.is_engine(current)
        if part not in WRAPPED_NAMES and not (replicates and part == "module"):
            kept.append(part)
        # A scripted module's children have no `get`.
        current = children_of(current)[part] if current is not None and part in children_of(current) else None
    return ".".join(kept)


def _wrapped_by(module: nn.Module) -> nn.Module | None:
    return next((children_of(module)[name] for name in WRAPPED_NAMES if name in children_of(module)), None)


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
    # For DeepSpeed and FSDP1: the buffers that it really steps, of which the slots are views.
    flat: FlatOptimizer | None = None


def read_optimizer(optimizer: Optimizer, path: Path) -> OptimizerState | None:
    """The optimizer's state, or None if its `state_dict()` has another form and must be stored like any object's."""
    if inner := _partition_of(optimizer, path):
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
        return OptimizerState(kind_of(optimizer), groups, slots, {"state": loose} if loose else {})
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
    return OptimizerState(kind_of(optimizer), groups, slots, packed | ({"state": state} if state else {}))


def write_optimizer(optimizer: Optimizer, path: Path, state: OptimizerState) -> None:
    """Load `state` into the optimizer. Its groups must list the optimizer's own parameters, in the same order."""
    if inner := _partition_of(optimizer, path):
        for live, group in zip(optimizer.param_groups, state.groups, strict=True):
            live.update(group.options)
        pairs = zip(inner.param_groups, state.groups, strict=True)
        optimizer, state = inner, state._replace(groups=[LiveGroup(live["params"], new.options) for live, new in pairs])
    parameters = [parameter for group in state.groups for parameter in group.parameters]
    if is_customised(optimizer):
        numbers = {id(parameter): number for number, parameter in enumerate(parameters)}
        groups = [group.options | {"params": [numbers[id(p)] for p in group.parameters]} for group in state.groups]
        by_number = {numbers[key]: slots for key, slots in state.slots.items() if slots}
        packed = state.extra | {"state": by_number | state.extra.get("state", {}), GROUPS_KEY: groups}
        with _loading(name_of(path)):
            optimizer.load_state_dict(packed)
        return
    # Not through load_state_dict, which copies every slot and casts it to its parameter's dtype.
    optimizer.state.clear()
    optimizer.state.update({p: state.slots[id(p)] for p in parameters if state.slots.get(id(p))})
    optimizer.state.update(state.extra.get("state", {}))
    for live, group in zip(optimizer.param_groups, state.groups, strict=True):
        live.update(group.options)


def _partition_of(optimizer: Any, path: Path) -> Optimizer | None:
    """The optimizer of this rank's parameters inside a ZeroRedundancyOptimizer."""
    if not any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in type(optimizer).__mro__):
        return None
    if optimizers.overlaps_with_ddp(optimizer):
        raise StateError(f"{name_of(path)} has overlap_with_ddp=True, which keeps its state out of reach; turn it off")
    inner: Optimizer = optimizer.optim
    return inner


def is_customised(optimizer: Optimizer) -> bool:
    """Whether the optimizer overrides or hooks `state_dict` or `load_state_dict`, which must then be called."""
    kind = type(optimizer)
    is_stock = kind.state_dict is Optimizer.state_dict and kind.load_state_dict is Optimizer.load_state_dict
    return not is_stock or optimizers.has_state_hooks(optimizer)


def _groups(optimizer: Optimizer, with_options: Sequence[dict[str, Any]]) -> list[LiveGroup]:
    pairs = zip(optimizer.param_groups, with_options, strict=True)
    return [LiveGroup(live["params"], options_of(group)) for live, group in pairs]


def kind_of(optimizer: Optimizer) -> str | None:
    """The name of the torch.optim class that the optimizer is or derives from, if any."""
    kind = next(kind for kind in type(optimizer).__mro__ if kind.__module__.startswith("torch.optim"))
    return None if kind is Optimizer else kind.__name__


def as_stateful(value: Any) -> Any:
    """`value` as something with `state_dict` and `load_state_dict`, or None."""
    if isinstance(value, GENERATOR_TYPES):
        return GeneratorState(value)
    methods = (getattr(value, name, None) for name in ("state_dict", "load_state_dict"))
    return value if all(map(callable, methods)) and not isinstance(value, type) else None


def state_of(stateful: Any, path: Path) -> Any:
    try:
        state = stateful.state_dict()
    except Exception as error:
        raise StateError(f"{name_of(path)}.state_dict failed: {type(error).__name__}: {error}") from error
    return optimizers.without_annealing_function(state) if isinstance(stateful, LRScheduler) else state


def scheduler_kind(value: Any) -> str | None:
    """The class of a scheduler that is one of torch's own. Their state dicts do not tell them apart."""
    stock = isinstance(value, LRScheduler) and type(value).__module__.startswith("torch.")
    return type(value).__name__ if stock else None


def is_stateful_loader(value: Any) -> bool:
    return any(kind.__name__ == "StatefulDataLoader" for kind in type(value).__mro__)


def check_stateful(stateful: Any, template: Any, saved: Any, *, complete: bool) -> list[str]:
    """Raise MismatchError if a state is known not to fit, while nothing has been changed.

    Unless it is `complete`, `saved` has None for each tensor. An object's own `check_state_dict` is then called only if
    it sets `checks_without_tensors`. Returns the saved keys that will have no effect.
    """
    if callable(check := getattr(stateful, "check_state_dict", None)):
        if complete or getattr(stateful, "checks_without_tensors", False):
            check(saved)
    elif isinstance(template, dict) and not isinstance(saved, dict):
        raise MismatchError(f"the checkpoint has a {type(saved).__name__} where a state dict should be")
    elif isinstance(stateful, torch.amp.GradScaler) and bool(template) != bool(saved):
        raise MismatchError(f"the gradient scaler was {'enabled' if saved else 'disabled'} and now is not")
    elif isinstance(stateful, LRScheduler) and isinstance(template, dict):
        return _check_scheduler(template, saved, type(stateful).__module__.startswith("torch."))
    return []


def _check_scheduler(template: dict[Any, Any], saved: dict[Any, Any], is_builtin: bool) -> list[str]:
    # A scheduler's load_state_dict takes any dict at all. Keys on one side only may be another release of torch.
    live_keys, saved_keys = ({str(key) for key in state if not str(key).startswith("_")} for state in (template, saved))
    if is_builtin and live_keys - saved_keys and saved_keys - live_keys:
        raise MismatchError(f"it is another kind of scheduler, with {some_of(sorted(saved_keys - live_keys))}")
    for key, what in ((optimizers.INNER_SCHEDULERS, "inner scheduler(s)"), ("base_lrs", "parameter group(s)")):
        before, now = (len(state.get(key) or ()) for state in (saved, template))
        if before != now:
            raise MismatchError(f"it had {before} {what} and now has {now}")
    unknown = sorted(saved_keys - live_keys) if is_builtin else []
    live_inner, saved_inner = (state.get(optimizers.INNER_SCHEDULERS) or () for state in (template, saved))
    for pair in zip(live_inner, saved_inner, strict=True):
        if all(isinstance(state, dict) for state in pair):
            unknown += _check_scheduler(pair[0], pair[1], False)
            if pair[0].keys() - pair[1].keys() and (other := pair[1].keys() - pair[0].keys()) and is_builtin:
                raise MismatchError(f"it holds another kind of scheduler, with {some_of(sorted(other, key=str))}")
    return unknown


def resizes_on_load(module: nn.Module, key: str) -> bool:
    """Whether the owner of a buffer may give it the saved shape itself, as quantisation's observers do."""
    try:
        owner = module.get_submodule(key.rpartition(".")[0])
    except AttributeError:
        return False
    # torch.nn's own layers override their loading only to read old checkpoints.
    return has_foreign_loading(owner)


def load_module(module: nn.Module, state: dict[str, Any], needed: Collection[str], name: str) -> None:
    # A rollout worker may have made its model in inference mode, and outside it torch refuses to copy into that.
    for_inference = any(tensor.is_inference() for tensor in chain(module.parameters(), module.buffers()))
    with _loading(name), fsdp1.unflattened(module), torch.inference_mode() if for_inference else nullcontext():
        parameters = signature(module.load_state_dict).parameters
        takes_strict = "strict" in parameters or any(found.kind is found.VAR_KEYWORD for found in parameters.values())
        outcome = module.load_state_dict(state, **({"strict": False} if takes_strict else {}))
    if ignored := [key for key in getattr(outcome, "unexpected_keys", ()) if key in needed]:
        raise MismatchError(f"{name}.load_state_dict ignored {some_of(ignored)}")


def load_stateful(stateful: Any, state: Any, name: str) -> None:
    with _loading(name):
        with optimizers.shared_rates_kept(stateful) if isinstance(stateful, LRScheduler) else nullcontext():
            stateful.load_state_dict(state)
        if is_stateful_loader(stateful):
            # The loader's next iter() repeats a random draw that the saved run had already made, so undo that draw.
            # The iterator cannot be made now, since the program may have yet to call its sampler's `set_epoch`.
            around_next_iterator(stateful, generators_kept)


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise MismatchError(f"{name}.load_state_dict failed: {type(error).__name__}: {error}") from safe_cause(error)
