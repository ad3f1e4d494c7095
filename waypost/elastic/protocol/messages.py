"""What workers, the controller and the commands say to each other. It is typed MessagePack, never a pickle.

A step is a count: a worker that holds step n has applied n updates, and works on the one numbered n.
"""

from typing import Any

from msgspec import Struct

from waypost.elastic.protocol.plans import LayerInventory, Outcome, Plan, Tally

MAX_MESSAGE_BYTES = 4 << 20

# What a worker is doing. In the last six it waits for others.
SETUP, FIRST_STEP, STEP, BETWEEN_STEPS, PATIENT = "set-up", "first step", "step", "between steps", "patient"
RENDEZVOUS, HEAL, REDUCE, COMMIT = "rendezvous", "heal", "reduce", "commit"
# For a pipeline's other stages: inside a step, and outside one.
PIPELINE, MEETING = "pipeline", "meeting"
WAITING_PHASES = RENDEZVOUS, HEAL, REDUCE, COMMIT, PIPELINE, MEETING

# Why a generation is formed: to train, only to pass the state on, only to make it durable, or for a pipeline's stages
# to save and then stay together after their loop.
TRAIN, HAND_OVER, SECURE, FINISH = "train", "hand over", "secure", "finish"


class _Message(Struct, frozen=True, tag=True, omit_defaults=True):
    pass


class Hello(_Message, frozen=True):
    worker: int
    node: str
    host: str
    address: str
    pid: int
    # With the pid, it tells this process from a later one.
    started: str = ""


class Lifeline(_Message, frozen=True):
    """It opens a second connection, whose end kills the worker."""

    worker: int


class Beat(_Message, frozen=True):
    phase: str
    # It changes whenever the worker gets anywhere.
    progress: int
    # In restart mode: how many collectives it has begun in each of its groups, and its program's last step.
    collectives: dict[str, int] = {}
    step: int | None = None
    # Only once it has stood still for a while.
    stack: str = ""
    # In restart mode: the call that its program is in, if ranks wait for each other there without a collective.
    waits_in: str = ""
    # In restart mode: its GPU may have yet to run some of those collectives, or may be stuck before them.
    device_busy: bool = False
    # With NCCL in restart mode: the seconds for which its GPU has run none of the tiny kernels that probe it.
    device_silent: float = 0.0
    # And whether those kernels have reached the GPU, which they do not while a call blocks the driver.
    device_held_up: bool = False


class Ready(_Message, frozen=True):
    """It is in no group, and waits to be told what to do."""

    holds: int | None = None
    # It has left its loop for good.
    done: bool = False
    # What broke its group, if it was not revoked first.
    fault: str = ""
    # In restart mode: the step of a snapshot that its root lacks.
    unsaved: int | None = None
    stock: LayerInventory | None = None
    # In restart mode: the index of its GPU, which is its local rank in every generation.
    gpu: int = 0


class Joined(_Message, frozen=True):
    generation: int
    # What it was filled with, if it lacked the state.
    nbytes: int = 0


class Vote(_Message, frozen=True):
    """It has the reduced gradients of this step, and will apply them if all have."""

    generation: int
    step: int
    microbatches: int = 0
    compute_seconds: float = 0.0
    wait_seconds: float = 0.0
    count: int | float | None = None
    # A bit for each parameter that got a gradient.
    used: bytes = b""
    # By name: a weighted sum, and the sum of the weights.
    metrics: dict[str, tuple[float, float]] = {}
    digest: str = ""
    # A gradient changed after it had been sent, so all must reduce once more.
    stale: bool = False
    tally: Tally | None = None


class Broken(_Message, frozen=True):
    """It has voted and waits for the decision, but something that it sent has not got through."""

    generation: int
    fault: str


class Saved(_Message, frozen=True):
    step: int
    seconds: float = 0.0
    error: str = ""
    # More for the event log.
    facts: dict[str, Any] = {}
    # The error is of a store that can never work as it is set up.
    is_hopeless: bool = False


class Restored(_Message, frozen=True):
    """In restart mode: what the program's Checkpointer found."""

    generation: int
    step: int
    level: str | None = None
    bytes_by_level: dict[str, int] = {}
    # The root has it too, whichever level it was read from.
    saved: bool = False


class Notice(_Message, frozen=True):
    """It is about to be preempted."""

    cause: str


