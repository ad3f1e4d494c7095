"""Files as tensors of bytes, which is how a state holds them."""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

from waypost.reshard.files.side_files import checked_file_name


def as_tensor(data: bytes) -> torch.Tensor:
    # In memory of torch's own, since only that can be copied on write.
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy()).clone()


def read_folder(folder: str | os.PathLike[str]) -> dict[str, torch.Tensor]:
    """Every file under `folder`, by its relative path."""
    paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): as_tensor(path.read_bytes()) for path in paths}


def write_folder(files: Mapping[str, torch.Tensor], folder: str | os.PathLike[str]) -> None:
    """The inverse of `read_folder`. The names may come from a checkpoint, so none may lead out of `folder`."""
    for name, data in files.items():
        path = Path(folder, checked_file_name(name))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data.cpu().numpy().tobytes())
