"""The real controller with model stages, under the faults of tests/elastic/controller.

`python -m tests.elastic.pipeline.simulator SEED` prints a transcript, and `... FIRST LAST` tries a range of seeds.
"""

from dataclasses import replace
from itertools import combinations, pairwise

from tests.elastic.controller import chaos, simulator
from tests.elastic.controller.referee import Referee
from tests.elastic.pipeline.model_stages import Root, StageWorker, trained
from waypost import recovery
from waypost.elastic.protocol import messages
from waypost.elastic.protocol.config import LOOP
from waypost.elastic.protocol.plans import AVERAGE, LOAD, LayerInfo, ModelDescription, StoredCheckpoint
from waypost.errors import RecoveryError

METHODS = None, None, "exact", "stale", "checkfree", "checkfree+", ["exact", "checkfree+"], ["checkfree+", "stale"]
LATE_MOMENTS = {
    "saving": 8,
    "ready": 24,
    "verifying": 3,
    "heal": 12,
    "committed": 24,
    messages.FINISH: 5,
    messages.SAVE_ONLY: 5,
    messages.HAND_OVER: 4,
}


def plan_of(rng):
    while (plan := chaos.plan_of(rng)).policy.mode != LOOP:
        pass
    policy = plan.policy
    plan.policy = replace(
        policy,
        most=max(policy.most, rng.randint(2, 5)),
        recovery=recovery.Policy(rng.choice(METHODS), rng.choice([None, None, 0, 1])),
        snapshot_every=rng.choice([None, 1, 3, 25, 25]),
    )
    # Most faults would otherwise come in the first steps, and none as the job ends.
    for moment in rng.choices(list(LATE_MOMENTS), k=rng.randint(0, 4)):
        kinds = chaos.GENTLE if plan.gentle else ("kill", "kill", "kill", "notice", "stop", "corrupt", "block")
        plan.faults[moment, rng.randint(1, LATE_MOMENTS[moment])] = rng.choice(kinds)
    return plan


class Chaos(chaos.Chaos):
    def corrupt(self, _):
        self.world.root.damaged.update(one.stored.url for one in self.world.root.checkpoints[-1:])

    def kill_last(self, worker):
        self.world.kill(worker.group.workers[-1] if worker.group else worker, 0)

    def block(self, worker):
        self.world.root.is_unreadable = True
        self.kill(worker)


