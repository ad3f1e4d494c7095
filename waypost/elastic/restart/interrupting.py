"""A call of the user's function that has process groups of its own, and making it return once they are broken."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from time import monotonic
from types import CodeType, FrameType
from typing import Any, NamedTuple

from waypost.checkpoint.hooks import LAUNCHER_SIGNALS, Launcher, ObservedEngine
from waypost.checkpoint.options import CheckpointerOptions
from waypost.checkpoint.reports import SaveReport
from waypost.elastic.protocol import messages
from waypost.elastic.protocol.messages import PreemptionNotice
from waypost.elastic.restart.groups import ProgramGroups
from waypost.elastic.worker.checkpoint_client import facts_of
from waypost.elastic.worker.controller_client import Abort, ControllerClient
from waypost.elastic.worker.device_watch import ProgramGpu
from waypost.errors import WaypostError
from waypost.runtime.deadlines import start_daemon
from waypost.runtime.signals import block_during_forks

# How long to wait between interrupts. Most programs raise by themselves at their next collective, which is safer.
_INTERRUPT_SECONDS = 0.1
# How long the program's `except` and `finally` blocks are left alone, since they may be re-raising the original error.
_CLEAN_UP_SECONDS = 2.0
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

    @staticmethod
    def left_by(engine: ObservedEngine, step: int | None) -> "UnsavedSnapshot | None":
        return None if step is None else UnsavedSnapshot(step, engine.location, _to_reopen(engine))


class InterruptibleCall(Launcher):
    """The launcher that the engines of one call report to. `form` has this worker's place in the call's groups."""

    def __init__(self, client: ControllerClient, signals: ProgramSignals, gpu: ProgramGpu, form: messages.Form) -> None:
        super().__init__()
        self.generation = form.generation
        self.unsaved: UnsavedSnapshot | None = None
        self._client, self._signals, self._gpu = client, signals, gpu
        self.over = threading.Event()  # set when the function must return
        self.groups = ProgramGroups(client, form, self.over)
        self.aborts_with_garbage = self.groups.uses_nccl and self.groups.size > 1
        self.step: int | None = None  # the last step that the function has named
        self._open: list[ObservedEngine] = []  # the open engines, oldest first
        self._has_returned, self._over_since = threading.Event(), 0.0

    def beat(self) -> dict[str, Any]:
        """The heartbeat's fields."""
        return {"collectives": self.groups.collectives()}

    def meeting(self, group: Any) -> None:
        self.groups.count_collective(group)

    def revoke(self) -> None:
        # Before the abort, which leaves garbage in tensors that a save may be copying. That save must never commit.
        self.disbanded.set()
        self._end()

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

    def opened(self, engine: ObservedEngine) -> None:
        self._open.append(engine)

    def snapshotted(self, report: SaveReport) -> None:
        if self.groups.rank == 0:
            step = {} if report.step is None else {"step": report.step}
            facts = facts_of(report) | {"seconds": report.durable_seconds, "metrics": report.metrics}
            self._client.send(messages.Note("snapshot", step | facts))

    def closed(self, engine: ObservedEngine, unsaved: int | None) -> None:
        self._open.remove(engine)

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
