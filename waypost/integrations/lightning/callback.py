"""The callback, the set-ups that it refuses, and its wrappers around Lightning's loops."""

import inspect
import logging
import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import callbacks
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, ModelParallelStrategy, SingleDeviceStrategy

from waypost.checkpoint.checkpointer import Checkpointer, engine_of
from waypost.checkpoint.options import count
from waypost.checkpoint.reports import RestoreReport, Stats
from waypost.data.replay import RngSnapshot
from waypost.errors import UsageError
from waypost.integrations.arguments import RunArguments
from waypost.integrations.common import Preempted, check_release
from waypost.integrations.lightning.position import LoaderPosition, loader_arguments
from waypost.integrations.lightning.state import (
    FitState,
    fit_arguments,
    has_stopped_early,
)
from waypost.runtime.patching import replaced
from waypost.universal_format.storage import Url

_CKPT_FILE_ADVICE = "Finish that run without WaypostCheckpoint, or give ModelCheckpoint a new dirpath"
_log = logging.getLogger("waypost")


class WaypostCheckpoint(callbacks.Checkpoint):
    """A callback that resumes `fit` from the root at `url`, and saves there in the background.

    It replaces the default `ModelCheckpoint`. After a preemption, `fit` saves and raises `SystemExit(75)`.

    Args:
        url: The run's root.
        every_n_steps: Save every so many optimizer steps; by default, after each epoch. The last step is saved too.
        snapshot_every_n_steps: Also take a snapshot in memory every so many steps.
        resume: None resumes only a run with the same arguments, True any run, and False begins a new one at step 0.
        replay: On a resume, load the epoch's earlier batches again if the loader has workers. False skips by index.
        **options: Those of `waypost.Checkpointer`, except `group` and `local`. `keep_best` names a logged metric.

    Attributes:
        restored: The `RestoreReport` of the last `fit`, in the process that ran it.
        stats: The `Stats` of the last `fit`, likewise.

    Raises:
        UsageError: An argument cannot be right. `fit` raises it for a set-up that cannot be resumed exactly.

    Example:
        L.Trainer(callbacks=[WaypostCheckpoint("runs/a", every_n_steps=500, keep=3)]).fit(model, loader)
    """

    def __init__(
        self,
        url: Url,
        *,
        every_n_steps: int | None = None,
        snapshot_every_n_steps: int | None = None,
        resume: bool | None = None,
        replay: bool = True,
        **options: Any,
    ) -> None:
        check_release("lightning")
        for name, value in (("every_n_steps", every_n_steps), ("snapshot_every_n_steps", snapshot_every_n_steps)):
            if value is not None:
                count(name, value)
        if resume is not None and not isinstance(resume, bool):
            raise UsageError(f"resume must be None, True or False, not {resume!r}")
        try:
            inspect.signature(Checkpointer).bind(url, {}, **options)
        except TypeError as error:
            raise UsageError(f"WaypostCheckpoint {error}") from None
        if "group" in options or "local" in options:
            raise UsageError("WaypostCheckpoint saves on all of the Trainer's ranks, and takes no group= or local=")
        self.url, self._options, self._resume, self._replay = url, options, resume, replay
        self._cadence = _SaveCadence(every_n_steps, snapshot_every_n_steps, options.get("keep_best"))
        self.restored: RestoreReport | None = None
        self.stats: Stats | None = None
        self._patches = ExitStack()
        self._checkpointer: Checkpointer | None = None

    def fence(self) -> None:
        """Wait until pending saves have copied the live tensors. A hook calls it before it writes to them on a GPU."""
        if self._checkpointer is not None:
            self._checkpointer.fence()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        _check_set_up(trainer)
        # Wrap these already, since `estimated_stepping_batches` makes the loader and its iterator before the fit.
        position = self._position = LoaderPosition(trainer, self._replay)
        self._patches.callback(delattr, self, "_position")
        _wrap(self._patches, trainer.fit_loop, "setup_data", position.build_loader)
        _wrap(self._patches, trainer.fit_loop, "_load_combined_loader_states", position.before_first_iterator)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        _wrap(self._patches, trainer.fit_loop, "run", partial(self._run, trainer))
        if self._options.get("signals", True):
            # Lightning's SIGTERM handler ends the loop before the ranks can agree on a step to save.
            self._patches.enter_context(replaced(trainer._signal_connector, "register_signal_handlers", lambda: None))

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._patches.close()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._patches.close()

    def _run(self, trainer: Any, run: Any) -> None:
        if trainer.ckpt_path is not None:
            raise UsageError(
                f"fit was given ckpt_path={trainer.ckpt_path!r}, but WaypostCheckpoint resumes from {self.url} by "
                "itself; to start from that file's weights, use load_from_checkpoint"
            )
        if trainer.fast_dev_run:
            run()
            return
        state = FitState(trainer, self._position)
        arguments = RunArguments(fit_arguments(trainer), trainer.world_size, self._resume, "resume")
        with Checkpointer(self.url, state.values, **self._options) as checkpointer:
            self._checkpointer = checkpointer
            try:
                self.restored = arguments.restore(checkpointer)
                if not self.restored.found:
                    arguments.check_may_start(checkpointer, partial(_ckpt_files, trainer), _CKPT_FILE_ADVICE)
                finished = _FitRunner(trainer, checkpointer, state, arguments, self._cadence, self.restored).run(run)
            finally:
                self._checkpointer = None
        self.stats = checkpointer.stats
        if not finished:
            raise SystemExit(os.EX_TEMPFAIL)


