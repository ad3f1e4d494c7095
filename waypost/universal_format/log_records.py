"""The records of a root's log and its pins: their fields, their file names, and reading them.

A *slot* is one numbered file of the log. An *attempt* is the folder of one save, whether or not it was committed.

A *series* is the checkpoints that descend from one fresh start. A rollback stays in its series, and *abandons* the
checkpoints after the one that it returns to. The log records each of the two as a `Branch`.
"""

import re
from typing import Annotated, NamedTuple

from msgspec import UNSET, DecodeError, Meta, Struct, UnsetType, json
from msgspec.structs import replace

from waypost.errors import CorruptError, ErrorCode, FencedError
from waypost.universal_format.checksums import FORMAT_VERSION, MAX_RECORD_BYTES, Checksum, Count, seal, unseal
from waypost.universal_format.manifest import MANIFEST_FILE, Identity, Lineage, Manifest, RunId, order_of
from waypost.universal_format.storage import Storage

LOG, CHECKPOINTS, PINS = "log", "checkpoints", "pins"
SWEPT_FILE = "swept.json"
# Marks an attempt from before its manifest is written until after its commit, so a copy of a committed folder lacks it.
UNCOMMITTED_FILE = "uncommitted"
# How many earlier writers, jobs, branches and deleted checkpoints a record remembers.
REMEMBERED = 48
# How often an operation starts again because another process changed the log under it.
MAX_RACES = 32
FOLDER = r"step-([0-9]{1,19}|none)-e([0-9]{1,18})-c([0-9]{1,18})-([0-9a-f]{8})"

# A checkpoint's epoch and counter, which order the checkpoints of a run.
Order = tuple[Count, Count]

# Checkpoints that were added beside a running job, and that it does not resume from.
SIDE_SERIES = "side"


class FencingToken(NamedTuple):
    """Who claims a root. An elastic job appoints one writer after another; a stale one must not fence a newer one."""

    job: str
    # Rises with each writer that the job appoints. None for a writer that the job's program created itself.
    term: int | None = None


class JobOwnership(Struct, frozen=True):
    """Which elastic job owns the root, as the log records it. `job` is empty if the writer belongs to no job."""

    job: str
    term: Count
    # The jobs that the root has been taken from, oldest first.
    ousted: list[str]


def ownership_after_claim(present: JobOwnership | None, claimant: FencingToken | None, url: str) -> JobOwnership | None:
    """The ownership after a claim. Raises `FencedError` if the claimant, or its job, has been replaced already."""
    if present is None and claimant is None:
        return None
    present, (job, term) = present or JobOwnership("", 0, []), claimant or FencingToken("")
    if job in present.ousted:
        raise taken_over(url)
    if job != present.job:
        ousted = [*present.ousted, present.job] if present.job else present.ousted
        return JobOwnership(job, term or 0, ousted[-REMEMBERED:])
    if term is not None and term < present.term:
        raise FencedError(f"this job has since given {url} to another of its workers")
    return JobOwnership(job, term or present.term, present.ousted)


def taken_over(url: str) -> FencedError:
    message = f"another writer has taken over {url}, so this job can never save again; run one job per root"
    return FencedError(message, code=ErrorCode.TAKEN_OVER)


class Branch(Struct, frozen=True):
    """A rollback or a fresh start. `begins` is the first save attempt after it."""

    begins: Order
    series: str
    # The checkpoint that was rolled back to; None for a fresh start.
    parent: Order | None = None
    # False for a fresh start that the program did not ask for, but made by restoring nothing.
    asked: bool = True
    # The last `resume_step` of an elastic job that the series was rolled back for, here or by an earlier branch.
    request: str | UnsetType = UNSET
    # As JSON, the lineage with which the run goes on from `parent`, if the rollback has changed that. It is in the same
    # record as the rollback, so that no kill can leave one without the other. Only the last branch keeps it.
    lineage: str | UnsetType = UNSET


class RunHistory(Struct, frozen=True):
    """The part of a root's log that decides whether a snapshot on the nodes is current, abandoned or superseded."""

    # Empty if the root has no run.
    run: str = ""
    branches: tuple[Branch, ...] = ()
    # By series, the newest commit that a restore would accept.
    newest: dict[str, Order] = {}
    # The checkpoints whose folders a user has deleted.
    deleted: tuple[Identity, ...] = ()

    @property
    def series(self) -> str:
        """The series that the run continues in."""
        return self.branches[-1].series if self.branches else ""

    @property
    def fresh_start_was_requested(self) -> bool:
        """Whether the user has said that this series is to begin at step 0, whatever else the root holds."""
        return any(branch.asked and branch.parent is None and branch.series == self.series for branch in self.branches)

    @property
    def last_request(self) -> str | UnsetType:
        return self.branches[-1].request if self.branches else UNSET

    def follows_rollback(self, identity: Identity) -> bool:
        """Whether the last rollback was to this checkpoint, or came before it."""
        last = self.branches[-1] if self.branches else None
        return last is not None and last.parent is not None and last.parent <= order_of(identity)

    def lineage_of(self, manifest: Manifest) -> Lineage:
        """The lineage with which the run goes on from a checkpoint: its own, unless a rollback to it has revised it."""
        last = self.branches[-1] if self.branches else None
        if last is None or last.parent != order_of(manifest.identity) or (revised := last.lineage) is UNSET:
            return manifest.lineage
        try:
            return json.decode(revised, type=Lineage)
        except DecodeError as error:
            raise CorruptError(f"the log's record of the last rollback is malformed: {error}") from None

    def series_of(self, identity: Identity) -> str:
        if identity.run != self.run:
            return identity.run
        return next((branch.series for branch in reversed(self.branches) if branch.begins <= order_of(identity)), "")

    def is_abandoned(self, identity: Identity) -> bool:
        order, series = order_of(identity), self.series_of(identity)
        for branch in reversed(self.branches):
            if branch.series == series and branch.parent is not None and branch.parent <= order < branch.begins:
                return order != branch.parent
        return False

    def is_current(self, identity: Identity) -> bool:
        """Whether a restore that names no step may take this checkpoint."""
        return self.series_of(identity) == self.series and not self.is_abandoned(identity)

    def is_superseded(self, identity: Identity) -> bool:
        """Whether the root has this checkpoint or a later one of its series, or it was deleted or abandoned."""
        if identity.run != self.run or identity in self.deleted or self.is_abandoned(identity):
            return True
        return order_of(identity) <= self.newest.get(self.series_of(identity), (0, 0))

    def after_commit(self, identity: Identity) -> "RunHistory":
        if self.is_superseded(identity):
            return self
        return replace(self, newest=self.newest | {self.series_of(identity): order_of(identity)})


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
    # As in its manifest. A shared file is deleted once no listed checkpoint has its origin.
    shared: list[str] = []
    shared_bytes: Count = 0
    # As in its manifest. It is deleted once the run holds it no longer.
    temporary: bool = False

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
            shared=manifest.shared,
            shared_bytes=manifest.shared_bytes,
            temporary=manifest.temporary,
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
    features: tuple[str, ...] = ()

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
