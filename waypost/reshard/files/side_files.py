"""Hugging Face's config and tokenizer files, which travel with the weights."""

import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from waypost.errors import CorruptError, NotFoundError, UnsupportedError
from waypost.reshard.files.file_tensors import FileRange, StridedTensor
from waypost.reshard.files.folder import Folder, folder_or_file
from waypost.reshard.model.contents import Contents
from waypost.reshard.model.hf_config import with_sizes
from waypost.reshard.model.options import ReadOptions
from waypost.reshard.model.tensors import Constant, Tensor
from waypost.universal_format.checksums import refuse_lfs_pointer
from waypost.universal_format.manifest import SIDE_FOLDER, Key

CONFIG_FILE = "config.json"
GENERATION_FILE = "generation_config.json"
_META_CONFIG_FILE = "params.json"
_QUANTISER_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")
_NAMES = (
    r"(generation_|tokenizer_|(video_pre|pre)?processor_)?config\.json"
    r"|(tokenizer|vocab|added_tokens|special_tokens_map|normalizer|tekken)\.json"
    r"|tokenizer\.model(\.v\d+)?|(spiece|spm|sentencepiece(\.bpe)?)\.model|(source|target)\.spm|(merges|vocab)\.txt"
    r"|chat_template\.(jinja|json)|[\w-]+\.tiktoken"
)
_CONFIG_KEYS = ("config", "model_args", "hparams", "hyper_parameters", "params", "args")


def find_config(contents: Contents, folder: Folder, options: ReadOptions, *, beside: bool = True) -> None:
    """Fill in `side_files` and `config`. Settings saved in the checkpoint take precedence over any config file.

    Pass `beside=False` for a single-file source, since the files next to it may belong to another model.
    """
    in_files: dict[str, Any] = {}
    given, given_files = _given_config(options)
    home = folder if CONFIG_FILE in folder.names() or SIDE_FOLDER not in folder.names() else folder.sub(SIDE_FOLDER)
    if beside and CONFIG_FILE in home.names() and not given_files.keys() - {CONFIG_FILE}:
        in_files = {} if given_files else home.json(CONFIG_FILE)
        if given_files or "model_type" in in_files or home is not folder:
            contents.side_files = side_files_in(home)
    contents.side_files = given_files if given_files.keys() - {CONFIG_FILE} else contents.side_files | given_files
    contents.config = in_files | given | own_config(contents) | contents.config
    if options.spec is not None:
        refuse_quantised(contents, f"the spec {options.spec.where}")


def side_files_in(folder: Folder) -> dict[str, Tensor]:
    return {name: _bytes_of(folder, name) for name in folder.names() if is_side_file(name)}


def is_side_file(name: str) -> bool:
    return bool(re.fullmatch(_NAMES, name)) or name in _QUANTISER_FILES


def is_processor_file(name: str) -> bool:
    return bool(re.fullmatch(_NAMES, name)) and name not in (CONFIG_FILE, GENERATION_FILE)


def checked_file_name(name: Any) -> str:
    """The relative path of a file that a checkpoint holds. It must stay inside the folder that it is written to."""
    parts = name.split("/") if isinstance(name, str) and name.isprintable() else [""]
    if any(part in ("", ".", "..") or part.startswith(".waypost-") or "\\" in part for part in parts):
        raise CorruptError(f"the checkpoint is malformed: it holds a file named {str(name)[:200]!r}")
    return str(name)


def quantisation_of(contents: Contents) -> str | None:
    """The name of the quantisation method, or None if the weights are not quantised."""
    configs = [found for found in (contents.config, contents.config.get("text_config")) if isinstance(found, dict)]
    for found in (config.get("quantization_config") for config in configs):
        if found and isinstance(found, dict):
            return str(found.get("quant_method", "quantization_config"))[:40]
    return next((name for name in _QUANTISER_FILES if name in contents.side_files), None)


def refuse_quantised(contents: Contents, what: str) -> None:
    if method := quantisation_of(contents):
        raise UnsupportedError(
            f"{contents.url} is quantised ({method}), so {what} would part its codes from their scales; "
            "copy it as it is, or dequantise it first"
        )


def _given_config(options: ReadOptions) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The config that `--config` names and, if it is a transformers config, the side files that come with it."""
    if options.config is None:
        return {}, {}
    folder, file = folder_or_file(options.config, options.storage_options)
    file = file or next((name for name in (CONFIG_FILE, _META_CONFIG_FILE) if name in folder.names()), None)
    if file is None:
        raise NotFoundError(f"{folder.url} is no file, and no folder with a {CONFIG_FILE}")
    config = folder.json(file)
    return config, side_files_in(folder) | {CONFIG_FILE: _bytes_of(folder, file)} if "model_type" in config else {}


def own_config(contents: Contents) -> dict[str, Any]:
    """The settings that a training script saved along with its state."""
    config = {key: value for key, value in contents.rest.items() if isinstance(key, str)}
    for key in _CONFIG_KEYS:
        if isinstance(found := getattr(config.get(key), "__dict__", config.get(key)), dict):
            config |= {name: value for name, value in found.items() if isinstance(name, str) and value is not None}
    return config


def with_config(rest: Mapping[Key, Any], config: Mapping[str, Any]) -> dict[Key, Any]:
    """The state with these settings, in place of any of the same names that `own_config` would find."""
    updated = {key: config.get(key, value) if isinstance(key, str) else value for key, value in rest.items()}
    left = config.keys() - rest.keys()
    for key in _CONFIG_KEYS:
        if isinstance(found := getattr(updated.get(key), "__dict__", updated.get(key)), dict):
            fields = {name: config.get(name, value) for name, value in found.items()}
            updated[key] = fields if isinstance(updated[key], dict) else type(updated[key])(**fields)
            left -= fields.keys()
    if left and isinstance(own := updated.get("config", {}), dict):
        updated["config"] = own | {name: value for name, value in config.items() if name in left}
    return updated


def json_bytes(value: Mapping[str, Any]) -> bytes:
    return f"{json.dumps(value, indent=2, sort_keys=True)}\n".encode()


def keep_generated_config(contents: Contents) -> None:
    """Add the config that a spec generated to the side files, so that a later conversion to `hf` needs no spec."""
    if "model_type" in contents.generated_config and contents.model and CONFIG_FILE not in contents.side_files:
        config = with_sizes(contents.generated_config, contents.weights)
        contents.side_files = contents.side_files | {CONFIG_FILE: Constant(np.frombuffer(json_bytes(config), np.uint8))}


def _bytes_of(folder: Folder, name: str) -> Tensor:
    size = folder.size(name)
    refuse_lfs_pointer(folder.read(name, 0, min(size, 64)), folder.describe(name))
    return StridedTensor(FileRange(folder, name, 0, size), "uint8", (size,))
