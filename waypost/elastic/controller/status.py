"""The job as it stands, for `waypost status`."""

from typing import Any

from waypost.elastic.controller.state import ControllerState, State, Worker
from waypost.elastic.protocol.policy import RESTART


def status_of(ledger: ControllerState, excluded: list[str], stragglers: set[int]) -> dict[str, Any]:
    generation, unsaved = ledger.generation, max(ledger.step - (ledger.durable or 0), 0)
    elapsed = 0 if ledger.first_formed is None else ledger.now - ledger.first_formed
    nodes = sorted({worker.node for worker in ledger.workers.values() if worker.node})
    return {
        "state": _state_of(ledger),
        "mode": ledger.policy.mode,
        "step": ledger.step,
        "durable_step": ledger.durable,
        "generation": ledger.generations,
        "world_size": len(generation.members) if generation else 0,
        "min_workers": ledger.least,
        "max_workers": ledger.most,
        "step_seconds": ledger.step_seconds,
        # The share of the time since training began that went into steps which were not redone.
        "goodput": min(ledger.useful_seconds / elapsed, 1.0) if elapsed else None,
        "metrics": ledger.metrics,
        "steps_lost_if_node_dies": _at_risk(ledger, nodes, unsaved),
        "steps_lost_if_all_die": unsaved,
        "draining": sorted(ledger.draining),
        "excluded": excluded,
        "workers": [_row(ledger, worker, stragglers) for worker in ledger.workers.values()],
    }


def _state_of(ledger: ControllerState) -> str:
    if ledger.stopping:
        return "stopping"
    if ledger.generation is not None:
        return "training"
    if any(worker.done for worker in ledger.workers.values()):
        return "finishing"
    if ledger.first_formed is None:
        return "starting"
    return "recovering" if ledger.awaited else "waiting for workers"


def _at_risk(ledger: ControllerState, nodes: list[str], unsaved: int) -> dict[str, int]:
    if ledger.policy.mode == RESTART:
        # Only the program knows whether it takes snapshots, so this is the most that can be lost.
        training = {worker.node for worker in ledger.having(State.MEMBER)}
        return {node: unsaved if node in training else 0 for node in nodes}
    holding = {worker.node for worker in ledger.holders()}
    return {node: unsaved if holding == {node} else 0 for node in nodes}


def _row(ledger: ControllerState, worker: Worker, stragglers: set[int]) -> dict[str, Any]:
    hello, is_spare = worker.hello, worker.state is State.READY and ledger.generation is not None
    return {
        "worker": worker.number,
        "rank": ledger.rank_of(worker),
        "state": "spare" if is_spare else worker.state.value,
        "phase": worker.beat.phase if worker.state not in (State.PENDING, State.READY) else None,
        "node": worker.node or None,
        "host": hello and hello.host,
        "address": hello and hello.address,
        "pid": hello and hello.pid,
        "microbatches": worker.microbatches,
        "compute_seconds": worker.compute_seconds,
        "wait_seconds": worker.wait_seconds,
        "straggler": worker.number in stragglers,
        "leaving": worker.doomed or None,
    }
