"""A connection that carries nothing, and whose end has the kernel kill the worker.

`ray.kill` asks a worker to exit, which a frozen one cannot. This ends it wherever it runs, once the controller has
dropped it or the driver has died. The other way round, its end is the driver's first word of a worker's death.
"""

import ctypes
import fcntl
import os
import select
import signal
import socket
import threading

import msgspec

from waypost.checkpoint.state.collector import collector_paused
from waypost.elastic.protocol.assignment import Assignment
from waypost.elastic.protocol.messages import Lifeline
from waypost.elastic.protocol.policy import RESTART
from waypost.errors import PeerError
from waypost.runtime.descriptors import connect
from waypost.runtime.sockets import greet, receive, send

_CONNECT_SECONDS = 60.0
# A driver whose machine has vanished closes nothing. Two minutes of unanswered probes count as its end.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 30, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 9}
_SYS_CLOSE_RANGE, _CLOSE_RANGE_UNSHARE, _LAST_DESCRIPTOR = 436, 2, (1 << 32) - 1
# A line that is not held apart stays open for as long as it is in here.
_lines: list[socket.socket] = []


def tie_to_driver(assignment: Assignment, number: int) -> None:
    try:
        line = connect(assignment.controller, _CONNECT_SECONDS)
        greet(line, assignment.secret, serving=False)
        send(line, msgspec.msgpack.encode(Lifeline(number)))
        receive(line, 0)
    except (OSError, PeerError) as error:
        host, port = assignment.controller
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
    if poller.poll(0):  # it ended before the kernel was told
        os.kill(os.getpid(), signal.SIGKILL)
    # In restart mode the survivors take over the dead one's snapshots, and must wait until its locks are gone.
    if assignment.policy.mode != RESTART and _hold_apart(descriptor):
        line.close()
    else:
        _lines.append(line)


def _hold_apart(descriptor: int) -> bool:
    """Hand it to a thread with a table of descriptors of its own, so that it closes as soon as the process is killed.

    The common table is closed only once all memory is freed, which takes longer than the rest of a recovery. Where
    the kernel refuses, as before Linux 5.9, it returns False.
    """
    syscall, is_apart = ctypes.CDLL(None).syscall, False
    tried, never = threading.Lock(), threading.Lock()

    def hold() -> None:
        nonlocal is_apart
        try:
            # No handler or finalizer may run here, where the descriptors that it knows are missing.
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
