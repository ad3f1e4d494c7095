"""Thousands of ranks in one process, around one real TCPStore.

Each is a thread or a generator, and one runs at a time, until it would wait for another. So what a turn costs is that
rank's alone.
"""

import os
import socket
import threading
import tracemalloc
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import torch.distributed as dist

from waypost.checkpoint.coordination import coordinator
from waypost.checkpoint.coordination.messages import KeyValue

_THREADS = Path("/proc/self/task")


class Allocations:
    """The peak of Python's and NumPy's. It errs upwards, as what one turn leaves counts even if a later frees it."""

    total = _left = 0

    def __enter__(self) -> None:
        tracemalloc.start()

    def __exit__(self, *_: object) -> None:
        left, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        self.total, self._left = max(self.total, self._left + peak), self._left + left


class Crowd:
    def __init__(self, size: int) -> None:
        self.size = size
        # The rank whose turn it is.
        self.rank = 0
        # Of the last run, without polling: each rank's requests to the store, and the bytes of their values.
        self.requests, self.nbytes = Counter[int](), Counter[int]()
        # The processor time that the store took to answer.
        self.store_seconds = 0.0
        # Given only an address, the store would listen on every interface.
        listener = socket.create_server(("127.0.0.1", 0))
        port, threads = listener.getsockname()[1], {*_THREADS.iterdir()}
        self._store = dist.TCPStore("127.0.0.1", port, 1, True, master_listen_fd=listener.detach())
        self._store_threads = {*_THREADS.iterdir()} - threads
        self._turns = defaultdict[int, threading.Semaphore](lambda: threading.Semaphore(0))
        self._over = threading.Semaphore(0)
        self._meters: Mapping[int, AbstractContextManager[Any]] = {}
        self._failure: BaseException | None = None

    def group(self) -> Any:
        return dist.ProcessGroup(self._store, self.rank, self.size)

    def run(
        self,
        work: Callable[[int], object],
        generators: Mapping[int, Iterator[None]],
        meters: Mapping[int, AbstractContextManager[Any]],
    ) -> None:
        """Call `work` as every rank that is not one of the `generators`. A meter is entered during its rank's turns."""
        self.requests, self.nbytes, self._meters = Counter(), Counter(), meters
        waiting, served = {*range(self.size)}, self._served()

        def live(rank: int, turn: threading.Semaphore) -> None:
            turn.acquire()
            try:
                with meters.get(rank, nullcontext()):
                    work(rank)
            except BaseException as error:
                self._failure = self._failure or error
            waiting.remove(rank)
            self._over.release()

        # In a turn of all, most generators then find what they wait for.
        order = [*sorted(waiting - generators.keys() - {0}), *generators, 0]
        for rank in waiting - generators.keys():
            threading.Thread(target=live, args=(rank, self._turns[rank]), daemon=True).start()
        with self._taking_turns():
            while waiting:
                before = len(waiting), self.requests.total()
                for self.rank in filter(waiting.__contains__, order):
                    if self.rank not in generators:
                        self._turns[self.rank].release()
                        self._over.acquire()
                    elif self._failure is not None or next(generators[self.rank], True):
                        waiting.remove(self.rank)
                if before == (len(waiting), self.requests.total()):
                    self._failure = self._failure or RuntimeError(f"{len(waiting)} ranks wait for each other")
        if self._failure is not None:
            raise self._failure
        self.store_seconds = self._served() - served

    def _served(self) -> float:
        alive = filter(Path.exists, self._store_threads)
        ticks = (thread.joinpath("stat").read_text().rpartition(")")[2].split() for thread in alive)
        return sum(int(fields[11]) + int(fields[12]) for fields in ticks) / os.sysconf("SC_CLK_TCK")

    def _wait(self, *_: object) -> None:
        """Let all the others have a turn."""
        rank, meter = self.rank, self._meters.get(self.rank, nullcontext())
        meter.__exit__(None, None, None)
        self._over.release()
        self._turns[rank].acquire()
        meter.__enter__()
        if self._failure is not None:
            raise SystemExit

    @contextmanager
    def _taking_turns(self) -> Iterator[None]:
        """A deadline needs a thread and a clock, and neither has a place here. Nor has a new store old keys."""
        with (
            mock.patch.object(coordinator.Coordinator, "_rendezvous", lambda _: "waypost/crowd"),
            mock.patch.multiple(
                coordinator,
                KeyValue=lambda _: KeyValue(_Connection(self, self._store)),
                sleep=self._wait,
                monotonic=lambda: 0.0,
                supervise=lambda work, *_: work(),
            ),
        ):
            yield


class _Connection:
    """One rank's share of the only one."""

    def __init__(self, crowd: Crowd, store: Any) -> None:
        self._crowd, self._store = crowd, store

    def clone(self) -> "_Connection":
        return self

    def check(self, keys: Sequence[str]) -> bool:
        return bool(self._store.check(keys))

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def request(keys: Any, *values: Any) -> Any:
            crowd, answer = self._crowd, getattr(self._store, name)(keys, *values)
            crowd.requests[crowd.rank] += 1
            crowd.nbytes[crowd.rank] += sum(map(_length, (*values, answer)))
            return answer

        return request


def _length(value: Any) -> int:
    return sum(map(len, value)) if isinstance(value, list) else len(value) if isinstance(value, bytes) else 0
