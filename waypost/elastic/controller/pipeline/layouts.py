"""Cutting the layers into stages, and giving each stage its workers.

A stage is exposed if it has one worker and its layers could not be recovered, so that losing that worker ends the job.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice, pairwise
from math import inf

from waypost.elastic.protocol.plans import microbatches_in_flight
from waypost.recovery import split

TOLERANCE = 1.15  # a layout may be this much slower than the best, if it moves fewer bytes
_COMFORTABLE = 0.7  # the share of a worker's memory to stay within, if some layout does
_BYTES_PER_SECOND = 1e9  # what summing gradients across replicas is taken to cost


@dataclass(frozen=True)
class LayerCosts:
    """What each layer costs. Until they are measured, the seconds only compare layers with each other."""

    seconds: Sequence[float]
    state_bytes: Sequence[int]
    activation_bytes: Sequence[int]
    gradient_bytes: Sequence[int]
    is_measured: bool = True


@dataclass(frozen=True)
class LayoutRequest:
    costs: LayerCosts
    held: Sequence[Collection[int]]  # for each worker, the layers that it has
    microbatches: int
    memory: float = inf
    stages: int | None = None
    keeps_ends: bool = False  # avoid making the embedding or the head a stage of its own
    swaps: bool = False
    # For each layer, where a stage that begins there must end at the latest to be recoverable without a replica.
    # Empty if every stage is.
    reach: Sequence[int] = ()


def stages_for(request: LayoutRequest) -> list[range] | None:
    """The stages to cut the layers into, or None if they do not fit on these workers."""
    most = min(len(request.held), len(request.costs.seconds))
    found = _best_of(request, [min(request.stages, most)] if request.stages else range(1, most + 1))
    if found is None or not request.stages or len(found) == request.stages:
        return found
    # The job has fewer workers than the stages that it asked for, so it may use still fewer stages to avoid exposed
    # ones. Exposed first and last stages are no reason to, since CheckFree never covers them.
    exposed = exposed_stages(found, replica_counts(request, found), request.reach)
    is_as_permitted = not exposed or (len(found) > 2 and {*exposed} <= {0, len(found) - 1})
    return found if is_as_permitted else _best_of(request, range(1, most + 1), prefers_more=True)


def replica_counts(request: LayoutRequest, stages: Sequence[range]) -> list[int]:
    """Each stage's number of workers. Those left over go to exposed stages first, and then to the slowest."""
    each, left_over = divmod(len(request.held), len(stages))
    exposed, seconds = exposed_stages(stages, [each] * len(stages), request.reach), request.costs.seconds
    order = sorted(range(len(stages)), key=lambda at: (at not in exposed, -sum(seconds[one] for one in stages[at])))
    return [each + (at in order[:left_over]) for at in range(len(stages))]


def exposed_stages(stages: Sequence[range], counts: Sequence[int], reach: Sequence[int]) -> list[int]:
    """The stages that have one worker, whose loss would end the job."""
    return [at for at, stage in enumerate(stages) if reach and counts[at] == 1 and stage.stop > reach[stage.start]]


