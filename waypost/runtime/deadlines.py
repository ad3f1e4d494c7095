"""Deadlines for calls that cannot be interrupted, such as a read from a dead mount.

`supervise` runs work on a thread that can be abandoned. The work wraps each blocking call in `blocking_call`, so
the deadline applies to one call at a time: a slow job that keeps moving is left alone.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from time import monotonic, sleep
from typing import TypeVar

from waypost.errors import DeadlineError, UsageError

T = TypeVar("T")

DEFAULT_TIMEOUT = 600.0
_CHECK_SECONDS = 0.1


class _Job:
    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        # When each call began, what it does, and why its last try failed.
        self.calls: dict[object, tuple[float, str, str]] = {}
        self.finished_calls = 0
        self.abandoned = False
        self.abandoning = threading.Lock()


class _ThreadState(threading.local):
    job: _Job | None = None
    call: object = None


_thread = _ThreadState()


def checked_timeout(timeout: float, name: str = "timeout") -> float:
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 < timeout < threading.TIMEOUT_MAX / 8:
        raise UsageError(f"{name} must be a positive, finite number of seconds, not {timeout!r}")
    return timeout


def check_wanted() -> None:
    """Stop the calling thread's work if its supervisor has given up on it."""
    if _thread.job is not None and _thread.job.abandoned:
        raise DeadlineError("this work was abandoned")


@contextmanager
def while_wanted() -> Iterator[None]:
    """For a short write to the caller's memory, which then cannot happen once `supervise` has returned."""
    with _thread.job.abandoning if _thread.job else nullcontext():
        check_wanted()
        yield


def current_timeout() -> float:
    return _thread.job.timeout if _thread.job else DEFAULT_TIMEOUT


def note_setback(cause: str) -> None:
    """Say why the current blocking call is trying again, for the error that a missed deadline raises."""
    if (job := _thread.job) and (call := job.calls.get(_thread.call)):
        job.calls[_thread.call] = (*call[:2], cause)


def pause(seconds: float, *, always: bool = False) -> None:
    """Wait before another try, which abandoned work does not get, except with `always`."""
    until = monotonic() + seconds
    while True:
        if not always:
            check_wanted()
        if (left := until - monotonic()) <= 0:
            return
        sleep(min(left, _CHECK_SECONDS))


@contextmanager
def blocking_call(activity: str, *, always: bool = False) -> Iterator[None]:
    """Time a call. Abandoned work may start no new one, except with `always`, which is for releasing things."""
    job, token = _thread.job, object()
    if job is None:
        yield
        return
    if not always:
        check_wanted()
    job.calls[token] = (monotonic(), activity, "")
    outer, _thread.call = _thread.call, token
    try:
        yield
    finally:
        _thread.call = outer
        del job.calls[token]
        job.finished_calls += 1


def _start(work: Callable[[], T], job: _Job | None) -> tuple[threading.Thread, "Future[T]"]:
    outcome: Future[T] = Future()

    def run() -> None:
        _thread.job = job
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    # A daemon, unlike a pool's thread, cannot keep the process alive when it is stuck.
    thread = threading.Thread(target=run, name="waypost-io", daemon=True)
    thread.start()
    return thread, outcome


def supervise(work: Callable[[], T], timeout: float, on_check: Callable[[bool], None] | None = None) -> T:
    """Run `work`, and give up on it once one of its blocking calls has taken `timeout` seconds.

    `on_check` is told now and then whether the work has moved, and may raise to cancel it.
    """
    job, seen_calls = _Job(timeout), 0
    thread, outcome = _start(work, job)
    try:
        while True:
            thread.join(min(_CHECK_SECONDS, timeout / 4))
            finished_calls = job.finished_calls
            if not thread.is_alive():
                return outcome.result()
            since, activity, setback = min(job.calls.copy().values(), default=(monotonic(), "", ""))
            if monotonic() - since > timeout:
                cause = f" (the last try failed with {setback})" if setback else ""
                raise DeadlineError(
                    f"no progress for {timeout:g} s while {activity}{cause}; check the store or raise timeout="
                )
            if on_check:
                on_check(finished_calls != seen_calls)
            seen_calls = finished_calls
    finally:
        with job.abandoning:
            job.abandoned = True


def in_parallel(tasks: Iterable[Callable[[], T]], threads: int) -> list[T]:
    """Run `tasks` under the caller's supervisor. After a failure no task starts, and the running ones are awaited."""
    queue = list(enumerate(tasks))[::-1]
    results: dict[int, T] = {}
    errors: list[BaseException] = []

    def drain() -> None:
        while not errors:
            try:
                position, task = queue.pop()
            except IndexError:
                return
            try:
                results[position] = task()
            except BaseException as error:
                errors.append(error)

    helpers = [_start(drain, _thread.job)[0] for _ in range(min(threads, len(queue)) - 1)]
    drain()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]
    return [results[position] for position in range(len(results))]
