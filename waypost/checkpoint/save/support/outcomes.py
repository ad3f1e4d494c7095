"""What became of past saves and snapshots: the stats, and which failures are raised to the program at which call."""

import threading
from collections import deque
from collections.abc import Iterable

from waypost.checkpoint.reports import SaveHandle, SavePromise, SaveReport, Stats
from waypost.checkpoint.save.states import SaveJob, SaveState, error_of
from waypost.errors import DeadlineError, StorageError, TornError, UnusableStoreError, WaypostError

# Two, because both saves that may be pending by default can fail in one short outage.
_TOLERATED_IN_A_ROW = 2
_REMEMBERED = 64


class Outcomes:
    """The scheduler records each job here when it ends. A failure has been logged by then, and is raised only once."""

    def __init__(self) -> None:
        self.stats = Stats()
        # The first write that tore a checkpoint, on any rank.
        self.torn: TornError | None = None
        # Why the last snapshot was skipped, if that was because the root could not be claimed.
        self.unclaimed: WaypostError | None = None
        self._recent: deque[SaveHandle] = deque(maxlen=4)
        self._lock = threading.Lock()
        self._fatal: deque[SavePromise] = deque(maxlen=_REMEMBERED)
        # The saves that the store has failed since the last commit, and those that a later commit has superseded.
        self._in_a_row: deque[SavePromise] = deque(maxlen=_REMEMBERED)
        self._superseded: deque[SavePromise] = deque(maxlen=_REMEMBERED)

    @property
    def stall_seconds(self) -> float:
        """What a job costs the training thread: the least of the last few, since some include making a slot."""
        # A copy, since another thread may end a job meanwhile.
        return min((handle.stall_seconds - handle.wait_seconds for handle in self._recent.copy()), default=0.0)

    @property
    def would_fail_close(self) -> bool:
        with self._lock:
            return not all(promise.is_reported for promise in (*self._fatal, *self._in_a_row))

    def add_report(self, job: SaveJob, report: SaveReport) -> None:
        stats = self.stats
        self.count_levels(report.levels)
        if job.state is SaveState.COMMITTED:
            stats.saves, stats.last_save, self.unclaimed = stats.saves + 1, report, None
            with self._lock:
                self._superseded.extend(self._in_a_row)
                self._in_a_row.clear()
        elif report.skipped:
            stats.skipped_snapshots += not job.request.is_probe
        else:
            stats.snapshots += 1
        if not report.skipped:
            self._recent.append(job.request.promise.handle)

    def add_failure(self, job: SaveJob, error: WaypostError) -> None:
        promise, is_transient = job.request.promise, _is_failure_of_store(job, error)
        self.stats.failed += 1
        with self._lock:
            if isinstance(error, TornError):
                # Only the jobs that were pending can be torn as well, since later ones wait for their copy.
                self.torn = self.torn or error
                self._in_a_row.append(promise)
                return
            if is_transient:
                self._in_a_row.append(promise)
            if not is_transient or len(self._in_a_row) > _TOLERATED_IN_A_ROW:
                self._fatal.append(promise)

    def count_levels(self, levels: Iterable[str]) -> None:
        # A new dict, since copies of the stats that were handed out share the old one.
        with self._lock:
            self.stats.by_level = self.stats.by_level | {level: self.stats.by_level[level] + 1 for level in levels}

    def raise_fatal(self, started: SaveHandle | None = None) -> None:
        """For a call that starts more work. The job that it has just `started` is left for a later call."""
        if self._fatal:
            self._raise_first([self._fatal], started)

    def raise_at_close(self) -> None:
        self._raise_first([self._fatal, self._in_a_row], None)
        if self.unclaimed is not None:
            raise StorageError(f"the last snapshots are kept nowhere: {self.unclaimed}")

    def raise_any(self) -> None:
        self._raise_first([self._fatal, self._in_a_row, self._superseded], None)

    def _raise_first(self, groups: Iterable[deque[SavePromise]], started: SaveHandle | None) -> None:
        with self._lock:
            due = [one for group in groups for one in group if one.handle is not started and not one.is_reported]
            for promise in due:
                promise.mark_reported()
        if due:
            due[0].handle.wait()


def _is_failure_of_store(job: SaveJob, error: WaypostError) -> bool:
    """Whether the store failed this save, in the claim or the commit, so that the next save may well succeed."""
    if job.identity is None and isinstance(error, UnusableStoreError):
        return False
    reached_store = job.finalized.done() and (error_of(job.finalized) is None or job.identity is None)
    # A job with no tensors finishes an earlier process's save, which is all the store's work.
    is_store_work = reached_store or job.captured.frozen is None
    return job.request.is_save and isinstance(error, StorageError | DeadlineError) and is_store_work
