"""Refuses the set-ups that the `Trainer` could not resume exactly."""

from typing import Any

import transformers
from transformers.utils import is_sagemaker_mp_enabled

from waypost.errors import UsageError
from waypost.integrations.accelerate.prepared import check_supported
from waypost.integrations.common import check_release
from waypost.universal_format.storage import local_path

# The methods of transformers' Trainer that ours overrides. If one were renamed, its override would silently never run.
_OVERRIDDEN = (
    *("_evaluate", "_finalize_training", "_init_training_state", "_load_best_model", "_load_rng_state"),
    *("_maybe_log_save_evaluate", "_prepare_for_training", "_run_epoch", "_save_checkpoint"),
    "set_initial_training_values",
)
_REFUSED_ARGUMENTS = {
    "auto_find_batch_size": "a position holds for one batch size",
    "deepspeed": "waypost resumes one process, DDP or FSDP2",
    "enable_jit_checkpoint": "waypost saves on SIGTERM by itself",
    "push_to_hub": "there is no checkpoint folder to push; call trainer.push_to_hub() after training",
    "save_only_model": "such a checkpoint cannot be resumed",
}


def check_arguments(args: Any) -> None:
    check_release("transformers")
    if missing := [name for name in _OVERRIDDEN if not hasattr(transformers.Trainer, name)]:
        raise UsageError(
            f"transformers {transformers.__version__} is not supported: its Trainer has no {missing[0]}; "
            "install a release that docs/versions.md lists"
        )
    if args is not None and args.output_dir:
        try:
            local_path("output_dir", args.output_dir)
        except UsageError as error:
            raise UsageError(
                f"{error}: transformers writes the model there as to a local folder. Give the URL as checkpoint="
            ) from None
    for name, why in _REFUSED_ARGUMENTS.items():
        if getattr(args, name, None):
            raise UsageError(f"{name} is not supported: {why}")


def check_trainer(trainer: Any, trial: Any) -> None:
    check_arguments(trainer.args)
    check_supported(trainer.accelerator)
    if trial is not None:
        raise UsageError("hyperparameter search is not supported: its trials would resume from each other")
    if is_sagemaker_mp_enabled():
        raise UsageError("SageMaker's model parallelism is not supported")
    split = getattr(getattr(trainer.model, "config", None), "distributed_config", None)
    if (getattr(split, "pp_size", None) or 1) > 1 or (getattr(split, "ep_size", None) or 1) > 1:
        raise UsageError("pipeline and expert parallelism are not supported: no resume under them has been tested")
