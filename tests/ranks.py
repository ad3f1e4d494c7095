"""Run a function on real rank processes, joined by a gloo default group on loopback.

    def add(rank, offset):
        total = torch.tensor(rank + offset)
        dist.all_reduce(total)
        return total

    assert run_ranks(2, add, 10) == [21, 21]

Ranks are forked from one server that has already run `tests/preload.py`, so each is fresh and still starts quickly.
The function must be defined at module level. pytest does not rewrite assertions in a rank, so prefer to return values
and compare them in the test.
"""

import atexit
import contextlib
import dataclasses
import functools
import importlib
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
from datetime import timedelta
from pathlib import Path
from unittest import mock

import fsspec.config
import numpy as np
import pytest
import torch
import torch.distributed as dist

_REPOSITORY = str(Path(__file__).parents[1])
# scripts/test-gpu names a module that needs fewer packages.
_PRELOAD = os.environ.get("WAYPOST_TEST_PRELOADER", "tests.preload")
_GROUP_TIMEOUT = timedelta(seconds=120)


@dataclasses.dataclass
class Outcome:
    """How one rank ended."""

    returned: bool = False
    value: object = None
    exception: BaseException | None = None
    traceback: str = ""
    exit_code: int | None = None  # minus the signal's number if killed; None while it runs

    @property
    def failed(self):
        return self.exception is not None or (self.exit_code is not None and (self.exit_code != 0 or not self.returned))

    def describe(self):
        if self.exception is not None:
            return f"raised:\n{self.traceback}"
        ending = "is still running" if self.exit_code is None else f"ended with exit code {self.exit_code}"
        return f"returned and {ending}" if self.returned else ending


class Ranks:
    """Running rank processes; see `start_ranks`."""

    def __init__(self):
        self._processes = []
        self._pipes = []
        self._outcomes = []

    @property
    def pids(self):
        return [process.pid for process in self._processes]

    def signal(self, rank, number):
        if self._processes[rank].is_alive():
            os.kill(self._processes[rank].pid, number)

    def kill(self, rank):
        """SIGKILL one rank, and wait until it is gone."""
        self.signal(rank, signal.SIGKILL)
        self._processes[rank].join()

    def outcomes(self, timeout=120, *, ranks=None):
        """Wait for all ranks to end and give each one's `Outcome`, or fail the test after `timeout` seconds.

        With `ranks`, wait only until those have returned, raised or died, and give theirs. The rest may be frozen.
        """
        if ranks is None:
            self._finish(timeout, fail_fast=False)
            return list(self._outcomes)
        self._wait(lambda: all(self._settled(rank) for rank in ranks), time.monotonic() + timeout)
        return [self._outcomes[rank] for rank in ranks]

    def values(self, timeout=120):
        """Every rank's return value. Fails the test as soon as one rank fails."""
        self._finish(timeout, fail_fast=True)
        return [outcome.value for outcome in self._outcomes]

    def _start(self, rank, world_size, port, listener, call):
        ours, theirs = _context().Pipe()
        with theirs:
            arguments = (rank, world_size, port, listener, dict(os.environ), call, theirs)
            process = _context().Process(target=_rank_main, args=arguments, name=f"rank-{rank}")
            process.start()
        self._processes.append(process)
        self._pipes.append(ours)
        self._outcomes.append(Outcome())

    def _settled(self, rank):
        outcome = self._outcomes[rank]
        return outcome.returned or outcome.failed

    def _finish(self, timeout, fail_fast):
        deadline = time.monotonic() + timeout
        self._wait(lambda: all(map(self._settled, range(len(self._outcomes)))), deadline, fail_fast)
        for pipe in self._pipes:
            with contextlib.suppress(OSError):
                pipe.send_bytes(b"leave")
        self._wait(lambda: all(outcome.exit_code is not None for outcome in self._outcomes), deadline, fail_fast)

    def _wait(self, done, deadline, fail_fast=False):
        while True:
            self._collect()
            if fail_fast and any(outcome.failed for outcome in self._outcomes):
                self._fail("a rank failed")
            if done():
                return
            running = [rank for rank, outcome in enumerate(self._outcomes) if outcome.exit_code is None]
            events = [self._processes[rank].sentinel for rank in running]
            events += [self._pipes[rank] for rank in running if not self._pipes[rank].closed]
            if not multiprocessing.connection.wait(events, max(0, deadline - time.monotonic())):
                self._fail("the ranks did not finish in time")

    def _collect(self):
        for process, pipe, outcome in zip(self._processes, self._pipes, self._outcomes, strict=True):
            # Read first, so that a rank seen dead has already sent all it ever will.
            outcome.exit_code = process.exitcode
            if pipe.closed or not pipe.poll():
                continue
            try:
                message = pipe.recv_bytes()
            except (EOFError, OSError):
                pipe.close()
            else:
                vars(outcome).update(pickle.loads(message))

    def _fail(self, why):
        lines = [f"rank {rank} {outcome.describe()}" for rank, outcome in enumerate(self._outcomes)]
        pytest.fail("\n".join([why, *lines]), pytrace=False)

    def _close(self):
        for rank, process in enumerate(self._processes):
            self.kill(rank)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # whatever the rank started
            self._pipes[rank].close()


