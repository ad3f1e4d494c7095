"""Boxes and the planner, against NumPy."""

from math import prod

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.universal_format.strategies import boxes_in, repeatable, shapes, tilings_of, times_covered
from waypost.universal_format.boxes import Box, cover_fault, span_in
from waypost.universal_format.checksums import MAX_BLOCK_BYTES, block_bytes_for
from waypost.universal_format.planner import Tiling, find_overlaps, split_by_span


@repeatable
@given(shapes, st.data())
def test_a_span_runs_from_the_first_element_to_the_last(shape, data):
    inner = data.draw(boxes_in(shape, min_size=1))
    positions = np.arange(prod(shape)).reshape(shape)[inner.slices()]
    moved = [Box(tuple(start + 3 for start in box.offset), box.shape) for box in (inner, Box.whole(shape))]
    assert span_in(*moved) == (positions.min(), positions.max() + 1)


@repeatable
@given(shapes, st.data())
def test_a_fault_is_found_exactly_when_some_element_is_not_covered_once(shape, data):
    boxes = data.draw(tilings_of(shape))
    assert cover_fault(Box.whole(shape), boxes) is None
    boxes = boxes[data.draw(st.integers(0, 1)) :] + data.draw(st.lists(boxes_in(shape), max_size=2))
    counts, fault = times_covered(shape, boxes), cover_fault(Box.whole(shape), boxes)
    assert (fault is None) == (counts == 1).all()
    if fault:
        assert (counts == 0).any() if "gap" in fault else (counts > 1).any()


def test_a_gap_is_found_though_an_overlap_makes_up_the_volume():
    assert cover_fault(Box.whole((4,)), [Box((1,), (2,)), Box((2,), (2,))]) == "a gap at [0:1]"


def test_a_pinwheel_is_a_tiling():
    blades = [Box((0, 0), (1, 2)), Box((0, 2), (2, 1)), Box((2, 1), (1, 2)), Box((1, 0), (2, 1))]
    assert cover_fault(Box.whole((3, 3)), blades) == "a gap at [1:2, 1:2]"
    assert cover_fault(Box.whole((3, 3)), [*blades, Box((1, 1), (1, 1))]) is None


@repeatable
@given(shapes, st.data())
def test_overlaps_rebuild_the_wanted_box(shape, data):
    full = np.arange(prod(shape)).reshape(shape)
    boxes, wanted = data.draw(tilings_of(shape)), data.draw(boxes_in(shape))
    rebuilt = np.zeros(wanted.shape, int)
    for overlap in find_overlaps(wanted, Tiling.of(list(enumerate(boxes)), len(shape))):
        assert overlap.source == boxes[overlap.holder] and overlap.part.volume
        held = full[overlap.source.slices()]
        rebuilt[overlap.part.slices(wanted.offset)] += 1 + held[overlap.part.slices(overlap.source.offset)]
    assert np.array_equal(rebuilt - 1, full[wanted.slices()])


@repeatable
@given(shapes, st.integers(1, 60), st.data())
def test_splitting_covers_the_part_once_within_the_span(shape, limit, data):
    part, positions = data.draw(boxes_in(shape, min_size=1)), np.arange(prod(shape)).reshape(shape)
    cuts = list(split_by_span(part, Box.whole(shape), limit))
    assert np.array_equal(times_covered(shape, cuts), times_covered(shape, [part]))
    assert all(np.ptp(positions[cut.slices()]) < limit for cut in cuts)


@repeatable
@given(st.lists(st.integers(1, 1 << 19), max_size=3).map(tuple), st.sampled_from([1, 2, 4, 8, 16]))
def test_blocks_are_bounded_and_hold_whole_rows_where_a_row_fits(shape, itemsize):
    block, row = block_bytes_for(shape, itemsize), prod(shape[1:]) * itemsize
    assert 0 < block <= MAX_BLOCK_BYTES
    assert block % (row if row <= MAX_BLOCK_BYTES else itemsize) == 0
