"""The one measure for every system: workers note their steps and faults in a file, which the benchmark follows."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from math import inf
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec
import psutil

BETWEEN, MID_STEP, FREEZE = "between steps", "mid-step", "freeze"
SPARE = "spare"
WORKERS, SAVE_EVERY, ROUND_STEPS = 3, 10, 10
REPLICA_SIZE = 2
PATIENCE_SECONDS = 300
LOOPBACK = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "AWS_EC2_METADATA_DISABLED": "true",
    "GLOO_SOCKET_IFNAME": "lo",
}

T = TypeVar("T")


class Mark(msgspec.Struct, frozen=True, array_like=True):
    """A step that a worker has applied, or a fault. Times are on the monotonic clock, which all processes share."""

    is_fault: bool
    done: int
    rank: int
    world_size: int
    pid: int
    began: float
    time: float


class Probe:
    """A worker's end. Call `begin`, `midway` between forward and backward, `applied`, and `between` after any save."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._trace = os.open(folder / "trace", os.O_WRONLY | os.O_APPEND)

    def begin(self, done: int, rank: int, world_size: int) -> None:
        self._done, self._rank, self._world_size, self._began = done, rank, world_size, time.monotonic()

    def midway(self) -> None:
        self._fail_if_ordered(MID_STEP, signal.SIGKILL)

    def applied(self, done: int, world_size: int) -> None:
        self._done, self._world_size = done, world_size
        self._mark(is_fault=False)

    def between(self) -> None:
        self._fail_if_ordered(BETWEEN, signal.SIGKILL)
        self._fail_if_ordered(FREEZE, signal.SIGSTOP)

    def await_turn(self) -> None:
        while self._done >= ROUND_STEPS * len(list(self._folder.glob("round-*"))):
            time.sleep(0.01)

    def await_call(self) -> None:
        """Be a spare, until the benchmark removes the file that says so."""
        (self._folder / SPARE).touch()
        while (self._folder / SPARE).exists():
            time.sleep(0.002)

    def _fail_if_ordered(self, fault: str, number: signal.Signals) -> None:
        # Halfway between two checkpoints, which is the average case for those who go back to one.
        if self._rank == WORKERS - 1 and self._done % SAVE_EVERY == SAVE_EVERY // 2:
            with suppress(FileNotFoundError):
                (self._folder / fault).unlink()
                self._mark(is_fault=True)
                os.kill(os.getpid(), number)

    def _mark(self, is_fault: bool) -> None:
        mark = Mark(is_fault, self._done, self._rank, self._world_size, os.getpid(), self._began, time.monotonic())
        os.write(self._trace, msgspec.json.encode(mark) + b"\n")


class Recovery(NamedTuple):
    seconds: float
    steps_lost: int


class Running:
    """One of `elastic_programs`, which trains until the block ends. It has that many `workers` when it is whole."""

    def __init__(self, program: str, folder: Path, workers: int = WORKERS, **environment: str) -> None:
        self.program, self.folder, self.workers = program, folder, workers
        self.marks: list[Mark] = []
        folder.mkdir()
        self._trace = open(folder / "trace", "a+b")  # noqa: SIM115
        with open(folder / "output", "wb") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "scripts.benchmarks.elastic_programs", program, folder],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                env=os.environ | {"RAY_TMPDIR": str(folder)} | environment,
            )

    def __enter__(self) -> "Running":
        return self

    def __exit__(self, *_: object) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self.signal(signal.SIGKILL) and time.monotonic() < deadline:
            time.sleep(0.05)
        self._process.wait()
        self._trace.close()

    def signal(self, number: signal.Signals) -> int:
        """Send it to every live process of the program, and count them."""
        count = 0
        # torchrun starts its ranks in sessions of their own, and Ray's orphans have lost their parent.
        with suppress(psutil.Error):
            children = psutil.Process(self._process.pid).children(recursive=True)
            for process in {*children, *filter(self._is_in_session, psutil.process_iter())}:
                with suppress(psutil.Error):
                    count += process.status() != psutil.STATUS_ZOMBIE
                    process.send_signal(number)
        return count

    def until(self, find: Callable[[], T | None]) -> T:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            self.marks += [msgspec.json.decode(line, type=Mark) for line in self._whole_lines()]
            if found := find():
                return found
            ended = psutil.Process(self._process.pid).status() == psutil.STATUS_ZOMBIE
            if ended or time.monotonic() > deadline:
                output = (self.folder / "output").read_text(errors="replace")[-4000:]
                raise SystemExit(f"{self.program} has {'ended' if ended else 'stalled'}:\n{output}")
            time.sleep(0.1)

    def steps(self, since: float, world_size: int | None = None) -> list[Mark]:
        found = [m for m in self.marks if not m.is_fault and m.time > since and world_size in (None, m.world_size)]
        return sorted(found, key=lambda mark: mark.time)

    def settle(self, world_size: int) -> None:
        """Wait until that many workers have trained together for a while, and have a checkpoint if they save."""
        since = time.monotonic()
        self.until(lambda: len(self.steps(since, world_size)) >= 2 * SAVE_EVERY * world_size)

    def recover_from(self, fault: str, limit: float = inf) -> Recovery:
        """From the signal to the first step that is applied without the victim; infinite if `limit` passes first."""
        self.settle(self.workers)
        known = len(self.marks)
        (self.folder / fault).touch()
        [hit] = self.until(lambda: [mark for mark in self.marks[known:] if mark.is_fault])

        def recovery() -> Recovery | None:
            for mark in self.steps(hit.time):
                # The others may still be finishing the last step that the victim had a part in.
                if mark.done != hit.done or mark.began > hit.time:
                    return Recovery(mark.time - hit.time, hit.done - (mark.done - 1))
            return Recovery(inf, 0) if time.monotonic() - hit.time > limit else None

        return self.until(recovery)

    def time_until_whole(self) -> float:
        """From the last fault to the first step of all the workers that began after it."""
        hit = [mark for mark in self.marks if mark.is_fault][-1]
        first, *_ = self.until(
            lambda: [mark for mark in self.steps(hit.time, self.workers) if mark.done > hit.done + 1]
        )
        return first.time - hit.time

    def run_until(self, moment: float) -> None:
        self.until(lambda: time.monotonic() >= moment)

    def kill_rank(self, rank: int) -> None:
        """Wherever it is, as soon as all the workers are training."""
        since = time.monotonic()
        marks = self.until(lambda: [mark for mark in self.steps(since, self.workers) if mark.rank == rank])
        os.kill(marks[-1].pid, signal.SIGKILL)

    def _whole_lines(self) -> list[bytes]:
        *lines, rest = self._trace.read().split(b"\n")
        self._trace.seek(-len(rest), os.SEEK_CUR)
        return lines

    def _is_in_session(self, process: psutil.Process) -> bool:
        with suppress(OSError):
            return os.getsid(process.pid) == self._process.pid
        return False
