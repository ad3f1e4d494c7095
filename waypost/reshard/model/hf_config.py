"""What a transformers config and the weights say about each other, where no model is at hand."""

from collections.abc import Mapping
from typing import Any

from waypost.errors import MismatchError
from waypost.reshard.model.architecture import ANY_SIZE, Architecture
from waypost.reshard.model.contents import Contents
from waypost.reshard.model.families import LM_HEAD, Config, class_in, count_in, is_llama_like, layer_shapes
from waypost.reshard.model.tensors import Tensor

TORCHTITAN_EMBEDDING = "tok_embeddings.weight"
_LLAMA_EMBEDDING = "model.embed_tokens.weight"
_EMBEDDINGS = (
    _LLAMA_EMBEDDING,
    "transformer.wte.weight",
    "model.decoder.embed_tokens.weight",
    "transformer.word_embeddings.weight",
    "backbone.embeddings.weight",
)


def add_tied_head(contents: Contents) -> None:
    """Add the head that `save_pretrained` leaves out of a causal model's files, if that is all that they can lack."""
    config = contents.config
    embedding = next((name for name in _EMBEDDINGS if name in contents.model), None)
    if embedding is None or not all(name.startswith(f"{embedding.partition('.')[0]}.") for name in contents.model):
        return
    if "model_type" not in config:
        advice = f"if the model ties it to {embedding}, give its config.json with --config, which adds the head"
        contents.note(f"there is no {LM_HEAD}; {advice}")
        return
    # A model with code of its own may use the embedding directly, and have no head.
    is_usual = "auto_map" not in config or embedding == _LLAMA_EMBEDDING
    # A config leaves the key out where it has the type's default.
    if class_in(config).endswith(("ForCausalLM", "LMHeadModel")) and is_usual and config.get("tie_word_embeddings", 1):
        contents.model[LM_HEAD] = contents.model[embedding]


def with_sizes(config: Config, weights: Mapping[str, Tensor]) -> dict[str, Any]:
    """A Llama's config, with the sizes that it lacks taken from the tensors."""

    def length(name: str, axis: int) -> int | None:
        return weights[name].shape[axis] if name in weights and len(weights[name].shape) == 2 else None

    if not is_llama_like(config):
        return dict(config)
    rows, heads = length("model.layers.0.self_attn.q_proj.weight", 0), count_in(config, "num_attention_heads")
    sizes = {
        "vocab_size": length(_LLAMA_EMBEDDING, 0),
        "hidden_size": length(_LLAMA_EMBEDDING, 1),
        "intermediate_size": length("model.layers.0.mlp.down_proj.weight", 1),
        "num_hidden_layers": len(_layers_in(weights, "model.layers")),
        "head_dim": rows // heads if rows and heads else None,
    }
    return {key: size for key, size in sizes.items() if size} | dict(config)


def check_made_config(contents: Contents, made: Config) -> None:
    """Check the layers against a config that a spec made, for any target: a wrong head count has reordered rows."""
    weights = contents.weights
    if not is_llama_like(config := with_sizes(made, weights)):
        return
    wanted = {
        f"model.layers.{layer}.{name}": tuple(size or ANY_SIZE for size in shape)
        for layer in range(len(_layers_in(weights, "model.layers")))
        for name, shape in layer_shapes(config, layer).items()
    }
    for fault in Architecture("", wanted).misshapen({name: tensor.shape for name, tensor in weights.items()}):
        lead = f"{contents.url} does not fit the config of a {config['model_type']}"
        raise MismatchError(f"{lead}: {fault}; check --set and --config")


def naming_advice(names: Mapping[str, Any]) -> str | None:
    """A hint for an error message if `names` do not look like transformers' names."""
    if TORCHTITAN_EMBEDDING in names:
        family = "qwen3" if any(name.endswith(".attention.q_norm.weight") for name in names) else "llama"
        return f"its names are TorchTitan's, which --spec torchtitan-{family} turns into transformers'"
    if not any(name.startswith(("model.layers.", "transformer.h.", "layers.", "h.")) for name in names):
        return "if its names are not transformers', rename them with --spec"
    return None


def _layers_in(names: Mapping[str, Any], stem: str) -> set[str]:
    return {name[len(stem) + 1 :].partition(".")[0] for name in names if name.startswith(f"{stem}.")}
