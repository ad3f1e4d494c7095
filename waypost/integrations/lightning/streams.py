"""Lightning's fetcher for a `waypost.DataLoader` of a stream."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from waypost.data.loader import has_batch_left, is_stream
from waypost.integrations.lightning.packages import imported
from waypost.runtime.patching import replaced


@contextmanager
def without_reading_ahead(trainer: Any) -> Iterator[None]:
    """If this block sets up a stream's loader, have Lightning ask it for the end of the epoch, and not read ahead.

    A batch that is read ahead is behind the loader's position, and is one rank's share at one world size.
    """
    module, stock = imported(trainer, "loops.fit_loop"), imported(trainer, "loops.fetchers")._PrefetchDataFetcher
    select = module._select_data_fetcher

    class StreamFetcher(stock):  # type: ignore[misc, valid-type]
        def __next__(self) -> Any:
            batch = super().__next__()
            self.done: bool = self.done or not has_batch_left(self.combined_loader.flattened[0])
            return batch

    def select_fetcher(*arguments: Any) -> Any:
        fetcher, loaders = select(*arguments), trainer.fit_loop._combined_loader.flattened
        is_ours = type(fetcher) is stock and len(loaders) == 1 and is_stream(loaders[0])
        return StreamFetcher(prefetch_batches=0) if is_ours else fetcher

    with replaced(module, "_select_data_fetcher", select_fetcher):
        yield
