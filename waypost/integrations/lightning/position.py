"""The train loader's position in a fit, and the loader's settings that a resume compares."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DistributedSampler, IterableDataset

from waypost.checkpoint.state.statefuls import as_stateful
from waypost.data import replay
from waypost.data.layout import Dealer, Layout, check_same_data
from waypost.data.loader import (
    DataLoader,
    batches_left,
    end_epoch_if_read,
    global_batch_of,
    has_batch_left,
    is_stream,
    stream_digest,
    torch_loader_of,
)
from waypost.data.position import Position
from waypost.data.remainder import Remainder, share_generators
from waypost.data.replay import LoaderState, RngSnapshot
from waypost.errors import MismatchError, UsageError
from waypost.integrations.arguments import TRAINING_DATA, Argument, as_arguments
from waypost.integrations.common import batch_size_of
from waypost.integrations.fingerprint import fingerprint
from waypost.integrations.lightning.packages import imported
from waypost.integrations.lightning.resizing import FitSize
from waypost.integrations.lightning.streams import without_reading_ahead
from waypost.runtime.patching import replaced


class LoaderPosition:
    """Restores the train loader's position, which Lightning does only for some loaders and at some steps.

    A loader with a `state_dict` gets that back. torch's is read to the saved batch, with the random generators as
    they were recorded at each point that decides the order of the data. At another size, the batch count is set to
    what it would be with as many batches left at that size, so the epoch ends where Lightning expects it to.
    """

    def __init__(self, trainer: Any, replays: bool) -> None:
        self._trainer, self._loop, self._replays = trainer, trainer.fit_loop, replays
        self._validation = self._loop.epoch_loop.val_loop
        # The generators when the loader was "built", when this epoch's iterator was "made", and at its first "read".
        self._rng_at: dict[str, RngSnapshot] = {}
        self._saved: dict[str, Any] = {}
        self._saved_ranks: int | None = None
        self._must_rebuild = self._checked = False
        self.size = FitSize(trainer)
        self._dealer: Dealer | None = None
        # For an epoch that began at another size: its rest, and the batch count at which that begins.
        self._rest: tuple[Remainder, int] | None = None

    @property
    def mid_epoch(self) -> bool:
        epochs = self._loop.epoch_progress.total
        return bool(epochs.started > epochs.processed)

    def build_loader(self, set_up: Callable[[], None]) -> None:
        """Build the loader as the saved run did, since `train_dataloader` may draw a split or look at the epoch."""
        set_up = without_reading_ahead(self._trainer)(set_up)
        if self._must_rebuild:
            self._must_rebuild, self._rng_at["built"] = False, RngSnapshot.decoded(self._saved["moments"]["built"])
            self._rng_at["built"].restore()
            with replaced(self._loop.epoch_progress.current, "completed", self._saved["reloaded"]):
                set_up()
            return
        earlier, now = self._loop._combined_loader, RngSnapshot.now()
        set_up()
        if self._loop._combined_loader is not earlier:
            self._rng_at["built"] = now

    def before_first_iterator(self, load_states: Callable[[], None]) -> None:
        """Wraps the last call that Lightning makes between building a loader and making its first iterator."""
        load_states()
        self.size.keep_global_batch(self._loader, self._new_dealer())
        self._dealer = self._new_dealer()
        if self._saved and not self._loop.epoch_progress.total.started:
            # The state is from before the first epoch, which reads from this very iterator.
            imported(self._trainer, "loops.fit_loop")._set_sampler_epoch(self._loader, 0)
            RngSnapshot.decoded(self._saved["moments"]["made"]).restore(self._loader_state)
        self._rng_at["made"] = RngSnapshot.now(self._loader_state, orders=True)

    def check(self) -> None:
        if self._checked:
            return
        self._checked, loader, name = True, self._loader, type(self._loader).__name__
        if len(self._loop._combined_loader.flattened) > 1:
            raise UsageError("WaypostCheckpoint cannot resume several train loaders; join their datasets in one")
        if not isinstance(self._loop._data_fetcher, imported(self._trainer, "loops.fetchers")._PrefetchDataFetcher):
            raise UsageError("WaypostCheckpoint cannot resume a training_step that takes dataloader_iter")
        if self._is_stateful:
            if self._trainer.reload_dataloaders_every_n_epochs:
                raise UsageError(f"WaypostCheckpoint cannot resume a {name} under reload_dataloaders_every_n_epochs")
        elif not isinstance(loader, torch.utils.data.DataLoader):
            raise UsageError(f"the train loader is a {name}, which is no torch DataLoader and has no state_dict")
        else:
            replay.check_resumable(loader)

    def start_epoch(self, start: Callable[[], None]) -> None:
        """Record the generators around `start`, which makes a new iterator in every epoch but the first."""
        combined, now = self._loop._combined_loader, RngSnapshot.now(self._loader_state, orders=True)
        earlier, self._rest = combined._iterator, None
        start()
        if combined._iterator is not earlier:
            self._rng_at["made"] = now
        self._rng_at["read"] = RngSnapshot.now(self._loader_state, orders=True)

    def end_epoch(self) -> None:
        # Lightning stops at `len`, so the iterator of waypost's loader has not ended.
        if isinstance(loader := self._loader, DataLoader):
            end_epoch_if_read(loader)

    def state(self) -> dict[str, Any]:
        loop, fetcher = self._loop, self._loop._data_fetcher
        state = {"kind": type(self._loader).__name__, "stateful": self._is_stateful, "batches": loop.max_batches}
        state["reloaded"] = loop._last_train_dl_reload_epoch
        state["moments"] = {name: moment.encoded for name, moment in self._rng_at.items()}
        has_workers = tuple(map(replay.has_live_workers, self._validation_loaders))
        state["validation"] = self._validation._last_val_dl_reload_epoch, has_workers
        layout, rest = self._dealer.layout if self._dealer else None, self._rest if self.mid_epoch else None
        epoch, done = loop.epoch_progress.current.processed, self._done
        ranks, size = (layout.ranks, layout.batch_size) if layout else (self._trainer.world_size, None)
        position = Position(epoch, done, ranks, size, self._trainer.accumulate_grad_batches)._asdict()
        state["position"] = position | {"is_exact": rest is None or rest[0].begins_at(rest[1])}
        state |= {"layout": layout and layout._asdict(), "rest": rest and (rest[0].state(), rest[1])}
        state["size"] = self.size.state()
        if self._is_stateful:
            # Lightning reads a batch ahead of a loader that has no length.
            return state | {"loader": self._loader.state_dict(), "ahead": list(fetcher.batches)}
        return state | {"own": LoaderState(self._loader).state(orders=not self.mid_epoch)}

    def load(self, saved: dict[str, Any], ranks: int | None) -> None:
        """Keep a saved position for `resume`, and make Lightning build the loader again."""
        self._saved, self._saved_ranks, self._must_rebuild = saved, ranks, True
        if self._loop._data_fetcher is not None:
            # This fetcher was made before the data module was restored.
            self._loop._data_fetcher.teardown()
        self._loop._combined_loader = self._loop._data_fetcher = None

    def resume(self, restored: RngSnapshot) -> None:
        """Move the loader to the saved position, and go on with the `restored` global generators."""
        self._check_fits()
        saved, done = self._saved, self._done
        rest = self._rest_at(done)
        self._resume_validation(*saved["validation"])
        self._move(done, rest)
        if "size" in saved:
            self.size.adapt_schedules(saved["size"], saved["batches"], done, self._done, self._is_resized)
        restored.restore()
        if self._saved_ranks != self._trainer.world_size and self._dealer and self._dealer.shuffles_from_globals:
            share_generators()
        if done < saved["batches"] and self._done == self._loop.max_batches:
            self._end_dropped_batches()

    def _move(self, done: int, rest: tuple[Remainder, int] | None) -> None:
        saved, loop, fetcher = self._saved, self._loop, self._loop._data_fetcher
        imported(self._trainer, "loops.fit_loop")._set_sampler_epoch(
            self._loader, max(loop.epoch_progress.current.started - 1, 0)
        )
        if self._is_stateful:
            self._loader.load_state_dict(saved["loader"])
            if self.mid_epoch and saved["batches"] != loop.max_batches:
                done = self.count_by_loader()
            fetcher.iterator = iter(loop._combined_loader)
            fetcher.reset()
            fetcher.batches, fetcher.fetched = saved["ahead"], done + len(saved["ahead"])
            if self.mid_epoch and is_stream(self._loader):
                fetcher.done = not has_batch_left(self._loader)
            return
        if self._trainer.is_global_zero:
            replay.warn_of_hidden_state(self._loader, self._trainer.current_epoch)
        assert self._dealer is not None
        if self.mid_epoch and rest is None:
            self._replay(done)
        if saved.get("layout") and self._is_resized:
            self._dealer.load_generators(saved["own"], Layout(**saved["layout"]))
        else:
            # At another world size every rank would get rank 0's seed, and might then read the same samples.
            self._dealer.state.load(saved["own"], only_generators=self._is_resized)
        if rest is not None:
            self._read_rest(self._dealer, *rest, done)

    def _rest_at(self, done: int) -> tuple[Remainder, int] | None:
        """The rest of an epoch that began at another size, with the batch count at which it begins."""
        saved, dealer = self._saved, self._dealer
        if dealer is None or not saved.get("layout") or not self.mid_epoch:
            return None
        earlier = saved["rest"] and (Remainder.of(saved["rest"][0]), saved["rest"][1])
        if not self._is_resized:
            return earlier or None
        layout, now = Layout(**saved["layout"]), dealer.layout
        check_same_data(layout, now)
        if earlier:
            rest = earlier[0].resized(now, done - earlier[1])
        else:
            # Workers begin at once, and so does Lightning with a loader that has no length.
            read = None if layout.workers or layout.batches is None else saved["moments"]["read"]
            drew_seed = not (self._loader.persistent_workers and self._trainer.current_epoch)
            rest = Remainder.begun(layout, now, done, saved["moments"]["made"], read, drew_seed)
        if now.batches is None:
            return rest, math.ceil(done / saved["position"]["accumulation"]) * self._trainer.accumulate_grad_batches
        return rest, now.batches - (rest.count(dealer) or 0)

    def _read_rest(self, dealer: Dealer, rest: Remainder, first: int, done: int) -> None:
        fetcher, self._rest = self._loop._data_fetcher, (rest, first)
        done = self.count_from(first) if self._is_resized else done
        batches = rest.load(dealer, done - first, 0, lambda: None)
        fetcher.iterator = ((batch, index, 0) for index, batch in enumerate(batches, done))
        fetcher.reset()
        if fetcher.length is None and (ahead := next(fetcher.iterator, None)) is not None:
            fetcher.batches = [ahead]
        fetcher.fetched = done + len(fetcher.batches)

    def count_from(self, done: int) -> int:
        counts = self._loop.epoch_loop.batch_progress.current
        counts.ready = counts.started = counts.processed = counts.completed = done
        return done

    def count_by_loader(self) -> int:
        """Set the batch count by the position of waypost's loader, whose global batch may have changed."""
        if is_stream(self._loader):
            return self.count_from(min(self._done, self._loop.max_batches))
        return self.count_from(min(len(self._loader) - batches_left(self._loader), self._loop.max_batches))

    def _end_dropped_batches(self) -> None:
        """Do what follows an epoch's last batch, if the samples that were left make no whole batch at this size."""
        epoch_loop = self._loop.epoch_loop
        epoch_loop.batch_progress.is_last_batch = True
        epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        if epoch_loop._should_check_val_fx(self._loop._data_fetcher):
            self._trainer.validating = True
            epoch_loop.val_loop.run()
            self._trainer.training = True

    def _resume_validation(self, reloaded: float, had_workers: tuple[bool, ...]) -> None:
        """Build the validation loaders and start their workers as the saved run had, since both draw random numbers."""
        if had_workers:
            self._validation.setup_data()
            self._validation._last_val_dl_reload_epoch = reloaded
        for loader, running in zip(self._validation_loaders, had_workers, strict=False):
            if running != replay.has_live_workers(loader):
                replay.set_live_workers(loader, running)

    def _replay(self, batches: int) -> None:
        fetcher, epoch = self._loop._data_fetcher, self._trainer.current_epoch
        self._rng_at |= {name: RngSnapshot.decoded(self._saved["moments"][name]) for name in ("made", "read")}
        # One batch must really be loaded, to decide the order.
        with replay.skipping_batches(self._loader, batches - 1, had_workers=epoch > 0, replay=self._replays) as passed:
            self._rng_at["made"].restore(self._loader_state)
            iter(fetcher)
            fetcher.fetched += passed
            self._rng_at["read"].restore(self._loader_state)
            for done in range(passed, batches):
                if next(fetcher, None) is None:
                    raise MismatchError(f"the checkpoint is {batches} batches into an epoch that now ends by {done}")

    def _check_fits(self) -> None:
        saved, kind, ranks = self._saved, type(self._loader).__name__, self._trainer.world_size
        if (saved["kind"], saved["stateful"]) != (kind, self._is_stateful):
            before = f"{saved['kind']} {'with' if saved['stateful'] else 'without'} a state_dict"
            now = f"{kind} {'with' if self._is_stateful else 'without'} a state_dict"
            raise MismatchError(f"the checkpoint's train loader was a {before}, and this one is a {now}")
        if isinstance(self._loader, DataLoader) or (saved.get("layout") and self._is_resized):
            return
        portable = not (self._is_stateful or self.mid_epoch)
        if self._saved_ranks != ranks and not portable:
            raise MismatchError(
                f"the train loader's position is that of {self._saved_ranks} rank(s), and there are now {ranks}; "
                "a loader's own state_dict fits one number, and an older release's position does until its epoch ends"
            )
        if self.mid_epoch and saved["batches"] != self._loop.max_batches:
            raise MismatchError(
                f"the checkpoint is amid an epoch of {saved['batches']} batches, which now has "
                f"{self._loop.max_batches}; keep the dataset, the loader and limit_train_batches until it ends"
            )

    def _new_dealer(self) -> Dealer | None:
        if (state := self._loader_state) is None:
            return None
        limit = self._loop._combined_loader.limits[0]
        # The accumulation may change from epoch to epoch, and Lightning's batch count does not depend on it.
        return Dealer(self._loader, state, self._trainer.world_size, 1, None if math.isinf(limit) else limit)

    @property
    def _is_resized(self) -> bool:
        if self._dealer is not None and self._saved.get("layout"):
            return Layout(**self._saved["layout"]).size != self._dealer.layout.size
        is_rebatched = isinstance(self._loader, DataLoader) and self._saved["batches"] != self._loop.max_batches
        return bool(is_rebatched or self._saved_ranks != self._trainer.world_size)

    @property
    def _done(self) -> int:
        return int(self._loop.epoch_loop.batch_progress.current.ready) if self.mid_epoch else 0

    @property
    def _loader(self) -> Any:
        return self._loop._combined_loader.flattened[0]

    @property
    def _is_stateful(self) -> bool:
        return as_stateful(self._loader) is not None

    @property
    def _loader_state(self) -> LoaderState | None:
        is_plain = not self._is_stateful and isinstance(self._loader, torch.utils.data.DataLoader)
        return LoaderState(self._loader) if is_plain else None

    @property
    def _validation_loaders(self) -> list[Any]:
        combined = self._validation._combined_loader
        return [] if combined is None else list(combined.flattened)


