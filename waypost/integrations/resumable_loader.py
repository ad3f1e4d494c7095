"""A loader that keeps its position, for loaders that Accelerate has prepared. The Trainer's are such loaders too."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from accelerate import PartialState
from accelerate.data_loader import DataLoaderAdapter, DataLoaderDispatcher, SeedableRandomSampler
from torch.utils.data import DataLoader, IterableDataset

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
from waypost.errors import MismatchError, UsageError
from waypost.integrations.common import batch_size_of, check_release

_END = object()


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

    def note_generators(self) -> None:
        """Make a pass that has yet to be resumed go on from the generators as they are now, as after an evaluation."""
        if self._pass and self._pass.at_save:
            self._pass.at_save = RngSnapshot.now(self._state)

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
