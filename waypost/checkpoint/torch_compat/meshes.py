"""For calling a program again in one process: keeping what DTensor remembers of its old meshes from the new ones.

torch takes two meshes of the same shape for equal, so its caches would answer for a new mesh with the old one, which
has this process's old rank and its old groups. Clearing the caches is not enough. They differ in every release, and
some belong to a thread, such as the one on which autograd runs a GPU's backward pass.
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
# By module, what clears a cache. That only frees the old meshes and groups, so a release may lack any of these.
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

_era = 0


def separate_meshes() -> None:
    """From now on, no mesh equals one that was made before the last `forget_meshes`."""
    for name in _SLOW_IMPORTS:  # so that a spare has them
        import_module(name)
    mesh: Any = DeviceMesh
    initialize, equals = mesh.__init__, mesh.__eq__
    unpickle = getattr(mesh, "__setstate__", lambda self, state: self.__dict__.update(state))

    @functools.wraps(initialize)
    def initialize_in_era(self: Any, *arguments: Any, **keywords: Any) -> None:
        self.waypost_era = _era
        initialize(self, *arguments, **keywords)

    def unpickle_in_era(self: Any, state: Any) -> None:
        """A program may load DTensors that an earlier call or another process has saved."""
        unpickle(self, state)
        self.waypost_era = _era

    def equals_in_era(self: Any, other: Any) -> bool:
        return self is other or (equals(self, other) is True and self.waypost_era == other.waypost_era)

    mesh.waypost_era, mesh.__init__, mesh.__eq__ = None, initialize_in_era, equals_in_era
    mesh.__setstate__ = unpickle_in_era


def forget_meshes() -> None:
    global _era
    _era += 1
    for module, paths in _CACHES.items():
        for path in paths:
            try:
                clear = attrgetter(path)(sys.modules.get(module))
            except AttributeError:
                continue
            clear()
    # The stack of entered meshes, and in some releases the maps between a mesh and its slices.
    for kept in vars(require(sys.modules[DeviceMesh.__module__], "_mesh_resources", _PURPOSE)).values():
        if isinstance(kept, dict | list):
            kept.clear()
    random: Any = import_module("torch.distributed.tensor._random")
    require(random, "_rng_tracker", _PURPOSE)
    random._rng_tracker = None
    # Compiled graphs name their groups, and may have the rank as a constant.
    torch.compiler.reset()
