"""Writing waypost's sharded form: a run's root with one checkpoint, from which a `Checkpointer` resumes."""

import uuid
from itertools import product

from msgspec.structs import replace

from waypost.errors import UsageError
from waypost.reshard.files.inputs import BY_POSITION
from waypost.reshard.files.output import Digests, Output, OutputFile, TensorSegment
from waypost.reshard.formats.native import RankState, restore_per_rank_state
from waypost.reshard.model.contents import MODEL, Contents
from waypost.reshard.model.manifest_entries import FlatState, flatten
from waypost.reshard.model.options import WriteOptions
from waypost.universal_format.boxes import Box, Shape
from waypost.universal_format.checksums import block_bytes_for, checksum_of, seal_of
from waypost.universal_format.data_file import DataFile
from waypost.universal_format.layout import WriteLayout
from waypost.universal_format.log_records import CheckpointRecord, attempt_folder, attempt_path
from waypost.universal_format.manifest import MANIFEST_FILE, Identity, TensorEntry
from waypost.universal_format.planner import Tiling
from waypost.universal_format.rank_index import RankIndex, index_file
from waypost.universal_format.run_log import first_record
from waypost.universal_format.tilings import TILINGS_FILE
from waypost.universal_format.writer import ManifestWriter, encode_index
from waypost.version import __version__


def producer(contents: Contents) -> dict[str, str]:
    """The manifest's record of what wrote the checkpoint."""
    return {"waypost": __version__, "converted from": contents.format}


def write(contents: Contents, options: WriteOptions) -> Output:
    for key in (key for key, optimizer in contents.optimizers.items() if optimizer.is_ambiguous):
        raise UsageError(
            f"{key} in {contents.url} numbers its parameters, and their shapes do not tell them apart, so a run could "
            "resume with state on the wrong ones; give --parameter-names a JSON list of the names in the saved order, "
            f"or --parameter-names {BY_POSITION} if the resuming optimizer lists them as the saved one did, or leave "
            f"it out with --only {MODEL}"
        )
    flat, rank_coords = flatten(contents), list(product(*map(range, options.mesh)))
    per_rank, ranks = restore_per_rank_state(contents, flat, len(rank_coords), options.only)
    if not ranks:
        if len(rank_coords) > 1 and contents.generators:
            contents.generators = {}
            contents.leave_behind("the random generators", "they are one rank's, and the mesh has more")
        held_names = flat.held if len(rank_coords) == 1 else []
        ranks = [RankState(FlatState(), held_names, contents.generators)] * len(rank_coords)
    shares: list[list[tuple[TensorEntry, Box]]] = [[] for _ in rank_coords]
    cuts: dict[Shape, tuple[int, list[tuple[int, Box]]]] = {}
    for entry in flat.tensor_entries:
        if entry.alias_of is None and entry.nbytes:
            if entry.shape not in cuts:
                boxes = enumerate(box_at(entry.shape, tuple(options.mesh), coords) for coords in rank_coords)
                cuts[entry.shape] = len(cuts), [(rank, box) for rank, box in boxes if box]
            flat.entries[entry.name] = replace(entry, tiling=cuts[entry.shape][0])
            for rank, box in cuts[entry.shape][1]:
                shares[rank].append((entry, box))
    tilings = [Tiling.of(held, len(shape)) for shape, (_, held) in cuts.items()]
    manifests = ManifestWriter(WriteLayout(list(flat.entries.values()), tilings, per_rank, []), producer(contents))

    # The folder's name includes the first digits of the run's id, and every worker must arrive at the same name. So
    # those digits come from the source's URL, and only the rest of the id is random.
    digits = checksum_of(contents.url.encode(errors="surrogatepass"))[:8]
    name = attempt_folder(Identity(digits, 1, 1), contents.step)
    folder = attempt_path(name)
    laid_out: list[list[DataFile]] = [[] for _ in rank_coords]
    files = []
    for rank, (own, _, _) in enumerate(ranks):
        wholes = [(e, Box.whole(e.shape)) for e in own.tensor_entries if e.alias_of is None and e.nbytes]
        for stem, tensors, held in (("data", flat.tensors, shares[rank]), ("own", own.tensors, wholes)):
            if held:
                laid_out[rank].append(file := DataFile(f"{stem}-{rank:05d}.safetensors", held, own=stem == "own"))
                parts = [tensors[entry.name].part(box) for entry, box in (held[at] for at in file.order)]
                data = [TensorSegment(part, block_bytes=block_bytes_for(part.shape, part.itemsize)) for part in parts]
                files.append(OutputFile(f"{folder}/{file.name}", [file.header, *data]))

    def index_of(rank: int, digests: Digests) -> RankIndex:
        own, held, generators = ranks[rank]
        stored = [file.record(digests.blocks[f"{folder}/{file.name}"]) for file in laid_out[rank]]
        entries = list(own.entries.values())
        return RankIndex(rank=rank, files=stored, entries=entries, values=own.values, held=held, generators=generators)

    def closing(digests: Digests) -> list[tuple[str, bytes]]:
        indexes = [encode_index(index_of(rank, digests)) for rank in range(len(rank_coords))]
        encoded = manifests.encode(
            identity=Identity(digits + uuid.uuid4().hex[8:], 1, 1),
            step=contents.step,
            lineage=contents.lineage,
            metrics=contents.metrics,
            values=flat.values,
            differing=(),
            non_finite=contents.non_finite,
            indexes=[seal_of(index) for index in indexes],
        )
        return [
            *((f"{folder}/{index_file(rank)}", index) for rank, index in enumerate(indexes)),
            (f"{folder}/{TILINGS_FILE}", encoded.tilings),
            (f"{folder}/{MANIFEST_FILE}", encoded.data),
            first_record(CheckpointRecord.of(name, encoded.manifest, encoded.checksum)),
        ]

    log, _ = first_record(CheckpointRecord(name, Identity(digits.ljust(32, "0"), 1, 1), contents.step))
    return Output(files, closing, closing_paths=[f"{folder}/{MANIFEST_FILE}", log])


def box_at(shape: Shape, mesh: Shape, coords: Shape) -> Box | None:
    """The box that the rank at `coords` holds, if any. Mesh axis i cuts tensor axis i, as in FSDP and TP."""
    if any(coords[len(shape) :]):
        return None
    box = Box.whole(shape)
    for axis, (size, ranks, position) in enumerate(zip(shape, mesh, coords, strict=False)):
        share = -(-size // ranks)
        box = box.cut(axis, min(share * position, size), min(share * (position + 1), size))
    return box if box.volume else None
