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
WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)


def checked_signals(signals: Any) -> list[signal.Signals]:
    try:
        numbers = [signal.Signals(number) for number in signals]
    except (TypeError, ValueError):
        raise UsageError(f"signals must be a list of signals, or () for none, not {signals!r}") from None
    if {signal.SIGKILL, signal.SIGSTOP} & set(numbers):
        raise UsageError("signals cannot include SIGKILL or SIGSTOP, which no process can catch")
    return list(dict.fromkeys(numbers))


def block_during_forks(numbers: Callable[[], Collection[int]], disown: Callable[[], None]) -> None:
    """Hold `numbers()` back from each forked child until it has called `disown`.

    A child that is terminated at once would otherwise lose the signal, and pass it to its parent's wakeup pipe.
    """
    forking = threading.local()

    def block() -> None:
        wanted = set(numbers())
        forking.blocked = wanted - signal.pthread_sigmask(signal.SIG_BLOCK, wanted)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, getattr(forking, "blocked", ()))

    def start_child() -> None:
        disown()
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=start_child)


class Signals:
    """One Checkpointer's handler. Those of several form a chain, which ends at what the program had before."""

    def __init__(self, signals: Iterable[signal.Signals]) -> None:
        # When each signal first came; 0 stands for `preempt()`.
        self._caught: dict[int, float] = {}
        self._active, self._process = True, os.getpid()
        self._earlier: dict[int, Any] = {}
        # Elsewhere Python allows no handler; `preempt()` still works.
        if threading.current_thread() is threading.main_thread() and (numbers := list(signals)):
            # Before any is installed, since it may be called at once.
            self._earlier = {number: signal.getsignal(number) for number in numbers}
            _wakeup.hold(self)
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
        elif not ours and last == signal.SIG_DFL and (number not in WARNINGS or os.getpid() == self._process):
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
        """Whether the program has no handler of its own, so that it is for us to see that it ends."""
        if number not in self._earlier:
            return False
        return _chain(signal.getsignal(number), number)[1] in (signal.SIG_DFL, signal.default_int_handler)

    def forget_harmless(self) -> None:
        for number in self.caught():
            if not self.is_fatal(number):
                del self._caught[number]

    def deactivate(self) -> None:
        """From any thread: the handlers stay, but pass signals on as if they were not there."""
        self._active = False

    def remove(self) -> None:
        self.deactivate()
        if self._earlier and threading.current_thread() is threading.main_thread():
            for number in self._earlier:
                _uncover(number)
            _wakeup.release()


def _chain(handler: Any, number: int) -> tuple[list[Signals], Any]:
    """Our active handlers from `handler` on, and the program's own behind them."""
    ours = []
    while isinstance(handler, Signals):
        ours += [handler] if handler._active else []
        handler = handler._earlier[number]
    return ours, handler


def _uncover(number: int) -> None:
    """Put back whatever lies under handlers that are no longer active."""
    handler: Any = signal.getsignal(number)
    while isinstance(handler, Signals) and not handler._active:
        handler = handler._earlier[number]
        signal.signal(number, signal.SIG_DFL if handler is None else handler)


class _Wakeup:
    """Python runs no handler while the main thread is inside a collective, but does write each signal to a pipe."""

    def __init__(self) -> None:
        self._holders: list[Signals] = []
        self._pipe: tuple[int, int] | None = None

    def hold(self, holder: Signals) -> None:
        self._watch_forks()
        self._pipe = self._pipe or os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.drain()
        self._holders.append(holder)
        self._set(self._pipe[1])

    def release(self) -> None:
        self._holders = [holder for holder in self._holders if holder._active]
        if not self._holders:
            self._set(-1)

    def drain(self) -> None:
        """The pipe also tells of the signals that went to a handler which the program installed over ours."""
        with suppress(BlockingIOError):
            for number in os.read(self._pipe[0], 1 << 16) if self._pipe else b"":
                for holder in self._holders:
                    if holder._active and number in holder._earlier:
                        holder.notice(number)

    def _set(self, descriptor: int) -> None:
        """There is only one, and an event loop that has it keeps it."""
        earlier = signal.set_wakeup_fd(descriptor, warn_on_full_buffer=False)
        if earlier != -1 and earlier not in (self._pipe or ()):
            signal.set_wakeup_fd(earlier)

    @cache  # noqa: B019 (the one instance lives as long as the process)
    def _watch_forks(self) -> None:
        block_during_forks(self._held_numbers, self._disown)

    def _held_numbers(self) -> set[int]:
        return {number for holder in self._holders for number in holder._earlier}

    def _disown(self) -> None:
        numbers = self._held_numbers()
        holders, self._holders = self._holders, []
        for holder in holders:
            holder.deactivate()
        if self._pipe is not None:
            self._set(-1)
            for descriptor in self._pipe:
                os.close(descriptor)
            self._pipe = None
        for number in numbers.difference(WARNINGS):
            _uncover(number)


_wakeup = _Wakeup()
