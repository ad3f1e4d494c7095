"""A restore by all ranks: choosing the newest checkpoint that the root and the nodes can complete, and falling back."""

import logging
from collections.abc import Callable, Collection, Iterator, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from operator import itemgetter
from time import monotonic
from typing import Any, TypeVar

from msgspec import Struct
from torch import nn

from waypost import errors
from waypost.checkpoint.coordination.coordinator import CollectiveRounds, Coordinator
from waypost.checkpoint.levels.cluster import Cluster
from waypost.checkpoint.levels.parts import PartLocations, PartSummary, group_by_checkpoint, newer_than_root
from waypost.checkpoint.options import DIRECT_ADVICE, Advice
from waypost.checkpoint.reports import RestoreReport, Skipped
from waypost.checkpoint.restore.driver import RestoreRequest, StateRestore, load_values
from waypost.checkpoint.restore.live_model import live_model
from waypost.checkpoint.restore.match_result import checked_skip
from waypost.checkpoint.state.containers import ABSENT
from waypost.checkpoint.state.start import differences
from waypost.checkpoint.state.walk import checked_state
from waypost.checkpoint.stray_roots import check_has_no_foreign, check_is_new
from waypost.reshard.model.contents import MODEL
from waypost.reshard.reader import ForeignReader, is_foreign
from waypost.runtime.deadlines import blocking_call
from waypost.runtime.memory import collector_paused
from waypost.universal_format import run_listing
from waypost.universal_format.log_records import RunHistory, attempt_folder, attempt_path
from waypost.universal_format.manifest import MANIFEST_FILE, Identity, Manifest, order_of
from waypost.universal_format.reader import CheckpointReader, ShardedReader
from waypost.universal_format.storage import Storage
from waypost.universal_format.storage.base import Readable

T = TypeVar("T")

_log = logging.getLogger("waypost")
_MAX_REMOVED = 8
# Gets the checkpoint that is about to be read, and the function that runs a read under the deadline.
BeforeRead = Callable[[CheckpointReader, Callable[[Callable[[], Any]], Any]], None]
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
    # The step of the newest of those that is finite and not known to be damaged.
    root_step: int | None = None
    # The steps of the finite checkpoints that the run could go on from, on any level.
    steps: list[int] = []
    # By step, those of them that ended processes have left on the nodes.
    inherited: dict[int, Identity] = {}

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


