"""A `Checkpointer` for everything that an `Accelerator` has prepared, and a loader that keeps its position.

They stand in for `save_state` and `load_state`. The transformers adapter uses the functions here too.
"""

import logging
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from contextlib import AbstractContextManager
from functools import cache, partial
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler
from torch.optim import Optimizer

from waypost.checkpoint import checkpointer
from waypost.checkpoint.checkpointer import engine_of
from waypost.checkpoint.markers import PerRank, RankIndependent, SavedOnly
from waypost.checkpoint.reports import RestoreReport, SaveHandle
from waypost.checkpoint.state.containers import holds
from waypost.checkpoint.state.walk import checked_state
from waypost.data.loader import DataLoader
from waypost.data.remainder import Resize
from waypost.data.replay import has_live_workers, set_live_workers
from waypost.errors import UsageError, some_of
from waypost.integrations import accelerate_hooks as hooks
from waypost.integrations.common import check_no_foreign, check_release
from waypost.integrations.prepared_loaders import DeviceLoader
from waypost.integrations.prepared_schedules import PreparedSchedules
from waypost.integrations.pretrained import pretrained_state
from waypost.integrations.resumable_loader import ResumableLoader, base_loader_of, check_world
from waypost.runtime.patching import replaced
from waypost.universal_format.storage import Url

__all__ = ["Checkpointer", "ResumableLoader"]

_log = logging.getLogger("waypost")


class Checkpointer(checkpointer.Checkpointer):
    """A `waypost.Checkpointer` for everything that `accelerator` has prepared or registered.

    Args:
        url: The run's root.
        accelerator: The `Accelerator`, after `prepare`.
        loader: The prepared training loader, a `waypost.DataLoader`, or None. Train from `self.loader`.
        state: A dict of other things to save.
        replay: As for `ResumableLoader`.
        **options: Those of `waypost.Checkpointer`.

    Raises:
        UsageError: The set-up cannot be resumed exactly, as under DeepSpeed or FSDP1.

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
        ours |= pretrained_state(self._prepared, None)
        self._loader: ResumableLoader | None = None
        if isinstance(loader, DataLoader):
            ours["data"] = loader
        elif loader is not None:
            self._loader = ResumableLoader(loader, accumulation=accelerator.gradient_accumulation_steps, replay=replay)
            ours["data"] = RankIndependent(self._loader)
        if taken := [key for key in given if key in ours]:
            raise UsageError(f"state has {some_of(taken)}, which the Accelerator's own objects are saved as; rename it")
        self._iteration = getattr(loader, "iteration", 0)
        self._has_warned = False
        # Not a copy, so that the program's plain values are read at each save and assigned back.
        super().__init__(url, ChainMap(given, ours), **options)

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

        Args:
            **options: Those of `waypost.Checkpointer.restore`. `skip=["data"]` leaves the position out.

        Returns:
            What was restored. If the root is empty beside `save_state`'s checkpoints, `NotFoundError` is raised.
        """
        self._check_all_saved()
        is_hooked = hooks.has_load_hooks(self._accelerator)
        engine_of(self).before_read = partial(hooks.give_back_files, self._accelerator) if is_hooked else None
        report = super().restore(**options)
        if report.found:
            if self._loader is not None:
                check_world(self._loader, report.world_size)
            self._extras.adapt_schedules(self._loader.resize if self._loader is not None else None, report.world_size)
        self._iteration = getattr(self._prepared_loader, "iteration", 0)
        if not report.found:
            advice = "To go on from it, call accelerator.load_state once in place of restore; or name a new project_dir"
            # Only under `automatic_checkpoint_naming` is it known where `save_state` writes.
            project, pattern = self._accelerator.project_dir, "checkpoints/checkpoint_[0-9]*"
            check_no_foreign(self, lambda: [] if project is None else Path(project).glob(pattern), advice)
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
            scheduled = isinstance(found, Optimizer) and any("initial_lr" in group for group in found.param_groups)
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

    It also saves which other loaders have workers running.
    """

    def __init__(self, accelerator: Any, loader: Any, schedules: PreparedSchedules) -> None:
        self._accelerator, self._schedules = accelerator, schedules
        # The position of waypost's own loader does not record how many steps an epoch takes.
        self._steps = len(loader) / accelerator.gradient_accumulation_steps if isinstance(loader, DataLoader) else None
        self._saved: dict[str, Any] = {}
        self._others = [base_loader_of(other) for other in accelerator._dataloaders if other is not loader]
        self.files: Callable[[], dict[str, Any]] | None = None

    def state_dict(self) -> dict[str, Any]:
        return {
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
        for other, warm in zip(self._others, state["warm"], strict=False):
            set_live_workers(other, warm)
        # Saves happen only after whole steps, so round to one even if the accumulation has changed.
        self._accelerator.step = state["step"] - state["step"] % self._accelerator.gradient_accumulation_steps

    def adapt_schedules(self, resize: Resize | None, saved_ranks: int | None) -> None:
        """Once the schedulers are restored, make them give the right rates at today's size."""
        saved, self._saved = self._saved, {}
        if self._steps and (steps := saved.get("steps")):
            resize = Resize(self._steps / steps, steps, self._steps)
        self._schedules.adapt(saved.get("schedules"), resize, saved_ranks or self._accelerator.num_processes)


def _is_scheduler(value: Any) -> bool:
    value = unwrapped(value.value if isinstance(value, PerRank | RankIndependent) else value)
    return hasattr(value, "optimizer") and hasattr(value, "state_dict")


def check_supported(accelerator: Any) -> None:
    """Refuse set-ups that keep some weights or optimizer state outside the prepared objects."""
    check_release("accelerate")
    kind = accelerator.distributed_type.value
    if kind == "FSDP" and not accelerator.is_fsdp2:
        raise UsageError("FSDP1 is not supported; set the FSDP version to 2")
    if kind not in ("NO", "FSDP") and not kind.startswith("MULTI_"):
        raise UsageError(f"{kind} is not supported: waypost resumes one process, DDP or FSDP2")
    config = getattr(accelerator, "parallelism_config", None)
    if config is not None and (config.cp_enabled or config.sp_enabled):
        raise UsageError("context and sequence parallelism are not supported: no resume under them has been tested")


def unwrapped(prepared: Any) -> Any:
    while isinstance(prepared, AcceleratedOptimizer | AcceleratedScheduler):
        prepared = prepared.optimizer if isinstance(prepared, AcceleratedOptimizer) else prepared.scheduler
    return prepared


def prepared_state(accelerator: Any) -> dict[str, Any]:
    return {
        **_numbered("model", accelerator._models),
        **_numbered("optimizer", accelerator._optimizers),
        **_numbered("scheduler", accelerator._schedulers),
        **auxiliary_state(accelerator),
    }


def auxiliary_state(accelerator: Any) -> dict[str, Any]:
    """The gradient scaler, and what was given to `register_for_checkpointing`."""
    scalers = [] if accelerator.scaler is None else [accelerator.scaler]
    return _numbered("scaler", scalers) | _numbered("registered", accelerator._custom_objects)


def _numbered(key: str, objects: Iterable[Any]) -> dict[str, Any]:
    return {f"{key}_{number}" if number else key: unwrapped(found) for number, found in enumerate(objects)}
