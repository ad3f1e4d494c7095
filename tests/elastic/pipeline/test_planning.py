"""The layouts and the schedule, against searches that try everything."""

from itertools import combinations, pairwise
from math import inf

import pytest
from hypothesis import given
from hypothesis import strategies as st

from waypost.elastic.controller.pipeline.history import LayerCosts
from waypost.elastic.controller.pipeline.layouts import (
    TOLERANCE,
    LayoutRequest,
    assign_workers,
    backup_ranks_of,
    replica_counts,
    stages_for,
)
from waypost.elastic.pipeline.schedule import actions_by_rank, entry_order, path_of
from waypost.elastic.worker.step import shares
from waypost.errors import RecoveryError
from waypost.recovery import Policy, Situation, choose, layer_order, split
from waypost.recovery.policy import latest_stage_ends


def even(layers):
    return LayerCosts([1.0] * layers, [100] * layers, [0] * layers, [25] * layers)


@given(st.lists(st.tuples(st.integers(1, 30), st.integers(1, 9)), min_size=1, max_size=9), st.integers(1, 9), st.data())
def test_the_stages_fit_and_are_nearly_the_fastest(layers, count, data):
    (seconds, sizes), count, memory = zip(*layers, strict=True), min(count, len(layers)), data.draw(st.integers(5, 60))
    ways = [list(pairwise([0, *cuts, len(layers)])) for cuts in combinations(range(1, len(layers)), count - 1)]
    limits = [[way for way in ways if all(sum(sizes[a:b]) <= m for a, b in way)] for m in (0.7 * memory, memory)]
    fitting, costs = limits[0] or limits[1], LayerCosts(seconds, sizes, [0] * len(layers), sizes)
    found = stages_for(LayoutRequest(costs, [set()] * count, 8, memory, count))
    assert (found is None) == (not fitting)
    if found:
        assert [(stage.start, stage.stop) for stage in found] in fitting
        best = min(max(sum(seconds[a:b]) for a, b in way) for way in fitting)
        assert max(sum(seconds[at] for at in stage) for stage in found) <= TOLERANCE * best * 1.000001


def test_the_neighbours_take_over_a_lost_stage_and_keep_their_own():
    held = [{9, 10, 11}, {0, 1, 2}, {6, 7, 8}]
    stages = stages_for(LayoutRequest(even(12), held, 8, stages=4))
    assert stages == [range(4), range(4, 8), range(8, 12)]
    assert assign_workers(stages, [1, 1, 1], held, [100] * 12, "aaa") == [[1], [2], [0]]


@pytest.mark.parametrize(
    ("counts", "nodes"), [([2, 2], "aabb"), ([2, 2, 2], "aabbcc"), ([2, 1], "aab"), ([4, 4], "aaaabbbb")]
)
def test_a_stages_replicas_are_not_all_on_one_node(counts, nodes):
    stages = [range(at, at + 1) for at in range(len(counts))]
    seats = assign_workers(stages, counts, [()] * len(nodes), [100] * len(counts), nodes)
    assert sorted(worker for stage in seats for worker in stage) == list(range(len(nodes)))
    assert [len({nodes[worker] for worker in stage}) for stage in seats] == [min(count, 2) for count in counts]


def test_left_to_the_controller_the_stages_follow_the_costs():
    def count(microbatches, gradient_bytes):
        costs = LayerCosts([0.01] * 8, [100] * 8, [0] * 8, [gradient_bytes] * 8)
        return len(stages_for(LayoutRequest(costs, [set()] * 4, microbatches)))

    assert count(16, 1000) == 1
    assert count(16, 10**8) == 4


def is_rebuilt(policy, stages, kinds, stage):
    lost = [layer for layer in stage if not policy.swaps or 0 < layer < len(kinds) - 1]
    try:
        choose(policy, Situation(1, lost, stages, kinds, [1.0] * len(stages)))
    except RecoveryError:
        return False
    return True


