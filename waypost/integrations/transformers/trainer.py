"""The `Trainer`. A callback cannot replace saving or resuming, so this overrides private methods of transformers."""

import os
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import transformers

from waypost.checkpoint import options
from waypost.checkpoint.checkpointer import Checkpointer, engine_of
from waypost.checkpoint.markers import RankIndependent
from waypost.data.loader import DataLoader
from waypost.data.streams.shards import Shards
from waypost.errors import DivergenceError, MismatchError, UsageError, WaypostError
from waypost.integrations.accelerate import ResumableLoader, auxiliary_state, unwrapped
from waypost.integrations.arguments import Argument, RunArguments, optimizer_arguments, split_options
from waypost.integrations.common import LOWER_RATE_ADVICE, Preempted
from waypost.integrations.global_batch import is_elastic
from waypost.integrations.prepared_position import check_world
from waypost.integrations.pretrained import pretrained_state
from waypost.integrations.transformers.best import load_best
from waypost.integrations.transformers.checks import check_arguments, check_set_up
from waypost.integrations.transformers.epochs import EpochLoop
from waypost.integrations.transformers.evaluation import EvaluationStops
from waypost.integrations.transformers.folders import StockFolders
from waypost.integrations.transformers.hooks import LoopHooks
from waypost.integrations.transformers.hub import push_save, remove_pushed, root_left_out
from waypost.integrations.transformers.resizing import RunLength, data_ranks, keep_global_batch
from waypost.integrations.transformers.settings import training_arguments
from waypost.integrations.transformers.state import CallbackStates, TrainerProgress
from waypost.integrations.transformers.streams import StreamBatches, without_weight
from waypost.integrations.transformers.trl import reference_state, write_model_card
from waypost.recovery.guard import Guard, checked_guard
from waypost.runtime.patching import replaced
from waypost.universal_format.storage import Url

_WHERE_OPTIONS_GO = "An option of a Checkpointer or its restore goes in the Trainer's checkpoint_options={...}."
_FOUND_BATCH_SIZE = "the batch size found"


class _SmallerBatches(Exception):
    """The run to resume had found that only this batch size fits in memory."""

    def __init__(self, batch_size: int) -> None:
        self.batch_size = batch_size


