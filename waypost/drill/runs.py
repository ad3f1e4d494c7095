"""One run of the program in the drill's folder, and where two runs differ, in what was saved or in what was not."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from time import monotonic, sleep
from typing import Any, NamedTuple

import msgspec

from waypost.checkpoint.levels.node_store import node_stores_here
from waypost.drill import records, subreaper
from waypost.drill.folder import LIVE, OPENED, REDIRECTED, SUBREAPER_NAME, VARIABLE
from waypost.drill.records import RankRecord, RestoreRecord, RunOrders, Variable
from waypost.errors import DeadlineError, UsageError
from waypost.reshard.diff import Difference, Tolerance, compare_tensors
from waypost.reshard.files.native_tensors import NativeTensor
from waypost.universal_format.manifest import GROUPS_KEY, TensorEntry
from waypost.universal_format.reader import RankView, ShardedReader
from waypost.universal_format.storage import LocalStorage
from waypost.universal_format.values import TAG

_POLL_SECONDS = 0.05
_OUTPUT_FILE = "output.txt"
_TAIL_BYTES, _TAIL_LINES = 16 << 10, 40
# The workers of a Ray that is already running would know nothing of the drill.
_ENVIRONMENT = {"PYTHONUNBUFFERED": "1", "RAY_ADDRESS": "local"}
# The tags of encoded values that are stored as (key, value) pairs.
_WITH_PAIRS = ("dict", "ordered_dict", "counter", "namespace", "simple_namespace")

# One checkpoint, as each rank recorded it. Variables of this type are called `point`.
RecordedCheckpoint = list[RankRecord]


@dataclass(frozen=True)
class ProgramRun:
    """What one start of the program did."""

    folder: Path
    points: list[RecordedCheckpoint]  # the checkpoints that every rank has passed
    restores: list[RestoreRecord]
    status: int | None  # the exit status; None if the drill killed the program
    timed_out: bool
    is_mixed: bool  # whether several programs, or ranks that are no group, each counted checkpoints of their own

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
                for lock, _ in node_store.orphans(lambda _: True):
                    lock.remove()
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


class SavedDifference(NamedTuple):
    """An entry that differs between the two runs' checkpoints, and how."""

    name: str
    rank: int | None  # None for what the ranks share
    what: str


class UnsavedDifference(NamedTuple):
    """A variable outside the state that differs between the two runs."""

    rank: int
    variable: Variable
    is_missing: bool = False  # whether the restarted run lacks the variable

    @property
    def key(self) -> tuple[int, str, str]:
        return self.rank, self.variable.where, self.variable.name


@dataclass
class Differences:
    """All that differs between two runs at one checkpoint."""

    step: int | None
    # Plain values come first: a counter or a learning rate says more than the weights that follow from it.
    saved: list[SavedDifference] = field(default_factory=list)
    unsaved: list[UnsavedDifference] = field(default_factory=list)
    # The global generators that differ. Many programs leave an unused one unseeded, so these alone decide nothing.
    generators: list[str] = field(default_factory=list)
    names: set[str] = field(default_factory=set)  # the entries that were compared
    variables: set[tuple[int, str, str]] = field(default_factory=set)  # the variables that were compared


