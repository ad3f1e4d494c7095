"""Keeps DTensor from confusing old device meshes with new ones, when restart mode calls a program again.

torch treats two meshes of the same shape as equal, so its caches would answer for a new mesh with the old one, which
has this process's old rank and groups. Clearing the caches is not enough: they differ in every release, and some belong
to a thread, such as autograd's for a GPU. So each mesh is tagged with a generation, which equality compares.
"""

import functools
import sys
from importlib import import_module
from operator import attrgetter
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from waypost.checkpoint.torch_compat.features import require

_PURPOSE = "to call a program again in restart mode"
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


def separate_meshes() -> None:
    """Patch DeviceMesh, so that no mesh equals one that was made before the last `forget_meshes`."""
    for name in _SLOW_IMPORTS:  # so that a spare worker has imported them before it is needed
        import_module(name)
    mesh: Any = DeviceMesh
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
    for kept in vars(require(sys.modules[DeviceMesh.__module__], "_mesh_resources", _PURPOSE)).values():
        if isinstance(kept, dict | list):
            kept.clear()
    random: Any = import_module("torch.distributed.tensor._random")
    require(random, "_rng_tracker", _PURPOSE)
    random._rng_tracker = None
    # Compiled graphs name their groups, and may have the rank as a constant.
    torch.compiler.reset()
