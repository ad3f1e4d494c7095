"""Restart mode: a torch.distributed program of the user's own, called again in this process for each generation.

`restart_call` follows one call, `restart_groups` has its process groups, and `restart_signals` interrupts it.
`restart_globals` sees to ranks that are kept beyond a call, and `restart_device` watches the GPU.
"""

import gc
import re
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from waypost.checkpoint import hooks
from waypost.checkpoint.device import nccl
from waypost.checkpoint.engine import Engine, Role
from waypost.elastic.job import Job
from waypost.elastic.protocol.assignment import Assignment
from waypost.elastic.protocol.messages import (
    PATIENT,
    SECURE,
    SETUP,
    Broken,
    Form,
    Leave,
    Pause,
    Ready,
    Returned,
    Revoke,
    Saved,
)
from waypost.elastic.restart.call import Call, Unsaved
from waypost.elastic.restart.device import ProgramGpu
from waypost.elastic.restart.groups import take_over_torch
from waypost.elastic.restart.rank_globals import forget_ranks, refusing_early_reads
from waypost.elastic.restart.signals import Signals
from waypost.elastic.worker.batches import seed_generators
from waypost.elastic.worker.controller_client import Abort, ControllerClient
from waypost.elastic.worker.group import patience_of
from waypost.elastic.worker_main import _flush, failure_of, load_function
from waypost.errors import PeerError, WaypostError
from waypost.universal_format.fencing import FencingToken

# gloo raises plain RuntimeErrors, as it does for a call with wrong arguments.
_BROKEN_GLOO = re.compile(r"gloo/transport/|Connection (closed|reset) by peer|pair closure|connectFullMesh")


def run_program(assignment: Assignment, client: ControllerClient) -> Any:
    return _Runner(assignment, client).run()


def _enter_program(train: Callable[[Job], Any], job: Job) -> Any:
    """Only what this calls may be interrupted."""
    try:
        return train(job)
    except SystemExit as leaving:
        if leaving.code:
            raise
        return None