@contextlib.contextmanager
def start_ranks(world_size, fn, /, *args, **kwargs):
    """Start `fn(rank, *args, **kwargs)` on `world_size` processes; 0 means one process with no group.

    A rank that raises or exits goes at once, as in a real job. One that returns stays until all have finished, so
    rank 0 keeps serving the store. Leaving the block kills whatever is left.
    """
    call = pickle.dumps((fn, args, kwargs))
    ranks = Ranks()
    try:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            for rank in range(max(world_size, 1)):
                hosts_store = rank == 0 and world_size > 0
                ranks._start(rank, world_size, listener.getsockname()[1], listener if hosts_store else None, call)
        yield ranks
    finally:
        ranks._close()


def run_ranks(world_size, fn, /, *args, timeout=120, **kwargs):
    """Each rank's value of `fn(rank, *args, **kwargs)`. Fails the test with the traceback of a rank that raises."""
    with start_ranks(world_size, fn, *args, **kwargs) as ranks:
        return ranks.values(timeout)


@functools.cache
def _context():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([_PRELOAD])
    # A thread pool does not survive a fork, so the server must not start one.
    one_thread = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")
    paths = os.pathsep.join(filter(None, [_REPOSITORY, os.environ.get("PYTHONPATH")]))
    with mock.patch.dict(os.environ, one_thread, PYTHONPATH=paths):
        multiprocessing.forkserver.ensure_running()
    return context


def _rank_main(rank, world_size, port, listener, environment, call, pipe):
    os.setpgid(0, 0)
    sys.dont_write_bytecode = True  # under a limit on file sizes, Python would cache half a module for good
    threading.Thread(target=_die_with_the_test_run, daemon=True).start()
    try:
        importlib.import_module(_PRELOAD)  # the server passes over an ImportError in silence
        _forget_the_server(environment)
        fn, args, kwargs = pickle.loads(call)
        if world_size:
            _join_group(rank, world_size, port, listener)
        # Not `pipe.send`, which would pass tensors as handles to memory that goes with this process.
        pipe.send_bytes(pickle.dumps({"returned": True, "value": fn(rank, *args, **kwargs)}))
    except SystemExit:
        raise
    except BaseException as error:
        pipe.send_bytes(pickle.dumps({"exception": _portable(error), "traceback": traceback.format_exc()}))
        sys.exit(1)
    else:
        pipe.recv_bytes()
    finally:
        atexit._run_exitfuncs()  # multiprocessing skips these; a real rank runs them


def _die_with_the_test_run():
    multiprocessing.parent_process().join()
    os.killpg(0, signal.SIGKILL)


def _forget_the_server(environment):
    """Undo what a fork shares and separately started processes do not."""
    os.environ.clear()
    os.environ.update(environment)
    fsspec.config.conf.clear()
    fsspec.config.set_conf_env(fsspec.config.conf)
    multiprocessing.set_start_method(None, force=True)
    np.random.seed()
    torch.seed()
    torch.set_num_threads(1)


def _join_group(rank, world_size, port, listener):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(world_size), LOCAL_WORLD_SIZE=str(world_size))
    # Given only an address, the store would listen on every interface.
    descriptor = listener.detach() if listener else None
    store = dist.TCPStore("127.0.0.1", port, world_size, rank == 0, _GROUP_TIMEOUT, master_listen_fd=descriptor)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size, timeout=_GROUP_TIMEOUT)
    dist.barrier()  # so that a rank which dies at once cannot break another's start-up


def _portable(error):
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
