"""Which loose workers make a replica, and which shard each of them gets. A replica belongs on few nodes."""

from collections.abc import Callable, Iterable

from waypost.elastic.controller.state import Worker


def by_node(workers: Iterable[Worker]) -> dict[str, list[Worker]]:
    nodes: dict[str, list[Worker]] = {}
    for worker in workers:
        nodes.setdefault(worker.node, []).append(worker)
    return nodes


def groups_of(loose: list[Worker], size: int, across_nodes: bool) -> list[list[Worker]]:
    """As many groups of `size` as each node can fill by itself, and then, if `across_nodes`, as the rest can."""
    groups: list[list[Worker]] = []
    left_over: list[list[list[Worker]]] = [[] for _ in range(size)]  # by their number, each node's remaining workers
    for workers in by_node(loose).values():
        whole = len(workers) // size * size
        groups += [workers[first : first + size] for first in range(0, whole, size)]
        left_over[len(workers) - whole].append(workers[whole:])
    for _ in range(len(loose) // size - len(groups) if across_nodes else 0):
        group: list[Worker] = []
        while room := size - len(group):
            # The smallest node that completes the group, or else the largest.
            count = next(count for count in (*range(room, size), *range(room - 1, 0, -1)) if left_over[count])
            workers = left_over[count].pop(0)
            group += workers[:room]
            left_over[len(workers[room:])].append(workers[room:])
        groups.append(group)
    return groups


def filled(core: list[Worker], loose: list[Worker], size: int) -> list[Worker]:
    """`core`, and as many of `loose` as make it `size`: first those that may stay, and those on its nodes."""
    nodes, others = {worker.node for worker in core}, by_node(worker for worker in loose if worker not in core)
    fillers = [worker for workers in others.values() for worker in workers]
    fillers.sort(key=lambda w: (bool(w.evict_reason), w.node not in nodes, -len(others[w.node])))
    return core + fillers[: size - len(core)]


def by_shard(group: list[Worker], keeps_shard: Callable[[Worker], bool]) -> list[Worker]:
    """The group in the order of its shards. Of two that would keep the same shard, the first does."""
    kept = {worker.shard: worker for worker in reversed(group) if keeps_shard(worker)}
    # A node's ranks follow each other, since tensor parallelism is along the mesh's last dimension.
    others = (w for workers in by_node(group).values() for w in workers if kept.get(w.shard) is not w)
    return [kept.get(shard) or next(others) for shard in range(len(group))]
