"""Where DeepSpeed keeps what: the folder of a step (its tag), each rank's files, and the keys in a model file."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from waypost.errors import CorruptError, MismatchError, NotFoundError, UnsupportedError, WaypostError
from waypost.reshard.files.file_tensors import checked_shape
from waypost.reshard.files.folder import Folder
from waypost.reshard.files.state_dict_reader import sanitize, step_in
from waypost.reshard.files.torch_reader import read_torch
from waypost.reshard.files.unpickling import OpaqueObject
from waypost.reshard.model.arithmetic import scalar_of
from waypost.reshard.model.contents import MODEL, OPTIMIZER, Contents
from waypost.reshard.model.tensors import Tensor
from waypost.universal_format.boxes import Shape

LATEST, LATEST_UNIVERSAL = "latest", "latest_universal"
UNIVERSAL_FOLDER = "zero"

_MODEL = re.compile(r"mp_rank_(\d+)_model_states\.pt")
_ZERO3_MODEL = re.compile(r"zero_pp_rank_(\d+)_mp_rank_(\d+)_model_states\.pt")
_OPTIMIZER = re.compile(r"(?:bf16_|fp16_)?zero_pp_rank_(\d+)_mp_rank_(\d+)_?optim_states\.pt")
_LAYER = re.compile(r"layer_(\d+)(?:-model_(\d+))?-model_states\.pt")
_EXPERTS = re.compile(r".*(expert|expp_rank)_\d+_.*states\.pt")
_RUN_SETTINGS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
# Keys of `Contents.rest`.
SCHEDULER, STEPS, ENGINE = "scheduler", "global_steps", "deepspeed"
LOSS_SCALER = "loss_scaler"
# Keys of a model file. `ENGINE_KEYS` are kept under `ENGINE`, and `LAYOUT_KEYS` only describe the files.
ENGINE_KEYS = ("global_samples", "skipped_steps", "data_sampler", "random_ltd", "ds_config")
LAYOUT_KEYS = (
    *("module", OPTIMIZER, "lr_scheduler", STEPS, "dp_world_size", "mp_world_size", "ds_version", "buffer_names"),
    *("param_shapes", "frozen_param_shapes", "frozen_param_fragments", "shared_params", "universal_checkpoint_info"),
    *("checkpoint_parallel_dimensions", "sparse_tensor_module_names", "csr_tensor_module_names"),
)


def model_file(mp: int, dp: int | None = None) -> str:
    """The name of a model file. `dp` is for ZeRO-3, where every data-parallel rank has one."""
    return ("" if dp is None else f"zero_pp_rank_{dp}_") + f"mp_rank_{mp:02d}_model_states.pt"


def find_tag(folder: Folder, step: int | None) -> Folder:
    names = folder.names()
    pointers = [name for name in (LATEST, LATEST_UNIVERSAL) if name in names]
    if not pointers or any(name.endswith("_states.pt") for name in names):
        return folder
    tags = [folder.text(pointer).strip().rstrip("/") for pointer in pointers]
    wanted = [] if step is None else [f"global_step{step}", f"global_step{step}_universal"]
    # A step may have both folders, and then the one that is pointed to is the current one.
    for tag in [*sorted(wanted, key=lambda tag: tag not in tags), *tags]:
        if tag and folder.sub(tag).names():
            return folder.sub(tag)
    advice = "give the folder of a step"
    raise NotFoundError(f"{folder.describe(pointers[0])} names {tags[0][:200]!r}, which is not there; {advice}")


class TagFolder:
    """An index of the files in one step's folder, which tracks those that have not been read."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.is_universal = UNIVERSAL_FOLDER in folder.names()
        self.unread = set(folder.names()) - {UNIVERSAL_FOLDER}
        if experts := next(filter(_EXPERTS.fullmatch, folder.names()), None):
            where = folder.describe(experts)
            raise UnsupportedError(f"{where} holds the experts of a DeepSpeed MoE model, which cannot be converted")
        # Optimizer files by (dp, mp) rank, and layer files by (layer, tp rank).
        self.optimizers = self._index(_OPTIMIZER)
        self.layers = self._index(_LAYER)
        has_whole, has_zero3 = bool(self._index(_MODEL)), bool(self._index(_ZERO3_MODEL))
        if has_whole and has_zero3 and not self.is_universal:
            raise CorruptError(
                f"{folder.url} has both {model_file(0)} and ZeRO-3's {model_file(0, 0)}, which are from different "
                "runs; remove the files of one"
            )
        self.is_zero3 = has_zero3 and not has_whole

    def take(self, name: str, hint: str = "copy it from the node that wrote it") -> str:
        """Mark a file as read and return its name. Raises if it is missing."""
        if name not in self.unread:
            raise CorruptError(f"{self.folder.describe(name)} is missing; {hint}")
        self.unread.remove(name)
        return name

    def optimizer_file(self, dp: int, mp: int) -> str:
        prefix = next(iter(self.optimizers.values()), "").partition("zero_pp")[0]
        return self.optimizers.get((dp, mp), f"{prefix}zero_pp_rank_{dp}_mp_rank_{mp:02d}_optim_states.pt")

    def layer_file(self, layer: int, tp: int) -> str:
        rank = f"-model_{tp:02d}" if any("-model_0" in name for name in self.layers.values()) else ""
        return self.layers.get((layer, tp), f"layer_{layer:02d}{rank}-model_states.pt")

    def _index(self, pattern: re.Pattern[str]) -> dict[Any, str]:
        found: dict[Hashable, str] = {}
        for match in filter(None, map(pattern.fullmatch, self.folder.names())):
            other = found.setdefault(tuple(int(number or 0) for number in match.groups()), match[0])
            if other != match[0]:
                where = self.folder.describe(other)
                raise CorruptError(f"{where} and {match[0]} are the same rank of different runs; remove one")
        return found


