"""The checkpoints of a root: which there are, in what order, and which one a restore takes.

The log says what was committed. It is compared with the folders, since users delete them and copy them in, and since
records of the log can be lost.
"""

import dataclasses
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from waypost.errors import CorruptError, FormatVersionError, NotFoundError, StorageError, some_of
from waypost.universal_format import log_records
from waypost.universal_format.checksums import ZARR_FEATURE
from waypost.universal_format.log_records import CheckpointRecord, LogRecord, RunHistory, has_manifest
from waypost.universal_format.manifest import MANIFEST_FILE, Identity, order_of
from waypost.universal_format.rank_files import index_file
from waypost.universal_format.reader import ShardedReader, StoredReader, read_manifest
from waypost.universal_format.storage import Readable, Storage
from waypost.universal_format.storage.base import MissingFileError
from waypost.universal_format.zarr_reader import ZarrReader

T = TypeVar("T")

_MAX_RECHECKED = 8
UNHEALTHY = "it holds NaN or Inf; name its step to take it all the same"


class Standing(NamedTuple):
    """What decides whether a restore prefers one checkpoint or snapshot to another."""

    step: int | None
    current: bool
    healthy: bool
    order: log_records.Order


def in_restore_order(candidates: Iterable[T], step: int | None, standing: Callable[[T], Standing]) -> list[T]:
    """The candidates that a restore may take, best first.

    Without a `step` these are the current ones, newest first; the caller skips the unhealthy and can report them.
    Among those of a `step`, current goes before abandoned, then healthy before unhealthy, then newer before older.
    """
    if step is None:
        current = (found for found in candidates if standing(found).current)
        return sorted(current, key=lambda found: standing(found).order, reverse=True)
    return sorted((found for found in candidates if standing(found).step == step), key=standing, reverse=True)


@dataclass(frozen=True)
class RunListing:
    """What a root holds at one moment. `checkpoints` go from oldest to newest."""

    url: str
    checkpoints: list[CheckpointRecord]
    pinned: frozenset[str]
    # What is wrong with the log itself.
    damage: list[str]
    # The log's highest slot, and its newest intact record.
    slot: int
    record: LogRecord | None
    # All folders under `checkpoints/`, and those among them that clean-up has yet to remove.
    folders: list[str]
    retired: frozenset[str]
    # Checkpoints that the log lists, but whose folders are gone.
    deleted: list[CheckpointRecord]
    # Checkpoints that the log does not list, whose folders a user has copied in. They count as pinned.
    copied_in: list[CheckpointRecord]

    @cached_property
    def history(self) -> RunHistory:
        record, listed = self.record, {found.identity for found in self.checkpoints}
        run = record.run if record else self.checkpoints[-1].identity.run if self.checkpoints else ""
        sound = (found for found in self.checkpoints if found.healthy and not found.damaged and not found.abandoned)
        deleted = [*(record.deleted if record else ()), *(found.identity for found in self.deleted)]
        return RunHistory(
            run,
            record.branches if record else (),
            {found.series: order_of(found.identity) for found in sound},
            tuple(identity for identity in deleted if identity not in listed)[-log_records.REMEMBERED :],
        )

    @property
    def current(self) -> list[CheckpointRecord]:
        """The checkpoints that the run goes on from: none that a rollback or a fresh start has left behind."""
        return [found for found in self.checkpoints if self.is_current(found)]

    @property
    def finite(self) -> list[CheckpointRecord]:
        """The current checkpoints that hold no NaN or infinity."""
        return [found for found in self.current if found.healthy]

    @property
    def own(self) -> list[CheckpointRecord]:
        """The checkpoints of every series, without those that were saved beside the run."""
        return [found for found in self.checkpoints if found.series != log_records.SIDE_SERIES]

    @property
    def head(self) -> CheckpointRecord | None:
        """The newest current checkpoint that is finite and undamaged, or else the newest current one. Never raises."""
        return max(reversed(self.current), key=lambda found: found.healthy and not found.damaged, default=None)

    @property
    def is_empty(self) -> bool:
        return not self.slot and not self.checkpoints

    def is_current(self, checkpoint: CheckpointRecord) -> bool:
        return checkpoint.series == self.history.series and not checkpoint.abandoned

    def has_seen(self, identity: Identity) -> bool:
        """Whether a writer of this root made `identity`, rather than one of an earlier root at the same URL."""
        return identity.run == self.history.run and identity.epoch <= self.last_epoch

    @property
    def last_epoch(self) -> int:
        """The highest epoch so far. An epoch is its claim's slot, so checkpoints matter only if the log was lost."""
        return max([self.slot, *(found.identity.epoch for found in self.checkpoints)])

    def disowns(self, identity: Identity, writer: str) -> bool:
        """Whether the log did not give that epoch to `writer`, as when the root was replaced by a backup."""
        if not writer or self.record is None or self.record.run != identity.run:
            return False
        writers = self.record.writers
        return min(writers) <= identity.epoch <= self.record.epoch and writers.get(identity.epoch) != writer

    def best_first(self, step: int | None = None, *, even_unhealthy: bool = False) -> list[CheckpointRecord]:
        """The root's checkpoints `in_restore_order`."""

        def standing(found: CheckpointRecord) -> Standing:
            is_accepted = found.healthy or even_unhealthy
            return Standing(found.step, self.is_current(found), is_accepted, order_of(found.identity))

        return in_restore_order(reversed(self.checkpoints), step, standing)

    def choose(self, step: int | None = None, *, even_unhealthy: bool = False) -> CheckpointRecord:
        """The newest finite current checkpoint, or the best one of `step`. Raises an error that says why if none."""
        fitting = self.best_first(step, even_unhealthy=even_unhealthy)
        if not self.checkpoints:
            raise NotFoundError(f"there is no checkpoint at {self.url}")
        steps = some_of(found.step for found in reversed(self.checkpoints))
        if not fitting and step is not None:
            raise NotFoundError(f"{self.url} has no checkpoint of step {step}; it has {steps}")
        if not fitting:
            raise NotFoundError(f"the run at {self.url} has begun anew; name a step for an earlier checkpoint: {steps}")
        chosen = next((found for found in fitting if step is not None or found.healthy or even_unhealthy), None)
        if chosen is None:
            raise CorruptError(f"every checkpoint at {self.url} holds NaN or Inf; name a step to take one: {steps}")
        return chosen

    def passed_over(self, chosen: CheckpointRecord) -> list[str]:
        """A sentence for each checkpoint that a user might have expected in place of `chosen`."""
        later = [found for found in self.current if order_of(found.identity) > order_of(chosen.identity)]
        notes = [f"step {found.step} was passed over: {UNHEALTHY}" for found in reversed(later) if not found.healthy]
        beside = [found for found in self.checkpoints if found.series == log_records.SIDE_SERIES]
        if beside and (step := beside[-1].step or 0) > (chosen.step or 0):
            notes.append(f"step {step} was saved beside the run, with another state; name its step to read it")
        return notes


