"""Copying frozen tensors into a slot, and hashing what must be compared with other ranks."""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache

import torch
from xxhash import xxh3_64

from waypost.checkpoint.saving.freeze import Frozen
from waypost.checkpoint.saving.slots import Slot
from waypost.checkpoint.saving.write_plan import PIECE_BYTES, Index, Piece, Probe, WritePlan
from waypost.checkpoint.state.placement import memory_of
from waypost.errors import WaypostError
from waypost.universal_format.boxes import Box
from waypost.universal_format.deadlines import blocking_call
from waypost.universal_format.planner import split_by_span

_COLUMNS = 2048
# Clones of replicas, each with the key of its digest.
Replicas = deque[tuple[str, torch.Tensor]]


class Watermark:
    """How many leading bytes of a slot are final. Hashing and writing trail it."""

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


def stage(frozen: Frozen, plan: WritePlan, slot: Slot, watermark: Watermark) -> None:
    slot.memory[: len(plan.data_file.header)] = plan.data_file.header
    with _after_the_call(frozen) as streams:
        if streams:
            with blocking_call("pinning staging memory"):
                slot.pin()
        if slot.views[0] is not plan:
            slot.views = (plan, [_place_of(slot, piece) for piece in plan.pieces])
        sources = [_part_of(frozen, piece.leaf, piece.part) for piece in plan.pieces]
        # torch resolves a conjugate or negative view on the host, without waiting for the bytes to arrive.
        non_blocking = bool(streams) and not any(source.is_conj() or source.is_neg() for source in sources)
        first = 0
        for last, piece in enumerate(plan.pieces, 1):
            if last < len(sources) and piece.stop - plan.pieces[first].start < PIECE_BYTES:
                continue
            # One call for many tensors, because each call must win the interpreter back from the trainer.
            with blocking_call("copying tensors to staging memory"):
                torch._foreach_copy_(slot.views[1][first:last], sources[first:last], non_blocking=non_blocking)
                for stream in streams:
                    stream.synchronize()
            watermark.raise_to(piece.stop)
            first = last
    watermark.raise_to(plan.nbytes)


def probe_replicas(frozen: Frozen, probes: Sequence[Probe], same_devices: bool) -> tuple[dict[str, int], Replicas]:
    """Hash the replicas that must be read before the program goes on. The others are returned, for `hash_replicas`."""
    digests: dict[str, int] = {}
    later: Replicas = deque()
    with _after_the_call(frozen):
        for probe in probes:
            tensor = _part_of(frozen, probe.leaf, probe.part)
            if frozen.is_cloned(probe.leaf):
                later.append((probe.key, tensor))
            else:
                digests[probe.key] = fingerprint(tensor) if tensor.is_cuda and same_devices else _digest(tensor)
    return digests, later


def hash_replicas(replicas: Replicas) -> dict[str, int]:
    """Each clone is dropped once it is hashed, so that an optimizer's step that comes after has nothing to copy."""
    digests = {}
    with torch.no_grad():
        while replicas:
            key, tensor = replicas.popleft()
            digests[key] = _digest(tensor)
    return digests


def fingerprint(tensor: torch.Tensor) -> int:
    """A digest for which a device sends the host only the exact sums of the rows and columns of its 32-bit words."""
    digest = xxh3_64()
    with blocking_call("hashing a replica"):
        for part in _parts(tensor):
            padded = part.new_zeros(part.nbytes + -part.nbytes % (4 * _COLUMNS), dtype=torch.uint8)
            padded[: part.nbytes].view(part.dtype).view(part.shape).copy_(part)
            words = padded.view(torch.int32).view(-1, _COLUMNS)
            digest.update(torch.cat([words.sum(0), words.sum(1)]).cpu().numpy().tobytes())
    return digest.intdigest()


def _digest(tensor: torch.Tensor) -> int:
    digest = xxh3_64()
    with blocking_call("hashing a replica"):
        if (memory := memory_of(tensor, writable=False)) is not None:
            digest.update(memory)
            return digest.intdigest()
        for part in _parts(tensor):
            copy = torch.empty(part.shape, dtype=tensor.dtype, device="cpu").copy_(part)
            digest.update(memory_of(copy, writable=False) or b"")
    return digest.intdigest()


def _parts(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    whole = Box.whole(tensor.shape)
    return (tensor[part.slices()] for part in split_by_span(whole, whole, PIECE_BYTES // tensor.itemsize))


def _part_of(frozen: Frozen, leaf: int, index: Index) -> torch.Tensor:
    tensor = frozen.leaves[leaf].tensor
    assert tensor is not None
    return _movable(tensor if index is None else tensor[index])


def _place_of(slot: Slot, piece: Piece) -> torch.Tensor:
    return _movable(slot.tensor[piece.start : piece.stop].view(piece.dtype).view(piece.shape))


def _movable(tensor: torch.Tensor) -> torch.Tensor:
    # torch has no transposing copy for packed fp4.
    return tensor.view(torch.uint8) if tensor.dtype is torch.float4_e2m1fn_x2 else tensor


@contextmanager
def _after_the_call(frozen: Frozen) -> Iterator[list[torch.cuda.Stream]]:
    """Work on a side stream of each CUDA device, which starts where the trainer's stream stood at the call."""
    with torch.no_grad(), ExitStack() as stack:
        streams = [_side_stream(device) for device in frozen.events]
        for stream, event in zip(streams, frozen.events.values(), strict=True):
            # A new thread starts on device 0, and must not make a context there.
            torch.cuda.set_device(stream.device)
            stream.wait_event(event)
            stack.enter_context(torch.cuda.stream(stream))
        yield streams


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
