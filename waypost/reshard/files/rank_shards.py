"""Finds one rank's part of a tensor, and where it belongs, in the pickle of a DTensor or a ShardedTensor.

torch pickles the private attributes of these classes, which change between releases. `shard_pickles` writes calls of
their constructors instead. Both forms are read here.
"""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from waypost.errors import UnsupportedError
from waypost.reshard.files.file_tensors import shared
from waypost.reshard.files.unpickling import OpaqueObject, WorkBudget
from waypost.reshard.model.tensors import Array, Tensor
from waypost.universal_format.boxes import Box, Shape
from waypost.universal_format.manifest import MAX_AXES


class UnknownPlacementError(Exception):
    """The DTensor's local part is no box of the whole tensor. The message describes the tensor."""


class MeshPlace(NamedTuple):
    """The ranks that share a tensor, and the place among them of the one that saved."""

    shape: Shape
    coordinate: Shape
    # The DeviceMesh's device type. None for a ShardedTensor, which has a process group and no mesh.
    device: str | None


class RankShard(Tensor):
    """A tensor of which one file has only `pieces`, at `offsets`. It is joined with other ranks', never read."""

    # A large job has half a million of these, so what they have in common is shared, and a lone piece is in no tuple.
    __slots__ = ("_layout", "_pieces")

    def __init__(self, dtype: str, shape: Shape, pieces: Sequence[tuple[Shape, Tensor]], place: MeshPlace) -> None:
        super().__init__(shared(dtype), shared(shape))
        filled = tuple(piece for _, piece in pieces if piece.numel)
        self._pieces = filled[0] if len(filled) == 1 else filled
        self._layout = shared((place, tuple(offset for offset, piece in pieces if piece.numel)))

    @property
    def place(self) -> MeshPlace:
        return self._layout[0]

    @property
    def offsets(self) -> tuple[Shape, ...]:
        return self._layout[1]

    @property
    def pieces(self) -> tuple[Tensor, ...]:
        return (self._pieces,) if isinstance(self._pieces, Tensor) else self._pieces

    def fill(self, box: Box, out: Array) -> None:
        raise UnsupportedError(f"a distributed {self} was saved where no rank's parts are expected, so it is not read")


