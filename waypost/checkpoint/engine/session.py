"""The threads and memory behind one engine: how they are put together, and how they end."""

import logging
import math
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from time import monotonic
from typing import Any

import torch

from waypost.checkpoint.coordination.coordinator import Coordinator
from waypost.checkpoint.coordination.preemption import Preemption, exit_now
from waypost.checkpoint.hooks import LAUNCHER_SIGNALS, Hooks, Observer
from waypost.checkpoint.levels.cluster import Cluster, LevelOptions
from waypost.checkpoint.levels.node_store import root_digest
from waypost.checkpoint.levels.stripes import Redundancy
from waypost.checkpoint.options import CheckpointerOptions, node
from waypost.checkpoint.reports import PreemptionReport, SaveHandle, SaveReport
from waypost.checkpoint.restore.choice import Unfinished
from waypost.checkpoint.save.buffers import Spares
from waypost.checkpoint.save.claiming import Claimant
from waypost.checkpoint.save.committer import Committer
from waypost.checkpoint.save.finalizer import Finalizer
from waypost.checkpoint.save.leftovers import Leftovers
from waypost.checkpoint.save.local_disk import LocalDisk
from waypost.checkpoint.save.preparing import Preparer
from waypost.checkpoint.save.retention import Retention
from waypost.checkpoint.save.saver import Saver
from waypost.checkpoint.save.scheduler import SaveScheduler
from waypost.checkpoint.save.slot_pool import SlotPool
from waypost.checkpoint.save.stager import Stager, StagingOptions
from waypost.checkpoint.state.inventory import Inventory
from waypost.errors import DeadlineError, FencedError, PeerError, StorageError
from waypost.runtime import at_exit
from waypost.runtime.signals import Signals, checked_signals
from waypost.universal_format.storage import Storage, Url, open_storage
from waypost.version import __version__

_log = logging.getLogger("waypost")
_SAY_AFTER_SECONDS = 60.0
# Those whose Checkpointer was dropped unclosed. A finalizer may run anywhere, so the next Session closes them.
_dropped: list["Session"] = []
# In a worker of an elastic job, the staging memory that each generation's session leaves to the next.
_spares = Spares()


class Role(Enum):
    """What an engine is for."""

    # It follows a training loop, so its saves are the steps of a run, and a launcher may ask it to save.
    TRAINING = auto()
    # It saves what it is handed, as for torch.distributed.checkpoint. Only a drill observes it.
    SAVING = auto()
    # It serves one call of `waypost.save`, and nothing observes it.
    ONE_SHOT = auto()


