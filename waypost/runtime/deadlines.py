"""Deadlines for calls that cannot be interrupted, such as a read from a dead mount, and threads that can be abandoned.

`supervise` runs work on such a thread. The work wraps each blocking call in `blocking_call`, so the deadline applies to
one call at a time: a slow job that keeps moving is left alone.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from time import monotonic, sleep
from typing import Self, TypeVar

from waypost.errors import DeadlineError, UsageError

T = TypeVar("T")

DEFAULT_TIMEOUT = 600.0
_CHECK_SECONDS = 0.1


def start_daemon(name: str, target: Callable[..., object], *arguments: object) -> threading.Thread:
    """Start a daemon thread. Unlike a pool's thread, it cannot keep the process alive when it is stuck."""
    thread = threading.Thread(target=target, args=arguments, name=name, daemon=True)
    thread.start()
    return thread


class BackgroundCall(Future[T]):
    """A call and its future result. `start` gives it a thread of its own; a long-lived thread calls `run` instead.

    An error of the class `catch` becomes the result, and any other goes to `threading.excepthook`. A caught error
    loses its traceback unless `keep_traceback` is set, since the frames would keep tensors and process groups alive.
    """

    def __init__(
        self, work: Callable[[], T], *, catch: type[BaseException] = BaseException, keep_traceback: bool = False
    ) -> None:
        super().__init__()
        self._work, self._catch, self._keep_traceback = work, catch, keep_traceback

    def start(self, name: str) -> Self:
        self._thread = start_daemon(name, self.run)
        return self

    def run(self) -> None:
        try:
            self.set_result(self._work())
        except self._catch as error:
            self.set_exception(error if self._keep_traceback else error.with_traceback(None))
        finally:
            del self._work  # what it refers to may have a destructor that blocks, which must run on this thread

    def join(self, seconds: float | None = None) -> bool:
        """Wait for the thread that `start` made, and return whether it has ended."""
        self._thread.join(seconds)
        return not self._thread.is_alive()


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
