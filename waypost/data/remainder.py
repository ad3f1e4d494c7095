"""The unread part of an epoch that began at another size: another number of ranks, batch size or accumulation.

The epoch's order is made again from the generators and the sampler's settings that it began with, and what is left of
it is dealt out at today's size. Only those settings and a count are saved, however often the size changes.
"""

import copy
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler

from waypost.checkpoint.device import streams
from waypost.checkpoint.state.generators import GeneratorState, generators_kept
from waypost.checkpoint.torch_compat.loaders import drop_iterator, pinned
from waypost.data.layout import PROMPTS, STEPS, STREAM, Dealer, Layout, obstacle
from waypost.data.replay import LoaderState, RngSnapshot
from waypost.errors import MismatchError
from waypost.runtime.patching import replaced

_log = logging.getLogger("waypost")
_Encoded = tuple[bytes, list[Any]]


class Resize(NamedTuple):
    """What a change of size does to the count of optimizer steps."""

    # The steps that this much data takes now, over those that it took.
    stretch: float
    # The steps that a run of the saved size takes to reach the position, and those that one of today's size does.
    # If an epoch has no length, only their ratio is known.
    before: float
    after: float

    @classmethod
    def between(cls, saved: Layout, now: Layout, epoch: int, steps: int, steps_now: int) -> "Resize":
        """`steps` of `epoch` were done at the saved size, which are `steps_now` at today's."""
        if not (saved.steps and now.steps):
            stretch = saved.global_batch / now.global_batch
            return cls(stretch, 1, stretch)
        return cls(now.steps / saved.steps, epoch * saved.steps + steps, epoch * now.steps + steps_now)


