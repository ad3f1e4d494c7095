"""Every element gets one writer, who holds it, and replicas share the work."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.universal_format.saving import boxes_to_write
from tests.universal_format.strategies import repeatable, shapes, tilings_of, times_covered
from waypost.errors import StateError
from waypost.universal_format.boxes import Box
from waypost.universal_format.layout import FEW_HOLDERS, MAX_WRITERS, CatalogItem, Sharing, plan_layout
from waypost.universal_format.manifest import TensorEntry, ValueEntry
from waypost.universal_format.planner import find_overlaps


def holding(name, shape, geometry=None, sharing=Sharing.EQUAL, dtype="float32", **fields):
    return CatalogItem(TensorEntry(path=tuple(name.split("/")), dtype=dtype, shape=shape, **fields), sharing, geometry)


def written_by_rank(catalogs, ranks):
    layout = plan_layout(catalogs, ranks)
    return layout, [
        list(boxes_to_write(catalogs[catalog], geometries, assignment))
        for (catalog, geometries), assignment in zip(ranks, layout.assignments, strict=True)
    ]


@repeatable
@given(shapes, st.integers(1, 5), st.data())
def test_each_element_is_written_once_by_a_holder_that_the_tiling_names(shape, world, data):
    held = [[] for _ in range(world)]
    for box in data.draw(tilings_of(shape)):
        for rank in data.draw(st.sets(st.integers(0, world - 1), min_size=1)):
            held[rank].append(box)
    catalog = [holding(name, shape, 0) for name in "abc"]
    layout, written = written_by_rank([catalog], [(0, [tuple(boxes)]) for boxes in held])
    for entry in layout.entries:
        writes = {(rank, box) for rank in range(world) for found, box in written[rank] if found.name == entry.name}
        assert (times_covered(shape, [box for _, box in writes]) == 1).all()
        assert all(box.volume and box in held[rank] for rank, box in writes)
        listed = find_overlaps(Box.whole(shape), layout.tilings[entry.tiling])
        assert {(overlap.holder, overlap.source) for overlap in listed} == writes


@pytest.mark.parametrize("world", [2, 3, 8, 16])
def test_replicas_are_written_once_and_spread_evenly(world):
    sizes = [(50257, 1600)] + [(1600, 4800), (1600, 1600), (6400, 1600), (1600,)] * 24
    catalog = [holding(f"t{i}", shape) for i, shape in enumerate(sizes)]
    _, written = written_by_rank([catalog], [(0, [])] * world)
    loads = [sum(box.volume for _, box in boxes) for boxes in written]
    assert sum(loads) == sum(np.prod(shape) for shape in sizes)
    assert max(loads) < 1.15 * np.mean(loads)


def test_small_replicas_stay_with_a_few_ranks():
    _, written = written_by_rank([[holding(f"t{i}", ()) for i in range(80)]], [(0, [])] * 64)
    assert [len(boxes) for boxes in written] == [80 // FEW_HOLDERS] * FEW_HOLDERS + [0] * (64 - FEW_HOLDERS)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (Box((3,), (1,)), r"model/w \[4\] leave a gap at \[2:3\]"),
        (Box((1,), (3,)), r"model/w \[4\] leave an overlap at \[1:2\]"),
        (Box((0,), (2,)), r"model/w \[4\] leave a gap at \[2:4\]"),
        (Box((2,), (4,)), "rank 1 declares a box of model/w"),
        (Box((-2,), (2,)), "rank 1 declares a box of model/w"),
        (Box((2, 0), (2, 1)), "rank 1 declares a box of model/w"),
    ],
)
def test_shards_that_do_not_tile_are_refused_by_name(second, message):
    with pytest.raises(StateError, match=message):
        plan_layout([[holding("model/w", (4,), 0)]], [(0, [(Box((0,), (2,)),)]), (0, [(second,)])])


@pytest.mark.parametrize(
    "other", [holding("w", (5,)), holding("w", (4,), dtype="int32"), holding("w", (4,), sharing=Sharing.OWN)]
)
def test_replicas_of_different_kinds_are_refused(other):
    with pytest.raises(StateError, match=r"w is .* on rank 0 but .* on rank 1"):
        plan_layout([[holding("w", (4,))], [other]], [(0, []), (1, [])])


def test_a_replica_that_hundreds_hold_has_few_writers_who_share_it_evenly():
    catalog = [holding(f"w{at}", (rows, 1 << 16)) for at, rows in enumerate([1 << 15, 1000, 7, 7, 1] * 8)]
    layout, written = written_by_rank([catalog], [(0, [])] * 500)
    loads = sorted(sum(box.volume for _, box in boxes) for boxes in written if boxes)
    assert len(loads) <= MAX_WRITERS + FEW_HOLDERS and loads[-1] < 1.1 * sum(loads) / 60
    for entry in layout.entries:
        stored = find_overlaps(Box.whole(entry.shape), layout.tilings[entry.tiling])
        assert sum(overlap.part.volume for overlap in stored) == Box.whole(entry.shape).volume
        assert all((entry.name, one.source) in [(e.name, box) for e, box in written[one.holder]] for one in stored)


def test_paths_that_share_a_name_are_refused():
    catalog = [CatalogItem(ValueEntry(path=("a", key)), Sharing.COMPARED, None) for key in (1, "1")]
    with pytest.raises(StateError, match="both be named a/1"):
        plan_layout([catalog], [(0, [])])


def test_a_tie_is_an_alias_only_if_every_holder_has_it():
    tied, apart = [holding("a", (4,)), holding("b", (4,), alias_of="a")], [holding("b", (4,))]
    layout, written = written_by_rank([tied], [(0, [])])
    assert layout.entries[1].alias_of == "a" and [entry.name for entry, _ in written[0]] == ["a"]
    layout, written = written_by_rank([tied, apart], [(0, []), (1, [])])
    assert layout.entries[1].alias_of is None
    assert sorted(entry.name for boxes in written for entry, _ in boxes) == ["a", "b"]


def test_what_only_some_ranks_hold_is_partial_and_written_by_them():
    parent = CatalogItem(ValueEntry(path=("model",)), Sharing.COMPARED, None)
    catalogs = [[parent, holding(f"model/{stage}", (4,))] for stage in ("first", "last")]
    layout, written = written_by_rank(catalogs, [(0, []), (1, [])])
    assert [assignment.partial for assignment in layout.assignments] == [["model/first"], ["model/last"]]
    assert [[entry.name for entry, _ in boxes] for boxes in written] == [["model/first"], ["model/last"]]
