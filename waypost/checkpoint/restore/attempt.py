"""One rank's restore from one checkpoint: match, read, apply."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import numpy as np
from msgspec import Struct

from waypost.checkpoint.coordination.coordinator import Coordinator
from waypost.checkpoint.coordination.packing import Common
from waypost.checkpoint.levels.gathered import Gathered
from waypost.checkpoint.reports import LEVELS, ROOT, RestoreReport, Skipped
from waypost.checkpoint.restore.match_result import MatchResult
from waypost.checkpoint.restore.matching import Build, Context, Matcher, is_entry
from waypost.checkpoint.restore.optimizer_matching import match_optimizer
from waypost.checkpoint.state.containers import holds
from waypost.checkpoint.state.generators import decode_generators, restore_generators, seed_new_rank
from waypost.checkpoint.state.start import differences, gained_items, options_of, put_back
from waypost.errors import ErrorCode, MismatchError, NotFoundError, some_of
from waypost.reshard.model.options import ReadOptions
from waypost.reshard.reader import ForeignReader
from waypost.universal_format.manifest import Manifest, Path, Start, name_of
from waypost.universal_format.reader import Reader, ShardedReader
from waypost.universal_format.storage import Url

_NAMES_SENT = 64


@dataclass(frozen=True)
class Request:
    step: int | None = None
    strict: bool = True
    skip: str | Sequence[str] = ()
    cast: bool = False
    # None restores them only along with the whole state.
    generators: bool | None = True
    # Resuming falls back past damage and accepts an empty root. Loading may leave out whole keys of the state.
    resuming: bool = True
    # For loading, which also takes other frameworks' checkpoints.
    source: tuple[Url, ReadOptions] | None = None
    # For resuming: the root, which is refused if it holds only other frameworks' checkpoints.
    url: Url | None = None
    storage_options: Mapping[str, Any] | None = None
    # How this program set the state up. Without it, the checkpoint alone decides which keys there are.
    start: Start | None = None
    # Whether a run that exists only on the nodes is refused if it began with other options.
    checks_options: bool = False


class Matched(Struct):
    # One bit for each of the manifest's entries.
    used: bytes
    keys: list[str]
    missing: list[str]
    faults: list[str]
    has_per_rank_fault: bool
    skips: bool


class Verdict(Struct):
    unexpected: list[str]
    left_out: list[str]
    # On all ranks, the state and the checkpoint are the same in full.
    is_whole: bool


class Attempt:
    """This rank's restore from one checkpoint."""

    ledger: MatchResult
    matcher: Matcher
    verdict: Verdict

    def __init__(self, coordinator: Coordinator, state: Any, request: Request, dirty: set[str]) -> None:
        self._coordinator, self._state, self._request, self._dirty = coordinator, state, request, dirty
        self._builds: dict[Any, Build] = {}
        self._notes: list[str] = []
        self._generators: dict[str, Any] = {}
        self._gained: dict[Path, Any] = {}
        # The state's own keys that the checkpoint rightly lacks. Those that are gained are put back.
        self._dropped: list[Any] = []
        self._changed_options: dict[str, tuple[str, str]] = {}

    def match(self, open_reader: Callable[[], Reader]) -> Common[Matched]:
        coordinator, request = self._coordinator, self._request
        skip = [request.skip] if isinstance(request.skip, str) else list(request.skip)
        ledger = self.ledger = coordinator.watch(lambda: self._open(open_reader(), skip))
        self._gained = gained_items(self._state, request.start, ledger.reader.manifest.lineage.start)
        ledger.gained = {name_of(path) for path in self._gained}
        matcher = self.matcher = Matcher(ledger, cast=request.cast)
        for key, live in self._state.items():
            node = ledger.root.children.get(key)
            if node is None and request.resuming and request.start is not None:
                is_gained = (key,) in self._gained and not holds(live, is_entry)
                if is_gained or matcher.was_deleted((key,), live):
                    self._dropped.append(key)
                    continue
            self._builds[key] = matcher.match(node, live, (key,), Context())
        while matcher.optimizers:
            match_optimizer(matcher, matcher.optimizers.pop(0), coordinator.watch)
        matcher.place_homeless()
        self._notes += ledger.close()
        if not ledger.faults:
            coordinator.watch(matcher.reads.plan)
            for first, second in coordinator.watch(matcher.reads.broken_ties):
                ledger.faults.append(f"{first} and {second} are one tensor here but differ in the checkpoint")
        kept = tuple(f"{name}/" for name in ledger.missing)
        if spoilt := sorted(name for name in self._dirty if f"{name}/".startswith(kept)):
            ledger.faults.append(f"it lacks {some_of(spoilt)}, which a damaged checkpoint has been read into")
        used = np.packbits(np.array([name in ledger.used for name in ledger.reader.entries], dtype=bool))
        keys = [str(key) for key in self._state]
        missing, faults = ledger.missing[:_NAMES_SENT], ledger.faults[:_NAMES_SENT]
        return Common(Matched(used.tobytes(), keys, missing, faults, ledger.has_per_rank_fault, ledger.skips))

    def judge(self, offers: list[Common[Matched]]) -> Verdict:
        ranks = [offer.value for offer in dict.fromkeys(offers)]
        used = np.unpackbits(np.bitwise_or.reduce([np.frombuffer(rank.used, np.uint8) for rank in ranks]))
        unused = [entry for entry, bit in zip(self.ledger.reader.entries.values(), used, strict=False) if not bit]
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
        return Verdict(unexpected, sorted(left_out), not (unused or missing or any(rank.skips for rank in ranks)))

    def read(self) -> None:
        self.matcher.reads.allocate()
        self._coordinator.watch(self.matcher.reads.run)

    def apply(self) -> None:
        for key, build in self._builds.items():
            if (value := build()) is not self._state[key]:
                self._state[key] = value
        for key in self._dropped:
            del self._state[key]
        if kept := put_back(self._state, self._gained):
            self._notes.append(f"{some_of(kept)}: new in the program since the run began, and kept")
        if self._request.start is not None:
            self._changed_options = differences(self._request.start.options, options_of(self._state))
        # Last, because loading anything else may draw from them.
        if self._request.generators or (self._request.generators is None and not self.verdict.left_out):
            self._notes += self._set_generators()

    def report(
        self, skipped: list[Skipped], notes: list[str], seconds: float, *, committed: bool = True
    ) -> RestoreReport:
        reader, manifest = self.ledger.reader, self.ledger.reader.manifest
        by_level = {ROOT: self.matcher.reads.bytes_read}
        if isinstance(reader, ShardedReader) and isinstance(source := reader.storage, Gathered):
            by_level = {level: source.bytes_by_level[level] for level in LEVELS if level in source.bytes_by_level}
            by_level = {level: n for level, n in by_level.items() if n} or dict(list(by_level.items())[:1])
            skipped = skipped + [Skipped(f"the copy in {where}", why) for where, why in source.passed_over.items()]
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
            skipped=skipped + self.ledger.skipped + [Skipped(key, "not asked for") for key in self.verdict.left_out],
            missing=self.ledger.missing,
            unexpected=self.verdict.unexpected,
            notes=[*reader.notes, *self._notes, *notes],
            bytes_read=self.matcher.reads.bytes_read,
            excess_bytes=self.matcher.reads.excess_bytes,
            bytes_by_level=by_level,
            seconds=seconds,
        )

    def _open(self, reader: Reader, skip: list[str]) -> MatchResult:
        rank, step = self._coordinator.rank, self._request.step
        if step not in (None, reader.manifest.step) and not isinstance(reader, ForeignReader):
            raise NotFoundError(f"{reader.url} is the checkpoint of step {reader.manifest.step}, not of step {step}")
        if self._request.generators is not False:
            index = reader.own_index(rank if rank < reader.manifest.world_size else 0)
            self._generators = decode_generators(index.generators) if index.generators else {}
        return MatchResult(reader, rank, self._coordinator.size, skip)

    def _set_generators(self) -> list[str]:
        saved, rank, size = self.ledger.reader.manifest, self._coordinator.rank, self._coordinator.size
        if not self._generators:
            return ["the random generators were not restored: the checkpoint has none"]
        notes = [f"ranks from {saved.world_size} on are new, and have new random streams"] * (size > saved.world_size)
        if rank < saved.world_size:
            return notes + restore_generators(self._generators)
        seed_new_rank(self._generators, f"{saved.step}/{rank}")
        return notes


def _age_of(manifest: Manifest) -> float | None:
    with suppress(ValueError, TypeError):  # Another framework's checkpoint has no date.
        return max((datetime.now(UTC) - datetime.fromisoformat(manifest.created)).total_seconds(), 0.0)
    return None
