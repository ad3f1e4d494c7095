"""One rank's part in a save: what it writes, and what it compares with other ranks. Made once per layout."""

from collections.abc import Callable, Iterable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from waypost.checkpoint.levels.parts import Extent, ReplicatedExtent
from waypost.checkpoint.state.placement import DTYPE_NAMES, TORCH_DTYPES, Placement
from waypost.checkpoint.state.scanning import can_be_non_finite
from waypost.checkpoint.state.statefuls import is_parameter
from waypost.checkpoint.state.walk import Leaf
from waypost.universal_format.boxes import Box, Shape, span_in
from waypost.universal_format.layout import (
    CatalogItem,
    Geometry,
    HolderRole,
    RankAssignment,
    Sharing,
    WriteTask,
    shares,
)
from waypost.universal_format.manifest import DTYPES, Entry, Path, TensorEntry, ValueEntry, name_of
from waypost.universal_format.planner import split_by_span
from waypost.universal_format.rank_files import DataFile

# Writing can begin once the first piece is staged, and a strided device tensor needs this much spare memory.
PIECE_BYTES = 16 << 20
_FILE_ALIGNMENT = 4096
# Digests are grouped by the state's top-level key, since what differs between ranks mostly lies under a few keys.
_GROUPS_BY_KEY = 64

Index = tuple[slice, ...] | None


class SlotPiece(NamedTuple):
    """Part of a leaf's tensor, and the bytes of the slot that it goes to."""

    leaf: int
    part: Index
    start: int
    stop: int
    dtype: torch.dtype
    shape: Shape


class ReplicaProbe(NamedTuple):
    """A replica that every save, and now and then a snapshot, compares with the same box on rank `reference`."""

    leaf: int
    part: Index
    key: str
    reference: int
    sample: int
    # Digests are compared by group. A rank that holds one member of a group holds them all.
    group: str


class ComparedLeaf(NamedTuple):
    """A leaf that rank `reference` writes. This rank stores its own copy only if that differs."""

    leaf: int
    entry: Entry
    name: str
    reference: int
    group: str


class CheckedTensor(NamedTuple):
    """A tensor that is checked for NaN and infinity."""

    entry: TensorEntry
    trained: bool


def signature_of(leaves: Sequence[Leaf]) -> list[Any]:
    """Equal signatures give equal catalogs, and cost far less to make."""
    return [(leaf.path, leaf.sharing, leaf.scope, leaf.origin, *_tensor_signature(leaf)) for leaf in leaves]


def _tensor_signature(leaf: Leaf) -> tuple[Any, ...]:
    if (tensor := leaf.tensor) is None:
        return ()
    return leaf.placement, leaf.alias_of, leaf.like, tensor.dtype, tensor.shape, tensor.is_cpu


def catalog_of(leaves: Sequence[Leaf]) -> tuple[list[CatalogItem], list[Geometry]]:
    geometries: dict[Geometry, int] = {}
    catalog: list[CatalogItem] = []
    kinds: dict[Path | None, object] = {}
    for leaf in leaves:
        shared: dict[str, Any] = {"path": leaf.path, "parameter": leaf.scope.parameter, "portable": leaf.scope.portable}
        if (tensor := leaf.tensor) is None:
            catalog.append(CatalogItem(ValueEntry(**shared, origin=leaf.origin), leaf.sharing, None))
            continue
        placement = leaf.placement
        kinds[leaf.path] = (tensor.dtype, tensor.shape, placement)
        entry = TensorEntry(
            **shared,
            dtype=DTYPE_NAMES[tensor.dtype],
            shape=placement.shape if placement else tuple(tensor.shape),
            alias_of=name_of(leaf.alias_of) if leaf.alias_of and kinds[leaf.alias_of] == kinds[leaf.path] else None,
            origin=leaf.origin or tensor.device.type,
            like=leaf.like,
        )
        geometry = geometries.setdefault(placement.boxes, len(geometries)) if placement else None
        catalog.append(CatalogItem(entry, leaf.sharing, geometry))
    return catalog, list(geometries)


class Purpose(Enum):
    """Why a rank stages a box."""

    WRITTEN = auto()  # It writes the box for all ranks.
    CANDIDATE = auto()  # Another rank writes the tensor, and this one stores its own if that differs.
    MIRRORED = auto()  # Another node writes the box, and this node keeps a copy in memory.


# Identifies a staged box from one layout to the next: its purpose, its tensor's name and dtype, and the box.
BoxId = tuple[Purpose, str, str, Box]


class StagedBox(NamedTuple):
    """A box of a leaf that is staged. `origin` places it in the local tensor."""

    leaf: int
    entry: TensorEntry
    box: Box
    origin: Shape
    purpose: Purpose
    # How many nodes have it in memory, if they all stage it.
    nodes: int = 1

    @property
    def key(self) -> str:
        return f"{self.entry.name}{self.box}"

    @property
    def id(self) -> BoxId:
        return self.purpose, self.entry.name, self.entry.dtype, self.box

    @property
    def nbytes(self) -> int:
        return self.box.volume * DTYPES[self.entry.dtype].itemsize


