"""The private dicts and hooks of an `nn.Module`, and FSDP2's records of its parameters."""

import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor, nn

from waypost.checkpoint.torch_compat import require

# The names under which torch.compile, activation checkpointing and FSDP1 keep the module that they wrap.
WRAPPED_NAMES = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_STOCK_NAMES = ("state_dict", "_save_to_state_dict", "get_extra_state")

# These give the dicts that a module itself holds, not copies. Those of a scripted module have no `get`.
children_of: Callable[[nn.Module], dict[str, nn.Module | None]] = attrgetter("_modules")
parameters_of: Callable[[nn.Module], dict[str, nn.Parameter | None]] = attrgetter("_parameters")
buffers_of: Callable[[nn.Module], dict[str, Tensor | None]] = attrgetter("_buffers")
non_persistent_buffers_of: Callable[[nn.Module], set[str]] = attrgetter("_non_persistent_buffers_set")
_FSDP_PURPOSE = "to find the sharded parameters of FSDP2"


def uncompiled(module: nn.Module) -> nn.Module:
    """The module inside the wrapper of `torch.compile`, or any other module itself."""
    return getattr(module, "_orig_mod", module)


def versions_of(state_dict: object) -> Any:
    """The module versions that a `state_dict()` carries, or None. Without them, torch assumes the oldest format."""
    return getattr(state_dict, "_metadata", None)


def set_versions(state_dict: Any, versions: Mapping[str, Any] | None) -> None:
    if versions is not None:
        state_dict._metadata = versions


def fast_state_dict(module: nn.Module) -> dict[str, Any] | None:
    """`state_dict(keep_vars=True)` without versions, three times faster. None if a hook or an override changes it."""
    state: dict[str, Any] = {}
    return state if _collect(module, "", state, set()) else None


def _collect(module: nn.Module, prefix: str, state: dict[str, Any], stock: set[type]) -> bool:
    """Do as `nn.Module.state_dict` does, and return False on meeting a hook or an override."""
    kind, attributes = type(module), module.__dict__
    if kind not in stock:
        if not all(_is_stock(getattr(kind, name, None)) for name in _STOCK_NAMES):
            return False
        stock.add(kind)
    if module._state_dict_pre_hooks or module._state_dict_hooks or not attributes.keys().isdisjoint(_STOCK_NAMES):
        return False
    for name, parameter in module._parameters.items():
        if parameter is not None:
            state[prefix + name] = parameter
    for name, buffer in module._buffers.items():
        if buffer is not None and name not in module._non_persistent_buffers_set:
            state[prefix + name] = buffer
    for name, part in module._modules.items():
        if part is not None and not _collect(part, f"{prefix}{name}.", state, stock):
            return False
    return True


def _is_stock(method: object) -> bool:
    """Whether a method is torch's own. Its source module is checked, since libraries also patch `nn.Module` itself."""
    return getattr(method, "__globals__", None) is vars(nn.modules.module)


def has_custom_loading(module: nn.Module) -> bool:
    """Whether `load_state_dict` may do more than copy tensors."""
    return type(module).load_state_dict is not nn.Module.load_state_dict or any(
        type(part)._load_from_state_dict is not nn.Module._load_from_state_dict
        or part._load_state_dict_pre_hooks
        or part._load_state_dict_post_hooks
        for part in module.modules()
    )


def has_foreign_loading(module: nn.Module) -> bool:
    """Whether code from outside `torch.nn` sees this module's own keys before they are loaded."""
    load = type(module)._load_from_state_dict
    return not load.__module__.startswith("torch.nn.") or bool(module._load_state_dict_pre_hooks)


class Unsharded(NamedTuple):
    """A gathered copy of a parameter. `reshard` drops it, with the other copies of its group."""

    copy: Tensor
    original: Tensor
    reshard: Callable[[], None]


def unsharded_parameters() -> Iterator[Unsharded]:
    """Yield every parameter in the process that FSDP2 has all-gathered at least once."""
    # A program that has not imported FSDP has no sharded module, and is spared the slow import.
    if "torch.distributed.fsdp" not in sys.modules:
        return
    from torch.distributed import _composable_state
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

    references = require(_composable_state, "_module_state_mapping", _FSDP_PURPOSE).values()
    for state in {reference() for reference in references}:
        for group in _fsdp_groups_of(state) if isinstance(state, FSDPState) else ():
            for parameter in group.fsdp_params:
                # The first gather makes this attribute.
                if (copy := getattr(parameter, "_unsharded_param", None)) is not None:
                    yield Unsharded(copy, parameter.sharded_param, require(group, "_to_sharded", _FSDP_PURPOSE))


class FsdpGroup(NamedTuple):
    """Parameters that FSDP2 gathers together. It sums their gradients over `ranks`, and divides that by `divisor`."""

    parameters: list[Tensor]
    ranks: list[int]
    divisor: float
    reduces: Callable[[], bool]  # false while `set_requires_gradient_sync(False)` holds
    copies: Callable[[], list[Tensor]]  # the gathered parameters, whose gradients are this rank's own


def fsdp_groups(module: nn.Module) -> Iterator[FsdpGroup]:
    """The groups that `fully_shard` made when it was called on `module`."""
    for group in _fsdp_groups_of(require(module, "_get_fsdp_state", _FSDP_PURPOSE)()):
        ranks = group.mesh_info.mesh.mesh.flatten().tolist()
        # The module has the parameters of the moment. The group takes them over only at the first forward pass.
        places = [require(parameter, "_module_info", _FSDP_PURPOSE) for parameter in group.fsdp_params]
        parameters = [getattr(place.module, place.param_name) for place in places]
        divisor = group.gradient_divide_factor or len(ranks)
        yield FsdpGroup(parameters, ranks, divisor, partial(getattr, group, "reduce_grads"), partial(_copies_in, group))


def _copies_in(group: Any) -> list[Tensor]:
    copies = (getattr(parameter, "_unsharded_param", None) for parameter in group.fsdp_params)
    return [copy for copy in copies if copy is not None]


def _fsdp_groups_of(state: Any) -> list[Any]:
    """The parameter groups of an FSDPState. Earlier releases have at most one."""
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    group = require(state, "_fsdp_param_group", _FSDP_PURPOSE)
    return [] if group is None else [group]
