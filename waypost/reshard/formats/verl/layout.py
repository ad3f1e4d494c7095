"""The names of verl's files, and the record of how a run was sharded."""

import re
from dataclasses import dataclass, field
from typing import Any

from waypost.errors import MismatchError, UsageError, some_of
from waypost.reshard.files.folder import Folder
from waypost.reshard.files.inputs import parameter_names_in
from waypost.reshard.formats.registry import VERL_RANK_FILE
from waypost.reshard.model.tensors import Tensor

TRACKER = "latest_checkpointed_iteration.txt"
STEP_FOLDER = r"global_step_(\d{1,18})"
RANK_FILE = VERL_RANK_FILE
FSDP_CONFIG, LORA_FILE = "fsdp_config.json", "lora_train_meta.json"
# The RL trainer has one data loader. The SFT trainer has one for each data-parallel rank.
LOADER_FILE, RANK_LOADER_FILE = "data.pt", r"data_(\d{1,6})\.pt"
ACTOR, CRITIC = ROLES = ("actor", "critic")

# Keys of the state. `FILES` has the small files that are carried as bytes, by their path in the step's folder.
SCHEDULER, FILES, LOADER = "scheduler", "verl", "dataloader"
CRITIC_OPTIMIZER, CRITIC_SCHEDULER = "critic_optimizer", "critic_scheduler"

_BUFFERS = r"(.*\.)?(running_(mean|var)|(original_)?inv_freq|e_score_correction_bias|masked_bias|layer_scalar)"


@dataclass
class RoleLayout:
    """How one role's model was sharded. The names are those of verl's settings."""

    world_size: int | None = None
    # -1 if all ranks share one copy.
    fsdp_size: int = -1
    # "fsdp" or "fsdp2".
    strategy: str | None = None
    # The device type of the mesh, if the files show it.
    device: str | None = None
    # Without a mesh, FSDP1 saves ShardedTensors.
    device_mesh: bool = True
    use_orig_params: bool = False
    # The dtype in which FSDP1 computes. With `use_orig_params`, it starts each parameter at a multiple of 16 bytes.
    param_dtype: str = "bfloat16"
    # The model's entries that are parameters, in the model's order, with every name of a tied one.
    parameters: list[str] | None = None
    # The modules that FSDP1 wrapped, and the user's patterns for them if there were any.
    wrapped: frozenset[str] | None = None
    wrap: Any = None
    # The optimizer's positions of the frozen parameters that a checkpoint of LoRA's weights alone leaves out.
    absent: list[int] = field(default_factory=list)
    generators: list[Any] = field(default_factory=list)


@dataclass
class RunLayout:
    # The folder of the role that is the state's model; "" for the SFT trainer, which has no roles.
    role: str = ACTOR
    roles: dict[str, RoleLayout] = field(default_factory=dict)
    # How many ranks read the same data in the SFT trainer: its sequence-parallel size.
    ranks_per_loader: int = 1


def rank_file(kind: str, world_size: int, rank: int) -> str:
    return f"{kind}_world_size_{world_size}_rank_{rank}.pt"


def has_rank_files(folder: Folder) -> bool:
    return any(re.fullmatch(RANK_FILE, name) for name in folder.names())


def likely_parameters(weights: dict[str, Tensor]) -> list[str]:
    """The weights that are parameters by their dtype and name, for a source that does not mark its buffers."""
    floats = (name for name, weight in weights.items() if "float" in weight.dtype and weight.shape)
    return [name for name in floats if not re.fullmatch(_BUFFERS, name)]


def given_parameters(given: Any, weights: dict[str, Tensor], url: str) -> list[str]:
    """The setting `parameters`: a list of names, or a JSON file with one."""
    if not isinstance(names := parameter_names_in(given), list):
        raise UsageError("parameters must be one list of names")
    if unknown := [name for name in names if name not in weights]:
        raise MismatchError(f"parameters has {some_of(unknown, 3)}, which the model of {url} lacks")
    return names


def is_adapter(name: str) -> bool:
    return "lora_" in name or ".adapter_" in name


def with_samples(loader: Any, times: int, over: int) -> Any:
    """A StatefulDataLoader's state with its count of samples scaled, as for another number of data-parallel ranks."""
    if not isinstance(loader, dict):
        return loader
    scaled = {key: with_samples(value, times, over) for key, value in loader.items()}
    if type(count := loader.get("samples_yielded")) is int:
        scaled["samples_yielded"], left = divmod(count * times, over)
        if left:
            raise ValueError(f"the {count * times} samples that were read cannot be shared among {over} loaders")
    return scaled
