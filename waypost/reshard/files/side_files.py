"""What a loader needs beside the weights, and so travels with them: the config, the tokenizer and their like."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from waypost.errors import CorruptError, MismatchError, NotFoundError, StorageError, UnsupportedError, some_of
from waypost.reshard.files.file_tensors import FileRange, StridedTensor
from waypost.reshard.files.folder import Folder, decode_json, folder_or_file
from waypost.reshard.files.side_names import (
    PART_FOLDER,
    is_of_a_part,
    is_processor_file,
    is_side_file,
    not_replaced,
    whole_folders,
)
from waypost.reshard.model.contents import Contents
from waypost.reshard.model.dequantising import dequantise_fp8, fp8_codes_in, fp8_scales_in
from waypost.reshard.model.hf_config import with_sizes
from waypost.reshard.model.options import ReadOptions
from waypost.reshard.model.tensors import Constant, Tensor, slabs
from waypost.universal_format.checksums import refuse_lfs_pointer
from waypost.universal_format.manifest import SIDE_FOLDER, Key

CONFIG_FILE = "config.json"
GENERATION_FILE = "generation_config.json"
ADAPTER_CONFIG_FILE = "adapter_config.json"
# The metadata of a safetensors header, among the side files of a format that has no such header.
METADATA_FILE = "safetensors_metadata.json"
# The dtype and shape of each tensor in the base model's files, among the same side files.
BASE_FILE = "base_tensors.json"
# sentence-transformers' list of the modules that follow the model, each with its folder.
MODULES_FILE = "modules.json"
PIPELINE_FILE = "model_index.json"
DOCUMENT = r"(?i)\..*|__pycache__|(readme|licen[cs]e|notice|use_policy).*|.*\.(md|pdf|png|jpe?g|gif|svg)"
CODE = r".*\.(py[co]?|ipynb|sh|so|dll)"
STEP_FOLDER = r"(?i)(checkpoint|(global_)?step|iter|epoch)[-_=]?\d+"
_VERL_ADAPTER = "lora_adapter"
_MAX_ADAPTERS = 256
_META_CONFIG_FILE = "params.json"
_FP8 = "fp8"
_QUANTISER_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")
# What torchao, ComfyUI and quanto put in a header to describe quantised tensors.
_QUANTISER_KEYS = {"tensor_names": "torchao", "_quantization_metadata": "ComfyUI", "quantization_map_base64": "quanto"}
_MAX_DEPTH = 3
_CONFIG_KEYS = ("config", "model_args", "hparams", "hyper_parameters", "params", "args")


def find_config(contents: Contents, folder: Folder, options: ReadOptions, *, beside: bool = True) -> None:
    """Fill in `side_files` and `config`. Settings saved in the checkpoint take precedence over any config file.

    Pass `beside=False` for a single-file source, since the files next to it may belong to another model.
    """
    in_files: dict[str, Any] = {}
    given, given_files = _given_config(contents, options)
    home = folder if CONFIG_FILE in folder.names() or SIDE_FOLDER not in folder.names() else folder.sub(SIDE_FOLDER)
    if beside and CONFIG_FILE in home.names() and CONFIG_FILE not in given_files:
        in_files = home.json(CONFIG_FILE)
    if beside and (home is not folder or library_of(in_files) or (given_files and CONFIG_FILE in home.names())):
        contents.side_files = side_files_in(home) | (adapter_configs_in(home) if home is not folder else {})
    if beside and _VERL_ADAPTER in folder.names():
        contents.side_files |= adapter_configs_in(folder.sub(_VERL_ADAPTER))
    elif beside and is_adapted(contents) and ADAPTER_CONFIG_FILE in folder.names():
        contents.side_files |= adapter_configs_in(folder)
    if beside and home is not folder and METADATA_FILE in home.names():
        contents.metadata = {key: str(value) for key, value in home.json(METADATA_FILE).items()}
    # An adapter's tokenizer may have more words than that of the base which `--config` names.
    if CONFIG_FILE in given_files and any(path.endswith(ADAPTER_CONFIG_FILE) for path in contents.side_files):
        own = {path: data for path, data in contents.side_files.items() if is_processor_file(path)}
        given_files = with_files(contents, given_files, own, "the adapter")
    contents.side_files = with_files(contents, contents.side_files, given_files, "--config")
    contents.config = in_files | given | own_config(contents) | contents.config
    widen_fp8(contents, options)
    if options.spec is not None:
        refuse_quantised(contents, f"the spec {options.spec.where}")


def with_files(
    contents: Contents, files: Mapping[str, Tensor], preferred: Mapping[str, Tensor], whose: str
) -> dict[str, Tensor]:
    """Two sets of side files as one."""
    kept = {name: files[name] for name in not_replaced(files, preferred)}
    joined = kept | dict(preferred)
    if lost := [name for name, data in files.items() if not _is_same(data, joined.get(name))]:
        contents.leave_behind(some_of(lost, len(lost)), f"{whose} has its own")
    return joined


def _is_same(file: Tensor, other: Tensor | None) -> bool:
    if other is None or file is other or file.shape != other.shape:
        return file is other
    return all(np.array_equal(file.read(slab), other.read(slab)) for slab in slabs(file.whole, 1, 1 << 22))


def library_of(config: Mapping[str, Any]) -> str | None:
    """The library whose model a config.json describes."""
    if "_class_name" in config and "_diffusers_version" in config:
        return "diffusers"
    keys = {"model_type": "transformers", "_class_name": "diffusers", "pretrained_cfg": "timm"}
    is_timm = "architecture" in config and "num_classes" in config
    return next((library for key, library in keys.items() if key in config), "timm" if is_timm else None)


def side_files_in(folder: Folder) -> dict[str, Tensor]:
    """The side files of a model's folder, by their paths in it."""
    names = folder.names()
    whole = {*whole_folders(names), *modules_of(folder).values()}
    paths = [name for name in names if is_side_file(name) and not _is_local_folder(folder, name)]
    for name in names:
        if (name in whole or re.fullmatch(PART_FOLDER, name)) and name.isprintable() and is_folder(folder, name):
            found = _files_under(folder, name)
            paths += found if name in whole else filter(is_of_a_part, found)
    return {path: _bytes_of(folder, path) for path in paths}


