"""The callback, its options, and the set-ups that it refuses."""

import inspect
import os
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import callbacks
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, ModelParallelStrategy, SingleDeviceStrategy

from waypost.checkpoint.checkpointer import Checkpointer
from waypost.checkpoint.options import count
from waypost.checkpoint.reports import RestoreReport, Stats
from waypost.errors import UsageError
from waypost.integrations.arguments import RunArguments
from waypost.integrations.common import check_release
from waypost.integrations.lightning.fit import FitRunner, SaveCadence, wrap
from waypost.integrations.lightning.position import LoaderPosition
from waypost.integrations.lightning.state import FitState, fit_arguments
from waypost.runtime.patching import replaced
from waypost.universal_format.storage import Url

_CKPT_FILE_ADVICE = "Finish that run without WaypostCheckpoint, or give ModelCheckpoint a new dirpath"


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
        self._cadence = SaveCadence(every_n_steps, snapshot_every_n_steps, options.get("keep_best"))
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
        wrap(self._patches, trainer.fit_loop, "setup_data", position.build_loader)
        wrap(self._patches, trainer.fit_loop, "_load_combined_loader_states", position.before_first_iterator)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        wrap(self._patches, trainer.fit_loop, "run", partial(self._run, trainer))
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
                finished = FitRunner(trainer, checkpointer, state, arguments, self._cadence, self.restored).run(run)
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
