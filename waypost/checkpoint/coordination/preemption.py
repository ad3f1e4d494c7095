"""Turning a signal to any one rank into one step boundary at which all ranks save.

The signal handler only sets a flag. A thread on each rank then reports how many step boundaries its training loop has
passed, and holds the loop at the next one. All ranks save at the boundary after the furthest. Until a signal comes,
passing a boundary takes no message between ranks.
"""

import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from time import monotonic, sleep
from typing import NamedTuple, NoReturn

import msgspec

from waypost.checkpoint.coordination.coordinator import Coordinator
from waypost.checkpoint.hooks import PAUSE
from waypost.errors import WaypostError
from waypost.runtime.deadlines import BackgroundCall, start_daemon
from waypost.runtime.signals import SignalHandler

_log = logging.getLogger("waypost")
_POLL_SECONDS = 0.05
_AGREEMENT_SECONDS = 30.0
_LEAVE_SECONDS = 1.0
# Added to the grace time, so that a closing Checkpointer can give up by itself and report what it saved.
_EXIT_MARGIN_SECONDS = 5.0
# One counter holds both how many ranks have a signal and how many have stopped listening, so one read polls both.
_SIGNALLED, _GONE = 1 << 32, 1


class _StopPoint(NamedTuple):
    """Where to stop and why: one rank's offer, or the decision. The greatest offer decides which signal is reported."""

    # Whether the signal would have ended the process that it was sent to.
    fatal: bool
    # The signal's number: 0 for `preempt()`, and -1 from a rank that got no signal.
    signal: int
    # The step boundary to save at, counted from 1; 0 if the ranks cannot save together.
    boundary: int


