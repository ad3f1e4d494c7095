"""Connecting to Ray for the length of a `with` block, by starting a local instance or joining a cluster."""

import re
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from waypost.runtime.deadlines import blocking_call, supervise
from waypost.runtime.local_ray import init_ray, start_local_ray

ADDRESS_HINT = "give the address that `ray start --head` printed"


class RayConnectError(Exception):
    """Why a cluster cannot be joined, for the caller's own error. If `ray.init` raised, that error is the cause."""


@contextmanager
def ray_connection(
    address: str, timeout: float, probe_seconds: float, local_options: Mapping[str, Any], **options: Any
) -> Iterator[None]:
    """Join the cluster at `address`, or for "local" start one with `local_options`. `options` go to `ray.init`.

    Joining raises RayConnectError, or DeadlineError after `timeout`. Ray must not be initialized yet.
    """
    import ray

    def join() -> None:
        activity = f"connecting to Ray at {address}"
        with blocking_call(activity):
            if reason := probe_address(address, probe_seconds):
                raise RayConnectError(reason)
        with blocking_call(activity):
            try:
                init_ray(address, **options)
            except Exception as error:
                reason = str(error).strip().partition("\n")[0].rstrip(".")
                raise RayConnectError(reason or type(error).__name__) from error

    if address != "local":
        supervise(join, timeout)
    try:
        if address == "local":
            start_local_ray(**local_options, **options)
        yield
    finally:
        ray.shutdown()


def probe_address(address: str, seconds: float) -> str:
    """Return why HOST:PORT takes no connection, or "" if it does or if the address has another form.

    Where nothing listens, Ray's own calls retry for minutes and cannot be stopped.
    """
    if found := re.fullmatch(r"(?:ray://)?(?!.*://)\[?(.+?)\]?:(\d+)", address):
        if len(found[2]) > 5 or int(found[2]) > 65535:
            return "there is no such port"
        try:
            socket.create_connection((found[1], int(found[2])), seconds).close()
        except (OSError, ValueError) as error:
            return str(getattr(error, "strerror", None) or error)
    return ""
