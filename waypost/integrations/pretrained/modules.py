"""Finding modules and tensors by the names that a checkpoint gives them, and by class without importing a library."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from waypost.checkpoint.torch_compat.modules import (
    WRAPPED_NAMES,
    buffers_of,
    children_of,
    non_persistent_buffers_of,
    parameters_of,
)
from waypost.runtime.patching import replaced

_REPLICATING = ("DistributedDataParallel", "DataParallel", "DeepSpeedEngine")


def is_a(value: Any, *names: str) -> bool:
    return any(kind.__name__ in names for kind in type(value).__mro__)


def without_wrappers(module: Any) -> Any:
    """The module inside those of DDP, FSDP1, DeepSpeed, `torch.compile` and activation checkpointing."""
    names = ("module",) if is_a(module, *_REPLICATING) else WRAPPED_NAMES
    inner = next((children_of(module)[name] for name in names if name in children_of(module)), None)
    return module if inner is None else without_wrappers(inner)


def modules_in(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The module and all below it, outermost first, each with what its tensors' names begin with."""
    module = without_wrappers(module)
    yield prefix, module
    for name, child in children_of(module).items():
        if child is not None:
            yield from modules_in(child, f"{prefix}{name}.")


def tensor_names(model: nn.Module) -> list[str]:
    """The names of the saved parameters and buffers. `state_dict()` would gather a sharded model."""
    # FSDP1 may hide the parameters in a flat one, and leave views of that as plain attributes.
    is_flattened = any(is_a(parameter, "FlatParameter") for parameter in model.parameters())
    names = []
    for prefix, module in modules_in(model):
        held = {**(vars(module) if is_flattened else {}), **parameters_of(module), **buffers_of(module)}
        for name, value in held.items():
            is_saved = name not in non_persistent_buffers_of(module) and not is_a(value, "FlatParameter")
            if is_saved and isinstance(value, torch.Tensor):
                names.append(prefix + name)
    return names


@contextmanager
def only_naming(model: nn.Module) -> Iterator[None]:
    """Under FSDP1, have each module's `state_dict()` give only names.

    The real one is collective, and before the first step it makes an inner FSDP module take itself for the root.
    """

    def names(module: nn.Module, *_: Any, **__: Any) -> dict[str, None]:
        return dict.fromkeys(tensor_names(module))

    modules = list(model.modules())
    with ExitStack() as stack:
        for module in modules if any(is_a(one, "FullyShardedDataParallel") for one in modules) else ():
            stack.enter_context(replaced(module, "state_dict", partial(names, module)))
        yield
