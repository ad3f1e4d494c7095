"""Loading one checkpoint.

Every kind of restore is a `RestoreDriver`. A `StateRestore` fills a live state, and a `ValuesRestore` builds separate
values. `fill_from` and `load_values` run them on one rank.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache, partial
from operator import call
from time import monotonic
from typing import Any

import numpy as np
import torch
from msgspec import Struct

from waypost.checkpoint.coordination.coordinator import Rounds
from waypost.checkpoint.coordination.messages import Common
from waypost.checkpoint.levels.multi_level import MultiLevelStorage
from waypost.checkpoint.reports import LEVELS, ROOT, RestoreReport, Skipped
from waypost.checkpoint.restore.classes import IfUnknown
from waypost.checkpoint.restore.match_result import MatchResult, checked_skip
from waypost.checkpoint.restore.matching import ON_CPU, Build, MatchContext, Matcher, is_entry
from waypost.checkpoint.restore.optimizer_matching import match_optimizers
from waypost.checkpoint.restore.reads import Reads
from waypost.checkpoint.state.buffers import saved_buffers, unfilled_buffers
from waypost.checkpoint.state.containers import holds
from waypost.checkpoint.state.generators import decode_generators, restore_generators, seed_new_rank
from waypost.checkpoint.state.start import differences, gained_items, options_of, put_back
from waypost.errors import ErrorCode, MismatchError, NotFoundError, some_of
from waypost.reshard.model.contents import MODEL, TRAINER_STATE
from waypost.reshard.model.options import ReadOptions
from waypost.reshard.reader import ForeignReader
from waypost.runtime.deadlines import supervise
from waypost.runtime.memory import collector_paused
from waypost.universal_format.manifest import InitialSetup, Manifest, Path, name_of
from waypost.universal_format.reader import CheckpointReader, ShardedReader
from waypost.universal_format.storage import Url

_NAMES_SENT = 64
_Wanted = Mapping[Any, tuple[Path, Any]]


@dataclass(frozen=True)
class RestoreRequest:
    """What the caller asked of a restore. `Checkpointer.restore` documents the first five fields."""

    step: int | None = None
    strict: bool = True
    skip: str | Sequence[str] = ()
    cast: bool = False
    # None restores the generators only if the state has every top-level key of the checkpoint.
    generators: bool | None = True
    # A resume falls back past damage and accepts an empty root. A load does neither, but may leave out top-level keys.
    resuming: bool = True
    # For a load: the location and how to read it, in case another framework wrote it.
    source: tuple[Url, ReadOptions] | None = None
    # For a resume: the root, which is refused if it holds only other frameworks' checkpoints.
    url: Url | None = None
    storage_options: Mapping[str, Any] | None = None
    # How this program set the state up. Without it, the checkpoint alone decides which keys there are.
    start: InitialSetup | None = None
    # Whether to refuse a run that exists only on the nodes and began with other optimizer options.
    checks_options: bool = False
    # A running job is going back to `step`. It takes no abandoned checkpoint, and reports the restore itself.
    is_rollback: bool = False


class MatchSummary(Struct):
    """What each rank tells rank 0 about its match."""

    # One bit for each of the manifest's entries.
    used: bytes
    keys: list[str]
    missing: list[str]
    faults: list[str]
    has_per_rank_fault: bool
    skips: bool


class MatchVerdict(Struct):
    """What rank 0 tells every rank once the match is accepted."""

    unexpected: list[str]
    # Top-level keys of the checkpoint that no rank's state has.
    left_out: list[str]
    # On every rank, the restore covers the whole state and the whole checkpoint.
    is_whole: bool


class RestoreDriver(ABC):
    """Loads one checkpoint: open, match, read, apply. A subclass says into what. `name` is for messages.

    Each stage is one of `rounds`, so that all ranks pass or fail it together. With `prefetched`, the reader reads
    everything into buffers during the match, and `prepare` changes no tensor.
    """

    matcher: Matcher
    result: MatchResult
    verdict: MatchVerdict
    _if_unknown = IfUnknown.REFUSE

    def __init__(self, rounds: Rounds, request: RestoreRequest, name: str = "", prefetched: bool = False) -> None:
        self._rounds, self._request, self._name, self._prefetched = rounds, request, name, prefetched
        self._builds: dict[Any, Build] = {}
        self.notes: list[str] = []
        # Whether live tensors may have been written, even if a stage has failed since.
        self.has_written = False

    def prepare(self, open_reader: Callable[[], CheckpointReader], check: Callable[[], None] | None = None) -> None:
        """Open, match and read. `check` may refuse the match. After a CorruptError, another checkpoint may be tried."""
        doing = f"reading {self._name}" if self._prefetched else f"matching the state with {self._name}"
        match = partial(self._match, open_reader, check)
        self.verdict = self._rounds.run(doing, match, self._judge, (Common[MatchSummary], MatchVerdict))
        if not self._prefetched:
            self._rounds.run(f"reading {self._name}", self._read)

    def apply(self) -> None:
        """Put the plain values in place, and call each `load_state_dict`."""
        self._rounds.run(f"applying {self._name}", self._apply)

    def _match(self, open_reader: Callable[[], CheckpointReader], check: Callable[[], None] | None) -> Any:
        watch, skip = self._rounds.watch, checked_skip(self._request.skip)
        self.result = watch(lambda: self._open(open_reader(), skip))
        self.matcher = Matcher(self.result, cast=self._request.cast, if_unknown=self._if_unknown)
        self._match_values()
        match_optimizers(self.matcher, watch)
        self.matcher.place_new_dtensors()
        self.matcher.classes.check()
        self.matcher.quantised.finish(watch)
        self._finish_matching()
        if not self.result.faults:
            watch(self.matcher.reads.plan)
            for first, second in watch(self.matcher.reads.broken_ties):
                self.result.faults.append(f"{first} and {second} are one tensor here but differ in the checkpoint")
        summary = self._summarize()
        if check is not None:
            check()
        return summary

    def _read(self) -> None:
        self.has_written = True
        self.matcher.reads.allocate()
        self._rounds.watch(self.matcher.reads.run)

    def _apply(self) -> None:
        if self._prefetched:
            self._read()
        self.matcher.quantised.apply()
        self._build()

    def _open(self, reader: CheckpointReader, skip: list[str]) -> MatchResult:
        """Read what the match needs. This runs under the storage deadline."""
        return MatchResult(reader, self._rounds.rank, self._rounds.size, skip)

    @abstractmethod
    def _match_values(self) -> None:
        """Pass each wanted value to the matcher, and keep its `Build`."""

    def _finish_matching(self) -> None:
        """Record the last faults. The reads are planned only if there are none."""
        self.notes += self.result.finish()

    def _summarize(self) -> Any:
        """This rank's message to `_judge`."""
        return None

    @abstractmethod
    def _judge(self, summaries: list[Any]) -> Any:
        """On rank 0: raise MismatchError, or return every rank's `verdict`."""

    @abstractmethod
    def _build(self) -> None:
        """Build the values, once the tensors have been read."""


