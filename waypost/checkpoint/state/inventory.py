"""A state's tensors as far as they can be found without calling any `state_dict`, which may be collective or costly."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from waypost.checkpoint.markers import SHARD_ATTRIBUTE, PerRank, RankIndependent
from waypost.checkpoint.torch_compat.tensors import is_dtensor, local_of

_MAX_DEPTH = 6
# A longer list is data, such as a history of losses.
_MAX_ITEMS = 50_000


class Inventory:
    def __init__(self, state: Mapping[Any, Any]) -> None:
        self.tensors: list[torch.Tensor] = []
        self.optimizers: list[Optimizer] = []
        # The ids of those that data parallelism replicates, unless they are shards.
        self._trained: set[int] = set()
        self._seen: set[int] = set()
        self._visit(state, 0)

    def staged_bytes(self, replicas: int) -> int:
        """About what one of that many data-parallel ranks will stage, once its optimizers have taken a step."""

        def share(tensor: torch.Tensor) -> float:
            is_replica = id(tensor) in self._trained and not (is_dtensor(tensor) or hasattr(tensor, SHARD_ATTRIBUTE))
            return local_of(tensor).numel() * tensor.itemsize / (replicas if is_replica else 1)

        groups = (group for optimizer in self.optimizers if not optimizer.state for group in optimizer.param_groups)
        to_come = (
            share(parameter) * (2 if "betas" in group else bool(group.get("momentum")))
            for group in groups
            for parameter in group["params"]
            if parameter.requires_grad
        )
        return int(sum(map(share, self.tensors)) + sum(to_come))

    def _visit(self, value: Any, depth: int) -> None:
        if depth > _MAX_DEPTH or id(value) in self._seen:
            return
        self._seen.add(id(value))
        children: Iterable[Any] = ()
        if isinstance(value, torch.Tensor):
            if not (nn.parameter.is_lazy(value) or value.is_meta) and value.layout is torch.strided:
                self.tensors.append(value)
        elif isinstance(value, nn.Module):
            children = [*value.parameters(), *value.buffers()]
            self._trained.update(map(id, value.parameters()))
        elif isinstance(value, Optimizer):
            self.optimizers.append(value)
            children = [slot for slots in value.state.values() if isinstance(slots, dict) for slot in slots.values()]
            self._trained.update(map(id, children))
        elif isinstance(value, PerRank | RankIndependent):
            children = [value.value]
        elif isinstance(value, Mapping | list | tuple) and len(value) <= _MAX_ITEMS:
            children = value.values() if isinstance(value, Mapping) else value
        elif hasattr(type(value), "state_dict") and not isinstance(value, Iterable):
            # An EMA or a wrapper keeps in its attributes what it saves. A loader keeps its whole dataset there.
            children = getattr(value, "__dict__", {}).values()
        for child in list(children):
            self._visit(child, depth + 1)
