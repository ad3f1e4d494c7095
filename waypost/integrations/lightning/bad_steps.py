"""The guard against bad steps, inside Lightning's loops: a verdict before each update, and the steps left out."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch

from waypost.checkpoint.engine import Engine
from waypost.checkpoint.guarding import StepGuard
from waypost.checkpoint.torch_compat import deepspeed
from waypost.data.loader import DataLoader
from waypost.data.replay import RngSnapshot
from waypost.integrations.common import MustRollBack
from waypost.integrations.lightning.packages import has_strategy, imported, overrides, wrap
from waypost.integrations.lightning.state import FitState
from waypost.integrations.lightning.strategies import carries_gradients, steps_taken
from waypost.integrations.lightning.untrained import pass_over_batch
from waypost.recovery.guard import Guard
from waypost.runtime.patching import replaced

# A step never ends if the program goes around Lightning's optimizer. The norm covers any earlier batch's NaN.
_MAX_LOSSES = 1024


class _Vetoed(BaseException):
    """Leaves an optimizer's step from within its closure, which it calls before it changes anything."""


class GuardedSteps:
    """Judges each optimizer step of a fit, and raises `MustRollBack` when the run cannot go on.

    The verdict comes after `on_before_optimizer_step`, which may mend the gradients, and takes their unclipped norm.
    A step that is skipped or left out still counts in `global_step`.
    """

    def __init__(self, trainer: Any, engine: Engine, options: Guard, state: FitState) -> None:
        self._trainer, self._state, self._epoch_loop = trainer, state, trainer.fit_loop.epoch_loop
        self.guard = StepGuard(engine, options, {"data": _Batches(trainer)})
        self.guard.begin(trainer.global_step, copies=False)
        self.guard.scalers = [*filter(None, [getattr(trainer.precision_plugin, "scaler", None)])]
        self._is_manual = not trainer.lightning_module.automatic_optimization
        self._is_deepspeed = has_strategy(trainer, "DeepSpeedStrategy")
        self._clips_by_norm = _clips_by_norm(trainer)
        self._held_schedulers = ExitStack()
        self.reset()

    def reset(self) -> None:
        # The step under way, and its losses so far.
        self._step: int | None = None
        self._losses: deque[torch.Tensor] = deque(maxlen=_MAX_LOSSES)
        self._has_verdict = self._is_due = self._is_off = self._checks_state = False
        # Whether the last verdict in this batch has dropped an update, and the reading that it was based on.
        self._is_dropped, self._reading = False, self.guard.verdict.reading
        # The ids of the optimizers whose updates it has dropped in this batch, under manual optimization.
        self._dropped: set[int] = set()
        self._engine_steps = steps_taken(self._trainer)

    def install(self, patches: ExitStack) -> None:
        trainer, loop = self._trainer, self._epoch_loop
        wrap(patches, loop, "advance", self._run_batch)
        wrap(patches, loop.manual_optimization if self._is_manual else loop.automatic_optimization, "run", self._train)
        wrap(patches, trainer.strategy, "backward", self._backward)
        wrap(patches, trainer.strategy, "optimizer_step", self._update)
        if not self._is_deepspeed:
            wrap(patches, trainer.precision_plugin, "_clip_gradients", self._judge)

    def pass_boundary(self, *, is_last: bool = False, stops: bool = False) -> None:
        """Call it before each save or snapshot. The fit `stops` here, and for good if this step `is_last`."""
        # A step whose batches have brought no update yet begins again with the next one.
        self.guard.cancel_step()
        self._step, step, checks_state = None, self._trainer.global_step, stops or self._checks_state
        if not self._is_off and (self._is_due or self.guard.end_step(step, is_last=is_last, checks_state=checks_state)):
            raise MustRollBack
        if stops:
            self.guard.release()

    def copy_if_due(self) -> None:
        if not self._is_off:
            self.guard.copy_if_due(self._trainer.global_step)

    def _run_batch(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        trainer, untrained = self._trainer, self._state.untrained
        # StochasticWeightAveraging ends with an epoch that only measures batch norms, and cannot be left out.
        self._is_off |= trainer.fit_loop._skip_backward
        is_left_out = not self._is_off and self.guard.is_left_out(trainer.global_step)
        untrained.is_last_step, self._is_dropped, self._dropped = is_left_out, False, set()
        if is_left_out and not self._is_manual:
            pass_over_batch(trainer, fetcher)
            self._engine_steps = steps_taken(trainer)
        elif self._is_off:
            advance(fetcher)
        else:
            if self._step is None:
                self._start_step(trainer.global_step)
                self._take_back_metrics = self._state.running.mark()
            advance(fetcher)
            # Only now, so that the loggers have seen what was wrong.
            if self._is_dropped or self._dropped:
                self._take_back_metrics()
        untrained.batches = untrained.batches + 1 if is_left_out else 0

    def _start_step(self, step: int) -> None:
        self._step, self._has_verdict = step, False
        if self.guard.is_left_out(step):
            self._rng = RngSnapshot.now()
            self.guard.verdict.start()
        else:
            self.guard.start_step(step)

    def _train(self, run: Callable[..., Any], *arguments: Any) -> Any:
        """One batch's `training_step` and updates. A rollback comes before any hook that would log or save them."""
        if self._is_off:
            return run(*arguments)
        if self.guard.is_left_out(before := self._trainer.global_step):
            self._rng = RngSnapshot.now()  # what loading the batch has drawn stays drawn
        with self._held_schedulers:
            output = run(*arguments)
        if self._trainer.global_step != before:
            if not self._is_manual:
                self._end_step()
            elif self._is_dropped:
                self._undo()  # of what the rest of `training_step` has done with the batch
            self.guard.cancel_step()
            self._step, self._state.untrained.is_last_step = None, self._is_dropped
        if self._is_due and not carries_gradients(self._trainer):
            raise MustRollBack
        return output

    def _backward(self, backward: Callable[..., Any], loss: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
        if not self._is_off:
            self._losses.append(loss.detach())
        return backward(loss, *arguments, **keywords)

    def _update(self, update: Callable[..., Any], optimizer: Any, *arguments: Any, **keywords: Any) -> Any:
        output = None
        self._held_schedulers.close()  # since their state may be read now
        with suppress(_Vetoed):
            output = update(optimizer, *arguments, **keywords)
        # A `training_step` may take any number of steps, and each has a verdict of its own.
        if self._is_manual and self._step is not None and not self._is_off:
            self._end_step()
            self._start_step(self._step + 1)
            self._hold_schedulers(optimizer)
        return output

    def _hold_schedulers(self, optimizer: Any) -> None:
        """For the rest of the batch, the program's calls do not advance the schedule of an update that was dropped."""
        if self._is_dropped:
            self._dropped.add(id(optimizer))
        for scheduler in (config.scheduler for config in self._trainer.lr_scheduler_configs):
            if id(scheduler.optimizer) in self._dropped and hasattr(scheduler, "step"):
                self._held_schedulers.enter_context(replaced(scheduler, "step", lambda *_, **__: None))

    def _judge(self, clip: Callable[..., None], model: Any, optimizer: Any, *arguments: Any, **keywords: Any) -> None:
        # L-BFGS comes here with each trial point, of which only the first is the weights that the step began with.
        norms: list[torch.Tensor] = []
        if self._step is not None and not (self._has_verdict or self._is_off):
            self._has_verdict = True
            if self._clips_by_norm and self._losses:
                # Clipping first saves a pass over the gradients, since it measures the norm anyway.
                with replaced(self._trainer.precision_plugin, "clip_grad_by_norm", partial(self._clip, norms)):
                    clip(model, optimizer, *arguments, **keywords)
            self._is_dropped = not self._may_update(self._step, optimizer, *norms)
            if self._is_dropped:
                raise _Vetoed
        if not norms:
            clip(model, optimizer, *arguments, **keywords)

    def _clip(self, norms: list[torch.Tensor], optimizer: Any, limit: float) -> None:
        """Clip as Lightning does, which throws the norm away."""
        norms.append(torch.nn.utils.clip_grad_norm_(self._trainer.precision_plugin.main_params(optimizer), limit))

    def _may_update(self, step: int, optimizer: Any, norm: torch.Tensor | None = None) -> bool:
        guard, untrained = self.guard, self._state.untrained
        if self._is_due or guard.is_left_out(step):
            return False
        if self._is_dropped and not self._losses:
            # This optimizer's gradients came from the same backward pass as those that were dropped.
            if not guard.is_left_out(step - 1):
                guard.check(loss=self._reading.loss, grad_norm=self._reading.grad_norm, parameters=())
            return False
        is_first = optimizer is self._trainer.optimizers[0]
        # Losses that work against each other, as a GAN's do, rise in a healthy run.
        untrained.has_several_losses |= not is_first and bool(self._losses)
        guard.only_finite = untrained.has_several_losses or not is_first
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        is_good = guard.check(loss=self._loss(), grad_norm=norm, parameters=parameters)
        self._reading = guard.verdict.reading
        if is_good and not is_first and not untrained.has_several_losses:
            guard.cancel_step()  # the first optimizer's step stands for the batch
        return is_good

    def _loss(self) -> list[torch.Tensor]:
        """The batches' losses, as they were before Lightning divided them by the accumulation."""
        factor = self._trainer.accumulate_grad_batches
        return [*self._losses] if factor == 1 else [loss * factor for loss in self._losses]

    def _end_step(self) -> None:
        assert self._step is not None
        if not (self._has_verdict or self._is_due):
            self._judge_applied(self._step)
        if self._is_dropped:
            self._undo()
            if self.guard.is_left_out(self._step):
                self._rng.restore()
        self._losses.clear()
        if not self._is_due:
            # DeepSpeed may apply this step's gradients only with the next one's.
            checks_state = self._checks_state and not carries_gradients(self._trainer)
            self._checks_state &= not checks_state
            self._is_due = self.guard.end_step(self._step + 1, checks_state=checks_state, is_whole=False)

    def _judge_applied(self, step: int) -> None:
        """Judge an update that DeepSpeed, or a hook that goes around Lightning's optimizer, has made already."""
        norm, has_overflowed, is_applied = None, False, not self._is_deepspeed
        if self._is_deepspeed and steps_taken(self._trainer) != self._engine_steps:
            engine, self._engine_steps = self._trainer.strategy.model, steps_taken(self._trainer)
            (norm, has_overflowed), is_applied = deepspeed.last_step(engine), engine.was_step_applied()
        with replaced(self.guard, "only_finite", self.guard.only_finite or self._is_manual):
            is_good = self.guard.check(loss=self._loss(), grad_norm=None if has_overflowed else norm, parameters=())
        # DeepSpeed mostly drops such an update by itself. One that was applied is no skip, and shows in the state.
        self._is_dropped = not (is_good or is_applied)
        self._checks_state |= not is_good
        if not is_good and is_applied:
            self._start_step(step)

    def _undo(self) -> None:
        self.guard.verdict.veto()
        self.guard.verdict.undo()


def _clips_by_norm(trainer: Any) -> bool:
    """Whether Lightning's own code clips the gradients by their norm. The program's hooks must get no bad ones."""
    plugin, stock = trainer.precision_plugin, imported(trainer, "plugins").Precision
    return (
        (trainer.gradient_clip_val or 0) > 0
        and trainer.gradient_clip_algorithm in (None, "norm")
        and type(plugin).clip_grad_by_norm is stock.clip_grad_by_norm
        and not overrides(plugin, "clip_gradients")
        and not overrides(trainer.lightning_module, "configure_gradient_clipping", "clip_gradients")
    )


class _Batches:
    """Names a step's samples for the guard. It never jumps, since the loop itself reads those that are left out."""

    def __init__(self, trainer: Any) -> None:
        self._loop = trainer.fit_loop

    def mark(self) -> tuple[int, int]:
        if (loader := self._own_loader) is not None:
            return loader.mark()
        return self._loop.epoch_progress.current.processed, self._loop.epoch_loop.batch_progress.current.ready

    def describe_since(self, mark: Sequence[int]) -> str:
        if (loader := self._own_loader) is not None:
            return loader.describe_since(mark)
        epoch, batches = self.mark()
        return f"epoch {epoch} batches {mark[1] if mark[0] == epoch else 0}:{batches}"

    def skip_to(self, mark: Sequence[int]) -> None:
        pass

    @property
    def _own_loader(self) -> DataLoader | None:
        combined = self._loop._combined_loader
        return loader if combined is not None and isinstance(loader := combined.flattened[0], DataLoader) else None
