"""A `Checkpointer` for everything that an `Accelerator` has prepared, and a loader that keeps its position.

They stand in for `save_state` and `load_state`. The transformers adapter uses the functions here too.
"""

import logging
import os
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from pathlib import Path
from typing import Any, get_args

from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler
from torch import nn

from waypost.checkpoint import checkpointer
from waypost.checkpoint.checkpointer import engine_of
from waypost.checkpoint.engine import checked_skip
from waypost.checkpoint.markers import PerRank, RankIndependent, SavedOnly
from waypost.checkpoint.reports import RestoreReport, SaveHandle
from waypost.checkpoint.state.containers import holds
from waypost.checkpoint.state.walk import checked_state
from waypost.checkpoint.torch_compat import deepspeed
from waypost.data.loader import DataLoader, is_stream
from waypost.data.remainder import Resize
from waypost.data.replay import has_live_workers, set_live_workers
from waypost.errors import NotFoundError, UsageError, some_of
from waypost.integrations import accelerate_hooks as hooks
from waypost.integrations.common import check_release
from waypost.integrations.prepared_loaders import DeviceLoader
from waypost.integrations.prepared_position import base_loader_of, check_world
from waypost.integrations.prepared_schedules import PreparedSchedules
from waypost.integrations.pretrained import pretrained_state
from waypost.integrations.resumable_loader import ResumableLoader
from waypost.integrations.schedules import SizedBy
from waypost.integrations.stock.accelerate_state import AccelerateState, find_named, find_states
from waypost.integrations.stock.choice import FOLDERS, FolderHistory, Found
from waypost.runtime.patching import replaced
from waypost.universal_format.storage import Url, local_path, redirect

__all__ = ["Checkpointer", "ResumableLoader"]

_log = logging.getLogger("waypost")
_TO_BEGIN_ANEW = "To begin at step 0, call claim(fresh=True) and then restore()"


