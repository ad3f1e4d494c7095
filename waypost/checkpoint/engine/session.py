"""The threads and memory behind one engine: how they are put together, and how they end."""

import logging
import math
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from time import monotonic
from typing import Any

from waypost.checkpoint.coordination.coordinator import Coordinator
from waypost.checkpoint.coordination.preemption import Preemption, exit_now
from waypost.checkpoint.hooks import LAUNCHER_SIGNALS, Hooks, Observer
from waypost.checkpoint.levels.cluster import Cluster
from waypost.checkpoint.levels.node_store import root_digest
from waypost.checkpoint.options import CheckpointerOptions
from waypost.checkpoint.reports import PreemptionReport, SaveHandle
from waypost.checkpoint.save.saver import Saver
from waypost.checkpoint.state.inventory import TensorInventory
from waypost.errors import DeadlineError
from waypost.runtime import at_exit
from waypost.runtime.deadlines import start_daemon
from waypost.runtime.signals import SignalHandler, checked_signals
from waypost.universal_format.storage import Storage, Url, open_storage

_log = logging.getLogger("waypost")
_WARN_AFTER_SECONDS = 60.0
# Sessions whose engine was dropped unclosed. A finalizer may run on any thread, so the next new session closes them.
_dropped: list["Session"] = []


class Role(Enum):
    """What an engine is for."""

    # The engine follows a training loop, so its saves are the steps of a run, and a launcher may ask it to save.
    TRAINING = auto()
    # The engine saves what it is handed, as for torch.distributed.checkpoint. Only a drill observes it.
    SAVING = auto()
    # The engine serves one call of `waypost.save`, and nothing observes it.
    ONE_SHOT = auto()


@dataclass(eq=False)
class Session:
    """Owns the save path and the handling of preemption. It never refers to its engine, which may be dropped."""

    storage: Storage
    # A digest that is the same for every spelling of the root.
    root: str
    coordinator: Coordinator
    cluster: Cluster
    saver: Saver
    signals: SignalHandler
    grace: float | None
    # The save that all ranks made for a preemption.
    preemption_save: SaveHandle | None = None
    # Whether `should_stop` has told the loop of that save.
    stop_was_reported: bool = False
    # False if the run goes on under another engine.
    ends_run: bool = True
    closed: bool = False

    def __post_init__(self) -> None:
        self.process, self._preemptions = os.getpid(), 0
        self._releasing = threading.Lock()
        self._released = self.has_committed_last = False
        self._levels_logged: tuple[str, ...] = ()
        self.preemption = self._watch_for_preemption()
        at_exit.close_at_exit(self, self._wait_at_exit, lambda error: self.close(error, deliberate=False))
        _close_dropped(self.root)

    def preemption_report(self) -> PreemptionReport | None:
        save = self.preemption_save
        return None if save is None else PreemptionReport(self.preemption.cause, save.step, save.levels)

    def pass_boundary(self, step: object) -> bool:
        """Whether this is the step boundary at which all ranks save for a preemption."""
        save = self.preemption_save
        if save is not None and not self.stop_was_reported and (step is None or step != save.step):
            # The loop trains on without calling `should_stop`, so the signal takes its default effect.
            if (status := self.preemption.exit_status) is not None:
                self.close(None)
                if threading.current_thread() is not threading.main_thread():
                    exit_now(status)
                raise SystemExit(status)
            self.preemption.close()
            self.saver.set_urgent(False)
            self.preemption_save, self._levels_logged = None, ()
            self.preemption = self._watch_for_preemption()
        return self.preemption.pass_boundary()

    def drop(self) -> None:
        """Give the memory back once the pending saves are done. It does not wait."""
        if not self.closed and os.getpid() == self.process:
            self.signals.deactivate()
            _dropped.append(self)
            with suppress(RuntimeError):  # no thread starts while the interpreter ends
                start_daemon("waypost-drop", self._release_when_idle)

    def close(self, error: BaseException | None, *, deliberate: bool = True) -> None:
        """`error` is what the program is exiting with. If given, failed saves are only logged, so as not to mask it."""
        if self.closed:
            return
        # A `break` out of a generator that holds the `with` block ends it by GeneratorExit.
        if isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and not error.code):
            error = None
        if error is not None:
            self.coordinator.hurry()
        self.saver.fence_unless_skipped()
        in_time = self._await_pending()
        if in_time and error is None:
            in_time = self._commit_last(deliberate)
            if in_time and deliberate and self.preemption.since is None and self.ends_run:
                self.saver.release_held()
        self.saver.fence()
        self.closed = True
        at_exit.forget(self)
        try:
            self.saver.stop_capturing()
            self.preemption.close()
            stopping = error is not None or (self.preemption.since is not None and not self.preemption.is_pause)
            if in_time:
                self._release(stopping=stopping)
            if error is not None:
                self.coordinator.leave(f"{type(error).__name__}: {error}")
            else:
                self.coordinator.leave(None if in_time else "its grace time ran out")
        finally:
            # Last, because launchers signal the other ranks as soon as one has exited.
            self.signals.remove()
        report = self.preemption_report()
        if report is not None and self.coordinator.rank == 0 and not self.preemption.is_pause:
            _log.warning("%s", report)
        if error is None:
            self.saver.outcomes.raise_at_close()
            if not in_time and not (report and report.levels):
                raise DeadlineError(f"the grace time of {self.grace:g} s ran out before the last save was kept")

    def _commit_last(self, deliberate: bool) -> bool:
        """Collective, once idle. Commit the run's newest state to the root. False if the grace time ran out first."""
        with self._releasing:
            if self.has_committed_last:
                return True
            self.has_committed_last = True
            if not deliberate:
                # The other ranks may have died, or may be far from their own end.
                self.coordinator.hurry()
            if not self.saver.commit_last(partial(self._await_pending, _WARN_AFTER_SECONDS), deliberate=deliberate):
                return False
            self.saver.commit_inherited()
            return self._await_pending()

    def _watch_for_preemption(self) -> Preemption:
        self._preemptions += 1
        topic = f"stop-{self._preemptions}"
        return Preemption(self.coordinator, self.signals, self.grace, topic, self._follow_preemption)

    def _follow_preemption(self) -> bool:
        """Log each level as the save reaches it, since SIGKILL may come first. True if no exit should be forced."""
        self.saver.set_urgent(self.preemption_save is None)
        if (save := self.preemption_save) is None:
            return False
        if save.levels != self._levels_logged and self.coordinator.rank == 0 and not self.preemption.is_pause:
            self._levels_logged = save.levels
            _log.warning("%s: step %s has reached %s", self.preemption.cause, save.step, ", ".join(save.levels))
        return self.stop_was_reported or not save.done()

    def _await_pending(self, warn_after: float = math.inf) -> bool:
        """Wait for pending saves. False if the grace time ran out first; its signal may come during the wait."""
        warn_at = monotonic() + warn_after
        while not self.saver.wait(0.1):
            if self.coordinator.size > 1 and monotonic() > warn_at:
                warn_at, rank = math.inf, self.coordinator.rank
                _log.warning("rank %d is committing the last snapshot, which takes all ranks to close", rank)
            if self.preemption.out_of_time:
                return False
        return True

    def _wait_at_exit(self, error: BaseException | None) -> None:
        if error is not None:
            self.coordinator.hurry()
        self._await_pending()

    def _release_when_idle(self) -> None:
        self.saver.wait()
        self._commit_last(deliberate=False)
        self._release(stopping=False)
        self.preemption.close()

    def _release(self, *, stopping: bool) -> None:
        with self._releasing:
            if self._released:
                return
            self._released = True
            self.saver.close(is_cut_short=stopping)
            self.cluster.close()