def choose(
    storage: Storage,
    contents: Sequence[NodeContents],
    step: int | None,
    failed: Collection[CandidateKey],
    resuming: bool,
    advice: Advice = DIRECT_ADVICE,
    *,
    only_current: bool = False,
) -> Choice:
    """Choose among the root's checkpoints and those on the nodes, leaving out the candidates that have `failed`."""
    if storage.exists(MANIFEST_FILE):
        return Choice.only(Candidate("", step, None, True), failed)
    run = run_listing.read_run(storage)
    if run.damage and not run.checkpoints:
        raise errors.CorruptError("; ".join(run.damage))
    nodes = {node.node: node.parts for node in contents if node.parts}
    labels = [part.label for node in contents for part in node.parts]
    seen_commits = [pair for node in contents for pair in node.seen_commits]
    stale = newer_than_root(run, (label.identity for label in labels), seen_commits)
    grouped = group_by_checkpoint(nodes, run)
    on_nodes = {identity: copies for identity, copies in grouped.items() if identity not in stale}
    # Stale parts are removed by identity, so an identity that a valid writer has used too must not be listed.
    stale |= {label.identity for label in labels if run.disowns(label.identity, label.writer)} - on_nodes.keys()
    stale |= {label.identity for label in labels if not run.has_seen(label.identity)}
    history, listed = run.history, {found.identity for found in run.checkpoints}
    on_nodes = {identity: copies for identity, copies in on_nodes.items() if identity not in history.deleted}
    skipped = [Skipped("a record of the log", why) for why in run.damage]
    damaged = [found.path for found in run.checkpoints if (found.path, True) in failed]
    choice = Choice(
        None,
        skipped,
        damaged,
        [],
        sorted(stale),
        history,
        has_commits=not all(found.temporary for found in run.current),
    )
    sound = [found for found in run.finite if not found.damaged and found.path not in damaged]
    choice.root_step = sound[-1].step if sound else None

    # Each candidate with its sort key and, if it cannot be restored, the reason.
    options: list[tuple[run_listing.Standing, Candidate, str | None]] = []
    for found in run.checkpoints:
        where = on_nodes[found.identity].where if found.identity in on_nodes else None
        candidate = Candidate(found.path, found.step, found.manifest, True, where, identity=found.identity)
        standing = run_listing.Standing(found.step, run.is_current(found), found.healthy, order_of(found.identity))
        options.append((standing, candidate, None))
    # A job that is running here commits its own saves, and has taken over those of earlier jobs.
    running = max((identity.epoch for identity, copies in on_nodes.items() if copies.alive), default=0)
    # The parts that descend from a newest checkpoint whose folder was deleted, which is how users roll a run back.
    newest = history.newest.get(history.series, (0, 0))
    after_deleted = {part for part, seen in seen_commits if seen in history.deleted and order_of(seen) > newest}
    for identity in sorted(on_nodes.keys() - listed, key=order_of):
        copies, label = on_nodes[identity], on_nodes[identity].label
        path = attempt_path(attempt_folder(identity, label.step))
        fault = copies.fault or (_FOLLOWS_DELETED if step is None and identity in after_deleted else None)
        alive = identity.epoch <= running
        candidate = Candidate(path, label.step, copies.manifest, False, copies.where, identity=identity, alive=alive)
        standing = run_listing.Standing(label.step, history.is_current(identity), copies.healthy, order_of(identity))
        options.append((standing, candidate, fault))
        needs_commit = (
            label.saved and not label.temporary and copies.healthy and not alive and not history.is_superseded(identity)
        )
        if needs_commit and copies.manifest and not fault and candidate.key not in failed:
            choice.unfinished.append(UncommittedSave(label.step, label.pin, copies.manifest, copies.where))

    usable = [(standing, one, fault) for standing, one, fault in options if standing.current and standing.healthy]
    for _, one, fault in run_listing.in_restore_order(usable, None, itemgetter(0)):
        if one.step is not None and one.identity is not None and not fault:
            choice.steps.append(one.step)
            if (left := on_nodes.get(one.identity)) is not None and not (left.alive or left.fault):
                choice.inherited.setdefault(one.step, one.identity)
    # A run that ended before its first step has nothing to resume, and its script may have been mended since.
    untrained = {found.identity for found in run.checkpoints if found.temporary and found.step == 0}
    untrained |= {label.identity for label in labels if label.temporary and label.step == 0}
    untrained = {found for found in untrained if resuming and step is None and not history.follows_rollback(found)}
    options = [option for option in options if option[1].identity not in untrained]
    options = run_listing.in_restore_order(usable if only_current else options, step, itemgetter(0))
    if step is None and resuming:
        finishing = {attempt_folder(save.where.identity, save.step) for save in choice.unfinished}
        folders = (folder for folder in run_listing.unfinished_attempts(run) if folder not in finishing)
        choice.skipped += [Skipped(storage.describe(attempt_path(f)), "its save never finished") for f in folders]
    for standing, candidate, fault in options:
        if why := fault or (None if standing.healthy or step is not None else run_listing.UNHEALTHY):
            choice.skipped.append(Skipped(candidate.describe(storage), why))
        elif candidate.key not in failed:
            choice.candidate = candidate
            break
    if step is None:
        taken = order_of(choice.candidate.identity) if choice.candidate and choice.candidate.identity else (0, 0)
        gone = [found for found in run.deleted if run.is_current(found) and order_of(found.identity) > taken]
        choice.skipped += [Skipped(storage.describe(found.path), "its folder was deleted") for found in gone]
    if choice.candidate is None and not failed and not (listed and listed <= untrained):
        _explain_none(run, step, resuming, choice, bool(options), advice)
    return choice


def _explain_none(
    run: run_listing.RunListing, step: int | None, resuming: bool, choice: Choice, has_options: bool, advice: Advice
) -> None:
    """Raise, unless it is right to begin at step 0 or the choice already says why there is nothing."""
    if (step is None and run.current) or (not has_options and (step is not None or not resuming)):
        run.choose(step)
    if step is None and (others := [found.step for found in reversed(run.own)]):
        steps = f"{advice.go_to_step.format('')} returns to any of {errors.some_of(others)}"
        if any(map(run.history.is_current, run.history.deleted)):
            raise errors.NotFoundError(
                f"the checkpoints that the run at {run.url} would go on from have been deleted; {steps}, "
                f"and {advice.start_anew} begins at step 0"
            )
        choice.skipped.append(Skipped(f"the checkpoints at {run.url}", f"the run has begun anew since; {steps}"))


