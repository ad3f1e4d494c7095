"""Summing a step's gradients over a stage's replicas and over tied parameters, and passing them on to shadows."""

from collections.abc import Iterator, Sequence
from math import fsum

import torch
from torch import Tensor

from waypost.checkpoint.device import nccl
from waypost.checkpoint.torch_compat.tensors import foreach_add_, foreach_div_
from waypost.elastic.pipeline.layers import LocalLayers, ParameterRef, PipelineSpec
from waypost.elastic.pipeline.transport import P2PTransport
from waypost.elastic.protocol.messages import RENDEZVOUS, TRAIN, Form
from waypost.elastic.protocol.plans import StageLayout
from waypost.elastic.worker import reduction
from waypost.elastic.worker.controller_client import ControllerClient
from waypost.elastic.worker.group import AbortableGroup
from waypost.elastic.worker.norms import norm_of
from waypost.elastic.worker.reduction import SPARSE_REFUSED, Subtree, as_real
from waypost.errors import StateError, UsageError

_Grads = dict[ParameterRef, Tensor | None]
_Nodes = list[list[Subtree]]  # by replica, the subtrees of microbatches that it has summed
_Parts = list[list[Tensor]]  # for each of this replica's subtrees, its sum for each parameter


def norms_of(grads: Sequence[Tensor]) -> list[float]:
    if any(grad.layout is not torch.strided for grad in grads):
        raise StateError(SPARSE_REFUSED)
    return torch.stack([*map(norm_of, grads)]).tolist() if grads else []


def shared_gradients(spec: PipelineSpec, layout: StageLayout) -> Iterator[tuple[ParameterRef, int, set[int]]]:
    """Each gradient that other stages need, for a tie or a shadow: its parameter, its sender and its receivers."""
    holders = {layer: layout.holders_of(layer) for layer in range(spec.count)}
    for ref, tie in spec.trained.items():
        stage = layout.replicas[layout.stage_of(ref.layer)]
        if receivers := {rank for member in tie for rank in holders[member.layer]} - {*stage}:
            yield ref, stage[0], receivers


class NcclGroups:
    """This worker's NCCL groups for one generation. Where one is None, the TCP transport carries the gradients.

    Every worker connects and uses its stage's group first, and waits for that before it turns to the other. In any
    other order two workers could each wait in a group that the other has not come to.
    """

    def __init__(self) -> None:
        # `replicas` joins this stage. `sharers` joins the ranks in `sharing`, who exchange the `shared_gradients`.
        self.replicas: AbortableGroup | None = None
        self.sharers: AbortableGroup | None = None
        self.sharing: Sequence[int] = ()

    def connect(self, client: ControllerClient, form: Form, spec: PipelineSpec) -> None:
        assert form.plan is not None
        layout, rank = form.plan.layout, form.position.rank
        if form.purpose != TRAIN or rank >= layout.size or not nccl.can_connect(client.config.gpus):
            return
        client.enter(RENDEZVOUS)
        for stage, ranks in enumerate(layout.replicas):
            if rank in ranks and len(ranks) > 1:
                self.replicas = AbortableGroup(client, form, ranks, f"stage {stage}", client.config.deterministic)
        self.sharing = sorted({r for _, sender, others in shared_gradients(spec, layout) for r in (sender, *others)})
        if rank in self.sharing:
            self.sharers = AbortableGroup(client, form, self.sharing, "sharers")

    def close(self, *, broken: bool) -> None:
        for group in (self.replicas, self.sharers):
            if group is not None:
                group.close(broken=broken)


