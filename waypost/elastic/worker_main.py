"""A worker's entry point. It imports torch only once the heartbeat runs, since that may take long."""

import os
import signal
import sys
import threading
import traceback
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

from waypost.checkpoint import hooks
from waypost.elastic.orphans.trainer import Trainer
from waypost.elastic.protocol.config import RESTART, WorkerConfig
from waypost.elastic.protocol.messages import PreemptionNotice
from waypost.elastic.worker.controller_client import ControllerClient, flush_output
from waypost.universal_format.log_records import FencingToken
from waypost.universal_format.storage import open_storage

if TYPE_CHECKING:
    from waypost.elastic.restart.base_runner import Runner
    from waypost.elastic.worker.base_loop import BaseLoop

# How many heartbeat timeouts a new GPU gets for its first kernel, since making a CUDA context can take long.
_FIRST_KERNEL_TIMEOUTS = 6
# How long after the control connection the lifeline of a dying driver may close.
_LIFELINE_SECONDS = 30.0


class Lease(Protocol):
    """A worker's end of its lifeline, as `driver.lifeline` makes it."""

    def has_driver_died(self, seconds: float) -> bool: ...

    def renew(self) -> None: ...

    def end(self) -> NoReturn: ...


def work(config: WorkerConfig, number: int, node: str, address: str, lease: Lease | None = None) -> Any:
    """Connect to the controller, run the user's function and return its value. After an error it never returns.

    With the `lease` of a lifeline, the worker saves the job's state if the driver dies.
    """
    client = ControllerClient(config, number, node, address)
    context, hooks.registry.fencing_token = None, FencingToken(config.job)
    runner: Runner[Any] | None = None
    trainer = Trainer()

    def on_disconnect() -> None:
        if lease is not None and lease.has_driver_died(_LIFELINE_SECONDS):
            try:
                if (running := runner or (context.loop if context else None)) is not None:
                    _save_as_orphan(client, trainer, lease, running)
                flush_output()
            except BaseException:
                traceback.print_exc()
            finally:
                lease.end()

    client.on_disconnect = on_disconnect
    try:
        sys.path += [path for path in config.module_paths if path not in sys.path and os.path.exists(path)]
        _forward_sigterm(client)
        if config.checkpoint is not None:
            storage_options = config.checkpoint_options.get("storage_options")
            hooks.registry.job_roots.add(open_storage(config.checkpoint, storage_options).url)
        if fault := _device_fault(config, _FIRST_KERNEL_TIMEOUTS * config.policy.heartbeat_timeout):
            client.fail(RuntimeError(f"GPU fault: {fault}"), None, device_failed=True)
        if config.policy.mode == RESTART:
            from waypost.elastic.restart.runner import RestartRunner

            value = (runner := RestartRunner(client)).run()
        elif config.policy.sharded:
            from waypost.elastic.replicas.runner import ReplicaRunner

            value = (runner := ReplicaRunner(client)).run()
        else:
            from waypost.elastic.job import JobContext, run_loop_mode

            value = run_loop_mode(client, context := JobContext())
    except BaseException as error:
        loop = None if context is None else context.loop
        if config.policy.mode != RESTART and config.gpus:
            # What is on a dead GPU is lost, so such a worker has no replica to stay for.
            client.abort_nccl()
            if fault := _device_fault(config, config.policy.heartbeat_timeout):
                error.add_note(fault)
                client.fail(error, loop.number if loop and loop.rank_and_size else None, device_failed=True)
        if loop is not None:
            loop.fail(error)
        client.fail(error, None)
    client.stop_expecting_pings()
    return value


def _save_as_orphan(
    client: ControllerClient, trainer: Trainer, lease: Lease, running: "Runner[Any] | BaseLoop"
) -> None:
    from waypost.elastic.orphans.agreement import save_without_driver
    from waypost.elastic.orphans.loop import LoopHolder
    from waypost.elastic.worker.base_loop import BaseLoop

    client.is_orphaned = True
    client.wake()
    holder = LoopHolder(running, trainer) if isinstance(running, BaseLoop) else running.orphaned(trainer)
    if holder is not None:
        save_without_driver(client, holder, lease.renew)


def _device_fault(config: WorkerConfig, seconds: float) -> str:
    import torch

    from waypost.checkpoint.device import health

    return health.fault_of(torch.device(config.device), seconds)


def _forward_sigterm(client: ControllerClient) -> None:
    """Tell the controller of a SIGTERM, which announces a preemption, instead of exiting."""
    process = os.getpid()

    def notice(number: int, _: object) -> None:
        if os.getpid() != process:  # a forked loader worker is being shut down
            os._exit(0)
        # From a thread, since this handler may have interrupted another message that is half sent.
        threading.Thread(target=client.send, args=(PreemptionNotice(signal.Signals(number).name),), daemon=True).start()

    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, notice)
