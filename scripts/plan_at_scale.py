"""Plan a save of a 405B Llama with AdamW on 4,096 ranks and a restore on 3,072, with no tensor data.

The layout, manifest, log, indexes and read plans are the real ones. Data files exist only as sizes, and an index is
built only if a reader asks for it. Exits with 1 if a target is missed.
"""

import sys
import tempfile
import tracemalloc
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import NamedTuple, TypeVar

import msgspec

from waypost.universal_format.boxes import Box, Shape
from waypost.universal_format.checksums import block_bytes_for
from waypost.universal_format.data_file import DataFile
from waypost.universal_format.dtypes import DTYPES
from waypost.universal_format.layout import Geometry, Holding, Layout, Sharing, boxes_to_write, plan_layout
from waypost.universal_format.manifest import Identity, Lineage, TensorEntry
from waypost.universal_format.planner import find_overlaps
from waypost.universal_format.rank_index import Piece, RankIndex, StoredFile
from waypost.universal_format.run_log import Committed, Writer, attempt_folder, attempt_path, locate
from waypost.universal_format.storage.local import LocalStorage
from waypost.universal_format.transfer import Destination
from waypost.universal_format.writer import ManifestWriter, write_index

T = TypeVar("T")


class Llama(NamedTuple):
    layers: int = 126
    width: int = 16384
    ffn: int = 53248
    heads: int = 128
    kv_heads: int = 8
    vocabulary: int = 128256


class Mesh(NamedTuple):
    pipeline: int
    fsdp: int
    tensor: int

    @property
    def size(self) -> int:
        return self.pipeline * self.fsdp * self.tensor

    def __str__(self) -> str:
        return f"{self.size} ranks (FSDP {self.fsdp} x TP {self.tensor} x PP {self.pipeline})"


class Cut(NamedTuple):
    """A parameter's shape, and the axis that tensor parallelism splits."""

    shape: Shape
    axis: int | None


