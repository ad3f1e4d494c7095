"""Continuing a fit from one of Lightning's own checkpoints, as if it had never stopped.

Lightning writes one inside a hook, with part of a batch's or an epoch's end still to come, and its own resume skips
that part. Here the loops' counters are brought to a step boundary, or to a batch that `FitRunner` then finishes.
"""

import logging
import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from time import monotonic
from typing import Any

import torch
from torch.utils.data import IterableDataset, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from waypost.checkpoint.engine import Engine
from waypost.checkpoint.reports import ROOT, RestoreReport
from waypost.checkpoint.state.statefuls import as_stateful
from waypost.data import replay
from waypost.data.loader import DataLoader
from waypost.data.replay import LoaderState, RngSnapshot
from waypost.errors import MismatchError, UsageError
from waypost.integrations.arguments import custom_arguments
from waypost.integrations.lightning.ckpt_files import CkptFile
from waypost.integrations.lightning.packages import callbacks_of, imported, wrap
from waypost.integrations.lightning.state import (
    FitState,
    UnfinishedBatch,
    live_parts,
    loaded,
    restore_all_but_weights,
)
from waypost.integrations.lightning.strategies import is_sharded, plain_name, trained_model
from waypost.integrations.sources import load_beside, storage_options_for
from waypost.reshard.formats.lightning import EPOCH_BATCHES
from waypost.runtime.patching import replaced

_log = logging.getLogger("waypost")
# How much longer than another an epoch may be at one size.
_VARIATION = 1.3


