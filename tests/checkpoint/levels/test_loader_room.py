"""Slots and parity leave room in /dev/shm for loader workers, and snapshots protect the run all the same."""

import os
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import waypost
from tests.checkpoint.levels import nodes
from tests.ranks import run_ranks
from waypost.runtime.memory import loader_reserve

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
# What each of two ranks stages.
SHARE = nodes.ROWS * nodes.COLUMNS * 4 // 2


@pytest.mark.parametrize(
    ("total", "reserve"), [(64 * MIB, 60 * MIB), (GIB + 512 * MIB, GIB), (16 * GIB, 8 * GIB), (1024 * GIB, 32 * GIB)]
)
def test_the_reserve_follows_the_size_of_shared_memory_and_applies_nowhere_else(total, reserve):
    with mock.patch("os.statvfs", return_value=SimpleNamespace(f_blocks=total // KIB, f_frsize=KIB)):
        assert (loader_reserve("/dev/shm"), loader_reserve("/proc")) == (reserve, 0)


def snapshots_in_small_memory(rank, folder, memory, allowed):
    """Each node's /dev/shm looks so small that waypost may take `allowed` bytes of it."""
    tempfile.tempdir = str(folder)
    own, real = Path(memory, str(rank)), os.statvfs

    def used():
        return sum(path.stat().st_blocks * 512 for path in own.rglob("*") if path.name in ("buffer", "parity"))

    def statvfs(path):
        if not str(path).startswith(memory):
            return real(path)
        return SimpleNamespace(f_frsize=1, f_blocks=16 * allowed, f_bavail=16 * allowed - used())

    own.mkdir()
    state, levels, most = nodes.state_at(0, rank, 2, even=True), [], 0
    with (
        mock.patch("os.statvfs", statvfs),
        nodes.logged_warnings() as warnings,
        waypost.Checkpointer(folder / "run", state, staging_dir=own, node=str(rank)) as checkpointer,
    ):
        for step in range(1, 5):
            nodes.advance(state, step, rank, 2, even=True)
            levels.append(set(checkpointer.snapshot(step).wait().levels))
            most = max(most, used())
        state["weight"].zero_()
        assert checkpointer.restore().step == 4
        assert torch.equal(state["weight"], nodes.truth(4)[nodes.rows_of(rank, 2, even=True)])
        dist.barrier()
    return levels, most, "".join(warnings)


@pytest.mark.parametrize(("shares", "first"), [(0.5, "disk"), (1.5, "disk"), (3.5, "memory")])
def test_what_would_take_the_workers_room_goes_to_disk_with_its_parity(tmp_path, shares, first):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        results = run_ranks(2, snapshots_in_small_memory, tmp_path, memory, allowed := int(shares * SHARE))
    for levels, most, warnings in results:
        assert levels == [{first, "peer"}, {"disk", "peer"}] * 2
        assert most <= allowed
        assert "must stay free for data loader workers" in warnings
