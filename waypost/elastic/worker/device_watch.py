"""Noticing that a worker's GPU has died or hangs, while its process still sends heartbeats."""

import threading
from collections.abc import Callable
from functools import partial
from time import monotonic, sleep
from typing import Any

import torch

from waypost.checkpoint.device import health, nccl, streams
from waypost.elastic.protocol.messages import FIRST_STEP, PATIENT, RENDEZVOUS, SETUP, Broken, Failed
from waypost.elastic.worker.controller_client import ControllerClient
from waypost.runtime.deadlines import BackgroundCall, start_daemon

_TICKS_PER_TIMEOUT = 40
# The timeout grows by this factor each time that a silent device turns out to have been held up by a collective.
_BACKOFF = 4
# As fractions of the heartbeat timeout.
_PROBE_EVERY, _STALLED_AFTER, _DEAD_AFTER = 0.025, 0.3, 0.8


def _may_be_silent(probe: health.Probe, client: ControllerClient) -> bool:
    """Whether a healthy GPU might not answer either. Loading kernels can block the driver for long."""
    is_loading = client.phase in (SETUP, RENDEZVOUS, FIRST_STEP, PATIENT) and not probe.is_held_up()
    return client.is_patient or is_loading or not health.silence_means_fault()


def _report_gpu_fault(client: ControllerClient, fault: str, stack: str = "", step: int | None = None) -> None:
    client.report(Failed(f"GPU fault: {fault}", stack, step, device_failed=True))


class DeviceWatch:
    """Watches a loop's GPU. One thread sends probe kernels, which CUDA may block. Another reports if none returns."""

    def __init__(self, device: torch.device, client: ControllerClient, timeout: float) -> None:
        self._device, self._client, self._tick = device, client, timeout / _TICKS_PER_TIMEOUT
        self._probe, self._error = health.Probe(device), ""
        self._is_closed = False
        health.start_on_device("waypost-device-watch", device, self._send_probes, self._note_error)
        start_daemon("waypost-device-watch", self._watch_answers)

    def close(self) -> None:
        self._is_closed = True

    def _send_probes(self) -> None:
        client = self._client
        try:
            while not self._is_closed:
                progress = client.progress
                sleep(self._tick)
                self._probe.send()
                # Ask only during a stall: the query holds the GIL, and the trainer may hold the driver's lock.
                is_stalled = client.progress == progress
                client.waits_for_peers = is_stalled and any(group.waits_for_peers() for group in [*client.groups])
        finally:
            client.waits_for_peers = False

    def _note_error(self, fault: str) -> None:
        self._error = fault

    def _watch_answers(self) -> None:
        """Report a silent GPU. This counts ticks, not seconds, so that a pause of the process is not blamed on it."""
        answered, silence, limit, has_aborted = 0, 0, _TICKS_PER_TIMEOUT, False
        while silence < limit:
            sleep(self._tick)
            if self._is_closed:
                return
            if (newest := self._probe.answered()) > answered:
                answered, silence = newest, 0
                limit, has_aborted = limit * _BACKOFF if has_aborted else limit, False
            elif self._error:
                # A short wait, as the trainer may meet the error too, and its traceback says more.
                silence += limit // health.STREAMS
            elif not _may_be_silent(self._probe, self._client):
                silence += 1
                if silence == limit // 2:
                    has_aborted = self._abort_collectives()
        fault = self._error or health.describe_silence(self._device, limit * self._tick)
        _report_gpu_fault(self._client, fault, self._client.trainer_stack())

    def _abort_collectives(self) -> bool:
        """Have the step aborted if a collective is running, since its wait for a slow peer can hold up probes too."""
        busy = [group for group in [*self._client.groups] if group.is_on_device]
        if busy:
            self._client.send(Broken(busy[0].generation, f"{self._device} does not answer during a collective"))
        return bool(busy)


