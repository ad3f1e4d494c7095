"""The driver is killed, and its workers save without it. The truth is a run that nothing has disturbed."""

import contextlib
import os
import signal
import subprocess
import time

import pytest
import torch

import waypost
from tests.elastic import programs
from tests.elastic.clusters import assert_saved_undisturbed, eventually, stat_of, undisturbed
from tests.elastic.orphaned import KillableJob, saved_steps
from tests.elastic.pipeline import model as pipelines
from tests.elastic.replicas import model as sharded
from tests.elastic.training import assert_identical, events_of, is_first, trainer, wait_until
from waypost import elastic
from waypost.elastic.driver.event_log import parse_events
from waypost.elastic.orphans import loop as orphaned_loop
from waypost.elastic.protocol.messages import Commit
from waypost.elastic.worker import orphan_board
from waypost.universal_format.storage import LocalStorage

STEP = 5
FOR_EVER = 10**6


@pytest.fixture
def root(tmp_path):
    return tmp_path / "root"


@pytest.fixture
def killable(tmp_path, root):
    """Starts a job, and returns once its workers have called `reach` that often."""
    with contextlib.ExitStack() as stack:

        def start(train, reached=1, **options):
            defaults = {} if options.get("mode") else {"deterministic": True, "save_every": FOR_EVER}
            job = stack.enter_context(KillableJob(train, tmp_path, **{"checkpoint": root, **defaults, **options}))
            job.until(lambda: len(list(tmp_path.glob("reached *"))) >= reached)
            return job

        yield start


def reach(folder, job):
    (folder / f"reached {job.worker}").touch()


def stopping_at(folder, where, then=lambda job: time.sleep(FOR_EVER), workers=None):
    def disturb(job, step, moment):
        if (step.number, moment) == (STEP, where) and (workers is None or job.worker in workers):
            reach(folder, job)
            then(job)

    return disturb


def once_orphaned(job):
    wait_until(lambda: job._client.is_orphaned)


def hold_up_saves(folder):
    """In a worker: no checkpoint's data is written until the file `go` is there. Each writer leaves its pid."""
    write = LocalStorage.write

    def held_up(storage, path, *arguments):
        if "safetensors" in path:
            (folder / f"writing {os.getpid()}").touch()
            wait_until((folder / "go").exists)
        write(storage, path, *arguments)

    LocalStorage.write = held_up


def writers(folder):
    return {int(path.name.split()[1]) for path in folder.glob("writing *")}


def impatient(train):
    """Shortens what the workers wait for each other, and for an evaluation."""

    def run(job):
        orphan_board.silence_of.__code__ = (lambda policy: 3.0).__code__
        orphaned_loop._BODY_SECONDS = 0.5
        return train(job)

    return run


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


@pytest.mark.parametrize("where", ["committed", "between"])
def test_a_committed_step_is_applied_to_its_end(tmp_path, root, killable, where):
    def slowly(job):
        once_orphaned(job)
        time.sleep(1)

    job = killable(trainer(FOR_EVER, stopping_at(tmp_path, where, slowly)))
    job.kill_driver()
    assert_ends_with(job, root, STEP + 1)


def test_an_update_that_never_ends_is_not_saved_and_the_next_run_says_so(tmp_path, root, killable, forked):
    def fail(job):
        once_orphaned(job)
        eventually(lambda: list(root.glob("orphans-*/1")))
        time.sleep(FOR_EVER)

    train = impatient(trainer(FOR_EVER, stopping_at(tmp_path, "committed", fail)))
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
    assert "body_cut_short" not in waypost.open(root).metrics


def test_an_endless_evaluation_is_cut_short_if_nothing_is_left_to_update(tmp_path, root, killable, forked):
    job = killable(impatient(trainer(FOR_EVER, stopping_at(tmp_path, "between"))))
    job.kill_driver()
    assert_ends_with(job, root, STEP + 1)
    result = elastic.run(trainer(8), checkpoint=root, deterministic=True)
    assert any("during a long evaluation" in event["message"] for event in events_of(result, "resuming"))
    assert_identical(result.value, undisturbed(8))


def test_an_evaluation_that_may_change_the_state_runs_to_its_end(tmp_path, root, killable):
    def evaluate(job):
        once_orphaned(job)
        time.sleep(2)
        job.state["best"] = 0.25

    def train(job):
        job.track(best=1.0)
        trainer(FOR_EVER, stopping_at(tmp_path, "between", evaluate))(job)

    job = killable(impatient(train))
    job.kill_driver()
    assert_ends_with(job, root, STEP + 1)
    assert waypost.load(root)["best"] == 0.25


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
    assert len(waypost.universal_format.run_listing.read_run(LocalStorage(str(root))).checkpoints) == 1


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