def adapter_files_in(folder: Folder) -> dict[str, Tensor]:
    """The side files of a PEFT folder. A model's config there is the base's, which it is loaded with."""
    files = {path: data for path, data in side_files_in(folder).items() if path != CONFIG_FILE}
    return files | adapter_configs_in(folder)


def adapter_folders_in(folder: Folder) -> list[str]:
    """The subfolders that peft gives its named adapters. Those of a run's steps are checkpoints of their own."""
    names = [name for name in folder.names() if re.fullmatch(r"[^.]+", name) and not re.fullmatch(STEP_FOLDER, name)]
    return [name for name in names[:_MAX_ADAPTERS] if name.isprintable() and _is_adapter(folder.sub(name))]


def without_adapter_configs(files: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {path: data for path, data in files.items() if not path.endswith(ADAPTER_CONFIG_FILE)}


def is_adapted(contents: Contents) -> bool:
    return any(".base_layer." in name or ".lora_A." in name for name in contents.model)


def _is_adapter(folder: Folder) -> bool:
    with suppress(StorageError):
        return ADAPTER_CONFIG_FILE in folder.names() and "trainer_state.json" not in folder.names()
    return False


def adapter_configs_in(folder: Folder) -> dict[str, Tensor]:
    paths = [ADAPTER_CONFIG_FILE] * (ADAPTER_CONFIG_FILE in folder.names())
    paths += [f"{name}/{ADAPTER_CONFIG_FILE}" for name in adapter_folders_in(folder)]
    return {path: _bytes_of(folder, path) for path in paths}


def modules_of(folder: Folder) -> dict[str, str]:
    if MODULES_FILE not in folder.names():
        return {}
    return module_folders(decode_json(folder.read(MODULES_FILE), folder.describe(MODULES_FILE)))


def module_folders(listed: Any) -> dict[str, str]:
    """From what a modules.json holds, the subfolder of each module by the module's name."""
    modules = [one for one in listed if isinstance(one, dict)] if isinstance(listed, list) else []
    return {str(one.get("name")): str(one["path"]) for one in modules if one.get("path")}


def _files_under(top: Folder, path: str) -> Iterator[str]:
    folder = top.sub(path)
    for name in folder.names():
        is_copy = name == "pytorch_model.bin" and "model.safetensors" in folder.names()
        if is_copy or not name.isprintable() or re.fullmatch(DOCUMENT, name) or re.fullmatch(CODE, name):
            continue
        if not is_folder(folder, name):
            yield f"{path}/{name}"
        elif path.count("/") < _MAX_DEPTH:
            yield from _files_under(top, f"{path}/{name}")


def is_folder(folder: Folder, name: str) -> bool:
    # Some stores list a file as a folder that holds itself.
    return folder.sub(name).names() not in ([], [name]) if "://" in folder.url else _is_local_folder(folder, name)


def _is_local_folder(folder: Folder, name: str) -> bool:
    return "://" not in folder.url and os.path.isdir(folder.describe(name))


def checked_file_name(name: Any) -> str:
    """The relative path of a file that a checkpoint holds. It must stay inside the folder that it is written to."""
    parts = name.split("/") if isinstance(name, str) and name.isprintable() else [""]
    if any(part in ("", ".", "..") or part.startswith(".waypost-") or "\\" in part for part in parts):
        raise CorruptError(f"the checkpoint is malformed: it holds a file named {str(name)[:200]!r}")
    return str(name)


def quantisation_of(contents: Contents) -> str | None:
    """The name of the quantisation method, or None if the weights are not quantised."""
    if found := _quantization_config(contents):
        return str(found.get("quant_method", "quantization_config"))[:40]
    in_header = next((method for key, method in _QUANTISER_KEYS.items() if key in contents.metadata), None)
    by_names = _FP8 if fp8_scales_in(contents.model) else None
    return next((name for name in _QUANTISER_FILES if name in contents.side_files), in_header or by_names)


def _quantization_config(contents: Contents) -> dict[str, Any]:
    configs = [found for found in (contents.config, contents.config.get("text_config")) if isinstance(found, dict)]
    return next((one for config in configs if (one := config.get("quantization_config")) and isinstance(one, dict)), {})


def refuse_quantised(contents: Contents, what: str) -> None:
    if method := quantisation_of(contents):
        advice = "widen it with --dtype bfloat16" if method == _FP8 else "dequantise it first"
        if method == _FP8 and not _quantization_config(contents):
            advice += " and a --config that has its quantization_config"
        raise UnsupportedError(
            f"{contents.url} is quantised ({method}), so {what} would part its codes from their scales; "
            f"copy it as it is, or {advice}"
        )


def widen_fp8(contents: Contents, options: ReadOptions) -> None:
    """Turn block-scaled FP8 into floats for a dtype or a live model, and keep the config true to the weights."""
    about, scales = _quantization_config(contents), fp8_scales_in(contents.model)
    if scales and not about and options.config and "model_type" in contents.config:
        raise MismatchError(
            f"{contents.url} has {scales[0][:200]}, and {options.config} has no quantization_config to say how that "
            "scales its weight; give the quantised model's own config"
        )
    if about.get("quant_method") != _FP8 or not contents.weights:
        return
    # A model that has no place for the scales would take the bare codes for its weights.
    fills_floats = scales and options.live and not fp8_scales_in(options.live().architecture.shapes)
    if (dtype := "float32" if fills_floats else options.dtype) and not dtype.startswith("float8"):
        if names := dequantise_fp8(contents.model, about.get("weight_block_size"), dtype, contents.url):
            contents.note(f"{len(names)} weights in FP8, such as {names[0]}, are multiplied by their scales")
    elif scales or fp8_codes_in(contents.model):
        return
    # This is also the way of floats that were trained from an FP8 model, and come with its config.
    contents.note("no weight is written in FP8, so the config loses its quantization_config")
    set_in_config(contents, "quantization_config", None)


def config_file_of(contents: Contents) -> dict[str, Any]:
    if CONFIG_FILE not in contents.side_files:
        return {}
    config = decode_json(contents.side_files[CONFIG_FILE].read().tobytes(), f"the {CONFIG_FILE} of {contents.url}")
    return config if isinstance(config, dict) else {}


def set_in_config(contents: Contents, key: str, value: Any) -> None:
    """Set `key`, or for None remove it, also in the config of the text model inside."""

    def changed(config: dict[str, Any]) -> dict[str, Any]:
        kept = {name: held for name, held in config.items() if name != key} | ({} if value is None else {key: value})
        return kept | ({"text_config": changed(inner)} if isinstance(inner := config.get("text_config"), dict) else {})

    contents.config = changed(contents.config)
    if config := config_file_of(contents):
        contents.side_files[CONFIG_FILE] = as_file(changed(config))


def _given_config(contents: Contents, options: ReadOptions) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The config that `--config` names and, if it is a model's, the side files that come with it."""
    if options.config is None:
        return {}, {}
    folder, file = folder_or_file(options.config, options.storage_options)
    file = file or next((name for name in (CONFIG_FILE, _META_CONFIG_FILE) if name in folder.names()), None)
    if file in (None, ADAPTER_CONFIG_FILE) and ADAPTER_CONFIG_FILE in folder.names():
        return {}, adapter_files_in(folder)
    if file in (None, PIPELINE_FILE):
        refuse_pipeline(folder)
    if file is None and (adapters := adapter_configs_in(folder)):
        return {}, adapters
    if file is None:
        raise NotFoundError(f"{folder.url} is no file, and no folder with a {CONFIG_FILE}")
    config = folder.json(file)
    files = side_files_in(folder) | (adapter_configs_in(folder) if is_adapted(contents) else {})
    return config, files | {CONFIG_FILE: _bytes_of(folder, file)} if library_of(config) else {}


def refuse_pipeline(folder: Folder) -> None:
    """A diffusers pipeline is several models, each of which converts by itself."""
    if PIPELINE_FILE in folder.names():
        parts = (name for name in folder.json(PIPELINE_FILE) if name in folder.names())
        models = [folder.describe(name) for name in parts if CONFIG_FILE in folder.sub(name).names()]
        raise NotFoundError(f"{folder.url} is a diffusers pipeline; give one of its models: {some_of(models, 16)}")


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


def as_file(value: Mapping[str, Any]) -> Tensor:
    return Constant(np.frombuffer(json_bytes(value), np.uint8))


def keep_generated_config(contents: Contents) -> None:
    """Add the config that a spec generated to the side files, so that a later conversion to `hf` needs no spec."""
    if "model_type" in contents.generated_config and contents.model and CONFIG_FILE not in contents.side_files:
        config = with_sizes(contents.generated_config, contents.weights)
        contents.side_files = contents.side_files | {CONFIG_FILE: as_file(config)}


def _bytes_of(folder: Folder, name: str) -> Tensor:
    size = folder.size(name)
    refuse_lfs_pointer(folder.read(name, 0, min(size, 64)), folder.describe(name))
    return StridedTensor(FileRange(folder, name, 0, size), "uint8", (size,))
