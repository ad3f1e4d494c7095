"""Packing workers, and the GPUs that each sees."""

import random

import pytest

from waypost.elastic.driver.ray_adapter import Location, NodePlacement


def test_a_node_is_filled_before_the_next_and_the_roomiest_comes_first():
    placement = NodePlacement({"CPU": 1, "GPU": 0.1}, local_ranks=False)
    free = {"small": {"CPU": 2, "GPU": 8}, "large": {"CPU": 8, "GPU": 0.3}, "bad": {"CPU": 8, "GPU": 8}}
    placement.survey(free | {"head": {"CPU": 8}})
    assert [placement.pack(worker, ["bad"]) for worker in range(6)] == ["large"] * 3 + ["small"] * 2 + [None]
    placement.forget(4)
    placement.survey({"small": {"CPU": 1, "GPU": 1}, "new": {"CPU": 8, "GPU": 8}})
    assert placement.pack(6, []) == "small"


@pytest.mark.parametrize("seed", range(20))
def test_an_index_means_the_workers_own_gpu_and_is_the_lowest_that_is_free(seed):
    draw, placement = random.Random(seed), NodePlacement({"GPU": 1}, local_ranks=True)
    every, living = [f"GPU-{letter}" for letter in "hbfdagce"], {}
    for worker in range(60):
        while living and (len(living) == len(every) or draw.random() < 0.4):
            placement.forget(gone := draw.choice([*living]))
            del living[gone]
        own = draw.choice([gpu for gpu in every if gpu not in dict(living.values()).values()])
        seen, index = placement.arrive(worker, Location("node", [own], every))
        assert index == min({*range(len(every))} - dict(living.values()).keys())
        living[worker] = index, own
        assert sorted(seen) == sorted(every) and all(seen[at] == gpu for at, gpu in living.values())


@pytest.mark.parametrize(("gpus", "own"), [(0.5, ["1"]), (2, ["1", "2"]), (1, ["MIG-1"])])
def test_a_worker_with_other_than_one_whole_gpu_sees_only_its_own(gpus, own):
    placement = NodePlacement({"GPU": gpus}, local_ranks=True)
    assert [placement.arrive(worker, Location("node", own, ["0", *own])) for worker in range(2)] == [(own, 0)] * 2
