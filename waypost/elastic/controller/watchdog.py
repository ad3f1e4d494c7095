"""Which workers are frozen, which hang, and whom the others are waiting for."""

from itertools import pairwise
from math import inf
from typing import NamedTuple

from waypost.elastic.controller.state import ControllerState, Generation, State, Worker
from waypost.elastic.protocol.messages import MEETING, STEP, WAITING_PHASES
from waypost.elastic.protocol.policy import RESTART

FROZEN, HUNG, BLOCKED, GROUP_STUCK = "frozen", "hung", "blocked", "group stuck"
GPU_HUNG = "gpu hung"
# Loading a library holds the interpreter's lock, and with it the heartbeat.
STARTING_SILENCE_SECONDS = 120.0
ALL_SILENT_FACTOR = 6
_REPORT_SECONDS = 30.0
_USUAL_STEPS = 10
# As shares of the heartbeat timeout: how long a GPU may run no probe, once the other ranks have stood still this long.
_GPU_SILENCE, _PEERS_STALLED = 0.7, 0.4
_AT_WORK = State.MEMBER, State.LEAVING, State.RESTORING, State.RELEASED


class Finding(NamedTuple):
    kind: str
    worker: Worker
    seconds: float


class Watchdog:
    def __init__(self, ledger: ControllerState) -> None:
        self._ledger = ledger
        # When it last bore with the silence of all who train, and the step at which it last gave up on a lone worker.
        self._bore_until = -inf
        self._lone_step: int | None = None
        # The program has shown that it keeps the heartbeat from beating.
        self._holds_lock = False

    def heard(self, worker: Worker) -> None:
        now = self._ledger.now
        # A silence that was borne with is not held against it as a hang either.
        if (silence := now - worker.heard) > self._ledger.policy.heartbeat_timeout:
            worker.moved = min(worker.moved + silence, now)
        worker.heard = now

    def examine(self) -> list[Finding]:
        """Also logs, once, a rank that has kept the others waiting for long."""
        ledger, findings = self._ledger, self._frozen()
        # A pipeline's stages evaluate together even after their generation, and are then right to wait for a late one.
        is_one_late = any(worker.beat.phase != MEETING for worker in ledger.having(State.LEAVING, State.RELEASED))
        for worker in ledger.having(State.STARTING, State.RESTORING, State.LEAVING, State.RELEASED):
            if ledger.policy.mode == RESTART and worker.state is State.LEAVING:
                if (seconds := ledger.now - worker.since) > ledger.policy.unblock_timeout:
                    findings.append(Finding(BLOCKED, worker, seconds))
            elif is_one_late and worker.beat.phase == MEETING:
                worker.moved = ledger.now
            else:
                findings += _overdue(ledger, [worker], report=worker.state is State.LEAVING)
        if (generation := ledger.generation) is not None:
            findings += _in_generation(ledger, generation)
        return findings

    def _frozen(self) -> list[Finding]:
        ledger, now, timeout = self._ledger, self._ledger.now, self._ledger.policy.heartbeat_timeout
        silent = [w for w in ledger.workers.values() if now - w.heard > timeout and w.state is not State.PENDING]
        if not silent:
            return []
        needed = {w for w in ledger.workers.values() if w.state in _AT_WORK or ledger.is_holder(w)}
        all_silent = not needed.isdisjoint(silent) and all(_is_silent(ledger, worker) for worker in needed)
        if all_silent and self._bears_with(len(needed)):
            if now - self._bore_until > timeout:
                warning = f"all who train are silent; after {ALL_SILENT_FACTOR * timeout:.0f} s they are replaced"
                ledger.log("all silent", warning, workers=sorted(worker.number for worker in needed))
            self._bore_until = now

        def limit_of(worker: Worker) -> float:
            if worker.state is State.STARTING:
                return STARTING_SILENCE_SECONDS
            # They do not all come out of such a call at the same moment.
            return ALL_SILENT_FACTOR * timeout if worker in needed and now - self._bore_until < timeout else timeout

        return [
            Finding(FROZEN, worker, now - worker.heard) for worker in silent if now - worker.heard > limit_of(worker)
        ]

    def _bears_with(self, count: int) -> bool:
        """Several that fall silent together are likely in one call that holds the interpreter's lock, or the network is
        out. Spares do not make that call, so hearing them proves nothing; and giving up on all would lose steps.

        A lone worker has no such excuse, until its successor falls silent at the same step.
        """
        if count > 1:
            return True
        if self._ledger.now - self._bore_until >= self._ledger.policy.heartbeat_timeout:
            self._holds_lock = self._holds_lock or self._lone_step == self._ledger.step
            self._lone_step = self._ledger.step
        return self._holds_lock


