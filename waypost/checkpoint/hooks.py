"""The one registry through which the layers above change how the Checkpointers of this process behave.

An elastic worker, restart mode and the drill write to `registry`. It is read only by the entry points (`Engine`,
`save`, `load` and `Follower`), which pass the values down.
"""

import signal
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from waypost.checkpoint.options import CheckpointerOptions
from waypost.checkpoint.reports import RestoreReport, SaveHandle, SaveReport
from waypost.universal_format.log_records import FencingToken
from waypost.universal_format.storage import Url

# A launcher handles these signals itself, since a program that stopped for one would seem to have finished.
LAUNCHER_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
# The signal number of a launcher's pause. The ranks go by the greatest number, so a pause wins over any real signal.
PAUSE = 1 << 16


class ObservedEngine(Protocol):
    """What an observer may use of the `Engine` that calls it."""

    # The root as the program gave it, and as `Storage.url` spells it.
    location: Url
    url: str
    options: CheckpointerOptions
    state: Mapping[Any, Any]
    rank: int
    size: int
    # The step of the root's newest finite checkpoint, as of the last restore.
    root_step: int | None
    # Whether the restore that is under way is the guard's.
    is_rolling_back: bool

    def wait(self) -> None: ...

    def close(self) -> None: ...

    def abort(self, error: BaseException) -> None: ...


class Observer:
    """Hears what each engine does. What a method raises, the program's call to its Checkpointer raises."""

    def opening(self) -> None:
        """Called before the ranks meet."""

    def opened(self, engine: ObservedEngine) -> None:
        """Called when the engine is ready for use."""

    def restored(self, engine: ObservedEngine, report: RestoreReport) -> None:
        """Called after each restore, even one that found nothing."""

    def boundary(self, engine: ObservedEngine, step: object) -> bool:
        """Called between steps. True asks for a pause: all ranks then save at this boundary or a later one."""
        return False

    def guarded(self, engine: ObservedEngine, event: str, fields: dict[str, Any]) -> None:
        """Called on rank 0 once the guard has skipped a step or rolled back, with the event for a job's log."""

    def paused(self, save: SaveHandle) -> None:
        """Called once the save for a pause has started."""

    def wants_save(self, url: str) -> bool:
        """Whether the snapshot that is about to be staged is to be a save. Called on rank 0, in the background."""
        return False

    def started(self, engine: ObservedEngine, handle: SaveHandle) -> None:
        """Called when a save or snapshot has started, before the program's call returns."""

    def committed(self, report: SaveReport) -> None:
        """Called after each commit, on rank 0, from a background thread."""

    def snapshotted(self, report: SaveReport) -> None:
        """Called once a snapshot is whole or has been skipped, on every rank, from a background thread."""

    def closed(self, engine: ObservedEngine, unsaved: int | None) -> None:
        """`unsaved` is the step of the snapshot that the engine leaves in memory, if the root lacks it."""


class Launcher(Observer):
    """An observer that calls the program again and again in one process. An instance serves one such call."""

    def __init__(self) -> None:
        # Once this is set, the ranks wait no longer for each other or for storage.
        self.disbanded = threading.Event()
        # Whether tensors may hold garbage from then on, as they do after an abort of NCCL.
        self.aborts_with_garbage = False
        # The world sizes at which the program may be called.
        self.world_sizes: tuple[int, ...] = ()
        # Whether the job saves by itself, as a loop does, and the program's checkpoints are no part of it.
        self.job_saves = False
        # How often this rank has begun to meet the others of the default group.
        self.meetings = 0

    def store_of(self, group: Any) -> Any:
        """The store through which a process group's ranks coordinate. It may wait for the group's rank 0."""
        return group.get_group_store()

    def meeting(self, group: Any) -> None:
        """Called before this rank waits, outside a collective, for all ranks of a process group."""


@dataclass
class Hooks:
    # In restart mode and in a sharded replica, while the program runs.
    launcher: Launcher | None = None
    # In a worker of an elastic job: the token with which new engines claim the job's roots.
    fencing_token: FencingToken | None = None
    # The `Storage.url` of each of those roots. Any other root is claimed without the token, or another writer there
    # would count as having taken over from the job.
    job_roots: set[str] = field(default_factory=set)
    # Under a drill: given a new engine's root and options, it returns the options to use instead, and an observer.
    drill: Callable[[Url, CheckpointerOptions], tuple[CheckpointerOptions, Observer]] | None = None

    @property
    def program_saves(self) -> bool:
        """Whether the program's own Checkpointers write the job's checkpoints, as in restart mode."""
        return self.launcher is not None and not self.launcher.job_saves


registry = Hooks()
