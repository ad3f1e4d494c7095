"""What a fit saves: the module, optimizers, schedulers, loader position, Lightning's checkpoint, and its arguments."""

import os
from collections.abc import Callable
from typing import Any

import torch
from lightning.fabric.utilities.data import _set_sampler_epoch
from lightning.pytorch import __version__
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.loops.fetchers import _PrefetchDataFetcher
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities import move_data_to_device
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.utils.data import DistributedSampler, IterableDataset
from torchmetrics import Metric

from waypost.checkpoint.markers import RankIndependent
from waypost.checkpoint.reports import RestoreReport
from waypost.checkpoint.state.statefuls import as_stateful
from waypost.data import replay
from waypost.data.loader import DataLoader, is_at_epoch_end, torch_loader_of
from waypost.data.replay import LoaderState, RngSnapshot
from waypost.errors import MismatchError, UsageError
from waypost.integrations.arguments import TRAINING_DATA, Argument, as_arguments, custom_arguments, optimizer_arguments
from waypost.integrations.common import batch_size_of
from waypost.integrations.fingerprint import fingerprint
from waypost.runtime.patching import replaced

# The Trainer's settings that a resume compares.
_FIXED = ("max_epochs", "gradient_clip_val", "precision")
_FOLLOW_RANKS = ("max_steps", "accumulate_grad_batches", "limit_train_batches")


