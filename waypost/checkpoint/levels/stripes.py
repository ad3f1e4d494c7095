"""Which rank keeps parity for which others.

Nodes stand in a ring, and a stripe starts at each: m nodes keep its parity, and the next k each give one of the k
chunks of a rank's part. So any m nodes can be lost, every node keeps m/k of what it holds, and the number of nodes
need not be a multiple of anything. With k = 1 the parity is a plain copy.
"""

from collections.abc import Sequence
from typing import NamedTuple

from waypost.errors import UsageError

MAX_K = 32


class Redundancy(NamedTuple):
    k: int
    m: int

    @classmethod
    def checked(cls, given: object) -> "Redundancy | None":
        if given is None:
            return None
        if isinstance(given, tuple | list) and [type(number) for number in given] == [int, int]:
            k, m = given
            if 1 <= k <= MAX_K and m in (1, 2):
                return cls(k, m)
        raise UsageError(f"redundancy must be None or (k, m), with k from 1 to {MAX_K} and m 1 or 2, not {given!r}")

    def fitted(self, nodes: int) -> "Redundancy | None":
        """The most redundancy that this many nodes allow. Surviving m losses comes before saving memory."""
        m = min(self.m, nodes - 1)
        return Redundancy(min(self.k, nodes - m), m) if m else None


class ParityTask(NamedTuple):
    """Keep parity number `index` over chunk 0 of the first of `ranks`, chunk 1 of the second, and so on."""

    index: int  # type: ignore[assignment]
    ranks: tuple[int | None, ...]


def parity_tasks_of(rank: int, nodes: Sequence[int], redundancy: Redundancy) -> list[ParityTask]:
    """`nodes[r]` is the number of rank r's node. A node's i-th rank shares stripes with the i-th of the others."""
    ranks_on: list[list[int]] = [[] for _ in range(max(nodes) + 1)]
    for other, node in enumerate(nodes):
        ranks_on[node].append(other)
    here = ranks_on[nodes[rank]]
    tasks = []
    for index in range(redundancy.m):
        first = nodes[rank] - index + redundancy.m
        data_nodes = [ranks_on[(first + chunk) % len(ranks_on)] for chunk in range(redundancy.k)]
        # A node with fewer ranks than the data nodes gives each of its ranks several stripes.
        for local_rank in range(here.index(rank), max(map(len, data_nodes)), len(here)):
            tasks.append(
                ParityTask(index, tuple(ranks[local_rank] if local_rank < len(ranks) else None for ranks in data_nodes))
            )
    return tasks


def chunk_span(nbytes: int, chunk: int, k: int) -> tuple[int, int]:
    """Where chunk number `chunk` starts and stops, if `nbytes` are cut into `k`."""
    return nbytes * chunk // k, nbytes * (chunk + 1) // k
