"""Reads a model with TorchTitan's names through a spec, which is told what the names and shapes show."""

import re
from collections.abc import Mapping
from copy import copy
from math import prod
from typing import Any

from waypost.errors import MismatchError, UnsupportedError
from waypost.reshard.model.arithmetic import floats_of, sample
from waypost.reshard.model.containers import tensors_in
from waypost.reshard.model.contents import Contents, SavedOptimizer
from waypost.reshard.model.hf_config import TORCHTITAN_EMBEDDING as EMBEDDING
from waypost.reshard.model.hf_config import with_sizes
from waypost.reshard.model.tensors import Tensor
from waypost.reshard.spec import ParameterValues, Spec, from_stored

# For each way to keep the experts, the name of their down projections.
_EXPERTS = {
    "grouped": "moe.experts.w2",
    "routed": "moe.routed_experts.inner_experts.w2_EDF",
    "fused": "feed_forward.routed_experts.w2.weight",
}
# The ends of the names of parameters that 0.3 fuses, and of the parts that its model saves in their place.
_SAVED_APART = {
    "qkv_linear.wqkv.weight": ("qkv_linear.wq.weight", "qkv_linear.wk.weight", "qkv_linear.wv.weight"),
    "feed_forward.w13": ("feed_forward.w1.weight", "feed_forward.w3.weight"),
    "inner_experts.w13": ("inner_experts.w1_EFD", "inner_experts.w3_EFD"),
}


def is_torchtitan_spec(spec: Spec) -> bool:
    """Whether the spec includes `torchtitan-common`."""
    return spec.parameters.keys() >= {"qkv", "ffn", "q_rows", "head_is_embedding"}


def read_with(spec: Spec, contents: Contents, settings: Mapping[str, Any]) -> Contents:
    # A setting that names a layout is for the target, since the source's is plain to see.
    settings = {**settings, **_layout_of(contents.weights), **_sizes_of(contents.weights), **_values_of(contents)}
    values = ParameterValues(spec, contents.config, settings, writing=False)
    values.require()
    for key, optimizer in contents.optimizers.items():
        _split_fused_state(optimizer, contents.weights, values, f"{key} in {contents.url}")
        if contents.model.keys() >= {*optimizer.names}:  # as they did not when the files were read
            contents.notes[:] = [note for note in contents.notes if not note.startswith(f"{key} calls its parameters")]
    whole = from_stored(spec, contents, settings)
    # The keys of experts are null for a dense model.
    whole.generated_config = {key: value for key, value in whole.generated_config.items() if value is not None}
    whole.config = with_sizes(whole.generated_config, whole.weights) | whole.config  # for the target's spec
    return whole


def _in_a_layer(weights: Mapping[str, Tensor], pattern: str) -> Tensor | None:
    return next((tensor for name, tensor in weights.items() if re.fullmatch(rf"layers\.\d+\.{pattern}", name)), None)


def _layout_of(weights: Mapping[str, Tensor]) -> dict[str, str]:
    def has(pattern: str) -> bool:
        return _in_a_layer(weights, pattern) is not None

    return {
        "qkv": "fused" if has(r".*\.wqkv\.weight") else "qkv_linear" if has(r".*\.qkv_linear\..*") else "attention",
        "head": "lm_head" if "lm_head.weight" in weights else "output",
        "ffn": "fused" if has(r".*\.w13\.weight") else "split",
        "experts": next((kind for kind, name in _EXPERTS.items() if has(name)), "grouped"),
    }


def _sizes_of(weights: Mapping[str, Tensor]) -> dict[str, Any]:
    """The sizes that the specs ask for. One is left out if its tensor is missing or misshapen, which a rule reports."""

    def shape(pattern: str, axes: int) -> list[int]:
        found = _in_a_layer(weights, pattern)
        return list(found.shape) if found is not None and len(found.shape) == axes and found.numel else []

    sizes: dict[str, Any] = {}
    out, keys, fused = (shape(rf"attention\.(qkv_linear\.)?{name}\.weight", 2) for name in ("wo", "wk", "wqkv"))
    if out and (keys or fused):
        sizes |= {"q_rows": out[1], "kv_rows": keys[0] if keys else (fused[0] - out[1]) // 2}
    if norm := shape(r"attention\.q_norm\.weight", 1):
        sizes["q_norm_size"] = norm[0]
    if experts := shape(f"({'|'.join(_EXPERTS.values())})", 3):
        sizes["experts_shape"] = experts
    if EMBEDDING in weights and len(weights[EMBEDDING].shape) == 2:
        sizes["embedding_shape"] = list(weights[EMBEDDING].shape)
    return sizes


def _values_of(contents: Contents) -> dict[str, bool]:
    """Whether the head is tied, which DCP does not record, and whether the experts' biases are all zeros."""
    weights = contents.weights
    head = "lm_head.weight" if "lm_head.weight" in weights else "output.weight"
    is_tied = (
        weights.keys() >= {EMBEDDING, head}
        and not any({*optimizer.names} >= {EMBEDDING, head} for optimizer in contents.optimizers.values())
        and weights[EMBEDDING].shape == weights[head].shape
        # A sample is enough here, since the tie's rule compares the two in full as it copies them.
        and sample(weights[EMBEDDING]).tobytes() == sample(weights[head]).tobytes()
    )
    biases = [tensor for name, tensor in weights.items() if name.endswith((".expert_bias", ".expert_bias_E"))]
    return {"head_is_embedding": is_tied, "bias_is_zero": not any(floats_of(bias).any() for bias in biases)}


def _split_fused_state(
    optimizer: SavedOptimizer, weights: Mapping[str, Tensor], values: ParameterValues, where: str
) -> None:
    """Give the state of each fused parameter to the parts that the model has saved in its place."""
    parts_of = {
        name: [name.removesuffix(end) + part for part in parts]
        for name in optimizer.names
        for end, parts in _SAVED_APART.items()
        if name.endswith(end) and name not in weights
    }
    parts_of = {name: parts for name, parts in parts_of.items() if weights.keys() >= {*parts}}
    for group in optimizer.groups:
        group.parameters = [part for name in group.parameters for part in parts_of.get(name, [name])]
    for name, parts in parts_of.items():
        shapes = [weights[part].shape for part in parts]
        # wqkv has a block for each key-value head, and w13 takes one row of each part in turn.
        blocks = values["n_kv_heads"] if len(parts) == 3 else prod(shapes[0][:-1])
        for slot, value in optimizer.slots.pop(name, {}).items():
            pieces = _pieces(value, shapes, blocks, f"{name}/{slot} of {where}")
            for part, piece in zip(parts, pieces, strict=True):
                optimizer.slots.setdefault(part, {})[slot] = piece


def _pieces(value: Any, shapes: list[tuple[int, ...]], blocks: Any, what: str) -> list[Any]:
    if all(tensor.numel == 1 for _, tensor in tensors_in(value)):
        return [copy(value) for _ in shapes]
    if not isinstance(value, Tensor) or value.numel != sum(map(prod, shapes)):
        raise UnsupportedError(f"{what} does not have its parameter's shape, so it cannot be split as the weight was")
    rows = [prod(shape[:-1]) for shape in shapes]
    if type(blocks) is not int or blocks < 1 or any(count % blocks for count in rows):
        raise MismatchError(f"{what} has parts of {rows} rows, which are not {blocks} heads; check --set and --config")
    grouped = value.reshape((blocks, sum(rows) // blocks, value.shape[-1]))
    pieces = grouped.split(1, [count // blocks for count in rows])
    return [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=True)]
