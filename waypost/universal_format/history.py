"""Which checkpoints of a root the run goes on from, after rollbacks and fresh starts. No I/O.

A *series* is the checkpoints that descend from one fresh start. A rollback stays in its series, and *abandons* the
checkpoints after the one that it returns to. The log records each of the two as a `Branch`.
"""

from msgspec import Struct
from msgspec.structs import replace

from waypost.universal_format.checksums import Count
from waypost.universal_format.manifest import Identity, order_of

# A checkpoint's epoch and counter, which order the checkpoints of a run.
Order = tuple[Count, Count]

# Checkpoints that were added beside a running job, and that it does not resume from.
SIDE_SERIES = "side"


class Branch(Struct, frozen=True):
    """A rollback or a fresh start. `begins` is the first save attempt after it."""

    begins: Order
    series: str
    # The checkpoint that was rolled back to; None for a fresh start.
    parent: Order | None = None
    # False for a fresh start that the program did not ask for, but made by restoring nothing.
    asked: bool = True


class RunHistory(Struct, frozen=True):
    """The part of a root's log that decides whether a snapshot on the nodes is current, abandoned or superseded."""

    # Empty if the root has no run.
    run: str = ""
    branches: tuple[Branch, ...] = ()
    # By series, the newest commit that a restore would accept.
    newest: dict[str, Order] = {}
    # The checkpoints whose folders a user has deleted.
    deleted: tuple[Identity, ...] = ()

    @property
    def series(self) -> str:
        """The series that the run continues in."""
        return self.branches[-1].series if self.branches else ""

    @property
    def fresh_start_was_requested(self) -> bool:
        """Whether the user has said that this series is to begin at step 0, whatever else the root holds."""
        return any(branch.asked and branch.parent is None and branch.series == self.series for branch in self.branches)

    def series_of(self, identity: Identity) -> str:
        if identity.run != self.run:
            return identity.run
        return next((branch.series for branch in reversed(self.branches) if branch.begins <= order_of(identity)), "")

    def is_abandoned(self, identity: Identity) -> bool:
        order, series = order_of(identity), self.series_of(identity)
        for branch in reversed(self.branches):
            if branch.series == series and branch.parent is not None and branch.parent <= order < branch.begins:
                return order != branch.parent
        return False

    def is_current(self, identity: Identity) -> bool:
        """Whether a restore that names no step may take this checkpoint."""
        return self.series_of(identity) == self.series and not self.is_abandoned(identity)

    def is_superseded(self, identity: Identity) -> bool:
        """Whether the root has this checkpoint or a later one of its series, or it was deleted or abandoned."""
        if identity.run != self.run or identity in self.deleted or self.is_abandoned(identity):
            return True
        return order_of(identity) <= self.newest.get(self.series_of(identity), (0, 0))

    def after_commit(self, identity: Identity) -> "RunHistory":
        if self.is_superseded(identity):
            return self
        return replace(self, newest=self.newest | {self.series_of(identity): order_of(identity)})
