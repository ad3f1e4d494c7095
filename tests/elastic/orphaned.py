"""A job whose driver is a process of its own, so that it can be killed. Its workers are forked, and have lifelines."""

import contextlib
import os
import pickle
import signal
import threading
import uuid

import pytest
from ray import cloudpickle

import waypost
from tests.elastic import forked
from tests.elastic.clusters import eventually, stat_of
from tests.elastic.jobs import PATIENCE, RunningJob
from tests.ranks import _context
from waypost import elastic
from waypost.elastic import worker_main
from waypost.elastic.driver import ray_adapter
from waypost.elastic.driver.lifeline import tie_to_driver


class KillableJob(RunningJob):
    """`nodes` are the workers' nodes, in turn."""

    def __init__(self, train, folder, nodes=("node-a",), **options):
        self.name = uuid.uuid4().hex[:8]
        self.log, self.workers, self._nodes = folder / f"{self.name}.jsonl", {}, nodes
        options = {"name": self.name, "events": self.log, "heartbeat_timeout": PATIENCE, **options}
        self._orders, theirs = _context().Pipe()
        self.driver = _context().Process(
            target=_drive, args=(cloudpickle.dumps(train), options, {**os.environ}, theirs)
        )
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
                process = _context().Process(target=_work, args=(config, number, node, {**os.environ}))
                process.start()
                self.workers[number] = process


def saved_steps(root, **options):
    with waypost.open(root, **options) as checkpoint:
        return checkpoint.step


class _Orders(forked.ForkedCluster):
    """Has the test's process start the workers, as a raylet would. Only their lifelines end them."""

    def launch(self, number, avoid):
        self.pipe.send((self._assignment, number))

    def kill(self, number):
        pass


def _drive(train, options, environment, pipe):
    os.environ.update(environment)
    _Orders(patch := pytest.MonkeyPatch()).pipe = pipe
    patch.setattr(ray_adapter, "pickled", lambda _: train)
    patch.setattr(ray_adapter, "metrics_url", lambda: None)
    with contextlib.suppress(waypost.JobStoppedError):
        elastic.run(pickle.loads, **options)


def _work(config, number, node, environment):
    work, tie = worker_main.work, tie_to_driver(config, number)
    worker_main.work = lambda *arguments: work(*arguments, tie)
    forked._main(config, number, node, environment, 0, _context().Pipe()[0])
