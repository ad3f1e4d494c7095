"""Creating, warming up and aborting NCCL communicators.

NCCL differs from gloo in ways that its callers must allow for:

- A dead peer raises nothing. Its collectives stay on the device, and so does every wait for the whole device.
- Only an abort ends them, and it leaves garbage in their tensors. A peer that has not aborted may then finish its side
  with garbage too, so a result counts only once every rank has said that it finished without an abort.
- Making a communicator, and the first use of each kind of collective, block the caller until all peers take part. An
  abort may have to wait for that, so both belong on a thread that can be abandoned.
"""

import os
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from waypost.checkpoint.device import streams
from waypost.checkpoint.torch_compat.process_groups import nccl_class, set_timeout
from waypost.errors import UnsupportedError
from waypost.runtime.deadlines import BackgroundCall

# torch's own switch: 1 for communicators that can be aborted while they are being made, and 0 for blocking ones.
NONBLOCKING = "TORCH_NCCL_USE_COMM_NONBLOCKING"
_TIMEOUT = "TORCH_NCCL_NONBLOCKING_TIMEOUT"
_HANGS_IF_NONBLOCKING = 2, 26
# From this NCCL on, torch's first implementation raises "NCCL Error 7" in a non-blocking all-to-all of equal parts.
_HAS_OWN_ALL_TO_ALL = 2, 28
_CONNECT_SECONDS = 60.0
_LAUNCH_SECONDS = 0.5
# NCCL chooses an algorithm by a message's size, and may connect each one only when it is first chosen.
_WARM_UP_BYTES = 4, 1 << 20, 32 << 20

_aborts: set[BackgroundCall[None]] = set()
# A lock for each communicator. In torch's second implementation, two aborts at once would free it twice.
_aborting: "WeakKeyDictionary[Any, threading.Lock]" = WeakKeyDictionary()


def can_connect(gpus: float) -> bool:
    """Whether workers with this many GPUs each can use NCCL, which refuses two ranks on one device."""
    return gpus >= 1 and torch.cuda.is_available()


def set_environment(connect_seconds: float = _CONNECT_SECONDS, *, for_program: bool = False) -> None:
    """Set torch's and NCCL's variables. Most are read only once, so call this before any communicator is made.

    A non-blocking communicator gives up on peers that have not come within `connect_seconds`. With `for_program`
    the communicators must serve any collective, and not only those that waypost uses.
    """
    # These override what a container image has set. With any other value, a dead peer ends or blocks the survivors too.
    os.environ.update(
        TORCH_NCCL_ASYNC_ERROR_HANDLING="0",
        TORCH_NCCL_ENABLE_MONITORING="0",
        TORCH_NCCL_BLOCKING_WAIT="0",
        TORCH_NCCL_DESYNC_DEBUG="0",
        # After a network error torch's watchdog sleeps four times this long, and meanwhile no collective can be queued.
        TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC="250",
        # Otherwise torch's watchdog ends the process at a CUDA error, before the worker can report it.
        TORCH_NCCL_RETHROW_CUDA_ERRORS="0",
        # An abort does not free NVLink SHARP's resources for the next communicator.
        NCCL_NVLS_ENABLE="0",
    )
    os.environ.setdefault(NONBLOCKING, str(int(_is_nonblocking(for_program))))
    os.environ.setdefault(_TIMEOUT, str(int(connect_seconds)))


def create(store: Any, rank: int, size: int, device: torch.device) -> Any:
    """Collective. Make a communicator, for `warm_up` to connect. Its timeout is short, so set another after that."""
    # Connect all algorithms with the communicator, and none in the middle of a backward pass.
    os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
    streams.select(device)
    options = nccl_class().Options()
    options.config.blocking = int(not _is_nonblocking())
    set_timeout(options, timedelta(seconds=float(os.environ.get(_TIMEOUT) or _CONNECT_SECONDS)))
    # The second implementation connects at once, and takes the device's index from the rank unless it is told.
    return nccl_class()(store, rank, size, options, *([device] if _is_nccl2() else []))


def warm_up(communicator: Any, device: torch.device, finish: Callable[[Any], None], *, all_to_all: bool) -> None:
    """Collective. Connect, and use each collective once, so that no later call blocks its caller.

    `finish` waits for one piece of work. `all_to_all` also connects each pair of ranks, which takes device memory.
    """
    communicator.eager_connect_single_device(device)
    for nbytes in _WARM_UP_BYTES:
        finish(communicator.allreduce([torch.zeros(nbytes // 4, dtype=torch.float32, device=device)]))
    finish(communicator.broadcast(torch.zeros(1, device=device), 0))
    if all_to_all:
        ones = [1] * communicator.size()
        received, sent = (torch.zeros(len(ones), device=device) for _ in range(2))
        finish(communicator.alltoall_base(received, sent, ones, ones))


def abort(communicators: Iterable[Any], device: torch.device, launching: "threading.Lock | None" = None) -> None:
    """Start aborting `communicators`, and return at once. Each gets a thread, as one abort may wait for another.

    A thread holds `launching` while it queues a collective. The abort waits a moment for that to finish.
    """

    def run(communicator: Any, aborting: "threading.Lock") -> None:
        is_locked = launching is not None and launching.acquire(timeout=_LAUNCH_SECONDS)
        # On a dead device both calls fail.
        with suppress(RuntimeError):
            streams.select(device)
        with suppress(RuntimeError), aborting:
            communicator.abort()
        if launching is not None and is_locked:
            launching.release()

    for communicator in communicators:
        aborting = _aborting.setdefault(communicator, threading.Lock())
        _aborts.add(BackgroundCall(partial(run, communicator, aborting), catch=RuntimeError).start("waypost-abort"))


def free_memory(seconds: float) -> bool:
    """Free device memory for a new communicator, which cannot use torch's cache. Returns whether all aborts ended.

    Waits up to `seconds` for the running aborts, and for none twice. The cache is released only if all have ended,
    since releasing it waits for every kernel on the device.
    """
    deadline, have_ended = monotonic() + seconds, True
    for call in [*_aborts]:
        have_ended &= call.join(max(deadline - monotonic(), 0))
        _aborts.discard(call)
    if have_ended:
        streams.release_cache()
    return have_ended


def _is_nccl2() -> bool:
    """Whether `nccl_class` is torch's second implementation, which from 2.16 on is the only one."""
    return nccl_class() is getattr(dist, "ProcessGroupNCCL2", None)


def _is_nonblocking(for_program: bool = False) -> bool:
    if (chosen := os.environ.get(NONBLOCKING)) in ("0", "1"):
        return chosen == "1"
    try:
        version = tuple(nccl_class().get_runtime_nccl_version()[:2])
    except UnsupportedError:  # this build of torch has no NCCL
        return False
    if for_program and version >= _HAS_OWN_ALL_TO_ALL and not _is_nccl2():
        return False
    return version != _HANGS_IF_NONBLOCKING
