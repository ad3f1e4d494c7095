"""`load_best_model_at_end`: finding the best checkpoint that is kept, and loading its weights."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from waypost.checkpoint.engine import Engine
from waypost.errors import NotFoundError, StorageError
from waypost.integrations.sources import load_beside, storage_beside
from waypost.universal_format.run_listing import read_run

_log = logging.getLogger("waypost")
_UNUSABLE = "holds NaN or infinity or is not in the root"


def load_best(trainer: Any, engine: Engine, best: int, earlier_roots: Sequence[str], **options: Any) -> None:
    """Collective. Load the weights of step `best`, which may be in a root that the run has come from."""
    metric, state = trainer.args.metric_for_best_model, trainer.state

    def choose() -> tuple[int, str | None]:
        # Only a save that was the best so far has the metric. An accuracy can be finite even on NaN weights.
        finite = read_run(engine.storage).finite
        found: dict[int, str | None] = {it.step or 0: None for it in finite if metric in it.metrics}
        for root in () if best in found else earlier_roots:
            with suppress(StorageError):
                for it in read_run(storage_beside(engine, root)).checkpoints:
                    if it.step == best and it.healthy and it.metrics.get(metric) == state.best_metric:
                        found[best] = f"{root}/{it.path}"
        step = max((step for step in found if step <= best), default=None)
        if step is None:
            raise NotFoundError(f"the best model, of step {best}, {_UNUSABLE}, and no earlier best is kept")
        if step != best:
            _log.warning("the best model, of step %d, %s; loading that of step %d", best, _UNUSABLE, step)
        return step, found[step]

    step, folder = engine.decide_on_rank_zero("choosing the best model", choose)
    loaded = load_beside(engine, folder or engine.location, {"model": engine.state["model"]}, step=step, **options)
    if step != best:
        state.best_global_step, state.best_metric = step, loaded.metrics[metric]
