"""A job in the background, which a test watches through its event log."""

import contextlib
import os
import signal
import threading
import time
import uuid
from concurrent.futures import Future

from waypost import WaypostError, elastic
from waypost.elastic.driver import registry
from waypost.elastic.driver.event_log import parse_events
from waypost.elastic.protocol.questions import AskStatus

PATIENCE = 120


class RunningJob:
    def __init__(self, train, folder, **options):
        self.name = uuid.uuid4().hex[:8]
        self.log = folder / f"{self.name}.jsonl"
        self._outcome = Future()
        options = {"name": self.name, "events": self.log, "wait_timeout": PATIENCE, **options}

        def run():
            try:
                self._outcome.set_result(elastic.run(train, **options))
            except BaseException as error:
                self._outcome.set_exception(error)

        self._thread = threading.Thread(target=run, daemon=True)
        self._thread.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        """A job that a failed test leaves behind ends once it has been set back often enough."""
        deadline = time.monotonic() + PATIENCE
        while self._thread.is_alive() and time.monotonic() < deadline:
            with contextlib.suppress(WaypostError, ProcessLookupError):
                for worker in self.status()["workers"]:
                    if worker["pid"]:
                        os.kill(worker["pid"], signal.SIGKILL)
            self._thread.join(0.1)

    def result(self):
        return self._outcome.result(PATIENCE)

    def events(self, kind=None):
        found = parse_events(self.log.read_bytes()) if self.log.exists() else []
        return [event for event in found if kind in (None, event["event"])]

    def ask(self, question):
        return registry.ask(self.name, question, PATIENCE)

    def status(self):
        return self.ask(AskStatus())

    def until(self, condition):
        """Wait for `condition()` to give something, and return that."""
        deadline = time.monotonic() + PATIENCE
        while not (found := condition()):
            if self._outcome.done() and not (found := condition()):
                raise AssertionError(f"the job ended first, with {self.result().value!r}")
            assert time.monotonic() < deadline, self.events()[-10:]
            time.sleep(0.02)
        return found

    def wait_for(self, kind, count=1, **fields):
        """The `count`-th event of that kind which has these fields."""

        def found():
            return [event for event in self.events(kind) if fields.items() <= event.items()][count - 1 :]

        return self.until(found)[0]

    def pid_of(self, worker):
        return self.wait_for("worker started", worker=worker)["pid"]
