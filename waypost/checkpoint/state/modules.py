"""A module's state, under names without the prefixes that DDP, torch.compile and other wrappers add."""

from collections.abc import Collection
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from waypost.checkpoint.torch_compat.modules import WRAPPED_NAMES, children_of
from waypost.checkpoint.torch_compat.tensors import PLAIN_TYPES, is_dtensor, local_tensor
from waypost.errors import StateError

_names: WeakKeyDictionary[nn.Module, dict[str, str]] = WeakKeyDictionary()


def live_state(module: nn.Module) -> dict[str, Any]:
    """`state_dict()` with the module's own tensors. Its hooks put FSDP2's sharded parameters back in place."""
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
        if part not in WRAPPED_NAMES and not (replicates and part == "module"):
            kept.append(part)
        # A scripted module's children have no `get`.
        current = children_of(current)[part] if current is not None and part in children_of(current) else None
    return ".".join(kept)


def _wrapped_by(module: nn.Module) -> nn.Module | None:
    return next((children_of(module)[name] for name in WRAPPED_NAMES if name in children_of(module)), None)