def parameters(model: Llama, stage: int, stages: int) -> Iterator[tuple[str, Cut]]:
    width, kv_width = model.width, model.width // model.heads * model.kv_heads
    norm, table = Cut((width,), None), Cut((model.vocabulary, width), 0)
    block = {
        "attention_norm": norm,
        "wq": Cut((width, width), 0),
        "wk": Cut((kv_width, width), 0),
        "wv": Cut((kv_width, width), 0),
        "wo": Cut((width, width), 1),
        "ffn_norm": norm,
        "gate": Cut((model.ffn, width), 0),
        "up": Cut((model.ffn, width), 0),
        "down": Cut((width, model.ffn), 1),
    }
    if stage == 0:
        yield "embed.weight", table
    for layer in range(model.layers * stage // stages, model.layers * (stage + 1) // stages):
        for name, cut in block.items():
            yield f"layers.{layer}.{name}.weight", cut
    if stage == stages - 1:
        yield "norm.weight", norm
        yield "head.weight", table


def chunk(box: Box, axis: int, index: int, count: int) -> Box:
    """As torch.chunk cuts, so the last ones may be short or empty."""
    size, start, end = -(-box.shape[axis] // count), box.offset[axis], box.end[axis]
    return box.cut(axis, min(start + index * size, end), min(start + (index + 1) * size, end))


class Job:
    """What every rank holds, in the form that `plan_layout` takes."""

    def __init__(self, model: Llama, mesh: Mesh) -> None:
        self.catalogs: list[list[Holding]] = []
        self.ranks: list[tuple[int, list[Geometry]]] = []
        for stage in range(mesh.pipeline):
            cuts: dict[Cut, int] = {}
            catalog = []
            for name, cut in parameters(model, stage, mesh.pipeline):
                geometry, owner = cuts.setdefault(cut, len(cuts)), f"model/{name}"
                entries = [TensorEntry(path=("model", name), dtype="float32", shape=cut.shape)] + [
                    TensorEntry(path=("optimizer", name, slot), dtype="float32", shape=shape, parameter=owner)
                    for slot, shape in [("exp_avg", cut.shape), ("exp_avg_sq", cut.shape), ("step", ())]
                ]
                catalog += [Holding(entry, Sharing.EQUAL, geometry if entry.shape else None) for entry in entries]
            self.catalogs.append(catalog)
            for shard in range(mesh.fsdp):
                for part in range(mesh.tensor):
                    self.ranks.append((stage, [(self._box(cut, mesh, shard, part),) for cut in cuts]))

    @staticmethod
    def _box(cut: Cut, mesh: Mesh, shard: int, part: int) -> Box:
        whole = Box.whole(cut.shape)
        return chunk(whole if cut.axis is None else chunk(whole, cut.axis, part, mesh.tensor), 0, shard, mesh.fsdp)

    def wanted(self, rank: int) -> list[tuple[str, Destination]]:
        stage, geometries = self.ranks[rank]
        return [
            (holding.entry.name, Destination(Box((), ()) if (at := holding.geometry) is None else geometries[at][0]))
            for holding in self.catalogs[stage]
        ]


class HollowStorage(LocalStorage):
    """Real files, except that a data file is only a size."""

    def __init__(self, root: str) -> None:
        super().__init__(root)
        self.data_sizes: dict[str, int] = {}

    def size(self, path: str) -> int:
        return self.data_sizes[path] if path in self.data_sizes else super().size(path)


@dataclass
class Figures:
    tensors: int
    nbytes: int
    layout_seconds: float
    assignment_bytes: int
    most_pieces: int
    index_seconds: float
    index_bytes: int
    commit_seconds: float
    manifest_bytes: int
    tilings_bytes: int
    restore_seconds: float
    restore_peak_bytes: int
    indexes_read: int


def timed(work: Callable[[], T]) -> tuple[T, float]:
    start = perf_counter()
    return work(), perf_counter() - start


def hollow_index(job: Job, layout: Layout, rank: int) -> tuple[RankIndex, int]:
    """A rank's index, with checksums of the right length, and the size of its data file."""
    stage, geometries = job.ranks[rank]
    boxes = list(boxes_to_write(job.catalogs[stage], geometries, layout.assignments[rank]))
    file = DataFile(f"data-{rank:05d}.safetensors", boxes)
    pieces = []
    for entry, box in (boxes[i] for i in file.order):
        itemsize = DTYPES[entry.dtype].itemsize
        pieces.append(Piece(entry.name, *box, box.volume * itemsize, block_bytes_for(box.shape, itemsize)))
    stored = StoredFile(
        name=file.name,
        own=False,
        header_bytes=len(file.header),
        header_checksum="0" * 16,
        pieces=pieces,
        checksums=bytes(8 * sum(-(-piece.nbytes // piece.block_bytes) for piece in pieces)),
    )
    return RankIndex(rank=rank, files=[stored]), file.nbytes


def holders_needed(layout: Layout, wanted: list[tuple[str, Destination]]) -> set[int]:
    tilings = {entry.name: entry.tiling for entry in layout.entries if isinstance(entry, TensorEntry)}
    lookups = {(tilings[name], destination.box) for name, destination in wanted}
    return {
        overlap.holder
        for tiling, box in lookups
        if tiling is not None
        for overlap in find_overlaps(box, layout.tilings[tiling])
    }


def plan_restore(storage: HollowStorage, wanted: list[tuple[str, Destination]]) -> int:
    """All that a rank does between learning the root and its first read. Returns how many indexes it read."""
    _, reader = locate(storage)
    copies = reader.plan(reader.view(), wanted)
    assert sum(copy.part.volume for copy in copies) == sum(destination.box.volume for _, destination in wanted)
    return reader.indexes_read


def peak_bytes(work: Callable[[], object]) -> int:
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def measure(root: str, model: Llama, saving: Mesh, restoring: Mesh) -> Figures:
    """Per-rank figures are the worst among the ranks sampled, which include the first and the last."""
    storage, job, resumed = HollowStorage(root), Job(model, saving), Job(model, restoring)
    layout, layout_seconds = timed(lambda: plan_layout(job.catalogs, job.ranks))
    manifests, encoding_seconds = timed(lambda: ManifestWriter(layout, {}))
    writer = Writer(storage)
    identity = Identity(writer.run, writer.epoch, 1)
    folder = attempt_folder(identity, 1000)
    path = attempt_path(folder)

    sampled = [resumed.wanted((restoring.size - 1) * i // 7) for i in range(8)]
    indexes, written = ["0" * 16] * saving.size, []
    for rank in sorted(set().union(*(holders_needed(layout, wanted) for wanted in sampled))):
        index, nbytes = hollow_index(job, layout, rank)
        storage.data_sizes[f"{path}/{index.files[0].name}"] = nbytes
        indexes[rank], seconds = timed(partial(write_index, storage, path, index))
        written.append((len(index.files[0].pieces), seconds, len(msgspec.json.encode(index))))

    def commit() -> int:
        encoded = manifests.encode(
            identity=identity,
            step=1000,
            lineage=Lineage(),
            metrics={},
            values={},
            differing=(),
            indexes=indexes,
        )
        encoded.write(storage, path)
        writer.commit(Committed.of(folder, encoded.manifest, encoded.checksum), lambda found: found)
        return encoded.manifest.nbytes

    nbytes, commit_seconds = timed(commit)
    restores = [partial(plan_restore, storage, wanted) for wanted in sampled]
    counts, times = zip(*map(timed, restores), strict=True)
    most_pieces, index_seconds, index_bytes = map(max, zip(*written, strict=True))
    return Figures(
        tensors=len(layout.entries),
        nbytes=nbytes,
        layout_seconds=layout_seconds + encoding_seconds,
        assignment_bytes=max(len(msgspec.msgpack.encode(assignment)) for assignment in layout.assignments),
        most_pieces=most_pieces,
        index_seconds=index_seconds,
        index_bytes=index_bytes,
        commit_seconds=commit_seconds,
        manifest_bytes=storage.size(f"{path}/manifest.json"),
        tilings_bytes=storage.size(f"{path}/tilings.bin"),
        restore_seconds=max(times),
        restore_peak_bytes=max(map(peak_bytes, restores)),
        indexes_read=max(counts),
    )


def main() -> int:
    missed = False
    for saving, restoring in [
        (Mesh(16, 32, 8), Mesh(16, 24, 8)),
        (Mesh(16, 32, 8), Mesh(6, 128, 4)),
        (Mesh(2, 256, 8), Mesh(12, 32, 8)),
    ]:
        with tempfile.TemporaryDirectory() as root:
            f = measure(root, Llama(), saving, restoring)
        met = f.commit_seconds < 2 and f.restore_seconds < 1 and f.restore_peak_bytes < 200e6
        missed |= not met or f.indexes_read == saving.size
        print(
            f"{saving} to {restoring}: {f.tensors} tensors, {f.nbytes / 1e12:.2f} TB\n"
            f"  once, on one rank    layout {f.layout_seconds:.2f} s; {f.assignment_bytes / 1e3:.0f} kB to each rank\n"
            f"  each save, per rank  index {f.index_seconds:.3f} s, {f.index_bytes / 1e3:.0f} kB, "
            f"{f.most_pieces} pieces\n"
            f"  each save, one rank  commit {f.commit_seconds:.3f} s (target 2); "
            f"manifest {f.manifest_bytes / 1e6:.2f} MB, tilings {f.tilings_bytes / 1e6:.2f} MB\n"
            f"  restore, per rank    plan {f.restore_seconds:.3f} s (target 1), "
            f"{f.restore_peak_bytes / 1e6:.0f} MB (target 200), {f.indexes_read} of {saving.size} indexes"
        )
    print("a target was missed" if missed else "all targets met")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
