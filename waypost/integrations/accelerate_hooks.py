"""Calls the hooks that were registered for Accelerate's `save_state` and `load_state`, and keeps their files.

Each rank's hooks write to a temporary folder of its own. At a restore, each rank's folder has the files of all ranks.
"""

import logging
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from waypost.checkpoint.engine import load_values
from waypost.checkpoint.state.containers import ABSENT
from waypost.checkpoint.state.generators import generators_kept
from waypost.errors import StateError
from waypost.integrations.files import read_folder, write_folder
from waypost.universal_format.manifest import TensorEntry, name_of
from waypost.universal_format.reader import CheckpointReader

# Where the state has the files, each under its relative path, and whether there were hooks, which may write none.
FILES, HOOKS_RAN = ("accelerator", "files"), ("accelerator", "hooks_ran")
_log = logging.getLogger("waypost")


def is_sharded(accelerator: Any) -> bool:
    return accelerator.distributed_type.value in ("FSDP", "DEEPSPEED")


def has_load_hooks(accelerator: Any) -> bool:
    return bool(accelerator._load_model_state_pre_hook)


def has_save_hooks(accelerator: Any) -> bool:
    return bool(accelerator._save_model_state_pre_hook)


def run_save_hooks(accelerator: Any) -> dict[str, torch.Tensor]:
    """The files that this rank's save hooks write.

    What a hook does to its lists has no effect, since a checkpoint always holds the whole models.
    """
    models = list(accelerator._models)
    weights = [] if is_sharded(accelerator) else [accelerator.get_state_dict(it, unwrap=False) for it in models]
    # A hook that builds a model draws random numbers, and a run must not depend on when it was saved.
    with tempfile.TemporaryDirectory(prefix="waypost-hooks-") as folder, generators_kept():
        for hook in list(accelerator._save_model_state_pre_hook.values()):
            try:
                hook(models, weights, folder)
            except Exception as error:
                name = getattr(hook, "__name__", type(hook).__name__)
                raise StateError(f"the save hook {name} failed: {type(error).__name__}: {error}") from error
        return read_folder(folder)


def run_load_hooks(accelerator: Any, folder: str | Path) -> list[Any]:
    """Call the load hooks on `folder`, and return the models that none of them has taken from the list."""
    models = [] if is_sharded(accelerator) else list(accelerator._models)
    for hook in list(accelerator._load_model_state_pre_hook.values()):
        hook(models, str(folder))
    return list(accelerator._models) if is_sharded(accelerator) else models


def give_back_files(accelerator: Any, reader: CheckpointReader, watch: Callable[[Callable[[], Any]], Any]) -> None:
    """Call the load hooks on the checkpoint's files. `watch` runs the reads under the store's deadline."""
    rank, size = accelerator.process_index, accelerator.num_processes

    def read(path: tuple[Any, ...]) -> Any:
        return load_values(reader, {0: (path, ABSENT)}, rank, size, watch=watch).values[0]

    files = [entry.path for entry in reader.entries.values() if entry.path[:-1] == FILES and type(entry) is TensorEntry]
    if not files and not (name_of(HOOKS_RAN) in reader.entries and read(HOOKS_RAN)):
        if rank == 0:
            _log.warning("%s was saved with no save hook, so the load hooks are not called", reader.url)
        return
    with tempfile.TemporaryDirectory(prefix="waypost-hooks-") as folder:
        # One at a time, since an average of the weights is as large as the model.
        for path in files:
            write_folder({str(path[-1]): read(path)}, folder)
        run_load_hooks(accelerator, folder)