@dataclass(frozen=True)
class Remainder:
    """An epoch that began under `origin`, and whose rest is dealt out under `layout`."""

    origin: Layout
    layout: Layout
    # The generators when the epoch's iterator was made, and at its first read if other draws came between.
    made: _Encoded
    read: _Encoded | None
    # False if the iterator drew no seed for its workers, as when they are persistent and running.
    drew_seed: bool
    # What was read before `layout`: batches under `origin`, and then items of the order at other sizes.
    batches: int
    items: int = 0
    is_over: bool = False
    # Entries that were read of the next group of repeated items.
    head: int = 0

    @classmethod
    def of(cls, saved: dict[str, Any]) -> "Remainder":
        layouts: dict[str, Any] = {name: Layout(**saved[name]) for name in ("origin", "layout")}
        return cls(**saved | layouts)

    @classmethod
    def begun(
        cls, origin: Layout, now: Layout, batches: int, made: _Encoded, read: _Encoded | None, drew_seed: bool
    ) -> "Remainder":
        """The rest of an epoch of which `batches` were read under `origin`. Raises `MismatchError` if there is none."""
        is_over = origin.batches is not None and batches >= origin.batches
        return cls(origin, now, made, read, drew_seed, batches, 0, is_over)._checked(origin, batches * origin.per_batch)

    def resized(self, now: Layout, done: int) -> "Remainder":
        """The rest under `now`, after `done` more batches under `layout`."""
        entries = self.head + done * self.layout.per_batch
        items = self.items + _items_in(entries, self.layout)
        is_over, layout = self.is_over, self.layout
        if self._entries is not None:
            left = self._entries - done * layout.per_batch
            padding = -left % layout.ranks if layout.is_distributed else 0
            # The framework has ended the epoch if it drops what is left, though a smaller batch could hold that.
            is_over |= left <= 0 or (layout.drops and done > 0 and left + padding < layout.per_batch)
        return replace(self, layout=now, items=items, is_over=is_over)._checked(self.layout, entries)

    def _checked(self, saved: Layout, entries: int) -> "Remainder":
        """Refuse what cannot be dealt out, and carry over the part of a group that is among the `entries` read."""
        now = self.layout
        if not self.is_over and (why := obstacle(self.origin, now)) is not None:
            raise MismatchError(
                f"the run is amid an epoch on {saved.describe()}, and cannot finish it on {self.layout.describe()}: "
                f"{why}. Go on at the saved size until the epoch ends"
            )
        head = entries % (saved.repeats * saved.group) * now.repeats // saved.repeats
        # A group that cannot go on from the same step is begun again.
        goes_on = saved.group == now.group and head % (now.per_batch * now.accumulation) == 0
        return replace(self, head=head if goes_on else 0)

    def state(self) -> dict[str, Any]:
        return vars(self) | {"origin": self.origin._asdict(), "layout": self.layout._asdict()}

    def begins_at(self, batches: int) -> bool:
        """Whether the rest is what the loader gives by itself at today's size, after `batches` batches."""
        origin, now = self.origin, self.layout
        is_same_order = (origin.samplers, origin.options) == (now.samplers, now.options)
        return is_same_order and self._read * now.repeats + self.head == batches * now.per_batch

    @property
    def _read(self) -> int:
        """How many items of the order have been read."""
        return _items_in(self.batches * self.origin.per_batch, self.origin) + self.items

    @property
    def _entries(self) -> int | None:
        if self.origin.length is None:
            return None
        left = max(self.origin.length - self._read, 0)
        return max((left - left % self.layout.group) * self.layout.repeats - self.head, 0)

    def count(self, dealer: Dealer) -> int | None:
        """How many batches this rank has in the rest. None if only reading a stream can tell."""
        if self.is_over:
            return 0
        counts = [] if self._entries is None else [dealer.count(self._entries)]
        if self.layout.batches is not None:
            # A framework may end each epoch before the data does.
            counts.append(max(self.layout.batches - self._read * self.layout.repeats // self.layout.per_batch, 0))
        return min(counts, default=None)

    def load(self, dealer: Dealer, done: int, epoch: int, set_epoch: Callable[[], None]) -> Iterator[Any]:
        """This rank's batches of the rest, without the first `done`. It changes the global generators.

        `set_epoch` does what the framework does between the moment of `made` and making the iterator.
        """
        if self.is_over:
            return iter(())
        skipped = self.head + done * self.layout.per_batch
        if self.layout.kind == STREAM:
            return self._load_stream(dealer, skipped, epoch, set_epoch)
        with generators_kept():
            seed = torch.Generator().manual_seed(int(torch.empty((), dtype=torch.int64).random_()))
        order = self._order(dealer, set_epoch)
        if self.layout.kind == STEPS:
            rest = order[self._read * self.layout.repeats :]
        elif self.layout.kind == PROMPTS:
            rest = _repeated(order[self._read :], dealer.samplers[0])
        else:
            rest = order[self._read :]
        batches = list(dealer.deal(rest[skipped:], order[: self.layout.per_batch]))
        name = "sampler" if dealer.loader.batch_sampler is None else "batch_sampler"
        return iter(_copy_of(dealer.loader, generator=seed, **{name: batches}))

    def _order(self, dealer: Dealer, set_epoch: Callable[[], None]) -> list[Any]:
        """The whole order of the epoch. The samplers are left as they would be at its end."""
        origin, samplers = self.origin, dealer.samplers
        if origin.samplers != self.layout.samplers:
            kinds = {"RandomSampler": RandomSampler, "SequentialSampler": SequentialSampler}
            samplers = [kinds[name](range(origin.samples or 0)) for name in origin.samplers]
        generators = self._rewind(self.read or self.made, LoaderState(dealer.loader, [], only_samplers=True))
        set_epoch()
        if self.drew_seed and self.read is None:
            torch.empty((), dtype=torch.int64).random_(generator=generators[0])
        with ExitStack() as stack:
            for sampler, options, generator in zip(samplers, origin.options, generators[1:], strict=True):
                settings: dict[str, Any] = {} if origin.kind == STEPS else dict(options)
                if origin.kind == PROMPTS:
                    settings |= {"batch_size": 1, "mini_repeat_count": 1, "repeat_count": 1}
                if isinstance(getattr(sampler, "generator", ...), torch.Generator | None):
                    settings["generator"] = generator
                for name, value in settings.items():
                    if getattr(sampler, name, None) != value:
                        stack.enter_context(replaced(sampler, name, value, create=True))
            order = list(samplers[0] if samplers else range(origin.length or 0))
        for sampler, generator in zip(samplers, generators[1:], strict=True):
            if generator is not None and isinstance(live := getattr(sampler, "generator", None), torch.Generator):
                live.set_state(generator.get_state())
        if origin.shuffle_seed is None:
            return order
        places = torch.randperm(len(order), generator=torch.Generator().manual_seed(origin.shuffle_seed))
        return [order[place] for place in places.tolist()]

    def _rewind(self, moment: _Encoded, state: LoaderState) -> list[torch.Generator | None]:
        """Restore the global generators and `state`'s attributes. Returns copies of the generators under `origin`."""
        snapshot = RngSnapshot.decoded(moment)
        snapshot.restore()
        state.load([it for it in snapshot.own if isinstance(it, dict)])
        copies = {index: torch.Generator() for index in self.origin.generators if index is not None}
        for index, generator in copies.items():
            GeneratorState(generator).load_state_dict(snapshot.own[index])
        return [None if index is None else copies[index] for index in self.origin.generators]

    def _load_stream(self, dealer: Dealer, skipped: int, epoch: int, set_epoch: Callable[[], None]) -> Iterator[Any]:
        """Read the stream in the chunks that the epoch began with, and make today's batches of them in this process."""
        origin, loader, stream = self.origin, dealer.loader, dealer.dataset
        _log.warning("loading the epoch's earlier samples again to reach the saved position")
        generator = self._rewind(self.made, LoaderState(loader, []))[0]
        set_epoch()
        has_generator = isinstance(getattr(stream, "generator", None), torch.Generator)
        if origin.reseeds and has_generator and not hasattr(stream, "set_epoch"):
            stream.generator.manual_seed(epoch)
        if not (self.drew_seed or origin.workers):
            generator = torch.Generator()
        cutter = BatchSampler(loader.sampler, origin.chunk, origin.drops and origin.workers > 1)
        options = {"batch_sampler": cutter, "batch_size": origin.chunk, "drop_last": cutter.drop_last}
        options |= {"dataset": stream, "collate_fn": list, "pin_memory": False, "generator": generator}
        chunks = iter(_copy_of(loader, **options))
        if self.read is not None:
            self._rewind(self.read, LoaderState(loader, []))
        start: list[Any] = []
        for chunk in islice(chunks, self.batches * origin.per_batch // origin.chunk):
            start += chunk[: self.layout.per_batch - len(start)]
        samples = chain.from_iterable(chunks)
        for _ in islice(samples, self.items + skipped):
            pass
        # With no sample read before, the padding comes from the first that is.
        start += (ahead := list(islice(samples, not start)))
        batches = map(loader.collate_fn, dealer.deal(chain(ahead, samples), start))
        return map(pinned, batches) if loader.pin_memory and streams.is_available() else batches


def share_generators() -> None:
    """Give every rank the global CPU generators of rank 0. Collective."""
    if dist.is_initialized():
        states = [{name: state for name, state in RngSnapshot.now().process.items() if "cuda" not in name}]
        dist.broadcast_object_list(states)
        RngSnapshot(states[0], []).restore()


def _items_in(entries: int, layout: Layout) -> int:
    """How many items of the order are done with after `entries` entries."""
    return entries // (layout.repeats * layout.group) * layout.group


def _repeated(prompts: list[Any], sampler: Any) -> list[Any]:
    """What TRL's RepeatSampler makes of an order of prompts."""
    size = sampler.batch_size
    groups = (prompts[at : at + size] for at in range(0, len(prompts) - size + 1, size))
    return [it for group in groups for it in group * sampler.repeat_count for _ in range(sampler.mini_repeat_count)]


def _copy_of(loader: Iterable[Any], **changes: Any) -> Iterable[Any]:
    """A loader for one pass, with `loader`'s workers, collate function and other options but for `changes`."""
    other = copy.copy(loader)
    # Through `vars`, because DataLoader refuses to have these attributes assigned.
    vars(other).update(changes, persistent_workers=False)
    drop_iterator(other)
    return other
