"""Guards against ranks that are kept in globals. Under torchrun a rank never changes, but in restart mode it does."""

import os
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from waypost.errors import UsageError
from waypost.runtime.patching import replaced

_VARIABLES = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"


@contextmanager
def refusing_early_reads() -> Iterator[None]:
    """Refuse a program that reads its rank on import: with `os.getenv("RANK", 0)` every worker would be rank 0."""
    environment: Any = type(os.environ)
    read, reads = environment.__getitem__, list[str]()

    def watched(self: object, name: str) -> Any:
        if name in _VARIABLES and (where := _reader()):
            reads.append(f"{where} reads {name}")
        return read(self, name)

    try:
        with replaced(environment, "__getitem__", watched):
            yield
    finally:
        # Raised here, since the program might catch it at the read. It also explains the KeyError of a bare read.
        if reads:
            raise UsageError(f"{reads[0]} on import, before there is one; read it inside the function")


def _reader() -> str:
    """The file and line that reads the variable. Empty for an installed library, since those read it again later."""
    for frame, line in traceback.walk_stack(sys._getframe(2)):
        if frame.f_globals.get("__name__") not in ("os", "collections.abc"):
            path = Path(frame.f_code.co_filename)
            installed = {"site-packages", "dist-packages"} & {*path.parts}
            return "" if installed or path.is_relative_to(sysconfig.get_path("stdlib")) else f"{path}:{line}"
    return ""


def forget_ranks() -> None:
    """Reset accelerate, which would go on sharing out the data by the first call's rank and world size."""
    if (state := sys.modules.get("accelerate.state")) is not None:
        for singleton in (state.PartialState, state.AcceleratorState, state.GradientState):
            singleton._reset_state()
