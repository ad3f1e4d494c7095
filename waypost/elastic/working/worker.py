"""A worker from its start to its function's value."""

import os
import pickle
import signal
import sys
import threading
import traceback
from typing import Any, NoReturn

from msgspec.structs import replace

from waypost.checkpoint import hosting
from waypost.elastic.assignment import Assignment
from waypost.elastic.messages import Failed, Leave, Notice, Returned
from waypost.elastic.policy import RESTART
from waypost.elastic.working.link import Link, summary_of
from waypost.errors import MismatchError, StateError, UnusableStoreError, UsageError
from waypost.redaction import safe_text
from waypost.universal_format.storage import open_storage
from waypost.universal_format.tenure import Tenure, is_taken_over

_MAX_TRACEBACK = 64_000
# In heartbeat timeouts, since making a CUDA context can take long.
_FIRST_KERNEL_TIMEOUTS = 6
# Another try would end in the same way.
_FATAL = UsageError, MismatchError, StateError, UnusableStoreError, ImportError


def work(assignment: Assignment, number: int, node: str, address: str) -> Any:
    link = Link(assignment, number, node, address)
    job, hosting.tenure = None, Tenure(assignment.job)
    try:
        sys.path += [path for path in assignment.module_paths if path not in sys.path and os.path.exists(path)]
        _heed_preemption(link)
        if assignment.checkpoint is not None:
            storage_options = assignment.checkpoint_options.get("storage_options")
            hosting.roots.add(open_storage(assignment.checkpoint, storage_options).url)
        if fault := _device_fault(assignment, _FIRST_KERNEL_TIMEOUTS * assignment.policy.heartbeat_timeout):
            fail(link, RuntimeError(f"GPU fault: {fault}"), None, device_failed=True)
        if assignment.policy.mode == RESTART:
            from waypost.elastic.working.restart import run_program

            value = run_program(assignment, link)
        else:
            from waypost.elastic.working.job import Job

            job = Job(assignment, link)
            value = job._run(load_function(assignment))
            _flush()
            link.send(Returned(0, job._pipeline is not None and job._pipeline._gave_model_away))
            while not isinstance(link.receive(), Leave):
                pass
    except BaseException as error:
        loop = None if job is None else job._loop
        if assignment.policy.mode != RESTART and assignment.gpus:
            # What is on a dead GPU is lost, so such a worker has no replica to stay for.
            link.abort_nccl()
            if fault := _device_fault(assignment, assignment.policy.heartbeat_timeout):
                error.add_note(fault)
                fail(link, error, loop.number if loop and loop.place else None, device_failed=True)
        if loop is not None:
            loop.fail(error)
        fail(link, error, None)
    link.leave()
    return value


def fail(link: Link, error: BaseException, step: int | None, *, device_failed: bool = False) -> NoReturn:
    """Report the error, and wait for the controller to end this process."""
    report(link, replace(failure_of(error, step), device_failed=device_failed))
    while True:
        link.receive()


def report(link: Link, failure: Failed) -> None:
    """What the program has printed goes out first, since the controller may now end the process."""
    _flush()
    link.send(failure)


def load_function(assignment: Assignment) -> Any:
    """It comes from the driver by way of Ray, as any task's function does."""
    return pickle.loads(assignment.function)


def failure_of(error: BaseException, step: int | None, keeps_state: bool = False) -> Failed:
    text = "".join(traceback.format_exception(error))[-_MAX_TRACEBACK:]
    fatal = isinstance(error, _FATAL) or is_taken_over(error)
    return Failed(safe_text(summary_of(error, 1000)), safe_text(text), step, fatal, keeps_state)


def _device_fault(assignment: Assignment, seconds: float) -> str:
    import torch

    from waypost.checkpoint.device import health

    return health.fault_of(torch.device(assignment.device), seconds)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        if not stream.closed:
            stream.flush()


def _heed_preemption(link: Link) -> None:
    process = os.getpid()

    def notice(number: int, _: object) -> None:
        if os.getpid() != process:  # a forked loader worker is being shut down
            os._exit(0)
        # The handler may have interrupted a message on its way out.
        threading.Thread(target=link.send, args=(Notice(signal.Signals(number).name),), daemon=True).start()

    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, notice)
