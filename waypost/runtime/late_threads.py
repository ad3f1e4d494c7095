"""Starting threads after the main thread has ended, which Python 3.12.0 to 3.12.2 refuse.

A save that is pending at exit needs them for its deadlines and its peers. Every other release allows them until the
interpreter is torn down, and this gives those three the same rule.
"""

import ctypes
import sys
import threading
from collections.abc import Callable
from itertools import count
from typing import Any

_waiting: dict[int, Callable[[], object]] = {}
_tickets = count(1)
_run = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda ticket: _waiting.pop(ticket)())


def allow_late_threads() -> None:
    if not (3, 12, 0) <= sys.version_info < (3, 12, 3):
        return
    start = vars(threading)["_start_new_thread"]

    def start_even_if_late(function: Callable[..., object], arguments: tuple[Any, ...]) -> Any:
        try:
            return start(function, arguments)
        except RuntimeError as error:
            if sys.is_finalizing() or "shutdown" not in str(error):
                raise
        return _start_native(lambda: function(*arguments))

    vars(threading)["_start_new_thread"] = start_even_if_late


def _start_native(function: Callable[[], object]) -> int:
    """The interpreter adopts a thread of the C library when that calls back into it."""
    libc, thread, ticket = ctypes.CDLL(None), ctypes.c_ulong(), next(_tickets)
    _waiting[ticket] = function
    if libc.pthread_create(ctypes.byref(thread), None, _run, ctypes.c_void_p(ticket)):
        del _waiting[ticket]
        raise RuntimeError("can't start new thread")
    libc.pthread_detach(thread)
    return thread.value
