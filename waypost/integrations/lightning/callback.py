"""The callback: where a fit resumes from, and how it ends."""

import importlib
import inspect
import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any

from waypost.checkpoint.checkpointer import Checkpointer, engine_of
from waypost.checkpoint.options import count
from waypost.checkpoint.reports import RestoreReport, Stats
from waypost.data.replay import RngSnapshot
from waypost.errors import DivergenceError, UsageError
from waypost.integrations.arguments import RunArguments, split_options
from waypost.integrations.common import LOWER_RATE_ADVICE, check_release
from waypost.integrations.global_batch import GLOBAL_BATCH
from waypost.integrations.lightning.ckpt_files import ckpt_paths, newest_ckpt
from waypost.integrations.lightning.packages import has_strategy, package_of, packages_in_use, wrap
from waypost.integrations.lightning.paths import LAST, Root, chosen_path, load_weights
from waypost.integrations.lightning.position import LoaderPosition
from waypost.integrations.lightning.runner import FitRunner, SaveCadence
from waypost.integrations.lightning.state import FitState, fit_arguments, is_finished
from waypost.integrations.lightning.stock_fit import StockFit
from waypost.integrations.lightning.strategies import GradientScale, check_set_up, requeue, requeue_signal
from waypost.recovery.guard import Guard, checked_guard
from waypost.reshard.formats.lightning import EPOCH_BATCHES
from waypost.runtime.patching import replaced
from waypost.runtime.signals import DEFAULT_SIGNALS
from waypost.universal_format.run_listing import read_run
from waypost.universal_format.storage import Url, redirect

_CKPT_FILE_ADVICE = "To go on from it, name it as ckpt_path="


def _checkpoint_classes() -> tuple[Any, ...]:
    return tuple(importlib.import_module(f"{package}.callbacks").Checkpoint for package in packages_in_use())


