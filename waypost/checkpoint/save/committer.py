"""The last stage of a save: every rank writes its files to the root, and rank 0 commits once all are durable."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic, sleep

import msgspec

from waypost.checkpoint.coordination.coordinator import Coordinator
from waypost.checkpoint.levels.cluster import Cluster
from waypost.checkpoint.reports import ROOT, SaveHandle, SaveReport
from waypost.checkpoint.restore.choice import Unfinished
from waypost.checkpoint.save.claiming import Claimant, Origin
from waypost.checkpoint.save.retention import Retention
from waypost.checkpoint.save.save_job import SaveJob
from waypost.errors import DeadlineError, FencedError, PeerError, StorageError, WaypostError
from waypost.runtime.deadlines import blocking_call, check_wanted
from waypost.universal_format import run_log
from waypost.universal_format.checksums import unseal
from waypost.universal_format.copying import copy_data_file, copy_rank, encoded_manifest
from waypost.universal_format.manifest import Identity
from waypost.universal_format.rank_index import RankIndex, index_file
from waypost.universal_format.reader import ShardedReader
from waypost.universal_format.run_log import Author, Committed, Guest, Retain, Writer, attempt_folder, attempt_path
from waypost.universal_format.storage import Storage
from waypost.universal_format.writer import EncodedManifest

_log = logging.getLogger("waypost")
# NFS shows another host's new file within a minute.
_VISIBLE_SECONDS = 90.0


class Committer:
    def __init__(
        self,
        coordinator: Coordinator,
        storage: Storage,
        claimant: Claimant,
        retention: Retention,
        on_commit: Callable[[SaveReport], object] | None,
    ) -> None:
        self._coordinator, self._storage, self._retention, self._on_commit = coordinator, storage, retention, on_commit
        self.claimant = claimant
        # The folders that a restore found damaged.
        self.damaged: set[str] = set()
        self.callback_thread: threading.Thread | None = None
        self._swept = self._sees_claim = False
        # An attempt that no commit was tried for, so that it is certain to be dead if its save fails.
        self._uncommitted: str | None = None

    def commit(self, job: SaveJob, from_slot: bool) -> SaveReport:
        """Collective. Returns or raises the same on every rank. Without its slot, the job is read from the disk."""
        job.named.wait()
        if job.identity is None:
            job.sealed.wait()
            assert job.error is not None
            raise job.error
        # A job that is committed late has been given a new number, and so a folder that no earlier try has used.
        identity, failure = msgspec.structs.replace(job.identity, counter=job.number), None
        folder = attempt_folder(identity, job.handle.step)
        try:
            self._begin(identity, folder)
            self._coordinator.watch(lambda: self._write_data(job, attempt_path(folder), from_slot))
        except WaypostError as error:
            failure = error
        job.sealed.wait()
        if isinstance(job.error, DeadlineError | PeerError):
            raise job.error

        def write_rest() -> None:
            if (error := job.error or failure) is not None:
                raise error
            self._coordinator.watch(lambda: self._write_rest(job, attempt_path(folder), from_slot))

        def manifest() -> EncodedManifest:
            assert job.manifest is not None
            return job.manifest

        def publish() -> Committed:
            retain = partial(self._retention.select, damaged=self.damaged)
            return self._publish(self.claimant.author, folder, job.pin, manifest, retain)

        try:
            return self._round(job.topic("commit"), job.doing, identity, job.handle, write_rest, publish)
        except WaypostError as error:
            # The round was held all the same, so that no rank still writes when the attempt is removed.
            raise job.error or error from (job.error or error).__cause__

    def finish(self, number: int, save: Unfinished, cluster: Cluster, handle: SaveHandle) -> SaveReport:
        """Collective. Commit what an earlier process left on the nodes, under its own identity but in a new folder.

        This process may only be reading, so it fences nobody and applies no retention.
        """
        coordinator, doing = self._coordinator, f"finishing the save of step {save.step} that an earlier process began"
        guests: list[Author] = []

        def enter(ranks: list[None]) -> list[Identity]:
            guests.append(guest := coordinator.watch(lambda: Guest(self._storage)))
            return [Identity(guest.run, guest.epoch, 1)] * len(ranks)

        attempt = coordinator.gather_decide(f"save-{number}/claim", doing, lambda: None, enter, (None, Identity))
        folder = attempt_folder(attempt, save.step)
        readers: list[ShardedReader] = []

        def copy() -> None:
            gathered = cluster.gather(f"the copy of step {save.step} on the nodes", save.where, None)
            readers.append(ShardedReader(gathered, "", save.checksum))
            for rank in range(coordinator.rank, readers[0].manifest.world_size, coordinator.size):
                copy_rank(readers[0], rank, self._storage, attempt_path(folder))

        def write() -> None:
            self._begin(attempt, folder)
            coordinator.watch(copy)

        def publish() -> Committed:
            return self._publish(guests[0], folder, save.pin, lambda: encoded_manifest(readers[0]), list)

        return self._round(f"save-{number}/commit", doing, attempt, handle, write, publish)

    def is_superseded(self, identity: Identity) -> bool:
        """Whether a later job has committed a checkpoint that follows this one."""
        with suppress(WaypostError):
            history = self._coordinator.watch(lambda: run_log.read_run(self._storage)).history
            return history.run == identity.run and history.is_superseded(identity)
        return False

    def tidy(self) -> None:
        """On rank 0, remove what the last save left behind or retired. What stays is removed by a later call."""
        folder, self._uncommitted = self._uncommitted, None
        author = self.claimant.author
        try:
            if folder is not None:
                self._coordinator.watch(lambda: run_log.remove_attempt(self._storage, folder))
            if author is not None:
                thorough, self._swept = isinstance(author, Writer) and not self._swept, True
                self._coordinator.watch(lambda: run_log.sweep(self._storage, thorough=thorough))
        except Exception as error:
            _log.warning("old checkpoints were not removed: %s", error)

    def _begin(self, identity: Identity, folder: str) -> None:
        if self._coordinator.rank == 0:
            if not self._swept:
                # Dead attempts may hold the space that this one needs.
                self.tidy()
            self._uncommitted = folder
        elif not self._sees_claim:
            self._coordinator.watch(lambda: self._await_claim(identity))

    def _write_data(self, job: SaveJob, folder: str, from_slot: bool) -> None:
        if not from_slot:
            assert job.on_disk is not None
            disk = job.on_disk
            # The job's own descriptions hold their pieces already encoded.
            for stored in unseal(job.index, RankIndex, index_file(self._coordinator.rank)).files:
                copy_data_file(disk.node_store.storage, f"{disk.folder}/{stored.name}", stored, self._storage, folder)
        elif job.plan is not None and job.slot is not None and job.plan.writes_data:
            file = job.plan.data_file
            self._storage.write(f"{folder}/{file.name}", job.slot.memory[: file.nbytes], job.watermark.wait_for)

    def _write_rest(self, job: SaveJob, folder: str, from_slot: bool) -> None:
        for stored, contents in job.data:
            if stored.own and from_slot:
                self._storage.write(f"{folder}/{stored.name}", contents)
        self._storage.write(f"{folder}/{index_file(self._coordinator.rank)}", memoryview(job.index))

    def _await_claim(self, identity: Identity) -> None:
        until = monotonic() + min(_VISIBLE_SECONDS, self._coordinator.timeout)
        while not run_log.is_claimed(self._storage, identity):
            if monotonic() > until:
                raise StorageError(
                    f"this rank does not see what rank 0 wrote to {self._storage.url}; "
                    "the root must be one place that all ranks share"
                )
            sleep(0.1)
            check_wanted()
        self._sees_claim = True

    def _round(
        self,
        topic: str,
        doing: str,
        attempt: Identity,
        handle: SaveHandle,
        write: Callable[[], None],
        publish: Callable[[], Committed],
    ) -> SaveReport:
        def write_unless_fenced() -> None:
            try:
                write()
            except StorageError:
                # A later writer removes this one's attempts, and that must not pass for a fault of the store.
                with suppress(StorageError):
                    self._coordinator.watch(lambda: run_log.check_not_overtaken(self._storage, attempt))
                raise

        def decide(ranks: list[None]) -> list[Committed]:
            committed = publish()
            self._announce(self._report(handle, committed))
            return [committed] * len(ranks)

        return self._report(
            handle, self._coordinator.gather_decide(topic, doing, write_unless_fenced, decide, (None, Committed))
        )

    def _publish(
        self, writer: Author | None, folder: str, pin: bool, manifest: Callable[[], EncodedManifest], retain: Retain
    ) -> Committed:
        storage = self._storage
        assert writer is not None

        def publish() -> Committed:
            encoded = manifest()
            # In a root that was deleted, a manifest would be salvaged, and bring the run back.
            if writer.is_fenced():
                raise writer.fenced()
            marker = f"{attempt_path(folder)}/{run_log.UNCOMMITTED_FILE}"
            storage.write(marker, memoryview(b"\n"))
            encoded.write(storage, attempt_path(folder))
            committed = Committed.of(folder, encoded.manifest, encoded.checksum)
            self._uncommitted = None
            try:
                writer.commit(committed, retain, pinned=pin, side=self.claimant.origin is Origin.SIDE)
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

    def _announce(self, report: SaveReport) -> None:
        def call() -> None:
            self.callback_thread = threading.current_thread()
            with blocking_call("running on_commit"):
                assert self._on_commit is not None
                self._on_commit(report)

        try:
            if self._on_commit is not None:
                self._coordinator.watch(call)
        except (Exception, SystemExit) as error:
            raise WaypostError(f"the checkpoint is committed, but on_commit failed: {error!r}") from error

    def _report(self, handle: SaveHandle, committed: Committed) -> SaveReport:
        handle._reach(ROOT)
        return handle._report(
            url=self._storage.describe(committed.path),
            nbytes=committed.nbytes,
            metrics=committed.metrics,
            healthy=committed.healthy,
        )
