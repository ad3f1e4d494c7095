"""Saving for ever takes no more memory, threads, descriptors or store keys than saving a few times."""

import ctypes
import gc
import logging
import os
import re
import resource
import threading
import uuid
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.optim.optimizer import _global_optimizer_pre_hooks

import waypost
from tests.checkpoint.faults import error_of, wait_until
from tests.ranks import run_ranks
from waypost.runtime.memory import collector_paused
from waypost.universal_format.storage.local import LocalStorage

STATE_BYTES = 4 << 20


def usage():
    wait_until(lambda: not any(thread.name == "waypost-io" for thread in threading.enumerate()))
    # What is free but kept by the allocator is not a leak.
    ctypes.CDLL(None).malloc_trim(0)
    status = Path("/proc/self/status").read_text()
    dist.barrier()
    found = {
        "bytes": sum(int(kib) << 10 for kib in re.findall(r"Rss(?:Anon|Shmem|File):\s+(\d+)", status)),
        # None is stuck, as seen above, and a poll of the store may have started another since.
        "threads": sum(thread.name != "waypost-io" for thread in threading.enumerate()),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "keys": dist.group.WORLD.get_group_store().num_keys(),
        "hooks": len(_global_optimizer_pre_hooks),
    }
    dist.barrier()
    return found


def measure(rank, url, style, count):
    gc.disable()
    state = {"weight": torch.zeros(STATE_BYTES // 4), "rank": rank}
    kept = waypost.Checkpointer(url, state, keep=1, slots=1)

    def save(steps):
        for step in steps:
            if style == "kept":
                kept.save(step)
            elif style == "one-shot":
                waypost.save(url, state, step, keep=1)
                waypost.load(url, into=state)
            else:
                waypost.Checkpointer(url, state, keep=1).save(step).wait()
                wait_until(
                    lambda: not any(thread.name in ("waypost-root", "waypost-drop") for thread in threading.enumerate())
                )
            state["weight"] += 1
        kept.wait()
        return usage()

    return save(range(5)), save(range(count))


@pytest.mark.parametrize(("style", "count"), [("kept", 100), ("one-shot", 20), ("dropped", 20)])
def test_usage_is_flat_with_the_collector_off(run_root, style, count):
    for before, after in run_ranks(2, measure, run_root.url, style, count):
        assert after.pop("bytes") - before.pop("bytes") < 3 * STATE_BYTES
        # One key appears for good the first time that a transfer is slow.
        assert after.pop("keys") - before.pop("keys") <= 1
        assert after == before


def fail_often(rank, root):
    gc.disable()
    logging.disable()
    state = {"frozen": torch.zeros(STATE_BYTES // 4), "trained": torch.zeros(STATE_BYTES // 4)}
    with waypost.Checkpointer(root.url, state) as checkpointer, root.full():

        def fail(step):
            state["trained"].add_(1)
            return error_of(checkpointer.save(step).wait)

        # The first saves make the slots and the shared file.
        errors = [*map(fail, range(5))]
        before = usage()["bytes"]
        errors += map(fail, range(5, 25))
        return all(errors), usage()["bytes"] - before


def test_the_errors_of_failed_saves_do_not_hold_their_staging_memory(run_root):
    ((all_failed, growth),) = run_ranks(1, fail_often, run_root)
    assert all_failed
    assert growth < 2 * STATE_BYTES


def save_many_tensors(rank, url):
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    state = {"tensors": {index: torch.full((16 + index % 2 * 1100,), float(index)) for index in range(5000)}}
    with waypost.Checkpointer(url, state) as checkpointer:
        checkpointer.save(1)
        torch._foreach_zero_(list(state["tensors"].values()))
        checkpointer.restore()
    return [tensor.mean().item() for tensor in state["tensors"].values()]


def test_thousands_of_tensors_need_few_descriptors(run_root):
    assert run_ranks(0, save_many_tensors, run_root.url) == [list(range(5000))]


def test_a_state_beyond_the_staging_space_is_announced_at_start_up(run_root, tmp_path, caplog):
    waypost.Checkpointer(run_root.url, {"vast": torch.zeros(1).expand(1 << 55)}, staging_dir=tmp_path).close()
    assert "falls back to private memory" in caplog.text


def stage_without_room(rank):
    warnings, url = [], f"memory://{uuid.uuid4().hex}"
    logging.getLogger("waypost").addFilter(lambda record: warnings.append(record.getMessage()))
    resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192))
    waypost.save(url, {"weight": torch.ones(1 << 20)}, memory=True)
    return warnings, waypost.load(url)["weight"].sum().item()


def test_staging_space_that_cannot_be_reserved_gives_way_to_private_memory():
    (((warning,), total),) = run_ranks(0, stage_without_room)
    assert "falls back to private memory" in warning
    assert total == 1 << 20


def test_a_restore_holds_no_tensor_once_it_has_returned(tmp_path):
    model = torch.nn.Linear(2, 2)
    state = {"model": model, "optimizer": torch.optim.Adam(model.parameters()), "loose": torch.ones(3)}
    model(torch.ones(2)).sum().backward()
    state["optimizer"].step()
    waypost.save(tmp_path, state)
    with collector_paused():
        waypost.load(tmp_path, into=state)
        loose = weakref.ref(state.pop("loose"))
        assert loose() is None


def test_a_failed_save_does_not_keep_the_program_that_met_it_alive(tmp_path, caplog):
    """Its error has the program's frames, and restart mode runs the program again in the same process."""
    caplog.set_level(logging.CRITICAL, "waypost")  # pytest would keep the error in its log record

    def program():
        model = torch.nn.Linear(2, 2)
        with waypost.Checkpointer(tmp_path, {"model": model}) as checkpointer:
            checkpointer.save(1).wait()
            with mock.patch.object(LocalStorage, "write", side_effect=OSError("full")):
                try:
                    checkpointer.save(2).wait()
                except waypost.WaypostError:
                    return weakref.ref(model)

    model = program()

    def is_freed():
        gc.collect()
        return model() is None

    wait_until(is_freed)


@pytest.mark.parametrize("fault", ["store", "state"])
def test_a_checkpointer_that_has_raised_an_error_is_freed_when_dropped(tmp_path, fault):
    """Its finalizer holds the stored error, which must not lead back to the Checkpointer by a traceback."""
    assert run_ranks(0, drop_after_an_error, tmp_path, fault) == [True]


def drop_after_an_error(rank, url, fault):
    logging.disable()

    def program():
        model = torch.nn.Linear(2, 2)
        checkpointer = waypost.Checkpointer(url, {"model": model})
        checkpointer.save(1).wait()
        with mock.patch.object(LocalStorage, "write", side_effect=OSError), pytest.raises(waypost.WaypostError):
            checkpointer.save(2, metrics=None if fault == "store" else "no mapping").wait()
        return weakref.ref(model)

    model = program()
    wait_until(lambda: gc.collect() >= 0 and model() is None)
    return model() is None
