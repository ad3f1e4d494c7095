"""Shares out the items of `job.sum` and `job.gather`, and gives those of a lost worker to another.

No process group takes part, so a call outlasts its generation. The survivors of a loss finish it and the rest of the
loop's body, and only then regroup: a newcomer is healed with whatever they have made of the result.
"""

from collections import deque
from dataclasses import dataclass, field

import msgspec

from waypost.elastic.controller.state import ControllerState, Worker, WorkerState
from waypost.elastic.protocol import gathers, messages
from waypost.elastic.protocol.gathers import AFTER_LOOP, CHUNK_BYTES, MAX_BYTES, Call, Gather, Place

# With several tasks each, fast replicas take more of them, and a loss costs a small part of the work.
_TASKS_PER_REPLICA = 4
# The task of a worker that has been silent for this long is given out again. The first answer counts.
SILENT_SECONDS = 1.0


@dataclass(eq=False)
class _Replica:
    """The workers that run each task together: one, unless the model is sharded."""

    workers: list[Worker] = field(default_factory=list)  # those that have come to the call
    idle: set[Worker] = field(default_factory=set)  # those that wait for an answer
    task: int | None = None
    is_overdue: bool = False
    upload: list[bytes] = field(default_factory=list)


class _Gathering:
    """One call, from its first worker's request until no other may ask for the result."""

    def __init__(self, state: ControllerState, first: Gather, expected: set[Worker]) -> None:
        self._state, self.first, self._size = state, first, state.policy.replica_size
        self.expected = expected  # the workers that have yet to get the result
        self._replicas: dict[int, _Replica] = {}
        self._replica_of: dict[Worker, _Replica] = {}
        # A power of two, so that each task's sum is a node of one tree over the items, at any number of workers.
        most = _TASKS_PER_REPLICA * max(len(expected) // self._size, 1)
        self._length = 1 << (-(-first.items // most) - 1).bit_length()
        # The tasks that run the function are numbered from 0. The one after them adds up their sums.
        self._count = -(-first.items // self._length)
        self._todo = deque(range(self._count))
        self._values: dict[int, bytes] = {}
        self._nbytes = 0
        self._listed = self._result = b""  # all tasks' values as one list, and what the call returns
        self._error, self._misuse = "", ""

    def on_call(self, worker: Worker, call: Gather) -> None:
        if call.signature != self.first.signature:
            self.drop(worker)
            error = (
                f"one worker called {self.first.signature} where another called {call.signature}; every worker makes "
                "the same call with all the items, and the job shares them out. If an item may differ from load to "
                "load, pass range(len(items)) and let the function load it"
            )
            self._state.give_up(error)  # the program may catch its error, and the others' result is wrong too
            self._state.send([worker], gathers.GatherRefused(error))
            return
        self.expected.add(worker)
        self._replica_of[worker] = replica = self._replicas.setdefault(call.replica, _Replica())
        replica.workers.append(worker)
        replica.idle.add(worker)
        self._answer(replica)

    def on_upload(self, worker: Worker, chunk: gathers.GatherUpload) -> None:
        replica = self._replica_of[worker]
        if replica.task is not None and not self._error:
            replica.upload.append(chunk.data)
            if self._nbytes + sum(map(len, replica.upload)) > MAX_BYTES:
                self._error = f"the values of {self.first.signature} take more than {MAX_BYTES} bytes; use fewer items"
                self._answer_all()
        if not chunk.is_last:
            return
        replica.idle.add(worker)
        # A value counts only once all of the replica have finished, since a lost one may leave garbage in the others.
        if replica.task is not None and len(replica.idle) == self._size:
            task, value, replica.task, replica.upload = replica.task, b"".join(replica.upload), None, []
            if not self._error:
                self._finish(task, value)
        self._answer(replica)

    def send_chunk(self, worker: Worker, is_result: bool, offset: int) -> None:
        data = self._result if is_result else self._listed
        self._state.send([worker], gathers.GatherData(is_result, data[offset : offset + CHUNK_BYTES], len(data)))
        if is_result and offset + CHUNK_BYTES >= len(data):
            self.expected.discard(worker)

    def drop(self, worker: Worker) -> None:
        """`worker` will ask for nothing more, so its replica can finish no task."""
        self.expected.discard(worker)
        if (replica := self._replica_of.get(worker)) is not None:
            replica.idle.discard(worker)
            task, replica.task, replica.upload = replica.task, None, []
            self._give_out_again(task)

    def on_skipped(self, worker: Worker) -> None:
        """Stop the job, since `worker` has gone past the call. Whole replicas still finish it, and lose no step."""
        self.drop(worker)
        if not self._misuse:
            self._misuse = (
                f"at step {self._state.step}, {worker} did not call {self.first.signature} as others did, or has "
                "caught its error; every worker makes the same calls, so do not put one under `if job.rank == 0`"
            )
            self._state.give_up(self._misuse)
            self._answer_all()

    def review(self) -> None:
        state = self._state
        for worker in [worker for worker in self.expected if worker.number not in state.workers]:
            self.drop(worker)
        for replica in self._replicas.values():
            is_silent = any(state.now - worker.heard_at > SILENT_SECONDS for worker in replica.workers)
            if is_silent and not replica.is_overdue:
                replica.is_overdue = True
                self._give_out_again(replica.task)

    def _give_out_again(self, task: int | None) -> None:
        if task is not None:
            self._todo.append(task)
            self._answer_all()

    def _finish(self, task: int, value: bytes) -> None:
        if self._result or (task < self._count and self._listed) or task in self._values:
            return
        if task == self._count:
            self._result = value
        else:
            self._values[task], self._nbytes = value, self._nbytes + len(value)
            if len(self._values) < self._count:
                return
            self._listed = msgspec.msgpack.encode([msgspec.Raw(self._values.pop(at)) for at in range(self._count)])
            # One replica adds up for all: each doing so would take traffic that grows with their number squared.
            self._todo, self._nbytes = deque([self._count]), 0
            self._result = b"" if self.first.adds else self._listed
        self._answer_all()

    def _answer_all(self) -> None:
        for replica in self._replicas.values():
            self._answer(replica)

    def _answer(self, replica: _Replica) -> None:
        """Answer the replica's idle workers, unless they have to wait."""
        idle = [worker for worker in replica.workers if worker in replica.idle]
        if self._result:
            for worker in idle:
                self.send_chunk(worker, True, 0)
        elif error := self._error or (self._misuse if len(replica.workers) < self._size else ""):
            self._state.send(idle, gathers.GatherRefused(error))
            self.expected.difference_update(idle)
        elif len(idle) < self._size or (task := self._next_task()) is None:
            return
        else:
            replica.task, replica.is_overdue, start = task, False, task * self._length
            if task < self._count:
                self._state.send(idle, gathers.GatherTask(start, min(start + self._length, self.first.items)))
            else:
                for worker in idle:
                    self.send_chunk(worker, False, 0)
        replica.idle.clear()

    def _next_task(self) -> int | None:
        while self._todo:
            if (task := self._todo.popleft()) == self._count or not (self._listed or task in self._values):
                return task
        return None


class Gathers:
    """The calls that are under way, and how far each worker has come, which shows one that has left a call out."""

    def __init__(self, state: ControllerState) -> None:
        self._state = state
        self._open: dict[Call, _Gathering] = {}
        self._newest: Call = (0, 0, 0), 0  # of the calls in the loop

    def on_message(self, worker: Worker, message: messages.Hello | messages.FromWorker) -> None:
        """Call it before the rest of the controller has seen the message."""
        match message:
            case messages.Beat():
                return
            case messages.Vote() | messages.Audited():
                stage = gathers.IN_STEP + gathers.STAGES_PER_TRY * message.tries
                self._advance(worker, (message.generation, message.step, stage))
            case gathers.Passed(place):
                self._advance(worker, place)
            case messages.Returned() if worker.state is WorkerState.RELEASED:
                self._advance(worker, gathers.RETURNED)
            case Gather(call):
                self._advance(worker, call[0])
                (self._open.get(call) or self._begin(message)).on_call(worker, message)
            case gathers.GatherUpload(call) if call in self._open:
                self._open[call].on_upload(worker, message)
            case gathers.GatherFetch(call, is_result, offset) if call in self._open:
                self._open[call].send_chunk(worker, is_result, offset)
            case messages.Ready() | messages.Failed():
                for gathering in self._open.values():
                    gathering.drop(worker)
        self._forget_finished()

    def review(self) -> None:
        """Call it at each tick, to find the workers that are lost or silent."""
        for gathering in self._open.values():
            gathering.review()
        self._forget_finished()

    def _forget_finished(self) -> None:
        if self._open:
            self._open = {call: gathering for call, gathering in self._open.items() if gathering.expected}

    def _advance(self, worker: Worker, place: Place) -> None:
        worker.place = max(worker.place, place)
        for call, gathering in self._open.items():
            if worker in gathering.expected and _is_past(worker, call):
                gathering.on_skipped(worker)

    def _begin(self, first: Gather) -> _Gathering:
        state, call = self._state, first.call
        (generation, _, _), _ = call
        if call[0] == AFTER_LOOP:
            expected, is_new = state.workers_in(WorkerState.RELEASED), True
        else:
            # A member of the present generation may still be joining it.
            joining = state.generation.ranks if state.generation and state.generation.number == generation else {}
            busy = state.workers_in(WorkerState.MEMBER, WorkerState.LEAVING, WorkerState.LATE)
            expected = [worker for worker in busy if worker.entered == generation or worker.number in joining]
            # A worker that was not expected may come after all others have had the result. It does the work again.
            is_new, self._newest = call > self._newest, max(call, self._newest)
        self._open[call] = gathering = _Gathering(state, first, {w for w in expected if not _is_past(w, call)})
        if is_new and (past := next((w for w in state.workers.values() if _is_past(w, call)), None)):
            gathering.on_skipped(past)
        return gathering


def _is_past(worker: Worker, call: Call) -> bool:
    """Whether `worker` has gone by the call's place. One that is in another generation may never have been there."""
    place, _ = call
    return worker.place[0] == place[0] and worker.place > place
