"""Filling newcomers from live replicas, and telling whether replicas agree.

Each replica sends a part of what is in main memory. `device_healing` has the rest.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
import torch
from xxhash import xxh3_128

from waypost.checkpoint.device import checksums
from waypost.elastic.worker import device_healing
from waypost.elastic.worker.checkpoint_client import Writer
from waypost.elastic.worker.group import Group
from waypost.elastic.worker.serialized_state import Apart, bytes_of, fill_state, laid_out, places_of
from waypost.elastic.worker.tracked import Tracked
from waypost.errors import MismatchError
from waypost.universal_format.checksums import MAX_RECORD_BYTES
from waypost.universal_format.manifest import Entry, Start, TensorEntry

CHUNK_BYTES = 8 << 20
_SIZE_TAG, _OUTLINE_TAG, _FIRST_CHUNK_TAG = 1, 2, 16


class _Outline(msgspec.Struct):
    entries: list[Entry]
    values: dict[str, Any]
    # Whether each parameter is being trained, which a program may change as it goes.
    requires_grad: list[bool]
    # And whether each module is in training mode.
    training: list[bool]
    # Only the worker that restored has read this, and any worker may come to save it.
    start: Start | None
    # By name, the checksums of the tensors that come from device to device, and not in the stream.
    on_device: dict[str, int]


def heal(state: dict[str, Any], group: Group, sources: Sequence[int], writer: Writer) -> int:
    """Collective. Returns the bytes that this rank was filled with."""
    newcomers = sorted({*range(group.size)} - {*sources})
    if not newcomers:
        return 0
    if group.rank in sources:
        _send(state, writer.start, group, sources, newcomers)
        return 0
    outline, data = _receive(group, sources, newcomers.index(group.rank))
    writer.fence()
    writer.start = outline.start
    on_device = _named(outline.entries, outline.on_device)

    def fill_on_device(tensors: dict[str, list[torch.Tensor]]) -> None:
        device_healing.broadcast(group, sources[0], on_device, tensors)
        device_healing.check_arrived(outline.on_device, tensors)

    apart = Apart(outline.on_device, fill_on_device) if on_device else None
    fill_state(state, outline.entries, outline.values, data, apart=apart)
    tracked = Tracked(state)
    for parameter, trained in zip(tracked.parameters, outline.requires_grad, strict=False):
        parameter.requires_grad_(trained)
    for part, training in zip(tracked.parts, outline.training, strict=False):
        part.training = training
    return max(len(data) + sum(entry.nbytes for entry in on_device), 1)


def digest_of(tracked: Tracked) -> str:
    """Of the parameters and the optimizers' tensors. Buffers and counters may differ by rank, and do no harm."""
    tensors: list[torch.Tensor] = [*tracked.parameters]
    for optimizer in tracked.optimizers:
        for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
            slots = sorted(optimizer.state.get(parameter, {}).items(), key=lambda item: str(item[0]))
            tensors += [slot for _, slot in slots if isinstance(slot, torch.Tensor)]
    digest = xxh3_128()
    on_device = []
    for tensor in {id(tensor): tensor for tensor in tensors}.values():
        if tensor.is_cuda:
            on_device.append(tensor.detach().to_dense())
        else:
            digest.update(bytes_of(tensor))
    digest.update(np.array(checksums.digests(on_device), np.uint64).tobytes())
    return digest.hexdigest()


def _named(entries: list[Entry], names: Collection[str]) -> list[TensorEntry]:
    return [entry for entry in entries if isinstance(entry, TensorEntry) and entry.name in names]


