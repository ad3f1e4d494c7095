"""Restoring, in four rounds that all ranks pass or fail together: choose, match, read, apply."""

import logging
from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any

import numpy as np
from msgspec import Struct

from waypost.checkpoint.generators import decode_generators, restore_generators, seed_new_rank
from waypost.checkpoint.ledger import Ledger
from waypost.checkpoint.matching import Build, Context, Matcher
from waypost.checkpoint.optimizer_matching import match_optimizer
from waypost.checkpoint.peers import Peers
from waypost.checkpoint.reports import RestoreReport, Skipped
from waypost.checkpoint.walk import checked_state
from waypost.errors import CorruptError, MismatchError, NotFoundError, StorageError, UsageError, WaypostError, some_of
from waypost.universal_format.manifest import MANIFEST_FILE, Manifest
from waypost.universal_format.reader import ShardedReader
from waypost.universal_format.run_log import attempt_path, read_run, unfinished_attempts
from waypost.universal_format.storage import Storage

_log = logging.getLogger("waypost")
_MAX_REMOVED = 8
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


class _Choice(Struct):
    # None if no checkpoint is left to try, and "" if the location is itself one.
    path: str | None
    checksum: str | None = None
    skipped: list[Skipped] = []
    # Those that failed and are no longer listed: retention took them, so they were not damaged.
    removed: list[str] = []


class _Matched(Struct):
    # One bit for each of the manifest's entries.
    used: bytes
    keys: list[str]
    missing: list[str]
    faults: list[str]


class _Verdict(Struct):
    unexpected: list[str]
    left_out: list[str]


class Restore:
    """One collective restore. Afterwards `manifest` is what was restored, and `damaged` what was found damaged."""

    def __init__(self, peers: Peers, storage: Storage, state: Any, request: Request, topic: str) -> None:
        self._peers, self._storage, self._state, self._request, self._topic = peers, storage, state, request, topic
        self.manifest: Manifest | None = None
        self.damaged: dict[str, str] = {}
        self._rounds = 0
        self._touched = False
        # What a damaged checkpoint was read into before the damage showed.
        self._dirty: set[str] = set()

    def run(self) -> RestoreReport:
        try:
            report = self._run(monotonic())
        except WaypostError as error:
            outcome = "The state is partly overwritten; rebuild it" if self._touched else "Nothing was changed"
            raise type(error)(f"{error}. {outcome}") from error.__cause__
        if self._peers.rank == 0 or report.missing:
            quiet = not (report.skipped or report.missing or report.unexpected or report.notes)
            _log.log(logging.INFO if quiet else logging.WARNING, "%s", report)
        return report

    def _run(self, began: float) -> RestoreReport:
        failed: dict[str, str] = {}
        while True:
            choice = self._agree(
                "choosing a checkpoint", self._offer, lambda steps: self._choose(steps, failed), _Choice
            )
            self.damaged = {path: why for path, why in failed.items() if path not in choice.removed}
            if self.damaged and (choice.path is None or not self._request.resuming):
                others = f"no checkpoint at {self._storage.url} is whole: " if self._request.resuming else ""
                raise CorruptError(others + "; ".join(list(self.damaged.values())[:4]))
            if choice.path is None:
                return RestoreReport(found=False, skipped=choice.skipped, seconds=monotonic() - began)
            attempt = _Attempt(self._peers, self._state, self._request, self._dirty)
            where = self._storage.describe(choice.path)
            try:
                self._prepare(attempt, choice, where)
            except CorruptError as error:
                failed[choice.path] = str(error)
                continue
            self._agree(f"applying {where}", attempt.apply, lambda _: None, None)
            self.manifest = attempt.ledger.reader.manifest
            passed = [
                Skipped(self._storage.describe(path), why if path in self.damaged else "retention removed it meanwhile")
                for path, why in failed.items()
            ]
            return attempt.report(choice.skipped + passed, monotonic() - began)

    def _prepare(self, attempt: "_Attempt", choice: _Choice, where: str) -> None:
        def match() -> _Matched:
            return attempt.match(lambda: ShardedReader(self._storage, choice.path or "", choice.checksum))

        attempt.verdict = self._agree(f"matching the state with {where}", match, attempt.judge, _Verdict, _Matched)
        self._touched = True
        self._dirty |= attempt.matcher.reads.overwrites
        self._agree(f"reading {where}", attempt.read, lambda _: None, None)

    def _agree(self, doing: str, offer: Any, decide: Callable[[Any], Any], reply: Any, offered: Any = Any) -> Any:
        self._rounds += 1
        topic = f"{self._topic}/{self._rounds}"
        return self._peers.agree(topic, doing, offer, lambda offers: [decide(offers)] * len(offers), (offered, reply))

    def _offer(self) -> int | None:
        step, skip = self._request.step, self._request.skip
        if step is not None and (type(step) is not int or not 0 <= step < 1 << 62):
            raise UsageError(f"step must be a whole number of at least 0, not {step!r}")
        if not isinstance(skip, str | list | tuple | set | frozenset) or not all(isinstance(s, str) for s in skip):
            raise UsageError(f"skip must be a list of names or patterns, not {skip!r}")
        if not isinstance(checked_state(self._state), MutableMapping):
            raise UsageError("state must be a dict that can be assigned to, so that plain values can be restored")
        return step

    def _choose(self, steps: list[int | None], failed: dict[str, str]) -> _Choice:
        if len(set(steps)) > 1:
            raise UsageError(f"the ranks ask for different steps: {some_of(dict.fromkeys(steps))}")
        return self._peers.watch(lambda: self._newest(failed))

    def _newest(self, failed: dict[str, str]) -> _Choice:
        storage, step = self._storage, self._request.step
        if storage.exists(MANIFEST_FILE):
            return _Choice(None if failed else "")
        run = read_run(storage)
        if run.damage and not run.checkpoints:
            raise CorruptError("; ".join(run.damage))
        if step is not None or failed or not self._request.resuming:
            run.choose(step)
        removed = [path for path in failed if path not in {found.path for found in run.checkpoints}]
        if len(removed) > _MAX_REMOVED:
            raise StorageError(f"the checkpoints at {storage.url} are removed faster than they can be read; keep more")
        skipped = [Skipped("a record of the log", why) for why in run.damage]
        if step is None and self._request.resuming:
            unfinished = (storage.describe(attempt_path(folder)) for folder in unfinished_attempts(storage, run))
            skipped += [Skipped(url, "its save never finished") for url in unfinished]
        for found in reversed(run.checkpoints):
            if step in (None, found.step) and found.path not in failed:
                return _Choice(found.path, found.manifest, skipped, removed)
        return _Choice(None, None, skipped, removed)


