"""Carrying out a plan's rounds, and keeping snapshots."""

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
from waypost.elastic.protocol.messages import HEAL, SETUP
from waypost.elastic.protocol.plans import AVERAGE, BUILD, COPY, LOAD, TIE, Copy, Make, Plan, Source, Version
from waypost.elastic.worker.controller_client import ControllerClient
from waypost.elastic.worker.serialized_state import SerializedState, bytes_of, deserialize, stream_layout


class LayerMover:
    # Of the current generation, from `execute` on.
    _transport: P2PTransport
    _keepers: list[tuple[int, int]]

    def __init__(self, layers: LocalLayers, client: ControllerClient) -> None:
        self._layers, self._client = layers, client
        self._snapshots: dict[tuple[int, Version], SerializedState] = {}
        # What this worker has of the snapshot that is under way.
        self._newest: dict[tuple[int, Version], SerializedState] | None = None
        # Its own stage's part of that, until it is complete and has been sent.
        self._unsent: tuple[list[tuple[int, Version]], _Serializer] | None = None
        # Whether steps run beside the copying, as they do until the program writes to a weight before a commit.
        self._defers = layers.device.type != "cpu"
        # Whether the next step begins with one.
        self.is_due = False

    def copies(self) -> list[Copy]:
        live = [Copy(layer, version, True) for layer, version in self._layers.versions.items()]
        return [*live, *(Copy(layer, version, False) for layer, version in self._snapshots)]

    def disown(self, layers: Sequence[int]) -> None:
        for layer in layers:
            self._layers.versions.pop(layer, None)
        self._snapshots = {key: serialized for key, serialized in self._snapshots.items() if key[0] not in layers}

    def execute(self, plan: Plan, transport: P2PTransport, from_root: Callable[..., None]) -> int:
        """Returns the bytes that came from other workers."""
        self._transport, self._keepers, received = transport, _snapshot_keepers(plan), 0
        for number, makes in enumerate(plan.rounds):
            # All is packed before anything is overwritten.
            payloads: dict[Source, SerializedState] = {}
            for make in makes:
                for position, source in enumerate(make.sources):
                    if source.rank == transport.rank:
                        serialized = payloads.get(source) if make.how == COPY else None
                        payloads[source] = serialized or self._serialize_source(source, make.how)
                        transport.send(make.rank, f"{number}/{make.layer}/{position}", tuple(payloads[source]))
                        self._client.enter(SETUP)
            del payloads
            mine = [make for make in makes if make.rank == transport.rank]
            if loads := [make.layer for make in mine if make.how == LOAD]:
                self._client.enter(SETUP)
                fill = partial(from_root, has_shared=self._layers.shared in loads)
                self._layers.overwrite(loads, self._layers.named_state(loads), fill)
            for make in mine:
                self._client.enter(HEAL)
                got = [
                    SerializedState(*transport.receive(f"{number}/{make.layer}/{at}"))
                    for at in range(len(make.sources))
                ]
                received += sum(p.nbytes for p, s in zip(got, make.sources, strict=True) if s.rank != transport.rank)
                self._client.enter(SETUP)
                self._make(make, got)
                if make.version is not None:
                    self._layers.versions[make.layer] = make.version
        return received

    def take_snapshot(self) -> None:
        """At the start of a step, if one is due."""
        layers, facts = self._layers, self._layers.spec.blueprint.layers
        self._newest, self.is_due = {} if self.is_due else None, False
        if self._newest is not None and any(first == self._transport.rank for first, _ in self._keepers):
            wanted = [*(layer for layer in layers.own if not facts[layer].is_stateless), layers.shared]
            unchanging = {*map(address_of, layers.stepped_tensors())} if self._defers else ()
            keys = [(layer, layers.versions[layer]) for layer in wanted]
            self._unsent = (
                keys,
                (serializer := _Serializer([*map(layers.state_of, wanted)], self._transport, unchanging)),
            )
            if serializer.is_ready:
                self._keep(dict(zip(keys, serializer.payloads, strict=True)))

    def send_snapshot(self, *, waits: bool = False) -> None:
        """It travels while the step runs. Unless this `waits`, it does nothing while a GPU is still being copied."""
        if self._unsent is None or not (waits or self._unsent[1].is_ready):
            return
        (keys, serializer), self._unsent = self._unsent, None
        self._defers &= serializer.finish()
        self._keep(parts := dict(zip(keys, serializer.payloads, strict=True)))
        for first, keeper in self._keepers:
            if first == self._transport.rank != keeper:
                self._transport.send(
                    keeper,
                    f"snapshot/{self._transport.rank}",
                    {key: tuple(serialized) for key, serialized in parts.items()},
                )

    def abandon_snapshot(self) -> None:
        self._unsent = None

    def receive_snapshots(self) -> None:
        """Before the vote, so that a committed step shows the snapshot to be whole."""
        for first, keeper in self._keepers if self._newest is not None else ():
            if keeper == self._transport.rank != first:
                self._keep(
                    {
                        key: SerializedState(*serialized)
                        for key, serialized in self._transport.receive(f"snapshot/{first}").items()
                    }
                )

    def drop_older_snapshots(self) -> None:
        if self._newest is not None:
            self._snapshots = self._newest

    def _keep(self, parts: dict[tuple[int, Version], SerializedState]) -> None:
        assert self._newest is not None
        self._snapshots |= parts
        self._newest |= parts

    def _serialize_source(self, source: Source, how: str) -> SerializedState:
        layers = self._layers
        if how == TIE:
            state = layers.tied_state(source.tie, source.layer)
        else:
            assert source.version is not None
            if layers.versions.get(source.layer) != source.version:
                return self._snapshots[source.layer, source.version]
            state = {MODEL: layers.module(source.layer)} if how == AVERAGE else layers.state_of(source.layer)
        return _Serializer([state], self._transport).payloads[0]

    def _make(self, make: Make, payloads: list[SerializedState]) -> None:
        layers, layer = self._layers, make.layer
        fills: list[Callable[..., None]] = [partial(deserialize, serialized) for serialized in payloads]
        if make.how == COPY:
            layers.overwrite([layer], layers.state_of(layer), fills[0])
        elif make.how == TIE:
            for source, fill in zip(make.sources, fills, strict=True):
                layers.overwrite([layer], layers.tied_state(source.tie, layer), fill)
        elif make.how == AVERAGE:
            layers.versions.pop(layer, None)
            module, states = layers.module(layer), []
            for fill in fills:
                fill({MODEL: module}, is_part=True)
                states.append(deepcopy(module.state_dict()))
            recovery.repair(module, None, states, [source.weight for source in make.sources])
            layers.reset_optimizer_state(layer)
        elif make.how == BUILD and layer != layers.shared:
            layers.drop(layer)
            layers.module(layer)
            layers.reset_optimizer_state(layer)


