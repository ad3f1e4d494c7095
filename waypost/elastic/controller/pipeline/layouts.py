"""A pipeline's layout: cutting the layers into stages, and giving each stage its workers.

A stage is exposed if it has one worker and its layers could not be recovered, so that losing that worker ends the job.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, islice, pairwise, takewhile
from math import inf

from waypost.elastic.controller.pipeline.history import CopyIndex, LayerCosts, LayerHistory
from waypost.elastic.controller.state import ControllerState, Worker
from waypost.elastic.protocol.plans import LayerInventory, StageLayout, microbatches_in_flight
from waypost.errors import some_of
from waypost.recovery.policy import EXACT, STALE, Policy, latest_stage_ends, split, swapped_pairs, unprotected

TOLERANCE = 1.15  # a layout may be this much slower than the best, if it moves fewer bytes
_COMFORTABLE = 0.7  # the share of a worker's memory to stay within, if some layout does
_BYTES_PER_SECOND = 1e9  # what summing gradients across replicas is taken to cost
HeldLayers = Sequence[Collection[int]]  # for each worker, the layers that it has


@dataclass(frozen=True)
class LayoutRequest:
    costs: LayerCosts
    held: HeldLayers
    microbatches: int
    memory: float = inf
    stages: int | None = None
    keeps_ends: bool = False  # avoid making the embedding or the head a stage of its own
    swaps: bool = False
    # For each layer, where a stage that begins there must end at the latest to be recoverable without a replica.
    # Empty if every stage is.
    reach: Sequence[int] = ()


class LayoutPlanner:
    """Chooses the layout for each generation, and warns of what that layout could not recover from."""

    def __init__(self, state: ControllerState, history: LayerHistory) -> None:
        self._state, self._history = state, history
        self.layout: StageLayout | None = None  # the newest one
        self.placed: list[Worker] = []  # its workers, by rank
        self.exposed: list[int] = []  # its stages that have one worker, whose loss would end the job
        self._only_saves = False  # whether it was made for a save, and so may have no room for training
        self.trained: StageLayout | None = None  # the last layout that trained
        self._memories: dict[str, int] = {}  # by node, the most memory that a worker there has reported
        self._reported: set[object] = set()

    def place(self, workers: Sequence[Worker], copy_index: CopyIndex, is_all: bool, only_saves: bool) -> bool:
        """Choose a layout for `workers`. False if the layers do not fit on them. `is_all`: no more will come."""
        history, costs = self._history, self._history.costs
        if only_saves:
            needs = [state - grads for state, grads in zip(costs.state_bytes, costs.gradient_bytes, strict=True)]
            costs = replace(costs, state_bytes=needs, activation_bytes=[0] * len(needs))
        held: dict[Worker, set[int]] = {worker: set() for worker in workers}
        for layer in history.stateful[:-1]:
            for worker in copy_index.holders(layer, history.versions[layer]).keys() & held.keys():
                held[worker].add(layer)
        # A copy in a snapshot or a shadow would otherwise weigh as much as a stage that is being trained.
        last = self.layout
        for stage, ranks in zip(last.stages, last.replicas, strict=True) if last else ():
            for worker in (self.placed[rank] for rank in ranks if self.placed[rank] in held):
                held[worker] = held[worker] & {*stage} or held[worker]
        reach = self._reach(len(workers))
        # A job that has waited for a replacement goes back to how it trained.
        earlier = self.trained, last if only_saves or not self._only_saves else None
        if kept := next((one for one in earlier if one and one.size == len(workers)), None):
            stages, counts = kept.stages, [len(ranks) for ranks in kept.replicas]
        else:
            swaps = self._state.policy.recovery.swaps
            count = _inventory_of(workers[0]).microbatches
            memory = history.description.memory or self._memory_of(workers)
            options = history.description.stages, swaps or not costs.is_measured, swaps, reach
            request = LayoutRequest(costs, [*held.values()], count, memory, *options)
            found = stages_for(request) or stages_for(replace(request, keeps_ends=False))
            # With no more workers to wait for, a mere estimate of their memory is no reason to refuse.
            if found is None and is_all and (history.description.memory is None or self._state.stopping):
                found = stages_for(replace(request, memory=inf, stages=request.stages or len(workers)))
            if found is None:
                return False
            stages, counts = found, replica_counts(request, found)
        nodes = [worker.node for worker in workers]
        assigned = assign_workers(stages, counts, [*held.values()], costs.state_bytes, nodes)
        self.placed = [workers[at] for stage in assigned for at in stage]
        cuts, firsts = [0, *(stage.stop for stage in stages)], [0, *accumulate(counts)]
        self.layout = StageLayout(cuts, firsts, self._state.policy.recovery.swaps)
        self._only_saves = only_saves
        self.exposed = exposed_stages(stages, counts, reach)
        return True

    def keep_away(self, worker: Worker, layer: int) -> None:
        """If `worker` has been placed where it runs `layer`, swap it with a worker of another stage."""
        layout, placed, sizes = self.layout, self.placed, self._history.costs.state_bytes
        assert layout is not None
        home = layout.replicas[layout.stage_of(layer)]
        # Best is one on another node, whose hardware shares nothing; and then the one with the least to move.
        others = [
            (placed[rank].node == worker.node, sum(sizes[at] for at in stage), rank)
            for stage, ranks in zip(layout.stages, layout.replicas, strict=True)
            for rank in ranks
            if ranks != home
        ]
        if others and [placed[rank] for rank in home] == [worker]:
            other = min(others)[-1]
            placed[home[0]], placed[other] = placed[other], worker

    def report(self) -> None:
        """Log the layout that is about to train, and warn in advance of the layers that averaging could not repair."""
        state, history, layout = self._state, self._history, self.layout
        assert layout is not None
        self.trained = layout
        workers = [[self.placed[rank].number for rank in ranks] for ranks in layout.replicas]
        state.log("layout", layers=[list(stage) for stage in layout.stages], workers=workers)
        policy, stages = state.policy.recovery, layout.stages
        layers = [layer for layer in unprotected(policy, stages, history.kinds) if layer in history.stateful]
        if not self._reported.issuperset(layers):
            self._reported.update(layers)
            warning = (
                f"layer(s) {some_of(layers)} cannot be rebuilt by averaging: they are frozen or tied, or no "
                "neighbouring stage has a layer of the same classes and shapes"
            )
            # By default averaging is only the last resort, so that is no cause for a warning.
            state.log("cannot be averaged", "" if policy == Policy() else warning, layers=layers)
        self._report_exposed(layout)
        ends = {0, len(stages) - 2} - {*swapped_pairs(stages, history.kinds)}
        if policy.swaps and len(stages) > 1 and ends and "swap" not in self._reported:
            self._reported.add("swap")
            pairs = [[first, first + 1] for first in sorted(ends)]
            warning = (
                f"stages {' and '.join(map(str, pairs))} do not begin and end with the same kinds of layer, so they do "
                "not swap places, and one is a poor copy of the other"
            )
            state.log("cannot be swapped", warning, stages=pairs)

    def _report_exposed(self, layout: StageLayout) -> None:
        state, key = self._state, (*layout.cuts, None, *self.exposed)
        if not self.exposed or key in self._reported:
            return
        self._reported.add(key)
        advice = "it would resume from its last save" if state.policy.saves else "nothing is saved without checkpoint="
        warning = (
            f"on {layout.size} worker(s), recovery={list(state.policy.recovery.methods)} has no source for stage(s) "
            f"{some_of(self.exposed)} of {len(layout.stages)}, so losing such a worker ends the job; {advice}"
        )
        layers = [layer for at in self.exposed for layer in layout.stages[at]]
        state.log("unprotected", warning, stages=self.exposed, layers=layers)

    def _reach(self, workers: int) -> list[int]:
        """Compute `LayoutRequest.reach` for this many workers."""
        history, policy = self._history, self._state.policy
        methods, limit = policy.recovery.methods, policy.recovery.max_rollback
        # The intervals, in steps, at which copies are made that outlive a worker.
        intervals = [policy.snapshot_every or inf] * (policy.takes_snapshots and workers > 1)
        intervals += [policy.save_every or inf] * policy.saves
        rolls_back = EXACT in methods and any(limit is None or interval <= limit for interval in intervals)
        if rolls_back or (STALE in methods and intervals and workers > 1):
            return []
        reach = latest_stage_ends(policy.recovery, history.kinds, history.stateful)
        # Where averaging helps no layer, a stage of nothing but stateless ones is not worth a lopsided cut.
        return reach if workers > 1 and any(reach[at] > at for at in history.stateful[:-1]) else [0] * len(reach)

    def _memory_of(self, workers: Sequence[Worker]) -> float:
        known, per_node = self._memories, Counter(worker.node for worker in workers)
        self._memories = {worker.node: known.get(worker.node, 0) for worker in self._state.workers.values()}
        for worker in workers:
            self._memories[worker.node] = max(self._memories[worker.node], _inventory_of(worker).memory)
        return min(
            self._memories[w.node] / per_node[w.node] if _inventory_of(w).shares_memory else _inventory_of(w).memory
            for w in workers
        )


def _inventory_of(worker: Worker) -> LayerInventory:
    assert worker.inventory is not None
    return worker.inventory


def stages_for(request: LayoutRequest) -> list[range] | None:
    """The stages to cut the layers into, or None if they do not fit on these workers."""
    most = min(len(request.held), len(request.costs.seconds))
    found = _best_of(request, [min(request.stages, most)] if request.stages else range(1, most + 1))
    if found is None or not request.stages or len(found) == request.stages:
        return found
    # With fewer workers than the stages that it asked for, the job may use still fewer stages to avoid exposed ones.
    # Exposed first and last stages are no reason to, since CheckFree never covers them.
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
    return [at for at, stage in enumerate(stages) if reach and counts[at] == 1 and stage.stop > reach[stage.start]]


def assign_workers(
    stages: Sequence[range], counts: Sequence[int], held: HeldLayers, sizes: Sequence[int], nodes: Sequence[str]
) -> list[list[int]]:
    """The workers of each stage, as indices into `held`. A worker keeps the stage of which it has the most bytes."""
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
    # Swap newly assigned workers where that keeps a stage's replicas from all being on one node.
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
            if stages := (partitioner := _Partitioner(request, count, memory)).best:
                exposed = exposed_stages(stages, replica_counts(request, stages), request.reach)
                cost = len(exposed), memory, -count * prefers_more, _step_seconds(request, stages)
                options.append((cost, partitioner))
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
        sizes = zip(costs.state_bytes, costs.activation_bytes, strict=True)
        needs = (state + in_flight * activations for state, activations in sizes)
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
        stops = self._places[self._places.index(start) + 1 : len(self._places) - later]
        return list(takewhile(lambda stop: self._fits(start, stop, limit), stops))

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
