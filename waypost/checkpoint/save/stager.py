"""The second stage: the ranks agree on who writes what, and each copies its share into a staging slot."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import sqrt
from time import monotonic
from typing import Any, NamedTuple

import msgspec
import torch
from msgspec import Struct, structs
from xxhash import xxh3_64_intdigest

from waypost.checkpoint.coordination.coordinator import Coordinator
from waypost.checkpoint.coordination.messages import Common
from waypost.checkpoint.options import CheckpointerOptions
from waypost.checkpoint.save.slots.pool import SlotLease, SlotPool
from waypost.checkpoint.save.slots.slot import Slot
from waypost.checkpoint.save.states import Captured, Claim, Planned, SaveRequest, Staged
from waypost.checkpoint.save.support.claiming import Claimant
from waypost.checkpoint.save.support.comparing import digests_to_post
from waypost.checkpoint.save.tensors.health import shapes_of
from waypost.checkpoint.save.tensors.staging import Replicas, hash_replicas, probe_replicas, stage
from waypost.checkpoint.save.tensors.write_plan import BoxId, StagedBox, WritePlan, catalog_of, signature_of
from waypost.checkpoint.save.unchanged.files import SharedUses
from waypost.checkpoint.save.unchanged.tracker import UnchangedTracker
from waypost.checkpoint.state.walk import Leaf
from waypost.errors import StateError, TornError, UsageError, WaypostError, as_waypost_error
from waypost.runtime.deadlines import blocking_call
from waypost.universal_format.boxes import Shape
from waypost.universal_format.layout import CatalogItem, Geometry, HolderRole, RankAssignment, plan_layout
from waypost.universal_format.manifest import TensorEntry
from waypost.universal_format.writer import ManifestWriter
from waypost.version import __version__


class SaveTimings(NamedTuple):
    """How saving is going on one rank: whether no save is pending, and what the last one cost."""

    caught_up: bool
    stall_seconds: float
    durable_seconds: float


class _Holdings(Struct, array_like=True):
    # Encoded, so that rank 0 can tell a catalog that it has seen without decoding it.
    catalog: Common[bytes]
    geometries: list[Geometry]


class _PlanOffer(Struct, array_like=True):
    step: int | None
    is_save: bool
    is_admitted: bool
    check_replicas: str
    timings: SaveTimings
    # None while this rank holds the same as at the last save.
    holdings: _Holdings | None = None


class _PlanReply(Struct, array_like=True):
    skip: bool
    is_save: bool = False
    compare_all: bool = False
    # None until rank 0 has claimed an epoch.
    claim: Claim | None = None
    # After a change of layout: what is alike for all ranks with this rank's catalog, and what is this rank's own.
    assignment: Common[RankAssignment] | None = None
    roles: dict[int, list[HolderRole]] = {}


class Stager:
    """Remembers the layout from job to job. `nodes` has the number of each rank's node.

    A snapshot becomes a save if any of `wants_save` returns True.
    """

    def __init__(
        self,
        coordinator: Coordinator,
        pool: SlotPool,
        options: CheckpointerOptions,
        nodes: list[int],
        claims: Claimant,
        unchanged: UnchangedTracker,
        wants_save: Sequence[Callable[[], bool]],
    ) -> None:
        self._coordinator, self._pool, self._options = coordinator, pool, options
        self._nodes, self._claims, self._unchanged = nodes, claims, unchanged
        self._wants_save = wants_save
        self._signature: list[Any] | None = None
        self._catalog: list[CatalogItem] = []
        self._assignment: RankAssignment | None = None
        self._plan: WritePlan | None = None
        self._jobs_planned = 0
        # Rank 0's knowledge of all ranks.
        self._holdings: dict[int, _Holdings] = {}
        self._catalogs: dict[bytes, list[CatalogItem]] = {}
        self._manifests: ManifestWriter | None = None
        self._shapes: dict[str, Shape] = {}
        self._last_save_at: float | None = None
        # The layout of the last successful job. While it is unchanged, a snapshot compares only a sample of replicas.
        self.verified_layout: ManifestWriter | None = None

    def plan(
        self, request: SaveRequest, captured: Captured, lease: SlotLease | None, timings: SaveTimings
    ) -> Planned | None:
        """Collective. Agree on the job, and attach a slot to `lease`. Raises on all ranks; None if all skip the job."""
        earlier, check = self._signature, self._options.check_replicas
        offer, decide = partial(self._offer, request, captured, timings), partial(self._decide, request)
        topic, types = request.topic("begin"), (_PlanOffer, _PlanReply)
        try:
            reply = self._coordinator.gather_decide(topic, request.doing, offer, decide, types)
        except BaseException:
            self._signature = None
            raise
        if reply.skip:
            # Rank 0 ignored any new holdings that this rank offered, so they must be offered again.
            self._signature = earlier if self._signature is earlier else None
            return None
        assert lease is not None
        self._jobs_planned += 1
        probes = []
        plan: WritePlan | WaypostError
        try:
            # Replicas that are allowed to drift cannot stand in for each other.
            plan = self._write_plan(captured, reply, mirror=request.keep_in_memory and check != "never")
            if check != "never":
                period = 1 if reply.compare_all or check == "always" else plan.sample_period
                probes = [probe for probe in plan.probes if (probe.sample - self._jobs_planned) % period == 0]
            lease.attach(self._coordinator.watch(partial(self._take_slot, plan, request.keep_in_memory)))
        except Exception as error:
            self._signature, plan = None, as_waypost_error(error)
        request = replace(request, is_save=reply.is_save)
        return Planned(request, captured, plan, probes, reply.claim, self._manifests, self._shapes)

    def copy(self, planned: Planned, lease: SlotLease) -> Staged:
        """Fill the slot, and post the digests. A failure is returned, and the live tensors are released in any case."""
        plan, progress = planned.plan, planned.captured.progress
        values: dict[int, bytes] = {}
        digests: dict[str, int] = {}
        shared = SharedUses()
        failure = plan if isinstance(plan, WaypostError) else progress.interruption
        try:
            if failure is None and isinstance(plan, WritePlan):
                digests, shared = self._copy_and_probe(planned, plan, lease.slot)
                values, compared = _encode_and_hash(_leaves_of(planned.captured), plan, lease.slot, shared)
                digests |= compared
        except Exception as error:
            failure = as_waypost_error(error)
        if (failure := failure or progress.interruption) is not None:
            planned.captured.release()
            progress.watermark.fail(failure)
        posts: dict[str, bytes] = {}
        try:
            if posts := digests_to_post(self._coordinator, planned, None if failure else digests):
                self._coordinator.post_all(posts)
        except Exception as error:
            failure = failure or as_waypost_error(error)
        if failure is not None and not isinstance(failure, TornError):
            # An abandoned thread may still be writing to the slot.
            lease.forbid_reuse()
        return Staged(values, digests, list(posts), shared, failure)

    def _offer(self, request: SaveRequest, captured: Captured, timings: SaveTimings) -> _PlanOffer:
        if (failure := captured.failure or captured.progress.interruption) is not None:
            raise failure
        offer = _PlanOffer(request.step, request.is_save, request.is_admitted, self._options.check_replicas, timings)
        if not request.is_admitted or (signature := signature_of(_leaves_of(captured))) == self._signature:
            return offer
        self._signature = signature
        self._catalog, geometries = catalog_of(_leaves_of(captured))
        encoded = msgspec.msgpack.encode(self._catalog)
        if self._coordinator.rank == 0:
            self._catalogs[encoded] = self._catalog
        offer.holdings = _Holdings(Common(encoded), geometries)
        return offer

    def _decide(self, request: SaveRequest, offers: list[_PlanOffer]) -> list[_PlanReply]:
        for rank, offer in enumerate(offers):
            if offer.step != offers[0].step:
                raise UsageError(f"rank 0 is saving step {offers[0].step} but rank {rank} step {offer.step}")
            if offer.is_save != offers[0].is_save:
                raise UsageError(f"of ranks 0 and {rank}, one called save and the other snapshot")
            if offer.check_replicas != (check := offers[0].check_replicas):
                raise UsageError(f"rank 0 has check_replicas={check!r}, but rank {rank} {offer.check_replicas!r}")
        if not all(offer.is_admitted for offer in offers):
            return [_PlanReply(skip=True)] * len(offers)
        if is_save := request.is_save or (not request.temporary and self._is_save_due([it.timings for it in offers])):
            self._last_save_at = monotonic()
        changed = {rank: offer.holdings for rank, offer in enumerate(offers) if offer.holdings is not None}
        compare_all = is_save or bool(changed) or self.verified_layout is not self._manifests
        reply = _PlanReply(False, is_save, compare_all, self._claims.known_claim(request.number))
        if not changed:
            return [reply] * len(offers)
        self._holdings |= changed
        return self._lay_out(reply, [self._holdings[rank] for rank in range(len(offers))])

    def _lay_out(self, reply: _PlanReply, holdings: list[_Holdings]) -> list[_PlanReply]:
        numbers: dict[bytes, int] = {}
        ranks = [(numbers.setdefault(held.catalog.value, len(numbers)), held.geometries) for held in holdings]
        self._catalogs = {
            encoded: self._catalogs.get(encoded) or msgspec.msgpack.decode(encoded, type=list[CatalogItem])
            for encoded in numbers
        }
        layout = plan_layout(list(self._catalogs.values()), ranks, self._nodes)
        producer = {"waypost": __version__, "torch": str(torch.__version__)}
        self._manifests, self._shapes = ManifestWriter(layout, producer), shapes_of(layout.entries)
        assigned = [(catalog, assignment) for (catalog, _), assignment in zip(ranks, layout.assignments, strict=True)]
        alike = {catalog: Common(structs.replace(shared, roles={})) for catalog, shared in dict(assigned).items()}
        return [structs.replace(reply, assignment=alike[catalog], roles=own.roles) for catalog, own in assigned]

    def _is_save_due(self, ranks: list[SaveTimings]) -> bool:
        """Whether a snapshot should go to the root. The first does, which also measures what a save costs."""
        if any(wants() for wants in self._wants_save):
            return True
        if self._options.mtbf is None or not all(rank.caught_up for rank in ranks):
            return False
        stall, durable = max(rank.stall_seconds for rank in ranks), max(rank.durable_seconds for rank in ranks)
        interval = save_interval(stall, durable, self._options.mtbf)
        return self._last_save_at is None or monotonic() - self._last_save_at >= interval

    def _write_plan(self, captured: Captured, reply: _PlanReply, *, mirror: bool) -> WritePlan:
        if reply.assignment is not None:
            self._plan, self._assignment = None, structs.replace(reply.assignment.value, roles=reply.roles)
        plan, leaves, frozen = self._plan, _leaves_of(captured), captured.frozen
        chosen: set[BoxId] | None = None

        def choose(boxes: list[StagedBox]) -> list[StagedBox]:
            assert frozen is not None
            if chosen is None:
                return self._coordinator.watch(lambda: self._unchanged.choose(frozen, boxes))
            return [item for item in boxes if item.id in chosen]

        if plan is not None and plan.mirror == mirror:
            if not self._unchanged.stability.has_changed(leaves) or (stable := choose(plan.boxes)) == plan.stable:
                return plan
            chosen = {item.id for item in stable}
        self._plan = None
        assert self._assignment is not None
        self._plan = WritePlan(self._coordinator.rank, leaves, self._catalog, self._assignment, mirror, choose)
        return self._plan

    def _take_slot(self, plan: WritePlan, must_outlive: bool) -> Slot:
        with blocking_call(f"reserving {plan.nbytes} bytes of staging memory"):
            beside = self._unchanged.missing_in_memory(plan.stable) if must_outlive else 0
            return self._pool.take(plan.nbytes, must_outlive=must_outlive, beside=beside)

    def _copy_and_probe(self, planned: Planned, plan: WritePlan, slot: Slot) -> tuple[dict[str, int], SharedUses]:
        """Also returns the replicas' digests. Clones are hashed last, when the optimizer need no longer wait."""
        frozen, progress, watch = planned.captured.frozen, planned.captured.progress, self._coordinator.watch
        assert frozen is not None
        node_store = None if slot.folder_lock is None else slot.folder_lock.node_store
        stable = {item.leaf for item in plan.stable}
        share = partial(self._unchanged.copy, frozen, plan.stable, node_store)

        def copy() -> tuple[dict[str, int], Replicas, SharedUses | None]:
            # The training thread goes on as soon as the copy has passed the tensors that it waits for.
            awaited = [probe for probe in planned.probes if frozen.is_awaited(probe.leaf)]
            first, _ = probe_replicas(frozen, awaited, plan.same_devices)
            shared = share() if not stable or any(map(frozen.is_awaited, stable)) else None
            stage(frozen, plan, slot, progress.watermark)
            if shared is None and not all(map(frozen.is_cloned, stable)):
                shared = share()
            others = [probe for probe in planned.probes if not frozen.is_awaited(probe.leaf)]
            second, clones = probe_replicas(frozen, others, plan.same_devices)
            return first | second, clones, shared

        digests, clones, shared = watch(copy)
        try:
            if clones or shared is None:
                frozen.drop(but=stable if shared is None else ())
                progress.copied.set()
            if clones:
                digests |= watch(lambda: hash_replicas(clones))
            shared = watch(share) if shared is None else shared
        finally:
            clones.clear()
            planned.captured.release()
        accept = partial(self._unchanged.accept, shared)
        # A deadline costs a thread.
        watch(accept) if stable else accept()
        return digests, shared


