"""The doctor's checks, in order. A check that fails or hangs counts as a problem, and the others still run."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from math import ceil
from typing import Any, Literal, NamedTuple

from waypost.checkpoint.levels.node_store import NodeStore, check_user_folder, node_stores_here
from waypost.checkpoint.levels.parity import Redundancy
from waypost.checkpoint.options import DEFAULT_FOLDER
from waypost.checkpoint.reports import DISK, MEMORY
from waypost.checkpoint.stray_roots import check_is_new
from waypost.doctor.store import PREFIX, RACERS, Speed, StoreProbe
from waypost.errors import StorageError, UsageError, WaypostError, some_of
from waypost.runtime.deadlines import blocking_call, supervise
from waypost.runtime.memory import headroom, loader_reserve
from waypost.universal_format.manifest import MANIFEST_FILE
from waypost.universal_format.run_listing import RunListing, read_run
from waypost.universal_format.storage import LocalStorage, Storage, open_storage
from waypost.universal_format.storage.linux import file_system_of

_LEAST_SAMPLE_BYTES = 1 << 20
_FIX_STORE = "check the location, the credentials, and that this user may list, read and write there"
_FIX_PROTOCOL = "check the URL's protocol, and install the fsspec package that serves it"
_FIX_FOLDER = "check that it is mounted, and that this user may write there"
# With a Checkpointer's defaults, snapshots alternate between two buffers, and each of two pending saves holds another.
_MIN_BUFFERS, _MAX_BUFFERS = 2, 4
_LOCAL_COPIES = 3
_REDUNDANCY = Redundancy(4, 1)
_IN_MEMORY = ("tmpfs", "ramfs")
_TORCHRUN_SECONDS = 30


@dataclass(frozen=True, kw_only=True)
class PlannedJob:
    """The options of `waypost doctor` that describe the planned job."""

    root: str | None = None
    nbytes: int | None = None  # the size of one whole checkpoint
    nodes: int = 1
    keep: int | None = None
    grace: float | None = None
    staging_dir: str = DEFAULT_FOLDER
    local_dir: str | None = None
    single_writer: bool = False

    @property
    def share(self) -> int | None:
        """The bytes that one node writes."""
        return None if self.nbytes is None else -(-self.nbytes // self.nodes)


class CheckResult(NamedTuple):
    check: str
    status: Literal["ok", "warning", "problem", "skipped"]
    message: str
    fix: str | None = None  # what to do, unless the status is "ok"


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
        self._run_check("shared memory", _FIX_FOLDER, partial(_check_memory, job, root))
        folder = job.local_dir
        if folder and self._run_check("local disk", _FIX_FOLDER, partial(_check_local_disk, job, folder, root)):
            self._probe(open_storage(folder), "local disk", _FIX_FOLDER)
        if root is not None and self._run is not None:
            if isinstance(root, LocalStorage):
                self._run_check("disk space", _FIX_FOLDER, partial(_check_root_disk, job, root.url, self._run))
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
            fix = "see what is whole with `waypost verify --all`"
            yield CheckResult("root", "problem", some_of(run.damage, 2), fix)
        else:
            yield CheckResult("root", "ok", f"{root.url} has {has}")
        if left := [name for name in root.list("") if name.startswith(PREFIX)]:
            message = f"{some_of(left)} is left of a doctor that was killed, or is in use by one"
            yield CheckResult("root", "warning", message, "delete it once no doctor runs")

    def _probe(self, storage: Storage, check: str, fix: str) -> None:
        """Test the commit protocol (of the store only) and the speed, and delete what that wrote."""
        if isinstance(storage, LocalStorage):
            # Probe the nearest existing folder: a root made here would have to be removed, perhaps under a new job.
            storage = LocalStorage(supervise(partial(_nearest_folder_watched, storage.url), self._timeout))
        probe = StoreProbe(storage)
        try:
            if check == "store":
                self._run_check(check, fix, partial(_check_protocol, probe, self._job.single_writer))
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
            free = _free_bytes(storage.url) if isinstance(storage, LocalStorage) else None
        has_job = check == "store" and self._run is not None and self._run.slot > 0
        spare = [] if free is None else [free - (self._job.nbytes or 0) if has_job else free]
        spare += [left[0]] if (left := headroom()) else []
        if (most := min([nbytes, *(count // 10 for count in spare)])) < min(nbytes, _LEAST_SAMPLE_BYTES):
            message = "there is no room to spare for a sample"
            yield CheckResult(f"{check} speed", "skipped", message, "free disk or memory")
            return
        self._speeds[check] = speed = probe.speed(most)
        rates = f"writes {size(speed.write_bytes_per_second)}/s and reads {size(speed.read_bytes_per_second)}/s"
        latency = f"a small write takes {1000 * speed.call_seconds:.1f} ms"
        yield CheckResult(f"{check} speed", "ok", f"{rates}, on a file of {size(speed.sample_bytes)}; {latency}")


def _nearest_folder_watched(folder: str) -> str:
    with blocking_call(f"looking at {folder}"):
        return _nearest_folder(folder)


def _nearest_folder(path: str) -> str:
    """`path` if it exists, and otherwise its nearest ancestor that does."""
    path = os.path.abspath(os.path.expanduser(path))
    while not os.path.lexists(path):
        path = os.path.dirname(path)
    return path


def _free_bytes(path: str) -> int | None:
    """The free space at `path`, or None if its file system does not say."""
    status = os.statvfs(_nearest_folder(path))
    return status.f_bavail * status.f_frsize if status.f_blocks else None


def _check_memory(job: PlannedJob, root: Storage | None) -> Iterator[CheckResult]:
    with blocking_call(f"looking at {job.staging_dir}"):
        if unusable := _unusable("shared memory", job.staging_dir, "staging_dir"):
            yield unusable
            own = 0
        else:
            # Buffers that this run already has count as room, because its job uses them again.
            own = _bytes_held(node_stores_here(job.staging_dir, None, root), MEMORY) if root else 0
            yield from _check_staging_dir(job, own)
        if (left := headroom()) is None:
            yield CheckResult("memory limit", "skipped", "neither /proc nor the cgroup can be read", "mount /proc")
        else:
            limit = re.sub(r"(\d+) bytes", lambda found: size(int(found[1])), left[1])
            has = f"{size(left[0] + own)} is left of {limit}, for the trainer and its slots"
            fix = "raise the job's memory limit (docker run --memory, sbatch --mem, the pod's limits) or add nodes"
            yield _fits_buffers("memory limit", job, left[0] + own, has, fix)


def _check_local_disk(job: PlannedJob, folder: str, root: Storage | None) -> Iterator[CheckResult]:
    with blocking_call(f"looking at {folder}"):
        if unusable := _unusable("local disk", folder, "local_dir"):
            yield unusable
            return
        node_stores = node_stores_here(job.staging_dir, folder, root) if root else []
        base = os.path.abspath(os.path.expanduser(folder))
        own = _bytes_held([store for store in node_stores if store.base == base], DISK)
        yield from _warn_if_in_memory("local disk", folder, "local_dir")
        yield _fits_copies("local disk", folder, own, job.share, _LOCAL_COPIES, "local_keep")


def _check_root_disk(job: PlannedJob, folder: str, run: RunListing) -> Iterator[CheckResult]:
    # Retention frees the run's present checkpoints, unless they are pinned or there is no `keep`.
    own = sum(found.nbytes for found in run.checkpoints if job.keep and found.folder not in run.pinned)
    with blocking_call(f"looking at {folder}"):
        yield from _warn_if_in_memory("disk space", folder, "the root")
        # One more than `keep`, since the oldest checkpoint is deleted only once the newest is committed.
        found = _fits_copies("disk space", folder, own, job.nbytes, (job.keep or 1) + 1, "keep")
        free = _free_bytes(folder)
    if found.status == "ok" and job.nbytes and free is not None:
        if free < job.nbytes:
            message = f"{folder} has {size(free)} free, and the next save needs {size(job.nbytes)} before any is freed"
            found = CheckResult("disk space", "problem", message, f"free {size(job.nbytes - free)} there")
        elif not job.keep:
            saves = free // job.nbytes
            found = found._replace(message=f"{found.message}; without keep=, it is full after {saves:,} save(s)")
    yield found


def _check_staging_dir(job: PlannedJob, own: int) -> Iterator[CheckResult]:
    folder = job.staging_dir
    if (kind := file_system_of(folder)) not in (*_IN_MEMORY, None):
        message = f"{folder} is on {kind} and not in memory, so snapshots are slow and CUDA cannot pin them"
        yield CheckResult("shared memory", "warning", message, "set staging_dir= to a tmpfs, such as /dev/shm")
    if (free := _free_bytes(folder)) is None:
        yield CheckResult("shared memory", "ok", f"{folder} has no limit of its own")
    else:
        fix = "enlarge it (docker run --shm-size, a pod's emptyDir with medium: Memory) or set staging_dir="
        reserve = loader_reserve(_nearest_folder(folder))
        room = max(free - reserve, 0) + own
        beside = f" beside {size(reserve)} for loader workers" if reserve else ""
        yield _fits_buffers("shared memory", job, room, f"{folder} has room for {size(room)}{beside}", fix)
    node_stores = [store for store in node_stores_here(folder, None) if store.level == MEMORY]
    left = sum(store.nbytes_of(name) for store in node_stores for name in store.folders() if not store.is_in_use(name))
    if left:
        fix = f"unless they are to resume from it, run `waypost gc --staging-dir {folder}`"
        yield CheckResult("shared memory", "warning", f"jobs that have ended hold {size(left)} in {folder}", fix)


def _fits_buffers(check: str, job: PlannedJob, room: int, has: str, fix: str) -> CheckResult:
    """Check that `room` bytes hold the job's staging buffers, which the messages call slots. `has` describes `room`."""
    if job.share is None:
        return _check_without_size(check, room, has, fix)
    parity = _REDUNDANCY.fitted(job.nodes)
    buffer = job.share + (job.share * parity.m // parity.k if parity else 0)
    least, most = _MIN_BUFFERS * buffer, _MAX_BUFFERS * buffer
    if room < least:
        return CheckResult(check, "problem", f"{has}; snapshots need {size(least)}, and {size(most)} beside saves", fix)
    if room < most:
        message = f"{has}; snapshots are skipped during saves with less than {size(most)}"
        return CheckResult(check, "warning", message, fix)
    message = f"{has}; the slots take {size(most)} at most"
    if job.nodes > 1 and job.nbytes:
        message += f" if the state is sharded, and {size(_MAX_BUFFERS * job.nbytes)} if each node has all of it (DDP)"
    return CheckResult(check, "ok", message)


def _fits_copies(check: str, folder: str, own: int, nbytes: int | None, copies: int, option: str) -> CheckResult:
    """Check that `folder` can hold `copies` checkpoints, counting as free the `own` bytes that the run has there."""
    if (free := _free_bytes(folder)) is None:
        return CheckResult(check, "skipped", f"{folder} does not say how much is free", "ask whoever runs it")
    has = f"{folder} has room for {size(free + own)}"
    if nbytes is None:
        return _check_without_size(check, free + own, has, "use a larger disk")
    message = f"{has}; {copies} checkpoints take {size(copies * nbytes)}"
    if (lack := copies * nbytes - free - own) > 0:
        fewer = f", lower {option}=" if copies > 2 else ""
        return CheckResult(check, "problem", message, f"free {size(lack)} there{fewer}, or use a larger disk")
    return CheckResult(check, "ok", message)


def _check_without_size(check: str, room: int, has: str, fix: str) -> CheckResult:
    # With no size to go by, less than a gigabyte is surely a default that nobody chose, such as Docker's 64 MB.
    if room < 10**9:
        return CheckResult(check, "warning", f"{has}, which is too little for most models", fix)
    return CheckResult(check, "ok", has)


def _unusable(check: str, folder: str, option: str) -> CheckResult | None:
    """The problem that keeps a job from writing to `folder`, if there is one."""
    nearest = _nearest_folder(folder)
    if not os.path.isdir(nearest) or not os.access(nearest, os.W_OK | os.X_OK):
        fix = f"set {option}= to a folder that this user can write to"
        return CheckResult(check, "problem", f"{nearest} is not a folder that this user can write to", fix)
    try:
        check_user_folder(folder)
    except PermissionError as error:
        return CheckResult(check, "problem", str(error.strerror), f"remove it or give it mode 700, or set {option}=")
    return None


def _warn_if_in_memory(check: str, folder: str, what: str) -> Iterator[CheckResult]:
    if file_system_of(folder) in _IN_MEMORY:
        yield CheckResult(check, "warning", f"{folder} is in memory, so a reboot empties it", f"put {what} on a disk")


def _bytes_held(node_stores: list[NodeStore], level: str) -> int:
    return sum(store.nbytes_of(name) for store in node_stores if store.level == level for name in store.folders())


def _check_protocol(probe: StoreProbe, single_writer: bool) -> Iterator[CheckResult]:
    """Check what commits rely on: a write shows at once, and a file can be created exclusively."""
    result = partial(CheckResult, "commit protocol")
    if fault := probe.visibility_fault():
        fix = "use a store with read-after-write consistency, and turn off any cache in front of it"
        yield result("problem", f"{fault}, so a restart could miss the newest checkpoint", fix)
    elif not (fault := probe.exclusive_create_fault()):
        yield result("ok", f"writes show at once, and one of {RACERS} racing creates wins")
    elif single_writer:
        fix = "make sure that a job has ended before its successor starts"
        yield result("warning", f"{fault}, so single_writer=True is all that keeps two jobs apart", fix)
    else:
        fix = (
            "use a store with conditional writes or hard links; or, if only one job will ever write there at a "
            "time, pass single_writer=True"
        )
        yield result("problem", f"{fault}, so two jobs could not be kept apart", fix)


def check_grace(grace: float, share: int, nodes: int, root: Speed | None, local: Speed | None) -> CheckResult:
    """Check that a node's `share` of bytes can be saved between a scheduler's signal and its kill."""
    if root is None:
        return CheckResult("grace time", "skipped", "the store's speed is not known", "mend the store, and ask again")
    seconds = root.save_seconds(share)
    each = f" from each of {nodes} nodes, if the store gives them all this speed," if nodes > 1 else ""
    message = f"{size(share)}{each} reaches the root in about {seconds:.1f} s of the {grace:g} s"
    # Allow for two saves, since an earlier one may still be pending when the signal comes.
    enough = 2 * seconds
    fix = f"ask the scheduler for {ceil(enough)} s and one step's time, or use a faster store or more nodes"
    if enough <= grace:
        if grace > _TORCHRUN_SECONDS:
            message += f"; torchrun allows {_TORCHRUN_SECONDS} s unless its --shutdown-timeout is raised"
        return CheckResult("grace time", "ok", message)
    if seconds <= grace:
        return CheckResult("grace time", "warning", f"{message}, which is too tight if an earlier save is pending", fix)
    fallback = "node memory"
    if local is not None and local.save_seconds(share) <= grace:
        fallback = f"the local disk, which it reaches in {local.save_seconds(share):.1f} s"
    message += f"; only a restart on the same nodes finds it, in {fallback}"
    return CheckResult("grace time", "problem", message, fix)


def size(nbytes: float) -> str:
    """A number of bytes, for people."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes:.0f} bytes"
