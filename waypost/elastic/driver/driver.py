"""`run`, and the loop that carries events to the controller and its actions to the world."""

import os
import secrets
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from types import FrameType
from typing import Any

from msgspec.structs import replace

from waypost.elastic.controller.briefing import Relay, briefings
from waypost.elastic.controller.events import (
    Action,
    Draining,
    End,
    Event,
    Heard,
    Kill,
    Launch,
    Log,
    Scale,
    Send,
    SetAside,
    Stop,
)
from waypost.elastic.controller.machine import TICK_SECONDS, Controller
from waypost.elastic.driver import arguments, ray_adapter, registry
from waypost.elastic.driver.control_server import ControlServer
from waypost.elastic.driver.event_log import EventLog, finite, logged_root
from waypost.elastic.driver.metrics import Metrics, endpoint
from waypost.elastic.driver.ownership import OwnershipMonitor
from waypost.elastic.driver.stores import Stores
from waypost.elastic.protocol.assignment import Assignment
from waypost.elastic.protocol.messages import (
    Answer,
    AskDrain,
    AskScale,
    Commit,
    Form,
    Hello,
    Leave,
    Ping,
    Question,
    Revoke,
    Share,
)
from waypost.elastic.protocol.policy import LOOP, RESTART, Policy
from waypost.errors import JobError, JobStoppedError, UsageError, some_of
from waypost.recovery import Policy as Recovery
from waypost.universal_format.storage import LocalStorage, Url, location_of, open_storage, redirect

_PING_SECONDS = 1.0
# A longer gap means that the driver itself stood still, which is no reason to give up on its workers.
_MAX_GAP_SECONDS = 1.0
_VALUE_SECONDS = 600.0


@dataclass(frozen=True)
class Result:
    # What the function returned on the lowest rank that got to its end.
    value: Any
    events: list[dict[str, Any]]
    step: int
    event_log: Path


def run(
    train: Callable[..., Any],
    *,
    workers: int | tuple[int, int] | str = 1,
    spares: int = 0,
    mode: str = LOOP,
    sizes: arguments.Sizes = None,
    checkpoint: Url | None = None,
    save_every: int | None = None,
    checkpoint_options: Mapping[str, Any] | None = None,
    recovery: str | Sequence[str] | None = None,
    max_rollback: int | None = None,
    snapshot_every: int | None = Policy.snapshot_every,
    deterministic: bool = False,
    seed: int = 0,
    cpus: float = 1,
    gpus: float = 0,
    resources: Mapping[str, float] | None = None,
    placement: str | None = None,
    address: str | None = None,
    name: str | None = None,
    events: Url | None = None,
    compare_every: int | None = Policy.compare_every,
    balance: bool = Policy.balance,
    max_failures: int = Policy.max_failures,
    heartbeat_timeout: float = Policy.heartbeat_timeout,
    hang_timeout: float = Policy.hang_timeout,
    idle_timeout: float = Policy.idle_timeout,
    wait_timeout: float = Policy.wait_timeout,
    unblock_timeout: float = Policy.unblock_timeout,
) -> Result:
    """Run `train(job)` on every worker until it returns, through any losses and gains. docs/elastic.md has more."""
    if redirect.active:
        raise UsageError("waypost drill cannot follow an elastic job, whose workers would write to the real root")
    if not callable(train):
        raise UsageError(f"train must be a function that takes the job, not {train!r}")
    if type(seed) is not int or not 0 <= seed < 1 << 53:
        raise UsageError(f"seed must be a whole number from 0 to 2**53, not {seed!r}")
    if mode == RESTART and deterministic:
        raise UsageError("deterministic= is for mode='loop'; in restart mode the program reduces its own gradients")
    timeouts = {
        "heartbeat_timeout": heartbeat_timeout,
        "hang_timeout": hang_timeout,
        "idle_timeout": idle_timeout,
        "wait_timeout": wait_timeout,
        "unblock_timeout": unblock_timeout,
    }
    choices: dict[str, Any] = {
        "spares": spares,
        "save_every": save_every,
        "compare_every": compare_every,
        "balance": bool(balance),
    }
    choices |= {"recovery": Recovery(recovery, max_rollback), "snapshot_every": snapshot_every}
    choices |= {"program_saves": checkpoint is not None and mode == RESTART, "packs": arguments.packs(placement, gpus)}
    saves = checkpoint is not None and mode == LOOP
    policy = arguments.policy_of(workers, sizes, mode, timeouts, saves=saves, max_failures=max_failures, **choices)
    needs, options = arguments.resources_of(cpus, gpus, resources), arguments.checkpoint_options_of(checkpoint_options)
    if checkpoint_options and mode == RESTART:
        raise UsageError("checkpoint_options is for mode='loop'; in restart mode give them to the Checkpointer")
    if checkpoint_options and checkpoint is None:
        raise UsageError("checkpoint_options needs checkpoint=, the root to save to")
    root, name = _root_of(checkpoint, options), registry.checked_name(name)
    address, log_path = arguments.address_of(address), arguments.log_path_of(events)
    function, secret = ray_adapter.pickled(train), secrets.token_bytes(32)
    with ExitStack() as stack:
        folder = stack.enter_context(registry.claimed(name))
        log = stack.enter_context(closing(EventLog(log_path or folder / registry.EVENTS_FILE)))
        local = stack.enter_context(ray_adapter.connected(address, needs))
        log.listener = stack.enter_context(closing(Metrics())).add
        here = ray_adapter.node_address()
        hub = stack.enter_context(closing(ControlServer(here, secret)))
        stores = stack.enter_context(closing(Stores(here)))
        # A loop's gloo group meets by way of the hub.
        if mode == RESTART or gpus >= 1:
            stores.open()
        paths = [os.path.abspath(path) for path in sys.path]
        program = policy, function, hub.address, secret, paths
        job = Assignment(*program, cpus, gpus, seed, deterministic, root, options, "cuda:0" if gpus else "cpu")
        actors = stack.enter_context(closing(ray_adapter.Actors(job, needs, local, hub.post)))
        stack.enter_context(registry.announced(folder, hub.address, secret))
        started = {"job": name, "mode": mode, "least": policy.least, "most": policy.most, "spares": spares}
        started |= {"root": logged_root(root), "deterministic": deterministic, "pid": os.getpid()}
        log.write("started", started | {"metrics_url": endpoint()})
        tenancy = stack.enter_context(closing(OwnershipMonitor(job, hub.post)))
        return _Driver(name, policy, hub, stores, actors, log, tenancy).run()


