"""Keeps a trainer's global batch while an elastic job in restart mode changes its number of workers."""

import logging
from collections.abc import Callable, Mapping
from math import gcd
from typing import Any

from waypost.checkpoint import hooks
from waypost.checkpoint.engine import Engine, Role
from waypost.checkpoint.options import CheckpointerOptions
from waypost.errors import UsageError
from waypost.universal_format.storage import Url

# The key in `RunArguments.notes`.
GLOBAL_BATCH = "the global batch"
_log = logging.getLogger("waypost")


def is_elastic() -> bool:
    """Whether this program may be called again on another number of ranks."""
    launcher = hooks.registry.launcher
    return launcher is not None and launcher.world_sizes != ()


def batch_note(world: int, total: int, also: int = 0) -> dict[str, Any]:
    """What to save under GLOBAL_BATCH for a run that has the batch which its script asks for."""
    return {"world": world, "asked": total, "total": total, "also": also}


def pace_of(note: Mapping[str, Any] | None) -> float:
    """The run's global batch over the one that its script asks for, given what is saved under GLOBAL_BATCH."""
    return float(note["total"] / note["asked"]) if note else 1


def check_sizes(total: int, world: int, width: int) -> None:
    """Raise if the job may come to a size that cannot share `total` samples. `width` ranks read the same batches."""
    assert hooks.registry.launcher is not None
    sizes = sorted({*hooks.registry.launcher.world_sizes, world})
    valid = [size for size in sizes if size % width == 0 and total % (size // width) == 0]
    if valid != sizes:
        raise UsageError(
            f"the global batch of {total} cannot be kept on {min({*sizes} - {*valid})} workers, which the job may "
            f"come to have; give elastic.run sizes={valid}, or choose a batch that each size divides"
        )


def refuse_resizing(why: str) -> None:
    """Raise if the job may change its size, which `why` rules out."""
    launcher = hooks.registry.launcher
    if launcher is not None and len(launcher.world_sizes) > 1:
        raise UsageError(f"the job could not go on with another number of workers: {why}. Give elastic.run one size")


class GlobalBatch:
    """The global batch of the run in `url`, on `world` ranks. Making it is collective.

    It must be known before the loader and the schedule are built, and so is read ahead of the restore. If the root
    does not tell, `otherwise` may give the ranks and the global batch of a checkpoint of the framework's own.
    """

    def __init__(
        self,
        url: Url,
        options: Mapping[str, Any],
        world: int,
        *,
        resumes: bool,
        otherwise: Callable[[], tuple[int, int] | None] = lambda: None,
    ) -> None:
        self._world, self._saved = world, None
        if resumes:
            chosen = CheckpointerOptions(**{**options, "signals": ()})
            with Engine(url, {"step": 0}, chosen, Role.TRAINING) as engine:
                found = engine.peek("arguments", "notes")
                self._saved = ((found and found[1]) or {}).get(GLOBAL_BATCH) or None
                if found is None and (size := engine.decide_on_rank_zero("finding the global batch", otherwise)):
                    self._saved = batch_note(*size)
        # What to save under GLOBAL_BATCH.
        self.note: dict[str, Any] = {}

    def split(
        self, ranks: int, batch_size: int, accumulation: int, *, accumulates: bool = True, also: int = 0
    ) -> tuple[int, int, int]:
        """The batch size and accumulation that make the run's global batch on `ranks`, given the script's own.

        Without `accumulates`, only the batch size changes. `also` is another global count of samples that must be a
        whole number of batches, such as those that are generated at once. The run's value of it is returned third.
        """
        asked = ranks * batch_size * (accumulation if accumulates else 1)
        total, saved = asked, self._saved
        # Only at one world size can a script be seen to ask for another batch.
        if saved is not None and (saved["world"] != self._world or saved["asked"] == asked):
            total, also = saved["total"], saved["also"] or also * saved["total"] // asked
        self.note = batch_note(self._world, total, also) | {"asked": asked}
        check_sizes(gcd(total, also), self._world, self._world // ranks)
        if not accumulates:
            size, count = total // ranks, accumulation
        else:
            # A larger batch than the script's might not fit in memory.
            size = next(size for size in range(batch_size, 0, -1) if gcd(total, also) // ranks % size == 0)
            count = total // ranks // size
        if (size, count) != (batch_size, accumulation):
            _log.info("keeping the global batch of %d: batches of %d, and an accumulation of %d", total, size, count)
        return size, count, also
