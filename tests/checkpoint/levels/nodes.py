"""Ranks that play several nodes, and a state whose true values are known at every step and world size.

A job is a string with one letter per rank, its node's name: "aab" is two ranks on one node and a third on another. A
node is lost when its letter does not come back. One set of processes plays many jobs in turn, since each start is dear.
"""

import contextlib
import functools
import itertools
import logging
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

import waypost
from waypost.checkpoint.levels.node_store import NodeStore
from waypost.checkpoint.reports import DISK, MEMORY
from waypost.universal_format.storage import open_storage

ROWS, COLUMNS = 211, 1031


class CrashError(Exception):
    pass


@functools.cache
def first_ranks(size):
    """Every rank of the processes must ask for a size before it is used."""
    return dist.new_group(list(range(size)))


def truth(step):
    return torch.rand(ROWS, COLUMNS, generator=torch.Generator().manual_seed(step))


def rows_of(rank, size, even=False):
    """Unless `even`, later ranks get more."""
    power = 1 if even else 2
    return slice(ROWS * rank**power // size**power, ROWS * (rank + 1) ** power // size**power)


def state_at(step, rank, size, *, even=False, own=True):
    rows = rows_of(rank, size, even)
    state = {"weight": waypost.sharded(truth(step)[rows].clone(), (ROWS, COLUMNS), offset=(rows.start, 0))}
    state["step"] = step
    if own:
        state["tally"] = waypost.PerRank(torch.full((5,), step * 100 + rank))
        state["cursor"] = waypost.PerRank(f"{step}/{rank}")
    return state


def plain(state):
    """In a form that `==` compares exactly."""
    values = {key: value.value if isinstance(value, waypost.PerRank) else value for key, value in state.items()}
    return {key: value.numpy().tobytes() if torch.is_tensor(value) else value for key, value in values.items()}


def open_job(folder, rank, job, state, **options):
    options = {"group": first_ranks(len(job)), "timeout": 60, **options}
    return waypost.Checkpointer(folder / "run", state, staging_dir=folder / "memory", node=job[rank], **options)


@contextlib.contextmanager
def crashing(folder, rank, job, state, **options):
    """A Checkpointer whose program ends with an error, which leaves the nodes' memory as it is."""
    with contextlib.suppress(CrashError), open_job(folder, rank, job, state, **options) as checkpointer:
        yield checkpointer
        dist.barrier(first_ranks(len(job)))
        raise CrashError
    dist.barrier(first_ranks(len(job)))


def advance(state, step, rank, size, **shape):
    state.update(state_at(step, rank, size, **shape))
    torch.manual_seed(step * 100 + rank)


def snapshot(folder, rank, job, steps=(1,), *, even=False, **options):
    """The levels that the last step reached, and the stats."""
    state = state_at(0, rank, len(job), even=even)
    with crashing(folder, rank, job, state, **options) as checkpointer:
        for step in steps:
            advance(state, step, rank, len(job), even=even)
            levels = checkpointer.snapshot(step).wait().levels
    return levels, checkpointer.stats


class Restored(NamedTuple):
    report: waypost.RestoreReport
    # The whole state, and at the same world size the generator too, is that of the report's step.
    exact: bool

    @property
    def summary(self):
        return self.report.step, self.exact, self.report.bytes_by_level.keys() <= {"memory", "peer"}

    @property
    def skipped(self):
        return "\n".join(f"{what}: {why}" for what, why in self.report.skipped)


def restore(folder, rank, job, *, own=True, **options):
    """None on the ranks that the job leaves out."""
    first_ranks(len(job))
    if rank >= len(job):
        return None
    state = state_at(0, rank, len(job), own=own)
    torch.manual_seed(rank)
    with crashing(folder, rank, job, state, **options) as checkpointer:
        report = checkpointer.restore(skip=() if own else ["tally", "cursor"])
    drawn = torch.rand(4)
    expected = torch.rand(4, generator=torch.Generator().manual_seed(report.step * 100 + rank))
    exact = plain(state) == plain(state_at(report.step, rank, len(job), own=own))
    return Restored(report, exact and (not own or torch.equal(drawn, expected)))


def without(job, lost):
    """The job with new nodes in place of the lost ones."""
    return "".join(node.upper() if node in lost else node for node in job)


def losses(job, count):
    return ["".join(lost) for lost in itertools.combinations(dict.fromkeys(job), count)]


def node_store_of(folder, node, level=MEMORY):
    return NodeStore.of(
        level, str(folder / {MEMORY: "memory", DISK: "disk"}[level]), open_storage(folder / "run"), node
    )


def parts_on(folder, node, level=MEMORY):
    """The folder and record of each part of the node's newest checkpoint."""
    node_store = node_store_of(folder, node, level)
    found = node_store.held()
    newest = max(held.part.label.identity for held in found)
    return [(Path(node_store.path, held.folder), held) for held in found if held.part.label.identity == newest]


def invert(path, start=0, nbytes=-1):
    """Damage these bytes of a file. Doing it again mends them."""
    with open(path, "r+b") as file:
        file.seek(start)
        data = file.read(nbytes)
        file.seek(start)
        file.write(data.translate(bytes(range(255, -1, -1))))


@contextlib.contextmanager
def damaged(rank, places):
    """For all ranks, `invert` each of `places()` during the block."""
    found = places() if rank == 0 else []
    for place in found:
        invert(*place)
    dist.barrier()
    yield
    dist.barrier()
    for place in found:
        invert(*place)
    dist.barrier()


@contextlib.contextmanager
def logged_warnings():
    messages, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("waypost").addHandler(handler)
    try:
        yield messages
    finally:
        logging.getLogger("waypost").removeHandler(handler)
