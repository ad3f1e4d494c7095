"""Recording what a job's calls do to one folder, and what it syncs.

The folder is read again after each call that may change it, so the record does not depend on how the product writes.
Only `os.fsync` and `os.fdatasync` make anything durable. A sync by other means would count as none, and fail the soak.
"""

import base64
import fcntl
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from xxhash import xxh3_64_hexdigest

from scripts.soaks.saving.journal import Journal

SYNCS = ("fsync", "fdatasync")
_CHANGES = ("open", "write", "pwrite", "writev", "pwritev", "ftruncate", "posix_fallocate", "mkdir", "link", "rename")
_CHANGES += ("replace", "unlink", "remove", "rmdir")


@dataclass(frozen=True)
class Recorder:
    """A `Rig`. With `fatal_sync`, rank 0 is killed in place of its sync of that number."""

    folder: Path
    fatal_sync: int | None = None

    @contextmanager
    def __call__(self, rank: int, journal: Journal) -> Iterator[None]:
        sent: set[str] = set()
        syncs = 0

        def recorded(name: str, real: Callable[..., Any]) -> Callable[..., Any]:
            def call(target: Any, *args: Any, **kwargs: Any) -> Any:
                nonlocal syncs
                path = _path_of(target, kwargs.get("dir_fd"))
                only_opens = name == "open" and not (args[0] if args else kwargs["flags"]) & (os.O_CREAT | os.O_TRUNC)
                if only_opens or not (path.is_relative_to(self.folder) or name in SYNCS):
                    return real(target, *args, **kwargs)
                # One at a time among all threads of all ranks, so that the record is an order that really was.
                with _turn(f"{self.folder}.turn"):
                    if name in SYNCS and (rank, syncs) == (0, self.fatal_sync):
                        journal.write("killed")
                        os.kill(os.getpid(), signal.SIGKILL)
                    syncs += name in SYNCS
                    result = None if name in SYNCS else real(target, *args, **kwargs)
                    if path.is_relative_to(self.folder):
                        synced = os.fstat(target).st_ino if name in SYNCS else None
                        self.look(journal, sent, name, path, synced)
                return result

            return call

        with mock.patch.multiple(os, **{name: recorded(name, getattr(os, name)) for name in (*SYNCS, *_CHANGES)}):
            yield

    def look(self, journal: Journal, sent: set[str], call: str, path: Path, synced: int | None = None) -> None:
        """`sent` are the digests of the contents that the journal already has."""
        nodes: dict[int, dict[str, int] | str] = {}
        contents = {}

        def visit(place: str) -> int:
            inode = os.stat(place).st_ino
            if os.path.isdir(place):
                nodes[inode] = {name: visit(f"{place}/{name}") for name in os.listdir(place)}
                return inode
            with open(place, "rb") as file:
                data = file.read()
            nodes[inode] = digest = xxh3_64_hexdigest(data)
            if digest not in sent:
                sent.add(digest)
                contents[digest] = base64.b64encode(data).decode()
            return inode

        top, where = visit(str(self.folder)), str(path.relative_to(self.folder))
        journal.write("call", call=call, path=where, synced=synced, top=top, nodes=nodes, contents=contents)


@contextmanager
def _turn(path: str) -> Iterator[None]:
    with open(path, "wb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            # Closing is not enough, because a loader worker that was forked meanwhile has the file open too.
            fcntl.flock(file, fcntl.LOCK_UN)


def _path_of(target: Any, folder: int | None) -> Path:
    if isinstance(target, int):
        return Path(os.readlink(f"/proc/self/fd/{target}"))
    return (Path.cwd() if folder is None else _path_of(folder, None)) / os.fsdecode(target)
