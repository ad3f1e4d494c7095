"""Naming the parameters that a plain Trainer's optimizer only numbers.

The Trainer makes two groups, with and without weight decay, and each has the model's order. The files keep neither
that order nor which parameters were frozen, so names are given only if the shapes leave a single way to place them.
A script's own optimizer may have any order, so the groups must also have the options that the Trainer would give them.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import metadata
from typing import Any

from waypost.errors import UnsupportedError
from waypost.reshard.formats.hf.asking import ask_architecture
from waypost.reshard.formats.hf.names import shapes_of
from waypost.reshard.formats.peft.names import base_config, is_adapter_alone, lora_parameters
from waypost.reshard.model.contents import Contents
from waypost.reshard.model.families import built_in_architecture, class_in, count_in
from waypost.reshard.model.tensors import Tensor
from waypost.universal_format.boxes import Shape
from waypost.universal_format.manifest import GROUPS_KEY

# The Trainer's own test of a name, and the names that models give to the `nn.LayerNorm`s which it also exempts.
NO_DECAY = re.compile(r"bias|layernorm|rmsnorm|(^|\.|_)norm($|\.)|(^|\.)(ln(_\w+|\d*)|\w+_ln|norm\d)\.", re.IGNORECASE)
# Slots that have their parameter's shape. bitsandbytes calls its moment `state1`.
_FULL_SLOTS = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum", "state1")
_MAX_LAYERS = 1000


def names_in_trainers_groups(
    saved: Mapping[Any, Any], contents: Contents, arguments: Mapping[str, Any]
) -> list[str] | None:
    """The names of the parameters of the optimizer's `state_dict()`, group after group, if they are certain."""
    groups, state = saved[GROUPS_KEY], saved.get("state", {})
    if not _are_the_trainers(groups, arguments):
        return None
    shapes = [[_shape_in(state.get(number, {})) for number in group["params"]] for group in groups]
    if all(shape is None for group in shapes for shape in group):
        return None
    parameters = _parameters(contents)
    exempt = {name: shape for name, shape in parameters.items() if NO_DECAY.search(name)}
    decayed = {name: shape for name, shape in parameters.items() if name not in exempt}
    # Shapes alone mostly decide. They do not where a parameter has no state yet, or is like one of the other group.
    for of_first, of_second in ((parameters, parameters), (decayed, exempt)):
        if (first := _only_placement(shapes[0], of_first)) is not None:
            taken = set(first)
            others = {name: shape for name, shape in of_second.items() if name not in taken}
            if (second := _only_placement(shapes[1], others)) is not None:
                return first + second
    return None


def _are_the_trainers(groups: Sequence[Mapping[str, Any]], arguments: Mapping[str, Any]) -> bool:
    """Whether these are the groups that the Trainer builds from its `TrainingArguments`."""
    rate, is_fused = arguments.get("learning_rate"), arguments.get("optim") == "adamw_torch_fused"
    return [group.get("weight_decay") for group in groups] == [arguments.get("weight_decay", "unknown"), 0] and all(
        group.get("initial_lr", rate) == rate and bool(group.get("fused")) == is_fused for group in groups
    )


def _is_installed(release: object) -> bool:
    """Another release of transformers may register a model's modules in another order."""
    with suppress(metadata.PackageNotFoundError):
        return str(release).split(".")[:2] == metadata.version("transformers").split(".")[:2]
    return False


def _parameters(contents: Contents) -> dict[str, Shape]:
    """The shapes of `named_parameters()`, in its order, without an adapter's base. Empty if no config tells."""
    weights, is_adapter = contents.weights, is_adapter_alone(contents.model)
    config = base_config(contents) if is_adapter else contents.config
    # An adapter may be on any of the base's layers.
    layers = range(min(count_in(config, "n_layer", "num_hidden_layers"), _MAX_LAYERS))
    names = (
        [f"{stem}.{layer}." for stem in ("model.layers", "transformer.h") for layer in layers]
        if is_adapter
        else weights
    )
    architecture = built_in_architecture(config, names)
    if architecture is None and _is_installed(config.get("transformers_version")):
        with suppress(UnsupportedError):
            architecture = ask_architecture(config, {} if is_adapter else shapes_of(weights))
    if architecture is None or architecture.is_guess or architecture.name != class_in(config):
        return {}
    if is_adapter:
        held = lora_parameters(contents, architecture)
        return {live: weights[name].shape for live, name in held.items() if name in weights}
    buffers = set(architecture.buffers)
    firsts: dict[str, str] = {}
    for name in architecture.shapes if weights.keys() <= architecture.shapes.keys() else ():
        if name in weights and name not in buffers:
            # Of tied names, a parameter has the first.
            firsts.setdefault(architecture.tied.get(name, name), name)
    return {name: weights[name].shape for name in firsts.values()}


def _shape_in(slots: Mapping[Any, Any]) -> Shape | None:
    held = {name: slot.shape for name, slot in slots.items() if isinstance(slot, Tensor)}
    if {"exp_avg_sq_row", "exp_avg_sq_col"} <= held.keys():  # Adafactor
        return (*held["exp_avg_sq_row"], *held["exp_avg_sq_col"][-1:])
    return next((held[name] for name in _FULL_SLOTS if name in held), None)


def _only_placement(shapes: Sequence[Shape | None], parameters: Mapping[str, Shape]) -> list[str] | None:
    """The parameters that have these shapes in this order, if no others do. None stands for any shape."""

    def earliest(wanted: Sequence[Shape | None], names: Sequence[str]) -> list[str | None]:
        left = iter(names)
        return [next((name for name in left if shape in (None, parameters[name])), None) for shape in wanted]

    # Every placement lies between the earliest and the latest one.
    found = earliest(shapes, list(parameters))
    is_only = None not in found and found == earliest(shapes[::-1], list(parameters)[::-1])[::-1]
    return list(map(str, found)) if is_only else None
