"""Between verl's lora_train_meta.json and peft's adapter_config.json, with which an adapter is exported or merged."""

import re
from typing import Any

from waypost.reshard.files.side_files import ADAPTER_CONFIG_FILE, as_file
from waypost.reshard.formats.peft.settings import DEFAULT, PEFT_PREFIX
from waypost.reshard.formats.verl.layout import LORA_FILE
from waypost.reshard.model.contents import Contents
from waypost.reshard.model.tensors import Tensor

_PLAIN_LORA = re.compile(rf"{re.escape(PEFT_PREFIX)}(.+)\.lora_(?:([AB])\.default\.weight|embedding_([AB])\.default)")


def add_adapter_config(contents: Contents, saved: dict[str, Any]) -> bool:
    """Make peft's config from verl's few settings. Returns False for an adapter that needs more than those."""
    rank, modules = saved.get("r"), []
    for name, weight in contents.weights.items():
        if re.search(r"\.(lora_\w+|modules_to_save)\.", name):
            if not (found := _PLAIN_LORA.fullmatch(name)):
                return False
            if "A" in (found[2], found[3]):
                if weight.shape[:1] != (rank,):
                    return False
                modules.append(found[1])
    if not modules or not saved.get("lora_alpha"):
        return False
    config = {key: saved.get(key) for key in ("r", "lora_alpha", "task_type")}
    config |= {"peft_type": "LORA", "target_modules": modules, "bias": "none"}
    config |= {"base_model_name_or_path": contents.config.get("_name_or_path") or None}
    if ADAPTER_CONFIG_FILE not in contents.side_files:
        contents.side_files = contents.side_files | {ADAPTER_CONFIG_FILE: as_file(config)}
        contents.note(
            f"{LORA_FILE} gives LoRA's scaling as lora_alpha / r; if the run began from an adapter with use_rslora or "
            f"alpha_pattern, give its {ADAPTER_CONFIG_FILE} with --config"
        )
    return True


def lora_file_of(contents: Contents) -> Tensor | None:
    adapter = contents.pretrained.adapters.get(DEFAULT) if contents.pretrained else None
    if adapter is None or adapter.config.get("peft_type") != "LORA":
        return None
    return as_file({key: adapter.config.get(key) for key in ("r", "lora_alpha", "task_type")})
