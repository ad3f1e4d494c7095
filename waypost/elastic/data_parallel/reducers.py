"""Summing the gradients of a step's microbatches over the workers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch

from waypost.checkpoint.torch_compat.tensors import (
    NO_TORCH_FUNCTION,
    count_all_writes,
    foreach_add_,
    foreach_div_,
    is_dtensor,
    local_of,
    sharded_like,
    version_of,
)
from waypost.elastic.data_parallel.reserve import MemoryReserve
from waypost.elastic.worker.controller_client import Abort, ControllerClient
from waypost.elastic.worker.group import AbortableGroup, PendingCall
from waypost.elastic.worker.norms import norm_of, total_norm
from waypost.elastic.worker.reduction import (
    Bucket,
    Subtree,
    as_real,
    buckets_of,
    signature_of,
    subtrees,
    tree_all_reduce,
)

# A parameter's gradient, and that tensor's version.
GradVersion = tuple[torch.Tensor | None, int]


def grad_version(parameter: torch.Tensor) -> GradVersion:
    return (grad := parameter.grad), 0 if grad is None else version_of(grad)


def has_changed(parameter: torch.Tensor, seen: GradVersion) -> bool:
    grad, version = grad_version(parameter)
    return grad is not seen[0] or version != seen[1]


class GradientGuard:
    """Notices, from `accept` until `release`, any change to the gradients that a backward pass has not made.

    Before the commit a worker has only its own share of the gradients, so clipping or scaling them there gives a result
    that depends on the number of workers. The guard compares versions, and reads no tensor.
    """

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self._parameters = parameters
        self._versions: list[GradVersion] = []
        self._was_changed = False
        self.saw_backward = False  # whether a backward pass has run since `accept`
        self.hooks = []
        for number, parameter in enumerate(parameters):
            self.hooks.append(parameter.register_hook(partial(self._before_accumulating, number)))
            self.hooks.append(parameter.register_post_accumulate_grad_hook(partial(self._accumulated, number)))

    def accept(self) -> None:
        """Take the current gradients as the baseline."""
        self._versions = [*map(grad_version, self._parameters)]
        self._was_changed = self.saw_backward = False

    def saw_other_change(self) -> bool:
        """Whether anything but a backward pass has changed a gradient since `accept`."""
        return self._was_changed or any(map(has_changed, self._parameters, self._versions))

    def release(self) -> None:
        """Stop watching, and keep no gradient alive."""
        self._versions = []

    def _before_accumulating(self, number: int, _: torch.Tensor) -> None:
        if self._versions:
            self._was_changed |= has_changed(self._parameters[number], self._versions[number])

    def _accumulated(self, number: int, parameter: torch.Tensor) -> None:
        if not self._versions:
            return
        (old, was), (grad, version) = self._versions[number], grad_version(parameter)
        # Accumulating writes once, so any further write is by one of the program's own hooks.
        self._was_changed |= grad is old and version > was + 1
        self._versions[number], self.saw_backward = (grad, version), True
        if type(grad) is torch.Tensor:
            grad.__class__ = _WatchedGradient
        elif is_dtensor(grad):
            count_all_writes(grad)


class _WatchedGradient(torch.Tensor):
    """A plain tensor in all but one respect: a write through `.data` changes its version, as any other write does."""

    __torch_function__: Any = NO_TORCH_FUNCTION

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        self.detach().copy_(value)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)


def _placed(placements: Any, gradient: Any) -> Any:
    return gradient if gradient.placements == placements else gradient.redistribute(placements=placements)


class _Gradients(NamedTuple):
    """For each bucket, a flat tensor and the parameters' views of it."""

    flats: list[torch.Tensor]
    views: list[list[torch.Tensor]]


