"""FSDP2's records of its parameters."""

import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from waypost.checkpoint.torch_compat.features import require

_PURPOSE = "to find the sharded parameters of FSDP2"


class Unsharded(NamedTuple):
    """A gathered copy of a parameter. `reshard` drops it, with the other copies of its group."""

    copy: Tensor
    original: Tensor
    reshard: Callable[[], None]


def unsharded_parameters() -> Iterator[Unsharded]:
    """Yield every parameter in the process that FSDP2 has all-gathered at least once."""
    # A program that has not imported FSDP has no sharded module, and is spared the slow import.
    if "torch.distributed.fsdp" not in sys.modules:
        return
    from torch.distributed import _composable_state
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

    references = require(_composable_state, "_module_state_mapping", _PURPOSE).values()
    for state in {reference() for reference in references}:
        for group in _groups_of(state) if isinstance(state, FSDPState) else ():
            for parameter in group.fsdp_params:
                # The first gather makes this attribute.
                if (copy := getattr(parameter, "_unsharded_param", None)) is not None:
                    yield Unsharded(copy, parameter.sharded_param, require(group, "_to_sharded", _PURPOSE))


def _groups_of(state: Any) -> list[Any]:
    """The parameter groups of an FSDPState. Earlier releases have at most one."""
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    group = require(state, "_fsdp_param_group", _PURPOSE)
    return [] if group is None else [group]
