"""What a fit saves: the module, optimizers, schedulers, loader position, Lightning's checkpoint, and its arguments."""

import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from lightning_utilities.core.apply_func import apply_to_collection

from waypost.checkpoint.engine import Engine
from waypost.checkpoint.markers import RankIndependent, SavedOnly
from waypost.checkpoint.opened import Checkpoint
from waypost.checkpoint.reports import RestoreReport
from waypost.checkpoint.torch_compat.optimizers import without_annealing_function
from waypost.errors import MismatchError
from waypost.integrations.arguments import Argument, as_arguments, custom_arguments, optimizer_arguments
from waypost.integrations.lightning.description import description_of
from waypost.integrations.lightning.metrics import RunningMetrics
from waypost.integrations.lightning.packages import callbacks_of, has_strategy, imported, package_of
from waypost.integrations.lightning.position import LoaderPosition, batch_arguments
from waypost.integrations.lightning.strategies import GradientScale, trained_model, weights_for_hooks
from waypost.integrations.lightning.unfreezing import Unfreezing
from waypost.integrations.lightning.untrained import Untrained
from waypost.integrations.pretrained import pretrained_state
from waypost.integrations.sources import storage_beside
from waypost.universal_format.run_listing import locate

# The Trainer's settings that a resume compares.
_FIXED = ("max_epochs", "gradient_clip_val", "precision")
_FOLLOW_RANKS = ("max_steps", "accumulate_grad_batches", "limit_train_batches")


class UnfinishedBatch(NamedTuple):
    """A batch that has stepped, and whose validation and plateau schedulers are still to run."""

    # `global_step` at the boundary before it, which tells whether a save is due after it.
    boundary_step: int
    # None leaves it to Lightning.
    validates: bool | None


