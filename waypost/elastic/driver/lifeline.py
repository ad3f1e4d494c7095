"""A worker's lifeline: a connection to the driver that carries nothing, and whose end makes the kernel kill it.

`ray.kill` asks a worker to exit, which a frozen one cannot. The lifeline ends it wherever it runs, once the controller
has dropped it or the driver has died. In the other direction, its end is the driver's first sign of a worker's death.
"""

import ctypes
import fcntl
import os
import select
import signal
import socket
import threading

import msgspec

from waypost.elastic.protocol.config import RESTART, WorkerConfig
from waypost.elastic.protocol.messages import Lifeline
from waypost.errors import PeerError
from waypost.runtime.memory import collector_paused
from waypost.runtime.sockets import open_connection, receive, send

_CONNECT_SECONDS = 60.0
# A driver whose machine has vanished closes nothing. Two minutes of unanswered probes count as its end.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 30, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 9}
_SYS_CLOSE_RANGE, _CLOSE_RANGE_UNSHARE, _LAST_DESCRIPTOR = 436, 2, (1 << 32) - 1
# Keeps open a lifeline that has no thread of its own to hold it.
_lines: list[socket.socket] = []


def tie_to_driver(config: WorkerConfig, number: int) -> None:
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
    descriptor = line.fileno()
    fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(descriptor, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_ASYNC)
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    if poller.poll(0):  # the connection ended before the kernel was told to watch it
        os.kill(os.getpid(), signal.SIGKILL)
    # In restart mode the survivors take over the dead one's snapshots, and must wait until its locks are gone.
    if config.policy.mode != RESTART and _hold_in_own_table(descriptor):
        line.close()
    else:
        _lines.append(line)


def _hold_in_own_table(descriptor: int) -> bool:
    """Hand `descriptor` to a thread with its own descriptor table, so that it closes as soon as the process dies.

    The process's common table is closed only once all memory is freed, which takes longer than the rest of a recovery.
    Returns False where the kernel refuses, as before Linux 5.9.
    """
    syscall, is_apart = ctypes.CDLL(None).syscall, False
    tried, never = threading.Lock(), threading.Lock()

    def hold() -> None:
        nonlocal is_apart
        try:
            # No signal handler or finalizer may run on this thread, which lacks the descriptors that they use.
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            call = _SYS_CLOSE_RANGE, descriptor + 1, _LAST_DESCRIPTOR, _CLOSE_RANGE_UNSHARE
            if is_apart := syscall(*map(ctypes.c_ulong, call)) == 0:
                os.closerange(0, descriptor)
        finally:
            tried.release()
        never.acquire()

    tried.acquire()
    never.acquire()
    with collector_paused():
        threading.Thread(target=hold, name="waypost-lifeline", daemon=True).start()
        return tried.acquire(timeout=_CONNECT_SECONDS) and is_apart
