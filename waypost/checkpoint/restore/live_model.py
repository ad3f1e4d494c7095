"""Describing the module that a load fills, for the formats whose files leave names out or have others."""

import json
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from waypost.architectures.describing import describe_names
from waypost.architectures.tracing import has_conversions, trace_loading
from waypost.checkpoint.state import statefuls
from waypost.checkpoint.state.placement import Placer
from waypost.reshard.formats.peft.settings import PEFT_PREFIX, plain_name
from waypost.reshard.model.architecture import Architecture, LiveAdapters, LiveModel
from waypost.reshard.model.rearrangement import Rearrangement
from waypost.universal_format.boxes import Shape


def live_model(module: nn.Module) -> LiveModel:
    wrapped = statefuls.live_state(module)
    state = dict(zip(statefuls.plain_names(module, wrapped), wrapped.values(), strict=True))
    first: dict[int, str] = {}
    owners = {name: first.setdefault(id(one), name) for name, one in state.items() if isinstance(one, torch.Tensor)}
    tied = {name: owner for name, owner in owners.items() if name != owner}
    adapters = partial(_adapters, module, state, tied)
    if (model := _transformers_model(module)) is None:
        return LiveModel(Architecture(type(module).__name__, dict.fromkeys(state, ()), tied=tied), None, adapters)
    architecture = describe_names(model, state)
    architecture.unsaved = [name for name in architecture.unsaved if _is_computed(state[name], name)]
    # Sharding or `to_empty()` may have parted what the config ties.
    by_config = getattr(model, "all_tied_weights_keys", {})
    architecture.tied = {name: owner for name, owner in by_config.items() if {name, owner} <= state.keys()} | tied
    return LiveModel(architecture, partial(_loading, model, state), adapters)


def _is_computed(table: torch.Tensor, name: str) -> bool:
    """What transformers never saves is a table of sines. One that `to_empty()` has left blank counts as missing."""
    local = Placer().locate(table, (name,))[0]
    return not local.numel() or 0.99 <= local.detach().abs().max().item() <= 1


def _transformers_model(module: nn.Module) -> Any:
    """The module itself, or the one that torch's wrappers hold, if that is a model of transformers."""
    for path, inner in module.named_modules():
        if any(kind.__name__ == "PreTrainedModel" for kind in type(inner).__mro__):
            return inner if statefuls.plain_names(module, [f"{path}.weight".lstrip(".")]) == ["weight"] else None
    return None


def _adapters(module: nn.Module, state: dict[str, Any], tied: dict[str, str]) -> LiveAdapters | None:
    found = ((path, inner) for path, inner in module.named_modules() if getattr(inner, "peft_config", None))
    path, holder = next(found, ("", None))
    if holder is None:
        return None
    prefix = statefuls.plain_names(module, [f"{path}.weight".lstrip(".")])[0].removesuffix("weight")

    def renaming(names: list[str]) -> dict[str, str]:
        base = holder.get_base_model() if hasattr(holder, "get_base_model") else holder
        if (model := _transformers_model(base)) is None:
            return {}
        plain = {plain_name(name.removeprefix(prefix).removeprefix(PEFT_PREFIX)): one for name, one in state.items()}
        way = _loading(model, plain, dict.fromkeys(names, (1, 1)))
        return {way.inputs[at]: name for name, at in way.outputs.items() if at < len(way.inputs)}

    configs = {name: config.to_dict() for name, config in holder.peft_config.items()}
    settings = json.loads(json.dumps(configs, default=lambda one: sorted(one) if isinstance(one, set) else str(one)))
    dtypes = {name: str(getattr(one, "dtype", "")).removeprefix("torch.") for name, one in state.items()}
    return LiveAdapters(prefix, settings, dtypes, tied, renaming)


def _loading(model: Any, state: dict[str, Any], shapes: Mapping[str, Shape]) -> Rearrangement:
    if not has_conversions():
        return Rearrangement()

    def whole(name: str) -> torch.Tensor:
        local, placement = Placer().locate(state[name], (name,))
        return torch.empty(placement.shape if placement else local.shape, dtype=local.dtype, device="meta")

    return trace_loading(model, shapes, state, whole).recorded
