"""Start the ranks of one job as processes on loopback, and gather what they report."""

import os
import select
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass, field

import msgspec

from waypost.errors import DeadlineError, PeerError

SILENCE_SECONDS = 300


class Job(msgspec.Struct, frozen=True):
    world_size: int
    steps: int
    save_every: int
    root: str | None = None  # without one, nothing is saved or restored
    staging_dir: str = ""  # node memory, which outlives the ranks
    kill_at: int | None = None  # the step whose save the job does not survive


class Launch(msgspec.Struct, frozen=True):
    """A rank's command line."""

    job: Job
    rank: int
    port: int
    listener_fd: int | None
    events_fd: int


class Restored(msgspec.Struct, frozen=True, tag=True):
    step: int
    level: str | None
    summary: str


class Trained(msgspec.Struct, frozen=True, tag=True):
    step: int
    loss: float


class Saved(msgspec.Struct, frozen=True, tag=True):
    step: int
    stall_seconds: float


class Committed(msgspec.Struct, frozen=True, tag=True):
    step: int
    url: str


class Held(msgspec.Struct, frozen=True, tag=True):
    """The save of step `kill_at` has written its data, and is held short of its manifest."""

    folder: str


Event = Restored | Trained | Saved | Committed | Held


@dataclass
class History:
    """What a job did."""

    restored: Restored | None = None
    losses: dict[int, float] = field(default_factory=dict)
    stall_seconds: dict[int, float] = field(default_factory=dict)  # of the slowest rank
    committed: dict[int, str] = field(default_factory=dict)
    killed_writing: str | None = None

    def add(self, event: Event) -> None:
        match event:
            case Restored():
                self.restored = event
            case Trained():
                self.losses[event.step] = event.loss
            case Saved():
                self.stall_seconds[event.step] = max(event.stall_seconds, self.stall_seconds.get(event.step, 0.0))
            case Committed():
                self.committed[event.step] = event.url
            case Held():
                self.killed_writing = event.folder


def run_job(job: Job) -> History:
    """Run until the ranks finish, or until a save is held; then they get SIGKILL."""
    ranks: list[subprocess.Popen[bytes]] = []
    with ExitStack() as stack:
        reading, writing = os.pipe()
        stack.callback(os.close, reading)
        stack.callback(_kill, ranks)
        # Given only an address, torch's store would listen on every interface.
        with open(writing, "wb"), socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
            for rank in range(job.world_size):
                ranks.append(_start(Launch(job, rank, port, listener.fileno() if rank == 0 else None, writing)))
        return _watch(ranks, reading)


def _start(launch: Launch) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        # -P: a `random.py` in the user's folder must not shadow anything.
        [sys.executable, "-P", "-m", "waypost.demo.worker", msgspec.json.encode(launch)],
        stdin=subprocess.PIPE,  # a rank leaves when this closes, so none outlives us
        pass_fds=[fd for fd in (launch.listener_fd, launch.events_fd) if fd is not None],
        process_group=0,  # Ctrl-C is for us alone
        env={
            **os.environ,
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            "PYTHONPATH": os.pathsep.join(sys.path),
        },
    )


def _watch(ranks: list[subprocess.Popen[bytes]], events_fd: int) -> History:
    history, unread, heard = History(), b"", time.monotonic()
    decoder = msgspec.json.Decoder(Event)
    while history.killed_writing is None:
        codes = [process.poll() for process in ranks]
        for rank, code in enumerate(codes):
            if code:
                raise PeerError(f"rank {rank} of the demo ended with status {code}; see its output above")
        if select.select([events_fd], [], [], 0.1)[0] and (chunk := os.read(events_fd, 1 << 16)):
            *lines, unread = (unread + chunk).split(b"\n")
            for line in lines:
                history.add(decoder.decode(line))
            heard = time.monotonic()
        elif None not in codes:
            break
        elif time.monotonic() - heard > SILENCE_SECONDS:
            raise DeadlineError(f"the demo's ranks were silent for {SILENCE_SECONDS} s; is the machine overloaded?")
    return history


def _kill(ranks: list[subprocess.Popen[bytes]]) -> None:
    for process in ranks:
        process.kill()
    for process in ranks:
        process.communicate()
