"""An audit's pass in a pipeline: several ranks run each layer on the same input, forward and backward.

A layer's input comes from one rank, and the gradient of its output is drawn from a seed. So an error stays with the
rank that made it. A stage with too few replicas lends its weights to other ranks, one layer at a time.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from itertools import chain
from math import sqrt
from typing import Any

import torch
from torch import Tensor, nn

from waypost.checkpoint.torch_compat.quantised import plain_tensors
from waypost.elastic.pipeline.layer_runner import Activations, LayerRunner, LossValue
from waypost.elastic.pipeline.transport import P2PTransport
from waypost.elastic.protocol.plans import StageLayout
from waypost.elastic.worker.audits import Auditor, Fingerprint, describe_modules
from waypost.elastic.worker.step import seed_generators
from waypost.elastic.worker.tracked import hash_of
from waypost.recovery.audits import Result, witnesses


class StageAudit:
    """One audit, on one rank. A layer's lead is its stage's first rank."""

    def __init__(self, auditor: Auditor, runner: LayerRunner, transport: P2PTransport, layout: StageLayout) -> None:
        self._auditor, self._runner, self._transport, self._layout = auditor, runner, transport, layout
        # The inputs of the layers that this rank leads. Later passes use them again, whatever went wrong before.
        self._inputs: dict[int, Activations] = {}

    def run(
        self,
        again: Sequence[int],
        load: Callable[[], tuple[Any, Any]],
        receive: Callable[[Callable[[str], Any], str], Any],
        key: tuple[int, int],
    ) -> list[Result]:
        """Run all layers, or only those in `again`. `load` gives the microbatch, and `key` its seed and step."""
        transport, last, results = self._transport, self._runner.layers.shared - 1, []
        for layer in again or range(last + 1):
            replicas = self._replicas_of(layer)
            ranks = witnesses(replicas, self._layout.size, bool(again))
            if transport.rank not in ranks:
                continue
            transport.check()
            given, target = load() if layer in (0, last) else (None, None)
            given = self._input_of(layer, ranks, receive) if layer else given
            is_lent = len(ranks) > len(replicas)
            module = self._copy_of(layer, ranks, receive) if is_lent else self._runner.layers.modules[layer]
            state, caches = describe_modules([*module.modules()])
            inputs = hash_of([*module.parameters()]), state
            seed_generators(*key, 0, layer)
            output, saved = self._runner.forward(layer, given, target, module)
            if not again and transport.rank == ranks[0] and isinstance(output, Activations):
                passed_on = output.structure, [tensor.detach().clone() for tensor in output.tensors], output.needs_grad
                transport.send(self._replicas_of(layer + 1)[0], f"output/{layer}", passed_on)
            grads = [torch.ones_like(output.loss)] if isinstance(output, LossValue) else map(_any_grad, saved.outputs)
            input_grads = self._runner.backward(saved, [*grads])
            found = Fingerprint([*saved.outputs, *input_grads, *(p.grad for p in module.parameters())])
            results.append(self._auditor.result(found, inputs, caches, layer=layer))
            module.zero_grad()
        return results

    def _replicas_of(self, layer: int) -> range:
        return self._layout.replicas[self._layout.stage_of(layer)]

    def _input_of(
        self, layer: int, ranks: list[int], receive: Callable[[Callable[[str], Any], str], Any]
    ) -> Activations:
        transport = self._transport
        if transport.rank == ranks[0]:
            if layer not in self._inputs:
                self._inputs[layer] = Activations(*receive(transport.receive, f"output/{layer - 1}"))
            for rank in ranks:
                transport.send(rank, f"input/{layer}", tuple(self._inputs[layer]))
        structure, tensors, needs_grad = receive(transport.receive, f"input/{layer}")
        # A layer may work in place. Copies also have the same strides and alignment on every rank.
        return Activations(structure, [t.clone(memory_format=torch.contiguous_format) for t in tensors], needs_grad)

    def _copy_of(self, layer: int, ranks: list[int], receive: Callable[[Callable[[str], Any], str], Any]) -> nn.Module:
        """A new module with the lead's weights. The lead uses one too, as the program may have changed its own."""
        layers, transport = self._runner.layers, self._transport
        # Each asks for the weights when it comes to them, so that no more than one layer's pile up there.
        transport.send(ranks[0], f"asks/{layer}/{transport.rank}", None)
        for rank in ranks if transport.rank == ranks[0] else ():
            receive(transport.receive, f"asks/{layer}/{rank}")
            transport.send(rank, f"weights/{layer}", _weights_of(layers.modules[layer]))
        module = layers.spec.build(layer)
        module = (deepcopy(module) if layer in layers.spec.kept else module).to(layers.device)
        for ours, theirs in zip(_weights_of(module), receive(transport.receive, f"weights/{layer}"), strict=True):
            ours.copy_(theirs)
        return module


def _weights_of(module: nn.Module) -> list[Tensor]:
    return [tensor.detach() for tensor in chain.from_iterable(map(plain_tensors, module.parameters()))]


def _any_grad(output: Tensor) -> Tensor | None:
    if not output.requires_grad:
        return None
    return torch.randn(output.shape, dtype=output.dtype, device=output.device) / sqrt(max(output.numel(), 1))
