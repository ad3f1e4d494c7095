"""Who may claim a root. An elastic job has many writers, and one that comes late must not fence those after it."""

from typing import NamedTuple

from msgspec import Struct

from waypost.errors import ErrorCode, FencedError
from waypost.universal_format.checksums import Count

_KEPT_JOBS = 48


class FencingToken(NamedTuple):
    job: str
    # It rises with each writer that the job appoints. None for one that the job's program has made itself.
    term: int | None = None


class Succession(Struct, frozen=True):
    """As the log records it. `job` is empty while the writer belongs to none."""

    job: str
    term: Count
    # The jobs that the root has been taken from, oldest first.
    ousted: list[str]


def succeed(present: Succession | None, claimant: FencingToken | None, url: str) -> Succession | None:
    """What a claim makes of the succession. It raises if the claimant has been replaced already."""
    if present is None and claimant is None:
        return None
    present, (job, term) = present or Succession("", 0, []), claimant or FencingToken("")
    if job in present.ousted:
        raise taken_over(url)
    if job != present.job:
        ousted = [*present.ousted, present.job] if present.job else present.ousted
        return Succession(job, term or 0, ousted[-_KEPT_JOBS:])
    if term is not None and term < present.term:
        raise FencedError(f"this job has since given {url} to another of its workers")
    return Succession(job, term or present.term, present.ousted)


def taken_over(url: str) -> FencedError:
    message = f"another writer has taken over {url}, so this job can never save again; run one job per root"
    return FencedError(message, code=ErrorCode.TAKEN_OVER)
