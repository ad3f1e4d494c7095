"""The thread of one stage of the save pipeline."""

import logging
import threading
from collections.abc import Callable
from queue import SimpleQueue

_log = logging.getLogger("waypost")


class Lane:
    """A thread that runs what it is given, in order. Its queue is bounded by the account of slots."""

    def __init__(self, name: str, done: Callable[[], None]) -> None:
        self._queue: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._done = done
        self.thread = threading.Thread(target=self._run, name=f"waypost-{name}", daemon=True)

    def put(self, task: Callable[[], None] | None) -> None:
        self._queue.put(task)

    def _run(self) -> None:
        while (task := self._queue.get()) is not None:
            try:
                task()
            except Exception:
                # Without its thread, every later job would wait for ever.
                _log.exception("a background task failed")
            finally:
                del task
                self._done()
