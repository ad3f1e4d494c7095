"""Running calls that may block for ever on threads that the caller can abandon."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Self, TypeVar

T = TypeVar("T")


def start_daemon(name: str, target: Callable[..., object], *arguments: object) -> threading.Thread:
    """Start a daemon thread. Unlike a pool's thread, it cannot keep the process alive when it is stuck."""
    thread = threading.Thread(target=target, args=arguments, name=name, daemon=True)
    thread.start()
    return thread


class BackgroundCall(Future[T]):
    """A call and its future result. `start` gives it a thread of its own; a long-lived thread calls `run` instead.

    An error of the class `catch` becomes the result, and any other goes to `threading.excepthook`. A caught error
    loses its traceback unless `keep_traceback` is set, since the frames would keep tensors and process groups alive.
    """

    def __init__(
        self, work: Callable[[], T], *, catch: type[BaseException] = BaseException, keep_traceback: bool = False
    ) -> None:
        super().__init__()
        self._work, self._catch, self._keep_traceback = work, catch, keep_traceback

    def start(self, name: str) -> Self:
        self._thread = start_daemon(name, self.run)
        return self

    def run(self) -> None:
        try:
            self.set_result(self._work())
        except self._catch as error:
            self.set_exception(error if self._keep_traceback else error.with_traceback(None))
        finally:
            del self._work  # what it refers to may have a destructor that blocks, which must run on this thread

    def join(self, seconds: float | None = None) -> bool:
        """Wait for the thread that `start` made, and return whether it has ended."""
        self._thread.join(seconds)
        return not self._thread.is_alive()
