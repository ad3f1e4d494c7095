"""Finding the base of an adapter, and making one model of the two where no run has recorded how."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from waypost.errors import MismatchError, NotFoundError, UnsupportedError, some_of
from waypost.reshard.files.folder import Folder, SourceLocation, folder_or_file
from waypost.reshard.files.side_files import (
    ADAPTER_CONFIG_FILE,
    CONFIG_FILE,
    config_file_of,
    set_in_config,
    side_files_in,
    with_files,
    without_adapter_configs,
)
from waypost.reshard.formats.hf import reader
from waypost.reshard.formats.hf.asking import NotDescribedError
from waypost.reshard.formats.hf.base import weights_in
from waypost.reshard.formats.hf.names import architecture_of, leave_out
from waypost.reshard.formats.hf.shards import find_shards
from waypost.reshard.formats.peft.merging import apply_merge, prepare_base, refuse_merge
from waypost.reshard.formats.peft.settings import (
    DEFAULT,
    PEFT_PREFIX,
    Settings,
    changes_base,
    is_named,
    is_of_an_adapter,
    is_targeted,
    plain_name,
    unmergeable,
)
from waypost.reshard.formats.peft.updates import adapted_modules, merge_record
from waypost.reshard.model.arithmetic import FLOATS, cast, look_same, replicated
from waypost.reshard.model.contents import MODEL, Contents
from waypost.reshard.model.options import ReadOptions
from waypost.reshard.model.pretrained import AdapterRecord, ModelRecord
from waypost.reshard.model.tensors import Constant, Tensor, concat
from waypost.universal_format.storage import open_storage

EMBEDDING = r"(^|\.)(embed_tokens|wte|word_embeddings|embed_in|shared)\.weight$"
HEAD = r"(^|\.)(lm_head|embed_out|(predictions|lm_head)\.decoder)\.weight$"
_CLASSIFIER = r"(classifier|score|qa_outputs)(\.out_proj)?\.weight"
_NUMBER = re.compile(r"\.\d+(?=\.|$)")
_QUANTISATION = "quantization_config"
_TASKS = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
    "FEATURE_EXTRACTION": "Model",
}


def named_base(settings: Settings) -> Folder | None:
    """The base that the settings name, if it is a local folder or in the hub's cache. The hub is not asked."""
    name = settings.get("base_model_name_or_path")
    if not isinstance(name, str) or not name.isprintable() or not name:
        return None
    place = Path(name)
    if not os.path.isdir(place) and re.fullmatch(r"[\w.-]+(/[\w.-]+)?", name):
        home = os.environ.get("HF_HOME") or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
        cache = (
            Path(os.environ.get("HF_HUB_CACHE") or f"{home}/hub").expanduser() / f"models--{name.replace('/', '--')}"
        )
        revision = str(settings.get("revision") or "main")
        with suppress(OSError, ValueError):
            revision = (cache / "refs" / revision).read_text().strip()
        place = cache / "snapshots" / revision
    return Folder(open_storage(place, None)) if os.path.isfile(place / CONFIG_FILE) else None


def vocabulary_of(config: Mapping[str, Any]) -> Any:
    inner = config.get("text_config")
    return (inner if isinstance(inner, dict) else {}).get("vocab_size", config.get("vocab_size"))


