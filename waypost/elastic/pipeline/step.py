"""A step of a pipeline: running this rank's part of the schedule, reducing the gradients, and voting to commit."""

from collections.abc import Callable, Iterator, Sequence
from math import hypot, inf, isclose, nan, sqrt
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from waypost.checkpoint.torch_compat.optimizers import check_before_clipping
from waypost.checkpoint.torch_compat.tensors import version_of
from waypost.elastic.pipeline.audit import StageAudit
from waypost.elastic.pipeline.layer_mover import LayerMover
from waypost.elastic.pipeline.layer_runner import Activations, LayerRunner, LossValue, SavedForward
from waypost.elastic.pipeline.layers import LocalLayers
from waypost.elastic.pipeline.norm_trace import NormTrace
from waypost.elastic.pipeline.reducer import StageReducer, norms_of
from waypost.elastic.pipeline.schedule import Action, Path, actions_by_rank, entry_order, path_of
from waypost.elastic.pipeline.transport import P2PTransport
from waypost.elastic.protocol.messages import COMMIT, PIPELINE, REDUCE, Commit, DiscardLayers, Vote
from waypost.elastic.protocol.plans import Plan, StageLayout, StageReport, microbatches_in_flight
from waypost.elastic.worker.base_loop import BaseLoop
from waypost.elastic.worker.controller_client import Abort, ControllerClient
from waypost.elastic.worker.step import AFTER, Step, StepAttempt, seed_generators, shares
from waypost.elastic.worker.tracked import BufferCopy, TrackedState, digest_of
from waypost.errors import UsageError
from waypost.recovery import layer_order

Batch = Callable[[list[int]], tuple[Any, Any]]
# Waiting for a device after each layer is slow, so it is timed only every so many steps.
_DEVICE_TIMED_EVERY = 50
_ADVICE = "clip with pipe.clip_grad_norm_(max_norm), after step.commit()"
# Multiplying bfloat16 gradients changes their norm by less than this through rounding.
_ROUNDING = 0.01


class StageGuard:
    """Refuses changes to a stage's gradients whose result would depend on the layout."""

    def __init__(self, layers: LocalLayers) -> None:
        self._layers = layers
        # A model that is always one stage may be clipped as any other.
        self._is_split = layers.spec.description.stages != 1
        self._computed: list[tuple[int, int, str]] = []
        # Each parameter with its gradient's norm at the commit, until the optimizer has stepped.
        self._committed: list[tuple[Tensor, float]] = []
        if self._is_split:
            check_before_clipping(self._refuse_torchs_clip)

    def note_computed(self) -> list[float]:
        """Returns the gradients' norms."""
        self._computed, self._committed = self._fingerprints(), []
        return [float.fromhex(norm) for *_, norm in self._computed]

    def check_uncommitted(self) -> None:
        if self._fingerprints() != self._computed:
            raise UsageError(
                "the gradients were changed between pipe.forward_backward() and step.commit(), when each worker has "
                f"only its share of them; change them after the commit, and {_ADVICE}"
            )

    def note_committed(self) -> None:
        grads = self._gradients() if self._is_split else []
        self._committed = list(zip([p for p, _ in grads], norms_of([grad for _, grad in grads]), strict=True))

    def note_scaled(self, factor: float) -> None:
        self._committed = [(parameter, norm * factor) for parameter, norm in self._committed]

    def check_committed(self) -> None:
        """Refuse a clip by the stage's own norm, which shows as one factor below 1 on all of its gradients."""
        pairs, self._committed = [(p, n) for p, n in self._committed if p.grad is not None and 0 < n < inf], []
        norms = norms_of([grad for parameter, _ in pairs if (grad := parameter.grad) is not None])
        factors = [now / then for now, (_, then) in zip(norms, pairs, strict=True)]
        is_uniform = len(factors) > 1 and all(isclose(factor, factors[0], rel_tol=_ROUNDING) for factor in factors)
        if is_uniform and min(factors) > 0 and max(factors) < 1 - _ROUNDING:
            raise UsageError(
                f"all of this stage's gradients were multiplied by {factors[0]:.3g}, as by a clip that sees only this "
                f"stage's norm; {_ADVICE}, and put a constant factor into the loss"
            )

    def _gradients(self) -> list[tuple[Tensor, Tensor]]:
        parameters = (self._layers.parameters[ref] for ref in self._layers.refs(self._layers.own))
        return [(parameter, grad) for parameter in parameters if (grad := parameter.grad) is not None]

    def _fingerprints(self) -> list[tuple[int, int, str]]:
        grads = [grad for _, grad in self._gradients()]
        # Versions miss writes through `.data`, so norms are compared too: as text, in which a NaN equals itself.
        return [(id(grad), version_of(grad), norm.hex()) for grad, norm in zip(grads, norms_of(grads), strict=True)]

    def _refuse_torchs_clip(self, parameters: Sequence[Tensor]) -> None:
        """Refuse `clip_grad_norm_` at the first step, and not only once a norm is large enough to be clipped."""
        if not {*map(id, parameters)}.isdisjoint(map(id, self._layers.parameters.values())):
            raise UsageError(f"torch's clip_grad_norm_ sees only this stage's gradients; {_ADVICE}")


