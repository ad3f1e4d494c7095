"""What transformers does with a config: which weights it ties, and which names and shapes it expects."""

import re
from collections.abc import Mapping
from typing import Any

from waypost.errors import MismatchError, some_of
from waypost.reshard.model.contents import MODEL, Contents
from waypost.reshard.model.tensors import Tensor
from waypost.universal_format.boxes import Shape

Config = Mapping[str, Any]

LM_HEAD = "lm_head.weight"
_LLAMA_EMBEDDING, _GPT2_EMBEDDING = "model.embed_tokens.weight", "transformer.wte.weight"
_EMBEDDINGS = (
    _LLAMA_EMBEDDING,
    _GPT2_EMBEDDING,
    "model.decoder.embed_tokens.weight",
    "transformer.word_embeddings.weight",
    "backbone.embeddings.weight",
)
# Model types that tie the head to the embedding when the config has no `tie_word_embeddings`.
TIED_BY_DEFAULT = (
    *("bloom", "cohere", "cohere2", "ernie4_5", "falcon", "falcon_mamba", "gemma", "gemma2", "gemma3_text", "gpt2"),
    *("gpt_bigcode", "gpt_neo", "lfm2", "mamba", "mpt", "opt", "recurrent_gemma", "smollm3", "starcoder2"),
)
# Model types whose embedding has one of the usual names, but has no `lm_head.weight` tied to it.
_OTHER_TIES = (
    *("bailing_hybrid", "bigbird_pegasus", "ergo", "inkling2_loop_text", "inkling2_text", "inkling_text"),
    *("kimi_linear", "mllama", "mllama_text_model", "moshi", "nemotron_h", "speech_to_text", "trocr", "whisper"),
    "xlstm",
)
_LLAMAS = ("llama", "mistral", "mixtral", "qwen2", "qwen3")
# Buffers that old releases saved, and that the model works out for itself.
_STALE_BUFFERS = {"gpt2": r"(transformer\.)?h\.\d+\.(attn|crossattention)\.(masked_)?bias"}
_STALE_BUFFERS |= dict.fromkeys(_LLAMAS, r"(model\.)?layers\.\d+\.self_attn\.rotary_emb\.inv_freq")


def use_hf_names(contents: Contents, config: Config) -> None:
    """Give the model the names of its `state_dict()` in transformers, as far as the config determines them."""
    kind = _built_in_type(config)
    if stale := [name for name in contents.model if re.fullmatch(_STALE_BUFFERS.get(kind, "(?!)"), name)]:
        contents.model = {name: value for name, value in contents.model.items() if name not in stale}
        names = some_of((f"{MODEL}/{name}" for name in stale), 2)
        contents.leave_behind(names, "transformers works these buffers out itself")
    if kind == "gpt2" and _architecture(config) == "GPT2LMHeadModel" and "wte.weight" in contents.model:
        contents.model = {n if n == LM_HEAD else f"transformer.{n}": value for n, value in contents.model.items()}
        contents.note("the names are those of GPT2LMHeadModel, which begin with `transformer.`")
    if (embedding := tied_embedding(config, contents.model)) is not None:
        held = contents.model[embedding if embedding in contents.model else LM_HEAD]
        contents.model = {embedding: held} | contents.model | {LM_HEAD: contents.model.get(LM_HEAD, held)}
    elif _ties(config) and re.search(r"(LM|LMHeadModel|Generation)$", _architecture(config)) and not contents.ties():
        contents.note("the config ties weights whose names are not known here; any that the files leave out stay out")


def add_tied_head(contents: Contents) -> None:
    """Add the tied head that `save_pretrained` leaves out of its files. Only the config says that there was one."""
    embedding = next((name for name in _EMBEDDINGS if name in contents.model), None)
    if embedding is None or not all(name.startswith(_base_of(embedding)) for name in contents.model):
        return
    if "model_type" in contents.config:
        use_hf_names(contents, contents.config)
    else:
        advice = f"if the model ties it to {embedding}, give its config.json with --config, which adds the head"
        contents.note(f"there is no {LM_HEAD}; {advice}")