class StateRestore(RestoreDriver):
    """Fills a live state in place. `dirty` names the tensors that a damaged checkpoint has already been read into."""

    def __init__(
        self,
        rounds: Rounds,
        state: Any,
        request: RestoreRequest,
        name: str = "",
        dirty: Collection[str] = (),
        prefetched: bool = False,
    ) -> None:
        super().__init__(rounds, request, name, prefetched)
        self._state, self._dirty = state, dirty
        self._generators: dict[str, Any] = {}
        self._gained: dict[Path, Any] = {}
        # Top-level keys that may be absent from the checkpoint: training deleted them, or the program has added them.
        self._dropped: list[Any] = []
        self._changed_options: dict[str, tuple[str, str]] = {}
        # The non-persistent buffers that `to_empty()` has left unfilled, each with its values.
        self._buffers: list[tuple[torch.Tensor, torch.Tensor]] = []

    def _open(self, reader: CheckpointReader, skip: list[str]) -> MatchResult:
        rank, step = self._rounds.rank, self._request.step
        if step not in (None, reader.manifest.step) and not isinstance(reader, ForeignReader):
            raise NotFoundError(f"{reader.url} is the checkpoint of step {reader.manifest.step}, not of step {step}")
        if self._request.generators is not False:
            index = reader.index_of_rank(rank if rank < reader.manifest.world_size else 0)
            self._generators = decode_generators(index.generators) if index.generators else {}
        return super()._open(reader, skip)

    def _match_values(self) -> None:
        request, result = self._request, self.result
        self._gained = gained_items(self._state, request.start, result.reader.manifest.lineage.start)
        self.matcher.classes.see(self._state)
        result.gained = {name_of(path) for path in self._gained}
        for key, live in self._state.items():
            node = result.root.children.get(key)
            if node is None and request.resuming and request.start is not None:
                is_gained = (key,) in self._gained and not holds(live, is_entry)
                if is_gained or self.matcher.was_deleted((key,), live):
                    self._dropped.append(key)
                    continue
            self._builds[key] = self.matcher.match(node, live, (key,), MatchContext())
        if isinstance(result.reader, ForeignReader):
            needless = {f"{MODEL}/{name}" for name in result.reader.contents.computed}
            result.missing[:] = [name for name in result.missing if name not in needless]
        self._match_buffers()

    def _match_buffers(self) -> None:
        result, watch, lacking = self.result, self._rounds.watch, []
        record = cache(lambda: watch(partial(saved_buffers, result.reader, result.rank, result.world_size)))
        for path, module in self.matcher.modules:
            for buffer, values in unfilled_buffers(module, path, record):
                if result.is_skipped(buffer.path):
                    result.skip(buffer.path, None)
                elif values is None:
                    lacking.append(name_of(buffer.path))
                else:
                    self._buffers.append((buffer.tensor, values))
        if not self._request.strict:
            result.missing += lacking
        elif lacking:
            result.faults.append(
                f"{some_of(lacking)}: left unfilled by to_empty(), and not in the checkpoint since non-persistent; "
                "compute them before the restore, as the module's constructor does"
            )

    def _summarize(self) -> Common[MatchSummary]:
        result = self.result
        kept = tuple(f"{name}/" for name in result.missing)
        if corrupted := sorted(name for name in self._dirty if f"{name}/".startswith(kept)):
            result.faults.append(f"it lacks {some_of(corrupted)}, which a damaged checkpoint has been read into")
        used = np.packbits(np.array([name in result.used for name in result.reader.entries], dtype=bool))
        keys, skips = [str(key) for key in self._state], bool(result.skip_patterns)
        missing, faults = result.missing[:_NAMES_SENT], result.faults[:_NAMES_SENT]
        return Common(MatchSummary(used.tobytes(), keys, missing, faults, result.has_per_rank_fault, skips))

    def _judge(self, summaries: list[Common[MatchSummary]]) -> MatchVerdict:
        ranks = [summary.value for summary in dict.fromkeys(summaries)]
        used = np.unpackbits(np.bitwise_or.reduce([np.frombuffer(rank.used, np.uint8) for rank in ranks]))
        unused = [entry for entry, bit in zip(self.result.reader.entries.values(), used, strict=False) if not bit]
        if self.result.origin.startswith("Trainer,") and all(TRAINER_STATE not in rank.keys for rank in ranks):
            # It is the log of transformers' own Trainer, which no other loop needs in order to go on.
            unused = [entry for entry in unused if entry.path[0] != TRAINER_STATE]
        left_out: set[str] = set()
        if not self._request.resuming:
            left_out = {str(entry.path[0]) for entry in unused} - {key for rank in ranks for key in rank.keys}
        unexpected = [entry.name for entry in unused if str(entry.path[0]) not in left_out]
        missing = list(dict.fromkeys(name for rank in ranks for name in rank.missing))
        faults = list(dict.fromkeys(fault for rank in ranks for fault in rank.faults))
        problems = faults[:8] + ([f"{len(faults) - 8} more like these"] if len(faults) > 8 else [])
        if self._request.strict and (missing or unexpected):
            problems += [f"missing from the checkpoint: {some_of(missing)}"] if missing else []
            problems += [f"in the checkpoint but not in the state: {some_of(unexpected)}"] if unexpected else []
            problems.append("pass strict=False to restore the rest, or name them in skip=")
        if problems:
            code = ErrorCode.PER_RANK_MISMATCH if any(rank.has_per_rank_fault for rank in ranks) else None
            raise MismatchError("; ".join(problems), code=code)
        is_whole = not (unused or missing or any(rank.skips for rank in ranks))
        return MatchVerdict(unexpected, sorted(left_out), is_whole)

    def _build(self) -> None:
        for buffer, values in self._buffers:
            self.matcher.refill.tensor(buffer, values.expand(buffer.shape).to(buffer))
        for key, build in self._builds.items():
            if (value := build()) is not self._state[key]:
                self._state[key] = value
        for key in self._dropped:
            del self._state[key]
        if kept := put_back(self._state, self._gained):
            self.notes.append(f"{some_of(kept)}: new in the program since the run began, and kept")
        if self._request.start is not None:
            self._changed_options = differences(self._request.start.options, options_of(self._state))
        # The generators come last, because loading anything else may draw from them.
        if self._request.generators or (self._request.generators is None and not self.verdict.left_out):
            self.notes += self._set_generators()

    def report(self, skipped: list[Skipped], notes: list[str], seconds: float, committed: bool = True) -> RestoreReport:
        reader, manifest = self.result.reader, self.result.reader.manifest
        by_level = {ROOT: self.matcher.reads.bytes_read}
        if isinstance(reader, ShardedReader) and isinstance(source := reader.storage, MultiLevelStorage):
            by_level = {level: source.bytes_by_level[level] for level in LEVELS if level in source.bytes_by_level}
            by_level = {level: n for level, n in by_level.items() if n} or dict(list(by_level.items())[:1])
            skipped = skipped + [Skipped(f"the copy in {where}", why) for where, why in source.failed_copies.items()]
        if isinstance(reader, ShardedReader):
            kept = "a shared file whose tensors the state had already, and the next save mends"
            skipped = skipped + [Skipped(kept, why) for why in sorted(reader.passed_over)]
        if manifest.non_finite:
            notes = [*notes, f"{some_of(manifest.non_finite)}: saved with NaN or Inf"]
        return RestoreReport(
            found=True,
            step=manifest.step or 0,
            url=reader.url,
            committed=committed,
            level=list(by_level)[-1],
            world_size=manifest.world_size,
            metrics=manifest.metrics,
            age_seconds=_age_of(manifest),
            changed_options=self._changed_options,
            skipped=skipped + self.result.skipped + [Skipped(key, "not asked for") for key in self.verdict.left_out],
            missing=self.result.missing,
            unexpected=self.verdict.unexpected,
            notes=[*reader.notes, *self.notes, *notes],
            bytes_read=self.matcher.reads.bytes_read,
            excess_bytes=self.matcher.reads.excess_bytes,
            bytes_by_level=by_level,
            seconds=seconds,
        )

    def _set_generators(self) -> list[str]:
        saved, rank, size = self.result.reader.manifest, self.result.rank, self.result.world_size
        if not self._generators:
            return ["the random generators were not restored: the checkpoint has none"]
        notes = [f"ranks from {saved.world_size} on are new, and have new random streams"] * (size > saved.world_size)
        if rank < saved.world_size:
            return notes + restore_generators(self._generators)
        seed_new_rank(self._generators, f"{saved.step}/{rank}")
        return notes


