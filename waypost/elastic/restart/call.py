"""One generation's call of the program in restart mode: following its Checkpointers, and pausing it."""

import sys
import threading
import traceback
from collections import Counter
from contextlib import suppress
from time import monotonic
from types import CodeType, FrameType
from typing import Any

import torch

from waypost.checkpoint.checkpointer import Checkpointer
from waypost.checkpoint.device import streams
from waypost.checkpoint.hooks import ObservedEngine
from waypost.checkpoint.reports import RestoreReport, SaveHandle, SaveReport
from waypost.checkpoint.state.scanning import diverged_weights
from waypost.elastic.protocol import messages
from waypost.elastic.restart.groups import ProgramGroups
from waypost.elastic.restart.interrupting import InterruptibleCall, ProgramSignals, UnsavedSnapshot
from waypost.elastic.worker.checkpoint_client import saved_message
from waypost.elastic.worker.controller_client import Abort, ControllerClient
from waypost.elastic.worker.device_watch import ProgramGpu
from waypost.elastic.worker.orphan_board import await_orphans
from waypost.errors import StateError, some_of
from waypost.runtime.deadlines import start_daemon
from waypost.runtime.ray_connection import check_outlasts_job
from waypost.universal_format.storage import open_storage

_PAUSE_KEY, _AT_ONCE, _AT_A_BOUNDARY = "waypost/pause", b"at once", b"at a boundary"
_ALL_RANKS = "checkpointers"
_MODULE_CALL = torch.nn.Module.__call__.__code__
# The functions in which a rank waits for the other ranks while its own GPU is idle.
_WAITS = {
    *(getattr(Checkpointer, name).__code__ for name in ("save", "snapshot", "wait", "close", "__exit__")),
    SaveHandle.wait.__code__,
    ProgramGroups.destroy_for_program.__code__,
}


