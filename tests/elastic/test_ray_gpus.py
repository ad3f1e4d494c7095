"""Jobs on Ray nodes whose GPUs are only numbers: where workers go, and which GPU their local rank means."""

import os
import signal
import time

import pytest
import ray

from tests.elastic.clusters import add_node, eventually, running_cluster

# In each of Ray's workers, it shows the simulated device as CUDA would show the GPUs that the environment lists.
SITE = """
import os, sys

class Finder:
    def find_spec(self, name, *_):
        if name == "waypost.elastic.worker_main":
            sys.meta_path.remove(self)
            from tests.simulated import device, nccl

            nccl.install(device.install(len(os.environ["CUDA_VISIBLE_DEVICES"].split(","))))

sys.meta_path.insert(0, Finder())
"""


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(SITE)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}")
    with running_cluster() as running:
        yield running


def telling(until):
    def train(job):
        import torch

        seen, (given,) = os.environ["CUDA_VISIBLE_DEVICES"].split(","), ray.get_gpu_ids()
        local = int(os.environ["LOCAL_RANK"])
        chosen = [local, job.device.index, torch.zeros(1).cuda().device.index]
        job.log("gpus", given=str(given), chosen=[seen[at] for at in chosen], seen=sorted(seen), local=local)
        while not until.exists():
            time.sleep(0.05)

    return train


def told(job, generation, size):
    formed = job.wait_for("formed", generation=generation)

    def newest():
        by_worker = {one["worker"]: one["fields"] for one in job.events("user") if one["time"] >= formed["time"]}
        return len(by_worker) >= size and [by_worker[worker] for worker in formed["workers"]]

    found = job.until(newest)
    assert all(one["chosen"] == [one["given"]] * 3 for one in found)
    return found


def test_local_ranks_mean_the_workers_own_gpus_on_a_node_that_is_shared(cluster, start, monkeypatch, tmp_path):
    @ray.remote(num_gpus=1, num_cpus=0)
    class OtherJob:
        def gpu(self):
            return ray.get_gpu_ids()[0]

    with monkeypatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "7,2,5,4,6")
        large = add_node(cluster, num_cpus=4, num_gpus=4)
    ray.init(cluster.address)
    other = OtherJob.remote()
    theirs = ray.get(other.gpu.remote())
    add_node(cluster, num_cpus=2, num_gpus=2)
    eventually(lambda: ray.available_resources().get("GPU") == 5)
    job = start(telling(tmp_path / "go"), mode="restart", workers=2, spares=1, gpus=1, checkpoint=tmp_path / "root")

    first = told(job, 1, 2)
    assert [one["local"] for one in first] == [0, 1]
    assert all(one["seen"] == ["2", "4", "5", "7"] for one in first)
    job.wait_for("worker ready", 3)
    os.kill(job.pid_of(job.wait_for("formed")["workers"][0]), signal.SIGKILL)
    # The spare stands in at once, and gives way when there is a local rank 0 again.
    second = told(job, 2, 2)
    third = told(job, 3, 2)
    assert [[one["local"] for one in ranks] for ranks in (second, third)] == [[1, 2], [0, 1]]
    assert theirs not in {one["given"] for one in first + second + third}
    assert {event["node"] for event in job.events("worker started")} == {large.node_id}
    (tmp_path / "go").touch()
    job.result()


def test_shares_of_gpus_are_spread_when_asked(cluster, start, tmp_path):
    nodes = {add_node(cluster, num_cpus=2, num_gpus=2).node_id for _ in range(2)}
    options = {"mode": "restart", "workers": 2, "gpus": 0.5, "placement": "spread", "address": cluster.address}
    job = start(telling(tmp_path / "go"), **options)
    assert all(one["seen"] == [one["given"]] for one in told(job, 1, 2))
    assert {event["node"] for event in job.events("worker started")} == nodes
    (tmp_path / "go").touch()
    job.result()
