"""The commit protocol: one log per root, whose slots are taken in turn by exclusive create.

A writer claims an epoch by taking a slot, and commits a checkpoint by taking another. Every record lists all the
checkpoints that the run keeps, so the last record is the whole truth and a commit and its retention are one step.
"""

import re
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, TypeVar

from msgspec import Meta, Struct
from msgspec.structs import replace

from waypost.errors import (
    CorruptError,
    FencedError,
    FormatVersionError,
    NotFoundError,
    StorageError,
    UsageError,
    some_of,
)
from waypost.universal_format.checksums import (
    FORMAT_VERSION,
    MAX_RECORD_BYTES,
    Checksum,
    Count,
    check_readable,
    seal,
    unseal,
)
from waypost.universal_format.forms import open_folder
from waypost.universal_format.history import SIDE_SERIES, Branch, History
from waypost.universal_format.manifest import MANIFEST_FILE, Identity, Manifest, RunId, order_of
from waypost.universal_format.rank_index import index_file
from waypost.universal_format.reader import ShardedReader, StoredReader
from waypost.universal_format.storage import Storage, detour
from waypost.universal_format.storage.base import MissingFileError
from waypost.universal_format.tenure import Succession, Tenure, succeed

T = TypeVar("T")

_LOG, _CHECKPOINTS, _PINS = "log", "checkpoints", "pins"
_SWEPT_FILE = "swept.json"
_KEPT_RECORDS = 8
# How many earlier writers, branches and deleted checkpoints a record remembers.
_REMEMBERED = 48
_MAX_RACES = 32
UNHEALTHY = "it holds NaN or Inf; name its step to take it all the same"
_FOLDER = r"step-([0-9]{1,19}|none)-e([0-9]{1,18})-c([0-9]{1,18})-([0-9a-f]{8})"


class Committed(Struct, frozen=True, omit_defaults=True):
    """A checkpoint as the log lists it."""

    folder: Annotated[str, Meta(pattern=rf"\A{_FOLDER}\Z")]
    identity: Identity
    step: Count | None
    # Of the manifest. Only a checkpoint salvaged without a readable one lacks it.
    manifest: Checksum | None = None
    created: str = ""
    nbytes: Count = 0
    world_size: Count = 0
    metrics: dict[str, float] = {}
    # A restore found it damaged, so retention does not count on it.
    damaged: bool = False
    # It holds no NaN or infinity where the run had finite values.
    healthy: bool = True
    series: str = ""
    # A rollback has returned to an earlier checkpoint of its series.
    abandoned: bool = False

    @classmethod
    def of(cls, folder: str, manifest: Manifest, checksum: str) -> "Committed":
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

    def placed_in(self, history: History) -> "Committed":
        return replace(self, series=history.series_of(self.identity), abandoned=history.is_abandoned(self.identity))


class _Record(Struct, frozen=True):
    version: int
    slot: Count
    run: RunId
    epoch: Count
    # The newest attempt of this epoch that is settled; 0 in a claim.
    counter: Count
    writer: str
    checkpoints: list[Committed]
    # The nonces of the writers just before this one, by epoch, with none left out in between.
    earlier_writers: dict[int, str] = {}
    succession: Succession | None = None
    # By earlier epoch, the last counter that it committed. Its later attempts can never commit.
    ended: dict[int, int] = {}
    # The slots that guests have taken, and whose checkpoints are still to come.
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
        epoch, counter = _attempt_of(folder)
        may_commit = epoch in self.guests or (epoch == self.epoch and counter > self.counter)
        return may_commit and folder.endswith(self.run[:8])

    def never_had(self, folder: str) -> bool:
        """Whether this is an attempt that its writer made too late, or died in."""
        epoch, counter = _attempt_of(folder)
        return folder.endswith(self.run[:8]) and counter > self.ended.get(epoch, counter)


class _Pin(Struct, frozen=True):
    version: int
    checkpoint: Committed
    # It was written ahead of the checkpoint's commit, and counts only once the log lists that.
    early: bool = False


class _Swept(Struct, frozen=True):
    """The folders that this slot retired are gone, so one of them that is there has been copied back."""

    writer: str
    slot: Count


