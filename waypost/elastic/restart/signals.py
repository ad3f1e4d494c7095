"""Signals in restart mode: one interrupts the program, and preemption signals are forwarded to the controller."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import CodeType, FrameType

from waypost.checkpoint.hooks import LAUNCHER_SIGNALS
from waypost.elastic.protocol.messages import PreemptionNotice
from waypost.elastic.worker.controller_client import Abort, ControllerClient
from waypost.runtime.signals import block_during_forks

_INTERRUPT = signal.SIGRTMIN + 7
_PACKAGE = Path(__file__).parents[2]
_OURS, _DEMO = f"{_PACKAGE}{os.sep}", f"{_PACKAGE / 'demo'}{os.sep}"


class ProgramSignals:
    """Make it on the main thread. `entry` is the code of the function that calls the program."""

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
