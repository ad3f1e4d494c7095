"""The records of a root's log and its pins: their fields, their file names, and reading them.

A *slot* is one numbered file of the log. An *attempt* is the folder of one save, whether or not it was committed.
"""

import re
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from waypost.errors import CorruptError
from waypost.universal_format.checksums import FORMAT_VERSION, MAX_RECORD_BYTES, Checksum, Count, seal, unseal
from waypost.universal_format.fencing import JobOwnership
from waypost.universal_format.history import Branch, RunHistory
from waypost.universal_format.manifest import MANIFEST_FILE, Identity, Manifest, RunId
from waypost.universal_format.storage import Storage

LOG, CHECKPOINTS, PINS = "log", "checkpoints", "pins"
SWEPT_FILE = "swept.json"
# Marks an attempt from before its manifest is written until after its commit, so a copy of a committed folder lacks it.
UNCOMMITTED_FILE = "uncommitted"
# How many earlier writers, branches and deleted checkpoints a record remembers.
REMEMBERED = 48
# How often an operation starts again because another process changed the log under it.
MAX_RACES = 32
FOLDER = r"step-([0-9]{1,19}|none)-e([0-9]{1,18})-c([0-9]{1,18})-([0-9a-f]{8})"


class CheckpointRecord(Struct, frozen=True, omit_defaults=True):
    """A checkpoint as the log lists it."""

    folder: Annotated[str, Meta(pattern=rf"\A{FOLDER}\Z")]
    identity: Identity
    step: Count | None
    # The manifest's checksum. None only for a checkpoint that was salvaged with an unreadable manifest.
    manifest: Checksum | None = None
    created: str = ""
    nbytes: Count = 0
    world_size: Count = 0
    metrics: dict[str, float] = {}
    # A restore found it damaged, so retention does not count on it.
    damaged: bool = False
    # No tensor has NaN or infinity where the run had finite values.
    healthy: bool = True
    series: str = ""
    # A rollback has returned to an earlier checkpoint of its series.
    abandoned: bool = False

    @classmethod
    def of(cls, folder: str, manifest: Manifest, checksum: str) -> "CheckpointRecord":
        return cls(
            folder,
            manifest.identity,
            manifest.step,
            checksum,
            manifest.created,
            manifest.nbytes,
            manifest.world_size,
            manifest.metrics,
            healthy=not manifest.non_finite,
        )

    @property
    def path(self) -> str:
        return attempt_path(self.folder)

    def placed_in(self, history: RunHistory) -> "CheckpointRecord":
        return replace(self, series=history.series_of(self.identity), abandoned=history.is_abandoned(self.identity))


class LogRecord(Struct, frozen=True):
    """One slot of the log. It lists every checkpoint that the run keeps."""

    version: int
    slot: Count
    run: RunId
    epoch: Count
    # The newest attempt that this epoch has committed; 0 in a claim. Earlier attempts can no longer commit.
    counter: Count
    writer: str
    checkpoints: list[CheckpointRecord]
    # The nonces of the writers just before this one, by epoch, with none left out in between.
    earlier_writers: dict[int, str] = {}
    succession: JobOwnership | None = None
    # By earlier epoch, the last counter that it committed. Its later attempts can never commit.
    ended: dict[int, int] = {}
    # The epochs of the `GuestWriter`s that have yet to commit.
    guests: list[int] = []
    # The folders that the clean-up after this record is to remove.
    retired: list[str] = []
    branches: tuple[Branch, ...] = ()
    deleted: tuple[Identity, ...] = ()

    @property
    def writers(self) -> dict[int, str]:
        return self.earlier_writers | {self.epoch: self.writer}

    def awaits(self, folder: str) -> bool:
        """Whether this attempt may still be committed."""
        epoch, counter = attempt_of(folder)
        may_commit = epoch in self.guests or (epoch == self.epoch and counter > self.counter)
        return may_commit and folder.endswith(self.run[:8])

    def never_had(self, folder: str) -> bool:
        """Whether this attempt came after its epoch's last commit: its writer was fenced or died."""
        epoch, counter = attempt_of(folder)
        return folder.endswith(self.run[:8]) and counter > self.ended.get(epoch, counter)


