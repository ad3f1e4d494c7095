"""The part of a state that holds the files which transformers and peft would save beside the weights."""

import logging
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import deepcopy
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec
import torch
from torch import nn

from waypost.architectures.tracing import is_stored_as_it_is
from waypost.checkpoint.markers import SavedOnly
from waypost.checkpoint.state.walk import checked_state
from waypost.errors import UsageError
from waypost.integrations.files import as_tensor, read_folder
from waypost.integrations.pretrained.adapters import describe_adapter, describe_merge
from waypost.integrations.pretrained.modules import is_a, modules_in, without_wrappers
from waypost.reshard.files.side_files import CONFIG_FILE, GENERATION_FILE
from waypost.reshard.files.side_names import is_processor_file
from waypost.reshard.model.pretrained import (
    PRETRAINED,
    PROCESSOR_FOLDER,
    RECORD_FILE,
    ModelRecord,
    PretrainedRecord,
    model_folder,
)

_log = logging.getLogger("waypost")
_Files = dict[str, torch.Tensor]


def pretrained_state(state: Mapping[str, Any], processor: Any = None) -> dict[str, Any]:
    """What to add to a state so that `waypost convert` can export its models with `--to hf` or `--to peft`.

    It holds the config, the tokenizer and the adapters' settings as they are at the call. They are stored with every
    checkpoint, and a restore ignores them.

    Args:
        state: The state, or its modules by their keys. Each may be a transformers or peft model, or hold one.
        processor: The tokenizer or processor. By default, the module's own attribute `processor` or `tokenizer`, or
            else the one that lies beside the weights which the model was loaded from.

    Returns:
        A dict with the one key `"pretrained"`, or an empty one if there is nothing to keep.

    Raises:
        UsageError: `state` is no dict, or `processor` has no `save_pretrained`.

    Example:
        state = {"model": model, "optimizer": optimizer}
        ckpt = waypost.Checkpointer("runs/a", state | pretrained_state(state, tokenizer))
    """
    if processor is not None and not _can_save(processor):
        raise UsageError(f"the processor must be a tokenizer or have save_pretrained, not a {type(processor).__name__}")
    record, files = PretrainedRecord(layout=_accelerate_layout()), _Files()
    beside: _Files = {}
    for key, module in checked_state(state).items():
        if not isinstance(module, nn.Module) or (found := _model_in(module)) is None:
            continue
        record.models[key], base, is_resized = _describe(*found)
        if is_a(base, "PreTrainedModel"):
            configs = _saved(partial(_save_configs, base), "config", record)
            files |= {model_folder(key) + name: data for name, data in configs.items()}
        if processor is None:
            own = (getattr(without_wrappers(module), name, None) for name in ("processor", "tokenizer"))
            processor = next(filter(_can_save, own), None)
        if processor is None and not (beside or is_resized):
            beside = _processor_beside(base)
    if not record.models and record.layout == "plain":
        return {}
    if processor is not None:
        beside = _saved(processor.save_pretrained, "tokenizer", record)
    elif beside:
        record.notes.append("the run was given no tokenizer, so this is the one that its model was loaded beside")
    files |= {PROCESSOR_FOLDER + name: data for name, data in beside.items()}
    files[RECORD_FILE] = as_tensor(msgspec.json.encode(record))
    return {PRETRAINED: SavedOnly(_FrozenFiles(files))}


class _FrozenFiles(nn.Module):
    """Holds files as frozen parameters, since a save copies those in the background and stores them only once."""

    def __init__(self, files: _Files) -> None:
        super().__init__()
        self._names = list(files)
        self.files = nn.ParameterList(nn.Parameter(data, requires_grad=False) for data in files.values())

    def state_dict(self, *_: Any, **__: Any) -> Any:
        return dict(zip(self._names, self.files, strict=True))


def _can_save(processor: Any) -> bool:
    return callable(getattr(processor, "save_pretrained", None))


