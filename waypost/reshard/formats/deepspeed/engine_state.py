"""What a model file holds besides the model and the optimizer: counters, the scheduler, and the client's state."""

from collections.abc import Mapping
from typing import Any

from waypost.reshard.files.sanitize import sanitize
from waypost.reshard.files.state_dict_reader import step_in
from waypost.reshard.files.unpickling import OpaqueObject
from waypost.reshard.formats.deepspeed.ranks import RankFile
from waypost.reshard.model.contents import MODEL, OPTIMIZER, Contents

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
