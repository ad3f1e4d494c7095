"""Making a staged slot a whole checkpoint in memory: checksums, indexes and the manifest, then parity on peers."""

import logging
from functools import partial
from typing import Any

import msgspec
from msgspec import Raw, Struct

from waypost.checkpoint.coordination.coordinator import Coordinator
from waypost.checkpoint.coordination.packing import Common
from waypost.checkpoint.levels.cluster import Cluster
from waypost.checkpoint.levels.parts import Extent, Held, Label, Parity, Part, unmirrored
from waypost.checkpoint.levels.protect import make_parity
from waypost.checkpoint.levels.server import Offer
from waypost.checkpoint.reports import DISK, MEMORY, PEER
from waypost.checkpoint.save.comparing import find_own
from waypost.checkpoint.save.health import Finding, Health
from waypost.checkpoint.save.save_job import DataContents, SaveJob
from waypost.checkpoint.save.slots import BUFFER
from waypost.checkpoint.save.write_plan import Compared
from waypost.checkpoint.state.generators import encode_generators
from waypost.checkpoint.state.scanning import non_finite
from waypost.errors import PeerError, StorageError, WaypostError, some_of
from waypost.runtime.deadlines import blocking_call
from waypost.universal_format.checksums import seal_of
from waypost.universal_format.manifest import MANIFEST_FILE, Lineage, ValueEntry
from waypost.universal_format.rank_index import RankIndex, index_file
from waypost.universal_format.storage import always_ready
from waypost.universal_format.tilings import TILINGS_FILE
from waypost.universal_format.writer import encode_index

_log = logging.getLogger("waypost")


class _Assembled(Struct, array_like=True):
    index: str
    values: dict[str, bytes]
    differing: Common[list[str]]
    findings: Common[list[Finding]]
    # It writes what other ranks compare theirs with, and so must know which of that they have copies of.
    is_reference: bool
    # The level of the shelf that its part is on, if it is on one.
    level: str | None


class _Verdict(Struct, array_like=True):
    nbytes: int
    differing: list[str]
    non_finite: list[str]
    level: str | None


