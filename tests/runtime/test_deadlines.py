import threading

import pytest

from waypost.errors import DeadlineError, UsageError
from waypost.runtime import deadlines
from waypost.runtime.deadlines import blocking_call, checked_timeout, in_parallel, supervise


@pytest.fixture
def release():
    event = threading.Event()
    yield event
    event.set()


def test_results_and_errors_reach_the_caller():
    assert supervise(lambda: 3, 60) == 3
    with pytest.raises(ZeroDivisionError):
        supervise(lambda: 1 / 0, 60)


def test_a_stuck_call_is_named_and_its_work_starts_no_other(release):
    calls, ended = [], threading.Event()

    def work():
        try:
            with blocking_call("reading a"):
                release.wait()
            with blocking_call("reading b"):
                calls.append("b")
        finally:
            with blocking_call("closing", always=True):
                ended.set()

    with pytest.raises(DeadlineError, match="while reading a"):
        supervise(work, 0.05)
    release.set()
    assert ended.wait(60) and calls == []


def test_one_stuck_task_is_noticed_among_others(release):
    def task(number):
        with blocking_call(f"reading {number}"):
            return number != 2 or release.wait()

    with pytest.raises(DeadlineError, match="while reading 2"):
        supervise(lambda: in_parallel([lambda i=i: task(i) for i in range(6)], 3), 0.5)


def test_slow_work_that_keeps_moving_is_left_alone(monkeypatch):
    now, go, done = [0], threading.Semaphore(0), threading.Semaphore(0)
    monkeypatch.setattr(deadlines, "monotonic", lambda: now[0] / 100)

    def work():
        for _ in range(10):
            with blocking_call("reading"):
                go.acquire()
            done.release()
        return "done"

    def finish_a_call(moved):
        if now[0] < 10:
            now[0] += 1
            go.release()
            done.acquire()

    assert supervise(work, 0.02, finish_a_call) == "done"


def test_the_check_can_cancel(release):
    def cancel(moved):
        raise KeyError("cancelled")

    with pytest.raises(KeyError, match="cancelled"):
        supervise(release.wait, 60, cancel)


def test_parallel_results_keep_their_order():
    assert in_parallel([lambda i=i: i for i in range(50)], 4) == list(range(50))
    assert in_parallel([], 4) == []


def test_no_task_starts_after_a_failure():
    ran = []
    with pytest.raises(ZeroDivisionError):
        in_parallel([lambda: ran.append(0), lambda: 1 / 0, lambda: ran.append(2)], 1)
    assert ran == [0]


@pytest.mark.parametrize("timeout", [0, -1, float("inf"), float("nan"), None, True, "5"])
def test_a_timeout_must_be_a_real_deadline(timeout):
    with pytest.raises(UsageError, match="timeout"):
        checked_timeout(timeout)
