"""The `Trainer`. A callback cannot replace saving or resuming, so this overrides private methods of transformers."""

import logging
import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import transformers
from transformers.utils import is_sagemaker_mp_enabled

from waypost.checkpoint import options
from waypost.checkpoint.checkpointer import Checkpointer, engine_of
from waypost.checkpoint.markers import PerRank, RankIndependent
from waypost.checkpoint.one_shot import load
from waypost.data.replay import RngSnapshot
from waypost.errors import ErrorCode, MismatchError, NotFoundError, UsageError
from waypost.integrations.accelerate import ResumableLoader, auxiliary_state, check_supported, unwrapped
from waypost.integrations.arguments import Argument, RunArguments, optimizer_arguments
from waypost.integrations.common import Preempted, check_release
from waypost.integrations.transformers.state import CallbackStates, TrainerProgress, training_arguments
from waypost.runtime.patching import replaced
from waypost.universal_format.run_listing import read_run
from waypost.universal_format.storage import Url, local_path

_log = logging.getLogger("waypost")
_UNUSABLE = "holds NaN or infinity or is not in the root"
_FOLDER_ADVICE = (
    "Finish a run that has checkpoint-N folders with transformers' own Trainer, or load a folder's weights with "
    "from_pretrained and name a new output_dir"
)
# The methods of transformers' Trainer that ours overrides. If one were renamed, its override would silently never run.
_OVERRIDDEN = (
    *("_evaluate", "_finalize_training", "_init_training_state", "_load_best_model", "_load_rng_state"),
    *("_maybe_log_save_evaluate", "_prepare_for_training", "_run_epoch", "_save_checkpoint"),
    "set_initial_training_values",
)
_REFUSED_ARGUMENTS = {
    "auto_find_batch_size": "a position holds for one batch size",
    "deepspeed": "waypost resumes one process, DDP or FSDP2",
    "enable_jit_checkpoint": "waypost saves on SIGTERM by itself",
    "push_to_hub": "there is no checkpoint folder to push; call trainer.push_to_hub() after training",
    "save_only_model": "such a checkpoint cannot be resumed",
}


