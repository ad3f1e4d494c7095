"""The controller's decisions for sharded replicas, carried out by real workers with FSDP2."""

import functools
import os
import signal
import time

import pytest
import torch

import waypost
from tests.elastic.clusters import add_node, running_cluster
from tests.elastic.forked import ForkedCluster
from tests.elastic.replicas.model import fsdp, trainer
from tests.elastic.training import assert_identical, events_of, is_first, logged, wait_until
from waypost import elastic
from waypost.elastic.protocol.questions import AskDrain, AskSave, AskScale, AskStop
from waypost.elastic.report.entries import entry_of
from waypost.elastic.report.timeline import Timeline

STEPS = 9
OPTIONS = {"replica_size": 2, "deterministic": True, "max_failures": 0, "balance": False}


@functools.cache
def undisturbed(steps=STEPS):
    with pytest.MonkeyPatch.context() as patch:
        ForkedCluster(patch)
        return elastic.run(trainer(steps), workers=2, **OPTIONS).value


def pausing(folder, *steps):
    """A job that stands still after each of these steps, until there is a file named for it."""

    def disturb(job, step, moment):
        if moment == "between" and step.number in steps:
            wait_until((folder / f"go {step.number}").exists)

    return trainer(STEPS, fsdp, disturb)


def assert_lost_nothing(result):
    assert [event["step"] for event in events_of(result, "step")] == [*range(STEPS)]
    assert_identical(result.value, undisturbed())


def nodes_of(job):
    status = job.status()
    nodes = {worker["worker"]: worker["node"] for worker in status["workers"]}
    return [[nodes[number] for number in replica["workers"]] for replica in status["replicas"]]


def test_replicas_keep_to_their_nodes_and_are_scaled_whole(forked, start, tmp_path):
    forked.nodes = {"node-a": 2, "node-b": 2}
    job = start(pausing(tmp_path, 1, 4), workers=4, **OPTIONS)
    job.wait_for("step", step=1)
    assert sorted(nodes_of(job)) == [["node-a"] * 2, ["node-b"] * 2]
    with pytest.raises(waypost.WaypostError, match="3 is no multiple of replica_size=2"):
        job.ask(AskScale(3, 2))
    job.ask(AskScale(2, 2))
    (tmp_path / "go 1").touch()
    job.wait_for("worker retired", 2)
    job.wait_for("step", step=4)
    job.ask(AskScale(4))
    job.until(lambda: [w["state"] for w in job.status()["workers"] if w["replica"]].count("spare") == 2)
    (tmp_path / "go 4").touch()
    result = job.result()
    assert [event["workers"] for event in events_of(result, "step")] == [4, 4, 4, 2, 2, 2, 4, 4, 4]
    assert not events_of(result, "aborted")
    assert_lost_nothing(result)


@pytest.mark.parametrize("has_root", [False, True])
def test_a_lone_replica_leaves_a_drained_node_with_its_state(forked, start, tmp_path, has_root):
    forked.nodes = {"node-a": 1, "node-b": 1}
    job = start(pausing(tmp_path, 2), workers=2, checkpoint=tmp_path / "root" if has_root else None, **OPTIONS)
    job.wait_for("step", step=2)
    # With a root, room for the one that leaves is enough.
    forked.add_node("node-c", 1 if has_root else 2)
    job.ask(AskDrain("node-b"))
    (tmp_path / "go 2").touch()
    result = job.result()
    assert ("hand over" in [event["purpose"] for event in events_of(result, "formed")]) != has_root
    assert not events_of(result, "aborted")
    assert_lost_nothing(result)


def test_a_job_saves_on_request_stops_and_resumes(forked, start, tmp_path, memory_left):
    options = {"checkpoint": tmp_path / "root", "save_every": 100, **OPTIONS}

    def disturb(job, step, moment):
        time.sleep(0.05 * (moment == "between"))

    job = start(trainer(10**6, fsdp, disturb), workers=4, **options)
    job.wait_for("step", step=1)
    job.ask(AskSave(100))
    assert job.status()["durable_step"] >= 2
    job.ask(AskStop(100))
    with pytest.raises(waypost.JobStoppedError, match=r"at step (\d+); step \1 is saved"):
        job.result()
    stopped_at = job.events("step")[-1]["step"] + 1
    result = elastic.run(trainer(stopped_at + 2), workers=2, **options)
    assert len(events_of(result, "step")) == 2 and not memory_left()
    assert_identical(result.value, undisturbed(stopped_at + 2))


def test_the_survivors_of_a_lone_replica_save_its_snapshot_when_no_worker_comes(forked, start, tmp_path):
    forked.nodes = {"node-a": 1, "node-b": 1}
    job = start(pausing(tmp_path, 4), workers=2, checkpoint=tmp_path / "root", save_every=100, **OPTIONS)
    job.wait_for("snapshot", step=4)
    job.wait_for("step", step=4)
    job.until(lambda: job.status()["steps_lost_if_node_dies"] == {"node-a": 1, "node-b": 1})
    forked.kill_node("node-b")
    assert job.wait_for("saved")["step"] == 4
    (tmp_path / "go 4").touch()
    forked.add_node("node-c", 1)
    result = job.result()
    assert [event["step"] for event in events_of(result, "step")] == [*range(5), *range(4, STEPS)]
    assert_identical(result.value, undisturbed())


