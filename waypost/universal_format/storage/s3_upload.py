"""A buffer as an upload: its parts, and a request body that sends it with no copy."""

import os

from waypost.runtime.deadlines import check_wanted
from waypost.universal_format.storage.base import WRITE_CHUNK_BYTES

_MAX_PARTS = 10_000
_MAX_THREADS = 8
_MAX_BYTES_IN_FLIGHT = 1 << 30
_SEND_BYTES = 1 << 20


def part_bytes(nbytes: int) -> int:
    """The size of every part but the last. Some stores take no parts of mixed sizes."""
    return WRITE_CHUNK_BYTES * max(-(-nbytes // (_MAX_PARTS * WRITE_CHUNK_BYTES)), 1)


def parts_at_once(nbytes: int) -> int:
    return min(max(_MAX_BYTES_IN_FLIGHT // part_bytes(nbytes), 1), _MAX_THREADS)


class Body:
    """As much of a file as botocore needs."""

    def __init__(self, contents: memoryview) -> None:
        self._contents, self._at = contents, 0

    def __len__(self) -> int:
        return len(self._contents)

    def read(self, size: int = -1) -> memoryview | bytes:
        # Abandoned work must not complete a request: its buffer may hold another step by now.
        check_wanted()
        # The sender takes more than it asks for, and every call may have to win the GIL from the trainer.
        chunk = self._contents[self._at :] if size < 0 else self._contents[self._at :][: max(size, _SEND_BYTES)]
        self._at += len(chunk)
        return chunk if len(chunk) else b""

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._at, os.SEEK_END: len(self)}[whence]
        return self._at

    def tell(self) -> int:
        return self._at
