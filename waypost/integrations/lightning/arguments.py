"""What decides the result of a fit. How it logs, validates and saves does not."""

import os
from typing import Any

import torch
from torch.utils.data import DistributedSampler, IterableDataset

from waypost.data.loader import DataLoader
from waypost.data.replay import parts_of
from waypost.integrations.arguments import (
    DATA,
    Argument,
    described,
    optimizer_arguments,
    own_settings,
    scheduler_arguments,
)
from waypost.integrations.fingerprint import fingerprint

_FIXED = ("max_epochs", "gradient_clip_val", "precision")
_FOLLOW_RANKS = ("max_steps", "accumulate_grad_batches", "limit_train_batches")


def fit_arguments(trainer: Any) -> dict[str, Argument]:
    """Before the restore."""
    seed = os.environ.get("PL_GLOBAL_SEED")
    found = {
        **described({name: getattr(trainer, name) for name in _FIXED}),
        **described({name: getattr(trainer, name) for name in _FOLLOW_RANKS}, follows_ranks=True),
        # Some scripts add the rank to it.
        **described({"the seed": seed and int(seed)}, follows_ranks=True),
        **own_settings("hparams.", trainer.lightning_module.hparams),
    }
    for number, optimizer in enumerate(trainer.optimizers):
        found |= optimizer_arguments(f"optimizer{number or ''}", optimizer)
    for number, config in enumerate(trainer.lr_scheduler_configs):
        found |= scheduler_arguments(f"scheduler{number or ''}", config.scheduler)
    return found


def loader_arguments(trainer: Any) -> dict[str, Argument]:
    """Once Lightning has made the train loader, which needs the data module's restored state."""
    combined = trainer.fit_loop._combined_loader
    loader = None if combined is None else combined.flattened[0]
    # A loader that is reloaded is meant to change, and may depend on the weights.
    if trainer.reload_dataloaders_every_n_epochs or not isinstance(loader, DataLoader | torch.utils.data.DataLoader):
        return {}
    if isinstance(loader, DataLoader):
        # The loader itself refuses another global batch.
        return {DATA: Argument(fingerprint(loader.dataset, loader._loader))}
    parts = parts_of(loader)
    # Otherwise the program may give each rank a part of its own.
    is_whole = trainer.world_size == 1 or any(isinstance(part, DistributedSampler) for part in parts)
    follows_ranks = not is_whole or isinstance(loader.dataset, IterableDataset)
    batch_size = next(filter(None, (getattr(part, "batch_size", None) for part in parts)), None)
    return {
        **described({"the batch size": batch_size}, follows_ranks=True),
        DATA: Argument(fingerprint(loader.dataset, loader), follows_ranks),
    }
