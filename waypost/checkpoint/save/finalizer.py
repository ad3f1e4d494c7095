"""The third stage: checksums, indexes and the manifest make the slots a whole checkpoint, and parity protects it."""

import logging
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from msgspec import Raw, Struct
from msgspec.structs import replace

from waypost.checkpoint.coordination.alarm import Alarm
from waypost.checkpoint.coordination.coordinator import Coordinator
from waypost.checkpoint.coordination.messages import Common
from waypost.checkpoint.levels.cluster import Cluster
from waypost.checkpoint.levels.node_store import NodeStore
from waypost.checkpoint.levels.parity import PARITY_BUFFER, SHARED_PARITY_BUFFER, Stripes, fetch_offers
from waypost.checkpoint.levels.parts import Extent, ParityRecord, Part, PartLabel, StoredPart, unmirrored
from waypost.checkpoint.levels.server import ParityInput
from waypost.checkpoint.reports import DISK, MEMORY, PEER
from waypost.checkpoint.save.slots.pool import SlotLease
from waypost.checkpoint.save.slots.shared import SharedBuffer, SharedBuffers
from waypost.checkpoint.save.slots.slot import BUFFER, Slot
from waypost.checkpoint.save.states import Claim, Finalized, Planned, SaveRequest, Staged
from waypost.checkpoint.save.support.comparing import find_own
from waypost.checkpoint.save.tensors.health import DivergenceJudge, NonFiniteTensor, non_finite
from waypost.checkpoint.save.tensors.write_plan import WritePlan
from waypost.checkpoint.save.unchanged.files import FileUse, SharedUses
from waypost.checkpoint.save.unchanged.stability import Stability
from waypost.checkpoint.state.generators import encode_generators
from waypost.errors import DeadlineError, PeerError, StorageError, WaypostError, some_of
from waypost.runtime.deadlines import blocking_call
from waypost.universal_format.checksums import seal_of
from waypost.universal_format.manifest import MANIFEST_FILE, Identity, ValueEntry
from waypost.universal_format.planner import TILINGS_FILE
from waypost.universal_format.rank_files import RankIndex, StoredFile, index_file, origin_of
from waypost.universal_format.storage.base import always_ready
from waypost.universal_format.writer import EncodedManifest, seal_within_limit

_log = logging.getLogger("waypost")


class _FinalizeOffer(Struct, array_like=True):
    index_checksum: str
    values: dict[str, bytes]
    differing: Common[list[str]]
    findings: Common[list[NonFiniteTensor]]
    # Whether other ranks compare their copies with this rank's. It must then learn which of those copies differ.
    is_reference: bool
    # The level on which this rank's part would outlive its process, if any.
    level: str | None
    # The origins of its shared files, and how many bytes it has in them for all ranks.
    origins: Common[list[str]]
    shared_bytes: int


class _FinalizeReply(Struct, array_like=True):
    nbytes: int
    differing: list[str]
    non_finite: list[str]
    level: str | None
    has_shared: bool


@dataclass
class _Draft:
    """Collects the fields of `Finalized` during one call of `finalize`."""

    planned: Planned
    claim: Claim
    lease: SlotLease
    data: list[tuple[StoredFile, memoryview]] = field(default_factory=list)
    records: dict[str, bytes] = field(default_factory=dict)
    uses: SharedUses = field(default_factory=SharedUses)
    shared: list[tuple[StoredFile, FileUse]] = field(default_factory=list)
    # The leaves that differ from their reference rank's, so that this rank stores them itself.
    own: set[int] = field(default_factory=set)
    manifest: EncodedManifest | None = None
    label: PartLabel | None = None
    part: Part | None = None


