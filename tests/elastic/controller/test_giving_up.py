"""A job that gives up saves what it has first, and never goes back to step 0 by itself."""

import pytest

from tests.elastic.controller.scripted import Script
from waypost.elastic.controller.events import Heard, Lost, RootWriteFailed
from waypost.elastic.protocol import messages
from waypost.elastic.protocol.config import RESTART

BUG = messages.Failed("ValueError: bad", "its traceback", 3)


def hang(job):
    job.doing(0, messages.REDUCE)
    job.doing(1, messages.STEP)
    job.wait(302, beat=1)


REASONS = {
    "ValueError: bad": lambda job: job.say(1, BUG),
    "UsageError": lambda job: job.say(1, messages.Failed("UsageError: wrong", "", 3, fatal=True)),
    "hang": hang,
    "cannot start": lambda job: job.tell(Lost(1, "no module", fatal=True)),
    "only some ranks": lambda job: job.tell(Heard(0, messages.Vote(1, 3, count=1)), Heard(1, messages.Vote(1, 3))),
    "left the loop": lambda job: job.say(1, messages.Ready(3, done=True)),
}


@pytest.mark.parametrize("reason", REASONS)
def test_it_saves_before_it_ends(reason):
    job = Script(2, saves=True, max_failures=0, wait_timeout=1)
    job.step(3)
    REASONS[reason](job)
    job.wait(100, beat=1)
    assert job.end is None and [order.step for _, order in job.saves] == [3] and not job.pending
    job.save()
    assert reason in job.end.error and job.end.error.endswith("; step 3 is saved") and not job.end.stopped


def test_a_save_that_is_under_way_outlasts_the_wait_for_workers():
    job = Script(2, saves=True, wait_timeout=5)
    job.step(3)
    job.kill(0)
    job.wait(60)
    job.save()
    assert "Add nodes" in job.end.error and job.end.error.endswith("step 3 is saved")


def test_the_error_tells_both_why_it_gave_up_and_why_it_could_not_save():
    job = Script(2, saves=True, max_failures=0)
    job.step(3)
    job.say(1, BUG)
    for _ in range(3):
        job.save(error="full")
    assert job.end.error.endswith("ValueError: bad; nothing is saved; the save of step 3 failed: full")
    assert job.end.traceback == "its traceback"


def test_in_restart_mode_the_last_snapshot_is_saved():
    job = Script(2, mode=RESTART, program_saves=True, max_failures=0)
    job.deaf = {0, 1}
    job.say(1, BUG)
    job.tell(*(Heard(number, messages.Ready(unsaved=3)) for number in (0, 1)))
    assert job.end is None and job.logged("formed", "purpose") == [messages.TRAIN, messages.SAVE_ONLY]
    job.tell(Heard(0, messages.Saved(3)), Heard(0, messages.Ready()), Heard(1, messages.Ready()))
    assert job.end.error.endswith("ValueError: bad; step 3 is saved")


def test_a_failed_worker_gives_up_its_place_as_soon_as_its_state_is_saved():
    job = Script(1, saves=True)
    job.step(3)
    job.say(0, messages.Failed("OSError: passing", "", 3, keeps_state=True))
    assert list(job.holds) == [0]
    job.save()
    assert not job.holds
    job.start()
    assert job.step_number == 3 and job.end is None and not job.logged("rolled back")


def test_saves_that_keep_failing_end_the_job_and_one_that_lands_resets_the_count():
    job = Script(1, saves=True, save_every=1)
    for error in ["down", "down", ""] * 3:
        job.step(seconds=40)
        job.save(error)
    for _ in range(20):  # a short outage, however many steps it lasts
        job.step()
        job.save("down")
    assert not job.logged("giving up")
    while job.end is None:
        job.step(seconds=10)
        job.save("down")
    assert "saves in a row have failed" in job.end.error and "step 9 is saved" in job.end.error


def test_a_failed_save_is_tried_again_before_the_next_is_due():
    job = Script(1, saves=True, save_every=100)
    job.step(100)
    job.save("down")
    job.step(20)
    assert job.saves[-1][1] == messages.Save(120, new_writer=True, term=2)


@pytest.mark.parametrize("is_hopeless", [False, True])
def test_a_root_that_the_driver_cannot_write_to_is_tried_at_once(is_hopeless):
    job = Script(1, saves=True)
    job.tell(RootWriteFailed())
    job.step()
    assert job.saves[-1][1].step == 1
    job.say(0, messages.Saved(1, error="denied", is_hopeless=is_hopeless))
    assert (job.end and job.end.error) == ("the job cannot save: denied" if is_hopeless else None)


@pytest.mark.parametrize("mode", ["loop", RESTART])
def test_without_a_root_losing_all_workers_ends_the_job(mode):
    job = Script(2, spares=1, mode=mode)
    job.step(3 if mode == "loop" else 0)
    job.kill(0, 1)
    assert "pass checkpoint=" in job.end.error and len(job.worlds) == 1


@pytest.mark.parametrize(("program_saves", "restored"), [(False, 0), (False, 4), (True, 0)])
def test_in_restart_mode_what_the_program_restores_decides(program_saves, restored):
    job = Script(1, mode=RESTART, program_saves=program_saves)
    job.say(0, messages.Restored(1, 0))
    job.say(0, messages.Beat(messages.STEP, 1, step=5))
    job.kill(0)
    job.say(*job.start(), messages.Restored(2, restored))
    assert (job.end is None) == bool(program_saves or restored)


def test_a_root_that_has_lost_its_checkpoints_is_not_taken_for_a_new_one():
    job = Script(1, saves=True, save_every=2)
    job.step(2)
    job.save()
    job.durable = 0
    job.kill(0)
    job.start()
    assert "step 2 was saved, but worker 1 (pid 1001 on n1) finds no checkpoint" in job.end.error


@pytest.mark.parametrize("healthy", [False, True])
def test_a_program_whose_last_save_is_not_finite_has_failed(healthy):
    job = Script(1, mode=RESTART, program_saves=True)
    job.say(0, messages.Saved(4, facts={"healthy": False}))
    job.say(0, messages.Saved(8, facts={"healthy": healthy}))
    job.say(0, messages.Returned(1))
    assert job.end.error == ("" if healthy else "the training ended with NaN or infinity in step 8")
