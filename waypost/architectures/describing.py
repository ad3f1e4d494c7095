"""Building a transformers model without weights, and reading off what tensors it has."""

import re
from collections import Counter
from contextlib import ExitStack
from copy import deepcopy
from inspect import signature
from typing import Any

import torch
from msgspec.structs import replace

from waypost.reshard.model.architecture import NOTHING, Architecture


def build(model_class: Any, config: Any) -> Any:
    """The model on the meta device, with its weights tied. In bfloat16, only a tensor that asks for float32 has it."""
    config = deepcopy(config)
    # Another implementation may need a package or a download, and has the same weights.
    config._attn_implementation = config._experts_implementation = "eager"
    for part in filter(None, (config, *(getattr(config, key) for key in config.sub_configs))):
        part.dtype = torch.bfloat16
    with ExitStack() as stack:
        for context in model_class.get_init_context(torch.bfloat16, False, False, False):
            stack.enter_context(context)
        model = model_class(config)
    model.tie_weights()
    return model


def describe(model: Any) -> Architecture:
    """Of a model that `build` has made."""
    state = model.state_dict(keep_vars=True)
    architecture, buffers = describe_names(model, state), dict(model.named_buffers(remove_duplicate=False))
    # The config does not record this choice.
    has_choice = "add_pooling_layer" in signature(type(model)).parameters
    return replace(
        architecture,
        shapes={name: tuple(tensor.shape) for name, tensor in state.items()},
        buffers=[name for name in state if name in buffers],
        tied=_tied_names(model, {name: state[name] for name in state if name not in architecture.unsaved}),
        optional=architecture.optional + [name for name in state if has_choice and name.startswith("pooler.")],
        float32={dtype: _in_float32(model, state, getattr(torch, dtype)) for dtype in ("bfloat16", "float16")},
    )


def describe_names(model: Any, state: dict[str, Any]) -> Architecture:
    """What can be told of any model, however it is sharded: its names, and those that the files may lack or add."""
    may_lack = _any_of(model._keys_to_ignore_on_load_missing)
    buffers = {name for name, _ in model.named_buffers(remove_duplicate=False)}
    computed = {_ending(name) for name in buffers} - {_ending(name) for name in state}
    return Architecture(
        name=type(model).__name__,
        shapes=dict.fromkeys(state, ()),
        base_prefix=f"{model.base_model_prefix}." if model.base_model_prefix else "",
        unsaved=[name for name in model._keys_to_ignore_on_save or () if name in state],
        # transformers would also let a parameter be missing, and make it random.
        optional=[name for name in state if name in buffers and re.search(may_lack, name)],
        stale=_any_of([rf"(^|\.){re.escape(ending)}$" for ending in sorted(computed)]),
        ignored=_any_of(model._keys_to_ignore_on_load_unexpected),
    )


def _ending(name: str) -> str:
    return ".".join(name.split(".")[-2:])


def _tied_names(model: Any, state: dict[str, torch.Tensor]) -> dict[str, str]:
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    counts = Counter(map(id, state.values()))
    shared = {name: tensor for name, tensor in state.items() if counts[id(tensor)] > 1}
    written = {id(shared[name]): name for name in remove_tied_weights_from_state_dict(dict(shared), model)}
    return {name: written[id(tensor)] for name, tensor in shared.items() if written[id(tensor)] != name}


def _in_float32(model: Any, state: dict[str, torch.Tensor], dtype: torch.dtype) -> list[str]:
    wide = torch.float32, torch.float64
    listed = _any_of([pattern.replace("*", ".*") for pattern in model._get_dtype_plan(dtype)])
    return [name for name, tensor in state.items() if tensor.dtype in wide or re.search(listed, name)]


def _any_of(patterns: Any) -> str:
    return "|".join(f"(?:{pattern})" for pattern in patterns or ()) or NOTHING
