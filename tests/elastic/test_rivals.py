"""Two jobs on one root. The older one's workers come and go, and none of them may take the root back."""

import os
import signal
import time

import pytest

from tests.elastic.forked import ForkedCluster
from tests.elastic.pipeline import model as staged
from tests.elastic.programs import program
from tests.elastic.training import build, trainer, wait_until
from waypost import Checkpointer, load, save
from waypost.errors import JobError
from waypost.universal_format.run_listing import read_run
from waypost.universal_format.storage import open_storage


def dawdle(*arguments):
    if arguments[-1] == "between":
        time.sleep(0.01)


def test_a_loop_gives_way_before_either_job_has_saved(forked, start, tmp_path, monkeypatch):
    root, go = tmp_path / "root", tmp_path / "go"
    old = start(trainer(10**6, dawdle), checkpoint=root, save_every=10**6, heartbeat_timeout=4)
    old.wait_for("step", step=1)
    ForkedCluster(monkeypatch)  # one serves one job

    def wait_for_the_end(job, step, moment):
        if step.number == 1:
            wait_until(go.exists)

    new = start(trainer(3, wait_for_the_end), checkpoint=root)
    with pytest.raises(JobError, match="another writer has taken over"):
        old.result()
    go.touch()
    new.result()
    assert [checkpoint.step for checkpoint in read_run(open_storage(root)).checkpoints] == [3]


@pytest.mark.parametrize("kind", ["pipeline", "restart"])
def test_a_job_that_is_taken_over_ends_and_fences_nobody(forked, start, tmp_path, kind):
    root = tmp_path / "root"
    if kind == "pipeline":
        train, options = staged.trainer(10**6, staged.Setup(2), dawdle, stages=2), {"save_every": 2}
    else:
        train, options = program("ddp", 10**6, lambda *_: time.sleep(0.01)), {"mode": "restart"}
    job = start(train, workers=2, checkpoint=root, heartbeat_timeout=4, **options)
    job.wait_for("step", step=3)
    with Checkpointer(root, {"rival": 1}, memory=False, signals=()) as rival:
        rival.claim()
        if kind == "restart":  # its snapshots do not look at the root, but the next generation claims it
            os.kill(job.pid_of(0), signal.SIGKILL)
        with pytest.raises(JobError, match="another writer has taken over"):
            job.result()
        rival.save(10**7).wait()
    assert read_run(open_storage(root)).choose().step == 10**7


def test_side_roots_readers_and_the_program_s_own_saves_end_no_job(forked, start, tmp_path):
    root, side, go = tmp_path / "root", tmp_path / "best", tmp_path / "go"

    def export(job, step, moment):
        if moment == "between" and step.number in (1, 3):
            save(side, {"best": step.number}, step.number)
        if moment == "between" and step.number == 2:
            wait_until(go.exists)
            save(root, job.state, 3)

    job = start(trainer(6, export), checkpoint=root, save_every=2)
    job.wait_for("saved", step=2)
    save(side, {"best": 2}, 2)
    with Checkpointer(root, {"model": build()[0]}, memory=False, signals=()) as reader:
        assert reader.restore(strict=False).step == 2
    go.touch()
    assert job.result().step == read_run(open_storage(root)).choose().step == 6
    assert load(side) == {"best": 3}
