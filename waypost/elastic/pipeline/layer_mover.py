"""Moving layers to the ranks that the controller's plan names, and keeping snapshots of them on other workers."""

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from copy import deepcopy
from functools import partial
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from waypost import recovery
from waypost.checkpoint.device import streams
from waypost.checkpoint.device.checksums import BLOCK_BYTES, Checksums, has_plain_memory, sum_blocks
from waypost.checkpoint.torch_compat.tensors import address_of
from waypost.elastic.pipeline.layers import MODEL, LocalLayers
from waypost.elastic.pipeline.transport import P2PTransport
from waypost.elastic.protocol.messages import HEAL, SETUP, Note
from waypost.elastic.protocol.plans import (
    AVERAGE,
    BUILD,
    COPY,
    KEEP,
    LOAD,
    TIE,
    Copy,
    LayerTask,
    Plan,
    Source,
    Version,
    is_abandoned,
)
from waypost.elastic.worker.controller_client import ControllerClient
from waypost.elastic.worker.serialized_state import SerializedState, bytes_of, describe, deserialize, stream_offsets
from waypost.runtime.memory import headroom

_Key = tuple[int, Version]  # a layer, and its version
# A node's workers copy at the same moment, and together may take this share of its free memory for the guard. Before
# the first step it is less: the optimizer's state and the staging slots have yet to be allocated.
_SHARE, _FIRST_SHARE = 1 / 2, 1 / 6


