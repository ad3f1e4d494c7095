"""Where the event logs are kept, and how one is found and read line by line."""

import io
import logging
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

from waypost.elastic.report.entries import entry_in
from waypost.elastic.report.timeline import Timeline
from waypost.errors import CorruptError, NotFoundError, StorageError, UsageError, WaypostError, did_you_mean
from waypost.redaction import without_secrets
from waypost.runtime.deadlines import in_parallel, supervise
from waypost.universal_format.storage import Storage, local_path, location_of, open_storage

# A job's log is a file in its folder. A root has a folder with a copy of each run's, in numbered parts.
EVENTS_FILE, EVENTS_FOLDER = "events.jsonl", "events"
_STORE_SECONDS, _PARTS_AT_ONCE = 60.0, 32
_MAX_LINE_BYTES = 32 << 20
# A file with no event this early is something else, and may be huge.
_MAX_PREAMBLE_BYTES = 1 << 20


def jobs_folder() -> Path:
    if home := os.environ.get("WAYPOST_HOME"):
        return Path(local_path("WAYPOST_HOME", home)).expanduser().absolute() / "jobs"
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser() / "waypost" / "jobs"


def logged_root(root: str | None) -> str | None:
    """The canonical form of a root, by which its jobs are found. It omits a URL's password and query."""
    if root is None:
        return None
    if "://" not in (text := location_of(root)):
        return os.path.realpath(os.path.expanduser(text))
    return without_secrets(text).rstrip("/")


class Stretch(NamedTuple):
    """A byte range of one log that holds whole runs."""

    path: Path
    start: int = 0
    stop: int | None = None

    def lines(self) -> Iterator[bytes]:
        path, offset, stop = self
        try:
            with open(path, "rb") as file:
                if offset:  # a pipe cannot seek
                    file.seek(offset)
                while (stop is None or offset < stop) and (line := file.readline(_MAX_LINE_BYTES)):
                    offset += len(line)
                    yield line
        except OSError as error:
            raise StorageError(f"cannot read {path}: {error.strerror}") from None


class StoredRun(NamedTuple):
    """The copy of one run's log in a root."""

    storage: Storage
    parts: list[str]

    @property
    def path(self) -> str:
        return self.storage.describe(EVENTS_FOLDER)

    def lines(self) -> Iterator[bytes]:
        for first in range(0, len(self.parts), _PARTS_AT_ONCE):
            parts = self.parts[first : first + _PARTS_AT_ONCE]
            reads = [partial(self.storage.read, part, _MAX_LINE_BYTES) for part in parts]
            for data in supervise(partial(in_parallel, reads, self.storage.read_threads), _STORE_SECONDS):
                yield from io.BytesIO(data)


class Fetched(NamedTuple):
    """A log that has come from another machine, in compressed parts that may end anywhere."""

    path: str
    parts: list[bytes]

    @classmethod
    def of(cls, sources: Sequence["Source"]) -> Self:
        packer = zlib.compressobj()
        packed = [packer.compress(line) for source in sources for line in _ended(source.lines())]
        return cls(str(sources[-1].path), [b"".join(packed) + packer.flush()])

    def lines(self) -> Iterator[bytes]:
        rest = b""
        for part in self.parts:
            whole, end, rest = (rest + zlib.decompress(part)).rpartition(b"\n")
            yield from io.BytesIO(whole + end)
        yield from [rest] if rest else ()


Source = Stretch | StoredRun | Fetched


