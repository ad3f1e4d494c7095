"""The driver is killed while the guard has a step done again, or has just skipped it."""

import pytest

from tests.elastic.orphans.processes import FOR_EVER, STEP, once_orphaned, reach
from tests.elastic.test_bad_steps import NAN, trainer, undisturbed
from tests.elastic.training import assert_identical, events_of
from waypost import elastic
from waypost.elastic.worker.step import Step


@pytest.mark.parametrize("is_skipped", [False, True])
def test_the_workers_save_a_state_with_no_trace_of_the_bad_batch(tmp_path, root, killable, forked, is_skipped):
    def factor(job, step, _):
        if step.number != STEP:
            return 1
        if is_skipped:
            exit_block = Step.__exit__

            def waiting(step, *error):
                if step._attempt.decision:
                    reach(tmp_path, job)
                    once_orphaned(job)
                return exit_block(step, *error)

            Step.__exit__ = waiting
        elif step._attempt.tries:
            reach(tmp_path, job)
            once_orphaned(job)
        return NAN

    job = killable(trainer(factor, steps=FOR_EVER), workers=2)
    job.kill_driver()
    job.await_workers()
    result = elastic.run(trainer(), checkpoint=root, deterministic=True)
    assert events_of(result, "restored")[0]["step"] == STEP + is_skipped
    assert_identical(result.value, undisturbed(left_out={STEP} if is_skipped else ()))
