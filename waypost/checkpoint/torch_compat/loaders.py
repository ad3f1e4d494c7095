"""The iterators and workers of data loaders. `import waypost` imports this module, so it must not import torch."""

import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any

from waypost.checkpoint.torch_compat import require

_WORKER_MODULES = ("torch.utils.data._utils.worker", "torchdata.stateful_dataloader.worker")


def is_worker_loop(target: object) -> bool:
    """Whether a process with this target is a loader's worker."""
    return getattr(target, "__name__", None) == "_worker_loop" and getattr(target, "__module__", "") in _WORKER_MODULES


def after_worker_signal_handlers(then: Callable[[], None]) -> None:
    """In a worker, before its loop starts: arrange for `then` to be called once torch has set its signal handlers."""
    from torch.utils.data._utils import signal_handling

    set_torch_handlers = require(signal_handling, "_set_worker_signal_handlers", "to keep loader workers alive")

    def set_handlers() -> None:
        set_torch_handlers()
        then()

    vars(signal_handling)["_set_worker_signal_handlers"] = set_handlers


def check_before_iteration(check: Callable[[Any], None]) -> None:
    """Patch all loader iterators, for the life of the process, to call `check(loader)` before workers start."""
    from torch.utils.data.dataloader import _BaseDataLoaderIter

    start = _BaseDataLoaderIter.__init__

    @wraps(start)
    def check_and_start(iterator: Any, loader: Any) -> None:
        try:
            check(loader)
        except BaseException:
            # The iterator's destructor would otherwise try to stop workers that it never had.
            iterator._shutdown = True
            raise
        start(iterator, loader)

    _BaseDataLoaderIter.__init__ = check_and_start  # type: ignore[method-assign,assignment]


def datasets_with_workers(objects: Iterable[object]) -> Iterator[Any]:
    """Yield the dataset of each loader or loader iterator among `objects` that has workers."""
    from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

    for found in objects:
        # Not isinstance, which would wake every lazy proxy in the process. An object may be half constructed.
        if DataLoader in (kinds := type(found).__mro__) and vars(found).get("num_workers"):
            yield vars(found).get("dataset")
        elif _BaseDataLoaderIter in kinds and vars(found).get("_num_workers"):
            # A loop over `DataLoader(...)` may keep no reference to the loader itself.
            yield vars(found).get("_dataset")


def quick_to_end(iterator: Iterator[Any]) -> Iterator[Any]:
    """Return a loader's iterator, having made sure that its workers can be told to end when it is collected.

    In a reference cycle, as after an exception, its queues would be closed first, and each worker would take 5 s.
    """
    queues = list(getattr(iterator, "_index_queues", ()))
    weakref.finalize(iterator, queues.clear)
    return iterator


def has_persistent_iterator(loader: Any) -> bool:
    return loader._iterator is not None


def start_persistent_iterator(loader: Any) -> None:
    loader._iterator = loader._get_iterator()


def around_next_iterator(loader: Any, context: Callable[[], AbstractContextManager[Any]]) -> None:
    """Have this loader create its next iterator inside `context()`."""

    def get_iterator() -> Any:
        del loader._get_iterator
        with context():
            return loader._get_iterator()

    loader._get_iterator = get_iterator


def has_unused_iterator(loader: Any) -> bool:
    """Whether torchdata's loader made an iterator to give its `state_dict`, which its next pass will then use."""
    return bool(vars(loader).get("_initial_iter_for_state_dict"))


def batches_taken(loader: Any) -> float:
    """How many batches torchdata's loader has handed out in this pass. NaN until a restored one begins its pass."""
    found = getattr(loader, "__dict__", {})
    return math.nan if found.get("next_iter_state") else getattr(found.get("_iterator"), "_num_yielded", 0)


def drop_iterator(loader: Any) -> None:
    """Have the loader's next pass make a new iterator."""
    loader._iterator = None
    if has_unused_iterator(loader):
        loader._initial_iter_for_state_dict = False


def pinned(batch: Any) -> Any:
    from torch.utils.data._utils.pin_memory import pin_memory

    return pin_memory(batch)
