"""The messages between the workers and the controller. They are typed MessagePack, never pickles.

A step is a count: a worker that holds step n has applied n updates, and works on the one numbered n. A generation is
one membership of the workers' group. A message that names an older generation is ignored.

With `replica_size`, a worker is first assembled into a replica, in which its rank is the index of its shard. A worker
that is in no replica is loose. A generation's members are then whole replicas.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from waypost.elastic.protocol import Message, gathers, rollbacks
from waypost.elastic.protocol.plans import LayerInventory, LayerTask, Outcome, Plan, StageReport, Version
from waypost.recovery.audits import Result
from waypost.recovery.divergence import GuardRollback
from waypost.recovery.guard import GuardState

MAX_MESSAGE_BYTES = 4 << 20

# The phases that a worker reports in its heartbeat. In `WAITING_PHASES` it waits for other workers.
SETUP, FIRST_STEP, STEP, BETWEEN_STEPS, PATIENT = "set-up", "first step", "step", "between steps", "patient"
RENDEZVOUS, HEAL, REDUCE, COMMIT = "rendezvous", "heal", "reduce", "commit"
# A pipeline's worker waits for other stages: inside a step, and outside one (as in an evaluation).
PIPELINE, MEETING = "pipeline", "meeting"
WAITING_PHASES = RENDEZVOUS, HEAL, REDUCE, COMMIT, PIPELINE, MEETING

# What a worker answers to a probe. It is `EXCUSED` in all work that may rightly take long on one worker alone.
WAITING, COMPUTING, EXCUSED = "waiting", "computing", "excused"

# The purposes of a generation: to train, only to pass the state to other workers, only to save the state, or for a
# pipeline's stages to save and then stay together for the code after their loop.
TRAIN, HAND_OVER, SAVE_ONLY, FINISH = "train", "hand over", "secure", "finish"
# How many of a pipeline's members get the addresses from the driver, and from each member that has them.
FAN_OUT = 64


class Hello(Message, frozen=True):
    """The first message on a worker's control connection."""

    worker: int
    node: str
    host: str
    address: str
    pid: int


class Lifeline(Message, frozen=True):
    """The first message on a worker's second connection, whose end makes the kernel kill the worker."""

    worker: int


class Pulse(Message, frozen=True):
    """The first message on the connection by which a loop's worker shows that its process runs."""

    worker: int


class Doing(Message, frozen=True):
    """The answer to a `Probe`."""

    what: str


class Beat(Message, frozen=True):
    """A worker's heartbeat. All fields but `phase`, `progress` and `stack` are for restart mode."""

    phase: str
    progress: int  # changes whenever the worker makes any progress
    collectives: dict[str, int] = {}  # by process group, how many collectives the worker has begun
    step: int | None = None  # the last step that the program has named
    stack: str = ""  # the main thread's stack, sent only after a while without progress
    waits_in: str = ""  # the call that the program is in, if ranks wait for each other there without a collective
    device_busy: bool = False  # the GPU has yet to run some of those collectives, or is stuck before them
    device_silent: float = 0.0  # with NCCL: the seconds for which the GPU has run none of its tiny probe kernels
    device_held_up: bool = False  # whether the probes reached the GPU, which they do not while a call blocks CUDA


class Ready(Message, frozen=True):
    """The worker is in no group, and waits for the controller's next order."""

    holds: int | None = None  # the step of its state, if it has one
    done: bool = False  # it has left its training loop for good
    fault: str = ""  # the error that broke its group, unless the controller revoked the generation first
    unsaved: int | None = None  # in restart mode or when loose: the step of a snapshot that the root lacks
    inventory: LayerInventory | None = None
    gpu: int = 0  # in restart mode: the index of its GPU, which is its local rank in every generation
    replica: int = 0  # the sharded replica that it is in; 0 if it is loose, or the job has none
    restored: rollbacks.Origin | None = None  # in a loop's answer to `RestoreState`
    has_left: bool = False  # it is out of its loop, as by `break`, and no rollback can take it back in


class Joined(Message, frozen=True):
    """The worker has connected to its generation, and has the job's state."""

    generation: int
    nbytes: int = 0  # the bytes that it received, if it had to be healed


