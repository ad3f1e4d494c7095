"""The driver of a plain loop is killed, and its workers save without it. The truth is an undisturbed run."""

import os
import signal
import subprocess
import time

import pytest
import torch

import waypost
from tests.elastic.clusters import assert_saved_undisturbed, eventually, stat_of, undisturbed
from tests.elastic.orphans.killable import saved_steps
from tests.elastic.orphans.processes import (
    FOR_EVER,
    STEP,
    Stalling,
    hold_up_saves,
    impatient,
    once_orphaned,
    reach,
    stopping_at,
    writers,
)
from tests.elastic.training import assert_identical, events_of, trainer, wait_until
from tests.simulated import test_loop as on_gpus
from waypost import elastic
from waypost.elastic.driver import lifeline
from waypost.universal_format.run_listing import read_run
from waypost.universal_format.storage import LocalStorage, open_storage


def assert_ends_with(job, root, step):
    job.await_workers()
    assert_saved_undisturbed(root, step)
    assert not list(root.glob("orphans-*"))


def test_a_step_that_was_not_committed_leaves_no_trace(tmp_path, root, killable):
    """Worker 0 sleeps after a forward pass has changed the buffers, and worker 1 waits for it in a collective."""
    job = killable(trainer(FOR_EVER, stopping_at(tmp_path, "forward", workers=[0])), workers=2, spares=1)
    job.kill_driver()
    assert_ends_with(job, root, STEP)
    assert len(list((root / "checkpoints").iterdir())) == 1


def test_a_committed_step_is_applied_to_its_end(tmp_path, root, killable):
    def slowly(job):
        once_orphaned(job)
        time.sleep(1)

    job = killable(trainer(FOR_EVER, stopping_at(tmp_path, "committed", slowly)))
    job.kill_driver()
    assert_ends_with(job, root, STEP + 1)


def test_an_update_that_never_ends_is_not_saved_and_the_next_run_says_so(tmp_path, root, killable, forked):
    train = impatient(trainer(FOR_EVER, stopping_at(tmp_path, "committed")))
    job = killable(train, save_every=2)
    job.wait_for("saved", step=4)
    job.kill_driver()
    eventually(lambda: list(root.glob("orphans-*/1")))
    time.sleep(1)
    job.workers[0].kill()
    result = elastic.run(trainer(8), checkpoint=root, deterministic=True)
    assert events_of(result, "restored")[0]["step"] == 4
    assert any("ended before they had saved step 6" in event["message"] for event in events_of(result, "resuming"))
    assert_identical(result.value, undisturbed(8))
    assert not list(root.glob("orphans-*"))


def test_one_workers_long_evaluation_holds_nobody_up(tmp_path, root, killable):
    def disturb(job, step, moment):
        stopping_at(tmp_path, "between", workers=[0])(job, step, moment)
        if (step.number, moment) == (STEP + 1, "forward"):
            reach(tmp_path, job)

    job = killable(trainer(FOR_EVER, disturb), reached=2, workers=2)
    job.kill_driver()
    assert_ends_with(job, root, STEP + 1)


@pytest.mark.parametrize(("where", "steps"), [("between", STEP + 1), ("backward", STEP)])
def test_weights_that_an_evaluation_has_changed_for_itself_are_not_saved(tmp_path, root, killable, where, steps):
    """It writes through `.data`, as peft does to merge an adapter, and outlasts the time that a step is given."""

    def train(job):
        def evaluate(job):
            model = job.state["model"].eval()
            weight = next(model.parameters())
            weight.data *= 2
            once_orphaned(job)
            time.sleep(1.5)
            weight.data /= 2
            model.train()

        trainer(FOR_EVER, stopping_at(tmp_path, where, evaluate))(job)

    job = killable(train)
    job.kill_driver()
    assert_ends_with(job, root, steps)


def test_a_frozen_worker_and_its_children_die_with_the_driver_and_another_saves(tmp_path, root, killable):
    def with_child(job):
        (tmp_path / f"child {subprocess.Popen(['sleep', '600']).pid}").touch()
        time.sleep(FOR_EVER)

    job = killable(trainer(FOR_EVER, stopping_at(tmp_path, "backward", with_child)), reached=2, workers=2)
    eventually(lambda: len(list(tmp_path.glob("child *"))) == 2)
    job.freeze(0)
    job.kill_driver()
    assert_ends_with(job, root, STEP)
    eventually(lambda: not any(stat_of(path.name.split()[1]) for path in tmp_path.glob("child *")))


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_another_replica_saves_if_the_chosen_one_is_lost(tmp_path, root, killable, fate):
    def train(job):
        hold_up_saves(tmp_path)
        trainer(FOR_EVER, stopping_at(tmp_path, "backward"))(job)

    job = killable(impatient(train), reached=2, workers=2)
    job.kill_driver()
    (first,) = eventually(lambda: writers(tmp_path))
    os.kill(first, fate)
    eventually(lambda: len(writers(tmp_path)) == 2)
    (tmp_path / "go").touch()
    eventually(lambda: not list(root.glob("orphans-*")))
    if fate == signal.SIGSTOP:  # it has been fenced, and finds nothing left to do
        os.kill(first, signal.SIGCONT)
    assert_ends_with(job, root, STEP)
    assert len(read_run(LocalStorage(str(root))).checkpoints) == 1