class ProgramCall(InterruptibleCall):
    """One call in restart mode, which learns of the program's steps from its engines."""

    def __init__(self, client: ControllerClient, signals: ProgramSignals, gpu: ProgramGpu, form: messages.Form) -> None:
        super().__init__(client, signals, gpu, form)
        self.is_paused = False  # all ranks have agreed to end the call, and nothing has failed
        policy = client.config.policy
        self.world_sizes = tuple(
            size for size in range(policy.least, policy.most + 1) if policy.size_for(size, size, size)
        )
        self.resumed: int | None = None  # the step that the program began from
        self._restored: set[ObservedEngine] = set()
        # The roots of the engines other than the main one. The job does not resume from their saves.
        self._side_roots: tuple[str, ...] = ()
        self._idle_timeout, self._entered = client.config.policy.idle_timeout, monotonic()
        self._pause_wanted = False
        self._last_started: SaveHandle | None = None
        self._how_to_pause: bytes | None = None
        # Counts of Checkpointer calls: one for those that span all ranks, and one by root for each of the rest.
        self._calls = Counter({_ALL_RANKS: 0})
        self._diverged: list[str] = []  # the weights that were not finite when the program last closed its Checkpointer

    @property
    def is_saving(self) -> bool:
        """Whether a save or snapshot is under way."""
        return self._last_started is not None and not self._last_started.done()

    def store_of(self, group: Any) -> Any:
        return self.groups.store_of_rank_zero(group)

    def beat(self) -> dict[str, Any]:
        """The heartbeat's fields. A Checkpointer's calls are collective, so they are counted with the groups'."""
        self._note_evaluation()
        # With a Checkpointer that only some ranks have, two calls of one name may have nothing to do with each other.
        waits = _calls_of(_WAITS) if len(self._calls) == 1 else []
        waits_in = waits[-1].f_code.co_qualname if waits else ""
        return {"step": self.step, "collectives": self.groups.collectives() | dict(self._calls), "waits_in": waits_in}

    def _note_evaluation(self) -> None:
        """Count each new call of a module as progress, so that a long evaluation is not taken for a hang."""
        if self._client.phase != messages.STEP or monotonic() - self._entered > self._idle_timeout:
            return
        calls = _calls_of({_MODULE_CALL})
        # The flag marks a call as seen. Keeping its frame instead would keep its tensors.
        if calls and calls[-1].f_trace_lines:
            calls[-1].f_trace_lines = False
            self._client.progress += 1

    def pause(self) -> None:
        self._pause_wanted = True
        if self._how_to_pause is None:
            start_daemon("waypost-pause", self._pause_if_nothing_is_open)

    def confirm_finished(self) -> None:
        self._agree_on_pausing(_AT_A_BOUNDARY)
        self._check()

    def check_finite(self) -> None:
        """Raise if the program has returned with NaN weights, which may have come after its last save or snapshot."""
        if self._diverged:
            raise StateError(f"the training ended with NaN or infinity in {some_of(self._diverged)}")

    def was_paused(self) -> bool:
        """Whether the call ended for a pause. Another rank may have paused, and broken the group, before this one."""
        if self._pause_wanted and not self.over.is_set():
            self._pause_if_nothing_is_open()
        return self.is_paused

    def opening(self) -> None:
        if (device := streams.current_device()) is not None:
            self.groups.check_device(device)
        self._calls[_ALL_RANKS] += 1
        self._agree_on_pausing(_AT_A_BOUNDARY)
        self._check()

    def newest(self) -> UnsavedSnapshot | None:
        """The program's root, and the newest step that the nodes' memory may hold. None if there is nothing to save."""
        for engine in [*self._open]:
            if self._is_main(engine) and (step := self.step or self.resumed):
                return UnsavedSnapshot.left_by(engine, step)
        return self.unsaved

    def opened(self, engine: ObservedEngine) -> None:
        super().opened(engine)
        check_outlasts_job(engine.url)
        storage = open_storage(engine.location, engine.options.storage_options)
        await_orphans(self._client, storage, engine.options.timeout, warns=not self.groups.rank)
        # `opening` counted it as spanning all ranks, since its size was not known yet.
        self._calls[_ALL_RANKS] -= 1
        self._count(engine)

    def restored(self, engine: ObservedEngine, report: RestoreReport) -> None:
        self._count(engine)
        self._restored.add(engine)
        self.resumed = report.step or None
        self._enter(messages.FIRST_STEP)
        found = report.step, report.level, report.bytes_by_level, report.committed
        self._client.send(messages.Restored(self.generation, *found, engine.root_step, engine.is_rolling_back))

    def guarded(self, engine: ObservedEngine, event: str, fields: dict[str, Any]) -> None:
        if self._is_main(engine):
            # The program has logged the warning itself, and rank 0 is no more to blame than the others.
            self._client.send(messages.Note(event, fields | {"worker": None}))

    def boundary(self, engine: ObservedEngine, step: object) -> bool:
        self._check()
        self._count(engine)
        if not self._is_main(engine):
            self._side_roots = (*{*self._side_roots, f"{engine.url}/"},)
            return False
        self._enter(messages.STEP)
        if type(step) is int and 0 <= step < 1 << 62 and step != self.step:
            self.step = step
            if self.groups.rank == 0:
                self._client.send(messages.Beat(self._client.phase, self._client.progress, **self.beat()))
        return self._pause_wanted

    def started(self, engine: ObservedEngine, handle: SaveHandle) -> None:
        self._last_started = handle

    def paused(self, save: SaveHandle) -> None:
        self._last_started = save
        self._enter(messages.PATIENT)
        save.wait()
        self.is_paused = True
        self._end()
        raise Abort

    def wants_save(self, url: str) -> bool:
        if is_wanted := self._client.is_save_wanted and f"{url}/" not in self._side_roots:
            self._client.is_save_wanted = False
        return is_wanted

    def committed(self, report: SaveReport) -> None:
        if report.step is not None and not (report.url or "").startswith(self._side_roots):
            self._client.send(saved_message(report))

    def closed(self, engine: ObservedEngine, unsaved: int | None) -> None:
        # An engine that has not restored knows nothing of the snapshots that earlier calls left.
        if self._is_main(engine) and (unsaved is not None or engine in self._restored):
            self.unsaved = UnsavedSnapshot.left_by(engine, unsaved)
        if self._is_main(engine) and not self.over.is_set():
            self._diverged = diverged_weights(engine.state)
        super().closed(engine, unsaved)
        self._restored.discard(engine)
        self._calls.pop(engine.url, None)
        if not self._open:
            self._enter(messages.BETWEEN_STEPS)

    def _count(self, engine: ObservedEngine) -> None:
        self._calls[_ALL_RANKS if engine.size == self.groups.size else engine.url] += 1

    def _is_main(self, engine: ObservedEngine) -> bool:
        """Whether the program resumes from this engine's root, and does not just keep its best weights there."""
        return engine in self._restored or (not self._restored and engine is self._open[0])

    def _enter(self, phase: str) -> None:
        self._entered = monotonic()
        self._client.enter(messages.PATIENT if self._client.phase == messages.PATIENT else phase)

    def _check(self) -> None:
        if self.over.is_set():
            raise Abort

    def _pause_if_nothing_is_open(self) -> None:
        with suppress(Abort):
            self._agree_on_pausing(_AT_ONCE)

    def _agree_on_pausing(self, proposal: bytes) -> None:
        """Agree on how to pause: at once if no rank has a Checkpointer yet, and else with a save at a boundary."""
        if self._how_to_pause is None:
            store = self.groups.connect()
            self._how_to_pause = self.groups.abandonable(lambda: store.compare_set(_PAUSE_KEY, "", proposal))
        if self._how_to_pause == _AT_ONCE:
            self.is_paused = True
            self.revoke()


def _calls_of(functions: set[CodeType]) -> list[FrameType]:
    """The frames of the program's thread that run one of these functions, innermost first."""
    innermost = sys._current_frames().get(threading.main_thread().ident or 0)
    return [frame for frame, _ in traceback.walk_stack(innermost) if frame.f_code in functions]
