"""Audits: who checks whom, and what the results say about the workers (docs/audits.md).

In a pass, several workers compute the same thing. If they agree, the audit is over. If not, passes are added until one
worker has differed so often that chance cannot explain it, or until it is clear that results vary by themselves.
"""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from math import comb, dist, hypot, inf, isfinite
from statistics import median_low

from msgspec import Struct

MAX_PASSES = 48
# A worker is named once healthy ones, whose kernels vary at random, would show such a pattern less often than this.
CHANCE = 1e-9
# Where bits cannot be compared, norms agree within this share of their size, or within so many times their own noise.
TOLERANCE, _NOISES = 0.05, 10
_HUGE = 1e150  # stands for a norm that is not finite


class Result(Struct, frozen=True, array_like=True):
    """What a worker has got for one part of a pass."""

    layer: int  # of a pipeline, and otherwise 0
    work: str  # equal for results that must agree: the same part, from the same weights, on the same kind of device
    setup: str | None  # equal for those that must also round alike; None if nobody can be expected to
    digest: str
    norms: tuple[float, ...]
    is_mixed: bool = False  # other workers' results have gone into it, so it is judged only if theirs are right
    is_stand_in: bool = False  # it may differ for good reason, so it can only bear out another
    is_altered: bool = False  # it is of a copy of a layer, and the module that trains gives another

    @property
    def is_finite(self) -> bool:
        return all(map(isfinite, self.norms))


# By worker: its results for all parts of one pass, or for one part in all passes.
Results = Mapping[int, Sequence[Result]]


@dataclass
class Verdict:
    # If there are any, another pass must compute these layers, and the other fields do not count yet.
    again: set[int] = field(default_factory=set)
    wrong: dict[int, float] = field(default_factory=dict)  # by worker, how far off its norms were, as a share
    undecided: set[int] = field(default_factory=set)  # they keep differing, and nothing tells who is right
    passed: set[int] = field(default_factory=set)
    inexact: set[int] = field(default_factory=set)  # those of `passed` whose bits could not be compared
    altered: set[int] = field(default_factory=set)  # only their copies of layers have passed, and not their modules
    varies: bool = False  # healthy workers' results differ from each other, or from one pass to the next


def is_due(every: int, step: int, last: int | None) -> bool:
    """Whether an audit comes before this step. `last` is the step of these workers' last one, if they have had any."""
    return last is None or step // every != last // every


def witnesses(replicas: range, ranks: int, is_repeat: bool) -> list[int]:
    """The ranks that compute a pipeline's layer: its stage's, and as many of the next as make two, or three."""
    count = min(max(len(replicas), 3 if is_repeat else 2), ranks)
    return [(replicas[0] + offset) % ranks for offset in range(count)]


def judge(passes: Sequence[Results]) -> Verdict:
    parts: dict[tuple[bool, int, str], dict[int, list[Result]]] = {}
    for results in passes:
        for worker, own in results.items():
            for result in own:
                parts.setdefault((result.is_mixed, result.layer, result.work), {}).setdefault(worker, []).append(result)
    latest = {(result.is_mixed, result.layer, result.work) for own in passes[-1].values() for result in own}
    verdict = Verdict()
    for is_mixed in (False, True):
        for key, part in parts.items():
            if key[0] == is_mixed and len(part) > 1:
                may_repeat = len(passes) < MAX_PASSES and key in latest
                _judge_part(verdict, part, key[1] if may_repeat else None)
        if verdict.again or verdict.wrong or verdict.undecided:
            break
    # The wrong worker explains its ties too, and the audit of the next generation looks at those again.
    verdict.undecided = set() if verdict.wrong else verdict.undecided
    verdict.passed -= {*verdict.wrong, *verdict.undecided}
    verdict.inexact &= verdict.passed
    exact = verdict.passed - verdict.inexact
    verdict.altered = {worker for worker in exact if any(result.is_altered for result in passes[0][worker])}
    verdict.passed -= verdict.altered
    return verdict


@dataclass
class _Finding:
    is_open: bool = False  # more passes may settle it
    varies: bool = False
    has_majority: bool = True
    proven: dict[int, list[int]] = field(default_factory=dict)  # by worker, its results that differ, by their places


