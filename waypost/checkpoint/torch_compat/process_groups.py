"""Process groups below torch's public interface.

gloo's and NCCL's backends are made directly, outside torch's registry of groups. A program's own groups and device
meshes are intercepted and later forgotten, so that restart mode can call the program again in the same process.
"""

import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from importlib import import_module
from operator import attrgetter
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import device_mesh

from waypost.checkpoint.torch_compat import missing, require

_c10d: Any = dist.distributed_c10d
_PURPOSE = "to call a program again in restart mode"
_GLOO = require(_c10d, "ProcessGroupGloo", _PURPOSE)

# torch's functions that can be intercepted. `init_process_group` and `new_group` both make their group by `NEW`.
INIT, NEW, SPLIT, DESTROY = "init_process_group", "_new_process_group_helper", "split_group", "destroy_process_group"
# A handler gets torch's own function, and the call's arguments by name.
Handler = Callable[[Callable[..., Any], dict[str, Any]], Any]
_intercepted: set[type] = set()
_SLOW_IMPORTS = "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor.parallel"
# The functions that clear torch's caches, by module. Clearing only frees memory, so a release may lack any of them.
_CACHES = {
    "torch._C": ["_clear_DTensor_sharding_propagator_cache"],
    "torch.distributed.tensor": ["DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache.cache_clear"],
    "torch.distributed.tensor._redistribute": ["clear_redistribute_planner_cache", "_gen_transform_infos.cache_clear"],
    "torch.distributed.tensor._collective_utils": ["MeshTopoInfo.build_from_mesh.cache_clear"],
    "torch.distributed.tensor._sharding_prop": [
        "ShardingPropagator._propagate_tensor_meta.cache_clear",
        "ShardingPropagator._propagate_tensor_meta_cached.cache_clear",
    ],
}

_generation = 0


def nccl_class() -> Any:
    return require(dist, "ProcessGroupNCCL", "to connect GPUs")


def set_timeout(options: Any, timeout: timedelta) -> None:
    require(options, "_timeout", "to bound a wait for peers")
    options._timeout = timeout


def timeout_of(group: Any) -> float:
    """The seconds that a group's collectives may take, or torch's default if its backend does not say."""
    try:
        return float(group._get_backend(group._device_types[0]).options._timeout.total_seconds())
    except (AttributeError, IndexError, RuntimeError):
        return dist.constants.default_pg_timeout.total_seconds()


def gloo_interfaces() -> list[str]:
    return os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")


def new_gloo(
    store: Any, rank: int, size: int, timeout: timedelta, interfaces: Sequence[str], address: str, **settings: Any
) -> Any:
    """Make a gloo backend that listens on `interfaces`, or on `address` if none is named. Blocks until all connect.

    Waits for sends and receives keep this `timeout` even after the backend's `set_timeout`. `settings` are the further
    keywords that torch gives gloo's class, which vary with its release.
    """
    gloo = require(dist, "ProcessGroupGloo", "to connect workers")
    purpose = "to choose the address that gloo listens on"
    options = require(gloo, "_Options", purpose)()
    devices = [gloo.create_device(interface=name) for name in interfaces if name] or [gloo.create_device(address)]
    for name, value in {**settings, "_devices": devices, "_threads": 2 * len(devices)}.items():
        require(options, name, purpose)
        setattr(options, name, value)
    set_timeout(options, timeout)
    return gloo(store, rank, size, options)


def intercept(name: str, handler: Handler) -> Callable[..., Any]:
    """Route torch's function `name` to `handler`, and return the original. Call this before the program imports it."""
    original: Callable[..., Any] = require(_c10d, name, _PURPOSE)
    signature = inspect.signature(original)
    if name == NEW and "backend" not in signature.parameters:
        raise missing(f"{NEW}(backend=)", _PURPOSE)

    @functools.wraps(original)
    def intercepted(*arguments: Any, **keywords: Any) -> Any:
        return handler(original, dict(signature.bind(*arguments, **keywords).arguments))

    for module in (_c10d, dist, device_mesh):
        if getattr(module, name, None) is original:
            setattr(module, name, intercepted)
    return original


def intercept_gloo(handler: Callable[..., Any]) -> None:
    """Where torch would call gloo's class, call `handler` with that class and the arguments."""

    class GlooProxy(type):
        def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
            return handler(_GLOO, *arguments, **keywords)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, _GLOO)

        def __getattr__(cls, name: str) -> Any:
            return getattr(_GLOO, name)

    _c10d.ProcessGroupGloo = GlooProxy("ProcessGroupGloo", (), {})


def intercept_transfers(like: Any, handler: Callable[..., Any]) -> None:
    """Route `send` and `recv` of all groups of `like`'s class to `handler(method, group, tensors, peer, tag)`."""

    def intercepted(original: Callable[..., Any]) -> Callable[..., Any]:
        def transfer(group: Any, *arguments: Any, **keywords: Any) -> Any:
            # torch itself passes no keywords, and their names differ between its classes.
            return original(group, *arguments, **keywords) if keywords else handler(original, group, *arguments)

        return transfer

    if (kind := type(like)) not in _intercepted:
        _intercepted.add(kind)
        # `dist.isend` and `dist.irecv` cannot be patched, since `P2POp` and the compiler know them by identity.
        for name in {"send", "recv"} & {*vars(kind)}:
            setattr(kind, name, intercepted(getattr(kind, name)))


