"""Trying a state out after the first optimizer step, so that what cannot be saved is refused before work is at stake.

It cannot be sooner, since an optimizer has no slots until it has stepped, and a lazy module no shapes.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import distributed, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from waypost.checkpoint.state import flat, statefuls
from waypost.checkpoint.state.containers import items_of, members_of
from waypost.checkpoint.state.generators import generators_kept
from waypost.checkpoint.state.inventory import TensorInventory
from waypost.checkpoint.state.placement import DTYPE_NAMES, Placer
from waypost.checkpoint.state.walk import Scope, StateWalk
from waypost.checkpoint.torch_compat import deepspeed, fsdp1
from waypost.checkpoint.torch_compat.collectives import CollectivesRefused
from waypost.checkpoint.torch_compat.optimizers import is_in_backward
from waypost.errors import StateError, WaypostError
from waypost.universal_format.layout import Sharing
from waypost.universal_format.manifest import Path, name_of


class _MidStepWalk(StateWalk):
    """A walk in the middle of the program's step, when an object's `state_dict` need not work."""

    def _state_of(self, stateful: Any, path: Path) -> Any:
        # Asking a StatefulDataLoader may start its workers, and `get_state_dict` steps an optimizer that has no slots.
        held = () if isinstance(stateful, LRScheduler) else getattr(stateful, "__dict__", {}).values()
        if statefuls.is_stateful_loader(stateful) or any(map(_is_fresh, held)):
            return None
        try:
            return super()._state_of(stateful, path)
        except StateError:
            return None

    def _visit(self, value: Any, path: Path, scope: Scope) -> None:
        try:
            super()._visit(value, path, scope)
        except Exception as error:
            # The `state_dict` of a module or an optimizer is called without `_state_of`.
            if isinstance(error, WaypostError) or not isinstance(value, nn.Module | Optimizer):
                raise


def _alone(optimizer: Optimizer) -> AbstractContextManager[Any]:
    """Other ranks may step later or never, so a `state_dict` that needs them must fail, and is passed over."""
    if not distributed.is_initialized() or distributed.get_world_size() == 1:
        return nullcontext()
    # Under these all ranks step together, and a gather that fails would leave the model broken.
    is_flat = any(hasattr(it, fsdp1.FLATTENED) for group in optimizer.param_groups for it in group["params"])
    return nullcontext() if is_flat or deepspeed.engines() else CollectivesRefused()  # type: ignore[no-untyped-call]


def _is_fresh(value: Any) -> bool:
    """Whether this is an optimizer without slots, or a short list or dict with one. A long one holds data."""
    items = items_of(value).values() if isinstance(value, list | tuple | dict) and len(value) <= 64 else (value,)
    return any(isinstance(item, Optimizer) and not getattr(item, "state", True) for item in items)


class Rehearsal:
    """Its methods raise the StateError that a save would. They copy no tensor, and wait for no other rank."""

    def __init__(self, compare_ranks: Callable[[Mapping[str, str]], None]) -> None:
        self._compare_ranks = compare_ranks
        # The names of the state's optimizers, by the id of their first parameter, which a wrapper shares.
        self._names: dict[int, str] | None = None

    def after_first_step(self, state: Mapping[Any, Any], optimizer: Optimizer) -> None:
        """Call it once for each optimizer that steps. The first call that trains the state checks all of it."""
        if self._names is None:
            inventory = TensorInventory(state)
            # A teacher or a reference model is only restored, while another model trains.
            if not (inventory.optimizers or inventory.is_trained_by(optimizer)):
                return
            found = ((path, member) for path, member in members_of(state) if flat.is_optimizer(member))
            self._names = {_key_of(member): name_of(path) for path, member in found}
            # A module's `state_dict` has FSDP free the weights that the rest of a backward pass needs.
            if not is_in_backward():
                with generators_kept(), _alone(optimizer):
                    walk = _MidStepWalk(state, Placer())
                walk.check_complete()
                _check_names(walk)
                self._compare_ranks(_shapes_of(walk))
                return
        if (name := self._names.get(_key_of(optimizer))) is not None:
            with _alone(optimizer):
                _MidStepWalk({name: optimizer}, Placer())


def _key_of(optimizer: Optimizer) -> int:
    return id(next((parameter for group in optimizer.param_groups for parameter in group["params"]), optimizer))


def _shapes_of(walk: StateWalk) -> dict[str, str]:
    """The dtype and whole shape of each tensor that all its holders must agree on. Slots follow their parameters."""
    return {
        name_of(leaf.path): f"{DTYPE_NAMES.get(leaf.tensor.dtype)} {list((leaf.placement or leaf.tensor).shape)}"
        for leaf in walk.leaves
        if leaf.tensor is not None and leaf.sharing is Sharing.EQUAL and leaf.scope.parameter is None
    }


def _check_names(walk: StateWalk) -> None:
    paths: dict[str, Path] = {}
    for leaf in walk.leaves:
        if (other := paths.setdefault(name := name_of(leaf.path), leaf.path)) != leaf.path:
            raise StateError(f"{list(other)} and {list(leaf.path)} would both be named {name}; rename one")
