"""Training on Ray that rides out lost and gained workers, as docs/elastic.md states it.

`control` decides, as a pure state machine. `driving` is its edge in the process that calls `run`: sockets, Ray and the
event log. `working` runs in each worker, and with it `pipeline` if the model is cut into stages. The two sides share
only `policy`, `messages` and `plans`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from waypost.elastic.driver.driver import Result, run
    from waypost.elastic.job import Job
    from waypost.elastic.pipeline.pipeline import Pipeline
    from waypost.elastic.worker.step import Step

__all__ = ["Job", "Pipeline", "Result", "Step", "run"]

_HOMES = {
    "Job": "job",
    "Pipeline": "pipeline.pipeline",
    "Result": "driver.driver",
    "Step": "worker.step",
    "run": "driver.driver",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'waypost.elastic' has no attribute {name!r}")
    return getattr(import_module(f"waypost.elastic.{_HOMES[name]}"), name)
