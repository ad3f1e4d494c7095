"""When the others go on without a late worker, on a virtual clock."""

import pytest

from tests.elastic.controller.scripted import Script
from waypost.elastic.controller.events import Stop
from waypost.elastic.protocol import messages
from waypost.elastic.protocol.messages import COMPUTING, EXCUSED, WAITING

TICK = 0.01


def running(least, most=None, seconds=0.02, **options):
    script = Script(least, most, max_failures=0, **options)
    script.step(8, seconds)
    return script


def hold_up(script, number, is_frozen=True):
    script.does = dict.fromkeys(script.holds, WAITING) | {number: COMPUTING}
    script.deaf.add(number)
    if is_frozen:
        script.silent.add(number)
        script.frozen.add(number)


def bring_back(script, number):
    for numbers in (script.deaf, script.silent, script.frozen):
        numbers.discard(number)
    script.does = {}
    script.say(number, messages.Ready(script.holds[number], fault="its peers have left"))


def seconds_until_set_aside(script, limit=5):
    """None if no worker is within the limit."""
    began, count = script.now, len(script.logged("worker late"))
    while script.now - began < limit:
        script.wait(TICK)
        if len(script.logged("worker late")) > count:
            return script.now - began
    return None


def test_a_fixed_size_goes_on_short_until_the_worker_is_back_or_dropped():
    script = running(4, saves=True)
    hold_up(script, 0)
    assert seconds_until_set_aside(script) < 0.2
    script.step(3, 0.02)
    bring_back(script, 0)
    script.step(3, 0.02)
    assert script.worlds == [[0, 1, 2, 3], [1, 2, 3], [1, 2, 3, 0]]
    assert not script.saves and not script.pending and not script.logged("group broken")

    hold_up(script, 2)
    assert seconds_until_set_aside(script)
    script.step(21)
    assert script.logged("frozen", "worker") == [2] and script.controller.status()["world_size"] == 0
    assert script.saves[-1][1].step == script.controller.state.step and list(script.pending) == [4]


@pytest.mark.parametrize(
    ("options", "world"),
    [
        ({"least": 4, "sizes": (2, 4)}, None),
        ({"least": 2, "most": 4, "sizes": (2, 4)}, [1, 2]),
        ({"least": 4, "sizes": (2, 4), "spares": 1}, [1, 2, 3, 4]),
        ({"least": 2}, [1]),
        ({"least": 1, "spares": 1}, None),
        ({"least": 4, "balance": False}, None),
    ],
)
def test_who_goes_on(options, world):
    script = running(**options)
    hold_up(script, 0)
    assert (seconds_until_set_aside(script) and script.worlds[-1]) == world


def test_the_wait_is_as_long_as_going_on_would_cost():
    slow_steps = running(3, seconds=2)
    hold_up(slow_steps, 0)
    assert 4 <= seconds_until_set_aside(slow_steps, 9) < 4.5

    slow_heal = Script(2, started=0)
    slow_heal.deaf.add(1)
    slow_heal.start()
    slow_heal.wait(3)
    slow_heal.deaf.clear()
    slow_heal.say(1, messages.Joined(1, 100))
    slow_heal.step(8, 0.02)
    hold_up(slow_heal, 0)
    assert 3 <= seconds_until_set_aside(slow_heal) < 3.5


@pytest.mark.parametrize("others", [COMPUTING, EXCUSED])
def test_none_is_late_while_the_others_do_not_wait(others):
    script = running(4)
    hold_up(script, 0)
    script.does = dict.fromkeys(range(4), others)
    assert seconds_until_set_aside(script, 3) is None
    script.does = dict.fromkeys(range(4), WAITING)
    assert seconds_until_set_aside(script, 6)


def test_a_worker_that_holds_the_gil_is_left_alone_until_it_has_no_pulse():
    script = running(3)
    hold_up(script, 0)
    script.frozen.clear()
    assert seconds_until_set_aside(script, 3) is None
    script.frozen.add(0)
    assert seconds_until_set_aside(script)


def test_the_time_of_a_compilation_does_not_count():
    script = running(3)
    hold_up(script, 0, is_frozen=False)
    script.does[0] = EXCUSED
    assert seconds_until_set_aside(script, 20) is None
    script.does[0] = COMPUTING
    assert seconds_until_set_aside(script) >= 0.9


