"""Real Ray nodes, drivers in processes of their own, and the one-worker run that they are compared with."""

import contextlib
import functools
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import ray
from ray.cluster_utils import Cluster

import waypost
from tests.elastic.forked import ForkedCluster
from tests.elastic.jobs import PATIENCE, RunningJob
from tests.elastic.training import assert_identical, trainer
from waypost import elastic
from waypost.runtime.ray_connection import without_agents, without_api_server

REPOSITORY = Path(__file__).parents[2]


@contextlib.contextmanager
def running_cluster(**settings):
    """Its head has no room for workers.

    All nodes share one address, so Ray 2.51 may attach a driver to any of them. A test that ends a node needs a
    release that prefers the head.
    """
    # On a crowded machine Ray would take a slow node for a dead one, and starve its workers.
    settings |= {"health_check_timeout_ms": 1000 * PATIENCE, "worker_niceness": 0}
    cluster = Cluster()
    try:
        with without_api_server():
            add_node(cluster, num_cpus=0, no_monitor=True, include_log_monitor=False, _system_config=settings)
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


def add_node(cluster, **options):
    with pytest.MonkeyPatch.context() as patch, without_agents():
        # Ray would start a worker for each CPU.
        patch.setenv("RAY_enable_worker_prestart", "0")
        patch.setenv("RAY_prestart_worker_first_driver", "0")
        return cluster.add_node(object_store_memory=80 << 20, include_dashboard=False, **options)


@functools.cache
def undisturbed(steps):
    with pytest.MonkeyPatch.context() as patch:
        ForkedCluster(patch)
        return elastic.run(trainer(steps), deterministic=True).value


def assert_saved_undisturbed(root, step):
    with waypost.open(root) as checkpoint:
        assert checkpoint.step == step
    assert_identical({name: tensor.numpy() for name, tensor in waypost.load(root)["model"].items()}, undisturbed(step))


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def stat_of(pid):
    """A process's state, parent, group, session and so on; nothing if it has ended."""
    with contextlib.suppress(OSError):
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return [] if fields[0] in "ZX" else fields
    return []


def family_of(pid):
    parents = {int(name): stat_of(name)[1:2] for name in os.listdir("/proc") if name.isdecimal()}
    family = [pid]
    for member in family:
        family += [child for child, parent in parents.items() if parent == [str(member)]]
    return family


class Command(RunningJob):
    """`waypost run` in a session of its own, watched through its event log."""

    def __init__(self, folder, *options, environment=None, launcher=()):
        self.name, self.log, self.root = "job", folder / "events.jsonl", folder / "run"
        self.log.unlink(missing_ok=True)
        self._output = folder / "output"
        command = [*launcher, sys.executable, "-m", "waypost.cli", "run", "tests.elastic.open_ended:train"]
        command += ["--name", self.name, "--events", self.log, "--checkpoint", self.root, "--deterministic"]
        with self._output.open("wb") as output:
            self.process = subprocess.Popen(
                [*map(str, command), *map(str, options), "--", str(folder / "enough")],
                cwd=REPOSITORY,
                env=environment,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def __exit__(self, *_):
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        print(self.output())

    def output(self):
        return self._output.read_text()

    def until(self, condition):
        def found():
            ended, outcome = self.process.poll() is not None, condition()
            assert outcome or not ended
            return outcome

        return eventually(found)

    def assert_stopped(self, cause):
        """Returns the step, which is saved."""
        assert self.process.wait(PATIENCE) == 1
        step = self.events("step")[-1]["step"] + 1
        assert f"waypost: stopped by {cause} at step {step}; step {step} is saved" in self.output()
        assert_saved_undisturbed(self.root, step)
        return step

    def kill_with_a_frozen_worker(self):
        """Returns the workers' pids."""
        self.wait_for("saved")
        workers = [event["pid"] for event in self.events("worker started")]
        os.kill(workers[0], signal.SIGSTOP)
        eventually(lambda: stat_of(workers[0])[0] == "T")
        self.process.kill()
        return workers
