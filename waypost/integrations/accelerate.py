"""A `Checkpointer` for everything that an `Accelerator` has prepared, and a loader that keeps its position.

They stand in for `save_state` and `load_state`. The transformers adapter uses the loader and the functions here too.
"""

import logging
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accelerate import Accelerator, PartialState
from accelerate.data_loader import DataLoaderAdapter, DataLoaderDispatcher, SeedableRandomSampler
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler
from torch.optim import Optimizer
from torch.utils.data import DataLoader, IterableDataset

from waypost.checkpoint import checkpointer
from waypost.checkpoint.markers import PerRank, RankIndependent
from waypost.checkpoint.reports import RestoreReport, SaveHandle
from waypost.checkpoint.state.containers import holds
from waypost.checkpoint.state.walk import checked_state
from waypost.data.replay import (
    LoaderState,
    RngSnapshot,
    check_resumable,
    generators_of,
    has_live_workers,
    loader_parts_of,
    samplers_of,
    set_live_workers,
    skipping_batches,
    warn_of_hidden_state,
)
from waypost.errors import MismatchError, UsageError, some_of
from waypost.integrations.common import batch_size_of, check_no_foreign, check_release
from waypost.universal_format.storage import Url

__all__ = ["Checkpointer", "ResumableLoader"]

_END = object()
_log = logging.getLogger("waypost")


def base_loader_of(loader: Any) -> Any:
    return loader.base_dataloader if isinstance(loader, DataLoaderAdapter) else loader


@dataclass
class _Pass:
    """One iteration over the loader, with the states of the random generators that are needed to repeat it."""

    at_start: RngSnapshot
    # Accelerate reads one batch ahead, so the last fetch loaded the batch that comes next.
    before_last_fetch: RngSnapshot
    # Whether persistent workers were running at the start. If so, no seed was drawn for them.
    had_workers: bool
    batches: int = 0
    at_save: RngSnapshot | None = None  # set only between a restore and the resumption of the pass


