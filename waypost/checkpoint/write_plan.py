"""One rank's part in a save: what it writes, and what it compares with other ranks. Made once per layout."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from waypost.checkpoint.placement import DTYPE_NAMES, TORCH_DTYPES, Placement
from waypost.checkpoint.walk import Leaf
from waypost.universal_format.boxes import Box, Shape, span_in
from waypost.universal_format.data_file import DataFile
from waypost.universal_format.dtypes import DTYPES
from waypost.universal_format.layout import Assignment, Duty, Geometry, Holding, Seat, Sharing, shares
from waypost.universal_format.manifest import Entry, Path, TensorEntry, ValueEntry, name_of
from waypost.universal_format.planner import split_by_span

# Writing can begin once the first piece is staged, and a strided device tensor needs this much spare memory.
PIECE_BYTES = 16 << 20
_FILE_ALIGNMENT = 4096

Index = tuple[slice, ...] | None


class Piece(NamedTuple):
    """Part of a leaf's tensor, and the bytes of the slot that it goes to."""

    leaf: int
    part: Index
    start: int
    stop: int
    dtype: torch.dtype
    shape: Shape


class Probe(NamedTuple):
    """A replica that is now and then compared with the same box on rank `reference`."""

    leaf: int
    part: Index
    key: str
    reference: int
    sample: int


class Compared(NamedTuple):
    """Something that this rank keeps as its own if it differs from that on rank `reference`, who writes it."""

    leaf: int
    entry: Entry
    name: str
    reference: int


def signature_of(leaves: Sequence[Leaf]) -> list[Any]:
    """Equal signatures give equal catalogs, and cost far less to make."""
    return [
        (leaf.path, leaf.sharing, leaf.scope)
        if (tensor := leaf.tensor) is None
        else (leaf.path, leaf.sharing, leaf.scope, leaf.placement, leaf.origin, leaf.alias_of, *_kind(tensor))
        for leaf in leaves
    ]


def _kind(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape, tensor.is_cpu


def catalog_of(leaves: Sequence[Leaf]) -> tuple[list[Holding], list[Geometry]]:
    geometries: dict[Geometry, int] = {}
    catalog: list[Holding] = []
    kinds: dict[Path | None, object] = {}
    for leaf in leaves:
        shared: dict[str, Any] = {"path": leaf.path, "parameter": leaf.scope.parameter, "portable": leaf.scope.portable}
        if (tensor := leaf.tensor) is None:
            catalog.append(Holding(ValueEntry(**shared), leaf.sharing, None))
            continue
        placement = leaf.placement
        kinds[leaf.path] = (tensor.dtype, tensor.shape, placement)
        entry = TensorEntry(
            **shared,
            dtype=DTYPE_NAMES[tensor.dtype],
            shape=placement.shape if placement else tuple(tensor.shape),
            alias_of=name_of(leaf.alias_of) if leaf.alias_of and kinds[leaf.alias_of] == kinds[leaf.path] else None,
            origin=leaf.origin or tensor.device.type,
        )
        geometry = geometries.setdefault(placement.boxes, len(geometries)) if placement else None
        catalog.append(Holding(entry, leaf.sharing, geometry))
    return catalog, list(geometries)


class WritePlan:
    """The slot holds the data file, and after it, laid out as a file too, every tensor that may be this rank's own."""

    def __init__(self, rank: int, leaves: Sequence[Leaf], catalog: Sequence[Holding], assignment: Assignment) -> None:
        self.rank, self.held, self.sample_period = rank, assignment.partial, assignment.sample_period
        self.shared_values: list[tuple[int, str]] = []
        self.compared: list[Compared] = []
        self.probes: list[Probe] = []
        self._written: list[tuple[int, TensorEntry, Box, Shape]] = []
        self._candidates: list[tuple[int, TensorEntry, Box, Shape]] = []
        partial = set(assignment.partial)
        for number, (leaf, holding, duty) in enumerate(zip(leaves, catalog, assignment.duties, strict=True)):
            if duty is None:
                continue
            entry, seats = holding.entry, assignment.seats[duty.family]
            if isinstance(entry, TensorEntry) and holding.sharing is Sharing.EQUAL:
                self._add_replica(number, entry, leaf.placement or Placement.whole(entry.shape), duty, seats)
            else:
                self._add_compared(number, replace(entry, partial=entry.name in partial), duty, seats[0])
        self.data_file = DataFile(f"data-{rank:05d}.safetensors", [item[1:3] for item in self._written])
        self.own_start = self.data_file.nbytes + -self.data_file.nbytes % _FILE_ALIGNMENT
        self._own_file = self.own_file([number for number, *_ in self._candidates])
        self.nbytes = self.own_start + self._own_file.nbytes
        # Where in the slot each whole tensor lies, by leaf.
        self.spans: dict[int, tuple[int, int]] = {}
        self.pieces = [
            *self._pieces(leaves, self._written, self.data_file, 0),
            *self._pieces(leaves, self._candidates, self._own_file, self.own_start),
        ]

    @property
    def writes_data(self) -> bool:
        return bool(self._written)

    def own_file(self, leaves: Sequence[int]) -> DataFile:
        """The file of those of these leaves that have bytes, which come in the order of `own_leaves`."""
        wanted = set(leaves)
        boxes = [(entry, box) for number, entry, box, _ in self._candidates if number in wanted]
        return DataFile(f"own-{self.rank:05d}.safetensors", boxes, own=True)

    def own_leaves(self, leaves: Sequence[int]) -> list[int]:
        wanted = set(leaves)
        return [number for number, *_ in self._candidates if number in wanted]

    def _add_replica(self, leaf: int, entry: TensorEntry, held: Placement, duty: Duty, seats: list[Seat]) -> None:
        for (box, origin), seat in zip(held.origins(), seats, strict=False):
            for position, part in shares(entry, Sharing.EQUAL, box, duty.turn, seat.holders):
                if position == seat.position:
                    self._written.append((leaf, entry, part, origin))
            if seat.holders > 1:
                key = entry.name if box.shape == entry.shape else f"{entry.name}{box}"
                index = box.slices(origin) if len(held.boxes) > 1 else None
                self.probes.append(Probe(leaf, index, key, seat.first_holders[0], duty.sample))

    def _add_compared(self, leaf: int, entry: Entry, duty: Duty, seat: Seat) -> None:
        reference = seat.first_holders[duty.turn]
        if isinstance(entry, TensorEntry):
            entry = replace(entry, alias_of=None)
            if entry.nbytes:
                box = Box.whole(entry.shape)
                (self._written if reference == self.rank else self._candidates).append((leaf, entry, box, box.offset))
        elif reference == self.rank:
            self.shared_values.append((leaf, entry.name))
        if seat.holders > 1:
            self.compared.append(Compared(leaf, entry, entry.name, reference))

    def _pieces(
        self, leaves: Sequence[Leaf], items: list[tuple[int, TensorEntry, Box, Shape]], file: DataFile, base: int
    ) -> list[Piece]:
        pieces = []
        for position in file.order:
            number, entry, box, origin = items[position]
            tensor, itemsize = leaves[number].tensor, DTYPES[entry.dtype].itemsize
            assert tensor is not None
            start = base + file.starts[position]
            self.spans[number] = (start, start + box.volume * itemsize)
            for part in split_by_span(box, box, PIECE_BYTES // itemsize):
                first, stop = (start + edge * itemsize for edge in span_in(part, box))
                index = None if part.shape == tensor.shape else part.slices(origin)
                pieces.append(Piece(number, index, first, stop, TORCH_DTYPES[entry.dtype], part.shape))
        return pieces
