"""The job's figures as gauges of Ray's, which its metrics agent serves to Prometheus if there is one."""

import logging
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

from waypost.elastic.report.entries import entry_of
from waypost.elastic.report.figures import Figures
from waypost.runtime.deadlines import start_daemon

# Ray forgets a gauge that is not set again and again.
_PUBLISH_SECONDS = 1.0
_CLOSE_SECONDS = 1.0
_MAX_LABEL_CHARACTERS = 100
# By figure: what it means, and the label for its parts.
GAUGES = {
    "step": ("The steps that are done.", ""),
    "saved_step": ("The steps that the root has.", ""),
    "step_seconds": ("A moving average of the time from step to step.", ""),
    "save_seconds": ("The last save's time to its commit.", ""),
    "seconds": ("Where the run's time went.", "use"),
    "goodput": ("The share of the time since training began that went into new steps.", ""),
    "workers": ("The workers in the group.", ""),
    "stragglers": ("The workers that are slow now.", ""),
    "late_workers": ("How often the others went on without a worker that was late.", ""),
    "failures": ("Workers that were lost, hung, raised or differed.", "event"),
    "recoveries": ("How often training went on after failures or a rollback.", ""),
    "inexact_recoveries": ("A pipeline's repairs that were not exact.", ""),
    "rescales": ("Changes in the number of workers that train.", ""),
    "redone_steps": ("Steps that were done again.", ""),
    "vetoed_steps": ("Steps that were tried again, since their loss or gradients looked wrong.", ""),
    "skipped_steps": ("Steps whose batch was skipped.", ""),
    "rollbacks": ("How often the guard rolled the job back.", ""),
    "left_out_steps": ("Steps that rollbacks have taken out of the run.", ""),
    "worker_faults": ("How often a worker was found to have computed wrongly.", ""),
    "audits": ("Audits that passed.", ""),
    "failed_audits": ("Audits in which workers got different results.", ""),
    "saves": ("Saves that were committed.", ""),
    "failed_saves": ("Saves that failed.", ""),
    "snapshots": ("Snapshots that were taken.", ""),
    "skipped_snapshots": ("Snapshots that were skipped.", ""),
    "checkpoints": ("The saves and snapshots that reached each level.", "level"),
    "restores": ("The workers that got their state from each source.", "source"),
    "metrics": ("The last value of what the training records.", "metric"),
}


class Metrics:
    """Sums up the events on the driver's thread, and calls Ray on another, so that it never holds up a step."""

    def __init__(self) -> None:
        import ray

        self._figures, self._lock, self._closed = Figures(), threading.Lock(), threading.Event()
        self._is_broken = False
        self._thread = start_daemon("waypost-metrics", self._serve) if ray.is_initialized() else None

    def add(self, event: Mapping[str, Any]) -> None:
        try:
            if not self._is_broken and (entry := entry_of(event)) is not None:
                with self._lock:
                    self._figures.add(entry)
        except Exception as error:
            self._is_broken = True
            self._give_up(error)

    def bad_steps(self) -> dict[str, Any]:
        """What `waypost status` shows of the guard. It is kept up even if Ray takes no metrics."""
        return self._figures.bad_steps.status()

    def close(self) -> None:
        self._closed.set()
        if self._thread is not None:
            self._thread.join(_CLOSE_SECONDS)

    def _serve(self) -> None:
        try:
            from ray.util.metrics import Gauge

            gauges = {
                name: Gauge(f"waypost_{name}", meaning, ("job_name", label) if label else ("job_name",))
                for name, (meaning, label) in GAUGES.items()
            }
            is_last = False
            while not is_last:
                is_last = self._closed.wait(_PUBLISH_SECONDS)
                with self._lock:
                    record = self._figures.record(time.time())
                for name, value, labels in _samples_of(record) if record["job"] else ():
                    gauges[name].set(value, labels)
        except Exception as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        """Stop publishing, since a fault in the metrics must not end the training."""
        self._closed.set()
        logging.getLogger("waypost").warning("the job goes on without Ray's metrics: %r", error)


def _samples_of(record: Mapping[str, Any]) -> Iterator[tuple[str, float, dict[str, str]]]:
    job = {"job_name": record["job"]}  # Prometheus has its own use for "job"
    for name, (_, label) in GAUGES.items():
        if label:
            for part, value in record[name].items():
                # A user's name may hold anything, and this is safe in any exporter.
                yield name, value, job | {label: part.encode("unicode_escape").decode()[:_MAX_LABEL_CHARACTERS]}
        elif record[name] is not None:
            yield name, record[name], job