class WaypostCheckpoint(_checkpoint_classes()[0]):  # type: ignore[misc]
    """A callback that resumes `fit` from the root at `url`, and saves there in the background.

    It replaces the default `ModelCheckpoint`. After a preemption, `fit` saves and raises `SystemExit(75)`.
    The `ckpt_path=` of `fit`, `validate`, `test` and `predict` then also takes a step or a folder of waypost's.
    It works with the Trainer of `lightning` and with that of `pytorch_lightning`.

    Args:
        url: The run's root.
        every_n_steps: Save every so many optimizer steps; by default, after each epoch. The last step is saved too.
        snapshot_every_n_steps: Also take a snapshot in memory every so many steps.
        resume: None resumes only a run with the same arguments, True any run, and False begins a new one at step 0.
        replay: On a resume, load the epoch's earlier batches again if the loader has workers. False skips by index.
        guard: Skip bad steps and roll back from divergence. A `waypost.Guard` gives options, and False turns it off.
        **options: Those of `waypost.Checkpointer`, except `group` and `local`; and `skip`, `strict` and `cast` of its
            `restore`. `keep_best` names a logged metric.

    Attributes:
        restored: The `RestoreReport` of the last `fit`, in the process that ran it.
        stats: The `Stats` of the last `fit`, likewise.

    Raises:
        UsageError: An argument cannot be right. `fit` raises it for a set-up that cannot be resumed exactly.
        DivergenceError: From `fit`, if rolling back has not helped. The last good state is saved.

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
        guard: Guard | bool = True,
        **options: Any,
    ) -> None:
        _check_release(packages_in_use()[0])
        _join_packages()
        for name, value in (("every_n_steps", every_n_steps), ("snapshot_every_n_steps", snapshot_every_n_steps)):
            if value is not None:
                count(name, value)
        if resume is not None and not isinstance(resume, bool):
            raise UsageError(f"resume must be None, True or False, not {resume!r}; fit's ckpt_path= names a checkpoint")
        options, self._restore_options = split_options(options)
        try:
            inspect.signature(Checkpointer).bind(url, {}, **options)
        except TypeError as error:
            raise UsageError(f"WaypostCheckpoint {error}") from None
        if "group" in options or "local" in options:
            raise UsageError("WaypostCheckpoint saves on all of the Trainer's ranks, and takes no group= or local=")
        if any(pattern.partition("/")[0] == "trainer" for pattern in self._restore_options.get("skip", ())):
            raise UsageError("a fit cannot resume without its loops and position, so skip= cannot name `trainer`")
        self.url, self._options, self._resume, self._replay = url, options, resume, replay
        self._guard = checked_guard(guard)
        self._cadence = SaveCadence(every_n_steps, snapshot_every_n_steps, options.get("keep_best"))
        self.restored: RestoreReport | None = None
        self.stats: Stats | None = None
        self._patches = ExitStack()
        self._checkpointer: Checkpointer | None = None
        self._ckpt_path: Any = None
        self._gradient_scale: GradientScale | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        _join_packages()  # in a process that ddp_spawn has started
        self.__dict__.update(state)

    @property
    def best_model_path(self) -> str:
        """The folder of the best checkpoint by `keep_best`, or without that of the newest; "" if there is none."""
        return Root(self.url, self._options).folder(best=True) or ""

    @best_model_path.setter
    def best_model_path(self, path: str) -> None:
        """Under ddp_spawn Lightning assigns the workers' path, which is the one that the root gives."""

    def fence(self) -> None:
        """Wait until pending saves have copied the live tensors. A hook calls it before it writes to them on a GPU."""
        if self._checkpointer is not None:
            self._checkpointer.fence()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        _check_release(package_of(trainer))
        connector, loading = trainer._checkpoint_connector, "_restore_modules_and_callbacks"
        if stage != "fit" or trainer.fast_dev_run:
            wrap(self._patches, connector, loading, partial(load_weights, trainer, Root(self.url, self._options)))
            return
        check_set_up(trainer)
        if self._guard is not None and self._guard.skip_spikes and has_strategy(trainer, "DeepSpeedStrategy"):
            raise UsageError("skip_spikes cannot work under DeepSpeed, which measures the gradients as it applies them")
        if sum(isinstance(callback, WaypostCheckpoint) for callback in trainer.callbacks) > 1:
            raise UsageError("a Trainer can resume from one root only, and has more than one WaypostCheckpoint")
        wrap(self._patches, connector, loading, self._put_off_loading)
        # Wrap these already, since `estimated_stepping_batches` makes the loader and its iterator before the fit.
        position = self._position = LoaderPosition(trainer, self._replay)
        self._patches.callback(delattr, self, "_position")
        position.size.read_global_batch(self.url, self._options, resumes=self._resume is not False)
        wrap(self._patches, trainer.fit_loop, "setup_data", position.build_loader)
        wrap(self._patches, trainer.fit_loop, "_load_combined_loader_states", position.before_first_iterator)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.fast_dev_run:
            return
        wrap(self._patches, trainer.fit_loop, "run", partial(self._run, trainer))
        if self._options.get("signals", True):
            # Lightning's SIGTERM handler ends the loop before the ranks can agree on a step to save.
            self._patches.enter_context(replaced(trainer._signal_connector, "register_signal_handlers", lambda: None))

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        # A fit may go on from a file that Lightning itself writes of this one.
        if self._gradient_scale is not None:
            checkpoint |= self._gradient_scale.state() | {EPOCH_BATCHES: trainer.fit_loop.max_batches}

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._patches.close()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._patches.close()

    def _put_off_loading(self, load: Callable[..., None], path: Any = None, *_: Any, **__: Any) -> None:
        """Only the open Checkpointer can tell whether the run in the root has already gone on from `path`."""
        self._ckpt_path = path
        load(None)

    def _run(self, trainer: Any, run: Any) -> None:
        state, options, requeues_on = FitState(trainer, self._position), dict(self._options), requeue_signal(trainer)
        if requeues_on is not None and (signals := options.get("signals", DEFAULT_SIGNALS)):
            options["signals"] = {*signals, requeues_on}
        resume = self._resume if self._ckpt_path is None else True if self._ckpt_path == LAST else self._ckpt_path
        arguments = RunArguments(fit_arguments(trainer), trainer.world_size, resume, "ckpt_path", fresh_option="resume")
        arguments.notes[GLOBAL_BATCH], arguments.is_finished = self._position.size.note, partial(is_finished, trainer)
        self._position.size.note_schedules()
        self._gradient_scale = state.gradient_scale
        with Checkpointer(self.url, state.values, **options) as checkpointer:
            self._checkpointer, engine = checkpointer, engine_of(checkpointer)
            stock = StockFit(trainer, engine, state, self._restore_options)
            try:
                self.restored = arguments.restore(checkpointer, stock.load, **self._restore_options)
                rng = RngSnapshot.now() if self.restored.found and not stock.is_loaded else None
                if rng is not None:
                    state.apply(self.restored, engine)
                elif not self.restored.found and resume is not False:
                    self.restored = self._start(trainer, checkpointer, arguments, stock) or self.restored
                source = stock if stock.is_loaded else None
                runner = FitRunner(trainer, checkpointer, state, arguments, self._cadence, rng, source, self._guard)
                finished = runner.run(run)
            except DivergenceError as error:
                error.add_note(LOWER_RATE_ADVICE)
                raise
            finally:
                self._checkpointer = None
                stock.excuses.close()
        self.stats = checkpointer.stats
        if finished:
            return
        if requeues_on is not None and checkpointer.preemption and checkpointer.preemption.cause == requeues_on.name:
            requeue(trainer)
        raise SystemExit(os.EX_TEMPFAIL)

    def _start(
        self, trainer: Any, checkpointer: Checkpointer, arguments: RunArguments, stock: StockFit
    ) -> RestoreReport | None:
        """The root is empty: go on from Lightning's own newest checkpoint, if there is one. Collective."""
        engine, connector = engine_of(checkpointer), trainer._checkpoint_connector

        def find() -> str | None:
            # A drill starts each run on an empty root, beside the files of the run before. So does resume=False.
            if redirect.active or read_run(engine.storage).history.fresh_start_was_requested:
                return None
            # Without being asked, Lightning would take the file of a requeued job or of an OnExceptionCheckpoint.
            own = type(connector)._parse_ckpt_path.__wrapped__(connector, trainer.state.fn, None, True, True)
            return str(own) if own else newest_ckpt(trainer)

        if (path := engine.decide_on_rank_zero("looking for Lightning's own checkpoints", find)) is not None:
            report = stock.load(path, compares=self._resume is None and self._ckpt_path is None)
            engine.note_loaded()
            return report
        if self._ckpt_path != LAST:
            arguments.check_may_start(checkpointer, partial(ckpt_paths, trainer), _CKPT_FILE_ADVICE)
        return None


