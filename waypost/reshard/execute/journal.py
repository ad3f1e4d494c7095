"""The on-disk record of a conversion in progress, from which the same command resumes it."""

import re
import threading
import uuid
from collections.abc import Iterator
from enum import IntEnum
from time import monotonic
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from waypost.errors import CorruptError, FencedError, StorageError
from waypost.reshard.execute.tasks import TaskResult
from waypost.universal_format.checksums import MAX_RECORD_BYTES, RecordT, seal, unseal
from waypost.universal_format.storage import Storage

PLAN_FILE = "plan.json"
_FLUSH_SECONDS = 0.5


class ConversionStage(IntEnum):
    """How far a conversion has got. One that writes in place never gets past WRITING."""

    CLAIMED = 0
    WRITING = 1
    # Every new file is in the staging folder.
    STAGED = 2
    # The old checkpoint's files have been removed.
    CLEARED = 3


class JournalState(Struct):
    """The contents of `plan.json`."""

    fingerprint: str
    # Tells this conversion's results from those of an earlier one that was abandoned.
    nonce: str
    # The process that claimed the conversion last. Any other stops when it sees this.
    owner: str = ""
    stage: ConversionStage = ConversionStage.CLAIMED
    # The upload token of each file that is written in parts.
    tokens: dict[str, str] = {}
    # Once staged: each file's stamp, and the file that makes the checkpoint look complete.
    stamps: dict[str, tuple[int, str]] = {}
    last: str = ""
    # The old checkpoint's files, recorded just before the first of them is removed.
    replaced: list[str] | None = None
    # Whether the files are written straight into the target, and if so their top-level names.
    in_place: bool = False
    names: list[str] = []


class _ResultBatch(Struct):
    nonce: str
    tokens: dict[str, str]
    done: dict[int, TaskResult]


class Journal:
    """Reads and writes `plan.json` and the batches of task results in the work folder."""

    def __init__(self, storage: Storage, folder: str) -> None:
        self._storage, self._folder = storage, folder
        found = self._read(PLAN_FILE, JournalState)
        # If no conversion has begun here, `state` is blank until `claim`.
        self.exists, self.state = found is not None, found or JournalState("", "")
        self._lock, self._flushed = threading.Lock(), monotonic()
        self._unwritten: dict[int, TaskResult] = {}
        self._tokens: dict[str, str] = {}

    def claim(self, fingerprint: str) -> None:
        """Start a new journal, or become the owner of the existing one."""
        if self.exists:
            self._publish(replace(self.state, owner=uuid.uuid4().hex))
            return
        self.exists, self.state = True, JournalState(fingerprint, uuid.uuid4().hex, uuid.uuid4().hex)
        try:
            created = self._storage.create(f"{self._folder}/{PLAN_FILE}", seal(self.state))
        except StorageError:  # not every store can create exclusively; one that is down fails again below
            created = False
        if not created and self._read(PLAN_FILE, JournalState) is None:
            self._publish(self.state)
        self.check_owner()

    def update(self, **changes: Any) -> None:
        self.check_owner()
        self._publish(replace(self.state, **changes))

    def check_owner(self) -> None:
        """Raise if another conversion has taken over. Where there are no locks, only this check notices one."""
        found = self._read(PLAN_FILE, JournalState)
        if not (found and self.exists and found.owner == self.state.owner):
            raise FencedError(
                f"another conversion has taken over {self._storage.describe(self._folder)}, or it was removed; "
                "run one conversion to a target at a time"
            )

    def batches(self) -> Iterator[tuple[dict[str, str], dict[int, TaskResult]]]:
        """The recorded task results, each batch with the upload tokens of the files that it wrote to."""
        names = [name for name in self._storage.list(self._folder) if re.fullmatch(r"done-\w+\.json", name)]
        found = (self._read(name, _ResultBatch) for name in names)
        return ((one.tokens, one.done) for one in found if one and one.nonce == self.state.nonce)

    def record(self, number: int, done: TaskResult, tokens: dict[str, str]) -> None:
        with self._lock:
            self._unwritten[number] = done
            self._tokens |= tokens
            if monotonic() - self._flushed < _FLUSH_SECONDS:
                return
        self.flush()

    def flush(self) -> None:
        with self._lock:
            done, tokens, self._unwritten, self._tokens = self._unwritten, self._tokens, {}, {}
            self._flushed = monotonic()
        if done:
            self.check_owner()
            batch = seal(_ResultBatch(self.state.nonce, tokens, done))
            self._storage.publish(f"{self._folder}/done-{uuid.uuid4().hex}.json", batch)

    def _publish(self, state: JournalState) -> None:
        self._storage.publish(f"{self._folder}/{PLAN_FILE}", seal(state))
        self.state = state

    def _read(self, name: str, kind: type[RecordT]) -> RecordT | None:
        """None if the record is missing or damaged, since its work can be done again."""
        path = f"{self._folder}/{name}"
        try:
            return unseal(self._storage.read(path, MAX_RECORD_BYTES), kind, path)
        except CorruptError:
            return None
