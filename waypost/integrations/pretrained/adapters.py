"""Describing a model's peft adapters: what their files hold, and how they are merged.

Both are read off the live model, so that peft itself decides on names, ranks and scalings.
"""

import json
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from waypost.integrations.pretrained.modules import is_a, modules_in, only_naming, tensor_names, without_wrappers
from waypost.reshard.formats.peft.settings import PEFT_PREFIX
from waypost.reshard.model.pretrained import AdapterRecord, LoraRecord, MergeRecord, TokensRecord
from waypost.runtime.patching import replaced

# The classes of peft's LoRA layers whose update is known here. A subclass may compute something else.
_LINEAR = ("Linear", "Linear4bit", "Linear8bitLt", "TorchaoLoraLinear")
_CONVOLUTIONS = ("Conv1d", "Conv2d", "Conv3d")


class _Refused(Exception):
    """The adapter has something that an export cannot reproduce."""


def describe_adapter(model: Any, prefix: str, name: str, *, is_resized: bool) -> AdapterRecord:
    """What `save_pretrained` would write of one adapter. `model` has the `peft_config`, and `prefix` in the state."""
    try:
        tensors = _saved_tensors(model, name, is_resized)
        return AdapterRecord(_config_of(model, name), {key: prefix + held for key, held in tensors.items()})
    except _Refused as reason:
        return AdapterRecord(refusal=str(reason))
    except Exception as error:  # peft has dozens of methods, and none of them may keep a model from training
        return AdapterRecord(refusal=f"peft could not list its tensors ({type(error).__name__}: {error})")


def _saved_tensors(model: Any, name: str, is_resized: bool) -> dict[str, str]:
    from peft import get_peft_model_state_dict

    config = model.peft_config[name]
    method = config.peft_type.value
    # peft picks and renames the entries of a state dict. Stand-ins show which went where, and nothing is gathered.
    stand_ins = {key: torch.empty(0) for key in tensor_names(model)}
    names = {id(tensor): key for key, tensor in stand_ins.items()}
    if config.is_prompt_learning:
        if method not in ("PROMPT_TUNING", "PREFIX_TUNING") or getattr(config, "prefix_projection", False):
            raise _Refused(f"the file of this {method} adapter holds the output of its encoder")
        names[id(model.prompt_encoder[name].embedding.weight)] = f"prompt_encoder.{name}.embedding.weight"
    # Given the base model's name, peft would ask the hub whether the vocabulary has been resized.
    with (
        replaced(config, "base_model_name_or_path", None),
        replaced(config, "inference_mode", True),
        warnings.catch_warnings(action="ignore"),
        only_naming(model),
    ):
        saved = get_peft_model_state_dict(model, stand_ins, name, save_embedding_layers=is_resized or "auto")
    # A buffer that is not persistent is in no checkpoint, and peft loads the adapter without it.
    unsaved = {id(buffer) for buffer in model.buffers()}
    if computed := [key for key, tensor in saved.items() if id(tensor) not in names.keys() | unsaved]:
        raise _Refused(f"peft computes {computed[0]} of this {method} adapter as it saves")
    outer = "" if is_a(model, "PeftModel") else PEFT_PREFIX
    return {outer + key: names[id(tensor)] for key, tensor in saved.items() if id(tensor) in names}


def _config_of(model: Any, name: str) -> dict[str, Any]:
    config = model.peft_config[name]
    with TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        saved: dict[str, Any] = json.loads(Path(folder, "adapter_config.json").read_bytes())
    # The order of a set differs from one process to the next, and the file would be stored again.
    saved |= {key: sorted(value) for key, value in vars(config).items() if isinstance(value, set) and key in saved}
    base = without_wrappers(model.get_base_model()) if is_a(model, "PeftModel") else model
    saved["base_model_name_or_path"] = config.base_model_name_or_path or getattr(base, "name_or_path", None) or None
    if config.task_type is None:
        kind = next(kind for kind in type(base).__mro__ if not kind.__module__.startswith("torch.distributed"))
        saved["auto_mapping"] = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    return saved | {"inference_mode": True}