class StageBuffers:
    """Rolls the layers' buffers back and shares them, by the rules of a data-parallel loop, for one generation."""

    def __init__(self, layers: LocalLayers, layout: StageLayout, transport: P2PTransport, deterministic: bool) -> None:
        self._layout, self._transport, self._deterministic = layout, transport, deterministic
        tracked = {layer: TrackedState({"layer": layers.modules[layer]}) for layer in layers.held}
        # The buffers as the step found them, and as its commit is to leave them.
        self._before = {layer: BufferCopy(found) for layer, found in tracked.items() if found.buffers()}
        self._after = {layer: BufferCopy(tracked[layer]) for layer in self._before}

    def begin(self) -> None:
        for copy in self._before.values():
            copy.take()

    def after_forward(self, layer: int, microbatch: int) -> None:
        if self._deterministic and layer in self._before:
            if microbatch == 0:
                self._after[layer].take()
            self._before[layer].put_back()

    def share(self, firsts: Sequence[int]) -> None:
        """Send all holders the buffers of `firsts`: in each stage, the rank that ran the first microbatch."""
        transport, senders = self._transport, {layer: firsts[self._layout.stage_of(layer)] for layer in self._after}
        for layer, copy in self._after.items():
            if senders[layer] == transport.rank:
                if not self._deterministic:
                    copy.take()
                for rank in {*self._layout.holders_of(layer)} - {transport.rank}:
                    transport.send(rank, f"buffers/{layer}", copy.flat)
        for layer, copy in self._after.items():
            if senders[layer] != transport.rank:
                copy.flat.copy_(transport.receive(f"buffers/{layer}"))

    def keep_updates(self) -> None:
        for copy in self._after.values():
            copy.put_back()

    def roll_back(self) -> None:
        for copy in self._before.values():
            copy.put_back()


class Stage:
    """This worker's part of the pipeline: what its loop sets up, and its steps and the public `Pipeline` work on."""

    # Of the current generation.
    plan: Plan
    transport: P2PTransport
    reducer: StageReducer
    buffers: StageBuffers

    def __init__(self, runner: LayerRunner, client: ControllerClient) -> None:
        self.runner, self.layers = runner, runner.layers
        self.mover, self.guard = LayerMover(self.layers, client), StageGuard(self.layers)
        self.steps_taken = 0  # in this generation
        self.audit: StageAudit | None = None  # while one is under way
        # As of the last committed step. `lineage` lists the inexact recoveries that the state has been through.
        self.loss = self.gradient_norm = nan
        self.lineage: list[dict[str, Any]] = []


