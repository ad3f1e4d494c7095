"""The driver's answers to `waypost status`, `scale`, `drain`, `undrain`, `save`, `stop` and `report`."""

import threading
import zlib
from collections.abc import Callable, Collection, Iterable
from functools import partial
from itertools import count
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

from waypost.elastic.controller import events
from waypost.elastic.controller.machine import Controller
from waypost.elastic.controller.saving import MAX_REQUESTS
from waypost.elastic.driver import arguments
from waypost.elastic.driver.event_log import finite
from waypost.elastic.driver.servers import Asked
from waypost.elastic.protocol.config import RESTART
from waypost.elastic.protocol.messages import Hello
from waypost.elastic.protocol.questions import (
    Answer,
    AskDrain,
    AskEvents,
    AskSave,
    AskScale,
    AskStatus,
    AskStop,
    AskUndrain,
)
from waypost.errors import UsageError, some_of
from waypost.runtime.deadlines import start_daemon

_MAX_NODES = 4096
_EVENT_BYTES = 16 << 20
_LAST_ANSWER_SECONDS = 5.0


class _Waiting(NamedTuple):
    """A `save` or `stop` that is yet to be answered."""

    asked: Asked
    until: float
    step: int


class Commands:
    """Close it last of all, so that whoever has stopped the job may start it again at once."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._waiting: dict[int, _Waiting] = {}
        self._numbers = count()
        self._end = events.End(error="the driver was interrupted")
        # A worker of each node that the job has been on, oldest first, and which of those Ray is taking away.
        self._nodes: dict[str, Hello] = {}
        self._drained_by_ray: set[str] = set()

    def control(self, controller: Controller, bad_steps: Callable[[], dict[str, Any]]) -> None:
        """Call it before `take`."""
        self._controller, self._state, self._bad_steps = controller, controller.state, bad_steps

    def take(self, questions: Iterable[Asked], batch: list[events.Event], log: Path) -> None:
        """Answer what can be answered now, and add what the questions order to the controller's next `batch`."""
        for event in batch:
            if isinstance(event, events.Heard) and isinstance(event.message, Hello):
                self._remember(event.message)
            elif isinstance(event, events.Draining) and event.node in self._nodes:
                self._drained_by_ray.add(event.node)
        for asked in questions:
            try:
                self._take(asked, batch, log)
            except UsageError as error:
                _reply(asked, Answer(error=str(error)))
        for number in [number for number, waiting in self._waiting.items() if monotonic() > waiting.until]:
            asked = self._waiting.pop(number).asked
            what = "stopping" if isinstance(asked.question, AskStop) else "to save as soon as it can"
            _reply(asked, self._failure(f"the time is up, and the job is still {what}"))

    def observe(self, action: events.Action) -> None:
        if isinstance(action, events.End):
            self._end = action
        elif isinstance(action, events.SaveAnswered) and (waiting := self._waiting.pop(action.request, None)):
            _reply(waiting.asked, self._failure(action.error) if action.error else self._saved())

    def close(self) -> None:
        until = monotonic() + _LAST_ANSWER_SECONDS
        for thread in [_reply(waiting.asked, self._last_answer(waiting)) for waiting in self._waiting.values()]:
            thread.join(max(until - monotonic(), 0))

    def _take(self, asked: Asked, batch: list[events.Event], log: Path) -> None:
        match question := asked.question:
            case AskStatus():
                report = {"event_log": str(log), **self._controller.status(), "bad_steps": self._bad_steps()}
            case AskScale():
                report = self._scale(question, batch)
            case AskDrain(name):
                report = self._drain(name, batch)
            case AskUndrain(name):
                report = self._undrain(name, batch)
            case AskEvents(offset):
                start_daemon("waypost-answer", partial(_send_events, asked, log, offset))
                return
            case AskSave() | AskStop():
                batch.append(self._wait(asked, question))
                return
        _reply(asked, Answer(finite({"job": self._name, **report})))

    def _scale(self, question: AskScale, batch: list[events.Event]) -> dict[str, Any]:
        state = self._state
        least, most = state.least if question.least is None else question.least, question.most
        if question.least is None and most < least:
            raise UsageError(f"the job's minimum is {least}; lower it too, as in {most}:{most}")
        arguments.check_whole_replicas(*arguments.bounds_of((least, most)), state.policy.replica_size)
        if not state.policy.size_for(most, least, most):
            sizes = some_of(state.policy.sizes)
            raise UsageError(f"the job's valid sizes are {sizes}, and none is from {least} to {most}")
        batch.append(events.Scale(least, most))
        return {"min_workers": least, "max_workers": most}

    def _drain(self, name: str, batch: list[events.Event]) -> dict[str, Any]:
        # A host that has been started again is a new node, so those that have workers go first.
        present = self._state.by_node
        node = self._node_named(name, present if self._matching(name, present) else self._nodes, "nodes")
        batch.append(events.Draining(node))
        return {"node": node, "workers": [worker.number for worker in present.get(node, ())]}

    def _undrain(self, name: str, batch: list[events.Event]) -> dict[str, Any]:
        barred = {*self._state.draining, *self._controller.status()["excluded"]}
        if not barred:
            raise UsageError("the job has no node that is drained or kept out")
        ours = barred - self._drained_by_ray
        node = self._node_named(name, ours if self._matching(name, ours) else barred, "drained nodes")
        if node in self._drained_by_ray:
            raise UsageError(f"it is Ray that drains node {node[:12]}, which is about to go")
        batch.append(events.Undrain(node))
        return {"node": node}

    def _wait(self, asked: Asked, question: AskSave | AskStop) -> events.Event:
        policy, is_save = self._state.policy, isinstance(question, AskSave)
        if is_save and not policy.has_root and policy.mode != RESTART:
            raise UsageError("the job has no root to save to, since it was started without checkpoint=")
        if len(self._waiting) >= MAX_REQUESTS:
            raise UsageError(f"{MAX_REQUESTS} commands are waiting for the job already")
        self._waiting[number := next(self._numbers)] = _Waiting(asked, monotonic() + question.seconds, self._state.step)
        return events.SaveRequested(number) if is_save else events.Stop("`waypost stop`")

    def _last_answer(self, waiting: _Waiting) -> Answer:
        state, end = self._state, self._end
        if isinstance(waiting.asked.question, AskSave):
            is_saved = state.durable is not None and state.durable >= waiting.step
            return self._saved() if is_saved else self._failure(f"the job has ended first ({end.error or 'finished'})")
        if end.error and not end.stopped:
            return self._failure(f"the job has failed while it stopped ({end.error})")
        if state.policy.has_root and state.unsaved_steps:
            return self._failure("the job has stopped without its last steps")
        return Answer(self._steps() | {"outcome": "stopped" if end.stopped else "finished"})

    def _saved(self) -> Answer:
        is_finite = self._state.durable != self._state.non_finite_step
        return Answer(self._steps()) if is_finite else self._failure("the training has diverged")

    def _steps(self) -> dict[str, Any]:
        return {"job": self._name, "step": self._state.step, "durable_step": self._state.durable}

    def _failure(self, why: str) -> Answer:
        return Answer(error=f"{why}; it is at step {self._state.step}, and {self._state.saved_text}", is_failure=True)

    def _remember(self, hello: Hello) -> None:
        self._nodes.pop(hello.node, None)
        self._nodes[hello.node] = hello
        if len(self._nodes) > _MAX_NODES:
            oldest = next((node for node in self._nodes if node not in self._state.by_node), hello.node)
            del self._nodes[oldest]
            self._drained_by_ray.discard(oldest)

    def _matching(self, name: str, nodes: Collection[str]) -> list[str]:
        def is_named(node: str) -> bool:
            hello = self._nodes.get(node)
            return (len(name) >= 4 and node.startswith(name)) or (
                hello is not None and name in (hello.host, hello.address)
            )

        return [name] if name in nodes else [node for node in nodes if is_named(node)]

    def _node_named(self, name: str, nodes: Collection[str], kind: str) -> str:
        if len(found := self._matching(name, nodes)) != 1:
            ids = some_of(sorted(node[:12] for node in found or nodes))
            raise UsageError(
                f"{name!r} names {'several' if found else 'none'} of the job's {kind}; their ids are {ids}"
            )
        return found[0]


def _reply(asked: Asked, answer: Answer) -> threading.Thread:
    return start_daemon("waypost-answer", asked.answer, answer)


def _send_events(asked: Asked, log: Path, offset: int) -> None:
    try:
        if not log.is_file():  # reading a pipe would take the events from its reader
            raise OSError(0, "it is no regular file")
        with open(log, "rb") as file:
            file.seek(offset)
            data = file.read(_EVENT_BYTES)
        following = offset + len(data) if len(data) == _EVENT_BYTES else None
        answer = Answer({"compressed": zlib.compress(data, 1), "next": following})
    except OSError as error:
        answer = Answer(error=f"the driver cannot read {log}: {error.strerror}", is_failure=True)
    asked.answer(answer)
