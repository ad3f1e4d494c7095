"""A loop's hold on its root: taken before its first step, and watched until its end.

What keeps two jobs' checkpoints apart is the log, which refuses the workers of one that has been ousted. This only
makes that happen early, so a driver that cannot reach the root does without it.
"""

import logging
import threading
from collections.abc import Callable

from waypost.elastic.controller.events import Event, Ousted, RootInDoubt
from waypost.elastic.protocol.assignment import Assignment
from waypost.errors import WaypostError
from waypost.runtime.deadlines import supervise
from waypost.universal_format import run_log
from waypost.universal_format.fencing import FencingToken, taken_over
from waypost.universal_format.storage import Storage, open_storage

_log = logging.getLogger("waypost")
_PATIENCE_SECONDS = 10.0


class OwnershipMonitor:
    def __init__(self, assignment: Assignment, post: Callable[[Event], None]) -> None:
        self._assignment, self._post = assignment, post
        self._has_begun, self._closed = False, threading.Event()

    def begin(self) -> None:
        """Not before the state is restored: a job that does not fit the root must leave its writer alone."""
        if self._has_begun or not self._assignment.policy.saves:
            return
        self._has_begun = True
        # The workers' terms begin at 1, so this fences none of them.
        if not self._attempt(lambda storage: run_log.Writer(storage, FencingToken(self._assignment.job, 0))):
            self._post(RootInDoubt())
        threading.Thread(target=self._watch, name="waypost-tenancy", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        while not self._closed.wait(self._assignment.policy.heartbeat_timeout / 2):
            self._attempt(self._look)

    def _look(self, storage: Storage) -> None:
        if run_log.is_ousted(storage, self._assignment.job) and not self._closed.is_set():
            self._post(Ousted(str(taken_over(storage.url))))

    def _attempt(self, work: Callable[[Storage], object]) -> bool:
        url, options = self._assignment.checkpoint or "", self._assignment.checkpoint_options
        reach, is_single = options.get("storage_options"), options.get("single_writer", False)
        try:
            supervise(lambda: work(open_storage(url, reach, single_writer=is_single)), _PATIENCE_SECONDS)
        except WaypostError as error:
            _log.debug("the driver leaves %s to its workers: %s", url, error)
            return False
        return True