class Reducer(ABC):
    """Sums the gradients over one group. It passes on to the next only the tensors that no abandoned call has.

    The short microbatch, if a step has one, weighs less than the others. How much less is known only at the commit, so
    its gradients are kept separately until then.
    """

    def __init__(
        self,
        parameters: Sequence[torch.Tensor],
        group: AbortableGroup,
        client: ControllerClient,
        reserve: MemoryReserve,
    ) -> None:
        self.parameters, self.signature, self._group, self._client = parameters, signature_of(parameters), group, client
        self._buckets, self._reserve = buckets_of(parameters), reserve
        # By bucket, the calls that have not been finished. None stands for one that cannot be asked.
        self._in_calls: dict[int, PendingCall | None] = {}
        self._flats, self._views = self._allocate()
        self._gradients = [
            [*map(sharded_like, bucket.parameters, views)]
            for bucket, views in zip(self._buckets, self._views, strict=True)
        ]
        # Tensor parallelism leaves some gradients as partial sums, which have to be added up within the replica.
        self._hooks = [p.register_hook(partial(_placed, p.placements)) for p in parameters if is_dtensor(p)]  # type: ignore[attr-defined]
        self.guard, self._used = GradientGuard(parameters), 0
        self._hooks += self.guard.hooks
        # Whether an abort may end a backward pass. The ranks of a sharded replica must finish theirs together.
        self.aborts_backward = True
        # Whether to send during backward. It turns false for good once a gradient has changed after it was sent.
        self.overlaps = True
        # For the guard: by bucket, the norms of this rank's own gradients, taken before they are sent.
        self.takes_norms, self._own_norms = False, dict[int, list[torch.Tensor]]()

    def begin(self, shares: Sequence[range]) -> None:
        self._used = 0
        self.clear()
        self.guard.accept()

    def before(self, microbatch: int, last: bool) -> None:  # noqa: B027
        """Called before a microbatch. `last` is true if no more of this rank's follow, and none is short."""

    @abstractmethod
    def after(self, microbatch: int, short: bool) -> None: ...

    @abstractmethod
    def reduce(self, short_weight: float) -> bool:
        """Leave the sums in the flat tensors. Return False if they are stale, so that all ranks must reduce again."""

    @property
    def used(self) -> bytes:
        return self._used.to_bytes(-(-len(self.parameters) // 8))

    def norms(self) -> tuple[float, float]:
        """After `reduce`: the norm of this rank's own gradients, and that of the sum."""
        summed = total_norm(map(norm_of, self._flats))
        return total_norm(chain(*self._own_norms.values())) if self._group.size > 1 else summed, summed

    def install(self, divisor: float, used: bytes) -> None:
        """Divide the sums and make them the gradients. A parameter that no rank `used` gets None, as in one process."""
        mask = int.from_bytes(used)
        if divisor != 1:
            foreach_div_(self._flats, divisor)
        for bucket, gradients in zip(self._buckets, self._gradients, strict=True):
            for number, parameter, gradient in zip(bucket.numbers, bucket.parameters, gradients, strict=True):
                parameter.grad = gradient if mask >> number & 1 else None

    def clear(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def close(self) -> None:
        self.guard.release()
        for hook in self._hooks:
            hook.remove()
        for at, flat in enumerate(self._flats):
            if at not in self._in_calls:
                self._reserve.add([flat])
            elif (call := self._in_calls[at]) is not None and flat.is_cpu:
                self._reserve.add_when(call.work.is_completed, flat)

    def _allocate(self) -> _Gradients:
        flats = [*map(self._new_flat, self._buckets)]
        views = [bucket.views(flat) for bucket, flat in zip(self._buckets, flats, strict=True)]
        for flat, parts in zip(flats, views, strict=True):
            # The padding counts toward the norms, and memory from the reserve may hold anything.
            starts = [part.storage_offset() - flat.storage_offset() for part in parts]
            for start, part, stop in zip(starts, parts, [*starts[1:], len(flat)], strict=True):
                if start + part.numel() < stop:
                    flat[start + part.numel() : stop].zero_()
        return _Gradients(flats, views)

    def _new_flat(self, bucket: Bucket) -> torch.Tensor:
        """Its contents do not matter, since `pack` writes every view before it is read."""
        first = bucket.parameters[0]
        if first.is_cpu and self._reserve.back(flat := torch.empty(bucket.numel, dtype=first.dtype, device="cpu")):
            return flat
        return bucket.zeros()

    def _note_own_norms(self, bucket: int, flats: list[torch.Tensor]) -> None:
        if self.takes_norms and self._group.size > 1:
            self._own_norms[bucket] = [*map(norm_of, flats)]

    def _note_used(self) -> None:
        self._used |= sum(1 << number for number, p in enumerate(self.parameters) if p.grad is not None)


class OverlappedReducer(Reducer):
    """Sends each bucket as soon as the last microbatch's backward has filled it, in the same order on all ranks."""

    def __init__(
        self,
        parameters: Sequence[torch.Tensor],
        group: AbortableGroup,
        client: ControllerClient,
        reserve: MemoryReserve,
    ) -> None:
        super().__init__(parameters, group, client, reserve)
        self._is_overlapping = self._late = False
        # Older releases of FSDP2 run the hooks while an offloaded gradient is still on its way from the GPU.
        self._is_offloaded = group.device.type == "cuda" and any(
            is_dtensor(p) and local_of(p).is_cpu for p in parameters
        )
        self._pending: list[set[int]] = []
        self._works: list[PendingCall | None] = []
        self._sent: list[tuple[torch.Tensor, torch.Tensor, int]] = []
        self._short: list[torch.Tensor | None] = []
        self._hooks += [
            parameter.register_post_accumulate_grad_hook(partial(self._accumulated, at, number))
            for at, bucket in enumerate(self._buckets)
            for number, parameter in zip(bucket.numbers, bucket.parameters, strict=True)
        ]

    def begin(self, shares: Sequence[range]) -> None:
        super().begin(shares)
        self._is_overlapping, self._late, self._works, self._sent, self._short = False, False, [], [], []

    def before(self, microbatch: int, last: bool) -> None:
        self._is_overlapping = last and self.overlaps and not self._is_offloaded and self._group.size > 1
        self._pending = [set(bucket.numbers) for bucket in self._buckets] if self._is_overlapping else []

    def after(self, microbatch: int, short: bool) -> None:
        self._is_overlapping = False
        if short:
            self._short = [parameter.grad for parameter in self.parameters]
            self.clear()

    def reduce(self, short_weight: float) -> bool:
        with torch.no_grad():
            for parameter, short in zip(self.parameters, self._short, strict=False):
                if short is not None:
                    short.mul_(short_weight)
                    parameter.grad = short if parameter.grad is None else parameter.grad.add_(short)
        self._short = []
        self._note_used()
        is_unchanged = all(p.grad is grad and version_of(grad) == version for p, grad, version in self._sent)
        is_valid = is_unchanged and not self._late
        self.overlaps &= is_valid
        while len(self._works) < len(self._buckets):
            self._send_next()
        works, self._works, self._sent, self._late = self._works, [], [], False
        self._group.finish([work for work in works if work is not None])
        self._in_calls = {}
        return is_valid

    def _accumulated(self, bucket: int, number: int, _: torch.Tensor) -> None:
        self._client.progress += 1
        # A second backward has added to what has been sent.
        self._late |= bucket < len(self._works)
        if not self._is_overlapping:
            return
        self._pending[bucket].discard(number)
        try:
            while len(self._works) < len(self._buckets) and not self._pending[len(self._works)]:
                self._client.check(self._group.generation)
                parameters = self._buckets[len(self._works)].parameters
                self._sent += [(p, p.grad, version_of(p.grad)) for p in parameters if p.grad is not None]
                self._send_next()
        except Abort:
            if self.aborts_backward:
                raise
            self._is_overlapping = False  # `reduce` or the vote meets the same abort

    def _send_next(self) -> None:
        at = len(self._works)
        self._buckets[at].pack(self._views[at])
        self._note_own_norms(at, [self._flats[at]])
        self._in_calls[at] = None
        self._works.append(self._group.all_reduce(as_real(self._flats[at])) if self._group.size > 1 else None)
        self._in_calls[at] = self._works[at]


class TreeReducer(Reducer):
    """The reducer for `deterministic=True`. It adds the microbatches as the leaves of one tree; see `reduction`."""

    def __init__(
        self,
        parameters: Sequence[torch.Tensor],
        group: AbortableGroup,
        client: ControllerClient,
        reserve: MemoryReserve,
    ) -> None:
        super().__init__(parameters, group, client, reserve)
        self._shares: Sequence[range] = ()
        # The sums of this rank's finished subtrees. Tensors that have been added to another become spares.
        self._stack: list[tuple[Subtree, _Gradients]] = []
        self._short: tuple[int, _Gradients] | None = None
        self._spare: list[_Gradients] = []

    def begin(self, shares: Sequence[range]) -> None:
        super().begin(shares)
        self._shares, self._stack, self._short = shares, [], None

    def after(self, microbatch: int, short: bool) -> None:
        self._note_used()
        gradients = self._spare.pop() if self._spare else self._allocate()
        for bucket, views in zip(self._buckets, gradients.views, strict=True):
            bucket.pack(views)
        self.clear()
        if short:
            self._short = microbatch, gradients
        else:
            self._push(microbatch, gradients)

    def reduce(self, short_weight: float) -> bool:
        if self._short is not None:
            for flat in self._short[1].flats:
                flat.mul_(short_weight)
            self._push(*self._short)
        nodes, count = [subtrees(run) for run in self._shares], max(run.stop for run in self._shares)
        for at, flat in enumerate(self._flats):
            own = [as_real(gradients.flats[at]) for _, gradients in self._stack]
            self._note_own_norms(at, own)
            self._in_calls = {at: None}
            tree_all_reduce(self._group, as_real(flat), own, nodes, count)
        self._in_calls = {}
        self._spare += [gradients for _, gradients in self._stack]
        self._stack, self._short = [], None
        return True

    def close(self) -> None:
        super().close()
        for gradients in (*self._spare, *(sums for _, sums in self._stack)):
            self._reserve.add(gradients.flats)

    def _push(self, microbatch: int, gradients: _Gradients) -> None:
        node = Subtree(microbatch, 1)
        while node.first & node.width and self._stack and self._stack[-1][0] == (node.first - node.width, node.width):
            left, sums = self._stack.pop()
            foreach_add_(sums.flats, gradients.flats)
            self._spare.append(gradients)
            node, gradients = Subtree(left.first, 2 * node.width), sums
        self._stack.append((node, gradients))
