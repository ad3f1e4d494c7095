"""Messages over TCP between processes that prove to each other that they know one secret. Nothing is encrypted."""

import hmac
import secrets
import socket
from collections.abc import Sequence

from waypost.errors import PeerError
from waypost.runtime.deadlines import check_wanted

_NONCE_BYTES = _PROOF_BYTES = 32
_MAX_BUFFERS = 1024


def greet(connection: socket.socket, secret: bytes, *, serving: bool) -> None:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    ours = secrets.token_bytes(_NONCE_BYTES)
    connection.sendall(ours)
    theirs = _exactly(connection, _NONCE_BYTES)
    nonces = ours + theirs if serving else theirs + ours
    # The roles are part of the proofs, so that neither can be played back as the other.
    client, server = (hmac.digest(secret, role + nonces, "sha256") for role in (b"client", b"server"))
    if not serving:
        connection.sendall(client)
    if not hmac.compare_digest(_exactly(connection, _PROOF_BYTES), client if serving else server):
        raise PeerError("it does not know this job's secret")
    if serving:
        connection.sendall(server)


def send(connection: socket.socket, message: bytes) -> None:
    connection.sendall(framed(message))


def framed(message: bytes) -> bytes:
    return len(message).to_bytes(8, "little") + message


def receive(connection: socket.socket, max_bytes: int) -> bytes:
    size = int.from_bytes(_exactly(connection, 8), "little")
    if size > max_bytes:
        raise PeerError(f"it sent a message of {size} bytes")
    return _exactly(connection, size)


def _exactly(connection: socket.socket, nbytes: int) -> bytes:
    buffer = bytearray(nbytes)
    fill(connection, [memoryview(buffer)])
    return bytes(buffer)


def fill(connection: socket.socket, buffers: Sequence[memoryview]) -> None:
    left = [buffer for buffer in reversed(buffers) if len(buffer)]
    while left:
        check_wanted()
        count = connection.recvmsg_into(left[: -_MAX_BUFFERS - 1 : -1])[0]
        if count == 0:
            raise ConnectionResetError("it closed the connection; it may have exited, or have another secret")
        while left and count >= len(left[-1]):
            count -= len(left.pop())
        if count:
            left[-1] = left[-1][count:]
