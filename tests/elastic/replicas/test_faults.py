"""Losses among sharded replicas. Whatever happens, the weights are those of one replica that was left alone."""

import functools
import os
import signal
from collections import Counter

import pytest
import torch
from torch import nn

import waypost
from tests.elastic.replicas.model import fsdp, tp, trainer
from tests.elastic.training import assert_identical, events_of, is_first, logged, wait_until
from waypost import elastic

STEPS = 12
OPTIONS = {"replica_size": 2, "deterministic": True, "max_failures": 0, "balance": False}


@functools.cache
def undisturbed(shard=fsdp, steps=STEPS):
    return elastic.run(trainer(steps, shard, dropout=0.2), workers=2, **OPTIONS).value


def steps_of(result):
    return [event["step"] for event in events_of(result, "step")]


def killing(folder, *faults):
    """Each fault is a step, a moment and the ranks that die there, together and once."""

    def die(job, step, moment):
        for at, (number, when, ranks) in enumerate(faults):
            if (number, when) == (step.number, moment) and job.rank in ranks and is_first(folder, f"{at} {job.rank}"):
                wait_until(lambda at=at, ranks=ranks: len([*folder.glob(f"once {at} *")]) == len(ranks))
                os.kill(os.getpid(), signal.SIGKILL)

    def disturb(job, step, moment):
        die(job, step, moment)
        if moment == "forward":
            hook = nn.modules.module.register_module_forward_hook(functools.partial(watch, job, step))
            hooks.append(hook)
        while moment == "backward" and hooks:
            hooks.pop().remove()

    def watch(job, step, module, inputs, output):
        if isinstance(module, nn.LayerNorm) and output.requires_grad:
            output.register_hook(lambda _: die(job, step, "in backward"))

    hooks = []
    return disturb


@pytest.mark.parametrize("shard", [fsdp, tp])
def test_kills_at_every_moment_lose_no_step(forked, tmp_path, shard):
    moments = "forward", "in backward", "backward", "committed", "between"
    faults = [(2 * at + 1, moment, [at % 4]) for at, moment in enumerate(moments)] + [(STEPS - 1, "committed", [1])]
    result = elastic.run(trainer(STEPS, shard, killing(tmp_path, *faults), dropout=0.2), workers=4, spares=1, **OPTIONS)
    assert len(events_of(result, "worker lost")) == len(faults)
    assert steps_of(result) == [*range(STEPS)] and not events_of(result, "replica differs")
    assert_identical(result.value, undisturbed(shard))


def test_a_healthy_replica_neither_rebuilds_nor_recompiles(forked, tmp_path):
    def shard(model, mesh):
        def backend(graph, inputs):
            (tmp_path / f"compiled {os.getpid()} {len([*tmp_path.glob('compiled *')])}").touch()
            return graph

        model[1].compile(backend=backend)
        fsdp(model, mesh)

    def disturb(job, step, moment):
        if moment == "between" and job.replica == 0:
            job.log("compiled", worker=job.worker, count=len([*tmp_path.glob(f"compiled {os.getpid()} *")]))
        kill(job, step, moment)

    kill = killing(tmp_path, (3, "forward", [3]))
    result = elastic.run(trainer(8, shard, disturb), workers=4, spares=1, replica_size=2)
    first, last = (event["workers"] for event in events_of(result, "formed"))
    assert last[:3] == first[:3] and last[3] != first[3]
    built = Counter(fields["worker"] for fields in logged(result, "built"))
    assert [built[worker] for worker in last] == [1, 1, 2, 1]
    counts = {(fields["worker"], fields["count"]) for fields in logged(result, "compiled")}
    assert len(counts) == 2 and all(count for _, count in counts)


def test_the_survivors_of_two_broken_replicas_have_the_whole_state(forked, tmp_path):
    train = trainer(STEPS, fsdp, killing(tmp_path, (5, "backward", [0, 3])), dropout=0.2)
    result = elastic.run(train, workers=(2, 4), **OPTIONS)
    assert steps_of(result) == [*range(STEPS)] and len(events_of(result, "worker lost")) == 2
    assert_identical(result.value, undisturbed())


@pytest.mark.parametrize("moment", ["forward", "committed", "between"])
def test_a_lone_replica_takes_a_lost_shard_from_memory(forked, tmp_path, memory_left, moment):
    train = trainer(STEPS, fsdp, killing(tmp_path, (5, moment, [1])), dropout=0.2)
    result = elastic.run(train, workers=2, spares=1, checkpoint=tmp_path / "root", save_every=100, **OPTIONS)
    restored = events_of(result, "restored")[-1]
    assert restored["level"] == "memory" and restored["step"] in (4, 5)
    assert len(steps_of(result)) <= STEPS + 1
    assert_identical(result.value, undisturbed())
    assert not memory_left()