class LoaderPosition:
    """Restores the train loader's position, which Lightning does only for some loaders and at some steps.

    A loader with a `state_dict` gets that back. torch's is read to the saved batch, with the random generators as
    they were recorded at each point that decides the order of the data.
    """

    def __init__(self, trainer: Any, replays: bool) -> None:
        self._trainer, self._loop, self._replays = trainer, trainer.fit_loop, replays
        self._validation = self._loop.epoch_loop.val_loop
        # The generators when the loader was "built", when this epoch's iterator was "made", and at its first "read".
        self._rng_at: dict[str, RngSnapshot] = {}
        self._saved: dict[str, Any] = {}
        self._saved_ranks: int | None = None
        self._must_rebuild = self._checked = False

    @property
    def mid_epoch(self) -> bool:
        epochs = self._loop.epoch_progress.total
        return bool(epochs.started > epochs.processed)

    def build_loader(self, set_up: Callable[[], None]) -> None:
        """Build the loader as the saved run did, since `train_dataloader` may draw a split or look at the epoch."""
        if self._must_rebuild:
            self._must_rebuild, self._rng_at["built"] = False, RngSnapshot.decoded(self._saved["moments"]["built"])
            self._rng_at["built"].restore()
            with replaced(self._loop.epoch_progress.current, "completed", self._saved["reloaded"]):
                set_up()
            return
        earlier, now = self._loop._combined_loader, RngSnapshot.now()
        set_up()
        if self._loop._combined_loader is not earlier:
            self._rng_at["built"] = now

    def before_first_iterator(self, load_states: Callable[[], None]) -> None:
        """Wraps the last call that Lightning makes between building a loader and making its first iterator."""
        load_states()
        self._rng_at["made"] = RngSnapshot.now(self._loader_state, orders=True)

    def check(self) -> None:
        if self._checked:
            return
        self._checked, loader, name = True, self._loader, type(self._loader).__name__
        if len(self._loop._combined_loader.flattened) > 1:
            raise UsageError("WaypostCheckpoint cannot resume several train loaders; join their datasets in one")
        if not isinstance(self._loop._data_fetcher, _PrefetchDataFetcher):
            raise UsageError("WaypostCheckpoint cannot resume a training_step that takes dataloader_iter")
        if self._is_stateful:
            if self._trainer.reload_dataloaders_every_n_epochs:
                raise UsageError(f"WaypostCheckpoint cannot resume a {name} under reload_dataloaders_every_n_epochs")
        elif not isinstance(loader, torch.utils.data.DataLoader):
            raise UsageError(f"the train loader is a {name}, which is no torch DataLoader and has no state_dict")
        else:
            replay.check_resumable(loader)

    def start_epoch(self, start: Callable[[], None]) -> None:
        """Record the generators around `start`, which makes a new iterator in every epoch but the first."""
        combined, now = self._loop._combined_loader, RngSnapshot.now(self._loader_state, orders=True)
        earlier = combined._iterator
        start()
        if combined._iterator is not earlier:
            self._rng_at["made"] = now
        self._rng_at["read"] = RngSnapshot.now(self._loader_state, orders=True)

    def end_epoch(self) -> None:
        # Lightning stops at `len`, but waypost's loader begins its next epoch only when an iterator ends.
        if isinstance(loader := self._loader, DataLoader) and is_at_epoch_end(loader):
            next(iter(loader), None)

    def state(self) -> dict[str, Any]:
        loop, fetcher = self._loop, self._loop._data_fetcher
        state = {"kind": type(self._loader).__name__, "stateful": self._is_stateful, "batches": loop.max_batches}
        state["reloaded"] = loop._last_train_dl_reload_epoch
        state["moments"] = {name: moment.encoded for name, moment in self._rng_at.items()}
        has_workers = tuple(map(replay.has_live_workers, self._validation_loaders))
        state["validation"] = self._validation._last_val_dl_reload_epoch, has_workers
        if self._is_stateful:
            # Lightning reads a batch ahead of a loader that has no length.
            return state | {"loader": self._loader.state_dict(), "ahead": list(fetcher.batches)}
        return state | {"own": LoaderState(self._loader).state(orders=not self.mid_epoch)}

    def load(self, saved: dict[str, Any], ranks: int | None) -> None:
        """Keep a saved position for `resume`, and make Lightning build the loader again."""
        self._saved, self._saved_ranks, self._must_rebuild = saved, ranks, True
        if self._loop._data_fetcher is not None:
            # This fetcher was made before the data module was restored.
            self._loop._data_fetcher.teardown()
        self._loop._combined_loader = self._loop._data_fetcher = None

    def resume(self) -> None:
        """Move the loader to the saved position. This draws from the global generators, which the caller resets."""
        self._check_fits()
        saved, loop, fetcher = self._saved, self._loop, self._loop._data_fetcher
        self._resume_validation(*saved["validation"])
        done = loop.epoch_loop.batch_progress.current.ready
        _set_sampler_epoch(self._loader, loop.epoch_progress.current.started - 1)
        if self._is_stateful:
            self._loader.load_state_dict(saved["loader"])
            fetcher.iterator = iter(loop._combined_loader)
            fetcher.reset()
            fetcher.batches, fetcher.fetched = saved["ahead"], done + len(saved["ahead"])
            return
        if self._trainer.is_global_zero:
            replay.warn_of_hidden_state(self._loader, self._trainer.current_epoch)
        if self.mid_epoch:
            self._replay(done)
        # At another world size every rank would get rank 0's seed, and might then read the same samples.
        is_resized = self._saved_ranks != self._trainer.world_size
        LoaderState(self._loader).load(saved["own"], only_generators=is_resized)

    def _resume_validation(self, reloaded: float, had_workers: tuple[bool, ...]) -> None:
        """Build the validation loaders and start their workers as the saved run had, since both draw random numbers."""
        if had_workers:
            self._validation.setup_data()
            self._validation._last_val_dl_reload_epoch = reloaded
        for loader, running in zip(self._validation_loaders, had_workers, strict=False):
            if running != replay.has_live_workers(loader):
                replay.set_live_workers(loader, running)

    def _replay(self, batches: int) -> None:
        fetcher, epoch = self._loop._data_fetcher, self._trainer.current_epoch
        self._rng_at |= {name: RngSnapshot.decoded(self._saved["moments"][name]) for name in ("made", "read")}
        # One batch must really be loaded, to decide the order.
        with replay.skipping_batches(self._loader, batches - 1, had_workers=epoch > 0, replay=self._replays) as passed:
            self._rng_at["made"].restore(self._loader_state)
            iter(fetcher)
            fetcher.fetched += passed
            self._rng_at["read"].restore(self._loader_state)
            for done in range(passed, batches):
                if next(fetcher, None) is None:
                    raise MismatchError(f"the checkpoint is {batches} batches into an epoch that now ends by {done}")

    def _check_fits(self) -> None:
        saved, kind, ranks = self._saved, type(self._loader).__name__, self._trainer.world_size
        if (saved["kind"], saved["stateful"]) != (kind, self._is_stateful):
            before = f"{saved['kind']} {'with' if saved['stateful'] else 'without'} a state_dict"
            now = f"{kind} {'with' if self._is_stateful else 'without'} a state_dict"
            raise MismatchError(f"the checkpoint's train loader was a {before}, and this one is a {now}")
        portable = isinstance(self._loader, DataLoader) or not (self._is_stateful or self.mid_epoch)
        if self._saved_ranks != ranks and not portable:
            raise MismatchError(
                f"the train loader's position is that of {self._saved_ranks} rank(s), and there are now {ranks}; "
                "waypost.DataLoader resumes on any number, and torch's DataLoader does at the end of an epoch"
            )
        if self.mid_epoch and saved["batches"] != self._loop.max_batches:
            raise MismatchError(
                f"the checkpoint is amid an epoch of {saved['batches']} batches, which now has "
                f"{self._loop.max_batches}; keep the dataset, the batch size and limit_train_batches until it ends"
            )

    @property
    def _loader(self) -> Any:
        return self._loop._combined_loader.flattened[0]

    @property
    def _is_stateful(self) -> bool:
        return as_stateful(self._loader) is not None

    @property
    def _loader_state(self) -> LoaderState | None:
        is_plain = not self._is_stateful and isinstance(self._loader, torch.utils.data.DataLoader)
        return LoaderState(self._loader) if is_plain else None

    @property
    def _validation_loaders(self) -> list[Any]:
        combined = self._validation._combined_loader
        return [] if combined is None else list(combined.flattened)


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


