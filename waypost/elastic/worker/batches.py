"""Which samples each microbatch has at any world size: as indices, or as batches from a loader."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from waypost.data.feed import describe_samples
from waypost.data.indexed import permutation
from waypost.data.loader import DataLoader, feed_of
from waypost.elastic.worker.tracked import objects_in
from waypost.errors import UsageError

_NAME = "data"
_order = lru_cache(maxsize=2)(permutation)


@dataclass(frozen=True)
class BatchSchedule:
    """Which samples each microbatch has. Every batch is whole, so one may reach into the next epoch."""

    samples: int  # 0 if a loader has them. Each step then has a schedule of its own, which gives only the sizes
    global_batch: int
    microbatch: int
    shuffle: bool
    seed: int
    # The FSDP ranks of a sharded replica take each microbatch together, in equal parts. This worker's is `part`.
    parts: int = 1
    part: int = field(default=0, repr=False)

    @property
    def count(self) -> int:
        """The number of microbatches in a step. The last may be short."""
        return -(-self.global_batch // self.microbatch)

    def size_of(self, microbatch: int) -> int:
        return min(self.microbatch, self.global_batch - microbatch * self.microbatch)

    def indices(self, step: int, microbatch: int) -> list[int]:
        left = self.size_of(microbatch) // self.parts
        at = step * self.global_batch + microbatch * self.microbatch + self.part * left
        found: list[int] = []
        while len(found) < left:
            epoch, start = divmod(at + len(found), self.samples)
            stop = min(start + left - len(found), self.samples)
            found += self._between(epoch, start, stop)
        return found

    def describe(self, step: int) -> str:
        """Which samples a step has, for a log. A `waypost.DataLoader` with this seed has the same order."""
        first, stop, size = step * self.global_batch, (step + 1) * self.global_batch, self.samples
        epochs = range(first // size, -(-stop // size))
        pieces = [(epoch, max(0, first - epoch * size), min(size, stop - epoch * size)) for epoch in epochs]
        return describe_samples(pieces, self._between)

    def _between(self, epoch: int, start: int, stop: int) -> Iterable[int]:
        return _order(self.samples, self.seed, epoch)[start:stop].tolist() if self.shuffle else range(start, stop)


def track_loader(state: dict[str, Any], loader: Any) -> None:
    if not isinstance(loader, DataLoader):
        raise UsageError(
            f"data= takes a waypost.DataLoader, whose order does not depend on the workers, not a "
            f"{type(loader).__module__}.{type(loader).__name__}; give the dataset to waypost.DataLoader()"
        )
    if not any(value is loader for value in objects_in(state)) and state.setdefault(_NAME, loader) is not loader:
        raise UsageError(f"the loader would be tracked as {_NAME!r}, which is taken; give it a name in job.track()")


class LoadedBatches:
    """The loader's position moves only at a commit, so an aborted step comes again with the same samples."""

    def __init__(self, loader: DataLoader) -> None:
        self._loader, self._feed = loader, feed_of(loader)
        # How many FSDP ranks of a replica take each of the step's samples.
        self.copies = 1
        self._preloading: Iterator[None] = iter(())

    @property
    def epoch(self) -> int:
        return self._loader.epoch

    def next_schedule(self, full: BatchSchedule) -> BatchSchedule:
        """The microbatches of the next step. An epoch's last batch may be short."""
        size = self._feed.size()
        # FSDP's mean over its ranks is right only if all have as many samples. If they cannot, all take the same ones.
        self.copies = full.parts if size % full.parts else 1
        return replace(full, global_batch=size, microbatch=min(full.microbatch // self.copies, size))

    def load(self, batches: BatchSchedule, mine: Sequence[int]) -> Callable[[int], Any]:
        """Returns a function that gives each of `mine` once. The loader's workers load those of later steps ahead."""
        parts, spans = batches.parts // self.copies, []
        for microbatch in mine:
            length = batches.size_of(microbatch) // parts
            start = microbatch * batches.microbatch + batches.part % parts * length
            spans.append(range(start, start + length))
        loading, loaded = zip(mine, self._feed.load(spans), strict=False), dict[int, Any]()

        self._preloading = self._feed.preload(spans)

        def take(microbatch: int) -> Any:
            # They are loaded in order, though a short one is trained on first.
            while microbatch not in loaded:
                try:
                    loaded.update([next(loading)])
                except (ConnectionError, EOFError) as error:
                    # This is all that torch says if a loader worker dies while its tensors are being fetched.
                    raise ConnectionError(f"the loader has lost a worker process or its source: {error!r}") from error
            return loaded.pop(microbatch)

        return take

    def load_ahead_until(self, is_over: Callable[[], bool]) -> None:
        """No thread does this, since a dataset's noise comes from the same global generators as the model's dropout."""
        # The step that needs the failing sample meets the error again.
        with suppress(Exception):
            while not is_over():
                next(self._preloading)

    def report(self) -> bytes:
        return self._feed.report()

    def advance(self, reports: Iterable[bytes]) -> None:
        self._feed.advance(reports)

    def describe(self) -> str:
        """Which samples the next step has, for a log."""
        size = self._feed.size()
        epoch, position = self._feed.mark()
        return self._feed.describe((epoch, position), (epoch, position + size))

    def skip(self, steps: int) -> None:
        """Move past the batches of steps that are left out. It needs no other worker, so a stream is read whole."""
        self._feed.skip(steps)

    def close(self) -> None:
        self._feed.close()
