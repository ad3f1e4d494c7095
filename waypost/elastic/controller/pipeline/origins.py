"""Where a bad value began. It spreads along a microbatch's path, so the workers after that place only pass it on."""

from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from math import inf, isclose, isfinite
from typing import NamedTuple

from waypost.elastic.controller.state import Worker
from waypost.elastic.protocol.plans import Pass, StageLayout, StageReport
from waypost.recovery.blame import ROUNDING, Result

# A norm that is this many times that of the last steps marks an origin. A batch that is merely hard stays below it.
_JUMP = 10.0


class Origin(NamedTuple):
    worker: Worker
    layer: int  # one of those that it was running


class OriginFinder:
    """Reads the norms in the votes of one step's tries. All sequences are by rank."""

    def __init__(self) -> None:
        # Those of the last two steps that were applied, since CheckFree+ may swap the layers in every other one.
        self.usual: deque[Sequence[StageReport]] = deque(maxlen=2)
        self._confirmed: dict[Hashable, float] = {}  # the largest norms that a second worker has borne out
        # For each piece of work, the results that it has had in this step, each with a number for the work after it.
        self._outcomes: dict[Hashable, list[tuple[float, int]]] = {}
        self._count = 0

    def forget_tries(self) -> None:
        self._outcomes = {}

    def confirm(self, reports: Sequence[StageReport]) -> None:
        """These are the numbers of a try for which layers were moved, so no one worker is their cause."""
        self._confirmed = _largest([*self._confirmed.items(), *_norms_in([reports])])

    def is_familiar(self, reports: Sequence[StageReport]) -> bool:
        """Whether a spike is one that the data is known to cause: no larger, and with other microbatches as usual."""
        starts = self._starts(reports)
        odd = [one for _, one in filter(None, starts)]
        return 0 < len(odd) < len(starts) and all(one.sent < 2 * self._confirmed.get(_key(one), 0) for one in odd)

    def results(self, reports: Sequence[StageReport], members: Sequence[Worker], choices: list[int]) -> list[Result]:
        """The passes and sums, for `recovery.blame`. Two are the same part only if all before them came out alike."""
        results, works = [], [list[int | None]() for _ in reports]
        for microbatch, path in _paths(reports):
            work: int | None = -1 - microbatch
            for rank, one in path:
                works[rank].append(work)
                if work is not None:
                    part = range(microbatch, microbatch + 1), work, one.layer
                    results.append(Result(part, (members[rank].number,), (one.sent,), choices[rank]))
                    work = self._after(part, one.sent)
        for rank, report in enumerate(reports):
            if works[rank] and None not in works[rank]:
                mine = [one.microbatch for one in report.passes]
                summed = range(min(mine), max(mine) + 1), frozenset(works[rank])
                results.append(Result(summed, (members[rank].number,), (report.own_norm,), choices[rank]))
        return results

    def origins(self, reports: Sequence[StageReport], members: Sequence[Worker], layout: StageLayout) -> list[Origin]:
        """Where this try's numbers first leave their usual size. It is a guess, which another try has to confirm."""
        usual = _largest(_norms_in(self.usual))
        found = [Origin(members[rank], one.layer) for rank, one in filter(None, self._starts(reports))]
        for stage, ranks in zip(layout.stages, layout.replicas, strict=True) if not found else ():
            sums = ((rank, pair) for rank in ranks for pair in _norms_of(reports[rank])[-1:])
            found += [Origin(members[rank], stage.start) for rank, pair in sums if _is_odd(usual, *pair)]
        return [*dict.fromkeys(found)]

    def _starts(self, reports: Sequence[StageReport]) -> list[tuple[int, Pass] | None]:
        """For each microbatch, its first pass of an unusual size and that one's rank, if it has any."""
        usual = _largest(_norms_in(self.usual))
        return [
            next(((rank, one) for rank, one in path if _is_odd(usual, _key(one), one.sent)), None)
            for _, path in _paths(reports)
        ]

    def _after(self, part: Hashable, sent: float) -> int | None:
        """The number of the work that follows this result. None if it is not finite, so that all after it are not."""
        if not isfinite(sent):
            return None
        outcomes = self._outcomes.setdefault(part, [])
        if not (alike := [work for norm, work in outcomes if isclose(norm, sent, rel_tol=ROUNDING)]):
            alike, self._count = [self._count], self._count + 1
            outcomes.append((sent, alike[0]))
        return alike[0]


def _paths(reports: Sequence[StageReport]) -> Iterator[tuple[int, list[tuple[int, Pass]]]]:
    """Each microbatch, with its passes and their ranks: out to the loss, and then back."""
    paths: dict[int, list[tuple[int, Pass]]] = {}
    for rank, report in enumerate(reports):
        for one in report.passes:
            paths.setdefault(one.microbatch, []).append((rank, one))
    for microbatch, path in sorted(paths.items()):
        yield microbatch, sorted(path, key=lambda pair: (pair[1].position < 0, pair[1].position))


def _is_odd(usual: dict[Hashable, float], key: Hashable, norm: float) -> bool:
    return not isfinite(norm) or norm > _JUMP * (usual.get(key) or inf)


def _largest(norms: Iterable[tuple[Hashable, float]]) -> dict[Hashable, float]:
    return dict(sorted((pair for pair in norms if isfinite(pair[1])), key=lambda pair: pair[1]))


def _norms_in(steps: Iterable[Sequence[StageReport]]) -> Iterator[tuple[Hashable, float]]:
    return (pair for reports in steps for report in reports for pair in _norms_of(report))


def _key(one: Pass) -> Hashable:
    return one.layer, one.position < 0


def _norms_of(report: StageReport) -> list[tuple[Hashable, float]]:
    """What a worker has sent and, last, what it has summed. Each has a key that is the same from step to step."""
    sent = [(_key(one), one.sent) for one in report.passes]
    return [*sent, (min(one.layer for one in report.passes), report.own_norm)] if sent else []
