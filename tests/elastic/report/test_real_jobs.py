"""Reports on real jobs of each kind, against what was done to them."""

import time

import pytest
import torch
import torch.distributed as dist

import waypost
from tests.cli.calling import report
from tests.elastic import programs, training
from tests.elastic.pipeline import model
from tests.elastic.report.pages import reported
from waypost import elastic

SLOW_SECONDS = 0.05


def checked_report(result, folder):
    figures, page = reported(result.event_log.parent.name, folder)
    assert (figures["outcome"], figures["step"], figures["unreadable_lines"]) == ("finished", result.step, 0)
    assert sum(figures["seconds"].values()) == pytest.approx(result.events[-1]["time"] - result.events[0]["time"])
    assert min(figures["seconds"].values()) >= 0
    assert (sum(figures["failures"].values()), figures["recoveries"]) == (1, 1)
    assert {"loss", "failure", "recovery"} <= {*page.labels}
    return figures, page


class SlowToSave:
    def state_dict(self):
        time.sleep(SLOW_SECONDS)
        return {}

    def load_state_dict(self, state):
        pass


def test_a_loop(forked, tmp_path):
    def train(job):
        job.track(slow=SlowToSave())
        return training.trainer(8, training.signalling((1, 5, "backward")))(job)

    model.without_replacements(forked, 2)
    result = elastic.run(train, workers=(1, 2), checkpoint=tmp_path / "root", save_every=4)
    figures, page = checked_report(result, tmp_path)
    assert reported(tmp_path / "root", tmp_path)[0] == figures
    assert figures["checkpoints"] == {"memory": 0, "peer": 0, "disk": 0, "root": 2}
    assert figures["seconds"]["stall"] >= 2 * SLOW_SECONDS
    assert (figures["redone_steps"], figures["saved_step"]) == (0, 8)
    [(_, step, _, lost, _, cause)] = page.rows("Recoveries")
    assert (step, lost) == ("5", "0") and "is lost" in cause
    assert "to 1" in page.labels and [label[:8] for label in page.labels if label[:7] == "worker "] == [
        "worker 0",
        "worker 1",
    ]


def test_a_program_in_restart_mode(forked, tmp_path):
    disturb = programs.signalling(tmp_path, (1, 4, "forward"))

    def train(job):
        with waypost.Checkpointer(job.checkpoint, {"weight": torch.ones(4), "slow": SlowToSave()}) as checkpointer:
            for step in range(checkpointer.restore().step, 6):
                dist.barrier()
                disturb(job, step, "forward")
                dist.barrier()
                if (step + 1) % 3:
                    checkpointer.should_stop(step + 1)
                else:
                    checkpointer.snapshot(step + 1, metrics={"loss": 1 / step}, block=True).wait()
            checkpointer.save(6)

    result = elastic.run(train, mode="restart", workers=2, checkpoint=tmp_path / "root")
    figures, page = checked_report(result, tmp_path)
    # The survivor may have saved its snapshot while it waited.
    saves = len(report("ls", tmp_path / "root")["checkpoints"])
    assert (figures["snapshots"], figures["saves"], figures["redone_steps"]) == (2, saves, 1)
    assert figures["metrics"] == {"loss": 0.2}
    assert figures["seconds"]["stall"] >= 3 * SLOW_SECONDS
    assert {("memory", "3", "2"), ("root", str(saves), "0")} <= {*map(tuple, page.rows("Checkpoints"))}
    assert page.rows("Recoveries")[0][3:5] == ["1", "memory"]


def test_a_pipeline(forked, tmp_path):
    train = model.trainer(5, model.Setup(3), model.killing(tmp_path, (3, "start", [1])), stages=3)
    result = elastic.run(train, workers=3, recovery="stale")
    figures, page = checked_report(result, tmp_path)
    assert (figures["inexact_recoveries"], figures["redone_steps"]) == (1, 0)
    assert figures["checkpoints"]["memory"] >= 3
    assert "stale" in page.rows("Recoveries")[0][4]
    assert "inexact recovery" in page.labels and any(label.startswith("worker 3, stage 1") for label in page.labels)
