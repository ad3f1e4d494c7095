"""What a pipeline adds to the commit of a step: the loss, the norms, the retries, and when to take a snapshot."""

from collections import Counter
from heapq import nlargest
from math import fsum, inf, nan, sqrt

from msgspec.structs import replace

from waypost.elastic.controller.commit import StepCommitter
from waypost.elastic.controller.mode import Components
from waypost.elastic.controller.pipeline.history import LayerHistory
from waypost.elastic.controller.pipeline.layouts import LayoutPlanner
from waypost.elastic.controller.pipeline.origins import Origin, OriginFinder
from waypost.elastic.controller.state import Generation, Worker
from waypost.elastic.controller.watchdog import MAX_SLOWED
from waypost.elastic.protocol.messages import Commit, DiscardLayers, Retry, Vote
from waypost.elastic.protocol.plans import ModelDescription, Outcome, StageReport
from waypost.errors import some_of
from waypost.recovery.blame import Result, Try, copies_differ
from waypost.recovery.guard import Reading, judge

# A stage's replicas get even shares unless one is this much slower than another.
_UNEVEN = 1.25
_HINT = "clip with pipe.clip_grad_norm_, and change weights in the same way on every worker"


class PipelineCommitter(StepCommitter):
    def __init__(self, components: Components, description: ModelDescription) -> None:
        super().__init__(components)
        self.history = LayerHistory(self._state, description, self.rollbacks)
        self.planner, self._commits = LayoutPlanner(self._state, self.history), 0
        self._finder = OriginFinder()
        # Of the present step: its last try's origins if it has been bad, and the suspect whose layers have moved.
        self._origins: list[Origin] | None = None
        self._moved: Origin | None = None
        self._tried_in_place: set[Origin] = set()
        self._to_move: Origin | None = None

    @property
    def suspect(self) -> Origin | None:
        """A worker that has no replica, and must leave a layer to another until the step is decided."""
        return self._moved if self._moved and self._is_staying(self._moved.worker) else None

    def forget_tries(self) -> None:
        """The step has been decided, or its weights or stages are no longer those that were tried."""
        self._origins, self._moved, self._tried_in_place, self._to_move = None, None, set(), None
        self._finder.forget_tries()
        self._guard.forget_tries()

    def _is_staying(self, worker: Worker) -> bool:
        return worker.number in self._state.workers and not worker.evict_reason

    def _try_of(self, generation: Generation, votes: list[Vote]) -> Try | None:
        state, layout, reports, members = self._state, self.planner.layout, _reports_of(votes), generation.members
        assert layout is not None and self._guard.options is not None
        loss, count = _loss_of(reports)
        reading = Reading(loss, sqrt(_sum([*_squares_of(reports, count).values()])))
        copies = [
            Result(stage, (members[rank].number,), (reports[rank].summed_norm,))
            for stage, ranks in enumerate(layout.replicas)
            for rank in ranks
        ]
        is_usual = reports[0].is_ordered or all(generation.shifts[-1] % len(ranks) == 0 for ranks in layout.replicas)
        one = Try(reading, [], copies, is_usual, reports[0].samples)
        if (
            self._origins is None
            and not copies_differ(one)
            and not judge(self._guard.options, self._guard.history, reading)
        ):
            return one
        self._origins, suspect = self._finder.origins(reports, members, layout), self.suspect
        choices = [len(ranks) for ranks in layout.replicas for _ in ranks]
        lone = [found for found in self._origins if choices[generation.ranks[found.worker.number]] == 1]
        # A healthy run may have many spikes, and must not have its layers moved for each.
        lone = [] if self._finder.is_familiar(reports) else lone
        if suspect is not None:
            for rank in (layout.holders_of(suspect.layer)[0], generation.ranks.get(suspect.worker.number)):
                if rank is not None:
                    choices[rank] = max(choices[rank], 2)
        # Most faults pass, and a try in place costs far less than moving layers.
        again = [found for found in lone if found in self._tried_in_place]
        can_move = suspect is None and (len(members) > 1 or bool(state.available_workers()))
        self._to_move, self._tried_in_place = again[0] if again and can_move else None, {*lone}
        results = self._finder.results(reports, members, choices)
        return one._replace(results=results, is_conclusive=not (lone and can_move))

    def _next_shift(self, generation: Generation, one: Try) -> int:
        # One more is another replica in every stage that has several, however many those are.
        return generation.shifts[-1] + 1

    def _order_retry(self, generation: Generation, retry: Retry) -> None:
        if (origin := self._to_move) is None:
            super()._order_retry(generation, retry)
            return
        self._moved = origin
        warning = f"step {retry.step} goes bad on {origin.worker}, so another worker tries its layers"
        self._state.log_about(origin.worker, "layers moved for a retry", warning, layer=origin.layer)
        super()._order_retry(generation, replace(retry, regroup=True))
        self._state.end_generation()

    def _differ(self, votes: list[Vote]) -> bool:
        reports = _reports_of(votes)
        return bool(_disputed([one.digests for one in reports]) or _disputed([one.tie_digests for one in reports]))

    def _discard_differing(self, generation: Generation, votes: list[Vote]) -> None:
        state, layout, reports = self._state, self.planner.layout, _reports_of(votes)
        assert layout is not None
        differing: dict[Worker, list[int]] = {}
        suspects = {origin.worker for origin in self._origins or ()}
        for layer in _disputed([report.digests for report in reports]):
            digests = {rank: reports[rank].digests[layer] for rank in layout.holders_of(layer)}
            # A shadow only follows its stage, so its digest is not counted.
            # In a tie the first wins, which must not be the replica that has made the step bad.
            ranks = sorted(layout.replicas[layout.stage_of(layer)], key=lambda at: generation.members[at] in suspects)
            usual = Counter(digests[rank] for rank in ranks).most_common(1)[0][0]
            for rank in (rank for rank, digest in digests.items() if digest != usual):
                differing.setdefault(generation.members[rank], []).append(layer)
        if not differing:
            layers = self.history.description.ties[_disputed([report.tie_digests for report in reports])[0]]
            state.end(error=f"at step {state.step} a tied parameter differs in layers {some_of(layers)}; {_HINT}")
            return
        for worker, layers in differing.items():
            warning = f"{worker} differs from the others in layer(s) {some_of(layers)}, which are replaced; {_HINT}"
            state.log_about(worker, "replica differs", warning, layers=layers)
            state.send([worker], DiscardLayers(layers))
        # A worker that backs up a differing layer's snapshots may have been sent the wrong copy.
        discarded = sorted({layer for layers in differing.values() for layer in layers})
        holders = {layer: {*layout.holders_of(layer)} for layer in discarded}
        for rank, worker in enumerate(generation.members):
            if kept := [layer for layer, ranks in holders.items() if rank not in ranks]:
                state.send([worker], DiscardLayers(kept))
        self.history.snapshots = []
        self._saves.distrust(generation.members[0])
        self.forget_tries()
        self._guard.blame([worker for worker in differing if worker in suspects], "weights")

    def _metrics_of(self, votes: list[Vote]) -> dict[str, float]:
        return {"loss": _loss_of(_reports_of(votes))[0], **super()._metrics_of(votes)}

    def _completed(self, decision: Commit, generation: Generation, votes: list[Vote]) -> Commit:
        state, history, layout, reports = self._state, self.history, self.planner.layout, _reports_of(votes)
        assert layout is not None
        loss, count = _loss_of(reports)
        is_summed = any(report.is_summed for report in reports)
        squares = _squares_of(reports, count)
        has_changed = history.commit(decision.step, generation.number, None if decision.skipped else loss)
        if self._moved is not None:
            self._finder.confirm(reports)
        self.forget_tries()
        if not decision.skipped:
            history.note_norms(layout.stages, squares)
            self._finder.usual.append(reports)
        history.measure(reports, is_warm=generation.steps > 1)
        every, step, self._commits = state.policy.snapshot_every or 1, state.step, self._commits + 1
        # Early on the weights move fast, and there is no older copy yet.
        is_due = step // every > decision.step // every or (step < every and step.bit_count() == 1)
        snapshot = not decision.regroup and history.orders_snapshot(len(layout.stages), is_due)
        lineage = history.lineage if has_changed else None
        outcome = Outcome(loss, sqrt(_sum([*squares.values()])), snapshot, history.kept, lineage)
        # Compare after the first step too, which exposes a loop that clips each stage by itself.
        compare = decision.compare or (self._commits == 1 and bool(state.policy.compare_every))
        speeds = _speeds_of(generation) if state.policy.balance else {}
        total = (int(count) if count % 1 == 0 else count) if is_summed else None
        return replace(decision, count=total, compare=compare, speeds=speeds, outcome=outcome)


