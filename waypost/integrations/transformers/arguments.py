"""What decides the result of a `Trainer`'s run. How it logs, evaluates, saves and spreads over devices does not."""

import os
from dataclasses import fields
from typing import Any

import transformers
from accelerate.data_loader import DataLoaderAdapter, IterableDatasetShard
from torch.utils.data import IterableDataset

from waypost.integrations.accelerate.loader import base_of
from waypost.integrations.arguments import DATA, Argument, described, own_settings
from waypost.integrations.fingerprint import fingerprint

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


def training_arguments(trainer: Any, loader: Any) -> dict[str, Argument]:
    args = trainer.args

    def named(*names: str) -> dict[str, Any]:
        return {name: getattr(args, name) for name in names if hasattr(args, name)}

    # A subclass of TrainingArguments adds those of its method, such as a loss's weights.
    added = {field.name for field in fields(args)} - {field.name for field in fields(transformers.TrainingArguments)}
    return {
        **described(named("learning_rate"), follows_ranks=True, is_restored=True),
        **described(named(*_IN_THE_OPTIMIZER), is_restored=True),
        **described(named(*_FOLLOW_RANKS), follows_ranks=True),
        **described(named(*_FIXED, *(["num_train_epochs"] if args.max_steps < 0 else []))),
        **own_settings("", named(*sorted(added))),
        **_model_arguments(trainer.accelerator.unwrap_model(trainer.model)),
        DATA: _data(loader, args.world_size),
    }


def _model_arguments(model: Any) -> dict[str, Argument]:
    config = getattr(model, "config", None)
    if not isinstance(config, transformers.PreTrainedConfig):
        return {}
    # Only the name, because each job may copy the weights to a folder of its own.
    base = os.path.basename(os.path.normpath(config.name_or_path)) if config.name_or_path else None
    found = described({"the base model": base}) | own_settings("the model's ", config.to_dict())
    # PEFT's settings, such as lora_alpha, change what the same weights mean.
    for name, adapter in getattr(model, "peft_config", {}).items():
        found |= own_settings(f"the {name} adapter's ", vars(adapter))
    return found


def _data(loader: Any, ranks: int) -> Argument:
    base = base_of(loader)
    dataset = base.dataset.dataset if isinstance(base.dataset, IterableDatasetShard) else base.dataset
    # Otherwise the program may give each rank a part of its own.
    is_whole = (ranks == 1 or isinstance(loader, DataLoaderAdapter)) and not isinstance(dataset, IterableDataset)
    return Argument(fingerprint(dataset, base), follows_ranks=not is_whole)
