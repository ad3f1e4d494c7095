"""Which failed saves and snapshots the program is told of by an exception, and at which of its calls."""

import threading
from collections import deque
from collections.abc import Iterable

from waypost.checkpoint.reports import SaveHandle
from waypost.checkpoint.save.save_job import SaveJob
from waypost.errors import DeadlineError, StorageError, TornError, UnusableStoreError, WaypostError

# Two, because both saves that may be pending by default can fail in one short outage.
_TOLERATED_IN_A_ROW = 2
_REMEMBERED = 64


class Failures:
    """Each failure has been logged when it happened, and is raised at most once."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._fatal: deque[SaveHandle] = deque(maxlen=_REMEMBERED)
        # The saves that the store has failed since it last took one, and those before that.
        self._in_a_row: deque[SaveHandle] = deque(maxlen=_REMEMBERED)
        self._made_good: deque[SaveHandle] = deque(maxlen=_REMEMBERED)
        # The first write that tore a checkpoint, on any rank.
        self.torn: TornError | None = None

    @property
    def would_fail_close(self) -> bool:
        with self._lock:
            return not all(handle._reported for handle in (*self._fatal, *self._in_a_row))

    def add(self, job: SaveJob, error: WaypostError) -> None:
        handle, may_pass = job.handle, _may_pass(job, error)
        with self._lock:
            if isinstance(error, TornError):
                # Only the jobs that were pending can be torn as well, since later ones wait for their copy.
                self.torn = self.torn or error
                self._in_a_row.append(handle)
                return
            if may_pass:
                self._in_a_row.append(handle)
            if not may_pass or len(self._in_a_row) > _TOLERATED_IN_A_ROW:
                self._fatal.append(handle)

    def note_commit(self) -> None:
        with self._lock:
            self._made_good.extend(self._in_a_row)
            self._in_a_row.clear()

    def raise_fatal(self, before: SaveHandle | None = None) -> None:
        """For a call that starts more work. `before` is the job that this call has started."""
        if self._fatal:
            self._raise_first([self._fatal], before)

    def raise_at_close(self) -> None:
        self._raise_first([self._fatal, self._in_a_row], None)

    def raise_any(self) -> None:
        self._raise_first([self._fatal, self._in_a_row, self._made_good], None)

    def _raise_first(self, groups: Iterable[deque[SaveHandle]], before: SaveHandle | None) -> None:
        with self._lock:
            handles = [handle for group in groups for handle in group if handle is not before and not handle._reported]
            for handle in handles:
                handle._reported = True
        if handles:
            handles[0].wait()


def _may_pass(job: SaveJob, error: WaypostError) -> bool:
    """Whether it was the store that failed this save, in the claim or in the commit, and not the state or a rank."""
    if job.identity is None and isinstance(error, UnusableStoreError):
        return False
    # A job with no frozen state finishes an earlier process's save, which is all the store's work.
    reached_the_store = job.sealed.is_set() and (job.error is None or job.identity is None)
    return job.saved and isinstance(error, StorageError | DeadlineError) and (reached_the_store or job.frozen is None)
