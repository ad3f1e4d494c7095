"""A sum of the microbatches' gradients whose every rounding is the same at any world size.

The microbatches are the leaves of one binary tree, and a node is its left child plus its right. Each rank has a run of
leaves and adds up the subtrees that lie within it. Each then takes one slice of every rank's subtrees, finishes the
tree for that slice, and hands the result to all.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from waypost.elastic.worker.group import AbortableGroup


class Subtree(NamedTuple):
    """The leaves from `first` on, a power of two of them."""

    first: int
    width: int


def subtrees(leaves: range) -> list[Subtree]:
    """The largest whole subtrees that make up a run."""
    nodes, at = [], leaves.start
    while at < leaves.stop:
        width = 1 << ((leaves.stop - at).bit_length() - 1)
        nodes.append(Subtree(at, min(width, at & -at) if at else width))
        at += nodes[-1].width
    return nodes


def total_of(known: Mapping[Subtree, torch.Tensor], node: Subtree, count: int) -> torch.Tensor:
    """It adds in place. Leaves from `count` on do not exist."""
    if node in known:
        return known[node]
    half = node.width // 2
    left = total_of(known, Subtree(node.first, half), count)
    return left.add_(total_of(known, Subtree(node.first + half, half), count)) if node.first + half < count else left


def tree_all_reduce(
    group: AbortableGroup, out: torch.Tensor, own: list[torch.Tensor], nodes: list[list[Subtree]], count: int
) -> None:
    """Collective. Put the total of `count` leaves in `out`. Each rank has its `nodes`; `own` are this one's sums."""
    root = Subtree(0, 1 << (count - 1).bit_length())
    if group.size == 1:
        out.copy_(total_of(dict(zip(nodes[0], own, strict=True)), root, count))
        return
    widths = [len(part) for part in out.tensor_split(group.size)]
    mine, slices = widths[group.rank], [flat.split(widths) for flat in own]
    sent = torch.cat([out[:0], *(parts[rank] for rank in range(group.size) for parts in slices)])
    received = out.new_empty(mine * sum(map(len, nodes)))
    incoming, outgoing = [mine * len(held) for held in nodes], [width * len(own) for width in widths]
    group.finish([group.all_to_all(received, sent, incoming, outgoing)])
    every = [node for held in nodes for node in held]
    total = total_of(dict(zip(every, received.view(len(every), mine), strict=True)), root, count)
    group.finish([group.all_to_all(out, total.repeat(group.size), widths, [mine] * group.size)])