@dataclass(frozen=True)
class Run:
    """What a root holds at one moment. `checkpoints` go from oldest to newest."""

    url: str
    checkpoints: list[Committed]
    pinned: frozenset[str]
    # What is wrong with the log itself.
    damage: list[str]
    slot: int
    record: _Record | None
    # All that lie under `checkpoints/`, and those among them that clean-up has yet to remove.
    folders: list[str]
    retired: frozenset[str]
    # The log lists them, but their folders are gone.
    deleted: list[Committed]
    # The log does not list them, but their folders have been copied in. They count as pinned.
    returned: list[Committed]

    @cached_property
    def history(self) -> History:
        record, listed = self.record, {found.identity for found in self.checkpoints}
        run = record.run if record else self.checkpoints[-1].identity.run if self.checkpoints else ""
        sound = (found for found in self.checkpoints if found.healthy and not found.damaged and not found.abandoned)
        deleted = [*(record.deleted if record else ()), *(found.identity for found in self.deleted)]
        return History(
            run,
            record.branches if record else (),
            {found.series: order_of(found.identity) for found in sound},
            tuple(identity for identity in deleted if identity not in listed)[-_REMEMBERED:],
        )

    @property
    def current(self) -> list[Committed]:
        """The checkpoints that the run goes on from: none that a rollback or a fresh start has left behind."""
        return [found for found in self.checkpoints if self.is_current(found)]

    def is_current(self, checkpoint: Committed) -> bool:
        return checkpoint.series == self.history.series and not checkpoint.abandoned

    def has_seen(self, identity: Identity) -> bool:
        """Whether a writer of this very root made it, and not one of a root that has since been replaced."""
        return identity.run == self.history.run and identity.epoch <= self.last_epoch

    @property
    def last_epoch(self) -> int:
        """An epoch is the slot of its claim. The epochs of checkpoints matter only if the log was lost."""
        return max([self.slot, *(found.identity.epoch for found in self.checkpoints)])

    def disowns(self, identity: Identity, writer: str) -> bool:
        """Whether the log gave that epoch to another writer or to none, as it may after the root is put back."""
        if not writer or self.record is None or self.record.run != identity.run:
            return False
        writers = self.record.writers
        return min(writers) <= identity.epoch <= self.record.epoch and writers.get(identity.epoch) != writer

    def choose(self, step: int | None = None, *, even_unhealthy: bool = False) -> Committed:
        """The newest current checkpoint that holds no NaN, or the most fitting one of that step."""
        fitting = self.current if step is None else [found for found in self.checkpoints if found.step == step]
        if not self.checkpoints:
            raise NotFoundError(f"there is no checkpoint at {self.url}")
        steps = some_of(found.step for found in reversed(self.checkpoints))
        if not fitting and step is not None:
            raise NotFoundError(f"{self.url} has no checkpoint of step {step}; it has {steps}")
        if not fitting:
            raise NotFoundError(f"the run at {self.url} has begun anew; name a step for an earlier checkpoint: {steps}")
        chosen = max(reversed(fitting), key=lambda found: (self.is_current(found), found.healthy or even_unhealthy))
        if step is None and not (chosen.healthy or even_unhealthy):
            raise CorruptError(f"every checkpoint at {self.url} holds NaN or Inf; name a step to take one: {steps}")
        return chosen

    def passed_over(self, chosen: Committed) -> list[str]:
        """A sentence for each checkpoint that `choose()` would have preferred if it were healthy."""
        later = [found for found in self.current if order_of(found.identity) > order_of(chosen.identity)]
        return [f"step {found.step} was passed over: {UNHEALTHY}" for found in reversed(later) if not found.healthy]


# Chooses which checkpoints to keep. Pinned ones are kept whatever it says.
Retain = Callable[[list[Committed]], Collection[Committed]]


def attempt_folder(identity: Identity, step: int | None) -> str:
    return f"step-{'none' if step is None else f'{step:08d}'}-e{identity.epoch}-c{identity.counter}-{identity.run[:8]}"


def attempt_path(folder: str) -> str:
    return f"{_CHECKPOINTS}/{folder}"


def read_run(storage: Storage) -> Run:
    for _ in range(_MAX_RACES):
        slots, record, damage = _read_log(storage)
        run = _with_folders(storage, max(slots, default=0), record, damage)
        # The folders are listed after the log, so a commit in between would look like a user's doing.
        is_as_logged = not (run.deleted or run.returned or (record is None and run.checkpoints))
        if is_as_logged or _slots(storage) == slots:
            break
    return run


