"""The parts of the messages that only a pipeline has.

Layers are numbered from 0. What all workers share, the tracked state and the optimizer's settings, counts as one more
layer after the last.
"""

from itertools import pairwise
from typing import Any

from msgspec import Struct

from waypost.recovery.guard import GuardState

# A layer's version: its step, and the generation that brought it there. Copies of one version are equal to the bit.
Version = tuple[int, int]

# How a rank gets a layer: from a peer, its factory, the root, its neighbours' average, or the layer that it is tied to.
COPY, BUILD, LOAD, AVERAGE, TIE = "copy", "build", "load", "average", "tie"
# The rank only keeps a peer's snapshot of the layer, which would otherwise leave the job with that peer.
KEEP = "keep"


def microbatches_in_flight(stages: int, swaps: bool) -> int:
    """How many microbatches in flight keep one replica of each stage busy. Swapped ones cross paths, and must wait."""
    return 2 * stages + 2 if swaps and stages > 1 else stages


def is_abandoned(version: Version, rollbacks: list[Version]) -> bool:
    """Whether the guard has gone back past `version`. Each of its `rollbacks` is a step, and the generation before."""
    return any(version[0] > step and version[1] <= generation for step, generation in rollbacks)


class LayerInfo(Struct, frozen=True):
    kind: str | None  # layers of one kind can be averaged; None if this one cannot be
    nbytes: int  # of its parameters and buffers
    trained_bytes: int  # of its gradients
    is_stateless: bool  # it has no state, so its factory alone can rebuild it


class ModelDescription(Struct, frozen=True):
    """A pipeline's model as a worker describes it to the controller. All workers must describe the same."""

    layers: list[LayerInfo]
    ties: list[list[int]]  # for each tied parameter, the layers that have it
    stages: int | None
    memory: int | None
    digest: str  # a hash of everything that must be the same on every worker


class Copy(Struct, frozen=True, array_like=True):
    layer: int
    version: Version
    is_live: bool  # the copy is in a module, and not only in a snapshot


class StoredCheckpoint(Struct, frozen=True):
    step: int
    url: str
    lineage: list[dict[str, Any]]
    metrics: dict[str, float]
    history: GuardState = GuardState()


class LayerInventory(Struct, frozen=True):
    """What a pipeline's worker reports in `Ready`: the layers that it has, and its room for more."""

    description: ModelDescription
    microbatches: int
    port: int
    memory: int  # in bytes: its device's memory or, with `shares_memory`, that of its whole node
    shares_memory: bool
    copies: list[Copy] = []
    spoilt: list[Copy] = []  # those that hold NaN or infinity, and so are not among `copies`
    # In answer to an order to restore: the root's newest checkpoint, or why the root could not be read.
    stored: StoredCheckpoint | None = None
    root_error: str = ""
    damaged: str = ""  # the URL of a checkpoint that it has failed to read
    has_left: bool = False  # it has broken out of its loop, and cannot go back in
    has_returned: bool = False  # its function has ended too, so it needs no group for the code after the loop


class StageLayout(Struct, frozen=True):
    """How the layers are cut into stages, and which ranks are each stage's replicas."""

    cuts: list[int]  # each stage's first layer, and then the number of layers
    firsts: list[int]  # each stage's first rank, and then the number of ranks
    # Whether the two stages next to each end keep a shadow: a copy of the embedding or the head, which they also step.
    has_shadows: bool = False

    @property
    def stages(self) -> list[range]:
        return [range(start, stop) for start, stop in pairwise(self.cuts)]

    @property
    def replicas(self) -> list[range]:
        return [range(start, stop) for start, stop in pairwise(self.firsts)]

    @property
    def size(self) -> int:
        return self.firsts[-1]

    def stage_of(self, layer: int) -> int:
        return next(stage for stage, stop in enumerate(self.cuts[1:]) if layer < stop)

    def holders_of(self, layer: int) -> list[int]:
        """The ranks that hold `layer`: its stage's replicas, and then those with a shadow of it."""
        if layer == self.cuts[-1]:
            return list(range(self.size))
        near = self.replicas[1:3] if layer == 0 else self.replicas[-3:-1] if layer == self.cuts[-1] - 1 else []
        return [*self.replicas[self.stage_of(layer)], *(ranks[0] for ranks in near if self.has_shadows)]


class Source(Struct, frozen=True, array_like=True):
    rank: int
    layer: int
    version: Version | None = None  # none for the copy that is in the rank's module
    weight: float = 1.0  # for `AVERAGE`
    tie: int = 0  # for `TIE`: the index of the tied parameter


class LayerTask(Struct, frozen=True, array_like=True):
    """An order for `rank` to put `layer` in its module, made from `sources` as `how` says."""

    rank: int
    layer: int
    how: str
    sources: list[Source]
    version: Version | None  # the layer's version afterwards; None if a later round has yet to complete it


class Plan(Struct, frozen=True):
    """A pipeline's part of `Form`: the layout, and how each layer gets to the ranks that are to hold it."""

    layout: StageLayout
    # Where each member listens; empty if another member forwards them. Ranks beyond the layout's only hand layers over.
    addresses: list[tuple[str, int]]
    rounds: list[list[LayerTask]]
    url: str  # the checkpoint that `LOAD` reads
    backup_ranks: list[int]  # for each stage, the rank that keeps a second copy of its snapshots
    snapshot: bool  # whether to take a snapshot before the first step
    lineage: list[dict[str, Any]]  # the inexact recoveries that the state has been through
    parent: int | None  # the step of the checkpoint that the next one descends from
    # The last step's metrics and loss, which a new worker has not seen, and which a rollback changes.
    metrics: dict[str, float]
    loss: float | None
    rollbacks: list[Version] = []  # for `is_abandoned`
    passes_to: list[int] = []  # the ranks to which this member forwards `addresses`


class Pass(Struct, frozen=True, array_like=True):
    """One microbatch's forward or backward pass through a worker's layers. It has received what the last one sent."""

    microbatch: int
    position: int  # of those layers in the path, counted from 0 forwards; the backward pass has `-1 - position`
    layer: int  # the last that it went through
    sent: float  # the norm of its result, which at the end of the forward passes is the loss


class StageReport(Struct, frozen=True):
    """What a stage adds to its vote."""

    losses: dict[int, tuple[float, float]] = {}  # by microbatch: the sum of the losses, and their number
    is_summed: bool = False  # the loss function gives sums, so the gradients have yet to be divided
    squares: dict[int, float] = {}  # by layer: the sum of its gradients' squares
    seconds: dict[int, float] = {}  # by layer: its time for one microbatch
    # For the guard: its passes, and the norms of its gradients before and after they were summed over the replicas.
    passes: list[Pass] = []
    own_norm: float = 0.0
    summed_norm: float = 0.0
    is_ordered: bool = False  # the sum's bits do not depend on who had which microbatches
    # The rest is sent only now and then.
    samples: str = ""  # describes the batch; only rank 0 sends it
    sizes: dict[int, tuple[int, int]] = {}  # by layer: the bytes of its state, and of one microbatch's activations
    digests: dict[int, str] = {}  # by layer
    tie_digests: dict[int, str] = {}  # by tied parameter


class Outcome(Struct, frozen=True):
    """What a commit adds for a pipeline."""

    loss: float
    gradient_norm: float
    snapshot: bool  # whether to take a snapshot once the step is applied
    kept: list[Version]  # the versions whose snapshots stay
    lineage: list[dict[str, Any]] | None = None  # sent only when it has changed
