"""Real workers that freeze or stall in a loop. The others go on without them, and take them back."""

import ctypes
import os
import signal
import time

import pytest
import torch

import waypost
from tests.elastic import test_loaded_batches as loaded
from tests.elastic.faults import IN_A_STEP, Fault, struck, suffering
from tests.elastic.forked import set_patience
from tests.elastic.test_loop_faults import steps_of, undisturbed
from tests.elastic.training import assert_identical, events_of, is_first, logged, trainer, wait_until
from waypost import elastic
from waypost.elastic.driver.event_log import parse_events
from waypost.universal_format.run_log import EpochWriter

STEPS = 24
# No worker is dropped, however loaded the machine is, so only going on without it can move the job.
OPTIONS = {"deterministic": True, "heartbeat_timeout": 300, "max_failures": 0}


@pytest.fixture(autouse=True)
def little_patience(forked, monkeypatch):
    set_patience(monkeypatch, 4)


def read(log, kind):
    return [event for event in parse_events(log.read_bytes()) if event["event"] == kind]


def thawing(log, size):
    """Once a step is committed with fewer workers than `size`, wake the late ones and wait until they are back."""

    def disturb(job, step, moment):
        if moment == "between" and job.world_size < size:
            late = read(log, "worker late")
            for event in late[len(read(log, "worker back")) :]:
                os.kill(event["pid"], signal.SIGCONT)
            wait_until(lambda: len(read(log, "worker back")) >= len(late))

    return disturb


def assert_none_was_lost(result):
    assert not [e for kind in ("worker lost", "frozen", "hung", "error", "waiting") for e in events_of(result, kind)]


def test_a_worker_that_freezes_at_any_moment_is_passed_over_and_rejoins(forked, tmp_path, monkeypatch):
    monkeypatch.setattr("waypost.elastic.controller.membership._FREE_BRIEF_STAYS", 100)
    moments = [*enumerate(IN_A_STEP)]
    faults = [Fault(1 + 3 * at, moment, (0, 1, 2)[at % 2 :], signal.SIGSTOP) for at, moment in moments]
    # These strike while the first of those is being healed.
    faults += [Fault(3, "mid-rendezvous", (1,), signal.SIGSTOP), Fault(9, "sending state", (0, 1), signal.SIGSTOP)]
    log, root = tmp_path / "events", tmp_path / "root"
    train = suffering(STEPS, faults, tmp_path, thawing(log, 3))
    result = elastic.run(train, workers=3, events=log, checkpoint=root, save_every=2, **OPTIONS)
    assert len(events_of(result, "worker late")) >= struck(tmp_path) == len(faults)
    assert steps_of(result) == list(range(STEPS)) and len(events_of(result, "worker started")) == 3
    assert_none_was_lost(result)
    assert not events_of(result, "save failed")
    assert_identical(result.value, expected := undisturbed())
    assert_identical({name: tensor.numpy() for name, tensor in waypost.load(root)["model"].items()}, expected)


def test_a_stalled_rank_0_of_two_is_passed_over_and_each_step_is_logged_once(forked, tmp_path):
    def disturb(job, step, moment):
        if (job.rank, step.number, moment) == (0, 5, "forward") and is_first(tmp_path, "stall"):
            wait_until((tmp_path / "read").exists)
        if moment == "between" and job.rank == 0:
            job.log("rank 0", step=step.number)
            if step.number == 7:
                (tmp_path / "read").touch()
                wait_until(lambda: any(event["step"] > 5 for event in read(log, "worker back")))

    log = tmp_path / "events"
    result = elastic.run(trainer(STEPS, disturb), workers=2, events=log, **OPTIONS)
    (late,) = (event for event in events_of(result, "worker late") if event["step"] == 5)
    assert (late["rank"], late["why"]) == (0, "it still computes") and "in wait_until" in late["stack"]
    assert [event["workers"] for event in events_of(result, "step")][5:10] == [1, 1, 1, 1, 2]
    assert sorted(fields["step"] for fields in logged(result, "rank 0")) == list(range(STEPS))
    assert_none_was_lost(result)
    assert_identical(result.value, undisturbed())


def test_a_late_worker_comes_back_to_the_right_place_in_a_stream_and_adds_nothing_stale_to_a_sum(forked, tmp_path):
    def freeze_once(job, place):
        if job.rank == 1 and is_first(tmp_path, place):
            os.kill(os.getpid(), signal.SIGSTOP)

    def disturb(job, step, moment):
        if (step.number, moment) == (1, "forward"):
            freeze_once(job, "in a step")
        elif moment == "committed":
            thawing(log, 3)(job, step, "between")

    def train(job):
        def evaluating(*arguments, **options):
            for step in steps(*arguments, **options):
                yield step
                if step.committed:
                    weights = job.state["model"][0].weight
                    if step.number == 5:
                        freeze_once(job, "before a sum")
                    total = job.sum(lambda row, weights=weights: weights[row].sum().item(), range(len(weights)))
                    job.log("sum", error=abs(total - weights.sum().item()))

        steps, job.steps = job.steps, evaluating
        return loaded.trainer(lambda: loaded.streamed(num_workers=1), disturb)(job)

    log = tmp_path / "events"
    result = elastic.run(train, workers=3, events=log, **OPTIONS)
    assert len(events_of(result, "worker back")) >= 2 and events_of(result, "step")[-1]["workers"] == 3
    assert max(fields["error"] for fields in logged(result, "sum")) < 1e-5
    loaded.assert_as_plain(result, loaded.streamed())