class Preemption:
    """Watches for one preemption. `topic` must not have been used with this coordinator before."""

    def __init__(
        self,
        coordinator: Coordinator,
        signals: SignalHandler,
        grace: float | None,
        topic: str,
        is_exiting: Callable[[], bool],
    ) -> None:
        self._coordinator, self._signals, self._grace = coordinator, signals, grace
        # `is_exiting` is polled after a signal, and returns whether the program is already exiting by itself.
        self._topic, self._is_exiting = topic, is_exiting
        # When this rank learnt of a signal.
        self.since: float | None = None
        self._passed = 0
        self._stop: _StopPoint | None = None
        self._interval = max(_POLL_SECONDS, coordinator.size / 5000)
        self._changed = threading.Condition()
        self._closed = threading.Event()
        self._thread = start_daemon("waypost-signals", self._watch)

    @property
    def cause(self) -> str:
        return _name(self._stop.signal if self._stop else 0)

    @property
    def is_pause(self) -> bool:
        """Whether this is a launcher's pause, after which the job goes on."""
        return self._stop is not None and self._stop.signal == PAUSE

    @property
    def exit_status(self) -> int | None:
        """The status that all ranks must exit with, if the signal would have ended one of them."""
        return 128 + self._stop.signal if self._stop and self._stop.fatal else None

    @property
    def out_of_time(self) -> bool:
        return self.since is not None and self._grace is not None and monotonic() > self.since + self._grace

    def pass_boundary(self) -> bool:
        """Count a step boundary, and return whether all ranks save at it."""
        with self._changed:
            pending = self._signals.pending or self.since is not None
            # The watching thread gives up sooner, unless it is stuck on a frozen store.
            if pending and not self._changed.wait_for(lambda: self._stop is not None, 3 * self._timeout()):
                self._stop = self._offer()._replace(boundary=0)
            self._passed += 1
            if self._stop is None or self._passed != self._stop.boundary:
                return False
        self._signals.forget_harmless()
        return True

    def close(self) -> None:
        self._closed.set()
        if self._thread is not threading.current_thread():
            self._thread.join(1.5 * _LEAVE_SECONDS)

    def _watch(self) -> None:
        listening = self._coordinator.size > 1
        while not self._signals.caught():
            counter = 0
            try:
                counter = self._coordinator.count(self._topic) if listening else 0
            except WaypostError:
                listening = False
            if counter >= _SIGNALLED:
                break
            if listening and (counter or self._closed.is_set()):
                listening = False
                self._stop_listening()
            if not listening and self._closed.is_set():
                return
            self._closed.wait(self._interval)
        with self._changed:
            since = self.since = min(self._signals.caught().values(), default=monotonic())
            offer = self._offer()
        if 0 <= offer.signal < PAUSE:
            _log.warning("%s: all ranks will save at the next step boundary", _name(offer.signal))
        stop = offer if self._coordinator.size == 1 else offer._replace(boundary=0)
        with suppress(WaypostError):
            stop = self._agree_on_stop(offer) if listening else stop
        with self._changed:
            self._stop = self._stop or stop
            self._changed.notify_all()
        if not stop.boundary and 0 <= offer.signal < PAUSE:
            _log.warning("%s: the ranks cannot save together, because one has ended or is silent", self.cause)
        if listening:
            self._stop_listening()
        self._exit_at_deadline(since)

    def _offer(self) -> _StopPoint:
        caught = [(self._signals.is_fatal(number), number) for number in self._signals.caught()]
        return _StopPoint(*max(caught, default=(False, -1)), self._passed + 1)

    def _agree_on_stop(self, offer: _StopPoint) -> _StopPoint:
        """The last rank to offer posts the decision, and any rank that gives up posts a failure. The first counts."""
        coordinator, topic, began = self._coordinator, self._topic, monotonic()
        failed = offer._replace(boundary=0)
        coordinator.post(f"{topic}/offer/{coordinator.rank}", msgspec.msgpack.encode(offer))
        if offer.signal >= 0:
            coordinator.count(topic, _SIGNALLED)
        if coordinator.count(f"{topic}/offers", 1) == coordinator.size:
            topics = {rank: f"{topic}/offer/{rank}" for rank in range(coordinator.size)}
            posts = coordinator.fetch(topics, "agreeing on a step")
            offers = [msgspec.msgpack.decode(post, type=_StopPoint) for post in posts]
            decision = max(offers)._replace(boundary=max(other.boundary for other in offers))
            coordinator.post_once(f"{topic}/decision", msgspec.msgpack.encode(decision))
        while (posted := coordinator.peek(f"{topic}/decision")) is None:
            if (waited := monotonic() - began) > 2 * self._timeout():
                return failed
            if waited > self._timeout() or self._closed.is_set() or coordinator.count(topic) % _SIGNALLED:
                coordinator.post_once(f"{topic}/decision", msgspec.msgpack.encode(failed))
            sleep(self._interval / 2)
        return msgspec.msgpack.decode(posted, type=_StopPoint)

    def _stop_listening(self) -> None:
        """Rank 0 lets the others stop first: it often hosts the store, and torch logs errors once that is gone."""
        coordinator, until = self._coordinator, monotonic() + _LEAVE_SECONDS
        with suppress(WaypostError):
            counter = coordinator.count(self._topic, _GONE)
            while coordinator.rank == 0 and counter % _SIGNALLED < coordinator.size and monotonic() < until:
                sleep(0.005)
                counter = coordinator.count(self._topic)
            if coordinator.rank == 0 and counter == coordinator.size:
                coordinator.retract(self._topic)

    def _exit_at_deadline(self, since: float) -> None:
        """A signal that would have ended the process still does, even if the loop never comes to a boundary."""
        seconds = self._coordinator.timeout if self._grace is None else self._grace + _EXIT_MARGIN_SECONDS
        while not self._closed.wait(_POLL_SECONDS):
            if self._is_exiting() and self._grace is None:
                continue
            fatal = {number: at for number, at in self._signals.caught().items() if self._signals.is_fatal(number)}
            if self._stop and self._stop.fatal:
                fatal[self._stop.signal] = since
            for number, at in fatal.items():
                if monotonic() > at + seconds:
                    _log.error("still running %g s after %s, so exiting now", seconds, _name(number))
                    exit_now(128 + number)

    def _timeout(self) -> float:
        return min(self._coordinator.timeout, _AGREEMENT_SECONDS)


def exit_now(status: int) -> NoReturn:
    """End the process, from any thread. The flush has a deadline, since a stuck thread may hold the stream."""
    with suppress(RuntimeError):  # no thread starts while the interpreter ends
        BackgroundCall(lambda: sys.stdout.flush()).start("waypost-flush").join(_LEAVE_SECONDS)
    os._exit(status)


def _name(number: int) -> str:
    if number == PAUSE:
        return "a pause"
    return signal.Signals(number).name if number > 0 else "preempt()"
