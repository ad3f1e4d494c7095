"""The settings of a `Trainer` that an automatic resume compares with the checkpoint's."""

import os
from dataclasses import fields
from typing import Any

import transformers
from accelerate.data_loader import DataLoaderAdapter, IterableDatasetShard
from torch.utils.data import IterableDataset

from waypost.data.loader import global_batch_of, is_stream, stream_digest
from waypost.integrations.arguments import TRAINING_DATA, Argument, as_arguments, custom_arguments
from waypost.integrations.fingerprint import fingerprint
from waypost.integrations.prepared_position import base_loader_of

# The `TrainingArguments` that a resume compares, grouped by the flags of their `Argument`.
_FIXED = (
    *("lr_scheduler_type", "optim_args", "max_grad_norm", "label_smoothing_factor", "neftune_noise_alpha"),
    *("bf16", "fp16", "seed", "data_seed", "dataloader_drop_last", "train_sampling_strategy"),
)
_FOLLOW_RANKS = (
    *("per_device_train_batch_size", "gradient_accumulation_steps"),
    *("max_steps", "warmup_steps", "lr_scheduler_kwargs"),
)
_IN_THE_OPTIMIZER = ("weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon")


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
        # A run may gain or lose its best metric, as it does with an EarlyStoppingCallback, but not swap it for another.
        **as_arguments(named("metric_for_best_model", "greater_is_better") if args.metric_for_best_model else {}),
        **custom_arguments("", named(*sorted(added))),
        **_model_arguments(trainer.accelerator.unwrap_model(trainer.model)),
        **as_arguments({"global_batch": global_batch_of(loader)} if is_stream(loader) else {}, follows_ranks=True),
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
    if is_stream(loader):
        return Argument(stream_digest(loader))
    base = base_loader_of(loader)
    dataset = base.dataset.dataset if isinstance(base.dataset, IterableDatasetShard) else base.dataset
    # Unless Accelerate shards an indexed dataset, the program may give each rank a dataset of its own.
    is_shared = (ranks == 1 or isinstance(loader, DataLoaderAdapter)) and not isinstance(dataset, IterableDataset)
    return Argument(fingerprint(dataset, base), follows_ranks=not is_shared)
