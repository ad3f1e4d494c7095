"""What the doctor is told about a job, and what it answers."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from waypost.checkpoint.options import DEFAULT_FOLDER


@dataclass(frozen=True, kw_only=True)
class Job:
    root: str | None = None
    # Of one whole checkpoint.
    nbytes: int | None = None
    nodes: int = 1
    keep: int | None = None
    grace: float | None = None
    staging_dir: str = DEFAULT_FOLDER
    local_dir: str | None = None
    single_writer: bool = False

    @property
    def share(self) -> int | None:
        """What one node writes."""
        return None if self.nbytes is None else -(-self.nbytes // self.nodes)


class Finding(NamedTuple):
    check: str
    status: Literal["ok", "warning", "problem", "skipped"]
    message: str
    # Only what is "ok" has none.
    fix: str | None = None


def size(nbytes: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes:.0f} bytes"
