"""Running a restore.

`RestoreDriver` loads one checkpoint, and every kind of restore goes through it. `CollectiveRestore` first chooses
the checkpoint, and falls back to an older one after damage. `fill_from` and `load_values` run it on one rank.
"""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping, Sequence
from contextlib import suppress
from functools import partial
from operator import call
from time import monotonic
from typing import Any, NamedTuple, TypeVar

from waypost.checkpoint.coordination.coordinator import CollectiveRounds, Coordinator, Rounds
from waypost.checkpoint.coordination.messages import Common
from waypost.checkpoint.levels.cluster import Cluster
from waypost.checkpoint.reports import RestoreReport, Skipped
from waypost.checkpoint.restore.choice import Candidate, CandidateKey, Choice, NodeContents, UncommittedSave, choose
from waypost.checkpoint.restore.match_result import MatchResult, checked_skip
from waypost.checkpoint.restore.optimizer_matching import match_optimizers
from waypost.checkpoint.restore.reads import Reads
from waypost.checkpoint.restore.targets import (
    MatchSummary,
    MatchVerdict,
    RestoreRequest,
    RestoreTarget,
    StateTarget,
    ValuesTarget,
)
from waypost.checkpoint.state.collector import collector_paused
from waypost.checkpoint.state.start import differences
from waypost.checkpoint.state.walk import checked_state
from waypost.checkpoint.stray_roots import check_has_no_foreign, check_is_new
from waypost.errors import CorruptError, MismatchError, StorageError, UsageError, WaypostError, reworded, some_of
from waypost.reshard.reader import ForeignReader, is_foreign
from waypost.runtime.deadlines import blocking_call, supervise
from waypost.universal_format.manifest import InitialSetup, Manifest, Path
from waypost.universal_format.reader import CheckpointReader, ShardedReader
from waypost.universal_format.run_listing import open_folder
from waypost.universal_format.storage import Storage

T = TypeVar("T")

_log = logging.getLogger("waypost")
_MAX_REMOVED = 8


