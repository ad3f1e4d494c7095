"""The doctor, on a disk and on S3. Sizes are chosen against what the machine really has."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.cli.calling import failure, invoke, report, rows
from tests.universal_format.saving import Job
from waypost.checkpoint.levels.node_store import NodeStore
from waypost.checkpoint.reports import MEMORY
from waypost.doctor.checks import check_grace
from waypost.doctor.store import Speed
from waypost.runtime import memory
from waypost.universal_format.storage import open_storage

SMALL = ("--sample", "1MB")


def findings(*arguments, status=0):
    """By check, the worst finding of each."""
    found = report("doctor", *arguments, *SMALL, status=status)["findings"]
    assert all(bool(one["fix"]) == (one["status"] != "ok") for one in found)
    order = ["ok", "skipped", "warning", "problem"]
    return {one["check"]: one for one in sorted(found, key=lambda one: order.index(one["status"]))}


def problems(found):
    return {check for check, one in found.items() if one["status"] == "problem"}


def files(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_a_live_run_is_measured_and_left_as_it_was(tmp_path):
    job = Job(tmp_path / "run")
    saved = job.save(10)
    before = files(tmp_path)
    found = report("doctor", tmp_path / "run", "--grace", 600, "--local-dir", tmp_path / "not/yet", *SMALL)
    assert files(tmp_path) == before
    assert found["nbytes"] == saved.nbytes and found["speed"]["sample_bytes"] == 10**6 and found["save_seconds"] > 0
    passed = {one["check"] for one in found["findings"] if one["status"] == "ok"}
    assert passed >= {"root", "shared memory", "memory limit", "disk space", "local disk", "local disk speed"}
    assert passed >= {"commit protocol", "store speed", "grace time"}
    job.save(20)  # a fenced writer would raise
    assert [found["step"] for found in report("ls", tmp_path / "run")["checkpoints"]] == [10, 20]


def test_a_state_that_fits_nowhere_gets_a_fix_for_each_place(tmp_path):
    arguments = (tmp_path / "new/run", "--size", "9000TB", "--grace", 1, "--keep", 3, "--local-dir", tmp_path)
    found = findings(*arguments, status=1)
    assert problems(found) == {"shared memory", "memory limit", "local disk", "disk space", "grace time"}
    assert "4 checkpoints take 36000.0 TB" in found["disk space"]["message"]
    shown = rows(invoke("doctor", *arguments, *SMALL, status=1))
    at = next(number for number, row in enumerate(shown) if row.startswith("problem shared memory /dev/shm has"))
    assert shown[at + 1].startswith("fix: enlarge it (docker run --shm-size")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("size", "nodes", "status"),
    [("240MB", 1, "ok"), ("260MB", 1, "warning"), ("510MB", 1, "problem"), ("990MB", 5, "ok"), ("1.1GB", 5, "warning")],
)
def test_slots_and_their_parity_are_held_against_the_cgroup(tmp_path, monkeypatch, size, nodes, status):
    (tmp_path / "self").mkdir()
    limits = {"memory.max": "3000000000", "memory.current": "2000000000", "self/cgroup": "0::/"}
    for name, text in (limits | {"memory.stat": "active_file 0\ninactive_file 0"}).items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_machine_headroom", list)
    monkeypatch.setattr(memory, "PROC", tmp_path)
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    found = findings("--size", size, "--nodes", nodes, "--staging-dir", tmp_path, status=int(status == "problem"))
    assert found["memory limit"]["status"] == status and found["root"]["status"] == "skipped"
    assert "1.0 GB is left of the cgroup's limit of 3.0 GB" in found["memory limit"]["message"]


def test_what_ended_jobs_hold_and_a_folder_that_is_not_private_are_named(tmp_path):
    def messages(status):
        return [one["message"] for one in report("doctor", "--staging-dir", tmp_path, status=status)["findings"]]

    lease = NodeStore.of(MEMORY, str(tmp_path), open_storage(tmp_path / "other"), None).new_folder()
    lease.put("buffer", bytes(5000))
    assert not any("have ended" in message for message in messages(0))
    lease.release()
    assert f"jobs that have ended hold 5.0 kB in {tmp_path}" in messages(0)
    (home := tmp_path / f"waypost-{os.geteuid()}").chmod(0o755)
    assert f"{home} is not a private folder of this user" in messages(1)


@pytest.mark.parametrize(("grace", "status"), [(22, "ok"), (21, "warning"), (11, "warning"), (10, "problem")])
def test_the_grace_time_must_hold_a_pending_save_too(grace, status):
    root, local = Speed(1, 100e6, 1, 0.1), Speed(1, 1e9, 1, 0)
    found = check_grace(grace, 10**9, 1, root, local)
    assert found.status == status and "about 11.0 s" in found.message
    assert status == "ok" or "22 s" in found.fix
    assert ("local disk, which it reaches in 1.0 s" in found.message) == (status == "problem")


def test_mistakes_and_roots_that_cannot_serve(tmp_path):
    saved = Job(tmp_path / "run").save(1)
    assert "such as 512MB" in failure("doctor", "--size", "big", status=2)
    assert "give one" in failure("doctor", "--grace", 5, status=2)
    assert "positive" in failure("doctor", tmp_path, "--grace", 0, status=2)
    assert "needs --size" in failure("doctor", tmp_path / "new", "--grace", 5, status=2)
    assert "single checkpoint" in failure("doctor", tmp_path / "run" / saved.path, status=2)
    assert "not a run's root" in findings(tmp_path / "run/checkpoints", status=1)["root"]["message"]
    (tmp_path / "file").touch()
    found = findings(tmp_path / "file/run", "--staging-dir", tmp_path / "file", "--grace", 5, status=1)
    assert problems(found) == {"root", "shared memory"} and found["grace time"]["status"] == "skipped"
    found = findings("nowhere://bucket/run", status=1)
    assert "Protocol not known" in found["root"]["message"] and "shared memory" in found
    assert "ends with its process" in findings("memory://run", status=1)["root"]["message"]
    shutil.rmtree(tmp_path / "run/log")
    assert "log is missing" in findings(tmp_path / "run", status=1)["root"]["message"]


def test_a_live_run_on_s3_is_left_as_it_was(s3_server, s3_root, s3_proxy):
    job = Job(s3_root)
    job.save(10)
    before, asked = s3_server.keys(s3_root), len(s3_proxy.requests)
    found = report("doctor", s3_root, "--size", "2MB", "--grace", 600)
    assert found["speed"]["sample_bytes"] == 2 * 10**6
    assert s3_server.keys(s3_root) == before and not s3_server.uploads(s3_root)
    changes = [line for line in s3_proxy.requests[asked:] if not line.startswith("GET") and "?delete" not in line]
    assert changes and all("/.waypost-doctor-" in line for line in changes)
    job.save(20)


@pytest.mark.parametrize(
    ("fault", "match", "words"),
    [
        ("unconditional", "PUT", "cannot create a file exclusively"),
        ("501", "PUT .*tmp$", "cannot create a file exclusively"),
        ("unconditional", "PUT .*race-1$", "8 of 8 racing creates"),
    ],
)
def test_a_store_without_exclusive_create_is_found_out(s3_server, s3_root, s3_proxy, fault, match, words):
    s3_proxy.inject(fault, match=match)
    found = findings(s3_root, status=1)
    assert problems(found) == {"commit protocol"} and found["store speed"]["status"] == "ok"
    assert words in found["commit protocol"]["message"] and "single_writer=True" in found["commit protocol"]["fix"]
    if fault == "501":
        assert findings(s3_root, "--single-writer")["commit protocol"]["status"] == "warning"
    assert s3_server.keys(s3_root) == []


def test_a_store_that_is_stale_refuses_or_is_down(s3_server, s3_root, s3_proxy):
    empty = b"<ListBucketResult><IsTruncated>false</IsTruncated></ListBucketResult>"
    s3_proxy.inject("reply", match="GET .*list-type.*doctor", times=2, body=empty)
    assert "is not listed" in findings(s3_root, status=1)["commit protocol"]["message"]
    s3_proxy.inject("501", match="PUT")
    assert problems(findings(s3_root, status=1)) == {"store"}
    assert s3_server.keys(s3_root) == []
    s3_proxy.clear()
    s3_proxy.inject("501", match=r"POST .*\?delete")
    found = findings(s3_root, status=1)
    (left,) = {key.partition("/")[0] for key in s3_server.keys(s3_root)}
    assert problems(found) == {"deleting"} and left in found["deleting"]["message"]
    s3_proxy.clear()
    assert left in findings(s3_root)["root"]["message"]
    with s3_proxy.outage():
        found = findings(s3_root, "--timeout", 1, status=1)
    assert "no progress for 1 s" in found["root"]["message"] and "memory limit" in found


def test_sigterm_leaves_nothing_behind_and_torch_is_not_imported(s3_server, s3_root, s3_proxy, monkeypatch):
    arrived, released, rule_for = threading.Event(), threading.Event(), s3_proxy.rule_for

    def hold_the_read(line, headers):
        if line.startswith("GET") and "/sample-" in line:
            arrived.set()
            released.wait(120)
        return rule_for(line, headers)

    monkeypatch.setattr(s3_proxy, "rule_for", hold_the_read)
    command = [sys.executable, "-m", "waypost.cli", "doctor", s3_root, *SMALL, "--timeout", "120"]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2]) as process:
        try:
            assert arrived.wait(120) and s3_server.keys(s3_root)
            assert "libtorch" not in Path(f"/proc/{process.pid}/maps").read_text()
            process.terminate()
            assert process.wait(120) == 128 + signal.SIGTERM
        finally:
            process.kill()
            released.set()
    assert s3_server.keys(s3_root) == []
