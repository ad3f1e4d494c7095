"""With commands that the drill really starts and kills."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import waypost
from tests.cli.calling import failure, invoke
from waypost import elastic
from waypost.drill import folder, runs, verdict
from waypost.drill.agent.roots import RootRedirect
from waypost.universal_format.run_log import EpochWriter
from waypost.universal_format.storage import open_storage, redirect

REPOSITORY = Path(__file__).parents[2]
# Like a rank of torchrun, this child has a session of its own. It has also lost its parent.
STRAY = '(setsid sleep 600 & echo $! >> "$0"); exec "$@"'


def alive(file):
    return [pid for pid in file.read_text().split() if os.path.exists(f"/proc/{pid}")]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def drilled(*arguments):
    return json.loads(invoke("drill", "--json", *arguments, status=1).stdout)


def test_no_process_outlives_a_command_that_ends(tmp_path):
    found = drilled("--timeout", 120, "--", "sh", "-c", STRAY, pids := tmp_path / "pids", "true")
    assert found["verdict"] == "inconclusive" and "ended after 0" in found["summary"]
    assert pids.read_text() and not alive(pids)


def test_no_process_outlives_a_command_that_hangs(tmp_path, monkeypatch):
    pids = tmp_path / "pids"
    # The drill's first look waits for the stray process, which a busy machine may start only after the deadline.
    monkeypatch.setattr(runs, "sleep", lambda _: wait_until(lambda: pids.exists() and alive(pids)))
    found = drilled("--timeout", 1, "--", "sh", "-c", STRAY, pids, "sleep", 600)
    assert found["verdict"] == "inconclusive" and "went 1 s with no" in found["summary"]
    assert pids.read_text() and not alive(pids)


def test_a_command_that_fails_by_itself_is_shown():
    found = drilled("--", "sh", "-c", "echo no data >&2; exit 3")
    assert (found["verdict"], found["output"]) == ("inconclusive", ["no data"]) and "status 3" in found["summary"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_a_drill_that_is_killed(tmp_path, number):
    pids = tmp_path / "pids"
    command = [sys.executable, "-m", "waypost.cli", "drill", "--scratch", tmp_path, "--"]
    with subprocess.Popen([*command, "sh", "-c", STRAY, pids, "sleep", "600"], cwd=REPOSITORY) as process:
        try:
            wait_until(lambda: pids.exists() and alive(pids))
            assert "libtorch" not in Path(f"/proc/{process.pid}/maps").read_text()
            process.send_signal(number)
            process.wait(120)
        finally:
            process.kill()
    wait_until(lambda: not alive(pids))
    assert number == signal.SIGKILL or list(tmp_path.iterdir()) == [pids]


def test_a_script_cannot_delete_its_real_root_or_reach_it_with_another_environment(tmp_path):
    waypost.save(root := tmp_path / "out" / "run", {"step": 1}, 1)
    (junk := tmp_path / "junk").mkdir()
    files = sorted(root.rglob("*"))
    clearing = "import shutil, sys, waypost\nfor folder in sys.argv[1:]: shutil.rmtree(folder, ignore_errors=True)"
    found = drilled("--", sys.executable, "-c", clearing, junk, root.parent)
    assert found["verdict"] == "inconclusive" and f"deletes {root.parent}, which has a real run" in found["output"][-1]
    assert not junk.exists()

    claiming = "import sys, waypost.universal_format.run_log as log, waypost.universal_format.storage as s\n"
    claiming += "log.EpochWriter(s.open_storage(sys.argv[1]))"
    launcher = ["sh", "-c", 'env -u WAYPOST_DRILL "$@"; exit', "sh"]
    assert "only a Checkpointer" in drilled("--", *launcher, sys.executable, "-c", claiming, root)["output"][-1]
    assert sorted(root.rglob("*")) == files


def test_mistakes_in_the_arguments(tmp_path):
    assert "is not a command" in failure("drill", "--", tmp_path / "train.py", status=2)
    assert "less than --checkpoints" in failure("drill", "--kill-after", 6, "--", "true", status=2)
    assert "another --scratch" in failure("drill", "--scratch", tmp_path / "none", "--", "true", status=2)
    assert "finite" in failure("drill", "--atol", "inf", "--", "true", status=2)


def test_a_process_on_another_machine_than_its_drill_is_refused(tmp_path):
    environment = os.environ | {folder.VARIABLE: str(tmp_path / "drill")}
    ended = subprocess.run(
        [sys.executable, "-c", "import waypost"], env=environment, cwd=REPOSITORY, capture_output=True
    )
    assert ended.returncode == 1 and b"runs on one machine" in ended.stderr


def test_what_a_drill_cannot_redirect_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(redirect, "active", RootRedirect(tmp_path / "drill"))
    for name in (folder.REDIRECTED, folder.OPENED):
        (tmp_path / "drill" / name).mkdir(parents=True)
    with pytest.raises(waypost.UsageError, match="only a Checkpointer"):
        EpochWriter(open_storage(tmp_path / "run"))
    with pytest.raises(waypost.UsageError, match="elastic job"):
        elastic.run(print, workers=1, checkpoint=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_command_that_would_start_the_script_elsewhere_is_refused_before_it_runs(tmp_path):
    (sbatch := tmp_path / "sbatch").write_text(f"#!/bin/sh\ntouch {tmp_path}/submitted\n")
    sbatch.chmod(0o755)
    with pytest.raises(waypost.UsageError, match="sbatch would start the script outside the drill"):
        verdict.drill(verdict.DrillOptions(command=[str(sbatch), "job.sh"]), print)
    assert not (tmp_path / "submitted").exists()
