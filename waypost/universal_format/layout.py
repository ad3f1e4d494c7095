"""Who writes what: from the boxes that each rank holds to one writer for every box.

A rank's *catalog* lists its entries, and a *geometry* is the boxes that it holds of a sharded tensor. The *holders* of
a box are the ranks that have it, in rank order, and a *position* is an index among them.

Ranks with the same names, shapes and dtypes share one catalog, and tensors that are cut alike share one geometry, so
the work is ranks x distinct geometries and not ranks x tensors. It is done once and reused by every later save.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum

from msgspec import Struct
from msgspec.structs import replace

from waypost.errors import StateError
from waypost.universal_format.boxes import Box, cover_fault
from waypost.universal_format.manifest import DTYPES, Entry, Path, TensorEntry
from waypost.universal_format.planner import Tiling

# Small and compared tensors are written by one of their first few holders, so that no rank has to consult thousands.
FEW_HOLDERS = 8
# The most ranks that share the writing of a replicated box. A restore has to read the index of each writer.
MAX_WRITERS = 64
_SMALL_BYTES = 1 << 20
_SHARE_BYTES = 16 << 20
_SAMPLE_BYTES = 16 << 20
_MAX_SAMPLE_PERIOD = 32


class Sharing(Enum):
    """What it means when several ranks hold the same thing."""

    EQUAL = "equal"  # they are replicas; a difference is an error
    COMPARED = "compared"  # they are compared at each save, and kept per rank if they differ
    OWN = "own"  # each rank's is its own, even while they happen to be equal


class CatalogItem(Struct, frozen=True, array_like=True):
    entry: Entry
    sharing: Sharing
    # The index of the rank's geometry that gives the tensor's boxes; None if the rank holds the whole tensor.
    geometry: int | None


Catalog = Sequence[CatalogItem]
Geometry = tuple[Box, ...]


class HolderRole(Struct, frozen=True, array_like=True):
    """A rank's place among the holders of one box."""

    position: int
    holders: int
    first_holders: list[int]
    # The positions of the holders on this rank's node, and how many nodes have a holder.
    neighbours: list[int]
    nodes: int


class WriteTask(Struct, frozen=True, array_like=True):
    """How one entry is written. `family` numbers the group of entries that the same ranks hold in the same boxes."""

    family: int
    # The position of the holder that writes the entry, or its first part if several holders share the work.
    turn: int
    # Replicas are compared at the snapshots whose number equals this, modulo `sample_period`.
    sample: int


class RankAssignment(Struct, frozen=True):
    """One rank's share of a `WriteLayout`."""

    # One for each item of the rank's catalog; None for an alias.
    tasks: list[WriteTask | None]
    # By family, one for each box that the rank holds.
    roles: dict[int, list[HolderRole]]
    # The names of the rank's `partial` entries, and of all entries that its index must list as held.
    partial: list[str]
    held: list[str]
    sample_period: int
    # Each replicated tensor is on the same kind of device on all its ranks, so they may hash it on the device.
    same_devices: bool


@dataclass(frozen=True)
class WriteLayout:
    """The manifest's entries and tilings for a state, and what each rank writes."""

    entries: list[Entry]
    tilings: list[Tiling]
    always_per_rank: list[str]
    assignments: list[RankAssignment]


