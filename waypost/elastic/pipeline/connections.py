"""Tensors over TCP, from one worker to another. Threads do all that can block, so training can abandon any wait.

gloo would need a message's size in advance, ends the process if that is wrong, and cannot abandon a transfer. A tensor
that leaves a GPU arrives on the peer's GPU, and the same threads make those copies.
"""

import socket
import threading
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from itertools import groupby
from operator import attrgetter
from queue import SimpleQueue
from typing import Any, NamedTuple, cast

import msgspec
import torch

from waypost.checkpoint.device import streams
from waypost.checkpoint.device.streams import Marks
from waypost.checkpoint.state.placement import DTYPE_NAMES, TORCH_DTYPES, memory_of
from waypost.elastic.pipeline.device_copies import CopierPool
from waypost.elastic.worker.controller_client import ControllerClient
from waypost.elastic.worker.serialized_state import bytes_of
from waypost.errors import PeerError
from waypost.runtime import sockets
from waypost.runtime.descriptors import connect
from waypost.runtime.threads import start_daemon
from waypost.universal_format.checksums import MAX_RECORD_BYTES

_CONNECT_SECONDS = 60.0
_MAX_HANDSHAKES = 256
# A long transfer reports progress to the watchdog after this many bytes.
_CHUNK_BYTES = 32 << 20
# Below this size, joining buffers costs less than sending them separately.
_SMALL_BYTES = 32 << 10
_is_cuda = attrgetter("is_cuda")
# A tensor to send: its bytes if it is in main memory, and itself if it is on a GPU.
_Part = memoryview | torch.Tensor
# Why a peer cannot be reached, or the error that this worker met in copying a tensor.
Faults = list[str | Exception]


class TensorMeta(msgspec.Struct, array_like=True):
    dtype: str
    shape: tuple[int, ...]
    requires_grad: bool
    is_cuda: bool


class MessageHeader(msgspec.Struct, array_like=True):
    # The number of the generation's collective call that the message belongs to, and what the sender is doing in it.
    call: int
    kind: str
    key: str = ""  # empty in a message that only announces the call
    structure: Any = None
    metas: list[TensorMeta] = []


class PeerMessage(NamedTuple):
    header: MessageHeader
    tensors: list[torch.Tensor]


class Arrivals(NamedTuple):
    """What this worker has received in one generation."""

    received: dict[tuple[int, str], PeerMessage]  # by call and key
    kinds: dict[int, set[str]]  # by call, what kinds of call the senders are in
    faults: Faults


def metas_of(tensors: list[torch.Tensor]) -> list[TensorMeta]:
    return [TensorMeta(DTYPE_NAMES[t.dtype], tuple(t.shape), t.requires_grad, t.is_cuda) for t in tensors]


class Inbox:
    """Receives from all peers, for the worker's whole life. Senders follow a schedule, which bounds what waits here."""

    def __init__(self, client: ControllerClient, secret: bytes, device: torch.device) -> None:
        self._uploads = CopierPool(device)
        self._client, self._lock = client, threading.Lock()
        # The newest generation that has ended. The rest is by generation, as a peer may enter the next one first.
        self._ended = 0
        self._arrivals: dict[int, Arrivals] = {}
        self._connections: dict[int, list[socket.socket]] = {}
        self._listener = sockets.Listener(
            client.address, secret, self._admit, timeout=_CONNECT_SECONDS, limit=_MAX_HANDSHAKES
        )
        self.port = self._listener.address[1]

    def open(self, generation: int) -> Arrivals:
        with self._lock:
            return self._arrivals.setdefault(generation, Arrivals({}, {}, []))

    def end(self, generation: int) -> None:
        with self._lock:
            self._ended = max(self._ended, generation)
            for old in [number for number in {*self._arrivals, *self._connections} if number <= generation]:
                if (arrivals := self._arrivals.pop(old, None)) is not None:
                    # Messages that were never asked for would hold on to the GPU's memory.
                    arrivals.received.clear()
                for connection in self._connections.pop(old, []):
                    sockets.shut_down(connection)

    def _admit(self, connection: socket.socket) -> None:
        generation = int.from_bytes(sockets.receive(connection, 8))
        start_daemon("waypost-reader", self._read, connection, generation)

    def _read(self, connection: socket.socket, generation: int) -> None:
        """Receive one peer's messages. A broken connection is left for the controller or the sender to report."""
        with connection, suppress(OSError, PeerError):
            connection.settimeout(None)
            with self._lock:
                if generation <= self._ended:
                    return
                self._connections.setdefault(generation, []).append(connection)
                received, kinds, faults = self._arrivals.setdefault(generation, Arrivals({}, {}, []))
            decoder = msgspec.msgpack.Decoder(MessageHeader)
            while True:
                header = decoder.decode(sockets.receive(connection, MAX_RECORD_BYTES))
                kinds.setdefault(header.call, set()).add(header.kind)
                try:
                    if header.key:
                        received[header.call, header.key] = PeerMessage(header, self._tensors_of(header, connection))
                except (OSError, PeerError):
                    raise
                except Exception as error:  # the GPU is full or dead
                    faults.append(error)
                    return
                finally:
                    self._client.wake()

    def _tensors_of(self, header: MessageHeader, connection: socket.socket) -> list[torch.Tensor]:
        def fill(*tensors: torch.Tensor) -> None:
            for buffers in _chunks([memory_of(tensor, writable=True) or memoryview(b"") for tensor in tensors]):
                sockets.receive_into(connection, buffers)
                self._client.progress += 1

        tensors: list[torch.Tensor] = []
        with self._uploads.borrowed() if any(map(_is_cuda, header.metas)) else nullcontext() as copier:
            for is_cuda, run in groupby(header.metas, _is_cuda):
                metas = [(TORCH_DTYPES[meta.dtype], meta.shape) for meta in run]
                if copier is not None and is_cuda:
                    tensors += copier.upload(metas, fill)
                else:
                    tensors += [torch.empty(shape, dtype=dtype, device="cpu") for dtype, shape in metas]
                    fill(*tensors[-len(metas) :])
        return tensors


