from random import Random

import pytest

from tests.elastic.controller.scripted import Script
from waypost.elastic.controller.events import Heard
from waypost.elastic.protocol import messages
from waypost.elastic.protocol.config import RESTART

STACK = '  File "train.py", line 12, in load\n'


def test_a_straggler_gets_fewer_microbatches_and_is_then_swapped_for_a_spare():
    job = Script(3, spares=1)
    job.step(10, paces={1: 0.4})
    assert not job.logged("straggler")
    job.step(paces={1: 0.4})
    assert job.logged("straggler", "warning") == [
        "rank 1, worker 1 (pid 1001 on n1), is 4.0 times slower than the others"
    ]
    assert job.sent[-1][1].speeds == pytest.approx({1: 0.25})
    job.step(10, paces={1: 0.4})
    assert job.worlds == [[0, 1, 2], [0, 2, 3]] and 1 not in job.holds and not job.logged("aborted")


def test_with_no_spare_a_straggler_stays_and_may_recover():
    job = Script(3)
    job.step(50, paces={1: 0.4})
    job.step(20)
    assert job.worlds == [[0, 1, 2]] and job.logged("straggler recovered", "worker") == [1]
    assert job.sent[-1][1].speeds == {}


def test_without_balance_a_straggler_is_only_named():
    job = Script(3, spares=1, balance=False)
    job.step(50, paces={1: 0.4})
    assert job.logged("straggler", "worker") == [1] and len(job.worlds) == 1 and job.sent[-1][1].speeds == {}


def test_noise_pauses_and_tiny_differences_make_no_straggler():
    job, rng = Script(4, spares=1), Random(0)
    for _ in range(1000):
        job.step(paces={n: 0.1 * rng.lognormvariate(0, 0.4) * (30 if rng.random() < 0.03 else 1) for n in range(4)})
    job.step(50, paces={0: 0.0001, 1: 0.0001, 2: 0.0001, 3: 0.001})
    assert not job.logged("straggler") and len(job.worlds) == 1


def waiting_for_rank_1(phase, **options):
    job = Script(2, 3, **options)
    job.step(2)
    job.doing(0, messages.REDUCE)
    job.doing(1, phase, stack=STACK)
    job.doing(2, messages.REDUCE)
    return job


def test_the_watchdog_names_the_awaited_rank_and_then_replaces_it():
    job = waiting_for_rank_1(messages.STEP)
    job.wait(299, beat=1)
    (report,) = job.logged("waiting for")
    assert (report["rank"], report["phase"], report["stack"], len(job.worlds)) == (1, "step", STACK, 1)
    job.wait(3, beat=1)
    (hang,) = job.logged("hung")
    assert hang["warning"] == "rank 1, worker 1 (pid 1001 on n1), has made no progress for 301.0 s in phase 'step'"
    assert hang["stack"] == STACK and job.worlds[-1] == [0, 2] and job.step_number == 2


def test_a_slow_but_moving_job_is_left_alone():
    job = waiting_for_rank_1(messages.STEP)
    job.wait(5000, beat=4, moving=[1])
    assert len(job.worlds) == 1 and not job.logged("waiting for")


@pytest.mark.parametrize("phase", [messages.FIRST_STEP, messages.BETWEEN_STEPS, messages.PATIENT])
def test_a_long_first_step_or_evaluation_has_until_the_idle_timeout(phase):
    job = waiting_for_rank_1(phase)
    job.wait(3599, beat=4)
    assert len(job.worlds) == 1
    job.wait(9, beat=4)
    assert job.logged("hung", "phase") == [phase]


def test_a_job_whose_steps_are_long_has_ten_of_them():
    job = Script(1)
    job.step(2, seconds=100)
    job.doing(0, messages.STEP)
    job.wait(1100, beat=4)
    assert job.logged("hung", "seconds") == [1004]


def test_ranks_that_all_wait_for_each_other_regroup():
    job = waiting_for_rank_1(messages.REDUCE)
    job.wait(302, beat=1)
    assert len(job.logged("group stuck")) == 1 and job.worlds == [[0, 1, 2], [0, 1, 2]]


@pytest.mark.parametrize("moving", [[], [2]])
def test_in_restart_mode_the_rank_behind_hangs_unless_some_rank_moves(moving):
    job = Script(3, mode=RESTART)
    for number in range(3):
        job.doing(number, messages.STEP, collectives={"all": 7 if number == 1 else 8})
    for _ in range(80):
        job.wait(4, beat=4)
        for number in moving:
            job.doing(number, messages.STEP, collectives={"all": 8})
    assert job.logged("hung", "rank") == ([] if moving else [1])


def test_in_restart_mode_a_rank_is_not_blamed_for_a_subgroup_that_it_is_not_in():
    job = Script(3, mode=RESTART)
    for number, counts in enumerate([{"all": 7, "pair": 6}, {"all": 7, "pair": 5}, {"all": 8}]):
        job.doing(number, messages.STEP, collectives=counts)
    job.wait(310, beat=4)
    assert job.logged("waiting for", "rank") == job.logged("hung", "rank") == [1]


@pytest.mark.parametrize(("members", "spares", "victim"), [(3, 0, 0), (1, 0, 0), (1, 1, 0), (2, 1, 2)])
def test_a_frozen_worker_is_found_within_the_timeout_and_a_tick(members, spares, victim):
    job = Script(members, spares=spares, heartbeat_timeout=2)
    job.step()
    job.silent, froze = {victim}, job.now
    job.wait(3, beat=0.049)
    (found,) = job.logged("frozen")
    assert found["worker"] == victim and 2 < found["time"] - froze <= 2.1 and victim not in job.holds


