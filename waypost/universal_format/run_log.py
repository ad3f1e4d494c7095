"""Committing checkpoints to a root, and deleting them (`sweep`).

A root has one log, whose numbered files (*slots*) are taken in turn by exclusive create. A writer claims an epoch by
taking a slot, and commits a checkpoint by taking another. Every record lists all the checkpoints that the run keeps, so
the last record is the whole truth and a commit and its retention are one step.
"""

import re
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from typing import TypeVar

from msgspec import UNSET, json
from msgspec.structs import replace

from waypost.errors import FencedError, NotFoundError, StorageError, UsageError
from waypost.universal_format import log_records
from waypost.universal_format.checksums import FORMAT_VERSION, SHARED_FEATURE, check_readable, seal
from waypost.universal_format.log_records import Branch, CheckpointRecord, FencingToken, LogRecord, RunHistory
from waypost.universal_format.manifest import MANIFEST_FILE, Identity, Lineage, order_of
from waypost.universal_format.rank_files import SHARED, origin_of
from waypost.universal_format.run_listing import RunListing, read_run
from waypost.universal_format.storage import Storage, redirect

T = TypeVar("T")
_KEPT_RECORDS = 8

# Chooses which checkpoints to keep. Pinned ones are kept whatever it says.
Retain = Callable[[list[CheckpointRecord]], Collection[CheckpointRecord]]


def pin(storage: Storage, checkpoint: CheckpointRecord) -> None:
    """Keep a checkpoint whatever retention says. It takes no slot, so it does not fence a running job."""
    was_pinned = checkpoint.folder in read_run(storage).pinned
    # Write the pin even if it exists: its writer may have died before it was durable.
    log_records.write_pin(storage, checkpoint)
    # A writer reads the pins after it retires a checkpoint, so a checkpoint that is still listed now is safe.
    _, record, damage = log_records.read_log(storage)
    is_listed = record and not damage and any(listed.folder == checkpoint.folder for listed in record.checkpoints)
    # A sweep also spares a checkpoint that was pinned before, and everything while the log is damaged.
    is_spared = was_pinned or record is None or damage
    if not is_listed and not (is_spared and log_records.has_manifest(storage, checkpoint.folder)):
        unpin(storage, checkpoint)
        raise NotFoundError(f"the checkpoint of step {checkpoint.step} was removed before it could be pinned")


def unpin(storage: Storage, checkpoint: CheckpointRecord) -> None:
    storage.remove_file(f"{log_records.PINS}/{checkpoint.folder}")


