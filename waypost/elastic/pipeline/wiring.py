"""Tensors over TCP, from one worker to another. Threads do all that can block, so the trainer can always walk away.

gloo would need a message's size in advance, ends the process if that is wrong, and cannot abandon a transfer.
"""

import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, NamedTuple

import msgspec
import torch

from waypost.checkpoint.ranks import wire
from waypost.checkpoint.state.placement import DTYPE_NAMES, TORCH_DTYPES, memory_of
from waypost.elastic.working.link import Link
from waypost.elastic.working.parcels import bytes_of
from waypost.errors import PeerError
from waypost.universal_format.checksums import MAX_RECORD_BYTES
from waypost.universal_format.descriptors import connect, listen

_CONNECT_SECONDS = 60.0
_MAX_STRANGERS = 256
# A long transfer shows the watchdog after so many bytes that it moves.
_CHUNK_BYTES = 32 << 20
# Below this, joining buffers costs less than sending them apart.
_SMALL_BYTES = 32 << 10


class Header(msgspec.Struct, array_like=True):
    # Which of the generation's collective calls it belongs to, and what kind of call that is for the sender.
    call: int
    kind: str
    # Empty if it is only to tell that.
    key: str = ""
    outline: Any = None
    forms: list[tuple[str, tuple[int, ...], bool]] = []


class Letter(NamedTuple):
    header: Header
    tensors: list[torch.Tensor]


def forms_of(tensors: list[torch.Tensor]) -> list[tuple[str, tuple[int, ...], bool]]:
    return [(DTYPE_NAMES[tensor.dtype], tuple(tensor.shape), tensor.requires_grad) for tensor in tensors]


class Inbox:
    """One for a worker's life. Senders keep to a schedule, and that bounds what waits here."""

    def __init__(self, link: Link, secret: bytes) -> None:
        self._link, self._secret, self._listener = link, secret, listen(link.address)
        self.port: int = self._listener.getsockname()[1]
        self._lock, self._strangers = threading.Lock(), threading.BoundedSemaphore(_MAX_STRANGERS)
        # By generation. A peer may hear of the next one before this worker does.
        self._ended = 0
        self._letters: dict[int, dict[tuple[int, str], Letter]] = {}
        self._kinds: dict[int, dict[int, set[str]]] = {}
        self._connections: dict[int, list[socket.socket]] = {}
        threading.Thread(target=self._accept, name="waypost-inbox", daemon=True).start()

    def open(self, generation: int) -> tuple[dict[tuple[int, str], Letter], dict[int, set[str]]]:
        """Where its letters arrive, by call and key; and the kinds that the senders take each call for."""
        with self._lock:
            return self._letters.setdefault(generation, {}), self._kinds.setdefault(generation, {})

    def end(self, generation: int) -> None:
        with self._lock:
            self._ended = max(self._ended, generation)
            for old in [number for number in {*self._letters, *self._connections} if number <= generation]:
                self._letters.pop(old, None)
                self._kinds.pop(old, None)
                for connection in self._connections.pop(old, []):
                    _shut(connection)

    def _accept(self) -> None:
        while self._strangers.acquire():
            try:
                connection = self._listener.accept()[0]
            except OSError:
                self._strangers.release()
                continue
            threading.Thread(target=self._read, args=(connection,), name="waypost-reader", daemon=True).start()

    def _read(self, connection: socket.socket) -> None:
        """A sender that has died is the controller's to report, and one that is cut off reports that itself."""
        with connection, suppress(OSError, PeerError):
            try:
                connection.settimeout(_CONNECT_SECONDS)
                wire.greet(connection, self._secret, serving=True)
                generation = int.from_bytes(wire.receive(connection, 8))
            finally:
                self._strangers.release()
            connection.settimeout(None)
            with self._lock:
                if generation <= self._ended:
                    return
                self._connections.setdefault(generation, []).append(connection)
                letters, kinds = self._letters.setdefault(generation, {}), self._kinds.setdefault(generation, {})
            decoder = msgspec.msgpack.Decoder(Header)
            while True:
                header = decoder.decode(wire.receive(connection, MAX_RECORD_BYTES))
                kinds.setdefault(header.call, set()).add(header.kind)
                if header.key:
                    letters[header.call, header.key] = Letter(header, self._tensors_of(header, connection))
                self._link.wake()

    def _tensors_of(self, header: Header, connection: socket.socket) -> list[torch.Tensor]:
        tensors = [torch.empty(shape, dtype=TORCH_DTYPES[dtype], device="cpu") for dtype, shape, _ in header.forms]
        for buffers in _chunks([memory_of(tensor, writable=True) or memoryview(b"") for tensor in tensors]):
            wire.fill(connection, buffers)
            self._link.progress += 1
        return tensors


class Outbox:
    """To one peer, for one generation."""

    def __init__(self, address: tuple[str, int], secret: bytes, generation: int, fail: Callable[[str], None]) -> None:
        self._address, self._secret, self._generation, self._fail = address, secret, generation, fail
        self._waiting: SimpleQueue[tuple[Header, list[memoryview]] | None] = SimpleQueue()
        self._connection: socket.socket | None = None
        self._is_broken = False
        threading.Thread(target=self._write, name="waypost-writer", daemon=True).start()

    def put(self, header: Header, tensors: list[torch.Tensor]) -> None:
        """The tensors must stay as they are until the peer has them."""
        self._waiting.put((header, [bytes_of(tensor) for tensor in tensors]))

    def close(self, *, broken: bool) -> None:
        """Unless it is `broken`, what has been put still goes out."""
        self._is_broken = broken
        self._waiting.put(None)
        if broken and self._connection is not None:
            _shut(self._connection)

    def _write(self) -> None:
        while (item := self._waiting.get()) is not None and not self._is_broken:
            try:
                self._send(*item)
            except (OSError, PeerError) as error:
                # The peer may have finished its part, and then needs no telling what this worker is doing.
                if item[0].key:
                    self._fail(f"sending to {self._address[0]}:{self._address[1]} failed: {error}")
                    break
            del item
        if self._connection is not None:
            self._connection.close()

    def _send(self, header: Header, buffers: list[memoryview]) -> None:
        if self._connection is None:
            self._connection = connect(self._address, _CONNECT_SECONDS)
            wire.greet(self._connection, self._secret, serving=False)
            wire.send(self._connection, self._generation.to_bytes(8))
            self._connection.settimeout(None)
        small: list[bytes | memoryview] = [wire.framed(msgspec.msgpack.encode(header))]
        for buffer in buffers:
            if len(buffer) < _SMALL_BYTES:
                small.append(buffer)
                continue
            if small:
                self._connection.sendall(b"".join(small))
            small = []
            self._connection.sendall(buffer)
        if small:
            self._connection.sendall(b"".join(small))


def _chunks(buffers: list[memoryview]) -> Iterator[list[memoryview]]:
    chunk, size = [], 0
    for buffer in buffers:
        for start in range(0, len(buffer), _CHUNK_BYTES):
            chunk.append(buffer[start : start + _CHUNK_BYTES])
            if (size := size + len(chunk[-1])) >= _CHUNK_BYTES:
                yield chunk
                chunk, size = [], 0
    yield chunk


def _shut(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
