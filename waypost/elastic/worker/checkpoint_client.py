"""A worker's access to the job's checkpoints, in a data-parallel loop and in a pipeline."""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from functools import partial
from operator import call
from typing import Any

import torch
from msgspec.structs import replace

from waypost import errors
from waypost.checkpoint.device import streams
from waypost.checkpoint.engine import DivergenceJudge, Engine, fill_from
from waypost.checkpoint.options import CheckpointerOptions
from waypost.checkpoint.reports import RestoreReport, SaveHandle, SaveReport
from waypost.checkpoint.state.start import merged, start_of
from waypost.checkpoint.stray_roots import check_has_no_foreign, check_is_new
from waypost.elastic.protocol.messages import Note, Saved
from waypost.elastic.protocol.rollbacks import after_restore
from waypost.elastic.worker.controller_client import ControllerClient
from waypost.elastic.worker.orphan_board import await_orphans
from waypost.recovery.divergence import GuardRollback, states_to_hold
from waypost.recovery.guard import GuardState, from_lineage, into_lineage
from waypost.runtime.deadlines import DEFAULT_TIMEOUT, start_daemon, supervise
from waypost.universal_format.log_records import FencingToken
from waypost.universal_format.manifest import MANIFEST_FILE, Identity, InitialSetup, Manifest
from waypost.universal_format.reader import read_manifest
from waypost.universal_format.run_listing import RunListing, locate, read_run
from waypost.universal_format.run_log import EpochWriter
from waypost.universal_format.storage import Storage, open_storage
from waypost.universal_format.verify import find_damage

_REPORT_SECONDS = 10.0
# Calls the function that it is given, and returns the result.
_Run = Callable[[Callable[[], Any]], Any]


