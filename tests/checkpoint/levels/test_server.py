"""The server, as clients written here see it."""

import contextlib
import errno
import hmac
import os
import pickle
import socket
import threading
from pathlib import Path
from unittest import mock

import msgspec
import pytest

from waypost.checkpoint.levels import server as wire
from waypost.checkpoint.levels.node_store import NodeStore
from waypost.checkpoint.levels.server import LocalNode, PeerServer, RemoteNode
from waypost.checkpoint.reports import MEMORY
from waypost.errors import PeerError
from waypost.universal_format.manifest import Identity
from waypost.universal_format.storage import open_storage

SECRET, CONTENTS = b"s" * 32, bytes(range(256))
IDENTITY = Identity("0" * 32, 1, 1)


@pytest.fixture
def lease(tmp_path):
    lease = NodeStore.of(MEMORY, str(tmp_path), open_storage(tmp_path / "run"), "a").new_folder()
    lease.put("buffer", CONTENTS)
    (tmp_path / "outside").write_bytes(CONTENTS)
    yield lease
    lease.remove()


@pytest.fixture
def server(lease, monkeypatch):
    crashes = []
    monkeypatch.setattr(threading, "excepthook", crashes.append)
    with contextlib.closing(PeerServer(LocalNode([lease.node_store]), "127.0.0.1", SECRET, 60)) as server:
        yield server
    assert not crashes


def receive(connection, nbytes):
    """Fewer bytes if the other end hangs up."""
    data = b""
    with contextlib.suppress(ConnectionResetError):
        while len(data) < nbytes and (more := connection.recv(nbytes - len(data))):
            data += more
    return data


@contextlib.contextmanager
def greeted(server):
    with socket.create_connection(server.address, 60) as connection:
        nonces = receive(connection, 32) + b"n" * 32
        connection.sendall(nonces[32:] + hmac.digest(SECRET, b"client" + nonces, "sha256"))
        assert receive(connection, 32) == hmac.digest(SECRET, b"server" + nonces, "sha256")
        yield connection


def framed(message):
    return len(message).to_bytes(8, "little") + message


def read_request(folder, file="buffer", start=0, nbytes=256, node_store=0):
    request = {"type": "read", "node_store": node_store, "folder": folder, "extent": [file, start, nbytes]}
    return framed(msgspec.msgpack.encode(request))


def answer_to(server, request):
    """All that the server says before it hangs up."""
    with greeted(server) as connection:
        connection.sendall(request)
        with contextlib.suppress(OSError):  # it may have hung up already
            connection.shutdown(socket.SHUT_WR)
        return receive(connection, 1 << 20)


def test_a_client_with_the_secret_reads_a_range(server, lease):
    assert answer_to(server, read_request(lease.folder, start=7, nbytes=100)) == framed(b"") + CONTENTS[7:107]
    assert server.bytes_sent == 100


@pytest.mark.parametrize(
    ("secret", "role", "stale"), [(b"x", b"client", 0), (SECRET, b"server", 0), (SECRET, b"client", 1)]
)
def test_a_wrong_reflected_or_replayed_proof_gets_nothing(server, lease, secret, role, stale):
    with socket.create_connection(server.address, 60) as first, socket.create_connection(server.address, 60) as second:
        nonces = [receive(second, 32), receive(first, 32)][stale] + b"n" * 32
        second.sendall(nonces[32:] + hmac.digest(secret, role + nonces, "sha256") + read_request(lease.folder))
        assert receive(second, 1) == b""


def test_a_client_asks_nothing_of_a_server_without_the_secret():
    heard = []

    def pretend():
        with listener.accept()[0] as connection:
            connection.sendall(b"n" * 32)
            connection.sendall(receive(connection, 64)[32:])
            heard.append(receive(connection, 1))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=pretend)
        thread.start()
        with pytest.raises(PeerError, match="does not know this job's secret"):
            RemoteNode("node b", listener.getsockname(), SECRET, 60).held(IDENTITY)
        thread.join()
    assert heard == [b""]


def test_malformed_requests_end_only_their_own_connection(server, lease):
    requests = [
        framed(b""),
        framed(b"\xc1"),
        framed(b"\x81\xa1x" + b"\x91" * 4000 + b"\x00"),
        framed(msgspec.msgpack.encode({"type": "write"})),
        (1 << 60).to_bytes(8, "little"),
        read_request(lease.folder)[:-3],
        read_request(lease.folder, start=-1),
        read_request(lease.folder, nbytes=-1),
        read_request(lease.folder, node_store=-1),
    ]
    assert [answer_to(server, request) for request in requests] == [b""] * len(requests)
    assert answer_to(server, read_request(lease.folder)).endswith(CONTENTS)


def test_nothing_outside_the_shelves_is_served(server, lease, tmp_path):
    outside = tmp_path / "outside"
    paths = [("../..", "outside"), (str(tmp_path), "outside"), (lease.folder, "../../../outside")]
    paths += [(lease.folder, str(outside)), (lease.folder, "buffer\0"), ("", "buffer")]
    assert [answer_to(server, read_request(*path)) for path in paths] == [b""] * len(paths)
    os.symlink(outside, Path(lease.path, "link"))
    assert answer_to(server, read_request(lease.folder, "link")) == framed(b"it is missing")
    assert answer_to(server, read_request(lease.folder, node_store=1)) == framed(b"it is missing")
    assert answer_to(server, read_request(lease.folder, start=1)) == framed(b"it is truncated")


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_neither_end_unpickles(server, tmp_path):
    trap = pickle.dumps(Trap(tmp_path / "sprung"))
    assert answer_to(server, framed(trap)) == b""
    with (
        mock.patch.object(server, "_answer", lambda connection, _: connection.sendall(framed(trap))),
        pytest.raises(PeerError),
    ):
        RemoteNode("node a", server.address, SECRET, 60).held(IDENTITY)
    assert not (tmp_path / "sprung").exists()


def test_it_listens_on_the_chosen_address_alone(server):
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    listening = [row[1] for row in rows if row[3] == "0A" and row[1].endswith(f":{server.address[1]:04X}")]
    assert listening == [f"0100007F:{server.address[1]:04X}"]


def test_idle_clients_make_way_and_can_come_back(lease, monkeypatch):
    monkeypatch.setattr(wire, "_MAX_CONNECTIONS", 1)
    monkeypatch.setattr(wire, "_IDLE_SECONDS", 0.05)
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(
            contextlib.closing(PeerServer(LocalNode([lease.node_store]), "127.0.0.1", SECRET, 600))
        )
        hosts = [stack.enter_context(contextlib.closing(RemoteNode("a", server.address, SECRET, 30))) for _ in "abc"]
        assert [host.held(IDENTITY) for host in hosts * 2] == [[]] * 6


def test_running_out_of_descriptors_once_does_not_end_the_server(lease, monkeypatch):
    real, errors = socket.socket.accept, [OSError(errno.EMFILE, "Too many open files")]

    def accept(listener):
        if errors:
            raise errors.pop()
        return real(listener)

    monkeypatch.setattr(socket.socket, "accept", accept)
    with contextlib.closing(PeerServer(LocalNode([lease.node_store]), "127.0.0.1", SECRET, 60)) as server:
        assert answer_to(server, read_request(lease.folder)).endswith(CONTENTS)
