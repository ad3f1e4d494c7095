import atexit
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

from tests.ranks import run_ranks, start_ranks


def add(rank, offset, *, scale):
    total = torch.tensor([rank + offset])
    dist.all_reduce(total)
    return total * scale


def test_ranks_share_a_group_and_return_tensors():
    assert [total.item() for total in run_ranks(3, add, 10, scale=2)] == [66, 66, 66]


def surroundings(rank):
    return dist.is_initialized(), torch.get_num_threads(), os.environ.get("SET_BY_THE_TEST")


def test_world_size_zero_is_one_process_with_no_group_and_the_tests_environment(monkeypatch):
    assert run_ranks(0, surroundings) == [(False, 1, None)]
    monkeypatch.setenv("SET_BY_THE_TEST", "yes")
    assert run_ranks(1, surroundings) == [(True, 1, "yes")]


def draw(rank):
    return np.random.rand(), torch.rand((), dtype=torch.float64).item()


def test_unseeded_generators_differ_between_ranks():
    first, second = run_ranks(2, draw)
    assert first[0] != second[0]
    assert first[1] != second[1]


def raise_on_one(rank):
    if rank == 1:
        raise KeyError("the cause")
    threading.Event().wait()


def test_a_raising_rank_fails_the_test_with_its_traceback():
    with pytest.raises(pytest.fail.Exception, match=r"(?s)rank 1 raised.*raise_on_one.*the cause"):
        run_ranks(2, raise_on_one)


def use_store_late(rank, go):
    if rank == 0:
        return None
    wait_until(go.exists)
    return dist.distributed_c10d._get_default_store().add("late", 5)


def test_rank_zero_serves_the_store_after_it_returns(tmp_path):
    with start_ranks(2, use_store_late, tmp_path / "go") as ranks:
        assert ranks.outcomes(ranks=[0])[0].returned
        (tmp_path / "go").touch()
        assert ranks.values() == [None, 5]


def end_differently(rank):
    dist.barrier()
    if rank == 1:
        raise KeyError("the cause")
    if rank == 2:
        sys.exit(7)
    if rank == 3:
        threading.Event().wait()
    return "fine"


def test_outcomes_tell_the_endings_apart():
    with start_ranks(4, end_differently) as ranks:
        ranks.outcomes(ranks=[0, 1, 2])
        ranks.kill(3)
        outcomes = ranks.outcomes()
    assert [outcome.exit_code for outcome in outcomes] == [0, 1, 7, -signal.SIGKILL]
    assert [outcome.failed for outcome in outcomes] == [False, True, True, True]
    assert outcomes[0].value == "fine"
    assert isinstance(outcomes[1].exception, KeyError)


def touch_at_exit(rank, path):
    atexit.register(path.touch)


def test_exit_handlers_run(tmp_path):
    run_ranks(0, touch_at_exit, tmp_path / "left")
    assert (tmp_path / "left").exists()


def start_child_or_hang(rank):
    if rank == 0:
        return subprocess.Popen(["sleep", "600"]).pid
    threading.Event().wait()


def test_a_timeout_names_the_rank_and_nothing_is_left_behind():
    with start_ranks(2, start_child_or_hang) as ranks:
        pids = [*ranks.pids, ranks.outcomes(ranks=[0])[0].value]
        ranks.signal(1, signal.SIGSTOP)
        with pytest.raises(pytest.fail.Exception, match="rank 1 is still running"):
            ranks.outcomes(timeout=0.1)
        assert all(map(is_running, pids))
    wait_until(lambda: not any(map(is_running, pids)))


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
