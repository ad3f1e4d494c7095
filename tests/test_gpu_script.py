"""scripts/test-gpu: its refusals, its budgets and its table."""

import os
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest

from scripts.benchmarks import gpu
from scripts.gpu_run import table, wheels
from scripts.gpu_run.parts import REPOSITORY, Outcome, Parts
from tests.checkpoint.faults import wait_until
from tests.ranks import run_ranks
from tests.simulated import device
from waypost.checkpoint.device import streams

CHECKS = """
import os, signal, subprocess
import pytest

pytestmark = pytest.mark.parametrize("hardware", ["cpu"])

def test_one_passes(hardware): pass
def test_one_fails(hardware): raise OSError("no luck")
def test_one_is_skipped(hardware): pytest.skip("needs 2 GPUs")
@pytest.mark.xfail
def test_one_may_fail(hardware): raise OSError("no luck")
def test_one_crashes(hardware):
    print("child", subprocess.Popen(["sleep", "600"], process_group=0).pid, flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
def test_one_is_not_reached(hardware): pass
"""


def script(tmp_path, *arguments):
    command = [REPOSITORY / "scripts/test-gpu", "--logs", tmp_path, *arguments]
    environment = os.environ | {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


def test_it_refuses_without_a_gpu(tmp_path):
    done = script(tmp_path)
    assert (done.returncode, done.stdout) == (1, "")
    assert "finds no GPU; --device cpu" in done.stderr


def test_a_rehearsal_measures_everything_and_says_that_it_is_one(tmp_path):
    done = script(tmp_path, "--device", "simulated", "--parts", "speed")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.endswith(text := (tmp_path / "table.txt").read_text())
    assert "THIS IS NO GPU RUN" in text
    assert text.count("target") == text.count("  not judged") == 9


def test_every_check_gets_a_line_however_its_part_ends(tmp_path):
    (tmp_path / "test_some.py").write_text(CHECKS)
    command = ["pytest", "-s", "-p", "scripts.gpu_run.recording", str(tmp_path / "test_some.py")]
    rows = table.checks("some", Parts(tmp_path, tmp_path, [REPOSITORY], "cpu").run("some", command, 200))
    assert [(row.label, row.result, row.is_bad) for row in rows] == [
        ("one passes", "passed", False),
        ("one fails", "FAILED", True),
        ("one is skipped", "skipped", False),
        ("one may fail", "failed (optional)", False),
        ("one crashes", "UNFINISHED", True),
        ("one is not reached", "UNFINISHED", True),
    ]
    assert [row.detail for row in rows[1:3]] == ["no luck", "needs 2 GPUs"]
    child = (tmp_path / "some.log").read_text().rpartition("child ")[2].split()[0]
    wait_until(lambda: not is_running(child))


def test_a_part_that_hangs_is_stopped_and_counts_as_failed(tmp_path):
    (tmp_path / "hanging.py").write_text("import time; time.sleep(600)")
    outcome = Parts(tmp_path, tmp_path, [tmp_path], "cpu").run("slow", ["hanging"], 1)
    assert outcome == Outcome([], "was stopped after 1 s; see slow.log")
    assert [row.result for row in table.checks("slow", outcome)] == ["FAILED"]


def test_figures_are_held_to_their_targets():
    rows = table.figures({"dcp_stall": 0.2, "first_stall": 0.1, "stall": 0.011, "to_host": 0.9, "staging": 1}, True)
    found = {row.label.strip(): row.result for row in rows}
    assert found["as a share of DCP's steady stall"] == found["staging, as a share of that speed"] == "met"
    assert (found["as a share of DCP's"], found["extra device memory, saving"]) == ("MISSED", "NOT MEASURED")


@pytest.mark.parametrize(
    ("room", "blocks", "words"),
    [
        ((80e9, 64e9, 120e9), 30, None),
        ((16e9, 64e9, 120e9), 14, "GPU's free memory, so a smaller model"),
        ((80e9, 64e6, 120e9), 0, "--shm-size), so nothing was measured"),
    ],
)
def test_a_small_machine_is_told_what_it_lacks(room, blocks, words):
    found, notes = gpu.size_for("cuda", *room)
    assert (found, [words in note for note in notes]) == (blocks, [True] if words else [])


def test_wheels_are_unpacked_or_refused_by_name(tmp_path):
    with pytest.raises(SystemExit, match="has no wheels"):
        wheels.unpack(tmp_path, tmp_path / "site")
    with zipfile.ZipFile(tmp_path / "one.whl", "w") as wheel:
        wheel.writestr("one/__init__.py", "")
    assert (wheels.unpack(tmp_path, tmp_path / "site") / "one/__init__.py").exists()
    (tmp_path / "two.whl").write_text("cut short")
    with pytest.raises(SystemExit, match=r"two\.whl is damaged"):
        wheels.unpack(tmp_path, tmp_path / "site")


def measure_with_slow_pinning(rank, folder):
    device.install()
    real, os.environ["WAYPOST_TEST_RECORDS"] = streams.pin, str(folder / "records")
    streams.pin = lambda *arguments: time.sleep(3) or real(*arguments)
    gpu.snapshots(gpu.Trainer("simulated", 2), folder / "roots", str(folder))


def test_snapshots_are_measured_where_a_slot_takes_longer_to_make_than_a_step(tmp_path):
    run_ranks(0, measure_with_slow_pinning, tmp_path)
    assert '"stall"' in (tmp_path / "records").read_text()
