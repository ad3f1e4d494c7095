"""Turning what the ranks learn in the background, each in its own time, into one step boundary at which all act."""

import threading
from contextlib import suppress

from waypost.checkpoint.coordination.coordinator import Coordinator
from waypost.errors import WaypostError


class Alarm:
    """Until it is sounded, passing a boundary takes no message between ranks."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator, self._passed = coordinator, 0
        self._due: set[int] = set()
        self._agreeing = threading.Lock()

    def sound(self, topic: str) -> None:
        """Collective, on a background thread. Hold each loop at its next boundary, and choose the furthest of those."""
        # If the round fails so will the next save, which reports it.
        with self._agreeing, suppress(WaypostError):
            offer, doing = self._passed + 1, "agreeing on a step"
            self._due.add(self._coordinator.gather_decide(topic, doing, lambda: offer, lambda at: [max(at)] * len(at)))

    def pass_boundary(self) -> bool:
        """Count a step boundary, and return whether it is one that the ranks have chosen."""
        with self._agreeing:
            self._passed += 1
            is_due = self._passed in self._due
            self._due.discard(self._passed)
        return is_due
