"""Other frameworks' checkpoints behind the `CheckpointReader` interface that `waypost.open` and `waypost.load` use."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from waypost.errors import NotFoundError, UsageError
from waypost.reshard.files.file_tensors import file_leaves
from waypost.reshard.files.filling import batches, fill_all
from waypost.reshard.formats.registry import SHARDED
from waypost.reshard.formats.source import NothingFoundError, check_settings, detect, read_source
from waypost.reshard.model.contents import Contents
from waypost.reshard.model.manifest_entries import FlatState, flatten
from waypost.reshard.model.options import ReadOptions
from waypost.reshard.model.tensors import Array, Tensor, slabs, view_of
from waypost.runtime.deadlines import in_parallel
from waypost.universal_format.boxes import Box
from waypost.universal_format.checksums import FORMAT_VERSION
from waypost.universal_format.manifest import Identity, Manifest
from waypost.universal_format.rank_files import RankIndex
from waypost.universal_format.reader import CheckpointReader, RankView
from waypost.universal_format.storage import Url
from waypost.universal_format.transfer import ReadTarget, Transferred

_READ_BYTES = 16 << 20
# Smaller reads are made together, up to about this size.
_BATCH_BYTES = 4 << 20


def is_foreign(url: Url, options: ReadOptions) -> bool:
    """Whether `url` needs a `ForeignReader`. If nothing is there it does not, so waypost's own reader reports that."""
    if options != ReadOptions(step=options.step, crc=options.crc, storage_options=options.storage_options):
        return True
    try:
        found = detect(url, options.storage_options, options.step)
    except NothingFoundError:
        return False
    if found.format is SHARDED and found.note:
        inner = found.location.folder.url
        raise NotFoundError(f"{url} is not a run's root or a checkpoint, but holds one; give {inner}")
    return found.format is not SHARDED


class FlatReader(CheckpointReader):
    """Serves lazy tensors and plain values as a checkpoint of one rank."""

    def __init__(self, flat: FlatState, url: str, threads: int = 1, contents: Contents | None = None) -> None:
        self.contents = contents or Contents("", url)
        self._flat, self._threads, self.url, self.entries = flat, threads, url, flat.entries
        self.manifest = Manifest(
            version=FORMAT_VERSION,
            identity=Identity("0" * 32, 0, 0),
            step=self.contents.step,
            created="",
            metrics=self.contents.metrics,
            nbytes=sum(entry.nbytes for entry in flat.tensor_entries if entry.alias_of is None),
            entries=list(self.entries.values()),
            values=flat.values,
            per_rank=[],
            tilings=[],
            indexes=[""],
        )

    def view(self, rank: int = 0) -> RankView:
        return RankView(0, self.entries, self._flat.values)

    def index_of_rank(self, rank: int) -> RankIndex:
        return RankIndex(rank=0, files=[], held=self._flat.held, generators=self.contents.generators)

    def prepare(self, view: RankView, wanted: Sequence[tuple[str, ReadTarget]]) -> Callable[[int | None], Transferred]:
        for name, destination in wanted:
            if not destination.box.lies_in(self._flat.tensors[name].shape):
                raise UsageError(f"{destination.box} does not lie in {name}, which is {self._flat.tensors[name]}")
        return partial(self._transfer, [(self._flat.tensors[name], destination) for name, destination in wanted])

    def _transfer(self, wanted: list[tuple[Tensor, ReadTarget]], threads: int | None) -> Transferred:
        reads = (
            (tensor.part(slab), slab, destination)
            for tensor, destination in wanted
            if destination.into is not None
            for slab in slabs(destination.box, tensor.itemsize, _READ_BYTES)
        )
        cut = batches(reads, lambda read: read[0].nbytes, _BATCH_BYTES)
        in_parallel((partial(_read, batch) for batch in cut), threads or self._threads)
        for source in file_leaves(tensor for tensor, _ in wanted):
            source.verify(if_mostly_read=True)
        return Transferred(sum(place.box.volume * tensor.itemsize for tensor, place in wanted), 0)


class ForeignReader(FlatReader):
    """Reads a checkpoint of any format in place, with no conversion."""

    def __init__(self, url: Url, options: ReadOptions) -> None:
        contents, folder, _ = read_source(url, options)
        check_settings(contents, options.settings)
        super().__init__(flatten(contents), contents.url, folder.storage.read_threads, contents)
        self.notes = [*contents.notes, *(f"{name} is not read: {why}" for name, why in contents.left_behind)]


def _scratch_for(part: Tensor, scratch: Callable[[int], Any]) -> Array:
    return np.frombuffer(scratch(part.nbytes), part.raw).reshape(part.shape)


def _read(batch: list[tuple[Tensor, Box, ReadTarget]]) -> None:
    """Read each part, which is that box of its tensor, into its destination."""
    fills: list[tuple[Tensor, Array]] = []
    for at, (part, box, destination) in enumerate(batch, 1):
        if isinstance(destination.into, memoryview):
            whole = np.frombuffer(destination.into, part.raw).reshape(destination.box.shape)
            fills.append((part, view_of(whole, box, destination.box.offset)))
        elif destination.scratch is not None and at == len(batch):  # only the last can be large
            fills.append((part, _scratch_for(part, destination.scratch)))
        else:
            fills.append((part, np.empty(part.shape, part.raw)))
    fill_all(fills)
    for at, ((part, box, destination), (_, elements)) in enumerate(zip(batch, fills, strict=True), 1):
        if destination.scratch is not None and at < len(batch):
            # A device copies from pinned memory. The small parts get theirs in turn, so that they can share a buffer.
            np.copyto(pinned := _scratch_for(part, destination.scratch), elements)
            elements = pinned
        if callable(destination.into):
            destination.into(box, elements)