class Checkpointer(checkpointer.Checkpointer):
    """A `waypost.Checkpointer` for everything that `accelerator` has prepared or registered.

    Args:
        url: The run's root.
        accelerator: The `Accelerator`, after `prepare`.
        loader: The prepared training loader, a `waypost.DataLoader`, or None. Train from `self.loader`.
        state: A dict of other things to save.
        replay: As for `ResumableLoader`.
        processor: A tokenizer or processor to keep with the model, for `waypost convert`.
        **options: Those of `waypost.Checkpointer`.

    Raises:
        UsageError: The set-up cannot be resumed exactly, as under Megatron-LM.

    Example:
        with Checkpointer("runs/a", accelerator, loader, keep=3) as ckpt:
            for step, batch in enumerate(ckpt.loader, ckpt.restore().step + 1):
                train_step(batch)
                ckpt.save(step)
    """

    def __init__(
        self,
        url: Url,
        accelerator: Any,
        loader: Any,
        *,
        state: MutableMapping[Any, Any] | None = None,
        replay: bool = True,
        processor: Any = None,
        **options: Any,
    ) -> None:
        if not isinstance(accelerator, Accelerator):
            raise UsageError(f"the second argument must be the Accelerator, not a {type(accelerator).__name__}")
        check_supported(accelerator)
        self._accelerator, self._prepared, self._prepared_loader = accelerator, prepared_state(accelerator), loader
        if "model" not in self._prepared:
            raise UsageError("the Accelerator has no model; make the Checkpointer after accelerator.prepare")
        given = {} if state is None else checked_state(state)
        self._extras = _AcceleratorExtras(accelerator, loader, PreparedSchedules(accelerator, given.values()))
        ours = self._prepared | {"accelerator": RankIndependent(self._extras)}
        ours |= pretrained_state(self._prepared, processor)
        self._loader: ResumableLoader | None = None
        if isinstance(loader, DataLoader):
            ours["data"] = loader
        elif loader is not None:
            self._loader = ResumableLoader(loader, accumulation=accelerator.gradient_accumulation_steps, replay=replay)
            ours["data"] = RankIndependent(self._loader)
        if taken := [key for key in given if key in ours]:
            raise UsageError(f"state has {some_of(taken)}, which the Accelerator's own objects are saved as; rename it")
        # What no folder from `save_state` has.
        self._own_keys = [*map(str, given), *(["data"] if isinstance(loader, DataLoader) else [])]
        self._extras.folders.prefers_root = bool(self._own_keys)
        self._iteration = getattr(loader, "iteration", 0)
        self._has_warned = False
        # Not a copy, so that the program's plain values are read at each save and assigned back.
        super().__init__(url, ChainMap(given, ours), **options)
        if engine_of(self).rank == 0:
            # Whether or not the run goes on from one of them, no later start may take them for newer than it.
            self._extras.folders.note(self._find_beside())

    @property
    def loader(self) -> ResumableLoader | DeviceLoader:
        """The training loader with a position. Raises `UsageError` if none was given."""
        if isinstance(own := self._prepared_loader, DataLoader):
            return DeviceLoader(own, self._accelerator.device if self._accelerator.device_placement else None)
        if self._loader is None:
            raise UsageError("this Checkpointer was made with no loader")
        return self._loader

    def restore(self, **options: Any) -> RestoreReport:
        """Call the load hooks, and restore the prepared objects and the loader's position.

        If `project_dir` has a folder from `save_state` that is newer than the root, the run goes on from that one.

        Args:
            **options: Those of `waypost.Checkpointer.restore`. `skip=["data"]` leaves the position out.

        Returns:
            What was restored.

        Raises:
            NotFoundError: The root is empty and none of those folders is whole, or the newest does not tell its step
                or position, which `load_state` then takes.
        """
        self._check_all_saved()
        # A drill starts each run on an empty root, beside whatever was there before.
        if options.get("step") is None and not (engine_of(self).has_written or redirect.active):
            folders = self._extras.folders.look(self, self._find_beside)
            stock = self._stock(options.get("skip", ()), options.get("strict", True))
            if found := self._extras.folders.newer(self, folders, partial(stock.check, folders), _TO_BEGIN_ANEW):
                return self._go_on_from(stock, found)
        return self._restore_root(**options)

    def load_state(
        self,
        folder: str | os.PathLike[str],
        *,
        step: int | None = None,
        position: tuple[int, int] | None = None,
        schedule_sized_by: SizedBy | None = None,
        skip: str | Sequence[str] = (),
        strict: bool = True,
    ) -> RestoreReport:
        """In place of `restore`, go on from what `accelerator.save_state` wrote. The folder is only read.

        Once the root has a checkpoint that goes on from that folder, the same call restores the root instead.

        Args:
            folder: The folder, or one that holds several, of which the newest whole one is taken.
            step: The step that it was saved at. By default, its name's or its optimizer's.
            position: The epoch, from 0, and how many samples all ranks together had read in it. By default it follows
                from the step, given the number of ranks, batch size and accumulation of the saved run.
            schedule_sized_by: What the script works its schedule's length out from: "nothing", "processes" or
                "epochs". It is used only where the restored rate does not show that.
            skip: Names or patterns not to take from the folder, such as "data" or the keys of `state`.
            strict: False reports missing and unexpected names instead of raising.

        Returns:
            What was restored.

        Raises:
            NotFoundError: There is no whole folder, or it does not tell its step or position.
            MismatchError: The folder does not fit.
            UnsupportedError: A file holds an object that cannot be loaded without running code.
            UsageError: `step` or `position` is not made of whole numbers, or `schedule_sized_by` is unknown.
        """
        self._check_all_saved()
        is_pair = position is None or (isinstance(position, tuple | list) and len(position) == 2)
        if not is_pair or any(type(it) is not int or it < 0 for it in (step or 0, *(position or ()))):
            raise UsageError(f"step and position=(epoch, samples) take whole numbers, not {step!r} and {position!r}")
        if schedule_sized_by not in (None, *get_args(SizedBy)):
            raise UsageError(f"schedule_sized_by is one of {get_args(SizedBy)}, not {schedule_sized_by!r}")
        history, stock = self._extras.folders, self._stock(skip, strict)
        path = Path(local_path("folder", folder))
        folders = history.look(self, partial(find_named, path))
        if not folders and not history.has_gone_on(self, path):
            raise NotFoundError(f"there is no folder {path}")
        found = history.asked_for(self, folders, partial(stock.check, folders), _TO_BEGIN_ANEW) if folders else None
        if found is None:
            return self._restore_root()
        report = self._go_on_from(stock, found, step, position, sized_by=schedule_sized_by)
        # Otherwise a crash before the first save would resume whatever run the root had.
        self.claim(fresh=True)
        return report

    def _restore_root(self, **options: Any) -> RestoreReport:
        is_hooked = hooks.has_load_hooks(self._accelerator)
        engine_of(self).before_read = partial(hooks.give_back_files, self._accelerator) if is_hooked else None
        report = super().restore(**options)
        if report.found and self._loader is not None:
            check_world(self._loader, report.world_size)
        return self._after_loading(report)

    def _after_loading(self, report: RestoreReport, sized_by: SizedBy | None = None) -> RestoreReport:
        if report.found:
            resize = self._loader.resize if self._loader is not None else None
            self._extras.adapt_schedules(resize, report.world_size, sized_by)
        self._iteration = getattr(self._prepared_loader, "iteration", 0)
        return report

    def _find_beside(self) -> list[Found]:
        """The folders from `save_state` where scripts put them."""
        places = [Path(it) for it in (self._accelerator.project_dir, self.url) if it and "://" not in str(it)]
        return find_states([*places, *(it / "checkpoints" for it in places)])

    def _stock(self, skip: str | Sequence[str], strict: bool) -> AccelerateState:
        return AccelerateState(self._accelerator, self._prepared, self._loader, checked_skip(skip), strict)

    def _go_on_from(
        self, stock: AccelerateState, found: Found, *told: Any, sized_by: SizedBy | None = None
    ) -> RestoreReport:
        report = self._after_loading(stock.load(self, found, self._own_keys, *told), sized_by)
        self._extras.folders.went_on_from(found)
        return report

    def save(
        self, step: int | None = None, *, metrics: Mapping[str, Any] | None = None, pin: bool = False
    ) -> SaveHandle:
        self._check_resumable(step)
        with self._calling_hooks():
            return super().save(step, metrics=metrics, pin=pin)

    def snapshot(
        self, step: int | None = None, *, metrics: Mapping[str, Any] | None = None, block: bool = False
    ) -> SaveHandle:
        self._check_resumable(step)
        with self._calling_hooks():
            return super().snapshot(step, metrics=metrics, block=block)

    def should_stop(self, step: int | None = None) -> bool:
        # While gradients are being accumulated, the call is not a step boundary.
        if is_boundary := step is not None and self._accelerator.sync_gradients:
            self._check_resumable(step)
        with self._calling_hooks():
            stops = super().should_stop(step if is_boundary else None)
        if self._loader is not None:
            self._loader.is_preempted = stops
        return stops

    def _calling_hooks(self) -> AbstractContextManager[Any]:
        """Have a save in this block call the save hooks. The state is also read at other times, as by a restore."""

        @cache
        def files() -> dict[str, Any]:
            # A hook may write to the weights, as to swap their average in.
            self.fence()
            return hooks.run_save_hooks(self._accelerator)

        return replaced(self._extras, "files", files if hooks.has_save_hooks(self._accelerator) else None)

    def _check_all_saved(self) -> None:
        now = prepared_state(self._accelerator)
        if changed := sorted(key for key in {*now, *self._prepared} if now.get(key) is not self._prepared.get(key)):
            raise UsageError(f"{some_of(changed)}: prepared, registered or freed after the Checkpointer was made")
        for key, found in now.items():
            # A scheduler leaves "initial_lr" in its optimizer's groups.
            scheduled = key.startswith("optimizer") and any("initial_lr" in group for group in found.param_groups)
            if scheduled and not holds(self.state, _is_scheduler):
                raise UsageError(f"{key} has a scheduler that would not be saved; prepare it, or put it in state=")

    def _check_resumable(self, step: int | None) -> None:
        if not self._accelerator.sync_gradients:
            raise UsageError("gradients are partly accumulated, and are not saved; save if accelerator.sync_gradients")
        self._check_all_saved()
        if self._loader is not None and not self._loader.was_iterated and step != 0:
            active = self._accelerator.gradient_state.active_dataloader is self._prepared_loader
            if active or getattr(self._prepared_loader, "iteration", 0) != self._iteration:
                raise UsageError("the loop goes through the loader itself, which has no position; use ckpt.loader")
        # Only a warning, since an evaluation loop that was left by `break` looks the same.
        running = self._accelerator.gradient_state.dataloader_references
        if not self._has_warned and any(other is not None and other is not self._prepared_loader for other in running):
            self._has_warned = True
            _log.warning("another prepared loader is amid a pass, and its position is not saved")


