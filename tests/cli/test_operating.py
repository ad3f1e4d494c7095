"""`save`, `stop`, `undrain`, and what `status` says is at risk, with forked workers."""

import os
import signal
import time

import pytest
import torch

import waypost
from tests.cli.calling import failure, invoke, report, rows
from tests.elastic import conftest, programs
from tests.elastic.clusters import assert_saved_undisturbed
from tests.elastic.controller.scripted import Script
from tests.elastic.jobs import PATIENCE
from tests.elastic.modes import each_mode, endless, job_of
from tests.elastic.training import wait_until
from waypost import elastic
from waypost.elastic.protocol import messages
from waypost.errors import JobStoppedError

forked, start, waypost_home = conftest.forked, conftest.start, conftest.waypost_home


def saved_steps(root):
    return [found["step"] for found in report("ls", root)["checkpoints"]]


@each_mode
def test_save_and_stop_say_which_step_the_root_has(forked, start, tmp_path, mode):
    (train, options), root = endless(mode), tmp_path / "root"
    job = start(train, checkpoint=root, **options, **{} if mode == "restart" else {"save_every": 10**6})
    job.wait_for("snapshot" if mode == "restart" else "step", 3)
    before = report("status")["step"]
    saved = report("save")["durable_step"]
    assert before <= saved and saved in saved_steps(root)
    job.wait_for("step", step=saved + 1)
    assert len(job.events("formed")) == 1 or job.events("worker late")
    assert ("replica 1 worker(s) 0, 1" in rows(invoke("status"))) == (mode == "replicas")

    (shown,) = rows(invoke("stop"))
    assert "is running" in failure("status")
    with pytest.raises(JobStoppedError, match="stopped by `waypost stop`"):
        job.result()
    step = job.events("step")[-1]["step"] + 1
    assert shown == f"job {job.name} has stopped at step {step}; step {step} is saved" and step > saved
    assert saved_steps(root)[-1] == step
    if mode == "loop":
        assert_saved_undisturbed(root, step)


def test_a_program_that_takes_no_snapshots_is_paused_to_save(forked, start, tmp_path):
    def train(job):
        state = {"count": torch.zeros(())}
        with waypost.Checkpointer(job.checkpoint, state) as checkpointer:
            for step in range(checkpointer.restore().step + 1, 10**6):
                state["count"] += 1
                time.sleep(0.05)
                checkpointer.should_stop(step)

    job = start(train, mode="restart", checkpoint=tmp_path / "root")
    job.wait_for("step", 2)
    saved = report("save")["durable_step"]
    assert waypost.load(tmp_path / "root")["count"] == saved >= 2
    job.wait_for("step", step=saved)
    assert report("stop")["durable_step"] > saved


def test_a_wait_that_runs_out_says_what_the_root_has_and_the_order_stands(forked, start, tmp_path):
    go = tmp_path / "go"
    train, options = job_of("loop", 10**6, lambda _, done: done == 3 and wait_until(go.exists))
    job = start(train, checkpoint=tmp_path / "root", save_every=2, **options)
    job.wait_for("saved", step=2)
    job.wait_for("step", step=2)
    assert "still to save as soon as it can; it is at step 3, and step 2 is saved" in failure("save", "--timeout", 1)
    shown = report("status")
    assert shown["last_step_age_seconds"] > 0.5 and shown["steps_lost_if_all_die"] == 1
    assert "still stopping; it is at step 3, and step 2 is saved" in failure("stop", "--timeout", 1)
    go.touch()
    with pytest.raises(JobStoppedError, match="step 4 is saved"):
        job.result()


def test_a_save_that_fails_is_reported(forked, start, tmp_path):
    (train, options), root = endless("loop"), tmp_path / "root"
    job = start(train, checkpoint=root, save_every=10**6, **options)
    job.wait_for("step", 2)
    (root / "checkpoints").touch()
    assert "nothing is saved" in failure("save")
    assert job.events("save failed") and not job.events("saved")


def test_a_job_without_a_root_cannot_save_and_says_so_when_stopped(forked, start):
    job = start(endless("loop")[0])
    job.wait_for("step")
    assert "without checkpoint=" in failure("save", status=2)
    shown = " ".join(rows(invoke("status")))
    assert "and the job fails, as it has no checkpoint= if the driver died the same" in shown
    assert rows(invoke("stop"))[0].endswith("; nothing is saved")


def test_undraining_the_only_node_loses_nothing(forked, start):
    forked.nodes = {"node-a": 1}
    job = start(endless("loop")[0])
    job.wait_for("step")
    assert "no node that is drained" in failure("undrain", "node-a", status=2)
    invoke("drain", "node-a")
    step = job.wait_for("waiting")["step"]
    assert "none of the job's drained nodes" in failure("undrain", "node-b", status=2)
    assert rows(invoke("undrain", "node-a")) == [f"job {job.name} may use node node-a again"]
    job.wait_for("step", step=step)
    assert report("status")["draining"] == [] and len(job.events("worker started")) == 1

    forked.drain_node("node-a")
    job.wait_for("draining", 2)
    assert "it is Ray that drains" in failure("undrain", "node-a", status=2)
    invoke("stop")


