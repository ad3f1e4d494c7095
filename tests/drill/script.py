"""A training script with a choice of mistakes: `script.py ROOT [MISTAKE...]`. It knows nothing of the drill."""

import copy
import itertools
import os
import runpy
import shutil
import time
import uuid
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import waypost

EXAMPLES = Path(__file__).parents[2] / "examples"


class Trainer:
    """The state's only object, whose `state_dict` leaves out its average."""

    def __init__(self, model, average):
        self.model, self.average = model, average

    def state_dict(self):
        return self.model.state_dict()

    def load_state_dict(self, saved):
        self.model.load_state_dict(saved)


def has_checkpoint(root):
    try:
        return bool(waypost.load(root))
    except waypost.NotFoundError:
        return False


def main(root, *mistakes):
    if "dcp" in mistakes:
        return runpy.run_path(str(EXAMPLES / "dcp_fsdp.py"))["train"](root, 1000, 1)
    local_dir = f"{root}-local"
    rank = dist.get_rank() if dist.is_initialized() else 0
    if "unseeded" not in mistakes:
        torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 4))
    ema = copy.deepcopy(model).requires_grad_(False)
    wrapped = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    if "late scheduler" in mistakes:
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1000)
    else:
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
    loader = waypost.DataLoader(torch.randn(40, 4), global_batch=8)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "ema": ema, "data": loader}
    state["seen"] = waypost.PerRank(0)
    for mistake in mistakes:
        state.pop(mistake.removeprefix("late "), None)
    if "trainer" in mistakes:
        del state["model"]
        state["trainer"] = Trainer(model, {name: weight.detach().clone() for name, weight in model.named_parameters()})
    if "remote" in mistakes:
        root = "nowhere://bucket/run"
    if "dated root" in mistakes:
        root += uuid.uuid4().hex
    if "clears" in mistakes and os.path.isdir(root):
        shutil.rmtree(root)
    if "attribute" in mistakes:
        model[3].average = {"weight": model[3].weight.detach().clone()}
    if "load first" in mistakes:
        waypost.load(f"{root}-base")
        first = waypost.open(root).step if has_checkpoint(root) else 0

    running_loss, losses, scratch = torch.zeros(()), [], torch.full((3,), time.time() % 1)
    begun = None
    with waypost.Checkpointer(root, state, keep=1, local_dir=local_dir) as ckpt:
        is_new = "no restore" in mistakes or ("asks" in mistakes and not os.path.exists(root))
        start = 0 if is_new else ckpt.restore().step
        if not start and "begun" in mistakes:
            left_over = copy.deepcopy(model)
            model.load_state_dict(left_over.state_dict())
        start = first if "load first" in mistakes else start
        if start and "crash" in mistakes:
            raise RuntimeError("cannot resume")
        if start and rank and "rank's own" in mistakes:
            state["seen"].value = 0
        if "save at start" in mistakes:
            ckpt.save(start)
        steps = itertools.count(max(start, 1) if "off by one" in mistakes else start + 1)
        for step, batch in zip(steps, loader.endless(), strict=False):
            loss = (wrapped(batch) - batch.sin()).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            with torch.no_grad():
                for average, weight in zip(ema.parameters(), model.parameters(), strict=True):
                    average.lerp_(weight, 0.1)
                if "trainer" in state:
                    torch._foreach_lerp_(list(state["trainer"].average.values()), list(model.parameters()), 0.1)
                if "attribute" in mistakes:
                    model[3].average["weight"].lerp_(model[3].weight, 0.1)
                if "begun" in mistakes and step == 1:
                    begun = copy.deepcopy(model[0])
                if begun is not None:
                    begun.weight.lerp_(model[0].weight, 0.1)
                if "diverges" in mistakes:
                    model[3].weight.fill_(torch.nan)
                if "rounding" in mistakes:
                    model[3].bias += 1e-8 * torch.tensor(list(os.urandom(4)))
            running_loss += loss.detach()
            losses.append(loss.detach())
            state["seen"].value += len(batch) + rank
            if "late clock" in mistakes and step >= 2:
                state["clock"] = time.time()
            number = None if "no steps" in mistakes else step
            ckpt.save(number) if "load first" in mistakes else ckpt.snapshot(number)
            if step == 4:
                ckpt.save(number)
                waypost.save(f"{root}-best", {"model": model}, step)
            if "short" in mistakes or step == 1000:
                return scratch