def _judge_part(verdict: Verdict, part: Results, layer: int | None) -> None:
    """Add what one part shows. `layer` is None if it cannot be computed again."""
    finite = {worker for worker, own in part.items() if own[-1].is_finite}
    if len({result.digest for own in part.values() for result in own}) == 1:
        verdict.passed |= finite
        return
    by_setup: dict[str | None, dict[int, list[Result]]] = {}
    for worker, own in part.items():
        for result in own:
            by_setup.setdefault(result.setup, {}).setdefault(worker, []).append(result)
    errors, radius = _errors(part)
    labels = {worker: [None if error <= radius else worker for error in own] for worker, own in errors.items()}
    findings: list[tuple[Results, _Finding]] = [(part, _weigh(labels, are_bits=False))]
    exact: set[int] = set()
    for setup, alike in by_setup.items():
        if setup is not None and len(alike) > 1:
            finding = _weigh({worker: [one.digest for one in own] for worker, own in alike.items()}, are_bits=True)
            findings.append((alike, finding))
            exact.update(() if finding.varies else alike)
    givers = Counter(digest for own in part.values() for digest in {one.digest for one in own if one.is_finite})
    for results, finding in findings:
        verdict.varies |= finding.varies
        if finding.is_open and layer is not None:
            verdict.again.add(layer)
        for worker, places in finding.proven.items():
            if results[worker][-1].is_stand_in:
                continue
            # Broken devices do not agree with each other. Workers whose software differs from the rest's do.
            if not finding.has_majority or any(givers[results[worker][at].digest] > 1 for at in places):
                verdict.undecided.add(worker)
            # A device that is stuck at NaN or zero never disagrees with itself, and is no witness.
            elif len(results) == 2 and not all(0 < hypot(*own[-1].norms) < inf for own in results.values()):
                verdict.undecided.update(results)
            else:
                verdict.wrong[worker] = max(verdict.wrong.get(worker, 0.0), *errors[worker])
    compared = finite if findings[0][1].has_majority else finite & exact
    verdict.passed |= compared
    verdict.inexact |= compared - exact


def _errors(part: Results) -> tuple[dict[int, list[float]], float]:
    """How far each result's norms are from the median ones, and how far they may be. Both are shares of their size."""
    width = max(len(result.norms) for own in part.values() for result in own)
    points = {
        worker: [[*one.norms, *[0.0] * (width - len(one.norms))] if one.is_finite else [_HUGE] * width for one in own]
        for worker, own in part.items()
    }
    centre = [*map(median_low, zip(*(point for own in points.values() for point in own), strict=True))]
    size = hypot(*centre) or 1.0
    noise = median_low(max(dist(own[0], point) for point in own) for own in points.values())
    errors = {
        worker: [inf if (error := dist(point, centre)) > _HUGE / 2 else error / size for point in own]
        for worker, own in points.items()
    }
    return errors, max(TOLERANCE, _NOISES * noise / size)


def _weigh(labels: Mapping[int, Sequence[Hashable]], are_bits: bool) -> _Finding:
    """Who differs from the majority beyond chance. Results that agree have the same label."""
    counts = Counter(label for own in labels.values() for label in own)
    if len(counts) == 1:
        return _Finding()
    total, ((usual, most), (_, second)) = counts.total(), counts.most_common(2)
    # Half will do if the rest are scattered. So of two workers, one that keeps disagreeing with itself is outvoted.
    if 2 * most < total or (2 * most == total and not (are_bits and most >= 2 * second)):
        passes = max(map(len, labels.values()))
        if len(labels) > 2 or not any(len({*own}) == 1 for own in labels.values()):
            # It takes a second pass to know how much the norms vary by themselves.
            return _Finding(is_open=passes == 1 and not are_bits, varies=True, has_majority=False)
        # One of two has always got the same, and the other has never got that.
        if 2 / comb(total, passes) > CHANCE:
            return _Finding(is_open=True, has_majority=False)
        return _Finding(has_majority=False, proven={worker: [] for worker in labels})
    finding, odd = _Finding(), total - most
    for worker, own in labels.items():
        places = [at for at, label in enumerate(own) if label != usual]
        count, share = len(places), len(places) / len(own)
        # If the odd results were dealt out at random, this bounds the chance that any worker gets so many.
        if count and len(labels) * comb(len(own), count) * comb(odd, count) / comb(total, count) <= CHANCE:
            finding.proven[worker] = places
        elif count:
            finding.varies = True
            finding.is_open |= 3 * share >= 1 and share >= 2 * (odd - count) / (total - len(own))
    return finding
