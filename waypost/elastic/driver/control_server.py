"""The controller's connections. Whoever connects proves the job's secret first, and nothing here ever blocks on one."""

import selectors
import socket
import threading
from collections.abc import Iterable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple

import msgspec

from waypost.elastic.controller.events import Event, Heard, Lost
from waypost.elastic.protocol.messages import MAX_MESSAGE_BYTES, Answer, FromWorker, Hello, Lifeline, Question, ToWorker
from waypost.errors import PeerError
from waypost.runtime.descriptors import listen
from waypost.runtime.sockets import framed, greet, receive, send

_GREETING_SECONDS = 60.0
_MAX_GREETINGS = 256
_LAST_READS = 8
_ENDED = "its process has ended"
_MALFORMED = (msgspec.DecodeError, ValueError, RecursionError)
_Arrival = tuple[Hello | Lifeline, socket.socket]


class Asked(NamedTuple):
    question: Question
    connection: socket.socket

    def answer(self, answer: Answer) -> None:
        def reply() -> None:
            with self.connection, suppress(OSError):
                send(self.connection, msgspec.msgpack.encode(answer))

        threading.Thread(target=reply, name="waypost-answer", daemon=True).start()


class _Line:
    def __init__(self, worker: int, connection: socket.socket) -> None:
        self.worker, self.connection = worker, connection
        self.unread, self.unsent = bytearray(), bytearray()