class ProgramGpu:
    """Watches the GPU in restart mode, and reports a failure, on which the controller ends this process."""

    def __init__(self, client: ControllerClient, step: Callable[[], int | None]) -> None:
        self._device, self._client, self._step = torch.device(client.config.device), client, step
        policy = client.config.policy
        self._timeout = policy.heartbeat_timeout
        self._wait_limit = _DEAD_AFTER * min(policy.heartbeat_timeout, policy.unblock_timeout)
        self._stalled_after = _STALLED_AFTER * min(policy.heartbeat_timeout, policy.hang_timeout)
        self._probe: health.Probe | None = None
        self._failed = threading.Event()
        # What the last heartbeat saw, and for how many seconds the GPU has been silent and the program stalled.
        self._beaten, self._answered, self._position = monotonic(), 0, (0, dict[str, int]())
        self._silent = self._stalled = 0.0
        self._waited_for_peers = False
        self._waiter: BackgroundCall[None] | None = None
        self._start = partial(health.start_on_device, "waypost-device", self._device)
        if self._device.type == "cuda":
            self._probe = probe = health.Probe(self._device)
            health.start_on_device("waypost-probe", self._device, partial(self._send_probes, probe), self._fail_later)

    def beat(self, collectives: dict[str, int], waits_for_peers: bool) -> dict[str, Any]:
        """The GPU's fields for the heartbeat, without calling CUDA. `waits_for_peers` if its work includes NCCL's."""
        if self._probe is None:
            return {}
        # While the program holds the interpreter's lock no probe is sent, so a long gap counts for little.
        seconds, self._beaten = min(monotonic() - self._beaten, _STALLED_AFTER * self._timeout), monotonic()
        answered, position = self._probe.answered(), (self._client.progress, collectives)
        is_silent = answered == self._answered and waits_for_peers == self._waited_for_peers
        self._silent = self._silent + seconds if is_silent and not _may_be_silent(self._probe, self._client) else 0.0
        self._stalled = self._stalled + seconds if position == self._position else 0.0
        self._answered, self._position, self._waited_for_peers = answered, position, waits_for_peers
        if waits_for_peers:
            # A wait for a slow peer can hold up a probe too, and only the controller knows whether there is one.
            is_held_up = self._probe.is_held_up()
            return {"device_busy": self._is_busy(), "device_silent": self._silent, "device_held_up": is_held_up}
        if self._silent > _DEAD_AFTER * self._timeout:
            self._fail(health.describe_silence(self._device, self._silent))
        return {}

    def drain(self) -> bool:
        """After an abort of the communicators, return whether the GPU finishes its work and so can be used again."""
        if self._probe is None or self._failed.is_set():
            return not self._failed.is_set()

        def finish() -> None:
            nccl.free_memory(self._wait_limit / 2)
            streams.synchronize(self._device)
            streams.release_cache()  # the next communicator takes its memory from outside torch's cache

        if not self._start(finish, self._fail).join(self._wait_limit):
            self._fail(f"{self._device} has not finished its work {self._wait_limit:.1f} s after its group was ended")
        return not self._failed.is_set()

    def _is_busy(self) -> bool:
        """Whether the GPU has work left. Asking would break the capture of a CUDA graph, so it waits for a stall."""
        was_idle = self._waiter is not None and self._waiter.join(0)
        if self._waiter is None or was_idle:
            is_due = self._stalled > self._stalled_after
            wait = partial(streams.synchronize, self._device)
            self._waiter = self._start(wait, lambda _: None) if is_due else None
        return not was_idle

    def _send_probes(self, probe: health.Probe) -> None:
        while True:
            probe.send()
            sleep(_PROBE_EVERY * self._timeout)

    def _fail_later(self, fault: str) -> None:
        # The program is about to meet the same error, and its report has a traceback.
        sleep(_STALLED_AFTER * self._timeout)
        self._fail(fault)

    def _fail(self, fault: str) -> None:
        if not self._failed.is_set():
            self._failed.set()
            _report_gpu_fault(self._client, fault, step=self._step())
