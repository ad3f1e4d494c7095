"""The states of a save or snapshot, and the frozen result that each stage hands to the next.

    SaveRequest -> Captured -> Planned -> Staged -> Finalized -> SaveReport

Stages overlap: the writers start on `Planned`, trail the copy through its `CopyProgress`, and wait for a future only
when they need that result. A job's state is the furthest result that the scheduler has published.
"""

import threading
from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from waypost.checkpoint.levels.node_store import FolderLock
from waypost.checkpoint.levels.parts import Part, PartLabel
from waypost.checkpoint.reports import SavePromise
from waypost.checkpoint.save.cleanup.retention import Hold
from waypost.checkpoint.save.slots.pool import SlotLease
from waypost.checkpoint.save.tensors.freeze import FrozenTensors
from waypost.checkpoint.save.tensors.staging import Watermark
from waypost.checkpoint.save.tensors.write_plan import ReplicaProbe, WritePlan
from waypost.checkpoint.save.unchanged.files import FileUse, SharedUses
from waypost.errors import WaypostError
from waypost.universal_format.boxes import Shape
from waypost.universal_format.manifest import Identity, Lineage
from waypost.universal_format.rank_files import SavedBuffer, StoredFile
from waypost.universal_format.writer import EncodedManifest, ManifestWriter


class SaveState(Enum):
    CAPTURED = auto()  # The tensors are held at their values of the call.
    PLANNED = auto()  # All ranks go ahead, and know who writes what.
    STAGED = auto()  # The copy into the slot has ended, perhaps in a failure that other ranks have yet to hear of.
    FINALIZED = auto()  # The slots of all ranks make a whole checkpoint.
    ABORTED = auto()  # They do not, and the writers that trail the copy are winding down.
    IN_MEMORY = auto()  # It is on every level in memory that it is going to reach, parity included.
    ON_DISK = auto()  # It is whole on the local disks.
    PROMOTED = auto()  # It had ended, and is being written to the root because the run is closing.
    # A job's handle is done in these four.
    COMMITTED = auto()
    SNAPSHOTTED = auto()
    SKIPPED = auto()
    FAILED = auto()


TRANSITIONS: dict[SaveState, set[SaveState]] = {
    SaveState.CAPTURED: {SaveState.PLANNED, SaveState.SKIPPED, SaveState.FAILED},
    SaveState.PLANNED: {SaveState.STAGED},
    SaveState.STAGED: {SaveState.FINALIZED, SaveState.ABORTED},
    SaveState.FINALIZED: {SaveState.IN_MEMORY},
    SaveState.ABORTED: {SaveState.SKIPPED, SaveState.FAILED},
    SaveState.IN_MEMORY: {
        SaveState.ON_DISK,
        SaveState.COMMITTED,
        SaveState.SNAPSHOTTED,
        SaveState.SKIPPED,
        SaveState.FAILED,
    },
    SaveState.ON_DISK: {SaveState.COMMITTED, SaveState.SNAPSHOTTED, SaveState.FAILED},
    SaveState.SNAPSHOTTED: {SaveState.PROMOTED},
    SaveState.FAILED: {SaveState.PROMOTED},
    SaveState.PROMOTED: {SaveState.COMMITTED, SaveState.FAILED},
    SaveState.COMMITTED: set(),
    SaveState.SKIPPED: set(),
}


@dataclass(frozen=True)
class SaveRequest:
    """What the program asked for."""

    # Counts a session's jobs from 1, the same on all ranks.
    number: int
    promise: SavePromise
    # True if it goes to the root. The ranks make a snapshot a save when they plan it, if one is due.
    is_save: bool
    # Whether it gets mirrors and parity, and stays in memory. Every job does once the program takes snapshots.
    keep_in_memory: bool = False
    # For a snapshot, whether it goes to the local disk too. A save always does.
    to_disk: bool = False
    pin: bool = False
    # It is made only so that the run can roll back to it.
    temporary: bool = False
    # A snapshot that is kept nowhere, and only tells whether the state is healthy.
    is_probe: bool = False
    # False if this rank has no slot for it, so that all ranks will skip it.
    is_admitted: bool = True

    @property
    def step(self) -> int | None:
        return self.promise.handle.step

    @property
    def doing(self) -> str:
        if self.step is None:
            return "saving" if self.is_save else "taking a snapshot"
        return f"{'saving' if self.is_save else 'taking a snapshot of'} step {self.step}"

    def topic(self, name: str) -> str:
        return f"save-{self.number}/{name}"


