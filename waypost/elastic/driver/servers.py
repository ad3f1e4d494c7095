"""The driver's servers: the control server, for the workers and commands, and each generation's TCPStore."""

import selectors
import socket
import struct
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, NamedTuple

import msgspec

from waypost.elastic.controller.events import Event, Heard, Lost, PulseFelt
from waypost.elastic.protocol.messages import MAX_MESSAGE_BYTES, FromWorker, Hello, Lifeline, Pulse, ToWorker
from waypost.elastic.protocol.questions import Answer, Question
from waypost.runtime.descriptors import listen
from waypost.runtime.sockets import MALFORMED, Listener, framed, receive, send, shut_down

_HANDSHAKE_SECONDS = 60.0
_MAX_HANDSHAKES = 256
_LAST_READS = 8
_ENDED = "its process has ended"
_NewConnection = tuple[Hello | Lifeline | Pulse, socket.socket]


class Asked(NamedTuple):
    """A command's question, and the connection on which it awaits the answer."""

    question: Question
    connection: socket.socket

    def answer(self, answer: Answer) -> None:
        """This may block for as long as a handshake, so call it on a thread of its own."""
        with self.connection, suppress(OSError):
            send(self.connection, msgspec.msgpack.encode(answer))


class _Channel:
    def __init__(self, worker: int, connection: socket.socket) -> None:
        self.worker, self.connection = worker, connection
        self.unread, self.unsent = bytearray(), bytearray()


class ControlServer:
    """Turns what arrives on the connections into events for the controller, and never blocks on a connection.

    Each worker has a channel for messages, and a lifeline: a second connection that carries nothing and only tells
    each end when the other is gone. A loop's worker has a third, for its pulse.
    """

    def __init__(self, address: str, secret: bytes) -> None:
        self._selector, self._channels = selectors.DefaultSelector(), dict[int, _Channel]()
        self._lifelines: dict[int, socket.socket] = {}
        self._pulses: dict[int, socket.socket] = {}
        # Filled by other threads. It stays short, since each posts only a few items for each worker.
        self._posted: SimpleQueue[Event | Asked | _NewConnection] = SimpleQueue()
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_writer.setblocking(False)
        self._selector.register(self._wake_reader, selectors.EVENT_READ)
        self._decoder = msgspec.msgpack.Decoder(FromWorker)
        self._listener = Listener(address, secret, self._read_first, timeout=_HANDSHAKE_SECONDS, limit=_MAX_HANDSHAKES)
        self.address = self._listener.address

    def post(self, item: Event | Asked | _NewConnection) -> None:
        """Queue an item for `poll`, and wake it. Safe on any thread and in a signal handler."""
        self._posted.put(item)
        with suppress(OSError):
            self._wake_writer.send(b"\0")

    def poll(self, seconds: float) -> tuple[list[Event], list[Asked]]:
        events: list[Event] = []
        questions = []
        for key, mask in self._selector.select(seconds):
            if key.data is None:
                self._wake_reader.recv(4096)
            elif isinstance(key.data, Pulse):
                self._read_pulse(key.data.worker, events)
            elif isinstance(key.data, int):
                self._on_lifeline_end(key.data, events)
            else:
                if mask & selectors.EVENT_WRITE and key.data.worker in self._channels:
                    self._flush(key.data)
                if mask & selectors.EVENT_READ and key.data.worker in self._channels:
                    self._read(key.data, events)
        while not self._posted.empty():
            match self._posted.get():
                case Asked() as asked:
                    questions.append(asked)
                case (Hello() as hello, socket.socket() as connection):
                    self._add_channel(hello, connection, events)
                case (Lifeline(worker), socket.socket() as connection):
                    self._add_lifeline(worker, connection)
                case (Pulse() as pulse, socket.socket() as connection):
                    self._add_pulse(pulse, connection)
                case event:
                    events.append(event)
        return events, questions

    def send(self, workers: Iterable[int], message: ToWorker) -> None:
        data = framed(msgspec.msgpack.encode(message))
        for worker in workers:
            if (channel := self._channels.get(worker)) is not None:
                channel.unsent += data
                self._flush(channel)

    def feel_pulses(self, workers: Iterable[int]) -> None:
        """Each of them whose process runs will answer with a `PulseFelt`."""
        for worker in workers:
            with suppress(KeyError, OSError):
                self._pulses[worker].send(b"\0")

    @property
    def workers(self) -> list[int]:
        return list(self._channels)

    def drop(self, worker: int) -> None:
        """Disconnect a worker. The worker exits when its channel ends, and is killed when its lifeline is reset."""
        self._drop_pulse(worker)
        if (lifeline := self._lifelines.pop(worker, None)) is not None:
            self._selector.unregister(lifeline)
            # An ordinary close is what a worker sees of the driver's death, after which it would save.
            lifeline.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            lifeline.close()
        if (channel := self._channels.pop(worker, None)) is not None:
            self._selector.unregister(channel.connection)
            _disconnect(channel.connection)

    def close(self) -> None:
        for worker in [*self._channels, *self._lifelines, *self._pulses]:
            self.drop(worker)
        self._listener.close()
        while not self._posted.empty():
            match self._posted.get():
                case (_, socket.socket() as connection):
                    _disconnect(connection)
        for closable in (self._selector, self._wake_reader, self._wake_writer):
            closable.close()

    def _add_lifeline(self, worker: int, connection: socket.socket) -> None:
        if self._lifelines.setdefault(worker, connection) is not connection:
            connection.close()
            return
        self._selector.register(connection, selectors.EVENT_READ, worker)
        with suppress(OSError):
            send(connection, b"")

    def _on_lifeline_end(self, worker: int, events: list[Event]) -> None:
        """Report the worker as lost, after the messages that are still on its channel, which may close later."""
        for _ in range(_LAST_READS):
            if worker in self._channels:
                self._read(self._channels[worker], events)
        if worker in self._channels:
            events.append(Lost(worker, _ENDED))
        self.drop(worker)

    def _add_pulse(self, pulse: Pulse, connection: socket.socket) -> None:
        if self._pulses.setdefault(pulse.worker, connection) is not connection:
            connection.close()
            return
        connection.setblocking(False)
        self._selector.register(connection, selectors.EVENT_READ, pulse)

    def _read_pulse(self, worker: int, events: list[Event]) -> None:
        with suppress(KeyError, OSError):
            if self._pulses[worker].recv(1 << 16):
                events.append(PulseFelt(worker))
                return
        self._drop_pulse(worker)

    def _drop_pulse(self, worker: int) -> None:
        if (connection := self._pulses.pop(worker, None)) is not None:
            self._selector.unregister(connection)
            _disconnect(connection)

    def _add_channel(self, hello: Hello, connection: socket.socket, events: list[Event]) -> None:
        if hello.worker in self._channels:
            connection.close()
            return
        connection.setblocking(False)
        self._channels[hello.worker] = channel = _Channel(hello.worker, connection)
        self._selector.register(connection, selectors.EVENT_READ, channel)
        events.append(Heard(hello.worker, hello))

    def _read(self, channel: _Channel, events: list[Event]) -> None:
        try:
            if not (data := channel.connection.recv(1 << 18)):
                raise ConnectionError
            channel.unread += data
            while len(channel.unread) >= 8:
                if (size := int.from_bytes(channel.unread[:8], "little")) > MAX_MESSAGE_BYTES:
                    raise ValueError(f"it has {size} bytes")
                if len(channel.unread) < 8 + size:
                    return
                events.append(Heard(channel.worker, self._decoder.decode(channel.unread[8 : 8 + size])))
                del channel.unread[: 8 + size]
        except BlockingIOError:
            return
        except (OSError, *MALFORMED) as error:
            reason = _ENDED if isinstance(error, OSError) else f"it sent a bad message: {error}"
            events.append(Lost(channel.worker, reason))
            self.drop(channel.worker)

    def _flush(self, channel: _Channel) -> None:
        try:
            del channel.unsent[: channel.connection.send(channel.unsent)]
        except BlockingIOError:
            pass
        except OSError:  # `_read` reports the loss, after the worker's last messages
            channel.unsent.clear()
        if len(channel.unsent) > 4 * MAX_MESSAGE_BYTES:
            self.post(Lost(channel.worker, "it reads no messages"))
            self.drop(channel.worker)
            return
        mask = selectors.EVENT_READ | (selectors.EVENT_WRITE if channel.unsent else 0)
        if self._selector.get_key(channel.connection).events != mask:
            self._selector.modify(channel.connection, mask, channel)

    def _read_first(self, connection: socket.socket) -> None:
        """Read the message that says what a new connection is for, and hand both to the polling thread."""
        first = msgspec.msgpack.decode(receive(connection, 1 << 16), type=Hello | Lifeline | Pulse | Question)
        self.post((first, connection) if isinstance(first, Hello | Lifeline | Pulse) else Asked(first, connection))