def save_interval(stall_seconds: float, durable_seconds: float, mtbf_seconds: float) -> float:
    """Young's interval between saves, which loses the least time to saving and to redoing work together."""
    # At least twice the time to become durable, so that saves do not queue up at the root.
    return max(sqrt(2 * stall_seconds * mtbf_seconds), 2 * durable_seconds)


def _encode_and_hash(
    leaves: Sequence[Leaf], plan: WritePlan, slot: Slot, shared: SharedUses
) -> tuple[dict[int, bytes], dict[str, int]]:
    """The plain values as JSON by leaf, and by name the digests of the leaves that may differ between ranks."""
    values = {leaf: _json(leaves[leaf], name) for leaf, name in plan.shared_values}
    digests, elsewhere = {}, shared.contents_by_leaf() if plan.compared else {}
    for leaf, entry, name, *_ in plan.compared:
        if isinstance(entry, TensorEntry):
            start, stop = plan.spans.get(leaf, (0, 0))
            seed = xxh3_64_intdigest(f"{entry.dtype}{entry.shape}".encode())
            digests[name] = xxh3_64_intdigest(elsewhere.get(leaf, slot.memory[start:stop]), seed)
        else:
            values[leaf] = values.get(leaf) or _json(leaves[leaf], name)
            digests[name] = xxh3_64_intdigest(values[leaf])
    return values, digests


def _leaves_of(captured: Captured) -> Sequence[Leaf]:
    assert captured.frozen is not None
    return captured.frozen.leaves


def _json(leaf: Leaf, name: str) -> bytes:
    try:
        return msgspec.json.encode(leaf.value)
    except (ValueError, RecursionError) as error:
        raise StateError(f"{name} cannot be stored: {error}") from None
