"""Writing a folder that `torch.distributed.checkpoint.load` reads, under the keys that `get_state_dict` gives.

Each chunk is an archive that ends in a checksum of its bytes, so a file of many upload parts would have to be written
in order. Files of several chunks are therefore kept to one part each.
"""

from collections.abc import Iterable, Iterator, Mapping
from itertools import product
from typing import Any, NamedTuple

from waypost.errors import UnsupportedError, UsageError
from waypost.reshard.files.output import Output, OutputFile, Segment, TensorSegment, size_of
from waypost.reshard.files.torch_writer import (
    PickleCall,
    PickleDict,
    PickleInstance,
    PickleRun,
    pickled,
    to_state_dict,
    torch_segments,
)
from waypost.reshard.formats.dcp.reader import METADATA, SUFFIX
from waypost.reshard.formats.native import box_at
from waypost.reshard.model.contents import MODEL, OPTIMIZER, Contents
from waypost.reshard.model.optimizer_states import is_optimizer
from waypost.reshard.model.options import WriteOptions
from waypost.reshard.model.tensors import Tensor, slabs
from waypost.universal_format.boxes import Box, Shape
from waypost.universal_format.manifest import GROUPS_KEY, Key, Path
from waypost.universal_format.storage.base import part_bytes
from waypost.universal_format.values import DTypeName, Size

_PACKAGE = "torch.distributed.checkpoint"
# An upper bound on the bytes that an archive adds to the elements of one chunk.
_ARCHIVE_BYTES = 4096
# DCP's load needs every key of the live optimizer. Adam's own load_state_dict would fill in these defaults.
ADAM_OPTIONS = {
    "amsgrad": False,
    "maximize": False,
    "foreach": None,
    "capturable": False,
    "differentiable": False,
    "fused": None,
    "decoupled_weight_decay": False,
}


def write(contents: Contents, options: WriteOptions) -> Output:
    tree = to_state_dict(contents, by_name=True, weights_only=False)
    for state in filter(is_optimizer, tree.values()):
        if all(slots.keys() >= {"exp_avg", "exp_avg_sq"} for slots in state["state"].values() if type(slots) is dict):
            state[GROUPS_KEY] = [ADAM_OPTIONS | group if "betas" in group else group for group in state[GROUPS_KEY]]
    for key in (key for key, optimizer in contents.optimizers.items() if not optimizer.is_named):
        contents.note(f"{key} goes by number, so it loads into optimizer.state_dict() and not get_state_dict()'s")
    contents.parameters.update(f"{key}_key" for key in (MODEL, OPTIMIZER) if key in tree)
    packer, paths = Packer(tuple(options.mesh)), {}
    for top, value in tree.items():
        for path, item in _flattened(value, _path_for(top, options.settings)):
            if (key := ".".join(map(str, path))) in paths:
                raise UnsupportedError(f"two things in {contents.url} would both have the key {key[:200]!r}")
            paths[key] = path
            packer.add(key, item)
    files = [OutputFile(name, segments) for name, segments in packer.files.items()]
    return Output.closed_by(files, [(METADATA, packer.metadata(paths))])


def _path_for(key: Key, settings: Mapping[str, Any]) -> Path:
    """Where a top-level key goes. Scripts choose their own, such as `app.model`, and TorchTitan's model has none."""
    place = settings.get(f"{key}_key", key) if key in (MODEL, OPTIMIZER) else key
    if place == key:
        return (str(key),)
    if not isinstance(place, str | None):
        raise UsageError(f"{key}_key must be keys joined by dots, such as app.{key}, or empty; not {place!r}")
    return tuple(place.split(".")) if place else ()


