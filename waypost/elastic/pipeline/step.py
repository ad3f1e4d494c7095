"""One try at one step of a pipeline."""

from collections.abc import Callable, Iterator
from time import perf_counter
from typing import TYPE_CHECKING, Any

import torch

from waypost.elastic.pipeline.passes import Flow, Score, Trace
from waypost.elastic.pipeline.schedule import Path, Turn, entry_order, path_of, turns_of
from waypost.elastic.protocol.messages import COMMIT, PIPELINE, REDUCE, Commit, Disown, Vote
from waypost.elastic.protocol.plans import Tally, under_way
from waypost.elastic.worker.batches import AFTER, seed_generators, shares
from waypost.elastic.worker.controller_client import Abort
from waypost.elastic.worker.healing import digest_of
from waypost.elastic.worker.step import Step
from waypost.elastic.worker.tracked import Tracked
from waypost.errors import UsageError
from waypost.recovery import layer_order

if TYPE_CHECKING:
    from waypost.elastic.pipeline.loop import StageLoop

Batch = Callable[[list[int]], tuple[Any, Any]]
# Waiting for a device after each layer is slow, so it is timed only every so many steps.
_DEVICE_TIMED_EVERY = 50


class StageStep(Step):
    def __init__(self, loop: "StageLoop", speeds: dict[int, float], compare: bool) -> None:
        super().__init__(loop)
        self._stage_loop, self._mesh, self._layers, self._passes = loop, loop.group, loop.layers, loop.passes
        self._layout, count = loop.plan.layout, loop.batches.count
        # For each stage, the microbatches of each of its replicas.
        self._shares = [shares(count, len(ranks), speeds, ranks[0]) for ranks in self._layout.replicas]
        self._stage = self._layout.stage_of(self._layers.own[0])
        self._mine = self._shares[self._stage][self._layout.replicas[self._stage].index(self._mesh.rank)]
        self._digests = self._digests_now() if compare else ({}, {})
        self._traces: dict[tuple[int, int], list[Trace]] = {}
        self._targets: dict[int, Any] = {}
        self._scores: dict[int, Score] = {}
        self._has_begun = self._has_run = False
        self._waited = 0.0
        loop.buffers.begin()
        try:
            loop.mover.take_snapshot(loop.plan, self._mesh)
        except Abort as abort:  # it waits for a GPU
            self._abort = Abort(abort.fault)

    def microbatches(self) -> Iterator[list[int]]:
        raise UsageError("a pipeline's microbatches are run by pipe.forward_backward(step, ...)")

    def run(self, batch: Batch) -> None:
        self._check_open("forward_backward()", owner="pipe")
        if self._has_begun:
            raise UsageError("pipe.forward_backward() is called once in a step")
        loop, passes, self._has_begun = self._stage_loop, self._passes, True
        loop.sums.check_frozen()
        loop.sums.clear()
        self._mesh.begin(f"in step {self.number}")
        loop.mover.send_snapshot(loop.plan, self._mesh)
        # The first step of a generation is slow, and is what a recovery waits for.
        passes.seconds, passes.activation_bytes = {}, dict.fromkeys(self._layers.own if loop.steps_taken == 1 else ())
        passes.is_timed = self._layers.device.type == "cpu" or loop.steps_taken % _DEVICE_TIMED_EVERY in (1, 2)
        paths = tuple(map(self._path_of, range(loop.batches.count)))
        widest = max(self._shares, key=lambda runs: sum(map(bool, runs)))
        most = under_way(len(self._shares), self._layout.has_shadows) * sum(map(bool, widest))
        with self._noting_abort(), torch.enable_grad():
            for turn in turns_of(paths, entry_order(widest), most).get(self._mesh.rank, ()):
                self._mesh.check()
                loop.mover.send_snapshot(loop.plan, self._mesh)
                if turn.is_forward:
                    self._forward(turn, paths[turn.microbatch], batch)
                else:
                    self._backward(turn, paths[turn.microbatch])
        self._client.enter(self._phase)
        loop.sums.show_partial_sums()
        loop.guard.note_computed()
        self._has_run = True

    def commit(self, count: Any = None) -> None:
        self._check_open("commit()")
        if count is not None:
            raise UsageError("in a pipeline the loss function gives the count: return (sum, count) from it")
        if not self._has_run:
            raise UsageError("commit() comes after pipe.forward_backward(step, ...)")
        loop = self._stage_loop
        loop.check_scheduler()
        loop.guard.check_uncommitted()
        self._check_nothing_written()
        with self._noting_abort():
            decision = self._gather_decide()
        self._take(decision)
        loop.sums.install(decision.used, decision.count or 1)
        loop.guard.note_committed()
        loop.buffers.settle(is_committed=True)
        loop.take_outcome(decision)
        self._seed(AFTER)

    def _path_of(self, microbatch: int) -> Path:
        layout, loop, ranks = self._layout, self._stage_loop, []
        for stage, replicas, runs in zip(layout.stages, layout.replicas, self._shares, strict=True):
            ranks += [next(rank for rank, run in zip(replicas, runs, strict=True) if microbatch in run)] * len(stage)
        if not layout.has_shadows:
            return path_of(range(len(ranks)), ranks)
        kinds = [facts.kind for facts in self._layers.recipe.blueprint.layers]
        return path_of(layer_order(layout.stages, kinds, self.number * loop.batches.count + microbatch), ranks)

    def _forward(self, turn: Turn, path: Path, batch: Batch) -> None:
        (microbatch, leg, _), loop, last = turn, self._stage_loop, self._layers.shared - 1
        layers, target = path[leg].layers, None
        if leg == 0:
            self._client.enter(self._phase)
            given, target = self._batch(batch, microbatch)
            if path[-1].rank == self._mesh.rank and len(path) > 1:
                self._targets[microbatch] = target
        else:
            if layers[-1] == last:
                target = (
                    self._targets.pop(microbatch) if microbatch in self._targets else self._batch(batch, microbatch)[1]
                )
            header, tensors = self._waiting(self._mesh.receive_letter, f"forward/{microbatch}/{leg}")
            given = Flow(header.outline, tensors, [form.requires_grad for form in header.forms])
        traces = self._traces[microbatch, leg] = []
        for layer in layers:
            seed_generators(loop.batches.seed, self.number, microbatch, layer)
            given, trace = self._passes.forward(layer, given, target)
            loop.buffers.after_forward(layer, microbatch)
            traces.append(trace)
        if isinstance(given, Score):
            self._scores[microbatch] = Score(given.loss.detach(), given.total)
        else:
            self._mesh.send_flat(path[leg + 1].rank, f"forward/{microbatch}/{leg + 1}", given.outline, given.tensors)

    def _backward(self, turn: Turn, path: Path) -> None:
        (microbatch, leg, _), batches = turn, self._stage_loop.batches
        grads: list[torch.Tensor | None]
        if leg == len(path) - 1:
            loss, total = self._scores[microbatch]
            grads = [torch.full_like(loss, batches.size_of(microbatch) / batches.global_batch if total is None else 1)]
        else:
            grads = self._waiting(self._mesh.receive, f"backward/{microbatch}/{leg}")
        traces = self._traces.pop((microbatch, leg))
        while traces:
            layer, grads = traces[-1].layer, self._passes.backward(traces.pop(), grads)
            self._stage_loop.sums.after_backward(layer, microbatch)
        if leg:
            self._mesh.send(path[leg - 1].rank, f"backward/{microbatch}/{leg - 1}", grads)

    def _batch(self, batch: Batch, microbatch: int) -> tuple[Any, Any]:
        """The first and the last stage each call it, with the same seeds."""
        self._seed(microbatch)
        return checked_pair(batch(self._stage_loop.batches.indices(self.number, microbatch)), "the batch function")

    def _waiting(self, receive: Callable[[str], Any], key: str) -> Any:
        if self._layers.device.type != "cpu":
            self._mesh.work_until(key)
        began = perf_counter()
        self._client.enter(PIPELINE)
        found = receive(key)
        self._client.enter(self._phase)
        self._waited += perf_counter() - began
        return found

    def _gather_decide(self) -> Commit:
        loop, client, mesh, computed = self._stage_loop, self._client, self._mesh, perf_counter()
        loop.mover.send_snapshot(loop.plan, mesh, waits=True)
        client.enter(REDUCE)
        loop.sums.reduce(self._shares[self._stage])
        pairs = zip(self._layout.replicas, self._shares, strict=True)
        loop.buffers.share([next(rank for rank, run in zip(*pair, strict=True) if run) for pair in pairs])
        loop.mover.receive_snapshots(loop.plan, mesh)
        tally = self._tally()
        times = computed - self._began - self._waited, perf_counter() - computed + self._waited
        client.enter(COMMIT)
        mine, metrics = len(self._mine), self._recorded_metrics()
        client.send(Vote(mesh.generation, self.number, mine, *times, None, loop.sums.used, metrics, tally=tally))
        while isinstance(decision := mesh.decision(), Disown):
            loop.mover.disown(decision.layers)
        assert isinstance(decision, Commit) and decision.step == self.number
        return decision

    def _tally(self) -> Tally:
        loop, passes, losses = self._stage_loop, self._passes, {}
        if len({score.total is None for score in self._scores.values()}) > 1:
            raise UsageError("the loss function must return a count for every microbatch or for none")
        for microbatch, (loss, total) in self._scores.items():
            size = loop.batches.size_of(microbatch)
            losses[microbatch] = (float(loss) * size, float(size)) if total is None else (float(loss), float(total))
        is_summed = any(score.total is not None for score in self._scores.values())
        seconds = {layer: total / len(self._mine) for layer, total in passes.seconds.items() if passes.is_timed}
        sizes = {layer: (self._layers.nbytes(layer), kept or 0) for layer, kept in passes.activation_bytes.items()}
        passes.activation_bytes = {}
        return Tally(losses, is_summed, loop.sums.squares(), seconds, sizes, *self._digests)

    def _digests_now(self) -> tuple[dict[int, str], dict[int, str]]:
        layers = self._layers
        digests = {layer: layers.digest(layer) for layer in layers.held if len(self._layout.holders_of(layer)) > 1}
        by_tie = {}
        for number, tie in enumerate(layers.recipe.ties):
            # One rank may have several of the twins.
            if found := {digest_of(Tracked({"": layers.parameters[p]})) for p in tie if p.layer in layers.own}:
                by_tie[number] = "".join(sorted(found))
        return digests, by_tie

    def _roll_back(self) -> int:
        self._traces, self._targets = {}, {}
        self._stage_loop.buffers.settle(is_committed=False)
        self._stage_loop.sums.clear()
        return super()._roll_back()


def checked_pair(found: Any, what: str) -> tuple[Any, Any]:
    if not isinstance(found, tuple | list) or len(found) != 2:
        raise UsageError(f"{what} must give the inputs and the targets as a pair, not a {type(found).__name__}")
    return found[0], found[1]
