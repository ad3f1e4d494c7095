"""Noticing when a function of torch.distributed falls back on the default group.

The functions themselves cannot be replaced: programs import them by name, and the compiler knows them by identity.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed as dist

from waypost.checkpoint.torch_compat import require

_c10d: Any = dist.distributed_c10d
# The modules of torch.distributed's functions, and of the decorators that some of them have.
_OWN_MODULES = _c10d.__name__, "torch.distributed.c10d_logger", "typing_extensions", "warnings", "_py_warnings"
_COLLECTIVE_WORDS = "all_", "barrier", "broadcast", "gather", "recv", "reduce", "scatter", "send"


class Use(NamedTuple):
    function: str  # the outermost one of torch.distributed, such as "all_reduce"
    is_collective: bool  # it talks to other ranks, and was given no group
    caller: str  # the module that called it


def on_use(check: Callable[[Use], None]) -> None:
    """From now on, call `check` whenever torch looks the default group up. It takes the place of an earlier `check`."""
    original = inspect.unwrap(require(_c10d, "_get_default_group", "to refuse collectives in a loop"))

    @functools.wraps(original)
    def get_default_group() -> Any:
        frame, outermost = inspect.currentframe(), None
        while frame is not None and (frame := frame.f_back) and frame.f_globals.get("__name__") in _OWN_MODULES:
            outermost = frame if frame.f_globals is vars(_c10d) else outermost
        if outermost is not None and frame is not None:
            name = outermost.f_code.co_name
            talks = any(word in name for word in _COLLECTIVE_WORDS) and outermost.f_locals.get("group") is None
            check(Use(name, talks, frame.f_globals.get("__name__", "")))
        return original()

    _c10d._get_default_group = get_default_group
