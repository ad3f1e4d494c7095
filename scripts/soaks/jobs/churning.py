"""Bursts of faults on one job, which must be whole again and training after each burst."""

import random
import signal
import time
from collections import Counter

from scripts.soaks import at_least
from scripts.soaks.jobs import command, require
from scripts.soaks.jobs.gauges import Gauge
from scripts.soaks.jobs.nodes import ForkedNodes, RayNodes
from scripts.soaks.jobs.stage import Stage
from waypost.elastic.protocol.questions import AskDrain, AskSave, AskScale, AskUndrain
from waypost.universal_format.run_listing import read_run
from waypost.universal_format.storage import open_storage

LEAST, MOST, SPARES = 2, 4, 1
_ROOMS = 1, 2, 2, 2
_WEIGHTS = {"kill": 30, "freeze": 10, "stall": 5, "node loss": 12, "drain": 10, "preemption": 8, "join": 10}
_WEIGHTS |= {"lateness": 20, "undrain": 6, "save": 6}
# These end every worker, so they wait until the controller and one worker have had a life long enough to show a leak.
_LATE_WEIGHTS = {"controller loss": 16, "controller stop": 4, "all workers": 6}
# What the next fault of a burst waits for, so that faults also land inside recoveries.
_CUES = None, "aborted", "formed", "formed", "worker started", "healed", "restored", "saved"
_REPLICA_CUES = "replica broken", "replica formed", "replica formed"


def parser_for(kind, description, faults):
    parser = command.parser_for(kind, description, faults)
    parser.add_argument("--ray", action="store_true", help="on real Ray nodes, where a worker takes seconds to start")
    spared = "how many of the first faults spare the controller and one worker; by default 70%% of them"
    parser.add_argument("--sparing", type=at_least(0), metavar="FAULTS", help=spared)
    return parser


def soak(options, folder, program, **choices):
    # Ray's actors hold the interpreter's lock for longer, and share the cores with more.
    nodes, heartbeat_timeout = (RayNodes, 4.0) if options.ray else (ForkedNodes, 1.0)
    choices |= {"workers": (LEAST, MOST), "spares": SPARES, "heartbeat_timeout": heartbeat_timeout}
    # These also say how long gloo keeps a transfer that was cut midway.
    choices |= {} if options.ray else {"hang_timeout": 15, "idle_timeout": 15}
    with Stage(folder, program, choices, nodes(folder)) as stage:
        sparing = 0.7 * options.faults if options.sparing is None else options.sparing
        return Churn(stage, options.seed, heartbeat_timeout, choices.get("replica_size", 1)).run(
            options.faults, sparing, options.until
        )