class Trainer(transformers.Trainer):
    """A `transformers.Trainer` that saves in the background with waypost, and resumes at each `train()`.

    Args:
        model: As in transformers.
        args: As in transformers. They decide when to save, and `save_total_limit` becomes `keep`.
        *others: As in transformers.
        checkpoint: The run's root, which all ranks must reach. By default, `output_dir/waypost`.
        checkpoint_options: The options of `waypost.Checkpointer`.
        snapshot_steps: Also take a snapshot in memory every so many steps.
        replay: On a resume, load the epoch's earlier batches again if the loader has workers. False skips by index.
        **keywords: As in transformers.

    Attributes:
        checkpointer: The `Checkpointer` of the newest `train()`, which closes it. None before the first.

    Raises:
        UsageError: An argument rules out an exact resume, as `deepspeed` and `save_only_model` do.

    Example:
        Trainer(model, args, train_dataset=data, checkpoint="s3://bucket/run").train()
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
        _check_arguments(args)
        self._snapshot_steps = None if snapshot_steps is None else options.count("snapshot_steps", snapshot_steps)
        self._options, self._replay = dict(checkpoint_options or {}), replay
        # transformers refuses a model that was sharded on loading if it would have to save the optimizer itself.
        is_sharded = args is not None and getattr(model, "is_distributed_loading_by_transformers", False)
        with replaced(args, "save_only_model", True) if is_sharded else nullcontext():
            super().__init__(model, args, *others, **keywords)
        self._root = os.path.join(self.args.output_dir, "waypost") if checkpoint is None else checkpoint
        self.checkpointer: Checkpointer | None = None
        # The generators as they were restored. Set only until the first epoch begins.
        self._restored_rng: RngSnapshot | None = None
        # The optimizer and scheduler outlive a `train()` that changes them, so their first arguments are kept.
        self._seen_optimizer: Any = None
        self._initial_arguments: dict[str, Argument] = {}

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, *others: Any, **keywords: Any) -> Any:
        """Train, from the root's newest checkpoint if there is one. After a preemption it raises `SystemExit(75)`.

        With `resume_from_checkpoint=None`, a checkpoint of a run with other arguments raises `MismatchError`. With True
        the arguments may differ, but an empty root raises `NotFoundError`. False begins a new run at step 0.

        Raises:
            UsageError: `resume_from_checkpoint` is a path, or the set-up cannot resume exactly.
        """
        _check_set_up(self, trial)
        if resume_from_checkpoint is not None and not isinstance(resume_from_checkpoint, bool):
            raise UsageError(
                f"resume_from_checkpoint={resume_from_checkpoint!r} is not supported: the newest checkpoint of "
                f"{self._root} is resumed, and checkpoint= names another root. {_FOLDER_ADVICE}"
            )
        if type(self).get_resumed_dataloader is not Trainer.get_resumed_dataloader:
            raise UsageError("overriding get_resumed_dataloader is not supported: waypost skips the batches itself")
        self._resume_option = resume_from_checkpoint
        with ExitStack() as self._exit_stack, suppress(Preempted):
            return super().train(None, None, *others, **keywords)
        raise SystemExit(os.EX_TEMPFAIL)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        self._unprepared_loader = dataloader
        return super().set_initial_training_values(args, dataloader)

    def _init_training_state(self, max_steps: int, updates_per_epoch: int, epochs: int, *others: Any) -> Any:
        """Restore, and return the first epoch. The restore needs the optimizer, which transformers would make later."""
        super()._init_training_state(max_steps, updates_per_epoch, epochs, *others)
        self._prepared = super()._prepare_for_training(max_steps, self._unprepared_loader, None)
        self._restored_rng, self._resumes_epoch = None, False
        self._saved_step = self._first_step = 0
        if not self._restore(self._open(self._prepared[1])):
            return 0, 0
        self._saved_step = self._first_step = self.state.global_step
        self._restored_rng, progress = RngSnapshot.now(), self._progress
        progress.start_eval_workers()
        if self._is_finished():
            if self.is_world_process_zero():
                _log.warning("the run in %s has finished; resume_from_checkpoint=False begins another", self._root)
            first, self._resumes_epoch = (epochs, False) if progress.epoch_has_ended else (progress.epoch, True)
        elif self.args.ignore_data_skip:
            first = self.state.global_step // updates_per_epoch
        else:
            self._resumes_epoch = progress.has_batches_left or not progress.epoch_has_ended
            first = progress.epoch if self._resumes_epoch else progress.epoch + 1
        return first, 0

    def _prepare_for_training(self, *_: Any) -> Any:
        return self._prepared

    def _open(self, loader: Any) -> Checkpointer:
        args, optimizer = self.args, unwrapped(self.optimizer)
        if type(optimizer).__name__ == "LayerWiseDummyOptimizer":
            raise UsageError("layer-wise optimizers are not supported: they keep their state out of reach")
        self._resumable = ResumableLoader(loader, accumulation=args.gradient_accumulation_steps, replay=self._replay)
        self._progress, self._callback_states = TrainerProgress(self), CallbackStates(self)
        state = {
            "model": self.model,
            "optimizer": optimizer,
            "scheduler": unwrapped(self.lr_scheduler),
            "data": PerRank(self._resumable),
            "trainer": RankIndependent(self._progress),
            "callbacks": RankIndependent(self._callback_states),
            **auxiliary_state(self.accelerator),
        }
        chosen = {"keep": args.save_total_limit if (args.save_total_limit or 0) > 0 else None, **self._options}
        if chosen["keep"] is not None and args.metric_for_best_model is not None:
            best = {"keep_best": args.metric_for_best_model, "best_mode": "max" if args.greater_is_better else "min"}
            chosen = best | chosen
        self.checkpointer = self._exit_stack.enter_context(Checkpointer(self._root, state, **chosen))
        return self.checkpointer

    def _restore(self, checkpointer: Checkpointer) -> bool:
        arguments = RunArguments(self._arguments(), self.args.world_size, self._resume_option, "resume_from_checkpoint")
        hooks = _LoopHooks(self._progress, self._reapply, partial(arguments.claim_if_fresh, checkpointer))
        self.add_callback(hooks)
        self._exit_stack.callback(self.remove_callback, hooks)
        try:
            report = arguments.restore(checkpointer, skip=["data"] if self.args.ignore_data_skip else [])
        except MismatchError as error:
            if error.code is not ErrorCode.PER_RANK_MISMATCH:
                raise
            raise MismatchError(f"{error}. To begin the epoch anew, set ignore_data_skip=True") from None
        if not report.found:
            find = partial(Path(self.args.output_dir).glob, "checkpoint-[0-9]*")
            arguments.check_may_start(checkpointer, lambda: filter(Path.is_dir, find()), _FOLDER_ADVICE)
        return report.found

    def _arguments(self) -> dict[str, Argument]:
        optimizer = unwrapped(self.optimizer)
        if self._seen_optimizer is not optimizer:
            self._seen_optimizer, scheduler = optimizer, unwrapped(self.lr_scheduler)
            self._initial_arguments = optimizer_arguments({"optimizer": optimizer}, {"scheduler": scheduler})
        return training_arguments(self, self._prepared[1]) | self._initial_arguments | self._callback_states.arguments()

    def _is_finished(self) -> bool:
        """Whether the last step or early stopping ended the run. A restart continues after any other stop."""
        return self.state.global_step >= self.state.max_steps or any(
            isinstance(found, transformers.EarlyStoppingCallback)
            and found.early_stopping_patience_counter >= max(found.early_stopping_patience, 1)
            for found in self.callback_handler.callbacks
        )

    def _reapply(self) -> None:
        """Undo the resets and random draws of starting to train, which the saved run did not repeat at this step."""
        if self._restored_rng is not None:
            self._progress.reapply()
            self._callback_states.reapply()
            self._restored_rng.restore()

    def _evaluate(self, *others: Any, skip_scheduler: bool = False, **keywords: Any) -> Any:
        if skip_scheduler and self._restored_rng is not None:
            return {}  # eval_on_start, which the saved run has done
        return super()._evaluate(*others, skip_scheduler=skip_scheduler, **keywords)

    def _run_epoch(self, *, epoch: int, steps_in_epoch: int, **loop: Any) -> None:
        progress, resumes = self._progress, self._resumes_epoch
        if resumes:
            self._reapply()
        self._restored_rng, self._resumes_epoch, self._steps_in_epoch = None, False, steps_in_epoch
        progress.epoch, progress.epoch_has_ended = epoch, False
        if resumes and (self._is_finished() or not progress.has_batches_left):
            self._end_epoch(epoch, loop)
            return
        loop["train_dataloader"] = self._resumable
        if resumes:
            batches = self._resumable.batches
            loop |= {"resume_from_checkpoint": "", "epochs_trained": epoch, "steps_trained_in_current_epoch": batches}
        with self._without_builtin_skipping() if resumes else nullcontext():
            super()._run_epoch(epoch=epoch, steps_in_epoch=steps_in_epoch, **loop)

    def _without_builtin_skipping(self) -> AbstractContextManager[Any]:
        """Turn off the skipping of batches in older transformers, which has no `get_resumed_dataloader` to override."""
        if hasattr(transformers.Trainer, "get_resumed_dataloader"):
            return nullcontext()
        skip = transformers.trainer.skip_first_batches

        def skip_others(loader: Any, batches: int = 0) -> Any:
            return loader if loader is self._resumable else skip(loader, batches)

        return replaced(transformers.trainer, "skip_first_batches", skip_others)

    def _end_epoch(self, epoch: int, loop: dict[str, Any]) -> None:
        """Finish an epoch that was saved after its last step: only its hooks, evaluation and save are left."""
        self.control.should_training_stop = self._is_finished()
        self.control.should_epoch_stop = not self._progress.has_batches_left
        self.control: Any = self.callback_handler.on_epoch_end(self.args, self.state, self.control)
        self._maybe_log_save_evaluate(
            self._tr_loss, None, loop["model"], None, epoch, loop["ignore_keys_for_eval"], loop["start_time"]
        )

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """Return the loader as it is, since `ResumableLoader` skips the earlier batches itself."""
        return dataloader

    def _load_rng_state(self, checkpoint: Any) -> None:
        """Do nothing: `ResumableLoader` restores the generators, once it has reached the saved batch."""

    def _maybe_log_save_evaluate(self, *others: Any, **keywords: Any) -> None:
        assert self.checkpointer is not None
        progress, step = self._progress, self.state.global_step
        is_mid_epoch = 0 < self._resumable.batches < self._steps_in_epoch
        progress.has_batches_left = is_mid_epoch and not self.control.should_epoch_stop
        self._has_saved = False
        super()._maybe_log_save_evaluate(*others, **keywords)
        # transformers saves a run that reaches its last step, but not one that a callback stops.
        is_last = progress.epoch_has_ended and self.control.should_training_stop
        if is_last and step != self._saved_step and (self.args.save_strategy != "no" or self._snapshot_steps):
            self._save_checkpoint(self.model, None)
        is_snapshot_due = self._snapshot_steps and step % self._snapshot_steps == 0
        if is_snapshot_due and not (self._has_saved or progress.epoch_has_ended):
            self.checkpointer.snapshot(step)
        if self.checkpointer.should_stop(step):
            raise Preempted

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self.checkpointer is None:
            raise UsageError("a checkpoint can be saved only during train()")
        state, metrics = self.state, None
        if state.best_global_step == state.global_step:
            self._progress.best_step, metrics = state.global_step, {self.args.metric_for_best_model: state.best_metric}
        self.checkpointer.save(state.global_step, metrics=metrics)
        self._has_saved, self._saved_step = True, state.global_step

    def _finalize_training(self, *others: Any, **keywords: Any) -> Any:
        assert self.checkpointer is not None
        # `wait` would also raise a failure that a later save has made good.
        engine_of(self.checkpointer).drain()
        if self.args.load_best_model_at_end and self._progress.best_step is not None:
            self.state.best_model_checkpoint = self.checkpointer.url
        if not hasattr(self, "_initial_global_step") and (steps := self.state.global_step - self._first_step):
            # Older transformers divides the loss of this call's steps by the number of all steps since the run began.
            loss = self._total_loss_scalar + self._tr_loss.item()
            self._total_loss_scalar: float = self._total_loss_scalar + loss * self._first_step / steps
        return super()._finalize_training(*others, **keywords)

    def _load_best_model(self) -> None:
        # Otherwise transformers would take the root for one of its own folders, and delete the other folders.
        self.state.best_model_checkpoint = None
        assert self.checkpointer is not None
        best, metric = self._progress.best_step or 0, self.args.metric_for_best_model
        engine = engine_of(self.checkpointer)

        def choose() -> int:
            # Only a save that was the best so far has the metric. An accuracy can be finite even on NaN weights.
            finite = read_run(engine.storage).finite
            steps = [it.step or 0 for it in finite if metric in it.metrics and (it.step or 0) <= best]
            if not steps:
                raise NotFoundError(f"the best model, of step {best}, {_UNUSABLE}, and no earlier best is kept")
            if steps[-1] != best:
                _log.warning("the best model, of step %d, %s; loading that of step %d", best, _UNUSABLE, steps[-1])
            return steps[-1]

        step = engine.decide_on_rank_zero("choosing the best model", choose)
        shared = ("group", "local", "timeout", "storage_options")
        load_options = {name: self._options[name] for name in shared if name in self._options}
        loaded = load(self._root, into={"model": self.model}, step=step, **load_options)
        if step != best:
            self.state.best_global_step, self.state.best_metric = step, loaded.metrics[metric]


class _LoopHooks(transformers.TrainerCallback):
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


def _check_arguments(args: Any) -> None:
    check_release("transformers")
    if missing := [name for name in _OVERRIDDEN if not hasattr(transformers.Trainer, name)]:
        raise UsageError(
            f"transformers {transformers.__version__} is not supported: its Trainer has no {missing[0]}; "
            "install a release that docs/versions.md lists"
        )
    if args is not None and args.output_dir:
        try:
            local_path("output_dir", args.output_dir)
        except UsageError as error:
            raise UsageError(
                f"{error}: transformers writes the model there as to a local folder. Give the URL as checkpoint="
            ) from None
    for name, why in _REFUSED_ARGUMENTS.items():
        if getattr(args, name, None):
            raise UsageError(f"{name} is not supported: {why}")


def _check_set_up(trainer: Any, trial: Any) -> None:
    """Refuse the set-ups that could not be resumed exactly."""
    _check_arguments(trainer.args)
    check_supported(trainer.accelerator)
    if trial is not None:
        raise UsageError("hyperparameter search is not supported: its trials would resume from each other")
    if is_sagemaker_mp_enabled():
        raise UsageError("SageMaker's model parallelism is not supported")
    split = getattr(getattr(trainer.model, "config", None), "distributed_config", None)
    if (getattr(split, "pp_size", None) or 1) > 1 or (getattr(split, "ep_size", None) or 1) > 1:
        raise UsageError("pipeline and expert parallelism are not supported: no resume under them has been tested")
