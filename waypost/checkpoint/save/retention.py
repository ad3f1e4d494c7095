"""What may be deleted: `Retention` decides it for the root, and `may_delete` for the nodes. Both are pure."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from waypost.checkpoint import options
from waypost.checkpoint.levels.parts import Label
from waypost.errors import UsageError, some_of
from waypost.universal_format.history import History
from waypost.universal_format.manifest import Identity
from waypost.universal_format.run_log import Committed

_log = logging.getLogger("waypost")


@dataclass(frozen=True)
class Retention:
    """A checkpoint stays if any rule keeps it, and without `keep` all do."""

    keep: int | None = None
    keep_every: int | None = None
    keep_best: str | None = None
    best_mode: str = "min"
    best_count: int = 1

    def __post_init__(self) -> None:
        for name, value in (("keep", self.keep), ("keep_every", self.keep_every)):
            if value is not None:
                options.count(name, value)
        options.count("best_count", self.best_count)
        if self.keep_best is not None and not isinstance(self.keep_best, str):
            raise UsageError(f"keep_best must be the name of a metric, not {self.keep_best!r}")
        if self.best_mode not in ("min", "max"):
            raise UsageError(f'best_mode must be "min" or "max", not {self.best_mode!r}')
        if self.keep is None and (self.keep_every is not None or self.keep_best is not None):
            raise UsageError("keep_every and keep_best need keep=, without which every checkpoint is kept")

    def select(self, checkpoints: Sequence[Committed], damaged: Collection[str] = ()) -> list[Committed]:
        """`checkpoints` are one series, from oldest to newest. `damaged` names folders newly found to be so."""
        marked = [replace(found, damaged=True) if found.folder in damaged else found for found in checkpoints]
        if self.keep is None:
            return marked
        sound = [found for found in marked if found.healthy and not found.damaged]
        # Those that a rollback abandoned get only the places that the others leave.
        sound.sort(key=lambda found: not found.abandoned)
        kept = sound[-self.keep :]
        # One with damage or NaN supersedes nothing, but may yet be wanted, so it goes when its turn would have come.
        kept += [found for found in marked[-self.keep :] if found.damaged or not found.healthy]
        if self.keep_every is not None:
            by_step = {found.step: found for found in sound}
            kept += [found for step, found in by_step.items() if step is not None and step % self.keep_every == 0]
        if (metric := self.keep_best) is not None:
            sign = 1 if self.best_mode == "min" else -1
            scored = [found for found in sound if metric in found.metrics]
            if not scored and sound and sound[-1].metrics:
                _log.warning("keep_best=%r keeps nothing: the metrics are %s", metric, some_of(sound[-1].metrics))
            kept += sorted(scored, key=lambda found: sign * found.metrics[metric])[: self.best_count]
        folders = {found.folder for found in kept}
        return [found for found in marked if found.folder in folders]


@dataclass(frozen=True, kw_only=True)
class NodeView:
    """What one process knows of a run when it looks at the folders that ended processes left on its node."""

    # False as long as it has only restored.
    writing: bool = False
    # None if it has not read the root's log.
    history: History | None = None
    # Any checkpoint of its own job.
    own: Identity | None = None
    # A healthy checkpoint of its own job that is as well protected as those of earlier jobs.
    safe: Identity | None = None
    # What it is copying to the root, and until it has a `safe` one, what it restored.
    in_use: frozenset[Identity] = frozenset()
    # What its restore saw on this node and did not take.
    passed_over: frozenset[Identity] = frozenset()
    # What its restore found to be of a root that has since been deleted or replaced.
    disowned: frozenset[Identity] = frozenset()


def may_delete(label: Label | None, view: NodeView) -> bool:
    """Whether a folder that no process holds may be deleted. `label` is None if it has no whole part."""
    if not view.writing or label is None:
        return view.writing
    found, history, own = label.identity, view.history, view.own
    # This job's own part is of a rank that has ended before this one, and the restart needs it.
    if found in view.in_use or (own is not None and (found.run, found.epoch) == (own.run, own.epoch)):
        return False
    if history is None or found in view.disowned:
        return found in view.disowned
    if history.is_superseded(found):
        return True
    # A save is owed to the root, and another series is another run's work.
    if (label.saved and label.healthy) or history.series_of(found) != history.series:
        return False
    return found in view.passed_over or (view.safe is not None and found < view.safe)
