"""Healing: filling the newcomers to a generation from the live replicas, which are called the sources.

All members of the group hold the same boxes, so only local shards move, and nothing runs on a mesh. A newcomer restores
from the sources as from a checkpoint, and `state_transfer` fetches the CPU tensors. GPU tensors take no detour through
main memory: one source packs them into a small buffer on its device and broadcasts that. A collective touches only that
buffer, so no abort can write into a source's state.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import msgspec
import torch
from msgspec.structs import replace
from xxhash import xxh3_128

from waypost.checkpoint.device import checksums
from waypost.checkpoint.engine import Reads
from waypost.checkpoint.torch_compat.quantised import unwrapped
from waypost.checkpoint.torch_compat.tensors import foreach_copy_, local_of
from waypost.elastic.data_parallel.reserve import MemoryReserve
from waypost.elastic.data_parallel.state_transfer import SourceReader, receive_record, send_records, serve
from waypost.elastic.worker.checkpoint_client import CheckpointClient
from waypost.elastic.worker.controller_client import Abort
from waypost.elastic.worker.group import AbortableGroup
from waypost.elastic.worker.serialized_state import PeerReader, Shard, shards_of
from waypost.elastic.worker.tracked import TrackedState, without_repeats
from waypost.errors import MismatchError, some_of
from waypost.universal_format.boxes import Box
from waypost.universal_format.manifest import GROUPS_KEY, Entry, InitialSetup, TensorEntry

DEVICE_CHUNK_BYTES = 64 << 20
_ALIGNMENT = 64


class _Description(msgspec.Struct):
    """All of a worker's state but its tensors' elements."""

    entries: list[Entry]
    values: dict[str, Any]
    boxes: dict[str, tuple[Box, ...]]  # what the worker holds of each tensor
    requires_grad: list[bool]  # by parameter; a program may change this as it goes
    training: list[bool]  # by module, whether it is in training mode
    start: InitialSetup | None  # the run's set-up: only the worker that restored has read it, but any may save it


class _Offer(msgspec.Struct):
    """What a source tells the newcomers. Only the first source gives more than `layout`."""

    layout: str  # a hash of its entries and boxes, by which a newcomer checks that any source can send any part
    description: _Description | None = None
    on_device: list[TensorEntry] = []  # the tensors that go from GPU to GPU, with the shapes of their shards
    digests: dict[str, int] = {}  # their checksums


class KeptState(NamedTuple):
    """A worker's part of the state, with no reference to a module, a mesh or a process group."""

    description: bytes
    shards: dict[str, Shard]


def heal(
    state: dict[str, Any],
    group: AbortableGroup,
    sources: Collection[int],
    checkpoints: CheckpointClient,
    reserve: MemoryReserve | None = None,
) -> int:
    """Collective. Fill the ranks that are not `sources`, and return the bytes that this rank received.

    A newcomer whose heal is cut short is left with a mixture of states, which only another heal or a restore mends.
    The tensors that it lacks get their memory from `reserve`, as far as that has any.
    """
    sources = sorted(sources)
    if not (newcomers := sorted({*range(group.size)} - {*sources})):
        return 0
    assert sources, "a group with no source has nothing to heal from"
    if group.rank in sources:
        _send(state, group, sources, newcomers, checkpoints)
        return 0
    return max(_receive(state, group, sources, newcomers.index(group.rank), checkpoints, reserve), 1)


def keep(state: dict[str, Any], checkpoints: CheckpointClient) -> KeptState:
    """Hold on to this worker's part of `state`. CPU tensors are not copied, so nothing may write to them afterwards."""
    description, shards = _describe(state, checkpoints)
    for shard in shards.values():
        shard.local = shard.local.cpu()
    return KeptState(msgspec.json.encode(description), shards)


def copy_of(state: dict[str, Any], checkpoints: CheckpointClient, limit: int | None) -> KeptState | None:
    """As `keep`, but the state may go on changing. None if the copy would take more than `limit` bytes."""
    description, shards = _describe(state, checkpoints)
    if limit is not None and sum(shard.local.numel() * shard.local.itemsize for shard in shards.values()) > limit:
        return None
    for shard in shards.values():
        shard.local = shard.local.to("cpu", copy=True)
    return KeptState(msgspec.json.encode(description), shards)


def refill(
    state: dict[str, Any], kept: KeptState, checkpoints: CheckpointClient, reserve: MemoryReserve | None = None
) -> None:
    """Fill a state that has the same boxes as the one that was kept. No other worker takes part."""
    description = msgspec.json.decode(kept.description, type=_Description)
    checkpoints.fence()
    reader = PeerReader(description.entries, description.values, kept.shards, description.boxes)
    reader.fill(state, on_new=reserve and reserve.back)
    _adopt(state, description, checkpoints)


