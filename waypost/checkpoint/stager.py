"""The first half of a save, off the training thread: agree on who writes what, then copy it into a slot."""

from collections.abc import Sequence
from typing import Any, Literal

import msgspec
from msgspec import Struct
from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

from waypost.checkpoint.peers import Peers
from waypost.checkpoint.save_job import SaveJob
from waypost.checkpoint.slots import SlotPool
from waypost.checkpoint.staging import probe_replicas, stage
from waypost.checkpoint.walk import Leaf
from waypost.checkpoint.write_plan import WritePlan, catalog_of, signature_of
from waypost.errors import StateError, UsageError, as_waypost_error
from waypost.universal_format.deadlines import blocking_call
from waypost.universal_format.layout import Assignment, Geometry, Holding, plan_layout
from waypost.universal_format.manifest import TensorEntry
from waypost.universal_format.writer import ManifestWriter

ReplicaCheck = Literal["sample", "always", "never"]


class _Holdings(Struct, array_like=True):
    # The catalog's digest. Ranks that have the same one post it once between them.
    catalog: str
    geometries: list[Geometry]


class _Begin(Struct, array_like=True):
    step: int | None
    # None while they are as at the last save.
    holdings: _Holdings | None


class _Orders(Struct, array_like=True):
    assignment: Assignment | None
    compare_all: bool


