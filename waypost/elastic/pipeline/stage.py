"""A worker's stage, with the guard on its gradients and the copies of its buffers."""

from collections.abc import Sequence
from math import inf, isclose, nan
from typing import Any

from torch import Tensor

from waypost.checkpoint.torch_compat.optimizers import check_before_clipping
from waypost.checkpoint.torch_compat.tensors import version_of
from waypost.elastic.pipeline.layer_mover import LayerMover
from waypost.elastic.pipeline.layer_runner import LayerRunner
from waypost.elastic.pipeline.layers import LocalLayers
from waypost.elastic.pipeline.reducer import StageReducer, norms_of
from waypost.elastic.pipeline.transport import P2PTransport
from waypost.elastic.protocol.plans import Plan, StageLayout
from waypost.elastic.worker.controller_client import ControllerClient
from waypost.elastic.worker.rollback import BufferCopy
from waypost.elastic.worker.tracked import TrackedState
from waypost.errors import UsageError

_ADVICE = "clip with pipe.clip_grad_norm_(max_norm), after step.commit()"
# Multiplying bfloat16 gradients changes their norm by less than this through rounding.
_ROUNDING = 0.01


class StageGuard:
    """Refuses changes to a stage's gradients whose result would depend on the layout.

    Version counters miss writes through `.data`, so it compares the gradients' norms too.
    """

    def __init__(self, layers: LocalLayers) -> None:
        self._layers = layers
        # A model that is always one stage may be clipped as any other.
        self._is_split = layers.spec.description.stages != 1
        self._computed: list[tuple[int, int, str]] = []
        # Each parameter with its gradient's norm at the commit, until the optimizer has stepped.
        self._committed: list[tuple[Tensor, float]] = []
        if self._is_split:
            check_before_clipping(self._refuse_torchs_clip)

    def note_computed(self) -> None:
        self._computed, self._committed = self._fingerprints(), []

    def check_uncommitted(self) -> None:
        if self._fingerprints() != self._computed:
            raise UsageError(
                "the gradients were changed between pipe.forward_backward() and step.commit(), when each worker has "
                f"only its share of them; change them after the commit, and {_ADVICE}"
            )

    def note_committed(self) -> None:
        parameters = [p for p in self._parameters() if p.grad is not None] if self._is_split else []
        self._committed = list(zip(parameters, norms_of(_gradients_of(parameters)), strict=True))

    def note_scaled(self, factor: float) -> None:
        self._committed = [(parameter, norm * factor) for parameter, norm in self._committed]

    def check_committed(self) -> None:
        """Refuse a clip by the stage's own norm, which shows as one factor below 1 on all of its gradients."""
        pairs, self._committed = [(p, n) for p, n in self._committed if p.grad is not None and 0 < n < inf], []
        norms = norms_of(_gradients_of([parameter for parameter, _ in pairs]))
        factors = [now / then for now, (_, then) in zip(norms, pairs, strict=True)]
        is_uniform = len(factors) > 1 and all(isclose(factor, factors[0], rel_tol=_ROUNDING) for factor in factors)
        if is_uniform and min(factors) > 0 and max(factors) < 1 - _ROUNDING:
            raise UsageError(
                f"all of this stage's gradients were multiplied by {factors[0]:.3g}, as by a clip that sees only this "
                f"stage's norm; {_ADVICE}, and put a constant factor into the loss"
            )

    def _parameters(self) -> list[Tensor]:
        return [self._layers.parameters[ref] for ref in self._layers.refs(self._layers.own)]

    def _fingerprints(self) -> list[tuple[int, int, str]]:
        grads = _gradients_of(self._parameters())
        # As text, a NaN equals itself.
        return [(id(grad), version_of(grad), norm.hex()) for grad, norm in zip(grads, norms_of(grads), strict=True)]

    def _refuse_torchs_clip(self, parameters: Sequence[Tensor]) -> None:
        """Refuse `clip_grad_norm_` at the first step, and not only once a norm is large enough to be clipped."""
        if not {*map(id, parameters)}.isdisjoint(map(id, self._layers.parameters.values())):
            raise UsageError(f"torch's clip_grad_norm_ sees only this stage's gradients; {_ADVICE}")


class StageBuffers:
    """Rolls the layers' buffers back and shares them, by the rules of a data-parallel loop, for one generation."""

    def __init__(self, layers: LocalLayers, layout: StageLayout, transport: P2PTransport, deterministic: bool) -> None:
        self._layout, self._transport, self._deterministic = layout, transport, deterministic
        tracked = {layer: TrackedState({"layer": layers.modules[layer]}) for layer in layers.held}
        # The buffers as the step found them, and as its commit is to leave them.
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
        """Send all holders the buffers of `firsts`: in each stage, the rank that ran the first microbatch."""
        transport, senders = self._transport, {layer: firsts[self._layout.stage_of(layer)] for layer in self._after}
        for layer, copy in self._after.items():
            if senders[layer] == transport.rank:
                if not self._deterministic:
                    copy.take()
                for rank in {*self._layout.holders_of(layer)} - {transport.rank}:
                    transport.send(rank, f"buffers/{layer}", copy.flat)
        for layer, copy in self._after.items():
            if senders[layer] != transport.rank:
                copy.flat.copy_(transport.receive(f"buffers/{layer}"))

    def keep_updates(self) -> None:
        for copy in self._after.values():
            copy.put_back()

    def roll_back(self) -> None:
        for copy in self._before.values():
            copy.put_back()


class Stage:
    """This worker's part of the pipeline: what its loop sets up, and its steps and the public `Pipeline` work on."""

    # Of the current generation.
    plan: Plan
    transport: P2PTransport
    reducer: StageReducer
    buffers: StageBuffers

    def __init__(self, runner: LayerRunner, client: ControllerClient) -> None:
        self.runner, self.layers = runner, runner.layers
        self.mover, self.guard = LayerMover(self.layers, client), StageGuard(self.layers)
        self.steps_taken = 0  # in this generation
        # As of the last committed step. `lineage` lists the inexact recoveries that the state has been through.
        self.loss = self.gradient_norm = nan
        self.lineage: list[dict[str, Any]] = []


def _gradients_of(parameters: Sequence[Tensor]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]