class Pin(Struct, frozen=True):
    version: int
    checkpoint: CheckpointRecord
    # The pin was written before the commit, and counts only once the log lists the checkpoint.
    early: bool = False


class SweepMarker(Struct, frozen=True):
    """Says that the folders retired by this slot were removed. If one of them exists, a user has copied it back."""

    writer: str
    slot: Count


def attempt_folder(identity: Identity, step: int | None) -> str:
    return f"step-{'none' if step is None else f'{step:08d}'}-e{identity.epoch}-c{identity.counter}-{identity.run[:8]}"


def attempt_path(folder: str) -> str:
    return f"{CHECKPOINTS}/{folder}"


def has_manifest(storage: Storage, folder: str) -> bool:
    return storage.exists(f"{attempt_path(folder)}/{MANIFEST_FILE}")


def slot_path(slot: int) -> str:
    return f"{LOG}/{slot:018d}.json"


def is_swept(storage: Storage, record: LogRecord) -> bool:
    try:
        swept = unseal(storage.read(SWEPT_FILE, MAX_RECORD_BYTES), SweepMarker, SWEPT_FILE)
    except CorruptError:
        return False
    return swept == SweepMarker(record.writer, record.slot)


def list_slots(storage: Storage) -> list[int]:
    return sorted(int(name[:18]) for name in storage.list(LOG) if re.fullmatch(r"[0-9]{18}\.json", name))


def list_folders(storage: Storage) -> list[str]:
    return sorted((name for name in storage.list(CHECKPOINTS) if re.fullmatch(FOLDER, name)), key=attempt_of)


def list_pins(storage: Storage) -> frozenset[str]:
    return frozenset(name for name in storage.list(PINS) if re.fullmatch(FOLDER, name))


def attempt_of(folder: str) -> tuple[int, int]:
    """The epoch and counter in an attempt's folder name."""
    _, _, epoch, counter, _ = folder.split("-")
    return int(epoch[1:]), int(counter[1:])


def read_log(storage: Storage) -> tuple[list[int], LogRecord | None, list[str]]:
    """The slots, the newest intact record, and what is wrong with those after it."""
    for _ in range(MAX_RACES):
        slots = list_slots(storage)
        record, damage = _newest_record(storage, slots)
        # A record can be trimmed between listing and reading it; only one that stays unreadable is damaged.
        if not damage or list_slots(storage) == slots:
            break
    return slots, record, damage


def _newest_record(storage: Storage, slots: list[int]) -> tuple[LogRecord | None, list[str]]:
    damage = []
    for slot in reversed(slots):
        where = storage.describe(slot_path(slot))
        try:
            record = unseal(storage.read(slot_path(slot), MAX_RECORD_BYTES), LogRecord, where)
        except CorruptError as error:
            damage.append(str(error))
            continue
        if record.slot == slot:
            return record, damage
        damage.append(f"{where} is damaged: it holds the record of slot {record.slot}")
    return None, damage


def write_pin(storage: Storage, checkpoint: CheckpointRecord, *, early: bool = False) -> None:
    storage.publish(f"{PINS}/{checkpoint.folder}", seal(Pin(FORMAT_VERSION, checkpoint, early)))


def read_pin(storage: Storage, folder: str) -> Pin | None:
    path = f"{PINS}/{folder}"
    try:
        found = unseal(storage.read(path, MAX_RECORD_BYTES), Pin, storage.describe(path))
    except CorruptError:
        return None
    return found if found.checkpoint.folder == folder else None


def is_early_pin(storage: Storage, folder: str) -> bool:
    return (found := read_pin(storage, folder)) is not None and found.early
