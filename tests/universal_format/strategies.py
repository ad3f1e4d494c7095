"""Hypothesis strategies for shapes, boxes and tilings."""

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from waypost.universal_format.boxes import Box

repeatable = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
shapes = st.lists(st.integers(1, 7), max_size=4).map(tuple)


@st.composite
def boxes_in(draw, shape, min_size=0):
    offset = [draw(st.integers(0, size - min_size)) for size in shape]
    sizes = [draw(st.integers(min_size, size - start)) for size, start in zip(shape, offset, strict=True)]
    return Box(tuple(offset), tuple(sizes))


@st.composite
def tilings_of(draw, shape):
    """Boxes that cover `shape` exactly once: not a grid, and some of them empty."""
    boxes = [Box.whole(shape)]
    for _ in range(draw(st.integers(0, 6)) if shape else 0):
        box, axis = boxes.pop(draw(st.integers(0, len(boxes) - 1))), draw(st.integers(0, len(shape) - 1))
        edge = draw(st.integers(box.offset[axis], box.end[axis]))
        boxes += [box.cut(axis, box.offset[axis], edge), box.cut(axis, edge, box.end[axis])]
    return boxes


def times_covered(shape, boxes):
    counts = np.zeros(shape, int)
    for box in boxes:
        counts[tuple(slice(start, start + size) for start, size in zip(*box, strict=True))] += 1
    return counts
