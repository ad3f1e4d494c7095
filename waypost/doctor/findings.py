"""The job that the doctor is asked about, and the result of each check."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from waypost.checkpoint.options import DEFAULT_FOLDER


@dataclass(frozen=True, kw_only=True)
class PlannedJob:
    """The options of `waypost doctor` that describe the planned job."""

    root: str | None = None
    nbytes: int | None = None  # the size of one whole checkpoint
    nodes: int = 1
    keep: int | None = None
    grace: float | None = None
    staging_dir: str = DEFAULT_FOLDER
    local_dir: str | None = None
    single_writer: bool = False

    @property
    def share(self) -> int | None:
        """The bytes that one node writes."""
        return None if self.nbytes is None else -(-self.nbytes // self.nodes)


class CheckResult(NamedTuple):
    check: str
    status: Literal["ok", "warning", "problem", "skipped"]
    message: str
    fix: str | None = None  # what to do, unless the status is "ok"


def size(nbytes: float) -> str:
    """A number of bytes, for people."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes:.0f} bytes"