class Failed(_Message, frozen=True):
    summary: str
    traceback: str
    step: int | None = None
    # Another try cannot help.
    fatal: bool = False
    # A loop's replica is as the last committed step left it. The worker says `Ready` next, to save it or hand it over.
    keeps_state: bool = False
    # Its GPU runs no more kernels, so its process is of no more use.
    device_failed: bool = False


class Returned(_Message, frozen=True):
    generation: int
    # A pipeline has given its weights to another rank, so this one's value is no stand-in for that one's.
    lacks_model: bool = False


class Note(_Message, frozen=True):
    """For the event log."""

    kind: str
    fields: dict[str, Any] = {}
    warning: str = ""


class Share(_Message, frozen=True):
    """The driver passes it on to all members of the generation, the sender too."""

    generation: int
    key: str
    value: bytes
    # Every member shares this key. A value is then passed on when it is first given, and again once all have given it.
    is_from_all: bool = False


FromWorker = Beat | Ready | Joined | Vote | Broken | Saved | Restored | Notice | Failed | Returned | Note | Share


class Restore(_Message, frozen=True):
    """No worker holds the state. Take it from the root, or start afresh, and be ready again.

    A pipeline's worker only says what the root has, besides the checkpoints that are `damaged`.
    """

    damaged: list[str] = []
    # If given, a pipeline's worker only checks this checkpoint's data: of `share[1]` equal parts, number `share[0]`.
    verify: str = ""
    share: tuple[int, int] = (0, 1)


class Save(_Message, frozen=True):
    step: int
    # It must claim the root again: another worker has saved since this one did, or a save has failed.
    new_writer: bool = False
    # How many writers there have been.
    term: int = 1


class Seat(Struct, frozen=True, array_like=True):
    """One member's place in its generation."""

    rank: int = 0
    size: int = 1
    # How many of a loop's ranks hold the state. They come first.
    sources: int = 0
    local_rank: int = 0
    local_size: int = 1
    node: int = 0
    nodes: int = 1


class Form(_Message, frozen=True):
    """A member gets its `seat` in place of `members`, `nodes` and `sources`, and only its own part of `plan`."""

    generation: int
    purpose: str
    # By rank.
    members: list[int]
    nodes: list[int]
    step: int = 0
    # The ranks that hold the state. All others are filled from them.
    sources: list[int] = []
    compare: bool = False
    # Of this generation's own TCPStore on the driver's host, if it has one. The driver fills it in.
    port: int = 0
    # For a pipeline, which saves at once if it is told to.
    plan: Plan | None = None
    save: Save | None = None
    seat: Seat = Seat()


class Revoke(_Message, frozen=True):
    generation: int


class Disown(_Message, frozen=True):
    """These layers of a pipeline's worker differ from the others'."""

    layers: list[int]


class Commit(_Message, frozen=True):
    generation: int
    step: int
    count: int | float | None = None
    used: bytes = b""
    metrics: dict[str, float] = {}
    # For when the step is applied: rank 0 saves; all leave the group; all vote with a digest.
    save: Save | None = None
    regroup: bool = False
    compare: bool = False
    # By rank, the relative share of the next microbatches where that is not 1.
    speeds: dict[int, float] = {}
    outcome: Outcome | None = None


class ReduceAgain(_Message, frozen=True):
    generation: int
    step: int


class Pause(_Message, frozen=True):
    """In restart mode: save at the next step boundary, and be ready."""

    generation: int


class Release(_Message, frozen=True):
    """The last step is durable, so go on after the loop."""

    rank: int
    world_size: int


class Leave(_Message, frozen=True):
    """Hand the function's value to Ray."""


class Ping(_Message, frozen=True):
    pass


ToWorker = Restore | Form | Revoke | Disown | Commit | ReduceAgain | Save | Pause | Release | Leave | Ping | Share


class AskStatus(_Message, frozen=True):
    pass


class AskScale(_Message, frozen=True):
    """With no `least`, the minimum stays, and `most` may not go below it."""

    most: int
    least: int | None = None


class AskDrain(_Message, frozen=True):
    # A node's id or the start of one, its address or its host name.
    node: str


class Answer(_Message, frozen=True):
    report: dict[str, Any] = {}
    error: str = ""


Question = AskStatus | AskScale | AskDrain