@dataclass(eq=False)
class Session:
    """It never refers to its engine, which the program may drop without closing it."""

    storage: Storage
    # The same for every spelling of the root.
    root: str
    coordinator: Coordinator
    cluster: Cluster
    claimant: Claimant
    finalizer: Finalizer
    committer: Committer
    scheduler: SaveScheduler
    saver: Saver
    signals: Signals
    grace: float | None
    # The snapshot of an ended job that the whole state was restored from, if the root lacks it.
    inherited: Unfinished | None = None
    # The save that all ranks made for a preemption.
    preemption_save: SaveHandle | None = None
    # Whether the loop knows that it should stop.
    told: bool = False
    closed: bool = False
    # The step of what it restored or left in memory, if the root lacks that.
    unsaved: int | None = None

    def __post_init__(self) -> None:
        self.process, self._preemptions = os.getpid(), 0
        self._releasing = threading.Lock()
        self._released = self._has_committed_last = False
        self._levels_logged: tuple[str, ...] = ()
        self.preemption = self._watch()
        at_exit.close_at_exit(self, self._linger, lambda error: self.close(error, deliberate=False))
        _close_dropped(self.root)

    def preemption_report(self) -> PreemptionReport | None:
        save = self.preemption_save
        return None if save is None else PreemptionReport(self.preemption.cause, save.step, save.levels)

    def pass_boundary(self, step: object) -> bool:
        """Whether this is the one at which all ranks save for a preemption."""
        if self.preemption_save is not None and not self.told and (step is None or step != self.preemption_save.step):
            # The loop does not ask, so the signal now does what it would have done.
            if (status := self.preemption.exit_status) is not None:
                self.close(None)
                if threading.current_thread() is not threading.main_thread():
                    exit_now(status)
                raise SystemExit(status)
            self.preemption.close()
            self.scheduler.press(False)
            self.preemption_save, self._levels_logged = None, ()
            self.preemption = self._watch()
        return self.preemption.pass_boundary()

    def drop(self) -> None:
        """Give the memory back once the pending saves are done. It does not wait."""
        if not self.closed and os.getpid() == self.process:
            self.signals.deactivate()
            _dropped.append(self)
            with suppress(RuntimeError):  # no thread starts while the interpreter ends
                threading.Thread(target=self._release_when_idle, name="waypost-drop", daemon=True).start()

    def close(self, error: BaseException | None, *, deliberate: bool = True) -> None:
        """`error` is what the program is leaving with. A failed save has been logged, and does not mask it."""
        if self.closed:
            return
        # A `break` out of a generator that holds the `with` block ends it by GeneratorExit.
        if isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and not error.code):
            error = None
        if error is not None:
            self.coordinator.hurry()
        self.saver.settle()
        in_time = self._await_pending()
        if in_time and error is None:
            in_time = self._commit_last(deliberate)
        self.saver.fence()
        self.closed = True
        at_exit.forget(self)
        try:
            self.saver.close()
            self.preemption.close()
            stopping = error is not None or (self.preemption.since is not None and not self.preemption.is_pause)
            if in_time:
                self._release(stopping=stopping)
            if error is not None:
                self.coordinator.leave(f"{type(error).__name__}: {error}")
            else:
                self.coordinator.leave(None if in_time else "its grace time ran out")
        finally:
            # Last, because launchers signal the other ranks as soon as one has exited.
            self.signals.remove()
        if (
            (report := self.preemption_report()) is not None
            and self.coordinator.rank == 0
            and not self.preemption.is_pause
        ):
            _log.warning("%s", report)
        if error is None:
            self.scheduler.failures.raise_at_close()
            if self.scheduler.unclaimed is not None:
                raise StorageError(f"the last snapshots are kept nowhere: {self.scheduler.unclaimed}")
            if not in_time and not (report and report.levels):
                raise DeadlineError(f"the grace time of {self.grace:g} s ran out before the last save was kept")

    def _commit_last(self, deliberate: bool) -> bool:
        """Collective, once idle. Give the root the run's newest state. False if the grace time ran out first."""
        with self._releasing:
            if self._has_committed_last:
                return True
            self._has_committed_last = True
            if not deliberate:
                # The other ranks may have died, or may be far from their own end.
                self.coordinator.hurry()
            saver = self.saver
            for commit in (partial(saver.retake_skipped, saved=True), saver.commit_newest, saver.commit_diverged):
                handle = commit()
                if not self._await_pending(say_after=_SAY_AFTER_SECONDS):
                    return False
                if handle is not None and self._is_excused(handle, deliberate):
                    handle._reported = True
                    _log.warning(
                        "rank %d ends without step %s having been committed", self.coordinator.rank, handle.step
                    )
            if self.inherited is not None and self.scheduler.newest is None and not self.scheduler.last_committed:
                self.saver.finish(self.inherited)
            return self._await_pending()

    def _is_excused(self, handle: SaveHandle, deliberate: bool) -> bool:
        """Whether this last commit has failed for a reason that must not fail the job."""
        error, job = handle._outcome, self.scheduler.unsaved
        if isinstance(error, FencedError):
            return not deliberate or (job is not None and self.scheduler.is_superseded(job))
        # Rank 0 alone can tell a store that is silent from a rank that is still busy.
        is_absent = isinstance(error, DeadlineError) and (self.coordinator.rank > 0 or self.coordinator.has_missed)
        return not deliberate and (is_absent or isinstance(error, PeerError))

    def _watch(self) -> Preemption:
        self._preemptions += 1
        return Preemption(self.coordinator, self.signals, self.grace, f"stop-{self._preemptions}", self._attend)

    def _attend(self) -> bool:
        """Log each level as the save reaches it, since SIGKILL may come first. True if no exit should be forced."""
        self.scheduler.press(self.preemption_save is None)
        if (save := self.preemption_save) is None:
            return False
        if save.levels != self._levels_logged and self.coordinator.rank == 0 and not self.preemption.is_pause:
            self._levels_logged = save.levels
            _log.warning("%s: step %s has reached %s", self.preemption.cause, save.step, ", ".join(save.levels))
        return self.told or not save.done()

    def _await_pending(self, say_after: float = math.inf) -> bool:
        """False if the grace time ran out first. The signal may come at any point of the wait."""
        say_at = monotonic() + say_after
        while not self.scheduler.wait(0.1):
            if self.coordinator.size > 1 and monotonic() > say_at:
                say_at = math.inf
                _log.warning(
                    "rank %d is committing the last snapshot, which takes all ranks to close", self.coordinator.rank
                )
            if self.preemption.out_of_time:
                return False
        return True

    def _linger(self, error: BaseException | None) -> None:
        if error is not None:
            self.coordinator.hurry()
        self._await_pending()

    def _release_when_idle(self) -> None:
        self.scheduler.wait()
        self._commit_last(deliberate=False)
        self._release(stopping=False)
        self.preemption.close()

    def _release(self, *, stopping: bool) -> None:
        """Memory is kept for the next process if the job was cut short, or if the root is owed what is in it."""
        with self._releasing:
            if self._released:
                return
            self._released = True
            if (unsaved := self.scheduler.unsaved) is not None:
                self.unsaved = unsaved.handle.step or 0
            elif self.scheduler.has_committed:
                self.unsaved = None
            is_needed = unsaved is not None or self.scheduler.in_doubt
            self.scheduler.close(keep=is_needed or (stopping and self.saver.snapshots > 0))
            self.cluster.close()


