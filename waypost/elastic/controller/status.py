"""The job as it stands, for `waypost status`."""

from typing import Any

from waypost.elastic.controller.state import ControllerState, Worker, WorkerState


def status_of(state: ControllerState, excluded: list[str], stragglers: set[int]) -> dict[str, Any]:
    generation, holding = state.generation, {worker.node for worker in state.holders()}
    elapsed = 0 if state.first_formed is None else state.now - state.first_formed
    return {
        "state": _state_of(state),
        "mode": state.policy.mode,
        "step": state.step,
        "durable_step": state.durable,
        "generation": state.generations,
        "world_size": len(generation.members) if generation else 0,
        "min_workers": state.least,
        "max_workers": state.most,
        "step_seconds": state.step_seconds,
        # The share of the time since training began that went into steps which were not redone.
        "goodput": min(state.useful_seconds / elapsed, 1.0) if elapsed else None,
        "metrics": state.metrics,
        "steps_lost_if_node_dies": steps_at_risk(state, holding if len(holding) == 1 else set()),
        "steps_lost_if_all_die": state.unsaved_steps,
        "draining": sorted(state.draining),
        "excluded": excluded,
        "workers": [_row(state, worker, stragglers) for worker in state.workers.values()],
    }


def _state_of(state: ControllerState) -> str:
    if state.stopping:
        return "stopping"
    if state.generation is not None:
        return "training"
    if any(worker.done for worker in state.workers.values()):
        return "finishing"
    if state.first_formed is None:
        return "starting"
    return "recovering" if state.awaited else "waiting for workers"


def steps_at_risk(state: ControllerState, vital: set[str]) -> dict[str, int]:
    """By node, the steps that would be lost with it, if the live state depends on each of the `vital` nodes."""
    return {node: state.unsaved_steps if node in vital else 0 for node in sorted(state.by_node) if node}


def _row(state: ControllerState, worker: Worker, stragglers: set[int]) -> dict[str, Any]:
    hello, is_spare = worker.hello, worker.state is WorkerState.READY and state.generation is not None
    return {
        "worker": worker.number,
        "rank": state.rank_of(worker),
        "state": "spare" if is_spare else worker.state.value,
        "phase": worker.beat.phase if worker.state not in (WorkerState.PENDING, WorkerState.READY) else None,
        "node": worker.node or None,
        "host": hello and hello.host,
        "address": hello and hello.address,
        "pid": hello and hello.pid,
        "microbatches": worker.microbatches,
        "compute_seconds": worker.compute_seconds,
        "wait_seconds": worker.wait_seconds,
        "straggler": worker.number in stragglers,
        "leaving": worker.evict_reason or None,
    }
