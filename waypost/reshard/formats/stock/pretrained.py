"""Opening what a run has stored of its transformers model, and making that model the contents' own."""

from typing import Any

import msgspec

from waypost.errors import CorruptError, UnsupportedError, some_of
from waypost.reshard.files.side_files import (
    CONFIG_FILE,
    checked_file_name,
    config_file_of,
    quantisation_of,
    set_in_config,
)
from waypost.reshard.formats.stock.merging import merged
from waypost.reshard.model.contents import MODEL, Contents
from waypost.reshard.model.dequantising import dequantise, dequantise_subclasses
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
    if not given.keys() - {CONFIG_FILE}:
        for folder in (model_folder(key), PROCESSOR_FOLDER):
            found = {name.removeprefix(folder): held[name] for name in map(str, held) if name.startswith(folder)}
            contents.side_files |= files_of(found)
        contents.side_files |= given
        for note in record.notes:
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
    # With a spec, the user has renamed the weights already.
    record = contents.pretrained if contents.pretrained and options.spec is None else ModelRecord()
    if quantised := dequantise_subclasses(contents.model):
        _drop_quantisation(contents, quantised)
    model = dict(contents.model)
    if record.merge is not None:
        _dequantise_base(contents, model)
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


def _dequantise_base(contents: Contents, model: dict[str, Any]) -> None:
    if (method := quantisation_of(contents)) not in (None, "bitsandbytes"):
        raise UnsupportedError(
            f"{contents.url} has a base that is quantised with {method}, into which no adapter is merged; "
            "convert --to peft, and merge that into the base as it was before it was quantised"
        )
    dtype = config_file_of(contents).get("dtype")
    if quantised := dequantise(model, dtype if dtype in ("bfloat16", "float16") else "float32"):
        _drop_quantisation(contents, quantised)


def _drop_quantisation(contents: Contents, names: list[str]) -> None:
    contents.note(f"{some_of(names, 2)}: saved quantised, and written as floats")
    set_in_config(contents, "quantization_config", None)
