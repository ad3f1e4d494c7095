"""Calling the program once for each generation, and cleaning up after each call."""

import gc
import pickle
import re
import threading
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from waypost.checkpoint import hooks
from waypost.checkpoint.device import nccl
from waypost.checkpoint.engine import Engine, Role
from waypost.elastic.job import Job, JobContext, call_function
from waypost.elastic.protocol import messages
from waypost.elastic.protocol.messages import Form, Leave, Pause, Revoke
from waypost.elastic.restart.call import ProgramCall, ProgramSignals, UnsavedSnapshot
from waypost.elastic.restart.groups import take_over_torch
from waypost.elastic.restart.rank_globals import forget_ranks, refusing_early_reads
from waypost.elastic.worker.controller_client import Abort, ControllerClient, failure_of, flush_output
from waypost.elastic.worker.device_watch import ProgramGpu
from waypost.elastic.worker.group import group_timeout
from waypost.elastic.worker.step import seed_generators
from waypost.errors import PeerError, WaypostError
from waypost.universal_format.log_records import FencingToken

# gloo raises plain RuntimeErrors, as it does for a call with wrong arguments.
_BROKEN_GLOO = re.compile(r"gloo/transport/|Connection (closed|reset) by peer|pair closure|connectFullMesh")


class RestartRunner:
    def __init__(self, client: ControllerClient) -> None:
        self._config, self._client = client.config, client
        self._call: ProgramCall | None = None
        self._unsaved: UnsavedSnapshot | None = None
        # The client's thread may hear of a generation's end or pause before the main thread has begun it.
        self._signalling, self._paused = threading.Lock(), 0
        self._signals = ProgramSignals(client, call_function.__code__)
        self._gpu = ProgramGpu(client, lambda: call.step if (call := self._call) else None)
        client.on_signal, client.heartbeat_fields = self._on_signal, self._beat
        # A program's first send or receive connects its two ranks, and may rightly wait long for the other one.
        nccl.set_environment(group_timeout(self._config).total_seconds(), for_program=True)
        take_over_torch()
        self._context = JobContext()
        self._job = Job(client, self._context)
        with refusing_early_reads():
            self._train = pickle.loads(self._config.function)
        # So that the garbage collection after each call does not go through everything that is imported.
        gc.collect()
        gc.freeze()

    def run(self) -> Any:
        client, fault = self._client, ""
        order: object = None
        while True:
            if not isinstance(order, Form):
                unsaved = self._unsaved.step if self._unsaved else None
                client.send(messages.Ready(fault=fault, unsaved=unsaved, gpu=self._job.device.index or 0))
            while not isinstance(order, Form):
                order = client.receive()
            call = self._begin(order)
            if order.purpose == messages.SAVE_ONLY:
                order, fault = None, self._persist_snapshot(call)
            else:
                returned, fault = self._attempt(call)
                order = self._await_order(call) if returned else None
                if isinstance(order, Leave):
                    return returned[0]
                del returned
            self._finish(call)

    def _begin(self, form: Form) -> ProgramCall:
        call = ProgramCall(self._client, self._signals, self._gpu, form)
        call.unsaved = self._unsaved
        hooks.registry.launcher, self._signals.should_interrupt = call, call.should_interrupt
        hooks.registry.fencing_token = FencingToken(self._config.job, form.generation)
        self._client.enter(messages.SETUP)
        with self._signalling:
            self._call = call
            if self._client.revoked >= form.generation:
                call.revoke()
            elif self._paused == form.generation:
                call.pause()
        return call

    def _attempt(self, call: ProgramCall) -> tuple[list[Any], str]:
        """Call the program. Returns a list with its value if it finished, and what broke its group, if anything."""
        try:
            call.groups.make_default()
            self._context.rank_and_size = call.groups.rank, call.groups.size
            seed_generators(self._config.seed + call.groups.rank)
            value = call_function(self._train, self._job)
            self._signals.forward_preemptions()
            if self._signals.program_was_signalled:
                raise Abort("the program ended after a preemption notice")
            call.confirm_finished()
            call.close_engines(None)
            call.check_finite()
            return [value], ""
        except BaseException as error:
            self._signals.forward_preemptions()
            cause_elsewhere = self._outside_cause(error, call)
            if cause_elsewhere is None:
                self._client.report(failure_of(error, call.resumed if call.step is None else call.step))
            paused = call.was_paused()
            if not paused:
                # This rank's abort may hand garbage to the others, so they are told before it.
                if cause_elsewhere and call.aborts_with_garbage:
                    self._client.send(messages.Broken(call.generation, cause_elsewhere))
                call.revoke()
            call.close_engines(error)
            return [], "" if paused or cause_elsewhere is None else cause_elsewhere
        finally:
            flush_output()

    def _outside_cause(self, error: BaseException, call: ProgramCall) -> str | None:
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

    def _await_order(self, call: ProgramCall) -> object:
        """Report the return, and wait. The groups stay whole, since others may be in their last collective."""
        self._client.send(messages.Returned(call.generation))
        try:
            while not isinstance(order := self._client.receive(call.generation), Form | Leave):
                pass
        except Abort:
            return None
        return order

    def _persist_snapshot(self, call: ProgramCall) -> str:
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
                    call.committed(report)
        except (Abort, WaypostError, dist.DistError) as error:
            if (cause_elsewhere := self._outside_cause(error, call)) is not None:
                return cause_elsewhere
            if unsaved is not None and knowing[0] == groups.rank:
                self._client.send(messages.Saved(unsaved.step, error=str(error)))
        finally:
            call.close_engines(None)
        return ""

    def _finish(self, call: ProgramCall) -> None:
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

    def _on_signal(self, message: Revoke | Pause) -> None:
        with self._signalling:
            if isinstance(message, Pause):
                self._paused = message.generation
            if (call := self._call) is not None and call.generation == message.generation:
                if isinstance(message, Pause):
                    call.pause()
                else:
                    call.revoke()

    def _beat(self) -> dict[str, Any]:
        self._signals.forward_preemptions()
        if (call := self._call) is None:
            return self._gpu.beat({}, waits_for_peers=False)
        call.note_evaluation()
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
