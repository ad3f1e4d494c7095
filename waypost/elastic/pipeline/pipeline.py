"""The public `Pipeline`, with its evaluation and its gathering of the whole model."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from itertools import islice
from math import fsum, nan
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from waypost.checkpoint.torch_compat.tensors import foreach_mul_, tree_leaves
from waypost.elastic.pipeline.connections import flat_bytes
from waypost.elastic.pipeline.layer_runner import Activations, LossValue
from waypost.elastic.pipeline.layers import MODEL, LocalLayers
from waypost.elastic.pipeline.loop import PipelineLoop
from waypost.elastic.pipeline.step import Batch, PipelineStep, checked_pair
from waypost.elastic.pipeline.transport import flatten
from waypost.elastic.protocol.messages import BETWEEN_STEPS, MEETING
from waypost.elastic.worker.step import AFTER, EVALUATING, Step, StepAttempt, seed_generators
from waypost.errors import PeerError, UsageError

# An evaluation's ranks meet after this many batches for each of them, which bounds how far the first stage runs ahead.
_BATCHES_PER_RANK = 4


class Pipeline:
    """This worker's stage of a model that trains as a pipeline, from `Job.pipeline`. Its layers may change over time.

    Attributes:
        optimizer: The same object throughout. Its groups hold whichever parameters this worker has.

    Example:
        pipe = job.pipeline([make_embed, make_block, make_head], loss=loss_fn, optimizer=torch.optim.AdamW)
        for step in job.steps(1000, samples=len(inputs), global_batch=64, microbatch=8):
            with step:
                pipe.forward_backward(step, lambda indices: (inputs[indices], targets[indices]))
                step.commit()
                pipe.optimizer.step()
    """

    def __init__(self, layers: LocalLayers, get_loop: Callable[[], PipelineLoop | None]) -> None:
        self.optimizer: Optimizer = layers.optimizer
        self._layers, self._get_loop = layers, get_loop
        # The step whose gradients have been clipped, and their norm since.
        self._clipped: tuple[StepAttempt, float] | None = None

    @property
    def loss(self) -> float:
        """The global batch's mean loss at the last committed step."""
        return loop.stage.loss if (loop := self._get_loop()) else nan

    @property
    def grad_norm(self) -> float:
        """The L2 norm of the whole model's gradients at the last committed step, before any clipping."""
        return loop.stage.gradient_norm if (loop := self._get_loop()) else nan

    @property
    def layers(self) -> dict[int, nn.Module]:
        """This worker's modules, by their numbers in the model."""
        return {layer: self._layers.modules[layer] for layer in self._layers.own if layer in self._layers.modules}

    @property
    def stage(self) -> int | None:
        """The number of this worker's stage, or None until it has one."""
        return next((number for number, layers in enumerate(self.stages) if self._layers.own[0] in layers), None)

    @property
    def stages(self) -> list[range]:
        """The layers of each stage. Empty until this worker has a stage."""
        return loop.stage.plan.layout.stages if (loop := self._get_loop()) and self._layers.own else []

    def forward_backward(self, step: Step, batch: Batch) -> None:
        """Run the forward and backward passes of the step's microbatches. Call it once, before `step.commit()`.

        Args:
            step: The current step.
            batch: Takes the indices of samples, and returns their inputs and targets. Both end stages call it.

        Raises:
            UsageError: An argument cannot be right.
        """
        if not isinstance(step, PipelineStep) or not callable(batch):
            raise UsageError("pipe.forward_backward() takes the step, and a function from indices to (inputs, targets)")
        step.run(batch)

    def clip_grad_norm_(self, max_norm: float) -> float:
        """Clip by the whole model's norm, after `step.commit()`. It waits for no other stage.

        Args:
            max_norm: The largest L2 norm that the gradients may keep.

        Returns:
            The norm before this clip.

        Raises:
            UsageError: It is not called between `step.commit()` and the optimizer's step.
        """
        loop = self._get_loop()
        if loop is None or (attempt := loop.attempt) is None or not attempt.committed:
            raise UsageError("pipe.clip_grad_norm_() comes after step.commit(), and before the optimizer's step")
        if isinstance(max_norm, bool) or not isinstance(max_norm, int | float) or not max_norm >= 0:
            raise UsageError(f"max_norm must be a number of at least 0, not {max_norm!r}")
        norm = self._clipped[1] if self._clipped and self._clipped[0] is attempt else loop.stage.gradient_norm
        factor = max_norm / (norm + 1e-6)
        if not factor >= 1:
            self._clipped = attempt, norm * factor
            loop.stage.guard.note_scaled(factor)
            foreach_mul_(loop.stage.reducer.gradients(), factor)
        return norm

    def evaluate(self, batches: Iterable[tuple[Any, Any]]) -> float:
        """Compute the mean loss in eval mode, between steps or after the loop. Every worker calls it.

        Args:
            batches: Pairs of inputs and targets, the same on every worker.

        Returns:
            The mean loss; or NaN, on every worker, if one is lost meanwhile.

        Raises:
            UsageError: It is called inside `with step:`.
        """
        loop = self._get_loop()
        attempt = loop.attempt if loop else None
        if loop is None or not (loop.has_ended or (attempt and (attempt.committed or not attempt.inside))):
            raise UsageError("pipe.evaluate() belongs in the loop, outside `with step:`, or after the loop")
        if isinstance(batches, torch.Tensor) or not isinstance(batches, Iterable):
            raise UsageError(f"pipe.evaluate() takes pairs of inputs and targets, not a {type(batches).__name__}")
        return loop.unanimously(lambda: _evaluate(loop, batches))

    def state_dict(self) -> dict[str, Any]:
        """Gather the whole model after the loop. Every worker calls it.

        Returns:
            The model's state dict on rank 0, on the CPU, and an empty dict on the other ranks.

        Raises:
            UsageError: It is called inside the loop.
            PeerError: A worker was lost after the last step.
        """
        loop = self._get_loop()
        if loop is None or not loop.has_ended:
            raise UsageError("pipe.state_dict() comes after the loop; inside it, pipe.layers has this stage's modules")
        if (state := loop.collectively(lambda: self._gathered(loop))) is None:
            raise PeerError("a worker was lost after the last step, and its layers with it; checkpoint= keeps them")
        return state

    def _gathered(self, loop: PipelineLoop) -> dict[str, Any]:
        transport, firsts = loop.stage.transport, [ranks[0] for ranks in loop.stage.plan.layout.replicas]
        state: dict[str, Any] = {}
        transport.begin("gathering the state dict")
        if transport.rank in firsts:
            structure, live = flatten(self._layers.named_state(self._layers.own)[MODEL].state_dict())
            # Rank 0's GPU has no room for the whole model, and its own part must not change with the layers.
            copies = [torch.empty(t.shape, dtype=t.dtype, device="cpu") if t.is_cuda else t for t in live]
            if transport.rank == 0:
                copies = [copy if t.is_cuda else t.detach().clone() for copy, t in zip(copies, live, strict=True)]
            transport.copy_out([(flat_bytes(copy), t) for copy, t in zip(copies, live, strict=True) if t.is_cuda])
            transport.send_flat(0, f"layers/{transport.rank}", structure, copies)
        for rank in firsts if transport.rank == 0 else ():
            state |= transport.receive(f"layers/{rank}")
        transport.gather(None)
        loop.gave_model_away = transport.rank > 0
        return state


