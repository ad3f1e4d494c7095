"""What `waypost status` shows of a pipeline: its stages, and what the loss of each node would cost."""

from typing import Any

from waypost.elastic.controller.pipeline.history import CopyIndex, LayerHistory
from waypost.elastic.controller.pipeline.layouts import LayoutPlanner, backup_ranks_of
from waypost.elastic.controller.state import ControllerState, Worker
from waypost.elastic.protocol.plans import Copy
from waypost.errors import RecoveryError
from waypost.recovery.policy import Rollback


def pipeline_status(state: ControllerState, history: LayerHistory, planner: LayoutPlanner) -> dict[str, Any]:
    layout, placed = planner.layout, planner.placed
    if layout is None:
        return {}
    copies: dict[Worker, list[Copy]] = {worker: [] for worker in placed}
    backup_ranks = backup_ranks_of(layout.replicas, [worker.node for worker in placed])
    # The newest snapshot may still be on its way.
    arrived = [one for one in history.snapshots if one.versions != history.versions] or history.snapshots
    snapshot = arrived[-1] if arrived and state.policy.takes_snapshots else None
    for layer in history.stateful:
        if version := history.versions[layer]:
            for rank in layout.holders_of(layer):
                copies[placed[rank]].append(Copy(layer, version, True))
        if snapshot and (version := snapshot.versions[layer]):
            for stage in range(len(backup_ranks)) if layer == history.shared else [layout.stage_of(layer)]:
                for rank in (layout.replicas[stage][0], backup_ranks[stage]):
                    copies[placed[rank]].append(Copy(layer, version, False))
    # A silent worker may be gone already.
    copies = _thinned({w: held for w, held in copies.items() if w.number in state.workers and not state.is_silent(w)})
    costs = {
        node: _cost_of(state, history, CopyIndex({w: held for w, held in copies.items() if w.node != node}))
        for node in {None, *(worker.node for worker in copies)}
    }
    steps, methods = {}, {}
    for node in sorted(state.by_node):
        steps[node], methods[node] = costs.get(node, costs[None])
    stages = [
        {"layers": [stage.start, stage.stop - 1], "workers": [placed[rank].number for rank in ranks]}
        for stage, ranks in zip(layout.stages, layout.replicas, strict=True)
    ]
    return {"stages": stages, "steps_lost_if_node_dies": steps, "recovery_if_node_dies": methods}


def _thinned(copies: dict[Worker, list[Copy]]) -> dict[Worker, list[Copy]]:
    """Keep each copy on two nodes at most, which is enough to tell what losing any one node would cost."""
    nodes: dict[Copy, set[str]] = {}
    thinned: dict[Worker, list[Copy]] = {}
    for worker, held in copies.items():
        for copy in held:
            if len(known := nodes.setdefault(copy, set())) < 2 and worker.node not in known:
                known.add(worker.node)
                thinned.setdefault(worker, []).append(copy)
    return thinned


def _cost_of(state: ControllerState, history: LayerHistory, copy_index: CopyIndex) -> tuple[int, str]:
    """The steps that a recovery from these copies would lose, and its method."""
    try:
        decision = history.choose(copy_index, state.durable)
    except RecoveryError:
        return state.step - (state.durable or 0), "none"
    if isinstance(decision, Rollback):
        return max(state.step - decision.step, 0), "exact"
    return 0, ", ".join(sorted({repair.method for repair in decision})) or "exact"