class Outbox:
    """Sends to one peer for one generation, from a thread of its own."""

    def __init__(
        self, client: ControllerClient, address: tuple[str, int], generation: int, downloads: CopierPool, faults: Faults
    ) -> None:
        self._address, self._generation, self._faults = address, generation, faults
        self._client, self._downloads = client, downloads
        # The marks say when a GPU's tensors are ready. The queue also keeps the allocator from reusing those tensors.
        self._waiting: SimpleQueue[tuple[MessageHeader, list[_Part], Marks] | None] = SimpleQueue()
        self._downloads_begun = self._downloads_ended = 0
        self._connection: socket.socket | None = None
        self._is_broken = False
        start_daemon("waypost-writer", self._write)

    def put(self, header: MessageHeader, tensors: list[torch.Tensor]) -> None:
        """Queue a message. The tensors must stay as they are until the peer has them."""
        parts: list[_Part] = [tensor.detach() if tensor.is_cuda else bytes_of(tensor) for tensor in tensors]
        marks = streams.mark(tensor.device for tensor in tensors if tensor.is_cuda)
        self._downloads_begun += bool(marks)
        self._waiting.put((header, parts, marks))

    @property
    def needs_device(self) -> bool:
        return self._downloads_ended < self._downloads_begun

    def close(self, *, broken: bool) -> None:
        """Stop the thread. Unless the generation is `broken`, what is queued still goes out."""
        self._is_broken = broken
        self._waiting.put(None)
        if broken and self._connection is not None:
            sockets.shut_down(self._connection)

    def _fail(self, fault: str | Exception) -> None:
        self._faults.append(fault)
        self._client.wake()

    def _write(self) -> None:
        while (item := self._waiting.get()) is not None and not self._is_broken:
            try:
                self._send(*item)
            except (OSError, PeerError) as error:
                # A lost announcement is no fault, since the peer may have finished its part and left.
                if item[0].key:
                    self._fail(f"sending to {self._address[0]}:{self._address[1]} failed: {error}")
                    break
            except Exception as error:  # the GPU is full or dead
                self._fail(error)
                break
            if item[2]:
                self._downloads_ended += 1
                self._client.wake()
            del item
        if self._connection is not None:
            self._connection.close()

    def _send(self, header: MessageHeader, parts: list[_Part], marks: Marks) -> None:
        if self._connection is None:
            # Stored before the handshake, so that `close` can interrupt that too.
            self._connection = connect(self._address, _CONNECT_SECONDS)
            sockets.handshake(self._connection, self._client.config.secret, serving=False)
            sockets.send(self._connection, self._generation.to_bytes(8))
            self._connection.settimeout(None)
        connection, small = self._connection, bytearray(sockets.framed(msgspec.msgpack.encode(header)))

        def send(part: _Part) -> None:
            if len(buffer := part if isinstance(part, memoryview) else bytes_of(part)) < _SMALL_BYTES:
                small.extend(buffer)
                return
            if small:
                connection.sendall(small)
            small.clear()
            connection.sendall(buffer)

        with self._downloads.borrowed() if marks else nullcontext() as copier:
            for is_on_host, run in groupby(parts, lambda part: isinstance(part, memoryview)):
                if copier is not None and not is_on_host:
                    copier.download(cast("list[torch.Tensor]", [*run]), marks, send)
                else:
                    for part in run:
                        send(part)
            if small:
                connection.sendall(small)


def _chunks(buffers: list[memoryview]) -> Iterator[list[memoryview]]:
    chunk, size = [], 0
    for buffer in buffers:
        for start in range(0, len(buffer), _CHUNK_BYTES):
            chunk.append(buffer[start : start + _CHUNK_BYTES])
            if (size := size + len(chunk[-1])) >= _CHUNK_BYTES:
                yield chunk
                chunk, size = [], 0
    yield chunk
