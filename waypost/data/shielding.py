"""Keeping torch's data loader workers alive through a preemption signal, so that the trainer lives to save.

Schedulers signal every process of a job, and torch ends the trainer as soon as one of its workers dies. Workers often
start before the Checkpointer is made, so `import waypost` imports this module, which itself imports no torch.
"""

import functools
import multiprocessing
import multiprocessing.util
import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING, Any

from waypost.checkpoint.torch_compat.loaders import after_worker_signal_handlers, is_worker_loop
from waypost.runtime.signals import SCHEDULER_WARNINGS, block_during_forks

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

_SIGNALS = (signal.SIGTERM, *SCHEDULER_WARNINGS)
_HELPER_PROGRAMS = ("from multiprocessing.forkserver import", "from multiprocessing.resource_tracker import")
# How long a terminated worker has to exit before it is killed.
_EXIT_SECONDS = 5.0


def shield_worker(worker: int = 0) -> None:
    """Do nothing: `import waypost` already shields every loader worker from preemption signals.

    Args:
        worker: The worker's id, which torch passes to a `worker_init_fn`.

    Example:
        loader = torch.utils.data.DataLoader(dataset, num_workers=2, worker_init_fn=waypost.shield_worker)
    """


def _shield_loader_workers() -> None:
    """Patch multiprocessing, so that loader workers ignore preemption signals and exit when their parent says so."""
    start, spawn = BaseProcess.start, multiprocessing.util.spawnv_passfds

    @functools.wraps(start)
    def start_process(process: Any) -> None:
        if is_worker_loop(getattr(process, "_target", None)):
            _start_worker(process, start)
            return
        if _uses_fork_server(process):
            process._waypost_unblock = _UnblockOnArrival()
        start(process)

    @functools.wraps(spawn)
    def spawn_process(path: Any, args: Any, passfds: Any) -> int:
        """Start the fork server and the resource tracker with the signals blocked, because workers need both."""
        with _signals_blocked() if str(args[-1]).startswith(_HELPER_PROGRAMS) else nullcontext():
            return spawn(path, args, passfds)

    BaseProcess.start = start_process  # type: ignore[method-assign, assignment]
    multiprocessing.util.spawnv_passfds = spawn_process


def _start_worker(process: Any, start: Callable[[Any], None]) -> None:
    reader, writer = multiprocessing.Pipe(duplex=False)
    process._target = functools.partial(_run_worker, process._target, reader)
    # A child inherits the mask, so the signals cannot reach it while it starts, which takes seconds under `spawn`.
    with _signals_blocked():
        start(process)
    # Both `Process.terminate` and the clean-up at exit call this, and their SIGTERM would be ignored.
    process._popen.terminate = functools.partial(_terminate, weakref.proxy(process._popen), writer, reader)


def _terminate(popen: Any, writer: "Connection", reader: "Connection") -> None:
    """Tell a worker to exit. `reader` is only kept open, so that writing to a dead worker cannot raise SIGPIPE."""
    writer.send_bytes(b"")
    if popen.wait(_EXIT_SECONDS) is None:
        popen.kill()


def _run_worker(loop: Callable[..., None], terminated: "Connection", *args: Any, **kwargs: Any) -> None:
    from multiprocessing.connection import wait

    parent = multiprocessing.parent_process()
    assert parent is not None

    def exit_when_told() -> None:
        wait([terminated, parent.sentinel])
        # With any other status, torch would raise in the trainer.
        os._exit(0)

    def set_handlers() -> None:
        """Install our handlers. This must follow torch's set-up, which would replace a handler for SIGTERM."""
        signal.set_wakeup_fd(-1)
        for number in _SIGNALS:
            signal.signal(number, _ignore)
            signal.siginterrupt(number, False)
        block_during_forks(lambda: _SIGNALS, _stop_ignoring)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)

    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    threading.Thread(target=exit_when_told, name="waypost-shield", daemon=True).start()
    after_worker_signal_handlers(set_handlers)
    loop(*args, **kwargs)


def _ignore(number: int, frame: object) -> None:
    """Ignore a signal. Unlike SIG_IGN, a handler is not inherited by the programs that a worker runs."""


def _stop_ignoring() -> None:
    for number in _SIGNALS:
        if signal.getsignal(number) is _ignore:
            signal.signal(number, signal.SIG_DFL)


def _uses_fork_server(process: BaseProcess) -> bool:
    if isinstance(process, multiprocessing.Process):
        return multiprocessing.get_start_method() == "forkserver"
    return getattr(process, "_start_method", None) == "forkserver"


@contextmanager
def _signals_blocked() -> Iterator[None]:
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class _UnblockOnArrival:
    """Unblocks the signals in the process that unpickles it, so that the fork server's other children can be killed."""

    def __reduce__(self) -> tuple[Any, ...]:
        return signal.pthread_sigmask, (signal.SIG_UNBLOCK, _SIGNALS)


_shield_loader_workers()
