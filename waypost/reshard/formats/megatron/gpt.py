"""Megatron-core's GPT under Hugging Face's names and back: which spec leads there, and whether a config fits."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from waypost.errors import MismatchError, SpecError, UnsupportedError
from waypost.reshard.files.inputs import spec_text
from waypost.reshard.files.side_files import CONFIG_FILE, config_file_of
from waypost.reshard.formats.megatron.modules import renamed
from waypost.reshard.formats.megatron.shapes import EMBEDDING, POSITIONS, infer_args
from waypost.reshard.model.contents import MODEL, Contents
from waypost.reshard.model.families import built_in_architecture, count_in
from waypost.reshard.spec import ParameterValues, Spec, from_stored, parse_spec, to_stored

# The parameter by which the user vouches for the options that the files do not record.
STANDARD = "standard"

_VALUES = {STANDARD: "true", "gelu": "KIND"}
_LLAMA, _GPT2, _MIXTRAL = "megatron-llama", "megatron-gpt2", "megatron-mixtral"
_QWEN3_MOE, _DEEPSEEK = "megatron-qwen3-moe", "megatron-deepseek-v3"
_SPECS = dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), _LLAMA)
_SPECS |= {"gpt2": _GPT2, "mixtral": _MIXTRAL, "qwen3_moe": _QWEN3_MOE, "deepseek_v3": _DEEPSEEK}
# DeepSeek-V3 is published with its makers' code, which transformers' own class has taken the place of.
_DEEPSEEK_CODE = "modeling_deepseek.DeepseekV3ForCausalLM"
# Config keys in which a file may differ from the checkpoint. With rotary positions this one changes no logit.
_MAY_DIFFER = ("max_position_embeddings",)
# Spec parameters that affect only the config, so that tensors can be compared without them.
_CONFIG_ONLY = ("rope_base", "epsilon", "top_k", "yarn_factor", "router_scale", "expert_groups", "chosen_groups")
# transformers' defaults for keys whose absence means something other than null, which a spec cannot tell apart.
_IF_ABSENT: dict[str, dict[str, Any]] = {
    "mistral": {"sliding_window": 4096},
    "deepseek_v3": {"q_lora_rank": 1536, "first_k_dense_replace": 3, "norm_topk_prob": True, "rope_interleave": True},
}
_MAX_LAYERS = 4096


def built_in_spec(name: str) -> Spec:
    return parse_spec(spec_text(name))


def _has_megatron_names(contents: Contents) -> bool:
    return EMBEDDING in contents.model and any(name.startswith("decoder.layers.") for name in contents.model)


def require_parameters(spec: Spec, values: ParameterValues, names: Iterable[str], url: str) -> None:
    """Raise one error that lists all of the spec's parameters among `names` that the user has yet to set."""
    if unknown := sorted((name for name in names if not values.knows(name)), key=STANDARD.__eq__):
        what = ", nor ".join(spec.parameters[name].about for name in unknown)
        settings = " ".join(f"--set {name}={_VALUES.get(name, 'N')}" for name in unknown)
        meaning = ". The last says that it uses none but those that you set, such as interleaved=true"
        raise SpecError(f"{url} does not record {what}; give {settings}{meaning if unknown[-1] == STANDARD else ''}")


def as_hf(contents: Contents, settings: Mapping[str, Any], *, needs_config: bool = True) -> Contents:
    """The contents under Hugging Face's names, if the model has Megatron's. Otherwise they are returned unchanged."""
    if not _has_megatron_names(contents):
        applied = _SPECS.get(contents.generated_config.get("model_type", ""))
        if applied and "padded_vocab" in contents.parameters:  # the user applied this spec
            _check_config_file(built_in_spec(applied), contents, contents.generated_config)
        return contents
    inferred = infer_args(contents)
    spec = built_in_spec(_spec_for(inferred, contents))
    config = contents.config | inferred
    if in_file := config_file_of(contents):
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