def _with_folders(storage: Storage, slot: int, record: _Record | None, damage: list[str]) -> Run:
    folders = _folders(storage)
    listed = {checkpoint.folder: checkpoint for checkpoint in record.checkpoints} if record else {}
    gone = [listed.pop(folder) for folder in sorted(listed.keys() - folders) if not _has_manifest(storage, folder)]
    history = History(record.run, record.branches) if record else None
    if record is None or damage:
        salvaged = _salvage(storage, record, folders)
        if salvaged and not slot:
            damage.append(f"{storage.describe(_LOG)} is missing")
        listed |= {found.folder: found.placed_in(history) if history else found for found in salvaged}
    pinned = _pinned(storage)
    for folder in pinned - listed.keys():
        # It was pinned just as a commit retired it.
        if (found := _read_pin(storage, folder)) and not found.early and _has_manifest(storage, folder):
            listed[folder] = found.checkpoint
    retired = frozenset(record.retired if record else ()).intersection(folders).difference(listed)
    if record and retired and _is_swept(storage, record):
        retired = frozenset()
    returned = []
    if record and history and not damage:
        unlisted = (folder for folder in folders if folder not in listed and folder not in retired)
        strays = (folder for folder in unlisted if not (record.awaits(folder) or record.never_had(folder)))
        returned = [whole.placed_in(history) for folder in strays if (whole := _read_stray(storage, folder))]
    checkpoints = sorted([*listed.values(), *returned], key=lambda found: order_of(found.identity))
    pinned |= {found.folder for found in returned}
    # Records that are lost may have retired the folders that are gone.
    return Run(
        storage.url, checkpoints, pinned, damage, slot, record, folders, retired, [] if damage else gone, returned
    )


def locate(
    storage: Storage, step: int | None = None, *, even_unhealthy: bool = False
) -> tuple[Run | None, StoredReader]:
    """Open the checkpoint that a location means: the folder itself, or the one of a root that `Run.choose` gives."""
    if storage.exists(MANIFEST_FILE):
        reader = open_folder(storage, "")
        if step not in (None, reader.manifest.step):
            raise NotFoundError(f"{storage.url} is the checkpoint of step {reader.manifest.step}, not of step {step}")
        return None, reader
    run = read_run(storage)
    for _ in range(_MAX_RACES):
        chosen = run.choose(step, even_unhealthy=even_unhealthy)
        try:
            reader = ShardedReader(storage, chosen.path, chosen.manifest)
            reader.notes = run.passed_over(chosen) if step is None else []
            return run, reader
        except MissingFileError:
            run = read_run(storage)
            if chosen in run.checkpoints:
                raise
    raise StorageError(f"the checkpoints at {storage.url} are removed faster than they can be opened; keep more")


def unfinished_attempts(run: Run) -> list[str]:
    """Folders that began after the newest checkpoint and were not committed, or not yet."""
    listed = {found.folder for found in run.checkpoints}
    newest = max((order_of(found.identity) for found in run.checkpoints if found.series != SIDE_SERIES), default=(0, 0))
    return [folder for folder in run.folders if _attempt_of(folder) > newest and folder not in listed]


def pin(storage: Storage, checkpoint: Committed) -> None:
    """Keep a checkpoint whatever retention says. It takes no slot, so it does not fence a running job."""
    was_pinned = checkpoint.folder in read_run(storage).pinned
    # Even so: whoever pinned it may have died before that was durable.
    _write_pin(storage, checkpoint)
    # A writer reads the pins after it retires a checkpoint, so one that is still listed now is safe.
    _, record, damage = _read_log(storage)
    is_listed = record and not damage and any(listed.folder == checkpoint.folder for listed in record.checkpoints)
    # Nor is it swept under an earlier pin, or while the log is damaged.
    is_spared = was_pinned or record is None or damage
    if not is_listed and not (is_spared and _has_manifest(storage, checkpoint.folder)):
        unpin(storage, checkpoint)
        raise NotFoundError(f"the checkpoint of step {checkpoint.step} was removed before it could be pinned")


def unpin(storage: Storage, checkpoint: Committed) -> None:
    storage.remove_file(f"{_PINS}/{checkpoint.folder}")


