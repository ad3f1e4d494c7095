"""What runs in a killable job's driver and workers. It does not import Ray, which would be most of their cost."""

import contextlib
import os
import pickle
import time

import pytest
import torch

import waypost
from tests.elastic import forked
from tests.elastic.training import wait_until
from tests.ranks import _context
from waypost import elastic
from waypost.elastic import worker_main
from waypost.elastic.driver import ray_adapter
from waypost.elastic.driver.event_log import parse_events
from waypost.elastic.driver.lifeline import tie_to_driver
from waypost.elastic.orphans import loop as orphaned_loop
from waypost.elastic.restart import orphaned as orphaned_program
from waypost.elastic.worker import orphan_board
from waypost.universal_format.storage import LocalStorage

STEP, FOR_EVER = 5, 10**6


class _Orders(forked.ForkedCluster):
    """Has the test's process start the workers, as a raylet would. Only their lifelines end them."""

    def launch(self, number, avoid):
        self.pipe.send((self._assignment, number))

    def kill(self, number):
        pass


def drive(train, options, environment, pipe):
    os.environ.update(environment)
    _Orders(patch := pytest.MonkeyPatch()).pipe = pipe
    patch.setattr(ray_adapter, "pickled", lambda _: train)
    patch.setattr(ray_adapter, "metrics_url", lambda: None)
    with contextlib.suppress(waypost.JobStoppedError):
        elastic.run(pickle.loads, **options)


def run_worker(config, number, node, environment, gpus):
    orphaned_loop._STEP_SECONDS = 0.3
    work, tie = worker_main.work, tie_to_driver(config, number)
    worker_main.work = lambda *arguments: work(*arguments, tie)
    forked._main(config, number, node, environment, gpus, _context().Pipe()[0])


def reach(folder, job):
    (folder / f"reached {job.worker}").touch()


def stopping_at(folder, where, then=lambda job: time.sleep(FOR_EVER), workers=None):
    def disturb(job, step, moment):
        if (step.number, moment) == (STEP, where) and (workers is None or job.worker in workers):
            reach(folder, job)
            then(job)

    return disturb


def once_orphaned(job):
    wait_until(lambda: job._client.is_orphaned)


def hold_up_saves(folder):
    """In a worker: no checkpoint's data is written until the file `go` is there. Each writer leaves its pid."""
    write = LocalStorage.write

    def held_up(storage, path, *arguments):
        if "safetensors" in path:
            (folder / f"writing {os.getpid()}").touch()
            wait_until((folder / "go").exists)
        write(storage, path, *arguments)

    LocalStorage.write = held_up


def writers(folder):
    return {int(path.name.split()[1]) for path in folder.glob("writing *")}


def impatient(train):
    """Shortens what the workers wait for each other, and for a program to pause."""

    def run(job):
        orphan_board.silence_of.__code__ = (lambda policy: 3.0).__code__
        orphaned_program._PAUSE_SECONDS = 0.0
        return train(job)

    return run


class Stalling(torch.utils.data.Dataset):
    """The sample `at` never comes."""

    def __init__(self, folder, at=None):
        self.folder, self.at = folder, at

    def __len__(self):
        return 200

    def __getitem__(self, index):
        if index == self.at:
            (self.folder / f"stalled {os.getpid()}").touch()
            time.sleep(FOR_EVER)
        return torch.tensor([float(index)])

    def read(self, shard):
        return map(self.__getitem__, range(int(shard), int(shard) + 100))


def snapshots(folder):
    events = (event for log in folder.glob("*.jsonl") for event in parse_events(log.read_bytes()))
    return [event for event in events if event["event"] == "snapshot"]
