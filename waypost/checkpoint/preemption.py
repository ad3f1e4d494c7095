"""Turning a signal to any one rank into one step boundary at which all ranks save.

A handler only sets a flag. A thread on each rank then says how many boundaries its trainer has passed, holding the
trainer at the next one meanwhile, and all take the boundary after the furthest. Until a signal comes, a boundary
costs no word between the ranks.
"""

import logging
import os
import signal
import threading
from collections.abc import Iterable
from contextlib import suppress
from time import monotonic
from types import FrameType
from typing import Any

from waypost.checkpoint.peers import Peers
from waypost.errors import PeerError, UsageError, WaypostError

DEFAULT_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)

_log = logging.getLogger("waypost")
_POLL_SECONDS = 0.05
_AGREEMENT_SECONDS = 30.0
_JOIN_SECONDS = 1.0
# Lets a Checkpointer that is closing give up by itself, and say what it kept.
_LAST_WORD_SECONDS = 5.0


def checked_signals(signals: Any) -> list[signal.Signals]:
    try:
        numbers = [signal.Signals(number) for number in signals]
    except (TypeError, ValueError):
        raise UsageError(f"signals must be a list of signals, or () for none, not {signals!r}") from None
    if {signal.SIGKILL, signal.SIGSTOP} & set(numbers):
        raise UsageError("signals cannot include SIGKILL or SIGSTOP, which no process can catch")
    return list(dict.fromkeys(numbers))


class Signals:
    """Installed before the ranks meet, so that a signal during start-up is not lost."""

    def __init__(self, signals: Iterable[signal.Signals]) -> None:
        self.caught: int | None = None
        self.caught_at = 0.0
        self._active, self._process = True, os.getpid()
        self._earlier: dict[int, Any] = {}
        # Elsewhere Python allows no handler; `preempt()` still works.
        if threading.current_thread() is threading.main_thread():
            self._earlier = {number: signal.signal(number, self._handle) for number in signals}

    def would_have_ended(self, number: int) -> bool:
        """Whether the program had no handler of its own, so that it is for us to see that it ends."""
        earlier = self._earlier.get(number, signal.SIG_IGN)
        while isinstance(owner := getattr(earlier, "__self__", None), Signals):
            earlier = owner._earlier[number]
        return earlier == signal.SIG_DFL and signal.getsignal(number) == self._handle

    def notice(self, number: int) -> None:
        if self.caught is None:
            self.caught_at, self.caught = monotonic(), number

    def deactivate(self) -> None:
        """From any thread: the handlers stay, but pass signals on as if they were not there."""
        self._active = False

    def remove(self) -> None:
        self.deactivate()
        if threading.current_thread() is threading.main_thread():
            for number, earlier in self._earlier.items():
                if signal.getsignal(number) == self._handle:
                    while isinstance(owner := getattr(earlier, "__self__", None), Signals) and not owner._active:
                        earlier = owner._earlier[number]
                    signal.signal(number, signal.SIG_DFL if earlier is None else earlier)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        ours = self._active and os.getpid() == self._process
        if ours:
            self.notice(number)
        earlier = self._earlier[number]
        if earlier is signal.default_int_handler and ours:
            return
        if callable(earlier):
            # An outer Checkpointer that has closed would end the process.
            if not (ours and isinstance(owner := getattr(earlier, "__self__", None), Signals) and not owner._active):
                earlier(number, frame)
        elif not ours and earlier == signal.SIG_DFL and (number != signal.SIGUSR1 or os.getpid() == self._process):
            # A forked child must still die when its parent terminates it.
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)


class Preemption:
    """Watches for one preemption. `topic` must be new to the session."""

    def __init__(self, peers: Peers, signals: Signals, grace: float | None, topic: str) -> None:
        self._peers, self._signals, self._grace, self._topic = peers, signals, grace, topic
        # The signal that some rank caught, 0 for `preempt()`, and when this rank learnt of it.
        self.signal: int | None = None
        self._since = 0.0
        self._passed = 0
        self._target: int | None = None
        self._changed = threading.Condition()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="waypost-signals", daemon=True)
        self._thread.start()

    @property
    def cause(self) -> str:
        return signal.Signals(self.signal).name if self.signal else "preempt()"

    @property
    def must_end(self) -> bool:
        return bool(self.signal) and self._signals.would_have_ended(self.signal or 0)

    @property
    def undecided(self) -> bool:
        return self.signal is not None and not self._target

    def seconds_left(self) -> float | None:
        """Of the grace time, once it runs."""
        if self.signal is None or self._grace is None:
            return None
        return max(0.0, self._since + self._grace - monotonic())

    def pass_boundary(self) -> bool:
        """Whether this is the boundary that all ranks save at."""
        with self._changed:
            pending = self._signals.caught is not None or self.signal is not None
            seconds = min(self._peers.timeout, _AGREEMENT_SECONDS)
            if pending and not self._changed.wait_for(lambda: self._target is not None, seconds):
                _log.error("the ranks did not agree on a step to stop at within %g s; one may have ended", seconds)
                self._target = 0
            self._passed += 1
            return self._passed == self._target

    def close(self) -> None:
        self._closed.set()

    def join(self) -> None:
        if self._thread is not threading.current_thread():
            self._thread.join(_JOIN_SECONDS)

    def _watch(self) -> None:
        if (number := self._await_signal()) is None:
            return
        with self._changed:
            self.signal, self._since = number, self._signals.caught_at if self._signals.caught else monotonic()
            passed = self._passed
        if self._signals.caught is not None:
            _log.warning("%s: all ranks will save at the next step boundary", self.cause)
        target = 0
        try:
            target = self._peers.agree(
                self._topic, "agreeing on a step to stop at", lambda: passed, lambda ns: [max(ns) + 1] * len(ns)
            )
        except WaypostError as error:
            if not self._closed.is_set():
                _log.error("the ranks cannot save together: %s", error)
        with self._changed:
            self._target = target if self._target is None else self._target
            self._changed.notify_all()
        self._see_to_the_end()

    def _see_to_the_end(self) -> None:
        """A signal that would have ended the process still does, even if the loop never comes to a boundary."""
        seconds = self._peers.timeout if self._grace is None else self._grace + _LAST_WORD_SECONDS
        if self._closed.wait(self._since + seconds - monotonic()) or not self.must_end:
            return
        if self._grace is not None or not self._target or self._passed < self._target:
            _log.error("still running %g s after %s, so exiting now", seconds, self.cause)
            os._exit(128 + (self.signal or 0))

    def _await_signal(self) -> int | None:
        """None if the Checkpointer closed first."""
        peers, reachable, topic = self._peers, self._peers.size > 1, f"{self._topic}/signal"
        while True:
            if (number := self._signals.caught) is not None:
                with suppress(WaypostError):
                    if reachable:
                        peers.post(topic, str(number).encode())
                return number
            try:
                if reachable and (posted := peers.peek(topic)) is not None:
                    return int(posted)
            except PeerError:
                reachable = False
            except WaypostError:
                _log.debug("the process group's store did not answer")
            if self._closed.wait(max(_POLL_SECONDS, peers.size / 5000)):
                return None
