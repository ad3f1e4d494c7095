"""How each layer gets to those who are to hold it, in three rounds: someone has it, its ties hold, all have it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from heapq import heapify, heapreplace
from itertools import repeat
from math import inf

from msgspec.structs import replace

from waypost.elastic.controller.pipelines.history import History, Inventory
from waypost.elastic.controller.state import Worker
from waypost.elastic.protocol.plans import AVERAGE, BUILD, COPY, LOAD, TIE, Layout, Make, Source, Version
from waypost.recovery import Repair, Rollback


class Moves:
    """Making one moves the history on. `members` are the layout's ranks, and then those who only hand layers over."""

    def __init__(
        self,
        history: History,
        inventory: Inventory,
        layout: Layout,
        placed: Sequence[Worker],
        decision: Rollback | list[Repair],
        at: Version,
    ) -> None:
        self._history, self._inventory, self._layout, self.members = history, inventory, layout, [*placed]
        self._ranks = {worker: rank for rank, worker in enumerate(placed)}
        self._sent = Counter[Worker]()
        self._made: dict[int, Make] = {}
        # For each layer that is not exactly the job's: how recent it is.
        self._inexact: dict[int, float] = {}
        if isinstance(decision, Rollback):
            self._roll_back(decision.step, at[1])
        else:
            self._repair(decision, at)
        for layer in history.stateful:
            if layer not in self._made and not self._live(layer):
                self._copy(layer, history.versions[layer])
        tied = self._ties()
        first = [replace(make, version=None) if layer in tied else make for layer, make in self._made.items()]
        self.rounds = [makes for makes in (first, [*tied.values()], self._spread()) if makes]

    def _roll_back(self, step: int, generation: int) -> None:
        history = self._history
        if not history.roll_back(step, self._inventory, generation):
            for layer in history.stateful:
                self._make(layer, LOAD if history.stored else BUILD, [])
            # Each factory has drawn a tied parameter for itself.
            self._inexact = {} if history.stored else dict.fromkeys(history.stateful, 0)

    def _repair(self, repairs: Sequence[Repair], at: Version) -> None:
        history, older = self._history, self._inventory.newest(at[0])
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
        has = {self._ranks.get(worker) for worker in self._inventory.holders(layer, version)}
        maker = min(self._layout.holders_of(layer), key=lambda rank: rank not in has)
        self._make(layer, COPY, [self._source(layer, version, maker)], maker)

    def _make(self, layer: int, how: str, sources: list[Source], rank: int | None = None) -> None:
        maker = self._layout.holders_of(layer)[0] if rank is None else rank
        self._made[layer] = Make(maker, layer, how, sources, self._history.versions[layer])

    def _ties(self) -> dict[int, Make]:
        """A tied parameter of an inexact layer is taken from its most recent twin."""
        sources: dict[int, list[Source]] = {}
        for tie, layers in enumerate(self._history.blueprint.ties):
            best = max(layers, key=lambda layer: self._inexact.get(layer, inf))
            for layer in layers:
                if layer != best and layer in self._inexact:
                    giver = self._giver(best, self._made[layer].rank)
                    sources.setdefault(layer, []).append(Source(giver.rank, best, tie=tie))
        return {layer: replace(self._made[layer], how=TIE, sources=found) for layer, found in sources.items()}

    def _spread(self) -> list[Make]:
        makes = []
        for layer in self._history.stateful:
            has = {self._made[layer].rank} if layer in self._made else {*map(self._ranks.get, self._live(layer))}
            takers = [rank for rank in self._layout.holders_of(layer) if rank not in has]
            for rank, giver in zip(takers, self._givers(layer), strict=False):
                makes.append(Make(rank, layer, COPY, [giver], self._history.versions[layer]))
        return makes

    def _givers(self, layer: int) -> Iterator[Source]:
        """What `_giver` would give one taker after another, none of whom has the layer."""
        version = self._history.versions[layer]
        if layer in self._made:
            yield from repeat(Source(self._made[layer].rank, layer, version))
        queue = [(self._burden(worker), at, worker) for at, worker in enumerate(self._live(layer))]
        heapify(queue)
        while True:
            _, at, worker = queue[0]
            yield self._asked(worker, layer, version)
            heapreplace(queue, (self._burden(worker), at, worker))

    def _giver(self, layer: int, taker: int) -> Source:
        """Of the job's version, once the first round is over."""
        version = self._history.versions[layer]
        if layer in self._made:
            return Source(self._made[layer].rank, layer, version)
        return self._source(layer, version, taker, self._live(layer))

    def _live(self, layer: int) -> list[Worker]:
        holders = self._inventory.holders(layer, self._history.versions[layer])
        return [worker for worker, is_live in holders.items() if is_live]

    def _source(self, layer: int, version: Version | None, taker: int, among: Sequence[Worker] = ()) -> Source:
        """The taker itself, or else a member who has been asked for little."""
        holders = among or self._inventory.holders(layer, version)
        return self._asked(min(holders, key=lambda w: (self._ranks.get(w) != taker, self._burden(w))), layer, version)

    def _burden(self, worker: Worker) -> tuple[bool, int]:
        return self._ranks.get(worker, inf) >= self._layout.size, self._sent[worker]

    def _asked(self, worker: Worker, layer: int, version: Version | None) -> Source:
        self._sent[worker] += 1
        if worker not in self._ranks:
            self._ranks[worker] = len(self.members)
            self.members.append(worker)
        return Source(self._ranks[worker], layer, version)
