"""Peer memory beside forked loader workers."""

import torch
import torch.distributed as dist

from tests.checkpoint.faults import wait_until
from tests.checkpoint.levels import nodes
from tests.ranks import run_ranks
from waypost.checkpoint.levels import server


def forks_between_snapshots(rank, folder):
    server._IDLE_SECONDS = 1
    state = nodes.state_at(1, rank, 2)
    with nodes.open_job(folder, rank, "ab", state, timeout=20) as checkpointer:
        checkpointer.snapshot(1).wait()
        batches = iter(torch.utils.data.DataLoader(range(9), num_workers=2, multiprocessing_context="fork"))
        next(batches)
        # The server closes the idle connections, which were open when the workers were forked.
        wait_until(lambda: not checkpointer._engine._session.cluster.server._listener._connections)
        dist.barrier()
        return checkpointer.snapshot(2).wait().levels, checkpointer.save(3).wait().levels


def test_a_connection_that_was_open_at_the_fork_stalls_nothing(tmp_path):
    assert run_ranks(2, forks_between_snapshots, tmp_path) == [(("memory", "peer"), ("memory", "peer", "root"))] * 2
