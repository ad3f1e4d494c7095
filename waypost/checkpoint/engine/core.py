"""The `Engine`: one state's connection to one root. A `Checkpointer` is its public face."""

import json
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from msgspec import structs

from waypost.checkpoint import hooks
from waypost.checkpoint.engine.base import EngineBase
from waypost.checkpoint.engine.session import Role
from waypost.checkpoint.levels.node_store import root_digest
from waypost.checkpoint.options import DIRECT_ADVICE, CheckpointerOptions
from waypost.checkpoint.reports import ROOT, PreemptionReport, RestoreReport, SaveHandle, SaveReport, Stats
from waypost.checkpoint.restore.collective import BeforeRead, CollectiveRestore
from waypost.checkpoint.restore.driver import RestoreRequest, StateRestore
from waypost.checkpoint.save.cleanup.retention import Hold
from waypost.checkpoint.save.tensors.health import DivergenceJudge
from waypost.checkpoint.state.start import first_seen, merged, options_of, start_of, was_seen
from waypost.errors import UsageError
from waypost.runtime.patching import replaced
from waypost.universal_format.log_records import FencingToken
from waypost.universal_format.manifest import Identity, InitialSetup, Lineage, Manifest
from waypost.universal_format.reader import CheckpointReader
from waypost.universal_format.storage import Storage, Url

# The engines of this process, in the order in which they were made.
_engines: "weakref.WeakValueDictionary[int, Engine]" = weakref.WeakValueDictionary()


