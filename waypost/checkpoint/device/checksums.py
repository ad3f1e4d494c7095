"""Checksums that a device computes with one kernel for each tensor, so that only 1/509 of it crosses to the host.

A tensor's memory is cut into blocks. Each block is read as a matrix of 64-bit integers, and its checksum is the sum of
each column, which wraps and so is exact. Both sides of the matrix are prime: no tensor's rows line up with a block's,
so a change that repeats along rows or columns, or that moves them, cannot cancel out. The bytes after the last whole
block are the tensor's tail, which is kept as it is.
"""

from collections.abc import Sequence

import torch
from xxhash import xxh3_64

_ROWS, LANES = 509, 17
BLOCK_BYTES = _ROWS * LANES * 8


def has_plain_memory(tensor: torch.Tensor) -> bool:
    """Whether the tensor's elements, in any order, fill an aligned stretch of memory that holds just their values."""
    if tensor.is_conj() or tensor.is_neg() or tensor.storage_offset() * tensor.itemsize % 8:
        return False
    if tensor.is_contiguous():
        return True
    return tensor.permute(*sorted(range(tensor.ndim), key=tensor.stride)[::-1]).is_contiguous()


def sum_blocks(memory: torch.Tensor, out: torch.Tensor) -> None:
    """Queue the checksums of `memory`, which is whole blocks of bytes, into `out`: a row of `LANES` for each block."""
    torch.sum(memory.view(torch.int64).view(-1, _ROWS, LANES), 1, out=out)


class Checksums:
    """Queues checksums of one device's plain-memory tensors. Use them on this stream, or on one that waits for it."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        # Each tensor's whole blocks, still in its own memory.
        self.bodies: list[torch.Tensor] = []
        tails = []
        with torch.no_grad():
            for tensor in tensors:
                memory = tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
                tail_bytes = tensor.nbytes % BLOCK_BYTES
                body, tail = memory.split_with_sizes([tensor.nbytes - tail_bytes, tail_bytes])
                self.bodies.append(body)
                tails.append(tail)
            self._blocks = [body.nbytes // BLOCK_BYTES for body in self.bodies]
            self._tail_bytes = [tail.nbytes for tail in tails]
            # A row for each block, of one tensor after the other.
            self.sums = torch.empty(sum(self._blocks), LANES, dtype=torch.int64, device=tensors[0].device)
            for body, rows in zip(self.bodies, self.sums.split_with_sizes(self._blocks), strict=True):
                if body.nbytes:
                    sum_blocks(body, rows)
            self._tails = torch.cat(tails)

    def tails(self) -> Sequence[torch.Tensor]:
        """A copy of each tensor's tail."""
        return self._tails.split_with_sizes(self._tail_bytes)

    def digests(self) -> list[int]:
        """Wait for the current stream, and return a 64-bit hash of each tensor."""
        sums, tails = (part.cpu().view(-1).view(torch.uint8).numpy().data for part in (self.sums, self._tails))
        found = []
        for blocks, tail_bytes in zip(self._blocks, self._tail_bytes, strict=True):
            digest = xxh3_64(sums[: blocks * LANES * 8])
            digest.update(tails[:tail_bytes])
            found.append(digest.intdigest())
            sums, tails = sums[blocks * LANES * 8 :], tails[tail_bytes:]
        return found


def digests(tensors: Sequence[torch.Tensor]) -> list[int]:
    """A 64-bit hash of each tensor's elements, whatever its strides. Runs on the current streams and waits for them."""
    found: dict[int, int] = {}
    in_order: dict[torch.device, dict[int, torch.Tensor]] = {}
    for number, tensor in enumerate(tensors):
        if tensor.is_contiguous() and has_plain_memory(tensor):
            in_order.setdefault(tensor.device, {})[number] = tensor
        else:
            # One at a time, since each needs a copy of its own.
            copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor.detach())
            (found[number],) = Checksums([copy]).digests()
    for group in in_order.values():
        found |= zip(group, Checksums(list(group.values())).digests(), strict=True)
    return [found[number] for number in range(len(tensors))]
