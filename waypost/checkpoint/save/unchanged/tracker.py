"""Keeping stable boxes in shared files: comparing each with its file at every job, and copying those that differ."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial

import torch
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from waypost.checkpoint.device import streams
from waypost.checkpoint.levels.node_store import NodeStore
from waypost.checkpoint.save.slots.shared import SharedBuffer, SharedBuffers
from waypost.checkpoint.save.tensors.freeze import FrozenTensors
from waypost.checkpoint.save.tensors.guard import BUFFER_BYTES
from waypost.checkpoint.save.tensors.staging import copy_pieces, guarded, part_of
from waypost.checkpoint.save.tensors.write_plan import BoxId, Purpose, SlotPiece, StagedBox, pieces_of
from waypost.checkpoint.save.unchanged.files import FileUse, SharedFile, SharedUses, digest_of_parts
from waypost.checkpoint.save.unchanged.stability import Stability
from waypost.checkpoint.state.placement import memory_of
from waypost.checkpoint.state.walk import Leaf
from waypost.checkpoint.torch_compat.tensors import copyable
from waypost.errors import CorruptError, StateError, WaypostError
from waypost.runtime.deadlines import blocking_call, in_parallel, raise_if_abandoned, supervise
from waypost.universal_format.boxes import Box
from waypost.universal_format.checksums import MAX_RECORD_BYTES, unseal
from waypost.universal_format.log_records import SIDE_SERIES
from waypost.universal_format.manifest import Identity, Manifest
from waypost.universal_format.rank_files import RankIndex, StoredFile, index_file, origin_of
from waypost.universal_format.run_listing import read_run
from waypost.universal_format.storage import Storage
from waypost.universal_format.transfer import FilePieces

# Damage then costs one file of this size to write again, and copying a file needs no more memory.
_FILE_BYTES = 1 << 30
# A file is given up once less than this share of it is in use. Writing that again adds 5% to what has changed.
_LEAST_USED = 1 / 21
# Snapshots go on while the root is down. If it does not answer by then, the shared files are written anew.
_ROOT_SECONDS = 10.0
_LEAST_PROBED_BYTES = 64 << 10
_HASHING_THREADS = 4


class UnchangedTracker:
    """One rank's shared files. It runs on the stage thread, one job after another."""

    def __init__(self, root: Storage, rank: int, ranks: int, buffers: SharedBuffers, memory: NodeStore | None) -> None:
        self._root, self._rank, self._ranks, self._buffers, self._memory = root, rank, ranks, buffers, memory
        self.stability = Stability(ranks)
        self._files: list[SharedFile] = []
        # The boxes that the last job found changed.
        self._changed: set[BoxId] = set()
        self._has_asked_root = False
        self._restored: Identity | None = None
        # Whether this engine's checkpoints are kept beside the run's.
        self.is_beside = False

    def resume_from(self, manifest: Manifest) -> None:
        self._restored = manifest.identity if manifest.shared else None

    def choose(self, frozen: FrozenTensors, boxes: list[StagedBox]) -> list[StagedBox]:
        """The boxes that go in shared files. The first job that has any takes over the files of earlier processes."""
        leaves, knows_nothing = frozen.leaves, not self.stability.has_sample
        with guarded(frozen), blocking_call("sampling the tensors"):
            stable = self.stability.choose(boxes, leaves)
        if self._has_asked_root or not (stable or knows_nothing or self._restored):
            return stable
        self._has_asked_root = True
        stored = []
        with suppress(WaypostError):
            stored = supervise(self._files_in_root, _ROOT_SECONDS)
        self._files += filter(None, (SharedFile.described_by(file) for file in stored if origin_of(file.name)))
        self.stability.learn({file.boxes[number]: True for file in self._files for number in file.current})
        if knows_nothing:
            with suppress(CorruptError), guarded(frozen), blocking_call("sampling the tensors"):
                self.stability.learn(_same_beginnings(boxes, leaves, stored))
        return self.stability.pick(boxes, leaves)

    def missing_in_memory(self, stable: Sequence[StagedBox]) -> int:
        """How many more bytes the node store in memory would need for these boxes."""
        held: set[BoxId] = set()
        for file in self._files if self._memory is not None else ():
            assert self._memory is not None
            is_here = file.buffer is not None and file.buffer.path is not None and file.buffer.serves(self._memory)
            if is_here or (file.buffer is None and self._memory.folder_with(file.name)):
                held.update(file.boxes[number] for number in file.current)
        return sum(item.nbytes for item in stable if item.id not in held)

    def copy(self, frozen: FrozenTensors, stable: Sequence[StagedBox], node_store: NodeStore | None) -> SharedUses:
        """Give each box a place in a file that has its contents, in `node_store`. Pass the result to `accept`."""
        if not stable:
            return SharedUses()
        wanted = {item.id: item for item in stable}
        with guarded(frozen):
            known = [(file, at) for file in self._files for at in sorted(file.current) if file.boxes[at] in wanted]
            digests = _digests_of(frozen, [wanted[file.boxes[at]] for file, at in known])
            same: dict[SharedFile, dict[int, StagedBox]] = {}
            for (file, at), digest in zip(known, digests, strict=True):
                assert file.stored is not None
                if digest == file.stored.digests[at]:
                    same.setdefault(file, {})[at] = wanted[file.boxes[at]]
            uses = []
            for file, boxes in same.items():
                if sum(item.nbytes for item in boxes.values()) >= _LEAST_USED * (
                    file.layout.nbytes - len(file.layout.header)
                ):
                    uses.append(FileUse(file, self._buffer_of(frozen, file, boxes, node_store), boxes))
            placed = {item.id for use in uses for item in use.boxes.values()}
            for group in _in_files([item for box, item in wanted.items() if box not in placed]):
                file = SharedFile([item.id for item in group])
                boxes = {at: wanted[box] for at, box in enumerate(file.boxes)}
                uses.append(FileUse(file, self._fill(frozen, file, boxes, node_store), boxes))
        unchanged = {item.id for boxes in same.values() for item in boxes.values()}
        changed = {file.boxes[at] for file, at in known} - unchanged
        # One change may be a one-off, such as a merged adapter, unless the tensor is now being trained.
        trained = {box for box in changed if self.stability.is_trained(frozen.leaves[wanted[box].leaf])}
        self.stability.note_mistakes([*(trained | (changed & self._changed))])
        self._changed = changed
        return SharedUses(uses)

    def accept(self, shared: SharedUses) -> None:
        """Hash what `copy` has filled, for which the program need not wait. Later jobs compare with these files."""
        for use in shared.uses:
            if use.file.stored is None:
                use.file.hash(use.buffer.memory)
            elif use.buffer is not use.file.buffer and not use.file.matches(use.buffer.memory, use.boxes):
                self._files = [file for file in self._files if file is not use.file]
                raise StateError("a tensor that had not changed for long was written while it was being saved")
        raise_if_abandoned()
        for use in shared.uses:
            use.file.buffer, use.file.current = use.buffer, set(use.boxes)
        self._files = [use.file for use in shared.uses]

    def close(self) -> None:
        self._files = []
        self._buffers.close()

    def _buffer_of(
        self, frozen: FrozenTensors, file: SharedFile, boxes: dict[int, StagedBox], node_store: NodeStore | None
    ) -> SharedBuffer:
        """The contents of a known file: as this process or an earlier one has them, or else rebuilt from the state."""
        if file.buffer is not None and file.buffer.serves(node_store):
            return file.buffer
        if file.buffer is None and node_store is not None:
            left = self._buffers.inherited(file.name, file.layout.nbytes, node_store)
            if left is not None and file.matches(left.memory, boxes):
                return left
        return self._fill(frozen, file, boxes, node_store)

    def _fill(
        self, frozen: FrozenTensors, file: SharedFile, boxes: dict[int, StagedBox], node_store: NodeStore | None
    ) -> SharedBuffer:
        with blocking_call(f"reserving {file.layout.nbytes} bytes of staging memory"):
            buffer = self._buffers.new(file.layout.nbytes, node_store)
        buffer.memory[: len(file.layout.header)] = file.layout.header
        placed = [(item, file.spans[at].start) for at, item in boxes.items()]
        copy_pieces(frozen, pieces_of(frozen.leaves, placed), buffer.mapped.tensor)
        return buffer

    def _files_in_root(self) -> list[StoredFile]:
        """This rank's files in the checkpoint that was restored, or else in the newest of as many ranks."""
        alike = [
            found
            for found in read_run(self._root).checkpoints
            if found.world_size == self._ranks and (found.series == SIDE_SERIES) == self.is_beside
        ]
        if (chosen := max(reversed(alike), key=lambda found: found.identity == self._restored, default=None)) is None:
            return []
        path = f"{chosen.path}/{index_file(self._rank)}"
        return unseal(self._root.read(path, MAX_RECORD_BYTES), RankIndex, path).files


