"""Giving the adapter in a run's folder the names that its optimizer has for it, which are those of the live model.

peft's own file, and FSDP's under most settings, leave the adapter's name out of each tensor's.
"""

import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from waypost.errors import WaypostError
from waypost.reshard.formats.peft.base import named_base
from waypost.reshard.formats.peft.settings import (
    DEFAULT,
    PEFT_PREFIX,
    held_prefix,
    is_named,
    is_of_an_adapter,
    key_of,
    settings_in,
)
from waypost.reshard.model.architecture import Architecture
from waypost.reshard.model.contents import Contents
from waypost.reshard.model.options import ReadOptions

# The tensors of one adapted module, in the order in which peft registers them.
_LORA_PARTS = (
    *("lora_A.{}.weight", "lora_B.{}.weight", "lora_B.{}.bias"),
    *("lora_embedding_A.{}", "lora_embedding_B.{}", "lora_magnitude_vector.{}.weight"),
)


def is_adapter_alone(model: Collection[str]) -> bool:
    return any(map(is_of_an_adapter, model)) and not any(name.endswith(".base_layer.weight") for name in model)


def take_live_names(contents: Contents, names: Collection[str]) -> None:
    """Rename each tensor of a lone adapter to the one of `names` that it is the key of."""
    saved = settings_in(contents)
    found = {match[1] for name in names if (match := re.search(r"\.lora_A\.([^.]+)\.weight$", name))}
    if len(saved) > 1 or len(adapters := found or {*saved} or {DEFAULT}) > 1:
        return
    adapter, prefix = adapters.pop(), held_prefix(next(iter(saved), DEFAULT))
    live = {prefix + key: name for name in names if name not in contents.model and (key := key_of(name, adapter))}
    contents.model = {live.get(key, key): tensor for key, tensor in contents.model.items()}


def leave_base_alone(contents: Contents, options: ReadOptions) -> None:
    """For a load into a model with adapters, from the files of FSDP or DeepSpeed, which lack the frozen base."""
    if options.live is not None and is_adapter_alone(contents.model) and (live := options.live().adapters()):
        take_live_names(contents, live.dtypes)
        absent = (name for name in live.dtypes if name not in contents.model)
        contents.computed = [name for name in absent if not is_of_an_adapter(name)]


def base_config(contents: Contents) -> dict[str, Any]:
    """The config of the model under the folder's only adapter: that of `--config`, or of the base that it names."""
    if "model_type" in contents.config:
        return contents.config
    with suppress(WaypostError):
        if len(saved := settings_in(contents)) == 1 and (base := named_base(*saved.values())):
            return base.json("config.json")
    return {}


def lora_parameters(contents: Contents, base: Architecture) -> dict[str, str]:
    """The live name of each tensor of a LoRA and its name in the model, in the live order. Empty if one has none."""
    if len(saved := settings_in(contents)) != 1:
        return {}
    ((adapter, settings),) = saved.items()
    found: dict[str, str] = {}
    for name in base.shapes:
        module, _, last = name.rpartition(".")
        own = [f"{module}.{part.format(adapter)}" for part in _LORA_PARTS] if last == "weight" else []
        if is_named(module, settings.get("modules_to_save")):
            own = [f"{module}.modules_to_save.{adapter}.{last}"]
        for live in (PEFT_PREFIX + one for one in own):
            forms = (live, f"{held_prefix(adapter)}{key_of(live, adapter)}")
            if held := next(filter(contents.model.__contains__, forms), None):
                found[live] = held
    return found if {*found.values()} == contents.model.keys() else {}
