"""A worker's connection to the controller. Its thread sends heartbeats, and ends the process if it is cut."""

import os
import select
import socket
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable
from math import inf
from time import monotonic
from types import CodeType
from typing import Any, NoReturn, Protocol, TypeVar

import msgspec

from waypost.checkpoint.torch_compat.compiling import is_compiling
from waypost.elastic.protocol import gathers, messages
from waypost.elastic.protocol.config import LOOP, WorkerConfig
from waypost.elastic.protocol.messages import MAX_MESSAGE_BYTES, Disband, Failed, Pause, Revoke, Signal, ToWorker
from waypost.elastic.worker.pulse import start_pulse
from waypost.errors import (
    DivergenceError,
    ErrorCode,
    MismatchError,
    PeerError,
    StateError,
    UnusableStoreError,
    UsageError,
    WaypostError,
)
from waypost.redaction import safe_text
from waypost.runtime.deadlines import BackgroundCall, start_daemon
from waypost.runtime.sockets import open_connection, receive, send, shut_down

T = TypeVar("T")

_CONNECT_SECONDS = 60.0
_MAX_BEAT_SECONDS = 0.25
# The controller pings every second. A worker that hears nothing for this long has been cut off.
_MIN_SILENCE_SECONDS = 120.0
_STACK_FRAMES = 24
_MAX_SEEN_STACKS = 4096
_MAX_TRACEBACK = 64_000
# Errors after which another try would end in the same way.
_FATAL = UsageError, MismatchError, StateError, UnusableStoreError, DivergenceError, ImportError


class Abort(BaseException):
    """Raised when the worker's generation is over. It is no `Exception`, so the program's handlers let it through."""

    def __init__(self, fault: str = "") -> None:
        super().__init__(fault or "the group has changed")
        self.fault = fault  # what broke the group, if this worker noticed before the controller revoked the generation


def summary_of(error: BaseException, limit: int = 300) -> str:
    """The error's class, and at most `limit` characters of its message's first line."""
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:limit]}"


def failure_of(error: BaseException, step: int | None, **flags: bool) -> Failed:
    text = "".join(traceback.format_exception(error))[-_MAX_TRACEBACK:]
    fatal = isinstance(error, _FATAL) or (isinstance(error, WaypostError) and error.code is ErrorCode.TAKEN_OVER)
    return Failed(safe_text(summary_of(error, 1000)), safe_text(text), step, fatal, **flags)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        if not stream.closed:
            stream.flush()


class OpenGroup(Protocol):
    """What the threads that watch a worker need of its process groups."""

    generation: int

    @property
    def is_on_device(self) -> bool: ...

    def waits_for_peers(self) -> bool: ...

    def abort_nccl(self) -> None: ...