class LogWriter(ABC):
    """Adds checkpoints to a root's log, in folders that are named for its `epoch`."""

    run: str
    epoch: int
    # What the root held when this writer took its first slot.
    found: RunListing

    def __init__(self, storage: Storage) -> None:
        self._storage, self.nonce = storage, uuid.uuid4().hex
        # The last slot that this writer took.
        self._slot = 0
        if redirect.active:
            redirect.active.check_may_claim(storage.url)

    @property
    def history(self) -> RunHistory:
        return replace(self.found.history, run=self.run)

    def commit(self, checkpoint: CheckpointRecord, retain: Retain, *, pinned: bool = False, side: bool = False) -> None:
        """Commit a checkpoint of this epoch, and retire those of its series that `retain` drops. Raises if fenced."""
        if pinned:
            log_records.write_pin(self._storage, checkpoint, early=True)
        for _ in range(log_records.MAX_RACES):
            run = read_run(self._storage, self.epoch)
            if not self._may_commit(run):
                break
            placed = replace(checkpoint, series=log_records.SIDE_SERIES) if side else checkpoint.placed_in(run.history)
            # A save that is committed late keeps its identity, and so its place in the order.
            candidates = [*(found for found in run.checkpoints if found.identity != placed.identity), placed]
            candidates.sort(key=lambda found: order_of(found.identity))
            kept = {found.folder: found for found in retain([c for c in candidates if c.series == placed.series])}
            wanted = kept.keys() | run.pinned
            listed = [kept.get(c.folder, c) for c in candidates if c.folder in wanted or c.series != placed.series]
            if self._append(run, replace(self._commit_record(placed, run), checkpoints=listed)):
                # A slot that had been trimmed can be created again, but it is then not the last and counts for nothing.
                if self._is_last_slot_ours() or not is_unlisted(self._storage, checkpoint.folder):
                    return
                break
        raise self.fenced()

    def is_fenced(self) -> bool:
        return not self._may_commit(read_run(self._storage, self.epoch))

    def fenced(self) -> FencedError:
        return _fenced(self._storage, self.epoch)

    @abstractmethod
    def _may_commit(self, run: RunListing) -> bool:
        """Whether this writer may still commit."""

    @abstractmethod
    def _commit_record(self, checkpoint: CheckpointRecord, run: RunListing) -> LogRecord:
        """The record for the next slot, apart from its checkpoints."""

    def _is_last_slot_ours(self) -> bool:
        return log_records.list_slots(self._storage)[-1:] == [self._slot]

    def _append(self, run: RunListing, record: LogRecord) -> bool:
        """Write `record` to the slot after `run`'s, retiring the folders that it drops. False if the slot was taken."""
        before = run.record
        for checkpoint in run.copied_in:
            log_records.write_pin(self._storage, checkpoint)
        dropped = {*run.retired, *(found.folder for found in run.checkpoints)}
        dropped |= {folder for folder in run.folders if before and before.awaits(folder) and not record.awaits(folder)}
        retired = sorted(dropped - {found.folder for found in record.checkpoints})
        # A writer that does not know shared files would drop the references to them from its records.
        features = (SHARED_FEATURE,) if any(found.shared for found in record.checkpoints) else ()
        data = seal(replace(record, retired=retired, deleted=run.history.deleted, features=features))
        check_readable(data, LogRecord, f"the log record for {self._storage.url}")
        if taken := self._storage.create(log_records.slot_path(record.slot), data):
            self._slot = record.slot
        return taken


