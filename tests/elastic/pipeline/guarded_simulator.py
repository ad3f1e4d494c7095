"""The pipeline's simulator with bad numbers on top of its other faults: wrong workers, bad batches and spoilt layers.

`python -m tests.elastic.pipeline.guarded_simulator SEED` prints a transcript, and `... FIRST LAST` tries a range.
"""

from dataclasses import replace
from math import hypot, inf, nan

from tests.elastic.controller import simulator as base
from tests.elastic.pipeline import simulator
from tests.elastic.pipeline.model_stages import StageWorker
from waypost.elastic.protocol import messages as said
from waypost.elastic.protocol.plans import AVERAGE, Copy, Pass, StageReport, StoredCheckpoint
from waypost.elastic.protocol.rollbacks import ListRoot, NotFinite, RootListing, next_step
from waypost.elastic.worker.step import shares
from waypost.recovery.divergence import STREAK

MICROBATCHES = 4
TROUBLES = "wrong once", "always wrong", "bad batch", "bad shard", "spoilt weights", "spoilt moment"


def plan_of(rng):
    plan = simulator.plan_of(rng)
    plan.total += STREAK
    plan.break_before = plan.break_after = plan.bug_step = None
    plan.policy = replace(plan.policy, wait_timeout=400)
    return plan


class GuardedWorker(StageWorker):
    def __init__(self, world, number, node):
        super().__init__(world, number, node)
        self.shift, self.spoilt = 0, []

    def step(self):
        world, group = self.world, self.group
        self.shift = self.shift if self.tries else 0
        if self.at >= world.at and world.culprit is None and self.rank == world.seed % group.form.plan.layout.size:
            world.culprit = self.number, group.form.generation, self.at
        key = "numbers", self.at, self.tries, self.rank
        group.shared[key] = world.fault_of(self), [at for at in self.own if self.is_spoilt(at)]
        decision = yield from super().step()
        if type(decision) is not said.Retry:
            self.tries = 0
            return decision
        self.tries, self.shift = decision.tries, decision.shift
        if decision.tries == 1:
            self.check(is_sudden=True)
        if decision.regroup:
            yield from self.part(meets=False)

    def stage_report(self):
        """Every rank follows every microbatch through the whole pipeline, and reports its own part of that."""
        world, layout = self.world, self.group.form.plan.layout
        numbers = [self.group.shared["numbers", self.at, self.tries, rank] for rank in range(layout.size)]
        passes, losses, sums = [], {}, [0.0] * layout.size
        for microbatch in range(MICROBATCHES):
            path, value = [self.rank_for(microbatch, ranks) for ranks in layout.replicas], 1.0
            for position in (*range(len(path)), *range(-len(path), 0)):
                stage = position if position >= 0 else -1 - position
                (where, factor), spoilt = numbers[rank := path[stage]]
                value *= factor if where == ("forward" if position >= 0 else "backward") else 1
                value *= nan if spoilt and world.trouble == "spoilt weights" else 1
                if position == len(path) - 1:
                    value *= nan if self.at in world.poisoned and microbatch == 1 else 1
                    losses |= {microbatch: (value, 1)} if rank == self.rank else {}
                if position < 0:
                    sums[rank] += value * (factor if where == "sum" else 1)
                if rank == self.rank:
                    passes.append(Pass(microbatch, position, layout.stages[stage][-(position >= 0)], value))
        total = sum(sums[rank] for rank in next(ranks for ranks in layout.replicas if self.rank in ranks))
        squares = dict.fromkeys(self.own, total * total)
        seconds = {layer: world.seconds[layer] for layer in self.own}
        return StageReport(losses, False, squares, seconds, passes, sums[self.rank], hypot(total), True)

    def rank_for(self, microbatch, ranks):
        share = next(at for at, run in enumerate(shares(MICROBATCHES, len(ranks))) if microbatch in run)
        return ranks[(share - self.shift) % len(ranks)]

    def is_spoilt(self, layer):
        return self.world.referee.is_spoilt(self.modules.get(layer))

    def check(self, is_sudden=False):
        if names := [str(layer) for layer in self.held if self.is_spoilt(layer)]:
            self.send(NotFinite(self.at, names, is_sudden))
        return not names

    def after_commit(self, decision):
        if decision.check or decision.skipped:
            self.check(is_sudden=True)
        self.snapshot_is_due = self.snapshot_is_due and self.check()

    def after_joining(self):
        self.spoilt, self.snapshot_is_due = [], self.snapshot_is_due and self.check()

    def await_orders(self, done):
        self.spoilt += [Copy(at, self.versions.pop(at), True) for at in [*self.versions] if self.is_spoilt(at)]
        self.found["spoilt"] = [*self.spoilt]
        yield from super().await_orders(done)

    def follow(self, order, done):
        if type(order) is not ListRoot:
            yield from super().follow(order, done)
            return
        yield from self.busy("restoring", 1, said.PATIENT)
        if order.plan is not None:
            self.world.root.abandon_after(order.plan)
        self.send(RootListing(sorted({one.stored.step for one in self.world.root.checkpoints})))


