"""The files of a `checkpoint-N` or of a `save_state` folder. No code in them is run.

A model's or an optimizer's `index` is its place among the Accelerator's, by which its file is named.
"""

import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from waypost.errors import CorruptError, UnsupportedError
from waypost.reshard.files.folder import Folder, SourceLocation
from waypost.reshard.files.safetensors import read_safetensors
from waypost.reshard.files.state_dict_reader import model_of, sanitize
from waypost.reshard.files.torch_reader import read_torch
from waypost.reshard.formats.registry import DEEPSPEED, format_named
from waypost.reshard.model.contents import OPTIMIZER, Contents, SavedOptimizer
from waypost.reshard.model.optimizer_states import is_optimizer, optimizer_of
from waypost.reshard.model.options import ReadOptions
from waypost.universal_format.storage import open_storage

_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# What NumPy's arrays and numbers are pickled with. Every generator file holds such an array.
_NUMPY_GLOBALS: list[Any] = [
    *(np.ndarray, np.dtype, np.zeros(1).__reduce__()[0], np.float64(0).__reduce__()[0]),
    *(type(np.dtype(code)) for code in "?bBiIlLfd"),
]


def numbered(stem: str, index: int, suffix: str = "") -> str:
    return f"{stem}_{index}{suffix}" if index else stem + suffix


class StockFolder:
    """One folder. A file that is missing or cut short raises CorruptError. Tensors are lazy, except those of `load`."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).absolute()
        self.files = Folder(open_storage(self.path))
        self._deepspeed: dict[int, Contents | None] = {}

    def has(self, name: str) -> bool:
        return name in self.files.names()

    def check(self, name: str) -> None:
        """Raise unless `name` is there, and is an archive that `torch.save` has finished."""
        if not zipfile.is_zipfile(self.path / name):
            raise CorruptError(f"{self.path / name} is {'cut short or damaged' if self.has(name) else 'missing'}")

    def load(self, name: str) -> Any:
        """What `torch.save` wrote to the file, if that is only tensors, plain values and classes declared safe."""
        self.check(name)
        try:
            with torch.serialization.safe_globals(_undeclared(_NUMPY_GLOBALS)):
                return torch.load(self.path / name, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
            if found := re.search(r"GLOBAL (\S+)", str(error)):
                raise UnsupportedError(
                    f"{self.path / name} holds a {found[1]}, and waypost runs no code from a checkpoint; if you trust "
                    "the file, first name that class in torch.serialization.add_safe_globals"
                ) from None
            raise CorruptError(f"{self.path / name} cannot be read as tensors and plain values") from error

    def deepspeed(self, index: int) -> Contents | None:
        """The model, optimizer and scheduler, if a DeepSpeed engine saved them."""
        if index not in self._deepspeed:
            tags = [
                numbered("pytorch_model", index),
                *filter(re.compile(r"global_step\d+").fullmatch, self.files.names()),
            ]
            tag = next(filter(self.has, tags), None)
            location = SourceLocation(self.files.sub(tag)) if tag else None
            self._deepspeed[index] = location and DEEPSPEED.read(location, ReadOptions())
        return self._deepspeed[index]

    def weights(self, index: int) -> dict[str, Any] | None:
        """A model's tensors under their names in the files. None if there are none, or only an adapter's."""
        if (engine := self.deepspeed(index)) is not None:
            return engine.model
        if self.has(name := f"pytorch_model_fsdp_{index}"):
            return self._distributed(name).model
        for stem, suffix in (("pytorch_model_fsdp", ".bin"), ("model", ".safetensors"), ("pytorch_model", ".bin")):
            if self.has(name := numbered(stem, index, suffix)):
                return _tensors_in(self.files, [name])
            if self.has(listing := f"{name}.index.json"):
                if not isinstance(shards := self.files.json(listing).get("weight_map"), dict):
                    raise CorruptError(f"{self.path / listing} is malformed: it has no weight_map")
                return _tensors_in(self.files, sorted(set(map(str, shards.values()))))
        if parts := [name for name in self.files.names() if re.fullmatch(r"pytorch_model_fsdp.*_rank\d+\.bin", name)]:
            raise UnsupportedError(
                f"{self.path / parts[0]} is one rank's part of a model, and does not say which; load the folder "
                "without waypost, and save it with FULL_STATE_DICT or SHARDED_STATE_DICT"
            )
        return None

    def adapter_folders(self) -> dict[str, Folder]:
        """By the name of each PEFT adapter, the folder that has its weights."""
        inner = {name: self.files.sub(name) for name in self.files.names()}
        return {name: it for name, it in {"default": self.files, **inner}.items() if {*_ADAPTER_FILES} & {*it.names()}}

    def adapters(self) -> dict[str, dict[str, Any]]:
        """By the name of each PEFT adapter, its tensors."""
        return {
            name: _tensors_in(folder, [file for file in _ADAPTER_FILES if file in folder.names()][:1])
            for name, folder in self.adapter_folders().items()
        }

    def optimizer_file(self, index: int) -> str | None:
        """The file with the optimizer's `state_dict()`, if there is one."""
        return next(filter(self.has, (numbered(OPTIMIZER, index, suffix) for suffix in (".pt", ".bin"))), None)

    def is_sharded(self, index: int) -> bool:
        """Whether FSDP or DeepSpeed saved it. Only then does an optimizer's state have its parameters' names."""
        return any(name.startswith("pytorch_model_fsdp") for name in self.files.names()) or bool(self.deepspeed(index))

    def optimizer(self, index: int) -> SavedOptimizer:
        if (engine := self.deepspeed(index)) is not None:
            found = engine.optimizers.get(OPTIMIZER)
        elif self.has(name := f"{OPTIMIZER}_{index}"):
            found = self._distributed(name).optimizers.get(OPTIMIZER)
        elif file := self.optimizer_file(index):
            contents = Contents("", self.files.describe(file))
            saved = sanitize(read_torch(self.files, file), (OPTIMIZER,), contents)
            found = optimizer_of(saved, OPTIMIZER, contents, None) if is_optimizer(saved) else None
        else:
            found = None
        if found is None:
            reasons = [f": {why}" for name, why in (engine.left_behind if engine else ()) if name == OPTIMIZER]
            raise CorruptError(f"{self.path} has no state of {numbered(OPTIMIZER, index)}{''.join(reasons)}")
        # The same script builds the same optimizer, which is also what the framework's own resume relies on.
        found.is_ambiguous = False
        return found

    def check_optimizer(self, index: int) -> None:
        # waypost's reader takes no low-bit state, so a file is only looked at from outside.
        if (file := self.optimizer_file(index)) and not self.is_sharded(index):
            self.check(file)
        else:
            self.optimizer(index)

    def _distributed(self, name: str) -> Contents:
        if not (folder := self.files.sub(name)).names() or ".metadata" not in folder.names():
            raise CorruptError(f"{folder.describe('.metadata')} is missing")
        return format_named("dcp").read(SourceLocation(folder), ReadOptions())


def _undeclared(allowed: list[Any]) -> list[Any]:
    """Leaving `safe_globals` withdraws what it was given, even if the program had declared that safe before."""
    declared = torch.serialization.get_safe_globals()
    return [one for one in allowed if one not in declared]


def _tensors_in(folder: Folder, files: list[str]) -> dict[str, Any]:
    saved: dict[Any, Any] = {}
    for file in files:
        held = read_safetensors(folder, file)[0] if file.endswith(".safetensors") else read_torch(folder, file)
        if not isinstance(held, dict):
            raise CorruptError(f"{folder.describe(file)} holds no state dict")
        saved |= held
    return model_of(saved, Contents("", folder.url))