class EpochWriter(LogWriter):
    """A job's writer. Constructing it claims a new epoch, which fences every earlier writer of the root."""

    def __init__(self, storage: Storage, fencing_token: FencingToken | None = None) -> None:
        super().__init__(storage)
        self._was_fenced = False
        if storage.exists(MANIFEST_FILE):
            raise UsageError(f"{storage.url} is a single checkpoint; save to a run's root instead")
        for _ in range(log_records.MAX_RACES):
            run = self.found = read_run(storage)
            self.run, self.epoch = run.history.run or uuid.uuid4().hex, run.last_epoch + 1
            before = run.record
            owner = before.succession if before else None
            claim = LogRecord(FORMAT_VERSION, self.epoch, self.run, self.epoch, 0, self.nonce, run.checkpoints)
            claim = replace(claim, succession=log_records.ownership_after_claim(owner, fencing_token, storage.url))
            if before is not None:
                claim = replace(claim, guests=before.guests, branches=before.branches, ended=before.ended)
            # A lost record may have been a claim or a commit. Tables that lacked it would reject valid snapshots.
            if before is not None and not run.damage:
                ended = before.ended | {before.epoch: before.counter}
                claim = replace(claim, earlier_writers=_latest(before.writers), ended=_latest(ended))
            self._claim = claim
            if self._append(run, claim) and self._is_last_slot_ours():
                return
        raise FencedError(f"other writers keep claiming {storage.url}; run one job per root")

    def branch(
        self,
        counter: int,
        parent: Identity | None,
        *,
        asked: bool = True,
        request: str = "",
        lineage: Lineage | None = None,
    ) -> RunHistory:
        """Record that this writer's attempts from `counter` on follow `parent`, or with None begin a new series.

        A `lineage` replaces that of `parent` for whoever resumes from it.
        """
        for _ in range(log_records.MAX_RACES):
            run = read_run(self._storage)
            if not self._may_commit(run):
                break
            begins, checkpoints = (self.epoch, counter), run.checkpoints
            branch = Branch(begins, f"{self.epoch}.{run.slot + 1}", asked=asked)
            if parent is not None:
                known = [found.series for found in checkpoints if found.identity == parent]
                series = known[0] if known else run.history.series_of(parent)
                branch = Branch(begins, series, order_of(parent), request=request or run.history.last_request)
                if lineage is not None:
                    branch = replace(branch, lineage=json.encode(lineage).decode())
                checkpoints = [_after_rollback(found, series, parent) for found in checkpoints]
            record = self._next_record(run)
            branches = (*(replace(old, lineage=UNSET) for old in record.branches), branch)[-log_records.REMEMBERED :]
            record = replace(record, checkpoints=checkpoints, branches=branches)
            if self._append(run, record) and branch in (history := read_run(self._storage).history).branches:
                return history
        raise self.fenced()

    def retire(self, retain: Retain) -> None:
        """Retire the checkpoints of the present series that `retain` drops, without a commit. Not if fenced."""
        for _ in range(log_records.MAX_RACES):
            run = read_run(self._storage)
            series = [found for found in run.checkpoints if found.series == run.history.series]
            dropped = {found.folder for found in series} - {found.folder for found in retain(series)} - run.pinned
            if not dropped or not self._may_commit(run):
                return
            listed = [found for found in run.checkpoints if found.folder not in dropped]
            if self._append(run, replace(self._next_record(run), checkpoints=listed)):
                return

    def take_back_branch(self) -> bool:
        """Leave the run as this writer found it. False if anyone has claimed the root or committed to it since."""
        run, before = read_run(self._storage), {found.folder: found for found in self.found.checkpoints}
        if not self._may_commit(run) or any(found.folder not in before for found in run.checkpoints):
            return False
        checkpoints = [replace(found, abandoned=before[found.folder].abandoned) for found in run.checkpoints]
        return self._append(
            run, replace(self._next_record(run), checkpoints=checkpoints, branches=self._claim.branches)
        )

    def _may_commit(self, run: RunListing) -> bool:
        """Whether the last slot is ours. An unreadable slot that we did not take may be a rival's claim."""
        if not run.slot:
            return False
        if run.record and run.record.slot == run.slot:
            self._was_fenced |= run.record.writer != self.nonce
        else:
            self._was_fenced |= run.slot != self._slot
        return not self._was_fenced

    def _commit_record(self, checkpoint: CheckpointRecord, run: RunListing) -> LogRecord:
        """A commit cancels this epoch's earlier attempts and the guests of earlier epochs, so counters cannot fall."""
        record, (epoch, counter) = self._next_record(run), log_records.attempt_of(checkpoint.folder)
        if epoch != self.epoch or counter < record.counter:
            raise UsageError(f"{checkpoint.folder} is not the newest attempt of epoch {self.epoch}")
        return replace(record, counter=counter, guests=[slot for slot in record.guests if slot > self.epoch])

    def _next_record(self, run: RunListing) -> LogRecord:
        is_ours = run.record is not None and run.record.writer == self.nonce
        return replace(run.record if run.record and is_ours else self._claim, slot=run.slot + 1)


