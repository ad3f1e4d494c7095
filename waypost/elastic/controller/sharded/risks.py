"""What `waypost status` shows of sharded replicas: who is in which, and the steps that a loss would cost."""

from typing import Any

from waypost.elastic.controller.sharded.replicas import Snapshot
from waypost.elastic.controller.state import ControllerState, Replica, Worker
from waypost.elastic.protocol.messages import TRAIN, Restored


class Risks:
    def __init__(self, state: ControllerState) -> None:
        self._state = state
        self._snapshot: Snapshot | None = None  # the newest that is known to be whole and finite

    def on_snapshot(self, reporter: Worker, facts: dict[str, Any]) -> None:
        # After its replica has broken, it is no longer known which nodes a worker's snapshot is on.
        if facts["healthy"] and reporter.replica is not None:
            nodes = {worker.node for worker in reporter.partners}
            self._snapshot = Snapshot(facts["step"], nodes, "peer" in facts["levels"] and len(nodes) > 1)

    def on_restored(self, replica: Replica, report: Restored) -> None:
        # Its parity may have been used up.
        is_in_memory = report.step and not report.saved
        self._snapshot = Snapshot(report.step, {worker.node for worker in replica.workers}) if is_in_memory else None

    def status(self) -> dict[str, Any]:
        state = self._state
        # A silent worker may be gone already, and its node with it.
        holders: list[list[Worker]] = [[] for _ in range(state.policy.replica_size)]
        for worker in (worker for worker in state.holders() if not state.is_silent(worker)):
            holders[worker.shard].append(worker)
        places = [{worker.node for worker in workers} for workers in holders]
        vital = {node for nodes in places if len(nodes) == 1 for node in nodes} if all(places) else {*state.by_node}
        there = {node for node, workers in state.by_node.items() if not all(map(state.is_silent, workers))}
        absent = self._snapshot.nodes - there if self._snapshot else set()
        replicas = [replica for replica in state.replicas.values() if replica.purpose == TRAIN]
        return {
            "replicas": [{"replica": r.number, "workers": [worker.number for worker in r.workers]} for r in replicas],
            "snapshot_step": self._snapshot and self._snapshot.step,
            "steps_lost_if_worker_dies": self._lost(absent) if min(map(len, holders)) < 2 else 0,
            "steps_lost_if_node_dies": {
                node: self._lost(absent | {node}) if node in vital else 0 for node in sorted(state.by_node)
            },
        }

    def _lost(self, absent: set[str]) -> int:
        """The steps that would be redone if the job had to restore without the memory of the `absent` nodes."""
        state, snapshot = self._state, self._snapshot
        if snapshot is None or not snapshot.is_whole_without(absent):
            return state.unsaved_steps
        return min(state.unsaved_steps, max(state.step - snapshot.step, 0))
