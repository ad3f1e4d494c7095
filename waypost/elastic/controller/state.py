"""Everything that the controller knows, and the operations on it that all its parts share."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from waypost.elastic.controller.events import Action, End, KillWorker, Log, Send
from waypost.elastic.protocol.config import JobPolicy
from waypost.elastic.protocol.gathers import Place
from waypost.elastic.protocol.messages import SETUP, Beat, Hello, Revoke, ToWorker, Vote
from waypost.elastic.protocol.plans import LayerInventory, Version

# Eight missed heartbeats. This only decides what `waypost status` shows; the watchdog has its own limits.
_SILENT_SECONDS = 2.0


class WorkerState(Enum):
    PENDING = "pending"  # asked of Ray, which may have no room for it yet
    STARTING = "starting"  # in the user's set-up
    READY = "ready"
    ASSEMBLING = "assembling"  # in the user's set-up, with the other workers of a new sharded replica
    DISBANDING = "disbanding"  # its sharded replica is over, and it has yet to come out of the function
    RESTORING = "restoring"
    MEMBER = "member"
    LEAVING = "leaving"  # its generation is over, and it has yet to send `Ready`
    LATE = "late"  # the same, but the others go on without it
    RELEASED = "released"  # in the code after the loop
    RETURNED = "returned"
    SET_ASIDE = "set aside"  # it holds a GPU that does not work


class Lateness(NamedTuple):
    """How and where a worker was late."""

    kind: str
    step: int
    rank: int | None
    held_from: float  # when the others began to wait for it
    is_habit: bool  # it has been late before, and has not kept up for long since


@dataclass(eq=False)
class Worker:
    number: int
    attempt: int  # how many failures had been counted when its present attempt began
    since: float  # when it entered its present `state`
    state: WorkerState = WorkerState.PENDING
    is_placed: bool = False  # it is known to have room, even while it is `PENDING`
    hello: Hello | None = None
    # The step of its replica. A worker may give one up, but only a restore, a heal or a commit gives it one.
    holds: int | None = None
    done: bool = False  # it has left its loop at the job's step
    has_left: bool = False  # as in `Ready`
    copies: set[Version] = field(default_factory=set)  # the earlier states of its `shard` that it has in memory
    unsaved: int | None = None  # in restart mode or a sharded job: the step of its snapshot, if the root lacks that
    gpu: int = 0  # in restart mode: the index of its GPU, which is its local rank for life; 0 without GPUs
    replica: "Replica | None" = field(default=None, repr=False)  # the sharded replica that it is in
    shard: int = 0  # its rank in its last sharded replica, which is the part of the state that it `holds`
    inventory: LayerInventory | None = None  # in a pipeline, where it `holds` the step if it has any needed layer
    lacks_model: bool = False  # in a pipeline: it has returned, but gave the weights to another rank
    evict_reason: str = ""  # why it must leave the job; if set, it never trains again
    has_failed: bool = False  # its function has raised, and it stays only until its replica is safe
    slow: bool = False  # it is a straggler that is to be swapped for a spare
    lateness: Lateness | None = None  # of the last time that the others went on without it
    audited_at: int | None = None  # the step before which it last passed an audit, or else had its first
    joined: float | None = None  # when it first became a member
    entered: int = 0  # the last generation in which it got as far as its loop
    place: Place = (0, 0, 0)  # how far it is known to have come in its loop
    break_even_seconds: float | None = None  # how long it must stay to make up for the stalls of its joining and loss
    beat: Beat = field(default_factory=lambda: Beat(SETUP, 0))
    heard_at: float = 0.0
    progressed_at: float = 0.0
    reported: bool = False  # the log has warned that the others are waiting for it
    compute_seconds: float = 0.0  # this and the next are moving averages for a step
    wait_seconds: float = 0.0
    pace: float = 0.0  # a moving average of its seconds for one microbatch
    microbatches: int = 0
    faults: int = 0  # how often it has been found to compute wrongly

    @property
    def node(self) -> str:
        return self.hello.node if self.hello else ""

    @property
    def partners(self) -> list["Worker"]:
        """The workers of its sharded replica, which do everything together. Without one, only itself."""
        return self.replica.workers if self.replica else [self]

    def __str__(self) -> str:
        return f"worker {self.number}" + (f" (pid {self.hello.pid} on {self.hello.host})" if self.hello else "")


@dataclass(eq=False)
class Replica:
    """Workers that share one copy of the state, in one call of the function. The loss of any of them ends it."""

    number: int
    workers: list[Worker]  # by shard
    purpose: str
    assembled_at: float
    has_joined: bool = False  # it has been in a generation, so its state may no longer be that of the set-up
    index: int = 0  # its place among the replicas of its last generation

    @property
    def is_leaving(self) -> bool:
        return any(worker.evict_reason for worker in self.workers)

    def is_in(self, state: WorkerState) -> bool:
        return all(worker.state is state for worker in self.workers)


@dataclass(eq=False)
class Generation:
    """One membership of the workers' group. Any change of members ends it."""

    number: int
    purpose: str
    members: list[Worker]
    formed: float
    stepped: float  # when its last step was committed
    sources: list[int]  # the ranks that held the state when it was formed
    votes: dict[int, Vote] = field(default_factory=dict)
    steps: int = 0
    pausing: bool = False
    speeds: dict[int, float] = field(default_factory=dict)
    shifts: list[int] = field(default_factory=lambda: [0])  # the `Retry.shift` of each try at the present step

    def __post_init__(self) -> None:
        self.ranks = {worker.number: rank for rank, worker in enumerate(self.members)}
        self.active = set(self.ranks)  # the members whose part is not over yet
        self.stages = [self.members]  # the groups that do the same work: all members, or each stage's replicas

    @property
    def tries(self) -> int:
        """How many tries at the present step are over."""
        return len(self.shifts) - 1


