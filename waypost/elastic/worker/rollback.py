"""Copies of what a step may change before it is committed, so that an aborted step can be rolled back."""

from argparse import Namespace
from collections import deque
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from waypost.checkpoint.markers import RankIndependent
from waypost.checkpoint.state.statefuls import as_stateful
from waypost.checkpoint.torch_compat.modules import buffers_of, set_versions, versions_of
from waypost.checkpoint.torch_compat.tensors import foreach_copy_, version_of
from waypost.elastic.worker.tracked import SCALARS, TrackedState
from waypost.errors import StateError

# Larger tensors outside modules, such as an average of the weights, would cost too much to copy at every step.
MAX_COPIED_ELEMENTS = 8192
_ALIGNMENT = 16


class BufferCopy:
    """One copy of the modules' buffers, in a flat tensor of bytes that can be sent."""

    def __init__(self, tracked: TrackedState) -> None:
        self._owners = tracked.buffers()
        self._live = self._current()
        self.specs = _specs_of(self._live)
        self._present = [buffer for buffer in self._live if buffer is not None]
        sizes = [buffer.nbytes + -buffer.nbytes % _ALIGNMENT for buffer in self._present]
        self.flat = torch.zeros(sum(sizes), dtype=torch.uint8, device=self._present[0].device if sizes else "cpu")
        self._views = [
            part[: like.nbytes].view(like.dtype).view(like.shape)
            for part, like in zip(self.flat.split(sizes), self._present, strict=True)
        ]

    def take(self) -> None:
        now = self._current()
        if (specs := _specs_of(now)) != self.specs:
            owner, name = next(at for at, old, new in zip(self._owners, self.specs, specs, strict=True) if old != new)
            raise StateError(
                f"the buffer {name} of a {type(owner).__name__} has changed its shape or dtype; give it its final "
                "ones before job.steps(), or if it is a cache, register it with persistent=False"
            )
        if self._views:
            with torch.no_grad():
                foreach_copy_(self._views, [buffer for buffer in now if buffer is not None])

    def put_back(self) -> None:
        # A module may have put another tensor in a buffer's place.
        for (owner, name), buffer in zip(self._owners, self._live, strict=True):
            buffers_of(owner)[name] = buffer
        if self._views:
            # By way of `data`, since a graph that has yet to run backward may hold the buffer.
            foreach_copy_([buffer.data for buffer in self._present], self._views)

    def _current(self) -> list[torch.Tensor | None]:
        return [buffers_of(owner)[name] for owner, name in self._owners]


def _specs_of(buffers: list[torch.Tensor | None]) -> list[object]:
    return [None if buffer is None else (buffer.shape, buffer.dtype) for buffer in buffers]


class StepUndoLog:
    """Restores the small state: optimizers' settings, schedulers, generators, counters, what is frozen and so on."""

    def __init__(self, state: dict[str, Any], tracked: TrackedState) -> None:
        self._tracked = tracked
        self._requires_grad = [parameter.requires_grad for parameter in tracked.parameters]
        self._training = [part.training for part in tracked.parts]
        self._undo: list[Callable[[], object]] = []
        self._watched: list[torch.Tensor] = [*tracked.parameters]
        self._keep(state)
        for part in tracked.with_extra_state:
            self._undo.append(partial(part.set_extra_state, self._copied(part.get_extra_state())))
        for optimizer in tracked.optimizers:
            self._undo.append(partial(_refill, optimizer.param_groups, [*optimizer.param_groups]))
            for group in optimizer.param_groups:
                self._undo.append(partial(_refill, group, dict(group)))
                self._keep(group.get("lr"))
        self._versions = self.versions()

    def restore(self) -> int:
        """Put the state back, and return how many tensors that were too large to copy have been written to."""
        written = sum(old != new for old, new in zip(self._versions, self.versions(), strict=True))
        with torch.no_grad():
            for undo in self._undo:
                undo()
        for parameter, requires_grad in zip(self._tracked.parameters, self._requires_grad, strict=True):
            parameter.requires_grad_(requires_grad)
        for part, training in zip(self._tracked.parts, self._training, strict=True):
            part.training = training
        return written

    def versions(self) -> list[int]:
        """The version counters of the parameters and of the other tensors that were too large to copy."""
        try:
            return [version_of(tensor) for tensor in self._watched]
        except RuntimeError:  # a tensor that was made in inference mode has none
            return [0 if tensor.is_inference() else version_of(tensor) for tensor in self._watched]

    def _keep(self, value: Any) -> None:
        if type(value) in SCALARS or isinstance(value, nn.Module | torch.optim.Optimizer):
            return
        if isinstance(value, torch.Tensor):
            if not value.requires_grad and (copy := self._copied(value)) is not value:
                self._undo.append(partial(_overwrite, value, copy))
        elif isinstance(value, np.ndarray):
            if value.flags.writeable:
                self._undo.append(partial(np.copyto, value, self._copied(value)))
        elif isinstance(value, torch.amp.GradScaler):
            return  # it changes only after the commit, and asking it would wait for the device
        elif (stateful := as_stateful(value)) is not None:
            self._undo.append(partial(stateful.load_state_dict, self._copied(stateful.state_dict())))
        elif isinstance(value, RankIndependent):
            self._undo.append(partial(setattr, value, "value", value.value))
            self._keep(value.value)
        elif isinstance(value, Namespace | SimpleNamespace):
            self._keep(vars(value))
        elif isinstance(value, dict | list | set | deque | bytearray | tuple):
            if not isinstance(value, tuple):
                self._undo.append(partial(_refill, value, value.copy()))
            items = value.values() if isinstance(value, dict) else value
            if not SCALARS.issuperset(map(type, items)):
                for item in items:
                    self._keep(item)

    def _copied(self, value: Any) -> Any:
        if type(value) in SCALARS:
            return value
        if isinstance(value, torch.Tensor):
            if value.numel() <= MAX_COPIED_ELEMENTS:
                return value.detach().clone()
            self._watched.append(value)
            return value
        if type(value) in (list, tuple):
            return type(value)(map(self._copied, value))
        if isinstance(value, dict):
            other = value.copy()
            for key, item in value.items():
                other[key] = self._copied(item)
            set_versions(other, versions_of(value))
            return other
        return value.copy() if isinstance(value, set | deque | bytearray | np.ndarray) else value


def without_repeats(target: torch.Tensor, source: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Narrow both tensors along the target's expanded dimensions, since `copy_` refuses an expanded target."""
    if target.layout is torch.strided:
        for axis, (size, stride) in enumerate(zip(target.shape, target.stride(), strict=True)):
            if size > 1 and not stride:
                target, source = target.narrow(axis, 0, 1), source.narrow(axis, 0, 1)
    return target, source


def _overwrite(tensor: torch.Tensor, saved: torch.Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        torch.Tensor.copy_(*without_repeats(tensor, saved))


def _refill(container: Any, saved: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, item in saved.items():
            container[key] = item
    else:
        (container.update if isinstance(container, set) else container.extend)(saved)
