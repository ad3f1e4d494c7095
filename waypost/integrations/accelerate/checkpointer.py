"""The `Checkpointer` that stands in for `save_state` and `load_state`."""

import logging
from collections import ChainMap
from collections.abc import Mapping, MutableMapping
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from torch.optim import Optimizer

from waypost.checkpoint import checkpointer
from waypost.checkpoint.markers import PerRank, RankIndependent
from waypost.checkpoint.reports import RestoreReport, SaveHandle
from waypost.checkpoint.state.containers import holds
from waypost.checkpoint.state.walk import checked_state
from waypost.data.replay import is_warm, set_warm
from waypost.errors import UsageError, some_of
from waypost.integrations.accelerate.loader import ResumableLoader, base_of
from waypost.integrations.accelerate.prepared import check_supported, prepared_state, unwrapped
from waypost.integrations.arguments import check_no_foreign
from waypost.universal_format.storage import Url

_log = logging.getLogger("waypost")


class Checkpointer(checkpointer.Checkpointer):
    """Saves and restores all that `accelerator` has prepared or registered, and `state` besides.

    Train from `self.loader`, which is `loader` with a position. docs/integrations.md has the rest.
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
        self._accelerator, self._prepared, self._raw = accelerator, prepared_state(accelerator), loader
        if "model" not in self._prepared:
            raise UsageError("the Accelerator has no model; make the Checkpointer after accelerator.prepare")
        ours = self._prepared | {"accelerator": RankIndependent(_Rest(accelerator, loader))}
        self._loader: ResumableLoader | None = None
        if loader is not None:
            self._loader = ResumableLoader(loader, accumulation=accelerator.gradient_accumulation_steps, replay=replay)
            ours["data"] = PerRank(self._loader)
        theirs = {} if state is None else checked_state(state)
        if taken := [key for key in theirs if key in ours]:
            raise UsageError(f"state has {some_of(taken)}, which the Accelerator's own objects are saved as; rename it")
        self._iteration = getattr(loader, "iteration", 0)
        self._has_warned = False
        # Not a copy, so that the program's plain values are read at each save and assigned back.
        super().__init__(url, ChainMap(theirs, ours), **options)

    @property
    def loader(self) -> ResumableLoader:
        if self._loader is None:
            raise UsageError("this Checkpointer was made with no loader")
        return self._loader

    def restore(self, **options: Any) -> RestoreReport:
        self._check_complete()
        report = super().restore(**options)
        self._iteration = getattr(self._raw, "iteration", 0)
        if not report.found:
            advice = "To go on from it, call accelerator.load_state once in place of restore; or name a new project_dir"
            check_no_foreign(self, self._own_checkpoints, advice)
        return report

    def save(
        self, step: int | None = None, *, metrics: Mapping[str, Any] | None = None, pin: bool = False
    ) -> SaveHandle:
        self._check_resumable(step)
        return super().save(step, metrics=metrics, pin=pin)

    def snapshot(
        self, step: int | None = None, *, metrics: Mapping[str, Any] | None = None, block: bool = False
    ) -> SaveHandle:
        self._check_resumable(step)
        return super().snapshot(step, metrics=metrics, block=block)

    def should_stop(self, step: int | None = None) -> bool:
        """While gradients are being accumulated, this is no boundary."""
        if is_boundary := step is not None and self._accelerator.sync_gradients:
            self._check_resumable(step)
        stops = super().should_stop(step if is_boundary else None)
        if self._loader is not None:
            self._loader.is_preempted = stops
        return stops

    def _own_checkpoints(self) -> list[Path]:
        """Those of `save_state` under `automatic_checkpoint_naming`. Any other could be anywhere."""
        project = self._accelerator.project_dir
        return [] if project is None else list(Path(project).glob("checkpoints/checkpoint_[0-9]*"))

    def _check_complete(self) -> None:
        now = prepared_state(self._accelerator)
        if changed := sorted(key for key in {*now, *self._prepared} if now.get(key) is not self._prepared.get(key)):
            raise UsageError(f"{some_of(changed)}: prepared, registered or freed after the Checkpointer was made")
        for key, found in now.items():
            # Every scheduler that has a schedule leaves this mark.
            scheduled = isinstance(found, Optimizer) and any("initial_lr" in group for group in found.param_groups)
            if scheduled and not holds(self.state, _is_scheduler):
                raise UsageError(f"{key} has a scheduler that would not be saved; prepare it, or put it in state=")

    def _check_resumable(self, step: int | None) -> None:
        if not self._accelerator.sync_gradients:
            raise UsageError("gradients are partly accumulated, and are not saved; save if accelerator.sync_gradients")
        self._check_complete()
        if self._loader is not None and not self._loader.was_iterated and step != 0:
            active = self._accelerator.gradient_state.active_dataloader is self._raw
            if active or getattr(self._raw, "iteration", 0) != self._iteration:
                raise UsageError("the loop goes through the loader itself, which has no position; use ckpt.loader")
        # No error, since an evaluation that was left by `break` looks the same.
        reading = self._accelerator.gradient_state.dataloader_references
        if not self._has_warned and any(other is not None and other is not self._raw for other in reading):
            self._has_warned = True
            _log.warning("another prepared loader is amid a pass, and its position is not saved")


class _Rest:
    """The count by which `accumulate` decides when to synchronise, and which other loaders have workers running."""

    def __init__(self, accelerator: Any, loader: Any) -> None:
        self._accelerator = accelerator
        self._others = [base_of(other) for other in accelerator._dataloaders if other is not loader]

    def state_dict(self) -> dict[str, Any]:
        return {"step": self._accelerator.step, "warm": tuple(map(is_warm, self._others))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for other, warm in zip(self._others, state["warm"], strict=False):
            set_warm(other, warm)
        # A save comes only after a whole step, whatever the number of batches in one is after the restore.
        self._accelerator.step = state["step"] - state["step"] % self._accelerator.gradient_accumulation_steps


def _is_scheduler(value: Any) -> bool:
    value = unwrapped(value.value if isinstance(value, PerRank | RankIndependent) else value)
    return hasattr(value, "optimizer") and hasattr(value, "state_dict")
