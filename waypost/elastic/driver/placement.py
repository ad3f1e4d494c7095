"""Which node a worker should go to, and how it numbers that node's GPUs."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import count
from typing import NamedTuple

# Ray counts resources in ten-thousandths.
_RESOLUTION = 1e-5


class Location(NamedTuple):
    """Where Ray has put a worker. GPUs are named as in CUDA_VISIBLE_DEVICES."""

    node: str
    own: list[str]  # the worker's GPUs
    every: list[str]  # all the GPUs that Ray hands out on the node


class NodePlacement:
    """Tracks where a job's workers are. With `local_ranks`, those on a node get different device indices, from 0."""

    def __init__(self, needs: Mapping[str, float], local_ranks: bool) -> None:
        self._needs = {name: amount for name, amount in needs.items() if amount}
        self._local_ranks = local_ranks
        # By worker: the node that it is on or on its way to, and its GPU's index and name.
        self._nodes: dict[int, str] = {}
        self._gpus: dict[int, tuple[int, str]] = {}
        self._room = Counter[str]()

    def survey(self, free: Mapping[str, Mapping[str, float]]) -> None:
        """Take note of each node's free resources."""
        self._room.clear()
        for node, has in free.items():
            fits = (int((has.get(name, 0) + _RESOLUTION) / amount) for name, amount in self._needs.items())
            self._room[node] = min(fits, default=1)

    def pack(self, worker: int, avoid: Collection[str]) -> str | None:
        """The node with room that has most of the job's workers, or else the most room. None if all are full."""
        per_node = Counter(self._nodes.values())
        roomy = [node for node, room in self._room.items() if room > 0 and node not in avoid]
        if not roomy:
            return None
        node = self._nodes[worker] = max(roomy, key=lambda node: (per_node[node], self._room[node], node))
        self._room[node] -= 1
        return node

    def arrive(self, worker: int, location: Location) -> tuple[list[str], int]:
        """The GPUs that the worker is to see, in order, and the index of its own.

        CUDA reads that list only once, so a process keeps its index for life, whatever its rank.
        """
        self._nodes[worker] = location.node
        # A share of a GPU uses no NCCL, a worker with several counts its own from 0, and CUDA shows only one MIG slice.
        if self._needs.get("GPU") != 1 or len(location.own) != 1 or location.own[0].startswith("MIG-"):
            return location.own, 0
        (own,) = location.own
        neighbours = (gpu for other, gpu in self._gpus.items() if self._nodes[other] == location.node)
        # Ray may have handed on the GPU of a worker whose death is not known here yet.
        taken = {index: gpu for index, gpu in neighbours if gpu != own}
        index = next(index for index in count() if index not in taken)
        if self._local_ranks:
            self._gpus[worker] = index, own
        ordered = _ordered(location.every, taken | {index: own})
        return ordered, ordered.index(own)

    def forget(self, worker: int) -> None:
        """Free the worker's device index for the next worker on its node."""
        self._nodes.pop(worker, None)
        self._gpus.pop(worker, None)


def _ordered(every: Sequence[str], fixed: Mapping[int, str]) -> list[str]:
    """Order a node's GPUs, with those of the job's workers at their `fixed` indices, so that all mostly agree."""
    ordered = [gpu for gpu in every if gpu not in fixed.values()]
    for index, gpu in sorted(fixed.items()):
        ordered.insert(index, gpu)
    return ordered