class Author(ABC):
    """Adds checkpoints to a root's log, in folders that are named for its `epoch`."""

    run: str
    epoch: int
    # What the root held when it came.
    found: Run

    def __init__(self, storage: Storage) -> None:
        self._storage, self.nonce = storage, uuid.uuid4().hex
        # The last slot that it took.
        self._slot = 0
        detour.check_may_claim(storage.url)

    @property
    def history(self) -> History:
        return replace(self.found.history, run=self.run)

    def commit(self, checkpoint: Committed, retain: Retain, *, pinned: bool = False) -> None:
        """List a checkpoint of this epoch. `retain` is asked about those of its series alone."""
        if pinned:
            _write_pin(self._storage, checkpoint, early=True)
        for _ in range(_MAX_RACES):
            run = read_run(self._storage)
            if not self._holds(run):
                break
            placed = self._placed(checkpoint, run)
            # A save that is committed late keeps its identity, and so its place in the order.
            candidates = [*(found for found in run.checkpoints if found.identity != placed.identity), placed]
            candidates.sort(key=lambda found: order_of(found.identity))
            kept = {found.folder: found for found in retain([c for c in candidates if c.series == placed.series])}
            wanted = kept.keys() | run.pinned
            listed = [kept.get(c.folder, c) for c in candidates if c.folder in wanted or c.series != placed.series]
            if self._take(run, replace(self._committing(placed, run), checkpoints=listed)):
                # A slot that had been trimmed can be created again, but it is then not the last and counts for nothing.
                if self._took_the_last() or not is_unlisted(self._storage, checkpoint.folder):
                    return
                break
        raise self.fenced()

    def is_fenced(self) -> bool:
        return not self._holds(read_run(self._storage))

    def fenced(self) -> FencedError:
        return _fenced(self._storage, self.epoch)

    @abstractmethod
    def _holds(self, run: Run) -> bool:
        """Whether it may still commit."""

    @abstractmethod
    def _committing(self, checkpoint: Committed, run: Run) -> _Record:
        """The record for the next slot, apart from its checkpoints."""

    def _placed(self, checkpoint: Committed, run: Run) -> Committed:
        return checkpoint.placed_in(run.history)

    def _took_the_last(self) -> bool:
        return _slots(self._storage)[-1:] == [self._slot]

    def _take(self, run: Run, record: _Record) -> bool:
        """Take the record's slot, which follows `run`, and retire the folders that this gives up on."""
        before = run.record
        for checkpoint in run.returned:
            _write_pin(self._storage, checkpoint)
        given_up = {*run.retired, *(found.folder for found in run.checkpoints)}
        given_up |= {folder for folder in run.folders if before and before.awaits(folder) and not record.awaits(folder)}
        retired = sorted(given_up - {found.folder for found in record.checkpoints})
        data = seal(replace(record, retired=retired, deleted=run.history.deleted))
        check_readable(data, _Record, f"the log record for {self._storage.url}")
        if taken := self._storage.create(_slot_path(record.slot), data):
            self._slot = record.slot
        return taken


