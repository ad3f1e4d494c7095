"""Opening what a run has stored of its transformers model, and making that model the contents' own."""

from typing import Any

import msgspec

from waypost.errors import CorruptError, some_of
from waypost.reshard.files.side_files import checked_file_name, config_file_of, set_in_config, with_files
from waypost.reshard.files.side_names import is_processor_file
from waypost.reshard.formats.peft.base import merge_into_base
from waypost.reshard.formats.peft.merging import drop_quantisation, merged, prepare_base
from waypost.reshard.formats.peft.records import record_adapters
from waypost.reshard.formats.stock.sentence_modules import take_modules
from waypost.reshard.model.contents import MODEL, Contents
from waypost.reshard.model.dequantising import dequantise_subclasses
from waypost.reshard.model.options import ReadOptions
from waypost.reshard.model.pretrained import (
    PRETRAINED,
    PROCESSOR_FOLDER,
    RECORD_FILE,
    ModelRecord,
    PretrainedRecord,
    model_folder,
)
from waypost.reshard.model.tensors import Tensor


def take_files(contents: Contents, options: ReadOptions) -> None:
    """Gather the side files, and the record of the model and its adapters."""
    _take_recorded(contents, options)
    record_adapters(contents, options)


def _take_recorded(contents: Contents, options: ReadOptions) -> None:
    """Turn the state's `pretrained` key into side files and a record. The files of `--config` come first."""
    held = contents.rest.get(PRETRAINED)
    if not isinstance(held, dict) or RECORD_FILE not in held:
        return
    del contents.rest[PRETRAINED]
    try:
        record = msgspec.json.decode(_checked(held[RECORD_FILE]).read().tobytes(), type=PretrainedRecord)
    except msgspec.DecodeError as error:
        raise CorruptError(f"{contents.url} has a malformed {PRETRAINED}/{RECORD_FILE}: {str(error)[:200]}") from None
    # Another key, such as averaged weights, may hold a copy of the model.
    key = options.model if options.model in record.models else MODEL
    if key != (options.model or MODEL) and not contents.model.keys() <= {*contents.rest.get("saved_model", ())}:
        return
    contents.pretrained, contents.layout = record.models.get(key), record.layout
    given = contents.side_files if options.config else {}
    recorded: dict[str, Tensor] = {}
    for folder in (model_folder(key), PROCESSOR_FOLDER):
        recorded |= files_of(
            {name.removeprefix(folder): held[name] for name in map(str, held) if name.startswith(folder)}
        )
    contents.side_files = with_files(contents, contents.side_files | recorded, given, "--config")
    for note in record.notes if not any(map(is_processor_file, given)) else ():
        contents.note(note[:500])
    if config := config_file_of(contents):
        contents.config = contents.config | config
    if "auto_map" in config:
        contents.note("the model has code of its own, which is never carried over; copy its .py files to the target")


def files_of(held: dict[Any, Any]) -> dict[str, Tensor]:
    """The files that a state holds as tensors of bytes."""
    return {checked_file_name(name): _checked(data) for name, data in held.items()}


def _checked(data: Any) -> Tensor:
    if not isinstance(data, Tensor) or data.dtype != "uint8":
        raise CorruptError("the checkpoint is malformed: one of its files is no tensor of bytes")
    return data


def as_transformers_model(contents: Contents, options: ReadOptions) -> None:
    """Leave only the transformers model that the saved module is or holds, with its adapters merged."""
    take_files(contents, options)
    take_modules(contents)
    # With a spec, the user has renamed the weights already.
    record = contents.pretrained if contents.pretrained and options.spec is None else ModelRecord()
    if quantised := dequantise_subclasses(contents.model):
        drop_quantisation(contents, quantised)
    if record.adapters and record.merge is None:
        record = merge_into_base(contents, record, options)
    model = dict(contents.model)
    if record.merge is not None:
        prepare_base(contents, model, options.dtype)
        model = merged(model, record.merge, contents)
    if record == ModelRecord():
        return
    if outside := [f"{MODEL}/{name}" for name in model if not name.startswith(record.prefix)]:
        contents.leave_behind(some_of(outside), f"it is no part of the transformers model, {record.prefix[:-1]}")
    if parted := _parted_ties(model, record):
        # An encoder-decoder also takes the flag to scale its outputs. transformers never ties weights that differ.
        if not contents.config.get("is_encoder_decoder"):
            set_in_config(contents, "tie_word_embeddings", False)
        contents.note(f"{some_of(parted)}: trained apart from the weight that the config tied it to, and so not tied")
    inner = {name.removeprefix(record.prefix): model[name] for name in model if name.startswith(record.prefix)}
    if inner.keys() != contents.model.keys():
        contents.keep_only(MODEL.__eq__, "only the model's weights are exported")
    contents.model = inner if parted else without_tied(inner, record, record.prefix)


def _parted_ties(model: dict[str, Any], record: ModelRecord) -> list[str]:
    """The weights that transformers would tie, and that are not one tensor."""
    pairs = ((name, owner) for name, owner in record.tied.items() if name in model and owner in model)
    return [name.removeprefix(record.prefix) for name, owner in pairs if model[name] is not model[owner]]


def without_tied(model: dict[str, Any], record: ModelRecord, removed: str = "") -> dict[str, Any]:
    """The weights that `save_pretrained` writes. `removed` is the prefix that the names in `model` have lost."""
    tied = {name.removeprefix(removed): owner.removeprefix(removed) for name, owner in record.tied.items()}
    return {
        name: one for name, one in model.items() if tied.get(name, name) == name or model.get(tied[name]) is not one
    }
