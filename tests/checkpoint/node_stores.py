"""Jobs that die, and a view of what they leave on this machine."""

import contextlib
import os
import signal
from pathlib import Path

import torch.distributed as dist

import waypost
from tests.checkpoint.faults import move_to, state_at, step_of
from tests.ranks import start_ranks
from waypost.checkpoint.levels.node_store import node_stores_here
from waypost.checkpoint.options import DEFAULT_FOLDER
from waypost.universal_format.storage import open_storage


def die():
    """SIGKILL, once every rank has come this far."""
    if dist.is_initialized():
        with contextlib.suppress(RuntimeError):  # the first to leave the barrier may break it for the others
            dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def run_until_killed(world_size, fn, *args, **kwargs):
    with start_ranks(world_size, fn, *args, **kwargs) as ranks:
        outcomes = ranks.outcomes()
    assert {outcome.exit_code for outcome in outcomes} == {-signal.SIGKILL}, [o.describe() for o in outcomes]


def advance(checkpointer, steps, saves=()):
    for step in steps:
        move_to(checkpointer.state, step)
        (checkpointer.save(step) if step in saves else checkpointer.snapshot(step, block=True)).wait()


def advance_and_die(rank, url, steps, saves=(), **options):
    checkpointer = waypost.Checkpointer(url, state_at(0), **options)
    checkpointer.restore()
    advance(checkpointer, steps, saves)
    checkpointer.wait()
    die()


def restart(rank, url, step=None, **options):
    """The report of a restart on the same machine, once the state is seen to be at its step."""
    state = state_at(0)
    with waypost.Checkpointer(url, state, **options) as checkpointer:
        report = checkpointer.restore(step=step)
    assert step_of(state) == report.step
    return report


def node_stores_of(url, staging_dir=DEFAULT_FOLDER, local_dir=None):
    return node_stores_here(str(staging_dir), local_dir and str(local_dir), open_storage(url))


def folders_of(url, **places):
    return [
        Path(node_store.path, folder) for node_store in node_stores_of(url, **places) for folder in node_store.folders()
    ]


def parts_of(url, level="memory", **places):
    """The step and folder of each whole part, by step."""
    node_stores = [node_store for node_store in node_stores_of(url, **places) if node_store.level == level]
    return sorted(
        (held.part.label.step, Path(node_store.path, held.folder))
        for node_store in node_stores
        for held in node_store.held()
    )


def steps_on(url, level="memory", **places):
    return [step for step, _ in parts_of(url, level, **places)]


def damage(path):
    """A bit of the weight, whatever else the file holds."""
    contents = bytearray(path.read_bytes())
    contents[8192] ^= 1
    path.write_bytes(contents)