class ResumableLoader:
    """Iterates as `loader` does, but the first pass after a restore begins at the batch after the save.

    Args:
        loader: A torch `DataLoader`, prepared or not.
        accumulation: Batches per optimizer step. A position that was saved with another number is refused.
        replay: Load the pass's earlier batches again, so that workers draw the same numbers. False skips by index.

    Attributes:
        epoch: The number of the pass that is under way, or else of the next.

    Raises:
        UsageError: The loader has a `state_dict` of its own, or would have another order after a restart.

    Example:
        data = ResumableLoader(accelerator.prepare(loader))
        ckpt = waypost.Checkpointer("runs/a", {"model": model, "data": waypost.PerRank(data)})
    """

    def __init__(self, loader: Any, *, accumulation: int = 1, replay: bool = True) -> None:
        check_release("accelerate")
        self._loader, self._accumulation, self._replay = loader, accumulation, replay
        self._base = base_loader_of(loader)
        if not isinstance(self._base, DataLoader):
            raise UsageError(f"the training loader must be torch's DataLoader, not a {type(self._base).__name__}")
        if hasattr(self._base, "state_dict"):
            raise UsageError(
                f"a {type(self._base).__name__} (use_stateful_dataloader) is not supported as the training loader; "
                "waypost keeps the position of a plain DataLoader"
            )
        check_resumable(self._base)
        parts = loader_parts_of(self._base)
        self._seedable = [part for part in parts if isinstance(part, SeedableRandomSampler)]
        # A seedable sampler seeds its generator anew for each pass.
        generators = generators_of(part for part in parts if not isinstance(part, SeedableRandomSampler))
        if (shared := getattr(loader, "synchronized_generator", None)) is not None:
            generators.append(shared)
        self._state = LoaderState(self._base, generators)
        self._batch_size = batch_size_of(self._base)
        self._pass: _Pass | None = None
        # Whether persistent workers must be running before the next pass. None unless a restore has just set it.
        self._needs_workers: bool | None = None
        self.epoch = 0
        self.was_iterated = self.is_preempted = False

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    @property
    def batches(self) -> int:
        """How many batches the current pass has yielded."""
        return self._pass.batches if self._pass else 0

    def set_epoch(self, epoch: int) -> None:
        """End the current pass, unless it belongs to `epoch` and has yet to be resumed.

        Args:
            epoch: The number of the next pass. The wrapped loader gets it too.
        """
        if self._pass and not (self._pass.at_save and epoch == self.epoch):
            self._pass = None
            if self._needs_workers is not None:
                self._needs_workers = True
        self.epoch = epoch
        if hasattr(self._loader, "set_epoch"):
            self._loader.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        self.was_iterated = True
        needs_workers, self._needs_workers = self._needs_workers, None
        if needs_workers is not None and PartialState().is_main_process:
            warn_of_hidden_state(self._base, self.epoch)
        if (current := self._pass) is not None and current.at_save is not None:
            batches = self._resume(current, current.at_save)
        else:
            self.epoch += current is not None  # that pass was left early, and its iterator is still held
            if needs_workers is not None:
                set_live_workers(self._base, needs_workers)
            at_start = RngSnapshot.now(self._state, orders=True)
            current = self._pass = _Pass(at_start, RngSnapshot.now(self._state), has_live_workers(self._base))
            batches = iter(self._loader)
        try:
            while True:
                before_fetch = RngSnapshot.now(self._state)
                if (batch := next(batches, _END)) is _END:
                    break
                current.before_last_fetch, current.batches = before_fetch, current.batches + 1
                yield batch
        except GeneratorExit:
            # Any other `break` ends the pass: had the run gone on, its next loop would have begun another.
            if self.is_preempted:
                return
        if self._pass is current:
            self._pass, self.epoch = None, self.epoch + 1

    def state_dict(self) -> dict[str, Any]:
        """Describe this rank's position.

        Returns:
            The epoch, the batch count, the generators' states, and the settings that the position depends on.
        """
        current = self._pass
        now = (current and current.at_save) or RngSnapshot.now(self._state, orders=current is None)
        return {
            "settings": self._settings(),
            "epoch": self.epoch,
            "iteration": getattr(self._loader, "iteration", None),
            "seeds": [sampler.initial_seed for sampler in self._seedable],
            "warm": current.had_workers if current else bool(self._needs_workers or has_live_workers(self._base)),
            "batches": self.batches,
            "generators": now.own,
            "moments": [it.encoded for it in (current.at_start, current.before_last_fetch, now)] if current else [],
        }

    def check_state_dict(self, state: Any) -> None:
        """Raise `MismatchError` if a position was saved with another batch size, sampler or length.

        Args:
            state: What `state_dict` returned.

        Raises:
            MismatchError: The position is not of a loader like this one.
        """
        saved = state.get("settings") if isinstance(state, dict) else None
        if not isinstance(saved, dict):
            raise MismatchError("it is not the position of a prepared loader")
        for name, value in self._settings().items():
            if saved.get(name) != value:
                raise MismatchError(f"{name} was {saved.get(name)} and is now {value}, so the position means nothing")

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Check a saved position as `check_state_dict` does, and make the next pass begin there.

        Args:
            state: What `state_dict` returned.
        """
        self.check_state_dict(state)
        self.epoch, self._needs_workers, self._pass = state["epoch"], state["warm"], None
        if state["moments"]:
            at_start, before_fetch, at_save = map(RngSnapshot.decoded, state["moments"])
            self._pass = _Pass(at_start, before_fetch, state["warm"], state["batches"], at_save)
        for sampler, seed in zip(self._seedable, state["seeds"], strict=True):
            sampler.initial_seed = seed
        self._state.load(state["generators"])
        if state["iteration"] is not None:
            self._loader.set_epoch(state["iteration"])

    def _settings(self) -> dict[str, Any]:
        return {
            "the batch size": self._batch_size,
            "the number of samples": _length(self._base.dataset),
            "the number of batches": _length(self._loader),
            "gradient accumulation": self._accumulation,
            "the samplers": [type(part).__name__ for part in samplers_of(self._base)],
            "the number of the loader's generators": len(self._state.generators),
            # Each worker goes through an iterable dataset by itself.
            "num_workers": self._base.num_workers if isinstance(self._base.dataset, IterableDataset) else None,
        }

    def _resume(self, current: _Pass, at_save: RngSnapshot) -> Iterator[Any]:
        # Two batches must really be loaded: one to decide the order, and one to read ahead as the saved run did.
        # Nothing can be skipped under a dispatcher, whose batches are not those of its sampler.
        skippable = 0 if isinstance(self._loader, DataLoaderDispatcher) else current.batches - 2
        with skipping_batches(self._base, skippable, had_workers=current.had_workers, replay=self._replay) as done:
            current.at_start.restore(self._state)
            batches: Iterator[Any] = iter(self._loader)
            for number in range(done + 1, current.batches + 1):
                if number == current.batches:
                    current.before_last_fetch.restore(self._state)
                if next(batches, _END) is _END:
                    raise MismatchError(f"the loader ended before batch {current.batches}, where it was saved")
        at_save.restore(self._state)
        current.at_save = None
        return batches


def _length(sized: Any) -> int | None:
    with suppress(TypeError):
        return len(sized)
    return None


class Checkpointer(checkpointer.Checkpointer):
    """A `waypost.Checkpointer` for everything that `accelerator` has prepared or registered.

    Args:
        url: The run's root.
        accelerator: The `Accelerator`, after `prepare`.
        loader: The prepared training loader, or None. Train from `self.loader`, which adds a position to it.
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
        ours = self._prepared | {"accelerator": RankIndependent(_AcceleratorExtras(accelerator, loader))}
        self._loader: ResumableLoader | None = None
        if loader is not None:
            self._loader = ResumableLoader(loader, accumulation=accelerator.gradient_accumulation_steps, replay=replay)
            ours["data"] = PerRank(self._loader)
        given = {} if state is None else checked_state(state)
        if taken := [key for key in given if key in ours]:
            raise UsageError(f"state has {some_of(taken)}, which the Accelerator's own objects are saved as; rename it")
        self._iteration = getattr(loader, "iteration", 0)
        self._has_warned = False
        # Not a copy, so that the program's plain values are read at each save and assigned back.
        super().__init__(url, ChainMap(given, ours), **options)

    @property
    def loader(self) -> ResumableLoader:
        """The training loader with a position. Raises `UsageError` if none was given."""
        if self._loader is None:
            raise UsageError("this Checkpointer was made with no loader")
        return self._loader

    def restore(self, **options: Any) -> RestoreReport:
        """Restore the prepared objects and the loader's position.

        Args:
            **options: Those of `waypost.Checkpointer.restore`. `skip=["data"]` leaves the position out.

        Returns:
            What was restored. If the root is empty beside `save_state`'s checkpoints, `NotFoundError` is raised.
        """
        self._check_all_saved()
        report = super().restore(**options)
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
        return super().save(step, metrics=metrics, pin=pin)

    def snapshot(
        self, step: int | None = None, *, metrics: Mapping[str, Any] | None = None, block: bool = False
    ) -> SaveHandle:
        self._check_resumable(step)
        return super().snapshot(step, metrics=metrics, block=block)

    def should_stop(self, step: int | None = None) -> bool:
        # While gradients are being accumulated, the call is not a step boundary.
        if is_boundary := step is not None and self._accelerator.sync_gradients:
            self._check_resumable(step)
        stops = super().should_stop(step if is_boundary else None)
        if self._loader is not None:
            self._loader.is_preempted = stops
        return stops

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
    """Saves the batch count that `accumulate` goes by, and which other loaders have persistent workers running."""

    def __init__(self, accelerator: Any, loader: Any) -> None:
        self._accelerator = accelerator
        self._others = [base_loader_of(other) for other in accelerator._dataloaders if other is not loader]

    def state_dict(self) -> dict[str, Any]:
        return {"step": self._accelerator.step, "warm": tuple(map(has_live_workers, self._others))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for other, warm in zip(self._others, state["warm"], strict=False):
            set_live_workers(other, warm)
        # Saves happen only after whole steps, so round to one even if the accumulation has changed.
        self._accelerator.step = state["step"] - state["step"] % self._accelerator.gradient_accumulation_steps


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
