"""The driver claims a loop's root at its first step, and watches for another job that takes it over.

What keeps two jobs' checkpoints apart is the root's log, which refuses the older job's saves. This only makes the
takeover happen, and show, early. So a driver that cannot reach the root does without it.
"""

import logging
import threading
from collections.abc import Callable

from waypost.elastic.controller.events import Event, RootTakenOver, RootWriteFailed
from waypost.elastic.protocol.config import WorkerConfig
from waypost.errors import WaypostError
from waypost.runtime.deadlines import supervise
from waypost.universal_format import run_log
from waypost.universal_format.log_records import FencingToken, taken_over
from waypost.universal_format.storage import Storage, open_storage

_log = logging.getLogger("waypost")
_TIMEOUT_SECONDS = 10.0


class OwnershipMonitor:
    def __init__(self, config: WorkerConfig, post: Callable[[Event], None]) -> None:
        self._config, self._post = config, post
        self._has_begun, self._closed = False, threading.Event()

    def begin(self) -> None:
        """Claim the root. Call it only after the restore: a job that does not fit must leave the writer alone."""
        if self._has_begun or not self._config.policy.saves:
            return
        self._has_begun = True
        # The workers' terms begin at 1, so this fences none of them.
        if not self._attempt(lambda storage: run_log.EpochWriter(storage, FencingToken(self._config.job, 0))):
            self._post(RootWriteFailed())
        threading.Thread(target=self._watch, name="waypost-ownership", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        while not self._closed.wait(self._config.policy.heartbeat_timeout / 2):
            self._attempt(self._check_owner)

    def _check_owner(self, storage: Storage) -> None:
        if run_log.is_taken_over(storage, self._config.job) and not self._closed.is_set():
            self._post(RootTakenOver(str(taken_over(storage.url))))

    def _attempt(self, work: Callable[[Storage], object]) -> bool:
        url, options = self._config.checkpoint or "", self._config.checkpoint_options
        reach, is_single = options.get("storage_options"), options.get("single_writer", False)
        try:
            supervise(lambda: work(open_storage(url, reach, single_writer=is_single)), _TIMEOUT_SECONDS)
        except WaypostError as error:
            _log.debug("the driver leaves %s to its workers: %s", url, error)
            return False
        return True