class LayerMover:
    # Of the current generation, from `execute` on.
    _transport: P2PTransport
    _backup_pairs: list[tuple[int, int]]  # each stage's first rank, and the rank that keeps its snapshots
    _takes_snapshots: bool
    _workers_on_node: int

    def __init__(self, layers: LocalLayers, client: ControllerClient) -> None:
        self._layers, self._client = layers, client
        self._snapshots: dict[_Key, SerializedState] = {}
        self._is_under_way = False  # whether the present step has begun with a snapshot
        # This stage's part of that snapshot, until it is complete and has been sent.
        self._unsent: _Serializer | None = None
        # Whether a snapshot is copied while the step runs. That stops if the program writes a weight before a commit.
        self._defers = layers.device.type != "cpu"
        self._has_warned = False
        self.is_due = False  # whether the next step begins with a snapshot

    def copies(self) -> list[Copy]:
        live = [Copy(layer, version, True) for layer, version in self._layers.versions.items()]
        return [*live, *(Copy(layer, version, False) for layer, version in self._snapshots)]

    def discard_spoilt(self) -> list[Copy]:
        """Never offer the live layers that hold NaN or infinity, and return those."""
        versions = self._layers.versions
        return [Copy(layer, versions.pop(layer), True) for layer in [*versions] if self._layers.diverged(layer)]

    def discard_abandoned(self, rollbacks: list[Version]) -> None:
        versions = self._layers.versions
        for layer in [layer for layer, version in versions.items() if is_abandoned(version, rollbacks)]:
            del versions[layer]
        self.keep_only([version for _, version in self._snapshots if not is_abandoned(version, rollbacks)])

    def discard(self, layers: Sequence[int]) -> None:
        for layer in layers:
            self._layers.versions.pop(layer, None)
        self._snapshots = {key: serialized for key, serialized in self._snapshots.items() if key[0] not in layers}

    def execute(self, plan: Plan, transport: P2PTransport, from_root: Callable[..., None]) -> int:
        """Send and receive layers in the plan's rounds, and return the bytes that came from other workers."""
        pairs = [(ranks[0], backup) for ranks, backup in zip(plan.layout.replicas, plan.backup_ranks, strict=True)]
        # With one stage every rank has all layers. Snapshots that only the guard needs stay where they are taken.
        is_backed_up = len(pairs) > 1 and self._client.config.policy.takes_snapshots
        self._transport, self._backup_pairs, received = transport, pairs if is_backed_up else [], 0
        takers = (ranks[end] for ranks in plan.layout.replicas for end in ((0,) if is_backed_up else (0, -1)))
        self._takes_snapshots = transport.rank in takers
        self._workers_on_node = sum(host == plan.addresses[transport.rank][0] for host, _ in plan.addresses)
        for number, tasks in enumerate(plan.rounds):
            # Everything that a round sends is copied before the round overwrites anything.
            payloads: dict[Source, SerializedState] = {}
            for task in tasks:
                for position, source in enumerate(task.sources):
                    if source.rank == transport.rank:
                        serialized = payloads.get(source) if task.how == COPY else None
                        payloads[source] = serialized or self._serialize_source(source, task.how)
                        transport.send(task.rank, f"{number}/{task.layer}/{position}", tuple(payloads[source]))
                        self._client.enter(SETUP)
            if number == len(plan.rounds) - 1:
                self._vacate_device(plan, payloads, [task for task in tasks if task.how == COPY])
            del payloads
            mine = [task for task in tasks if task.rank == transport.rank]
            if loads := [task.layer for task in mine if task.how == LOAD]:
                self._client.enter(SETUP)
                fill = partial(from_root, has_shared=self._layers.shared in loads)
                self._layers.overwrite(loads, self._layers.named_state(loads), fill)
            for task in mine:
                self._client.enter(HEAL)
                keys = [f"{number}/{task.layer}/{position}" for position in range(len(task.sources))]
                got = [SerializedState(*transport.receive(key)) for key in keys]
                remote = [state for state, s in zip(got, task.sources, strict=True) if s.rank != transport.rank]
                received += sum(state.metadata.nbytes + state.data.nbytes for state in remote)
                self._client.enter(SETUP)
                self._run_task(task, got)
                if task.version is not None:
                    self._layers.versions[task.layer] = task.version
        return received

    def _vacate_device(self, plan: Plan, sent: dict[Source, SerializedState], copies: list[LayerTask]) -> None:
        """A GPU may have no room for two stages, so a worker that swaps its own keeps that only in host memory."""
        layers, rank = self._layers, self._transport.rank
        if layers.device.type == "cpu" or rank >= plan.layout.size:
            return
        leaving = [layer for layer in layers.own if rank not in plan.layout.holders_of(layer)]
        # It may keep the embedding or the head as a shadow.
        if any(0 < layer < layers.shared - 1 for layer in {*layers.own} - {*leaving}):
            return
        for source in (task.sources[0] for task in copies):
            version = layers.versions.get(source.layer)
            if source in sent and source.layer in leaving and version is not None and version == source.version:
                self._snapshots[source.layer, version] = sent[source]
                layers.drop(source.layer)

    def take_snapshot(self) -> None:
        """At the start of a step, begin a snapshot if one is due."""
        layers, infos = self._layers, self._layers.spec.description.layers
        self._is_under_way, self.is_due = self.is_due, False
        if self._is_under_way and self._takes_snapshots and self._make_room():
            wanted = [*(layer for layer in layers.own if not infos[layer].is_stateless), layers.shared]
            unchanging = {*map(address_of, layers.stepped_tensors())} if self._defers else ()
            states = {(layer, layers.versions[layer]): layers.state_of(layer) for layer in wanted}
            self._unsent = _Serializer(states, self._transport, unchanging)
            if self._unsent.is_ready:
                self._snapshots |= self._unsent.payloads

    def send_snapshot(self, *, waits: bool = False) -> None:
        """Send the snapshot to its backup rank. Unless this `waits`, it does nothing while a GPU is being copied."""
        if self._unsent is None or not (waits or self._unsent.is_ready):
            return
        serializer, self._unsent = self._unsent, None
        self._defers &= serializer.finish()
        self._snapshots |= (parts := serializer.payloads)
        for first, backup in self._backup_pairs:
            if first == self._transport.rank != backup:
                self._transport.send(backup, f"snapshot/{first}", {key: tuple(part) for key, part in parts.items()})

    def abandon_snapshot(self) -> None:
        self._unsent = None

    def receive_snapshots(self) -> None:
        """Receive the snapshots that this rank keeps. Call it before voting, so that a commit proves them whole."""
        for first, backup in self._backup_pairs if self._is_under_way else ():
            if backup == self._transport.rank != first:
                parts = self._transport.receive(f"snapshot/{first}")
                self._snapshots |= {key: SerializedState(*part) for key, part in parts.items()}

    def keep_only(self, versions: Collection[Version]) -> None:
        self._snapshots = {key: serialized for key, serialized in self._snapshots.items() if key[1] in versions}

    def _make_room(self) -> bool:
        """If memory is short, do without what only the guard needs. Returns whether to take the snapshot."""
        layers, versions = self._layers, sorted({version for _, version in self._snapshots})
        if self._client.config.policy.guard is None or (free := headroom()) is None:
            return True
        share = _SHARE if layers.versions[layers.shared][0] else _FIRST_SHARE
        if sum(map(layers.nbytes, layers.own)) * max(self._workers_on_node, 2) <= share * free[0]:
            return True
        if self._backup_pairs:
            self.keep_only([version for version in versions if version[0] == versions[-1][0]])
        if not self._has_warned:
            self._has_warned = True
            warning = (
                "too little memory is free to keep older snapshots, so a rollback may find nothing to go back to; with "
                "checkpoint=, each save is a state to go back to"
            )
            self._client.send(Note("no room for a copy", {}, warning))
        return bool(self._backup_pairs)

    def _serialize_source(self, source: Source, how: str) -> SerializedState:
        layers = self._layers
        if how == TIE:
            state = layers.tied_state(source.tie, source.layer)
        else:
            assert source.version is not None
            if layers.versions.get(source.layer) != source.version:
                return self._snapshots[source.layer, source.version]
            state = {MODEL: layers.module(source.layer)} if how == AVERAGE else layers.state_of(source.layer)
        return _Serializer({source: state}, self._transport).payloads[source]

    def _run_task(self, task: LayerTask, payloads: list[SerializedState]) -> None:
        layers, layer = self._layers, task.layer
        fills: list[Callable[..., None]] = [partial(deserialize, serialized) for serialized in payloads]
        if task.how == COPY:
            layers.overwrite([layer], layers.state_of(layer), fills[0])
        elif task.how == KEEP:
            version = task.sources[0].version
            assert version is not None
            self._snapshots[layer, version] = payloads[0]
        elif task.how == TIE:
            for source, fill in zip(task.sources, fills, strict=True):
                layers.overwrite([layer], layers.tied_state(source.tie, layer), fill)
        elif task.how == AVERAGE:
            layers.versions.pop(layer, None)
            module, states = layers.module(layer), []
            for fill in fills:
                fill({MODEL: module}, is_part=True)
                states.append(deepcopy(module.state_dict()))
            recovery.repair(module, None, states, [source.weight for source in task.sources])
            layers.reset_optimizer_state(layer)
        elif task.how == BUILD and layer != layers.shared:
            layers.drop(layer)
            layers.module(layer)
            layers.reset_optimizer_state(layer)


