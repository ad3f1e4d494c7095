"""Real Ray, which ends a dead driver's ordinary actors at once, and a local one's with itself."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest
import ray

import waypost
from tests.elastic.clusters import (
    REPOSITORY,
    add_node,
    assert_saved_undisturbed,
    eventually,
    family_of,
    running_cluster,
    stat_of,
)
from tests.elastic.orphans import stuck
from tests.elastic.ray_head import WAYPOST, running_head
from waypost import elastic

PENDING = "PENDING_CREATION"
LIVE_WORKERS = """
import sys, ray
ray.init(sys.argv[1], logging_level="ERROR")
actors = ray._private.state.actors().values()
sys.exit(sum(actor["ActorClassName"].endswith("WaypostWorker") and actor["State"] != "DEAD" for actor in actors))
"""


def command(folder, *options):
    options += ("--checkpoint", folder / "root", "--save-every", 3, "--deterministic", "--", folder)
    return [*WAYPOST, "run", "tests.elastic.orphans.stuck:train", *map(str, options)]


def sleeper(folder):
    return int(eventually(lambda: list(folder.glob("asleep *")))[0].name.split()[1])


def test_ray_job_stop_loses_no_step_and_leaves_no_actor(tmp_path):
    """The cluster has no room for the spare, which stays pending."""
    with running_head(cpus=1) as head:
        first = head.submit(*command(tmp_path, "--spares", 1))
        worker = sleeper(tmp_path)
        head.stop(first)
        eventually(lambda: head.job(first)["status"] == "STOPPED" and not stat_of(worker))
        assert_saved_undisturbed(tmp_path / "root", stuck.STEP)
        live = [sys.executable, "-c", LIVE_WORKERS, head.address]
        eventually(lambda: not subprocess.call(live, env=head.environment))


@pytest.mark.parametrize("starts_ray", ["the job", "the program"])
def test_a_local_ray_ends_with_its_drivers_process_group_and_the_worker_saves(tmp_path, starts_ray):
    arguments = command(tmp_path) if starts_ray == "the job" else [sys.executable, "-m", stuck.__name__, tmp_path]
    environment = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(REPOSITORY), os.environ.get("PYTHONPATH")]))
    with subprocess.Popen(arguments, cwd=REPOSITORY, env=environment, start_new_session=True) as driver:
        try:
            sleeper(tmp_path)
            family = family_of(driver.pid)
            if starts_ray == "the job":
                os.killpg(driver.pid, signal.SIGTERM)
                eventually(lambda: list(tmp_path.glob("root/orphans-*/0")))
        finally:
            os.killpg(driver.pid, signal.SIGKILL)
    eventually(lambda: not any(map(stat_of, family)))
    assert_saved_undisturbed(tmp_path / "root", stuck.STEP)


def test_a_local_ray_is_refused_where_ray_job_stop_would_kill_its_workers(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    with pytest.raises(waypost.UsageError, match="would kill a local Ray's workers"):
        elastic.run(lambda job: None, address="local", checkpoint=tmp_path)


def test_a_dead_drivers_pending_workers_are_withdrawn_by_the_next_job_or_end_once_placed(tmp_path):
    with running_cluster() as cluster, contextlib.ExitStack() as stack:
        ray.init(cluster.address, logging_level="ERROR")

        def states():
            actors = sorted(ray._private.state.actors().values(), key=lambda actor: actor["JobID"])
            return [actor["State"] for actor in actors]

        def start(name):
            before, arguments = len(states()), command(tmp_path / name, "--address", cluster.address, "--name", name)
            driver = stack.enter_context(subprocess.Popen(arguments, cwd=REPOSITORY))
            stack.callback(driver.kill)
            eventually(lambda: states()[before:] == [PENDING])
            return driver

        living = start("living")
        start("dead").kill()
        eventually(lambda: any(job["IsDead"] for job in ray._private.state.jobs()))
        with pytest.raises(waypost.JobError):
            elastic.run(lambda job: None, wait_timeout=1)
        eventually(lambda: states() == ["DEAD", PENDING, "DEAD"])
        living.kill()
        add_node(cluster)
        eventually(lambda: states() == ["DEAD"] * 3)
