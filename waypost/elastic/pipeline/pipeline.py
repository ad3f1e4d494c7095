"""What `job.pipeline` returns."""

from collections.abc import Iterable
from math import nan
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from waypost.checkpoint.torch_compat.tensors import foreach_mul_
from waypost.elastic.pipeline.copying import flat_bytes
from waypost.elastic.pipeline.evaluation import evaluate
from waypost.elastic.pipeline.layers import MODEL, Layers
from waypost.elastic.pipeline.loop import StageLoop
from waypost.elastic.pipeline.passes import Loss, Passes
from waypost.elastic.pipeline.step import Batch, StageStep
from waypost.elastic.pipeline.trees import flattened
from waypost.elastic.worker.step import Step
from waypost.errors import PeerError, UsageError


class Pipeline:
    """This worker's stage. Its layers may change from one step to the next; its optimizer stays the same object."""

    def __init__(self, layers: Layers, loss: Loss, deterministic: bool) -> None:
        if not callable(loss):
            raise UsageError(f"loss= takes a function of the output and the target, not {loss!r}")
        self.optimizer: Optimizer = layers.optimizer
        self._layers, self._passes = layers, Passes(layers, loss, deterministic)
        self._loop: StageLoop | None = None
        self._gave_model_away = False
        # The step whose gradients have been clipped, and their norm since.
        self._clipped: tuple[Step, float] | None = None

    @property
    def loss(self) -> float:
        """The global batch's mean at the last committed step."""
        return self._loop.loss if self._loop else nan

    @property
    def grad_norm(self) -> float:
        """The L2 norm of the whole model's gradients at the last committed step, before any clipping."""
        return self._loop.gradient_norm if self._loop else nan

    @property
    def layers(self) -> dict[int, nn.Module]:
        """By their numbers."""
        return {layer: self._layers.modules[layer] for layer in self._layers.own if layer in self._layers.modules}

    @property
    def stage(self) -> int | None:
        """None until the worker has one."""
        return self._loop.plan.layout.stage_of(self._layers.own[0]) if self._loop and self._layers.own else None

    @property
    def stages(self) -> list[range]:
        """The layers of each."""
        return self._loop.plan.layout.stages if self._loop and self._layers.own else []

    def forward_backward(self, step: Step, batch: Batch) -> None:
        """Run the step's microbatches. `batch` takes the indices of samples, and gives their inputs and targets."""
        if not isinstance(step, StageStep) or not callable(batch):
            raise UsageError("pipe.forward_backward() takes the step, and a function from indices to (inputs, targets)")
        step.run(batch)

    def clip_grad_norm_(self, max_norm: float) -> float:
        """As torch's does for the whole model. It returns the norm, and waits for no other stage."""
        step = self._loop.step if self._loop else None
        if self._loop is None or step is None or not step.committed:
            raise UsageError("pipe.clip_grad_norm_() comes after step.commit(), and before the optimizer's step")
        if isinstance(max_norm, bool) or not isinstance(max_norm, int | float) or not max_norm >= 0:
            raise UsageError(f"max_norm must be a number of at least 0, not {max_norm!r}")
        norm = self._clipped[1] if self._clipped and self._clipped[0] is step else self._loop.gradient_norm
        factor = max_norm / (norm + 1e-6)
        if not factor >= 1:
            self._clipped = step, norm * factor
            self._loop.guard.note_scaled(factor)
            foreach_mul_(self._loop.sums.gradients(), factor)
        return norm

    def evaluate(self, batches: Iterable[tuple[Any, Any]]) -> float:
        """The mean loss over pairs of inputs and targets. Collective. It is NaN if a worker is lost meanwhile."""
        loop = self._loop
        if loop is None or not (loop.has_ended or (loop.step and (loop.step.committed or not loop.step._inside))):
            raise UsageError("pipe.evaluate() belongs in the loop, outside `with step:`, or after the loop")
        if isinstance(batches, torch.Tensor) or not isinstance(batches, Iterable):
            raise UsageError(f"pipe.evaluate() takes pairs of inputs and targets, not a {type(batches).__name__}")
        return loop.unanimously(lambda: evaluate(loop, batches))

    def state_dict(self) -> dict[str, Any]:
        """After the loop: the whole model's on rank 0, on the CPU, and an empty one elsewhere. Collective."""
        loop = self._loop
        if loop is None or not loop.has_ended:
            raise UsageError("pipe.state_dict() comes after the loop; inside it, pipe.layers has this stage's modules")
        if (state := loop.collectively(lambda: self._gathered(loop))) is None:
            raise PeerError("a worker was lost after the last step, and its layers with it; checkpoint= keeps them")
        return state

    def _gathered(self, loop: StageLoop) -> dict[str, Any]:
        mesh, firsts = loop.group, [ranks[0] for ranks in loop.plan.layout.replicas]
        state: dict[str, Any] = {}
        mesh.begin("gathering the state dict")
        if mesh.rank in firsts:
            outline, live = flattened(self._layers.named_state(self._layers.own)[MODEL].state_dict())
            # Rank 0's GPU has no room for the whole model, and its own part must not change with the layers.
            copies = [
                torch.empty(t.shape, dtype=t.dtype, device="cpu")
                if t.is_cuda
                else t
                if mesh.rank
                else t.detach().clone()
                for t in live
            ]
            mesh.copy_out([(flat_bytes(copy), t) for copy, t in zip(copies, live, strict=True) if t.is_cuda])
            mesh.send_flat(0, f"layers/{mesh.rank}", outline, copies)
        for rank in firsts if mesh.rank == 0 else ():
            state |= mesh.receive(f"layers/{rank}")
        mesh.gather(None)
        self._gave_model_away = mesh.rank > 0
        return state
