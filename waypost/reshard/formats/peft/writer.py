"""Writing the folder that peft's `save_pretrained` would."""

from collections.abc import Mapping
from typing import NamedTuple

from waypost.errors import CorruptError, MismatchError, UnsupportedError, some_of
from waypost.reshard.files.output import Output, OutputFile, TensorSegment
from waypost.reshard.files.safetensors import safetensors_segments, take_metadata
from waypost.reshard.files.side_files import (
    CONFIG_FILE,
    GENERATION_FILE,
    checked_file_name,
    is_adapted,
    json_bytes,
    without_adapter_configs,
)
from waypost.reshard.model.contents import MODEL, Contents
from waypost.reshard.model.options import WriteOptions
from waypost.reshard.model.pretrained import HOW_TO_RECORD, AdapterRecord
from waypost.reshard.model.tensors import Tensor


class AdapterFiles(NamedTuple):
    weights: list[OutputFile]
    configs: list[tuple[str, bytes]]
    # The model's names of the tensors that are written.
    names: set[str]


def write(contents: Contents, options: WriteOptions) -> Output:
    adapters = contents.pretrained.adapters if contents.pretrained else {}
    if not adapters and is_adapted(contents):
        raise UnsupportedError(f"{contents.url} holds a PEFT adapter without its settings. {HOW_TO_RECORD}")
    if not adapters:
        raise UnsupportedError(f"{contents.url} holds no PEFT adapter; --to hf writes a whole model")
    for name, adapter in adapters.items():
        if adapter.refusal is not None:
            raise UnsupportedError(
                f"the adapter {name} of {contents.url} cannot be written without peft: {adapter.refusal[:500]}; "
                "fill the model with waypost.load(into=), and call its save_pretrained"
            )
        if not adapter.config.get("base_model_name_or_path"):
            contents.note("the base model has no name or path, so load it yourself and call PeftModel.from_pretrained")
    files = adapter_files(contents, adapters)
    if lost := trained_besides(contents, files.names):
        raise UnsupportedError(
            f"{contents.url} has also trained {some_of(lost, 3)}, for which an adapter has no place; --to hf merges "
            f"all that was trained, and --only {MODEL} writes the adapter without it"
        )
    contents.keep_only(MODEL.__eq__, "an adapter holds only weights")
    keep_names(contents, files.names)
    sides = processor_files(contents)
    return output_of(contents, files.weights, files.configs, sides)


def adapter_files(contents: Contents, adapters: Mapping[str, AdapterRecord]) -> AdapterFiles:
    """Each adapter's two files. All but the one named `default` get a folder of their name."""
    files, metadata = AdapterFiles([], [], set()), take_metadata(contents)
    for name, adapter in sorted(adapters.items(), key=lambda item: item[0] == "default"):
        folder = "" if name == "default" else f"{checked_file_name(name)}/"
        segments = safetensors_segments(tensors_of(contents, adapter), metadata)
        files.weights.append(OutputFile(f"{folder}adapter_model.safetensors", segments))
        files.configs.append((f"{folder}adapter_config.json", json_bytes(adapter.config)))
        files.names.update(adapter.tensors.values())
    return files


def tensors_of(contents: Contents, adapter: AdapterRecord) -> dict[str, Tensor]:
    weights = contents.weights
    if missing := [f"{MODEL}/{name}" for name in adapter.tensors.values() if name not in weights]:
        raise MismatchError(f"{contents.url} lacks {some_of(missing, 3)}, which its adapter needs")
    return {key: weights[name] for key, name in adapter.tensors.items()}


def trained_besides(contents: Contents, names: set[str]) -> list[str]:
    """The parameters that an optimizer has stepped, and that are none of `names` and not tied to one."""
    kept = {id(contents.model[name]) for name in names}
    stepped = (name for optimizer in contents.optimizers.values() for name in optimizer.slots)
    return [name for name in stepped if name in contents.model and id(contents.model[name]) not in kept]


def keep_names(contents: Contents, names: set[str]) -> None:
    if base := [f"{MODEL}/{name}" for name in contents.model if name not in names]:
        contents.leave_behind(some_of(base, 3), "it is of the base model, on which the adapter is loaded")
    contents.model = {name: value for name, value in contents.model.items() if name in names}


def processor_files(contents: Contents) -> dict[str, Tensor]:
    """The side files without the model's configs, with which transformers would take the folder for a whole model."""
    files = without_adapter_configs(contents.side_files)
    return {path: data for path, data in files.items() if path not in (CONFIG_FILE, GENERATION_FILE)}


def output_of(
    contents: Contents, files: list[OutputFile], closing: list[tuple[str, bytes]], carried: Mapping[str, Tensor]
) -> Output:
    """An output that also has the `carried` files, whose names come from the checkpoint."""
    if taken := carried.keys() & {*(file.path for file in files), *dict(closing)}:
        raise CorruptError(f"the checkpoint is malformed: {contents.url} holds a file named {some_of(sorted(taken))}")
    copies = [OutputFile(name, [TensorSegment(data)]) for name, data in carried.items()]
    return Output.closed_by(files + copies, closing, carried)
