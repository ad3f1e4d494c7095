"""Messages over TCP between processes that prove to each other that they know one secret. Nothing is encrypted."""

import hmac
import secrets
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

import msgspec

from waypost.errors import PeerError
from waypost.runtime.deadlines import raise_if_abandoned, start_daemon
from waypost.runtime.descriptors import Socket, connect, listen

# What decoding a malformed message can raise.
MALFORMED = (msgspec.DecodeError, ValueError, RecursionError)
_NONCE_BYTES = _PROOF_BYTES = 32
_MAX_BUFFERS = 1024
_ACCEPT_RETRY_SECONDS = 0.05


class Listener:
    """Accepts connections on a free port, and calls `handle` on a new thread for each that passes the handshake.

    At most `limit` connections are in the handshake or in `handle` at a time. `timeout` bounds each wait of the
    handshake, and stays set on the connection. If `handle` raises, the connection is closed; if it returns, it has
    taken the connection over.
    """

    def __init__(
        self, host: str, secret: bytes, handle: Callable[[socket.socket], None], *, timeout: float, limit: int
    ) -> None:
        self._secret, self._handle, self._timeout = secret, handle, timeout
        self._socket = listen(host)
        self.address: tuple[str, int] = self._socket.getsockname()[:2]
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._connections: dict[socket.socket, threading.Thread] = {}
        self._capacity = threading.BoundedSemaphore(limit)
        self._thread = start_daemon("waypost-listen", self._accept_all)

    def close(self) -> None:
        """Stop listening, end the connections that have not been taken over, and wait for their threads."""
        with self._lock:
            self._closed.set()
            serving = dict(self._connections)
        for connection in (self._socket, *serving):
            shut_down(connection)
        for thread in (self._thread, *serving.values()):
            thread.join(self._timeout)
        self._socket.close()

    def _accept_all(self) -> None:
        while self._capacity.acquire():
            try:
                connection, _ = self._socket.accept()
            except OSError:  # the cause may pass, as when the process is out of descriptors
                self._capacity.release()
                if self._closed.wait(_ACCEPT_RETRY_SECONDS):
                    return
                continue
            with self._lock:
                if self._closed.is_set():
                    connection.close()
                    return
                self._connections[connection] = start_daemon("waypost-serve", self._serve, connection)

    def _serve(self, connection: socket.socket) -> None:
        try:
            connection.settimeout(self._timeout)
            handshake(connection, self._secret, serving=True)
            self._handle(connection)
        except BaseException as error:
            connection.close()
            if not isinstance(error, (OSError, PeerError, *MALFORMED)):
                raise
        finally:
            with self._lock:
                del self._connections[connection]
            self._capacity.release()


def open_connection(address: tuple[str, int], secret: bytes, timeout: float) -> Socket:
    """Connect to a `Listener` and do the handshake. The timeout stays set on the connection."""
    connection = connect(address, timeout)
    try:
        handshake(connection, secret, serving=False)
    except BaseException:
        connection.close()
        raise
    return connection


def shut_down(connection: socket.socket) -> None:
    """End a connection, also for a thread that is blocked on it and for a forked child that has a copy."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def handshake(connection: socket.socket, secret: bytes, *, serving: bool) -> None:
    """Each end proves that it knows `secret` by an HMAC of both ends' nonces."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    ours = secrets.token_bytes(_NONCE_BYTES)
    connection.sendall(ours)
    theirs = _receive_exactly(connection, _NONCE_BYTES)
    nonces = ours + theirs if serving else theirs + ours
    # The roles are part of the proofs, so that neither proof can be replayed as the other.
    client, server = (hmac.digest(secret, role + nonces, "sha256") for role in (b"client", b"server"))
    if not serving:
        connection.sendall(client)
    if not hmac.compare_digest(_receive_exactly(connection, _PROOF_BYTES), client if serving else server):
        raise PeerError("it does not know this job's secret")
    if serving:
        connection.sendall(server)


def send(connection: socket.socket, message: bytes) -> None:
    connection.sendall(framed(message))


def framed(message: bytes) -> bytes:
    return len(message).to_bytes(8, "little") + message


def receive(connection: socket.socket, max_bytes: int) -> bytes:
    size = int.from_bytes(_receive_exactly(connection, 8), "little")
    if size > max_bytes:
        raise PeerError(f"it sent a message of {size} bytes")
    return _receive_exactly(connection, size)


def _receive_exactly(connection: socket.socket, nbytes: int) -> bytes:
    buffer = bytearray(nbytes)
    receive_into(connection, [memoryview(buffer)])
    return bytes(buffer)


def receive_into(connection: socket.socket, buffers: Sequence[memoryview]) -> None:
    """Receive raw bytes until all `buffers` are full."""
    left = [buffer for buffer in reversed(buffers) if len(buffer)]
    while left:
        raise_if_abandoned()
        count = connection.recvmsg_into(left[: -_MAX_BUFFERS - 1 : -1])[0]
        if count == 0:
            raise ConnectionResetError("it closed the connection; it may have exited, or have another secret")
        while left and count >= len(left[-1]):
            count -= len(left.pop())
        if count:
            left[-1] = left[-1][count:]
