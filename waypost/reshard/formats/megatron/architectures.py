"""Choosing the spec that leads between Megatron's names and Hugging Face's."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from waypost.errors import MismatchError, SpecError, UnsupportedError
from waypost.reshard.files.folder import decode_json
from waypost.reshard.files.side_files import CONFIG_FILE
from waypost.reshard.formats.megatron.gpt import (
    POSITIONS,
    built_in_spec,
    has_megatron_names,
    infer_args,
    require_parameters,
)
from waypost.reshard.model.contents import Contents
from waypost.reshard.spec import ParameterValues, Spec, from_stored, to_stored

_LLAMA, _GPT2, _MIXTRAL = "megatron-llama", "megatron-gpt2", "megatron-mixtral"
_SPECS = {"llama": _LLAMA, "mistral": _LLAMA, "qwen2": _LLAMA, "qwen3": _LLAMA, "gpt2": _GPT2, "mixtral": _MIXTRAL}
# Config keys in which a file may differ from the checkpoint. With rotary positions this one changes no logit.
_MAY_DIFFER = ("max_position_embeddings",)
# Spec parameters that affect only the config, so that tensors can be compared without them.
_CONFIG_ONLY = ("rope_base", "epsilon", "top_k")
# Defaults for keys whose absence means something other than null, which a spec cannot tell apart.
_IF_ABSENT: dict[str, dict[str, Any]] = {"mistral": {"sliding_window": 4096}}


def as_hf(contents: Contents, settings: Mapping[str, Any], *, needs_config: bool = True) -> Contents:
    """The contents under Hugging Face's names, if the model has Megatron's. Otherwise they are returned unchanged."""
    if not has_megatron_names(contents):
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
    wanted = [name for name, parameter in spec.parameters.items() if parameter.about]
    require_parameters(
        spec, values, [name for name in wanted if needs_config or name not in _CONFIG_ONLY], contents.url
    )
    if in_file:  # check the file first, or a wrong one would show as a fault of the tensors
        _check_config_file(spec, contents, _config_from(values, contents.url))
    converted = from_stored(spec, replace(contents, config=config), settings)
    if needs_config and converted.config_error:
        raise SpecError(converted.config_error)
    return converted


def as_megatron(contents: Contents, settings: Mapping[str, Any]) -> Contents:
    """The contents under Megatron's names for one rank. They are returned unchanged if they have those already."""
    if has_megatron_names(contents):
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