def tied_embedding(config: Config, names: Mapping[str, Any]) -> str | None:
    """The name of the embedding that transformers ties the head to, if either of the two is in `names`."""
    if not _ties(config) or config.get("model_type") in _OTHER_TIES:
        return None
    found = [name for name in _EMBEDDINGS if name in names]
    if not found and LM_HEAD in names and (kind := _built_in_type(config)) in ("gpt2", *_LLAMAS):
        usual = _GPT2_EMBEDDING if kind == "gpt2" else _LLAMA_EMBEDDING
        found = [usual] if any(name.startswith(_base_of(usual)) for name in names) else []
    if len(found) != 1:
        return None
    if architecture := _architecture(config):
        has_head = architecture.endswith(("ForCausalLM", "LMHeadModel"))
        # A model with custom code may use the embedding directly, and have no head.
        is_known = LM_HEAD in names or "auto_map" not in config or found == [_LLAMA_EMBEDDING]
        return found[0] if has_head and is_known else None
    return found[0] if LM_HEAD in names or all(name.startswith(_base_of(found[0])) for name in names) else None


def with_sizes(config: Config, weights: Mapping[str, Tensor]) -> dict[str, Any]:
    """A Llama's config, with the sizes that it lacks taken from the tensors."""

    def length(name: str, axis: int) -> int | None:
        return weights[name].shape[axis] if name in weights and len(weights[name].shape) == 2 else None

    if _built_in_type(config) not in _LLAMAS:
        return dict(config)
    rows, heads = length("model.layers.0.self_attn.q_proj.weight", 0), _count(config, "num_attention_heads")
    sizes = {
        "vocab_size": length(_LLAMA_EMBEDDING, 0),
        "hidden_size": length(_LLAMA_EMBEDDING, 1),
        "intermediate_size": length("model.layers.0.mlp.down_proj.weight", 1),
        "num_hidden_layers": len(_layers_in(weights, "model.layers")),
        "head_dim": rows // heads if rows and heads else None,
    }
    return {key: size for key, size in sizes.items() if size} | dict(config)


def check_fit(contents: Contents, config: Config) -> None:
    """Raise if the weights do not match the config. transformers would only warn, and make missing weights random."""
    weights, kind = contents.weights, _built_in_type(config)
    if kind not in ("gpt2", *_LLAMAS):
        rows = [weights[name].shape[:1] for name in _EMBEDDINGS if name in weights]
        if (vocabulary := _count(config, "vocab_size")) and rows and (vocabulary,) not in rows:
            contents.note(f"the config has vocab_size {vocabulary}, which is not the embedding's number of rows")
        return
    base, layers = ("transformer.", "h") if kind == "gpt2" else ("model.", "layers")
    outer, inner, count = _gpt2_shapes(config) if kind == "gpt2" else _llama_shapes(config)
    has_head = _architecture(config).endswith(("ForCausalLM", "LMHeadModel"))
    if not has_head and next(iter(outer)) in weights:
        base = ""
    found = _layers_in(weights, base + layers)
    shapes = {base + name: shape for name, shape in outer.items()}
    if has_head or LM_HEAD in weights:
        shapes[LM_HEAD] = next(iter(outer.values()))
    for layer in range(len(found)):
        shapes |= {f"{base}{layers}.{layer}.{name}": shape for name, shape in inner.items()}
    lead = f"{contents.url} does not fit the config of a {kind}"
    if missing := [name for name in shapes if name not in weights]:
        raise MismatchError(f"{lead}: it lacks {some_of(missing, 3)}; {naming_advice(weights) or 'check --config'}")
    if count not in (None, len(found)):
        raise MismatchError(f"{lead}: it has {len(found)} layers, and the config {count}; check --config")
    unused = [name for name in weights if name.startswith(f"{base}{layers}.") and name not in shapes]
    if unused and not config.get("add_cross_attention"):
        raise MismatchError(f"{lead}: transformers would ignore {some_of(unused, 3)}; check --config")
    _check_shapes(weights, shapes, lead, "--config")


def check_made_config(contents: Contents, made: Config) -> None:
    """Check the layers against a config that a spec made, for any target: a wrong head count has reordered rows."""
    config = with_sizes(made, contents.weights)
    if (kind := _built_in_type(config)) in _LLAMAS:
        layers, inner = _layers_in(contents.weights, "model.layers"), _llama_shapes(config)[1]
        shapes = {f"model.layers.{layer}.{name}": shape for layer in sorted(layers) for name, shape in inner.items()}
        lead = f"{contents.url} does not fit the config of a {kind}"
        _check_shapes(contents.weights, shapes, lead, "--set and --config")


def _check_shapes(weights: Mapping[str, Tensor], shapes: Mapping[str, Shape], lead: str, options: str) -> None:
    for name, shape in shapes.items():
        held = weights[name].shape if name in weights else shape
        if len(held) != len(shape) or any(size not in (0, own) for size, own in zip(shape, held, strict=True)):
            wanted = ", ".join(str(size or "any") for size in shape)
            raise MismatchError(f"{lead}: {name} has shape {list(held)} and should have [{wanted}]; check {options}")


