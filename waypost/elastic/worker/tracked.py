"""The tracked state: finding its modules, optimizers and parameters, checking them, and rolling back a step."""

from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain
from operator import is_
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from xxhash import xxh3_128

from waypost.checkpoint.device import checksums
from waypost.checkpoint.markers import RankIndependent
from waypost.checkpoint.state.placement import Placer
from waypost.checkpoint.state.scanning import (
    INFINITE,
    NON_FINITE,
    NOTHING,
    ValueKinds,
    can_be_non_finite,
    is_always_finite,
    scan,
)
from waypost.checkpoint.state.statefuls import as_stateful
from waypost.checkpoint.state.walk import StateWalk
from waypost.checkpoint.torch_compat import modules
from waypost.checkpoint.torch_compat.quantised import is_composite, plain_tensors
from waypost.checkpoint.torch_compat.tensors import address_of, foreach_copy_, is_dtensor, local_of, version_of
from waypost.elastic.worker.serialized_state import bytes_of
from waypost.errors import StateError
from waypost.universal_format.manifest import name_of
from waypost.universal_format.objects import fields_of, has_fields, instance_of, set_fields

_SCALARS = frozenset({int, float, str, bool, bytes, type(None)})
# Larger tensors outside modules, such as an average of the weights, would cost too much to copy at every step.
MAX_COPIED_ELEMENTS = 8192
_ALIGNMENT = 16


class TrackedState:
    """The objects found in a state. Walking modules is slow, so an instance is reused while it `is_current`."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._state = state
        objects = list(objects_in(state))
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
        tables = modules.children_of, modules.parameters_of, modules.buffers_of
        self._views = [table_of(part).values() for part in self.parts for table_of in tables]
        self._members = self._members_now()
        self.sharded_buffers = [b for part in self.parts for b in modules.buffers_of(part).values() if is_dtensor(b)]

    def is_current(self) -> bool:
        members = self._members_now()
        return len(members) == len(self._members) and all(map(is_, members, self._members))

    def buffers(self) -> list[tuple[nn.Module, str]]:
        """The persistent buffers, each as its module and name. The others are caches, which may differ by worker."""
        return [
            (owner, name)
            for owner in self.parts
            for name, buffer in modules.buffers_of(owner).items()
            if name not in modules.non_persistent_buffers_of(owner)
            and (buffer is None or (buffer.layout is torch.strided and not is_dtensor(buffer)))
        ]

    def check(self, is_sharded: bool = False) -> None:
        """Refuse now what would otherwise fail only when a worker has to be replaced."""
        for parameter in self.parameters:
            if is_dtensor(parameter) and not is_sharded:
                raise StateError("this loop keeps a whole replica on each worker; for FSDP2 or TP, give replica_size=")
            if nn.parameter.is_lazy(parameter):
                raise StateError("a lazy module has no shapes yet; call it once before job.steps()")
        leaves = StateWalk(self._state, Placer()).leaves
        if own := [leaf for leaf in leaves if leaf.scope.own]:
            raise StateError(
                f"{name_of(own[0].path)} belongs to one rank, and a loop's ranks come and go; track only what all share"
            )
        held = {address_of(local_of(leaf.tensor)) for leaf in leaves if leaf.tensor is not None}
        trained = (parameter for parameter in self.stepped if parameter.requires_grad and local_of(parameter).numel())
        if lacking := [p for p in trained if not held.issuperset(map(address_of, plain_tensors(local_of(p))))]:
            raise StateError(
                f"an optimizer has {len(lacking)} parameter(s) that are not tracked, the first of shape "
                f"{list(lacking[0].shape)}, so a newcomer would lack them; pass their module to job.track()"
            )

    def _stepped(self) -> Iterator[torch.Tensor]:
        return chain.from_iterable(group["params"] for optimizer in self.optimizers for group in optimizer.param_groups)

    def _members_now(self) -> list[Any]:
        return [*objects_in(self._state), *chain.from_iterable(self._views), *self._stepped()]


def digest_of(tracked: TrackedState) -> str:
    """A hash of the parameters and the optimizers' tensors. Buffers and counters may differ by rank without harm."""
    tensors: list[torch.Tensor] = [*tracked.parameters]
    for optimizer in tracked.optimizers:
        for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
            slots = sorted(optimizer.state.get(parameter, {}).items(), key=lambda item: str(item[0]))
            tensors += [slot for _, slot in slots if isinstance(slot, torch.Tensor)]
    return hash_of(_distinct(tensors))


def hash_of(tensors: Iterable[torch.Tensor]) -> str:
    """A hash of the tensors' elements, or of this worker's shards of them. A GPU's are summed up on the GPU."""
    digest = xxh3_128()
    on_device = []
    for tensor in chain.from_iterable(map(plain_tensors, map(local_of, tensors))):
        if tensor.is_cuda:
            on_device.append(tensor.detach().to_dense())
        else:
            digest.update(bytes_of(tensor))
    digest.update(np.array(checksums.digests(on_device), np.uint64).tobytes())
    return digest.hexdigest()