def test_when_all_members_fall_silent_together_it_warns_and_waits_six_times_as_long():
    job = Script(2, spares=1, heartbeat_timeout=2, hang_timeout=5)
    job.doing(0, messages.STEP)
    job.step()
    job.silent = {0, 1}
    job.wait(11)
    job.silent = {1}
    job.wait(0.5)
    job.silent = set()
    job.step()
    assert job.logged("all silent", "time") == [2.75] and len(job.worlds) == 1
    job.silent = {0, 1}
    job.wait(13)
    assert job.logged("frozen", "seconds") == [12.25, 12.25]


def test_a_lone_worker_is_tolerated_once_its_replacement_falls_silent_at_the_same_step():
    job = Script(1, heartbeat_timeout=2, saves=True)
    for number in range(3):
        job.step()
        job.silent = {number}
        job.wait(15)
        job.start()
    assert job.logged("frozen", "seconds") == [2.25, 12.25, 12.25]


def fail(job, *numbers, summary="ValueError: bad"):
    job.tell(*(Heard(n, messages.Failed(summary, f"traceback of {n}", job.step_number)) for n in numbers))
    job.start()


def test_preemptions_cost_no_budget():
    job = Script(2, max_failures=0)
    for _ in range(50):
        job.step()
        job.kill(job.members[0])
        job.start()
    job.say(job.members[0], messages.PreemptionNotice("SIGTERM"))
    fail(job, job.members[0], summary="RuntimeError: DataLoader worker exited unexpectedly")
    assert job.end is None and job.step_number == 50


@pytest.mark.parametrize("seconds", [1, 4000])
def test_a_bug_that_repeats_stops_the_job_at_the_third_time_with_the_first_traceback(seconds):
    job = Script(3, idle_timeout=5000, saves=True)
    for _ in range(3):
        assert job.end is None
        job.step(2)
        job.wait(seconds, beat=4)
        fail(job, *job.members[::-1])
    assert job.end.error == (
        "worker 2 (pid 1002 on n2) failed at step 2: ValueError: bad; it happened 3 times at the same place; "
        "nothing is saved"
    )
    assert job.end.traceback == "traceback of 2"


@pytest.mark.parametrize(("seconds", "survived"), [(1, 3), (1250, 6)])
def test_three_unrelated_failures_are_allowed_in_an_hour(seconds, survived):
    job = Script(2, heartbeat_timeout=100)
    for _ in range(6):
        job.step(seconds=seconds)
        fail(job, job.members[0])
    assert len(job.worlds) - 1 == survived and (job.end is None) == (survived == 6)


def test_a_crash_that_repeats_is_not_taken_for_preemptions_for_ever():
    job = Script(1, saves=True)
    while job.end is None:
        job.step()
        job.say(job.members[0], messages.Ready(1, done=True))
        job.kill(job.members[0])  # for memory, in the last save
        job.start()
        assert len(job.worlds) < 30
    assert job.end.error.startswith("the job was set back 21 times without passing step 1")


def test_preemptions_while_steps_are_redone_do_not_end_the_job():
    job = Script(2, saves=True)
    job.step(40)
    job.kill(0, 1)
    for _ in range(30):
        job.start()
        job.step()
        job.kill(job.members[0])
    assert job.end is None and len(job.logged("rolled back")) == 1 and len(job.logged("aborted")) > 22


def test_an_error_after_the_loop_fails_the_job_though_another_rank_returns():
    job = Script(2)
    job.step()
    job.deaf = {0, 1}
    job.tell(Heard(0, messages.Ready(1, done=True)), Heard(1, messages.Ready(1, done=True)))
    job.say(1, messages.Returned(0))
    fail(job, 0)
    assert job.end.traceback == "traceback of 0" and not job.end.finishers


def test_a_loss_after_the_loop_is_a_warning_that_its_work_may_be_missing():
    job = Script(2)
    job.step()
    job.deaf = {0, 1}
    job.tell(Heard(0, messages.Ready(1, done=True)), Heard(1, messages.Ready(1, done=True)))
    job.say(1, messages.Returned(0))
    job.kill(0)
    assert job.end.finishers == [1] and "may be missing" in job.logged("ending cut short", "warning")[0]


def test_in_restart_mode_a_hang_names_a_rank_that_has_returned_early():
    job = Script(2, mode=RESTART)
    job.doing(0, messages.STEP, collectives={"all": 8})
    job.say(1, messages.Returned(1))
    job.wait(310, beat=4)
    assert job.logged("hung", "warning")[0].endswith("waiting for rank 1, whose function has returned")


def test_status_tells_goodput_and_what_is_at_risk():
    job = Script(1, 2, started=1, spares=1, saves=True, save_every=4)
    job.step(4, seconds=1)
    job.save()
    job.step(2, seconds=1)
    status = job.controller.status()
    assert (status["state"], status["step"], status["durable_step"], status["goodput"]) == ("training", 6, 4, 1)
    assert status["steps_lost_if_node_dies"] == {"n0": 2} and status["steps_lost_if_all_die"] == 2
    job.kill(0)
    job.wait(4)
    assert job.controller.status()["state"] == "waiting for workers"
    job.start()
    job.step(6, seconds=1)
    status = job.controller.status()
    assert status["goodput"] == pytest.approx(10 / 16)  # 4 s went on waiting, and 2 s on redone steps
    assert status["steps_lost_if_node_dies"] == {"n1": 0, "n2": 0, "n3": 0} and status["steps_lost_if_all_die"] == 6
    assert [(row["rank"], row["state"]) for row in status["workers"]] == [(0, "member"), (1, "member"), (None, "spare")]
