"""The background half of saving: a thread for each stage, and the account of the slots that jobs hold.

    stage ──> seal and protect ──> local disk ──> root

Every stage gets a job as soon as the ranks have agreed on it, and trails the one before. No wait here needs a
deadline of its own: each ends when a job moves on, and every step of a job has one.
"""

import logging
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from queue import SimpleQueue

from waypost.checkpoint.choice import Unfinished
from waypost.checkpoint.cluster import Cluster
from waypost.checkpoint.committer import Committer
from waypost.checkpoint.levels.parts import Part
from waypost.checkpoint.levels.shelf import PEER
from waypost.checkpoint.local_disk import LocalDisk
from waypost.checkpoint.peers import Peers
from waypost.checkpoint.reports import SaveHandle, SaveReport, Stats
from waypost.checkpoint.save_job import SaveJob
from waypost.checkpoint.sealer import Sealer
from waypost.checkpoint.slot_pool import SlotPool
from waypost.checkpoint.stager import Pace, Stager, release
from waypost.errors import CorruptError, DeadlineError, WaypostError, as_waypost_error
from waypost.universal_format.manifest import Identity

_log = logging.getLogger("waypost")
_SNAPSHOTS_IN_FLIGHT = 2
# Skipped snapshots hold no slot, but each still needs a word between the ranks.
_MAX_UNBEGUN = 8


class _Lane:
    """A thread that runs what it is given, in order. Its queue is bounded by the account of slots."""

    def __init__(self, name: str, done: Callable[[], None]) -> None:
        self._queue: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._done = done
        self.thread = threading.Thread(target=self._run, name=f"waypost-{name}", daemon=True)

    def put(self, task: Callable[[], None] | None) -> None:
        self._queue.put(task)

    def _run(self) -> None:
        while (task := self._queue.get()) is not None:
            try:
                task()
            except Exception:
                # Without its thread, every later job would wait for ever.
                _log.exception("a background task failed")
            finally:
                del task
                self._done()


