"""The job's event log: one JSON object to a line, appended as things happen."""

import json
import logging
import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from math import isfinite
from pathlib import Path
from typing import Any

from waypost.elastic.protocol.config import RESTART
from waypost.errors import StorageError
from waypost.redaction import redacted

_log = logging.getLogger("waypost")
_STEP_SECONDS = 10.0
# A shorter value, such as "1" or "INFO", is no secret, and masking it would garble the text.
_LEAST_SECRET_CHARACTERS = 8
# The fields that hold the program's own words.
_FREE_TEXT = "message", "error", "why", "traceback", "stack", "fields"


class EventLog:
    """`env` has the variables that the job was given, whose values the log must not show."""

    def __init__(self, path: Path, env: Mapping[str, str] | None = None) -> None:
        self.path, self._warned, self._progress = path, False, ProgressLines()
        self.listener: Callable[[dict[str, Any]], None] = lambda _: None
        self.copy: Callable[[str, bytes], None] = lambda *_: None  # is given each event's kind and line
        # The longest first, since one value may contain another.
        hidden = ((value, f"${name}") for name, value in (env or {}).items() if len(value) >= _LEAST_SECRET_CHARACTERS)
        self._hidden = sorted(hidden, key=lambda pair: -len(pair[0]))
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = open(path, "a+b", buffering=0)  # noqa: SIM115
            # A run that was killed may have left half a line.
            if self._file.tell():
                self._file.seek(-1, 2)
                self._file.write(b"" if self._file.read(1) == b"\n" else b"\n")
            self._start = self._file.tell()
        except OSError as error:
            message = f"cannot write the event log {path}: {error.strerror}; choose another with events="
            raise StorageError(message) from None

    def write(self, kind: str, fields: dict[str, Any], warning: str = "") -> None:
        if warning:
            _log.warning("%s", self.masked(warning))
        record = {"time": round(time.time(), 6), "event": kind, **fields, **({"message": warning} if warning else {})}
        record = {key: _mapped(item, self.masked if key in _FREE_TEXT else redacted) for key, item in record.items()}
        if _log.isEnabledFor(logging.INFO) and (line := self._progress.line_for(record)):
            _log.info("%s", line)
        self.listener(record)
        self.copy(kind, data := json.dumps(finite(record), default=repr).encode() + b"\n")
        try:
            self._file.write(data)
        except OSError as error:  # a full disk must not cost the training
            if not self._warned:
                self._warned = True
                _log.warning("cannot write the event log %s: %s", self.path, error.strerror)

    def masked(self, text: str) -> str:
        """Mask secrets, since a worker's traceback or the program's own event may quote a token or a password."""
        for value, name in self._hidden:
            text = text.replace(value, name)
        return redacted(text)

    def events(self) -> list[dict[str, Any]]:
        """The events of this run, without those of earlier runs in the same file."""
        self._file.seek(self._start)
        return parse_events(self._file.readall() if os.fstat(self._file.fileno()).st_size else b"")

    def close(self) -> None:
        self._file.close()


def _mapped(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _mapped(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_mapped(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def parse_events(data: bytes) -> list[dict[str, Any]]:
    events = []
    for line in data.splitlines():
        with suppress(ValueError):
            events.append(json.loads(line))
    return events


def finite(value: Any) -> Any:
    """Replace NaN and infinity with text, since JSON has neither."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    return str(value) if isinstance(value, float) and not isfinite(value) else value


class ProgressLines:
    """A few lines on how the job is going, for the `waypost` logger's level INFO."""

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
