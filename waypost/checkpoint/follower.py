"""The `Follower`: another process's view of a running job's newest weights. It writes nothing and holds nothing."""

import logging
import math
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from time import monotonic, sleep
from typing import Any, Self

import torch
from msgspec import Struct

from waypost.checkpoint import hooks, options
from waypost.checkpoint.coordination.coordinator import Coordinator
from waypost.checkpoint.coordination.packing import Common
from waypost.checkpoint.levels.cluster import Cluster, LevelOptions
from waypost.checkpoint.levels.survey import PartSummary
from waypost.checkpoint.options import DEFAULT_FOLDER
from waypost.checkpoint.reports import RestoreReport, Skipped
from waypost.checkpoint.restore.attempt import Attempt, Matched, Request, Verdict
from waypost.checkpoint.restore.choice import Candidate, choose, describe
from waypost.checkpoint.restore.prefetch import Buffer, PrefetchingReader
from waypost.checkpoint.state.collector import collector_paused
from waypost.checkpoint.state.walk import checked_state
from waypost.checkpoint.stray_roots import check_is_new
from waypost.errors import CorruptError, NotFoundError, UsageError, WaypostError, reworded
from waypost.runtime.deadlines import DEFAULT_TIMEOUT, checked_timeout
from waypost.universal_format.manifest import Identity
from waypost.universal_format.storage import Url, open_storage

_log = logging.getLogger("waypost")
_MAX_LOSSES = 8
_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.01, 0.5


class _Seen(Struct):
    """What one rank of each node finds there."""

    node: int = 0
    sightings: list[PartSummary] = []
    witnesses: list[tuple[Identity, Identity]] = []


class _News(Struct):
    # None if there is nothing newer than what the state holds.
    candidate: Candidate | None
    skipped: list[Skipped]
    # By rank 0's clock, so that all ranks give up together.
    seconds_left: float


@dataclass
class _Failures:
    """What one update has tried in vain. It is the same on all ranks."""

    on_nodes: set[Identity | None] = field(default_factory=set)
    # By path: why.
    in_root: dict[str, str] = field(default_factory=dict)

    @property
    def outpaced(self) -> bool:
        return len(self.on_nodes) >= _MAX_LOSSES


