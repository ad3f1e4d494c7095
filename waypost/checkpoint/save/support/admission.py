"""Bounding the memory of the save path: which finished jobs keep their slots, and whether another job may start."""

import logging
import sys
import threading
from collections.abc import Callable, Collection

from waypost.checkpoint.options import CheckpointerOptions
from waypost.checkpoint.reports import PEER
from waypost.checkpoint.save.cleanup.retention import kept_in_memory
from waypost.checkpoint.save.slots.pool import SlotLease, SlotLeases, SlotPool
from waypost.checkpoint.save.states import SaveJob, SaveRequest

_log = logging.getLogger("waypost")
_SNAPSHOTS_IN_FLIGHT = 2
# A snapshot that will be skipped holds no slot, but still needs a round between the ranks.
_MAX_UNPLANNED = 8


class KeptJobs:
    """Holds a lease on each job that a restart may restore from memory. Without it the snapshot is deleted."""

    def __init__(self, changed: threading.Condition, memory_keep: int) -> None:
        self._changed, self._memory_keep = changed, memory_keep
        # Healthy and whole in memory on all ranks, oldest first.
        self.healthy: list[SaveJob] = []
        # The newest job if it holds NaN. It is kept apart, so that it displaces no job that a restore would accept.
        self.diverged: SaveJob | None = None
        # Those of `healthy` that stay only so that the run can roll back to them, and for how many there is room.
        self.held: list[SaveJob] = []
        self.max_held = sys.maxsize
        self._leases: dict[SaveJob, SlotLease] = {}

    def add(self, job: SaveJob, lease: SlotLease, inherited: Collection[int]) -> Collection[int]:
        """Returns the steps to hold, among these jobs' and the `inherited` ones that earlier processes left."""

        def has_parity(kept: SaveJob) -> bool:
            return PEER in kept.request.promise.handle.levels

        count = self._memory_keep if job.request.keep_in_memory else 1
        with self._changed:
            self._leases[job] = lease.share()
            jobs, hold = [*self.healthy, job], job.captured.hold
            recent = kept_in_memory(jobs, count, has_parity)
            by_step = {step: one for one in jobs if (step := one.request.step) is not None}
            steps = sorted(hold({*by_step, *inherited})) if hold and self.max_held else []
            own = [by_step[step] for step in steps if step in by_step]
            self.held = [one for one in own if one not in recent][: self.max_held]
            self.healthy = [one for one in jobs if one in recent or one in self.held]
        self._release_others()
        return [step for step in steps if step not in by_step]

    def remove(self, *jobs: SaveJob) -> None:
        with self._changed:
            self.healthy = [other for other in self.healthy if other not in jobs]
            self.held = [other for other in self.held if other not in jobs]
            self.diverged = None if self.diverged in jobs else self.diverged
        self._release_others()

    def set_diverged(self, job: SaveJob | None, lease: SlotLease) -> None:
        with self._changed:
            self.diverged = job
            if job is not None:
                self._leases[job] = lease.share()
        self._release_others()

    def clear(self) -> None:
        with self._changed:
            self.healthy, self.held, self.diverged = [], [], None
        self._release_others()

    def _release_others(self) -> None:
        with self._changed:
            retired = [job for job in self._leases if job not in (*self.healthy, self.diverged)]
            leases = [self._leases.pop(job) for job in retired]
        for lease in leases:
            lease.release()


class Admission:
    """Makes a save wait, or a snapshot be skipped, while too many jobs are pending. `changed` guards it."""

    def __init__(
        self, changed: threading.Condition, is_idle: Callable[[], bool], pool: SlotPool, options: CheckpointerOptions
    ) -> None:
        self._changed, self._is_idle, self._pool = changed, is_idle, pool
        self._leases, self.kept = SlotLeases(pool, changed), KeptJobs(changed, options.memory_keep)
        self._max_slots = options.slots + options.memory_keep + 1
        self._max_saves = options.slots
        self._max_uncommitted = options.slots + (options.local_keep if options.local_dir else 0)
        # Job numbers: saves that only their slot holds, saves that the root lacks, and snapshots in flight.
        self._only_in_slot: set[int] = set()
        self._uncommitted: set[int] = set()
        self._snapshots: set[int] = set()
        self._unplanned = 0
        self._is_urgent = self._has_warned = False

    @property
    def has_pending_save(self) -> bool:
        return bool(self._uncommitted)

    def set_urgent(self, is_urgent: bool) -> None:
        """While a preemption waits for its step boundary, every save is admitted as an urgent one."""
        with self._changed:
            self._is_urgent = is_urgent
            self._changed.notify_all()

    def admit_save(self, urgent: bool) -> bool:
        """Wait for room, and return whether there was a wait. An urgent save may take a snapshot's slot."""

        def has_room() -> bool:
            behind = len(self._only_in_slot) >= self._max_saves or len(self._uncommitted) >= self._max_uncommitted
            return self._has_free_slot() and (urgent or self._is_urgent or not behind)

        with self._changed:
            waits = not has_room()
            self._changed.wait_for(has_room)
        return waits

    def admit_snapshot(self, block: bool) -> bool:
        """Whether there is room. With `block`, wait for it as long as pending jobs could make some."""
        kept = self.kept

        def has_room() -> bool:
            free = self._has_free_slot() and len(self._snapshots) < _SNAPSHOTS_IN_FLIGHT
            return free and self._pool.has_room_for_snapshot(len(kept.healthy) - len(kept.held) + bool(kept.diverged))

        with self._changed:
            self._changed.wait_for(lambda: self._unplanned < _MAX_UNPLANNED)
            if block:
                self._changed.wait_for(lambda: (not self._snapshots and has_room()) or self._is_idle())
            while kept.held and not (self._snapshots or self._uncommitted or has_room()):
                # The newest state matters more than an old one. The root still holds one to roll back to.
                kept.max_held = len(kept.held) - 1
                _log.warning("memory is short, so the snapshot of step %s is not held", kept.held[-1].request.step)
                kept.remove(kept.held[-1])
            admitted = has_room()
            if admitted and not block and self._pool.defers_snapshot():
                return False
            if not admitted and self._is_idle() and not self._has_warned:
                self._has_warned = True
                _log.warning("a snapshot is skipped for lack of room; enlarge staging_dir, or lower memory_keep")
            return admitted

    def note_started(self, request: SaveRequest) -> SlotLease | None:
        """Returns the first lease on the job's slot, if it was admitted."""
        with self._changed:
            self._unplanned += 1
            if not request.is_admitted:
                return None
            self._count(request)
            return self._leases.reserve()

    def note_planned(self, request: SaveRequest | None) -> None:
        """`request` is what the ranks agreed on, which may have become a save. None if they do not go ahead."""
        with self._changed:
            self._unplanned -= 1
            if request is not None:
                self._count(request)
            self._changed.notify_all()

    def note_on_disk(self, number: int) -> None:
        with self._changed:
            self._only_in_slot.discard(number)
            self._changed.notify_all()

    def note_ended(self, number: int) -> None:
        with self._changed:
            for numbers in (self._only_in_slot, self._uncommitted, self._snapshots):
                numbers.discard(number)
            self._changed.notify_all()

    def _count(self, request: SaveRequest) -> None:
        self._snapshots.discard(request.number)
        for numbers in (self._only_in_slot, self._uncommitted) if request.is_save else (self._snapshots,):
            numbers.add(request.number)

    def _has_free_slot(self) -> bool:
        return self._leases.slots_in_use < self._max_slots + len(self.kept.held) + (self.kept.diverged is not None)