class ValuesRestore(RestoreDriver):
    """Builds `values`, one for each key of `wanted`, which gives its path and either a tensor to fill or ABSENT.

    New tensors are on the CPU. `faults` are mismatches that the caller has found, to be raised along with the match's.
    With None for `faults` nothing is checked, and a value that was saved per rank is returned as one rank had it.
    """

    def __init__(self, rounds: Rounds, request: RestoreRequest, wanted: _Wanted, faults: Sequence[str] | None) -> None:
        super().__init__(rounds, request)
        self._wanted, self._faults = wanted, faults
        self._if_unknown = IfUnknown.SIMPLIFY if faults is None else IfUnknown.REFUSE

    def _match_values(self) -> None:
        for key, (path, live) in self._wanted.items():
            self._builds[key] = self.matcher.match(self.result.root.find(path), live, path, ON_CPU)

    def _finish_matching(self) -> None:
        if self._faults is not None:
            super()._finish_matching()
            self.result.faults += self._faults

    def _judge(self, summaries: list[None]) -> None:
        if faults := self.result.faults:
            code = ErrorCode.PER_RANK_MISMATCH if self.result.has_per_rank_fault else None
            raise MismatchError(f"{self.result.reader.url} does not fit the state: {'; '.join(faults[:8])}", code=code)

    def _build(self) -> None:
        self.values = {key: build() for key, build in self._builds.items()}


