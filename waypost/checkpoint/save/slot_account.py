"""Which jobs hold a slot: those that a stage still uses, and those that memory is keeping."""

import threading
from collections.abc import Callable

from waypost.checkpoint.reports import PEER
from waypost.checkpoint.save.save_job import SaveJob
from waypost.checkpoint.save.slot_pool import SlotPool
from waypost.errors import TornError


class SlotAccount:
    """`changed` guards it, and is notified when a slot comes free."""

    def __init__(self, pool: SlotPool, changed: threading.Condition, slots: int, memory_keep: int) -> None:
        self._pool, self._changed, self._memory_keep = pool, changed, memory_keep
        self._held, self._most = 0, slots + memory_keep + 1
        # Whole in memory on all ranks, oldest first, and so not to be overwritten.
        self.kept: list[SaveJob] = []
        # The newest job if it holds NaN. It is kept apart, so that it takes the place of none that a restore accepts.
        self.diverged: SaveJob | None = None

    @property
    def has_free(self) -> bool:
        return self._held < self._most + (self.diverged is not None)

    def hold(self, job: SaveJob) -> None:
        """With `changed` held."""
        job.users, self._held = 1, self._held + 1

    def keep(self, job: SaveJob) -> None:
        def newest(kept: list[SaveJob]) -> list[SaveJob]:
            jobs = [*kept, job]
            # While parity fails, the last one that has it is the only defence against losing a node.
            protected = [other for other in jobs if PEER in other.handle.levels][-1:]
            recent = jobs[-self._memory_keep :] if job.lasting else [job]
            return [other for other in jobs if other in (*protected, *recent)]

        with self._changed:
            job.users += 1
        self.keep_only(newest)

    def set_diverged(self, job: SaveJob | None) -> None:
        with self._changed:
            self.diverged, earlier = job, self.diverged
            if job is not None:
                job.users += 1
        if earlier is not None:
            self.let_go(earlier)

    def keep_only(self, choose: Callable[[list[SaveJob]], list[SaveJob]]) -> None:
        with self._changed:
            self.kept, before = choose(self.kept), self.kept
            retired = [old for old in before if old not in self.kept]
        for old in retired:
            self.let_go(old)

    def let_go(self, job: SaveJob) -> None:
        with self._changed:
            job.users -= 1
            if job.users:
                return
            slot, job.slot = job.slot, None
        if slot is not None and job.failure is not None and not isinstance(job.failure, TornError):
            # An abandoned thread may still be writing to it.
            self._pool.discard(slot)
        elif slot is not None:
            self._pool.give_back(slot)
        with self._changed:
            self._held -= 1
            self._changed.notify_all()
