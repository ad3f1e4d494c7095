"""The flat items of a torch.distributed.checkpoint folder: `.metadata` says where each chunk's archive lies."""

import re
from functools import partial
from math import prod
from typing import Any, NamedTuple

from waypost.errors import CorruptError, MismatchError, NotFoundError, UnsupportedError, some_of
from waypost.reshard.files.file_tensors import DeferredTensor, checked_shape
from waypost.reshard.files.folder import Folder
from waypost.reshard.files.torch_reader import read_pickle, read_torch
from waypost.reshard.files.unpickling import OpaqueObject
from waypost.reshard.model.tensors import Tensor, join
from waypost.universal_format.boxes import Shape
from waypost.universal_format.dtypes import DTYPES
from waypost.universal_format.manifest import MAX_DEPTH, Path
from waypost.universal_format.values import DTypeName

METADATA = ".metadata"
SUFFIX = ".distcp"
_WINDOW_BYTES = 256 << 10


class _ByteRange(NamedTuple):
    """Where one `torch.save` archive lies in a `.distcp` file."""

    file: str
    start: int
    nbytes: int


class _SavedItem(NamedTuple):
    # None for a plain value.
    dtype: str | None
    shape: Shape
    # The offset, shape and archive of each chunk that is not empty.
    chunks: list[tuple[Shape, Shape, _ByteRange]]


def read_items(folder: Folder) -> tuple[dict[str, Any], dict[str, Path] | None]:
    """Each flat key's lazy tensor, or its value as unpickled; and each key's nested path, if those were recorded."""
    where = folder.describe(METADATA)
    _check_finished(folder)
    metadata = read_pickle(folder, METADATA)
    try:
        fields = _fields(metadata)
        spans = _spans(fields["storage_data"], where)
        items = {key: _item(key, saved, spans, where) for key, saved in fields["state_dict_metadata"].items()}
        paths = _paths(fields.get("planner_data"), items)
    except (KeyError, TypeError, AttributeError, IndexError) as error:
        raise CorruptError(
            f"{where} is not what torch.distributed.checkpoint's file writer makes ({str(error)[:200]})"
        ) from None
    _check_files(folder, list(spans.values()))
    values = _values(folder, {key: item.chunks[0][2] for key, item in items.items() if item.dtype is None})
    # Keys that share their chunks are tied, which only waypost's own writer shows.
    tensors: dict[object, Tensor] = {}
    for key, item in items.items():
        if item.dtype is not None:
            if (stored := (item.dtype, item.shape, tuple(item.chunks) or key)) not in tensors:
                tensors[stored] = _tensor(folder, key, item)
            values[key] = tensors[stored]
    # The paths are in the order of the saved state, and the items in that of the ranks' plans.
    return {key: values[key] for key in paths or items}, paths


def _check_finished(folder: Folder) -> None:
    if METADATA in (names := folder.names()):
        return
    if own := [name for name in names if re.fullmatch(r"__\d+\.metadata", name)]:
        raise UnsupportedError(
            f"{folder.describe(own[0])} is from a save with use_collectives=False, which records no whole; "
            "load it with the ranks that saved it, and save it with collectives"
        )
    raise NotFoundError(
        f"{folder.describe(METADATA)} is missing: the save never finished, or a copy left out this hidden file"
    )


def _fields(record: Any) -> dict[Any, Any]:
    if type(record) is not OpaqueObject:
        raise TypeError(f"it has a {type(record).__name__} in place of an object")
    return record.state if type(record.state) is dict else record.fields


def _spans(saved: Any, where: str) -> dict[tuple[str, Shape | None], _ByteRange]:
    spans = {}
    for index, info in saved.items():
        key, found = _fields(index), _fields(info)
        if transforms := found.get("transform_descriptors"):
            raise UnsupportedError(
                f"{where} says that its items went through {str(transforms[0])[:80]}; "
                "load it with torch.distributed.checkpoint and save it with no extension"
            )
        span = _ByteRange(found["relative_path"], found["offset"], found["length"])
        if tuple(map(type, span)) != (str, int, int) or span.start < 0 or span.nbytes < 0:
            raise TypeError("an item has no file, offset or length")
        spans[key["fqn"], None if key.get("offset") is None else checked_shape(key["offset"], where)] = span
    return spans