class CollectiveRestore:
    """One collective restore, from the best checkpoint that is readable. Without a `cluster` only the root counts."""

    def __init__(
        self,
        coordinator: Coordinator,
        storage: Storage,
        cluster: Cluster | None,
        state: Any,
        request: RestoreRequest,
        topic: str,
        advice: Advice = DIRECT_ADVICE,
    ) -> None:
        self._rounds, self._storage, self._cluster = CollectiveRounds(coordinator, topic), storage, cluster
        self._state, self._request, self._advice = state, request, advice
        # Set by `run`: the restored checkpoint's manifest, the last choice that was made, and `MatchVerdict.is_whole`.
        self.manifest: Manifest | None = None
        self.choice = Choice(None)
        self.is_whole = False
        self._failed: dict[CandidateKey, Skipped] = {}
        self._has_written = False
        # The tensors that a damaged checkpoint was read into before the damage showed.
        self._dirty: set[str] = set()

    def run(self, before_read: BeforeRead | None = None) -> RestoreReport:
        """`before_read` is called on every rank once a checkpoint is known to fit, and may change the state."""
        try:
            with collector_paused():
                report = self._run(monotonic(), before_read)
        except errors.WaypostError as error:
            outcome = "The state is partly overwritten; rebuild it" if self._has_written else "Nothing was changed"
            raise errors.reworded(error, f"{error}. {outcome}") from error.__cause__
        if self._rounds.rank == 0 or report.missing:
            # A resume is a warning so that it is printed even where logging has not been set up.
            resumed = report.found and self._request.resuming
            quiet = not (resumed or report.skipped or report.missing or report.unexpected or report.notes)
            quiet = quiet or self._request.is_rollback
            _log.log(logging.INFO if quiet else logging.WARNING, "%s", report)
        return report

    def persist(self, commit: Callable[[int, UncommittedSave], T]) -> T | None:
        """Call `commit(try_number, snapshot)`, newest first, until one is intact. None if the root has one as new."""
        for candidate in self._candidates():
            if candidate.committed:
                break
            try:
                return commit(len(self._failed) + 1, self.choice.as_save(candidate))
            except errors.CorruptError as error:
                self._failed[candidate.key] = Skipped(candidate.path, str(error))
        return None

    def restorable_steps(self) -> list[int]:
        """The steps of the finite checkpoints that the run could go on from, in order. Nothing of them is read."""
        next(self._candidates(), None)
        return sorted({*self.choice.steps})

    def peek(self, key: str, item: str) -> tuple[Manifest, Any] | None:
        """The manifest of the checkpoint that a restore would try first, and rank 0's `state[key].get(item)` in it."""

        def read(candidate: Candidate) -> None:
            reader = self._open(candidate)
            # A dict of plain values is one entry.
            path = (key, item) if f"{key}/{item}" in reader.entries else (key,)
            value = load_values(reader, {key: (path, ABSENT)}, 0, 1).values[key]
            found[:] = reader.manifest, value if path[1:] else value.get(item) if isinstance(value, dict) else None

        found: list[Any] = []
        for candidate in self._candidates():
            try:
                self._rounds.run("looking into a checkpoint", partial(self._rounds.watch, partial(read, candidate)))
            except errors.CorruptError as error:
                self._failed[candidate.key] = Skipped(candidate.path, str(error))
            else:
                return found[0], found[1]
        return None

    def _candidates(self) -> Iterator[Candidate]:
        """The checkpoints to try, best first, each chosen in a round. The caller adds those that fail to `_failed`."""
        types = (tuple[int | None, NodeContents], Choice)
        while True:
            self.choice = self._rounds.run("choosing a checkpoint", self._offer, self._choose, types)
            self._adopt_orphans()
            if self.choice.candidate is None:
                return
            yield self.choice.candidate

    def _run(self, began: float, before_read: BeforeRead | None) -> RestoreReport:
        for candidate in self._candidates():
            if self.choice.damaged and not self._request.resuming:
                break
            name = candidate.describe(self._storage)
            restore = StateRestore(self._rounds, self._state, self._request, name, self._dirty)
            try:
                if before_read is not None:
                    self._match_and_call(candidate, before_read)
                restore.prepare(partial(self._open, candidate), partial(self._check_options, candidate, restore))
            except errors.CorruptError as error:
                self._failed[candidate.key] = Skipped(name, str(error))
                # A running job can retire checkpoints, or overwrite snapshots, as fast as they are tried.
                if len(self._failed) - len(self.choice.damaged) > _MAX_REMOVED:
                    raise errors.StorageError(
                        f"the checkpoints at {self._storage.url} are removed faster than they can be read; keep more"
                    ) from None
                continue
            finally:
                if restore.has_written:
                    self._has_written = True
                    self._dirty |= restore.matcher.reads.overwrites
            restore.apply()
            self.manifest, self.is_whole = restore.result.reader.manifest, restore.verdict.is_whole
            return self._report(restore, candidate, monotonic() - began)
        failed = list(self._failed.values())
        # Losing snapshots with their nodes is no error, since snapshots are not promised to be durable.
        if self.choice.damaged or self._has_written or not self._request.resuming or self._request.step is not None:
            others = f"no checkpoint at {self._storage.url} is whole: " if self._request.resuming else ""
            raise errors.CorruptError(others + "; ".join(why for _, why in (failed or self.choice.skipped)[:4]))
        return RestoreReport(found=False, skipped=self.choice.skipped + failed, seconds=monotonic() - began)

    def _match_and_call(self, candidate: Candidate, before_read: BeforeRead) -> None:
        """This match is thrown away, since the call may replace the tensors that it would read into."""
        name = candidate.describe(self._storage)
        trial = StateRestore(self._rounds, self._state, self._request, name, self._dirty, prefetched=True)
        trial.prepare(partial(self._open, candidate), partial(self._check_options, candidate, trial))
        self._has_written = True
        self._rounds.run(f"preparing for {name}", partial(before_read, trial.result.reader, self._rounds.watch))

    def _report(self, restore: StateRestore, candidate: Candidate, seconds: float) -> RestoreReport:
        skipped = list(self.choice.skipped)
        for (path, was_committed), failure in self._failed.items():
            is_removed = was_committed and path not in self.choice.damaged
            skipped.append(Skipped(failure.what, "retention removed it meanwhile") if is_removed else failure)
        notes = [f"the save of step {save.step} is being finished from the nodes" for save in self.choice.unfinished]
        return restore.report(skipped, notes, seconds, candidate.committed)

    def _adopt_orphans(self) -> None:
        """Lock the parts that dead processes left and this job needs, so that no other process removes them."""
        cluster, choice = self._cluster, self.choice
        if cluster is None or not cluster.is_node_leader or not cluster.here.node_stores:
            return
        where = choice.candidate.where if choice.candidate else None
        needed = {save.where.identity for save in choice.unfinished} | ({where.identity} if where else set())

        def adopt() -> None:
            with blocking_call("taking over what earlier processes left on this node"):
                for node_store in cluster.here.node_stores:
                    node_store.adopt(needed)

        with suppress(errors.WaypostError):  # This is outside a round, where an error would reach only this rank.
            self._rounds.watch(adopt)

    def _open(self, candidate: Candidate) -> CheckpointReader:
        if candidate.foreign and self._request.source:
            url, options = self._request.source
            if isinstance(module := self._state.get(MODEL), nn.Module):
                options = replace(options, live=partial(live_model, module))
            return ForeignReader(url, options)
        if candidate.where is None or self._cluster is None:
            return run_listing.open_folder(self._storage, candidate.path, candidate.checksum)
        return ShardedReader(*candidate.files(self._storage, self._cluster), candidate.checksum)

    def _check_options(self, candidate: Candidate, restore: StateRestore) -> None:
        """Refuse a run that is only on the nodes and began with other options: the user may well mean a new run."""
        if self._rounds.rank or self.choice.has_commits or candidate.committed:
            return
        request, manifest = self._request, restore.result.reader.manifest
        began = manifest.lineage.start
        # At another world size a program often scales its learning rate by itself.
        if not request.checks_options or request.step is not None or manifest.world_size != self._rounds.size:
            return
        if began and request.start and (changed := differences(began.options, request.start.options)):
            changes = errors.some_of(f"{name} was {then} and is now {now}" for name, (then, now) in changed.items())
            raise errors.MismatchError(
                f"this node's memory holds step {manifest.step} of a run that {self._storage.url} has no checkpoint "
                f"of, and that began with other options: {changes}. To go on with it, set them back or call "
                f"restore(step={manifest.step}). To start afresh, delete that root or call claim(fresh=True) first"
            )

    def _offer(self) -> tuple[int | None, NodeContents]:
        step = self._request.step
        if step is not None and (type(step) is not int or not 0 <= step < 1 << 62):
            raise errors.UsageError(f"step must be a whole number of at least 0, not {step!r}")
        checked_skip(self._request.skip)
        if not isinstance(checked_state(self._state), MutableMapping):
            raise errors.UsageError(
                "state must be a dict that can be assigned to, so that plain values can be restored"
            )
        return step, NodeContents.of(self._cluster, self._rounds.watch)

    def _choose(self, offers: list[tuple[int | None, NodeContents]]) -> Choice:
        if len(steps := dict.fromkeys(step for step, _ in offers)) > 1:
            raise errors.UsageError(f"the ranks ask for different steps: {errors.some_of(steps)}")
        request, watch, failed = self._request, self._rounds.watch, self._failed
        nodes = [contents for _, contents in offers]
        if request.source and watch(partial(is_foreign, *request.source)):
            return Choice.only(Candidate("", request.step, None, True, foreign=True), failed)
        choice: Choice = watch(
            lambda: choose(
                self._storage,
                nodes,
                request.step,
                failed,
                request.resuming,
                self._advice,
                only_current=request.is_rollback,
            )
        )
        if choice.candidate is None and not failed:
            watch(lambda: check_is_new(self._storage, self._advice))
            if request.url is not None and not choice.history.fresh_start_was_requested:
                watch(partial(check_has_no_foreign, request.url, request.storage_options, self._advice))
        return choice