@dataclass(frozen=True)
class Comparer:
    ignore: Sequence[str]
    tolerance: Tolerance | None

    def compare(self, first: RecordedCheckpoint, second: RecordedCheckpoint) -> Differences:
        """Compare two checkpoints of the same number of ranks. The result lists the variables of the second."""
        diff = Differences(first[0].step)
        ours, theirs = (ShardedReader(LocalStorage(point[0].copy), "") for point in (first, second))
        per_rank = {*ours.manifest.per_rank, *theirs.manifest.per_rank}
        values: list[SavedDifference] = []
        for rank, (one, other) in enumerate(zip(first, second, strict=True)):
            sides = (ours, ours.view(rank)), (theirs, theirs.view(rank))
            for name in sides[0][1].entries | sides[1][1].entries:
                if (not rank or name in per_rank) and not self._ignores(name):
                    diff.names.add(name)
                    found = values if name in sides[0][1].values else diff.saved
                    whose = rank if name in per_rank and len(first) > 1 else None
                    found += (SavedDifference(part, whose, what) for part, what in self._compare_entry(name, *sides))
            before, after = (reader.index_of_rank(rank).generators for reader in (ours, theirs))
            diff.generators += [kind for kind in before if before[kind] != after.get(kind)]
            known = {UnsavedDifference(rank, variable).key: variable for variable in one.variables}
            # A variable that only a run from the start has, such as the last evaluation's result, is not state.
            for variable in other.variables:
                unsaved = UnsavedDifference(rank, variable)
                if variable.role != "loader" and unsaved.key in known and not self._leaves_out(variable):
                    diff.variables.add(unsaved.key)
                    diff.unsaved += [] if self.are_equal(known[unsaved.key], variable) else [unsaved]
        diff.saved[:0], diff.generators = values, sorted(set(diff.generators))
        return diff

    def vanished(
        self, at_kill: RecordedCheckpoint, straight: RecordedCheckpoint, resumed: RecordedCheckpoint
    ) -> list[UnsavedDifference]:
        """The variables that the straight run made before the kill and has changed since, and the resumed run lacks.

        An example is an average that starts at a certain step. A variable that is merely left over does not change.
        """
        found = []
        for before, one, other in zip(at_kill, straight, resumed, strict=True):
            earlier = {(variable.where, variable.name): variable for variable in before.variables}
            places = {(variable.where, variable.name) for variable in other.variables}
            for variable in one.variables:
                place = variable.where, variable.name
                has_changed = earlier.get(place, variable).digest != variable.digest
                if not has_changed or place in places or self._leaves_out(variable):
                    continue
                # An object with two names is listed under the first, which the resumed run may lack.
                if not any(self.are_equal(variable, twin) for twin in other.variables):
                    found.append(UnsavedDifference(one.rank, variable, is_missing=True))
        return found

    def are_equal(self, first: Variable, second: Variable) -> bool:
        if first.digest == second.digest:
            return True
        if not (self.tolerance and first.sums and second.sums) or first.exact_digest != second.exact_digest:
            return False
        # If all elements are within the tolerance then so are their sums, so no variable is blamed wrongly.
        limit = self.tolerance.absolute * second.sums[0] + self.tolerance.relative * second.sums[2]
        return all(abs(one - other) <= limit for one, other in zip(first.sums, second.sums, strict=True))

    def _leaves_out(self, variable: Variable) -> bool:
        return any(map(self._ignores, filter(None, (variable.name, variable.within))))

    def _ignores(self, name: str) -> bool:
        return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}/*") for pattern in self.ignore)

    def _compare_entry(self, name: str, *sides: tuple[ShardedReader, RankView]) -> Iterator[tuple[str, str]]:
        entries = [view.entries.get(name) for _, view in sides]
        if None in entries:
            yield name, f"only the {'second' if entries[0] is None else 'first'} run has it"
        elif type(entries[0]) is not type(entries[1]):
            yield name, "it is a tensor in one run only"
        elif isinstance(entries[0], TensorEntry):
            first, second = (NativeTensor(reader, view, name) for reader, view in sides)
            if isinstance(outcome := compare_tensors(name, first, second, self.tolerance), Difference):
                yield name, outcome.what
        else:
            yield from self._compare_values(name, sides[0][1].values[name], sides[1][1].values[name])

    def _compare_values(self, name: str, first: Any, second: Any) -> Iterator[tuple[str, str]]:
        name = re.sub(rf"/{GROUPS_KEY}/(\d+)-[0-9a-f]+/options$", rf"/{GROUPS_KEY}/\1", name)
        if first == second or self._ignores(name):
            return
        first, second = _unwrapped(first), _unwrapped(second)
        if isinstance(first, dict) and isinstance(second, dict):
            for key in first | second:
                yield from self._compare_values(f"{name}/{key}", first.get(key, "nothing"), second.get(key, "nothing"))
        elif not self._are_close(first, second):
            yield name, f"{str(first)[:100]} and {str(second)[:100]}"

    def _are_close(self, first: Any, second: Any) -> bool:
        first, second = _unwrapped(first), _unwrapped(second)
        if self.tolerance and isinstance(first, float) and isinstance(second, float):
            return abs(first - second) <= self.tolerance.absolute + self.tolerance.relative * abs(second)
        if isinstance(first, list) and isinstance(second, list):
            return len(first) == len(second) and all(map(self._are_close, first, second))
        if isinstance(first, dict) and isinstance(second, dict):
            return first.keys() == second.keys() and all(self._are_close(first[key], second[key]) for key in first)
        return bool(first == second)


def _unwrapped(encoded: Any) -> Any:
    if not isinstance(encoded, dict) or TAG not in encoded:
        return encoded
    return {str(key): item for key, item in encoded["v"]} if encoded[TAG] in _WITH_PAIRS else encoded["v"]