class GuardedReferee(simulator.StageReferee):
    """Follows which steps have gone into each version of the layers."""

    def __init__(self, world):
        super().__init__(world)
        self.applied, self.spoilt, self.abandoned = {(0, 0): ()}, set(), set()
        self.is_cut_short = False  # NaN has ended a generation, and none has been formed since

    def is_spoilt(self, content):
        return content is not None and content.own[0] == self.world.layer and content.own[1:] in self.spoilt

    def is_finite(self, parts):
        return not any(self.is_spoilt(content) for part in parts for content in part.values())

    def checked(self, parts, stored):
        state = {}
        for layer, content in (item for part in parts for item in part.items()):
            assert state.setdefault(layer, content) == content, f"the holders of layer {layer} disagree"
        assert sorted(state) == self.world.stateful
        version = state[self.world.stateful[-1]].own[1:]
        repaired = {layer for event in stored.lineage for layer in event["layers"]}
        for layer, content in state.items():
            assert content.own == (layer, *version) or layer in repaired, f"layer {layer} is not exact, in silence"
            for source in _sources_of(content.own):
                assert source[1:] not in self.abandoned, "a copy from abandoned steps is used"
                is_spoilt = source[0] == self.world.layer and source[1:] in self.spoilt
                assert not is_spoilt or content.own == (layer, *version), "a spoilt copy has repaired a layer"
        return state

    def _sent(self, numbers, message):
        if type(message) is said.Retry:
            self.votes, self.is_over = {}, message.regroup
        super()._sent(numbers, message)

    def _formed(self, form):
        self.form, self.is_over, self.votes, self.closed = form, False, {}, form.generation - 1
        self.is_cut_short = False
        assert form.generation < 150, "it keeps forming"
        if form.purpose == said.TRAIN:
            assert self.least <= len(form.members) <= self.most, "the world size is out of bounds"
        self.step = form.step

    def _committed(self, numbers, commit):
        world, first = self.world, self.world.workers[numbers[0]]
        assert not self.is_over and (commit.generation, commit.step) == (self.form.generation, self.step)
        assert set(self.votes) == set(numbers), "not all have voted"
        lineage = first.lineage if commit.outcome.lineage is None else commit.outcome.lineage
        parts = [self.voted_with[number, commit.generation] for number in numbers]
        before = self.checked(parts, StoredCheckpoint(commit.step, "", lineage, {}))[world.stateful[-1]].own[1:]
        world.is_helpless |= len(numbers) == 1 and world.trouble == "always wrong" and world.culprit is not None
        if commit.skipped:
            assert commit.step in world.poisoned or world.is_helpless, "a good batch is skipped"
        else:
            assert commit.metrics["loss"] == 1 or world.is_helpless or not world.is_visible, "a wrong loss is committed"
        self.step = next_step(commit.history, commit.step + 1)
        self.is_over, self.votes, self.version = commit.regroup, {}, (self.step, commit.generation)
        self.applied[self.version] = (*self.applied[before], *[commit.step] * (not commit.skipped))
        if not self.is_finite(parts) or (commit.step == world.spoiling and not commit.skipped):
            self.spoilt.add(self.version)

    def _logged(self, kind, fields):
        world = self.world
        if kind == "worker at fault":
            assert world.trouble in TROUBLES[:2] and fields["worker"] == world.culprit[0], "a sound worker is named"
        elif kind == "aborted":
            self.is_cut_short = "NaN" in fields["why"]
        elif kind == "save failed" and self.is_cut_short:
            assert "cut short, since" in fields["error"], "a save that NaN has cut short is given another cause"
        elif kind == "rolled back" and "cause" in fields:
            assert world.trouble in TROUBLES[3:] or world.is_helpless, "a false rollback"
            self.kinds.add(fields["cause"])
            self.abandoned |= {one for one in self.applied if one[0] > fields.get("left_out", [inf])[0]}

    def _check_durable(self):
        assert self.world.root.checkpoints[-1].stored.step in (self.step, self.version[0]), "the last step is not saved"

    def _ended(self, end):
        world = self.world
        assert not any(one.contents[world.stateful[-1]].own[1:] in self.abandoned for one in world.root.checkpoints)
        if end.error and not end.stopped:
            excuses = {"the root is down": self.plan.root_is_down, "Add nodes": self.plan.famine}
            excuses |= dict.fromkeys(
                ["no source", "cannot be read", "is lost", "no earlier state"], not self.plan.gentle
            )
            excuses |= {"diverged": world.is_helpless}
            assert any(has and words in end.error for words, has in excuses.items()), "it gave up"
        elif not end.error and not world.is_helpless:
            last = world.workers[end.finishers[0]].modules[world.stateful[-1]].own[1:]
            assert self.is_finite(world.workers[number].contents() for number in end.finishers), (
                "it has finished with NaN"
            )
            wanted = set(range(self.plan.total)) - world.poisoned - {world.spoiling}
            # A spoilt layer may be lost and rebuilt before anything has shown.
            excused = {world.spoiling} if "recovered" in self.kinds else set()
            assert set(self.applied[last]) - excused == wanted, "other steps are left out than the bad ones"


