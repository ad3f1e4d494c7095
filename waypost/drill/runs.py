"""The drill's folder, and one start of the program in it."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from time import monotonic, sleep

import msgspec

from waypost.checkpoint.levels.node_store import node_stores_here
from waypost.drill import records, subreaper
from waypost.drill.folder import LIVE, OPENED, REDIRECTED, SUBREAPER_NAME, VARIABLE
from waypost.drill.records import RankRecord, RestoreRecord, RunOrders
from waypost.errors import DeadlineError, UsageError
from waypost.universal_format.storage import LocalStorage

_POLL_SECONDS = 0.05
_OUTPUT_FILE = "output.txt"
_TAIL_BYTES, _TAIL_LINES = 16 << 10, 40
# The workers of a Ray that is already running would know nothing of the drill.
_ENVIRONMENT = {"PYTHONUNBUFFERED": "1", "RAY_ADDRESS": "local"}

# One checkpoint, as each rank recorded it.
RecordedCheckpoint = list[RankRecord]


@dataclass(frozen=True)
class ProgramRun:
    """What one start of the program did."""

    folder: Path
    # The checkpoints that every rank has passed.
    points: list[RecordedCheckpoint]
    restores: list[RestoreRecord]
    # The exit status; None if the drill killed the program.
    status: int | None
    timed_out: bool
    # Whether several programs, or ranks that are no group, each counted checkpoints of their own.
    is_mixed: bool

    def output(self) -> list[str]:
        """The last lines that the program printed."""
        with open(self.folder / _OUTPUT_FILE, "rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
            return file.read().decode(errors="replace").splitlines()[-_TAIL_LINES:]


class ScratchFolder:
    """The drill's folder. Every run finds the same paths in it, since a program may keep them in its state."""

    def __init__(self, parent: str | None, keep_files: bool) -> None:
        try:
            self.folder = Path(os.path.realpath(tempfile.mkdtemp(prefix="waypost-drill-", dir=parent)))
        except OSError as error:
            raise UsageError(f"cannot make a folder in {parent}: {error.strerror}; give another --scratch") from None
        self._keep_files = keep_files
        for name in (REDIRECTED, OPENED, LIVE):
            (self.folder / name).mkdir()

    def close(self) -> None:
        with suppress(OSError):
            self.clear()
        if not self._keep_files:
            shutil.rmtree(self.folder, ignore_errors=True)

    def read_a_real_root(self) -> bool:
        """Whether the program has, since the last call, opened a location that only later was redirected."""
        opened = list((self.folder / OPENED).iterdir())
        for file in opened:
            file.unlink()
        return any((self.folder / REDIRECTED / file.name).exists() for file in opened)

    def clear(self) -> None:
        """Empty the stand-in roots and node memory, so that the next run starts from nothing."""
        live = self.folder / LIVE
        for name in os.listdir(self.folder / REDIRECTED):
            # With no room in the drill's folder, staging buffers go to the temporary one.
            for node_store in node_stores_here(str(live / "memory"), None, LocalStorage(str(live / name))):
                for lease, _ in node_store.orphans(lambda _: True):
                    lease.remove()
        shutil.rmtree(live, ignore_errors=True)
        live.mkdir()

    def drop_copies(self, run: ProgramRun) -> None:
        if not self._keep_files:
            shutil.rmtree(run.folder / records.COPIES, ignore_errors=True)

    def run(self, command: Sequence[str], orders: RunOrders) -> ProgramRun:
        """Run the program until it ends, reaches its last checkpoint on all ranks, or goes `timeout` without one."""
        folder = self.folder / orders.run
        shutil.rmtree(folder, ignore_errors=True)
        for name in (records.SEEN, records.RESTORED):
            (folder / name).mkdir(parents=True)
        (self.folder / records.ORDERS_FILE).write_bytes(msgspec.json.encode(orders))
        seen: dict[Path, RankRecord] = {}
        with self._started(command, folder) as process:
            deadline = monotonic() + orders.timeout
            while True:
                sleep(_POLL_SECONDS)
                # Before the records are read, so that none of an ended program's is missed.
                status = process.poll()
                for path in set((folder / records.SEEN).glob("*.json")) - seen.keys():
                    seen[path] = msgspec.json.decode(path.read_bytes(), type=RankRecord)
                    deadline = monotonic() + orders.timeout
                points, is_mixed = _points(list(seen.values()))
                has_arrived = bool(points) and points[-1][0].counted >= orders.stop_after
                timed_out = status is None and not has_arrived and monotonic() > deadline
                if status is not None or has_arrived or is_mixed or timed_out:
                    break
        files = sorted((folder / records.RESTORED).glob("*.json"))
        restores = [msgspec.json.decode(path.read_bytes(), type=RestoreRecord) for path in files]
        return ProgramRun(folder, points, restores, status, timed_out, is_mixed)

    @contextmanager
    def _started(self, command: Sequence[str], folder: Path) -> Iterator["subprocess.Popen[bytes]"]:
        with open(folder / _OUTPUT_FILE, "wb") as output:
            process = subprocess.Popen(
                [sys.executable, "-I", "-S", subreaper.__file__, SUBREAPER_NAME, str(self.folder), *command],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=os.environ | _ENVIRONMENT | {VARIABLE: str(self.folder)},
                start_new_session=True,
            )
        try:
            yield process
        finally:
            assert process.stdin is not None
            process.stdin.close()
            try:
                process.wait(subreaper.KILL_SECONDS - 1)
            except subprocess.TimeoutExpired:
                raise DeadlineError("a process of the command outlasts SIGKILL; look for a dead mount") from None


def _points(seen: list[RankRecord]) -> tuple[list[RecordedCheckpoint], bool]:
    """The checkpoints that all ranks have passed, and whether the records are of more than one program."""
    places = {(record.number, record.rank): record for record in seen}
    if len(places) < len(seen) or len({(record.root, record.ranks) for record in seen}) > 1:
        return [], True
    points: list[RecordedCheckpoint] = []
    while seen and all((len(points) + 1, rank) in places for rank in range(seen[0].ranks)):
        points.append([places[len(points) + 1, rank] for rank in range(seen[0].ranks)])
    return points, False
