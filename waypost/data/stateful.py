"""What torchdata's `StatefulDataLoader` adds to a position: the `state_dict` of a sampler or a dataset.

The loader's own state is not enough for a resume. It has no order for torch's samplers, loses the shuffle buffer of a
`datasets` stream, and fits one world size. So the loader is brought back as a plain one is, with these two additions.
"""

from collections import deque
from copy import deepcopy
from typing import Any

from torch.utils.data import IterableDataset

from waypost.checkpoint.state.statefuls import as_stateful, is_stateful_loader
from waypost.data.replay import samplers_of, stream_stages_of


class Bookmarks:
    """The states of a loader's parts at the start of the pass, and of a stream's loader at the last few batches.

    It is empty for any other loader than a `StatefulDataLoader`.
    """

    def __init__(self, loader: Any, dataset: Any) -> None:
        parts = [dataset, *samplers_of(loader)] if is_stateful_loader(loader) else []
        self._parts = [part for part in parts if as_stateful(part) is not None and not stream_stages_of(part)]
        # A dataset with a state of its own must see every load, unless the loader can jump past them.
        self.must_load = any(part is dataset for part in self._parts)
        is_stream = isinstance(dataset, IterableDataset) and dataset is loader.dataset
        self._loader = loader if self.must_load and is_stream else None
        self._at_start: list[Any] = []
        # A resume begins two batches before the saved one.
        self._marks: deque[tuple[int, Any]] = deque(maxlen=3)

    def start_pass(self) -> None:
        self._at_start = self._states()
        self._marks.clear()

    def mark(self, loaded: int) -> None:
        """Note the state of a stream's loader that has loaded `loaded` batches."""
        if self._loader is not None:
            self._marks.append((loaded, deepcopy(self._loader.state_dict())))

    def state(self, up_to: int | None) -> dict[str, Any]:
        """The states for a resume that skips at most `up_to` batches. None is for one between two passes."""
        if up_to is None:
            return {"parts": self._states(), "marks": []}
        return {"parts": self._at_start, "marks": [mark for mark in self._marks if mark[0] <= up_to][-1:]}

    def load(self, saved: dict[str, Any]) -> None:
        """Put the parts back to the start of the saved pass."""
        self._at_start = saved["parts"]
        self._marks = deque(saved["marks"], maxlen=3)
        for part, state in zip(self._parts, deepcopy(self._at_start), strict=False):
            part.load_state_dict(state)

    def jump(self) -> int:
        """Make the loader's next pass begin at the saved mark, and return how many batches that leaves out."""
        if self._loader is None or not self._marks:
            return 0
        loaded, state = self._marks[-1]
        self._loader.load_state_dict(deepcopy(state))
        return loaded

    def forget_marks(self) -> None:
        self._marks.clear()

    def _states(self) -> list[Any]:
        return [deepcopy(part.state_dict()) for part in self._parts]
