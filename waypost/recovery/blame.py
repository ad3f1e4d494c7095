"""Telling a faulty worker from a bad batch, by comparing several tries at one step (docs/bad-steps-elastic.md).

Each try gives the step's parts to other workers. A worker is wrong where its numbers for a part are far worse than
another try's. That proves a fault only if the program gives the same numbers whenever it is given the same part.
"""

from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from math import isclose, isfinite
from statistics import median_low
from typing import NamedTuple

from waypost.recovery.guard import NON_FINITE, Guard, Reading, is_skipped

# What becomes of a step. `RETRY` moves its parts to other workers, and `RETRY_AS_USUAL` gives them to their usual ones.
COMMIT, SKIP, RETRY, RETRY_AS_USUAL, REPLACE = "commit", "skip", "retry", "retry as usual", "replace"
RETRY_WITHOUT = "retry without"  # those that are wrong get no part, since replacing them has not helped
# Causes beside those of `guard.judge`: the workers' copies of the summed gradients differ; and a GradScaler's overflow
# has come from the same few workers in `OVERFLOWS` steps in a row. A faulty one would drive the scale down to nothing.
REDUCTION, OVERFLOW = "reduction", "overflow"
OVERFLOWS = 3
# In a run's first step, which nothing earlier can show to be a spike: one replica's norm is this many times another's.
OUTLIER, _OUTLYING = "outlier", 1000

MAX_TRIES = 6
REPEAT = 2  # a worker with this many faults is replaced
# Kernels that add in any order agree this well, and so do norms of one tensor on different devices.
ROUNDING, _COPY_ROUNDING, _NEGLIGIBLE = 1e-3, 1e-2, 1e-6
# Random numbers may once agree to rounding by chance, so it takes this many such matches, or one to `_NEGLIGIBLE`.
_MATCHES = 3
# A wrong number exceeds the right one by this many times its size, in a program without and with randomness of its own.
_WRONG, _WRONG_DESPITE_NOISE = 1.0, 20.0
_MAX_WITNESSES = 3

Workers = tuple[int, ...]


class Result(NamedTuple):
    """What some workers have together computed for one part of a step. Larger numbers are worse."""

    part: Hashable  # equal in two tries if it is the same work
    workers: Workers
    numbers: tuple[float, ...]
    choices: int = 1  # how many replicas there are that could do the part

    @property
    def is_finite(self) -> bool:
        return all(map(isfinite, self.numbers))


class Try(NamedTuple):
    """One try at a step, on which all workers have voted."""

    reading: Reading
    results: Sequence[Result]
    # Each worker's norm of the summed gradients. Those of one `part` are copies of the same tensors.
    copies: Sequence[Result] = ()
    is_usual: bool = True  # its sum is rounded as that of the first try
    samples: str = ""  # describes the batch, for the event of a skip
    is_conclusive: bool = True  # False while a suspect's part can still be given to another worker by moving layers
    has_outlier: bool = False


class Verdict(NamedTuple):
    action: str
    faults: dict[Workers, int]  # those that are proved to have been wrong, and in how many tries


class _Comparison(NamedTuple):
    wrong: list[set[Workers]]  # by try
    has_match: bool  # parts have given the same finite numbers twice, too well for chance
    is_noisy: bool  # some part's numbers differ by more than rounding, and by too little for a fault


