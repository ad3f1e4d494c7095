"""The files in a root through which the workers of a dead driver meet, and by which the next run knows to wait.

A job's folder has one `Round` for each leader that its workers have had, and one `Offer` for each worker. Each file has
one writer, who keeps raising its `beat`. A reader judges by its own clock whether that has stopped.
"""

import re
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from math import inf
from time import monotonic, sleep
from typing import TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from waypost.elastic.protocol.config import RESTART, JobPolicy, WorkerConfig
from waypost.elastic.protocol.messages import MAX_MESSAGE_BYTES, Commit, Note
from waypost.elastic.worker.controller_client import ControllerClient
from waypost.errors import CorruptError, UsageError, WaypostError
from waypost.runtime.deadlines import in_parallel, supervise
from waypost.universal_format.run_listing import RunListing, read_run
from waypost.universal_format.storage import Storage

T = TypeVar("T")
# A step, and the generation that committed it if a rollback can give the same step other weights.
Version = tuple[int, int]

_PREFIX = "orphans-"
_READ_THREADS = 32
_POLL_SECONDS = 0.25
# A beat is a durable write, which may take seconds while a checkpoint goes to the same store.
_MIN_SILENCE_SECONDS = 10.0
# How many of a leader's silences the next run waits, since the workers need one to replace that leader.
_NEXT_RUN_SILENCES = 3
# The roots at which this process has waited already.
_awaited: set[str] = set()


class Offer(Struct, frozen=True):
    """What one worker has to save."""

    # The step that it has, or will have once it has applied the step that it is in.
    reaches: int
    # Whether its state stands still between two steps. Only then has it `parts`.
    is_settled: bool = False
    parts: dict[int, Version] = {}
    # How many parts make the whole state.
    total: int = 1
    # The step of a save that it began under the driver, and is still writing.
    saving: int | None = None
    # The last decision that it got, which the driver may not have lived to send to all.
    commit: Commit | None = None
    # The `term` of the last assignment that it has finished, and the error that it met.
    finished: int = 0
    error: str = ""
    beat: int = 0


class Assignment(Struct, frozen=True):
    """The leader's order to save. Each has a higher `term` than the last, and so fences the writers of the others."""

    step: int
    term: int
    # By rank: the worker, and the parts that it writes.
    members: list[tuple[int, list[int]]]
    # Of the TCPStore through which several members coordinate.
    address: tuple[str, int] = ("", 0)


class Round(Struct, frozen=True):
    """What a leader tells the other workers, and the next run. Round 0 is that of a driver which is stopping."""

    leader: int
    # The newest step that a worker is known to have.
    reached: int
    # The seconds after which a file that has not changed counts as a dead or frozen worker's.
    silence: float
    commit: Commit | None = None
    assignment: Assignment | None = None
    # Set once the workers have given up: what has been lost, and why.
    loss: str = ""
    beat: int = 0


def silence_of(policy: JobPolicy) -> float:
    return max(policy.heartbeat_timeout, _MIN_SILENCE_SECONDS)


def step_in(run: RunListing) -> int:
    """The step that the next run would resume from."""
    return (run.head.step or 0) if run.head is not None and run.head.healthy and not run.head.damaged else 0