class _Runner:
    def __init__(self, assignment: Assignment, client: ControllerClient) -> None:
        self._assignment, self._client = assignment, client
        self._call: Call | None = None
        self._unsaved: Unsaved | None = None
        # The link's thread may hear of a generation's end before this one has begun it.
        self._signalling, self._paused = threading.Lock(), 0
        self._signals = Signals(client, _enter_program.__code__)
        self._gpu = ProgramGpu(assignment, client, lambda: call.step if (call := self._call) else None)
        client.on_signal, client.extra_beat = self._on_signal, self._beat
        # A program's first send or receive connects its two ranks, and may rightly wait long for the other one.
        nccl.set_environment(patience_of(assignment).total_seconds(), for_program=True)
        take_over_torch()
        self._job = Job(assignment, client)
        with refusing_early_reads():
            self._train = load_function(assignment)
        # Spares the collection after each call from going through all that is imported.
        gc.collect()
        gc.freeze()

    def run(self) -> Any:
        client, fault = self._client, ""
        order: object = None
        while True:
            if not isinstance(order, Form):
                unsaved = self._unsaved.step if self._unsaved else None
                client.send(Ready(fault=fault, unsaved=unsaved, gpu=self._job.device.index or 0))
            while not isinstance(order, Form):
                order = client.receive()
            call = self._begin(order)
            if order.purpose == SECURE:
                order, fault = None, self._secure(call)
            else:
                returned, fault = self._attempt(call)
                order = self._await_word(call) if returned else None
                if isinstance(order, Leave):
                    return returned[0]
                del returned
            self._finish(call)

    def _begin(self, form: Form) -> Call:
        call = Call(self._assignment, self._client, self._signals, self._gpu, form, self._unsaved)
        hooks.registry.launcher, self._signals.is_due = call, call.is_due
        hooks.registry.fencing_token = FencingToken(self._assignment.job, form.generation)
        self._client.enter(SETUP)
        with self._signalling:
            self._call = call
            if self._client.revoked >= form.generation:
                call.revoke()
            elif self._paused == form.generation:
                call.pause()
        return call

    def _attempt(self, call: Call) -> tuple[list[Any], str]:
        """What the program returned, in a list, if it finished; and what broke its group, if something did."""
        try:
            call.groups.make_default()
            self._job._place = call.groups.rank, call.groups.size
            seed_generators(self._assignment.seed + call.groups.rank)
            value = _enter_program(self._train, self._job)
            self._signals.pass_on_notices()
            if self._signals.diverted:
                raise Abort("the program ended after a preemption notice")
            call.confirm_finished()
            call.come_out(None)
            call.check_finite()
            return [value], ""
        except BaseException as error:
            self._signals.pass_on_notices()
            symptom = self._symptom_in(error, call)
            if symptom is None:
                _flush()
                self._client.send(failure_of(error, call.resumed if call.step is None else call.step))
            paused = call.was_paused()
            if not paused:
                # This rank's abort may hand garbage to the others, so they are told before it.
                if symptom and call.aborts_with_garbage:
                    self._client.send(Broken(call.generation, symptom))
                call.revoke()
            call.come_out(error)
            return [], "" if paused or symptom is None else symptom
        finally:
            _flush()

    def _symptom_in(self, error: BaseException, call: Call) -> str | None:
        """What shows that the fault lies elsewhere. None if it is this rank's own."""
        # An abort makes NCCL's calls raise, and the garbage that it leaves can fail any check of the program's.
        if call.aborts_with_garbage and call.over.is_set():
            return failure_of(error, None).summary[:300]
        for cause in _chain(error):
            broken = isinstance(cause, RuntimeError) and _BROKEN_GLOO.search(str(cause))
            cut_short = isinstance(cause, WaypostError) and call.disbanded.is_set()
            stopped = isinstance(cause, SystemExit) and self._signals.diverted
            if broken or cut_short or stopped or isinstance(cause, Abort | PeerError | dist.DistError):
                return failure_of(cause, None).summary[:300]
        return None

    def _await_word(self, call: Call) -> object:
        """The groups stay whole meanwhile, since other ranks may still be in their last collective."""
        self._client.send(Returned(call.generation))
        try:
            while not isinstance(order := self._client.receive(call.generation), Form | Leave):
                pass
        except Abort:
            return None
        return order

    def _secure(self, call: Call) -> str:
        """Those members that know of a snapshot which the root lacks commit the newest that they can complete."""
        groups, unsaved = call.groups, call.unsaved
        self._client.enter(PATIENT)
        try:
            store, keys = groups.connect(), [f"waypost/knows/{rank}" for rank in range(groups.size)]
            groups.abandonable(lambda: store.set(keys[groups.rank], "yes" if unsaved else "no"))
            knowing = [
                rank for rank, word in enumerate(groups.abandonable(lambda: store.multi_get(keys))) if word == b"yes"
            ]
            if unsaved is not None:
                group = dist.ProcessGroup(store, knowing.index(groups.rank), len(knowing))
                with Engine(unsaved.url, {"step": 0}, replace(unsaved.options, group=group), Role.SAVING) as engine:
                    report = engine.persist_snapshot()
                call.unsaved = None
                if report is not None and group.rank() == 0:
                    call.committed(report)
        except (Abort, WaypostError, dist.DistError) as error:
            if (symptom := self._symptom_in(error, call)) is not None:
                return symptom
            if unsaved is not None and knowing[0] == groups.rank:
                self._client.send(Saved(unsaved.step, error=str(error)))
        finally:
            call.come_out(None)
        return ""

    def _finish(self, call: Call) -> None:
        with self._signalling:
            self._call = hooks.registry.launcher = None
        self._unsaved = call.unsaved
        self._signals.install()
        torch.set_grad_enabled(True)
        forget_ranks()
        # The program's clean-up may wait for the GPU, and the next communicator needs the memory that it frees.
        call.groups.abort_nccl()
        if not self._gpu.drain():
            self._await_end()
        call.groups.discard()
        if not self._gpu.drain():
            self._await_end()
        self._client.enter(SETUP)

    def _await_end(self) -> NoReturn:
        """Of this process, whose GPU has been reported."""
        while True:
            self._client.receive()

    def _on_signal(self, message: Revoke | Pause) -> None:
        with self._signalling:
            if isinstance(message, Pause):
                self._paused = message.generation
            if (call := self._call) is not None and call.generation == message.generation:
                (call.pause if isinstance(message, Pause) else call.revoke)()

    def _beat(self) -> dict[str, Any]:
        self._signals.pass_on_notices()
        if (call := self._call) is None:
            return self._gpu.beat({}, waits_for_peers=False)
        call.note_evaluation()
        beat = call.beat()
        return beat | self._gpu.beat(beat["collectives"], call.groups.waits_on_device)


def _chain(error: BaseException) -> Iterator[BaseException]:
    pending: list[BaseException | None] = [error]
    seen: set[int] = set()
    while pending:
        if (cause := pending.pop()) is not None and id(cause) not in seen:
            seen.add(id(cause))
            yield cause
            pending += [
                cause.__context__,
                cause.__cause__,
                *(cause.exceptions if isinstance(cause, BaseExceptionGroup) else ()),
            ]
