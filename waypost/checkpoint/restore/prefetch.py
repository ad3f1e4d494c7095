"""Reading a checkpoint into buffers first, for a `Follower`, whose source may be overwritten at any moment."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from waypost.runtime.deadlines import raise_if_abandoned
from waypost.universal_format.dtypes import DTYPES
from waypost.universal_format.reader import RankView, ShardedReader, stored_entry
from waypost.universal_format.storage import Readable
from waypost.universal_format.transfer import ReadTarget, Transferred

_ALIGNMENT = 64
Buffer = NDArray[np.uint8]


class PrefetchingReader(ShardedReader):
    """Reads and verifies the data while the reads are planned, so that damage shows before the state is changed.

    Pass the same `buffers` list to the next reader. New pages are slow to fill, and the trainer does not wait.
    """

    def __init__(self, storage: Readable, folder: str, checksum: str | None, buffers: list[Buffer]) -> None:
        super().__init__(storage, folder, checksum)
        self._buffers, self._taken = buffers, 0

    def prepare(self, view: RankView, wanted: Sequence[tuple[str, ReadTarget]]) -> Callable[[int | None], Transferred]:
        private = [(name, ReadTarget(destination.box)) for name, destination in wanted]
        transfer = super().prepare(view, private)
        itemsizes = [DTYPES[stored_entry(view, name).dtype].itemsize for name, _ in wanted]
        copies = self._allocate([size * place.box.volume for size, (_, place) in zip(itemsizes, wanted, strict=True)])
        for copy, (_, place) in zip(copies, private, strict=True):
            place.into = copy.data
        transferred = transfer(None)

        def deliver(threads: int | None) -> Transferred:
            for copy, itemsize, (_, place) in zip(copies, itemsizes, wanted, strict=True):
                raise_if_abandoned()
                if isinstance(place.into, memoryview):
                    np.copyto(np.frombuffer(place.into, np.uint8), copy)
                elif place.into is not None:
                    place.into(
                        place.box, copy.view(f"u{itemsize}" if itemsize < 16 else "c16").reshape(place.box.shape)
                    )
            return transferred

        return deliver

    def _allocate(self, sizes: list[int]) -> list[Buffer]:
        """Slices of one buffer. Each plan gets its own, since an earlier plan may not have been delivered yet."""
        starts = [0]
        for size in sizes:
            starts.append(starts[-1] + size + -size % _ALIGNMENT)
        if self._taken == len(self._buffers) or len(self._buffers[self._taken]) < starts[-1]:
            self._buffers[self._taken : self._taken + 1] = [np.empty(starts[-1], np.uint8)]
        buffer, self._taken = self._buffers[self._taken], self._taken + 1
        return [buffer[start : start + size] for start, size in zip(starts, sizes, strict=False)]
