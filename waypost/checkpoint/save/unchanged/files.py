"""A shared file as its writer knows it, and what one job uses of such files."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace
from xxhash import xxh3_128_digest

from waypost.checkpoint.levels.node_store import FolderLock
from waypost.checkpoint.levels.parts import Extent, ReplicatedExtent
from waypost.checkpoint.save.slots.shared import SharedBuffer
from waypost.checkpoint.save.tensors.write_plan import BoxId, Purpose, StagedBox, parts_of
from waypost.checkpoint.state.placement import TORCH_DTYPES
from waypost.checkpoint.state.scanning import ValueKinds, scan
from waypost.errors import StorageError
from waypost.runtime.deadlines import blocking_call
from waypost.universal_format.boxes import Box, span_in
from waypost.universal_format.checksums import block_checksums, checksum_of
from waypost.universal_format.manifest import DTYPES, Identity, TensorEntry
from waypost.universal_format.rank_files import DataFile, StoredFile, shared_file
from waypost.universal_format.storage.base import always_ready
from waypost.universal_format.transfer import FilePieces


def digest_of_parts(parts: Sequence[bytes]) -> bytes:
    """A box's digest, from the 128-bit digests of the parts in which it is staged. It stands for the box's contents."""
    return xxh3_128_digest(b"".join(parts))


class SharedFile:
    """Boxes of one purpose, numbered in the file's order. It never changes, so a box that does goes to another file."""

    def __init__(self, boxes: Sequence[BoxId]) -> None:
        self.purpose = boxes[0][0]
        # The layout depends only on what an index lists, so that a later process can rebuild the very same file.
        entries = [
            (TensorEntry(path=(name,), dtype=dtype, shape=() if any(box.offset) else box.shape), box)
            for _, name, dtype, box in boxes
        ]
        self.layout = DataFile("", entries, own=self.purpose is Purpose.CANDIDATE)
        self.boxes = [boxes[at] for at in self.layout.order]
        starts = [self.layout.starts[at] for at in self.layout.order]
        self.spans = [slice(at, at + piece.nbytes) for at, piece in zip(starts, self.layout.pieces, strict=True)]
        # Its record, once it has been hashed, and its name, once a job has had an identity to give it.
        self.stored: StoredFile | None = None
        self.name = ""
        # Whether an earlier process wrote it.
        self.is_inherited = False
        # The numbers of the boxes whose tensors still had these contents at the last job.
        self.current = set(range(len(boxes)))
        self.buffer: SharedBuffer | None = None
        # The kinds of value in the boxes that have been checked for NaN.
        self.holds: dict[int, ValueKinds] = {}

    @classmethod
    def described_by(cls, stored: StoredFile) -> "SharedFile | None":
        """An earlier process's file, from its index. None if this process would not lay it out the same way."""
        if not 0 < len(stored.pieces) == len(stored.dtypes) == len(stored.digests) or {*stored.dtypes} - {*DTYPES}:
            return None
        purpose, pieces = Purpose.CANDIDATE if stored.own else Purpose.WRITTEN, stored.pieces
        file = cls([(purpose, p.name, t, Box(p.offset, p.shape)) for p, t in zip(pieces, stored.dtypes, strict=True)])
        file.stored, file.name, file.is_inherited = stored, stored.name, True
        file.current -= set(stored.unused)
        is_alike = file.layout.pieces == pieces and checksum_of(file.layout.header) == stored.header_checksum
        return file if is_alike else None

    def hash(self, contents: memoryview) -> None:
        digests = []
        for (_, _, dtype, box), span in zip(self.boxes, self.spans, strict=True):
            size, data = DTYPES[dtype].itemsize, contents[span]
            with blocking_call("hashing a shared file"):
                parts = (span_in(part, box) for part in parts_of(box, size))
                digests.append(digest_of_parts([xxh3_128_digest(data[a * size : b * size]) for a, b in parts]))
        dtypes = [dtype for _, _, dtype, _ in self.boxes]
        stored = self.layout.hash(contents, always_ready)
        self.stored = replace(stored, pieces=self.layout.pieces, dtypes=dtypes, digests=digests)

    def matches(self, contents: memoryview, numbers: Container[int]) -> bool:
        """Whether `contents` has this file's header and these of its boxes."""
        assert self.stored is not None
        pieces = FilePieces(self.stored, "", "")
        for number, span in enumerate(self.spans):
            with blocking_call("checking a shared file"):
                piece = pieces.at(number)
                if number in numbers and block_checksums(contents[span], piece.block_bytes) != piece.checksums:
                    return False
        return contents[: len(self.layout.header)] == self.layout.header