class Stager:
    def __init__(self, peers: Peers, pool: SlotPool, check_replicas: ReplicaCheck, producer: dict[str, str]) -> None:
        self._peers, self._pool, self._check_replicas, self._producer = peers, pool, check_replicas, producer
        self._signature: list[Any] | None = None
        self._catalog: list[Holding] = []
        self._plan: WritePlan | None = None
        # Rank 0's knowledge of all ranks.
        self._holdings: dict[int, _Holdings] = {}
        self._catalogs: dict[str, list[Holding]] = {}
        self._manifests: ManifestWriter | None = None
        # The layout whose last save committed, so that a sample of its replicas will do.
        self.trusted: ManifestWriter | None = None

    def begin(self, job: SaveJob) -> None:
        """Collective. Gives the job its plan, or raises on every rank."""
        try:
            orders = self._peers.agree(
                f"save-{job.number}/begin",
                job.doing,
                lambda: self._offer(job),
                lambda offers: self._decide(job, offers),
                (_Begin, _Orders),
            )
        except BaseException:
            self._signature = None
            raise
        try:
            if orders.assignment is not None:
                self._plan = None
                self._plan = WritePlan(self._peers.rank, _leaves_of(job), self._catalog, orders.assignment)
            assert self._plan is not None
            plan, job.manifests = self._plan, self._manifests
            if self._check_replicas != "never":
                period = 1 if orders.compare_all or self._check_replicas == "always" else plan.sample_period
                job.probes = [probe for probe in plan.probes if (probe.sample - job.number) % period == 0]
            job.plan = plan
            job.slot = self._peers.watch(lambda: self._reserve(plan.nbytes))
        except Exception as error:
            self._signature, job.failure = None, as_waypost_error(error)

    def fill(self, job: SaveJob) -> None:
        """After `begin`. A failure is left in the job, and the live tensors are released whatever happens."""
        try:
            if job.failure is None:
                self._peers.watch(lambda: self._copy(job))
                release(job)
                self._hash(job)
        except Exception as error:
            job.failure = as_waypost_error(error)
        if job.failure is not None:
            release(job)
            job.watermark.fail(job.failure)
        try:
            self._post_digests(job)
        except Exception as error:
            job.failure = job.failure or as_waypost_error(error)
        job.hashed.set()

    def _offer(self, job: SaveJob) -> _Begin:
        if job.failure is not None:
            raise job.failure
        signature = signature_of(_leaves_of(job))
        if signature == self._signature:
            return _Begin(job.handle.step, None)
        self._signature = signature
        self._catalog, geometries = catalog_of(_leaves_of(job))
        encoded = msgspec.msgpack.encode(self._catalog)
        digest = xxh3_128_hexdigest(encoded)
        if self._peers.rank == 0:
            self._catalogs[digest] = self._catalog
        else:
            self._peers.post_once(f"save-{job.number}/catalog/{digest}", encoded)
        return _Begin(job.handle.step, _Holdings(digest, geometries))

    def _decide(self, job: SaveJob, offers: list[_Begin]) -> list[_Orders]:
        for rank, offer in enumerate(offers):
            if offer.step != offers[0].step:
                raise UsageError(f"rank 0 is saving step {offers[0].step} but rank {rank} step {offer.step}")
        changed = {rank: offer.holdings for rank, offer in enumerate(offers) if offer.holdings is not None}
        if not changed:
            return [_Orders(None, self.trusted is not self._manifests)] * len(offers)
        self._holdings |= changed
        posters = {holdings.catalog: rank for rank, holdings in changed.items() if rank}
        topics = {rank: f"save-{job.number}/catalog/{digest}" for digest, rank in posters.items()}
        for digest, encoded in zip(posters, self._peers.fetch(topics, job.doing), strict=True):
            self._catalogs[digest] = msgspec.msgpack.decode(encoded, type=list[Holding])
        for topic in topics.values():
            self._peers.retract(topic)
        numbers: dict[str, int] = {}
        holdings = [self._holdings[rank] for rank in range(len(offers))]
        ranks = [(numbers.setdefault(held.catalog, len(numbers)), held.geometries) for held in holdings]
        self._catalogs = {digest: self._catalogs[digest] for digest in numbers}
        layout = plan_layout(list(self._catalogs.values()), ranks)
        self._manifests = ManifestWriter(layout, self._producer)
        return [_Orders(assignment, True) for assignment in layout.assignments]

    def _reserve(self, nbytes: int) -> Any:
        with blocking_call(f"reserving {nbytes} bytes of staging memory"):
            return self._pool.take(nbytes)

    def _copy(self, job: SaveJob) -> None:
        assert job.frozen is not None and job.plan is not None and job.slot is not None
        stage(job.frozen, job.plan, job.slot, job.watermark)
        job.digests = probe_replicas(job.frozen, job.probes)
        job.frozen.check_unchanged()

    def _hash(self, job: SaveJob) -> None:
        assert job.plan is not None and job.slot is not None
        leaves, memory = _leaves_of(job), job.slot.memory
        for leaf, name in job.plan.shared_values:
            job.values[leaf] = _json(leaves[leaf], name)
        for leaf, entry, name, _ in job.plan.compared:
            if isinstance(entry, TensorEntry):
                start, stop = job.plan.spans.get(leaf, (0, 0))
                seed = xxh3_64_intdigest(f"{entry.dtype}{entry.shape}".encode())
                job.digests[name] = xxh3_64_intdigest(memory[start:stop], seed)
            else:
                job.values[leaf] = job.values.get(leaf) or _json(leaves[leaf], name)
                job.digests[name] = xxh3_64_intdigest(job.values[leaf])

    def _post_digests(self, job: SaveJob) -> None:
        rank = self._peers.rank
        if job.failure is not None or job.plan is None:
            if self._peers.size > 1:
                job.posted = True
                self._peers.post(job.digest_topic(rank), msgspec.msgpack.encode(None))
            return
        names = [item.name for item in job.plan.compared if item.reference == rank]
        names += [probe.key for probe in job.probes if probe.reference == rank]
        if names:
            job.posted = True
            self._peers.post(job.digest_topic(rank), msgspec.msgpack.encode({key: job.digests[key] for key in names}))


def release(job: SaveJob) -> None:
    if job.frozen is not None:
        job.frozen.drop()
    job.staged.set()


def _leaves_of(job: SaveJob) -> Sequence[Leaf]:
    assert job.frozen is not None
    return job.frozen.leaves


def _json(leaf: Leaf, name: str) -> bytes:
    try:
        return msgspec.json.encode(leaf.value)
    except (ValueError, RecursionError) as error:
        raise StateError(f"{name} cannot be stored: {error}") from None
