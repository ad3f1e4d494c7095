"""Reading the folder that peft's `save_pretrained` writes, which is also a Trainer's checkpoint of such a model."""

from typing import Any

from waypost.errors import CorruptError, NotFoundError
from waypost.reshard.files.folder import Folder, SourceLocation
from waypost.reshard.files.side_files import ADAPTER_CONFIG_FILE, adapter_files_in
from waypost.reshard.files.state_dict_reader import model_of
from waypost.reshard.files.unread import leave_unread
from waypost.reshard.formats.hf.shards import ShardFiles, read_shards
from waypost.reshard.formats.hf.training import read_step
from waypost.reshard.formats.peft.loading import fit_to_live_model
from waypost.reshard.formats.peft.settings import DEFAULT, held_prefix, settings_in
from waypost.reshard.model.contents import Contents
from waypost.reshard.model.options import ReadOptions

# In the order in which peft looks.
_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")


def read(source: SourceLocation, options: ReadOptions) -> Contents:
    """The tensors have the names that the files have. Those of an adapter in a subfolder begin with its name."""
    contents, used = Contents("PEFT", (folder := source.folder).url), []
    contents.side_files = adapter_files_in(folder)
    adapters = settings_in(contents)
    for name in adapters:
        at = "" if name == DEFAULT and ADAPTER_CONFIG_FILE in folder.names() else f"{name}/"
        inner = folder.sub(name) if at else folder
        if (file := weight_file_in(inner)) is None:
            raise NotFoundError(f"{inner.url} has an {ADAPTER_CONFIG_FILE}, and no {_WEIGHT_FILES[0]}")
        contents.model |= {held_prefix(name) + key: tensor for key, tensor in read_file(inner, file, contents).items()}
        used.append(at + file)
    contents.format += f", {' and '.join(dict.fromkeys(settings['peft_type'][:40] for settings in adapters.values()))}"
    if options.live is not None:
        fit_to_live_model(contents, adapters, options.live().adapters())
    leave_unread(contents, folder, [*used, *read_step(contents, folder, options)])
    return contents


def weight_file_in(folder: Folder) -> str | None:
    return next((file for file in _WEIGHT_FILES if file in folder.names()), None)


def read_file(folder: Folder, file: str, contents: Contents) -> dict[str, Any]:
    tensors = model_of(read_shards(folder, ShardFiles([file]), contents), contents)
    # This is what peft writes of a model that ZeRO-3 or FSDP has not gathered.
    if not tensors or any(".lora_A." in key and len(getattr(one, "shape", ())) < 2 for key, one in tensors.items()):
        raise CorruptError(f"{folder.describe(file)} has no whole tensors; it was saved without gathering the shards")
    return tensors