def _disconnect(connection: socket.socket) -> None:
    shut_down(connection)
    connection.close()


class RendezvousStores:
    """A TCPStore for each generation or replica. Closing it wakes those that wait on it, and leaves no stale key."""

    def __init__(self, address: str) -> None:
        self._address = address
        # Starting and stopping a store takes milliseconds that a recovery should not wait for.
        self._executor = ThreadPoolExecutor(1, "waypost-stores")
        self._next: Future[list[Any]] | None = None
        self._current: list[Any] = []
        self._of_replicas: dict[int, list[Any]] = {}
        self._for_next_replica: Future[list[Any]] | None = None

    def open(self) -> None:
        """Begin to give each generation a store. Until this is called, they get none."""
        self._next = self._next or self._executor.submit(self._open)

    def advance(self) -> int:
        """Close the present store, and return the port of the next, or 0."""
        if self._next is None:
            return 0
        fresh = self._next.result()
        self.revoke()
        self._current, self._next = fresh, self._executor.submit(self._open)
        return int(fresh[0].port)

    def revoke(self) -> None:
        current, self._current = self._current, []
        if current:
            self._executor.submit(current.clear)

    def open_for_replica(self) -> Future[list[Any]]:
        """Open the next replica's store ahead of time, unless it is open."""
        self._for_next_replica = self._for_next_replica or self._executor.submit(self._open)
        return self._for_next_replica

    def port_of(self, replica: int) -> int:
        if replica not in self._of_replicas:
            self._of_replicas[replica], self._for_next_replica = self.open_for_replica().result(), None
            self.open_for_replica()
        return int(self._of_replicas[replica][0].port)

    def disband(self, replica: int) -> None:
        self._executor.submit(self._of_replicas.pop(replica, []).clear)

    def close(self) -> None:
        self.revoke()
        for replica in list(self._of_replicas):
            self.disband(replica)
        self._executor.shutdown()
        for unused in (self._next, self._for_next_replica):
            if unused is not None and unused.exception() is None:
                unused.result().clear()

    def _open(self) -> list[Any]:
        """A new store, in a list that is the only reference to it. Clearing the list closes the store."""
        import torch.distributed as dist

        # Given only an address, torch's store would listen on every interface.
        listener = listen(self._address)
        port, descriptor = listener.getsockname()[1], listener.detach()
        store: Any = dist.TCPStore  # type: ignore[attr-defined]
        return [store(self._address, port, None, True, wait_for_workers=False, master_listen_fd=descriptor)]
