"""How many samples of a global batch each lane gives. This file reads nothing."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

_MAX_DEFAULT_LANES = 64
# A resume that cannot seek reads every lane's open shard again, so this keeps it to an eighth of the stream at most.
_SHARDS_PER_LANE = 8


class Lane(NamedTuple):
    """A lane's position, and what is known of the samples after it."""

    taken: int = 0
    cursor: Any = None
    ahead: int = 0  # at least this many are left
    ends: bool = False  # and no more than that


def default_lanes(shards: int) -> int:
    """A power of two, so that lanes and the usual numbers of ranks divide each other."""
    return 1 << (max(1, min(shards // _SHARDS_PER_LANE, _MAX_DEFAULT_LANES)).bit_length() - 1)


def slots_of(lanes: Sequence[Lane], global_batch: int) -> dict[int, range]:
    """The part of the next global batch that each lane fills, if those not known to end have enough samples.

    The parts are as even as they can be, and do not change until a lane runs out, so a rank keeps the same lanes.
    """
    counts, wanted = [0] * len(lanes), global_batch
    sharing = list(range(len(lanes)))
    while sharing:
        each, extra = divmod(wanted, len(sharing))
        for place, number in enumerate(sharing):
            counts[number] = each + (place < extra)
        short = {number for number in sharing if lanes[number].ends and lanes[number].ahead < counts[number]}
        if not short:
            break
        for number in short:
            counts[number] = lanes[number].ahead
            wanted -= counts[number]
        sharing = [number for number in sharing if number not in short]
    bounds = enumerate(pairwise(accumulate(counts, initial=0)))
    return {number: range(start, stop) for number, (start, stop) in bounds if stop > start}


def size_of(slots: Mapping[int, range]) -> int:
    return sum(map(len, slots.values()))


def look_ahead(count: int) -> int:
    """How far to look past the `count` samples that a lane gives, so that the next batch can be laid out unread.

    It is more than `count`, because a lane gives more once others have run out.
    """
    return 2 * count + 1
