"""The `Follower`, which loads a running job's newest weights into another process. It writes and locks nothing."""

import logging
import math
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from time import monotonic, sleep
from typing import Any, Self

import numpy as np
import torch
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from waypost.checkpoint import hooks
from waypost.checkpoint.coordination.coordinator import CollectiveRounds, Coordinator
from waypost.checkpoint.levels.cluster import Cluster
from waypost.checkpoint.levels.parts import PartSummary
from waypost.checkpoint.options import DEFAULT_FOLDER, CheckpointerOptions
from waypost.checkpoint.reports import RestoreReport, Skipped
from waypost.checkpoint.restore.collective import Candidate, CandidateKey, NodeContents, choose
from waypost.checkpoint.restore.driver import RestoreRequest, StateRestore
from waypost.checkpoint.restore.match_result import checked_skip
from waypost.checkpoint.state.walk import checked_state
from waypost.checkpoint.stray_roots import check_is_new
from waypost.errors import CorruptError, NotFoundError, UsageError, WaypostError, reworded
from waypost.runtime.deadlines import DEFAULT_TIMEOUT, checked_timeout, raise_if_abandoned
from waypost.runtime.memory import collector_paused
from waypost.universal_format.manifest import DTYPES, Identity
from waypost.universal_format.reader import RankView, ShardedReader, stored_entry
from waypost.universal_format.storage import Readable, Url, open_storage
from waypost.universal_format.transfer import ReadTarget, Transferred

_log = logging.getLogger("waypost")
_MAX_LOSSES = 8
_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.01, 0.5
_ALIGNMENT = 64
Buffer = NDArray[np.uint8]


class _PollResult(Struct):
    """Rank 0's answer to one look for a newer checkpoint."""

    # None if there is nothing newer than what the state holds.
    candidate: Candidate | None
    skipped: list[Skipped]
    # By rank 0's clock, so that all ranks give up together.
    seconds_left: float


@dataclass
class _Failures:
    """The checkpoints that one `update` has failed to read. It is the same on all ranks."""

    on_nodes: set[Identity | None] = field(default_factory=set)
    # The error message for each.
    in_root: dict[CandidateKey, str] = field(default_factory=dict)

    @property
    def is_too_slow(self) -> bool:
        return len(self.on_nodes) >= _MAX_LOSSES

    def worth_trying(self, parts: list[PartSummary]) -> list[PartSummary]:
        return [] if self.is_too_slow else [part for part in parts if part.label.identity not in self.on_nodes]


