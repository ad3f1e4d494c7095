"""What a fit saves: the module, optimizers, schedulers, loader position, Lightning's checkpoint, and its arguments."""

import os
from collections.abc import Callable
from typing import Any

from lightning.pytorch import __version__
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities import move_data_to_device
from lightning.pytorch.utilities.model_helpers import is_overridden
from torchmetrics import Metric

from waypost.checkpoint.markers import RankIndependent
from waypost.checkpoint.reports import RestoreReport
from waypost.integrations.arguments import Argument, as_arguments, custom_arguments, optimizer_arguments
from waypost.integrations.lightning.position import LoaderPosition

# The Trainer's settings that a resume compares.
_FIXED = ("max_epochs", "gradient_clip_val", "precision")
_FOLLOW_RANKS = ("max_steps", "accumulate_grad_batches", "limit_train_batches")


class FitState:
    """The Checkpointer's state, as `values`. This object is its "trainer" entry: all that has no entry of its own."""

    def __init__(self, trainer: Any, position: LoaderPosition) -> None:
        self._trainer, self._module = trainer, trainer.lightning_module
        self.position, self.sums = position, _EpochSums(trainer.fit_loop.epoch_loop._results)
        self._saved: dict[str, Any] = {}
        # A Checkpointer searches these attributes for tensors that it will save, such as an average of the weights,
        # because only tensors that it has found in advance can be copied from a GPU in the background.
        hooks = ("state_dict", "on_save_checkpoint")
        self._callbacks = [it for it in trainer.callbacks if any(is_overridden(hook, it) for hook in hooks)]
        self.values = {"model": self._module, **_optimizers(trainer), **_schedulers(trainer)}
        # As in Lightning's own checkpoints, any rank may get the state of rank 0.
        self.values["trainer"] = RankIndependent(self)

    def metrics(self, name: str | None) -> dict[str, Any]:
        """The logged metric `name`, if there is one. No other is read, since reading a value waits for the device."""
        logged = self._trainer._logger_connector._callback_metrics
        return {name: logged[name]} if name is not None and name in logged else {}

    def state_dict(self) -> dict[str, Any] | None:
        trainer = self._trainer
        if not trainer.fit_loop.epoch_loop.batch_progress.total.ready or trainer.fit_loop._data_fetcher is None:
            return None  # a restore calls this before training has begun
        loop = trainer.fit_loop.state_dict()
        loop["state_dict"].pop("combined_loader", None)
        checkpoint = {
            "epoch": trainer.current_epoch,
            "global_step": trainer.global_step,
            "pytorch-lightning_version": __version__,
            "loops": {"fit_loop": loop},
            "callbacks": call._call_callbacks_state_dict(trainer),
        }
        for part in (trainer.precision_plugin, trainer.datamodule):
            if part is not None and (state := part.state_dict()):
                checkpoint[type(part).__qualname__] = state
        trainer.precision_plugin.on_save_checkpoint(checkpoint)
        if self._is_hooked("on_save_checkpoint"):
            self._call_save_hooks(checkpoint)
        metrics = dict(trainer._logger_connector._callback_metrics)
        state = {"checkpoint": checkpoint, "data": self.position.state(), "metrics": metrics, "sums": self.sums.state()}
        # A module's state_dict leaves out what its torchmetrics objects have gathered so far in the epoch.
        running = {name: metric for name, metric in self._torchmetrics().items() if metric.update_count}
        gathered = {name: {"updates": it.update_count, "state": it.metric_state} for name, it in running.items()}
        return state | {"torchmetrics": gathered}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved = state

    def apply(self, restored: RestoreReport) -> None:
        """After the restore has filled the module and optimizers, give the rest to Lightning and to the hooks."""
        trainer, connector = self._trainer, self._trainer._checkpoint_connector
        saved, self._saved = self._saved, {}
        checkpoint = (self._live_parts() if self._is_hooked("on_load_checkpoint") else {}) | saved["checkpoint"]
        call._call_lightning_module_hook(trainer, "on_load_checkpoint", checkpoint)
        connector._loaded_checkpoint = checkpoint
        try:
            connector.restore_datamodule()
            connector.restore_callbacks()
            connector.restore_precision_plugin_state()
            connector.restore_loops()
        finally:
            connector._loaded_checkpoint = {}
        fit, epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
        for loop in (fit, epoch, epoch.val_loop, epoch.automatic_optimization, epoch.manual_optimization):
            loop.on_iteration_done()  # clears the restart flags
        # Schedulers and callbacks may monitor what was logged before the save.
        trainer._logger_connector._callback_metrics.update(saved["metrics"])
        self.sums.pending = saved["sums"]
        for name, metric in self._torchmetrics().items():
            if (found := saved.get("torchmetrics", {}).get(name)) is not None:
                metric._update_count, metric._computed = found["updates"], None
                for key, value in found["state"].items():
                    setattr(metric, key, move_data_to_device(value, metric.device))
        trainer.should_stop = has_stopped_early(trainer)
        self.position.load(saved["data"], restored.world_size)

    def _torchmetrics(self) -> dict[str, Any]:
        return {name: module for name, module in self._module.named_modules() if isinstance(module, Metric)}

    def _is_hooked(self, hook: str) -> bool:
        return any(is_overridden(hook, owner) for owner in (self._module, *self._trainer.callbacks))

    def _live_parts(self) -> dict[str, Any]:
        """The entries that hooks expect in Lightning's checkpoint, but that are saved elsewhere or not at all."""
        return {
            "state_dict": self._module.state_dict(),
            "optimizer_states": [optimizer.state_dict() for optimizer in self._trainer.optimizers],
            "lr_schedulers": [config.scheduler.state_dict() for config in self._trainer.lr_scheduler_configs],
            "hyper_parameters": dict(self._module.hparams),
        }

    def _call_save_hooks(self, checkpoint: dict[str, Any]) -> None:
        live = self._live_parts()
        weights = dict(given := live["state_dict"])
        checkpoint.update(live)
        call._call_callbacks_on_save_checkpoint(self._trainer, checkpoint)
        call._call_lightning_module_hook(self._trainer, "on_save_checkpoint", checkpoint)
        after = checkpoint.get("state_dict", weights)
        # A hook may put other weights there, as WeightAveraging does, and will want those back.
        changed = any(weights.get(name) is not value for name, value in after.items())
        for key in live.keys() - ({"state_dict"} if changed else set()):
            checkpoint.pop(key, None)
        # WeightAveraging keeps the module's weights under a key of its own. Put the parameters themselves there, so
        # that they are stored as aliases of those in "model" and not a second time.
        if any(value is given for value in checkpoint.values()):
            own = self._module.state_dict(keep_vars=True)
            given.update({name: own[name] for name, value in weights.items() if given.get(name) is value})


