"""A pipeline's layout from one generation to the next."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from math import inf

from waypost import recovery
from waypost.elastic.controller.pipelines import layouts
from waypost.elastic.controller.pipelines.history import History, Inventory
from waypost.elastic.controller.state import ControllerState, Worker
from waypost.elastic.protocol.plans import LayerInventory, Layout
from waypost.errors import some_of
from waypost.recovery.policy import EXACT, STALE, reach_of
from waypost.recovery.stages import swapped_pairs


class Placing:
    def __init__(self, ledger: ControllerState, history: History) -> None:
        self._ledger, self._history = ledger, history
        # The last one, and its workers by rank.
        self.layout: Layout | None = None
        self.placed: list[Worker] = []
        # Its stages that have one worker, whose loss would end the job.
        self.exposed: list[int] = []
        # Whether it was made for a save, and so may have no room for training.
        self._only_saves = False
        self._trained: Layout | None = None
        # By node. The first worker there has seen the most.
        self._memories: dict[str, int] = {}
        self._reported: set[object] = set()

    def place(self, workers: Sequence[Worker], inventory: Inventory, is_all: bool, only_saves: bool) -> bool:
        """False if the layers do not fit on them. `is_all`: there will be no more, so a guess is no reason to wait."""
        history, costs = self._history, self._history.costs
        if only_saves:
            needs = [state - grads for state, grads in zip(costs.state_bytes, costs.gradient_bytes, strict=True)]
            costs = replace(costs, state_bytes=needs, activation_bytes=[0] * len(needs))
        held: dict[Worker, set[int]] = {worker: set() for worker in workers}
        for layer in history.stateful[:-1]:
            for worker in inventory.holders(layer, history.versions[layer]).keys() & held.keys():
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
            swaps = self._ledger.policy.recovery.swaps
            count, memory = _stock_of(workers[0]).microbatches, history.blueprint.memory or self._memory_of(workers)
            wishes = history.blueprint.stages, swaps or not costs.is_measured, swaps, reach
            request = layouts.Request(costs, [*held.values()], count, memory, *wishes)
            found = layouts.stages_for(request) or layouts.stages_for(replace(request, keeps_ends=False))
            if found is None and is_all and (history.blueprint.memory is None or self._ledger.stopping):
                found = layouts.stages_for(replace(request, memory=inf, stages=request.stages or len(workers)))
            if found is None:
                return False
            stages, counts = found, layouts.replica_counts(request, found)
        seats = layouts.seated(stages, counts, [*held.values()], costs.state_bytes, [w.node for w in workers])
        self.placed = [workers[at] for stage in seats for at in stage]
        cuts, firsts = [0, *(stage.stop for stage in stages)], [0, *accumulate(counts)]
        self.layout = Layout(cuts, firsts, self._ledger.policy.recovery.swaps)
        self._only_saves = only_saves
        self.exposed = layouts.exposed_stages(stages, counts, reach)
        return True

    def report(self) -> None:
        """Log the layout that is about to train, and now rather than at a failure what averaging could not repair."""
        ledger, history, layout = self._ledger, self._history, self.layout
        assert layout is not None
        self._trained = layout
        workers = [[self.placed[rank].number for rank in ranks] for ranks in layout.replicas]
        ledger.log("layout", layers=[list(stage) for stage in layout.stages], workers=workers)
        policy, stages = ledger.policy.recovery, layout.stages
        layers = [layer for layer in recovery.unprotected(policy, stages, history.kinds) if layer in history.stateful]
        if not self._reported.issuperset(layers):
            self._reported.update(layers)
            warning = (
                f"layer(s) {some_of(layers)} cannot be rebuilt by averaging: they are frozen or tied, or no "
                "neighbouring stage has a layer of the same classes and shapes"
            )
            # By default averaging is only the last resort, so that is no cause for a warning.
            ledger.log("cannot be averaged", "" if policy == recovery.Policy() else warning, layers=layers)
        self._report_exposed(layout)
        ends = {0, len(stages) - 2} - {*swapped_pairs(stages, history.kinds)}
        if policy.swaps and len(stages) > 1 and ends and "swap" not in self._reported:
            self._reported.add("swap")
            pairs = [[first, first + 1] for first in sorted(ends)]
            warning = (
                f"stages {' and '.join(map(str, pairs))} do not begin and end with the same kinds of layer, so they do "
                "not swap places, and one is a poor copy of the other"
            )
            ledger.log("cannot be swapped", warning, stages=pairs)

    def _report_exposed(self, layout: Layout) -> None:
        ledger, key = self._ledger, (*layout.cuts, None, *self.exposed)
        if not self.exposed or key in self._reported:
            return
        self._reported.add(key)
        advice = "it would resume from its last save" if ledger.policy.saves else "nothing is saved without checkpoint="
        warning = (
            f"on {layout.size} worker(s), recovery={list(ledger.policy.recovery.methods)} has no source for stage(s) "
            f"{some_of(self.exposed)} of {len(layout.stages)}, so losing such a worker ends the job; {advice}"
        )
        layers = [layer for at in self.exposed for layer in layout.stages[at]]
        ledger.log("unprotected", warning, stages=self.exposed, layers=layers)

    def _reach(self, workers: int) -> list[int]:
        """See `layouts.Request.reach`."""
        history, policy = self._history, self._ledger.policy
        methods, limit = policy.recovery.methods, policy.recovery.max_rollback
        # The steps between the copies that outlive a worker.
        intervals = [policy.snapshot_every or inf] * (policy.takes_snapshots and workers > 1)
        intervals += [policy.save_every or inf] * policy.saves
        rolls_back = EXACT in methods and any(limit is None or interval <= limit for interval in intervals)
        if rolls_back or (STALE in methods and intervals and workers > 1):
            return []
        reach = reach_of(policy.recovery, history.kinds, history.stateful)
        # Where averaging helps no layer, a stage of nothing but stateless ones is not worth a lopsided cut.
        return reach if workers > 1 and any(reach[at] > at for at in history.stateful[:-1]) else [0] * len(reach)

    def _memory_of(self, workers: Sequence[Worker]) -> float:
        known, crowds = self._memories, Counter(worker.node for worker in workers)
        self._memories = {worker.node: known.get(worker.node, 0) for worker in self._ledger.workers.values()}
        for worker in workers:
            self._memories[worker.node] = max(self._memories[worker.node], _stock_of(worker).memory)
        return min(
            self._memories[w.node] / crowds[w.node] if _stock_of(w).shares_memory else _stock_of(w).memory
            for w in workers
        )


def _stock_of(worker: Worker) -> LayerInventory:
    assert worker.stock is not None
    return worker.stock
