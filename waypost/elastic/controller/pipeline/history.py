"""Which version of each layer is the job's, what it has been through, and where a lost one can come from."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import fsum, isfinite, sqrt
from typing import Any, NamedTuple

from waypost.elastic.controller.rollback_planner import RollbackPlanner
from waypost.elastic.controller.state import ControllerState, Worker
from waypost.elastic.protocol.plans import Copy, ModelDescription, StageReport, StoredCheckpoint, Version, is_abandoned
from waypost.errors import some_of
from waypost.recovery.divergence import is_copy_due, states_to_hold
from waypost.recovery.guard import GuardState
from waypost.recovery.policy import LR_BOOST, Repair, Rollback, Situation, body_of, choose

_SMOOTHING = 0.2
# Until its state is measured, an optimizer is taken to keep two tensors for each gradient.
_TIMES_THE_GRADIENTS = 3
_MAX_SNAPSHOTS, _MAX_ROLLBACKS = 32, 64


class CopyIndex:
    """Which workers have which versions of each layer."""

    def __init__(self, copies: Mapping[Worker, Iterable[Copy]]) -> None:
        self._holders: dict[tuple[int, Version], dict[Worker, bool]] = {}
        self._in_snapshots: dict[tuple[int, Version], list[Worker]] = {}
        for worker, held in copies.items():
            for copy in held:
                if not copy.is_live:
                    self._in_snapshots.setdefault((copy.layer, copy.version), []).append(worker)
                holders = self._holders.setdefault((copy.layer, copy.version), {})
                holders[worker] = holders.get(worker, False) or copy.is_live

    def holders(self, layer: int, version: Version | None) -> dict[Worker, bool]:
        """The workers with this version of `layer`, and whether each has it in a module rather than a snapshot."""
        return self._holders.get((layer, version), {}) if version else {}

    def snapshot_holders(self, layer: int, version: Version) -> list[Worker]:
        return self._in_snapshots.get((layer, version), [])

    def newest(self, step: int) -> dict[int, Version]:
        """By layer, the newest version that any worker has, up to `step`."""
        return dict(sorted(key for key in self._holders if key[1][0] <= step))


@dataclass(frozen=True)
class LayerCosts:
    """What each layer costs. Until they are measured, the seconds only compare layers with each other."""

    seconds: Sequence[float]
    state_bytes: Sequence[int]
    activation_bytes: Sequence[int]
    gradient_bytes: Sequence[int]
    is_measured: bool = True


class SnapshotRecord(NamedTuple):
    """A snapshot that the workers were told to take. Whether it is whole depends on which of them are left."""

    step: int
    versions: list[Version | None]
    lineage: list[dict[str, Any]]
    repairs: dict[int, Repair]
    metrics: dict[str, float]
    loss: float | None
    history: GuardState
    is_lasting: bool = True  # no part of it has been lost


class LayerHistory:
    """Follows the job's layers through commits, snapshots, repairs and rollbacks, and measures what they cost."""

    def __init__(self, state: ControllerState, description: ModelDescription, rollbacks: RollbackPlanner) -> None:
        self._state, self.description, self._rollbacks = state, description, rollbacks
        layers = description.layers
        self.shared = len(layers)  # the number of the extra layer that stands for what all workers share
        self.kinds = [layer.kind for layer in layers]
        self.stateful = [number for number, layer in enumerate(layers) if not layer.is_stateless] + [self.shared]
        self.versions: list[Version | None] = [None] * (len(layers) + 1)
        self.snapshots: list[SnapshotRecord] = []
        self.stored: StoredCheckpoint | None = None  # the root's newest undamaged checkpoint, when it was last listed
        self.damaged: list[str] = []
        self.abandoned: list[Version] = []  # the guard's rollbacks, for `is_abandoned`
        self._settled: list[dict[str, Any]] = []  # the inexact recoveries that a committed step has followed
        self._repairs: dict[int, Repair] = {}  # by layer, those that no step has followed yet
        self._stages, self._norms = [range(len(layers))], [0.0]  # as of the last committed step
        self.loss: float | None = None
        self._seconds: dict[int, float] = {}
        self._sizes: dict[int, tuple[int, int]] = {}

    @property
    def lineage(self) -> list[dict[str, Any]]:
        return [*self._settled, *self._events(None)]

    @property
    def costs(self) -> LayerCosts:
        layers, is_measured = self.description.layers, len(self._seconds) == self.shared
        guesses = [float(layer.nbytes if 0 < at < self.shared - 1 else 0) + 1 for at, layer in enumerate(layers)]
        sizes = [
            self._sizes.get(at, (layer.nbytes + _TIMES_THE_GRADIENTS * layer.trained_bytes, 0))
            for at, layer in enumerate(layers)
        ]
        seconds = [self._seconds[at] for at in range(self.shared)] if is_measured else guesses
        gradients = [layer.trained_bytes for layer in layers]
        return LayerCosts(seconds, [size[0] for size in sizes], [size[1] for size in sizes], gradients, is_measured)

    @property
    def kept(self) -> list[Version]:
        return sorted({version for one in self.snapshots for version in one.versions if version})

    def index_of(self, workers: Iterable[Worker], is_for_guard: bool = False) -> CopyIndex:
        """The workers' copies that may be used. Those that are taken only for the guard serve no other recovery."""
        has_all = is_for_guard or self._state.policy.takes_snapshots

        def counts(copy: Copy) -> bool:
            is_wanted = has_all or copy.is_live or copy.version == self.versions[copy.layer]
            return is_wanted and not is_abandoned(copy.version, self.abandoned)

        return CopyIndex({worker: filter(counts, worker.inventory.copies) for worker in workers if worker.inventory})

    def abandon_after(self, step: int) -> None:
        """The guard goes back to `step`, so no later copy may ever be a source."""
        earlier = [one for one in self.abandoned[1 - _MAX_ROLLBACKS :] if one[0] < step]
        self.abandoned, self.stored = [*earlier, (step, self._state.generations)], None
        self.snapshots = [one for one in self.snapshots if one.step <= step]

    def lost(self, copy_index: CopyIndex) -> list[int]:
        return [layer for layer in self.stateful if not copy_index.holders(layer, self.versions[layer])]

    def choose(self, copy_index: CopyIndex, stored_step: int | None) -> Rollback | list[Repair]:
        """Choose how to get the lost layers. Raises `RecoveryError` if the recovery policy permits no way."""
        state, lost = self._state, self.lost(copy_index)
        whole = self.snapshot_steps(copy_index) + ([] if stored_step is None else [stored_step])
        # A factory may hand out a module that it made earlier, so it is trusted only while nothing has been trained.
        whole += [0] * (not state.furthest and not self.damaged)
        copies = {layer: version[0] for layer, version in copy_index.newest(state.step).items()}
        if stored_step is not None:
            copies |= {layer: max(copies.get(layer, 0), stored_step) for layer in lost}
        if self.shared in lost:
            lost, copies = list(range(self.shared)), {}
        situation = Situation(state.step, lost, self._stages, self.kinds, self._norms, whole, copies)
        return choose(state.policy.recovery, situation)

    def snapshot_steps(self, copy_index: CopyIndex) -> list[int]:
        """The steps that a rollback could go to without reading the root."""
        return [snapshot.step for snapshot in self._whole(copy_index)]

    def roll_back(self, step: int, copy_index: CopyIndex, generation: int) -> bool:
        """Go back to `step`. True if a snapshot has it; else the root does or, with no checkpoint, the factories."""
        snapshot = next((one for one in reversed(self._whole(copy_index)) if one.step == step), None)
        if snapshot is not None:
            self.versions, self._settled, self._repairs = [*snapshot.versions], snapshot.lineage, {**snapshot.repairs}
            metrics, self.loss, history = snapshot.metrics, snapshot.loss, snapshot.history
        else:
            self.versions = [(step, generation)] * len(self.versions)
            self._settled, self._repairs = self.stored.lineage if self.stored else [], {}
            metrics = self.stored.metrics if self.stored else {}
            self.loss, history = metrics.get("loss"), self.stored.history if self.stored else GuardState()
        self.snapshots = [one for one in self.snapshots if one.step <= step]
        self._rollbacks.on_restored(step, history)
        self._state.metrics = metrics
        return snapshot is not None

    def repair(self, repairs: Sequence[Repair], generation: int) -> None:
        for repair in repairs:
            self.versions[repair.layer], self._repairs[repair.layer] = (self._state.step, generation), repair

    def held_for_guard(self, copy_index: CopyIndex) -> list[tuple[int, Version]]:
        """The layers and versions of the whole snapshots of earlier steps that a rollback may need."""
        if not self._rollbacks.is_on:
            return []
        whole = {one.step: one for one in self._whole(copy_index) if one.versions != self.versions}
        held = (whole[step] for step in sorted(states_to_hold(self._rollbacks.history, self._state.step, whole)))
        return [*dict.fromkeys((at, version) for one in held for at in self.stateful if (version := one.versions[at]))]

    def note_lasting(self, copy_index: CopyIndex) -> None:
        """A generation is about to train. Only the snapshots that are still whole are worth holding."""
        whole = {*map(id, self._whole(copy_index))}
        self.snapshots = [one._replace(is_lasting=id(one) in whole) for one in self.snapshots]

    def orders_snapshot(self, stages: int, is_due: bool) -> bool:
        """Whether to take a snapshot now. Where recovery needs none, the guard has a rare one taken for itself."""
        state, rollbacks = self._state, self._rollbacks
        is_backed_up = state.policy.takes_snapshots and stages > 1
        same = [one for one in self.snapshots if one.versions == self.versions]
        if not is_backed_up:
            held = [one.step for one in self.snapshots if one.is_lasting]
            is_due = rollbacks.is_on and (bool(same) or is_copy_due(rollbacks.history, state.step, held))
        if not is_due:
            return False
        if is_backed_up and not same:
            state.log("snapshot", levels=["memory"])
        past = self._settled, {**self._repairs}, state.metrics, self.loss, rollbacks.history
        # After steps that are left out, the layers are still those of the earlier step, which a rollback may need.
        new = SnapshotRecord(same[0].step if same else state.step, [*self.versions], *past)
        others = [one for one in self.snapshots if one.versions != self.versions]
        self.snapshots = [*others[:2], *others[2:][-_MAX_SNAPSHOTS:], new]
        return True

    def commit(self, step: int, generation: int, loss: float | None) -> bool:
        """Record a step that has been committed, or skipped if it has no `loss`. True if the lineage has changed."""
        has_changed = self.announce(loss, step)
        if self.snapshots and self.snapshots[-1].versions == self.versions:
            # No worker votes before it has its part of a snapshot, and has found that finite.
            newest = self.snapshots[-1]
            if newest.step == step:
                newest = newest._replace(lineage=self._settled, repairs={})
            by_step = {one.step: one for one in [*self.snapshots[:-1], newest] if one.is_lasting}
            held = states_to_hold(self._rollbacks.history, step, by_step) if self._rollbacks.is_on else set()
            self.snapshots = [*(by_step[one] for one in sorted(held - {newest.step})), newest]
        self.versions = [(self._state.step, generation)] * len(self.versions)
        self.loss = self.loss if loss is None else loss
        return has_changed

    def note_norms(self, stages: list[range], squares: Mapping[int, float]) -> None:
        """Keep the gradient norms of a step that was applied, which weigh the donors of an average."""
        self._stages = stages
        self._norms = [sqrt(fsum(squares.get(at, 0) for at in body_of(stage, self.shared))) for stage in stages]

    def announce(self, loss: float | None, step: int) -> bool:
        """Log the pending repairs, now that the loss after them is known or never will be. True if there were any."""
        events = self._events(loss, step)
        for event in events:
            losses = ("unknown" if value is None else f"{value:.4g}" for value in (self.loss, loss))
            how = f"their copy of step {event['copy_step']}" if "copy_step" in event else "their neighbours"
            warning = (
                f"layer(s) {some_of(event['layers'])} were lost at step {step} and rebuilt from {how} "
                f"({event['method']}), which is not exact; the loss went from {' to '.join(losses)}"
            )
            self._state.log("recovered", warning, **event)
        self._settled, self._repairs = [*self._settled, *events], {}
        return bool(events)

    def warn_of_saving(self) -> None:
        """Warn of saving rebuilt layers: the step that would log their repair may come late, or in another run."""
        if layers := sorted(self._repairs):
            warning = f"step {self._state.step} is saved with layer(s) {some_of(layers)} rebuilt, which is not exact"
            self._state.log("saving inexact", warning, layers=layers)

    def measure(self, reports: Collection[StageReport], is_warm: bool) -> None:
        fastest: dict[int, float] = {}
        for report in reports:
            for layer, (state, activations) in report.sizes.items():
                self._sizes[layer] = state, activations or self._sizes.get(layer, (0, 0))[1]
            for layer, seconds in report.seconds.items() if is_warm else ():
                fastest[layer] = min(seconds, fastest.get(layer, seconds))
        for layer, seconds in fastest.items():
            usual = self._seconds.get(layer, seconds)
            # The sample is capped, so that one stall does not decide a layout.
            self._seconds[layer] = usual + _SMOOTHING * (min(seconds, 2 * usual) - usual)

    def _whole(self, copy_index: CopyIndex) -> list[SnapshotRecord]:
        """The snapshots of which some worker still has every layer."""
        return [one for one in self.snapshots if all(copy_index.holders(at, one.versions[at]) for at in self.stateful)]

    def _events(self, loss: float | None, step: int | None = None) -> list[dict[str, Any]]:
        """The pending repairs, as entries of the lineage and the event log."""
        alike: dict[tuple[str, int | None], list[Repair]] = {}
        for _, repair in sorted(self._repairs.items()):
            alike.setdefault((repair.method, repair.copy_step), []).append(repair)
        events = []
        for (method, copy_step), repairs in alike.items():
            layers = [repair.layer for repair in repairs]
            event = {"step": self._state.step if step is None else step, "method": method, "layers": layers}
            event["stages"] = [at for at, stage in enumerate(self._stages) if any(one in stage for one in layers)]
            if copy_step is None:
                event["donors"] = [[donor.layer for donor in repair.donors] for repair in repairs]
                event["weights"] = [[donor.weight for donor in repair.donors] for repair in repairs]
                event["lr_boost"] = LR_BOOST
            else:
                event["copy_step"] = copy_step
            events.append(event | {"loss_before": _finite(self.loss), "loss_after": _finite(loss)})
        return events


def _finite(value: float | None) -> float | None:
    return value if value is not None and isfinite(value) else None