def _item(key: str, saved: Any, spans: dict[tuple[str, Shape | None], _ByteRange], where: str) -> _SavedItem:
    if type(key) is not str:
        raise TypeError("a key is no string")
    if saved.kind.endswith(".BytesStorageMetadata"):
        return _SavedItem(None, (), [((), (), spans[key, None])])
    fields = _fields(saved)
    properties = fields["properties"].state
    dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
    if type(dtype) is not DTypeName:
        raise UnsupportedError(f"{key[:200]} in {where} has the dtype {str(dtype)[:80]}, which cannot be converted")
    shape, chunks = checked_shape(fields["size"], where), []
    for chunk in map(_fields, fields["chunks"]):
        offset, sizes = checked_shape(chunk["offsets"], where), checked_shape(chunk["sizes"], where)
        if not len(offset) == len(sizes) == len(shape):
            raise TypeError(f"a chunk of {key} has other axes than the whole")
        if count := prod(sizes):
            chunks.append((offset, sizes, span := spans[key, offset]))
            if span.nbytes == count * DTYPES[dtype].itemsize:  # an archive is larger than its elements
                raise UnsupportedError(
                    f"{where} is from a save with SerializationFormat.SAFETENSORS, which torch's FileSystemReader "
                    "cannot read either; save it with the default format"
                )
    return _SavedItem(str(dtype), shape, chunks)


def _paths(saved: Any, items: dict[str, _SavedItem]) -> dict[str, Path] | None:
    """Each key's nested path, if `planner_data` has them. Planners other than the default keep other things there."""
    if not isinstance(saved, dict):
        return None
    paths = {key: path for key, path in saved.items() if key in items and _is_path(path)}
    return paths | {key: (key,) for key in items if key not in paths} if paths else None


def _is_path(path: Any) -> bool:
    return type(path) is tuple and 0 < len(path) <= MAX_DEPTH and all(type(key) in (str, int) for key in path)


def _check_files(folder: Folder, spans: list[_ByteRange]) -> None:
    ends: dict[str, int] = {}
    for file, start, nbytes in spans:
        ends[file] = max(ends.get(file, 0), start + nbytes)
    present = set(folder.names())
    if missing := sorted(file for file in ends if "/" not in file and file not in present):
        others = f", as are {some_of(missing[1:])}" if missing[1:] else ""
        raise NotFoundError(f"{folder.describe(missing[0])} is missing{others}; gather the files of every rank")
    for file, end in ends.items():
        folder.check_holds(file, 0, end)
        if folder.size(file) != end:
            raise CorruptError(
                f"{folder.describe(file)} has {folder.size(file)} bytes and {METADATA} expects {end}, "
                "so it is from another save; gather the files of one"
            )


def _values(folder: Folder, spans: dict[str, _ByteRange]) -> dict[str, Any]:
    """Load the plain values, in windows as they lie together, and cached as a flattened optimizer repeats them."""
    values: dict[str, Any] = {}
    known: dict[bytes, Any] = {}
    window, data = _ByteRange("", 0, 0), b""
    for key, span in sorted(spans.items(), key=lambda item: item[1]):
        if span.nbytes > _WINDOW_BYTES:
            values[key] = _archive(folder, span)
            continue
        if span.file != window.file or span.start + span.nbytes > window.start + window.nbytes:
            window = span._replace(nbytes=min(_WINDOW_BYTES, folder.size(span.file) - span.start))
            data = folder.read(*window)
        archive = data[span.start - window.start : span.start - window.start + span.nbytes]
        values[key] = known[archive] if archive in known else _archive(folder, span)
        if _is_immutable(values[key]):
            known[archive] = values[key]
    return values


def _is_immutable(value: Any) -> bool:
    parts = value if type(value) is tuple else (value,)
    return all(type(part) in (int, float, str, bool, type(None)) for part in parts)


def _archive(folder: Folder, span: _ByteRange) -> Any:
    try:
        return read_torch(folder, *span)
    except CorruptError as error:
        raise CorruptError(
            f"{error} (the item at byte {span.start}; the file may be from another save than {METADATA})"
        ) from None


def _tensor(folder: Folder, key: str, item: _SavedItem) -> Tensor:
    assert item.dtype
    parts = [
        (offset, DeferredTensor(item.dtype, shape, folder.describe(span.file), partial(_archive, folder, span)))
        for offset, shape, span in item.chunks
    ]
    if len(parts) == 1 and parts[0][1].shape == item.shape and not any(parts[0][0]):
        return parts[0][1]
    try:
        return join(item.dtype, item.shape, parts, key[:200])
    except MismatchError as error:
        raise CorruptError(f"{folder.describe(METADATA)} does not describe whole tensors: {error}") from None
