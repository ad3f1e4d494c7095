"""One generation's call of the program: following its Checkpointers, pausing it, and making it return."""

import os
import signal
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from time import monotonic
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from waypost.checkpoint.checkpointer import Checkpointer
from waypost.checkpoint.device import streams
from waypost.checkpoint.hooks import LAUNCHER_SIGNALS, Launcher, ObservedEngine
from waypost.checkpoint.options import CheckpointerOptions
from waypost.checkpoint.reports import RestoreReport, SaveHandle, SaveReport
from waypost.checkpoint.state.scanning import diverged_weights
from waypost.elastic.protocol import messages
from waypost.elastic.protocol.messages import PreemptionNotice
from waypost.elastic.restart.groups import ProgramGroups
from waypost.elastic.worker.checkpoint_client import facts_of
from waypost.elastic.worker.controller_client import Abort, ControllerClient
from waypost.elastic.worker.device_watch import ProgramGpu
from waypost.errors import StateError, WaypostError, some_of
from waypost.runtime.deadlines import start_daemon
from waypost.runtime.signals import block_during_forks

# How long to wait between interrupts. Most programs raise by themselves at their next collective, which is safer.
_INTERRUPT_SECONDS = 0.1
# How long the program's `except` and `finally` blocks are left alone, since they may be re-raising the original error.
_CLEAN_UP_SECONDS = 2.0
_PAUSE_KEY, _AT_ONCE, _AT_A_BOUNDARY = "waypost/pause", b"at once", b"at a boundary"
_ALL_RANKS = "checkpointers"
_MODULE_CALL = torch.nn.Module.__call__.__code__
# The functions in which a rank waits for the other ranks while its own GPU is idle.
_WAITS = {
    *(getattr(Checkpointer, name).__code__ for name in ("save", "snapshot", "wait", "close", "__exit__")),
    SaveHandle.wait.__code__,
    ProgramGroups.destroy_for_program.__code__,
}
_INTERRUPT = signal.SIGRTMIN + 7
_PACKAGE = Path(__file__).parents[2]
_OURS, _DEMO = f"{_PACKAGE}{os.sep}", f"{_PACKAGE / 'demo'}{os.sep}"


class ProgramSignals:
    """The main thread's signal handlers, which interrupt the program. `entry` is the code that calls the program."""

    def __init__(self, client: ControllerClient, entry: CodeType) -> None:
        self._client, self._entry = client, entry
        # Whether to interrupt the program now, given whether it is handling an exception.
        self.should_interrupt: Callable[[bool], bool] = lambda _: False
        # True once the program's own handler got a preemption signal. If it then returns, it may not have finished.
        self.program_was_signalled = False
        self._handler = signal.getsignal(signal.SIGTERM)
        # Python writes each signal here, whoever handles it, and even while the program is inside a collective.
        self._read, self._write = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._reading = threading.Lock()
        block_during_forks(lambda: LAUNCHER_SIGNALS, self._in_forked_child)
        self.install()

    def install(self) -> None:
        """Install the handlers, over any that the last call of the program installed."""
        for number in LAUNCHER_SIGNALS:
            signal.signal(number, self._handler)
        signal.signal(_INTERRUPT, self._raise_abort)
        signal.set_wakeup_fd(self._write, warn_on_full_buffer=False)

    def interrupt(self) -> None:
        if signal.getsignal(_INTERRUPT) == self._raise_abort:
            signal.pthread_kill(threading.main_thread().ident or 0, _INTERRUPT)

    def forward_preemptions(self) -> None:
        with self._reading, suppress(BlockingIOError):
            for number in set(os.read(self._read, 1 << 16)).intersection(LAUNCHER_SIGNALS):
                self.program_was_signalled |= signal.getsignal(number) is not self._handler
                self._client.send(PreemptionNotice(signal.Signals(number).name))

    def _raise_abort(self, number: int, frame: FrameType | None) -> None:
        """Raise in the program, but not inside waypost, whose threads and files must stay in order, or an import."""
        innermost = frame
        while frame is not None and frame.f_code is not self._entry:
            file = frame.f_code.co_filename
            if (file.startswith(_OURS) and not file.startswith(_DEMO)) or file.startswith("<frozen importlib"):
                return
            frame = frame.f_back
        if frame is not None and frame is not innermost and self.should_interrupt(sys.exception() is not None):
            raise Abort

    def _in_forked_child(self) -> None:
        signal.set_wakeup_fd(-1)


class UnsavedSnapshot(NamedTuple):
    """A snapshot that its root lacks, with the URL and options to open that root."""

    step: int
    url: Any
    options: CheckpointerOptions


