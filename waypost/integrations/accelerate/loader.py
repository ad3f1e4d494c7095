"""The position in a prepared loader."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from accelerate import PartialState
from accelerate.data_loader import DataLoaderAdapter, DataLoaderDispatcher, SeedableRandomSampler
from torch.utils.data import DataLoader, IterableDataset

from waypost.data.replay import (
    Moment,
    OwnState,
    check_ordered,
    generators_of,
    is_warm,
    parts_of,
    samplers_of,
    set_warm,
    skipping,
    warn_of_hidden_state,
)
from waypost.errors import MismatchError, UsageError
from waypost.integrations.releases import check_release

_END = object()


def base_of(loader: Any) -> Any:
    return loader.base_dataloader if isinstance(loader, DataLoaderAdapter) else loader


@dataclass
class _Pass:
    began: Moment
    # Before the newest batch was asked for. Accelerate reads one ahead, so that call loaded the batch that comes next.
    asked: Moment
    # Whether persistent workers were running as it began. If so, no seed was drawn for them.
    warm: bool
    batches: int = 0
    # At the save, while the pass has yet to be resumed.
    saved: Moment | None = None


class ResumableLoader:
    """Iterates as `loader` does. The first pass after a restore begins at the batch after the save."""

    def __init__(self, loader: Any, *, accumulation: int = 1, replay: bool = True) -> None:
        check_release("accelerate")
        self._loader, self._accumulation, self._replay = loader, accumulation, replay
        self._base = base_of(loader)
        if not isinstance(self._base, DataLoader):
            raise UsageError(f"the training loader must be torch's DataLoader, not a {type(self._base).__name__}")
        if hasattr(self._base, "state_dict"):
            raise UsageError(
                f"a {type(self._base).__name__} (use_stateful_dataloader) is not supported as the training loader; "
                "waypost keeps the position of a plain DataLoader"
            )
        check_ordered(self._base)
        parts = parts_of(self._base)
        self._seedable = [part for part in parts if isinstance(part, SeedableRandomSampler)]
        # A seedable sampler seeds its generator anew for each pass.
        generators = generators_of(part for part in parts if not isinstance(part, SeedableRandomSampler))
        if (shared := getattr(loader, "synchronized_generator", None)) is not None:
            generators.append(shared)
        self._own = OwnState(self._base, generators)
        self._batch_size = next(filter(None, (getattr(part, "batch_size", None) for part in parts)), None)
        self._pass: _Pass | None = None
        # After a restore, whether persistent workers must be running before the next pass.
        self._warm: bool | None = None
        # The pass that is under way, or else the next.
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
        """How many the current pass has given."""
        return self._pass.batches if self._pass else 0

    def set_epoch(self, epoch: int) -> None:
        """End the current pass, unless it is this epoch's and has yet to be resumed."""
        if self._pass and not (self._pass.saved and epoch == self.epoch):
            self._pass = None
            if self._warm is not None:
                self._warm = True
        self.epoch = epoch
        if hasattr(self._loader, "set_epoch"):
            self._loader.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        self.was_iterated = True
        warm, self._warm = self._warm, None
        if warm is not None and PartialState().is_main_process:
            warn_of_hidden_state(self._base, self.epoch)
        if (current := self._pass) is not None and current.saved is not None:
            batches = self._resume(current, current.saved)
        else:
            self.epoch += current is not None  # that pass was left early, and its iterator is still held
            if warm is not None:
                set_warm(self._base, warm)
            began = Moment.now(self._own, orders=True)
            current = self._pass = _Pass(began, Moment.now(self._own), is_warm(self._base))
            batches = iter(self._loader)
        try:
            while True:
                asked = Moment.now(self._own)
                if (batch := next(batches, _END)) is _END:
                    break
                current.asked, current.batches = asked, current.batches + 1
                yield batch
        except GeneratorExit:
            # Any other `break` ends the pass: had the run gone on, its next loop would have begun another.
            if self.is_preempted:
                return
        if self._pass is current:
            self._pass, self.epoch = None, self.epoch + 1

    def state_dict(self) -> dict[str, Any]:
        current = self._pass
        now = (current and current.saved) or Moment.now(self._own, orders=current is None)
        return {
            "settings": self._settings(),
            "epoch": self.epoch,
            "iteration": getattr(self._loader, "iteration", None),
            "seeds": [sampler.initial_seed for sampler in self._seedable],
            "warm": current.warm if current else bool(self._warm or is_warm(self._base)),
            "batches": self.batches,
            "generators": now.own,
            "moments": [moment.encoded for moment in (current.began, current.asked, now)] if current else [],
        }

    def check_state_dict(self, state: Any) -> None:
        saved = state.get("settings") if isinstance(state, dict) else None
        if not isinstance(saved, dict):
            raise MismatchError("it is not the position of a prepared loader")
        for name, value in self._settings().items():
            if saved.get(name) != value:
                raise MismatchError(f"{name} was {saved.get(name)} and is now {value}, so the position means nothing")

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.check_state_dict(state)
        self.epoch, self._warm, self._pass = state["epoch"], state["warm"], None
        if state["moments"]:
            began, asked, saved = map(Moment.decoded, state["moments"])
            self._pass = _Pass(began, asked, state["warm"], state["batches"], saved)
        for sampler, seed in zip(self._seedable, state["seeds"], strict=True):
            sampler.initial_seed = seed
        self._own.load(state["generators"])
        if state["iteration"] is not None:
            self._loader.set_epoch(state["iteration"])

    def _settings(self) -> dict[str, Any]:
        return {
            "the batch size": self._batch_size,
            "the number of samples": _length(self._base.dataset),
            "the number of batches": _length(self._loader),
            "gradient accumulation": self._accumulation,
            "the samplers": [type(part).__name__ for part in samplers_of(self._base)],
            "the number of the loader's generators": len(self._own.generators),
            # Each worker goes through an iterable dataset by itself.
            "num_workers": self._base.num_workers if isinstance(self._base.dataset, IterableDataset) else None,
        }

    def _resume(self, current: _Pass, saved: Moment) -> Iterator[Any]:
        # Two are loaded: one to decide the order, and one to read ahead as the saved run did. A dispatcher's batches
        # are not those of its sampler.
        spare = 0 if isinstance(self._loader, DataLoaderDispatcher) else current.batches - 2
        with skipping(self._base, spare, warm=current.warm, replay=self._replay) as passed:
            current.began.return_to(self._own)
            batches: Iterator[Any] = iter(self._loader)
            for number in range(passed + 1, current.batches + 1):
                if number == current.batches:
                    current.asked.return_to(self._own)
                if next(batches, _END) is _END:
                    raise MismatchError(f"the loader ended before batch {current.batches}, where it was saved")
        saved.return_to(self._own)
        current.saved = None
        return batches


def _length(sized: Any) -> int | None:
    with suppress(TypeError):
        return len(sized)
    return None