class Numbers(Struct, frozen=True, array_like=True):
    """What a data-parallel worker adds to its vote for the guard. Its norms are of sums that are not yet divided."""

    share: tuple[int, int]  # its first microbatch, and the one after its last
    loss: float  # a weighted sum
    loss_weight: float
    own_norm: float  # of its gradients before they were reduced
    summed_norm: float  # of its copy of all replicas' sum
    divisor: float = 1.0  # times the total of the votes' counts, if any, it makes the sum a mean without a loss scale
    may_overflow: bool = False  # a GradScaler will lower its scale if the sum is not finite
    is_ordered: bool = False  # the sum's bits do not depend on who had which share
    unmixed_norm: float | None = None  # under FSDP: of its gradients before its replica averaged them
    samples: str = ""  # describes the whole batch; only rank 0 sends it, and only in a step that is done again
    # `loss` and its weight without the microbatches that have NaN for a loss and zeros for gradients.
    unmasked_loss: tuple[float, float] | None = None


class Vote(Message, frozen=True):
    """The worker has the reduced gradients of this step, and will apply them once the controller sends `Commit`."""

    generation: int
    step: int
    microbatches: int = 0
    compute_seconds: float = 0.0
    wait_seconds: float = 0.0
    count: int | float | None = None
    used: bytes = b""  # a bit for each parameter that got a gradient
    metrics: dict[str, tuple[float, float]] = {}  # by name: a weighted sum, and the sum of the weights
    digest: str = ""  # a hash of its replica, if the controller asked for a comparison
    stale: bool = False  # a gradient changed after it had been sent, so all workers must reduce again
    stage_report: StageReport | None = None
    data_report: bytes = b""  # how far it has read a stream, which spares the others from reading that too
    tries: int = 0  # that of the `Retry` which it answers
    numbers: Numbers | None = None


class Audited(Message, frozen=True):
    """In place of a vote, at the end of a try that is a pass of an audit. The answer is a `Retry`."""

    generation: int
    step: int
    tries: int
    results: list[Result]


class Broken(Message, frozen=True):
    """The worker has voted and waits for the decision, but data that it sent to a peer has not arrived."""

    generation: int
    fault: str


class Saved(Message, frozen=True):
    """A save to the root has ended. It has succeeded if `error` is empty."""

    step: int
    seconds: float = 0.0
    error: str = ""
    facts: dict[str, Any] = {}  # more fields for the event log
    is_hopeless: bool = False  # the store can never work as it is configured, so a retry cannot help
    line: int = 0  # of the state that has been saved; a pipeline's save may end after a rollback


class Restored(Message, frozen=True):
    """What the program's Checkpointer found in restart mode, or what a sharded replica has restored."""

    generation: int
    step: int
    level: str | None = None
    bytes_by_level: dict[str, int] = {}
    saved: bool = False  # the root has this step too, whichever level it was read from
    root_step: int | None = None  # of the root's newest finite checkpoint
    is_rollback: bool = False  # the guard in the program has gone back, and logs why


class PreemptionNotice(Message, frozen=True):
    cause: str  # the name of the signal that the worker got


class Failed(Message, frozen=True):
    """The user's function has raised, or the worker's GPU has failed."""

    summary: str
    traceback: str
    step: int | None = None
    fatal: bool = False  # a retry cannot help
    # The worker still has the state of the last committed step, and sends `Ready` next to save it or hand it over.
    keeps_state: bool = False
    device_failed: bool = False  # its GPU runs no more kernels, so its process is of no more use


class Returned(Message, frozen=True):
    """The user's function has returned."""

    generation: int
    lacks_model: bool = False  # a pipeline gave its weights to another rank, so this worker's value cannot be the job's


class Note(Message, frozen=True):
    """An event for the job's event log."""

    kind: str
    fields: dict[str, Any] = {}
    warning: str = ""


class Share(Message, frozen=True):
    """A key and value that the driver relays to all members of the generation, including the sender."""

    generation: int
    key: str
    value: bytes
    # Every member sends this key. A value is then relayed when it first arrives, and again once all have sent it.
    is_from_all: bool = False


FromWorker = (
    Beat
    | Doing
    | Ready
    | Joined
    | Vote
    | Audited
    | Broken
    | Saved
    | Restored
    | PreemptionNotice
    | Failed
    | Returned
    | Note
    | Share
    | gathers.Request
    | rollbacks.Report
)


