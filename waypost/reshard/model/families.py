"""The causal models that the built-in specs lead to, described from their config with no help from transformers."""

from collections.abc import Collection, Mapping
from typing import Any

from waypost.reshard.model.architecture import ANY_SIZE, NOTHING, Architecture
from waypost.universal_format.boxes import Shape

Config = Mapping[str, Any]
_Shapes = dict[str, Shape]

LM_HEAD = "lm_head.weight"
GPT2 = "gpt2"
_DEEPSEEK = "deepseek_v3"
_CLASSES = {
    GPT2: "GPT2LMHeadModel",
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    _DEEPSEEK: "DeepseekV3ForCausalLM",
}
_SPECS = {"mixtral": "mixtral", "qwen3_moe": "experts", _DEEPSEEK: "experts"}


def is_llama_like(config: Config) -> bool:
    return str(config.get("model_type")) in _CLASSES.keys() - {GPT2}


def class_in(config: Config) -> str:
    listed = config.get("architectures")
    return str(listed[0]) if isinstance(listed, list) and listed else ""


def count_in(config: Config, *keys: str) -> int:
    """The size under the first of these keys that has one, or else 0."""
    return next((found for key in keys if type(found := config.get(key)) is int and found > 0), 0)


def built_in_architecture(config: Config, names: Collection[str]) -> Architecture | None:
    """The config's model, if it is one of these. A size that the config lacks may be anything."""
    kind, named = str(config.get("model_type")), class_in(config)
    if kind not in _CLASSES or config.get("add_cross_attention"):
        return None
    # A config that was saved by itself names no class.
    has_other_head = any(name.endswith(("score.weight", "classifier.weight", "qa_outputs.weight")) for name in names)
    if named.lower() != _CLASSES[kind].lower() and (named or has_other_head):
        return None
    base, stem = ("transformer.", "h") if kind == GPT2 else ("model.", "layers")
    held = len({name.partition(f"{stem}.")[2].partition(".")[0] for name in names if f"{stem}." in name})
    count = count_in(config, "n_layer", "num_hidden_layers") or held
    before, after = _outer_shapes(config)
    shapes = {base + name: shape for name, shape in before.items()}
    # One missing layer says as much as a million.
    for layer in range(min(count, len(names) + 1)):
        shapes |= {f"{base}{stem}.{layer}.{name}": shape for name, shape in layer_shapes(config, layer).items()}
    shapes |= {base + name: shape for name, shape in after.items()}
    embedding = next(iter(shapes))
    if named or not any(name.startswith(f"{stem}.") for name in names):
        shapes[LM_HEAD] = shapes[embedding]
    else:
        shapes = {name.removeprefix(base): shape for name, shape in shapes.items()}
    is_tied = LM_HEAD in shapes and config.get("tie_word_embeddings", kind == GPT2)
    routers = [name for name in shapes if ".mlp.gate." in name and kind == _DEEPSEEK]
    return Architecture(
        name=_CLASSES[kind],
        shapes={name: tuple(size or ANY_SIZE for size in shape) for name, shape in shapes.items()},
        base_prefix=base,
        buffers=[name for name in routers if name.endswith("_bias")],
        tied={LM_HEAD: embedding} if is_tied else {},
        # The layer that predicts a further token, which transformers does not build.
        ignored=rf"^model\.layers\.{count}\." if count_in(config, "num_nextn_predict_layers") else NOTHING,
        float32={"bfloat16": routers, "float16": routers},
        is_guess="auto_map" in config,
        is_built_in=True,
        spec=_SPECS.get(kind),
    )


def _outer_shapes(config: Config) -> tuple[_Shapes, _Shapes]:
    """What comes before the layers, the embedding first, and what comes after them."""
    vocabulary, width = count_in(config, "vocab_size"), count_in(config, "n_embd", "hidden_size")
    if config["model_type"] != GPT2:
        return {"embed_tokens.weight": (vocabulary, width)}, {"norm.weight": (width,)}
    before: _Shapes = {"wte.weight": (vocabulary, width), "wpe.weight": (count_in(config, "n_positions"), width)}
    return before, {"ln_f.weight": (width,), "ln_f.bias": (width,)}


def layer_shapes(config: Config, layer: int) -> _Shapes:
    """The tensors of one layer, in the model's order. 0 is a size that the config lacks."""
    if config["model_type"] == GPT2:
        return _gpt2_layer(config)
    width = count_in(config, "hidden_size")
    attention = _latent_attention(config, width) if config["model_type"] == _DEEPSEEK else _attention(config, width)
    shapes = {f"self_attn.{name}": shape for name, shape in attention.items()}
    shapes |= {f"mlp.{name}": shape for name, shape in _mlp(config, layer, width).items()}
    return shapes | {"input_layernorm.weight": (width,), "post_attention_layernorm.weight": (width,)}