def assert_pipeline_saved(root, setup, steps):
    plain, resumed = pipelines.Plain(setup), pipelines.Plain(setup)
    for step in range(steps):
        plain.backward(step)
        plain.update()
    assert saved_steps(root) == steps
    waypost.load(root, into=resumed.state)
    torch.testing.assert_close(resumed.model.state_dict(), plain.model.state_dict(), atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(resumed.optimizer.state_dict()["state"], plain.optimizer.state_dict()["state"])
    assert resumed.scheduler.last_epoch == steps


def test_a_pipelines_stages_save_together(tmp_path, root, killable):
    setup, stop = pipelines.Setup(blocks=4, is_tied=True), stopping_at(tmp_path, "forward")
    train = pipelines.trainer(FOR_EVER, setup, lambda job, pipe, *where: pipe.stage and stop(job, *where), stages=2)
    job = killable(train, reached=2, workers=4, deterministic=False)
    job.freeze(0)
    job.kill_driver()
    job.await_workers()
    assert_pipeline_saved(root, setup, STEP)


def test_a_stage_that_missed_the_commit_learns_it_from_another(tmp_path, root, killable):
    def disturb(job, pipe, step, moment):
        if (step.number, moment, pipe.stage) == (STEP, "start", 1):
            handle = job._client.handle
            job._client.handle = lambda it: (
                None if isinstance(it, Commit) and is_first(tmp_path, "lost") else handle(it)
            )
        if (step.number, moment) == (STEP, "between") and not job._client.is_orphaned:
            reach(tmp_path, job)

    setup = pipelines.Setup(blocks=4)
    job = killable(pipelines.trainer(FOR_EVER, setup, disturb, stages=2), workers=2, deterministic=False)
    eventually((tmp_path / "once lost").exists)
    job.kill_driver()
    job.await_workers()
    assert_pipeline_saved(root, setup, STEP + 1)


def assert_shards_saved(root, steps):
    assert saved_steps(root) == steps
    sharded.assert_close({name: t.numpy() for name, t in waypost.load(root)["model"].items()}, sharded.plain(steps)[0])


def test_shards_of_different_replicas_are_saved_from_the_middle_of_a_forward_pass(tmp_path, root, killable, forked):
    """Each replica loses a rank with the driver, while FSDP has gathered copies in place of the parameters."""

    def train(job):
        def midway(module, *_):
            if isinstance(module, torch.nn.LayerNorm) and torch.is_grad_enabled() and len(done) == STEP:
                (tmp_path / f"rank {job.rank} {job.worker}").touch()
                reach(tmp_path, job)
                time.sleep(FOR_EVER)

        done = set()
        torch.nn.modules.module.register_module_forward_hook(midway)
        sharded.trainer(FOR_EVER, disturb=lambda _, step, moment: moment == "between" and done.add(step.number))(job)

    job = killable(train, reached=4, workers=4, replica_size=2)
    for rank in (0, 3):
        job.freeze(int(next(tmp_path.glob(f"rank {rank} *")).name.split()[2]))
    job.kill_driver()
    job.await_workers()
    assert_shards_saved(root, STEP)
    result = elastic.run(sharded.trainer(8), workers=2, replica_size=2, checkpoint=root)
    sharded.assert_close(result.value, sharded.plain(8)[0])


def test_a_replica_clips_and_evaluates_together_without_the_driver(tmp_path, root, killable):
    def disturb(job, step, moment):
        stopping_at(tmp_path, "committed", once_orphaned)(job, step, moment)
        if moment == "between":
            model = job.state["model"]
            job.state["sum"] = job.sum(lambda item: item * step.number + 0 * model(torch.ones(1, 8)).item(), range(5))
            job.state["all"] = job.gather(lambda item: item + step.number, range(3))

    def train(job):
        job.track(sum=0.0, all=[])
        sharded.trainer(FOR_EVER, disturb=disturb)(job)

    job = killable(train, reached=2, workers=2, replica_size=2)
    job.kill_driver()
    job.await_workers()
    assert_shards_saved(root, STEP + 1)
    assert (waypost.load(root)["sum"], waypost.load(root)["all"]) == (10 * STEP, [STEP, STEP + 1, STEP + 2])


def test_a_shard_that_no_worker_has_comes_from_the_snapshot(tmp_path, root, killable):
    train = impatient(sharded.trainer(FOR_EVER, disturb=stopping_at(tmp_path, "backward")))
    job = killable(train, reached=2, workers=2, replica_size=2, nodes=["a", "b"])
    job.wait_for("snapshot", step=STEP)
    job.freeze(1)
    job.kill_driver()
    job.await_workers()
    assert_shards_saved(root, STEP)


@pytest.mark.parametrize("frozen", [[], [1]])
def test_restart_modes_snapshot_reaches_the_root(tmp_path, root, killable, forked, frozen):
    """The next run is on another node. With a frozen worker, its node's part comes from parity."""

    def disturb(job, step, moment):
        if (step, moment) == (STEP, "forward"):
            eventually(lambda: any(event["step"] == STEP for event in snapshots(tmp_path)))
            reach(tmp_path, job)
            if job.rank == 0:
                time.sleep(FOR_EVER)

    train = impatient(programs.program("fsdp", FOR_EVER, disturb))
    job = killable(train, reached=3, workers=3, mode="restart", nodes=["a", "b", "c"])
    for worker in frozen:
        job.freeze(worker)
    job.kill_driver()
    eventually(lambda: list(root.glob("orphans-*/1")) or list(root.glob("checkpoints/*")))
    result = elastic.run(programs.program("fsdp", 8), workers=2, mode="restart", checkpoint=root)
    assert [(event["step"], event["level"]) for event in events_of(result, "restored")] == [(STEP, "root")] * 2
    assert result.value == pytest.approx(programs.plain_losses(8), rel=1e-4)
    job.await_workers()


def snapshots(folder):
    events = (event for log in folder.glob("*.jsonl") for event in parse_events(log.read_bytes()))
    return [event for event in events if event["event"] == "snapshot"]