class Finalizer:
    """Turns the ranks' slots into a checkpoint. Its calls are collective, and end the same way on every rank."""

    def __init__(
        self, coordinator: Coordinator, cluster: Cluster, root: str, stability: Stability, buffers: SharedBuffers
    ) -> None:
        self._coordinator, self._cluster, self._root = coordinator, cluster, root
        self._stability, self._buffers = stability, buffers
        # The parity over other ranks' shared files, with the inputs that it was computed from.
        self._shared_parity: tuple[list[object], SharedBuffer] | None = None
        # What the next checkpoint descends from.
        self.parent: Identity | None = None
        self.alarm = Alarm(coordinator)
        self.health = DivergenceJudge()
        # True if this rank never heard whether its last part made a checkpoint whole. Other ranks may think it did.
        self.in_doubt = False
        self._warned: set[str] = set()

    def finalize(self, planned: Planned, claim: Claim, staged: "Future[Staged]", lease: SlotLease) -> Finalized:
        """One round, in which each rank makes its index and rank 0 the manifest."""
        request, draft = planned.request, _Draft(planned, claim, lease)
        offer, decide = partial(self._make_index, draft, staged), partial(self._make_manifest, draft)
        topic, types = request.topic("finalize"), (_FinalizeOffer, _FinalizeReply)
        try:
            reply = self._coordinator.gather_decide(topic, request.doing, offer, decide, types)
        except (DeadlineError, PeerError):
            self.in_doubt = self.in_doubt or draft.label is not None
            raise
        self.in_doubt = False
        if reply.level is not None:
            request.promise.reach(reply.level)
        if not reply.non_finite:
            self._warned.discard("health")
        elif self._coordinator.rank == 0:
            self._warn("health", f"step {request.step} has NaN or Inf in {some_of(reply.non_finite)}")
        if reply.non_finite and planned.captured.hold is not None and not request.is_probe:
            self.alarm.sound(request.topic("alarm"))
        assert isinstance(planned.plan, WritePlan) and draft.label is not None
        return Finalized(
            plan=planned.plan,
            data=draft.data,
            records=draft.records,
            shared=draft.shared,
            has_shared=reply.has_shared,
            manifest=draft.manifest,
            label=draft.label,
            part=draft.part,
            nbytes=reply.nbytes,
            outlives=reply.level is not None,
            healthy=not reply.non_finite,
            differing=reply.differing,
        )

    def protect(self, request: SaveRequest, finalized: Finalized, lease: SlotLease) -> bool:
        """Store parity on other nodes, and return whether every rank's is in place. The snapshot stands either way."""
        coordinator, server, identity = self._coordinator, self._cluster.server, finalized.label.identity
        offer = partial(self._offer_to_peers, finalized, lease.slot)
        pull = partial(coordinator.watch, partial(self._pull_parity, identity, lease.slot))
        try:
            # Two rounds: nobody pulls before all have offered, and nobody's slot is reused before all have pulled.
            coordinator.gather_decide(request.topic("offered"), request.doing, offer, lambda ranks: ranks)
            coordinator.gather_decide(request.topic("protected"), request.doing, pull, lambda ranks: ranks)
        except WaypostError as error:
            self._warn("peer", f"snapshots are not protected on other nodes: {error}")
            return False
        finally:
            if server is not None:
                server.offers.pop(identity, None)
        self._warned.discard("peer")
        request.promise.reach(PEER)
        return True

    def _make_index(self, draft: _Draft, pending: "Future[Staged]") -> _FinalizeOffer:
        plan, rank, watch = draft.planned.plan, self._coordinator.rank, self._coordinator.watch
        if isinstance(plan, WaypostError):
            raise plan
        # Hash after the copy and not during it: two busy threads would take a second core from the trainer.
        staged, slot = pending.result(), draft.lease.slot
        if staged.failure is not None:
            raise staged.failure
        if plan.writes_data:
            contents = slot.memory[: plan.data_file.nbytes]
            stored, request = watch(lambda: plan.data_file.hash(contents, always_ready)), draft.planned.request
            self._stability.observe(plan, stored.checksums, request.step, request.number, is_save=request.is_save)
            draft.data.append((stored, contents))
        own = find_own(self._coordinator, draft.planned, staged.digests)
        draft.own = {item.leaf for item in own}
        if (packed := plan.pack_own(slot.memory, draft.own)) is not None:
            draft.data.append((packed[0].hash(packed[1], always_ready), packed[1]))
        own_values = {item.name: Raw(staged.values[item.leaf]) for item in own if isinstance(item.entry, ValueEntry)}
        staged.shared.name_new_files(rank, *draft.claim)
        draft.uses, draft.shared = staged.shared, staged.shared.listed(draft.own)
        files, entries = [stored for stored, _ in (*draft.data, *draft.shared)], [item.entry for item in own]
        captured = draft.planned.captured
        generators = encode_generators(captured.generators)
        index = draft.records[index_file(rank)] = seal_within_limit(
            RankIndex(
                rank=rank,
                files=files,
                entries=entries,
                values=own_values,
                held=plan.held,
                generators=generators,
                buffers=captured.buffers,
            )
        )
        found = watch(lambda: non_finite(slot.tensor, plan.checked_pieces, staged.shared.non_finite(plan.checked)))
        return _FinalizeOffer(
            seal_of(index),
            {name: staged.values[leaf] for leaf, name in plan.shared_values},
            Common([item.name for item in own]),
            Common(self.health.findings(found, plan.checked)),
            any(item.reference == rank for item in plan.compared),
            # Rank 0's part holds the manifest and comes last, so that a manifest proves that all parts were whole.
            self._record_part(draft) if rank else None,
            Common(sorted({origin for stored in files if (origin := origin_of(stored.name))})),
            staged.shared.nbytes,
        )

    def _make_manifest(self, draft: _Draft, ranks: list[_FinalizeOffer]) -> list[_FinalizeReply]:
        planned, request, identity = draft.planned, draft.planned.request, draft.claim.identity
        assert planned.manifests is not None
        values: dict[str, Any] = {name: Raw(value) for rank in ranks for name, value in rank.values.items()}
        differing = {name for names in {rank.differing for rank in ranks} for name in names.value}
        findings = {finding for common in {rank.findings for rank in ranks} for finding in common.value}
        judge = partial(self.health.judge, findings, planned.shapes, request.step, request.is_save)
        # Judging reads the root only if there is a finding, and a deadline costs a thread.
        diverged = self._coordinator.watch(judge) if findings else judge()
        encoded = draft.manifest = planned.manifests.encode(
            identity=identity,
            step=request.step,
            lineage=replace(planned.captured.lineage, parent=self.parent),
            metrics=planned.captured.metrics,
            values=values,
            differing=differing,
            indexes=[rank.index_checksum for rank in ranks],
            non_finite=diverged,
            never_finite=self.health.never_finite,
            shared={origin for origins in {rank.origins for rank in ranks} for origin in origins.value},
            shared_bytes=sum(rank.shared_bytes for rank in ranks),
            temporary=request.temporary and request.is_save,
        )
        draft.records |= {TILINGS_FILE: encoded.tilings, MANIFEST_FILE: encoded.data}
        if request.is_save:
            self.parent = identity
        levels = {self._record_part(draft, healthy=not diverged), *(rank.level for rank in ranks[1:])}
        level = None if None in levels else DISK if DISK in levels else MEMORY
        manifest = encoded.manifest
        brief = _FinalizeReply(manifest.nbytes, [], manifest.non_finite, level, bool(manifest.shared))
        full = replace(brief, differing=sorted(differing)) if request.keep_in_memory else brief
        return [full if rank.is_reference else brief for rank in ranks]

    def _record_part(self, draft: _Draft, *, healthy: bool = True) -> str | None:
        """List this rank's files in the slot's folder for a restart. Returns the level, or None if that failed."""
        request, plan, slot = draft.planned.request, draft.planned.plan, draft.lease.slot
        assert isinstance(plan, WritePlan)
        label = draft.label = PartLabel(
            root=self._root,
            identity=draft.claim.identity,
            writer=draft.claim.writer,
            step=request.step,
            world_size=self._coordinator.size,
            rank=self._coordinator.rank,
            saved=request.is_save,
            pin=request.pin,
            temporary=request.temporary,
            healthy=healthy,
            manifest=draft.manifest.checksum if draft.manifest else None,
        )
        if (folder := slot.folder_lock) is None or not draft.uses.outlives or request.is_probe:
            return None

        def record() -> Part:
            with blocking_call(f"writing {folder.path}"):
                files = {}
                for stored, contents in draft.data:
                    if contents.obj is slot.memory.obj:
                        files[stored.name] = Extent(BUFFER, plan.own_start if stored.own else 0, len(contents))
                    else:
                        files[stored.name] = folder.put(stored.name, contents)
                files |= {name: folder.put(name, contents) for name, contents in draft.records.items()}
                draft.uses.link_into(folder)
                files |= {stored.name: Extent(stored.name, 0, use.file.layout.nbytes) for stored, use in draft.shared}
                mirrors = plan.mirrors(BUFFER, draft.own) | draft.uses.mirrors(draft.own)
                part = Part(label=label, files=files, replicas=plan.replicas + draft.uses.replicas(), mirrors=mirrors)
                folder.record(part)
                return part

        try:
            draft.part = self._coordinator.watch(record)
        except StorageError as error:
            self._warn("record", f"step {request.step} would not outlive this process: {error}")
            return None  # the save goes on without the record
        return folder.node_store.level

    def _offer_to_peers(self, finalized: Finalized, slot: Slot) -> None:
        cluster, part, folder = self._cluster, finalized.part, slot.folder_lock
        assert cluster.redundancy is not None
        if cluster.server is None or part is None or folder is None:
            raise PeerError("it has nothing that its peers can read")
        number = [node_store.path for node_store in cluster.here.node_stores].index(folder.node_store.path)
        safe = finalized.plan.safe_replicas(cluster.redundancy.m, set(finalized.differing))
        held = StoredPart(number, folder.node_store.level, folder.folder, replace(part, mirrors={}), [], True)
        extents, version = unmirrored(part, safe), " ".join(use.buffer.name for _, use in finalized.shared)
        shared = [extent for extent in extents if origin_of(extent.file)]
        others = [extent for extent in extents if not origin_of(extent.file)]
        cluster.server.offers[part.label.identity] = ParityInput(held, others, shared, version)

    def _pull_parity(self, identity: Identity, slot: Slot) -> None:
        cluster = self._cluster
        assert slot.folder_lock is not None and cluster.redundancy is not None
        offers, folder = fetch_offers(identity, cluster.parity_tasks, cluster.host_of_rank), slot.folder_lock
        stripes = Stripes(cluster.parity_tasks, cluster.redundancy.m, offers, shared=False)
        stripes.compute(slot.parity(stripes.nbytes))
        shared = Stripes(cluster.parity_tasks, cluster.redundancy.m, offers, shared=True)
        self._shared_parity = self._parity_of_shared(shared, folder.node_store) if shared.nbytes else None
        with blocking_call(f"writing {folder.path}"):
            if self._shared_parity is not None:
                self._shared_parity[1].link_into(folder, SHARED_PARITY_BUFFER)
            shards = stripes.shards(PARITY_BUFFER) + shared.shards(SHARED_PARITY_BUFFER)
            folder.record(ParityRecord(identity=identity, shards=shards))

    def _parity_of_shared(self, stripes: Stripes, node_store: NodeStore) -> tuple[list[object], SharedBuffer]:
        inputs, known = stripes.inputs, self._shared_parity
        if known is not None and known[0] == inputs and known[1].serves(node_store):
            return known
        buffer = self._buffers.new(stripes.nbytes, node_store)
        stripes.compute(buffer.memory)
        return inputs, buffer

    def _warn(self, topic: str, message: str) -> None:
        if topic not in self._warned and not self._coordinator.disbanded:
            self._warned.add(topic)
            _log.warning("%s", message)
