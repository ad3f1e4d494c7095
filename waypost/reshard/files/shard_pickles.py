"""Describes one rank's DTensors and ShardedTensors to the pickler, cut along their first axis as FSDP cuts them.

The pickles call the classes' constructors, which are stable, and leave their private attributes to the torch that
loads them. Such a file needs `weights_only=False`, as do torch's own with these classes.
"""

from argparse import Namespace
from math import prod
from typing import Any

import numpy as np

from waypost.reshard.files.rank_shards import chunk_of
from waypost.reshard.files.torch_writer import PickleCall, PickleGlobal, PickleShared
from waypost.reshard.model.tensors import Constant, Tensor
from waypost.universal_format.boxes import Shape, strides_of
from waypost.universal_format.values import DeviceName, DTypeName, Size

_TENSOR = "torch.distributed.tensor"
_SHARD = "torch.distributed._shard"


class DTensors:
    """Makes a rank's DTensors. The mesh's last axis shards them, and an axis before it replicates them."""

    def __init__(self, rank: int, mesh: Shape, names: tuple[str, ...], device: str) -> None:
        self._index, self._count = rank % mesh[-1], mesh[-1]
        replicas = [PickleCall(f"{_TENSOR}.Replicate")] * (len(mesh) - 1)
        self._placements = (*replicas, PickleCall(f"{_TENSOR}.Shard", (0,)))
        self._mesh = _device_mesh(rank, mesh, names, device)

    def __call__(self, whole: Tensor) -> PickleCall:
        meta = (Size(whole.shape), _strides(whole), DTypeName(whole.dtype))
        arguments = (self._mesh, self._placements, PickleCall(f"{_TENSOR}._dtensor_spec.TensorMeta", meta))
        state = {
            "_local_tensor": whole.narrow(0, *chunk_of(whole.shape[0], self._count, self._index)),
            "_spec": PickleCall(f"{_TENSOR}._dtensor_spec.DTensorSpec", arguments),
        }
        return _subclass(f"{_TENSOR}.DTensor", whole, (None, state))


class ShardedTensors:
    """Makes a rank's ShardedTensors, which all ranks of the job share."""

    def __init__(self, rank: int, world_size: int) -> None:
        self._rank, self._world_size = rank, world_size
        # Loading only compares these four numbers with its own. Their class is nested, and so has no dotted name.
        self._group = Namespace(
            local_rank=rank, global_rank=rank, local_world_size=world_size, global_world_size=world_size
        )
        self._places = [f"rank:{other}/cpu" for other in range(world_size)]
        self._spec = PickleShared(PickleCall(f"{_SHARD}.sharding_spec.ChunkShardingSpec", (0, self._places)))
        self._metadata: dict[tuple[str, Shape], PickleShared] = {}

    def __call__(self, whole: Tensor) -> PickleCall:
        if (key := (whole.dtype, whole.shape)) not in self._metadata:
            shards = [shard for rank in range(self._world_size) if (shard := self._shard_of(whole, rank))]
            properties = PickleCall(f"{_SHARD}.sharded_tensor.TensorProperties", (DTypeName(whole.dtype),))
            arguments = (shards, Size(whole.shape), properties)
            self._metadata[key] = PickleShared(PickleCall(f"{_SHARD}.sharded_tensor.ShardedTensorMetadata", arguments))
        local, own = [], self._shard_of(whole, self._rank)
        if own:
            piece = whole.narrow(0, *chunk_of(whole.shape[0], self._world_size, self._rank))
            local.append(PickleCall(f"{_SHARD}.sharded_tensor.Shard", (piece, own)))
        state = (local, self._metadata[key], self._group, self._spec, False)
        return _subclass(f"{_SHARD}.sharded_tensor.ShardedTensor", whole, state)

    def _shard_of(self, whole: Tensor, rank: int) -> PickleCall | None:
        box = whole.whole.cut(0, *chunk_of(whole.shape[0], self._world_size, rank))
        arguments = (list(box.offset), list(box.shape), self._places[rank])
        return PickleCall(f"{_SHARD}.metadata.ShardMetadata", arguments) if box.shape[0] else None


def _strides(whole: Tensor) -> Shape:
    return strides_of(tuple(size or 1 for size in whole.shape))


def _subclass(name: str, whole: Tensor, state: Any) -> PickleCall:
    kind, layout = PickleGlobal(name), PickleCall("torch.serialization._get_layout", ("torch.strided",))
    outer = (kind, DTypeName(whole.dtype), whole.shape, _strides(whole), 0, layout, DeviceName("cpu"), False)
    rebuild = PickleGlobal("torch._utils._rebuild_wrapper_subclass")
    return PickleCall("torch._tensor._rebuild_from_type_v2", (rebuild, kind, outer, state))


def _device_mesh(rank: int, shape: Shape, names: tuple[str, ...], device: str) -> PickleShared:
    """A mesh that equals the one which `init_device_mesh` gives this rank, and that loads without a process group."""
    ranks = np.arange(prod(shape), dtype=np.int32).reshape(shape)
    if len(shape) == 1:
        coordinate, groups = [rank], [("0", ranks.tolist())]
    else:
        # torch numbers process groups as they are made: the default one, the mesh's columns, and then its rows.
        row, column = coordinate = list(divmod(rank, shape[1]))
        groups = [(str(1 + column), ranks[:, column].tolist()), (str(1 + shape[1] + row), ranks[row].tolist())]
    # Each attribute is given under the names of older and of newer releases.
    state = {
        "device_type": device,
        "_device_type": device,
        "mesh_dim_names": names,
        "_mesh_dim_names": names,
        "_rank": rank,
        "_coordinate_on_dim": coordinate,
        "_dim_group_names": [name for name, _ in groups],
        "_dim_group_infos": [(f"ptd:{name}", members, name) for name, members in groups],
    }
    # For "xla" alone the constructor asks nothing of the process group.
    return PickleShared(PickleCall("torch.distributed.device_mesh.DeviceMesh", ("xla", Constant(ranks))), state)
