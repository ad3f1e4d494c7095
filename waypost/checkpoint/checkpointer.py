"""The `Checkpointer`: one training run's connection to its root."""

import json
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from types import TracebackType
from typing import Any, Self, get_args

import msgspec
import torch

from waypost import __version__
from waypost.checkpoint import hooks, options
from waypost.checkpoint.coordination.coordinator import Coordinator
from waypost.checkpoint.levels.cluster import Cluster, LevelOptions
from waypost.checkpoint.levels.node_store import DEFAULT_FOLDER, root_digest
from waypost.checkpoint.levels.stripes import Redundancy
from waypost.checkpoint.reports import PreemptionReport, RestoreReport, SaveHandle, SaveReport, Stats
from waypost.checkpoint.restore.attempt import Request
from waypost.checkpoint.restore.choice import ONLY_ON_NODES
from waypost.checkpoint.restore.driver import Restore
from waypost.checkpoint.restore.start import first_seen, merged, start_of, was_seen
from waypost.checkpoint.save.cadence import save_interval
from waypost.checkpoint.save.claiming import Claimant, Origin
from waypost.checkpoint.save.committer import Committer
from waypost.checkpoint.save.finalizer import Finalizer
from waypost.checkpoint.save.leftovers import Leftovers
from waypost.checkpoint.save.local_disk import LocalDisk
from waypost.checkpoint.save.preparing import Preparer
from waypost.checkpoint.save.retention import Retention
from waypost.checkpoint.save.saver import Saver
from waypost.checkpoint.save.scheduler import SaveScheduler
from waypost.checkpoint.save.slot_pool import SlotPool
from waypost.checkpoint.save.stager import ReplicaCheck, Stager, StagingOptions
from waypost.checkpoint.session import Session
from waypost.checkpoint.state.inventory import Inventory
from waypost.checkpoint.state.streams import StreamGuard
from waypost.checkpoint.state.walk import checked_state
from waypost.errors import UsageError
from waypost.runtime.deadlines import DEFAULT_TIMEOUT, checked_timeout
from waypost.runtime.signals import DEFAULT_SIGNALS, Signals, checked_signals
from waypost.universal_format.fencing import FencingToken
from waypost.universal_format.manifest import Identity, Lineage, Manifest, Start
from waypost.universal_format.storage import Storage, Url, detour, open_storage

# Those of this process, by the order in which they were made.
_made: "weakref.WeakValueDictionary[int, Checkpointer]" = weakref.WeakValueDictionary()


