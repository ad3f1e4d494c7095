"""A worker's pulse: a connection on which it shows that its process runs, even while a call holds the GIL.

The heartbeat needs the GIL, so a long garbage collection or a tokenizer's call stops it just as SIGSTOP does. Each byte
that the driver sends here makes the kernel raise a signal, whose handler is C code and writes back at once.
"""

import faulthandler
import fcntl
import select
import signal
import socket
import struct
import threading
from contextlib import suppress
from os import O_ASYNC

import msgspec

from waypost.elastic.protocol.config import WorkerConfig
from waypost.elastic.protocol.messages import Pulse
from waypost.runtime.deadlines import start_daemon
from waypost.runtime.sockets import open_connection, send

# It is ignored by default, so it does no harm if the program removes the handler.
_SIGNAL = signal.SIGURG
_F_SETOWN_EX, _F_OWNER_TID = 15, 0


def start_pulse(config: WorkerConfig, number: int, timeout: float) -> None:
    connection = open_connection(config.controller, config.secret, timeout)
    # The handler writes the stack of the thread that it interrupts. The driver cares only that something comes.
    faulthandler.register(_SIGNAL, connection, all_threads=False)
    start_daemon("waypost-pulse", _take_signals, connection, number)


def _take_signals(connection: socket.socket, number: int) -> None:
    """Have the signals sent to this thread, so that they interrupt no call of the program's, and empty the socket."""
    fcntl.fcntl(connection, fcntl.F_SETSIG, _SIGNAL)
    # A kernel that refuses this leaves the worker without a pulse, and only its heartbeat speaks for it.
    with suppress(OSError):
        fcntl.fcntl(connection, _F_SETOWN_EX, struct.pack("ii", _F_OWNER_TID, threading.get_native_id()))
        fcntl.fcntl(connection, fcntl.F_SETFL, fcntl.fcntl(connection, fcntl.F_GETFL) | O_ASYNC)
        send(connection, msgspec.msgpack.encode(Pulse(number)))
        # The kernel raises no signal while a thread waits in `recv`, so this one waits in `poll`.
        poller = select.poll()
        poller.register(connection, select.POLLIN)
        while poller.poll() and connection.recv(4096):
            pass
