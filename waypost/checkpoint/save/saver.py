"""The entry point of the save path. It wires the stages together, and the engine uses them only through it."""

import logging
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from waypost.checkpoint.coordination.coordinator import Coordinator
from waypost.checkpoint.coordination.neighbours import compare_shapes
from waypost.checkpoint.hooks import Hooks, Observer
from waypost.checkpoint.levels.cluster import Cluster
from waypost.checkpoint.options import CheckpointerOptions
from waypost.checkpoint.reports import RestoreReport, SaveHandle, SavePromise, SaveReport
from waypost.checkpoint.restore.collective import Choice, UncommittedSave
from waypost.checkpoint.save.capturer import Capturer, Preparer
from waypost.checkpoint.save.cleanup.leftovers import LeftoverFolders
from waypost.checkpoint.save.cleanup.retention import Hold
from waypost.checkpoint.save.committer import Committer
from waypost.checkpoint.save.finalizer import Finalizer
from waypost.checkpoint.save.scheduler import SaveScheduler
from waypost.checkpoint.save.slots.pool import SlotPool
from waypost.checkpoint.save.slots.shared import SharedBuffers
from waypost.checkpoint.save.slots.slot import SpareBuffers
from waypost.checkpoint.save.stager import Stager, save_interval
from waypost.checkpoint.save.states import SaveJob, SaveRequest
from waypost.checkpoint.save.support.claiming import Claimant, StateOrigin
from waypost.checkpoint.save.support.local_disk import LocalDisk
from waypost.checkpoint.save.tensors.health import DivergenceJudge
from waypost.checkpoint.save.unchanged.tracker import UnchangedTracker
from waypost.checkpoint.state.inventory import TensorInventory
from waypost.checkpoint.state.rehearsal import Rehearsal
from waypost.errors import DeadlineError, FencedError, PeerError, StorageError
from waypost.universal_format.log_records import FencingToken
from waypost.universal_format.manifest import Identity, InitialSetup, Lineage, Manifest
from waypost.universal_format.storage import Storage

_log = logging.getLogger("waypost")
# In a worker of an elastic job, the staging memory that each generation leaves to the next.
_spares = SpareBuffers()
# A recent state, and one that has aged well.
_HELD_STATES = 2


