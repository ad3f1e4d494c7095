"""Megatron-core's GPT: the args that its tensors imply, and the specs that lead to Hugging Face's names and back."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from waypost.errors import MismatchError, SpecError, UnsupportedError, some_of
from waypost.reshard.files.folder import decode_json
from waypost.reshard.files.inputs import spec_text
from waypost.reshard.files.side_files import CONFIG_FILE
from waypost.reshard.model.contents import Contents
from waypost.reshard.model.tensors import Tensor
from waypost.reshard.spec import ParameterValues, Spec, from_stored, parse_spec, to_stored

EMBEDDING = "embedding.word_embeddings.weight"
POSITIONS = "embedding.position_embeddings.weight"
OUTPUT = "output_layer.weight"
# The parameter by which the user vouches for the options that the files do not record.
STANDARD = "standard"

_VALUES = {STANDARD: "true", "gelu": "KIND"}
_MLP = r".*\.mlp\."
_EXPERT = r".*\.mlp\.experts\.(local_experts\.\d+\.)?"
_SHARED = r".*\.mlp\.shared_experts\."
_VARIANTS = {
    r"(.*\.)?language_model\..*": "the legacy `language_model` layout; convert it to megatron-core with Megatron-LM",
    r".*\.linear_(kv_down|kv_up|q_down|q_up)_proj\..*": "multi-latent attention (MLA), which no built-in spec has",
    r".*\.mixer\..*": "Mamba layers, which no built-in spec has",
    r"mtp\..*": "multi-token prediction layers, which no built-in spec has",
    r"(encoder|vision_model|lm_head|pooler)\..*": "an architecture other than Megatron-core's GPT",
    r".*\.experts\.weight[12]": "the legacy grouped experts; save it as torch_dist and convert that",
}
_LLAMA, _GPT2, _MIXTRAL = "megatron-llama", "megatron-gpt2", "megatron-mixtral"
_SPECS = {"llama": _LLAMA, "mistral": _LLAMA, "qwen2": _LLAMA, "qwen3": _LLAMA, "gpt2": _GPT2, "mixtral": _MIXTRAL}
# Config keys in which a file may differ from the checkpoint. With rotary positions this one changes no logit.
_MAY_DIFFER = ("max_position_embeddings",)
# Spec parameters that affect only the config, so that tensors can be compared without them.
_CONFIG_ONLY = ("rope_base", "epsilon", "top_k")
# Defaults for keys whose absence means something other than null, which a spec cannot tell apart.
_IF_ABSENT: dict[str, dict[str, Any]] = {"mistral": {"sliding_window": 4096}}


def built_in_spec(name: str) -> Spec:
    return parse_spec(spec_text(name))


def _has_megatron_names(contents: Contents) -> bool:
    return EMBEDDING in contents.model and any(name.startswith("decoder.layers.") for name in contents.model)


def refuse_variants(names: Iterable[str], config: Mapping[str, Any], url: str) -> None:
    for name in names:
        for pattern, variant in _VARIANTS.items():
            if re.fullmatch(pattern, name):
                raise UnsupportedError(f"{url} has {name[:200]}, and so {variant}")
    if config.get("attention_output_gate"):
        raise UnsupportedError(f"{url} has gated attention (attention_output_gate), which no built-in spec has")


def infer_mlp_args(weights: Mapping[str, Tensor], url: str) -> dict[str, Any]:
    """Whether the MLP is gated and whether it is dense. One tensor-parallel rank's shards suffice to tell."""
    prefix = _MLP if _first(weights, _MLP + r"linear_fc1\.weight") else _EXPERT
    rows, _ = _matrix(weights, prefix + r"linear_fc1\.weight0?", url)
    _, columns = _matrix(weights, prefix + r"linear_fc2\.weight0?", url)
    if rows not in (columns, 2 * columns):
        raise MismatchError(f"in {url}, linear_fc1 has {rows} rows and linear_fc2 {columns} columns, which is no MLP")
    return {"gated_linear_unit": rows != columns, "has_dense_mlp": prefix == _MLP}


