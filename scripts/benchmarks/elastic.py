"""Measure elastic training with its default settings, beside Ray Train, torchrun and tuned torchft.

The peers listen on every interface, so all of it runs in a network namespace that has only loopback.
"""

import argparse
import fcntl
import logging
import os
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from importlib.metadata import PackageNotFoundError, version
from itertools import count, pairwise
from math import inf
from pathlib import Path
from statistics import median
from typing import Any

from scripts.benchmarks.elastic_trace import (
    BETWEEN,
    FREEZE,
    LOOPBACK,
    MID_STEP,
    REPLICA_SIZE,
    ROUND_STEPS,
    SPARE,
    WORKERS,
    Mark,
    Recovery,
    Running,
)
from scripts.benchmarks.measure import CORES, judge, show
from waypost.elastic.driver import registry
from waypost.elastic.driver.event_log import parse_events
from waypost.elastic.protocol.questions import AskScale, AskStatus
from waypost.runtime.ray_connection import without_api_server

_UNSHARE = ["unshare", "--map-root-user", "--net", "--uts"]
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_FROZEN_LIMIT_SECONDS = 20
_FAILURE_SECONDS, _CALM_SECONDS = 20, 15
_ROUNDS_IN_A_JOB = 3
_USUAL_STEPS, _BUSY_STEPS = 5, 1000
SYSTEMS = ("waypost", "torchft", "torchrun", "Ray Train")
_folders = count()


def _start(program: str, folder: Path, workers: int = WORKERS, **environment: str) -> Running:
    # A short name, since Ray's sockets go in there.
    return Running(program, folder / str(next(_folders)), workers, **environment)


def _for_each_round(program: str, folder: Path, rounds: int) -> Generator[Running, None, None]:
    """A new job every few rounds, since waypost backs off from newcomers that are killed again and again."""
    for done in range(0, rounds, _ROUNDS_IN_A_JOB):
        with _start(program, folder) as running:
            yield from [running] * min(rounds - done, _ROUNDS_IN_A_JOB)


def _report(label: str, recoveries: list[Recovery]) -> Recovery:
    times, lost = sorted(seconds for seconds, _ in recoveries), max(steps for _, steps in recoveries)
    show(label, median(times), "s", f"{_spread(times)}; at most {lost} steps lost")
    return Recovery(median(times), lost)


def _spread(times: list[float]) -> str:
    return f"of {len(times)}, from {min(times):.3f} to {max(times):.3f}"


def kill(folder: Path, repeats: int, systems: Sequence[str]) -> None:
    """SIGKILL of one of three workers, to the next step. torchrun and Ray Train save every 10 steps."""
    found = {}
    for program in systems:
        with closing(_for_each_round(program, folder, repeats if program in ("waypost", "torchft") else 1)) as jobs:
            rounds = [{fault: running.recover_from(fault) for fault in (BETWEEN, MID_STEP)} for running in jobs]
        for fault in (BETWEEN, MID_STEP):
            found[program, fault] = _report(f"{program}, {fault}", [both[fault] for both in rounds])
    for fault in (BETWEEN, MID_STEP) if {"waypost", "torchft"} <= {*systems} else ():
        ours, theirs = found["waypost", fault], found["torchft", fault]
        judge(f"torchft / waypost, {fault}", theirs.seconds / ours.seconds, "x", 2, at_least=True)
        judge(f"waypost's steps lost, {fault}", ours.steps_lost, "", 0)


def sharded_kill(folder: Path, repeats: int, systems: Sequence[str]) -> None:
    """SIGKILL of one worker of three replicas of two FSDP2 ranks, between steps and in mid-step by turns."""
    found = {}
    for system in (system for system in systems if system in ("waypost", "torchft")):
        recoveries, absences = [], []
        with _start(f"{system}, sharded", folder, WORKERS * REPLICA_SIZE) as running:
            for turn in range(repeats):
                recoveries.append(running.recover_from((BETWEEN, MID_STEP)[turn % 2]))
                absences.append(running.time_until_whole())
        found[system] = _report(f"{system}, to the next step", recoveries)
        show(f"{system}, until all replicas train again", median(absences), "s", _spread(absences))
    if len(found) == 2:
        judge("waypost / torchft", found["waypost"].seconds / found["torchft"].seconds, "x", 1)
        judge("waypost's steps lost", found["waypost"].steps_lost, "", 0)