class RestoreDriver:
    """Loads one checkpoint into `target`: open, match, read, apply. `name` is the checkpoint's, for messages.

    Each stage is one of `rounds`, so that all ranks pass or fail it together. With `prefetched`, the reader reads
    everything into buffers during the match, and `prepare` leaves the target unchanged.
    """

    def __init__(self, rounds: Rounds, target: RestoreTarget, name: str = "", *, prefetched: bool = False) -> None:
        self._rounds, self._target, self._name, self._prefetched = rounds, target, name, prefetched
        self._verdict: Any = None
        # Whether live tensors may have been written, even if a stage has failed since.
        self.has_written = False

    def prepare(self, open_reader: Callable[[], CheckpointReader], check: Callable[[], None] | None = None) -> None:
        """Open, match and read. `check` may refuse the match. After a CorruptError, another checkpoint may be tried."""
        doing = f"reading {self._name}" if self._prefetched else f"matching the state with {self._name}"
        match = partial(self._match, open_reader, check)
        self._verdict = self._rounds.run(doing, match, self._target.judge, (Common[MatchSummary], MatchVerdict))
        if not self._prefetched:
            self._rounds.run(f"reading {self._name}", self._read)

    def apply(self) -> None:
        """Put the plain values in place, and call each `load_state_dict`."""
        self._rounds.run(f"applying {self._name}", self._apply)

    def _match(self, open_reader: Callable[[], CheckpointReader], check: Callable[[], None] | None) -> Any:
        rounds, target, skip = self._rounds, self._target, checked_skip(self._target.request.skip)
        rounds.watch(lambda: target.open(MatchResult(open_reader(), rounds.rank, rounds.size, skip)))
        target.match()
        match_optimizers(target.matcher, rounds.watch)
        target.matcher.place_new_dtensors()
        target.finish_matching()
        if not target.result.faults:
            rounds.watch(target.matcher.reads.plan)
            for first, second in rounds.watch(target.matcher.reads.broken_ties):
                target.result.faults.append(f"{first} and {second} are one tensor here but differ in the checkpoint")
        summary = target.summarize()
        if check is not None:
            check()
        return summary

    def _read(self) -> None:
        self.has_written = True
        self._target.matcher.reads.allocate()
        self._rounds.watch(self._target.matcher.reads.run)

    def _apply(self) -> None:
        if self._prefetched:
            self._read()
        self._target.apply(self._verdict)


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
    ) -> None:
        self._rounds, self._storage, self._cluster = CollectiveRounds(coordinator, topic), storage, cluster
        self._state, self._request = state, request
        # Set by `run`: the restored checkpoint's manifest, the last choice, and `MatchVerdict.is_whole`.
        self.manifest: Manifest | None = None
        self.choice = Choice(None)
        self.is_whole = False
        self._failed: dict[CandidateKey, Skipped] = {}
        self._has_written = False
        # The tensors that a damaged checkpoint was read into before the damage showed.
        self._dirty: set[str] = set()

    @property
    def damaged(self) -> list[str]:
        """The paths of the committed checkpoints that turned out to be damaged."""
        return self.choice.damaged

    def run(self) -> RestoreReport:
        try:
            with collector_paused():
                report = self._run(monotonic())
        except WaypostError as error:
            outcome = "The state is partly overwritten; rebuild it" if self._has_written else "Nothing was changed"
            raise reworded(error, f"{error}. {outcome}") from error.__cause__
        if self._rounds.rank == 0 or report.missing:
            # A resume is a warning so that it is printed even where logging has not been set up.
            resumed = report.found and self._request.resuming
            quiet = not (resumed or report.skipped or report.missing or report.unexpected or report.notes)
            _log.log(logging.INFO if quiet else logging.WARNING, "%s", report)
        return report

    def persist(self, commit: Callable[[int, UncommittedSave], T]) -> T | None:
        """Instead of `run`: pass the newest snapshot, and the number of the try, to `commit`.

        After a CorruptError the next older one is passed. Returns None if the root has something at least as new.
        """
        for candidate in self._candidates():
            if candidate.committed:
                break
            try:
                return commit(len(self._failed) + 1, self.choice.as_save(candidate))
            except CorruptError as error:
                self._failed[candidate.key] = Skipped(candidate.path, str(error))
        return None

    def _choose_next(self, failed: Collection[CandidateKey]) -> Choice:
        """One round, which chooses among the checkpoints that have not `failed`."""
        types = (tuple[int | None, NodeContents], Choice)
        choice: Choice = self._rounds.run("choosing a checkpoint", self._offer, partial(self._choose, failed), types)
        self.choice = choice
        self._adopt_orphans()
        return choice

    def _candidates(self) -> Iterator[Candidate]:
        """The checkpoints to try, best first. The caller adds each one that it cannot read to `_failed`."""
        while (candidate := self._choose_next(self._failed).candidate) is not None:
            yield candidate

    def _run(self, began: float) -> RestoreReport:
        for candidate in self._candidates():
            if self.damaged and not self._request.resuming:
                break
            name, target = candidate.describe(self._storage), StateTarget(self._state, self._request, self._dirty)
            driver = RestoreDriver(self._rounds, target, name)
            try:
                driver.prepare(partial(self._open, candidate), partial(self._check_options, candidate, target))
            except CorruptError as error:
                self._failed[candidate.key] = Skipped(name, str(error))
                # A running job can retire checkpoints, or overwrite snapshots, as fast as they are tried.
                if len(self._failed) - len(self.damaged) > _MAX_REMOVED:
                    raise StorageError(
                        f"the checkpoints at {self._storage.url} are removed faster than they can be read; keep more"
                    ) from None
                continue
            finally:
                if driver.has_written:
                    self._has_written = True
                    self._dirty |= target.matcher.reads.overwrites
            driver.apply()
            self.manifest, self.is_whole = target.result.reader.manifest, target.verdict.is_whole
            return self._report(target, candidate, monotonic() - began)
        failed = list(self._failed.values())
        # Snapshots that were lost with their nodes are no error, since nothing had been promised of them.
        if self.damaged or self._has_written or not self._request.resuming or self._request.step is not None:
            others = f"no checkpoint at {self._storage.url} is whole: " if self._request.resuming else ""
            raise CorruptError(others + "; ".join(why for _, why in (failed or self.choice.skipped)[:4]))
        return RestoreReport(found=False, skipped=self.choice.skipped + failed, seconds=monotonic() - began)

    def _report(self, target: StateTarget, candidate: Candidate, seconds: float) -> RestoreReport:
        skipped = list(self.choice.skipped)
        for (path, was_committed), failure in self._failed.items():
            is_removed = was_committed and path not in self.damaged
            skipped.append(Skipped(failure.what, "retention removed it meanwhile") if is_removed else failure)
        notes = [f"the save of step {save.step} is being finished from the nodes" for save in self.choice.unfinished]
        return target.report(skipped, notes, seconds, candidate.committed)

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

        with suppress(WaypostError):  # This is outside a round, where an error would reach only this rank.
            self._rounds.watch(adopt)

    def _open(self, candidate: Candidate) -> CheckpointReader:
        if candidate.foreign and self._request.source:
            return ForeignReader(*self._request.source)
        if candidate.where is None or self._cluster is None:
            return open_folder(self._storage, candidate.path, candidate.checksum)
        return ShardedReader(*candidate.files(self._storage, self._cluster), candidate.checksum)

    def _check_options(self, candidate: Candidate, target: RestoreTarget) -> None:
        """Refuse a run that is only on the nodes and began with other options: the user may well mean a new run."""
        if self._rounds.rank or self.choice.has_commits or candidate.committed:
            return
        request, manifest = self._request, target.result.reader.manifest
        began = manifest.lineage.start
        # At another world size a program often scales its learning rate by itself.
        if not request.checks_options or request.step is not None or manifest.world_size != self._rounds.size:
            return
        if began and request.start and (changed := differences(began.options, request.start.options)):
            changes = some_of(f"{name} was {then} and is now {now}" for name, (then, now) in changed.items())
            raise MismatchError(
                f"this node's memory holds step {manifest.step} of a run that {self._storage.url} has no checkpoint "
                f"of, and that began with other options: {changes}. To go on with it, set them back or call "
                f"restore(step={manifest.step}). To start afresh, delete that root or call claim(fresh=True) first"
            )

    def _offer(self) -> tuple[int | None, NodeContents]:
        step = self._request.step
        if step is not None and (type(step) is not int or not 0 <= step < 1 << 62):
            raise UsageError(f"step must be a whole number of at least 0, not {step!r}")
        checked_skip(self._request.skip)
        if not isinstance(checked_state(self._state), MutableMapping):
            raise UsageError("state must be a dict that can be assigned to, so that plain values can be restored")
        return step, NodeContents.of(self._cluster, self._rounds.watch)

    def _choose(self, failed: Collection[CandidateKey], offers: list[tuple[int | None, NodeContents]]) -> Choice:
        if len(steps := dict.fromkeys(step for step, _ in offers)) > 1:
            raise UsageError(f"the ranks ask for different steps: {some_of(steps)}")
        request, watch, nodes = self._request, self._rounds.watch, [contents for _, contents in offers]
        if request.source and watch(partial(is_foreign, *request.source)):
            return Choice.only(Candidate("", request.step, None, True, foreign=True), failed)
        choice: Choice = watch(lambda: choose(self._storage, nodes, request.step, failed, request.resuming))
        if choice.candidate is None and not failed:
            watch(lambda: check_is_new(self._storage))
            if request.url is not None and not choice.history.fresh_start_was_requested:
                watch(partial(check_has_no_foreign, request.url, request.storage_options))
        return choice


