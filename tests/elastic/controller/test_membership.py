import sys

import pytest

from tests.elastic.controller.scripted import Script
from waypost.elastic.controller.events import Draining, End, Heard, Lost, Placed, Scale
from waypost.elastic.controller.machine import Controller
from waypost.elastic.protocol import messages
from waypost.elastic.protocol.config import RESTART, JobPolicy


def test_workers_that_start_together_join_in_one_regroup():
    job = Script(1, 4, started=1)
    for number in job.start(ready=False):
        job.step(4)
        job.say(number, messages.Ready())
    job.step()
    assert job.worlds == [[0], [0, 1, 2, 3]] and not job.logged("aborted")


def test_one_that_is_slow_to_start_holds_up_growth_for_only_30_seconds():
    job = Script(1, 3, started=1)
    job.say(job.start(ready=False)[0], messages.Ready())
    job.step(70)
    assert job.worlds == [[0], [0, 1]] and job.logged("formed", "time") == [0, 30]


def test_growth_backs_off_from_capacity_that_keeps_coming_and_going():
    job, waits = Script(1, 2, started=1), []
    for _ in range(8):
        (newcomer,), came = job.start(), job.now
        while newcomer not in job.members:
            job.step()
        waits.append(job.now - came)
        job.kill(newcomer)
    assert waits == [0.5, 0.5, 0.5, 0.5, 1, 2, 4, 8]


def test_a_spare_takes_a_place_at_once_and_is_itself_replaced():
    job = Script(2, spares=1)
    job.step(3)
    job.kill(0)
    assert job.worlds == [[0, 1], [1, 2]] and job.step_number == 3 and list(job.pending) == [3]


def test_only_valid_sizes_are_formed():
    job = Script(1, 4, started=3, sizes=(1, 2, 4))
    job.start()
    job.step()
    job.kill(3)
    job.tell(Scale(1, 1))
    job.step()
    assert list(map(len, job.worlds)) == [2, 4, 2, 1]


def test_a_drained_node_is_left_at_a_step_boundary_and_never_used_again():
    job = Script(1, 2)
    job.tell(Draining("n0"))
    assert job.pending == {2: ("n0",)}
    job.step()
    job.start(node="n0")  # as if it had been placed before the notice
    assert job.worlds == [[0, 1], [1]] and list(job.holds) == [1] and not job.logged("aborted")


def test_the_last_holder_hands_over_before_it_leaves():
    job = Script(1)
    job.say(0, messages.PreemptionNotice("SIGTERM"))
    job.step()
    job.wait(100, beat=1)
    job.start()
    assert job.logged("formed", "purpose") == [messages.TRAIN, messages.HAND_OVER, messages.TRAIN]
    assert job.worlds == [[0], [0, 1], [1]] and job.step_number == 1 and list(job.holds) == [1]


def test_a_last_holder_that_must_leave_frees_its_place_once_its_step_is_saved():
    job = Script(1, saves=True)
    job.say(0, messages.PreemptionNotice("SIGTERM"))
    job.step()
    job.wait(40)
    assert list(job.holds) == [0]
    job.save()
    job.start()
    assert job.worlds == [[0], [1]] and job.step_number == 1 and not job.logged("rolled back")


def fail_thrice_on(job, node):
    for _ in range(3):
        job.wait(2)
        job.kill(*job.start(1, node=node))


def test_a_node_that_keeps_failing_is_kept_out_for_ten_minutes():
    job = Script(1, 2, started=1)
    fail_thrice_on(job, "bad")
    assert list(job.pending.values()) == [("bad",)] and job.controller.status()["excluded"] == ["bad"]
    job.step(7, seconds=100)
    assert job.logged("node pardoned", "time") == [job.logged("node excluded", "time")[0] + 600]
    assert list(job.pending.values()) == [()]


def test_below_the_minimum_a_doubtful_node_is_readmitted():
    job = Script(2, 3, started=2)
    fail_thrice_on(job, "bad")
    job.kill(1)
    job.wait(9)
    assert set(job.pending.values()) == {("bad",)}
    job.wait(2)
    assert set(job.pending.values()) == {()}


def test_neither_the_only_node_nor_one_that_failed_once_is_kept_out():
    alone = Script(1, started=0)
    fail_thrice_on(alone, "only")
    once = Script(1, 5, started=1)
    once.kill(*once.start(node="big"))
    assert not alone.logged("node excluded") and not once.logged("node excluded")


def test_below_the_minimum_it_saves_waits_and_at_last_gives_up():
    job = Script(2, saves=True, wait_timeout=60)
    job.step(3)
    job.kill(0)
    assert job.saves == [([1], messages.Save(3, new_writer=True))] and not job.logged("waiting")
    job.save()
    assert job.logged("waiting", "warning") == ["waiting at step 3: 1 of at least 2 workers are there; step 3 is saved"]
    job.wait(70)
    assert job.end.error.startswith("after 60 s only 1 of at least 2 workers are there; step 3 is saved")


def test_a_root_that_is_down_does_not_end_a_job_that_waits_for_workers():
    job = Script(2, saves=True)
    job.step(3)
    job.kill(0)
    for _ in range(3):
        job.save(error="no route")
    job.wait(8)
    assert len(job.saves) == 3
    job.wait(2)
    job.start()
    assert len(job.saves) == 4 and job.worlds[-1] == [1, 2] and job.step_number == 3 and job.end is None


