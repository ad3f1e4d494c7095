"""What `waypost status` shows of any job. Each mode adds to it."""

from typing import Any

from waypost.elastic.controller.state import ControllerState, Worker, WorkerState


def job_status(state: ControllerState, stragglers: set[int]) -> dict[str, Any]:
    elapsed = 0 if state.first_formed is None else state.now - state.first_formed
    return {
        "state": _job_state(state),
        "mode": state.policy.mode,
        "step": state.step,
        "durable_step": state.durable,
        "has_root": state.policy.has_root,
        "generation": state.generations,
        "world_size": len(state.generation.members) if state.generation else 0,
        "min_workers": state.least,
        "max_workers": state.most,
        "step_seconds": state.step_seconds,
        "last_step_age_seconds": None if state.stepped_at is None else state.now - state.stepped_at,
        # The share of the time since training began that went into steps which were not redone.
        "goodput": min(state.useful_seconds / elapsed, 1.0) if elapsed else None,
        "metrics": state.metrics,
        "steps_lost_if_node_dies": state.steps_at_risk(_vital_nodes(state)),
        "steps_lost_if_all_die": state.unsaved_steps,
        "draining": sorted(state.draining),
        "workers": [_worker_status(state, worker, stragglers) for worker in state.workers.values()],
    }


def _vital_nodes(state: ControllerState) -> set[str]:
    """The nodes without which no replica is sure to be left. That of a silent worker may be gone already."""
    holding = {worker.node for worker in state.holders() if not state.is_silent(worker)}
    return set(state.by_node) if not holding else holding if len(holding) == 1 else set()


def _job_state(state: ControllerState) -> str:
    if state.stopping:
        return "stopping"
    if state.generation is not None:
        return "stalled" if any(map(state.is_silent, state.generation.members)) else "training"
    if any(worker.done for worker in state.workers.values()):
        return "finishing"
    if state.first_formed is None:
        return "starting"
    is_recovering = state.awaited or state.workers_in(WorkerState.ASSEMBLING, WorkerState.DISBANDING)
    return "recovering" if is_recovering else "waiting for workers"


def _worker_status(state: ControllerState, worker: Worker, stragglers: set[int]) -> dict[str, Any]:
    hello, is_spare = worker.hello, worker.state is WorkerState.READY and state.generation is not None
    return {
        "worker": worker.number,
        "rank": state.rank_of(worker),
        "replica": worker.replica and worker.replica.number,
        "state": "spare" if is_spare else worker.state.value,
        "phase": worker.beat.phase if worker.state not in (WorkerState.PENDING, WorkerState.READY) else None,
        "node": worker.node or None,
        "host": hello and hello.host,
        "address": hello and hello.address,
        "pid": hello and hello.pid,
        "microbatches": worker.microbatches,
        "compute_seconds": worker.compute_seconds,
        "wait_seconds": worker.wait_seconds,
        "silent_seconds": state.now - worker.heard_at if state.is_silent(worker) else None,
        "straggler": worker.partners[0].number in stragglers,
        "leaving": worker.evict_reason or None,
    }
