"""Which rank of a replica the others wait for. One that waits in a collective looks just as hung as its cause."""

from waypost.elastic.controller import watchdog
from waypost.elastic.controller.restart import ahead_and_behind, hung_gpus
from waypost.elastic.controller.state import ControllerState, Replica, Worker, WorkerState
from waypost.elastic.controller.watchdog import BLOCKED, GROUP_STUCK, Diagnosis
from waypost.elastic.protocol.messages import MEETING, STEP, WAITING_PHASES

_AT_REST = WorkerState.READY, WorkerState.RETURNED
_LEAST_MISMATCH_SECONDS = 2.0


def find_hangs(state: ControllerState) -> list[Diagnosis]:
    diagnoses = watchdog.overdue(state, state.workers_in(WorkerState.STARTING), report=False)
    for worker in state.workers_in(WorkerState.DISBANDING):
        if (seconds := state.now - worker.since) > state.policy.unblock_timeout:
            diagnoses.append(Diagnosis(BLOCKED, worker, seconds))
    members = watchdog.members_to_examine(state)
    waiting = {worker for worker in members if _waits_for_others(state, worker)}
    ahead, behind = set(waiting), set[Worker]()
    is_one_at_work = any(w.beat.phase != MEETING for w in state.workers_in(WorkerState.LEAVING, WorkerState.RELEASED))
    for replica in state.replicas.values():
        working = [worker for worker in replica.workers if worker.state not in _AT_REST]
        # A silent worker's last heartbeat is stale, and those that need it rightly wait.
        if not working or any(watchdog.is_silent(state, worker) for worker in replica.workers):
            continue
        in_front, lagging = ahead_and_behind(replica.workers)
        if working[0].state is not WorkerState.MEMBER:
            if is_one_at_work and all(worker.beat.phase == MEETING for worker in working):
                for worker in working:  # they rightly wait for another replica's part of a sum
                    worker.progressed_at = state.now
            suspects = [worker for worker in working if worker.beat.phase not in WAITING_PHASES] or working
            diagnoses += _hung(state, suspects, lagging - in_front, report=working[0].state is WorkerState.LEAVING)
        elif members:
            suspects = [worker for worker in working if worker not in waiting]
            diagnoses += _hung(state, suspects, lagging - in_front, report=bool(waiting or lagging))
            ahead |= in_front
            behind |= lagging - waiting
    if members and len(waiting) == len(members):
        assert state.generation is not None
        laggard = next((worker for worker in members if worker.number not in state.generation.votes), members[0])
        if (seconds := state.now - max(worker.progressed_at for worker in members)) > watchdog.in_step_limit(state):
            diagnoses.append(Diagnosis(GROUP_STUCK, laggard, seconds))
    return (hung_gpus(state, members, ahead, behind) if members else []) or diagnoses


def _waits_for_others(state: ControllerState, member: Worker) -> bool:
    assert state.generation is not None
    return member.beat.phase in WAITING_PHASES or member.number in state.generation.votes


def _hung(state: ControllerState, suspects: list[Worker], awaited: set[Worker], report: bool) -> list[Diagnosis]:
    """Blame one of a replica's `suspects`, once none of those that it may be waiting for gets anywhere."""
    suspects = [worker for worker in suspects if worker in awaited] or suspects
    # NCCL counts a collective when it is queued, so a rank whose GPU is still at work may be waiting too.
    suspects = [worker for worker in suspects if not worker.beat.device_busy] or suspects
    overdue = watchdog.overdue(state, suspects, report)
    if len(overdue) < len(suspects) or not overdue:
        return []
    # If nothing tells them apart, disbanding the replica shows who is stuck, and who was only waiting.
    is_clear = len(suspects) == 1 or suspects[0] in awaited
    return overdue[:1] if is_clear else [overdue[0]._replace(kind=GROUP_STUCK)]


def find_mismatch(state: ControllerState, replica: Replica) -> tuple[Worker, Worker] | None:
    """A rank that is stuck in a collective, and a partner that has gone on without it and so will never join it."""
    patience = max(state.policy.heartbeat_timeout / 2, _LEAST_MISMATCH_SECONDS)
    still = [worker for worker in replica.workers if worker.heard_at - worker.progressed_at > patience]
    gone_on = [worker for worker in still if _needs_partners_to_follow(state, worker)]
    for other in gone_on[:1]:
        counts = {name: count for name, count in other.beat.collectives.items() if name != "connecting"}
        for worker in (worker for worker in still if not _needs_partners_to_follow(state, worker)):
            if any(worker.beat.collectives.get(name, 0) > count for name, count in counts.items()):
                return worker, other
    return None


def _needs_partners_to_follow(state: ControllerState, worker: Worker) -> bool:
    """Whether `worker` begins no further collective until its partners have come as far as it has."""
    has_voted = state.generation is not None and worker.number in state.generation.votes
    return has_voted or worker.state in _AT_REST or worker.beat.waits_in == STEP or worker.beat.phase == MEETING
