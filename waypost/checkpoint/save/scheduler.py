"""Moves each job through the states of `states`, with a thread for each stage.

    stage ──> finalize ──> disk ──> root

Every thread gets a job as soon as it is planned, and trails the thread before it. No wait here needs a deadline of its
own: each ends when a job moves on, and every step of a job has one.
"""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from queue import SimpleQueue

from waypost.checkpoint.coordination.coordinator import Coordinator
from waypost.checkpoint.hooks import Observer
from waypost.checkpoint.levels.cluster import Cluster
from waypost.checkpoint.levels.node_store import FolderLock
from waypost.checkpoint.options import CheckpointerOptions
from waypost.checkpoint.reports import PEER, ROOT, SavePromise, SaveReport
from waypost.checkpoint.restore.collective import UncommittedSave
from waypost.checkpoint.save.cleanup.leftovers import LeftoverFolders, clear_dead_runs
from waypost.checkpoint.save.committer import Committer
from waypost.checkpoint.save.finalizer import Finalizer
from waypost.checkpoint.save.slots.pool import SlotLease, SlotPool
from waypost.checkpoint.save.stager import SaveTimings, Stager
from waypost.checkpoint.save.states import Captured, Finalized, Planned, SaveJob, SaveRequest, SaveState, error_of
from waypost.checkpoint.save.support.admission import Admission
from waypost.checkpoint.save.support.claiming import Claimant, UnclaimedError
from waypost.checkpoint.save.support.local_disk import LocalDisk
from waypost.checkpoint.save.support.outcomes import Outcomes
from waypost.errors import CorruptError, DeadlineError, FencedError, UnusableStoreError, WaypostError, as_waypost_error
from waypost.runtime.deadlines import BackgroundCall, start_daemon, supervise
from waypost.universal_format.manifest import Identity

_log = logging.getLogger("waypost")
# Another run's root may be on a dead mount, which must not hold training up for long.
_DEAD_RUN_SECONDS = 30.0
_Queue = SimpleQueue[Callable[[], None] | None]