def decide(guard: Guard, tries: Sequence[Try], findings: Sequence[str]) -> Verdict:
    """What to do after the last of a step's `tries`. `findings` has what is wrong with each, or ""."""
    if len(tries) == 1:
        return Verdict(RETRY if findings[0] else COMMIT, {})
    wrong, has_match, is_noisy = _compare(tries)
    narrowest = _narrowest(set[Workers]().union(*wrong))
    counts = Counter(workers for found in wrong for workers in found & narrowest)
    # Chance can make any worker look wrong once or twice, but not the same one in try after try.
    least = 1 if has_match and not is_noisy else MAX_TRIES - 2
    faults = {workers: count for workers, count in counts.items() if count >= least}
    if max(faults.values(), default=0) >= REPEAT and any(result.choices > 1 for result in tries[-1].results):
        return Verdict(REPLACE, faults)
    finding, is_last = findings[-1], len(tries) >= MAX_TRIES
    is_sound = not wrong[-1] and finding != REDUCTION and (not finding or _repeats(tries, findings, is_noisy))
    if not is_last:
        # Until some part has come out the same twice, nothing tells a fault from the program's own randomness.
        lacks_proof = bool(counts) and not has_match and not is_noisy
        lacks_proof |= bool(finding) and not tries[-1].is_conclusive
        if not is_sound or lacks_proof or (finding and _lacks_witness(tries, counts)):
            return Verdict(RETRY, {})
    if finding and (not is_sound or is_skipped(guard, finding)):
        return Verdict(SKIP, faults)
    # No worker was at fault, so the run must have the bits that it would have had without the guard.
    if not (tries[-1].is_usual or counts or is_noisy or is_last):
        return Verdict(RETRY_AS_USUAL, {})
    return Verdict(COMMIT, faults)


def suspects(tries: Sequence[Try]) -> set[int]:
    """The workers that look wrong so far, without proof. After one try they are those with the worst numbers."""
    found = {worker for wrong in _compare(tries).wrong for workers in wrong for worker in workers}
    return found or {worker for result in worst(tries[-1]) for worker in result.workers}


def worst(one: Try) -> list[Result]:
    """The results that most likely have made a try bad: those that are not finite, or else the largest."""
    if found := [result for result in one.results if not result.is_finite]:
        return found
    largest: dict[tuple[int, int], Result] = {}
    for result in one.results:
        for at, number in enumerate(result.numbers):
            if number > largest.setdefault(key := (len(result.workers), at), result).numbers[at]:
                largest[key] = result
    return [*dict.fromkeys(largest.values())]


def non_finite_workers(one: Try) -> set[Workers]:
    return _narrowest({result.workers for result in one.results if not result.is_finite})


def overflowing(one: Try) -> set[Workers]:
    """Those that a GradScaler's overflow has come from, unless that is all of them."""
    is_partial = one.reading.grad_norm is None and any(result.is_finite for result in one.results)
    return non_finite_workers(one) if is_partial else set()


def has_outlier(norms: Sequence[float]) -> bool:
    busy = [norm for norm in norms if norm and isfinite(norm)]
    return bool(busy) and max(busy) > _OUTLYING * median_low(busy)


def copies_differ(one: Try) -> bool:
    firsts: dict[Hashable, Result] = {}
    pairs = ((copy, firsts.setdefault(copy.part, copy)) for copy in one.copies)
    return any(a.numbers != b.numbers and not _agree(a.numbers, b.numbers, _COPY_ROUNDING) for a, b in pairs)


