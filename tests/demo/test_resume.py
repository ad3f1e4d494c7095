import math
import signal
from pathlib import Path
from unittest import mock

import pytest

import waypost
from tests.checkpoint.faults import LocalRoot, steps_in
from tests.cli.calling import invoke
from waypost.demo import resume, run_demo
from waypost.demo.resume import KILL_AT, SAVE_EVERY, STEPS, JobOutcome, find_faults


@pytest.mark.timeout(900)  # three jobs, on cores that other tests share
def test_the_demo_survives_its_kill(tmp_path, capfd, monkeypatch):
    assert resume.run_act in waypost.demo.ACTS
    monkeypatch.setattr(waypost.demo, "ACTS", [resume.run_act])
    with mock.patch.object(resume, "run_job", wraps=resume.run_job) as run_job:
        status = run_demo(tmp_path / "run")
    printed = capfd.readouterr()
    assert status == 0, printed.out + printed.err

    lines = printed.out.splitlines()
    [left] = [line for line in lines if f"Left in step-{KILL_AT:08d}" in line]
    assert "safetensors" in left
    assert "manifest" not in left
    rows = {int(cells[0]): cells[1:] for line in lines if (cells := line.split()) and cells[0].isdigit()}
    assert float(rows[STEPS][0]) < float(rows[1][0]) - 2
    timed = {step for step, cells in rows.items() if cells[-1] == "ms"}
    assert timed == {*range(SAVE_EVERY, STEPS + 1, SAVE_EVERY)} - {KILL_AT}
    assert f"restored step {KILL_AT} from memory" in printed.out
    assert steps_in(LocalRoot(tmp_path)) == [KILL_AT, KILL_AT + SAVE_EVERY, STEPS]
    assert not Path(run_job.call_args.kwargs["staging_dir"]).exists()
    with waypost.open(tmp_path / "run") as checkpoint:
        assert checkpoint.step == STEPS


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_demo_that_is_told_to_end_leaves_nothing_behind(monkeypatch, number):
    folders = []

    def act(demo):
        folders.extend([demo.root, demo.scratch])
        assert signal.getsignal(number) != signal.SIG_DFL
        signal.raise_signal(number)

    monkeypatch.setattr(waypost.demo, "ACTS", [act])
    previous = signal.signal(number, signal.SIG_DFL)  # nohup ignores one
    try:
        invoke("demo", status=128 + number)
    finally:
        signal.signal(number, previous)
    assert [folder.exists() for folder in folders] == [False, False]


@pytest.mark.parametrize("root", [".", "mine"])
def test_a_root_that_is_in_use_is_refused(tmp_path, root):
    (tmp_path / "mine").write_text("precious")
    with pytest.raises(waypost.UsageError, match="new or empty folder"):
        run_demo(tmp_path / root)
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]


def faults_with(*, last_loss=1.0, step=KILL_AT, level="memory", finished=True):
    losses = dict.fromkeys(range(1, STEPS + 1), 1.0)
    killed = JobOutcome(losses=losses, killed_writing="run/checkpoints/attempt")
    resumed = JobOutcome({"step": step, "level": level}, {**losses, STEPS: last_loss})
    resumed.committed = {KILL_AT: "run/checkpoints/again"} if finished else {}
    return find_faults(JobOutcome(losses=losses), killed, resumed)


def test_rounding_is_no_fault():
    assert faults_with(last_loss=1.000001) == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"last_loss": 1.001}, f"at step {STEPS}"),
        ({"last_loss": math.nan}, f"at step {STEPS}"),
        ({"step": 0}, "did not resume"),
        ({"level": "root"}, "not from memory"),
        ({"finished": False}, "did not finish"),
    ],
)
def test_a_bad_resume_is_a_fault(change, message):
    [fault] = faults_with(**change)
    assert message in fault
