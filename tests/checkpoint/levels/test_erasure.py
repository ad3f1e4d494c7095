import random
from itertools import combinations

import pytest

from waypost.checkpoint.levels.parity import encode_parity, rebuild_chunk


def stripe(k, m, nbytes):
    chance = random.Random(f"{k} {m} {nbytes}")
    chunks = [memoryview(chance.randbytes(nbytes)) for _ in range(k)]
    parities = [memoryview(bytearray(nbytes)) for _ in range(m)]
    for index, parity in enumerate(parities):
        encode_parity(chunks, m, index, parity)
    return chunks + parities


def rebuilt(fragments, known, m, lost, start, stop):
    into = memoryview(bytearray(stop - start))
    rebuild_chunk({number: fragments[number][start:stop] for number in known}, len(known), m, lost, into)
    return into


@pytest.mark.parametrize("m", [1, 2])
@pytest.mark.parametrize("k", [2, 3, 4, 7])
def test_any_k_fragments_rebuild_any_range_of_a_chunk(k, m):
    chance = random.Random(k)
    for nbytes in (1, 2, 15, 31, 33, 4099, (128 << 10) + 1):
        fragments = stripe(k, m, nbytes)
        for known in combinations(range(k + m), k):
            for lost in set(range(k)) - set(known):
                for start, stop in ((0, nbytes), sorted(chance.randint(0, nbytes) for _ in "ab")):
                    assert rebuilt(fragments, known, m, lost, start, stop) == fragments[lost][start:stop]


def test_the_widest_stripe_survives_every_pair_of_losses():
    fragments = stripe(32, 2, 67)
    for gone in combinations(range(34), 2):
        known = [number for number in range(34) if number not in gone]
        assert all(rebuilt(fragments, known, 2, lost, 0, 67) == fragments[lost] for lost in gone if lost < 32)
