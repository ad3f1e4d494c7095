"""Checks that memory and disks have room for a job's staging buffers and checkpoints. Nothing here writes."""

import os
import re
from collections.abc import Iterator

from waypost.checkpoint.levels.node_store import NodeStore, check_user_folder, node_stores_here
from waypost.checkpoint.levels.stripes import Redundancy
from waypost.checkpoint.reports import DISK, MEMORY
from waypost.doctor.findings import CheckResult, PlannedJob, size
from waypost.runtime.deadlines import blocking_call
from waypost.runtime.memory import headroom, loader_reserve
from waypost.universal_format.run_listing import RunListing
from waypost.universal_format.storage import Storage
from waypost.universal_format.storage.linux import file_system_of

# With a Checkpointer's defaults, snapshots alternate between two buffers, and each of two pending saves holds another.
_MIN_BUFFERS, _MAX_BUFFERS = 2, 4
_LOCAL_COPIES = 3
_REDUNDANCY = Redundancy(4, 1)
# With no size to go by, less than this is surely a default that nobody chose, such as Docker's 64 MB.
_TINY_BYTES = 10**9
_IN_MEMORY = ("tmpfs", "ramfs")


def nearest_folder(path: str) -> str:
    """`path` if it exists, and otherwise its nearest ancestor that does."""
    path = os.path.abspath(os.path.expanduser(path))
    while not os.path.lexists(path):
        path = os.path.dirname(path)
    return path


def free_bytes(path: str) -> int | None:
    """The free space at `path`, or None if its file system does not say."""
    status = os.statvfs(nearest_folder(path))
    return status.f_bavail * status.f_frsize if status.f_blocks else None


def check_memory(job: PlannedJob, root: Storage | None) -> Iterator[CheckResult]:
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


def check_local_disk(job: PlannedJob, folder: str, root: Storage | None) -> Iterator[CheckResult]:
    with blocking_call(f"looking at {folder}"):
        if unusable := _unusable("local disk", folder, "local_dir"):
            yield unusable
            return
        node_stores = node_stores_here(job.staging_dir, folder, root) if root else []
        base = os.path.abspath(os.path.expanduser(folder))
        own = _bytes_held([store for store in node_stores if store.base == base], DISK)
        yield from _warn_if_in_memory("local disk", folder, "local_dir")
        yield _fits_copies("local disk", folder, own, job.share, _LOCAL_COPIES, "local_keep")


def check_root_disk(job: PlannedJob, folder: str, run: RunListing) -> Iterator[CheckResult]:
    # Retention frees the run's present checkpoints, unless they are pinned or there is no `keep`.
    own = sum(found.nbytes for found in run.checkpoints if job.keep and found.folder not in run.pinned)
    with blocking_call(f"looking at {folder}"):
        yield from _warn_if_in_memory("disk space", folder, "the root")
        # One more than `keep`, since the oldest checkpoint is deleted only once the newest is committed.
        found = _fits_copies("disk space", folder, own, job.nbytes, (job.keep or 1) + 1, "keep")
        free = free_bytes(folder)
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
    if (free := free_bytes(folder)) is None:
        yield CheckResult("shared memory", "ok", f"{folder} has no limit of its own")
    else:
        fix = "enlarge it (docker run --shm-size, a pod's emptyDir with medium: Memory) or set staging_dir="
        reserve = loader_reserve(nearest_folder(folder))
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
        if room < _TINY_BYTES:
            return CheckResult(check, "warning", f"{has}, which is too little for most models", fix)
        return CheckResult(check, "ok", has)
    parity = _REDUNDANCY.fitted(job.nodes)
    buffer = job.share + (job.share * parity.m // parity.k if parity else 0)
    least, most = _MIN_BUFFERS * buffer, _MAX_BUFFERS * buffer
    if room < least:
        return CheckResult(check, "problem", f"{has}; snapshots need {size(least)}, and {size(most)} beside saves", fix)
    if room < most:
        return CheckResult(
            check, "warning", f"{has}; snapshots are skipped during saves with less than {size(most)}", fix
        )
    message = f"{has}; the slots take {size(most)} at most"
    if job.nodes > 1 and job.nbytes:
        message += f" if the state is sharded, and {size(_MAX_BUFFERS * job.nbytes)} if each node has all of it (DDP)"
    return CheckResult(check, "ok", message)


def _fits_copies(check: str, folder: str, own: int, nbytes: int | None, copies: int, option: str) -> CheckResult:
    """Check that `folder` can hold `copies` checkpoints, counting as free the `own` bytes that the run has there."""
    if (free := free_bytes(folder)) is None:
        return CheckResult(check, "skipped", f"{folder} does not say how much is free", "ask whoever runs it")
    has = f"{folder} has room for {size(free + own)}"
    if nbytes is None:
        if free + own < _TINY_BYTES:
            return CheckResult(check, "warning", f"{has}, which is too little for most models", "use a larger disk")
        return CheckResult(check, "ok", has)
    message = f"{has}; {copies} checkpoints take {size(copies * nbytes)}"
    if (lack := copies * nbytes - free - own) > 0:
        fewer = f", lower {option}=" if copies > 2 else ""
        return CheckResult(check, "problem", message, f"free {size(lack)} there{fewer}, or use a larger disk")
    return CheckResult(check, "ok", message)


def _unusable(check: str, folder: str, option: str) -> CheckResult | None:
    """The problem that keeps a job from writing to `folder`, if there is one."""
    nearest = nearest_folder(folder)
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
