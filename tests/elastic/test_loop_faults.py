"""Faults in a loop. Whatever happens, the weights are those of one worker that was left alone."""

import functools
import os
import random
import signal

import pytest

import waypost
from tests.elastic.faults import IN_A_REGROUP, IN_A_STEP, Fault, struck, suffering
from tests.elastic.pipeline.model import starting_together
from tests.elastic.training import assert_identical, events_of, signalling, trainer, wait_until
from waypost import elastic

STEPS = 24
ANY = 0, 1, 2


@functools.cache
def undisturbed(steps=STEPS):
    return elastic.run(trainer(steps), deterministic=True).value


def steps_of(result):
    return [event["step"] for event in events_of(result, "step")]


def schedule(seed):
    """A kill at each moment of a step, and for some of them a second one in the regroup that follows."""
    chance, faults = random.Random(seed), []
    moments, sequels = chance.sample(IN_A_STEP, len(IN_A_STEP)), [*IN_A_REGROUP]
    for step, moment in zip(range(1, STEPS, 3), moments, strict=False):
        rank = 0 if not faults else chance.randrange(3)
        faults.append(Fault(step, moment, (rank,), delay=chance.choice([0, 0.001, 0.01])))
        if moment in ("forward", "in backward", "backward"):  # these are sure to abort that very step
            faults.append(Fault(step, sequels.pop(), ANY, delay=chance.choice([0, 0.001])))
    return [*faults, Fault(STEPS - 2, "backward", (0, 2), together=True)]


@pytest.mark.parametrize("deterministic", [True, False])
def test_kills_at_every_moment_lose_no_step(forked, tmp_path, deterministic):
    print("seed", seed := random.randrange(1 << 32))
    # The last strikes between backward and the optimizer's step, at the very end of the data.
    faults = [*schedule(seed), Fault(STEPS - 1, "committed", (1,))]
    options = {"workers": 3, "deterministic": deterministic, "max_failures": 0, "balance": False}
    result = elastic.run(suffering(STEPS, faults, tmp_path), spares=1, **options)
    assert struck(tmp_path) == len(faults) + 1 == len(events_of(result, "worker lost"))
    assert steps_of(result) == list(range(STEPS))
    assert not events_of(result, "replica differs")
    # The usual sum has the same order for the same number of workers.
    assert_identical(result.value, undisturbed() if deterministic else elastic.run(trainer(STEPS), **options).value)


def test_frozen_workers_are_replaced_and_preempted_ones_abort_nothing(forked, tmp_path):
    faults = [
        Fault(2, "in backward", (0,), signal.SIGTERM),
        Fault(9, "mid-reduce", (1,), signal.SIGSTOP),
        Fault(9, "sending state", ANY, signal.SIGSTOP),
    ]

    def heed_the_notice(job, step, moment):
        if (step.number, moment) == (2, "backward"):
            wait_until(lambda: "preemption notice" in log.read_text())

    log, root = tmp_path / "events", tmp_path / "root"
    options = {"checkpoint": root, "save_every": 4, "events": log, "heartbeat_timeout": 4, "max_failures": 0}
    options["balance"] = False  # or the others would finish without the frozen ones
    result = elastic.run(suffering(STEPS, faults, tmp_path, heed_the_notice), workers=3, deterministic=True, **options)
    assert struck(tmp_path) == 3 and steps_of(result) == list(range(STEPS))
    assert [event["worker"] for event in events_of(result, "worker retired")] == [0]
    assert {event["step"] for event in events_of(result, "aborted")} == {9}
    assert len(frozen := events_of(result, "frozen")) == 2
    # Nothing is left that could write on SIGCONT.
    assert not any(os.path.exists(f"/proc/{event['pid']}") for event in frozen)
    assert_identical(result.value, expected := undisturbed())
    assert_identical({name: tensor.numpy() for name, tensor in waypost.load(root)["model"].items()}, expected)


def test_losing_everyone_goes_back_to_the_checkpoint(forked, tmp_path):
    log = tmp_path / "events"

    def disturb(job, step, moment):
        if step.number == 7:
            wait_until(lambda: '"saved"' in log.read_text())

    options = {"checkpoint": tmp_path / "root", "save_every": 5}
    train = suffering(9, [Fault(7, "backward", (0, 1), together=True)], tmp_path, disturb)
    result = elastic.run(train, workers=2, spares=1, deterministic=True, events=log, **options)
    assert_identical(result.value, undisturbed(9))
    assert [event["to"] for event in events_of(result, "rolled back")] == [5]
    assert steps_of(result) == [*range(7), *range(5, 9)]


def test_losing_everyone_with_no_checkpoint_ends_the_job(forked):
    with pytest.raises(waypost.JobError, match=r"lost at step 3.*pass checkpoint=") as caught:
        elastic.run(trainer(9, signalling((0, 3, "forward"))))
    assert steps_of(caught.value) == [0, 1, 2]


def test_a_finished_run_goes_on_at_another_size_and_survivors_go_on_alone(forked, tmp_path):
    options = {"checkpoint": tmp_path / "root", "deterministic": True}
    first = elastic.run(trainer(6), workers=2, **options)
    again = elastic.run(trainer(6), workers=2, **options)
    assert not steps_of(again)
    assert_identical(again.value, first.value)

    def train(job):
        if job.worker > 2:
            signal.pause()  # no replacement ever gets ready
        return trainer(12, signalling((0, 8, "forward"), (2, 10, "backward")))(job)

    longer = elastic.run(starting_together(tmp_path, 3, train), workers=(1, 3), **options)
    sizes = [(event["step"], event["workers"]) for event in events_of(longer, "step")]
    assert sizes == [(6, 3), (7, 3), (8, 2), (9, 2), (10, 1), (11, 1)]
    assert_identical(longer.value, undisturbed(12))


def test_a_forked_child_that_outlives_its_worker_holds_nothing_up(forked, tmp_path):
    """The dead worker's child has a copy of gloo's sockets, as a loader's worker has."""

    def fork_and_die(job, step, moment):
        if (step.number, moment) == (1, "between") and not os.fork():
            try:
                with pytest.raises(waypost.UsageError, match="not in a loader's"):
                    job.log("from a child")
                (tmp_path / f"child {job.worker}").touch()
                wait_until((tmp_path / "end").exists)
            finally:
                os._exit(0)
        if (job.worker, step.number, moment) == (1, 3, "forward"):
            wait_until(lambda: len(list(tmp_path.glob("child *"))) == 2)
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        result = elastic.run(trainer(9, fork_and_die), workers=2, deterministic=True)
    finally:
        (tmp_path / "end").touch()
    assert len(events_of(result, "worker lost")) == 1 and not events_of(result, "frozen")
    assert_identical(result.value, undisturbed(9))
