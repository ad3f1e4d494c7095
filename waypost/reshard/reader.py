"""Other frameworks' checkpoints behind the `CheckpointReader` interface that `waypost.open` and `waypost.load` use."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from waypost.errors import NotFoundError, UsageError
from waypost.reshard.files.file_tensors import file_leaves
from waypost.reshard.formats.registry import SHARDED
from waypost.reshard.formats.source import NothingFoundError, check_settings, detect, read_source
from waypost.reshard.model.contents import Contents
from waypost.reshard.model.manifest_entries import FlatState, flatten
from waypost.reshard.model.options import ReadOptions
from waypost.reshard.model.tensors import Tensor, slabs, view_of
from waypost.runtime.deadlines import in_parallel
from waypost.universal_format.boxes import Box
from waypost.universal_format.checksums import FORMAT_VERSION
from waypost.universal_format.manifest import Identity, Manifest
from waypost.universal_format.rank_files import RankIndex
from waypost.universal_format.reader import CheckpointReader, RankView
from waypost.universal_format.storage import Url
from waypost.universal_format.transfer import ReadTarget, Transferred

_READ_BYTES = 16 << 20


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
        reads = [
            partial(_read, tensor, slab, destination)
            for tensor, destination in wanted
            for slab in slabs(destination.box, tensor.itemsize, _READ_BYTES)
        ]
        in_parallel(reads, threads or self._threads)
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


def _read(tensor: Tensor, slab: Box, destination: ReadTarget) -> None:
    into, box = destination.into, destination.box
    if isinstance(into, memoryview):
        tensor.fill(slab, view_of(np.frombuffer(into, tensor.raw).reshape(box.shape), slab, box.offset))
    elif into is not None and destination.scratch is not None:
        elements = np.frombuffer(destination.scratch(slab.volume * tensor.itemsize), tensor.raw).reshape(slab.shape)
        tensor.fill(slab, elements)
        into(slab, elements)
    elif into is not None:
        into(slab, tensor.read(slab))
