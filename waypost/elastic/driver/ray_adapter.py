"""The driver's connection to Ray, the actors that run the workers, and the nodes and GPUs that those are put on."""

import logging
import os
import pickle
import signal
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from importlib.util import find_spec
from itertools import count
from math import inf
from queue import Empty, SimpleQueue
from time import monotonic, sleep
from typing import Any, NamedTuple

from waypost.elastic.controller.events import Draining, Event, Lost, Placed, Stop
from waypost.elastic.driver.ownership import await_last_job
from waypost.elastic.driver.ray_actor import actor_class, actor_options, dies_with_driver, withdraw_pending
from waypost.elastic.protocol.config import RESTART, WorkerConfig
from waypost.errors import DeadlineError, JobError, UsageError
from waypost.runtime.deadlines import start_daemon
from waypost.runtime.patching import environment
from waypost.runtime.ray_connection import ADDRESS_HINT, RayConnectError, probe_address, ray_connection
from waypost.version import __version__

_CONNECT_SECONDS = 120.0
_PROBE_SECONDS = 5.0
# Ray polls files for the workers' output, and itself waits this long for the last lines when a driver exits.
_LAST_LINES_SECONDS = 0.5
_NOISE = "|".join(
    [
        # The controller reports these two in one line each, where Ray prints a paragraph.
        "A worker died or was killed while executing a task",
        "The node with node id: .* has been marked dead",
        # Some releases of Ray say this in every process, and the driver's own line is enough.
        ".*Failed to establish connection to the .*metrics exporter agent",
    ]
)
# Workers' lines come as they were printed: with no prefix, and none held back as another rank's duplicate.
_OUTPUT_ENVIRONMENT = {
    "RAY_DISABLE_WORKER_LOG_PREFIX": "1",
    "RAY_DEDUP_LOGS_ALLOW_REGEX": f"^(?!{_NOISE})",
    "RAY_DEDUP_LOGS_SKIP_REGEX": f"^({_NOISE})",
}
_POLL_SECONDS = 0.25
_CLOSE_SECONDS = 10.0
_HEAD_SECONDS = 1.0
_RAYLET_MISSES = 3
_REPORT_SECONDS = 1.0  # about how long it takes until Ray reports resources as taken or freed
# Ray counts resources in ten-thousandths.
_RESOLUTION = 1e-5


@contextmanager
def connected(
    address: str | None, resources: Mapping[str, float], uploads: Mapping[str, Any], has_env: bool
) -> Iterator[bool]:
    """Connect to Ray, unless the program has. Yields whether a local Ray was started for this job alone.

    `uploads` is added to the runtime environment of the whole Ray job, which keeps its files for as long as that runs.
    """
    # `ray job submit` and KubeRay set RAY_ADDRESS.
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    ray = _import_ray()
    if "://" in address:
        raise UsageError(
            f"workers must reach the driver, which {address} does not allow; "
            "give the head's HOST:PORT on one of the cluster's nodes, or use `ray job submit`"
        )
    if ray.is_initialized():
        if uploads:
            raise UsageError("this program has initialized Ray itself, so give working_dir to ray.init(runtime_env=)")
        yield False
        return
    if address == "local" and (custom := sorted(resources.keys() - {"CPU", "GPU", "memory"})):
        raise UsageError(f"a local Ray has no {custom[0]}; give the address of a cluster that has")
    # The dashboard's agent has metrics to serve only with ray[default].
    # No tensor goes through the object store, which by default takes a third of the memory that snapshots need.
    local = {"serves_metrics": find_spec("opencensus") is not None, "num_cpus": 0, "object_store_memory": 1 << 28}
    local |= {"has_runtime_env": has_env or bool(uploads), "workers_outlive": True}
    with ExitStack() as stack:
        handler = signal.getsignal(signal.SIGTERM)  # ray.init replaces it
        if threading.current_thread() is threading.main_thread() and handler is not None:
            stack.callback(signal.signal, signal.SIGTERM, handler)
        try:
            # `ray job submit` may have given the job a working directory, and Ray refuses a second unless told to.
            with environment({"RAY_OVERRIDE_JOB_RUNTIME_ENV": "1"} if uploads else {}):
                options = {"runtime_env": dict(uploads)} if uploads else {}
                stack.enter_context(ray_connection(address, _CONNECT_SECONDS, _PROBE_SECONDS, local, **options))
        except (RayConnectError, DeadlineError) as error:
            reason = f"it has not answered in {_CONNECT_SECONDS:g} s" if isinstance(error, DeadlineError) else error
            raise JobError(f"cannot connect to Ray at {address}: {reason}; {ADDRESS_HINT}") from None
        stack.callback(sleep, _LAST_LINES_SECONDS)
        yield address == "local"


