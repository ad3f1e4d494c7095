"""The tensors in the base model's own files, to which an export is held where nothing can build the config's model."""

from collections.abc import Callable
from functools import cache

import msgspec
import numpy as np

from waypost.errors import CorruptError, NotFoundError
from waypost.reshard.files.folder import Folder, folder_or_file
from waypost.reshard.files.side_files import BASE_FILE
from waypost.reshard.formats.hf.shards import find_shards, read_shards
from waypost.reshard.model.contents import Contents
from waypost.reshard.model.families import built_in_architecture
from waypost.reshard.model.options import ReadOptions
from waypost.reshard.model.tensors import Constant, Tensor, Zeros
from waypost.universal_format.checksums import Count
from waypost.universal_format.manifest import DTYPES, SIDE_FOLDER


def find_base(contents: Contents, folder: Folder, options: ReadOptions) -> None:
    """They are the weights in `--config`, or else the source's own, or else those that a conversion has listed."""
    own: Callable[[], dict[str, Tensor]] = contents.base_weights

    def weights() -> dict[str, Tensor]:
        return _in_config_folder(options) or own() or _listed(folder)

    contents.base_weights = cache(weights)


def base_list(contents: Contents) -> dict[str, Tensor]:
    """The side file that lists the base's tensors, for the other folder formats. A usual Llama needs none."""
    if not contents.side_files:
        return {}
    usual = built_in_architecture(contents.config, contents.model)
    if usual and not usual.is_guess and contents.model.keys() == usual.shapes.keys():
        return {}
    listed = {name: (tensor.dtype, tensor.shape) for name, tensor in contents.base_weights().items()}
    return {BASE_FILE: Constant(np.frombuffer(msgspec.json.encode(listed), np.uint8))} if listed else {}


def _in_config_folder(options: ReadOptions) -> dict[str, Tensor]:
    if options.config is None:
        return {}
    folder, file = folder_or_file(options.config, options.storage_options)
    return weights_in(folder) if file is None else {}


def weights_in(folder: Folder) -> dict[str, Tensor]:
    try:
        held = read_shards(folder, find_shards(folder))
    except (NotFoundError, CorruptError):  # People download a model's config and index without its weights.
        return {}
    return {name: tensor for name, tensor in held.items() if isinstance(tensor, Tensor)}


def _listed(folder: Folder) -> dict[str, Tensor]:
    if SIDE_FOLDER not in folder.names() or BASE_FILE not in (home := folder.sub(SIDE_FOLDER)).names():
        return {}
    try:
        listed = msgspec.convert(home.json(BASE_FILE), dict[str, tuple[str, tuple[Count, ...]]])
    except msgspec.ValidationError as error:
        raise CorruptError(f"{home.describe(BASE_FILE)} is malformed: {str(error)[:200]}") from None
    return {name: Zeros(dtype, shape) for name, (dtype, shape) in listed.items() if dtype in DTYPES}
