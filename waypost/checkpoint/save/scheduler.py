"""The background half of saving: a thread for each stage, and what is let in.

    stage ──> seal and protect ──> local disk ──> root

Every stage gets a job as soon as the ranks have agreed on it, and trails the one before. No wait here needs a
deadline of its own: each ends when a job moves on, and every step of a job has one.
"""

import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial

from waypost.checkpoint.coordination.coordinator import Coordinator
from waypost.checkpoint.levels.cluster import Cluster
from waypost.checkpoint.reports import PEER, ROOT, SaveHandle, SaveReport, Stats
from waypost.checkpoint.restore.choice import Unfinished
from waypost.checkpoint.save.claiming import UnclaimedError
from waypost.checkpoint.save.committer import Committer
from waypost.checkpoint.save.dead_runs import clear_dead_runs
from waypost.checkpoint.save.failures import Failures
from waypost.checkpoint.save.finalizer import Finalizer
from waypost.checkpoint.save.lane import Lane
from waypost.checkpoint.save.leftovers import Leftovers
from waypost.checkpoint.save.local_disk import LocalDisk
from waypost.checkpoint.save.save_job import SaveJob
from waypost.checkpoint.save.slot_account import SlotAccount
from waypost.checkpoint.save.slot_pool import SlotPool
from waypost.checkpoint.save.stager import Pace, Stager, release
from waypost.errors import (
    CorruptError,
    DeadlineError,
    FencedError,
    PeerError,
    UnusableStoreError,
    WaypostError,
    as_waypost_error,
)
from waypost.runtime.deadlines import supervise
from waypost.universal_format.manifest import Identity

_log = logging.getLogger("waypost")
_SNAPSHOTS_IN_FLIGHT = 2
# Skipped snapshots hold no slot, but each still needs a word between the ranks.
_MAX_UNBEGUN = 8
# Another run's root may be on a dead mount, which must not hold this job up for long.
_DEAD_RUN_SECONDS = 30.0


