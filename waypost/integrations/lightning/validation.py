"""Stopping for a preemption before a validation, or between its batches, with the state as it was before it."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from waypost.checkpoint.engine import Engine
from waypost.data.replay import RngSnapshot
from waypost.integrations.common import Preempted
from waypost.integrations.lightning.packages import callbacks_of, overrides, wrap
from waypost.integrations.lightning.state import FitState

_STARTING_HOOKS = ("on_validation_start", "on_validation_epoch_start", "on_validation_batch_start")
_MANY_BATCHES = 1 << 40


class StoppableValidation:
    """One validation that follows an optimizer step. A run that stops here does all of it when it is resumed."""

    def __init__(self, trainer: Any, engine: Engine, state: FitState) -> None:
        self._trainer, self._engine, self._state = trainer, engine, state
        self._loop = trainer.fit_loop.epoch_loop.val_loop
        self._boundaries_left = 0

    def run(self, validate: Callable[[], Any]) -> Any:
        if self._engine.pass_boundary(self._trainer.global_step):
            self._stop()
        if self._may_swap_weights():
            return validate()
        self._rng = RngSnapshot.now()
        with self._state.held(), ExitStack() as patches:
            wrap(patches, self._loop, "on_run_start", self._start)
            wrap(patches, self._loop, "_evaluation_step", self._run_batch)
            return validate()

    def _may_swap_weights(self) -> bool:
        """Whether a hook may put other weights in the module, which only the end of the validation takes out."""
        module = self._trainer.lightning_module
        has_hook = any(overrides(owner, *_STARTING_HOOKS) for owner in (module, *self._trainer.callbacks))
        # Some LoRA layers merge their weights in `train(False)`.
        has_modes = any(overrides(part, "train", "eval") for part in module.modules())
        return has_hook or has_modes or overrides(module, "on_validation_model_eval")

    def _start(self, start: Callable[[], None]) -> None:
        """All ranks must pass the same boundaries, so there are as many as the rank with the fewest batches has."""
        trainer, batches = self._trainer, sum(self._loop.max_batches)
        if trainer.world_size == 1:
            self._boundaries_left = _MANY_BATCHES
        else:
            known = torch.tensor(0 if batches > _MANY_BATCHES else batches, device=trainer.strategy.root_device)
            self._boundaries_left = int(trainer.strategy.reduce(known, reduce_op="min"))
        start()

    def _run_batch(self, run_batch: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        self._boundaries_left -= 1
        if self._boundaries_left >= 0 and self._engine.pass_boundary(self._trainer.global_step):
            for averaging in reversed(callbacks_of(self._trainer, "WeightAveraging")):
                averaging.on_validation_epoch_end(self._trainer, self._trainer.lightning_module)
            self._rng.restore()
            self._stop()
        run_batch(*arguments, **keywords)

    def _stop(self) -> None:
        self._engine.stop_now(self._trainer.global_step)
        raise Preempted