class DivergenceCheck:
    """Finds NaN and infinity in weights and optimizer state. Create it before training, to know what is intended."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._state = state
        self._intended = self._non_finite()

    def diverged(self) -> list[str]:
        """The names of the tensors that hold a NaN or infinity which they did not hold at first."""
        return [name for name, holds in self._non_finite().items() if holds & ~self._allowed(name)]

    def _allowed(self, name: str) -> ValueKinds:
        # A tensor that has been added since may be a mask or a running minimum, but NaN is never meant there.
        return self._intended.get(name, NOTHING if is_always_finite(name) else INFINITE)

    def _non_finite(self) -> dict[str, ValueKinds]:
        found = {}
        for leaf in StateWalk(self._state, Placer()).leaves:
            is_trained = getattr(leaf.live, "requires_grad", False)
            counts = leaf.in_module or is_trained or leaf.scope.parameter is not None
            if (tensor := leaf.tensor) is not None and counts and not leaf.packed:
                with torch.no_grad():
                    holds = scan(local_of(tensor)) if can_be_non_finite(tensor) else NOTHING
                # A buffer of zeros and -inf is a mask that the model has filled in, and no accident.
                is_mask = holds == ValueKinds.NEGATIVE_INF | ValueKinds.ZERO and leaf.in_module and not is_trained
                found[name_of(leaf.path)] = NOTHING if is_mask else holds & NON_FINITE
        return found


class BufferCopy:
    """One copy of the modules' buffers, in a flat tensor of bytes that can be sent."""

    def __init__(self, tracked: TrackedState) -> None:
        self._owners = tracked.buffers()
        self._live = self._current()
        self.specs = _specs_of(self._live)
        self._present = [buffer for buffer in self._live if buffer is not None]
        sizes = [buffer.nbytes + -buffer.nbytes % _ALIGNMENT for buffer in self._present]
        self.flat = torch.zeros(sum(sizes), dtype=torch.uint8, device=self._present[0].device if sizes else "cpu")
        self._views = [
            part[: like.nbytes].view(like.dtype).view(like.shape)
            for part, like in zip(self.flat.split(sizes), self._present, strict=True)
        ]

    def take(self) -> None:
        now = self._current()
        if (specs := _specs_of(now)) != self.specs:
            owner, name = next(at for at, old, new in zip(self._owners, self.specs, specs, strict=True) if old != new)
            raise StateError(
                f"the buffer {name} of a {type(owner).__name__} has changed its shape or dtype; give it its final "
                "ones before job.steps(), or if it is a cache, register it with persistent=False"
            )
        if self._views:
            with torch.no_grad():
                foreach_copy_(self._views, [buffer for buffer in now if buffer is not None])

    def put_back(self) -> None:
        # A module may have put another tensor in a buffer's place.
        for (owner, name), buffer in zip(self._owners, self._live, strict=True):
            modules.buffers_of(owner)[name] = buffer
        if self._views:
            # By way of `data`, since a graph that has yet to run backward may hold the buffer.
            foreach_copy_([buffer.data for buffer in self._present], self._views)

    def _current(self) -> list[torch.Tensor | None]:
        return [modules.buffers_of(owner)[name] for owner, name in self._owners]


def _specs_of(buffers: list[torch.Tensor | None]) -> list[object]:
    return [None if buffer is None else (buffer.shape, buffer.dtype) for buffer in buffers]


