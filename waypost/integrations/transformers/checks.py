"""Refusing the releases and set-ups of transformers that could not be resumed exactly."""

import logging
from typing import Any

import transformers
from transformers.utils import is_sagemaker_mp_enabled

from waypost.errors import UsageError
from waypost.integrations.accelerate import check_supported
from waypost.integrations.common import check_release
from waypost.integrations.transformers.hub import pushes_checkpoints
from waypost.integrations.transformers.trl import check_trl, has_rollouts, trl_classes
from waypost.recovery.guard import Guard
from waypost.universal_format.storage import local_path

_log = logging.getLogger("waypost")
# The methods of transformers' Trainer that ours overrides. If one were renamed, its override would silently never run.
_OVERRIDDEN = (
    *("_evaluate", "_finalize_training", "_init_training_state", "_load_best_model", "_load_rng_state"),
    *("_maybe_log_save_evaluate", "_prepare_for_training", "_run_epoch", "_save_checkpoint"),
    *("_inner_training_loop", "_push_from_checkpoint", "set_initial_training_values"),
    *("_clip_grad_norm", "_get_grad_norm", "_track_num_input_tokens", "get_batch_samples"),
)
# A subclass that overrides one of these reads something of its own from a checkpoint-N folder.
_FOLDER_READERS = ("_load_from_checkpoint", "_load_optimizer_and_scheduler")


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


def check_set_up(trainer: Any, trial: Any, guard: Guard | None) -> None:
    check_arguments(trainer.args)
    check_supported(trainer.accelerator)
    check_trl(trainer)
    if trial is not None:
        raise UsageError(
            "hyperparameter search is not supported, as its trials would resume from each other; "
            "search with transformers' own Trainer"
        )
    if guard is not None and guard.skip_spikes and trainer.is_deepspeed_enabled:
        raise UsageError("skip_spikes cannot work under DeepSpeed, which has applied a step before its norm is known")
    if guard is not None and guard.skip_spikes and has_rollouts(trainer):
        raise UsageError("skip_spikes cannot work with rollouts, since a policy's loss has no level to judge a step by")
    if is_sagemaker_mp_enabled():
        raise UsageError("SageMaker's model parallelism is not supported")
    split = getattr(getattr(trainer.model, "config", None), "distributed_config", None)
    if (getattr(split, "pp_size", None) or 1) > 1 or (getattr(split, "ep_size", None) or 1) > 1:
        raise UsageError("pipeline and expert parallelism are not supported: no resume under them has been tested")
    is_sharded = getattr(trainer, "is_distributed_loading_by_transformers", False)
    if is_sharded and pushes_checkpoints(trainer.args) and not trainer.args.save_only_model:
        raise UsageError(
            "transformers cannot write the optimizer of a model that was sharded on loading for the Hub; "
            'set hub_strategy="every_save" or save_only_model=True'
        )
    known = {transformers.Trainer, *trl_classes(trainer)}
    for kind in type(trainer).__mro__ if trainer.is_world_process_zero() else ():
        if kind not in known and (readers := [name for name in _FOLDER_READERS if name in vars(kind)]):
            advice = "give state that it loads to trainer.accelerator.register_for_checkpointing"
            _log.warning("a resume does not call %s.%s; %s", kind.__name__, readers[0], advice)
