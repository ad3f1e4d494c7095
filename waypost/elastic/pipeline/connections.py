"""Tensors over TCP, from one worker to another. Threads do all that can block, so training can abandon any wait.

gloo would need a message's size in advance, ends the process if that is wrong, and cannot abandon a transfer. A tensor
that leaves a GPU arrives on the peer's GPU. The same threads make those copies, through a few pinned buffers.
"""

import socket
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from itertools import groupby
from operator import attrgetter
from queue import SimpleQueue
from typing import Any, NamedTuple, cast

import msgspec
import torch
from torch import Tensor

from waypost.checkpoint.device import streams
from waypost.checkpoint.device.streams import StreamEvents
from waypost.checkpoint.state.placement import TORCH_DTYPES, memory_of
from waypost.elastic.worker.controller_client import ControllerClient
from waypost.elastic.worker.serialized_state import bytes_of
from waypost.errors import PeerError
from waypost.runtime import sockets
from waypost.runtime.deadlines import start_daemon
from waypost.runtime.descriptors import connect
from waypost.runtime.sockets import Listener
from waypost.universal_format.checksums import MAX_RECORD_BYTES

_CONNECT_SECONDS = 60.0
_MAX_HANDSHAKES = 256
# A long transfer reports progress to the watchdog after this many bytes.
_PROGRESS_BYTES = 32 << 20
# Below this size, joining buffers costs less than sending them separately.
_SMALL_BYTES = 32 << 10
_is_cuda = attrgetter("is_cuda")
# A tensor to send: its bytes if it is in main memory, and itself if it is on a GPU.
_Part = memoryview | torch.Tensor
# Why a peer cannot be reached, or the error that this worker met in copying a tensor.
Faults = list[str | Exception]
CHUNK_BYTES = 8 << 20  # the size of a pinned buffer
# The limit for each direction. So a worker pins at most 128 MiB, however many peers and bytes it has.
MAX_COPIERS = 4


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
    connections: list[socket.socket]


def flat_bytes(tensor: Tensor) -> Tensor:
    """The tensor's bytes in row-major order. They are a view if the tensor is contiguous."""
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


class PinnedCopier:
    """A side stream and two pinned buffers. The GPU works on one buffer while this thread works on the other."""

    def __init__(self, device: torch.device) -> None:
        streams.select(device)
        self._device, self._side = device, streams.SideStreams()
        self._buffers = [streams.host_buffer(CHUNK_BYTES, device) for _ in range(2)]
        self._busy = [StreamEvents({}), StreamEvents({})]  # for each buffer, the last copies that use it

    def download(self, tensors: Sequence[Tensor], after: StreamEvents, take: Callable[[Tensor], None]) -> None:
        """Pass the tensors' bytes to `take` in chunks, once the work in `after` is done. It must not keep a chunk."""
        queued: list[tuple[int, int]] = []

        def take_oldest() -> None:
            index, size = queued.pop(0)
            streams.wait(self._busy[index])
            take(self._buffers[index][:size])

        with self._side.after(after):
            for index, size, pairs in self._chunks(map(flat_bytes, tensors)):
                for pinned, piece in pairs:
                    pinned.copy_(piece, non_blocking=True)
                self._busy[index] = streams.record_events([self._device])
                queued.append((index, size))
                if len(queued) == 2:
                    take_oldest()
            if queued:
                take_oldest()

    def upload(self, metas: Sequence[TensorMeta], fill: Callable[[Tensor], None]) -> list[Tensor]:
        """New tensors, whose bytes `fill` writes chunk by chunk. They are complete when this returns.

        They belong to the side stream, so whoever uses them first calls `streams.keep_for_current_stream`.
        """
        with self._side.on(self._device):
            tensors = [torch.empty(m.shape, dtype=TORCH_DTYPES[m.dtype], device=self._device) for m in metas]
            for index, size, pairs in self._chunks(map(flat_bytes, tensors)):
                streams.wait(self._busy[index])
                fill(self._buffers[index][:size])
                for pinned, piece in pairs:
                    piece.copy_(pinned, non_blocking=True)
                self._busy[index] = streams.record_events([self._device])
        for events in self._busy:
            streams.wait(events)
        return tensors

    def _chunks(self, flats: Iterable[Tensor]) -> Iterator[tuple[int, int, list[tuple[Tensor, Tensor]]]]:
        """Each chunk's buffer and size, and its pieces: in that buffer, and on the GPU."""
        index, size, pairs = 0, 0, []
        for flat in flats:
            start = 0
            while count := min(len(flat) - start, CHUNK_BYTES - size):
                pairs.append((self._buffers[index][size : size + count], flat[start : start + count]))
                start, size = start + count, size + count
                if size == CHUNK_BYTES:
                    yield index, size, pairs
                    index, size, pairs = 1 - index, 0, []
        if pairs:
            yield index, size, pairs


