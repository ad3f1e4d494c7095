"""Cut the network between a job's nodes, start a second job beyond the cut, and see that only one side commits."""

import os
import random
import signal
import sys
import time
from collections import Counter

from scripts.soaks.jobs import command, journal, network, require
from scripts.soaks.jobs.nodes import ForkedNodes
from scripts.soaks.jobs.stage import Stage
from waypost.universal_format.run_listing import read_run
from waypost.universal_format.storage import open_storage

_INSIDE = "WAYPOST_SOAK_HAS_NAMESPACE"
_HOSTS, _HEARTBEAT_TIMEOUT = 5, 1.0
# Both sides of a cut may have enough workers, so that no majority is what keeps them apart. All reach the root.
_CHOICES = {
    "workers": (2, _HOSTS),
    "deterministic": True,
    "heartbeat_timeout": _HEARTBEAT_TIMEOUT,
    "save_every": 5,
    "checkpoint_options": {"keep": 20},
}
_KINDS = "second job", "controller in the minority", "controller in the majority", "flicker", "workers apart"


def main(arguments):
    parser = command.parser_for("partition", __doc__, faults=50)
    if _INSIDE not in os.environ:
        parser.parse_args(arguments)
        if why := network.why_impossible():
            print(f"cannot make network namespaces, which takes root, util-linux and iproute2: {why}", file=sys.stderr)
            return 2
        again = ["unshare", "--net", sys.executable, "-m", "scripts.soaks", "partition", *arguments]
        os.execvpe("unshare", again, {**os.environ, _INSIDE: "1"})
    return command.run(parser, arguments, _soak)


def _soak(options, folder):
    with Stage(folder, "Loop", _CHOICES, ForkedNodes(folder)) as stage:
        return _Partitions(stage, network.Network(_HOSTS)).run(options.seed, options.faults, options.until)


