"""For a launcher that calls the training program again and again in one process, and so must follow its checkpoints."""

import signal
import threading
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from waypost.checkpoint.reports import RestoreReport, SaveHandle, SaveReport
from waypost.checkpoint.save.buffers import Spares
from waypost.universal_format.fencing import FencingToken

if TYPE_CHECKING:
    from waypost.checkpoint.checkpointer import Checkpointer

# The launcher's to handle, since a program that stopped for one would seem to have finished.
NOTICES = (signal.SIGTERM, signal.SIGUSR1)
# Stands for a launcher's pause where a preemption names its signal. Being the greatest, it wins over any.
PAUSE = 1 << 16


class Launcher(ABC):
    """It serves one call of the program. What it raises, the program's call to its Checkpointer raises."""

    def __init__(self) -> None:
        # Once it is set, the ranks wait no longer for each other or for storage.
        self.disbanded = threading.Event()
        # Whether tensors may hold garbage from then on, as after an abort of NCCL.
        self.aborts_with_garbage = False

    @abstractmethod
    def opening(self) -> None:
        """Before the ranks meet."""

    @abstractmethod
    def opened(self, checkpointer: "Checkpointer", url: Any, options: dict[str, Any]) -> None:
        """`options` are those that it takes to reach the same levels again."""

    @abstractmethod
    def restored(self, checkpointer: "Checkpointer", report: RestoreReport) -> None: ...

    @abstractmethod
    def boundary(self, checkpointer: "Checkpointer", step: object) -> bool:
        """Whether to pause: all ranks then save at this boundary or a later one."""

    @abstractmethod
    def paused(self, save: SaveHandle) -> None: ...

    @abstractmethod
    def committed(self, report: SaveReport) -> None:
        """On rank 0, from a background thread."""

    @abstractmethod
    def snapshotted(self, report: SaveReport) -> None:
        """Once a snapshot is whole or has been skipped. On every rank, from a background thread."""

    @abstractmethod
    def closed(self, checkpointer: "Checkpointer", unsaved: int | None) -> None:
        """`unsaved` is the step of what it leaves in memory, if the root lacks that."""


launcher: Launcher | None = None
# In a worker of an elastic job, what the Checkpointers that are made from now on claim their roots as.
fencing_token: FencingToken | None = None
# There, the staging memory that each generation's Checkpointer leaves to the next.
spares = Spares()
# The `Storage.url` of each root that is the job's. A side root is claimed as any program would claim it, or another
# writer there would count as having taken over from the job.
roots: set[str] = set()