def open_session(
    url: Url,
    state: Callable[[], Mapping[Any, Any]],
    options: CheckpointerOptions,
    role: Role,
    hooks: Hooks,
    observers: Sequence[Observer],
) -> Session:
    """Collective. Check the options, meet the other ranks, and start the save path."""
    trains = role is Role.TRAINING
    numbers = checked_signals(options.signals)
    inventory = TensorInventory(state())
    # Before the ranks meet, so that a signal during start-up is not lost.
    signals = SignalHandler([number for number in numbers if not (hooks.launcher and number in LAUNCHER_SIGNALS)])
    try:
        storage = open_storage(url, options.storage_options, single_writer=options.single_writer)
        coordinator = Coordinator(options.group, options.local, options.timeout, hooks.launcher)
        cluster = Cluster(coordinator, storage, options, inventory.model_digest)
    except BaseException:
        signals.remove()
        raise
    if hooks.program_saves and trains:
        # In restart mode the program chooses the job's roots.
        hooks.job_roots.add(storage.url)
    nbytes = inventory.staged_bytes(coordinator.size)
    saver = Saver(coordinator, cluster, storage, state, options, hooks, observers, trains=trains, staged_bytes=nbytes)
    return Session(storage, root_digest(storage), coordinator, cluster, saver, signals, options.grace)


def _close_dropped(root: str) -> None:
    for session in _dropped.copy():
        # Wait for its last commit, or the new session would restore an older step and fence that commit out.
        if session.root == root:
            session._release_when_idle()
        if session.saver.wait(0) and not session.saver.outcomes.would_fail_close:
            with suppress(ValueError):  # another thread has taken it
                _dropped.remove(session)
                session.close(None, deliberate=False)


os.register_at_fork(after_in_child=_dropped.clear)
