"""Training on Ray that continues while workers are lost and gained, as docs/elastic.md describes it.

`driver` runs in the process that calls `run`, around the pure state machine in `controller`. Each worker starts in
`worker_main`, and runs the user's function with a `job`: as a `data_parallel` loop, as a `pipeline`, or in `restart`
mode. Those three build on `worker`. The two sides share only `protocol`, and `report` reads the event log.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from waypost.elastic.driver.driver import Result, run
    from waypost.elastic.job import Job
    from waypost.elastic.pipeline.pipeline import Pipeline
    from waypost.elastic.worker.step import Step

__all__ = ["Job", "Pipeline", "Result", "Step", "run"]

# Each public name's module, which is imported at the name's first use.
_MODULES = {
    "Job": "job",
    "Pipeline": "pipeline.pipeline",
    "Result": "driver.driver",
    "Step": "worker.step",
    "run": "driver.driver",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'waypost.elastic' has no attribute {name!r}")
    return getattr(import_module(f"waypost.elastic.{_MODULES[name]}"), name)
