"""A `checkpoint-N` or a `save_state` folder on a local disk, as the adapters load it. No code in it is run."""

import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from waypost.errors import CorruptError, UnsupportedError
from waypost.reshard.files.folder import Folder
from waypost.reshard.formats.stock.folder import StateFolder, name_at, tensors_in_files
from waypost.reshard.model.contents import OPTIMIZER, Contents, SavedOptimizer
from waypost.reshard.model.optimizer_states import optimizer_of
from waypost.reshard.model.options import ReadOptions
from waypost.universal_format.storage import open_storage

_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# What NumPy's arrays and numbers are pickled with. Every generator file holds such an array.
_NUMPY_GLOBALS: list[Any] = [
    *(np.ndarray, np.dtype, np.zeros(1).__reduce__()[0], np.float64(0).__reduce__()[0]),
    *(type(np.dtype(code)) for code in "?bBiIlLfd"),
]


class StockFolder(StateFolder):
    """One folder. A file that is missing or cut short raises CorruptError. Tensors are lazy, except those of `load`."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).absolute()
        super().__init__(Folder(open_storage(self.path)))
        self._deepspeed: dict[int, Contents | None] = {}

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
            name = self.engine_folder(index)
            self._deepspeed[index] = self.read_engine(name, ReadOptions()) if name else None
        return self._deepspeed[index]

    def weights(self, index: int) -> dict[str, Any] | None:
        """A model's tensors under their names in the files. None if there are none, or only an adapter's."""
        if (engine := self.deepspeed(index)) is not None:
            return engine.model
        return self.read_model(entry) if (entry := self.model_entry(index)) else None

    def adapter_folders(self) -> dict[str, Folder]:
        """By the name of each PEFT adapter, the folder that has its weights."""
        inner = {name: self.files.sub(name) for name in self.files.names()}
        return {name: it for name, it in {"default": self.files, **inner}.items() if {*_ADAPTER_FILES} & {*it.names()}}

    def adapters(self) -> dict[str, dict[str, Any]]:
        """By the name of each PEFT adapter, its tensors."""
        return {
            name: tensors_in_files(folder, [it for it in _ADAPTER_FILES if it in folder.names()][:1], self._scratch)
            for name, folder in self.adapter_folders().items()
        }

    def is_sharded(self, index: int) -> bool:
        """Whether FSDP or DeepSpeed saved it. Only then does an optimizer's state have its parameters' names."""
        return self.is_fsdp or bool(self.deepspeed(index))

    def optimizer(self, index: int) -> SavedOptimizer:
        if (engine := self.deepspeed(index)) is not None:
            found = engine.optimizers.get(OPTIMIZER)
        elif (entry := self.optimizer_entry(index)) and (saved := self.read_optimizer(entry)):
            found = optimizer_of(saved, OPTIMIZER, self._scratch, None)
        else:
            found = None
        if found is None:
            reasons = [f": {why}" for name, why in (engine.left_behind if engine else ()) if name == OPTIMIZER]
            raise CorruptError(f"{self.path} has no state of {name_at(OPTIMIZER, index)}{''.join(reasons)}")
        # The same script builds the same optimizer, which is also what the framework's own resume relies on.
        found.is_ambiguous = False
        return found

    def check_optimizer(self, index: int) -> None:
        # waypost's reader takes no low-bit state, so a file is only looked at from outside.
        if (file := self.optimizer_file(index)) and not self.is_sharded(index):
            self.check(file)
        else:
            self.optimizer(index)


def _undeclared(allowed: list[Any]) -> list[Any]:
    """Leaving `safe_globals` withdraws what it was given, even if the program had declared that safe before."""
    declared = torch.serialization.get_safe_globals()
    return [one for one in allowed if one not in declared]