class Writer(Author):
    """The holder of one epoch. Making one claims it, which fences every earlier writer of the root."""

    def __init__(self, storage: Storage, tenure: Tenure | None = None) -> None:
        super().__init__(storage)
        self._overtaken = False
        if storage.exists(MANIFEST_FILE):
            raise UsageError(f"{storage.url} is a single checkpoint; save to a run's root instead")
        for _ in range(_MAX_RACES):
            run = self.found = read_run(storage)
            self.run, self.epoch = run.history.run or uuid.uuid4().hex, run.last_epoch + 1
            before = run.record
            claim = _Record(FORMAT_VERSION, self.epoch, self.run, self.epoch, 0, self.nonce, run.checkpoints)
            claim = replace(claim, succession=succeed(before.succession if before else None, tenure, storage.url))
            if before is not None:
                claim = replace(claim, guests=before.guests, branches=before.branches, ended=before.ended)
            # A lost record may have been a claim or a commit, and a gap would disown what it recorded.
            if before is not None and not run.damage:
                ended = before.ended | {before.epoch: before.counter}
                claim = replace(claim, earlier_writers=_latest(before.writers), ended=_latest(ended))
            self._claim = claim
            if self._take(run, claim) and self._took_the_last():
                return
        raise FencedError(f"other writers keep claiming {storage.url}; run one job per root")

    def branch(self, counter: int, parent: Identity | None) -> History:
        """Record that this writer's attempts from `counter` on follow `parent`, or with None begin a new series."""
        for _ in range(_MAX_RACES):
            run = read_run(self._storage)
            if not self._holds(run):
                break
            begins, checkpoints = (self.epoch, counter), run.checkpoints
            branch = Branch(begins, f"{self.epoch}.{run.slot + 1}")
            if parent is not None:
                known = [found.series for found in checkpoints if found.identity == parent]
                series = known[0] if known else run.history.series_of(parent)
                branch = Branch(begins, series, order_of(parent))
                checkpoints = [
                    _after_rollback(found, parent) if found.series == series else found for found in checkpoints
                ]
            record = self._next(run)
            record = replace(record, checkpoints=checkpoints, branches=(*record.branches, branch)[-_REMEMBERED:])
            if self._take(run, record) and branch in (history := read_run(self._storage).history).branches:
                return history
        raise self.fenced()

    def _holds(self, run: Run) -> bool:
        """Whether the last slot is ours. An unreadable one that we did not take may be a rival's claim."""
        if not run.slot:
            return False
        if run.record and run.record.slot == run.slot:
            self._overtaken |= run.record.writer != self.nonce
        else:
            self._overtaken |= run.slot != self._slot
        return not self._overtaken

    def _committing(self, checkpoint: Committed, run: Run) -> _Record:
        """Counters must not fall: a commit gives up on every earlier attempt, and on the guests before this writer."""
        record, (epoch, counter) = self._next(run), _attempt_of(checkpoint.folder)
        if epoch != self.epoch or counter < record.counter:
            raise UsageError(f"{checkpoint.folder} is not the newest attempt of epoch {self.epoch}")
        return replace(record, counter=counter, guests=[slot for slot in record.guests if slot > self.epoch])

    def _next(self, run: Run) -> _Record:
        is_ours = run.record is not None and run.record.writer == self.nonce
        return replace(run.record if run.record and is_ours else self._claim, slot=run.slot + 1)


class Guest(Author):
    """Adds one checkpoint and fences nobody, because its records repeat the present writer's epoch and nonce.

    With `side`, the checkpoint is the guest's own. Otherwise it is one that a job of this run left on the nodes.
    """

    def __init__(self, storage: Storage, *, side: bool = False) -> None:
        super().__init__(storage)
        self._side = side
        for _ in range(_MAX_RACES):
            run = self.found = read_run(storage)
            if run.record is None or run.damage:
                raise StorageError(f"the log of {storage.url} is damaged or gone; a job's next save writes a new one")
            self.run, self.epoch = run.record.run, run.last_epoch + 1
            guests = [*run.record.guests, self.epoch][-_REMEMBERED:]
            record = replace(run.record, slot=self.epoch, guests=guests, checkpoints=run.checkpoints)
            if self._take(run, record) and not self.is_fenced():
                return
        raise StorageError(f"other writers keep adding to the log of {storage.url}")

    def _holds(self, run: Run) -> bool:
        return (
            run.record is not None and not run.damage and run.record.run == self.run and self.epoch in run.record.guests
        )

    def _committing(self, checkpoint: Committed, run: Run) -> _Record:
        assert run.record is not None
        return replace(run.record, slot=run.slot + 1, guests=[slot for slot in run.record.guests if slot != self.epoch])

    def _placed(self, checkpoint: Committed, run: Run) -> Committed:
        return replace(checkpoint, series=SIDE_SERIES) if self._side else super()._placed(checkpoint, run)


def _after_rollback(checkpoint: Committed, parent: Identity) -> Committed:
    if order_of(checkpoint.identity) < order_of(parent):
        return checkpoint
    return replace(checkpoint, abandoned=checkpoint.identity != parent)


def _latest(by_epoch: dict[int, T]) -> dict[int, T]:
    return dict(sorted(by_epoch.items())[-_REMEMBERED:])


def first_record(checkpoint: Committed) -> tuple[str, bytes]:
    """The file that makes a new root of a checkpoint of epoch 1, where no other writer can be."""
    identity = checkpoint.identity
    record = _Record(FORMAT_VERSION, 1, identity.run, 1, identity.counter, uuid.uuid4().hex, [checkpoint])
    return _slot_path(1), seal(record)


