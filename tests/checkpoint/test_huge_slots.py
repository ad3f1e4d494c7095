"""Slots large enough to be made of huge pages, which go to the disk without a relay."""

import os
from unittest import mock

import pytest
import torch

import waypost
from waypost.checkpoint.save.slots import slot
from waypost.universal_format.storage import linux

MIB = 1 << 20


@pytest.fixture
def shared_file():
    file = os.memfd_create("slot")
    yield file
    os.close(file)


def test_huge_pages_keep_what_a_file_holds(shared_file):
    held = os.urandom(3 * MIB + 5)
    os.write(shared_file, held)
    if not linux.make_huge(shared_file, 2 * MIB, 9 * MIB):
        pytest.skip("this kernel gives shared memory no huge pages")
    assert os.pread(shared_file, 9 * MIB, 0) == held.ljust(8 * MIB, b"\0")
    # Small pages would have left holes.
    assert os.fstat(shared_file).st_blocks * 512 == 8 * MIB


@pytest.mark.parametrize("granted", [0, 1, 2])
def test_a_large_state_is_saved_however_many_huge_pages_there_are(tmp_path, granted):
    def make_huge(file, start, stop):
        advice = linux._MADV_COLLAPSE if start < granted * 64 * MIB else -1
        with mock.patch.object(linux, "_MADV_COLLAPSE", advice):
            return linux.make_huge(file, start, stop)

    expected = torch.arange(17 * MIB + 3, dtype=torch.int32)
    state = {"weight": expected.clone()}
    with mock.patch.object(slot, "make_huge", make_huge), waypost.Checkpointer(tmp_path, state) as checkpointer:
        checkpointer.snapshot(1).wait()
        state["weight"].zero_()
        assert checkpointer.restore().level == "memory"
        checkpointer.save(2)
    assert torch.equal(waypost.load(tmp_path)["weight"], expected)