class RestoreState(Message, frozen=True):
    """No worker holds the state: restore it from the root, or start afresh, and then send `Ready` again."""

    # A pipeline's worker loads nothing. It only reports the root's newest checkpoint that is not among these.
    damaged: list[str] = []
    # A checkpoint's URL. A pipeline's worker then only verifies its data: part `share[0]` of `share[1]` equal parts.
    verify: str = ""
    share: tuple[int, int] = (0, 1)
    # For a loop: the copy in the worker's memory to take instead, and the last rollback, with the line that it began.
    copy: Version | None = None
    plan: GuardRollback | None = None
    line: int = 0


class Save(Message, frozen=True):
    """An order to save this step to the root."""

    step: int
    new_writer: bool = False  # claim the root again, because another worker has saved since, or a save has failed
    term: int = 1  # the number of writers so far, by which a newer writer fences the older ones


class MemberPosition(Struct, frozen=True, array_like=True):
    rank: int = 0
    size: int = 1
    sources: int = 0  # how many of a loop's ranks hold the state; they are the first ranks
    local_rank: int = 0
    local_size: int = 1
    node: int = 0
    nodes: int = 1


class Assemble(Message, frozen=True):
    """An order for a loose worker to join a new replica, call the function in it, and send `Ready` from its loop."""

    replica: int  # counts from 1, and is never used again
    position: MemberPosition  # within the replica
    port: int = 0  # of the replica's TCPStore on the driver's host; the driver fills it in
    purpose: str = TRAIN  # with `SAVE_ONLY` the workers, which may be of any number, only save their snapshot


class Disband(Message, frozen=True):
    """The replica is over: leave the function, keep the shard, and send `Ready` as a loose worker."""

    replica: int


class Form(Message, frozen=True):
    """An order to join a new generation. `split_form` cuts it down to each member's `position` and part of `plan`."""

    generation: int
    purpose: str
    members: list[int]  # by rank, the worker's number
    nodes: list[int]  # by rank, the index of the worker's node
    step: int = 0
    # The ranks that hold the state, from which all others are healed. A member of a sharded replica gets the indices
    # of the replicas that hold its own shard.
    sources: list[int] = []
    compare: bool = False  # whether the first vote must carry a digest
    port: int = 0  # of the generation's TCPStore on the driver's host, if it has one; the driver fills it in
    plan: Plan | None = None  # only for a pipeline
    save: Save | None = None  # only for a pipeline, which then saves before anything else
    position: MemberPosition = MemberPosition()
    replica_size: int = 0  # with sharded replicas, a member's rank is its replica's index times this, plus its shard
    snapshot_term: int = 0  # if not 0, a sharded replica that is now alone begins with a snapshot, under this term
    history: GuardState | None = None  # the guard's state at `step`
    line: int = 0
    copies: rollbacks.CopyOrder | None = None


class Revoke(Message, frozen=True):
    """The generation is over: abort the step that is under way, leave the group and send `Ready`."""

    generation: int


class DiscardLayers(Message, frozen=True):
    """A pipeline's worker must discard its copies of these layers, because replicas of them differ."""

    layers: list[int]


class Commit(Message, frozen=True):
    """Every member has voted, so the step counts: apply it."""

    generation: int
    step: int
    count: int | float | None = None
    used: bytes = b""
    metrics: dict[str, float] = {}
    # What to do once the step is applied: rank 0 saves; all leave the group; all send a digest with their next vote.
    save: Save | None = None
    regroup: bool = False
    compare: bool = False
    speeds: dict[int, float] = {}  # by replica, its relative share of the next microbatches, where that is not 1
    snapshot: bool = False  # the first sharded replica takes a snapshot, as the writer of this `term` (see `Save`)
    term: int = 0
    outcome: Outcome | None = None
    data_reports: list[bytes] = []
    skipped: bool = False  # the step is bad: it uses up its number and its data, and nothing is applied
    history: GuardState | None = None  # the guard's state after the step; it has its events only if one is new
    check: bool = False  # look for NaN and infinity in the state once the step is applied
    copies: rollbacks.CopyOrder | None = None


