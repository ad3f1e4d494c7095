"""How much more memory this process may take before it or its loader workers die, and pausing its cycle collector."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

PROC = Path("/proc")
CGROUPS = Path("/sys/fs/cgroup")
_MIN_RESERVE_BYTES, _MAX_RESERVE_BYTES = 1 << 30, 32 << 30


def headroom() -> tuple[int, str] | None:
    """The bytes left under the tightest limit, and what that limit is; None if none can be read."""
    return min([*_machine_headroom(), *_cgroup_headrooms()], default=None)


def loader_reserve(folder: str) -> int:
    """The bytes that must stay free in `folder` for data loader workers, which pass each batch through /dev/shm.

    A loader worker that finds no room ends the job, while staging buffers can go to a disk. So the workers get half
    of the file system, and more where half is less than 1 GiB.
    """
    try:
        if os.stat(folder).st_dev != os.stat("/dev/shm").st_dev:
            return 0
    except FileNotFoundError:
        return 0
    status = os.statvfs(folder)
    total = status.f_blocks * status.f_frsize
    return min(max(total // 2, _MIN_RESERVE_BYTES), _MAX_RESERVE_BYTES, total - total // 16)


def _machine_headroom() -> Iterator[tuple[int, str]]:
    with suppress(OSError, KeyError, ValueError):
        yield psutil.virtual_memory().available, "the machine's memory"


def _cgroup_headrooms() -> Iterator[tuple[int, str]]:
    try:
        memberships = [line.split(":", 2) for line in (PROC / "self/cgroup").read_text().splitlines()]
    except OSError:
        return
    for _, controllers, path in memberships:
        if not controllers:
            base, files, prefix = CGROUPS, ("memory.max", "memory.current"), ""
        elif "memory" in controllers.split(","):
            base, files, prefix = CGROUPS / "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes"), "total_"
        else:
            continue
        # Every ancestor's limit applies. In a container the path may be the host's, and then only its top exists.
        inner = Path(path.lstrip("/"))
        for group in (inner, *inner.parents):
            with suppress(OSError, KeyError, ValueError):  # no limit reads as "max"
                limit, used = (int((base / group / file).read_text()) for file in files)
                stat = dict(map(str.split, (base / group / "memory.stat").read_text().splitlines()))
                cached = int(stat[f"{prefix}active_file"]) + int(stat[f"{prefix}inactive_file"])
                yield max(0, limit - used + cached), f"the cgroup's limit of {limit} bytes"


@contextmanager
def collector_frozen() -> Iterator[None]:
    """Keep the objects that exist now out of garbage collection, unless the program has frozen some itself."""
    if is_ours := not gc.get_freeze_count():
        gc.freeze()
    try:
        yield
    finally:
        if is_ours:
            gc.unfreeze()


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause garbage collection: making an object per tensor can start a full one, which takes a trainer 200 ms."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
