"""A pipeline's layers: building them from the arguments of `job.pipeline`, and keeping those that a worker has."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch import nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary
from xxhash import xxh3_128_hexdigest

from waypost.checkpoint.options import count
from waypost.checkpoint.state.scanning import NON_FINITE, ValueKinds, can_be_non_finite, is_always_finite, scan
from waypost.checkpoint.state.statefuls import live_state, plain_names
from waypost.elastic.protocol.plans import LayerInfo, ModelDescription, Version
from waypost.elastic.worker.step import BUILDING, seed_generators
from waypost.elastic.worker.tracked import DivergenceCheck, TrackedState, digest_of
from waypost.errors import MismatchError, StateError, UsageError, did_you_mean, some_of
from waypost.recovery import Boost, kind_of
from waypost.universal_format.manifest import Manifest

MODEL, OPTIMIZER = "model", "optimizer"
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
        tie_of = {ref: tie for tie in self.ties for ref in tie}
        # Each parameter that is trained, with all that are tied to it and itself.
        self.trained = {ref: tie_of.get(ref, [ref]) for ref, meta in self.meta_params.items() if meta.requires_grad}
        tying = {ref.layer for ref in tie_of}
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
        if not self.trained:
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
        kind = type(factories).__name__
        raise UsageError(f"the layers are a list of functions that each make a module, not a {kind}")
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


class LocalLayers:
    """The layers that this worker has, each with its optimizer state and its version.

    The optimizer has only those that are `held`. Others are kept until a step is committed without them.
    The number `shared` stands for what every worker has: the tracked state and the optimizer's settings.
    """

    def __init__(self, spec: PipelineSpec, tracked: dict[str, Any], device: torch.device) -> None:
        self.spec, self.optimizer, self.device, self._tracked = spec, spec.optimizer, device, tracked
        self.shared = spec.count
        self.modules: dict[int, nn.Module] = {}
        self.parameters: dict[ParameterRef, nn.Parameter] = {}
        self.versions: dict[int, Version] = {}
        # `own` has this stage's layers. `held` adds the embedding or the head, if this worker keeps a shadow of one.
        self.own: Sequence[int] = ()
        self.held: Sequence[int] = ()
        # The optimizer state of the parameters that are not in the optimizer at the moment.
        self._inactive_state: dict[torch.Tensor, dict[str, Any]] = {}
        self._divergence: dict[int, DivergenceCheck] = {}
        self._boost = Boost(self.optimizer)

    def module(self, layer: int) -> nn.Module:
        if layer not in self.modules:
            module = self.modules[layer] = self.spec.build(layer).to(self.device)
            self.parameters |= {ParameterRef(layer, name): parameter for name, parameter in module.named_parameters()}
            self._divergence[layer] = DivergenceCheck({MODEL: _NamedLayers({layer: module}, self.spec.name_of)})
        return self.modules[layer]

    def refs(self, layers: Iterable[int]) -> list[ParameterRef]:
        wanted = {*layers}
        return [ref for ref in self.spec.meta_params if ref.layer in wanted]

    def state_of(self, layer: int) -> dict[str, Any]:
        """One layer's module and optimizer state, in a form that is the same on every worker."""
        if layer == self.shared:
            return {**self._tracked, OPTIMIZER: self._optimizer_of([])}
        return {MODEL: self.module(layer), OPTIMIZER: self._optimizer_of(self.refs([layer]))}

    def tied_state(self, tie: int, layer: int) -> dict[str, Any]:
        ref = next(ref for ref in self.spec.ties[tie] if ref.layer == layer)
        return {"tied": self.parameters[ref], OPTIMIZER: self._optimizer_of([ref])}

    def named_state(self, layers: Sequence[int]) -> dict[str, Any]:
        """The state of these layers, under the names that a checkpoint of the plain model has."""
        model = _NamedLayers({layer: self.module(layer) for layer in layers if layer != self.shared}, self.spec.name_of)
        tracked = self._tracked if self.shared in layers else {}
        return {MODEL: model, OPTIMIZER: self._optimizer_of(self.refs(layers)), **tracked}

    def check_fits(self, url: str, manifest: Manifest) -> None:
        """Refuse a checkpoint of another model. No stage would notice that while loading, as none reads all of it."""
        paths, names = [entry.path for entry in manifest.entries], self.spec.names
        saved = {str(path[1]) for path in paths if path[0] == MODEL and len(path) > 1}
        strange = sorted({str(path[0]) for path in paths} - {MODEL, OPTIMIZER, *self._tracked})
        problems = {"it lacks": names.keys() - saved, "the pipeline lacks": [*sorted(saved - names.keys()), *strange]}
        if reasons := [f"{what} {some_of(sorted(them))}" for what, them in problems.items() if them]:
            raise MismatchError(f"{url} does not fit this pipeline: {'; '.join(reasons)}")

    def overwrite(self, layers: Sequence[int], state: dict[str, Any], fill: Callable[[dict[str, Any]], None]) -> None:
        """Fill `state`, which is that of `layers`. They have no version until the caller gives them one."""
        for layer in layers:
            self.versions.pop(layer, None)
        fill(state)
        filled: Optimizer = state[OPTIMIZER]
        for parameter in (parameter for group in filled.param_groups for parameter in group["params"]):
            self.optimizer.state.pop(parameter, None)
            self._inactive_state[parameter] = filled.state.get(parameter, {})
        if self.shared in layers:
            self._tracked.update({key: state[key] for key in self._tracked})
            for live, group in zip(self.optimizer.param_groups, filled.param_groups, strict=True):
                for key, value in group.items():
                    if isinstance(live.get(key), torch.Tensor) and isinstance(value, torch.Tensor):
                        live[key].copy_(value)
                    elif key != "params":
                        live[key] = value

    def reset_optimizer_state(self, layer: int) -> None:
        """Give the layer's parameters the optimizer state of a first step."""
        parameters = [self.parameters[ref] for ref in self.refs([layer]) if ref in self.spec.groups]
        fresh = self.spec.make_optimizer(parameters).state if parameters and self.spec.has_eager_state else {}
        for parameter in parameters:
            self.optimizer.state.pop(parameter, None)
            self._inactive_state[parameter] = fresh.get(parameter, {})

    def arrange(self, own: Sequence[int], held: Sequence[int], lineage: Sequence[Mapping[str, Any]]) -> None:
        """Build the `held` layers, and make the optimizer step exactly their parameters."""
        self.own, self.held = own, held
        for layer in held:
            self.module(layer)
        self._inactive_state |= self.optimizer.state
        self.optimizer.state.clear()
        for group, members in zip(self.optimizer.param_groups, self._groups_of(self.refs(held)), strict=True):
            group["params"] = members
            self.optimizer.state.update({p: slots for p in members if (slots := self._inactive_state.pop(p, None))})
        boosted = [event.get("layers") for event in lineage if event.get("lr_boost")]
        layers = [layer for layer in held if any(isinstance(found, list) and layer in found for found in boosted)]
        self._boost.clear()
        self._boost.add(self.parameters[ref] for ref in self.refs(layers))

    def advance(self, version: Version) -> None:
        """After a step has been applied, give the held layers their new version and drop the others."""
        self.versions = dict.fromkeys([*self.held, self.shared], version)
        for layer in self.modules.keys() - {*self.held}:
            self.drop(layer)

    def drop(self, layer: int) -> None:
        self.versions.pop(layer, None)
        if (module := self.modules.pop(layer, None)) is None:
            return
        del self._divergence[layer]
        for parameter in map(self.parameters.pop, self.refs([layer])):
            parameter.grad = None
            self._inactive_state.pop(parameter, None)
            self.optimizer.state.pop(parameter, None)
        if layer in self.spec.kept:  # its factory still holds it, so it would stay on the GPU
            module.cpu()

    def diverged(self, layer: int) -> list[str]:
        """The layer's tensors and optimizer state that hold a NaN or infinity which its factory did not put there."""
        if layer not in self.modules:
            return []
        names = self._divergence[layer].diverged()
        for ref in self.refs([layer]):
            for key, slot in self._slots_of(self.parameters[ref]).items():
                is_dense = isinstance(slot, torch.Tensor) and slot.layout is torch.strided and can_be_non_finite(slot)
                if is_dense and scan(slot) & (NON_FINITE if is_always_finite(str(key)) else ValueKinds.NAN):
                    names.append(f"{OPTIMIZER}/{self.spec.name_of(*ref)}/{key}")
        return names

    def stepped_tensors(self) -> list[torch.Tensor]:
        """This stage's dense parameters and optimizer state, which by the rules change only after a commit."""
        parameters = [self.parameters[ref] for ref in self.refs(self.own)]
        found = [*parameters, *(slot for parameter in parameters for slot in self._slots_of(parameter).values())]
        return [value for value in found if isinstance(value, torch.Tensor) and value.layout is torch.strided]

    def digest(self, layer: int) -> str:
        return digest_of(TrackedState(self.state_of(layer)))

    def nbytes(self, layer: int) -> int:
        """The layer's size, with its gradients and its optimizer state."""
        info = self.spec.description.layers[layer]
        slots = (slot for ref in self.refs([layer]) for slot in self._slots_of(self.parameters[ref]).values())
        return info.nbytes + info.trained_bytes + sum(s.nbytes for s in slots if isinstance(s, torch.Tensor))

    def _slots_of(self, parameter: torch.Tensor) -> dict[str, Any]:
        return self.optimizer.state.get(parameter) or self._inactive_state.get(parameter, {})

    def _groups_of(self, refs: Sequence[ParameterRef]) -> list[list[nn.Parameter]]:
        groups: list[list[nn.Parameter]] = [[] for _ in self.optimizer.param_groups]
        for ref in refs:
            if (at := self.spec.groups.get(ref)) is not None:
                groups[at].append(self.parameters[ref])
        return groups

    def _optimizer_of(self, refs: Sequence[ParameterRef]) -> Optimizer:
        """The optimizer as if it had only these parameters. It has their live slots, and copies of the settings."""
        part, members = object.__new__(type(self.optimizer)), self._groups_of(refs)
        vars(part).update(vars(self.optimizer))
        part.param_groups = [
            {key: value.clone() if isinstance(value, torch.Tensor) else value for key, value in group.items()}
            | {"params": parameters}
            for group, parameters in zip(self.optimizer.param_groups, members, strict=True)
        ]
        part.state = defaultdict(dict, {p: slots for group in members for p in group if (slots := self._slots_of(p))})
        return part


class _NamedLayers(nn.Module):
    """Some of a pipeline's layers as one module, under the names that they have in the whole model."""

    def __init__(self, layers: Mapping[int, nn.Module], name_of: Naming) -> None:
        super().__init__()
        self._stacked = nn.ModuleDict({str(layer): module for layer, module in layers.items()})
        self._name_of = name_of

    def state_dict(self, *_: Any, **__: Any) -> Any:
        """The live tensors, not copies."""
        return {name: state[key] for _, state, names in self._parts() for key, name in names.items()}

    def load_state_dict(self, state_dict: Mapping[str, Any], *_: Any, **__: Any) -> Any:
        for module, state, names in self._parts():
            state.update({key: state_dict[name] for key, name in names.items()})
            module.load_state_dict(state)

    def _parts(self) -> Iterator[tuple[nn.Module, dict[str, Any], dict[str, str]]]:
        for layer, module in self._stacked.items():
            state = live_state(module)
            names = (self._name_of(int(layer), name) for name in plain_names(module, state))
            yield module, state, dict(zip(state, names, strict=True))
