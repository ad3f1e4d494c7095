"""Stages as runs of layers: which of them swap places, and which layers can stand in for a lost one.

The first and last layers are the embedding and the head, and those between are the body. Layers of one kind can be
averaged, and a layer whose kind is None cannot.
"""

from collections.abc import Collection, Hashable, Sequence
from itertools import pairwise
from math import isfinite
from typing import NamedTuple

from waypost.errors import UsageError

Kinds = Sequence[Hashable | None]


class Donor(NamedTuple):
    """A layer that goes into the average which replaces a lost one.

    Attributes:
        layer: The donor's number.
        weight: Its weight in the average: the gradient norm of its stage, or 1 if the norms are all 0 or not finite.

    Example:
        states = [layers[donor.layer].state_dict() for donor in one_repair.donors]
    """

    layer: int
    weight: float


def split(layers: int, stages: int) -> list[range]:
    """Cut layers into stages with even shares of the body, the larger shares first.

    Args:
        layers: The number of layers, with the embedding and the head. These two join the end stages if they can.
        stages: The number of stages.

    Returns:
        The layers of each stage.

    Raises:
        UsageError: `stages` is not from 1 to `layers`.

    Example:
        assert recovery.split(6, 2) == [range(0, 3), range(3, 6)]
    """
    if type(stages) is not int or not 1 <= stages <= layers:
        raise UsageError(f"{layers} layers make from 1 to {layers} stages, not {stages!r}")
    first, count = (1, layers - 2) if stages <= layers - 2 else (0, layers)
    cuts = [first + stage * (count // stages) + min(stage, count % stages) for stage in range(1, stages)]
    return [range(start, stop) for start, stop in pairwise([0, *cuts, layers])]


def body_of(stage: range, layers: int) -> range:
    """The layers of `stage` without the embedding and the head."""
    return range(max(stage.start, 1), min(stage.stop, layers - 1))


def swapped_pairs(stages: Sequence[range], kinds: Kinds) -> list[int]:
    """The first stage of each pair that CheckFree+ swaps. Both must begin and end with the same kinds of layer."""

    def ends(stage: range) -> object:
        body = body_of(stage, len(kinds))
        found = (kinds[body[0]], kinds[body[-1]]) if body else (None,)
        return None if None in found else found

    firsts = sorted({0, len(stages) - 2}) if len(stages) > 1 else []
    return [at for at in firsts if ends(stages[at]) is not None and ends(stages[at]) == ends(stages[at + 1])]


def layer_order(stages: Sequence[range], kinds: Kinds, microbatch: int) -> list[int]:
    """Give the order in which CheckFree+ runs the layers for one microbatch.

    Args:
        stages: The layers of each stage.
        kinds: Each layer's `kind_of`.
        microbatch: The microbatch's number, counted on from step to step.

    Returns:
        Every layer once. An odd microbatch has the first two stages swapped, and the last two. With three stages, the
        two pairs take turns.

    Example:
        for layer in recovery.layer_order(stages, kinds, microbatch):
            hidden = layers[layer](hidden)
    """
    bodies, pairs = [body_of(stage, len(kinds)) for stage in stages], swapped_pairs(stages, kinds)
    if pairs == [0, 1]:
        pairs = [microbatch // 2 % 2]
    for at in pairs if microbatch % 2 else ():
        bodies[at], bodies[at + 1] = bodies[at + 1], bodies[at]
    return list(dict.fromkeys([0, *(layer for body in bodies for layer in body), len(kinds) - 1]))


def donors_of(
    layer: int, stages: Sequence[range], kinds: Kinds, norms: Sequence[float], lost: Collection[int]
) -> list[Donor]:
    """Find a donor on each side: the layer of the same kind and position in the nearest stage that still has one."""
    if kinds[layer] is None or not 0 < layer < len(kinds) - 1:
        return []
    alike = [[other for other in body_of(stage, len(kinds)) if kinds[other] == kinds[layer]] for stage in stages]
    home = next(at for at, stage in enumerate(stages) if layer in stage)
    # The layer's position is the fraction `place / places` of its stage, since stages may differ in length.
    place, places = 2 * alike[home].index(layer) + 1, 2 * len(alike[home])
    donors = []
    for side in (range(home - 1, -1, -1), range(home + 1, len(stages))):
        found = (Donor(alike[at][place * len(alike[at]) // places], norms[at]) for at in side if alike[at])
        if donor := next((donor for donor in found if donor.layer not in lost), None):
            donors.append(donor)
    total = sum(donor.weight for donor in donors)
    return donors if isfinite(total) and total > 0 else [Donor(donor.layer, 1.0) for donor in donors]
