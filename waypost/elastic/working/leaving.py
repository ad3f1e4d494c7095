"""Telling a `break` from an error, for a generator that is being closed. Python gives it GeneratorExit for both."""

import dis
import inspect
from types import FrameType

# With these a `break` or `return` drops a loop's iterator. They cannot raise, so no error is unwinding at one of them.
_DROPS_ITERATOR = "POP_TOP", "POP_ITER"


def is_left_on_purpose(frame: FrameType | None) -> bool:
    """Whether the loop over the generator that runs in `frame` is certain to have ended by `break` or `return`."""
    # A wrapper such as tqdm is a generator too, and is closed along with it.
    while frame is not None and frame.f_code.co_flags & inspect.CO_GENERATOR:
        frame = frame.f_back
    return frame is not None and dis.opname[frame.f_code.co_code[frame.f_lasti]] in _DROPS_ITERATOR