class WritePlan:
    """Where in the slot each tensor goes: first the data file, then a file of the tensors that may differ by rank.

    With `mirror` the slot also holds this rank's share of the replicas that other nodes write. Each node then has
    all that its ranks hold, and what data parallelism replicates need not cross the network to be safe.

    The boxes that `choose_stable` picks go in no slot, but in shared files.
    """

    def __init__(
        self,
        rank: int,
        leaves: Sequence[Leaf],
        catalog: list[CatalogItem],
        assignment: RankAssignment,
        mirror: bool,
        choose_stable: Callable[[list[StagedBox]], list[StagedBox]],
    ) -> None:
        self.rank, self.held, self.sample_period = rank, assignment.held, assignment.sample_period
        self.mirror, self.same_devices = mirror, assignment.same_devices
        self.shared_values: list[tuple[int, str]] = []
        self.compared: list[ComparedLeaf] = []
        self.probes: list[ReplicaProbe] = []
        self.boxes: list[StagedBox] = []
        partial = set(assignment.partial)
        for number, (leaf, holding, task) in enumerate(zip(leaves, catalog, assignment.tasks, strict=True)):
            if task is None:
                continue
            entry, roles = holding.entry, assignment.roles[task.family]
            if isinstance(entry, TensorEntry) and holding.sharing is Sharing.EQUAL:
                self._add_replica(number, entry, leaf.placement, task, roles)
            else:
                self._add_compared(number, replace(entry, partial=entry.name in partial), task, roles[0])
        # In the order in which an optimizer's step writes to them, so that the hashing stays ahead of it.
        numbers = {holding.entry.name: number for number, holding in enumerate(catalog)} if self.probes else {}
        self.probes.sort(key=lambda probe: numbers.get(leaves[probe.leaf].scope.parameter or "", probe.leaf))
        self.stable = choose_stable(self.boxes)
        stable = set(map(id, self.stable))
        self._written, self._candidates, mirrored = (
            [item for item in self.boxes if item.purpose is purpose and id(item) not in stable] for purpose in Purpose
        )
        self.data_file = _file_of(f"data-{rank:05d}.safetensors", self._written)
        self._own_file = _file_of(f"own-{rank:05d}.safetensors", self._candidates)
        self._fewer_own: tuple[list[StagedBox], DataFile] | None = None
        mirrors = _file_of("mirrors", mirrored)
        self.own_start = _aligned(self.data_file.nbytes)
        mirror_start = _aligned(self.own_start + self._own_file.nbytes)
        self.nbytes = mirror_start + mirrors.nbytes

        written = _placed(self._written, self.data_file, 0)
        candidates = _placed(self._candidates, self._own_file, self.own_start)
        self._mirrored = _placed(mirrored, mirrors, mirror_start)
        # Where in the slot each whole tensor lies, by leaf.
        self.spans = {item.leaf: (start, start + item.nbytes) for item, start in (*written, *candidates)}
        self.pieces = pieces_of(leaves, [*written, *candidates])
        # The data file's boxes, in its order.
        self.in_data_file = [item for item, _ in written]
        self.checked = _checked(leaves, [item for item in self.boxes if item.purpose is not Purpose.MIRRORED])
        self.checked_pieces = [piece for piece in self.pieces if piece.leaf in self.checked]
        self.pieces += pieces_of(leaves, self._mirrored)
        replicated = [(item, start) for item, start in written if item.nodes > 1]
        self._replicated = [item for item in self.boxes if item.purpose is Purpose.WRITTEN and item.nodes > 1]
        name = self.data_file.name
        self.replicas = [ReplicatedExtent(Extent(name, at, item.nbytes), item.key) for item, at in replicated]
        self._mirrors: tuple[set[int] | None, dict[str, Extent]] = (None, {})

    @property
    def writes_data(self) -> bool:
        return bool(self._written)

    def pack_own(self, slot: memoryview, leaves: set[int]) -> tuple[DataFile, memoryview] | None:
        """The file for the `leaves` that are this rank's own, and its contents. None if they have no bytes."""
        if not (items := [item for item in self._candidates if item.leaf in leaves]):
            return None
        if len(items) == len(self._candidates):
            file, contents = self._own_file, slot[self.own_start : self.own_start + self._own_file.nbytes]
        else:
            # A copy, since the tensors that turned out equal are mirrors. Usually it is a few buffers.
            if self._fewer_own is None or self._fewer_own[0] != items:
                self._fewer_own = (items, _file_of(self._own_file.name, items))
            file = self._fewer_own[1]
            contents = memoryview(bytearray(file.nbytes))
            for item, start in zip(items, file.starts, strict=True):
                contents[start : start + item.nbytes] = slot[slice(*self.spans[item.leaf])]
        contents[: len(file.header)] = file.header
        return file, contents

    def mirrors(self, buffer: str, own: set[int]) -> dict[str, Extent]:
        """Where the slot has what other nodes write. `own` are the leaves that differed from theirs."""
        if self._mirrors[0] != own:
            equal = [item for item in self._candidates if item.nodes > 1 and item.leaf not in own]
            placed = [*self._mirrored, *((item, self.spans[item.leaf][0]) for item in equal)]
            self._mirrors = (own, {item.key: Extent(buffer, start, item.nbytes) for item, start in placed})
        return self._mirrors[1]

    def safe_replicas(self, losses: int, differing: set[str]) -> set[str]:
        """The keys of the replicas that survive the loss of that many nodes with no parity."""
        return {item.key for item in self._replicated if item.nodes > losses and item.entry.name not in differing}

    def _add_replica(
        self, leaf: int, entry: TensorEntry, placement: Placement | None, task: WriteTask, roles: list[HolderRole]
    ) -> None:
        """Plan a tensor that is sharded or replicated."""
        held = placement or Placement.whole(entry.shape)
        for (box, origin), role in zip(held.origins(), roles, strict=False):
            for number, (position, part) in enumerate(shares(entry, Sharing.EQUAL, box, task.turn, role.holders)):
                mirrorer = role.neighbours[(task.sample + number) % len(role.neighbours)]
                if position == role.position:
                    nodes = role.nodes if self.mirror else 1
                    self.boxes.append(StagedBox(leaf, entry, part, origin, Purpose.WRITTEN, nodes))
                elif self.mirror and mirrorer == role.position and position not in role.neighbours:
                    self.boxes.append(StagedBox(leaf, entry, part, origin, Purpose.MIRRORED))
            if role.holders > 1:
                key = entry.name if box.shape == entry.shape else f"{entry.name}{box}"
                index = held.index_of(box, origin) if len(held.boxes) > 1 else None
                group = f"{task.family}{box}" if placement else str(task.family)
                self.probes.append(ReplicaProbe(leaf, index, key, role.first_holders[0], task.sample, group))

    def _add_compared(self, leaf: int, entry: Entry, task: WriteTask, role: HolderRole) -> None:
        reference = role.first_holders[task.turn]
        if isinstance(entry, TensorEntry):
            entry = replace(entry, alias_of=None)
            if entry.nbytes:
                box = Box.whole(entry.shape)
                purpose = Purpose.WRITTEN if reference == self.rank else Purpose.CANDIDATE
                self.boxes.append(StagedBox(leaf, entry, box, box.offset, purpose, role.nodes if self.mirror else 1))
        elif reference == self.rank:
            self.shared_values.append((leaf, entry.name))
        if role.holders > 1:
            key = xxh3_64_intdigest(ascii(entry.path[0]).encode()) % _GROUPS_BY_KEY
            self.compared.append(ComparedLeaf(leaf, entry, entry.name, reference, f"{task.family}-{key}"))