def merge_into_base(contents: Contents, record: ModelRecord, options: ReadOptions) -> ModelRecord:
    """Replace the contents' model by its base with the adapter merged. Returns the record of that model's ties."""
    adapter = _chosen(contents, record)
    settings = adapter.config
    if why := unmergeable(settings):
        refuse_merge(contents, why)
    contents.side_files = without_adapter_configs(contents.side_files)
    saved = {key.removeprefix(PEFT_PREFIX): contents.model[name] for key, name in adapter.tensors.items()}
    saved = {key: one for key, one in saved.items() if ".modules_to_save." not in key}  # see `second_key`
    own = _weights_of_base(contents, record)
    if not (modules := adapted_modules(saved)):
        raise MismatchError(f"{contents.url} has no tensor of the adapter that the {ADAPTER_CONFIG_FILE} describes")
    is_whole = bool(own) and not _unknown(modules, own)
    folder = _base_folder(contents, settings, options, needs_weights=not is_whole)
    if folder is not None:
        contents.base = folder
        contents.side_files = with_files(contents, side_files_in(folder), contents.side_files, "the adapter")
        contents.config = config_file_of(contents)
        contents.base_weights = partial(weights_in, folder)
    model: dict[str, Any] = {}
    if folder is not None and not is_whole:
        if changes_base(settings):
            refuse_merge(contents, f"init_lora_weights={settings['init_lora_weights']!r:.40} has changed the base too")
        model = _read_base(contents, folder, modules, options)
    model |= own
    prepare_base(contents, model, options.dtype)
    if is_whole:
        _join_copies(contents, model)
    tied, before = Contents("", "", model).ties(), dict(model)
    _replace_weights(model, saved, settings, tied, is_whole)
    if not is_whole:
        # `from_pretrained` holds an adapter in float32, whatever its file has.
        saved |= {
            key: cast(one, "float32", key) for key, one in saved.items() if "float16" in getattr(one, "dtype", "")
        }
    apply_merge(model, saved, merge_record(contents, model, saved, settings, tied), contents)
    contents.keep_only(MODEL.__eq__, "only the model's weights are exported")
    contents.model, stored = model, contents.base_weights
    if _fit_config(contents, {} if is_whole else before, settings) and not is_whole:
        with suppress(NotDescribedError):
            unused = architecture_of(contents, contents.config).unexpected(model)
            leave_out(
                contents, [name for name in unused if model[name] is before.get(name)], "it is the base's own head"
            )
    _check_complete(contents, saved, settings)
    # The export is held to the base's files, but for the weights that the adapter has resized.
    resized = {name: one for name, one in model.items() if re.search(f"{EMBEDDING}|{HEAD}", name)}
    contents.base_weights = lambda: {name: resized.get(name, one) for name, one in stored().items()}
    return ModelRecord(tied=tied)


def _join_copies(contents: Contents, model: dict[str, Any]) -> None:
    """Tie again what a format has stored twice, so that it shows if the adapter changes only one of the two."""
    with suppress(NotDescribedError):
        for name, owner in architecture_of(Contents("", contents.url, model), contents.config).tied.items():
            if name in model and owner in model and look_same(model[name], model[owner]):
                model[name] = model[owner] = replicated([(one, model[one]) for one in (owner, name)], "a tied weight")


def _chosen(contents: Contents, record: ModelRecord) -> AdapterRecord:
    """The adapter that `from_pretrained` would load."""
    if record.adapters.keys() - {DEFAULT} == record.adapters.keys() and len(record.adapters) > 1:
        raise UnsupportedError(f"{contents.url} has the adapters {some_of(record.adapters)}; give the folder of one")
    adapter = record.adapters.get(DEFAULT) or next(iter(record.adapters.values()))
    used, listed = (
        {*adapter.tensors.values()},
        {name for one in record.adapters.values() for name in one.tensors.values()},
    )
    if idle := [name for name in contents.model if name not in used and (name in listed or is_of_an_adapter(name))]:
        names = some_of((f"{MODEL}/{name}" for name in idle), 3)
        contents.leave_behind(names, "it is of another adapter; give that one's folder to merge it")
    return adapter


def _weights_of_base(contents: Contents, record: ModelRecord) -> dict[str, Any]:
    """What a checkpoint has of the base, by plain names. It has nothing if all its tensors are the adapters'."""
    listed = {name for adapter in record.adapters.values() for name in adapter.tensors.values()}
    names = [name for name in contents.model if not is_of_an_adapter(name)]
    if listed.issuperset(names):
        return {}
    if outside := [f"{MODEL}/{name}" for name in names if not name.startswith(record.prefix)]:
        contents.leave_behind(some_of(outside), f"it is no part of the transformers model, {record.prefix[:-1]}")
    inside = (name for name in names if name.startswith(record.prefix))
    return {plain_name(name.removeprefix(record.prefix)): contents.model[name] for name in inside}


