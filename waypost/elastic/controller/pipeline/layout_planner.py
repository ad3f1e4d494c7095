"""Chooses a pipeline's layout for each generation, and warns of what that layout could not recover from."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from math import inf

from waypost import recovery
from waypost.elastic.controller.pipeline import layouts
from waypost.elastic.controller.pipeline.history import CopyIndex, LayerHistory
from waypost.elastic.controller.state import ControllerState, Worker
from waypost.elastic.protocol.plans import LayerInventory, StageLayout
from waypost.errors import some_of
from waypost.recovery.policy import EXACT, STALE, latest_stage_ends, swapped_pairs


class LayoutPlanner:
    def __init__(self, state: ControllerState, history: LayerHistory) -> None:
        self._state, self._history = state, history
        self.layout: StageLayout | None = None  # the newest one
        self.placed: list[Worker] = []  # its workers, by rank
        self.exposed: list[int] = []  # its stages that have one worker, whose loss would end the job
        self._only_saves = False  # whether it was made for a save, and so may have no room for training
        self._trained: StageLayout | None = None  # the last layout that trained
        self._memories: dict[str, int] = {}  # by node, the most memory that a worker there has reported
        self._reported: set[object] = set()

    def place(self, workers: Sequence[Worker], copy_index: CopyIndex, is_all: bool, only_saves: bool) -> bool:
        """Choose a layout for `workers`. False if the layers do not fit on them.

        With `is_all` no more workers will come, so a mere estimate of their memory is no reason to refuse.
        """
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
        earlier = self._trained, last if only_saves or not self._only_saves else None
        if kept := next((one for one in earlier if one and one.size == len(workers)), None):
            stages, counts = kept.stages, [len(ranks) for ranks in kept.replicas]
        else:
            swaps = self._state.policy.recovery.swaps
            count, memory = (
                _inventory_of(workers[0]).microbatches,
                history.description.memory or self._memory_of(workers),
            )
            options = history.description.stages, swaps or not costs.is_measured, swaps, reach
            request = layouts.LayoutRequest(costs, [*held.values()], count, memory, *options)
            found = layouts.stages_for(request) or layouts.stages_for(replace(request, keeps_ends=False))
            if found is None and is_all and (history.description.memory is None or self._state.stopping):
                found = layouts.stages_for(replace(request, memory=inf, stages=request.stages or len(workers)))
            if found is None:
                return False
            stages, counts = found, layouts.replica_counts(request, found)
        nodes = [worker.node for worker in workers]
        assigned = layouts.assign_workers(stages, counts, [*held.values()], costs.state_bytes, nodes)
        self.placed = [workers[at] for stage in assigned for at in stage]
        cuts, firsts = [0, *(stage.stop for stage in stages)], [0, *accumulate(counts)]
        self.layout = StageLayout(cuts, firsts, self._state.policy.recovery.swaps)
        self._only_saves = only_saves
        self.exposed = layouts.exposed_stages(stages, counts, reach)
        return True

    def report(self) -> None:
        """Log the layout that is about to train, and warn in advance of the layers that averaging could not repair."""
        state, history, layout = self._state, self._history, self.layout
        assert layout is not None
        self._trained = layout
        workers = [[self.placed[rank].number for rank in ranks] for ranks in layout.replicas]
        state.log("layout", layers=[list(stage) for stage in layout.stages], workers=workers)
        policy, stages = state.policy.recovery, layout.stages
        layers = [layer for layer in recovery.unprotected(policy, stages, history.kinds) if layer in history.stateful]
        if not self._reported.issuperset(layers):
            self._reported.update(layers)
            warning = (
                f"layer(s) {some_of(layers)} cannot be rebuilt by averaging: they are frozen or tied, or no "
                "neighbouring stage has a layer of the same classes and shapes"
            )
            # By default averaging is only the last resort, so that is no cause for a warning.
            state.log("cannot be averaged", "" if policy == recovery.Policy() else warning, layers=layers)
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
        """See `layouts.LayoutRequest.reach`."""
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
