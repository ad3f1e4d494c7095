"""Healing: filling the newcomers to a generation from the live replicas, which are called the sources.

Each source sends a part of the CPU tensors, as chunks of one byte stream. GPU tensors take no detour through main
memory: one source packs them into a small buffer on its device and broadcasts that. A collective touches only that
buffer, so no abort can write into a source's state.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from xxhash import xxh3_128

from waypost.checkpoint.device import checksums
from waypost.checkpoint.engine import Reads
from waypost.checkpoint.torch_compat.tensors import foreach_copy_
from waypost.elastic.worker.checkpoint_client import CheckpointClient
from waypost.elastic.worker.controller_client import Abort
from waypost.elastic.worker.group import AbortableGroup
from waypost.elastic.worker.serialized_state import bytes_of, describe, fill_state, stream_offsets
from waypost.elastic.worker.tracked import TrackedState, without_repeats
from waypost.errors import MismatchError, some_of
from waypost.universal_format.checksums import MAX_RECORD_BYTES
from waypost.universal_format.manifest import GROUPS_KEY, Entry, InitialSetup, TensorEntry

CHUNK_BYTES = 8 << 20
_SIZE_TAG, _METADATA_TAG, _FIRST_CHUNK_TAG = 1, 2, 16
DEVICE_CHUNK_BYTES = 64 << 20
_ALIGNMENT = 64


class _HealMetadata(msgspec.Struct):
    entries: list[Entry]
    values: dict[str, Any]
    requires_grad: list[bool]  # by parameter; a program may change this as it goes
    training: list[bool]  # by module, whether it is in training mode
    start: InitialSetup | None  # the run's set-up: only the worker that restored has read it, but any may save it
    on_device: dict[str, int]  # by name, the checksums of the tensors that go from GPU to GPU, outside the stream


def heal(state: dict[str, Any], group: AbortableGroup, sources: range, checkpoints: CheckpointClient) -> int:
    """Collective. Fill the ranks that come after the `sources`, and return the bytes that this rank received."""
    if not (newcomers := range(sources.stop, group.size)):
        return 0
    if group.rank in sources:
        _send(state, checkpoints.start, group, sources, newcomers)
        return 0
    metadata, data = _receive(group, sources, newcomers.index(group.rank))
    checkpoints.fence()
    checkpoints.start = metadata.start
    on_device, digests = _entries_named(metadata.entries, metadata.on_device), metadata.on_device

    def fill_on_device(reads: Reads) -> None:
        if on_device:
            targets: dict[str, list[torch.Tensor]] = {}
            for entry, tensor in reads.tensors():
                if (name := entry.alias_of or entry.name) in digests:
                    targets.setdefault(name, []).append(tensor)
            _broadcast_tensors(group, sources[0], on_device, targets)
            _check_arrived(digests, targets)

    fill_state(state, metadata.entries, metadata.values, data, out_of_band=digests, after_read=fill_on_device)
    tracked = TrackedState(state)
    for parameter, trained in zip(tracked.parameters, metadata.requires_grad, strict=False):
        parameter.requires_grad_(trained)
    for part, training in zip(tracked.parts, metadata.training, strict=False):
        part.training = training
    return max(len(data) + sum(entry.nbytes for entry in on_device), 1)


def _entries_named(entries: list[Entry], names: Collection[str]) -> list[TensorEntry]:
    return [entry for entry in entries if isinstance(entry, TensorEntry) and entry.name in names]


def _chunks(size: int, sources: Sequence[int], newcomer: int) -> list[tuple[int, int, int]]:
    """Each chunk's start, stop and sender. Even a small state comes from all the sources."""
    step = min(CHUNK_BYTES, max(-(-size // len(sources)), 1 << 12))
    starts = enumerate(range(0, size, step), newcomer)
    return [(start, min(start + step, size), sources[turn % len(sources)]) for turn, start in starts]


def _send(
    state: dict[str, Any], setup: InitialSetup | None, group: AbortableGroup, sources: range, newcomers: range
) -> None:
    entries, values, held = describe(state)
    on_device, is_first = _device_tensors(entries, held), group.rank == sources[0]
    digests = dict(zip(on_device, checksums.digests([*on_device.values()]), strict=True)) if is_first else {}
    # Every source sends a hash of its entries, by which a newcomer checks that they all lay the stream out alike.
    layout = xxh3_128(msgspec.json.encode(entries)).intdigest() >> 65
    tracked = TrackedState(state)
    modes = [parameter.requires_grad for parameter in tracked.parameters], [part.training for part in tracked.parts]
    encoded = msgspec.json.encode(_HealMetadata(entries, values, *modes, setup, digests))
    metadata = torch.frombuffer(bytearray(encoded), dtype=torch.uint8)
    header = torch.tensor([len(metadata), layout], device="cpu")
    works = [group.send(header, peer, _SIZE_TAG) for peer in newcomers]
    works += [group.send(metadata, peer, _METADATA_TAG) for peer in newcomers if is_first]
    group.finish(works)
    offsets, size = stream_offsets(entries, on_device)
    jobs = sorted(
        (number, start, stop, peer)
        for position, peer in enumerate(newcomers)
        for number, (start, stop, sender) in enumerate(_chunks(size, sources, position))
        if sender == group.rank
    )
    stream, works = _ByteStream([(start, held[entry.name]) for entry, start in offsets]), []
    for number, start, stop, peer in jobs:
        works.append(group.send(stream.read(start, stop), peer, _FIRST_CHUNK_TAG + number))
        if len(works) > 4:
            group.finish([works.pop(0)])
    group.finish(works)
    if on_device:
        tensors = {name: [tensor] for name, tensor in on_device.items()} if is_first else {}
        _broadcast_tensors(group, sources[0], _entries_named(entries, on_device), tensors)


class _ByteStream:
    """The tensors as one stream. It is read from start to end, so a tensor that is on a device is fetched once."""

    def __init__(self, tensors: list[tuple[int, torch.Tensor]]) -> None:
        self._left = tensors[::-1]
        self._open: list[tuple[int, memoryview]] = []

    def read(self, start: int, stop: int) -> torch.Tensor:
        self._open = [(at, data) for at, data in self._open if at + len(data) > start]
        while self._left and self._left[-1][0] < stop:
            at, tensor = self._left.pop()
            if at + tensor.nbytes > start:
                self._open.append((at, bytes_of(tensor)))
        chunk = np.zeros(stop - start, np.uint8)
        for at, data in self._open:
            first, last = max(start, at), min(stop, at + len(data))
            if first < last:
                chunk[first - start : last - start] = np.frombuffer(data, np.uint8, last - first, first - at)
        return torch.from_numpy(chunk)


def _receive(group: AbortableGroup, sources: Sequence[int], position: int) -> tuple[_HealMetadata, Any]:
    headers = [torch.zeros(2, dtype=torch.int64, device="cpu") for _ in sources]
    group.finish([group.receive(header, peer, _SIZE_TAG) for header, peer in zip(headers, sources, strict=True)])
    if len({int(header[1]) for header in headers}) > 1 or not 0 < int(headers[0][0]) <= MAX_RECORD_BYTES:
        raise MismatchError("the workers' tracked states have different names or shapes; track only what all share")
    encoded = np.empty(int(headers[0][0]), np.uint8)
    group.finish([group.receive(torch.from_numpy(encoded), sources[0], _METADATA_TAG)])
    metadata = msgspec.json.decode(encoded.data, type=_HealMetadata)
    data = np.empty(stream_offsets(metadata.entries, metadata.on_device)[1], np.uint8)
    chunks = enumerate(_chunks(len(data), sources, position), _FIRST_CHUNK_TAG)
    group.finish([group.receive(torch.from_numpy(data[start:stop]), peer, tag) for tag, (start, stop, peer) in chunks])
    return metadata, data


class _Rows(NamedTuple):
    """Whole rows of a tensor, and where they lie in the buffer."""

    name: str
    rows: slice
    start: int
    stop: int


def _device_tensors(entries: Sequence[Entry], held: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The `held` tensors that go from GPU to GPU."""
    # An optimizer's options never do, since a restore needs their values before it knows where anything goes.
    options = {e.alias_of or e.name for e in entries if isinstance(e, TensorEntry) and GROUPS_KEY in e.path}
    return {
        name: tensor
        for name, tensor in held.items()
        if tensor.is_cuda and tensor.layout is torch.strided and tensor.numel() and name not in options
    }


def _broadcast_tensors(
    group: AbortableGroup, root: int, entries: Sequence[TensorEntry], tensors: Mapping[str, Sequence[torch.Tensor]]
) -> None:
    """Collective. `tensors` are read on the root and filled on any other rank, which may give none."""
    # Wait until every newcomer has checked that its state fits.
    group.barrier()
    device_chunks = list(_device_chunks(entries))
    buffer = torch.empty(max(pieces[-1].stop for pieces in device_chunks), dtype=torch.uint8, device=group.device)
    for pieces in device_chunks:
        pairs = [_pair(tensor, piece, buffer) for piece in pieces for tensor in tensors.get(piece.name, ())]
        if group.rank == root:
            _copy([(packed, own) for own, packed in pairs])
        group.finish([group.broadcast(buffer[: pieces[-1].stop], root)])
        if group.rank != root:
            _copy([without_repeats(own, packed) for own, packed in pairs])
    # Passing this shows that no rank has aborted, so none has been given garbage.
    group.barrier()


def _check_arrived(digests: Mapping[str, int], tensors: Mapping[str, Sequence[torch.Tensor]]) -> None:
    """Compare with the source's `digests`. A name with no tensor here is tied to another, which has its values."""
    named = [(name, tensor) for name, group in tensors.items() for tensor in group]
    found = checksums.digests([tensor for _, tensor in named])
    wrong = [name for (name, _), digest in zip(named, found, strict=True) if digest != digests[name]]
    present = {*found}
    if wrong := wrong + [name for name, digest in digests.items() if digest not in present and name not in tensors]:
        raise Abort(f"after healing, {some_of(wrong)} differ from the source's")


def _device_chunks(entries: Sequence[TensorEntry]) -> Iterator[list[_Rows]]:
    pieces: list[_Rows] = []
    for entry in entries:
        rows = prod(entry.shape[:1])
        row_bytes = entry.nbytes // rows
        for first in range(0, rows, step := max(DEVICE_CHUNK_BYTES // row_bytes, 1)):
            nbytes = min(step, rows - first) * row_bytes
            start = pieces[-1].stop + -pieces[-1].stop % _ALIGNMENT if pieces else 0
            if pieces and start + nbytes > DEVICE_CHUNK_BYTES:
                yield pieces
                pieces, start = [], 0
            pieces.append(_Rows(entry.name, slice(first, first + step), start, start + nbytes))
    yield pieces


def _pair(tensor: torch.Tensor, piece: _Rows, buffer: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The rows as a view of the tensor, and as a view of the buffer."""
    own = tensor.detach()[piece.rows] if tensor.ndim else tensor.detach()
    return own, buffer[piece.start : piece.stop].view(own.dtype).view(own.shape)


def _copy(pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
    with torch.inference_mode():
        foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])
