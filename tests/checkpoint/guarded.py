"""A small training run with faults at chosen steps, and a plain loop without waypost that leaves steps out."""

from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import nn

import waypost
from waypost.universal_format.run_listing import locate
from waypost.universal_format.storage import open_storage

BATCH = 8


def rank_and_size():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def build(layout=None, dropout=0.1):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 9), nn.BatchNorm1d(9), nn.Dropout(dropout), nn.Linear(9, 1))
    if layout == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    elif layout == "fsdp":
        from torch.distributed.fsdp import fully_shard

        fully_shard(model[0])
        fully_shard(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99),
    }


def rows(number):
    """Batch `number` of all ranks."""
    return torch.randn(BATCH, 4, generator=torch.Generator().manual_seed(number))


@dataclass
class Faults:
    # Batches with NaN in the last rank's share, and steps after whose update Adam's second moment is infinite.
    poisoned: object = ()
    spoilt: object = ()
    seen: list = field(default_factory=list)

    def batch(self, number):
        batch, (rank, size) = rows(number), rank_and_size()
        batch[-1, 0] = torch.nan if number in self.poisoned else batch[-1, 0]
        return batch.chunk(size)[rank]

    def after_update(self, step, state):
        if step in self.spoilt:
            next(iter(state["optimizer"].state.values()))["exp_avg_sq"].fill_(torch.inf)


def loss_of(state, x):
    return (state["model"](x) - x.sum(1, keepdim=True)).square().mean()


def update(state):
    state["optimizer"].step()
    state["scheduler"].step()


def result(state):
    found = {**state["model"].state_dict(), "lr": torch.tensor(state["optimizer"].param_groups[0]["lr"])}
    return {name: (one.full_tensor() if hasattr(one, "full_tensor") else one).clone() for name, one in found.items()}


def plain(total, left_out=(), layout=None, dropout=0.1):
    state = build(layout, dropout)
    for step in range(total):
        if step not in left_out:
            loss_of(state, Faults().batch(step)).backward()
            update(state)
            state["optimizer"].zero_grad()
    return result(state)


def train(ckpt, total, faults, *, checks=True, batch=None, **options):
    state = ckpt.state
    for step in ckpt.steps(total, **options):
        faults.seen.append(step)
        loss = loss_of(state, faults.batch(step) if batch is None else batch())
        loss.backward()
        if not checks or ckpt.check(loss=loss):
            update(state)
            faults.after_update(step, state)
        state["optimizer"].zero_grad()
    return result(state)


def guarded(url, total, faults, *, layout=None, dropout=0.1, checks=True, save_every=5, guard=True, **options):
    with waypost.Checkpointer(url, build(layout, dropout), **options) as ckpt:
        return train(ckpt, total, faults, checks=checks, save_every=save_every, guard=guard)


def events(url, kind):
    lineage = locate(open_storage(str(url)))[1].manifest.lineage
    return [event for event in lineage.events if event.get("guard") == kind]
