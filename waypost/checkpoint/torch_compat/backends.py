"""Making gloo's and NCCL's backends directly, outside torch's registry of process groups."""

import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from waypost.checkpoint.torch_compat import require


def nccl_class() -> Any:
    return require(dist, "ProcessGroupNCCL", "to connect GPUs")


def set_timeout(options: Any, timeout: timedelta) -> None:
    require(options, "_timeout", "to bound a wait for peers")
    options._timeout = timeout


def gloo_interfaces() -> list[str]:
    return os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")


def new_gloo(
    store: Any, rank: int, size: int, timeout: timedelta, interfaces: Sequence[str], address: str, **settings: Any
) -> Any:
    """Make a gloo backend that listens on `interfaces`, or on `address` if none is named. Blocks until all connect.

    Waits for sends and receives keep this `timeout` even after the backend's `set_timeout`. `settings` are the further
    keywords that torch gives gloo's class, which vary with its release.
    """
    gloo, purpose = (
        require(dist, "ProcessGroupGloo", "to connect workers"),
        "to choose the address that gloo listens on",
    )
    options = require(gloo, "_Options", purpose)()
    devices = [gloo.create_device(interface=name) for name in interfaces if name] or [gloo.create_device(address)]
    for name, value in {**settings, "_devices": devices, "_threads": 2 * len(devices)}.items():
        require(options, name, purpose)
        setattr(options, name, value)
    set_timeout(options, timeout)
    return gloo(store, rank, size, options)
