"""Who may claim a root. An elastic job appoints one writer after another; a stale one must not fence a newer one."""

from typing import NamedTuple

from msgspec import Struct

from waypost.errors import ErrorCode, FencedError
from waypost.universal_format.checksums import Count

_KEPT_JOBS = 48


class FencingToken(NamedTuple):
    job: str
    # Rises with each writer that the job appoints. None for a writer that the job's program created itself.
    term: int | None = None


class JobOwnership(Struct, frozen=True):
    """Which elastic job owns the root, as the log records it. `job` is empty if the writer belongs to no job."""

    job: str
    term: Count
    # The jobs that the root has been taken from, oldest first.
    ousted: list[str]


def ownership_after_claim(present: JobOwnership | None, claimant: FencingToken | None, url: str) -> JobOwnership | None:
    """The ownership after a claim. Raises `FencedError` if the claimant, or its job, has been replaced already."""
    if present is None and claimant is None:
        return None
    present, (job, term) = present or JobOwnership("", 0, []), claimant or FencingToken("")
    if job in present.ousted:
        raise taken_over(url)
    if job != present.job:
        ousted = [*present.ousted, present.job] if present.job else present.ousted
        return JobOwnership(job, term or 0, ousted[-_KEPT_JOBS:])
    if term is not None and term < present.term:
        raise FencedError(f"this job has since given {url} to another of its workers")
    return JobOwnership(job, term or present.term, present.ousted)


def taken_over(url: str) -> FencedError:
    message = f"another writer has taken over {url}, so this job can never save again; run one job per root"
    return FencedError(message, code=ErrorCode.TAKEN_OVER)