class StepUndoLog:
    """Copies the small state before a step, to roll it back: optimizers' settings, schedulers, counters and so on."""

    def __init__(self, state: dict[str, Any], tracked: TrackedState) -> None:
        self._tracked = tracked
        self._requires_grad = [parameter.requires_grad for parameter in tracked.parameters]
        self._training = [part.training for part in tracked.parts]
        self._undo: list[Callable[[], object]] = []
        self._watched: list[Any] = [*tracked.parameters, *tracked.sharded_buffers]
        self._keep(state)
        for part in tracked.with_extra_state:
            self._undo.append(partial(part.set_extra_state, self._copied(part.get_extra_state())))
        for optimizer in tracked.optimizers:
            self._undo.append(partial(_refill, optimizer.param_groups, [*optimizer.param_groups]))
            for group in optimizer.param_groups:
                self._undo.append(partial(_refill, group, dict(group)))
                self._keep(group.get("lr"))
        self._versions = self.versions()

    def restore(self) -> int:
        """Put the state back, and return how many tensors that were too large to copy have been written to."""
        written = sum(old != new for old, new in zip(self._versions, self.versions(), strict=True))
        with torch.no_grad():
            for undo in self._undo:
                undo()
        for parameter, requires_grad in zip(self._tracked.parameters, self._requires_grad, strict=True):
            parameter.requires_grad_(requires_grad)
        for part, training in zip(self._tracked.parts, self._training, strict=True):
            part.training = training
        return written

    def is_model_changed(self) -> bool:
        """Whether a large tensor has been written to, or a module has left training mode, as for an evaluation."""
        modes = zip(self._tracked.parts, self._training, strict=True)
        return self._versions != self.versions() or any(was and not part.training for part, was in modes)

    def versions(self) -> list[int]:
        """The version counters of the parameters and of the other tensors that were too large to copy."""
        try:
            return [version_of(tensor) for tensor in self._watched]
        except RuntimeError:  # a tensor that was made in inference mode has none
            return [0 if tensor.is_inference() else version_of(tensor) for tensor in self._watched]

    def _keep(self, value: Any) -> None:
        if type(value) in _SCALARS or isinstance(value, nn.Module | torch.optim.Optimizer):
            return
        if isinstance(value, torch.Tensor):
            if is_composite(value):
                self._keep(plain_tensors(value))
            elif not value.requires_grad and (copy := self._copied(value)) is not value:
                self._undo.append(partial(_overwrite, value, copy))
        elif isinstance(value, np.ndarray):
            if value.flags.writeable:
                self._undo.append(partial(np.copyto, value, self._copied(value)))
        elif isinstance(value, torch.amp.GradScaler):
            return  # it changes only after the commit, and asking it would wait for the device
        elif (stateful := as_stateful(value)) is not None:
            self._undo.append(partial(stateful.load_state_dict, self._copied(stateful.state_dict())))
        elif isinstance(value, RankIndependent):
            self._undo.append(partial(setattr, value, "value", value.value))
            self._keep(value.value)
        elif isinstance(value, Namespace | SimpleNamespace):
            self._keep(vars(value))
        elif has_fields(value) and not isinstance(value, tuple):
            self._undo.append(partial(set_fields, value, fields := fields_of(value)))
            self._keep(tuple(fields.values()))
        elif isinstance(value, dict | list | set | deque | bytearray | tuple):
            if not isinstance(value, tuple):
                self._undo.append(partial(_refill, value, value.copy()))
            items = value.values() if isinstance(value, dict) else value
            if not _SCALARS.issuperset(map(type, items)):
                for item in items:
                    self._keep(item)

    def _copied(self, value: Any) -> Any:
        if type(value) in _SCALARS:
            return value
        if isinstance(value, torch.Tensor):
            if value.numel() <= MAX_COPIED_ELEMENTS and not is_composite(value):
                return value.detach().clone()
            self._watched.append(value)
            return value
        if type(value) in (list, tuple):
            return type(value)(map(self._copied, value))
        if has_fields(value):
            return instance_of(type(value), self._copied(fields_of(value)))
        if isinstance(value, dict):
            other = value.copy()
            for key, item in value.items():
                other[key] = self._copied(item)
            modules.set_versions(other, modules.versions_of(value))
            return other
        return value.copy() if isinstance(value, set | deque | bytearray | np.ndarray) else value


def without_repeats(target: torch.Tensor, source: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Narrow both tensors along the target's expanded dimensions, since `copy_` refuses an expanded target."""
    if target.layout is torch.strided:
        for axis, (size, stride) in enumerate(zip(target.shape, target.stride(), strict=True)):
            if size > 1 and not stride:
                target, source = target.narrow(axis, 0, 1), source.narrow(axis, 0, 1)
    return target, source


def _overwrite(tensor: torch.Tensor, saved: torch.Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        torch.Tensor.copy_(*without_repeats(tensor, saved))


def _refill(container: Any, saved: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, item in saved.items():
            container[key] = item
    elif isinstance(container, set):
        container.update(saved)
    else:
        container.extend(saved)


def _distinct(values: Iterable[Any]) -> list[Any]:
    return list({id(value): value for value in values}.values())


def _optimizers_in(objects: list[Any]) -> Iterator[Optimizer]:
    """The optimizers, including those inside a tracked wrapper. A scheduler refers to one, but does not save it."""
    for value in objects:
        if isinstance(value, Optimizer):
            yield value
        if not isinstance(value, nn.Module) and not hasattr(value, "last_epoch"):
            yield from (held for held in getattr(value, "__dict__", {}).values() if isinstance(held, Optimizer))


def objects_in(value: Any) -> Iterator[Any]:
    """Everything in `value` that has a state of its own or is trained."""
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        if not _SCALARS.issuperset(map(type, items)):
            for item in items:
                yield from objects_in(item)
    elif isinstance(value, RankIndependent):
        yield from objects_in(value.value)
    elif isinstance(value, torch.Tensor):
        if isinstance(value, nn.Parameter) or (value.requires_grad and value.is_leaf):
            yield value
    elif as_stateful(value) is not None:
        yield value
    elif has_fields(value):
        yield from objects_in(fields_of(value))
