"""Detecting, by checksums, the program's writes to device tensors that are being saved in the background.

Nothing tells us of a write through `.data`, by a custom kernel or in a CUDA graph. So a `ChecksumGuard` queues
checksums on the trainer's stream at the call. Staging later copies each range into a buffer on the device, takes the
checksums of the buffer, and sends that very buffer to the host. Even a write that is undone again cannot reach a
checkpoint unnoticed.

A guard finds a write only once it has spoilt a checkpoint, so a `WriteWatch` learns from the first steps which tensors
are written between a save and the next optimizer step. One that does not change between two steps, such as a LoRA
base, can be copied in the background. So can one that has already been updated at the call, such as an EMA.
"""

import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from waypost.checkpoint.device import streams
from waypost.checkpoint.device.checksums import BLOCK_BYTES, LANES, Checksums, has_plain_memory, sum_blocks
from waypost.checkpoint.state.containers import members_of
from waypost.checkpoint.state.statefuls import is_parameter
from waypost.checkpoint.state.walk import Leaf
from waypost.checkpoint.torch_compat.tensors import address_of, foreach_copy_, has_own_operators, local_of
from waypost.universal_format.manifest import Path

BUFFER_BYTES = (128 << 20) // BLOCK_BYTES * BLOCK_BYTES
_SUM_BYTES = 8 * LANES
_BYTES_PER_BLOCK = BLOCK_BYTES + _SUM_BYTES
_WRITTEN = "the program writes to it between the save and the next optimizer step; save after that write"
_UNSEEN = "no optimizer step has shown yet when the program writes to it"


def why_unguardable(leaf: Leaf) -> str | None:
    tensor = leaf.tensor
    assert tensor is not None
    if not tensor.is_cuda:
        return f"tensors on {tensor.device.type} are not copied in the background"
    if leaf.unfenced:
        return leaf.unfenced
    # Each piece of the tensor must fit the buffer together with the memory between its elements.
    is_interleaved = leaf.placement is not None and leaf.placement.axis and len(leaf.placement.boxes) > 1
    is_scattered = tensor.nbytes > BUFFER_BYTES and (is_interleaved or not tensor.is_contiguous())
    if is_scattered or tensor.itemsize > 8 or not has_plain_memory(tensor):
        return "its elements do not lie in order in aligned memory"
    return None


class _ByteRange(NamedTuple):
    """Bytes of a tensor's memory, from the start of a block to the end of one or of the tensor."""

    # The tensor's index in its guard.
    number: int
    start: int
    stop: int
    # Where the range lies in the buffer.
    at: int