def _describe(state: dict[str, Any], checkpoints: CheckpointClient) -> tuple[_Description, dict[str, Shard]]:
    entries, values, shards = shards_of(state)
    boxes, tracked = {name: shard.placement.boxes for name, shard in shards.items()}, TrackedState(state)
    modes = [parameter.requires_grad for parameter in tracked.parameters], [part.training for part in tracked.parts]
    return _Description(entries, values, boxes, *modes, checkpoints.start), shards


def _adopt(state: dict[str, Any], description: _Description, checkpoints: CheckpointClient) -> None:
    """Take over what a restore does not."""
    checkpoints.start, tracked = description.start, TrackedState(state)
    for parameter, trained in zip(tracked.parameters, description.requires_grad, strict=False):
        parameter.requires_grad_(trained)
    for part, training in zip(tracked.parts, description.training, strict=False):
        part.training = training


def _send(
    state: dict[str, Any], group: AbortableGroup, sources: list[int], newcomers: list[int], saver: CheckpointClient
) -> None:
    description, shards = _describe(state, saver)
    offer = _Offer(xxh3_128(msgspec.json.encode((description.entries, description.boxes))).hexdigest())
    on_device, tensors = _device_entries(description.entries, shards), {}
    if group.rank == sources[0]:
        tensors = {entry.name: [shards[entry.name].local] for entry in on_device}
        digests = checksums.digests([tensor for (tensor,) in tensors.values()])
        offer = _Offer(offer.layout, description, on_device, dict(zip(tensors, digests, strict=True)))
    send_records(group, dict.fromkeys(newcomers, offer))
    serve(group, newcomers, shards)
    _finish(group, sources[0], on_device, tensors)


def _receive(
    state: dict[str, Any],
    group: AbortableGroup,
    sources: list[int],
    position: int,
    checkpoints: CheckpointClient,
    reserve: MemoryReserve | None,
) -> int:
    offer, *others = (receive_record(group, source, _Offer) for source in sources)
    if (description := offer.description) is None or any(other.layout != offer.layout for other in others):
        raise MismatchError("the workers' tracked states have different names or shapes; track only what all share")
    # Each newcomer begins with another source.
    turns = sources[position % len(sources) :] + sources[: position % len(sources)]
    reader = SourceReader(description.entries, description.values, description.boxes, group, turns, offer.digests)

    def finish(reads: Reads) -> None:
        reader.release_sources()
        targets: dict[str, list[torch.Tensor]] = {}
        for entry, tensor in reads.tensors() if offer.on_device else ():
            if (name := entry.alias_of or entry.name) in offer.digests:
                targets.setdefault(name, []).append(unwrapped(local_of(tensor)))
        _finish(group, sources[0], offer.on_device, targets)
        _check_arrived(offer.digests, targets)

    checkpoints.fence()
    reader.fill(state, on_new=reserve and reserve.back, after_read=finish)
    _adopt(state, description, checkpoints)
    return reader.bytes_received + sum(entry.nbytes for entry in offer.on_device)


class _Rows(NamedTuple):
    """Whole rows of a tensor, and where they lie in the buffer."""

    name: str
    rows: slice
    start: int
    stop: int


def _device_entries(entries: Sequence[Entry], shards: Mapping[str, Shard]) -> list[TensorEntry]:
    """The entries that go from GPU to GPU, each with the shape of its shard."""
    stored = [entry for entry in entries if isinstance(entry, TensorEntry)]
    # An optimizer's options never do, since a restore needs their values before it knows where anything goes.
    options = {entry.alias_of or entry.name for entry in stored if GROUPS_KEY in entry.path}
    held = ((entry, shards[entry.name].local) for entry in stored if entry.name in shards and entry.name not in options)
    return [replace(entry, shape=tuple(local.shape)) for entry, local in held if local.is_cuda and local.numel()]


def _finish(
    group: AbortableGroup, root: int, on_device: Sequence[TensorEntry], tensors: Mapping[str, Sequence[torch.Tensor]]
) -> None:
    """Collective. Move the GPU tensors, which are read on the root and filled on any other rank that gives them."""
    if on_device:
        _broadcast_tensors(group, root, on_device, tensors)
    # Passing this shows that no rank has aborted: none has been given garbage, and no source has gone on training
    # while its memory was still being sent.
    group.barrier()


def _broadcast_tensors(
    group: AbortableGroup, root: int, entries: Sequence[TensorEntry], tensors: Mapping[str, Sequence[torch.Tensor]]
) -> None:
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