class PipelineStep(Step):
    def __init__(
        self, attempt: StepAttempt, loop: BaseLoop, stage: Stage, speeds: dict[int, float], compare: bool
    ) -> None:
        super().__init__(attempt)
        self._loop, self._stage, self._transport, self._layers = loop, stage, stage.transport, stage.layers
        self._layout, count = stage.plan.layout, self._batches.count
        # For each stage, the microbatches of each of its replicas.
        usual = [shares(count, len(ranks), speeds, ranks[0]) for ranks in self._layout.replicas]
        shift = attempt.retry.shift if attempt.retry else 0
        self._shares = [[runs[(at + shift) % len(runs)] for at in range(len(runs))] for runs in usual]
        self._index = self._layout.stage_of(self._layers.own[0])
        self._mine = self._shares[self._index][self._layout.replicas[self._index].index(self._transport.rank)]
        self._digests = self._digests_now() if compare else ({}, {})
        self._saved: dict[tuple[int, int], list[SavedForward]] = {}
        self._targets: dict[int, Any] = {}
        self._losses: dict[int, LossValue] = {}
        self._has_begun = self._has_run = False
        self._waited = self._own_norm = 0.0
        self._is_guarded = self._client.config.policy.guard is not None
        self._trace = NormTrace(self._is_guarded)
        # The earlier tries may have been in the generation before.
        self._may_be_skipped = self._is_guarded and (attempt.retry is not None or not stage.steps_taken)
        stage.buffers.begin()
        attempt.on_abort += self._saved.clear, self._targets.clear, stage.buffers.roll_back, stage.reducer.clear
        stage.audit = stage.audit if attempt.is_audit and attempt.retry else None
        try:
            if not attempt.is_audit:
                stage.mover.take_snapshot()
        except Abort as abort:  # the snapshot may wait for the GPU
            attempt.abort = Abort(abort.fault)

    def microbatches(self) -> Iterator[list[int]]:
        raise UsageError("a pipeline's microbatches are run by pipe.forward_backward(step, ...)")

    def run(self, batch: Batch) -> None:
        self._check_open("forward_backward()", owner="pipe")
        if self._has_begun:
            raise UsageError("pipe.forward_backward() is called once in a step")
        stage, runner, self._has_begun = self._stage, self._stage.runner, True
        if self._may_be_skipped:
            self._note_work_begins()
        stage.reducer.check_frozen()
        stage.reducer.clear()
        self._transport.begin(f"in step {self.number}")
        if self._attempt.is_audit:
            self._run_audit(batch)
        stage.mover.send_snapshot()
        # Activations are measured in a generation's second step, since a recovery waits for the first.
        runner.seconds, runner.activation_bytes = {}, dict.fromkeys(self._layers.own if stage.steps_taken == 1 else ())
        runner.is_timed = self._layers.device.type == "cpu" or stage.steps_taken % _DEVICE_TIMED_EVERY in (1, 2)
        paths = tuple(map(self._path_of, range(self._batches.count)))
        widest = max(self._shares, key=lambda runs: sum(map(bool, runs)))
        most = microbatches_in_flight(len(self._shares), self._layout.has_shadows) * sum(map(bool, widest))
        with self._noting_abort(), torch.enable_grad():
            for action in actions_by_rank(paths, entry_order(widest), most).get(self._transport.rank, ()):
                self._transport.check()
                stage.mover.send_snapshot()
                if action.is_forward:
                    self._forward(action, paths[action.microbatch], batch)
                else:
                    self._backward(action, paths[action.microbatch])
        self._client.enter(self._attempt.phase)
        stage.reducer.show_partial_sums()
        norms = stage.guard.note_computed()
        self._own_norm = hypot(*norms, *stage.reducer.hidden_norms()) if self._is_guarded else 0.0
        self._has_run = True

    def commit(self, count: Any = None) -> None:
        self._check_open("commit()")
        if count is not None:
            raise UsageError("in a pipeline the loss function gives the count: return (sum, count) from it")
        if not self._has_run:
            raise UsageError("commit() comes after pipe.forward_backward(step, ...)")
        stage = self._stage
        self._loop.check_scheduler()
        stage.guard.check_uncommitted()
        self._check_nothing_written()
        with self._noting_abort():
            decision = self._vote_to_commit()
        self._mark_committed(decision)
        stage.reducer.install(decision.used, decision.count or 1)
        stage.guard.note_committed()
        stage.buffers.keep_updates()
        outcome = decision.outcome
        assert outcome is not None
        stage.loss, stage.gradient_norm = outcome.loss, outcome.gradient_norm
        self._seed(AFTER)

    def _run_audit(self, batch: Batch) -> None:
        """Do this rank's part of a pass, and leave the block."""
        stage, attempt, auditor = self._stage, self._attempt, self._loop.auditor
        stage.audit = stage.audit or StageAudit(auditor, stage.runner, self._transport, self._layout)
        stage.runner.activation_bytes, again = {}, attempt.retry.audit if attempt.retry else []
        with self._noting_abort(), torch.enable_grad():
            key = self._batches.seed, self.number
            results = stage.audit.run(again, lambda: self._batch(batch, 0), self._receive_timed, key)
            auditor.report(self.number, attempt.tries, results)
            self._follow(self._transport.decision())

    def _path_of(self, microbatch: int) -> Path:
        layout, ranks = self._layout, []
        for stage, replicas, runs in zip(layout.stages, layout.replicas, self._shares, strict=True):
            ranks += [next(rank for rank, run in zip(replicas, runs, strict=True) if microbatch in run)] * len(stage)
        if not layout.has_shadows:
            return path_of(range(len(ranks)), ranks)
        kinds = [info.kind for info in self._layers.spec.description.layers]
        return path_of(layer_order(layout.stages, kinds, self.number * self._batches.count + microbatch), ranks)

    def _forward(self, action: Action, path: Path, batch: Batch) -> None:
        (microbatch, segment, _), stage, last = action, self._stage, self._layers.shared - 1
        layers, target = path[segment].layers, None
        if segment == 0:
            self._client.enter(self._attempt.phase)
            given, target = self._batch(batch, microbatch)
            if path[-1].rank == self._transport.rank and len(path) > 1:
                self._targets[microbatch] = target
        else:
            if layers[-1] == last:
                is_kept = microbatch in self._targets
                target = self._targets.pop(microbatch) if is_kept else self._batch(batch, microbatch)[1]
            header, tensors = self._receive_timed(self._transport.receive_message, f"forward/{microbatch}/{segment}")
            given = Activations(header.structure, tensors, [meta.requires_grad for meta in header.metas])
        saved = self._saved[microbatch, segment] = []
        for layer in layers:
            seed_generators(self._batches.seed, self.number, microbatch, layer)
            given, saved_forward = stage.runner.forward(layer, given, target)
            stage.buffers.after_forward(layer, microbatch)
            saved.append(saved_forward)
        if isinstance(given, LossValue):
            self._losses[microbatch] = LossValue(given.loss.detach(), given.total)
            sent = self._trace.of([given.loss])
        else:
            sent = self._trace.of_activations(given.tensors, given.needs_grad)
            key = f"forward/{microbatch}/{segment + 1}"
            self._transport.send_flat(path[segment + 1].rank, key, given.structure, given.tensors)
        self._trace.note(microbatch, segment, layers[-1], sent)

    def _backward(self, action: Action, path: Path) -> None:
        (microbatch, segment, _), batches = action, self._batches
        grads: list[torch.Tensor | None]
        if segment == len(path) - 1:
            loss, total = self._losses[microbatch]
            grads = [torch.full_like(loss, batches.size_of(microbatch) / batches.global_batch if total is None else 1)]
        else:
            grads = self._receive_timed(self._transport.receive, f"backward/{microbatch}/{segment}")
        saved = self._saved.pop((microbatch, segment))
        while saved:
            layer, grads = saved[-1].layer, self._stage.runner.backward(saved.pop(), grads)
            self._stage.reducer.after_backward(layer, microbatch)
        self._trace.note(microbatch, -1 - segment, path[segment].layers[0], self._trace.of(grads))
        if segment:
            self._transport.send(path[segment - 1].rank, f"backward/{microbatch}/{segment - 1}", grads)

    def _batch(self, batch: Batch, microbatch: int) -> tuple[Any, Any]:
        """Load a microbatch. The first and the last stage each do so, with the same seeds."""
        self._seed(microbatch)
        return checked_pair(batch(self._batches.indices(self.number, microbatch)), "the batch function")

    def _receive_timed(self, receive: Callable[[str], Any], key: str) -> Any:
        if self._layers.device.type != "cpu":
            self._transport.wait_while_gpu_is_busy(key)
        began = perf_counter()
        self._client.enter(PIPELINE)
        found = receive(key)
        self._client.enter(self._attempt.phase)
        self._waited += perf_counter() - began
        return found

    def _vote_to_commit(self) -> Commit:
        """Reduce, vote, and wait for the controller's `Commit`, which comes once every worker has voted."""
        stage, client, transport, computed = self._stage, self._client, self._transport, perf_counter()
        stage.mover.send_snapshot(waits=True)
        client.enter(REDUCE)
        stage.reducer.reduce(self._shares[self._index])
        pairs = zip(self._layout.replicas, self._shares, strict=True)
        stage.buffers.share([next(rank for rank, run in zip(*pair, strict=True) if 0 in run) for pair in pairs])
        stage.mover.receive_snapshots()
        stage_report = self._stage_report()
        times = computed - self._began - self._waited, perf_counter() - computed + self._waited
        client.enter(COMMIT)
        work = len(self._mine), *times, None, stage.reducer.used, self._recorded_metrics()
        client.send(
            Vote(transport.generation, self.number, *work, stage_report=stage_report, tries=self._attempt.tries)
        )
        while isinstance(decision := transport.decision(), DiscardLayers):
            stage.mover.discard(decision.layers)
        if isinstance(decision, Commit) and decision.outcome is not None and decision.outcome.lineage is not None:
            stage.lineage = decision.outcome.lineage
        return self._follow(decision)

    def _stage_report(self) -> StageReport:
        stage, runner, losses = self._stage, self._stage.runner, {}
        if len({value.total is None for value in self._losses.values()}) > 1:
            raise UsageError("the loss function must return a count for every microbatch or for none")
        for microbatch, (loss, total) in self._losses.items():
            size = self._batches.size_of(microbatch)
            losses[microbatch] = (float(loss) * size, float(size)) if total is None else (float(loss), float(total))
        is_summed = any(value.total is not None for value in self._losses.values())
        seconds = {layer: total / len(self._mine) for layer, total in runner.seconds.items() if runner.is_timed}
        sizes = {layer: (self._layers.nbytes(layer), kept or 0) for layer, kept in runner.activation_bytes.items()}
        runner.activation_bytes = {}
        is_first = self._transport.rank == self._layout.replicas[self._index][0]
        squares = stage.reducer.squared_norms() if is_first or self._is_guarded else {}
        norms = self._trace.passes(), self._own_norm, sqrt(sum(squares.values())), self._loop.deterministic
        samples = self._samples() if self._transport.rank == 0 and self._may_be_skipped else ""
        return StageReport(
            losses, is_summed, squares if is_first else {}, seconds, *norms, samples, sizes, *self._digests
        )

    def _digests_now(self) -> tuple[dict[int, str], dict[int, str]]:
        layers = self._layers
        digests = {layer: layers.digest(layer) for layer in layers.held if len(self._layout.holders_of(layer)) > 1}
        by_tie = {}
        for number, tie in enumerate(layers.spec.ties):
            # One rank may have several of the tied parameters.
            if found := {digest_of(TrackedState({"": layers.parameters[p]})) for p in tie if p.layer in layers.own}:
                by_tie[number] = "".join(sorted(found))
        return digests, by_tie


def checked_pair(found: Any, what: str) -> tuple[Any, Any]:
    if not isinstance(found, tuple | list) or len(found) != 2:
        raise UsageError(f"{what} must give the inputs and the targets as a pair, not a {type(found).__name__}")
    return found[0], found[1]
