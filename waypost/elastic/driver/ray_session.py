"""Starting a local Ray or joining a cluster, and leaving it again."""

import os
import re
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import Any

from waypost.errors import DeadlineError, JobError, UsageError
from waypost.runtime.deadlines import blocking_call, supervise
from waypost.runtime.local_ray import environment, init_ray, start_local_ray

_CONNECT_SECONDS = 120.0
_KNOCK_SECONDS = 5.0
# Workers' output comes by way of files that Ray polls. Ray itself waits this long for it when a driver exits.
_LAST_LINES_SECONDS = 0.5
_NOISE = "|".join(
    [
        # The controller says in one line what Ray says of these in a paragraph.
        "A worker died or was killed while executing a task",
        "The node with node id: .* has been marked dead",
        # Some releases of Ray say this in every process, and the driver's own line is enough.
        ".*Failed to establish connection to the .*metrics exporter agent",
    ]
)
# Workers' lines come as they were printed: with no prefix, and none held back as another rank's duplicate.
_OUTPUT_ENVIRONMENT = {
    "RAY_DISABLE_WORKER_LOG_PREFIX": "1",
    "RAY_DEDUP_LOGS_ALLOW_REGEX": f"^(?!{_NOISE})",
    "RAY_DEDUP_LOGS_SKIP_REGEX": f"^({_NOISE})",
}


@contextmanager
def connected(address: str | None, resources: Mapping[str, float]) -> Iterator[bool]:
    """Yields whether the cluster is one that was started for this job alone."""
    # Under `ray job submit` and KubeRay this is set.
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    ray = _imported_ray()
    if "://" in address:
        raise UsageError(
            f"workers must reach the driver, which {address} does not allow; "
            "give the head's HOST:PORT on one of the cluster's nodes, or use `ray job submit`"
        )
    if ray.is_initialized():
        yield False
        return
    handler, head = signal.getsignal(signal.SIGTERM), None
    try:
        if address == "local":
            _start_local(resources)  # on this thread, to whose life Ray ties its processes
        else:
            _join(address)
        head = ray.get_runtime_context().gcs_address
        yield address == "local"
    finally:
        if head is not None:
            time.sleep(_LAST_LINES_SECONDS)
        if head is not None or address == "local":
            ray.shutdown()
        if threading.current_thread() is threading.main_thread() and handler is not None:
            signal.signal(signal.SIGTERM, handler)


def node_address() -> str:
    return str(_imported_ray().util.get_node_ip_address())


def own_raylet() -> str:
    """Its HOST:PORT; empty if Ray does not list it."""
    ray = _imported_ray()
    here = ray.get_runtime_context().get_node_id()
    return next((f"{n['NodeManagerAddress']}:{n['NodeManagerPort']}" for n in ray.nodes() if n["NodeID"] == here), "")


def pickled(function: Callable[..., Any]) -> bytes:
    cloudpickle = _imported_ray().cloudpickle
    try:
        return bytes(cloudpickle.dumps(function))
    except Exception as error:
        raise UsageError(
            f"the function cannot be sent to the workers ({error}); open files and connections inside it"
        ) from error


def why_unreachable(address: str) -> str:
    """Where nothing listens, Ray's own calls go on trying for minutes and cannot be stopped."""
    if found := re.fullmatch(r"\[?(.+?)\]?:(\d+)", address):
        if len(found[2]) > 5 or int(found[2]) > 65535:
            return "there is no such port"
        try:
            socket.create_connection((found[1], int(found[2])), _KNOCK_SECONDS).close()
        except (OSError, ValueError) as error:
            return str(getattr(error, "strerror", None) or error)
    return ""


def _imported_ray() -> Any:
    if find_spec("ray") is None:
        raise UsageError("elastic training needs Ray; install waypost with its ray extra, waypost[ray]")
    # Ray reads these when it is first imported, so a program that has imported it keeps Ray's ways.
    with environment({name: value for name, value in _OUTPUT_ENVIRONMENT.items() if name not in os.environ}):
        import ray
    return ray


def _start_local(resources: Mapping[str, float]) -> None:
    if custom := sorted(resources.keys() - {"CPU", "GPU", "memory"}):
        raise UsageError(f"a local Ray has no {custom[0]}; give the address of a cluster that has")
    # Only with ray[default] has the dashboard's agent any metrics to serve.
    serves_metrics = find_spec("opencensus") is not None
    # No tensor goes through the object store, which would take a third of the memory that snapshots need.
    start_local_ray(serves_metrics, num_cpus=0, object_store_memory=1 << 28)


def _join(address: str) -> None:
    def attempt() -> str:
        with blocking_call("connecting to Ray"):
            if why := why_unreachable(address):
                return why
            try:
                init_ray(address)
            except Exception as error:
                return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
            return ""

    why = f"it has not answered in {_CONNECT_SECONDS:g} s"
    with suppress(DeadlineError):
        why = supervise(attempt, _CONNECT_SECONDS)
    if why:
        raise JobError(f"cannot connect to Ray at {address}: {why}; give the address that `ray start --head` printed")