def _reports_of(votes: list[Vote]) -> list[StageReport]:
    return [vote.stage_report or StageReport() for vote in votes]


def _squares_of(reports: list[StageReport], count: float) -> dict[int, float]:
    """By layer, the square of the mean gradient's norm. `count` is what a summed loss has yet to be divided by."""
    divisor = (count or 1) if any(report.is_summed for report in reports) else 1
    return {layer: value / divisor**2 for report in reports for layer, value in report.squares.items()}


def _disputed(digests: list[dict[int, str]]) -> list[int]:
    """The keys for which the workers have sent different digests."""
    counts = Counter(key for key, _ in {item for found in digests for item in found.items()})
    return sorted(key for key, count in counts.items() if count > 1)


def _sum(values: list[float]) -> float:
    """An exact sum, which is therefore the same in any order."""
    try:
        return fsum(values)
    except OverflowError:
        return inf
    except ValueError:
        return nan


def _loss_of(reports: list[StageReport]) -> tuple[float, float]:
    """The mean loss, and the count that it is the mean over."""
    pairs = [pair for report in reports for pair in report.losses.values()]
    count = _sum([count for _, count in pairs])
    return _sum([total for total, _ in pairs]) / (count or 1), count


def _speeds_of(generation: Generation) -> dict[int, float]:
    """By rank, the speeds of each stage's slowest replicas, relative to the next fastest."""
    speeds: dict[int, float] = {}
    for replicas in generation.stages:
        slowest = nlargest(MAX_SLOWED + 1, (w for w in replicas if w.pace), key=lambda worker: worker.pace)
        if slowest and slowest[0].pace > _UNEVEN * (usual := slowest[-1].pace):
            speeds |= {generation.ranks[w.number]: usual / w.pace for w in slowest if w.pace > usual}
    return speeds
