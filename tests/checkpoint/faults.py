"""Faults for the tests of the save pipeline, and a state whose every value tells which step it belongs to."""

import contextlib
import glob
import os
import random
import resource
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import waypost
from waypost.checkpoint.save import stager
from waypost.universal_format.run_listing import read_run
from waypost.universal_format.storage import open_storage

ROWS, COLUMNS = 12, 1024

also_on_s3 = pytest.mark.parametrize("run_root", ["local", "s3"], indirect=True)


class LocalRoot:
    """All that the fault tests know about a store. It can be sent to ranks; paths are relative to the root."""

    # What the product does to change a local root.
    _MUTATIONS = ("mkdir", "write", "link", "replace", "unlink", "rmdir")

    def __init__(self, folder):
        self._path = Path(folder) / "run"
        self.url = str(self._path)

    def files(self, pattern="**/*"):
        return sorted(str(path.relative_to(self._path)) for path in self._path.glob(pattern) if path.is_file())

    def attempts(self):
        return sorted(path.name for path in self._path.glob("checkpoints/*"))

    def read(self, path):
        return (self._path / path).read_bytes()

    def write(self, path, contents):
        (self._path / path).write_bytes(contents)

    def remove(self, path):
        (self._path / path).unlink()

    def scramble_times(self):
        for path in self._path.rglob("*"):
            os.utime(path, (random.randrange(1 << 31),) * 2)

    def make_unreadable(self):
        """Not by permissions, which do not bind the superuser."""
        (self._path / "log").rename(self._path / "moved")
        (self._path / "log").symlink_to("log")

    @contextlib.contextmanager
    def full(self):
        """No file of this process can hold a shard."""
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (8192, limits[1]))
        try:
            with mock.patch.object(sys, "dont_write_bytecode", True):  # or a module is cached cut short
                yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    @contextlib.contextmanager
    def before(self, verb, part, action):
        """Call `action` before this process reads or writes any file with `part` in its path."""
        name = {"read": "preadv", "write": "write"}[verb]
        real = getattr(os, name)

        def call(file, *args):
            path = os.readlink(f"/proc/self/fd/{file}")
            if path.startswith(self.url) and part in path[len(self.url) :]:
                action()
            return real(file, *args)

        with mock.patch.object(os, name, call):
            yield

    @contextlib.contextmanager
    def before_each_change(self, action):
        """Call `action` at each boundary between this process's changes to the root."""
        # Only some saves find a killed writer's draft to sweep, so counting that would shift the later boundaries.
        old_drafts = set(glob.glob(f"{glob.escape(self.url)}/**/*.tmp", recursive=True, include_hidden=True))

        def wrap(real):
            def call(*args, **kwargs):
                # A descriptor or a bare name is the root's too: the nodes' folders are changed only by whole paths.
                is_elsewhere = os.path.isabs(str(args[0])) and not str(args[0]).startswith(self.url)
                if threading.current_thread().name.startswith("waypost") and not (
                    is_elsewhere or args[0] in old_drafts
                ):
                    action()
                return real(*args, **kwargs)

            return call

        with mock.patch.multiple(os, **{name: wrap(getattr(os, name)) for name in self._MUTATIONS}):
            yield

    @contextlib.contextmanager
    def stalled(self, verb, part):
        with Gate() as gate, self.before(verb, part, gate):
            yield gate


class Gate:
    """Holds whoever calls it until it is opened, or its block ends."""

    def __init__(self):
        self._reached, self._opened = threading.Event(), threading.Event()

    def __call__(self):
        self._reached.set()
        self._opened.wait()

    def await_arrival(self):
        assert self._reached.wait(60)

    def open(self):
        self._opened.set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.open()


@contextlib.contextmanager
def held_stager():
    """Nothing is copied until the gate opens. No real fault stops a memory copy."""
    real = stager.stage

    def stage(*args):
        gate()
        real(*args)

    with Gate() as gate, mock.patch.object(stager, "stage", stage):
        yield gate


@contextlib.contextmanager
def short_deadline(checkpointer, seconds):
    """For the block alone, so that a busy machine cannot make what comes before or after it miss the deadline."""
    checkpointer.wait()  # work that has begun, such as the sweep after a commit, would keep the long one
    if dist.is_initialized():
        dist.barrier()
    with mock.patch.object(checkpointer._engine._session.coordinator, "timeout", seconds):
        yield


def full_weight(step):
    return torch.arange(ROWS * COLUMNS, dtype=torch.float32).view(ROWS, COLUMNS) + step * 100_000


def _own_rows():
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    return slice(rank * ROWS // size, (rank + 1) * ROWS // size)


def state_at(step):
    rows = _own_rows()
    weight = waypost.sharded(full_weight(step)[rows].clone(), (ROWS, COLUMNS), offset=(rows.start, 0))
    return {"weight": weight, "step": step}


def move_to(state, step):
    state["weight"].copy_(full_weight(step)[_own_rows()])
    state["step"] = step


def step_of(state):
    """The step that the whole state is at, or None if it is a mixture."""
    return state["step"] if torch.equal(state["weight"], full_weight(state["step"])[_own_rows()]) else None


def save_steps(rank, url, steps, **options):
    state = state_at(0)
    with waypost.Checkpointer(url, state, **options) as checkpointer:
        for step in steps:
            move_to(state, step)
            checkpointer.save(step)


def resume(rank, url, **options):
    """The report of a restart on other machines, once the state is seen to be at its step."""
    state = state_at(0)
    with waypost.Checkpointer(url, state, memory=False) as checkpointer:
        report = checkpointer.restore(**options)
    assert step_of(state) == report.step
    return report


def listed(root):
    return read_run(open_storage(root.url)).checkpoints


def steps_in(root):
    return [checkpoint.step for checkpoint in listed(root)]


def file_of(root, step, name):
    return f"{read_run(open_storage(root.url)).choose(step).path}/{name}"


def flip_last_bit(root, path):
    contents = root.read(path)
    root.write(path, contents[:-1] + bytes([contents[-1] ^ 1]))


def error_of(call, *args, **kwargs):
    try:
        call(*args, **kwargs)
    except waypost.WaypostError as error:
        return error
    return None


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def run_script(text, *args):
    """In an interpreter of its own, for what happens when one ends."""
    repository = Path(__file__).parents[2]
    command = [sys.executable, "-c", text, *args]
    return subprocess.run(command, cwd=repository, capture_output=True, text=True, timeout=120)