def heal(folder: Path, repeats: int, systems: Sequence[str]) -> None:
    """How long a worker with 1.1 GB of state pauses for the replacement of its peer, beside one transfer by gloo."""
    from scripts.benchmarks.elastic_training import Huge, raw_transfers

    transfers = raw_transfers(Huge.nbytes, 5)
    show("a raw transfer", median(transfers), "s", _spread(transfers))
    for system in (system for system in systems if system in ("waypost", "torchft")):
        with _start(f"{system}, 1 GB", folder, 2) as running:
            running.until(lambda: len(running.steps(0, 2)) >= 6)
            pauses, steps = zip(*(_replacement_pause(running) for _ in range(repeats)), strict=True)
        show(f"{system}, a step", median(steps), "s", _spread(steps))
        show(f"{system}, the pause", median(pauses), "s", _spread(pauses))
        limit = 1.5 if system == "waypost" else None
        judge(f"{system}, the pause / a raw transfer", median(pauses) / median(transfers), "x", limit)


def _replacement_pause(running: Running) -> tuple[float, float]:
    """Kill rank 1. Return how much longer its replacement's first two steps take than usual, and the usual."""
    known = {mark.pid for mark in running.marks}
    survivor = next(mark.pid for mark in reversed(running.marks) if mark.rank == 0)
    running.kill_rank(1)
    first, *_ = running.until(lambda: [mark for mark in running.marks if mark.pid not in known])
    running.until(lambda: running.marks[-1].done > first.done + _USUAL_STEPS + 1)
    ends = {mark.done - first.done: mark.time for mark in running.marks if mark.pid == survivor}
    usual = median(ends[at + 1] - ends[at] for at in range(1, _USUAL_STEPS + 1))
    return ends[1] - ends[-1] - 2 * usual, usual


def node(folder: Path, repeats: int, systems: Sequence[str]) -> None:
    """SIGKILL of one of three Ray nodes, to the first step without its worker, which trains on until it notices."""
    with _cluster() as (address, add_node, kill_node), _start("waypost", folder, RAY_ADDRESS=address) as running:
        times, gaps = [], []
        for _ in range(repeats):
            add_node()
            running.settle(WORKERS)
            killed = kill_node()
            first, *_ = running.until(lambda since=killed: running.steps(since, WORKERS - 1))
            times.append(first.time - killed)
            gaps.append(_longest_gap(running, killed, first))
    judge(f"waypost ({_spread(times)})", median(times), "s", 2)
    show("waypost's longest gap between steps", median(gaps), "s", _spread(gaps))
    if "Ray Train" not in systems:
        return
    with _cluster() as (address, add_node, kill_node):
        add_node()
        with _start("Ray Train", folder, RAY_ADDRESS=address) as running:
            running.settle(WORKERS)
            add_node()  # it cannot shrink, so a node stands ready
            running.settle(WORKERS)
            old, killed = {mark.pid for mark in running.marks}, kill_node()
            first, *_ = running.until(lambda: [mark for mark in running.steps(killed) if mark.pid not in old])
    show("Ray Train, once", first.time - killed, "s")
    show("Ray Train's longest gap between steps", _longest_gap(running, killed, first), "s")


