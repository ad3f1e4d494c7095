"""When a checkpoint or a snapshot is deleted. The rules are the pure functions in this file.

- A checkpoint in the root: `kept_in_root` decides, and `Committer.delete_retired` deletes it.
- A snapshot or copy that an ended process left on a node: `may_delete` decides. `LeftoverFolders` deletes those of this
  run, and `clear_dead_runs` those of other runs.
- This process's own snapshot: `kept_in_memory` decides. `KeptJobs` releases its lease, and `SlotPool` then overwrites
  the slot with a later snapshot. The close deletes it too, unless `Saver.close` finds that a restart will need it.
- This process's own copy on the local disk: `kept_on_disk` decides, and `LocalDisk` deletes it.

The root and memory also keep what the job's `Hold` asks for.
"""

import logging
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import TypeVar

from msgspec.structs import replace

from waypost.checkpoint.levels.parts import PartLabel
from waypost.checkpoint.options import CheckpointerOptions
from waypost.errors import some_of
from waypost.universal_format.log_records import CheckpointRecord, RunHistory
from waypost.universal_format.manifest import Identity

T = TypeVar("T")
# Given the steps of the finite states on one level, it says which must stay so that the run can roll back to them.
Hold = Callable[[Collection[int]], Collection[int]]

_log = logging.getLogger("waypost")


def kept_in_root(
    checkpoints: Sequence[CheckpointRecord],
    options: CheckpointerOptions,
    damaged: Collection[str],
    hold: Hold | None = None,
) -> list[CheckpointRecord]:
    """Which checkpoints of one series, given oldest first, some rule keeps. `damaged` names newly damaged folders."""
    marked = [replace(found, damaged=True) if found.folder in damaged else found for found in checkpoints]
    current = [found for found in marked if found.healthy and not found.damaged and not found.abandoned]
    by_step = {found.step: found for found in current if found.step is not None}
    held = hold(by_step) if hold else ()
    kept = current[-1:] * (hold is not None) + [by_step[step] for step in held]
    kept += _kept_by_options([found for found in marked if not found.temporary], options, held)
    folders = {found.folder for found in kept}
    return [found for found in marked if found.folder in folders]


def _kept_by_options(
    marked: list[CheckpointRecord], options: CheckpointerOptions, held: Collection[int]
) -> list[CheckpointRecord]:
    if options.keep is None:
        return marked
    sound = [found for found in marked if found.healthy and not found.damaged]
    # Checkpoints that a rollback abandoned get only the places that the others leave.
    sound.sort(key=lambda found: not found.abandoned)
    kept = sound[-options.keep :]
    # A checkpoint with damage or NaN does not count towards `keep`. It may be wanted, so it stays while it is recent.
    kept += [found for found in marked[-options.keep :] if found.damaged or not (found.healthy or found.abandoned)]
    if options.keep_every is not None:
        by_step = {found.step: found for found in sound}
        kept += [found for step, found in by_step.items() if step is not None and step % options.keep_every == 0]
    if (metric := options.keep_best) is not None:
        sign = 1 if options.best_mode == "min" else -1
        scored = [found for found in sound if metric in found.metrics]
        if not scored and sound and sound[-1].metrics:
            _log.warning("keep_best=%r keeps nothing: the metrics are %s", metric, some_of(sound[-1].metrics))
        scored.sort(key=lambda found: (found.abandoned, sign * found.metrics[metric]))
        # After a rollback to a held step, the best are those up to that step.
        for last in (math.inf, *held):
            kept += [found for found in scored if (found.step or 0) <= last][: options.best_count]
    return kept


@dataclass(frozen=True, kw_only=True)
class NodeView:
    """What one process knows of a run when it looks at the folders that ended processes left on its node."""

    # False as long as the process has only restored.
    writing: bool = False
    # None if the process has not read the root's log.
    history: RunHistory | None = None
    # Any checkpoint of the process's own training job.
    own: Identity | None = None
    # A healthy checkpoint of that training job which is as well protected as those of earlier ones.
    safe: Identity | None = None
    # What the process is copying to the root; what it holds for a rollback; and what it restored, until there is a
    # `safe` checkpoint.
    in_use: frozenset[Identity] = frozenset()
    # What the restore saw on this node and did not take.
    passed_over: frozenset[Identity] = frozenset()
    # What the restore found to belong to a root that has since been deleted or replaced.
    stale_identities: frozenset[Identity] = frozenset()


def may_delete(label: PartLabel | None, view: NodeView) -> bool:
    """Whether a node's folder that no process holds may be deleted. `label` is None if it has no whole part."""
    if not view.writing or label is None:
        return view.writing
    found, history, own = label.identity, view.history, view.own
    # Never delete a part that this training job wrote: its rank may have died, and the next start restores from it.
    if found in view.in_use or (own is not None and (found.run, found.epoch) == (own.run, own.epoch)):
        return False
    if history is None or found in view.stale_identities:
        return found in view.stale_identities
    if history.is_superseded(found):
        return True
    # A healthy save has yet to reach the root, and another series is another run's work.
    if (label.saved and label.healthy) or history.series_of(found) != history.series:
        return False
    return found in view.passed_over or (view.safe is not None and found < view.safe)


def kept_in_memory(snapshots: Sequence[T], count: int, has_parity: Callable[[T], bool]) -> list[T]:
    """Which of this process's snapshots, given oldest first, must not be overwritten."""
    # While parity fails, the last snapshot that has it is the only defence against losing a node.
    protected = [snapshot for snapshot in snapshots if has_parity(snapshot)][-1:]
    return [snapshot for snapshot in snapshots if snapshot in (*protected, *snapshots[-count:])]


def kept_on_disk(copies: Sequence[T], count: int, uncommitted: Collection[T]) -> list[T]:
    """Which of this process's copies on the local disk, given oldest first, stay there."""
    return [copy for copy in copies if copy in uncommitted or copy in copies[-count:]]