def _evaluate(loop: PipelineLoop, batches: Iterable[Any]) -> float:
    transport, seed, scores = loop.stage.transport, loop.batches.seed, list[tuple[float, float]]()
    limit = _BATCHES_PER_RANK * transport.size
    seed_generators(seed, EVALUATING)
    remaining = iter(batches)
    with ExitStack() as stack:
        modules = [loop.layers.modules[layer] for layer in loop.layers.own]
        for part in (part for module in modules for part in module.modules()):
            stack.callback(setattr, part, "training", part.training)
        for module in modules:
            module.eval()
        stack.enter_context(torch.no_grad())
        while True:
            # A loader may draw from the generators, and must give every rank the same.
            seed_generators(seed, EVALUATING, len(scores))
            some = [checked_pair(batch, "each batch") for batch in islice(remaining, limit)]
            transport.begin(f"evaluating {len(some)} batches")
            results = (_evaluate_batch(loop, at, len(scores) + at, *batch) for at, batch in enumerate(some))
            mine = [score for score in results if score]
            scores += [score for found in transport.gather(mine) for score in found]
            if len(some) < limit:
                break
    seed_generators(seed, loop.number, AFTER)
    if not scores:
        raise UsageError("pipe.evaluate() was given no batches; an iterator can be used only once")
    losses, weights = zip(*sorted(scores), strict=True)
    return float(sum(losses) / (fsum(weights) or 1))


def _evaluate_batch(loop: PipelineLoop, at: int, number: int, inputs: Any, target: Any) -> tuple[float, float] | None:
    """Run this stage's part of one batch. The last stage returns the sum of the losses, and their number."""
    transport, layout = loop.stage.transport, loop.stage.plan.layout
    route = [ranks[at % len(ranks)] for ranks in layout.replicas]
    if transport.rank not in route:
        return None
    stage, given = route.index(transport.rank), inputs
    if stage:
        loop.client.enter(MEETING)
        header, tensors = transport.receive_message(str(at))
        given = Activations(header.structure, tensors, [False] * len(tensors))
    loop.client.enter(BETWEEN_STEPS)
    transport.check()
    for layer in loop.layers.own:
        seed_generators(loop.batches.seed, EVALUATING, number, layer)
        given = loop.stage.runner.forward(layer, given, target)[0]
    if not isinstance(given, LossValue):
        transport.send_flat(route[stage + 1], str(at), given.structure, given.tensors)
        return None
    if given.total is not None:
        return float(given.loss), float(given.total)
    size = next((len(leaf) for leaf in tree_leaves((inputs, target)) if getattr(leaf, "ndim", 0)), 1)
    return float(given.loss) * size, float(size)
