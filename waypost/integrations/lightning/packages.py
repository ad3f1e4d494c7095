"""Lightning is published as two packages with the same code and separate classes. A fit uses its Trainer's."""

import importlib
from typing import Any

PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def imported(trainer: Any, module: str) -> Any:
    """A module such as "loops.fetchers" of the package that `trainer` is from."""
    package = next(name for name in PACKAGES if type(trainer.fit_loop).__module__.startswith(name))
    return importlib.import_module(f"{package}.{module}")