def test_a_node_that_was_left_is_used_again_once_undrained(forked, start):
    forked.nodes = {"node-a": 1, "node-b": 1}
    job = start(endless("loop")[0], workers=(1, 2))
    job.wait_for("step", workers=2)
    invoke("drain", "node-b")
    job.wait_for("worker retired", node="node-b")
    invoke("undrain", "127.0.0.1")
    job.wait_for("worker started", 2, node="node-b")
    invoke("stop")


def test_the_replica_of_a_silent_worker_is_not_counted_on(forked, start, tmp_path):
    forked.nodes = {"node-a": 1, "node-b": 1}
    train, options = job_of("loop", 10**6, lambda _, done: done == 3 and wait_until((tmp_path / "go").exists))
    job = start(train, workers=2, heartbeat_timeout=PATIENCE, **options)
    job.wait_for("step", step=2)
    os.kill(job.pid_of(1), signal.SIGSTOP)

    def with_one_silent():
        shown = report("status")
        return [bool(worker["silent_seconds"]) for worker in shown["workers"]] == [False, True] and shown

    shown = job.until(with_one_silent)
    assert shown["steps_lost_if_node_dies"] == {
        worker["node"]: 3 * (not worker["worker"]) for worker in shown["workers"]
    }
    assert any(row.startswith("1 ") and "silent for" in row for row in rows(invoke("status")))
    os.kill(job.pid_of(1), signal.SIGCONT)
    (tmp_path / "go").touch()
    invoke("stop")


def test_a_late_worker_is_shown(forked, start):
    job = start(endless("loop")[0], workers=2, heartbeat_timeout=PATIENCE)
    job.wait_for("step", 10, workers=2)
    os.kill(job.pid_of(1), signal.SIGSTOP)
    job.until(
        lambda: {"silent worker(s) 1", "late worker(s) 1; the others go on meanwhile"} <= {*rows(invoke("status"))}
    )
    os.kill(job.pid_of(1), signal.SIGCONT)
    invoke("stop")


@pytest.mark.parametrize("nodes", [1, 2])
def test_in_restart_mode_the_steps_at_risk_are_those_that_a_loss_then_costs(forked, start, tmp_path, nodes):
    forked.nodes = {"node-a": 2} if nodes == 1 else {"node-a": 1, "node-b": 1}

    def train(job):
        state = {"count": torch.zeros(1000)}
        with waypost.Checkpointer(job.checkpoint, state) as checkpointer:
            for step in range(checkpointer.restore().step + 1, 8):
                state["count"] += 1
                if step == 2:
                    checkpointer.save(step).wait()
                elif step == 5:
                    checkpointer.snapshot(step, block=True).wait()
                checkpointer.should_stop(step)
            while programs.generation() == 1:
                time.sleep(0.05)

    job = start(train, mode="restart", workers=2, checkpoint=tmp_path / "root")
    job.wait_for("step", step=6)
    job.wait_for("snapshot")
    shown = report("status")
    assert (shown["snapshot_step"], shown["steps_lost_if_worker_dies"], shown["steps_lost_if_all_die"]) == (5, 2, 5)
    assert set(shown["steps_lost_if_node_dies"].values()) == {5 if nodes == 1 else 2}
    assert {"snapshot step 5", "if a worker died 2 step(s) lost"} <= {*rows(invoke("status"))}
    if nodes == 2:
        forked.add_node("node-c", 1)
        forked.kill_node("node-b")
    else:
        os.kill(job.pid_of(1), signal.SIGKILL)
    job.result()
    assert job.events("rolled back")[0]["to"] == 7 - 2


def test_a_program_without_a_checkpointer_is_not_interrupted_to_save_and_its_loss_is_unknown(forked, start):
    job = start(lambda job: time.sleep(PATIENCE), mode="restart")
    job.wait_for("formed")
    assert "nothing is saved" in failure("save", "--timeout", 0.5)
    assert any(row.startswith("if all died unknown") for row in rows(invoke("status")))
    assert len(job.events("formed")) == 1
    invoke("stop")


def test_status_counts_on_no_silent_node_and_on_nothing_that_is_not_finite():
    job = Script(3, mode="restart", program_saves=True)
    job.say(0, messages.Restored(1, 4, "memory", root_step=2))
    for step, healthy in ((6, True), (7, False)):
        job.say(0, messages.Beat(messages.STEP, step, step=step))
        job.say(0, messages.Note("snapshot", {"step": step, "levels": ["memory", "peer"], "healthy": healthy}))
    assert job.controller.status()["durable_step"] == 2
    job.say(0, messages.Saved(7, facts={"healthy": False}))
    job.silent.add(1)
    job.wait(3)
    shown = job.controller.status()
    assert (shown["state"], shown["last_step_age_seconds"], shown["steps_lost_if_all_die"]) == ("stalled", 3, 5)
    assert shown["steps_lost_if_node_dies"] == {"n0": 5, "n1": 1, "n2": 5}


def test_a_programs_own_root_in_rays_copy_of_the_working_directory_is_refused(forked, tmp_path):
    root = tmp_path / "runtime_resources" / "working_dir_files" / "_ray_pkg_0" / "run"
    with pytest.raises(waypost.JobError, match="is in Ray's copy of the working directory"):
        elastic.run(lambda job: waypost.Checkpointer(root, {"step": 0}).save(1).wait(), mode="restart")
    assert not root.exists()