def node_address() -> str:
    return str(_import_ray().util.get_node_ip_address())


def metrics_url() -> str | None:
    """The URL at which this node's Ray agent serves the metrics; None if it has no agent."""
    # Older releases name a port even where the agent lacks what it needs to serve one.
    node = _own_node() if _import_ray().is_initialized() and find_spec("prometheus_client") else {}
    if (port := node.get("MetricsExportPort") or 0) <= 0:
        return None
    host = node["NodeManagerAddress"]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/metrics"


def _own_node() -> dict[str, Any]:
    """Ray's record of this node; empty if Ray does not list it."""
    ray = _import_ray()
    here = ray.get_runtime_context().get_node_id()
    return next((node for node in ray.nodes() if node["NodeID"] == here), {})


def pickled(function: Callable[..., Any]) -> bytes:
    cloudpickle = _import_ray().cloudpickle
    try:
        return bytes(cloudpickle.dumps(function))
    except Exception as error:
        message = f"the function cannot be sent to the workers ({error}); open files and connections inside it"
        raise UsageError(message) from error


def _import_ray() -> Any:
    if find_spec("ray") is None:
        raise UsageError("elastic training needs Ray; install waypost with its ray extra, waypost[ray]")
    # Ray reads these when it is first imported, so a program that has imported it keeps Ray's defaults.
    with environment({name: value for name, value in _OUTPUT_ENVIRONMENT.items() if name not in os.environ}):
        import ray
    return ray


