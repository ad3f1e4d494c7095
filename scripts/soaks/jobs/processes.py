"""The processes that a soak starts: where they run, and how it signals and measures them."""

import contextlib
import ctypes
import faulthandler
import functools
import multiprocessing
import multiprocessing.forkserver
import os
import signal
import threading
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import psutil

CLONE_NEWNET = 0x40000000


class Host(NamedTuple):
    address: str
    interface: str
    # The path of its network namespace, if it has its own.
    namespace: str | None = None


LOOPBACK = Host("127.0.0.1", "lo")


class Usage(NamedTuple):
    threads: int
    descriptors: int
    megabytes: float


class Process:
    """It is never mistaken for a later one with the same pid."""

    def __init__(self, pid):
        self.pid, self._process = pid, None
        with contextlib.suppress(psutil.NoSuchProcess):
            self._process = psutil.Process(pid)

    @property
    def is_alive(self):
        return self._status().get("State", "Z")[0] not in "ZX"

    def signal(self, number):
        if self.is_alive:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def usage(self):
        """None once it has ended."""
        with contextlib.suppress(OSError, KeyError):
            status, descriptors = self._status(), len(os.listdir(f"/proc/{self.pid}/fd"))
            kilobytes = sum(int(status[name].split()[0]) for name in ("RssAnon", "RssShmem"))
            return Usage(int(status["Threads"]), descriptors, kilobytes / 1024)
        return None

    def _status(self):
        with contextlib.suppress(OSError):
            lines = Path(f"/proc/{self.pid}/status").read_text().splitlines()
            if self._process and self._process.is_running():
                return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}
        return {}


@functools.cache
def forking():
    """A multiprocessing context. If the tests have started their own fork server, it uses that."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["scripts.soaks.jobs.warm"])
    # A thread pool does not survive a fork, so the server must not start one.
    one_thread = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")
    settings = {"PYTHONPATH": str(Path(__file__).parents[3]), "TORCH_CPP_LOG_LEVEL": "ERROR"}
    # Left alone, malloc keeps tens of megabytes of what is freed, and takes hundreds of faults to stop growing.
    with mock.patch.dict(os.environ, one_thread | settings, MALLOC_MMAP_THRESHOLD_="65536"):
        multiprocessing.forkserver.ensure_running()
    return context


def call_libc(name, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


def begin(environment, output, host):
    """The first call of a forked process. After it, SIGQUIT prints the stacks of its threads."""
    if host.namespace:
        with open(host.namespace) as namespace:
            call_libc("setns", namespace.fileno(), CLONE_NEWNET)
    os.environ.clear()
    os.environ.update(environment, GLOO_SOCKET_IFNAME=host.interface)
    with open(output, "ab") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    faulthandler.enable(2)
    faulthandler.register(signal.SIGQUIT, 2)
    threading.Thread(target=_end_with_the_soak, daemon=True).start()


def _end_with_the_soak():
    multiprocessing.parent_process().join()
    os._exit(1)
