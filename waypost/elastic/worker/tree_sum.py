"""A sum of the microbatches' gradients whose every rounding is the same at any world size.

The microbatches are the leaves of one binary tree, and a node is its left child plus its right. Each rank has a run of
leaves and adds up the subtrees that lie within it. Each then takes one slice of every rank's subtrees, finishes the
tree for that slice, and hands the result to all.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from waypost.checkpoint.torch_compat.tensors import foreach_add_
from waypost.elastic.worker.buckets import as_real
from waypost.elastic.worker.controller_client import ControllerClient
from waypost.elastic.worker.gradients import Reducer
from waypost.elastic.worker.group import Group


class Node(NamedTuple):
    """The leaves from `first` on, a power of two of them."""

    first: int
    width: int


def subtrees(leaves: range) -> list[Node]:
    """The largest whole subtrees that make up a run."""
    nodes, at = [], leaves.start
    while at < leaves.stop:
        width = 1 << ((leaves.stop - at).bit_length() - 1)
        nodes.append(Node(at, min(width, at & -at) if at else width))
        at += nodes[-1].width
    return nodes


def total_of(known: Mapping[Node, torch.Tensor], node: Node, count: int) -> torch.Tensor:
    """It adds in place. Leaves from `count` on do not exist."""
    if node in known:
        return known[node]
    half = node.width // 2
    left = total_of(known, Node(node.first, half), count)
    return left.add_(total_of(known, Node(node.first + half, half), count)) if node.first + half < count else left


def sum_over(group: Group, out: torch.Tensor, own: list[torch.Tensor], nodes: list[list[Node]], count: int) -> None:
    """Collective. Put the total of `count` leaves in `out`. Each rank has its `nodes`; `own` are this one's sums."""
    root = Node(0, 1 << (count - 1).bit_length())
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


class TreeSum(Reducer):
    def __init__(self, parameters: Sequence[torch.Tensor], group: Group, client: ControllerClient) -> None:
        super().__init__(parameters, group, client)
        self._shares: Sequence[range] = ()
        # A set of gradients is a flat tensor and its views for each bucket. Spare ones are used again.
        self._stack: list[tuple[Node, _Gradients]] = []
        self._short: tuple[int, _Gradients] | None = None
        self._spare: list[_Gradients] = []

    def begin(self, shares: Sequence[range]) -> None:
        super().begin(shares)
        self._shares, self._stack, self._short = shares, [], None

    def after(self, microbatch: int, short: bool) -> None:
        self._note_used()
        gradients = self._spare.pop() if self._spare else _Gradients([], [])
        for at, bucket in enumerate(self._buckets):
            if at == len(gradients.flats):
                gradients.flats.append(bucket.zeros())
                gradients.views.append(bucket.views(gradients.flats[at]))
            bucket.pack(gradients.views[at])
        self.clear()
        if short:
            self._short = microbatch, gradients
        else:
            self._push(microbatch, gradients)

    def reduce(self, short_weight: float) -> bool:
        if self._short is not None:
            for flat in self._short[1].flats:
                flat.mul_(short_weight)
            self._push(*self._short)
        nodes, count = [subtrees(run) for run in self._shares], self._shares[-1].stop
        for at, flat in enumerate(self._flats):
            own = [as_real(gradients.flats[at]) for _, gradients in self._stack]
            sum_over(self._group, as_real(flat), own, nodes, count)
        self._spare += [gradients for _, gradients in self._stack]
        self._stack, self._short = [], None
        return True

    def _push(self, microbatch: int, gradients: "_Gradients") -> None:
        node = Node(microbatch, 1)
        while (
            self._stack and self._stack[-1][0] == Node(node.first - node.width, node.width) and node.first & node.width
        ):
            left, sums = self._stack.pop()
            foreach_add_(sums.flats, gradients.flats)
            self._spare.append(gradients)
            node, gradients = Node(left.first, 2 * node.width), sums
        self._stack.append((node, gradients))


class _Gradients(NamedTuple):
    flats: list[torch.Tensor]
    views: list[list[torch.Tensor]]
