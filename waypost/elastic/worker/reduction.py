"""Tools for summing gradients: flat buckets, and a sum that rounds alike at any world size.

For that sum the microbatches are the leaves of one binary tree, and a node is its left child plus its right. Each rank
has a run of leaves and adds up the subtrees that lie within it. Each then takes one slice of every rank's subtrees,
finishes the tree for that slice, and hands the result to all.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from waypost.checkpoint.torch_compat.tensors import foreach_copy_, foreach_zero_, local_of
from waypost.elastic.worker.group import AbortableGroup
from waypost.errors import StateError

BUCKET_BYTES = 25 << 20
# The first bucket is small, so that reducing starts early.
_FIRST_BUCKET_BYTES = 1 << 20
# Kernels may round differently at another alignment.
_ALIGNMENT = 64
SPARSE_REFUSED = "sparse gradients cannot be reduced; make the embedding with sparse=False"


class Bucket:
    """The gradients of some parameters, side by side in one flat tensor. `numbers` are the parameters' indices.

    Of a sharded parameter it holds this worker's shard.
    """

    def __init__(self, numbers: list[int], parameters: Sequence[Tensor]) -> None:
        self.numbers, self.parameters = numbers, [parameters[number] for number in numbers]
        self._starts, self.numel = [], 0
        for parameter in map(local_of, self.parameters):
            self._starts.append(self.numel)
            self.numel += parameter.numel() + -parameter.numel() % (_ALIGNMENT // parameter.itemsize)

    def zeros(self) -> Tensor:
        return local_of(self.parameters[0]).new_zeros(self.numel, requires_grad=False)

    def views(self, flat: Tensor) -> list[Tensor]:
        """Each parameter's view of `flat`, with the parameter's strides, as fused optimizers need."""
        return [
            flat.as_strided(p.shape, torch.empty_like(p, device="meta").stride(), flat.storage_offset() + start)
            for p, start in zip(map(local_of, self.parameters), self._starts, strict=True)
        ]

    def pack(self, views: list[Tensor]) -> None:
        """Copy the parameters' gradients into their views. One that has none counts as zero."""
        pairs = [(view, p.grad) for view, p in zip(views, self.parameters, strict=True) if p.grad is not None]
        if any(grad.layout is not torch.strided for _, grad in pairs):
            raise StateError(SPARSE_REFUSED)
        with torch.no_grad():
            foreach_copy_([view for view, _ in pairs], [local_of(grad) for _, grad in pairs])
            foreach_zero_([view for view, p in zip(views, self.parameters, strict=True) if p.grad is None])


def buckets_of(parameters: Sequence[Tensor]) -> list[Bucket]:
    """Group the parameters by dtype and device, last ones first, as backward produces their gradients."""
    filling: dict[object, tuple[list[int], int]] = {}
    groups: list[list[int]] = []
    for number in reversed(range(len(parameters))):
        kind = parameters[number].dtype, parameters[number].device
        numbers, nbytes = filling.pop(kind, ([], 0))
        numbers.append(number)
        if (nbytes := nbytes + local_of(parameters[number]).nbytes) >= (
            BUCKET_BYTES if groups else _FIRST_BUCKET_BYTES
        ):
            groups.append(numbers)
        else:
            filling[kind] = numbers, nbytes
    return [Bucket(numbers, parameters) for numbers in (*groups, *(numbers for numbers, _ in filling.values()))]


def signature_of(parameters: Sequence[Tensor]) -> object:
    return [(id(p), p.dtype, p.shape, p.device) for p in parameters]


def as_real(flat: Tensor) -> Tensor:
    return torch.view_as_real(flat).flatten() if flat.is_complex() else flat


class Subtree(NamedTuple):
    """The leaves from `first` on, a power of two of them."""

    first: int
    width: int


def subtrees(leaves: range) -> list[Subtree]:
    """The largest whole subtrees that make up a range of leaves."""
    nodes, at = [], leaves.start
    while at < leaves.stop:
        width = 1 << ((leaves.stop - at).bit_length() - 1)
        nodes.append(Subtree(at, min(width, at & -at) if at else width))
        at += nodes[-1].width
    return nodes


def tree_sum(nodes: list[list[Subtree]], sums: Iterable[Tensor], count: int) -> Tensor:
    """The total of `count` leaves, from each rank's `nodes` and the sums of all those in order. It adds in place."""
    known = dict(zip(chain(*nodes), sums, strict=True))
    return _total_of(known, Subtree(0, 1 << (count - 1).bit_length()), count)


def _total_of(known: Mapping[Subtree, Tensor], node: Subtree, count: int) -> Tensor:
    if node in known:
        return known[node]
    half = node.width // 2
    left = _total_of(known, Subtree(node.first, half), count)
    return left.add_(_total_of(known, Subtree(node.first + half, half), count)) if node.first + half < count else left


def tree_all_reduce(
    group: AbortableGroup, out: Tensor, own: list[Tensor], nodes: list[list[Subtree]], count: int
) -> None:
    """Collective. Put the total of `count` leaves in `out`. Each rank has its `nodes`; `own` are this one's sums."""
    if group.size == 1:
        out.copy_(tree_sum(nodes, own, count))
        return
    widths = [len(part) for part in out.tensor_split(group.size)]
    mine, slices = widths[group.rank], [flat.split(widths) for flat in own]
    sent = torch.cat([out[:0], *(parts[rank] for rank in range(group.size) for parts in slices)])
    received = out.new_empty(mine * sum(map(len, nodes)))
    incoming, outgoing = [mine * len(held) for held in nodes], [width * len(own) for width in widths]
    group.finish([group.all_to_all(received, sent, incoming, outgoing)])
    total = tree_sum(nodes, received.view(sum(map(len, nodes)), mine), count)
    group.finish([group.all_to_all(out, total.repeat(group.size), widths, [mine] * group.size)])