def assign_workers(
    stages: Sequence[range],
    counts: Sequence[int],
    held: Sequence[Collection[int]],
    sizes: Sequence[int],
    nodes: Sequence[str],
) -> list[list[int]]:
    """The workers of each stage, as indices into `held`. A worker keeps the stage of which it has the most bytes.

    The others are assigned in order, but swapped where that keeps a stage's replicas from all being on one node.
    """
    stage_of = {layer: at for at, stage in enumerate(stages) for layer in stage}
    overlaps: dict[tuple[int, int], int] = {}
    for worker, layers in enumerate(held):
        for layer in layers:
            overlaps[worker, stage_of[layer]] = overlaps.get((worker, stage_of[layer]), 0) + sizes[layer]
    assigned: list[list[int]] = [[] for _ in stages]
    free = dict.fromkeys(range(len(held)))
    for worker, at in sorted(overlaps, key=lambda pair: -overlaps[pair]):
        if worker in free and len(assigned[at]) < counts[at]:
            assigned[at].append(worker)
            del free[worker]
    fresh, rest = {*free}, iter(free)
    for taken, count in zip(assigned, counts, strict=True):
        taken += islice(rest, count - len(taken))
    for crowded in (one for one in assigned if len(one) > 1 and one[-1] in fresh):
        if len({nodes[worker] for worker in crowded}) > 1:
            continue
        home = nodes[crowded[0]]
        for other in assigned:
            # The other stage must not end up with all its replicas on `home`.
            away = [at for at, worker in enumerate(other) if nodes[worker] != home]
            if away and other[away[-1]] in fresh and (len(away) > 1 or len(other) == 1):
                crowded[-1], other[away[-1]] = other[away[-1]], crowded[-1]
                break
    return assigned


