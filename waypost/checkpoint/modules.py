"""A module's state under names that no wrapper leaves a trace in."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_names: WeakKeyDictionary[nn.Module, dict[str, str]] = WeakKeyDictionary()


def live_state(module: nn.Module) -> dict[str, Any]:
    """`state_dict()` with the module's own tensors. Its hooks put FSDP2's sharded parameters back in place."""
    try:
        return module.state_dict(keep_vars=True)
    except TypeError:  # an override that lacks the argument
        state = module.state_dict()
    for key, live in (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)):
        if type(state.get(key)) is torch.Tensor and state[key].is_set_to(live):
            state[key] = live
    return state


def plain_names(module: nn.Module, keys: Any) -> list[str]:
    known = _names.setdefault(module, {})
    return [known.get(key) or known.setdefault(key, _plain_name(module, key)) for key in keys]


def is_parameter(tensor: Any) -> bool:
    return type(tensor) is nn.Parameter or (type(tensor) is not torch.Tensor and isinstance(tensor, nn.Parameter))


def has_custom_loading(module: nn.Module) -> bool:
    return type(module).load_state_dict is not nn.Module.load_state_dict or any(
        type(part)._load_from_state_dict is not nn.Module._load_from_state_dict
        or part._load_state_dict_pre_hooks
        or part._load_state_dict_post_hooks
        for part in module.modules()
    )


def _plain_name(module: nn.Module, key: str) -> str:
    kept = []
    current: nn.Module | None = module
    for part in key.split("."):
        # Some wrappers take their own name out of the keys.
        while current is not None and part not in current._modules and (inner := _wrapped_by(current)) is not None:
            current = inner
        replicates = isinstance(current, nn.parallel.DistributedDataParallel | nn.DataParallel)
        if part not in _WRAPPED and not (replicates and part == "module"):
            kept.append(part)
        current = None if current is None else current._modules.get(part)
    return ".".join(kept)


def _wrapped_by(module: nn.Module) -> nn.Module | None:
    return next((module._modules[name] for name in _WRAPPED if name in module._modules), None)