class Actors:
    """Starts and kills the workers as Ray actors, and reports dead actors and draining nodes to the controller."""

    def __init__(
        self, config: WorkerConfig, resources: Mapping[str, float], local: bool, post: Callable[[Event], None]
    ) -> None:
        self._ray = ray = _import_ray()
        self._post, self._config = post, config
        needs = {name: amount for name, amount in resources.items() if name not in ("CPU", "GPU", "memory")}
        if local and resources["GPU"] * config.policy.least > (gpus := ray.cluster_resources().get("GPU", 0)):
            raise UsageError(f"the least number of workers needs more GPUs than this machine's {gpus:g}")
        # On one machine, the workers that were asked for run however few its cores.
        cpus = 0 if local else resources["CPU"]
        self._options: dict[str, Any] = {"num_cpus": cpus, "num_gpus": resources["GPU"], "resources": needs}
        self._options |= {"memory": resources["memory"]} if resources.get("memory") else {}
        self._is_local = local
        self._packs = config.policy.packs and not local
        self._placement = NodePlacement({**resources, "CPU": cpus}, local_ranks=config.policy.mode == RESTART)
        # When Ray was last asked for free resources, a worker was last packed, and one was last killed.
        self._surveyed = self._packed = self._killed = -inf
        self._class: Any = ray.remote(actor_class())
        self._head = ray.get_runtime_context().gcs_address
        self._actors: dict[int, tuple[Any, Any]] = {}
        self._watched: dict[Any, int] = {}
        self._locating: set[int] = set()  # the workers that have yet to say where they are
        self._has_lost_head, self._head_seen, self._closed = False, threading.Event(), threading.Event()
        # This queue is bounded in effect, because the controller launches and kills each worker only once.
        self._orders: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        # Ray's calls can block, so they run on threads of their own and never hold up a step.
        self._thread = start_daemon("waypost-ray", self._serve)
        self._orders.put(lambda: withdraw_pending(ray, own_job=False))
        # Ahead of every launch: a new Ray would hand out the GPUs that the last job's workers are still saving from.
        self._orders.put(lambda: await_last_job(config, self._closed))
        start_daemon("waypost-ray-head", self._watch_head)
        raylet = f"{node['NodeManagerAddress']}:{node['NodeManagerPort']}" if (node := _own_node()) else ""
        start_daemon("waypost-raylet", self._watch_raylet, raylet)

    def launch(self, number: int, avoid: Sequence[str]) -> None:
        def launch() -> None:
            selector = {"label_selector": {"ray.io/node-id": f"!in({','.join(avoid)})"}} if avoid else {}
            try:
                # The job's first generation waits for the workers that have room.
                node = self._find_room(number, avoid) if self._packs or self._killed == -inf else None
                if node is not None:
                    self._post(Placed(number))
                strategy = _packing(node) if self._packs else "SPREAD"
                options = self._options | selector | actor_options(self._ray, self._config, number, self._is_local)
                actor = self._class.options(**options, scheduling_strategy=strategy).remote(self._config.controller)
                if self._packs or self._config.gpus:
                    self._locating.add(number)
                    self._follow(number, actor, actor.locate.remote())
                else:
                    self._run(number, actor, [], 0)
            except Exception as error:
                self._post(Lost(number, _summary(error), fatal=True))

        self._orders.put(launch)

    def kill(self, number: int) -> None:
        """Free a worker's place in Ray, or withdraw it if it has yet to start. Its lifeline ends the process."""
        self._orders.put(lambda: self._kill(number))

    def set_aside(self, number: int) -> None:
        """Free the local rank of a worker that keeps its GPU but will never train."""
        self._orders.put(lambda: self._placement.forget(number))

    def value_of(self, number: int, seconds: float) -> Any:
        try:
            return pickle.loads(self._ray.get(self._actors[number][1], timeout=seconds))
        except Exception as error:
            raise JobError(_summary(error)) from error

    def close(self) -> None:
        """Stop the threads. Call it after `kill` for every worker."""
        self._closed.set()
        self._orders.put(None)
        self._thread.join(0 if self._has_lost_head else _CLOSE_SECONDS)

    def _find_room(self, number: int, avoid: Sequence[str]) -> str | None:
        # Workers that are launched together share one survey, which would not show the first of them yet.
        if self._killed > self._surveyed or monotonic() - self._packed > _REPORT_SECONDS:
            sleep(max(self._killed + _REPORT_SECONDS - monotonic(), 0))
            self._placement.survey(self._ray._private.state.available_resources_per_node())
            self._surveyed = monotonic()
        self._packed = monotonic()
        return self._placement.pack(number, avoid)

    def _run(self, number: int, actor: Any, gpus: list[str], index: int) -> None:
        job = replace(self._config, device=f"cuda:{index}") if self._config.gpus else self._config
        is_lasting = not dies_with_driver(self._ray)
        call = actor.run.remote(__version__, job.module_paths, pickle.dumps(job), number, gpus, is_lasting)
        self._follow(number, actor, call)

    def _follow(self, number: int, actor: Any, call: Any) -> None:
        self._actors[number], self._watched[call] = (actor, call), number

    def _kill(self, number: int) -> None:
        self._placement.forget(number)
        self._locating.discard(number)
        if number in self._actors and not self._has_lost_head:
            actor, call = self._actors.pop(number)
            self._watched.pop(call, None)
            self._ray.kill(actor)
            self._killed = monotonic()

    def _serve(self) -> None:
        polled = monotonic()
        while True:
            try:
                if (order := self._orders.get(timeout=_POLL_SECONDS)) is None:
                    return
                order()
            except Empty:
                pass
            except Exception as error:
                logging.getLogger("waypost").warning("a call to Ray failed: %s", error)
            if monotonic() - polled >= _POLL_SECONDS and not self._closed.is_set():
                polled = monotonic()
                with suppress(Exception):  # the workers' own connections tell of deaths too
                    self._poll()

    def _poll(self) -> None:
        ray, watched = self._ray, list(self._watched)
        for call in ray.wait(watched, num_returns=len(watched), timeout=0, fetch_local=False)[0] if watched else ():
            number = self._watched.pop(call)
            try:
                value = ray.get(call, timeout=_POLL_SECONDS)
                if number in self._locating:
                    self._locating.remove(number)
                    self._run(number, self._actors[number][0], *self._placement.arrive(number, Location(*value)))
            except ray.exceptions.GetTimeoutError:  # for a large value, `value_of` waits
                self._watched |= {call: number} if number in self._locating else {}
            except ray.exceptions.RayError as error:
                fatal = isinstance(error, ray.exceptions.RayTaskError | ray.exceptions.RuntimeEnvSetupError)
                self._post(Lost(number, _summary(error), fatal or bool(getattr(error, "actor_init_failed", False))))
        if self._head_seen.is_set():
            self._head_seen.clear()
            for node in ray._private.state.state.get_draining_nodes():
                self._post(Draining(node))

    def _watch_head(self) -> None:
        since: float | None = None
        while not self._closed.wait(_HEAD_SECONDS):
            self._has_lost_head = bool(probe_address(self._head, _PROBE_SECONDS))
            if not self._has_lost_head:
                since = None
                self._head_seen.set()
            elif monotonic() - (since := since or monotonic()) >= _head_loss_seconds():
                self._post(Stop(f"the loss of Ray's head at {self._head}"))
                return

    def _watch_raylet(self, address: str) -> None:
        """Stop the job if the driver's raylet goes. Ray soon ends the actors then, but lets the driver run on."""
        misses = 0
        while misses < _RAYLET_MISSES:
            if self._closed.wait(_HEAD_SECONDS):
                return
            misses = misses + 1 if probe_address(address, _PROBE_SECONDS) else 0
        self._post(Stop(f"the loss of the driver's raylet at {address}"))