def describe_merge(model: Any, base: Any, prefix: str) -> MergeRecord:
    """What `merge_and_unload` would do to `base`, the model inside `model`, whose names begin with `prefix`."""
    record = MergeRecord()
    try:
        active = model.active_adapters
        for name in active() if callable(active) else active:
            config = model.peft_config[name]
            if (method := config.peft_type.value) not in ("LORA", "TRAINABLE_TOKENS"):
                raise _Refused(f"the adapter {name} is {method}, and only LoRA is merged")
            if getattr(config, "layer_replication", None):
                raise _Refused(f"the adapter {name} has layer_replication")
        inside: str | None = None
        for at, layer in modules_in(base, prefix):
            is_inner = inside is not None and at.startswith(inside)
            if not is_inner and is_a(layer, "BaseTunerLayer", "AuxiliaryTrainingWrapper"):
                inside, record.unwrapped[at] = at, _unwrap(layer, at, at, record)
    except _Refused as reason:
        return MergeRecord(refusal=str(reason))
    except Exception as error:
        return MergeRecord(refusal=f"this release of peft has unknown layers ({type(error).__name__}: {error})")
    return record


def _unwrap(layer: Any, at: str, outer: str, record: MergeRecord) -> str:
    """Record the updates of the layer at `at`, which lies in that at `outer`. Returns the prefix of the plain layer."""
    layer = without_wrappers(layer)
    if is_a(layer, "ModulesToSaveWrapper"):
        name = next((name for name in layer.active_adapters if name in layer.modules_to_save), None)
        if name is None:
            return f"{at}original_module."
        return _unwrap(layer.modules_to_save[name], f"{at}modules_to_save.{name}.", outer, record)
    if is_a(layer, "TrainableTokensWrapper"):
        return _unwrap(layer.token_adapter, f"{at}token_adapter.", outer, record)
    if not is_a(layer, "BaseTunerLayer"):
        if any(is_a(inner, "BaseTunerLayer") for inner in layer.modules()):
            raise _Refused(f"{outer[:-1]} is in modules_to_save and has adapted layers inside it")
        return at
    plain = _unwrap(layer.base_layer, f"{at}base_layer.", outer, record)
    for name in (name for name in layer.active_adapters if name not in layer.merged_adapters):
        if is_a(layer, "TrainableTokensLayer"):
            if name in layer.trainable_tokens_delta:
                rows = list(map(int, layer.token_indices[name]))
                record.tokens.append(TokensRecord(f"{outer}weight", rows, f"{at}trainable_tokens_delta.{name}"))
        elif not is_a(layer, "LoraLayer"):
            raise _Refused(f"{outer[:-1]} is a {type(layer).__name__}, and only LoRA is merged")
        elif name in layer.lora_A or name in layer.lora_embedding_A:
            record.updates.append(_update_of(layer, at, outer, name))
    return plain


def _update_of(layer: Any, at: str, outer: str, name: str) -> LoraRecord:
    kind = next(kind for kind in type(layer).__mro__ if not kind.__module__.startswith("torch.distributed")).__name__
    variant = type(layer.lora_variant[name]).__name__ if name in layer.lora_variant else ""
    if variant and not variant.startswith("Dora"):
        raise _Refused(f"{outer[:-1]} has LoRA's {variant}, and only plain LoRA and DoRA are merged")
    a, b = (f"{at}lora_{letter}.{name}.weight" for letter in "AB")
    update = LoraRecord(f"{outer}weight", "linear", a, b, float(layer.scaling[name]))
    update.magnitude = f"{at}lora_magnitude_vector.{name}.weight" if variant else None
    if kind == "Embedding":
        update.kind, update.a, update.b = "embedding", f"{at}lora_embedding_A.{name}", f"{at}lora_embedding_B.{name}"
        return update
    update.bias = f"{at}lora_B.{name}.bias" if layer.lora_bias.get(name) else None
    if kind == "ParamWrapper":
        update.weight = outer + layer.parameter_name
        if layer.num_experts > 1:
            update.kind = "experts" if getattr(layer, "_did_swap_in_out_features", False) else "transposed experts"
    elif kind in _CONVOLUTIONS and layer.get_base_layer().groups == 1:
        update.kind = "convolution"
    elif kind not in _LINEAR:
        raise _Refused(f"{outer[:-1]} is LoRA's {kind}{' with groups' * (kind in _CONVOLUTIONS)}, which is not merged")
    elif layer.fan_in_fan_out:
        update.kind = "transposed"
    return update
