"""The modules that follow the model in a sentence-transformers folder, for a run that has trained them too."""

import re

import numpy as np

from waypost.errors import MismatchError, some_of
from waypost.reshard.files.folder import decode_json
from waypost.reshard.files.output import TensorSegment
from waypost.reshard.files.safetensors import safetensors_segments
from waypost.reshard.files.side_files import MODULES_FILE, module_folders
from waypost.reshard.model.contents import Contents
from waypost.reshard.model.tensors import Constant

_FILES = ("model.safetensors", "pytorch_model.bin")


def take_modules(contents: Contents) -> None:
    """Move each such module's weights from the model to its file, which would else be the one of `--config`."""
    if MODULES_FILE not in contents.side_files:
        return
    # A SentenceTransformer is a sequence, and its first module holds the transformers model.
    first = next(filter(None, (re.match(r"(.*?\.)??0\.(auto_)?model\.", name) for name in contents.model)), None)
    if first is None:
        return
    listed = decode_json(contents.side_files[MODULES_FILE].read().tobytes(), f"the {MODULES_FILE} of {contents.url}")
    for module, folder in module_folders(listed).items():
        prefix = f"{first[1] or ''}{module}."
        weights = {name.removeprefix(prefix): one for name, one in contents.weights.items() if name.startswith(prefix)}
        files = [path for file in _FILES if (path := f"{folder}/{file}") in contents.side_files]
        if module == "0" or not (weights or files):
            continue
        if not (weights and files):
            has = some_of(weights, 3) or "no weights"
            raise MismatchError(f"{contents.url} has {has} in the module {module}, unlike {folder}; check --config")
        header, *parts = safetensors_segments(weights)
        assert isinstance(header, bytes)
        data = header + b"".join(one.tensor.read().tobytes() for one in parts if isinstance(one, TensorSegment))
        contents.model = {name: one for name, one in contents.model.items() if not name.startswith(prefix)}
        contents.side_files = {path: one for path, one in contents.side_files.items() if path not in files}
        contents.side_files[f"{folder}/{_FILES[0]}"] = Constant(np.frombuffer(data, np.uint8))
