"""Lightning is published as two packages with the same code and separate classes. A fit uses its Trainer's."""

import importlib
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from waypost.errors import UsageError
from waypost.runtime.patching import replaced

PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_FRAMEWORKS = tuple(f"{name}." for name in (*PACKAGES, "torch", "transformers"))


def packages_in_use() -> list[str]:
    """The packages that the program has imported, or else the first that is installed.

    The other is never imported as well, since the one that comes second takes over the logging of the first.
    """
    if used := [name for name in PACKAGES if sys.modules.get(name) is not None]:
        return used
    with suppress(ModuleNotFoundError):
        return [importlib.import_module(PACKAGES[0]).__name__]
    with suppress(ModuleNotFoundError):
        return [importlib.import_module(PACKAGES[1]).__name__]
    raise ModuleNotFoundError("waypost's Lightning adapter needs lightning or pytorch_lightning", name="lightning")


def package_of(trainer: Any) -> str:
    return next(name for name in PACKAGES if type(trainer._checkpoint_connector).__module__.startswith(name))


def imported(trainer: Any, module: str) -> Any:
    """A module such as "loops.fetchers" of the package that `trainer` is from."""
    return importlib.import_module(f"{package_of(trainer)}.{module}")


def callbacks_of(trainer: Any, *kinds: str) -> list[Any]:
    """The trainer's callbacks that are of Lightning's classes with these names."""
    classes = tuple(getattr(imported(trainer, "callbacks"), kind) for kind in kinds)
    return [callback for callback in trainer.callbacks if isinstance(callback, classes)]


def has_strategy(trainer: Any, *kinds: str) -> bool:
    return isinstance(trainer.strategy, tuple(getattr(imported(trainer, "strategies"), kind) for kind in kinds))


def overrides(owner: Any, *hooks: str) -> bool:
    """Whether a module or callback has any of these hooks, from other code than the frameworks' own."""
    return any(not str(getattr(getattr(owner, hook), "__module__", "")).startswith(_FRAMEWORKS) for hook in hooks)


def wrap(patches: ExitStack, owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Until `patches` closes, call `around` in place of a method, with the original as its first argument."""
    if not hasattr(owner, name):
        raise UsageError(
            f"this release of Lightning is not supported: its {type(owner).__name__} has no {name}; "
            "install one that docs/versions.md lists"
        )
    patches.enter_context(replaced(owner, name, partial(around, getattr(owner, name))))