def is_batching(group: Any) -> bool:
    """Whether the group is inside `batch_isend_irecv`. NCCL keeps a batch per thread, and launches it at the end."""
    return group in require(require(_c10d, "_world", _PURPOSE), "pg_coalesce_state", _PURPOSE)


def group_in(made: Any) -> Any:
    """The group that `NEW` or `SPLIT` returned. None if this rank is no member."""
    group = made[0] if isinstance(made, tuple) else made
    return group if isinstance(group, dist.ProcessGroup) else None


def name_of(made: Any) -> str:
    """A name for the group that `NEW` or `SPLIT` returned: the same on its ranks, and unique among live groups."""
    if isinstance(made, tuple):
        return str(made[0].group_name)
    # torch 2.9 gives all parts of a split one name.
    return f"{made.group_name}@{dist.get_global_rank(made, 0)}"


def nccl_backend_of(group: Any) -> Any:
    """The NCCL backend of a process group, or None if it has none."""
    if "nccl" not in dist.get_backend_config(group):
        return None
    backend = require(group, "_get_backend", _PURPOSE)(torch.device("cuda"))
    # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps it, and the wrapper may not pass on an abort.
    return getattr(backend, "wrapped_pg", backend)


def collectives_begun(backend: Any) -> int:
    """How many collectives have been queued on the backend. Some backends count sends and receives too."""
    return int(require(backend, "_get_sequence_number_for_group", "to tell which rank hangs")())


@contextmanager
def stopped_when(is_abandoned: Callable[[], bool]) -> Iterator[None]:
    """Once `is_abandoned()`, make this thread raise instead of running another line of `distributed_c10d`.

    A call that a dead peer blocked may go on much later, and would then register its group among the new ones.
    """

    def trace(frame: FrameType, event: str, _: object) -> Any:
        if frame.f_globals is not vars(_c10d):
            return None
        if event == "line" and is_abandoned():
            raise GeneratorExit  # no `except Exception` catches it
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(earlier)


def forget_groups() -> list[Any]:
    """Leave torch as if it had never had a group, but shut none down, since that waits for peers.

    Returns copies of torch's registries. Dropping them runs the groups' destructors, which wait for peers too.
    """
    world = require(_c10d, "_world", _PURPOSE)
    # Releases differ in their registries, so all that there are get cleared.
    names = [name for name, one in vars(type(world)).items() if isinstance(one, property) and name != "pg_config_info"]
    held = [getattr(world, name) for name in names]
    registries = [one for one in held if isinstance(one, dict | list)]
    copies = [one.copy() for one in registries]
    require(_c10d, "_update_default_pg", _PURPOSE)(None)
    for registry in registries:
        registry.clear()
    require(_c10d, "_unregister_all_process_groups", _PURPOSE)()
    require(world, "group_count", _PURPOSE)
    world.group_count = 0
    return copies


def separate_meshes() -> None:
    """Patch DeviceMesh, so that no mesh equals one that was made before the last `forget_meshes`.

    torch treats meshes of one shape as equal, so DTensor's caches would answer with an old mesh's rank and groups.
    Clearing them is not enough: they differ in every release, and some belong to a thread, such as autograd's.
    """
    for name in _SLOW_IMPORTS:  # so that a spare worker has imported them before it is needed
        import_module(name)
    mesh: Any = device_mesh.DeviceMesh
    initialize, equals = mesh.__init__, mesh.__eq__
    unpickle = getattr(mesh, "__setstate__", lambda self, state: self.__dict__.update(state))

    @functools.wraps(initialize)
    def initialize_tagged(self: Any, *arguments: Any, **keywords: Any) -> None:
        self.waypost_era = _generation
        initialize(self, *arguments, **keywords)

    def unpickle_tagged(self: Any, state: Any) -> None:
        """Tag an unpickled mesh too: a program may load DTensors that an earlier call or another process saved."""
        unpickle(self, state)
        self.waypost_era = _generation

    def equals_tagged(self: Any, other: Any) -> bool:
        return self is other or (equals(self, other) is True and self.waypost_era == other.waypost_era)

    mesh.waypost_era, mesh.__init__, mesh.__eq__ = None, initialize_tagged, equals_tagged
    mesh.__setstate__ = unpickle_tagged


def forget_meshes() -> None:
    """Start a new generation of meshes, and clear what torch has cached about the old ones."""
    global _generation
    _generation += 1
    for module, paths in _CACHES.items():
        for path in paths:
            try:
                clear = attrgetter(path)(sys.modules.get(module))
            except AttributeError:
                continue
            clear()
    # This holds the stack of entered meshes, and in some releases the maps between a mesh and its slices.
    for kept in vars(require(device_mesh, "_mesh_resources", _PURPOSE)).values():
        if isinstance(kept, dict | list):
            kept.clear()
    random: Any = import_module("torch.distributed.tensor._random")
    require(random, "_rng_tracker", _PURPOSE)
    random._rng_tracker = None
    # Compiled graphs name their groups, and may have the rank as a constant.
    torch.compiler.reset()
