"""Restart mode when nothing breaks: programs written for torchrun, and changes of size that lose no step."""

import os
import signal
import sys
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import waypost
from tests.elastic.programs import generation, plain_losses, program, signalling
from waypost.elastic.controller.events import Stop
from waypost.elastic.protocol.questions import AskScale
from waypost.errors import JobError, JobStoppedError


def assert_no_step_lost(job, losses):
    assert losses == pytest.approx(plain_losses(len(losses)), rel=1e-4)
    assert [event["step"] for event in job.events("step")] == list(range(len(losses)))
    assert not job.events("rolled back") + job.events("error") + job.events("aborted")


def test_a_program_for_torchrun_runs_unchanged(forked, restart):
    def main(job):
        seen = [None] * 3
        for options in ({}, {"backend": "gloo", "init_method": "env://", "timeout": timedelta(minutes=5)}):
            dist.init_process_group(**options)
            names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
            dist.all_gather_object(seen, [dist.get_rank(), job.rank, *(int(os.environ[name]) for name in names)])
            dist.monitored_barrier()
            dist.destroy_process_group()
        if job.rank:
            sys.exit(0)
        return seen

    forked.nodes = {"a": 2, "b": 1}
    seen = restart(main, workers=3).result().value
    assert [row[:4] for row in seen] == [[rank, rank, rank, 3] for rank in range(3)]
    assert [row[4:] for row in seen] == [[0, 2], [1, 2], [0, 1]]


def test_a_rank_that_is_fixed_in_the_program_is_refused(forked, restart):
    with pytest.raises(JobError, match="given rank 0 of 8, but this is rank 0 of 1"):
        restart(lambda job: dist.init_process_group("gloo", rank=0, world_size=8)).result()


def test_growing_draining_and_shrinking_lose_no_step(forked, restart, tmp_path):
    forked.nodes = {"a": 1, "b": 1}
    job = restart(program("fsdp", 4, until=tmp_path / "go"), workers=(1, 4))
    job.wait_for("step", workers=2)
    forked.add_node("c", 1)
    # The job may have begun with one worker, so the generations' numbers vary.
    grown = job.wait_for("step", workers=3)["generation"]
    forked.drain_node("a")
    job.wait_for("step", workers=2, generation=grown + 1)
    job.ask(AskScale(1))
    last = job.wait_for("step", workers=1)["step"]
    (tmp_path / "go").touch()
    losses = job.result().value
    assert len(losses) > last
    assert_no_step_lost(job, losses)


def test_a_stopped_job_is_saved_and_the_same_command_resumes_it(forked, restart, memory_left, tmp_path):
    train = program("ddp", 4, until=tmp_path / "go")
    job = restart(train, workers=2)
    job.wait_for("step", step=2)
    forked._post(Stop("SIGINT"))
    with pytest.raises(JobStoppedError) as stopped:
        job.result()
    done = job.events("step")[-1]["step"] + 1
    assert f"step {done} is saved" in str(stopped.value)
    with waypost.open(tmp_path / "root") as saved:
        assert saved.step == done
    job = restart(train, workers=3)
    assert job.wait_for("step")["step"] == done == job.status()["durable_step"]
    (tmp_path / "go").touch()
    losses = job.result().value
    assert len(losses) > done and losses == pytest.approx(plain_losses(len(losses)), rel=1e-4)
    assert not memory_left()


def test_only_the_checkpointer_that_is_restored_tells_what_is_saved(forked, restart, tmp_path):
    def train(job):
        state = {"count": torch.zeros(1)}
        with (
            waypost.Checkpointer(job.checkpoint, state) as main,
            waypost.Checkpointer(tmp_path / "root-best", state) as best,
        ):
            main.restore()
            main.save(1).wait()
            best.save(2).wait()

    assert restart(train).result().events[-1]["durable"] == 1


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_to_a_worker_is_a_notice(forked, restart, tmp_path, number):
    train = program("fsdp", 4, signalling(tmp_path, (1, 2, "forward"), number=number), until=tmp_path / "go", asks=True)
    job = restart(train, workers=2)
    job.wait_for("step", generation=2)
    (tmp_path / "go").touch()
    assert_no_step_lost(job, job.result().value)
    assert [(event["rank"], event["cause"]) for event in job.events("preemption notice")] == [(1, number.name)]


def test_a_program_that_ends_for_its_own_handler_has_not_finished(forked, restart):
    def train(job):
        told = []
        signal.signal(signal.SIGTERM, lambda *_: told.append(True))
        if (generation(), job.rank) == (1, 1):
            signal.raise_signal(signal.SIGTERM)
        dist.all_reduce(stop := torch.tensor(len(told)))
        return "cut short" if stop else "finished"

    assert restart(train, workers=2).result().value == "finished"


def test_with_no_checkpointer_yet_a_pause_restarts_at_once(forked, restart, tmp_path):
    def train(job):
        waypost.save(tmp_path / f"export-{generation()}", {"weight": torch.ones(1)})
        job.log("preparing")
        if job.world_size < 3:
            threading.Event().wait()
        return job.world_size

    forked.nodes = {"a": 2}
    job = restart(train, workers=(2, 3))
    job.wait_for("user", 2)
    forked.add_node("b", 1)
    assert job.result().value == 3
    assert len(job.events("worker started")) == 3
    assert not job.events("aborted")


def test_after_the_last_checkpointer_a_pause_is_ignored(forked, restart, memory_left, tmp_path):
    def train(job):
        program("ddp", 3)(job)
        job.log("evaluating")
        while not (tmp_path / "go").exists():
            threading.Event().wait(0.01)
        waypost.save(tmp_path / "export", {"weight": torch.ones(1)})
        return generation()

    job = restart(train, workers=2)  # With a range, the first generation might not wait for the second worker.
    job.wait_for("user", 2)
    job.ask(AskScale(1, 1))
    job.wait_for("scaled")
    job.status()
    (tmp_path / "go").touch()
    assert job.result().value == 1
    assert not memory_left()


def test_a_checkpointer_that_is_never_closed_is_closed_for_the_program(forked, restart, memory_left):
    def train(job):
        state = {"count": torch.zeros(1)}
        checkpointer = waypost.Checkpointer(job.checkpoint, state)
        start = checkpointer.restore().step
        for step in range(start, 6):
            if (generation(), job.rank, step) == (1, 1, 3):
                os.kill(os.getpid(), signal.SIGKILL)
            dist.all_reduce(one := torch.ones(1))
            state["count"] += one
            checkpointer.snapshot(step + 1).wait()
        return start, state["count"].item()

    assert restart(train, workers=2).result().value == (3, 12)
    assert not memory_left()


def test_below_the_minimum_the_survivors_make_their_snapshot_durable(forked, restart, tmp_path):
    forked.nodes = dict.fromkeys("abc", 1)
    job = restart(program("fsdp", 4, until=tmp_path / "go"), workers=3)
    job.wait_for("step", step=3)
    forked.kill_node(job.wait_for("restored", rank=0)["node"])
    waiting = job.wait_for("waiting")
    assert waiting["step"] - 2 <= waiting["durable"] <= waiting["step"] + 1
    losses = [float(word) for word in waypost.load(tmp_path / "root")["losses"]["text"].split()]
    assert losses == pytest.approx(plain_losses(waiting["durable"]), rel=1e-4)
    forked.add_node("d", 1)
    job.wait_for("step", generation=3)
    (tmp_path / "go").touch()
    losses = job.result().value
    assert losses == pytest.approx(plain_losses(len(losses)), rel=1e-4)
    assert job.events("restored")[-1]["step"] == waiting["durable"]