def next_shift(
    nodes: Sequence[str], suspected: Collection[int], shifts: Sequence[int], idle: Collection[int] = ()
) -> int:
    """The rotation for the next try, in which replica i does the share of replica i + shift.

    `nodes` has each replica's node, and `shifts` the rotations so far. The last work of the `suspected` replicas goes
    to others that are not suspected: if possible to those that were `idle`, and to another node.
    """
    size = len(nodes)

    def cost(turn: int) -> tuple[int, ...]:
        takers = [(replica, (replica - turn) % size) for replica in suspected]
        stays_on_node = sum(nodes[giver] == nodes[taker] for giver, taker in takers)
        to_suspects, to_idle = (sum(taker in some for _, taker in takers) for some in (suspected, idle))
        return shifts.count((shifts[-1] + turn) % size), to_suspects, -to_idle, stays_on_node, turn

    # A few candidates, since trying them all would take quadratic time.
    turns = {turn % size for turn in (1, 2, 3, -1, size // 2, size // 3, size // 4)} - {0}
    return (shifts[-1] + min(turns, key=cost, default=0)) % size


def _compare(tries: Sequence[Try]) -> _Comparison:
    by_part: dict[Hashable, list[tuple[int, Result]]] = {}
    for number, one in enumerate(tries):
        for result in one.results:
            by_part.setdefault(result.part, []).append((number, result))
    excesses, matches, is_noisy = [], 0, False
    for seen in by_part.values():
        columns = zip(*(result.numbers for _, result in seen), strict=False)
        best = [min(filter(isfinite, column), default=column[0]) for column in columns]
        finite = [result.numbers for _, result in seen if result.is_finite]
        for tolerance, weight in ((ROUNDING, 1), (_NEGLIGIBLE, _MATCHES)):
            matches += weight * max(sum(_agree(numbers, best, tolerance) for numbers in finite) - 1, 0)
        for number, result in seen:
            excesses.append((number, result.workers, excess := _excess(result.numbers, best)))
            is_noisy |= ROUNDING < excess <= _WRONG
    wrong = [_wrong_copies(one) for one in tries]
    for number, workers, excess in excesses:
        if excess > (_WRONG_DESPITE_NOISE if is_noisy else _WRONG):
            wrong[number].add(workers)
    return _Comparison(wrong, matches >= _MATCHES, is_noisy)


def _wrong_copies(one: Try) -> set[Workers]:
    by_part: dict[Hashable, list[Result]] = {}
    for copy in one.copies:
        by_part.setdefault(copy.part, []).append(copy)
    wrong = set()
    for copies in by_part.values():
        if finite := [copy.numbers for copy in copies if copy.is_finite]:
            usual = median_low(finite)
            odd = [copy for copy in copies if not _agree(copy.numbers, usual, _COPY_ROUNDING)]
            has_majority = 2 * len(odd) < len(copies)
            wrong |= {copy.workers for copy in odd if has_majority or _excess(copy.numbers, usual) > _WRONG}
    return wrong


def _repeats(tries: Sequence[Try], findings: Sequence[str], is_noisy: bool) -> bool:
    """Whether an earlier try was bad in the same way as the last. Two spikes of different heights are two faults."""
    known = [[number or 0.0 for number in one.reading] for one in tries]
    return any(
        finding == findings[-1] and (finding == NON_FINITE or is_noisy or _agree(numbers, known[-1], _COPY_ROUNDING))
        for finding, numbers in zip(findings[:-1], known, strict=False)
    )


def _lacks_witness(tries: Sequence[Try], wrong: Collection[Workers]) -> bool:
    """Whether a part that has been bad in every try may yet be good on a worker that has not had it."""
    results = [result for one in tries for result in one.results]
    witnesses: dict[Hashable, set[Workers]] = {}
    for result in results:
        witnesses.setdefault(result.part, set()).add(result.workers)
    bad = worst(tries[-1])
    spikes = [result.numbers for result in bad if result.is_finite]
    capable = {
        result.workers
        for result in results
        if result.is_finite and (not spikes or any(_excess(spike, result.numbers) > _WRONG for spike in spikes))
    }
    busy = Counter(map(len, {result.workers for result in results}))
    for result in bad:
        seen = witnesses[result.part]
        # Two faulty workers agree too. If neither has shown that it can compute, ask one that has, or may.
        is_doubtful = seen.isdisjoint(capable) and (capable or busy[len(result.workers)] < result.choices)
        if len(seen) < min(_MAX_WITNESSES if is_doubtful else 2, result.choices):
            return True
        if len(seen) < result.choices and all(workers in wrong for workers in seen):
            return True
    return False


def _narrowest(found: set[Workers]) -> set[Workers]:
    """Leave out a group's wrong result if one of its workers has a wrong one of its own, which explains it."""
    alone = {workers[0] for workers in found if len(workers) == 1}
    return {workers for workers in found if len(workers) == 1 or alone.isdisjoint(workers)}


def _agree(ours: Sequence[float], theirs: Sequence[float], tolerance: float) -> bool:
    return all(
        isclose(a, b, rel_tol=tolerance, abs_tol=_NEGLIGIBLE) or not (isfinite(a) or isfinite(b))
        for a, b in zip(ours, theirs, strict=False)
    )


def _excess(numbers: Sequence[float], best: Sequence[float]) -> float:
    """By how many times its size the worst of `numbers` exceeds its counterpart."""
    pairs = [(number, least) for number, least in zip(numbers, best, strict=False) if isfinite(least)]
    if not all(isfinite(number) for number, _ in pairs):
        return float("inf")
    return max(((number - least) / (abs(least) + _NEGLIGIBLE / ROUNDING) for number, least in pairs), default=0.0)
