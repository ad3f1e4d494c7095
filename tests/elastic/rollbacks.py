"""A job that can be made to go wrong at chosen steps, and the plain loop that leaves steps out."""

import torch
from torch import nn

import waypost
from tests.elastic.replicas.model import whole
from tests.elastic.training import events_of

SAMPLES, BATCH = 40, 8


def build():
    with torch.random.fork_rng():
        torch.manual_seed(3)
        return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1))


def updater(model):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.97)


def rows():
    inputs = torch.randn(SAMPLES, 4, generator=torch.Generator().manual_seed(1))
    return torch.cat([inputs, inputs.sum(1, keepdim=True)], 1)


def loss_of(model, batch):
    return nn.functional.mse_loss(model(batch[:, :4]), batch[:, 4:])


def weights_of(model):
    return {name: whole(tensor).numpy() for name, tensor in model.state_dict().items()}


def trainer(total, disturb=lambda job, step, moment: None, *, loads=False, shard=None, offset=lambda number: 0):
    """`disturb` is called at "forward", where it may return a factor for the loss, and at "applied", to break."""

    def train(job):
        model, data = build(), rows()
        if shard is not None:
            shard(model, mesh=job.mesh)
        optimizer, scheduler = updater(model)
        job.track(model=model, optimizer=optimizer, scheduler=scheduler, applied=[])
        source = {"samples": SAMPLES, "global_batch": BATCH, "shuffle": False}
        if loads:
            source = {"data": waypost.DataLoader(data, global_batch=BATCH, shuffle=False)}
        for step in job.steps(total, microbatch=2, **source):
            with step:
                optimizer.zero_grad()
                for batch in step.microbatches():
                    loss = loss_of(model, batch if loads else data[batch]) * (disturb(job, step, "forward") or 1)
                    loss.backward()
                    step.record(loss=loss + offset(step.number))
                step.commit()
                optimizer.step()
                scheduler.step()
                job.state["applied"].append(step.number)
            if step.committed and disturb(job, step, "applied"):
                break
        return weights_of(model), job.state["applied"]

    return train


def plain(steps):
    """The weights after these steps alone, in one process that has nothing of waypost in it."""
    model, data = build(), rows()
    optimizer, scheduler = updater(model)
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, data[torch.arange(step * BATCH, (step + 1) * BATCH) % SAMPLES]).backward()
        optimizer.step()
        scheduler.step()
    return weights_of(model)


def assert_left_out(result, total, left_out):
    (weights, applied), steps = result.value, [step for step in range(total) if step not in left_out]
    assert applied == steps and result.step == total
    torch.testing.assert_close(weights, plain(steps), atol=2e-5, rtol=0)


def rollbacks_of(result):
    """The step restored, the cause and the range left out, of each rollback by the guard."""
    found = [event for event in events_of(result, "rolled back") if "cause" in event]
    return [(event["to"], event["cause"], event.get("left_out")) for event in found]


def poisoned(steps):
    return lambda job, step, moment: torch.nan if moment == "forward" and step.number in steps else None


def spoil_weight(job):
    job.state["model"][0].weight.detach().mul_(torch.nan)


def spoil_moment(job):
    """The weights stay finite, and no loss ever shows it."""
    job.state["optimizer"].state[job.state["model"][0].weight]["exp_avg_sq"].add_(torch.inf)


def after(number, action):
    def disturb(job, step, moment):
        if (step.number, moment) == (number, "applied"):
            action(job)

    return disturb


def both(*disturbances):
    return lambda *moment: next(filter(None, [disturb(*moment) for disturb in disturbances]), None)
