"""Workers as processes of the tests' fork server, in place of Ray's actors.

An actor takes seconds of processor time to import torch, and these take none. The controller, its sockets, the
workers, gloo and the signals are all the real ones.
"""

import contextlib
import dataclasses
import importlib.util
import os
import pickle
import sys
import threading

import torch

from tests.ranks import _context
from waypost.elastic.controller import lateness
from waypost.elastic.controller.events import Draining, Lost, Placed
from waypost.elastic.driver import ray_adapter

# In a worker that has simulated GPUs: their controls.
gpu = None
_USUAL_PATIENCE = {name: getattr(lateness, name) for name in ("LEAST_SILENT_SECONDS", "LEAST_STUCK_SECONDS")}


def set_patience(monkeypatch, times):
    """A loaded machine makes healthy workers late, and so do tests whose workers wait for each other in a step."""
    for name, seconds in _USUAL_PATIENCE.items():
        monkeypatch.setattr(lateness, name, times * seconds)


class ForkedCluster:
    """`nodes` gives each node's room for workers, and may be set before a job starts."""

    def __init__(self, monkeypatch):
        self.nodes = {"node-a": 64}
        self._lock = threading.RLock()
        self._pending, self._running = {}, {}
        # How many GPUs each node has if they are simulated, and the one that each worker has been given.
        self._simulated, self._devices = 0, {}
        monkeypatch.setattr(ray_adapter, "connected", lambda *_: contextlib.nullcontext(True))
        monkeypatch.setattr(ray_adapter, "node_address", lambda: "127.0.0.1")
        monkeypatch.setattr(ray_adapter, "Actors", self._attach)
        set_patience(monkeypatch, 20)

    def simulate_gpus(self, devices=4):
        """Give each node that many, with the stand-in for NCCL. Without this, `gpus=` means the machine's own."""
        self._simulated = devices

    def add_node(self, name, room):
        with self._lock:
            self.nodes[name] = room
            self._place()

    def kill_node(self, name):
        with self._lock:
            del self.nodes[name]
            for number, (node, process, _) in self._running.items():
                if node == name:
                    process.kill()
                    self._post(Lost(number, "its node has died"))

    def drain_node(self, name):
        self._post(Draining(name))

    def launch(self, number, avoid):
        with self._lock:
            self._pending[number] = avoid
            self._place()

    def kill(self, number):
        with self._lock:
            self._pending.pop(number, None)
            if number in self._running:
                _, process, pipe = self._running.pop(number)
                process.kill()
                pipe.close()
                self._killed.append(process)
            self._place()

    def set_aside(self, number):
        pass

    def value_of(self, number, seconds):
        pipe = self._running[number][2]
        assert pipe.poll(seconds)
        return pickle.loads(pipe.recv_bytes())

    def close(self):
        assert not self._running
        for process in self._killed:
            process.join()

    def _attach(self, assignment, resources, local, post):
        self._assignment, self._post, self._killed = assignment, post, []
        return self

    def _place(self):
        for number, avoid in list(self._pending.items()):
            loads = {name: [node for node, *_ in self._running.values()].count(name) for name in self.nodes}
            free = [name for name, room in self.nodes.items() if loads[name] < room and name not in avoid]
            if free:
                node, (ours, theirs) = min(free, key=loads.get), _context().Pipe()
                assignment = self._with_device(number, node)
                process = _context().Process(
                    target=_main, args=(assignment, number, node, {**os.environ}, self._simulated, theirs)
                )
                process.start()
                theirs.close()
                self._running[number] = node, process, ours
                del self._pending[number]
                self._post(Placed(number))

    def _with_device(self, number, node):
        """A worker takes the first GPU with room for it, and where there is none it shares the least busy."""
        share = min(self._assignment.gpus, 1)
        if not share:
            return self._assignment
        taken = [self._devices[other] for other, (there, *_) in self._running.items() if there == node]
        indices = range(self._simulated or torch.cuda.device_count())
        with_room = [index for index in indices if (taken.count(index) + 1) * share <= 1]
        self._devices[number] = with_room[0] if with_room else min(indices, key=taken.count)
        return dataclasses.replace(self._assignment, device=f"cuda:{self._devices[number]}")


def _main(assignment, number, node, environment, simulated, pipe):
    from waypost.elastic.worker_main import work

    if simulated:
        from tests.simulated import device, nccl

        global gpu
        nccl.install(gpu := device.install(simulated))
    # Unpickling the function needs only ray.cloudpickle. The rest of Ray would be most of a worker's processor time.
    sys.modules.setdefault("ray", importlib.util.module_from_spec(importlib.util.find_spec("ray")))
    os.environ.clear()
    os.environ.update(environment, WAYPOST_NODE=node)
    pipe.send_bytes(pickle.dumps(work(assignment, number, node, "127.0.0.1")))