def _packing(node: str | None) -> Any:
    """A scheduling strategy that packs. Ray's default fills a node by half, and a placement group cannot grow."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    # If another job has taken the room meanwhile, any node will do.
    return "DEFAULT" if node is None else NodeAffinitySchedulingStrategy(node, soft=True, _spill_on_unavailable=True)


def _head_loss_seconds() -> float:
    """How long to go on without Ray's head. Ray ends the job after its own timeout, so leave time for a save."""
    setting = os.environ.get("RAY_gcs_rpc_server_reconnect_timeout_s", "")  # noqa: SIM112
    return (int(setting) if setting.isdecimal() else 60) / 3


def _summary(error: Exception) -> str:
    cause = getattr(error, "cause", None) or error
    last = (str(cause).strip().splitlines() or [""])[-1][:500]
    return f"{type(cause).__name__}: {last}"


class Location(NamedTuple):
    """Where Ray has put a worker. GPUs are named as in CUDA_VISIBLE_DEVICES."""

    node: str
    own: list[str]  # the worker's GPUs
    every: list[str]  # all the GPUs that Ray hands out on the node


class NodePlacement:
    """Tracks where a job's workers are. With `local_ranks`, those on a node get different device indices, from 0."""

    def __init__(self, needs: Mapping[str, float], local_ranks: bool) -> None:
        self._needs = {name: amount for name, amount in needs.items() if amount}
        self._local_ranks = local_ranks
        # By worker: the node that it is on or on its way to, and its GPU's index and name.
        self._nodes: dict[int, str] = {}
        self._gpus: dict[int, tuple[int, str]] = {}
        self._room = Counter[str]()

    def survey(self, free: Mapping[str, Mapping[str, float]]) -> None:
        """Take note of each node's free resources."""
        self._room.clear()
        for node, has in free.items():
            fits = (int((has.get(name, 0) + _RESOLUTION) / amount) for name, amount in self._needs.items())
            self._room[node] = min(fits, default=1)

    def pack(self, worker: int, avoid: Collection[str]) -> str | None:
        """The node with room that has most of the job's workers, or else the most room. None if all are full."""
        per_node = Counter(self._nodes.values())
        roomy = [node for node, room in self._room.items() if room > 0 and node not in avoid]
        if not roomy:
            return None
        node = self._nodes[worker] = max(roomy, key=lambda node: (per_node[node], self._room[node], node))
        self._room[node] -= 1
        return node

    def arrive(self, worker: int, location: Location) -> tuple[list[str], int]:
        """The GPUs that the worker is to see, in order, and the index of its own. CUDA reads the list only once."""
        self._nodes[worker] = location.node
        # A share of a GPU uses no NCCL, a worker with several counts its own from 0, and CUDA shows only one MIG slice.
        if self._needs.get("GPU") != 1 or len(location.own) != 1 or location.own[0].startswith("MIG-"):
            return location.own, 0
        (own,) = location.own
        neighbours = (gpu for other, gpu in self._gpus.items() if self._nodes[other] == location.node)
        # Ray may have handed on the GPU of a worker whose death is not known here yet.
        taken = {index: gpu for index, gpu in neighbours if gpu != own}
        index = next(index for index in count() if index not in taken)
        if self._local_ranks:
            self._gpus[worker] = index, own
        ordered = _ordered(location.every, taken | {index: own})
        return ordered, ordered.index(own)

    def forget(self, worker: int) -> None:
        """Free the worker's device index for the next worker on its node."""
        self._nodes.pop(worker, None)
        self._gpus.pop(worker, None)


def _ordered(every: Sequence[str], fixed: Mapping[int, str]) -> list[str]:
    """Order a node's GPUs, with those of the job's workers at their `fixed` indices, so that all mostly agree."""
    ordered = [gpu for gpu in every if gpu not in fixed.values()]
    for index, gpu in sorted(fixed.items()):
        ordered.insert(index, gpu)
    return ordered