def _ckpt_files(trainer: Any) -> list[str]:
    """The .ckpt files in the folders that this fit's `ModelCheckpoint`s write to."""
    folders = [it.dirpath for it in trainer.callbacks if isinstance(it, callbacks.ModelCheckpoint)]
    systems = {folder: get_filesystem(folder) for folder in folders if folder}
    paths = [path for folder, fs in systems.items() if fs.isdir(folder) for path in fs.ls(folder, detail=False)]
    return [path for path in paths if path.endswith(".ckpt")]


def _check_set_up(trainer: Any) -> None:
    strategy, name = trainer.strategy, type(trainer.strategy).__name__
    known = isinstance(strategy, SingleDeviceStrategy | DDPStrategy | ModelParallelStrategy)
    if not known or isinstance(strategy, DeepSpeedStrategy) or strategy.root_device.type == "xla":
        raise UsageError(f"WaypostCheckpoint does not support {name}; use one device, DDP or ModelParallelStrategy")
    if sum(isinstance(callback, WaypostCheckpoint) for callback in trainer.callbacks) > 1:
        raise UsageError("a Trainer can resume from one root only, and has more than one WaypostCheckpoint")
    for callback in trainer.callbacks:
        if isinstance(callback, callbacks.BaseFinetuning | callbacks.StochasticWeightAveraging):
            raise UsageError(
                f"WaypostCheckpoint cannot resume {type(callback).__name__}, which rebuilds the optimizer's groups "
                "or its scheduler during the run"
            )
        # The finder that a Tuner adds has `_early_exit` set, and ends the fit before it starts.
        if isinstance(callback, callbacks.LearningRateFinder | callbacks.BatchSizeFinder) and not callback._early_exit:
            raise UsageError(
                f"WaypostCheckpoint cannot resume {type(callback).__name__}, which trains and restores by itself; "
                "use Tuner before fit"
            )
    environment = trainer._accelerator_connector.cluster_environment
    if isinstance(environment, SLURMEnvironment) and environment.auto_requeue:
        raise UsageError(
            "Lightning's requeueing resumes from a checkpoint of its own, and so cannot run with WaypostCheckpoint; "
            "pass plugins=SLURMEnvironment(auto_requeue=False), and requeue from the job script on exit status 75"
        )


class _SaveCadence(NamedTuple):
    save_steps: int | None  # None saves after each epoch
    snapshot_steps: int | None
    metric: str | None


