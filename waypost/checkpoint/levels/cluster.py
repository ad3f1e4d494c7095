"""The job's nodes: which ranks share one, what each keeps in its node stores, and how they reach each other."""

import hmac
import logging
import os
import secrets
import socket
from collections import Counter
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.hpke import AEAD, KDF, KEM, Suite
from msgspec import Struct

from waypost.checkpoint.coordination.coordinator import Coordinator
from waypost.checkpoint.levels.multi_level import MultiLevelStorage, NodeIndex, levels_of
from waypost.checkpoint.levels.node_store import NodeStore, bases
from waypost.checkpoint.levels.parity import Redundancy, parity_tasks_of
from waypost.checkpoint.levels.parts import PartLocations
from waypost.checkpoint.levels.server import Address, LocalNode, NodeReader, PeerServer, RemoteNode
from waypost.checkpoint.options import CheckpointerOptions, checked_node
from waypost.errors import PeerError, UsageError
from waypost.universal_format.storage import Storage

_log = logging.getLogger("waypost")
_SUITE = Suite(KEM.X25519, KDF.HKDF_SHA256, AEAD.AES_128_GCM)
_SECRET_PURPOSE = b"waypost peer secret"


class _RankInfo(Struct, array_like=True):
    node: str
    # The options that decide which rounds a rank takes part in, and so must be the same on all.
    options: str
    # A digest of the model. Ranks with the same one count as data-parallel replicas.
    model: int


class _Topology(Struct, array_like=True):
    # By rank: its node's number, and how many ranks on that node have the same model.
    nodes: list[int]
    replicas: list[int]


class Cluster:
    """This rank's view of the job's nodes, with its server and its connections to them. Making one is collective."""

    def __init__(self, coordinator: Coordinator, root: Storage, options: CheckpointerOptions, model: int = 0) -> None:
        self._coordinator, self._root = coordinator, root
        node, wanted = checked_node(options.node), Redundancy.checked(options.redundancy)
        folders = bases(str(options.staging_dir), None if options.local_dir is None else str(options.local_dir))
        node_stores = [NodeStore.of(level, base, root, node) for level, base in folders]
        self.disk = node_stores[2] if options.local_dir else None
        # Staging uses the first, and the second when that is full. `local_dir` may be the same folder as the second.
        self.staging = node_stores[:2] if options.memory else []
        self.here = LocalNode(list({store.path: store for store in (*self.staging, *node_stores[2:])}.values()))
        self._name = node or socket.gethostname()
        settings = f"memory={bool(options.memory)}, redundancy={wanted and tuple(wanted)}, "
        settings += f"local_dir {'set' if options.local_dir else 'unset'}, local_every={options.local_every}"
        info = _RankInfo(node or f"{self._name} {_boot_id()}", settings, model)
        topology = coordinator.gather_decide("nodes", "starting", lambda: info, _topology_of, (_RankInfo, _Topology))
        self.nodes = topology.nodes
        self.node, count = self.nodes[coordinator.rank], max(self.nodes) + 1
        # How many ranks this node has, and how many of them are this one or its replicas.
        self.ranks_here, self.replicas_here = self.nodes.count(self.node), topology.replicas[coordinator.rank]
        # The first rank of each node looks after the node's stores.
        self.is_node_leader = self.nodes.index(self.node) == coordinator.rank
        self.redundancy = wanted.fitted(count) if wanted and options.memory else None
        if wanted and self.redundancy and self.redundancy.m < wanted.m and not coordinator.rank:
            _log.warning("with %d nodes, snapshots survive the loss of %d at most", count, self.redundancy.m)
        self.parity_tasks = parity_tasks_of(coordinator.rank, self.nodes, self.redundancy) if self.redundancy else []
        self._secret = _share_secret(coordinator) if count > 1 else b""
        self._others: dict[int, RemoteNode] = {}
        self.server = self._listen() if count > 1 and self.here.node_stores else None

    def host_of_rank(self, rank: int) -> RemoteNode:
        if rank not in self._others:
            (posted,) = self._coordinator.fetch({rank: f"address/{rank}"}, "looking up a peer")
            name, address = msgspec.msgpack.decode(posted, type=tuple[str, Address | None])
            if address is None:
                raise PeerError(f"rank {rank} on node {name} could not listen for its peers")
            # Half the timeout, so that there is time left to read another copy.
            host = RemoteNode(f"node {name}", address, self._secret, self._coordinator.timeout / 2)
            self._others.setdefault(rank, host)  # another thread may have been faster
        return self._others[rank]

    def open_on_all_levels(self, url: str, where: PartLocations, folder: str | None) -> MultiLevelStorage:
        """A store that reads one checkpoint from all levels. `folder` is its folder in the root, if it is committed."""
        nodes = NodeIndex(where, self.node, self._host_of_node)
        local = self.here.node_stores[0].storage
        return MultiLevelStorage(url, nodes, levels_of(nodes, self._root, folder), local.read_threads, local.read_bytes)

    def close(self) -> None:
        for host in self._others.values():
            host.close()
        if self.server is not None:
            self.server.close()

    def _host_of_node(self, node: int) -> NodeReader:
        if node == self.node:
            return self.here
        ranks = [rank for rank, other in enumerate(self.nodes) if other == node]
        return self.host_of_rank(ranks[self._coordinator.rank % len(ranks)])

    def _listen(self) -> PeerServer | None:
        server = None
        try:
            server = PeerServer(self.here, _own_address(), self._secret, self._coordinator.timeout)
        except OSError as error:
            _log.warning("cannot listen for peers (%s); set WAYPOST_PEER_ADDRESS to this node's address", error)
        posted = msgspec.msgpack.encode((self._name, server and server.address))
        self._coordinator.post(f"address/{self._coordinator.rank}", posted)
        return server


def _topology_of(ranks: list[_RankInfo]) -> list[_Topology]:
    for rank, info in enumerate(ranks):
        if info.options != ranks[0].options:
            raise UsageError(f"rank 0 has {ranks[0].options}, but rank {rank} has {info.options}")
    numbers: dict[str, int] = {}
    nodes = [numbers.setdefault(info.node, len(numbers)) for info in ranks]
    counts = Counter((info.node, info.model) for info in ranks)
    return [_Topology(nodes, [counts[info.node, info.model] for info in ranks])] * len(ranks)


def _share_secret(coordinator: Coordinator) -> bytes:
    """Collective. Give all ranks one secret for their servers, which a reader of the group's store cannot learn.

    Each rank offers a new public key, and rank 0 encrypts a new secret to each (HPKE, RFC 9180). WAYPOST_SECRET is
    mixed in and never sent, which also keeps out whoever can replace the keys in the store.
    """
    key = X25519PrivateKey.generate()
    offer = key.public_key().public_bytes_raw
    encrypted = coordinator.gather_decide("secret", "starting", offer, _encrypt_new_secret, (bytes, bytes))
    secret = _SUITE.decrypt(encrypted, key, info=_SECRET_PURPOSE)
    return hmac.digest(secret, os.fsencode(os.environ.get("WAYPOST_SECRET", "")), "sha256")


def _encrypt_new_secret(public_keys: list[bytes]) -> list[bytes]:
    secret = secrets.token_bytes(32)
    return [_SUITE.encrypt(secret, X25519PublicKey.from_public_bytes(key), info=_SECRET_PURPOSE) for key in public_keys]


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
