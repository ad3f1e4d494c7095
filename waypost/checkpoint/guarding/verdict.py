"""One step between its start and its end: what all ranks have measured of it, and undoing it if it is vetoed."""

import logging
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from waypost.checkpoint.engine import Engine
from waypost.checkpoint.guarding.readings import global_reading, mean_of, squared_norm
from waypost.checkpoint.guarding.undo import BufferUndo
from waypost.checkpoint.state.containers import members_of
from waypost.checkpoint.state.inventory import TensorInventory
from waypost.checkpoint.state.scanning import diverged_weights
from waypost.checkpoint.torch_compat import optimizers
from waypost.checkpoint.torch_compat.tensors import version_of
from waypost.errors import DivergenceError, some_of
from waypost.recovery.guard import LEAST_SCALE, Guard, GuardState, Reading, judge

_log = logging.getLogger("waypost")


class Gradients:
    """The gradients of a state's optimizers, or of its modules if it has none."""

    def __init__(self, engine: Engine) -> None:
        inventory = TensorInventory(engine.state)
        self.optimizers: list[Optimizer] = inventory.optimizers
        self._parameters = [tensor for tensor in inventory.tensors if isinstance(tensor, nn.Parameter)]
        self._seen: list[tuple[weakref.ref[Tensor], int]] = []

    def parameters(self) -> list[Tensor]:
        groups = (group for optimizer in self.optimizers for group in optimizer.param_groups)
        trained = {id(parameter): parameter for group in groups for parameter in group["params"]}
        return [*(trained.values() or self._parameters)]

    def mark(self) -> None:
        self._seen = [(weakref.ref(gradient), version_of(gradient)) for gradient in self._present()]

    def are_new(self) -> bool:
        """Whether there are any, and not just those that `mark` saw, which are an earlier step's."""
        seen = {(id(gradient()), version) for gradient, version in self._seen}
        return any((id(gradient), version_of(gradient)) not in seen for gradient in self._present())

    @torch.no_grad()
    def zero(self) -> None:
        """In place, since a CUDA graph or DDP's buckets may rely on these very tensors."""
        for gradient in self._present():
            gradient.zero_()

    def _present(self) -> Iterator[Tensor]:
        return (parameter.grad for parameter in self.parameters() if parameter.grad is not None)


class StepVerdict:
    """Reads each step of a state. `scalers` may be replaced by a trainer that keeps its own outside the state."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self.gradients = engine, Gradients(engine)
        members = [member for _, member in members_of(engine.state)]
        self.scalers = [member for member in members if isinstance(member, torch.amp.GradScaler)]
        # A wrapper with a `state_dict` keeps its model in an attribute.
        wrappers = (one for one in members if hasattr(type(one), "state_dict") and not isinstance(one, nn.Module))
        members += [value for wrapper in wrappers for value in getattr(wrapper, "__dict__", {}).values()]
        self._buffers = BufferUndo(member for member in members if isinstance(member, nn.Module))
        self._losses: list[float] = []
        self._scales: list[tuple[torch.amp.GradScaler, dict[str, Any]]] = []
        # Of the step so far: the mean of the losses, and the last norm.
        self.reading = Reading()
        self.checks, self.is_vetoed = 0, False

    def start(self) -> None:
        self._losses, self._scales, self.reading, self.checks, self.is_vetoed = [], [], Reading(), 0, False
        optimizers.take_used_scalers()
        self._buffers.keep()
        self.gradients.mark()

    def read(self, step: int, loss: Any, grad_norm: Any, parameters: Iterable[Tensor] | None) -> None:
        """Collective. Add one call of `check` to `reading`, unless the step is vetoed already."""
        loss, norm = mean_of("loss", loss), mean_of("grad_norm", grad_norm)
        self.scalers = self.scalers or optimizers.take_used_scalers()
        scaler = next((scaler for scaler in self.scalers if scaler.is_enabled()), None)
        scale = 1.0 if scaler is None else scaler.get_scale()
        is_scaled = scaler is not None and not optimizers.has_unscaled(scaler)
        squares = None if norm is None else norm * norm
        # A norm from before `unscale_` may have been divided by the scale or not, so it is measured anew.
        if norm is None or is_scaled:
            if parameters is None:
                parameters = self.gradients.parameters() if self.gradients.are_new() else ()
            if (measured := squared_norm(parameters, self._engine.size)) is not None:
                squares = measured / scale**2 if is_scaled else measured
        may_overflow = scaler is not None and scale > LEAST_SCALE
        reading = global_reading(self._engine, step, loss, squares, may_overflow=may_overflow)
        self.checks += 1
        if not self.is_vetoed:
            self._losses += [] if reading.loss is None else [reading.loss]
            mean = sum(self._losses) / len(self._losses) if self._losses else None
            self.reading = Reading(mean, self.reading.grad_norm if reading.grad_norm is None else reading.grad_norm)

    def veto(self) -> None:
        """Put the buffers back at once, since the program may evaluate before the step ends."""
        if not self.is_vetoed:
            self._scales = [(scaler, scaler.state_dict()) for scaler in self.scalers if scaler.is_enabled()]
        self.is_vetoed = True
        self._engine.fence()
        self._buffers.put_back()
        for scaler, _ in self._scales:
            optimizers.allow_update(scaler)

    def undo(self) -> None:
        """At the end of a vetoed step, whatever the program has called or left out after the veto."""
        self._buffers.put_back()
        self.gradients.zero()
        for scaler, before in self._scales:
            optimizers.forget_step(scaler)
            scaler.load_state_dict(before)


class LoneChecks:
    """`check` in a loop of the program's own. Nothing tells where its steps begin, so each call ends one."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._verdict = engine, StepVerdict(engine)
        self._has_buffers = False

    def check(self, loss: Any, grad_norm: Any) -> bool:
        engine, verdict = self._engine, self._verdict
        verdict.read(0, loss, grad_norm, None)
        if not (is_good := not judge(Guard(), GuardState(), verdict.reading)):
            if engine.rank == 0:
                _log.warning("a step is skipped, as non-finite: %s", describe(verdict.reading.as_fields()))
            verdict.veto()
            if not self._has_buffers and (spoilt := diverged_weights(engine.state)):
                raise DivergenceError(
                    f"the first step has left NaN or infinity in {some_of(spoilt)}; steps() undoes that"
                )
        verdict.start()
        self._has_buffers = True
        return is_good


def describe(facts: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in facts.items())