class Finalizer:
    def __init__(self, coordinator: Coordinator, cluster: Cluster, root: str) -> None:
        self._coordinator, self._cluster, self._root = coordinator, cluster, root
        # What the next checkpoint descends from.
        self.lineage = Lineage()
        self.health = Health()
        self._warned: set[str] = set()
        # Of the job in hand: where this rank's files lie in the slot's folder, and what differed between ranks.
        self._part: Part | None = None
        self._own: list[Compared] = []
        self._differing: list[str] = []

    def seal(self, job: SaveJob) -> None:
        """Collective. Returns or raises the same on every rank."""
        coordinator, self._part = self._coordinator, None
        try:
            verdict = coordinator.gather_decide(
                job.topic("seal"),
                job.doing,
                lambda: self._assemble(job),
                lambda ranks: self._conclude(job, ranks),
                (_Assembled, _Verdict),
            )
        finally:
            self._own = []
        job.nbytes, job.outlives, self._differing = verdict.nbytes, verdict.level is not None, verdict.differing
        job.healthy = not verdict.non_finite
        if verdict.level is not None:
            job.handle._reach(verdict.level)
        if job.healthy:
            self._warned.discard("health")
        elif coordinator.rank == 0:
            self._warn("health", f"step {job.handle.step} has NaN or Inf in {some_of(verdict.non_finite)}")

    def protect(self, job: SaveJob) -> bool:
        """Collective. Whether every rank's parity is in place. The snapshot stands either way."""
        coordinator, server, identity = self._coordinator, self._cluster.server, job.identity
        assert identity is not None
        try:
            # Nobody pulls before all have offered, and nobody's slot is reused before all have pulled.
            coordinator.gather_decide(job.topic("offered"), job.doing, lambda: self._offer(job), lambda ranks: ranks)
            coordinator.gather_decide(
                job.topic("protected"), job.doing, lambda: coordinator.watch(lambda: self._pull(job)), lambda r: r
            )
        except WaypostError as error:
            self._warn("peer", f"snapshots are not protected on other nodes: {error}")
            return False
        finally:
            if server is not None:
                server.offers.pop(identity, None)
        self._warned.discard("peer")
        job.handle._reach(PEER)
        return True

    def _assemble(self, job: SaveJob) -> _Assembled:
        if job.failure is not None:
            raise job.failure
        plan, slot, watch = job.plan, job.slot, self._coordinator.watch
        assert plan is not None and slot is not None
        # After the copy and not beside it: two busy threads would need two spare cores to leave the trainer alone.
        job.hashed.wait()
        if job.failure is not None:
            raise job.failure
        if plan.writes_data:
            contents = slot.memory[: plan.data_file.nbytes]
            job.data.append(DataContents(watch(lambda: plan.data_file.hash(contents, always_ready)), contents))
        own = self._own = find_own(self._coordinator, job)
        if (packed := plan.pack_own(slot.memory, [item.leaf for item in own])) is not None:
            job.data.append(DataContents(packed[0].hash(packed[1], always_ready), packed[1]))
        job.index = encode_index(
            RankIndex(
                rank=self._coordinator.rank,
                files=[file.stored for file in job.data],
                entries=[item.entry for item in own],
                values={item.name: Raw(job.values[item.leaf]) for item in own if isinstance(item.entry, ValueEntry)},
                held=plan.held,
                generators=encode_generators(job.generators),
            )
        )
        found = watch(lambda: non_finite(slot.tensor, plan.checked_pieces))
        return _Assembled(
            seal_of(job.index),
            {name: job.values[leaf] for leaf, name in plan.shared_values},
            Common([item.name for item in own]),
            Common(self.health.findings(found, plan.checked)),
            any(item.reference == self._coordinator.rank for item in plan.compared),
            # Rank 0's part holds the manifest and comes last, so that a manifest proves that all parts were whole.
            self._shelve(job) if self._coordinator.rank else None,
        )

    def _conclude(self, job: SaveJob, ranks: list[_Assembled]) -> list[_Verdict]:
        assert job.manifests is not None and job.identity is not None
        values: dict[str, Any] = {name: Raw(value) for rank in ranks for name, value in rank.values.items()}
        differing = {name for names in {rank.differing for rank in ranks} for name in names.value}
        findings = {finding for common in {rank.findings for rank in ranks} for finding in common.value}
        judge = partial(self.health.judge, findings, job.shapes, job.handle.step, job.saved)
        # Only a finding can make it read the root, and a deadline costs a thread.
        diverged = self._coordinator.watch(judge) if findings else judge()
        job.healthy = not diverged
        job.manifest = job.manifests.encode(
            identity=job.identity,
            step=job.handle.step,
            lineage=self.lineage,
            metrics=job.metrics,
            values=values,
            differing=differing,
            indexes=[rank.index for rank in ranks],
            non_finite=diverged,
            never_finite=self.health.never_finite,
        )
        if job.saved:
            self.lineage = msgspec.structs.replace(self.lineage, parent=job.identity)
        levels = {self._shelve(job), *(rank.level for rank in ranks[1:])}
        level = None if None in levels else DISK if DISK in levels else MEMORY
        manifest = job.manifest.manifest
        brief = _Verdict(manifest.nbytes, [], manifest.non_finite, level)
        full = msgspec.structs.replace(brief, differing=sorted(differing)) if job.lasting else brief
        return [full if rank.is_reference else brief for rank in ranks]

    def _shelve(self, job: SaveJob) -> str | None:
        """Record the slot as this rank's part, and return its level. A save does not need this to succeed."""
        plan, slot, rank = job.plan, job.slot, self._coordinator.rank
        assert plan is not None and slot is not None and job.identity is not None
        label = job.label = Label(
            root=self._root,
            identity=job.identity,
            writer=job.writer,
            step=job.handle.step,
            world_size=self._coordinator.size,
            rank=rank,
            saved=job.saved,
            pin=job.pin,
            healthy=job.healthy,
            manifest=job.manifest.checksum if job.manifest else None,
        )
        if (lease := slot.lease) is None:
            return None

        def record() -> None:
            with blocking_call(f"writing {lease.path}"):
                files = {}
                for stored, contents in job.data:
                    if contents.obj is slot.memory.obj:
                        files[stored.name] = Extent(BUFFER, plan.own_start if stored.own else 0, len(contents))
                    else:
                        files[stored.name] = lease.put(stored.name, contents)
                files |= {name: lease.put(name, contents) for name, contents in records_of(job).items()}
                mirrors = plan.mirrors(BUFFER, {item.leaf for item in self._own})
                part = Part(label=label, files=files, replicas=plan.replicas, mirrors=mirrors)
                lease.record(part)
                self._part = part

        try:
            self._coordinator.watch(record)
        except StorageError as error:
            self._warn("shelf", f"step {job.handle.step} would not outlive this process: {error}")
            return None
        return lease.node_store.level

    def _offer(self, job: SaveJob) -> None:
        cluster, part = self._cluster, self._part
        assert job.plan is not None and job.slot is not None and cluster.redundancy is not None
        if cluster.server is None or part is None or (lease := job.slot.lease) is None:
            raise PeerError("it has nothing that its peers can read")
        node_store = [node_store.path for node_store in cluster.here.node_stores].index(lease.node_store.path)
        safe = job.plan.safe_replicas(cluster.redundancy.m, set(self._differing))
        held = Held(
            node_store, lease.node_store.level, lease.folder, msgspec.structs.replace(part, mirrors={}), [], True
        )
        cluster.server.offers[part.label.identity] = Offer(held, unmirrored(part, safe))

    def _pull(self, job: SaveJob) -> None:
        cluster, slot, identity = self._cluster, job.slot, job.identity
        assert slot is not None and slot.lease is not None and identity is not None and cluster.redundancy is not None
        shards = make_parity(identity, cluster.duties, cluster.redundancy.m, cluster.host_of_rank, slot.parity)
        with blocking_call(f"writing {slot.lease.path}"):
            slot.lease.record(Parity(identity=identity, shards=shards))

    def _warn(self, topic: str, message: str) -> None:
        if topic not in self._warned and not self._coordinator.disbanded:
            self._warned.add(topic)
            _log.warning("%s", message)


def records_of(job: SaveJob) -> dict[str, bytes]:
    """The files of this rank's part besides its data."""
    assert job.plan is not None
    shared = {TILINGS_FILE: job.manifest.tilings, MANIFEST_FILE: job.manifest.data} if job.manifest else {}
    return {index_file(job.plan.rank): job.index, **shared}
