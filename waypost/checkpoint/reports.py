"""What `save` and `restore` tell their caller."""

import threading
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import NamedTuple

from waypost.errors import DeadlineError, WaypostError, some_of
from waypost.universal_format.deadlines import checked_timeout


@dataclass(frozen=True, kw_only=True)
class SaveReport:
    """A committed checkpoint. The times are this rank's."""

    step: int | None
    url: str
    # Of all tensors, on all ranks, replicas counted once.
    nbytes: int
    metrics: dict[str, float]
    # How long the training thread was held: the call and the fence.
    stall_seconds: float
    # The part of that spent waiting for earlier saves to be written.
    wait_seconds: float
    # From the call to the commit.
    durable_seconds: float


class SaveHandle:
    """A save that may still be running."""

    def __init__(self, step: int | None) -> None:
        self.step = step
        self.stall_seconds = 0.0
        self.wait_seconds = 0.0
        self._began = monotonic()
        self._settled = threading.Event()
        self._outcome: SaveReport | WaypostError | None = None
        self._reported = False

    def done(self) -> bool:
        """Whether it has committed or failed."""
        return self._settled.is_set()

    def wait(self, timeout: float | None = None) -> SaveReport:
        """Return once the checkpoint is committed, or raise why it was not.

        Without `timeout` the wait still ends, because every step of a save has a deadline.
        """
        if not self._settled.wait(None if timeout is None else checked_timeout(timeout)):
            raise DeadlineError(f"the save of step {self.step} is still running after {timeout:g} s")
        if isinstance(self._outcome, WaypostError):
            self._reported = True
            raise self._outcome
        assert self._outcome is not None
        return replace(self._outcome, stall_seconds=self.stall_seconds)

    def _settle(self, outcome: SaveReport | WaypostError) -> None:
        self._outcome = outcome
        self._settled.set()


class Skipped(NamedTuple):
    what: str
    why: str


@dataclass(frozen=True, kw_only=True)
class RestoreReport:
    found: bool
    # 0 if nothing was found, or the checkpoint was saved without a step.
    step: int = 0
    url: str | None = None
    level: str | None = None
    # Of the job that saved it.
    world_size: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    # Checkpoints that were passed over, and names that were left as they were on request.
    skipped: list[Skipped] = field(default_factory=list)
    # In this rank's state but not in the checkpoint.
    missing: list[str] = field(default_factory=list)
    # In the checkpoint but in no rank's state.
    unexpected: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # This rank's reads of tensor data, and how much of that lay outside the boxes it wanted.
    bytes_read: int = 0
    excess_bytes: int = 0
    seconds: float = 0.0

    def __str__(self) -> str:
        lines = [f"restored step {self.step} from {self.url}" if self.found else "no checkpoint found"]
        lines += [f"skipped {what}: {why}" for what, why in self.skipped]
        lines += [f"missing: {some_of(self.missing)}"] if self.missing else []
        lines += [f"unexpected: {some_of(self.unexpected)}"] if self.unexpected else []
        return "\n  ".join(lines + self.notes)
