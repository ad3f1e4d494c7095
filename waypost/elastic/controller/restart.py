"""The controller's restart mode, in which the user's program takes its own steps, saves and restores.

The controller commits no step here. It follows what the program reports, and calls it again in each generation.
"""

from itertools import pairwise
from typing import Any

from waypost.elastic.controller import watchdog
from waypost.elastic.controller.mode import Components, Mode
from waypost.elastic.controller.state import ControllerState, Worker, WorkerState
from waypost.elastic.controller.watchdog import BLOCKED, GPU_HUNG, GROUP_STUCK, Diagnosis
from waypost.elastic.protocol import messages

# As shares of the heartbeat timeout: how long a GPU may run no probe, once the other ranks have stood still this long.
_GPU_SILENCE, _PEERS_STALLED = 0.7, 0.4


class RestartMode(Mode):
    retries_in_process = True

    def __init__(self, components: Components) -> None:
        super().__init__(components)
        self._has_restored = False  # whether the program has ever restored with a Checkpointer
        self._has_tried_saving = False  # whether saving the snapshot has been tried since the job last trained
        # The steps of the newest finite snapshot, of the newest that has parity on other nodes, and of such a save.
        self._snapshot: int | None = None
        self._protected = self._finite_save = 0
        self._takes_snapshots = False
        self._save_ordered = 0, 0  # the generation, and the number of saves so far, at the last `SaveNext`

    def on_ready(self, worker: Worker, ready: messages.Ready) -> None:
        worker.unsaved, worker.gpu = ready.unsaved, ready.gpu

    def on_message(self, worker: Worker, message: messages.FromWorker) -> None:
        state = self._state
        match message:
            case messages.Beat(step=int(step)) if step > state.step and state.rank_of(worker) == 0:
                self._follow_program(step)
            case messages.Restored(generation, step, level, by_level) if generation == state.generations:
                state.log_about(worker, "restored", step=step, level=level, bytes_by_level=by_level)
                if state.rank_of(worker) == 0:
                    # Nothing is lost in a rollback, even if it goes to step 0.
                    state.step = step if message.is_rollback else state.step
                    self._on_restored(step, message.saved, message.root_step)
            case messages.Note("snapshot", {"step": int(step), "levels": levels, "healthy": True}):
                self._snapshot, self._takes_snapshots = step, True
                self._protected = step if "peer" in levels else min(self._protected, step)

    def on_saved(self, worker: Worker, report: messages.Saved) -> None:
        # NaN is no reason to give up here, because the program may roll back by itself.
        self._saves.record(worker, report, is_unasked=True)
        if not report.error and report.facts.get("healthy", True):
            self._finite_save = report.step

    def has_unsaved_steps(self) -> bool:
        return self._state.first_formed is not None

    def advance(self) -> None:
        state = self._state
        has_survivor = any(worker.joined is not None for worker in state.workers.values())
        # A program with a Checkpointer has a root of its own, so `_on_restored` decides for it.
        if state.first_formed is not None and not has_survivor and not self._has_restored:
            self._budget.give_up_unless_resumable()
        if not (chosen := self._pool.choose()):
            self._rendezvous.begin_waiting()
            if not self._save_snapshot(state.workers_in(WorkerState.READY)):
                self._rendezvous.wait(is_saved=True)
            return
        self._rendezvous.waiting_since = None
        if self._pool.delays_first_generation(chosen):
            return
        # Snapshots on a node with no member cannot be read, and parity may be used up by the lost node. So save first.
        nodes = {worker.node for worker in chosen}
        if not self._save_snapshot([w for w in state.workers_in(WorkerState.READY) if w.node not in nodes]):
            self._has_tried_saving = False
            self._rendezvous.form(_by_node(chosen), messages.TRAIN)

    def review_generation(self) -> None:
        generation = self._state.generation
        assert generation is not None
        # Once one member has returned, the others nearly have, so it is too late to pause them.
        is_running = generation.purpose == messages.TRAIN and len(generation.active) == len(generation.members)
        if not is_running or generation.pausing:
            return
        # A pause saves too, but would only interrupt a program that has not come to a step boundary yet.
        must_save = bool(self._saves.requests) and generation.steps > 0
        if self._pool.wants_regroup() or (must_save and not self._takes_snapshots):
            generation.pausing = True
            self._state.send(generation.members, messages.Pause(generation.number))
        elif must_save and self._save_ordered != (order := (generation.number, self._saves.successes)):
            self._save_ordered = order
            self._state.send(generation.members[:1], messages.SaveNext())

    def find_hangs(self) -> list[Diagnosis]:
        state, diagnoses = self._state, []
        for worker in state.workers_in(WorkerState.STARTING, WorkerState.LEAVING):
            if worker.state is WorkerState.STARTING:
                diagnoses += watchdog.overdue(state, [worker], report=False)
            elif (seconds := state.now - worker.since) > state.policy.unblock_timeout:
                diagnoses.append(Diagnosis(BLOCKED, worker, seconds))
        if members := watchdog.members_to_examine(state):
            diagnoses += _hung_members(state, members)
        return diagnoses

    def status(self) -> dict[str, Any]:
        state = self._state
        keepers = [worker for worker in state.workers.values() if worker.joined is not None]
        nodes, silent = {w.node for w in keepers}, {w.node for w in keepers if state.is_silent(w)}

        def lost(snapshot: int | None) -> int | None:
            # A program that has no Checkpointer names no steps.
            is_known = self._has_restored or state.furthest or state.first_formed is None
            return max(state.step - max(snapshot or 0, self._finite_save), 0) if is_known else None

        def lost_with(node: str) -> int | None:
            # Parity is only sure to cover one node, and a silent one may be gone already.
            return lost(self._protected if len(nodes) > 1 and len(silent) <= (node in silent) else None)

        return {
            "snapshot_step": self._snapshot,
            "steps_lost_if_worker_dies": lost(self._snapshot),
            "steps_lost_if_node_dies": {
                node: lost_with(node) if node in nodes else 0 for node in sorted(state.by_node)
            },
            "steps_lost_if_all_die": lost(None),
        }

    def _follow_program(self, step: int) -> None:
        """Advance the job to the step that rank 0 has named, which may be several steps further."""
        state, generation = self._state, self._state.generation
        assert generation is not None
        if (chosen := state.policy.resume_step) is not None and not self._has_restored:
            state.end(error=f"it was to resume from step {chosen}, but the program has not called restore()")
        seconds, count, generation.stepped = state.now - generation.stepped, step - state.step, state.now
        if generation.steps:
            state.step_seconds = seconds / count
            state.useful_seconds += seconds * min(max(step - state.furthest, 0) / count, 1)
        generation.steps += 1
        state.log("step", step=step - 1, generation=generation.number, workers=len(generation.members))
        state.step, state.stepped_at = step, state.now
        if step > state.furthest:
            state.furthest = step
            self._budget.progressed()

    def _on_restored(self, step: int, is_saved: bool, root_step: int | None) -> None:
        state = self._state
        if not step and state.step and not state.policy.has_root and not self._saves.has_checkpoint:
            state.end(
                error=f"the job's state was lost at step {state.step} before anything was saved, and it would have to "
                "start again from step 0; save sooner, or pass checkpoint= to allow that"
            )
            return
        self._has_restored = True
        state.set_restored_step(step)
        self._saves.has_checkpoint |= is_saved
        # The program would resume from this step, so a later one cannot count as durable.
        if is_saved or step < (state.durable or 0):
            state.durable = step if is_saved else None
        if state.durable is None and root_step is not None and root_step <= step:
            state.durable = root_step
        # The snapshot's parity may have been used up, or lie on nodes that the job has left.
        self._snapshot, self._protected = None if is_saved or not step else step, 0
        self._finite_save = step if is_saved else min(root_step or 0, step)

    def _save_snapshot(self, idle: list[Worker]) -> bool:
        """Form a generation only to save the snapshot, if the `idle` workers hold part of it. True if it was formed."""
        if self._has_tried_saving or all(worker.unsaved is None for worker in idle):
            return False
        self._has_tried_saving = True
        survivors = [worker for worker in self._state.workers_in(WorkerState.READY) if worker.joined is not None]
        self._rendezvous.form(_by_node(survivors), messages.SAVE_ONLY)
        return True