def chunk_of(size: int, count: int, index: int) -> tuple[int, int]:
    """The start and end of a rank's share as `torch.chunk` cuts it: the last ranks get less, or nothing."""
    step = -(-size // count)
    return min(index * step, size), min((index + 1) * step, size)


def of_dtensor(dtype: Any, shape: Any, state: Any) -> RankShard:
    holder = OpaqueObject("DTensor", ())
    holder.state = state
    local, spec, shape = holder.fields["_local_tensor"], holder.fields["_spec"], _numbers(shape)
    if not isinstance(local, Tensor) or isinstance(local, RankShard):
        raise UnknownPlacementError("a DTensor whose local part is no plain tensor")
    place, placements = _place_in(_field(spec, "mesh", 0)), _field(spec, "placements", 1)
    if not 0 < len(placements) == len(place.shape) == len(place.coordinate):
        raise ValueError("a DTensor does not have a placement for each axis of its mesh")
    if -1 in place.coordinate:
        return RankShard(str(dtype), shape, [], place)
    box = Box.whole(shape)
    for mesh_axis, axis in _cuts(spec, placements, place.shape, len(shape)):
        start, stop = chunk_of(box.shape[axis], place.shape[mesh_axis], place.coordinate[mesh_axis])
        box = box.cut(axis, box.offset[axis] + start, box.offset[axis] + stop)
    # An empty shard has the shape [0] in some releases.
    if local.shape != box.shape and (local.numel or box.volume):
        raise UnknownPlacementError(
            f"a DTensor of shape {list(shape)} whose placements give this rank {list(box.shape)}, though it holds "
            f"{list(local.shape)}"
        )
    return RankShard(str(dtype), shape, [(box.offset, local)], place)


def of_sharded_tensor(state: Any, budget: WorkBudget) -> RankShard:
    shards, whole, group = state[:3]
    budget.charge(shards)
    ranks = group.fields if type(group) is OpaqueObject else vars(group)
    pieces = [
        (_numbers(_field(_field(one, "metadata", 1), "shard_offsets", 0)), _field(one, "tensor", 0)) for one in shards
    ]
    shape, properties = _numbers(_field(whole, "size", 1)), _field(whole, "tensor_properties", 2)
    if any(not isinstance(piece, Tensor) or not len(at) == len(piece.shape) == len(shape) for at, piece in pieces):
        raise ValueError("a ShardedTensor has a shard that is no part of it")
    place = MeshPlace(_numbers([ranks["local_world_size"]]), _numbers([ranks["local_rank"]]), None)
    if place.coordinate >= place.shape:
        raise ValueError("a ShardedTensor was saved by no rank of its group")
    return RankShard(str((properties.args or properties.state)[0]), shape, pieces, place)


def _field(record: Any, name: str, position: int) -> Any:
    """An attribute of a pickled object, or the argument of its constructor that sets it."""
    fields = record.fields
    return fields[name] if name in fields else record.args[position]


def _numbers(values: Any) -> Shape:
    if len(values) > MAX_AXES or not all(type(value) is int and 0 <= value < 1 << 63 for value in values):
        raise ValueError("a distributed tensor has a size or an offset that none can have")
    return tuple(values)


def _place_in(mesh: OpaqueObject) -> MeshPlace:
    fields = mesh.fields
    if "_layout" in fields:
        # A mesh axis that was flattened from several has a tuple of sizes.
        layout = fields["_layout"].fields
        axes = [axis.fields["shape"] for axis in layout["axes"]] if "axes" in layout else layout["shape"]
        shape = _numbers([_product(axis) for axis in (axes if isinstance(axes, tuple | list) else [axes])])
    else:
        shape = _field(mesh, "mesh", 1).shape
    device, coordinate = fields.get("_device_type", fields.get("device_type")), fields["_coordinate_on_dim"]
    if coordinate is None:  # the rank is outside the mesh
        return MeshPlace(shape, (-1,) * len(shape), device)
    if type(device) is not str or any(at >= size for at, size in zip(_numbers(coordinate), shape, strict=True)):
        raise ValueError("a DeviceMesh has no device type, or no place for its rank")
    return MeshPlace(shape, tuple(coordinate), device)


def _product(sizes: Any, depth: int = 0) -> int:
    if type(sizes) is int or depth > 2 or len(sizes) > 8:
        return _numbers([sizes])[0]
    return prod(_product(size, depth + 1) for size in sizes)


def _cuts(spec: OpaqueObject, placements: Sequence[OpaqueObject], mesh: Shape, ndim: int) -> list[tuple[int, int]]:
    """Each mesh axis that cuts the tensor, with the tensor's axis, in the order in which they cut."""
    order: dict[int, list[int]] = {}
    for mesh_axis in reversed(range(len(mesh))):
        placement = placements[mesh_axis]
        if (kind := placement.kind.rpartition(".")[2]) == "Replicate":
            continue
        if kind not in ("Shard", "_StridedShard"):
            raise UnknownPlacementError(f"a DTensor with the placement {kind[:80]}; redistribute it before saving")
        later = order.setdefault(range(ndim)[_field(placement, "dim", 0)], [])
        # A strided shard cuts what later mesh axes have cut already, as FSDP does after tensor parallelism.
        factor = placement.fields["split_factor"] if kind == "_StridedShard" else 1
        fitting = [at for at in range(len(later) + 1) if prod(mesh[axis] for axis in later[:at]) == factor]
        if not fitting:
            raise UnknownPlacementError("a DTensor whose strided shard is no one box; redistribute it before saving")
        later.insert(fitting[0], mesh_axis)
    if not any(placement.kind.endswith("_StridedShard") for placement in placements):
        for entry in spec.fields.get("shard_order") or ():
            axis, mesh_axes = entry.args
            if sorted(mesh_axes) != sorted(order[axis]):
                raise ValueError("a DTensor's order of shards does not fit its placements")
            order[axis] = list(mesh_axes)
    return [(mesh_axis, axis) for axis, mesh_axes in order.items() for mesh_axis in mesh_axes]
