"""The job's nodes: which ranks share one, what each keeps on its shelves, and how they reach each other."""

import logging
import os
import socket
import threading
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import psutil  # type: ignore[import-untyped,unused-ignore]
from msgspec import Struct

from waypost.checkpoint.coordination.coordinator import Coordinator
from waypost.checkpoint.coordination.secret import share_secret
from waypost.checkpoint.levels.gathered import Gathered, levels_of
from waypost.checkpoint.levels.node_store import NodeStore, bases
from waypost.checkpoint.levels.server import Address, Host, OtherHost, Server, ThisHost
from waypost.checkpoint.levels.sources import Nodes
from waypost.checkpoint.levels.stripes import Redundancy, duties_of
from waypost.checkpoint.levels.survey import PartLocations
from waypost.errors import PeerError, UsageError
from waypost.universal_format.storage import Storage

_log = logging.getLogger("waypost")


@dataclass(frozen=True)
class LevelOptions:
    memory: bool
    staging_dir: str
    redundancy: Redundancy | None
    node: str | None
    local_dir: str | None
    local_every: int | None


class _Arrival(Struct, array_like=True):
    node: str
    # What decides which rounds a rank takes part in.
    options: str
    model: int


class _Roll(Struct, array_like=True):
    nodes: list[int]
    replicas: list[int]


class Cluster:
    """Making one is collective. Ranks that give the same `model` are taken for data-parallel replicas."""

    def __init__(self, coordinator: Coordinator, root: Storage, options: LevelOptions, model: int = 0) -> None:
        self._coordinator, self._root = coordinator, root
        node_stores = [
            NodeStore.of(level, base, root, options.node)
            for level, base in bases(options.staging_dir, options.local_dir)
        ]
        self.disk = node_stores[2] if options.local_dir else None
        # Staging uses the first, and the second when that is full. The disk's own may be the same folder.
        self.staging = [node_store for node_store in node_stores[:2] if options.memory]
        self.here = ThisHost(
            list({node_store.path: node_store for node_store in (*self.staging, *node_stores[2:])}.values())
        )
        self._name = options.node or socket.gethostname()
        shape = f"memory={options.memory}, redundancy={options.redundancy and tuple(options.redundancy)}, "
        shape += f"local_dir {'set' if options.local_dir else 'unset'}, local_every={options.local_every}"
        arrival = _Arrival(options.node or f"{self._name} {_boot_id()}", shape, model)
        roll = coordinator.gather_decide("nodes", "starting", lambda: arrival, _call_roll, (_Arrival, _Roll))
        self.nodes = roll.nodes
        self.node, count = self.nodes[coordinator.rank], max(self.nodes) + 1
        # How many ranks this node has, and how many of them are this one or its replicas.
        self.ranks_here, self.replicas_here = self.nodes.count(self.node), roll.replicas[coordinator.rank]
        self.leads = self.nodes.index(self.node) == coordinator.rank
        self.redundancy = options.redundancy.fitted(count) if options.redundancy and options.memory else None
        if options.redundancy and self.redundancy and self.redundancy.m < options.redundancy.m and not coordinator.rank:
            _log.warning("with %d nodes, snapshots survive the loss of %d at most", count, self.redundancy.m)
        self.duties = duties_of(coordinator.rank, self.nodes, self.redundancy) if self.redundancy else []
        self._secret = share_secret(coordinator) if count > 1 else b""
        self._others: dict[int, OtherHost] = {}
        self._lock = threading.Lock()
        self._announced = count > 1 and bool(self.here.node_stores)
        self.server = self._listen() if self._announced else None

    def host_of_rank(self, rank: int) -> OtherHost:
        if rank not in self._others:
            (posted,) = self._coordinator.fetch({rank: f"address/{rank}"}, "looking up a peer")
            name, address = msgspec.msgpack.decode(posted, type=tuple[str, Address | None])
            if address is None:
                raise PeerError(f"rank {rank} on node {name} could not listen for its peers")
            # Sooner than the deadline, so that there is time to turn to another copy.
            host = OtherHost(f"node {name}", address, self._secret, self._coordinator.timeout / 2)
            with self._lock:
                self._others.setdefault(rank, host)
        return self._others[rank]

    def gather(self, url: str, where: PartLocations, folder: str | None) -> Gathered:
        """One checkpoint on all levels. `folder` is its place in the root, if it is committed."""
        nodes = Nodes(where, self.node, self._host_of_node)
        local = self.here.node_stores[0].storage
        return Gathered(url, nodes, levels_of(nodes, self._root, folder), local.read_threads, local.read_bytes)

    def close(self) -> None:
        for host in self._others.values():
            host.close()
        if self.server is not None:
            self.server.close()

    def _host_of_node(self, node: int) -> Host:
        if node == self.node:
            return self.here
        ranks = [rank for rank, other in enumerate(self.nodes) if other == node]
        return self.host_of_rank(ranks[self._coordinator.rank % len(ranks)])

    def _listen(self) -> Server | None:
        server = None
        try:
            server = Server(self.here, _own_address(), self._secret, self._coordinator.timeout)
        except OSError as error:
            _log.warning("cannot listen for peers (%s); set WAYPOST_PEER_ADDRESS to this node's address", error)
        self._coordinator.post(
            f"address/{self._coordinator.rank}", msgspec.msgpack.encode((self._name, server and server.address))
        )
        return server


def _call_roll(arrivals: list[_Arrival]) -> list[_Roll]:
    for rank, arrival in enumerate(arrivals):
        if arrival.options != arrivals[0].options:
            raise UsageError(f"rank 0 has {arrivals[0].options}, but rank {rank} has {arrival.options}")
    numbers: dict[str, int] = {}
    nodes = [numbers.setdefault(arrival.node, len(numbers)) for arrival in arrivals]
    counts = Counter((arrival.node, arrival.model) for arrival in arrivals)
    return [_Roll(nodes, [counts[arrival.node, arrival.model] for arrival in arrivals])] * len(arrivals)


def _boot_id() -> str:
    """Tells apart machines that have been given the same name."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return ""


def _own_address() -> str:
    """The one address to listen on: that of the interface which the job itself uses."""
    if address := os.environ.get("WAYPOST_PEER_ADDRESS"):
        if not address.strip("0.:"):
            raise OSError(f"{address} stands for every interface, and peers could not find this node by it")
        return address
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        if interface := os.environ.get(variable, "").partition(",")[0].removeprefix("="):
            with suppress(OSError):
                for found in psutil.net_if_addrs().get(interface, ()):
                    if found.family == socket.AF_INET:
                        return str(found.address)
    if not (master := os.environ.get("MASTER_ADDR")):
        return socket.gethostbyname(socket.gethostname())
    family, *_, target = socket.getaddrinfo(master, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)  # sends nothing; it only chooses the route
        return str(probe.getsockname()[0])