def _model_in(module: nn.Module) -> tuple[str, Any] | None:
    """The transformers or peft model in `module`, with its prefix. Of several, the only one that is trained."""
    found: list[tuple[str, Any]] = []
    for prefix, inner in modules_in(module):
        if is_a(inner, "PreTrainedModel", "PeftModel") and not (found and prefix.startswith(found[-1][0])):
            found.append((prefix, inner))
    if len(found) > 1:
        found = [one for one in found if any(parameter.requires_grad for parameter in one[1].parameters())]
    return found[0] if len(found) == 1 else None


def _describe(prefix: str, model: Any) -> tuple[ModelRecord, Any, bool]:
    """The model's record, the model without peft's wrapper, and whether its vocabulary has been resized."""
    base = without_wrappers(model.get_base_model()) if is_a(model, "PeftModel") else model
    record = ModelRecord(next(at for at, inner in modules_in(model, prefix) if inner is base))
    tied = getattr(base, "all_tied_weights_keys", None) or {}
    record.tied = {record.prefix + name: record.prefix + owner for name, owner in tied.items()}
    record.is_stored_as_it_is = is_a(base, "PreTrainedModel") and is_stored_as_it_is(base)
    is_resized = _is_resized(base)
    if adapters := getattr(model, "peft_config", None):
        record.adapters = {name: describe_adapter(model, prefix, name, is_resized=is_resized) for name in adapters}
        record.merge = describe_merge(model, base, record.prefix)
    return record, base, is_resized


def _saved(save: Callable[[str], Any], what: str, record: PretrainedRecord) -> _Files:
    """The files that `save` writes to a folder. A failure costs only an export, so training goes on."""
    try:
        with TemporaryDirectory() as folder:
            save(folder)
            return {name: data for name, data in read_folder(folder).items() if not name.endswith(".py")}
    except Exception as error:
        record.notes.append(f"the {what} is not in the checkpoints: saving it raised {type(error).__name__}: {error}")
        _log.warning("%s", record.notes[-1])
        return {}


def _save_configs(model: Any, folder: str) -> None:
    config = deepcopy(model.config)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    config.dtype = model.dtype
    config.save_pretrained(folder)
    if model.can_generate() and (generation := getattr(model, "generation_config", None)) is not None:
        try:
            deepcopy(generation).save_pretrained(folder)
        except ValueError:  # Saving is stricter than loading, and many published models fail its checks.
            generation.to_json_file(os.path.join(folder, GENERATION_FILE))


def _home_of(model: Any) -> Path | None:
    """The folder on this machine that the model was loaded from. The hub is never asked."""
    name = getattr(model, "name_or_path", None)
    if not name or os.path.isdir(name):
        return Path(name) if name else None
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError, OSError):  # no name of a repository
        cached = try_to_load_from_cache(name, CONFIG_FILE, revision=getattr(model.config, "_commit_hash", None))
        return Path(cached).parent if isinstance(cached, str) else None
    return None


def _is_resized(model: Any) -> bool:
    if (home := _home_of(model)) is not None and (home / CONFIG_FILE).is_file():
        with suppress(Exception):  # The folder may hold anything by now.
            before = type(model.config).from_json_file(home / CONFIG_FILE)
            return bool(before.get_text_config().vocab_size != model.config.get_text_config().vocab_size)
    return False


def _processor_beside(model: Any) -> _Files:
    if (home := _home_of(model)) is not None:
        with suppress(OSError):
            paths = (path for path in sorted(home.iterdir()) if is_processor_file(path.name))
            return {path.name: as_tensor(path.read_bytes()) for path in paths}
    return {}


def _accelerate_layout() -> str:
    """The files that the Trainer and `load_state` look for depend on how Accelerate shards the model."""
    shared = sys.modules["accelerate"].state.AcceleratorState._shared_state if "accelerate" in sys.modules else {}
    kind = getattr(shared.get("distributed_type"), "value", None)
    if kind == "FSDP":
        plugin = shared["fsdp_plugin"]
        if "FULL" not in str(plugin.state_dict_type):
            return "fsdp_sharded"
        return "fsdp_full" if plugin.fsdp_version == 2 else "fsdp1_full"
    return "deepspeed" if kind == "DEEPSPEED" else "plain"