class Pipeline:
    def __init__(
        self,
        peers: Peers,
        cluster: Cluster,
        pool: SlotPool,
        stages: tuple[Stager, Sealer, LocalDisk | None, Committer],
        slots: int,
        memory_keep: int,
    ) -> None:
        self._peers, self._cluster, self._pool = peers, cluster, pool
        self._stager, self._sealer, self._disk, self._committer = stages
        self._slots, self._memory_keep = slots, memory_keep
        self._max_slots = slots + memory_keep + 1
        self._max_owed = slots + (self._disk.keep if self._disk else 0)
        self._lanes: dict[str, _Lane] = {}
        self._changed = threading.Condition()
        self._tasks = self._unbegun = self._slots_held = 0
        # By number: saves that only their slot holds, saves that the root lacks, and snapshots in flight.
        self._waiting: set[int] = set()
        self._owed: set[int] = set()
        self._snapshots: set[int] = set()
        # Whole in memory on all ranks, oldest first, and so not to be overwritten.
        self._kept: list[SaveJob] = []
        # This process's first job that was whole in memory, which replaces what earlier ones left.
        self._first: Identity | None = None
        self.stats = Stats()
        self._recent: deque[SaveHandle] = deque(maxlen=4)
        self._failed: list[SaveHandle] = []

    @property
    def idle(self) -> bool:
        return not self._tasks

    @property
    def has_news(self) -> bool:
        """A job has failed, and the program has not been told."""
        return not all(handle._reported for handle in self._failed)

    @property
    def running(self) -> bool:
        """A forked child has none of the threads."""
        return "stage" in self._lanes and self._lanes["stage"].thread.is_alive()

    @property
    def newest(self) -> SaveJob | None:
        """The newest job that memory is keeping."""
        return self._kept[-1] if self._kept else None

    def admit_save(self, urgent: bool) -> bool:
        """Wait for room, and return whether that was needed. An urgent save may take a snapshot's slot."""

        def has_room() -> bool:
            behind = len(self._waiting) >= self._slots or len(self._owed) >= self._max_owed
            return self._slots_held < self._max_slots and (urgent or not behind)

        with self._changed:
            waits = not has_room()
            self._changed.wait_for(has_room)
        return waits

    def admit_snapshot(self, block: bool) -> bool:
        """Whether there is room."""

        def has_slot() -> bool:
            free = self._slots_held < self._max_slots and len(self._snapshots) < _SNAPSHOTS_IN_FLIGHT
            return free and self._pool.has_room_for_snapshot()

        with self._changed:
            self._changed.wait_for(lambda: self._unbegun < _MAX_UNBEGUN)
            if block:
                self._changed.wait_for(lambda: (not self._snapshots and has_slot()) or self.idle)
            return has_slot()

    def start(self, job: SaveJob) -> None:
        with self._changed:
            self._unbegun += 1
            if not job.busy:
                job.users, self._slots_held = 1, self._slots_held + 1
                for account in (self._waiting, self._owed) if job.saved else (self._snapshots,):
                    account.add(job.number)
        self._give("stage", partial(self._stage, job))

    def finish(self, number: int, save: Unfinished) -> None:
        """Commit what an earlier process staged, ahead of this one's saves."""
        self._cluster.owed.add(save.where.identity)
        self._give("root", partial(self._finish, number, save))

    def raise_failure(self, before: SaveHandle | None = None) -> None:
        """Raise the first error that the program has not been given yet. Later ones have been logged."""
        if not self._failed:
            return
        with self._changed:
            failed = [handle for handle in self._failed if handle is not before]
            self._failed = [handle for handle in self._failed if handle is before]
        for handle in failed:
            if not handle._reported:
                handle.wait()

    def wait(self, timeout: float | None = None) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self.idle, timeout)

    def close(self, *, keep: bool, clean: bool) -> None:
        """Once idle. With `keep`, memory stays as it is for the next process; if `clean`, none is left."""
        for lane in self._lanes.values():
            lane.put(None)
        for lane in self._lanes.values():
            if lane.thread is not threading.current_thread():
                lane.thread.join()
        kept, self._kept = self._kept, []
        for job in kept:
            self._let_go(job)
        self._pool.close(keep=keep)
        if clean and not keep and self._cluster.restored is not None:
            self._remove_orphans()
        for shelf in self._cluster.here.shelves:
            shelf.disown()
        if self._disk is not None:
            self._disk.close()

    def _give(self, name: str, task: Callable[[], None]) -> None:
        with self._changed:
            self._tasks += 1
            if name not in self._lanes:
                self._lanes[name] = _Lane(name, self._task_done)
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
            release(job)
            if not job.busy:
                self._let_go(job)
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
        try:
            job.identity = job.identity or self._committer.claim(job.topic("claim"), job.doing, job.number)
            job.named.set()
            self._sealer.seal(job)
        except Exception as error:
            job.error = as_waypost_error(error)
        job.named.set()
        job.hashed.wait()
        job.sealed.set()
        self._stager.trusted = job.manifests if job.error is None else None
        # After a deadline, a late rank may still come for them.
        if job.posted and not isinstance(job.error, DeadlineError):
            self._peers.retract(job.digest_topic(self._peers.rank))
        in_memory = job.error is None and job.outlives
        if in_memory:
            if job.lasting and self._cluster.redundancy is not None and not self._sealer.protect(job):
                self.stats.unprotected += 1
            self._keep(job)
        self._let_go(job)
        job.protected.set()
        if not job.saved and not job.to_disk:
            self._settle_snapshot(job)
        if in_memory and self._first is None:
            self._first = job.identity
            self._remove_orphans()

    def _shelve(self, job: SaveJob) -> None:
        assert self._disk is not None
        try:
            self._disk.write(job)
        except Exception as error:
            _log.warning("the local disk was passed over: %s", error)
        job.protected.wait()
        if job.on_disk is not None or not job.saved:
            self._let_go(job)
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
                self._peers.watch(lambda: self._pool.witness(job.identity))
        # Its own use, and that of the disk unless the disk took the job.
        for _ in range(from_slot + (job.on_disk is None)):
            self._let_go(job)
        if job.committed and not job.lasting:
            self._keep_only(lambda kept: [other for other in kept if other is not job])
        self._settle(job, outcome)
        if self._disk is not None:
            self._disk.drained(job)
        self._committer.tidy()

    def _finish(self, number: int, save: Unfinished) -> None:
        handle = SaveHandle(save.step)
        try:
            self._committer.finish(number, save, self._cluster, handle)
            self._cluster.owed.discard(save.where.identity)
            self.stats.saves += 1
        except CorruptError as error:
            self._cluster.owed.discard(save.where.identity)
            _log.warning("a save is lost: %s", error)
        except Exception as error:
            self._settle(SaveJob(number, handle, saved=True), as_waypost_error(error))
        self._committer.tidy()
        if self._first is not None:
            self._remove_orphans()

    def _keep(self, job: SaveJob) -> None:
        def newest(kept: list[SaveJob]) -> list[SaveJob]:
            jobs = [*kept, job]
            # While parity fails, the last one that has it is the only defence against losing a node.
            protected = [other for other in jobs if PEER in other.handle.levels][-1:]
            recent = jobs[-self._memory_keep :] if job.lasting else [job]
            return [other for other in jobs if other in (*protected, *recent)]

        with self._changed:
            job.users += 1
        self._keep_only(newest)

    def _keep_only(self, choose: Callable[[list[SaveJob]], list[SaveJob]]) -> None:
        with self._changed:
            self._kept, before = choose(self._kept), self._kept
            retired = [old for old in before if old not in self._kept]
        for old in retired:
            self._let_go(old)

    def _let_go(self, job: SaveJob) -> None:
        with self._changed:
            job.users -= 1
            if job.users:
                return
            slot, job.slot = job.slot, None
        if slot is not None and job.failure is not None:
            # An abandoned thread may still be writing to it.
            self._pool.discard(slot)
        elif slot is not None:
            self._pool.give_back(slot)
        with self._changed:
            self._slots_held -= 1
            self._changed.notify_all()

    def _settle_snapshot(self, job: SaveJob) -> None:
        report = job.handle._report(nbytes=job.nbytes, metrics=job.metrics, skipped=not job.handle.levels)
        self._settle(job, job.error or report)

    def _settle(self, job: SaveJob, outcome: SaveReport | WaypostError) -> None:
        if isinstance(outcome, WaypostError) and not job.handle._reported:
            _log.error("a %s failed: %s", "save" if job.saved else "snapshot", outcome)
        with self._changed:
            if isinstance(outcome, WaypostError):
                self._failed.append(job.handle)
            else:
                outcome = replace(outcome, levels=job.handle.levels)
                self.stats._count(job.saved, outcome)
                self._recent.extend([] if outcome.skipped else [job.handle])
            for account in (self._waiting, self._owed, self._snapshots):
                account.discard(job.number)
            job.handle._settle(outcome)
            self._changed.notify_all()

    def _remove_orphans(self) -> None:
        """What earlier processes left in memory, now that this one has something newer or has ended well."""
        disk = self._cluster.disk
        shelves = [shelf for shelf in self._cluster.staging if disk is None or shelf.path != disk.path]
        inherited = {identity for shelf in self._cluster.here.shelves for identity in shelf.inherited}

        def is_earlier(part: Part) -> bool:
            """A job that began later, or that died after this one's restore, will come back for its own."""
            found, first = part.label.identity, self._first
            return found in inherited or (first is not None and (found.run != first.run or found < first))

        with suppress(WaypostError):
            self._peers.watch(lambda: self._cluster.remove_orphans(shelves, is_earlier))