@dataclass(frozen=True)
class FileUse:
    """One job's use of a shared file: the job's boxes that lie in it, by their number there."""

    file: SharedFile
    buffer: SharedBuffer
    boxes: dict[int, StagedBox]

    def checked_contents(self) -> memoryview:
        """The file's bytes, for writing. They may have lain in memory for weeks, so they are verified first."""
        if not self.file.matches(self.buffer.memory, self.boxes):
            self.buffer.is_damaged = True
            raise StorageError(f"this node's copy of {self.file.name} is damaged; the next save makes another")
        return self.buffer.memory


@dataclass(frozen=True)
class SharedUses:
    """All that one job has in shared files. `own` is always the leaves that differ from their reference rank's."""

    uses: Sequence[FileUse] = ()

    @property
    def outlives(self) -> bool:
        return all(use.buffer.path is not None for use in self.uses)

    @property
    def nbytes(self) -> int:
        """Of the boxes that this rank writes for all ranks."""
        return sum(item.nbytes for *_, item in self._boxes() if item.purpose is Purpose.WRITTEN)

    def contents_by_leaf(self) -> dict[int, memoryview]:
        """Of a leaf that is cut into several boxes, it gives one."""
        return {item.leaf: use.buffer.memory[use.file.spans[number]] for use, number, item in self._boxes()}

    def name_new_files(self, rank: int, identity: Identity, writer: str) -> None:
        for number, use in enumerate(self.uses):
            use.file.name = use.file.name or shared_file(rank, number, identity, writer)

    def listed(self, own: Container[int]) -> list[tuple[StoredFile, FileUse]]:
        """The files that belong to the checkpoint, each with its record for the index."""
        listed = []
        for use in self.uses:
            file = use.file
            used = {at for at, item in use.boxes.items() if item.purpose is Purpose.WRITTEN or item.leaf in own}
            if used and file.stored is not None and file.purpose is not Purpose.MIRRORED:
                unused = [at for at in range(len(file.boxes)) if at not in used]
                listed.append((replace(file.stored, name=file.name, unused=unused), use))
        return listed

    def non_finite(self, checked: Container[int]) -> Iterator[tuple[int, ValueKinds]]:
        """The `checked` leaves that have NaN or infinity, with the kinds of value in them. A box is scanned once."""
        for use, number, item in self._boxes():
            if item.leaf in checked and item.purpose is not Purpose.MIRRORED:
                if number not in use.file.holds:
                    elements = use.buffer.mapped.tensor[use.file.spans[number]].view(TORCH_DTYPES[item.entry.dtype])
                    with blocking_call("checking for NaN and Inf"):
                        use.file.holds[number] = scan(elements)
                if holds := use.file.holds[number]:
                    yield item.leaf, holds

    def link_into(self, folder: FolderLock) -> None:
        for use in self.uses:
            use.buffer.link_into(folder, use.file.name)

    def replicas(self) -> list[ReplicatedExtent]:
        """As `WritePlan.replicas`."""
        written = ((item, at) for item, at in self._extents() if item.purpose is Purpose.WRITTEN)
        return [ReplicatedExtent(extent, item.key) for item, extent in written if item.nodes > 1]

    def mirrors(self, own: Container[int]) -> dict[str, Extent]:
        """As `WritePlan.mirrors`."""

        def is_mirror(item: StagedBox) -> bool:
            is_equal = item.purpose is Purpose.CANDIDATE and item.nodes > 1 and item.leaf not in own
            return is_equal or item.purpose is Purpose.MIRRORED

        return {item.key: extent for item, extent in self._extents() if is_mirror(item)}

    def _boxes(self) -> Iterator[tuple[FileUse, int, StagedBox]]:
        return ((use, number, item) for use in self.uses for number, item in use.boxes.items())

    def _extents(self) -> Iterator[tuple[StagedBox, Extent]]:
        for use, number, item in self._boxes():
            yield item, Extent(use.file.name, use.file.spans[number].start, item.nbytes)
