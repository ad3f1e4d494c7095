"""A worker's lifeline: a connection to the driver that carries nothing, and whose end says what has become of it.

| The line | Means | The worker and its children |
|---|---|---|
| Is reset, or times out | The controller has dropped the worker, or is out of reach | Are killed by the kernel |
| Is closed | The driver has died | May save first. If the worker is stopped, the kernel kills them |

The kernel does this since `ray.kill` only asks a worker to exit, which a frozen one cannot. In the other direction, the
line's end is the driver's first sign of a worker's death.
"""

import ctypes
import fcntl
import os
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import msgspec

from waypost.elastic.protocol.config import RESTART, WorkerConfig
from waypost.elastic.protocol.messages import Lifeline
from waypost.errors import PeerError
from waypost.runtime.deadlines import start_daemon
from waypost.runtime.memory import collector_paused
from waypost.runtime.sockets import open_connection, receive, send

_CONNECT_SECONDS = 60.0
# A driver whose machine has vanished closes nothing. Two minutes of unanswered probes count as its end.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 30, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 9}
_SYS_CLOSE_RANGE, _CLOSE_RANGE_UNSHARE, _LAST_DESCRIPTOR = 436, 2, (1 << 32) - 1
_PR_SET_PDEATHSIG = 1
# How many heartbeat timeouts a worker without a driver may stand still, as in one long call that holds the GIL.
_LEASE_TIMEOUTS, _MIN_LEASE_SECONDS = 6, 30.0
_CLEAN_UP_SECONDS = 5.0
# Kills a process group once its input ends, has been silent for a lease, or the deadline has passed.
_GUARD = """
import os, select, signal, sys, time
group, lease, deadline = int(sys.argv[1]), float(sys.argv[2]), time.monotonic() + float(sys.argv[3])
while select.select([0], [], [], max(min(lease, deadline - time.monotonic()), 0))[0] and os.read(0, 4096):
    if time.monotonic() > deadline:
        break
os.killpg(group, signal.SIGKILL)
"""


class DriverTie:
    """A worker's end of its lifeline. `clean_up` is called once the driver has died, and is given a few seconds."""

    def __init__(self, config: WorkerConfig, line: socket.socket, clean_up: Callable[[], None]) -> None:
        self._policy, self._line, self._clean_up = config.policy, line, clean_up
        self._has_died, self._cleaned = threading.Event(), threading.Event()
        self._guard: subprocess.Popen[bytes] | None = None
        closed = threading.Lock()
        closed.acquire()
        # In restart mode the survivors take over the dead one's snapshots, and must wait until its locks are gone.
        if _watch(line.fileno(), closed, in_own_table=config.policy.mode != RESTART):
            line.close()
        start_daemon("waypost-driver-lost", self._after_closing, closed)

    def has_driver_died(self, seconds: float) -> bool:
        """Wait that long for the answer to be yes. The worker is then killed unless it keeps calling `renew`."""
        return self._has_died.wait(seconds)

    def renew(self) -> None:
        if self._guard is not None and self._guard.stdin is not None:
            with suppress(OSError):
                self._guard.stdin.write(b".")

    def end(self) -> NoReturn:
        """Kill this worker, and the processes that it has started."""
        self._cleaned.wait(_CLEAN_UP_SECONDS)
        os.killpg(0, signal.SIGKILL)
        raise AssertionError("a process has survived SIGKILL")

    def _after_closing(self, closed: threading.Lock) -> None:
        closed.acquire()
        policy = self._policy
        lease = max(_LEASE_TIMEOUTS * policy.heartbeat_timeout, _MIN_LEASE_SECONDS)
        limits = os.getpgrp(), lease, policy.orphan_timeout + _CLEAN_UP_SECONDS
        try:
            # Only another process can end one that freezes from now on.
            command = [sys.executable, "-I", "-S", "-c", _GUARD, *map(str, limits)]
            self._guard = subprocess.Popen(command, 0, stdin=subprocess.PIPE, cwd="/", start_new_session=True)
        except OSError as error:  # saving matters more
            print(f"waypost: cannot start the process that guards this worker's deadline: {error}", file=sys.stderr)
        self._has_died.set()
        with suppress(Exception):
            self._clean_up()
        self._cleaned.set()


def tie_to_driver(config: WorkerConfig, number: int, clean_up: Callable[[], None] = lambda: None) -> DriverTie:
    """Call it on the main thread."""
    try:
        line = open_connection(config.controller, config.secret, _CONNECT_SECONDS)
        send(line, msgspec.msgpack.encode(Lifeline(number)))
        receive(line, 0)
    except (OSError, PeerError) as error:
        host, port = config.controller
        raise PeerError(f"{socket.gethostname()} cannot reach the driver at {host}:{port}: {error}") from None
    line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _KEEPALIVE.items():
        line.setsockopt(socket.IPPROTO_TCP, option, value)
    # With a process group of its own, one signal ends the worker and its loader workers.
    if os.getpgrp() != os.getpid():
        os.setpgid(0, 0)
    descriptor = line.fileno()
    fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(descriptor, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_ASYNC)
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    if poller.poll(0):  # the connection ended before the kernel was told to watch it
        os.killpg(0, signal.SIGKILL)
    # Until now, a worker of a local Ray would have died with that Ray.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(0))
    return DriverTie(config, line, clean_up)


def _watch(descriptor: int, closed: threading.Lock, *, in_own_table: bool) -> bool:
    """Start a thread that reads the line, and releases `closed` when the driver's end is closed.

    Linux sends a socket's signal for every error, but for a close only if no thread is waiting in a read. The threads
    of a stopped process wait in none. So this read is what lets a running worker outlive its driver.

    With `in_own_table` the thread takes the descriptor into a table of its own, so that it closes as soon as the
    process dies. The common table is closed only once all memory is freed, which takes longer than the rest of a
    recovery. Returns whether it has, which the kernel refuses before Linux 5.9.
    """
    syscall, is_apart = ctypes.CDLL(None).syscall, False
    tried, never = threading.Lock(), threading.Lock()

    def hold() -> None:
        nonlocal is_apart
        try:
            # No signal handler or finalizer may run on this thread, which may lack the descriptors that they use.
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            call = _SYS_CLOSE_RANGE, descriptor + 1, _LAST_DESCRIPTOR, _CLOSE_RANGE_UNSHARE
            if is_apart := in_own_table and syscall(*map(ctypes.c_ulong, call)) == 0:
                os.closerange(0, descriptor)
        finally:
            tried.release()
        try:
            os.read(descriptor, 1)
        except OSError:
            os.killpg(0, signal.SIGKILL)
        # Otherwise the answer to the next keepalive probe would end the save.
        fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)
        closed.release()
        never.acquire()

    tried.acquire()
    never.acquire()
    with collector_paused():
        threading.Thread(target=hold, name="waypost-lifeline", daemon=True).start()
        return tried.acquire(timeout=_CONNECT_SECONDS) and is_apart