class Retry(Message, frozen=True):
    """The guard has vetoed the step, or the try was an audit's: roll it back, and do it again in this generation."""

    generation: int
    step: int
    tries: int  # how many there have been in this generation
    shift: int  # each replica takes the usual share of the one that is this many after it
    compare: bool = False  # whether the vote must carry a digest
    audit: list[int] = []  # if any, the try is another pass of an audit, over these layers; a loop has only layer 0
    regroup: bool = False  # a pipeline's workers leave the group instead, so that a suspect's layers can move
    idle: list[int] = []  # the replicas of a loop that get no microbatch, in rising order


class ReduceAgain(Message, frozen=True):
    """A member's vote was `stale`: reduce the gradients once more, and vote again."""

    generation: int
    step: int


class Pause(Message, frozen=True):
    """In restart mode: save at the next step boundary, leave the program and send `Ready`."""

    generation: int


class SaveNext(Message, frozen=True):
    """In restart mode, for rank 0: make the program's next snapshot a save."""


class Release(Message, frozen=True):
    """The last step is durable, so the worker may run the code after its loop."""

    rank: int
    world_size: int


class Leave(Message, frozen=True):
    """The job is over: return the function's value to Ray."""


class Probe(Message, frozen=True):
    """A step is overdue: say at once what the worker is `Doing`."""


class Ping(Message, frozen=True):
    """Shows the workers that the driver is alive."""


ToWorker = (
    RestoreState
    | Assemble
    | Disband
    | Form
    | Revoke
    | DiscardLayers
    | Commit
    | Retry
    | ReduceAgain
    | Save
    | Pause
    | SaveNext
    | Release
    | Leave
    | Ping
    | Probe
    | Share
    | gathers.Reply
    | rollbacks.Order
)
# The messages that a worker acts on at once, on its client's thread.
Signal = Revoke | Pause | Disband


def split_form(form: Form) -> Iterator[tuple[int, Form]]:
    """Each member's number, and its part of `form`. Telling all of them everything would cost their number squared."""
    per_node, placed = Counter(form.nodes), Counter[int]()
    common, size, sources = replace(form, members=[], nodes=[], sources=[]), len(form.members), len(form.sources)
    assert form.plan is not None or form.replica_size or form.sources == [*range(sources)]
    by_shard: list[list[int]] = [[] for _ in range(form.replica_size or 1)]
    for rank in form.sources if form.replica_size else ():
        by_shard[rank % form.replica_size].append(rank // form.replica_size)
    plans = _plans(form.plan, size) if form.plan else [None] * size
    for rank, (worker, node, plan) in enumerate(zip(form.members, form.nodes, plans, strict=True)):
        position = MemberPosition(rank, size, sources, placed[node], per_node[node], node, len(per_node))
        placed[node] += 1
        yield worker, replace(common, position=position, plan=plan, sources=by_shard[rank % len(by_shard)])


def _plans(plan: Plan, size: int) -> Iterator[Plan]:
    rounds: list[list[list[LayerTask]]] = [[[] for _ in plan.rounds] for _ in range(size)]
    for number, tasks in enumerate(plan.rounds):
        for task in tasks:
            for rank in {task.rank, *(source.rank for source in task.sources)}:
                rounds[rank][number].append(task)
    for rank, own in enumerate(rounds):
        first = FAN_OUT * (rank + 1)
        passes_to = [*range(first, min(first + FAN_OUT, size))]
        yield replace(plan, rounds=own, addresses=plan.addresses if rank < FAN_OUT else [], passes_to=passes_to)


class ShareRelay:
    """Decides which of the `Share` messages of one generation go on to its members."""

    def __init__(self, form: Form) -> None:
        self.members, self._generation = form.members, form.generation
        self._values: dict[str, Counter[bytes]] = {}

    def relay(self, share: Share) -> list[Share]:
        """The messages that every member is to get, now that `share` has arrived."""
        if share.generation != self._generation:
            return []
        if not share.is_from_all:
            return [share]
        values = self._values.setdefault(share.key, Counter())
        values[share.value] += 1
        # Two different values are enough to show every member one that is not its own.
        relayed = [share] if values[share.value] == 1 and len(values) <= 2 else []
        if len(values) == 1 and values[share.value] == len(self.members):
            del self._values[share.key]
            relayed.append(share)
        return relayed