class Saver:
    """The save path of one engine. `state` returns the state, or an empty one once the engine has been dropped."""

    def __init__(
        self,
        coordinator: Coordinator,
        cluster: Cluster,
        storage: Storage,
        state: Callable[[], Mapping[Any, Any]],
        options: CheckpointerOptions,
        hooks: Hooks,
        observers: Sequence[Observer],
        *,
        trains: bool,
        staged_bytes: int,
    ) -> None:
        self._coordinator, self._cluster, self._mtbf = coordinator, cluster, options.mtbf
        leftovers = self._leftovers = LeftoverFolders(cluster)
        spares = _spares if hooks.fencing_token is not None and trains else None
        pool = self._pool = SlotPool(cluster, leftovers, spares)
        pool.warn_if_short(staged_bytes)
        token = hooks.fencing_token if storage.url in hooks.job_roots else None
        claimant = self._claimant = Claimant(coordinator, storage, token, may_repeat_step=not trains)
        buffers, memory = SharedBuffers(pool.warn_of_fallback), next(iter(cluster.staging), None)
        unchanged = self._unchanged = UnchangedTracker(storage, coordinator.rank, coordinator.size, buffers, memory)
        asking = [partial(observer.wants_save, storage.url) for observer in observers]
        stager = Stager(coordinator, pool, options, cluster.nodes, claimant, unchanged, asking)
        self._finalizer = Finalizer(coordinator, cluster, storage.url, unchanged.stability, buffers)
        self._finalizer.health.begin(state() if trains else {}, storage)
        disk = None if cluster.disk is None else LocalDisk(coordinator, leftovers, cluster.disk, options.local_keep)
        self._committer = Committer(coordinator, storage, claimant, options, observers)
        stages = stager, claimant, self._finalizer, disk, self._committer
        self._scheduler = SaveScheduler(coordinator, cluster, leftovers, pool, *stages, options, observers)
        stability = unchanged.stability if trains else None
        rehearsal = Rehearsal(partial(compare_shapes, coordinator))
        self._preparer = Preparer(state, pool, cluster, stability, None if coordinator.rank else storage, rehearsal)
        warns = trains and not options.eager and coordinator.rank == 0
        self._capturer = Capturer(self._scheduler, self._preparer, options, warns_if_blocked=warns)
        # The stats, and the failures that the program has yet to hear of.
        self.outcomes = self._scheduler.outcomes
        # The step of what was restored or is left in memory, if the root lacks it.
        self.unsaved_step: int | None = None
        self._resumed_from_nodes = self._has_held = False
        # Whether the guard's last copy may stand for a snapshot of the program's, which the close must then commit.
        self._commits_copies = False
        self.alarm = self._finalizer.alarm
        # Whether another engine has put a newer state in the root, so that no snapshot need outlive this one.
        self.drops_snapshots = False
        self.keeps_memory_on_error = True
        # The snapshot of an ended job that the whole state was restored from, if the root lacks it.
        self._inherited: UncommittedSave | None = None

    @property
    def save_interval(self) -> float | None:
        if self._mtbf is None or self.outcomes.stats.last_save is None:
            return None
        timings = self._scheduler.timings()
        return save_interval(timings.stall_seconds, timings.durable_seconds, self._mtbf)

    @property
    def lineage(self) -> Lineage:
        return replace(self._capturer.lineage, parent=self._finalizer.parent)

    @lineage.setter
    def lineage(self, lineage: Lineage) -> None:
        """The parent stays, since a pending save may be about to become it."""
        self._capturer.lineage = lineage

    def set_parent(self, parent: Identity | None) -> None:
        self._finalizer.parent = parent

    @property
    def hold(self) -> Hold | None:
        return self._capturer.hold

    @hold.setter
    def hold(self, hold: Hold | None) -> None:
        self._capturer.hold, self._has_held = hold, self._has_held or hold is not None

    @property
    def has_started(self) -> bool:
        """Whether a save or snapshot has started."""
        return self._scheduler.has_started

    @property
    def has_jobs(self) -> bool:
        """Like `has_started`, but finishing an earlier process's save counts too."""
        return self._capturer.jobs > 0

    @property
    def in_on_commit(self) -> bool:
        return threading.current_thread() is self._committer.callback_thread

    def begin(self, start: InitialSetup | None, optimizer_options: Mapping[str, str]) -> None:
        """Record how the program set its state up, and prepare for the first save."""
        self._claimant.options, self.lineage = optimizer_options, Lineage(start=start)
        self._preparer.expect_training()

    def save(
        self, state: Any, step: Any, metrics: Any, pin: bool, *, urgent: bool = False, temporary: bool = False
    ) -> SaveHandle:
        # Until such a save is committed, the nodes hold the only copy of much work.
        protect = self._cluster.redundancy is not None and (urgent or self._resumed_from_nodes)
        return self._capturer.save(state, step, metrics, pin, urgent=urgent, protect=protect, temporary=temporary)

    def snapshot(self, state: Any, step: Any, metrics: Any, block: bool) -> SaveHandle:
        self._commits_copies = True
        return self._capturer.snapshot(state, step, metrics, block)

    def copy(self, state: Any, step: int, *, is_probe: bool) -> SaveHandle:
        return self._capturer.copy(state, step, is_probe=is_probe)

    def has_room_to_hold(self, state: Mapping[Any, Any], memory_keep: int) -> bool:
        """Whether this node's memory could hold states to roll back to, beside its snapshots and a pending save."""
        cluster = self._cluster
        nbytes = TensorInventory(state).staged_bytes(cluster.replicas_here)
        return self._pool.has_room_for(memory_keep + 2 + _HELD_STATES, nbytes, cluster.ranks_here)

    def hold_nothing_in_memory(self) -> None:
        self._scheduler.kept.max_held = 0

    def release_held(self) -> None:
        """Once idle, at the end of a run."""
        if self._has_held:
            self._committer.release_held()

    def roll_back(self, topic: str) -> None:
        """Collective, after the restore of a step. Record in the root that the run goes on from it, with `lineage`."""
        parent = self._finalizer.parent
        assert parent is not None
        self._claimant.start_from(parent, self.lineage)
        self.claim(topic, fresh=False)
        self._scheduler.abandon_after(parent)
        self._leftovers.hold_only([step for step, found in self._leftovers.held.items() if found <= parent])

    def set_urgent(self, is_urgent: bool) -> None:
        self._scheduler.admission.set_urgent(is_urgent)

    def fence(self, *, for_step: bool = False) -> None:
        self._capturer.fence(for_step=for_step)

    def fence_unless_skipped(self) -> None:
        self._capturer.fence_unless_skipped()

    def wait(self, timeout: float | None = None) -> bool:
        """Wait until no job is pending. False if `timeout` ran out first."""
        return self._scheduler.threads.wait(timeout)

    def claim(self, topic: str, *, fresh: bool) -> None:
        """Collective, once idle. Become the root's writer ahead of the next job."""
        if fresh:
            self._claimant.start_from(StateOrigin.FRESH)
        self._claimant.claim(topic, "claiming the root", self._capturer.jobs + 1, None)

    def write_beside(self) -> None:
        self._claimant.start_from(StateOrigin.SIDE)
        self._unchanged.is_beside = True

    def write_for_job(self, token: FencingToken, health: DivergenceJudge | None) -> None:
        self._claimant.fencing_token = token
        self._claimant.start_from(StateOrigin.NEWEST)
        self._finalizer.health = health or self._finalizer.health

    def resume_from(self, manifest: Manifest | None, state: Mapping[Any, Any], *, is_rollback: bool) -> None:
        self._claimant.start_from(manifest.identity if manifest and is_rollback else StateOrigin.NEWEST)
        self._capturer.must_claim, self._inherited = True, None
        if manifest is not None:
            self._finalizer.health.resume(manifest, state)
            self._unchanged.resume_from(manifest)

    def before_restore(self) -> None:
        """A restore overwrites the state of a last snapshot that was skipped, so that snapshot is taken first."""
        self._pool.cancel_preparing()
        self.fence_unless_skipped()
        self.wait()
        self._capturer.retake_skipped(as_save=False)
        self._committer.distrust_shared_files()

    def note_damaged(self, paths: Iterable[str]) -> None:
        self._committer.damaged |= {path.rpartition("/")[2] for path in paths}

    def after_restore(
        self, report: RestoreReport, manifest: Manifest | None, choice: Choice, *, is_whole_newest: bool
    ) -> None:
        """Take in what the restore learnt, which decides what may be deleted, and commit the saves that it found."""
        history = choice.history
        self._leftovers.note_restored(manifest.identity if manifest else None, history, choice.stale_identities)
        # Until the first job says what it holds, a guarded run may need any of them.
        self._leftovers.held = dict(choice.inherited) if manifest and manifest.lineage.guard else {}
        if (newest := history.newest.get(history.series)) and not self.has_started:
            self._pool.note_commit(Identity(history.run, *newest))
        for save in choice.unfinished:
            self._scheduler.finish(self._capturer.take_number(), save)
        self._inherited = choice.dead_snapshot if is_whole_newest else None
        self.outcomes.stats.last_restore = report
        self._resumed_from_nodes = report.found and not report.committed
        self._commits_copies |= self._resumed_from_nodes and not self.has_started
        self.unsaved_step = report.step if self._resumed_from_nodes else None
        self._preparer.expect_training()

    def commit_now(self, number: int, save: UncommittedSave) -> SaveReport:
        """Collective. Commit what the nodes hold of another process's checkpoint, on the calling thread."""
        try:
            return self._committer.finish(SaveRequest(number, SavePromise(save.step), True), save, self._cluster)
        finally:
            self._committer.delete_retired()

    def commit_last(self, await_pending: Callable[[], bool], *, deliberate: bool) -> bool:
        """Collective, once idle. Commit the run's newest state. False as soon as `await_pending` gives up."""
        retake = partial(self._capturer.retake_skipped, as_save=True)
        for commit in (retake, self._promote_newest, self._promote_diverged):
            promise = commit()
            if not await_pending():
                return False
            if promise is not None and self._is_tolerated(promise, deliberate):
                promise.mark_reported()
                rank, step = self._coordinator.rank, promise.handle.step
                _log.warning("rank %d ends without step %s having been committed", rank, step)
        return True

    def commit_inherited(self) -> None:
        """A restart that had no step left to train must still leave the root with the run's last state."""
        scheduler = self._scheduler
        if self._inherited is not None and not scheduler.kept.healthy and not scheduler.last_committed:
            scheduler.finish(self._capturer.take_number(), self._inherited)

    def stop_capturing(self) -> None:
        """Remove the hooks from the optimizers' steps."""
        self._capturer.close()

    def close(self, *, is_cut_short: bool) -> None:
        """Once idle. Memory is kept for the next process if the run was cut short, or the root lacks what is in it."""
        if (unsaved := self._unsaved) is not None:
            self.unsaved_step = unsaved.request.step or 0
        elif self._scheduler.has_committed:
            self.unsaved_step = None
        is_needed = (unsaved is not None or self._finalizer.in_doubt) and not self.drops_snapshots
        is_wanted = is_cut_short and self._capturer.snapshots > 0 and self.keeps_memory_on_error
        self._scheduler.close(keep=is_needed or is_wanted)
        self._unchanged.close()

    @property
    def _unsaved(self) -> SaveJob | None:
        job = self._scheduler.unsaved
        return None if job is not None and job.request.temporary and not self._commits_copies else job

    def _promote_newest(self) -> SavePromise | None:
        """Commit the newest checkpoint in memory, unless the root has it or cannot take it."""
        job = self._unsaved
        if job is None or (job.request.is_save and not isinstance(job.request.promise.outcome, StorageError)):
            return None
        return self._scheduler.promote(job, self._capturer.take_number())

    def _promote_diverged(self) -> SavePromise | None:
        """Commit the last snapshot if it holds NaN, since that may be in no tensor that matters to the user."""
        job = self._scheduler.kept.diverged
        if job is None or job.request.is_save:
            return None
        return self._scheduler.promote(job, self._capturer.take_number())

    def _is_tolerated(self, promise: SavePromise, deliberate: bool) -> bool:
        """Whether a commit at the close has failed for a reason that must not fail the program."""
        error, job = promise.outcome, self._scheduler.unsaved
        if isinstance(error, FencedError):
            identity = None if job is None else job.identity
            return not deliberate or (identity is not None and self._committer.is_superseded(identity))
        # Rank 0 alone can tell a store that is silent from a rank that is still busy.
        blames_a_rank = self._coordinator.rank > 0 or self._coordinator.has_silent_ranks
        return not deliberate and (isinstance(error, PeerError) or (isinstance(error, DeadlineError) and blames_a_rank))
