"""The record of a conversion under way, from which the same command carries on."""

import re
import threading
import uuid
from enum import IntEnum
from time import monotonic
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from waypost.errors import CorruptError, FencedError, StorageError
from waypost.reshard.execute.tasks import Done
from waypost.universal_format.checksums import MAX_RECORD_BYTES, Record, seal, unseal
from waypost.universal_format.storage import Storage

PLAN_FILE = "plan.json"
_FLUSH_SECONDS = 0.5


class Stage(IntEnum):
    CLAIMED = 0
    WRITING = 1
    # Unless it writes in place: every file is staged; and then, what they replace has been removed.
    STAGED = 2
    CLEARED = 3


class Begun(Struct):
    fingerprint: str
    # Tells this attempt's records from those of one that was given up.
    nonce: str
    # The run that last took it up. Any other stops.
    owner: str = ""
    stage: Stage = Stage.CLAIMED
    tokens: dict[str, str] = {}
    # Once staged: each file's stamp, and the one that readers go by.
    stamps: dict[str, tuple[int, str]] = {}
    last: str = ""
    # The files of the old checkpoint, from just before the first of them is removed.
    replaced: list[str] | None = None
    # Whether it writes straight into the target, and if so, the names at the top of all that it writes.
    in_place: bool = False
    names: list[str] = []


class _Batch(Struct):
    nonce: str
    tokens: dict[str, str]
    done: dict[int, Done]


class Journal:
    def __init__(self, storage: Storage, folder: str) -> None:
        self._storage, self._folder = storage, folder
        self.begun = self._read(PLAN_FILE, Begun)
        self._lock, self._flushed = threading.Lock(), monotonic()
        self._unwritten: dict[int, Done] = {}
        self._tokens: dict[str, str] = {}

    def take_up(self, fingerprint: str) -> None:
        """Begin a record, or become the owner of the one that is there."""
        if self.begun:
            self._publish(replace(self.begun, owner=uuid.uuid4().hex))
            return
        self.begun = Begun(fingerprint, uuid.uuid4().hex, uuid.uuid4().hex)
        try:
            created = self._storage.create(f"{self._folder}/{PLAN_FILE}", seal(self.begun))
        except StorageError:  # not every store can create exclusively; one that is down fails again below
            created = False
        if not created and self._read(PLAN_FILE, Begun) is None:
            self._publish(self.begun)
        self.check_is_ours()

    def update(self, **changes: Any) -> None:
        assert self.begun
        self.check_is_ours()
        self._publish(replace(self.begun, **changes))

    def check_is_ours(self) -> None:
        """An object store has no locks, nor have some mounts, so there a second conversion is noticed only by this."""
        found = self._read(PLAN_FILE, Begun)
        if not (found and self.begun and found.owner == self.begun.owner):
            raise FencedError(
                f"another conversion has taken over {self._storage.describe(self._folder)}, or it was removed; "
                "run one conversion to a target at a time"
            )

    def batches(self) -> list[tuple[dict[str, str], dict[int, Done]]]:
        """What was done, each time with the tokens of the files that it went into."""
        names = [name for name in self._storage.list(self._folder) if re.fullmatch(r"done-\w+\.json", name)]
        found = (self._read(name, _Batch) for name in names)
        return [(one.tokens, one.done) for one in found if one and self.begun and one.nonce == self.begun.nonce]

    def record(self, number: int, done: Done, tokens: dict[str, str]) -> None:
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
        if done and self.begun:
            self.check_is_ours()
            batch = seal(_Batch(self.begun.nonce, tokens, done))
            self._storage.publish(f"{self._folder}/done-{uuid.uuid4().hex}.json", batch)

    def _publish(self, begun: Begun) -> None:
        self._storage.publish(f"{self._folder}/{PLAN_FILE}", seal(begun))
        self.begun = begun

    def _read(self, name: str, kind: type[Record]) -> Record | None:
        """What is missing or damaged is only done again."""
        path = f"{self._folder}/{name}"
        try:
            return unseal(self._storage.read(path, MAX_RECORD_BYTES), kind, path)
        except CorruptError:
            return None