def _in_files(boxes: Sequence[StagedBox]) -> Iterator[list[StagedBox]]:
    for purpose in Purpose:
        group: list[StagedBox] = []
        nbytes = 0
        for item in (item for item in boxes if item.purpose is purpose):
            if group and nbytes + item.nbytes > _FILE_BYTES:
                yield group
                group, nbytes = [], 0
            group.append(item)
            nbytes += item.nbytes
        if group:
            yield group


def _digests_of(frozen: FrozenTensors, boxes: Sequence[StagedBox]) -> list[bytes]:
    """The digest of each box's contents at the call. What cannot be hashed in place is copied, a part at a time."""
    by_box = [pieces_of(frozen.leaves, [(item, 0)]) for item in boxes]
    parts = [[b""] * len(pieces) for pieces in by_box]
    scratch: torch.Tensor | None = None
    waiting: list[tuple[SlotPiece, Callable[[bytes], None]]] = []

    def hash_waiting() -> None:
        assert scratch is not None
        copy_pieces(frozen, [piece for piece, _ in waiting], scratch)
        memory = memory_of(scratch, writable=False)
        assert memory is not None
        # The optimizer's step waits for this, and one thread hashes more slowly than a device copies.
        hashes = (partial(xxh3_128_digest, memory[piece.start : piece.stop]) for piece, _ in waiting)
        for (_, keep), digest in zip(waiting, in_parallel(hashes, _HASHING_THREADS), strict=True):
            keep(digest)
        waiting.clear()

    for digests, pieces in zip(parts, by_box, strict=True):
        for number, piece in enumerate(pieces):
            tensor, nbytes = part_of(frozen, piece.leaf, piece.part), piece.stop - piece.start
            if (memory := memory_of(tensor, writable=False)) is not None:
                with blocking_call("hashing unchanged tensors"):
                    digests[number] = xxh3_128_digest(memory)
                continue
            if scratch is None:
                most = sum(item.nbytes + 64 for item in boxes)
                scratch = streams.host_buffer(min(most, BUFFER_BYTES), tensor.device)
            start = waiting[-1][0].stop + -waiting[-1][0].stop % 64 if waiting else 0
            if start + nbytes > len(scratch):
                hash_waiting()
                start = 0
            waiting.append((piece._replace(start=start, stop=start + nbytes), partial(digests.__setitem__, number)))
    if waiting:
        hash_waiting()
    return [digest_of_parts(digests) for digests in parts]