def _linear(name: str, rows: int, columns: int, has_bias: Any = False) -> _Shapes:
    return {f"{name}.weight": (rows, columns), **({f"{name}.bias": (rows,)} if has_bias else {})}


def _attention(config: Config, width: int) -> _Shapes:
    kind, heads = config["model_type"], count_in(config, "num_attention_heads")
    head = count_in(config, "head_dim") or (width // heads if heads and kind != "qwen3" else 0)
    groups = count_in(config, "num_key_value_heads") or (heads if kind == "llama" else 0)
    has_bias = kind in ("llama", "qwen3", "qwen3_moe") and config.get("attention_bias")
    shapes: _Shapes = {}
    for letter, rows in (("q", heads * head), ("k", groups * head), ("v", groups * head)):
        shapes |= _linear(f"{letter}_proj", rows, width, has_bias or kind == "qwen2")
    shapes |= _linear("o_proj", width, heads * head, has_bias)
    return shapes | ({"q_norm.weight": (head,), "k_norm.weight": (head,)} if kind.startswith("qwen3") else {})


def _latent_attention(config: Config, width: int) -> _Shapes:
    keys = ("num_attention_heads", "q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    heads, q_rank, kv_rank, plain, rotary, value = (count_in(config, key) for key in keys)
    has_bias, queries = config.get("attention_bias"), heads * _sum(plain, rotary)
    if config.get("q_lora_rank", 0) is None:
        shapes = _linear("q_proj", queries, width)
    else:
        shapes = _linear("q_a_proj", q_rank, width, has_bias) | {"q_a_layernorm.weight": (q_rank,)}
        shapes |= _linear("q_b_proj", queries, q_rank)
    shapes |= _linear("kv_a_proj_with_mqa", _sum(kv_rank, rotary), width, has_bias)
    shapes |= {"kv_a_layernorm.weight": (kv_rank,)} | _linear("kv_b_proj", heads * _sum(plain, value), kv_rank)
    return shapes | _linear("o_proj", width, heads * value, has_bias)


def _sum(*sizes: int) -> int:
    return sum(sizes) if all(sizes) else 0


def _mlp(config: Config, layer: int, width: int) -> _Shapes:
    kind = config["model_type"]
    if not _has_experts(config, layer):
        return _gated("", count_in(config, "intermediate_size"), width, kind == "llama" and config.get("mlp_bias"))
    experts = count_in(config, "n_routed_experts", "num_experts", "num_local_experts")
    hidden = count_in(config, "intermediate_size" if kind == "mixtral" else "moe_intermediate_size")
    router = _linear("gate", experts, width)
    stacks: _Shapes = {"experts.gate_up_proj": (experts, 2 * hidden, width)}
    stacks["experts.down_proj"] = (experts, width, hidden)
    if kind != _DEEPSEEK:
        return router | stacks if kind == "mixtral" else stacks | router
    shared = _gated("shared_experts.", hidden * count_in(config, "n_shared_experts"), width)
    return stacks | router | {"gate.e_score_correction_bias": (experts,)} | shared


def _has_experts(config: Config, layer: int) -> bool:
    if (kind := config["model_type"]) == _DEEPSEEK:
        return layer >= (count_in(config, "first_k_dense_replace") if "first_k_dense_replace" in config else 3)
    if kind == "qwen3_moe":
        dense = config.get("mlp_only_layers")
        is_listed = isinstance(dense, list) and layer in dense
        return not is_listed and (layer + 1) % (count_in(config, "decoder_sparse_step") or 1) == 0
    return bool(kind == "mixtral")


def _gated(prefix: str, hidden: int, width: int, has_bias: Any = False) -> _Shapes:
    gate, up = (_linear(f"{prefix}{name}_proj", hidden, width, has_bias) for name in ("gate", "up"))
    return gate | up | _linear(f"{prefix}down_proj", width, hidden, has_bias)


def _gpt2_layer(config: Config) -> _Shapes:
    width = count_in(config, "n_embd")
    hidden = count_in(config, "n_inner") or 4 * width
    weights: _Shapes = {
        "ln_1": (width,),
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "ln_2": (width,),
        "mlp.c_fc": (width, hidden),
        "mlp.c_proj": (hidden, width),
    }
    parts = ((name, {"weight": shape, "bias": shape[-1:]}) for name, shape in weights.items())
    return {f"{name}.{kind}": shape for name, shapes in parts for kind, shape in shapes.items()}
