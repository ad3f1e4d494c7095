"""The copy of a run's event log in its root, which outlives the driver's machine.

An object store cannot append, so the copy is a folder of numbered parts. The last one is replaced, whole, until it is
full. All of that happens on a thread, and the controller never waits for it.
"""

import logging
import threading
from collections import deque
from contextlib import suppress
from datetime import UTC, datetime
from functools import cached_property

from waypost.checkpoint.stray_roots import check_has_no_foreign, check_is_new
from waypost.elastic.protocol.config import RESTART, WorkerConfig
from waypost.elastic.report.log_files import EVENTS_FOLDER
from waypost.errors import NotFoundError, WaypostError
from waypost.runtime.deadlines import raise_if_abandoned, start_daemon, supervise
from waypost.universal_format.log_records import list_slots
from waypost.universal_format.manifest import MANIFEST_FILE
from waypost.universal_format.storage import Storage, open_storage

_log = logging.getLogger("waypost")
FLUSH_SECONDS, PART_BYTES = 2.0, 128 << 10
# While the store is out of order, events beyond this many bytes are left out of the copy, the oldest first.
MAX_WAITING_BYTES = 32 << 20
_CALL_SECONDS, CLOSE_SECONDS = 30.0, 10.0


class StoredLog:
    def __init__(self, config: WorkerConfig) -> None:
        self._root, self._options = config.checkpoint or "", config.checkpoint_options.get("storage_options")
        self._folder = f"{EVENTS_FOLDER}/{datetime.now(UTC):%Y%m%d-%H%M%S.%f}-{config.job[:8]}"
        # In restart mode the program has the store's options, so the driver may be looking at another store.
        self._is_own_store = config.policy.mode != RESTART or "://" not in self._root
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._lines, self._waiting_bytes, self._dropped = deque[bytes](), 0, 0
        self._has_trained = self._is_root = self._has_warned = False
        self._number, self._part, self._is_unwritten = 1, b"", False
        self._thread = start_daemon("waypost-stored-log", self._serve)

    def add(self, kind: str, line: bytes) -> None:
        with self._lock:
            self._has_trained |= kind == "step"
            self._lines.append(line)
            self._waiting_bytes += len(line)
            # The first line stays, since it may be the one that begins the run.
            while self._waiting_bytes > MAX_WAITING_BYTES and len(self._lines) > 1:
                self._waiting_bytes, self._dropped = self._waiting_bytes - len(self._lines[1]), self._dropped + 1
                del self._lines[1]

    def close(self) -> None:
        self._closed.set()
        self._thread.join(CLOSE_SECONDS)
        if self._is_root and (self._lines or self._is_unwritten or self._dropped):
            _log.warning("the event log in %s lacks some events, which the store did not take in time", self._root)

    @cached_property
    def _storage(self) -> Storage:
        return open_storage(self._root, self._options)

    def _serve(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._closed.wait(FLUSH_SECONDS)
            try:
                if self._lines or self._is_unwritten:
                    supervise(self._flush, _CALL_SECONDS)
            except WaypostError as error:
                if self._has_trained and not self._has_warned:
                    self._has_warned = True
                    _log.warning("the event log cannot be kept in the root for now: %s", error)

    def _flush(self) -> None:
        self._is_root = self._is_root or self._may_write()
        while self._is_root and (self._lines or self._is_unwritten):
            # A write that was given up on may still arrive. So its part is tried again as it was, and never grows.
            is_retry = self._is_unwritten
            if not is_retry:
                self._fill_part()
            self._storage.publish(f"{self._folder}/{self._number:06d}.jsonl", self._part)
            raise_if_abandoned()
            self._is_unwritten = False
            if not is_retry and len(self._part) < PART_BYTES:
                return
            self._number, self._part = self._number + 1, b""

    def _fill_part(self) -> None:
        lines, nbytes = [], 0
        with self._lock:
            while self._lines and len(self._part) + nbytes < PART_BYTES:
                lines.append(self._lines.popleft())
                nbytes += len(lines[-1])
            self._waiting_bytes, self._is_unwritten = self._waiting_bytes - nbytes, True
        self._part += b"".join(lines)

    def _may_write(self) -> bool:
        """Whether the location is a run's root. A job that was given a wrong one must leave nothing there."""
        storage = self._storage
        if list_slots(storage) or (self._has_trained and self._is_own_store):
            return True
        # A job that ends before its first step has claimed nothing, and its log says why it ended.
        if self._closed.is_set() and self._is_own_store and not storage.exists(MANIFEST_FILE):
            with suppress(NotFoundError):
                check_is_new(storage)
                check_has_no_foreign(self._root, self._options)
                return True
        return False
