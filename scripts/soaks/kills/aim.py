"""Noting which phases a rank is in, and having the kernel kill it at a chosen moment of one."""

import ctypes
import functools
import itertools
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from time import CLOCK_MONOTONIC, monotonic
from typing import Any
from unittest import mock

from scripts.soaks.kills.defects import DEFECTS
from scripts.soaks.saving.journal import Journal
from waypost.checkpoint.checkpointer import Checkpointer
from waypost.checkpoint.levels import server
from waypost.checkpoint.save.cleanup.leftovers import LeftoverFolders
from waypost.checkpoint.save.committer import Committer
from waypost.checkpoint.save.finalizer import Finalizer
from waypost.checkpoint.save.scheduler import SaveScheduler
from waypost.checkpoint.save.stager import Stager
from waypost.checkpoint.save.support.local_disk import LocalDisk
from waypost.universal_format import run_log

# A name with {} is one phase for a save and another for a snapshot.
_CALLS: list[tuple[str, object, str]] = [
    ("restore", Checkpointer, "restore"),
    ("finishing", Committer, "finish"),
    ("claim", run_log.EpochWriter, "__init__"),
    ("{} staging", Stager, "copy"),
    ("{} sealing", Finalizer, "finalize"),
    ("parity", Finalizer, "protect"),
    ("local disk", LocalDisk, "write"),
    ("upload", Committer, "_write_data"),
    ("upload", Committer, "_write_rest"),
    ("commit", Committer, "_commit_to_log"),
    ("retention", run_log, "sweep"),
    ("retention", run_log, "sweep_shared"),
    ("node retention", LocalDisk, "_delete_old"),
    ("node retention", LeftoverFolders, "_delete"),
    ("pinning", run_log, "pin"),
    ("pinning", run_log, "unpin"),
    ("closing", SaveScheduler, "close"),
]


@dataclass(frozen=True)
class Aim:
    """A `Rig`. The rank dies `delay` after it enters `phase`, having let `spared` entries pass; or else in closing."""

    rank: int | None = None
    phase: str = ""
    spared: int = 0
    delay: float = 0.0
    # Of all ranks.
    defect: str | None = None

    @contextmanager
    def __call__(self, rank: int, journal: Journal) -> Iterator[None]:
        entries, armed = itertools.count(), threading.Lock()

        def noted(name: str, real: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(real)
            def call(*args: Any, **kwargs: Any) -> Any:
                phase = name.format("save" if args[1].request.is_save else "snapshot") if "{}" in name else name
                journal.write("entered", phase=phase)
                is_due = rank == self.rank and phase == self.phase and next(entries) == self.spared
                if (is_due or (rank == self.rank and phase == "closing")) and armed.acquire(blocking=False):
                    delay = self.delay if is_due else self.delay / 16
                    journal.write("armed", fires=monotonic() + delay)
                    _kill_after(delay)
                began = monotonic()
                try:
                    return real(*args, **kwargs)
                finally:
                    journal.write("left", phase=phase, seconds=monotonic() - began)

            return call

        with ExitStack() as stack:
            # Steps here are short, and a real job's outlast the connections between its peers.
            stack.enter_context(mock.patch.object(server, "_IDLE_SECONDS", 0.02))
            if self.defect is not None:
                stack.enter_context(DEFECTS[self.defect]())
            for name, owner, attribute in _CALLS:
                stack.enter_context(mock.patch.object(owner, attribute, noted(name, getattr(owner, attribute))))
            yield


def _kill_after(seconds: float) -> None:
    """By a timer of the kernel's, since a thread or another process would be late whenever the machine is busy."""
    library, timer = ctypes.CDLL("librt.so.1", use_errno=True), ctypes.c_void_p()
    # struct sigevent: a value of two words, then the signal, then 0 for SIGEV_SIGNAL.
    event = (ctypes.c_int * 16)(0, 0, signal.SIGKILL, 0)
    once = (ctypes.c_long * 4)(0, 0, *divmod(max(int(seconds * 1e9), 1), 10**9))
    if library.timer_create(CLOCK_MONOTONIC, event, ctypes.byref(timer)) or library.timer_settime(timer, 0, once, None):
        raise OSError(ctypes.get_errno(), "the timer for the kill could not be set")