class ProgramCall(Launcher):
    """The launcher that the engines of one call of the program report to."""

    def __init__(self, client: ControllerClient, signals: ProgramSignals, gpu: ProgramGpu, form: messages.Form) -> None:
        super().__init__()
        self.generation = form.generation
        self.unsaved: UnsavedSnapshot | None = None
        self._client, self._signals, self._gpu = client, signals, gpu
        # `over` is set when the program must return. If it `is_paused`, all ranks agreed on that and nothing failed.
        self.over, self.is_paused = threading.Event(), False
        self.groups = ProgramGroups(client, form, self.over)
        self.aborts_with_garbage = self.groups.uses_nccl and self.groups.size > 1
        policy = client.config.policy
        self.world_sizes = tuple(
            size for size in range(policy.least, policy.most + 1) if policy.size_for(size, size, size)
        )
        # The last step that the program has named, and the one that it began from.
        self.step: int | None = None
        self.resumed: int | None = None
        self._open: list[ObservedEngine] = []  # the open engines, oldest first
        self._restored: set[ObservedEngine] = set()
        # The roots of the engines other than the main one. The job does not resume from their saves.
        self._side_roots: tuple[str, ...] = ()
        self._idle_timeout, self._entered = client.config.policy.idle_timeout, monotonic()
        self._pause_wanted = False
        self._how_to_pause: bytes | None = None
        # Counts of Checkpointer calls: one for those that span all ranks, and one by root for each of the rest.
        self._calls = Counter({_ALL_RANKS: 0})
        self._diverged: list[str] = []  # the weights that were not finite when the program last closed its Checkpointer
        self._has_returned, self._over_since = threading.Event(), 0.0

    def beat(self) -> dict[str, Any]:
        """The heartbeat's fields. A Checkpointer's calls are collective, so they are counted with the groups'."""
        # With a Checkpointer that only some ranks have, two calls of one name may have nothing to do with each other.
        waits = _calls_of(_WAITS) if len(self._calls) == 1 else []
        waits_in = waits[-1].f_code.co_qualname if waits else ""
        return {"step": self.step, "collectives": self.groups.collectives() | dict(self._calls), "waits_in": waits_in}

    def note_evaluation(self) -> None:
        """Count each new call of a module as progress, so that a long evaluation is not taken for a hang."""
        if self._client.phase != messages.STEP or monotonic() - self._entered > self._idle_timeout:
            return
        calls = _calls_of({_MODULE_CALL})
        # The flag marks a call as seen. Keeping its frame instead would keep its tensors.
        if calls and calls[-1].f_trace_lines:
            calls[-1].f_trace_lines = False
            self._client.progress += 1

    def revoke(self) -> None:
        # Before the abort, which leaves garbage in tensors that a save may be copying. That save must never commit.
        self.disbanded.set()
        self._end()

    def pause(self) -> None:
        self._pause_wanted = True
        if self._how_to_pause is None:
            start_daemon("waypost-pause", self._pause_if_nothing_is_open)

    def should_interrupt(self, cleaning_up: bool) -> bool:
        return self.over.is_set() and (not cleaning_up or monotonic() - self._over_since > _CLEAN_UP_SECONDS)

    def close_engines(self, error: BaseException | None) -> None:
        """Close the engines that the ended program left open, as its `with` block would have."""
        self._has_returned.set()
        for engine in self._open[::-1]:
            if error is None:
                engine.close()
            else:
                with suppress(WaypostError):
                    engine.abort(error)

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

    def opened(self, engine: ObservedEngine) -> None:
        self._open.append(engine)
        # `opening` counted it as spanning all ranks, since its size was not known yet.
        self._calls[_ALL_RANKS] -= 1
        self._count(engine)

    def restored(self, engine: ObservedEngine, report: RestoreReport) -> None:
        self._count(engine)
        self._restored.add(engine)
        self.resumed = report.step or None
        self._enter(messages.FIRST_STEP)
        found = report.step, report.level, report.bytes_by_level, report.committed
        self._client.send(messages.Restored(self.generation, *found))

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

    def paused(self, save: SaveHandle) -> None:
        self._enter(messages.PATIENT)
        save.wait()
        self.is_paused = True
        self._end()
        raise Abort

    def committed(self, report: SaveReport) -> None:
        if report.step is not None and not (report.url or "").startswith(self._side_roots):
            facts = facts_of(report) | {"metrics": report.metrics}
            self._client.send(messages.Saved(report.step, report.durable_seconds, facts=facts))

    def snapshotted(self, report: SaveReport) -> None:
        if self.groups.rank == 0:
            step = {} if report.step is None else {"step": report.step}
            facts = facts_of(report) | {"seconds": report.durable_seconds, "metrics": report.metrics}
            self._client.send(messages.Note("snapshot", step | facts))

    def closed(self, engine: ObservedEngine, unsaved: int | None) -> None:
        # An engine that has not restored knows nothing of the snapshots that earlier calls left.
        if self._is_main(engine) and (unsaved is not None or engine in self._restored):
            self.unsaved = None if unsaved is None else UnsavedSnapshot(unsaved, engine.location, _to_reopen(engine))
        if self._is_main(engine) and not self.over.is_set():
            self._diverged = diverged_weights(engine.state)
        self._open.remove(engine)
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

    def _end(self) -> None:
        if not self.over.is_set():
            self._over_since = monotonic()
            self.over.set()
            self._client.wake()
            start_daemon("waypost-unblock", self._interrupt_until_it_returns)

    def _interrupt_until_it_returns(self) -> None:
        """Break the groups and interrupt the program until it returns. If it never does, the controller kills it."""
        if self.groups.uses_nccl:
            # First, so that a program waiting for its GPU raises once the abort frees it, before it sees garbage.
            self._signals.interrupt()
        self.groups.break_all()
        # Check the GPU from here, since a program that is blocked on it cannot.
        start_daemon("waypost-drain", self._gpu.drain)
        while not self._has_returned.wait(_INTERRUPT_SECONDS):
            self._signals.interrupt()


def _to_reopen(engine: ObservedEngine) -> CheckpointerOptions:
    """The options that reach the same levels and keep the same checkpoints, without the program's group or callback."""
    names = "storage_options", "single_writer", "timeout", "memory", "staging_dir", "node", "local_dir"
    retention = "keep", "keep_every", "keep_best", "best_mode", "best_count"
    return CheckpointerOptions(signals=(), **{name: getattr(engine.options, name) for name in (*names, *retention)})


def _calls_of(functions: set[CodeType]) -> list[FrameType]:
    """The frames of the program's thread that run one of these functions, innermost first."""
    innermost = sys._current_frames().get(threading.main_thread().ident or 0)
    return [frame for frame, _ in traceback.walk_stack(innermost) if frame.f_code in functions]