class GuestWriter(LogWriter):
    """Adds one checkpoint and fences nobody, because its records repeat the present writer's epoch and nonce."""

    def __init__(self, storage: Storage) -> None:
        super().__init__(storage)
        for _ in range(log_records.MAX_RACES):
            run = self.found = read_run(storage)
            if run.record is None or run.damage:
                raise StorageError(f"the log of {storage.url} is damaged or gone; a job's next save writes a new one")
            self.run, self.epoch = run.record.run, run.last_epoch + 1
            guests = [*run.record.guests, self.epoch][-log_records.REMEMBERED :]
            record = replace(run.record, slot=self.epoch, guests=guests, checkpoints=run.checkpoints)
            if self._append(run, record) and not self.is_fenced():
                return
        raise StorageError(f"other writers keep adding to the log of {storage.url}")

    def _may_commit(self, run: RunListing) -> bool:
        record = run.record
        return record is not None and not run.damage and record.run == self.run and self.epoch in record.guests

    def _commit_record(self, checkpoint: CheckpointRecord, run: RunListing) -> LogRecord:
        assert run.record is not None
        return replace(run.record, slot=run.slot + 1, guests=[slot for slot in run.record.guests if slot != self.epoch])


def _after_rollback(checkpoint: CheckpointRecord, series: str, parent: Identity) -> CheckpointRecord:
    if checkpoint.series != series or order_of(checkpoint.identity) < order_of(parent):
        return checkpoint
    return replace(checkpoint, abandoned=checkpoint.identity != parent)


def _latest(by_epoch: dict[int, T]) -> dict[int, T]:
    return dict(sorted(by_epoch.items())[-log_records.REMEMBERED :])


def first_record(checkpoint: CheckpointRecord) -> tuple[str, bytes]:
    """The path and contents of a log that commits one checkpoint of epoch 1, for a new root with no other writer."""
    identity = checkpoint.identity
    record = LogRecord(FORMAT_VERSION, 1, identity.run, 1, identity.counter, uuid.uuid4().hex, [checkpoint])
    return log_records.slot_path(1), seal(record)


def is_claimed(storage: Storage, identity: Identity) -> bool:
    """Whether this process sees the claim of `identity`'s epoch, or a later record, in the root's log."""
    _, record, _ = log_records.read_log(storage)
    return record is not None and record.run == identity.run and record.slot >= identity.epoch


def is_taken_over(storage: Storage, job: str) -> bool:
    """Whether another writer has taken the root from this elastic job."""
    _, record, _ = log_records.read_log(storage)
    return record is not None and record.succession is not None and job in record.succession.ousted


def is_unlisted(storage: Storage, folder: str) -> bool:
    """Whether the log is intact, and neither lists nor pins this folder."""
    _, record, damage = log_records.read_log(storage)
    listed = {checkpoint.folder for checkpoint in record.checkpoints} if record else set()
    is_pinned = folder in log_records.list_pins(storage) and not log_records.is_early_pin(storage, folder)
    return not damage and folder not in listed and not is_pinned


def check_not_fenced(storage: Storage, identity: Identity) -> None:
    """Raise if a later epoch of this run has been claimed. Any rank can ask, not only the writer's."""
    _, record, _ = log_records.read_log(storage)
    if record and record.run == identity.run and record.epoch > identity.epoch and identity.epoch not in record.guests:
        raise _fenced(storage, identity.epoch)


def _fenced(storage: Storage, epoch: int) -> FencedError:
    return FencedError(
        f"another writer has claimed {storage.url}, or it was deleted, so this one (epoch {epoch}) "
        "can no longer commit; run one job per root"
    )