def read_run(storage: Storage, own_epoch: int | None = None) -> RunListing:
    """List a root. A writer passes its `own_epoch`, so that its own open attempts are not inspected."""
    for _ in range(log_records.MAX_RACES):
        slots, record, damage = log_records.read_log(storage)
        run = _with_folders(storage, max(slots, default=0), record, damage, own_epoch)
        # The folders are listed after the log, so a commit in between would look like a user's change.
        is_as_logged = not (run.deleted or run.copied_in or (record is None and run.checkpoints))
        if is_as_logged or log_records.list_slots(storage) == slots:
            break
    return run if run.finite else _without_false_alarms(storage, run)


def _with_folders(
    storage: Storage, slot: int, record: LogRecord | None, damage: list[str], own_epoch: int | None
) -> RunListing:
    """Reconcile the log's record with the folders and pins that exist."""
    folders = log_records.list_folders(storage)
    listed = {checkpoint.folder: checkpoint for checkpoint in record.checkpoints} if record else {}
    gone = [listed.pop(folder) for folder in sorted(listed.keys() - folders) if not has_manifest(storage, folder)]
    history = RunHistory(record.run, record.branches) if record else None
    if record is None or damage:
        salvaged = _salvage(storage, record, folders)
        if salvaged and not slot:
            damage.append(f"{storage.describe(log_records.LOG)} is missing")
        listed |= {found.folder: found.placed_in(history) if history else found for found in salvaged}
    pinned = log_records.list_pins(storage)
    for folder in pinned - listed.keys():
        # A checkpoint that was pinned just as a commit retired it still counts.
        if (found := log_records.read_pin(storage, folder)) and not found.early and has_manifest(storage, folder):
            listed[folder] = found.checkpoint
    retired = frozenset(record.retired if record else ()).intersection(folders).difference(listed)
    if record and retired and log_records.is_swept(storage, record):
        retired = frozenset()
    copied_in = []
    if record and history and not damage:
        unlisted = (folder for folder in folders if folder not in listed and folder not in retired)
        recovered = (
            _read_unlisted(storage, folder, record)
            for folder in unlisted
            if not (log_records.attempt_of(folder)[0] == own_epoch and record.awaits(folder))
        )
        copied_in = [whole.placed_in(history) for whole in recovered if whole]
    checkpoints = sorted([*listed.values(), *copied_in], key=lambda found: order_of(found.identity))
    pinned |= {found.folder for found in copied_in}
    # Records that are lost may have retired the folders that are gone.
    deleted = [] if damage else gone
    return RunListing(storage.url, checkpoints, pinned, damage, slot, record, folders, retired, deleted, copied_in)