def _sources_of(own):
    return [source for donor in own[1:] for source in _sources_of(donor)] if own[0] == AVERAGE else [own]


class World(simulator.World):
    def __init__(self, seed, plan_of=plan_of):
        super().__init__(seed, plan_of)
        rng, self.referee = self.rng, GuardedReferee(self)
        self.trouble, self.at = rng.choice(TROUBLES), rng.randrange(1, self.plan.total - STREAK)
        self.poisoned = set(range(self.at, self.at + {"bad batch": 1, "bad shard": STREAK}.get(self.trouble, 0)))
        self.spoiling = self.at if self.trouble.startswith("spoilt") else None
        self.layer, self.fault = (
            rng.choice(self.stateful[:-1]),
            (rng.choice(["forward", "backward", "sum"]), rng.choice([nan, 1e6])),
        )
        # The faulty worker, with the generation and step of its first fault; and whether it has been all alone since.
        self.culprit, self.is_helpless = None, False

    @property
    def is_visible(self):
        """After an inexact recovery the guard has no usual loss to compare a large one with."""
        return "recovered" not in self.referee.kinds and "checkfree+" not in self.plan.policy.recovery.methods

    def fault_of(self, worker):
        is_first = self.culprit == (worker.number, worker.group.form.generation, worker.at) and not worker.tries
        is_lasting = self.trouble == "always wrong" and self.culprit is not None and self.culprit[0] == worker.number
        return self.fault if is_lasting or (is_first and self.trouble == "wrong once") else ("", 1)

    def new_worker(self, number, node):
        return GuardedWorker(self, number, node)


if __name__ == "__main__":
    base.replay(World)