@dataclass(eq=False)
class SaveScheduler:
    """Runs the stages, publishes their results in the job, and hands out the leases on the job's slot."""

    _coordinator: Coordinator
    _cluster: Cluster
    _leftovers: LeftoverFolders
    _pool: SlotPool
    _stager: Stager
    _claimant: Claimant
    _finalizer: Finalizer
    _disk: LocalDisk | None
    _committer: Committer
    _options: CheckpointerOptions
    _observers: Sequence[Observer]

    def __post_init__(self) -> None:
        self._changed = threading.Condition()
        self.threads = StageThreads(self._changed)
        self.admission = Admission(self._changed, self.threads.is_idle, self._pool, self._options)
        self.kept, self.outcomes = self.admission.kept, Outcomes()
        self.has_started = self._has_warned_unclaimed = False
        # The number of the newest job that the root holds as a healthy checkpoint.
        self.last_committed = 0
        # Whether this process has committed a healthy checkpoint, or an earlier process's save.
        self.has_committed = False

    @property
    def unsaved(self) -> SaveJob | None:
        """The newest job that is kept in memory, unless the root has a checkpoint at least as new."""
        job = self.kept.healthy[-1] if self.kept.healthy else None
        return job if job is not None and job.request.number > self.last_committed else None

    def timings(self) -> SaveTimings:
        last_save = self.outcomes.stats.last_save
        durable_seconds = last_save.durable_seconds if last_save else 0.0
        return SaveTimings(not self.admission.has_pending_save, self.outcomes.stall_seconds, durable_seconds)

    def claim_early(self, request: SaveRequest) -> "Future[None] | None":
        """Before `start`. Rank 0 claims the root at once, so that the program's call can hear how that went."""
        if self._coordinator.rank:
            return None
        work = partial(self._claimant.claim_early, request.number, request.step)
        claim = BackgroundCall(work, catch=WaypostError, keep_traceback=True)
        self.threads.submit("finalize", claim.run)
        return claim

    def start(self, request: SaveRequest, captured: Captured) -> SaveJob:
        job = SaveJob(request, captured, self.admission.note_started(request))
        if not self.has_started:
            self.has_started = True
            self._leftovers.hold_only(captured.hold(self._leftovers.held) if captured.hold else ())
            self._leftovers.begin_writing()
            self.threads.submit("stage", self._clear_dead_runs)
        self.threads.submit("stage", partial(self._stage, job))
        return job

    def promote(self, job: SaveJob, number: int) -> SavePromise:
        """Collective, once idle. Commit a job that memory is keeping: a snapshot, or a save that the store failed."""
        assert job.planned is not None and job.lease is not None
        job.move_to(SaveState.PROMOTED)
        job.request = replace(job.request, number=number, is_save=True, promise=job.request.promise.retry())
        job.planned = replace(job.planned, request=job.request)
        self.threads.submit("root", partial(self._commit_promoted, job, job.lease.share()))
        return job.request.promise

    def finish(self, number: int, save: UncommittedSave) -> None:
        """Commit what an earlier process left on the nodes, ahead of this process's saves."""
        self._leftovers.finishing.add(save.where.identity)
        self.threads.submit("root", partial(self._finish, number, save))

    def abandon_after(self, parent: Identity) -> None:
        """Once idle. Forget the jobs that a rollback to `parent` has left behind, so that the close commits none."""
        jobs = [*self.kept.healthy, self.kept.diverged]
        self.kept.remove(*(job for job in jobs if job and job.identity and job.identity > parent))
        self.last_committed = 0

    def close(self, *, keep: bool) -> None:
        """Once idle. With `keep`, the snapshots stay in memory for the next process; otherwise they are deleted."""
        self.threads.close()
        self.kept.clear()
        self._pool.close(keep=keep)
        if not keep:
            self._leftovers.hold_only(())
            self._clear_leftovers()
        for node_store in self._cluster.here.node_stores:
            node_store.release_adopted()
        if self._disk is not None:
            self._disk.close()

    def _stage(self, job: SaveJob) -> None:
        """On the stage thread: CAPTURED -> PLANNED -> STAGED."""
        if (planned := self._plan(job)) is None:
            return
        assert job.lease is not None
        job.move_to(SaveState.PLANNED)
        job.request, job.planned = planned.request, planned
        # The first lease serves the copy and then the finalizer. The writers' is for the disk, or else for the root.
        to_disk = self._goes_to_disk(job)
        writers_lease = job.lease.share() if job.request.is_save or to_disk else None
        self.threads.submit("finalize", partial(self._finalize, job, planned, job.lease))
        if writers_lease is not None and to_disk:
            self.threads.submit("disk", partial(self._write_to_disk, job, planned, writers_lease))
        else:
            job.on_disk.set_result(None)
        if writers_lease is not None and job.request.is_save:
            self.threads.submit("root", partial(self._commit, job, writers_lease))
        staged = self._stager.copy(planned, job.lease)
        job.move_to(SaveState.STAGED)
        job.staged.set_result(staged)

    def _plan(self, job: SaveJob) -> Planned | None:
        """None if the ranks do not go ahead. The job has then ended, as SKIPPED or FAILED."""
        request, captured = job.request, job.captured
        outcome: SaveReport | WaypostError
        try:
            if (planned := self._stager.plan(request, captured, job.lease, self.timings())) is not None:
                self.admission.note_planned(planned.request)
                return planned
            outcome = request.promise.report(skipped=True)
            if request.is_save and self._coordinator.rank == 0:
                _log.warning("the last snapshot, of step %s, was skipped; end with a save to keep it", request.step)
        except Exception as error:
            outcome = as_waypost_error(error)
        self.admission.note_planned(None)
        # A skipped snapshot may turn out to be the run's last, so the capturer holds on to its tensors if it can.
        if isinstance(outcome, WaypostError) or (captured.frozen is not None and captured.frozen.blocked_by):
            captured.release()
        captured.progress.copied.set()
        captured.progress.released.set()
        if job.lease is not None:
            job.lease.release()
        self._end(job, outcome)
        return None

    def _finalize(self, job: SaveJob, planned: Planned, lease: SlotLease) -> None:
        """On the finalize thread: STAGED -> FINALIZED -> IN_MEMORY, or ABORTED."""
        request, outcome = planned.request, self._claim_and_finalize(job, planned, lease)
        staged = job.staged.result()
        if isinstance(outcome, Finalized):
            job.move_to(SaveState.FINALIZED)
            job.finalized.set_result(outcome)
        else:
            job.move_to(SaveState.ABORTED)
            job.finalized.set_exception(outcome)
        self._stager.verified_layout = planned.manifests if isinstance(outcome, Finalized) else None
        # After a deadline, a late rank may still come for the digests.
        if staged.posted and not isinstance(outcome, DeadlineError):
            self._coordinator.retract(*staged.posted)
        inherited = self._leftovers.held
        is_kept = isinstance(outcome, Finalized) and self._keep_in_memory(job, outcome, lease)
        lease.release()
        job.in_memory.set_result(None)
        if not request.is_save and not self._goes_to_disk(job):
            self._end_snapshot(job)
        is_safe = is_kept and (self._cluster.redundancy is None or PEER in request.promise.handle.levels)
        if (is_safe and self._leftovers.note_safe(job.claim.result().identity)) or inherited != self._leftovers.held:
            self._clear_leftovers()

    def _claim_and_finalize(self, job: SaveJob, planned: Planned, lease: SlotLease) -> Finalized | WaypostError:
        request, topic = planned.request, planned.request.topic("claim")
        try:
            claim = planned.claim or self._claimant.claim(topic, request.doing, request.number, planned)
            self._leftovers.note_claimed(claim.identity, self._claimant.history)
            job.claim.set_result(claim)
            return self._finalizer.finalize(planned, claim, job.staged, lease)
        except Exception as cause:
            error = as_waypost_error(cause)
            if not job.claim.done():
                job.claim.set_exception(error)
            return error

    def _keep_in_memory(self, job: SaveJob, finalized: Finalized, lease: SlotLease) -> bool:
        """Add parity, and let the job displace older ones. False if a restart could not restore it from memory."""
        request, is_restorable = job.request, finalized.outlives and finalized.healthy
        if is_restorable:
            needs_parity = request.keep_in_memory and self._cluster.redundancy is not None
            if needs_parity and not self._finalizer.protect(request, finalized, lease):
                self.outcomes.stats.unprotected += 1
            self._leftovers.hold_only(self.kept.add(job, lease, self._leftovers.held))
        is_diverged_snapshot = finalized.outlives and not (finalized.healthy or request.is_save)
        self.kept.set_diverged(job if is_diverged_snapshot else None, lease)
        job.move_to(SaveState.IN_MEMORY)
        return is_restorable

    def _goes_to_disk(self, job: SaveJob) -> bool:
        return self._disk is not None and (job.request.is_save or job.request.to_disk)

    def _write_to_disk(self, job: SaveJob, planned: Planned, lease: SlotLease) -> None:
        """On the disk thread: IN_MEMORY -> ON_DISK. If that fails, a save's lease stays held for the root."""
        assert self._disk is not None
        folder = None
        try:
            folder = self._disk.write(planned, job.finalized, lease)
        except Exception as error:
            _log.warning("the local disk was passed over: %s", error)
        job.in_memory.result()
        if folder is not None:
            job.move_to(SaveState.ON_DISK)
        if folder is not None or not planned.request.is_save:
            lease.release()
            self.admission.note_on_disk(planned.request.number)
        job.on_disk.set_result(folder)
        if not planned.request.is_save:
            self._end_snapshot(job)

    def _commit(self, job: SaveJob, writers_lease: SlotLease) -> None:
        """On the root thread: -> COMMITTED. A save that waited for this thread may be left only on the local disk."""
        lease = writers_lease.share_if_leased()
        outcome = self._try_commit(job, lease or job.on_disk.result())
        job.in_memory.result()
        job.on_disk.result()
        is_committed = isinstance(outcome, SaveReport)
        if is_committed:
            with suppress(WaypostError):
                self._coordinator.watch(lambda: self._pool.note_commit(job.identity))
        if lease is not None:
            lease.release()
        writers_lease.release()
        if is_committed and not job.request.keep_in_memory:
            self.kept.remove(job)
        self._end_save(job, outcome)

    def _commit_promoted(self, job: SaveJob, lease: SlotLease) -> None:
        outcome = self._try_commit(job, lease)
        lease.release()
        self._end_save(job, outcome)

    def _try_commit(self, job: SaveJob, source: SlotLease | FolderLock | None) -> SaveReport | WaypostError:
        assert job.planned is not None and source is not None
        try:
            return self._committer.commit(job.planned, job.claim, job.finalized, source)
        except Exception as error:
            return as_waypost_error(error)

    def _finish(self, number: int, save: UncommittedSave) -> None:
        request, identity = SaveRequest(number, SavePromise(save.step), is_save=True), save.where.identity
        try:
            self._committer.finish(request, save, self._cluster)
            self._leftovers.note_committed(identity)
            self.has_committed = True
            self.outcomes.stats.saves += 1
            self.outcomes.count_levels([ROOT])
        except FencedError:
            pass  # A later training job has committed meanwhile, which supersedes this save.
        except CorruptError as error:
            _log.warning("a save is lost: %s", error)
        except UnusableStoreError as error:
            _log.warning("step %s stays on the nodes, for a process that may write to the root: %s", save.step, error)
        except Exception as error:
            self._end(SaveJob(request, Captured()), as_waypost_error(error))
        self._leftovers.finishing.discard(identity)
        self._committer.delete_retired()
        self._clear_leftovers()

    def _end_save(self, job: SaveJob, outcome: SaveReport | WaypostError) -> None:
        frees_leftovers = False
        if isinstance(outcome, SaveReport) and job.finalized.result().healthy:
            identity, is_first = job.claim.result().identity, not self.last_committed
            self.last_committed, self.has_committed = max(self.last_committed, job.request.number), True
            self._leftovers.note_committed(identity)
            frees_leftovers = self._leftovers.note_safe(identity) or is_first
        self._end(job, outcome)
        if self._disk is not None:
            self._disk.note_upload_ended(job.identity, is_committed=job.state is SaveState.COMMITTED)
        self._committer.delete_retired()
        if frees_leftovers:
            self._clear_leftovers()

    def _end_snapshot(self, job: SaveJob) -> None:
        promise, metrics, error = job.request.promise, job.captured.metrics, error_of(job.finalized)
        self.outcomes.unclaimed = error if isinstance(error, UnclaimedError) else None
        if error is None:
            whole, skipped = job.finalized.result(), not promise.handle.levels
            self._end(job, promise.report(nbytes=whole.nbytes, metrics=metrics, healthy=whole.healthy, skipped=skipped))
        elif isinstance(error, UnclaimedError):
            if not self._has_warned_unclaimed:
                self._has_warned_unclaimed = True
                _log.warning("snapshots are skipped until the root can be claimed: %s", error)
            self._end(job, promise.report(metrics=metrics, skipped=True))
        else:
            self._end(job, error)

    def _end(self, job: SaveJob, outcome: SaveReport | WaypostError) -> None:
        """Move the job to the state that `outcome` stands for, and give that to its handle."""
        promise, is_save = job.request.promise, job.request.is_save
        if isinstance(outcome, WaypostError) and not promise.is_reported and not self._coordinator.disbanded:
            _log.error("a %s failed: %s", "save" if is_save else "snapshot", outcome)
        with self._changed:
            if isinstance(outcome, WaypostError):
                job.move_to(SaveState.FAILED)
                self.outcomes.add_failure(job, outcome)
            else:
                success = SaveState.COMMITTED if is_save else SaveState.SNAPSHOTTED
                job.move_to(SaveState.SKIPPED if outcome.skipped else success)
                outcome = replace(outcome, levels=promise.handle.levels)
                self.outcomes.add_report(job, outcome)
            self.admission.note_ended(job.request.number)
            promise.settle(outcome)
        if not (is_save or job.request.is_probe) and isinstance(outcome, SaveReport):
            for observer in self._observers:
                observer.snapshotted(outcome)

    def _clear_leftovers(self) -> None:
        with suppress(WaypostError):
            self._coordinator.watch(self._leftovers.clear_memory)

    def _clear_dead_runs(self) -> None:
        if self._cluster.is_node_leader and self._cluster.staging:
            seconds = min(_DEAD_RUN_SECONDS, self._coordinator.timeout)
            with suppress(WaypostError):
                supervise(lambda: clear_dead_runs(*self._cluster.staging), seconds)