def open_folder(storage: Readable, folder: str, checksum: str | None = None) -> StoredReader:
    """Open one checkpoint's folder, with the reader for the form that its manifest names."""
    sealed = read_manifest(storage, folder, checksum)
    if ZARR_FEATURE in sealed.manifest.features:
        return ZarrReader(storage, folder, sealed)
    return ShardedReader(storage, folder, sealed=sealed)


def locate(
    storage: Storage, step: int | None = None, *, even_unhealthy: bool = False
) -> tuple[RunListing | None, StoredReader]:
    """Open the checkpoint that a location means: the folder itself, or in a root the one that `choose` picks."""
    if storage.exists(MANIFEST_FILE):
        reader = open_folder(storage, "")
        if step not in (None, reader.manifest.step):
            raise NotFoundError(f"{storage.url} is the checkpoint of step {reader.manifest.step}, not of step {step}")
        return None, reader
    run = read_run(storage)
    for _ in range(log_records.MAX_RACES):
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


def unfinished_attempts(run: RunListing) -> list[str]:
    """Folders that began after the newest checkpoint and were not committed, or not yet."""
    listed = {found.folder for found in run.checkpoints}
    newest = max((order_of(found.identity) for found in run.own), default=(0, 0))
    return [folder for folder in run.folders if log_records.attempt_of(folder) > newest and folder not in listed]


def _read_unlisted(storage: Storage, folder: str, record: LogRecord) -> CheckpointRecord | None:
    """The checkpoint in a folder that the log does not list, if it is whole and was committed somewhere."""
    path, is_past_the_log = log_records.attempt_path(folder), record.awaits(folder) or record.never_had(folder)
    marker = f"{path}/{log_records.UNCOMMITTED_FILE}"
    if not has_manifest(storage, folder) or (is_past_the_log and storage.exists(marker)):
        return None
    try:
        reader = ShardedReader(storage, path)
    except (CorruptError, FormatVersionError):
        return None
    if (is_past_the_log and reader.manifest.is_of_first_release) or not storage.exists(f"{path}/{index_file(0)}"):
        return None
    return CheckpointRecord.of(folder, reader.manifest, reader.checksum)


def _without_false_alarms(storage: Storage, run: RunListing) -> RunListing:
    """Clear the unhealthy marks that the first release put on checkpoints with masks, if no finite one is left."""
    cleared = set()
    with suppress(CorruptError):
        for found in reversed(run.current[-_MAX_RECHECKED:]):
            manifest = read_manifest(storage, found.path, found.manifest).manifest
            if not manifest.is_of_first_release:
                break
            # A real divergence always reaches some layer's weight or bias.
            if not any(re.search(r"[./](weight|bias)$", name) for name in manifest.non_finite):
                cleared.add(found.folder)
    checkpoints = [replace(found, healthy=True) if found.folder in cleared else found for found in run.checkpoints]
    return dataclasses.replace(run, checkpoints=checkpoints)


def _salvage(storage: Storage, last_good: LogRecord | None, folders: list[str]) -> list[CheckpointRecord]:
    """The checkpoints that lost records may have committed. A manifest is written last, so these are complete."""
    found = []
    listed = {checkpoint.folder for checkpoint in last_good.checkpoints} if last_good else set()
    for folder in folders:
        epoch, counter = log_records.attempt_of(folder)
        if folder in listed or (last_good and epoch <= last_good.slot and not last_good.awaits(folder)):
            continue
        try:
            reader = ShardedReader(storage, log_records.attempt_path(folder))
            found.append(CheckpointRecord.of(folder, reader.manifest, reader.checksum))
        except CorruptError as error:
            if last_good is None or not isinstance(error, MissingFileError):
                # Listed all the same, so that a restore names the damage and does not start from scratch.
                _, step, _, _, run = folder.split("-")
                identity = Identity(run.ljust(32, "0"), epoch, counter)
                found.append(CheckpointRecord(folder, identity, None if step == "none" else int(step), damaged=True))
    return found