@contextmanager
def _cluster() -> Iterator[tuple[str, Callable[[], None], Callable[[], float]]]:
    """A head and two nodes. Yields the address, what adds a node, and what kills the oldest and tells when."""
    from ray.cluster_utils import Cluster

    logging.getLogger("ray").setLevel(logging.ERROR)
    size, nodes = {"object_store_memory": 1 << 27}, list[Any]()
    with without_api_server():
        cluster = Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False, **size})

    def add_node() -> None:
        nodes.append(cluster.add_node(num_cpus=1, **size))

    def kill_node() -> float:
        now = time.monotonic()
        cluster.remove_node(nodes.pop(0), allow_graceful=False)
        return now

    try:
        for _ in range(WORKERS - 1):
            add_node()
        yield cluster.address, add_node, kill_node
    finally:
        cluster.shutdown()


def _longest_gap(running: Running, since: float, last: Mark) -> float:
    times = [mark.time for mark in running.steps(0) if mark.time <= last.time]
    return max(after - before for before, after in pairwise(times) if after > since)


def frozen(folder: Path, repeats: int, systems: Sequence[str]) -> None:
    """SIGSTOP of one of three workers between steps, to the next step. waypost's victim then wakes and rejoins."""
    recoveries = []
    with closing(_for_each_round("waypost", folder, repeats)) as jobs:
        for running in jobs:
            recoveries.append(running.recover_from(FREEZE))
            os.kill(next(mark.pid for mark in reversed(running.marks) if mark.is_fault), signal.SIGCONT)
    ours = _report("waypost", recoveries)
    judge("waypost, to the next step", ours.seconds, "s", 0.3)
    judge("waypost's steps lost", ours.steps_lost, "", 0)
    for program in (system for system in systems if system != "waypost"):
        with _start(program, folder) as running:
            seconds, lost = running.recover_from(FREEZE, _FROZEN_LIMIT_SECONDS)
        if seconds == inf:
            show(f"{program}: no step in", _FROZEN_LIMIT_SECONDS, "s")
        else:
            show(f"{program}, once, {lost} steps lost", seconds, "s")


def busy(folder: Path, repeats: int, systems: Sequence[str]) -> None:
    """1,000 steps of three healthy workers, while two other processes spin for each core."""
    with ExitStack() as stack:
        running = stack.enter_context(_start("waypost", folder))
        running.settle(WORKERS)
        for _ in range(2 * CORES):
            spinner = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(spinner.kill)
        first, began = running.marks[-1].done, time.monotonic()
        running.until(lambda: running.marks[-1].done >= first + _BUSY_STEPS)
        show("a step", (time.monotonic() - began) / _BUSY_STEPS, "s")
        log = Path(registry.ask(running.folder.name, AskStatus(), 60)["event_log"])
        late = [event for event in parse_events(log.read_bytes()) if event["event"] == "worker late"]
    judge("workers set aside", len(late), "", 0)


def join(folder: Path, repeats: int, systems: Sequence[str]) -> None:
    """From calling for a third worker, which has built its model and waits, to the first step of all three."""
    ours, theirs = [], []
    with _start("waypost with a spare", folder) as running:
        name = running.folder.name
        running.settle(WORKERS - 1)
        for _ in range(repeats):
            running.until(lambda: _fresh_spares(name))
            ours.append(_time_to_join(running, lambda: registry.ask(name, AskScale(WORKERS), 60)))
            registry.ask(name, AskScale(WORKERS - 1), 60)
    judge(f"waypost ({_spread(ours)})", median(ours), "s", 0.5)
    if "torchft" not in systems:
        return
    with _start("torchft with a spare", folder) as running:
        for _ in range(repeats):
            running.until((running.folder / SPARE).exists)
            theirs.append(_time_to_join(running, (running.folder / SPARE).unlink))
    show("torchft", median(theirs), "s", _spread(theirs))


def _time_to_join(running: Running, call: Callable[[], object]) -> float:
    running.settle(WORKERS - 1)
    called = time.monotonic()
    call()
    first, *_ = running.until(lambda: running.steps(called, WORKERS))
    # Left alive, the newcomer would be the next spare, and one that has trained before.
    running.recover_from(BETWEEN)
    return first.time - called