def _file_of(name: str, items: Sequence[StagedBox]) -> DataFile:
    return DataFile(name, [(item.entry, item.box) for item in items], own=name.startswith("own"))


def _aligned(offset: int) -> int:
    return offset + -offset % _FILE_ALIGNMENT


def _placed(items: Sequence[StagedBox], file: DataFile, base: int) -> list[tuple[StagedBox, int]]:
    """Each item and where in the slot it starts, in that order."""
    return [(items[position], base + file.starts[position]) for position in file.order]


def parts_of(box: Box, itemsize: int) -> Iterable[Box]:
    """The parts in which a box is staged, in row-major order."""
    return split_by_span(box, box, PIECE_BYTES // itemsize)


def pieces_of(leaves: Sequence[Leaf], placed: Sequence[tuple[StagedBox, int]]) -> list[SlotPiece]:
    pieces = []
    for (number, entry, box, origin, *_), start in placed:
        tensor, itemsize = leaves[number].tensor, DTYPES[entry.dtype].itemsize
        assert tensor is not None
        for part in parts_of(box, itemsize):
            first, stop = (start + edge * itemsize for edge in span_in(part, box))
            held = leaves[number].placement or Placement.whole(entry.shape)
            shape = part.shape if held.start is None else (part.volume,)
            index = None if shape == tensor.shape else held.index_of(part, origin)
            pieces.append(SlotPiece(number, index, first, stop, TORCH_DTYPES[entry.dtype], shape))
    return pieces


def _checked(leaves: Sequence[Leaf], items: Iterable[StagedBox]) -> dict[int, CheckedTensor]:
    """The tensors to check for NaN, by leaf. A scalar such as the best loss is left out, as a Python float is."""
    checked = {}
    for item in items:
        leaf = leaves[item.leaf]
        assert leaf.tensor is not None and leaf.live is not None
        trained = leaf.stepped or (is_parameter(leaf.live) and leaf.live.requires_grad)
        if can_be_non_finite(leaf.tensor) and not leaf.packed and (leaf.tensor.ndim or trained or leaf.in_module):
            checked[item.leaf] = CheckedTensor(item.entry, trained)
    return checked
