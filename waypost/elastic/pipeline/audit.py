"""An audit's pass in a pipeline: several ranks run each layer on the same input, forward and backward.

A layer's input comes from one rank, and the gradient of its output is drawn from a seed. So an error stays with the
rank that made it. A stage with too few replicas lends its weights to other ranks, one layer at a time.
"""

from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from functools import partial
from itertools import chain
from math import sqrt
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from waypost.checkpoint.torch_compat.quantised import plain_tensors
from waypost.elastic.pipeline.layer_runner import Activations, LayerRunner, LossValue
from waypost.elastic.pipeline.transport import P2PTransport
from waypost.elastic.protocol.plans import StageLayout
from waypost.elastic.worker.audits import Auditor, Fingerprint, describe_modules
from waypost.elastic.worker.step import seed_generators
from waypost.elastic.worker.tracked import hash_of, without_repeats
from waypost.recovery.audits import Result, witnesses

# Runs one of the transport's calls that receive, with a key, and counts that as a wait for other stages.
Receive = Callable[[Callable[[str], Any], str], Any]


class StageAudit:
    """One audit, on one rank. A layer's lead is its stage's first rank."""

    def __init__(self, auditor: Auditor, runner: LayerRunner, transport: P2PTransport, layout: StageLayout) -> None:
        self._auditor, self._runner, self._transport, self._layout = auditor, runner, transport, layout
        # The inputs of the layers that this rank leads. Later passes use them again, whatever went wrong before.
        self._inputs: dict[int, Activations] = {}

    def run(
        self, again: Sequence[int], load: Callable[[], tuple[Any, Any]], receive: Receive, key: tuple[int, int]
    ) -> list[Result]:
        """Run all layers, or only those in `again`. `load` gives the microbatch, and `key` has its seed and step."""
        last, results = self._runner.layers.shared - 1, []
        for layer in again or range(last + 1):
            replicas = self._replicas_of(layer)
            if self._transport.rank not in (ranks := witnesses(replicas, self._layout.size, bool(again))):
                continue
            self._transport.check()
            given, target = load() if layer in (0, last) else (None, None)
            given = self._input_of(layer, ranks, receive) if layer else given
            passes_on = not again and self._transport.rank == ranks[0]
            run = partial(self._run, layer, given=given, target=target, key=key)
            if len(ranks) == len(replicas):
                results.append(run(self._runner.layers.modules[layer], passes_on=passes_on))
                continue
            # The stage's own ranks use copies too, since the program may have changed their modules.
            copied = run(self._copy_of(layer, ranks, receive), passes_on=passes_on)
            torch.clear_autocast_cache()
            if self._transport.rank in replicas:
                own = run(self._runner.layers.modules[layer], passes_on=False)
            else:
                own = replace(copied, is_stand_in=True)
            is_altered = len(replicas) == 1 and own.digest != copied.digest
            results.append(replace(copied, work=f"copy of {copied.work}", is_altered=is_altered))
            # The modules of two replicas must agree as well, and a copy can tell which of them is right.
            results += [own] * (len(replicas) > 1)
        return results

    def _run(
        self, layer: int, module: nn.Module, given: Any, target: Any, key: tuple[int, int], passes_on: bool
    ) -> Result:
        if layer:  # A layer may work in place. Copies also have the same strides and alignment on every rank.
            given = given._replace(tensors=[t.clone(memory_format=torch.contiguous_format) for t in given.tensors])
        state, caches = describe_modules([*module.modules()])
        inputs = hash_of(module.parameters()), state
        seed_generators(*key, 0, layer)
        output, saved = self._runner.forward(layer, given, target, module)
        if passes_on and isinstance(output, Activations):
            copies = [tensor.detach().clone() for tensor in output.tensors]
            following = self._replicas_of(layer + 1)[0]
            self._transport.send(following, f"output/{layer}", (output.structure, copies, output.needs_grad))
        grads = [torch.ones_like(output.loss)] if isinstance(output, LossValue) else map(_any_grad, saved.outputs)
        input_grads = self._runner.backward(saved, [*grads])
        found = Fingerprint([*saved.outputs, *input_grads, *(parameter.grad for parameter in module.parameters())])
        module.zero_grad()
        return self._auditor.result(found, inputs, caches, layer=layer)

    def _replicas_of(self, layer: int) -> range:
        return self._layout.replicas[self._layout.stage_of(layer)]

    def _input_of(self, layer: int, ranks: list[int], receive: Receive) -> Activations:
        transport = self._transport
        if transport.rank == ranks[0]:
            if layer not in self._inputs:
                self._inputs[layer] = Activations(*receive(transport.receive, f"output/{layer - 1}"))
            for rank in ranks:
                transport.send(rank, f"input/{layer}", tuple(self._inputs[layer]))
        return Activations(*receive(transport.receive, f"input/{layer}"))

    def _copy_of(self, layer: int, ranks: list[int], receive: Receive) -> nn.Module:
        """A new module with the lead's weights and buffers."""
        layers, transport = self._runner.layers, self._transport
        # Each asks for the weights when it comes to them, so that no more than one layer's pile up there.
        transport.send(ranks[0], f"asks/{layer}/{transport.rank}", None)
        for rank in ranks if transport.rank == ranks[0] else ():
            receive(transport.receive, f"asks/{layer}/{rank}")
            live = layers.modules[layer]
            # The buffers may change before they have been sent.
            buffers = ((name, buffer.clone()) for name, buffer in live.named_buffers())
            transport.send(rank, f"weights/{layer}", _plain(chain(live.named_parameters(), buffers)))
        module = layers.spec.build(layer)
        module = (deepcopy(module) if layer in layers.spec.kept else module).to(layers.device)
        theirs = receive(transport.receive, f"weights/{layer}")
        for name, ours in _plain(chain(module.named_parameters(), module.named_buffers())).items():
            if name in theirs and theirs[name].shape == ours.shape:  # a cache may have grown
                torch.Tensor.copy_(*without_repeats(ours, theirs[name]))
        return module


def _plain(named: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    found = ((name, plain_tensors(tensor)) for name, tensor in named if tensor.layout is torch.strided)
    return {f"{name}/{at}": part.detach() for name, parts in found for at, part in enumerate(parts)}


def _any_grad(output: Tensor) -> Tensor | None:
    if not output.requires_grad:
        return None
    return torch.randn(output.shape, dtype=output.dtype, device=output.device) / sqrt(max(output.numel(), 1))
