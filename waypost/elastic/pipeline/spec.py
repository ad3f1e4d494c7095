"""The checked arguments of `job.pipeline`, and building layers from their factories."""

from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch import nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary
from xxhash import xxh3_128_hexdigest

from waypost.checkpoint.options import count
from waypost.checkpoint.state.statefuls import live_state, plain_names
from waypost.elastic.protocol.plans import LayerInfo, ModelDescription
from waypost.elastic.worker.batches import BUILDING, seed_generators
from waypost.elastic.worker.tracked import TrackedState
from waypost.errors import StateError, UsageError, did_you_mean
from waypost.recovery import kind_of

Naming = Callable[[int, str], str]


class ParameterRef(NamedTuple):
    """Names a parameter in the same way on every worker."""

    layer: int
    name: str


class PipelineSpec:
    """Describes the whole model. Creating it builds every layer once, and holds only one at a time."""

    def __init__(
        self,
        factories: Iterable[Callable[[], nn.Module]],
        make_optimizer: Callable[[list[nn.Parameter]], Optimizer],
        *,
        stages: int | None,
        memory: int | None,
        tied: Iterable[Sequence[str]],
        names: Naming | None,
        seed: int,
    ) -> None:
        self._factories, self.make_optimizer, self._seed = _checked_factories(factories), make_optimizer, seed
        self.count = len(self._factories)
        if isinstance(make_optimizer, Optimizer) or not callable(make_optimizer):
            raise UsageError("optimizer= takes a function from parameters to an optimizer, such as a partial of AdamW")
        if names is not None and not callable(names):
            raise UsageError(f"names= takes a function from a layer's number and a name in it to a name, not {names!r}")
        if stages is not None and count("stages", stages) > self.count:
            raise UsageError(f"{self.count} layers cannot make {stages} stages")
        self.name_of: Naming = names or "{}.{}".format
        # By full name, the layer of every tensor; and a copy of every parameter on the meta device.
        self.names: dict[str, int] = {}
        self.meta_params: dict[ParameterRef, nn.Parameter] = {}
        self._by_name: dict[str, ParameterRef] = {}
        self._first_refs = WeakIdKeyDictionary()
        self._shared_pairs: list[list[ParameterRef]] = []
        # The layers whose factories have been seen to keep their tensors, and to give the same ones again.
        self.kept: set[int] = set()
        self._first_buffers = WeakIdKeyDictionary()
        infos = [self._describe(layer) for layer in range(self.count)]
        # Layers whose factories share a parameter are copied, for each stage must have its own.
        self._sharing = {ref.layer for pair in self._shared_pairs for ref in pair}
        self.ties = self._ties_of([*self._shared_pairs, *map(self._refs_of, _checked_ties(tied))])
        tying = {ref.layer for tie in self.ties for ref in tie}
        infos = [replace(found, kind=None) if at in tying else found for at, found in enumerate(infos)]
        self.optimizer, self.groups = self._meta_optimizer()
        self.has_eager_state = bool(self.optimizer.state)
        self.optimizer.state.clear()
        for group in self.optimizer.param_groups:
            group["params"] = []
        forms = [(ref, p.shape, p.dtype, p.requires_grad) for ref, p in self.meta_params.items()]
        digest = repr((forms, self.names, self.ties, self.groups, type(self.optimizer).__name__)).encode()
        ties = [[ref.layer for ref in tie] for tie in self.ties]
        memory = None if memory is None else count("memory", memory)
        self.description = ModelDescription(infos, ties, stages, memory, xxh3_128_hexdigest(digest))

    def build(self, layer: int) -> nn.Module:
        module = self._call_factory(layer)
        module = deepcopy(module) if layer in self._sharing else module
        if any(t in self._first_refs or t in self._first_buffers for t in (*module.parameters(), *module.buffers())):
            self.kept.add(layer)
        found = {ParameterRef(layer, name): (p.shape, p.dtype) for name, p in module.named_parameters()}
        if found != {ref: (p.shape, p.dtype) for ref, p in self.meta_params.items() if ref.layer == layer}:
            raise StateError(f"the factory of layer {layer} has made another kind of module than it did at first")
        return module

    def _call_factory(self, layer: int) -> nn.Module:
        seed_generators(self._seed, BUILDING, layer)
        if not isinstance(module := self._factories[layer](), nn.Module):
            raise UsageError(f"the factory of layer {layer} must return a module, not a {type(module).__name__}")
        return module

    def _describe(self, layer: int) -> LayerInfo:
        module = self._call_factory(layer)
        TrackedState({f"layer {layer}": module}).check()
        state = live_state(module)
        for name in plain_names(module, state):
            if not isinstance(full := self.name_of(layer, name), str) or not full:
                raise UsageError(f"names= must give text, and gave {full!r} for {name} of layer {layer}")
            if full in self.names:
                raise UsageError(f"names= gives {full!r} twice: in layer {self.names[full]} and in layer {layer}")
            self.names[full] = layer
        parameters = dict(module.named_parameters())
        for plain, (name, parameter) in zip(plain_names(module, parameters), parameters.items(), strict=True):
            ref = self._by_name[self.name_of(layer, plain)] = ParameterRef(layer, name)
            self.meta_params[ref] = nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)
            if (first := self._first_refs.setdefault(parameter, ref)) != ref:
                self._shared_pairs.append([first, ref])
        self._first_buffers.update((buffer, None) for buffer in module.buffers())
        nbytes = sum(tensor.nbytes for tensor in (*parameters.values(), *module.buffers()))
        trained_bytes = sum(parameter.nbytes for parameter in parameters.values() if parameter.requires_grad)
        return LayerInfo(kind_of(module), nbytes, trained_bytes, is_stateless=not state)

    def _refs_of(self, names: Sequence[str]) -> list[ParameterRef]:
        for name in names:
            if name not in self._by_name:
                raise UsageError(f"tied= names {name!r}, which is no parameter{did_you_mean(name, self._by_name)}")
        return [self._by_name[name] for name in names]

    def _ties_of(self, groups: list[list[ParameterRef]]) -> list[list[ParameterRef]]:
        ties: list[set[ParameterRef]] = []
        for group in groups:
            joined = {*group}.union(*(tie for tie in ties if not tie.isdisjoint(group)))
            ties = [*(tie for tie in ties if tie.isdisjoint(group)), joined]
        for tie in ties:
            shown = " and ".join(self.name_of(*ref) for ref in sorted(tie))
            if len({ref.layer for ref in tie}) < len(tie):
                raise UsageError(f"{shown} cannot be tied, as two are in one layer; tie those in its factory")
            if len({(p.shape, p.dtype, p.requires_grad) for p in map(self.meta_params.__getitem__, tie)}) > 1:
                raise UsageError(f"{shown} cannot be tied, as they differ in shape, dtype or requires_grad")
        return sorted(sorted(tie) for tie in ties if len(tie) > 1)

    def _meta_optimizer(self) -> tuple[Optimizer, dict[ParameterRef, int]]:
        """An optimizer of the whole model's meta parameters, so that every stage has the same groups at any layout."""
        if not any(parameter.requires_grad for parameter in self.meta_params.values()):
            raise UsageError("the layers have no parameter to train")
        if not isinstance(optimizer := self.make_optimizer([*self.meta_params.values()]), Optimizer):
            raise UsageError(f"optimizer= must return one torch optimizer, not a {type(optimizer).__name__}")
        refs = {id(parameter): ref for ref, parameter in self.meta_params.items()}
        members = [(id(p), at) for at, group in enumerate(optimizer.param_groups) for p in group["params"]]
        if any(key not in refs for key, _ in members):
            raise UsageError("optimizer= must make an optimizer of the very parameters that it is given")
        return optimizer, {refs[key]: at for key, at in members}


def _checked_factories(factories: Any) -> list[Callable[[], nn.Module]]:
    if isinstance(factories, nn.Module | str | dict) or not isinstance(factories, Iterable):
        raise UsageError(
            f"the layers are a list of functions that each make a module, not a {type(factories).__name__}"
        )
    if not (found := list(factories)):
        raise UsageError("a pipeline needs at least one layer")
    for layer, factory in enumerate(found):
        if isinstance(factory, nn.Module) or not callable(factory):
            raise UsageError(f"layer {layer} must be a function that makes a module, not a {type(factory).__name__}")
    return found


def _checked_ties(tied: Any) -> list[Sequence[str]]:
    def is_tie(names: Any) -> bool:
        return isinstance(names, list | tuple) and len(names) > 1 and all(isinstance(name, str) for name in names)

    if not isinstance(tied, list | tuple) or not all(map(is_tie, tied)):
        raise UsageError(f"tied= takes groups of parameters' names, as in [('0.weight', '9.weight')], not {tied!r}")
    return list(tied)
