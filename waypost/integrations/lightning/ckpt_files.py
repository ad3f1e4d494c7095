"""Finding and reading Lightning's own checkpoints. Nothing that one of them names is imported or called."""

import logging
import pickle
import re
from argparse import Namespace
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from fsspec.core import url_to_fs

from waypost.checkpoint.state.values import decode_value, encode_value
from waypost.errors import CorruptError, NotFoundError, UnsupportedError, UsageError, WaypostError, some_of
from waypost.integrations.lightning.packages import callbacks_of
from waypost.reshard.files.folder import Folder, folder_or_file
from waypost.reshard.files.torch_reader import read_torch
from waypost.reshard.files.unpickling import Global, OpaqueObject
from waypost.reshard.formats.lightning import LOSS_DIVISOR
from waypost.reshard.model.containers import StateLevel
from waypost.reshard.model.tensors import Constant, Tensor
from waypost.universal_format.values import DeviceName, DTypeName, Size

_log = logging.getLogger("waypost")
VERSION_KEY = "pytorch-lightning_version"
TENSOR_KEYS = ("state_dict", "optimizer_states")
# Where the folders of FSDP and of DeepSpeed have all but the weights and the optimizers.
_SHARDED_FILE, _DEEPSPEED_FOLDER = "meta.pt", "checkpoint"
_DEEPSPEED_FILE = r"(zero_pp_rank_0_)?mp_rank_00_model_states\.pt"
# What DeepSpeed itself keeps in that file.
_DEEPSPEED_KEYS = frozenset(
    {"module", "buffer_names", "optimizer", "param_shapes", "frozen_param_shapes", "frozen_param_fragments"}
    | {"shared_params", "lr_scheduler", "data_sampler", "random_ltd", "sparse_tensor_module_names", "ds_config"}
)
_MAX_DEPTH = 64


class CkptFile(NamedTuple):
    """A checkpoint of Lightning's: a file, or the folder that a sharded strategy writes in its place."""

    path: str
    # Lightning's dict, with tensors that are not read yet, and stand-ins for objects. A folder's lacks `TENSOR_KEYS`.
    lazy: dict[str, Any]
    is_folder: bool

    @classmethod
    def at(cls, path: str, storage_options: Mapping[str, Any] | None = None) -> "CkptFile":
        folder, file = folder_or_file(path, storage_options)
        is_folder = file is None
        if file is None:
            folder, file = _description_in(folder)
        try:
            lazy = read_torch(folder, file)
        except UnsupportedError:
            # Such as torchao's tensors, which torch's restricted loader knows.
            if is_folder or (lazy := _restricted_load(path, storage_options)) is None:
                raise
        if not isinstance(lazy, dict) or VERSION_KEY not in lazy:
            raise UsageError(f"{path} is not a checkpoint of Lightning's or of waypost's")
        if file != _SHARDED_FILE and is_folder:
            if isinstance(config := lazy.get("ds_config"), dict):
                lazy.setdefault(LOSS_DIVISOR, config.get("gradient_accumulation_steps"))
            lazy = {key: value for key, value in lazy.items() if key not in _DEEPSPEED_KEYS}
        return cls(path, lazy, is_folder)

    @property
    def step(self) -> int:
        step = self.lazy.get("global_step")
        return step if type(step) is int else 0

    @property
    def has_only_weights(self) -> bool:
        return "lr_schedulers" not in self.lazy

    def read(self, trainer: Any, storage_options: Mapping[str, Any] | None, *, with_tensors: bool) -> dict[str, Any]:
        """Lightning's dict, without the objects that nothing would use, such as those among the hyperparameters."""
        wanted = {key: value for key, value in self.lazy.items() if with_tensors or key not in TENSOR_KEYS}
        present = {callback.state_key for callback in trainer.callbacks}
        if isinstance(states := wanted.get("callbacks"), dict):
            # The keys stay, so that Lightning warns of a callback that is gone.
            wanted["callbacks"] = {key: state if key in present else {} for key, state in states.items()}
        reader = _Reader(self.path)
        checkpoint: dict[str, Any] = reader.read(wanted, ())
        if not reader.objects:
            return checkpoint
        if not self.is_folder and (allowed := _restricted_load(self.path, storage_options)) is not None:
            return {key: allowed[key] for key in wanted}
        raise UnsupportedError(
            f"{self.path} holds {some_of(reader.objects)}, and waypost runs no code from a checkpoint; if you trust "
            "the file, allow its classes with torch.serialization.add_safe_globals before fit"
        )


def _description_in(folder: Folder) -> tuple[Folder, str]:
    if _SHARDED_FILE in folder.names():
        return folder, _SHARDED_FILE
    inner = folder.sub(_DEEPSPEED_FOLDER)
    if file := next((name for name in inner.names() if re.fullmatch(_DEEPSPEED_FILE, name)), None):
        return inner, file
    files = [name for name in folder.names() if name.endswith(".ckpt")]
    advice = f"; name one of {some_of(files)} in it" if files else ""
    raise NotFoundError(f"ckpt_path names {folder.url}, where there is no checkpoint{advice}")


