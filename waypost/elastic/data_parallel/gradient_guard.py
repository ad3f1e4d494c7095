"""Noticing any change to gradients that a backward pass has not made.

Before the commit a worker has only its own share of the gradients, so clipping or scaling them there gives a result
that depends on the number of workers. The guard compares versions, and reads no tensor.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from waypost.checkpoint.torch_compat.tensors import NO_TORCH_FUNCTION, version_of

# A parameter's gradient, and that tensor's version.
GradVersion = tuple[torch.Tensor | None, int]


def grad_version(parameter: torch.Tensor) -> GradVersion:
    return (grad := parameter.grad), 0 if grad is None else version_of(grad)


def has_changed(parameter: torch.Tensor, seen: GradVersion) -> bool:
    grad, version = grad_version(parameter)
    return grad is not seen[0] or version != seen[1]


class GradientGuard:
    """It watches from `accept` until `release`."""

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self._parameters = parameters
        self._versions: list[GradVersion] = []
        self._was_changed = False
        # Whether a backward pass has run since `accept`.
        self.saw_backward = False
        self._hooks = []
        for number, parameter in enumerate(parameters):
            self._hooks.append(parameter.register_hook(partial(self._before_accumulating, number)))
            self._hooks.append(parameter.register_post_accumulate_grad_hook(partial(self._accumulated, number)))

    def accept(self) -> None:
        """Take the gradients as they are now for the right ones."""
        self._versions = [*map(grad_version, self._parameters)]
        self._was_changed = self.saw_backward = False

    def saw_other_change(self) -> bool:
        """Whether anything but a backward pass has changed a gradient since `accept`."""
        return self._was_changed or any(map(has_changed, self._parameters, self._versions))

    def release(self) -> None:
        """Stop watching, and keep no gradient alive."""
        self._versions = []

    def close(self) -> None:
        self.release()
        for hook in self._hooks:
            hook.remove()

    def _before_accumulating(self, number: int, _: torch.Tensor) -> None:
        if self._versions:
            self._was_changed |= has_changed(self._parameters[number], self._versions[number])

    def _accumulated(self, number: int, parameter: torch.Tensor) -> None:
        if not self._versions:
            return
        (old, was), (grad, version) = self._versions[number], grad_version(parameter)
        # Accumulating writes once, so any further write is by one of the program's own hooks.
        self._was_changed |= grad is old and version > was + 1
        self._versions[number], self.saw_backward = (grad, version), True
        if type(grad) is torch.Tensor:
            grad.__class__ = _WatchedGradient


class _WatchedGradient(torch.Tensor):
    """A plain tensor in all but one respect: a write through `.data` changes its version, as any other write does."""

    __torch_function__: Any = NO_TORCH_FUNCTION

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        self.detach().copy_(value)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)
