"""The process groups of a program in restart mode: making them so that they can be broken, and forgetting them."""

import functools
import gc
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from operator import attrgetter
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from waypost.elastic.assignment import Assignment
from waypost.elastic.messages import Form, Seat
from waypost.elastic.working.group import break_gloo, connect_store, patience_of
from waypost.elastic.working.link import Abort, Link
from waypost.errors import UsageError

T = TypeVar("T")

_c10d: Any = dist.distributed_c10d
_GLOO, _init_process_group = _c10d.ProcessGroupGloo, _c10d.init_process_group
_MOST_COLLECTIONS = 4
_REGISTRIES = (
    "pg_map",
    "pg_names",
    "pg_group_ranks",
    "pg_backend_config",
    "pg_to_tag",
    "tags_to_pg",
    "pg_coalesce_state",
)
# Equal meshes of two generations share their entries, which would lead to the old groups.
_CACHES = {
    "tensor.debug": ["_clear_sharding_prop_cache"],
    "tensor._redistribute": ["clear_redistribute_planner_cache", "_gen_transform_infos.cache_clear"],
    "tensor._collective_utils": ["MeshTopoInfo.build_from_mesh.cache_clear"],
    "tensor._sharding_prop": ["ShardingPropagator._propagate_tensor_meta_cached.cache_clear"],
    "device_mesh": ["_mesh_resources.mesh_stack.clear"],
}


class Groups:
    """All that one generation has. `over` says that the generation has ended."""

    present: "Groups | None" = None

    def __init__(self, assignment: Assignment, link: Link, form: Form, over: threading.Event) -> None:
        self._assignment, self._link, self._form, self._over = assignment, link, form, over
        self.rank, self.size = form.seat.rank, form.seat.size
        self._backend = "nccl" if assignment.gpus else "gloo"
        # Also those that the program has destroyed, so that no destructor runs on its thread.
        self._gloo: list[Any] = []
        self._store: Any = None
        self._defaults = 0
        self._unclaimed = False
        self._excepthook = sys.excepthook

    def connect(self) -> Any:
        """A new connection to the generation's store."""
        return self.abandonable(lambda: connect_store(self._assignment, self._form))

    def make_default(self) -> None:
        Groups.present = self
        os.environ.update(self._variables())
        self._store = self.connect()
        self._init(self._backend, {})
        self._unclaimed = True

    def init_for_program(self, backend: str | None, rank: int, world_size: int, options: dict[str, Any]) -> None:
        if rank not in (-1, self.rank) or world_size not in (-1, self.size):
            raise UsageError(
                f"init_process_group() was given rank {rank} of {world_size}, but this is rank {self.rank} of "
                f"{self.size}; read RANK and WORLD_SIZE inside the function, since they change from call to call"
            )
        unclaimed, self._unclaimed = self._unclaimed and dist.is_initialized(), False
        if unclaimed and backend in (None, self._backend) and not options:
            return
        if unclaimed:
            dist.destroy_process_group()
        self._init(backend or self._backend, options)

    def new_gloo(self, store: Any, rank: int, size: int, timeout: timedelta, **settings: Any) -> Any:
        def connect() -> Any:
            options = _GLOO._Options()
            # The constructor's further keywords, which vary with torch's release, are also fields of its options.
            for name, value in settings.items():
                setattr(options, name, value)
            chosen = [name for name in os.environ.get("GLOO_SOCKET_IFNAME", "").split(",") if name]
            devices = [_GLOO.create_device(interface=name) for name in chosen]
            devices = devices or [_GLOO.create_device(self._link.address)]
            options._devices, options._timeout, options._threads = devices, timeout, 2 * len(devices)
            self._gloo.append(backend := _GLOO(store, rank, size, options))
            return backend

        return self.abandonable(connect)

    def abandonable(self, work: Callable[[], T]) -> T:
        """Run a call that a dead peer can block, and leave it behind if the generation ends."""
        outcome: list[Any] = []

        def run() -> None:
            try:
                outcome.append((work(), ""))
            except Exception as error:
                outcome.append((None, f"{type(error).__name__}: {str(error).partition(chr(10))[0][:300]}"))
            self._link.wake()

        if not self._over.is_set():
            threading.Thread(target=run, name="waypost-rendezvous", daemon=True).start()
            self._link.wait_until(lambda: bool(outcome) or self._over.is_set(), self._form.generation)
        value, fault = outcome.pop() if outcome else (None, "")
        if fault or self._over.is_set():
            raise Abort(fault)
        return cast(T, value)

    def collectives(self) -> int:
        """How many this rank has begun, in all of its groups."""
        return sum(backend._get_sequence_number_for_group() for backend in (*self._gloo, *_nccl_backends()))

    def breaker(self) -> Callable[[], None]:
        """What fails every call on the groups that there are now, here and on their other ranks."""
        gloo, nccl = list(self._gloo), _nccl_backends()

        def break_all() -> None:
            # NCCL's aborts can wait for each other unless they overlap.
            for backend in nccl:
                threading.Thread(target=_abort, args=(backend,), name="waypost-abort", daemon=True).start()
            for backend in gloo:
                break_gloo(backend)

        return break_all

    def discard(self) -> None:
        """Leave torch as if it had never had a group, and free what the program built on them."""
        Groups.present, sys.excepthook = None, self._excepthook
        remains = [self.breaker(), self._store, *_c10d._world.pg_map]
        self._gloo, self._store = [], None
        _c10d._update_default_pg(None)
        for registry in _REGISTRIES:
            getattr(_c10d._world, registry).clear()
        _c10d._unregister_all_process_groups()
        _c10d._world.group_count = 0
        _forget_meshes()
        # The collector cannot see through an autograd graph, so a pass that frees one leaves its model to the next.
        for _ in range(_MOST_COLLECTIONS):
            if not gc.collect():
                break

        def destroy() -> None:
            remains[0]()
            remains.clear()  # the destructors wait for calls that are under way

        threading.Thread(target=destroy, name="waypost-destroy", daemon=True).start()

    def _init(self, backend: str, options: dict[str, Any]) -> None:
        self._defaults += 1
        store = _c10d.PrefixStore(f"default-{self._defaults}", self._store)
        options = {"timeout": patience_of(self._assignment), **options}
        _init_process_group(backend, store=store, rank=self.rank, world_size=self.size, **options)

    def _variables(self) -> dict[str, str]:
        # Ray shows an actor only its own GPU, and programs take the local rank for the device's index.
        seat = Seat(node=self.rank, nodes=self.size) if self._assignment.gpus else self._form.seat
        variables = {
            "RANK": self.rank,
            "WORLD_SIZE": self.size,
            "LOCAL_RANK": seat.local_rank,
            "LOCAL_WORLD_SIZE": seat.local_size,
            "GROUP_RANK": seat.node,
            "GROUP_WORLD_SIZE": seat.nodes,
            "ROLE_RANK": self.rank,
            "ROLE_WORLD_SIZE": self.size,
            "MASTER_ADDR": self._assignment.controller[0],
            "MASTER_PORT": self._form.port,
            "TORCHELASTIC_RESTART_COUNT": self._form.generation - 1,
            "TORCHELASTIC_RUN_ID": "waypost",
            # The driver serves that port, so rank 0 must not try to.
            "TORCHELASTIC_USE_AGENT_STORE": True,
        }
        return {name: str(value) for name, value in variables.items()}