class _AcceleratorExtras:
    """Saves the batch count that `accumulate` goes by, the schedules' sizes, and the hooks' files.

    It also saves which other loaders have workers running, and what the run knows of folders from `save_state`.
    """

    def __init__(self, accelerator: Any, loader: Any, schedules: PreparedSchedules) -> None:
        self._accelerator, self._schedules = accelerator, schedules
        # The position of waypost's own loader does not record how many steps an epoch takes.
        has_length = isinstance(loader, DataLoader) and not is_stream(loader)
        self._steps = len(loader) / accelerator.gradient_accumulation_steps if has_length else None
        self._saved: dict[str, Any] = {}
        self._others = [base_loader_of(other) for other in accelerator._dataloaders if other is not loader]
        self.folders, self._stock_saves = FolderHistory("accelerator"), accelerator.save_iteration
        self.files: Callable[[], dict[str, Any]] | None = None

    def state_dict(self) -> dict[str, Any]:
        self.folders.prefers_root |= self._accelerator.save_iteration != self._stock_saves
        return {
            FOLDERS: self.folders.state_dict(),
            "step": self._accelerator.step,
            "warm": tuple(map(has_live_workers, self._others)),
            "schedules": self._schedules.state(),
            "steps": self._steps,
            # `give_back_files` reads these two, since each rank needs the files of all.
            hooks.FILES[-1]: SavedOnly(self.files() if self.files else {}),
            hooks.HOOKS_RAN[-1]: SavedOnly(self.files is not None),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved = state
        self.folders.load_state_dict(state.get(FOLDERS))
        for other, warm in zip(self._others, state["warm"], strict=False):
            set_live_workers(other, warm)
        # Saves happen only after whole steps, so round to one even if the accumulation has changed.
        self._accelerator.step = state["step"] - state["step"] % self._accelerator.gradient_accumulation_steps

    def adapt_schedules(self, resize: Resize | None, saved_ranks: int | None, sized_by: SizedBy | None) -> None:
        """Once the schedulers are restored, make them give the right rates at today's size."""
        saved, self._saved = self._saved, {}
        if self._steps and (steps := saved.get("steps")):
            resize = Resize(self._steps / steps, steps, self._steps)
        self._schedules.adapt(saved.get("schedules"), resize, saved_ranks or self._accelerator.num_processes, sized_by)


def _is_scheduler(value: Any) -> bool:
    value = unwrapped(value.value if isinstance(value, PerRank | RankIndependent) else value)
    # DeepSpeed's engine and its optimizer have both attributes too.
    is_other = isinstance(value, nn.Module) or hasattr(value, "param_groups")
    return not is_other and hasattr(value, "optimizer") and hasattr(value, "state_dict")


def check_supported(accelerator: Any) -> None:
    """Refuse set-ups that keep some weights or optimizer state outside the prepared objects."""
    check_release("accelerate")
    kind = accelerator.distributed_type.value
    if kind not in ("NO", "FSDP", "DEEPSPEED") and not kind.startswith("MULTI_"):
        raise UsageError(f"{kind} is not supported: waypost resumes one process, DDP, FSDP or DeepSpeed")
    config = getattr(accelerator, "parallelism_config", None)
    if config is not None and (config.cp_enabled or config.sp_enabled):
        raise UsageError("context and sequence parallelism are not supported: no resume under them has been tested")


def unwrapped(prepared: Any) -> Any:
    while isinstance(prepared, AcceleratedOptimizer | AcceleratedScheduler):
        prepared = prepared.optimizer if isinstance(prepared, AcceleratedOptimizer) else prepared.scheduler
    return prepared


def prepared_state(accelerator: Any) -> dict[str, Any]:
    schedulers = list(map(unwrapped, accelerator._schedulers))
    # DeepSpeed makes the scheduler that its config names even if none was prepared, and gives an engine that only
    # infers a stand-in for an optimizer.
    engines = filter(deepspeed.is_engine, accelerator._models)
    schedulers += [it.lr_scheduler for it in engines if it.lr_scheduler not in (None, *schedulers)]
    optimizers = [it for it in map(unwrapped, accelerator._optimizers) if hasattr(it, "param_groups")]
    return {
        **_numbered("model", accelerator._models),
        **_numbered("optimizer", optimizers),
        **_numbered("scheduler", schedulers),
        **auxiliary_state(accelerator),
    }


def auxiliary_state(accelerator: Any) -> dict[str, Any]:
    """The gradient scaler, and what was given to `register_for_checkpointing`."""
    scalers = [] if accelerator.scaler is None else [accelerator.scaler]
    return _numbered("scaler", scalers) | _numbered("registered", accelerator._custom_objects)


def _numbered(key: str, objects: Iterable[Any]) -> dict[str, Any]:
    return {f"{key}_{number}" if number else key: unwrapped(found) for number, found in enumerate(objects)}
