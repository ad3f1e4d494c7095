"""A driver with a Ray of its own, and one whose cluster is missing or dies."""

import contextlib
import ipaddress
import os
import signal
import sys
import threading
from importlib.util import find_spec
from pathlib import Path

import pytest
import ray
from ray._private import ray_constants

import waypost
from tests.elastic.clusters import Command, add_node, eventually, family_of, running_cluster, stat_of
from tests.services.ports import reserved_ports
from waypost import elastic

_LISTENING = "0A"


def listeners_of(pids):
    """By the kernel's tables: the address of each listening socket that these processes hold."""
    held = set()
    for pid in pids:
        with contextlib.suppress(OSError):
            for descriptor in Path(f"/proc/{pid}/fd").iterdir():
                with contextlib.suppress(OSError):
                    held.add(os.readlink(descriptor))
    for table in Path("/proc/self/net").glob("tcp*"):
        for _, local, _, state, *rest in map(str.split, table.read_text().splitlines()[1:]):
            if state == _LISTENING and f"socket:[{rest[5]}]" in held:
                digits = local.partition(":")[0]
                words = (int(digits[at : at + 8], 16).to_bytes(4, sys.byteorder) for at in range(0, len(digits), 8))
                address = ipaddress.ip_address(b"".join(words))
                yield getattr(address, "ipv4_mapped", None) or address


def proc_file(pid, name):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/{name}").read_bytes().decode().split("\0")
    return [""]


def test_a_local_ray_keeps_to_itself_and_goes_with_its_driver(tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "GLOO_"))}
    environment.pop("PYTHONUNBUFFERED", None)
    one_core = "taskset", "--cpu-list", str(max(os.sched_getaffinity(0)))
    options = {"environment": environment, "launcher": one_core}
    with Command(tmp_path, "--workers", 2, "--save-every", 3, **options) as first:
        first.wait_for("saved")
        # Older releases of Ray cannot leave out their prefix.
        start = "\n" if hasattr(ray_constants, "RAY_DISABLE_WORKER_LOG_PREFIX") else " "
        first.until(lambda: all(f"{start}a line from worker {worker}\n" in first.output() for worker in (0, 1)))
        family = family_of(first.process.pid)
        commands = {pid: " ".join(proc_file(pid, "cmdline")) for pid in family}
        for program in ("/gcs_server", "/raylet"):
            (pid,) = [pid for pid, command in commands.items() if command.partition(" ")[0].endswith(program)]
            assert "RAY_USAGE_STATS_ENABLED=0" in proc_file(pid, "environ")
        # Ray's agents would outlive a killed driver by a minute.
        scripts = [argument for pid in family for argument in proc_file(pid, "cmdline")[:3]]
        assert not any(script.endswith(("/dashboard.py", "/agent.py", "/agent/main.py")) for script in scripts)
        # The controller and the driver's port for Ray; the GCS; two of the raylet; two of each worker.
        listeners = list(listeners_of(family))
        assert len(listeners) >= 9 and all(address.is_loopback for address in listeners), listeners
        assert os.getpriority(os.PRIO_PROCESS, first.pid_of(0)) == os.getpriority(os.PRIO_PROCESS, 0)
        assert set(first.kill_with_a_frozen_worker()) < set(family)
        eventually(lambda: not any(map(stat_of, family)))
    with waypost.open(first.root) as checkpoint:
        saved = checkpoint.step

    with Command(tmp_path, "--save-every", 3, **options) as second:
        assert second.wait_for("step")["step"] == saved > 0
        family = family_of(second.process.pid)
        os.killpg(second.process.pid, signal.SIGINT)  # as a terminal does
        second.assert_stopped("SIGINT")
        eventually(lambda: not any(map(stat_of, family)))
    assert second.output().count(f"restored step {saved} from ") == 1
    assert "raylet" not in second.output() and "Traceback" not in second.output()
    assert (second.events("started")[0]["metrics_url"] is None) == (find_spec("opencensus") is None)
    # To lack ray[default] is nothing to complain of. Ray 2.51 does after 30 s, and the driver's line cannot be hidden.
    from_the_drivers_ray = f" E {second.process.pid} "
    assert all(from_the_drivers_ray in line for line in second.output().splitlines()[1:] if "metrics" in line)


@pytest.mark.parametrize("part", ["gcs_server", "raylet"])
def test_a_job_saves_and_stops_when_the_head_dies(tmp_path, part):
    # However slow the save, Ray does not end the worker for the raylet's sake.
    with running_cluster(health_check_failure_threshold=1000) as cluster:
        add_node(cluster)
        with Command(tmp_path, "--address", cluster.address) as job:
            job.wait_for("step")
            causes = {
                "gcs_server": f"Ray's head at {cluster.address}",
                "raylet": f"the driver's raylet at 127.0.0.1:{cluster.head_node.node_manager_port}",
            }
            getattr(cluster.head_node, f"kill_{part}")()
            job.assert_stopped(f"the loss of {causes[part]}")
        eventually(lambda: not stat_of(job.pid_of(0)))


def test_an_address_where_nothing_listens():
    with reserved_ports(1) as (port,), pytest.raises(waypost.JobError, match=f"Ray at 127.0.0.1:{port}: .*refused"):
        elastic.run(lambda job: None, address=f"127.0.0.1:{port}")
    assert not ray.is_initialized()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"address": "ray://127.0.0.1:1"}, "workers must reach the driver"),
        ({"resources": {"disk": 1}}, "a local Ray has no disk"),
    ],
)
def test_what_ray_cannot_do_is_refused_before_it_starts(options, message):
    with pytest.raises(waypost.UsageError, match=message):
        elastic.run(lambda job: None, **options)
    assert not ray.is_initialized()


def test_a_function_that_cannot_be_pickled(tmp_path):
    lock = threading.Lock()
    with pytest.raises(waypost.UsageError, match=r"cannot be sent to the workers .*_thread\.lock"):
        elastic.run(lambda job: lock.locked())
    assert not os.listdir(tmp_path)
