"""Finishing pending saves when the program ends without closing its Checkpointer."""

import atexit
import ctypes
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from itertools import count
from typing import Any

from waypost.errors import WaypostError

# A closer is given the exception that the program is ending with, if any.
Closer = Callable[[BaseException | None], None]

_closers: dict[object, tuple[Closer, Closer]] = {}
# The functions of native threads that have yet to start, by the number that each thread is passed.
_native_targets: dict[int, Callable[[], object]] = {}
_tickets = count(1)
_native_entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda ticket: _native_targets.pop(ticket)())


def close_at_exit(owner: object, wait_pending: Closer, close: Closer) -> None:
    """Call `close` once all of the program's threads have ended, unless `forget(owner)` comes first.

    If other threads outlive the main one, `wait_pending` is called before they end. It must only wait for saves,
    since one of those threads may still be saving.
    """
    _install()
    _closers[owner] = (wait_pending, close)


def forget(owner: object) -> None:
    _closers.pop(owner, None)


@cache
def _install() -> None:
    _allow_late_threads()
    try:
        # Unlike atexit, this runs while threads can still be started, and in multiprocessing's children too.
        threading._register_atexit(_after_main)  # type: ignore[attr-defined]
    except RuntimeError:  # the main thread has already ended
        if threading.current_thread() is not threading.main_thread():
            _close_after_other_threads()
    # A forked child has none of the threads that would finish its parent's saves.
    os.register_at_fork(after_in_child=_closers.clear)


def _after_main() -> None:
    if not _other_threads():
        _close_all()
        return
    # Another thread may be the trainer. Finish pending saves first: stores need thread pools, which Python ends next.
    for wait_pending, _ in list(_closers.values()):
        wait_pending(getattr(sys, "last_value", None))
    _close_after_other_threads()


def _close_after_other_threads() -> None:
    def close() -> None:
        threading.main_thread().join()
        while others := _other_threads():
            others[0].join()
        _close_all()

    threading.Thread(target=close, name="waypost-exit", daemon=False).start()


def _other_threads() -> list[threading.Thread]:
    ours = (threading.current_thread(), threading.main_thread())
    return [thread for thread in threading.enumerate() if thread.is_alive() and not (thread.daemon or thread in ours)]


def _close_all() -> None:
    failed = False
    for _, close in list(_closers.values()):
        try:
            close(getattr(sys, "last_value", None))
        except WaypostError as error:
            print(f"waypost: {error}", file=sys.stderr)
            failed = True
    if failed:
        # By now nothing else can change the exit status, and a scheduler must not take this run for a success.
        atexit._run_exitfuncs()
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        os._exit(1)


def _allow_late_threads() -> None:
    """Let threads start after the main thread has ended, as pending saves need. Python 3.12.0 to 3.12.2 refuse that."""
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
    """Run `function` on a thread that the C library starts. Python adopts the thread when it calls back."""
    libc, thread, ticket = ctypes.CDLL(None), ctypes.c_ulong(), next(_tickets)
    _native_targets[ticket] = function
    if libc.pthread_create(ctypes.byref(thread), None, _native_entry, ctypes.c_void_p(ticket)):
        del _native_targets[ticket]
        raise RuntimeError("can't start new thread")
    libc.pthread_detach(thread)
    return thread.value
