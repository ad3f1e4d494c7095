"""Giving every rank of a process group a few bytes from each of the others."""

import logging
import threading
import weakref
from typing import Any

import torch.distributed as dist

from waypost.checkpoint import hooks
from waypost.checkpoint.coordination.coordinator import Coordinator
from waypost.checkpoint.torch_compat.process_groups import timeout_of
from waypost.errors import DeadlineError

_log = logging.getLogger("waypost")
_WARNING_SECONDS = 30
_RULE = (
    "every rank of the group must take every batch of a stream. A loader for one rank alone takes rank=0, world_size=1"
)


class Exchange:
    """Uses the group's store. A collective would wait for the GPU, and get among DDP's if a thread prefetched."""

    def __init__(self) -> None:
        self._coordinator: Coordinator | None = None
        # Weak, so that a loader does not keep a destroyed group's threads and sockets alive.
        self._group: weakref.ref[Any] | None = None
        self._rounds = 0

    def gather(self, group: dist.ProcessGroup | None, data: bytes) -> list[bytes]:
        """The different values of `data` on all ranks. The group's timeout applies."""
        group, launcher = group or dist.group.WORLD, hooks.registry.launcher
        if launcher is not None:
            launcher.meeting(group)
        # After an error the ranks meet anew.
        coordinator, self._coordinator = self._coordinator, None
        try:
            if coordinator is None or self._group != weakref.ref(group):
                coordinator, self._group, self._rounds = _meet(group, launcher), weakref.ref(group), 0
            self._rounds += 1
            gathered = coordinator.gather_decide(
                str(self._rounds),
                "exchanging a stream's cursors",
                lambda: data,
                lambda offers: [list(dict.fromkeys(offers))] * len(offers),
                (bytes, list[bytes]),
            )
            coordinator.await_readers()
        except DeadlineError as error:
            raise DeadlineError(f"DataLoader: {str(error).partition(';')[0]}; {_RULE}") from None
        self._coordinator = coordinator
        return gathered


def _meet(group: dist.ProcessGroup | None, launcher: hooks.Launcher | None) -> Coordinator:
    warning = threading.Timer(_WARNING_SECONDS, _log.warning, [f"DataLoader is waiting for the other ranks; {_RULE}"])
    warning.daemon = True
    warning.start()
    try:
        return Coordinator(group, False, timeout_of(group), launcher, prefix="waypost/streams")
    finally:
        warning.cancel()
