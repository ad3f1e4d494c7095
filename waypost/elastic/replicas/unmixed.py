"""The norm of a rank's gradients before FSDP averages them, which shows the rank that a bad value came from."""

import torch

from waypost.checkpoint.torch_compat.tensors import local_of
from waypost.elastic.replicas.sharding import Sharding
from waypost.elastic.worker.norms import norm_of, total_norm


class UnmixedNorm:
    def __init__(self, sharding: Sharding) -> None:
        self._sharding = sharding
        self._hooked: dict[int, torch.Tensor] = {}
        self._norms: list[torch.Tensor] | None = None

    def begin(self) -> None:
        """Call it before a step's microbatches. FSDP makes the copies that get the gradients at their first use."""
        for copy in self._sharding.gathered_copies():
            if copy.requires_grad and id(copy) not in self._hooked:
                self._hooked[id(copy)] = copy
                copy.register_hook(self._note)
        self._norms = [] if self._hooked else None

    def end(self) -> float | None:
        """The norm over the microbatches since `begin`, or None if it could not be taken."""
        norms, self._norms = self._norms, None
        return None if norms is None else total_norm(norms)

    def _note(self, gradient: torch.Tensor | None) -> None:
        if self._norms is not None and gradient is not None:
            self._norms.append(norm_of(local_of(gradient)))
