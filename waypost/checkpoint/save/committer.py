"""The last stage: every rank writes its files to the root, and rank 0 commits once all are durable."""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from time import monotonic, sleep

import msgspec

from waypost.checkpoint.coordination.coordinator import Coordinator
from waypost.checkpoint.hooks import Observer
from waypost.checkpoint.levels.cluster import Cluster
from waypost.checkpoint.levels.node_store import FolderLock
from waypost.checkpoint.options import CheckpointerOptions
from waypost.checkpoint.reports import ROOT, SavePromise, SaveReport
from waypost.checkpoint.restore.collective import UncommittedSave
from waypost.checkpoint.save.cleanup.retention import kept_in_root
from waypost.checkpoint.save.slots.pool import SlotLease
from waypost.checkpoint.save.states import Claim, Finalized, Planned, SaveRequest, error_of
from waypost.checkpoint.save.support.claiming import Claimant, StateOrigin
from waypost.checkpoint.save.tensors.write_plan import WritePlan
from waypost.errors import DeadlineError, FencedError, PeerError, StorageError, WaypostError
from waypost.runtime.deadlines import blocking_call, raise_if_abandoned
from waypost.universal_format import run_log
from waypost.universal_format.checksums import unseal
from waypost.universal_format.log_records import UNCOMMITTED_FILE, CheckpointRecord, attempt_folder, attempt_path
from waypost.universal_format.manifest import Identity
from waypost.universal_format.rank_files import SHARED, RankIndex, index_file, origin_of
from waypost.universal_format.reader import ShardedReader
from waypost.universal_format.run_listing import read_run
from waypost.universal_format.run_log import EpochWriter, GuestWriter, LogWriter, Retain
from waypost.universal_format.storage import Storage
from waypost.universal_format.writer import EncodedManifest, IntactFiles, copy_data_file, copy_rank, encoded_manifest

_log = logging.getLogger("waypost")
# NFS shows another host's new file within a minute.
_VISIBLE_SECONDS = 90.0
_Publish = Callable[[], CheckpointRecord]


