"""Checking and loading objects that have `load_state_dict`, with the special cases of torch's own."""

from collections.abc import Collection
from contextlib import nullcontext
from inspect import signature
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from waypost.checkpoint.state.containers import ABSENT
from waypost.checkpoint.state.generators import generators_kept
from waypost.checkpoint.state.optimizers import load_failure
from waypost.checkpoint.state.walk import is_stateful_loader, state_of
from waypost.checkpoint.torch_compat.loaders import around_next_iterator
from waypost.checkpoint.torch_compat.modules import has_foreign_loading
from waypost.checkpoint.torch_compat.optimizers import INNER_SCHEDULERS, shared_rates_kept
from waypost.errors import MismatchError, some_of
from waypost.redaction import safe_cause
from waypost.universal_format.manifest import Path


def template_of(stateful: Any, path: Path) -> Any:
    """The object's current `state_dict()`, which shows a restore where its tensors belong."""
    # Asking a StatefulDataLoader for its state would start its workers.
    return ABSENT if is_stateful_loader(stateful) else state_of(stateful, path)


def check_stateful(stateful: Any, template: Any, saved: Any, *, complete: bool) -> list[str]:
    """Raise MismatchError if a state is known not to fit, while nothing has been changed.

    Unless it is `complete`, `saved` has None for each tensor. Returns the saved keys that will have no effect.
    """
    if callable(check := getattr(stateful, "check_state_dict", None)):
        if complete:
            check(saved)
    elif isinstance(template, dict) and not isinstance(saved, dict):
        raise MismatchError(f"the checkpoint has a {type(saved).__name__} where a state dict should be")
    elif isinstance(stateful, torch.amp.GradScaler) and bool(template) != bool(saved):
        raise MismatchError(f"the gradient scaler was {'enabled' if saved else 'disabled'} and now is not")
    elif isinstance(stateful, LRScheduler) and isinstance(template, dict):
        return _check_scheduler(template, saved, type(stateful).__module__.startswith("torch."))
    return []


def _check_scheduler(template: dict[Any, Any], saved: dict[Any, Any], is_torchs: bool) -> list[str]:
    # A scheduler's load_state_dict takes any dict at all. Keys on one side only may be another release of torch.
    live_keys, saved_keys = ({str(key) for key in state if not str(key).startswith("_")} for state in (template, saved))
    if is_torchs and live_keys - saved_keys and saved_keys - live_keys:
        raise MismatchError(f"it is another kind of scheduler, with {some_of(sorted(saved_keys - live_keys))}")
    for key, what in ((INNER_SCHEDULERS, "inner scheduler(s)"), ("base_lrs", "parameter group(s)")):
        before, now = (len(state.get(key) or ()) for state in (saved, template))
        if before != now:
            raise MismatchError(f"it had {before} {what} and now has {now}")
    unknown = sorted(saved_keys - live_keys) if is_torchs else []
    for pair in zip(template.get(INNER_SCHEDULERS) or (), saved.get(INNER_SCHEDULERS) or (), strict=True):
        if all(isinstance(state, dict) for state in pair):
            unknown += _check_scheduler(pair[0], pair[1], False)
            if pair[0].keys() - pair[1].keys() and (other := pair[1].keys() - pair[0].keys()) and is_torchs:
                raise MismatchError(f"it holds another kind of scheduler, with {some_of(sorted(other, key=str))}")
    return unknown


def resizes_on_load(module: nn.Module, key: str) -> bool:
    """Whether the owner of a buffer may give it the saved shape itself, as quantisation's observers do."""
    try:
        owner = module.get_submodule(key.rpartition(".")[0])
    except AttributeError:
        return False
    # torch.nn's own layers override their loading only to read old checkpoints.
    return has_foreign_loading(owner)


def load_module(module: nn.Module, state: dict[str, Any], needed: Collection[str], name: str) -> None:
    # A rollout worker may have made its model in inference mode, and outside it torch refuses to copy into that.
    for_inference = any(tensor.is_inference() for tensor in chain(module.parameters(), module.buffers()))
    try:
        with torch.inference_mode() if for_inference else nullcontext():
            outcome = module.load_state_dict(state, **({"strict": False} if _takes_strict(module) else {}))
    except Exception as error:
        raise load_failure(name, error) from safe_cause(error)
    if ignored := [key for key in getattr(outcome, "unexpected_keys", ()) if key in needed]:
        raise MismatchError(f"{name}.load_state_dict ignored {some_of(ignored)}")


def _takes_strict(module: nn.Module) -> bool:
    parameters = signature(module.load_state_dict).parameters
    return "strict" in parameters or any(found.kind is found.VAR_KEYWORD for found in parameters.values())


def load_stateful(stateful: Any, state: Any, name: str) -> None:
    try:
        with shared_rates_kept(stateful) if isinstance(stateful, LRScheduler) else nullcontext():
            stateful.load_state_dict(state)
        if is_stateful_loader(stateful):
            # The loader's next iter() repeats a random draw that the saved run had already made, so undo that draw.
            # The iterator cannot be made now, since the program may have yet to call its sampler's `set_epoch`.
            around_next_iterator(stateful, generators_kept)
    except Exception as error:
        raise load_failure(name, error) from safe_cause(error)
