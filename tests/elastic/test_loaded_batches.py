"""`job.steps(data=loader)` trains on the batches that the loader gives one plain process, whatever happens."""

import multiprocessing
import os
import signal
import time
from functools import partial

import psutil
import pytest
import torch
from torch import nn

import waypost
from tests.elastic.replicas import model as small
from tests.elastic.replicas.model import assert_close, fsdp, tp
from tests.elastic.test_loop_misuse import Program, refused
from tests.elastic.training import assert_identical, events_of, is_first, logged, wait_until
from waypost import elastic

# An epoch is three whole batches, and a short one whose last microbatch is short too.
SAMPLES, GLOBAL_BATCH, MICROBATCH, STEPS = 67, 20, 3, 10


def sample(number):
    """With noise from the global generator, as an augmentation has."""
    point = torch.randn(8, generator=torch.Generator().manual_seed(number))
    return {"number": number, "inputs": point + 0.1 * torch.randn(8), "target": point.sum(0, keepdim=True)}


class Indexed:
    def __init__(self, on_read=lambda number: None):
        self.on_read = on_read

    def __len__(self):
        return SAMPLES

    def __getitem__(self, number):
        self.on_read(number)
        return sample(number)


def indexed(on_read=lambda number: None, **options):
    return waypost.DataLoader(Indexed(on_read), global_batch=GLOBAL_BATCH, **options)


def streamed(**options):
    shards = waypost.Shards([0, 1, 2, 3, 4], lambda shard: map(sample, range(shard, SAMPLES, 5)))
    return waypost.DataLoader(shards, global_batch=GLOBAL_BATCH, shuffle_buffer=6, **options)


def trainer(make_loader, disturb=lambda job, step, moment: None, *, steps=STEPS, shard=None, dropout=0.0, counts=False):
    def train(job):
        multiprocessing.set_start_method("fork", force=True)  # as in a worker of Ray's
        model = small.build(dropout)
        if shard is not None:
            shard(model, job.mesh)
        job.track(model=model, optimizer=(optimizer := torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)))
        for step in job.steps(steps, data=make_loader(), microbatch=MICROBATCH):
            with step:
                numbers = []
                for batch in step.microbatches():
                    errors = (model(batch["inputs"]) - batch["target"]).square()
                    disturb(job, step, "forward")
                    (errors.sum() if counts else errors.mean()).backward()
                    step.record(loss=errors.mean())
                    numbers += batch["number"].tolist()
                step.commit(len(numbers) if counts else None)
                job.log("took", step=step.number, epoch=step.epoch, numbers=numbers, count=step.count)
                disturb(job, step, "committed")
                optimizer.step()
        assert not psutil.Process().children()
        return small.weights_of(model)

    return train


def killing(folder, *moments):
    """Kills the first worker that comes to each of these steps and moments."""

    def disturb(job, step, moment):
        if (step.number, moment) in moments and is_first(folder, step.number):
            os.kill(os.getpid(), signal.SIGKILL)

    return disturb