def test_the_rank_that_hangs_is_replaced_and_not_the_partner_that_waits_for_it(forked, tmp_path):
    def disturb(job, step, moment):
        if (job.rank, step.number, moment) == (3, 4, "forward") and is_first(tmp_path, "hang"):
            job.log("hangs", worker=job.worker)
            time.sleep(1000)

    options = OPTIONS | {"max_failures": 2, "hang_timeout": 5}
    result = elastic.run(trainer(STEPS, fsdp, disturb), workers=4, spares=1, **options)
    assert [{"worker": event["worker"]} for event in events_of(result, "hung")] == logged(result, "hangs")
    assert_lost_nothing(result)


def test_a_model_that_only_rank_zero_calls_is_an_error_and_no_hang(forked, tmp_path):
    def shard(model, mesh):
        fsdp(model, mesh)
        models.append(model)

    def disturb(job, step, moment):
        if (job.rank, step.number, moment) == (0, 2, "between"):
            models[-1](torch.ones(1, 8))

    models, options = [], {"checkpoint": tmp_path / "root", "heartbeat_timeout": 8, **OPTIONS}
    with pytest.raises(waypost.JobError, match=r"on only some ranks.*step 3 is saved"):
        elastic.run(trainer(STEPS, shard, disturb), workers=4, **options)


def test_losses_in_the_set_up_and_after_the_loop(forked, tmp_path):
    def train(job):
        if job.worker == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        weights = trainer(STEPS)(job)
        if job.rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        torch.distributed.barrier(job.mesh.get_group())
        return weights

    result = elastic.run(train, workers=4, **OPTIONS)
    assert len(events_of(result, "worker lost")) == len(events_of(result, "ending cut short")) == 2
    assert_lost_nothing(result)


def test_an_error_on_one_rank_after_the_loop_fails_the_job(forked):
    def train(job):
        trainer(2)(job)
        if job.rank == 3:
            raise OSError("the disk is full")
        torch.distributed.barrier(job.mesh.get_group())

    with pytest.raises(waypost.JobError, match="the disk is full"):
        elastic.run(train, workers=4, **OPTIONS | {"max_failures": 3})


def test_a_function_may_have_no_loop_but_not_on_only_some_ranks(forked):
    assert elastic.run(lambda job: job.mesh.get_local_rank(), workers=4, spares=1, **OPTIONS).value == 0

    def train(job):
        if job.mesh.get_local_rank() == 0:
            trainer(STEPS)(job)

    with pytest.raises(waypost.JobError, match=r"returned before its loop|on only some ranks"):
        elastic.run(train, workers=2, **OPTIONS)


@pytest.mark.timeout(900)  # two nodes and four workers start, on cores that other tests share
def test_a_job_on_ray_outlives_the_node_of_its_first_replica(start, tmp_path):
    with running_cluster(health_check_initial_delay_ms=0, health_check_period_ms=500) as cluster:
        nodes = {node.node_id: node for node in (add_node(cluster, num_cpus=2) for _ in range(2))}
        options = {"address": cluster.address, "checkpoint": tmp_path / "root", **OPTIONS}
        job = start(pausing(tmp_path, 3), workers=4, **options)
        job.wait_for("step", step=3)
        assert sorted(nodes_of(job)) == [[node] * 2 for node in sorted(nodes)]
        (first,) = [worker["node"] for worker in job.status()["workers"] if worker["rank"] == 0]
        job.ask(AskScale(4, 2))
        cluster.remove_node(nodes[first], allow_graceful=False)
        job.wait_for("replica broken")
        (tmp_path / "go 3").touch()
        result = job.result()
    assert [event["workers"] for event in events_of(result, "step")] == [4] * 4 + [2] * (STEPS - 4)
    assert_lost_nothing(result)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"workers": 3}, "3 is no multiple of replica_size=2"),
        ({"workers": (1, 4)}, "1 is no multiple of replica_size=2"),
        ({"workers": 4, "sizes": [3, 4]}, "sizes counts workers"),
        ({"workers": 2, "mode": "restart"}, "is for mode='loop'"),
        ({"workers": 2, "max_rollback": 1}, r"for job\.pipeline"),
        *(({"replica_size": wrong}, "replica_size") for wrong in (0, -2, 1.0, True, "2")),
    ],
)
def test_options_that_do_not_fit_whole_replicas_are_refused(forked, options, words):
    with pytest.raises(waypost.UsageError, match=words):
        elastic.run(lambda job: None, **{"replica_size": 2, **options})


def test_a_worker_outlives_its_error_in_the_job_and_in_its_report(forked, tmp_path):
    def disturb(job, step, moment):
        if (job.rank, step.number, moment) == (1, 3, "forward") and is_first(tmp_path, "error"):
            raise OSError("a read has failed")

    result = elastic.run(trainer(STEPS, fsdp, disturb), workers=2, **OPTIONS | {"max_failures": 2})
    assert len(events_of(result, "worker started")) == 2 and len(events_of(result, "replica formed")) == 2
    assert_lost_nothing(result)
    timeline = Timeline("loss")
    for event in result.events:
        timeline.add(entry_of(event))
    assert len(timeline.lanes) == 2
