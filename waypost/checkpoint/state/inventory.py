"""A state's tensors as far as they can be found without calling any `state_dict`, which may be collective or costly."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from xxhash import xxh3_64_intdigest

from waypost.checkpoint.state import flat
from waypost.checkpoint.state.containers import members_of
from waypost.checkpoint.state.placement import is_shard
from waypost.checkpoint.torch_compat import deepspeed, quantised
from waypost.checkpoint.torch_compat.tensors import is_dtensor


class TensorInventory:
    """Estimates, before the first save, which tensors a state has and how much staging memory it will need."""

    def __init__(self, state: Mapping[Any, Any]) -> None:
        self.tensors: list[torch.Tensor] = []
        self.optimizers: list[Optimizer] = []
        # The ids of the tensors that data parallelism replicates, unless they are shards.
        self._trained: set[int] = set()
        self._seen: set[int] = set()
        self._parameter_names: list[str] = []
        self._wrappers: list[object] = []
        # The size of the state of the optimizers that step flat buffers, by the id of the optimizer.
        self._flat_bytes: dict[int, int] = {}
        self._add(state)
        direct = len(self.tensors)
        while self._wrappers:
            self._add_all(getattr(self._wrappers.pop(), "__dict__", {}).values())
        # A wrapper may save just a model's adapter, and counting the frozen base would reserve far too much.
        unfrozen = [one for one in self.tensors[direct:] if one.requires_grad or not isinstance(one, nn.Parameter)]
        self.expected = self.tensors[:direct] + unfrozen

    @property
    def model_digest(self) -> int:
        """A hash of the parameters' names: equal on data-parallel ranks, and as a rule not on pipeline stages."""
        return xxh3_64_intdigest(ascii(self._parameter_names).encode())

    def is_trained_by(self, optimizer: Optimizer) -> bool:
        return any(id(parameter) in self._seen for group in optimizer.param_groups for parameter in group["params"])

    def staged_bytes(self, replicas: int) -> int:
        """About how much each of `replicas` data-parallel ranks will stage, once the optimizers have taken a step."""

        def share(tensor: torch.Tensor) -> float:
            is_replica = id(tensor) in self._trained and not (is_dtensor(tensor) or is_shard(tensor))
            parts = quantised.plain_tensors(getattr(tensor, deepspeed.PARTITION, tensor))
            return sum(part.numel() * part.itemsize for part in parts) / (replicas if is_replica else 1)

        fresh = (it for it in self.optimizers if not it.state and id(it) not in self._flat_bytes)
        groups = ((group, quantised.low_bit_optimizer(it)) for it in fresh for group in it.param_groups)
        to_come = (
            share(parameter)
            * (2 if "betas" in group else bool(group.get("momentum")))
            / (1 if low_bit is None else parameter.itemsize)
            for group, low_bit in groups
            for parameter in group["params"]
            if parameter.requires_grad and not nn.parameter.is_lazy(parameter)
        )
        return int(sum(map(share, self.expected)) + sum(to_come)) + sum(self._flat_bytes.values())

    def _add(self, value: Any) -> None:
        for _, member in members_of(value, seen=self._seen):
            if isinstance(member, torch.Tensor):
                if not (nn.parameter.is_lazy(member) or member.is_meta) and member.layout is torch.strided:
                    self.tensors.append(member)
            elif isinstance(member, nn.Module):
                if deepspeed.is_engine(member):
                    deepspeed.check_engine(member)
                quantised.stop_repacking(member)
                self._add_all(member.buffers())
                parameters = dict(member.named_parameters())
                self._parameter_names += parameters
                self._trained.update(self._add_all(parameters.values()))
            elif flat.is_optimizer(member) and (found := flat.flat_optimizer(member)):
                self.optimizers.append(found.inner)
                self._flat_bytes[id(found.inner)] = flat.expected_bytes(found)
            elif isinstance(member, Optimizer) and hasattr(member, "state"):
                self.optimizers.append(member)
                self._trained.update(self._add_all(slot for _, slot in members_of([*member.state.values()])))
            elif hasattr(type(member), "state_dict") and not isinstance(member, Iterable):
                # An EMA or a wrapper keeps in its attributes what it saves. A loader keeps its whole dataset there.
                self._wrappers.append(member)

    def _add_all(self, values: Iterable[Any]) -> list[int]:
        """Add `values`, and return their ids."""
        listed = list(values)
        for value in listed:
            self._add(value)
        return list(map(id, listed))