def loader_arguments(trainer: Any) -> dict[str, Argument]:
    """The dataset and batch size. Lightning makes the loader only after the data module has been restored."""
    combined = trainer.fit_loop._combined_loader
    loader = None if combined is None else combined.flattened[0]
    # A loader that is reloaded is meant to change, and may depend on the weights.
    if trainer.reload_dataloaders_every_n_epochs or not isinstance(loader, DataLoader | torch.utils.data.DataLoader):
        return {}
    if isinstance(loader, DataLoader):
        # The loader itself refuses another global batch.
        return {TRAINING_DATA: Argument(fingerprint(loader.dataset, torch_loader_of(loader)))}
    # Without a DistributedSampler, the program may give each rank a dataset of its own.
    is_sharded = any(isinstance(part, DistributedSampler) for part in replay.loader_parts_of(loader))
    follows_ranks = (trainer.world_size > 1 and not is_sharded) or isinstance(loader.dataset, IterableDataset)
    return {
        **as_arguments({"the batch size": batch_size_of(loader)}, follows_ranks=True),
        TRAINING_DATA: Argument(fingerprint(loader.dataset, loader), follows_ranks),
    }


def has_stopped_early(trainer: Any) -> bool:
    stoppers = [callback for callback in trainer.callbacks if isinstance(callback, EarlyStopping)]
    return any(stopper.stopping_reason.name != "NOT_STOPPED" for stopper in stoppers)


def _optimizers(trainer: Any) -> dict[str, Any]:
    return {f"optimizer{number or ''}": optimizer for number, optimizer in enumerate(trainer.optimizers)}


def _schedulers(trainer: Any) -> dict[str, Any]:
    return {f"scheduler{number or ''}": it.scheduler for number, it in enumerate(trainer.lr_scheduler_configs)}
