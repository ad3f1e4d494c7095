"""A few lines on how the job is going, for the `waypost` logger's level INFO."""

from collections.abc import Mapping
from typing import Any

from waypost.elastic.protocol.policy import RESTART

_STEP_SECONDS = 10.0


class ProgressLines:
    def __init__(self) -> None:
        self._next_step = self._next_save = 0.0
        self._restarts = False

    def line_for(self, event: Mapping[str, Any]) -> str:
        """The line to log for `event`; empty for most events."""
        match event:
            case {"event": "started", "job": job, "least": least, "most": most}:
                self._restarts = event.get("mode") == RESTART
                metrics = f"; its metrics are at {url}" if (url := event.get("metrics_url")) else ""
                return f"job {job} is starting {most if least == most else f'{least} to {most}'} worker(s){metrics}"
            case {"event": "formed", "purpose": "train", "step": step, "world_size": size}:
                # In restart mode the step is not known until the program has restored.
                return f"training on {size} worker(s)" + ("" if self._restarts else f" from step {step}")
            case {"event": "step", "step": step, "time": now} if now >= self._next_step:
                self._next_step = now + _STEP_SECONDS
                return f"step {step} {metrics_text(event.get('metrics', {}))}".rstrip()
            case {"event": "saved", "step": step, "time": now} if now >= self._next_save:
                self._next_save = now + 6 * _STEP_SECONDS
                return f"saved step {step}"
        return ""


def metrics_text(metrics: Mapping[str, float | str]) -> str:
    return " ".join(f"{name}={float(number):.4g}" for name, number in metrics.items())