def backup_ranks_of(replicas: Sequence[Sequence[int]], nodes: Sequence[str]) -> list[int]:
    """For each stage, the rank to back up its snapshots: one unlikely to be lost along with its first rank."""
    count = len(replicas)

    def risk(home: int, stage: int, rank: int) -> tuple[int, ...]:
        first = replicas[home][0]
        is_near = abs(stage - home) < 2
        return rank == first, nodes[rank] == nodes[first], stage == home, is_near, (stage - home - count // 2) % count

    assigned = [(stage, rank) for stage, ranks in enumerate(replicas) for rank in ranks]
    return [min((risk(home, stage, rank), rank) for stage, rank in assigned)[1] for home in range(count)]


def _best_of(request: LayoutRequest, counts: Sequence[int], prefers_more: bool = False) -> list[range] | None:
    """The best cut into any of `counts` stages: the fewest exposed, then memory to spare, and then speed."""
    options = []
    for memory in (_COMFORTABLE * request.memory, request.memory):
        for count in counts:
            if stages := (cutter := _Partitioner(request, count, memory)).best:
                exposed = exposed_stages(stages, replica_counts(request, stages), request.reach)
                options.append(((len(exposed), memory, -count * prefers_more, _step_seconds(request, stages)), cutter))
        if any(not exposed for (exposed, *_), _ in options):
            break
    return min(options, key=lambda option: option[0])[1].cheapest() if options else None


def _step_seconds(request: LayoutRequest, stages: Sequence[range]) -> float:
    """Estimate a step's time: one microbatch through all stages, and then the rest through the slowest."""
    costs = request.costs
    times = [sum(costs.seconds[layer] for layer in stage) for stage in stages]
    turns = []
    for stage, time, count in zip(stages, times, replica_counts(request, stages), strict=True):
        reduced = 2 * (count - 1) / count * sum(costs.gradient_bytes[layer] for layer in stage)
        turns.append(time * (-(-request.microbatches // count) - 1) + costs.is_measured * reduced / _BYTES_PER_SECOND)
    return sum(times) + max(turns)


class _Partitioner:
    """The ways to cut the layers into `count` stages that each fit in `memory`."""

    def __init__(self, request: LayoutRequest, count: int, memory: float) -> None:
        costs, self._request, self._count, self._memory = request.costs, request, count, memory
        self._layers = layers = len(costs.seconds)
        in_flight = min(microbatches_in_flight(count, request.swaps), request.microbatches)
        needs = (
            state + in_flight * more for state, more in zip(costs.state_bytes, costs.activation_bytes, strict=True)
        )
        self._seconds, self._needs = [0.0, *accumulate(costs.seconds)], [0, *accumulate(needs)]
        margin = 2 if request.keeps_ends and count <= layers - 2 else 1
        self._places = [0, *range(margin, layers - margin + 1), layers]
        # Bisect for the least time that the slowest stage can take.
        low, self._bottleneck = 0.0, self._seconds[-1]
        self.best = self._greedy(self._bottleneck)
        for _ in range(30 if self.best else 0):
            if found := self._greedy(middle := (low + self._bottleneck) / 2):
                self._bottleneck, self.best = middle, found
            else:
                low = middle
        # With two workers for each stage, any cut is recoverable.
        self._reach = request.reach if len(request.held) < 2 * count else ()
        if self.best and self._exposed(self.best):
            self._bottleneck, self.best = self._safest()

    def cheapest(self) -> list[range]:
        """Of the cuts as safe as the best and nearly as fast, the one that moves fewest bytes, then the most even."""
        limit, sizes = TOLERANCE * self._bottleneck, self._request.costs.state_bytes
        even = split(self._layers, self._count)
        is_good = all(self._fits(stage.start, stage.stop, limit) for stage in even)
        if is_good and not self._request.costs.is_measured and self._exposed(even) <= self._exposed(self.best or []):
            return even
        everything, *holdings = (
            [0, *accumulate(size * (layer in layers) for layer, size in enumerate(sizes))]
            for layers in (range(self._layers), *{*map(frozenset, self._request.held)})
        )
        ways: dict[int, tuple[int, int, float, list[int]]] = {0: (0, 0, 0.0, [0])}
        for later in reversed(range(self._count)):
            further: dict[int, tuple[int, int, float, list[int]]] = {}
            for start, (exposed, moved, squares, cuts) in ways.items():
                for stop in self._stops(start, limit, later):
                    lacking = everything[stop] - everything[start] - max(has[stop] - has[start] for has in holdings)
                    seconds, risk = self._seconds[stop] - self._seconds[start], self._is_exposed(start, stop)
                    way = exposed + risk, moved + lacking, squares + seconds**2, [*cuts, stop]
                    further[stop] = min(further.get(stop, way), way)
            ways = further
        return [range(start, stop) for start, stop in pairwise(ways[self._layers][3])]

    def _safest(self) -> tuple[float, list[range]]:
        """The fastest of the cuts with the fewest exposed stages, and the seconds that its slowest stage takes."""
        ways: dict[int, tuple[int, float, list[int]]] = {0: (0, 0.0, [0])}
        for later in reversed(range(self._count)):
            further: dict[int, tuple[int, float, list[int]]] = {}
            for start, (exposed, slowest, cuts) in ways.items():
                for stop in self._stops(start, inf, later):
                    seconds = self._seconds[stop] - self._seconds[start]
                    way = exposed + self._is_exposed(start, stop), max(slowest, seconds), [*cuts, stop]
                    further[stop] = min(further.get(stop, way), way)
            ways = further
        _, slowest, cuts = ways[self._layers]
        return slowest, [range(start, stop) for start, stop in pairwise(cuts)]

    def _exposed(self, stages: Sequence[range]) -> int:
        return sum(self._is_exposed(stage.start, stage.stop) for stage in stages)

    def _is_exposed(self, start: int, stop: int) -> bool:
        return bool(self._reach) and stop > self._reach[start]

    def _stops(self, start: int, limit: float, later: int) -> list[int]:
        """Where a stage that begins at `start` can end, and leave something for each of the `later` ones."""
        stops = []
        for stop in self._places[self._places.index(start) + 1 : len(self._places) - later]:
            if not self._fits(start, stop, limit):
                break
            stops.append(stop)
        return stops

    def _fits(self, start: int, stop: int, limit: float) -> bool:
        is_fast = self._seconds[stop] - self._seconds[start] <= limit
        return is_fast and self._needs[stop] - self._needs[start] <= self._memory

    def _greedy(self, limit: float) -> list[range] | None:
        """The cut in which each stage takes all the layers that fit in `limit` seconds, but leaves some over."""
        places, stages, at = self._places, [], 0
        for later in reversed(range(self._count)):
            start = at
            while at < len(places) - 1 - later and self._fits(places[start], places[at + 1], limit):
                at += 1
            if at == start:
                return None
            stages.append(range(places[start], places[at]))
        return stages if at == len(places) - 1 else None
