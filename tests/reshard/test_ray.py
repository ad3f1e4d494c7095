"""Conversions on a Ray cluster of two nodes."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import fsspec
import pytest
import ray
import torch
from ray.cluster_utils import Cluster

import waypost
from tests.reshard.cases import assert_same_bits, checkpoint_of
from tests.reshard.conversions import assert_tidy, fail_at, files_in, read_all, read_by_its_library, saved, weights
from tests.services.ports import reserved_ports
from tests.universal_format.saving import flip_bit
from waypost.reshard.execute import ray_executor
from waypost.runtime.ray_connection import without_agents, without_api_server

REPOSITORY = Path(__file__).parents[2]
# Each worker runs this hook as it starts. It records where tasks run, and can pause one worker.
_HOOK = """
import os, time
from pathlib import Path

def install():
    from waypost.reshard.execute import tasks
    run = tasks.PartTask.run

    def watched(part, place, earlier):
        import ray
        (Path(__file__).parent / f"node-{ray.get_runtime_context().get_node_id()}").touch()
        hold = Path(__file__).parent / "hold"
        if part.number == 1 and hold.exists():
            hold.write_text(str(os.getpid()))
            hold.rename(hold.with_name("held"))
            time.sleep(60)
        return run(part, place, earlier)

    tasks.PartTask.run = watched
"""


def convert_in_a_process(*arguments):
    command = [sys.executable, "-m", "waypost.cli", "convert", *map(str, arguments)]
    return subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, timeout=200)


def test_a_local_cluster_is_started_and_stopped(tmp_path):
    expected = saved(tmp_path / "source.pt", weights())
    ended = convert_in_a_process(tmp_path / "source.pt", tmp_path / "out", "--to", "zarr", "--ray", "local", "--json")
    assert ended.returncode == 0, ended.stderr
    assert json.loads(ended.stdout)["step"] == 7
    assert_same_bits(read_by_its_library(tmp_path / "out", "zarr"), expected)


def test_an_address_where_nothing_listens(tmp_path):
    saved(tmp_path / "source.pt", weights())
    with reserved_ports(1) as (port,), pytest.raises(waypost.StorageError, match=f"Ray at 127.0.0.1:{port}: .*refused"):
        waypost.convert(tmp_path / "source.pt", tmp_path / "out", to="zarr", ray=f"127.0.0.1:{port}", timeout=20)
    assert os.listdir(tmp_path) == ["source.pt"]


@pytest.fixture(scope="module")
def watch(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("workers")).joinpath("watching.py").write_text(_HOOK)
    return folder


@pytest.fixture(scope="module")
def address(watch, s3_server):
    with pytest.MonkeyPatch.context() as patch:
        for name in os.environ.keys() - s3_server.environment().keys():
            patch.delenv(name)
        for name, value in (
            s3_server.environment() | {"PYTHONPATH": f"{REPOSITORY}:{watch}", "RAY_worker_niceness": "0"}
        ).items():
            patch.setenv(name, value)
        cluster = Cluster()
        try:
            for _ in range(2):
                with without_api_server(), without_agents(["dashboard"]):
                    cluster.add_node(num_cpus=1, object_store_memory=80 << 20, include_dashboard=False)
            patch.undo()
            yield cluster.address
        finally:
            ray.shutdown()
            cluster.shutdown()


def test_the_command_joins_a_cluster_by_its_address(tmp_path, address):
    expected = saved(tmp_path / "source.pt", weights())
    ended = convert_in_a_process(tmp_path / "source.pt", tmp_path / "out", "--to", "torch", "--ray", address)
    assert (ended.returncode, ended.stderr) == (0, "")
    assert_same_bits(read_by_its_library(tmp_path / "out", "torch"), expected)


@pytest.fixture(scope="module")
def joined(address):
    """One session for the remaining tests, so that they share its workers."""
    ray.init(address, runtime_env={"worker_process_setup_hook": "watching.install"}, log_to_driver=False)
    return address


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A source whose output has three parts."""
    path = tmp_path_factory.mktemp("large") / "source.pt"
    return path, saved(path, {"w": torch.arange(9 << 20, dtype=torch.int32)})


@pytest.mark.parametrize("to", ["deepspeed", "zarr", "sharded", "torch"])
def test_the_bytes_are_those_of_one_process(tmp_path, joined, watch, monkeypatch, to):
    monkeypatch.setattr(ray_executor, "_BATCH_TASKS", 8)
    for name, cluster in (("alone", None), ("spread", joined)):
        waypost.convert(checkpoint_of("ds_zero2_bf16"), tmp_path / name, to=to, ray=cluster)
    alone, spread = files_in(tmp_path / "alone"), files_in(tmp_path / "spread")
    assert alone.keys() == spread.keys()
    # These files hold a new run's id and the time, so their bytes differ.
    assert [name for name in alone if alone[name] != spread[name] and not name.startswith("log/")] == [
        name for name in alone if name.endswith("manifest.json")
    ]
    if to == "deepspeed":
        assert len(list(watch.glob("node-*"))) == 2


def test_a_killed_workers_parts_go_to_another(tmp_path, joined, watch, large, monkeypatch):
    def kill():
        for _ in range(6000):
            if (watch / "held").exists():
                killed.append(int((watch / "held").read_text()))
                return os.kill(killed[0], signal.SIGKILL)
            time.sleep(0.01)

    killed = []
    monkeypatch.setattr(ray_executor, "_BATCH_TASKS", 1)
    (watch / "hold").touch()
    (killer := threading.Thread(target=kill, daemon=True)).start()
    waypost.convert(large[0], tmp_path / "out", to="torch", ray=joined)
    killer.join()
    assert killed
    assert_same_bits(read_by_its_library(tmp_path / "out", "torch"), large[1])
    assert_tidy(tmp_path)


def test_a_cluster_carries_on_an_upload_that_one_process_began(joined, large, s3_root, s3_server):
    fail_at("write_part", large[0], f"{s3_root}/out", skipped=1, to="sharded")
    assert waypost.convert(large[0], f"{s3_root}/out", to="sharded", ray=joined).resumed_bytes == 16 << 20
    assert_same_bits(read_all(f"{s3_root}/out"), large[1])
    assert s3_server.uploads(s3_root) == []


def test_a_workers_finding_reaches_the_user(tmp_path, joined):
    saved(source := tmp_path / "source.pt", weights())
    flip_bit(source, 4000)
    with pytest.raises(waypost.CorruptError, match=r"source\.pt is damaged"):
        waypost.convert(source, tmp_path / "out", to="zarr", ray=joined)
    assert os.listdir(tmp_path) == ["source.pt"]


def test_a_source_that_workers_cannot_see_is_explained(tmp_path, joined):
    saved(tmp_path / "source.pt", weights())
    fsspec.filesystem("memory").put(str(tmp_path / "source.pt"), f"{tmp_path}/source.pt")
    with pytest.raises(waypost.StorageError, match=r"cannot read the source.*file system that all nodes share"):
        waypost.convert(f"memory://{tmp_path}/source.pt", tmp_path / "out", to="zarr", ray=joined)
