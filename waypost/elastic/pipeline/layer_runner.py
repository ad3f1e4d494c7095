"""Forward and backward passes over this worker's layers.

The graph is cut between any two layers, and each layer has its own seed. So nothing depends on where the stages end.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from inspect import signature
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from waypost.checkpoint.device import streams
from waypost.checkpoint.state.values import NotPlain
from waypost.checkpoint.torch_compat.modules import uncompiled
from waypost.checkpoint.torch_compat.tensors import storage_id, tree_map_only
from waypost.elastic.pipeline.layers import LocalLayers
from waypost.elastic.pipeline.transport import flatten, unflatten
from waypost.errors import UsageError

Loss = Callable[[Any, Any], Any]
Grads = list[Tensor | None]


class Activations(NamedTuple):
    """A layer's output, flattened."""

    structure: Any
    tensors: list[Tensor]
    needs_grad: list[bool]


class SavedForward(NamedTuple):
    """What a layer's forward pass leaves for its backward pass."""

    layer: int
    needs_grad: list[bool]
    input_grads: Grads  # the backward pass puts the gradients of the inputs that need one here
    outputs: list[Tensor]


class LossValue(NamedTuple):
    loss: Tensor
    total: float | None  # the count that the loss is a sum over, or None if it is a mean


class _GraphInput(torch.autograd.Function):
    """Where a layer's graph begins. A leaf would not let the layer work in place, and would copy its gradient."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, tensors: list[Tensor], input_grads: Grads) -> tuple[Tensor, ...]:
        ctx.input_grads = input_grads
        ctx.set_materialize_grads(False)
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[None, None, None]:
        ctx.input_grads[:] = grads
        return None, None, None


class LayerRunner:
    def __init__(self, layers: LocalLayers, loss: Loss, deterministic: bool) -> None:
        if not callable(loss):
            raise UsageError(f"loss= takes a function of the output and the target, not {loss!r}")
        self.layers, self._loss, self._deterministic = layers, loss, deterministic
        self._anchor = torch.zeros((), device="cpu", requires_grad=True)
        self._is_on_gpu = layers.device.type != "cpu"
        self._unpacks: dict[object, bool] = {}
        # By layer, since the step last cleared them. Activations are measured for the layers whose entry is None.
        self.seconds: dict[int, float] = {}
        self.activation_bytes: dict[int, int | None] = {}
        self.is_timed = True  # a device is waited for only when its times are wanted

    def forward(
        self, layer: int, given: Any, target: Any, module: nn.Module | None = None
    ) -> tuple[Activations | LossValue, SavedForward]:
        """Run one layer on the `Activations` of the one before, or on the inputs. Only the last uses `target`."""
        input_grads: Grads = []
        module = self.layers.modules[layer] if module is None else module
        needs_grad = given.needs_grad if layer else []
        is_due = self.activation_bytes.get(layer, 0) is None
        with self._timing(layer), self._measuring(layer) if is_due else nullcontext():
            value = self._attached(given, input_grads) if layer else self._on_device(given)
            if not self._is_unpacked(layer, module, value):
                output = module(value)
            else:
                output = module(*value) if type(value) is tuple else module(**value)
            if layer == self.layers.shared - 1:
                loss = _checked_loss(self._loss(output, self._on_device(target)))
                return loss, SavedForward(layer, needs_grad, input_grads, [loss.loss])
        try:
            structure, tensors = flatten(output)
        except NotPlain as reason:
            raise UsageError(
                f"layer {layer} returned what cannot go to another stage ({reason}); return tensors and plain values, "
                "alone or in tuples, lists and dicts"
            ) from None
        saved = SavedForward(layer, needs_grad, input_grads, tensors)
        return Activations(structure, tensors, [t.requires_grad for t in tensors]), saved

    def backward(self, saved: SavedForward, grads: Sequence[Tensor | None]) -> Grads:
        """Take the gradients of a layer's outputs, and return those of its inputs."""
        pairs = [(out, grad) for out, grad in zip(saved.outputs, grads, strict=True) if grad is not None]
        if pairs := [(out, self._as_if_sent(grad)) for out, grad in pairs if out.requires_grad]:
            # The program's autocast is around both passes, and would round what the forward one kept exact.
            with self._timing(saved.layer), torch.autocast(self.layers.device.type, enabled=False):
                torch.autograd.backward([out for out, _ in pairs], [grad for _, grad in pairs])
        input_grads = iter(saved.input_grads)
        return [next(input_grads, None) if needed else None for needed in saved.needs_grad]

    def _attached(self, activations: Activations, input_grads: Grads) -> Any:
        tensors = [self._as_if_sent(tensor.detach()) for tensor in activations.tensors]
        if wanted := [at for at, needed in enumerate(activations.needs_grad) if needed]:
            outputs = _GraphInput.apply(self._anchor, [tensors[at] for at in wanted], input_grads)  # type: ignore[no-untyped-call]
            for at, attached in zip(wanted, outputs, strict=True):
                tensors[at] = attached
        return unflatten(activations.structure, tensors)

    def _as_if_sent(self, tensor: Tensor) -> Tensor:
        """Give the tensor the strides and alignment of a received one, since a kernel's rounding may depend on them."""
        if self._deterministic and (tensor.storage_offset() or not tensor.is_contiguous()):
            return tensor.clone(memory_format=torch.contiguous_format)
        return tensor

    def _on_device(self, value: Any) -> Any:
        return tree_map_only(Tensor, lambda tensor: tensor.to(self.layers.device), value) if self._is_on_gpu else value

    def _is_unpacked(self, layer: int, module: nn.Module, value: Any) -> bool:
        """Whether the value is a tuple or a dict that the layer's `forward` can take as its arguments."""
        if type(value) not in (tuple, dict):
            return False
        key = layer, len(value) if type(value) is tuple else tuple(value)
        if key not in self._unpacks:
            bind = signature(uncompiled(module).forward).bind
            try:
                bind(*value) if type(value) is tuple else bind(**value)
                self._unpacks[key] = True
            except TypeError:
                self._unpacks[key] = False
        return self._unpacks[key]

    @contextmanager
    def _timing(self, layer: int) -> Iterator[None]:
        self._wait_if_timed()
        began = perf_counter()
        yield
        self._wait_if_timed()
        self.seconds[layer] = self.seconds.get(layer, 0.0) + perf_counter() - began

    def _wait_if_timed(self) -> None:
        if self._is_on_gpu and self.is_timed:
            streams.wait(streams.record_events([self.layers.device]))

    @contextmanager
    def _measuring(self, layer: int) -> Iterator[None]:
        """Measure the bytes that the layer saves for its backward pass."""
        kept: dict[int, int] = {}

        def note(tensor: Tensor) -> Tensor:
            if type(tensor) is Tensor and tensor.layout is torch.strided:
                kept[storage_id(tensor)] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            yield
        weights = {*map(storage_id, self.layers.modules[layer].parameters())}
        self.activation_bytes[layer] = sum(nbytes for storage, nbytes in kept.items() if storage not in weights)


def _checked_loss(found: Any) -> LossValue:
    loss, total = found if type(found) is tuple and len(found) == 2 else (found, None)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        shown = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise UsageError(f"the loss function must return a mean, or a sum and a count, not {shown}")
    if total is not None:
        total = total.item() if getattr(total, "ndim", None) == 0 else total
        if type(total) not in (int, float) or not 0 <= total < 1 << 53:
            raise UsageError(f"the loss function's count must be a number of at least 0, not {total!r}")
    return LossValue(loss.reshape(()), total)
