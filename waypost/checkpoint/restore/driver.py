"""Restoring, in four rounds that all ranks pass or fail together: choose, match, read, apply."""

import logging
from collections.abc import Callable, MutableMapping
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any

from msgspec import Struct

from waypost.checkpoint.coordination.coordinator import Coordinator
from waypost.checkpoint.coordination.packing import Common
from waypost.checkpoint.levels.cluster import Cluster
from waypost.checkpoint.levels.survey import PartSummary
from waypost.checkpoint.reports import RestoreReport, Skipped
from waypost.checkpoint.restore.attempt import Attempt, Matched, Request, Verdict
from waypost.checkpoint.restore.choice import Candidate, Choice, choose, describe
from waypost.checkpoint.restore.reads import Reads
from waypost.checkpoint.state.collector import collector_paused
from waypost.checkpoint.state.start import differences
from waypost.checkpoint.state.walk import checked_state
from waypost.checkpoint.stray_roots import check_has_no_foreign, check_is_new
from waypost.errors import CorruptError, MismatchError, StorageError, UsageError, WaypostError, reworded, some_of
from waypost.reshard.reader import ForeignReader, is_foreign
from waypost.runtime.deadlines import blocking_call
from waypost.universal_format.forms import open_folder
from waypost.universal_format.manifest import Identity, Manifest, Start
from waypost.universal_format.reader import Reader, ShardedReader
from waypost.universal_format.storage import Storage

_log = logging.getLogger("waypost")
_MAX_REMOVED = 8


class _Wish(Struct):
    step: int | None
    node: int = 0
    # From one rank of each node.
    sightings: list[PartSummary] = []
    witnesses: list[tuple[Identity, Identity]] = []


