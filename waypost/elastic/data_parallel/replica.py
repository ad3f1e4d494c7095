"""What a data-parallel worker keeps about its replica from one step to the next."""

from collections.abc import Mapping
from typing import Any

import torch
from xxhash import xxh3_128_digest

from waypost.checkpoint.torch_compat.optimizers import device_type_of, is_mid_step
from waypost.elastic.data_parallel.reducers import OverlappedReducer, Reducer, TreeReducer
from waypost.elastic.worker.base_loop import BaseLoop
from waypost.elastic.worker.group import AbortableGroup
from waypost.elastic.worker.reduction import signature_of
from waypost.elastic.worker.rollback import BufferCopy
from waypost.elastic.worker.tracked import TrackedState
from waypost.errors import UsageError

# A float holds this many bits exactly.
_BITS = 48
_PREFIXES = {False: "frozen_mask", True: "unfrozen_mask"}


class ReplicaState:
    """The reducer and the buffer copies that successive steps reuse, and the checks that keep replicas equal."""

    group: AbortableGroup  # of the current generation

    def __init__(self, loop: BaseLoop) -> None:
        self._loop = loop
        self._reducer: Reducer | None = None
        # Whether buckets may be sent during backward. It outlasts a reducer, since it depends on the program.
        self._overlaps = True
        self._copies: dict[str, BufferCopy] = {}
        # A hash of the shapes that the reducer was made for.
        self._layout = b""
        # The last step that this worker committed and no optimizer applied.
        self.skipped: int | None = None
        # Each gradient scaler, and its scale at the last commit.
        self._scales: list[tuple[torch.amp.GradScaler, torch.Tensor]] = []

    def buffers(self, purpose: str) -> BufferCopy:
        """A copy of the buffers: "before" the step, as the microbatches were "begun", or "shared" at the commit."""
        if purpose not in self._copies:
            self._copies[purpose] = BufferCopy(self._loop.tracked)
        return self._copies[purpose]

    def reducer(self) -> Reducer:
        """The reducer for the parameters that are trained now. It sends nothing until all ranks are known to agree."""
        self.refresh()
        loop = self._loop
        parameters = loop.tracked.trained()
        if self._reducer is None or self._reducer.signature != signature_of(parameters):
            self._drop_reducer()
            kind = TreeReducer if loop.deterministic else OverlappedReducer
            self._reducer = kind(parameters, self.group, loop.client)
            self._reducer.overlaps = self._overlaps
        if not self._layout:
            reduced = {*map(id, parameters)}
            loop.unreduced = [parameter for parameter in loop.tracked.parameters if id(parameter) not in reduced]
            for parameter in loop.unreduced:  # one that has just been frozen may still have its last gradient
                parameter.grad = None
            specs = [(p.shape, p.dtype, p.is_cpu) if id(p) in reduced else None for p in loop.tracked.parameters]
            self._layout = xxh3_128_digest(repr((loop.batches, specs, self.buffers("shared").specs)).encode())
        self.group.agree_on(self._layout, loop.number)
        return self._reducer

    def check_before_commit(self) -> None:
        """Refuse what would let the replicas drift apart."""
        loop = self._loop
        if any(scaler.is_enabled() and is_mid_step(scaler) for scaler in loop.tracked.scalers):
            raise UsageError("scaler.unscale_() comes after step.commit(), and scaler.update() ends every step")
        if unreduced := [parameter for parameter in loop.unreduced if parameter.grad is not None]:
            if not {*map(id, unreduced)}.isdisjoint(map(id, loop.tracked.trainable)):
                raise UsageError("a parameter was unfrozen inside the loop over step.microbatches(); do it before")
            for parameter in unreduced:
                parameter.grad = None
            loop.warn(
                "gradients dropped",
                "a tracked module has gradients but no tracked optimizer, so they are dropped; "
                "track its optimizer, or run it under torch.no_grad()",
            )
        if not loop.has_stepped:
            loop.check_scheduler()

    def has_skipped_update(self) -> bool:
        """Whether this worker committed the step before this one, and the program stepped no optimizer for it."""
        if not self._loop.tracked.optimizers or self.skipped != self._loop.number - 1:
            return False
        # A scaler that has lowered its scale has passed over the step on purpose.
        return not any(scaler.get_scale() < before for scaler, before in self._scales)

    def init_scalers(self) -> None:
        """Initialize the gradient scalers. Each does so at its first loss, and a worker may have had no microbatch."""
        enabled = (scaler for scaler in self._loop.tracked.scalers if scaler.is_enabled())
        self._scales = [(scaler, scaler.scale(torch.ones((), device=device_type_of(scaler)))) for scaler in enabled]

    def refresh(self) -> None:
        """Walk the tracked state again if its modules or parameters have changed."""
        if not self._loop.tracked.is_current():
            self._loop.tracked, self._copies, self._layout = TrackedState(self._loop.state), {}, b""

    def leave_group(self) -> None:
        self._drop_reducer()
        # An abandoned broadcast may still write into this copy.
        self._copies.pop("shared", None)

    def _drop_reducer(self) -> None:
        if self._reducer is not None:
            self._reducer.close()
            self._overlaps = self._reducer.overlaps
            self._reducer, self._layout = None, b""


class FrozenMasks:
    """Keeps, across a resume, which parameters the program has frozen or unfrozen since its set-up.

    A checkpoint's tensors do not say that, so it goes into the checkpoint's metrics as bit masks. A program that
    changes nothing adds no metric.
    """

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._state = state
        self._at_set_up = [parameter.requires_grad for parameter in self._parameters()]

    def as_metrics(self) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for number, (parameter, was) in enumerate(zip(self._parameters(), self._at_set_up, strict=False)):
            if parameter.requires_grad != was:
                name = f"{_PREFIXES[parameter.requires_grad]}_{number // _BITS}"
                metrics[name] = metrics.get(name, 0) + (1 << number % _BITS)
        return metrics

    def restore(self, metrics: Mapping[str, float]) -> None:
        for number, parameter in enumerate(self._parameters()):
            for requires_grad, prefix in _PREFIXES.items():
                if int(metrics.get(f"{prefix}_{number // _BITS}", 0)) >> number % _BITS & 1:
                    parameter.requires_grad_(requires_grad)

    def _parameters(self) -> list[torch.Tensor]:
        """The parameters, in an order that does not depend on the order of the arguments of `job.track`."""
        return TrackedState({name: self._state[name] for name in sorted(self._state, key=str)}).parameters
