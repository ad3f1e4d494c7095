"""What `save` and `restore` tell their caller."""

import copy
import threading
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
    """A save that is committed, or a snapshot that is whole or was skipped. The times are this rank's.

    Attributes:
        step: As given to `save` or `snapshot`.
        url: The checkpoint's folder in the root; None for a snapshot.
        levels: Where it is whole: some of "memory", "peer", "disk" and "root".
        skipped: True for a snapshot that was kept nowhere, as when some rank had no staging slot for it.
        nbytes: Of all tensors on all ranks, with replicas counted once.
        metrics: As given, less any that are not finite.
        healthy: False if it holds NaN or infinity where the run had finite values.
        stall_seconds: How long the call and the fence held the training thread.
        wait_seconds: The part of that spent waiting for earlier saves to be written.
        durable_seconds: From the call to the commit, or until a snapshot was whole.
        blocked_by: Why the call had to wait for tensors to be copied; None if it did not.

    Example:
        report = ckpt.save(100).wait()
        print(report.url, report.stall_seconds)
    """

    step: int | None
    url: str | None = None
    levels: tuple[str, ...] = ()
    skipped: bool = False
    nbytes: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    healthy: bool = True
    stall_seconds: float
    wait_seconds: float
    durable_seconds: float
    blocked_by: str | None = None


@dataclass
class Stats:
    """What one Checkpointer has done so far.

    Attributes:
        saves: How many saves it has committed.
        snapshots: How many snapshots became whole.
        skipped_snapshots: How many were skipped.
        unprotected: How many checkpoints were whole in memory, but without the parity that was asked for.
        peer_bytes_sent: What this rank has served to other nodes, for their parity or their restore.
        last_save: The report of the last committed save, if any.
        last_restore: The report of the last restore, if any.
        failed: How many saves and snapshots ended in an error.
        stall_seconds: How long all saves and snapshots have held the training thread.
        by_level: How many checkpoints became whole on each level.

    Example:
        print(ckpt.stats.saves, ckpt.stats.as_record("checkpoint/"))
    """

    saves: int = 0
    snapshots: int = 0
    skipped_snapshots: int = 0
    unprotected: int = 0
    peer_bytes_sent: int = 0
    last_save: SaveReport | None = None
    last_restore: "RestoreReport | None" = None
    failed: int = 0
    stall_seconds: float = 0.0
    by_level: dict[str, int] = field(default_factory=lambda: dict.fromkeys(LEVELS, 0))

    def as_record(self, prefix: str = "") -> dict[str, float]:
        """Flatten the stats for any logger.

        Args:
            prefix: Put before each name.

        Returns:
            Names and plain numbers. What has not happened yet has no entry.
        """
        counts = "saves", "snapshots", "skipped_snapshots", "unprotected", "failed", "stall_seconds", "peer_bytes_sent"
        record = {name: getattr(self, name) for name in counts}
        record |= {f"checkpoints_{level}": count for level, count in self.by_level.items()}
        if save := self.last_save:
            record |= {"saved_step": save.step, "save_bytes": save.nbytes, "save_seconds": save.durable_seconds}
        if (restore := self.last_restore) and restore.found:
            record |= {"restored_step": restore.step, "restore_seconds": restore.seconds}
            record |= {f"restored_bytes_{level}": restore.bytes_by_level.get(level, 0) for level in LEVELS}
        return {f"{prefix}{name}": number for name, number in record.items() if number is not None}


@dataclass(frozen=True)
class PreemptionReport:
    """The save that the ranks made for a preemption.

    Attributes:
        cause: The signal's name, or "preempt()".
        step: The step that was saved.
        levels: The levels that the save has reached so far.

    Example:
        if ckpt.should_stop():
            print(ckpt.preemption)
    """

    cause: str
    step: int | None
    levels: tuple[str, ...]

    def __str__(self) -> str:
        if not self.levels:
            return f"{self.cause}: step {self.step} is not kept on any level"
        later = "" if "root" in self.levels else "; the next start on these nodes writes it to the root"
        return f"{self.cause}: step {self.step} is kept in {', '.join(self.levels)}{later}"


