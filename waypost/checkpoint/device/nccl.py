"""NCCL's communicators."""

from contextlib import suppress
from typing import Any

import torch


def can_connect(gpus: float) -> bool:
    """Whether workers with this many GPUs each can use NCCL, which refuses two ranks on one device."""
    return gpus >= 1 and torch.cuda.is_available()


def abort(communicator: Any) -> None:
    with suppress(RuntimeError):
        communicator.abort()
