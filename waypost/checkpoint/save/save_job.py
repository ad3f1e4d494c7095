"""One save or snapshot on its way through the pipeline. Each event marks the fields above it as final."""

import threading
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from waypost.checkpoint.levels.node_store import Lease
from waypost.checkpoint.levels.parts import Label
from waypost.checkpoint.reports import SaveHandle
from waypost.checkpoint.save.freeze import Frozen
from waypost.checkpoint.save.slots import Slot
from waypost.checkpoint.save.staging import Watermark
from waypost.checkpoint.save.write_plan import Probe, WritePlan
from waypost.errors import WaypostError
from waypost.universal_format.boxes import Shape
from waypost.universal_format.manifest import Identity
from waypost.universal_format.rank_index import StoredFile
from waypost.universal_format.writer import EncodedManifest, ManifestWriter


class DataContents(NamedTuple):
    stored: StoredFile
    contents: memoryview


class Claim(NamedTuple):
    identity: Identity
    # The nonce of the writer that holds its epoch.
    writer: str


@dataclass(eq=False)
class SaveJob:
    # Counts this session's jobs from 1, the same on all ranks.
    number: int
    handle: SaveHandle
    # It goes to the root. A snapshot becomes a save if the ranks agree, when they begin it, that one is due.
    saved: bool
    # It is mirrored, protected and kept, as every job is once snapshots are in use.
    lasting: bool = False
    to_disk: bool = False
    # This rank has no slot for it.
    busy: bool = False
    metrics: dict[str, float] = field(default_factory=dict)
    pin: bool = False
    frozen: Frozen | None = None
    generators: dict[str, Any] = field(default_factory=dict)
    # What went wrong on this rank, which the others learn of in the next round.
    failure: WaypostError | None = None

    plan: WritePlan | None = None
    # On rank 0: what writes the manifest, and the shape of every rank's tensors by name.
    manifests: ManifestWriter | None = None
    shapes: dict[str, Shape] = field(default_factory=dict)
    probes: list[Probe] = field(default_factory=list)
    slot: Slot | None = None
    # How many of the pipeline's stages need the slot.
    users: int = 0
    watermark: Watermark = field(default_factory=Watermark)
    # The program may write to its tensors through torch.
    staged: threading.Event = field(default_factory=threading.Event)
    # No clone shares memory with them any more. That comes later only while replicas are being hashed.
    released: threading.Event = field(default_factory=threading.Event)

    # Plain values as JSON by leaf, and by name the digests of what is compared.
    values: dict[int, bytes] = field(default_factory=dict)
    digests: dict[str, int] = field(default_factory=dict)
    # The topics under which it has posted them.
    posted: list[str] = field(default_factory=list)
    hashed: threading.Event = field(default_factory=threading.Event)

    identity: Identity | None = None
    writer: str = ""
    named: threading.Event = field(default_factory=threading.Event)

    # This rank's files, and on rank 0 the manifest; or else the error, which all ranks know.
    data: list[DataContents] = field(default_factory=list)
    index: bytes = b""
    manifest: EncodedManifest | None = None
    label: Label | None = None
    nbytes: int = 0
    # Every rank's slot would outlive its process.
    outlives: bool = False
    # False if the manifest names tensors that have diverged to NaN or Inf.
    healthy: bool = True
    error: WaypostError | None = None
    sealed: threading.Event = field(default_factory=threading.Event)

    # It is on every level in memory that it is going to reach.
    protected: threading.Event = field(default_factory=threading.Event)

    on_disk: Lease | None = None
    shelved: threading.Event = field(default_factory=threading.Event)

    committed: bool = False

    @property
    def doing(self) -> str:
        if self.handle.step is None:
            return "saving" if self.saved else "taking a snapshot"
        return f"{'saving' if self.saved else 'taking a snapshot of'} step {self.handle.step}"

    def topic(self, name: str) -> str:
        return f"save-{self.number}/{name}"