class CopierPool:
    """The copiers for one direction, for the worker's whole life. Each is made when it is first needed."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._free, self._room = list[PinnedCopier](), threading.BoundedSemaphore(MAX_COPIERS)

    @contextmanager
    def borrowed(self) -> Iterator[PinnedCopier]:
        # This cannot deadlock: a sender takes its copier before its peer asks for one, and keeps it for the whole
        # message, so a receiver that holds one can always finish.
        with self._room:
            try:
                copier = self._free.pop()
            except IndexError:
                copier = PinnedCopier(self.device)
            try:
                yield copier
            finally:
                self._free.append(copier)

    def copy_out(
        self, pairs: Sequence[tuple[Tensor, Tensor]], after: StreamEvents, between: Callable[[], None]
    ) -> None:
        """Copy each pair's GPU tensor into its bytes in main memory. `between` is called for every chunk."""
        # numpy's copy needs none of torch's threads, which are the trainer's.
        left = [target.numpy() for target, _ in reversed(pairs) if len(target)]

        def take(chunk: Tensor) -> None:
            between()
            data = chunk.numpy()
            while len(data):
                target = left.pop()
                count = min(len(target), len(data))
                target[:count], data = data[:count], data[count:]
                if count < len(target):
                    left.append(target[count:])

        with self.borrowed() as copier:
            copier.download([source for _, source in pairs], after, take)


class Inbox:
    """Receives from all peers, for the worker's whole life. Senders follow a schedule, which bounds what waits here."""

    def __init__(self, client: ControllerClient, secret: bytes, device: torch.device) -> None:
        self._uploads = CopierPool(device)
        self._client, self._lock = client, threading.Lock()
        # The newest generation that has ended. The rest is by generation, as a peer may enter the next one first.
        self._ended = 0
        self._arrivals = defaultdict[int, Arrivals](lambda: Arrivals({}, {}, [], []))
        self._listener = Listener(client.address, secret, self._admit, timeout=_CONNECT_SECONDS, limit=_MAX_HANDSHAKES)
        self.port = self._listener.address[1]

    def open(self, generation: int) -> Arrivals:
        with self._lock:
            return self._arrivals[generation]

    def end(self, generation: int) -> None:
        with self._lock:
            self._ended = max(self._ended, generation)
            for old in [self._arrivals.pop(number) for number in [*self._arrivals] if number <= generation]:
                # Messages that were never asked for would hold on to the GPU's memory.
                old.received.clear()
                for connection in old.connections:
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
                received, kinds, faults, connections = self._arrivals[generation]
                connections.append(connection)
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
                if copier is not None and is_cuda:
                    tensors += copier.upload([*run], fill)
                else:
                    on_host = [torch.empty(meta.shape, dtype=TORCH_DTYPES[meta.dtype], device="cpu") for meta in run]
                    fill(*on_host)
                    tensors += on_host
        return tensors


class Outbox:
    """Sends to one peer for one generation, from a thread of its own."""

    def __init__(
        self, client: ControllerClient, address: tuple[str, int], generation: int, downloads: CopierPool, faults: Faults
    ) -> None:
        self._address, self._generation, self._faults = address, generation, faults
        self._client, self._downloads = client, downloads
        # The events say when a GPU's tensors are ready. The queue also keeps the allocator from reusing the tensors.
        self._waiting: SimpleQueue[tuple[MessageHeader, list[_Part], StreamEvents] | None] = SimpleQueue()
        self._downloads_begun = self._downloads_ended = 0
        self._connection: socket.socket | None = None
        self._is_broken = False
        start_daemon("waypost-writer", self._write)

    def put(self, header: MessageHeader, tensors: list[torch.Tensor]) -> None:
        """Queue a message. The tensors must stay as they are until the peer has them."""
        parts: list[_Part] = [tensor.detach() if tensor.is_cuda else bytes_of(tensor) for tensor in tensors]
        events = streams.record_events(tensor.device for tensor in tensors if tensor.is_cuda)
        self._downloads_begun += bool(events)
        self._waiting.put((header, parts, events))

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

    def _send(self, header: MessageHeader, parts: list[_Part], events: StreamEvents) -> None:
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

        with self._downloads.borrowed() if events else nullcontext() as copier:
            for is_on_host, run in groupby(parts, lambda part: isinstance(part, memoryview)):
                if copier is not None and not is_on_host:
                    copier.download(cast("list[torch.Tensor]", [*run]), events, send)
                else:
                    for part in run:
                        send(part)
            if small:
                connection.sendall(small)


def _chunks(buffers: list[memoryview]) -> Iterator[list[memoryview]]:
    chunk, size = [], 0
    for buffer in buffers:
        for start in range(0, len(buffer), _PROGRESS_BYTES):
            chunk.append(buffer[start : start + _PROGRESS_BYTES])
            if (size := size + len(chunk[-1])) >= _PROGRESS_BYTES:
                yield chunk
                chunk, size = [], 0
    yield chunk
