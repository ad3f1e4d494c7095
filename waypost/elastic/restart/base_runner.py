"""What a worker needs to call the user's function again and again in one process, with new groups each time."""

import gc
import pickle
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Generic, TypeVar

import torch
import torch.distributed as dist

from waypost.checkpoint import hooks
from waypost.checkpoint.device import nccl
from waypost.checkpoint.engine import Engine, Role
from waypost.elastic.job import call_function, configure_torch
from waypost.elastic.orphans.holder import Holder
from waypost.elastic.orphans.trainer import Trainer
from waypost.elastic.protocol import messages
from waypost.elastic.restart.groups import take_over_torch
from waypost.elastic.restart.interrupting import InterruptibleCall, ProgramSignals, UnsavedSnapshot
from waypost.elastic.restart.rank_globals import forget_ranks, refusing_early_reads
from waypost.elastic.worker.checkpoint_client import saved_message
from waypost.elastic.worker.controller_client import Abort, ControllerClient, failure_of
from waypost.elastic.worker.device_watch import ProgramGpu
from waypost.elastic.worker.group import group_timeout
from waypost.errors import PeerError, WaypostError

CallT = TypeVar("CallT", bound=InterruptibleCall)

# gloo raises plain RuntimeErrors, as it does for a call with wrong arguments.
_BROKEN_GLOO = re.compile(r"gloo/transport/|Connection (closed|reset) by peer|pair closure|connectFullMesh")


class Runner(ABC, Generic[CallT]):
    def __init__(self, client: ControllerClient) -> None:
        self._config, self._client = client.config, client
        self._call: CallT | None = None
        self._unsaved: UnsavedSnapshot | None = None
        # The client's thread may hear of a call's end or pause before the main thread has begun it.
        self._signalling = threading.Lock()
        self._signals = ProgramSignals(client, call_function.__code__)
        self._gpu = ProgramGpu(client, lambda: call.step if (call := self._call) else None)
        client.on_signal, client.heartbeat_fields = self._on_signal, self._beat
        # A program's first send or receive connects its two ranks, and may rightly wait long for the other one.
        nccl.set_environment(group_timeout(self._config).total_seconds(), for_program=True)
        take_over_torch()
        configure_torch(self._config)
        with refusing_early_reads():
            self._train = pickle.loads(self._config.function)
        # So that the garbage collection after each call does not go through everything that is imported.
        gc.collect()
        gc.freeze()

    @abstractmethod
    def run(self) -> Any:
        """Follow the controller's orders until the job is over, and return the function's value."""

    @abstractmethod
    def orphaned(self, trainer: Trainer) -> Holder | None:
        """Called on the client's thread once the driver has died. None if this worker has nothing to save."""

    @abstractmethod
    def _on_signal(self, message: messages.Signal) -> None:
        """Called on the client's thread."""

    def _make_current(self, call: CallT) -> None:
        """Hold `_signalling` for this."""
        self._call, call.unsaved = call, self._unsaved
        hooks.registry.launcher, self._signals.should_interrupt = call, call.should_interrupt
        self._client.enter(messages.SETUP)

    def _outside_cause(self, error: BaseException, call: CallT) -> str | None:
        """If another rank caused `error`, the summary of the exception that shows it. Otherwise None."""
        # An abort makes NCCL's calls raise, and the garbage that it leaves can fail any check of the program's.
        if call.aborts_with_garbage and call.over.is_set():
            return failure_of(error, None).summary[:300]
        for cause in _causes_of(error):
            broken = isinstance(cause, RuntimeError) and _BROKEN_GLOO.search(str(cause))
            cut_short = isinstance(cause, WaypostError) and call.disbanded.is_set()
            stopped = isinstance(cause, SystemExit) and self._signals.program_was_signalled
            if broken or cut_short or stopped or isinstance(cause, Abort | PeerError | dist.DistError):
                return failure_of(cause, None).summary[:300]
        return None

    def _persist_snapshot(self, call: CallT) -> str:
        """Commit the newest whole snapshot, with the ranks that know of one which the root lacks. Returns any fault."""
        groups, unsaved = call.groups, call.unsaved
        self._client.enter(messages.PATIENT)
        try:
            store, keys = groups.connect(), [f"waypost/knows/{rank}" for rank in range(groups.size)]
            groups.abandonable(lambda: store.set(keys[groups.rank], "yes" if unsaved else "no"))
            answers = groups.abandonable(lambda: store.multi_get(keys))
            knowing = [rank for rank, answer in enumerate(answers) if answer == b"yes"]
            if unsaved is not None:
                group = dist.ProcessGroup(store, knowing.index(groups.rank), len(knowing))
                with Engine(unsaved.url, {"step": 0}, replace(unsaved.options, group=group), Role.SAVING) as engine:
                    report = engine.persist_snapshot()
                call.unsaved = None
                if report is not None and group.rank() == 0:
                    self._client.send(saved_message(report))
        except (Abort, WaypostError, dist.DistError) as error:
            if (cause_elsewhere := self._outside_cause(error, call)) is not None:
                return cause_elsewhere
            if unsaved is not None and knowing[0] == groups.rank:
                self._client.send(messages.Saved(unsaved.step, error=str(error)))
        finally:
            call.close_engines(None)
        return ""

    def _finish(self, call: CallT) -> None:
        with self._signalling:
            self._call = hooks.registry.launcher = None
        self._unsaved = call.unsaved
        self._signals.install()
        torch.set_grad_enabled(True)
        forget_ranks()
        # The program's clean-up may wait for the GPU, and the next communicator needs the memory that it frees.
        call.groups.abort_nccl()
        if not self._gpu.drain():
            self._client.await_kill()
        call.groups.discard()
        if not self._gpu.drain():
            self._client.await_kill()
        self._client.enter(messages.SETUP)

    def _beat(self) -> dict[str, Any]:
        self._signals.forward_preemptions()
        if (call := self._call) is None:
            return self._gpu.beat({}, waits_for_peers=False)
        beat = call.beat()
        return beat | self._gpu.beat(beat["collectives"], call.groups.waits_on_device)


def _causes_of(error: BaseException) -> Iterator[BaseException]:
    pending: list[BaseException | None] = [error]
    seen: set[int] = set()
    while pending:
        if (cause := pending.pop()) is not None and id(cause) not in seen:
            seen.add(id(cause))
            yield cause
            pending += cause.__context__, cause.__cause__
            pending += cause.exceptions if isinstance(cause, BaseExceptionGroup) else ()
