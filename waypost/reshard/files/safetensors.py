"""safetensors files, read lazily and laid out for writing."""

from collections.abc import Mapping
from typing import Any

import msgspec

from waypost.errors import CorruptError, UnsupportedError, some_of
from waypost.reshard.files.file_tensors import FileRange, StridedTensor
from waypost.reshard.files.folder import Folder
from waypost.reshard.files.output import Segment, TensorSegment
from waypost.reshard.model.contents import Contents
from waypost.reshard.model.tensors import Tensor
from waypost.universal_format.checksums import refuse_lfs_pointer
from waypost.universal_format.manifest import DTYPES
from waypost.universal_format.rank_files import MAX_HEADER_BYTES, METADATA_KEY, HeaderEntry, encode_header

_NEWER_LABELS = {"float8_e4m3fnuz": "F8_E4M3FNUZ", "float8_e5m2fnuz": "F8_E5M2FNUZ", "float8_e8m0fnu": "F8_E8M0"}
_PACKED, _PACKED_LABEL = "float4_e2m1fn_x2", "F4"
_LABELS = {name: dtype.label for name, dtype in DTYPES.items() if dtype.labels_per_item == 1} | _NEWER_LABELS
_LABELS[_PACKED] = _PACKED_LABEL
_DTYPES = {label: name for name, label in _LABELS.items()}
_PLACE = msgspec.json.Decoder(HeaderEntry)


def is_safetensors(head: bytes) -> bool:
    return head[8:9] == b"{" and int.from_bytes(head[:8], "little") <= MAX_HEADER_BYTES


def read_safetensors(folder: Folder, file: str) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The file's lazy tensors by name, and its metadata."""
    where = folder.describe(file)
    head = folder.read(file, 0, max(min(folder.size(file), 64), 9))
    refuse_lfs_pointer(head, where)
    if not is_safetensors(head):
        raise CorruptError(f"{where} is not a safetensors file")
    start = 8 + int.from_bytes(head[:8], "little")
    try:
        # Entries are decoded one by one, since all at once would take more memory than the tensors do.
        header = msgspec.json.decode(folder.read(file, 8, start - 8), type=dict[str, msgspec.Raw])
        metadata = msgspec.convert(msgspec.json.decode(header.pop(METADATA_KEY, b"null")) or {}, dict[str, str])
        tensors, places = _tensors_in(folder, file, start, header)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise CorruptError(f"{where} is malformed: {str(error)[:200]}") from None
    end = 0
    for first, stop, name in sorted(places):
        if first != end:
            raise CorruptError(f"{where} is malformed: the bytes of {name[:200]!r} do not fit its shape or neighbours")
        end = stop
    folder.check_holds(file, start, end)
    if start + end != folder.size(file):
        raise CorruptError(f"{where} is damaged: it has {folder.size(file)} bytes and should have {start + end}")
    return tensors, metadata


def _tensors_in(
    folder: Folder, file: str, start: int, header: Mapping[str, msgspec.Raw]
) -> tuple[dict[str, Tensor], list[tuple[int, int, str]]]:
    """The tensors, and where each lies after `start`. The caller checks that they fill the file."""
    where, places = folder.describe(file), []
    tensors: dict[str, Tensor] = {}
    # The tensors share one range, but for those that do not begin at a multiple of their item size.
    data = FileRange(folder, file, start, max(folder.size(file) - start, 0))
    for name, entry in header.items():
        place = _PLACE.decode(entry)
        (first, stop), shape = place.data_offsets, place.shape
        if (dtype := _DTYPES.get(place.dtype)) is None:
            raise UnsupportedError(f"{name[:200]} in {where} has the dtype {place.dtype[:20]!r}, which torch lacks")
        if dtype == _PACKED and shape:  # the header counts 4-bit values, and torch counts pairs
            if shape[-1] % 2:
                raise UnsupportedError(f"{name[:200]!r} in {where} has half a byte in a row")
            shape = [*shape[:-1], shape[-1] // 2]
        offset, is_unaligned = divmod(first, DTYPES[dtype].itemsize)
        if is_unaligned or stop > data.nbytes:
            tensors[name] = tensor = StridedTensor(FileRange(folder, file, start + first, stop - first), dtype, shape)
        else:
            tensors[name] = tensor = StridedTensor(data, dtype, shape, offset)
        if tensor.nbytes != stop - first:
            raise CorruptError(f"{where} is malformed: the bytes of {name[:200]!r} do not fit its shape or neighbours")
        places.append((first, stop, name))
    return tensors, places


def keep_metadata(contents: Contents, metadata: Mapping[str, str]) -> None:
    """Add what one header says of the model. The keys that describe only the file's own layout are not kept."""
    own = {key: text for key, text in metadata.items() if key != "waypost" and not key.startswith("DCP_")}
    if own.get("format") == "pt":
        del own["format"]
    if differing := [key for key, text in own.items() if contents.metadata.setdefault(key, text) != text]:
        contents.leave_behind(f"the header's {some_of(differing)}", "the files disagree, and the first one's is kept")


def take_metadata(contents: Contents) -> dict[str, str]:
    """The metadata for a header that is being written. What no writer takes is stored apart, or left behind."""
    metadata, contents.metadata = contents.metadata, {}
    return metadata


def safetensors_segments(tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None) -> list[Segment]:
    places: dict[str, Any] = dict.fromkeys(tensors)
    # The format allows no gaps, so only putting the widest dtypes first keeps every tensor aligned.
    order, end = sorted(tensors, key=lambda name: -tensors[name].itemsize), 0
    for name in order:
        tensor = tensors[name]
        shape: Any = tensor.shape
        if tensor.dtype not in _LABELS or name == METADATA_KEY or (tensor.dtype == _PACKED and not shape):
            raise UnsupportedError(f"safetensors cannot hold {name} ({tensor}); convert to zarr, sharded or torch")
        if tensor.dtype == _PACKED:
            shape = [*shape[:-1], 2 * shape[-1]]
        places[name] = HeaderEntry(_LABELS[tensor.dtype], shape, (end, end := end + tensor.nbytes))
    try:
        header = encode_header(places, metadata)
    except UnicodeEncodeError as error:
        raise UnsupportedError(f"safetensors cannot hold {error.object[:200]!r}, which is no valid text") from None
    if len(header) - 8 > MAX_HEADER_BYTES:
        raise UnsupportedError(f"a safetensors header holds at most {MAX_HEADER_BYTES} bytes; convert to zarr")
    return [header, *(TensorSegment(tensors[name]) for name in order)]