class Board:
    """One job's folder in a root."""

    def __init__(self, storage: Storage, job: str) -> None:
        self.storage, self._folder = storage, f"{_PREFIX}{job}"
        self._offers = f"{self._folder}/offers"

    def newest_round(self) -> tuple[int, Round] | None:
        numbers = self._numbers_in(self._folder)
        found = self._read(f"{self._folder}/{max(numbers)}", Round) if numbers else None
        return None if found is None else (max(numbers), found)

    def begin_round(self, number: int, first: Round) -> bool:
        """False if another worker has become that round's leader."""
        return self.storage.create(f"{self._folder}/{number}", msgspec.msgpack.encode(first))

    def post_round(self, number: int, present: Round) -> None:
        self.storage.publish(f"{self._folder}/{number}", msgspec.msgpack.encode(present))

    def post_offer(self, worker: int, offer: Offer) -> None:
        self.storage.publish(f"{self._offers}/{worker}", msgspec.msgpack.encode(offer))

    def offers(self) -> dict[int, Offer]:
        workers = self._numbers_in(self._offers)
        found = in_parallel([partial(self._read, f"{self._offers}/{w}", Offer) for w in workers], _READ_THREADS)
        return {worker: offer for worker, offer in zip(workers, found, strict=True) if offer is not None}

    def remove(self) -> None:
        self.storage.remove(self._folder)

    def _numbers_in(self, folder: str) -> list[int]:
        return [int(name) for name in self.storage.list(folder) if re.fullmatch("[0-9]{1,18}", name)]

    def _read(self, path: str, kind: type[T]) -> T | None:
        """None if the file is gone. A store without atomic reads may show one that is being replaced, so try again."""
        for _ in range(5):
            with suppress(CorruptError, msgspec.DecodeError):
                return msgspec.msgpack.decode(self.storage.read(path, MAX_MESSAGE_BYTES), type=kind)
        return None


class Silences:
    """Tells for how long each of several things has been seen not to change."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, tuple[object, float]] = {}

    def of(self, key: Hashable, value: object) -> float:
        if key not in self._seen or self._seen[key][0] != value:
            self._seen[key] = value, monotonic()
        return monotonic() - self._seen[key][1]


def await_orphans(client: ControllerClient, storage: Storage, timeout: float, *, warns: bool = True) -> None:
    """Before a worker restores: wait while earlier jobs' workers are saving to the root, and say what was lost."""
    if storage.url in _awaited:
        return
    # In restart mode the wait belongs to a generation, and ends with it.
    generation = client.last_order.generation if client.config.policy.mode == RESTART and client.last_order else inf

    def check() -> None:
        client.progress += 1
        client.check(generation)

    def warn(warning: str) -> None:
        if warns:
            client.send(Note("resuming", {}, warning))

    for board in earlier_boards(storage, client.config, timeout):
        if loss := await_end(board, client.config, timeout, check, warn):
            warn(f"the last job at {storage.url} lost its driver, and {loss}")
        # The rank that warns must get to see the loss. This job may not be allowed to delete.
        with suppress(WaypostError):
            if warns:
                supervise(board.remove, timeout)
    _awaited.add(storage.url)


def earlier_boards(storage: Storage, config: WorkerConfig, timeout: float) -> list[Board]:
    names = (re.fullmatch(f"{_PREFIX}([0-9a-f]{{32}})", name) for name in supervise(lambda: storage.list(""), timeout))
    return [Board(storage, name[1]) for name in names if name and name[1] != config.job]


def await_end(
    board: Board, config: WorkerConfig, timeout: float, check: Callable[[], None], warn: Callable[[str], None]
) -> str:
    """Wait until that job has saved or given up, and return what it has lost. `check` may raise to end the wait."""
    silences, began, has_warned = Silences(), monotonic(), False
    while (found := supervise(board.newest_round, timeout)) is not None:
        number, present = found
        if step_in(supervise(partial(read_run, board.storage), timeout)) >= present.reached:
            break
        if present.loss:
            return present.loss
        if silences.of("round", (number, present.beat)) > _NEXT_RUN_SILENCES * present.silence:
            present = replace(present, loss=f"its workers ended before they had saved step {present.reached}")
            with suppress(WaypostError):  # so that nobody else has to wait as long
                supervise(partial(board.post_round, number, present), timeout)
            return present.loss
        if monotonic() - began > (limit := config.policy.orphan_timeout):
            raise UsageError(
                f"the last job at {board.storage.url} is still saving step {present.reached} after {limit:g} s; "
                "start this one again once that has ended"
            )
        if not has_warned:
            has_warned = True
            warn(f"waiting for the last job at {board.storage.url} to save step {present.reached}")
        check()
        sleep(_POLL_SECONDS)
    return ""