def _root_of(checkpoint: Url | None, options: Mapping[str, Any]) -> str | None:
    if checkpoint is None:
        return None
    storage = open_storage(checkpoint, options.get("storage_options"))
    return storage.url if isinstance(storage, LocalStorage) else location_of(checkpoint)


class _Driver:
    def __init__(
        self,
        name: str,
        policy: Policy,
        hub: ControlServer,
        stores: Stores,
        actors: ray_adapter.Actors,
        log: EventLog,
        tenancy: OwnershipMonitor,
    ) -> None:
        self._name, self._hub, self._stores, self._actors, self._log = name, hub, stores, actors, log
        self._controller, self._tenancy = Controller(policy, 0.0), tenancy
        self._launched: dict[int, Hello | None] = {}
        self._relay: Relay | None = None

    def run(self) -> Result:
        try:
            with _stop_signals(self._hub):
                end = self._loop()
                value = None if end.error else self._value_of(end)
        except KeyboardInterrupt:
            if not (ledger := self._controller.ledger).ended:
                outcome = {"outcome": "stopped", "error": "stopped at once", "durable": ledger.durable}
                self._log.write("ended", {"step": ledger.step, **outcome})
            raise
        finally:
            for worker in list(self._launched):
                self._kill(worker)
        events = self._log.events()
        if end.error:
            details = f"\n\n{end.traceback.rstrip()}" if end.traceback else ""
            error = (JobStoppedError if end.stopped else JobError)(f"{end.error} (see {self._log.path}){details}")
            error.events = events
            raise error
        return Result(value, events, self._controller.ledger.step, self._log.path)

    def _loop(self) -> End:
        now, looked, pinged = 0.0, monotonic(), 0.0
        events: list[Event] = []
        while True:
            for action in self._controller.handle(events, now):
                if isinstance(action, End):
                    return action
                self._do(action)
            if now - pinged >= _PING_SECONDS:
                pinged = now
                self._hub.send(self._hub.workers, Ping())
            events, questions = self._hub.poll(TICK_SECONDS / 2)
            now, looked = now + min(monotonic() - looked, _MAX_GAP_SECONDS), monotonic()
            for event in events:
                if isinstance(event, Heard) and isinstance(event.message, Hello):
                    self._welcome(event.message)
                elif isinstance(event, Heard) and isinstance(event.message, Share):
                    self._pass_on(event.message)
            for asked in questions:
                try:
                    asked.answer(Answer(finite(self._answer(asked.question, events))))
                except UsageError as error:
                    asked.answer(Answer(error=str(error)))

    def _welcome(self, hello: Hello) -> None:
        if hello.worker in self._launched:
            self._launched[hello.worker] = hello
        else:
            self._hub.drop(hello.worker)

    def _pass_on(self, share: Share) -> None:
        if self._relay is not None:
            for news in self._relay.pass_on(share):
                self._hub.send(self._relay.members, news)

    def _do(self, action: Action) -> None:
        match action:
            case Send(_, Form() as form):
                # A pipeline's stages agree on their saves there.
                if form.plan is not None and self._controller.ledger.policy.saves:
                    self._stores.open()
                self._relay = Relay(form)
                for worker, part in briefings(replace(form, port=self._stores.advance())):
                    self._hub.send([worker], part)
            case Send(workers, message):
                if isinstance(message, Commit):
                    self._tenancy.begin()
                self._hub.send(workers, message)
                if isinstance(message, Revoke):
                    # So a share reaches every member before this does, or none.
                    self._relay = None
                    self._stores.revoke()
            case Launch(worker, avoid):
                self._launched[worker] = None
                self._actors.launch(worker, avoid)
            case Kill(worker):
                self._kill(worker)
            case SetAside(worker):
                self._actors.set_aside(worker)
            case Log(kind, fields, warning):
                self._log.write(kind, fields, warning)

    def _kill(self, worker: int) -> None:
        self._hub.drop(worker)
        del self._launched[worker]
        self._actors.kill(worker)

    def _answer(self, question: Question, events: list[Event]) -> dict[str, Any]:
        ledger = self._controller.ledger
        if isinstance(question, AskScale):
            if question.least is None and question.most < ledger.least:
                raise UsageError(
                    f"the job's minimum is {ledger.least}; lower it too, as in {question.most}:{question.most}"
                )
            least, most = arguments.bounds_of(
                (ledger.least if question.least is None else question.least, question.most)
            )
            if not ledger.policy.size_for(most, least, most):
                raise UsageError(
                    f"the job's valid sizes are {some_of(ledger.policy.sizes)}, and none is from {least} to {most}"
                )
            events.append(Scale(least, most))
            return {"job": self._name, "min_workers": least, "max_workers": most}
        if isinstance(question, AskDrain):
            node = self._node_named(question.node)
            events.append(Draining(node))
            leaving = [number for number, worker in ledger.workers.items() if worker.node == node]
            return {"job": self._name, "node": node, "workers": leaving}
        return {"job": self._name, "event_log": str(self._log.path), **self._controller.status()}

    def _node_named(self, name: str) -> str:
        known = [hello for hello in self._launched.values() if hello]
        nodes = {h.node for h in known if name in (h.host, h.address) or (len(name) >= 4 and h.node.startswith(name))}
        if len(nodes) != 1:
            ids = some_of(sorted(node[:12] for node in nodes or {hello.node for hello in known}))
            raise UsageError(f"{name!r} names {'several' if nodes else 'none'} of the job's nodes; their ids are {ids}")
        return nodes.pop()

    def _value_of(self, end: End) -> Any:
        failure: Exception | None = None
        for worker in end.finishers:
            self._hub.send([worker], Leave())
            try:
                return self._actors.value_of(worker, _VALUE_SECONDS)
            except Exception as error:
                failure = failure or error
        problem = JobError(f"the training finished, but its value could not be fetched ({failure}); return plain data")
        problem.events = self._log.events()
        raise problem from failure


@contextmanager
def _stop_signals(hub: ControlServer) -> Iterator[None]:
    """The first SIGINT or SIGTERM stops the job at a saved step, and the second at once."""
    caught: list[int] = []

    def stop(number: int, _: FrameType | None) -> None:
        caught.append(number)
        if len(caught) > 1:
            raise KeyboardInterrupt
        hub.post(Stop(signal.Signals(number).name))

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    earlier = {number: signal.signal(number, stop) for number in numbers}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            with suppress(TypeError):  # one that was not set from Python
                signal.signal(number, handler)
