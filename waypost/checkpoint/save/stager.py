"""The first half of a save, off the training thread: agree on who writes what, then copy it into a slot."""

from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from waypost.checkpoint.coordination.coordinator import Coordinator
from waypost.checkpoint.coordination.packing import Common
from waypost.checkpoint.options import ReplicaCheck
from waypost.checkpoint.save.cadence import save_interval
from waypost.checkpoint.save.comparing import post_digests
from waypost.checkpoint.save.health import shapes_of
from waypost.checkpoint.save.save_job import Claim, SaveJob
from waypost.checkpoint.save.slot_pool import SlotPool
from waypost.checkpoint.save.staging import Replicas, hash_replicas, probe_replicas, stage
from waypost.checkpoint.save.write_plan import WritePlan, catalog_of, signature_of
from waypost.checkpoint.state.walk import Leaf
from waypost.errors import StateError, UsageError, as_waypost_error
from waypost.runtime.deadlines import blocking_call
from waypost.universal_format.boxes import Shape
from waypost.universal_format.layout import Assignment, Geometry, Holding, Seat, plan_layout
from waypost.universal_format.manifest import TensorEntry
from waypost.universal_format.writer import ManifestWriter


class _Holdings(Struct, array_like=True):
    # Encoded, which is how rank 0 tells whether it has seen it.
    catalog: Common[bytes]
    geometries: list[Geometry]


class Pace(NamedTuple):
    """How saving is going on one rank: whether none is pending, and what the last one cost."""

    caught_up: bool
    stall_seconds: float
    durable_seconds: float


class StagingOptions(NamedTuple):
    check_replicas: ReplicaCheck
    producer: dict[str, str]
    # The number of each rank's node.
    nodes: list[int]
    mtbf: float | None


class _Begin(Struct, array_like=True):
    step: int | None
    saved: bool
    busy: bool
    check_replicas: str
    pace: Pace
    # None while they are as at the last save.
    holdings: _Holdings | None = None


class _Orders(Struct, array_like=True):
    skip: bool
    saved: bool = False
    compare_all: bool = False
    # None until rank 0 has claimed an epoch.
    claim: Claim | None = None
    # After a change of layout: what all ranks with this one's catalog have alike, and the rest.
    assignment: Common[Assignment] | None = None
    seats: dict[int, list[Seat]] = {}


