"""All that the controller knows, and the few moves that every part of it makes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from waypost.elastic.controller.events import Action, End, Kill, Log, Send
from waypost.elastic.protocol.messages import SETUP, Beat, Hello, Revoke, ToWorker, Vote
from waypost.elastic.protocol.plans import LayerInventory
from waypost.elastic.protocol.policy import Policy


class State(Enum):
    PENDING = "pending"  # asked of Ray, which may have no room for it yet
    STARTING = "starting"  # in the user's set-up
    READY = "ready"
    RESTORING = "restoring"
    MEMBER = "member"
    LEAVING = "leaving"  # its generation is over, and it has yet to say so
    RELEASED = "released"  # in the code after the loop
    RETURNED = "returned"
    SET_ASIDE = "set aside"  # it holds a GPU that does not work


@dataclass(eq=False)
class Worker:
    number: int
    # How many failures had been counted when its present attempt began.
    attempt: int
    since: float
    state: State = State.PENDING
    hello: Hello | None = None
    # The step of its replica. A worker may disown one, but only a restore, a heal or a commit gives it one.
    holds: int | None = None
    done: bool = False
    unsaved: int | None = None
    # In restart mode: the index of its GPU, which is its local rank for life. Without GPUs, 0 for all.
    gpu: int = 0
    # Of a pipeline. Its worker `holds` the step if it has any layer that may be needed.
    stock: LayerInventory | None = None
    lacks_model: bool = False
    # Why it must go, and may not be a member again.
    doomed: str = ""
    # Its function has raised, and it stays only until its replica is safe.
    has_failed: bool = False
    slow: bool = False
    # When it first became a member, and the last generation in which it got as far as its loop.
    joined: float | None = None
    entered: int = 0
    # How long a loop's replica must stay to make up for what its joining and its loss cost the others.
    repaid_after: float | None = None
    beat: Beat = field(default_factory=lambda: Beat(SETUP, 0))
    heard: float = 0.0
    moved: float = 0.0
    reported: bool = False
    # Smoothed, for a step and for one microbatch.
    compute_seconds: float = 0.0
    wait_seconds: float = 0.0
    pace: float = 0.0
    microbatches: int = 0

    @property
    def node(self) -> str:
        return self.hello.node if self.hello else ""

    def __str__(self) -> str:
        return f"worker {self.number}" + (f" (pid {self.hello.pid} on {self.hello.host})" if self.hello else "")


@dataclass(eq=False)
class Generation:
    number: int
    purpose: str
    members: list[Worker]
    formed: float
    # When its last step was committed.
    stepped: float
    # The ranks that held the state when it was formed.
    sources: list[int]
    votes: dict[int, Vote] = field(default_factory=dict)
    steps: int = 0
    pausing: bool = False
    speeds: dict[int, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.ranks = {worker.number: rank for rank, worker in enumerate(self.members)}
        # The members whose part is not over yet.
        self.active = set(self.ranks)
        # Those who do the same work: all, or in a pipeline each stage's replicas.
        self.stages = [self.members]


class ControllerState:
    def __init__(self, policy: Policy, now: float) -> None:
        self.policy, self.now = policy, now
        self.least, self.most = policy.least, policy.most
        self.workers: dict[int, Worker] = {}
        # Those that have said where they are.
        self.by_node: dict[str, list[Worker]] = {}
        self.generation: Generation | None = None
        self.generations = 0
        # The steps that are committed, the most there have ever been, and those that the root has.
        self.step = self.furthest = 0
        self.durable: int | None = None
        self.step_seconds = self.useful_seconds = 0.0
        self.first_formed: float | None = None
        self.metrics: dict[str, float] = {}
        # When a generation or a restore was last ordered.
        self.tried = now
        # The oldest first.
        self.draining: dict[str, None] = {}
        # Why the job is to save and end, and since when.
        self.stopping, self.stopping_since = "", now
        # Once it has given up: the error that it will end with.
        self.failure: End | None = None
        # The step of the last save or snapshot, if that held NaN or infinity and nothing has been restored since.
        self.non_finite_step: int | None = None
        # In restart mode: whether the program has ever restored with a Checkpointer.
        self.has_restored = False
        self.ended = False
        # The workers that must be heard from before the next generation is formed.
        self.awaited: set[int] = set()
        # How often who is there, or what they do, has changed since the last look.
        self.changes = 1
        self.actions: list[Action] = []

    @property
    def kept(self) -> str:
        """What the root has, for messages."""
        if self.durable is None:
            return "nothing is saved"
        return f"step {self.durable} is saved" + " with NaN or infinity" * (self.durable == self.non_finite_step)

    def having(self, *states: State) -> list[Worker]:
        return [worker for worker in self.workers.values() if worker.state in states]

    def holders(self) -> list[Worker]:
        return [worker for worker in self.workers.values() if self.is_holder(worker)]

    def is_holder(self, worker: Worker) -> bool:
        return worker.holds == self.step

    def rank_of(self, worker: Worker) -> int | None:
        return self.generation.ranks.get(worker.number) if self.generation else None

    def move(self, worker: Worker, state: State) -> None:
        worker.state, worker.since, worker.moved, worker.reported = state, self.now, self.now, False
        (self.awaited.add if state in (State.LEAVING, State.RESTORING) else self.awaited.discard)(worker.number)
        self.changes += 1

    def send(self, workers: Iterable[Worker], message: ToWorker) -> None:
        self.actions.append(Send([worker.number for worker in workers], message))

    def log(self, kind: str, warning: str = "", **fields: Any) -> None:
        self.actions.append(Log(kind, {"step": self.step, **fields}, warning))

    def log_about(self, worker: Worker, kind: str, warning: str = "", **fields: Any) -> None:
        pid = worker.hello and worker.hello.pid
        self.log(kind, warning, worker=worker.number, rank=self.rank_of(worker), node=worker.node, pid=pid, **fields)

    def greet(self, worker: Worker, hello: Hello) -> None:
        worker.hello = hello
        self.by_node.setdefault(hello.node, []).append(worker)

    def remove(self, worker: Worker) -> None:
        """Also a worker that is said to be dead is killed, so that none lives on unknown."""
        del self.workers[worker.number]
        if worker.hello is not None:
            self.by_node[worker.node].remove(worker)
            if not self.by_node[worker.node]:
                del self.by_node[worker.node]
        self.awaited.discard(worker.number)
        self.actions.append(Kill(worker.number))
        self.changes += 1

    def dissolve(self) -> list[Worker]:
        """End the generation, so that no vote of it counts. Returns the members that have yet to say they are ready."""
        members = self.generation.members if self.generation else []
        leaving = [worker for worker in members if worker.number in self.workers and worker.state is not State.READY]
        self.generation = None
        for worker in leaving:
            self.move(worker, State.LEAVING)
        self.changes += 1
        return leaving

    def revoke(self, why: str) -> None:
        if (generation := self.generation) is not None:
            self.log("aborted", generation=generation.number, why=why)
            self.send(self.dissolve(), Revoke(generation.number))

    def go_to(self, step: int) -> None:
        """The state has been restored, which is the only way for a committed step to be done again."""
        if step < self.step:
            warning = f"no worker has step {self.step}, so {self.step - step} step(s) are redone"
            self.log("rolled back", warning, to=step)
        self.step, self.furthest, self.non_finite_step = step, max(self.furthest, step), None

    def note_health(self, step: int, is_healthy: bool) -> None:
        """Of a save or snapshot. An older one may land after a newer, as when a program closes on NaN."""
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

    def end(
        self, finishers: Sequence[Worker] = (), error: str = "", traceback: str = "", stopped: bool = False
    ) -> None:
        """End at once. For an error after which some worker could still save, use `give_up`."""
        if not self.ended:
            self.ended = True
            if self.failure is not None:
                # A job that fails before it has restored does not know what its root has.
                is_known = self.policy.has_root and (self.durable is not None or self.step > 0)
                parts = [self.failure.error, self.kept * is_known, "" if stopped else error]
                finishers, error, traceback, stopped = (), "; ".join(filter(None, parts)), self.failure.traceback, False
            elif finishers and self.non_finite_step is not None:
                finishers, error = (), f"the training ended with NaN or infinity in step {self.non_finite_step}"
            outcome = "stopped" if stopped else "failed" if error else "finished"
            self.log("ended", outcome=outcome, error=error, durable=self.durable)
            self.actions.append(End([worker.number for worker in finishers], error, traceback, stopped))
