"""A real process on a real control server."""

import os
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

from waypost.elastic.controller.events import Heard, Lost
from waypost.elastic.driver.servers import ControlServer
from waypost.elastic.protocol.messages import Note

WORKER = """
import os, signal, subprocess, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
from waypost.elastic.protocol.config import WorkerConfig
from waypost.elastic.driver import lifeline
from waypost.elastic.protocol.messages import Note
from waypost.elastic.protocol.config import JobPolicy
from waypost.elastic.worker.controller_client import ControllerClient

port, mode, kernel = sys.argv[1:]
if kernel == "old":
    lifeline._SYS_CLOSE_RANGE = 99999
job = WorkerConfig(JobPolicy(1, 1, mode=mode), b"", ("127.0.0.1", int(port)), b"secret", [], 1, 0, 0, False, None, {})
lifeline.tie_to_driver(job, 7)
link = ControllerClient(job, 7, "node", "127.0.0.1")
# This keeps the line open after the worker's death, as the kernel does while it frees the memory.
subprocess.Popen(["cat"], pass_fds=[link._socket.fileno()])
# As a loader's worker does, this one gets a copy of every descriptor.
if not os.fork():
    sys.stdin.read()
    os._exit(0)
link.send(Note("ready", {}))
signal.sigtimedwait([signal.SIGUSR1], 600)
for _ in range(20):
    link.send(Note("last words", {"text": "x" * 1000}))
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def server():
    with closing(ControlServer("127.0.0.1", b"secret")) as server:
        yield server


@pytest.fixture
def start(server):
    started = []

    def start(mode="loop", kernel="new"):
        command = [sys.executable, "-c", WORKER, str(server.address[1]), mode, kernel]
        started.append(subprocess.Popen(command, stdin=subprocess.PIPE))
        heard_until(server, Heard(7, Note("ready", {})))
        return started[-1]

    yield start
    for worker in started:
        worker.kill()
        worker.communicate()


def heard_until(server, last):
    events, deadline = [], time.monotonic() + 120
    while last not in events:
        assert time.monotonic() < deadline, events
        events += server.poll(1)[0]
    return events


def sockets_of(task):
    return {found for path in Path(task, "fd").iterdir() if (found := os.readlink(path)).startswith("socket:")}


@pytest.mark.parametrize(("mode", "kernel"), [("loop", "new"), ("loop", "old"), ("restart", "new")])
def test_a_death_is_heard_once_though_the_line_stays_open(server, start, mode, kernel):
    start(mode, kernel).kill()
    events = heard_until(server, Lost(7, "its process has ended")) + server.poll(0)[0]
    assert [event for event in events if isinstance(event, Lost)] == events[-1:] and not server.workers


@pytest.mark.parametrize(("mode", "apart"), [("loop", 1), ("restart", 0)])
def test_a_stopped_worker_that_is_dropped_is_killed_whichever_thread_holds_its_lifeline(server, start, mode, apart):
    worker = start(mode)
    common = sockets_of(f"/proc/{worker.pid}")
    own = [held for task in Path(f"/proc/{worker.pid}/task").iterdir() if (held := sockets_of(task)) != common]
    assert [(len(held), held & common) for held in own] == [(1, set())] * apart
    worker.send_signal(signal.SIGSTOP)
    os.waitpid(worker.pid, os.WUNTRACED)
    server.drop(7)
    assert worker.wait(120) == -signal.SIGKILL


def test_what_was_said_before_a_death_comes_first(server, start):
    worker = start()
    worker.send_signal(signal.SIGUSR1)
    worker.wait(120)
    events = heard_until(server, Lost(7, "its process has ended"))
    said = [event.message for event in events[:-1] if isinstance(event.message, Note)]
    assert said == [Note("last words", {"text": "x" * 1000})] * 20


@pytest.mark.parametrize("mode", ["loop", "restart"])
def test_a_running_worker_that_is_dropped_is_killed_and_gets_no_chance_to_save(server, start, mode):
    worker = start(mode)
    # Otherwise it might first exit by itself, for the end of its other connection.
    channel = server._channels.pop(7)
    server.drop(7)
    assert worker.wait(120) == -signal.SIGKILL
    server._channels[7] = channel
