"""waypost's own forms: reading the sharded form or Zarr, and writing the sharded form.

What is written is a run's root with one checkpoint, from which a `Checkpointer` resumes.
"""

import re
import uuid
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache, partial
from itertools import product
from typing import Any, NamedTuple

from msgspec.structs import replace

from waypost.errors import UsageError, some_of
from waypost.reshard.files.folder import SourceLocation
from waypost.reshard.files.inputs import BY_POSITION
from waypost.reshard.files.native_tensors import NativeTensor
from waypost.reshard.files.output import Digests, Output, OutputFile, TensorSegment
from waypost.reshard.model.contents import GENERATORS, MODEL, Contents
from waypost.reshard.model.manifest_entries import FlatState, TensorByName, fill_from_entries, flatten
from waypost.reshard.model.optimizer_states import name_numbered
from waypost.reshard.model.options import ReadOptions, WriteOptions
from waypost.universal_format.boxes import Box, Shape
from waypost.universal_format.checksums import block_bytes_for, checksum_of, seal_of
from waypost.universal_format.layout import WriteLayout
from waypost.universal_format.log_records import CheckpointRecord, attempt_folder, attempt_path
from waypost.universal_format.manifest import MANIFEST_FILE, Entry, Identity, Key, Path, TensorEntry
from waypost.universal_format.planner import TILINGS_FILE, Tiling
from waypost.universal_format.rank_files import DataFile, RankIndex, index_file
from waypost.universal_format.reader import RankView, ShardedReader, StoredReader
from waypost.universal_format.run_listing import locate
from waypost.universal_format.run_log import first_record
from waypost.universal_format.writer import ManifestWriter, seal_within_limit
from waypost.version import __version__

_PER_RANK = "kept per rank; only the sharded form with a mesh of {} keeps every rank's"


class _RankState(NamedTuple):
    """What one rank stores besides the shared entries."""

    own: FlatState
    held: list[str]
    generators: dict[str, Any]


class _NativeSource(NamedTuple):
    """What `read` remembers, so that `_restore_per_rank_state` can undo its choice of rank 0's values."""

    reader: StoredReader
    # Rank 0's entries, from which the contents were made.
    taken: FlatState
    # The names that differed between ranks, and the note that says so.
    portable: list[str]
    note: str


@dataclass
class _NativeContents(Contents):
    origin: _NativeSource | None = None


def read(source: SourceLocation, options: ReadOptions) -> Contents:
    _, reader = locate(source.folder.storage, options.step)
    manifest, view, first = reader.manifest, reader.view(0), reader.index_of_rank(0)
    source.folder.size(reader.path(MANIFEST_FILE))
    form = f"sharded, {manifest.world_size} rank(s)" if isinstance(reader, ShardedReader) else "Zarr"
    contents = _NativeContents(f"waypost {form}", reader.url, step=manifest.step, metrics=dict(manifest.metrics))
    # Clear `start`, or a key that the conversion leaves out would look like one that training deleted.
    contents.lineage = replace(manifest.lineage, parent=manifest.identity, start=None)
    contents.notes += reader.notes
    if manifest.non_finite:
        contents.non_finite = list(manifest.non_finite)
        contents.note(f"{some_of(manifest.non_finite)}: saved with NaN or Inf")
    differing = [view.entries[name] for name in manifest.per_rank if name in view.entries and manifest.world_size > 1]
    differing = [
        replace(e, portable=True) if re.fullmatch(options.of_rank_zero, str(e.path[0])) else e for e in differing
    ]
    portable = [entry.name for entry in differing if entry.portable]
    note = f"{some_of(portable)}: differed between ranks, and this is rank 0's"
    if portable:
        contents.note(note)
    held = {*first.held, *filter(re.compile(options.of_any_rank).fullmatch, view.entries)}
    entries = _for_all_ranks(view, differing, held, contents, manifest.world_size)
    if manifest.world_size == 1:
        contents.generators = first.generators
        own = [view.entries[name] for name in manifest.per_rank if name in view.entries]
        paths = {entry.path for entry in own if not entry.portable}
        contents.per_rank_paths = [one.path for one in own if one.path in paths and not _lies_under(one.path, paths)]
    elif first.generators:
        contents.leave_behind(GENERATORS, _PER_RANK.format(manifest.world_size))
    contents.generators_by_rank = lambda: [reader.index_of_rank(rank).generators for rank in range(manifest.world_size)]
    tensor_of = cache(partial(NativeTensor, reader, view))
    contents.origin = _NativeSource(reader, _flat_of(entries, view.values, tensor_of), portable, note)
    fill_from_entries(contents, entries, view.values, tensor_of, options.model or MODEL)
    name_numbered(contents, options)
    return contents


