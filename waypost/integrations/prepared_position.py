"""The position of a loader that Accelerate has prepared: saving it, checking it, and fitting it to another size."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from accelerate.data_loader import DataLoaderAdapter, SeedableRandomSampler
from torch.utils.data import DataLoader, IterableDataset

from waypost.checkpoint.state.statefuls import is_stateful_loader
from waypost.checkpoint.torch_compat.loaders import has_unused_iterator
from waypost.data.layout import PROMPTS, Dealer, Layout, check_same_data, length_of
from waypost.data.position import Position
from waypost.data.remainder import Remainder, Resize
from waypost.data.replay import (
    LoaderState,
    RngSnapshot,
    check_resumable,
    generators_of,
    has_live_workers,
    loader_parts_of,
    samplers_of,
)
from waypost.data.stateful import Bookmarks
from waypost.errors import MismatchError, UsageError
from waypost.integrations.common import batch_size_of, check_release
from waypost.integrations.prepared_loaders import split_of

_TOO_OLD = "the run must go on as it was until its next save: this position is of a release that kept one size only"


def base_loader_of(loader: Any) -> Any:
    return loader.base_dataloader if isinstance(loader, DataLoaderAdapter) else loader


@dataclass
class Pass:
    """One iteration over the loader, with the states of the random generators that are needed to repeat it."""

    at_start: RngSnapshot
    # Accelerate reads one batch ahead, so the last fetch loaded the batch that comes next.
    before_last_fetch: RngSnapshot
    # Whether persistent workers were running at the start. If so, no seed was drawn for them.
    had_workers: bool
    batches: int = 0
    at_save: RngSnapshot | None = None  # set only between a restore and the resumption of the pass
    # For a pass that began at another size: its rest, and the value of `batches` at which that begins.
    rest: Remainder | None = None
    first: int = 0
    # False after `start_at`: only the replay of that pass gives the loader's own generators their states.
    knows_own: bool = True


class PreparedPosition:
    """Where a `ResumableLoader` stands. That class moves it."""

    checks_without_tensors = True
    # How the caller can do without a position that does not fit.
    advice = 'To leave the position out, restore with skip=["data"]'

    def __init__(self, loader: Any, accumulation: int) -> None:
        check_release("accelerate")
        self._loader, self._accumulation = loader, accumulation
        self._base = base_loader_of(loader)
        if not isinstance(self._base, DataLoader):
            kind = f"{type(self._base).__module__.partition('.')[0]}.{type(self._base).__name__}"
            raise UsageError(f"the training loader must be a torch.utils.data.DataLoader, not a {kind}")
        check_resumable(self._base)
        parts = loader_parts_of(self._base)
        self._seedable = [part for part in parts if isinstance(part, SeedableRandomSampler)]
        # A seedable sampler seeds its generator anew for each pass.
        generators = generators_of(part for part in parts if not isinstance(part, SeedableRandomSampler))
        if (shared := getattr(loader, "synchronized_generator", None)) is not None:
            generators.append(shared)
        self._state = LoaderState(self._base, generators)
        self._batch_size = batch_size_of(self._base)
        world = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
        self.dealer = Dealer(self._base, self._state, world, accumulation, length_of(loader), split_of(loader))
        self._bookmarks = Bookmarks(self._base, self.dealer.dataset)
        self._pass: Pass | None = None
        # Whether persistent workers must be running before the next pass. None unless a restore has just set it.
        self._needs_workers: bool | None = None
        # From a restore on another number of ranks until the next pass, the saved global generators are rank 0's.
        self._has_other_world = False
        # What the last restore did to the count of steps, if the size had changed.
        self.resize: Resize | None = None
        # The steps that were taken, less those that a run of today's size takes to come this far.
        self.step_offset = 0
        self.epoch = 0
        self.lacks_layout = False
        self._restores = 0

    @property
    def batches(self) -> int:
        """How many batches the current pass has yielded. After a change of size, as many as today's size would have."""
        return self._pass.batches if self._pass else 0

    def set_epoch(self, epoch: int) -> None:
        """End the current pass, unless it belongs to `epoch` and has yet to be resumed.

        Args:
            epoch: The number of the next pass. The wrapped loader gets it too.
        """
        if self._pass and not (self._pass.at_save and epoch == self.epoch):
            self._pass = None
            if self._needs_workers is not None:
                self._needs_workers = self._base.persistent_workers
        self.epoch = epoch
        if hasattr(self._loader, "set_epoch"):
            self._loader.set_epoch(epoch)

    def note_generators(self) -> None:
        """Make a pass that has yet to be resumed go on from the generators as they are now, as after an evaluation."""
        if self._pass and self._pass.at_save:
            self._pass.at_save = RngSnapshot.now(self._state)

    def state_dict(self) -> dict[str, Any]:
        """Describe this rank's position.

        Returns:
            The epoch, the batch count, the generators' states, and the settings that the position depends on.
        """
        current, layout = self._pass, self.dealer.layout
        now = self._at_save(current.at_save) if current and current.at_save else None
        now = now or RngSnapshot.now(self._state, orders=current is None)
        rest = current and current.rest
        is_exact = current is None or current.rest is None or current.rest.begins_at(current.first)
        return {
            "settings": self._settings(),
            "layout": layout._asdict(),
            "position": layout.position(self.epoch, self.batches, is_exact=is_exact),
            "step_offset": self.step_offset,
            "is_stateful": is_stateful_loader(self._base),  # for `waypost convert`
            "epoch": self.epoch,
            "iteration": getattr(self._loader, "iteration", None),
            "seeds": [sampler.initial_seed for sampler in self._seedable],
            "warm": current.had_workers if current else self._is_warm(),
            "batches": self.batches,
            "generators": now.own,
            "moments": [it.encoded for it in (current.at_start, current.before_last_fetch, now)] if current else [],
            "rest": (rest.state(), current.first) if current and rest else None,
            "knows_own": current is None or current.knows_own,
            "bookmarks": self._bookmarks.state(current.batches - 2 if current else None),
        }

    def check_state_dict(self, state: Any) -> None:
        """Check that the run can go on from a saved position, and change nothing.

        Args:
            state: What `state_dict` returned.

        Raises:
            MismatchError: The position is of other data, or of an epoch that cannot be finished at this size.
        """
        try:
            self._check(state)
        except MismatchError as error:
            raise MismatchError(f"{error}. {self.advice}") from None

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Check a saved position as `check_state_dict` does, and make the next pass begin there.

        Args:
            state: What `state_dict` returned.
        """
        self.check_state_dict(state)
        self._restores += 1
        self.epoch, self._needs_workers, self._pass = state["epoch"], state["warm"], None
        self.resize, self.step_offset, self.lacks_layout = None, state.get("step_offset", 0), "layout" not in state
        if state["moments"]:
            at_start, before_fetch, at_save = map(RngSnapshot.decoded, state["moments"])
            self._pass = Pass(at_start, before_fetch, state["warm"], state["batches"], at_save)
            self._pass.knows_own = state.get("knows_own", True)
            if state.get("rest"):
                self._pass.rest, self._pass.first = Remainder.of(state["rest"][0]), state["rest"][1]
        for sampler, seed in zip(self._seedable, state["seeds"], strict=False):
            sampler.initial_seed = seed
        if "bookmarks" in state:
            self._bookmarks.load(state["bookmarks"])
        if self._is_resized(state):
            saved = Layout(**state["layout"])
            self.dealer.load_generators(state["generators"], saved)
            self._go_on_from(saved, self._rest_of(state))
        else:
            self._state.load(state["generators"])
        if state["iteration"] is not None and hasattr(self._loader, "set_epoch"):
            self._loader.set_epoch(state["iteration"])

    def start_at(self, position: Position, at_start: RngSnapshot | None = None) -> None:
        """Make the next pass begin at a position that a framework's own checkpoint gives.

        The global generators are put back to their present states once the batch is reached.

        Args:
            position: The place, and the size of the run that reached it.
            at_start: The global generators that the epoch's order is drawn from. By default, the present ones.

        Raises:
            MismatchError: The epoch cannot be finished at this size. Nothing is changed then.
        """
        saved, now = self.dealer.layout_at(position), RngSnapshot.now(self._state, orders=True)
        at_start, rest = RngSnapshot((at_start or now).process, now.own), None
        is_warm = self._is_warm() if position.epoch == 0 else self._base.persistent_workers
        is_resized = saved.size != self.dealer.layout.size
        if is_resized and position.batches:
            if position.batches != saved.batches:
                _check_order_is_known(saved, self.dealer)
            rest = Remainder.begun(saved, self.dealer.layout, position.batches, at_start.encoded, None, not is_warm)
        self._pass = None
        self.set_epoch(position.epoch)
        self._needs_workers, self.resize, self.step_offset = is_warm, None, 0
        if position.batches:
            now = RngSnapshot.now(self._state)
            self._pass = Pass(at_start, now, is_warm, position.batches, now, knows_own=False)
            self._bookmarks.start_pass()
        if is_resized:
            self._go_on_from(saved, rest)

    def _check(self, state: Any) -> None:
        saved = state.get("settings") if isinstance(state, dict) else None
        if not isinstance(saved, dict):
            raise MismatchError("it is not the position of a prepared loader")
        if self._is_resized(state):
            check_same_data(Layout(**state["layout"]), self.dealer.layout)
            self._rest_of(state)
            return
        for name, value in self._settings().items():
            if saved.get(name) != value:
                why = "the position means nothing" if "layout" in state else _TOO_OLD
                raise MismatchError(f"{name} was {saved.get(name)} and is now {value}, so {why}")

    def _settings(self) -> dict[str, Any]:
        return {
            "the batch size": self._batch_size,
            "the number of samples": length_of(self._base.dataset),
            "the number of batches": length_of(self._loader),
            "gradient accumulation": self._accumulation,
            "the samplers": [type(part).__name__ for part in samplers_of(self._base)],
            "the number of the loader's generators": len(self._state.generators),
            # Each worker goes through an iterable dataset by itself.
            "num_workers": self._base.num_workers if isinstance(self._base.dataset, IterableDataset) else None,
        }

    def _is_warm(self) -> bool:
        """Whether the next pass draws no seed for workers."""
        if self._needs_workers is not None:
            return self._needs_workers
        # An unused iterator is dropped. With no workers, its successor can do without a seed just as well.
        return not self._base.num_workers if has_unused_iterator(self._base) else has_live_workers(self._base)

    def _is_resized(self, state: dict[str, Any]) -> bool:
        return "layout" in state and Layout(**state["layout"]).size != self.dealer.layout.size

    def _rest_of(self, state: dict[str, Any]) -> Remainder | None:
        if not state["moments"]:
            return None
        if state["rest"]:
            saved, first = state["rest"]
            return Remainder.of(saved).resized(self.dealer.layout, state["batches"] - first)
        saved, at_start = Layout(**state["layout"]), state["moments"][0]
        return Remainder.begun(saved, self.dealer.layout, state["batches"], at_start, None, not state["warm"])

    def _go_on_from(self, saved: Layout, rest: Remainder | None) -> None:
        """Turn the position, which is in the batches of `saved`, into today's."""
        now, steps = self.dealer.layout, -(-self.batches // saved.accumulation)
        steps_now, self._has_other_world = steps, saved.world != now.world
        if (current := self._pass) is not None:
            assert rest is not None and current.at_save is not None
            if now.steps is not None:
                # The short step is the epoch's last, as in any other epoch.
                steps_now = now.steps + (rest.count(self.dealer) or 0) // -now.accumulation
            own = self._state.state()
            at_save = replace(current.at_save, own=own)
            first = steps_now * now.accumulation
            self._pass = Pass(at_save, at_save, current.had_workers, first, at_save, rest, first)
            self._bookmarks.forget_marks()
        self.resize = Resize.between(saved, now, self.epoch, steps, steps_now)
        if saved.steps and now.steps:
            self.step_offset += round(self.resize.before - self.resize.after)

    def _at_save(self, saved: RngSnapshot) -> RngSnapshot:
        # The restore has given each rank generators of its own.
        return RngSnapshot(RngSnapshot.now().process, saved.own) if self._has_other_world else saved


def batches_in_pass(loader: PreparedPosition) -> int | None:
    """The count at which the pass under way ends, if it began at another size and its length is known."""
    current = loader._pass
    if current is None or current.rest is None or loader.dealer.layout.batches is None:
        return None
    return current.first + (current.rest.count(loader.dealer) or 0)


def check_world(loader: PreparedPosition, saved_world: int | None) -> None:
    """After a restore, refuse a position that is amid a pass, does not record its size, and was saved at another."""
    if loader.lacks_layout and loader.batches and saved_world != loader.dealer.layout.world:
        raise MismatchError(f"the data position was saved by {saved_world} rank(s), so {_TOO_OLD}. {loader.advice}")


def _check_order_is_known(saved: Layout, dealer: Dealer) -> None:
    # Accelerate gives a RandomSampler a generator of its own only on several ranks.
    is_plain = saved.samplers[-1:] == ["RandomSampler"] and dealer.loader.generator is None
    if saved.kind == PROMPTS or (is_plain and (saved.ranks == 1) != (dealer.layout.ranks == 1)):
        raise MismatchError(
            f"the checkpoint is amid an epoch on {saved.describe()}, and does not record that epoch's order; go on at "
            "that size until waypost has saved, and at any size from then on"
        )
