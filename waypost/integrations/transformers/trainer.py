"""The `Trainer`. A callback cannot replace saving or resuming, so this overrides private methods of transformers."""

import logging
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import transformers

from waypost.checkpoint import options
from waypost.checkpoint.checkpointer import Checkpointer, engine_of
from waypost.checkpoint.markers import PerRank, RankIndependent
from waypost.checkpoint.one_shot import load
from waypost.data.replay import Moment
from waypost.errors import MismatchError, NotFoundError, UsageError
from waypost.integrations.accelerate.loader import ResumableLoader
from waypost.integrations.accelerate.prepared import side_state, unwrapped
from waypost.integrations.arguments import Argument, Arguments, optimizer_arguments, scheduler_arguments
from waypost.integrations.transformers.arguments import training_arguments
from waypost.integrations.transformers.progress import Callbacks, Progress
from waypost.integrations.transformers.support import check_arguments, check_optimizer, check_trainer
from waypost.universal_format.run_log import read_run
from waypost.universal_format.storage import Url

_log = logging.getLogger("waypost")
_UNUSABLE = "holds NaN or infinity or is not in the root"
_FROM_STOCK = (
    "Finish a run that has checkpoint-N folders with transformers' own Trainer, or load a folder's weights with "
    "from_pretrained and name a new output_dir"
)


class _Preempted(BaseException):
    """Leaves the loop without the end of training, which would pass the model off as finished."""


