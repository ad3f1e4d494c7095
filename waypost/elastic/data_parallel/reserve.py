"""Main memory that a worker has touched before it joins, so that the others do not wait for its page faults.

The first write to a page costs several times as much as sending the page over loopback, and far more in a virtual
machine. A GPU's memory has no such cost, and is left to torch's allocator.
"""

import ctypes
import mmap
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from waypost.checkpoint.state.statefuls import kind_of
from waypost.checkpoint.torch_compat.tensors import local_of
from waypost.elastic.worker.reduction import buckets_of
from waypost.runtime.memory import headroom

# Smaller tensors come from memory that the allocator has in use anyway.
_MIN_BYTES = 64 << 10
# The options of glibc's `mallopt`, and the largest block that it can take from its heap.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _HEAP_BLOCK_BYTES = -1, -3, 32 << 20
# How many tensors of a parameter's size torch's optimizers always keep, and the options that add one each.
_SLOTS = dict.fromkeys(("Adam", "AdamW", "NAdam", "RAdam", "Adamax", "Adadelta", "Rprop"), 2)
_SLOTS |= dict.fromkeys(("RMSprop", "ASGD"), 1)
_OPTIONS_WITH_A_SLOT = ("amsgrad", "momentum", "centered")


class MemoryReserve:
    """Blocks of memory whose contents mean nothing, each of which can become one tensor of exactly its size."""

    def __init__(self) -> None:
        self._blocks: defaultdict[int, list[torch.UntypedStorage]] = defaultdict(list)
        self._busy: list[tuple[Callable[[], bool], torch.Tensor]] = []

    def touch(self, sizes: Iterable[int]) -> None:
        self.add(_touched(sizes))

    def add(self, tensors: Iterable[torch.Tensor]) -> None:
        """Take over the memory of tensors that nothing will write to any more."""
        for tensor in filter(_is_a_block, tensors):
            self._blocks[tensor.nbytes].append(tensor.untyped_storage())

    def add_when(self, is_free: Callable[[], bool], tensor: torch.Tensor) -> None:
        """Like `add`, if `is_free` says so when memory is next asked for. An abandoned call may never end."""
        self._busy.append((is_free, tensor))

    def back(self, tensor: torch.Tensor) -> bool:
        """Move a tensor that has just been made, and holds nothing yet, into a block. Return whether one fitted."""
        busy, self._busy, local = self._busy, [], local_of(tensor)
        self.add(held for is_free, held in busy if is_free())
        if not (_is_a_block(local) and (blocks := self._blocks.get(local.nbytes))):
            return False
        local.set_(blocks.pop(), 0, local.shape, local.stride())
        return True

    def clear(self) -> None:
        self._blocks.clear()
        self._busy.clear()


class GradientPages:
    """As much memory as a backward pass allocates, held until just before the first, and then left to the allocator."""

    def __init__(self, parameters: Iterable[torch.Tensor]) -> None:
        sizes = [local_of(p).nbytes for p in parameters if p.is_cpu and p.requires_grad]
        if sum(sizes) > _HEAP_BLOCK_BYTES and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
            # glibc would give the freed pages back to the kernel, and fault them in again at every step.
            mallopt(_M_MMAP_THRESHOLD, _HEAP_BLOCK_BYTES)
            mallopt(_M_TRIM_THRESHOLD, min(2 * sum(sizes), (1 << 31) - 1))
        # An aligned allocation asks for a little more than its size, and would not fit the gap of an equal one.
        self._held = _touched(nbytes + mmap.PAGESIZE for nbytes in [*sizes, max(sizes, default=0)])

    def free(self) -> None:
        """Call it after a heal, whose short-lived tensors would split the gaps up."""
        self._held.clear()


def _touched(sizes: Iterable[int]) -> list[torch.Tensor]:
    """Blocks of these sizes, or none if memory is short: the sizes are only a forecast."""
    wanted = [nbytes for nbytes in sizes if nbytes >= _MIN_BYTES]
    if wanted and (room := headroom()) is not None and sum(wanted) > room[0] // 2:
        return []
    return [torch.zeros(nbytes, dtype=torch.uint8, device="cpu") for nbytes in wanted]


def _is_a_block(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout is torch.strided
    return is_plain and _MIN_BYTES <= tensor.nbytes == tensor.untyped_storage().nbytes()


def bucket_sizes(parameters: Iterable[torch.Tensor]) -> list[int]:
    buckets = buckets_of([parameter for parameter in parameters if parameter.requires_grad])
    return [bucket.numel * bucket.parameters[0].itemsize for bucket in buckets if bucket.parameters[0].is_cpu]


def missing_slots(optimizers: Iterable[Any]) -> Iterator[int]:
    """The sizes of the CPU tensors that the optimizers will have once they have stepped, as far as that is known."""
    for optimizer in optimizers:
        if (kind := kind_of(optimizer)) is None:
            continue
        for group in optimizer.param_groups:
            count = _SLOTS.get(kind, 0) + sum(bool(group.get(option)) for option in _OPTIONS_WITH_A_SLOT)
            for parameter in group["params"]:
                if parameter.is_cpu and parameter.requires_grad and not optimizer.state.get(parameter):
                    yield from [local_of(parameter).nbytes] * count
