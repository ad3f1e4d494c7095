"""Finishing pending saves when the program ends without closing its Checkpointer."""

import atexit
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache

from waypost.errors import WaypostError
from waypost.runtime.late_threads import allow_late_threads

# Each is given the exception that the program is ending with, if any.
Closer = Callable[[BaseException | None], None]

_closers: dict[object, tuple[Closer, Closer]] = {}


def close_at_exit(owner: object, linger: Closer, close: Closer) -> None:
    """`linger` only waits for what is pending, and so is safe while another thread goes on saving."""
    _install()
    _closers[owner] = (linger, close)


def forget(owner: object) -> None:
    _closers.pop(owner, None)


@cache
def _install() -> None:
    allow_late_threads()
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
    # One of them may be the trainer. What is pending goes first, because stores need the thread pools that end next.
    for linger, _ in list(_closers.values()):
        linger(getattr(sys, "last_value", None))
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
