"""Holding the training thread still, wherever it is, so that another thread can save its state.

The thread is held inside a signal handler. An exception would run the program's `except` and `finally` blocks, which
may change the state or swallow it, and would leave the ranks that wait for this one in a collective.
"""

import os
import signal
import sys
import threading
import traceback
from dataclasses import dataclass, field
from time import monotonic
from types import FrameType

from waypost.elastic.worker.controller_client import ControllerClient

_SIGNAL = signal.SIGRTMIN + 8
# A thread that has not come to its handler by then is blocked in native code, and runs no Python before the handler.
_BLOCKED_SECONDS = 5.0
_WAITS = {ControllerClient.receive.__code__, ControllerClient.wait_until.__code__}
# Code that holds locks which a save needs.
_LOCKING = (
    "<frozen importlib",
    f"{os.sep}logging{os.sep}__init__.py",
    f"{os.sep}multiprocessing{os.sep}popen_fork.py",
    os.path.join("waypost", "checkpoint", "save"),
    os.path.join("waypost", "runtime", "descriptors.py"),
)


@dataclass
class _Request:
    made: float = field(default_factory=monotonic)
    reached: threading.Event = field(default_factory=threading.Event)
    released: threading.Event = field(default_factory=threading.Event)


class Trainer:
    """The main thread, which makes this object."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._request: _Request | None = None
        signal.signal(_SIGNAL, self._stand_still)

    def hold(self) -> bool:
        """Ask the thread to stand still until `release`, and return whether it does by now."""
        if (request := self._request) is None:
            request = self._request = _Request()
            signal.pthread_kill(self._thread, _SIGNAL)
        return request.reached.wait(0.05) or monotonic() - request.made > _BLOCKED_SECONDS

    def release(self) -> None:
        request, self._request = self._request, None
        if request is not None:
            request.released.set()

    def is_in(self, *functions: object) -> bool:
        codes = {getattr(function, "__code__", function) for function in functions}
        return any(frame.f_code in codes for frame in self._frames())

    @property
    def awaits_controller(self) -> bool:
        return self.is_in(*_WAITS)

    @property
    def may_hold_lock(self) -> bool:
        return any(part in frame.f_code.co_filename for frame in self._frames() for part in _LOCKING)

    def _frames(self) -> list[FrameType]:
        innermost = sys._current_frames().get(self._thread)
        return [] if innermost is None else [frame for frame, _ in traceback.walk_stack(innermost)]

    def _stand_still(self, *_: object) -> None:
        request, raised = self._request, None
        while request is not None and not request.released.is_set():
            try:
                request.reached.set()
                request.released.wait()
            except BaseException as error:  # another signal's handler, such as torch's for a dead loader worker
                raised = error
        if raised is not None:
            raise raised