def naming_advice(names: Mapping[str, Any]) -> str | None:
    """A hint for an error message if `names` do not look like transformers' names."""
    if "tok_embeddings.weight" in names:
        return "its names are TorchTitan's, which --spec torchtitan-llama turns into transformers'"
    if not any(name.startswith(("model.layers.", "transformer.h.", "layers.", "h.")) for name in names):
        return "if its names are not transformers', rename them with --spec"
    return None


def _llama_shapes(config: Config) -> tuple[dict[str, Shape], dict[str, Shape], int | None]:
    """The shapes outside the layers (embedding first), those in a layer, and the layer count. 0 is an unknown size."""
    keys = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_local_experts")
    vocabulary, width, hidden, heads, experts = (_count(config, key) for key in keys)
    kind = config["model_type"]
    head = _count(config, "head_dim") or (width // heads if heads and kind != "qwen3" else 0)
    groups = _count(config, "num_key_value_heads") or (heads if kind == "llama" else 0)
    inner: dict[str, Shape] = {
        "input_layernorm.weight": (width,),
        "post_attention_layernorm.weight": (width,),
        "self_attn.o_proj.weight": (width, heads * head),
    }
    for letter, rows in (("q", heads * head), ("k", groups * head), ("v", groups * head)):
        inner[f"self_attn.{letter}_proj.weight"] = (rows, width)
    if kind == "qwen3":
        inner |= {"self_attn.q_norm.weight": (head,), "self_attn.k_norm.weight": (head,)}
    if kind == "mixtral":
        inner["mlp.gate.weight"] = (experts, width)
        inner["mlp.experts.gate_up_proj"] = (experts, 2 * hidden, width)
        inner["mlp.experts.down_proj"] = (experts, width, hidden)
    else:
        inner |= {"mlp.gate_proj.weight": (hidden, width), "mlp.up_proj.weight": (hidden, width)}
        inner["mlp.down_proj.weight"] = (width, hidden)
    biased = [f"self_attn.{letter}_proj" for letter in "qkv" if kind == "qwen2"]
    if kind in ("llama", "qwen3") and config.get("attention_bias"):
        biased += [f"self_attn.{letter}_proj" for letter in "qkvo"]
    if kind == "llama" and config.get("mlp_bias"):
        biased += ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]
    inner |= {f"{name}.bias": inner[f"{name}.weight"][:1] for name in biased}
    outer = {"embed_tokens.weight": (vocabulary, width), "norm.weight": (width,)}
    return outer, inner, _count(config, "num_hidden_layers") or None


def _gpt2_shapes(config: Config) -> tuple[dict[str, Shape], dict[str, Shape], int | None]:
    vocabulary, width, positions = (_count(config, key) for key in ("vocab_size", "n_embd", "n_positions"))
    hidden = _count(config, "n_inner") or 4 * width
    weights: dict[str, Shape] = {
        "ln_1": (width,),
        "ln_2": (width,),
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "mlp.c_fc": (width, hidden),
        "mlp.c_proj": (hidden, width),
    }
    inner = {f"{name}.weight": shape for name, shape in weights.items()}
    inner |= {f"{name}.bias": shape[-1:] for name, shape in weights.items()}
    outer: dict[str, Shape] = {"wte.weight": (vocabulary, width), "wpe.weight": (positions, width)}
    return outer | {"ln_f.weight": (width,), "ln_f.bias": (width,)}, inner, _count(config, "n_layer") or None


def _layers_in(names: Mapping[str, Any], stem: str) -> set[str]:
    return {name[len(stem) + 1 :].partition(".")[0] for name in names if name.startswith(f"{stem}.")}


def _ties(config: Config) -> bool:
    return bool(config.get("tie_word_embeddings", config.get("model_type") in TIED_BY_DEFAULT))


def _built_in_type(config: Config) -> str:
    """The config's `model_type`, or "" for a model with custom code, whose weights may differ from the built-in's."""
    kind = config.get("model_type")
    return kind if isinstance(kind, str) and "auto_map" not in config else ""


def _architecture(config: Config) -> str:
    listed = config.get("architectures")
    return str(listed[0]) if isinstance(listed, list) and listed else ""


def _base_of(embedding: str) -> str:
    return f"{embedding.partition('.')[0]}."


def _count(config: Config, key: str) -> int:
    return found if type(found := config.get(key)) is int and found > 0 else 0
