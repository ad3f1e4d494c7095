"""Noticing that a loop is left by `break` or `return`. Python gives a generator GeneratorExit for an error too."""

import dis
import inspect
from collections.abc import Generator, Iterator
from types import FrameType

from waypost.elastic.worker.step import Step
from waypost.errors import UsageError

# With this a `break` or `return` drops a loop's iterator. It cannot raise, so no error is unwinding at it. A loop that
# runs out uses other instructions. This holds on Python 3.11 to 3.14.
_DROPS_ITERATOR = dis.opmap["POP_TOP"]


class Steps(Iterator[Step]):
    """Each `for` gets a generator of its own, which a `break` closes even if a progress bar still holds this object."""

    def __init__(self, steps: Generator[Step, None, None]) -> None:
        self._steps, self._was_left = steps, False

    def __next__(self) -> Step:
        if self._was_left:
            raise UsageError("`break` has ended the job's steps; use one loop for all epochs, and see step.epoch")
        return next(self._steps)

    def __iter__(self) -> Iterator[Step]:
        try:
            while (step := next(self, None)) is not None:
                yield step
        except GeneratorExit:
            if is_left_on_purpose(inspect.currentframe()):
                self._was_left = True
                self._steps.close()
            raise


def is_left_on_purpose(frame: FrameType | None) -> bool:
    """Whether the loop over the generator that runs in `frame` is certain to have ended by `break` or `return`."""
    # A wrapper such as tqdm is a generator too, and is closed along with it.
    while frame is not None and frame.f_code.co_flags & inspect.CO_GENERATOR:
        frame = frame.f_back
    return frame is not None and frame.f_code.co_code[frame.f_lasti] == _DROPS_ITERATOR
