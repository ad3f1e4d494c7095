"""Megatron-core's GPT: the args that its tensors imply, and the variants that no built-in spec has."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from waypost.errors import MismatchError, UnsupportedError, some_of
from waypost.reshard.model.contents import Contents
from waypost.reshard.model.tensors import Tensor

EMBEDDING = "embedding.word_embeddings.weight"
POSITIONS = "embedding.position_embeddings.weight"
OUTPUT = "output_layer.weight"
# The args of multi-latent attention (MLA) that its tensors imply.
LATENT_ARGS = ("num_attention_heads", "q_lora_rank", "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim")

_MLP = r".*\.mlp\."
_EXPERT = r".*\.mlp\.experts\.(local_experts\.\d+\.)?"
_SHARED = r".*\.mlp\.shared_experts\."
_VARIANTS = {
    r"(.*\.)?language_model\..*": "the legacy `language_model` layout; convert it to megatron-core with Megatron-LM",
    r".*\.mixer\..*": "Mamba layers, which no built-in spec has",
    r"(encoder|vision_model|lm_head|pooler)\..*": "an architecture other than Megatron-core's GPT",
    r".*\.experts\.weight[12]": "the legacy grouped experts; save it as torch_dist and convert that",
}


def refuse_variants(names: Collection[str], config: Mapping[str, Any], url: str) -> None:
    for pattern, variant in _VARIANTS.items():
        for name in filter(re.compile(pattern).fullmatch, names):
            raise UnsupportedError(f"{url} has {name[:200]}, and so {variant}")
    if config.get("attention_output_gate"):
        raise UnsupportedError(f"{url} has gated attention (attention_output_gate), which no built-in spec has")


def infer_rank_args(weights: Mapping[str, Tensor], url: str) -> dict[str, Any]:
    """Whether the MLP is gated and the attention latent. One tensor-parallel rank's shards suffice to tell."""
    prefix = _MLP if _first(weights, _MLP + r"linear_fc1\.weight") else _EXPERT
    rows, _ = _matrix(weights, prefix + r"linear_fc1\.weight0?", url)
    _, columns = _matrix(weights, prefix + r"linear_fc2\.weight0?", url)
    if rows not in (columns, 2 * columns):
        raise MismatchError(f"in {url}, linear_fc1 has {rows} rows and linear_fc2 {columns} columns, which is no MLP")
    return {"gated_linear_unit": rows != columns, "multi_latent_attention": bool(_first(weights, _latent("kv_down")))}


def has_whole_down_projections(weights: Mapping[str, Tensor], config: Mapping[str, Any], url: str) -> bool:
    """Whether a tensor-parallel rank holds all rows of latent attention's down projections, and not its share."""
    _, kv_rank = _matrix(weights, _latent("kv_up"), url)
    if _first(weights, _latent("q_down")):
        return _matrix(weights, _latent("q_down"), url)[0] == _matrix(weights, _latent("q_up"), url)[1]
    rows, _ = _matrix(weights, _latent("kv_down"), url)
    return rows == kv_rank + rotary if type(rotary := config.get("qk_pos_emb_head_dim")) is int else rows > kv_rank


def infer_args(contents: Contents) -> dict[str, Any]:
    """The args that the tensors imply. The model must be whole, with the names that it has on a single rank."""
    weights, url = contents.weights, contents.url
    rows, hidden = _matrix(weights, re.escape(EMBEDDING), url)
    _, queries = _matrix(weights, r".*\.linear_proj\.weight", url)
    layers = len(_numbers(weights, r"decoder\.layers\.(\d+)\."))
    inferred: dict[str, Any] = infer_rank_args(weights, url) | {
        "num_layers": layers,
        "hidden_size": hidden,
        "padded_vocab_size": rows,
        "query_projection_size": queries,
        "untie_embeddings_and_output_weights": OUTPUT in weights,
        "add_bias_linear": bool(_first(weights, r".*\.linear_proj\.bias")),
        "add_qkv_bias": bool(_first(weights, r".*\.linear_qkv\.bias")),
        "qk_layernorm": bool(_first(weights, r".*\.(q|kv)_layernorm\.weight")),
        "normalization": "LayerNorm" if "decoder.final_layernorm.bias" in weights else "RMSNorm",
    }
    if inferred["multi_latent_attention"]:
        inferred |= _latent_args(weights, queries, url)
    else:
        inferred["kv_projection_size"] = (_matrix(weights, r".*\.linear_qkv\.weight", url)[0] - queries) // 2
    routed = [int(f"decoder.layers.{layer}.mlp.router.weight" in weights) for layer in range(layers)]
    inferred["dense_layers"] = [layer for layer in range(layers) if not routed[layer]]
    if _first(weights, _MLP + r"linear_fc2\.weight"):
        inferred["ffn_hidden_size"] = _matrix(weights, _MLP + r"linear_fc2\.weight", url)[1]
    if experts := _numbers(weights, r".*\.local_experts\.(\d+)\."):
        inferred["num_experts"] = len(experts)
        inferred["moe_ffn_hidden_size"] = _matrix(weights, _EXPERT + r"linear_fc2\.weight", url)[1]
        inferred["moe_router_enable_expert_bias"] = bool(_first(weights, _MLP + r"router\.expert_bias"))
        if not all(routed):
            inferred["moe_layer_freq"] = routed
    if _first(weights, _SHARED + r"linear_fc2\.weight"):
        inferred["moe_shared_expert_intermediate_size"] = _matrix(weights, _SHARED + r"linear_fc2\.weight", url)[1]
        inferred["moe_shared_expert_gate"] = bool(_first(weights, _SHARED + "gate_weight"))
    if POSITIONS in weights:
        inferred["position_embedding_type"] = "learned_absolute"
        inferred["max_position_embeddings"] = _matrix(weights, re.escape(POSITIONS), url)[0]
    _check_layers(weights, url)
    # The names only suggest these two, so saved args take precedence.
    suggested = inferred.keys() & {"normalization", "position_embedding_type"} & contents.config.keys()
    return inferred | {key: contents.config[key] for key in suggested}


