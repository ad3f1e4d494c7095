"""A worker from its start to its function's value."""

import os
import signal
import sys
import threading
from typing import Any

from waypost.checkpoint import hooks
from waypost.elastic.protocol.assignment import Assignment
from waypost.elastic.protocol.messages import Notice
from waypost.elastic.protocol.policy import RESTART
from waypost.elastic.worker.controller_client import ControllerClient
from waypost.universal_format.fencing import FencingToken
from waypost.universal_format.storage import open_storage

# In heartbeat timeouts, since making a CUDA context can take long.
_FIRST_KERNEL_TIMEOUTS = 6


def work(assignment: Assignment, number: int, node: str, address: str) -> Any:
    client = ControllerClient(assignment, number, node, address)
    context, hooks.registry.fencing_token = None, FencingToken(assignment.job)
    try:
        sys.path += [path for path in assignment.module_paths if path not in sys.path and os.path.exists(path)]
        _forward_sigterm(client)
        if assignment.checkpoint is not None:
            storage_options = assignment.checkpoint_options.get("storage_options")
            hooks.registry.job_roots.add(open_storage(assignment.checkpoint, storage_options).url)
        if fault := _device_fault(assignment, _FIRST_KERNEL_TIMEOUTS * assignment.policy.heartbeat_timeout):
            client.fail(RuntimeError(f"GPU fault: {fault}"), None, device_failed=True)
        if assignment.policy.mode == RESTART:
            from waypost.elastic.restart.runner import RestartRunner

            value = RestartRunner(assignment, client).run()
        else:
            from waypost.elastic.job import JobContext, run_loop_mode

            value = run_loop_mode(assignment, client, context := JobContext())
    except BaseException as error:
        loop = None if context is None else context.loop
        if assignment.policy.mode != RESTART and assignment.gpus:
            # What is on a dead GPU is lost, so such a worker has no replica to stay for.
            client.abort_nccl()
            if fault := _device_fault(assignment, assignment.policy.heartbeat_timeout):
                error.add_note(fault)
                client.fail(error, loop.number if loop and loop.rank_and_size else None, device_failed=True)
        if loop is not None:
            loop.fail(error)
        client.fail(error, None)
    client.stop_expecting_pings()
    return value


def _device_fault(assignment: Assignment, seconds: float) -> str:
    import torch

    from waypost.checkpoint.device import health

    return health.fault_of(torch.device(assignment.device), seconds)


def _forward_sigterm(client: ControllerClient) -> None:
    process = os.getpid()

    def notice(number: int, _: object) -> None:
        if os.getpid() != process:  # a forked loader worker is being shut down
            os._exit(0)
        # The handler may have interrupted a message on its way out.
        threading.Thread(target=client.send, args=(Notice(signal.Signals(number).name),), daemon=True).start()

    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, notice)
