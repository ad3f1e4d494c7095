"""The driver, or the whole job, is killed at each point of a rollback. The next run ends as if it had not been."""

import pytest
from torch.distributed.fsdp import fully_shard

from tests.elastic.orphans.killable import saved_steps
from tests.elastic.orphans.processes import FOR_EVER, impatient, once_orphaned, reach
from tests.elastic.rollbacks import after, assert_left_out, both, poisoned, rollbacks_of, spoil_weight, trainer
from tests.elastic.training import events_of, wait_until
from waypost import elastic
from waypost.elastic.data_parallel.loop import DataParallelLoop
from waypost.elastic.worker.checkpoint_client import CheckpointClient

BAD = range(4, 9)


def halting_after(folder, owner, name, total=FOR_EVER, disturb=poisoned(BAD), **options):  # noqa: B008
    """Once the job trains, a worker waits for the driver's death whenever it has made that call."""
    method = getattr(owner, name)

    def patch(job):
        def halt(*arguments):
            method(*arguments)
            reach(folder, job)
            once_orphaned(job)

        setattr(owner, name, halt)

    return impatient(trainer(total, both(after(0, patch), disturb), **options))


@pytest.mark.parametrize(
    ("owner", "name", "kills_all", "resumes_from"),
    [
        (DataParallelLoop, "_survey", False, 9),
        (CheckpointClient, "abandon_after", False, 3),
        (DataParallelLoop, "_restore", True, 3),
    ],
)
def test_a_kill_in_a_rollback(tmp_path, root, killable, forked, owner, name, kills_all, resumes_from):
    job = killable(halting_after(tmp_path, owner, name, loads=True), workers=2, save_every=3)
    job.__exit__() if kills_all else job.kill_driver()
    job.await_workers()
    assert saved_steps(root) == resumes_from
    result = elastic.run(trainer(11, poisoned(BAD), loads=True), checkpoint=root)
    assert len(rollbacks_of(result)) == (resumes_from == 9)
    assert_left_out(result, 11, BAD)


@pytest.mark.parametrize("options", [{"workers": 2}, {"workers": 2, "replica_size": 2}])
def test_the_workers_save_the_rollback_with_the_step_that_follows_it(tmp_path, root, killable, forked, options):
    def wait(job):
        reach(tmp_path, job)
        once_orphaned(job)

    shard = fully_shard if "replica_size" in options else None
    job = killable(trainer(FOR_EVER, both(poisoned(BAD), after(10, wait)), shard=shard), reached=2, **options)
    job.kill_driver()
    job.await_workers()
    result = elastic.run(trainer(13), checkpoint=root)
    assert events_of(result, "restored")[0]["step"] == 11
    assert_left_out(result, 13, BAD)


def test_a_late_worker_does_not_save_a_step_that_has_been_abandoned(tmp_path, root, killable, forked):
    """Worker 2 stays in step 8, whose number is above that of all that the others have after the rollback."""

    def disturb(job, step, moment):
        if (job.worker, step.number, moment) == (2, 8, "forward"):
            once_orphaned(job)
        elif (step.number, moment, job._client.line) == (2, "applied", 1):
            reach(tmp_path, job)
            once_orphaned(job)

    job = killable(impatient(trainer(FOR_EVER, both(disturb, poisoned(BAD)))), reached=2, workers=3)
    assert job.events("worker late")
    job.kill_driver()
    job.await_workers()
    assert saved_steps(root) == 3
    assert_left_out(elastic.run(trainer(10), checkpoint=root), 10, BAD)


def test_a_run_whose_only_checkpoint_is_not_finite_begins_again(tmp_path, root, killable, forked):
    disturb = after(2, spoil_weight)
    job = killable(halting_after(tmp_path, CheckpointClient, "close", disturb=disturb), save_every=3)
    wait_until(lambda: job.events("saved"))
    job.__exit__()
    assert_left_out(elastic.run(trainer(5, disturb), checkpoint=root), 5, [2])
