"""The loaders, modules and seeded fit that the Lightning tests share."""

import itertools
import os
import random

import lightning as L
import pytest
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import waypost
from tests.integrations.frameworks import whole
from waypost.integrations.lightning import WaypostCheckpoint

SAMPLES = torch.randn(48, 4, generator=torch.Generator().manual_seed(1))
DATASET = TensorDataset(SAMPLES)
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Stream(IterableDataset):
    def __iter__(self):
        return ((sample,) for sample in SAMPLES)


class Noisy(TensorDataset):
    def __getitem__(self, index):
        return (self.tensors[0][index] + torch.randn(4),)


class Shuffler(torch.utils.data.Sampler):
    """A sampler whose order depends on a generator and a count of its own."""

    def __init__(self):
        self.random, self.epoch = random.Random(3), 0

    def __len__(self):
        return 48

    def __iter__(self):
        self.epoch += 1
        return iter([(index + self.epoch) % 48 for index in self.random.sample(range(48), 48)])


class InPlace(Shuffler):
    """Each epoch's order depends on the last's."""

    def __init__(self):
        self.order = torch.arange(48).numpy()

    def __iter__(self):
        self.order[:] = self.order[torch.randperm(48)]
        return iter(self.order.tolist())


# In one process each has 6 batches.
LOADERS = {
    "torch": lambda: DataLoader(Noisy(SAMPLES), 8, shuffle=True),
    "generator": lambda: DataLoader(DATASET, 8, shuffle=True, generator=torch.Generator().manual_seed(2)),
    "own sampler": lambda: DataLoader(DATASET, 8, sampler=Shuffler()),
    "in place": lambda: DataLoader(DATASET, 8, sampler=InPlace()),
    "workers": lambda: DataLoader(Noisy(SAMPLES), 8, shuffle=True, num_workers=1),
    "persistent": lambda: DataLoader(DATASET, 8, shuffle=True, num_workers=1, persistent_workers=True),
    "stream": lambda: DataLoader(Stream(), 8),
    "stateful": lambda: StatefulDataLoader(DATASET, 8, shuffle=True),
    "stateful workers": lambda: StatefulDataLoader(DATASET, 8, shuffle=True, num_workers=1),
    "stateful stream": lambda: StatefulDataLoader(Stream(), 8),
    "waypost": lambda: waypost.DataLoader(DATASET, global_batch=8),
}


class Model(L.LightningModule):
    """A module whose weights depend on each hook running once, on the generators, and on what validation logs."""

    def __init__(self, dropout=0.2):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(dropout), nn.Linear(8, 1))
        self.calls, self.seen = 0, []

    def training_step(self, batch):
        self.seen.append(batch[0])
        return (self.net(batch[0]) - batch[0][:, :1] - 0.01 * self.calls).square().mean()

    def validation_step(self, batch):
        self.log("worse", float(self.global_step))

    def count(self, *_):
        self.calls += 1

    on_train_epoch_start = on_train_batch_end = on_train_epoch_end = count

    def on_save_checkpoint(self, checkpoint):
        checkpoint["calls"] = self.calls

    def on_load_checkpoint(self, checkpoint):
        self.calls = checkpoint["calls"]

    def configure_optimizers(self):
        optimizer, schedulers = torch.optim.AdamW(self.parameters(), 0.05), torch.optim.lr_scheduler
        by_step = {"scheduler": schedulers.ExponentialLR(optimizer, 0.95), "interval": "step"}
        plateau = {"scheduler": schedulers.ReduceLROnPlateau(optimizer, factor=0.7, patience=0), "monitor": "worse"}
        return [optimizer], [by_step, plateau]


class Sharded(Model):
    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


class Launched(LightningEnvironment):
    """The ranks of `tests.ranks` exist already."""

    def global_rank(self):
        return int(os.environ["RANK"])


class Strike(L.Callback):
    def __init__(self, step, act):
        self.step, self.act = step, act

    def on_before_optimizer_step(self, trainer, *_):
        if trainer.global_step + 1 == self.step:
            self.act()


class Preempt(L.Callback):
    """Tells of a preemption in a hook that is called at `step`, after skipping so many of its calls there."""

    def __init__(self, checkpoint, hook, step, skipped=0):
        calls = itertools.count()

        def act(trainer, *_):
            if trainer.global_step == step and not trainer.sanity_checking and next(calls) == skipped:
                checkpoint._checkpointer.preempt()

        setattr(self, hook, act)


def preempted(root, hook, step, skipped=0, extra=(), **options):
    checkpoint = WaypostCheckpoint(root, every_n_steps=1000)
    with pytest.raises(SystemExit, match="75"):
        fit(checkpoint, extra=[*extra, Preempt(checkpoint, hook, step, skipped)], **options)


def crash():
    raise InterruptedError


def fit(checkpoint=None, loader="torch", extra=(), ranks=1, model=Model, validation=None, ckpt_path=None, **options):
    L.seed_everything(0, verbose=False)
    if ranks > 1:
        strategy = ModelParallelStrategy(ranks, 1) if model is Sharded else DDPStrategy()
        options = {"devices": ranks, "strategy": strategy, "plugins": Launched()} | options
    writes = any(isinstance(callback, L.pytorch.callbacks.Checkpoint) for callback in (checkpoint, *extra))
    options = {"max_epochs": 3, "enable_checkpointing": writes, **QUIET, **options}
    model = model()
    trainer = L.Trainer(callbacks=[*extra, *filter(None, [checkpoint])], **options)
    loader = LOADERS[loader]() if isinstance(loader, str) else loader
    trainer.fit(model, loader, DataLoader(DATASET, **{"batch_size": 48, **(validation or {})}), ckpt_path=ckpt_path)
    return model


def restarted(rank, root, options):
    checkpoint = WaypostCheckpoint(root, every_n_steps=3)
    model = fit(checkpoint, **options)
    return checkpoint.restored, whole(model), whole(fit(**options))


class Configured(Model):
    def __init__(self, rate=0.05, decay=0.9, dropout=0.2, log_every=1, run_name="a", loss="mse"):
        super().__init__(dropout)
        self.save_hyperparameters("dropout", "log_every", "run_name", "loss")
        self.rate, self.decay = rate, decay

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.rate)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, self.decay)]