class StockFit:
    def __init__(self, trainer: Any, engine: Engine, state: FitState, options: dict[str, Any]) -> None:
        self._trainer, self._engine, self._state, self._options = trainer, engine, state, options
        self._loop, self._epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._loader_states: list[Any] = []
        # The hyperparameter `batch_size` of the module and of the data module, in the file and now.
        self._batch_sizes: list[tuple[int, int]] = []
        self._epoch_batches: Any = None
        self._has_other_epochs = self._hook_ends_epochs = False
        self.is_loaded = False
        # Until the next batch, whatever monitors a metric that the file does not have passes over it.
        self.excuses = ExitStack()

    def load(self, path: Any, *, compares: bool = False) -> RestoreReport:
        """Collective. With `compares`, refuse the checkpoint of a run with other hyperparameters."""
        trainer, began, read = self._trainer, monotonic(), []
        storage_options = storage_options_for(self._engine, path)

        def read_file() -> None:
            file = CkptFile.at(str(path), storage_options)
            if file.has_only_weights:
                raise UsageError(
                    f"{path} has only weights, so training cannot go on from it; to begin a new run with them, make "
                    "the module with load_from_checkpoint and pass no ckpt_path="
                )
            is_whole = not (file.is_folder or is_sharded(trainer))
            checkpoint = file.read(trainer, storage_options, with_tensors=is_whole)
            if compares:
                self._compare(path, checkpoint)
            read.append((file, imported(trainer, "utilities.migration").migrate_checkpoint(checkpoint)[0]))

        self._engine.check_on_every_rank("reading Lightning's checkpoint", read_file)
        file, checkpoint = read.pop()
        for owner in filter(None, (trainer.lightning_module, trainer.datamodule)):
            saved = checkpoint.get(owner.CHECKPOINT_HYPER_PARAMS_KEY)
            then, now = saved.get("batch_size") if isinstance(saved, dict) else None, owner.hparams.get("batch_size")
            if type(then) is int and type(now) is int and then > 0:
                self._batch_sizes.append((then, now))
        self._state.gradient_scale.load(checkpoint)
        self._epoch_batches = checkpoint.get(EPOCH_BATCHES)
        self._state.unfreezing.add_groups({})
        self._restore(file, checkpoint)
        self._state.note_source(str(path))
        # Lightning counts a batch as processed but not as started if on_train_batch_start ends the epoch there.
        self._hook_ends_epochs = (total := self._epoch_loop.batch_progress.total).processed > total.started
        self._settle_counters()
        self.is_loaded = True
        notes = ["it has no random generators, so dropout and the like draw other numbers than they would have"]
        if trainer.is_global_zero:
            _log.warning("going on from step %d of %s; %s", trainer.global_step, path, *notes)
        step, seconds = trainer.global_step, monotonic() - began
        return RestoreReport(
            found=True, step=step, url=str(path), committed=True, level=ROOT, notes=notes, seconds=seconds
        )

    def _compare(self, path: Any, checkpoint: dict[str, Any]) -> None:
        module = self._trainer.lightning_module
        saved = checkpoint.get(module.CHECKPOINT_HYPER_PARAMS_KEY) or {}
        then, now = (custom_arguments("hparams.", values) for values in (saved, module.hparams))
        changed = [name for name in now if then.get(name, now[name]).text != now[name].text]
        if changed:
            differences = "; ".join(f"{name} was {then[name].text} and is now {now[name].text}" for name in changed)
            raise MismatchError(
                f"{self._engine.url} has no checkpoint, and {path} is of a run with other arguments: {differences}. To "
                "go on from it, put them back or name it as ckpt_path=. To begin at step 0, pass resume=False"
            )

    def _restore(self, file: CkptFile, checkpoint: dict[str, Any]) -> None:
        trainer, connector, module = self._trainer, self._trainer._checkpoint_connector, self._trainer.lightning_module
        strict = module.strict_loading and self._options.get("strict", True)
        is_whole = "state_dict" in checkpoint
        if not is_whole:
            self._load_shards(file, strict)
            checkpoint = live_parts(trainer) | checkpoint
        imported(trainer, "trainer.call")._call_lightning_module_hook(trainer, "on_load_checkpoint", checkpoint)
        if is_whole:
            trainer.strategy.load_model_state_dict(checkpoint, strict=strict)
        restore_all_but_weights(trainer, checkpoint)
        # Lightning restores callbacks before on_fit_start, where these two adapt the optimizer to what they were given.
        for finetuning in callbacks_of(trainer, "BaseFinetuning"):
            finetuning.on_fit_start(trainer, module)
        self._state.unfreezing.unfreeze_added_groups()
        for averaging in callbacks_of(trainer, "StochasticWeightAveraging"):
            if averaging._scheduler_state is not None:
                averaging._clear_schedulers(trainer)
        with loaded(trainer, checkpoint):
            if is_whole:
                connector.restore_optimizers()
            connector.restore_lr_schedulers()
        self._loader_states, self._loop._combined_loader_states_to_load = self._loop._combined_loader_states_to_load, []
        if type(trainer.datamodule).__qualname__ in checkpoint and self._loop._data_fetcher is not None:
            # This loader was made before the data module was restored.
            self._loop._data_fetcher.teardown()
            self._loop._combined_loader = self._loop._data_fetcher = None

    def _load_shards(self, file: CkptFile, strict: bool) -> None:
        """Read each rank's part of the weights and optimizers. The sharded strategies' own loaders run pickles."""
        optimizers = self._trainer.optimizers
        keys = [f"optimizer_{at}" if optimizers[1:] else "optimizer" for at in range(len(optimizers))]
        into = {"model": trained_model(self._trainer), **dict(zip(keys, optimizers, strict=True))}
        saved = zip(keys, optimizers, file.lazy.get("optimizer_states", ()), strict=False)
        names = {key: found for key, optimizer, state in saved if (found := self._names_in(state, optimizer))}
        options = {"cast": True, **self._options, "strict": strict}
        load_beside(self._engine, file.path, into, generators=False, parameter_names=names or None, **options)

    def _names_in(self, saved: dict[str, Any], optimizer: Any) -> list[str]:
        """The names of the parameters that an optimizer's `state_dict()` numbers, group after group."""
        numbers = [number for group in saved["param_groups"] for number in group["params"]]
        names = {id(it): plain_name(name) for name, it in self._trainer.lightning_module.named_parameters()}
        if any(type(number) is not int or not 0 <= number < len(names) for number in numbers):
            return []
        # One device and DDP number them in the optimizer's order, and the sharded strategies in the module's.
        if numbers != list(range(len(numbers))):
            in_order = list(names.values())
            return [in_order[number] for number in numbers]
        # DeepSpeed has put its partitions in the optimizer's groups, and keeps the parameters in lists of its own.
        kept = next(filter(None, (getattr(optimizer, it, None) for it in ("bit16_groups", "fp16_groups"))), None)
        groups = kept or [group["params"] for group in optimizer.param_groups]
        found = [names.get(id(parameter), "") for group in groups for parameter in group]
        return found if all(found) else []

    def _settle_counters(self) -> None:
        trainer, epochs, batches = self._trainer, self._loop.epoch_progress, self._epoch_loop.batch_progress
        was_ending_epoch = epochs.total.processed > epochs.total.completed
        has_ended_epoch = epochs.total.processed == epochs.total.started
        is_ending_batch = batches.total.processed > batches.total.completed
        # Lightning counts an epoch that max_steps or should_stop ends as done, but the rest of it is still unread.
        is_cut_short = has_ended_epoch and batches.current.ready > 0 and not batches.is_last_batch
        for counts in (epochs.total, epochs.current):
            counts.ready = counts.started
            counts.processed = counts.completed = counts.started - (is_cut_short or not has_ended_epoch)
        for counts in (batches.total, batches.current):
            counts.ready = counts.started = counts.completed = counts.processed
        batches.is_last_batch &= has_ended_epoch or is_ending_batch or batches.current.ready > 0
        self._excuse_missing_metrics()
        if has_ended_epoch:
            if was_ending_epoch and not is_cut_short:
                self._step_plateaus_of_epoch()
            return
        for callback in callbacks_of(trainer, "GradientAccumulationScheduler"):
            callback.on_train_epoch_start(trainer, trainer.lightning_module)
        steps, lost = divmod(batches.current.ready, trainer.accumulate_grad_batches)
        # Another count of steps means that the run had another accumulation.
        taken = self._epoch_loop.automatic_optimization.optim_progress.optimizer.step.current.completed
        if lost and steps == taken and not batches.is_last_batch:
            # No checkpoint has gradients, so the batches since the last step are read again, if the loader can.
            batches.increment_by(0 if self._loader_states else -lost)
        elif is_ending_batch:
            self._state.unfinished = UnfinishedBatch(trainer.global_step, None)
        elif self._was_validating:
            validation = self._epoch_loop.val_loop.batch_progress
            is_over = validation.is_last_batch and validation.current.ready == validation.current.completed
            if is_over and (self._plateaus or batches.is_last_batch):
                self._validate_quietly()
            self._state.unfinished = UnfinishedBatch(trainer.global_step, not is_over)

    @property
    def _was_validating(self) -> bool:
        """Whether the last batch had not been counted yet, which Lightning does after its validation."""
        is_automatic = self._trainer.lightning_module.automatic_optimization
        steps = self._trainer.global_step if is_automatic else self._epoch_loop.batch_progress.total.completed
        return bool(self._epoch_loop._batches_that_stepped < steps and self._trainer.enable_validation)

    @property
    def _plateaus(self) -> list[Any]:
        return [config for config in self._trainer.lr_scheduler_configs if config.reduce_on_plateau]

    def _step_plateaus_of_epoch(self) -> None:
        """Lightning steps these after on_train_epoch_end, where the file was written."""
        if any(config.interval == "epoch" for config in self._plateaus):
            current = self._loop.epoch_progress.current
            with replaced(current, "completed", current.completed - 1):
                self._validate_quietly()
                self._epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)

    def _validate_quietly(self) -> None:
        """Validate again for the metrics, which the file lacks, unseen by the callbacks that have counted them."""
        trainer = self._trainer
        if not trainer.enable_validation:
            return
        muted = callbacks_of(trainer, "EarlyStopping", "Checkpoint", "ProgressBar")
        with replaced(trainer, "callbacks", [it for it in trainer.callbacks if it not in muted]):
            trainer.validating = True
            self._epoch_loop.val_loop.run()
            trainer.training = True

    def _excuse_missing_metrics(self) -> None:
        def skips(callback: Any, ask: Callable[[Any], bool], trainer: Any) -> bool:
            # One that monitors nothing has written this step already.
            return ask(trainer) or callback.monitor not in trainer.callback_metrics

        for monitoring in (*self._plateaus, *callbacks_of(self._trainer, "EarlyStopping")):
            self.excuses.enter_context(replaced(monitoring, "strict", False))
        for callback in callbacks_of(self._trainer, "ModelCheckpoint"):
            wrap(self.excuses, callback, "_should_skip_saving_checkpoint", partial(skips, callback))

    def position_loader(self) -> None:
        """Bring the train loader to where the checkpoint's counters are."""
        position, fetcher, loader = (
            self._state.position,
            self._loop._data_fetcher,
            self._loop._combined_loader.flattened[0],
        )
        if not self._loader_states:
            self._count_at_this_size()
        epochs, done = self._loop.epoch_progress.current, self._epoch_loop.batch_progress.current.ready
        if as_stateful(loader) is not None:
            self._set_epoch(epochs.started - 1)
            if self._loader_states:
                loader.load_state_dict(self._loader_states[0])
                if isinstance(loader, DataLoader) and position.mid_epoch:
                    done = position.count_by_loader()
            iter(fetcher)
            if self._loader_states:
                fetcher.fetched += done
                if position.mid_epoch and fetcher.length is None and self._trainer.is_global_zero:
                    _log.warning(
                        "%s lacks the batch that Lightning had read ahead, so that is left out", self._state.source
                    )
            if not position.mid_epoch:
                position.end_epoch()
            elif not self._loader_states:
                self._discard(0, done)
            return
        if self._trainer.is_global_zero:
            self._warn_of_order(loader)
        # Lightning has made the first epoch's iterator already, and that drew from the generators.
        made, now = RngSnapshot.decoded(position.state()["moments"]["made"]), RngSnapshot.now()
        own = LoaderState(loader)
        own.load(made.own)
        is_indexed = not isinstance(loader.dataset, IterableDataset) and not math.isinf(self._loop.max_batches)
        if own.state(orders=True) and is_indexed and not self._trainer.reload_dataloaders_every_n_epochs:
            # The order follows from the loader's own generators, and so from the epochs before.
            for epoch in range(epochs.processed):
                self._read(loader, epoch, self._loop.max_batches, lambda: iter(fetcher), replays=False)
        if not position.mid_epoch:
            return

        def make_iterator() -> None:
            iter(fetcher)
            if not epochs.processed:
                now.restore()

        if not epochs.processed:
            made.restore()
        self._read(loader, epochs.processed, done, partial(position.start_epoch, make_iterator), replays=True)

    def adapt_schedules(self) -> None:
        """Once the loader is positioned, let the schedules follow it if the last epoch's steps show another size."""
        trainer, position = self._trainer, self._state.position
        is_regular = trainer.lightning_module.automatic_optimization and math.isfinite(self._loop.max_batches)
        if not is_regular or self._hook_ends_epochs or trainer.reload_dataloaders_every_n_epochs:
            return
        taken = self._epoch_loop.automatic_optimization.optim_progress.optimizer.step.current.completed
        done = self._epoch_loop.batch_progress.current.ready if position.mid_epoch else 0
        today = position.size.steps_in(done if position.mid_epoch else self._loop.max_batches)
        is_resized = self._has_other_epochs or taken != today
        if not position.mid_epoch and trainer.global_step != taken * self._loop.epoch_progress.current.processed:
            # The epochs differed in length already, as under a sampler that packs its batches.
            is_resized = max(taken, today) > _VARIATION * min(taken, today)
        if is_resized and not callbacks_of(trainer, "GradientAccumulationScheduler"):
            position.size.adapt_stock_schedules(done)

    def _read(self, loader: Any, epoch: int, batches: int, begin: Callable[[], Any], *, replays: bool) -> None:
        self._set_epoch(epoch)
        # One batch must really be loaded, to decide the order.
        with replay.skipping_batches(loader, batches - 1, had_workers=epoch > 0, replay=replays) as passed:
            begin()
            self._loop._data_fetcher.fetched += passed
            self._discard(passed, batches)

    def _discard(self, start: int, stop: int) -> None:
        for done in range(start, stop):
            if next(self._loop._data_fetcher, None) is None:
                # A stream that had been read to its end has fewer batches if they are now larger.
                if self._epoch_loop.batch_progress.is_last_batch:
                    return
                raise MismatchError(
                    f"{self._state.source} is {stop} batches into an epoch that now ends by {done}; keep the dataset, "
                    "the batch size and the number of devices until that epoch ends"
                )

    def _set_epoch(self, epoch: int) -> None:
        imported(self._trainer, "loops.fit_loop")._set_sampler_epoch(self._loop._combined_loader.flattened[0], epoch)

    def _warn_of_order(self, loader: torch.utils.data.DataLoader[Any]) -> None:
        batches, epochs = self._epoch_loop.batch_progress, self._loop.epoch_progress.current.processed
        if not (self._state.position.mid_epoch and epochs and batches.current.ready) or batches.is_last_batch:
            return
        shuffling = RandomSampler | SubsetRandomSampler | WeightedRandomSampler
        if any(isinstance(it, shuffling) and it.generator is None for it in replay.samplers_of(loader)):
            _log.warning(
                "%s does not record how this epoch was shuffled, so the rest of it repeats some samples and leaves "
                "out others; a checkpoint from the end of an epoch has no such gap",
                self._state.source,
            )

    def _count_at_this_size(self) -> None:
        """The file does not record the batch size or the ranks, but its earlier epochs show how long one was."""
        batches, epochs = self._epoch_loop.batch_progress, self._loop.epoch_progress.current.processed
        now, done = self._loop.max_batches, batches.current.ready
        if not (self._state.position.mid_epoch and done):
            return
        then, is_uneven = divmod(batches.total.ready - done, epochs) if epochs else (0, 0)
        if math.isinf(now) and batches.is_last_batch:
            return
        if batches.is_last_batch:
            then = done
        elif type(self._epoch_batches) is int and self._epoch_batches >= done and math.isfinite(now):
            then = self._epoch_batches
        elif math.isinf(now) or is_uneven or done >= then or self._trainer.reload_dataloaders_every_n_epochs:
            self._count_by_steps(done)
            return
        if then != now:
            self._has_other_epochs = True
            self._state.position.count_from(done := done * now // then)
            if self._trainer.is_global_zero:
                _log.warning("an epoch had %d batches and now has %d, so %d of them are done", then, now, done)

    def _count_by_steps(self, done: int) -> None:
        """Nothing shows how long the epoch was, so take the global batch to be the same unless the file denies that."""
        trainer, source = self._trainer, self._state.source
        steps = self._epoch_loop.automatic_optimization.optim_progress.optimizer.step.current.completed
        accumulation = before = trainer.accumulate_grad_batches
        if steps and steps != done // accumulation:
            before, done = max(done // steps, 1), steps * accumulation
        for then, now in self._batch_sizes:
            # No number of ranks would have made today's global batch.
            if now * trainer.world_size * accumulation % (then * before):
                raise MismatchError(
                    f"{source} is amid an epoch with batch_size={then} and accumulate_grad_batches={before}, and does "
                    "not record how many samples were read; keep the product of those two and the number of devices "
                    "until waypost has saved once, and then change it"
                )
        self._state.position.count_from(done)
        if trainer.is_global_zero:
            _log.warning(
                "%s does not record its global batch, which is taken to be today's, so %d batches are done",
                source,
                done,
            )