def is_claimed(storage: Storage, identity: Identity) -> bool:
    """Whether this view of the root shows the claim of `identity`'s epoch, or what followed it."""
    _, record, _ = _read_log(storage)
    return record is not None and record.run == identity.run and record.slot >= identity.epoch


def is_ousted(storage: Storage, job: str) -> bool:
    _, record, _ = _read_log(storage)
    return record is not None and record.succession is not None and job in record.succession.ousted


def is_unlisted(storage: Storage, folder: str) -> bool:
    """Whether it is certain that the log does not list it. That it could be salvaged does not count."""
    _, record, damage = _read_log(storage)
    listed = {checkpoint.folder for checkpoint in record.checkpoints} if record else set()
    is_pinned = folder in _pinned(storage) and not _is_early_pin(storage, folder)
    return not damage and folder not in listed and not is_pinned


def check_not_overtaken(storage: Storage, identity: Identity) -> None:
    """Raise if a later epoch of this run has been claimed. Any rank can ask, not only the one with the `Writer`."""
    _, record, _ = _read_log(storage)
    if record and record.run == identity.run and record.epoch > identity.epoch and identity.epoch not in record.guests:
        raise _fenced(storage, identity.epoch)


def _fenced(storage: Storage, epoch: int) -> FencedError:
    return FencedError(
        f"another writer has claimed {storage.url}, or it was deleted, so this one (epoch {epoch}) "
        "can no longer commit; run one job per root"
    )


def sweep(storage: Storage, *, thorough: bool = True) -> None:
    """Remove retired checkpoints, attempts that can never commit, and old records. Age plays no part.

    Only a `thorough` sweep removes other folders without a manifest, since a user may be copying one back just now.
    """
    run = read_run(storage)
    if (record := run.record) is None or run.damage:
        return
    kept = {checkpoint.folder for checkpoint in run.checkpoints}
    for folder in run.pinned - kept:
        if _has_manifest(storage, folder) and not _is_early_pin(storage, folder):
            kept.add(folder)
        # Its checkpoint was never committed, or was removed before the pin came.
        elif folder in run.retired or _is_settled(folder, record) or folder not in _folders(storage):
            storage.remove_file(f"{_PINS}/{folder}")
    for folder in (folder for folder in run.folders if folder not in kept):
        is_dead = folder in run.retired or record.never_had(folder)
        if is_dead or (thorough and _is_settled(folder, record) and not _has_manifest(storage, folder)):
            _remove_files(storage, folder)
    if record.retired and not _is_swept(storage, record):
        storage.publish(_SWEPT_FILE, seal(_Swept(record.writer, record.slot)))
    for name in storage.list("") if thorough else ():
        if re.fullmatch(rf"{re.escape(_SWEPT_FILE)}\.[0-9a-f]{{32}}\.tmp", name):
            storage.remove_file(name)
    for name in sorted(storage.list(_LOG)):
        match = re.fullmatch(r"([0-9]{18})\.json(\.[0-9a-f]{32}\.tmp)?", name)
        if match and int(match[1]) <= run.slot - _KEPT_RECORDS:
            storage.remove_file(f"{_LOG}/{name}")
    # An attempt may be nothing but an upload, and a committed one may have an upload whose first reply was lost.
    storage.abort_writes(_CHECKPOINTS, lambda path: _is_settled(path.partition("/")[0], record))


def remove_attempt(storage: Storage, folder: str) -> None:
    storage.remove_file(f"{_PINS}/{folder}")
    _remove_files(storage, folder)
    storage.abort_writes(attempt_path(folder), lambda _: True)


def _is_settled(folder: str, record: _Record) -> bool:
    """Whether this is an attempt of the run that is committed or never will be."""
    ours = re.fullmatch(_FOLDER, folder) is not None and folder.endswith(record.run[:8])
    return ours and _attempt_of(folder)[0] <= record.slot and not record.awaits(folder)


def _remove_files(storage: Storage, folder: str) -> None:
    # The manifest goes first, so that what is left never looks complete.
    storage.remove_file(f"{attempt_path(folder)}/{MANIFEST_FILE}")
    storage.remove(attempt_path(folder))