class StageReducer:
    """Sums the gradients for one generation. With `deterministic` the microbatches are the leaves of one tree."""

    def __init__(
        self, layers: LocalLayers, layout: StageLayout, transport: P2PTransport, groups: NcclGroups, deterministic: bool
    ) -> None:
        self._layers, self._transport, self._groups, self._deterministic = layers, transport, groups, deterministic
        spec, trained, self._parameters = layers.spec, layers.spec.trained, layers.parameters
        self._replicas = next(ranks for ranks in layout.replicas if transport.rank in ranks)
        self._by_layer = {layer: [ref for ref in trained if ref.layer == layer] for layer in layers.own}
        self._own = [ref for refs in self._by_layer.values() for ref in refs]
        self._held = [ref for ref in trained if ref.layer in layers.held]
        self._frozen = [ref for ref in layers.refs(layers.held) if ref not in trained]
        # Tied parameters share a bit, and count once in the norm.
        numbers = {ref: number for number, ref in enumerate(trained)}
        self._bits = {ref: 1 << numbers[tie[0]] for ref, tie in trained.items()}
        self._counted = [ref for ref in self._own if trained[ref][0] == ref]
        self._mask_bytes = -(-len(trained) // 8)
        self._outgoing: dict[int, list[ParameterRef]] = {}
        self._incoming: dict[int, list[ParameterRef]] = {}
        self._spread = {p: trained[p] for p in self._held if len(trained[p]) > 1 or p.layer not in layers.own}
        self._shared = [*shared_gradients(spec, layout)]
        for ref, sender, receivers in self._shared:
            for rank in receivers:
                if sender == transport.rank:
                    self._outgoing.setdefault(rank, []).append(ref)
                elif rank == transport.rank:
                    self._incoming.setdefault(sender, []).append(ref)
        # A GPU may have no room for more copies of all its gradients, so its replicas sum them a bucket at a time.
        has_buckets = layers.device.type != "cpu" and len(self._replicas) > 1
        self._buckets = reduction.buckets_of([self._parameters[ref] for ref in self._own]) if has_buckets else []
        self._nodes: dict[int, dict[Subtree, list[Tensor]]] = {}
        self._used = 0

    @property
    def used(self) -> bytes:
        return self._used.to_bytes(self._mask_bytes)

    def clear(self) -> None:
        self._nodes, self._used = {layer: {} for layer in self._by_layer}, 0
        for ref in self._held:
            self._parameters[ref].grad = None

    def check_frozen(self) -> None:
        changed = [ref for ref in self._held if not self._parameters[ref].requires_grad]
        if changed := changed or [ref for ref in self._frozen if self._parameters[ref].requires_grad]:
            raise UsageError(
                f"requires_grad of {self._layers.spec.name_of(*changed[0])} has changed; layers move between "
                "workers, so only their factories may set it"
            )

    def after_backward(self, layer: int, microbatch: int) -> None:
        if not self._deterministic or not self._by_layer[layer]:
            return
        nodes, node, sums = self._nodes[layer], Subtree(microbatch, 1), self._take_gradients(self._by_layer[layer])
        while (sibling := Subtree(node.first ^ node.width, node.width)) in nodes:
            # Adding two numbers gives the same in either order.
            foreach_add_(sums, nodes.pop(sibling))
            node = Subtree(min(node.first, sibling.first), 2 * node.width)
        nodes[node] = sums

    def show_partial_sums(self) -> None:
        """With `deterministic`, set partial sums as the parameters' gradients, so that the guard sees any change."""
        for layer, nodes in self._nodes.items():
            for ref, flat in zip(self._by_layer[layer], next(iter(nodes.values()), ()), strict=False):
                self._parameters[ref].grad = flat.view(self._parameters[ref].shape)

    def hidden_norms(self) -> list[float]:
        """The norms of the partial sums that `show_partial_sums` leaves out."""
        return norms_of([grad for nodes in self._nodes.values() for sums in [*nodes.values()][1:] for grad in sums])

    def reduce(self, shares: Sequence[range]) -> None:
        """Sum the gradients. `shares` are the microbatches of each of this stage's replicas."""
        position = self._replicas.index(self._transport.rank)
        if self._groups.replicas is not None or self._groups.sharers is not None:
            # CUDA may hold a copy back behind a collective, whose peers may in turn be waiting for that copy.
            self._transport.flush()
        if self._deterministic:
            nodes = [reduction.subtrees(run) for run in shares]
            parts = [[grad for sums in self._nodes.values() for grad in sums.pop(node, ())] for node in nodes[position]]
            self._sum_subtrees(parts, nodes, sum(map(len, shares)))
        elif self._groups.replicas is not None:
            self._all_reduce(self._groups.replicas)
        elif len(self._replicas) > 1:
            busy = [at for at, run in enumerate(shares) if run]
            nodes = [[Subtree(busy.index(at), 1)] if run else [] for at, run in enumerate(shares)]
            self._sum_subtrees([self._take_gradients(self._own) for _ in nodes[position]], nodes, len(busy))
        else:
            self._note_used(self._own)
        self._nodes = {}
        self._share_across_stages()

    def squared_norms(self) -> dict[int, float]:
        """By layer, the square of its gradients' norm."""
        grads = {ref: grad for ref in self._counted if (grad := self._parameters[ref].grad) is not None}
        squares: dict[int, list[float]] = {}
        for ref, norm in zip(grads, norms_of([*grads.values()]), strict=True):
            squares.setdefault(ref.layer, []).append(norm * norm)
        return {layer: fsum(values) for layer, values in squares.items()}

    def install(self, used: bytes, divisor: float) -> None:
        """Divide the gradients. A parameter that no rank `used` gets None, as it would in one process."""
        mask = int.from_bytes(used)
        for ref in self._held:
            if not mask & self._bits[ref]:
                self._parameters[ref].grad = None
        if divisor != 1:
            foreach_div_(self.gradients(), divisor)

    def gradients(self) -> list[Tensor]:
        return [grad for ref in self._held if (grad := self._parameters[ref].grad) is not None]

    def _note_used(self, refs: Sequence[ParameterRef]) -> None:
        for ref in refs:
            if (grad := self._parameters[ref].grad) is not None:
                if grad.layout is not torch.strided:
                    raise StateError(SPARSE_REFUSED)
                self._used |= self._bits[ref]

    def _take_gradients(self, refs: Sequence[ParameterRef]) -> list[Tensor]:
        """Remove these parameters' gradients and return them, flat. A missing one counts as zero."""
        self._note_used(refs)
        grads = []
        for parameter in map(self._parameters.__getitem__, refs):
            grads.append(parameter.new_zeros(parameter.numel()) if parameter.grad is None else parameter.grad.flatten())
            parameter.grad = None
        return grads

    def _all_reduce(self, group: AbortableGroup) -> None:
        """Sum over NCCL. Each gradient becomes a view of its bucket, so only one bucket's are in memory twice."""
        self._note_used(self._own)
        works = []
        for bucket in self._buckets:
            views = bucket.views(flat := bucket.zeros())
            bucket.pack(views)
            for parameter, view in zip(bucket.parameters, views, strict=True):
                parameter.grad = view
            works.append(group.all_reduce(as_real(flat)))
        group.finish(works)

    def _sum_subtrees(self, parts: _Parts, nodes: _Nodes, leaves: int) -> None:
        """Finish the tree's sum. Each replica sums one slice and sends it to all. Slicing changes no rounding."""
        by_ref = [dict(zip(self._own, grads, strict=True)) for grads in parts]
        parts.clear()  # so that each bucket's gradients are freed once they are summed
        batches = [[self._own[number] for number in bucket.numbers] for bucket in self._buckets] or [self._own]
        for number, refs in enumerate(batches):
            some = [[grads.pop(ref) for ref in refs] for grads in by_ref]
            if self._groups.replicas is not None and refs:
                totals = self._sum_over_nccl(refs, some, nodes, leaves)
            else:
                totals = self._sum_over_tcp(number, len(refs), some, nodes, leaves)
            for ref, total in zip(refs, totals, strict=True):
                self._put(ref, total)

    def _sum_over_nccl(self, refs: list[ParameterRef], parts: _Parts, nodes: _Nodes, leaves: int) -> Iterator[Tensor]:
        sizes, group = [self._parameters[ref].numel() for ref in refs], self._groups.replicas
        assert group is not None
        total = self._parameters[refs[0]].new_empty(sum(sizes), requires_grad=False)
        reduction.tree_all_reduce(group, as_real(total), [as_real(torch.cat(part)) for part in parts], nodes, leaves)
        # Each gradient gets memory of its own, or it would keep its whole bucket alive.
        return map(Tensor.clone, total.split(sizes))

    def _sum_over_tcp(self, batch: int, count: int, parts: _Parts, nodes: _Nodes, leaves: int) -> Iterator[Tensor]:
        transport, replicas = self._transport, self._replicas
        slices = [[grad.tensor_split(len(replicas)) for grad in grads] for grads in parts]
        for at, rank in enumerate(replicas):
            theirs = [[pieces[at] for pieces in grads] for grads in slices]
            transport.send(rank, f"parts/{batch}/{transport.rank}", theirs)
        received = [part for rank in replicas for part in transport.receive(f"parts/{batch}/{rank}")]
        sums = [reduction.tree_sum(nodes, [part[at] for part in received], leaves) for at in range(count)]
        for rank in replicas:
            transport.send(rank, f"sums/{batch}/{transport.rank}", sums)
        for pieces in zip(*(transport.receive(f"sums/{batch}/{rank}") for rank in replicas), strict=True):
            yield pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    def _share_across_stages(self) -> None:
        grads = {ref: self._parameters[ref].grad for ref in self._own}
        if self._groups.sharers is not None:
            grads = self._broadcast(self._groups.sharers, grads) | grads
        else:
            for rank, refs in self._outgoing.items():
                self._transport.send(rank, f"gradients/{self._transport.rank}", [grads[ref] for ref in refs])
            for rank, refs in self._incoming.items():
                grads.update(zip(refs, self._transport.receive(f"gradients/{rank}"), strict=True))
        for ref, tied in self._spread.items():
            if found := [grad for member in tied if (grad := grads[member]) is not None]:
                # Each tied parameter gets a tensor of its own, and what is being sent stays as it is.
                self._put(ref, sum(found[1:], found[0].clone()) if len(tied) > 1 else found[0])

    def _broadcast(self, group: AbortableGroup, grads: _Grads) -> _Grads:
        """Exchange all shared gradients over NCCL. A missing one counts as zero."""
        shared: _Grads = {}
        works = []
        for ref, sender, _ in self._shared:
            like = self._layers.spec.meta_params[ref]
            if sender == self._transport.rank and (grad := grads[ref]) is not None:
                shared[ref] = grad = grad.contiguous()
            else:
                shared[ref] = grad = torch.zeros(like.shape, dtype=like.dtype, device=self._layers.device)
            works.append(group.broadcast(as_real(grad.view(-1)), self._groups.sharing.index(sender)))
        group.finish(works)
        return shared

    def _put(self, ref: ParameterRef, grad: Tensor) -> None:
        """Set a gradient, with its parameter's strides for fused optimizers, and aligned so that norms round alike."""
        parameter = self._parameters[ref]
        grad = grad.reshape(parameter.shape)
        fits = grad.stride() == parameter.stride() and not grad.storage_offset()
        parameter.grad = grad if fits else torch.empty_like(parameter).copy_(grad)
