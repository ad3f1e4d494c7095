"""The driver's dealings with other jobs on its root: waiting for the last one, claiming it, and handing it on."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from waypost.elastic.controller import events
from waypost.elastic.protocol.config import WorkerConfig
from waypost.elastic.worker.orphan_board import Board, Round, await_end, earlier_boards, silence_of
from waypost.errors import JobStoppedError, WaypostError
from waypost.runtime.deadlines import start_daemon, supervise
from waypost.universal_format import run_log
from waypost.universal_format.log_records import FencingToken, taken_over
from waypost.universal_format.storage import Storage, open_storage

_ROOT_SECONDS = 10.0
_BEAT_SECONDS = 1.0


def await_last_job(config: WorkerConfig, cancelled: threading.Event) -> None:
    """Wait while an earlier job's workers are saving to the root. The workers look again, in case this one cannot."""

    def check() -> None:
        if cancelled.is_set():
            raise JobStoppedError("the job has ended meanwhile")

    if config.checkpoint is not None:
        with suppress(WaypostError):
            storage = open_storage(config.checkpoint, config.checkpoint_options.get("storage_options"))
            for board in earlier_boards(storage, config, _ROOT_SECONDS):
                await_end(board, config, _ROOT_SECONDS, check, logging.getLogger("waypost").warning)


class OwnershipMonitor:
    """Claims a loop's root at its first step, and watches for another job that takes it over.

    What keeps two jobs' checkpoints apart is the root's log, which refuses the older job's saves. This only makes the
    takeover happen, and show, early. So a driver that cannot reach the root does without it.
    """

    def __init__(self, config: WorkerConfig, post: Callable[[events.Event], None]) -> None:
        self._config, self._post = config, post
        self._has_begun, self._closed = False, threading.Event()
        self._announcer: threading.Thread | None = None

    def begin(self) -> None:
        """Claim the root. Call it only after the restore: a job that does not fit must leave the writer alone."""
        if self._has_begun or not self._config.policy.saves:
            return
        self._has_begun = True
        # The workers' terms begin at 1, so this fences none of them.
        if not self._attempt(lambda storage: run_log.EpochWriter(storage, FencingToken(self._config.job, 0))):
            self._post(events.RootWriteFailed())
        threading.Thread(target=self._watch, name="waypost-ownership", daemon=True).start()

    def announce_stop(self, step: int) -> None:
        """Have the next run wait for this one's last save, which its workers make even if the driver is killed now."""
        if self._announcer is None and self._config.checkpoint is not None:
            self._announcer = start_daemon("waypost-stopping", self._announce, step)

    def close(self) -> None:
        self._closed.set()
        if self._announcer is not None:
            self._announcer.join(2 * _ROOT_SECONDS)

    def _announce(self, step: int) -> None:
        job, present = self._config.job, Round(-1, step, silence_of(self._config.policy))
        while not self._closed.is_set():
            present = replace(present, beat=present.beat + 1)
            self._attempt(lambda storage: Board(storage, job).post_round(0, present))  # noqa: B023
            self._closed.wait(_BEAT_SECONDS)
        self._attempt(lambda storage: Board(storage, job).remove())

    def _watch(self) -> None:
        while not self._closed.wait(self._config.policy.heartbeat_timeout / 2):
            self._attempt(self._check_owner)

    def _check_owner(self, storage: Storage) -> None:
        if run_log.is_taken_over(storage, self._config.job) and not self._closed.is_set():
            self._post(events.RootTakenOver(str(taken_over(storage.url))))

    def _attempt(self, work: Callable[[Storage], object]) -> bool:
        url, options = self._config.checkpoint or "", self._config.checkpoint_options
        storage_options, is_single = options.get("storage_options"), options.get("single_writer", False)
        try:
            supervise(lambda: work(open_storage(url, storage_options, single_writer=is_single)), _ROOT_SECONDS)
        except WaypostError as error:
            logging.getLogger("waypost").debug("the driver leaves %s to its workers: %s", url, error)
            return False
        return True
