"""Carrying out a plan's rounds, and keeping snapshots."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial

from waypost import recovery
from waypost.checkpoint.torch_compat.tensors import address_of
from waypost.elastic.pipeline.layers import MODEL, Layers
from waypost.elastic.pipeline.packing import Packing, packed
from waypost.elastic.pipeline.transport import P2PTransport
from waypost.elastic.protocol.messages import HEAL, SETUP
from waypost.elastic.protocol.plans import AVERAGE, BUILD, COPY, LOAD, TIE, Copy, Make, Plan, Source, Version
from waypost.elastic.worker.controller_client import ControllerClient
from waypost.elastic.worker.serialized_state import SerializedState, unpack


class Mover:
    def __init__(self, layers: Layers, client: ControllerClient) -> None:
        self._layers, self._client = layers, client
        self._snapshots: dict[tuple[int, Version], SerializedState] = {}
        # What this worker has of the snapshot that is under way.
        self._newest: dict[tuple[int, Version], SerializedState] | None = None
        # Its own stage's part of that, until it is complete and has been sent.
        self._unsent: tuple[list[tuple[int, Version]], Packing] | None = None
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
        self._snapshots = {key: parcel for key, parcel in self._snapshots.items() if key[0] not in layers}

    def carry_out(self, plan: Plan, mesh: P2PTransport, from_root: Callable[..., None]) -> int:
        """Returns the bytes that came from other workers."""
        received = 0
        for number, makes in enumerate(plan.rounds):
            # All is packed before anything is overwritten.
            parcels: dict[Source, SerializedState] = {}
            for make in makes:
                for position, source in enumerate(make.sources):
                    if source.rank == mesh.rank:
                        parcel = parcels.get(source) if make.how == COPY else None
                        parcels[source] = parcel or self._parcel_of(source, make.how, mesh)
                        mesh.send(make.rank, f"{number}/{make.layer}/{position}", tuple(parcels[source]))
                        self._client.enter(SETUP)
            del parcels
            mine = [make for make in makes if make.rank == mesh.rank]
            if loads := [make.layer for make in mine if make.how == LOAD]:
                self._client.enter(SETUP)
                fill = partial(from_root, has_shared=self._layers.shared in loads)
                self._layers.overwrite(loads, self._layers.named_state(loads), fill)
            for make in mine:
                self._client.enter(HEAL)
                got = [SerializedState(*mesh.receive(f"{number}/{make.layer}/{at}")) for at in range(len(make.sources))]
                received += sum(p.nbytes for p, s in zip(got, make.sources, strict=True) if s.rank != mesh.rank)
                self._client.enter(SETUP)
                self._make(make, got)
                if make.version is not None:
                    self._layers.versions[make.layer] = make.version
        return received

    def take_snapshot(self, plan: Plan, mesh: P2PTransport) -> None:
        """At the start of a step, if one is due."""
        layers, facts = self._layers, self._layers.recipe.blueprint.layers
        self._newest, self.is_due = {} if self.is_due else None, False
        if self._newest is not None and any(first == mesh.rank for first, _ in _keeping(plan)):
            wanted = [*(layer for layer in layers.own if not facts[layer].is_stateless), layers.shared]
            steady = {*map(address_of, layers.stepped_tensors())} if self._defers else ()
            keys = [(layer, layers.versions[layer]) for layer in wanted]
            self._unsent = keys, (packing := Packing([*map(layers.state_of, wanted)], mesh, steady))
            if packing.is_ready:
                self._keep(dict(zip(keys, packing.parcels, strict=True)))

    def send_snapshot(self, plan: Plan, mesh: P2PTransport, *, waits: bool = False) -> None:
        """It travels while the step runs. Unless this `waits`, it does nothing while a GPU is still being copied."""
        if self._unsent is None or not (waits or self._unsent[1].is_ready):
            return
        (keys, packing), self._unsent = self._unsent, None
        self._defers &= packing.finish()
        self._keep(parts := dict(zip(keys, packing.parcels, strict=True)))
        for first, keeper in _keeping(plan):
            if first == mesh.rank != keeper:
                mesh.send(keeper, f"snapshot/{mesh.rank}", {key: tuple(parcel) for key, parcel in parts.items()})

    def abandon_snapshot(self) -> None:
        self._unsent = None

    def receive_snapshots(self, plan: Plan, mesh: P2PTransport) -> None:
        """Before the vote, so that a committed step shows the snapshot to be whole."""
        for first, keeper in _keeping(plan) if self._newest is not None else ():
            if keeper == mesh.rank != first:
                self._keep({key: SerializedState(*parcel) for key, parcel in mesh.receive(f"snapshot/{first}").items()})

    def drop_older_snapshots(self) -> None:
        if self._newest is not None:
            self._snapshots = self._newest

    def _keep(self, parts: dict[tuple[int, Version], SerializedState]) -> None:
        assert self._newest is not None
        self._snapshots |= parts
        self._newest |= parts

    def _parcel_of(self, source: Source, how: str, mesh: P2PTransport) -> SerializedState:
        layers = self._layers
        if how == TIE:
            place = next(place for place in layers.recipe.ties[source.tie] if place.layer == source.layer)
            return packed(layers.tied_state(place), mesh)
        assert source.version is not None
        if layers.versions.get(source.layer) != source.version:
            return self._snapshots[source.layer, source.version]
        state = {MODEL: layers.module(source.layer)} if how == AVERAGE else layers.state_of(source.layer)
        return packed(state, mesh)

    def _make(self, make: Make, parcels: list[SerializedState]) -> None:
        layers, layer = self._layers, make.layer
        fills: list[Callable[..., None]] = [partial(unpack, parcel) for parcel in parcels]
        if make.how == COPY:
            layers.overwrite([layer], layers.state_of(layer), fills[0])
        elif make.how == TIE:
            for source, fill in zip(make.sources, fills, strict=True):
                place = next(place for place in layers.recipe.ties[source.tie] if place.layer == layer)
                layers.overwrite([layer], layers.tied_state(place), fill)
        elif make.how == AVERAGE:
            layers.versions.pop(layer, None)
            module, states = layers.module(layer), []
            for fill in fills:
                fill({MODEL: module}, is_part=True)
                states.append(deepcopy(module.state_dict()))
            recovery.repair(module, None, states, [source.weight for source in make.sources])
            layers.start_afresh(layer)
        elif make.how == BUILD and layer != layers.shared:
            layers.drop(layer)
            layers.module(layer)
            layers.start_afresh(layer)


def _keeping(plan: Plan) -> list[tuple[int, int]]:
    """Each stage's first rank and its keeper. With one stage, whoever outlives a loss has all the layers anyway."""
    pairs = [(ranks[0], keeper) for ranks, keeper in zip(plan.layout.replicas, plan.keepers, strict=True)]
    return pairs if len(pairs) > 1 else []