class Committer:
    """Writes a checkpoint to a new attempt folder in the root. `_commit_to_log` is where it is committed."""

    def __init__(
        self,
        coordinator: Coordinator,
        storage: Storage,
        claimant: Claimant,
        options: CheckpointerOptions,
        observers: Sequence[Observer],
    ) -> None:
        self._coordinator, self._storage, self._claimant, self._options = coordinator, storage, claimant, options
        self._on_commit: list[Callable[[SaveReport], object]] = [observer.committed for observer in observers]
        self._on_commit += [] if options.on_commit is None else [options.on_commit]
        # The folders that a restore found damaged.
        self.damaged: set[str] = set()
        # The thread that `on_commit` last ran on.
        self.callback_thread: threading.Thread | None = None
        self._swept = self._sees_claim = self._has_shared = False
        self._intact = IntactFiles()
        # The attempt folder for which no commit has been tried yet. It is safe to delete if its save fails.
        self._uncommitted: str | None = None

    def commit(
        self, planned: Planned, claim: "Future[Claim]", pending: "Future[Finalized]", source: SlotLease | FolderLock
    ) -> SaveReport:
        """Collective. Write the job from its slot, trailing the copy, or from its folder on the local disk."""
        if (unclaimed := error_of(claim)) is not None:
            raise unclaimed
        # A promoted job has a new number, and so gets a folder that no earlier try has used.
        request, failure = planned.request, None
        identity = msgspec.structs.replace(claim.result().identity, counter=request.number)
        folder = attempt_folder(identity, request.step)
        try:
            self._begin(identity, folder)
            self._coordinator.watch(lambda: self._write_data(planned, pending, attempt_path(folder), source))
        except WaypostError as error:
            failure = error
        aborted = error_of(pending)
        if isinstance(aborted, DeadlineError | PeerError):
            raise aborted
        if aborted is None and pending.result().has_shared:
            # Once rank 0 is here its clean-up is over, so a shared file that a rank finds in the root stays there.
            self._has_shared = True
            self._coordinator.gather_decide(request.topic("swept"), request.doing, lambda: None, lambda ranks: ranks)

        def write_rest() -> None:
            if (error := aborted or failure) is not None:
                raise error
            self._coordinator.watch(lambda: self._write_rest(pending.result(), attempt_path(folder), source))

        def publish() -> CheckpointRecord:
            writer, manifest = self._claimant.author, pending.result().manifest
            assert writer is not None and manifest is not None
            retain = partial(kept_in_root, options=self._options, damaged=self.damaged, hold=planned.captured.hold)
            return self._commit_to_log(writer, folder, request.pin, lambda: manifest, retain)

        try:
            return self._round(request, request.doing, identity, write_rest, publish)
        except WaypostError as error:
            # An aborted job still takes part in the round, so that no rank still writes when the attempt is removed.
            raise aborted or error from (aborted or error).__cause__

    def finish(self, request: SaveRequest, save: UncommittedSave, cluster: Cluster) -> SaveReport:
        """Collective. Commit what an earlier process left on the nodes, under its own identity but in a new folder.

        This process may only be reading, so it fences nobody and applies no retention.
        """
        coordinator, doing = self._coordinator, f"finishing the save of step {save.step} that an earlier process began"
        guests: list[LogWriter] = []

        def enter(ranks: list[None]) -> list[Identity]:
            guests.append(guest := coordinator.watch(lambda: GuestWriter(self._storage)))
            return [Identity(guest.run, guest.epoch, 1)] * len(ranks)

        attempt = coordinator.gather_decide(request.topic("claim"), doing, lambda: None, enter, (None, Identity))
        folder = attempt_folder(attempt, save.step)
        readers: list[ShardedReader] = []

        def copy() -> None:
            gathered = cluster.open_on_all_levels(f"the copy of step {save.step} on the nodes", save.where, None)
            readers.append(ShardedReader(gathered, "", save.checksum))
            for rank in range(coordinator.rank, readers[0].manifest.world_size, coordinator.size):
                copy_rank(readers[0], rank, self._storage, attempt_path(folder))

        def write() -> None:
            self._begin(attempt, folder)
            coordinator.watch(copy)

        def publish() -> CheckpointRecord:
            return self._commit_to_log(guests[0], folder, save.pin, lambda: encoded_manifest(readers[0]), list)

        return self._round(request, doing, attempt, write, publish)

    def release_held(self) -> None:
        """On rank 0, delete the checkpoints that the root keeps only so that the run can roll back to them."""
        if isinstance(writer := self._claimant.author, EpochWriter):
            retain = partial(kept_in_root, options=self._options, damaged=self.damaged)
            try:
                self._coordinator.watch(lambda: writer.retire(retain))
            except WaypostError as error:
                _log.warning("old checkpoints were not removed: %s", error)
            else:
                self.delete_retired()

    def distrust_shared_files(self) -> None:
        """Have the next save read its shared files back, since a restore may meet damage that no stamp shows."""
        self._intact.distrust()

    def is_superseded(self, identity: Identity) -> bool:
        """Whether a later training job has committed a checkpoint that follows `identity`."""
        with suppress(WaypostError):
            history = self._coordinator.watch(lambda: read_run(self._storage)).history
            return history.run == identity.run and history.is_superseded(identity)
        return False

    def delete_retired(self) -> None:
        """On rank 0, delete a failed save's folder and what `kept_in_root` left out. A later call tries again."""
        folder, self._uncommitted = self._uncommitted, None
        author = self._claimant.author
        try:
            if folder is not None:
                self._coordinator.watch(lambda: run_log.remove_attempt(self._storage, folder))
            if author is not None:
                thorough, self._swept = isinstance(author, EpochWriter) and not self._swept, True
                self._coordinator.watch(lambda: run_log.sweep(self._storage, thorough=thorough))
                if isinstance(author, EpochWriter) and (thorough or self._has_shared):
                    sweep = partial(run_log.sweep_shared, self._storage, author.nonce, thorough=thorough)
                    self._has_shared = self._coordinator.watch(sweep)
        except Exception as error:
            _log.warning("old checkpoints were not removed: %s", error)

    def _begin(self, identity: Identity, folder: str) -> None:
        if self._coordinator.rank == 0:
            if not self._swept:
                # Dead attempts may hold the space that this one needs.
                self.delete_retired()
            self._uncommitted = folder
        elif not self._sees_claim:
            self._coordinator.watch(lambda: self._await_claim(identity))

    def _write_data(
        self, planned: Planned, pending: "Future[Finalized]", folder: str, source: SlotLease | FolderLock
    ) -> None:
        if not isinstance(source, SlotLease):
            # The files are described by the index, since the job's own descriptions hold their pieces encoded.
            name, disk = index_file(self._coordinator.rank), source.node_store.storage
            for stored in unseal(pending.result().records[name], RankIndex, name).files:
                if origin_of(stored.name) is None:
                    copy_data_file(disk, f"{source.folder}/{stored.name}", stored, self._storage, folder)
        elif isinstance(plan := planned.plan, WritePlan) and plan.writes_data:
            file, is_ready = plan.data_file, planned.captured.progress.watermark.wait_for
            self._storage.write(f"{folder}/{file.name}", source.slot.memory[: file.nbytes], is_ready)

    def _write_rest(self, finalized: Finalized, folder: str, source: SlotLease | FolderLock) -> None:
        for stored, contents in finalized.data:
            if stored.own and isinstance(source, SlotLease):
                self._storage.write(f"{folder}/{stored.name}", contents)
        for stored, use in finalized.shared:
            path = f"{SHARED}/{stored.name}"
            if (damage := self._intact.damage(self._storage, path, stored)) is not None:
                if stored in self._intact or use.file.is_inherited:
                    _log.warning("%s, so it is written again", damage)
                self._intact.write(self._storage, path, stored, use.checked_contents())
        self._intact.keep_only(stored for stored, _ in finalized.shared)
        name = index_file(self._coordinator.rank)
        self._storage.write(f"{folder}/{name}", memoryview(finalized.records[name]))

    def _await_claim(self, identity: Identity) -> None:
        until = monotonic() + min(_VISIBLE_SECONDS, self._coordinator.timeout)
        while not run_log.is_claimed(self._storage, identity):
            if monotonic() > until:
                raise StorageError(
                    f"this rank does not see what rank 0 wrote to {self._storage.url}; "
                    "the root must be one place that all ranks share"
                )
            sleep(0.1)
            raise_if_abandoned()
        self._sees_claim = True

    def _round(
        self, request: SaveRequest, doing: str, attempt: Identity, write: Callable[[], None], publish: _Publish
    ) -> SaveReport:
        """Every rank runs `write`, and if all succeed rank 0 runs `publish`."""

        def write_unless_fenced() -> None:
            try:
                write()
            except StorageError:
                # A later writer removes this writer's attempts, which must not be reported as a store failure.
                with suppress(StorageError):
                    self._coordinator.watch(lambda: run_log.check_not_fenced(self._storage, attempt))
                raise

        def decide(ranks: list[None]) -> list[CheckpointRecord]:
            committed = publish()
            if not committed.temporary:
                self._call_on_commit(self._report(request.promise, committed))
            return [committed] * len(ranks)

        topic, types = request.topic("commit"), (None, CheckpointRecord)
        committed = self._coordinator.gather_decide(topic, doing, write_unless_fenced, decide, types)
        return self._report(request.promise, committed)

    def _commit_to_log(
        self, writer: LogWriter, folder: str, pin: bool, manifest: Callable[[], EncodedManifest], retain: Retain
    ) -> CheckpointRecord:
        """The commit: write the manifest, and then the record in the root's log that makes the checkpoint count."""
        storage = self._storage

        def publish() -> CheckpointRecord:
            encoded = manifest()
            # If the root has been deleted, a later reader would salvage this manifest, and so bring the run back.
            if writer.is_fenced():
                raise writer.fenced()
            marker = f"{attempt_path(folder)}/{UNCOMMITTED_FILE}"
            storage.write(marker, memoryview(b"\n"))
            encoded.write(storage, attempt_path(folder))
            committed = CheckpointRecord.of(folder, encoded.manifest, encoded.checksum)
            self._uncommitted = None
            try:
                writer.commit(committed, retain, pinned=pin, side=self._claimant.origin is StateOrigin.SIDE)
            except FencedError:
                if run_log.is_unlisted(storage, folder):
                    self._uncommitted = folder
                raise
            with suppress(StorageError):
                storage.remove_file(marker)
            return committed

        try:
            return self._coordinator.watch(publish)
        except StorageError:
            with suppress(StorageError):
                if self._coordinator.watch(writer.is_fenced):
                    raise writer.fenced() from None
            raise

    def _call_on_commit(self, report: SaveReport) -> None:
        def call() -> None:
            self.callback_thread = threading.current_thread()
            with blocking_call("running on_commit"):
                for callback in self._on_commit:
                    callback(report)

        try:
            if self._on_commit:
                self._coordinator.watch(call)
        except (Exception, SystemExit) as error:
            raise WaypostError(f"the checkpoint is committed, but on_commit failed: {error!r}") from error

    def _report(self, promise: SavePromise, committed: CheckpointRecord) -> SaveReport:
        promise.reach(ROOT)
        url = self._storage.describe(committed.path)
        return promise.report(url=url, nbytes=committed.nbytes, metrics=committed.metrics, healthy=committed.healthy)
