"""The process groups of a program in restart mode: making them so that they can be broken, and forgetting them."""

import gc
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from waypost.checkpoint.device import nccl, streams
from waypost.checkpoint.torch_compat import process_groups
from waypost.checkpoint.torch_compat.process_groups import gloo_interfaces, new_gloo
from waypost.elastic.protocol.messages import Form, MemberPosition
from waypost.elastic.worker.controller_client import Abort, ControllerClient, summary_of
from waypost.elastic.worker.group import break_gloo, connect_store, group_timeout, host_store
from waypost.errors import UsageError
from waypost.runtime.deadlines import BackgroundCall, start_daemon

T = TypeVar("T")
Function = Callable[..., Any]

_MAX_COLLECTIONS = 4
_HOST_KEY = "waypost/store"
# Arguments of `init_process_group` that are dropped, since the job decides where a group meets.
_IGNORED = "init_method", "store", "group_name"


class ProgramGroups:
    """All process groups of one generation. `over` is set when that generation has ended."""

    current: "ProgramGroups | None" = None
    torch_init: Function

    def __init__(self, client: ControllerClient, form: Form, over: threading.Event) -> None:
        self._config, self._client, self._form, self._over = client.config, client, form, over
        self.rank, self.size = form.position.rank, form.position.size
        self._device = torch.device(client.config.device)
        self.uses_nccl = nccl.can_connect(client.config.gpus)
        self._backend = "nccl" if self.uses_nccl else "gloo"
        # The backends, NCCL's by group. Those that the program destroys are kept, so no destructor runs on its thread.
        self._gloo: list[Any] = []
        self._nccl: dict[Any, Any] = {}
        self._leftovers: list[Any] = []
        self._live: list[Any] = []  # the NCCL backends that are yet to be aborted
        self._aborting = threading.Lock()
        # The sends and receives that NCCL has connected: each one's group, method and peer.
        self._routes: set[tuple[Any, Function, int]] = set()
        # To count collectives: each group's name and backends, and by name what to add to the backends' own counts.
        self._counted: dict[Any, tuple[str, list[Any]]] = {}
        self._corrections = Counter[str]()
        # The threads that are waiting for an abandonable call, such as the making of a group.
        self._waiting: set[int] = set()
        self._store: Any = None
        self._hosted: dict[Any, Any] = {}  # by group, the store that this rank serves as its rank 0
        self._hosting = threading.Lock()
        self._defaults = 0  # how many default groups have been made
        self._unclaimed = False  # the default group was made for the program, which has not asked for one yet
        self._excepthook = sys.excepthook

    def connect(self) -> Any:
        """A new connection to the generation's store."""
        return self.abandonable(lambda: connect_store(self._config, self._form))

    def store_of_rank_zero(self, group: Any) -> Any:
        """A connection to a store that the group's rank 0 serves. Unlike the group's own, it outlives the driver."""
        known = group.get_group_store().clone()
        with self._hosting:
            if group.rank() == 0 and group not in self._hosted and not self._over.is_set():
                server = self._hosted[group] = host_store(self._client.address)
                known.set(_HOST_KEY, f"{self._client.address} {server.port}")
        host, port = known.get(_HOST_KEY).decode().split()
        return connect_store(self._config, self._form, (host, int(port)))

    def make_default(self) -> None:
        ProgramGroups.current = self
        os.environ.update(self._variables())
        streams.select(self._device)
        self._store = self.connect()
        self._init(self._backend, {})
        self._unclaimed = True

    def init_for_program(
        self, backend: str | None = None, rank: int = -1, world_size: int = -1, **options: Any
    ) -> None:
        if rank not in (-1, self.rank) or world_size not in (-1, self.size):
            raise UsageError(
                f"init_process_group() was given rank {rank} of {world_size}, but this is rank {self.rank} of "
                f"{self.size}; read RANK and WORLD_SIZE inside the function, since they change from call to call"
            )
        if (chosen := options.get("device_id")) is not None:
            self.check_device(torch.device("cuda", chosen) if isinstance(chosen, int) else chosen)
        unclaimed, self._unclaimed = self._unclaimed and dist.is_initialized(), False
        if unclaimed and backend in (None, self._backend) and not options:
            return
        if unclaimed:
            dist.destroy_process_group()
        self._init(backend or self._backend, options)

    def check_device(self, chosen: torch.device) -> None:
        """Refuse another GPU than the worker's own. It can see the others of its node, which may be another job's."""
        if self._config.gpus == 1 and chosen.type == "cuda" and chosen != self._device:
            raise UsageError(
                f"rank {self.rank} has chosen {chosen}, but its GPU is {self._device}; "
                "take the device from LOCAL_RANK or job.device, and not from the rank"
            )

    def new_group(self, make: Function, arguments: dict[str, Any]) -> Any:
        """Make a group with `make`, torch's function for a new or a split one, and keep track of its backends."""
        # NCCL refuses ranks that share a GPU, and gloo carries CUDA tensors too.
        if self._config.gpus and not self.uses_nccl and "nccl" in (backend := arguments.get("backend") or ""):
            arguments["backend"] = dist.Backend("gloo" if ":" not in backend else backend.replace("nccl", "gloo"))
        earlier = len(self._gloo)
        made = self._on_device(lambda: self._connected(make(**arguments))) if self.uses_nccl else make(**arguments)
        if (group := process_groups.group_in(made)) is not None:
            backends = self._gloo[earlier:] + ([self._nccl[group]] if group in self._nccl else [])
            self._counted[group] = f"{self._defaults}/{process_groups.name_of(made)}", backends
            process_groups.intercept_transfers(group, _transfer)
        return made

    def new_gloo(self, store: Any, rank: int, size: int, timeout: timedelta, **settings: Any) -> Any:
        def connect() -> Any:
            # Connect under the group's own timeout, since its sends and receives keep the one that it is made with.
            backend = new_gloo(store, rank, size, timeout, gloo_interfaces(), self._client.address, **settings)
            self._gloo.append(backend)
            return backend

        return self.abandonable(connect)

    def transfer(self, method: Function, group: Any, tensors: list[torch.Tensor], peer: int, *rest: Any) -> Any:
        """Begin a send or a receive with torch's `method`. It is counted for its two ranks, and not for their group."""
        begin = partial(method, group, tensors, peer, *rest)
        if group not in self._counted:
            return begin()
        name, backends = self._counted[group]
        before = _begun(backends)
        work = self._begin(begin, (group, method, peer), tensors[0].device)
        self._corrections[name] -= _begun(backends) - before
        self._corrections[f"{name}{sorted((group.rank(), peer))}"] += 1
        return work

    def destroy_for_program(self, destroy: Function, group: Any = None) -> None:
        """Destroy a group without hanging. NCCL's shutdown waits for peers, who may be dead or in a collective."""
        is_default = group is None or group is dist.group.WORLD
        if not self.uses_nccl or not dist.is_initialized():
            destroy(group)
        elif sys.exception() is not None or self._over.is_set():
            # Whether to abort is decided once the program has come out, since `sys.exit(0)` is an exception too.
            self._leftovers += process_groups.forget_groups() if is_default else []
        else:
            ended = [*self._live] if is_default else [self._nccl.get(group)]
            self._on_device(lambda: destroy(group))
            with self._aborting:
                self._live = [backend for backend in self._live if not any(backend is one for one in ended)]

    def abandonable(self, work: Callable[[], T]) -> T:
        """Run a call that a dead peer can block, and leave it behind if the generation ends."""
        call = self._on_own_thread(work)
        if (error := call.exception()) is not None:
            raise Abort(summary_of(error))
        return call.result()

    def count_collective(self, group: Any) -> None:
        """Count a wait for all of a group's ranks that its backends know nothing of."""
        if group in self._counted:
            self._corrections[self._counted[group][0]] += 1

    def collectives(self) -> dict[str, int]:
        """The collectives that this rank has begun, by group, which tell who hangs. Connecting counts as one too."""
        corrections = dict(self._corrections)
        counts = {name: _begun(backends) + corrections.get(name, 0) for name, backends in [*self._counted.values()]}
        return corrections | counts | {"connecting": len(self._waiting)}

    @property
    def waits_on_device(self) -> bool:
        """Whether this rank's GPU may be waiting for another's."""
        return self.size > 1 and bool(self._nccl)

    def abort_nccl(self) -> None:
        """Abort all of NCCL's communicators, without waiting."""
        with self._aborting:
            nccl.abort(self._live, self._device)
            self._live = []

    def break_all(self) -> None:
        """Fail every call on the current groups. NCCL's calls end with garbage in their tensors."""
        self.abort_nccl()
        for backend in [*self._gloo]:
            break_gloo(backend)

    def discard(self) -> None:
        """Leave torch as if it had never had a group, and free what the program built on them."""
        ProgramGroups.current, sys.excepthook = None, self._excepthook
        gloo, leftovers = self._gloo, [self._store, self._hosted, self._nccl, self._counted, *self._leftovers]
        leftovers += process_groups.forget_groups()
        self._gloo, self._nccl, self._counted, self._hosted = [], {}, {}, {}
        self._routes, self._leftovers, self._store = set(), [], None
        process_groups.forget_meshes()
        # The collector cannot see through an autograd graph, so a pass that frees one leaves its model to the next.
        for _ in range(_MAX_COLLECTIONS):
            if not gc.collect():
                break

        def destroy() -> None:
            while gloo:
                leftovers.append(gloo.pop())
                break_gloo(leftovers[-1])
            leftovers.clear()  # the destructors wait for calls that are under way

        start_daemon("waypost-destroy", destroy)

    def _connected(self, made: T) -> T:
        """Connect a new group now. NCCL would do so at its first collective, where no abort can end the wait."""
        group = process_groups.group_in(made)
        if group is None or (backend := process_groups.nccl_backend_of(group)) is None:
            return made
        with self._aborting:
            self._nccl[group] = backend
            self._live.append(backend)
        with self._connecting(backend):
            if backend.size() > 1 and not self._over.is_set():
                backend.allreduce([torch.zeros(1, device=self._device)]).wait()
        return made

    def _begin(self, begin: Callable[[], T], route: tuple[Any, Function, int], device: torch.device) -> T:
        """Begin a transfer. A route's first is abandonable, since NCCL connects then and no abort ends that wait."""
        backend = self._nccl.get(group := route[0])
        is_first = backend is not None and device.type == "cuda" and route not in self._routes
        # A batch and a CUDA graph both belong to this thread. A batch uses the group's communicator, which is aborted.
        if not is_first or process_groups.is_batching(group) or streams.is_capturing():
            return begin()
        events = streams.record_events([device])

        def connect() -> T:
            with self._connecting(backend), streams.SideStreams().after(events):
                return begin()

        work = self._on_device(connect)
        self._routes.add(route)
        return work

    @contextmanager
    def _connecting(self, backend: Any) -> Iterator[None]:
        try:
            yield
        finally:
            # The generation's abort does nothing if it comes before there is a communicator.
            if self._over.is_set():
                nccl.abort([backend], self._device)

    def _on_device(self, work: Callable[[], T]) -> T:
        """As `abandonable`, for one of torch's functions. Its errors may be the program's own, so they pass."""

        def run() -> T:
            streams.select(self._device)
            with process_groups.stopped_when(self._over.is_set):
                return work()

        return self._on_own_thread(run).result()

    def _on_own_thread(self, work: Callable[[], T]) -> BackgroundCall[T]:
        """Return the finished call, or raise Abort if the generation ends first."""
        call = self._client.wake_after(BackgroundCall(work))
        if not self._over.is_set():
            call.start("waypost-rendezvous")
            self._waiting.add(threading.get_ident())
            try:
                self._client.wait_until(lambda: call.done() or self._over.is_set())
            finally:
                self._waiting.discard(threading.get_ident())
        if self._over.is_set():
            raise Abort
        return call

    def _init(self, backend: str, options: dict[str, Any]) -> None:
        self._defaults += 1
        store = dist.PrefixStore(f"default-{self._defaults}", self._store)  # type: ignore[attr-defined]
        options = {"timeout": group_timeout(self._config), **options}
        ProgramGroups.torch_init(backend, store=store, rank=self.rank, world_size=self.size, **options)

    def _variables(self) -> dict[str, str]:
        position, gpus = self._form.position, self._config.gpus
        # Programs take the local rank for their device's index. With a share of a GPU, or several, that is always 0.
        if gpus not in (0, 1):
            position = MemberPosition(node=self.rank, nodes=self.size)
        variables = {
            "RANK": self.rank,
            "WORLD_SIZE": self.size,
            "LOCAL_RANK": self._device.index if gpus else position.local_rank,
            "LOCAL_WORLD_SIZE": position.local_size,
            "GROUP_RANK": position.node,
            "GROUP_WORLD_SIZE": position.nodes,
            "ROLE_RANK": self.rank,
            "ROLE_WORLD_SIZE": self.size,
            "MASTER_ADDR": self._config.controller[0],
            "MASTER_PORT": self._form.port,
            "TORCHELASTIC_RESTART_COUNT": self._form.generation - 1,
            "TORCHELASTIC_RUN_ID": "waypost",
            # The driver serves that port, so rank 0 must not try to.
            "TORCHELASTIC_USE_AGENT_STORE": True,
        }
        return {name: str(value) for name, value in variables.items()}


