"""The guard against bad steps, inside transformers' loop.

That loop has no `continue`. So a skipped step goes through it as one that a gradient scaler has dropped, and so does a
step that a rollback leaves out, whose batches are read and not computed on.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from msgspec.structs import replace

from waypost.checkpoint.engine import Engine
from waypost.checkpoint.guarding import StepGuard
from waypost.checkpoint.state.sources import DataSource
from waypost.checkpoint.torch_compat import deepspeed
from waypost.integrations.common import MustRollBack
from waypost.integrations.transformers.state import TrainerProgress
from waypost.integrations.transformers.trl import has_rollouts, pass_over
from waypost.recovery.divergence import left_out_at
from waypost.recovery.guard import Guard
from waypost.runtime.patching import replaced


class GuardedSteps:
    """Judges each optimizer step of `trainer`, until `stack` is closed.

    It wraps the methods of the object and not of the class, so that it also covers what a subclass adds to them.
    """

    def __init__(
        self, trainer: Any, engine: Engine, options: Guard, progress: TrainerProgress, data: Any, stack: ExitStack
    ) -> None:
        self._trainer, self._progress = trainer, progress
        self.guard = StepGuard(engine, options, {"data": _ReadThrough(data)})
        stack.callback(self.guard.close)
        # A policy's loss is no measure of progress: it begins at 0, and rises with the distance from the reference.
        self.guard.only_finite = has_rollouts(trainer)
        self._losses: list[torch.Tensor] = []
        self._running_loss: torch.Tensor | None = None  # as it was before the step
        # Whether the step under way has reached its update, and whether that is dropped.
        self._has_verdict = self._is_dropped = False
        # DeepSpeed steps before the verdict. Most of its set-ups drop an update that is not finite, but not all.
        self._may_be_applied = False
        self._veto = stack.enter_context(ExitStack())
        handler = trainer.callback_handler
        wrappers: list[tuple[Any, str, Callable[..., Any]]] = [
            (trainer, "get_batch_samples", self._start_step),
            (trainer, "training_step", self._training_step),
            (trainer, "_get_grad_norm", self._judge),
            (trainer, "_clip_grad_norm", partial(self._unless_left_out, lambda: None)),
            (trainer, "_track_num_input_tokens", partial(self._unless_left_out, lambda: None)),
            (trainer, "floating_point_ops", partial(self._unless_left_out, lambda: 0)),
            # A callback may count on gradients here.
            (handler, "on_pre_optimizer_step", partial(self._unless_left_out, lambda: trainer.control)),
            (handler, "on_optimizer_step", partial(self._unless_left_out, lambda: trainer.control)),
        ]
        for owner, name, wrapper in wrappers:
            stack.enter_context(replaced(owner, name, partial(wrapper, getattr(owner, name))))

    def end_step(self) -> None:
        """Call it before each log, evaluation or save of the loop. Raises `MustRollBack`."""
        trainer, step = self._trainer, self._trainer.state.global_step
        if self._has_verdict:
            self._has_verdict = False
            self._veto.close()
            if self._is_dropped:
                # The logged loss is the mean over the steps that were trained on.
                trainer._tr_loss.copy_(self._running_loss)
                trainer._globalstep_last_logged += 1
                self._progress.dropped_steps += 1
            checks_state, self._may_be_applied = self._may_be_applied, False
            if checks_state:
                self.guard.record_step()
                self.guard.state = replace(self.guard.state, last_applied=step - 1)
            is_last = step >= trainer.state.max_steps
            # The state is whole only after the step's log line and evaluation.
            if self.guard.end_step(step, is_last=is_last, checks_state=checks_state, is_whole=False):
                raise MustRollBack
        if trainer.control.should_evaluate and (left_out := left_out_at(self.guard.state, step - 1)) is not None:
            # Evaluating the same weights again would use up the patience of early stopping and of a plateau schedule.
            lines = (line for line in trainer.state.log_history if line.get("step", -1) >= left_out.start)
            trainer.control.should_evaluate = not any(key.startswith("eval_") for line in lines for key in line)

    @property
    def _is_left_out(self) -> bool:
        return self.guard.is_left_out(self._trainer.state.global_step)

    def _unless_left_out(self, instead: Callable[[], Any], method: Any, *others: Any, **keywords: Any) -> Any:
        return instead() if self._is_left_out else method(*others, **keywords)

    def _start_step(self, get_batch_samples: Any, *others: Any, **keywords: Any) -> Any:
        # A step may begin in one epoch and end in the next, as older transformers does with a stream's last batches.
        if not self._losses:
            self._running_loss = self._trainer._tr_loss.clone()
            if not self._is_left_out:
                self.guard.start_step(self._trainer.state.global_step)
        return get_batch_samples(*others, **keywords)

    def _training_step(self, training_step: Any, model: Any, inputs: Any, *others: Any, **keywords: Any) -> Any:
        if self._is_left_out:
            pass_over(self._trainer, inputs)
            return torch.zeros_like(self._trainer._tr_loss)
        loss = training_step(model, inputs, *others, **keywords)
        self._losses.append(loss.detach())
        return loss

    def _judge(self, get_grad_norm: Any, *others: Any, **keywords: Any) -> Any:
        trainer, self._has_verdict = self._trainer, True
        if self._is_left_out:
            self._is_dropped = True
            self._drop_update()
            return None
        norm = judged = get_grad_norm(*others, **keywords)
        measured = None
        if trainer.is_deepspeed_enabled:
            judged, has_overflowed = deepspeed.last_step(trainer.deepspeed)
            # Its gradients are gone, and so must not be measured.
            judged, measured = None if has_overflowed else judged, ()
        # Each batch's loss is already its share of the step's.
        loss, self._losses = torch.stack(self._losses).float().sum(), []
        self._is_dropped = not self.guard.check(loss=loss, grad_norm=judged, parameters=measured)
        if self._is_dropped:
            self._may_be_applied = trainer.is_deepspeed_enabled and not trainer.optimizer.step_was_skipped
            self._drop_update()
        return norm

    def _drop_update(self) -> None:
        """Have the optimizer do nothing and say so, which holds the scheduler back too."""
        optimizer = self._trainer.optimizer
        changes = [(optimizer, "step", lambda *_, **__: None), (optimizer, "_is_overflow", True)]
        if self._trainer.is_deepspeed_enabled:
            changes += [(optimizer, "__has_overflow__", True), (optimizer.optimizer, "overflow", True)]
        for owner, name, value in changes:
            self._veto.enter_context(replaced(owner, name, value, create=True))


class _ReadThrough:
    """Names a step's batches for the guard. It never jumps, since the loop itself reads those that are left out."""

    def __init__(self, data: DataSource) -> None:
        self.mark, self.describe_since = data.mark, data.describe_since

    def skip_to(self, mark: Sequence[int]) -> None:
        pass
