"""How far a `Trainer` has come: its own state, its running loss, and its callbacks."""

import json
from collections import Counter
from copy import deepcopy
from typing import Any

from transformers.trainer_callback import EarlyStoppingCallback, ExportableState

from waypost.data.replay import is_warm, set_warm
from waypost.errors import MismatchError
from waypost.integrations.accelerate.loader import base_of
from waypost.integrations.arguments import Argument, described

# The other fields follow from the arguments, which may change between runs.
_FIELDS = (
    "epoch",
    "global_step",
    "num_input_tokens_seen",
    "total_flos",
    "log_history",
    "best_metric",
    "best_global_step",
)


class Progress:
    """The `Trainer` resets its counters after the restore, and so may a callback. `reapply` undoes that."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.epoch = 0
        # Whether the epoch has batches left, and whether its `on_epoch_end` has been called.
        self.has_more, self.is_closed = True, False
        # The step of the best checkpoint.
        self.best: int | None = None
        self._restored: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        evaluation = getattr(trainer, "_eval_dataloaders", {})
        return {
            # As text, because the history is long and json is quick.
            "state": json.dumps({name: getattr(trainer.state, name) for name in _FIELDS}),
            "place": (self.epoch, self.has_more, self.is_closed),
            "best": self.best,
            "flos": trainer.current_flos,
            "warm": tuple(key for key, loader in evaluation.items() if is_warm(base_of(loader))),
            # Neither exists until the loop begins.
            "loss": getattr(trainer, "_tr_loss", None),
            "logged": getattr(trainer, "_globalstep_last_logged", 0),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        fields = json.loads(state["state"])
        for name in _FIELDS:
            setattr(self._trainer.state, name, fields[name])
        self.epoch, self.has_more, self.is_closed = state["place"]
        self.best, self._trainer.current_flos, self._restored = state["best"], state["flos"], state

    def start_workers(self) -> None:
        """The persistent ones of the evaluations that the saved run had made."""
        trainer = self._trainer
        named = trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else {}
        for key in self._restored["warm"]:
            if key in named or (key == "eval" and not named and trainer.eval_dataset is not None):
                set_warm(base_of(trainer.get_eval_dataloader(key if named else None)), True)

    def reapply(self) -> None:
        trainer, loss = self._trainer, self._restored["loss"]
        trainer._tr_loss.copy_(loss)
        trainer._globalstep_last_logged = self._restored["logged"]
        # `train_loss` is a mean over the steps of this call alone.
        trainer._total_loss_scalar = -loss.item()


class Callbacks:
    """Those that are `ExportableState`, by class. They are filled in place, so the program's references hold."""

    def __init__(self, trainer: Any) -> None:
        self._callbacks: dict[str, Any] = {}
        counts: Counter[str] = Counter()
        for callback in trainer.callback_handler.callbacks:
            if isinstance(callback, ExportableState):
                name = type(callback).__name__
                self._callbacks[f"{name}_{counts[name]}" if counts[name] else name] = callback
                counts[name] += 1
        self._restored: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        return {name: callback.state() for name, callback in self._callbacks.items()}

    def arguments(self) -> dict[str, Argument]:
        """Those of transformers' own callbacks. A program's may name a log file, or keep running state there."""
        values = {
            f"{name}'s {key}": value
            for name, callback in self._callbacks.items()
            if isinstance(callback, EarlyStoppingCallback)
            for key, value in callback.state()["args"].items()
        }
        return described(values, is_restored=True)

    def check_state_dict(self, state: dict[str, Any]) -> None:
        if state.keys() != self._callbacks.keys():
            raise MismatchError(f"the callbacks with state were {sorted(state)} and are now {sorted(self._callbacks)}")

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.check_state_dict(state)
        self._restored = state
        self.reapply()

    def reapply(self) -> None:
        for name, saved in deepcopy(self._restored).items():
            callback = self._callbacks[name]
            arguments = {key: value for key, value in saved.get("args", {}).items() if hasattr(callback, key)}
            for key, value in (arguments | saved.get("attributes", {})).items():
                setattr(callback, key, value)

    def forget(self) -> None:
        self._restored = {}
