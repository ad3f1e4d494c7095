"""The driver is killed while no worker has the whole state: in pipelines, sharded replicas and restart mode."""

import time

import pytest
import torch

import waypost
from tests.elastic import programs
from tests.elastic.clusters import eventually
from tests.elastic.orphans.killable import saved_steps
from tests.elastic.orphans.processes import (
    FOR_EVER,
    STEP,
    hold_up_saves,
    impatient,
    once_orphaned,
    reach,
    snapshots,
    stopping_at,
    writers,
)
from tests.elastic.pipeline import model as pipelines
from tests.elastic.replicas import model as sharded
from tests.elastic.training import events_of, is_first, wait_until
from waypost import elastic
from waypost.checkpoint.save.finalizer import Finalizer
from waypost.elastic.protocol.messages import Commit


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


@pytest.mark.parametrize("is_mixed", [False, True])
def test_shards_that_were_kept_from_broken_replicas_are_saved(tmp_path, root, killable, forked, is_mixed):
    """No replica is whole, and there is no snapshot. With `is_mixed`, one of them breaks only with the driver."""

    def train(job):
        if not is_first(tmp_path, f"call {job.worker}"):
            (tmp_path / f"again {job.worker}").touch()
            time.sleep(FOR_EVER)

        def stop(job):
            (tmp_path / f"rank {job.rank} {job.worker}").touch()
            time.sleep(FOR_EVER)

        sharded.trainer(FOR_EVER, disturb=stopping_at(tmp_path, "backward", stop))(job)

    job = killable(train, reached=4, workers=4, replica_size=2, snapshot_every=FOR_EVER)
    lost = [int(eventually(lambda r=r: list(tmp_path.glob(f"rank {r} *")))[0].name.split()[2]) for r in (0, 3)]
    for worker in lost[: 2 - is_mixed]:
        job.workers[worker].kill()
    eventually(lambda: len(list(tmp_path.glob("again *"))) >= 2 - is_mixed)
    if is_mixed:
        job.freeze(lost[1])
    job.kill_driver()
    job.await_workers()
    assert_shards_saved(root, STEP)
    result = elastic.run(sharded.trainer(8), workers=2, replica_size=2, checkpoint=root)
    sharded.assert_close(result.value, sharded.plain(8)[0])


def test_restart_mode_loses_no_step_while_its_snapshots_are_behind(tmp_path, root, killable):
    """The snapshots from `STEP` on are held up until the driver has died."""

    def disturb(job, step, moment):
        if moment == "set-up":
            finalize, snapshot = Finalizer.finalize, waypost.Checkpointer.snapshot

            def slowly(finalizer, planned, *rest):
                wait_until(lambda: planned.request.step < STEP or job._client.is_orphaned)
                return finalize(finalizer, planned, *rest)

            Finalizer.finalize = slowly
            waypost.Checkpointer.snapshot = lambda it, step, block: snapshot(it, step)
        elif (step, moment) == (STEP + 3, "forward"):
            reach(tmp_path, job)
            once_orphaned(job)

    job = killable(programs.program("fsdp", FOR_EVER, disturb), reached=2, workers=2, mode="restart")
    job.kill_driver()
    job.await_workers()
    assert saved_steps(root) >= STEP + 3
    losses = [*map(float, waypost.load(root)["losses"]["text"].split())]
    assert losses == pytest.approx(programs.plain_losses(saved_steps(root)), rel=1e-4)
    assert not list(root.glob("orphans-*"))


@pytest.mark.parametrize("frozen", [[], [1]])
def test_restart_modes_snapshot_reaches_the_root(tmp_path, root, killable, forked, frozen):
    """The next run is on another node. With a frozen worker, its node's part comes from parity."""

    def disturb(job, step, moment):
        if (step, moment) == (STEP, "forward"):
            wait_until(lambda: any(event["step"] == STEP for event in snapshots(tmp_path)))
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


def test_restart_modes_save_for_a_sigterm_is_finished_after_the_sigkill(tmp_path, root, killable):
    def disturb(job, step, moment):
        if moment == "set-up":
            hold_up_saves(tmp_path)
        elif (step, moment) == (STEP, "forward"):
            reach(tmp_path, job)
            wait_until((tmp_path / "asked").exists)

    job = killable(programs.program("fsdp", FOR_EVER, disturb), reached=2, workers=2, mode="restart")
    job.driver.terminate()
    job.wait_for("stopping")
    (tmp_path / "asked").touch()
    eventually(lambda: len(writers(tmp_path)) == 2)
    job.kill_driver()
    (tmp_path / "go").touch()
    job.await_workers()
    assert saved_steps(root) >= job.events("step")[-1]["step"] + 1 > STEP
    losses = [*map(float, waypost.load(root)["losses"]["text"].split())]
    assert losses == pytest.approx(programs.plain_losses(saved_steps(root)), rel=1e-4)