def _check_release(package: str) -> None:
    check_release(package.partition(".")[0], "lightning")


def _join_packages() -> None:
    """Each package knows a checkpoint callback by a class of its own, and the program may import either one late."""
    if added := tuple(base for base in _checkpoint_classes() if not issubclass(WaypostCheckpoint, base)):
        WaypostCheckpoint.__bases__ += added
    for package in packages_in_use():
        _take_over_path_names(importlib.import_module(f"{package}.trainer.connectors.checkpoint_connector"))


def _take_over_path_names(module: Any) -> None:
    """Lightning turns "best" and "last" into a path before it calls any hook, so its class has to be patched."""
    parse = module._CheckpointConnector._parse_ckpt_path
    if hasattr(parse, "__wrapped__"):
        return

    @wraps(parse)
    def parse_path(connector: Any, state_fn: Any, ckpt_path: Any, model_provided: bool, model_connected: bool) -> Any:
        trainer = connector.trainer
        ours = next((it for it in trainer.callbacks if isinstance(it, WaypostCheckpoint)), None)
        if ours is None:
            return parse(connector, state_fn, ckpt_path, model_provided, model_connected)
        asked = "best" if ckpt_path is None and model_connected and not model_provided else ckpt_path
        root = Root(ours.url, ours._options)
        return chosen_path(trainer, ours, root, asked, lambda path: parse(connector, state_fn, path, True, True))

    module._CheckpointConnector._parse_ckpt_path = parse_path
