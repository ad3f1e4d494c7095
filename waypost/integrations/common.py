"""Checks and small helpers that several adapters share."""

import importlib
import re
from collections.abc import Callable, Iterable
from typing import Any

from waypost.checkpoint.checkpointer import Checkpointer, engine_of
from waypost.data.replay import loader_parts_of
from waypost.errors import NotFoundError, UsageError
from waypost.universal_format.storage import redirect

# The oldest release of each framework that its adapter works with. pyproject.toml's extras say the same.
OLDEST = {"accelerate": "1.12", "lightning": "2.6", "ray": "2.51", "transformers": "5.3"}

# A note for `DivergenceError`, since the obvious next step, a resume with a lower rate, would diverge again.
LOWER_RATE_ADVICE = (
    "A resume keeps the checkpoint's learning rate. For a lower one, begin a run in another root, from the weights "
    'that waypost.load(root, into={"model": model}) gives.'
)


class Preempted(BaseException):
    """Leaves a framework's loop after a preemption, without the hooks that would end the epoch or the training."""


class MustRollBack(BaseException):
    """Leaves a framework's loop after a step that calls for a rollback, before that is logged, evaluated or saved."""


def check_release(package: str, framework: str | None = None) -> None:
    """Refuse a framework that is too old. A cluster's image may have any release, whatever the extra asks for.

    `framework` is its name in `OLDEST`, if the package has another.
    """
    installed, needed = importlib.import_module(package).__version__, OLDEST[framework or package]
    found, oldest = ([int(part) for part in re.findall(r"\d+", it)[:2]] for it in (installed, needed))
    if found < oldest:
        advice = f"install {package}>={needed}"
        raise UsageError(f"{package} {installed} is not supported by waypost's adapter; {advice}")


def check_no_foreign(checkpointer: Checkpointer, foreign: Callable[[], Iterable[Any]], advice: str) -> None:
    """Raise if `foreign` lists a framework's own checkpoints. Collective, as only one node's disk may have them."""
    if redirect.active:
        # A drill starts each run on an empty root, beside whatever the framework wrote in the run before.
        return

    def check() -> None:
        if paths := sorted(map(str, foreign()), key=lambda path: (len(path), path)):
            raise NotFoundError(
                f"{checkpointer.url} has no checkpoint, so training would begin at step 0 although {paths[-1]} "
                f"exists, which waypost cannot resume from. {advice}"
            )

    engine_of(checkpointer).check_on_every_rank("looking for the framework's own checkpoints", check)


def batch_size_of(loader: Any) -> int | None:
    """The batch size of a torch loader, which may be set only on one of its samplers."""
    return next(filter(None, (getattr(part, "batch_size", None) for part in loader_parts_of(loader))), None)