class CheckpointClient:
    """Reads the job's root, saves to it in the background, and tells the controller how each save ends.

    In a data-parallel loop one worker restores and saves the whole state. A pipeline's stages each read their own
    layers, and save together. Their calls wait for peers, so they pass a `run` that gives up when a peer is lost.
    The ranks of a sharded replica give their `group`, restore and save together, and keep snapshots in memory.
    """

    def __init__(self, client: ControllerClient, state: dict[str, Any], group: Any = None) -> None:
        self._group, self._is_first = group, group is None or group.rank() == 0
        self._config, self._client, self._options = client.config, client, client.config.checkpoint_options
        self._root, self._timeout = self._config.checkpoint or "", self._options.get("timeout", DEFAULT_TIMEOUT)
        # How the run was set up. Every checkpoint records it, so that a resume can tell what the script has changed.
        self.start: InitialSetup | None = start_of(state)
        # The guard's state at the step that this worker has, which every save records. None without a guard.
        self.history: GuardState | None = None
        self._engine: Engine | None = None
        # Whether the engine has been given the job's fencing token. Until then it has only reserved its memory.
        self.is_writing = False
        self._health: DivergenceJudge | None = None
        self._reporter: threading.Thread | None = None
        self._last_step = 0

    @property
    def pending_step(self) -> int | None:
        """The step of the last save, while that is under way and this worker is to report it."""
        return self._last_step if (reporter := self._reporter) is not None and reporter.is_alive() else None

    def note_masks(self, state: dict[str, Any]) -> None:
        """Record which tensors are non-finite on purpose. Call it before training, which may diverge before a save."""
        if self._root:
            self._health = DivergenceJudge()
            self._health.begin(state, self._storage())

    def follow(self, history: GuardState | None) -> None:
        """Take the guard's state from a `Commit`, which has its events only if there is a new one."""
        known = self.history
        is_short = history is not None and known is not None and history.totals == known.totals
        self.history = replace(history, events=known.events) if history and known and is_short else history

    def restore(
        self, state: dict[str, Any], sample_order: dict[str, int], is_as_set_up: bool
    ) -> tuple[int, dict[str, float]]:
        """Fill the whole state and `history` from the newest checkpoint, if any, and return its step and metrics."""
        self.history = None if self._config.policy.guard is None else GuardState()
        if not self._root:
            return 0, {}
        await_orphans(self._client, self._storage(), self._timeout, warns=self._is_first)
        self.open(state)
        engine = self._engine
        assert engine is not None
        if not is_as_set_up:  # or what training has added to the state would be kept, as if the script had added it
            engine.start, engine.is_rolling_back = self.start, True
        with _logged_by_the_driver(self._client):
            try:
                report = engine.restore(generators=False)
            except errors.CorruptError as error:
                if not (is_as_set_up and self._awaits_first_rollback()):
                    message = f"the job has nothing to resume from, so give it a new root: {error}"
                    raise errors.StateError(message) from error
                report = RestoreReport(found=False)
                if self._is_first:
                    self._client.send(
                        Note("resuming", {}, "every checkpoint holds NaN or infinity, so the run begins again")
                    )
            self.start, self.history = engine.lineage.start, self.history and from_lineage(engine.lineage)
        # A replica's engine stays open, since it knows which snapshots its own will replace.
        if self._group is None:
            self.close()
        self.warn_if_order_changed(report.step, report.metrics, sample_order)
        return report.step, dict(report.metrics)

    def stored_steps(self) -> list[int]:
        """The steps of the checkpoints that the job could roll back to."""
        return supervise(lambda: _steps_in(read_run(self._storage())), self._timeout) if self._root else []

    def may_need_step_zero(self, stored: list[int]) -> bool:
        """Whether none of the `stored` steps is old enough to roll back to, in a run that the guard has seen begin."""
        if not stored:
            return True
        if 0 in stored or 0 not in states_to_hold(GuardState(), max(stored), [0, *stored]):
            return False
        return self._was_guarded(min(stored))

    def abandon_after(self, step: int, term: int, plan: GuardRollback | None = None) -> int | None:
        """Record a rollback in the root, and return the step that it now resumes from. That then follows `plan`."""

        def abandon() -> int | None:
            is_single = self._options.get("single_writer", False)
            storage = open_storage(self._root, self._options.get("storage_options"), single_writer=is_single)
            writer = EpochWriter(storage, FencingToken(self._config.job, term))
            sound = [found for found in writer.found.finite if not found.damaged and (found.step or 0) <= step]
            if not sound:
                # A parent before every attempt abandons them all, and unlike a fresh start leaves them to retention.
                writer.branch(1, None if writer.history.series else Identity(writer.run, 0, 0))
                return None
            manifest = read_manifest(storage, sound[-1].path, sound[-1].manifest).manifest
            lineage = writer.history.lineage_of(manifest)
            writer.branch(
                1, manifest.identity, lineage=into_lineage(lineage, after_restore(from_lineage(lineage), plan))
            )
            return manifest.step

        return supervise(abandon, self._timeout)

    def newest(self, damaged: Sequence[str]) -> tuple[str, Manifest] | None:
        """The URL and manifest of the newest finite checkpoint that is not `damaged`. None if the run has none."""
        await_orphans(self._client, self._storage(), self._timeout)
        return supervise(lambda: self._find_newest(damaged), self._timeout)

    def verify(self, url: str, part: int, parts: int) -> None:
        """Read one part of a checkpoint's data and keep none of it. Raise if it is damaged or unreadable."""

        def check() -> None:
            if damage := find_damage(locate(self._storage(url))[1], slice(part, None, parts)):
                raise errors.CorruptError(damage[0])

        supervise(check, self._timeout)

    def load_part(self, url: str, state: dict[str, Any], *, has_shared: bool) -> None:
        """Fill a part of the state. The worker that loads what all stages share logs what was restored."""
        reader = supervise(lambda: locate(self._storage(url))[1], self._timeout)
        report = fill_from(reader, state, self._timeout, is_part=True, start=self.start if has_shared else None)
        if has_shared:
            self._client.send(Note("resuming", {}, report.summary))

    def warn_if_order_changed(self, step: int, saved: Mapping[str, float], order: Mapping[str, float]) -> None:
        if changed := [f"{key} was {saved[key]:g}" for key in order if saved.get(key, order[key]) != order[key]]:
            warning = f"when step {step} was saved {', '.join(changed)}, so the samples come in another order now"
            self._client.send(Note("order changed", {}, warning))

    def open(self, state: dict[str, Any], connect: Callable[[], Any] = lambda: None, run: _Run = call) -> None:
        """Open an engine, which then reserves its memory in the background. `connect` gives its group, if any."""
        if self._engine is None:
            self._engine = run(lambda: self._new_engine(state, connect()))
        self._engine.state = state

    def begin_writing(self, term: int, parent_step: int | None = None, run: _Run = call) -> None:
        """Once it is open, make the engine the job's writer. A higher `term` fences the writers of lower ones."""
        engine = self._engine
        assert engine is not None

        def begin() -> None:
            parent = None
            if parent_step is not None:
                with suppress(errors.WaypostError):  # the save will report what is wrong with the root
                    parent = supervise(lambda: locate(self._storage(), parent_step)[1].manifest, self._timeout)
            start = merged(parent.lineage.start if parent else None, self.start)
            engine.write_for_job(FencingToken(self._config.job, term), start, copy(self._health))
            engine.set_lineage((), parent.identity if parent else None)

        if not self.is_writing:
            run(begin)
            self.is_writing = True

    def save(self, step: int, metrics: dict[str, float], lineage: Iterable[Any] = (), *, reports: bool = True) -> None:
        """Save in the background. Of the ranks that save together, one `reports` the outcome to the controller."""
        assert self._engine is not None
        self._set_lineage(self._engine, step, lineage)
        handle = self._engine.save(step, metrics=metrics)
        if reports and self._is_first:
            self._last_step = step
            self._reporter = start_daemon("waypost-saved", self._report_when_saved, step, self._client.line, handle)

    def snapshot(self, step: int, metrics: dict[str, float], *, block: bool) -> SaveHandle:
        assert self._engine is not None
        self._set_lineage(self._engine, step)
        return self._engine.snapshot(step, metrics=metrics, block=block)

    def save_now(
        self,
        state: dict[str, Any],
        group: Any,
        term: int,
        step: int,
        metrics: dict[str, float],
        lineage: Iterable[Any] = (),
        parent_step: int | None = None,
    ) -> None:
        """Save with a new engine over `group`, in place of the pending saves, and wait for the commit."""
        if (aborting := self.abort(errors.PeerError("the driver has died"))) is not None:
            aborting.join(_REPORT_SECONDS)  # so that its staging memory is free again
        # A copy, since an earlier call may have been abandoned and still be running.
        writer = self.detached()
        with writer._new_engine(state, group) as engine:
            writer._engine = engine
            writer.begin_writing(term, parent_step)
            self._set_lineage(engine, step, lineage)
            engine.save(step, metrics=metrics).wait()
            engine.hand_over(keeps_snapshots=True)  # the run goes on, and may need what is held

    def detached(self) -> "CheckpointClient":
        """A copy for `save_now` that refers to no engine, state or process group."""
        other = copy(self)
        other._group, other._engine, other._reporter, other.is_writing = None, None, None, False
        return other

    def report_failure(self, step: int, error: errors.WaypostError) -> None:
        if self._is_first:
            is_hopeless = isinstance(error, errors.UnusableStoreError)
            self._client.send(Saved(step, error=str(error), is_hopeless=is_hopeless))

    def fence(self) -> None:
        """Wait until pending saves have copied the tensors. Call it before anything but an optimizer writes to them."""
        if self._engine is not None:
            self._engine.fence()

    def close(self, run: _Run = call, *, is_saved: bool = False) -> None:
        """Wait until the pending saves have ended, and the controller has been told how.

        Snapshots, and the checkpoints that the guard holds, stay unless `is_saved`: the root has the job's last step.
        """
        if (engine := self._engine) is None:
            return
        reporter, self._engine, self._reporter, self.is_writing = self._reporter, None, None, False

        def close() -> None:
            with suppress(errors.WaypostError):  # each save reports its own error
                if is_saved and self._is_first:
                    engine.release_held()
            with suppress(errors.WaypostError):
                engine.hand_over(keeps_snapshots=not is_saved)
            if reporter is not None:
                reporter.join(_REPORT_SECONDS if run is call else None)

        run(close)

    def abort(self, error: errors.WaypostError) -> threading.Thread | None:
        """Give up the pending saves, whose group is gone. Once this returns, the tensors may be overwritten."""
        if (engine := self._engine) is None:
            return None
        self._engine, self._reporter, self.is_writing = None, None, False
        engine.fence()

        def abort() -> None:
            streams.select(torch.device(self._config.device))
            engine.abort(error)

        return start_daemon("waypost-abort-saves", abort)

    def _was_guarded(self, step: int | None) -> bool:
        with suppress(errors.WaypostError):
            return bool(supervise(lambda: locate(self._storage(), step)[1].manifest, self._timeout).lineage.guard)
        return False

    def _awaits_first_rollback(self) -> bool:
        """Whether a guarded job has saved only steps that were not finite, and was ended before it had rolled back."""
        current = [] if self.history is None else supervise(lambda: read_run(self._storage()), self._timeout).current
        return bool(current) and not any(found.healthy for found in current) and self._was_guarded(current[0].step)

    def _set_lineage(self, engine: Engine, step: int, events: Iterable[Any] = ()) -> None:
        """Have the next save record the guard's state, and spare the checkpoints that a rollback may need."""
        engine.set_lineage(events)
        if self.history is not None:
            engine.lineage = into_lineage(engine.lineage, self.history)
            engine.hold = partial(states_to_hold, self.history, step)

    def _new_engine(self, state: dict[str, Any], group: Any) -> Engine:
        group, memory = group or self._group, self._group is not None
        options = CheckpointerOptions(group=group, local=group is None, memory=memory, signals=(), **self._options)
        engine = Engine(self._root, state, options)
        engine.hold_nothing_in_memory()  # a rollback takes the workers' own copies
        return engine

    def _storage(self, url: str = "") -> Storage:
        return open_storage(url or self._root, self._options.get("storage_options"))

    def _find_newest(self, damaged: Sequence[str]) -> tuple[str, Manifest] | None:
        storage, failure = self._storage(), None
        if storage.exists(MANIFEST_FILE):
            raise errors.UsageError(f"{storage.url} is one checkpoint, and checkpoint= takes a run's root")
        run = read_run(storage)
        for checkpoint in run.best_first():
            url = f"{self._root}/{checkpoint.path}"
            if not checkpoint.healthy:
                warning = f"passing over the checkpoint of step {checkpoint.step}, which holds NaN or infinity"
                self._client.send(Note("checkpoint not finite", {"checkpoint_step": checkpoint.step}, warning))
                continue
            try:
                if url not in damaged:
                    manifest = locate(self._storage(url))[1].manifest
                    return url, replace(manifest, lineage=run.history.lineage_of(manifest))
            except (errors.CorruptError, errors.NotFoundError) as error:
                failure = failure or error
        if run.current:
            why = failure or errors.some_of(damaged, 2) or "all hold NaN or infinity; start again in another root"
            raise errors.CorruptError(f"no checkpoint at {storage.url} is whole and finite: {why}")
        check_is_new(storage)
        if not run.history.fresh_start_was_requested:
            check_has_no_foreign(self._root, self._options.get("storage_options"))
        return None

    def _report_when_saved(self, step: int, line: int, handle: SaveHandle) -> None:
        try:
            saved = handle.wait()
            self._client.send(Saved(step, saved.durable_seconds, facts=facts_of(saved), line=line))
        except errors.WaypostError as error:
            self.report_failure(step, error)


def _steps_in(run: RunListing) -> list[int]:
    return sorted({found.step or 0 for found in run.finite if not found.damaged})


@contextmanager
def _logged_by_the_driver(client: ControllerClient) -> Iterator[None]:
    """Send a restore's warnings, such as its step and what it passed over, to the job's own log."""

    def divert(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            client.send(Note("resuming", {}, record.getMessage()))
        return record.levelno < logging.WARNING

    logger = logging.getLogger("waypost")
    logger.addFilter(divert)
    try:
        yield
    finally:
        logger.removeFilter(divert)


def saved_message(report: SaveReport) -> Saved:
    """What tells the controller of a save that it has not asked for."""
    assert report.step is not None
    return Saved(report.step, report.durable_seconds, facts=facts_of(report) | {"metrics": report.metrics})


def facts_of(report: SaveReport) -> dict[str, Any]:
    """A save's fields for the event log."""
    return {name: getattr(report, name) for name in ("levels", "nbytes", "stall_seconds", "healthy")}
