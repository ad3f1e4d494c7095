"""Plans how each layer gets to the ranks that are to hold it.

There are up to three rounds: one rank gets or makes each layer; tied parameters are made equal; the rest copy it.
Earlier ones may pass on the snapshots that the guard holds, if their workers are leaving.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from heapq import heapify, heapreplace
from itertools import repeat
from math import inf

from msgspec.structs import replace

from waypost.elastic.controller.pipeline.history import CopyIndex, LayerHistory
from waypost.elastic.controller.state import Worker
from waypost.elastic.protocol.plans import (
    AVERAGE,
    BUILD,
    COPY,
    KEEP,
    LOAD,
    TIE,
    LayerTask,
    Source,
    StageLayout,
    Version,
)
from waypost.recovery.policy import Repair, Rollback


class TransferPlan:
    """The `rounds` of transfers. Constructing a plan applies `decision` to the history.

    `members` are the layout's ranks, and then any workers that only hand layers over.
    """

    def __init__(
        self,
        history: LayerHistory,
        copy_index: CopyIndex,
        layout: StageLayout,
        placed: Sequence[Worker],
        decision: Rollback | list[Repair],
        at: Version,
    ) -> None:
        self._history, self._copy_index, self._layout, self.members = history, copy_index, layout, [*placed]
        self._ranks = {worker: rank for rank, worker in enumerate(placed)}
        self._sent = Counter[Worker]()
        self._made: dict[int, LayerTask] = {}
        self._inexact: dict[int, float] = {}  # for each layer that is not exact: the step that it is from
        if isinstance(decision, Rollback):
            self._roll_back(decision.step, at[1])
        else:
            self._repair(decision, at)
        for layer in history.stateful:
            if layer not in self._made and not self._live(layer):
                self._copy(layer, history.versions[layer])
        tied = self._ties()
        first = [replace(task, version=None) if layer in tied else task for layer, task in self._made.items()]
        self.rounds = [tasks for tasks in (first, [*tied.values()], self._spread()) if tasks]

    def pass_on_snapshots(self, copy_index: CopyIndex) -> None:
        """Add rounds in which the layout's ranks get the guard's snapshots that none of them has."""
        history, size = self._history, self._layout.size
        # A round moves one version of a layer at most, since its messages are told apart by layer.
        rounds: dict[Version, list[LayerTask]] = {}
        self._copy_index = copy_index
        for layer, version in history.held_for_guard(copy_index):
            if all(self._ranks.get(worker, size) >= size for worker in copy_index.snapshot_holders(layer, version)):
                rank = self._layout.holders_of(layer)[0]
                task = LayerTask(rank, layer, KEEP, [self._source(layer, version, rank)], None)
                rounds.setdefault(version, []).append(task)
        # First, since a sender's copy may be in a module that a later round overwrites.
        self.rounds = [*rounds.values(), *self.rounds]

    def _roll_back(self, step: int, generation: int) -> None:
        history = self._history
        if not history.roll_back(step, self._copy_index, generation):
            for layer in history.stateful:
                self._make(layer, LOAD if history.stored else BUILD, [])
            # Each layer's factory has initialised a tied parameter differently.
            self._inexact = {} if history.stored else dict.fromkeys(history.stateful, 0)

    def _repair(self, repairs: Sequence[Repair], at: Version) -> None:
        history, older = self._history, self._copy_index.newest(at[0])
        history.repair(repairs, at[1])
        for layer, _, donors, copy_step in repairs:
            self._inexact[layer] = copy_step or 0
            if donors:
                maker = self._layout.holders_of(layer)[0]
                sources = [self._source(one.layer, history.versions[one.layer], maker) for one in donors]
                self._make(layer, AVERAGE, [replace(s, weight=d.weight) for s, d in zip(sources, donors, strict=True)])
            elif layer in older and older[layer][0] == copy_step:
                self._copy(layer, older[layer])
            else:
                self._make(layer, LOAD, [])

    def _copy(self, layer: int, version: Version | None) -> None:
        has = {self._ranks.get(worker) for worker in self._copy_index.holders(layer, version)}
        maker = min(self._layout.holders_of(layer), key=lambda rank: rank not in has)
        self._make(layer, COPY, [self._source(layer, version, maker)], maker)

    def _make(self, layer: int, how: str, sources: list[Source], rank: int | None = None) -> None:
        maker = self._layout.holders_of(layer)[0] if rank is None else rank
        self._made[layer] = LayerTask(maker, layer, how, sources, self._history.versions[layer])

    def _ties(self) -> dict[int, LayerTask]:
        """The tasks by which each inexact layer takes a tied parameter from the most recent layer that shares it."""
        sources: dict[int, list[Source]] = {}
        for tie, layers in enumerate(self._history.description.ties):
            best = max(layers, key=lambda layer: self._inexact.get(layer, inf))
            for layer in layers:
                if layer != best and layer in self._inexact:
                    version, receiver = self._history.versions[best], self._made[layer].rank
                    sender = self._made.get(best) or self._source(best, version, receiver, self._live(best))
                    sources.setdefault(layer, []).append(Source(sender.rank, best, tie=tie))
        return {layer: replace(self._made[layer], how=TIE, sources=found) for layer, found in sources.items()}

    def _spread(self) -> list[LayerTask]:
        tasks = []
        for layer in self._history.stateful:
            has = {self._made[layer].rank} if layer in self._made else {*map(self._ranks.get, self._live(layer))}
            receivers = [rank for rank in self._layout.holders_of(layer) if rank not in has]
            for rank, sender in zip(receivers, self._senders(layer), strict=False):
                tasks.append(LayerTask(rank, layer, COPY, [sender], self._history.versions[layer]))
        return tasks

    def _senders(self, layer: int) -> Iterator[Source]:
        """The senders of `layer` for one receiver after another, none of which has it, spreading the load."""
        version = self._history.versions[layer]
        if layer in self._made:
            yield from repeat(Source(self._made[layer].rank, layer, version))
        queue = [(self._load(worker), at, worker) for at, worker in enumerate(self._live(layer))]
        heapify(queue)
        while True:
            _, at, worker = queue[0]
            yield self._use_sender(worker, layer, version)
            heapreplace(queue, (self._load(worker), at, worker))

    def _live(self, layer: int) -> list[Worker]:
        holders = self._copy_index.holders(layer, self._history.versions[layer])
        return [worker for worker, is_live in holders.items() if is_live]

    def _source(self, layer: int, version: Version | None, receiver: int, among: Sequence[Worker] = ()) -> Source:
        """Where `receiver` gets this version: from itself if it has it, or else from the least loaded holder."""
        holders = among or self._copy_index.holders(layer, version)
        sender = min(holders, key=lambda worker: (self._ranks.get(worker) != receiver, self._load(worker)))
        return self._use_sender(sender, layer, version)

    def _load(self, worker: Worker) -> tuple[bool, int]:
        return self._ranks.get(worker, inf) >= self._layout.size, self._sent[worker]

    def _use_sender(self, worker: Worker, layer: int, version: Version | None) -> Source:
        self._sent[worker] += 1
        if worker not in self._ranks:
            self._ranks[worker] = len(self.members)
            self.members.append(worker)
        return Source(self._ranks[worker], layer, version)