class Trainer(EpochLoop):
    """A `transformers.Trainer` that saves in the background with waypost, and resumes at each `train()`.

    Args:
        *others: As in transformers. The `TrainingArguments` decide when to save, and `save_total_limit` becomes `keep`.
        checkpoint: The run's root, which all ranks must reach. By default, `output_dir/waypost`.
        checkpoint_options: The options of `waypost.Checkpointer`, and `skip`, `strict` and `cast` for its `restore`.
        snapshot_steps: Also take a snapshot in memory every so many steps.
        replay: On a resume, load the epoch's earlier batches again if the loader has workers. False skips by index.
        guard: A `waypost.Guard` with options for skipping bad steps and rolling back, or False for neither.
        **keywords: As in transformers. `train_dataset` may also be a `waypost.DataLoader` of a stream.

    Attributes:
        checkpointer: The `Checkpointer` of the newest `train()`, which closes it. None before the first.

    Raises:
        UsageError: `output_dir` is a URL, or this release of transformers is not supported.

    Example:
        Trainer(model, args, train_dataset=data, checkpoint="s3://bucket/run").train()
    """

    def __init__(
        self,
        *others: Any,
        checkpoint: Url | None = None,
        checkpoint_options: Mapping[str, Any] | None = None,
        snapshot_steps: int | None = None,
        replay: bool = True,
        guard: Guard | bool = True,
        **keywords: Any,
    ) -> None:
        # The arguments are passed on as they came, since each subclass has an order of its own.
        given = (*others, *keywords.values())
        args = next((found for found in given if isinstance(found, transformers.TrainingArguments)), None)
        check_arguments(args)
        self._snapshot_steps = None if snapshot_steps is None else options.count("snapshot_steps", snapshot_steps)
        self._options, self._restore_options = split_options(checkpoint_options or {})
        self._replay, self._guard = replay, checked_guard(guard)
        with ExitStack() as changes:
            if getattr(args, "enable_jit_checkpoint", False):
                # waypost saves on SIGTERM by itself, and transformers' handler would save in the middle of a step.
                changes.enter_context(replaced(args, "enable_jit_checkpoint", False))
            model = keywords.get("model", others[0] if others else None)
            if args is not None and getattr(model, "is_distributed_loading_by_transformers", False):
                # transformers refuses a model that was sharded on loading if it would have to save the optimizer.
                changes.enter_context(replaced(args, "save_only_model", True))
            super().__init__(*others, **keywords)
        self._root = os.path.join(self.args.output_dir, "waypost") if checkpoint is None else checkpoint
        self.checkpointer: Checkpointer | None = None
        self._restored_rng = None
        # The optimizer and scheduler outlive a `train()` that changes them, so their first arguments are kept.
        self._seen_optimizer: Any = None
        self._initial_arguments: dict[str, Argument] = {}

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, *others: Any, **keywords: Any) -> Any:
        """Train, from the root's newest checkpoint if there is one. After a preemption it raises `SystemExit(75)`.

        With `resume_from_checkpoint=None`, a checkpoint of a run with other arguments raises `MismatchError`. With True
        the arguments may differ, but an empty root raises `NotFoundError`. False begins a new run at step 0. A step's
        number or its folder rolls the run back to that step, and another root or its folder is continued in this one.
        So is a `checkpoint-N` of transformers' own Trainer: by its path, or if it is in `output_dir` and is the newest.

        Raises:
            UsageError: The set-up cannot resume exactly.
            DivergenceError: Rolling back has not cured the run. Its last good state is saved.
        """
        check_set_up(self, trial, self._guard)
        if type(self).get_resumed_dataloader is not Trainer.get_resumed_dataloader:
            raise UsageError("overriding get_resumed_dataloader is not supported: waypost skips the batches itself")
        self._resume_option = resume_from_checkpoint
        try:
            self._notes = keep_global_batch(self, self._root, self._options, resume_from_checkpoint)
            return super().train(None, None, *others, **keywords)
        except Preempted:
            raise SystemExit(os.EX_TEMPFAIL) from None
        except WaypostError as error:
            error.add_note(LOWER_RATE_ADVICE if isinstance(error, DivergenceError) else _WHERE_OPTIONS_GO)
            raise

    def push_to_hub(self, *others: Any, **keywords: Any) -> Any:
        """Upload `output_dir` as transformers does, but for the root.

        Args:
            *others: As in transformers.
            **keywords: As in transformers.

        Returns:
            As in transformers.
        """
        with root_left_out(self.args.output_dir, self._root):
            return super().push_to_hub(*others, **keywords)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        with root_left_out(self.args.output_dir, self._root):
            super()._push_from_checkpoint(checkpoint_folder)

    def _inner_training_loop(self, batch_size: int | None = None, **keywords: Any) -> Any:
        """One attempt, with a Checkpointer of its own. `auto_find_batch_size` makes another when memory runs out."""
        try:
            # A preemption is no failure, so the Checkpointer closes as after the last step.
            with ExitStack() as self._exit_stack, suppress(Preempted):
                return super()._inner_training_loop(batch_size, **keywords)
        except _SmallerBatches as smaller:
            batch_size = smaller.batch_size
        else:
            raise Preempted
        return self._inner_training_loop(batch_size, **keywords)

    def get_train_dataloader(self) -> Any:
        """Return `train_dataset` if it is a `waypost.DataLoader`, and otherwise the loader that transformers makes."""
        if isinstance(self.train_dataset, Shards):
            raise UsageError("give the Trainer train_dataset=waypost.DataLoader(shards, global_batch=...)")
        return self.train_dataset if isinstance(self.train_dataset, DataLoader) else super().get_train_dataloader()

    def training_step(self, model: Any, inputs: Any, *others: Any, **keywords: Any) -> Any:
        """As in transformers. An empty share of a stream's batch runs on one sample, with no weight."""
        data = getattr(self, "_resumable", None)
        if not isinstance(data, StreamBatches) or (stand_in := data.stand_in_for(inputs)) is None:
            return super().training_step(model, inputs, *others, **keywords)
        with replaced(self, "compute_loss", partial(without_weight, self.compute_loss)):
            return super().training_step(model, stand_in, *others, **keywords)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        self._unprepared_loader = dataloader
        return super().set_initial_training_values(args, dataloader)

    def _init_training_state(self, max_steps: int, updates_per_epoch: int, epochs: int, *others: Any) -> Any:
        """Restore, and return the first epoch. The restore needs the optimizer, which transformers would make later."""
        super()._init_training_state(max_steps, updates_per_epoch, epochs, *others)
        self._prepared = super()._prepare_for_training(max_steps, self._unprepared_loader, None)
        self._restored_rng, self._resumes_epoch = None, False
        self._saved_step, self._has_model_card = 0, False
        self._planned = epochs, updates_per_epoch
        self._steps = None
        found = self._restore(self._open(self._prepared[1]))
        # transformers has already decided at which epoch its loop ends, so its numbers are shifted.
        self._epochs = self._length.fit(self._run_arguments, epochs)
        self._epoch_shift = self._epochs - epochs
        self._progress.first_step = self.state.global_step
        return (self._go_on() - self._epoch_shift if found else 0), 0

    def _prepare_for_training(self, *_: Any) -> Any:
        return self._prepared

    def _open(self, loader: Any) -> Checkpointer:
        args, optimizer = self.args, unwrapped(self.optimizer)
        if type(optimizer).__name__ == "LayerWiseDummyOptimizer":
            raise UsageError("layer-wise optimizers are not supported: they keep their state out of reach")
        accumulation = args.gradient_accumulation_steps
        if not isinstance(loader, DataLoader):
            self._resumable = ResumableLoader(loader, accumulation=accumulation, replay=self._replay)
        elif is_elastic() and loader is not self.train_dataset:
            # The accumulation has been fitted to the number of workers already, as for torch's loader.
            raise UsageError("in an elastic job, give the Trainer its waypost.DataLoader as train_dataset")
        else:
            self._resumable = StreamBatches(loader, accumulation, data_ranks(self))
        keeps_position = not (args.ignore_data_skip or "data" in self._restore_options.get("skip", ()))
        self._progress = TrainerProgress(self, keeps_position=keeps_position)
        self._callback_states = CallbackStates(self)
        self._length = RunLength(self, self._resumable, keeps_position=keeps_position)
        processor = self.processing_class or getattr(self.data_collator, "tokenizer", None)
        state = {
            "model": self.model,
            "optimizer": optimizer,
            "scheduler": unwrapped(self.lr_scheduler),
            "data": RankIndependent(self._resumable),
            "trainer": RankIndependent(self._progress),
            "callbacks": RankIndependent(self._callback_states),
            **auxiliary_state(self.accelerator),
            **reference_state(self),
            **pretrained_state({"model": self.model}, processor if hasattr(processor, "save_pretrained") else None),
        }
        chosen = {"keep": args.save_total_limit if (args.save_total_limit or 0) > 0 else None, **self._options}
        if chosen["keep"] is not None and args.metric_for_best_model is not None:
            best = {"keep_best": args.metric_for_best_model, "best_mode": "max" if args.greater_is_better else "min"}
            chosen = best | chosen
        self.checkpointer = self._exit_stack.enter_context(Checkpointer(self._root, state, **chosen))
        return self.checkpointer

    def _restore(self, checkpointer: Checkpointer) -> bool:
        skip = [*self._restore_options.get("skip", ()), *(["data"] if self.args.ignore_data_skip else [])]
        options = self._restore_options | {"skip": skip}
        folders = self._folders = StockFolders(self, checkpointer, self._progress.folders, options)
        resume = folders.resolve(self._resume_option)
        arguments = RunArguments(self._arguments(), self.args.world_size, resume, "resume_from_checkpoint")
        self._run_arguments, self._stops = arguments, EvaluationStops(self, engine_of(checkpointer))
        hooks = LoopHooks(self._progress, self._begin_training, partial(arguments.claim_if_fresh, checkpointer))
        for callback in (hooks, self._stops):
            self.add_callback(callback)
            self._exit_stack.callback(self.remove_callback, callback)
        arguments.notes, arguments.is_finished = dict(self._notes), self._is_finished
        if self.args.auto_find_batch_size:
            arguments.notes[_FOUND_BATCH_SIZE] = self._train_batch_size
        try:
            named, newer = partial(folders.load_named, arguments), partial(folders.load_newer, arguments)
            report = arguments.restore(checkpointer, named, newer, **options)
        except MismatchError:
            self._check_batch_size()
            raise
        self._check_batch_size()
        if isinstance(self._resumable, ResumableLoader):
            check_world(self._resumable, report.world_size)
        if report.found and not self._progress.was_restored:
            raise MismatchError(f"the run cannot go on from {report.url} without the step and history under `trainer`")
        if not report.found:
            arguments.check_may_start(checkpointer, folders.on_this_node, "Put it where all ranks reach it")
            if self.args.save_strategy == "no" and not self._snapshot_steps:
                engine_of(checkpointer).drop_copies_on_error()
        return report.found

    def _check_batch_size(self) -> None:
        found = self._run_arguments.saved_notes.get(_FOUND_BATCH_SIZE)
        if self.args.auto_find_batch_size and found is not None and found < self._train_batch_size:
            raise _SmallerBatches(found)

    def _arguments(self) -> dict[str, Argument]:
        optimizer = unwrapped(self.optimizer)
        if self._seen_optimizer is not optimizer:
            self._seen_optimizer, scheduler = optimizer, unwrapped(self.lr_scheduler)
            self._initial_arguments = optimizer_arguments({"optimizer": optimizer}, {"scheduler": scheduler})
        return training_arguments(self, self._prepared[1]) | self._initial_arguments | self._callback_states.arguments()

    def _evaluate(self, *others: Any, skip_scheduler: bool = False, **keywords: Any) -> Any:
        if skip_scheduler and self._restored_rng is not None:
            return {}  # eval_on_start, which the saved run has done
        if skip_scheduler:
            with self._stops.watching_first():
                return super()._evaluate(*others, skip_scheduler=True, **keywords)
        # A stop at the last step is not kept, since the run may be extended.
        stops = self.control.should_training_stop and self.state.global_step < self.state.max_steps
        self._progress.evaluation_due = (self.control.should_save, stops)
        with self._stops.watching():
            metrics = super()._evaluate(*others, **keywords)
        self._progress.evaluation_due = None
        return metrics

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """Return the loader as it is, since `ResumableLoader` skips the earlier batches itself."""
        return dataloader

    def _load_rng_state(self, checkpoint: Any) -> None:
        """Do nothing: `ResumableLoader` restores the generators, once it has reached the saved batch."""

    def _maybe_log_save_evaluate(self, tr_loss: Any, grad_norm: Any, *others: Any, **keywords: Any) -> None:
        assert self.checkpointer is not None
        progress, step = self._progress, self.state.global_step
        if progress.evaluation_due is None:
            is_mid_epoch = 0 < self._resumable.batches < self._steps_in_epoch
            progress.has_batches_left = is_mid_epoch and not self.control.should_epoch_stop
        if self._steps is not None:
            self._steps.end_step()
        if not progress.has_batches_left or self.control.should_training_stop:
            progress.note_last_step(grad_norm, keywords.get("learning_rate"))
        self._has_saved = False
        self._resumable.note_generators()
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, *others, **keywords)
        self._resumable.note_generators()
        progress.has_batches_left &= not self.control.should_epoch_stop
        # transformers saves a run that reaches its last step, but not one that a callback stops.
        is_last = progress.epoch_has_ended and self.control.should_training_stop
        if is_last and step != self._saved_step and (self.args.save_strategy != "no" or self._snapshot_steps):
            self._save_checkpoint(self.model, None)
        is_snapshot_due = self._snapshot_steps and step % self._snapshot_steps == 0
        if is_snapshot_due and not (self._has_saved or progress.epoch_has_ended):
            self.checkpointer.snapshot(step)
        elif self._steps is not None and not (self._has_saved or self.control.should_training_stop):
            self._steps.guard.copy_if_due(step)
        self._stops.stop_if_asked()

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self.checkpointer is None:
            raise UsageError("a checkpoint can be saved only during train()")
        state, metrics = self.state, None
        if state.best_global_step == state.global_step:
            self._progress.best_step, metrics = state.global_step, {self.args.metric_for_best_model: state.best_metric}
        self._resumable.note_generators()
        if self._steps is not None and self.control.should_training_stop:
            self._steps.guard.release()
        self.checkpointer.save(state.global_step, metrics=metrics)
        self._has_saved, self._saved_step = True, state.global_step
        if self.checkpointer.preemption is None:
            if not self._has_model_card:
                self._has_model_card = True
                write_model_card(self)
            push_save(self, partial(super()._save_checkpoint, model, trial))

    def _finalize_training(self, *others: Any, **keywords: Any) -> Any:
        assert self.checkpointer is not None
        if self._steps is not None:
            self._steps.guard.release()
        # `wait` would also raise a failure that a later save has made good.
        engine_of(self.checkpointer).drain()
        if self.args.load_best_model_at_end and self._progress.best_step is not None:
            self.state.best_model_checkpoint = self.checkpointer.url
        self._progress.fit_total_loss()
        output = super()._finalize_training(*others, **keywords)
        remove_pushed(self)
        return output

    def _load_best_model(self) -> None:
        # Otherwise transformers would take the root for one of its own folders, and delete the other folders.
        self.state.best_model_checkpoint = None
        assert self.checkpointer is not None
        best, roots = self._progress.best_step or 0, self._run_arguments.earlier_roots
        engine, cast = engine_of(self.checkpointer), self._restore_options.get("cast", False)
        self._folders.load_best(best, partial(load_best, self, engine, best, roots, cast=cast))
