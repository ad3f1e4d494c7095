"""Small jobs that go on until they are told to end. Their learning rates cycle, so that late steps still matter."""

import time
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import waypost
from scripts.soaks.jobs import journal
from scripts.soaks.loading import ones
from tests.elastic import training
from tests.elastic.pipeline import model as staged

_SAVE_EVERY, _EVALUATE_EVERY = 10, 3
_REST_SECONDS = 0.04
# Too much for a socket's buffer, so that faults cut transfers midway, and enough to show if copies of it are kept.
_BALLAST_BYTES = 1 << 20


@dataclass(frozen=True)
class Program:
    """Files in `folder` steer it: it rests between steps unless there is a `hurry`, and ends once there is `enough`."""

    folder: Path
    journal: Path
    # Which of the soak's jobs this is. A loop's checkpoints have it among their metrics.
    number: int
    steps: int

    def is_enough(self):
        return float((self.folder / "enough").exists())

    def rest(self):
        if not (self.folder / "hurry").exists():
            time.sleep(_REST_SECONDS)


class Loop(Program):
    """It trains on a stream, and a sharded evaluation scales its loss, so the weights show any slip in either."""

    def build(self, job):
        return _build()

    def part(self, job):
        return "model"

    def __call__(self, job):
        (model, optimizer, scheduler), (inputs, targets) = self.build(job), training.data()
        job.track(model=model, optimizer=optimizer, scheduler=scheduler, ballast=_ballast(), held_out=0.0)
        batches = _loader()

        def loss_of(indices):
            return nn.functional.mse_loss(model(inputs[indices]), targets[indices])

        for step in job.steps(self.steps, data=_stream(), microbatch=4):
            with step:
                one = next(batches)
                optimizer.zero_grad()
                for indices in step.microbatches():
                    (loss_of(indices) / (1 + job.state["held_out"])).backward()
                    step.record(enough=self.is_enough(), job=self.number)
                step.commit()
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                scheduler.step()
                job.state["ballast"][step.number % 997 :: 997] += one
            if step.committed:
                journal.note(self.journal, job, step.number, {self.part(job): model}, optimizer)
                if step.metrics["enough"]:
                    return
                if not step.number % _EVALUATE_EVERY:
                    job.state["held_out"] = job.sum(loss_of, torch.arange(40).split(8)).item() / 5
                self.rest()


class Sharded(Loop):
    def build(self, job):
        return _build(lambda model: fully_shard(model, mesh=job.mesh))

    def part(self, job):
        return f"shard-{job.mesh.get_local_rank()}"


class Restart(Program):
    """Each rank computes the whole batch, which is what makes the run the same on any number of them."""

    def __call__(self, job):
        torch.manual_seed(0)
        (model, optimizer, scheduler), (inputs, targets) = _build(), training.data()
        state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "ballast": _ballast()}
        batches = _loader()
        with waypost.Checkpointer(job.checkpoint, state, keep=3) as checkpointer:
            for step in range(checkpointer.restore().step, self.steps):
                torch.manual_seed(step)
                indices = torch.randint(training.SAMPLES, (14,))
                optimizer.zero_grad()
                nn.functional.mse_loss(model(inputs[indices]), targets[indices]).backward()
                dist.all_reduce(enough := torch.tensor(self.is_enough()))
                optimizer.step()
                scheduler.step()
                state["ballast"][step % 997 :: 997] += next(batches)
                journal.note(self.journal, job, step, {"model": model}, optimizer)
                if enough or step + 1 == self.steps:
                    checkpointer.save(step + 1)
                    return
                if (step + 1) % _SAVE_EVERY:
                    checkpointer.snapshot(step + 1, block=True)
                else:
                    checkpointer.save(step + 1)
                self.rest()


class Pipeline(Program):
    def __call__(self, job):
        setup, (inputs, targets) = staged.Setup(blocks=3, is_tied=True, is_noisy=True), staged.data()
        options = {"loss": setup.loss, "optimizer": staged.make_optimizer, "tied": setup.tied}
        pipe = job.pipeline(setup.factories(), stages=3, **options)
        job.track(scheduler=(scheduler := _cycling(pipe.optimizer)), ballast=_ballast())
        batches = _loader()
        for step in job.steps(self.steps, samples=staged.SAMPLES, global_batch=10, microbatch=4):
            with step:
                one = next(batches)
                pipe.optimizer.zero_grad()
                pipe.forward_backward(step, lambda indices: (inputs[indices], targets[indices]))
                step.record(enough=self.is_enough())
                step.commit()
                pipe.clip_grad_norm_(setup.max_norm)
                pipe.optimizer.step()
                scheduler.step()
                job.state["ballast"][step.number % 997 :: 997] += one
            if step.committed:
                journal.note(self.journal, job, step.number, pipe.layers, pipe.optimizer)
                if step.metrics["enough"]:
                    return
                self.rest()


def _build(shard=lambda model: model):
    model = shard(training.build()[0])
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    return model, optimizer, _cycling(optimizer)


def _cycling(optimizer):
    return torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 13, eta_min=1e-3)


def _loader():
    return ones(workers=1, epoch_length=25)


def _stream():
    """The indices of 96 samples, so that an epoch's last batch is short, and still large enough for BatchNorm."""
    shards = waypost.Shards([*range(6)], lambda shard: range(shard, 96, 6))
    return waypost.DataLoader(shards, global_batch=14, shuffle_buffer=12, num_workers=1, multiprocessing_context="fork")


def _ballast():
    return torch.arange(_BALLAST_BYTES // 4, dtype=torch.int32)
