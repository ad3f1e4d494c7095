"""Some of a pipeline's layers, under the names that they have in the whole model."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from waypost.checkpoint.state.modules import live_state, plain_names
from waypost.elastic.pipeline.spec import Naming


class Stack(nn.Module):
    def __init__(self, layers: Mapping[int, nn.Module], name_of: Naming) -> None:
        super().__init__()
        self._stacked = nn.ModuleDict({str(layer): module for layer, module in layers.items()})
        self._name_of = name_of

    def state_dict(self, *_: Any, **__: Any) -> Any:
        """The live tensors."""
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