@torch.no_grad()
def _same_beginnings(
    boxes: Sequence[StagedBox], leaves: Sequence[Leaf], files: Sequence[StoredFile]
) -> dict[BoxId, bool]:
    """Whether the first block of each large box has the checksum that it has in the `files` of an earlier save."""
    earlier = {}
    for file in files:
        pieces = FilePieces(file, "", "")
        for number in pieces.numbers:
            if (listed := file.pieces[number]).nbytes >= _LEAST_PROBED_BYTES or origin_of(file.name):
                earlier[listed.name, Box(listed.offset, listed.shape)] = pieces.at(number)
    is_same = {}
    for item in boxes if earlier else ():
        tensor = leaves[item.leaf].tensor
        if (piece := earlier.get((item.entry.name, item.box))) is not None and tensor is not None and tensor.ndim:
            first = pieces_of(leaves, [(item, 0)])[0]
            rows = copyable(tensor if first.part is None else tensor[first.part])
            rows = rows[: -(-piece.block_bytes * len(rows) // first.stop)]
            copy = torch.empty(rows.shape, dtype=rows.dtype, device="cpu").copy_(rows)
            block = (memory_of(copy, writable=False) or b"")[: piece.block_bytes]
            is_same[item.id] = xxh3_64_intdigest(block) == piece.checksums[0]
    return is_same
