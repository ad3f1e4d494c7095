"""Streams, events, pinned memory and the other calls to CUDA itself."""

import ctypes
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any, NewType

import torch

from waypost.runtime.deadlines import BackgroundCall

# A point in the queued work: one recorded CUDA event for each device.
StreamEvents = NewType("StreamEvents", dict[torch.device, Any])

# cudaHostRegisterPortable and CU_STREAM_CAPTURE_MODE_RELAXED.
_PORTABLE, _RELAXED_CAPTURE = 1, 2
_PIN_SECONDS = 10.0
# Keeps pinned memory alive, by address. If it were unmapped, CUDA would go on copying to the old pages.
_pinned: dict[int, torch.Tensor] = {}


def is_available() -> bool:
    return torch.cuda.is_available()


def is_in_use() -> bool:
    """Whether this process has a CUDA context. Asking does not make one."""
    return bool(torch.cuda.is_initialized())


def select(device: torch.device) -> None:
    """Make `device` current on this thread. Every new thread starts on device 0, and must not make a context there."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def current_device() -> torch.device | None:
    """This thread's device, or None until the process uses CUDA."""
    return torch.device("cuda", torch.cuda.current_device()) if is_in_use() else None


def model_of(device: torch.device) -> str:
    """What kernels, and the random numbers that they draw, depend on. A MIG slice has fewer processors."""
    properties = torch.cuda.get_device_properties(device)
    return f"{properties.name} x {properties.multi_processor_count}"


def times_kernels() -> bool:
    """Whether cuDNN chooses its kernels by timing them, so that equal GPUs may round differently."""
    return bool(torch.backends.cudnn.benchmark)


def record_events(devices: Iterable[torch.device]) -> StreamEvents:
    """Record how far this thread has queued work on each device."""
    # A thread that waits for a blocking event sleeps, where otherwise it would keep a core busy.
    events = {device: torch.cuda.Event(blocking=True) for device in set(devices) if device.type == "cuda"}
    for device, event in events.items():
        event.record(torch.cuda.current_stream(device))
    return StreamEvents(events)


def wait_on_stream(events: StreamEvents) -> None:
    """Make this thread's current streams wait for the work before `events`. The thread itself does not block."""
    for device, event in events.items():
        torch.cuda.current_stream(device).wait_event(event)


def is_done(events: StreamEvents) -> bool:
    return all(event.query() for event in events.values())


def wait(events: StreamEvents) -> None:
    """Block until the work before `events` has run. This hangs if a collective with a dead peer is queued before it."""
    for event in events.values():
        event.synchronize()


def synchronize(device: torch.device) -> None:
    """Block until the work on all of the device's streams has run."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def is_capturing() -> bool:
    """Whether this thread's work is being recorded into a CUDA graph, and not run."""
    return is_in_use() and torch.cuda.is_current_stream_capturing()


def keep_for_current_stream(tensors: Iterable[torch.Tensor]) -> None:
    """Keep the allocator from reusing these tensors' memory until the current stream, too, is done with it."""
    for tensor in tensors:
        if tensor.is_cuda:
            tensor.record_stream(torch.cuda.current_stream(tensor.device))


class SideStreams:
    """A stream per device, beside the trainer's, for one thread at a time. Keep tensors alive until its work ends."""

    def __init__(self) -> None:
        self._streams: dict[torch.device, Any] = {}

    @contextmanager
    def on(self, *devices: torch.device) -> Iterator[None]:
        """In the block, this thread's work on these devices goes to the side streams."""
        with ExitStack() as stack:
            for device in (device for device in devices if device.type == "cuda"):
                select(device)
                stack.enter_context(_relaxed_capture_mode())
                if device not in self._streams:
                    self._streams[device] = torch.cuda.Stream(device)
                stack.enter_context(torch.cuda.stream(self._streams[device]))
            yield

    @contextmanager
    def after(self, events: StreamEvents) -> Iterator[None]:
        """Like `on`, and the block's work runs after the work before `events`."""
        with self.on(*events):
            wait_on_stream(events)
            yield


def host_buffer(nbytes: int, device: torch.device) -> torch.Tensor:
    """Bytes in main memory, pinned if they are for copies to or from a CUDA device and there is room for that."""
    if device.type == "cuda":
        with suppress(RuntimeError), torch.cuda.device(device):
            return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
    return torch.empty(nbytes, dtype=torch.uint8, device="cpu")


def pin(memory: torch.Tensor, device: torch.device) -> bool:
    """Register main memory with CUDA, and return whether that worked. A copy must not cross the edge of `memory`."""

    def register() -> None:
        if not int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, _PORTABLE)):
            _pinned[memory.data_ptr()] = memory

    _on_own_thread(register, device)
    return memory.data_ptr() in _pinned


def unpin(ranges: Sequence[torch.Tensor], device: torch.device) -> None:
    """Unregister all `ranges` under one deadline, since on a device that hangs each would use up its own."""

    def unregister() -> None:
        for memory in ranges:
            if memory.data_ptr() in _pinned and not int(torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())):
                del _pinned[memory.data_ptr()]

    _on_own_thread(unregister, device)


def _on_own_thread(call: Callable[[], None], device: torch.device) -> None:
    """Run `call` on a new thread. CUDA keeps a failure per thread, and torch would raise it at the next kernel."""

    def run() -> None:
        with _relaxed_capture_mode():
            select(device)
            call()

    with suppress(RuntimeError):  # no thread starts while the interpreter ends
        BackgroundCall(run, catch=RuntimeError).start("waypost-pin").join(_PIN_SECONDS)


@contextmanager
def _relaxed_capture_mode() -> Iterator[None]:
    """Let this thread pin memory and wait without invalidating a CUDA graph that another thread is capturing."""
    mode = ctypes.c_int(_RELAXED_CAPTURE)
    driver = _driver()
    is_exchanged = driver is not None and not driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    try:
        yield
    finally:
        if driver is not None and is_exchanged:
            driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))


@cache
def _driver() -> ctypes.PyDLL | None:
    """NVIDIA's driver, for a call that torch does not offer. None on another maker's GPU."""
    try:
        return ctypes.PyDLL("libcuda.so.1")
    except OSError:
        return None


def free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0]


def release_cache() -> None:
    """Give torch's unused blocks back to the driver, where NCCL gets its memory. It waits for all queued work."""
    if is_in_use():
        torch.cuda.empty_cache()


def generator_states() -> dict[int, torch.Tensor]:
    """Each device's generator state, by its index minus the current one's, since a rank may resume on other devices."""
    current = torch.cuda.current_device()
    # Generators live on the host, so reading them makes no CUDA context.
    return {index - current: state for index, state in enumerate(torch.cuda.get_rng_state_all())}


def set_generator_states(states: Mapping[int, torch.Tensor]) -> None:
    """Set the states that `generator_states` gave. If CUDA is not in use yet, torch sets them when it first is."""
    current = torch.cuda.current_device() if is_in_use() else 0
    for index in range(torch.cuda.device_count()):
        if index - current in states:
            torch.cuda.set_rng_state(states[index - current], index)


def seed(number: int) -> None:
    if is_in_use():
        torch.cuda.manual_seed_all(number)