class Engine(EngineBase):
    """Saves and restores `state`. The methods that `Checkpointer` forwards are documented there."""

    def __init__(
        self, url: Url, state: Mapping[Any, Any], options: CheckpointerOptions, role: Role = Role.TRAINING
    ) -> None:
        super().__init__(url, state, options, role)
        # Whether `restore` refuses a run that is only in memory and began with other optimizer options. An adapter
        # that compares the run's arguments itself turns this off, and a launcher's program resumes on purpose.
        self.checks_options = not (hooks.registry.launcher and role is Role.TRAINING)
        self.advice = DIRECT_ADVICE
        # Called by each `restore`, between finding that a checkpoint fits and reading it.
        self.before_read: BeforeRead | None = None
        # True while the state is read for a preemption's save, so that an object in it can record that.
        self.is_saving_for_preemption = False
        # How the program set the state up. After `waypost.load(into=)` the state no longer shows that.
        self.start: InitialSetup | None = start_of(state)
        trains, root = role is Role.TRAINING, self.root_digest
        if not trains or was_seen(root):
            self.start = first_seen(root, self.start)
        # The step that the state was at when it was last restored or saved. None until then.
        self.step: int | None = None
        # The optimizers' options, if the last thing done was to restore all of the state.
        self._restored_options: Mapping[str, str] | None = None
        # Whether the last thing done was to restore only a part of it.
        self.is_partly_restored = False
        self._restores = self._claims = self._peeks = 0
        # The step of the last boundary.
        self._last_step: object = None
        _engines[id(self)] = self
        self._saver.begin(self.start, self.start.options if trains else {})
        for observer in self._observers:
            observer.opened(self)

    @property
    def stats(self) -> Stats:
        server = self._session.cluster.server
        return replace(self._saver.outcomes.stats, peer_bytes_sent=server.bytes_sent if server else 0)

    @property
    def save_interval(self) -> float | None:
        return self._saver.save_interval

    @property
    def preemption(self) -> PreemptionReport | None:
        return self._session.preemption_report()

    @property
    def lineage(self) -> Lineage:
        """What the next checkpoint will record of where the run comes from.

        Setting it needs no wait, since each save has taken the lineage of its call. It does not change the parent.
        """
        return self._saver.lineage

    @lineage.setter
    def lineage(self, lineage: Lineage) -> None:
        self._saver.lineage = lineage

    @property
    def hold(self) -> Hold | None:
        """What the next saves spare from retention, in the root and in memory. It must be equal on all ranks."""
        return self._saver.hold

    @hold.setter
    def hold(self, hold: Hold | None) -> None:
        self._saver.hold = hold

    @property
    def has_restored(self) -> bool:
        return self._restores > 0

    @property
    def is_as_restored(self) -> bool:
        """Whether all of the state has been restored, and has been neither saved nor given other options since."""
        return self._restored_options == options_of(self.state)

    @property
    def has_written(self) -> bool:
        """Whether it has claimed the root, or has started a save or snapshot."""
        return self._claims > 0 or self._saver.has_started

    def restore(
        self,
        *,
        step: int | None = None,
        strict: bool = True,
        skip: str | Sequence[str] = (),
        cast: bool = False,
        generators: bool = True,
    ) -> RestoreReport:
        self.check_open()
        self._saver.before_restore()
        self.drain()
        # The program may have finished setting its state up since it made the Checkpointer.
        if not (self._restores or self._saver.has_jobs or self.is_rolling_back):
            self.start = start_of(self.state)
        self._restores += 1
        request = RestoreRequest(step, strict, skip, cast, bool(generators), start=self.start, url=self.location)
        request = replace(request, storage_options=self.options.storage_options, checks_options=self.checks_options)
        request = replace(request, is_rollback=self.is_rolling_back)
        restore = self._restore(request, f"restore-{self._restores}")
        try:
            report = restore.run(self.before_read)
        finally:
            self._saver.note_damaged(restore.choice.damaged)
        self.resume_from(restore.manifest, is_rollback=step is not None)
        if restore.manifest is not None:
            lineage = restore.choice.history.lineage_of(restore.manifest)
            self.lineage = structs.replace(lineage, start=self.lineage.start)
        self.root_step = restore.choice.root_step
        self.step, self._restored_options = report.step, options_of(self.state) if restore.is_whole else None
        self.is_partly_restored = report.found and not restore.is_whole
        is_whole_newest = step is None and restore.is_whole
        self._saver.after_restore(report, restore.manifest, restore.choice, is_whole_newest=is_whole_newest)
        for observer in self._observers:
            observer.restored(self, report)
        return report

    def claim(self, *, fresh: bool = False) -> None:
        self.drain()
        if fresh:
            self.resume_from(None)
            self.step, self._restored_options = 0, None
        self._claims += 1
        self._saver.claim(f"claim-{self._claims}", fresh=fresh)

    def save(
        self,
        step: int | None = None,
        *,
        metrics: Mapping[str, Any] | None = None,
        pin: bool = False,
        temporary: bool = False,
    ) -> SaveHandle:
        """A `temporary` save is no step boundary, and the root keeps it only while it is held or is the newest."""
        if temporary:
            self.check_open()
            return self._started(self._saver.save(self.state, step, metrics, pin, temporary=True), is_programs=False)
        if self.pass_boundary(step):
            return self._save_for_preemption(step, metrics, pin)
        return self._started(self._saver.save(self.state, step, metrics, pin))

    def snapshot(
        self, step: int | None = None, *, metrics: Mapping[str, Any] | None = None, block: bool = False
    ) -> SaveHandle:
        if not self.options.memory:
            raise UsageError("snapshot needs the memory level, which memory=False has turned off")
        if self.pass_boundary(step):
            return self._save_for_preemption(step, metrics, False)
        return self._started(self._saver.snapshot(self.state, step, metrics, block))

    def copy_to_memory(self, step: int) -> SaveHandle:
        """Collective. A snapshot to roll back to. It is no step boundary, and is never skipped."""
        self.check_open()
        return self._started(self._saver.copy(self.state, step, is_probe=False), is_programs=False)

    def is_finite(self, step: int) -> bool:
        """Collective. Whether a checkpoint of the live state would be healthy. It waits for a copy of the state."""
        self.check_open()
        return self._saver.copy(self.state, step, is_probe=True).wait().healthy

    def has_found_non_finite(self) -> bool:
        """Call it on all ranks between steps. True on all, soon after a save with a `hold` was found to hold NaN."""
        return self._saver.alarm.pass_boundary()

    def can_hold_in_memory(self) -> bool:
        """Collective. Whether every node has the memory for what `hold` asks. If not, only the root holds it."""
        has_room = partial(self._saver.has_room_to_hold, self.state, self.options.memory_keep)
        if not (can := self._adapter_rounds.run("measuring memory", has_room, all, (bool, bool))):
            self.hold_nothing_in_memory()
        return bool(can)

    def hold_nothing_in_memory(self) -> None:
        self._saver.hold_nothing_in_memory()

    def drop_copies_on_error(self) -> None:
        """For a program that asks for no checkpoints. Its next run must not find the guard's, and resume them."""
        self._saver.keeps_memory_on_error = False

    def release_held(self) -> None:
        """Delete from the root what only `hold` has kept there. The close of a finished run does this too."""
        self.drain()
        self._saver.release_held()

    def restorable_steps(self) -> list[int]:
        """Collective. The steps of the finite states that the run could roll back to, on any level."""
        self.drain()
        self._peeks += 1
        return self._restore(RestoreRequest(), f"peek-{self._peeks}").restorable_steps()

    def roll_back(
        self, step: int, revise: Callable[[Lineage], Lineage], restore: Callable[[int], object] | None = None
    ) -> None:
        """Collective. Restore `step`, and have the root record at once that the run goes on from it.

        Any later restore of it gives the lineage that `revise` makes. `restore` must call `self.restore(step=)`.
        """
        with replaced(self, "is_rolling_back", True):
            (restore or (lambda step: self.restore(step=step)))(step)
        self.lineage = revise(self.lineage)
        self._claims += 1
        self._saver.roll_back(f"claim-{self._claims}")

    def record_recovery(self, facts: Mapping[str, Any]) -> None:
        try:
            event = json.loads(json.dumps(facts, allow_nan=False))
        except (TypeError, ValueError) as error:
            raise UsageError(f"a recovery's facts must be finite numbers, text and lists of them: {error}") from None
        self.drain()
        self.set_lineage([*self.lineage.events, event])

    def should_stop(self, step: int | None = None) -> bool:
        session = self._session
        is_boundary = session.preemption_save is None and step is not None and step != self._last_step
        if is_boundary and self.pass_boundary(step):
            self._save_for_preemption(step, None, False)
        session.stop_was_reported = session.preemption_save is not None
        return session.stop_was_reported

    def pass_boundary(self, step: object) -> bool:
        """Whether all ranks save at this step boundary, for a preemption or a launcher's pause.

        Collective. An adapter may pass more boundaries within a step, as between an evaluation's batches. It is True
        once, and the adapter must then call `stop_now`.
        """
        self.check_open()
        self._last_step = step
        if any(observer.boundary(self, step) for observer in self._observers):
            self._session.signals.notice(hooks.PAUSE)
        return self._session.pass_boundary(step)

    def stop_now(self, step: int | None) -> None:
        """Collective. Save for the preemption that `pass_boundary` has told of. The loop must then end."""
        self._save_for_preemption(step, None, False)
        self._session.stop_was_reported = True

    def preempt(self) -> None:
        self._session.signals.notice(0)

    def save_other(
        self, state: Mapping[Any, Any], step: int | None, metrics: Mapping[str, Any] | None, pin: bool
    ) -> SaveHandle:
        """Save another dict of the same objects. This is no step boundary, and no observer hears of it."""
        return self._saver.save(state, step, metrics, pin)

    def write_beside(self) -> None:
        """Add checkpoints beside those of the root's writer, without fencing it."""
        self._saver.write_beside()

    def write_for_job(
        self, token: FencingToken, start: InitialSetup | None, health: DivergenceJudge | None = None
    ) -> None:
        """Continue an elastic job's run, whose state was restored elsewhere. That gave `start` and `health`."""
        self._saver.write_for_job(token, health)
        self.start, self._saver.lineage = start, structs.replace(self.lineage, start=start)

    def set_lineage(self, events: Iterable[dict[str, Any]], parent: Identity | None = None) -> None:
        """Set the inexact recoveries that later checkpoints record, and their parent if one is given."""
        self.lineage = structs.replace(self.lineage, events=tuple(events))
        if parent is not None:
            self._saver.set_parent(parent)

    def resume_from(self, manifest: Manifest | None, *, is_rollback: bool = False) -> None:
        """Make later checkpoints descend from `manifest`, or from no checkpoint. No save may be pending."""
        self._saver.resume_from(manifest, self.state, is_rollback=is_rollback)
        self._saver.set_parent(manifest.identity if manifest else None)
        self.lineage = Lineage(start=self.start)
        if manifest is not None:
            self.lineage = structs.replace(manifest.lineage, start=merged(manifest.lineage.start, self.start))

    def note_loaded(self, report: RestoreReport | None = None) -> None:
        """Tell the observers that the program has resumed by other means than `restore`."""
        if report is not None:
            self._saver.outcomes.stats.last_restore = report
        for observer in self._observers:
            observer.restored(self, report or RestoreReport(found=True, level=ROOT))

    def note_guarded(self, event: str, **fields: Any) -> None:
        for observer in self._observers if self.rank == 0 else ():
            observer.guarded(self, event, fields)

    def peek(self, key: str, item: str) -> tuple[Manifest, Any] | None:
        """Collective. The manifest of what `restore` would take, and its `state[key].get(item)`. None for a new run."""
        self.drain()
        self._peeks += 1
        return self._restore(RestoreRequest(), f"peek-{self._peeks}").peek(key, item)

    def match_foreign(
        self, reader: CheckpointReader, state: Any, skip: Sequence[str], check: Callable[[list[str], list[str]], None]
    ) -> Callable[[], None]:
        """Collective. Match some live objects with another framework's checkpoint, and return what fills them.

        Floats are cast, and the generators left alone. `check` judges the missing and the unexpected names.
        """
        self.drain()
        request = RestoreRequest(strict=False, skip=skip, cast=True, generators=False, resuming=False)
        restore = StateRestore(self._adapter_rounds, state, request, "the checkpoint", prefetched=True)
        restore.prepare(lambda: reader)
        self.check_on_every_rank("matching names", lambda: check(restore.result.missing, restore.verdict.unexpected))
        return restore.apply

    def persist_snapshot(self) -> SaveReport | None:
        """Collective. Commit the newest whole snapshot that the nodes hold, without the program that took it.

        Returns None if they can complete nothing newer than the root has. Their memory stays as it is.
        """
        return self._restore(RestoreRequest(), "persist").persist(self._saver.commit_now)

    def _restore(self, request: RestoreRequest, topic: str) -> CollectiveRestore:
        session = self._session
        return CollectiveRestore(
            session.coordinator, session.storage, session.cluster, self.state, request, topic, self.advice
        )

    def _save_for_preemption(self, step: int | None, metrics: Mapping[str, Any] | None, pin: bool) -> SaveHandle:
        with replaced(self, "is_saving_for_preemption", True):
            handle = self._session.preemption_save = self._saver.save(self.state, step, metrics, pin, urgent=True)
        if self._session.preemption.is_pause:
            for observer in self._observers:
                observer.paused(handle)
        return self._started(handle)

    def _started(self, handle: SaveHandle, *, is_programs: bool = True) -> SaveHandle:
        self.step, self._restored_options = self.step if handle.step is None else handle.step, None
        self.is_partly_restored = False
        self._saver.outcomes.raise_fatal(started=handle)
        for observer in self._observers if is_programs else ():
            observer.started(self, handle)
        return handle


def open_engines(root: Storage | None = None) -> list[Engine]:
    """The engines that are open in this process, on this root or on any, newest first."""
    engines = [engine for engine in reversed(list(_engines.values())) if not engine.is_closed]
    return [engine for engine in engines if root is None or engine.root_digest == root_digest(root)]
