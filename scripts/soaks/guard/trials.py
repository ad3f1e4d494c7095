"""The promises about bad steps, each as a job with faults and a measure of how it went.

The soak requires the outcomes, and `scripts/benchmark guard` shows them.
"""

import random
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import waypost
from scripts.soaks.guard.programs import FAULTS, Plan, elastic_program, guarded_loop, loss_of, plain_loop
from tests.elastic.forked import ForkedCluster
from waypost import elastic

MODES = ("loop", "sharded", "pipeline")
WORKERS, AUDIT_EVERY = 4, 5


class Faults(NamedTuple):
    caught: int
    named: int  # with the right worker, and no other
    replaced: int  # the nodes that were kept out
    is_exact: bool


def run_job(plan, folder, workers=WORKERS, spares=1, **options):
    """Each worker is on a node of its own, and there is always another node."""
    folder = Path(tempfile.mkdtemp(dir=folder))
    options = {"checkpoint": folder / "root", "events": folder / "events.jsonl", "deterministic": True} | options
    if plan.mode == "sharded":
        options["replica_size"] = 2
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WAYPOST_HOME", str(folder))
        ForkedCluster(patch).nodes = {f"node-{number}": 1 for number in range(2 * len(plan.faults) + 10)}
        return elastic.run(partial(elastic_program, plan), workers=workers, spares=spares, **options)


def events_of(result, kind):
    return [event for event in result.events if event["event"] == kind]


def are_equal(weights, truth):
    return weights.keys() == truth.keys() and all(torch.equal(weights[name], truth[name]) for name in truth)


def strike_workers(mode, folder, seed, count):
    """`count` faults, each on a random worker in one try at one step."""
    chance, marks = random.Random(seed), Path(tempfile.mkdtemp(dir=folder))
    steps = chance.sample(range(2, 3 * count + 2), count)
    faults = {step: (chance.randrange(WORKERS), chance.choice(FAULTS)) for step in steps}
    plan = Plan(3 * count + 4, mode, marks, faults)
    result = run_job(plan, folder)
    vetoed, blamed = {event["step"] for event in events_of(result, "step vetoed")}, events_of(result, "worker at fault")
    named = 0
    for step in steps:
        pids = {event["pid"] for event in blamed if event["step"] == step}
        named += pids == {int((marks / str(step)).read_text())}
    excluded = len(events_of(result, "node excluded"))
    return Faults(len(vetoed & {*steps}), named, excluded, are_equal(result.value, plain_loop(plan)))


def flip_bits(mode, folder, seed):
    """How many audits it takes to name a worker that flips one bit. None if it is never named, or another is."""
    chance, marks = random.Random(seed), Path(tempfile.mkdtemp(dir=folder))
    first = chance.randrange(3, 3 + AUDIT_EVERY)
    plan = Plan(first + 4 * AUDIT_EVERY, mode, marks, flipping=(first, chance.randrange(WORKERS)))
    result = run_job(plan, folder, spares=2, guard=waypost.Guard(audit_every=AUDIT_EVERY))
    blamed = events_of(result, "worker at fault")
    if {event["pid"] for event in blamed} != {int((marks / str(first)).read_text())}:
        return None
    return (blamed[0]["step"] - first) // AUDIT_EVERY + 1


def train(plan, folder, **options):
    """The last weights and the number of rollbacks, of an elastic job or of `ckpt.steps` in this process."""
    if plan.mode == "plain":
        weights, lineage = guarded_loop(plan, tempfile.mkdtemp(dir=folder))
        return weights, lineage.guard.get("totals", {}).get("rollback", 0)
    result = run_job(plan, folder, spares=0, **options)
    return result.value, len(events_of(result, "rolled back"))


def poison_batches(mode, folder, seed):
    """Whether the weights are those of a plain loop that leaves three poisoned batches out."""
    plan = Plan(20, mode, poisoned=tuple(random.Random(seed).sample(range(20), 3)))
    return are_equal(train(plan, folder)[0], plain_loop(plan))


def diverge(mode, folder, seed, steps):
    """The last loss of a healthy run; and after five steps at too high a rate, with no guard and with one."""
    first = random.Random(seed).randrange(steps // 3, steps // 2)
    plan = Plan(steps, mode, surge=range(first, first + 5))
    return [*map(loss_of, (plain_loop(Plan(steps)), plain_loop(plan), train(plan, folder, workers=2)[0]))]