class SaveScheduler:
    def __init__(
        self,
        coordinator: Coordinator,
        cluster: Cluster,
        leftovers: Leftovers,
        pool: SlotPool,
        stages: tuple[Stager, Finalizer, LocalDisk | None, Committer],
        slots: int,
        memory_keep: int,
    ) -> None:
        self._coordinator, self._cluster, self.leftovers, self._pool = coordinator, cluster, leftovers, pool
        self._stager, self._finalizer, self._disk, self._committer = stages
        self._slots = slots
        self._max_owed = slots + (self._disk.keep if self._disk else 0)
        self._lanes: dict[str, Lane] = {}
        self._changed = threading.Condition()
        self._account = SlotAccount(pool, self._changed, slots, memory_keep)
        self._tasks = self._unbegun = 0
        self._pressed = self._told_of_no_room = self._told_of_no_claim = False
        # By number: saves that only their slot holds, saves that the root lacks, and snapshots in flight.
        self._waiting: set[int] = set()
        self._owed: set[int] = set()
        self._snapshots: set[int] = set()
        self.has_started = False
        # The number of the newest job that the root holds as a healthy checkpoint, and whether it holds any of them.
        self.last_committed = 0
        self.has_committed = False
        # This rank never heard whether its last part made a checkpoint whole. Others may have been told that it did.
        self.in_doubt = False
        self.stats = Stats()
        self.on_snapshot: Callable[[SaveReport], None] | None = None
        self._recent: deque[SaveHandle] = deque(maxlen=4)
        self.failures = Failures()
        # Why the last snapshot was skipped, if that was because the root could not be claimed.
        self.unclaimed: WaypostError | None = None

    @property
    def idle(self) -> bool:
        return not self._tasks

    @property
    def running(self) -> bool:
        """A forked child has none of the threads."""
        return "stage" in self._lanes and self._lanes["stage"].thread.is_alive()

    @property
    def newest(self) -> SaveJob | None:
        """The newest job that memory is keeping."""
        return self._account.kept[-1] if self._account.kept else None

    @property
    def unsaved(self) -> SaveJob | None:
        """The newest job that memory is keeping, unless the root has something as new."""
        job = self.newest
        return job if job is not None and not job.committed and job.number > self.last_committed else None

    @property
    def diverged(self) -> SaveJob | None:
        return self._account.diverged

    def is_superseded(self, job: SaveJob) -> bool:
        return job.identity is not None and self._committer.is_superseded(job.identity)

    def witness(self, committed: Identity) -> None:
        """Note in this job's slots the commit that it began from, so that they count for nothing if that is deleted."""
        self._pool.witness(committed)

    def press(self, pressed: bool) -> None:
        """While a preemption waits for its boundary, every save is as good as urgent."""
        with self._changed:
            self._pressed = pressed
            self._changed.notify_all()

    def admit_save(self, urgent: bool) -> bool:
        """Wait for room, and return whether that was needed. An urgent save may take a snapshot's slot."""

        def has_room() -> bool:
            behind = len(self._waiting) >= self._slots or len(self._owed) >= self._max_owed
            return self._account.has_free and (urgent or self._pressed or not behind)

        with self._changed:
            waits = not has_room()
            self._changed.wait_for(has_room)
        return waits

    def admit_snapshot(self, block: bool) -> bool:
        """Whether there is room."""

        def has_slot() -> bool:
            free = self._account.has_free and len(self._snapshots) < _SNAPSHOTS_IN_FLIGHT
            return free and self._pool.has_room_for_snapshot(len(self._account.kept) + bool(self.diverged))

        with self._changed:
            self._changed.wait_for(lambda: self._unbegun < _MAX_UNBEGUN)
            if block:
                self._changed.wait_for(lambda: (not self._snapshots and has_slot()) or self.idle)
            admitted = has_slot()
            if admitted and not block and self._pool.defers_snapshot():
                return False
            if not admitted and self.idle and not self._told_of_no_room:
                self._told_of_no_room = True
                _log.warning("a snapshot is skipped for lack of room; enlarge staging_dir, or lower memory_keep")
            return admitted

    def start(self, job: SaveJob) -> None:
        with self._changed:
            self._unbegun += 1
            if not job.busy:
                self._account.hold(job)
                for account in (self._waiting, self._owed) if job.saved else (self._snapshots,):
                    account.add(job.number)
        if not self.has_started:
            self.has_started = True
            self.leftovers.begin_writing()
            self._give("stage", self._clear_dead_runs)
        self._give("stage", partial(self._stage, job))

    def claim_early(self, job: SaveJob) -> "Future[None] | None":
        """Before `start`. On rank 0 the root is claimed at once, so that the program's call can hear how that went."""
        if self._coordinator.rank:
            return None
        outcome: Future[None] = Future()

        def claim() -> None:
            try:
                self._committer.claimant.claim_early(job.number, job.handle.step)
                outcome.set_result(None)
            except WaypostError as error:
                outcome.set_exception(error)

        self._give("seal", claim)
        return outcome

    def finish(self, number: int, save: Unfinished) -> None:
        """Commit what an earlier process left on the nodes, ahead of this one's saves."""
        self.leftovers.finishing.add(save.where.identity)
        self._give("root", partial(self._finish, number, save))

    def promote(self, job: SaveJob, number: int) -> SaveHandle:
        """Collective, once idle. Commit a job that memory is keeping: a snapshot, or a save that the store failed."""
        earlier, job.handle = job.handle, SaveHandle(job.handle.step)
        job.number, job.saved, job.handle.levels = number, True, earlier.levels
        job.handle._reported = earlier._reported
        self._give("root", partial(self._promote, job))
        return job.handle

    def wait(self, timeout: float | None = None) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self.idle, timeout)

    def close(self, *, keep: bool) -> None:
        """Once idle. With `keep`, memory stays as it is for the next process."""
        for lane in self._lanes.values():
            lane.put(None)
        for lane in self._lanes.values():
            if lane.thread is not threading.current_thread():
                lane.thread.join()
        self._account.keep_only(lambda _: [])
        self._account.set_diverged(None)
        self._pool.close(keep=keep)
        if not keep:
            self._clear_leftovers()
        for node_store in self._cluster.here.node_stores:
            node_store.disown()
        if self._disk is not None:
            self._disk.close()

    def _give(self, name: str, task: Callable[[], None]) -> None:
        with self._changed:
            self._tasks += 1
            if name not in self._lanes:
                self._lanes[name] = Lane(name, self._task_done)
                self._lanes[name].thread.start()
        self._lanes[name].put(task)

    def _task_done(self) -> None:
        with self._changed:
            self._tasks -= 1
            self._changed.notify_all()

    def _stage(self, job: SaveJob) -> None:
        outcome: SaveReport | WaypostError | None = None
        try:
            if not self._stager.begin(job, self.pace()):
                outcome = job.handle._report(skipped=True)
                if job.saved and self._coordinator.rank == 0:
                    _log.warning(
                        "the last snapshot, of step %s, was skipped; end with a save to keep it", job.handle.step
                    )
        except Exception as error:
            outcome = as_waypost_error(error)
        with self._changed:
            self._unbegun -= 1
            self._changed.notify_all()
            if outcome is None and job.saved:
                self._snapshots.discard(job.number)
                self._waiting.add(job.number)
                self._owed.add(job.number)
        if outcome is not None:
            # A skipped snapshot may turn out to be the run's last, so the saver holds on to its tensors.
            if isinstance(outcome, WaypostError) or (job.frozen is not None and job.frozen.blocked_by):
                release(job)
            job.staged.set()
            job.released.set()
            if not job.busy:
                self._account.let_go(job)
            self._settle(job, outcome)
            return
        job.to_disk = self._disk is not None and (job.saved or job.to_disk)
        # The seal has the use that was counted at the start. The root asks for one only when it gets to the job.
        job.users += job.saved or job.to_disk
        self._give("seal", partial(self._seal, job))
        if job.to_disk:
            self._give("disk", partial(self._shelve, job))
        if job.saved:
            self._give("root", partial(self._commit, job))
        self._stager.fill(job)

    def pace(self) -> Pace:
        """The stall is the least of the last few, since some are mostly the making of a slot."""
        stall = min((handle.stall_seconds - handle.wait_seconds for handle in self._recent), default=0.0)
        return Pace(not self._owed, stall, self.stats.last_save.durable_seconds if self.stats.last_save else 0.0)

    def _seal(self, job: SaveJob) -> None:
        claimant = self._committer.claimant
        try:
            if job.identity is None:
                job.identity, job.writer = claimant.claim(
                    job.topic("claim"), job.doing, job.number, job.handle.step, job.shapes, optional=not job.saved
                )
            self.leftovers.claimed(job.identity, claimant.history)
            job.named.set()
            self._finalizer.seal(job)
        except Exception as error:
            job.error = as_waypost_error(error)
        if job.error is None or (job.label is not None and isinstance(job.error, DeadlineError | PeerError)):
            self.in_doubt = job.error is not None
        job.named.set()
        job.hashed.wait()
        job.sealed.set()
        self._stager.trusted = job.manifests if job.error is None else None
        # After a deadline, a late rank may still come for them.
        if job.posted and not isinstance(job.error, DeadlineError):
            self._coordinator.retract(*job.posted)
        in_memory = job.error is None and job.outlives and job.healthy
        if in_memory:
            if job.lasting and self._cluster.redundancy is not None and not self._finalizer.protect(job):
                self.stats.unprotected += 1
            self._account.keep(job)
        if job.error is None:
            self._account.set_diverged(job if job.outlives and not (job.healthy or job.saved) else None)
        self._account.let_go(job)
        job.protected.set()
        if not job.saved and not job.to_disk:
            self._settle_snapshot(job)
        if in_memory and (self._cluster.redundancy is None or PEER in job.handle.levels):
            assert job.identity is not None
            if self.leftovers.replaced_by(job.identity):
                self._clear_leftovers()

    def _shelve(self, job: SaveJob) -> None:
        assert self._disk is not None
        try:
            self._disk.write(job)
        except Exception as error:
            _log.warning("the local disk was passed over: %s", error)
        job.protected.wait()
        if job.on_disk is not None or not job.saved:
            self._account.let_go(job)
            with self._changed:
                self._waiting.discard(job.number)
                self._changed.notify_all()
        job.shelved.set()
        if not job.saved:
            self._settle_snapshot(job)

    def _commit(self, job: SaveJob) -> None:
        with self._changed:
            from_slot = job.users > 0
            job.users += from_slot
        outcome: SaveReport | WaypostError
        try:
            outcome = self._committer.commit(job, from_slot)
            job.committed = True
        except Exception as error:
            outcome = as_waypost_error(error)
        job.protected.wait()
        if job.to_disk:
            job.shelved.wait()
        if job.committed:
            with suppress(WaypostError):
                self._coordinator.watch(lambda: self._pool.witness(job.identity))
        # Its own use, and that of the disk unless the disk took the job.
        for _ in range(from_slot + (job.on_disk is None)):
            self._account.let_go(job)
        if job.committed and not job.lasting:
            self._account.keep_only(lambda kept: [other for other in kept if other is not job])
        self._settle_save(job, outcome)

    def _promote(self, job: SaveJob) -> None:
        outcome: SaveReport | WaypostError
        try:
            outcome = self._committer.commit(job, from_slot=True)
            job.committed = True
        except Exception as error:
            outcome = as_waypost_error(error)
        self._settle_save(job, outcome)

    def _finish(self, number: int, save: Unfinished) -> None:
        handle, identity = SaveHandle(save.step), save.where.identity
        try:
            self._committer.finish(number, save, self._cluster, handle)
            self.leftovers.committed(identity)
            self.has_committed = True
            self.stats.saves += 1
            self.stats._reach([ROOT])
        except FencedError:
            pass  # A later job has committed meanwhile, which supersedes it.
        except CorruptError as error:
            _log.warning("a save is lost: %s", error)
        except UnusableStoreError as error:
            _log.warning("step %s stays on the nodes, for a process that may write to the root: %s", save.step, error)
        except Exception as error:
            self._settle(SaveJob(number, handle, saved=True), as_waypost_error(error))
        self.leftovers.finishing.discard(identity)
        self._committer.tidy()
        self._clear_leftovers()

    def _settle_save(self, job: SaveJob, outcome: SaveReport | WaypostError) -> None:
        supersedes = job.committed and job.healthy
        is_first = supersedes and not self.last_committed
        if supersedes and job.identity is not None:
            self.last_committed, self.has_committed = max(self.last_committed, job.number), True
            self.leftovers.committed(job.identity)
            is_first |= self.leftovers.replaced_by(job.identity)
        self._settle(job, outcome)
        if self._disk is not None:
            self._disk.drained(job)
        self._committer.tidy()
        if is_first:
            self._clear_leftovers()

    def _settle_snapshot(self, job: SaveJob) -> None:
        facts = {"nbytes": job.nbytes, "metrics": job.metrics, "healthy": job.healthy}
        report = job.handle._report(**facts, skipped=not job.handle.levels)
        unclaimed = isinstance(job.error, UnclaimedError)
        self.unclaimed = job.error if unclaimed else None
        if unclaimed and not self._told_of_no_claim:
            self._told_of_no_claim = True
            _log.warning("snapshots are skipped until the root can be claimed: %s", job.error)
        self._settle(job, report if unclaimed else job.error or report)

    def _settle(self, job: SaveJob, outcome: SaveReport | WaypostError) -> None:
        if isinstance(outcome, WaypostError) and not job.handle._reported and not self._coordinator.disbanded:
            _log.error("a %s failed: %s", "save" if job.saved else "snapshot", outcome)
        with self._changed:
            if isinstance(outcome, WaypostError):
                self.failures.add(job, outcome)
                self.stats.failed += 1
            else:
                outcome = replace(outcome, levels=job.handle.levels)
                if job.committed:
                    self.unclaimed = None
                    self.failures.note_commit()
                self.stats._count(job.committed, outcome)
                self._recent.extend([] if outcome.skipped else [job.handle])
            for account in (self._waiting, self._owed, self._snapshots):
                account.discard(job.number)
            job.handle._settle(outcome)
            self._changed.notify_all()
        if self.on_snapshot is not None and not job.saved and isinstance(outcome, SaveReport):
            self.on_snapshot(outcome)

    def _clear_leftovers(self) -> None:
        with suppress(WaypostError):
            self._coordinator.watch(self.leftovers.clear_memory)

    def _clear_dead_runs(self) -> None:
        if self._cluster.leads and self._cluster.staging:
            with suppress(WaypostError):
                supervise(
                    lambda: clear_dead_runs(*self._cluster.staging), min(_DEAD_RUN_SECONDS, self._coordinator.timeout)
                )
