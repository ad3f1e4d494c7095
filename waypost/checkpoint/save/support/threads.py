"""The background threads of the save path: one for each stage, started when it gets its first task."""

import logging
import threading
from collections.abc import Callable
from queue import SimpleQueue

_log = logging.getLogger("waypost")
_Queue = SimpleQueue[Callable[[], None] | None]


class StageThreads:
    """Each thread runs its tasks in order. `changed` is notified after each task, and `Admission` bounds the queues."""

    def __init__(self, changed: threading.Condition) -> None:
        self._changed = changed
        self._threads: dict[str, tuple[threading.Thread, _Queue]] = {}
        self._tasks = 0

    @property
    def idle(self) -> bool:
        return not self._tasks

    def is_running(self, name: str) -> bool:
        """False in a forked child, which has none of the threads."""
        return name in self._threads and self._threads[name][0].is_alive()

    def submit(self, name: str, task: Callable[[], None]) -> None:
        with self._changed:
            self._tasks += 1
            if name not in self._threads:
                queue: _Queue = SimpleQueue()
                thread = threading.Thread(target=self._run, args=(queue,), name=f"waypost-{name}", daemon=True)
                self._threads[name] = thread, queue
                thread.start()
        self._threads[name][1].put(task)

    def wait(self, timeout: float | None = None) -> bool:
        """Wait until all are idle. False if `timeout` ran out first."""
        with self._changed:
            return self._changed.wait_for(lambda: self.idle, timeout)

    def close(self) -> None:
        for _, queue in self._threads.values():
            queue.put(None)
        for thread, _ in self._threads.values():
            if thread is not threading.current_thread():
                thread.join()

    def _run(self, queue: _Queue) -> None:
        while (task := queue.get()) is not None:
            try:
                task()
            except Exception:
                # The thread must go on, or every later job would wait for ever.
                _log.exception("a background task failed")
            finally:
                del task
                with self._changed:
                    self._tasks -= 1
                    self._changed.notify_all()