def _chunks(size: int, sources: Sequence[int], newcomer: int) -> list[tuple[int, int, int]]:
    """Each chunk's start, stop and sender. Even a small state comes from all the sources."""
    step = min(CHUNK_BYTES, max(-(-size // len(sources)), 1 << 12))
    starts = enumerate(range(0, size, step), newcomer)
    return [(start, min(start + step, size), sources[turn % len(sources)]) for turn, start in starts]


def _send(
    state: dict[str, Any], set_up: Start | None, group: Group, sources: Sequence[int], newcomers: Sequence[int]
) -> None:
    entries, values, placed, _ = laid_out(state)
    held = {entry.name: tensor for (entry, _), (_, tensor) in zip(places_of(entries)[0], placed, strict=True)}
    on_device, is_first = device_healing.on_device(entries, held), group.rank == sources[0]
    digests = dict(zip(on_device, checksums.digests([*on_device.values()]), strict=True)) if is_first else {}
    # All send their outline's size, by which a newcomer sees that they lay the stream out alike.
    layout = xxh3_128(msgspec.json.encode(entries)).intdigest() >> 65
    tracked = Tracked(state)
    modes = [parameter.requires_grad for parameter in tracked.parameters], [part.training for part in tracked.parts]
    encoded = msgspec.json.encode(_Outline(entries, values, *modes, set_up, digests))
    outline = torch.frombuffer(bytearray(encoded), dtype=torch.uint8)
    header = torch.tensor([len(outline), layout], device="cpu")
    works = [group.send(header, peer, _SIZE_TAG) for peer in newcomers]
    works += [group.send(outline, peer, _OUTLINE_TAG) for peer in newcomers if is_first]
    group.finish(works)
    places, size = places_of(entries, on_device)
    _send_stream([(start, held[entry.name]) for entry, start in places], size, group, sources, newcomers)
    if on_device:
        tensors = {name: [tensor] for name, tensor in on_device.items()} if is_first else {}
        device_healing.broadcast(group, sources[0], _named(entries, on_device), tensors)


def _send_stream(
    tensors: list[tuple[int, torch.Tensor]], size: int, group: Group, sources: Sequence[int], newcomers: Sequence[int]
) -> None:
    jobs = sorted(
        (number, start, stop, peer)
        for position, peer in enumerate(newcomers)
        for number, (start, stop, sender) in enumerate(_chunks(size, sources, position))
        if sender == group.rank
    )
    stream = _Stream(tensors)
    works = []
    for number, start, stop, peer in jobs:
        works.append(group.send(stream.read(start, stop), peer, _FIRST_CHUNK_TAG + number))
        if len(works) > 4:
            group.finish([works.pop(0)])
    group.finish(works)


class _Stream:
    """It is read from start to end, so a tensor that is on a device is fetched once."""

    def __init__(self, tensors: list[tuple[int, torch.Tensor]]) -> None:
        self._left = tensors[::-1]
        self._open: list[tuple[int, memoryview]] = []

    def read(self, start: int, stop: int) -> torch.Tensor:
        self._open = [(at, data) for at, data in self._open if at + len(data) > start]
        self._open += self._begun_before(start, stop)
        chunk = np.zeros(stop - start, np.uint8)
        for at, data in self._open:
            first, last = max(start, at), min(stop, at + len(data))
            if first < last:
                chunk[first - start : last - start] = np.frombuffer(data, np.uint8, last - first, first - at)
        return torch.from_numpy(chunk)

    def _begun_before(self, start: int, stop: int) -> Iterator[tuple[int, memoryview]]:
        while self._left and self._left[-1][0] < stop:
            at, tensor = self._left.pop()
            if at + tensor.nbytes > start:
                yield at, bytes_of(tensor)


def _receive(group: Group, sources: Sequence[int], position: int) -> tuple[_Outline, Any]:
    headers = [torch.zeros(2, dtype=torch.int64, device="cpu") for _ in sources]
    group.finish([group.receive(header, peer, _SIZE_TAG) for header, peer in zip(headers, sources, strict=True)])
    if len({int(header[1]) for header in headers}) > 1 or not 0 < int(headers[0][0]) <= MAX_RECORD_BYTES:
        raise MismatchError("the workers' tracked states have different names or shapes; track only what all share")
    encoded = np.empty(int(headers[0][0]), np.uint8)
    group.finish([group.receive(torch.from_numpy(encoded), sources[0], _OUTLINE_TAG)])
    outline = msgspec.json.decode(encoded.data, type=_Outline)
    data = np.empty(places_of(outline.entries, outline.on_device)[1], np.uint8)
    chunks = enumerate(_chunks(len(data), sources, position), _FIRST_CHUNK_TAG)
    group.finish([group.receive(torch.from_numpy(data[start:stop]), peer, tag) for tag, (start, stop, peer) in chunks])
    return outline, data
