"""Reading a node's stores, from the node itself or over TCP. A server only ever reads, and only for its own job.

Both ends prove that they know the job's secret before anything else is said. Requests and records are MessagePack of
fixed types, and tensor bytes follow raw. Nothing is encrypted.
"""

import os
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import msgspec
from msgspec import Struct

from waypost.checkpoint.levels.node_store import NodeStore
from waypost.checkpoint.levels.parts import Extent, FileName, StoredPart
from waypost.errors import CorruptError, PeerError
from waypost.runtime.deadlines import blocking_call, raise_if_abandoned
from waypost.runtime.descriptors import File
from waypost.runtime.sockets import MALFORMED, Listener, open_connection, receive, receive_into, send
from waypost.universal_format.checksums import MAX_RECORD_BYTES, Count
from waypost.universal_format.manifest import Identity

Address = tuple[str, int]

_GREETING_SECONDS = 10.0
# In a large job more than _MAX_CONNECTIONS ranks use one server, so idle connections are closed.
_IDLE_SECONDS = 2.0
_MAX_CONNECTIONS = 256
_MAX_REQUEST_BYTES = 4096


class LocalNode:
    """Lists and reads the parts in this node's stores."""

    def __init__(self, node_stores: Sequence[NodeStore]) -> None:
        self.node_stores = node_stores

    def all_held(self) -> list[StoredPart]:
        return [held for number, node_store in enumerate(self.node_stores) for held in node_store.held(number)]

    def held(self, identity: Identity) -> list[StoredPart]:
        return [held for held in self.all_held() if held.part.label.identity == identity]

    def read(self, held: StoredPart, extent: Extent, buffers: Sequence[memoryview]) -> None:
        """Fill `buffers` with an extent of the part's folder."""
        self.node_stores[held.node_store].storage.read_into(f"{held.folder}/{extent.file}", extent.start, buffers)

    def describe(self, held: StoredPart) -> str:
        return os.path.join(self.node_stores[held.node_store].path, held.folder)


class _List(Struct, tag="list"):
    identity: Identity


class _Offered(Struct, tag="offered"):
    identity: Identity


class _Read(Struct, tag="read"):
    node_store: Count
    folder: FileName
    extent: Extent


class ParityInput(Struct, frozen=True):
    """A rank's new part, and the bytes of its files that need parity."""

    held: StoredPart
    extents: list[Extent]
    # Those of its shared files, apart. Their parity stays valid for as long as they and `shared_version` stay the same.
    shared: list[Extent]
    shared_version: str


class PeerServer:
    """Serves this node's parts to other nodes, and tells the ranks that make parity which bytes need it."""

    def __init__(self, host: LocalNode, address: str, secret: bytes, timeout: float) -> None:
        self._host, self._timeout = host, timeout
        self.offers: dict[Identity, ParityInput] = {}
        self.bytes_sent = 0
        self._lock = threading.Lock()
        self._listener = Listener(address, secret, self._serve, timeout=_GREETING_SECONDS, limit=_MAX_CONNECTIONS)
        self.address: Address = self._listener.address

    def close(self) -> None:
        self._listener.close()

    def _serve(self, connection: socket.socket) -> None:
        """Answer requests until the connection ends or is idle for too long."""
        decoder = msgspec.msgpack.Decoder(_List | _Offered | _Read)
        while True:
            request = decoder.decode(receive(connection, _MAX_REQUEST_BYTES))
            connection.settimeout(self._timeout)
            self._answer(connection, request)
            connection.settimeout(_IDLE_SECONDS)

    def _answer(self, connection: socket.socket, request: _List | _Offered | _Read) -> None:
        if not isinstance(request, _Read):
            look_up = self._host.held if isinstance(request, _List) else self.offers.get
            send(connection, msgspec.msgpack.encode(look_up(request.identity)))
            return
        extent = request.extent
        try:
            path = os.path.join(self._host.node_stores[request.node_store].path, request.folder, extent.file)
            opened = File(path, os.O_RDONLY | os.O_NOFOLLOW)
        except (OSError, IndexError):
            send(connection, b"it is missing")
            return
        with opened, open(opened.fileno(), "rb", buffering=0, closefd=False) as file:
            if os.fstat(file.fileno()).st_size < extent.start + extent.nbytes:
                send(connection, b"it is truncated")
                return
            with self._lock:
                self.bytes_sent += extent.nbytes
            send(connection, b"")
            if extent.nbytes and connection.sendfile(file, extent.start, extent.nbytes) < extent.nbytes:
                raise PeerError("the file shrank")


class RemoteNode:
    """Like `LocalNode`, through another node's server. Any thread may use it: each call takes its own connection."""

    def __init__(self, name: str, address: Address, secret: bytes, timeout: float) -> None:
        self._name, self._address, self._secret, self._timeout = name, address, secret, timeout
        self._idle: list[socket.socket] = []

    def held(self, identity: Identity) -> list[StoredPart]:
        with self._request(_List(identity)) as (_, answer):
            return msgspec.msgpack.decode(answer, type=list[StoredPart])

    def offer(self, identity: Identity) -> ParityInput | None:
        with self._request(_Offered(identity)) as (_, answer):
            offer: ParityInput | None = msgspec.msgpack.decode(answer, type=ParityInput | None)
            return offer

    def read(self, held: StoredPart, extent: Extent, buffers: Sequence[memoryview]) -> None:
        with self._request(_Read(held.node_store, held.folder, extent)) as (connection, refusal):
            if not refusal:
                receive_into(connection, buffers)
        if refusal:
            raise CorruptError(f"{self.describe(held)}/{extent.file}: {refusal[:100].decode(errors='replace')}")

    def describe(self, held: StoredPart) -> str:
        return f"{held.level} of {self._name}"

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    @contextmanager
    def _request(self, request: Struct) -> Iterator[tuple[socket.socket, bytes]]:
        connection = None
        try:
            with blocking_call(f"reading from {self._name}"):
                connection, answer = self._send_request(msgspec.msgpack.encode(request))
                yield connection, answer
            self._idle.append(connection)
            connection = None
        except (OSError, PeerError, *MALFORMED) as error:
            raise_if_abandoned()
            raise PeerError(f"reading from {self._name} at {self._address[0]} failed: {error}") from None
        finally:
            if connection is not None:
                connection.close()

    def _send_request(self, request: bytes) -> tuple[socket.socket, bytes]:
        while True:
            try:
                connection, fresh = self._idle.pop(), False
            except IndexError:
                connection, fresh = open_connection(self._address, self._secret, self._timeout), True
            try:
                send(connection, request)
                return connection, receive(connection, MAX_RECORD_BYTES)
            except BaseException as error:
                connection.close()
                # The server closes a connection that has been idle.
                if fresh or not isinstance(error, ConnectionError):
                    raise


NodeReader = LocalNode | RemoteNode
