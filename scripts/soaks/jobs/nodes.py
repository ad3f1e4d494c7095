"""The machines that workers run on: forked from a warm server, or real nodes of Ray."""

import contextlib
import itertools
import os
import time
from typing import NamedTuple
from unittest import mock

from scripts.soaks.jobs.processes import LOOPBACK, begin, forking
from waypost.elastic.controller.events import Draining, Lost


class _Running(NamedTuple):
    node: str
    child: object


class ForkedNodes:
    """They do what Ray does for a controller: start workers where there is room, and tell of their deaths."""

    # A job that takes longer than this to do what is expected of it is wedged.
    patience_seconds = 60

    def __init__(self, folder):
        self.options = {}
        # Whether there is a way between two hosts.
        self.connects = lambda one, other: True
        self._folder, self._names = folder, (f"node-{number}" for number in itertools.count())
        self._rooms, self._hosts = {}, {}
        # By controller and worker's number.
        self._pending, self._running = {}, {}

    def add(self, room, host=LOOPBACK):
        name = next(self._names)
        self._rooms[name], self._hosts[name] = room, host
        return name

    def kill(self, name):
        del self._rooms[name]
        for node, child in self._running.values():
            if node == name:
                child.kill()

    def drain(self, name, controller):
        _tell(controller, Draining(name))

    def serve(self, controllers):
        for controller in controllers:
            self._hear(controller)
        for key, (node, child) in list(self._running.items()):
            is_heard = self.connects(key[0].host, self._hosts[node])
            if child.exitcode is not None:
                child.close()
                del self._running[key]
                if is_heard:
                    _tell(key[0], Lost(key[1], "its process has died"))
        for key in list(self._pending):
            if key[0] in controllers and key[0].process.is_alive:
                self._place(key)
            else:
                del self._pending[key]

    def close(self):
        for _, child in self._running.values():
            child.kill()
            child.join()

    def _hear(self, controller):
        with contextlib.suppress(EOFError, OSError):
            while controller.pipe.poll():
                number, order = controller.pipe.recv()
                if order:
                    self._pending[controller, number] = order
                else:  # one that has started is for its lifeline to end
                    self._pending.pop((controller, number), None)

    def _place(self, key):
        (controller, number), (assignment, avoid) = key, self._pending[key]
        # Each job has room of its own, as if the nodes were in its cluster alone.
        taken = [running.node for (owner, _), running in self._running.items() if owner is controller]
        free = [
            name
            for name, room in self._rooms.items()
            if taken.count(name) < room and name not in avoid and self.connects(controller.host, self._hosts[name])
        ]
        if free:
            node = min(free, key=taken.count)
            environment = {**os.environ, "WAYPOST_NODE": node}
            output = self._folder / f"{controller.name}-workers.txt"
            child = forking().Process(target=_main, args=(environment, output, self._hosts[node], assignment, number))
            child.start()
            self._running[key] = _Running(node, child)
            del self._pending[key]


class RayNodes:
    # Each worker imports torch for itself.
    patience_seconds = 300

    def __init__(self, folder):
        from tests.elastic.clusters import running_cluster

        self._stack, self._nodes = contextlib.ExitStack(), {}
        # Until Ray has noticed that a node is dead, it puts workers there.
        settings = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
        self._cluster = self._stack.enter_context(running_cluster(**settings))
        self.options = {"address": self._cluster.address}

    def add(self, room):
        from tests.elastic.clusters import add_node

        node = add_node(self._cluster, num_cpus=room)
        self._nodes[node.node_id] = node
        return node.node_id

    def kill(self, name):
        self._cluster.remove_node(self._nodes.pop(name), allow_graceful=False)

    def drain(self, name, controller):
        from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION

        deadline_ms = int(1000 * (time.time() + 600))
        self._cluster.head_node.get_gcs_client().drain_node(name, DRAIN_NODE_REASON_PREEMPTION, "", deadline_ms)

    def serve(self, controllers):
        pass

    def close(self):
        self._stack.close()


def _tell(controller, event):
    with contextlib.suppress(OSError):
        controller.pipe.send(event)


def _main(environment, output, host, assignment, number):
    begin(environment, output, host)
    from waypost.elastic.driver.lifeline import tie_to_driver
    from waypost.elastic.worker import group
    from waypost.elastic.worker_main import work

    # gloo keeps two threads for five times this when a peer dies as they connect, and a soak's faults come faster.
    mock.patch.object(group, "_CONNECT_SECONDS", 4.0).start()
    work(assignment, number, environment["WAYPOST_NODE"], host.address, tie_to_driver(assignment, number))
