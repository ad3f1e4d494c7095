"""Looking into the tracked state: its modules, optimizers and parameters, their hash, and whether they are finite."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from xxhash import xxh3_128

from waypost.checkpoint.device import checksums
from waypost.checkpoint.engine import can_be_non_finite
from waypost.checkpoint.markers import RankIndependent
from waypost.checkpoint.state.placement import Placer
from waypost.checkpoint.state.scanning import INFINITE, NON_FINITE, NOTHING, ValueKinds, scan
from waypost.checkpoint.state.statefuls import as_stateful
from waypost.checkpoint.state.walk import StateWalk
from waypost.checkpoint.torch_compat.modules import buffers_of, children_of, non_persistent_buffers_of, parameters_of
from waypost.checkpoint.torch_compat.tensors import address_of, is_dtensor
from waypost.elastic.worker.serialized_state import bytes_of
from waypost.errors import StateError
from waypost.universal_format.manifest import name_of

SCALARS = frozenset({int, float, str, bool, bytes, type(None)})


class TrackedState:
    """The objects found in a state. Walking modules is slow, so an instance is reused while it `is_current`."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._state = state
        objects = list(_objects_in(state))
        self.modules = [value for value in objects if isinstance(value, nn.Module)]
        self.parts = _distinct(part for module in self.modules for part in module.modules())
        self.with_extra_state = [p for p in self.parts if type(p).get_extra_state is not nn.Module.get_extra_state]
        self.scalers = [value for value in objects if isinstance(value, torch.amp.GradScaler)]
        wrapped = (held for value in objects for held in getattr(value, "__dict__", {}).values())
        self.has_scheduler = any(isinstance(value, LRScheduler) for value in chain(objects, wrapped))
        self.optimizers = _distinct(_optimizers_in(objects))
        # Each list is in an order that is the same on every worker.
        by_module = [list(module.parameters()) for module in self.modules]
        self.in_modules = _distinct(chain(*by_module))
        self.stepped = _distinct(self._stepped())
        loose = [value for value in objects if isinstance(value, torch.Tensor)]
        self.parameters = _distinct(chain(self.in_modules, self.stepped, loose))
        # A module that no optimizer touches, such as a teacher or an average, is left out. An optimizer of tensors
        # outside modules may hold master copies of any module's weights.
        stepped = {*map(id, self.stepped)}
        if stepped and stepped <= {*map(id, self.in_modules)}:
            by_module = [group for group in by_module if not stepped.isdisjoint(map(id, group))]
        self.trainable = _distinct(chain(*by_module, self.stepped, loose))
        # Live views of each module's children, parameters and buffers, by which `is_current` notices a change.
        tables = (table_of(part) for part in self.parts for table_of in (children_of, parameters_of, buffers_of))
        self._views = [table.values() for table in tables]
        self._members = self._members_now()

    def is_current(self) -> bool:
        members = self._members_now()
        return len(members) == len(self._members) and all(map(is_, members, self._members))

    def trained(self) -> list[torch.Tensor]:
        """The parameters whose gradients are reduced."""
        return [parameter for parameter in self.trainable if parameter.requires_grad]

    def buffers(self) -> list[tuple[nn.Module, str]]:
        """The persistent buffers, each as its module and name. The others are caches, which may differ by worker."""
        return [
            (owner, name)
            for owner in self.parts
            for name, buffer in buffers_of(owner).items()
            if name not in non_persistent_buffers_of(owner) and (buffer is None or buffer.layout is torch.strided)
        ]

    def check(self) -> None:
        """Refuse now what would otherwise fail only when a worker has to be replaced."""
        for parameter in self.parameters:
            if is_dtensor(parameter):
                raise StateError("a loop keeps a whole replica on each worker; run FSDP or TP with mode='restart'")
            if nn.parameter.is_lazy(parameter):
                raise StateError("a lazy module has no shapes yet; call it once before job.steps()")
        leaves = StateWalk(self._state, Placer()).leaves
        if own := [leaf for leaf in leaves if leaf.scope.own]:
            raise StateError(
                f"{name_of(own[0].path)} belongs to one rank, and a loop's ranks come and go; track only what all share"
            )
        held = {address_of(leaf.tensor) for leaf in leaves if leaf.tensor is not None}
        if lacking := [p for p in self.stepped if p.requires_grad and p.numel() and address_of(p) not in held]:
            raise StateError(
                f"an optimizer has {len(lacking)} parameter(s) that are not tracked, the first of shape "
                f"{list(lacking[0].shape)}, so a newcomer would lack them; pass their module to job.track()"
            )

    def _stepped(self) -> Iterator[torch.Tensor]:
        return chain.from_iterable(group["params"] for optimizer in self.optimizers for group in optimizer.param_groups)

    def _members_now(self) -> list[Any]:
        return [*_objects_in(self._state), *chain.from_iterable(self._views), *self._stepped()]


