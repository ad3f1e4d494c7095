"""Finding microbatches whose labels are all masked. Their mean loss is 0/0, and yet they do no harm."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch

from waypost.checkpoint.torch_compat.tensors import local_of


class ZeroGradients:
    """Notes which of a step's microbatches give only zeros as gradients. That costs a pass over them."""

    def __init__(self) -> None:
        self._has_values: dict[int, list[torch.Tensor]] = {}

    @contextmanager
    def watching(self, microbatch: int, tensors: Iterable[torch.Tensor]) -> Iterator[None]:
        flags = self._has_values[microbatch] = []

        def note(gradient: torch.Tensor | None) -> None:
            if gradient is not None:
                flags.append(local_of(gradient).any())

        with ExitStack() as hooks:
            for tensor in (tensor for tensor in tensors if tensor.requires_grad):
                hooks.callback(tensor.register_hook(note).remove)
            yield

    def is_zero(self, microbatch: int) -> bool:
        """False if it was not watched, or had no backward pass."""
        flags = self._has_values.get(microbatch)
        return bool(flags) and not any(flags or ())
