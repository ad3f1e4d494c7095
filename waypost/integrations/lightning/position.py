"""Putting the train loader back where it was, which Lightning does only for some loaders and at some steps.

One with a `state_dict` is given that. torch's own is started as the saved epoch was, and read up to the saved batch.
"""

from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
from lightning.fabric.utilities.data import _set_sampler_epoch
from lightning.pytorch.loops.fetchers import _PrefetchDataFetcher

from waypost.checkpoint.state.walk import as_stateful
from waypost.data.loader import DataLoader
from waypost.data.replay import (
    Moment,
    OwnState,
    check_ordered,
    is_warm,
    own_state_of,
    set_warm,
    skipping,
    warn_of_hidden_state,
    without_attributes,
)
from waypost.errors import MismatchError, UsageError


class Position:
    def __init__(self, trainer: Any, replay: bool) -> None:
        self._trainer, self._loop, self._replays = trainer, trainer.fit_loop, replay
        self._validation = self._loop.epoch_loop.val_loop
        # When the loader was "built", when this epoch's iterator was "made", and when that was first "read".
        self._moments: dict[str, Moment] = {}
        self._saved: dict[str, Any] = {}
        self._saved_ranks: int | None = None
        self._rebuilds = self._checked = False

    @property
    def mid_epoch(self) -> bool:
        epochs = self._loop.epoch_progress.total
        return bool(epochs.started > epochs.processed)

    def build(self, set_up: Callable[[], None]) -> None:
        """`train_dataloader` may draw a split or look at the epoch, so a resumed run calls it as the saved one did."""
        if self._rebuilds:
            self._rebuilds, self._moments["built"] = False, Moment.decoded(self._saved["moments"]["built"])
            self._moments["built"].return_to()
            with patch.object(self._loop.epoch_progress.current, "completed", self._saved["reloaded"]):
                set_up()
            return
        earlier, now = self._loop._combined_loader, Moment.now()
        set_up()
        if self._loop._combined_loader is not earlier:
            self._moments["built"] = now

    def made(self, load_states: Callable[[], None]) -> None:
        """Lightning has a new loader, and is about to make its first iterator."""
        load_states()
        self._moments["made"] = Moment.now(self._own, orders=True)

    def check(self) -> None:
        if self._checked:
            return
        self._checked, loader, name = True, self._loader, type(self._loader).__name__
        if len(self._loop._combined_loader.flattened) > 1:
            raise UsageError("WaypostCheckpoint cannot resume several train loaders; join their datasets in one")
        if not isinstance(self._loop._data_fetcher, _PrefetchDataFetcher):
            raise UsageError("WaypostCheckpoint cannot resume a training_step that takes dataloader_iter")
        if self._is_stateful:
            if self._trainer.reload_dataloaders_every_n_epochs:
                raise UsageError(f"WaypostCheckpoint cannot resume a {name} under reload_dataloaders_every_n_epochs")
        elif not isinstance(loader, torch.utils.data.DataLoader):
            raise UsageError(f"the train loader is a {name}, which is no torch DataLoader and has no state_dict")
        else:
            check_ordered(loader)

    def start_epoch(self, start: Callable[[], None]) -> None:
        """`start` makes a new iterator in every epoch but the first."""
        combined, now = self._loop._combined_loader, Moment.now(self._own, orders=True)
        earlier = combined._iterator
        start()
        if combined._iterator is not earlier:
            self._moments["made"] = now
        self._moments["read"] = Moment.now(self._own, orders=True)

    def end_epoch(self) -> None:
        loader = self._loader
        # Lightning stops at `len`, short of the iterator's end, so the cursor's next epoch would be an empty one.
        if isinstance(loader, DataLoader) and not loader._order.size_at(loader.position):
            next(iter(loader), None)

    def state(self) -> dict[str, Any]:
        loop, fetcher = self._loop, self._loop._data_fetcher
        state = {"kind": type(self._loader).__name__, "stateful": self._is_stateful, "batches": loop.max_batches}
        state["reloaded"] = loop._last_train_dl_reload_epoch
        state["moments"] = {name: moment.encoded for name, moment in self._moments.items()}
        state["validation"] = self._validation._last_val_dl_reload_epoch, tuple(map(is_warm, self._validation_loaders))
        if self._is_stateful:
            # Lightning reads a batch ahead of a loader that has no length.
            return state | {"loader": self._loader.state_dict(), "ahead": list(fetcher.batches)}
        return state | {"own": own_state_of(self._loader).state(orders=not self.mid_epoch)}

    def load(self, saved: dict[str, Any], ranks: int | None) -> None:
        """Lightning makes the loader later, and `resume` then moves it."""
        self._saved, self._saved_ranks, self._rebuilds = saved, ranks, True
        if self._loop._data_fetcher is not None:
            # It was made before the data module had its state back.
            self._loop._data_fetcher.teardown()
        self._loop._combined_loader = self._loop._data_fetcher = None

    def resume(self) -> None:
        """It leaves the global generators anywhere."""
        self._check_fits()
        saved, loop, fetcher = self._saved, self._loop, self._loop._data_fetcher
        self._resume_validation(*saved["validation"])
        done = loop.epoch_loop.batch_progress.current.ready
        _set_sampler_epoch(self._loader, loop.epoch_progress.current.started - 1)
        if self._is_stateful:
            self._loader.load_state_dict(saved["loader"])
            fetcher.iterator = iter(loop._combined_loader)
            fetcher.reset()
            fetcher.batches, fetcher.fetched = saved["ahead"], done + len(saved["ahead"])
            return
        if self._trainer.is_global_zero:
            warn_of_hidden_state(self._loader, self._trainer.current_epoch)
        if self.mid_epoch:
            self._replay(done)
        # On other ranks all would get rank 0's seed, and might then read the same samples.
        is_resized = self._saved_ranks != self._trainer.world_size
        own_state_of(self._loader).load(without_attributes(saved["own"]) if is_resized else saved["own"])

    def _resume_validation(self, reloaded: float, warm: tuple[bool, ...]) -> None:
        """Making its loaders and starting their workers draw from the generators, and the saved run had done both."""
        if warm:
            self._validation.setup_data()
            self._validation._last_val_dl_reload_epoch = reloaded
        for loader, was_warm in zip(self._validation_loaders, warm, strict=False):
            if was_warm != is_warm(loader):
                set_warm(loader, was_warm)

    def _replay(self, batches: int) -> None:
        fetcher, warm = self._loop._data_fetcher, self._trainer.current_epoch > 0
        self._moments |= {name: Moment.decoded(self._saved["moments"][name]) for name in ("made", "read")}
        # One is loaded, to decide the order.
        with skipping(self._loader, batches - 1, warm=warm, replay=self._replays) as passed:
            self._moments["made"].return_to(self._own)
            iter(fetcher)
            fetcher.fetched += passed
            self._moments["read"].return_to(self._own)
            for done in range(passed, batches):
                if next(fetcher, None) is None:
                    raise MismatchError(f"the checkpoint is {batches} batches into an epoch that now ends by {done}")

    def _check_fits(self) -> None:
        saved, kind, ranks = self._saved, type(self._loader).__name__, self._trainer.world_size
        if (saved["kind"], saved["stateful"]) != (kind, self._is_stateful):
            before, now = (
                f"{name} {'with' if stateful else 'without'} a state_dict"
                for name, stateful in ((saved["kind"], saved["stateful"]), (kind, self._is_stateful))
            )
            raise MismatchError(f"the checkpoint's train loader was a {before}, and this one is a {now}")
        portable = isinstance(self._loader, DataLoader) or not (self._is_stateful or self.mid_epoch)
        if self._saved_ranks != ranks and not portable:
            raise MismatchError(
                f"the train loader's position is that of {self._saved_ranks} rank(s), and there are now {ranks}; "
                "waypost.DataLoader resumes on any number, and torch's DataLoader does at the end of an epoch"
            )
        if self.mid_epoch and saved["batches"] != self._loop.max_batches:
            raise MismatchError(
                f"the checkpoint is amid an epoch of {saved['batches']} batches, which now has "
                f"{self._loop.max_batches}; keep the dataset, the batch size and limit_train_batches until it ends"
            )

    @property
    def _loader(self) -> Any:
        return self._loop._combined_loader.flattened[0]

    @property
    def _is_stateful(self) -> bool:
        return as_stateful(self._loader) is not None

    @property
    def _own(self) -> OwnState | None:
        loader = self._loader
        if self._is_stateful or not isinstance(loader, torch.utils.data.DataLoader):
            return None
        return own_state_of(loader)

    @property
    def _validation_loaders(self) -> list[Any]:
        combined = self._validation._combined_loader
        return [] if combined is None else list(combined.flattened)