class Checkpointer:
    """Saves `state` to the root at `url` in the background, and restores it on any layout.

    Making one, `save`, `snapshot`, `restore` and `claim` are collective over `group`. docs/api.md has the options.
    """

    # False for those that waypost makes for one call, whose saves are not the steps of a run.
    _trains = True
    # Whether a drill compares its checkpoints.
    _is_drilled = True
    # False where an adapter compares the run's arguments itself.
    _checks_options = True

    def __init__(
        self,
        url: Url,
        state: Mapping[Any, Any],
        *,
        keep: int | None = None,
        keep_every: int | None = None,
        keep_best: str | None = None,
        best_mode: str = "min",
        best_count: int = 1,
        on_commit: Callable[[SaveReport], object] | None = None,
        group: Any = None,
        local: bool = False,
        timeout: float = DEFAULT_TIMEOUT,
        slots: int = 2,
        eager: bool = False,
        check_replicas: ReplicaCheck = "sample",
        staging_dir: Url = DEFAULT_FOLDER,
        storage_options: Mapping[str, Any] | None = None,
        single_writer: bool = False,
        memory: bool = True,
        memory_keep: int = 1,
        redundancy: tuple[int, int] | None = (4, 1),
        node: str | int | None = None,
        local_dir: Url | None = None,
        local_keep: int = 2,
        local_every: int | None = None,
        signals: Iterable[int] = DEFAULT_SIGNALS,
        grace: float | None = None,
        mtbf: float | None = None,
    ) -> None:
        retention = Retention(keep, keep_every, keep_best, best_mode, best_count)
        for name, value in (("slots", slots), ("memory_keep", memory_keep), ("local_keep", local_keep)):
            options.count(name, value)
        if check_replicas not in get_args(ReplicaCheck):
            raise UsageError(f"check_replicas must be one of {get_args(ReplicaCheck)}, not {check_replicas!r}")
        if on_commit is not None and not callable(on_commit):
            raise UsageError(f"on_commit must be a function that takes a SaveReport, not {on_commit!r}")
        if local_every is not None and local_dir is None:
            raise UsageError("local_every needs local_dir=, the folder on each node's own disk")
        levels = LevelOptions(
            memory=bool(memory),
            staging_dir=options.folder("staging_dir", staging_dir),
            redundancy=Redundancy.checked(redundancy),
            node=options.node(node),
            local_dir=None if local_dir is None else options.folder("local_dir", local_dir),
            local_every=None if local_every is None else options.count("local_every", local_every),
        )
        grace, self._mtbf = options.seconds("grace", grace), options.seconds("mtbf", mtbf)
        self.state, self._memory, self._restores = checked_state(state), levels.memory, 0
        self._streams = StreamGuard(state)
        self._claims = 0
        self._reach = (url, storage_options)
        self._ranks = (group, local)
        # The step of the last boundary.
        self._last_step: object = None
        numbers = [number for number in checked_signals(signals) if not (hooks.launcher and number in hooks.NOTICES)]
        self._recorder = None
        if drill := detour.drill_folder():
            from waypost.drill.agent.recorder import Recorder  # it saves with a Checkpointer of its own

            alike = {"group": group, "local": local, "timeout": timeout, "check_replicas": check_replicas}
            recorder = Recorder(drill, url, alike)
            levels, self._recorder = recorder.levels(levels), recorder if self._is_drilled else None
        launcher = self._launcher = hooks.launcher if self._trains else None
        if launcher is not None:
            launcher.opening()
        inventory = Inventory(state)
        # Before the ranks meet, so that a signal during start-up is not lost.
        handlers = Signals(numbers)
        try:
            self._storage = open_storage(url, storage_options, single_writer=single_writer)
            coordinator = Coordinator(group, local, checked_timeout(timeout))
            cluster = Cluster(coordinator, self._storage, levels, inventory.model_digest)
        except BaseException:
            handlers.remove()
            raise
        leftovers = Leftovers(cluster)
        spares = hooks.spares if hooks.fencing_token is not None and self._trains else None
        pool = SlotPool(cluster.staging, leftovers, cluster.redundancy, spares)
        pool.expect(inventory.staged_bytes(coordinator.size))
        producer = {"waypost": __version__, "torch": str(torch.__version__)}
        if launcher is not None:
            hooks.roots.add(self._storage.url)
        self._claimant = Claimant(coordinator, self._storage, may_repeat_step=not self._trains)
        self._committer = Committer(
            coordinator, self._storage, self._claimant, retention, _telling(launcher, on_commit)
        )
        self._finalizer = Finalizer(coordinator, cluster, self._storage.url)
        self._finalizer.health.begin(state if self._trains else {}, self._storage)
        # After `waypost.load(into=)`, the state is no longer as the program set it up.
        digest, start = root_digest(self._storage), start_of(state)
        self._start: Start | None = first_seen(digest, start) if not self._trains or was_seen(digest) else start
        self._claimant.options = self._start.options if self._trains else {}
        self._finalizer.lineage = Lineage(start=self._start)
        staging = StagingOptions(check_replicas, producer, cluster.nodes, self._mtbf)
        stager = Stager(coordinator, pool, staging, self._claimant.known_claim)
        disk = None if cluster.disk is None else LocalDisk(coordinator, leftovers, cluster.disk, local_keep)
        stages = (stager, self._finalizer, disk, self._committer)
        scheduler = SaveScheduler(coordinator, cluster, leftovers, pool, stages, slots, memory_keep)
        preparer = Preparer(_state_of(weakref.ref(self)), pool, cluster, None if coordinator.rank else self._storage)
        tells_why_blocked = self._trains and not eager and coordinator.rank == 0
        saver = Saver(scheduler, preparer, eager, local_every, cluster.redundancy is not None, tells_why_blocked)
        self._session = Session(digest, coordinator, cluster, scheduler, saver, handlers, grace)
        _made[id(self)] = self
        self._on_drop = weakref.finalize(self, self._session.drop)
        self._on_drop.atexit = False
        preparer.expect_training()
        if launcher is not None:
            scheduler.on_snapshot = launcher.snapshotted
            reach = {"storage_options": storage_options, "single_writer": single_writer, "timeout": timeout}
            places = {"memory": memory, "staging_dir": staging_dir, "node": node, "local_dir": local_dir}
            kept = {"keep": keep, "keep_every": keep_every, "keep_best": keep_best, "best_mode": best_mode}
            launcher.opened(self, url, {**reach, **places, **kept, "best_count": best_count})

    @property
    def url(self) -> str:
        return self._storage.url

    @property
    def stats(self) -> Stats:
        server = self._session.cluster.server
        return replace(self._session.scheduler.stats, peer_bytes_sent=server.bytes_sent if server else 0)

    @property
    def save_interval(self) -> float | None:
        """With `mtbf`, the seconds between saves that this rank's measurements call for; None before a save."""
        if self._mtbf is None or self._session.scheduler.stats.last_save is None:
            return None
        pace = self._session.scheduler.pace()
        return save_interval(pace.stall_seconds, pace.durable_seconds, self._mtbf)

    @property
    def preemption(self) -> PreemptionReport | None:
        """Once the ranks have saved for a preemption: why, at which step, and where that is kept so far."""
        return self._session.preemption_report()

    def restore(
        self,
        *,
        step: int | None = None,
        strict: bool = True,
        skip: str | Sequence[str] = (),
        cast: bool = False,
        generators: bool = True,
    ) -> RestoreReport:
        """Restore the newest checkpoint that is whole on any levels, or that of `step`. A new root restores nothing."""
        self._check_open()
        session = self._session
        session.saver.preparer.postpone()
        # The restore overwrites the state of a last snapshot that was skipped.
        session.saver.settle()
        session.scheduler.wait()
        session.saver.retake_skipped(saved=False)
        self._drain()
        # The program may have finished setting its state up since it made the Checkpointer.
        if not self._restores and session.saver.next_number == 1:
            self._start = start_of(self.state)
        self._restores += 1
        request = Request(step, strict, skip, cast, bool(generators), start=self._start)
        request = replace(
            request,
            url=self._reach[0],
            storage_options=self._reach[1],
            checks_options=self._checks_options and not self._launcher,
        )
        restore = Restore(
            session.coordinator, self._storage, session.cluster, self.state, request, f"restore-{self._restores}"
        )
        try:
            report = restore.run()
        finally:
            self._committer.damaged |= {path.rpartition("/")[2] for path in restore.damaged}
        choice, manifest = restore.choice, restore.manifest
        self._resume_from(manifest, is_rollback=step is not None)
        session.scheduler.leftovers.restored(manifest.identity if manifest else None, choice.history, choice.disowned)
        if (newest := choice.history.newest.get(choice.history.series)) and not session.scheduler.has_started:
            session.scheduler.witness(Identity(choice.history.run, *newest))
        for save in choice.unfinished:
            session.saver.finish(save)
        # A restart that has no step left must still leave the root with the run's last state.
        if step is None and restore.is_whole:
            session.inherited = choice.dead_snapshot
        session.saver.resumed_from_nodes = (report.url or "").startswith(ONLY_ON_NODES)
        session.unsaved = report.step if session.saver.resumed_from_nodes else None
        session.scheduler.stats.last_restore = report
        session.saver.preparer.expect_training()
        if self._launcher is not None:
            self._launcher.restored(self, report)
        if self._recorder is not None:
            self._recorder.restored(self, report.found, report.level)
        return report

    def claim(self, *, fresh: bool = False) -> None:
        """Become the root's writer now and not at the first snapshot, which then works even if the root is down.

        With `fresh` the run begins anew: no later restore goes back to what the root and the nodes hold, which is kept.
        """
        self._drain()
        if fresh:
            self._resume_from(None)
            self._claimant.start_from(Origin.FRESH)
        self._claims += 1
        self._claimant.claim(f"claim-{self._claims}", "claiming the root", self._session.saver.next_number)

    def save(
        self, step: int | None = None, *, metrics: Mapping[str, Any] | None = None, pin: bool = False
    ) -> SaveHandle:
        """Checkpoint the state as it is now, in the background. It blocks only if earlier saves are behind.

        If earlier saves have failed for good, this one still starts, and that error is then raised.
        """
        if self._is_time_to_stop(step):
            return self._save_and_stop(step, metrics, pin)
        return self._started(self._session.saver.save(self.state, step, metrics, pin))

    def snapshot(
        self, step: int | None = None, *, metrics: Mapping[str, Any] | None = None, block: bool = False
    ) -> SaveHandle:
        """Like `save`, but only to memory, this node's and its peers'. With no slot free it is skipped on all ranks.

        With `block` it waits for a slot instead. It becomes a save after a preemption signal, or when `mtbf` says so.
        """
        if not self._memory:
            raise UsageError("snapshot needs the memory level, which memory=False has turned off")
        if self._is_time_to_stop(step):
            return self._save_and_stop(step, metrics, False)
        return self._started(self._session.saver.snapshot(self.state, step, metrics, block))

    def record_recovery(self, **facts: Any) -> None:
        """Note an inexact recovery in the lineage of all later checkpoints. Every rank gives the same facts."""
        try:
            event = json.loads(json.dumps(facts, allow_nan=False))
        except (TypeError, ValueError) as error:
            raise UsageError(f"a recovery's facts must be finite numbers, text and lists of them: {error}") from None
        # A pending save is of the state before it.
        self._drain()
        self._inherit([*self._finalizer.lineage.events, event])

    def should_stop(self, step: int | None = None) -> bool:
        """Whether all ranks have begun their save for a preemption, so that the loop should end now.

        A loop that neither saves nor takes a snapshot at every step passes `step`, which makes this call a boundary.
        """
        session = self._session
        is_boundary = session.preemption_save is None and step is not None and step != self._last_step
        if is_boundary and self._is_time_to_stop(step):
            self._save_and_stop(step, None, False)
        session.told = session.preemption_save is not None
        return session.told

    def preempt(self) -> None:
        """Act as if a preemption signal had come. Any thread of any one rank may call it."""
        self._session.signals.notice(0)

    def fence(self) -> None:
        """Wait until pending saves have copied the live tensors. Every optimizer's step does this by itself."""
        self._session.saver.fence()

    def wait(self) -> None:
        """Wait until every pending save is committed and every snapshot whole, or raise why one is not."""
        self._check_open()
        self._session.saver.settle()
        self._session.scheduler.wait()
        self._session.scheduler.failures.raise_any()

    def close(self) -> None:
        """Collective. Finish the pending saves, and commit the newest snapshot. Closing twice is harmless."""
        # In a `finally` or an `except` this rank may be the only one to leave, and must not wait long for the others.
        self._close(None, deliberate=sys.exception() is None)

    def __enter__(self) -> Self:
        self._check_open()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._close(error, deliberate=not isinstance(error, SystemExit))

    def _close(self, error: BaseException | None, *, deliberate: bool) -> None:
        if os.getpid() == self._session.process and not self._session.closed:
            self._check_open()
            self._streams.close()
            try:
                self._session.close(error, deliberate=deliberate)
            finally:
                if self._session.closed:
                    # It would hold the session for ever, and by way of a failed save's traceback the whole program.
                    self._on_drop.detach()
                    if self._launcher is not None:
                        self._launcher.closed(self, self._session.unsaved)

    @property
    def _has_written(self) -> bool:
        return bool(self._claims) or self._session.scheduler.has_started

    def _serve(self, fencing_token: FencingToken, start: Start | None = None) -> Self:
        """Write for an elastic job, which has restored the state elsewhere. `start` is how the run was set up."""
        self._claimant.fencing_token, self._start = fencing_token, start
        self._claimant.start_from(Origin.NEWEST)
        self._finalizer.lineage = msgspec.structs.replace(self._finalizer.lineage, start=start)
        return self

    def _inherit(self, events: Iterable[dict[str, Any]], parent: Identity | None = None) -> None:
        lineage = self._finalizer.lineage
        self._finalizer.lineage = Lineage(parent or lineage.parent, tuple(events), lineage.start)

    def _resume_from(self, manifest: Manifest | None, *, is_rollback: bool = False) -> None:
        """While nothing is pending: later checkpoints descend from this one, or from none."""
        self._claimant.start_from(manifest.identity if manifest and is_rollback else Origin.NEWEST)
        self._session.saver.must_claim, self._session.inherited = True, None
        self._finalizer.lineage = Lineage(start=self._start)
        if manifest is not None:
            self._finalizer.health.resume(manifest, self.state)
            start = merged(manifest.lineage.start, self._start)
            self._finalizer.lineage = Lineage(manifest.identity, manifest.lineage.events, start)

    def _drain(self) -> None:
        """Wait for what is pending, and raise only what the next save would."""
        self._check_open()
        self.fence()
        self._session.scheduler.wait()
        self._session.scheduler.failures.raise_fatal()

    def _is_time_to_stop(self, step: object) -> bool:
        """Pass a step boundary."""
        self._check_open()
        self._last_step = step
        if self._launcher is not None and self._launcher.boundary(self, step):
            self._session.signals.notice(hooks.PAUSE)
        return self._session.pass_boundary(step)

    def _save_and_stop(self, step: int | None, metrics: Mapping[str, Any] | None, pin: bool) -> SaveHandle:
        self._session.preemption_save = self._session.saver.save(self.state, step, metrics, pin, urgent=True)
        if self._launcher is not None and self._session.preemption.is_pause:
            self._launcher.paused(self._session.preemption_save)
        return self._started(self._session.preemption_save)

    def _started(self, handle: SaveHandle) -> SaveHandle:
        self._session.scheduler.failures.raise_fatal(before=handle)
        if self._recorder is not None:
            self._recorder.checkpointed(self, handle)
        return handle

    def _check_open(self) -> None:
        if self._session.closed:
            raise UsageError(f"the Checkpointer of {self.url} is closed")
        if os.getpid() != self._session.process:
            raise UsageError("a Checkpointer does not survive a fork; make one in the process that uses it")
        if threading.current_thread() is self._committer.callback_thread:
            raise UsageError("on_commit cannot use its Checkpointer, which is waiting for it to return")


def open_here(root: Storage | None = None) -> list[Checkpointer]:
    """The Checkpointers that are open in this process, on this root or on any, newest first."""
    sessions = ((found, found._session) for found in reversed(list(_made.values())))
    mine = [found for found, session in sessions if session.process == os.getpid() and not session.closed]
    return [found for found in mine if root is None or found._session.root == root_digest(root)]


def _telling(
    launcher: hooks.Launcher | None, on_commit: Callable[[SaveReport], object] | None
) -> Callable[[SaveReport], object] | None:
    if launcher is None:
        return on_commit

    def tell_both(report: SaveReport) -> None:
        launcher.committed(report)
        if on_commit is not None:
            on_commit(report)

    return tell_both


def _state_of(reference: "weakref.ref[Checkpointer]") -> Callable[[], Mapping[Any, Any]]:
    """A Checkpointer that is dropped must let go of its state."""
    return lambda: getattr(reference(), "state", {})
