"""Objects with `state_dict` and `load_state_dict`, and what the well-known ones need besides."""

from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from waypost.checkpoint.containers import ABSENT
from waypost.checkpoint.walk import is_stateful_loader
from waypost.errors import MismatchError, some_of


def template_of(stateful: Any) -> Any:
    # Asking a StatefulDataLoader for its state would start its workers.
    return ABSENT if is_stateful_loader(stateful) else stateful.state_dict()


def check_stateful(stateful: Any, template: Any, saved: Any) -> None:
    """Raise MismatchError if a state of plain values is known not to fit, while nothing has been changed."""
    if callable(check := getattr(stateful, "check_state_dict", None)):
        check(saved)
    elif isinstance(template, dict) and not isinstance(saved, dict):
        raise MismatchError(f"the checkpoint has a {type(saved).__name__} where a state dict should be")
    elif isinstance(stateful, torch.amp.GradScaler) and bool(template) != bool(saved):
        raise MismatchError(f"the gradient scaler was {'enabled' if saved else 'disabled'} and now is not")
    elif isinstance(stateful, LRScheduler):
        # A scheduler's load_state_dict takes any dict at all. Keys on one side only are another release of torch.
        here, there = ({key for key in state if not str(key).startswith("_")} for state in (template, saved))
        if here - there and there - here:
            raise MismatchError(f"it is another kind of scheduler, with {some_of(sorted(there - here, key=str))}")
        groups = [len(state.get("base_lrs", ())) for state in (saved, template)]
        if groups[0] != groups[1]:
            raise MismatchError(f"it scheduled {groups[0]} parameter group(s) and now has {groups[1]}")


def load_stateful(stateful: Any, state: Any, name: str) -> None:
    try:
        stateful.load_state_dict(state)
        if is_stateful_loader(stateful):
            # It loads only when it next makes an iterator, which draws from torch's generator. Have that happen now,
            # before the generator is restored; the next iter() takes this iterator over.
            stateful.state_dict()
    except Exception as error:
        raise MismatchError(f"{name}.load_state_dict failed: {type(error).__name__}: {error}") from error
