import mmap

import numpy as np
import pytest

from waypost.universal_format.storage import open_storage
from waypost.universal_format.storage.base import WRITE_CHUNK_BYTES


@pytest.mark.parametrize("extra", [0, 4096, 5001])
def test_a_large_file_takes_only_bytes_that_are_ready(tmp_path, extra):
    expected = np.random.default_rng(0).bytes(4 * WRITE_CHUNK_BYTES + extra)
    contents, filled = memoryview(mmap.mmap(-1, len(expected))), [0]

    def ready(nbytes):
        contents[filled[0] : nbytes] = expected[filled[0] : nbytes]
        filled[0] = max(filled[0], nbytes)

    open_storage(tmp_path).write("file", contents, ready)
    assert (tmp_path / "file").read_bytes() == expected
