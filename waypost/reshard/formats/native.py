"""Reading waypost's own forms, sharded and Zarr, as the source of a conversion."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache, partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from waypost.errors import some_of
from waypost.reshard.files.file_tensors import FileTensor
from waypost.reshard.files.folder import SourceLocation
from waypost.reshard.model.contents import MODEL, Contents
from waypost.reshard.model.manifest_entries import FlatState, TensorByName, fill_from_entries
from waypost.reshard.model.optimizer_states import name_numbered
from waypost.reshard.model.options import ReadOptions
from waypost.reshard.model.tensors import Array, view_of
from waypost.universal_format.boxes import Box
from waypost.universal_format.manifest import MANIFEST_FILE, Entry, Key, Path, TensorEntry
from waypost.universal_format.reader import RankView, ShardedReader, StoredReader
from waypost.universal_format.run_listing import locate
from waypost.universal_format.transfer import ReadTarget

_GENERATORS = "the random generators"
_PER_RANK = "kept per rank; only the sharded form with a mesh of {} keeps every rank's"


class RankState(NamedTuple):
    """What one rank stores besides the shared entries."""

    own: FlatState
    held: list[str]
    generators: dict[str, Any]


class _NativeSource(NamedTuple):
    """What `read` remembers, so that `restore_per_rank_state` can undo its choice of rank 0's values."""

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
    portable = [entry.name for entry in differing if entry.portable]
    note = f"{some_of(portable)}: differed between ranks, and this is rank 0's"
    if portable:
        contents.note(note)
    entries = _for_all_ranks(view, differing, frozenset(first.held), contents, manifest.world_size)
    if manifest.world_size == 1:
        contents.generators = first.generators
        own = [view.entries[name] for name in manifest.per_rank if name in view.entries]
        paths = {entry.path for entry in own if not entry.portable}
        contents.per_rank_paths = [one.path for one in own if one.path in paths and not _lies_under(one.path, paths)]
    elif first.generators:
        contents.leave_behind(_GENERATORS, _PER_RANK.format(manifest.world_size))
    tensor_of = cache(partial(NativeTensor, reader, view))
    contents.origin = _NativeSource(reader, _flat_of(entries, view.values, tensor_of), portable, note)
    fill_from_entries(contents, entries, view.values, tensor_of, options.model or MODEL)
    name_numbered(contents, options)
    return contents


def restore_per_rank_state(
    contents: Contents, flat: FlatState, count: int, only: Sequence[str]
) -> tuple[list[str], list[RankState]]:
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
    back = _flat_of(shared, manifest.values, tensor_of)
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
        ranks.append(RankState(own, held + others, {} if only else index.generators))
    kept = {*back.entries, *(() if only else [_GENERATORS])}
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
        if isinstance(entry, TensorEntry):
            flat.entries[entry.name] = replace(entry, tiling=None)
            flat.tensors[entry.name] = tensor_of(entry.alias_of or entry.name)
        else:
            flat.entries[entry.name], flat.values[entry.name] = entry, values[entry.name]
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


class NativeTensor(FileTensor):
    """A lazy tensor for one entry of an open waypost checkpoint. Each block is verified as it is read."""

    def __init__(self, reader: StoredReader, view: RankView, name: str) -> None:
        entry = view.entries[name]
        assert isinstance(entry, TensorEntry)
        super().__init__(entry.dtype, entry.shape)
        self._reader, self._view, self._name, self.where = reader, view, name, reader.url

    def fill(self, box: Box, out: Array) -> None:
        def deliver(part: Box, elements: Array) -> None:
            view_of(out, part, box.offset)[...] = elements

        memory = out.reshape(-1).view("u1").data if out.flags.c_contiguous else None
        self._reader.prepare(self._view, [(self._name, ReadTarget(box, memory or deliver))])(1)
