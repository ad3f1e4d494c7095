"""Describing the module that a load fills, for the formats whose files leave names out or have others."""

from collections.abc import Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from waypost.architectures.describing import describe_names
from waypost.architectures.tracing import has_conversions, trace_loading
from waypost.checkpoint.state import statefuls
from waypost.checkpoint.state.placement import Placer
from waypost.reshard.model.architecture import Architecture, LiveModel
from waypost.reshard.model.rearrangement import Rearrangement
from waypost.universal_format.boxes import Shape


def live_model(module: nn.Module) -> LiveModel:
    wrapped = statefuls.live_state(module)
    state = dict(zip(statefuls.plain_names(module, wrapped), wrapped.values(), strict=True))
    first: dict[int, str] = {}
    owners = {name: first.setdefault(id(one), name) for name, one in state.items() if isinstance(one, torch.Tensor)}
    tied = {name: owner for name, owner in owners.items() if name != owner}
    if (model := _transformers_model(module)) is None:
        return LiveModel(Architecture(type(module).__name__, dict.fromkeys(state, ()), tied=tied))
    architecture = describe_names(model, state)
    # Sharding or `to_empty()` may have parted what the config ties.
    by_config = getattr(model, "all_tied_weights_keys", {})
    architecture.tied = {name: owner for name, owner in by_config.items() if {name, owner} <= state.keys()} | tied
    return LiveModel(architecture, partial(_loading, model, state))


def _transformers_model(module: nn.Module) -> Any:
    """The module itself, or the one that torch's wrappers hold, if that is a model of transformers."""
    for path, inner in module.named_modules():
        if any(kind.__name__ == "PreTrainedModel" for kind in type(inner).__mro__):
            return inner if statefuls.plain_names(module, [f"{path}.weight".lstrip(".")]) == ["weight"] else None
    return None


def _loading(model: Any, state: dict[str, Any], shapes: Mapping[str, Shape]) -> Rearrangement:
    if not has_conversions():
        return Rearrangement()

    def whole(name: str) -> SimpleNamespace:
        local, placement = Placer().locate(state[name], (name,))
        return SimpleNamespace(shape=torch.Size(placement.shape) if placement else local.shape)

    return trace_loading(model, shapes, state, whole)