@pytest.mark.parametrize("after", [0, 0.04, 0.06, 0.08, 0.1])
def test_a_pause_of_the_driver_makes_no_worker_late(after):
    script = running(3)
    hold_up(script, 0)
    script.wait(after, beat=TICK)
    script.now += 1
    script.tell()
    assert not script.logged("worker late")


def test_a_microbatch_that_is_slow_anywhere_sets_aside_one_worker_once():
    script = running(4)
    hold_up(script, 0, is_frozen=False)
    assert 1 <= seconds_until_set_aside(script) < 1.2
    script.does[1] = COMPUTING
    assert seconds_until_set_aside(script, 4) is None
    bring_back(script, 0)
    script.step(5, 0.02)
    hold_up(script, 2, is_frozen=False)
    assert seconds_until_set_aside(script, 6) is None


def test_a_worker_that_is_always_slow_is_waited_for_after_two_tries():
    script, waits = running(3), []
    for _ in range(3):
        hold_up(script, 0, is_frozen=False)
        waits.append(seconds_until_set_aside(script, 3))
        if waits[-1]:
            script.step(90, 0.02)
            bring_back(script, 0)
            script.step(2, 0.02)
    assert [wait is not None for wait in waits] == [True, True, False]


def test_a_worker_that_freezes_again_and_again_rejoins_ever_more_rarely_and_costs_no_failure():
    script = running(3, seconds=0.1)
    while script.now < 600:
        hold_up(script, 0)
        assert seconds_until_set_aside(script)
        script.step(5, 0.1)
        bring_back(script, 0)
        while 0 not in script.members:
            script.step(1, 0.1)
        script.step(4, 0.1)
    assert len(script.logged("worker late")) < 25 and script.step_number > 5500
    assert script.end is None and not script.logged("node excluded")


def test_a_stuck_worker_is_replaced_at_the_hang_timeout():
    script = Script(3, hang_timeout=20)
    script.step(8, 0.02)
    script.doing(0, messages.STEP)
    hold_up(script, 0, is_frozen=False)
    began = script.now
    assert seconds_until_set_aside(script)
    script.step(41)
    (hung,) = script.logged("hung")
    assert (hung["worker"], hung["rank"], hung["step"]) == (0, 0, 8) and 20 <= hung["time"] - began < 21


@pytest.mark.parametrize("gives_up", [False, True])
def test_a_job_ends_without_waiting_for_a_frozen_writer(gives_up):
    script = running(4, sizes=(4,), saves=True, save_every=8)
    hold_up(script, 0)
    if gives_up:
        script.say(1, messages.Failed("UsageError: no", "", fatal=True, keeps_state=True))
    else:
        script.tell(Stop("SIGTERM"))
    assert seconds_until_set_aside(script) < 0.3
    script.wait(0.1)
    assert [(writer != [0], order.step) for writer, order in script.saves] == [(False, 8), (True, 8)]
    script.save()
    assert script.end.stopped != gives_up and "step 8 is saved" in script.end.error


@pytest.mark.parametrize(("saves", "steps"), [(True, 0), (False, 0), (False, 3)])
def test_a_late_worker_is_waited_for_after_all_if_the_other_is_lost(saves, steps):
    script = running(2, saves=saves)
    hold_up(script, 0)
    assert seconds_until_set_aside(script)
    script.step(steps, 0.02)
    script.kill(1)
    script.start()
    script.wait(2)
    bring_back(script, 0)
    assert script.end is None and script.worlds[-1] == [0, 2] and script.step_number == 8
    assert script.logged("rolled back", "to") == [8] * bool(steps) and len(script.logged("restored")) == 1


def test_usual_steps_need_no_probe_and_a_long_wait_fewer_than_heartbeats(monkeypatch):
    script, probed = running(400, seconds=1), []
    handle = script.controller.handle

    def counting(events, now):
        actions = handle(events, now)
        probed.extend(n for a in actions if getattr(a, "message", None) == messages.Probe() for n in a.workers)
        return actions

    monkeypatch.setattr(script.controller, "handle", counting)
    script.step(5, 1)
    assert not probed
    script.wait(20, beat=0.1)
    assert 0 < len(probed) < 400 * 2 * 20
