"""A loop, a program for restart mode and a pipeline, each on its worker's device. `fault(job, step)` may strike."""

import os
import signal
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import waypost
from tests.elastic.training import is_first

STEPS, SAMPLES, WIDTH = 8, 96, 64
BATCHES = {"samples": SAMPLES, "global_batch": 24, "microbatch": 4}


def no_fault(job, step):
    pass


def strike_once(hardware, folder, how, job, step):
    if (job.rank, step) == (1, 4) and is_first(folder, "fault"):
        if how == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        hardware.spoil_context()


def data(device):
    inputs = torch.randn(SAMPLES, WIDTH, generator=torch.Generator().manual_seed(1))
    return inputs.to(device), inputs.flip(1).to(device)


def layer(seed, dropout=0.1):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(WIDTH, 512), nn.Tanh(), nn.Dropout(dropout), nn.Linear(512, WIDTH))


def bytes_of(tensors):
    return {name: tensor.cpu().numpy().tobytes() for name, tensor in tensors.items()}


def loop(fault, job, *, sharded=False, clips=True, **fsdp_options):
    model, (inputs, targets) = nn.Sequential(layer(0), layer(1)).to(job.device), data(job.device)
    for part in (*model, model) if sharded else ():
        fully_shard(part, mesh=job.mesh, **fsdp_options)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, fused=True)
    job.track(model=model, optimizer=optimizer)
    for step in job.steps(STEPS, **BATCHES):
        with step:
            optimizer.zero_grad()
            for indices in step.microbatches():
                loss = nn.functional.mse_loss(model(inputs[indices]), targets[indices])
                fault(job, step.number)
                loss.backward()
            step.commit()
            if clips:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
    return bytes_of({name: one.to_local() if sharded else one for name, one in model.state_dict().items()})


def pipeline(stages, fault, job):
    layers, (inputs, targets) = [partial(layer, seed) for seed in range(4)], data(job.device)
    optimizer = partial(torch.optim.AdamW, lr=1e-2)
    pipe = job.pipeline(layers, loss=nn.functional.mse_loss, optimizer=optimizer, stages=stages)
    for step in job.steps(STEPS, **BATCHES):
        with step:
            pipe.optimizer.zero_grad()
            fault(job, step.number)
            pipe.forward_backward(step, lambda indices: (inputs[indices], targets[indices]))
            step.commit()
            pipe.optimizer.step()
    return bytes_of(pipe.state_dict())


def program(sharded, fault, job):
    model, (inputs, targets) = layer(0).to(job.device), data(job.device)
    model = fully_shard(model) if sharded else nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    state = {"model": model, "optimizer": optimizer, "losses": torch.zeros(STEPS, device=job.device)}
    with waypost.Checkpointer(job.checkpoint, state) as checkpointer:
        for step in range(checkpointer.restore().step, STEPS):
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(inputs[job.rank :: 2]), targets[job.rank :: 2])
            fault(job, step)
            loss.backward()
            optimizer.step()
            dist.all_reduce(total := loss.detach().clone())
            state["losses"][step] = total
            checkpointer.snapshot(step + 1, block=True)
    return state["losses"].tolist()
