"""Work in stages that all ranks pass or fail together. The same code can also run on one rank, with no messages."""

from collections.abc import Callable
from itertools import count
from typing import Any

from waypost.checkpoint.coordination.coordinator import Coordinator


class Rounds:
    """Rounds for a rank that works alone. `watch` runs storage work under a deadline."""

    def __init__(self, watch: Callable[[Callable[[], Any]], Any], rank: int = 0, size: int = 1) -> None:
        self.watch, self.rank, self.size = watch, rank, size

    def run(self, doing: str, work: Callable[[], Any], decide: Any = None, types: tuple[Any, Any] = (Any, None)) -> Any:
        """Do `work` on every rank, and return to all what `decide` makes of the list of their results."""
        results = [work()]
        return decide(results) if decide else None


class CollectiveRounds(Rounds):
    """Rounds of all the coordinator's ranks, numbered under `topic`."""

    def __init__(self, coordinator: Coordinator, topic: str) -> None:
        super().__init__(coordinator.watch, coordinator.rank, coordinator.size)
        self._coordinator, self._topics = coordinator, (f"{topic}/{number}" for number in count(1))

    def run(self, doing: str, work: Callable[[], Any], decide: Any = None, types: tuple[Any, Any] = (Any, None)) -> Any:
        return self._coordinator.gather_decide(
            next(self._topics), doing, work, lambda results: [decide(results) if decide else None] * self.size, types
        )