def _restore_per_rank_state(
    contents: Contents, flat: FlatState, count: int, only: Sequence[str]
) -> tuple[list[str], list[_RankState]]:
    """If the target has as many ranks as the source, put each rank's own state back under every unchanged key.

    Returns the names that are per rank, and each rank's state. Both are empty if there is nothing to put back.
    """
    origin = contents.origin if isinstance(contents, _NativeContents) else None
    if origin is None or origin.reader.manifest.world_size != count:
        return [], []
    reader, manifest = origin.reader, origin.reader.manifest
    keys = _unchanged_keys(origin, flat, only)
    shared = [entry for entry in reader.entries.values() if entry.path[0] in keys]
    tensor_of = cache(partial(NativeTensor, reader, RankView(0, reader.entries, manifest.values)))
    untiled = [replace(entry, tiling=None) if isinstance(entry, TensorEntry) else entry for entry in shared]
    back = _flat_of(untiled, manifest.values, tensor_of)
    for name in [name for name, entry in flat.entries.items() if entry.path[0] in keys]:
        del flat.entries[name]
        flat.values.pop(name, None)
    flat.entries |= back.entries
    flat.values |= back.values
    flat.tensors |= back.tensors
    others = [name for name in flat.held if name not in back.entries]
    ranks = []
    for rank in range(count):
        index, view = reader.index_of_rank(rank), reader.view(rank)
        mine = [entry for entry in index.entries if entry.path[0] in keys]
        own = _flat_of(mine, view.values, cache(partial(NativeTensor, reader, view)))
        held = [name for name in index.held if name in back.entries]
        ranks.append(_RankState(own, held + others, {} if only else index.generators))
    kept = {*back.entries, *(() if only else [GENERATORS])}
    contents.per_rank_paths[:] = [path for path in contents.per_rank_paths if path[0] not in keys]
    contents.left_behind[:] = [left for left in contents.left_behind if left.name not in kept]
    if origin.note in contents.notes and kept.issuperset(origin.portable):
        contents.notes.remove(origin.note)
    return [name for name in manifest.per_rank if name in back.entries], ranks


def _for_all_ranks(
    view: RankView, differing: list[Entry], held: Container[str], contents: Contents, ranks: int
) -> list[Entry]:
    """The entries that are valid for every rank. A container from rank 0 keeps only the items that rank 0 held."""
    rank_bound = {entry.path for entry in differing if not entry.portable}
    rank_zero_paths = {entry.path for entry in (*differing, *(e for e in view.entries.values() if e.portable))}
    partial_items = [entry for entry in view.entries.values() if entry.partial and entry.path[:-1] in rank_zero_paths]
    dropped = rank_bound | {entry.path for entry in partial_items if entry.name not in held}
    entries = []
    for entry in view.entries.values():
        owner = view.entries.get(entry.alias_of or "") if isinstance(entry, TensorEntry) else None
        if dropped and _lies_under(entry.path, dropped):
            continue
        if entry.path in dropped or (owner and owner.path in rank_bound):
            contents.leave_behind(entry.name, _PER_RANK.format(ranks))
        else:
            is_rank_zeros = entry.partial and entry.path[:-1] in rank_zero_paths
            entries.append(replace(entry, partial=False) if is_rank_zeros else entry)
    return entries


def _lies_under(path: Path, parents: Container[Path]) -> bool:
    return any(path[:length] in parents for length in range(1, len(path)))


def _flat_of(entries: Sequence[Entry], values: Mapping[str, Any], tensor_of: TensorByName) -> FlatState:
    flat = FlatState()
    for entry in entries:
        flat.entries[name := entry.name] = entry
        if isinstance(entry, TensorEntry):
            flat.tensors[name] = tensor_of(entry.alias_of or name)
        else:
            flat.values[name] = values[name]
    return flat


def _unchanged_keys(origin: _NativeSource, flat: FlatState, only: Sequence[str]) -> set[Key]:
    """The top-level keys whose tensors and values the conversion has not changed."""
    taken, saved = origin.taken, origin.reader.entries
    keys = {entry.path[0] for entry in saved.values()}
    keys = {key for key in keys if not only or any(fnmatchcase(str(key), pattern) for pattern in only)}
    for name, entry in (taken.entries | flat.entries).items():
        # A model that was saved as a dict loses only the value that says so.
        is_same_value = name == MODEL or flat.values.get(name, flat) == taken.values.get(name, flat)
        if flat.tensors.get(name) is not taken.tensors.get(name) or not is_same_value:
            keys.discard(entry.path[0])
    ties = [
        (entry.path[0], saved[entry.alias_of].path[0])
        for entry in (*saved.values(), *flat.entries.values())
        if isinstance(entry, TensorEntry) and entry.alias_of in saved
    ]
    # A tie between two keys holds only if both are put back, or neither.
    while broken := {key for tie in ties if len(keys.intersection(tie)) < len(set(tie)) for key in tie} & keys:
        keys -= broken
    return keys


def producer(contents: Contents) -> dict[str, str]:
    """The manifest's record of what wrote the checkpoint."""
    return {"waypost": __version__, "converted from": contents.format}


def write_sharded(contents: Contents, options: WriteOptions) -> Output:
    for key in (key for key, optimizer in contents.optimizers.items() if optimizer.is_ambiguous):
        raise UsageError(
            f"{key} in {contents.url} numbers its parameters, and their shapes do not tell them apart, so a run could "
            "resume with state on the wrong ones; give --parameter-names a JSON list of the names in the saved order, "
            f"or --parameter-names {BY_POSITION} if the resuming optimizer lists them as the saved one did, or leave "
            f"it out with --only {MODEL}"
        )
    flat, rank_coords = flatten(contents), list(product(*map(range, options.mesh)))
    per_rank, ranks = _restore_per_rank_state(contents, flat, len(rank_coords), options.only)
    if not ranks:
        if len(rank_coords) > 1 and contents.generators:
            contents.generators = {}
            contents.leave_behind(GENERATORS, "they are one rank's, and the mesh has more")
        held_names = flat.held if len(rank_coords) == 1 else []
        ranks = [_RankState(FlatState(), held_names, contents.generators)] * len(rank_coords)
        if contents.stock_files and len(by_rank := contents.generators_by_rank()) == len(ranks):
            ranks = [rank._replace(generators=own) for rank, own in zip(ranks, by_rank, strict=True)]
            contents.left_behind[:] = [left for left in contents.left_behind if left.name != GENERATORS]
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
        indexes = [seal_within_limit(index_of(rank, digests)) for rank in range(len(rank_coords))]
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
