"""Objects that only rank 0 has, such as a TensorBoard writer, in a job whose rank 0 may change."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any


class RankZeroObjects:
    """Those that this worker has made since it became rank 0."""

    def __init__(self) -> None:
        self._made: dict[object, Any] = {}

    def get(self, key: object, factory: Callable[[], Any]) -> Any:
        if key not in self._made:
            self._made[key] = factory()
        return self._made[key]

    def flush(self) -> None:
        for made in self._made.values():
            if callable(flush := getattr(made, "flush", None)) and not getattr(made, "closed", False):
                flush()

    def close(self) -> None:
        made, self._made = self._made, {}
        with ExitStack() as stack:
            for one in made.values():
                if callable(close := getattr(one, "close", None)):
                    stack.callback(close)
