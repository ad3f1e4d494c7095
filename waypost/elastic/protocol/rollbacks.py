"""The messages by which the guard rolls a job back, and the numbering of the lines that its rollbacks begin.

A rollback gives the same step numbers other weights, so each begins a new *line*. A writer's term has its line in the
high bits. The root's log therefore fences every writer, and every orphan, whose state has been abandoned.
"""

from msgspec import Struct

from waypost.elastic.protocol import Message
from waypost.elastic.protocol.plans import Version
from waypost.recovery.divergence import GuardRollback, left_out_at, rolled_back
from waypost.recovery.guard import ROLLBACK, GuardState

_LINE_BITS = 44


def line_of(term: int) -> int:
    return term >> _LINE_BITS


def first_term_of(line: int) -> int:
    return line << _LINE_BITS


def after_restore(history: GuardState, plan: GuardRollback | None) -> GuardState:
    """The guard's state for a restored step whose own was `history`, which may be from before the last rollback."""
    if plan is None or history.totals.get(ROLLBACK, 0) >= plan.carried.totals.get(ROLLBACK, 0):
        return history
    return rolled_back(history, plan)


def next_step(history: GuardState | None, step: int) -> int:
    """`step`, or the first one after it that is not left out."""
    found = None if history is None else left_out_at(history, step)
    return step if found is None else found.stop


class NotFinite(Message, frozen=True):
    """The worker's weights or optimizer state hold NaN or infinity."""

    step: int
    names: list[str]  # a few of those tensors
    is_sudden: bool = False  # the step before has caused it; otherwise any step since the last check may have


class CopyOrder(Struct, frozen=True):
    """Which copies of earlier states the workers keep in host memory, and who is to copy the present state."""

    keep: list[Version]
    new: Version | None = None
    replicas: list[int] = []


class Copied(Message, frozen=True):
    """The worker has copied its state, or with `is_refused` has had no room to."""

    version: Version
    seconds: float = 0.0
    is_refused: bool = False


class Survey(Message, frozen=True):
    """Let the pending saves end, check the state for NaN and infinity, and send `Ready` again."""


class ListRoot(Message, frozen=True):
    """Send a `RootListing`, and then `Ready` again."""

    # If given: first claim the root under `term`, and abandon the checkpoints and snapshots after the plan's step.
    plan: GuardRollback | None = None
    term: int = 0


class RootListing(Message, frozen=True):
    steps: list[int] = []  # of the checkpoints that a restore could take
    error: str = ""


class Origin(Struct, frozen=True):
    """What a worker has restored. It has then gone past any steps that are left out."""

    step: int
    history: GuardState = GuardState()
    stored: list[int] = []  # as in `RootListing`


Report = NotFinite | Copied | RootListing
Order = Survey | ListRoot
