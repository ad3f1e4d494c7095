"""Writing a folder that `torch.distributed.checkpoint.load` reads, under the keys that `get_state_dict` gives.

Each chunk is an archive that ends in a checksum of its bytes, so a file of many upload parts would have to be written
in order. Files of several chunks are therefore kept to one part each.
"""

import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import product
from typing import Any

from waypost.errors import UnsupportedError, UsageError
from waypost.reshard.files.output import Output, OutputFile, Segment, TensorSegment, size_of
from waypost.reshard.files.torch_writer import PickleCall, PickleInstance, pickled, to_state_dict, torch_segments
from waypost.reshard.formats.dcp.reader import METADATA, SUFFIX
from waypost.reshard.formats.native import box_at
from waypost.reshard.model.contents import MODEL, OPTIMIZER, Contents
from waypost.reshard.model.optimizer_states import is_optimizer
from waypost.reshard.model.options import WriteOptions
from waypost.reshard.model.tensors import Tensor, slabs
from waypost.universal_format.boxes import Box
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
    return PickleInstance(sys.intern(f"{_PACKAGE}.metadata.{name}"), state)


class Packer:
    """Packs items into `.distcp` files, and builds the metadata that points to them."""

    def __init__(self, mesh: tuple[int, ...], chunk_bytes: int = part_bytes(0) - _ARCHIVE_BYTES) -> None:
        self._chunk_bytes = chunk_bytes
        # The archive of each dtype and shape. Its bytes around the elements are the same for all such chunks.
        self._archives: dict[tuple[str, tuple[int, ...]], list[Segment]] = {}
        self._mesh, self._rank_coords = mesh, list(product(*map(range, mesh)))
        self.files: dict[str, list[Segment]] = {}
        self.items: dict[str, PickleInstance] = {}
        self.places: dict[PickleInstance, PickleInstance] = {}
        # By rank: the number of its last file, and that file's size.
        self._last: dict[int, tuple[int, int]] = {}
        # The chunks of each tensor, by its id, so that tied names share them.
        self._chunks: dict[int, list[tuple[Box, PickleInstance]]] = {}

    def add(self, key: str, value: Any) -> None:
        if not isinstance(value, Tensor):
            self.add_value([key], value)
            return
        if id(value) not in self._chunks:
            boxes = self._chunk_boxes(value)
            self._chunks[id(value)] = [(box, self._store(value.part(box), rank)) for rank, box in boxes]
        chunks = []
        for index, (box, place) in enumerate(self._chunks[id(value)]):
            chunks.append(_instance("ChunkStorageMetadata", {"offsets": Size(box.offset), "sizes": Size(box.shape)}))
            self.places[_instance("MetadataIndex", {"fqn": key, "index": index, "offset": Size(box.offset)})] = place
        layout = PickleCall("torch.serialization._get_layout", ("torch.strided",))
        contiguous = PickleCall(f"{_PACKAGE}.metadata._MEM_FORMAT_ENCODING", (0,))
        properties = _instance("TensorProperties", (DTypeName(value.dtype), layout, False, contiguous, False))
        fields = {"properties": properties, "size": Size(value.shape), "chunks": chunks}
        self.items[key] = _instance("TensorStorageMetadata", fields)

    def add_value(self, keys: Iterable[str], value: Any) -> None:
        """Store a value that is no tensor once, under all of `keys`."""
        place, about = self._store(value, 0), _instance("BytesStorageMetadata", {})
        for key in keys:
            self.items[key] = about
            self.places[_instance("MetadataIndex", {"fqn": key, "index": None})] = place

    def metadata(self, paths: Mapping[str, Path] | None) -> bytes:
        """The file `.metadata`. `paths` says where each key lies in the nested state, if there is one."""
        fields = {"state_dict_metadata": self.items, "planner_data": paths, "storage_data": self.places}
        return pickled(_instance("Metadata", fields | {"storage_meta": None, "version": "1.0.0"}))

    def _chunk_boxes(self, tensor: Tensor) -> Iterator[tuple[int, Box]]:
        if not tensor.numel:
            yield 0, tensor.whole
        for rank, coords in enumerate(self._rank_coords):
            if share := box_at(tensor.shape, self._mesh, coords):
                yield from ((rank, box) for box in slabs(share, tensor.itemsize, self._chunk_bytes))

    def _archive_of(self, chunk: Tensor) -> list[Segment]:
        if (kind := (chunk.dtype, chunk.shape)) not in self._archives:
            merged = self._archives.setdefault(kind, [])
            for segment in torch_segments(chunk):
                if isinstance(segment, bytes) and merged and isinstance(merged[-1], bytes):
                    merged[-1] += segment
                else:
                    merged.append(segment)
        return [one._replace(tensor=chunk) if isinstance(one, TensorSegment) else one for one in self._archives[kind]]

    def _store(self, value: Any, rank: int) -> PickleInstance:
        segments = self._archive_of(value) if isinstance(value, Tensor) else torch_segments(value)
        nbytes = sum(map(size_of, segments))
        number, start = self._last.get(rank, (0, 0))
        if start and start + nbytes > part_bytes(0):
            number, start = number + 1, 0
        self._last[rank] = number, start + nbytes
        self.files.setdefault(name := f"__{rank}_{number}{SUFFIX}", []).extend(segments)
        fields = {"relative_path": name, "offset": start, "length": nbytes}
        return PickleInstance(f"{_PACKAGE}.filesystem._StorageInfo", fields)