def fill_from(
    reader: CheckpointReader,
    state: Any,
    timeout: float,
    *,
    is_part: bool = False,
    start: InitialSetup | None = None,
    after_read: Callable[[Reads], None] | None = None,
) -> RestoreReport:
    """Restore `state` from `reader` in this process alone, leaving the generators as they are.

    The reader must have all of the state, and may have more if the state `is_part` of a whole. `start` is given for a
    resume. `after_read` may fill tensors itself, before any `load_state_dict` sees them.
    """

    def check_none_missing() -> None:
        # In every other case the target refuses the match itself, and says more.
        if is_part and target.result.missing and not target.result.faults:
            raise MismatchError(f"missing from the checkpoint: {some_of(target.result.missing)}")

    target, began = StateTarget(state, RestoreRequest(strict=not is_part, generators=False, start=start)), monotonic()
    driver = RestoreDriver(Rounds(partial(supervise, timeout=timeout)), target)
    with collector_paused():
        driver.prepare(lambda: reader, check_none_missing)
        if after_read is not None:
            after_read(target.matcher.reads)
        driver.apply()
    return target.report([], [], monotonic() - began)


class LoadedValues(NamedTuple):
    values: dict[Any, Any]
    notes: list[str]
    # The entries of the checkpoint that were read or skipped.
    names: set[str]


def load_values(
    reader: CheckpointReader,
    wanted: Mapping[Any, tuple[Path, Any]],
    rank: int,
    world_size: int,
    *,
    skip: Sequence[str] = (),
    cast: bool = False,
    faults: Sequence[str] | None = None,
    watch: Callable[[Callable[[], Any]], Any] = call,
) -> LoadedValues:
    """Load separate values as `rank` of `world_size` would, with no message to other ranks. See `ValuesTarget`.

    `watch` runs each read under a deadline. Leave it out if the whole call already runs under one.
    """
    target = ValuesTarget(wanted, RestoreRequest(skip=skip, cast=cast), faults)
    driver = RestoreDriver(Rounds(watch, rank, world_size), target)
    driver.prepare(lambda: reader)
    driver.apply()
    return LoadedValues(target.values, target.notes, target.result.used)
