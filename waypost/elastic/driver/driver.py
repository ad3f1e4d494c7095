"""`run`, and the loop that carries events to the controller and its actions to the world."""

import os
import secrets
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from types import FrameType
from typing import Any

from msgspec.structs import replace

from waypost.elastic.controller import events
from waypost.elastic.controller.machine import TICK_SECONDS, Controller
from waypost.elastic.driver import arguments, cluster_registry, ray_adapter, registry, resuming, runtime_env
from waypost.elastic.driver.commands import Commands
from waypost.elastic.driver.event_log import EventLog
from waypost.elastic.driver.metrics import Metrics
from waypost.elastic.driver.ownership import OwnershipMonitor
from waypost.elastic.driver.servers import ControlServer, RendezvousStores
from waypost.elastic.driver.stored_log import StoredLog
from waypost.elastic.protocol import messages
from waypost.elastic.protocol.config import LOOP, RESTART, JobPolicy, WorkerConfig
from waypost.elastic.protocol.messages import ShareRelay, split_form
from waypost.elastic.report.log_files import EVENTS_FILE, jobs_folder, logged_root
from waypost.errors import JobError, JobStoppedError, UsageError
from waypost.recovery import Policy as Recovery
from waypost.recovery.guard import Guard, checked_guard
from waypost.runtime.patching import environment
from waypost.runtime.ray_connection import check_outlasts_job
from waypost.universal_format.storage import LocalStorage, Url, location_of, open_storage, redirect

_PING_SECONDS = 1.0
# `ray job stop` signals every process of the command, and a wrapper such as `uv run` passes its own SIGTERM on too.
_ECHO_SECONDS = 3.0
# A longer gap means that the driver itself stood still, which is no reason to give up on its workers.
_MAX_GAP_SECONDS = 1.0
_VALUE_SECONDS = 600.0