def shares(entry: TensorEntry, sharing: Sharing, box: Box, turn: int, holders: int) -> Iterator[tuple[int, Box]]:
    """Which position writes which part of a box. A large replica is cut, so that one tensor cannot load one rank."""
    if box.volume == 0:
        return
    writers, count = _writers_among(holders), 1
    if sharing is Sharing.EQUAL and box.shape:
        count = min(len(writers), box.shape[0], box.volume * DTYPES[entry.dtype].itemsize // _SHARE_BYTES)
    if count <= 1:
        yield turn % holders, box
        return
    first, rows = box.offset[0], box.shape[0]
    for part in range(count):
        position = writers[(turn // writers.step + part) % len(writers)]
        yield position, box.cut(0, first + rows * part // count, first + rows * (part + 1) // count)


def _writers_among(holders: int) -> range:
    """Positions that lie far apart, and so on different nodes."""
    return range(0, holders, -(-holders // MAX_WRITERS))


@dataclass
class _Family:
    """The entries that the same ranks hold in the same boxes. The box None stands for a whole tensor of any shape."""

    number: int
    holders: dict[Box | None, list[int]]
    # Bytes given to each position so far, shared by all families with the same holders.
    loads: list[int]
    tilings: dict[object, int] = field(default_factory=dict)


def plan_layout(
    catalogs: Sequence[Catalog], ranks: Sequence[tuple[int, Sequence[Geometry]]], nodes: Sequence[int] | None = None
) -> WriteLayout:
    """`ranks` gives each rank's index into `catalogs`, and its geometries. Order catalogs by their first rank."""
    return _Planner(catalogs, ranks, nodes or range(len(ranks))).plan()


class _Planner:
    def __init__(
        self, catalogs: Sequence[Catalog], ranks: Sequence[tuple[int, Sequence[Geometry]]], nodes: Sequence[int]
    ) -> None:
        self._catalogs, self._ranks, self._nodes = catalogs, ranks, nodes
        self._members: list[list[int]] = [[] for _ in catalogs]
        for rank, (catalog, _) in enumerate(ranks):
            self._members[catalog].append(rank)
        self._held: dict[Path, dict[int, CatalogItem]] = {}
        for number, items in enumerate(catalogs):
            for item in items:
                self._held.setdefault(item.entry.path, {})[number] = item
        self._families: dict[object, _Family] = {}
        self._loads: dict[object, list[int]] = {}
        self._roles: list[dict[int, list[HolderRole]]] = [{} for _ in ranks]
        self._tilings: list[Tiling] = []
        self._sampled_count = self._sampled_bytes = 0
        self._same_devices = True

    def plan(self) -> WriteLayout:
        for held in self._held.values():
            if len(held) > 1:
                self._demote_ranks_without_boxes(held)
        entries = {path: self._agreed_entry(held) for path, held in self._held.items()}
        paths: dict[str, Path] = {}
        for path, entry in entries.items():
            if (other := paths.setdefault(entry.name, path)) != path:
                raise StateError(f"{list(other)} and {list(path)} would both be named {entry.name}; rename one")
        tasks: dict[Path, WriteTask] = {}
        for entry in sorted(entries.values(), key=self._precedence):
            if not isinstance(entry, TensorEntry) or entry.alias_of is None:
                entries[entry.path], tasks[entry.path] = self._assign(entry)
        period = min(1 + self._sampled_bytes // _SAMPLE_BYTES, _MAX_SAMPLE_PERIOD)
        by_catalog = [
            RankAssignment(
                tasks=[tasks.get(item.entry.path) for item in catalog],
                roles={},
                partial=[item.entry.name for item in catalog if entries[item.entry.path].partial],
                held=[item.entry.name for item in catalog if entries[item.entry.path].is_listed_by_holders],
                sample_period=period,
                same_devices=self._same_devices,
            )
            for catalog in self._catalogs
        ]
        ranks = zip(self._ranks, self._roles, strict=True)
        assignments = [replace(by_catalog[catalog], roles=roles) for (catalog, _), roles in ranks]
        own = [path for path, held in self._held.items() if any(item.sharing is Sharing.OWN for item in held.values())]
        return WriteLayout(list(entries.values()), self._tilings, [entries[path].name for path in own], assignments)

    def _precedence(self, entry: Entry) -> tuple[bool, int]:
        """Largest first gives the most even loads. But parameters go before all else, so that a frozen one keeps its
        writer, and with it its shared file, when other tensors come and go.
        """
        is_weight = entry.parameter is None and next(iter(self._held[entry.path].values())).sharing is Sharing.EQUAL
        return not is_weight, -entry.nbytes if isinstance(entry, TensorEntry) else 0

    def _demote_ranks_without_boxes(self, held: dict[int, CatalogItem]) -> None:
        """Ranks outside a tensor's mesh hold no box of it. Move them last, and let the others decide its sharing."""
        sharings = {item.sharing for item in held.values()}
        if sharings != {Sharing.EQUAL, Sharing.COMPARED} or len(set(map(_kind, held.values()))) > 1:
            return
        for catalog, item in list(held.items()):
            geometry = item.geometry
            if geometry is not None and not any(self._ranks[rank][1][geometry] for rank in self._members[catalog]):
                del held[catalog]
                held[catalog] = replace(item, sharing=Sharing.COMPARED)

    def _agreed_entry(self, held: dict[int, CatalogItem]) -> Entry:
        """The manifest's entry for what these catalogs hold. Raises if the ranks disagree about it."""
        (first_catalog, first), *others = held.items()
        for catalog, other in others:
            if other.sharing is not first.sharing or (first.sharing is Sharing.EQUAL and _kind(other) != _kind(first)):
                raise StateError(
                    f"{first.entry.name} is {_describe(first)} on rank {self._members[first_catalog][0]} but "
                    f"{_describe(other)} on rank {self._members[catalog][0]}; declare shards with waypost.sharded, "
                    "or mark it as waypost.PerRank on every rank"
                )
        entry = first.entry
        if first.sharing is Sharing.EQUAL and any(other.entry.origin != entry.origin for _, other in others):
            self._same_devices = False
        parent = self._held.get(entry.path[:-1])
        if parent is not None and parent.keys() - held.keys():
            entry = replace(entry, partial=True)
        if first.sharing is not Sharing.EQUAL and len(held) < len(self._catalogs):
            entry = replace(entry, everywhere=False)
        if isinstance(entry, TensorEntry) and entry.alias_of is not None and not self._is_alias_everywhere(entry, held):
            entry = replace(entry, alias_of=None)
        return entry

    def _is_alias_everywhere(self, entry: TensorEntry, held: dict[int, CatalogItem]) -> bool:
        return all(
            isinstance(other.entry, TensorEntry)
            and (other.entry.alias_of, _kind(other)) == (entry.alias_of, (entry.dtype, entry.shape))
            for other in held.values()
        ) and (len(held) == len(self._catalogs) or next(iter(held.values())).sharing is Sharing.EQUAL)

    def _assign(self, entry: Entry) -> tuple[Entry, WriteTask]:
        """Give an entry to its least loaded holder, and check that the written boxes cover it exactly once."""
        held = self._held[entry.path]
        family, first = self._family_of(held), next(iter(held.values()))
        if not isinstance(entry, TensorEntry) or entry.nbytes == 0:
            return entry, WriteTask(family.number, 0, 0)
        typical = next((box for box in family.holders if box is None or box.volume), None) or Box.whole(entry.shape)
        nbytes = typical.volume * DTYPES[entry.dtype].itemsize
        if any(_kind(other) != _kind(first) for other in held.values()):
            choices = range(1)  # the manifest has the first holder's dtype and shape
        elif first.sharing is Sharing.EQUAL and nbytes >= _SMALL_BYTES:
            choices = _writers_among(len(family.loads))
        else:
            choices = range(min(FEW_HOLDERS, len(family.loads)))
        turn = min(choices, key=family.loads.__getitem__)
        for position, part in shares(entry, first.sharing, typical, turn, len(family.loads)):
            family.loads[position] += nbytes * part.volume // typical.volume

        key = (entry.shape, DTYPES[entry.dtype].itemsize, first.sharing, turn)
        if key not in family.tilings:
            written = [
                (holders[position], part)
                for box, holders in family.holders.items()
                for position, part in shares(entry, first.sharing, box or Box.whole(entry.shape), turn, len(holders))
            ]
            for rank, part in written:
                if not part.lies_in(entry.shape):
                    raise StateError(
                        f"rank {rank} declares a box of {entry.name} at {list(part.offset)} of shape "
                        f"{list(part.shape)}, which does not lie in its global shape {list(entry.shape)}"
                    )
            if fault := cover_fault(Box.whole(entry.shape), [part for _, part in written]):
                raise StateError(
                    f"the shards of {entry.name} {list(entry.shape)} leave {fault}; check the boxes that each rank "
                    "declares, and that the group includes every rank that holds one"
                )
            family.tilings[key] = len(self._tilings)
            self._tilings.append(Tiling.of(written, len(entry.shape)))
        if first.sharing is Sharing.EQUAL and len(family.loads) > 1:
            self._sampled_count += 1
            self._sampled_bytes += nbytes
        return replace(entry, tiling=family.tilings[key]), WriteTask(family.number, turn, self._sampled_count)

    def _family_of(self, held: dict[int, CatalogItem]) -> _Family:
        key = tuple((catalog, item.geometry) for catalog, item in held.items())
        if key in self._families:
            return self._families[key]
        number = len(self._families)
        holdings = sorted(
            (rank, (None,) if geometry is None else self._ranks[rank][1][geometry])
            for catalog, geometry in key
            for rank in self._members[catalog]
        )
        holders: dict[Box | None, list[int]] = {}
        by_node: dict[Box | None, dict[int, list[int]]] = {}
        for rank, boxes in holdings:
            for box in boxes:
                holders.setdefault(box, []).append(rank)
                by_node.setdefault(box, {}).setdefault(self._nodes[rank], []).append(len(holders[box]) - 1)
        taken = dict.fromkeys(holders, 0)
        for rank, boxes in holdings:
            roles = self._roles[rank][number] = []
            for box in boxes:
                first, neighbours = holders[box][:FEW_HOLDERS], by_node[box][self._nodes[rank]]
                roles.append(HolderRole(taken[box], len(holders[box]), first, neighbours, len(by_node[box])))
                taken[box] += 1
        groups = frozenset(map(tuple, holders.values()))
        loads = self._loads.setdefault(groups, [0] * max(map(len, groups), default=1))
        self._families[key] = _Family(number, holders, loads)
        return self._families[key]


def _kind(item: CatalogItem) -> object:
    return (item.entry.dtype, item.entry.shape) if isinstance(item.entry, TensorEntry) else None


def _describe(item: CatalogItem) -> str:
    entry = item.entry
    what = f"{entry.dtype} {list(entry.shape)}" if isinstance(entry, TensorEntry) else "value"
    role = " parameter or shard" if item.sharing is Sharing.EQUAL else ""
    return f"a {'per-rank' if item.sharing is Sharing.OWN else 'shared'} {what}{role}"
