"""The layers' buffers through a step, by the rules of a plain loop."""

from collections.abc import Sequence

from waypost.elastic.pipeline.layers import Layers
from waypost.elastic.pipeline.transport import P2PTransport
from waypost.elastic.protocol.plans import Layout
from waypost.elastic.worker.rollback import BufferCopy
from waypost.elastic.worker.tracked import Tracked


class Buffers:
    """For one generation."""

    def __init__(self, layers: Layers, layout: Layout, mesh: P2PTransport, deterministic: bool) -> None:
        self._layout, self._mesh, self._deterministic = layout, mesh, deterministic
        tracked = {layer: Tracked({"layer": layers.modules[layer]}) for layer in layers.held}
        # As the step found them, and as it is to leave them.
        self._before = {layer: BufferCopy(found) for layer, found in tracked.items() if found.buffers()}
        self._after = {layer: BufferCopy(tracked[layer]) for layer in self._before}

    def begin(self) -> None:
        for copy in self._before.values():
            copy.take()

    def after_forward(self, layer: int, microbatch: int) -> None:
        if self._deterministic and layer in self._before:
            if microbatch == 0:
                self._after[layer].take()
            self._before[layer].put_back()

    def share(self, firsts: Sequence[int]) -> None:
        """`firsts` has each stage's rank that ran the first microbatch."""
        mesh, givers = self._mesh, {layer: firsts[self._layout.stage_of(layer)] for layer in self._after}
        for layer, copy in self._after.items():
            if givers[layer] == mesh.rank:
                if not self._deterministic:
                    copy.take()
                for rank in {*self._layout.holders_of(layer)} - {mesh.rank}:
                    mesh.send(rank, f"buffers/{layer}", copy.flat)
        for layer, copy in self._after.items():
            if givers[layer] != mesh.rank:
                copy.flat.copy_(mesh.receive(f"buffers/{layer}"))

    def settle(self, is_committed: bool) -> None:
        for copy in (self._after if is_committed else self._before).values():
            copy.put_back()
