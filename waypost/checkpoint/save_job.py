"""One save on its way from the training thread, through the stager, to the committer."""

import threading
from dataclasses import dataclass, field
from typing import Any

from waypost.checkpoint.freeze import Frozen
from waypost.checkpoint.reports import SaveHandle
from waypost.checkpoint.slots import Slot
from waypost.checkpoint.staging import Watermark
from waypost.checkpoint.write_plan import Probe, WritePlan
from waypost.errors import WaypostError
from waypost.universal_format.writer import ManifestWriter


@dataclass
class SaveJob:
    # Counts this session's saves from 1, the same on all ranks.
    number: int
    handle: SaveHandle
    metrics: dict[str, float] = field(default_factory=dict)
    pin: bool = False
    frozen: Frozen | None = None
    generators: dict[str, Any] = field(default_factory=dict)
    # What went wrong on this rank, which the others learn of in the next round.
    failure: WaypostError | None = None

    # Set once the ranks have agreed to begin.
    plan: WritePlan | None = None
    manifests: ManifestWriter | None = None
    probes: list[Probe] = field(default_factory=list)
    slot: Slot | None = None
    watermark: Watermark = field(default_factory=Watermark)
    # The live tensors are no longer needed.
    staged: threading.Event = field(default_factory=threading.Event)

    # Plain values as JSON by leaf, and by name the digests of what is compared. Final once `hashed` is set.
    values: dict[int, bytes] = field(default_factory=dict)
    digests: dict[str, int] = field(default_factory=dict)
    posted: bool = False
    hashed: threading.Event = field(default_factory=threading.Event)

    @property
    def doing(self) -> str:
        return "saving" if self.handle.step is None else f"saving step {self.handle.step}"

    def digest_topic(self, rank: int) -> str:
        return f"save-{self.number}/digests/{rank}"
