"""Keeping data loader workers alive through a preemption signal, so that the trainer can reach its next boundary."""

import multiprocessing
import os
import signal
import threading


def shield_worker(worker: int = 0) -> None:
    """A `worker_init_fn`. Schedulers signal every process of a job; a worker then ends only when its parent says so."""
    parent = multiprocessing.parent_process()
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    # Only a blocked signal tells who sent it. A thread that a library started earlier may get it, and drops it.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    signal.signal(signal.SIGTERM, _drop)

    def listen() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != (parent and parent.pid):
            pass
        os._exit(0)

    threading.Thread(target=listen, name="waypost-shield", daemon=True).start()


def _drop(number: int, frame: object) -> None:
    """Replaces torch's handler, which would end the worker."""