class BufferLoad:
    """The byte ranges that the device buffer holds at one time. Later guards of the same tensors reuse it."""

    def __init__(self, buffer: torch.Tensor) -> None:
        self.buffer, self.device = buffer, buffer.device
        # The buffer ends with room for the checksums, so that staging allocates nothing on a device that may be full.
        self._capacity = len(buffer) // _BYTES_PER_BLOCK * BLOCK_BYTES
        self.ranges: list[_ByteRange] = []

    def add(self, number: int, tensor: torch.Tensor, part: torch.Tensor) -> torch.Tensor | None:
        """Make room for `part`, a view of `tensor`, and return the same view of the buffer. None if that is full."""
        first = (int(part.storage_offset()) - int(tensor.storage_offset())) * tensor.itemsize
        last = sum((size - 1) * stride for size, stride in zip(part.shape, part.stride(), strict=True))
        start, stop = first - first % BLOCK_BYTES, min(_whole_blocks(first + (last + 1) * part.itemsize), tensor.nbytes)
        before = self.ranges[-1] if self.ranges else None
        if before is not None and before.number == number and before.start <= start <= before.stop:
            kept, added = self.ranges[:-1], before._replace(stop=max(before.stop, stop))
        else:
            kept, added = self.ranges, _ByteRange(number, start, stop, self.nbytes)
        if added.at + added.stop - added.start > self._capacity:
            return None
        self.ranges = [*kept, added]
        offset = (added.at + first - added.start) // part.itemsize
        return self.buffer[: self._capacity].view(part.dtype).as_strided(part.shape, part.stride(), offset)

    @property
    def nbytes(self) -> int:
        return _whole_blocks(sum(last.at + last.stop - last.start for last in self.ranges[-1:]))

    @cached_property
    def sums(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The loaded blocks, their checksums on the device, and where those are copied to on the host."""
        nbytes = self.nbytes // BLOCK_BYTES * _SUM_BYTES
        places = self.buffer[self._capacity : self._capacity + nbytes], streams.host_buffer(nbytes, self.device)
        on_device, on_host = (place.view(torch.int64).view(-1, LANES) for place in places)
        return self.buffer[: self.nbytes], on_device, on_host

    @cached_property
    def places(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Where each range's whole blocks go, and its tail."""
        spans = ((self.buffer[at : at + stop - start], stop % BLOCK_BYTES) for _, start, stop, at in self.ranges)
        return [(span[: len(span) - tail], span[len(span) - tail :]) for span, tail in spans]


class ChecksumGuard:
    """Detects writes to one save's tensors on one device. Making it only queues work; it may run out of memory."""

    def __init__(self, tensors: Sequence[torch.Tensor], buffer: torch.Tensor | None) -> None:
        total = sum(_whole_blocks(tensor.nbytes) for tensor in tensors)
        nbytes = min(total, BUFFER_BYTES) // BLOCK_BYTES * _BYTES_PER_BLOCK
        if buffer is None or len(buffer) < nbytes:
            # An inference tensor could not be written on the staging thread.
            with torch.inference_mode(False):
                buffer = torch.empty(nbytes, dtype=torch.uint8, device=tensors[0].device)
        self.buffer, self.tensors = buffer, tensors
        self._numbers = {id(tensor): number for number, tensor in enumerate(tensors)}
        self._at_call = Checksums(tensors)
        self._loads: list[BufferLoad] = []

    def has(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._numbers

    def number_of(self, tensor: torch.Tensor) -> int:
        return self._numbers[id(tensor)]

    def digest_of(self, tensor: torch.Tensor) -> int:
        """The tensor's digest at the call. For a contiguous tensor it equals that of `checksums.digests`."""
        return self._digests[self.number_of(tensor)]

    def fill(self, load: BufferLoad) -> tuple[torch.Tensor, torch.Tensor]:
        """Queue the copy into the buffer and its checksums. Returns the host target and device source of the sums."""
        targets, sources = [], []
        for (number, start, _, _), (blocks, tail) in zip(load.ranges, load.places, strict=True):
            body = self._at_call.bodies[number]
            if _is_freed(body):
                raise RuntimeError("its memory is gone, and a kernel that read it would end the process's context")
            if len(blocks):
                targets.append(blocks)
                sources.append(body if len(blocks) == len(body) else body[start : start + len(blocks)])
            if len(tail):
                targets.append(tail)
                sources.append(self._tails[number])
        foreach_copy_(targets, sources)
        blocks, on_device, on_host = load.sums
        sum_blocks(blocks, on_device)
        self._loads.append(load)
        return on_host, on_device

    def torn(self) -> list[torch.Tensor]:
        """The tensors that were copied with other values than at the call. All loads must have reached the host."""
        numbers: set[int] = set()
        if self._loads:
            expected = self._at_call.sums.cpu().numpy()
            firsts = np.cumsum([0, *(len(body) // BLOCK_BYTES for body in self._at_call.bodies)])
            for load in self._loads:
                numbers.update(_differing(load.ranges, load.sums[2].numpy(), expected, firsts))
        return [self.tensors[number] for number in sorted(numbers)]

    def freed(self) -> list[torch.Tensor]:
        return [tensor for tensor in self.tensors if _is_freed(tensor)]

    @cached_property
    def _tails(self) -> Sequence[torch.Tensor]:
        return self._at_call.tails()

    @cached_property
    def _digests(self) -> list[int]:
        return self._at_call.digests()


def _differing(ranges: list[_ByteRange], found: np.ndarray, expected: np.ndarray, firsts: np.ndarray) -> Iterable[int]:
    for number, start, stop, at in ranges:
        count, ours, theirs = (stop - start) // BLOCK_BYTES, at // BLOCK_BYTES, firsts[number] + start // BLOCK_BYTES
        if found[ours : ours + count].tobytes() != expected[theirs : theirs + count].tobytes():
            yield number


def _is_freed(tensor: torch.Tensor) -> bool:
    """Offloading frees a storage by resizing it."""
    return not tensor.untyped_storage().nbytes()


def _whole_blocks(nbytes: int) -> int:
    return nbytes + -nbytes % BLOCK_BYTES


class _ChecksumSample:
    """The checksums of some tensors at one point of the loop. It keeps none of them alive."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        by_device: dict[torch.device, list[torch.Tensor]] = {}
        for tensor in tensors:
            if has_own_operators(local := local_of(tensor)):
                continue
            if local.nbytes > BLOCK_BYTES and local.untyped_storage().nbytes() and has_plain_memory(local):
                by_device.setdefault(local.device, []).append(tensor)
        self._groups = []
        for group in by_device.values():
            # This runs inside the program's step. A save's guard still finds a write that is missed here.
            with suppress(torch.OutOfMemoryError):
                checksums = Checksums([local_of(tensor) for tensor in group])
                checksums.bodies.clear()
                self._groups.append(([weakref.ref(tensor) for tensor in group], checksums))

    def tensors(self) -> list[torch.Tensor]:
        found = (reference() for references, _ in self._groups for reference in references)
        return [tensor for tensor in found if tensor is not None]

    def changed(self, among: set[int] | None = None) -> list[torch.Tensor]:
        """The tensors that have changed since, of all or of those at the addresses `among`. It waits for the device."""
        tensors = [tensor for tensor in self.tensors() if among is None or _address(tensor) in among]
        before, now = (self._digests(), _ChecksumSample(tensors)._digests()) if tensors else ({}, {})
        return [tensor for tensor in tensors if before[id(tensor)] != now.get(id(tensor))]

    def _digests(self) -> dict[int, int]:
        pairs = (zip(references, checksums.digests(), strict=True) for references, checksums in self._groups)
        return {id(reference()): digest for group in pairs for reference, digest in group}


class WriteWatch:
    """Learns, on the training thread, which tensors are unsafe to copy late. After the first saves it does no work."""

    def __init__(self) -> None:
        # Why a checkpoint was torn after all. Nothing is deferred from then on.
        self.torn: str | None = None
        # Checksums from after the last step: at first of all tensors, then of those that change between steps.
        self._sample: _ChecksumSample | None = None
        self._has_seen_interval = False
        self._watched: set[int] = set()
        self._reasons: dict[Path, str | None] = {}

    def begin(self, tensors: Iterable[torch.Tensor]) -> None:
        """Call it after the first optimizer step."""
        self._sample = _ChecksumSample(tensor for tensor in tensors if tensor.is_cuda)
        self._watched = set(map(_address, self._sample.tensors()))

    def before_step(self, optimizer: torch.optim.Optimizer, others: Iterable[torch.optim.Optimizer]) -> None:
        """`others` have stepped meanwhile. Their steps wait for a copy too, so their writes are no danger."""
        if self._sample is not None and not self._has_seen_interval:
            self._watched = set(map(_address, self._sample.tensors()))
            fenced = _stepped_by(others) - _stepped_by([optimizer])
            changing = [tensor for tensor in self._sample.changed() if id(tensor) not in fenced]
            self._has_seen_interval, self._sample = True, _ChecksumSample(changing)

    def after_step(self) -> None:
        if self._sample is not None:
            changing = self._sample.tensors()
            self._sample = _ChecksumSample(changing) if changing else None

    def reasons_to_copy_now(self, leaves: Sequence[Leaf]) -> list[str | None]:
        """At a save: for each of these leaves, why it must be copied now, or None."""
        if self.torn is not None:
            return [self.torn] * len(leaves)
        if unknown := [leaf for leaf in leaves if leaf.path not in self._reasons]:
            self._classify(unknown)
        return [self._reasons.get(leaf.path, None if _is_written_only_by_step(leaf) else _UNSEEN) for leaf in leaves]

    def _classify(self, leaves: Sequence[Leaf]) -> None:
        sample = self._sample
        if not self._has_seen_interval:
            # This is still the first interval, in which only a tensor that has already changed is known to be safe.
            doubtful = {_address(leaf.tensor): leaf for leaf in leaves if not _is_written_only_by_step(leaf)}
            for tensor in sample.changed(set(doubtful)) if sample is not None else ():
                self._reasons[doubtful[_address(tensor)].path] = None
            return
        changing = set(map(_address, sample.tensors() if sample is not None else ()))
        written_later = changing - set(map(_address, sample.changed() if sample is not None else ()))
        for leaf in leaves:
            if (address := _address(leaf.tensor)) in written_later:
                self._reasons[leaf.path] = _WRITTEN
            elif address in self._watched or address in changing or _is_written_only_by_step(leaf):
                self._reasons[leaf.path] = None
            else:
                self._reasons[leaf.path] = "it is made anew for each save, or was not in the state at the first step"
        self._sample = None


def _is_written_only_by_step(leaf: Leaf) -> bool:
    """Whether to assume, without checksums, that only an optimizer's step writes to the leaf."""
    return leaf.stepped or (is_parameter(leaf.live) and leaf.live is not None and not leaf.live.requires_grad)


def _stepped_by(optimizers: Iterable[torch.optim.Optimizer]) -> set[int]:
    """The ids of these optimizers' parameters and state tensors."""
    held = [[optimizer.param_groups, [*getattr(optimizer, "state", {}).values()]] for optimizer in optimizers]
    return {id(member) for _, member in members_of(held)}


def _address(tensor: torch.Tensor | None) -> int:
    return address_of(local_of(tensor))