def infer_args(contents: Contents) -> dict[str, Any]:
    """The args that the tensors imply. The model must be whole, with the names that it has on a single rank."""
    weights, url = contents.weights, contents.url
    rows, hidden = _matrix(weights, re.escape(EMBEDDING), url)
    fused, _ = _matrix(weights, r".*\.linear_qkv\.weight", url)
    _, queries = _matrix(weights, r".*\.linear_proj\.weight", url)
    layers = len(_numbers(weights, r"decoder\.layers\.(\d+)\."))
    inferred: dict[str, Any] = infer_mlp_args(weights, url) | {
        "num_layers": layers,
        "hidden_size": hidden,
        "padded_vocab_size": rows,
        "query_projection_size": queries,
        "kv_projection_size": (fused - queries) // 2,
        "untie_embeddings_and_output_weights": OUTPUT in weights,
        "add_bias_linear": bool(_first(weights, r".*\.linear_proj\.bias")),
        "add_qkv_bias": bool(_first(weights, r".*\.linear_qkv\.bias")),
        "qk_layernorm": bool(_first(weights, r".*\.q_layernorm\.weight")),
        "normalization": "LayerNorm" if "decoder.final_layernorm.bias" in weights else "RMSNorm",
    }
    if inferred["has_dense_mlp"]:
        inferred["ffn_hidden_size"] = _matrix(weights, _MLP + r"linear_fc2\.weight", url)[1]
    if experts := _numbers(weights, r".*\.local_experts\.(\d+)\."):
        inferred["num_experts"] = len(experts)
        inferred["moe_ffn_hidden_size"] = _matrix(weights, _EXPERT + r"linear_fc2\.weight", url)[1]
        if inferred["has_dense_mlp"]:
            routers = (f"decoder.layers.{layer}.mlp.router.weight" for layer in range(layers))
            inferred["moe_layer_freq"] = [int(router in weights) for router in routers]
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


def require_parameters(spec: Spec, values: ParameterValues, names: Iterable[str], url: str) -> None:
    """Raise one error that lists all of the spec's parameters among `names` that the user has yet to set."""
    if unknown := sorted((name for name in names if not values.knows(name)), key=STANDARD.__eq__):
        what = ", nor ".join(spec.parameters[name].about for name in unknown)
        settings = " ".join(f"--set {name}={_VALUES.get(name, 'N')}" for name in unknown)
        meaning = ". The last says that it uses none but those that you set, such as interleaved=true"
        raise SpecError(f"{url} does not record {what}; give {settings}{meaning if unknown[-1] == STANDARD else ''}")


def _first(weights: Mapping[str, Tensor], pattern: str) -> str | None:
    return next(filter(re.compile(pattern).fullmatch, weights), None)


def _matrix(weights: Mapping[str, Tensor], pattern: str, url: str) -> tuple[int, int]:
    if (name := _first(weights, pattern)) is None or len(shape := weights[name].shape) != 2:
        wanted = re.findall(r"\w{6,}(?=\\\.weight)", pattern)[-1]
        raise UnsupportedError(f"{url} has no matrix {wanted}.weight, so it is no Megatron-core GPT")
    return shape[0], shape[1]


def _numbers(names: Iterable[str], pattern: str) -> set[str]:
    return {found[1] for found in map(re.compile(pattern).match, names) if found}


def _check_layers(weights: Mapping[str, Tensor], url: str) -> None:
    """Raise if a layer or expert lacks a tensor that others of its kind (dense, routed or expert) have."""
    layers: dict[str, set[str]] = {}
    for name in weights:
        for pattern in (r"(decoder\.layers\.\d+)\.(.*)", r"(.*\.local_experts\.\d+)\.(.*)"):
            if found := re.fullmatch(pattern, name):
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


