"""Copying frozen tensors into a slot, and hashing what must be compared with other ranks."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import zip_longest

import torch
from xxhash import xxh3_64

from waypost.checkpoint.device import checksums, streams
from waypost.checkpoint.save.slots.slot import PINNED_BYTES, Slot
from waypost.checkpoint.save.tensors.freeze import FrozenTensors
from waypost.checkpoint.save.tensors.guard import BUFFER_BYTES, BufferLoad
from waypost.checkpoint.save.tensors.write_plan import PIECE_BYTES, Index, ReplicaProbe, SlotPiece, WritePlan
from waypost.checkpoint.state.placement import memory_of
from waypost.checkpoint.torch_compat.tensors import copyable, foreach_copy_
from waypost.errors import TornError, WaypostError, some_of
from waypost.runtime.deadlines import blocking_call
from waypost.universal_format.boxes import Box
from waypost.universal_format.manifest import name_of
from waypost.universal_format.planner import split_by_span

# Clones of replicas, each with the key of its digest.
Replicas = deque[tuple[str, torch.Tensor]]

_side_streams = streams.SideStreams()


class Watermark:
    """How many leading bytes of a slot are final. The writers read the slot up to there while it is being filled."""

    def __init__(self) -> None:
        self._level = 0
        self._failure: WaypostError | None = None
        self._changed = threading.Condition()

    def raise_to(self, level: int) -> None:
        with self._changed:
            self._level = level
            self._changed.notify_all()

    def fail(self, error: WaypostError) -> None:
        with self._changed:
            self._failure = error
            self._changed.notify_all()

    def wait_for(self, level: int) -> None:
        """Staging has a deadline of its own, and always ends by raising the level or failing."""
        if self._level < level:
            with self._changed:
                self._changed.wait_for(lambda: self._level >= level or self._failure is not None)
                if self._failure is not None:
                    raise self._failure


@dataclass
class _CopyBatch:
    """Pieces that are copied by one call, because each call must win the GIL back from the trainer."""

    is_awaited: bool
    pieces: list[SlotPiece] = field(default_factory=list)
    targets: list[torch.Tensor] = field(default_factory=list)
    # A guarded piece's place in the load. The others are copied straight from their tensor.
    sources: list[torch.Tensor | None] = field(default_factory=list)
    load: BufferLoad | None = None
    nbytes: int = 0
    # The slot is final up to here once this batch and all before it have arrived.
    level: int = 0


def stage(frozen: FrozenTensors, plan: WritePlan, slot: Slot, watermark: Watermark) -> None:
    """Copy the tensors into the slot. Raises TornError if it then does not have the values of the call."""
    slot.memory[: len(plan.data_file.header)] = plan.data_file.header
    with guarded(frozen):
        if frozen.events:
            with blocking_call("pinning staging memory"):
                slot.buffer.pin(next(iter(frozen.events)))
        _copy(frozen, _slot_batches(frozen, plan, slot), watermark, frozen.unblocked.set)
    watermark.raise_to(plan.nbytes)


@contextmanager
def guarded(frozen: FrozenTensors) -> Iterator[None]:
    """The block copies frozen tensors. At its end, raise TornError if a copy did not have the values of the call."""
    with torch.no_grad(), _side_streams.after(frozen.events):
        try:
            yield
            with blocking_call("checking the copy from the device"):
                torn = {id(tensor) for guard in frozen.guards.values() for tensor in guard.torn()}
        except RuntimeError:
            if not (torn := {id(tensor) for guard in frozen.guards.values() for tensor in guard.freed()}):
                raise
            with blocking_call("copying tensors to staging memory"):
                streams.wait(streams.record_events(frozen.events))
    if torn:
        names = some_of((name_of(leaf.path) for leaf in frozen.leaves if id(leaf.tensor) in torn), 3)
        raise TornError(
            f"{names} was written outside optimizer.step() while it was being saved, so this checkpoint is dropped and "
            "later ones wait for their copy; call fence() before such a write"
        )


def copy_pieces(frozen: FrozenTensors, pieces: Sequence[SlotPiece], target: torch.Tensor) -> None:
    """Within `guarded`: copy to the bytes of `target`, and wait until they have arrived."""
    _copy(frozen, _batches(frozen, pieces, target), Watermark(), lambda: None)


def _copy(frozen: FrozenTensors, batches: list[_CopyBatch], watermark: Watermark, unblock: Callable[[], None]) -> None:
    queued: deque[tuple[streams.StreamEvents, int]] = deque()
    for batch, following in zip_longest(batches, batches[1:]):
        if not batch.is_awaited:
            unblock()
        with blocking_call("copying tensors to staging memory"):
            _queue(frozen, batch)
            queued.append((streams.record_events(frozen.events), batch.level))
            # Leave the device a batch to copy while this thread waits for the GIL.
            runs_ahead = bool(frozen.events) and following is not None and following.is_awaited == batch.is_awaited
            while len(queued) > runs_ahead:
                events, level = queued.popleft()
                streams.wait(events)
                watermark.raise_to(level)
    unblock()


def _slot_batches(frozen: FrozenTensors, plan: WritePlan, slot: Slot) -> list[_CopyBatch]:
    """What the caller waits for comes first. The slot caches the batches while the tensors are frozen the same way."""
    key = _batching_key(frozen) if frozen.events or frozen.blocked_by else None
    if slot.batches[0] == (plan, key):
        return slot.batches[1]
    pieces = sorted(plan.pieces, key=lambda piece: not frozen.is_awaited(piece.leaf)) if key else plan.pieces
    batches, level = _batches(frozen, pieces, slot.tensor), plan.nbytes
    for batch in reversed(batches):
        batch.level, level = level, min(level, batch.pieces[0].start)
    slot.batches = ((plan, key), batches)
    return batches


def _batches(frozen: FrozenTensors, pieces: Sequence[SlotPiece], target: torch.Tensor) -> list[_CopyBatch]:
    batches: list[_CopyBatch] = []
    for piece in pieces:
        if not batches or not _add(frozen, batches[-1], piece, target):
            batches.append(_CopyBatch(frozen.is_awaited(piece.leaf)))
            is_added = _add(frozen, batches[-1], piece, target)
            assert is_added, "an empty batch has room for any piece"
    return batches


def _batching_key(frozen: FrozenTensors) -> list[object]:
    """All that the batches depend on besides the plan."""
    key: list[object] = [id(guard.buffer) for guard in frozen.guards.values()]
    for number, leaf in enumerate(frozen.leaves):
        if leaf.tensor is not None and (guard := frozen.guard_of(number)):
            key.append((leaf.tensor.device, guard.number_of(leaf.tensor), leaf.tensor.stride()))
        else:
            key.append(frozen.is_awaited(number))
    return key


def _add(frozen: FrozenTensors, batch: _CopyBatch, piece: SlotPiece, target: torch.Tensor) -> bool:
    is_full = batch.nbytes >= (BUFFER_BYTES if frozen.events else PIECE_BYTES)
    if is_full or batch.is_awaited != frozen.is_awaited(piece.leaf):
        return False
    source = None
    if (guard := frozen.guard_of(piece.leaf)) is not None:
        load, tensor = batch.load or BufferLoad(guard.buffer), frozen.tensor(piece.leaf)
        if load.buffer is not guard.buffer:
            return False
        if (source := load.add(guard.number_of(tensor), tensor, part_of(frozen, piece.leaf, piece.part))) is None:
            return False
        batch.load = load
    batch.pieces.append(piece)
    batch.targets.append(target[piece.start : piece.stop].view(piece.dtype).view(piece.shape))
    batch.sources.append(source)
    batch.nbytes += piece.stop - piece.start
    return True


def _queue(frozen: FrozenTensors, batch: _CopyBatch) -> None:
    pairs = [] if batch.load is None else [frozen.guards[batch.load.device].fill(batch.load)]
    for piece, target, in_load in zip(batch.pieces, batch.targets, batch.sources, strict=True):
        source = part_of(frozen, piece.leaf, piece.part) if in_load is None else in_load
        edge = piece.start + -piece.start % PINNED_BYTES
        if not source.is_cpu and (source.is_conj() or source.is_neg()):
            # torch would resolve such a view on the host, without waiting for the bytes to arrive.
            source = source.resolve_conj().resolve_neg()
        if source.is_cpu or not piece.start < edge < piece.stop:
            pairs.append((target, source))
        else:
            # CUDA refuses a copy across two pinned ranges.
            flat = (whole.contiguous().as_strided((whole.numel(),), (1,)) for whole in (target, source))
            pairs += zip(*(whole.view(torch.uint8).tensor_split([edge - piece.start]) for whole in flat), strict=True)
    targets, sources = zip(*pairs, strict=True)
    foreach_copy_(targets, sources, non_blocking=bool(frozen.events))


def probe_replicas(
    frozen: FrozenTensors, probes: Sequence[ReplicaProbe], same_devices: bool
) -> tuple[dict[str, int], Replicas]:
    """Hash the replicas that must be read before the program goes on. The others are returned, for `hash_replicas`."""
    digests: dict[str, int] = {}
    on_device: dict[str, torch.Tensor] = {}
    later: Replicas = deque()
    with torch.no_grad(), _side_streams.after(frozen.events):
        for probe in probes:
            tensor, guard = part_of(frozen, probe.leaf, probe.part), frozen.guard_of(probe.leaf)
            if frozen.is_cloned(probe.leaf):
                later.append((probe.key, tensor))
            elif not (tensor.is_cuda and same_devices):
                # A device's digest differs from the host's, so it serves only if all ranks use one kind of device.
                digests[probe.key] = _digest(tensor)
            elif guard is not None and guard.has(tensor) and tensor.is_contiguous():
                with blocking_call("hashing replicas on the device"):
                    digests[probe.key] = guard.digest_of(tensor)
            else:
                on_device[probe.key] = tensor
        with blocking_call("hashing replicas on the device"):
            digests |= zip(on_device, checksums.digests(list(on_device.values())), strict=True)
    return digests, later


def hash_replicas(replicas: Replicas) -> dict[str, int]:
    """Each clone is dropped once it is hashed, so that an optimizer's step that comes after has nothing to copy."""
    digests = {}
    with torch.no_grad():
        while replicas:
            key, tensor = replicas.popleft()
            digests[key] = _digest(tensor)
    return digests


def _digest(tensor: torch.Tensor) -> int:
    digest = xxh3_64()
    with blocking_call("hashing a replica"):
        if (memory := memory_of(tensor, writable=False)) is not None:
            digest.update(memory)
            return digest.intdigest()
        whole = Box.whole(tensor.shape)
        for box in split_by_span(whole, whole, PIECE_BYTES // tensor.itemsize):
            copy = torch.empty(box.shape, dtype=tensor.dtype, device="cpu").copy_(tensor[box.slices()])
            digest.update(memory_of(copy, writable=False) or b"")
    return digest.intdigest()


def part_of(frozen: FrozenTensors, leaf: int, index: Index) -> torch.Tensor:
    tensor = frozen.tensor(leaf)
    return copyable(tensor if index is None else tensor[index])