def _spec_for(inferred: Mapping[str, Any], contents: Contents) -> str:
    if inferred["multi_latent_attention"]:
        return _DEEPSEEK
    if "num_experts" in inferred:
        return _QWEN3_MOE if inferred["qk_layernorm"] else _MIXTRAL
    return _GPT2 if POSITIONS in contents.model else _LLAMA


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
    is_published = kind == "deepseek_v3" and _DEEPSEEK_CODE in str(contents.config.get("auto_map"))
    if "auto_map" in contents.config and not is_published:
        raise UnsupportedError(
            f"{contents.url} has code of its own (auto_map), which may not do what a {kind} does; if it does, give "
            f"--to-spec {_SPECS[kind]}"
        )
    contents = _without_prediction_layers(replace(contents, config=_as_transformers_reads(contents.config)))
    # A run under transformers 4, or a copy of a quantised folder, has its experts one by one.
    known = built_in_architecture(contents.config, contents.model)
    if known and known.spec and any(".experts.0." in name for name in contents.model):
        contents = from_stored(built_in_spec(known.spec), contents, {})
    return to_stored(built_in_spec(_SPECS[kind]), contents, settings)


def _as_transformers_reads(config: Mapping[str, Any]) -> dict[str, Any]:
    """A config.json with its defaults, and with the numbers of its dense layers, which a spec cannot work out."""
    config = _IF_ABSENT.get(kind := str(config.get("model_type")), {}) | dict(config)
    layers = range(min(count_in(config, "num_hidden_layers"), _MAX_LAYERS))
    if kind == "qwen3_moe":
        listed, step = config.get("mlp_only_layers"), count_in(config, "decoder_sparse_step") or 1
        config["dense_layers"] = [n for n in layers if (isinstance(listed, list) and n in listed) or (n + 1) % step]
    elif kind == "deepseek_v3":
        config["dense_layers"] = list(layers[: count_in(config, "first_k_dense_replace")])
        config |= {key: bool(config[key]) for key in ("norm_topk_prob", "rope_interleave")}
    return config


def _without_prediction_layers(contents: Contents) -> Contents:
    """DeepSeek-V3's files have its multi-token prediction modules as further layers, which its model does not load."""
    first, count = (count_in(contents.config, key) for key in ("num_hidden_layers", "num_nextn_predict_layers"))
    extra = tuple(f"model.layers.{first + at}." for at in range(min(count, _MAX_LAYERS)))
    for prefix in (prefix for prefix in extra if any(name.startswith(prefix) for name in contents.model)):
        why = "it is a multi-token prediction layer, which no logit depends on; start Megatron without --mtp-num-layers"
        contents.leave_behind(f"{MODEL}/{prefix}*", why)
    return renamed(contents, lambda name: None if name.startswith(extra) else name)


def _config_from(values: ParameterValues, url: str) -> dict[str, Any]:
    values.record_in(scratch := Contents("", url), "whole")
    if scratch.config_error:
        raise SpecError(scratch.config_error)
    return scratch.generated_config


def _check_config_file(spec: Spec, contents: Contents, made: Mapping[str, Any]) -> None:
    """Raise if config.json contradicts the generated config `made`. The spec normalises the file, to compare them."""
    if not made or not (in_file := config_file_of(contents)):
        return
    where = f"the {CONFIG_FILE} that goes with {contents.url}"
    if _SPECS.get(kind := str(in_file.get("model_type"))) != spec.where:
        raise MismatchError(f"{where} is of a {kind[:80]} model, which the tensors are not; give another --config")
    (values := ParameterValues(spec, _as_transformers_reads(in_file), {"inexact": True}, writing=False)).require()
    for key, value in _config_from(values, contents.url).items():
        if key not in _MAY_DIFFER and made.get(key) != value:
            raise MismatchError(
                f"{where} has {key} {value}, and by the checkpoint's tensors and args it is {made.get(key)}; "
                f"give another --config, or --set a parameter of {spec.where}"
            )
