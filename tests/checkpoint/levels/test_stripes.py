import random
from collections import Counter, defaultdict
from itertools import combinations

import pytest

import waypost
from waypost.checkpoint.levels.parity import Redundancy, chunk_span, parity_tasks_of


def random_job(seed):
    chance = random.Random(seed)
    count = chance.randint(2, 9)
    nodes = [node for node in range(count) for _ in range(chance.randint(1, 4))]
    chance.shuffle(nodes)
    return nodes, Redundancy(chance.randint(1, 8), chance.randint(1, 2)).fitted(count)


def test_every_chunk_is_in_one_stripe_that_survives_any_m_losses():
    for seed in range(200):
        nodes, (k, m) = random_job(seed)
        keepers = defaultdict(list)
        for rank, node in enumerate(nodes):
            for task in parity_tasks_of(rank, nodes, Redundancy(k, m)):
                keepers[task.ranks].append((task.index, node))
        chunks = Counter((rank, chunk) for ranks in keepers for chunk, rank in enumerate(ranks) if rank is not None)
        assert chunks == Counter((rank, chunk) for rank in range(len(nodes)) for chunk in range(k)), seed
        for ranks, parities in keepers.items():
            assert sorted(index for index, _ in parities) == list(range(m)), seed
            places = [nodes[rank] for rank in ranks if rank is not None] + [node for _, node in parities]
            assert all(sum(node in lost for node in places) <= m for lost in combinations(set(nodes), m)), seed


@pytest.mark.parametrize("count", [6, 7, 11])
def test_equal_nodes_have_equal_duties(count):
    nodes = [rank // 3 for rank in range(3 * count)]
    assert {len(parity_tasks_of(rank, nodes, Redundancy(4, 2))) for rank in range(len(nodes))} == {2}


def test_chunks_tile_a_part_evenly():
    for nbytes in (0, 1, 5, 4097, 2**40 + 3):
        for k in range(1, 33):
            starts, stops = zip(*(chunk_span(nbytes, chunk, k) for chunk in range(k)), strict=True)
            assert (*starts, nbytes) == (0, *stops)
            assert all(stop - start - nbytes // k in (0, 1) for start, stop in zip(starts, stops, strict=True))


def test_few_nodes_give_up_k_before_m():
    fitted = [Redundancy(4, 2).fitted(count) for count in (1, 2, 3, 5, 6, 9)]
    assert fitted == [None, (1, 1), (1, 2), (3, 2), (4, 2), (4, 2)]


@pytest.mark.parametrize("given", [(0, 1), (33, 1), (2, 0), (2, 3), (2,), (2.0, 1), (True, 1), "21", 2])
def test_a_wrong_redundancy_is_refused(given, tmp_path):
    with pytest.raises(waypost.UsageError, match=r"redundancy must be None or \(k, m\)"):
        waypost.Checkpointer(tmp_path, {}, redundancy=given)
