"""What stands in for the functions and classes of torch.cuda."""

import contextlib
import functools
import itertools
import math
import os
import time
from types import SimpleNamespace

import torch

from tests.simulated.cuda.queues import Queue
from tests.simulated.cuda.state import cuda_error, gpu, interception_off, thread

_MEMORY = 80 << 30
_ERRORS = {
    1: "invalid argument",
    2: "out of memory",
    700: "an illegal memory access was encountered",
    712: "part or all of the requested memory range is already mapped",
    713: "pointer does not correspond to a registered memory region",
}
_numbers = itertools.count(1)
_default_streams = []
generators = []


class Stream:
    device_type = 1

    def __init__(self, device=None, priority=0):
        self._create(gpu.use(device), next(_numbers), priority)

    def _create(self, index, number, priority=0):
        self.device_index, self.device, self.priority = index, torch.device("cuda", index), priority
        self.cuda_stream = self.stream_id = number
        self.queue = Queue(gpu.execute)
        self._outer = []
        gpu.streams.append(self)
        return self

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def query(self):
        return self.record_event().query()

    def synchronize(self):
        gpu.use(self.device_index)
        gpu.synchronizations += 1
        self.run()

    def run(self):
        self.queue.finish(self.queue.queued)
        gpu.check()

    def is_capturing(self):
        return False

    def __enter__(self):
        self._outer.append(stream(self))
        self._outer[-1].__enter__()
        return self

    def __exit__(self, *error):
        self._outer.pop().__exit__(None, None, None)

    def __repr__(self):
        return f"<simulated stream {self.cuda_stream} of {self.device}>"


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False, external=False):
        self.device = self._queue = self._time = None
        self._count = 0
        self._timed = enable_timing

    def record(self, stream=None):
        stream = stream or current_stream()
        gpu.use(stream.device_index)
        if self.device not in (None, stream.device):
            raise RuntimeError(f"Event device {self.device} does not match recording stream's device {stream.device}.")
        if self._timed:
            stream.queue.put(lambda: setattr(self, "_time", time.perf_counter()))
        self.device, self._queue, self._count = stream.device, stream.queue, stream.queue.queued

    def _is_pending(self):
        return self._queue is not None and self._queue.done < self._count

    def wait(self, stream=None):
        stream = stream or current_stream()
        gpu.use(stream.device_index)
        if self._is_pending() and self._queue is not stream.queue:
            stream.queue.put(functools.partial(self._queue.finish, self._count), may_block=True)

    def query(self):
        """The first answer about queued work is always no, and starts that work."""
        pending = self._is_pending()
        gpu.check()
        if pending:
            self._queue.start(self._count)
        return not pending

    def synchronize(self):
        gpu.check()
        gpu.synchronizations += 1
        if self._is_pending():
            self._queue.finish(self._count)
        gpu.check()

    def elapsed_time(self, end):
        if self._is_pending() or end._is_pending():
            raise cuda_error("device not ready")
        return 1000 * (end._time - self._time)


def default_stream(device=None):
    return _default_streams[gpu.resolve(device)]


def current_stream(device=None):
    return thread.streams.get(gpu.resolve(device)) or default_stream(device)


def set_stream(stream):
    thread.device = stream.device_index
    thread.streams[stream.device_index] = stream


@contextlib.contextmanager
def stream(stream):
    if stream is None:
        yield
        return
    index, before = thread.device, current_stream(stream.device_index)
    set_stream(stream)
    try:
        yield
    finally:
        set_stream(before)
        thread.device = index


def set_device(device):
    if not isinstance(device, int) or device >= 0:
        thread.device = gpu.use(device)


class Device:
    def __init__(self, device):
        self.idx = gpu.resolve(device)

    def __enter__(self):
        self.prev_idx = thread.device
        if self.idx != thread.device:
            set_device(self.idx)

    def __exit__(self, *error):
        thread.device = self.prev_idx


def synchronize(device=None):
    index = gpu.use(device)
    gpu.synchronizations += 1
    for queue, count in [(one.queue, one.queue.queued) for one in gpu.streams if one.device_index == index]:
        queue.finish(count)
        gpu.check()


def empty_cache():
    for index in sorted(gpu.contexts):
        synchronize(index)


def _total_memory():
    return _MEMORY if gpu.memory_limit == math.inf else gpu.memory_limit


def mem_get_info(device=None):
    return max(0, _total_memory() - gpu.allocated[gpu.use(device)]), _total_memory()


def memory_allocated(device=None):
    return gpu.allocated[gpu.resolve(device)]


def max_memory_allocated(device=None):
    return gpu.peak[gpu.resolve(device)]