def digest_of(tracked: TrackedState) -> str:
    """A hash of the parameters and the optimizers' tensors. Buffers and counters may differ by rank without harm."""
    tensors: list[torch.Tensor] = [*tracked.parameters]
    for optimizer in tracked.optimizers:
        for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
            slots = sorted(optimizer.state.get(parameter, {}).items(), key=lambda item: str(item[0]))
            tensors += [slot for _, slot in slots if isinstance(slot, torch.Tensor)]
    digest = xxh3_128()
    on_device = []
    for tensor in {id(tensor): tensor for tensor in tensors}.values():
        if tensor.is_cuda:
            on_device.append(tensor.detach().to_dense())
        else:
            digest.update(bytes_of(tensor))
    digest.update(np.array(checksums.digests(on_device), np.uint64).tobytes())
    return digest.hexdigest()


class DivergenceCheck:
    """Finds NaN and infinity in weights. Create it before training, so that what was never finite does not count."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._state = state
        self._intended = self._non_finite()

    def diverged(self) -> list[str]:
        """The names of the parameters and buffers that hold a NaN or infinity which they did not hold at first."""
        # A tensor that has been added since may be a mask too, but NaN is never meant there.
        return [name for name, holds in self._non_finite().items() if holds & ~self._intended.get(name, INFINITE)]

    def _non_finite(self) -> dict[str, ValueKinds]:
        found = {}
        for leaf in StateWalk(self._state, Placer()).leaves:
            is_trained = getattr(leaf.live, "requires_grad", False)
            if (tensor := leaf.tensor) is not None and (leaf.in_module or is_trained):
                with torch.no_grad():
                    holds = scan(tensor) if can_be_non_finite(tensor) else NOTHING
                # A buffer of zeros and -inf is a mask that the model has filled in, and no accident.
                is_mask = holds == ValueKinds.NEGATIVE_INF | ValueKinds.ZERO and not is_trained
                found[name_of(leaf.path)] = NOTHING if is_mask else holds & NON_FINITE
        return found


def _distinct(values: Iterable[Any]) -> list[Any]:
    return list({id(value): value for value in values}.values())


def _optimizers_in(objects: list[Any]) -> Iterator[Optimizer]:
    """The optimizers, including those inside a tracked wrapper. A scheduler refers to one, but does not save it."""
    for value in objects:
        if isinstance(value, Optimizer):
            yield value
        if not isinstance(value, nn.Module) and not hasattr(value, "last_epoch"):
            yield from (held for held in getattr(value, "__dict__", {}).values() if isinstance(held, Optimizer))


def _objects_in(value: Any) -> Iterator[Any]:
    """Everything in `value` that has a state of its own or is trained."""
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        if not SCALARS.issuperset(map(type, items)):
            for item in items:
                yield from _objects_in(item)
    elif isinstance(value, RankIndependent):
        yield from _objects_in(value.value)
    elif isinstance(value, torch.Tensor):
        if isinstance(value, nn.Parameter) or (value.requires_grad and value.is_leaf):
            yield value
    elif as_stateful(value) is not None:
        yield value
