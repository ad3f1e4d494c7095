"""Where a `checkpoint-N` or a `save_state` folder keeps what. No code in its files is run.

A model's or an optimizer's `index` is its place among the Accelerator's, by which its file is named.
"""

import re
from collections.abc import Container
from contextlib import suppress
from typing import Any, NoReturn

from waypost.errors import CorruptError, MismatchError, UnsupportedError
from waypost.reshard.files.folder import Folder, SourceLocation
from waypost.reshard.files.safetensors import read_safetensors
from waypost.reshard.files.state_dict_reader import model_of, sanitize
from waypost.reshard.files.torch_reader import read_torch
from waypost.reshard.files.unpickling import OpaqueObject
from waypost.reshard.formats.dcp import reader as dcp
from waypost.reshard.formats.deepspeed import reader as deepspeed
from waypost.reshard.formats.joined_ranks import RankJoiner, read_ranks
from waypost.reshard.model.arithmetic import scalar_of
from waypost.reshard.model.contents import MODEL, OPTIMIZER, STEP, Contents, SavedOptimizer
from waypost.reshard.model.optimizer_states import is_optimizer, state_dict_of
from waypost.reshard.model.options import ReadOptions
from waypost.reshard.model.tensors import Tensor

STATE_FILE, ARGUMENTS_FILE = "trainer_state.json", "training_args.bin"
FSDP_MODEL = "pytorch_model_fsdp"
_MODEL_FILES = ((FSDP_MODEL, ".bin"), ("model", ".safetensors"), ("pytorch_model", ".bin"))
_INDEX = ".index.json"
# With `use_dcp=False`, each rank saves its own shards.
_OF_RANK = r"(\w+_rank)0\.bin"
# What scripts call their folders, by step. `automatic_checkpoint_naming` only counts its own: checkpoint_N.
_NAMED_BY_STEP = re.compile(r"(?:checkpoint-|.*step[-_=]?)(\d{1,18})")


def name_at(stem: str, index: int, suffix: str = "") -> str:
    """The name of the file, or the key, of the object that has this index among those of its kind."""
    return f"{stem}_{index}{suffix}" if index else stem + suffix


def step_in_name(name: str) -> int | None:
    return int(found[1]) if (found := _NAMED_BY_STEP.fullmatch(name)) else None


def counted_steps(optimizer: SavedOptimizer) -> int | None:
    """How many steps the optimizer says that it has taken. SGD does not count them."""
    counts = [slots.get(STEP) for slots in optimizer.slots.values()]
    return max((int(scalar_of(it)) for it in counts if isinstance(it, Tensor) and it.numel == 1), default=None)