class Stager:
    def __init__(
        self, coordinator: Coordinator, pool: SlotPool, options: StagingOptions, identify: Callable[[int], Claim | None]
    ) -> None:
        self._coordinator, self._pool, self._options, self._identify = coordinator, pool, options, identify
        self._signature: list[Any] | None = None
        self._catalog: list[Holding] = []
        self._assignment: Assignment | None = None
        self._plan: WritePlan | None = None
        self._begun = 0
        # Rank 0's knowledge of all ranks.
        self._holdings: dict[int, _Holdings] = {}
        self._catalogs: dict[bytes, list[Holding]] = {}
        self._manifests: ManifestWriter | None = None
        self._shapes: dict[str, Shape] = {}
        self._last_save_at: float | None = None
        # The layout of the last successful job. While it is unchanged, a snapshot compares only a sample of replicas.
        self.trusted: ManifestWriter | None = None

    def begin(self, job: SaveJob, pace: Pace) -> bool:
        """Collective. Gives the job its plan, or raises on every rank. False if all ranks skip it."""
        earlier, check = self._signature, self._options.check_replicas
        try:
            orders = self._coordinator.gather_decide(
                job.topic("begin"),
                job.doing,
                lambda: self._offer(job, pace),
                lambda offers: self._decide(job, offers),
                (_Begin, _Orders),
            )
        except BaseException:
            self._signature = None
            raise
        if orders.skip:
            # Rank 0 did not take in what this rank may have offered anew.
            self._signature = earlier if self._signature is earlier else None
            return False
        job.saved, self._begun = orders.saved, self._begun + 1
        if orders.claim is not None:
            job.identity, job.writer = orders.claim
        try:
            # Replicas that are allowed to drift cannot stand in for each other.
            mirror = job.lasting and check != "never"
            if orders.assignment is not None:
                self._plan, self._assignment = None, replace(orders.assignment.value, seats=orders.seats)
            if self._plan is None or self._plan.mirror != mirror:
                self._plan = None
                assert self._assignment is not None
                self._plan = WritePlan(self._coordinator.rank, _leaves_of(job), self._catalog, self._assignment, mirror)
            plan, job.manifests, job.shapes = self._plan, self._manifests, self._shapes
            if check != "never":
                period = 1 if orders.compare_all or check == "always" else plan.sample_period
                job.probes = [probe for probe in plan.probes if (probe.sample - self._begun) % period == 0]
            job.plan = plan
            job.slot = self._coordinator.watch(lambda: self._reserve(plan.nbytes, job.lasting))
        except Exception as error:
            self._signature, job.failure = None, as_waypost_error(error)
        return True

    def fill(self, job: SaveJob) -> None:
        """After `begin`. A failure is left in the job, and the live tensors are released whatever happens."""
        try:
            if job.failure is None:
                self._copy_and_probe(job)
                self._hash(job)
        except Exception as error:
            job.failure = as_waypost_error(error)
        if job.failure is not None:
            release(job)
            job.watermark.fail(job.failure)
        try:
            post_digests(self._coordinator, job)
        except Exception as error:
            job.failure = job.failure or as_waypost_error(error)
        job.hashed.set()

    def _offer(self, job: SaveJob, pace: Pace) -> _Begin:
        if job.failure is not None:
            raise job.failure
        begin = _Begin(job.handle.step, job.saved, job.busy, self._options.check_replicas, pace)
        if job.busy or (signature := signature_of(_leaves_of(job))) == self._signature:
            return begin
        self._signature = signature
        self._catalog, geometries = catalog_of(_leaves_of(job))
        encoded = msgspec.msgpack.encode(self._catalog)
        if self._coordinator.rank == 0:
            self._catalogs[encoded] = self._catalog
        begin.holdings = _Holdings(Common(encoded), geometries)
        return begin

    def _decide(self, job: SaveJob, offers: list[_Begin]) -> list[_Orders]:
        for rank, offer in enumerate(offers):
            if offer.step != offers[0].step:
                raise UsageError(f"rank 0 is saving step {offers[0].step} but rank {rank} step {offer.step}")
            if offer.saved != offers[0].saved:
                raise UsageError(f"of ranks 0 and {rank}, one called save and the other snapshot")
            if offer.check_replicas != (check := offers[0].check_replicas):
                raise UsageError(f"rank 0 has check_replicas={check!r}, but rank {rank} {offer.check_replicas!r}")
        changed = {rank: offer.holdings for rank, offer in enumerate(offers) if offer.holdings is not None}
        if any(offer.busy for offer in offers):
            return [_Orders(skip=True)] * len(offers)
        if saved := job.saved or self._is_due([offer.pace for offer in offers]):
            self._last_save_at = monotonic()
        compare_all = saved or bool(changed) or self.trusted is not self._manifests
        orders = _Orders(False, saved, compare_all, self._identify(job.number))
        if not changed:
            return [orders] * len(offers)
        self._holdings |= changed
        return self._lay_out(orders, [self._holdings[rank] for rank in range(len(offers))])

    def _lay_out(self, orders: _Orders, holdings: list[_Holdings]) -> list[_Orders]:
        numbers: dict[bytes, int] = {}
        ranks = [(numbers.setdefault(held.catalog.value, len(numbers)), held.geometries) for held in holdings]
        self._catalogs = {
            encoded: self._catalogs.get(encoded) or msgspec.msgpack.decode(encoded, type=list[Holding])
            for encoded in numbers
        }
        layout = plan_layout(list(self._catalogs.values()), ranks, self._options.nodes)
        self._manifests, self._shapes = ManifestWriter(layout, self._options.producer), shapes_of(layout.entries)
        assigned = [(catalog, assignment) for (catalog, _), assignment in zip(ranks, layout.assignments, strict=True)]
        alike = {catalog: Common(replace(assignment, seats={})) for catalog, assignment in dict(assigned).items()}
        return [replace(orders, assignment=alike[catalog], seats=own.seats) for catalog, own in assigned]

    def _is_due(self, paces: list[Pace]) -> bool:
        """Whether a snapshot should go to the root. The first does, which also measures what that costs."""
        if self._options.mtbf is None or not all(pace.caught_up for pace in paces):
            return False
        stall, durable = max(pace.stall_seconds for pace in paces), max(pace.durable_seconds for pace in paces)
        interval = save_interval(stall, durable, self._options.mtbf)
        return self._last_save_at is None or monotonic() - self._last_save_at >= interval

    def _reserve(self, nbytes: int, lasting: bool) -> Any:
        with blocking_call(f"reserving {nbytes} bytes of staging memory"):
            return self._pool.take(nbytes, lasting=lasting)

    def _copy_and_probe(self, job: SaveJob) -> None:
        """Replicas are hashed from their clones after the optimizer has been let go, so that it does not wait."""
        replicas = self._coordinator.watch(lambda: self._copy(job))
        try:
            if replicas:
                assert job.frozen is not None
                job.frozen.drop()
                job.staged.set()
                job.digests |= self._coordinator.watch(lambda: hash_replicas(replicas))
        finally:
            replicas.clear()
            release(job)

    def _copy(self, job: SaveJob) -> Replicas:
        assert job.frozen is not None and job.plan is not None and job.slot is not None
        frozen, same_devices = job.frozen, job.plan.same_devices
        # The caller goes on as soon as staging has passed the tensors that it waits for.
        awaited = [probe for probe in job.probes if frozen.is_awaited(probe.leaf)]
        job.digests, _ = probe_replicas(frozen, awaited, same_devices)
        stage(frozen, job.plan, job.slot, job.watermark)
        others = [probe for probe in job.probes if not frozen.is_awaited(probe.leaf)]
        digests, replicas = probe_replicas(frozen, others, same_devices)
        job.digests |= digests
        return replicas

    def _hash(self, job: SaveJob) -> None:
        assert job.plan is not None and job.slot is not None
        leaves, memory = _leaves_of(job), job.slot.memory
        for leaf, name in job.plan.shared_values:
            job.values[leaf] = _json(leaves[leaf], name)
        for leaf, entry, name, *_ in job.plan.compared:
            if isinstance(entry, TensorEntry):
                start, stop = job.plan.spans.get(leaf, (0, 0))
                seed = xxh3_64_intdigest(f"{entry.dtype}{entry.shape}".encode())
                job.digests[name] = xxh3_64_intdigest(memory[start:stop], seed)
            else:
                job.values[leaf] = job.values.get(leaf) or _json(leaves[leaf], name)
                job.digests[name] = xxh3_64_intdigest(job.values[leaf])


def release(job: SaveJob) -> None:
    if job.frozen is not None:
        job.frozen.drop()
    job.released.set()
    job.staged.set()


def _leaves_of(job: SaveJob) -> Sequence[Leaf]:
    assert job.frozen is not None
    return job.frozen.leaves


def _json(leaf: Leaf, name: str) -> bytes:
    try:
        return msgspec.json.encode(leaf.value)
    except (ValueError, RecursionError) as error:
        raise StateError(f"{name} cannot be stored: {error}") from None
