"""Where the event logs are kept, and how one is found and read line by line."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from waypost.elastic.report.entries import entry_in
from waypost.elastic.report.timeline import Timeline
from waypost.errors import CorruptError, NotFoundError, StorageError, UsageError, did_you_mean
from waypost.redaction import without_secrets
from waypost.universal_format.storage import local_path, location_of

EVENTS_FILE = "events.jsonl"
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


def find_log(run: str | None) -> list[Stretch]:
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
    if runs := sorted((found for log in logs for found in _runs_with(root, log)), key=lambda found: found[0]):
        return [stretch for _, stretch in runs]
    for folder in filter(os.path.isdir, folders):
        raise NotFoundError(
            f"{folder} has no {EVENTS_FILE}, and is the root of no job in {jobs_folder()}; "
            "only elastic jobs keep a log, and one that was started with events= is found by that file"
        )
    jobs = [log.parent.name for log in logs]
    hint = did_you_mean(run, jobs) or (f"; the newest job is {jobs[-1]}" if jobs else "")
    raise NotFoundError(f"{run} is no file or folder, and the name or the root of no job in {jobs_folder()}{hint}")


def read_log(stretches: Sequence[Stretch], metric: str = "loss", only_run: int | None = None) -> Timeline:
    """Read all runs into a timeline, or `only_run`, which counts from 1."""
    timeline, runs, preamble = Timeline(metric), 0, 0
    for line in (line for stretch in stretches for line in _lines(stretch)):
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
    for line in _lines(Stretch(log)):
        if b'"started"' in line and (entry := entry_in(line)) is not None and entry.event == "started":
            if began is not None:
                yield began, Stretch(log, start, offset)
            began, start = entry.time if entry.root == root else None, offset
        offset += len(line)
    if began is not None:
        yield began, Stretch(log, start, offset)


def _lines(stretch: Stretch) -> Iterator[bytes]:
    path, offset, stop = stretch
    try:
        with open(path, "rb") as file:
            if offset:  # a pipe cannot seek
                file.seek(offset)
            while (stop is None or offset < stop) and (line := file.readline(_MAX_LINE_BYTES)):
                offset += len(line)
                yield line
    except OSError as error:
        raise StorageError(f"cannot read {path}: {error.strerror}") from None
