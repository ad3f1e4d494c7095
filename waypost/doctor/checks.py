"""Runs the doctor's checks in order. A check that fails or hangs counts as a problem, and the others still run."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from waypost.checkpoint.stray_roots import check_is_new
from waypost.doctor import capacity
from waypost.doctor.findings import CheckResult, PlannedJob, size
from waypost.doctor.store import PREFIX, Speed, StoreProbe, check_grace
from waypost.errors import StorageError, UsageError, WaypostError, some_of
from waypost.runtime.deadlines import blocking_call, supervise
from waypost.runtime.memory import headroom
from waypost.universal_format.manifest import MANIFEST_FILE
from waypost.universal_format.run_listing import RunListing, read_run
from waypost.universal_format.storage import LocalStorage, Storage, open_storage

_LEAST_SAMPLE_BYTES = 1 << 20
_FIX_STORE = "check the location, the credentials, and that this user may list, read and write there"
_FIX_PROTOCOL = "check the URL's protocol, and install the fsspec package that serves it"
_FIX_FOLDER = "check that it is mounted, and that this user may write there"


def examine(job: PlannedJob, sample_bytes: int, timeout: float) -> dict[str, Any]:
    """Run every check, and return the object that `--json` prints."""
    if job.root is None and (job.grace is not None or job.keep is not None or job.single_writer):
        raise UsageError("--grace, --keep and --single-writer are about a root; give one")
    return _Doctor(job, sample_bytes, timeout).report()


class _Doctor:
    """One run of the checks, with what the earlier ones have learned about the root."""

    def __init__(self, job: PlannedJob, sample_bytes: int, timeout: float) -> None:
        self._job, self._sample_bytes, self._timeout = job, sample_bytes, timeout
        self._findings: list[CheckResult] = []
        self._run: RunListing | None = None
        self._speeds: dict[str, Speed] = {}

    def report(self) -> dict[str, Any]:
        root = self._open()
        is_readable = root is not None and self._run_check("root", _FIX_STORE, partial(self._check_root, root))
        job = self._job
        if job.grace is not None and job.nbytes is None and is_readable:
            raise UsageError("--grace needs --size, since the root has no checkpoint to take the size from")
        self._run_check("shared memory", _FIX_FOLDER, partial(capacity.check_memory, job, root))
        if (folder := job.local_dir) is not None:
            is_usable = self._run_check(
                "local disk", _FIX_FOLDER, partial(capacity.check_local_disk, job, folder, root)
            )
            if is_usable:
                self._probe(open_storage(folder), "local disk", _FIX_FOLDER)
        if root is not None and self._run is not None:
            if isinstance(root, LocalStorage):
                self._run_check("disk space", _FIX_FOLDER, partial(capacity.check_root_disk, job, root.url, self._run))
            self._probe(root, "store", _FIX_STORE)
        elif job.root is None:
            self._findings.append(CheckResult("root", "skipped", "no store was checked", "give the run's root"))
        speed, local = self._speeds.get("store"), self._speeds.get("local disk")
        if job.nbytes is None:
            message = "room was not held against the size of a checkpoint"
            self._findings.append(CheckResult("size", "skipped", message, "give --size, such as 80GB"))
        if job.grace is not None:
            self._findings.append(check_grace(job.grace, job.share or 0, job.nodes, speed, local))
        return {
            "ok": all(found.status != "problem" for found in self._findings),
            "root": root and root.url,
            "nbytes": job.nbytes,
            "speed": speed and speed._asdict(),
            "save_seconds": speed.save_seconds(job.share) if speed and job.share else None,
            "findings": [found._asdict() for found in self._findings],
        }

    def _open(self) -> Storage | None:
        try:
            return None if self._job.root is None else open_storage(self._job.root)
        except StorageError as error:
            self._findings.append(CheckResult("root", "problem", str(error), _FIX_PROTOCOL))
            return None

    def _run_check(self, check: str, fix: str, find: Callable[[], Iterable[CheckResult]]) -> bool:
        """Run one check under the timeout and record its findings. Returns whether it found no problem."""
        try:
            found = supervise(lambda: list(find()), self._timeout)
        except UsageError:
            raise
        except (WaypostError, OSError) as error:
            found = [CheckResult(check, "problem", str(error), fix)]
        self._findings += found
        return all(one.status != "problem" for one in found)

    def _check_root(self, root: Storage) -> Iterable[CheckResult]:
        """Read the run at `root`, and take the checkpoint size from it if none was given."""
        if root.exists(MANIFEST_FILE):
            raise UsageError(f"{root.url} is a single checkpoint; give its run's root")
        if root.url.startswith("memory://"):
            yield CheckResult("root", "problem", f"{root.url} ends with its process", "use a disk or an object store")
        run = read_run(root)
        if run.checkpoints:
            newest = run.checkpoints[-1]
            self._job = replace(self._job, nbytes=self._job.nbytes or newest.nbytes or None)
            has = f"{len(run.checkpoints)} checkpoint(s), the newest of step {newest.step} and {size(newest.nbytes)}"
        else:
            check_is_new(root)
            has = "no checkpoint yet"
        self._run = run
        if run.damage:
            yield CheckResult(
                "root", "problem", some_of(run.damage, 2), "see what is whole with `waypost verify --all`"
            )
        else:
            yield CheckResult("root", "ok", f"{root.url} has {has}")
        if left := [name for name in root.list("") if name.startswith(PREFIX)]:
            message = f"{some_of(left)} is left of a doctor that was killed, or is in use by one"
            yield CheckResult("root", "warning", message, "delete it once no doctor runs")

    def _probe(self, storage: Storage, check: str, fix: str) -> None:
        """Test the commit protocol (of the store only) and the speed, and delete what that wrote."""
        if isinstance(storage, LocalStorage):
            # Probe the nearest existing folder: a root made here would have to be removed, perhaps under a new job.
            storage = LocalStorage(supervise(partial(_nearest, storage.url), self._timeout))
        probe = StoreProbe(storage)
        try:
            if check == "store":
                self._run_check(check, fix, partial(probe.protocol, self._job.single_writer))
            if probe.wrote or check != "store":
                self._run_check(f"{check} speed", fix, partial(self._check_speed, probe, storage, check))
        finally:
            try:
                supervise(probe.remove, self._timeout)
            except WaypostError as error:
                if probe.wrote:
                    message = f"retention could not free space, and {probe.url} is left behind: {error}"
                    self._findings.append(CheckResult("deleting", "problem", message, "allow deletes, and remove it"))

    def _check_speed(self, probe: StoreProbe, storage: Storage, check: str) -> Iterable[CheckResult]:
        nbytes = min(self._sample_bytes, max(self._job.share or self._sample_bytes, _LEAST_SAMPLE_BYTES))
        # A job may be running, so the sample takes at most a tenth of the spare disk space and memory.
        with blocking_call(f"looking at {storage.url}"):
            free = capacity.free_bytes(storage.url) if isinstance(storage, LocalStorage) else None
        spare = [] if free is None else [free - (self._job.nbytes or 0) if self._has_job(check) else free]
        spare += [left[0]] if (left := headroom()) else []
        if (most := min([nbytes, *(count // 10 for count in spare)])) < min(nbytes, _LEAST_SAMPLE_BYTES):
            yield CheckResult(
                f"{check} speed", "skipped", "there is no room to spare for a sample", "free disk or memory"
            )
            return
        self._speeds[check] = speed = probe.speed(most)
        yield CheckResult(f"{check} speed", "ok", str(speed))

    def _has_job(self, check: str) -> bool:
        return check == "store" and self._run is not None and self._run.slot > 0


def _nearest(folder: str) -> str:
    with blocking_call(f"looking at {folder}"):
        return capacity.nearest_folder(folder)