def _fresh_spares(name: str) -> bool:
    states = [worker["state"] for worker in registry.ask(name, AskStatus(), 60)["workers"]]
    return len(states) == WORKERS and "spare" in states


def restart(folder: Path, repeats: int, systems: Sequence[str]) -> None:
    """SIGKILL of one of three FSDP2 ranks that take a snapshot at every step, in mid-step, to the next step."""
    found = []
    for program in ("waypost, FSDP2", "torchrun, FSDP2"):
        with _start(program, folder) as running:
            found.append(_report(program, [running.recover_from(MID_STEP) for _ in range(repeats)]))
    ours, theirs = found
    judge("torchrun / waypost", theirs.seconds / ours.seconds, "x", 4, at_least=True)
    judge("waypost's steps lost", ours.steps_lost, "", 2)


def steady(folder: Path, repeats: int, systems: Sequence[str]) -> None:
    """Steps with no faults on two workers. The jobs take turns, and all processes of the others are stopped."""
    programs = ("plain DDP", "waypost, in rounds", "deterministic, in rounds")
    ddp, ours, deterministic = _step_times(programs, folder, 2, 2 * repeats)
    judge("a step of plain DDP", median(ddp), "s", 0.1, at_least=True)
    show("a step of waypost", median(ours), "s")
    show("a step with deterministic=True", median(deterministic), "s")
    ratios = [mine / theirs for mine, theirs in zip(ours, ddp, strict=True)]
    judge(f"waypost / DDP ({_spread(ratios)})", median(ratios), "x", 1.05)
    ratios = [exact / usual for exact, usual in zip(deterministic, ours, strict=True)]
    show("deterministic / waypost", median(ratios), "x", _spread(ratios))


def guarded(folder: Path, repeats: int, systems: Sequence[str]) -> None:
    """The same steps with and without the guard against bad steps."""
    without, ours = _step_times(("no guard, in rounds", "waypost, in rounds"), folder, 2, 13 * repeats)
    show("a step with guard=False", median(without), "s")
    percents = [100 * (mine / theirs - 1) for mine, theirs in zip(ours, without, strict=True)]
    judge(f"added by the guard ({_spread(percents)})", median(percents), "%", 2)


def sharded_steady(folder: Path, repeats: int, systems: Sequence[str]) -> None:
    """Steps with no faults on two replicas of two FSDP2 ranks, in turns with stock HSDP under torchrun."""
    hsdp, ours = _step_times(("plain HSDP", "waypost, sharded, in rounds"), folder, 2 * REPLICA_SIZE, 2 * repeats)
    show("a step of plain HSDP", median(hsdp), "s")
    show("a step of waypost", median(ours), "s")
    ratios = [mine / theirs for mine, theirs in zip(ours, hsdp, strict=True)]
    judge(f"waypost / HSDP ({_spread(ratios)})", median(ratios), "x", 1.05)


def _step_times(programs: Sequence[str], folder: Path, workers: int, turns: int) -> list[tuple[float, ...]]:
    """For each program, the time of a step in each of its turns."""
    with ExitStack() as stack:
        jobs = [stack.enter_context(_start(program, folder, workers)) for program in programs]
        for job in jobs:
            (job.folder / "round-0").touch()
        for job in jobs:
            _finish_round(job, 0)
        for job in jobs:
            job.signal(signal.SIGSTOP)
        rounds = [[_take_turn(job, number) for job in jobs] for number in range(1, turns + 1)]
    return list(zip(*rounds, strict=True))


def _take_turn(job: Running, number: int) -> float:
    """The mean time from step to step, leaving out the two in which the job wakes up."""
    job.signal(signal.SIGCONT)
    (job.folder / f"round-{number}").touch()
    _finish_round(job, number)
    job.signal(signal.SIGSTOP)
    times = [mark.time for mark in job.marks if mark.rank == 0][-(ROUND_STEPS - 1) :]
    return (times[-1] - times[0]) / (len(times) - 1)