def test_compiling_evaluating_and_a_step_that_is_slow_for_all_are_left_alone(forked, monkeypatch):
    set_patience(monkeypatch, 1)
    # On a loaded machine a process may really stand still for longer than the usual patience.
    monkeypatch.setattr("waypost.elastic.controller.lateness.LEAST_SILENT_SECONDS", 0.75)

    def compile_slowly(graph, inputs):
        time.sleep(2)
        return graph

    def be_patient(job):
        with job.patient():
            time.sleep(2)

    delays = {
        (0, "backward"): lambda job: time.sleep(2),
        (2, "backward"): lambda job: torch.compile(lambda x: x + 1, backend=compile_slowly)(torch.ones(1)),
        (3, "between"): lambda job: time.sleep(2),
        (4, "between"): lambda job: ctypes.PyDLL(None).sleep(2),  # this holds the GIL
        (5, "committed"): lambda job: time.sleep(2),
        (6, "backward"): be_patient,
    }

    def disturb(job, step, moment):
        if job.rank == 0 and (step.number, moment) in delays:
            delays[step.number, moment](job)
        if (step.number, moment) == (7, "backward"):
            time.sleep(2 + 1.5 * job.rank)

    result = elastic.run(trainer(9, disturb), workers=2, **OPTIONS)
    assert not events_of(result, "worker late") and not events_of(result, "aborted")


def test_a_writer_that_freezes_in_a_save_cannot_put_its_stale_step_on_top(forked, tmp_path):
    def train(job):
        def commit_later(*arguments, **options):
            if is_first(tmp_path, "commit"):
                os.kill(os.getpid(), signal.SIGSTOP)
                try:
                    return commit(*arguments, **options)
                finally:
                    (tmp_path / "tried").touch()
            return commit(*arguments, **options)

        commit, EpochWriter.commit = EpochWriter.commit, commit_later
        return trainer(STEPS, disturb)(job)

    def disturb(job, step, moment):
        if (step.number, moment) == (9, "forward"):
            wait_until((tmp_path / "once commit").exists)
        if (step.number, moment) == (17, "between") and job.world_size == 2:
            wait_until(lambda: [event for event in read(log, "saved") if event["step"] == 16])
            thawing(log, 3)(job, step, moment)
            wait_until((tmp_path / "tried").exists)
            job.log("newest", step=waypost.open(root).step)

    log, root = tmp_path / "events", tmp_path / "root"
    result = elastic.run(train, workers=3, events=log, checkpoint=root, save_every=8, **OPTIONS)
    assert {fields["step"] for fields in logged(result, "newest")} == {16}
    # Another worker made up for the save at once, and nothing told the user of a failure.
    assert 8 <= events_of(result, "saved")[0]["step"] < 16 and not events_of(result, "save failed")
    assert_identical({name: tensor.numpy() for name, tensor in waypost.load(root)["model"].items()}, undisturbed())


@pytest.mark.parametrize(("has_voted", "total"), [(False, 6), (True, 6), (True, 100)])
def test_a_job_ends_without_a_rank_0_that_froze_at_its_last_step(forked, tmp_path, has_voted, total):
    def train(job):
        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(model.weight)
        job.track(model=model, optimizer=(optimizer := torch.optim.SGD(model.parameters(), 1)))

        def freeze(step):
            if (step.number, job.rank, step.committed) == (5, 0, has_voted) and is_first(tmp_path, "freeze"):
                os.kill(os.getpid(), signal.SIGSTOP)

        for step in job.steps(total, samples=4, global_batch=4, microbatch=1):
            with step:
                for (index,) in step.microbatches():
                    (index * model.weight).sum().backward()
                freeze(step)
                step.commit()
                freeze(step)
                optimizer.step()
            if step.committed and step.number == 5 and total > 6:
                break
        return job.rank, job.world_size, model.weight.item()

    result = elastic.run(train, workers=3, checkpoint=tmp_path / "root", save_every=6, **OPTIONS)
    assert result.value == (0, 2, -1.5 * 6) and waypost.load(tmp_path / "root")["model"]["weight"] == -1.5 * 6
    assert_none_was_lost(result)
    assert not os.path.exists(f"/proc/{events_of(result, 'worker late')[-1]['pid']}")


def test_a_spare_stands_in_and_the_late_worker_becomes_the_spare(forked, start):
    job = start(trainer(10**6, lambda *_: time.sleep(0.002)), workers=2, spares=1, **OPTIONS)
    job.wait_for("worker ready", count=3)
    job.wait_for("step", count=5)
    victim = next(worker for worker in job.status()["workers"] if worker["rank"] == 0)
    os.kill(victim["pid"], signal.SIGSTOP)

    def state():
        return next(worker["state"] for worker in job.status()["workers"] if worker["worker"] == victim["worker"])

    job.until(lambda: state() == "late")
    job.wait_for("step", step=job.status()["step"] + 2, workers=2)
    os.kill(victim["pid"], signal.SIGCONT)
    job.until(lambda: state() == "spare")
    assert len(job.events("worker started")) == 3
