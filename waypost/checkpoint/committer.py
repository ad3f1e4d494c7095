"""The second half of a save: every rank writes its files, and rank 0 commits once all are durable."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from time import monotonic, sleep
from typing import Any

import msgspec
from msgspec import Raw, Struct

from waypost.checkpoint.generators import encode_generators
from waypost.checkpoint.peers import Peers
from waypost.checkpoint.reports import SaveReport
from waypost.checkpoint.retention import Retention
from waypost.checkpoint.save_job import SaveJob
from waypost.checkpoint.write_plan import Compared
from waypost.errors import PeerError, StateError, StorageError, WaypostError, some_of
from waypost.universal_format import run_log
from waypost.universal_format.deadlines import blocking_call, check_wanted
from waypost.universal_format.manifest import Identity, Lineage, ValueEntry
from waypost.universal_format.rank_index import RankIndex, StoredFile
from waypost.universal_format.run_log import Committed, attempt_folder, attempt_path
from waypost.universal_format.storage import Storage
from waypost.universal_format.writer import write_data, write_index

_log = logging.getLogger("waypost")
# NFS shows another host's new file within a minute.
_VISIBLE_SECONDS = 90.0


class _Written(Struct, array_like=True):
    index: str
    values: dict[str, bytes]
    differing: list[str]


class Committer:
    def __init__(
        self, peers: Peers, storage: Storage, retention: Retention, on_commit: Callable[[SaveReport], object] | None
    ) -> None:
        self._peers, self._storage, self._retention, self._on_commit = peers, storage, retention, on_commit
        # What the next checkpoint descends from, and the folders that a restore found damaged.
        self.lineage = Lineage()
        self.damaged: set[str] = set()
        self.callback_thread: threading.Thread | None = None
        self._writer: run_log.Writer | None = None
        self._sees_claim = False
        # An attempt that no commit was tried for, so that it is certain to be dead if its save fails.
        self._uncommitted: str | None = None

    def commit(self, job: SaveJob) -> SaveReport:
        """Collective. Returns or raises the same on every rank."""
        peers, topic = self._peers, f"save-{job.number}"
        identity = peers.agree(
            f"{topic}/claim", job.doing, lambda: None, lambda _: [self._claim(job)] * peers.size, (None, Identity)
        )
        committed = peers.agree(
            f"{topic}/commit",
            job.doing,
            lambda: self._write_unless_fenced(job, identity),
            lambda written: [self._publish(job, identity, written)] * peers.size,
            (_Written, Committed),
        )
        return self._report(job, committed)

    def tidy(self) -> None:
        """On rank 0, remove what the last save left behind or retired. What stays is removed by a later call."""
        folder, self._uncommitted = self._uncommitted, None
        if self._writer is None:
            return
        try:
            if folder is not None:
                self._peers.watch(lambda: run_log.remove_attempt(self._storage, folder))
            self._peers.watch(lambda: run_log.sweep(self._storage))
        except Exception as error:
            _log.warning("old checkpoints were not removed: %s", error)

    def _claim(self, job: SaveJob) -> Identity:
        if self._writer is None:
            self._writer = self._peers.watch(lambda: run_log.Writer(self._storage))
            self._sees_claim = True
            # Dead attempts may hold the space that this one needs.
            self.tidy()
        identity = Identity(self._writer.run, self._writer.epoch, job.number)
        self._uncommitted = attempt_folder(identity, job.handle.step)
        return identity

    def _write_unless_fenced(self, job: SaveJob, identity: Identity) -> _Written:
        try:
            return self._write(job, identity)
        except StorageError:
            # A later writer removes this one's attempts, and that must not pass for a fault of the store.
            with suppress(StorageError):
                self._peers.watch(lambda: run_log.check_not_overtaken(self._storage, identity))
            raise

    def _write(self, job: SaveJob, identity: Identity) -> _Written:
        if job.failure is not None:
            raise job.failure
        plan, slot, storage, watch = job.plan, job.slot, self._storage, self._peers.watch
        assert plan is not None and slot is not None
        folder = attempt_path(attempt_folder(identity, job.handle.step))
        if not self._sees_claim:
            watch(lambda: self._await_claim(identity))
        files: list[StoredFile] = []
        if plan.writes_data:
            contents = slot.memory[: plan.data_file.nbytes]
            files.append(watch(lambda: write_data(storage, folder, plan.data_file, contents, job.watermark.wait_for)))
        job.hashed.wait()
        if job.failure is not None:
            raise job.failure
        own = self._compare(job)

        def finish() -> str:
            index = RankIndex(
                rank=self._peers.rank,
                files=files + self._write_own(job, folder, [item.leaf for item in own]),
                entries=[item.entry for item in own],
                values={item.name: Raw(job.values[item.leaf]) for item in own if isinstance(item.entry, ValueEntry)},
                held=plan.held,
                generators=encode_generators(job.generators),
            )
            return write_index(storage, folder, index)

        values = {name: job.values[leaf] for leaf, name in plan.shared_values}
        return _Written(watch(finish), values, [item.name for item in own])

    def _await_claim(self, identity: Identity) -> None:
        until = monotonic() + min(_VISIBLE_SECONDS, self._peers.timeout)
        while not run_log.is_claimed(self._storage, identity):
            if monotonic() > until:
                raise StorageError(
                    f"this rank does not see what rank 0 wrote to {self._storage.url}; "
                    "the root must be one place that all ranks share"
                )
            sleep(0.1)
            check_wanted()
        self._sees_claim = True

    def _compare(self, job: SaveJob) -> list[Compared]:
        """What differs from the copy that another rank writes, and so is this rank's own."""
        assert job.plan is not None
        rank = self._peers.rank
        compared = [item for item in job.plan.compared if item.reference != rank]
        probes = [probe for probe in job.probes if probe.reference != rank]
        ranks = sorted({item.reference for item in compared} | {probe.reference for probe in probes})
        posts = self._peers.fetch({other: job.digest_topic(other) for other in ranks}, job.doing)
        theirs = {other: msgspec.msgpack.decode(post) for other, post in zip(ranks, posts, strict=True)}
        if failed := [other for other in ranks if theirs[other] is None]:
            raise PeerError(f"rank {failed[0]} failed to stage its tensors")
        if unequal := [probe for probe in probes if theirs[probe.reference][probe.key] != job.digests[probe.key]]:
            raise StateError(
                f"{some_of(probe.key for probe in unequal)} should be a replica but differs from rank "
                f"{unequal[0].reference}'s; declare shards with waypost.sharded, give different tensors different "
                "names, or mark them as waypost.PerRank"
            )
        return [item for item in compared if theirs[item.reference][item.name] != job.digests[item.name]]

    def _write_own(self, job: SaveJob, folder: str, leaves: list[int]) -> list[StoredFile]:
        plan, slot = job.plan, job.slot
        assert plan is not None and slot is not None
        if not (stored := plan.own_leaves(leaves)):
            return []
        file = plan.own_file(stored)
        contents = slot.memory[plan.own_start : plan.own_start + file.nbytes]
        # The tensors that turned out equal drop out, so the others only ever move towards the front.
        for position in file.order:
            start, stop = plan.spans[stored[position]]
            if (to := plan.own_start + file.starts[position]) != start:
                slot.memory[to : to + stop - start] = slot.memory[start:stop]
        contents[: len(file.header)] = file.header
        return [write_data(self._storage, folder, file, contents)]

    def _publish(self, job: SaveJob, identity: Identity, written: list[_Written]) -> Committed:
        manifests, writer, storage = job.manifests, self._writer, self._storage
        assert manifests is not None and writer is not None
        folder = attempt_folder(identity, job.handle.step)
        values: dict[str, Any] = {name: Raw(value) for rank in written for name, value in rank.values.items()}

        def publish() -> Committed:
            manifest, checksum = manifests.write(
                storage,
                attempt_path(folder),
                identity=identity,
                step=job.handle.step,
                lineage=self.lineage,
                metrics=job.metrics,
                values=values,
                differing={name for rank in written for name in rank.differing},
                indexes=[rank.index for rank in written],
            )
            committed = Committed.of(folder, manifest, checksum)
            self._uncommitted = None
            writer.commit(committed, lambda found: self._retention.select(found, self.damaged))
            if job.pin:
                run_log.pin(storage, committed)
            return committed

        try:
            committed = self._peers.watch(publish)
        except StorageError:
            # The writer that fenced this one removes its attempts, which is then the error that is met first.
            with suppress(StorageError):
                if self._peers.watch(writer.is_fenced):
                    raise writer.fenced() from None
            raise
        self.lineage = Lineage(identity, self.lineage.events)
        self._announce(job, committed)
        return committed

    def _announce(self, job: SaveJob, committed: Committed) -> None:
        def call() -> None:
            self.callback_thread = threading.current_thread()
            with blocking_call("running on_commit"):
                assert self._on_commit is not None
                self._on_commit(self._report(job, committed))

        try:
            if self._on_commit is not None:
                self._peers.watch(call)
        except (Exception, SystemExit) as error:
            raise WaypostError(f"the checkpoint is committed, but on_commit failed: {error!r}") from error

    def _report(self, job: SaveJob, committed: Committed) -> SaveReport:
        return SaveReport(
            step=committed.step,
            url=self._storage.describe(committed.path),
            nbytes=committed.nbytes,
            metrics=committed.metrics,
            stall_seconds=job.handle.stall_seconds,
            wait_seconds=job.handle.wait_seconds,
            durable_seconds=monotonic() - job.handle._began,
        )