class _Partitions:
    def __init__(self, stage, net):
        self._stage, self._net = stage, net
        stage.nodes.connects = net.connects
        self._nodes = {host: stage.nodes.add(1, host) for host in net.hosts}
        self._job = stage.start(net.hosts[0])
        # For each second job, the steps that the first went on for.
        self._overlaps = []

    def run(self, seed, faults, until):
        counts = Counter()
        self._settle()
        while (number := counts.total()) < faults and time.monotonic() < until:
            self._random, kind = random.Random(f"{seed} {number}"), _KINDS[number % len(_KINDS)]
            counts[kind] += 1
            self._stage.record(fault=number + 1, kind=kind, job=self._job.name)
            getattr(self, f"_{kind.replace(' ', '_')}")()
            self._net.heal()
            self._settle()
        steps, digests = self._stage.finish(self._job)
        for controller in self._stage.controllers:
            _check_one_group_per_step(controller)
        return [
            f"{number} partitions: {', '.join(f'{count} {kind}' for kind, count in counts.items())}",
            f"{steps} steps; all {digests} states of workers and the last checkpoint are an undisturbed run's",
            "no worker went on without its controller, and no job saved once another had stepped",
            f"a job that was taken over ended within {max(self._overlaps, default=0)} steps",
        ]

    def _settle(self):
        self._stage.until("the job to be whole", lambda: self._job.is_whole(_HOSTS, 0), self._job)
        self._await_step(self._job)
        writers = self._writers()
        require(writers == sorted(writers), f"the root's checkpoints are by these jobs in turn: {writers}")

    def _await_step(self, job):
        seen = len(job.events)
        self._stage.until(f"a step of {job.name}", lambda: job.of_kind("step", since=seen), job)

    def _writers(self):
        return [round(checkpoint.metrics["job"]) for checkpoint in read_run(open_storage(self._stage.root)).checkpoints]

    def _others(self, count):
        return self._random.sample([host for host in self._net.hosts if host != self._job.host], count)

    def _cut_off(self, far):
        """Returns a check that no worker there has applied a step that was decided after the cut."""
        stage, job = self._stage, self._job
        with stage.hurrying():
            self._await_step(job)
            stage.pass_time(self._random.uniform(0, 0.04))
            self._net.cut_off(far)
        # A step is logged before any worker is told of it.
        stage.pass_time(0)
        decided, nodes = job.step, {self._nodes[host] for host in far}

        def check():
            late = [entry for entry in journal.read(job.journal) if entry.node in nodes and entry.step >= decided]
            require(not late, f"cut off at step {decided}, {job.name} went on to {late[:1]}")

        return check

    def _sit_out(self, far):
        """Until the controller has given up on all who are there, and goes on or waits."""
        job, check = self._job, self._cut_off(far)
        nodes, seen = {self._nodes[host] for host in far}, len(job.events)
        self._stage.until("the cut to be noticed", lambda: nodes.isdisjoint(map(job.node_of.get, job.workers)), job)
        if _HOSTS - len(far) >= _CHOICES["workers"][0]:
            self._await_step(job)
        else:
            self._stage.until("the job to wait", lambda: job.of_kind("waiting", since=seen), job)
        check()

    def _controller_in_the_majority(self):
        self._sit_out(self._others(self._random.choice((1, 2))))

    def _controller_in_the_minority(self):
        self._sit_out(self._others(self._random.choice((3, 4))))

    def _flicker(self):
        """It heals at about the time when the controller gives up."""
        check = self._cut_off(self._others(self._random.randint(1, 4)))
        self._stage.pass_time(self._random.uniform(0.3, 1.2) * _HEARTBEAT_TIMEOUT)
        check()

    def _workers_apart(self):
        """All reach the controller, which therefore sees nothing wrong."""
        self._net.keep_apart(self._others(4))
        self._stage.pass_time(0)
        decided = self._job.step
        self._stage.pass_time(1.2 * _HEARTBEAT_TIMEOUT)
        if len(self._job.members) == _HOSTS:
            require(self._job.step <= decided + 1, "steps were committed by workers who cannot reach each other")

    def _second_job(self):
        stage, old, far = self._stage, self._job, self._others(self._random.randint(2, 4))
        heals_first, sleeps, loses_writer = (self._random.random() < 0.5 for _ in range(3))
        check = self._cut_off(far)
        new = self._job = stage.start(far[0])
        stage.until("the second job to restore", lambda: new.of_kind("restored"), new)
        if sleeps:
            old.process.signal(signal.SIGSTOP)
        stage.until("the second job's first step", lambda: journal.read(new.journal), new)
        number, began, saved = stage.controllers.index(old), old.step, self._writers()
        check()
        if loses_writer and old.members[0] in old.workers:  # its successor claims the root anew
            old.workers[old.members[0]].signal(signal.SIGKILL)
        if heals_first:
            self._net.heal()
        if sleeps:
            stage.until("the second job's first save", lambda: new.saved, new)
            old.process.signal(signal.SIGCONT)

        def has_ended():
            writers = self._writers()
            require(writers.count(number) <= saved.count(number), f"{old.name} saved after {new.name} had stepped")
            require(writers == sorted(writers), f"the root's checkpoints are by these jobs in turn: {writers}")
            return not old.process.is_alive

        stage.until(f"{old.name} to give way", has_ended, new)
        self._net.heal()
        stage.see_out(old)
        require("taken over" in (old.outcome or {}).get("error", ""), f"{old.name} ended with {old.outcome}")
        self._overlaps.append(old.step - began)
        stage.until("the second job's first save", lambda: new.saved, new)
        require(not new.of_kind("save failed"), f"{new.name} could not save: {new.of_kind('save failed')[:1]}")


def _check_one_group_per_step(controller):
    """Whoever applied a step was in the one generation that it was committed in, unless it was rolled back."""
    members, entitled, step = {}, set(), 0
    for event in controller.of_kind("formed", "step", "restored"):
        if event["event"] == "formed":
            members[event["generation"]] = event["workers"]
        elif event["event"] == "restored":
            step = event["step"]
        else:
            require(event["step"] == step, f"{controller.name} committed step {event['step']} in place of {step}")
            entitled |= {(step, worker) for worker in members[event["generation"]]}
            step += 1
    strays = [entry for entry in journal.read(controller.journal) if (entry.step, entry.worker) not in entitled]
    require(not strays, f"{controller.name} never committed {strays[:1]}")