class _Serializer:
    """Copies states into `payloads` in main memory, as they are at this moment.

    A GPU's tensors whose addresses are in `unchanging` are not expected to change before `finish()`, and are copied
    while training goes on. Their checksums show if one did change. Everything else is copied at once.
    """

    def __init__(self, states: dict[Any, Any], transport: P2PTransport, unchanging: Collection[int] = ()) -> None:
        self.payloads: dict[Any, SerializedState] = {}
        self._transport = transport
        self._deferred: list[tuple[Tensor, Tensor]] = []
        at_once: list[tuple[Tensor, Tensor]] = []
        for key, state in states.items():
            entries, values, tensors = describe(state)
            offsets, size = stream_offsets(entries)
            data = np.zeros(size, np.uint8)
            for entry, start in offsets:
                tensor = tensors[entry.name]
                target = data[start : start + tensor.nbytes]
                if not tensor.is_cuda:
                    target[:] = bytes_of(tensor)
                elif tensor.numel():
                    dense = tensor.detach().to_dense()
                    can_wait = dense.is_contiguous() and has_plain_memory(dense) and address_of(dense) in unchanging
                    (self._deferred if can_wait else at_once).append((torch.from_numpy(target), dense))
            metadata = torch.frombuffer(bytearray(msgspec.json.encode((entries, values))), dtype=torch.uint8)
            self.payloads[key] = SerializedState(metadata, torch.from_numpy(data))
        transport.copy_out(at_once)
        self._is_whole = self._start() if self._deferred else None

    @property
    def is_ready(self) -> bool:
        return self._is_whole is None or (self._is_whole.done() and self._is_whole.result())

    def finish(self) -> bool:
        """Wait for the copies. If an `unchanging` tensor was written to, copy them all again and return False."""
        if self._is_whole is None or self._transport.result_of(self._is_whole):
            return True
        # Such a write is not rolled back, so this is the state that the layers would keep after an abort.
        self._transport.copy_out(self._deferred)
        return False

    def _start(self) -> Future[bool]:
        checksums = Checksums([tensor for _, tensor in self._deferred])
        sums = torch.empty(checksums.sums.shape, dtype=checksums.sums.dtype, device="cpu")
        pairs, bodies = [(sums.view(-1).view(torch.uint8), checksums.sums)], []
        for (target, _), body, tail in zip(self._deferred, checksums.bodies, checksums.tails(), strict=True):
            pairs += [(target[: len(body)], body), (target[len(body) :], tail)]
            bodies += [target[: len(body)]] if len(body) else []
        transport, after = self._transport, streams.record_events([checksums.sums.device])

        def copy_and_check() -> bool:
            transport.downloads.copy_out(pairs, after, transport.note_progress)
            found = torch.empty_like(sums)
            for body, rows in zip(bodies, found.split([len(body) // BLOCK_BYTES for body in bodies]), strict=False):
                sum_blocks(body, rows)
            return torch.equal(found, sums)

        return transport.in_background(copy_and_check)
