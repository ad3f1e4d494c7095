"""What is saved of a `Trainer` besides the model and optimizer: its progress, its callbacks and its arguments."""

import json
import os
from collections import Counter
from copy import deepcopy
from dataclasses import fields
from typing import Any

import transformers
from accelerate.data_loader import DataLoaderAdapter, IterableDatasetShard
from torch.utils.data import IterableDataset
from transformers.trainer_callback import EarlyStoppingCallback, ExportableState

from waypost.data.replay import has_live_workers, set_live_workers
from waypost.errors import MismatchError
from waypost.integrations.arguments import TRAINING_DATA, Argument, as_arguments, custom_arguments
from waypost.integrations.fingerprint import fingerprint
from waypost.integrations.resumable_loader import base_loader_of

# The fields of `TrainerState` that are saved. The others follow from the arguments, which may change between runs.
_FIELDS = (
    *("epoch", "global_step", "num_input_tokens_seen", "total_flos"),
    *("log_history", "best_metric", "best_global_step"),
)
# The `TrainingArguments` that a resume compares, grouped by the flags of their `Argument`.
_FIXED = (
    *("lr_scheduler_type", "optim_args", "max_grad_norm", "label_smoothing_factor", "neftune_noise_alpha"),
    *("bf16", "fp16", "seed", "data_seed", "dataloader_drop_last", "train_sampling_strategy"),
    *("metric_for_best_model", "greater_is_better"),
)
_FOLLOW_RANKS = (
    *("per_device_train_batch_size", "gradient_accumulation_steps"),
    *("max_steps", "warmup_steps", "lr_scheduler_kwargs"),
)
_IN_THE_OPTIMIZER = ("weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon")


class TrainerProgress:
    """Saves `TrainerState`, the running loss and how far the epoch has come."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.epoch = 0
        # An epoch has ended once its `on_epoch_end` has been called, which is after its last step's save.
        self.has_batches_left, self.epoch_has_ended = True, False
        self.best_step: int | None = None
        self._restored: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        evaluation = getattr(trainer, "_eval_dataloaders", {})
        return {
            # As text, because the history is long and json is quick.
            "state": json.dumps({name: getattr(trainer.state, name) for name in _FIELDS}),
            "place": (self.epoch, self.has_batches_left, self.epoch_has_ended),
            "best": self.best_step,
            "flos": trainer.current_flos,
            "warm": tuple(key for key, loader in evaluation.items() if has_live_workers(base_loader_of(loader))),
            # Neither exists until the loop begins.
            "loss": getattr(trainer, "_tr_loss", None),
            "logged": getattr(trainer, "_globalstep_last_logged", 0),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        fields = json.loads(state["state"])
        for name in _FIELDS:
            setattr(self._trainer.state, name, fields[name])
        self.epoch, self.has_batches_left, self.epoch_has_ended = state["place"]
        self.best_step, self._trainer.current_flos, self._restored = state["best"], state["flos"], state

    def start_eval_workers(self) -> None:
        """Start the persistent workers of the evaluation loaders that the saved run had used."""
        trainer = self._trainer
        named = trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else {}
        for key in self._restored["warm"]:
            if key in named or (key == "eval" and not named and trainer.eval_dataset is not None):
                set_live_workers(base_loader_of(trainer.get_eval_dataloader(key if named else None)), True)

    def reapply(self) -> None:
        """Restore the running loss, which the `Trainer` resets after the restore."""
        trainer, loss = self._trainer, self._restored["loss"]
        trainer._tr_loss.copy_(loss)
        trainer._globalstep_last_logged = self._restored["logged"]
        # `train_loss` is a mean over the steps of this call alone.
        trainer._total_loss_scalar = -loss.item()


class CallbackStates:
    """Saves the `ExportableState` callbacks by class name. They are filled in place, so references to them hold."""

    def __init__(self, trainer: Any) -> None:
        self._callbacks: dict[str, Any] = {}
        counts: Counter[str] = Counter()
        for callback in trainer.callback_handler.callbacks:
            if isinstance(callback, ExportableState):
                name = type(callback).__name__
                self._callbacks[f"{name}_{counts[name]}" if counts[name] else name] = callback
                counts[name] += 1
        self._restored: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        return {name: callback.state() for name, callback in self._callbacks.items()}

    def arguments(self) -> dict[str, Argument]:
        """The arguments of transformers' own callbacks. A program's callback may keep a log file or counters there."""
        values = {
            f"{name}'s {key}": value
            for name, callback in self._callbacks.items()
            if isinstance(callback, EarlyStoppingCallback)
            for key, value in callback.state()["args"].items()
        }
        return as_arguments(values, is_restored=True)

    def check_state_dict(self, state: dict[str, Any]) -> None:
        if state.keys() != self._callbacks.keys():
            raise MismatchError(f"the callbacks with state were {sorted(state)} and are now {sorted(self._callbacks)}")

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.check_state_dict(state)
        self._restored = state
        self.reapply()

    def reapply(self) -> None:
        """Fill the callbacks with the restored state, which one may have reset in `on_train_begin`."""
        for name, saved in deepcopy(self._restored).items():
            callback = self._callbacks[name]
            arguments = {key: value for key, value in saved.get("args", {}).items() if hasattr(callback, key)}
            for key, value in (arguments | saved.get("attributes", {})).items():
                setattr(callback, key, value)


def training_arguments(trainer: Any, loader: Any) -> dict[str, Argument]:
    """The settings that decide a run's result, and not those for logging, evaluation, saving or devices."""
    args = trainer.args

    def named(*names: str) -> dict[str, Any]:
        return {name: getattr(args, name) for name in names if hasattr(args, name)}

    # A subclass of TrainingArguments adds the settings of its training method, such as a loss's weights.
    added = {field.name for field in fields(args)} - {field.name for field in fields(transformers.TrainingArguments)}
    return {
        **as_arguments(named("learning_rate"), follows_ranks=True, is_restored=True),
        **as_arguments(named(*_IN_THE_OPTIMIZER), is_restored=True),
        **as_arguments(named(*_FOLLOW_RANKS), follows_ranks=True),
        **as_arguments(named(*_FIXED, *(["num_train_epochs"] if args.max_steps < 0 else []))),
        **custom_arguments("", named(*sorted(added))),
        **_model_arguments(trainer.accelerator.unwrap_model(trainer.model)),
        TRAINING_DATA: _data_argument(loader, args.world_size),
    }


def _model_arguments(model: Any) -> dict[str, Argument]:
    config = getattr(model, "config", None)
    if not isinstance(config, transformers.PreTrainedConfig):
        return {}
    # Only the name, because each job may copy the weights to a folder of its own.
    base = os.path.basename(os.path.normpath(config.name_or_path)) if config.name_or_path else None
    found = as_arguments({"the base model": base}) | custom_arguments("the model's ", config.to_dict())
    # PEFT's settings, such as lora_alpha, change what the same weights mean.
    for name, adapter in getattr(model, "peft_config", {}).items():
        found |= custom_arguments(f"the {name} adapter's ", vars(adapter))
    return found


def _data_argument(loader: Any, ranks: int) -> Argument:
    base = base_loader_of(loader)
    dataset = base.dataset.dataset if isinstance(base.dataset, IterableDatasetShard) else base.dataset
    # Unless Accelerate shards an indexed dataset, the program may give each rank a dataset of its own.
    is_shared = (ranks == 1 or isinstance(loader, DataLoaderAdapter)) and not isinstance(dataset, IterableDataset)
    return Argument(fingerprint(dataset, base), follows_ranks=not is_shared)
