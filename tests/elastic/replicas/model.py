"""A small model with uneven and empty shards and dropout, the ways to shard it, and its training in one process."""

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.elastic.training import SAMPLES, data

GLOBAL_BATCH, MICROBATCH, CLIP = 28, 4, 0.5


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(7), nn.Linear(7, 12), nn.Linear(12, 7)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return x + self.dropout(self.down(self.up(self.norm(x)).tanh()))


def build(dropout=0.0):
    with torch.random.fork_rng():
        torch.manual_seed(5)
        return nn.Sequential(nn.Linear(8, 7), Block(dropout), Block(dropout), nn.Linear(7, 1))


def fsdp(model, mesh, **options):
    for part in (model[1], model[2], model):
        fully_shard(part, mesh=mesh, **options)


def tp(model, mesh):
    for block in model[1:3]:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})


def fsdp_and_tp(model, mesh):
    grid = init_device_mesh(mesh.device_type, (mesh.size() // 2, 2), mesh_dim_names=("data", "tensor"))
    tp(model, grid["tensor"])
    fsdp(model, grid["data"])


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def clip(model):
    """torch's own function takes no mixture of meshes, or of sharded and plain tensors."""
    grads = [parameter.grad for parameter in model.parameters()]
    if len({getattr(grad, "device_mesh", None) for grad in grads}) == 1:
        nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        return
    norm = torch.stack([whole(grad.norm()) for grad in grads]).norm()
    for grad in grads:
        grad.mul_(min(CLIP / (float(norm) + 1e-6), 1.0))


def updater(model):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.9)


def weights_of(model):
    return {name: whole(tensor).numpy() for name, tensor in model.state_dict().items()}


def trainer(
    steps,
    shard=fsdp,
    disturb=lambda job, step, moment: None,
    *,
    dropout=0.0,
    counts=False,
    batch=GLOBAL_BATCH,
    evaluates=True,
):
    """`disturb` is called as in the plain loop's trainer. Each call of the function is logged as "built"."""

    def train(job):
        model, (inputs, targets) = build(dropout), data()
        if shard is not None:
            shard(model, job.mesh)
        optimizer, scheduler = updater(model)
        job.log("built", worker=job.worker)
        job.track(model=model, optimizer=optimizer, scheduler=scheduler)
        for step in job.steps(steps, samples=SAMPLES, global_batch=batch, microbatch=MICROBATCH, shuffle=False):
            with step:
                optimizer.zero_grad()
                count = 0
                for indices in step.microbatches():
                    errors = (model(inputs[indices]).float() - targets[indices]).square()
                    disturb(job, step, "forward")
                    (errors.sum() if counts else errors.mean()).backward()
                    step.record(loss=errors.mean())
                    count += len(indices)
                disturb(job, step, "backward")
                step.commit(count if counts else None)
                disturb(job, step, "committed")
                clip(model)
                optimizer.step()
                scheduler.step()
            if step.committed:
                if evaluates:
                    with torch.no_grad():  # which leaves FSDP's root unsharded
                        model(inputs[:2])
                disturb(job, step, "between")
        return weights_of(model)

    return train


def plain(steps):
    """The weights and losses of one process that has nothing of waypost in it."""
    model, (inputs, targets), losses = build(), data(), []
    optimizer, scheduler = updater(model)
    for step in range(steps):
        indices = torch.arange(step * GLOBAL_BATCH, (step + 1) * GLOBAL_BATCH) % SAMPLES
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs[indices]), targets[indices])
        loss.backward()
        clip(model)
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())
    return weights_of(model), losses


def assert_close(found, expected, tolerance=2e-5):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)