class ControlServer:
    def __init__(self, address: str, secret: bytes) -> None:
        self._secret = secret
        self._listener = listen(address)
        self.address: tuple[str, int] = self._listener.getsockname()[:2]
        self._selector, self._lines = selectors.DefaultSelector(), dict[int, _Line]()
        self._lifelines: dict[int, socket.socket] = {}
        # From other threads, each of which has at most a few things to say about each worker.
        self._posted: SimpleQueue[Event | Asked | _Arrival] = SimpleQueue()
        self._woken, self._wake = socket.socketpair()
        self._wake.setblocking(False)
        self._selector.register(self._woken, selectors.EVENT_READ)
        self._decoder, self._room = msgspec.msgpack.Decoder(FromWorker), threading.BoundedSemaphore(_MAX_GREETINGS)
        self._closed = threading.Event()
        threading.Thread(target=self._accept_all, name="waypost-listen", daemon=True).start()

    def post(self, item: Event | Asked | _Arrival) -> None:
        """From any thread, or from a signal handler."""
        self._posted.put(item)
        with suppress(OSError):
            self._wake.send(b"\0")

    def poll(self, seconds: float) -> tuple[list[Event], list[Asked]]:
        events: list[Event] = []
        questions = []
        for key, mask in self._selector.select(seconds):
            if key.data is None:
                self._woken.recv(4096)
                continue
            if isinstance(key.data, int):
                self._mourn(key.data, events)
                continue
            if mask & selectors.EVENT_WRITE and key.data.worker in self._lines:
                self._flush(key.data)
            if mask & selectors.EVENT_READ and key.data.worker in self._lines:
                self._read(key.data, events)
        with suppress(Empty):
            while True:
                match self._posted.get_nowait():
                    case Asked() as asked:
                        questions.append(asked)
                    case (Hello() as hello, socket.socket() as connection):
                        self._admit(hello, connection, events)
                    case (Lifeline(worker), socket.socket() as connection):
                        self._hold(worker, connection)
                    case event:
                        events.append(event)
        return events, questions

    def send(self, workers: Iterable[int], message: ToWorker) -> None:
        data = framed(msgspec.msgpack.encode(message))
        for worker in workers:
            if (line := self._lines.get(worker)) is not None:
                line.unsent += data
                self._flush(line)

    @property
    def workers(self) -> list[int]:
        return list(self._lines)

    def drop(self, worker: int) -> None:
        """A worker exits when its connection ends, and is killed when its lifeline does."""
        if (lifeline := self._lifelines.pop(worker, None)) is not None:
            self._selector.unregister(lifeline)
            _cut(lifeline)
        if (line := self._lines.pop(worker, None)) is not None:
            self._selector.unregister(line.connection)
            _cut(line.connection)

    def close(self) -> None:
        self._closed.set()
        for worker in [*self._lines, *self._lifelines]:
            self.drop(worker)
        with suppress(Empty):
            while True:
                match self._posted.get_nowait():
                    case (_, socket.socket() as connection):
                        _cut(connection)
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        for closable in (self._listener, self._selector, self._woken, self._wake):
            closable.close()

    def _hold(self, worker: int, connection: socket.socket) -> None:
        if self._lifelines.setdefault(worker, connection) is not connection:
            connection.close()
            return
        self._selector.register(connection, selectors.EVENT_READ, worker)
        with suppress(OSError):
            send(connection, b"")

    def _mourn(self, worker: int, events: list[Event]) -> None:
        """Its lifeline has ended. Its line may stay open for a while, and what has come on it still counts."""
        for _ in range(_LAST_READS):
            if worker in self._lines:
                self._read(self._lines[worker], events)
        if worker in self._lines:
            events.append(Lost(worker, _ENDED))
        self.drop(worker)

    def _admit(self, hello: Hello, connection: socket.socket, events: list[Event]) -> None:
        if hello.worker in self._lines:
            connection.close()
            return
        connection.setblocking(False)
        self._lines[hello.worker] = line = _Line(hello.worker, connection)
        self._selector.register(connection, selectors.EVENT_READ, line)
        events.append(Heard(hello.worker, hello))

    def _read(self, line: _Line, events: list[Event]) -> None:
        try:
            if not (data := line.connection.recv(1 << 18)):
                raise ConnectionError
            line.unread += data
            while len(line.unread) >= 8:
                if (size := int.from_bytes(line.unread[:8], "little")) > MAX_MESSAGE_BYTES:
                    raise ValueError(f"it has {size} bytes")
                if len(line.unread) < 8 + size:
                    return
                events.append(Heard(line.worker, self._decoder.decode(line.unread[8 : 8 + size])))
                del line.unread[: 8 + size]
        except BlockingIOError:
            return
        except (OSError, *_MALFORMED) as error:
            why = _ENDED if isinstance(error, OSError) else f"it sent a bad message: {error}"
            events.append(Lost(line.worker, why))
            self.drop(line.worker)

    def _flush(self, line: _Line) -> None:
        try:
            del line.unsent[: line.connection.send(line.unsent)]
        except BlockingIOError:
            pass
        except OSError:  # reading it will tell, after whatever it had yet to say
            line.unsent.clear()
        if len(line.unsent) > 4 * MAX_MESSAGE_BYTES:
            self.post(Lost(line.worker, "it reads no messages"))
            self.drop(line.worker)
            return
        mask = selectors.EVENT_READ | (selectors.EVENT_WRITE if line.unsent else 0)
        if self._selector.get_key(line.connection).events != mask:
            self._selector.modify(line.connection, mask, line)

    def _accept_all(self) -> None:
        while self._room.acquire():
            try:
                connection, _ = self._listener.accept()
            except OSError:  # running out of descriptors, say, may pass
                self._room.release()
                if self._closed.wait(0.05):
                    return
                continue
            threading.Thread(target=self._greet, args=(connection,), name="waypost-greet", daemon=True).start()

    def _greet(self, connection: socket.socket) -> None:
        try:
            connection.settimeout(_GREETING_SECONDS)
            greet(connection, self._secret, serving=True)
            first = msgspec.msgpack.decode(receive(connection, 1 << 16), type=Hello | Lifeline | Question)
            self.post((first, connection) if isinstance(first, Hello | Lifeline) else Asked(first, connection))
            if self._closed.is_set():
                connection.close()
        except (OSError, PeerError, *_MALFORMED):
            connection.close()
        finally:
            self._room.release()


def _cut(connection: socket.socket) -> None:
    """Also for a forked child that holds it too."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()