def _by_node(workers: list[Worker]) -> list[Worker]:
    """Order the workers as programs for torchrun expect: a node's ranks follow each other, in their GPUs' order."""
    first: dict[str, int] = {}
    for worker in sorted(workers, key=lambda worker: worker.number):
        first.setdefault(worker.node, worker.number)
    return sorted(workers, key=lambda worker: (first[worker.node], worker.gpu, worker.number))


def _hung_members(state: ControllerState, members: list[Worker]) -> list[Diagnosis]:
    """Tell which member the others are waiting for, from how many collectives each has begun."""
    ahead, behind = ahead_and_behind(members)
    if diagnoses := hung_gpus(state, members, ahead, behind):
        return diagnoses
    # The others wait for a rank that is behind in some group, unless that rank is itself waiting in another.
    awaited = [worker for worker in members if worker in behind and worker not in ahead]
    # NCCL counts a collective when it is queued, so that holds only for a rank whose GPU has finished its work.
    idle = [worker for worker in awaited or members if not worker.beat.device_busy]
    overdue = watchdog.overdue(state, idle or awaited or members, report=0 < len(idle) < len(members))
    # A subgroup may rightly work on for long without the others, so it is no hang while any rank gets somewhere.
    last_move = max(worker.progressed_at for worker in members)
    if state.now - last_move <= min(watchdog.in_step_limit(state), state.policy.idle_timeout):
        return []
    if awaited and idle:
        return overdue
    if not behind and len(idle) == len(members):  # nothing tells them apart
        return overdue[:1]
    # An abort shows who is stuck, and who was only waiting.
    return [diagnosis._replace(kind=GROUP_STUCK) for diagnosis in overdue[:1]]