class Trainer(transformers.Trainer):
    """Saves to the root at `checkpoint` when transformers would save, and resumes from it at each `train()`.

    `checkpoint_options` are those of `waypost.Checkpointer`. docs/integrations.md has the rest.
    """

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        *others: Any,
        checkpoint: Url | None = None,
        checkpoint_options: Mapping[str, Any] | None = None,
        snapshot_steps: int | None = None,
        replay: bool = True,
        **keywords: Any,
    ) -> None:
        check_arguments(args)
        self._snapshot_steps = None if snapshot_steps is None else options.count("snapshot_steps", snapshot_steps)
        self._options, self._replay = dict(checkpoint_options or {}), replay
        # transformers takes a model that was sharded on loading only if it need not save the optimizer. It never does.
        is_sharded = args is not None and getattr(model, "is_distributed_loading_by_transformers", False)
        with patch.object(args, "save_only_model", True) if is_sharded else nullcontext():
            super().__init__(model, args, *others, **keywords)
        self._root = os.path.join(self.args.output_dir, "waypost") if checkpoint is None else checkpoint
        # That of the newest `train()`. It is closed when that returns.
        self.checkpointer: Checkpointer | None = None
        # A Trainer keeps its optimizer between calls of `train()`, and a scheduler that it was given. Training changes
        # both, so their arguments are noted when they are first seen.
        self._first_seen: tuple[Any, dict[str, Argument]] = None, {}

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, *others: Any, **keywords: Any) -> Any:
        """Resume if the root has a checkpoint of a run with the same arguments, and refuse one with others.

        With True the root must have a checkpoint, and the arguments may differ. False begins a new run at step 0.
        """
        check_trainer(self, trial)
        if resume_from_checkpoint is not None and not isinstance(resume_from_checkpoint, bool):
            raise UsageError(
                f"resume_from_checkpoint={resume_from_checkpoint!r} is not supported: the newest checkpoint of "
                f"{self._root} is resumed, and checkpoint= names another root. {_FROM_STOCK}"
            )
        if type(self).get_resumed_dataloader is not Trainer.get_resumed_dataloader:
            raise UsageError("overriding get_resumed_dataloader is not supported: waypost skips the batches itself")
        self._must_resume, self._events = resume_from_checkpoint, _Events(self, resume_from_checkpoint is False)
        self.add_callback(self._events)
        with ExitStack() as self._closing, suppress(_Preempted):
            self._closing.callback(self.remove_callback, self._events)
            return super().train(None, None, *others, **keywords)
        raise SystemExit(os.EX_TEMPFAIL)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        self._unprepared_loader = dataloader
        return super().set_initial_training_values(args, dataloader)

    def _init_training_state(self, max_steps: int, updates_per_epoch: int, epochs: int, *others: Any) -> Any:
        """The first epoch is decided here, and the restore that tells it needs the optimizer, so that is made now."""
        super()._init_training_state(max_steps, updates_per_epoch, epochs, *others)
        self._prepared = super()._prepare_for_training(max_steps, self._unprepared_loader, None)
        checkpointer = self._open(self._prepared[1])
        # The generators as they were restored, until the first epoch begins.
        self._restored: Moment | None = None
        self._resumes_epoch = False
        self._saved_step = self._first_step = 0
        if not self._restore(checkpointer):
            return 0, 0
        self._saved_step = self._first_step = self.state.global_step
        self._restored, progress = Moment.now(), self._progress
        progress.start_workers()
        if self._is_finished():
            if self.is_world_process_zero():
                _log.warning("the run in %s has finished; resume_from_checkpoint=False begins another", self._root)
            first, self._resumes_epoch = (epochs, False) if progress.is_closed else (progress.epoch, True)
        elif self.args.ignore_data_skip:
            first = self.state.global_step // updates_per_epoch
        else:
            self._resumes_epoch = progress.has_more or not progress.is_closed
            first = progress.epoch if self._resumes_epoch else progress.epoch + 1
        return first, 0

    def _prepare_for_training(self, *_: Any) -> Any:
        return self._prepared

    def _open(self, loader: Any) -> Checkpointer:
        args, optimizer = self.args, unwrapped(self.optimizer)
        check_optimizer(optimizer)
        self._data = ResumableLoader(loader, accumulation=args.gradient_accumulation_steps, replay=self._replay)
        self._progress, self._callbacks = Progress(self), Callbacks(self)
        state = {
            "model": self.model,
            "optimizer": optimizer,
            "scheduler": unwrapped(self.lr_scheduler),
            "data": PerRank(self._data),
            "trainer": RankIndependent(self._progress),
            "callbacks": RankIndependent(self._callbacks),
            **side_state(self.accelerator),
        }
        chosen = {"keep": args.save_total_limit if (args.save_total_limit or 0) > 0 else None, **self._options}
        if chosen["keep"] is not None and args.metric_for_best_model is not None:
            best = {"keep_best": args.metric_for_best_model, "best_mode": "max" if args.greater_is_better else "min"}
            chosen = best | chosen
        checkpointer = self.checkpointer = self._closing.enter_context(Checkpointer(self._root, state, **chosen))
        return checkpointer

    def _restore(self, checkpointer: Checkpointer) -> bool:
        arguments = Arguments(self._arguments(), self.args.world_size, self._must_resume, "resume_from_checkpoint")
        try:
            report = arguments.restore(checkpointer, skip=["data"] if self.args.ignore_data_skip else [])
        except MismatchError as error:
            if not any(cause in str(error) for cause in ("data does not fit", "saved per rank")):
                raise
            raise MismatchError(f"{error}. To begin the epoch anew, set ignore_data_skip=True") from None
        if not report.found:
            arguments.check_may_start(checkpointer, self._stock_checkpoints, _FROM_STOCK)
        return report.found

    def _arguments(self) -> dict[str, Argument]:
        optimizer = unwrapped(self.optimizer)
        if self._first_seen[0] is not optimizer:
            scheduler = scheduler_arguments("scheduler", unwrapped(self.lr_scheduler))
            self._first_seen = optimizer, optimizer_arguments("optimizer", optimizer) | scheduler
        return training_arguments(self, self._prepared[1]) | self._first_seen[1] | self._callbacks.arguments()

    def _stock_checkpoints(self) -> list[Path]:
        return [path for path in Path(self.args.output_dir).glob("checkpoint-[0-9]*") if path.is_dir()]

    def _is_finished(self) -> bool:
        """Any other stop, such as that of a time limit, is one that a restart should go on from."""
        return self.state.global_step >= self.state.max_steps or any(
            isinstance(found, transformers.EarlyStoppingCallback)
            and found.early_stopping_patience_counter >= max(found.early_stopping_patience, 1)
            for found in self.callback_handler.callbacks
        )

    def _reapply(self) -> None:
        """Undo what beginning again did. The run that was saved began only once."""
        if self._restored is not None:
            self._progress.reapply()
            self._callbacks.reapply()
            self._restored.return_to()

    def _evaluate(self, *others: Any, skip_scheduler: bool = False, **keywords: Any) -> Any:
        if skip_scheduler and getattr(self, "_restored", None) is not None:
            return {}  # eval_on_start, which the saved run has done
        return super()._evaluate(*others, skip_scheduler=skip_scheduler, **keywords)

    def _run_epoch(self, *, epoch: int, steps_in_epoch: int, **loop: Any) -> None:
        progress, resumes = self._progress, self._resumes_epoch
        if resumes:
            self._reapply()
        self._callbacks.forget()
        self._restored, self._resumes_epoch, self._steps_in_epoch = None, False, steps_in_epoch
        progress.epoch, progress.is_closed = epoch, False
        if resumes and (self._is_finished() or not progress.has_more):
            self._end_epoch(epoch, loop)
            return
        loop["train_dataloader"] = self._data
        if resumes:
            batches = self._data.batches
            loop |= {"resume_from_checkpoint": "", "epochs_trained": epoch, "steps_trained_in_current_epoch": batches}
        with self._skipping_left_to_the_loader() if resumes else nullcontext():
            super()._run_epoch(epoch=epoch, steps_in_epoch=steps_in_epoch, **loop)

    def _skipping_left_to_the_loader(self) -> AbstractContextManager[Any]:
        """Earlier releases have no `get_resumed_dataloader` to override, and call Accelerate's function directly."""
        if hasattr(transformers.Trainer, "get_resumed_dataloader"):
            return nullcontext()
        skip = transformers.trainer.skip_first_batches

        def skip_others(loader: Any, batches: int = 0) -> Any:
            return loader if loader is self._data else skip(loader, batches)

        return patch.object(transformers.trainer, "skip_first_batches", skip_others)

    def _end_epoch(self, epoch: int, loop: dict[str, Any]) -> None:
        """All that was left of the epoch that was saved."""
        control = self.control
        control.should_training_stop, control.should_epoch_stop = self._is_finished(), not self._progress.has_more
        self.control: Any = self.callback_handler.on_epoch_end(self.args, self.state, control)
        self._maybe_log_save_evaluate(
            self._tr_loss, None, loop["model"], None, epoch, loop["ignore_keys_for_eval"], loop["start_time"]
        )

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """It skips by itself."""
        return dataloader

    def _load_rng_state(self, checkpoint: Any) -> None:
        """The loader has done it, and at the right moment."""

    def _maybe_log_save_evaluate(self, *others: Any, **keywords: Any) -> None:
        assert self.checkpointer is not None
        progress, step = self._progress, self.state.global_step
        progress.has_more = 0 < self._data.batches < self._steps_in_epoch and not self.control.should_epoch_stop
        self._has_saved = False
        super()._maybe_log_save_evaluate(*others, **keywords)
        # transformers saves a run that reaches its last step, but not one that a callback stops.
        is_last = progress.is_closed and self.control.should_training_stop
        if is_last and step != self._saved_step and (self.args.save_strategy != "no" or self._snapshot_steps):
            self._save_checkpoint(self.model, None)
        if self._snapshot_steps and step % self._snapshot_steps == 0 and not (self._has_saved or progress.is_closed):
            self.checkpointer.snapshot(step)
        if self.checkpointer.should_stop(step):
            raise _Preempted

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self.checkpointer is None:
            raise UsageError("a checkpoint can be saved only during train()")
        state, metrics = self.state, None
        if state.best_global_step == state.global_step:
            self._progress.best, metrics = state.global_step, {self.args.metric_for_best_model: state.best_metric}
        self.checkpointer.save(state.global_step, metrics=metrics)
        self._has_saved, self._saved_step = True, state.global_step

    def _finalize_training(self, *others: Any, **keywords: Any) -> Any:
        assert self.checkpointer is not None
        # Not `wait`, which also raises a failure that a later save has made good.
        engine_of(self.checkpointer).drain()
        if self.args.load_best_model_at_end and self._progress.best is not None:
            self.state.best_model_checkpoint = self.checkpointer.url
        if not hasattr(self, "_initial_global_step") and (steps := self.state.global_step - self._first_step):
            # Earlier releases divide the loss of this call's steps by the number of all steps since the run began.
            loss = self._total_loss_scalar + self._tr_loss.item()
            self._total_loss_scalar: float = self._total_loss_scalar + loss * self._first_step / steps
        return super()._finalize_training(*others, **keywords)

    def _load_best_model(self) -> None:
        # transformers would next take it for one of its own folders, and delete the others.
        self.state.best_model_checkpoint = None
        assert self.checkpointer is not None
        best, metric = self._progress.best or 0, self.args.metric_for_best_model
        engine = engine_of(self.checkpointer)

        def choose() -> int:
            # Only a save that was the best so far has the metric. An accuracy is finite even on NaN weights.
            listed = read_run(engine.storage).current
            steps = [it.step or 0 for it in listed if it.healthy and metric in it.metrics and (it.step or 0) <= best]
            if not steps:
                raise NotFoundError(f"the best model, of step {best}, {_UNUSABLE}, and no earlier best is kept")
            if steps[-1] != best:
                _log.warning("the best model, of step %d, %s; loading that of step %d", best, _UNUSABLE, steps[-1])
            return steps[-1]

        step = engine.decide_on_rank_zero("choosing the best model", choose)
        shared = ("group", "local", "timeout", "storage_options")
        reach = {name: self._options[name] for name in shared if name in self._options}
        loaded = load(self._root, into={"model": self.model}, step=step, **reach)
        if step != best:
            self.state.best_global_step, self.state.best_metric = step, loaded.metrics[metric]


class _Events(transformers.TrainerCallback):
    """It comes after the program's callbacks."""

    def __init__(self, trainer: Trainer, starts_afresh: bool) -> None:
        self._trainer = trainer
        self._must_claim = starts_afresh
        self._stop_is_held = False

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._trainer._reapply()

    def on_substep_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Gradients are not saved, so a stop waits until those that have been accumulated are applied."""
        self._stop_is_held |= control.should_training_stop
        control.should_training_stop = False

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        """From its first step a fresh start is the root's run, even if it dies before it saves."""
        if self._must_claim and self._trainer.checkpointer is not None:
            self._must_claim = False
            self._trainer.checkpointer.claim(fresh=True)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_training_stop |= self._stop_is_held

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self._trainer._progress.is_closed = True