def _finish_round(job: Running, number: int) -> None:
    job.until(lambda: sum(mark.done == (number + 1) * ROUND_STEPS for mark in job.marks) == job.workers)


def goodput(folder: Path, repeats: int, systems: Sequence[str]) -> None:
    """Useful steps a minute on three workers: with no faults, and then with a SIGKILL of one every 20 s."""
    for system in systems:
        with _start(f"{system}, paced", folder) as running:
            running.settle(WORKERS)
            began = time.monotonic()
            moments = [began + _CALM_SECONDS + turn * _FAILURE_SECONDS for turn in range(repeats + 1)]
            for turn, moment in enumerate(moments[:-1]):
                running.run_until(moment)
                running.kill_rank(turn % WORKERS)
            running.run_until(moments[-1])
        # The others keep the global batch with fewer workers, or wait.
        shrinks = system == "torchft"
        calm = _useful_rate(running, began, moments[0], shrinks)
        rate = _useful_rate(running, moments[0], moments[-1], shrinks)
        show(f"{system}, no faults", calm, "/min")
        show(f"{system}, {repeats} kills", rate, "/min", f"{rate / calm:.0%} of that")
        times = sorted({moments[0], moments[-1], *(mark.time for mark in running.steps(moments[0], WORKERS))})
        absences = [after - before for before, after in pairwise(times) if after - before > 1] or [0]
        show(f"{system}, until all three train again", median(absences), "s", _spread(absences))


def _useful_rate(running: Running, start: float, stop: float, shrinks: bool) -> float:
    """Doing a step again earns nothing. If the batch `shrinks` with the workers, a step counts as that part of one."""
    first = {mark.done: mark for mark in reversed(running.steps(0))}
    new = [mark for mark in first.values() if start < mark.time <= stop]
    return 60 * sum(mark.world_size / WORKERS if shrinks else 1 for mark in new) / (stop - start)


PARTS = {
    part.__name__: part
    for part in (kill, node, frozen, busy, join, heal, restart, steady, guarded, sharded_kill, sharded_steady, goodput)
}


def _isolate(arguments: list[str]) -> None:
    """Start again in new namespaces, and there bring loopback up under the host's name."""
    if "BENCHMARK_ISOLATED" not in os.environ:
        if subprocess.run(["env", *_UNSHARE, "true"], check=False).returncode:
            raise SystemExit(f"`{' '.join(_UNSHARE)}` must work here; allow user namespaces, or run as root")
        command = [*_UNSHARE, sys.executable, "-m", "scripts.benchmarks", "elastic", *arguments]
        os.execvpe(command[0], command, os.environ | LOOPBACK | {"BENCHMARK_ISOLATED": "1", "OMP_NUM_THREADS": "1"})
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    socket.sethostname("localhost")


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark elastic", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    leaves_out = "node, frozen, busy and join always run waypost; restart and the steady ones have their own"
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS, help=leaves_out)
    parser.add_argument("--repeats", type=int, default=3, help="faults of each cheap kind; the median is shown")
    options = parser.parse_args(arguments)
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    uses_torchft = not {"kill", "frozen", "join", "heal", "sharded_kill", "goodput"}.isdisjoint(options.parts)
    try:
        names = ["torch", "ray", *(["torchft"] if "torchft" in options.systems and uses_torchft else [])]
        versions = ", ".join(f"{name} {version(name)}" for name in names)
    except PackageNotFoundError as error:
        parser.error(f"{error.name} is missing; install waypost with its benchmark extra")
    _isolate(arguments)
    # The programs run in sessions of their own, and would train on for ever.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    print(f"{versions}, {CORES} cores")
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        os.environ.pop("RAY_ADDRESS", None)
        os.environ.update(WAYPOST_HOME=folder, RAY_TMPDIR=folder, BENCHMARK_MEMORY=memory)
        for name in options.parts:
            print(f"{name}: {PARTS[name].__doc__}", flush=True)
            PARTS[name](Path(folder), options.repeats, options.systems)