class ControllerState:
    def __init__(self, policy: JobPolicy, now: float) -> None:
        self.policy, self.now = policy, now
        self.least, self.most = policy.least, policy.most
        self.witnesses = 0  # how many spares join beyond `most`, to break the tie of an audit
        self.workers: dict[int, Worker] = {}
        self.by_node: dict[str, list[Worker]] = {}  # only the workers that have connected
        self.replicas: dict[int, Replica] = {}  # only sharded ones
        self.generation: Generation | None = None
        self.generations = 0
        self.step = self.furthest = 0  # the steps that are committed, and the most that there have ever been
        self.durable: int | None = None  # the steps that the root has
        self.step_seconds = self.useful_seconds = 0.0
        self.first_formed: float | None = None
        self.stepped_at: float | None = None  # when the last step was done
        self.metrics: dict[str, float] = {}
        self.attempted_at = now  # when a generation or a restore was last ordered
        self.draining: dict[str, None] = {}  # the nodes that are being drained, oldest first
        self.stopping, self.stopping_since = "", now  # why the job is to save and end, and since when
        self.failure: End | None = None  # once the job has given up: the error that it will end with
        # The step of the last save or snapshot, if that held NaN or infinity and nothing has been restored since.
        self.non_finite_step: int | None = None
        self.ended = False
        self.awaited: set[int] = set()  # the workers that must be ready before the next generation is formed
        self.changes = 1  # how often the workers or their states have changed since the last reconciliation
        self.actions: list[Action] = []

    @property
    def least_for_now(self) -> int:
        """The minimum less the late workers, which are expected back too soon for the job to save and wait."""
        late = {partner for worker in self.workers_in(WorkerState.LATE) for partner in worker.partners}
        return max(self.least - len(late), 1)

    @property
    def unsaved_steps(self) -> int:
        return max(self.step - (self.durable or 0), 0)

    @property
    def saved_text(self) -> str:
        """Describe the root's newest save, for messages."""
        if self.durable is None:
            return "nothing is saved"
        return f"step {self.durable} is saved" + " with NaN or infinity" * (self.durable == self.non_finite_step)

    def steps_at_risk(self, vital: set[str]) -> dict[str, int]:
        """By node, the steps that would be lost with it, if the live state depends on each of the `vital` nodes."""
        return {node: self.unsaved_steps if node in vital else 0 for node in sorted(self.by_node) if node}

    def workers_in(self, *states: WorkerState) -> list[Worker]:
        return [worker for worker in self.workers.values() if worker.state in states]

    def available_workers(self) -> list[Worker]:
        """The ready workers that could stay and train."""
        return [] if self.stopping else [w for w in self.workers_in(WorkerState.READY) if not w.evict_reason]

    def holders(self) -> list[Worker]:
        """The workers that have the state of the present step, but for late ones, which cannot be asked for it."""
        return [w for w in self.workers.values() if self.is_holder(w) and w.state is not WorkerState.LATE]

    def is_holder(self, worker: Worker) -> bool:
        """Whether `worker` has the state of the present step."""
        return worker.holds == self.step

    def is_silent(self, worker: Worker) -> bool:
        limit = min(_SILENT_SECONDS, self.policy.heartbeat_timeout / 2)
        return worker.state is not WorkerState.PENDING and self.now - worker.heard_at > limit

    def rank_of(self, worker: Worker) -> int | None:
        return self.generation.ranks.get(worker.number) if self.generation else None

    def set_state(self, worker: Worker, state: WorkerState) -> None:
        worker.state, worker.since, worker.progressed_at, worker.reported = state, self.now, self.now, False
        if state in (WorkerState.LEAVING, WorkerState.RESTORING):
            self.awaited.add(worker.number)
        else:
            self.awaited.discard(worker.number)
        self.changes += 1

    def send(self, workers: Iterable[Worker], message: ToWorker) -> None:
        self.actions.append(Send([worker.number for worker in workers], message))

    def log(self, kind: str, warning: str = "", **fields: Any) -> None:
        self.actions.append(Log(kind, {"step": self.step, **fields}, warning))

    def log_about(self, worker: Worker, kind: str, warning: str = "", **fields: Any) -> None:
        pid = worker.hello and worker.hello.pid
        who = {"worker": worker.number, "rank": self.rank_of(worker), "node": worker.node, "pid": pid}
        if worker.state is WorkerState.LATE and worker.lateness:  # it is still where the others left it
            who |= {"step": worker.lateness.step, "rank": worker.lateness.rank}
        self.log(kind, warning, **who | fields)

    def log_cut_short(self, worker: Worker) -> None:
        warning = f"{worker} did not finish the code after the loop; what it alone was to do there may be missing"
        self.log_about(worker, "ending cut short", warning)

    def register(self, worker: Worker, hello: Hello) -> None:
        worker.hello = hello
        self.by_node.setdefault(hello.node, []).append(worker)

    def remove(self, worker: Worker) -> None:
        """Forget `worker` and kill it, even if it is reported dead, so that no process lives on unknown."""
        del self.workers[worker.number]
        if worker.hello is not None:
            self.by_node[worker.node].remove(worker)
            if not self.by_node[worker.node]:
                del self.by_node[worker.node]
        self.awaited.discard(worker.number)
        self.actions.append(KillWorker(worker.number))
        self.changes += 1

    def end_generation(self) -> list[Worker]:
        """End the generation, so that none of its votes counts. Returns the members that have yet to send `Ready`."""
        members = self.generation.members if self.generation else []
        leaving = [w for w in members if w.number in self.workers and w.state is not WorkerState.READY]
        self.generation = None
        for worker in leaving:
            self.set_state(worker, WorkerState.LEAVING)
        self.changes += 1
        return leaving

    def revoke(self, why: str) -> None:
        """End the generation, and tell its members to abort their step."""
        if (generation := self.generation) is not None:
            self.log("aborted", generation=generation.number, why=why)
            self.send(self.end_generation(), Revoke(generation.number))

    def set_restored_step(self, step: int) -> None:
        """Go to the step that was restored. This is the only way for a committed step to be done again."""
        chosen, may_be_past = self.policy.resume_step, self.policy.has_resumed_before
        if chosen is not None and not self.furthest and (step < chosen or (step > chosen and not may_be_past)):
            self.end(error=f"it was to resume from step {chosen}, but would go on from {step}; see `waypost verify`")
        if step < self.step:
            warning = f"no worker has step {self.step}, so {self.step - step} step(s) are redone"
            self.log("rolled back", warning, to=step)
        self.step, self.furthest, self.non_finite_step = step, max(self.furthest, step), None

    def note_health(self, step: int, is_healthy: bool) -> None:
        """Record whether a save or snapshot was finite. An older one may end after a newer, as on closing with NaN."""
        if step >= (self.non_finite_step or 0):
            self.non_finite_step = None if is_healthy else step

    def stop(self, cause: str) -> None:
        """Save at the next step boundary, and end."""
        if not self.stopping:
            self.stopping, self.stopping_since, self.changes = cause, self.now, self.changes + 1

    def give_up(self, error: str, traceback: str = "") -> None:
        """Stop, and then end with this error. If the members cannot reach a step boundary, also call `revoke`."""
        if self.failure is None and not self.ended:
            self.failure, self.changes = End(error=error, traceback=traceback), self.changes + 1
            self.log("giving up", error=error)
            self.stop("a failure")

    def end(self, finishers: Sequence[Worker] = (), error: str = "", stopped: bool = False) -> None:
        """End at once. For an error after which some worker could still save, use `give_up`."""
        if not self.ended:
            self.ended, traceback = True, ""
            if self.failure is not None:
                # A job that fails before it has restored does not know what its root has.
                is_known = self.policy.has_root and (self.durable is not None or self.step > 0)
                parts = [self.failure.error, self.saved_text * is_known, "" if stopped else error]
                finishers, error, traceback, stopped = (), "; ".join(filter(None, parts)), self.failure.traceback, False
            elif finishers and self.non_finite_step is not None:
                finishers, error = (), f"the training ended with NaN or infinity in step {self.non_finite_step}"
            outcome = "stopped" if stopped else "failed" if error else "finished"
            self.log("ended", outcome=outcome, error=error, durable=self.durable)
            self.actions.append(End([worker.number for worker in finishers], error, traceback, stopped))