def _flattened(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    """Flatten `value` in the way that DCP's loader flattens the state that it fills."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flattened(item, (*path, str(key)))
    elif type(value) is list and _is_flattened(value):
        for at, item in enumerate(value):
            yield from _flattened(item, (*path, at))
    else:
        yield path, value


def _is_flattened(items: list[Any]) -> bool:
    return any(isinstance(item, dict | Tensor) or (type(item) is list and _is_flattened(item)) for item in items)


def _instance(name: str, state: Any) -> PickleInstance:
    return PickleInstance(f"{_PACKAGE}.metadata.{name}", state)


def _tensor_metadata(dtype: str, shape: Shape, boxes: tuple[Box, ...]) -> list[PickleInstance]:
    chunks = [_instance("ChunkStorageMetadata", {"offsets": Size(at), "sizes": Size(sizes)}) for at, sizes in boxes]
    layout = PickleCall("torch.serialization._get_layout", ("torch.strided",))
    contiguous = PickleCall(f"{_PACKAGE}.metadata._MEM_FORMAT_ENCODING", (0,))
    properties = _instance("TensorProperties", (DTypeName(dtype), layout, False, contiguous, False))
    return [_instance("TensorStorageMetadata", {"properties": properties, "size": Size(shape), "chunks": chunks})]


class _Place(NamedTuple):
    """Where one archive lies, under the names that DCP gives these."""

    relative_path: str
    offset: int
    length: int


class _Cut(NamedTuple):
    """The chunks of every tensor of one dtype and shape, the rank of each, and the tensor's entry in the metadata."""

    boxes: tuple[Box, ...]
    ranks: list[int]
    metadata: PickleRun


class Packer:
    """Packs items into `.distcp` files, and builds the metadata that points to them."""

    def __init__(self, mesh: tuple[int, ...], chunk_bytes: int = part_bytes(0) - _ARCHIVE_BYTES) -> None:
        self._chunk_bytes = chunk_bytes
        self._mesh, self._rank_coords = mesh, list(product(*map(range, mesh)))
        self.files: dict[str, list[Segment]] = {}
        # By key: how the item is cut if it is a tensor, and where its archives lie.
        self._items: dict[str, tuple[_Cut | None, list[_Place]]] = {}
        # By rank: the number, name and size of its last file.
        self._last: dict[int, tuple[int, str, int]] = {}
        # Tied names share their chunks.
        self._places: dict[Tensor, list[_Place]] = {}
        # By dtype and shape, as a large model has only a few: the chunks, and the segments and size of an archive.
        self._cuts: dict[tuple[str, Shape], _Cut] = {}
        self._archives: dict[tuple[str, Shape], tuple[list[Segment], int]] = {}

    def add(self, key: str, value: Any) -> None:
        if not isinstance(value, Tensor):
            self.add_value([key], value)
            return
        if (kind := (value.dtype, value.shape)) not in self._cuts:
            chunks = list(self._chunk_boxes(value))
            boxes = tuple(box for _, box in chunks)
            self._cuts[kind] = _Cut(boxes, [rank for rank, _ in chunks], PickleRun(_tensor_metadata, (*kind, boxes)))
        cut = self._cuts[kind]
        if value not in self._places:
            parts = zip(map(value.part, cut.boxes), cut.ranks, strict=True)
            self._places[value] = [self._store(*self._archive_of(part), rank) for part, rank in parts]
        self._items[key] = cut, self._places[value]

    def add_value(self, keys: Iterable[str], value: Any) -> None:
        """Store a value that is no tensor once, under all of `keys`."""
        segments = torch_segments(value)
        self._items |= dict.fromkeys(keys, (None, [self._store(segments, sum(map(size_of, segments)), 0)]))

    def metadata(self, paths: Mapping[str, Path] | None) -> bytes:
        """The file `.metadata`. `paths` says where each key lies in the nested state, if there is one."""
        plain = _instance("BytesStorageMetadata", {})
        items = PickleDict((key, cut.metadata if cut else plain) for key, (cut, _) in self._items.items())
        fields = {"state_dict_metadata": items, "planner_data": paths, "storage_data": PickleDict(self._storage_data())}
        return pickled(_instance("Metadata", fields | {"storage_meta": None, "version": "1.0.0"}))

    def _storage_data(self) -> Iterator[tuple[PickleInstance, PickleInstance]]:
        for key, (cut, places) in self._items.items():
            for index, place in enumerate(places):
                chunk = {"index": index, "offset": Size(cut.boxes[index].offset)} if cut else {"index": None}
                info = PickleInstance(f"{_PACKAGE}.filesystem._StorageInfo", place._asdict())
                yield _instance("MetadataIndex", {"fqn": key, **chunk}), info

    def _chunk_boxes(self, tensor: Tensor) -> Iterator[tuple[int, Box]]:
        if not tensor.numel:
            yield 0, tensor.whole
        for rank, coords in enumerate(self._rank_coords):
            if share := box_at(tensor.shape, self._mesh, coords):
                yield from ((rank, box) for box in slabs(share, tensor.itemsize, self._chunk_bytes))

    def _archive_of(self, chunk: Tensor) -> tuple[list[Segment], int]:
        if (kind := (chunk.dtype, chunk.shape)) not in self._archives:
            segments = torch_segments(chunk)
            self._archives[kind] = segments, sum(map(size_of, segments))
        segments, nbytes = self._archives[kind]
        return [TensorSegment(chunk, crc=True) if type(one) is TensorSegment else one for one in segments], nbytes

    def _store(self, segments: list[Segment], nbytes: int, rank: int) -> _Place:
        number, name, start = self._last.get(rank, (-1, "", 0))
        if not start or start + nbytes > part_bytes(0):
            number, name, start = number + 1, f"__{rank}_{number + 1}{SUFFIX}", 0
        self._last[rank] = number, name, start + nbytes
        self.files.setdefault(name, []).extend(segments)
        return _Place(name, start, nbytes)
