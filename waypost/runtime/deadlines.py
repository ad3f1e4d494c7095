"""Deadlines for calls that cannot be interrupted, such as a read from a dead mount.

`supervise` runs work on a thread that can be abandoned. The work wraps each blocking call in `blocking_call`, so
the deadline applies to one call at a time: a slow job that keeps moving is left alone.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from time import monotonic, sleep
from typing import TypeVar

from waypost.errors import DeadlineError, UsageError
from waypost.runtime.threads import BackgroundCall

T = TypeVar("T")

DEFAULT_TIMEOUT = 600.0
_CHECK_SECONDS = 0.1


class _SupervisedWork:
    """The state that one `supervise` call shares with the threads that do its work."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        # For each blocking call in progress: when it began, what it does, and why its last try failed.
        self.calls: dict[object, tuple[float, str, str]] = {}
        self.finished_calls = 0
        self.abandoned = False
        self.abandoning = threading.Lock()


class _ThreadState(threading.local):
    supervised: _SupervisedWork | None = None
    call: object = None


_thread = _ThreadState()


def checked_timeout(timeout: float, name: str = "timeout") -> float:
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 < timeout < threading.TIMEOUT_MAX / 8:
        raise UsageError(f"{name} must be a positive, finite number of seconds, not {timeout!r}")
    return timeout


def raise_if_abandoned() -> None:
    """Raise DeadlineError if `supervise` has abandoned the work that this thread is doing."""
    if _thread.supervised is not None and _thread.supervised.abandoned:
        raise DeadlineError("this work was abandoned")


@contextmanager
def unless_abandoned() -> Iterator[None]:
    """Guard a short write to the caller's memory, so that it cannot happen after `supervise` has returned."""
    with _thread.supervised.abandoning if _thread.supervised else nullcontext():
        raise_if_abandoned()
        yield


def current_timeout() -> float:
    return _thread.supervised.timeout if _thread.supervised else DEFAULT_TIMEOUT


def note_retry_cause(cause: str) -> None:
    """Say why the current blocking call is trying again, for the error that a missed deadline raises."""
    if (supervised := _thread.supervised) and (call := supervised.calls.get(_thread.call)):
        supervised.calls[_thread.call] = (*call[:2], cause)


def pause(seconds: float, *, always: bool = False) -> None:
    """Sleep before a retry. Raises DeadlineError as soon as the work is abandoned, unless `always` is set."""
    until = monotonic() + seconds
    while True:
        if not always:
            raise_if_abandoned()
        if (left := until - monotonic()) <= 0:
            return
        sleep(min(left, _CHECK_SECONDS))


@contextmanager
def blocking_call(activity: str, *, always: bool = False) -> Iterator[None]:
    """Put the block under the deadline. Abandoned work raises instead, unless `always` is set, as for clean-up."""
    supervised, token = _thread.supervised, object()
    if supervised is None:
        yield
        return
    if not always:
        raise_if_abandoned()
    supervised.calls[token] = (monotonic(), activity, "")
    outer, _thread.call = _thread.call, token
    try:
        yield
    finally:
        _thread.call = outer
        del supervised.calls[token]
        supervised.finished_calls += 1


def _start(work: Callable[[], T], supervised: _SupervisedWork | None) -> BackgroundCall[T]:
    def run() -> T:
        _thread.supervised = supervised
        return work()

    return BackgroundCall(run, keep_traceback=True).start("waypost-io")


def supervise(work: Callable[[], T], timeout: float, on_check: Callable[[bool], None] | None = None) -> T:
    """Run `work`, and give up on it once one of its blocking calls has taken `timeout` seconds.

    `on_check` is called regularly with whether the work has made progress, and may raise to cancel the work.
    """
    supervised, seen_calls = _SupervisedWork(timeout), 0
    call = _start(work, supervised)
    try:
        while True:
            if call.join(min(_CHECK_SECONDS, timeout / 4)):
                return call.result()
            finished_calls = supervised.finished_calls
            since, activity, last_error = min(supervised.calls.copy().values(), default=(monotonic(), "", ""))
            if monotonic() - since > timeout:
                cause = f" (the last try failed with {last_error})" if last_error else ""
                raise DeadlineError(
                    f"no progress for {timeout:g} s while {activity}{cause}; check the store or raise timeout="
                )
            if on_check:
                on_check(finished_calls != seen_calls)
            seen_calls = finished_calls
    finally:
        with supervised.abandoning:
            supervised.abandoned = True


def in_parallel(tasks: Iterable[Callable[[], T]], threads: int) -> list[T]:
    """Run `tasks` under the caller's deadline. After a failure no task starts, and the running ones are awaited."""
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

    helpers = [_start(drain, _thread.supervised) for _ in range(min(threads, len(queue)) - 1)]
    drain()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]
    return [results[position] for position in range(len(results))]
