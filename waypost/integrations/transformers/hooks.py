"""The callback through which the `Trainer` follows its own loop."""

from collections.abc import Callable
from typing import Any

import transformers

from waypost.integrations.transformers.state import TrainerProgress


class LoopHooks(transformers.TrainerCallback):
    """The events that no method of the Trainer exposes. It is added last, so it runs after the program's callbacks."""

    def __init__(self, progress: TrainerProgress, at_start: Callable[[], None], at_step: Callable[[], None]) -> None:
        self._progress, self._at_start, self._at_step = progress, at_start, at_step
        self._stop_is_held = False

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._at_start()

    def on_substep_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Delay a stop until the accumulated gradients are applied, since they are not saved."""
        self._stop_is_held |= control.should_training_stop
        control.should_training_stop = False

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self._at_step()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_training_stop |= self._stop_is_held

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self._progress.epoch_has_ended = True