def sweep(storage: Storage, *, thorough: bool = True) -> None:
    """Remove retired checkpoints, attempts that can never commit, and old records. Age plays no part."""
    run = read_run(storage)
    if (record := run.record) is None or run.damage:
        return
    kept = {checkpoint.folder for checkpoint in run.checkpoints}
    for folder in run.pinned - kept:
        if log_records.has_manifest(storage, folder) and not log_records.is_early_pin(storage, folder):
            kept.add(folder)
        # The pin's checkpoint was never committed, or was removed before the pin came.
        elif folder in run.retired or _is_settled(folder, record) or folder not in log_records.list_folders(storage):
            storage.remove_file(f"{log_records.PINS}/{folder}")
    for folder in (folder for folder in run.folders if folder not in kept):
        is_dead = folder in run.retired or record.never_had(folder)
        # Only a `thorough` sweep removes other folders without a manifest, since a user may be copying one back.
        if is_dead or (thorough and _is_settled(folder, record) and not log_records.has_manifest(storage, folder)):
            _remove_files(storage, folder)
    if record.retired and not log_records.is_swept(storage, record):
        storage.publish(log_records.SWEPT_FILE, seal(log_records.SweepMarker(record.writer, record.slot)))
    for name in storage.list("") if thorough else ():
        if re.fullmatch(rf"{re.escape(log_records.SWEPT_FILE)}\.[0-9a-f]{{32}}\.tmp", name):
            storage.remove_file(name)
    for name in sorted(storage.list(log_records.LOG)):
        match = re.fullmatch(r"([0-9]{18})\.json(\.[0-9a-f]{32}\.tmp)?", name)
        if match and int(match[1]) <= run.slot - _KEPT_RECORDS:
            storage.remove_file(f"{log_records.LOG}/{name}")
    # An attempt may be nothing but an upload, and a committed one may have an upload whose first reply was lost.
    storage.abort_writes(log_records.CHECKPOINTS, lambda path: _is_settled(path.partition("/")[0], record))


def unused_shared_files(run: RunListing, names: Iterable[str], *, of_any_run: bool = False) -> list[str]:
    """Those of the shared files that no checkpoint needs, nor ever will. List `names` before reading `run`.

    Only `of_any_run` includes those of a run that was here before, whose checkpoints a user may have moved aside.
    """
    if of_any_run and run.is_empty and not run.folders:
        return [name for name in names if origin_of(name)]
    if (record := run.record) is None or run.damage or record.guests:
        return []  # A lost record may list any file, and a guest may be about to commit any.
    if any(found.manifest is None for found in run.checkpoints) or run.pinned - {c.folder for c in run.checkpoints}:
        return []  # A checkpoint that is kept has references that cannot be read.
    needed = {origin for found in run.checkpoints for origin in found.shared}

    def is_unused(origin: str) -> bool:
        attempt = f"step-none-{origin.rpartition('-')[0]}"
        is_over = _is_settled(attempt, record) or (of_any_run and not attempt.endswith(record.run[:8]))
        return is_over and origin not in needed

    return [name for name in names if (origin := origin_of(name)) and is_unused(origin)]


def sweep_shared(storage: Storage, writer: str, *, thorough: bool) -> bool:
    """Remove the unused shared files if `writer` still holds the root. Returns whether the root had any shared file."""
    names = storage.list(SHARED)
    if not (names or thorough):
        return False
    run = read_run(storage)
    if run.record is not None and run.record.writer == writer:
        for name in unused_shared_files(run, names):
            storage.remove_file(f"{SHARED}/{name}")
        if thorough:
            storage.abort_writes(SHARED, lambda name: bool(unused_shared_files(run, [name])))
    return bool(names)


def remove_attempt(storage: Storage, folder: str) -> None:
    """Remove a save that will not be committed, with its early pin and its unfinished uploads."""
    storage.remove_file(f"{log_records.PINS}/{folder}")
    _remove_files(storage, folder)
    storage.abort_writes(log_records.attempt_path(folder), lambda _: True)


def _is_settled(folder: str, record: LogRecord) -> bool:
    """Whether this is an attempt of the run that is committed or never will be."""
    ours = re.fullmatch(log_records.FOLDER, folder) is not None and folder.endswith(record.run[:8])
    return ours and log_records.attempt_of(folder)[0] <= record.slot and not record.awaits(folder)


def _remove_files(storage: Storage, folder: str) -> None:
    # The manifest goes first, so that what is left never looks complete.
    storage.remove_file(f"{log_records.attempt_path(folder)}/{MANIFEST_FILE}")
    storage.remove(log_records.attempt_path(folder))
