"""One run of `elastic.run`, in a process of its own, and what its event log has said so far."""

import contextlib
import json
import os
import pickle
import signal
import sys
import threading
from unittest import mock

from scripts.soaks.jobs.processes import Process, begin, forking
from waypost import WaypostError, elastic
from waypost.elastic.controller import membership, watchdog
from waypost.elastic.controller.sharded import pool, rescue
from waypost.elastic.driver import ray_adapter, registry

# A soak has the faults of a month in minutes, so the controller must forgive as much faster.
_HURRIED = [
    (membership, "NODE_MEMORY_SECONDS", 3.0),
    (membership, "READMIT_SECONDS", 0.5),
    (membership, "_MAX_BACKOFF_SECONDS", 0.1),
    (pool, "_MAX_BACKOFF_SECONDS", 0.1),
]
_HURRIED_IF_FORKED = [
    *((module, "SETTLE_SECONDS", 1.0) for module in (membership, pool, rescue)),
    (watchdog, "STARTING_SILENCE_SECONDS", 4.0),
]


class Controller:
    """`program` names a class of `programs`. Unless it is given an `address`, it asks for workers through `pipe`."""

    def __init__(self, number, folder, program, steps, options, host):
        name = f"job-{number}"
        self.name, self.journal, self.host = name, folder / f"{name}.journal", host
        self.events = []
        # Those that have started and are not known to be gone, by number; and each one's node.
        self.workers, self.node_of = {}, {}
        self.members, self.ready, self.step, self.saved = [], set(), 0, 0
        self._log, self._unread = folder / f"{name}.jsonl", b""
        self._log.touch()
        self._file = self._log.open("rb")
        self.pipe, theirs = forking().Pipe()
        program = program, folder, self.journal, number, steps
        options = {**options, "name": name, "events": self._log}
        arguments = {**os.environ, "WAYPOST_HOME": str(folder)}, folder / f"{name}.txt", host, program, options, theirs
        self.child = forking().Process(target=_main, args=arguments)
        self.child.start()
        self.process = Process(self.child.pid)
        theirs.close()

    @property
    def outcome(self):
        return next(iter(self.of_kind("ended")), None)

    def of_kind(self, *kinds, since=0):
        return [event for event in self.events[since:] if event["event"] in kinds]

    def is_whole(self, size, spares):
        if len(self.workers) != size + spares or len(self.workers.keys() & self.members) != size:
            return False
        return self.workers.keys() <= self.ready and all(worker.is_alive for worker in self.workers.values())

    def ask(self, question):
        with mock.patch.dict(os.environ, WAYPOST_HOME=str(self._log.parent)):
            return registry.ask(self.name, question, 60)

    def read(self):
        *lines, self._unread = (self._unread + self._file.read()).split(b"\n")
        for event in map(json.loads, lines):
            self.events.append(event)
            match event["event"]:
                case "worker started":
                    self.workers[event["worker"]] = Process(event["pid"])
                    self.node_of[event["worker"]] = event["node"]
                case "worker ready":
                    self.ready.add(event["worker"])
                case "worker lost" | "worker retired" | "frozen" | "hung" | "blocked":
                    self.workers.pop(event["worker"], None)
                case "formed":
                    self.members = event["workers"]
                case "step":
                    self.step = event["step"] + 1
                case "saved":
                    self.saved = event["step"]

    def close(self):
        self.process.signal(signal.SIGKILL)
        self.child.join()
        self.read()
        self.pipe.close()
        self._file.close()


class _Actors:
    """In place of Ray's. The nodes belong to the soak, so they outlive the controller and weigh nothing in it."""

    def __init__(self, pipe, assignment, post):
        self._pipe, self._assignment = pipe, assignment
        threading.Thread(target=self._listen, args=(post,), daemon=True).start()

    def launch(self, number, avoid):
        self._pipe.send((number, (self._assignment, avoid)))

    def kill(self, number):
        self._pipe.send((number, None))

    def value_of(self, number, seconds):
        return None

    def close(self):
        pass

    def _listen(self, post):
        with contextlib.suppress(EOFError, OSError):
            while True:
                post(self._pipe.recv())


def _main(environment, output, host, program, options, pipe):
    begin(environment, output, host)
    from scripts.soaks.jobs import programs  # the soak's own process does without torch

    changes = [*_HURRIED]
    if "address" not in options:
        changes += [
            *_HURRIED_IF_FORKED,
            (ray_adapter, "connected", lambda *_: contextlib.nullcontext(True)),
            (ray_adapter, "node_address", lambda: host.address),
            (ray_adapter, "pickled", pickle.dumps),
            (ray_adapter, "Actors", lambda assignment, _, __, post: _Actors(pipe, assignment, post)),
        ]
    for change in changes:
        mock.patch.object(*change).start()
    try:
        elastic.run(getattr(programs, program[0])(*program[1:]), **options)
    except WaypostError as error:
        sys.exit(f"{type(error).__name__}: {error}")