def _unknown(modules: list[str], names: Mapping[str, Any]) -> list[str]:
    known = {name.rpartition(".")[0] for name in names}
    return [module for module in modules if module not in known]


def _base_folder(contents: Contents, settings: Settings, options: ReadOptions, needs_weights: bool) -> Folder | None:
    if not needs_weights and CONFIG_FILE in contents.side_files:
        return None
    given = None if options.config is None else folder_or_file(options.config, options.storage_options).folder
    if needs_weights and given is not None and _has_a_model(given):
        return given  # If its weights cannot be read, the base that the settings name is no substitute.
    for folder in filter(None, (given if needs_weights else None, named_base(settings))):
        with suppress(NotFoundError):
            if not needs_weights or find_shards(folder):
                return folder
    name = f"{settings.get('base_model_name_or_path')!s:.200}"
    if needs_weights:
        raise NotFoundError(
            f"{contents.url} is a PEFT adapter, and its base, {name}, is not on this machine; give the folder with "
            "the base's weights as --config, or write the adapter alone with --to peft"
        )
    raise NotFoundError(
        f"{contents.url} has no {CONFIG_FILE}, and its base, {name}, is not on this machine; put the base's "
        f"{CONFIG_FILE} beside the {ADAPTER_CONFIG_FILE} of --config"
    )


def _has_a_model(folder: Folder) -> bool:
    weights = r"(?!adapter_).*\.(safetensors|gguf)|consolidated\.\d+\.pth|tf_model\.h5|flax_model\.msgpack"
    return CONFIG_FILE in folder.names() and any(re.fullmatch(weights, name) for name in folder.names())


def _read_base(contents: Contents, folder: Folder, modules: list[str], options: ReadOptions) -> dict[str, Any]:
    """The base's weights, under the names by which the adapter knows them."""
    base = reader.read(SourceLocation(folder), ReadOptions(dtype=options.dtype), lambda *_: [])
    # Only the base's own config says how its files are quantised, and FP8 may have been widened as it was read.
    if (quantisation := base.config.get(_QUANTISATION)) != contents.config.get(_QUANTISATION):
        set_in_config(contents, _QUANTISATION, quantisation)
    contents.metadata = base.metadata | contents.metadata
    contents.note(f"the adapter is merged into {folder.url}")
    fewest = modules
    # Under transformers 4, a model had the names that its files have.
    for weights in (base.model, base.base_weights()):
        # The adapter may have been trained with a head around the base, or without the base's head.
        added, first = f"{modules[0].partition('.')[0]}.", (f"{name.partition('.')[0]}." for name in weights)
        if not (unknown := _unknown(modules, weights)):
            return weights
        if not _unknown(modules, wrapped := {added + name: one for name, one in weights.items()}):
            return wrapped
        for removed in dict.fromkeys(first):
            if not _unknown(modules, bare := {name.removeprefix(removed): one for name, one in weights.items()}):
                return bare
        fewest = min(fewest, unknown, key=len)
    raise MismatchError(f"{folder.url} is not the base of {contents.url}: it has no {some_of(fewest, 3)}")


def _check_complete(contents: Contents, saved: dict[str, Any], settings: Settings) -> None:
    """Refuse an adapter that lacks what its settings train, as when it is given a deeper base or another's config."""
    adapted, targets = {*adapted_modules(saved)}, settings.get("target_modules")
    kinds, trained = {_NUMBER.sub(".", module) for module in adapted}, {*map(plain_name, saved)}
    # A base's files may have more than the model that was trained, such as a vision tower or a further layer for
    # speculative decoding. So a layer counts only if others like it are adapted, or if its target has none at all.
    beyond = f".layers.{contents.config.get('num_hidden_layers')}."
    idle = [end for end in targets if not any(is_named(one, [end]) for one in adapted)] if type(targets) is list else []
    is_selective = settings.get("layers_to_transform") not in (None, []) or settings.get("exclude_modules")

    def is_lacking(name: str, module: str) -> bool:
        if _is_saved_whole(name, settings):
            return name not in trained and not settings.get("ensure_weight_tying")
        is_expected = _NUMBER.sub(".", module) in kinds or is_named(module, idle)
        return is_expected and not is_selective and module not in adapted and is_targeted(module, targets)

    names = (name for name in contents.model if name.endswith(".weight") and beyond not in name)
    if lacking := [module for name in names if is_lacking(name, module := name.removesuffix(".weight"))]:
        raise MismatchError(
            f"{contents.url} has no adapter for {some_of(lacking, 3)}, which its base has and its settings train; "
            "check --config"
        )


