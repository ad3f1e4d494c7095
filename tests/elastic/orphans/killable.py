"""A job whose driver is a process of its own, so that it can be killed. Its workers are forked, and have lifelines."""

import contextlib
import dataclasses
import os
import signal
import threading
import uuid

from ray import cloudpickle

import waypost
from tests.elastic.clusters import eventually, stat_of
from tests.elastic.jobs import PATIENCE, RunningJob
from tests.elastic.orphans.processes import drive, run_worker
from tests.ranks import _context


class KillableJob(RunningJob):
    """`nodes` are the workers' nodes, in turn."""

    def __init__(self, train, folder, nodes=("node-a",), gpus_simulated=0, **options):
        self.name = uuid.uuid4().hex[:8]
        self.log, self.workers, self._nodes = folder / f"{self.name}.jsonl", {}, nodes
        self._gpus = gpus_simulated
        options = {"name": self.name, "events": self.log, "heartbeat_timeout": PATIENCE, **options}
        self._orders, theirs = _context().Pipe()
        self.driver = _context().Process(target=drive, args=(cloudpickle.dumps(train), options, {**os.environ}, theirs))
        self.driver.start()
        theirs.close()
        self._launcher = threading.Thread(target=self._launch, daemon=True)
        self._launcher.start()

    def __exit__(self, *_):
        self.kill_driver()
        for process in self.workers.values():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()

    def kill_driver(self):
        self.driver.kill()
        self.driver.join()
        self._launcher.join()

    def freeze(self, worker):
        os.kill(pid := self.workers[worker].pid, signal.SIGSTOP)
        eventually(lambda: stat_of(pid)[0] == "T")

    def await_workers(self):
        eventually(lambda: not any(process.is_alive() for process in self.workers.values()))

    def until(self, condition):
        def found():
            assert self.driver.is_alive() and all(process.is_alive() for process in [*self.workers.values()])
            return condition()

        return eventually(found)

    def _launch(self):
        with self._orders, contextlib.suppress(EOFError, ConnectionError):
            while True:
                config, number = self._orders.recv()
                node = self._nodes[number % len(self._nodes)]
                config = dataclasses.replace(config, device=f"cuda:{number}") if self._gpus else config
                process = _context().Process(target=run_worker, args=(config, number, node, {**os.environ}, self._gpus))
                process.start()
                self.workers[number] = process


def saved_steps(root, **options):
    with waypost.open(root, **options) as checkpoint:
        return checkpoint.step
