"""The real parameters behind the copies that FSDP2 leaves in `named_parameters()` after a forward pass.

A module's `state_dict()` puts the real ones back by itself. This is for parameters that a state lists in another way.
"""

from functools import cached_property
from typing import Any

import torch

from waypost.checkpoint.torch_compat.fsdp import Unsharded, unsharded_parameters
from waypost.checkpoint.torch_compat.tensors import PLAIN_TYPES, local_of, storage_id


class ShardedOriginals:
    """Maps FSDP2's unsharded copies to their parameters. Make a new one for each pass over a state."""

    def of(self, tensor: torch.Tensor, *, reshard: bool = False) -> torch.Tensor:
        """The parameter behind `tensor`, or itself. `reshard` drops the copies, so that a forward pass sees writes."""
        if not self._copies or (found := self._copies.get(_view_of(tensor))) is None:
            return tensor
        if reshard:
            found.reshard()
        return found.original

    @cached_property
    def _copies(self) -> dict[object, Unsharded]:
        return {view: found for found in unsharded_parameters() if (view := _view_of(found.copy)) is not None}


def _view_of(tensor: Any) -> object:
    """Identifies a tensor by its storage, which a detached copy shares even while FSDP has freed the memory."""
    local = local_of(tensor)
    if type(local) not in PLAIN_TYPES or local.layout is not torch.strided or local.is_nested:
        return None
    return storage_id(local), local.storage_offset(), local.shape, local.stride(), local.dtype