class StageReferee(Referee):
    def __init__(self, world):
        super().__init__(world)
        # The job's step, and the generation that committed it. For each there has been, the repairs that led to it.
        self.version, self.repairs = (0, 0), {(0, 0): []}
        self.step = self.closed = 0
        self.announced, self.has_failed_look = set(), False
        self.unprotected, self.has_failed_save = set(), False

    def steps(self):
        return self.step

    def has_saved(self, steps):
        return any(one.stored.step >= steps for one in self.world.root.checkpoints)

    def is_finite(self, parts):
        return True

    def checked(self, parts, stored):
        """The state that these ranks hold together, which must be a committed one but for what its lineage says."""
        world, state, step = self.world, {}, stored.step
        for layer, content in (item for part in parts for item in part.items()):
            assert state.setdefault(layer, content) == content, f"the holders of layer {layer} disagree"
        assert sorted(state) == world.stateful
        version = state[world.stateful[-1]].own[1:]
        assert version[0] == step, "the shared state is of another step"
        assert stored.metrics.get("loss", 0) == step, "the metrics are of another step"
        assert _brief(event for event in stored.lineage if event["step"] != step) == self.repairs[version]
        repaired = {layer: event for event in stored.lineage if event["step"] == step for layer in event["layers"]}
        for layer, content in state.items():
            if (event := repaired.get(layer)) is None:
                assert content.own == (layer, *version), f"layer {layer} is not exact, and the lineage does not say so"
                continue
            assert event["method"] in self.policy.recovery.methods
            kind, *rest = content.own
            if "copy_step" in event:
                assert kind == AVERAGE or (kind == layer and 0 < rest[0] <= event["copy_step"]), "it is not that copy"
            else:
                donors = zip(event["donors"][event["layers"].index(layer)], rest, strict=True)
                assert kind == AVERAGE and all(own == (at, *version) or at in repaired for at, own in donors)
        for tie in world.description.ties:
            (tied,) = {state[layer].tied for layer in tie}
            assert not step or repaired.keys() >= {*tie} or tied == version, "a tied parameter has gone back"
        return state

    def _sent(self, numbers, message):
        match message:
            case messages.Form():
                self._formed(message)
            case messages.Commit():
                self._committed(numbers, message)
            case messages.Revoke():
                self.is_over, self.closed = True, max(self.closed, message.generation)
            case messages.Release() if self.policy.saves:
                self._check_durable()

    def _formed(self, form):
        self.form, self.is_over, self.votes, self.closed = form, False, {}, form.generation - 1
        members = [self.world.workers[number] for number in form.members]
        assert len(set(members)) == len(members) and self.launched >= set(form.members)
        assert form.generation < 150, "it keeps forming"
        if form.purpose == messages.TRAIN:
            assert self.least <= len(members) == form.plan.layout.size <= self.most, "the world size is out of bounds"
            assert not any(w.node in self.draining or w.number in self.noticed for w in members), "it has to leave"
        if form.step < self.step and not (form.purpose == messages.SAVE_ONLY and "giving up" in self.kinds):
            limit = self.policy.recovery.max_rollback
            assert "exact" in self.policy.recovery.methods and (limit is None or self.step - form.step <= limit)
        loads = {make.layer for makes in form.plan.rounds for make in makes if make.how == LOAD}
        if self.world.stateful[-1] in loads and self.step == self.version[0] and self.step:
            holds = any(w.alive and w.versions.get(at) == self.version for w in members for at in loads)
            assert not holds or form.plan.url in self.world.root.verified, "live layers give way to unchecked data"
        self.step = form.step

    def _committed(self, numbers, commit):
        assert not self.is_over and (commit.generation, commit.step) == (self.form.generation, self.step)
        assert list(numbers) == self.form.members and set(self.votes) == set(numbers), "not all have voted"
        first = self.world.workers[numbers[0]]
        lineage = first.lineage if commit.outcome.lineage is None else commit.outcome.lineage
        parts = [self.voted_with[number, commit.generation] for number in numbers]
        self.checked(parts, StoredCheckpoint(commit.step, "", lineage, first.metrics))
        assert {(e["step"], layer) for e in lineage for layer in e["layers"]} <= self.announced, "there was no warning"
        if commit.step == self.form.step and not self.policy.recovery.uses_copies:
            self._check_layout(self.form.plan.layout)
        self.step, self.is_over, self.votes = self.step + 1, commit.regroup, {}
        self.version = self.step, commit.generation
        self.repairs[self.version] = _brief(lineage)

    def _fatal_losses(self, stages, lone):
        """Those of the `lone` stages for whose loss the policy itself finds no source."""
        layers, found = self.world.description.layers, []
        shadowed = (0, len(layers) - 1) if self.policy.recovery.swaps and len(stages) > 1 else ()
        for stage in lone:
            lost = [at for at in stage if not layers[at].is_stateless and at not in shadowed]
            situation = recovery.Situation(1, lost, stages, [one.kind for one in layers], [1.0] * len(stages))
            try:
                recovery.choose(self.policy.recovery, situation)
            except RecoveryError:
                found.append(stage)
        return found

    def _check_layout(self, layout):
        """A layout in which one loss ends the job is announced and saved, and is taken only for want of a better."""
        world, stages, count = self.world, layout.stages, len(self.world.description.layers)
        lone = [stage for stage, ranks in zip(stages, layout.replicas, strict=True) if len(ranks) == 1]
        if not (fatal := self._fatal_losses(stages, lone)):
            return
        assert {at for stage in fatal for at in stage} <= self.unprotected, "there was no warning of this layout"
        if self.policy.saves and self.step and not self.has_failed_save:
            assert any(one.stored.step == self.step for one in world.root.checkpoints), "it was not saved first"
        if world.memory < 1 << 30:
            return
        assert world.description.stages or layout.size == 1, "one stage with replicas would have been safe"
        # The first layout, and any that swaps, leave the embedding and the head in company.
        margin = 2 if len(stages) <= count - 2 else 1
        for cuts in combinations(range(margin, count - margin + 1), len(stages) - 1):
            other = [range(*pair) for pair in pairwise([0, *cuts, count])]
            risks = [stage for stage in other if stage in self._fatal_losses(other, other) or not self._holds(stage)]
            assert len(fatal) <= max(len(risks) - (layout.size - len(stages)), 0), f"{other} would have been safer"

    def _holds(self, stage):
        return any(at in self.world.stateful for at in stage)

    def _logged(self, kind, fields):
        self.has_failed_save |= kind == "save failed"
        if kind == "unprotected":
            self.unprotected.update(fields["layers"])
        if kind in ("rolled back", "aborted", "recovered"):
            assert not self.plan.gentle or self.plan.root_is_down, "a drain or a change of size has cost something"
        if kind in ("recovered", "saving inexact"):
            self.announced |= {(fields["step"], layer) for layer in fields["layers"]}
        elif kind == "layers lost" and self.step == self.version[0] and self.form.step < self.step:
            assert not any(self._has(layer) for layer in fields["layers"]), "a live worker has that layer"
        elif kind == "root unreadable":
            self.has_failed_look = True
        elif kind in ("frozen", "hung"):
            worker = self.world.workers[fields["worker"]]
            assert not worker.alive or worker.number in self.suspects, "a sound worker is accused"

    def _has(self, layer):
        content = trained(layer, *self.version)
        living = (worker for worker in self.world.workers.values() if worker.alive)
        return any(w.modules.get(layer) == content or content in w.snapshots.values() for w in living)

    def _newest_whole(self):
        """The newest step, up to the job's, of which those who answer have an exact copy of every layer."""
        living = [w for w in self.world.workers.values() if w.alive and w.holds and w.number not in self.suspects]
        held = {c for w in living for c in (*(w.modules[at] for at in w.versions), *w.snapshots.values())}
        whole = [v for v in self.repairs if all(trained(at, *v) in held for at in self.world.stateful)]
        # Old layers that idle workers happen to have are no snapshot.
        taken = {self.version, *(c.own[1:] for w in self.world.workers.values() for c in w.snapshots.values())}
        return max((version[0] for version in whole if version[0] <= self.step and version in taken), default=0)

    def _check_durable(self):
        """What the root would resume from is what the workers have."""
        stored, contents = self.world.root.checkpoints[-1]
        assert stored.step == self.step, "the root's newest checkpoint is of another step"
        shared = self.world.stateful[-1]
        for worker in (self.world.workers[number] for number in self.form.members[: self.form.plan.layout.size]):
            if worker.alive and worker.modules[shared].own[1] == self.step:
                assert worker.modules[shared] == contents[shared], "the root has a step that was rolled back"

    def _ended(self, end):
        world, plan = self.world, self.plan
        if end.stopped:
            assert self.stopped
            if self.policy.saves and self.step and not plan.root_is_down:
                assert not all(map(self._has, world.stateful)) or world.root.checkpoints[-1].stored.step == self.step
            assert world.now - self.stopped_at < self.policy.wait_timeout, "the stop was slow"
            return
        if end.error and self.policy.saves and not plan.root_is_down and not self.has_failed_look:
            assert self._newest_whole() <= max((one.stored.step for one in world.root.checkpoints), default=0), (
                "it gave up without saving what the workers had"
            )
        if "no source" in end.error:
            has_gone_to_root = self.step != self.version[0] or world.root.damaged or self.has_failed_look
            assert not plan.gentle and (has_gone_to_root or not all(map(self._has, world.stateful))), "it gave up"
        elif end.error:
            excuses = {"the root is down": plan.root_is_down, "Add nodes": plan.famine}
            excuses |= {"cannot be read": "block" in world.chaos.done}
            excuses |= dict.fromkeys(["Bug: ", "recent failures"], plan.bug_step is not None)
            assert any(has and words in end.error for words, has in excuses.items()), "it gave up"
        else:
            finishers = [world.workers[number] for number in end.finishers]
            assert {worker.at for worker in finishers} == {self.step}
            assert self.step in (plan.total, plan.break_before, plan.break_after), "it finished early"
            places = [worker.trained_as if worker.has_returned else worker.rank for worker in finishers]
            assert places == sorted(places) or len({p[0] for p in places}) > 1, "the value is not the lowest rank's"
            if self.form.purpose == messages.FINISH and len(finishers) == self.form.plan.layout.size:
                stored = StoredCheckpoint(self.step, "", finishers[0].lineage, finishers[0].metrics)
                self.checked([worker.contents() for worker in finishers], stored)

    def hears(self, event):
        was_stopped = self.stopped
        super().hears(event)
        if self.stopped and not was_stopped:
            self.stopped_at = self.world.now


def _brief(events):
    return [(event["step"], event["method"], event["layers"]) for event in events]


class World(simulator.World):
    def __init__(self, seed, plan_of=plan_of):
        super().__init__(seed, plan_of)
        rng, count = self.rng, self.rng.randint(3, 8)
        ties = [[0, count - 1]] if rng.random() < 0.5 else []
        kinds = [None, *(rng.choice(["block"] * 12 + ["odd", "stateless"]) for _ in range(count - 2)), None]
        layers = [LayerInfo(kind, 100, 100, kind == "stateless") for kind in kinds]
        self.description = ModelDescription(layers, ties, rng.choice([None, 2, 3, 3, min(count, 4)]), None, "")
        self.stateful = [layer for layer, kind in enumerate([*kinds, None]) if kind != "stateless"]
        self.seconds = [rng.uniform(0.01, 0.03) for _ in kinds]
        # Sometimes the layers fit on no fewer than three workers.
        self.memory = 400 * -(-count // 3) if rng.random() < 0.25 else 1 << 30
        self.chaos, self.referee, self.root = Chaos(self), StageReferee(self), Root(self)

    def new_worker(self, number, node):
        return StageWorker(self, number, node)


if __name__ == "__main__":
    simulator.replay(World)
