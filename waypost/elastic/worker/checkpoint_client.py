"""A loop's checkpoints. Every worker has the whole state, so one alone restores and saves it."""

import logging
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import copy
from typing import Any

from waypost.checkpoint.engine import Engine, Health
from waypost.checkpoint.options import CheckpointerOptions
from waypost.checkpoint.reports import SaveHandle, SaveReport
from waypost.checkpoint.state.start import start_of
from waypost.elastic.protocol.assignment import Assignment
from waypost.elastic.protocol.messages import Note, Save, Saved
from waypost.elastic.worker.controller_client import ControllerClient
from waypost.errors import CorruptError, StateError, UnusableStoreError, UsageError, WaypostError
from waypost.universal_format.fencing import FencingToken
from waypost.universal_format.manifest import Start
from waypost.universal_format.storage import open_storage

_REPORT_SECONDS = 10.0


class Writer:
    def __init__(self, assignment: Assignment, client: ControllerClient, state: dict[str, Any]) -> None:
        self._assignment, self._client, self._state = assignment, client, state
        self._checkpointer: Engine | None = None
        # One that has been opened ahead of this worker's first save.
        self._prepared: Engine | None = None
        self._reporter: threading.Thread | None = None
        # How the run was set up. Every checkpoint records it, so that a resume can tell what the script has changed.
        self.start: Start | None = start_of(state)
        # What is not finite on purpose shows only now. By a worker's first save, the state may have diverged.
        self._health = Health()
        if assignment.checkpoint is not None:
            root = open_storage(assignment.checkpoint, assignment.checkpoint_options.get("storage_options"))
            self._health.begin(state, root)

    def restore(self, order: dict[str, float]) -> tuple[int, dict[str, float]]:
        """Returns the step and its metrics. `order` is what the samples' order depends on."""
        if self._assignment.checkpoint is None:
            return 0, {}
        with _logged_by_the_driver(self._client), self._open() as checkpointer:
            try:
                report = checkpointer.restore(generators=False)
            except CorruptError as error:
                raise StateError(f"the job has nothing to resume from, so give it a new root: {error}") from error
            self.start = checkpointer.lineage.start
        note_changed_order(self._client, report.step, report.metrics, order)
        return report.step, dict(report.metrics)

    def prepare(self, *, will_save: bool) -> None:
        """A Checkpointer reserves its memory in the background once it is open, which spares the first save a stall."""
        if not will_save:
            _close(self._prepared)
            self._prepared = None
        elif self._assignment.checkpoint is not None and self._checkpointer is None and self._prepared is None:
            with suppress(WaypostError):  # the save will meet it again, and report it
                self._prepared = self._open()

    def save(self, order: Save, metrics: dict[str, float]) -> None:
        """In the background; the controller hears how it ends."""
        step, prepared, self._prepared = order.step, self._prepared, None
        if order.new_writer:
            self.close()
        try:
            if self._checkpointer is None:
                fencing_token = FencingToken(self._assignment.job, order.term)
                self._checkpointer = prepared or self._open()
                self._checkpointer.write_for_job(fencing_token, self.start, copy(self._health))
            handle = self._checkpointer.save(step, metrics=metrics)
        except (StateError, UsageError):
            raise
        except WaypostError as error:
            self._client.send(_failed(step, error))
            return
        self._reporter = report_when_saved(self._client, step, handle)

    def fence(self) -> None:
        """Before the tensors are overwritten other than by an optimizer."""
        if self._checkpointer is not None:
            self._checkpointer.fence()

    def close(self) -> None:
        """Wait until the pending saves have ended, and the controller has been told how."""
        checkpointer, self._checkpointer = self._checkpointer, None
        _close(checkpointer)
        self.prepare(will_save=False)
        if self._reporter is not None:
            self._reporter.join(_REPORT_SECONDS)

    def _open(self) -> Engine:
        assert self._assignment.checkpoint
        options = CheckpointerOptions(local=True, memory=False, signals=(), **self._assignment.checkpoint_options)
        return Engine(self._assignment.checkpoint, self._state, options)


def _close(checkpointer: Engine | None) -> None:
    if checkpointer is not None:
        with suppress(WaypostError):  # each save's own report has told
            checkpointer.close()


@contextmanager
def _logged_by_the_driver(client: ControllerClient) -> Iterator[None]:
    """What a restore has to say, such as its step and what it passed over, belongs in the job's own log."""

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


def note_changed_order(
    client: ControllerClient, step: int, saved: Mapping[str, float], order: Mapping[str, float]
) -> None:
    if changed := [f"{key} was {saved[key]:g}" for key in order if saved.get(key, order[key]) != order[key]]:
        warning = f"when step {step} was saved {', '.join(changed)}, so the samples come in another order now"
        client.send(Note("order changed", {}, warning))


def facts_of(report: SaveReport) -> dict[str, Any]:
    """For the event log."""
    facts = {"levels": report.levels, "nbytes": report.nbytes, "stall_seconds": report.stall_seconds}
    return facts | {"healthy": report.healthy}


def report_when_saved(client: ControllerClient, step: int, handle: SaveHandle) -> threading.Thread:
    def report() -> None:
        try:
            saved = handle.wait()
            client.send(Saved(step, saved.durable_seconds, facts=facts_of(saved)))
        except WaypostError as error:
            client.send(_failed(step, error))

    thread = threading.Thread(target=report, name="waypost-saved", daemon=True)
    thread.start()
    return thread


def _failed(step: int, error: WaypostError) -> Saved:
    return Saved(step, error=str(error), is_hopeless=isinstance(error, UnusableStoreError))