@given(
    st.lists(st.tuples(st.integers(1, 30), st.sampled_from([*"aaab", None])), min_size=2, max_size=9),
    st.integers(2, 5),
    st.sampled_from(["checkfree", "checkfree+"]),
)
def test_as_few_stages_as_can_be_are_beyond_averaging_and_speed_comes_second(layers, count, method):
    (seconds, kinds), count, policy = zip(*layers, strict=True), min(count, len(layers)), Policy(method)

    def cost(stages):
        fatal = sum(not is_rebuilt(policy, stages, kinds, stage) for stage in stages)
        return fatal, max(sum(seconds[at] for at in stage) for stage in stages)

    ways = (pairwise([0, *cuts, len(layers)]) for cuts in combinations(range(1, len(layers)), count - 1))
    fewest, fastest = min(cost([range(*pair) for pair in way]) for way in ways)
    costs, reach = LayerCosts(seconds, *[[1] * len(layers)] * 3), latest_stage_ends(policy, kinds, range(len(layers)))
    fatal, slowest = cost(stages_for(LayoutRequest(costs, [set()] * count, 8, stages=count, reach=reach)))
    assert fatal == fewest and slowest <= TOLERANCE * fastest * 1.000001


@pytest.mark.parametrize(
    ("workers", "stages", "memory", "counts"),
    [
        # Replicas go to the ends, which cannot be averaged, though the middle is slower.
        (5, 3, inf, [2, 1, 2]),
        (3, 4, inf, [1, 1, 1]),
        # Of two stages neither could be averaged.
        (2, 3, inf, [2]),
        (2, 3, 600, [1, 1]),
        (2, 2, inf, [1, 1]),
        (4, None, inf, [2, 2]),
    ],
)
def test_under_checkfree_replicas_stand_in_where_averaging_cannot(workers, stages, memory, counts):
    costs = LayerCosts([0.01, 0.01, 0.01, 0.05, 0.01, 0.01, 0.01, 0.01], [100] * 8, [0] * 8, [10**9] * 8)
    reach = latest_stage_ends(Policy("checkfree"), "EaaaaaaH", range(8))
    request = LayoutRequest(costs, [set()] * workers, 16, memory, stages, reach=reach)
    assert replica_counts(request, stages_for(request)) == counts


def test_a_snapshot_is_kept_on_another_node_and_not_by_a_neighbour():
    assert backup_ranks_of([[0], [1], [2], [3]], "aaaa") == [2, 3, 0, 1]
    assert ["abab"[rank] for rank in backup_ranks_of([[0], [1], [2], [3]], "abab")] == list("baba")


def test_a_plain_pipeline_runs_1f1b():
    turns = actions_by_rank((path_of(range(4), range(4)),) * 6, tuple(range(6)), 4)
    shown = ["".join("F" if turn.is_forward else "B" for turn in turns[rank]) for rank in range(4)]
    assert (shown[0], shown[-1]) == ("FFFFBFBFBBBB", "FBFBFBFBFBFB")


@given(st.lists(st.integers(1, 3), min_size=1, max_size=5), st.integers(1, 12), st.booleans())
def test_no_schedule_gets_stuck(counts, microbatches, swaps):
    stages, firsts = split(12, len(counts)), [sum(counts[:at]) for at in range(len(counts))]
    runs, paths = [shares(microbatches, count) for count in counts], []
    for number in range(microbatches):
        owners = [
            first + [number in run for run in found].index(True) for first, found in zip(firsts, runs, strict=True)
        ]
        ranks = [owner for owner, stage in zip(owners, stages, strict=True) for _ in stage]
        paths.append(path_of(layer_order(stages, "a" * 12, number * swaps), ranks))
    order = entry_order(max(runs, key=len))
    left = {rank: list(turns) for rank, turns in actions_by_rank(tuple(paths), order, len(counts)).items()}
    due = [
        [(at, True) for at in range(len(path))] + [(at, False) for at in reversed(range(len(path)))] for path in paths
    ]
    while any(left.values()):
        rank = next(rank for rank, turns in left.items() if turns and due[turns[0].microbatch][0] == turns[0][1:])
        microbatch, leg, _ = left[rank].pop(0)
        assert paths[microbatch][leg].rank == rank
        due[microbatch].pop(0)
    assert not any(due)
