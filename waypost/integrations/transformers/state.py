"""What is saved of a `Trainer` besides the model and optimizer: its progress and its callbacks."""

import json
import logging
from collections import Counter
from copy import deepcopy
from typing import Any

from transformers.trainer_callback import EarlyStoppingCallback, ExportableState

from waypost.data.replay import has_live_workers, set_live_workers
from waypost.errors import some_of
from waypost.integrations.arguments import Argument, as_arguments
from waypost.integrations.prepared_position import base_loader_of
from waypost.integrations.stock.choice import FOLDERS, FolderHistory
from waypost.integrations.transformers.trl import load_trl_state, trl_state

_log = logging.getLogger("waypost")
# The fields of `TrainerState` that are saved. The others follow from the arguments, which may change between runs.
_FIELDS = (
    *("epoch", "global_step", "num_input_tokens_seen", "total_flos"),
    *("log_history", "best_metric", "best_global_step"),
)
# Those are saved too, but only for `waypost convert --to trainer`.
_STOCK_FIELDS = ("max_steps", "num_train_epochs", "logging_steps", "eval_steps", "save_steps", "train_batch_size")


class TrainerProgress:
    """Saves `TrainerState`, the running loss and how far the epoch has come."""

    def __init__(self, trainer: Any, *, keeps_position: bool) -> None:
        self._trainer, self.keeps_position = trainer, keeps_position
        self.epoch = 0
        # An epoch has ended once its `on_epoch_end` has been called, which is after its last step's save.
        self.has_batches_left, self.epoch_has_ended = True, False
        self.best_step: int | None = None
        # Set from the start of an evaluation to its end: whether a save is to follow it, and whether a stop.
        self.evaluation_due: tuple[bool, bool] | None = None
        # The gradient norm and the learning rate of the epoch's last step, for the log line at its end.
        self.last_step: tuple[float | None, float | None] = (None, None)
        # For `train_loss`: where this call of `train` began, and how many steps since were skipped or left out.
        self.first_step = self.dropped_steps = 0
        self.folders = FolderHistory("trainer")
        self._restored: dict[str, Any] = {}

    @property
    def was_restored(self) -> bool:
        return bool(self._restored)

    def note_last_step(self, grad_norm: Any, learning_rate: Any) -> None:
        norm, rate = (
            it if it is None else float(it.item() if hasattr(it, "item") else it) for it in (grad_norm, learning_rate)
        )
        self.last_step = norm, rate

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        evaluation = getattr(trainer, "_eval_dataloaders", {})
        stock = {name: getattr(trainer.state, name) for name in _STOCK_FIELDS}
        stock["accumulation"] = trainer.args.gradient_accumulation_steps
        return {
            # As text, because the history is long and json is quick.
            "state": json.dumps({name: getattr(trainer.state, name) for name in _FIELDS}),
            "place": (self.epoch, self.has_batches_left, self.epoch_has_ended),
            "best": self.best_step,
            "flos": trainer.current_flos,
            "divisor": 1 if trainer.is_deepspeed_enabled else trainer.accelerator.gradient_accumulation_steps,
            "warm": tuple(key for key, loader in evaluation.items() if has_live_workers(base_loader_of(loader))),
            # Neither exists until the loop begins.
            "loss": getattr(trainer, "_tr_loss", None),
            "logged": getattr(trainer, "_globalstep_last_logged", 0),
            "totals": (getattr(trainer, "_total_loss_scalar", 0.0), self.dropped_steps),
            "evaluation_due": self.evaluation_due,
            "last_step": self.last_step,
            "trl": trl_state(trainer),
            FOLDERS: self.folders.state_dict(),
            "stock": json.dumps(stock),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        fields = json.loads(state["state"])
        for name in _FIELDS:
            setattr(self._trainer.state, name, fields[name])
        self.epoch, self.has_batches_left, self.epoch_has_ended = state["place"]
        self.best_step, self._trainer.current_flos, self._restored = state["best"], state["flos"], state
        self.evaluation_due, self.last_step = state.get("evaluation_due"), state.get("last_step", (None, None))
        self.folders.load_state_dict(state.get(FOLDERS))
        if "divisor" in state and not self._trainer.is_deepspeed_enabled:
            # transformers 5.3 divides the loss by the accumulation twice, and Adam's moments are of that scale.
            self._trainer.accelerator.gradient_accumulation_steps = state["divisor"]
        load_trl_state(self._trainer, state.get("trl"), keeps_position=self.keeps_position)

    def set_eval_workers(self) -> None:
        """Have persistent workers in just those evaluation loaders that the saved run had used."""
        trainer = self._trainer
        for key, loader in getattr(trainer, "_eval_dataloaders", {}).items():
            if key not in self._restored["warm"]:
                set_live_workers(base_loader_of(loader), False)
        named = trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else {}
        for key in self._restored["warm"]:
            if key in named or (key == "eval" and not named and trainer.eval_dataset is not None):
                set_live_workers(base_loader_of(trainer.get_eval_dataloader(key if named else None)), True)

    def reapply(self) -> None:
        """Restore the running loss, which the `Trainer` resets after the restore."""
        trainer, loss = self._trainer, self._restored["loss"]
        trainer._tr_loss.copy_(loss)
        trainer._globalstep_last_logged = self._restored["logged"]
        # `train_loss` is a mean over the steps of this call alone.
        is_of_this_call = trainer.state.global_step > self.first_step
        trainer._total_loss_scalar, self.dropped_steps = (
            self._restored["totals"] if is_of_this_call else (-loss.item(), 0)
        )

    def fit_total_loss(self) -> None:
        """Scale the sum of the losses, so that `train_loss` is the mean over the steps that this call trained on."""
        trainer = self._trainer
        # Older transformers divides by the number of all steps since the run began.
        divisor = trainer.state.global_step - getattr(trainer, "_initial_global_step", 0)
        if steps := trainer.state.global_step - self.first_step - self.dropped_steps:
            loss = trainer._total_loss_scalar + trainer._tr_loss.item()
            trainer._total_loss_scalar += loss * (divisor - steps) / steps


class CallbackStates:
    """Saves the `ExportableState` callbacks by class name. They are filled in place, so references to them hold."""

    def __init__(self, trainer: Any) -> None:
        self._callbacks: dict[str, Any] = {}
        self._speaks = trainer.is_world_process_zero()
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
        """The arguments of transformers' own callbacks. A program's callback may keep a log file or counters there."""
        values = {
            f"{name}'s {key}": value
            for name, callback in self._callbacks.items()
            if isinstance(callback, EarlyStoppingCallback)
            for key, value in callback.state()["args"].items()
        }
        return as_arguments(values, is_restored=True)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._restored = {name: saved for name, saved in state.items() if name in self._callbacks}
        self.reapply()
        if self._speaks and (added := self._callbacks.keys() - state.keys()):
            _log.warning("%s: not among the saved run's callbacks, and begins with no state", some_of(sorted(added)))
        if self._speaks and (removed := state.keys() - self._callbacks.keys()):
            _log.warning("%s: no longer among the callbacks, so its state is dropped", some_of(sorted(removed)))

    def reapply(self) -> None:
        """Fill the callbacks with the restored state, which one may have reset in `on_train_begin`."""
        for name, saved in deepcopy(self._restored).items():
            callback = self._callbacks[name]
            arguments = {key: value for key, value in saved.get("args", {}).items() if hasattr(callback, key)}
            for key, value in (arguments | saved.get("attributes", {})).items():
                setattr(callback, key, value)