class FitState:
    """The Checkpointer's state, as `values`. This object is its "trainer" entry: all that has no entry of its own."""

    # An optimizer must have its saved groups before it is matched, which is before any tensor is read.
    checks_without_tensors = True

    def __init__(self, trainer: Any, position: LoaderPosition) -> None:
        self._trainer, self._module, self._call = trainer, trainer.lightning_module, imported(trainer, "trainer.call")
        self.position, self.running = position, RunningMetrics(trainer)
        self.gradient_scale = GradientScale(trainer)
        self.unfreezing = Unfreezing(self._module, trainer.optimizers)
        self.untrained = Untrained(trainer)
        self.unfinished: UnfinishedBatch | None = None
        # The .ckpt that the run began from.
        self.source: str | None = None
        self._saved: dict[str, Any] = {}
        self._held: dict[str, Any] | None = None
        # What was restored, which stands for the loops until they have reached that point again.
        self._restored: dict[str, Any] | None = None
        self._has_begun = False
        # A Checkpointer searches these attributes for tensors that it will save, such as an average of the weights,
        # because only tensors that it has found in advance can be copied from a GPU in the background.
        hooks = ("state_dict", "on_save_checkpoint")
        self._callbacks = [it for it in trainer.callbacks if any(_has_hook(trainer, it, hook) for hook in hooks)]
        self.values = {
            "model": trained_model(trainer),
            # As in Lightning's own checkpoints, any rank may get the state of rank 0.
            "trainer": RankIndependent(self),
            **_optimizers(trainer),
            **_schedulers(trainer),
            "lightning": SavedOnly(description_of(trainer)),
            **pretrained_state({"model": self._module}, None),
        }

    def metrics(self, name: str | None) -> dict[str, Any]:
        """The logged metric `name`, if there is one. No other is read, since reading a value waits for the device."""
        logged = self._trainer._logger_connector._callback_metrics
        return {name: logged[name]} if name is not None and name in logged else {}

    def state_dict(self) -> dict[str, Any] | None:
        trainer = self._trainer
        if self._held is not None:
            return self._held
        if not self._has_begun:
            return self._restored  # None for a restore, which calls this too
        loop = trainer.fit_loop.state_dict()
        loop["state_dict"].pop("combined_loader", None)
        callbacks = self._call._call_callbacks_state_dict(trainer)
        for averaging in callbacks_of(trainer, "StochasticWeightAveraging"):
            own = callbacks[averaging.state_key]
            own["scheduler_state"] = without_annealing_function(own["scheduler_state"])
        checkpoint = {
            "epoch": trainer.current_epoch,
            "global_step": trainer.global_step,
            "pytorch-lightning_version": importlib.import_module(package_of(trainer)).__version__,
            "loops": {"fit_loop": loop},
            "callbacks": callbacks,
            **self.gradient_scale.state(),
        }
        for part in (trainer.precision_plugin, trainer.datamodule):
            if part is not None and (state := part.state_dict()):
                checkpoint[type(part).__qualname__] = state
        trainer.precision_plugin.on_save_checkpoint(checkpoint)
        if is_hooked(trainer, "on_save_checkpoint"):
            self._call_save_hooks(checkpoint)
        return {
            "checkpoint": checkpoint,
            "data": self.position.state(),
            "metrics": dict(trainer._logger_connector._callback_metrics),
            **self.running.state(),
            "unfreezing": self.unfreezing.state(),
            "untrained": self.untrained.state(),
            "unfinished": self.unfinished and list(self.unfinished),
            "source": self.source,
        }

    def begin(self) -> None:
        """The loops and the loader are where the run goes on from."""
        self._has_begun, self._restored = True, None

    def forget(self) -> None:
        """Make ready for a restore in the middle of the fit."""
        self._has_begun, self._restored = False, None
        self.unfreezing.reset_flags()

    @contextmanager
    def held(self) -> Iterator[None]:
        """In this block a save gets the "trainer" entry as it is now, but for writes to tensors such as weights."""
        self._held = apply_to_collection(self.state_dict(), torch.Tensor, lambda it: it if it.ndim else it.clone())
        try:
            yield
        finally:
            self._held = None

    def check_state_dict(self, state: Any) -> None:
        self.unfreezing.add_groups(state.get("unfreezing", {}) if isinstance(state, dict) else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved = state

    def apply(self, restored: RestoreReport, engine: Engine) -> None:
        """After the restore has filled the module and optimizers, give the rest to Lightning and to the hooks."""
        trainer = self._trainer
        saved, self._saved = self._saved, {}
        if not (isinstance(saved, dict) and {"checkpoint", "data"} <= saved.keys()):
            raise MismatchError(
                f"{restored.url} was not saved by WaypostCheckpoint, and has no loops or data position; write it as a "
                ".ckpt with `waypost convert --to lightning`, and pass that as ckpt_path="
            )
        self.gradient_scale.load(saved["checkpoint"])
        self.unfreezing.set_flags(saved.get("unfreezing", {}))
        checkpoint = (live_parts(trainer) if is_hooked(trainer, "on_load_checkpoint") else {}) | saved["checkpoint"]
        self._call._call_lightning_module_hook(trainer, "on_load_checkpoint", checkpoint)
        restore_all_but_weights(trainer, checkpoint)
        for finetuning in callbacks_of(trainer, "BaseFinetuning"):
            finetuning._restarting = False  # or the next fit would put these groups back
        # Schedulers and callbacks may monitor what was logged before the save.
        trainer._logger_connector._callback_metrics.update(saved.get("metrics", {}))
        self._restored = {"ranks": restored.world_size} | self._at_this_size(saved, restored, engine)
        self.running.load(self._restored)
        self.untrained.load(saved.get("untrained", {}))
        self.unfinished = UnfinishedBatch(*saved["unfinished"]) if saved.get("unfinished") else None
        self.note_source(saved.get("source"))
        self.position.load(saved["data"], self._restored["ranks"])

    def note_source(self, path: str | None) -> None:
        """Tell Lightning which .ckpt the run began from, so that a `ModelCheckpoint` does not delete it."""
        self.source = self._trainer._checkpoint_connector._ckpt_path = path

    def _at_this_size(self, saved: dict[str, Any], restored: RestoreReport, engine: Engine) -> dict[str, Any]:
        """At another world size each rank has got rank 0's running metrics, and needs its share of all ranks'."""
        ranks, keys = restored.world_size, ("sums", "torchmetrics")
        if ranks in (None, engine.size) or not any(saved.get(key) for key in keys):
            return saved
        assert ranks is not None and restored.url is not None
        if not restored.committed:
            # Only a committed checkpoint can be read rank by rank.
            engine.drain()
            engine.persist_snapshot()
        storage = storage_beside(engine, restored.url) if restored.committed else engine.storage
        shares = []

        def deal() -> None:
            reader = locate(storage, restored.step)[1]

            @cache
            def of_rank(rank: int) -> dict[str, Any]:
                opened = Checkpoint(reader, rank, engine.options.timeout)
                return {key: opened.load(f"trainer/{key}") if key in saved else {} for key in keys}

            shares.append(self.running.dealt_out(saved | of_rank(0), ranks, of_rank))

        engine.check_on_every_rank("reading the other ranks' metrics", deal)
        return shares[0]

    def _call_save_hooks(self, checkpoint: dict[str, Any]) -> None:
        live = live_parts(self._trainer)
        weights = dict(given := live["state_dict"])
        checkpoint.update(live)
        self._call._call_callbacks_on_save_checkpoint(self._trainer, checkpoint)
        self._call._call_lightning_module_hook(self._trainer, "on_save_checkpoint", checkpoint)
        after = checkpoint.get("state_dict", weights)
        # A hook may put other weights there, as WeightAveraging does, and will want those back.
        changed = any(weights.get(name) is not value for name, value in after.items())
        for key in live.keys() - ({"state_dict"} if changed else set()):
            checkpoint.pop(key, None)
        # WeightAveraging keeps the module's weights under a key of its own. Put the parameters themselves there, so
        # that they are stored as aliases of those in "model" and not a second time.
        if self.values["model"] is self._module and any(value is given for value in checkpoint.values()):
            own = self._module.state_dict(keep_vars=True)
            given.update({name: own[name] for name, value in weights.items() if given.get(name) is value})


def restore_all_but_weights(trainer: Any, checkpoint: dict[str, Any]) -> None:
    """Restore the data module, callbacks, precision plugin and loops from a dict in the form of Lightning's."""
    connector = trainer._checkpoint_connector
    with loaded(trainer, checkpoint):
        connector.restore_datamodule()
        connector.restore_callbacks()
        connector.restore_precision_plugin_state()
        connector.restore_loops()
    fit, epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
    for loop in (fit, epoch, epoch.val_loop, epoch.automatic_optimization, epoch.manual_optimization):
        loop.on_iteration_done()  # clears the restart flags
    trainer.should_stop = has_stopped_early(trainer)
    for averaging in callbacks_of(trainer, "StochasticWeightAveraging"):
        # It sets these only in epochs that a run which is resumed near its end does not come to again.
        averaging._accumulate_grad_batches = trainer.accumulate_grad_batches
        if averaging._init_n_averaged:
            averaging.n_averaged = torch.tensor(averaging._init_n_averaged, device=trainer.lightning_module.device)


@contextmanager
def loaded(trainer: Any, checkpoint: dict[str, Any]) -> Iterator[None]:
    """In this block Lightning's `restore_` methods take `checkpoint` for the file that it has read."""
    trainer._checkpoint_connector._loaded_checkpoint = checkpoint
    try:
        yield
    finally:
        trainer._checkpoint_connector._loaded_checkpoint = {}


def live_parts(trainer: Any) -> dict[str, Any]:
    """The entries that hooks expect in Lightning's checkpoint, but that are saved elsewhere."""
    # DeepSpeed's optimizer would copy its partitions.
    optimizers = [] if has_strategy(trainer, "DeepSpeedStrategy") else trainer.optimizers
    return {
        "state_dict": weights_for_hooks(trainer),
        "optimizer_states": [optimizer.state_dict() for optimizer in optimizers],
        "lr_schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
        "hyper_parameters": dict(trainer.lightning_module.hparams),
    }


def is_hooked(trainer: Any, hook: str) -> bool:
    return any(_has_hook(trainer, owner, hook) for owner in (trainer.lightning_module, *trainer.callbacks))


def _has_hook(trainer: Any, owner: Any, hook: str) -> bool:
    # WaypostCheckpoint's own hook adds nothing to this state, and calling hooks slows a save down.
    is_own = str(getattr(getattr(owner, hook, None), "__module__", "")).startswith("waypost.")
    return not is_own and bool(imported(trainer, "utilities.model_helpers").is_overridden(hook, owner))


def fit_arguments(trainer: Any) -> dict[str, Argument]:
    """The settings that decide a fit's result and are known before the restore."""
    seed = os.environ.get("PL_GLOBAL_SEED")
    arguments = {
        **as_arguments({name: getattr(trainer, name) for name in _FIXED}),
        **as_arguments({name: getattr(trainer, name) for name in _FOLLOW_RANKS}, follows_ranks=True),
        # Some scripts add the rank to the seed.
        **as_arguments({"the seed": seed and int(seed)}, follows_ranks=True),
        # A schedule that is sized by the loader has had it built.
        **batch_arguments(trainer),
        **custom_arguments("hparams.", trainer.lightning_module.hparams),
        **optimizer_arguments(_optimizers(trainer), _schedulers(trainer)),
    }
    # A finder searches again at each start, and may find another rate than the one that the run goes on with.
    for finder in callbacks_of(trainer, "LearningRateFinder"):
        for name in ("the optimizer's lr", "hparams.lr", "hparams.learning_rate", f"hparams.{finder._attr_name}"):
            arguments.pop(name, None)
    return arguments


def is_finished(trainer: Any) -> bool:
    return has_reached_limit(trainer) or has_stopped_early(trainer)


def has_reached_limit(trainer: Any) -> bool:
    epochs = trainer.fit_loop.epoch_progress.current.processed
    return bool(0 <= trainer.max_steps <= trainer.global_step or 0 <= trainer.max_epochs <= epochs)


def has_stopped_early(trainer: Any) -> bool:
    return any(stopper.stopping_reason.name != "NOT_STOPPED" for stopper in callbacks_of(trainer, "EarlyStopping"))


def _optimizers(trainer: Any) -> dict[str, Any]:
    return {f"optimizer{number or ''}": optimizer for number, optimizer in enumerate(trainer.optimizers)}


def _schedulers(trainer: Any) -> dict[str, Any]:
    return {f"scheduler{number or ''}": it.scheduler for number, it in enumerate(trainer.lr_scheduler_configs)}