class CopyProgress:
    """How far the copy into the slot has come. The writers follow the watermark, and the fence the two events."""

    def __init__(self) -> None:
        self.watermark = Watermark()
        # The program may write to its tensors through torch.
        self.copied = threading.Event()
        # No clone shares memory with them any more. This comes after `copied` only while replicas are being hashed.
        self.released = threading.Event()
        # Set by the training thread if it stopped waiting for a copy that it had to wait for.
        self.interruption: WaypostError | None = None


@dataclass(frozen=True)
class Captured:
    """The state as it was at the call. With a `failure`, the job only tells the other ranks why it cannot be saved."""

    frozen: FrozenTensors | None = None
    generators: dict[str, Any] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    buffers: dict[str, SavedBuffer] = field(default_factory=dict)
    # Without its parent, which is known only once the jobs before this one have been finalized.
    lineage: Lineage = field(default_factory=Lineage)
    hold: Hold | None = None
    failure: WaypostError | None = None
    progress: CopyProgress = field(default_factory=CopyProgress)

    def release(self) -> None:
        """Drop the clones, and let the fence pass."""
        if self.frozen is not None:
            self.frozen.drop()
        self.progress.released.set()
        self.progress.copied.set()


class Claim(NamedTuple):
    """The identity under which a job is stored, and the nonce of the writer that holds its epoch."""

    identity: Identity
    writer: str


@dataclass(frozen=True)
class Planned:
    """What the ranks have agreed to write."""

    request: SaveRequest
    captured: Captured
    # Or why this rank has no plan or no slot, which the other ranks learn in the next round.
    plan: WritePlan | WaypostError
    # The replicas that this job compares.
    probes: list[ReplicaProbe]
    # None if the ranks need a round to claim the root.
    claim: Claim | None
    # Only on rank 0: what writes the manifest, and the shapes of all ranks' tensors by name.
    manifests: ManifestWriter | None
    shapes: dict[str, Shape]


@dataclass(frozen=True)
class Staged:
    """The slot holds this rank's tensors, unless there is a `failure`."""

    # Plain values as JSON, by leaf.
    values: dict[int, bytes]
    # The digests of what is compared between ranks, by name, and the topics under which they were posted.
    digests: dict[str, int]
    posted: list[str]
    # Where the tensors are that the slot does not hold.
    shared: SharedUses
    failure: WaypostError | None


@dataclass(frozen=True)
class Finalized:
    """This rank's part of a checkpoint that is whole in the slots of all ranks."""

    plan: WritePlan
    # The data files with their contents, which lie in the slot, and the other files by name.
    data: list[tuple[StoredFile, memoryview]]
    records: dict[str, bytes]
    # This rank's shared files, and whether any rank has one.
    shared: list[tuple[StoredFile, FileUse]]
    has_shared: bool
    # Only on rank 0.
    manifest: EncodedManifest | None
    label: PartLabel
    # How the slot's folder lists those files. None if the slot would not outlive this process.
    part: Part | None
    # Of all ranks' tensors.
    nbytes: int
    # Whether every rank's slot would outlive its process.
    outlives: bool
    # False if the manifest names tensors that have diverged to NaN or Inf.
    healthy: bool
    # The names that turned out to differ between ranks.
    differing: list[str]


class SaveJob:
    """A save or snapshot, with its state and its results so far. Only the scheduler writes to it."""

    def __init__(self, request: SaveRequest, captured: Captured, lease: SlotLease | None = None) -> None:
        self.state = SaveState.CAPTURED
        self.request, self.captured = request, captured
        # The first lease on its slot, from which the others are shared. None if it was not admitted.
        self.lease = lease
        self.planned: Planned | None = None
        self.staged: Future[Staged] = Future()
        # These two may end in an error instead, which all ranks know.
        self.claim: Future[Claim] = Future()
        self.finalized: Future[Finalized] = Future()
        # Done in IN_MEMORY or ABORTED.
        self.in_memory: Future[None] = Future()
        # The lock on its folder on the local disk, or None if it is not going to be there.
        self.on_disk: Future[FolderLock | None] = Future()

    def move_to(self, state: SaveState) -> None:
        assert state in TRANSITIONS[self.state], f"a job cannot go from {self.state} to {state}"
        self.state = state

    @property
    def identity(self) -> Identity | None:
        """None unless the root has been claimed for this job."""
        return self.claim.result().identity if self.claim.done() and error_of(self.claim) is None else None


def error_of(result: "Future[Any]") -> WaypostError | None:
    """Wait for a stage's result, and return the error that it ended in, if any."""
    error = result.exception()
    assert error is None or isinstance(error, WaypostError)
    return error
