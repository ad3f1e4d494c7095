"""The callback, its options, and the set-ups that it refuses."""

import inspect
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch.callbacks import (
    BaseFinetuning,
    BatchSizeFinder,
    Checkpoint,
    LearningRateFinder,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, ModelParallelStrategy, SingleDeviceStrategy

from waypost.checkpoint.checkpointer import Checkpointer
from waypost.checkpoint.options import count
from waypost.checkpoint.reports import RestoreReport, Stats
from waypost.errors import UsageError
from waypost.integrations.arguments import Arguments
from waypost.integrations.lightning.arguments import fit_arguments
from waypost.integrations.lightning.fitting import Cadence, Fit, wrapped
from waypost.integrations.lightning.position import Position
from waypost.integrations.lightning.state import RunState
from waypost.integrations.releases import check_release
from waypost.universal_format.storage import Url

# As examples/slurm_requeue.sh expects of a run that should be started again.
_PREEMPTED = 75
_FROM_CKPT = "Finish that run without WaypostCheckpoint, or give ModelCheckpoint a new dirpath"


class WaypostCheckpoint(Checkpoint):
    """Resumes `fit` from the root at `url`, and saves there every `every_n_steps`, or else after each epoch.

    The last step is always saved. By default a checkpoint of a run with other arguments is refused. With `resume=True`
    the root must have a checkpoint, and the arguments may differ; False begins a new run at step 0.
    `options` are Checkpointer's.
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
        self._cadence = Cadence(every_n_steps, snapshot_every_n_steps, options.get("keep_best"))
        # Of the last `fit`, in the process that ran it.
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
        # Not later: `estimated_stepping_batches` makes the loader and its iterator before the fit starts.
        loop, position = trainer.fit_loop, Position(trainer, self._replay)
        for owner, name, around in (
            (loop, "setup_data", position.build),
            (loop, "_load_combined_loader_states", position.made),
        ):
            self._patches.enter_context(wrapped(owner, name, around))
        self._position = position
        self._patches.callback(delattr, self, "_position")

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._patches.enter_context(wrapped(trainer.fit_loop, "run", partial(self._run, trainer)))
        if self._options.get("signals", True):
            # Lightning's SIGTERM handler ends the loop before the ranks can agree on a step to save.
            self._patches.enter_context(patch.object(trainer._signal_connector, "register_signal_handlers", _nothing))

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
        state = RunState(trainer, self._position)
        arguments = Arguments(fit_arguments(trainer), trainer.world_size, self._resume, "resume")
        with (
            Checkpointer(self.url, state.values, **self._options) as checkpointer,
            patch.object(self, "_checkpointer", checkpointer),
        ):
            self.restored = arguments.restore(checkpointer)
            if not self.restored.found:
                arguments.check_may_start(checkpointer, partial(_ckpt_files, trainer), _FROM_CKPT)
            finished = Fit(trainer, checkpointer, state, arguments, self._cadence, self.restored).run(run)
        self.stats = checkpointer.stats
        if not finished:
            raise SystemExit(_PREEMPTED)


def _nothing() -> None:
    pass


def _ckpt_files(trainer: Any) -> list[str]:
    """Where this fit's `ModelCheckpoint`s write. The restore has already looked in the root."""
    folders = [callback.dirpath for callback in trainer.callbacks if isinstance(callback, ModelCheckpoint)]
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
        if isinstance(callback, BaseFinetuning | StochasticWeightAveraging):
            raise UsageError(
                f"WaypostCheckpoint cannot resume {type(callback).__name__}, which rebuilds the optimizer's groups "
                "or its scheduler during the run"
            )
        # A Tuner's ends the fit before it starts.
        if isinstance(callback, LearningRateFinder | BatchSizeFinder) and not callback._early_exit:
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
