"""Telling whether a device still runs kernels. After an ECC error or an illegal address it never will again."""

import os
from collections.abc import Callable
from time import monotonic, sleep

import torch

from waypost.checkpoint.device import streams
from waypost.runtime.deadlines import BackgroundCall

# CUDA maps streams onto 8 hardware queues, so any one stream may be stuck behind another's work.
STREAMS = 8
_POLL_SECONDS = 0.01


class Probe:
    """Pings a device with tiny numbered kernels, whose numbers the device copies back to the host."""

    def __init__(self, device: torch.device) -> None:
        # Make the device current, or torch would create a context on device 0 when it leaves a stream.
        streams.select(device)
        self._device, self._queued = device, 0
        self._streams = [torch.cuda.Stream(device, priority=-1) for _ in range(STREAMS)]
        self._answers = streams.host_buffer(8 * STREAMS, device).view(torch.int64).zero_()
        self._numbers = []
        for stream in self._streams:
            with torch.cuda.stream(stream):
                self._numbers.append(torch.empty(1, dtype=torch.int64, device=device))

    def send(self) -> None:
        """Queue the next kernel. Raises CUDA's error if the device is dead."""
        number = self._queued + 1
        turn = number % STREAMS
        streams.select(self._device)
        with torch.cuda.stream(self._streams[turn]):
            self._answers[turn : turn + 1].copy_(self._numbers[turn].fill_(number), non_blocking=True)
        self._queued = number

    def answered(self) -> int:
        """The highest number that has come back."""
        # Never wait for the device or query an event: either would break another thread's CUDA graph capture.
        return int(self._answers.max())

    def is_held_up(self) -> bool:
        """Whether every stream has an unanswered kernel. False if the driver is blocked, as none is then queued."""
        return self._queued - self.answered() >= STREAMS


def silence_means_fault() -> bool:
    """Whether an unanswered probe means a fault. With few hardware queues it may just wait behind the program."""
    queues = os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS", "")
    return not queues.isdecimal() or int(queues) >= STREAMS // 2


def fault_of(device: torch.device, seconds: float) -> str:
    """Why the device is unusable, or "" if it runs a kernel within `seconds`. Abort its communicators first."""
    if device.type != "cuda":
        return ""
    if not streams.is_available():
        return f"torch {torch.__version__} finds no GPU on this node"
    deadline = monotonic() + seconds

    def ask() -> bool:
        probe = Probe(device)
        while not probe.answered() and monotonic() < deadline:
            probe.send()
            sleep(_POLL_SECONDS)
        return bool(probe.answered())

    call = BackgroundCall(ask, catch=RuntimeError).start("waypost-probe")
    call.join(seconds)
    if not call.done():
        return describe_silence(device, seconds)
    if (error := call.exception()) is not None:
        # A device that is out of memory is not faulty.
        return "" if isinstance(error, torch.OutOfMemoryError) else _describe_error(device, error)
    return "" if call.result() else describe_silence(device, seconds)


def start_on_device(
    name: str, device: torch.device, work: Callable[[], None], on_fault: Callable[[str], None]
) -> BackgroundCall[None]:
    """Run `work` on a new thread whose current device is `device`. A CUDA error is described to `on_fault`."""

    def run() -> None:
        try:
            streams.select(device)
            work()
        except RuntimeError as error:
            on_fault(_describe_error(device, error))

    return BackgroundCall(run, catch=RuntimeError).start(name)


def describe_silence(device: torch.device, seconds: float) -> str:
    return f"{device} has run no kernel for {seconds:.1f} s"


def _describe_error(device: torch.device, error: BaseException) -> str:
    return f"{device} has failed: {str(error).strip().partition(chr(10))[0][:300]}"
