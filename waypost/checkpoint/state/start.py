"""How the program sets its state up before it trains, and what has changed in that since the run began.

Each checkpoint records the state's initial keys and optimizer options. A restore can then tell a key that training has
deleted from one that was added to the program later, and can report options that the program has changed.
"""

from argparse import Namespace
from collections.abc import Collection, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

import torch

from waypost.checkpoint.markers import RankIndependent
from waypost.checkpoint.state.flat import is_optimizer
from waypost.universal_format.manifest import MAX_DEPTH, InitialSetup, Path, name_of

# A larger dict is data, such as a vocabulary, and not settings that a program gains one by one.
_MAX_KEYS_IN_DICT = 1024
_MAX_KEYS = 8192
_MAX_ROOTS = 16
# These choose how a step is computed and not what it is, and a restore leaves them as the program has them.
KERNEL_OPTIONS = ("foreach", "fused", "capturable", "differentiable")
_NOT_OPTIONS = frozenset({"params", "param_names", *KERNEL_OPTIONS})
# By root, what `first_seen` has returned.
_first_seen: dict[str, InitialSetup] = {}


def start_of(state: Mapping[Any, Any]) -> InitialSetup:
    return InitialSetup(tuple(name_of(path) for path, _ in _items_of(state)), options_of(state))


def first_seen(root: str, now: InitialSetup) -> InitialSetup:
    """The setup of a state that is saved to or loaded from `root` without a restore, perhaps in mid-training.

    It combines `now` with what earlier calls in this process saw, since training may have deleted keys since.
    """
    earlier = _first_seen.pop(root, now)
    tops = {f"{name}/" for name in now.keys}
    nested = (name for name in earlier.keys if "/" in name and f"{name.partition('/')[0]}/" in tops)
    start = _first_seen[root] = InitialSetup(tuple(dict.fromkeys((*now.keys, *nested)))[:_MAX_KEYS], earlier.options)
    if len(_first_seen) > _MAX_ROOTS:
        del _first_seen[next(iter(_first_seen))]
    return start


def was_seen(root: str) -> bool:
    return root in _first_seen


def merged(earlier: InitialSetup | None, now: InitialSetup | None) -> InitialSetup | None:
    """What a run that has been resumed records: the options of its first start, and the keys of its latest."""
    if earlier is None or now is None:
        return earlier or now
    return InitialSetup(now.keys, earlier.options)


def options_of(state: Mapping[Any, Any]) -> dict[str, str]:
    """The options of the state's optimizers as text, by names such as `optimizer[0].lr`."""
    members = _items_of(state)
    lists = [(path, item) for path, item in members if type(item) in (list, tuple) and len(item) <= _MAX_KEYS_IN_DICT]
    members += [((*path, at), item) for path, items in lists for at, item in enumerate(items)]
    options: dict[str, str] = {}
    for path, optimizer in members:
        for index, group in enumerate(optimizer.param_groups if is_optimizer(optimizer) else ()):
            settings = {key: value for key, value in group.items() if key not in _NOT_OPTIONS}
            # A scheduler changes `lr` at every step, and keeps the rate that the program chose under this name.
            if "initial_lr" in settings:
                settings["lr"] = settings.pop("initial_lr")
            # A cyclic scheduler changes the momentum too, and keeps its bounds under names of their own.
            if "base_momentum" in settings:
                settings.pop("betas" if "betas" in settings else "momentum", None)
            texts = {f"{name_of(path)}[{index}].{key}": _text_of(value) for key, value in settings.items()}
            options |= {name: text for name, text in texts.items() if text is not None}
    return options


def differences(first: Mapping[str, str], second: Mapping[str, str]) -> dict[str, tuple[str, str]]:
    return {name: (text, second[name]) for name, text in first.items() if second.get(name, text) != text}


def gained_items(state: Mapping[Any, Any], now: InitialSetup | None, earlier: InitialSetup | None) -> dict[Path, Any]:
    """The items that the program sets up now but did not at an earlier start. Training cannot have deleted these."""
    names: Collection[str] = set(now.keys) - set(earlier.keys) if now and earlier else ()
    if not names or (earlier and len(earlier.keys) >= _MAX_KEYS):
        return {}
    return {path: item for path, item in _items_of(state) if name_of(path) in names}


def put_back(state: Mapping[Any, Any], items: Mapping[Path, Any]) -> list[str]:
    """Add those of `items` that a restore has left out, and return their names."""
    added = []
    for path, item in items.items():
        holder: Any = state
        for key in path[:-1]:
            holder = _as_dict(holder.get(key)) if holder is not None else None
        if holder is not None and path[-1] not in holder:
            holder[path[-1]] = item
            added.append(name_of(path))
    return added


def _items_of(state: Mapping[Any, Any]) -> list[tuple[Path, Any]]:
    """The items of a state and of the dicts and namespaces in it. The least nested come first."""
    found: list[tuple[Path, Any]] = [((key,), item) for key, item in state.items()]
    for path, value in found:
        items = _as_dict(value) or {}
        if len(path) < MAX_DEPTH and len(items) <= _MAX_KEYS_IN_DICT and len(found) < _MAX_KEYS:
            found += [((*path, key), item) for key, item in items.items() if type(key) in (str, int)]
    return found


def _as_dict(value: Any) -> MutableMapping[Any, Any] | None:
    value = value.value if isinstance(value, RankIndependent) else value
    if type(value) in (Namespace, SimpleNamespace):
        value = vars(value)
    return value if isinstance(value, dict) else None


def _text_of(value: Any) -> str | None:
    if isinstance(value, torch.Tensor):
        return _text_of(value.item()) if value.numel() == 1 and not value.is_meta else None
    if isinstance(value, list | tuple):
        return f"({', '.join(str(_text_of(item)) for item in value)})"
    if isinstance(value, int | float) and not isinstance(value, bool):
        # Seven digits, so that a rate reads the same as a float and as a float32 tensor.
        return f"{value:.7g}"
    return ascii(value) if isinstance(value, str | bool | None) else None