class SaveHandle:
    """A save or snapshot that may still be running. `Checkpointer.save` and `snapshot` return one.

    Attributes:
        step: As given to that call.
        levels: The levels that it has reached so far.
        stall_seconds: As in `SaveReport`, so far.
        wait_seconds: As in `SaveReport`.
        blocked_by: As in `SaveReport`.

    Example:
        handle = ckpt.save(100)
        train_one_step()
        print(handle.wait().url)
    """

    def __init__(self, step: int | None) -> None:
        self.step = step
        self.levels: tuple[str, ...] = ()
        self.stall_seconds = 0.0
        self.wait_seconds = 0.0
        self.blocked_by: str | None = None
        self._settled = threading.Event()
        self._outcome: SaveReport | WaypostError | None = None
        self._reported = False

    def done(self) -> bool:
        """Ask without waiting.

        Returns:
            Whether `wait` would return or raise at once.
        """
        return self._settled.is_set()

    def wait(self, timeout: float | None = None) -> SaveReport:
        """Wait until a save is committed, or until a snapshot is whole or has been skipped.

        Args:
            timeout: In seconds. Without it the wait still ends, because every step of a save has a deadline.

        Returns:
            Its report.

        Raises:
            DeadlineError: It is still running after `timeout`.
            WaypostError: Why it failed.
        """
        if not self._settled.wait(None if timeout is None else checked_timeout(timeout)):
            raise DeadlineError(f"the save of step {self.step} is still running after {timeout:g} s")
        if isinstance(self._outcome, WaypostError):
            self._reported = True
            raise copy_of(self._outcome)
        assert self._outcome is not None
        return replace(self._outcome, stall_seconds=self.stall_seconds)


class SavePromise:
    """The save path's side of a `SaveHandle`: it writes what the program reads from `handle`."""

    def __init__(self, step: int | None) -> None:
        self.handle = SaveHandle(step)
        self._began = monotonic()
        self._lock = threading.Lock()

    @property
    def elapsed(self) -> float:
        return monotonic() - self._began

    @property
    def outcome(self) -> SaveReport | WaypostError | None:
        return self.handle._outcome

    @property
    def is_reported(self) -> bool:
        """Whether the program has heard of its failure, or need not."""
        return self.handle._reported

    def mark_reported(self) -> None:
        self.handle._reported = True

    def retry(self) -> "SavePromise":
        """A new promise for the same checkpoint, which starts from the levels that this one has reached."""
        promise = SavePromise(self.handle.step)
        promise.handle.levels, promise.handle._reported = self.handle.levels, self.is_reported
        return promise

    def reach(self, level: str) -> None:
        with self._lock:
            self.handle.levels = tuple(name for name in LEVELS if name in (*self.handle.levels, level))

    def report(self, **fields: Any) -> SaveReport:
        names = "step", "levels", "stall_seconds", "wait_seconds", "blocked_by"
        so_far = {name: getattr(self.handle, name) for name in names}
        return SaveReport(**so_far, durable_seconds=self.elapsed, **fields)

    def settle(self, outcome: SaveReport | WaypostError) -> None:
        self.handle._outcome = outcome
        self.handle._settled.set()


def wait_for_outcome(handle: SaveHandle) -> SaveReport | WaypostError:
    """Like `handle.wait`, but an error is returned, and is still raised to the program later."""
    handle._settled.wait()
    assert handle._outcome is not None
    return handle._outcome


def copy_of(error: WaypostError) -> WaypostError:
    """For raising a stored error. The error itself would gain the program's frames, and so keep its model alive."""
    twin = copy.copy(error)
    twin.__cause__, twin.__context__ = error.__cause__, error.__context__
    twin.__suppress_context__ = error.__suppress_context__
    return twin.with_traceback(error.__traceback__)


class Skipped(NamedTuple):
    """A checkpoint or a name that a restore passed over, and the reason."""

    what: str
    why: str


@dataclass(frozen=True, kw_only=True)
class RestoreReport:
    """What a restore found, and what it did with it.

    Attributes:
        found: False if the run has no checkpoint yet.
        step: The restored step; 0 if nothing was found, or the checkpoint was saved without a step.
        url: The checkpoint's folder.
        committed: False for a snapshot that only the nodes hold. `url` then describes it, and cannot be opened.
        level: The slowest level that this rank needed: "memory", "peer", "disk" or "root". None if nothing was found.
        world_size: Of the job that saved the checkpoint.
        metrics: Those that were saved with it.
        age_seconds: How long ago it was taken, if it says.
        changed_options: The optimizer options that it changed: by name, the program's value and its own, as text.
        skipped: `(what, why)` for each checkpoint that was passed over, and each name left as it was on request.
        missing: Names in this rank's state but not in the checkpoint.
        unexpected: Names in the checkpoint but in no rank's state.
        notes: Anything else worth knowing, as sentences.
        bytes_read: The tensor data that this rank read.
        excess_bytes: How much of that lay outside the boxes that it wanted.
        bytes_by_level: The same reads, by level.
        seconds: How long the restore took.

    Example:
        report = ckpt.restore()
        first_step = report.step + 1
    """

    found: bool
    step: int = 0
    url: str | None = None
    committed: bool = False
    level: str | None = None
    world_size: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    age_seconds: float | None = None
    changed_options: dict[str, tuple[str, str]] = field(default_factory=dict)
    skipped: list[Skipped] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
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