class _EpochSums:
    """The running sums of numbers that are logged with `on_epoch=True`, which a scheduler or a stopper may monitor."""

    def __init__(self, results: Any) -> None:
        self._results = results
        # Restored sums wait here until they are logged again, because only then does Lightning make their metric.
        self.pending: dict[str, dict[str, Any]] = {}

    def state(self) -> dict[str, dict[str, Any]]:
        return self.pending | {
            key: dict(metric.metric_state)
            for key, metric in self._results.items()
            if metric.is_tensor and metric.meta.on_epoch and not metric.has_reset
        }

    def update(self, update: Callable[[str, Any, int], None], key: str, value: Any, batch_size: int) -> None:
        for name, saved in self.pending.pop(key, {}).items():
            setattr(self._results[key], name, saved.to(value.device))
        update(key, value, batch_size)


def fit_arguments(trainer: Any) -> dict[str, Argument]:
    """The settings that decide a fit's result and are known before the restore."""
    seed = os.environ.get("PL_GLOBAL_SEED")
    return {
        **as_arguments({name: getattr(trainer, name) for name in _FIXED}),
        **as_arguments({name: getattr(trainer, name) for name in _FOLLOW_RANKS}, follows_ranks=True),
        # Some scripts add the rank to the seed.
        **as_arguments({"the seed": seed and int(seed)}, follows_ranks=True),
        **custom_arguments("hparams.", trainer.lightning_module.hparams),
        **optimizer_arguments(_optimizers(trainer), _schedulers(trainer)),
    }


def has_stopped_early(trainer: Any) -> bool:
    stoppers = [callback for callback in trainer.callbacks if isinstance(callback, EarlyStopping)]
    return any(stopper.stopping_reason.name != "NOT_STOPPED" for stopper in stoppers)


def _optimizers(trainer: Any) -> dict[str, Any]:
    return {f"optimizer{number or ''}": optimizer for number, optimizer in enumerate(trainer.optimizers)}


def _schedulers(trainer: Any) -> dict[str, Any]:
    return {f"scheduler{number or ''}": it.scheduler for number, it in enumerate(trainer.lr_scheduler_configs)}
