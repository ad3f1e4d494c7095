"""A save that fails on one rank is known to all, and a program's end neither loses a save nor hides a failure."""

import contextlib
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import waypost
from tests.checkpoint.faults import (
    also_on_s3,
    error_of,
    move_to,
    resume,
    run_script,
    save_steps,
    state_at,
    steps_in,
    wait_until,
)
from tests.ranks import run_ranks, start_ranks

# Those that must outlive a rank's function, as a script's globals do.
KEPT = []


def fail_once(rank, root, fault, victim):
    state = state_at(1)
    with waypost.Checkpointer(root.url, state, keep=1, timeout=60) as checkpointer:
        checkpointer.save(1).wait()
        step = 7 if (fault, rank) == ("step", victim) else 2
        if (fault, rank) == ("value", victim):
            state["extra"] = {"callback": print}
        with root.full() if (fault, rank) == ("full", victim) else contextlib.nullcontext():
            error = error_of(lambda: checkpointer.save(step).wait())
        checkpointer.wait()
        dist.barrier()
        between = steps_in(root), len(root.attempts())
        dist.barrier()
        state.pop("extra", None)
        move_to(state, 3)
        checkpointer.save(3)
    return error, between


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        ("full", waypost.StorageError, "safetensors failed"),
        ("value", waypost.StateError, "extra/callback cannot be stored"),
        ("step", waypost.UsageError, "step 7"),
    ],
)
def test_one_ranks_failure_reaches_all_and_the_next_save_works(run_root, fault, kind, words, victim):
    for rank, (error, between) in enumerate(run_ranks(3, fail_once, run_root, fault, victim)):
        assert isinstance(error, kind)
        assert words in str(error)
        assert rank == victim or f"rank {victim}" in str(error)
        assert between == ([1], 1)
    assert resume(0, run_root.url).step == 3


def fill_the_disk_at_the_end(rank, root, close):
    checkpointer = waypost.Checkpointer(root.url, state_at(2), keep=1)
    KEPT.append(stack := contextlib.ExitStack())
    if rank == 1:
        stack.enter_context(root.full())
    checkpointer.save(2)
    if close:
        checkpointer.close()


@pytest.mark.parametrize("close", [True, False])
@also_on_s3
def test_a_failed_final_save_fails_every_process(run_root, close):
    save_steps(0, run_root.url, [1])
    with start_ranks(2, fill_the_disk_at_the_end, run_root, close) as ranks:
        outcomes = ranks.outcomes()
    assert [outcome.exit_code for outcome in outcomes] == [1, 1]
    assert all(isinstance(outcome.exception, waypost.StorageError) == close for outcome in outcomes)
    assert resume(0, run_root.url).step == 1


def fail_unobserved(rank, root, failures):
    with waypost.Checkpointer(root.url, state_at(9)) as checkpointer:
        checkpointer.claim()
        with root.full():
            for step in range(1, failures + 1):
                wait_until(checkpointer.save(step).done)
        errors = [error_of(checkpointer.snapshot, 8), error_of(checkpointer.save, 9)]
    return errors


@also_on_s3
def test_a_job_goes_on_after_failed_saves_if_the_store_comes_back(run_root, caplog):
    assert run_ranks(2, fail_unobserved, run_root, 2) == [[None, None]] * 2
    assert steps_in(run_root) == [9]


def test_the_third_failed_save_in_a_row_is_raised_once_by_the_next_call(run_root):
    ((first, second),) = run_ranks(0, fail_unobserved, run_root, 3)
    assert isinstance(first, waypost.StorageError) and "saving step 3" in str(first)
    assert second is None


def fail_last_save(rank, root):
    def refuse():
        raise OSError(28, "No space left on device")

    with waypost.Checkpointer(root.url, state_at(1)) as checkpointer, root.before("write", "data-", refuse):
        wait_until(checkpointer.save(1).done)


def test_a_close_tries_a_failed_last_save_again(run_root):
    run_ranks(2, fail_last_save, run_root)
    assert resume(0, run_root.url).step == 1


@pytest.mark.parametrize("call", ["save", "snapshot"])
def test_a_store_that_can_never_work_is_refused_by_the_first_call(tmp_path, call):
    (tmp_path / "log").write_text("a file where the folder must be")
    with waypost.Checkpointer(tmp_path, state_at(0)) as checkpointer, pytest.raises(waypost.UnusableStoreError):
        getattr(checkpointer, call)(1)


def end_without_closing(rank, root):
    state = state_at(1)
    KEPT.append(stack := contextlib.ExitStack())
    stack.enter_context(root.before("write", "data-", lambda: time.sleep(0.4)))
    KEPT.append(checkpointer := waypost.Checkpointer(root.url, state))
    checkpointer.save(1)
    loader = torch.utils.data.DataLoader(range(4), num_workers=2, multiprocessing_context="fork")
    batches = [int(batch) for batch in loader]
    move_to(state, 2)
    checkpointer.save(2)
    dist.destroy_process_group()
    return batches


@also_on_s3
def test_pending_saves_finish_at_exit_after_forks_and_without_the_group(run_root):
    assert run_ranks(2, end_without_closing, run_root) == [[0, 1, 2, 3]] * 2
    assert [resume(0, run_root.url, step=step).step for step in steps_in(run_root)] == [1, 2]


SCRIPT = """
import sys, threading, time, torch, waypost
checkpointer = waypost.Checkpointer(sys.argv[1], {"weight": torch.ones(1 << 20)})

def train():
    threading.main_thread().join()
    checkpointer.save(2)

checkpointer.save(1)
"""


@pytest.mark.parametrize(
    ("ending", "status", "steps"),
    [("raise KeyError", 1, [1]), ("threading.Thread(target=train).start()", 0, [1, 2])],
)
def test_a_script_that_never_closes(run_root, ending, status, steps):
    result = run_script(SCRIPT + ending, run_root.url)
    assert result.returncode == status, result.stderr
    assert steps_in(run_root) == steps


def save_apart(rank, folder):
    with mock.patch("waypost.checkpoint.save.committer._VISIBLE_SECONDS", 0.5):
        return error_of(waypost.save, folder / f"disk-{rank}", state_at(1), 1)


def test_a_root_that_the_ranks_do_not_share(tmp_path):
    for error in run_ranks(2, save_apart, tmp_path):
        assert "one place that all ranks share" in str(error)
    assert not resume(0, tmp_path / "disk-0").found