class ControllerClient:
    """Talks to the controller. Create it on the training thread, whose stack the heartbeat reports in a stall."""

    def __init__(self, config: WorkerConfig, number: int, node: str, address: str) -> None:
        self.config, self.number, self.address = config, number, address
        self.phase, self.progress = messages.SETUP, 0
        self.is_patient = False  # true inside `job.patient()`, which may span several phases
        self._is_past_commit = False  # a step was committed, and the worker has not left its block yet
        self.revoked = 0  # the newest generation that is over
        self.is_save_wanted = False  # from a `SaveNext` until a snapshot has been made a save
        # The sharded replica that this worker is in, if any, and the newest that the controller has ended.
        self.replica = self.disbanded = 0
        self.generation = 0  # the last one that this worker was ordered into
        self.line = 0  # of its state; see `protocol.rollbacks`
        # How far the loop has come, and what the controller has been told of that. See `tell_place`.
        self.place = self._told_place = 0, 0, 0
        self.gather_replies: deque[gathers.Reply] = deque()
        # The open groups. The training thread may be stuck behind their kernels, so the client's thread aborts them.
        self.groups: set[OpenGroup] = set()
        # Whether the GPU is waiting for peers in a collective, wherever in a step the training thread is.
        self.waits_for_peers = False
        # These two are called on the client's thread, so they must not block.
        self.on_signal: Callable[[Signal], None] = lambda _: None
        self.heartbeat_fields: Callable[[], dict[str, Any]] = dict
        # Called on the client's thread once the connection has ended. The process exits when it returns.
        self.on_disconnect: Callable[[], None] = lambda: None
        self.is_orphaned = False  # the driver has died, so no message will come any more
        self.last_order: messages.Form | messages.Commit | None = None
        # Unbounded, since the controller sends only a few messages before it waits to hear from this worker.
        self._inbox: deque[ToWorker] = deque()
        # By key, what the members of the newest generation have shared.
        self._shared_in, self._shared = 0, dict[str, list[bytes]]()
        self._changed, self._sending = threading.Condition(), threading.RLock()
        self._trainer, self._seen_stacks, self._seen_progress = threading.get_ident(), set[object](), 0
        timeout = config.policy.heartbeat_timeout
        self._beat_seconds = min(timeout / 4, _MAX_BEAT_SECONDS)
        self._silence = max(6 * timeout, _MIN_SILENCE_SECONDS)
        try:
            self._socket = open_connection(config.controller, config.secret, _CONNECT_SECONDS)
            if config.policy.mode == LOOP:
                start_pulse(config, number, _CONNECT_SECONDS)
        except (OSError, PeerError) as error:
            host, port = config.controller
            raise PeerError(f"{address} cannot reach the driver at {host}:{port}: {error}") from None
        self._socket.settimeout(self._silence)
        self.pid = os.getpid()
        hello = messages.Hello(number, node, socket.gethostname(), address, self.pid)
        send(self._socket, msgspec.msgpack.encode(hello))
        start_daemon("waypost-controller-client", self._listen)

    def send(self, message: messages.FromWorker) -> None:
        data = msgspec.msgpack.encode(message)
        if len(data) > MAX_MESSAGE_BYTES:  # the controller would take this worker for lost
            raise UsageError(f"what is logged or recorded at once may take {MAX_MESSAGE_BYTES} bytes, not {len(data)}")
        if os.getpid() != self.pid:  # In a forked child the socket is closed, and its lock may be held for ever.
            self._exit()
        try:
            with self._sending:
                send(self._socket, data)
        except ConnectionError:
            shut_down(self._socket)  # the client's thread then finds out what has become of the driver
        except OSError:
            self._exit()

    def report(self, failure: Failed) -> None:
        """Send the failure after the program's buffered output, since the controller may then end the process."""
        flush_output()
        self.send(failure)

    def fail(self, error: BaseException, step: int | None, *, device_failed: bool = False) -> NoReturn:
        """Report the error, and wait for the controller to end this process."""
        self.report(failure_of(error, step, device_failed=device_failed))
        self.await_kill()

    def await_kill(self) -> NoReturn:
        while True:
            self.receive()

    def enter(self, phase: str) -> None:
        self.phase = messages.PATIENT if self.is_patient and phase not in messages.WAITING_PHASES else phase
        self._is_past_commit &= phase != messages.BETWEEN_STEPS
        self.progress += 1

    def tell_place(self) -> None:
        """Let the controller check that this worker has left out no `job.sum`. Most of the time its votes do that."""
        if (place := self.place) != self._told_place:
            self._told_place = place
            self.send(gathers.Passed(place))

    def check(self, generation: float = inf) -> None:
        """Raise `Abort` if that generation is over, or this worker's replica is."""
        if self._is_over(generation):
            raise Abort

    def receive(self, generation: float = inf) -> ToWorker:
        """The controller's next message. Raises `Abort` once `generation` is revoked and no earlier message is left."""
        with self._changed:
            while not self._inbox:
                self.check(generation)
                # The controller's timeouts end this wait. If it is gone or silent, the process ends.
                self._changed.wait()
            return self._inbox.popleft()

    def wait_until(self, is_done: Callable[[], bool], generation: float = inf, seconds: float | None = None) -> bool:
        """Wait for `is_done`, and return False on timeout. Whoever changes what `is_done` reads must call `wake`."""
        with self._changed:
            self._changed.wait_for(lambda: is_done() or self._is_over(generation), seconds)
            if is_done():
                return True
            self.check(generation)
            return False

    def has_message(self) -> bool:
        return bool(self._inbox)

    def shared(self, generation: int, key: str) -> list[bytes]:
        with self._changed:
            return [*self._shared.get(key, ())] if generation == self._shared_in else []

    def forget(self, key: str) -> None:
        with self._changed:
            self._shared.pop(key, None)

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def wake_after(self, call: BackgroundCall[T]) -> BackgroundCall[T]:
        """Have the end of `call` wake `wait_until`, and return the call."""
        call.add_done_callback(lambda _: self.wake())
        return call

    def abort_nccl(self, generation: float = inf) -> None:
        """Abort NCCL in the open groups up to that generation, without blocking."""
        for group in [*self.groups]:
            if group.generation <= generation:
                group.abort_nccl()

    def revoke_generation(self) -> None:
        """End the present generation in the controller's stead."""
        if self.last_order is not None and self.revoked < self.last_order.generation:
            self.handle(Revoke(self.last_order.generation))

    def trainer_stack(self) -> str:
        return _stack_of(self._trainer_frames())

    def stop_expecting_pings(self) -> None:
        """Tolerate the controller's silence, since it does not ping while it fetches the function's value."""
        self._silence = inf

    def _is_over(self, generation: float) -> bool:
        return self.revoked >= generation or 0 < self.replica <= self.disbanded

    def _listen(self) -> None:
        decoder, poller = msgspec.msgpack.Decoder(ToWorker), select.poll()
        poller.register(self._socket, select.POLLIN)
        heard = beaten = monotonic()
        try:
            while True:
                if poller.poll(1000 * max(beaten + self._beat_seconds - monotonic(), 0)):
                    self.handle(decoder.decode(receive(self._socket, MAX_MESSAGE_BYTES)))
                    heard = monotonic()
                elif monotonic() - heard > self._silence:
                    return
                if monotonic() - beaten >= self._beat_seconds:
                    beaten = monotonic()
                    self._beat()
        except ConnectionError:
            try:
                self.on_disconnect()
            except BaseException:
                traceback.print_exc()
        except (OSError, PeerError):
            pass
        except BaseException:
            traceback.print_exc()
        finally:
            self._exit()

    def handle(self, message: ToWorker) -> None:
        """Take in a message of the controller's."""
        if isinstance(message, messages.Ping):
            return
        if isinstance(message, messages.Probe):
            self.send(messages.Doing(self._doing()))
            return
        self._is_past_commit |= isinstance(message, messages.Commit)
        if isinstance(message, Disband):
            # First, so that the training thread knows why it is woken.
            self.on_signal(message)
        with self._changed:
            if isinstance(message, messages.Form | messages.Commit):
                self.last_order = message
            if isinstance(message, Revoke):
                self.revoked = max(self.revoked, message.generation)
            elif isinstance(message, Disband):
                self.disbanded = max(self.disbanded, message.replica)
            elif isinstance(message, gathers.Reply):
                self.gather_replies.append(message)
            elif isinstance(message, messages.Share):
                if message.generation != self._shared_in:
                    self._shared_in, self._shared = message.generation, {}
                self._shared.setdefault(message.key, []).append(message.value)
            elif isinstance(message, messages.SaveNext):
                self.is_save_wanted = True
            elif not isinstance(message, Pause):
                self._inbox.append(message)
            self._changed.notify_all()
        if isinstance(message, Revoke):
            self.abort_nccl(message.generation)
        if isinstance(message, Revoke | Pause):
            self.on_signal(message)

    def _beat(self) -> None:
        stack = ""
        if self.progress != self._seen_progress:
            self._seen_stacks.clear()
        elif frames := self._trainer_frames():
            # A slow step keeps coming to lines that are new. A loop that polls or spins soon has none left.
            stack_hash = hash(tuple(frames))
            if stack_hash not in self._seen_stacks and len(self._seen_stacks) < _MAX_SEEN_STACKS:
                self.progress += bool(self._seen_stacks)
                self._seen_stacks.add(stack_hash)
            stack = _stack_of(frames)
        self._seen_progress = self.progress
        # A rank that has left a call out waits for its partners in the next step, and never gets as far as a vote.
        if stack and self.replica:
            self.tell_place()
        self.send(messages.Beat(self._reported_phase(), self.progress, stack=stack, **self.heartbeat_fields()))

    def _reported_phase(self) -> str:
        # Report a wait as one, or the watchdog would blame a worker that synchronizes behind a peer that hangs.
        is_waiting = self.waits_for_peers and self.phase in (messages.FIRST_STEP, messages.STEP)
        return messages.REDUCE if is_waiting else self.phase

    def _doing(self) -> str:
        """Only a step's own work is `COMPUTING`. After the commit, even the block may hold an evaluation."""
        phase = self._reported_phase()
        if phase in messages.WAITING_PHASES and phase != messages.MEETING:
            return messages.WAITING
        is_own_work = phase == messages.STEP and not self._is_past_commit and not is_compiling()
        return messages.COMPUTING if is_own_work else messages.EXCUSED

    def _trainer_frames(self) -> list[tuple[CodeType, int]]:
        frame = sys._current_frames().get(self._trainer)
        return [] if frame is None else [(at.f_code, line) for at, line in traceback.walk_stack(frame)]

    def _exit(self) -> NoReturn:
        """End the process at once. Without its controller a worker may be stale, and must write nothing more."""
        os._exit(0)


def _stack_of(frames: list[tuple[CodeType, int]]) -> str:
    innermost = reversed(frames[:_STACK_FRAMES])
    return "".join(f'  File "{code.co_filename}", line {line}, in {code.co_name}\n' for code, line in innermost)
