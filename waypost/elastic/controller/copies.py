"""The copies of earlier states that a loop's workers keep in host memory, for where the root has none that is near."""

from msgspec.structs import replace

from waypost.elastic.controller.commit import StepCommitter
from waypost.elastic.controller.mode import Components
from waypost.elastic.controller.state import ControllerState, Generation, Worker
from waypost.elastic.protocol.messages import Commit, Vote
from waypost.elastic.protocol.plans import Version
from waypost.elastic.protocol.rollbacks import Copied, CopyOrder
from waypost.recovery.divergence import is_copy_due, states_to_hold
from waypost.recovery.guard import WINDOW, GuardState

# Copies are at least this many times as far apart as one takes.
_TIMES_THE_COPY = 200


class CopyTracker:
    def __init__(self, state: ControllerState) -> None:
        self._state = state
        # By step, the copies of the job's own line. A worker may have others with the same steps, which never count.
        self._versions: dict[int, Version] = {}
        self._keepers: set[Worker] = set()
        self._stored: set[int] = set()  # the steps that the root is sure to have kept
        self._next_step, self._next_time = 0, state.now

    def order(self, history: GuardState, members: list[Worker], generation: int, is_saved: bool) -> CopyOrder | None:
        """What the members are to do at the present step boundary, if anything. `is_saved`: it goes to the root."""
        state, step = self._state, self._state.step
        self._keepers = {worker for worker in self._keepers if worker.number in state.workers and worker.copies}
        held = {*self.steps_of([*self._keepers]), *self._stored}
        needed = states_to_hold(history, step, held) | {max(held, default=step)}
        before, self._versions = len(self._versions), {s: v for s, v in self._versions.items() if s in needed}
        keep = [*self._versions.values()]
        is_due = not is_saved and is_copy_due(history, step, held) and (not held or state.now >= self._next_time)
        # The worker that restores has step 0 already, and no other has.
        if step >= self._next_step and (is_due or (step == 0 and 0 not in self._stored)):
            new = self._versions[step] = step, generation if step else 0
            return CopyOrder([*keep, new], new, self._choose(members))
        return CopyOrder(keep) if len(keep) < before else None

    def on_copied(self, worker: Worker, copied: Copied) -> None:
        state, step = self._state, copied.version[0]
        if copied.is_refused:
            self._next_step = step + WINDOW
        elif step == 0 or self._versions.get(step) == copied.version:
            self._versions[step], self._next_time = copied.version, state.now + _TIMES_THE_COPY * copied.seconds
            worker.copies = {copied.version, *(one for one in worker.copies if self._versions.get(one[0]) == one)}
            self._keepers.add(worker)

    def on_saved(self, history: GuardState, step: int) -> None:
        self._stored = states_to_hold(history, step, {*self._stored, step}) | {step}

    def on_restored(self, step: int, stored: list[int] | None) -> None:
        """The job has gone to `step`, so the later copies are of another line."""
        self._versions = {one: version for one, version in self._versions.items() if one <= step}
        self._stored = {one for one in (self._stored if stored is None else stored) if one <= step}
        self._next_step = 0

    def steps_of(self, workers: list[Worker]) -> list[int]:
        """The steps of which these workers have every shard."""
        size = self._state.policy.replica_size
        return [step for step in self._versions if len({w.shard for w in workers if self.has(w, step)}) == size]

    def has(self, worker: Worker, step: int) -> bool:
        return self._versions.get(step) in worker.copies

    def version_of(self, step: int) -> Version:
        return self._versions[step]

    def _choose(self, members: list[Worker]) -> list[int]:
        """Two replicas, so that a copy outlasts a lost worker and, if they can be on two, a lost node."""
        firsts = members[:: self._state.policy.replica_size]
        elsewhere = (index for index, worker in enumerate(firsts) if worker.node != firsts[0].node)
        return [0, next(elsewhere, 1)][: len(firsts)]


class LoopCommitter(StepCommitter):
    """Adds the orders about copies to the commits of a data-parallel loop."""

    _may_idle = True

    def __init__(self, components: Components) -> None:
        super().__init__(components)
        self.copies = CopyTracker(components.state)

    def copy_order(self, members: list[Worker], generation: int, is_saved: bool = False) -> CopyOrder | None:
        if not self.rollbacks.is_on or self.rollbacks.is_due:
            return None
        return self.copies.order(self.rollbacks.history, members, generation, is_saved)

    def _completed(self, decision: Commit, generation: Generation, votes: list[Vote]) -> Commit:
        order = self.copy_order(generation.members, generation.number, decision.save is not None)
        return decision if order is None else replace(decision, copies=order)
