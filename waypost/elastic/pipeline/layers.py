"""The layers that a worker has, with their optimizer state, and which version each is."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from waypost.checkpoint.state.statefuls import live_state, plain_names
from waypost.elastic.pipeline.spec import Naming, ParameterRef, PipelineSpec
from waypost.elastic.protocol.plans import Version
from waypost.elastic.worker.tracked import DivergenceCheck, TrackedState, digest_of
from waypost.errors import MismatchError, some_of
from waypost.recovery import Boost
from waypost.universal_format.manifest import Manifest

MODEL, OPTIMIZER = "model", "optimizer"
# Fills a state in place, from another worker's copy or from a checkpoint.
Fill = Callable[[dict[str, Any]], None]


class LocalLayers:
    """The optimizer has only the layers that are `held`. Others are kept until a step is committed without them.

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

    def overwrite(self, layers: Sequence[int], state: dict[str, Any], fill: Fill) -> None:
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
        if layer in self.spec.kept:  # or it would stay on the GPU
            module.cpu()

    def diverged(self) -> list[str]:
        """The names of this stage's tensors that hold a NaN or infinity which their factories did not put there."""
        return [name for layer in self.own if layer in self.modules for name in self._divergence[layer].diverged()]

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