def _in_generation(ledger: ControllerState, generation: Generation) -> list[Finding]:
    members = [worker for worker in generation.members if worker.state is State.MEMBER]
    # What a silent one last said is out of date, and the others are right to wait for it.
    if not members or any(_is_silent(ledger, worker) for worker in members):
        return []
    if ledger.policy.mode == RESTART:
        ahead, behind = _standings(members)
        if hung_gpus := _hung_gpus(ledger, members, ahead, behind):
            return hung_gpus
        # The others are waiting for whoever is behind in some group, unless that one is itself waiting in another.
        awaited = [worker for worker in members if worker in behind and worker not in ahead]
        # NCCL counts one when it is queued, so that holds only of a rank whose GPU has completed all that it was given.
        idle = [worker for worker in awaited or members if not worker.beat.device_busy]
        overdue = _overdue(ledger, idle or awaited or members, report=0 < len(idle) < len(members))
        # A subgroup may rightly work on for long without the others, so it is no hang while any rank gets somewhere.
        last_move = max(worker.moved for worker in members)
        if ledger.now - last_move <= min(_in_step_limit(ledger), ledger.policy.idle_timeout):
            return []
        if awaited and idle:
            return overdue
        if not behind and len(idle) == len(members):  # nothing tells them apart
            return overdue[:1]
        # An abort shows who is stuck, and who was only waiting.
        return [finding._replace(kind=GROUP_STUCK) for finding in overdue[:1]]
    busy = [w for w in members if w.beat.phase not in WAITING_PHASES and w.number not in generation.votes]
    if busy:
        return _overdue(ledger, busy, report=len(busy) < len(members))
    seconds = ledger.now - max(worker.moved for worker in members)
    laggard = next((worker for worker in members if worker.number not in generation.votes), members[0])
    return [Finding(GROUP_STUCK, laggard, seconds)] if seconds > _in_step_limit(ledger) else []


def _standings(members: list[Worker]) -> tuple[set[Worker], set[Worker]]:
    """Who has begun more collectives than another rank of one of its groups, and who has begun fewer."""
    groups: dict[str, dict[int, list[Worker]]] = {}
    for worker in members:
        for name, count in worker.beat.collectives.items():
            groups.setdefault(name, {}).setdefault(count, []).append(worker)
    ahead, behind = set[Worker](), set[Worker]()
    for by_count in groups.values():
        for fewer, more in pairwise(sorted(by_count)):
            behind.update(by_count[fewer])
            ahead.update(by_count[more])
    return ahead, behind


def _hung_gpus(
    ledger: ControllerState, members: list[Worker], ahead: set[Worker], behind: set[Worker]
) -> list[Finding]:
    """A GPU that waits for a slow peer may run no probe either, so it counts only if all sound ones are waiting too."""
    timeout = ledger.policy.heartbeat_timeout
    silent = [worker for worker in members if worker.beat.device_silent > _GPU_SILENCE * timeout]
    sound = [worker for worker in members if worker.beat.device_silent < _PEERS_STALLED * timeout]
    # Then no peer is merely slow, and an abort shows whose GPU is stuck. All may rightly block their drivers at once.
    if len(silent) == len(members) and (held_up := [worker for worker in silent if worker.beat.device_held_up]):
        return [Finding(GROUP_STUCK, held_up[0], held_up[0].beat.device_silent)]
    if not silent or not sound or any(ledger.now - worker.moved < _PEERS_STALLED * timeout for worker in sound):
        return []

    def is_waiting(other: Worker) -> bool:
        # In the same call as the silent ones, it has done all that their GPUs can need. But a save may block a driver.
        is_with_them = all(one.beat.device_held_up and one.beat.waits_in == other.beat.waits_in != "" for one in silent)
        return other.beat.device_busy or (other not in behind and (other in ahead or is_with_them))

    if not all(map(is_waiting, sound)):
        return []
    # Of several, all but one may only be waiting for that one.
    return [Finding(GPU_HUNG if len(silent) == 1 else GROUP_STUCK, silent[0], silent[0].beat.device_silent)]


def _overdue(ledger: ControllerState, workers: list[Worker], report: bool) -> list[Finding]:
    findings = []
    for worker in workers:
        seconds, beat = ledger.now - worker.moved, worker.beat
        if _is_silent(ledger, worker):
            continue
        in_step = beat.phase in (STEP, *WAITING_PHASES) and beat.phase != MEETING
        if seconds > (_in_step_limit(ledger) if in_step else ledger.policy.idle_timeout):
            findings.append(Finding(HUNG, worker, seconds))
        elif report and not worker.reported and seconds > max(_REPORT_SECONDS, _USUAL_STEPS * ledger.step_seconds):
            worker.reported, rank = True, ledger.rank_of(worker)
            warning = f"the others have waited {seconds:.0f} s for rank {rank}, {worker}, in phase {beat.phase!r}"
            ledger.log("waiting for", warning, worker=worker.number, rank=rank, phase=beat.phase, stack=beat.stack)
    return findings


def _is_silent(ledger: ControllerState, worker: Worker) -> bool:
    return ledger.now - worker.heard > ledger.policy.heartbeat_timeout / 2


def _in_step_limit(ledger: ControllerState) -> float:
    return max(ledger.policy.hang_timeout, _USUAL_STEPS * ledger.step_seconds)
