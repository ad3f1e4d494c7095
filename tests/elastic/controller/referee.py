"""The invariants. It sees what the controller hears and does, and the workers' true state, but not its state."""

from waypost.elastic.controller.events import (
    Draining,
    End,
    Heard,
    KillWorker,
    LaunchWorker,
    Log,
    SaveAnswered,
    SaveRequested,
    Scale,
    Send,
    Stop,
    Undrain,
)
from waypost.elastic.protocol import messages
from waypost.elastic.protocol.config import LOOP


class Referee:
    def __init__(self, world):
        self.world, self.plan, self.policy = world, world.plan, world.plan.policy
        self.least, self.most = self.policy.least, self.policy.most
        # The history that is the job's: for each committed step, the generation that committed it.
        self.line = ()
        self.form, self.is_over, self.votes, self.voted_with = None, True, {}, {}
        self.draining, self.noticed, self.stopped = set(), set(), False
        # Those that were made to freeze or hang, that were told they differ, and that have not been killed.
        self.suspects, self.odd, self.launched = set(), set(), set()
        # Those that were made to stall, and those that the others go on without.
        self.stalled, self.late = set(), set()
        self.replicas = {}
        self.holders_at_restore, self.rollback_to, self.kinds = [], None, set()
        self.requested = {}  # by each open request to save, the steps that the root must get

    def voting(self, worker, generation):
        self.voted_with[worker.number, generation] = worker.history

    def steps(self):
        return len(self.line)

    def has_saved(self, steps):
        return self.world.root.history[:steps] == self.line[:steps]

    def hears(self, event):
        match event:
            case Heard(number, messages.Vote() as vote) if self.form and vote.generation == self.form.generation:
                self.votes[number] = vote
            case Heard(number, messages.PreemptionNotice()):
                self.noticed.add(number)
            case Heard(number, messages.Ready()):
                self.late.discard(number)
            case Draining(node):
                self.draining.add(node)
            case Undrain(node):
                self.draining.discard(node)
            case SaveRequested(number):
                self.requested[number] = self.steps()
            case Scale(least, most):
                self.least, self.most = least, most
            case Stop():
                self.stopped = True

    def sees(self, action):
        match action:
            case Send(numbers, message):
                self._sent(numbers, message)
            case Log(kind, fields):
                self.kinds.add(kind)
                self._logged(kind, fields)
            case LaunchWorker(number, avoid):
                assert self.draining <= set(avoid), "a worker may be put on a draining node"
                self.launched.add(number)
                assert len(self.launched) <= 4 * (self.most + self.policy.spares) + 8, "workers pile up"
            case KillWorker(number):
                self.launched.remove(number)
                self.late.discard(number)
            case SaveAnswered(number, error):
                steps = min(self.requested.pop(number), self.steps())
                assert error or self.has_saved(steps), "a save is claimed, not made"
            case End():
                self._ended(action)

    def _sent(self, numbers, message):
        match message:
            case messages.Form():
                self._formed(message)
            case messages.Commit():
                self._committed(numbers, message)
            case messages.ReduceAgain():
                self.votes = {}
            case messages.Revoke():
                self.is_over = True
            case messages.RestoreState():
                self.holders_at_restore = self._holders()
            case messages.Release() if self.policy.saves:
                assert self.world.root.history[: len(self.line)] == self.line, "released before the last step is saved"

    def _holders(self):
        workers = self.world.workers.values()
        return [
            w.number for w in workers if w.alive and w.holds and w.history == self.line and w.number not in self.odd
        ]

    def _with_partners(self, numbers):
        """These workers, and the others of their sharded replicas."""
        return numbers.union(*(replica for replica in self.replicas.values() if numbers & {*replica}))

    def _formed(self, form):
        assert form.generation == (self.form.generation if self.form else 0) + 1
        self.form, self.is_over, self.votes = form, False, {}
        members = [self.world.workers[number] for number in form.members]
        assert len(set(members)) == len(members) and self.launched >= set(form.members)
        if form.purpose == messages.TRAIN:
            assert self.late.isdisjoint(form.members), "a late worker is waited for"
            assert self.least - len(self._with_partners(self.late)) <= len(members) <= self.most, (
                "the world size is out of bounds"
            )
            assert len(members) in (self.policy.sizes or [len(members)]), "the world size is not valid"
            assert not any(w.node in self.draining or w.number in self.noticed for w in members), "it has to leave"
        if self.policy.mode == LOOP:
            assert form.sources and form.step == len(self.line)
            for source in (members[rank] for rank in form.sources):
                assert source.holds and source.history == self.line, f"worker {source.number} has another history"
                assert source.number not in self.odd, "an odd replica is a source"

    def _committed(self, numbers, commit):
        assert not self.is_over and commit.generation == self.form.generation, "a stale generation commits"
        assert commit.step == len(self.line), "a step is committed twice, or passed over"
        assert list(numbers) == self.form.members and set(self.votes) == set(numbers), "not all have voted"
        assert {(vote.step, vote.stale) for vote in self.votes.values()} == {(commit.step, False)}
        shards = self.policy.replica_size
        digests = {(rank % shards, self.votes[number].digest) for rank, number in enumerate(numbers)}
        assert len(digests) == shards, "replicas that differ commit"
        assert {self.voted_with[number, commit.generation] for number in numbers} == {self.line}, "histories differ"
        self.line, self.is_over, self.votes = (*self.line, commit.generation), commit.regroup, {}

    def _logged(self, kind, fields):
        if kind in ("rolled back", "aborted"):
            assert not self.plan.gentle, "a drain or a change of size has cost a step"
        if kind == "restored" and self.policy.mode == LOOP:
            restored = self.world.workers[fields["worker"]].history
            if len(restored) < len(self.line):
                assert self.policy.saves, "it starts again from step 0"
                assert not self.holders_at_restore, "steps are redone though a live worker had them"
                self.rollback_to = len(restored)
            self.line = restored
        elif kind == "rolled back" and self.policy.mode == LOOP and not self.policy.has_root:
            assert not self._holders(), "steps are redone though a live worker had them"
            self.line = self.line[: fields["to"]]
        elif kind == "rolled back" and self.policy.mode == LOOP:
            assert fields["to"] == self.rollback_to
            self.rollback_to = None
        elif kind in ("formed", "ended"):
            assert self.rollback_to is None, "a rollback was not logged"
        elif kind == "worker late":
            partners, causes = self._with_partners({fields["worker"]}), self.suspects | self.stalled
            assert any(n in causes or not self.world.workers[n].alive for n in partners), "a sound worker is set aside"
            self.late.add(fields["worker"])
        elif kind == "replica differs":
            self.odd.add(fields["worker"])
        elif kind in ("frozen", "hung", "blocked"):
            worker = self.world.workers[fields["worker"]]
            assert not worker.alive or worker.number in self.suspects, "a sound worker is accused"
        elif kind == "waiting" and self.policy.saves and self._holders():
            assert self.world.root.history[: len(self.line)] == self.line, "it waits at a step that is not durable"

    def _ended(self, end):
        plan, root = self.plan, self.world.root.history
        if end.stopped:
            assert self.stopped
            if self.policy.saves and self._holders() and not plan.root_is_down:
                assert root[: len(self.line)] == self.line, "it stopped at a step that is not durable"
        elif "start again from step 0" in end.error:
            assert not self.policy.has_root and self.line and not self._holders(), "it gave up"
        elif end.error:
            if self.policy.saves and self._holders() and not plan.root_is_down:
                assert root[: len(self.line)] == self.line, "it gave up at a step that is not durable"
            excuses = {"Bug: always": plan.bug_step is not None, "the root is down": plan.root_is_down}
            excuses |= {"recent failures": plan.bug_step is not None, "Add nodes": plan.famine}
            excuses |= {"at the same place": plan.bug_step is not None}
            assert any(has and words in end.error for words, has in excuses.items()), "it gave up"
        else:
            (history,) = {self.world.workers[number].history for number in end.finishers}
            assert len(history) in (plan.total, plan.break_before, plan.break_after), "it finished early"
            assert history == self.line or self.policy.mode != LOOP
            if self.policy.saves or self.policy.mode != LOOP:
                assert root[: len(history)] == history, "the last step is not durable"
