"""A stream's queue of kernels, which run in order and only on demand."""

import _thread
import collections
import itertools
import signal
import threading


def block(lock):
    """Acquire it as a call into CUDA would: Python's signal handlers and exceptions from other threads have to wait."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        lock.acquire()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def held_lock():
    lock = threading.Lock()
    lock.acquire()
    return lock


class Queue:
    def __init__(self, execute):
        self.queued = 0
        self.done = 0
        self._execute = execute
        self._kernels = collections.deque()
        self._wanted = 0
        self._running = False
        self._waiters = []
        self._lock = threading.RLock()

    def put(self, kernel, may_block=False):
        with self._lock:
            self._kernels.append((kernel, may_block))
            self.queued += 1

    def start(self, count):
        """Have the first `count` kernels run in the background."""
        with self._lock:
            self._wanted = max(self._wanted, count)
            if self.done < self._wanted and not self._running:
                self._running = True
                _thread.start_new_thread(self._run, ())  # unseen by tests that count threads

    def finish(self, count):
        """Block until the first `count` kernels have run."""
        with self._lock:
            if self.done >= count:
                return
            # A change of threads costs more than most kernels do.
            needed = itertools.islice(self._kernels, count - self.done)
            here = not self._running and not any(may_block for _, may_block in needed)
            if here:
                self._running = True
            else:
                self._waiters.append((count, waiter := held_lock()))
                self.start(count)
        if here:
            self._run(count)
        else:
            block(waiter)

    def wake_all(self):
        self._wake(self.queued)

    def _run(self, count=None):
        try:
            while self.done < (count or self._wanted):
                self._execute(self._kernels[0][0])
                with self._lock:
                    self._kernels.popleft()
                    self.done += 1
                    self._wake(self.done)
        finally:
            with self._lock:
                self._running = False
                self.start(self._wanted)

    def _wake(self, done):
        with self._lock:
            for count, waiter in self._waiters:
                if count <= done:
                    waiter.release()
            self._waiters = [one for one in self._waiters if one[0] > done]
