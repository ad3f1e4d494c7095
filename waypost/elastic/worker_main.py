"""A worker from its start to its function's value."""

import os
import pickle
import signal
import sys
import threading
import traceback
from typing import Any, NoReturn

from msgspec.structs import replace

from waypost.checkpoint import hooks
from waypost.elastic.protocol.assignment import Assignment
from waypost.elastic.protocol.messages import Failed, Leave, Notice, Returned
from waypost.elastic.protocol.policy import RESTART
from waypost.elastic.worker.controller_client import ControllerClient, summary_of
from waypost.errors import ErrorCode, MismatchError, StateError, UnusableStoreError, UsageError, WaypostError
from waypost.redaction import safe_text
from waypost.universal_format.fencing import FencingToken
from waypost.universal_format.storage import open_storage

_MAX_TRACEBACK = 64_000
# In heartbeat timeouts, since making a CUDA context can take long.
_FIRST_KERNEL_TIMEOUTS = 6
# Another try would end in the same way.
_FATAL = UsageError, MismatchError, StateError, UnusableStoreError, ImportError


def work(assignment: Assignment, number: int, node: str, address: str) -> Any:
    client = ControllerClient(assignment, number, node, address)
    job, hooks.registry.fencing_token = None, FencingToken(assignment.job)
    try:
        sys.path += [path for path in assignment.module_paths if path not in sys.path and os.path.exists(path)]
        _heed_preemption(client)
        if assignment.checkpoint is not None:
            storage_options = assignment.checkpoint_options.get("storage_options")
            hooks.registry.job_roots.add(open_storage(assignment.checkpoint, storage_options).url)
        if fault := _device_fault(assignment, _FIRST_KERNEL_TIMEOUTS * assignment.policy.heartbeat_timeout):
            fail(client, RuntimeError(f"GPU fault: {fault}"), None, device_failed=True)
        if assignment.policy.mode == RESTART:
            from waypost.elastic.restart.runner import run_program

            value = run_program(assignment, client)
        else:
            from waypost.elastic.job import Job

            job = Job(assignment, client)
            value = job._run(load_function(assignment))
            _flush()
            client.send(Returned(0, job._pipeline is not None and job._pipeline._gave_model_away))
            while not isinstance(client.receive(), Leave):
                pass
    except BaseException as error:
        loop = None if job is None else job._loop
        if assignment.policy.mode != RESTART and assignment.gpus:
            # What is on a dead GPU is lost, so such a worker has no replica to stay for.
            client.abort_nccl()
            if fault := _device_fault(assignment, assignment.policy.heartbeat_timeout):
                error.add_note(fault)
                fail(client, error, loop.number if loop and loop.place else None, device_failed=True)
        if loop is not None:
            loop.fail(error)
        fail(client, error, None)
    client.leave()
    return value


def fail(client: ControllerClient, error: BaseException, step: int | None, *, device_failed: bool = False) -> NoReturn:
    """Report the error, and wait for the controller to end this process."""
    report(client, replace(failure_of(error, step), device_failed=device_failed))
    while True:
        client.receive()


def report(client: ControllerClient, failure: Failed) -> None:
    """What the program has printed goes out first, since the controller may now end the process."""
    _flush()
    client.send(failure)


def load_function(assignment: Assignment) -> Any:
    """It comes from the driver by way of Ray, as any task's function does."""
    return pickle.loads(assignment.function)


def failure_of(error: BaseException, step: int | None, keeps_state: bool = False) -> Failed:
    text = "".join(traceback.format_exception(error))[-_MAX_TRACEBACK:]
    fatal = isinstance(error, _FATAL) or (isinstance(error, WaypostError) and error.code is ErrorCode.TAKEN_OVER)
    return Failed(safe_text(summary_of(error, 1000)), safe_text(text), step, fatal, keeps_state)


def _device_fault(assignment: Assignment, seconds: float) -> str:
    import torch

    from waypost.checkpoint.device import health

    return health.fault_of(torch.device(assignment.device), seconds)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        if not stream.closed:
            stream.flush()


def _heed_preemption(client: ControllerClient) -> None:
    process = os.getpid()

    def notice(number: int, _: object) -> None:
        if os.getpid() != process:  # a forked loader worker is being shut down
            os._exit(0)
        # The handler may have interrupted a message on its way out.
        threading.Thread(target=client.send, args=(Notice(signal.Signals(number).name),), daemon=True).start()

    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, notice)
