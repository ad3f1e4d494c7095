"""Making gloo's and NCCL's backends directly, outside torch's registry of process groups."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist

from waypost.checkpoint.torch_compat.features import require


def nccl_class() -> Any:
    return require(dist, "ProcessGroupNCCL", "to connect GPUs")


def set_timeout(options: Any, timeout: timedelta) -> None:
    require(options, "_timeout", "to bound a wait for peers")
    options._timeout = timeout


def new_gloo(store: Any, rank: int, size: int, timeout: timedelta, *, interface: str, address: str) -> Any:
    """It listens on `interface` if one is named, and else on `address`. It blocks until all ranks have connected."""
    gloo = require(dist, "ProcessGroupGloo", "to connect workers")
    options = require(gloo, "_Options", "to choose the address that gloo listens on")()
    options._devices = [gloo.create_device(interface=interface) if interface else gloo.create_device(address)]
    options._threads = 2
    set_timeout(options, timeout)
    return gloo(store, rank, size, options)
