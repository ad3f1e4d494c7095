"""Summing the gradients of a step's microbatches over the workers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch

from waypost.checkpoint.torch_compat.tensors import foreach_div_, version_of
from waypost.elastic.worker.buckets import as_real, buckets_of, signature_of
from waypost.elastic.worker.controller_client import ControllerClient
from waypost.elastic.worker.gradient_guard import GradientGuard
from waypost.elastic.worker.group import Call, Group


class Reducer(ABC):
    """It belongs to one group, since an abandoned call may still write into its tensors.

    The short microbatch, if a step has one, weighs less than the others. How much less is known only at the commit,
    so its gradients are kept apart until then.
    """

    def __init__(self, parameters: Sequence[torch.Tensor], group: Group, client: ControllerClient) -> None:
        self.parameters, self.signature, self._group, self._client = parameters, signature_of(parameters), group, client
        self._buckets = buckets_of(parameters)
        self._flats = [bucket.zeros() for bucket in self._buckets]
        self._views = [bucket.views(flat) for bucket, flat in zip(self._buckets, self._flats, strict=True)]
        self.guard, self._used = GradientGuard(parameters), 0

    def begin(self, shares: Sequence[range]) -> None:
        self._used = 0
        self.clear()
        self.guard.accept()

    def before(self, microbatch: int, last: bool) -> None:  # noqa: B027
        """`last` is true if no more of this rank's follow, and none is short."""

    @abstractmethod
    def after(self, microbatch: int, short: bool) -> None: ...

    @abstractmethod
    def reduce(self, short_weight: float) -> bool:
        """Leave the sums in the flat tensors. False if that must be done once more, by all ranks."""

    @property
    def used(self) -> bytes:
        return self._used.to_bytes(-(-len(self.parameters) // 8))

    def install(self, divisor: float, used: bytes) -> None:
        """A parameter that no rank used has no gradient, as it would have none in one process."""
        mask = int.from_bytes(used)
        if divisor != 1:
            foreach_div_(self._flats, divisor)
        for bucket, views in zip(self._buckets, self._views, strict=True):
            for number, parameter, view in zip(bucket.numbers, bucket.parameters, views, strict=True):
                parameter.grad = view if mask >> number & 1 else None

    def clear(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def close(self) -> None:
        """Let go of the parameters."""
        self.guard.close()

    def _note_used(self) -> None:
        self._used |= sum(1 << number for number, p in enumerate(self.parameters) if p.grad is not None)


@dataclass
class Habits:
    """What the program has shown of itself, which holds for later groups too."""

    # It turns false for good once a gradient has changed after it was sent.
    overlaps: bool = True


class Overlapped(Reducer):
    """Each bucket goes out as soon as the last microbatch's backward has filled it, in the same order on all ranks."""

    def __init__(
        self, parameters: Sequence[torch.Tensor], group: Group, client: ControllerClient, habits: Habits
    ) -> None:
        super().__init__(parameters, group, client)
        self._habits = habits
        self._armed = self._late = False
        self._lacking: list[set[int]] = []
        self._works: list[Call | None] = []
        self._sent: list[tuple[torch.Tensor, torch.Tensor, int]] = []
        self._short: list[torch.Tensor | None] = []
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(partial(self._accumulated, at, number))
            for at, bucket in enumerate(self._buckets)
            for number, parameter in zip(bucket.numbers, bucket.parameters, strict=True)
        ]

    def begin(self, shares: Sequence[range]) -> None:
        super().begin(shares)
        self._armed, self._late, self._works, self._sent, self._short = False, False, [], [], []

    def before(self, microbatch: int, last: bool) -> None:
        self._armed = last and self._habits.overlaps and self._group.size > 1
        self._lacking = [set(bucket.numbers) for bucket in self._buckets] if self._armed else []

    def after(self, microbatch: int, short: bool) -> None:
        self._armed = False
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
        sound = not self._late and all(
            p.grad is grad and version_of(grad) == version for p, grad, version in self._sent
        )
        self._habits.overlaps &= sound
        while len(self._works) < len(self._buckets):
            self._send_next()
        works, self._works, self._sent, self._late = self._works, [], [], False
        self._group.finish([work for work in works if work is not None])
        return sound

    def close(self) -> None:
        super().close()
        self._armed = False
        for hook in self._hooks:
            hook.remove()

    def _accumulated(self, bucket: int, number: int, _: torch.Tensor) -> None:
        self._client.progress += 1
        # A second backward has added to what has been sent.
        self._late |= bucket < len(self._works)
        if not self._armed:
            return
        self._lacking[bucket].discard(number)
        while len(self._works) < len(self._buckets) and not self._lacking[len(self._works)]:
            self._client.check(self._group.generation)
            self._sent += [
                (p, p.grad, version_of(p.grad))
                for p in self._buckets[len(self._works)].parameters
                if p.grad is not None
            ]
            self._send_next()

    def _send_next(self) -> None:
        at = len(self._works)
        self._buckets[at].pack(self._views[at])
        self._works.append(self._group.all_reduce(as_real(self._flats[at])) if self._group.size > 1 else None)
