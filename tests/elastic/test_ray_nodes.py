"""Jobs on a Ray cluster whose nodes come and go."""

import contextlib
import os
import random
import signal
import threading
import time

import pytest
import ray
from ray.autoscaler.v2.sdk import get_cluster_resource_state
from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION

import waypost
from tests.cli.calling import report
from tests.elastic.clusters import Command, add_node, eventually, running_cluster, stat_of, undisturbed
from tests.elastic.open_ended import until_exists
from tests.elastic.training import assert_identical
from waypost import elastic


@pytest.fixture(scope="module")
def shared_cluster():
    # Until Ray has noticed that a node is dead, it puts workers there.
    with running_cluster(health_check_initial_delay_ms=0, health_check_period_ms=500) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    yield shared_cluster
    for node in list(shared_cluster.worker_nodes):
        shared_cluster.remove_node(node, allow_graceful=False)


def demand(cluster):
    """What the autoscaler is asked for: each request's resources, and the nodes that it rules out."""
    state = get_cluster_resource_state(cluster.head_node.get_gcs_client())
    return [
        (
            dict(waiting.request.resources_bundle),
            {
                node
                for one in waiting.request.label_selectors
                for rule in one.label_constraints
                for node in rule.label_values
            },
        )
        for waiting in state.pending_resource_requests
        for _ in range(waiting.count)
    ]


@pytest.mark.timeout(900)  # five nodes and seven workers start, on cores that other tests share
def test_a_job_outlives_every_node_that_it_began_on(cluster, start, tmp_path):
    print("seed", seed := random.randrange(1 << 32))
    moments, nodes = random.Random(seed), {}

    def grow():
        node = add_node(cluster)
        nodes[node.node_id] = node
        return node.node_id

    def ranks():
        training = [worker for worker in job.status()["workers"] if worker["rank"] is not None]
        return sorted(training, key=lambda worker: worker["rank"])

    def training_on(*wanted):
        job.until(lambda: sorted(worker["node"] for worker in ranks()) == sorted(wanted))
        job.wait_for("step", generation=job.status()["generation"])

    first = [grow() for _ in range(3)]
    job = start(until_exists(tmp_path / "enough"), workers=(1, 3), address=cluster.address, deterministic=True)
    job.wait_for("started")
    training_on(*first)

    # A node on which three workers fail is kept out, though it has room.
    leader, faulty, other = (worker["node"] for worker in ranks())
    for number in (signal.SIGKILL, signal.SIGKILL, signal.SIGSTOP):
        training_on(*first)
        (victim,) = [worker for worker in ranks() if worker["node"] == faulty]
        time.sleep(moments.uniform(0, 0.5))
        os.kill(victim["pid"], number)
        job.wait_for("frozen" if number == signal.SIGSTOP else "worker lost", worker=victim["worker"])
        eventually(lambda pid=victim["pid"]: not stat_of(pid))
    job.wait_for("node excluded", node=faulty)
    job.until(lambda: demand(cluster) == [({"CPU": 1}, {faulty})])
    training_on(leader, other)

    training_on(leader, other, added := grow())

    assert ranks()[0]["node"] == leader
    time.sleep(moments.uniform(0, 0.5))
    cluster.remove_node(nodes[leader], allow_graceful=False)
    training_on(other, added)
    training_on(other, added, last := grow())

    aborted, deadline_ms = len(job.events("aborted")), int(1000 * (time.time() + 10))
    accepted, _ = cluster.head_node.get_gcs_client().drain_node(other, DRAIN_NODE_REASON_PREEMPTION, "", deadline_ms)
    assert accepted
    job.wait_for("worker retired", node=other)
    training_on(added, last)

    assert report("drain", added[:12])["node"] == added
    job.wait_for("worker retired", node=added)
    training_on(last)
    job.until(lambda: demand(cluster) == [({"CPU": 1}, {faulty, other, added})] * 2)
    assert len(job.events("aborted")) == aborted

    (tmp_path / "enough").touch()
    result = job.result()
    starts = [event["node"] for event in job.events("worker started")]
    assert sorted(starts) == sorted([leader, other, added, last, *[faulty] * 3])
    assert [event["step"] for event in job.events("step")] == list(range(result.step))
    assert_identical(result.value, undisturbed(result.step))
    assert all(array.flags.writeable for array in result.value.values())
    eventually(lambda: not demand(cluster) and not any(stat_of(event["pid"]) for event in job.events("worker started")))


def test_workers_wait_for_a_node_with_their_resources(cluster, start):
    add_node(cluster, num_cpus=2, num_gpus=1)
    add_node(cluster, num_cpus=2, resources={"disk": 1})
    job = start(lambda job: None, cpus=2, gpus=0.5, resources={"disk": 1}, address=cluster.address, max_failures=0)
    job.until(lambda: demand(cluster) == [({"CPU": 2, "GPU": 0.5, "disk": 1}, set())])
    fitting = add_node(cluster, num_cpus=2, num_gpus=1, resources={"disk": 1})
    assert job.wait_for("worker started")["node"] == fitting.node_id
    with contextlib.suppress(waypost.JobError):  # the node's GPU may be no more than a number
        job.result()


def test_a_value_that_cannot_be_returned(cluster):
    add_node(cluster)
    with pytest.raises(waypost.JobError, match=r"finished, but its value .*cannot pickle '_thread.lock'.*plain data$"):
        elastic.run(lambda job: threading.Lock(), address=cluster.address)
    assert not ray.is_initialized()


def test_a_node_without_waypost(cluster, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['waypost'] = None\n")
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", str(tmp_path))
        add_node(cluster)
    with pytest.raises(waypost.JobError, match=r"cannot start: .* cannot import waypost .* on every node") as caught:
        elastic.run(lambda job: None, address=cluster.address)
    assert "\n" not in str(caught.value)


def test_a_killed_driver_leaves_no_worker_and_the_same_command_resumes(cluster, tmp_path):
    add_node(cluster)
    options = "--address", cluster.address, "--save-every", 3
    with Command(tmp_path, *options) as first:
        workers = first.kill_with_a_frozen_worker()
        eventually(lambda: not any(map(stat_of, workers)))
    with waypost.open(first.root) as checkpoint:
        saved = checkpoint.step
    # The node has room for one worker, so this also shows that Ray has freed the frozen one's place.
    with Command(tmp_path, *options) as second:
        assert second.wait_for("step")["step"] == saved > 0
        second.process.terminate()
        second.assert_stopped("SIGTERM")
    eventually(lambda: not stat_of(second.wait_for("worker started")["pid"]))
