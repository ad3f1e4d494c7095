"""The mean loss over batches, with the layers in their plain order."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from math import fsum
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from waypost.checkpoint.torch_compat.tensors import tree_leaves
from waypost.elastic.pipeline.passes import Flow, Score
from waypost.elastic.pipeline.step import checked_pair
from waypost.elastic.protocol.messages import BETWEEN_STEPS, MEETING
from waypost.elastic.worker.batches import AFTER, EVALUATING, seed_generators
from waypost.errors import UsageError

if TYPE_CHECKING:
    from waypost.elastic.pipeline.loop import StageLoop

# The ranks meet after so many batches for each of them, which bounds how far the first stage runs ahead.
_BATCHES_PER_RANK = 4


def evaluate(loop: "StageLoop", batches: Iterable[Any]) -> float:
    mesh, seed, scores = loop.group, loop.batches.seed, list[tuple[float, float]]()
    limit = _BATCHES_PER_RANK * mesh.size
    seed_generators(seed, EVALUATING)
    remaining = iter(batches)
    with _evaluating([loop.layers.modules[layer] for layer in loop.layers.own]):
        while True:
            # A loader may draw from the generators, and must give every rank the same.
            seed_generators(seed, EVALUATING, len(scores))
            some = [checked_pair(batch, "each batch") for batch in islice(remaining, limit)]
            mesh.begin(f"evaluating {len(some)} batches")
            mine = [score for at, batch in enumerate(some) if (score := _run(loop, at, len(scores) + at, *batch))]
            scores += [score for found in mesh.gather(mine) for score in found]
            if len(some) < limit:
                break
    seed_generators(seed, loop.number, AFTER)
    if not scores:
        raise UsageError("pipe.evaluate() was given no batches; an iterator can be used only once")
    losses, weights = zip(*sorted(scores), strict=True)
    return float(sum(losses) / (fsum(weights) or 1))


def _run(loop: "StageLoop", at: int, number: int, inputs: Any, target: Any) -> tuple[float, float] | None:
    """On the rank that ends up with it: the sum of the batch's losses, and their number."""
    mesh, layout = loop.group, loop.plan.layout
    route = [ranks[at % len(ranks)] for ranks in layout.replicas]
    if mesh.rank not in route:
        return None
    stage, given = route.index(mesh.rank), inputs
    if stage:
        loop.client.enter(MEETING)
        header, tensors = mesh.receive_letter(str(at))
        given = Flow(header.outline, tensors, [False] * len(tensors))
    loop.client.enter(BETWEEN_STEPS)
    mesh.check()
    for layer in loop.layers.own:
        seed_generators(loop.batches.seed, EVALUATING, number, layer)
        given = loop.passes.forward(layer, given, target)[0]
    if not isinstance(given, Score):
        mesh.send_flat(route[stage + 1], str(at), given.outline, given.tensors)
        return None
    if given.total is not None:
        return float(given.loss), float(given.total)
    size = next((len(leaf) for leaf in tree_leaves((inputs, target)) if getattr(leaf, "ndim", 0)), 1)
    return float(given.loss) * size, float(size)


@contextmanager
def _evaluating(modules: list[nn.Module]) -> Iterator[None]:
    modes = [(part, part.training) for module in modules for part in module.modules()]
    try:
        for module in modules:
            module.eval()
        with torch.no_grad():
            yield
    finally:
        for part, training in modes:
            part.training = training