def find_log(run: str | None) -> list[Source]:
    """Find the log for `run`: a file, a folder with one, a job's name, or a root. None is the job that logged last."""
    if run is None:
        if logs := _logs():
            return [Stretch(logs[-1])]
        raise NotFoundError(f"no job has an event log in {jobs_folder()}; give the file that events= named")
    if not run:
        raise UsageError("give a job's name, its folder, its event log or its root")
    if os.path.exists(run) and not os.path.isdir(run):
        return [Stretch(Path(run))]
    folders = [Path(run), *([] if os.sep in run else [jobs_folder() / run])]
    for folder in folders:
        if os.path.exists(folder / EVENTS_FILE):
            return [Stretch(folder / EVENTS_FILE)]
    root, logs = logged_root(run), _logs()
    # By the time of its start. A run's own file, if it is here, has the last events that its copy may lack.
    runs: dict[float, Source] = {began: stretch for log in logs for began, stretch in _runs_with(root, log)}
    try:
        runs = _stored_runs(run, None) | runs
    except WaypostError as error:
        if not runs:
            raise
        logging.getLogger("waypost").warning("only the runs on this machine are shown: %s", error)
    if runs:
        return [runs[began] for began in sorted(runs)]
    for folder in filter(os.path.isdir, folders):
        raise NotFoundError(
            f"{folder} has no {EVENTS_FILE}, and is the root of no job in {jobs_folder()}; only elastic jobs keep a log"
        )
    jobs = [log.parent.name for log in logs]
    hint = did_you_mean(run, jobs) or (f"; the newest job is {jobs[-1]}" if jobs else "")
    raise NotFoundError(f"{run} is no file or folder, and the name or the root of no job in {jobs_folder()}{hint}")


def stored_runs(root: str, job: str) -> list[Source]:
    """The runs of one job whose logs the root has, oldest first."""
    return [stored for _, stored in sorted(_stored_runs(root, job).items())]


def _stored_runs(root: str, job: str | None) -> dict[float, Source]:
    def parts_in(folder: str) -> list[str]:
        names = [name for name in storage.list(folder) if re.fullmatch(r"[0-9]{6,}\.jsonl", name)]
        return [f"{folder}/{name}" for name in sorted(names, key=lambda name: (len(name), name))]

    def every_run() -> list[list[str]]:
        names = [name for name in storage.list(EVENTS_FOLDER) if re.fullmatch(r"[0-9.-]{22}-[0-9a-f]{8}", name)]
        return in_parallel([partial(parts_in, f"{EVENTS_FOLDER}/{name}") for name in names], storage.read_threads)

    storage, runs = open_storage(root), dict[float, Source]()
    for parts in supervise(every_run, _STORE_SECONDS):
        first = entry_in(next(StoredRun(storage, parts[:1]).lines(), b""))
        if first is not None and job in (None, first.job):
            runs[first.time] = StoredRun(storage, parts)
    return runs


def read_log(stretches: Sequence[Source], metric: str = "loss", only_run: int | None = None) -> Timeline:
    """Read all runs into a timeline, or `only_run`, which counts from 1."""
    timeline, runs, preamble = Timeline(metric), 0, 0
    for line in (line for stretch in stretches for line in stretch.lines()):
        if (entry := entry_in(line)) is not None:
            runs += entry.event == "started" or not runs
            if only_run in (None, runs):
                timeline.add(entry)
        elif not runs and (preamble := preamble + len(line)) > _MAX_PREAMBLE_BYTES:
            break
        elif only_run in (None, runs):
            timeline.unreadable += not line.isspace()
    if not runs:
        raise CorruptError(f"{stretches[-1].path} holds no event of an elastic job")
    if not timeline.runs:
        raise NotFoundError(f"the log holds {runs} run(s), so there is no run {only_run}")
    timeline.end()
    return timeline


def _logs() -> list[Path]:
    """The logs of the jobs on this machine, in the order in which they were last written."""
    written = {}
    for log in jobs_folder().glob(f"*/{EVENTS_FILE}"):
        with suppress(FileNotFoundError):  # a job that starts removes old ones
            written[log] = log.stat().st_mtime
    return sorted(written, key=written.__getitem__)


def _runs_with(root: str | None, log: Path) -> Iterator[tuple[float, Stretch]]:
    """The runs in `log` that saved to `root`, each with the time of its start."""
    began, start, offset = None, 0, 0
    for line in Stretch(log).lines():
        if b'"started"' in line and (entry := entry_in(line)) is not None and entry.event == "started":
            if began is not None:
                yield began, Stretch(log, start, offset)
            began, start = entry.time if entry.root == root else None, offset
        offset += len(line)
    if began is not None:
        yield began, Stretch(log, start, offset)


def _ended(lines: Iterator[bytes]) -> Iterator[bytes]:
    """So that a torn last line does not swallow the first of the next run."""
    return (line if line.endswith(b"\n") else line + b"\n" for line in lines)