class _Attempt:
    """This rank's restore from one checkpoint."""

    ledger: Ledger
    matcher: Matcher
    verdict: _Verdict

    def __init__(self, peers: Peers, state: Any, request: Request, dirty: set[str]) -> None:
        self._peers, self._state, self._request, self._dirty = peers, state, request, dirty
        self._builds: dict[Any, Build] = {}
        self._notes: list[str] = []
        self._generators: dict[str, Any] = {}

    def match(self, open_reader: Callable[[], ShardedReader]) -> _Matched:
        peers, request = self._peers, self._request
        skip = [request.skip] if isinstance(request.skip, str) else list(request.skip)
        ledger = self.ledger = peers.watch(lambda: self._open(open_reader(), skip))
        matcher = self.matcher = Matcher(ledger, cast=request.cast)
        for key, live in self._state.items():
            self._builds[key] = matcher.match(ledger.root.children.get(key), live, (key,), Context())
        for pending in matcher.optimizers:
            match_optimizer(matcher, pending, peers.watch)
        self._notes += ledger.close()
        if not ledger.faults:
            peers.watch(matcher.reads.plan)
            for first, second in peers.watch(matcher.reads.broken_ties):
                ledger.faults.append(f"{first} and {second} are one tensor here but differ in the checkpoint")
        kept = tuple(f"{name}/" for name in ledger.missing)
        if spoilt := sorted(name for name in self._dirty if f"{name}/".startswith(kept)):
            ledger.faults.append(f"it lacks {some_of(spoilt)}, which a damaged checkpoint has been read into")
        used = np.packbits(np.array([name in ledger.used for name in ledger.reader.entries], dtype=bool))
        keys = [str(key) for key in self._state]
        return _Matched(used.tobytes(), keys, ledger.missing[:_NAMES_SENT], ledger.faults[:_NAMES_SENT])

    def judge(self, ranks: list[_Matched]) -> _Verdict:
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
            raise MismatchError("; ".join(problems))
        return _Verdict(unexpected, sorted(left_out))

    def read(self) -> None:
        self.matcher.reads.allocate()
        self._peers.watch(self.matcher.reads.run)

    def apply(self) -> None:
        for key, build in self._builds.items():
            if (value := build()) is not self._state[key]:
                self._state[key] = value
        # Last, because loading anything else may draw from them.
        if self._request.generators or (self._request.generators is None and not self.verdict.left_out):
            self._notes += self._set_generators()

    def report(self, skipped: list[Skipped], seconds: float) -> RestoreReport:
        manifest = self.ledger.reader.manifest
        return RestoreReport(
            found=True,
            step=manifest.step or 0,
            url=self.ledger.reader.url,
            level="root",
            world_size=manifest.world_size,
            metrics=manifest.metrics,
            skipped=skipped + self.ledger.skipped + [Skipped(key, "into= lacks it") for key in self.verdict.left_out],
            missing=self.ledger.missing,
            unexpected=self.verdict.unexpected,
            notes=self._notes,
            bytes_read=self.matcher.reads.bytes_read,
            excess_bytes=self.matcher.reads.excess_bytes,
            seconds=seconds,
        )

    def _open(self, reader: ShardedReader, skip: list[str]) -> Ledger:
        rank, step = self._peers.rank, self._request.step
        if step not in (None, reader.manifest.step):
            raise NotFoundError(f"{reader.url} is the checkpoint of step {reader.manifest.step}, not of step {step}")
        if self._request.generators is not False:
            index = reader.rank_files(rank if rank < reader.manifest.world_size else 0).index
            self._generators = decode_generators(index.generators) if index.generators else {}
        return Ledger(reader, rank, self._peers.size, skip)

    def _set_generators(self) -> list[str]:
        saved, rank, size = self.ledger.reader.manifest, self._peers.rank, self._peers.size
        if not self._generators:
            return ["the random generators were not restored: the checkpoint has none"]
        notes = [f"ranks from {saved.world_size} on are new, and have new random streams"] * (size > saved.world_size)
        if rank < saved.world_size:
            return notes + restore_generators(self._generators)
        seed_new_rank(self._generators, f"{saved.step}/{rank}")
        return notes
