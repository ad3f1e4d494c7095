"""The Zarr v3 hierarchy as other tools see it: where each array lies, and the zarr.json of each node."""

import posixpath
import re
from collections.abc import Container, Mapping
from hashlib import sha256
from typing import Any

import msgspec

from waypost.universal_format.boxes import Shape
from waypost.universal_format.dtypes import DTYPES
from waypost.universal_format.manifest import MANIFEST_FILE, SIDE_FOLDER, UNFINISHED_FILE, WORK_FOLDER, TensorEntry
from waypost.universal_format.rank_index import index_file

NODE_FILE = "zarr.json"

_MAX_SEGMENT_BYTES = 255
# Leaves room for a root and a chunk's name in an object store's 1,024.
_MAX_FOLDER_BYTES = 640
# No escaped name holds this, since it is not UTF-8.
_HASHED_FOLDER = "%FF"
# zarr-python takes a backslash for a slash, and tensorstore keeps the suffix for its lock files.
_NEEDS_ESCAPE = re.compile(r"%(?=[0-9A-Fa-f]{2})|[\x00-\x1f\\/]|\A\.(?=\.*\Z)|\A_(?=_)|\.(?=__lock\Z)")
_RESERVED_NAMES = (MANIFEST_FILE, index_file(0), UNFINISHED_FILE, WORK_FOLDER, SIDE_FOLDER)
_NATIVE = re.compile(r"bool|u?int\d+|float(16|32|64)|complex(64|128)")


def array_folder(name: str, tensors: Container[str]) -> str:
    """The folder of a tensor's array: its percent-escaped name, or its hash if the name is empty or too long."""
    segments, start = [], 0
    for at in (found.start() for found in re.finditer("/", name)):
        # Any other slash would leave a segment empty, or put an array inside an array.
        if start < at < len(name) - 1 and name[:at] not in tensors:
            segments.append(_escaped(name[start:at], top=not start))
            start = at + 1
    segments.append(_escaped(name[start:], top=not start))
    folder = "/".join(segments)
    return folder if is_valid_folder(folder) else f"{_HASHED_FOLDER}/{sha256(name.encode()).hexdigest()}"


def _escaped(segment: str, top: bool) -> str:
    if segment == NODE_FILE or (top and segment in _RESERVED_NAMES):
        return segment.replace(".", "%2E")
    return _NEEDS_ESCAPE.sub(lambda found: f"%{ord(found[0]):02X}", segment)


def is_valid_folder(folder: str) -> bool:
    """Whether `folder` stays inside the checkpoint, and is a name that every store accepts."""
    data = folder.encode()
    fit = (segment.strip(b".") and len(segment) <= _MAX_SEGMENT_BYTES for segment in data.split(b"/"))
    return len(data) <= _MAX_FOLDER_BYTES and b"\0" not in data and all(fit)


def node_path(folder: str) -> str:
    return posixpath.join(folder, NODE_FILE)


def array_node(entry: TensorEntry, chunk_shape: Shape) -> dict[str, Any]:
    # One array of a type that zarr-python lacks would keep it from listing the whole group.
    stored = entry.dtype if _NATIVE.fullmatch(entry.dtype) else f"uint{8 * DTYPES[entry.dtype].itemsize}"
    tie = {} if entry.alias_of is None else {"alias_of": entry.alias_of}
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": entry.shape,
        "data_type": stored,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk_shape}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "fill_value": False if stored == "bool" else [0, 0] if stored.startswith("complex") else 0,
        "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}],
        "attributes": {"name": entry.name, "dtype": entry.dtype, **tie},
    }


def encode_nodes(arrays: Mapping[str, dict[str, Any]], step: int | None) -> dict[str, bytes]:
    """By folder, the zarr.json of these arrays, of the groups above them, and lastly of the root, which repeats all."""
    group = {"zarr_format": 3, "node_type": "group", "attributes": {}}
    nodes = {folder[: found.start()]: group for folder in arrays for found in re.finditer("/", folder)} | {**arrays}
    # zarr-python loses siblings that are not listed together.
    nodes = {folder: nodes[folder] for folder in sorted(nodes, key=lambda folder: folder.split("/"))}
    inline = {"kind": "inline", "must_understand": False, "metadata": nodes}
    root = group | {"attributes": {"step": step}, "consolidated_metadata": inline}
    return {folder: msgspec.json.encode(node) for folder, node in (nodes | {"": root}).items()}