def take_over_torch() -> None:
    """Before the program is imported, since it may bind these names."""

    @functools.wraps(_init_process_group)
    def init_process_group(
        backend: str | None = None,
        init_method: str | None = None,
        timeout: timedelta | None = None,
        world_size: int = -1,
        rank: int = -1,
        store: Any = None,
        group_name: str = "",
        pg_options: Any = None,
        **options: Any,
    ) -> None:
        if Groups.present is None:
            raise UsageError("init_process_group() was called on import; move it into the function that is run")
        given = {"timeout": timeout, "pg_options": pg_options, **options}
        Groups.present.init_for_program(backend, rank, world_size, {k: v for k, v in given.items() if v is not None})

    cast(Any, dist).init_process_group = _c10d.init_process_group = init_process_group
    _c10d.ProcessGroupGloo = _GlooMaker("ProcessGroupGloo", (), {})


class _GlooMaker(type):
    """Stands in for gloo's class where torch makes a group, whose constructor a dead peer can block."""

    def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
        return (_GLOO if Groups.present is None else Groups.present.new_gloo)(*arguments, **keywords)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _GLOO)

    def __getattr__(cls, name: str) -> Any:
        return getattr(_GLOO, name)


def _nccl_backends() -> list[Any]:
    groups = [group for group, (name, _) in list(_c10d._world.pg_map.items()) if "nccl" in name]
    return [group._get_backend(torch.device("cuda")) for group in groups]


def _abort(nccl: Any) -> None:
    with suppress(RuntimeError):
        nccl.abort()


def _forget_meshes() -> None:
    for module, paths in _CACHES.items():
        for path in paths:
            with suppress(AttributeError):  # not every release of torch has every cache
                loaded: Any = sys.modules.get(f"torch.distributed.{module}")
                attrgetter(path)(loaded)()
    random: Any = sys.modules["torch.distributed.tensor._random"]
    random._rng_tracker = None
    # Compiled graphs name their groups, and are guarded by meshes that compare equal.
    if torch._dynamo.utils.counters.get("frames"):
        torch._dynamo.reset()