def fill_from(
    reader: CheckpointReader,
    state: Any,
    timeout: float,
    *,
    is_part: bool = False,
    start: InitialSetup | None = None,
    on_new: Callable[[torch.Tensor], object] | None = None,
    after_read: Callable[[Reads], None] | None = None,
) -> RestoreReport:
    """Restore `state` from `reader` in this process alone, leaving the generators as they are.

    The reader must have all of the state, and may have more if the state `is_part` of a whole. `start` is given for a
    resume. `on_new` may give other memory to each tensor that the restore makes. `after_read` may fill tensors itself,
    before any `load_state_dict` sees them.
    """

    def after_match() -> None:
        restore.matcher.reads.on_new = on_new
        # In every other case the restore refuses the match itself, and says more.
        if is_part and restore.result.missing and not restore.result.faults:
            raise MismatchError(f"missing from the checkpoint: {some_of(restore.result.missing)}")

    request, began = RestoreRequest(strict=not is_part, generators=False, start=start), monotonic()
    restore = StateRestore(Rounds(partial(supervise, timeout=timeout)), state, request)
    with collector_paused():
        restore.prepare(lambda: reader, after_match)
        if after_read is not None:
            after_read(restore.matcher.reads)
        restore.apply()
    return restore.report([], [], monotonic() - began)


def load_values(
    reader: CheckpointReader,
    wanted: _Wanted,
    rank: int,
    world_size: int,
    *,
    skip: Sequence[str] = (),
    cast: bool = False,
    faults: Sequence[str] | None = None,
    watch: Callable[[Callable[[], Any]], Any] = call,
) -> ValuesRestore:
    """Load separate values as `rank` of `world_size` would, with no message to other ranks. See `ValuesRestore`.

    `watch` runs each read under a deadline. Leave it out if the whole call already runs under one.
    """
    restore = ValuesRestore(Rounds(watch, rank, world_size), RestoreRequest(skip=skip, cast=cast), wanted, faults)
    restore.prepare(lambda: reader)
    restore.apply()
    return restore


def _age_of(manifest: Manifest) -> float | None:
    with suppress(ValueError, TypeError):  # Another framework's checkpoint has no date.
        return max((datetime.now(UTC) - datetime.fromisoformat(manifest.created)).total_seconds(), 0.0)
    return None
