"""The decisions of a loop with sharded replicas: what the workers' reports mean, and what is to happen next."""

from collections import Counter
from typing import Any

from msgspec.structs import replace

from waypost.elastic.controller.data_parallel import DataParallelMode
from waypost.elastic.controller.mode import Components
from waypost.elastic.controller.sharded import hangs
from waypost.elastic.controller.sharded.commit import ShardedCommitter
from waypost.elastic.controller.sharded.pool import ReplicaPool
from waypost.elastic.controller.sharded.replicas import Snapshot, workers_of
from waypost.elastic.controller.sharded.rescue import Rescue
from waypost.elastic.controller.sharded.risks import Risks
from waypost.elastic.controller.state import Replica, Worker, WorkerState
from waypost.elastic.controller.watchdog import Diagnosis
from waypost.elastic.protocol import messages
from waypost.elastic.protocol.rollbacks import Origin

# A job that only waits for a replica's set-up saves after this long. A save at once would slow down that set-up.
_UNSAVED_SECONDS = 5.0


class ShardedMode(DataParallelMode):
    retries_in_process = True
    _committer: ShardedCommitter

    def __init__(self, components: Components, pool: ReplicaPool) -> None:
        super().__init__(components, ShardedCommitter(components, pool.replicas))
        self._replica_pool, self._replicas = pool, pool.replicas
        self._rescue, self._risks = Rescue(components, pool.replicas), Risks(self._state)
        # What the restoring replica has answered so far: each worker's step, and its first rank's report.
        self._restored: dict[Worker, int | None] = {}
        self._report = messages.Restored(0, 0)
        self._released: dict[Worker, None] = {}  # by rank, those that are in the code after the loop or through it

    def is_stale(self, worker: Worker, ready: messages.Ready) -> bool:
        return ready.replica not in (0, worker.replica and worker.replica.number)

    def on_ready(self, worker: Worker, ready: messages.Ready) -> None:
        replica = worker.replica
        if not ready.replica or replica is None:
            self._on_loose(worker, ready)
        elif worker.state is WorkerState.RESTORING and not self._rewinder.awaits(worker):
            self._on_restore_answered(worker, replica, ready)
        else:
            super().on_ready(worker, ready)
            if [w for w in replica.workers if w.state is WorkerState.ASSEMBLING] == [worker]:
                self._replica_pool.note_set_up(has_succeeded=True)

    def on_message(self, worker: Worker, message: messages.FromWorker) -> None:
        if isinstance(message, messages.Restored) and worker.state is WorkerState.RESTORING:
            self._report = message
        elif isinstance(message, messages.Note):
            self._risks.on_snapshot(worker, message.fields)
            if not message.fields["healthy"] and self._rollbacks.is_on:
                self._rewinder.suspect(f"the snapshot of step {message.fields['step']} holds NaN or infinity")
        elif worker.replica is not None:
            super().on_message(worker, message)

    def on_saved(self, worker: Worker, report: messages.Saved) -> None:
        if worker.replica is not None and worker.replica.purpose == messages.SAVE_ONLY:
            self._saves.record(worker, report, is_unasked=True)
        else:
            super().on_saved(worker, report)

    def on_failed(self, worker: Worker, report: messages.Failed) -> None:
        # A partner may have noticed first, but a failure in the code after the loop must not pass for success.
        if worker in self._released:
            self._budget.record_failure(worker, replace(report, fatal=True))
        if worker.replica is not None:
            # The budget counts no failure of a worker that must leave, which could then be assembled without end.
            self._break(worker.replica, f"{worker} failed", is_setback=bool(worker.evict_reason))

    def on_lost(self, worker: Worker) -> None:
        super().on_lost(worker)
        self._released.pop(worker, None)
        if (replica := worker.replica) is None:
            return
        if worker.done and worker.state is WorkerState.RETURNED:  # its partners need it no more
            self._replicas.dismiss(worker, replica)
        else:
            self._break(replica, f"{worker} is lost", is_setback=False)

    def find_hangs(self) -> list[Diagnosis]:
        state = self._state
        for replica in [*state.replicas.values()]:
            if pair := hangs.find_mismatch(state, replica):
                state.give_up(
                    f"at step {state.step}, {pair[0]} waits in a collective of its replica that {pair[1]} has gone "
                    "past: the program uses the sharded model on only some ranks, as in `if job.rank == 0: "
                    "evaluate(model)`. Every rank of a replica must make each call to it",
                    pair[0].beat.stack,
                )
                self._replicas.disband(replica, "only some of its ranks have used the model")
        return hangs.find_hangs(state)

    def prepare(self) -> None:
        super().prepare()
        state, replicas = self._state, self._replicas
        if self._released or (state.stopping and not self._has_steps_to_save()):
            return
        is_scattered = state.generation is None and not any(map(replicas.has_state, state.replicas.values()))
        if is_scattered and (state.awaited or not self._rescue.gather(can_train=not self._is_short())):
            return
        if not any(worker.done for worker in state.workers.values()):
            self._replica_pool.assemble_loose(self._budget.count)

    def advance(self) -> None:
        state, ready = self._state, self._replicas.ready()
        if self._is_rolling_back(workers_of(ready)) or (state.failure is None and self._is_finishing(ready)):
            return
        chosen = self._pool.choose()
        if not self._is_short():
            self._rendezvous.waiting_since = None
        if chosen and self._pool.delays_first_generation(chosen):
            return
        if self._replicas.missing(workers_of(ready)):
            self._advance_without_state(can_train=bool(chosen))
        elif not chosen:
            self._wait_with_state(ready)
        else:
            members = [worker.replica for worker in chosen[:: self._replicas.size] if worker.replica]
            givers = self._givers(ready, besides=members)
            self._form(givers + members, messages.HAND_OVER if givers else messages.TRAIN)

    def status(self) -> dict[str, Any]:
        return self._risks.status()

    def _on_loose(self, worker: Worker, ready: messages.Ready) -> None:
        state, replica = self._state, worker.replica
        self._rewinder.forget(worker)
        if replica is not None and replica.purpose == messages.SAVE_ONLY and not ready.fault:
            self._replicas.dismiss(worker, replica)
        elif replica is not None:
            if ready.fault:
                state.log_about(worker, "group broken", why=ready.fault)
            self._break(replica, ready.fault or f"{worker} has left its replica", is_setback=True)
        if worker in self._released and state.failure is None:
            state.log_cut_short(worker)
        self._released.pop(worker, None)
        worker.holds = worker.holds if worker.holds == ready.holds else None
        worker.done, worker.has_left, worker.unsaved = False, False, ready.unsaved

    def _break(self, replica: Replica, why: str, is_setback: bool) -> None:
        state = self._state
        is_setting_up = any(worker.state is WorkerState.ASSEMBLING for worker in replica.workers)
        holds_up_job = state.generation is None or state.rank_of(replica.workers[0]) is not None
        self._replicas.disband(replica, why)
        if is_setting_up and replica.purpose == messages.TRAIN:
            self._replica_pool.note_set_up(has_succeeded=False)
        if is_setback and holds_up_job:
            self._budget.record_setback(why, max(replica.assembled_at, state.attempted_at))

    def _on_restore_answered(self, worker: Worker, replica: Replica, ready: messages.Ready) -> None:
        """Once every rank has restored, their step is the job's. Until then the replica may still break."""
        state, report = self._state, self._report
        self._restored[worker], worker.done, worker.has_left = ready.holds, ready.done, ready.has_left
        if len(self._restored) < len(replica.workers):
            return
        (step, *others), durable = set(self._restored.values()), state.durable
        if others or step is None:
            state.end(error="the ranks of a replica have restored different steps; all nodes must share checkpoint=")
            return
        self._on_restored(replica.workers[0], ready, level=report.level, bytes_by_level=report.bytes_by_level)
        if step and not report.saved:
            state.durable = next((known for known in (report.root_step, durable) if known and known < step), None)
        for partner in replica.workers:
            partner.holds = step
        self._replicas.snapshot = Snapshot(step, {partner.node for partner in replica.workers})
        self._rescue.on_restored()
        self._risks.on_restored(replica, report)

    def _order_restore(self, workers: list[Worker]) -> None:
        self._restored, self._report = {}, messages.Restored(0, 0)
        super()._order_restore(workers)

    def _go_on_from(self, worker: Worker, ready: messages.Ready, origin: Origin, is_from_root: bool) -> None:
        super()._go_on_from(worker, ready, origin, is_from_root)
        if not is_from_root and worker.replica is not None:  # the rollback has abandoned the snapshots
            self._replicas.snapshot = Snapshot(0, set())
            self._risks.on_restored(worker.replica, messages.Restored(0, 0))

    def _is_short(self) -> bool:
        """Whether the job could not train even if all its workers were in replicas and had the state."""
        state = self._state
        return bool(state.stopping) or not state.policy.size_for(len(self._staying()), state.least_for_now, state.most)

    def _staying(self) -> list[Worker]:
        return [worker for worker in self._replica_pool.usable() if not (worker.replica and worker.replica.is_leaving)]

    def _has_steps_to_save(self) -> bool:
        if self._rescue.is_lost:
            return bool(self._replicas.memory_nodes())
        return not self._saves.is_durable

    def _advance_without_state(self, can_train: bool) -> None:
        """The ready replicas lack a shard. Its holder is on the way, or else one of them must restore."""
        state, rescue = self._state, self._rescue
        restorer = rescue.restorer() if rescue.is_lost and not state.workers_in(WorkerState.DISBANDING) else None
        is_saving = any(replica.purpose == messages.SAVE_ONLY for replica in state.replicas.values())
        if (
            restorer
            and restorer.is_in(WorkerState.READY)
            and not is_saving
            and (can_train or self._has_steps_to_save())
        ):
            self._order_restore(restorer.workers)
        elif self._is_short():
            may_save = rescue.is_under_way or not (rescue.is_lost or rescue.is_hopeless)
            self._wait_for_workers(is_saved=not (may_save and self._has_steps_to_save()))

    def _wait_with_state(self, ready: list[Replica]) -> None:
        """With too few replicas to train: save, take the state off those that must leave, and wait."""
        state, is_short = self._state, self._is_short()
        whole = [replica for replica in ready if self._replicas.has_state(replica)]
        staying = [] if state.stopping else [replica for replica in ready if not replica.is_leaving]
        if is_short:
            self._rendezvous.begin_waiting()
        if whole and (is_short or state.now - max(w.since for w in whole[0].workers) > _UNSAVED_SECONDS):
            self._saves.ensure_durable([replica.workers[0] for replica in whole], is_final=bool(state.stopping))
        is_in_danger = all(replica.is_leaving for replica in whole) and staying
        if is_in_danger or not (whole or (state.stopping and self._saves.is_durable)):
            self._form(self._givers(ready, besides=staying) + staying, messages.HAND_OVER)
        elif is_short:
            self._wait_for_workers(self._saves.is_durable)

    def _wait_for_workers(self, is_saved: bool) -> None:
        # There may be enough but for those that cannot leave a replica before it has handed over.
        usable = len(self._replica_pool.usable())
        self._rendezvous.wait(is_saved, count=usable if usable < self._state.least else len(self._staying()))

    def _givers(self, ready: list[Replica], besides: list[Replica]) -> list[Replica]:
        """A few of the `ready` replicas that have the shards which `besides` lack."""
        missing, givers = self._replicas.missing(workers_of(besides)), []
        for replica in sorted(ready, key=self._replicas.held, reverse=True) if missing else ():
            if (rest := missing & self._replicas.missing(replica.workers)) != missing:
                missing = rest
                givers.append(replica)
        return givers

    def _form(self, members: list[Replica], purpose: str) -> None:
        state, size = self._state, self._replicas.size
        # Those that trained together keep their order, so the writer stays the same while it lives.
        members = sorted(members, key=lambda r: (-self._replicas.held(r), not r.has_joined, r.index, r.number))
        for index, replica in enumerate(members):
            replica.has_joined, replica.index = True, index
        workers = workers_of(members)
        holders = Counter(worker.shard for worker in workers if state.is_holder(worker))
        compare = bool(state.policy.compare_every) and any(1 < count < len(members) for count in holders.values())
        is_alone = purpose == messages.TRAIN and len(members) == 1
        term = self._committer.protect_lone(workers[0]) if is_alone else 0
        self._form_of(workers, purpose, compare=compare, replica_size=size, snapshot_term=term)

    def _is_finishing(self, ready: list[Replica]) -> bool:
        """Once workers have left the loop: save the last step, release their replicas, and end when those return."""
        state, returned = self._state, self._state.workers_in(WorkerState.RETURNED)
        if self._released:
            if all(worker.state is WorkerState.RETURNED for worker in self._released):
                state.end([*self._released])
            return True
        if returned:  # the function has no loop
            finishers = self._pool.choose()
            if finishers and not self._rescue.is_under_way and not self._pool.delays_first_generation(finishers):
                state.end(finishers)
            return bool(finishers)
        holders = [worker for worker in workers_of(ready) if state.is_holder(worker)]
        if not (done := [worker for worker in holders if worker.done]):
            return False
        if self._rendezvous.give_up_if_some_go_on(done, holders):
            return True
        if finished := [replica for replica in ready if all(worker.done for worker in replica.workers)]:
            self._release(sorted(finished, key=lambda replica: (not replica.has_joined, replica.index)))
            return True
        # A rank that was still joining when its partners left the loop gets another chance to leave it with them.
        for replica in (replica for replica in ready if any(worker.done for worker in replica.workers)):
            self._replicas.disband(replica, "only some of its ranks have left the loop")
        return True

    def _release(self, finished: list[Replica]) -> None:
        if self._saves.is_durable:
            self._released = dict.fromkeys(workers_of(finished))
            self._rendezvous.release([*self._released])
        else:
            self._saves.ensure_durable([replica.workers[0] for replica in finished], is_final=True)