def _wrap(patches: ExitStack, owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Until `patches` closes, call `around` in place of a method, with the original as its first argument."""
    if not hasattr(owner, name):
        raise UsageError(
            f"this release of Lightning is not supported: its {type(owner).__name__} has no {name}; "
            "install one that docs/versions.md lists"
        )
    patches.enter_context(replaced(owner, name, partial(around, getattr(owner, name))))


class _FitRunner:
    """Runs one fit with Lightning's loops wrapped, to save between two steps and to resume at exactly that point.

    A step boundary is the point before a batch, or after an epoch, at which no gradient is pending. No callback hook
    runs there: validation, plateau schedulers and the module's own hooks come after the last one. Lightning's restart
    flags guess which of those have run, and skip some, so they stay off.
    """

    def __init__(
        self,
        trainer: Any,
        checkpointer: Checkpointer,
        state: FitState,
        arguments: RunArguments,
        cadence: _SaveCadence,
        restored: RestoreReport,
    ) -> None:
        self._trainer, self._checkpointer, self._state, self._cadence = trainer, checkpointer, state, cadence
        self._loop, self._position = trainer.fit_loop, state.position
        # The restored generators, kept until the loops reach the saved point, because they draw numbers on the way.
        self._restored_rng = RngSnapshot.now() if restored.found else None
        if restored.found:
            state.apply(restored)
        # `global_step` at the last boundary, and at the start of the last batch.
        self._boundary_step = self._batch_step = trainer.global_step
        self._is_saved, self._has_checkpoint = True, restored.found
        self._left_epoch_early = self._stop_is_held = self._has_compared_loader = False
        self._arguments = arguments

    def run(self, run: Callable[[], None]) -> bool:
        """Call Lightning's `run` with the loops wrapped. Returns False if it was preempted."""
        loop, epoch_loop = self._loop, self._loop.epoch_loop
        with ExitStack() as patches:
            _wrap(patches, epoch_loop._results, "update_metrics", self._state.sums.update)
            _wrap(patches, loop, "setup_data", self._make_loader)
            _wrap(patches, loop, "on_advance_start", self._start_epoch)
            _wrap(patches, epoch_loop, "reset", self._reset_counts)
            _wrap(patches, epoch_loop, "on_run_start", self._start_reading)
            _wrap(patches, epoch_loop, "advance", self._run_batch)
            _wrap(patches, epoch_loop.batch_progress, "increment_processed", self._end_optimizing)
            _wrap(patches, epoch_loop, "on_advance_end", self._end_batch)
            _wrap(patches, epoch_loop.val_loop, "run", self._validate)
            _wrap(patches, loop, "on_advance_end", self._end_epoch)
            _wrap(patches, loop, "on_run_end", self._end_run)
            try:
                run()
            except Preempted:
                return False
        if self._restored_rng is not None:
            if self._trainer.is_global_zero:
                _log.warning("the run in %s has finished; resume=False begins another", self._checkpointer.url)
            # No step was left, but the hooks after the last save must still run, such as an EMA's swap of weights.
            loop.on_run_start()
            self._restored_rng.restore()
            if self._position.mid_epoch:
                loop.on_advance_end()
            loop.on_run_end()
        return True

    @property
    def _resumes_mid_epoch(self) -> bool:
        return self._restored_rng is not None and self._position.mid_epoch

    def _make_loader(self, make: Callable[[], None]) -> None:
        make()
        if not self._has_compared_loader:
            self._has_compared_loader = True
            self._arguments.add(self._checkpointer, loader_arguments(self._trainer))

    def _start_epoch(self, start: Callable[[], None]) -> None:
        self._position.check()
        if self._resumes_mid_epoch:
            for callback in self._trainer.callbacks:
                if isinstance(callback, callbacks.GradientAccumulationScheduler):
                    callback.on_train_epoch_start(self._trainer, self._trainer.lightning_module)
            return
        if self._restored_rng is not None:
            self._resume()
        start()

    def _reset_counts(self, reset: Callable[[], None]) -> None:
        if not self._resumes_mid_epoch:
            reset()

    def _start_reading(self, start: Callable[[Any], None], fetcher: Any) -> None:
        if self._resumes_mid_epoch:
            start(fetcher)
            self._resume()
        else:
            self._position.start_epoch(partial(start, fetcher))

    def _resume(self) -> None:
        assert self._restored_rng is not None
        self._position.resume()
        self._restored_rng.restore()
        self._restored_rng = None

    def _run_batch(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        # Gradients are not saved, so only a batch that has stepped is followed by a boundary.
        if self._has_stepped and self._loop.epoch_loop.batch_progress.current.ready:
            self._pass_boundary(ends_epoch=False)
        self._batch_step, self._is_saved = self._trainer.global_step, False
        advance(fetcher)
        if self._has_stepped:
            self._arguments.claim_if_fresh(self._checkpointer)

    def _end_optimizing(self, count: Callable[[], None]) -> None:
        """Wait for a save's copy: under fp16 a batch with no loss updates an EMA, though no optimizer has waited."""
        if self._has_stepped:
            self._wait_for_copy()
        count()

    def _validate(self, validate: Callable[[], Any]) -> Any:
        """Wait for a save's copy first: an EMA swaps its weights in to validate, and no step may have waited yet."""
        self._wait_for_copy()
        return validate()

    def _wait_for_copy(self) -> None:
        """Wait for a save's copy as an optimizer's step does. `Checkpointer.fence` would wait for the hashes too."""
        engine_of(self._checkpointer).fence(for_step=True)

    def _end_batch(self, end: Callable[[Any], None], fetcher: Any) -> None:
        self._hold_stop()
        # `end` may validate, and a callback may ask to stop then too.
        end(fetcher)
        self._hold_stop()

    def _hold_stop(self) -> None:
        """Delay a stop, such as that of `max_time`, until the gradients are applied, since they are not saved."""
        trainer = self._trainer
        self._stop_is_held |= trainer.should_stop
        # A run that EarlyStopping ends is never continued, and keeps the weights that it judged.
        waits = self._loop.epoch_loop._should_accumulate() and not has_stopped_early(trainer)
        trainer.should_stop, self._stop_is_held = self._stop_is_held and not waits, self._stop_is_held and waits

    def _end_epoch(self, end: Callable[[], None]) -> None:
        epoch_loop = self._loop.epoch_loop
        self._trainer.should_stop |= self._stop_is_held
        # Lightning counts an epoch that max_steps or should_stop ends as done, but a later run must read the rest.
        self._left_epoch_early = epoch_loop.done and not epoch_loop._num_ready_batches_reached()
        if self._left_epoch_early:
            self._save()
            self._checkpointer.fence()
        end()
        if not self._left_epoch_early:
            self._position.end_epoch()
            self._state.sums.pending = {}
            self._pass_boundary(ends_epoch=True)

    def _end_run(self, end: Callable[[], None]) -> None:
        if not (self._is_saved or self._left_epoch_early):
            self._save()
        # No step follows that would wait for the copy, and a hook may now write to the weights, as an EMA's does.
        self._checkpointer.fence()
        end()

    @property
    def _has_stepped(self) -> bool:
        return bool(self._trainer.global_step != self._batch_step)

    def _pass_boundary(self, *, ends_epoch: bool) -> None:
        before, step = self._boundary_step, self._trainer.global_step
        self._boundary_step = step

        def is_due(every: int | None) -> bool:
            # With several optimizers, the step can jump over a multiple.
            return every is not None and step // every > before // every

        # A restart is refused if there is a .ckpt file and the root is empty, so save once this run has written one.
        is_first = not self._has_checkpoint and any(
            isinstance(callback, callbacks.ModelCheckpoint) and callback._last_checkpoint_saved
            for callback in self._trainer.callbacks
        )
        if is_first or is_due(self._cadence.save_steps) or (ends_epoch and self._cadence.save_steps is None):
            self._save()
        elif is_due(self._cadence.snapshot_steps):
            self._checkpointer.snapshot(step, metrics=self._state.metrics(self._cadence.metric))
        if self._checkpointer.should_stop(step):
            raise Preempted

    def _save(self) -> None:
        self._checkpointer.save(self._trainer.global_step, metrics=self._state.metrics(self._cadence.metric))
        self._is_saved = self._has_checkpoint = True
