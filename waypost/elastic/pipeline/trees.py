"""What passes between layers: tensors and plain values, in tuples, lists and dicts."""

from collections.abc import Sequence
from typing import Any

import torch

from waypost.checkpoint.state.values import NotPlain, decode_value, encode_value

_SEQUENCES: dict[str, Any] = {"tuple": tuple, "list": list}


def flatten(value: Any) -> tuple[Any, list[torch.Tensor]]:
    """Its outline, which is made of JSON's types, and its tensors. It raises `NotPlain` for anything else."""
    tensors: list[torch.Tensor] = []
    return _structure_of(value, tensors), tensors


# Not nested in `flattened`: a closure that calls itself is a cycle, which would keep activations until a collection.
def _structure_of(part: Any, tensors: list[torch.Tensor]) -> Any:
    if isinstance(part, torch.Tensor):
        if part.layout is not torch.strided or part.is_nested or part.is_quantized:
            raise NotPlain("it is a tensor that is not dense")
        tensors.append(part)
        return len(tensors) - 1
    if type(part) in (tuple, list):
        return [type(part).__name__, [_structure_of(item, tensors) for item in part]]
    if type(part) is dict:
        return ["dict", [[encode_value(key), _structure_of(item, tensors)] for key, item in part.items()]]
    return ["value", encode_value(part)]


def unflatten(structure: Any, tensors: Sequence[torch.Tensor]) -> Any:
    if type(structure) is int:
        return tensors[structure]
    kind, contents = structure
    if kind == "dict":
        return {decode_value(key, "a key"): unflatten(item, tensors) for key, item in contents}
    if kind == "value":
        return decode_value(contents, "a layer's output")
    return _SEQUENCES[kind](unflatten(item, tensors) for item in contents)
