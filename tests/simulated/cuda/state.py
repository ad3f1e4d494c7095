"""The simulated devices' memory, contexts and health, and the controls for tests."""

import collections
import contextlib
import math
import threading
import weakref
from typing import NamedTuple

import torch

from tests.simulated.cuda.queues import block, held_lock

CPU = torch.device("cpu")
# Inside C++ every tensor is on the CPU, so one that torch makes there belongs wherever it is first used.
UNDECIDED = "undecided"

real_device = torch._C.TensorBase.device.__get__
storage_of = torch._C.TensorBase.untyped_storage


class Copy(NamedTuple):
    direction: str  # "to_host" or "to_device"
    bytes: int
    pinned: bool
    stream: object
    thread: str


class _Thread(threading.local):
    def __init__(self):
        self.device = 0
        self.streams = {}
        self.last_error = None
        self.off = False
        self.in_factory = False


thread = _Thread()


def is_off():
    return thread.off or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


@contextlib.contextmanager
def interception_off():
    before, thread.off = thread.off, True
    try:
        with torch._C._DisableTorchDispatch():
            yield
    finally:
        thread.off = before


def cuda_error(text):
    return torch.AcceleratorError(f"CUDA error: {text}")


class _Allocation:
    """Kept on a storage, with which it lives and dies."""

    def __init__(self, index):
        self.index, self.nbytes = index, 0

    def resize(self, nbytes):
        gpu.allocate(self.index, nbytes - self.nbytes)
        self.nbytes = nbytes

    def __del__(self):
        self.resize(0)


def allocation_of(storage):
    return storage.__dict__.get("_simulated")


def place_of(tensor):
    """The index of the tensor's device, None on the host, or UNDECIDED."""
    while (inner := getattr(tensor, "_local_tensor", getattr(tensor, "elem", None))) is not None:
        tensor = inner
    if not torch._C._has_storage(tensor):
        return None
    allocation = allocation_of(storage_of(tensor))
    return allocation.index if isinstance(allocation, _Allocation) else allocation


def index_of(tensor):
    place = place_of(tensor)
    return None if place is UNDECIDED else place


def put(storage, place):
    """Say where a storage is. One that is on a device stays there."""
    if isinstance(allocation_of(storage), _Allocation):
        allocation_of(storage).resize(storage.nbytes())
    elif isinstance(place, int):
        gpu.use(place)
        allocation = _Allocation(place)
        allocation.resize(storage.nbytes())
        storage._simulated = allocation
    else:
        storage._simulated = place


def address_of(tensor):
    return torch._C._data_address(tensor) + tensor.storage_offset() * tensor.element_size()


class Gpu:
    def __init__(self):
        self.devices = 0
        self.contexts = set()  # the indices of the devices on which this process has made one
        self.initialized = False
        self.pin_limit = math.inf  # bytes, of registered and allocated pinned memory together
        self.memory_limit = math.inf  # bytes on each device
        self.copies = []  # a `Copy` for each one between host and device, when it is queued
        self.synchronizations = 0  # how often a thread waited in a way that it would on CUDA too
        self.allocated = collections.Counter()
        self.peak = collections.Counter()
        self.streams = []
        self.pinned = {}  # bytes by address
        self._failure = None
        self._hangs = False
        self._lock = threading.RLock()

    def launch(self, function, *, start=False):
        """Queue `function()` as a kernel on the current stream. It may block, and to it all tensors are on the CPU.

        With `start`, the stream runs up to here in the background though nobody waits, as a peer's collective needs.
        If the function raises, the device dies of that.
        """
        self.check_launch()
        stream = torch.cuda.current_stream()
        self.use(stream.device_index)
        stream.queue.put(function, may_block=True)
        if start:
            stream.queue.start(stream.queue.queued)

    def on_host(self, tensor):
        """A CPU tensor over the same memory, which shows what has run so far and waits for nothing."""
        tensor = getattr(tensor, "_local_tensor", tensor)
        with interception_off():
            alias = torch.empty(0, dtype=tensor.dtype, device=CPU)
            return alias.set_(storage_of(tensor)[:], tensor.storage_offset(), tensor.shape, tensor.stride())

    def die(self, hang=False):
        """From now on every call that needs the device raises, or never returns."""
        self._hangs = hang
        self._fail(RuntimeError("an illegal memory access was encountered"))

    @property
    def pinned_bytes(self):
        return sum(self.pinned.copy().values())

    # The rest is for the simulation itself.

    def check(self):
        if self._hangs:
            block(held_lock())
        if self._failure is not None:
            raise cuda_error(self._failure) from self._failure

    def check_launch(self):
        self.check()
        error, thread.last_error = thread.last_error, None
        if error:
            raise cuda_error(error)

    def execute(self, kernel):
        if self._failure is None:
            try:
                with interception_off(), torch.no_grad(), torch._C._DisableAutocast():
                    kernel()
            except Exception as error:
                self._fail(error)

    def _fail(self, error):
        self._failure = error
        for stream in self.streams:
            stream.queue.wake_all()

    def resolve(self, device=None):
        """The index that an argument of torch.cuda's functions means."""
        if device is not None and not isinstance(device, int):
            device = torch.device(device)
            if device.type != "cuda":
                raise ValueError(f"Expected a cuda device, but got: {device}")
            device = device.index
        if device is not None and device >= self.devices:
            raise cuda_error("invalid device ordinal")
        self.initialized = True
        return thread.device if device is None or device < 0 else device

    def use(self, device=None):
        index = self.resolve(device)
        self.check()
        self.contexts.add(index)
        return index

    def allocate(self, index, nbytes):
        with self._lock:
            if nbytes > 0 and self.allocated[index] + nbytes > self.memory_limit:
                raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {nbytes} bytes on GPU {index}.")
            self.allocated[index] += nbytes
            self.peak[index] = max(self.peak[index], self.allocated[index])

    def pin(self, storage):
        if not self.contexts:
            self.use()
        self.check()
        if self.pinned_bytes + storage.nbytes() > self.pin_limit:
            raise cuda_error("out of memory")
        if storage.nbytes():
            self.pinned[storage.data_ptr()] = storage.nbytes()
            weakref.finalize(storage, self.pinned.pop, storage.data_ptr(), None).atexit = False

    def pinned_ranges(self, address, nbytes):
        """Those that overlap this one."""
        ranges = self.pinned.copy().items()
        return [(start, start + size) for start, size in ranges if start < address + nbytes and address < start + size]


gpu = Gpu()
