"""Loader workers live through a signal to the whole job, and no longer than they should."""

import gc
import json
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

import waypost
from tests.checkpoint.faults import wait_until
from tests.ranks import run_ranks, start_ranks
from waypost.data import shielding

TERM, USR1 = signal.SIGTERM, signal.SIGUSR1
# Keeps workers until the process ends.
KEPT = []


class Pids:
    def __len__(self):
        return 1000

    def __getitem__(self, index):
        return os.getpid()


def working(kind, dataset):
    options = {"num_workers": 2, "multiprocessing_context": "fork", "persistent_workers": kind != "torch"}
    if kind == "waypost":
        return iter(waypost.DataLoader(dataset, global_batch=1, **options))
    loader = StatefulDataLoader if kind == "torchdata" else torch.utils.data.DataLoader
    return iter(loader(dataset, worker_init_fn=waypost.shield_worker if kind == "shield_worker" else None, **options))


def loads(rank, folder, kind):
    with waypost.Checkpointer(folder / "run", {"weight": torch.ones(3)}, staging_dir=folder) as ckpt:
        KEPT.append(batches := working(kind, Pids()))
        before = {int(next(batches)) for _ in range(2)}
        # From outside, as a scheduler would. The rank has a process group of its own.
        subprocess.run(["sh", "-c", f"kill -TERM -{os.getpid()}; kill -USR1 -{os.getpid()}"], process_group=0)
        after = {int(next(batches)) for _ in range(40)}
        return before, after, ckpt.should_stop(1)


def is_gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


@pytest.mark.parametrize("kind", ["waypost", "torch", "torchdata", "shield_worker"])
def test_workers_survive_a_signal_to_the_group_and_end_with_their_parent(tmp_path, kind):
    with start_ranks(0, loads, tmp_path, kind) as ranks:
        [(before, after, stopped)] = ranks.values()
        assert (len(before), after, stopped) == (2, before, True)
        assert all(map(is_gone, before))


# The signal comes while the workers are still starting. Their loader is older than the Checkpointer.
PROGRAM = """
import json, multiprocessing, os, signal, sys, time
import waypost

class Pids:
    def __len__(self):
        return 1000
    def __getitem__(self, index):
        return os.getpid()

if __name__ == "__main__":
    import torch
    context = multiprocessing.get_context(sys.argv[1])
    other = context.Process(target=time.sleep, args=[600])
    other.start()
    batches = iter(torch.utils.data.DataLoader(Pids(), num_workers=1, multiprocessing_context=context))
    with waypost.Checkpointer("run", {"weight": torch.ones(3)}, staging_dir="memory") as ckpt:
        os.killpg(0, signal.SIGTERM)
        os.killpg(0, signal.SIGUSR1)
        other.join()
        pids = {int(next(batches)) for _ in range(5)}
        ckpt.should_stop(7)
    alive = [child.pid for child in multiprocessing.active_children()]
    print(json.dumps([other.exitcode, list(pids), alive]))
"""


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_program_saves_with_workers_that_began_before_its_checkpointer(tmp_path, method):
    (tmp_path / "train.py").write_text(PROGRAM)
    environment = {**os.environ, "PYTHONPATH": str(Path(waypost.__file__).parents[1])}
    options = {"cwd": tmp_path, "env": environment, "capture_output": True, "text": True, "start_new_session": True}
    result = subprocess.run([sys.executable, "train.py", method], timeout=240, **options)
    assert result.returncode == 0, result.stderr
    other, served, alive = json.loads(result.stdout)
    assert other in (-TERM, -USR1)
    assert served == alive and all(map(is_gone, served))
    assert waypost.open(tmp_path / "run").step == 7
    assert not re.search("Traceback|Warning", result.stderr), result.stderr


def test_workers_end_when_their_parent_is_killed(tmp_path):
    with start_ranks(0, loads, tmp_path, "torch") as ranks:
        pids = ranks.outcomes(ranks=[0])[0].value[0]
        assert not any(map(is_gone, pids))
        ranks.kill(0)
        wait_until(lambda: all(map(is_gone, pids)))


class Stuck(Pids):
    def __getitem__(self, index):
        if index >= 2:
            time.sleep(600)
        return os.getpid()


def terminates_workers(rank, frozen):
    batches = working("torch", Stuck())
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    pids = {int(next(batches)) for _ in range(2)}
    children = multiprocessing.active_children()
    if frozen:
        shielding._EXIT_SECONDS = 0.05
    for child in children:
        if frozen:
            os.kill(child.pid, signal.SIGSTOP)
            os.waitid(os.P_PID, child.pid, os.WSTOPPED)
        child.terminate()
        child.join()
    return pids == {child.pid for child in children}, [child.exitcode for child in children]


@pytest.mark.parametrize(("frozen", "status"), [(False, 0), (True, -signal.SIGKILL)])
def test_workers_end_when_their_parent_terminates_them(frozen, status):
    assert run_ranks(0, terminates_workers, frozen) == [(True, [status] * 2)]


class Children(Pids):
    def __getitem__(self, index):
        number = (TERM, USR1)[index % 2]
        with subprocess.Popen(["sleep", "600"]) as child:
            child.send_signal(number)
        if not (pid := os.fork()):
            time.sleep(600)
        os.kill(pid, number)
        return torch.tensor([child.returncode, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])])


def starts_children(rank):
    batches = working("torch", Children())
    return [next(batches)[0].tolist() for _ in range(2)]


def test_what_a_worker_starts_is_not_shielded():
    assert run_ranks(0, starts_children) == [[[-TERM] * 2, [-USR1] * 2]]


def counts_pipes(rank):
    gc.disable()
    loader = torch.utils.data.DataLoader(range(2), num_workers=1, multiprocessing_context="fork")
    for _ in range(20):
        list(loader)
    # The threads of torch's queues close their pipes a moment later.
    wait_until(lambda: len(os.listdir("/proc/self/fd")) < 30)
    return signal.pthread_sigmask(signal.SIG_BLOCK, [])


def test_epochs_leave_no_descriptors_and_no_blocked_signals_behind():
    assert run_ranks(0, counts_pipes) == [set()]
