"""A loader that keeps its position, for loaders that Accelerate has prepared. The Trainer's are such loaders too."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from accelerate import PartialState
from accelerate.data_loader import DataLoaderDispatcher

from waypost.checkpoint.torch_compat.loaders import drop_iterator, has_unused_iterator
from waypost.data.remainder import share_generators
from waypost.data.replay import (
    RngSnapshot,
    set_live_workers,
    skipping_batches,
    warn_of_hidden_state,
)
from waypost.errors import MismatchError, UsageError
from waypost.integrations.prepared_loaders import rest_through
from waypost.integrations.prepared_position import Pass, PreparedPosition
from waypost.runtime.patching import replaced

_END = object()


class ResumableLoader(PreparedPosition):
    """Iterates as `loader` does, but the first pass after a restore begins at the batch after the save.

    On another number of ranks, or with another batch size or accumulation, that pass yields the unread samples.

    Args:
        loader: A torch `DataLoader`, prepared or not.
        accumulation: Batches per optimizer step.
        replay: Load the pass's earlier batches again, so that workers draw the same numbers. False skips by index.

    Attributes:
        epoch: The number of the pass that is under way, or else of the next.

    Raises:
        UsageError: The loader would have another order after a restart.

    Example:
        data = ResumableLoader(accelerator.prepare(loader))
        ckpt = waypost.Checkpointer("runs/a", {"model": model, "data": waypost.RankIndependent(data)})
    """

    def __init__(self, loader: Any, *, accumulation: int = 1, replay: bool = True) -> None:
        super().__init__(loader, accumulation)
        self._replay = replay
        self.was_iterated = self.is_preempted = False

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        self.was_iterated = True
        is_warm, is_restored, self._needs_workers = self._is_warm(), self._needs_workers is not None, None
        if is_restored and PartialState().is_main_process:
            warn_of_hidden_state(self._base, self.epoch)
        if has_unused_iterator(self._base):
            # Accelerate made it on preparing the loader, from generators that nobody has recorded.
            drop_iterator(self._base)
        if self._has_other_world and self.dealer.shuffles_from_globals:
            share_generators()
        if (current := self._pass) is not None and current.at_save is not None:
            at_save = self._at_save(current.at_save)
            batches = self._resume(current, at_save) if current.rest is None else self._resume_rest(current, at_save)
            current.at_save = None
        else:
            self.epoch += current is not None  # that pass was left early, and its iterator is still held
            if is_restored:
                set_live_workers(self._base, is_warm)
            at_start = RngSnapshot.now(self._state, orders=True)
            current = self._pass = Pass(at_start, RngSnapshot.now(self._state), is_warm)
            self._bookmarks.start_pass()
            batches = iter(self._loader)
        self._has_other_world, restores = False, self._restores
        try:
            while restores == self._restores:
                before_fetch = RngSnapshot.now(self._state)
                if (batch := self._fetch(batches, current, current.batches + 1)) is _END:
                    break
                current.before_last_fetch, current.batches = before_fetch, current.batches + 1
                yield batch
            else:
                # A rollback has moved the position while the program held this iterator.
                del batches
                self.note_generators()
                yield from self
        except GeneratorExit:
            # Any other `break` ends the pass: had the run gone on, its next loop would have begun another.
            if self.is_preempted:
                return
        if self._pass is current:
            self._pass, self.epoch = None, self.epoch + 1

    def endless(self) -> Iterator[Any]:
        """Go through one pass after another, as a loop over `Checkpointer.steps` needs.

        Yields:
            The batches.

        Raises:
            UsageError: The loader has no batches.
        """
        idle = 0
        # The pass that a restore resumes may have no batch left.
        while idle < 2:
            idle += 1
            self.note_generators()
            for batch in self:
                idle = 0
                yield batch
        raise UsageError("the loader has no batches")

    def mark(self) -> tuple[int, int]:
        """Note the position for `skip_to`, as the guard against bad steps does.

        Returns:
            The epoch, and about how many samples all ranks have had in it.
        """
        return self.epoch, self.batches * self._samples_per_batch

    def skip_to(self, mark: Sequence[int]) -> None:
        """Read past the batches before a mark. All ranks must call it.

        Args:
            mark: What `mark` returned. If it is not ahead, nothing changes.
        """
        if self.mark() >= tuple(mark):
            return
        # Loading the position is how one iterator hands the pass over to another.
        self.load_state_dict(self.state_dict())
        batches = self.endless()
        while self.mark() < tuple(mark):
            next(batches)
        self.load_state_dict(self.state_dict())

    def describe_since(self, mark: Sequence[int]) -> str:
        """Name the batches that were handed out since a mark, for a log.

        Args:
            mark: What `mark` returned.

        Returns:
            Their epoch and their numbers in it, from 0. Empty if there were none.
        """
        first = mark[1] // self._samples_per_batch if mark[0] == self.epoch else 0
        return "" if self.mark() == tuple(mark) else f"epoch {self.epoch} batches {first}:{self.batches or 'end'}"

    @property
    def _samples_per_batch(self) -> int:
        return self.dealer.layout.global_batch // self._accumulation

    def _fetch(self, batches: Iterator[Any], current: Pass, number: int) -> Any:
        """Take the pass's batch `number`, counted from 1. The first that an iterator gives is taken as 1."""
        if number > 1 and current.rest is None:
            self._bookmarks.mark(number)
        with self._without_seed() if current.had_workers and number == 1 else nullcontext():
            return next(batches, _END)

    def _without_seed(self) -> AbstractContextManager[None]:
        return nullcontext() if self._base.num_workers else replaced(self._base, "generator", torch.Generator())

    def _resume(self, current: Pass, at_save: RngSnapshot) -> Iterator[Any]:
        # Two batches must really be loaded: one to decide the order, and one to read ahead as the saved run did.
        # Nothing can be skipped under a dispatcher, whose batches are not those of its sampler.
        must_load = isinstance(self._loader, DataLoaderDispatcher) or self._bookmarks.must_load
        skippable = 0 if must_load else current.batches - 2
        own = self._state if current.knows_own else None
        with skipping_batches(self._base, skippable, had_workers=current.had_workers, replay=self._replay) as done:
            done += self._bookmarks.jump()
            current.at_start.restore(self._state)
            batches: Iterator[Any] = iter(self._loader)
            for number in range(done + 1, current.batches + 1):
                if number == current.batches:
                    current.before_last_fetch.restore(own)
                    current.before_last_fetch = RngSnapshot.now(self._state)
                if self._fetch(batches, current, 1 if number == done + 1 else number) is _END:
                    raise MismatchError(f"the loader ended before batch {current.batches}, where it was saved")
        at_save.restore(own)
        current.knows_own = True
        return batches

    def _resume_rest(self, current: Pass, at_save: RngSnapshot) -> Iterator[Any]:
        assert current.rest is not None
        batches = rest_through(self._loader, self.dealer, current.rest, current.batches - current.first)
        at_save.restore()
        return batches
