"""Where each microbatch goes, and in which order each rank runs its passes. Every rank computes the same schedule.

The order is that of a simulated step in which a rank runs a backward pass whenever it can, and only so many
microbatches are under way. For a plain pipeline, with one for each stage, that is 1F1B. Since the simulation ran to its
end and no send waits, neither can the real step get stuck, whatever the paths.
"""

from collections.abc import Sequence
from functools import lru_cache
from heapq import heappop, heappush
from itertools import groupby
from typing import NamedTuple


class Segment(NamedTuple):
    """Layers that a microbatch goes through in a row on one rank."""

    rank: int
    layers: tuple[int, ...]


class Action(NamedTuple):
    """A forward or backward pass of one microbatch, over one segment of its path."""

    microbatch: int
    segment: int
    is_forward: bool


Path = tuple[Segment, ...]


def path_of(order: Sequence[int], ranks: Sequence[int]) -> Path:
    """A microbatch's path through the layers in `order`. `ranks` gives, by layer, the rank that runs it."""
    return tuple(Segment(rank, tuple(layers)) for rank, layers in groupby(order, ranks.__getitem__))


def entry_order(shares: Sequence[range]) -> tuple[int, ...]:
    """The order in which microbatches start: one from each replica's range in turn, so that all replicas are busy."""
    positions = sorted(((at + 0.5) / len(run), microbatch) for run in shares for at, microbatch in enumerate(run))
    return tuple(microbatch for _, microbatch in positions)


@lru_cache(maxsize=16)
def actions_by_rank(paths: tuple[Path, ...], order: tuple[int, ...], under_way: int) -> dict[int, list[Action]]:
    """Each rank's forward and backward passes in order, with at most `under_way` microbatches in flight."""
    position = {microbatch: at for at, microbatch in enumerate(order)}
    actions: dict[int, list[Action]] = {segment.rank: [] for path in paths for segment in path}
    ready: dict[int, list[tuple[bool, int, Action]]] = {rank: [] for rank in actions}
    running: list[tuple[int, int, Action]] = []
    idle, waiting, now = set(actions), list(reversed(order)), 0

    def offer(action: Action) -> None:
        rank = paths[action.microbatch][action.segment].rank
        heappush(ready[rank], (action.is_forward, position[action.microbatch], action))

    for _ in range(min(under_way, len(order))):
        offer(Action(waiting.pop(), 0, True))
    while True:
        for rank in sorted(rank for rank in idle if ready[rank]):
            action = heappop(ready[rank])[2]
            actions[rank].append(action)
            idle.remove(rank)
            path = paths[action.microbatch]
            # Stages are taken to be balanced. A segment that is only the embedding or the head is short.
            is_short = action.segment in (0, len(path) - 1) and sum(segment.rank == rank for segment in path) > 1
            heappush(running, (now + (1 if is_short else 8) * (1 if action.is_forward else 2), rank, action))
        if not running:
            return actions
        now = running[0][0]
        while running and running[0][0] == now:
            _, rank, (microbatch, segment, is_forward) = heappop(running)
            idle.add(rank)
            if is_forward:
                is_last = segment == len(paths[microbatch]) - 1
                offer(Action(microbatch, segment + (not is_last), not is_last))
            elif segment:
                offer(Action(microbatch, segment - 1, False))
            elif waiting:
                offer(Action(waiting.pop(), 0, True))
