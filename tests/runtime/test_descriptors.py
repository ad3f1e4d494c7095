"""Forked children keep none of the sockets and locks that waypost opens."""

import mmap
import os
import socket
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from waypost.runtime.descriptors import File, connect, keep_from_children, listen


@contextmanager
def child():
    """Yields what a forked child has open. The child lives until the block ends."""
    here, there = socket.socketpair()
    if not (pid := os.fork()):
        here.close()
        there.send(b"!")
        there.recv(1)
        os._exit(0)
    try:
        here.recv(1)
        yield {os.readlink(path) for path in Path(f"/proc/{pid}/fd").iterdir()}
    finally:
        here.close()
        there.close()
        os.waitpid(pid, 0)


def name_of(connection):
    return os.readlink(f"/proc/self/fd/{connection.fileno()}")


def test_a_child_has_no_listener_and_neither_end_of_a_connection():
    with listen("127.0.0.1") as listener, connect(listener.getsockname(), 60) as client:
        served, _ = listener.accept()
        with child() as held:
            assert not held & {name_of(end) for end in (listener, client, served)}
            served.sendall(b"a")
            served.close()
            assert (client.recv(1), client.recv(1)) == (b"a", b"")


def test_no_connection_slips_into_a_child_while_other_threads_make_them():
    with listen("127.0.0.1") as listener:
        with child() as before:
            stop = threading.Event()

        def churn():
            while not stop.is_set():
                with connect(listener.getsockname(), 60):
                    listener.accept()[0].close()

        thread = threading.Thread(target=churn)
        thread.start()
        try:
            for _ in range(30):
                with child() as held:
                    assert sum(n.startswith("socket:") for n in held) <= sum(n.startswith("socket:") for n in before)
        finally:
            stop.set()
            thread.join()


def test_accept_ends_at_a_shutdown_a_timeout_and_a_close():
    with listen("127.0.0.1") as listener:
        listener.settimeout(0.01)
        with pytest.raises(TimeoutError):
            listener.accept()
        listener.settimeout(None)
        threading.Timer(0.05, listener.shutdown, [socket.SHUT_RDWR]).start()
        with pytest.raises(OSError, match="Invalid argument"):
            listener.accept()
    with pytest.raises(OSError, match="Bad file descriptor"):
        listener.accept()


def test_a_child_neither_holds_a_lock_nor_takes_it_from_its_parent(tmp_path):
    path, flags = tmp_path / "lock", os.O_RDWR | os.O_CREAT
    with File(path, flags) as first, File(path, flags) as second:
        assert first.try_lock()
        with child() as held:
            assert str(path) not in held
            assert not second.try_lock(shared=True)
            first.close()
            assert second.try_lock()


def test_a_file_that_a_fork_caught_half_open_is_opened_again(tmp_path, monkeypatch):
    real, opened = os.open, []

    def open_and_fork(*args):
        opened.append(real(*args))
        if len(opened) == 1:
            with child():
                pass
        return opened[-1]

    monkeypatch.setattr(os, "open", open_and_fork)
    with File(tmp_path / "lock", os.O_RDWR | os.O_CREAT) as file:
        assert len(opened) == 2 and file.try_lock()


def test_a_child_does_not_unmap_the_address_of_a_mapping_that_it_lacks():
    mapping = mmap.mmap(-1, 1 << 20)
    keep_from_children(mapping)
    if not (pid := os.fork()):
        # The kernel fills the gap with one of these.
        others = [mmap.mmap(-1, 1 << 20) for _ in range(64)]
        del mapping
        os._exit(sum(other[0] for other in others))
    assert os.waitpid(pid, 0)[1] == 0