def open_session(
    url: Url,
    state: Callable[[], Mapping[Any, Any]],
    options: CheckpointerOptions,
    role: Role,
    hooks: Hooks,
    observers: Sequence[Observer],
) -> Session:
    """Collective. Meet the other ranks, and put the stages of the save path together."""
    trains = role is Role.TRAINING
    retention = Retention(options.keep, options.keep_every, options.keep_best, options.best_mode, options.best_count)
    levels = LevelOptions(
        memory=bool(options.memory),
        staging_dir=str(options.staging_dir),
        redundancy=Redundancy.checked(options.redundancy),
        node=node(options.node),
        local_dir=None if options.local_dir is None else str(options.local_dir),
        local_every=options.local_every,
    )
    numbers = checked_signals(options.signals)
    inventory = Inventory(state())
    # Before the ranks meet, so that a signal during start-up is not lost.
    signals = Signals([number for number in numbers if not (hooks.launcher and number in LAUNCHER_SIGNALS)])
    try:
        storage = open_storage(url, options.storage_options, single_writer=options.single_writer)
        coordinator = Coordinator(options.group, options.local, options.timeout, hooks.launcher)
        cluster = Cluster(coordinator, storage, levels, inventory.model_digest)
    except BaseException:
        signals.remove()
        raise

    def on_commit(report: SaveReport) -> None:
        for observer in observers:
            observer.committed(report)
        if options.on_commit is not None:
            options.on_commit(report)

    def on_snapshot(report: SaveReport) -> None:
        for observer in observers:
            observer.snapshotted(report)

    leftovers = Leftovers(cluster)
    pool = SlotPool(cluster.staging, leftovers, cluster.redundancy, _spares if hooks.fencing_token and trains else None)
    pool.expect(inventory.staged_bytes(coordinator.size))
    if hooks.launcher and trains:
        # In restart mode the program chooses the job's roots.
        hooks.job_roots.add(storage.url)
    token = hooks.fencing_token if storage.url in hooks.job_roots else None
    claimant = Claimant(coordinator, storage, token, may_repeat_step=not trains)
    committer = Committer(coordinator, storage, claimant, retention, on_commit if observers else options.on_commit)
    finalizer = Finalizer(coordinator, cluster, storage.url)
    finalizer.health.begin(state() if trains else {}, storage)
    producer = {"waypost": __version__, "torch": str(torch.__version__)}
    staging = StagingOptions(options.check_replicas, producer, cluster.nodes, options.mtbf)
    stager = Stager(coordinator, pool, staging, claimant.known_claim)
    disk = None if cluster.disk is None else LocalDisk(coordinator, leftovers, cluster.disk, options.local_keep)
    stages = (stager, finalizer, disk, committer)
    scheduler = SaveScheduler(coordinator, cluster, leftovers, pool, stages, options.slots, options.memory_keep)
    scheduler.on_snapshot = on_snapshot
    preparer = Preparer(state, pool, cluster, None if coordinator.rank else storage)
    tells_why_blocked = trains and not options.eager and coordinator.rank == 0
    is_redundant = cluster.redundancy is not None
    saver = Saver(scheduler, preparer, options.eager, options.local_every, is_redundant, tells_why_blocked)
    parts = coordinator, cluster, claimant, finalizer, committer, scheduler, saver, signals
    return Session(storage, root_digest(storage), *parts, options.grace)


def _close_dropped(root: str) -> None:
    for session in _dropped.copy():
        # Or the new job would restore from under its last commit, and fence it.
        if session.root == root:
            session._release_when_idle()
        if session.scheduler.idle and not session.scheduler.failures.would_fail_close:
            with suppress(ValueError):  # another thread has taken it
                _dropped.remove(session)
                session.close(None, deliberate=False)


os.register_at_fork(after_in_child=_dropped.clear)
