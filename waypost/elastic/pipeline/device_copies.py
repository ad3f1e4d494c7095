"""Copies between a GPU and main memory, through a few pinned buffers, on side streams and off the trainer's thread."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from waypost.checkpoint.device import streams
from waypost.checkpoint.device.streams import Marks

CHUNK_BYTES = 8 << 20
# The limit for each direction. So a worker pins at most 128 MiB, however many peers and bytes it has.
MAX_COPIERS = 4


def flat_bytes(tensor: Tensor) -> Tensor:
    """The tensor's bytes in row-major order. They are a view if the tensor is contiguous."""
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


class PinnedCopier:
    """A side stream and two pinned buffers. The GPU works on one buffer while this thread works on the other."""

    def __init__(self, device: torch.device) -> None:
        streams.select(device)
        self._device, self._side = device, streams.SideStreams()
        self._buffers = [streams.host_buffer(CHUNK_BYTES, device) for _ in range(2)]
        # For each buffer, the last copies that use it.
        self._busy = [Marks({}), Marks({})]

    def download(self, tensors: Sequence[Tensor], after: Marks, take: Callable[[Tensor], None]) -> None:
        """Pass the tensors' bytes to `take` in chunks, once the work in `after` is done. It must not keep a chunk."""
        queued: list[tuple[int, int]] = []

        def take_oldest() -> None:
            index, size = queued.pop(0)
            streams.wait(self._busy[index])
            take(self._buffers[index][:size])

        with self._side.after(after):
            for index, size, pairs in self._chunks(map(flat_bytes, tensors)):
                for pinned, piece in pairs:
                    pinned.copy_(piece, non_blocking=True)
                self._busy[index] = streams.mark([self._device])
                queued.append((index, size))
                if len(queued) == 2:
                    take_oldest()
            if queued:
                take_oldest()

    def upload(
        self, metas: Sequence[tuple[torch.dtype, tuple[int, ...]]], fill: Callable[[Tensor], None]
    ) -> list[Tensor]:
        """New tensors, whose bytes `fill` writes chunk by chunk. They are complete when this returns.

        They belong to the side stream, so whoever uses them first calls `streams.keep_for_current_stream`.
        """
        with self._side.on(self._device):
            tensors = [torch.empty(shape, dtype=dtype, device=self._device) for dtype, shape in metas]
            for index, size, pairs in self._chunks(map(flat_bytes, tensors)):
                streams.wait(self._busy[index])
                fill(self._buffers[index][:size])
                for pinned, piece in pairs:
                    piece.copy_(pinned, non_blocking=True)
                self._busy[index] = streams.mark([self._device])
        for marks in self._busy:
            streams.wait(marks)
        return tensors

    def _chunks(self, flats: Iterable[Tensor]) -> Iterator[tuple[int, int, list[tuple[Tensor, Tensor]]]]:
        """Each chunk's buffer and size, and its pieces: in that buffer, and on the GPU."""
        index, size, pairs = 0, 0, []
        for flat in flats:
            start = 0
            while count := min(len(flat) - start, CHUNK_BYTES - size):
                pairs.append((self._buffers[index][size : size + count], flat[start : start + count]))
                start, size = start + count, size + count
                if size == CHUNK_BYTES:
                    yield index, size, pairs
                    index, size, pairs = 1 - index, 0, []
        if pairs:
            yield index, size, pairs


class CopierPool:
    """The copiers for one direction, for the worker's whole life. Each is made when it is first needed.

    A sender has its copier before its peer asks for one, and keeps it for the whole message. So whoever holds one for
    receiving can always finish, and the wait for a free one ends.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._free, self._room = list[PinnedCopier](), threading.BoundedSemaphore(MAX_COPIERS)

    @contextmanager
    def borrowed(self) -> Iterator[PinnedCopier]:
        with self._room:
            try:
                copier = self._free.pop()
            except IndexError:
                copier = PinnedCopier(self.device)
            try:
                yield copier
            finally:
                self._free.append(copier)

    def copy_out(self, pairs: Sequence[tuple[Tensor, Tensor]], after: Marks, between: Callable[[], None]) -> None:
        """Copy each pair's GPU tensor into its bytes in main memory. `between` is called for every chunk."""
        # numpy's copy needs none of torch's threads, which are the trainer's.
        left = [target.numpy() for target, _ in reversed(pairs) if len(target)]

        def take(chunk: Tensor) -> None:
            between()
            data = chunk.numpy()
            while len(data):
                target = left.pop()
                count = min(len(target), len(data))
                target[:count], data = data[:count], data[count:]
                if count < len(target):
                    left.append(target[count:])

        with self.borrowed() as copier:
            copier.download([source for _, source in pairs], after, take)