def ahead_and_behind(members: list[Worker]) -> tuple[set[Worker], set[Worker]]:
    """The workers that have begun more collectives than another rank of one of their groups, and those with fewer."""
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


def hung_gpus(
    state: ControllerState, members: list[Worker], ahead: set[Worker], behind: set[Worker]
) -> list[Diagnosis]:
    """Find a GPU that runs no probe. It may be waiting for a slow peer, so it counts only if all others wait too."""
    timeout = state.policy.heartbeat_timeout
    silent = [worker for worker in members if worker.beat.device_silent > _GPU_SILENCE * timeout]
    responsive = [worker for worker in members if worker.beat.device_silent < _PEERS_STALLED * timeout]
    # If all are silent, no peer is merely slow, and an abort shows which GPU is stuck. But it takes a probe that has
    # reached its GPU, since all ranks may rightly block CUDA's driver at once.
    if len(silent) == len(members) and (held_up := [worker for worker in silent if worker.beat.device_held_up]):
        return [Diagnosis(GROUP_STUCK, held_up[0], held_up[0].beat.device_silent)]
    have_stalled = all(state.now - worker.progressed_at >= _PEERS_STALLED * timeout for worker in responsive)
    if not silent or not responsive or not have_stalled:
        return []

    def is_waiting(other: Worker) -> bool:
        # A rank in the same call as the silent ones has done all that their GPUs can need. Their probes must have
        # reached their GPUs, though, because a save may block CUDA's driver.
        is_with_them = all(one.beat.device_held_up and one.beat.waits_in == other.beat.waits_in != "" for one in silent)
        return other.beat.device_busy or (other not in behind and (other in ahead or is_with_them))

    if not all(map(is_waiting, responsive)):
        return []
    # Of several silent GPUs, all but one may only be waiting for that one.
    return [Diagnosis(GPU_HUNG if len(silent) == 1 else GROUP_STUCK, silent[0], silent[0].beat.device_silent)]
