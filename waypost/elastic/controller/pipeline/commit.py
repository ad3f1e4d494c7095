"""What a pipeline adds to the commit of a step: the loss, the gradients' norms, and when to take a snapshot."""

from collections import Counter
from heapq import nlargest
from math import fsum, inf, nan, sqrt

from msgspec.structs import replace

from waypost.elastic.controller.commit import StepCommitter
from waypost.elastic.controller.mode import Components
from waypost.elastic.controller.pipeline.history import LayerHistory
from waypost.elastic.controller.pipeline.layouts import LayoutPlanner
from waypost.elastic.controller.state import Generation, Worker
from waypost.elastic.controller.watchdog import MAX_SLOWED
from waypost.elastic.protocol.messages import Commit, DiscardLayers, Vote
from waypost.elastic.protocol.plans import Outcome, StageReport
from waypost.errors import some_of

# A stage's replicas get even shares unless one is this much slower than another.
_UNEVEN = 1.25
_HINT = "clip with pipe.clip_grad_norm_, and change weights in the same way on every worker"


class PipelineCommitter(StepCommitter):
    def __init__(self, components: Components, history: LayerHistory, planner: LayoutPlanner) -> None:
        super().__init__(components)
        self._history, self._planner, self._commits = history, planner, 0

    def _differ(self, votes: list[Vote]) -> bool:
        reports = _reports_of(votes)
        return bool(_disputed([one.digests for one in reports]) or _disputed([one.tie_digests for one in reports]))

    def _discard_differing(self, generation: Generation, votes: list[Vote]) -> None:
        state, layout, reports = self._state, self._planner.layout, _reports_of(votes)
        assert layout is not None
        differing: dict[Worker, list[int]] = {}
        for layer in _disputed([report.digests for report in reports]):
            digests = {rank: reports[rank].digests[layer] for rank in layout.holders_of(layer)}
            # A shadow only follows its stage, so its digest is not counted.
            usual = Counter(digests[rank] for rank in layout.replicas[layout.stage_of(layer)]).most_common(1)[0][0]
            for rank in (rank for rank, digest in digests.items() if digest != usual):
                differing.setdefault(generation.members[rank], []).append(layer)
        if not differing:
            layers = self._history.description.ties[_disputed([report.tie_digests for report in reports])[0]]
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
        self._history.snapshots = []
        self._saves.distrust(generation.members[0])

    def _metrics_of(self, votes: list[Vote]) -> dict[str, float]:
        return {"loss": _loss_of(_reports_of(votes))[0], **super()._metrics_of(votes)}

    def _completed(self, decision: Commit, generation: Generation, votes: list[Vote]) -> Commit:
        state, history, layout, reports = self._state, self._history, self._planner.layout, _reports_of(votes)
        assert layout is not None
        loss, count = _loss_of(reports)
        is_summed = any(report.is_summed for report in reports)
        divisor = (count or 1) if is_summed else 1
        squares = {layer: value / divisor**2 for report in reports for layer, value in report.squares.items()}
        has_changed = history.commit(generation.number, layout.stages, squares, loss)
        history.measure(reports, is_warm=generation.steps > 1)
        every, step, self._commits = state.policy.snapshot_every or 1, state.step, self._commits + 1
        # Early on the weights move fast, and there is no older copy yet.
        is_due = step % every == 0 or (step < every and step.bit_count() == 1)
        if snapshot := state.policy.takes_snapshots and is_due and not decision.regroup:
            history.note_snapshot()
        outcome = Outcome(loss, sqrt(_sum([*squares.values()])), snapshot, history.lineage if has_changed else None)
        # Compare after the first step too, which exposes a loop that clips each stage by itself.
        compare = decision.compare or (self._commits == 1 and bool(state.policy.compare_every))
        speeds = _speeds_of(generation) if state.policy.balance else {}
        total = (int(count) if count % 1 == 0 else count) if is_summed else None
        return replace(decision, count=total, compare=compare, speeds=speeds, outcome=outcome)


def _reports_of(votes: list[Vote]) -> list[StageReport]:
    return [vote.stage_report or StageReport() for vote in votes]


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