class StageThreads:
    """A thread for each stage, which runs its tasks in order and then notifies `changed`. `Admission` bounds them."""

    def __init__(self, changed: threading.Condition) -> None:
        self._changed = changed
        self._threads: dict[str, tuple[threading.Thread, _Queue]] = {}
        self._tasks = 0

    def is_idle(self) -> bool:
        return not self._tasks

    def is_running(self, name: str) -> bool:
        """False in a forked child, which has none of the threads."""
        return name in self._threads and self._threads[name][0].is_alive()

    def submit(self, name: str, task: Callable[[], None]) -> None:
        with self._changed:
            self._tasks += 1
            if name not in self._threads:
                queue: _Queue = SimpleQueue()
                self._threads[name] = start_daemon(f"waypost-{name}", self._run, queue), queue
        self._threads[name][1].put(task)

    def wait(self, timeout: float | None = None) -> bool:
        """Wait until all are idle. False if `timeout` ran out first."""
        with self._changed:
            return self._changed.wait_for(self.is_idle, timeout)

    def close(self) -> None:
        for _, queue in self._threads.values():
            queue.put(None)
        for thread, _ in self._threads.values():
            if thread is not threading.current_thread():
                thread.join()

    def _run(self, queue: _Queue) -> None:
        while (task := queue.get()) is not None:
            try:
                task()
            except Exception:
                # The thread must go on, or every later job would wait for ever.
                _log.exception("a background task failed")
            finally:
                del task
                with self._changed:
                    self._tasks -= 1
                    self._changed.notify_all()