def _is_saved_whole(name: str, settings: Settings) -> bool:
    return any(is_named(name[: dot.start()], settings.get("modules_to_save")) for dot in re.finditer(r"\.", name))


def _replace_weights(
    model: dict[str, Any], saved: dict[str, Any], settings: Settings, tied: dict[str, str], is_whole: bool
) -> None:
    """Put in the whole tensors that the adapter has: `modules_to_save`, biases and resized embeddings."""
    floats = [one for one in model.values() if isinstance(one, Tensor) and one.dtype in FLOATS]
    usual = max(floats, key=lambda one: one.numel).dtype if floats else "float32"
    shared: dict[str, list[tuple[str, Tensor]]] = {}
    copied: dict[str, Tensor] = {}
    for key, tensor in saved.items():
        if is_of_an_adapter(key) or not isinstance(tensor, Tensor):
            continue
        name = plain_name(key)
        if tensor.dtype in FLOATS and not is_whole:
            tensor = cast(tensor, model[name].dtype if name in model else usual, key)
        if name == key and _is_saved_whole(name, settings) and not settings.get("ensure_weight_tying"):
            copied[name] = tensor
        elif not (".original_module." in key and settings.get("ensure_weight_tying")):
            shared.setdefault(tied.get(name, name), []).append((name, tensor))
    for owner, copies in shared.items():
        tensor = replicated(copies, "a weight that the base ties")
        model |= {name: tensor for name in (owner, *tied) if tied.get(name, name) == owner}
    model |= copied


def _fit_config(contents: Contents, base: dict[str, Any], settings: Settings) -> bool:
    """Give the base's config the vocabulary and the head that were trained. Returns whether its class has changed."""
    shapes = {name: one.shape for name, one in contents.weights.items() if one.shape}
    rows = [shape[0] for name, shape in shapes.items() if re.search(EMBEDDING, name)]
    if rows and vocabulary_of(contents.config) not in (None, *rows):
        set_in_config(contents, "vocab_size", rows[0])
        contents.note(f"the config gets the adapter's vocabulary of {rows[0]}")
        # BART and its kin pad this buffer with zeros when they are resized, and peft does not save it.
        if (bias := contents.weights.get("final_logits_bias")) is not None and len(bias.shape) == 2:
            zeros = cast(Constant(np.zeros((1, rows[0]), np.float32)), bias.dtype, "final_logits_bias")
            contents.model["final_logits_bias"] = concat([bias, zeros], 1).narrow(1, 0, rows[0])
    for name in (name for name in shapes if re.fullmatch(_CLASSIFIER, name)):
        if len(contents.config.get("id2label") or range(2)) != shapes[name][0]:
            labels = {f"LABEL_{at}": at for at in range(shapes[name][0])}
            set_in_config(contents, "id2label", {str(at): label for label, at in labels.items()})
            set_in_config(contents, "label2id", labels)
    old = str((contents.config.get("architectures") or [""])[0])
    mapping, task = settings.get("auto_mapping"), _TASKS.get(str(settings.get("task_type")))
    new = re.sub(r"(For[A-Z]\w*|LMHeadModel|Model)$", "", old) + task if task and old else old
    if isinstance(mapping, dict) and str(mapping.get("parent_library")).startswith("transformers."):
        new = str(mapping.get("base_model_class"))
    if new == old or contents.model.keys() <= base.keys():
        return False
    set_in_config(contents, "architectures", [new])
    contents.note(f"the adapter was trained on a {new}, so that is the model's class")
    return True
