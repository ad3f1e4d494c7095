"""Noticing that a worker's GPU has died or hangs, while its process still sends heartbeats."""

from time import sleep

import torch

from waypost.checkpoint.device import health
from waypost.elastic.protocol.messages import FIRST_STEP, PATIENT, RENDEZVOUS, SETUP, Broken, Failed
from waypost.elastic.worker.controller_client import ControllerClient
from waypost.runtime.threads import start_daemon

_TICKS_PER_TIMEOUT = 40
# The timeout grows by this factor each time that a silent device turns out to have been held up by a collective.
_BACKOFF = 4


def may_be_silent(probe: health.Probe, client: ControllerClient) -> bool:
    """Whether a healthy GPU might not answer either. Loading kernels can block the driver for long."""
    is_loading = client.phase in (SETUP, RENDEZVOUS, FIRST_STEP, PATIENT) and not probe.is_held_up()
    return client.is_patient or is_loading or not health.is_silence_telling()


def report_gpu_fault(client: ControllerClient, fault: str, stack: str = "", step: int | None = None) -> None:
    client.report(Failed(f"GPU fault: {fault}", stack, step, device_failed=True))


class DeviceWatch:
    """One thread sends probes, and may be blocked by the driver. Another reports the worker if none comes back."""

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
                # Only ask while training is stalled: the query holds the GIL, and the trainer may hold the driver's
                # lock.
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
            elif not may_be_silent(self._probe, self._client):
                silence += 1
                if silence == limit // 2:
                    has_aborted = self._abort_collectives()
        fault = self._error or health.describe_silence(self._device, limit * self._tick)
        report_gpu_fault(self._client, fault, self._client.trainer_stack())

    def _abort_collectives(self) -> bool:
        """Have the step aborted if a collective is running, since its wait for a slow peer can hold up probes too."""
        busy = [group for group in [*self._client.groups] if group.is_on_device]
        if busy:
            self._client.send(Broken(busy[0].generation, f"{self._device} does not answer during a collective"))
        return bool(busy)