def _restricted_load(path: str, storage_options: Mapping[str, Any] | None) -> Any:
    """What torch's restricted unpickler makes of a file, with the classes that the program has allowed; or None."""
    system, name = url_to_fs(path, **storage_options or {})
    try:
        with system.open(name, "rb") as file:
            return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        return None


class _Reader:
    """Reads the tensors in a lazy value. `objects` lists what could not be built and would be missed."""

    def __init__(self, path: str) -> None:
        self._path = path
        self.objects: list[str] = []
        # By id, so that tied tensors stay tied, and a container that a pickle names many times is read once.
        self._made: dict[int, Any] = {}

    def read(self, value: Any, path: tuple[Any, ...]) -> Any:
        if len(path) > _MAX_DEPTH:
            raise CorruptError(f"{self._path} is nested more than {_MAX_DEPTH} deep, or holds itself")
        if type(value) in (int, float, str):
            return value
        if id(value) not in self._made:
            self._made[id(value)] = value, self._built(value, path)
        return self._made[id(value)][1]

    def _built(self, value: Any, path: tuple[Any, ...]) -> Any:
        if isinstance(value, Constant):
            return value.read().view(value.dtype)
        if isinstance(value, Tensor):
            tensor = torch.empty(value.shape, dtype=getattr(torch, value.dtype), device="cpu")
            if value.numel:
                value.fill(value.whole, tensor.view(-1).view(torch.uint8).numpy().view(value.raw).reshape(value.shape))
            return tensor
        if isinstance(value, StateLevel):
            indices, values = (self.read(value[key], path) for key in ("indices", "values"))
            return torch.sparse_coo_tensor(indices, values, value.shell.shape, check_invariants=True)
        if isinstance(value, Size | DTypeName | DeviceName):
            return decode_value(encode_value(value), self._path)
        if isinstance(value, Namespace | SimpleNamespace):
            return type(value)(**self._items(vars(value), path))
        if isinstance(value, dict):
            return type(value)(self._items(value, path))
        if type(value) in (list, tuple):
            return type(value)(self.read(item, (*path, at)) for at, item in enumerate(value))
        if isinstance(value, OpaqueObject | Global):
            if isinstance(value, OpaqueObject) and value.kind.endswith(".AttributeDict"):
                return self._items(value.pairs, path)
            if not any(word in str(path[0]) for word in ("hyper_parameters", "hparams")):
                kind = value.kind if isinstance(value, OpaqueObject) else value.name
                self.objects.append(f"a {kind[:100]} at {'/'.join(map(str, path))[:200]}")
            return None
        return value

    def _items(self, mapping: Mapping[Any, Any], path: tuple[Any, ...]) -> dict[Any, Any]:
        # Older releases of torch pickle this function of a scheduler, which its constructor sets again.
        kept = (key for key in mapping if key != "anneal_func")
        return {key: self.read(mapping[key], (*path, key)) for key in kept}


def ckpt_paths(trainer: Any) -> dict[str, Any]:
    """The checkpoints in the folders that this fit's `ModelCheckpoint`s write to, and when each was written."""
    found = {}
    for callback in callbacks_of(trainer, "ModelCheckpoint"):
        system, folder = url_to_fs(str(callback.dirpath))
        for name in system.ls(folder, detail=False) if system.isdir(folder) else ():
            if name.rstrip("/").endswith(callback.FILE_EXTENSION):
                path = system.unstrip_protocol(name) if "://" in str(callback.dirpath) else name
                found[path] = max(map(system.modified, system.find(name)), default=None)
    return {path: written for path, written in found.items() if written is not None}


def newest_ckpt(trainer: Any) -> str | None:
    """The one of `ckpt_paths` that training can go on from and that has come furthest."""
    written, steps = ckpt_paths(trainer), {}
    for path in written:
        try:
            if not (found := CkptFile.at(path)).has_only_weights:
                steps[path] = found.step
        except WaypostError as error:
            _log.warning("passing over %s: %s", path, error)
    if not steps:
        return None
    furthest, latest = (
        max(steps, key=lambda it: (steps[it], written[it])),
        max(steps, key=lambda it: (written[it], steps[it])),
    )
    # Lightning numbers a file if another run's has its name. Without that sign, the times may be those of a copy.
    if steps[furthest] != steps[latest] and any(re.search(r"-v\d+\.\w+/?$", path) for path in written):
        raise UsageError(
            f"{furthest} is of step {steps[furthest]}, but {latest} of step {steps[latest]} was written later, so "
            "they are of different runs; name one as ckpt_path=, or pass resume=False to begin at step 0"
        )
    return furthest