def plain(loader):
    """The weights of one process, and each step's epoch, samples and loss."""
    model, steps = small.build(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    for _, batch in zip(range(STEPS), loader.endless(), strict=False):
        optimizer.zero_grad()
        (loss := nn.functional.mse_loss(model(batch["inputs"]), batch["target"])).backward()
        optimizer.step()
        steps.append((loader.epoch, batch["number"].tolist(), loss.item()))
    return small.weights_of(model), steps


def assert_as_plain(result, loader, *, repeats=False):
    weights, steps = plain(loader)
    assert_close(result.value, weights)
    losses = [event["metrics"]["loss"] for event in events_of(result, "step")]
    assert losses == pytest.approx([loss for *_, loss in steps], rel=1e-4)
    assert any(len(numbers) < GLOBAL_BATCH for _, numbers, _ in steps)
    for number, (epoch, numbers, _) in enumerate(steps):
        took = [fields for fields in logged(result, "took") if fields["step"] == number]
        taken = [sample for fields in took for sample in fields["numbers"]]
        assert sorted({*taken} if repeats else taken) == sorted(numbers)
        assert all(fields["epoch"] == epoch and fields["count"] in (None, len(numbers)) for fields in took)


@pytest.mark.parametrize(("make_loader", "num_workers"), [(indexed, 0), (indexed, 2), (streamed, 1)])
def test_the_batches_are_those_of_one_process_through_kills(forked, tmp_path, make_loader, num_workers):
    kills = killing(tmp_path, (1, "forward"), (3, "committed"), (7, "forward"))
    train = trainer(partial(make_loader, num_workers=num_workers), kills)
    result = elastic.run(train, workers=3, spares=1, compare_every=1)
    assert len(events_of(result, "worker lost")) == 3
    assert_as_plain(result, make_loader())


@pytest.mark.parametrize("make_loader", [indexed, streamed])
def test_the_same_bits_at_any_world_size_and_through_a_resume(forked, tmp_path, make_loader):
    options = {"deterministic": True, "checkpoint": tmp_path / "root"}
    with_workers = partial(make_loader, num_workers=1)
    elastic.run(trainer(with_workers, killing(tmp_path, (2, "forward")), steps=4, dropout=0.2), workers=4, **options)
    elastic.run(trainer(make_loader, steps=6, dropout=0.2), workers=2, **options)
    result = elastic.run(trainer(with_workers, dropout=0.2), workers=3, **options)
    assert len(events_of(result, "step")) == 4 and waypost.load(tmp_path / "root")["data"]["epoch"] == 2
    assert_identical(result.value, elastic.run(trainer(make_loader, dropout=0.2), deterministic=True).value)


@pytest.mark.parametrize(
    ("shard", "make_loader", "counts"), [(fsdp, streamed, False), (fsdp, indexed, True), (tp, streamed, True)]
)
def test_sharded_replicas_take_even_a_batch_that_their_ranks_cannot_split(forked, tmp_path, shard, make_loader, counts):
    loader = partial(make_loader, num_workers=1)
    train = trainer(loader, killing(tmp_path, (3, "forward")), shard=shard, counts=counts)
    result = elastic.run(train, workers=4, replica_size=2, spares=1)
    assert len(events_of(result, "worker lost")) == 1
    assert_as_plain(result, make_loader(), repeats=True)


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize("is_stream", [False, True])
def test_the_next_batch_is_loaded_before_its_step(forked, tmp_path, num_workers, is_stream):
    def disturb(job, step, moment):
        job._client.has_message = lambda: False  # as if the commit took long
        if (step.number, moment) == (1, "committed"):
            wait_until((tmp_path / str(2 * GLOBAL_BATCH)).exists)

    def note(number):
        with open(tmp_path / str(number), "a") as reads:
            reads.write("read")

    def in_order():
        if is_stream:
            shards = waypost.Shards([0], lambda _: (note(number) or sample(number) for number in range(SAMPLES)))
            return waypost.DataLoader(shards, global_batch=GLOBAL_BATCH, shuffle=False, num_workers=num_workers)
        return indexed(note, shuffle=False, num_workers=num_workers)

    elastic.run(trainer(in_order, disturb, steps=3), hang_timeout=30, max_failures=0)
    assert {(tmp_path / str(number)).read_text() for number in range(3 * GLOBAL_BATCH)} == {"read"}


def test_no_loader_worker_outlives_a_killed_worker(forked, tmp_path):
    def note(number):
        (tmp_path / f"pid {os.getpid()}").touch()

    elastic.run(trainer(partial(indexed, note, num_workers=2), killing(tmp_path, (2, "forward")), steps=4), workers=2)
    pids, deadline = [int(path.name[4:]) for path in tmp_path.glob("pid *")], time.monotonic() + 60
    assert len(pids) >= 4
    for pid in pids:
        while not has_ended(pid):
            assert time.monotonic() < deadline
            time.sleep(0.02)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("fault", "options", "message"),
    [
        (lambda: 1 / 0, {}, "ZeroDivisionError"),
        (lambda: 1 / 0, {"num_workers": 1}, "ZeroDivisionError"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), {"num_workers": 1}, "(?i)loader.* worker"),
        (lambda: time.sleep(1000), {"num_workers": 1}, "(?s)no progress.*waypost/data/"),
    ],
)
def test_a_loader_that_fails_or_hangs_is_named_and_the_last_step_is_saved(forked, tmp_path, fault, options, message):
    loader = partial(indexed, lambda number: fault() if number == 45 else None, shuffle=False, **options)
    patience = 3 if "no progress" in message else 300
    with pytest.raises(waypost.JobError, match=message) as caught:
        elastic.run(trainer(loader), workers=2, checkpoint=tmp_path / "root", hang_timeout=patience, max_failures=0)
    steps = sum(event["event"] == "step" for event in caught.value.events)
    assert not steps or waypost.load(tmp_path / "root")["data"]["position"] == steps * GLOBAL_BATCH


def test_calls_that_are_refused(forked):
    def train(job):
        program, loader = Program(job), indexed()
        with refused("needs data=, a waypost.DataLoader, or else samples="):
            job.steps(1, microbatch=2)
        with refused("takes no samples=, global_batch= or shuffle="):
            job.steps(1, data=loader, microbatch=2, global_batch=4)
        with refused("not a torch.utils.data.dataloader.DataLoader"):
            job.steps(1, data=torch.utils.data.DataLoader([1]), microbatch=2)
        job.track(data=1)
        with refused("tracked as 'data', which is taken"):
            job.steps(1, data=loader, microbatch=2)
        job.track(loaders={"train": loader})
        for step in job.steps(2, data=loader, microbatch=10):
            with step:
                program.whole(step)
        return sorted(job.state), loader.position

    assert elastic.run(train).value == (["data", "loaders", "model", "optimizer"], 2 * GLOBAL_BATCH)


def test_a_pipeline_refuses_a_loader_and_a_sum(forked):
    def train(job):
        job.pipeline([partial(nn.Linear, 2, 2)], loss=nn.functional.mse_loss, optimizer=torch.optim.AdamW)
        with refused(r"use pipe.evaluate\(\)"):
            job.sum(abs, [1])
        job.steps(1, data=indexed(), microbatch=2)

    with pytest.raises(waypost.JobError, match="a pipeline takes no data="):
        elastic.run(train)
