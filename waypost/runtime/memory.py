"""How much more memory, shared memory included, this process may take before it or its loader workers die."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

PROC = Path("/proc")
CGROUPS = Path("/sys/fs/cgroup")
_LEAST_RESERVE_BYTES, _MOST_RESERVE_BYTES = 1 << 30, 32 << 30


def headroom() -> tuple[int, str] | None:
    """The bytes left under the tightest limit, and what that limit is; None if none can be read."""
    return min([*_of_machine(), *_of_cgroups()], default=None)


def loader_reserve(folder: str) -> int:
    """The bytes that must stay free in `folder` for data loader workers, which pass each batch through /dev/shm.

    A worker that finds no room ends the job, while slots can go to a disk. So workers get half, and more where that
    is less than 1 GiB.
    """
    try:
        if os.stat(folder).st_dev != os.stat("/dev/shm").st_dev:
            return 0
    except FileNotFoundError:
        return 0
    status = os.statvfs(folder)
    total = status.f_blocks * status.f_frsize
    return min(max(total // 2, _LEAST_RESERVE_BYTES), _MOST_RESERVE_BYTES, total - total // 16)


def _of_machine() -> Iterator[tuple[int, str]]:
    with suppress(OSError, KeyError, ValueError):
        yield 1024 * _table(PROC / "meminfo")["MemAvailable:"], "the machine's memory"


def _of_cgroups() -> Iterator[tuple[int, str]]:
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
        # In a container the path may be the host's, and only the top of it exist.
        inner = Path(path.lstrip("/"))
        for group in (inner, *inner.parents):
            with suppress(OSError, KeyError, ValueError):  # no limit reads as "max"
                limit, used = (int((base / group / file).read_text()) for file in files)
                stat = _table(base / group / "memory.stat")
                cached = stat[f"{prefix}active_file"] + stat[f"{prefix}inactive_file"]
                yield max(0, limit - used + cached), f"the cgroup's limit of {limit} bytes"


def _table(path: Path) -> dict[str, int]:
    return {name: int(number) for name, number, *_ in map(str.split, path.read_text().splitlines())}