@dataclass(frozen=True)
class Result:
    """What `run` returns for a job that has finished.

    Attributes:
        value: What the function returned on the lowest rank that got to its end.
        events: This run's entries of the event log, in order.
        step: How many steps are done.
        event_log: The path of the event log.

    Example:
        result = elastic.run(train, workers=2)
        lost = [event for event in result.events if event["event"] == "worker lost"]
    """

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
    replica_size: int | None = None,
    sizes: arguments.Sizes = None,
    checkpoint: Url | None = None,
    resume_step: int | str | None = None,
    save_every: int | None = None,
    checkpoint_options: Mapping[str, Any] | None = None,
    recovery: str | Sequence[str] | None = None,
    max_rollback: int | None = None,
    snapshot_every: int | None = JobPolicy.snapshot_every,
    deterministic: bool = False,
    guard: Guard | bool = True,
    seed: int = 0,
    cpus: float = 1,
    gpus: float = 0,
    resources: Mapping[str, float] | None = None,
    placement: str | None = None,
    address: str | None = None,
    working_dir: Url | None = None,
    env: Mapping[str, str] | None = None,
    name: str | None = None,
    events: Url | None = None,
    compare_every: int | None = JobPolicy.compare_every,
    balance: bool = JobPolicy.balance,
    max_failures: int = JobPolicy.max_failures,
    heartbeat_timeout: float = JobPolicy.heartbeat_timeout,
    hang_timeout: float = JobPolicy.hang_timeout,
    idle_timeout: float = JobPolicy.idle_timeout,
    wait_timeout: float = JobPolicy.wait_timeout,
    unblock_timeout: float = JobPolicy.unblock_timeout,
) -> Result:
    """Run `train(job)` on Ray workers until it returns, while workers are lost and gained. Times are in seconds.

    Args:
        train: The function that every worker calls with its `Job`.
        workers: How many workers train: a number, or the least and the most. Below the least, the job saves and waits.
        spares: Further workers that wait, warm, to replace lost ones.
        mode: "loop" for `job.steps` or a pipeline; "restart" for any torch.distributed program with a `Checkpointer`.
        replica_size: How many workers share each replica of a loop's model, sharded over `job.mesh`. `workers`,
            `spares` and `sizes` still count workers.
        sizes: The valid world sizes, or a function that accepts one. By default all are valid.
        checkpoint: The root to save to and resume from. In restart mode it is only passed on, as `job.checkpoint`.
        resume_step: Roll the root back to this step first. The same call again resumes the run that followed;
            "500:2" goes back to step 500 a second time.
        save_every: Steps between a loop's saves. By default they are 10 s or more apart, and take a tenth at most.
        checkpoint_options: For a loop's `Checkpointer`: its retention (`keep` is 3), `timeout`, `eager`,
            `storage_options` and `single_writer`.
        recovery: For a pipeline, the method or methods by which a lost stage may be recovered.
        max_rollback: For a pipeline, the most steps that an exact recovery may redo. None sets no limit.
        snapshot_every: Steps between the snapshots of a pipeline or of sharded replicas; None for none.
        deterministic: Sum a loop's gradients in a fixed order, so that its weights do not depend on the world size.
        guard: How a loop or a pipeline deals with bad steps: a `waypost.Guard`, or False to commit them all.
        seed: Seeds a loop's shuffle and random generators. In restart mode each rank gets `seed` plus its rank.
        cpus: The CPUs that each worker asks of Ray, which is also torch's number of threads.
        gpus: The GPUs that each worker asks of Ray. With 1 or more, the backend is NCCL.
        resources: The amounts of Ray's custom resources that each worker needs.
        placement: "pack" fills one node before the next, and is the default with `gpus` or `replica_size`; "spread"
            uses all in turn.
        address: The HOST:PORT of Ray's head, "auto" or "local". By default `$RAY_ADDRESS`, or else a local Ray.
        working_dir: A folder, or an archive's path or URL, that Ray copies to the nodes for the workers to run in.
        env: Environment variables for the workers.
        name: What `waypost status` and the other commands call the job. By default it is made from the time.
        events: A file to append the event log to, in place of the one in the job's folder.
        compare_every: Steps between comparisons of a loop's replicas; None for never.
        balance: Whether a straggler is relieved or swapped for a spare, and a loop goes on without a late worker.
        max_failures: How many errors and hangs may happen within an hour.
        heartbeat_timeout: How long a worker may be silent.
        hang_timeout: How long a worker may make no progress inside a step.
        idle_timeout: The same in set-up, in a worker's first step, and between steps.
        wait_timeout: How long to wait with fewer than the least number of workers.
        unblock_timeout: How long a worker may take to come out of a broken replica, or of restart mode's group.

    Returns:
        A `Result`, with the function's value and the job's events.

    Raises:
        UsageError: An argument is wrong, or does not suit the mode.
        JobError: The job gave up. The error has the job's `events`.
        JobStoppedError: The job was told to stop, as by SIGINT or SIGTERM.

    Example:
        result = elastic.run(train, workers=(2, 8), spares=1, checkpoint="s3://bucket/run")
        print(result.step, result.value)
    """
    if redirect.active:
        raise UsageError("waypost drill cannot follow an elastic job, whose workers would write to the real root")
    if not callable(train):
        raise UsageError(f"train must be a function that takes the job, not {train!r}")
    if type(seed) is not int or not 0 <= seed < 1 << 53:
        raise UsageError(f"seed must be a whole number from 0 to 2**53, not {seed!r}")
    if mode == RESTART and deterministic:
        raise UsageError("deterministic= is for mode='loop'; in restart mode the program reduces its own gradients")
    if mode == RESTART and isinstance(guard, Guard):
        raise UsageError("guard= is for mode='loop'; in restart mode give it to the program's ckpt.steps()")
    timeouts = {"heartbeat_timeout": heartbeat_timeout, "hang_timeout": hang_timeout, "idle_timeout": idle_timeout}
    timeouts |= {"wait_timeout": wait_timeout, "unblock_timeout": unblock_timeout}
    choices: dict[str, Any] = {"spares": spares, "max_failures": max_failures, "balance": bool(balance)}
    choices |= {"save_every": save_every, "compare_every": compare_every, "snapshot_every": snapshot_every}
    choices |= {"recovery": Recovery(recovery, max_rollback), "packs": arguments.packs(placement, gpus, replica_size)}
    choices |= {"replica_size": replica_size, "guard": checked_guard(guard, can_audit=True)}
    needs, options = arguments.resources_of(cpus, gpus, resources), arguments.checkpoint_options_of(checkpoint_options)
    choices |= {"owns_gpus": gpus >= 1}
    policy = arguments.policy_of(workers, sizes, mode, timeouts, has_root=checkpoint is not None, **choices)
    if checkpoint_options and mode == RESTART:
        raise UsageError("checkpoint_options is for mode='loop'; in restart mode give them to the Checkpointer")
    if checkpoint_options and checkpoint is None:
        raise UsageError("checkpoint_options needs checkpoint=, the root to save to")
    root, name = _root_of(checkpoint, options), registry.checked_name(name)
    address, log_path = arguments.address_of(address), arguments.log_path_of(events)
    function, secret = ray_adapter.pickled(train), secrets.token_bytes(32)
    env = runtime_env.checked_env(env)
    uploads = runtime_env.uploading(working_dir, [root, log_path, jobs_folder()])
    if address == "local" and root is not None and "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ:
        raise UsageError(
            "this is a Ray job, and `ray job stop` would kill a local Ray's workers before they could save; "
            "leave address= out, to use the cluster that the job was submitted to"
        )
    with ExitStack() as stack:
        commands = stack.enter_context(closing(Commands(name)))
        stack.enter_context(environment(runtime_env.store_variables(env)))
        rollback = stack.enter_context(closing(resuming.Rollback(resume_step, root, options)))
        policy = rollback.held_to(policy)
        folder = stack.enter_context(registry.claimed(name))
        log = stack.enter_context(closing(EventLog(log_path or folder / EVENTS_FILE, env)))
        local = stack.enter_context(ray_adapter.connected(address, needs, uploads, bool(env)))
        metrics = stack.enter_context(closing(Metrics()))
        log.listener = metrics.add
        here = ray_adapter.node_address()
        server = stack.enter_context(closing(ControlServer(here, secret)))
        stores = stack.enter_context(closing(RendezvousStores(here)))
        # A loop's gloo group needs no TCPStore, since it meets through the control server.
        if mode == RESTART or gpus >= 1:
            stores.open()
        if policy.sharded:
            stores.open_for_replica()
        paths = [os.path.abspath(path) for path in sys.path]
        program = policy, function, server.address, secret, paths
        device = "cuda:0" if gpus else "cpu"
        job = WorkerConfig(*program, cpus, gpus, seed, deterministic, root, options, device, env)
        actors = stack.enter_context(closing(ray_adapter.Actors(job, needs, local, server.post)))
        stack.enter_context(registry.announced(folder, server.address, secret))
        if not local:
            contact = registry.Contact(*server.address, secret)
            stack.enter_context(cluster_registry.announced(name, contact, logged_root(root), log.path))
        if root is not None:
            log.copy = stack.enter_context(closing(StoredLog(job))).add
        started = {"job": name, "mode": mode, "least": policy.least, "most": policy.most, "spares": spares}
        started |= {"root": logged_root(root), "deterministic": deterministic, "pid": os.getpid()}
        started |= {"replica_size": replica_size}
        log.write("started", started | {"metrics_url": ray_adapter.metrics_url()})
        if warning := rollback.carry_out(job):
            log.write("resuming", {"step": 0}, warning)
        ownership = stack.enter_context(closing(OwnershipMonitor(job, server.post)))
        commands.control(controller := Controller(policy, 0.0), metrics.bad_steps)
        return _Driver(commands, controller, server, stores, actors, log, ownership).run()