def as_hf(contents: Contents, settings: Mapping[str, Any], *, needs_config: bool = True) -> Contents:
    """The contents under Hugging Face's names, if the model has Megatron's. Otherwise they are returned unchanged."""
    if not _has_megatron_names(contents):
        for spec in map(built_in_spec, (_LLAMA, _GPT2, _MIXTRAL) if "padded_vocab" in contents.parameters else ()):
            if spec.where == _SPECS.get(contents.generated_config.get("model_type", "")):  # the user applied this spec
                _check_config_file(spec, contents, contents.generated_config)
        return contents
    inferred = infer_args(contents)
    spec = built_in_spec(_MIXTRAL if "num_experts" in inferred else _GPT2 if POSITIONS in contents.model else _LLAMA)
    config = contents.config | inferred
    if in_file := _config_file(contents):
        config["model_type"] = in_file.get("model_type")
    values = ParameterValues(spec, config, settings, writing=False)
    wanted = [name for name, one in spec.parameters.items() if one.about and (needs_config or name not in _CONFIG_ONLY)]
    require_parameters(spec, values, wanted, contents.url)
    if in_file:  # check the file first, or a wrong one would show as a fault of the tensors
        _check_config_file(spec, contents, _config_from(values, contents.url))
    converted = from_stored(spec, replace(contents, config=config), settings)
    if needs_config and converted.config_error:
        raise SpecError(converted.config_error)
    return converted


def as_megatron(contents: Contents, settings: Mapping[str, Any]) -> Contents:
    """The contents under Megatron's names for one rank. They are returned unchanged if they have those already."""
    if _has_megatron_names(contents):
        return contents
    kind = contents.config.get("model_type")
    if not isinstance(kind, str):
        raise UnsupportedError(
            f"{contents.url} has neither Megatron's names nor a config.json to say what its architecture is; give "
            "--config, or a --to-spec that leads to Megatron's names"
        )
    if kind not in _SPECS:
        raise UnsupportedError(
            f"{contents.url} is a {kind[:80]} model, and the built-in specs for Megatron cover {', '.join(_SPECS)}; "
            "give a --to-spec that leads to Megatron's names"
        )
    if "auto_map" in contents.config:
        raise UnsupportedError(
            f"{contents.url} has code of its own (auto_map), which may not do what a {kind} does; if it does, give "
            f"--to-spec {_SPECS[kind]}"
        )
    config = _IF_ABSENT.get(kind, {}) | contents.config
    return to_stored(built_in_spec(_SPECS[kind]), replace(contents, config=config), settings)


def _config_file(contents: Contents) -> dict[str, Any]:
    file = contents.side_files.get(CONFIG_FILE)
    return {} if file is None else dict(decode_json(file.read().tobytes(), f"the {CONFIG_FILE} of {contents.url}"))


def _config_from(values: ParameterValues, url: str) -> dict[str, Any]:
    values.record_in(scratch := Contents("", url), "whole")
    if scratch.config_error:
        raise SpecError(scratch.config_error)
    return scratch.generated_config


def _check_config_file(spec: Spec, contents: Contents, made: Mapping[str, Any]) -> None:
    """Raise if config.json contradicts the generated config `made`. The spec normalises the file, to compare them."""
    if not made or not (in_file := _config_file(contents)):
        return
    where = f"the {CONFIG_FILE} that goes with {contents.url}"
    if _SPECS.get(kind := str(in_file.get("model_type"))) != spec.where:
        raise MismatchError(f"{where} is of a {kind[:80]} model, which the tensors are not; give another --config")
    (values := ParameterValues(spec, _IF_ABSENT.get(kind, {}) | in_file, {}, writing=False)).require()
    for key, value in _config_from(values, contents.url).items():
        if key not in _MAY_DIFFER and made.get(key) != value:
            raise MismatchError(
                f"{where} has {key} {value}, and by the checkpoint's tensors and args it is {made.get(key)}; "
                f"give another --config, or --set a parameter of {spec.where}"
            )
