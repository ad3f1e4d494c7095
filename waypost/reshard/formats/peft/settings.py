"""What an adapter_config.json says, and which of a model's tensors are in that adapter's file.

A key is a tensor's name in the file. It is the name in a `PeftModel`, without the name of the adapter.
"""

import re
from collections.abc import Iterable, Mapping
from math import isfinite, sqrt
from typing import Any

from waypost.errors import CorruptError, MismatchError
from waypost.reshard.files.folder import decode_json
from waypost.reshard.files.side_files import ADAPTER_CONFIG_FILE, checked_file_name
from waypost.reshard.model.contents import Contents

Settings = Mapping[str, Any]

DEFAULT = "default"
PEFT_PREFIX = "base_model.model."
PROMPT_KEY = "prompt_embeddings"
# The module, and which of its LoRA's tensors a key is.
LORA_KEY = re.compile(r"(.+)\.(lora_(?:[AB]\.weight|B\.bias|embedding_[AB]|magnitude_vector))")
# With these, peft leaves the base's weights alone when it sets an adapter up.
_PLAIN_INITS = (True, False, None, "gaussian", "eva", "orthogonal", "nora", "mica")
# Settings that change no result, or only by which tensors there are and by their shapes.
_INERT = (
    r"task_type|auto_mapping|peft_version|base_model_name_or_path|revision|inference_mode|runtime_config|\w*dropout"
    r"|r|rank_pattern|(target|exclude)_\w+|(\w+_)?modules_to_\w+|layers_\w+|bias|fan_in_fan_out|ensure_weight_tying"
    r"|init_\w*weights|(loftq|eva|corda|astra|lora_ga)_config|megatron_\w+|qalora_group_size|enable_lora|merge_weights"
    r"|prompt_tuning_init\w*|tokenizer_\w+"
)
_MERGED = (
    *("peft_type", "lora_alpha", "alpha_pattern", "use_rslora", "use_dora", "lora_bias"),
    *("trainable_token_indices", "token_indices"),
)


def settings_in(contents: Contents) -> dict[str, dict[str, Any]]:
    """The settings of each adapter whose config is among the side files, by the adapter's name."""
    found = {}
    for path, file in contents.side_files.items():
        folder, _, name = path.rpartition("/")
        if name == ADAPTER_CONFIG_FILE:
            settings = decode_json(file.read().tobytes(), f"the {path} of {contents.url}")
            if not isinstance(settings, dict) or not isinstance(settings.get("peft_type"), str):
                raise CorruptError(f"the {path} of {contents.url} is malformed: it has no peft_type")
            found[checked_file_name(folder or DEFAULT)] = settings
    return found


def held_prefix(adapter: str) -> str:
    """What comes before an adapter's keys in the model that is read from its folder."""
    return "" if adapter == DEFAULT else f"{adapter}."


def key_of(name: str, adapter: str) -> str | None:
    """The key of a `PeftModel`'s tensor, or None if the tensor is not this adapter's own."""
    if name == f"prompt_encoder.{adapter}.embedding.weight":
        return PROMPT_KEY
    outer, is_copy, inner = name.partition(f".modules_to_save.{adapter}.")
    if is_copy:
        return f"{outer}.{inner}"
    # An adapter's name indexes a dict of modules or of parameters, so it is the last part or the one before.
    found = re.fullmatch(rf"(.*\.\w+_\w+)\.{re.escape(adapter)}(\.\w+)?", name)
    if found is None:
        return None
    return found[1] + ("" if found[1].endswith(".lora_magnitude_vector") else found[2] or "")


def second_key(name: str, adapter: str) -> str:
    """peft saves all tensors of a resized embedding, and so one in `modules_to_save` again under this key."""
    return name.replace(f".modules_to_save.{adapter}.", ".modules_to_save.")


def is_of_an_adapter(name: str) -> bool:
    """Whether a key, or a name in a model with LoRA, is of a tensor that the base does not have."""
    return bool(re.search(r"\.(lora_\w+|modules_to_save|trainable_tokens_\w+)(\.|$)", name))


def plain_name(name: str) -> str:
    """The name that a tensor of the base has without peft's layers."""
    return re.sub(r"\.(base_layer|original_module|token_adapter)(?=\.)", "", name)


def changes_base(settings: Settings) -> bool:
    return settings.get("init_lora_weights") not in _PLAIN_INITS


def unmergeable(settings: Settings) -> str | None:
    """Why the adapter is not merged. An unknown setting may be of a later release, and change anything."""
    if settings["peft_type"] not in ("LORA", "TRAINABLE_TOKENS"):
        return f"it is {settings['peft_type'][:40]}, and only LoRA is merged"
    others = (key for key, value in settings.items() if value and key not in _MERGED and not re.fullmatch(_INERT, key))
    return next((f"it has {key[:40]}, and only plain LoRA and DoRA are merged" for key in others), None)


def differences(saved: Settings, live: Settings, in_file: Iterable[str]) -> list[str]:
    """How two adapters with the same tensors would compute different things."""
    keys = [key for key in (*saved, "use_rslora") if not re.fullmatch(_INERT, key)]
    keys += ["init_lora_weights"] * (changes_base(saved) or changes_base(live))
    # Releases of peft disagree on how often MultiheadAttention gets the update of its `out_proj`.
    keys += ["peft_version"] * any(".base_layer.out_proj.lora_B." in key for key in in_file)
    differing = (key for key in dict.fromkeys(keys) if (saved.get(key) or None) != (live.get(key) or None))
    return [f"{key} is {saved.get(key)!r:.60} there and {live.get(key)!r:.60} here" for key in differing]


def matches(pattern: Any, name: str) -> bool:
    try:
        return bool(re.fullmatch(pattern, name))
    except (re.error, TypeError) as error:
        raise CorruptError(f"the {ADAPTER_CONFIG_FILE} is malformed: {pattern!r:.100}: {error}") from None


def is_named(name: str, ends: Any) -> bool:
    """Whether a list of the ends of names, such as `target_modules`, has this name."""
    return isinstance(ends, list | dict) and any(f".{name}".endswith(f".{end}") for end in ends)


def is_targeted(module: str, targets: Any) -> bool:
    return matches(targets, module) if isinstance(targets, str) else is_named(module, targets)


def scaling_of(settings: Settings, target: str, rank: int, url: str) -> float:
    """What LoRA multiplies its update of a module or parameter by. Raises if the settings give that another rank."""

    def number(patterns: str, key: str) -> float:
        own = settings.get(patterns) or {}
        found = (own[pattern] for pattern in own if matches(rf"(.*\.)?({pattern})", target))
        value = next(found, settings.get(key, 8)) if isinstance(own, dict) else None
        if not isinstance(value, int | float) or not isfinite(value):
            raise CorruptError(f"the {ADAPTER_CONFIG_FILE} is malformed: its {key} or {patterns} has no number")
        return value

    if number("rank_pattern", "r") != rank or not rank:
        raise MismatchError(
            f"{url} has an adapter of rank {rank} on {target}, and the {ADAPTER_CONFIG_FILE} gives it "
            f"{number('rank_pattern', 'r')}; give the config that the adapter was trained with"
        )
    return number("alpha_pattern", "lora_alpha") / (sqrt(rank) if settings.get("use_rslora") else rank)
