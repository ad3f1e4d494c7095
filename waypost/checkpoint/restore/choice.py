"""Choosing the checkpoint to restore: the newest that the root and the nodes can complete between them."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

from msgspec import Struct

from waypost.checkpoint.levels.cluster import Cluster
from waypost.checkpoint.levels.parts import PartLocations, PartSummary, group_by_checkpoint, newer_than_root
from waypost.checkpoint.reports import Skipped
from waypost.errors import CorruptError, NotFoundError, some_of
from waypost.universal_format.log_records import RunHistory, attempt_folder, attempt_path
from waypost.universal_format.manifest import MANIFEST_FILE, Identity, order_of
from waypost.universal_format.run_listing import (
    UNHEALTHY,
    RunListing,
    Standing,
    in_restore_order,
    read_run,
    unfinished_attempts,
)
from waypost.universal_format.storage import Storage
from waypost.universal_format.storage.base import Readable

_FOLLOWS_DELETED = "it follows a checkpoint whose folder was deleted; name its step to take it all the same"
# A candidate's path, and whether it is committed. Both count, since the nodes' copy may be lost just because the root
# has taken it.
CandidateKey = tuple[str, bool]


class NodeContents(Struct):
    """What one node holds of a root's checkpoints. The node's first rank reports it, and the others an empty one."""

    node: int = 0
    parts: list[PartSummary] = []
    # Each part's identity, with the newest commit that the process which wrote the part had seen.
    seen_commits: list[tuple[Identity, Identity]] = []

    @classmethod
    def of(cls, cluster: Cluster | None, watch: Callable[[Callable[[], Any]], Any]) -> "NodeContents":
        if cluster is None or not cluster.is_node_leader:
            return cls()
        parts = [PartSummary.of(held) for held in watch(cluster.here.all_held)]
        seen_commits = watch(lambda: [pair for store in cluster.here.node_stores for pair in store.seen_commits()])
        return cls(cluster.node, parts, seen_commits)


class Candidate(Struct, frozen=True):
    """A checkpoint that a restore may try: one that is committed in the root, or one that only the nodes have."""

    # Its folder in the root, whether or not it ever got there; "" if the location is itself a checkpoint.
    path: str
    step: int | None
    checksum: str | None
    committed: bool
    # None if no node has any of it.
    where: PartLocations | None = None
    # Whether another framework wrote it.
    foreign: bool = False
    # None if the location is itself a checkpoint.
    identity: Identity | None = None
    # Whether a job that is still running holds it on the nodes.
    alive: bool = False

    @property
    def key(self) -> CandidateKey:
        return self.path, self.committed

    def describe(self, root: Storage) -> str:
        return root.describe(self.path) if self.committed else f"the nodes' copy of {self.path.rpartition('/')[2]}"

    def files(self, root: Storage, cluster: Cluster) -> tuple[Readable, str]:
        """The store to read it from, and its folder there."""
        if self.where is None:
            return root, self.path
        return cluster.open_on_all_levels(self.describe(root), self.where, self.path if self.committed else None), ""


class UncommittedSave(Struct, frozen=True):
    """A checkpoint that is whole on the nodes, and that its process did not live to commit."""

    step: int | None
    pin: bool
    checksum: str
    where: PartLocations


class Choice(Struct):
    """The checkpoint to try next, and what else rank 0 learned while it chose."""

    # None if no checkpoint is left to try.
    candidate: Candidate | None
    skipped: list[Skipped] = []
    # The paths of the failed candidates that are still committed. The rest were removed since, or only on the nodes.
    damaged: list[str] = []
    unfinished: list[UncommittedSave] = []
    # Checkpoints on the nodes that must never be restored, as the root has been deleted or replaced by an older copy.
    stale_identities: list[Identity] = []
    history: RunHistory = RunHistory()
    # Whether the root has any checkpoint that the run could go on from.
    has_commits: bool = False

    @classmethod
    def only(cls, candidate: Candidate, failed: Collection[CandidateKey]) -> "Choice":
        """The choice at a location that is itself one checkpoint."""
        return cls(None, damaged=[candidate.path]) if failed else cls(candidate)

    @property
    def dead_snapshot(self) -> UncommittedSave | None:
        """The candidate, if it is a snapshot of a job that has ended."""
        found = self.candidate
        if found is None or found.where is None or found.checksum is None or found.committed or found.alive:
            return None
        return None if any(save.where.identity == found.identity for save in self.unfinished) else self.as_save(found)

    def as_save(self, found: Candidate) -> UncommittedSave:
        """A candidate that only the nodes have, in the form in which it can be committed."""
        assert found.checksum is not None and found.where is not None
        pin = any(save.pin for save in self.unfinished if save.where.identity == found.identity)
        return UncommittedSave(found.step, pin, found.checksum, found.where)


class _RankedCandidate(NamedTuple):
    standing: Standing
    candidate: Candidate
    # Why it cannot be restored.
    fault: str | None = None


def choose(
    storage: Storage,
    contents: Sequence[NodeContents],
    step: int | None,
    failed: Collection[CandidateKey],
    resuming: bool,
) -> Choice:
    """Choose among the root's checkpoints and those on the nodes, leaving out the candidates that have `failed`."""
    if storage.exists(MANIFEST_FILE):
        return Choice.only(Candidate("", step, None, True), failed)
    run = read_run(storage)
    if run.damage and not run.checkpoints:
        raise CorruptError("; ".join(run.damage))
    nodes = {node.node: node.parts for node in contents if node.parts}
    labels = [part.label for node in contents for part in node.parts]
    seen_commits = [pair for node in contents for pair in node.seen_commits]
    stale = newer_than_root(run, (label.identity for label in labels), seen_commits)
    on_nodes = {
        identity: copies for identity, copies in group_by_checkpoint(nodes, run).items() if identity not in stale
    }
    # Stale parts are removed by identity, so an identity that a valid writer has used too must not be listed.
    stale |= {label.identity for label in labels if run.disowns(label.identity, label.writer)} - on_nodes.keys()
    stale |= {label.identity for label in labels if not run.has_seen(label.identity)}
    history, listed = run.history, {found.identity for found in run.checkpoints}
    on_nodes = {identity: copies for identity, copies in on_nodes.items() if identity not in history.deleted}
    skipped = [Skipped("a record of the log", why) for why in run.damage]
    damaged = [found.path for found in run.checkpoints if (found.path, True) in failed]
    choice = Choice(None, skipped, damaged, [], sorted(stale), history, has_commits=bool(run.current))

    options = []
    for found in run.checkpoints:
        where = on_nodes[found.identity].where if found.identity in on_nodes else None
        candidate = Candidate(found.path, found.step, found.manifest, True, where, identity=found.identity)
        standing = Standing(found.step, run.is_current(found), found.healthy, order_of(found.identity))
        options.append(_RankedCandidate(standing, candidate))
    # A job that is running here commits its own saves, and has taken over those of earlier jobs.
    running = max((identity.epoch for identity, copies in on_nodes.items() if copies.alive), default=0)
    after_deleted = _after_deleted(history, seen_commits) if step is None else set()
    for identity in sorted(on_nodes.keys() - listed, key=order_of):
        copies, label = on_nodes[identity], on_nodes[identity].label
        path = attempt_path(attempt_folder(identity, label.step))
        fault = copies.fault or (_FOLLOWS_DELETED if identity in after_deleted else None)
        alive = identity.epoch <= running
        candidate = Candidate(path, label.step, copies.manifest, False, copies.where, identity=identity, alive=alive)
        standing = Standing(label.step, history.is_current(identity), copies.healthy, order_of(identity))
        options.append(_RankedCandidate(standing, candidate, fault))
        needs_commit = label.saved and copies.healthy and not alive and not history.is_superseded(identity)
        if needs_commit and copies.manifest and not fault and candidate.key not in failed:
            choice.unfinished.append(UncommittedSave(label.step, label.pin, copies.manifest, copies.where))

    options = in_restore_order(options, step, lambda option: option.standing)
    if step is None and resuming:
        finishing = {attempt_folder(save.where.identity, save.step) for save in choice.unfinished}
        folders = (folder for folder in unfinished_attempts(run) if folder not in finishing)
        choice.skipped += [Skipped(storage.describe(attempt_path(f)), "its save never finished") for f in folders]
    for standing, candidate, fault in options:
        if why := fault or (None if standing.healthy or step is not None else UNHEALTHY):
            choice.skipped.append(Skipped(candidate.describe(storage), why))
        elif candidate.key not in failed:
            choice.candidate = candidate
            break
    if step is None:
        taken = order_of(choice.candidate.identity) if choice.candidate and choice.candidate.identity else (0, 0)
        gone = [found for found in run.deleted if run.is_current(found) and order_of(found.identity) > taken]
        choice.skipped += [Skipped(storage.describe(found.path), "its folder was deleted") for found in gone]
    if choice.candidate is None and not failed:
        _explain_none(run, step, resuming, choice, bool(options))
    return choice


def _explain_none(run: RunListing, step: int | None, resuming: bool, choice: Choice, has_options: bool) -> None:
    """Raise, unless it is right to begin at step 0 or the choice already says why there is nothing."""
    if (step is None and run.current) or (not has_options and (step is not None or not resuming)):
        run.choose(step)
    if step is None and (others := [found.step for found in reversed(run.own)]):
        steps = f"restore(step=) returns to any of {some_of(others)}"
        if any(map(run.history.is_current, run.history.deleted)):
            raise NotFoundError(
                f"the checkpoints that the run at {run.url} would go on from have been deleted; {steps}, "
                "and claim(fresh=True) begins at step 0"
            )
        choice.skipped.append(Skipped(f"the checkpoints at {run.url}", f"the run has begun anew since; {steps}"))


def _after_deleted(history: RunHistory, seen_commits: Iterable[tuple[Identity, Identity]]) -> set[Identity]:
    """The parts that descend from a newest checkpoint whose folder was deleted, which is how users roll a run back."""
    newest = history.newest.get(history.series, (0, 0))
    return {part for part, seen in seen_commits if seen in history.deleted and order_of(seen) > newest}