class Follower:
    """Keeps `state` at the newest snapshot or save of the run at `url`, which another process is training.

    Making one and `update` are collective over `group`. docs/api.md has the options.
    """

    def __init__(
        self,
        url: Url,
        state: MutableMapping[Any, Any],
        *,
        strict: bool = True,
        skip: str | Sequence[str] = (),
        cast: bool = False,
        group: Any = None,
        local: bool = False,
        timeout: float = DEFAULT_TIMEOUT,
        staging_dir: Url = DEFAULT_FOLDER,
        node: str | int | None = None,
        local_dir: Url | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(checked_state(state), MutableMapping) or not state:
            raise UsageError('state must be a dict of what to load, such as {"model": model}')
        if not isinstance(skip, str | list | tuple | set | frozenset) or not all(isinstance(s, str) for s in skip):
            raise UsageError(f"skip must be a list of names or patterns, not {skip!r}")
        disk = None if local_dir is None else options.folder("local_dir", local_dir)
        levels = LevelOptions(True, options.folder("staging_dir", staging_dir), None, options.node(node), disk, None)
        self.state = state
        # The step that the state holds.
        self.step: int | None = None
        # Reads that were given up because the nodes' copy was overwritten or damaged.
        self.lost = 0
        self._request = Request(None, strict, skip, cast, generators=False, resuming=False)
        self._storage = open_storage(url, storage_options)
        self._coordinator = Coordinator(group, local, checked_timeout(timeout), hooks.registry.launcher)
        self._cluster = Cluster(self._coordinator, self._storage, levels)
        self._held: Identity | None = None
        self._buffers: list[Buffer] = []
        self._rounds = 0
        self._warned = self._closed = False

    def update(self, wait: float = 0) -> RestoreReport | None:
        """Load the newest whole checkpoint, if it is newer than the state or one comes within `wait` seconds.

        The state is unchanged if it returns None, and after an error unless that says otherwise.
        """
        if self._closed:
            raise UsageError(f"the Follower of {self._storage.url} is closed")
        if isinstance(wait, bool) or not isinstance(wait, int | float) or not 0 <= wait < math.inf:
            raise UsageError(f"wait must be a finite number of seconds of at least 0, not {wait!r}")
        began, failures = monotonic(), _Failures()
        while True:
            news = self._gather_decide(
                "looking for a newer checkpoint",
                self._look,
                lambda seen: self._choose(seen, failures, began + wait),
                (_Seen, _News),
            )
            if news.candidate is not None:
                if (report := self._load(news.candidate, news.skipped, failures)) is not None:
                    return report
            elif news.seconds_left <= 0:
                return None
            else:
                if failures.outpaced:
                    failures.on_nodes.clear()
                pause = max((monotonic() - began) / 8, _SHORTEST_PAUSE_SECONDS)
                sleep(min(pause, _LONGEST_PAUSE_SECONDS, news.seconds_left))

    def close(self) -> None:
        """Closing twice is harmless."""
        if not self._closed:
            self._closed, self._buffers = True, []
            self._cluster.close()
            self._coordinator.leave("it has closed its Follower")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _gather_decide(
        self, doing: str, offer: Callable[[], Any], decide: Callable[[Any], Any], types: tuple[Any, Any]
    ) -> Any:
        self._rounds += 1
        return self._coordinator.gather_decide(
            f"follow/{self._rounds}", doing, offer, lambda all_: [decide(all_)] * len(all_), types
        )

    def _look(self) -> _Seen:
        cluster = self._cluster

        def look() -> _Seen:
            witnesses = [pair for node_store in cluster.here.node_stores for pair in node_store.witnesses()]
            return _Seen(cluster.node, [PartSummary.of(held) for held in cluster.here.all_held()], witnesses)

        return self._coordinator.watch(look) if cluster.leads else _Seen()

    def _choose(self, seen: list[_Seen], failures: _Failures, until: float) -> _News:
        # A save that was lost on the nodes is still a candidate in the root.
        nodes = {
            one.node: [found for found in one.sightings if found.label.identity not in failures.on_nodes]
            for one in seen
            if one.sightings and not failures.outpaced
        }
        witnesses = [pair for one in seen for pair in one.witnesses]
        try:
            choice = self._coordinator.watch(
                lambda: choose(self._storage, nodes, None, failures.in_root, False, witnesses)
            )
        except NotFoundError:
            self._coordinator.watch(lambda: check_is_new(self._storage))
            return _News(None, [], until - monotonic())
        if choice.damaged:
            raise CorruptError(failures.in_root[choice.damaged[-1]])
        if (candidate := choice.candidate) is not None:
            if (found := candidate.identity) is None:
                raise UsageError(f"{self._storage.url} is one checkpoint; follow its run's root, or use waypost.load")
            if self._held is not None and self._held.run == found.run and found <= self._held:
                candidate = None
        return _News(candidate, choice.skipped, until - monotonic())

    def _load(self, candidate: Candidate, skipped: list[Skipped], failures: _Failures) -> RestoreReport | None:
        began, where = monotonic(), describe(self._storage, candidate)
        attempt = Attempt(self._coordinator, self.state, self._request, set())

        def open_reader() -> PrefetchingReader:
            if candidate.where is None:
                return PrefetchingReader(self._storage, candidate.path, candidate.checksum, self._buffers)
            gathered = self._cluster.gather(where, candidate.where, candidate.path if candidate.committed else None)
            return PrefetchingReader(gathered, "", candidate.checksum, self._buffers)

        def apply() -> None:
            attempt.read()
            attempt.apply()
            # Or autocast would use its casts of the last weights beside the new ones that it does not cast.
            torch.clear_autocast_cache()

        with collector_paused():
            try:
                # The manifest's checksum vouches for every block, so one of a later step cannot pass.
                attempt.verdict = self._gather_decide(
                    f"reading {where}", lambda: attempt.match(open_reader), attempt.judge, (Common[Matched], Verdict)
                )
            except CorruptError as error:
                self._note_failure(candidate, failures, error)
                return None
            except WaypostError:
                self._buffers = []  # an abandoned read may still write to them
                raise
            self._held = self.step = None
            try:
                self._gather_decide(f"applying {where}", apply, lambda _: None, (Any, None))
            except WaypostError as error:
                raise reworded(error, f"{error}. The state is partly overwritten") from error.__cause__
        report = attempt.report(skipped, [], monotonic() - began, committed=candidate.committed)
        self._held, self.step = candidate.identity, report.step
        return report

    def _note_failure(self, candidate: Candidate, failures: _Failures, error: CorruptError) -> None:
        if candidate.where is None:
            failures.in_root[candidate.path] = str(error)
            if len(failures.in_root) > _MAX_LOSSES:
                raise CorruptError(f"saves are removed faster than they can be read; keep more: {error}")
            return
        self.lost += 1
        failures.on_nodes.add(candidate.identity)
        if failures.outpaced and not self._warned and self._coordinator.rank == 0:
            self._warned = True
            _log.warning(
                "the snapshots of %s are overwritten faster than they can be read; raise the trainer's memory_keep, "
                "or take snapshots less often",
                self._storage.url,
            )