def _has_manifest(storage: Storage, folder: str) -> bool:
    return storage.exists(f"{attempt_path(folder)}/{MANIFEST_FILE}")


def _slot_path(slot: int) -> str:
    return f"{_LOG}/{slot:018d}.json"


def _is_swept(storage: Storage, record: _Record) -> bool:
    try:
        swept = unseal(storage.read(_SWEPT_FILE, MAX_RECORD_BYTES), _Swept, _SWEPT_FILE)
    except CorruptError:
        return False
    return swept == _Swept(record.writer, record.slot)


def _slots(storage: Storage) -> list[int]:
    return sorted(int(name[:18]) for name in storage.list(_LOG) if re.fullmatch(r"[0-9]{18}\.json", name))


def _folders(storage: Storage) -> list[str]:
    return sorted((name for name in storage.list(_CHECKPOINTS) if re.fullmatch(_FOLDER, name)), key=_attempt_of)


def _pinned(storage: Storage) -> frozenset[str]:
    return frozenset(name for name in storage.list(_PINS) if re.fullmatch(_FOLDER, name))


def _attempt_of(folder: str) -> tuple[int, int]:
    _, _, epoch, counter, _ = folder.split("-")
    return int(epoch[1:]), int(counter[1:])


def _read_log(storage: Storage) -> tuple[list[int], _Record | None, list[str]]:
    """The slots, the newest intact record, and what is wrong with those after it."""
    for _ in range(_MAX_RACES):
        slots = _slots(storage)
        record, damage = _newest_record(storage, slots)
        # A record can be trimmed between listing and reading it; only one that stays unreadable is damaged.
        if not damage or _slots(storage) == slots:
            break
    return slots, record, damage


def _newest_record(storage: Storage, slots: list[int]) -> tuple[_Record | None, list[str]]:
    damage = []
    for slot in reversed(slots):
        where = storage.describe(_slot_path(slot))
        try:
            record = unseal(storage.read(_slot_path(slot), MAX_RECORD_BYTES), _Record, where)
        except CorruptError as error:
            damage.append(str(error))
            continue
        if record.slot == slot:
            return record, damage
        damage.append(f"{where} is damaged: it holds the record of slot {record.slot}")
    return None, damage


def _write_pin(storage: Storage, checkpoint: Committed, *, early: bool = False) -> None:
    storage.publish(f"{_PINS}/{checkpoint.folder}", seal(_Pin(FORMAT_VERSION, checkpoint, early)))


def _read_pin(storage: Storage, folder: str) -> _Pin | None:
    path = f"{_PINS}/{folder}"
    try:
        found = unseal(storage.read(path, MAX_RECORD_BYTES), _Pin, storage.describe(path))
    except CorruptError:
        return None
    return found if found.checkpoint.folder == folder else None


def _is_early_pin(storage: Storage, folder: str) -> bool:
    return (found := _read_pin(storage, folder)) is not None and found.early


def _read_stray(storage: Storage, folder: str) -> Committed | None:
    """The checkpoint in a folder that the log does not list, if it has more than a late writer's manifest."""
    try:
        reader = ShardedReader(storage, attempt_path(folder))
    except (CorruptError, FormatVersionError):
        return None
    is_whole = storage.exists(f"{attempt_path(folder)}/{index_file(0)}")
    return Committed.of(folder, reader.manifest, reader.checksum) if is_whole else None


def _salvage(storage: Storage, last_good: _Record | None, folders: list[str]) -> list[Committed]:
    """The checkpoints that lost records may have committed. A manifest is written last, so these are complete."""
    found = []
    listed = {checkpoint.folder for checkpoint in last_good.checkpoints} if last_good else set()
    for folder in folders:
        if folder in listed or (
            last_good and _attempt_of(folder)[0] <= last_good.slot and not last_good.awaits(folder)
        ):
            continue
        try:
            reader = ShardedReader(storage, attempt_path(folder))
            found.append(Committed.of(folder, reader.manifest, reader.checksum))
        except CorruptError as error:
            if last_good is None or not isinstance(error, MissingFileError):
                # Listed all the same, so that a restore names the damage and does not start from scratch.
                _, step, _, _, run = folder.split("-")
                identity = Identity(run.ljust(32, "0"), *_attempt_of(folder))
                found.append(Committed(folder, identity, None if step == "none" else int(step), damaged=True))
    return found
