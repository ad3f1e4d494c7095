"""Restart mode's worker, which calls the program once for each generation."""

from typing import Any

from waypost.checkpoint import hooks
from waypost.elastic.job import Job, JobContext, call_function
from waypost.elastic.orphans.holder import Holder
from waypost.elastic.orphans.trainer import Trainer
from waypost.elastic.protocol import messages
from waypost.elastic.protocol.messages import Form, Leave, Pause, Revoke
from waypost.elastic.restart.base_runner import Runner
from waypost.elastic.restart.call import ProgramCall
from waypost.elastic.restart.orphaned import ProgramHolder, SnapshotHolder
from waypost.elastic.worker.controller_client import Abort, ControllerClient, failure_of, flush_output
from waypost.elastic.worker.step import seed_generators
from waypost.universal_format.log_records import FencingToken


class RestartRunner(Runner[ProgramCall]):
    def __init__(self, client: ControllerClient) -> None:
        self._paused = 0  # the newest generation that is to pause
        super().__init__(client)
        self._context = JobContext()
        self._job = Job(client, self._context)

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

    def orphaned(self, trainer: Trainer) -> Holder | None:
        newest = self._unsaved if (call := self._call) is None else call.newest()
        if newest is None or not isinstance(form := self._client.last_order, Form):
            return None
        if call is not None and form.purpose != messages.SAVE_ONLY:
            return ProgramHolder(self._client, trainer, newest, call)
        self._client.revoke_generation()
        return SnapshotHolder(self._client, trainer, newest, form.position.size)

    def _begin(self, form: Form) -> ProgramCall:
        call = ProgramCall(self._client, self._signals, self._gpu, form)
        hooks.registry.fencing_token = FencingToken(self._config.job, form.generation)
        with self._signalling:
            self._make_current(call)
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

    def _await_order(self, call: ProgramCall) -> object:
        """Report the return, and wait. The groups stay whole, since others may be in their last collective."""
        self._client.send(messages.Returned(call.generation))
        try:
            while not isinstance(order := self._client.receive(call.generation), Form | Leave):
                pass
        except Abort:
            return None
        return order

    def _on_signal(self, message: messages.Signal) -> None:
        with self._signalling:
            if isinstance(message, Pause):
                self._paused = message.generation
            if (call := self._call) and isinstance(message, Revoke | Pause) and call.generation == message.generation:
                if isinstance(message, Pause):
                    call.pause()
                else:
                    call.revoke()
