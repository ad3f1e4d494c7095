"""Computing parity: XOR to survive one loss, and Reed-Solomon (ISA-L, through PyECLib) to survive two.

A byte of parity depends only on the bytes at the same offset in each chunk, so any range can be computed by itself.
"""

from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np

# PyECLib holds the GIL while it works, so it gets blocks that take well under a millisecond.
_BLOCK_BYTES = 128 << 10


def is_xor(m: int) -> bool:
    """Whether new parity is XOR. To read parity, ask its record, since earlier releases always used Reed-Solomon."""
    return m == 1


def encode(chunks: Sequence[memoryview], m: int, index: int, parity: memoryview) -> None:
    """Fill `parity` with parity number `index` of `m` over `chunks`. All have the same length."""
    driver = _driver(len(chunks), m)
    for at in range(0, len(parity), _BLOCK_BYTES):
        block = parity[at : at + _BLOCK_BYTES]
        fragments = driver.encode(b"".join(chunk[at : at + _BLOCK_BYTES] for chunk in chunks))
        block[:] = memoryview(fragments[len(chunks) + index])[-len(block) :]


def rebuild(known: Mapping[int, memoryview], k: int, m: int, lost: int, into: memoryview) -> None:
    """Fill `into` with chunk `lost`, from any k others. Parities are numbered from k."""
    for at in range(0, len(into), _BLOCK_BYTES):
        block = into[at : at + _BLOCK_BYTES]
        headers = _headers(k, m, len(block))
        fragments = [headers[number] + data[at : at + _BLOCK_BYTES] for number, data in known.items()]
        (fragment,) = _driver(k, m).reconstruct(fragments, [lost])
        block[:] = memoryview(fragment)[-len(block) :]


def add(chunk: memoryview, total: memoryview) -> None:
    """XOR in place. Unlike PyECLib it copies nothing, and lets other threads run."""
    elements = np.frombuffer(total, np.uint8)
    elements ^= np.frombuffer(chunk, np.uint8)


@cache
def _driver(k: int, m: int) -> Any:
    from pyeclib.ec_iface import ECDriver

    return ECDriver(k=k, m=m, ec_type="isa_l_rs_cauchy")


@lru_cache(maxsize=64)
def _headers(k: int, m: int, nbytes: int) -> list[bytes]:
    """PyECLib's fragments begin with a header that depends on their size alone, so none is stored."""
    return [fragment[:-nbytes] for fragment in _driver(k, m).encode(bytes(k * nbytes))]
