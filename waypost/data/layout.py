"""How a torch loader deals an epoch out to ranks and batches, and which changes of that a run can go on through.

An epoch is one *order* of samples, of which every batch takes the next few on each rank. So a run of any size can go on
from a count of samples, once it has the order. `waypost.data.remainder` does that.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import cycle, islice
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset

from waypost.data.position import Position
from waypost.data.replay import LoaderState, samplers_of
from waypost.errors import MismatchError

# What an order is made of. A batch sampler of the program's own gives whole BATCHES, which must not be cut anew.
# transformers' BatchRebalanceSampler gives whole STEPS, and TRL's RepeatSampler gives PROMPTS, each several times.
SAMPLES, STREAM, BATCHES, STEPS, PROMPTS = "samples", "stream", "batches", "steps", "prompts"
# The samplers that can stand in for one that a framework replaces by a DistributedSampler.
STOCK_SAMPLERS = (["RandomSampler"], ["SequentialSampler"])
# These depend on the batch size only through their attributes, so one of another size can give the old order.
_ADJUSTABLE = ("LengthGroupedSampler", "RepeatSampler", "BatchRebalanceSampler")
_SELF_SEEDING = ("SequentialSampler", "SeedableRandomSampler", "BatchRebalanceSampler", "RepeatSampler")


class Split(NamedTuple):
    """How a framework's wrapper shares a loader between the ranks."""

    rank: int = 0
    ranks: int = 1
    cuts: bool = False  # the loader's batch is that of all ranks together
    pads: bool = False  # the last batch is filled up from the start of the epoch
    dispatches: bool = False  # rank 0 loads the batches of all ranks
    wrapper: Any = None  # the sampler or dataset that does it, which is no part of the order


