"""What `save` and `restore` tell their caller."""

import threading
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import Any, NamedTuple

from waypost.errors import DeadlineError, WaypostError, some_of
from waypost.redaction import safe_line
from waypost.runtime.deadlines import checked_timeout

# The places that a checkpoint can be in, fastest first.
MEMORY, PEER, DISK, ROOT = LEVELS = ("memory", "peer", "disk", "root")


@dataclass(frozen=True, kw_only=True)
class SaveReport:
    """A save that is committed, or a snapshot that is whole or was skipped. The times are this rank's."""

    step: int | None
    # Its folder in the root; None for a snapshot.
    url: str | None = None
    # Where it is whole: some of "memory", "peer", "disk" and "root".
    levels: tuple[str, ...] = ()
    # A snapshot for which some rank had no slot.
    skipped: bool = False
    # Of all tensors, on all ranks, replicas counted once.
    nbytes: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    # False if it holds NaN or infinity where the run had finite values.
    healthy: bool = True
    # How long the training thread was held: the call and the fence.
    stall_seconds: float
    # The part of that spent waiting for earlier saves to be written.
    wait_seconds: float
    # From the call to the commit, or until a snapshot was whole.
    durable_seconds: float
    # Why the call had to wait for tensors to be copied; None if it did not.
    blocked_by: str | None = None


@dataclass
class Stats:
    """What one Checkpointer has done so far."""

    saves: int = 0
    snapshots: int = 0
    skipped_snapshots: int = 0
    # Whole in their nodes' memory, but without the parity that was asked for.
    unprotected: int = 0
    # Served by this rank to other nodes, for their parity or their restore.
    peer_bytes_sent: int = 0
    last_save: SaveReport | None = None
    last_restore: "RestoreReport | None" = None
    # Saves and snapshots that ended in an error.
    failed: int = 0
    # How long they have all held the training thread.
    stall_seconds: float = 0.0
    # How many became whole on each level.
    by_level: dict[str, int] = field(default_factory=lambda: dict.fromkeys(LEVELS, 0))

    def as_record(self, prefix: str = "") -> dict[str, float]:
        """Flat names and plain numbers, for any logger. What has not happened yet has no entry."""
        counts = "saves", "snapshots", "skipped_snapshots", "unprotected", "failed", "stall_seconds", "peer_bytes_sent"
        record = {name: getattr(self, name) for name in counts}
        record |= {f"checkpoints_{level}": count for level, count in self.by_level.items()}
        if save := self.last_save:
            record |= {"saved_step": save.step, "save_bytes": save.nbytes, "save_seconds": save.durable_seconds}
        if (restore := self.last_restore) and restore.found:
            record |= {"restored_step": restore.step, "restore_seconds": restore.seconds}
            record |= {f"restored_bytes_{level}": restore.bytes_by_level.get(level, 0) for level in LEVELS}
        return {f"{prefix}{name}": number for name, number in record.items() if number is not None}

    def _reach(self, levels: Iterable[str]) -> None:
        # A new dict, since copies of the stats that were handed out share the old one.
        self.by_level = self.by_level | {level: self.by_level[level] + 1 for level in levels}

    def _count(self, saved: bool, report: SaveReport) -> None:
        self._reach(report.levels)
        if saved:
            self.saves, self.last_save = self.saves + 1, report
        elif report.skipped:
            self.skipped_snapshots += 1
        else:
            self.snapshots += 1


@dataclass(frozen=True)
class PreemptionReport:
    # The signal's name, or "preempt()".
    cause: str
    step: int | None
    # The levels that its save has reached so far.
    levels: tuple[str, ...]

    def __str__(self) -> str:
        if not self.levels:
            return f"{self.cause}: step {self.step} is not kept on any level"
        later = "" if "root" in self.levels else "; the next start on these nodes writes it to the root"
        return f"{self.cause}: step {self.step} is kept in {', '.join(self.levels)}{later}"


class SaveHandle:
    """A save or snapshot that may still be running."""

    def __init__(self, step: int | None) -> None:
        self.step = step
        # The levels that it has reached so far.
        self.levels: tuple[str, ...] = ()
        self.stall_seconds = 0.0
        self.wait_seconds = 0.0
        self.blocked_by: str | None = None
        self._began = monotonic()
        self._lock = threading.Lock()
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

    def _reach(self, level: str) -> None:
        with self._lock:
            self.levels = tuple(name for name in LEVELS if name in (*self.levels, level))

    def _report(self, **fields: Any) -> SaveReport:
        fields |= {name: getattr(self, name) for name in ("stall_seconds", "wait_seconds", "blocked_by")}
        return SaveReport(step=self.step, levels=self.levels, durable_seconds=monotonic() - self._began, **fields)

    def _settle(self, outcome: SaveReport | WaypostError) -> None:
        self._outcome = outcome
        self._settled.set()


def wait_for_outcome(handle: SaveHandle) -> SaveReport | WaypostError:
    """Like `handle.wait`, but an error is returned, and is still raised to the program later."""
    handle._settled.wait()
    assert handle._outcome is not None
    return handle._outcome


class Skipped(NamedTuple):
    what: str
    why: str


@dataclass(frozen=True, kw_only=True)
class RestoreReport:
    found: bool
    # 0 if nothing was found, or the checkpoint was saved without a step.
    step: int = 0
    url: str | None = None
    # False for a snapshot that only the nodes hold. `url` then describes it, and cannot be opened.
    committed: bool = False
    # The slowest level that this rank needed: "memory", "peer", "disk" or "root".
    level: str | None = None
    # Of the job that saved it.
    world_size: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    # How long ago it was taken, if it says.
    age_seconds: float | None = None
    # The optimizers' options that it has changed: by name, as text, the program's value and its own.
    changed_options: dict[str, tuple[str, str]] = field(default_factory=dict)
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
    bytes_by_level: dict[str, int] = field(default_factory=dict)
    seconds: float = 0.0

    @property
    def summary(self) -> str:
        """One line: the step, the level, the age, and the options that are not the program's."""
        if not self.found:
            return "no checkpoint found"
        age = "" if self.age_seconds is None else f", {_duration(self.age_seconds)} old"
        changed = (f"{name} is {now}, not the script's {ours}" for name, (ours, now) in self.changed_options.items())
        options = f"; {some_of(changed)}" if self.changed_options else ""
        return safe_line(f"restored step {self.step} from {self.level}{age} ({self.url}){options}")

    def __str__(self) -> str:
        lines = [self.summary]
        if len(self.bytes_by_level) > 1:
            lines[0] += "; read " + ", ".join(f"{n} bytes from {level}" for level, n in self.bytes_by_level.items())
        lines += [f"skipped {what}: {why}" for what, why in self.skipped]
        lines += [f"missing: {some_of(self.missing)}"] if self.missing else []
        lines += [f"unexpected: {some_of(self.unexpected)}"] if self.unexpected else []
        return "\n  ".join(map(safe_line, lines + self.notes))


def _duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit}"
    return f"{seconds:.0f} s"
