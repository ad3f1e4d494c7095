"""The insides of `FullyShardedDataParallel`: where each parameter lies in a rank's shard of a `FlatParameter`."""

import sys
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from waypost.checkpoint.torch_compat.flat_buffers import FlatBuffer, FlatOptimizer, Span
from waypost.errors import StateError

# FSDP1 sets this on each flat parameter and, with `use_orig_params`, on the parameters in it.
FLATTENED = "_fsdp_flattened"
_HOOKS = ("_state_dict_pre_hooks", "_state_dict_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")

# By flat parameter: its parameters with their spans. Without `use_orig_params` there are none, and empty ones stand in.
_members = WeakIdKeyDictionary()
# The reverse, by parameter: a weak reference to its flat parameter, and its span.
_owners = WeakIdKeyDictionary()


def shard_of(parameter: Tensor) -> tuple[Tensor, Span] | None:
    """This rank's shard of the flat parameter, and where `parameter` is in it. None until `unflattened` has seen it."""
    reference, span = _owners.get(parameter, (lambda: None, None))
    return None if (flat := reference()) is None else (_local_shard(flat), span)


@contextmanager
def unflattened(module: nn.Module) -> Iterator[None]:
    """Within this, `state_dict` and `load_state_dict` call no collective, and see each parameter under its own key."""
    replaced: list[tuple[nn.Module, str, Any]] = []

    def replace(owner: nn.Module, name: str, value: Any) -> None:
        replaced.append((owner, name, vars(owner)[name]))
        vars(owner)[name] = value

    try:
        for wrapper in _wrappers_in(module):
            for name in _HOOKS:
                hooks = vars(wrapper)[name].items()
                replace(wrapper, name, OrderedDict((key, hook) for key, hook in hooks if not _is_of_fsdp(hook)))
            if (flat := wrapper._flat_param) is None:
                continue
            inner = wrapper.module
            replace(inner, "_parameters", {key: value for key, value in inner._parameters.items() if value is not flat})
            pairs = zip(flat._param_infos, _members_of(flat), strict=True)
            places = {(info.module, info.param_name): parameter for info, (parameter, _) in pairs}
            for tie in flat._shared_param_infos:
                places[tie.module, tie.param_name] = places[tie.prim_module, tie.prim_param_name]
            for (owner, name), parameter in places.items():
                replace(owner, "_parameters", owner._parameters | {name: parameter})
        yield
    finally:
        for owner, name, value in reversed(replaced):
            vars(owner)[name] = value


def flat_optimizer(optimizer: Optimizer) -> FlatOptimizer | None:
    """None unless the optimizer steps flat parameters, as it does without `use_orig_params`."""
    groups = optimizer.param_groups
    if not any("_is_flat_param" in vars(tensor) for group in groups for tensor in group["params"]):
        return None
    buffers = []
    for index, group in enumerate(groups):
        for tensor in group["params"]:
            whole = [(tensor, Span(tuple(tensor.shape), 0, tensor.numel(), 0))]
            buffers.append(
                FlatBuffer(tensor, index, _members_of(tensor) if hasattr(tensor, FLATTENED) else whole, False)
            )
    return FlatOptimizer(optimizer, buffers)


def casts_buffers(module: nn.Module) -> bool:
    """Whether the first forward pass gives the buffers another dtype."""
    return any(wrapper.mixed_precision.buffer_dtype is not None for wrapper in _wrappers_in(module))


def drop_gathered(module: nn.Module) -> None:
    """Free what a forward pass without a backward pass has left gathered, which the next one would use again."""
    for wrapper in _wrappers_in(module):
        if (handle := wrapper._handle) is None or not hasattr(handle.flat_param, "_full_param_padded"):
            continue
        if handle._skipped_use_sharded_views:
            handle._use_sharded_views()
        handle._prefetched = False
        for name in ("_full_param_padded", "_full_prec_full_param_padded"):
            if (gathered := getattr(handle.flat_param, name, None)) is not None:
                gathered.untyped_storage().resize_(0)


def _wrappers_in(module: nn.Module) -> list[Any]:
    # A program that has not imported FSDP has no such module, and is spared the slow import.
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is None:
        return []
    return [part for part in module.modules() if isinstance(part, fsdp.FullyShardedDataParallel)]


def _is_of_fsdp(hook: object) -> bool:
    return getattr(hook, "__module__", None) == "torch.distributed.fsdp._state_dict_utils"


def _local_shard(flat: Any) -> Tensor:
    """During a forward pass the flat parameter itself points at gathered memory."""
    shard: Tensor = getattr(flat, "_local_shard", flat).detach()
    return shard


def _members_of(flat: Any) -> list[tuple[Tensor, Span]]:
    members: list[tuple[Tensor, Span]] | None = _members.get(flat)
    if members is not None:
        return members
    if any(extension is not None for extension in flat._param_extensions):
        raise StateError("FSDP1 over tensor parallelism cannot be stored; use fully_shard (FSDP2) with it")
    if not all(getattr(flat, "_contiguities", ())):
        raise StateError("FSDP1 has flattened a parameter that is not contiguous, such as one in channels_last format")
    members = _members[flat] = []
    parameters = flat._params or [_stand_in(flat) for _ in flat._shapes]
    for parameter, shape, held in zip(parameters, flat._shapes, flat._shard_param_infos, strict=True):
        where = (held.intra_param_start_idx, held.numel_in_shard, held.offset_in_shard) if held.in_shard else (0, 0, 0)
        members.append((parameter, span := Span(tuple(shape), *where)))
        _owners[parameter] = weakref.ref(flat), span
    return members


def _stand_in(flat: Tensor) -> nn.Parameter:
    parameter = nn.Parameter(torch.empty(0, dtype=flat.dtype, device=flat.device), flat.requires_grad)
    setattr(parameter, FLATTENED, True)
    return parameter
