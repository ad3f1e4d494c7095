"""The parts of the messages that only a pipeline has.

Layers are numbered from 0. What all workers share, the tracked state and the optimizer's settings, counts as one more
layer after the last.
"""

from itertools import pairwise
from typing import Any

from msgspec import Struct

# A step, and the generation that brought the layer to it. Copies of one version are equal to the bit.
Version = tuple[int, int]

COPY, BUILD, LOAD, AVERAGE, TIE = "copy", "build", "load", "average", "tie"


def under_way(stages: int, swaps: bool) -> int:
    """The microbatches that keep one replica of each stage busy. Swapped ones cross the others' paths, and wait."""
    return 2 * stages + 2 if swaps and stages > 1 else stages


class LayerFacts(Struct, frozen=True):
    # None if it cannot be averaged.
    kind: str | None
    # Of its parameters and buffers, and of its gradients.
    nbytes: int
    trained_bytes: int
    # Its factory gives all there is to it.
    is_stateless: bool


class Blueprint(Struct, frozen=True):
    layers: list[LayerFacts]
    # For each tied parameter, the layers that have it.
    ties: list[list[int]]
    stages: int | None
    memory: int | None
    # Of all that must be the same on every worker.
    digest: str


class Copy(Struct, frozen=True, array_like=True):
    layer: int
    version: Version
    # In a module, and not only in a snapshot.
    is_live: bool


class Stored(Struct, frozen=True):
    """A checkpoint in the root."""

    step: int
    url: str
    lineage: list[dict[str, Any]]
    metrics: dict[str, float]


class LayerInventory(Struct, frozen=True):
    """What a worker that is in no group has to offer."""

    blueprint: Blueprint
    microbatches: int
    port: int
    # Its device's bytes, or those of its node, which it shares with the others there.
    memory: int
    shares_memory: bool
    copies: list[Copy] = []
    # If it was told to look: the root's newest checkpoint, or why it could not.
    stored: Stored | None = None
    root_error: str = ""
    # A checkpoint that it has failed to read.
    damaged: str = ""
    # It has broken out of its loop, and cannot go back in.
    has_left: bool = False
    # Its function has ended too, so it needs no group for the code after the loop.
    has_returned: bool = False


class Layout(Struct, frozen=True):
    # Where each stage begins, and where the last one ends.
    cuts: list[int]
    # Each stage's first rank, and the number of ranks.
    firsts: list[int]
    # Whether the two stages next to each end keep a copy of the embedding or the head, and step it too.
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
        """Its stage's ranks come first."""
        if layer == self.cuts[-1]:
            return list(range(self.size))
        near = self.replicas[1:3] if layer == 0 else self.replicas[-3:-1] if layer == self.cuts[-1] - 1 else []
        return [*self.replicas[self.stage_of(layer)], *(ranks[0] for ranks in near if self.has_shadows)]


class Source(Struct, frozen=True, array_like=True):
    rank: int
    layer: int
    # None for what is in the module.
    version: Version | None = None
    # To average: its weight. To tie: which tie.
    weight: float = 1.0
    tie: int = 0


class Make(Struct, frozen=True, array_like=True):
    """One rank puts one layer in its module."""

    rank: int
    layer: int
    how: str
    sources: list[Source]
    # None if a later round has yet to complete it.
    version: Version | None


class Plan(Struct, frozen=True):
    layout: Layout
    # Where each member listens; empty if another member passes that on. Ranks beyond the layout's only hand over.
    addresses: list[tuple[str, int]]
    rounds: list[list[Make]]
    # The checkpoint that `LOAD` reads.
    url: str
    # For each stage, the rank that keeps a second copy of its snapshots.
    keepers: list[int]
    snapshot: bool
    lineage: list[dict[str, Any]]
    # The step of the checkpoint that the next one descends from.
    parent: int | None
    # Of the step that led to this state, which a newcomer has not seen and a rollback changes.
    metrics: dict[str, float]
    loss: float | None
    # The ranks that get the addresses from this member.
    passes_to: list[int] = []


class Tally(Struct, frozen=True):
    """What a stage adds to its vote."""

    # By microbatch: the sum of the losses, and their number.
    losses: dict[int, tuple[float, float]] = {}
    # The loss function gives sums, so the gradients have yet to be divided.
    is_summed: bool = False
    # By layer: the sum of its gradients' squares, and the seconds that it took for a microbatch.
    squares: dict[int, float] = {}
    seconds: dict[int, float] = {}
    # Now and then, by layer: the bytes of all its state and of a microbatch's activations; its hash. By tie: its hash.
    sizes: dict[int, tuple[int, int]] = {}
    digests: dict[int, str] = {}
    tie_digests: dict[int, str] = {}


class Outcome(Struct, frozen=True):
    """What a commit adds for a pipeline."""

    loss: float
    gradient_norm: float
    # For when the step is applied.
    snapshot: bool
    # Only if it has changed.
    lineage: list[dict[str, Any]] | None = None