class Churn:
    def __init__(self, stage, seed, heartbeat_timeout, replica_size):
        self.counts, self._replica_size = Counter(), replica_size
        self._stage, self._seed, self._heartbeat_timeout = stage, seed, heartbeat_timeout
        self._rooms = {stage.nodes.add(room): room for room in _ROOMS}
        self._spared = next(iter(self._rooms))
        # The workers that must be gone once the job has settled, and the nodes that go then.
        self._struck, self._draining = [], []
        self._job = stage.start()

    def run(self, faults, sparing, until):
        """Returns the lines of a report."""
        stage, job = self._stage, self._job
        self._settle()
        stage.until("the first save", lambda: job.saved, job)
        elders = [process for number, process in job.workers.items() if job.node_of[number] == self._spared]
        gauges = [Gauge("the controller", job.process), *(Gauge("a worker", elder) for elder in elders)]
        while (done := self.counts.total()) < faults and time.monotonic() < until:
            # A burst's choices do not depend on how the earlier ones went.
            self._random = random.Random(f"{self._seed} {done}")
            if done >= sparing:
                self._spared = None
            self._burst(min(self._random.choice((1, 1, 2, 2, 3)), faults - done))
            self._settle()
            for gauge in gauges:
                gauge.take(self.counts.total())
            stage.record(**{gauge.name: gauge.process.usage() for gauge in gauges})
        steps, digests = stage.finish(self._job)
        redone = [_steps_redone(controller) for controller in stage.controllers]
        return [
            f"{done} faults: {', '.join(f'{count} {kind}' for kind, count in self.counts.most_common())}",
            f"{sum(len(controller.of_kind('worker back')) for controller in stage.controllers)} late workers came back",
            f"{steps} steps; all {digests} states of workers and the last checkpoint are an undisturbed run's",
            f"{sum(map(len, redone))} rollbacks, of {max(map(max, filter(None, redone)), default=0)} steps at most",
            *(gauge.verdict() for gauge in gauges),
        ]

    def _burst(self, size):
        stage, weights = self._stage, _WEIGHTS | ({} if self._spared else _LATE_WEIGHTS)
        kinds = self._random.choices([*weights], [*weights.values()], k=size)
        cues = ["step", *self._random.choices(_CUES + _REPLICA_CUES * (self._replica_size > 1), k=size - 1)]
        with stage.hurrying():
            for kind, cue in zip(kinds, cues, strict=True):
                seen = len(self._job.events)
                if cue:
                    stage.happens(lambda cue=cue, seen=seen: self._job.of_kind(cue, since=seen), 0.5)
                stage.pass_time(self._random.uniform(0, 0.04 if cue == "step" else 0.01))
                stage.until("a worker to strike", self._targets, self._job)
                self.counts[kind] += 1
                stage.record(fault=self.counts.total(), kind=kind, after=cue, job=self._job.name)
                getattr(self, f"_{kind.replace(' ', '_')}")()

    def _settle(self):
        stage, job = self._stage, self._job
        stage.until("those who were struck to be gone", lambda: not any(one.is_alive for one in self._struck), job)
        stage.until("the job to be whole", lambda: job.is_whole(MOST, SPARES), job)
        seen = len(job.events)
        stage.until("a step", lambda: job.of_kind("step", since=seen), job)
        for node in self._draining:
            stage.nodes.kill(node)
        self._struck, self._draining = [], []
        errors = job.of_kind("error", "hung", "group stuck", "replica differs")
        require(not errors, f"no fault explains {errors[:1]}")

    def _targets(self):
        job = self._job
        return [
            process
            for number, process in job.workers.items()
            if job.node_of[number] != self._spared and process not in self._struck and process.is_alive
        ]

    def _pick(self, choices):
        return choices[int(self._random.random() * len(choices))]

    def _signal(self, number):
        for victim in [self._pick(targets)] if (targets := self._targets()) else []:
            victim.signal(number)
            self._struck.append(victim)

    def _kill(self):
        self._signal(signal.SIGKILL)

    def _freeze(self):
        self._signal(signal.SIGSTOP)

    def _preemption(self):
        self._signal(signal.SIGTERM)

    def _stall(self):
        """A worker or the controller wakes at about the time when a worker is given up on."""
        self._stop_for(self._pick([*self._targets(), self._job.process]), 0.7, 1.2)

    def _lateness(self):
        """A worker wakes while the others set it aside, or soon after they have gone on without it."""
        for victim in [self._pick(targets)] if (targets := self._targets()) else []:
            self._stop_for(victim, 0.1, 0.7)

    def _stop_for(self, victim, *heartbeat_timeouts):
        victim.signal(signal.SIGSTOP)
        self._stage.pass_time(self._random.uniform(*heartbeat_timeouts) * self._heartbeat_timeout)
        victim.signal(signal.SIGCONT)

    def _replaced_node(self):
        job = self._job
        used = {job.node_of[number] for number in job.workers} - {self._spared}
        node = self._pick([n for n in self._rooms if n in used] or [n for n in self._rooms if n != self._spared])
        self._struck += [process for number, process in job.workers.items() if job.node_of[number] == node]
        room = self._rooms.pop(node)
        self._rooms[self._stage.nodes.add(room)] = room
        return node

    def _node_loss(self):
        self._stage.nodes.kill(self._replaced_node())

    def _drain(self):
        self._draining.append(node := self._replaced_node())
        self._stage.nodes.drain(node, self._job)

    def _undrain(self):
        """The user takes a drain back, before or after its workers have left."""
        job = self._job
        used = {job.node_of[number] for number in job.workers} - {self._spared}
        for node in [self._pick(nodes)] if (nodes := [node for node in self._rooms if node in used]) else []:
            seen = len(job.events)
            job.ask(AskDrain(node))
            self._stage.pass_time(self._random.uniform(0, 0.1))
            job.ask(AskUndrain(node))
            self._stage.until("the undrain", lambda seen=seen: job.of_kind("undrained", since=seen), job)

    def _save(self):
        # The nodes start no worker while this waits, so the job must be able to go on as it is.
        if not self._struck and self._job.is_whole(MOST, SPARES):
            done, saved = self._job.step, self._job.ask(AskSave(60))["durable_step"]
            found = read_run(open_storage(self._stage.root)).choose().step
            require(done <= saved <= found, f"a save at step {done} claims step {saved}, and the root has {found}")

    def _join(self):
        """The job is scaled up by one replica, and later down."""
        job = self._job
        job.ask(AskScale(MOST + self._replica_size))
        self._stage.until("a newcomer", lambda: len(job.members) > MOST, job)
        self._stage.pass_time(self._random.uniform(0, 0.05))
        job.ask(AskScale(MOST))

    def _all_workers(self):
        for victim in self._targets():
            victim.signal(signal.SIGKILL)
            self._struck.append(victim)

    def _controller_loss(self):
        """Unless other faults of the burst have taken the state, this costs one step at most."""
        job, is_alone = self._job, not self._struck
        job.process.signal(signal.SIGKILL)
        self._stage.see_out(job)
        resumed = self._start_again()
        last = max((event["step"] + 1 for event in job.of_kind("step")[-1:]), default=0)
        require(not is_alone or resumed >= last - 1, f"{job.name} was killed at step {last}; the next got {resumed}")

    def _controller_stop(self):
        self._job.process.signal(signal.SIGTERM)
        self._stage.see_out(self._job)
        require((self._job.outcome or {}).get("outcome") == "stopped", f"SIGTERM led to {self._job.outcome}")
        self._start_again()

    def _start_again(self):
        stage = self._stage
        for node in self._draining:
            stage.nodes.kill(node)
        saved, self._draining = self._job.saved, []
        job = self._job = stage.start()
        stage.until("the job to resume", lambda: job.of_kind("restored"), job)
        resumed = job.of_kind("restored")[0]["step"]
        require(resumed >= saved, f"step {saved} was said to be saved, and {job.name} resumed from step {resumed}")
        return resumed


def _steps_redone(controller):
    return [event["step"] - event["to"] for event in controller.of_kind("rolled back")]