def _latent_args(weights: Mapping[str, Tensor], values: int, url: str) -> dict[str, Any]:
    """Each head has a plain and a rotary part in its query, and that plain part and a value in `linear_kv_up_proj`."""
    q_rank = _matrix(weights, _latent("q_down"), url)[0] if _first(weights, _latent("q_down")) else None
    queries, _ = _matrix(weights, _latent("q_up" if q_rank else "q"), url)
    keys_and_values, kv_rank = _matrix(weights, _latent("kv_up"), url)
    plain, rotary = keys_and_values - values, _matrix(weights, _latent("kv_down"), url)[0] - kv_rank
    heads = (queries - plain) // rotary if rotary > 0 else 0
    if heads < 1 or plain < 0 or plain + heads * rotary != queries or plain % heads or values % heads:
        raise MismatchError(f"the shapes of the multi-latent attention (MLA) in {url} fit no number of heads")
    sizes = dict(zip(LATENT_ARGS, (heads, q_rank, kv_rank, plain // heads, rotary, values // heads), strict=True))
    # The args of ordinary attention get the values with which Megatron builds this one.
    ordinary = {"kv_channels": values // heads, "num_query_groups": heads, "group_query_attention": False}
    return sizes | ordinary | {"kv_projection_size": values}


def _latent(projection: str) -> str:
    return rf".*\.linear_{projection}_proj\.weight"


def _first(weights: Mapping[str, Tensor], pattern: str) -> str | None:
    return next(filter(re.compile(pattern).fullmatch, weights), None)


def _matrix(weights: Mapping[str, Tensor], pattern: str, url: str) -> tuple[int, int]:
    if (name := _first(weights, pattern)) is None or len(shape := weights[name].shape) != 2:
        wanted = re.findall(r"\w{6,}(?=\\\.weight)", pattern)[-1]
        kind = " with multi-latent attention (MLA)" if re.match(r"linear_(q|kv)_", wanted) else ""
        raise UnsupportedError(f"{url} has no matrix {wanted}.weight, so it is no Megatron-core GPT{kind}")
    return shape[0], shape[1]


def _numbers(names: Iterable[str], pattern: str) -> set[str]:
    return {found[1] for found in map(re.compile(pattern).match, names) if found}


def _check_layers(weights: Mapping[str, Tensor], url: str) -> None:
    """Raise if a layer or expert lacks a tensor that others of its kind (dense, routed or expert) have."""
    layers: dict[str, set[str]] = {}
    patterns = re.compile(r"(decoder\.layers\.\d+)\.(.*)"), re.compile(r"(.*\.local_experts\.\d+)\.(.*)")
    for name in weights:
        for pattern in patterns:
            if found := pattern.fullmatch(name):
                layers.setdefault(found[1], set()).add(found[2])
    kinds = {
        layer: "expert" if ".local_experts." in layer else "routed" if "mlp.router.weight" in parts else "dense"
        for layer, parts in layers.items()
    }
    norms = {"input_layernorm.weight", "pre_mlp_layernorm.weight"}
    wanted = {
        "expert": {"linear_fc1.weight", "linear_fc2.weight"},
        "routed": norms | {"mlp.experts.local_experts.0.linear_fc1.weight"},
        "dense": norms | {"mlp.linear_fc1.weight", "mlp.linear_fc2.weight"},
    }
    for layer, parts in layers.items():
        wanted[kinds[layer]] |= parts
    for layer, parts in layers.items():
        if lacking := wanted[kinds[layer]] - parts:
            raise MismatchError(f"{layer} of {url} lacks {some_of(sorted(lacking), 4)}, which leaves a gap")