def _snapshot_keepers(plan: Plan) -> list[tuple[int, int]]:
    """Each stage's first rank and its keeper. With one stage, whoever outlives a loss has all the layers anyway."""
    pairs = [(ranks[0], keeper) for ranks, keeper in zip(plan.layout.replicas, plan.keepers, strict=True)]
    return pairs if len(pairs) > 1 else []


class _Serializer:
    """The states as they are at this moment.

    A GPU's tensors whose addresses are in `steady` are not expected to change before `finish()`, and are copied while
    training goes on. Their checksums show if one did change. All else is in the parcels at once.
    """

    def __init__(
        self, states: Sequence[dict[str, Any]], transport: P2PTransport, unchanging: Collection[int] = ()
    ) -> None:
        self.payloads: list[SerializedState] = []
        self._transport = transport
        self._deferred: list[tuple[Tensor, Tensor]] = []
        at_once: list[tuple[Tensor, Tensor]] = []
        for state in states:
            entries, values, tensors, size = stream_layout(state)
            data = np.zeros(size, np.uint8)
            for start, tensor in tensors:
                target = data[start : start + tensor.nbytes]
                if not tensor.is_cuda:
                    target[:] = bytes_of(tensor)
                elif tensor.numel():
                    dense = tensor.detach().to_dense()
                    can_wait = dense.is_contiguous() and has_plain_memory(dense) and address_of(dense) in unchanging
                    (self._deferred if can_wait else at_once).append((torch.from_numpy(target), dense))
            metadata = torch.frombuffer(bytearray(msgspec.json.encode((entries, values))), dtype=torch.uint8)
            self.payloads.append(SerializedState(metadata, torch.from_numpy(data)))
        transport.copy_out(at_once)
        self._is_whole = self._start() if self._deferred else None

    @property
    def is_ready(self) -> bool:
        return self._is_whole is None or (self._is_whole.done() and self._is_whole.result())

    def finish(self) -> bool:
        """Wait for the parcels. False if a steady tensor has been written to; they are then all taken as they are now.

        That is the state which the layers would keep if this step were aborted, since such a write is not rolled back.
        """
        if self._is_whole is None or self._transport.result_of(self._is_whole):
            return True
        self._transport.copy_out(self._deferred)
        return False

    def _start(self) -> Future[bool]:
        checksums = Checksums([tensor for _, tensor in self._deferred])
        sums = torch.empty(checksums.sums.shape, dtype=checksums.sums.dtype, device="cpu")
        pairs, bodies = [(sums.view(-1).view(torch.uint8), checksums.sums)], []
        for (target, _), body, tail in zip(self._deferred, checksums.bodies, checksums.tails(), strict=True):
            pairs += [(target[: len(body)], body), (target[len(body) :], tail)]
            bodies += [target[: len(body)]] if len(body) else []
        transport, after = self._transport, streams.mark([checksums.sums.device])

        def copy_and_check() -> bool:
            transport.downloads.copy_out(pairs, after, transport.note_progress)
            found = torch.empty_like(sums)
            for body, rows in zip(bodies, found.split([len(body) // BLOCK_BYTES for body in bodies]), strict=False):
                sum_blocks(body, rows)
            return torch.equal(found, sums)

        return transport.in_background(copy_and_check)