class Restore:
    """One collective restore. Without a `cluster` it looks only in the root."""

    def __init__(
        self,
        coordinator: Coordinator,
        storage: Storage,
        cluster: Cluster | None,
        state: Any,
        request: Request,
        topic: str,
    ) -> None:
        self._coordinator, self._storage, self._cluster = coordinator, storage, cluster
        self._state, self._request, self._topic = state, request, topic
        # Afterwards: what was restored, the committed checkpoints found damaged, and how it was chosen.
        self.manifest: Manifest | None = None
        self.damaged: list[str] = []
        self.choice = Choice(None)
        self.is_whole = False
        self._rounds = 0
        self._touched = False
        # What a damaged checkpoint was read into before the damage showed.
        self._dirty: set[str] = set()

    def run(self) -> RestoreReport:
        try:
            with collector_paused():
                report = self._run(monotonic())
        except WaypostError as error:
            outcome = "The state is partly overwritten; rebuild it" if self._touched else "Nothing was changed"
            raise reworded(error, f"{error}. {outcome}") from error.__cause__
        if self._coordinator.rank == 0 or report.missing:
            # A resume is a warning so that it is printed even where logging has not been set up.
            resumed = report.found and self._request.resuming
            quiet = not (resumed or report.skipped or report.missing or report.unexpected or report.notes)
            _log.log(logging.INFO if quiet else logging.WARNING, "%s", report)
        return report

    def survey(self, failed: dict[str, Skipped]) -> Choice:
        """The first round: choose among those that have not `failed`, by key."""
        choice: Choice = self._gather_decide(
            "choosing a checkpoint", self._offer, lambda wishes: self._choose(wishes, failed), Choice, _Wish
        )
        self._take_over(choice)
        return choice

    def _run(self, began: float) -> RestoreReport:
        failed: dict[str, Skipped] = {}
        while True:
            choice = self.choice = self.survey(failed)
            self.damaged, candidate = choice.damaged, choice.candidate
            if candidate is None or (self.damaged and not self._request.resuming):
                return self._nothing_left(choice, list(failed.values()), began)
            attempt = Attempt(self._coordinator, self._state, self._request, self._dirty)
            where = describe(self._storage, candidate)
            try:
                self._prepare(attempt, candidate, where)
            except CorruptError as error:
                failed[candidate.key] = Skipped(where, str(error))
                # A running job can retire checkpoints, or overwrite snapshots, as fast as they are tried.
                if len(failed) - len(self.damaged) > _MAX_REMOVED:
                    raise StorageError(
                        f"the checkpoints at {self._storage.url} are removed faster than they can be read; keep more"
                    ) from None
                continue
            self._gather_decide(f"applying {where}", attempt.apply, lambda _: None, None)
            self.manifest, self.is_whole = attempt.ledger.reader.manifest, attempt.verdict.is_whole
            gone = [path for path, (what, _) in failed.items() if path not in self.damaged and what.endswith(path)]
            failed.update({path: Skipped(failed[path].what, "retention removed it meanwhile") for path in gone})
            notes = [f"the save of step {save.step} is being finished from the nodes" for save in choice.unfinished]
            return attempt.report(
                choice.skipped + list(failed.values()), notes, monotonic() - began, committed=candidate.committed
            )

    def _take_over(self, choice: Choice) -> None:
        """Hold what dead processes left and this job needs, so that no other process removes it."""
        cluster, where = self._cluster, choice.candidate.where if choice.candidate else None
        if cluster is None or not cluster.leads or not cluster.here.node_stores:
            return
        needed = {save.where.identity for save in choice.unfinished} | ({where.identity} if where else set())

        def take() -> None:
            with blocking_call("taking over what earlier processes left on this node"):
                for node_store in cluster.here.node_stores:
                    node_store.adopt(needed)

        with suppress(WaypostError):  # one rank must not leave the rounds alone
            self._coordinator.watch(take)

    def _nothing_left(self, choice: Choice, failed: list[Skipped], began: float) -> RestoreReport:
        """Snapshots that were lost with their nodes are no error, since nothing had been promised of them."""
        if self.damaged or self._touched or not self._request.resuming or self._request.step is not None:
            others = f"no checkpoint at {self._storage.url} is whole: " if self._request.resuming else ""
            raise CorruptError(others + "; ".join(why for _, why in (failed or choice.skipped)[:4]))
        return RestoreReport(found=False, skipped=choice.skipped + failed, seconds=monotonic() - began)

    def _prepare(self, attempt: Attempt, candidate: Candidate, where: str) -> None:
        def open_reader() -> Reader:
            if candidate.foreign and self._request.source:
                return ForeignReader(*self._request.source)
            if candidate.where is None or self._cluster is None:
                return open_folder(self._storage, candidate.path, candidate.checksum)
            gathered = self._cluster.gather(where, candidate.where, candidate.path if candidate.committed else None)
            return ShardedReader(gathered, "", candidate.checksum)

        def match() -> Common[Matched]:
            matched = attempt.match(open_reader)
            if self._coordinator.rank == 0 and not self.choice.has_commits and not candidate.committed:
                self._check_options(attempt.ledger.reader.manifest)
            return matched

        doing = f"matching the state with {where}"
        attempt.verdict = self._gather_decide(doing, match, attempt.judge, Verdict, Common[Matched])
        self._touched = True
        self._dirty |= attempt.matcher.reads.overwrites
        self._gather_decide(f"reading {where}", attempt.read, lambda _: None, None)

    def _check_options(self, manifest: Manifest) -> None:
        """Nothing in the root shows that this run exists, so the user may well mean to start another."""
        request, began = self._request, manifest.lineage.start
        # At another world size a program often scales its rate by itself.
        if not request.checks_options or request.step is not None or manifest.world_size != self._coordinator.size:
            return
        if began and request.start and (changed := differences(began.options, request.start.options)):
            told = some_of(f"{name} was {then} and is now {now}" for name, (then, now) in changed.items())
            raise MismatchError(
                f"this node's memory holds step {manifest.step} of a run that {self._storage.url} has no checkpoint "
                f"of, and that began with other options: {told}. To go on with it, set them back or call "
                f"restore(step={manifest.step}). To start afresh, delete that root or call claim(fresh=True) first"
            )

    def _gather_decide(
        self, doing: str, offer: Any, decide: Callable[[Any], Any], reply: Any, offered: Any = Any
    ) -> Any:
        self._rounds += 1
        topic = f"{self._topic}/{self._rounds}"
        return self._coordinator.gather_decide(
            topic, doing, offer, lambda offers: [decide(offers)] * len(offers), (offered, reply)
        )

    def _offer(self) -> _Wish:
        step, skip = self._request.step, self._request.skip
        if step is not None and (type(step) is not int or not 0 <= step < 1 << 62):
            raise UsageError(f"step must be a whole number of at least 0, not {step!r}")
        if not isinstance(skip, str | list | tuple | set | frozenset) or not all(isinstance(s, str) for s in skip):
            raise UsageError(f"skip must be a list of names or patterns, not {skip!r}")
        if not isinstance(checked_state(self._state), MutableMapping):
            raise UsageError("state must be a dict that can be assigned to, so that plain values can be restored")
        cluster = self._cluster
        if cluster is None or not cluster.leads:
            return _Wish(step)
        sightings = [PartSummary.of(held) for held in self._coordinator.watch(cluster.here.all_held)]
        witnesses = self._coordinator.watch(
            lambda: [pair for node_store in cluster.here.node_stores for pair in node_store.witnesses()]
        )
        return _Wish(step, cluster.node, sightings, witnesses)

    def _choose(self, wishes: list[_Wish], failed: dict[str, Skipped]) -> Choice:
        if len(steps := dict.fromkeys(wish.step for wish in wishes)) > 1:
            raise UsageError(f"the ranks ask for different steps: {some_of(steps)}")
        nodes, request = {wish.node: wish.sightings for wish in wishes if wish.sightings}, self._request
        if request.source and self._coordinator.watch(partial(is_foreign, *request.source)):
            return (
                Choice(None, damaged=[""]) if failed else Choice(Candidate("", request.step, None, True, foreign=True))
            )
        seen = [pair for wish in wishes for pair in wish.witnesses]
        choice = self._coordinator.watch(
            lambda: choose(self._storage, nodes, request.step, failed, request.resuming, seen)
        )
        if choice.candidate is None and not failed:
            self._coordinator.watch(lambda: check_is_new(self._storage))
            if request.url is not None and not choice.history.was_asked_afresh:
                self._coordinator.watch(partial(check_has_no_foreign, request.url, request.storage_options))
        return choice


def fill_from(
    reader: Reader,
    state: Any,
    timeout: float,
    *,
    is_part: bool = False,
    start: Start | None = None,
    after_read: Callable[[Reads], None] | None = None,
) -> RestoreReport:
    """Restore this process alone, and strictly, from a reader that needs no choosing. Generators are left alone.

    If the state `is_part` of a whole, the reader may have more. `start` is given for a resume. `after_read` may
    fill tensors itself, before the state's own code for loading sees them.
    """
    request, began = Request(strict=not is_part, generators=False, start=start), monotonic()
    attempt = Attempt(Coordinator(None, True, timeout), state, request, set())
    with collector_paused():
        attempt.verdict = attempt.judge([attempt.match(lambda: reader)])
        if attempt.ledger.missing:
            raise MismatchError(f"missing from the checkpoint: {some_of(attempt.ledger.missing)}")
        attempt.read()
        if after_read is not None:
            after_read(attempt.matcher.reads)
        attempt.apply()
    return attempt.report([], [], monotonic() - began)