class Layout(NamedTuple):
    """What is saved of a `Dealer`. It has only plain values."""

    world: int
    ranks: int  # fewer than `world` if several read the same batches, as under tensor parallelism
    batch_size: int | None  # of one rank
    accumulation: int
    batches: int | None  # of one rank, in an epoch
    kind: str
    is_shared: bool  # False if each rank has an order of its own
    samples: int | None  # of the dataset
    length: int | None  # of the order
    per_batch: int  # how many entries of the order a batch takes, on all ranks that share it
    repeats: int  # how many entries each item of the order becomes
    group: int  # how many items are repeated together
    # The samplers that make the order, outermost first, with their integer attributes.
    samplers: list[str]
    options: list[dict[str, int]]
    # For the loader and then each of those samplers, the index of its generator in the `LoaderState`.
    generators: list[int | None]
    is_distributed: bool
    shuffle_seed: int | None  # with which a DistributedSampler permutes this epoch
    # Each worker cuts its own part of a stream into chunks of this size, so their order depends on it.
    chunk: int
    workers: int
    drops: bool
    reseeds: bool  # Accelerate's shard of a stream seeds the stream's generator with the epoch

    @property
    def size(self) -> tuple[int, int, int | None, int]:
        return self.world, self.ranks, self.batch_size, self.accumulation

    @property
    def global_batch(self) -> int:
        """The samples of one optimizer step, or its batches if they have no fixed size."""
        if self.kind == STEPS:
            return self.options[0]["effective_batch_size"]
        return self.ranks * (self.batch_size or 1) * self.accumulation

    @property
    def steps(self) -> int | None:
        return None if self.batches is None else -(-self.batches // self.accumulation)

    def position(self, epoch: int, batches: int, *, is_exact: bool) -> dict[str, Any]:
        """The place for readers that know nothing of layouts. `is_exact` if skipping `batches` leads there."""
        position = Position(epoch, batches, self.ranks, self.batch_size, self.accumulation)
        return position._asdict() | {"is_exact": is_exact}

    def describe(self) -> str:
        batches = "batches" if self.batch_size is None else f"batches of {self.batch_size}"
        return f"{self.world} rank(s) with {batches} and an accumulation of {self.accumulation}"


class Dealer:
    """A live loader's layout, and the parts of it that make the order and deal it out.

    `batches` is the number that the framework takes in an epoch, and `split` how it shares the loader, if it does.
    """

    def __init__(
        self,
        loader: Any,
        state: LoaderState,
        world: int,
        accumulation: int,
        batches: int | None,
        split: Split | None = None,
    ) -> None:
        self.loader, self.state, self.dataset = loader, state, loader.dataset
        self.distributed: Any = None
        self.samplers: list[Any] = []
        if isinstance(self.dataset, IterableDataset):
            self.dataset = self.dataset.dataset if split and split.wrapper is self.dataset else self.dataset
            kind, size, self._drops = STREAM, loader.batch_size, loader.drop_last
        else:
            kind, size = self._take_apart([it for it in samplers_of(loader) if not (split and it is split.wrapper)])
        if self.distributed is not None and split is not None and split.ranks > 1:
            # The data is sharded twice, and the wrapper takes the first shard for the order.
            self.samplers, self.distributed = [self.distributed, *self.samplers], None
        elif self.distributed is not None:
            split = Split(self.distributed.rank, self.distributed.num_replicas)
        self.split, self.is_batched = split or Split(), size is not None
        ranks = self.split.ranks
        batch_size = size and (size // ranks if self.split.cuts else size)
        per_batch = (1 if self.split.cuts else ranks) if kind in (BATCHES, STEPS) else ranks * (batch_size or 1)
        first = self.samplers[0] if self.samplers else self.dataset
        length, repeats, group = length_of(first), 1, 1
        if kind == PROMPTS:
            length, repeats, group = first.num_samples, first.mini_repeat_count * first.repeat_count, first.batch_size
        elif kind == STEPS:
            length, repeats = len(first) // accumulation, accumulation
        is_shared = split is not None or world == 1 or kind == STEPS
        self._layout = Layout(
            world=world,
            ranks=ranks if is_shared and kind != STEPS else world,
            batch_size=batch_size,
            accumulation=accumulation,
            batches=batches,
            kind=kind,
            is_shared=is_shared,
            samples=length_of(self.dataset),
            length=length,
            per_batch=per_batch,
            repeats=repeats,
            group=group,
            samplers=[type(it).__name__ for it in self.samplers],
            options=[_options_of(it) for it in self.samplers],
            generators=[self._generator_index(it) for it in (loader, *self.samplers)],
            is_distributed=self.distributed is not None,
            shuffle_seed=None,
            chunk=(size or 1) if self.split.dispatches else per_batch,
            workers=loader.num_workers,
            drops=self._drops,
            reseeds=self.dataset is not loader.dataset,
        )

    def _take_apart(self, samplers: list[Any]) -> tuple[str, int | None]:
        """Find the samplers that make the order. Returns what it is made of, and the size of the loader's batches."""
        size, self._drops, self.samplers = None, False, samplers
        if self.loader.batch_sampler is not None or isinstance(samplers[0], BatchSampler):
            size = _options_of(samplers[0]).get("batch_size")
            self._drops = bool(getattr(samplers[0], "drop_last", False))
            if type(samplers[0]).__name__ != "BatchSampler" or not type(samplers[0]).__module__.startswith("torch"):
                return STEPS if type(samplers[0]).__name__ == "BatchRebalanceSampler" else BATCHES, size
            self.samplers = samplers[1:]
        first = type(self.samplers[0])
        # Lightning's wrapper takes a DistributedSampler's share of another sampler.
        is_wrapper = first.__name__ == "DistributedSamplerWrapper"
        if is_wrapper or getattr(first, "__iter__", None) is DistributedSampler.__iter__:
            self.distributed = self.samplers.pop(0)
        return PROMPTS if first.__name__ == "RepeatSampler" and first.__module__.startswith("trl.") else SAMPLES, size

    def _generator_index(self, owner: Any) -> int | None:
        generator = getattr(owner, "generator", None)
        return next((index for index, it in enumerate(self.state.generators) if it is generator), None)

    def depend_on(self, options: dict[str, int]) -> None:
        """Record settings that a stream was built from. An epoch cannot go on through a change of them."""
        self._layout = self._layout._replace(options=[options])

    def layout_at(self, position: Position) -> Layout:
        """The layout that this loader would have had in a run of `position`'s size, for a checkpoint that has none."""
        now, ranks, accumulation = self.layout, position.ranks, position.accumulation
        size = position.batch_size or now.batch_size
        is_whole = now.kind in (BATCHES, STEPS)
        sharing = ranks if now.is_shared else 1
        per_batch = (1 if self.split.cuts or now.kind == STEPS else sharing) if is_whole else sharing * (size or 1)
        options = [dict(it) for it in now.options]
        if now.kind == STEPS:
            options[0]["effective_batch_size"] = ranks * (size or 1) * accumulation
        elif now.samplers == ["LengthGroupedSampler"]:
            options[0]["batch_size"] = (size or 1) * accumulation
        elif now.kind == BATCHES and size is not None:
            options[0]["batch_size"] = size
        repeats = accumulation if now.kind == STEPS else now.repeats
        entries = None if now.length is None else now.length * repeats
        return now._replace(
            world=now.world if ranks == now.ranks else ranks,
            ranks=ranks,
            batch_size=size,
            accumulation=accumulation,
            batches=entries and (entries // per_batch if now.drops else -(-entries // per_batch)),
            per_batch=per_batch,
            repeats=repeats,
            options=options,
            chunk=(size or 1) if self.split.dispatches and not self.split.cuts else per_batch,
        )

    @property
    def layout(self) -> Layout:
        if self.distributed is None or not self.distributed.shuffle:
            return self._layout
        return self._layout._replace(shuffle_seed=self.distributed.seed + self.distributed.epoch)

    @property
    def shuffles_from_globals(self) -> bool:
        """Whether the ranks may agree on the order only while their global generators agree."""
        if not self._layout.is_shared or self._layout.ranks == 1 or self.split.dispatches:
            return False
        if self._layout.kind == STREAM:
            return True
        last = self.samplers[-1] if self.samplers else None
        return not (last is None or type(last).__name__ in _SELF_SEEDING or getattr(last, "generator", None))

    def load_generators(self, saved: list[Any], layout: Layout) -> None:
        """Load what a `LoaderState` saved under `layout`, whose loader may have had other generators than this."""
        ours = self.state.state()[: len(self.state.generators)]
        has_same_samplers = layout.samplers == self._layout.samplers
        pairs = list(zip(self._layout.generators, layout.generators, strict=False))
        for index, saved_index in pairs if has_same_samplers else pairs[:1]:
            if index is not None and saved_index is not None:
                # One generator may be listed several times.
                for at, generator in enumerate(self.state.generators):
                    ours[at] = saved[saved_index] if generator is self.state.generators[index] else ours[at]
        # With rank 0's seeds, ranks that have data of their own might all read the same samples.
        is_ours = layout.world == self._layout.world or self._layout.is_shared
        self.state.load([*ours, *(it for it in saved if isinstance(it, dict))], only_generators=not is_ours)

    def count(self, entries: int) -> int:
        """How many batches this rank makes of `entries` entries of the order."""
        whole, rest = divmod(entries, self._layout.per_batch)
        return whole + bool(rest and self._share([[0]] * rest, [[0]]))

    def deal(self, entries: Iterable[Any], start: Sequence[Any]) -> Iterator[Any]:
        """Yield the batches that this rank loads, as lists of `entries`. `start` is the first of the whole order."""
        entries, layout = iter(entries), self._layout
        while taken := list(islice(entries, layout.per_batch)):
            if not (share := self._share(taken, start)):
                continue
            if layout.kind in (BATCHES, STEPS):
                yield from map(self._cut, share)
            elif not self.is_batched:
                yield from share
            else:
                yield from (share[at : at + layout.chunk] for at in range(0, len(share), layout.chunk))

    def _share(self, taken: list[Any], start: Sequence[Any]) -> list[Any]:
        split, wanted = self.split, self._layout.per_batch
        if self.distributed is not None:
            spare = len(taken) % split.ranks
            trims = self.distributed.drop_last
            taken = taken[: len(taken) - spare] if trims else [*taken, *islice(cycle(start), -spare % split.ranks)]
        if self._drops and len(taken) < wanted:
            return []
        if self.distributed is not None:
            return taken[split.rank :: split.ranks]
        if split.dispatches or wanted == 1:
            return taken
        if split.pads:
            taken = [*taken, *islice(cycle(start), wanted - len(taken))]
        each = wanted // split.ranks
        return taken[split.rank * each : (split.rank + 1) * each]

    def _cut(self, batch: Any) -> Any:
        if not self.split.cuts or self.split.dispatches:
            return batch
        each = -(-len(batch) // self.split.ranks)
        return list(islice(cycle(batch), self.split.rank * each, (self.split.rank + 1) * each))


def check_same_data(saved: Layout, now: Layout) -> None:
    """Raise `MismatchError` if the dataset has another length, and a change of size does not explain it."""
    is_comparable = saved.world == now.world or (saved.is_shared and now.is_shared)
    if is_comparable and saved.samples != now.samples:
        raise MismatchError(
            f"the number of samples was {saved.samples} and is now {now.samples}, so the position means nothing"
        )


def obstacle(origin: Layout, now: Layout) -> str | None:
    """Why an epoch that began under `origin` cannot be finished under `now`. None if it can."""
    if not (origin.is_shared and now.is_shared) and (origin.world, origin.is_shared) != (now.world, now.is_shared):
        return "each rank reads data of its own, so it is not known which samples the ranks have read"
    if origin.kind != now.kind:
        return f"the loader's order was made of {origin.kind}, and is now made of {now.kind}"
    if now.kind == STREAM:
        if origin.workers != now.workers:
            return f"num_workers was {origin.workers} and is now {now.workers}, and a stream's order depends on it"
        return None if origin.options == now.options else "the stream is built from the batch size"
    if origin.length is None:
        return "the sampler has no length"
    if now.kind == STEPS and origin.global_batch != now.global_batch:
        return "train_sampling_strategy='batch_rebalance' makes whole steps, of one global batch"
    if origin.samplers != now.samplers:
        is_rebuilt = not origin.samplers or (origin.samplers in STOCK_SAMPLERS and now.is_distributed)
        return None if is_rebuilt else f"the samplers were {origin.samplers} and are now {now.samplers}"
    for name, before, after in zip(now.samplers, origin.options, now.options, strict=True):
        if name not in _ADJUSTABLE and (changed := [key for key in before if before[key] != after.get(key)]):
            return f"the {name}'s {changed[0]} was {before[changed[0]]} and is now {after.get(changed[0])}"
    if now.kind != PROMPTS and origin.length != now.length:
        return f"the sampler's length was {origin.length} and is now {now.length}"
    return None


def length_of(sized: Any) -> int | None:
    with suppress(TypeError, NotImplementedError):
        return len(sized)
    return None


def _options_of(sampler: Any) -> dict[str, int]:
    found = getattr(sampler, "__dict__", {}).items()
    # A `LoaderState` restores epochs and seeds.
    changing = ("epoch", "seed", "initial_seed")
    return {name: value for name, value in found if type(value) in (int, bool) and name.lstrip("_") not in changing}
