"""Finishing pending saves when the program ends without closing its Checkpointer."""

import atexit
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache

from waypost.errors import WaypostError

# Each is given the exception that the program is ending with, if any.
Closer = Callable[[BaseException | None], None]

_closers: dict[object, Closer] = {}


def close_at_exit(owner: object, close: Closer) -> None:
    _install()
    _closers[owner] = close


def forget(owner: object) -> None:
    _closers.pop(owner, None)


@cache
def _install() -> None:
    # Unlike atexit, this runs while threads can still be started, and in multiprocessing's children too.
    threading._register_atexit(_close_all)  # type: ignore[attr-defined]
    # A forked child has none of the threads that would finish its parent's saves.
    os.register_at_fork(after_in_child=_closers.clear)


def _close_all() -> None:
    failed = False
    for close in list(_closers.values()):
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