@pytest.mark.parametrize("is_asked_first", [False, True])
def test_the_next_run_waits_for_a_save_that_is_under_way(tmp_path, root, killable, forked, start, is_asked_first):
    """`is_asked_first` is `ray job stop`: the save that SIGTERM has begun goes on after SIGKILL."""

    def train(job):
        hold_up_saves(tmp_path)
        then = (lambda job: wait_until((tmp_path / "asked").exists)) if is_asked_first else lambda job: time.sleep(600)
        trainer(FOR_EVER, stopping_at(tmp_path, "backward", then))(job)

    job = killable(train, reached=2, workers=2)
    if is_asked_first:
        job.driver.terminate()
        job.wait_for("stopping")
        job.driver.terminate()  # as a wrapper passes its own on
        (tmp_path / "asked").touch()
    else:
        job.kill_driver()
    eventually(lambda: writers(tmp_path))
    second = start(trainer(9), checkpoint=root, deterministic=True, workers=2)
    assert "waiting for the last job" in second.wait_for("resuming")["message"]
    job.kill_driver()
    (tmp_path / "go").touch()
    assert second.wait_for("restored")["step"] == STEP + is_asked_first
    assert_identical(second.result().value, undisturbed(9))
    job.await_workers()
    assert_saved_undisturbed(root, 9)
    assert not list(root.glob("orphans-*"))


def test_workers_whose_root_has_been_taken_over_write_nothing(tmp_path, root, killable, forked):
    job = killable(trainer(FOR_EVER, stopping_at(tmp_path, "backward")))
    elastic.run(trainer(2), checkpoint=root, deterministic=True)
    job.kill_driver()
    assert_ends_with(job, root, 2)


def test_without_a_root_the_workers_just_end(tmp_path, killable):
    job = killable(trainer(FOR_EVER, stopping_at(tmp_path, "forward")), checkpoint=None, save_every=None)
    job.kill_driver()
    job.await_workers()


def test_a_worker_that_freezes_after_its_driver_has_died_is_killed_with_its_children(tmp_path, killable):
    def freeze(job):
        lifeline._MIN_LEASE_SECONDS, lifeline._LEASE_TIMEOUTS = 1.0, 0
        (tmp_path / f"child {subprocess.Popen(['sleep', '600']).pid}").touch()
        once_orphaned(job)
        os.killpg(0, signal.SIGSTOP)

    job = killable(trainer(FOR_EVER, stopping_at(tmp_path, "committed", freeze)))
    (child,) = eventually(lambda: list(tmp_path.glob("child *")))
    job.kill_driver()
    job.await_workers()
    eventually(lambda: not stat_of(child.name.split()[1]))


def test_the_workers_meet_in_a_bucket(tmp_path, s3_root, killable, forked):
    job = killable(trainer(FOR_EVER, stopping_at(tmp_path, "forward", workers=[0])), workers=2, checkpoint=s3_root)
    job.kill_driver()
    job.await_workers()
    assert_saved_undisturbed(s3_root, STEP)
    assert not [name for name in open_storage(s3_root).list("") if "orphans" in name]


@pytest.mark.parametrize(("is_stream", "num_workers"), [(False, 0), (True, 0), (True, 1)])
def test_a_loader_that_stalls_is_saved_at_the_last_commit(tmp_path, root, killable, forked, is_stream, num_workers):
    def summing(steps, at=None):
        def train(job):
            data = Stalling(tmp_path, at)
            source = waypost.Shards(["0", "100"], data.read) if is_stream else data
            loader = waypost.DataLoader(source, global_batch=4, shuffle=False, num_workers=num_workers)
            model = torch.nn.Linear(1, 1)
            job.track(model=model, seen=[])
            for step in job.steps(steps, data=loader, microbatch=4):
                with step:
                    (batch,) = step.microbatches()
                    step.commit()
                    job.state["seen"] += batch.flatten().tolist()
            return job.state["seen"]

        return train

    job = killable(impatient(summing(FOR_EVER, at=4 * 20 + 1)), reached=0)
    (stalled,) = job.until(lambda: list(tmp_path.glob("stalled *")))
    job.wait_for("step", step=STEP)
    job.kill_driver()
    job.await_workers()
    eventually(lambda: not stat_of(stalled.name.split()[1]))
    assert saved_steps(root) >= job.events("step")[-1]["step"]
    assert elastic.run(summing(25), checkpoint=root, deterministic=True).value == [*range(100)]


def test_a_gpu_that_waits_for_a_held_peer_is_freed_to_save(tmp_path, root, killable):
    """The devices and NCCL are simulated. Worker 0, which saves, waits in a collective for worker 1."""

    def train(job):
        model, optimizer, loss_of = on_gpus.build(job.device)
        job.track(model=model, optimizer=optimizer)
        for step in job.steps(
            FOR_EVER, samples=on_gpus.SAMPLES, global_batch=on_gpus.BATCH, microbatch=2, shuffle=False
        ):
            with step:
                for rows in step.microbatches():
                    stopping_at(tmp_path, "forward", workers=[1])(job, step, "forward")
                    loss_of(rows).backward()
                if step.number == STEP:
                    reach(tmp_path, job)
                step.commit()
                optimizer.step()

    job = killable(train, reached=2, workers=2, gpus=1, gpus_simulated=2, deterministic=False)
    job.kill_driver()
    job.await_workers()
    model, optimizer, loss_of = on_gpus.build("cpu")
    for step in range(STEP):
        optimizer.zero_grad()
        loss_of([(step * on_gpus.BATCH + at) % on_gpus.SAMPLES for at in range(on_gpus.BATCH)]).backward()
        optimizer.step()
    torch.testing.assert_close(waypost.load(root)["model"], dict(model.state_dict()), rtol=0, atol=1e-5)
