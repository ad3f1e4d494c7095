"""Summing a step's gradients: over a stage's replicas, and over tied parameters. Shadows get the sums too."""

from collections.abc import Iterator, Sequence
from math import fsum

import torch
from torch import Tensor

from waypost.checkpoint.torch_compat.tensors import foreach_add_, foreach_div_
from waypost.elastic.pipeline.collectives import Groups, shared_gradients
from waypost.elastic.pipeline.layers import Layers
from waypost.elastic.pipeline.spec import Place
from waypost.elastic.pipeline.transport import P2PTransport
from waypost.elastic.protocol.plans import Layout
from waypost.elastic.worker.buckets import as_real, buckets_of
from waypost.elastic.worker.group import Group
from waypost.elastic.worker.tree_sum import Node, subtrees, sum_over, total_of
from waypost.errors import StateError, UsageError

_SPARSE = "sparse gradients cannot be reduced; make the embedding with sparse=False"


def norms_of(grads: Sequence[Tensor]) -> list[float]:
    if any(grad.layout is not torch.strided for grad in grads):
        raise StateError(_SPARSE)
    norms = [torch.linalg.vector_norm(grad, dtype=torch.float32 if grad.itemsize < 4 else None) for grad in grads]
    return torch.stack(norms).tolist() if norms else []


