"""What differs between Lightning's strategies, the set-ups that are refused, and Slurm's requeueing."""

import logging
import os
import signal
import subprocess
from collections.abc import Callable, Mapping
from typing import Any

from waypost.checkpoint.torch_compat.deepspeed import accumulated_batches
from waypost.checkpoint.torch_compat.modules import WRAPPED_NAMES
from waypost.errors import UsageError
from waypost.integrations.lightning.packages import callbacks_of, has_strategy, imported, overrides
from waypost.reshard.formats.lightning import LOSS_DIVISOR

_log = logging.getLogger("waypost")
_SHARDING = ("ModelParallelStrategy", "FSDPStrategy", "DeepSpeedStrategy")
_REQUEUE_SECONDS = 60


def check_set_up(trainer: Any) -> None:
    strategy = trainer.strategy
    if (
        not has_strategy(trainer, "SingleDeviceStrategy", "DDPStrategy", *_SHARDING)
        or strategy.root_device.type == "xla"
    ):
        raise UsageError(
            f"WaypostCheckpoint does not support {type(strategy).__name__} on {strategy.root_device.type}; use one "
            f"CPU or GPU, DDPStrategy, {', '.join(_SHARDING)}"
        )
    for finder in callbacks_of(trainer, "LearningRateFinder", "BatchSizeFinder"):
        if overrides(finder, "on_train_start", "on_train_epoch_start", "on_train_epoch_end", "on_train_batch_end"):
            raise UsageError(
                f"WaypostCheckpoint cannot resume {type(finder).__name__}, which trains and restores by itself in "
                "the middle of the fit; let it search only before training, or use Tuner before fit"
            )


def is_sharded(trainer: Any) -> bool:
    return has_strategy(trainer, *_SHARDING)


def trained_model(trainer: Any) -> Any:
    """What holds the module's weights. DeepSpeed and FSDP1 keep them in their wrapper."""
    if has_strategy(trainer, "DeepSpeedStrategy", "FSDPStrategy"):
        return trainer.strategy.model
    return trainer.lightning_module


def plain_name(name: str) -> str:
    """The name of a submodule or parameter without what FSDP, compiling and activation checkpointing add to it."""
    return ".".join(part for part in name.split(".") if part not in WRAPPED_NAMES)


def weights_for_hooks(trainer: Any) -> dict[str, Any]:
    """The module's `state_dict()`. Under FSDP1 that would gather the whole model, so this has the rank's shards."""
    module = trainer.lightning_module
    if has_strategy(trainer, "FSDPStrategy"):
        return {plain_name(name): it.detach() for name, it in (*module.named_parameters(), *module.named_buffers())}
    weights: dict[str, Any] = module.state_dict()
    return weights


def steps_taken(trainer: Any) -> int:
    """The optimizer's steps. DeepSpeed accumulates across the end of an epoch, where Lightning counts anew."""
    return int(
        trainer.strategy.model.global_steps if has_strategy(trainer, "DeepSpeedStrategy") else trainer.global_step
    )


def carries_gradients(trainer: Any) -> bool:
    """Whether DeepSpeed holds gradients that it has not applied."""
    return has_strategy(trainer, "DeepSpeedStrategy") and bool(accumulated_batches(trainer.strategy.model))


def is_accumulating(trainer: Any) -> bool:
    if has_strategy(trainer, "DeepSpeedStrategy"):
        return carries_gradients(trainer)
    return bool(trainer.fit_loop.epoch_loop._should_accumulate())


class GradientScale:
    """Keeps the gradients at the scale of the optimizer's moments, under another strategy or accumulation.

    Lightning divides the loss by the accumulation, and DeepSpeed then does so a second time.
    """

    def __init__(self, trainer: Any) -> None:
        self._today = self._run = trainer.accumulate_grad_batches if has_strategy(trainer, "DeepSpeedStrategy") else 1

    def state(self) -> dict[str, int]:
        return {LOSS_DIVISOR: self._run} if (self._run, self._today) != (1, 1) else {}

    def load(self, checkpoint: Mapping[str, Any]) -> None:
        self._run = saved if type(saved := checkpoint.get(LOSS_DIVISOR)) is int and saved > 0 else 1

    def backward(self, backward: Callable[..., Any], loss: Any, *arguments: Any, **keywords: Any) -> Any:
        return backward(loss if self._run == self._today else loss * (self._today / self._run), *arguments, **keywords)


def requeue_signal(trainer: Any) -> signal.Signals | None:
    """The signal on which Lightning would put its Slurm job back in the queue."""
    environment = trainer._accelerator_connector.cluster_environment
    is_slurm = isinstance(environment, imported(trainer, "plugins.environments").SLURMEnvironment)
    return signal.Signals(environment.requeue_signal) if is_slurm and environment.auto_requeue else None


def requeue(trainer: Any) -> None:
    for logger in trainer.loggers:
        logger.finalize("finished")
    if not trainer.is_global_zero:
        return
    array, task = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
    job = f"{array}_{task}" if array else os.environ.get("SLURM_JOB_ID", "")
    try:
        subprocess.run(["scontrol", "requeue", job], check=True, timeout=_REQUEUE_SECONDS)
    except (OSError, subprocess.SubprocessError) as error:
        _log.error("the run is saved, but Slurm's job %s could not be requeued: %s; submit it again", job, error)