class StateFolder:
    """Finds and reads the models and optimizers of one folder. Tensors are lazy."""

    def __init__(self, files: Folder) -> None:
        self.files = files
        # Collects the notes of what is read, unless a caller has contents of its own.
        self._scratch = Contents("", files.url)

    def has(self, name: str) -> bool:
        return name in self.files.names()

    @property
    def is_fsdp(self) -> bool:
        return any(name.startswith(FSDP_MODEL) for name in self.files.names())

    def engine_folder(self, index: int) -> str | None:
        """The folder in which a DeepSpeed engine saved the model, the optimizer and perhaps the scheduler."""
        steps = filter(re.compile(r"global_step\d+").fullmatch, self.files.names())
        return next(filter(self.has, [name_at("pytorch_model", index), *steps]), None)

    def read_engine(self, name: str, options: ReadOptions) -> Contents:
        return deepspeed.read(SourceLocation(self.files.sub(name)), options)

    def model_entry(self, index: int) -> str | None:
        """The name of the model's file, of the index of its shards, or of the folder that FSDP's ranks wrote."""
        files = [name_at(stem, index, suffix) for stem, suffix in _MODEL_FILES]
        names = [f"{FSDP_MODEL}_{index}", f"{FSDP_MODEL}_{index}_rank0.bin"]
        names += [name + index_suffix for name in files for index_suffix in ("", _INDEX)]
        found = next(filter(self.has, names), None)
        if found is None and self.count(rf"{FSDP_MODEL}_{index}_rank(\d{{1,6}})\.bin"):
            raise CorruptError(f"{self.files.describe(names[1])} is missing")
        if found is None and (local := [it for it in self.files.names() if it.startswith(f"{FSDP_MODEL}_rank")]):
            self._refuse_local(local[0])
        return found

    def read_model(self, entry: str, contents: Contents | None = None) -> dict[str, Any]:
        """The tensors of a `model_entry`, under their names in the files."""
        if "." not in entry:
            return self._distributed(entry, contents).model
        if re.fullmatch(_OF_RANK, entry):
            model = model_of(self._joined(entry, MODEL, contents), contents or self._scratch)
            if any(name.endswith("_flat_param") for name in model):
                self._refuse_local(entry)
            return model
        files = [entry]
        if entry.endswith(_INDEX):
            if not isinstance(shards := self.files.json(entry).get("weight_map"), dict):
                raise CorruptError(f"{self.files.describe(entry)} is malformed: it has no weight_map")
            files = sorted(set(map(str, shards.values())))
        return tensors_in_files(self.files, files, contents or self._scratch)

    def optimizer_file(self, index: int) -> str | None:
        """The file with the optimizer's `state_dict()`, if there is one."""
        suffixes = (".bin", ".pt") if self.is_fsdp else (".pt", ".bin")
        return next(filter(self.has, (name_at(OPTIMIZER, index, suffix) for suffix in suffixes)), None)

    def optimizer_entry(self, index: int) -> str | None:
        """The folder of the optimizer that FSDP's ranks wrote, the first rank's file, or else its one file."""
        names = (f"{OPTIMIZER}_{index}", f"{OPTIMIZER}_{index}_rank0.bin")
        return next(filter(self.has, names), None) or self.optimizer_file(index)

    def files_of(self, entry: str) -> list[str]:
        """The entry, with the other ranks' files if it is the first rank's."""
        if (found := re.fullmatch(_OF_RANK, entry)) is None:
            return [entry]
        return [f"{found[1]}{rank}.bin" for rank in range(self.count(rf"{found[1]}(\d{{1,6}})\.bin"))]

    def read_optimizer(self, entry: str, contents: Contents | None = None) -> dict[Any, Any] | None:
        """The `state_dict()` in an `optimizer_entry`. None if it is not like that of torch's optimizers."""
        if re.fullmatch(_OF_RANK, entry):
            return saved if is_optimizer(saved := self._joined(entry, OPTIMIZER, contents)) else None
        if "." in entry:
            saved = sanitize(read_torch(self.files, entry), (OPTIMIZER,), contents or self._scratch)
            return saved if is_optimizer(saved) else None
        found = self._distributed(entry, contents).optimizers.get(OPTIMIZER)
        return state_dict_of(found, by_name=True) if found else None

    def arguments(self) -> dict[str, Any] | None:
        """The fields of the pickled `TrainingArguments`, read as data."""
        with suppress(UnsupportedError):
            if self.has(ARGUMENTS_FILE) and isinstance(saved := read_torch(self.files, ARGUMENTS_FILE), OpaqueObject):
                # An enum is pickled as a call of its class with its value.
                return {
                    name: it.args[0] if isinstance(it, OpaqueObject) and len(it.args) == 1 and it.state is None else it
                    for name, it in saved.fields.items()
                }
        return None

    def known_arguments(self) -> dict[str, Any]:
        """Empty if their file is lost or damaged, which need not keep the state from being read."""
        with suppress(CorruptError):
            return self.arguments() or {}
        return {}

    def trainer_ranks(self, arguments: dict[str, Any]) -> int:
        """With `save_on_each_node`, or in a folder that is not whole, the generators' files do not tell."""
        state = arguments.get("distributed_state")
        if isinstance(state, OpaqueObject) and type(ranks := state.fields.get("num_processes")) is int:
            return max(ranks, 1)
        # The files are numbered only if there are several.
        return max(count, 2) if (count := self.count(r"rng_state_(\d{1,6})\.pth")) else 1

    def count(self, pattern: str) -> int:
        """One more than the highest index in a name that matches. An index that is left out is 0."""
        found = filter(None, map(re.compile(pattern).fullmatch, self.files.names()))
        return max((int(name[1] or 0) + 1 for name in found), default=0)

    def without(self, hidden: Container[str]) -> Folder:
        """The folder as another format's reader should see it, which names whatever it does not read."""
        return _PartOfFolder(self.files, [name for name in self.files.names() if name not in hidden])

    def _joined(self, entry: str, key: str, contents: Contents | None) -> Any:
        contents = contents or self._scratch
        try:
            return RankJoiner(contents).join(read_ranks(self.files, self.files_of(entry), contents, (key,)), (key,))
        except MismatchError as error:
            raise CorruptError(f"{error}; gather the files of every rank of one save") from None

    def _refuse_local(self, file: str) -> NoReturn:
        raise UnsupportedError(
            f"{self.files.describe(file)} is one rank's part of a model, and does not say which; load the "
            "folder without waypost, and save it with FULL_STATE_DICT or SHARDED_STATE_DICT"
        )

    def _distributed(self, name: str, contents: Contents | None) -> Contents:
        if dcp.METADATA not in (folder := self.files.sub(name)).names():
            raise CorruptError(f"{folder.describe(dcp.METADATA)} is missing")
        found = dcp.read(SourceLocation(folder), ReadOptions(crc=folder.checks_crc))
        for note in found.notes:
            (contents or self._scratch).note(note)
        return found


class _PartOfFolder(Folder):
    def __init__(self, whole: Folder, names: list[str]) -> None:
        super().__init__(whole.storage, whole.path, whole)
        self._shown = names

    def names(self) -> list[str]:
        return self._shown


def tensors_in_files(folder: Folder, files: list[str], contents: Contents) -> dict[str, Any]:
    saved: dict[Any, Any] = {}
    for file in files:
        held = read_safetensors(folder, file)[0] if file.endswith(".safetensors") else read_torch(folder, file)
        if not isinstance(held, dict):
            raise CorruptError(f"{folder.describe(file)} holds no state dict")
        saved |= held
    return model_of(saved, contents)
