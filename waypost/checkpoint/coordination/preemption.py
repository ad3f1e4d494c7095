"""Turning a signal to any one rank into one step boundary at which all ranks save.

A handler only sets a flag. A thread on each rank then says how many boundaries its trainer has passed, holding the
trainer at the next one meanwhile, and all take the boundary after the furthest. Until a signal comes, a boundary
costs no word between the ranks.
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
from waypost.runtime.signals import Signals

_log = logging.getLogger("waypost")
_POLL_SECONDS = 0.05
_AGREEMENT_SECONDS = 30.0
_PARTING_SECONDS = 1.0
# Lets a Checkpointer that is closing give up by itself, and say what it kept.
_LAST_WORD_SECONDS = 5.0
# One counter holds both how many ranks have a signal and how many have stopped listening, so one read polls both.
_SIGNALLED, _GONE = 1 << 32, 1


class _Stop(NamedTuple):
    """One rank's offer, or the decision. The greatest offer names the signal."""

    # Whether the signal would have ended the process that it was sent to.
    fatal: bool
    # 0 for `preempt()`, and -1 from a rank that got none.
    signal: int
    # 0 if the ranks cannot save together.
    boundary: int


class Preemption:
    """Watches for one preemption. `topic` must be new to the session.

    After a signal `attend` is called now and then, and says whether the program is on its way out by itself.
    """

    def __init__(
        self, coordinator: Coordinator, signals: Signals, grace: float | None, topic: str, attend: Callable[[], bool]
    ) -> None:
        self._coordinator, self._signals, self._grace, self._topic, self._attend = (
            coordinator,
            signals,
            grace,
            topic,
            attend,
        )
        # When this rank learnt of a signal.
        self.since: float | None = None
        self._passed = 0
        self._stop: _Stop | None = None
        self._interval = max(_POLL_SECONDS, coordinator.size / 5000)
        self._changed = threading.Condition()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="waypost-signals", daemon=True)
        self._thread.start()

    @property
    def cause(self) -> str:
        return _name(self._stop.signal if self._stop else 0)

    @property
    def is_pause(self) -> bool:
        """The launcher asked for it, and the job is not over."""
        return self._stop is not None and self._stop.signal == PAUSE

    @property
    def exit_status(self) -> int | None:
        """If the signal would have ended a rank, and so must end all."""
        return 128 + self._stop.signal if self._stop and self._stop.fatal else None

    @property
    def out_of_time(self) -> bool:
        return self.since is not None and self._grace is not None and monotonic() > self.since + self._grace

    def pass_boundary(self) -> bool:
        """Whether this is the boundary that all ranks save at."""
        with self._changed:
            pending = self._signals.pending or self.since is not None
            # The watcher gives up sooner, unless it is stuck on a frozen store.
            if pending and not self._changed.wait_for(lambda: self._stop is not None, 3 * self._patience()):
                self._stop = self._offer()._replace(boundary=0)
            self._passed += 1
            if self._stop is None or self._passed != self._stop.boundary:
                return False
        self._signals.forget_harmless()
        return True

    def close(self) -> None:
        self._closed.set()
        if self._thread is not threading.current_thread():
            self._thread.join(1.5 * _PARTING_SECONDS)

    def _watch(self) -> None:
        listening = self._coordinator.size > 1
        while not self._signals.caught():
            news = 0
            try:
                news = self._coordinator.count(self._topic) if listening else 0
            except WaypostError:
                listening = False
            if news >= _SIGNALLED:
                break
            if listening and (news or self._closed.is_set()):
                listening = False
                self._sign_off()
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
            stop = self._gather_decide(offer) if listening else stop
        with self._changed:
            self._stop = self._stop or stop
            self._changed.notify_all()
        if not stop.boundary and 0 <= offer.signal < PAUSE:
            _log.warning("%s: the ranks cannot save together, because one has ended or is silent", self.cause)
        if listening:
            self._sign_off()
        self._see_to_the_end(since)

    def _offer(self) -> _Stop:
        caught = [(self._signals.is_fatal(number), number) for number in self._signals.caught()]
        return _Stop(*max(caught, default=(False, -1)), self._passed + 1)

    def _gather_decide(self, offer: _Stop) -> _Stop:
        """The last rank to offer decides, or any that gives up. Only the first decision counts."""
        coordinator, topic, began = self._coordinator, self._topic, monotonic()
        failed = offer._replace(boundary=0)
        coordinator.post(f"{topic}/offer/{coordinator.rank}", msgspec.msgpack.encode(offer))
        if offer.signal >= 0:
            coordinator.count(topic, _SIGNALLED)
        if coordinator.count(f"{topic}/offers", 1) == coordinator.size:
            posts = coordinator.fetch(
                {rank: f"{topic}/offer/{rank}" for rank in range(coordinator.size)}, "agreeing on a step"
            )
            offers = [msgspec.msgpack.decode(post, type=_Stop) for post in posts]
            decision = max(offers)._replace(boundary=max(other.boundary for other in offers))
            coordinator.post_once(f"{topic}/decision", msgspec.msgpack.encode(decision))
        while (posted := coordinator.peek(f"{topic}/decision")) is None:
            if (waited := monotonic() - began) > 2 * self._patience():
                return failed
            if waited > self._patience() or self._closed.is_set() or coordinator.count(topic) % _SIGNALLED:
                coordinator.post_once(f"{topic}/decision", msgspec.msgpack.encode(failed))
            sleep(self._interval / 2)
        return msgspec.msgpack.decode(posted, type=_Stop)

    def _sign_off(self) -> None:
        """Rank 0 often hosts the store, and torch is noisy about one that has gone, so it lets the others go first."""
        coordinator, until = self._coordinator, monotonic() + _PARTING_SECONDS
        with suppress(WaypostError):
            news = coordinator.count(self._topic, _GONE)
            while coordinator.rank == 0 and news % _SIGNALLED < coordinator.size and monotonic() < until:
                sleep(0.005)
                news = coordinator.count(self._topic)
            if coordinator.rank == 0 and news == coordinator.size:
                coordinator.retract(self._topic)

    def _see_to_the_end(self, since: float) -> None:
        """A signal that would have ended the process still does, even if the loop never comes to a boundary."""
        seconds = self._coordinator.timeout if self._grace is None else self._grace + _LAST_WORD_SECONDS
        while not self._closed.wait(_POLL_SECONDS):
            if self._attend() and self._grace is None:
                continue
            fatal = {number: at for number, at in self._signals.caught().items() if self._signals.is_fatal(number)}
            if self._stop and self._stop.fatal:
                fatal[self._stop.signal] = since
            for number, at in fatal.items():
                if monotonic() > at + seconds:
                    _log.error("still running %g s after %s, so exiting now", seconds, _name(number))
                    exit_now(128 + number)

    def _patience(self) -> float:
        return min(self._coordinator.timeout, _AGREEMENT_SECONDS)


def exit_now(status: int) -> NoReturn:
    """From any thread. The flush has a deadline, since a stuck thread may hold the stream."""

    def flush() -> None:
        with suppress(Exception):
            sys.stdout.flush()

    with suppress(RuntimeError):  # no thread starts while the interpreter ends
        flusher = threading.Thread(target=flush, daemon=True)
        flusher.start()
        flusher.join(_PARTING_SECONDS)
    os._exit(status)


def _name(number: int) -> str:
    if number == PAUSE:
        return "a pause"
    return signal.Signals(number).name if number > 0 else "preempt()"
