"""Noticing signals without taking them from the program's own handlers, or from the processes it forks."""

import os
import signal
import threading
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import cache
from time import monotonic
from types import FrameType
from typing import Any

from waypost.errors import UsageError

DEFAULT_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
# Schedulers send these to every process of a job, though they are meant for the trainer.
SCHEDULER_WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)


def checked_signals(signals: Any) -> list[signal.Signals]:
    try:
        numbers = [signal.Signals(number) for number in signals]
    except (TypeError, ValueError):
        raise UsageError(f"signals must be a list of signals, or () for none, not {signals!r}") from None
    if {signal.SIGKILL, signal.SIGSTOP} & set(numbers):
        raise UsageError("signals cannot include SIGKILL or SIGSTOP, which no process can catch")
    return list(dict.fromkeys(numbers))


def block_during_forks(numbers: Callable[[], Collection[int]], reset_child: Callable[[], None]) -> None:
    """Block the signals `numbers()` in each forked child until `reset_child` has removed its parent's handlers.

    A child that is terminated at once would otherwise lose the signal, and pass it to its parent's wakeup pipe.
    """
    forking = threading.local()

    def block() -> None:
        wanted = set(numbers())
        forking.blocked = wanted - signal.pthread_sigmask(signal.SIG_BLOCK, wanted)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, getattr(forking, "blocked", ()))

    def start_child() -> None:
        reset_child()
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=start_child)


class SignalHandler:
    """One Checkpointer's signal handler, which records signals. Several form a chain that ends at the program's own."""

    def __init__(self, signals: Iterable[signal.Signals]) -> None:
        # When each signal first came; 0 stands for `preempt()`.
        self._caught: dict[int, float] = {}
        self._active, self._process = True, os.getpid()
        self._previous: dict[int, Any] = {}
        # Python lets only the main thread install handlers. On other threads `preempt()` still works.
        if threading.current_thread() is threading.main_thread() and (numbers := list(signals)):
            # Record all previous handlers before installing this one, which may be called at once.
            self._previous = {number: signal.getsignal(number) for number in numbers}
            _wakeup.add(self)
            for number in numbers:
                signal.signal(number, self)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        _wakeup.drain()
        ours, last = _chain(self, number)
        for handler in ours:
            handler.notice(number)
        if callable(last):
            if not (ours and last is signal.default_int_handler):
                last(number, frame)
        elif not ours and last == signal.SIG_DFL and (number not in SCHEDULER_WARNINGS or os.getpid() == self._process):
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)

    @property
    def pending(self) -> bool:
        return bool(self._caught)

    def caught(self) -> dict[int, float]:
        _wakeup.drain()
        return self._caught.copy()

    def notice(self, number: int) -> None:
        self._caught.setdefault(number, monotonic())

    def is_fatal(self, number: int) -> bool:
        """Whether the signal would have ended the program, which has no handler for it. waypost must then end it."""
        if number not in self._previous:
            return False
        return _chain(signal.getsignal(number), number)[1] in (signal.SIG_DFL, signal.default_int_handler)

    def forget_harmless(self) -> None:
        for number in self.caught():
            if not self.is_fatal(number):
                del self._caught[number]

    def deactivate(self) -> None:
        """Stay installed, but only pass signals on. Unlike uninstalling, this works on any thread."""
        self._active = False

    def remove(self) -> None:
        self.deactivate()
        if self._previous and threading.current_thread() is threading.main_thread():
            for number in self._previous:
                _uninstall_inactive(number)
            _wakeup.release()


def _chain(handler: Any, number: int) -> tuple[list[SignalHandler], Any]:
    """Return waypost's active handlers in the chain that starts at `handler`, and the program's handler at its end."""
    ours = []
    while isinstance(handler, SignalHandler):
        ours += [handler] if handler._active else []
        handler = handler._previous[number]
    return ours, handler


def _uninstall_inactive(number: int) -> None:
    handler: Any = signal.getsignal(number)
    while isinstance(handler, SignalHandler) and not handler._active:
        handler = handler._previous[number]
        signal.signal(number, signal.SIG_DFL if handler is None else handler)


class _WakeupPipe:
    """The `signal.set_wakeup_fd` pipe. Other threads see signals in it while a collective blocks Python's handlers."""

    def __init__(self) -> None:
        self._handlers: list[SignalHandler] = []
        self._pipe: tuple[int, int] | None = None

    def add(self, handler: SignalHandler) -> None:
        self._watch_forks()
        self._pipe = self._pipe or os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.drain()
        self._handlers.append(handler)
        self._set(self._pipe[1])

    def release(self) -> None:
        self._handlers = [handler for handler in self._handlers if handler._active]
        if not self._handlers:
            self._set(-1)

    def drain(self) -> None:
        """Record the signals in the pipe, including those taken by a handler that the program installed later."""
        with suppress(BlockingIOError):
            for number in os.read(self._pipe[0], 1 << 16) if self._pipe else b"":
                for handler in self._handlers:
                    if handler._active and number in handler._previous:
                        handler.notice(number)

    def _set(self, descriptor: int) -> None:
        """Set the process's one wakeup descriptor, unless something else, such as an event loop, has set it."""
        previous = signal.set_wakeup_fd(descriptor, warn_on_full_buffer=False)
        if previous != -1 and previous not in (self._pipe or ()):
            signal.set_wakeup_fd(previous)

    @cache  # noqa: B019 (the one instance lives as long as the process)
    def _watch_forks(self) -> None:
        block_during_forks(self._handled_signals, self._reset_in_child)

    def _handled_signals(self) -> set[int]:
        return {number for handler in self._handlers for number in handler._previous}

    def _reset_in_child(self) -> None:
        numbers = self._handled_signals()
        handlers, self._handlers = self._handlers, []
        for handler in handlers:
            handler.deactivate()
        if self._pipe is not None:
            self._set(-1)
            for descriptor in self._pipe:
                os.close(descriptor)
            self._pipe = None
        for number in numbers.difference(SCHEDULER_WARNINGS):
            _uninstall_inactive(number)


_wakeup = _WakeupPipe()