@pytest.mark.parametrize(("tries", "error"), [(3, "the save of step 1 failed: full"), (0, "has not saved step 1 in")])
def test_a_last_save_that_fails_or_never_ends_fails_the_job(tries, error):
    job = Script(1, saves=True)
    job.step()
    job.say(0, messages.Ready(1, done=True))
    for _ in range(tries):
        job.save(error="full")
    job.wait(4000, beat=4)
    assert error in job.end.error


def test_workers_that_disagree_on_when_to_stop_are_named():
    job = Script(2)
    job.step()
    job.say(0, messages.Ready(1, done=True))
    job.wait(1)
    assert "worker 0 (pid 1000 on n0) left the loop and worker 1 (pid 1001 on n1) did not" in job.end.error


def test_a_function_with_no_loop_runs_to_its_end_on_every_worker():
    job = Script(2, 3, started=0)
    job.start(1, ready=False)
    job.say(0, messages.Returned(0))
    job.wait(5)
    job.start(ready=False)
    job.say(2, messages.Returned(0))
    job.wait(5)
    assert job.end is None
    job.say(1, messages.Returned(0))
    assert job.end == End([0, 1, 2]) and not job.worlds


def test_a_worker_that_returns_before_the_loop_does_not_finish_the_job():
    job = Script(1, 2, started=0)
    job.start(ready=False)
    job.say(1, messages.Returned(0))
    job.say(0, messages.Ready())
    for _ in range(3):
        job.step()
        job.say(*job.start(ready=False), messages.Returned(0))
    assert job.step_number == 3 and "returned before its loop, which other workers have entered" in job.end.error


def test_a_node_where_no_worker_can_start_does_not_end_a_job_that_trains():
    job = Script(1, 2, started=1)
    job.tell(Lost(1, "it cannot reach the driver", fatal=True))
    job.step(59)
    assert list(job.pending) == [1] and "cannot reach the driver" in job.logged("worker lost", "warning")[0]
    job.step()
    job.start()
    job.step()
    assert job.worlds == [[0], [0, 2]] and job.end is None


def test_a_vote_of_a_revoked_generation_does_not_count():
    job = Script(2, 3)
    job.kill(2)
    job.tell(Heard(0, messages.Vote(2, 0)), Heard(1, messages.Vote(1, 0)), Heard(2, messages.Vote(2, 0)))
    assert not job.logged("step")
    job.say(1, messages.Vote(2, 0))
    assert job.logged("step", "generation") == [2]


def test_an_odd_replica_is_healed_from_the_others_and_what_it_saved_is_saved_again():
    job = Script(3, saves=True, save_every=100)
    job.step(100)
    job.save()
    job.step(digests={0: "odd"})
    assert job.logged("replica differs", "worker") == [0] and job.worlds[-1] == [1, 2, 0] and job.step_number == 100
    job.step()
    assert job.saves[-1] == ([1], messages.Save(101, new_writer=True, term=2))


def test_newcomers_cannot_outvote_the_replicas_that_they_were_made_of():
    job = Script(3, 7, started=3)
    job.start()
    job.step()
    job.step(digests={0: "odd", 3: "mixed", 4: "mixed", 5: "mixed", 6: "mixed"})
    assert job.logged("replica differs", "worker") == [0, 3, 4, 5, 6]


def calls_for(size, mode):
    """The controller's function calls, with one event at a time: to start, for a step, a regroup and a drain."""
    controller, counts = Controller(JobPolicy(size // 4, size, mode=mode, saves=True), 0.0), []

    def count(frame, event, _):
        counts[-1] += 1

    def stage(*groups):
        counts.append(0)
        events, earlier = [event for group in groups for event in group], sys.getprofile()
        sys.setprofile(count)
        try:
            for event in events:
                controller.handle([event], controller.state.now)
            controller.handle([], controller.state.now + 0.1)
        finally:
            sys.setprofile(earlier)

    def each(numbers, message):
        return [Heard(number, message) for number in numbers]

    everyone, rest, held = range(size), range(size // 4, size), None if mode == RESTART else 1
    controller.handle([], 0.0)
    stage([Heard(n, messages.Hello(n, f"n{n // 8}", "", "", n)) for n in everyone], each(everyone, messages.Ready()))
    if mode != RESTART:
        stage(each([0], messages.Ready(0)), each(everyone, messages.Joined(1, 1)))
        stage(each(everyone, messages.Vote(1, 0, 1, 0.1)), each(everyone, messages.Beat(messages.STEP, 1)))
    stage([Lost(number, "") for number in range(size // 4)], each(rest, messages.Ready(held)))
    assert len(controller.state.generation.members) == len(rest)
    stage(each(rest[: size // 4], messages.PreemptionNotice("SIGTERM")))
    if mode == RESTART:
        stage(each(rest, messages.Ready()))
    else:
        stage(each(rest, messages.Vote(2, 1, 1, 0.1)), each(rest, messages.Ready(2)))
    assert len(controller.state.generation.members) == size // 2
    return counts


@pytest.mark.parametrize("mode", ["loop", "restart"])
def test_the_work_for_each_worker_does_not_grow_with_their_number(mode):
    for few, many in zip(calls_for(200, mode), calls_for(2000, mode), strict=True):
        assert many < 13 * few


@pytest.mark.parametrize("arrives", [True, False])
def test_the_first_generation_waits_a_while_for_a_worker_that_has_room_but_no_process_yet(arrives):
    script = Script(1, 3, started=0)
    script.tell(Placed(0), Placed(1))
    script.start(1)
    script.wait(20)
    assert not script.worlds
    script.start(1) if arrives else script.wait(11)
    assert script.worlds == [[0, 1] if arrives else [0]]