class Sums:
    """For one generation. With `deterministic` the microbatches are the leaves of one tree, as in a plain loop."""

    def __init__(self, layers: Layers, layout: Layout, mesh: P2PTransport, groups: Groups, deterministic: bool) -> None:
        self._layers, self._mesh, self._groups, self._deterministic = layers, mesh, groups, deterministic
        recipe, self._parameters = layers.recipe, layers.parameters
        trained = [place for place, stand_in in recipe.stand_ins.items() if stand_in.requires_grad]
        self._replicas = next(ranks for ranks in layout.replicas if mesh.rank in ranks)
        self._by_layer = {layer: [place for place in trained if place.layer == layer] for layer in layers.own}
        self._own = [place for places in self._by_layer.values() for place in places]
        self._held = [place for place in trained if place.layer in layers.held]
        self._frozen = [place for place in layers.places(layers.held) if not recipe.stand_ins[place].requires_grad]
        twins = {place: tie for tie in recipe.ties for place in tie}
        # Tied parameters share a bit, and count once in the norm.
        numbers = {place: number for number, place in enumerate(trained)}
        self._bits = {place: 1 << numbers[twins.get(place, [place])[0]] for place in trained}
        self._counted = [place for place in self._own if twins.get(place, [place])[0] == place]
        self._mask_bytes = -(-len(trained) // 8)
        self._outgoing: dict[int, list[Place]] = {}
        self._incoming: dict[int, list[Place]] = {}
        self._spread = {p: twins.get(p, [p]) for p in self._held if p in twins or p.layer not in layers.own}
        self._shared = [*shared_gradients(recipe, layout)]
        for place, giver, takers in self._shared:
            for rank in takers:
                if giver == mesh.rank:
                    self._outgoing.setdefault(rank, []).append(place)
                elif rank == mesh.rank:
                    self._incoming.setdefault(giver, []).append(place)
        # A GPU may have no room for more copies of all its gradients, so its replicas sum them a bucket at a time.
        has_buckets = layers.device.type != "cpu" and len(self._replicas) > 1
        self._buckets = buckets_of([self._parameters[place] for place in self._own]) if has_buckets else []
        self._nodes: dict[int, dict[Node, list[Tensor]]] = {}
        self._used = 0

    @property
    def used(self) -> bytes:
        return self._used.to_bytes(self._mask_bytes)

    def clear(self) -> None:
        self._nodes, self._used = {layer: {} for layer in self._by_layer}, 0
        for place in self._held:
            self._parameters[place].grad = None

    def check_frozen(self) -> None:
        changed = [place for place in self._held if not self._parameters[place].requires_grad]
        if changed := changed or [place for place in self._frozen if self._parameters[place].requires_grad]:
            raise UsageError(
                f"requires_grad of {self._layers.recipe.name_of(*changed[0])} has changed; layers move between "
                "workers, so only their factories may set it"
            )

    def after_backward(self, layer: int, microbatch: int) -> None:
        if not self._deterministic or not self._by_layer[layer]:
            return
        nodes, node, sums = self._nodes[layer], Node(microbatch, 1), self._taken(self._by_layer[layer])
        while (sibling := Node(node.first ^ node.width, node.width)) in nodes:
            # Adding two numbers gives the same in either order.
            foreach_add_(sums, nodes.pop(sibling))
            node = Node(min(node.first, sibling.first), 2 * node.width)
        nodes[node] = sums

    def show_partial_sums(self) -> None:
        """With `deterministic` they have been taken from the parameters, where a change to them must not go unseen."""
        for layer, nodes in self._nodes.items():
            for place, flat in zip(self._by_layer[layer], next(iter(nodes.values()), ()), strict=False):
                self._parameters[place].grad = flat.view(self._parameters[place].shape)

    def reduce(self, shares: Sequence[range]) -> None:
        """`shares` are the microbatches of this stage's replicas."""
        position = self._replicas.index(self._mesh.rank)
        if self._groups.replicas is not None or self._groups.sharers is not None:
            # CUDA may hold a copy back behind a collective, whose peers may in turn be waiting for that copy.
            self._mesh.flush()
        if self._deterministic:
            nodes = [subtrees(run) for run in shares]
            parts = [self._by_place(self._popped(node)) for node in nodes[position]]
            self._add_up(parts, nodes, shares[-1].stop)
        elif self._groups.replicas is not None:
            self._all_reduce(self._groups.replicas)
        elif len(self._replicas) > 1:
            busy = [at for at, run in enumerate(shares) if run]
            nodes = [[Node(busy.index(at), 1)] if run else [] for at, run in enumerate(shares)]
            self._add_up([self._by_place(self._taken(self._own)) for _ in nodes[position]], nodes, len(busy))
        else:
            self._note_used(self._own)
        self._nodes = {}
        self._spread_out()

    def squares(self) -> dict[int, float]:
        """By layer, and from one rank of each stage."""
        grads = {place: grad for place in self._counted if (grad := self._parameters[place].grad) is not None}
        if self._mesh.rank != self._replicas[0] or not grads:
            return {}
        squares: dict[int, list[float]] = {}
        for place, norm in zip(grads, norms_of([*grads.values()]), strict=True):
            squares.setdefault(place.layer, []).append(norm * norm)
        return {layer: fsum(values) for layer, values in squares.items()}

    def install(self, used: bytes, divisor: float) -> None:
        """A parameter that no rank used has no gradient, as it would have none in one process."""
        mask = int.from_bytes(used)
        for place in self._held:
            if not mask & self._bits[place]:
                self._parameters[place].grad = None
        if divisor != 1:
            foreach_div_(self.gradients(), divisor)

    def gradients(self) -> list[Tensor]:
        return [grad for place in self._held if (grad := self._parameters[place].grad) is not None]

    def _note_used(self, places: Sequence[Place]) -> None:
        for place in places:
            if (grad := self._parameters[place].grad) is not None:
                if grad.layout is not torch.strided:
                    raise StateError(_SPARSE)
                self._used |= self._bits[place]

    def _taken(self, places: Sequence[Place]) -> list[Tensor]:
        """Their gradients, flat. One that is missing counts as zero."""
        self._note_used(places)
        grads = []
        for parameter in map(self._parameters.__getitem__, places):
            grads.append(parameter.new_zeros(parameter.numel()) if parameter.grad is None else parameter.grad.flatten())
            parameter.grad = None
        return grads

    def _popped(self, node: Node) -> list[Tensor]:
        return [grad for nodes in self._nodes.values() for grad in nodes.pop(node, ())]

    def _by_place(self, grads: list[Tensor]) -> dict[Place, Tensor]:
        return dict(zip(self._own, grads, strict=True))

    def _all_reduce(self, group: Group) -> None:
        """Each gradient becomes a view of its bucket, so only one bucket's are in memory twice."""
        self._note_used(self._own)
        works = []
        for bucket in self._buckets:
            views = bucket.views(flat := bucket.zeros())
            bucket.pack(views)
            for parameter, view in zip(bucket.parameters, views, strict=True):
                parameter.grad = view
            works.append(group.all_reduce(as_real(flat)))
        group.finish(works)

    def _add_up(self, parts: list[dict[Place, Tensor]], nodes: list[list[Node]], leaves: int) -> None:
        """`parts` has the gradients of each of this rank's nodes. Each replica sums one slice, and gives it to all.

        Every element goes through the same additions however it is sliced and whatever carries it.
        """
        batches = [[self._own[number] for number in bucket.numbers] for bucket in self._buckets] or [self._own]
        for number, places in enumerate(batches):
            some = [[grads.pop(place) for place in places] for grads in parts]
            if (group := self._groups.replicas) is not None and places:
                totals = self._totals_over_nccl(group, places, some, nodes, leaves)
            else:
                totals = self._totals_over_mesh(number, len(places), some, nodes, leaves)
            for place, total in zip(places, totals, strict=True):
                self._put(place, total)

    def _totals_over_nccl(
        self, group: Group, places: list[Place], parts: list[list[Tensor]], nodes: list[list[Node]], leaves: int
    ) -> Iterator[Tensor]:
        sizes = [self._parameters[place].numel() for place in places]
        total = self._parameters[places[0]].new_empty(sum(sizes), requires_grad=False)
        sum_over(group, as_real(total), [as_real(torch.cat(grads)) for grads in parts], nodes, leaves)
        # Each gets memory of its own, or it would keep its whole bucket alive.
        return map(Tensor.clone, total.split(sizes))

    def _totals_over_mesh(
        self, batch: int, count: int, parts: list[list[Tensor]], nodes: list[list[Node]], leaves: int
    ) -> Iterator[Tensor]:
        mesh, replicas = self._mesh, self._replicas
        slices = [[grad.tensor_split(len(replicas)) for grad in grads] for grads in parts]
        for at, rank in enumerate(replicas):
            mesh.send(rank, f"parts/{batch}/{mesh.rank}", [[pieces[at] for pieces in grads] for grads in slices])
        received = [part for rank in replicas for part in mesh.receive(f"parts/{batch}/{rank}")]
        every, root = [node for held in nodes for node in held], Node(0, 1 << (leaves - 1).bit_length())
        sums = [
            total_of({node: part[at] for node, part in zip(every, received, strict=True)}, root, leaves)
            for at in range(count)
        ]
        for rank in replicas:
            mesh.send(rank, f"sums/{batch}/{mesh.rank}", sums)
        for pieces in zip(*(mesh.receive(f"sums/{batch}/{rank}") for rank in replicas), strict=True):
            yield pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    def _spread_out(self) -> None:
        grads = {place: self._parameters[place].grad for place in self._own}
        if self._groups.sharers is not None:
            grads = self._broadcast(self._groups.sharers, grads) | grads
        else:
            for rank, places in self._outgoing.items():
                self._mesh.send(rank, f"gradients/{self._mesh.rank}", [grads[place] for place in places])
            for rank, places in self._incoming.items():
                grads.update(zip(places, self._mesh.receive(f"gradients/{rank}"), strict=True))
        for place, twins in self._spread.items():
            if found := [grad for twin in twins if (grad := grads[twin]) is not None]:
                # Each twin gets a tensor of its own, and what is being sent stays as it is.
                self._put(place, sum(found[1:], found[0].clone()) if len(twins) > 1 else found[0])

    def _broadcast(self, group: Group, grads: dict[Place, Tensor | None]) -> dict[Place, Tensor | None]:
        """All of the shared gradients. One that is missing counts as zero."""
        shared: dict[Place, Tensor | None] = {}
        works = []
        for place, giver, _ in self._shared:
            like = self._layers.recipe.stand_ins[place]
            if giver == self._mesh.rank and (grad := grads[place]) is not None:
                shared[place] = grad = grad.contiguous()
            else:
                shared[place] = grad = torch.zeros(like.shape, dtype=like.dtype, device=self._layers.device)
            works.append(group.broadcast(as_real(grad.view(-1)), self._groups.sharing.index(giver)))
        group.finish(works)
        return shared

    def _put(self, place: Place, grad: Tensor) -> None:
        """With its parameter's strides, as fused optimizers need; and aligned, as a norm's rounding depends on that."""
        parameter = self._parameters[place]
        grad = grad.reshape(parameter.shape)
        fits = grad.stride() == parameter.stride() and not grad.storage_offset()
        parameter.grad = grad if fits else torch.empty_like(parameter).copy_(grad)