class RankFile(NamedTuple):
    where: str
    saved: dict[Any, Any]

    def setting(self, *keys: str) -> Any:
        """The value at this path in the run's DeepSpeed config, or None."""
        found = self.saved.get("ds_config")
        for key in keys:
            found = found.get(key) if isinstance(found, dict) else None
        return found

    def count(self, key: str) -> int:
        if type(found := self.saved.get(key)) is not int or found < 1:
            raise CorruptError(f"{self.where} is not one of DeepSpeed's model files: it has no {key}")
        return found

    def run_facts(self) -> dict[str, Any]:
        """Values that are equal in all files of one run."""
        return {"DeepSpeed version": self.saved.get("ds_version")} | {key: self.setting(key) for key in _RUN_SETTINGS}

    def shapes(self) -> list[dict[str, Shape]]:
        """The parameters in each flat buffer, in order."""
        groups = self.saved.get("param_shapes") or []
        with well_formed(self.where):
            return [shapes_in(group, self.where) for group in ([groups] if isinstance(groups, dict) else groups)]


def open_rank(folder: Folder, name: str) -> RankFile:
    if not isinstance(saved := read_torch(folder, name), dict):
        raise CorruptError(f"{folder.describe(name)} is not one of DeepSpeed's files: it holds no dict")
    return RankFile(folder.describe(name), saved)


def shapes_in(saved: Mapping[Any, Any], where: str) -> dict[str, Shape]:
    if not all(type(name) is str for name in saved):
        raise CorruptError(f"{where} is malformed: a parameter has no name")
    return {name: checked_shape(shape, where) for name, shape in saved.items()}


@contextmanager
def well_formed(where: str) -> Iterator[None]:
    """Turn the errors of taking a pickle apart, where any part may be missing or of another type, into CorruptError."""
    try:
        yield
    except WaypostError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        cause = f"{type(error).__name__}: {str(error)[:100]}"
        raise CorruptError(f"{where} is not laid out as DeepSpeed's files are ({cause})") from None


def number_in(value: Any) -> int | float | None:
    """A count or a rate, which may be saved as a tensor or an enum."""
    if isinstance(value, OpaqueObject) and len(value.args) == 1:
        value = value.args[0]
    if isinstance(value, Tensor) and value.numel == 1:
        value = scalar_of(value)
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) is float and value.is_integer():
        return int(value)
    return value if type(value) in (int, float) else None


def check_agree(facts: Sequence[tuple[str, Mapping[str, Any]]]) -> None:
    """Raise unless all files give the same values. The error first names the file that differs from the majority."""
    for what in dict.fromkeys(what for _, said in facts for what in said):
        texts = [(where, _text(said.get(what))) for where, said in facts]
        usual = Counter(text for _, text in texts).most_common(1)[0][0]
        if outlier := next(((where, text) for where, text in texts if text != usual), None):
            other = next(where for where, text in texts if text == usual)
            raise MismatchError(
                f"{outlier[0]} has {what} {outlier[1]} and {other} has {usual}: they are from different steps or runs; "
                "copy all files of one checkpoint again"
            )


def _text(value: Any) -> str:
    number = number_in(value)
    return value[:100] if type(value) is str else "none" if number is None else str(number)


def client_state(file: RankFile) -> dict[Any, Any]:
    return {key: value for key, value in file.saved.items() if key not in (*ENGINE_KEYS, *LAYOUT_KEYS)}


def fill_rest(contents: Contents, file: RankFile, optimizer: Mapping[Any, Any]) -> None:
    """Fill `contents.rest` and the step. `optimizer` is the state of DeepSpeed's wrapper around the optimizer."""
    saved = file.saved
    engine = {key: saved[key] for key in ENGINE_KEYS if saved.get(key) is not None}
    if optimizer.get("dynamic_loss_scale") is True and isinstance(scaler := optimizer.get(LOSS_SCALER), OpaqueObject):
        engine[LOSS_SCALER] = scaler.fields
    elif optimizer.get("dynamic_loss_scale") is True and "cur_scale" in optimizer:
        engine["loss_scale"] = optimizer["cur_scale"]
    ours = {STEPS: saved.get(STEPS), SCHEDULER: saved.get("lr_scheduler"), ENGINE: engine}
    rest = {key: value for key, value in ours.items() if value is not None}
    for key, value in client_state(file).items():
        taken = key == MODEL or key in rest or type(key) not in (str, int)
        rest[f"client_{key}" if taken else key] = value
    contents.rest = sanitize(rest, (), contents)
    contents.step = step_in({STEPS: saved.get(STEPS)})