def reset_peak_memory_stats(device=None):
    gpu.peak[gpu.resolve(device)] = memory_allocated(device)


def set_per_process_memory_fraction(fraction, device=None):
    gpu.memory_limit = int(fraction * _MEMORY)


def get_device_properties(device=None):
    uuid = f"simulated-{gpu.resolve(device)}"
    return SimpleNamespace(
        name="simulated device", major=9, minor=0, total_memory=_total_memory(), multi_processor_count=1, uuid=uuid
    )


def get_rng_state(device="cuda"):
    with interception_off():
        return generators[gpu.resolve(device)].get_state()


def set_rng_state(new_state, device="cuda"):
    with interception_off():
        generators[gpu.resolve(device)].set_state(new_state)


def manual_seed(seed):
    generators[thread.device].manual_seed(int(seed))


def manual_seed_all(seed):
    for generator in generators:
        generator.manual_seed(int(seed))


class _Runtime:
    """`torch.cuda.cudart()`. A failure is returned, and raised as well by this thread's next kernel."""

    cudaError = SimpleNamespace(success=0)

    def cudaHostRegister(self, address, nbytes, flags):
        if not self._is_alive():
            return 700
        if not address or nbytes <= 0:
            return self._failed(1)
        if gpu.pinned_ranges(address, nbytes):
            return self._failed(712)
        if gpu.pinned_bytes + nbytes > gpu.pin_limit:
            return self._failed(2)
        gpu.pinned[address] = nbytes
        return 0

    def cudaHostUnregister(self, address):
        if not self._is_alive():
            return 700
        return 0 if gpu.pinned.pop(address, None) else self._failed(713)

    def cudaGetErrorString(self, status):
        return _ERRORS[status]

    def _is_alive(self):
        with contextlib.suppress(torch.AcceleratorError):
            gpu.use()
            return True
        return False

    def _failed(self, status):
        thread.last_error = _ERRORS[status]
        return status


def _init():
    gpu.resolve()


def _autocast_on_the_cpu(real):
    def initialize(self, device_type, dtype=None, *args, **kwargs):
        if device_type == "cuda":
            device_type, dtype = "cpu", dtype or torch.float16
        real(self, device_type, dtype, *args, **kwargs)

    return initialize


def install():
    for index in range(gpu.devices):
        _default_streams.append(Stream.__new__(Stream)._create(index, 0))
        generators.append(torch.Generator().manual_seed(int.from_bytes(os.urandom(7))))
    shared = {
        "is_available": lambda: True,
        "device_count": lambda: gpu.devices,
        "current_stream": current_stream,
        "set_stream": set_stream,
        "synchronize": synchronize,
        "empty_cache": empty_cache,
        "memory_allocated": memory_allocated,
        "memory_reserved": memory_allocated,
        "max_memory_allocated": max_memory_allocated,
        "max_memory_reserved": max_memory_allocated,
        "reset_peak_memory_stats": reset_peak_memory_stats,
    }
    vars(torch.accelerator).update(
        shared,
        current_accelerator=lambda check_available=False: torch.device("cuda"),
        current_device_index=gpu.resolve,
        set_device_index=set_device,
    )
    vars(torch.cuda).update(
        shared,
        init=_init,
        _lazy_init=_init,
        is_initialized=lambda: gpu.initialized,
        current_device=gpu.resolve,
        set_device=set_device,
        device=Device,
        Stream=Stream,
        Event=Event,
        stream=stream,
        default_stream=default_stream,
        is_current_stream_capturing=lambda: False,
        is_bf16_supported=lambda including_emulation=True: True,
        mem_get_info=mem_get_info,
        set_per_process_memory_fraction=set_per_process_memory_fraction,
        get_device_properties=get_device_properties,
        get_rng_state=get_rng_state,
        set_rng_state=set_rng_state,
        get_rng_state_all=lambda: [get_rng_state(index) for index in range(gpu.devices)],
        set_rng_state_all=lambda states: [set_rng_state(state, index) for index, state in enumerate(states)],
        manual_seed=manual_seed,
        manual_seed_all=manual_seed_all,
        initial_seed=lambda: generators[gpu.resolve()].initial_seed(),
        default_generators=tuple(generators),
        cudart=_Runtime,
        _sleep=lambda cycles: gpu.launch(lambda: time.sleep(cycles / 2e9)),
    )
    torch._C._get_accelerator = lambda check=None: torch.device("cuda")
    # The compiler would trace the simulation itself.
    torch.compile = lambda model=None, **options: torch.compile if model is None else model
    torch.autocast.__init__ = _autocast_on_the_cpu(torch.autocast.__init__)