def _root_of(checkpoint: Url | None, options: Mapping[str, Any]) -> str | None:
    if checkpoint is None:
        return None
    storage = open_storage(checkpoint, options.get("storage_options"))
    check_outlasts_job(storage.url)
    return storage.url if isinstance(storage, LocalStorage) else location_of(checkpoint)


@dataclass
class _Driver:
    """The event loop of one job. It does all the I/O, so that the controller need do none."""

    commands: Commands
    controller: Controller
    server: ControlServer
    stores: RendezvousStores
    actors: ray_adapter.Actors
    log: EventLog
    ownership: OwnershipMonitor
    launched: dict[int, messages.Hello | None] = field(default_factory=dict)  # None until the worker connects
    relay: ShareRelay | None = None

    def run(self) -> Result:
        try:
            with _stop_signals(self.server):
                end = self._loop()
                value = None if end.error else self._value_of(end)
        except KeyboardInterrupt:
            if not (state := self.controller.state).ended:
                outcome = {"outcome": "stopped", "error": "stopped at once", "durable": state.durable}
                self.log.write("ended", {"step": state.step, **outcome})
            raise
        finally:
            for worker in list(self.launched):
                self._kill(worker)
        if end.error:
            details = f"\n\n{end.traceback.rstrip()}" if end.traceback else ""
            error = (JobStoppedError if end.stopped else JobError)(
                self.log.masked(f"{end.error} (see {self.log.path}){details}")
            )
            error.events = self.log.events()
            raise error
        return Result(value, self.log.events(), self.controller.state.step, self.log.path)

    def _loop(self) -> events.End:
        now, polled, pinged = 0.0, monotonic(), 0.0
        batch: list[events.Event] = []
        while True:
            for action in self.controller.handle(batch, now):
                self.commands.observe(action)
                if isinstance(action, events.End):
                    return action
                self._do(action)
            if (state := self.controller.state).stopping and state.step:
                self.ownership.announce_stop(state.step)
            if now - pinged >= _PING_SECONDS:
                pinged = now
                self.server.send(self.server.workers, messages.Ping())
            batch, questions = self.server.poll(min(self.controller.due - now, TICK_SECONDS / 2))
            now, polled = now + min(monotonic() - polled, _MAX_GAP_SECONDS), monotonic()
            for event in batch:
                message = event.message if isinstance(event, events.Heard) else None
                if isinstance(message, messages.Hello) and message.worker in self.launched:
                    self.launched[message.worker] = message
                elif isinstance(message, messages.Hello):
                    self.server.drop(message.worker)
                elif isinstance(message, messages.Share) and self.relay is not None:
                    for relayed in self.relay.relay(message):
                        self.server.send(self.relay.members, relayed)
            self.commands.take(questions, batch, self.log.path)

    def _do(self, action: events.Action) -> None:
        match action:
            case events.Send(_, messages.Form() as form):
                # A pipeline's stages need a TCPStore to agree on their saves.
                if form.plan is not None and self.controller.state.policy.saves:
                    self.stores.open()
                self.relay = ShareRelay(form)
                for worker, part in split_form(replace(form, port=self.stores.advance())):
                    self.server.send([worker], part)
            case events.Send(workers, messages.Assemble() as order):
                self.server.send(workers, replace(order, port=self.stores.port_of(order.replica)))
            case events.Send(workers, messages.Disband() as order):
                self.server.send(workers, order)
                self.stores.disband(order.replica)
            case events.Send(workers, message):
                if isinstance(message, messages.Commit):
                    self.ownership.begin()
                self.server.send(workers, message)
                if isinstance(message, messages.Revoke):
                    # Stop relaying, so that a `Share` reaches every member before the `Revoke`, or none.
                    self.relay = None
                    self.stores.revoke()
            case events.FeelPulse(workers):
                self.server.feel_pulses(workers)
            case events.LaunchWorker(worker, avoid):
                self.launched[worker] = None
                self.actors.launch(worker, avoid)
            case events.KillWorker(worker):
                self._kill(worker)
            case events.SetAside(worker):
                self.actors.set_aside(worker)
            case events.Log(kind, fields, warning):
                self.log.write(kind, fields, warning)

    def _kill(self, worker: int) -> None:
        self.server.drop(worker)
        del self.launched[worker]
        self.actors.kill(worker)

    def _value_of(self, end: events.End) -> Any:
        failure: Exception | None = None
        for worker in end.finishers:
            self.server.send([worker], messages.Leave())
            try:
                return self.actors.value_of(worker, _VALUE_SECONDS)
            except Exception as error:
                failure = failure or error
        problem = JobError(f"the training finished, but its value could not be fetched ({failure}); return plain data")
        problem.events = self.log.events()
        raise problem from failure


@contextmanager
def _stop_signals(server: ControlServer) -> Iterator[None]:
    """The first SIGINT or SIGTERM stops the job at a saved step, and the second at once."""
    caught: list[float] = []

    def stop(number: int, _: FrameType | None) -> None:
        caught.append(monotonic())
        if len(caught) == 1:
            server.post(events.Stop(signal.Signals(number).name))
        elif number != signal.SIGTERM or caught[-1] - caught[0] > _ECHO_SECONDS:
            raise KeyboardInterrupt

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    earlier = {number: signal.signal(number, stop) for number in numbers}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            with suppress(TypeError):  # the earlier handler was not set from Python
                signal.signal(number, handler)