class Follower:
    """Keeps `state` at the newest snapshot or save of the run at `url`, which another process is training.

    Making one and `update` are collective over `group`.

    Args:
        url: The run's root.
        state: The dict to fill in place. It may leave out whole keys of the trainer's state.
        strict: Refuse a checkpoint that has other names than the state under the keys of `state`.
        skip: Names or patterns to leave as they are.
        cast: Convert between floating-point dtypes.
        group: The process group of the following ranks. By default, all ranks.
        local: True for this rank alone.
        timeout: Seconds that the store or another rank may go without progress.
        staging_dir: The trainer's `staging_dir`.
        node: The trainer's `node`.
        local_dir: The trainer's `local_dir`.
        storage_options: For the store, as s3fs or fsspec takes them.

    Attributes:
        state: The dict that is filled.
        step: The step that the state holds, or None.
        lost: How many reads were given up because the nodes' copy was overwritten or damaged.

    Raises:
        UsageError: An argument cannot be right.

    Example:
        with waypost.Follower("runs/a", {"model": model}) as follower:
            while follower.update(wait=600):
                evaluate(model, follower.step)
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
        checked_skip(skip)
        levels = CheckpointerOptions(staging_dir=staging_dir, node=node, local_dir=local_dir, redundancy=None)
        self.state = state
        self.step: int | None = None
        self.lost = 0
        self._request = RestoreRequest(None, strict, skip, cast, generators=False, resuming=False)
        self._storage = open_storage(url, storage_options)
        self._coordinator = Coordinator(group, local, checked_timeout(timeout), hooks.registry.launcher)
        self._cluster = Cluster(self._coordinator, self._storage, levels)
        self._loaded: Identity | None = None
        self._buffers: list[Buffer] = []
        self._rounds = CollectiveRounds(self._coordinator, "follow")
        self._warned = self._closed = False

    def update(self, wait: float = 0) -> RestoreReport | None:
        """Load the newest whole checkpoint, if it is newer than the state or one comes within `wait` seconds.

        Args:
            wait: Seconds to wait for a newer checkpoint.

        Returns:
            The `RestoreReport`, or None if there was nothing newer.

        Raises:
            UsageError: The Follower is closed, or `wait` is not a number of seconds.
            MismatchError: The checkpoint does not fit. As after any error, the message says if the state was changed.
            CorruptError: The newest save is damaged.
        """
        if self._closed:
            raise UsageError(f"the Follower of {self._storage.url} is closed")
        if isinstance(wait, bool) or not isinstance(wait, int | float) or not 0 <= wait < math.inf:
            raise UsageError(f"wait must be a finite number of seconds of at least 0, not {wait!r}")
        began, failures = monotonic(), _Failures()
        while True:
            polled = self._rounds.run(
                "looking for a newer checkpoint",
                lambda: NodeContents.of(self._cluster, self._rounds.watch),
                lambda nodes: self._choose(nodes, failures, began + wait),
                (NodeContents, _PollResult),
            )
            if polled.candidate is not None:
                if (report := self._load(polled.candidate, polled.skipped, failures)) is not None:
                    return report
            elif polled.seconds_left <= 0:
                return None
            else:
                if failures.is_too_slow:
                    failures.on_nodes.clear()
                pause = max((monotonic() - began) / 8, _SHORTEST_PAUSE_SECONDS)
                sleep(min(pause, _LONGEST_PAUSE_SECONDS, polled.seconds_left))

    def close(self) -> None:
        """Free the buffers and connections. Closing twice is harmless."""
        if not self._closed:
            self._closed, self._buffers = True, []
            self._cluster.close()
            self._coordinator.leave("it has closed its Follower")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _choose(self, nodes: list[NodeContents], failures: _Failures, until: float) -> _PollResult:
        # A save that was lost on the nodes is still a candidate in the root.
        nodes = [replace(node, parts=failures.worth_trying(node.parts)) for node in nodes]
        try:
            choice = self._coordinator.watch(lambda: choose(self._storage, nodes, None, failures.in_root, False))
        except NotFoundError:
            self._coordinator.watch(lambda: check_is_new(self._storage))
            return _PollResult(None, [], until - monotonic())
        if choice.damaged:
            raise CorruptError(failures.in_root[choice.damaged[-1], True])
        if (candidate := choice.candidate) is not None:
            if (found := candidate.identity) is None:
                raise UsageError(f"{self._storage.url} is one checkpoint; follow its run's root, or use waypost.load")
            if self._loaded is not None and self._loaded.run == found.run and found <= self._loaded:
                candidate = None
        return _PollResult(candidate, choice.skipped, until - monotonic())

    def _load(self, candidate: Candidate, skipped: list[Skipped], failures: _Failures) -> RestoreReport | None:
        began, name = monotonic(), candidate.describe(self._storage)
        restore = StateRestore(self._rounds, self.state, self._request, name, prefetched=True)

        def open_reader() -> _PrefetchingReader:
            # The manifest's checksum covers every block, so a block that a later step has overwritten cannot pass.
            return _PrefetchingReader(*candidate.files(self._storage, self._cluster), candidate.checksum, self._buffers)

        with collector_paused():
            try:
                restore.prepare(open_reader)
            except CorruptError as error:
                self._note_failure(candidate, failures, error)
                return None
            except WaypostError:
                self._buffers = []  # An abandoned read may still write to them.
                raise
            self._loaded = self.step = None
            try:
                restore.apply()
            except WaypostError as error:
                raise reworded(error, f"{error}. The state is partly overwritten") from error.__cause__
        # Otherwise autocast would mix its cached casts of the last weights with the new weights.
        torch.clear_autocast_cache()
        report = restore.report(skipped, [], monotonic() - began, candidate.committed)
        self._loaded, self.step = candidate.identity, report.step
        return report

    def _note_failure(self, candidate: Candidate, failures: _Failures, error: CorruptError) -> None:
        if candidate.where is None:
            failures.in_root[candidate.key] = str(error)
            if len(failures.in_root) > _MAX_LOSSES:
                raise CorruptError(f"saves are removed faster than they can be read; keep more: {error}")
            return
        self.lost += 1
        failures.on_nodes.add(candidate.identity)
        if failures.is_too_slow and not self._warned and self._coordinator.rank == 0:
            self._warned = True
            _log.warning(
                "the snapshots of %s are overwritten faster than they can be read; raise the trainer's memory_keep, "
                "or take snapshots less often",
                self._storage.url,
            )


class _PrefetchingReader(ShardedReader):
    """Reads and verifies the data while the reads are planned, so that damage shows before the state is changed."""

    def __init__(self, storage: Readable, folder: str, checksum: str | None, buffers: list[Buffer]) -> None:
        super().__init__(storage, folder, checksum)
        # Successive readers share `buffers`, since new pages are slow to fill and the trainer may overwrite the source.
        self._buffers, self._taken = buffers, 0

    def prepare(self, view: RankView, wanted: Sequence[tuple[str, ReadTarget]]) -> Callable[[int | None], Transferred]:
        private = [(name, ReadTarget(destination.box)) for name, destination in wanted]
        transfer = super().prepare(view, private)
        itemsizes = [DTYPES[stored_entry(view, name).dtype].itemsize for name, _ in wanted]
        copies = self._allocate([size * place.box.volume for size, (_, place) in zip(itemsizes, wanted, strict=True)])
        for copy, (_, place) in zip(copies, private, strict=True):
            place.into = copy.data
        transferred = transfer(None)

        def deliver(threads: int | None) -> Transferred:
            for copy, itemsize, (_, place) in zip(copies, itemsizes, wanted, strict=True):
                raise_if_abandoned()
                if isinstance(place.into, memoryview):
                    np.copyto(np.frombuffer(place.into, np.uint8), copy)
                elif place.into is not None:
                    elements = copy.view(f"u{itemsize}" if itemsize < 16 else "c16")
                    place.into(place.box, elements.reshape(place.box.shape))
            return transferred

        return deliver

    def _allocate(self, sizes: list[int]) -> list[Buffer]:
        """Slices of one buffer. Each plan gets its own, since an earlier plan may not have been delivered yet."""
        starts = [0, *accumulate(size + -size % _ALIGNMENT for size in sizes)]
        if self._taken == len(self._buffers) or len(self._buffers[self._taken]) < starts[-1]:
            self._buffers[self._taken : self._taken + 1] = [np.empty(starts[-1], np.uint8)]
        buffer, self._taken = self._buffers[self._taken], self._taken + 1
        return [buffer[start : start + size] for start, size in zip(starts, sizes, strict=False)]