def batch_arguments(trainer: Any) -> dict[str, Argument]:
    if (loader := _compared_loader(trainer)) is None:
        return {}
    size = global_batch_of(loader) if isinstance(loader, DataLoader) else batch_size_of(loader)
    return as_arguments({"the batch size": size}, follows_ranks=True)


def loader_arguments(trainer: Any) -> dict[str, Argument]:
    """The dataset and batch size. Lightning makes the loader only after the data module has been restored."""
    if (loader := _compared_loader(trainer)) is None:
        return {}
    if is_stream(loader):
        return batch_arguments(trainer) | {TRAINING_DATA: Argument(stream_digest(loader))}
    if isinstance(loader, DataLoader):
        return batch_arguments(trainer) | {
            TRAINING_DATA: Argument(fingerprint(loader.dataset, torch_loader_of(loader)))
        }
    # Without a DistributedSampler, the program may give each rank a dataset of its own.
    is_sharded = any(isinstance(part, DistributedSampler) for part in replay.loader_parts_of(loader))
    follows_ranks = (trainer.world_size > 1 and not is_sharded) or isinstance(loader.dataset, IterableDataset)
    return batch_arguments(trainer) | {TRAINING_DATA: Argument(fingerprint(loader.dataset, loader), follows_ranks)}


def _compared_loader(trainer: Any) -> Any:
    combined = trainer.fit_loop._combined_loader
    loader = None if combined is None else combined.flattened[0]
    # A loader that is reloaded is meant to change, and may depend on the weights.
    is_known = isinstance(loader, DataLoader | torch.utils.data.DataLoader)
    return loader if is_known and not trainer.reload_dataloaders_every_n_epochs else None