def _begun(backends: list[Any]) -> int:
    return sum(map(process_groups.collectives_begun, backends))


def _transfer(method: Function, *arguments: Any) -> Any:
    return ProgramGroups.current.transfer(method, *arguments) if ProgramGroups.current else method(*arguments)


def take_over_torch() -> None:
    """Redirect torch's process group functions to the current generation. Call it before the program is imported."""

    def init(_: Function, given: dict[str, Any]) -> None:
        if (groups := ProgramGroups.current) is None:
            raise UsageError("init_process_group() was called on import; move it into the function that is run")
        groups.init_for_program(**{k: v for k, v in given.items() if v is not None and k not in _IGNORED})

    def new_group(make: Function, given: dict[str, Any]) -> Any:
        return ProgramGroups.current.new_group(make, given) if ProgramGroups.current else make(**given)

    def destroy(original: Function, given: dict[str, Any]) -> Any:
        return groups.destroy_for_program(original, **given) if (groups := ProgramGroups.current) else original(**given)

    def make_gloo(original: Function, *arguments: Any, **keywords: Any) -> Any:
        return (ProgramGroups.current.new_gloo if ProgramGroups.current else original)(*arguments, **keywords)

    ProgramGroups.torch_init = process_groups.intercept(process_groups.INIT, init)
    process_groups.intercept(process_groups.NEW, new_group)
    process_groups.intercept(process_groups.SPLIT, new_group)
    process_groups.intercept(process_groups.DESTROY, destroy)
    process_groups.intercept_gloo(make_gloo)
    process_groups.separate_meshes()