def test_a_shard_that_is_in_no_memory_comes_from_the_root(forked, tmp_path):
    def disturb(job, step, moment):
        if step.number == 4:
            wait_until(lambda: '"saved"' in log.read_text())
        kill(job, step, moment)

    kill, log = killing(tmp_path, (5, "backward", [1, 3])), tmp_path / "events"
    options = {"checkpoint": tmp_path / "root", "save_every": 4, "events": log, **OPTIONS}
    result = elastic.run(trainer(STEPS, fsdp, disturb, dropout=0.2), workers=4, **options)
    assert steps_of(result) == [*range(5), *range(4, STEPS)]
    assert_identical(result.value, undisturbed())


def test_an_error_on_all_ranks_saves_the_last_step(forked, tmp_path):
    def disturb(job, step, moment):
        if (step.number, moment) == (4, "forward"):
            raise ValueError("a bad batch")

    with pytest.raises(waypost.JobError, match=r"a bad batch.*step 4 is saved"):
        elastic.run(trainer(STEPS, fsdp, disturb, dropout=0.2), workers=4, checkpoint=tmp_path / "root", **OPTIONS)
    saved = {name: tensor.numpy() for name, tensor in waypost.load(tmp_path / "root")["model"].items()}
    assert_identical(saved, undisturbed(steps=4))


def test_buffers_are_the_same_everywhere_and_roll_back(forked, tmp_path):
    def shard(model, mesh):
        model[1].norm = nn.BatchNorm1d(7)
        fsdp(model, mesh)

    def program(*faults):
        def train(job):
            weights = trainer(6, shard, killing(tmp_path, *faults), evaluates=False)(job)
            job.log("mean", values=weights["1.norm.running_mean"].tolist())
            return weights

        return train

    result = elastic.run(program((3, "backward", [2])), workers=4, **OPTIONS)
    means = [fields["values"] for fields in logged(result, "mean")]
    assert means == [means[0]] * 4 and torch.tensor(means[0]).any()
    assert_identical(result.value, elastic.run(program(), workers=2, **OPTIONS).value)


def test_the_code_after_a_break_does_not_run_in_a_replica_that_has_broken(forked, tmp_path):
    def train(job):
        model = nn.Linear(4, 4)
        torch.distributed.fsdp.fully_shard(model, mesh=job.mesh)
        job.track(model=model, optimizer=(optimizer := torch.optim.SGD(model.parameters(), 0.1)))
        for step in job.steps(100, samples=8, global_batch=8, microbatch=2):
            with step:
                for indices in step.microbatches():
                    model(torch.ones(len(indices), 4)).sum().backward()
                step.commit()
                optimizer.step()
            if step.committed and step.number == 2:
                if job.rank == 1 and is_first(tmp_path, "kill"):
                    wait_until((tmp_path / "left").exists)
                    os.kill(os.getpid(), signal.SIGKILL)
                if job.rank == 0:
                    (tmp_path / "left").touch()
                break
        job.log("after", rank=job.rank, world_size=job.world_size)
        return model.weight.full_tensor().shape

    result = elastic.run(train, workers=4, replica_size=2)
    assert result.step == 3 and result.value == (4, 4)
    assert sorted(tuple(fields.values()) for fields in logged(result, "after")) == [(0, 2), (1, 2)]


def test_a_lost_nodes_shard_comes_from_its_peers_memory(forked, start, tmp_path):
    def disturb(job, step, moment):
        if (step.number, moment) == (5, "forward") and not (tmp_path / "go on").exists():
            job.log("waiting")
            wait_until((tmp_path / "go on").exists)

    forked.nodes = {"node-a": 1, "node-b": 1}
    options = {"checkpoint": tmp_path / "root", "save_every": 100, **OPTIONS}
    job = start(trainer(STEPS, fsdp, disturb, dropout=0.2), workers=2, **options)
    job.wait_for("snapshot", step=5)
    forked.kill_node("node-a")
    job.wait_for("replica broken")
    (tmp_path / "go on").touch()
    forked.add_node("node-c", 1)
    result = job.result()
    restored = events_of(result, "restored")[-1]
    assert restored["step"] == 5 and not restored["bytes_by_level"].get("root")
    assert steps_of(result) == [*range(STEPS)]
    assert_identical(result.value, undisturbed())


def test_a_replica_that_is_left_alone_takes_a_snapshot_before_its_first_step(forked, tmp_path):
    def disturb(job, step, moment):
        if job.world_size == 2 and job.rank == 1 and is_first(tmp_path, "second"):
            wait_until(lambda: '"snapshot"' in log.read_text())
            os.kill(os.getpid(), signal.SIGKILL)
        kill(job, step, moment)

    kill, log = killing(tmp_path, (5, "backward", [2, 3])), tmp_path / "events"
    options = {"checkpoint": tmp_path / "root", "save_every": 100, "events": log, **OPTIONS}
    result = elastic.run(trainer(STEPS, fsdp, disturb, dropout=0.2), workers=(2, 4), **options)
    assert steps_of(result) == [*range(STEPS)]
    assert_identical(result.value, undisturbed())
